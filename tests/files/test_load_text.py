"""Common CSV variants load as the same table as the clean file, or raise an error that names the cause."""

import csv
import gzip
import re
import sys
import zipfile
from datetime import UTC, date, datetime

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dbscan_db
from dbscan_db import InputError

CLEAN = """id,lon,lat,name,zip,day
1,8.5417,47.3769,Zürich,08001,2024-03-25
2,-46.5,-23.25,São Paulo,01000,2024-01-02
"""
ROWS = [
    (1, 8.5417, 47.3769, "Zürich", "08001", date(2024, 3, 25), "SRID=4326;POINT(8.5417 47.3769)"),
    (2, -46.5, -23.25, "São Paulo", "01000", date(2024, 1, 2), "SRID=4326;POINT(-46.5 -23.25)"),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def load(module_url, tmp_path_factory):
    """A function that loads file contents, and returns the result and the rows with the geometry as EWKT."""
    path = tmp_path_factory.mktemp("text") / "in.csv"
    with psycopg.connect(module_url, autocommit=True) as conn:

        def load_contents(contents, **options):
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
            result = dbscan_db.load(conn, path, "t", overwrite=True, **options)
            geometry_sql = "ST_AsEWKT(geom)" if result.geometry else "NULL"
            rows = conn.execute(f'SELECT *, {geometry_sql} FROM t ORDER BY "{result.key}"').fetchall()
            return result, [(*row[: len(result.columns)], row[-1]) for row in rows]

        yield load_contents


VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Latin-1": EUROPEAN.encode("latin-1"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "title": "Städte, 2024\n\n" + CLEAN,
    "padded title": "Exported:;today;;;;\n;;;;;\n" + EUROPEAN,
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "no final newline": CLEAN.rstrip(),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", " , "),
    "repeated header": CLEAN.replace("\n2", "\nid,lon,lat,name,zip,day\n2"),
    "ids from pandas": CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0,"),
    "day first": CLEAN.replace("2024-03-25", "25/03/2024").replace("2024-01-02", "02/01/2024"),
    "month first": CLEAN.replace("2024-03-25", "3/25/24").replace("2024-01-02", "1/2/24"),
    "dotted dates": CLEAN.replace("2024-03-25", "25.03.2024").replace("2024-01-02", "2.1.2024"),
    "month names": CLEAN.replace("2024-03-25", "25-Mar-24").replace("2024-01-02", '"January 2, 2024"'),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_load_as_the_clean_table(load, variant):
    result, rows = load(VARIANTS[variant])
    assert (result.key, list(result.columns), rows) == (
        "id",
        ["id", "lon", "lat", "name", "zip", "day"],
        ROWS,
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("name", ["Tromsø", "Forlì", "Århus", "Straße", "Café", "Ísafjörður", "Haÿ 5€", "à"])
def test_encoding_is_detected_from_one_accent_in_a_short_file(load, name, encoding):
    assert load(f"lon,lat,name\n1,2,{name}\n".encode(encoding))[1][0][3] == name


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_encoding_is_detected_from_an_accent_at_the_end_of_a_long_file(load, encoding):
    assert load(("name\n" + ("x" * 999 + "\n") * 600 + "Málaga\n").encode(encoding))[1][-1][1] == "Málaga"


def test_explicit_encoding_is_applied_and_validated(load):
    contents = "lon,lat,name\n1,2,Łódź\n".encode("cp1250")
    assert load(contents, encoding="cp1250")[1][0][3] == "Łódź"
    with pytest.raises(InputError, match=r"Line 2 .* is not utf-8"):
        load(contents, encoding="utf-8")


@pytest.mark.parametrize(
    ("cells", "sql_type", "expected"),
    [
        (["1", "NA", ""], "bigint", [1, None, None]),
        (["NA", "ZA"], "text", ["NA", "ZA"]),
        (["10", "007"], "text", ["10", "007"]),
        (["+41791234567"], "text", ["+41791234567"]),
        (["9223372036854775807"], "bigint", [2**63 - 1]),
        (["9223372036854775808"], "text", ["9223372036854775808"]),
        (["1E5", "2E10"], "text", ["1E5", "2E10"]),
        (["1.5", "1.5e999"], "text", ["1.5", "1.5e999"]),
        (["1.5E+308", "-Infinity", "+2.5"], "double precision", [1.5e308, float("-inf"), 2.5]),
        (["1", "-.5", "1e-05"], "double precision", [1, -0.5, 1e-5]),
        (["1,234.5", "2"], "double precision", [1234.5, 2]),
        (["1.234,5", "\u22122"], "double precision", [1234.5, -2]),
        (["1,234,567", "2"], "bigint", [1234567, 2]),
        (["TRUE", "false"], "boolean", [True, False]),
        (["1.2.10", "1.2.11"], "text", ["1.2.10", "1.2.11"]),
        (["03/25/2024 02:05:00 PM"], "timestamp", [datetime(2024, 3, 25, 14, 5)]),
        (
            ["2024-03-25", "2024-03-25T01:02"],
            "timestamp",
            [datetime(2024, 3, 25), datetime(2024, 3, 25, 1, 2)],
        ),
        (["2024-03-25T14:05:00+02:00"], "timestamptz", [datetime(2024, 3, 25, 12, 5, tzinfo=UTC)]),
        (["1"] * 20_000 + ["1.5"], "double precision", [1] * 20_000 + [1.5]),
    ],
)
def test_column_types_are_inferred(load, cells, sql_type, expected):
    result, rows = load("k,v\n" + "".join(f'a,"{cell}"\n' for cell in cells))
    assert (result.columns["v"], [row[2] for row in rows]) == (sql_type, expected)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1e-400", "1e-400"),
        ("9.9e308", "9.9e308"),
        ("-1.7976931348623157e+308", -sys.float_info.max),
        ("5e-320", 5e-320),
    ],
)
def test_a_number_beyond_a_double_stays_text(load, cell, value):
    assert load(f"id,v\n1,{cell}\n2,0.5\n")[1][0][1] == value


def test_error_for_a_spreadsheet_serial_date_suggests_a_valid_expression(load, db):
    load("lon,lat,v\n1,2,45376\n")
    with pytest.raises(InputError) as error_info:
        dbscan_db.cluster(db, "t", eps="1m", time="v", time_eps="1d")
    expression = re.search(r"date '1899-12-30'.*?'1 day'", str(error_info.value))[0]
    assert db.execute(f"SELECT {expression} FROM t").fetchone() == (datetime(2024, 3, 25),)


def test_mismatched_value_keeps_column_as_text_and_is_logged(load, caplog):
    assert load("k,v\na,1\nb,2\nc,about 3\n")[0].columns["v"] == "text"
    assert "'about 3' in row 3" in caplog.text


def test_ambiguity_is_resolved_by_an_option_or_by_other_columns(load):
    dates, numbers = "k;v\na;01/02/2024\n", "k;v\na;1,234\n"
    assert load(dates, dates="dmy")[1][0][2] == date(2024, 2, 1)
    assert load(dates, dates="mdy")[1][0][2] == date(2024, 1, 2)
    assert load(dates, text="v")[1][0][2] == "01/02/2024"
    assert load("k;v\n13/01/2024;01/02/2024\n")[1][0][2] == date(2024, 2, 1)
    assert load(numbers, decimal="comma")[1][0][2] == 1.234
    assert load(numbers, decimal="point")[1][0][2] == 1234
    assert load("k;v\n0,5;1.234\n")[1][0][2] == 1234


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("", {}, "is empty"),
        ("lon,lat\n", {}, "no rows"),
        ("1.5,2.5\n3.5,4.5\n", {}, "names its columns"),
        ("1,2\n3,4\n", {}, "names its columns"),
        ("lon,lat\n1,2,\n3,4,\n", {}, "Row 1 .* has 3 fields"),
        ("k;v\na;01/02/2024\n", {}, "'01/02/2024' in row 1 of v .* `dates="),
        ("k;v\na;1,234\n", {}, "'1,234' in row 1 of v .* `decimal="),
        ("k,v\na,2024-02-30\n", {}, "Row 1, column v"),
        ("k,v\na,b\nc,d\0e\n" + "a,b\n" * 99, {"encoding": "utf-8"}, "Row 2.* 0x00"),
        ("lon,lat\n1,2\n3\n4,5\n", {}, "Row 2 .* has 1 fields"),
        ('lon,lat,v\n1,2,"a,b\n3,4,b\n', {}, "Line 2 .* quotation mark"),
        ('lon,lat,v\n1,2,"a\n3,4,b"', {}, "1 rows if .* 2 if .* `quotes='text'`"),
        ("lon,lat\n1,2\nhere,3\n", {}, "lon holds 'here' in row 2"),
        ("lon;lat\n1.5;2\n1,5;3\n", {}, "mixes decimal"),
        ("x,y\n500000,4000000\n", {}, r"POINT\(500000 4000000\).* `srid`"),
        ("lon,lat\n41,-100\n", {}, "`srid`"),
        ("easting,northing\n5,4\n", {}, "projected"),
        ("wkt\nPOINT(500 0)\n", {}, "`srid`"),
        ("wkt\nPOINT(1 2)\nPOINT(1\n", {}, "Row 2, column wkt"),
        ("wkt\nSRID=4326;POINT(1 2)\nSRID=3857;POINT(1 2)\n", {}, "mixes the SRIDs"),
        ("start_lon,start_lat,end_lon,end_lat\n1,2,3,4\n", {}, "`x` and `y`"),
        (CLEAN, {"x": "lon"}, "both `x` and `y`"),
        (CLEAN, {"x": "lon", "y": "nope"}, "no column nope"),
        (CLEAN, {"srid": 123456}, "no SRID 123456"),
        (CLEAN, {"encoding": "nope"}, "no encoding"),
    ],
)
def test_invalid_input_raises_with_the_cause(load, contents, options, message):
    with pytest.raises(InputError, match=message):
        load(contents, **options)


@pytest.mark.parametrize(
    ("contents", "options", "type_modifier", "first_ewkt"),
    [
        ("Latitude (deg),Longitude (deg)\n2,1\n", {}, "(Point,4326)", "SRID=4326;POINT(1 2)"),
        ("decimalLatitude,decimalLongitude\n+02.5,001\n", {}, "(Point,4326)", "SRID=4326;POINT(1 2.5)"),
        ("X Coordinate,Y Coordinate,lng,lat\n900,900,1,2\n", {}, "(Point,4326)", "SRID=4326;POINT(1 2)"),
        ("x,y\n900,2\n", {"srid": 0}, "(Point,0)", "POINT(900 2)"),
        (
            "a,b,c\n1,2,3\n",
            {"x": "A", "y": "b", "z": "c", "srid": 2056},
            "(PointZ,2056)",
            "SRID=2056;POINT(1 2 3)",
        ),
        ("lon,lat\n,2\n1,2\n", {}, "(Point,4326)", None),
        ("where\nPOINT(1 2)\nMULTIPOINT(1 2)\n", {}, "(MultiPoint,4326)", "SRID=4326;MULTIPOINT(1 2)"),
        ('wkt\nPOINT(1 2)\n"LINESTRING(0 0,1 1)"\n', {}, "(Geometry,4326)", "SRID=4326;POINT(1 2)"),
        ("wkt\nPOINT(1 2)\nPOINT Z (1 2 3)\n", {}, "", "SRID=4326;POINT(1 2)"),
        ("wkt\nSRID=3857;POINT(900 2)\n", {}, "(Point,3857)", "SRID=3857;POINT(900 2)"),
        (
            "geom\n0101000020110F0000000000000000F03F0000000000000040\n",
            {},
            "(Point,3857)",
            "SRID=3857;POINT(1 2)",
        ),
    ],
)
def test_geometry_is_detected_and_typed(load, contents, options, type_modifier, first_ewkt):
    result, rows = load(contents, **options)
    assert (result.geometry, rows[0][-1]) == (f"geometry{type_modifier}", first_ewkt)


@pytest.mark.parametrize("ids", [("1", "1"), ("1", ""), ("a", "b"), ("01", "02")])
def test_an_id_that_cannot_be_the_key_is_kept_beside_a_new_one(load, ids):
    result, rows = load("id,v\n" + "".join(f"{row_id},x\n" for row_id in ids))
    assert (result.key, [row[0] for row in rows], list(result.columns)) == (
        "row_id",
        [1, 2],
        ["row_id", "id", "v"],
    )


@pytest.mark.parametrize(
    ("contents", "names"),
    [
        (",a\n0,p\n1,q\n", ["column_1", "a"]),
        (",wkt\n0,POINT(1 2)\n1,POINT(1 2)\n", ["column_1"]),
        ("a,b\nshape,p\nwkt,q\n", ["a", "b"]),
        ("Prices,,\nitem,2023,2024\np,1,2\nq,3,4\n", ["item", "2023", "2024"]),
        ("Places, 2024\nlon,lat\n1,2\n3,4\n", ["lon", "lat"]),
    ],
)
def test_the_header_is_neither_a_title_nor_data(load, contents, names):
    result, _ = load(contents)
    assert (list(result.columns)[1:], result.rows) == (names, 2)


def test_any_header_becomes_a_column(load):
    header = ["lon", "lat", "", "v", "V", "xmin", "geom", '"a""; DROP {x} %s"', "é" * 40, "é" * 41]
    result, rows = load(",".join(header) + "\n1,2" + ",a" * 8 + "\n")
    names = ["column_3", "v", "V_2", "xmin_2", "geom_2", 'a"; DROP {x} %s', "é" * 31, "é" * 29 + "_2"]
    assert (list(result.columns)[3:], rows[0][3:-1]) == (names, ("a",) * 8)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.floats(-180, 180),
            st.floats(-90, 90),
            st.text(
                st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('",;\t\n\\.'), min_size=1
            ),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t"),
)
def test_random_values_load_exactly(load, module_url, tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "exact.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("lon", "lat", "name"), *rows])
    dbscan_db.load(module_url, path, "exact", text=["name"], overwrite=True)
    with psycopg.connect(module_url) as conn:
        assert conn.execute("SELECT ST_X(geom), ST_Y(geom), name FROM exact ORDER BY id").fetchall() == rows


def test_compressed_csv_loads_unless_truncated(conn, tmp_path):
    (tmp_path / "a.CSV.gz").write_bytes(compressed := gzip.compress(CLEAN.encode()))
    (tmp_path / "cut.csv.gz").write_bytes(compressed[:-12])
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        for name, contents in {"data/b.csv": CLEAN, "README.txt": "x", "__MACOSX/._b.csv": "x"}.items():
            archive.writestr(name, contents)
    assert [dbscan_db.load(conn, tmp_path / name, name[0]).rows for name in ("a.CSV.gz", "b.zip")] == [2, 2]
    with pytest.raises(InputError, match="cannot be read"):
        dbscan_db.load(conn, tmp_path / "cut.csv.gz", "c")
