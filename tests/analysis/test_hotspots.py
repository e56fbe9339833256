"""Periods, ids and statuses of hot spots in frames. P-values are in test_significance.py.

Tables and the command are in tests/postgis/test_hotspot_tables.py.
"""

import geopandas
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from dbscan_db import InputError, hotspots, labels, predict

UTM = 32632
MONTHLY = {"eps": 30, "min_points": 8, "time": "at", "period": "month"}


def generate_blob(random, count, x, y=0, start="2023-01-01", days=31, spread=15, **columns):
    at = pd.Timestamp(start) + pd.to_timedelta(random.permutation(count) / count * days, "D")
    return pd.DataFrame(
        {"x": random.normal(x, spread, count), "y": random.normal(y, spread, count), "at": at, **columns}
    )


def build_frame(*parts, crs=UTM):
    rows = pd.concat(parts, ignore_index=True)
    return geopandas.GeoDataFrame(rows, geometry=geopandas.points_from_xy(rows.x, rows.y), crs=crs)


def generate_uniform(random, count, side=1000):
    return pd.DataFrame(random.random((count, 2)) * side, columns=["x", "y"])


def get_statuses_by_location(hot_spots):
    """Return the status in each period, by location along x."""
    locations = (hot_spots.center.x / 1000).round().astype(int)
    assert (hot_spots.groupby(locations).hotspot_id.nunique() == 1).all()
    return hot_spots.groupby(locations).status.agg(list).to_dict()


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_assigns_each_status(random):
    january = [generate_blob(random, count, 1000 * k) for k, count in enumerate([604, 100, 300, 80])]
    february = [
        generate_blob(random, n, 1000 * k, 0, "2023-02-01", 28)
        for k, n in {0: 583, 1: 200, 2: 100, 4: 50}.items()
    ]
    hot_spots = hotspots(build_frame(*january, *february), **MONTHLY)
    assert get_statuses_by_location(hot_spots) == {
        0: ["new", "stable"],
        1: ["new", "growing"],
        2: ["new", "shrinking"],
        3: ["new", "gone"],
        4: ["new"],
    }
    assert [*hot_spots] == [
        "hotspot_id",
        "period",
        "size",
        "previous_size",
        "status",
        "p_value",
        "center",
        "outline",
        "observed",
        "previous_observed",
        "change_p",
        "expected",
        "relative_risk",
        "merged_into",
    ]
    assert hot_spots.hotspot_id.tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5]
    assert hot_spots["size"].tolist() == [604, 583, 100, 200, 300, 100, 80, 0, 50]
    assert hot_spots.previous_size.fillna(-1).tolist() == [-1, 604, -1, 100, -1, 300, -1, 80, 0]
    assert hot_spots.period.dt.strftime("%m-%d").tolist() == ["01-01", "02-01"] * 4 + ["02-01"]
    assert hot_spots.outline[7] == hot_spots.outline[6]
    assert hot_spots.center[7] == hot_spots.center[6]
    assert hot_spots.p_value.isna().all()
    assert hot_spots.crs == hot_spots.center.crs == UTM


@pytest.mark.parametrize("current_count", [66, 67, 116, 117])
def test_status_matches_exact_poisson_rate_test(random, current_count):
    rows = build_frame(
        generate_blob(random, 100, 0, spread=5),
        generate_blob(random, current_count, 0, 0, "2023-02-01", 28, spread=5),
    )
    rows["at"] = rows["at"].dt.floor("D")
    tails = [
        binomtest(current_count, 100 + current_count, 28 / 59, side).pvalue for side in ("less", "greater")
    ]
    february = hotspots(rows, **MONTHLY).iloc[1]
    assert (february.previous_observed, february.observed) == (100, current_count)
    assert february.change_p == pytest.approx(2 * min(tails))
    assert (february.status != "stable") == (min(tails) <= 0.025)


def build_rows_at(random, times):
    return build_frame(generate_blob(random, len(times), 0, spread=3).assign(at=times))


HOURS = pd.date_range("2021-01-04", "2023-12-31", freq="h")
OFFICE_HOURS = HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)]


@pytest.mark.parametrize(
    ("period", "times"),
    [
        ("day", OFFICE_HOURS[:40].repeat(30)),
        # Daylight saving time begins on the day before the last.
        (
            "day",
            OFFICE_HOURS[(OFFICE_HOURS > "2021-03-11") & (OFFICE_HOURS < "2021-03-15 12:00")]
            .repeat(30)
            .tz_localize("America/Chicago"),
        ),
        ("week", OFFICE_HOURS[OFFICE_HOURS.day_of_week < 5][:200].repeat(5)),
        ("week", OFFICE_HOURS[OFFICE_HOURS.day_of_week < 5][20:170].repeat(5)),
        ("year", OFFICE_HOURS[OFFICE_HOURS.month.isin([6, 7, 8])]),
        ("28d", OFFICE_HOURS[:700]),
        ("quarter", pd.date_range("2023-01-01", "2023-12-01", freq="MS").repeat(200)),
        ("quarter", pd.date_range("2023-01-31", "2024-05-31", freq="ME").repeat(200)),
        ("quarter", pd.date_range("2022-10-01", "2023-05-01", freq="MS").shift(27, "D").repeat(200)),
        ("year", pd.date_range("2019-03-01", "2021-03-01", freq="MS").repeat(200)),
    ],
    ids=[
        "office hours",
        "clock change",
        "weekdays",
        "partial weeks",
        "summers",
        "28 days",
        "month starts",
        "month ends",
        "28th days",
        "leap year",
    ],
)
def test_identical_periods_are_stable(random, period, times):
    hot_spots = hotspots(build_rows_at(random, times), **MONTHLY | {"period": period})
    assert len(hot_spots) >= 3
    assert hot_spots.status.tolist() == ["new"] + ["stable"] * (len(hot_spots) - 1)
    assert hot_spots.observed[1:].tolist() == hot_spots.previous_observed[1:].tolist()


def test_two_partial_periods_with_no_common_part_are_compared_by_length(random):
    rows = build_rows_at(random, pd.date_range("2023-01-20", "2023-02-04").repeat(20))
    february = hotspots(rows, **MONTHLY).iloc[1]
    assert (february.previous_observed, february.observed, february.status) == (240, 80, "stable")


def test_month_end_dates_cover_whole_periods(random):
    rows = build_rows_at(random, pd.date_range("2022-12-31", "2023-02-28", freq="ME").repeat(50))
    assert hotspots(rows, **MONTHLY).observed.tolist() == [50, 50, 50]


@pytest.mark.parametrize("period", ["28d", "4w", "28 days", pd.Timedelta(days=28)])
def test_period_of_days_has_fixed_boundaries(random, period):
    rows = build_rows_at(random, pd.date_range("2001-01-10", "2001-03-10").repeat(2))
    hot_spots = hotspots(rows, **MONTHLY | {"period": period})
    assert hot_spots.period.astype(str).tolist() == ["2001-01-01", "2001-01-29", "2001-02-26"]
    assert hot_spots["size"].tolist() == [38, 56, 26]


def test_share_allows_for_a_rise_of_the_whole_group(random):
    counts = {("a", 0): (100, 200), ("a", 1): (1000, 2000), ("a", 2): (100, 100), ("b", 3): (900, 900)}
    rows = build_frame(
        *(
            generate_blob(random, count, 1000 * k, 0, start, 0, 5, kind=kind)
            for (kind, k), pair in counts.items()
            for count, start in zip(pair, ("2023-07-01", "2023-08-01"), strict=True)
        )
    )
    by_rate, by_share = (
        hotspots(rows, **MONTHLY, group_by="kind", change=name) for name in ("rate", "share")
    )
    assert by_rate.status[1::2].tolist() == ["growing", "growing", "stable", "stable"]
    assert by_share.status[1::2].tolist() == ["stable", "stable", "shrinking", "stable"]


def test_intermittent_hot_spots_keep_their_ids(random):
    rows = build_frame(
        *(
            generate_blob(random, random.poisson(10), 1000 * k, 0, f"2023-{month}-01", 0, 3)
            for k in range(30)
            for month in range(1, 13)
        )
    )
    hot_spots = hotspots(rows, **MONTHLY | {"min_points": 10})
    statuses = get_statuses_by_location(hot_spots)
    assert hot_spots.hotspot_id.nunique() == (hot_spots.status == "new").sum() == len(statuses) == 30
    follows_gone = hot_spots.groupby("hotspot_id").status.shift() == "gone"
    assert follows_gone.sum() > 30
    assert ((hot_spots.status == "returned") == follows_gone).all()


def test_hot_spot_returns_only_in_its_own_group(random):
    rows = build_frame(
        generate_blob(random, 50, 0, kind="a"), generate_blob(random, 50, 0, 0, "2023-05-01", kind="b")
    )
    assert hotspots(rows, **MONTHLY, group_by="kind").status.tolist() == ["new", "gone", "new"]


def test_compared_counts_explain_a_stable_status_after_a_merge(random):
    def generate_month(start, bridge_count):
        bridge = [generate_blob(random, bridge_count, x, 0, start, 0, 1) for x in (25, 50, 75)]
        return [generate_blob(random, 37, 0, 0, start, 0, 1), *bridge]

    rows = build_frame(
        *generate_month("2023-07-01", 0),
        generate_blob(random, 30, 100, 0, "2023-07-01", 0, 1),
        *generate_month("2023-08-01", 3),
        generate_blob(random, 25, 100, 0, "2023-08-01", 0, 1),
    )
    august = hotspots(rows, **MONTHLY).query("period.dt.month == 8")
    columns = ["previous_size", "size", "previous_observed", "observed", "status"]
    assert august[columns].to_numpy().tolist() == [[37, 71, 67, 71, "stable"], [30, 0, 30, 28, "merged"]]


@pytest.mark.parametrize(("crs", "scale", "eps"), [(UTM, 1, "30m"), (4326, 1e-5, "30m"), (UTM, 1, "0m")])
def test_counts_of_new_and_gone_hot_spots_match_predict(random, crs, scale, eps):
    xy = (generate_uniform(random, 1200, 800) - 400).round(-1 if eps == "30m" else -2) * scale
    rows = build_frame(
        xy.assign(at=pd.to_datetime(random.choice(["2023-07-01", "2023-08-01"], 1200))), crs=crs
    )
    options = {"eps": eps, "min_points": 6 if eps == "30m" else 11}
    july, august = (labels(part, **options) for _, part in rows.groupby("at"))
    hot_spots = hotspots(rows, **options, time="at", period="month").query("period.dt.month == 8")
    for status, column, labeled, other in (
        ("gone", "observed", july, august),
        ("new", "previous_observed", august, july),
    ):
        counts = predict(labeled, other[["geometry"]]).cluster_id.value_counts()
        centers = labeled.groupby("cluster_id")[["x", "y"]].mean()
        selected = hot_spots[hot_spots.status == status]
        assert selected[column].sum() > 10
        for center, count in zip(selected.center, selected[column], strict=True):
            assert count == counts.get(np.hypot(centers.x - center.x, centers.y - center.y).idxmin(), 0)


def test_rows_at_the_origin_get_a_warning(random):
    rows = build_frame(generate_blob(random, 20, 5e5, 5e6), generate_blob(random, 30, 0, spread=0))
    assert any("0,0" in warning for warning in hotspots(rows, eps=30).attrs["dbscan_db"]["warnings"])


@pytest.mark.parametrize("options", [{"weight": "people", "min_weight": 20}, {"max_width": "60m"}])
def test_weight_and_max_width_act_as_in_labels(random, options):
    rows = build_frame(
        *(
            generate_uniform(random, 500, 400).assign(at=pd.Timestamp(day))
            for day in ("2023-07-01", "2023-08-01")
        )
    )
    rows["people"], options = random.integers(5, size=len(rows)), options | {"eps": 30, "min_points": 4}
    hot_spots = hotspots(rows, **options, time="at", period="month").query("size > 0")
    for day, part in rows.groupby("at"):
        expected, actual = labels(part, **options).groupby("cluster_id"), hot_spots[hot_spots.period == day]
        assert len(actual) > 3
        assert sorted(actual["size"]) == sorted(expected.size())
        if "weight" in options:
            assert sorted(actual.weight) == sorted(expected.people.sum())


def test_source_as_its_own_baseline_is_history(random, tmp_path):
    rows = build_frame(generate_blob(random, 200, 0, days=90), generate_blob(random, 20, 1000, days=9))
    rows.to_file(path := tmp_path / "rows.gpkg")
    for source, baseline in ((rows, rows), (path, str(path))):
        expected = hotspots(source, **MONTHLY, simulations=19)
        assert expected.p_value.min() == 0.05
        assert hotspots(source, **MONTHLY, simulations=19, baseline=baseline).equals(expected)
    with pytest.raises(InputError, match="add `time` and `period`"):
        hotspots(rows, eps=30, baseline=rows)
    with pytest.raises(InputError, match="separate sample"):
        hotspots(rows, eps=30, controls=rows)


def test_false_change_rate_is_bounded_in_partial_period(random):
    def generate_month(start, days):
        return [
            generate_blob(random, random.poisson(6 * days), 1000 * k, 0, start, days, 30) for k in range(200)
        ]

    hot_spots = hotspots(
        build_frame(
            *generate_month("2023-01-01", 31),
            *generate_month("2023-02-01", 28),
            *generate_month("2023-03-01", 5),
        ),
        **MONTHLY,
    )
    established = hot_spots[hot_spots.previous_size > 100]
    for _, period in established.groupby("period"):
        assert len(period) > 150
        assert (period.status != "stable").mean() < 0.09


def test_partial_period_reports_gone_only_on_significant_decrease(random):
    january = [
        generate_blob(random, 20, 0, spread=5),
        generate_blob(random, 300, 1000),
        generate_blob(random, 300, 2000),
    ]
    february = [
        generate_blob(random, 2, 0, 0, "2023-02-01", 3),
        generate_blob(random, 30, 2000, 0, "2023-02-01", 3),
    ]
    assert get_statuses_by_location(hotspots(build_frame(*january, *february), **MONTHLY)) == {
        0: ["new"],
        1: ["new", "gone"],
        2: ["new", "stable"],
    }


@pytest.mark.parametrize("day", [1, 15, 28])
def test_monthly_timestamps_cover_whole_periods(random, day):
    rows = build_frame(*(generate_blob(random, 300, 0, 0, f"2023-{month}-{day}", 0) for month in (5, 6, 7)))
    assert get_statuses_by_location(hotspots(rows, **MONTHLY)) == {0: ["new", "stable", "stable"]}


def test_largest_part_keeps_id_through_merge_and_split(random):
    def generate_month(start, bridge):
        ends = [
            generate_blob(random, 300, 0, 0, start, 30, 5),
            generate_blob(random, 200, 100, 0, start, 30, 5),
        ]
        return [*ends, *(generate_blob(random, 5, x, 0, start, 30, 1) for x in (30, 50, 70) if bridge)]

    hot_spots = hotspots(
        build_frame(
            *generate_month("2023-04-01", False),
            *generate_month("2023-05-01", True),
            *generate_month("2023-06-01", False),
        ),
        **MONTHLY,
    )
    assert hot_spots[["hotspot_id", "size", "status"]].to_numpy().tolist() == [
        [1, 300, "new"],
        [1, 515, "stable"],
        [1, 300, "stable"],
        [2, 200, "new"],
        [2, 0, "merged"],
        [2, 200, "returned"],
    ]
    assert hot_spots.merged_into.fillna(0).tolist() == [0, 0, 0, 0, 1, 0]


def test_empty_period_ends_all_hot_spots(random):
    hot_spots = hotspots(
        build_frame(generate_blob(random, 50, 0), generate_blob(random, 50, 0, 0, "2024-06-01", 30)),
        **MONTHLY,
    )
    assert list(zip(hot_spots.hotspot_id, hot_spots.period.astype(str), hot_spots.status, strict=True)) == [
        (1, "2023-01-01", "new"),
        (1, "2023-02-01", "gone"),
        (1, "2024-06-01", "returned"),
    ]


@pytest.mark.parametrize(
    ("period", "alias", "days"),
    [("day", "D", 4), ("week", "W", 25), ("month", "M", 100), ("quarter", "Q", 300), ("year", "Y", 1200)],
)
@pytest.mark.parametrize("zone", [None, "America/Chicago"])
def test_groups_and_periods_are_clustered_separately(random, period, alias, days, zone):
    rows = build_frame(generate_uniform(random, 3000, 500))
    rows["at"] = pd.Timestamp("1999-10-29", tz=zone) + pd.to_timedelta(random.random(3000) * days, "D")
    rows["size"], rows["kind"] = random.integers(2, size=3000), random.choice(["a", None], 3000)
    rows.loc[5, "at"] = pd.NaT
    options = {"eps": 30, "min_points": 5}
    hot_spots = hotspots(rows, **options, time="at", period=period, group_by="size,kind")

    expected = set()
    start = rows["at"].dt.tz_localize(None).dt.to_period(alias).dt.start_time
    for key, part in rows.groupby([start, "size", rows.kind.fillna("-")]):
        for _, members in labels(part, **options).groupby("cluster_id"):
            expected.add((*key, len(members), round(members.x.mean(), 6)))
    live = hot_spots[hot_spots["size"] > 0]
    values = live.period, live.group_size, live.kind.fillna("-"), live["size"], live.center.x.round(6)
    assert set(zip(*values, strict=True)) == expected
    assert not hot_spots.duplicated(["hotspot_id", "period"]).any()
    assert (hot_spots.groupby("hotspot_id").group_size.nunique() == 1).all()
    is_continued = hot_spots.previous_size.fillna(0) > 0
    assert is_continued.any()
    assert (hot_spots["size"].shift()[is_continued] == hot_spots.previous_size[is_continued]).all()


@pytest.mark.parametrize("count", [0, 3])
def test_no_hot_spots_gives_empty_frame_and_warning(random, count):
    hot_spots = hotspots(build_frame(generate_blob(random, 3, 0, days=90)[:count]), **MONTHLY, simulations=9)
    assert hot_spots.empty
    assert hot_spots.attrs["dbscan_db"]["warnings"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": None}, "add `eps`"),
        ({"time": "at"}, "`time` and `period` go together"),
        ({"time": "at", "period": "hour"}, "must be one of day"),
        ({"time": "at", "period": "day", "timezone": "Mars"}, "not the name of a time zone"),
        ({"time": "never", "period": "day"}, "placeholder"),
        ({"time": "at", "period": "0d"}, "such as 28d"),
        ({"time": "at", "period": "36h"}, "such as 28d"),
        ({"change": "share"}, "add `time` and `period`"),
        ({"simulations": 9}, "polygons .by area., lines .by length."),
        ({"baseline": "history"}, "add `time` and `period`"),
        ({"baseline": "uniform", "controls": "sample.csv"}, "give only one"),
        ({"aggregate": "n=count(*)"}, "`into`"),
        ({"baseline": "zones", "simulations": 9}, "no file zones"),
        ({"geom": "disk"}, "single points"),
        ({"into": "out"}, "needs a database"),
        ({"method": "optics"}, "no option method"),
    ],
)
def test_invalid_options_raise_input_error(random, options, message):
    rows = build_frame(generate_blob(random, 50, 0, never=np.datetime64("9999-12-31", "us")))
    rows["disk"] = rows.buffer(1)
    with pytest.raises(InputError, match=message):
        hotspots(rows, **{"eps": 30} | options)
