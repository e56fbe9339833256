"""Core distances for a large k, against all pairwise distances."""

import numpy as np
import pytest
from samples import generate_blobs

from dbscan_db.engine.kernels import core_distance, tree
from dbscan_db.engine.kernels.distance import DistanceBounds
from dbscan_db.engine.kernels.jit import ThreadPool

ROW_COUNT = 1200


def create_points(distribution, dimensions, rng):
    if distribution == "blobs":
        return generate_blobs(0, ROW_COUNT, dimensions)
    if distribution == "uniform":
        return rng.uniform(0, 100, (ROW_COUNT, dimensions))
    return 10.0 * rng.integers(0, {"lattice": 20, "duplicates": 2}[distribution], (ROW_COUNT, dimensions))


@pytest.mark.parametrize("distribution", ["blobs", "uniform", "lattice", "duplicates"])
@pytest.mark.parametrize(("dimensions", "power"), [(2, 2.0), (3, 2.0), (2, 1.0), (2, 3.0), (3, np.inf)])
@pytest.mark.parametrize(
    ("group_shares", "eps"), [([1], np.inf), ([1], 30), ([0.7, 0.25, 0.045, 0.005], np.inf)]
)
def test_core_distances_equal_the_kth_smallest_distance(distribution, dimensions, power, group_shares, eps):
    rng, threads = np.random.default_rng(0), ThreadPool(2)
    group = rng.choice(len(group_shares), ROW_COUNT, p=group_shares).astype(float)
    axes = [*create_points(distribution, dimensions, rng).T, group]
    kd_tree = tree.build_tree(axes, [], np.r_[np.ones(dimensions), 1e200], threads)
    limit = min(float(eps) if power == np.inf else eps**power, 1e100)
    bounds = DistanceBounds(limit, limit, power, dimensions, np.zeros(1))

    *steps, group_step = (np.abs(axis[:, None] - axis) for axis in kd_tree.items.T[:-1])
    distances = np.max(steps, axis=0) if power == np.inf else sum(step**power for step in steps)
    distances[(group_step > 0) | (distances > limit)] = np.inf
    distances.sort(axis=1)
    for k in (100, 333, ROW_COUNT):
        actual = core_distance.compute_core_distances(kd_tree, bounds, k, threads)
        np.testing.assert_allclose(actual, distances[:, k - 1], rtol=1e-14 if power == 3 else 0)
