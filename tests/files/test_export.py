"""`export` writes files that `load` and other programs read back, and replaces none without `overwrite`."""

import csv
import json
import random
import sqlite3
from contextlib import closing, nullcontext
from datetime import date, timedelta
from types import SimpleNamespace
from xml.etree import ElementTree

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
from oracle import fill_table

import dbscan_db
from dbscan_db import InputError
from dbscan_db.formats.layer import Layer
from dbscan_db.formats.write import write_layer
from dbscan_db.progress import use_listener
from dbscan_db.sources import fetch

SUFFIXES = ["csv", "tsv", "csv.gz", "gpkg", "geojson", "fgb", "shp", "zip", "parquet"]


@pytest.fixture
def places_table(conn):
    conn.execute("""
        CREATE TABLE places (id int PRIMARY KEY, name text, zip text, size float8, day date, geom geometry(Point, 4326));
        INSERT INTO places VALUES
            (2, E'Zürich, "Łódź"\\n;', '08001', -1.5, '2024-03-25', ST_SetSRID(ST_Point(8.123456789012345, 47.1), 4326)),
            (1, NULL, '1', NULL, NULL, ST_SetSRID(ST_Point(8.1234, 47.1), 4326)),
            (3, 'far', '2', 2.25, '1999-01-02', ST_SetSRID(ST_Point(-0.00012345678901234567, 1), 4326)),
            (4, 'nowhere', '3', 0, NULL, NULL)""")


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip_preserves_rows(conn, places_table, tmp_path, suffix):
    (directory := tmp_path / "a!b").mkdir()
    assert dbscan_db.export(conn, "places", directory / f"o!.{suffix}").rows == 4
    assert dbscan_db.load(conn, directory / f"o!.{suffix}", "back").geometry == "geometry(Point,4326)"
    query = "SELECT id, name, zip, size, day::date, ST_AsEWKB(geom) FROM {} ORDER BY id"
    assert conn.execute(query.format("back")).fetchall() == conn.execute(query.format("places")).fetchall()
    assert {path.name.partition(".")[0] for path in directory.iterdir()} == {"o!"}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "geometries",
    [
        ["POINT Z (2600000 1200000 5)"],
        [
            "LINESTRING Z (2600000 1200000 5,2600001 1200000 6)",
            "MULTILINESTRING Z ((2600000 1200000 1,2600002 1200000 2))",
        ],
    ],
)
def test_round_trip_preserves_projected_3d_coordinates(conn, tmp_path, suffix, geometries):
    conn.execute("CREATE TABLE t AS SELECT ST_GeomFromText(unnest(%s::text[]), 2056) AS shape", [geometries])
    dbscan_db.export(conn, "t", tmp_path / f"o.{suffix}")
    srid = 4326 if suffix == "geojson" else 2056
    assert dbscan_db.load(conn, tmp_path / f"o.{suffix}", "back").srid == srid
    query = "SELECT ST_AsText(ST_Multi(ST_Transform({}, %s)), 7) FROM {} ORDER BY 1"
    actual, expected = (
        conn.execute(query.format(*names), [srid]).fetchall() for names in (("geom", "back"), ("shape", "t"))
    )
    assert actual == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_exports_all_column_types_and_an_empty_table(conn, places_table, tmp_path, suffix):
    conn.execute("""
        SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata';
        CREATE VIEW v AS SELECT true AS flag, 1::int2 AS "Small", 2 AS small, 1.25::numeric(5, 2) AS price, 'x' AS fid,
            12345678901234567890::numeric(20) AS code, timestamptz '2024-03-25 12:00Z' AS at, ARRAY[1, 2] AS list,
            '{"a": 1}'::jsonb AS more, gen_random_uuid() AS uuid, interval '1 day' AS took, '[1]' AS word,
            'POINT(3 4)'::geometry AS other, 'POINT(1 2)'::geography AS place;
        CREATE TABLE empty AS TABLE places WITH NO DATA""")
    with pytest.raises(InputError, match="`geom`"):
        dbscan_db.export(conn, "v", tmp_path / f"v.{suffix}")
    dbscan_db.export(conn, "v", tmp_path / f"v.{suffix}", geom="place")
    dbscan_db.load(conn, tmp_path / f"v.{suffix}", "back")
    actual = conn.execute("""SELECT flag, price::float8, code::text, at::timestamptz = '2024-03-25 12:00Z',
        list::jsonb, word, other, ST_AsEWKT(geom) FROM back""").fetchone()
    assert actual == (
        True,
        1.25,
        "12345678901234567890",
        True,
        [1, 2],
        "[1]",
        "POINT(3 4)",
        "SRID=4326;POINT(1 2)",
    )
    assert dbscan_db.export(conn, "empty", tmp_path / f"empty.{suffix}").rows == 0
    assert (tmp_path / f"empty.{suffix}").stat().st_size


@pytest.mark.parametrize("suffix", ["csv", "gpkg", "fgb", "shp"])
@pytest.mark.parametrize("geometry", ["POINT M (1 2 3)", "LINESTRING ZM (1 2 3 4,5 6 7 8)"])
def test_round_trip_preserves_m_values(conn, tmp_path, suffix, geometry):
    conn.execute("CREATE TABLE t AS SELECT 1 AS id, ST_GeomFromText(%s, 4326) AS geom", [geometry])
    dbscan_db.export(conn, "t", tmp_path / f"o.{suffix}")
    dbscan_db.load(conn, tmp_path / f"o.{suffix}", "back")
    assert conn.execute("SELECT ST_AsText(geom) FROM back").fetchone() == (geometry,)


@pytest.mark.parametrize("sql_type", ["float4", "float8", "numeric"])
def test_integral_floats_stay_floats_in_geojson(conn, tmp_path, sql_type):
    conn.execute(
        f"CREATE TABLE t AS SELECT k::{sql_type} AS v, ST_SetSRID(ST_Point(k, 0), 4326) AS geom "
        "FROM generate_series(-1, 1) k"
    )
    dbscan_db.export(conn, "t", tmp_path / "o.geojson")
    assert dbscan_db.load(conn, tmp_path / "o.geojson", "u").columns["v"] == "double precision"
    assert conn.execute("SELECT v FROM u ORDER BY v").fetchall() == [(-1,), (0,), (1,)]


def test_geojson_is_strict_json_for_nan_curves_and_control_characters(conn, tmp_path):
    geometries = {
        "0101000000000000000000F03F000000000000F87F": None,  # POINT(1 NaN)
        "POINT M (1 2 3)": "Point",
        "CIRCULARSTRING(0 0,1 1,2 0)": "LineString",
        "MULTIPOINT(EMPTY,1 2)": "MultiPoint",
        "GEOMETRYCOLLECTION(POINT(1 2))": "GeometryCollection",
        "GEOMETRYCOLLECTION(GEOMETRYCOLLECTION(POINT(1 2)),LINESTRING(0 0,1 1))": "GeometryCollection",
    }
    conn.execute(
        r"""CREATE TABLE t AS SELECT 'NaN'::float8 AS p, E'\\"\n\1\2' AS g, E'{"a":\n1}'::json AS j,
            unnest(%s::text[])::geometry AS geom""",
        [list(geometries)],
    )
    dbscan_db.export(conn, "t", tmp_path / "o.geojson")
    features = json.loads((tmp_path / "o.geojson").read_text(), parse_constant=pytest.fail)["features"]
    assert [feature["geometry"] and feature["geometry"]["type"] for feature in features] == list(
        geometries.values()
    )
    assert features[0]["properties"] == {"p": None, "g": '\\"\n\1\2', "j": {"a": 1}}
    assert len(pyogrio.read_arrow(tmp_path / "o.geojson")[1]) == len(geometries)


@pytest.mark.parametrize("suffix", ["csv", "geojson", "gpkg", "parquet"])
def test_no_row_is_lost_between_blocks(conn, places_table, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(fetch, "_BLOCK_BYTES", 1)
    conn.execute("CREATE VIEW v AS SELECT chr(65279) || id AS marked, name, geom FROM places")
    dbscan_db.export(conn, "v", tmp_path / f"o.{suffix}")
    dbscan_db.load(conn, tmp_path / f"o.{suffix}", "back")
    assert not conn.execute("TABLE v EXCEPT SELECT marked, name, geom FROM back").fetchall()


def test_failure_during_copy_leaves_callers_transaction_usable(conn, tmp_path):
    conn.execute("""CREATE VIEW v AS SELECT date 'infinity' AS day, repeat('x', 1000) AS v, ST_Point(i, 0) AS geom
        FROM generate_series(1, 50000) i""")
    with conn.transaction():
        for suffix in ("gpkg", "parquet"):
            with pytest.raises(InputError, match=r"cannot hold(?!.*Row #)"):
                dbscan_db.export(conn, "v", tmp_path / f"o.{suffix}")
            assert conn.execute("SELECT 1").fetchone() == (1,)


def test_csv_escapes_spreadsheet_formulas(conn, tmp_path):
    texts = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"]
    conn.execute('CREATE TABLE t AS SELECT unnest(%s::text[]) AS "=name", -1 AS n', [[*texts, "a=b", "a;=1"]])
    dbscan_db.export(conn, "t", tmp_path / "o.csv")
    expected = [*(f"'{text}" for text in texts), "a=b", "a;=1"]
    assert read_csv(tmp_path / "o.csv") == [{"'=name": text, "n": "-1"} for text in expected]
    assert '"a;=1"' in (tmp_path / "o.csv").read_text(encoding="utf-8")


def test_round_trip_with_many_batches_and_a_long_row(conn, tmp_path):
    conn.execute("""CREATE TABLE t AS SELECT i, repeat('x', CASE i WHEN 9 THEN 9000000 ELSE 500 END) AS v,
        CASE WHEN i % 3 > 0 THEN int4send(i) END AS raw, ST_Point(i, 0) AS geom FROM generate_series(1, 40000) i""")
    dbscan_db.export(conn, "t", tmp_path / "o.parquet")
    dbscan_db.load(conn, tmp_path / "o.parquet", "back", srid=0)
    assert not conn.execute("TABLE t EXCEPT SELECT i, v, raw, geom FROM back").fetchall()


def test_exports_labels_from_a_column_or_a_table(cli, conn, places_table, tmp_path):
    with pytest.raises(InputError, match="no label column cluster_id"):
        dbscan_db.export(conn, "places", tmp_path / "a.csv", column="cluster_id")
    dbscan_db.cluster(conn, "places", eps="1km", min_points=2, into="labels")
    dbscan_db.cluster(conn, "places", eps="1m", min_points=1)
    dbscan_db.export(conn, "places", tmp_path / "a.csv", column="cluster_id")
    assert [row["cluster_id"] for row in read_csv(tmp_path / "a.csv")] == ["1", "2", "3", ""]

    process = cli("export", "places", tmp_path / "b.gpkg", "--into", "labels", "--json")
    assert json.loads(process.stdout)["rows"] == 4
    actual = pyogrio.read_arrow(tmp_path / "b.gpkg", layer="b")[1].to_pydict()
    assert (actual["cluster_id"], actual["cluster_id_2"]) == ([1, 1, None, None], [1, 2, 3, None])
    assert actual["role"] == ["core", "core", "noise", "skipped"]

    conn.execute("CREATE TABLE other AS TABLE places")
    for table, into, message in (
        ("other", "labels", r"labels of public\.places"),
        ("places", "other", "`into`"),
    ):
        with pytest.raises(InputError, match=message):
            dbscan_db.export(conn, table, tmp_path / "c.csv", into=into)


def test_existing_file_or_sidecar_requires_overwrite(conn, places_table, tmp_path):
    for existing_name, name in (("a.csv", "a.csv"), ("b.qix", "b.shp")):
        (tmp_path / existing_name).write_text("original")
        with pytest.raises(InputError, match="`overwrite`"):
            dbscan_db.export(conn, "places", tmp_path / name)
        assert (tmp_path / existing_name).read_text() == "original"
        dbscan_db.export(conn, "places", tmp_path / name, overwrite=True)
    assert len(read_csv(tmp_path / "a.csv")) == 4 and not (tmp_path / "b.qix").exists()


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("o.csv", "1 / (id - 3), geom", "division by zero"),
        ("o.gpkg", "1 / (id - 3), geom", "division by zero"),
        ("o.gpkg", "date 'infinity', geom", "cannot hold"),
        ("o.parquet", "date 'infinity', geom", "cannot hold"),
        ("o.shp", "CASE id WHEN 1 THEN geom ELSE ST_Buffer(geom, 1) END", "cannot hold"),
        ("o.shp", "repeat('é', 200), geom", "cannot hold"),
        ("o.fgb", "CASE id WHEN 1 THEN geom ELSE ST_Force3D(geom) END", "cannot hold"),
        ("o.fgb", "id", "no geometry"),
        ("o.gpkg", "ST_SetSRID(geom, 4325 + id)", "mixes the SRIDs"),
        ("o.xlsx", "geom", "format"),
    ],
)
def test_a_failed_export_leaves_the_old_file(conn, places_table, tmp_path, name, columns, message):
    conn.execute(f"CREATE VIEW v AS SELECT {columns} FROM places")
    (tmp_path / name).write_text("original")
    with pytest.raises(InputError, match=message):
        dbscan_db.export(conn, "v", tmp_path / name, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_missing_directory_raises_input_error(conn, places_table, tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        dbscan_db.export(conn, "places", tmp_path / "nowhere" / "o.csv")


def test_measures_are_exported_with_the_labels(conn, url, tmp_path):
    fill_table(conn, [0, 1, 2, 3, 50, 51, 52, 53])
    dbscan_db.cluster(url, "t", method="hdbscan", min_cluster_size=3, into="o")
    dbscan_db.export(url, "t", tmp_path / "t.csv", into="o")
    assert {"cluster_id", "role", "strength"} < set(
        (tmp_path / "t.csv").read_text().splitlines()[0].split(",")
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip_of_random_rows_is_exact(db, tmp_path, suffix):
    rng, is_exact = random.Random(suffix), suffix not in ("shp", "zip")  # a Shapefile keeps 15 decimals

    def generate_row(key):
        line = shapely.LineString([(rng.uniform(-180, 180), rng.uniform(-90, 90)) for _ in range(3)])
        values = (
            rng.randint(-(10**17), 10**17),
            rng.uniform(-1, 1) * 10.0 ** rng.randint(-300, 300) if is_exact else rng.randint(-999, 999) / 8,
            "a" + "".join(rng.choices("\",;\t\n\\'é人 {1", k=rng.randint(0, 9))) + "z",
            date(1900, 1, 1) + timedelta(rng.randint(0, 70_000)),
            rng.random() < 0.5,
            line.wkb,
        )
        return key, *(None if rng.random() < 0.1 else value for value in values)

    rows = list(map(generate_row, range(300)))
    db.execute("""DROP TABLE IF EXISTS t; CREATE TABLE t (id int PRIMARY KEY, whole int8, part float8, word text,
        day date, flag bool, geom geometry(LineString, 4326))""")
    db.cursor().executemany("INSERT INTO t VALUES (%s, %s, %s, %s, %s, %s, ST_GeomFromWKB(%s, 4326))", rows)
    dbscan_db.export(db, "t", tmp_path / f"o.{suffix}")
    dbscan_db.load(db, tmp_path / f"o.{suffix}", "back", overwrite=True)
    query = "SELECT id, whole, part, word, day::date, flag, ST_AsBinary(geom) FROM back ORDER BY id"
    assert db.execute(query).fetchall() == rows


def test_geojson_from_a_custom_srid_is_lon_lat_and_counterclockwise(conn, tmp_path):
    conn.execute("""
        INSERT INTO spatial_ref_sys (srid, proj4text) VALUES (900001, '+proj=aeqd +lat_0=44 +lon_0=-72 +datum=WGS84');
        CREATE TABLE t AS SELECT 'SRID=900001;POLYGON((0 0,0 900,900 0,0 0))'::geometry AS geom""")
    dbscan_db.export(conn, "t", tmp_path / "o.geojson")
    ring = shapely.from_geojson((tmp_path / "o.geojson").read_text()).geoms[0].exterior
    assert ring.is_ccw and ring.coords[0] == pytest.approx((-72, 44))


def test_shapefile_truncates_names_and_warns_of_lost_digits(conn, tmp_path, caplog):
    conn.execute("""CREATE TABLE t AS SELECT 1.234e-18::float8 AS "人口密度の値", 2 AS "人口密度の数",
        'SRID=4326;POINT(1 2)'::geometry AS geom""")
    dbscan_db.export(conn, "t", tmp_path / "o.shp")
    assert list(dbscan_db.load(conn, tmp_path / "o.shp", "back").columns) == ["id", "人口密", "人口_2"]
    assert "1.234e-18 lose digits" in caplog.text


@pytest.mark.parametrize(
    ("geometry", "geometry_type", "edges"),
    [
        ("'LINESTRING(0 0,50 50)'::geography", "LineString", "spherical"),
        ("'POINT ZM (1 2 3 4)'::geometry", "Point Z", "planar"),
        ("'CIRCULARSTRING(0 0,1 1,2 0)'::geometry", "LineString", "planar"),
    ],
)
def test_geoparquet_follows_its_specification(conn, tmp_path, caplog, geometry, geometry_type, edges):
    conn.execute(f"CREATE TABLE t AS SELECT {geometry} AS geom")
    dbscan_db.export(conn, "t", tmp_path / "o.parquet")
    table = pq.read_table(tmp_path / "o.parquet")
    metadata = json.loads(table.schema.metadata[b"geo"])["columns"]["geom"]
    actual = shapely.from_wkb(table[0][0].as_py())
    assert (metadata["geometry_types"], metadata["edges"], actual.has_m) == ([geometry_type], edges, False)
    assert actual.geom_type == geometry_type.split()[0] and ("left out" in caplog.text) == (edges == "planar")


def test_csv_from_a_latin1_database(server_url, tmp_path):
    with psycopg.connect(server_url, autocommit=True) as admin:
        name = f"dbscan_db_test_latin1_{tmp_path.parent.name.replace('-', '_')}"
        admin.execute(f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
        try:
            with closing(psycopg.connect(server_url, dbname=name, autocommit=True)) as conn:
                conn.execute("CREATE EXTENSION postgis; CREATE TABLE t AS SELECT '=é' AS v")
                dbscan_db.export(conn, "t", tmp_path / "o.csv")
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    assert read_csv(tmp_path / "o.csv") == [{"v": "'=é"}]


def test_a_read_only_role_in_read_only_transactions_can_export(conn, places_table, as_new_role, tmp_path):
    dbscan_db.cluster(conn, "places", eps="1km", min_points=2, into="labels")
    role, reader = as_new_role()
    conn.execute(f"GRANT SELECT ON places, labels TO {role}")
    reader.execute("SET default_transaction_read_only = on")
    assert dbscan_db.export(reader, "places", tmp_path / "o.gpkg", into="labels").rows == 4


def test_full_temporary_directory_raises_input_error(conn, places_table, tmp_path, monkeypatch):
    """GDAL leaves a truncated FlatGeobuf there, and reports no error."""
    dbscan_db.export(conn, "places", tmp_path / "a.fgb")
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=0))
    with pytest.raises(InputError, match=r"temporary directory .* is full"):
        dbscan_db.load(conn, tmp_path / "a.fgb", "t")
    with pytest.raises(InputError, match=r"temporary directory .* is full"):
        write_layer(Layer(pa.table({"v": [1]})), tmp_path / "b.gpkg")
    assert [path.name for path in tmp_path.iterdir()] == ["a.fgb"]


def test_ctrl_c_while_gdal_writes_leaves_no_file(tmp_path):
    def raise_interrupt(rows):
        raise KeyboardInterrupt

    with use_listener(lambda *step: nullcontext(raise_interrupt)), pytest.raises(KeyboardInterrupt):
        write_layer(Layer(pa.table({"v": range(70_000)})), tmp_path / "o.gpkg")
    assert not list(tmp_path.iterdir())


def test_a_geopackage_has_styled_layers_for_labels_outlines_and_centers(conn, places_table, tmp_path):
    dbscan_db.cluster(conn, "places", eps="1km", min_points=2, column='a"<b', summary="s")
    dbscan_db.export(conn, "places", path := tmp_path / "o.gpkg", summary="s")
    assert pyogrio.list_layers(path).tolist()[:3] == [
        ["o", "Point"],
        ["outlines", "MultiPolygon"],
        ["centers", "Point"],
    ]
    with closing(sqlite3.connect(path)) as file:
        styles = dict(file.execute("SELECT f_table_name, styleQML FROM layer_styles WHERE useAsDefault"))
    filters = {
        name: [rule.get("filter") for rule in ElementTree.XML(qml).iter("rule")]
        for name, qml in styles.items()
    }
    assert filters == {
        "o": ['"a""<b" IS NOT NULL', '"a""<b" IS NULL'],
        **{name: ['"cluster_id" IS NOT NULL'] for name in ("outlines", "centers")},
    }
    with pytest.raises(InputError, match="`summary`"):
        dbscan_db.export(conn, "places", tmp_path / "o.csv", summary="s")


def test_data_layer_precedes_layer_styles(conn, places_table, tmp_path, caplog):
    dbscan_db.cluster(conn, "places", eps="1km", min_points=2)
    dbscan_db.export(conn, "places", path := tmp_path / "o.gpkg")
    assert pyogrio.list_layers(path)[:, 0].tolist() == ["o", "layer_styles"]  # readers default to the first
    caplog.clear()
    assert dbscan_db.load(conn, path, "back").rows == 4 and "layer" not in caplog.text
