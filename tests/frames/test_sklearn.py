"""The estimators match scikit-learn's."""

import inspect

import hdbscan
import numpy as np
import pytest
import sklearn.cluster
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score, pairwise_distances
from sklearn.neighbors import radius_neighbors_graph
from sklearn.utils.estimator_checks import check_estimator

from dbscan_db.sklearn import DBSCAN, HDBSCAN, OPTICS

X = make_blobs(400, centers=[[0, 0], [6, 0], [0, 9]], cluster_std=[0.4, 0.7, 1], random_state=0)[0]
RADIANS = X / 1000 + [1, 3.1]
VECTORS = np.c_[X, np.full(400, 8)] * np.random.default_rng(0).uniform(0.1, 10, (400, 1))
DISTANCES = pairwise_distances(X)
NEW_ROWS = np.random.default_rng(0).uniform(-3, 12, (300, 2))


@pytest.mark.parametrize("estimator_class", [DBSCAN, HDBSCAN, OPTICS])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_estimator_checks_with_same_parameters(estimator_class):
    assert "failed" not in {result["status"] for result in check_estimator(estimator_class())}
    expected = getattr(sklearn.cluster, estimator_class.__name__)
    assert set(inspect.signature(estimator_class).parameters) == set(inspect.signature(expected).parameters)


@pytest.mark.parametrize(
    "rows, parameters",
    [
        (X, {}),
        (X, {"metric": "cityblock", "min_samples": 9}),
        (X, {"metric": "minkowski", "p": 3}),
        (RADIANS, {"metric": "haversine", "algorithm": "ball_tree", "eps": 4e-4}),
        (VECTORS, {"metric": "cosine", "eps": 5e-4}),
    ],
)
@pytest.mark.parametrize("weight", [None, np.arange(400) % 3])
def test_dbscan_matches_scikit_learn(rows, parameters, weight):
    actual, expected = (
        estimator_class(**parameters).fit(rows, sample_weight=weight)
        for estimator_class in (DBSCAN, sklearn.cluster.DBSCAN)
    )
    cores = expected.core_sample_indices_
    assert np.array_equal(actual.core_sample_indices_, cores)
    assert np.array_equal(actual.components_, expected.components_)
    assert np.array_equal(actual.labels_[cores], expected.labels_[cores])
    assert np.array_equal(actual.labels_ < 0, expected.labels_ < 0)


@pytest.mark.parametrize("parameters", [{}, {"cluster_selection_method": "leaf", "min_cluster_size": 40}])
def test_hdbscan_matches_scikit_learn(parameters):
    parameters = {"min_cluster_size": 20, "copy": True} | parameters
    actual, expected = (
        estimator_class(**parameters).fit(X) for estimator_class in (HDBSCAN, sklearn.cluster.HDBSCAN)
    )
    assert adjusted_rand_score(actual.labels_, expected.labels_) > 0.99
    assert actual.probabilities_ == pytest.approx(expected.probabilities_, abs=1e-4)


@pytest.mark.parametrize("rows, metric", [(X, "minkowski"), (RADIANS, "haversine"), (VECTORS, "cosine")])
def test_optics_matches_scikit_learn(rows, metric):
    rows = rows[np.argsort(rows[:, int(metric == "haversine")])]  # scikit-learn starts at the first row
    actual, expected = (
        estimator_class(min_samples=0.05, metric=metric).fit(rows)
        for estimator_class in (OPTICS, sklearn.cluster.OPTICS)
    )
    assert np.sort(actual.reachability_) == pytest.approx(np.sort(expected.reachability_), rel=1e-4)
    assert actual.ordering_[0] == expected.ordering_[0]


@pytest.mark.parametrize("matrix", [DISTANCES, radius_neighbors_graph(X, 0.8, mode="distance")])
def test_precomputed_dbscan_matches_scikit_learn(matrix):
    actual, expected = (
        estimator_class(metric="precomputed").fit(matrix)
        for estimator_class in (DBSCAN, sklearn.cluster.DBSCAN)
    )
    cores = expected.core_sample_indices_
    assert np.array_equal(actual.core_sample_indices_, cores)
    assert np.array_equal(actual.labels_[cores], expected.labels_[cores])
    assert np.array_equal(actual.labels_, DBSCAN().fit_predict(X))


@pytest.mark.parametrize("rows, metric", [(VECTORS, "cosine"), (DISTANCES, "precomputed")])
def test_hdbscan_matches_scikit_learn_under_other_metrics(rows, metric):
    actual, expected = (
        estimator_class(20, metric=metric, copy=True).fit(rows)
        for estimator_class in (HDBSCAN, sklearn.cluster.HDBSCAN)
    )
    assert adjusted_rand_score(actual.labels_, expected.labels_) > 0.99
    assert actual.probabilities_ == pytest.approx(expected.probabilities_, abs=1e-4)


def test_hdbscan_separates_components_of_sparse_graph():
    graph = radius_neighbors_graph(X, 2, mode="distance")
    assert np.array_equal(
        HDBSCAN(20, metric="precomputed").fit_predict(graph) >= 0, np.diff(graph.indptr) >= 19
    )
    assert HDBSCAN(20, metric="precomputed").fit_predict(graph).max() == 2


@pytest.mark.parametrize("max_eps", [np.inf, 0.6])
def test_precomputed_optics_matches_scikit_learn(max_eps):
    matrix = (
        np.round(DISTANCES * 2**10) / 2**10
    )  # scikit-learn's rounding of reachability leaves these unchanged
    actual, expected = (
        estimator_class(min_samples=10, max_eps=max_eps, metric="precomputed").fit(matrix)
        for estimator_class in (OPTICS, sklearn.cluster.OPTICS)
    )
    assert np.array_equal(actual.ordering_, expected.ordering_)
    assert actual.reachability_ == pytest.approx(expected.reachability_)


@pytest.mark.parametrize("estimator_class", [DBSCAN, HDBSCAN, OPTICS])
def test_zero_vector_is_noise_under_cosine(estimator_class):
    expected = estimator_class(metric="cosine").fit_predict(VECTORS)
    actual = estimator_class(metric="cosine").fit(np.insert(VECTORS, 7, 0, axis=0))
    assert np.array_equal(actual.labels_, np.insert(expected, 7, -1))
    if estimator_class is not OPTICS:
        assert actual.predict([[0, 0, 0], VECTORS[0] * 3]).tolist() == [-1, expected[0]]


@pytest.mark.parametrize("metric, eps", [("euclidean", 0.5), ("manhattan", 0.5), ("cosine", 1e-4)])
def test_dbscan_predicts_cluster_of_nearest_core(metric, eps):
    fitted = DBSCAN(eps, metric=metric).fit(X)
    distances = pairwise_distances(NEW_ROWS, fitted.components_, metric=metric)
    nearest_labels = fitted.labels_[fitted.core_sample_indices_[distances.argmin(axis=1)]]
    assert np.array_equal(
        fitted.predict(NEW_ROWS), np.where(distances.min(axis=1) <= eps, nearest_labels, -1)
    )
    assert np.array_equal(fitted.predict(X), fitted.labels_)


@pytest.mark.parametrize("estimator_class", [DBSCAN, HDBSCAN])
def test_precomputed_predictions_match_those_from_coordinates(estimator_class):
    expected = estimator_class().fit(X).predict(NEW_ROWS)
    fitted = estimator_class(metric="precomputed").fit(DISTANCES)
    assert len(set(expected)) > 3
    assert np.array_equal(fitted.predict(pairwise_distances(NEW_ROWS, X)), expected)


def test_hdbscan_predicts_as_the_hdbscan_package():
    reference = hdbscan.HDBSCAN(20, min_samples=19, prediction_data=True).fit(X)
    new_rows = X + np.random.default_rng(0).normal(0, 0.1, X.shape)
    expected, _ = hdbscan.approximate_predict(reference, new_rows)
    assert adjusted_rand_score(HDBSCAN(20).fit(X).predict(new_rows), expected) > 0.99


def test_optics_has_no_predict():
    assert not hasattr(OPTICS(), "predict")


@pytest.mark.parametrize(
    "rows, metric", [(X, "euclidean"), (DISTANCES, "precomputed"), (RADIANS, "haversine")]
)
def test_condensed_tree_matches_the_hdbscan_package(rows, metric):
    """With `min_samples=2` here, which is 1 there, no two edges tie, so the tree is unique."""

    def list_edges(tree):
        """Return each edge's density, size and parent's size, which do not depend on how clusters are numbered."""
        sizes = dict(zip(tree["child"], tree["child_size"], strict=True)) | {len(rows): len(rows)}
        tree = tree[
            np.lexsort((tree["child_size"], tree["lambda_val"], np.minimum(tree["child"], len(rows))))
        ]
        return np.c_[tree["lambda_val"], tree["child_size"], [sizes[parent] for parent in tree["parent"]]]

    actual = HDBSCAN(8, min_samples=2, metric=metric).fit(rows).condensed_tree_
    reference = hdbscan.HDBSCAN(8, min_samples=1, metric=metric, approx_min_span_tree=False).fit(rows)
    expected = reference.condensed_tree_.to_numpy()
    assert actual.dtype.names == expected.dtype.names
    assert list_edges(actual) == pytest.approx(list_edges(expected), rel=1e-4)


@pytest.mark.parametrize(
    "matrix, message", [(np.ones((3, 2)), "must be square"), (np.full((3, 3), np.nan), "NaN")]
)
def test_invalid_precomputed_matrix_raises_value_error(matrix, message):
    with pytest.raises(ValueError, match=message):
        DBSCAN(metric="precomputed").fit(matrix)


@pytest.mark.parametrize(
    "estimator, message",
    [
        (DBSCAN(metric="jaccard"), "does not support the metric 'jaccard'"),
        (DBSCAN(metric="precomputed"), "Negative values"),
        (DBSCAN(min_samples=0), "min_samples cannot be 0"),
        (DBSCAN(eps=None), "eps cannot be"),
        (HDBSCAN(alpha=2), "does not support alpha"),
        (HDBSCAN(cluster_selection_epsilon=-1), "cluster_selection_epsilon -1 is negative"),
        (OPTICS(cluster_method="dbscan"), "does not support cluster_method"),
    ],
)
def test_unsupported_parameters_raise_value_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)
