"""The cosine and precomputed neighborhoods, against brute-force DBSCAN on a distance matrix."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import shapely
from oracle import cluster_table, fill_table, limit_tile_rows, run_dbscan_oracle
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

import dbscan_db
from dbscan_db.engine import ids
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import Density
from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.neighborhoods.precomputed import PrecomputedNeighborhood
from dbscan_db.engine.partition import Pairs
from dbscan_db.engine.problem import Problem
from dbscan_db.errors import InputError
from dbscan_db.postgis.tiles import bounded
from dbscan_db.sklearn import DBSCAN

COSINE = {"features": "a,b,c", "metric": "cosine"}


def generate_vectors(seed, count=300):
    """Return integer vectors, among which are zero vectors, parallel ones and exact ties."""
    vectors = np.random.default_rng(seed).integers(-5, 6, (count, 3)).astype(float)
    vectors[::40] = 0
    return vectors


def compute_cosine_distances(vectors):
    squares = (vectors**2).sum(axis=1)
    return np.clip(1 - vectors @ vectors.T / np.sqrt(np.outer(squares, squares)), 0, 2)


def compute_expected_roles(vectors, eps, min_points):
    """Return the cluster id and role of each vector."""
    usable = np.flatnonzero(vectors.any(axis=1))
    core, cluster = run_dbscan_oracle(
        compute_cosine_distances(vectors[usable]), eps, np.ones(len(usable)), min_points
    )
    expected = [(None, "skipped")] * len(vectors)
    for index, is_core, number in zip(usable, core, cluster.tolist(), strict=True):
        expected[index] = (None, "noise") if number < 0 else (number + 1, "core" if is_core else "border")
    return expected


def create_frame(vectors):
    return pd.DataFrame(vectors, columns=[*"abc"])


def fill_vector_table(conn, vectors, table="t"):
    columns = {name: ("float8", axis.tolist()) for name, axis in zip("abc", vectors.T, strict=True)}
    fill_table(conn, [None] * len(vectors), table=table, **columns)


def get_roles(labeled):
    return [(None if row.cluster_id is pd.NA else row.cluster_id, row.role) for row in labeled.itertuples()]


@pytest.mark.parametrize(
    "eps, min_points", [(0, 2), (0.01, 4), (0.02, 6), (0.5, 80), (1, 157), (2, 4), (50, 4)]
)
def test_cosine_labels_match_oracle(eps, min_points):
    vectors = generate_vectors(min_points)
    labeled = dbscan_db.labels(create_frame(vectors), eps=eps, min_points=min_points, **COSINE)
    assert get_roles(labeled) == compute_expected_roles(vectors, eps, min_points)


@pytest.mark.parametrize("eps, min_points", [(0, 2), (0.01, 4), (0.5, 80)])
@pytest.mark.parametrize("strategy", ["block", "index", "tiles"])
def test_cosine_table_matches_oracle(db, module_url, strategy, eps, min_points):
    vectors = generate_vectors(1)
    fill_vector_table(db, vectors)
    with limit_tile_rows(150 if strategy == "tiles" else 10**6):
        options = {} if strategy == "tiles" else {"strategy": strategy}
        actual = cluster_table(db, module_url, eps=eps, min_points=min_points, **COSINE, **options)
    assert [actual[key] for key in sorted(actual)] == compute_expected_roles(vectors, eps, min_points)


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_cosine_tolerates_extreme_magnitudes(db, strategy):
    vectors = np.array(
        [[1, 1e-200, 0], [1e60, 0, 1], [1e-60, 0, 0], [1e200, 0, 0], [1e-200, 0, 0], [np.nan, 1, 1]]
    )
    fill_vector_table(db, vectors)
    options = COSINE | {"eps": 0, "min_points": 3}
    expected = [(1, "core")] * 3 + [(None, "skipped")] * 3
    assert cluster_table(db, strategy=strategy, **options) == dict(enumerate(expected, 1))
    assert get_roles(dbscan_db.labels(create_frame(vectors), **options)) == expected


def test_cosine_suggest_and_sweep_use_cosine_distances(db):
    vectors = np.random.default_rng(0).normal(size=(300, 3))
    fill_vector_table(db, vectors)
    core_distances = np.sort(cdist(vectors, vectors, "cosine"))[:, 3]
    for source, options in ((create_frame(vectors), COSINE), ("t", COSINE | {"db": db})):
        curve = dbscan_db.suggest(source, min_points=4, **options).curve
        assert curve.distances == pytest.approx(np.sort(core_distances)[::-1])
        trials = dbscan_db.sweep(source, eps=[0.01, 0.02], min_points=4, **options).trials
        assert [trial.core for trial in trials] == [(core_distances <= eps).sum() for eps in (0.01, 0.02)]


def test_cosine_silhouette_matches_scikit_learn():
    vectors = np.random.default_rng(0).normal(size=(400, 3))
    labeled = dbscan_db.labels(create_frame(vectors), eps=0.01, **COSINE)
    is_clustered = labeled.cluster_id.notna().to_numpy()
    expected = silhouette_score(
        vectors[is_clustered], labeled.cluster_id[is_clustered].to_numpy(int), metric="cosine"
    )
    assert dbscan_db.quality(labeled).silhouette == pytest.approx(expected)


@pytest.mark.parametrize(
    "options, message",
    [({"metric": "cosine"}, "name their columns"), (COSINE | {"standardize": True}, "moves the origin")],
)
def test_cosine_rejects_conflicting_options(options, message):
    with pytest.raises(InputError, match=message):
        dbscan_db.labels(create_frame(generate_vectors(0)), eps=0.1, **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_sparse", [False, True])
def test_precomputed_graph_matches_oracle(seed, is_sparse):
    """The matrix is asymmetric and no metric, with ties, stored zeros and missing entries."""
    rng = np.random.default_rng(seed)
    matrix = np.where(rng.random((150, 150)) < 0.012, rng.integers(0, 5, (150, 150)), np.inf)
    weight, entries = rng.integers(0, 3, 150), np.nonzero(np.isfinite(matrix))
    samples = sparse.coo_array((matrix[entries], entries), shape=matrix.shape) if is_sparse else matrix
    actual = DBSCAN(3, min_samples=6, metric="precomputed").fit(samples, sample_weight=weight)
    undirected = np.minimum(matrix, matrix.T)
    np.fill_diagonal(undirected, 0)
    core, cluster = run_dbscan_oracle(undirected, 3, weight, 6)
    assert cluster.max() > 1
    assert np.array_equal(actual.core_sample_indices_, np.flatnonzero(core))
    assert np.array_equal(actual.labels_, cluster)


def test_predicate_narrows_precomputed_graph():
    points = shapely.points(np.random.default_rng(0).integers(0, 30, (200, 2)))
    matrix, parity = shapely.distance(points[:, None], points), np.arange(200) % 2

    def verify_pairs(seed, neighbor):
        return Pairs(seed, neighbor, matrix[seed, neighbor]).select(parity[seed] == parity[neighbor])

    neighborhood = replace(PrecomputedNeighborhood.from_matrix(matrix, 3.0), has_predicate=True)
    problem = Problem(
        Dataset(np.arange(200)), neighborhood, Density(4), lambda *_: verify_pairs, ThreadPool(1)
    )
    _, cluster = run_dbscan_oracle(np.where(parity[:, None] == parity, matrix, np.inf), 3, np.ones(200), 4)
    assert np.array_equal(ids.renumber_clusters(problem.run_dbscan(), None), cluster)


@pytest.mark.parametrize("new_count", [1, 200])
def test_cosine_prediction_joins_nearest_core(conn, new_count):
    vectors, new_vectors = np.split(np.random.default_rng(0).normal(size=(2000 + new_count, 3)), [2000])
    fill_vector_table(conn, vectors)
    fill_vector_table(conn, np.r_[new_vectors, [[0, 0, 0]]], "arrivals")
    dbscan_db.cluster(conn, "t", eps=0.003, min_points=4, **COSINE)
    dbscan_db.predict(conn, "t", "arrivals")
    expected = DBSCAN(0.003, min_samples=4, metric="cosine").fit(vectors).predict(new_vectors) + 1
    actual = conn.execute("SELECT coalesce(cluster_id, 0) FROM arrivals ORDER BY id").fetchall()
    assert [row[0] for row in actual] == [*expected, 0]


def test_cosine_clusters_span_many_tiles(db, module_url):
    vectors = np.random.default_rng(0).integers(-20, 21, (2500, 3)).astype(float)
    fill_vector_table(db, vectors)
    with (
        limit_tile_rows(500),
        patch.object(bounded, "cluster_tile", wraps=bounded.cluster_tile) as cluster_tile,
    ):
        actual = cluster_table(db, module_url, eps=0.002, min_points=4, **COSINE)
    assert cluster_tile.call_count > 4
    assert [actual[key] for key in sorted(actual)] == compute_expected_roles(vectors, 0.002, 4)
