"""PreDeCon, against its definition and ELKI's result."""

import numpy as np
import pandas as pd
import pytest
from samples import normalize_labels
from scipy.sparse.csgraph import connected_components

import dbscan_db
from dbscan_db import InputError


def run_predecon_oracle(points, group, eps, min_points, variance, preference, max_preferred):
    steps = (points[:, None] - points[None]) ** 2
    is_neighbor = (steps.sum(axis=2) <= eps**2) & (group[:, None] == group)
    preferred = (steps * is_neighbor[..., None]).sum(axis=1) / is_neighbor.sum(axis=1)[:, None] <= variance
    weighted = (steps * np.where(preferred, preference, 1)[:, None]).sum(axis=2)
    distances = np.where(is_neighbor, np.maximum(weighted, weighted.T), np.inf)
    core = ((distances <= eps**2).sum(axis=1) >= min_points) & (preferred.sum(axis=1) <= max_preferred)
    _, cluster = connected_components((distances <= eps**2) & core & core[:, None])
    cores = np.flatnonzero(core)
    cores = cores[np.lexsort(points[cores].T[::-1])]  # a tie goes to the smallest coordinates
    nearest = cores[distances[:, cores].argmin(axis=1)]
    return core, np.where(distances[np.arange(len(core)), nearest] <= eps**2, cluster[nearest], -1)


def assert_matches_oracle(points, group, options):
    frame = pd.DataFrame(points).add_prefix("f")
    labeled = dbscan_db.labels(
        frame.assign(g=group), features=[*frame], group_by="g", method="predecon", **options
    )
    core, cluster = run_predecon_oracle(points, group, **options)
    assert (labeled.role == "core").tolist() == core.tolist()
    assert normalize_labels(labeled.cluster_id.fillna(-1)) == normalize_labels(cluster)


@pytest.mark.parametrize("seed", range(16))
def test_predecon_matches_oracle(seed):
    """Rows lie on random lines and planes. Odd seeds are on a grid, which is full of duplicates and ties."""
    rng, dims = np.random.default_rng(seed), 1 + seed // 2 % 4
    true_labels = rng.integers(0, 6, 700)
    spread = np.where(rng.random((6, dims)) < 0.5, 0.4, 6)
    points = rng.uniform(0, 40, (6, dims))[true_labels] + rng.normal(size=(700, dims)) * spread[true_labels]
    points, group = points.round() if seed % 2 else points, rng.integers(0, 1 + seed % 3, 700)
    options = {"eps": 3, "min_points": 3 + seed % 5, "variance": 1, "preference": 2 + seed}
    options["max_preferred"] = dims - seed // 8
    assert_matches_oracle(points, group, options)


@pytest.mark.parametrize("seed", range(8))
def test_duplicate_groups_match_oracle(seed):
    """Each feature has four values, with more duplicates of a point than `LEAF_SIZE`."""
    rng = np.random.default_rng(seed)
    points = rng.choice(4, (1200, 2), p=rng.dirichlet([3] * 4)).astype(float)
    points[:60] += rng.normal(0, 0.3, (60, 2))
    options = {"eps": 1.5, "min_points": 40, "variance": 0.55, "preference": 2 + seed % 2}
    assert_matches_oracle(points, rng.integers(0, 1 + seed // 4, 1200), options | {"max_preferred": 2})


def test_adjacent_duplicate_groups_are_not_compared_pairwise():
    """The large group prefers x and the small one does not, so only one of them reaches the other."""
    points = np.repeat([[0.9, 0], [0, 0]], [500_000, 100_000], axis=0)
    labeled = dbscan_db.labels(points, method="predecon", eps=1, variance=0.2, preference=10)
    assert labeled.cluster_id.value_counts().tolist() == [500_000, 100_000]


def test_preference_of_one_equals_dbscan_with_several_threads():
    points = np.random.default_rng(0).normal(size=(30_000, 3))
    expected = dbscan_db.labels(points, eps=0.12, min_points=6)
    labeled = dbscan_db.labels(
        points, eps=0.12, min_points=6, method="predecon", variance=1, preference=1, workers=3
    )
    assert expected.cluster_id.max() > 10
    pd.testing.assert_frame_equal(labeled, expected)


@pytest.mark.real_data
def test_cluster_sizes_match_elki(shared_data):
    options = {"eps": 0.3, "min_points": 10, "variance": 0.012, "preference": 10, "max_preferred": 2}
    frame = pd.read_csv(shared_data / "elki_subspace_4d.csv.gz")
    labeled = dbscan_db.labels(frame, features="a,b,c,d", method="predecon", **options)
    assert labeled.cluster_id.fillna(0).value_counts().to_dict() == {0: 494, 1: 356}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance": None}, "needs `variance` and `preference`"),
        ({"crs": 32632}, "name them with `features`"),
        ({"preference": 0.5}, "give 1 or more"),
        ({"metric": "manhattan"}, "drop `metric`"),
        ({"method": "dbscan"}, "Only predecon"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        dbscan_db.labels(
            np.eye(2), **{"method": "predecon", "eps": 1, "variance": 1, "preference": 9} | options
        )
