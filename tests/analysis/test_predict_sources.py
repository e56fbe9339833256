"""Prediction between sources of different kinds, and ids that are kept between frames."""

import json
from datetime import date

import geopandas
import numpy as np
import pandas as pd
import psycopg
import pytest
import shapely

import dbscan_db
from dbscan_db import InputError

NEAR = {"eps": "5m", "min_points": 2}


def create_points(offsets, **columns):
    points = shapely.points([(500000 + offset, 5e6) for offset in offsets])
    return geopandas.GeoDataFrame(columns, geometry=points, crs=32632)


def get_ids(labeled):
    return labeled["cluster_id"].fillna(0).tolist()


@pytest.fixture
def labeled():
    return dbscan_db.labels(create_points([0, 2, 100, 102, 500]), **NEAR)


@pytest.mark.parametrize("new_crs", [32632, 4326, 3857])
@pytest.mark.parametrize("crs", [32632, 4326, 3857])
@pytest.mark.parametrize(("radius", "new_radius"), [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_frames_match_oracle(crs, new_crs, radius, new_radius):
    rng = np.random.default_rng(0)
    old, new = (
        geopandas.GeoSeries(
            shapely.points(rng.uniform((500000, 5e6), (500300, 5000300), (count, 2))), crs=32632
        )
        for count in (120, 60)
    )
    old, new = old.buffer(radius, 2) if radius else old, new.buffer(new_radius, 2) if new_radius else new
    labeled = dbscan_db.labels(old.to_crs(crs), eps="20m", min_points=3)
    cores = (labeled["role"] == "core").to_numpy()
    distances = shapely.distance(new.to_numpy()[:, None], old.to_numpy()[cores])
    expected = np.where(distances.min(1) <= 20, np.array(get_ids(labeled))[cores][distances.argmin(1)], 0)
    assert abs(distances.min(1) - 20).min() > 0.02  # more than the projection's scale error
    assert 0 < np.count_nonzero(expected) < len(expected)
    assert get_ids(dbscan_db.predict(labeled, new.to_crs(new_crs))) == expected.tolist()


def test_labeled_copy_keeps_the_index_and_marks_skipped_rows(labeled):
    new = create_points([104, 50, 1]).set_axis(["a", "b", "c"])
    new.loc["c", "geometry"] = None
    predicted = dbscan_db.predict(labeled, new)
    assert predicted["role"].to_dict() == {"a": "border", "b": "noise", "c": "skipped"}
    assert "role" not in new
    assert dbscan_db.predict(labeled, new[:0]).empty


def test_features_are_standardized_by_the_clustered_rows(url):
    frame = create_points(range(4), u=[0.0, 10, 1000, 1010], v=[0.0, 0.01, 1, 1.01])
    options = {"features": "u,v", "standardize": True, "eps": 0.1, "min_points": 2}
    dbscan_db.load(frame, "t", db=url)
    dbscan_db.cluster("t", db=url, **options)
    new = pd.DataFrame({"u": [1020, 1020], "v": [1.02, 1.2]})
    assert get_ids(dbscan_db.predict(dbscan_db.labels(frame, **options), new)) == [2, 0]
    assert get_ids(dbscan_db.predict("t", new, db=url)) == [2, 0]


def test_groups_are_matched_by_value():
    labeled = dbscan_db.labels(create_points([0] * 6, kind=[7, 7, 9, 9, None, None]), group_by="kind", **NEAR)
    new = create_points([1] * 4, kind=pd.array([9, 8, None, 7], "Int64"))
    assert get_ids(dbscan_db.predict(labeled, new)) == [2, 0, 3, 1]


def test_recorded_coordinate_columns_apply_to_new_rows():
    frame = pd.DataFrame({"lon": [8, 8, 9, 9], "lat": 47})
    labeled = dbscan_db.labels(frame, x="lon", y="lat", crs=4326, **NEAR)
    assert get_ids(dbscan_db.predict(labeled, frame[::-1])) == [2, 2, 1, 1]
    array = frame.to_numpy()
    assert get_ids(dbscan_db.predict(dbscan_db.labels(array, eps=0.1, min_points=2), array[2:])) == [2, 2]


def test_new_rows_in_a_table_are_written_back(labeled, url):
    dbscan_db.load(create_points([104, 50, 3]).to_crs(4326), "new", db=url)
    with psycopg.connect(url) as connection:
        assert dbscan_db.predict(labeled, "new", db=connection).labeled == 2
        assert connection.execute("SELECT cluster_id FROM new ORDER BY id").fetchall() == [
            (2,),
            (None,),
            (1,),
        ]


def test_output_is_a_file(labeled, tmp_path):
    (path := tmp_path / "new.csv").write_text("east,north\n500104,5000000\n500050,5000000\n")
    options = {"output": tmp_path / "out.parquet", "x": "east", "y": "north", "srid": 32632}
    prediction = dbscan_db.predict(labeled, path, **options)
    assert (prediction.rows, prediction.labeled, prediction.noise, prediction.clusters) == (2, 1, 1, 1)
    assert get_ids(geopandas.read_parquet(tmp_path / "out.parquet")) == [2, 0]
    with pytest.raises(InputError, match="overwrite"):
        dbscan_db.predict(labeled, path, **options)


def test_options_without_a_record_are_verified(labeled):
    labeled.attrs, new = {}, create_points([104])
    with pytest.raises(InputError, match="no record"):
        dbscan_db.predict(labeled, new)
    with pytest.raises(InputError, match="do not give the clusters"):
        dbscan_db.predict(labeled, new, eps="200m", min_points=2)
    assert get_ids(dbscan_db.predict(labeled, new, **NEAR)) == [2]


def test_incomparable_rows_are_refused(labeled, url):
    with pytest.raises(InputError, match="no coordinate system"):
        dbscan_db.predict(labeled, create_points([1]).set_crs(None, allow_override=True))
    with pytest.raises(InputError, match="`dry_run`"):
        dbscan_db.predict(labeled, create_points([1]), dry_run=True)
    timed = create_points([0, 1], seen=pd.to_datetime(["2025-01-01"] * 2))
    with pytest.raises(InputError, match="cannot be compared"):
        dbscan_db.predict(
            dbscan_db.labels(timed, time="seen", time_eps="1d", **NEAR),
            timed.assign(seen=timed["seen"].dt.tz_localize("UTC")),
        )
    dbscan_db.load(timed, "t", db=url)
    dbscan_db.cluster("t", db=url, predicate="a.seen = b.seen", **NEAR)
    with pytest.raises(InputError, match="only PostGIS"):
        dbscan_db.predict("t", timed, db=url, predicate="a.seen = b.seen")


def test_previous_rows_are_matched_by_key():
    frame = create_points([0, 2, 100, 102], name=[*"abcd"])
    previous = dbscan_db.labels(frame[2:].reset_index(drop=True), **NEAR)
    assert get_ids(dbscan_db.labels(frame, previous=previous, key="name", **NEAR)) == [2, 2, 1, 1]
    assert get_ids(dbscan_db.labels(frame, previous=previous, **NEAR)) == [1, 1, 2, 2]


def test_id_of_a_cluster_that_is_gone_is_not_issued_again(labeled):
    frame = create_points([0, 2, 100, 102, 200, 202])
    second = dbscan_db.labels(frame[:2], previous=labeled, **NEAR)
    second.attrs = json.loads(json.dumps(second.attrs))
    assert get_ids(dbscan_db.labels(frame.drop([2, 3]), previous=second, **NEAR)) == [1, 1, 3, 3]


def test_previous_labels_that_cannot_be_matched_are_refused(labeled):
    frame = create_points([0, 2], name=[*"ab"])
    for options, message in [
        ({"previous": "old.gpkg"}, "is a str"),
        ({"previous": frame}, "no label column"),
        ({"previous": labeled, "key": "name"}, "no column name"),
        ({"previous": pd.concat([labeled, labeled])}, "not unique"),
    ]:
        with pytest.raises(InputError, match=message):
            dbscan_db.labels(frame, **options, **NEAR)


@pytest.mark.parametrize("source", ["t", "SELECT * FROM t WHERE kind::text COLLATE \"C\" LIKE '%a%'"])
@pytest.mark.parametrize("value_type", ["citext", "text COLLATE ignore_case"])
def test_groups_are_compared_as_the_clustered_column_does(conn, value_type, source):
    conn.execute(f"""
        CREATE EXTENSION citext;
        CREATE COLLATION ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE t (id serial PRIMARY KEY, geom geometry(Point, 32632), kind {value_type});
        INSERT INTO t (geom, kind) SELECT 'POINT(500000 5000000)', unnest('{{cafe,Cafe,bar,bar}}'::text[])
    """)
    dbscan_db.cluster("t", db=conn, group_by="kind", **NEAR)
    new = create_points([1] * 4, kind=["BAR", "CAFE", "pub", None])
    assert get_ids(dbscan_db.predict(source, new, db=conn, group_by="kind", **NEAR)) == [2, 1, 0, 0]


def test_zero_vector_is_skipped_by_cosine_distance():
    options = {"features": "u,v", "metric": "cosine", "eps": 0.01, "min_points": 2}
    labeled = dbscan_db.labels(pd.DataFrame({"u": [1, 2], "v": 0}), **options)
    predicted = dbscan_db.predict(labeled, pd.DataFrame({"u": [0, 9, 0], "v": [0, 0, 1]}))
    assert predicted["role"].tolist() == ["skipped", "border", "noise"]


def test_given_options_that_differ_from_a_frames_record_are_verified(labeled):
    new = create_points([104])
    assert get_ids(dbscan_db.predict(labeled, new, trust_roles=True, **NEAR)) == [2]
    with pytest.raises(InputError, match="do not give the clusters"):
        dbscan_db.predict(labeled, new, eps="200m")


def test_labeled_csv_needs_its_options_again(tmp_path):
    (path := tmp_path / "in.csv").write_text("lon,lat\n8,47\n8,47\n9,47\n9,47\n")
    dbscan_db.labels(path, output=tmp_path / "out.csv", **NEAR)
    with pytest.raises(InputError, match="no record"):
        dbscan_db.predict(tmp_path / "out.csv", path)
    assert get_ids(dbscan_db.predict(tmp_path / "out.csv", path, **NEAR)) == [1, 1, 2, 2]


def create_dated_points(days):
    return create_points([0] * len(days), day=[date(2025, 1, day) for day in days])


@pytest.mark.parametrize("options", [{}, {"time_eps": "36h"}, {"time_eps": "1d"}])
def test_recorded_time_eps_on_dates_is_upgraded(conn, options):
    frame, new = create_dated_points([1, 2]), create_dated_points([3, 4])
    labeled = dbscan_db.labels(frame, time="day", time_eps="1d", **NEAR)
    labeled.attrs["dbscan_db"]["time_eps"] = "36h"
    dbscan_db.load(frame, "t", db=conn)
    dbscan_db.cluster("t", db=conn, time="day", time_eps="1d", into="labels", **NEAR)
    (comment,) = conn.execute("SELECT obj_description('labels'::regclass)").fetchone()
    assert '"1d"' in comment
    conn.execute(f"COMMENT ON TABLE labels IS $${comment.replace('"1d"', '"36h"')}$$")
    options = options and options | {"time": "day"}
    assert get_ids(dbscan_db.predict(labeled, new, **options)) == [1, 0]
    assert get_ids(dbscan_db.predict("t", new, db=conn, into="labels", **options)) == [1, 0]


def test_given_time_eps_on_dates_must_be_whole_days(conn):
    labeled = dbscan_db.labels(create_dated_points([1, 2]), time="day", time_eps="1d", **NEAR)
    dbscan_db.load(labeled, "t", db=conn)
    for source in (labeled, "t"):
        with pytest.raises(InputError, match="holds whole days"):
            dbscan_db.predict(source, create_dated_points([3]), db=conn, time="day", time_eps="36h", **NEAR)


@pytest.mark.parametrize("suffix", ["gpkg", "parquet", "geojson"])
@pytest.mark.parametrize(
    "options",
    [{}, {"column": "place_id", "summary": "places"}, {"into": "labels", "where": "kind <> 'c'"}],
)
def test_exported_labels_need_no_options(conn, tmp_path, suffix, options):
    dbscan_db.load(create_points([0, 2, 100, 102, 200, 202], kind=[*"aabbcc"]), "t", db=conn)
    dbscan_db.cluster("t", db=conn, group_by="kind", **NEAR, **options)
    dbscan_db.export("t", path := tmp_path / f"t.{suffix}", db=conn, into=options.get("into"))
    predicted = dbscan_db.predict(
        path, create_points([104, 104, 204], kind=[*"bac"]), new_column="cluster_id"
    )
    assert get_ids(predicted) == [2, 0, 0 if "where" in options else 3]
    dbscan_db.report(path, tmp_path / "t.html")
    assert "5m" in (tmp_path / "t.html").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"where": "id < 3"},
        {"predicate": "a.id <> b.id"},
        {"geom": "other"},
        {"into": "labels", "group_by": "role"},
    ],
)
def test_export_records_no_options_that_a_file_cannot_reproduce(conn, tmp_path, options):
    dbscan_db.load(create_points([0, 2, 4], role=[*"aab"]), "t", db=conn)
    conn.execute("ALTER TABLE t ADD other geometry(Point, 32632); UPDATE t SET other = geom")
    dbscan_db.cluster("t", db=conn, **NEAR | {"geom": "geom"} | options)
    dbscan_db.export("t", path := tmp_path / "t.parquet", db=conn, geom="geom", into=options.get("into"))
    with pytest.raises(InputError, match="no record"):
        dbscan_db.predict(path, create_points([1]))


@pytest.mark.parametrize("eps", [5, "5map"])
def test_geojson_records_no_eps_in_units_of_the_original_crs(conn, tmp_path, eps):
    frame, options = create_points([0, 2, 100, 102]), {"eps": eps, "min_points": 2, "column": "place_id"}
    dbscan_db.labels(frame, output=tmp_path / "labeled.geojson", **options)
    dbscan_db.load(frame, "t", db=conn)
    dbscan_db.cluster("t", db=conn, **options)
    dbscan_db.export("t", tmp_path / "exported.geojson", db=conn)
    for path in (tmp_path / "labeled.geojson", tmp_path / "exported.geojson"):
        assert dbscan_db.quality(path).clusters == 2
        with pytest.raises(InputError, match="no record"):
            dbscan_db.predict(path, frame)
        assert dbscan_db.predict(path, frame, **NEAR)["place_id"].tolist() == [1, 1, 2, 2]


def test_eps_in_map_units_must_be_given_again_after_reprojection():
    points = geopandas.GeoSeries.from_xy([500_000, 500_010, 500_025], [4_500_000] * 3, crs=32618)
    labeled = dbscan_db.labels(points[:2], eps=20, min_points=2)
    assert dbscan_db.predict(labeled, points[2:])["cluster_id"].tolist() == [1]
    in_feet = labeled.to_crs(2263)
    with pytest.raises(dbscan_db.InputError, match="`eps`"):
        dbscan_db.predict(in_feet, points[2:])
    assert dbscan_db.predict(in_feet, points[2:], eps="20m")["cluster_id"].tolist() == [1]
    assert dbscan_db.summary(in_feet)["size"].tolist() == [2]
