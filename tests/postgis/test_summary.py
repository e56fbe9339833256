"""The summary of a table or frame: its values, its outlines and its refresh."""

import random
from dataclasses import replace
from datetime import UTC, date, datetime

import geopandas
import numpy as np
import psycopg
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import METRIC_SRID, STRATEGIES, fill_table, limit_tile_rows, make_square
from psycopg.sql import Literal
from scipy.spatial.distance import pdist

import dbscan_db
from dbscan_db import InputError
from dbscan_db.clustering import pipeline
from dbscan_db.engine.outlines import Surface
from dbscan_db.engine.request import Request
from dbscan_db.engine.spheroid import WGS84, Spheroid
from dbscan_db.engine.summary import ChunkBatch
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.metadata import parse_metadata

SQUARE_AND_PAIR = [(0, 0), (2, 0), (2, 2), (0, 2), (50, 0), (52, 0), (500, 0)]
PLANE = Surface(None, False, 0.5)


def cluster_and_summarize(conn, **options):
    """Cluster t and return the summary's rows, after checking with PostGIS that the outlines cover their clusters."""
    dbscan_db.cluster(conn, "t", summary="s", **options)
    rows = dbscan_db.summary(conn, "s")
    sizes = conn.execute("SELECT cluster_id, count(*) FROM t WHERE cluster_id > 0 GROUP BY 1 ORDER BY 1")
    assert [(row["cluster_id"], row["size"]) for row in rows] == sizes.fetchall()
    if rows and "outline" in rows[0]:
        uncovered = conn.execute(
            """SELECT cluster_id FROM t JOIN s USING (cluster_id), ST_Dump(ST_MakeValid(ST_ForceSFS(geom::geometry))) part
            WHERE NOT ST_IsValid(outline) OR NOT ST_Covers(outline, part.geom)"""
        )
        assert uncovered.fetchall() == []
    return rows


def read_row_versions(conn):
    return dict(conn.execute("SELECT cluster_id, xmin::text FROM s").fetchall())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_centers_and_outlines(conn, strategy):
    fill_table(conn, SQUARE_AND_PAIR)
    four, two = cluster_and_summarize(conn, eps=3, min_points=2, strategy=strategy)
    assert (four["size"], four["core_count"], four["center"].coords[0], four["area"]) == (4, 4, (1, 1), 4)
    assert [four[side] for side in ("west", "south", "east", "north")] == [0, 0, 2, 2]
    assert (two["size"], two["center"].coords[0]) == (2, (51, 0))
    assert shapely.get_srid(two["outline"]) == METRIC_SRID
    layers = "SELECT f_geometry_column, type, srid FROM geometry_columns WHERE f_table_name = 's' ORDER BY 1"
    assert conn.execute(layers).fetchall() == [
        ("center", "POINT", METRIC_SRID),
        ("outline", "MULTIPOLYGON", METRIC_SRID),
    ]
    assert conn.execute("SELECT count(*) FROM pg_indexes WHERE tablename = 's'").fetchone() == (3,)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["geometry", "geography"])
def test_across_the_antimeridian(conn, strategy, kind):
    fill_table(conn, [(179.9995, 0), (-179.9995, 0), (179.9995, 0.001), (-179.9995, 0.001)], 4326, kind=kind)
    (row,) = cluster_and_summarize(conn, eps="150m", min_points=2, strategy=strategy)
    assert abs(row["center"].x) == pytest.approx(180)
    assert row["area"] == pytest.approx(111.32 * 110.57, rel=0.01)
    assert (row["west"], row["east"]) == pytest.approx((179.9995, -179.9995), abs=1e-5)
    assert len(row["outline"].geoms) == 2


def test_across_the_edge_of_web_mercator(conn):
    fill_table(conn, [(20037500, 0), (-20037500, 0), (-20037500, 10)], 3857)
    (row,) = cluster_and_summarize(conn, eps="150m", min_points=2)
    assert row["center"].x < -20037500
    assert row["west"] > 0 > row["east"]
    assert 50 < row["area"] < 100


@pytest.mark.parametrize("pole", [90, -90])
def test_around_a_pole(conn, pole):
    fill_table(conn, [(lon, pole * 0.9999) for lon in range(-175, 180, 10)], 4326)
    (row,) = cluster_and_summarize(conn, eps="300m", min_points=2)
    assert row["center"].y == pytest.approx(pole)
    assert row["area"] == pytest.approx(np.pi * 1005.2**2, rel=0.01)


def test_a_geography_outline_covers_on_the_globe_too(conn):
    rng = random.Random(0)
    lines = [(rng.uniform(-20, 20), rng.uniform(50, 70)) for _ in range(30)]
    fill_table(conn, [f"LINESTRING({x} {y},{x + 9} {y})" for x, y in lines], 4326, kind="geography")
    dbscan_db.cluster(conn, "t", eps="500km", summary="s")
    cursor = conn.execute(
        """SELECT bool_and(ST_Covers(outline::geography, p.geom::geography)), max(area / ST_Area(outline::geography))
        FROM t JOIN s USING (cluster_id), ST_DumpPoints(ST_Segmentize(geom, 50000)::geometry) p"""
    )
    assert cursor.fetchone() == (True, pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_invalid_and_unusual_shapes(conn, strategy):
    others = [
        "CIRCULARSTRING(5 0,6 1,7 0)",
        "GEOMETRYCOLLECTION(POINT(8 0),LINESTRING(8 1,9 1))",
        "TRIANGLE((9 0,10 0,9 1,9 0))",
    ]
    fill_table(conn, ["POLYGON((0 0,2 2,2 0,0 2,0 0))", make_square(3, 0), *others, None, "POLYGON EMPTY"])
    (row,) = cluster_and_summarize(conn, eps=1.5, min_points=2, strategy=strategy)
    assert row["size"] == 5


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clusters_separated_in_time_have_separate_intervals(conn, strategy):
    times = [datetime(2024, 1, 1, hour, minute, tzinfo=UTC) for hour in (8, 18) for minute in (0, 5, 10)]
    fill_table(conn, [(8, 47)] * 6, 4326, seen=("timestamptz", times))
    rows = cluster_and_summarize(
        conn, eps="20m", time="seen", time_eps="10min", min_points=3, strategy=strategy
    )
    assert [(row["start_time"], row["end_time"]) for row in rows] == [
        (times[0], times[2]),
        (times[3], times[5]),
    ]


def test_groups_weights_and_cores(conn):
    fill_table(
        conn,
        [0, 1, 2, 0, 1],
        kind="geometry(Point,32632)",
        g=("text", ["a"] * 3 + [None] * 2),
        w=("real", [0.1, 0.2, 0.3, 1, 1]),
    )
    rows = cluster_and_summarize(conn, eps=1, group_by="g", weight="w", min_weight=0.6)
    actual = [(row["group_value"], row["size"], row["core_count"], row["weight"]) for row in rows]
    assert actual == [("a", 3, 1, 0.6), (None, 2, 2, 2)]


def test_features_have_no_geometry(conn):
    fill_table(conn, [0, 0, 0], f=("int", [1, 2, 9]))
    assert cluster_and_summarize(conn, features="f", eps=1, min_points=2) == [
        {"cluster_id": 1, "size": 2, "core_count": 2}
    ]


def test_a_predicate_alone_still_gives_outlines(conn):
    fill_table(conn, [make_square(0, 0), make_square(5, 0), None, None, None], owner=("int", [1, 1, 1, 2, 2]))
    dbscan_db.cluster(conn, "t", predicate="a.owner = b.owner", min_points=2, summary="s")
    with_geometry, without_geometry = dbscan_db.summary(conn, "s")
    assert (with_geometry["size"], with_geometry["center"].coords[0]) == (3, (3, 0.5))
    assert (without_geometry["size"], without_geometry["outline"]) == (2, None)


def test_a_text_key_a_filter_and_postgis_off_the_path(conn):
    fill_table(conn, SQUARE_AND_PAIR, name=("text UNIQUE NOT NULL", list("gfedcba")))
    conn.execute("SET search_path = ''")
    options = {"key": "name", "where": "id > 1", "into": "public.l", "summary": "public.s"}
    for _ in range(2):
        dbscan_db.cluster(conn, "public.t", eps=3, min_points=2, **options)
    assert [row["size"] for row in dbscan_db.summary(conn, "public.s")] == [2, 3]


def test_refresh_rewrites_only_changed_rows_and_keeps_views(conn):
    fill_table(conn, [*SQUARE_AND_PAIR, (501, 0)])
    cluster_and_summarize(conn, eps=3, min_points=2)
    conn.execute("CREATE VIEW v AS SELECT * FROM s; ALTER TABLE s ADD note text DEFAULT 'mine'")
    before = read_row_versions(conn)
    conn.execute("DELETE FROM t WHERE id IN (1, 8)")
    rows = cluster_and_summarize(conn, eps=3, min_points=2)
    assert [(row["size"], row["note"]) for row in rows] == [(3, "mine"), (2, "mine")]
    assert read_row_versions(conn)[1] != before[1]
    assert read_row_versions(conn)[2] == before[2]
    conn.execute("DELETE FROM t")
    assert cluster_and_summarize(conn, eps=3, min_points=2) == []


def test_the_summary_and_the_labels_commit_together(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    cluster_and_summarize(conn, eps=3, min_points=2)
    conn.execute("ALTER TABLE s ADD CHECK (size < 5)")
    with pytest.raises((dbscan_db.Error, psycopg.Error)):
        dbscan_db.cluster(conn, "t", eps=50, min_points=2, summary="s")
    assert conn.execute("SELECT count(DISTINCT cluster_id) FROM t").fetchone() == (2,)


def test_unmanaged_table_is_rejected_as_summary(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    conn.execute("CREATE TABLE s AS SELECT 1 AS mine")
    for options, cause in [
        ({"summary": "s"}, "`overwrite`"),
        ({"summary": "t", "overwrite": True}, "holds the rows"),
        ({"summary": "l", "into": "public.l"}, "its own table"),
    ]:
        with pytest.raises(InputError, match=cause):
            dbscan_db.cluster(conn, "t", eps=3, **options)
    with pytest.raises(InputError, match="cluster_id"):
        dbscan_db.summary(conn, "s")
    dbscan_db.cluster(conn, "t", eps=3, summary="s", overwrite=True, dry_run=True)
    assert conn.execute("TABLE s").fetchall() == [(1,)]
    assert len(cluster_and_summarize(conn, eps=3, overwrite=True)) == 1


@pytest.mark.parametrize(("srid", "east", "eps"), [(METRIC_SRID, 0, 0.3), (4326, 178, "30km")])
@pytest.mark.parametrize(
    "options", [{}, {"weight": "id", "min_weight": 1}], ids=["in memory", "in the database"]
)
def test_large_cluster_is_outlined_in_chunks(conn, monkeypatch, srid, east, eps, options):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 4, (2, 4000))
    fill_table(
        conn, [((a + east + 180) % 360 - 180, b) for a, b in zip(x, y, strict=True) if min(a, b) < 1], srid
    )
    (expected,) = cluster_and_summarize(conn, eps=eps, **options)
    monkeypatch.setattr("dbscan_db.engine.summary.MAX_POINTS_PER_CHUNK", 600)
    (chunked,) = cluster_and_summarize(conn, eps=eps, **options)
    assert chunked["outline"] != expected["outline"]
    assert chunked["center"].distance(expected["center"]) < 1e-9
    assert (chunked["width"], chunked["center_key"]) == (expected["width"], expected["center_key"])
    assert chunked["area"] == pytest.approx(expected["area"], rel=0.1)
    assert 6 < chunked["outline"].area < 8  # the L has 7, and its convex hull 11.5


@pytest.mark.parametrize(
    "options",
    [
        {"group_by": "kind"},
        {"time": "seen", "time_eps": "1h"},
        {"weight": "id", "min_weight": 1},
        {"aggregate": "total=sum(id)"},
        {"geom": "footprint"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_small_clusters_share_batches(conn, monkeypatch, options):
    conn.execute("""CREATE TABLE t AS
        SELECT id, 'a' AS kind, timestamp '2023-01-01' AS seen, geom, ST_Expand(geom, 0.1) AS footprint
        FROM generate_series(0, 299) id, ST_Point(id / 3 * 50 + id % 3, id % 2, 32632) geom;
        ALTER TABLE t ADD PRIMARY KEY (id)""")
    options = {"geom": "geom", "eps": 3, "min_points": 2} | options
    batch_sizes = []

    def record_batch(labels, *arrays):
        batch_sizes.append(len(labels))
        return ChunkBatch(labels, *arrays)

    monkeypatch.setattr("dbscan_db.postgis.write.cluster_chunks.ChunkBatch", record_batch)
    expected = cluster_and_summarize(conn, **options)
    assert batch_sizes == [100]

    batch_sizes.clear()
    # A cluster counts for 572 to 851 bytes.
    monkeypatch.setattr("dbscan_db.engine.summary.BATCH_BYTES", 20_000)
    assert cluster_and_summarize(conn, **options) == expected
    assert (sum(batch_sizes), len(batch_sizes)) == (100, 5 if options["geom"] == "footprint" else 3)


def test_tiled_run_gives_same_summary(conn):
    fill_table(conn, list(map(tuple, np.random.default_rng(0).uniform(0, 20, (300, 2)))))
    expected, before = cluster_and_summarize(conn, eps=1), read_row_versions(conn)
    with limit_tile_rows(60):
        assert cluster_and_summarize(conn, eps=1) == expected
    assert len(before) > 5
    assert read_row_versions(conn) == before


def test_only_the_named_clusters_are_refreshed(conn):
    fill_table(conn, [0, 1, 10, 11, 20, 21])
    cluster_and_summarize(conn, eps=1, min_points=2)
    conn.execute("UPDATE s SET size = 0; DELETE FROM t WHERE id > 4")
    with open_session(conn) as session:
        cluster_run = pipeline.ClusterRun(
            session, "t", Request.from_options(eps=1, min_points=2, summary="s")
        )
        summary_output, (snapshot, pending) = cluster_run.summary, cluster_run.compute_labels()
        summary_output.stage_summary(snapshot, pending.labels, cluster_ids=[2, 3])(session)
    assert summary_output.continues
    assert conn.execute("SELECT cluster_id, size FROM s ORDER BY 1").fetchall() == [(1, 0), (2, 2)]


@settings(max_examples=300)
@given(
    st.integers(0, 10**6),
    st.sampled_from([(0, 0), (180, 0), (180, 70), (30, 90), (-100, -90), (179, -89.9)]),
    st.sampled_from([1e-4, 0.3, 20, 80]),
)
def test_outlines_cover_points_anywhere_on_the_globe(seed, center, spread):
    rng = np.random.default_rng(seed)
    middle = np.ravel(Spheroid(1, 1).to_geocentric(*np.array([center], float).T))
    globe = Surface(WGS84, True, spread / 5)
    xy = globe.compute_centers(middle + rng.normal(0, np.radians(spread), (rng.integers(1, 60), 3)))
    (outline,) = globe.build_point_outlines(xy, np.zeros(len(xy), np.int64), 1)
    assert outline.is_valid
    assert shapely.box(-180, -90, 180, 90).covers(outline)
    assert shapely.intersects_xy(outline, *xy.T).all()


@pytest.mark.real_data
@pytest.mark.parametrize("neighborhood", [{"eps": "50km"}, {"intersects": True}])
def test_outlines_cover_the_worlds_countries(conn, shared_data, neighborhood):
    dbscan_db.load(conn, shared_data / "files" / "world.gpkg", "t")
    assert len(cluster_and_summarize(conn, min_points=1, **neighborhood)) > 10


_GRID_POINTS = st.tuples(st.integers(0, 9), st.integers(0, 9))
_STEPS = st.sampled_from([(1, 0), (0.1, 0), (0.7, 5e6)])


@settings(max_examples=300)
@given(st.lists(st.lists(_GRID_POINTS, min_size=1, max_size=50), min_size=1, max_size=3), _STEPS)
def test_outlines_cover_points(clusters, step):
    xy = np.concatenate(clusters) * float(step[0]) + step[1]
    owner = np.repeat(np.arange(len(clusters)), list(map(len, clusters)))
    outlines = PLANE._replace(eps=step[0] / 2).build_point_outlines(xy, owner, len(clusters))
    assert shapely.is_valid(outlines).all()
    assert shapely.covers(outlines[owner], shapely.points(xy)).all()


@settings(max_examples=300)
@given(st.lists(st.lists(_GRID_POINTS, min_size=2, max_size=4, unique=True), min_size=1, max_size=12), _STEPS)
def test_outlines_cover_lines(paths, step):
    lines = [shapely.linestrings(np.array(path) * float(step[0]) + step[1]) for path in paths]
    wkb = b"".join(shapely.to_wkb(lines, byte_order=1))
    (outline,) = PLANE._replace(eps=step[0] / 2).build_shape_outlines(wkb, np.zeros(len(lines), np.int64), 1)
    assert outline.is_valid
    assert shapely.covers(outline, lines).all()


@pytest.mark.parametrize("labeled", ["t", "labels"])
def test_ended_cluster_does_not_cascade_to_labeled_rows(conn, labeled):
    fill_table(conn, [0, 1, 3, 4])
    options = {"min_points": 2, "summary": "s", "into": None if labeled == "t" else labeled}
    dbscan_db.cluster(conn, "t", eps=1, **options)
    reference = "FOREIGN KEY (cluster_id) REFERENCES s ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED"
    conn.execute(f"ALTER TABLE {labeled} ADD {reference}")
    for eps, sizes in ((2, [(4,)]), (1, [(2,), (2,)])):
        dbscan_db.cluster(conn, "t", eps=eps, **options)
        joined = f"SELECT count(*) FROM {labeled} JOIN s USING (cluster_id) GROUP BY cluster_id"
        assert conn.execute(joined).fetchall() == sizes


@pytest.mark.parametrize(
    ("key", "srid", "scale", "shapes"),
    [("id", METRIC_SRID, 1, True), ("name", METRIC_SRID, 1, False), ("name,id", 4326, 1e-5, False)],
)
def test_width_duration_and_center_key_match_postgis(conn, key, srid, scale, shapes):
    rng = np.random.default_rng(0)
    geometries = [
        make_square(x, y) if shapes else (x, y) for x, y in (rng.uniform(0, 100, (300, 2)) * scale).tolist()
    ]
    names, days = [f"n{k:03}" for k in range(300, 0, -1)], [date(2024, 1, 1 + k % 20) for k in range(300)]
    fill_table(conn, geometries, srid, name=("text UNIQUE NOT NULL", names), day=("date", days))
    rows = cluster_and_summarize(conn, eps="6m", min_points=2, time="day", time_eps="10d", key=key)
    kind = "geography" if srid == 4326 else "geometry"
    expected = conn.execute(f"""WITH vertices AS (SELECT cluster_id, (ST_DumpPoints(geom)).geom FROM t)
        SELECT (max(day) - min(day)) * interval '1 day',
            (SELECT max(ST_Distance(p.geom::{kind}, q.geom::{kind})) FROM vertices p JOIN vertices q USING (cluster_id)
                WHERE cluster_id = t.cluster_id),
            (array_agg({key.split(",")[0]}
                ORDER BY round(ST_Distance(ST_Centroid(geom)::{kind}, center::{kind})::numeric, 5), {key}))[1]
        FROM t JOIN s USING (cluster_id) GROUP BY t.cluster_id ORDER BY t.cluster_id""")
    assert len(rows) > 10
    assert [
        (row["duration"], pytest.approx(row["width"]), row["center_key"]) for row in rows
    ] == expected.fetchall()
    assert ("center_key_2" in rows[0]) == ("," in key)


def create_legacy_summary(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    cluster_and_summarize(conn, eps=3, min_points=2)
    metadata = parse_metadata(conn.execute("SELECT obj_description('s'::regclass)").fetchone()[0])
    comment = Literal(replace(metadata, columns=None, labels=None).merge_into_comment(None)).as_string()
    conn.execute(f"ALTER TABLE s DROP width, DROP center_key; COMMENT ON TABLE s IS {comment}")


@pytest.mark.parametrize(("user_column", "width_column"), [("note", "width"), ("width", "cluster_width")])
def test_legacy_summary_gains_columns_and_keeps_user_columns(conn, user_column, width_column):
    create_legacy_summary(conn)
    conn.execute(
        f"ALTER TABLE s ADD {user_column} float8; UPDATE s SET {user_column} = 99; CREATE VIEW v AS TABLE s"
    )
    for _ in range(2):
        rows = cluster_and_summarize(conn, eps=3, min_points=2)
        assert [(row[user_column], row[width_column], row["center_key"]) for row in rows] == [
            (99, 8**0.5, 1),
            (99, 2, 5),
        ]


def test_a_role_that_cannot_add_columns_still_refreshes_an_earlier_summary(conn, as_new_role):
    create_legacy_summary(conn)
    role, other = as_new_role()
    conn.execute(f"GRANT ALL ON t, s TO {role}; DELETE FROM t WHERE id = 1")
    assert [(row["size"], "width" in row) for row in cluster_and_summarize(other, eps=3, min_points=2)] == [
        (3, False),
        (2, False),
    ]


@pytest.mark.parametrize("shapes", [False, True])
@pytest.mark.parametrize(
    ("srid", "scale", "east"), [(METRIC_SRID, 1, 0), (4326, 1e-5, 179.9995), (3857, 1, 0)]
)
def test_frame_summary_equals_table_summary(conn, url, srid, scale, east, shapes):
    points = shapely.points(np.random.default_rng(0).uniform(0, 100, (300, 2)) * scale + [east, 0])
    row_shapes = shapely.buffer(points, scale, quad_segs=1) if shapes else points
    row_shapes = shapely.transform(row_shapes, lambda xy: xy - np.outer(xy[:, 0] > 180, [360, 0]))
    row_shapes = [shape.wkt for shape in row_shapes if shape.bounds[2] - shape.bounds[0] < 180]
    count = len(row_shapes)
    fill_table(
        conn,
        [None, *row_shapes[1:]],
        srid,
        w=("int", range(count)),
        g=("text", [(None, "b")[k % 2] for k in range(count)]),
        at=("timestamp", [datetime(2024, 1, 1 + k % 9) for k in range(count)]),
    )
    options = {
        "eps": "8m",
        "weight": "w",
        "min_weight": 400,
        "group_by": "g",
        "time": "at",
        "time_eps": "5d",
        "key": "id",
    }
    frame = dbscan_db.summary(dbscan_db.labels("t", db=url, **options).iloc[::-1])
    rows = cluster_and_summarize(conn, **options)
    assert len(frame) == len(rows) > 10
    assert (frame.crs, frame.center.crs, frame.geometry.name) == (srid, srid, "outline")
    for row, frame_row in zip(
        rows, frame.astype(object).where(frame.notna(), None).to_dict("records"), strict=True
    ):
        assert [*row] == [*frame_row]
        for name, value in row.items():
            if name in ("center", "outline"):
                assert value.hausdorff_distance(frame_row[name]) < 1e-6 * scale
            else:
                assert frame_row[name] == (pytest.approx(value) if isinstance(value, float) else value)


def test_a_frames_summary_without_a_key_or_its_record():
    frame = geopandas.GeoSeries(shapely.points([(0, 0), (1, 0), (2, 0), (50, 0)]), [*"wxyz"], METRIC_SRID)
    labeled = dbscan_db.labels(frame, eps=1, min_points=2)
    assert dbscan_db.summary(labeled)[["size", "width", "center_key"]].to_numpy().tolist() == [[3, 2, "x"]]
    assert dbscan_db.summary(labeled[3:]).empty
    bare = geopandas.GeoDataFrame({"zone": [7, 7, None, 9]}, geometry=frame.to_numpy())
    assert dbscan_db.summary(bare, column="zone")["size"].tolist() == [2, 1]
    with pytest.raises(InputError, match="no label column cluster_id"):
        dbscan_db.summary(bare)
    assert dbscan_db.summary(dbscan_db.labels(np.zeros((5, 3)), eps=1)).to_numpy().tolist() == [[1, 5, 5]]


def test_an_outline_of_a_long_curve_can_be_interrupted():
    x, checks = np.arange(20_000) * 2.0, []
    surface = PLANE._replace(check=lambda: checks.append(0))
    (outline,) = surface.build_point_outlines(
        np.column_stack([x, np.sin(x / 6000) * 6000]), np.zeros(len(x), np.int64), 1
    )
    assert shapely.get_num_coordinates(outline) > 15_000
    assert len(checks) > 20


@settings(max_examples=200)
@given(
    st.lists(st.lists(_GRID_POINTS, min_size=1, max_size=30), min_size=1, max_size=3), _STEPS, st.booleans()
)
def test_a_width_is_the_greatest_distance(clusters, step, on_globe):
    surface = Surface(WGS84, True, 0) if on_globe else PLANE
    parts = [np.array(part) * float(step[0]) + (70 if on_globe else step[1]) for part in clusters]
    owner = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    expected = np.array([pdist(surface.to_cartesian(part)).max(initial=0) for part in parts])
    widths, _ = surface.compute_widths(np.concatenate(parts), owner, len(parts))
    assert widths == pytest.approx(WGS84.convert_chord_to_arc(expected) if on_globe else expected)


def test_summary_table_has_the_label_columns_name(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    options = {"eps": 3, "min_points": 2, "summary": "s", "match": "location"}
    query = "SELECT cluster_id, place_id, size FROM s ORDER BY 1"
    dbscan_db.cluster(conn, "t", column="place_id", **options)
    assert conn.execute(query).fetchall() == [(1, 1, 4), (2, 2, 2)]

    # The remaining cluster is renumbered by location, and the one that ended is kept for its note.
    conn.execute("ALTER TABLE s ADD note text; UPDATE s SET note = 'visited'")
    conn.execute("DELETE FROM t WHERE place_id = 1; UPDATE t SET place_id = NULL")
    dbscan_db.cluster(conn, "t", column="place_id", **options)
    assert conn.execute(query).fetchall() == [(1, 1, 0), (2, 2, 2)]


def test_earlier_summary_table_gains_the_label_columns_name(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    options = {"eps": 3, "min_points": 2, "summary": "s", "column": "place_id"}
    dbscan_db.cluster(conn, "t", **options)
    comment = conn.execute("SELECT obj_description('s'::regclass)").fetchone()[0]
    earlier_comment = comment.replace('"cluster_id", "place_id"', '"cluster_id"')
    assert earlier_comment != comment
    conn.execute(f"ALTER TABLE s DROP place_id; COMMENT ON TABLE s IS {Literal(earlier_comment).as_string()}")
    dbscan_db.cluster(conn, "t", **options)
    assert conn.execute("SELECT cluster_id, place_id FROM s ORDER BY 1").fetchall() == [(1, 1), (2, 2)]


def test_label_column_named_like_a_statistic_leaves_the_statistic(conn):
    fill_table(conn, SQUARE_AND_PAIR)
    dbscan_db.cluster(conn, "t", eps=3, min_points=2, column="size", summary="s")
    assert conn.execute("SELECT cluster_id, size FROM s ORDER BY 1").fetchall() == [(1, 4), (2, 2)]
    frame = dbscan_db.summary(conn, "t", column="size")
    assert frame[["cluster_id", "size"]].to_numpy().tolist() == [[1, 4], [2, 2]]


def test_summary_of_a_labeled_table_is_written_to_a_file(conn, tmp_path):
    fill_table(conn, SQUARE_AND_PAIR)
    dbscan_db.cluster(conn, "t", eps=3, min_points=2, summary="s")
    assert dbscan_db.summary(conn, "t", output=tmp_path / "s.geojson").clusters == 2
    expected = conn.execute(
        "SELECT ST_X(c), ST_Y(c) FROM s, ST_Transform(center, 4326) c ORDER BY cluster_id"
    )
    actual = geopandas.read_file(tmp_path / "s.geojson")[["center_x", "center_y"]]
    np.testing.assert_allclose(actual, expected.fetchall(), atol=1e-9)
    with pytest.raises(InputError, match="exists"):
        dbscan_db.summary(conn, "t", output=tmp_path / "s.geojson")
    with pytest.raises(InputError, match="export"):
        dbscan_db.summary(conn, "s", output=tmp_path / "other.csv")
