"""Detection of a table's geometry columns and CRS, and construction of a layer from them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dbscan_db.engine.crs import check_single_srid, resolve_crs
from dbscan_db.engine.result_table import ATTRS_KEY
from dbscan_db.errors import InputError
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.geojson import parse_geojson_geometries
from dbscan_db.formats.infer_types import find_mismatch, infer_column_types, skip_mismatches, trim_values
from dbscan_db.formats.layer import LONLAT_SRID, Layer, as_text, get_sql_type, is_text, skip_invalid_values
from dbscan_db.options.reading import ReadOptions
from dbscan_db.progress import log

# In order of preference. Each pattern is matched against a name's words, joined by spaces.
_UNIT_PATTERN = r"( (dd|deg|degrees?|decimal|wgs ?84|[ewns]|m))*"
_AXIS_NAME_PATTERNS = [
    (
        rf"(decimal |gps )?(lon|lng|long|longitude|longitud|längengrad){_UNIT_PATTERN}",
        rf"(decimal |gps )?(lat|latitude|latitud|breitengrad){_UNIT_PATTERN}",
    ),
    (
        rf"(point |coord )?x( ?coord(inate)?)?{_UNIT_PATTERN}",
        rf"(point |coord )?y( ?coord(inate)?)?{_UNIT_PATTERN}",
    ),
    (rf"eastings?{_UNIT_PATTERN}", rf"northings?{_UNIT_PATTERN}"),
    (r".+ (lon|lng|longitude)|(lon|lng|longitude) .+", r".+ (lat|latitude)|(lat|latitude) .+"),
    (r".+ long", r".+ lat"),
    ("länge", "breite"),  # also length and width
]
GEOMETRY_NAME_PATTERN = r"(the |wkb )?geom(etry)?( wkt)?|e?wk[tb]( geom(etry)?)?|shape"
_WKT_PATTERN = (
    r"(SRID=\d+;)?\s*((MULTI)?(POINT|LINESTRING|POLYGON|CURVE|SURFACE)|GEOMETRYCOLLECTION|CIRCULARSTRING"
)
_WKT_PATTERN += r"|COMPOUNDCURVE|CURVEPOLYGON)\s*Z?M?\s*(\(\s*[-+(.\dA-Z]|EMPTY$)"
_HEX_WKB_PATTERN = r"(01(0.00|[EF].03|[DE].07|[BC].0B)00|00[02468ACE]000)[0-9A-F]{34,}$"
_GEOJSON_PATTERN = r'\{.*"coordinates"\s*:\s*\['
_GEOMETRY_PATTERN = rf"(?is)^\s*({_WKT_PATTERN}|{_HEX_WKB_PATTERN}|{_GEOJSON_PATTERN})"
_SRID_PATTERN = (
    r"(?i)^(?:SRID=(?P<wkt>\d+);|01.{6}[26AE]0(?P<little>[0-9A-F]{8})|00[26AE]0.{6}(?P<big>[0-9A-F]{8}))"
)
_LATLON_PATTERN = r"[(\[]?\s*(?P<y>[-+]?\d+(?:\.\d*)?)°?\s*[,; ]\s*(?P<x>[-+]?\d+(?:\.\d*)?)°?\s*[)\]]?"
# PROJ opens any path or URL that a CRS names for its definition or for a grid.
_PATH_PATTERN = r"""(?i)[=",@]\s*((~|\.\.?|[a-z]:)?[/\\]|https?://(?!www\.opengis\.net/|proj\.org/))"""
_SRID_HINT = "give their EPSG code as `srid`, or `srid=0` for plain x and y"


@lru_cache(1024)
def _normalize_name(name: str) -> str:
    """Split `name` at punctuation and camel case, and join its lowercase words with spaces."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def filter_matching_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the `names` whose normalized form matches `pattern`."""
    return [name for name in names if re.fullmatch(pattern, _normalize_name(name))]


def is_geometry_header(
    cells: Sequence[str], rows_below: Sequence[Sequence[str]], read_options: ReadOptions
) -> bool:
    """Return whether `cells` name geometry columns, and `rows_below` have matching values in them."""
    if read_options.geometry:
        return read_options.geometry[0].lower() in [cell.strip().lower() for cell in cells]

    def has_column(name_pattern: str, value_pattern: str) -> bool:
        indices = [
            cells.index(cell)
            for cell in filter_matching_names(name_pattern, cells)
            if not re.search(r"[\t;,|]", cell)
        ]
        values = [
            row[index] for index in indices for row in rows_below if row[index : index + 1] not in ([], [""])
        ]
        return bool(indices) and (not values or any(re.match(value_pattern, text) for text in values))

    number_pattern = r"\s*[-+\u2212]?[.,]?\d"
    return has_column(GEOMETRY_NAME_PATTERN, _GEOMETRY_PATTERN) or any(
        has_column(x, number_pattern) and has_column(y, number_pattern) for x, y in _AXIS_NAME_PATTERNS
    )


def resolve_column(name: str, names: Sequence[str]) -> str:
    """Return the one of `names` that equals `name`, or else equals it in another case, or raise InputError."""
    matches = [name] if name in names else [other for other in names if other.lower() == name.lower()]
    if len(matches) != 1:
        raise InputError(f"There is no column {name}; choose among {', '.join(names)}.")
    if matches[0] != name and f"{name}_2" in names:  # of a and A, the second was read as A_2
        raise InputError(f"Two columns can be meant by {name}; give {matches[0]} or {name}_2.")
    return matches[0]


def find_geometry_columns(table: pa.Table, read_options: ReadOptions) -> list[str]:
    """Return the names of one geometry column, of two or three coordinate columns, or an empty list.

    Raise InputError if the choice is ambiguous.
    """
    names = table.column_names
    if read_options.geometry:
        return [resolve_column(name, names) for name in read_options.geometry]
    geometry_names = [name for name in names if _contains_geometries(table[name])]
    preferred = filter_matching_names(GEOMETRY_NAME_PATTERN, geometry_names)
    if not preferred:
        for x_pattern, y_pattern in _AXIS_NAME_PATTERNS:
            x_names, y_names = (
                filter_matching_names(x_pattern, names),
                filter_matching_names(y_pattern, names),
            )
            if len(x_names) == len(y_names) == 1 and x_names != y_names:
                return x_names + y_names
            if x_names and y_names and x_names != y_names:
                raise InputError(
                    f"Any of {', '.join(x_names + y_names)} could be the coordinates; give `x` and `y`."
                )
    if len(candidates := preferred or geometry_names) > 1:
        raise InputError(f"Any of {', '.join(candidates)} could be the geometry; name one with `geom`.")
    return candidates


def _contains_geometries(values: pa.ChunkedArray) -> bool:
    """Return whether one of the first non-null `values` looks like WKT, hex WKB or GeoJSON."""
    text_chunks = (
        non_null for chunk in values.chunks if is_text(chunk.type) and len(non_null := chunk.drop_null())
    )
    return any(
        re.match(_GEOMETRY_PATTERN, value) for value in next(text_chunks, pa.nulls(0))[:20].to_pylist()
    )


def build_layer(table: pa.Table, geometry_columns: list[str], read_options: ReadOptions) -> Layer:
    """Build a layer from `table`, with its geometry taken from `geometry_columns`."""
    if not geometry_columns:
        return Layer(table)
    if len(geometry_columns) == 1 and not read_options.latlon:
        return parse_geometry_column(
            table, geometry_columns[0], trim_values(as_text(table[geometry_columns[0]])), read_options
        )
    if read_options.latlon:
        texts = trim_values(as_text(table[geometry_columns[0]]))
        if mismatch := find_mismatch(texts, _LATLON_PATTERN):
            problem = f"{geometry_columns[0]} holds {mismatch}, which is not a latitude and a longitude"
            texts = skip_mismatches(texts, _LATLON_PATTERN, read_options, problem)
        pairs = pc.extract_regex(texts, _LATLON_PATTERN)
        axis_columns = [(geometry_columns[0], pc.struct_field(pairs, axis)) for axis in "xy"]
    else:
        axis_columns = [(name, table[name]) for name in geometry_columns]
    axes = [_parse_axis(name, values, read_options) for name, values in axis_columns]
    # An invalid position, such as AIS's 181, 91, is no evidence of longitudes from 0 to 360.
    is_beyond_180 = (axes[0] > 180.000001) & (axes[0] <= 360) & (np.abs(axes[1]) <= 90.000001)
    crs = _get_requested_crs(read_options)
    in_degrees = crs == LONLAT_SRID or (crs is None and _implies_degrees(geometry_columns, read_options))
    if in_degrees and is_beyond_180.any() and (read_options.skip_invalid or not (axes[0] > 360).any()):
        log.info(
            f"{geometry_columns[0]} runs to 360 degrees, so points east of 180 were given negative longitudes."
        )
        axes[0] = np.where(is_beyond_180, axes[0] - 360, axes[0])
    return Layer(table, wkb_arrays.build_points(axes), axes=tuple(geometry_columns))


def _parse_axis(name: str, values: pa.ChunkedArray, read_options: ReadOptions) -> np.ndarray:
    """Convert the coordinate column `name` to doubles."""
    if get_sql_type(values.type) not in ("integer", "bigint", "real", "double precision"):
        values = infer_column_types(pa.table({name: as_text(values)}), read_options, [name])[0]
    return values.cast(pa.float64(), safe=False).to_numpy()


def parse_geometry_column(
    table: pa.Table, name: str, texts: pa.ChunkedArray, read_options: ReadOptions
) -> Layer:
    """Build a layer whose geometry is `texts`, the WKT, hex WKB or GeoJSON of the column `name`."""
    table = table.drop_columns(name)
    if pc.all(pc.starts_with(texts, "{")).as_py():
        return Layer(
            table,
            parse_geojson_geometries([text or "null" for text in texts.to_pylist()], name, read_options),
            LONLAT_SRID,
            name,
        )
    wkb = wkb_arrays.parse_wkt_or_hex(pc.replace_substring_regex(texts, r"(?i)^SRID=\d+;\s*", ""))
    if (is_invalid := pc.and_(wkb.is_null(), texts.is_valid()).to_numpy()).any():
        row = is_invalid.argmax()
        problem = f"Row {row + 1:,}, column {name}, holds {texts[row].as_py()[:60]!r}, which is not a shape"
        texts = skip_invalid_values(texts, is_invalid, read_options.skip_invalid, problem)
    srids: set[int] = set()
    srid_matches = pc.extract_regex(texts, _SRID_PATTERN).drop_null()
    for group_name, parse_srid in (
        ("wkt", int),
        ("little", lambda digits: int.from_bytes(bytes.fromhex(digits), "little")),
        ("big", lambda digits: int(digits, 16)),
    ):
        srids |= {
            parse_srid(srid_text)
            for srid_text in pc.struct_field(srid_matches, group_name).unique().to_pylist()
            if srid_text
        }
    return Layer(table, wkb, check_single_srid(name, srids - {0}), name)


def _implies_degrees(names: Sequence[str], read_options: ReadOptions) -> bool:
    """Return whether `latlon` or the column `names` imply longitude and latitude."""
    return bool(read_options.latlon) or any(re.search("(?i)lat|breitengrad", name) for name in names)


def _get_requested_crs(read_options: ReadOptions) -> str | int | None:
    """Return the CRS that `srid` or `crs` names, in the form of `Layer.crs`."""
    if read_options.srid is not None or read_options.crs is None:
        return read_options.srid
    crs = resolve_crs(read_options.crs)
    return crs.srid or crs.definition


def assign_crs(layer: Layer, read_options: ReadOptions) -> Layer:
    """Return `layer` with the CRS from `srid` or `crs`, or else from the file, or else lon/lat.

    Raise InputError if coordinates that are declared or assumed to be lon/lat are out of range, unless
    `skip_invalid` is set.
    """
    crs = _get_requested_crs(read_options)
    if layer.geometry is None or (crs is not None and not (read_options.skip_invalid and crs == LONLAT_SRID)):
        return replace(layer, crs=crs)
    crs = crs or layer.crs
    if isinstance(crs, str) and crs != "EPSG:4326":  # the common case avoids importing pyproj
        if re.search(_PATH_PATTERN, crs):
            raise InputError(f"The coordinate system of the shapes refers to another file; {_SRID_HINT}.")
        parsed_crs = wkb_arrays.to_pyproj_crs(crs)
        if parsed_crs.name.lower().startswith("undefined"):  # GeoPackage's placeholder for no CRS
            crs = None
        elif not parsed_crs.to_2d().equals("EPSG:4326", ignore_axis_order=True):
            return layer
    elif isinstance(crs, int) and crs != LONLAT_SRID:
        return layer
    if crs is None and ATTRS_KEY in layer.attrs and not layer.axes:  # a result for rows that had no CRS
        return replace(layer, crs=0)
    subject = f"The coordinates in {', '.join(layer.axes) or layer.geometry_name}"
    if crs is None and "easting" in subject.lower():
        raise InputError(f"{subject} are projected; {_SRID_HINT}.")
    # GeoJSON implies lon/lat whatever it holds, so a declared lon/lat CRS is checked too.
    # Published world maps overshoot by a rounding error.
    bounds = wkb_arrays.compute_bounds(layer.geometry)
    is_out_of_range = (bounds[:, :2] < [-180.000001, -90.000001]) | (
        bounds[:, 2:] > [360 if crs else 180.000001, 90.000001]
    )
    if (is_invalid := is_out_of_range.any(axis=1)).any():
        row = is_invalid.argmax()
        wkt = wkb_arrays.to_shapely(layer.geometry[row : row + 1])[0].wkt[:60].replace(" (", "(", 1)
        problem = f"{subject} are not all longitude and latitude, as {wkt} in row {row + 1:,} shows"
        fix = f"correct that, or {_SRID_HINT}"
        wkb = skip_invalid_values(layer.geometry, is_invalid, read_options.skip_invalid, problem, fix)
        layer = replace(layer, geometry=wkb)
    if crs is None and not _implies_degrees(layer.axes, read_options):
        log.info(f"{subject} were taken as longitude and latitude; if they are not, {_SRID_HINT}.")
    return replace(layer, crs=LONLAT_SRID)
