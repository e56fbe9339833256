"""The unit of z and the kind of edges that a source declares decide its distances."""

import json

import geopandas
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import shapely
from oracle import fill_table

import dbscan_db
from dbscan_db import InputError

FEET_WITH_Z_IN_METERS = "EPSG:2263+5703"
# With eps 1m: 3 m apart in z, then 0.9 m apart in z, then 3 feet apart in x.
POINTS = [(0, 0, 0), (0, 0, 3), (100, 0, 0), (100, 0, 0.9), (200, 0, 5), (203, 0, 5)]
EXPECTED_ROLES = ["noise"] * 2 + ["core"] * 4
OPTIONS = {"eps": "1m", "min_points": 2, "three_d": True}
# The great circle reaches latitude 67.8, so it crosses the second line. A straight edge does not.
LINES = shapely.to_wkb(shapely.from_wkt(["LINESTRING(-45 60,45 60)", "LINESTRING(0 65,0 70)"]))


def get_roles(conn):
    return [role for (role,) in conn.execute("SELECT role FROM labels ORDER BY id")]


@pytest.fixture
def frame():
    return geopandas.GeoDataFrame(geometry=shapely.points(POINTS), crs=FEET_WITH_Z_IN_METERS)


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("POINT({0} {1} {2})", {"strategy": "block"}),
        ("POINT({0} {1} {2})", {"strategy": "index"}),
        ("POINT({0} {1} {2})", {"strategy": "block", "metric": "manhattan"}),
        ("POINT({0} {1} {2})", {"strategy": "index", "metric": "manhattan"}),
        ("LINESTRING({0} 0 {2},{0} 9 {2})", {}),
    ],
)
def test_z_in_a_compound_crs_on_a_table(conn, template, options):
    conn.execute(
        "INSERT INTO spatial_ref_sys (srid, srtext) VALUES (900001, %s)",
        [pyproj.CRS(FEET_WITH_Z_IN_METERS).to_wkt("WKT1_GDAL")],
    )
    fill_table(conn, [template.format(*point) for point in POINTS], 900001)
    dbscan_db.cluster(conn, "t", into="labels", **OPTIONS, **options)
    assert get_roles(conn) == EXPECTED_ROLES


def test_z_in_a_compound_crs_on_a_frame(frame):
    assert list(dbscan_db.labels(frame, **OPTIONS).role) == EXPECTED_ROLES
    assert list(dbscan_db.labels(POINTS, crs=FEET_WITH_Z_IN_METERS, **OPTIONS).role) == EXPECTED_ROLES
    meters_with_z_in_feet = dbscan_db.labels(POINTS, crs="EPSG:32618+6360", **OPTIONS)
    assert list(meters_with_z_in_feet.role) == ["core"] * 4 + ["noise"] * 2


@pytest.mark.parametrize("suffix", ["gpkg", "parquet"])
def test_z_in_a_compound_crs_in_a_file(conn, frame, tmp_path, suffix):
    source, output = tmp_path / f"source.{suffix}", tmp_path / "out.parquet"
    write_frame = frame.to_file if suffix == "gpkg" else frame.to_parquet
    write_frame(source)
    dbscan_db.labels(source, output=output, **OPTIONS)
    labeled = geopandas.read_parquet(output)
    assert list(labeled.role) == EXPECTED_ROLES and labeled.geometry.z.equals(frame.geometry.z)
    # PostGIS has no SRID for this compound CRS, so the table gets the horizontal one.
    assert dbscan_db.load(conn, source, "t").srid == 2263
    key = "fid" if suffix == "gpkg" else "id"
    dbscan_db.cluster(conn, "t", role_column="role", **OPTIONS)
    assert [role for (role,) in conn.execute(f"SELECT role FROM t ORDER BY {key}")] == EXPECTED_ROLES


class WkbType(pa.ExtensionType):
    """Arrow writes this type as Parquet's GEOMETRY or GEOGRAPHY."""

    def __init__(self, metadata):
        self.metadata = metadata
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return json.dumps(self.metadata).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls(json.loads(serialized))


def write_lines(path, encoding, **metadata):
    values = pa.array(LINES, pa.binary())
    if encoding == "logical_type":
        table = pa.table({"route": WkbType({"crs": "OGC:CRS84"} | metadata).wrap_array(values)})
    elif encoding == "geoarrow":
        extension = {"ARROW:extension:name": "geoarrow.wkb", "ARROW:extension:metadata": json.dumps(metadata)}
        table = pa.table([values], schema=pa.schema([pa.field("route", pa.binary(), metadata=extension)]))
    else:
        geo = {"primary_column": "route", "columns": {"route": {"encoding": "WKB"} | metadata}}
        table = pa.table({"route": values}, metadata={"geo": json.dumps(geo)})
    pq.write_table(table, path, store_schema=encoding != "logical_type")
    return path


@pytest.mark.parametrize(
    ("encoding", "edges", "cluster_count"),
    [
        ("geoparquet", "planar", 0),
        ("geoparquet", "spherical", 1),
        ("geoparquet", "karney", 1),
        ("logical_type", "planar", 0),
        ("logical_type", "spherical", 1),
        ("geoarrow", "vincenty", 1),
    ],
)
def test_parquet_edge_type_determines_intersections(conn, tmp_path, encoding, edges, cluster_count):
    source = write_lines(tmp_path / "lines.parquet", encoding, edges=edges)
    result = dbscan_db.labels(source, output=tmp_path / "out.csv", intersects=True)
    assert result.clusters == cluster_count
    dbscan_db.load(conn, source, "t")
    assert dbscan_db.cluster(conn, "t", intersects=True).clusters == cluster_count


def test_spherical_edges_are_not_straightened_by_a_projection(conn, tmp_path):
    source = write_lines(tmp_path / "lines.parquet", "geoparquet", edges="spherical")
    with pytest.raises(InputError, match="edges are spherical"):
        dbscan_db.load(conn, source, "t", to_srid=3857)


def test_parquet_crs_as_an_srid(conn, tmp_path):
    source = write_lines(tmp_path / "lines.parquet", "logical_type", crs="srid:32632")
    assert dbscan_db.load(conn, source, "t").srid == 32632
