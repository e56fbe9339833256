"""The source interface: dispatch, payloads, keys and times on tables, queries, files and frames."""

import datetime
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import psycopg
import pytest
import shapely
import sqlalchemy

import dbscan_db
from dbscan_db import InputError
from dbscan_db.engine.request import Request
from dbscan_db.sources import classify_source, open_source

NEAR = {"eps": 5, "min_points": 2}


@pytest.fixture
def points(conn):
    conn.execute("""
        CREATE TABLE t AS SELECT id, chr(ascii('f') - id) AS name, id % 2 AS kind,
            ST_SetSRID(ST_Point(500000 + id, 5e6), 32632)::geometry(Point, 32632) AS geom
        FROM generate_series(1, 4) id;
        ALTER TABLE t ADD PRIMARY KEY (id)
    """)


@pytest.mark.parametrize(
    ("source", "db", "expected"),
    [
        ("crimes", "url", "table"),
        ("public.zip", "url", "table"),
        ('"a.csv"', "url", "table"),
        (sqlalchemy.table("t"), "url", "table"),
        ("SELECT * FROM t -- a.csv", "url", "query"),
        (sqlalchemy.select(sqlalchemy.table("t")), "url", "query"),
        ("census.zip", "url", "table"),
        ("data/a.CSV", "url", "file"),
        ("a.kml", None, "file"),
        (Path("crimes"), "url", "file"),
        (pd.DataFrame({"subquery": [1]}), "url", "frame"),
    ],
)
def test_sources_are_classified(source, db, expected):
    assert classify_source(source, db) == expected


@pytest.mark.parametrize("payload", [None, "frame", "text", "GeoJSON"])
@pytest.mark.parametrize("source", ["t", "SELECT * FROM t ORDER BY id"])
def test_ids_follow_the_key_and_select_native_values(points, url, source, payload):
    request = Request.from_options(key="name", group_by="KIND", **NEAR)
    with open_source(source, url, request, purpose="A test", payload=payload) as rows:
        ids = rows.problem.rows.ids[[3, 0, 0]]
        assert (rows.key_names, rows.group_names) == (["name"], ["kind"])
        assert rows.problem.rows.group.tolist() == [0, 1, 0, 1]
        assert rows.read_texts(None, ids) == ["e", "b", "b"]
        assert rows.read_values("kind", ids) == [1, 0, 0]
        if payload == "frame":
            assert rows.read_frame(["id"], ids)["id"].tolist() == [1, 4, 4]
        elif payload:
            assert [*map(int, rows.read_layer(payload, ["id"], ids).table[0].to_pylist())] == [1, 4, 4]


@pytest.mark.parametrize("payload", [None, "frame", "Parquet"])
def test_query_runs_once_and_keeps_its_order(points, conn, url, payload):
    query = (
        "SELECT *, set_config('test.rows', current_setting('test.rows') || id, false) FROM t ORDER BY id DESC"
    )
    conn.execute("SET test.rows = ''")
    request = Request.from_options(group_by="kind", where="set_config <> ''", **NEAR)
    with open_source(query, conn, request, purpose="A test", payload=payload) as rows:
        assert (rows.problem.rows.axes[0] - 500000).tolist() == [4, 3, 2, 1]
        if payload:
            assert max(map(len, rows.read_texts("set_config", np.arange(4)))) == 4


@pytest.mark.parametrize("in_transaction", [False, True])
def test_table_payload_is_read_in_the_snapshot(points, conn, url, in_transaction):
    with psycopg.connect(url) as reader:
        reader.execute("SELECT")
        db = reader if in_transaction else url
        with open_source("t", db, Request.from_options(**NEAR), purpose="A test", payload="frame") as rows:
            conn.execute("UPDATE t SET kind = 9; DELETE FROM t WHERE id = 1")
            assert rows.read_frame()["kind"].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("source", ["t", "keyless", "grouped"])
def test_labels_need_no_write_access(points, conn, url, source):
    conn.execute("CREATE TABLE keyless AS TABLE t; CREATE VIEW grouped AS SELECT DISTINCT * FROM t")
    read_only = psycopg.conninfo.make_conninfo(url, options="-c default_transaction_read_only=on")
    key = "id" if source == "grouped" else None
    labeled = dbscan_db.labels(source, db=read_only, key=key, group_by="kind", **NEAR)
    assert labeled["cluster_id"].tolist() == [1, 2, 1, 2] and labeled.crs == 32632


def test_key_of_a_query_is_unique_under_its_collation(points, conn, url):
    conn.execute("CREATE EXTENSION citext")
    query = "SELECT geom, (ARRAY['a', 'b', 'A', 'c'])[id]::citext AS name FROM t"
    for verb in (dbscan_db.labels, dbscan_db.sweep):
        with pytest.raises(InputError, match=r"(?i)value a more than once"):
            verb(query, db=url, key="name", **NEAR)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([["2025-03", " ", None]], "2025-03-01"),
        ([["2025-03-01T10:00+02:00", "", None]], "2025-03-01T08:00"),
        ([[datetime.date(2025, 3, 1)] * 3, [datetime.time(1, 12, 30), None, None]], "2025-03-01T01:12:30"),
        ([["1960-03-01", None, "1960-03-01"], [54, 54, np.nan]], "1960-03-01T00:54"),
        ([["2025", "2025", ""], ["03", None, "03"]], "2025-03-01"),
        ([[2024] * 3, [2] * 3, [29] * 3, [23, None, 1], [59, 1, None]], "2024-02-29T23:59"),
    ],
)
def test_time_parts_are_combined_and_missing_ones_skip_the_row(parts, expected):
    frame = pd.DataFrame({f"p{index}": part for index, part in enumerate(parts)})
    request = Request.from_options(features="v", time=",".join(frame.columns), time_eps="1d", eps=1)
    with open_source(frame.assign(v=0), None, request, purpose="A test") as source:
        rows = source.problem.rows
    assert rows.skipped.tolist() == [1, 2]
    assert np.datetime64("2000-01-01", "us") + rows.time[0] == np.datetime64(expected)


@pytest.mark.parametrize(
    "parts",
    [
        ["today"],
        ["2025-13"],
        ["2025-01-01", 2400],
        ["2025-01-01", "1:60"],
        ["2025-01-01", -1],
        [2025, 2, 30],
        [2025, 1.5, 1],
        [np.inf, 1, 1],
    ],
)
def test_impossible_time_is_refused(parts):
    frame = pd.DataFrame({f"p{index}": [part] for index, part in enumerate(parts)})
    with pytest.raises(InputError, match=r"Row 1 .* impossible date or time"):
        dbscan_db.labels(frame.assign(v=0), features="v", eps=1, time=",".join(frame.columns), time_eps="1d")


def test_frame_keeps_its_index_and_odd_columns_in_a_file(tmp_path):
    shapes = shapely.points([[0, 0], [1, 1]])
    columns = {
        "mixed": [1, "a"],
        "kind": pd.Categorical(["x", None]),
        7: None,
        "other": geopandas.array.from_shapely(shapes),
    }
    frame = geopandas.GeoDataFrame(columns, geometry=shapes, crs=2056, index=pd.Index([5, 6], name="site"))
    dbscan_db.labels(frame, output=tmp_path / "out.gpkg", **NEAR)
    written = geopandas.read_file(tmp_path / "out.gpkg", layer="out")
    assert written.crs == 2056 and written["7"].isna().all()
    assert written.loc[0, ["site", "mixed", "kind", "other"]].tolist() == [5, "1", "x", "POINT (0 0)"]


@pytest.mark.parametrize("suffix", [".csv", ".geojson"])
def test_query_may_give_its_geometry_as_text(points, url, tmp_path, suffix):
    query = "SELECT id, ST_AsEWKT(geom) AS shape FROM t"
    result = dbscan_db.labels(query, db=url, geom="shape", output=tmp_path / f"out{suffix}", **NEAR)
    assert (result.clusters, result.core) == (1, 4)


@pytest.mark.parametrize("payload", [None, "frame", "text"])
def test_query_times_are_exact_with_every_payload(points, url, payload):
    query = (
        "SELECT geom, CASE WHEN id > 1 THEN timestamptz '2000-01-01 01:00:00.000001+01' END AS seen FROM t"
    )
    request = Request.from_options(time="seen", time_eps="1h", **NEAR)
    with open_source(query, url, request, purpose="A test", payload=payload) as rows:
        assert (rows.time_type, rows.problem.rows.time.tolist()) == ("timestamptz", [1, 1, 1])
