"""Notebook workflows that combine `labels` with the other verbs."""

import json

import geopandas
import numpy as np
import pandas as pd
import pyarrow
import pytest
from matplotlib.figure import Figure

import dbscan_db
from dbscan_db import InputError
from dbscan_db.engine.request import get_declared_options

OPTIONS = {"eps": "100m", "min_points": 2}
COORDINATE_OPTIONS = {"x": "lon", "y": "lat", "crs": 4326}


@pytest.fixture
def frame():
    at = pd.to_datetime(["2024-01-01", "2024-01-02", "2024-02-01", "2024-02-02"], utc=True)
    return pd.DataFrame({"lon": [8, 8.001, 9, 9.001], "lat": 47.0, "at": at, "kind": list("aabb")})


@pytest.fixture
def gdf(frame):
    return geopandas.GeoDataFrame(frame, geometry=geopandas.points_from_xy(frame.lon, frame.lat), crs=4326)


def test_series_is_rejected_as_column_name(gdf):
    for options in ({"group_by": gdf["at"].dt.month}, {"weight": gdf.lat * 2, "min_weight": 1}):
        with pytest.raises(InputError, match="cannot be a Series"):
            dbscan_db.labels(gdf, **OPTIONS, **options)
    with pytest.raises(InputError, match="names of columns"):
        dbscan_db.labels(gdf, x=gdf.lon, y=gdf.lat, eps=1)


def test_column_names_may_be_index_or_array(frame):
    for names in (frame.columns[:2], np.array(["lon", "lat"])):
        assert list(dbscan_db.labels(frame, features=names, eps=0.01, min_points=2).cluster_id) == [
            1,
            1,
            2,
            2,
        ]


def test_levels_of_the_index_count_as_columns(gdf):
    indexed = gdf.set_index(["kind", "at"])
    clusters = dbscan_db.summary(
        dbscan_db.labels(indexed, **OPTIONS, group_by="kind", time="at", time_eps="1d")
    )
    assert (list(clusters.group_value), list(clusters.start_time)) == (["a", "b"], list(gdf["at"][::2]))
    clusters = dbscan_db.hotspots(indexed, **OPTIONS, group_by="kind", time="at", period="year")
    assert list(clusters["size"]) == [2, 2]


def test_an_array_of_geometries_keeps_its_coordinate_system(gdf):
    assert list(dbscan_db.labels(gdf.geometry.values, **OPTIONS).cluster_id) == [1, 1, 2, 2]


def test_accepts_arrow_table(frame):
    assert list(dbscan_db.labels(pyarrow.table(frame), **COORDINATE_OPTIONS, **OPTIONS).cluster_id) == [
        1,
        1,
        2,
        2,
    ]


def test_summary_of_array_uses_its_coordinates(frame):
    for names, coordinate_options in ((["lon", "lat"], {}), (["lat", "lon"], {"x": 1, "y": 0})):
        clusters = dbscan_db.summary(
            dbscan_db.labels(frame[names].to_numpy(), crs=4326, **coordinate_options, **OPTIONS)
        )
        assert list(clusters.center.x) == pytest.approx([8.0005, 9.0005])


def test_summary_uses_crs_after_reprojection(gdf):
    assert dbscan_db.summary(dbscan_db.labels(gdf, crs=4326, **OPTIONS).to_crs(32632)).crs == 32632


def test_a_frame_has_no_sql_aggregates(gdf):
    with pytest.raises(InputError, match="groupby"):
        dbscan_db.summary(dbscan_db.labels(gdf, **OPTIONS), aggregate="n=count(*)")


def test_recorded_options_survive_json_round_trip(gdf):
    projected = gdf.to_crs(32632)
    labeled = dbscan_db.labels(projected.get_coordinates(), x="x", y="y", crs=projected.crs, **OPTIONS)
    labeled.attrs = json.loads(json.dumps(labeled.attrs))
    assert dbscan_db.summary(labeled).crs == 32632


def test_an_output_cannot_replace_an_input(gdf):
    for options in ({"column": "geometry"}, {"role_column": "lon", **COORDINATE_OPTIONS}):
        with pytest.raises(InputError, match="The clustering reads"):
            dbscan_db.labels(gdf, **OPTIONS, **options)


def test_suggest_and_hotspots_take_db_as_labels_does(conn):
    conn.execute(
        "CREATE TABLE t AS SELECT id, ST_Point(id, id % 3, 32632) geom FROM generate_series(1, 30) id"
    )
    eps = dbscan_db.suggest(conn, "t").eps
    assert (
        dbscan_db.suggest("SELECT * FROM t", db=conn).eps == dbscan_db.suggest(db=conn, table="t").eps == eps
    )
    assert list(dbscan_db.hotspots("t", db=conn, **OPTIONS)["size"]) == [30]
    with pytest.raises(InputError, match="twice"):
        dbscan_db.suggest(conn, "t", db=conn)


def test_quality_renders_as_html_table(conn):
    conn.execute(
        "CREATE TABLE t AS SELECT id, ST_Point(id + id / 5 * 5000, 0, 32632) geom FROM generate_series(0, 9) id"
    )
    conn.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    dbscan_db.cluster(conn, "t", **OPTIONS)
    assert (
        '<th>inter cluster</th><td style="text-align: left">5,005</td>'
        in dbscan_db.quality(conn, "t")._repr_html_()
    )


def test_sweep_takes_an_option_at_its_default(gdf):
    assert dbscan_db.sweep(gdf, **OPTIONS, method="dbscan").trials[0].clusters == 2


def test_stay_centers_can_be_clustered(gdf):
    fixes = pd.concat([gdf, gdf.assign(at=gdf["at"] + pd.Timedelta(days=100))])
    stays = dbscan_db.summary(
        dbscan_db.labels(fixes, method="stays", eps="100m", time="at", min_duration="1h")
    )
    assert list(stays.duration) == [pd.Timedelta(days=1)] * 4
    places = dbscan_db.labels(stays, geom="center", column="place_id", **OPTIONS)
    assert list(places.place_id) == [1, 2, 1, 2]
    assert list(dbscan_db.summary(places)["size"]) == [2, 2]


def test_a_summary_needs_no_accuracy(gdf):
    labeled = dbscan_db.labels(gdf.assign(radius=5), accuracy="radius", simulations=2, **OPTIONS)
    assert list(dbscan_db.summary(labeled[["cluster_id", "geometry"]])["size"]) == [2, 2]


def test_help_lists_the_options_of_labels():
    for name, option in get_declared_options().items():
        assert option.database or f"`{name}`" in dbscan_db.labels.__doc__
    assert "dry_run" not in dbscan_db.labels.__doc__


def test_each_run_in_a_frame_keeps_its_own_options_and_roles(gdf):
    first = dbscan_db.labels(gdf, eps="100km", min_points=2, column="a", role_column="ra")
    second = dbscan_db.labels(first, eps="1m", group_by="kind", column="b")
    third = dbscan_db.labels(second, **OPTIONS, time="at", time_eps="1d")
    third.attrs = json.loads(json.dumps(third.attrs))
    for labeled in (second, third):
        pd.testing.assert_frame_equal(dbscan_db.summary(labeled, column="a"), dbscan_db.summary(first))
    assert list(dbscan_db.summary(third).core_count) == [2, 2]
    # The third run renamed the roles of the second, and no run made the last labels.
    assert {"group_value", "core_count", "duration"} & {*dbscan_db.summary(third, column="b")} == {
        "group_value",
        "core_count",
    }
    assert not {"core_count", "duration"} & {*dbscan_db.summary(third.assign(own=1), column="own")}
    renamed = third.rename(columns={"cluster_id": "c"})
    pd.testing.assert_frame_equal(
        dbscan_db.summary(renamed, column="c"), dbscan_db.summary(third).rename(columns={"cluster_id": "c"})
    )


def test_plot_uses_coordinates_of_selected_run(frame):
    first = dbscan_db.labels(frame.assign(p=0, q=1), **COORDINATE_OPTIONS, **OPTIONS, column="a")
    second = dbscan_db.labels(first, features=["p", "q"], eps=1)
    for column, name in (("a", "lon"), (None, "p")):
        assert dbscan_db.plot(second, column=column, ax=Figure().subplots()).get_xlabel() == name


def test_summary_saves_to_geopackage(gdf, tmp_path):
    dbscan_db.summary(dbscan_db.labels(gdf, **OPTIONS)).drop(columns="center").to_file(
        tmp_path / "places.gpkg"
    )
    assert list(geopandas.read_file(tmp_path / "places.gpkg")["size"]) == [2, 2]
