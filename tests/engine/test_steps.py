"""The postprocessing steps: `max_width` and `accuracy`."""

import numpy as np
import pandas as pd
import pyproj
import pytest
from samples import generate_blobs, label_points, normalize_labels, sort_by_coordinates
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist
from scipy.stats import rayleigh

import dbscan_db
from dbscan_db import InputError


def run_max_width_oracle(points, labels, metric, min_points, limit, borders):
    """Lower eps through every distance at which the result changes. A border joins the first core that reaches it."""
    new_labels, is_core = labels.copy(), {}
    for label in set(labels) - {-1}:
        rows = np.flatnonzero(labels == label)
        distances = cdist(points[rows], points[rows], metric)
        if distances.max() <= limit:
            continue
        core = np.sort(distances)[:, min_points - 1]
        reachabilities, new_labels[rows], unassigned = (
            np.maximum(distances, core),
            -1,
            np.ones(len(rows), bool),
        )
        first_core = np.lexsort((distances, reachabilities))[:, 0]
        for eps in np.unique(distances[distances <= 3])[::-1]:
            links = (distances <= eps) & (core <= eps) & (core <= eps)[:, None]
            border = np.flatnonzero(borders & (core > eps) & (reachabilities.min(axis=1) <= eps))
            links[border, first_core[border]] = True
            component = connected_components(links, directed=False)[1]
            for members in (component == k for k in set(component[unassigned & (core <= eps)])):
                if distances[members][:, members].max() <= limit:
                    new_labels[rows[members]], unassigned[members] = 1000 + rows[members][0], False
                    is_core |= dict(zip(rows[members], core[members] <= eps, strict=True))
    return new_labels, is_core


@pytest.mark.parametrize("seed", range(12))
def test_max_width_matches_oracle(seed):
    points, min_points, limit = generate_blobs(seed, 130), 1 + seed % 5, [2, 4, 7][seed % 3]
    points = sort_by_coordinates(points.round()) if seed % 5 == 3 else points
    metric = ["euclidean", "euclidean", "manhattan", "chebyshev"][seed % 4]
    options = {"eps": 3, "min_points": min_points, "metric": metric, "no_borders": seed >= 9}
    unsplit, actual = label_points(points, **options), label_points(points, max_width=limit, **options)
    expected, is_core = run_max_width_oracle(
        points,
        unsplit.cluster_id.to_numpy(),
        metric.replace("manhattan", "cityblock"),
        min_points,
        limit,
        seed < 9,
    )
    assert is_core
    assert normalize_labels(actual.cluster_id) == normalize_labels(expected)
    roles = unsplit.role.where(expected >= 0, "noise")
    roles[list(is_core)] = ["core" if core else "border" for core in is_core.values()]
    assert actual.role.tolist() == roles.tolist()


@pytest.mark.parametrize("grid", [False, True])
def test_max_width_holds_for_any_row_order_and_worker_count(grid):
    points = (generate_blobs(1, 12_000) * 5).round() if grid else generate_blobs(1, 12_000) * 5
    order = np.random.default_rng(0).permutation(len(points))
    options = {"eps": 2, "min_points": 2 if grid else 5}
    first = label_points(points, max_width=6, workers=1, **options).cluster_id.to_numpy()
    second = label_points(points[order], max_width=6, workers=3, **options).cluster_id
    assert normalize_labels(first[order]) == normalize_labels(second)
    widths = [cdist(points[first == k], points[first == k]).max() for k in range(1, first.max() + 1)]
    assert 5 < max(widths) <= 6


@pytest.mark.parametrize("seed", range(24))
def test_a_cluster_is_cut_exactly_when_it_is_too_wide(seed):
    """Spheres and simplexes have many pairs that are nearly the widest. The last third have duplicates."""
    rng, dims = np.random.default_rng(seed), 2 + seed // 2 % 3
    points = rng.normal(size=(600, dims))
    points /= np.linalg.norm(points, axis=1)[:, None]
    if seed % 2:
        points = rng.dirichlet([0.3] * (dims + 1), 600) @ points[: dims + 1]
    points = points.round(1) if seed // 8 == 2 else points
    metric = ["euclidean", "manhattan", "euclidean", "chebyshev"][seed // 6]
    width = pdist(points, metric.replace("manhattan", "cityblock")).max()
    for limit, is_unsplit in [(width * (1 + 1e-9), True), (width * (1 - 1e-9), False)]:
        actual = dbscan_db.labels(points, eps=9, min_points=1, metric=metric, max_width=limit).cluster_id
        assert (actual.nunique() == 1) == is_unsplit


def test_widest_pair_is_found_among_duplicate_groups():
    """The first two groups are each other's farthest, but the other two are farther apart."""
    points = np.repeat([[-5, 0], [5, 0], [0, -5.5], [0, 5.5]], 100, axis=0)
    assert label_points(points, eps=8, max_width=11).cluster_id.nunique() == 1
    assert label_points(points, eps=8, max_width=10.5).cluster_id.nunique() == 4


def test_dense_blobs_within_max_width_are_not_compared_pairwise():
    rng, corners = np.random.default_rng(0), np.array([[0, 0], [100, 0], [50, 87]])
    points = np.repeat(corners, 200_000, axis=0) + rng.uniform(-2, 2, (600_000, 2))
    assert set(label_points(points, eps=110, max_width=110).cluster_id) == {1}


def test_max_width_splits_a_chain_across_the_antimeridian():
    """Three venues, 200 m apart, joined by a row every 40 m."""
    rng, geod = np.random.default_rng(0), pyproj.Geod(ellps="WGS84")
    along = np.r_[np.repeat([0, 200, 400], 30) + rng.uniform(-10, 10, 90), np.arange(20, 400, 40)]
    points = np.column_stack(geod.fwd(0 * along + 179.998, 0 * along + 60, 0 * along + 90, along)[:2])
    assert set(label_points(points, crs=4326, eps="100m").cluster_id) == {1}
    actual = label_points(points, crs=4326, eps="100m", max_width="150m").cluster_id
    assert actual[:90].tolist() == np.repeat([1, 2, 3], 30).tolist()
    assert max(np.ptp(along[actual == k]) for k in (1, 2, 3)) <= 150


def test_max_width_respects_time_eps():
    """One cluster in a U: two visits to one point, joined only by a walk to a distant point and back."""
    x = np.r_[[0] * 5, np.arange(10, 100, 10), np.arange(100, 0, -10), [0] * 5]
    at = pd.to_datetime(np.r_[[0] * 5, np.arange(1, 20), [20] * 5], unit="m")
    options = {"eps": 10, "min_points": 3, "time": "at", "time_eps": "1min"}
    assert set(label_points(np.c_[x, 0 * x], {"at": at}, **options).cluster_id) == {1}
    actual = label_points(np.c_[x, 0 * x], {"at": at}, max_width=50, **options).cluster_id
    assert actual.tolist() == [1] * 5 + [-1] * 19 + [2] * 5


@pytest.mark.parametrize(
    ("crs", "coordinates"), [(32632, (5e5, 5e6)), (2263, (1e6, 2e5)), (4326, (180, 75)), (4326, (0, 90))]
)
def test_accuracy_radius_contains_68_percent(crs, coordinates):
    """In each group an uncertain row coincides with two exact rows, and keeps its cluster if it moves no more than eps."""
    group, accuracy = np.repeat(np.arange(100), 3), np.tile([0, 0, 50], 100)
    options = {"eps": "50m", "min_points": 2, "group_by": "g", "accuracy": "r"}
    actual = label_points([coordinates] * 300, {"g": group, "r": accuracy}, crs=crs, **options)
    assert actual.cluster_id.tolist() == (group + 1).tolist()
    assert set(actual.confidence[accuracy == 0]) == {1}
    assert actual.confidence[accuracy > 0].mean() == pytest.approx(0.68, abs=0.015)


def run_dbscan_oracle(points, eps, min_points):
    """Return each row's cluster, identified by its first core, or -1 for noise."""
    distances = cdist(points, points)
    core = (distances <= eps).sum(axis=1) >= min_points
    components = connected_components((distances <= eps) & core & core[:, None], directed=False)[1]
    first = np.unique(components, return_index=True)[1][components]
    to_core = np.where(core, distances, np.inf)
    return np.where(to_core.min(axis=1) <= eps, first[to_core.argmin(axis=1)], -1)


@pytest.mark.parametrize("seed", range(6))
def test_confidence_matches_oracle(seed):
    """Each trial's errors are assigned to the rows from west to east."""
    points, min_points, trials = generate_blobs(seed, 120), 2 + seed, 8
    points, radius = points[points[:, 0].argsort()], np.random.default_rng(seed).uniform(0, 2, len(points))
    original, stable_counts = run_dbscan_oracle(points, 2, min_points), np.zeros(len(points))
    for trial in range(trials):
        errors = np.random.default_rng([seed, trial]).standard_normal((2, len(points)))
        moved = run_dbscan_oracle(points + (errors * radius / rayleigh.ppf(0.68)).T, 2, min_points)
        stable_counts += (original < 0) & (moved < 0)
        for label in set(original) - {-1}:
            if (is_retained := (original == label) & (moved >= 0)).any():
                stable_counts += is_retained & (moved == np.bincount(moved[is_retained]).argmax())
    options = {"eps": 2, "min_points": min_points, "simulations": trials, "seed": seed}
    actual = label_points(points, {"r": radius}, accuracy="r", **options)
    assert normalize_labels(actual.cluster_id) == normalize_labels(original)
    assert 0 < stable_counts.mean() < trials
    assert actual.confidence.tolist() == (stable_counts / trials).tolist()


def test_confidence_counts_noise_and_follows_the_larger_part():
    """A link that nearly always breaks joins groups of 6 and 4. Then come certain noise, and a row with no radius."""
    x, radius = [0] * 6 + [10] + [20] * 4 + [5000, 0], [0] * 6 + [1000] + [0] * 4 + [5, np.nan]
    actual = label_points(
        np.c_[x, np.zeros(13)], {"r": radius}, eps=10, min_points=2, accuracy="r", simulations=20
    )
    assert actual.cluster_id.tolist() == [1] * 11 + [-1, 1]
    np.testing.assert_array_equal(actual.confidence, [1] * 6 + [0] * 5 + [1, np.nan])


@pytest.mark.parametrize("options", [{"eps": 2}, {"eps": 2, "max_width": 6}, {"method": "hdbscan"}])
def test_confidence_depends_only_on_the_seed(options):
    points, rng = generate_blobs(2), np.random.default_rng(0)
    radius, order = rng.uniform(0, 1, len(points)), rng.permutation(len(points))
    trials = options | {"accuracy": "r", "simulations": 10}
    first = label_points(points, {"r": radius}, workers=1, **trials)
    assert first.cluster_id.tolist() == label_points(points, **options).cluster_id.tolist()
    second = label_points(points[order], {"r": radius[order]}, workers=3, **trials)
    assert first.confidence[order].tolist() == second.confidence.tolist()
    assert (
        first.confidence.tolist() != label_points(points, {"r": radius}, seed=0, **trials).confidence.tolist()
    )


@pytest.mark.parametrize("options", [{"eps": 2, "accuracy": "r"}, {"method": "optics", "eps": 9}])
def test_measures_do_not_depend_on_how_groups_are_numbered(options):
    """A table's groups are numbered as they arrive."""
    points, group = generate_blobs(2).round(), np.arange(200) % 3
    first, second = (label_points(points, {"g": g, "r": 1}, group_by="g", **options) for g in (group, -group))
    pd.testing.assert_frame_equal(first.drop(columns="g"), second.drop(columns="g"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_width": 0}, "`max_width` is 0"),
        ({"max_width": 9, "weight": "r", "min_weight": 2}, "drop `weight`"),
        ({"max_width": 9, "method": "hdbscan"}, "no one eps"),
        ({"max_width": "1deg", "eps": "1m", "crs": 4326}, "measured in meters here"),
        ({"accuracy": "r"}, "Row 1 .* negative accuracy"),
        ({"accuracy": "r", "eps": "1deg", "crs": 4326}, "`eps` in meters"),
        ({"simulations": 5}, "add `accuracy`"),
        ({"confidence_column": "c"}, "add `accuracy`"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        label_points([(0, 0)], {"r": [-1]}, **{"eps": 1} | options)
