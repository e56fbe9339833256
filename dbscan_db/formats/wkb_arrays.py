"""Construction, inspection and transformation of Arrow columns of WKB."""

import struct
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy import pyogrio
lazy import pyogrio.raw
lazy import pyproj
lazy import shapely

from dbscan_db.engine.kernels.shapes import decode_type_code, view_points
from dbscan_db.errors import InputError
from dbscan_db.formats.layer import map_values
from dbscan_db.formats.target import create_temp_directory
from dbscan_db.progress import log

SIMPLE_TYPES = (
    "Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection",
)  # fmt: skip
_TYPE_NAMES = (
    "Geometry", *SIMPLE_TYPES, "CircularString", "CompoundCurve", "CurvePolygon", "MultiCurve", "MultiSurface",
    "Curve", "Surface", "PolyhedralSurface", "Tin", "Triangle",
)  # fmt: skip
_DIMENSION_SUFFIXES = ("", "Z", "M", "ZM")  # each adds 1000 to the code of a type
_BATCH_ROWS = 2**16  # bounds the number of shapely objects in memory


class GeometryType(NamedTuple):
    """A geometry type's name, such as "Point", and its dimension suffix: "", "Z", "M" or "ZM"."""

    name: str
    suffix: str


def _get_unique_headers(wkb: pa.ChunkedArray) -> list[bytes]:
    """Return the distinct 5-byte headers in `wkb`, each a byte order and a type code."""
    return pc.binary_slice(wkb, 0, 5).drop_null().unique().to_pylist()


def get_geometry_types(wkb: pa.ChunkedArray) -> set[GeometryType]:
    """Return the distinct geometry types in `wkb`."""
    return set(map(_parse_geometry_type, _get_unique_headers(wkb)))


def has_embedded_srids(wkb: pa.ChunkedArray) -> bool:
    """Return whether `wkb` is PostGIS's extended WKB with an embedded SRID."""
    return any(_parse_type_code(header) & 0x20000000 for header in _get_unique_headers(wkb))


def _parse_type_code(header: bytes) -> int:
    return int.from_bytes(header[1:], "little" if header[:1] == b"\1" else "big")


def _parse_geometry_type(header: bytes) -> GeometryType:
    """Decode a WKB `header`. Raise ArrowInvalid if it is not one."""
    base, dimensions = decode_type_code(_parse_type_code(header))
    if len(header) < 5 or base >= len(_TYPE_NAMES) or dimensions > 3:
        raise pa.ArrowInvalid(f"a geometry that begins with {header.hex()} is not WKB")
    return GeometryType(_TYPE_NAMES[base], _DIMENSION_SUFFIXES[dimensions])


def promote_to_multi(wkb: pa.ChunkedArray) -> pa.ChunkedArray:
    """Wrap single geometries in their multi type, if `wkb` holds just those two types.

    This edits bytes, since shapely rejects or alters invalid geometries that PostGIS stores, such as open rings.
    """
    names = sorted({geometry_type.name for geometry_type in get_geometry_types(wkb)}, key=len)
    if len(names) != 2 or names[1] != f"Multi{names[0]}":
        return wkb
    wkb = wkb.cast(pa.large_binary())
    for header in _get_unique_headers(wkb):
        if (geometry_type := _parse_geometry_type(header)).name == names[0]:
            code = _TYPE_NAMES.index(names[1]) + 1000 * _DIMENSION_SUFFIXES.index(geometry_type.suffix)
            multi_header, separator = (
                pa.scalar(value, wkb.type) for value in (struct.pack("<BII", 1, code, 1), b"")
            )
            wrapped = pc.binary_join_element_wise(multi_header, wkb, separator)
            wkb = pc.if_else(pc.starts_with(wkb, header), wrapped, wkb)
    return wkb


def build_points(axes: Sequence[np.ndarray]) -> pa.ChunkedArray:
    """Build WKB points from `axes`. A row with a non-finite coordinate is NULL."""
    batches = np.array_split(np.column_stack(axes), len(axes[0]) // _BATCH_ROWS + 1)
    point_batches = (
        np.where(np.isfinite(coordinates).all(axis=1), shapely.points(coordinates), np.array(None))
        for coordinates in batches
    )
    return pa.chunked_array([from_shapely(points).chunk(0) for points in point_batches])


def decode_points(wkb: pa.ChunkedArray) -> np.ndarray | None:
    """Return coordinates of shape (rows, 2 or 3), NaN for NULL, or None unless all are points of one type.

    This avoids shapely objects, which would cost about a second per million points on every call.
    """
    non_null = wkb.drop_null()
    if not len(non_null) or not view_points(first := non_null[0].as_py(), 1):
        return None
    try:
        records = non_null.cast(pa.binary(size := len(first))).combine_chunks()
    except pa.ArrowInvalid:  # the sizes differ
        return None
    if not (
        points := view_points(
            records.buffers()[1].slice(records.offset * size, len(records) * size), len(records)
        )
    ):
        return None
    coordinates = np.full((len(wkb), points[1].shape[1]), np.nan)
    coordinates[wkb.is_valid().to_numpy() if wkb.null_count else slice(None)] = points[1]
    return coordinates


def compute_bounds(wkb: pa.ChunkedArray) -> np.ndarray:
    """Return each row's west, south, east and north, as an array of shape (rows, 4)."""
    if (coordinates := decode_points(wkb)) is not None:
        return coordinates[:, [0, 1, 0, 1]]
    parts = (wkb[start : start + _BATCH_ROWS] for start in range(0, len(wkb) or 1, _BATCH_ROWS))
    return np.concatenate([shapely.bounds(to_shapely(part)) for part in parts])


def to_shapely(wkb: pa.ChunkedArray) -> np.ndarray:
    """Convert `wkb` to shapely geometries: curves linearized, M dropped, and None where GEOS fails."""
    return shapely.from_wkb(_linearize_geometries(wkb).to_numpy(), on_invalid="fix")


def from_shapely(geometries: np.ndarray) -> pa.ChunkedArray:
    """Convert shapely `geometries` to ISO WKB."""
    return pa.chunked_array([pa.array(shapely.to_wkb(geometries, flavor="iso"), pa.large_binary())])


def to_simple_features(wkb: pa.ChunkedArray, reason: str) -> pa.ChunkedArray:
    """Linearize curves and drop M, with a warning that begins with `reason` if any geometry changes.

    Raise InputError for polyhedral surfaces, TINs and triangles.
    """
    geometry_types = get_geometry_types(wkb)
    if surfaces := {geometry_type.name for geometry_type in geometry_types} & set(_TYPE_NAMES[-3:]):
        raise InputError(f"{reason}, which a {min(surfaces)} cannot be turned into; use GeoPackage.")
    if any(
        geometry_type.name not in SIMPLE_TYPES or "M" in geometry_type.suffix
        for geometry_type in geometry_types
    ):
        log.warning(f"{reason}, so curves became lines and M values were left out.")
    return _linearize_geometries(wkb)


def _linearize_geometries(wkb: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `wkb` with curves linearized and M dropped."""
    if all(
        geometry_type.name in SIMPLE_TYPES[:-1] and "M" not in geometry_type.suffix
        for geometry_type in get_geometry_types(wkb)
    ):
        return wkb
    # Unlike pyogrio's Arrow reader, its raw reader linearizes curves and drops M.
    geometries = _parse_with_gdal(map_values(bytes.hex, wkb), pyogrio.raw.read)[2]
    return pa.chunked_array([pa.array(geometries, pa.large_binary())])


def parse_wkt_or_hex(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert WKT or hex WKB to WKB, with NULL for invalid text. GDAL parses it, since shapely has no curves."""
    return _parse_with_gdal(texts, pyogrio.read_arrow)[1][-1].cast(pa.large_binary())


def _parse_with_gdal(texts: pa.ChunkedArray, read: Callable[..., Any]) -> Any:
    """Write `texts` to a temporary CSV file, and return what the pyogrio function `read` makes of it."""
    # GDAL would take a cell with a brace for GeoJSON, and fetch any CRS that it links to.
    cells = pa.table({"n": np.zeros(len(texts), np.int8), "shape": pc.replace_substring(texts, "{", "?")})
    with create_temp_directory() as temp_directory, warnings.catch_warnings(action="ignore"):
        pyarrow.csv.write_csv(cells, path := Path(temp_directory, "shapes.csv"))
        return read(path, columns=[], GEOM_POSSIBLE_NAMES="shape", MAX_LINE_SIZE=-1, SEPARATOR="COMMA")


def to_pyproj_crs(crs: str | int) -> Any:
    """Convert an SRID or a CRS definition to a pyproj.CRS. Raise InputError if it is unknown."""
    try:
        # PostGIS's SRIDs are EPSG's codes, and ESRI's in these ranges.
        is_esri = isinstance(crs, int) and (53_000 <= crs < 55_000 or 100_000 <= crs < 105_000)
        return pyproj.CRS(f"ESRI:{crs}" if is_esri else crs)
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"The coordinate system {str(crs)[:60]} is not known; give an EPSG code as `srid`."
        ) from None


def transform_geometries(geometries: np.ndarray, source: str | int, target: str | int) -> np.ndarray:
    """Transform shapely `geometries` from the CRS `source` to `target`, leaving z unchanged."""

    def transform_coordinates(coordinates: np.ndarray) -> np.ndarray:
        transformed = np.column_stack(
            [*transformer.transform(coordinates[:, 0], coordinates[:, 1]), coordinates[:, 2:]]
        )
        if (
            is_out_of_range := np.isfinite(coordinates).all(axis=1) & ~np.isfinite(transformed).all(axis=1)
        ).any():
            raise pyproj.exceptions.ProjError(
                f"the point {coordinates[is_out_of_range][0, :2].tolist()} is out of range"
            )
        return transformed

    crs_pair = to_pyproj_crs(source), to_pyproj_crs(target)
    try:
        transformer = pyproj.Transformer.from_crs(*crs_pair, always_xy=True)
        return shapely.transform(geometries, transform_coordinates, include_z=None)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"The shapes cannot be transformed to {crs_pair[1].name} ({error}); check their coordinate system."
        ) from None
