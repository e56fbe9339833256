"""Conversion of a query's or an Arrow table's values to a frame."""

from datetime import datetime
from decimal import Decimal

import geopandas
import pandas as pd
import pyarrow
import pyarrow.parquet
import pyogrio
import pytest

import dbscan_db
from dbscan_db import InputError

OPTIONS = {"eps": "300m", "min_points": 3}
LARGE_ID = 1234567890123456789
UIDS = [LARGE_ID, LARGE_ID + 1] * 4 + [None]


def to_list(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.fixture(scope="module")
def large_id_db(db):
    db.execute(f"""CREATE TABLE big AS SELECT id, uid, to_jsonb(uid) AS doc, uid + 0.5 AS amount,
            CASE WHEN id < 8 THEN timestamp '9999-01-01 00:00:00.000001' END AS at,
            ST_Point(500000 + id, 5000000, 32632)::geometry(Point, 32632) AS geom
        FROM generate_series(0, 8) id, LATERAL (SELECT CASE WHEN id < 8 THEN {LARGE_ID} + id % 2 END AS uid) u""")
    return db


@pytest.mark.parametrize("group", ["uid", "doc"])
def test_query_integers_with_null_keep_precision(large_id_db, group):
    labeled = dbscan_db.labels("big", db=large_id_db, group_by=group, **OPTIONS)
    assert to_list(labeled[group]) == UIDS and to_list(labeled.cluster_id) == [1, 2] * 4 + [None]
    assert (labeled.id.dtype, labeled.uid.dtype) == ("int64", "Int64")
    assert (labeled.amount[0], labeled["at"][0]) == (
        LARGE_ID + Decimal("0.5"),
        datetime(9999, 1, 1, 0, 0, 0, 1),
    )
    assert list(dbscan_db.summary(labeled).group_value) == UIDS[:2]
    assert list(dbscan_db.hotspots("big", db=large_id_db, group_by=group, **OPTIONS)[group]) == UIDS[:2]


@pytest.mark.parametrize(("kind", "offset"), [("int64", 0), ("uint64", 2**63)])
def test_arrow_integers_with_null_keep_precision(kind, offset):
    uids = [uid and uid + offset for uid in UIDS]
    lists = pyarrow.array([[uid] for uid in uids], pyarrow.list_(pyarrow.type_for_alias(kind)))
    table = pyarrow.table({"x": range(9), "uid": pyarrow.array(uids, kind), "list": lists})
    labeled = dbscan_db.labels(table, features="x", eps=9, min_points=3, group_by="uid")
    assert to_list(labeled.uid) == uids and to_list(labeled.cluster_id) == [1, 2] * 4 + [None]
    assert [items[0] for items in labeled.list] == uids


def test_large_cluster_ids_stay_distinct(large_id_db):
    labeled = dbscan_db.labels("big", db=large_id_db, **OPTIONS)
    assert list(dbscan_db.summary(labeled, column="uid").uid) == UIDS[:2]


@pytest.mark.parametrize(
    "rows", ["SELECT id, {} AS g FROM big WHERE false", "SELECT id, {} AS g FROM unplaced"]
)
@pytest.mark.parametrize(
    ("shape", "crs", "eps"),
    [
        ("geom", 32632, "300m"),
        ("geom::geometry(Point, 4326)", 4326, "300m"),
        ("geom::geography", 4326, "300m"),
        ("ST_Centroid(geom)", None, "300m"),
        ("ST_Centroid(geom)", None, "0.1deg"),
    ],
)
def test_query_without_geometries_keeps_crs_and_skips_rows(large_id_db, tmp_path, rows, shape, crs, eps):
    large_id_db.execute(
        "CREATE TABLE IF NOT EXISTS unplaced AS SELECT id, NULL::geometry(Point, 32632) geom FROM big"
    )
    query = rows.format(shape)
    labeled = dbscan_db.labels(query, db=large_id_db, eps=eps)
    assert labeled.crs == crs and list(labeled.role) == ["skipped"] * (9 if "unplaced" in query else 0)
    assert dbscan_db.summary(labeled).empty and dbscan_db.hotspots(query, db=large_id_db, eps=eps).empty
    assert dbscan_db.sweep(query, db=large_id_db, eps=[eps]).trials[0].clusters == 0
    for name in ("o.csv", "o.parquet", "o.geojson", "o.shp", "o.gpkg"):
        statistics = dbscan_db.labels(
            query, db=large_id_db, output=tmp_path / name, summary=f"{tmp_path}/s{name}", eps=eps
        )
        assert statistics.rows == statistics.skipped == len(labeled)
    assert geopandas.read_file(tmp_path / "o.gpkg", layer="o").crs == crs


def test_empty_shapes_keep_their_coordinate_system(db):
    assert dbscan_db.labels("SELECT 'SRID=2056;POINT EMPTY'::geometry", db=db, **OPTIONS).crs == 2056


@pytest.mark.parametrize(
    "value", ["'infinity'::date", "'0044-03-15 BC'::timestamp", "'-infinity'::timestamptz"]
)
def test_unrepresentable_value_error_names_column(large_id_db, tmp_path, value):
    query = f"SELECT id, geom, CASE WHEN id = 3 THEN {value} END AS valid_to FROM big"
    with pytest.raises(InputError, match="cannot hold a value of valid_to"):
        dbscan_db.labels(query, db=large_id_db, **OPTIONS)
    with pytest.raises(InputError, match="column valid_to"):
        dbscan_db.labels(query, db=large_id_db, output=tmp_path / "o.gpkg", **OPTIONS)


@pytest.mark.parametrize(
    "end", ["; -- it's all", ";;\n/* a; b */\n", " -- first;\n; -- last", " -- no more;", ""]
)
@pytest.mark.parametrize(
    "text", ["'; -- x'", "$a$; -- x$a$", r"substr(E'\'; -- x', 2)", """'; -- x' AS "; --" """]
)
def test_comments_may_follow_the_semicolon(db, text, end):
    labeled = dbscan_db.labels(f"SELECT 1 AS a$b$, {text}{end}", db=db, features="a$b$", eps=1)
    assert labeled.iloc[0, 1] == "; -- x"


def test_unconstrained_numeric_integers_keep_precision_in_file(large_id_db, tmp_path):
    query = "SELECT geom, uid::numeric, amount, id::numeric FROM big"
    statistics = dbscan_db.labels(
        query, db=large_id_db, output=tmp_path / "o.parquet", group_by="uid", **OPTIONS
    )
    table = pyarrow.parquet.read_table(tmp_path / "o.parquet")
    assert statistics.clusters == 2 and table["uid"].to_pylist() == UIDS
    assert table["amount"].type == table["id"].type == pyarrow.float64()
    dbscan_db.labels(query, db=large_id_db, output=tmp_path / "o.gpkg", **OPTIONS)
    assert pyogrio.read_arrow(tmp_path / "o.gpkg", layer="o")[1]["uid"].to_pylist() == UIDS
