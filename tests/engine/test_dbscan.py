"""The dual-tree walk and the paper's loop, each against brute-force DBSCAN on a distance matrix."""

import numpy as np
import pytest
import shapely
from oracle import run_dbscan_oracle

from dbscan_db.engine import block, ids
from dbscan_db.engine.crs import NO_CRS
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import Density
from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.neighborhoods import GeometryNeighborhood
from dbscan_db.engine.partition import Pairs
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.verifier import GeosPairVerifier


class MatrixIndex:
    """A range index backed by a distance matrix."""

    def __init__(self, distance_matrix, eps):
        self.distance_matrix, self.is_neighbor = (
            distance_matrix,
            (distance_matrix <= eps) & ~np.eye(len(distance_matrix), dtype=bool),
        )

    def get_spatial_order(self):
        return np.arange(len(self.distance_matrix))[::-1]

    def query_range(self, seeds, limit, *, distances=False):
        seed, neighbor = np.nonzero(self.is_neighbor[seeds])
        return Pairs(seeds[seed], neighbor, self.distance_matrix[seeds[seed], neighbor])


def create_problem(shapes, eps, weight, min_weight, create_verifier=GeosPairVerifier, **extra):
    count, points_only = len(shapes), (shapely.get_type_id(shapes) == 0).all()
    rows = Dataset(np.arange(count), weights=[weight], **extra)
    if points_only:
        rows = rows._replace(axes=[*shapely.get_coordinates(shapes).T])
    else:
        rows = rows._replace(
            wkb=b"".join(shapely.to_wkb(shapes)), wkb_indices=np.arange(count), wkb_count=count
        )
    neighborhood = GeometryNeighborhood(crs=NO_CRS, points_only=bool(points_only), eps=eps)
    return Problem(rows, neighborhood, Density(1, [min_weight]), create_verifier, ThreadPool(2))


def assert_matches_oracle(shapes, eps, weight, min_weight, group=None):
    distance_matrix = shapely.distance(shapes[:, None], shapes)
    if group is not None:
        distance_matrix[group[:, None] != group] = np.inf
    core, cluster = run_dbscan_oracle(distance_matrix, eps, weight, min_weight)
    problem = create_problem(shapes, eps, weight, min_weight, group=group)
    for variant in (
        problem,
        Problem(**vars(problem) | {"create_index": lambda *_: MatrixIndex(distance_matrix, eps)}),
    ):
        partition = variant.run_dbscan()
        assert np.array_equal(partition.core, core)
        assert np.array_equal(ids.renumber_clusters(partition, None), cluster)
    return core, cluster


@pytest.mark.parametrize("seed", range(8))
def test_borders_far_from_cores_match_oracle(seed):
    rng = np.random.default_rng(seed)
    points = shapely.points(rng.integers(0, 100, (1200, 2)))
    weight = (rng.random(1200) < 0.03).astype(float)
    eps = float(rng.choice([5, 13, 25]))
    counts = (shapely.distance(points[:, None], points) <= eps) @ weight
    core, cluster = assert_matches_oracle(
        points, eps, weight, float(np.quantile(counts, 0.97, method="higher"))
    )
    assert ((cluster >= 0) & ~core).sum() > 20


@pytest.mark.parametrize("seed", range(6))
def test_long_diagonal_lines_match_oracle(seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0.3, 1.2) + rng.normal(0, 1e-5, 500)
    start = np.c_[np.cumsum(rng.exponential(3, 500)), rng.uniform(0, 2, 500)]
    along = np.c_[np.cos(angle), np.sin(angle)] * rng.uniform(2e4, 3e4, (500, 1))
    lines = shapely.linestrings(
        np.stack([start, start + along / 2 + rng.normal(0, 0.3, (500, 2)), start + along], 1)
    )
    assert len(create_problem(lines, 2.0, np.ones(500), 4.0).build_block_index()._oriented_boxes)
    _, cluster = assert_matches_oracle(lines, 2.0, np.ones(500), 4.0)
    assert cluster.max() > 3


@pytest.mark.parametrize("seed", range(6))
def test_duplicate_shapes_match_oracle(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 25, (2, 30))
    # A square and a diagonal have the same box.
    kinds = np.r_[
        shapely.box(x, y, x + 2, y + 2), shapely.linestrings(np.stack([np.c_[x, y], np.c_[x + 2, y + 2]], 1))
    ]
    shapes = kinds[rng.zipf(1.3, 400) % 60]
    assert_matches_oracle(
        shapes, 1.5, rng.integers(0, 3, 400).astype(float), 12.0, rng.integers(0, 1 + seed % 2, 400)
    )


def test_duplicate_shapes_are_verified_once():
    verified_seeds = []

    def create_verifier(rows, neighborhood):
        return lambda seed, *extra, **options: (
            verified_seeds.extend(seed) or GeosPairVerifier(rows, neighborhood)(seed, *extra, **options)
        )

    shapes = np.repeat([shapely.box(0, 0, 1, 1), shapely.box(2, 0, 3, 1)], 500)
    partition = create_problem(shapes, 1 - 1e-14, np.ones(1000), 4.0, create_verifier).run_dbscan()
    assert (len(set(partition.cluster)), len(verified_seeds)) == (2, 1)


def test_total_weight_of_duplicates_does_not_overflow():
    shapes = np.repeat([shapely.box(0, 0, 1, 1)], 20_000)
    assert create_problem(shapes, 1.0, np.full(20_000, 9.0), 9.5).run_dbscan().core.all()


def test_walk_is_cancelable_between_calls(monkeypatch):
    calls, walk = [], block.walk_node_pairs
    monkeypatch.setattr(block, "walk_node_pairs", lambda *arguments: calls.append(1) or walk(*arguments))

    def check_canceled():
        if len(calls) > 2:
            raise TimeoutError

    points = shapely.points(np.random.default_rng(0).random((50_000, 2)))
    problem = create_problem(points, 0.01, np.ones(50_000), 20.0)
    with pytest.raises(TimeoutError):
        Problem(**vars(problem) | {"threads": ThreadPool(1, check_canceled)}).run_dbscan()
    assert len(calls) == 3
