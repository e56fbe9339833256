"""Reading and writing GeoParquet and Parquet with coordinate columns. pyogrio's GDAL has no such driver."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
lazy import shapely

from dbscan_db.errors import InputError
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.geometry import (
    GEOMETRY_NAME_PATTERN,
    build_layer,
    filter_matching_names,
    find_geometry_columns,
    parse_geometry_column,
)
from dbscan_db.formats.layer import (
    Layer,
    decode_attrs,
    decode_column,
    encode_attrs,
    is_binary,
    is_text,
    make_unique_names,
    map_arrow_stream,
    map_values,
)
from dbscan_db.options.reading import ReadOptions

_ATTRS_KEY = b"PANDAS_ATTRS"  # pandas and GeoPandas store a frame's attrs under this key


def read_parquet(path: Path, read_options: ReadOptions) -> Layer:
    """Read `path` into a memory-mapped layer, with the geometry from its metadata or its column names."""
    with path.open("rb") as handle, TemporaryFile() as spool:
        file = pyarrow.parquet.ParquetFile(handle)
        with pa.ipc.new_stream(spool, file.schema_arrow) as writer:
            for batch in file.iter_batches():
                writer.write_batch(batch)
        table = map_arrow_stream(spool)
        metadata = file.metadata.metadata or {}
        logical_types = {column.path: json.loads(column.logical_type.to_json()) for column in file.schema}
    layer = _build_layer(table, metadata, logical_types, read_options)
    return replace(layer, attrs=decode_attrs(metadata.get(_ATTRS_KEY)))


def _build_layer(
    table: pa.Table, metadata: dict[bytes, bytes], logical_types: dict[str, Any], read_options: ReadOptions
) -> Layer:
    """Build a layer from `table`, given the file's `metadata` and the Parquet `logical_types` by column name."""
    geo_metadata = json.loads(metadata.get(b"geo", "{}"))
    spatial_columns = {
        field.name: column_metadata
        for field in table.schema
        if (column_metadata := _parse_column_type(field, logical_types.get(field.name, {}))) is not None
    }
    table = pa.table(list(map(decode_column, table.columns)), table.column_names)
    binary_names = [field.name for field in table.schema if is_binary(field.type)]
    primary_name = geo_metadata.get("primary_column")  # the metadata stays when a program drops the column
    default_columns = (
        [primary_name]
        if primary_name in table.column_names
        else [*spatial_columns, *filter_matching_names(GEOMETRY_NAME_PATTERN, binary_names)][:1]
    )
    geometry_columns = (
        default_columns
        if default_columns and not read_options.geometry
        else find_geometry_columns(table, read_options)
    )
    if len(geometry_columns) != 1 or is_text(table[geometry_columns[0]].type):
        return build_layer(table, geometry_columns, read_options)

    name, values = geometry_columns[0], table[geometry_columns[0]]
    column_metadata = geo_metadata.get("columns", {}).get(name, spatial_columns.get(name, {"crs": None}))
    bbox_columns = {
        box[0] for box in column_metadata.get("covering", {}).get("bbox", {}).values()
    }  # an index, not data
    table = table.drop_columns(list(bbox_columns & set(table.column_names)))
    if not is_binary(values.type):
        layer = Layer(
            table.drop_columns(name), _decode_geoarrow(name, values, column_metadata.get("encoding", "point"))
        )
    elif wkb_arrays.has_embedded_srids(values):
        layer = parse_geometry_column(
            table, name, pa.chunked_array([map_values(bytes.hex, values)]), read_options
        )
    else:
        layer = Layer(table.drop_columns(name), values.cast(pa.large_binary()))
    crs = _parse_crs(column_metadata.get("crs", "OGC:CRS84"), metadata) or layer.crs
    # Every algorithm but planar (spherical, vincenty, thomas, andoyer, karney) follows the globe.
    spherical = column_metadata.get("edges") not in (None, "planar")
    return replace(layer, crs=crs, geometry_name=name, spherical=spherical)


def _parse_column_type(field: pa.Field, logical_type: dict[str, Any]) -> dict[str, Any] | None:
    """Convert a Parquet or GeoArrow spatial type to GeoParquet's column metadata. Return None for other types."""
    if logical_type.get("Type") in ("Geometry", "Geography"):
        edges = "spherical" if logical_type["Type"] == "Geography" else "planar"
        return {"crs": logical_type.get("crs") or "OGC:CRS84", "edges": edges}
    metadata = field.metadata or {}
    namespace, _, encoding = metadata.get(b"ARROW:extension:name", b"").decode().partition(".")
    if namespace != "geoarrow" or encoding in ("wkt", "box"):
        return None
    return {"crs": None, "encoding": encoding} | json.loads(metadata.get(b"ARROW:extension:metadata") or "{}")


def _parse_crs(crs: dict[str, Any] | str | None, metadata: dict[bytes, bytes]) -> str | int | None:
    """Accept PROJJSON, `srid:N`, `projjson:KEY` for a key of the file's `metadata`, or any text that PROJ reads."""
    if isinstance(crs, dict):
        return json.dumps(crs, ensure_ascii=False)
    prefix, _, value = (crs or "").partition(":")
    if prefix == "srid" and value.isdecimal():
        return int(value)
    if prefix == "projjson" and value.encode() in metadata:
        return metadata[value.encode()].decode()
    return crs


def _decode_geoarrow(name: str, values: pa.ChunkedArray, encoding: str) -> pa.ChunkedArray:
    """Convert GeoArrow's nested lists of coordinates to WKB."""
    coordinates = values.combine_chunks()
    offsets: list[np.ndarray] = []
    while pa.types.is_list(coordinates.type) or pa.types.is_large_list(coordinates.type):
        offsets.insert(0, np.append(0, np.cumsum(coordinates.value_lengths().fill_null(0).to_numpy())))
        coordinates = coordinates.flatten()
    geometry_type = getattr(shapely.GeometryType, encoding.upper(), None)
    names = [field.name for field in coordinates.type] if pa.types.is_struct(coordinates.type) else []
    if geometry_type is None or names[:2] != ["x", "y"] or bool(offsets) == (encoding == "point"):
        raise InputError(f"The column {name} holds no geometry that can be read; save it as WKB.")
    axes = [
        pc.struct_field(coordinates, axis).to_numpy(zero_copy_only=False) for axis in "xyz" if axis in names
    ]
    if not offsets:
        return wkb_arrays.build_points(axes)
    geometries = shapely.from_ragged_array(geometry_type, np.column_stack(axes), offsets)
    return wkb_arrays.from_shapely(np.where(values.is_valid().to_numpy(), geometries, np.array(None)))


def write_parquet(layer: Layer, path: Path) -> None:
    """Write `layer` as GeoParquet 1.1, or as plain Parquet if it has no geometry."""
    table, metadata = layer.table, {_ATTRS_KEY: encode_attrs(layer.attrs)} if layer.attrs else {}
    if layer.geometry is not None:
        wkb = wkb_arrays.to_simple_features(
            layer.geometry, "GeoParquet 1.1 holds only straight shapes with x, y and z"
        )
        column_metadata = {
            "encoding": "WKB",
            "geometry_types": sorted(
                f"{name} {suffix}".strip() for name, suffix in wkb_arrays.get_geometry_types(wkb)
            ),
            "crs": wkb_arrays.to_pyproj_crs(layer.crs).to_json_dict() if layer.crs else None,
            "edges": "spherical" if layer.spherical else "planar",
        }
        name = make_unique_names([layer.geometry_name], table.column_names)[0]
        geo_metadata = {"version": "1.1.0", "primary_column": name, "columns": {name: column_metadata}}
        table = pa.table([*table.columns, wkb], [*table.column_names, name])
        metadata[b"geo"] = json.dumps(geo_metadata).encode()
    with path.open("wb") as file:
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), file, row_group_size=2**17)
