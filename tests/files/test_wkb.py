"""The WKB parser against Shapely, in the ISO and the extended flavor."""

import numpy as np
import pyarrow as pa
import pytest
import shapely

from dbscan_db.engine.kernels.shapes import decode_ewkb, parse_wkb
from dbscan_db.formats.wkb_arrays import decode_points

POINTS = [
    "POINT(1 2)",
    "POINT Z(3 4 5)",
    "POINT M(6 7 8)",
    "POINT ZM(9 10 11 12)",
    "POINT EMPTY",
    "MULTIPOINT(1 3)",
]
SHAPES = [
    *POINTS,
    "MULTIPOINT(1 2, 3 -4)",
    "LINESTRING EMPTY",
    "LINESTRING M(0 0 9, 1 -1 9)",
    "POLYGON Z((0 0 1, 9 0 1, 9 9 1, 0 0 1), (5 1 1, 8 1 1, 8 4 1, 5 1 1))",
    "GEOMETRYCOLLECTION(LINESTRING(0 0, 1 inf), POINT(1 1))",
    "GEOMETRYCOLLECTION(POINT EMPTY, MULTILINESTRING((0 0, 1 1), (2 2, 7 3)), POINT(-1 0))",
]


def pack(geometries, flavor):
    options = {"flavor": flavor, "include_srid": flavor == "extended", "byte_order": 1}
    return b"".join(shapely.to_wkb(shapely.set_srid(geometries, 2056), **options))


@pytest.mark.parametrize("flavor", ["iso", "extended"])
@pytest.mark.parametrize("texts", [*([text] for text in POINTS), POINTS, SHAPES])
def test_decoded_geometries_match_shapely(texts, flavor):
    geometries = shapely.from_wkt(np.random.default_rng(0).choice(texts, 80).tolist())
    vertices = [shapely.get_coordinates(geometry, include_z=True) for geometry in geometries]
    is_usable = np.array([len(xyz) > 0 and np.isfinite(xyz[:, :2]).all() for xyz in vertices])
    decoded = decode_ewkb(pack(geometries, flavor), len(geometries))
    assert decoded.srids == ([2056 if flavor == "extended" else 0] if is_usable.any() else [])
    assert not decoded.curved
    if texts is SHAPES:
        expected = np.where(is_usable, geometries, None)
        np.testing.assert_array_equal(decoded.shapes.bounds.T, shapely.bounds(expected))
        assert shapely.to_wkt(decoded.shapes.to_shapely()).tolist() == shapely.to_wkt(expected).tolist()
    else:
        expected = np.array([xyz[0] if len(xyz) else [np.nan] * 3 for xyz in vertices]).T
        np.testing.assert_array_equal(decoded.axes, expected[: len(decoded.axes)])
        assert np.isnan(expected[len(decoded.axes) :]).all()


def test_points_of_one_size_keep_their_srids():
    points = shapely.set_srid(shapely.points([(0, 0), (1, 1)]), [2056, 4326])
    assert decode_ewkb(b"".join(shapely.to_wkb(points, include_srid=True)), 2).srids == [2056, 4326]


@pytest.mark.parametrize("flavor", ["iso", "extended"])
def test_vertices_skip_z_m_and_srid(flavor):
    geometries = shapely.from_wkt(SHAPES[8:10])
    parsed = parse_wkb(pack(geometries, flavor), 2, np.arange(2))
    np.testing.assert_array_equal(parsed.xy[: parsed.first[-1]], shapely.get_coordinates(geometries))


def test_arrow_points_are_decoded_only_with_one_header():
    def decode(*texts, start=0, byte_order=1):
        wkb = shapely.to_wkb(shapely.from_wkt(texts), flavor="iso", byte_order=byte_order)
        return decode_points(pa.chunked_array([pa.array(wkb, pa.large_binary())])[start:])

    np.testing.assert_array_equal(decode(POINTS[1], POINTS[0], start=1), [[1, 2]])
    np.testing.assert_array_equal(decode(None, POINTS[3]), [[np.nan] * 3, [9, 10, 11]])
    assert decode(*POINTS[:2]) is decode(*POINTS[1:3]) is decode(POINTS[0], byte_order=0) is None
