"""Reading GPS data: GPX files and directories, invalid positions, and JSON that is not GeoJSON."""

import json
import shutil

import pyarrow as pa
import pytest

from dbscan_db import InputError
from dbscan_db.formats.read import read_layer
from dbscan_db.formats.wkb_arrays import to_shapely
from dbscan_db.options.reading import ReadOptions

NAMESPACES = 'xmlns="http://www.topografix.com/GPX/1/1" xmlns:ogr="http://osgeo.org/gdal"'
WAYPOINT = '<wpt lat="47" lon="8"><name>hut</name></wpt>'


def write_gpx(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'<gpx version="1.1" {NAMESPACES}>{content}</gpx>')
    return path


def format_track(*longitudes, extension=""):
    points = "".join(
        f'<trkpt lat="47" lon="{lon}"><time>2025-03-01T10:00:0{second}Z</time>'
        f"<extensions>{extension}</extensions></trkpt>"
        for second, lon in enumerate(longitudes)
    )
    return f"<trk><trkseg>{points}</trkseg></trk>"


def get_longitudes(layer):
    return [point and point.x for point in to_shapely(layer.geometry)]


def test_gpx_track_is_read_as_its_points(tmp_path):
    path = write_gpx(tmp_path / "walk.gpx", format_track(1, 2, 3))
    layer = read_layer(path, ReadOptions())
    assert get_longitudes(layer) == [1, 2, 3]
    assert layer.table["time"].type == pa.timestamp("us", "UTC")
    assert len(read_layer(path, ReadOptions(layer="tracks"))) == 1
    with pytest.raises(InputError, match="waypoints, track_points; name one with `layer`"):
        read_layer(write_gpx(path, WAYPOINT + format_track(1, 2)), ReadOptions())


@pytest.mark.parametrize("is_archive", [False, True])
def test_gpx_files_are_one_source(tmp_path, caplog, is_archive):
    path = tmp_path / "walks"
    write_gpx(path / "a!.gpx", format_track(1, 2, extension="<speed>3</speed><rate>1</rate>"))
    write_gpx(path / "b!.GPX", format_track(3, extension="<speed>fast</speed><rate>1.5</rate>"))
    write_gpx(path / "c.gpx", WAYPOINT)
    if is_archive:
        path = tmp_path / shutil.make_archive(str(path), "zip", path)
    layer = read_layer(path, ReadOptions())
    columns = layer.table.select(["file", "speed", "rate"]).to_pydict().values()
    assert sorted(zip(get_longitudes(layer), *columns, strict=True)) == [
        (1, "a!.gpx", "3", 1),
        (2, "a!.gpx", "3", 1),
        (3, "b!.GPX", "fast", 1.5),
    ]
    assert layer.table["time"].type == pa.timestamp("us", "UTC")
    assert "without track_points, such as c.gpx: 1" in caplog.text
    assert get_longitudes(read_layer(path, ReadOptions(layer="waypoints"))) == [8]
    assert get_longitudes(read_layer(path, ReadOptions(layer="b!"))) == [3]
    with pytest.raises(InputError, match="None of the 3 GPX files has routes"):
        read_layer(path, ReadOptions(layer="routes"))


def test_corrupt_gpx_file_of_a_directory_is_named(tmp_path):
    write_gpx(tmp_path / "a.gpx", format_track(1))
    (tmp_path / "b.gpx").write_text("")
    with pytest.raises(InputError, match=r"cannot be read \(b\.gpx"):
        read_layer(tmp_path, ReadOptions())


def format_features(*positions):
    features = [{"type": "Feature", "geometry": {"type": "Point", "coordinates": xy}} for xy in positions]
    return json.dumps({"type": "FeatureCollection", "features": features})


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "lon,lat\n12,55\n181,91\n", {}),
        ("a.csv", "lon,lat\n12,55\n999,55\n", {}),
        ("a.csv", "lon,lat\n12,55\n#DIV/0!,55\n", {}),
        ("a.csv", "lon;lat\n12,0;55,5\n12,5;#VALUE!\n", {}),
        ("a.csv", 'id,at\n1,"(55, 12)"\n2,unknown\n', {"latlon": "at"}),
        ("a.csv", "id,wkt\n1,POINT(12 55)\n2,POINT(12\n", {}),
        ("a.geojson", format_features([12, 55], [0, 91]), {}),
        ("a.geojson", format_features([12, 55], ["east", 55]), {}),
    ],
)
def test_skip_invalid_leaves_a_row_without_geometry(tmp_path, caplog, name, content, options):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=r"(?i)(row|feature) 2\b.*`skip_invalid`"):
        read_layer(path, ReadOptions(**options))
    for crs_options in ({}, {"srid": 4326}, {"crs": "EPSG:4326"}):
        layer = read_layer(path, ReadOptions(skip_invalid=True, **options, **crs_options))
        assert get_longitudes(layer) == [12, None]
    assert caplog.text.count("without a geometry: 1.") == 3


def test_skip_invalid_keeps_longitudes_up_to_360(tmp_path):
    (path := tmp_path / "a.csv").write_text("lon,lat\n350,55\n999,55\n")
    assert get_longitudes(read_layer(path, ReadOptions(skip_invalid=True))) == [-10, None]


@pytest.mark.parametrize(("rows", "fix"), [("500000,5000000\n", "`srid`"), ("east,1\n,2\n", "`x` and `y`")])
def test_skip_invalid_does_not_skip_every_row(tmp_path, rows, fix):
    (path := tmp_path / "a.csv").write_text("x,y\n" + rows)
    with pytest.raises(InputError, match=fix):
        read_layer(path, ReadOptions(skip_invalid=True))


@pytest.mark.parametrize(
    ("document", "description"),
    [
        ({"semanticSegments": [], "rawSignals": []}, "a Google Timeline export"),
        ({"locations": [{"latitudeE7": 470000000, "longitudeE7": 80000000}]}, "a Google Timeline export"),
        ([{"visit": {"topCandidate": {"placeLocation": "geo:47,8"}}}], "a Google Timeline export"),
        ([{"lon": 8, "lat": 47}], "JSON"),
    ],
)
def test_other_json_is_reported_as_not_geojson(tmp_path, document, description):
    (path := tmp_path / "Timeline.json").write_text(json.dumps(document, indent=2))
    with pytest.raises(InputError, match=f"Timeline.json is {description}, not GeoJSON"):
        read_layer(path, ReadOptions())
