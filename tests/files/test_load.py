"""The table that `load` creates, and loading of the formats that declare their types."""

import gzip
import json
import re
import socket
import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pyproj
import pytest
import shapely

import dbscan_db
from dbscan_db import InputError
from dbscan_db.formats import read

POINTS = [shapely.Point(2600000.125, 1200000.5).wkb, shapely.Point(2600010, 1200020).wkb]
FEATURES = pa.table(
    {"name": ["Zürich", None], "zip": ["08001", "1"], "day": [date(2024, 3, 25), None], "shape": POINTS}
)


def write_layer(path, table=FEATURES, **options):
    options = {"geometry_name": "shape", "geometry_type": "Point", "crs": "EPSG:2056"} | options
    pyogrio.write_arrow(table, path, **options)
    return path


@pytest.fixture
def points(tmp_path):
    (path := tmp_path / "points.csv").write_text("id,lon,lat\n7,1,2\n3,3,4\n")
    return path


def test_command_creates_a_keyed_indexed_analyzed_table(cli, conn, points):
    process = cli("load", points, "t", "--json")
    assert (
        json.loads(process.stdout).items()
        >= {"rows": 2, "key": "id", "srid": 4326, "table": "public.t"}.items()
    )
    indexes = conn.execute(
        "SELECT string_agg(indexdef, ' ') FROM pg_indexes WHERE tablename = 't'"
    ).fetchone()[0]
    assert "gist (geom)" in indexes and "t_pkey" in indexes
    assert conn.execute("SELECT count(*) FROM pg_stats WHERE tablename = 't'").fetchone() == (4,)
    assert conn.execute("INSERT INTO t (lon) VALUES (1) RETURNING id").fetchone() == (8,)
    second_process = cli("load", points, "t")
    assert second_process.returncode == 2 and "--overwrite" in second_process.stderr


def test_a_failed_load_changes_nothing(conn, points, tmp_path):
    (bad := tmp_path / "bad.csv").write_text("lon,lat\n1,2\n500,2\n")
    dbscan_db.load(conn, points, "t")
    for table in ("t", "fresh"):
        with pytest.raises(InputError):
            dbscan_db.load(conn, bad, table, overwrite=True)
    assert conn.execute("SELECT sum(id), to_regclass('fresh') FROM t").fetchone() == (10, None)


def test_overwrite_does_not_drop_views(conn, points):
    dbscan_db.load(conn, points, "t")
    conn.execute("CREATE VIEW v AS TABLE t")
    for table, message in (("t", "view v depends"), ("v", "not a plain table")):
        with pytest.raises(InputError, match=message):
            dbscan_db.load(conn, points, table, overwrite=True)


def test_callers_rollback_undoes_the_load(conn, points):
    with conn.transaction(force_rollback=True):
        assert dbscan_db.load(conn, points, "t").rows == 2
    assert conn.execute("SELECT to_regclass('t')").fetchone() == (None,)


def test_postgis_may_be_off_the_search_path(conn, tmp_path):
    conn.execute("CREATE SCHEMA mine; SET search_path = mine")
    (path := tmp_path / "a.csv").write_text("wkt\nPOINT(1 2)\nMULTIPOINT(1 2)\n")
    assert dbscan_db.load(conn, path, "t").table == "mine.t"


def test_a_file_with_no_geometry_is_a_plain_table(conn, tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("width,height\n1.5,2\n")
    assert dbscan_db.load(conn, path, "t").geometry is None
    assert "`features`" in caplog.text


def test_decompression_stops_at_the_ratio_limit(conn, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "_RATIO_EXEMPT_BYTES", 1000)
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"v\n" * 100_000))
    with pytest.raises(InputError, match="the limit"):
        dbscan_db.load(conn, path, "t")


@pytest.mark.parametrize(
    "name", ["a.gpkg", "a.shp", "a.fgb", "a.geojson", "a.shp.zip", "it's a: b!c?.gpkg", "a!b.shp"]
)
def test_load_preserves_types_accents_and_crs(conn, tmp_path, name):
    write_layer(tmp_path / f"plain.{name.partition('.')[2]}")
    for part in list(tmp_path.iterdir()):
        part.rename(part.with_name(part.name.replace("plain", name.partition(".")[0])))
    assert dbscan_db.load(conn, tmp_path / name, "t").geometry == "geometry(Point,2056)"
    rows = conn.execute("SELECT name, zip, day::date, ST_AsBinary(geom) FROM t ORDER BY zip").fetchall()
    assert rows == [tuple(row.values()) for row in FEATURES.to_pylist()]


def test_one_of_several_layers_must_be_named(conn, tmp_path):
    write_layer(tmp_path / "a.gpkg", layer="two")
    write_layer(tmp_path / "a.gpkg", FEATURES[:1], layer="one")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("two.csv", "v\n1\n2\n")
        archive.writestr("../../one.csv", "v\n1\n")
    for name in ("a.gpkg", "b.zip"):
        with pytest.raises(InputError, match=r"two.*one.*`layer`"):
            dbscan_db.load(conn, tmp_path / name, name[0])
        assert dbscan_db.load(conn, tmp_path / name, name[0], layer="one").rows == 1


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_shapefile_without_cpg_and_prj_needs_only_srid(conn, tmp_path, encoding):
    path = write_layer(tmp_path / "a.shp", encoding=encoding)
    for suffix in (".cpg", ".prj"):
        path.with_suffix(suffix).unlink()
    with pytest.raises(InputError, match="`srid`"):
        dbscan_db.load(conn, path, "t")
    dbscan_db.load(conn, path, "t", srid=2056)
    assert conn.execute("SELECT max(name) FROM t").fetchone() == ("Zürich",)
    path.with_suffix(".dbf").unlink()
    with pytest.raises(InputError, match=r"put a\.dbf beside"):
        dbscan_db.load(conn, path, "u")


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.dbf", "a.fgb", "a.geojson", "a.shp.zip", "a.parquet"])
def test_truncated_file_is_rejected(conn, tmp_path, name):
    path, table = tmp_path / name.replace("dbf", "shp"), pa.concat_tables([FEATURES] * 500)
    if name == "a.parquet":
        pq.write_table(table, path)
    else:
        write_layer(path, table)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(InputError, match="cannot be read"):
        dbscan_db.load(conn, path, "t")


@pytest.mark.parametrize("encoding", ["utf8", "latin1"])
def test_values_do_not_depend_on_the_connections_settings(conn, tmp_path, encoding):
    values = {
        "flag": True,
        "small": -5,
        "big": 2**62,
        "single": 0.5,
        "double": 0.1,
        "day": date(1899, 12, 31),
        "naive": datetime(1969, 3, 25, 14, 0, 0, 5),
        "zoned": datetime(2024, 3, 25, 14, tzinfo=UTC),
        "name": "Zürich",
    }
    table = pa.table({name: [value, None] for name, value in (values | {"geometry": POINTS[0]}).items()})
    table = table.set_column(1, "small", table["small"].cast(pa.int8()))
    pq.write_table(table.set_column(3, "single", table["single"].cast(pa.float32())), tmp_path / "a.parquet")
    conn.execute(f"SET client_encoding = {encoding}; SET TimeZone = 'Asia/Kolkata'")
    dbscan_db.load(conn, tmp_path / "a.parquet", "t", srid=2056)
    rows = conn.execute(f"SELECT {', '.join(values)}, ST_AsBinary(geom) FROM t ORDER BY id").fetchall()
    assert rows == [(*values.values(), POINTS[0]), (None,) * 10]


def test_rows_are_preserved_across_batches(conn, tmp_path):
    rows = [(i, None if i % 7 else f"r{i}", i % 3 == 0 if i % 5 else None) for i in range(40_000)]
    columns = [pa.array(column) for column in zip(*rows, strict=True)]
    pq.write_table(pa.table(columns, ["id", "name", "flag"]), tmp_path / "a.parquet")
    dbscan_db.load(conn, tmp_path / "a.parquet", "t")
    assert conn.execute("TABLE t ORDER BY id").fetchall() == rows


@pytest.mark.parametrize(
    "times", [pa.array([1 - 2**63], pa.timestamp("us")), pa.array([-719_163], pa.date32())]
)
def test_times_before_year_one_are_rejected(conn, tmp_path, times):
    pq.write_table(pa.table({"at": times}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="Row 1, column at"):
        dbscan_db.load(conn, tmp_path / "a.parquet", "t")


def test_parquet_keeps_its_types(conn, tmp_path):
    values = {
        "lon": 1,
        "lat": Decimal("2.50"),
        "flag": True,
        "raw": b"\0\xff",
        "at": datetime(2024, 3, 25, 14, 0, 0, 5, tzinfo=UTC),
        "took": timedelta(seconds=1.5),
        "nested": {"a": [1, 2]},
        "uuid": UUID(int=5),
        "empty": "",
        "none": None,
    }
    table = pa.table(
        {name: [value, None] for name, value in (values | {"uuid": values["uuid"].bytes}).items()}
    )
    table = table.set_column(7, "uuid", table["uuid"].cast(pa.binary(16)).cast(pa.uuid()))
    pq.write_table(
        table.append_column("kind", pa.array(["a", "a"]).dictionary_encode()), tmp_path / "a.parquet"
    )
    dbscan_db.load(conn, tmp_path / "a.parquet", "t")
    assert conn.execute(
        f"SELECT {', '.join(values)}, kind, ST_AsText(geom) FROM t ORDER BY id"
    ).fetchall() == [
        (*values.values(), "a", "POINT(1 2.5)"),
        (*[None] * len(values), "a", None),
    ]


def test_load_opens_no_network_connection(conn, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.geojson"
        vrt_source = f"<OGRVRTDataSource><OGRVRTLayer name='a'><SrcDataSource>/vsicurl/{url}</SrcDataSource>"
        vrt_paths = [
            tmp_path / f"a.{suffix}" for suffix in ("vrt", "geojson", "gpkg", "shp", "fgb", "parquet")
        ]
        for path in vrt_paths:
            path.write_text(vrt_source + "</OGRVRTLayer></OGRVRTDataSource>")
        for file in (url, f"/vsicurl/{url}", *vrt_paths):
            with pytest.raises(InputError):
                dbscan_db.load(conn, file, "t")
        crs = {"type": "link", "properties": {"href": url}}
        (linked_crs_path := tmp_path / "b.json").write_text(
            json.dumps({"type": "Point", "coordinates": [1, 2], "crs": crs})
        )
        assert dbscan_db.load(conn, linked_crs_path, "t").rows == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_crs_under_another_authoritys_name_gets_its_epsg_code(conn, tmp_path):
    path = write_layer(tmp_path / "a.shp")
    path.with_suffix(".prj").write_text(pyproj.CRS("IGNF:LAMB93").to_wkt("WKT1_ESRI"))
    assert dbscan_db.load(conn, path, "t").srid == 2154


def test_a_crs_with_no_code_is_transformed(conn, tmp_path, caplog):
    path = write_layer(
        tmp_path / "a.fgb",
        crs="+proj=aeqd +lat_0=44 +lon_0=-72 +x_0=2600000 +y_0=1200000",
        SPATIAL_INDEX="NO",
    )
    assert dbscan_db.load(conn, path, "t").srid == 4326 and "transformed" in caplog.text
    assert dbscan_db.load(conn, path, "u", to_srid=32618).srid == 32618
    query = """SELECT ST_Distance(t.geom::geography, 'POINT(-72 44)'), ST_Distance(ST_Transform(t.geom, 32618), u.geom)
        FROM t JOIN u USING (id) WHERE id = 2"""
    assert conn.execute(query).fetchone() == pytest.approx((500**0.5, 0), abs=1e-4)
    with pytest.raises(InputError, match="Plain x and y cannot"):
        dbscan_db.load(conn, path, "v", srid=0, to_srid=4326)


def test_warning_about_points_at_origin_suggests_a_valid_filter(conn, tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("lon,lat\n0,0\n0,0\n0,5\n")
    dbscan_db.load(conn, path, "t")
    where = re.search(r'2 rows are at 0,0.*"(.*)"', caplog.text)[1]
    assert conn.execute(f"SELECT id FROM t WHERE {where}").fetchall() == [(3,)]


def test_published_table_is_created_manually_and_refilled_in_place(conn, points):
    conn.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    with pytest.raises(InputError, match="publication everything") as error_info:
        dbscan_db.load(conn, points, "t")
    conn.execute(str(error_info.value).partition("try again: ")[2])
    original_oid = conn.execute("SELECT 't'::regclass::oid").fetchone()
    assert dbscan_db.load(conn, points, "t").rows == 2
    with pytest.raises(InputError, match="exists"):
        dbscan_db.load(conn, points, "t")
    dbscan_db.load(conn, points, "t", overwrite=True)
    assert conn.execute("SELECT 't'::regclass::oid, count(*) FROM t").fetchone() == (*original_oid, 2)
    with pytest.raises(InputError, match="try again: DROP TABLE"):
        dbscan_db.load(conn, points, "t", srid=3857, overwrite=True)
    with conn.transaction(force_rollback=True):
        conn.execute("CREATE TABLE visits (place bigint REFERENCES t ON DELETE CASCADE)")
        with pytest.raises(InputError, match="try again: DROP TABLE"):
            dbscan_db.load(conn, points, "t", overwrite=True)
    points.write_text("lon,lat,more\n1,2,3\n")
    with pytest.raises(InputError, match="try again: DROP TABLE"):
        dbscan_db.load(conn, points, "t", overwrite=True)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "row_count", "geometry_type"),
    [
        ("chicago_assaults.csv.gz", 148_636, "Point,4326"),
        ("quakes_fiji.csv.gz", 1000, "Point,4326"),
        ("usgs_quakes_week.csv.gz", 1707, "Point,4326"),
        ("sequoia2000_ca.csv.gz", 62_556, "Point,0"),
        ("chameleon_t4_8k.csv.gz", 8000, "Point,0"),
        ("compound.csv.gz", 399, "Point,0"),
        ("liechtenstein_buildings.csv.gz", 8994, "Polygon,4326"),
        ("porto_alegre_roads.csv.gz", 15_852, "LineString,4326"),
        ("nyc_tracts_2010.csv.gz", 2166, "MultiPolygon,4326"),
        ("world_rivers.csv.gz", 461, "MultiLineString,4326"),
        ("iris.csv.gz", 150, ""),
        ("files/2011_february_us_airport_traffic.csv", 221, "Point,4326"),
        ("files/volcano_db.csv", 1571, "Point,4326"),
        *(
            (f"faults/places{suffix}", 3, "Point,4326")
            for suffix in (".kml", ".gpx", ".xlsx", ".gdb.zip", "_esri.json")
        ),
        ("faults/places.kmz", 3, "PointZ,4326"),
        ("faults/lambert93.shp", 3, "Point,2154"),
        ("faults/example-crs_vermont-custom.fgb", 1, "Polygon,4326"),
        ("faults/example_polygon_native.parquet", 4, "Polygon,4326"),
        ("faults/footprints.csv.gz", 5, "Polygon,4326"),
        ("faults/unquoted_tabs.csv", 8, "Point,4326"),
        ("files/airports.csv", 3376, "Point,4326"),
        ("files/cycle_hire_xy.csv", 742, "Point,4326"),
        ("files/world_wkt.csv", 177, "MultiPolygon,4326"),
        ("files/cycle_hire.geojson", 742, "Point,4326"),
        ("files/world.gpkg", 177, "MultiPolygon,4326"),
        ("files/ne_50m_rivers_lake_centerlines.zip", 462, "MultiLineString,4326"),
    ],
)
def test_public_files_load_with_expected_rows_and_geometry_type(
    module_url, shared_data, name, row_count, geometry_type
):
    srid = 0 if geometry_type.endswith(",0") else None
    result = dbscan_db.load(module_url, shared_data / name, "t", srid=srid, overwrite=True)
    assert (result.rows, result.geometry) == (
        row_count,
        f"geometry({geometry_type})" if geometry_type else None,
    )
