"""The expected counts, scores and p-values of hot spots under each null hypothesis."""

import math

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial.distance import cdist
from scipy.stats import chi2_contingency
from sklearn.cluster import DBSCAN

import dbscan_db
from dbscan_db import InputError, hotspots
from dbscan_db.analysis.hotspots import monte_carlo, null_hypotheses
from dbscan_db.analysis.hotspots.regions import EqualAreaProjection, Region
from dbscan_db.engine.request import Request
from dbscan_db.sources import open_source

UTM = 32632
MONTHLY = {"time": "at", "period": "month"}
SEASONAL_SHARES = np.array([1, 2, 4, 5, 3, 1]) / 16
DISTRICTS = shapely.MultiPolygon([shapely.box(0, 0, 500, 400), shapely.box(2000, 0, 2050, 900)])
STREETS = shapely.MultiLineString(
    [[(0, 0), (4000, 0)], [(300, 0), (300, 20), (320, 900)], [(0, 15), (900, 15)]]
)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def build_frame(xy, months=None, crs=UTM, **columns):
    if months is not None:
        columns["at"] = (np.datetime64("2023-01") + np.broadcast_to(months, len(xy))).astype("datetime64[s]")
    return geopandas.GeoDataFrame(columns, geometry=shapely.points(xy), crs=crs)


def concatenate(*frames):
    return pd.concat(frames, ignore_index=True)


def generate_addresses(random):
    """Return a population with a dense center, sparse suburbs, and addresses that repeat up to hundreds of times."""
    xy = np.r_[random.normal(0, 80, (400, 2)), random.uniform(-900, 900, (800, 2))].round()
    return np.repeat(xy, random.zipf(2, len(xy)).clip(max=200), axis=0)


def generate_null_case(random, null, count=400):
    """Return seasonal rows in two groups that follow the hypothesis `null`, and the options that select it."""
    addresses = generate_addresses(random)
    xy, options = random.choice(addresses, count), {}
    if null == "points":
        options["baseline"] = build_frame(addresses)
    elif null == "controls":
        options["controls"] = build_frame(random.choice(addresses, count))
    elif null == "uniform":
        xy, options["baseline"] = random.uniform(0, 450, (count, 2)), "uniform"
    elif null == "polygons":
        candidates = random.uniform(0, [2050, 900], (20 * count, 2))
        xy, options["baseline"] = candidates[shapely.contains_xy(DISTRICTS, *candidates.T)][:count], DISTRICTS
    elif null == "lines":
        points = shapely.line_interpolate_point(STREETS, random.random(count), normalized=True)
        xy, options["baseline"] = shapely.get_coordinates(points), STREETS
    kinds, months = random.random(count) < 0.2, random.choice(6, count, p=SEASONAL_SHARES)
    if null == "history":  # each group has its own locations and its own season
        xy, months = xy + 150 * kinds[:, None], np.where(kinds, (months + 3) % 6, months)
    options |= {"eps": 30, "min_points": 3, "group_by": "kind", "workers": 1} | MONTHLY
    return build_frame(xy, months, kind=kinds), options


NULLS = ["history", "points", "controls", "uniform", "polygons", "lines"]


@pytest.mark.parametrize("null", NULLS)
def test_five_percent_of_tables_have_a_false_alarm(random, null):
    smallest = []
    for seed in range(100):
        rows, options = generate_null_case(random, null)
        smallest.append(hotspots(rows, **options, simulations=19, seed=seed).p_value.min())
    assert np.mean(np.array(smallest) <= 0.05) <= 0.11
    assert 0.3 <= np.mean(np.array(smallest) <= 0.5) <= 0.65


@pytest.mark.parametrize("null", NULLS)
def test_outbreak_of_ten_rows_is_found(random, null):
    for seed in range(5):
        rows, options = generate_null_case(random, null)
        center = (3000, 0) if null == "lines" else (350, 350)
        outbreak = build_frame(random.normal(center, 3, (10, 2)), 1, kind=False)
        entries = hotspots(concatenate(rows, outbreak), **options, simulations=39, seed=seed)
        entries = entries[entries.center.distance(shapely.Point(center)) < 40]
        assert entries.p_value.min() <= 0.05


def compute_oracle(xy, months, eps, min_points, reference, null):
    """Return the score, expected count and observed count of each cluster, by scikit-learn and brute force."""
    results = []
    for month in np.unique(months):
        cases = xy[months == month]
        model = DBSCAN(eps, min_samples=min_points).fit(cases)
        core_labels, total = model.labels_[model.core_sample_indices_], len(cases)
        pool = np.r_[reference, cases] if null == "controls" else reference
        for label in set(core_labels):
            cores = model.components_[core_labels == label]
            observed, pooled = ((cdist(points, cores).min(axis=1) <= eps).sum() for points in (cases, pool))
            expected, outside = total * pooled / len(pool), total - observed
            if observed <= expected:
                score = 0.0
            elif null == "controls":
                table = [[observed, outside], [pooled - observed, len(pool) - pooled - outside]]
                score = chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic / 2
            else:
                row_count = len(pool) if null == "history" else total
                score, rest = observed * math.log(observed / expected), row_count - observed
                score += rest * math.log(rest / (row_count - expected)) if rest else 0
            results.append((score, expected, observed))
    return np.array(results)


@pytest.mark.parametrize("null", ["history", "points", "controls"])
@pytest.mark.parametrize(("eps", "min_points"), [(0.5, 2), (30.5, 4), (120.5, 6)])
def test_scores_and_p_values_match_independent_implementation(random, monkeypatch, null, eps, min_points):
    addresses = generate_addresses(random)
    xy, months = random.choice(addresses, 600), random.choice(6, 600, p=SEASONAL_SHARES)
    reference = {"history": xy, "points": addresses, "controls": random.choice(addresses, 500)}[null]
    options = {"controls" if null == "controls" else "baseline": build_frame(reference)}
    trials, compute_highest_score = [], monte_carlo.compute_highest_score

    def record_trial(problem, request, hypothesis, sample):
        score = compute_highest_score(problem, request, hypothesis, sample)
        trials.append((np.column_stack(sample.rows.axes), hypothesis.observations.row_strata, score))
        return score

    monkeypatch.setattr(monte_carlo, "compute_highest_score", record_trial)
    options = MONTHLY | {"eps": eps, "min_points": min_points} | ({} if null == "history" else options)
    entries = hotspots(build_frame(xy, months), simulations=9, **options).dropna(subset="p_value")

    def compute_highest_oracle_score(trial_xy, strata):
        scores = []
        for month in range(6):
            cases, others = trial_xy[strata == month], reference
            if null == "controls":  # the rest of the pool are this trial's controls
                others = [*map(tuple, np.r_[reference, xy[months == month]])]
                for case in cases:
                    others.remove(tuple(case))
            results = compute_oracle(cases, np.zeros(len(cases)), eps, min_points, others, null)
            scores += [score for score, _, _ in results]
        return max(scores)

    highest = np.array([compute_highest_oracle_score(*trial[:2]) for trial in trials])
    assert [score for _, _, score in trials] == pytest.approx(highest)
    scores, expected, observed = compute_oracle(xy, months, eps, min_points, reference, null).T
    p_values = (1 + (highest[:, None] >= scores - 1e-9).sum(axis=0)) / 10
    actual = np.column_stack([entries.expected, entries.relative_risk, entries.p_value]).astype(float)
    oracle = np.column_stack([expected, observed / expected, p_values])
    np.testing.assert_allclose(sorted(actual.round(7).tolist()), sorted(oracle.round(7).tolist()), atol=1e-6)


@pytest.mark.parametrize(("crs", "side"), [(UTM, 1000), (4326, 0.01), (4326, 80)])
def test_grid_and_neighbor_masks_give_the_engines_p_values(random, monkeypatch, crs, side):
    rows = build_frame(random.uniform(0, side, (1500, 2)), random.integers(3, size=1500), crs)
    for eps in (20, 45, 600):  # the last is too dense for the grid
        options = MONTHLY | {"eps": f"{eps * (side * 100 if crs == 4326 else 1)}m", "simulations": 9}
        with monkeypatch.context() as patch:
            patch.setattr("dbscan_db.engine.kernels.neighbor_masks.MAX_WORD_COUNT", 0)
            by_engine = hotspots(rows, min_cluster_size=1, **options)
        assert by_engine.p_value.notna().any()
        assert hotspots(rows, **options).p_value.equals(by_engine.p_value)


@pytest.mark.parametrize(
    "options", [{"weight": "people", "min_weight": 12}, {"max_width": 40}, {"min_cluster_size": 6}]
)
def test_trials_cluster_with_the_same_options(random, monkeypatch, options):
    rows = generate_null_case(random, "points")[0].assign(people=random.integers(1, 9, 400))
    trials, compute_highest_score = [], monte_carlo.compute_highest_score

    def record_trial(problem, request, hypothesis, sample):
        xy, weights = np.column_stack(sample.rows.axes), sample.rows.weights
        trial_rows = build_frame(xy, hypothesis.observations.row_strata, people=weights[0] if weights else 1)
        trials.append((trial_rows, compute_highest_score(problem, request, hypothesis, sample)))
        return trials[-1][1]

    monkeypatch.setattr(monte_carlo, "compute_highest_score", record_trial)
    options = options | MONTHLY | {"eps": 40}
    hotspots(rows, simulations=5, **options)
    assert len(trials) == 5
    for trial_rows, highest_score in trials:
        entries = hotspots(trial_rows, **options).dropna(subset="expected")
        total = len(trial_rows)
        observed, expected = (entries.expected * entries.relative_risk).round(), entries.expected
        scores = observed * np.log(observed / expected)
        scores += (total - observed) * np.log((total - observed) / (total - expected))
        assert highest_score == pytest.approx(max(scores[observed > expected], default=0))


def test_outbreak_beside_chronic_spot_has_the_smallest_p_value(random):
    chronic = build_frame(random.normal(0, 15, (3600, 2)), np.arange(3600) % 12)
    rows = concatenate(chronic, build_frame(random.normal(2000, 10, (100, 2)), 11))
    entries = hotspots(rows, eps=30, min_points=10, simulations=39, **MONTHLY)
    outbreak = entries[entries.p_value <= 0.05]
    assert outbreak[["size", "p_value"]].to_numpy().tolist() == [[100, 1 / 40]]
    assert outbreak.expected.item() == pytest.approx(400 * 100 / 3700)
    untested = hotspots(rows, eps=30, min_points=10, **MONTHLY)
    assert untested.expected.equals(entries.expected)
    assert untested.p_value.isna().all()


def test_village_is_compared_with_its_population(random):
    town, village = random.uniform(0, 300, (9900, 2)), random.uniform(5000, 5030, (100, 2))
    rows, addresses = build_frame(np.r_[town[:200], village]), build_frame(np.r_[town, village])
    for baseline in (addresses, addresses.to_crs(4326)):
        entries = hotspots(rows, eps=50, simulations=39, baseline=baseline).sort_values("size")
        assert entries.p_value.tolist() == [1 / 40, 1]
        assert entries.expected.iloc[0] == pytest.approx(3)
        assert entries.relative_risk.iloc[0] == pytest.approx(100 / 3)


@pytest.mark.parametrize(("crs", "scale", "shift"), [(UTM, 1, 0), (4326, 9e-6, 0), (4326, 9e-6, 179.995)])
def test_stray_row_does_not_change_the_uniform_baseline(random, crs, scale, shift):
    xy = np.r_[random.uniform(0, 1000, (1500, 2)), random.normal(300, 8, (40, 2)), [[90_000, 40_000]]]
    xy = xy * scale + [shift, 0]
    xy[(xy[:, 0] > 180) & (crs == 4326), 0] -= 360
    options = {"eps": "20m", "min_points": 5, "simulations": 39, "baseline": "uniform"}
    entries, with_stray = (hotspots(build_frame(rows, crs=crs), **options) for rows in (xy[:-1], xy))
    assert len(entries) > 20
    assert entries[entries.p_value <= 0.05]["size"].tolist() == [entries["size"].max()]
    assert with_stray.p_value.equals(entries.p_value)
    assert with_stray.expected.to_numpy(float) == pytest.approx(entries.expected.to_numpy(float))
    assert any("1 outlying row" in warning for warning in with_stray.attrs["dbscan_db"]["warnings"])


@pytest.mark.parametrize("crs", [UTM, 4326])
@pytest.mark.parametrize("side", [500, 200_000])
@pytest.mark.parametrize("dimension", [1, 2])
def test_expected_count_is_the_zones_share_of_the_region(monkeypatch, crs, side, dimension):
    monkeypatch.setattr("dbscan_db.analysis.hotspots.regions.MAX_QUADRATURE_POINTS", 50_000)
    monkeypatch.setattr(null_hypotheses, "MAX_QUADRATURE_POINTS", 50_000)
    x, y = 500_000, 6_000_000
    line = shapely.segmentize(shapely.LineString([(x - 100, y), (x - 100 + 2 * side, y)]), 150)
    shapes = [line, line.reverse()] if dimension == 1 else [shapely.box(x - 100, y, x - 100 + side, y + side)]
    share = 40 / (2 * side) if dimension == 1 else math.pi * (20**2 / 2) / side**2
    rows, baseline = build_frame([[x, y + 0.05]] * 10).to_crs(crs), geopandas.GeoSeries(shapes, crs=UTM)
    entries = hotspots(rows, eps="20m", baseline=baseline.segmentize(1000))
    assert entries.expected.item() == pytest.approx(10 * share, rel=0.06)


def test_sampler_is_uniform_by_spherical_area(random):
    rows = build_frame([[175, 5], [-175, 5]], crs=4326)
    with open_source(rows, None, Request.from_options(eps="1km"), purpose="Testing") as source:
        neighborhood = source.neighborhood
    projection = EqualAreaProjection.from_longitudes(neighborhood, np.array([175.0, -175.0]))
    shapes = projection.project_shapes([shapely.box(170, 0, 180, 80), shapely.box(-180, 0, -160, 80)] * 2)
    x, y = Region(neighborhood, projection, shapes, 2).sample_points(random, 100_000)
    assert np.mean(y < 30) == pytest.approx(0.5 / np.sin(np.radians(80)), abs=0.01)
    assert np.mean(x[:50_000] % 360 < 180) == pytest.approx(1 / 3, abs=0.01)


def get_statistics(entries):
    return sorted(entries[["expected", "relative_risk", "p_value"]].dropna().to_numpy().tolist())


@pytest.mark.parametrize("null", NULLS)
def test_results_depend_on_the_seed_and_not_on_order_or_threads(random, null):
    rows, options = generate_null_case(random, null)
    options["simulations"] = 39
    expected = get_statistics(hotspots(rows, **options))
    assert get_statistics(hotspots(rows, **options, seed=2)) != expected
    shuffled = rows.sample(frac=1, random_state=0, ignore_index=True).assign(kind=lambda rows: ~rows.kind)
    options = {
        name: value[::-1] if isinstance(value, pd.DataFrame) else value for name, value in options.items()
    }
    assert get_statistics(hotspots(shuffled, **options | {"workers": 3})) == expected


def test_table_gives_the_frames_results_within_its_filter(random, url, tmp_path):
    rows, options = generate_null_case(random, "history")
    excluded = rows[rows["at"] == rows["at"].min()].assign(is_kept=False)
    concatenate(excluded, rows.assign(is_kept=True)[::-1]).to_parquet(tmp_path / "rows.parquet")
    dbscan_db.load(url, tmp_path / "rows.parquet", "calls")
    expected = get_statistics(hotspots(rows, simulations=19, **options))
    for baseline in (None, "calls"):
        entries = hotspots("calls", db=url, where="is_kept", baseline=baseline, simulations=19, **options)
        assert get_statistics(entries) == expected


def test_single_period_has_no_history(random):
    entries = hotspots(build_frame(random.normal(0, 5, (50, 2)), 0), eps=10, simulations=9, **MONTHLY)
    assert entries.p_value.tolist() == [1]
    assert any("one period" in warning for warning in entries.attrs["dbscan_db"]["warnings"])


DISJOINT_AREA = geopandas.GeoSeries([shapely.box(9e4, 9e4, 1e5, 1e5)], crs=UTM)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "polygons.*lines.*points.*`controls`.*uniform"),
        ({"baseline": "uniform"}, "one line"),
        ({"baseline": DISJOINT_AREA}, "No row lies in"),
        ({"baseline": DISJOINT_AREA.boundary}, "No row lies in"),
        ({"controls": DISJOINT_AREA.centroid}, "No row lies in.*`controls`"),
        ({"controls": DISJOINT_AREA}, "`controls` must be points"),
        ({"baseline": concatenate(DISJOINT_AREA, DISJOINT_AREA.boundary)}, "mixes geometry types"),
        ({"baseline": DISJOINT_AREA[:0]}, "has no geometry"),
        ({"baseline": DISJOINT_AREA.set_crs(None, allow_override=True)}, "no coordinate system"),
    ],
)
def test_invalid_baselines_raise_input_error(options, message):
    rows = build_frame(np.repeat(np.arange(50.0), 2).reshape(-1, 2))
    with pytest.raises(InputError, match=message):
        hotspots(rows, eps=30, simulations=9, **options)
