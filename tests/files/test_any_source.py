"""`load` and `export` with frames, files and queries, in both argument orders."""

import subprocess
import sys
from datetime import date

import geopandas
import pandas as pd
import pytest
import shapely

import dbscan_db
from dbscan_db import InputError


@pytest.fixture
def frame():
    columns = {"id": [7, 9], "name": ["a", None], "seen": pd.to_datetime(["2025-01-02 03:04Z", None])}
    return geopandas.GeoDataFrame(columns, geometry=[shapely.Point(2.6e6, 1.2e6), None], crs=2056)


def test_load_takes_a_frame_in_each_argument_order(frame, conn, url):
    results = [
        dbscan_db.load(frame, "a", db=url),
        dbscan_db.load(url, frame, "b"),
        dbscan_db.load(db=url, file=frame, table="c"),
        dbscan_db.load(source=frame, table="d", db=url),
    ]
    for name, result in zip("abcd", results, strict=True):
        assert (result.key, result.geometry) == ("id", "geometry(Point,2056)")
        rows = conn.execute(f"SELECT id, name, seen, ST_X(geom) FROM {name} ORDER BY id").fetchall()
        assert rows == [(7, "a", frame.seen[0], 2.6e6), (9, None, None, None)]


def test_load_builds_points_from_the_columns_of_a_frame(conn, url):
    frame = pd.DataFrame({"e": [8.5], "n": [47.5]})
    dbscan_db.load(frame, "t", db=url, x="e", y="n", crs=4326)
    assert conn.execute("SELECT ST_AsEWKT(geom) FROM t").fetchall() == [("SRID=4326;POINT(8.5 47.5)",)]


def test_load_takes_an_empty_frame(frame, conn, url):
    assert dbscan_db.load(frame[:0], "t", db=url).srid == 2056
    assert conn.execute("SELECT id, name, geom FROM t").fetchall() == []


def test_export_takes_each_kind_of_source(frame, url, tmp_path):
    dbscan_db.load(frame, "t", db=url)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.attrs["created"] = date(2025, 1, 2)  # not a JSON type
    path, query = tmp_path / "out.gpkg", "SELECT * FROM t ORDER BY id"
    for arguments, keywords in [
        ((frame, path), {}),
        ((tmp_path / "t.parquet", path), {}),
        ((query, path), {"db": url}),
        ((url, query, path), {}),
        (("t", path), {"db": url}),
        ((), {"db": url, "table": "t", "file": path}),
    ]:
        assert dbscan_db.export(*arguments, overwrite=True, **keywords).rows == 2
        exported = geopandas.read_file(path)
        assert exported["id"].tolist() == [7, 9]
        assert (exported.crs, exported.geometry.tolist()) == (frame.crs, frame.geometry.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"into": "labels"}, "`into` and `summary` need a table"),
        ({"column": "zone"}, "no column zone"),
        ({"eps": 1}, "no option `eps`"),
    ],
)
def test_export_rejects_options_that_do_not_apply(frame, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        dbscan_db.export(frame, tmp_path / "out.gpkg", **options)
    assert not list(tmp_path.iterdir())


def test_loading_a_file_does_not_import_numba(url, tmp_path):
    (path := tmp_path / "a.csv").write_text("lon,lat\n8,47\n")
    code = "import sys, dbscan_db; dbscan_db.load(sys.argv[1], 't', db=sys.argv[2]); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path, url], check=True)
