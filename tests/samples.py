"""Sample points for tests without a database, and helpers that compare their labels."""

import numpy as np
import pandas as pd

import dbscan_db

METRIC_SRID = 32632


def generate_blobs(seed, count=200, dims=2):
    """Return four blobs of different spread plus noise, sorted by coordinates, which is how OPTICS breaks ties."""
    rng = np.random.default_rng(seed)
    blob_indices = rng.integers(0, 5, count)
    centers, spread = rng.uniform(0, 100, (5, dims)), np.array([0.5, 1, 2, 4, 30])
    return sort_by_coordinates(
        centers[blob_indices] + rng.normal(size=(count, dims)) * spread[blob_indices, None]
    )


def sort_by_coordinates(points):
    return points[np.lexsort(points.T[::-1])]


def normalize_labels(labels):
    """Replace each label with the index of its first row, keeping -1 for noise."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.where(np.asarray(labels) < 0, -1, first[inverse]).tolist()


def label_points(points, columns=None, crs=METRIC_SRID, **options):
    """Run `labels` on `points` and extra `columns`, and return the frame with -1 for noise."""
    frame = pd.DataFrame(np.array(points, float), columns=["x", "y"]).assign(**columns or {})
    labeled = dbscan_db.labels(frame, x="x", y="y", crs=crs, **options)
    return labeled.assign(cluster_id=labeled.cluster_id.fillna(-1).astype(int))
