"""Reading files without a database: every local format opens, and no value changes without a log message."""

import gzip
import json
import shutil
import zipfile
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from dbscan_db import InputError
from dbscan_db.formats import read as reader
from dbscan_db.formats import wkb_arrays
from dbscan_db.options.reading import ReadOptions


def write_points(path, **options):
    driver = {".kml": "KML", ".gdb": "OpenFileGDB", ".tab": "MapInfo File"}.get(path.suffix)
    points, names = shapely.to_wkb(shapely.points([8.5, 8.25], 47.25)), np.array(["Álamo", "Peñón"], object)
    pyogrio.raw.write(
        str(path), points, [names], ["name"], driver=driver, geometry_type="Point", crs="EPSG:4326", **options
    )
    return path


def read_file(path, **options):
    """Return the columns of the file at `path` as a dictionary, and its geometries as WKT."""
    layer = reader.read_layer(path, ReadOptions(**options))
    return layer.table.to_pydict(), layer.geometry and [
        None if geometry is None else geometry.wkt for geometry in wkb_arrays.to_shapely(layer.geometry)
    ]


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("read") / "in.csv"

    def read_contents(text, **options):
        path.write_text(text, encoding="utf-8", newline="")
        return read_file(path, **options)

    return read_contents


@pytest.mark.parametrize("other", ["192.168.100.200", "12.345.678", '"1,2"'])
def test_other_columns_do_not_affect_coordinate_parsing(read_text, other):
    assert read_text(f"x,y,v\n400.125,500.250,{other}\n", srid=0)[1] == ["POINT (400.125 500.25)"]


@pytest.mark.parametrize("code", ["192.168.100.200", "12.345.678"])
def test_codes_with_dots_stay_text(read_text, code):
    assert read_text(f"size,v\n1.250,{code}\n")[0] == {"size": [1.25], "v": [code]}


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [
        ("k;v\n0,5;1.234\n", 1234, "v was read with a decimal comma, as k has"),
        ("k;v\n0,5;1.234.567\n", 1234567, "v was read with a decimal comma, as k has"),
        ("k;v\n0.5;1,234\n", 1234, "v was read with a decimal point, as k has"),
        ("k;v\n13/01/2024;01/02/2024\n", date(2024, 2, 1), "order dmy, as those of k"),
        ("k;v\na;3/25/55\n", date(2055, 3, 25), "3/25/55 is in 2055"),
    ],
)
def test_inferred_formats_are_logged(read_text, caplog, text, value, message):
    assert read_text(text)[0]["v"] == [value]
    assert message in caplog.text


@settings(max_examples=60)
@given(
    st.lists(st.datetimes(datetime(1000, 1, 2), datetime(2999, 12, 30)), min_size=1, max_size=4),
    st.sampled_from(["%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%A, %B %d, %Y"]),
    st.sampled_from([" %H:%M:%S.%f", ", %I:%M:%S.%f %p"]),
    st.none() | st.integers(-14 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes))),
)
def test_times_are_read_as_python_wrote_them(read_text, times, day, clock, zone):
    times = [time.replace(tzinfo=zone) for time in times]
    text = "k;v\n" + "".join(f"a;{time.strftime(day + clock + '%z')}\n" for time in times)
    assert read_text(text, dates="dmy" if "." in day else "mdy")[0]["v"] == times


@pytest.mark.parametrize(
    ("text", "options", "first_wkt"),
    [
        ("id,Länge,Breite,x,y\n1,30,20,8,47\n", {}, "POINT (8 47)"),
        ("id,Länge,Breite\n1,30,20\n", {}, "POINT (30 20)"),
        ("location-long,location-lat\n8,47\n", {}, "POINT (8 47)"),
        ("lon,lat,2.5\n8,47,1\n", {}, "POINT (8 47)"),
        ("a,b,2.5\n8,47,1\n", {"header": 1, "x": "a", "y": "b"}, "POINT (8 47)"),
        ("t,lat,lon\nUTC,degrees_north,degrees_east\n2024-01-01,47,8\n", {}, "POINT (8 47)"),
        ("lon,lat,paid\n-,-,$\n8,47,1\n", {}, "POINT (8 47)"),
        ("lon,lat\n183.5,-44\n175,-41\n", {}, "POINT (-176.5 -44)"),
        ('k,place\na,"(47.5, -8)"\nb,\n', {"latlon": "place"}, "POINT (-8 47.5)"),
        ('k;v\na;"{""coordinates"": [8, 47], ""type"": ""Point""}"\nb;\n', {}, "POINT (8 47)"),
    ],
)
def test_geometry_columns_are_detected(read_text, text, options, first_wkt):
    assert read_text(text, **options)[1][0] == first_wkt


def test_plain_numbers_up_to_360_are_not_taken_for_longitudes(read_text):
    with pytest.raises(InputError, match="`srid`"):
        read_text("x,y\n200,50\n")


@pytest.mark.parametrize("rows", [["1,a,b,5", "2,x,y,7", "3,c,d,9"], ["1,a,b,5", "2,c,d,7", "3,x,y,9"]])
def test_values_are_not_taken_for_a_header(read_text, rows):
    assert read_text("\n".join(["id,from,to,cost", *rows]))[0]["cost"] == [5, 7, 9]


@pytest.mark.parametrize(
    "names", [['"Old quarry', "Ditch", 'the "Red Barn" inn'], ['"Long" reserve', "a", "b"]]
)
def test_unbalanced_quotes_are_kept_as_text(read_text, caplog, names):
    columns, points = read_text(
        "name\tlon\tlat\n" + "".join(f"{name}\t{k}\t5\n" for k, name in enumerate(names))
    )
    assert (columns["name"], points) == (names, [f"POINT ({k} 5)" for k in range(3)])
    assert "kept as text" in caplog.text


def test_quotes_option_resolves_ambiguous_quoting(read_text):
    text = 'k\tv\n1\t"a\n2\t5"\n'
    assert read_text(text, quotes="text")[0]["v"] == ['"a', '5"']
    assert read_text(text, quotes="enclose")[0]["v"] == ["a\n2\t5"]


@pytest.mark.parametrize(
    ("name", "record_prefix"), [("a.csv.gz", ""), ("a.geojsonl", ""), ("a.geojsons", "\x1e")]
)
def test_reads_newline_delimited_geojson(tmp_path, name, record_prefix):
    feature = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}}
    content = "".join(
        f"{record_prefix}{json.dumps(feature | {'properties': {'k': k}})}\n" for k in range(3)
    ).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert read_file(tmp_path / name) == ({"k": [0, 1, 2]}, ["POINT (1 2)"] * 3)


@pytest.mark.parametrize("name", ["a.kml", "a.gpx", "a.gml", "a.tab", "a.gdb", "a.sqlite"])
def test_gdal_formats_match_pyogrio(tmp_path, name):
    path = write_points(tmp_path / name)
    original_entries = sorted(tmp_path.iterdir())
    columns, points = read_file(path)
    assert sorted(tmp_path.iterdir()) == original_entries
    expected = pyogrio.read_arrow(path, layer=0)[1]
    assert points == [geometry.wkt for geometry in shapely.from_wkb(expected[-1].to_pylist())]
    assert (columns.get("name") or columns["Name"]) == ["Álamo", "Peñón"]


def test_dataset_is_found_in_a_directory_or_an_archive(tmp_path):
    (tmp_path / "directory").mkdir()
    write_points(tmp_path / "directory" / "a.gdb")
    (tmp_path / "directory" / "README.txt").write_text("Places")
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "directory")
    assert [read_file(tmp_path / name)[0] for name in ("directory", "a.zip")] == [
        {"name": ["Álamo", "Peñón"]}
    ] * 2


def test_reads_esri_json(tmp_path):
    fields = [{"name": "seen", "type": "esriFieldTypeDate"}]
    features = [{"attributes": {"seen": 86_400_000}, "geometry": {"x": 1, "y": 2}}]
    document = {"geometryType": "esriGeometryPoint", "fields": fields, "features": features}
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert read_file(tmp_path / "a.json") == ({"seen": [datetime(1970, 1, 2, tzinfo=UTC)]}, ["POINT (1 2)"])


def test_a_sheet_is_read_like_csv(tmp_path):
    values = {
        "lon": 8.125,
        "lat": 47,
        "zip": "08001",
        "day": date(2024, 1, 2),
        "at": datetime(2024, 1, 2, 3, 4),
    }
    workbook = openpyxl.Workbook()
    for row in (["Places"], [], list(values), list(values.values())):
        workbook.active.append(row)
    notes = workbook.create_sheet("notes")
    notes["A1"], notes["A2"] = "k", 1
    workbook.save(path := tmp_path / "a.xlsx")
    for options in ({}, {"decimal": "comma"}, {"header": 3}):
        assert read_file(path, **options) == ({name: [v] for name, v in values.items()}, ["POINT (8.125 47)"])
    workbook.copy_worksheet(workbook.active)
    workbook.save(path)
    with pytest.raises(InputError, match=r"Sheet, Sheet Copy.* `layer`"):
        read_file(path)
    assert read_file(path, layer="notes")[0] == {"k": [1]}


def test_reads_geoparquet_with_geoarrow_encoding(tmp_path):
    ring = [{"x": float(x), "y": float(y)} for x, y in ((0, 0), (1, 0), (1, 1), (0, 0))]
    geo = {"primary_column": "g", "columns": {"g": {"encoding": "polygon"}}}
    pq.write_table(
        pa.table({"g": [None, [ring], []]}, metadata={"geo": json.dumps(geo)}), tmp_path / "a.parquet"
    )
    assert read_file(tmp_path / "a.parquet")[1] == [None, "POLYGON ((0 0, 1 0, 1 1, 0 0))", "POLYGON EMPTY"]


def test_a_wrong_code_page_names_the_option(tmp_path):
    path = write_points(tmp_path / "a.shp", encoding="cp1252")
    path.with_suffix(".cpg").write_text("UTF-8")
    with pytest.raises(InputError, match="`encoding="):
        read_file(path)
    assert read_file(path, encoding="cp1252")[0]["name"] == ["Álamo", "Peñón"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.gml",
            "<OGRVRTDataSource><OGRVRTLayer name='b'><SrcDataSource>{}</SrcDataSource></OGRVRTLayer>"
            "</OGRVRTDataSource>",
        ),
        ("a.gdalg.json", '{{"type": "gdal_streamed_alg", "command_line": "gdal vector pipeline ! read {}"}}'),
        ("a.tab", '!table\n!version 100\nOpen Table "{}" Hide\nCreate View a As\n'),
    ],
)
def test_references_to_other_files_are_rejected(tmp_path, name, text):
    (tmp_path / name).write_text(text.format(write_points(tmp_path / "b.gpkg")))
    with pytest.raises(InputError):
        read_file(tmp_path / name)


@pytest.mark.parametrize(
    "crs",
    [
        "+init={}:a",
        "+proj=longlat +ellps=clrk66 +nadgrids=@null,{}",
        'GEOGCS["a",DATUM["b",SPHEROID["c",6378137,298],EXTENSION["PROJ4_GRIDS","{}"]],PRIMEM["d",0],UNIT["degree",0.01745]]',
    ],
)
def test_crs_that_references_a_file_is_rejected(tmp_path, crs):
    (other_path := tmp_path / "other").write_text("<a> +proj=utm +zone=33 <>\n")
    crs_member = {"properties": {"name": crs.format(other_path)}}
    (path := tmp_path / "a.json").write_text(
        json.dumps({"type": "Point", "coordinates": [1, 2], "crs": crs_member})
    )
    with pytest.raises(InputError, match=r"another file.*`srid`"):
        read_file(path)
    assert read_file(path, srid=32633)[1] == ["POINT (1 2)"]


def test_stale_parquet_metadata_is_ignored_and_corrupt_metadata_rejected(tmp_path):
    table, path = pa.table({"lon": [1], "lat": [2]}), tmp_path / "a.parquet"
    pq.write_table(table.replace_schema_metadata({"geo": '{"primary_column": "dropped"}'}), path)
    assert read_file(path)[1] == ["POINT (1 2)"]
    pq.write_table(table.replace_schema_metadata({"geo": "{"}), path)
    with pytest.raises(InputError, match="cannot be read"):
        read_file(path)


def test_reads_parquet_with_extended_wkb(tmp_path):
    wkb = shapely.to_wkb(shapely.set_srid(shapely.Point(1, 2), 2056), include_srid=True)
    pq.write_table(pa.table({"geom": [wkb, None]}), path := tmp_path / "a.parquet")
    assert (reader.read_layer(path, ReadOptions()).crs, read_file(path)[1]) == (2056, ["POINT (1 2)", None])


def test_size_limit_errors_state_the_limit(read_text, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="2,000 columns, and the limit is 1,598"):
        read_text(",".join(f"c{k}" for k in range(2000)) + "\n" + "1," * 1999 + "1\n")
    with pytest.raises(InputError, match="over 128 kB, the limit"):
        read_text("x" * 200_000)
    with pytest.raises(InputError, match="over 16 MB, the limit"):
        read_text("k,v\n" + "a,b\n" * 9 + "a," + "x" * 2**25 + "\n", encoding="ascii")
    monkeypatch.setattr("dbscan_db.formats.read.get_available_memory", lambda: 6 * 2**20)
    with pytest.raises(InputError, match="the limit with the memory that is free is 1 MB"):
        read_text("k,v\n" * 2**23)
    monkeypatch.setattr(reader, "_RATIO_EXEMPT_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "\n" * 10**6)
    with pytest.raises(InputError, match="100 times its size, the limit"):
        read_file(tmp_path / "a.zip")
