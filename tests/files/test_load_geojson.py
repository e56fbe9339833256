"""GeoJSON loads with every feature and every digit, or is rejected with the location of the error."""

import json
import math
from datetime import UTC, date, datetime

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dbscan_db
from dbscan_db import InputError

POINT = {"type": "Point", "coordinates": [1, 2]}


def build_collection(*features, **members):
    defaults = {"type": "Feature", "properties": {}, "geometry": POINT}
    return {"type": "FeatureCollection", **members, "features": [defaults | feature for feature in features]}


@pytest.fixture(scope="module")
def load(module_url, tmp_path_factory):
    """A function that loads a document, and returns the result and the selected columns."""
    path = tmp_path_factory.mktemp("json") / "in.geojson"
    with psycopg.connect(module_url, autocommit=True) as conn:

        def load_document(document, columns="1", **options):
            path.write_text(json.dumps(document))
            result = dbscan_db.load(conn, path, "t", overwrite=True, **options)
            return result, conn.execute(f"SELECT {columns} FROM t ORDER BY {result.key}").fetchall()

        load_document.conn = conn
        yield load_document


def test_ids_zones_dates_and_nested_values_are_kept(load):
    first = {"at": "2024-03-25T14:00:00+02:00", "tags": ["a"], "more": {"k": 1}, "day": "25.03.2024"}
    second = {"at": "2024-03-25T14:00:00Z", "code": "12"}
    document = build_collection({"id": 9, "properties": first}, {"id": 20, "properties": second})
    assert load(document, "id, at, tags, more, day, code")[1] == [
        (9, datetime(2024, 3, 25, 12, tzinfo=UTC), ["a"], {"k": 1}, date(2024, 3, 25), None),
        (20, datetime(2024, 3, 25, 14, tzinfo=UTC), None, None, None, "12"),
    ]


@pytest.mark.parametrize("ids", [["way/1", "way/2"], [5, 5], [5, None]])
def test_ids_that_cannot_be_the_key_are_a_column(load, ids):
    rows = load(build_collection(*({"id": feature_id} for feature_id in ids)), "row_id, id")[1]
    assert rows == list(enumerate(ids, 1))


def test_ids_are_kept_if_a_property_is_the_key_and_differs(load):
    assert load(build_collection({"id": 7, "properties": {"id": 3}}), "id, id_2")[1] == [(3, 7)]
    assert "id_2" not in load(build_collection({"id": 3, "properties": {"id": 3}}))[0].columns


@pytest.mark.parametrize(
    ("values", "sql_type", "expected"),
    [
        ([2**63 - 1, -(2**63)], "bigint", None),
        ([1, 2.5], "double precision", None),
        ([True, None], "boolean", None),
        ([None], "text", None),
        (["", "NA", " a "], "text", None),
        (['a "NaN"\\', "Infinity"], "text", None),
        ([math.nan, -math.inf, 1.5], "double precision", [None, None, 1.5]),
        ([1, "many", True, [1]], "text", ["1", "many", "true", "[1]"]),
        ([["é"], "x"], "text", ['["é"]', "x"]),
        ([10**22 + 1, 1], "text", ["10000000000000000000001", "1"]),
        ([2**63 + 1, -1], "text", ["9223372036854775809", "-1"]),
        ([-(2**63) - 1], "text", ["-9223372036854775809"]),
        ([2**53 + 1, 0.5], "text", ["9007199254740993", "0.5"]),
        ([0.5, 10**22 + 1], "text", ["0.5", "10000000000000000000001"]),
        ([[10**22 + 1], {"a": None}], "jsonb", None),
    ],
)
def test_no_value_is_rounded(load, values, sql_type, expected):
    result, rows = load(build_collection(*({"properties": {"v": value}} for value in values)), "v")
    assert (result.columns["v"], [row[0] for row in rows]) == (sql_type, expected or values)


@pytest.mark.parametrize(
    ("document", "geometry"),
    [
        (POINT, "POINT(1 2)"),
        ({"type": "Feature", "properties": None, "geometry": POINT}, "POINT(1 2)"),
        ({"type": "FeatureCollection", "features": [{"properties": [], "geometry": POINT}]}, "POINT(1 2)"),
        (build_collection({"geometry": None}), None),
        ({"type": "Point", "coordinates": ["1.5", "2"]}, "POINT(1.5 2)"),
        ({"type": "Point", "coordinates": []}, "POINT EMPTY"),
        (build_collection({"geometry": {}}), None),
        ({"type": "Polygon", "coordinates": None}, None),
        ({"type": "Point", "coordinates": [1, None]}, None),
        ({"type": "Point", "coordinates": ["", ""]}, None),
        ({"type": "Point", "coordinates": [math.nan, math.nan]}, None),
        ({"type": "Point", "coordinates": [1, 2, None]}, "POINT(1 2)"),
        ({"type": "Point", "coordinates": [1, 2, 3, None]}, "POINT Z (1 2 3)"),
        ({"type": "LineString", "coordinates": [[1, 2, None, None], [3, 4, None]]}, "LINESTRING(1 2,3 4)"),
        ({"type": "Point", "coordinates": [1, 2, 3, 4]}, "POINT Z (1 2 3)"),
        ({"type": "LineString", "coordinates": [[1, 2], [3, 4, 5]]}, "LINESTRING Z (1 2 0,3 4 5)"),
        ({"type": "MultiLineString", "coordinates": [[[1, 2]]]}, "MULTILINESTRING((1 2,1 2))"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 0]]]}, "POLYGON((0 0,1 0,1 0,0 0))"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1]]]}, "POLYGON((0 0,1 0,1 1,0 0))"),
    ],
)
def test_nonstandard_geometries_are_repaired(load, document, geometry):
    assert load(document, "ST_AsText(geom)")[1] == [(geometry,)]


def build_geometry_strategy(dimension_count):
    position = st.lists(st.floats(-90, 90), min_size=dimension_count, max_size=dimension_count)
    line = st.lists(position, min_size=3, max_size=4).map(lambda positions: [*positions, positions[0]])
    bodies = {"Point": position, "LineString": line, "Polygon": st.lists(line, min_size=1, max_size=2)}
    bodies |= {
        f"Multi{geometry_type}": st.lists(body, min_size=1, max_size=2)
        for geometry_type, body in bodies.items()
    }
    simple = st.one_of(
        st.fixed_dictionaries({"type": st.just(geometry_type), "coordinates": body})
        for geometry_type, body in bodies.items()
    )
    members = st.lists(simple, min_size=1, max_size=3)
    return simple | st.fixed_dictionaries({"type": st.just("GeometryCollection"), "geometries": members})


@settings(max_examples=50)
@given(build_geometry_strategy(2) | build_geometry_strategy(3))
def test_geometries_match_st_geomfromgeojson(load, geometry):
    expected = load.conn.execute(
        "SELECT ST_AsEWKT(ST_GeomFromGeoJSON(%s::text), 400)", [json.dumps(geometry)]
    )
    assert load(build_collection({"geometry": geometry}), "ST_AsEWKT(geom, 400)")[1] == expected.fetchall()


def test_projected_coordinates_need_a_crs(load):
    projected = {"geometry": {"type": "Point", "coordinates": [5e5, 4e6]}}
    with pytest.raises(InputError, match="`srid`"):
        load(build_collection(projected))
    assert load(build_collection(projected), srid=32616)[0].srid == 32616
    for crs_properties in ({"name": "urn:ogc:def:crs:EPSG::32616"}, {"code": 32616}, {"urn": "EPSG:32616"}):
        assert load(build_collection(projected, crs={"properties": crs_properties}))[0].srid == 32616


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_collection(), "no rows"),
        ([{"lon": 1, "lat": 2}], "not GeoJSON"),
        ({"features": [{"geometry": POINT}]}, "not GeoJSON"),
        (build_collection({}, POINT), r"features\[1\]\.type"),
        (
            build_collection({}, {"geometry": {"type": "Point", "coordinates": ["east", 2]}}),
            "Feature 2 .* geometry",
        ),
        (build_collection({"geometry": {"type": "Point", "coordinates": [1]}}), "Feature 1 .* geometry"),
        ({"type": "LineString", "coordinates": [[1, 2], [3, None]]}, "Feature 1 .* geometry"),
        (
            build_collection({"geometry": {"type": "Polygon", "coordinates": [[1, 2]]}}),
            "Feature 1 .* geometry",
        ),
        (
            build_collection({"properties": dict.fromkeys(map(str, range(1600)))}),
            "1,600 different properties",
        ),
    ],
)
def test_invalid_documents_raise_with_the_cause(load, document, message):
    with pytest.raises(InputError, match=message):
        load(document)
