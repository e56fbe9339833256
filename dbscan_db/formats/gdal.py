"""Reading and writing the formats that GDAL handles.

Reading runs in a subprocess, which Ctrl-C can stop, whose crash on a corrupt file spares the caller, and
whose network access can be disabled.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyogrio

from dbscan_db.errors import InputError
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.geometry import build_layer, find_geometry_columns
from dbscan_db.formats.infer_types import parse_time_columns
from dbscan_db.formats.layer import (
    ATTRS_SUFFIX,
    GDAL_ATTRS_KEY,
    MAIN_LAYER_KEY,
    Layer,
    as_text,
    decode_attrs,
    decode_column,
    detect_encoding,
    encode_attrs,
    get_sql_type,
    is_key,
    make_unique_names,
    map_arrow_streams,
)
from dbscan_db.formats.target import check_disk_space
from dbscan_db.options.reading import ReadOptions
from dbscan_db.progress import log, track_step

_GDAL_ENVIRONMENT = {
    # GDAL selects a driver by content, not by file name. These drivers run programs or open referenced files.
    "GDAL_SKIP": "OGR_VRT,VRT,GDALG,GPSBabel,ADBC,AIVector,HTTP,WFS,OAPIF,OGCAPI,CSW,PDS4,OGR_PDS,VFK,CSV",
    "OGR_SQLITE_STATIC_VIRTUAL_OGR": "NO",
    "SPATIALITE_LOAD": "NO",
    "GML_DOWNLOAD_SCHEMA": "NO",
    # curl rejects a proxy with an unknown scheme before any DNS lookup.
    "GDAL_HTTP_PROXY": "offline://-",
    "GDAL_HTTPS_PROXY": "offline://-",
    "PROJ_NETWORK": "OFF",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for each core
    "OGR_FLATGEOBUF_STREAM_BASE_IMPL": "YES",  # its faster reader corrupts a batch with a NULL geometry
}
# By suffix, the syntax with which a part of a dataset can reference an arbitrary file.
_EXTERNAL_REFERENCE_PATTERNS = {".tab": rb"(?i)open\s+table|IsSeamless", ".xsd": rb"<(\w+:)?include\b"}


def read_gdal(path: Path, read_options: ReadOptions, temp_directory: Path) -> Layer:
    """Read one layer of `path` with GDAL. Raise InputError if the dataset references other files."""
    suffixes = {entry.suffix for entry in path.parent.iterdir()}
    request = _prepare_request(path, suffixes, read_options, temp_directory)
    layer_info, [table] = _run_reader_process([request], temp_directory)
    if path.suffix.lower() == ".shp" and (attrs_path := path.with_suffix(ATTRS_SUFFIX)).is_file():
        layer_info["attrs"] = attrs_path.read_bytes()
    return _build_layer(table, layer_info, read_options)


def read_gpx_files(paths: Mapping[str, Path], read_options: ReadOptions, temp_directory: Path) -> Layer:
    """Read the GPX files in `paths` as one layer, by default of track points. The column `file` holds their keys."""
    read_options = replace(read_options, layer=read_options.layer or "track_points")
    directories = {path.parent for path in paths.values()}
    suffixes = {entry.suffix for directory in directories for entry in directory.iterdir()}
    requests = [_prepare_request(path, suffixes, read_options, temp_directory) for path in paths.values()]
    layer_info, tables = _run_reader_process(requests, temp_directory)
    empty_names = [name for name, table in zip(paths, tables, strict=True) if not len(table)]
    if len(empty_names) == len(paths):
        raise InputError(
            f"None of the {len(paths):,} GPX files has {read_options.layer}; give `layer` another, such as waypoints."
        )
    if empty_names:
        log.warning(
            f"GPX files without {read_options.layer}, such as {empty_names[0]}: {len(empty_names):,}."
        )
    # GDAL infers the types of extension fields for each file separately.
    fields = {field for table in tables for field in table.schema}
    text_names = {field.name for field in fields if field.type == pa.string()}
    for index, (name, table) in enumerate(zip(paths, tables, strict=True)):
        schema = pa.schema(f.with_type(pa.string()) if f.name in text_names else f for f in table.schema)
        tables[index] = table.cast(schema).add_column(1, "file", pa.repeat(name, len(table)))
    return _build_layer(pa.concat_tables(tables, promote_options="permissive"), layer_info, read_options)


def _prepare_request(
    path: Path, suffixes: Set[str], read_options: ReadOptions, temp_directory: Path
) -> dict[str, str | None]:
    """Validate the dataset at `path`, whose sidecar files may have `suffixes`. Return `stream_layer`'s arguments."""
    # The file system compares the stems, since it may ignore letter case or Unicode normalization.
    candidates = (path.with_name(path.stem + suffix) for suffix in suffixes)
    parts = {part.suffix.lower(): part for part in candidates if os.path.exists(part)}
    for suffix in parts.keys() & _EXTERNAL_REFERENCE_PATTERNS.keys() & {path.suffix.lower(), ".xsd"}:
        if re.search(_EXTERNAL_REFERENCE_PATTERNS[suffix], parts[suffix].read_bytes()):
            raise InputError(f"{parts[suffix].name} refers to other files; save the layer as GeoPackage.")
    encoding = None
    if path.suffix.lower() == ".shp":
        _check_shapefile(path, parts)
        encoding = read_options.encoding or _detect_dbf_encoding(parts)
    dataset = path
    if "!" in path.name and path.is_file():  # pyogrio would parse it as a path inside an archive
        dataset = Path(mkdtemp(dir=temp_directory), f"copy{path.suffix.lower()}")
        for suffix, part in parts.items():
            shutil.copyfile(part, dataset.with_suffix(suffix))
    return {"file": path.name, "path": str(dataset), "layer": read_options.layer, "encoding": encoding}


def _build_layer(table: pa.Table, layer_info: dict[str, Any], read_options: ReadOptions) -> Layer:
    """Build a layer from the reader process's `table`, whose first column holds the feature ids."""
    ids, table = table.select([0]), table.remove_column(0)
    # GDAL gives times as text, so that each keeps its own zone or none.
    table = parse_time_columns(table, layer_info["times"], read_options)
    if not layer_info["has_ids"] or ids.column_names[0] in table.column_names or not is_key(ids[0]):
        ids = None
    if layer_info["geometry"]:
        geometry_index = table.schema.get_all_field_indices(layer_info["geometry"])[-1]
        layer = Layer(table.remove_column(geometry_index), table[geometry_index], layer_info["crs"])
    else:
        layer = build_layer(table, find_geometry_columns(table, read_options), read_options)
    return replace(layer, ids=ids, attrs=decode_attrs(layer_info["attrs"]))


def _check_shapefile(path: Path, parts: dict[str, Path]) -> None:
    """Raise InputError if one of the `parts` is missing, and EOFError if one is truncated.

    GDAL silently drops the rows of a truncated .dbf and the geometries of a truncated .shp.
    """
    for suffix in (".shp", ".shx", ".dbf"):
        if suffix not in parts:
            raise InputError(f"{path.name} is one part of a Shapefile; put {path.stem}{suffix} beside it.")
        with parts[suffix].open("rb") as file:
            header = file.read(28).ljust(28, b"\x7f")
        record_count, header_size, record_size = struct.unpack_from("<IHH", header, 4)
        expected_size = (
            header_size + record_count * record_size
            if suffix == ".dbf"
            else 2 * int.from_bytes(header[24:], "big")
        )
        if parts[suffix].stat().st_size < expected_size:
            raise EOFError(f"{parts[suffix].name} is shorter than its header says")


def _detect_dbf_encoding(parts: dict[str, Path]) -> str | None:
    """Detect the encoding of a Shapefile that declares none. Return None if it declares one.

    GDAL would assume Latin-1, and corrupt the UTF-8 that most such files hold.
    """
    if ".cpg" in parts:
        return None
    content = parts[".dbf"].read_bytes()
    if content[29:30] not in (b"\0", b"\x57"):  # a code page, other than the system default
        return None
    records = content[int.from_bytes(content[8:10], "little") :].replace(b"\0", b" ").rstrip(b"\x1a")
    return detect_encoding(records, parts[".dbf"].name)


def _run_reader_process(
    requests: list[dict[str, str | None]], temp_directory: Path
) -> tuple[dict[str, Any], list[pa.Table]]:
    """Run `gdal_process` on `requests`, and return the description of the last layer and the rows of each."""
    environment = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with TemporaryFile() as spool:
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "dbscan_db.formats.gdal_process",
                response_path := temp_directory / "response.json",
            ],
            stdin=subprocess.PIPE,
            stdout=spool,
            stderr=subprocess.DEVNULL,
            env=environment | _GDAL_ENVIRONMENT,
        ) as process:
            try:
                with process.stdin as pipe:  # type: ignore[union-attr]
                    pipe.write(json.dumps(requests).encode())
                process.wait()
            finally:
                process.kill()
        check_disk_space()
        layer_info = json.loads(
            (response_path.exists() and response_path.read_text()) or '{"error": "GDAL stopped on it"}'
        )
        if "input_error" in layer_info:
            raise InputError(layer_info["input_error"])
        if re.search("UTF-?8", layer_info.get("error", ""), re.IGNORECASE):
            raise InputError(
                f"The text of {layer_info['file']} is not in the encoding that it states; "
                "give the true one, such as `encoding='cp1252'`."
            )
        if "error" in layer_info:
            origin = f"{layer_info['file']}: " if len(requests) > 1 and "file" in layer_info else ""
            raise pa.ArrowInvalid(origin + layer_info["error"].partition("; It might help")[0])
        for warning in layer_info["warnings"]:
            log.warning(f"{layer_info['file'] if len(requests) == 1 else 'GDAL'}: {warning}")
        tables = map_arrow_streams(spool, len(requests))
    return layer_info, [
        pa.table(list(map(decode_column, table.columns)), table.column_names) for table in tables
    ]


def write_gdal(
    driver: str, layer: Layer, path: Path, name: str, main_layer: str | None = None, **layer_options: str
) -> None:
    """Write `layer` to `path` with `driver`, or add it to an existing GeoPackage.

    `main_layer` names the layer that a reader selects in preference to this one.
    Raise ArrowInvalid if the format cannot hold a value.
    """
    metadata = {MAIN_LAYER_KEY: main_layer} if main_layer else {}
    if layer.attrs and driver == "ESRI Shapefile":
        path.with_suffix(ATTRS_SUFFIX).write_bytes(encode_attrs(layer.attrs))
    elif layer.attrs:
        metadata[GDAL_ATTRS_KEY] = encode_attrs(layer.attrs).decode()
    columns, names = list(map(_cast_for_gdal, layer.table.columns)), layer.table.column_names
    geometry_options: dict[str, Any] = {}
    if (wkb := layer.geometry) is not None:
        # Other formats declare Z and M in their header, and only for a single geometry type.
        wkb = wkb if driver == "GPKG" else wkb_arrays.promote_to_multi(wkb)
        layer_type = _get_layer_type(geometry_types := wkb_arrays.get_geometry_types(wkb))
        if (
            driver != "GPKG"
            and layer_type == "Unknown"
            and any(geometry_type.suffix for geometry_type in geometry_types)
        ):
            raise pa.ArrowInvalid("they mix kinds of shapes, and some have Z or M")
        columns, names = [*columns, wkb], [*names, *make_unique_names(["geom"], names)]
        crs = wkb_arrays.to_pyproj_crs(layer.crs).srs if layer.crs else None
        geometry_options = {"geometry_name": names[-1], "geometry_type": layer_type, "crs": crs}
    table = pa.table(columns, names)
    interrupts: list[KeyboardInterrupt] = []

    def iter_batches() -> Iterator[pa.RecordBatch]:
        try:
            for batch in table.to_batches(2**15):
                yield batch
                advance(len(batch))
        except KeyboardInterrupt as interrupt:  # it would not propagate through GDAL
            interrupts.append(interrupt)

    with (
        warnings.catch_warnings(record=True) as caught_warnings,
        track_step(f"Writing {name}", len(table)) as advance,
    ):
        warnings.simplefilter("default", RuntimeWarning)
        try:
            reader = pa.RecordBatchReader.from_batches(table.schema, iter_batches())
            pyogrio.write_arrow(
                reader,
                path,
                layer=name,
                driver=driver,
                layer_metadata=metadata or None,
                layer_options=layer_options,
                **geometry_options,
            )
        except (RuntimeError, ValueError) as error:
            raise pa.ArrowInvalid(str(error)) from None
    if interrupts:
        raise interrupts[0]
    for message in [
        str(warning.message) for warning in caught_warnings if warning.category is RuntimeWarning
    ]:
        # A Shapefile's fields have a width, and GDAL only warns when it truncates a value.
        if truncation := re.search(
            r"of field .* (has been truncated to \d+ characters|not successfully written)", message
        ):
            raise pa.ArrowInvalid(f"a value {truncation[0]}")
        log.warning(message)


def _cast_for_gdal(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `values` to a type that GDAL can write."""
    sql_type = get_sql_type(values.type)
    if sql_type == "numeric":  # an integer that exceeds 64 bits becomes text
        has_fraction = pa.types.is_decimal(values.type) and values.type.scale > 0
        if has_fraction or (pc.max(pc.abs(values)).as_py() or 0) < 2**63:
            return as_text(values).cast(pa.float64() if has_fraction else pa.int64())
    if sql_type == "timestamptz":
        return values.cast(pa.timestamp(values.type.unit, "UTC"))
    return as_text(values) if sql_type in ("numeric", "jsonb", "uuid", "interval", "time", "text") else values


def _get_layer_type(geometry_types: set[wkb_arrays.GeometryType]) -> str:
    """Return pyogrio's name for the type of a layer that holds `geometry_types`."""
    name, suffix = min(geometry_types, default=("", ""))
    if len(geometry_types) != 1 or name not in wkb_arrays.SIMPLE_TYPES:
        return "Unknown"
    layer_type = {"": "{}", "Z": "{} Z", "M": "Measured {}", "ZM": "Measured 3D {}"}[suffix].format(name)
    return layer_type.replace("Measured Point", "PointM")
