"""Reading and writing GeoJSON, as one document or as newline-delimited features.

GDAL's driver loses data under any options. Its reader rounds integers of over 64 bits, renumbers duplicate ids,
and silently drops a feature with no type or a point with a null height. Its writer rounds 0.30000000000000004
to 0.3, even with SIGNIFICANT_FIGURES=17.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
lazy import shapely

from dbscan_db.errors import InputError
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.infer_types import parse_time_columns
from dbscan_db.formats.layer import (
    LONLAT_SRID,
    Layer,
    as_json,
    as_text,
    check_column_count,
    encode_attrs,
    get_sql_type,
    is_key,
    skip_invalid_values,
)
from dbscan_db.options.reading import ReadOptions

_JSON_NULL = msgspec.Raw(b"null")
_GOOGLE_TIMELINE_PATTERN = rb'"(semanticSegments|timelineObjects|timelinePath|latitudeE7|topCandidate)"'
_NESTING_DEPTHS = {"Point": 0, "LineString": 1, "Polygon": 2}  # list levels above a position; Multi adds one


class _Feature(msgspec.Struct, gc=False):
    """A GeoJSON feature whose geometry is not parsed yet."""

    type: Literal["Feature"] = "Feature"
    id: Any = None
    properties: dict[str, Any] | tuple[()] | None = None  # PHP writes an empty object as []
    geometry: msgspec.Raw = _JSON_NULL


class _Document(msgspec.Struct):
    """A top-level GeoJSON object."""

    type: str | None = None
    features: list[_Feature] = []
    crs: dict[str, Any] | None = {}
    attrs: Any = None
    """A foreign member that holds `Layer.attrs`."""


def is_other_json(content: bytes) -> bool:
    """Return whether `content` is Esri JSON, TopoJSON or JSON-FG, which GDAL reads."""
    head = content[:4096].partition(b'"properties"')[0]
    return bool(re.search(rb'"esriGeometry|"Topology"|"attributes"\s*:|json-fg', head))


def read_geojson(file_name: str, content: bytes, read_options: ReadOptions) -> Layer:
    """Parse the UTF-8 `content` into a layer. Feature ids are kept unless an id property duplicates them."""
    try:
        document = _parse_document(file_name, content.replace(b"\x1e", b""))
    except (msgspec.DecodeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{file_name} cannot be read ({error}); check that it is whole, and GeoJSON."
        ) from None
    features, attrs = document.features, document.attrs if isinstance(document.attrs, dict) else {}
    geometry = parse_geojson_geometries(
        [bytes(feature.geometry) for feature in features], file_name, read_options
    )
    rows = [feature.properties or {} for feature in features]
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    check_column_count(file_name, len(names), "different properties")
    table = pa.table([_build_column([row.get(name) for row in rows]) for name in names], names)
    time_candidates = [name for name in names if name not in read_options.text]
    layer = Layer(
        parse_time_columns(table, time_candidates, read_options),
        geometry,
        _get_crs_name(document),
        attrs=attrs,
    )
    ids = _build_column([feature.id for feature in features])
    id_columns = [table[name] for name in names if name.lower() == "id" and is_key(table[name])]
    if ids.null_count == len(ids) or ids in id_columns:
        return layer
    if is_key(ids) and not id_columns:
        return replace(layer, ids=pa.table({"id": ids}))
    return replace(layer, table=pa.table([*layer.table.columns, ids], [*names, "id"]))


def _parse_document(file_name: str, content: bytes) -> _Document:
    """Return the last top-level object in `content`, with the features of all. Raise InputError for other JSON."""
    is_line_delimited = re.match(rb"\s*\{.*\}[ \t\r]*\n\s*\{", content) and not re.match(
        rb'.*"features"', content
    )
    texts = [line for line in content.splitlines() if line.strip()] if is_line_delimited else [content]
    features, document = [], _Document()
    for text in texts:
        if b"NaN" in text or b"Infinity" in text:  # Python writes and reads these, though JSON lacks them
            text = msgspec.json.encode(json.loads(text))
        is_array = re.match(rb"\s*\[", text)
        document = _Document() if is_array else msgspec.json.decode(text, type=_Document)
        if document.type is None:
            is_timeline = re.search(_GOOGLE_TIMELINE_PATTERN, text)
            raise InputError(
                f"{file_name} is {'a Google Timeline export' if is_timeline else 'JSON'}, not GeoJSON: it has no "
                'top-level member "type"; convert it to GeoJSON, GPX or CSV.'
            )
        if document.type == "Feature":
            document.features = [msgspec.json.decode(text, type=_Feature)]
        elif document.type.lower() != "featurecollection":
            document.features = [_Feature(geometry=msgspec.Raw(text))]
        features += document.features
    return msgspec.structs.replace(document, features=features)


def _get_crs_name(document: _Document) -> str | None:
    match document.crs:  # the member predates RFC 7946; a linked CRS is not fetched
        case None if document.attrs:
            return None
        case {"properties": {"name": str(name)} | {"urn": str(name)}}:
            return name
        case {"properties": {"code": code}}:
            return f"EPSG:{code}"
    return "EPSG:4326"


def _build_column(values: list[Any]) -> pa.ChunkedArray:
    """Build an Arrow column of `values`, as text unless one type holds every value exactly."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types and value_types <= {dict, list}:
        return pa.chunked_array([as_json(values)])
    if len(value_types) == 1 or value_types == {int, float}:
        try:
            return pa.chunked_array([values])
        except OverflowError, pa.ArrowInvalid:  # an integer that is too large
            pass
    texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    return pa.chunked_array([texts], pa.large_string())


def parse_geojson_geometries(
    texts: Sequence[str | bytes], origin: str, read_options: ReadOptions
) -> pa.ChunkedArray:
    """Convert GeoJSON geometry `texts` to WKB. `origin` names the file or column in error messages."""
    geometries = shapely.from_geojson(np.array(texts, object), on_invalid="ignore")
    coordinates, geometry_indices = shapely.get_coordinates(
        geometries[has_z := shapely.has_z(geometries)], include_z=True, return_index=True
    )
    geometries[np.flatnonzero(has_z)[geometry_indices[np.isnan(coordinates[:, 2])]]] = (
        None  # only some positions have a height
    )
    is_invalid, problem = np.zeros(len(texts), np.bool_), ""
    for row in np.flatnonzero(shapely.is_missing(geometries)).tolist():
        try:
            if geometry := _normalize_geometry(json.loads(texts[row])):
                geometries[row] = shapely.geometry.shape(geometry)
        except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError) as error:
            is_invalid[row], geometries[row] = True, shapely.Point()  # not NULL, so that it counts as a value
            problem = (
                problem or f"Feature {row + 1:,} of {origin} has a faulty geometry ({str(error).strip()})"
            )
    wkb = wkb_arrays.from_shapely(geometries)
    return skip_invalid_values(wkb, is_invalid, read_options.skip_invalid, problem) if problem else wkb


def _normalize_geometry(geometry: Any) -> dict[str, Any] | None:
    """Repair quoted numbers, null heights and short rings so that GEOS accepts `geometry`.

    Return None if it has no coordinates.
    """
    match geometry:
        case _ if not geometry or geometry.get("coordinates", ()) is None:
            return None
        case {"type": "Point", "coordinates": [x, y, *_]} if x in (None, "") or y in (None, ""):
            return None
        case {"type": "GeometryCollection"}:
            return geometry | {
                "geometries": list(filter(None, map(_normalize_geometry, geometry["geometries"])))
            }
    base_type = geometry["type"].removeprefix("Multi")
    depth = _NESTING_DEPTHS[base_type] + (base_type != geometry["type"])
    positions = _flatten_lists(geometry["coordinates"], depth)
    has_z = any(position[2:3] not in ([], [None]) for position in positions)
    for position in positions:
        height = [float((*position, 0)[2] or 0)] if has_z else []
        position[:] = [float(position[0]), float(position[1]), *height]
    if base_type != "Point":  # GEOS needs 2 positions in a line, and 3 in an open ring
        for line in _flatten_lists(geometry["coordinates"], depth - 1):
            line += line[-1:] * (_NESTING_DEPTHS[base_type] + 1 - len(line))
    return geometry


def _flatten_lists(part: Any, depth: int) -> list[Any]:
    """Return the items that are `depth` list levels below `part`."""
    return [item for member in part for item in _flatten_lists(member, depth - 1)] if depth else [part]


def write_geojson(layer: Layer, path: Path, name: str) -> None:
    """Write `layer` as RFC 7946 requires: lon/lat, counterclockwise outer rings and only finite numbers."""
    assert layer.geometry is not None
    wkb = wkb_arrays.to_simple_features(layer.geometry, "GeoJSON holds only straight shapes with x, y and z")
    encode, names = msgspec.json.Encoder().encode, layer.table.column_names
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","name":%s,"features":[\n' % encode(name))
        for start in range(0, len(layer), batch_size := 2**15):
            geometries = wkb_arrays.to_shapely(wkb[start : start + batch_size])
            if layer.crs and layer.crs != LONLAT_SRID:
                geometries = wkb_arrays.transform_geometries(geometries, layer.crs, LONLAT_SRID)
            for row in np.flatnonzero(shapely.get_type_id(geometries) == shapely.GeometryType.MULTIPOINT):
                parts = shapely.get_parts(geometries[row])  # GeoJSON has no empty point among others
                geometries[row] = shapely.MultiPoint(parts[~shapely.is_empty(parts)].tolist())
            texts = shapely.to_geojson(shapely.orient_polygons(geometries))
            columns = [_to_json_values(values[start : start + batch_size]) for values in layer.table.columns]
            features = (
                b'{"type":"Feature","properties":%s,"geometry":%s}'
                % (
                    encode(dict(zip(names, row, strict=True))),
                    b"null" if "null" in (text or "null") else text.encode(),
                )
                for text, *row in zip(texts, *columns, strict=True)
            )
            file.write((b",\n" if start else b"") + b",\n".join(features))
        file.write(b"\n]")
        if layer.attrs:  # before RFC 7946, a null crs meant that the coordinates have none
            file.write(b',%s"attrs":%s' % (b"" if layer.crs else b'"crs":null,', encode_attrs(layer.attrs)))
        file.write(b"}\n")


def _to_json_values(values: pa.ChunkedArray) -> list[Any]:
    """Convert `values` to Python objects that msgspec encodes without loss."""
    sql_type = get_sql_type(values.type)
    if sql_type in ("boolean", "integer", "bigint", "double precision"):
        return values.to_pylist()
    texts = as_text(values).to_pylist()
    convert = {
        "jsonb": lambda text: msgspec.Raw(text.replace("\n", " ")),
        "real": float,
        "numeric": msgspec.Raw,
        **dict.fromkeys(("timestamp", "timestamptz"), lambda text: text.replace(" ", "T")),
    }.get(sql_type)
    return [text and convert(text) for text in texts] if convert else texts
