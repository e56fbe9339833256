"""Small inputs for faults that users of other tools have reported, on every strategy."""

import random
import tracemalloc

import numpy as np
import pytest
from oracle import (
    STRATEGIES,
    cluster_table,
    fill_table,
    filter_by_role,
    get_cluster_members,
    make_square,
    read_column,
)

import dbscan_db
from dbscan_db import InputError
from dbscan_db.postgis.read.range_queries import RangeQueries

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.fixture
def run_cluster(conn, strategy):
    return lambda **options: cluster_table(conn, strategy=strategy, **options)


@pytest.mark.parametrize("kind", ["geometry", "geography"])
def test_eps_in_meters_applies_to_lonlat(conn, run_cluster, kind):
    fill_table(conn, [(0, 0), (0.0008, 0), (0, 60), (0.0016, 60), (10, 0), (10.0016, 0)], 4326, kind=kind)
    labels = run_cluster(eps="100m", min_points=2)
    assert get_cluster_members(labels) == [{1, 2}, {3, 4}]
    assert filter_by_role(labels, "noise") == {5, 6}


def test_web_mercator_is_measured_on_the_ground(conn, run_cluster):
    fill_table(conn, [(20, 60), (20.0016, 60), (0, 0)], 4326)
    conn.execute(
        "UPDATE t SET geom = CASE WHEN id < 3 THEN ST_Transform(geom, 3857) ELSE ST_Point('Infinity', 0, 3857) END"
    )
    labels = run_cluster(eps="100m", min_points=2)
    assert (get_cluster_members(labels), filter_by_role(labels, "skipped")) == ([{1, 2}], {3})
    assert get_cluster_members(run_cluster(eps="100map", min_points=2)) == []


def test_shapes_are_not_measured_between_centroids(conn, run_cluster):
    fill_table(conn, ["LINESTRING(0 0, 1 0)", (0.99, 0.0005)], 4326)
    assert get_cluster_members(run_cluster(eps="100m", min_points=2)) == [{1, 2}]


def test_cluster_spans_antimeridian(conn, run_cluster):
    fill_table(conn, [(179.9995, 0), (-179.9995, 0)], 4326)
    assert get_cluster_members(run_cluster(eps="150m", min_points=2)) == [{1, 2}]


def test_dense_blobs_use_bounded_memory(conn, url, strategy):
    blob_size, rng = 15_000 if strategy == "block" else 1_500, np.random.default_rng(0)
    centers = np.repeat([(1000 * k, 0) for k in range(12)], blob_size, axis=0)
    fill_table(conn, list(map(tuple, centers + rng.normal(0, 15, centers.shape))))
    dbscan_db.cluster(url, "t", eps=1, where="id < 9", strategy=strategy, dry_run=True)  # loads the code
    tracemalloc.start()
    result = dbscan_db.cluster(url, "t", eps=40, min_points=10, strategy=strategy, workers=2, dry_run=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.clusters == 12
    assert peak < 200e6


@pytest.mark.parametrize("workers", [1, 3])
def test_chain_is_one_cluster_across_read_batches(conn, url, run_cluster, workers, monkeypatch):
    monkeypatch.setattr("dbscan_db.postgis.read.load.MAX_POINTS_PER_PART", 70)
    fill_table(conn, range(1000))
    labels = run_cluster(db=url, eps=1, min_points=3, workers=workers)
    assert get_cluster_members(labels) == [set(range(1, 1001))]
    assert filter_by_role(labels, "border") == {1, 1000}


def test_touching_polygons_form_one_cluster(conn, run_cluster):
    fill_table(conn, [make_square(x, 0) for x in range(5)])
    assert get_cluster_members(run_cluster(intersects=True)) == [{1, 2, 3, 4, 5}]


def test_invalid_polygons_are_clustered(conn, run_cluster):
    fill_table(conn, ["POLYGON((0 0, 2 2, 2 0, 0 2, 0 0))", make_square(3, 0)])
    assert get_cluster_members(run_cluster(eps=1.5, min_points=2)) == [{1, 2}]
    fill_table(
        conn,
        [
            f"MULTIPOLYGON({make_square(0, 0, 2)[7:]},{make_square(1, 1, 2)[7:]})",
            "POLYGON((1 1,5 1.5,5 5,1 1))",
        ],
    )
    assert get_cluster_members(run_cluster(intersects=True)) == [{1, 2}]


@pytest.mark.parametrize("seed", range(3))
def test_a_border_joins_its_nearest_core_in_any_row_order(conn, run_cluster, seed):
    xs = [0, 2, 4, 10, 19, 27, 33, 35, 37]
    random.Random(seed).shuffle(xs)
    fill_table(conn, xs)
    labels = [
        sorted(xs[key - 1] for key in keys) for keys in get_cluster_members(run_cluster(eps=10, min_points=4))
    ]
    assert sorted(labels) == [[0, 2, 4, 10], [19, 27, 33, 35, 37]]


def test_min_points_is_inclusive(conn, run_cluster):
    fill_table(conn, [(0, 0), (0, 1), (1, 0), (1, 1)])
    assert get_cluster_members(run_cluster(eps=2, min_points=4)) == [{1, 2, 3, 4}]
    assert get_cluster_members(run_cluster(eps=2, min_points=5)) == []
    fill_table(conn, [0])
    assert run_cluster(eps=2) == {1: (None, "noise")}
    fill_table(conn, [])
    assert run_cluster(eps=2) == run_cluster(eps="2m") == {}


def test_cluster_can_be_smaller_than_min_points(conn, run_cluster):
    fill_table(conn, [0, 2, 4, 10, 18, 27, 35, 36])
    assert [len(keys) for keys in get_cluster_members(run_cluster(eps=10, min_points=4))] == [5, 3]
    assert filter_by_role(run_cluster(eps=10, min_points=4, min_cluster_size=4), "noise") == {6, 7, 8}


@pytest.mark.parametrize(("xs", "eps"), [([-1.7, 1.6], 3.3), ([-1, 1e-17], 1)])
def test_eps_is_inclusive(conn, run_cluster, xs, eps):
    fill_table(conn, xs)
    assert get_cluster_members(run_cluster(eps=eps, min_points=2)) == [{1, 2}]


def test_duplicates_count_toward_min_points(conn, run_cluster):
    fill_table(conn, [(5, 5)] * 3 + [(9, 9)])
    labels = run_cluster(eps=0, min_points=3)
    assert (filter_by_role(labels, "core"), filter_by_role(labels, "noise")) == ({1, 2, 3}, {4})


def test_missing_geometry_is_not_noise(conn, run_cluster):
    fill_table(conn, [None, "POINT EMPTY", 0, 1, 50])
    labels = run_cluster(eps=1, min_points=2)
    assert (
        filter_by_role(labels, "skipped"),
        get_cluster_members(labels),
        filter_by_role(labels, "noise"),
    ) == (
        {1, 2},
        [{3, 4}],
        {5},
    )
    labels = run_cluster(eps=1, min_points=1)
    assert (filter_by_role(labels, "skipped"), get_cluster_members(labels)) == ({1, 2}, [{3, 4}, {5}])


@pytest.mark.parametrize("neighborhood", [{"eps": 1}, {"intersects": True}])
@pytest.mark.parametrize("non_finite", ["NaN", "Infinity"])
def test_shapes_that_are_not_finite_are_skipped(conn, run_cluster, neighborhood, non_finite):
    fill_table(conn, [make_square(0, 0), make_square(1, 0), None, None, None, None])
    point, origin = f"ST_Point('{non_finite}', 0)", "ST_Point(0, 0)"
    line = f"ST_MakeLine(ARRAY[{origin}, {point}, ST_Point(1, 1), {origin}])"
    for key, shape in enumerate(
        [point, line, f"ST_MakePolygon({line})", f"ST_Collect({point}, {origin})"], 3
    ):
        conn.execute(f"UPDATE t SET geom = ST_SetSRID({shape}, 32632) WHERE id = {key}")
    labels = run_cluster(min_points=2, **neighborhood)
    assert (get_cluster_members(labels), filter_by_role(labels, "skipped")) == ([{1, 2}], {3, 4, 5, 6})


def test_coordinates_outside_float4_range_are_clustered(conn, run_cluster):
    fill_table(conn, [1e60, 1e60, 0, 1, -1e100])
    assert get_cluster_members(run_cluster(eps=1, min_points=2)) == [{1, 2}, {3, 4}]


def test_ids_differ_across_groups(conn, run_cluster):
    fill_table(conn, [0, 1, 0, 1, 0], team=("text", "aabbc"))
    labels = run_cluster(eps=1, min_points=2, group_by="team")
    assert (get_cluster_members(labels), filter_by_role(labels, "noise")) == ([{1, 2}, {3, 4}], {5})


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz"])
def test_time_eps_applies_to_each_time_type(conn, run_cluster, kind):
    fill_table(conn, [0] * 5, day=(kind, [f"2024-01-{day + 1:02}" for day in (0, 2, 5, 9)] + ["infinity"]))
    labels = run_cluster(eps=1, min_points=2, time="day", time_eps="3d")
    assert (
        get_cluster_members(labels),
        filter_by_role(labels, "noise"),
        filter_by_role(labels, "skipped"),
    ) == (
        [{1, 2, 3}],
        {4},
        {5},
    )


def test_time_eps_separates_coincident_points(conn, run_cluster):
    times = [f"2024-01-01 {hour}:{minute:02}" for hour in (8, 18) for minute in (0, 5, 10)]
    fill_table(conn, [0] * 6, at=("timestamptz", times))
    assert get_cluster_members(run_cluster(eps="20m", min_points=3, time="at", time_eps="10min")) == [
        {1, 2, 3},
        {4, 5, 6},
    ]


def test_weights_are_summed_and_negative_weight_is_rejected(conn, run_cluster):
    fill_table(conn, [0, 100, 101, 200, 201], w=("int", [5, 2, 2, 3, 2]))
    labels = run_cluster(eps=2, weight="w", min_weight=5)
    assert (get_cluster_members(labels), filter_by_role(labels, "noise")) == ([{1}, {4, 5}], {2, 3})
    conn.execute("UPDATE t SET w = -1 WHERE id = 4")
    with pytest.raises(InputError, match="id = 4 has a negative weight"):
        run_cluster(eps=2, weight="w", min_weight=5)


def test_rerun_keeps_cluster_ids(conn, strategy):
    fill_table(conn, [None, None, None, 100, 101, 102, 200, 201, 202])
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, strategy=strategy)
    conn.execute("UPDATE t SET geom = ST_Point(id - 1, 0, 32632) WHERE id < 4")
    conn.execute("INSERT INTO t VALUES (10, ST_Point(203, 0, 32632))")
    result = dbscan_db.cluster(conn, "t", eps=1, min_points=3, strategy=strategy)
    assert read_column(conn) == [3, 3, 3, 1, 1, 1, 2, 2, 2, 2]
    assert (result.written, result.events.born) == (4, [3])
    assert dbscan_db.cluster(conn, "t", eps=1, min_points=3, strategy=strategy).written == 0


def test_predicate_without_eps_requires_index_strategy(conn, strategy):
    fill_table(conn, [None] * 5, street=("text", ["a", "a", "b", "a", None]), number=("int", [1, 3, 2, 9, 1]))
    options = {"predicate": "a.street = b.street AND a.number - b.number <= 2", "min_points": 2}
    if strategy == "block":
        with pytest.raises(InputError, match="cannot serve `predicate`"):
            cluster_table(conn, strategy=strategy, **options)
    else:
        assert get_cluster_members(cluster_table(conn, **options)) == [{1, 2}]


def test_st_distance_decides_where_st_dwithin_is_inconsistent(conn, strategy):
    shapes = ["MULTIPOINT(0 0.004,0.005 0.007)", "MULTIPOINT(0.007 0.002,0.001 0.008)"]
    fill_table(conn, shapes, 4326, kind="geography")
    ((distance,),) = conn.execute("SELECT ST_Distance(a.geom, b.geom) FROM t a JOIN t b ON a.id < b.id")
    for eps, expected in ((distance - 0.1, []), (distance + 0.1, [{1, 2}])):
        assert get_cluster_members(cluster_table(conn, eps=eps, min_points=2, strategy=strategy)) == expected


def test_large_polygon_links_all_intersecting_shapes(conn, run_cluster):
    small = [make_square(x, y) for x in range(-1210, 1200, 100) for y in (0, 500)]
    fill_table(conn, [None, *small])
    conn.execute("UPDATE t SET geom = ST_Buffer(ST_Point(0, 0, 32632), 1000, 25000) WHERE id = 1")
    intersecting_keys = {
        key
        for (key,) in conn.execute(
            "SELECT b.id FROM t a, t b WHERE a.id = 1 AND ST_Intersects(a.geom, b.geom)"
        )
    }
    assert 30 < len(intersecting_keys) < len(small)
    assert (
        get_cluster_members(run_cluster(intersects=True))
        == get_cluster_members(run_cluster(eps=0, min_points=2))
        == [intersecting_keys]
    )


@pytest.mark.parametrize(
    ("kind", "weights", "min_weight"), [("float8", [1 / 3] * 3, 1), ("real", [1234564], 1234564)]
)
def test_min_weight_is_inclusive(conn, run_cluster, kind, weights, min_weight):
    fill_table(conn, [0] * len(weights), w=(kind, weights))
    assert len(get_cluster_members(run_cluster(eps=1, weight="w", min_weight=min_weight))) == 1
    assert get_cluster_members(run_cluster(eps=1, weight="w", min_weight=min_weight * (1 + 1e-9))) == []


def test_geography_points_intersect_only_if_they_coincide(conn, run_cluster):
    fill_table(conn, [(1, 1), (1.00000000005, 1), (2, 2), (2, 2)], 4326, kind="geography")
    assert get_cluster_members(run_cluster(intersects=True)) == [{3, 4}]


def test_large_polygon_is_not_verified_against_distant_rows(conn, run_cluster, monkeypatch):
    fill_table(
        conn,
        [None, make_square(-100, 40, 0.001), *(make_square(10 + k / 10, 50, 0.001) for k in range(100))],
        4326,
    )
    conn.execute(
        "UPDATE t SET geom = ST_Segmentize(ST_MakeEnvelope(-125, 25, -66, 49, 4326), 0.5) WHERE id = 1"
    )
    verified_seeds, verify_pairs = [], RangeQueries.verify_pairs
    monkeypatch.setattr(
        RangeQueries,
        "verify_pairs",
        lambda self, a, b, **options: verified_seeds.extend(a) or verify_pairs(self, a, b, **options),
    )
    assert get_cluster_members(run_cluster(eps="20m", min_points=2)) == [{1, 2}]
    assert len(verified_seeds) < 10


def test_high_cost_filter_excludes_row_with_other_srid(conn, run_cluster):
    fill_table(conn, [0, 1, None])
    conn.execute("UPDATE t SET geom = ST_Point(0, 0, 4326) WHERE id = 3")
    conn.execute(
        "CREATE FUNCTION kept(int) RETURNS bool IMMUTABLE COST 1e6 LANGUAGE plpgsql AS 'BEGIN RETURN $1 < 3; END'"
    )
    assert get_cluster_members(run_cluster(eps=1, min_points=2, where="kept(id)")) == [{1, 2}]
