"""`labels` on each kind of source."""

import ast
import datetime
import inspect

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import sqlalchemy
from geoalchemy2 import Geometry
from oracle import fill_table

import dbscan_db
from dbscan_db import Error, InputError

LON = [0, 0.0008, 0, 0.0016, 10, 10.0016]
LAT = [0, 0, 60, 60, 0, 0]
EXPECTED_IDS = [1, 1, 2, 2, None, None]


def get_cluster_ids(labeled):
    return [None if value is pd.NA else value for value in labeled.cluster_id]


@pytest.fixture
def gdf():
    shapes = shapely.points(LON, LAT)
    return geopandas.GeoDataFrame(
        {"name": list("abcdef")}, geometry=shapes, crs=4326, index=[9, 3, 3, 7, 1, 0]
    )


def test_returns_copy_with_same_order_and_index(gdf):
    before = gdf.copy()
    labeled = dbscan_db.labels(gdf, eps="100m", min_points=2)
    assert (get_cluster_ids(labeled), labeled.cluster_id.dtype) == (EXPECTED_IDS, "Int64")
    assert list(labeled.role) == ["core"] * 4 + ["noise"] * 2
    assert labeled.drop(columns=["cluster_id", "role"]).equals(before) and gdf.equals(before)
    assert labeled.crs == gdf.crs


@pytest.mark.parametrize(
    "source",
    [
        lambda gdf: (gdf.geometry, {}),
        lambda gdf: (gdf.to_crs(3857), {}),
        lambda gdf: (gdf.to_crs("+proj=moll"), {}),
        lambda gdf: (gdf.set_geometry(shapely.multipoints(gdf.geometry.to_numpy()[:, None]), crs=4326), {}),
        lambda gdf: (pd.DataFrame({"lon": LON, "lat": LAT}), {"x": "lon", "y": "lat", "crs": 4326}),
        lambda gdf: (pd.DataFrame({"shape": list(gdf.geometry)}), {"crs": "EPSG:4326"}),
        lambda gdf: (np.c_[LON, LAT], {"crs": 4326}),
        lambda gdf: (list(gdf.geometry), {"crs": 4326}),
    ],
)
def test_every_kind_of_source_is_measured_in_meters(gdf, source):
    rows, options = source(gdf)
    assert get_cluster_ids(dbscan_db.labels(rows, eps="100m", min_points=2, **options)) == EXPECTED_IDS


def test_array_columns_are_features():
    labeled = dbscan_db.labels([[0, 0, 0], [0, 0, 1], [0, 0, 5], [np.nan, 0, 0]], eps=1, min_points=2)
    assert list(labeled.role) == ["core", "core", "noise", "skipped"]


def test_empty_frame_gets_output_columns(gdf):
    labeled = dbscan_db.labels(gdf.iloc[:0], method="hdbscan")
    assert (len(labeled), list(labeled.columns[-3:])) == (0, ["cluster_id", "role", "strength"])


def test_key_determines_cluster_numbering(gdf):
    labeled = dbscan_db.labels(
        gdf.assign(k=[5, 6, 1, 2, 0, 3]), eps="100m", min_points=2, key="k", column="c"
    )
    assert list(labeled.c.fillna(0)) == [2, 2, 1, 1, 0, 0]


def test_rows_at_origin_log_warning(caplog):
    dbscan_db.labels([[0, 0]] * 4 + [[8, 47]], crs=4326, eps="1m")
    assert "Many rows are at 0,0" in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        ({"eps": 100}, "ambiguous"),
        ({"where": "true"}, "pass only the rows"),
        ({"into": "t"}, "`into` applies only"),
        ({"predicate": "true"}, "`predicate` applies only"),
        ({"group_by": "nam"}, "no column nam .* one of name"),
        ({"time": "name", "time_eps": "1d"}, "has 'a' in name"),
        ({"time": "day", "time_eps": "1m"}, "is minutes, and day holds whole days"),
        ({"weight": "name", "min_weight": 1}, "needs numbers"),
        ({"weight": "debt", "min_weight": 1}, "Row 2 of the frame has a negative weight"),
        ({"crs": 3857}, "coordinate system of its own"),
        ({"x": "debt", "y": "far", "crs": 4326}, "Row 1 of the frame lies outside"),
        ({"min_area": "1ha"}, "no area"),
    ],
)
def test_invalid_options_raise_input_error(gdf, options, message):
    gdf = gdf.assign(day=datetime.date(2024, 1, 1), debt=[0, -1, 0, 0, 0, 0], far=91)
    with pytest.raises(InputError, match=message):
        dbscan_db.labels(gdf, **{"eps": "100m"} | options)


@pytest.mark.parametrize(
    "source, message",
    [("crimes", "needs `db`"), ({"x": [1]}, "A dict like this"), (None, "argument is missing")],
)
def test_unsupported_source_raises_input_error(source, message):
    with pytest.raises(InputError, match=message):
        dbscan_db.labels(source, eps=1)


def test_cluster_error_recommends_labels_for_frame_or_query(gdf, conn):
    for arguments in ([gdf], [conn, gdf], [conn, "SELECT * FROM t"]):
        with pytest.raises(InputError, match=r"(call dbscan_db\.|use )labels"):
            dbscan_db.cluster(*arguments, eps="1m")
    with pytest.raises(InputError, match="needs a table's name"):
        dbscan_db.cluster(conn, eps="1m")


def test_timeout_raises_error():
    with pytest.raises(Error, match="passed its `timeout`"):
        dbscan_db.labels(np.zeros((10, 2)), eps=1, timeout="0s")


def test_database_sources_need_no_key_or_write_privilege(conn, as_new_role):
    fill_table(conn, list(zip(LON, LAT, strict=True)), 4326, kind_of=("text", list("aabb%c")))
    role, reader = as_new_role()
    conn.execute(f"CREATE TABLE bare AS TABLE t; GRANT SELECT ON t, bare TO {role}")
    reader.execute("SET default_transaction_read_only = on")
    t = sqlalchemy.Table(
        "t", sqlalchemy.MetaData(), sqlalchemy.Column("id"), sqlalchemy.Column("geom", Geometry())
    )
    for source in (
        "bare",
        t,
        sqlalchemy.select(t).where(t.c.id > 0).order_by(t.c.id),
        sqlalchemy.text("TABLE t"),
        "-- both\nSELECT t.*, b.id FROM t JOIN bare b USING (id) WHERE t.kind_of LIKE '%' ORDER BY 1;",
    ):
        labeled = dbscan_db.labels(source, db=reader, eps="100m", min_points=2)
        assert (get_cluster_ids(labeled), labeled.crs.to_epsg()) == (EXPECTED_IDS, 4326)


@pytest.mark.parametrize(
    "query",
    [
        "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
        "SELECT *, nextval('s') FROM t",
        "SELECT * FROM t) a; COMMIT; DELETE FROM t; SELECT * FROM (SELECT 1",
    ],
)
def test_a_query_cannot_write(conn, query):
    fill_table(conn, [0, 1])
    conn.execute("CREATE SEQUENCE s")
    with pytest.raises(Error):
        dbscan_db.labels(query, db=conn, eps=1)
    assert conn.execute("SELECT count(*), nextval('s') FROM t").fetchone() == (2, 1)


def test_dir_and_help_list_the_api():
    assert {"cluster", "labels", "suggest", "summary", "jobs", "InputError"} <= set(dir(dbscan_db))
    assert all(getattr(dbscan_db, name).__doc__ for name in dir(dbscan_db))
    assert {"add", "run", "history"} <= set(dir(dbscan_db.jobs))


@pytest.mark.parametrize("module", [dbscan_db, dbscan_db.jobs])
def test_type_checkers_see_every_name(module):
    """An imported name is exported if it has an `as`, or is written out in `__all__`."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    [public_names] = [ast.literal_eval(node.value) for node in nodes if isinstance(node, ast.Assign)]
    imports = [node for node in nodes if isinstance(node, ast.alias)]
    exported = {node.asname or node.name for node in imports if node.asname or node.name in public_names}
    assert set(dir(module)) <= exported


def test_missing_neighborhood_error_lists_only_applicable_options(gdf):
    with pytest.raises(InputError, match="intersects"):
        dbscan_db.labels(gdf)
    for options in ({"method": "optics"}, {"max_width": "1km"}):
        with pytest.raises(InputError, match="No neighborhood") as raised:
            dbscan_db.labels(gdf, **options)
        assert "intersects" not in str(raised.value)
