"""HDBSCAN* and OPTICS, against their definitions, scikit-learn and the hdbscan package."""

import math

import hdbscan as package
import numpy as np
import pandas as pd
import pytest
from samples import generate_blobs, label_points, normalize_labels, sort_by_coordinates
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.cluster import HDBSCAN, OPTICS
from sklearn.metrics import adjusted_rand_score

from dbscan_db.engine.kernels import cluster_order as optics
from dbscan_db.engine.kernels import condensed_tree as hdbscan
from dbscan_db.engine.kernels import core_distance, spanning, tree
from dbscan_db.engine.kernels.distance import DistanceBounds
from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.request import Request
from dbscan_db.sources import ArrayColumns

HDBSCAN_OPTIONS = {"method": "hdbscan"}
OPTICS_OPTIONS = {"method": "optics", "eps": 1000}
parametrize_methods = pytest.mark.parametrize(
    "method", [HDBSCAN_OPTIONS, OPTICS_OPTIONS], ids=["hdbscan", "optics"]
)
METRICS = {"euclidean": 2, "manhattan": 1, "chebyshev": math.inf, "minkowski:3": 3}


def compute_labels(points, columns=None, **options):
    """Return the labels, followed by each measure."""
    labeled = label_points(points, columns, **options).drop(columns=["x", "y", "role", *(columns or ())])
    return labeled.to_numpy(float).T


def compute_raised_distances(points, power):
    steps = np.abs(points[:, None] - points[None])
    return steps.max(axis=2) if power == math.inf else (steps**power).sum(axis=2)


def run_hdbscan_oracle(points, power, min_points, min_size, eps=math.inf):
    """Compute HDBSCAN* top-down, by removing a cluster's heaviest edges and finding the connected components."""
    distances = compute_raised_distances(points, power)
    core = np.sort(distances)[:, min_points - 1]
    weight = np.maximum(distances, np.maximum.outer(core, core)) + hdbscan.TILT * distances
    exit_density, min_density = np.zeros(len(points)), 1 / eps / (1 + 1e-9)

    def select_clusters(rows, birth, root=False):
        """Return the maximum stability within a cluster, and the (rows, death) of the clusters that attain it."""
        large, stability = [rows], 0
        while len(large) == 1:
            links = weight[np.ix_(large[0], large[0])]
            level = minimum_spanning_tree(np.where(links > 0, links, 1e-300)).max() if links.any() else 0
            density = 1 / level ** (1 if power == math.inf else 1 / power) if level else math.inf
            count, component = connected_components(links < level)
            exit_density[large[0]], previous_size = density, len(large[0])
            large = [large[0][component == k] for k in range(count) if (component == k).sum() >= min_size]
            if exit_count := previous_size - len(large[0]) if len(large) == 1 else previous_size:
                stability += exit_count * (max(density, min_density) - max(birth, min_density))
        children = [select_clusters(child, density) for child in large]
        if root or density < min_density or sum(total for total, _ in children) > stability:
            return sum(total for total, _ in children), [
                cluster for _, selected in children for cluster in selected
            ]
        return stability, [(rows, density)]

    labels, strength = np.full(len(points), -1), np.zeros(len(points))
    for label, (rows, death) in enumerate(select_clusters(np.arange(len(points)), 0, root=True)[1]):
        rows = rows[exit_density[rows] >= min_density]
        labels[rows], strength[rows] = (
            label,
            [1 if row_density >= death else row_density / death for row_density in exit_density[rows]],
        )
    return labels, strength


def generate_case(seed):
    """Return points, a metric and min points. Odd seeds give a grid, with many duplicates and ties."""
    rng = np.random.default_rng(seed)
    points = generate_blobs(seed, 120)
    metric = list(METRICS)[seed // 2 % 4]
    return sort_by_coordinates(points.round()) if seed % 2 else points, metric, int(rng.integers(1, 9))


@pytest.mark.parametrize("seed", range(12))
def test_hdbscan_matches_oracle(seed):
    points, metric, min_points = generate_case(seed)
    size = 2 + seed * 5 % 9
    labels, strength = compute_labels(
        points, **HDBSCAN_OPTIONS, metric=metric, min_points=min_points, min_cluster_size=size
    )
    expected, expected_strength = run_hdbscan_oracle(points, METRICS[metric], min_points, size)
    assert expected.max() > 0
    assert normalize_labels(labels) == normalize_labels(expected)
    np.testing.assert_allclose(strength, expected_strength, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_optics_processes_row_of_minimum_reachability(seed):
    (points, metric, min_points), eps = generate_case(seed), [2, 5, 1000][seed % 3]
    _, ordering, reachability = compute_labels(
        points, method="optics", eps=eps, metric=metric, min_points=min_points
    )
    assert sorted(ordering) == list(range(1, len(points) + 1))
    distances = cdist(points, points, "minkowski", p=METRICS[metric])
    reachabilities = np.maximum(distances, np.sort(distances)[:, [min_points - 1]])
    reachabilities[reachabilities > eps] = np.inf
    min_reachability, unprocessed = np.full(len(points), np.inf), np.ones(len(points), bool)
    for row in np.argsort(ordering):
        assert np.nan_to_num(reachability[row], nan=np.inf) == pytest.approx(min_reachability[row], rel=1e-12)
        assert min_reachability[row] == pytest.approx(min_reachability[unprocessed].min(), rel=1e-12)
        min_reachability, unprocessed[row] = np.minimum(min_reachability, reachabilities[row]), False


@pytest.mark.parametrize("seed", range(10))
def test_optics_equals_scikit_learn(seed):
    points, eps, min_points = generate_blobs(seed, 300), [3, 10, 1000][seed % 3], 3 + seed
    options = {"xi": [0.01, 0.05, 0.2, 0.1][seed % 4], "min_cluster_size": [None, 15][seed % 2]}
    labels, ordering, reachability = compute_labels(
        points, method="optics", eps=eps, min_points=min_points, **options
    )
    reference = OPTICS(min_samples=min_points, max_eps=eps, **options).fit(points)
    assert np.argsort(ordering).tolist() == reference.ordering_.tolist()
    np.testing.assert_allclose(np.nan_to_num(reachability, nan=np.inf), reference.reachability_)
    assert normalize_labels(labels) == normalize_labels(reference.labels_)


def test_hdbscan_equals_scikit_learn_where_no_edges_tie():
    points = generate_blobs(0, 600)
    labels, strength = compute_labels(points, **HDBSCAN_OPTIONS, min_points=2, min_cluster_size=12)
    reference = HDBSCAN(min_samples=2, min_cluster_size=12, copy=True).fit(points)
    assert normalize_labels(labels) == normalize_labels(reference.labels_)
    np.testing.assert_allclose(strength, reference.probabilities_, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "defaults"),
    [
        (HDBSCAN_OPTIONS, {"min_points": 5, "min_cluster_size": 5}),
        (HDBSCAN_OPTIONS | {"min_cluster_size": 20}, {"min_points": 20}),
        (OPTICS_OPTIONS, {"min_points": 4, "min_cluster_size": 4, "xi": 0.05}),
        (OPTICS_OPTIONS | {"min_points": 9}, {"min_cluster_size": 9}),
    ],
)
def test_defaults_equal_explicit_options(options, defaults):
    np.testing.assert_array_equal(
        compute_labels(generate_blobs(1), **options), compute_labels(generate_blobs(1), **options, **defaults)
    )


@parametrize_methods
@pytest.mark.parametrize("grid", [False, True])
def test_neither_keys_nor_workers_change_the_result(method, grid):
    points = generate_blobs(2, 10_000)
    points = np.unique((points * 5).round(), axis=0) if grid else points
    shuffled = np.random.default_rng(0).permutation(len(points))
    first = compute_labels(points, **method, workers=1)[:, shuffled]
    second = compute_labels(points[shuffled], **method, workers=3)
    assert first[0].max() > 3
    assert normalize_labels(first[0]) == normalize_labels(second[0])
    np.testing.assert_array_equal(first[1:], second[1:])


@parametrize_methods
def test_translation_to_large_coordinates_keeps_labels(method):
    # Within a centimeter, and exactly representable after the translation too.
    points = (generate_blobs(3) * 2**10).round() / 2**24
    original, translated = compute_labels(points, **method), compute_labels(points + 2.0**23, **method)
    assert original[0].max() > 1
    np.testing.assert_array_equal(original, translated)


@parametrize_methods
def test_keys_do_not_change_the_result_among_duplicates(method):
    points = generate_blobs(9, 400).round()
    outputs = []
    for rows in (points, np.random.default_rng(0).permutation(points)):
        labels, *measures = compute_labels(rows, **method)
        order = np.lexsort((measures[0], *rows.T))
        outputs.append([normalize_labels(labels[order]), *(values[order] for values in measures)])
    np.testing.assert_array_equal(*outputs)


@parametrize_methods
def test_duplicate_groups_become_clusters(method):
    true_labels = np.arange(6000) % 3
    labels, *_ = compute_labels(np.array([(0, 0), (0, 50), (70, 0)])[true_labels], **method)
    assert normalize_labels(labels) == true_labels.tolist()


@parametrize_methods
def test_huge_minimum_counts_give_only_noise(method):
    assert set(compute_labels(generate_blobs(0), **method, min_points=2**52)[0]) == {-1}
    assert set(compute_labels(generate_blobs(0), **method, min_points=3, min_cluster_size=2**52)[0]) == {-1}


def test_eps_is_inclusive_and_may_be_zero():
    points = [(0, 0), (0, 0), (3, 4)]
    np.testing.assert_array_equal(
        compute_labels(points, method="optics", eps=5, min_points=2)[2], [np.nan, 0, 5]
    )
    np.testing.assert_array_equal(
        compute_labels(points, method="optics", eps=0, min_points=2)[2], [np.nan, 0, np.nan]
    )


def test_resumed_kernels_give_the_complete_result():
    """In 200 dimensions the tree prunes nothing, so each kernel is resumed several times."""
    points, checks = np.random.default_rng(0).normal(size=(700, 200)), []
    threads, bounds = ThreadPool(1, lambda: checks.append(0)), DistanceBounds(1e9, 1e9, 2.0, 200, np.empty(0))
    kd_tree = tree.build_tree(list(points.T), [], np.ones(200), threads)

    def run_resumed(function, *arguments):
        checks.clear()
        output = function(kd_tree, bounds, *arguments, threads)
        assert len(checks) > 2
        return output

    core = run_resumed(core_distance.compute_core_distances, 5)
    edges = run_resumed(spanning.build_spanning_tree, core, 0.0)
    order = run_resumed(optics.compute_cluster_order, core, edges, np.arange(len(points)))
    rows = kd_tree.items[np.argsort(order.position), -1]
    assert (
        rows.tolist()
        == OPTICS(min_samples=5, metric="precomputed").fit(cdist(points, points)).ordering_.tolist()
    )


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "eps"), [("compound", 5), ("chameleon_t4_8k", 30)])
def test_shape_benchmarks_agree_with_scikit_learn(shared_data, name, eps):
    points = np.loadtxt(shared_data / f"{name}.csv.gz", delimiter=",", skiprows=1, usecols=(1, 2))
    for size, min_points in [(5, 5), (15, 5), (25, 10)]:
        labels, _ = compute_labels(points, **HDBSCAN_OPTIONS, min_cluster_size=size, min_points=min_points)
        reference = HDBSCAN(min_cluster_size=size, min_samples=min_points, copy=True).fit(points)
        assert adjusted_rand_score(labels, reference.labels_) >= 0.98
    # scikit-learn breaks ties by row order, so it gets the order that we break them by.
    order = np.lexsort(points.T[::-1])
    labels, *_ = compute_labels(points, method="optics", eps=eps, min_points=10)
    reference = OPTICS(min_samples=10, max_eps=eps).fit(points[order])
    assert adjusted_rand_score(labels[order], reference.labels_) >= 0.98


@pytest.mark.parametrize("selection", ["mass", "leaf"])
@pytest.mark.parametrize("merge_within", [0, 1, 4, 15])
@pytest.mark.parametrize("seed", range(4))
def test_selection_options_agree_with_the_hdbscan_package(selection, merge_within, seed):
    """With min points 2 no edges tie. The first two seeds have one blob, and may keep it whole."""
    single, size = seed < 2, 6 + 3 * seed
    points = np.random.default_rng(seed).normal(0, 5, (200, 2)) if single else generate_blobs(seed, 400)
    options = {"selection": selection, "merge_within": merge_within, "allow_single": single}
    labels, strength = compute_labels(
        points, **HDBSCAN_OPTIONS, min_points=2, min_cluster_size=size, **options
    )
    reference = package.HDBSCAN(
        min_samples=1,
        min_cluster_size=size,
        cluster_selection_method=selection.replace("mass", "eom"),
        cluster_selection_epsilon=float(merge_within),
        allow_single_cluster=single,
        approx_min_span_tree=False,
    ).fit(points)
    assert labels.max() > 0
    assert normalize_labels(labels) == normalize_labels(reference.labels_)
    np.testing.assert_allclose(strength, reference.probabilities_, atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_hdbscan_with_eps_matches_oracle(seed):
    (points, metric, min_points), eps = generate_case(seed), [2, 3, 5, 8][seed % 4]
    labels, _ = compute_labels(
        points, **HDBSCAN_OPTIONS, metric=metric, min_points=min_points, min_cluster_size=6, eps=eps
    )
    expected, _ = run_hdbscan_oracle(points, METRICS[metric], min_points, 6, eps)
    assert expected.max() > 0
    assert normalize_labels(labels) == normalize_labels(expected)


def test_a_large_eps_changes_nothing_in_hdbscan():
    np.testing.assert_array_equal(
        compute_labels(generate_blobs(0), **HDBSCAN_OPTIONS),
        compute_labels(generate_blobs(0), **HDBSCAN_OPTIONS, eps="1000km"),
    )


@pytest.mark.parametrize(
    "method",
    [
        HDBSCAN_OPTIONS,
        HDBSCAN_OPTIONS | {"allow_single": True, "merge_within": 3},
        OPTICS_OPTIONS,
        OPTICS_OPTIONS | {"eps": 4},
    ],
)
def test_groups_are_clustered_independently(method):
    points = generate_blobs(3, 900)
    group = np.random.default_rng(0).choice(6, 900, p=[0.4, 0.3, 0.2, 0.085, 0.01, 0.005])
    labels, *measures = compute_labels(points, {"g": group}, group_by="g", **method)
    assert labels.max() == sum(len(set(labels[group == g]) - {-1}) for g in range(6)) > 3
    for g in range(6):
        expected = compute_labels(points[group == g], **method)
        assert normalize_labels(labels[group == g]) == normalize_labels(expected[0])
        np.testing.assert_allclose(measures[-1][group == g], expected[-1])


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("centers", [[0], [0, 300], [0, 20_000], [0, -300]])
def test_optics_labels_distant_outlier_as_noise(side, centers):
    true_labels = np.repeat(np.arange(len(centers)), 15)
    points = (
        np.random.default_rng(1).normal(0, 10, (len(true_labels), 2))
        + np.c_[np.take(centers, true_labels), 0 * true_labels]
    )
    points = np.r_[points, [(9000, 0)]] * side
    labels, *_ = compute_labels(points, method="optics", eps="20km", min_points=5, min_cluster_size=12)
    assert normalize_labels(labels) == normalize_labels(np.r_[true_labels, -1])


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "options", "sizes", "noise"),
    [
        (
            "optics_outlier",
            {"method": "optics", "eps": "20km", "min_points": 5, "min_cluster_size": 10},
            [15, 15],
            1,
        ),
        ("hdbscan_heaps", {"merge_within": "500m"}, [60, 60, 92], 0),
        ("hdbscan_far", {"min_cluster_size": 10, "eps": "1km"}, [25, 25], 1),
        ("hdbscan_single", {"allow_single": True, "merge_within": "100m"}, [12], 1),
    ],
)
def test_regression_datasets_give_expected_cluster_sizes(shared_data, name, options, sizes, noise):
    labels, *_ = compute_labels(
        pd.read_csv(shared_data / "faults" / f"{name}.csv")[["x", "y"]], **HDBSCAN_OPTIONS | options
    )
    assert sorted(np.unique(labels[labels > 0], return_counts=True)[1]) == sizes
    assert (labels < 0).sum() == noise


def predict_labels(points, new, **options):
    request = Request.from_options(features="x,y", **HDBSCAN_OPTIONS, **options)
    rows, new_rows = (
        ArrayColumns("points", {"x": xy[:, 0], "y": xy[:, 1]}).bind(request) for xy in (points, new)
    )
    partition, joined_rows = rows.request.method.predict(rows.problem, rows.request, new_rows.problem.rows)
    return partition.cluster, np.append(partition.cluster, -1)[joined_rows]


@pytest.mark.parametrize("min_points", [1, 2, 7])
@pytest.mark.parametrize("eps", [None, 3])
def test_hdbscan_predicts_by_mutual_reachability(min_points, eps):
    points, new = generate_blobs(5, 600)[::2], np.r_[generate_blobs(5, 600)[1::2], [(1e6, 0), (1e300, 0)]]
    labels, predictions = predict_labels(points, new, min_points=min_points, min_cluster_size=15, eps=eps)
    pairwise, distances = cdist(points, points), cdist(new, points)
    core = np.sort(pairwise)[:, min_points - 1]
    new_core = np.sort(np.c_[np.zeros(len(new)), distances])[:, min_points - 1]
    links = np.maximum(pairwise, np.maximum.outer(core, core))
    reachabilities = np.maximum(distances, np.maximum.outer(new_core, core))
    for row, nearest in enumerate(np.lexsort((distances, reachabilities))[:, 0]):
        inside = labels == labels[nearest]
        max_distance = min(links[inside][:, ~inside].min(), eps or np.inf)
        assert predictions[row] == (labels[nearest] if reachabilities[row, nearest] <= max_distance else -1)
    assert 0.5 < np.mean(predictions >= 0) < 1


def test_predictions_agree_with_the_hdbscan_package():
    points, new = generate_blobs(5, 2000)[::2], generate_blobs(5, 2000)[1::2]
    _, predictions = predict_labels(points, new, min_points=6, min_cluster_size=40)
    reference = package.HDBSCAN(min_samples=5, min_cluster_size=40, prediction_data=True).fit(points)
    assert adjusted_rand_score(predictions, package.approximate_predict(reference, new)[0]) > 0.97
