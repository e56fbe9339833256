"""Reading a local file, archive or directory of any supported format into a layer."""

import codecs
import gzip
import json
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as pa

from dbscan_db.errors import InputError
from dbscan_db.formats.delimited import read_delimited, read_workbook
from dbscan_db.formats.gdal import read_gdal, read_gpx_files
from dbscan_db.formats.geojson import is_other_json, read_geojson
from dbscan_db.formats.geometry import assign_crs
from dbscan_db.formats.layer import Layer, check_column_count, detect_encoding, make_unique_names
from dbscan_db.formats.parquet import read_parquet
from dbscan_db.formats.target import create_temp_directory
from dbscan_db.options.reading import ReadOptions
from dbscan_db.progress import track_step
lazy from dbscan_db.engine.memory import get_available_memory

_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_SUFFIXES = (".geojson", ".json", ".geojsonl", ".geojsons", ".geojsonseq", ".ndjson", ".jsonl")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_GENERIC_SUFFIXES = (".txt", ".dat", "")
# The search order in an archive or directory. Files of later tiers are often a dataset's notes or legend.
_SUFFIX_TIERS = (
    (".gpkg", ".shp", ".fgb", ".gdb", *_JSON_SUFFIXES, *_PARQUET_SUFFIXES, *_DELIMITED_SUFFIXES),
    (
        ".kml",
        ".kmz",
        ".gpx",
        ".gml",
        ".mif",
        ".dxf",
        ".sqlite",
        ".topojson",
        ".pbf",
        ".osm",
        *_WORKBOOK_SUFFIXES,
    ),
    _GENERIC_SUFFIXES,
)
_MEMORY_PER_TEXT_BYTE = 6  # peak bytes of memory while parsing
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 2**28  # up to this uncompressed size, any ratio is allowed
_CORRUPT_FILE_ERRORS = (
    OSError, EOFError, NotImplementedError, RecursionError, UnicodeError,
    json.JSONDecodeError, pa.ArrowException, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_layer(path: Path, read_options: ReadOptions) -> Layer:
    """Read `path` into a layer with unique column names and a CRS.

    Raise InputError if it is missing, empty, corrupt or ambiguous.
    """
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"There is no file {path}; give the path of a file on this computer.")
    try:
        with create_temp_directory() as temp_directory, track_step(f"Reading {path.name}"):
            datasets, read_options = _extract_datasets(
                path.absolute(), read_options, temp_directory / "unpacked"
            )
            if len(datasets) > 1:
                dataset_path, layer = path, read_gpx_files(datasets, read_options, temp_directory)
            else:
                [dataset_path] = datasets.values()
                layer = _read_dataset(dataset_path, read_options, temp_directory)
            if not len(layer):
                raise InputError(f"{path.name} has no rows; give a file that holds data.")
            geometry_option = read_options.geometry[0].lower() if read_options.geometry else None
            if geometry_option and not layer.axes and geometry_option != layer.geometry_name.lower():
                raise InputError(
                    f"{dataset_path.name} has a geometry of its own; leave out `x`, `y` and `geom`."
                )
            check_column_count(path.name, layer.table.num_columns)
            table = layer.table.rename_columns(make_unique_names(layer.table.column_names))
            return assign_crs(replace(layer, table=table), read_options)
    except _CORRUPT_FILE_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{path.name} cannot be read ({cause}); check that it is whole and readable."
        ) from None


def _read_dataset(path: Path, read_options: ReadOptions, temp_directory: Path) -> Layer:
    """Dispatch to the reader for the suffix and content of `path`."""
    suffix = path.suffix.lower()
    if suffix in (*_WORKBOOK_SUFFIXES, ".kmz") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_compression_ratio(
                path, size_bytes := sum(member.file_size for member in archive.infolist())
            )
        _check_memory(path, size_bytes)
    if suffix in _PARQUET_SUFFIXES:
        return read_parquet(path, read_options)
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(path, read_options)
    if suffix in (*_JSON_SUFFIXES, *_DELIMITED_SUFFIXES, *_GENERIC_SUFFIXES):
        content = _read_as_utf8(path, read_options.encoding)
        if suffix in _JSON_SUFFIXES or re.match(rb'[\s\x1e]*\{\s*"\w+"\s*:', content):
            if not is_other_json(content):
                return read_geojson(path.name, content, read_options)
        elif not content[:6].lower().startswith(b"!table"):  # MapInfo's .tab
            return read_delimited(path.name, content, read_options)
    return read_gdal(path, read_options, temp_directory)


def _read_as_utf8(path: Path, encoding: str | None) -> bytes:
    """Return the content of `path` as UTF-8 without a byte order mark, detecting `encoding` if it is None."""
    _check_memory(path, path.stat().st_size)
    content = path.read_bytes()
    # A sequence of GeoJSON begins with a control character, which a detector takes for binary data.
    encoding = encoding or ("utf-8" if content[:1] in b"\x1e" else detect_encoding(content, path.name))
    try:
        text = content.decode(encoding)
        return (content if encoding in ("ascii", "utf-8") else text.encode()).removeprefix(codecs.BOM_UTF8)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"Line {line:,} of {path.name} is not {encoding}; give its `encoding`.") from None


def _check_memory(path: Path, size_bytes: int) -> None:
    """Raise InputError if parsing `size_bytes` of text would exceed the available memory."""
    if size_bytes > 2**24 and size_bytes > (limit := get_available_memory() // _MEMORY_PER_TEXT_BYTE):
        raise InputError(
            f"{path.name} holds {size_bytes >> 20:,} MB of text, and the limit with the memory that is free is "
            f"{limit >> 20:,} MB; convert it to GeoParquet or GeoPackage, or split it."
        )


def _check_compression_ratio(path: Path, size_bytes: int) -> None:
    """Raise InputError if expanding to `size_bytes` suggests that `path` is a decompression bomb."""
    if size_bytes > max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise InputError(
            f"{path.name} unpacks to over {_MAX_COMPRESSION_RATIO} times its size, the limit for an archive of more than "
            f"{_RATIO_EXEMPT_BYTES >> 20} MB; if it does hold data, unpack it first."
        )


def _extract_datasets(
    path: Path, read_options: ReadOptions, directory: Path
) -> tuple[dict[str, Path], ReadOptions]:
    """Return the datasets to read by name, and the remaining options. An archive's are extracted into `directory`."""
    suffix = path.suffix.lower()
    if path.is_dir() and suffix != ".gdb":
        names = [
            PurePosixPath(entry.name) for entry in sorted(path.iterdir()) if entry.suffix or entry.is_file()
        ]
        selected, read_options = _choose_members(path, names, read_options)
        return {str(member): path / member for member in selected}, read_options
    directory.mkdir()
    if suffix == ".gz":
        with gzip.open(path) as compressed, (directory / path.stem).open("wb") as file:
            while file.write(compressed.read(2**22)):
                _check_compression_ratio(path, file.tell())
        return {path.stem: directory / path.stem}, read_options
    if suffix != ".zip":
        return {path.name: path}, read_options
    with zipfile.ZipFile(path) as archive:
        members = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
        datasets = dict.fromkeys(m.parent if m.parent.suffix.lower() == ".gdb" else m for m in members)
        selected, read_options = _choose_members(path, list(datasets), read_options)
        stems = {(member.parent, member.stem) for member in selected}
        parts = [m for m in members if m.parent == selected[0] or (m.parent, m.stem) in stems]
        _check_compression_ratio(path, sum(members[part].file_size for part in parts))
        if any(members[part].flag_bits & 1 for part in parts):
            raise InputError(f"{path.name} has a password; unpack it, and give {selected[0].name}.")
        extracted = {part: Path(archive.extract(members[part], directory)) for part in parts}
    return {
        str(member): extracted.get(member) or extracted[parts[0]].parent for member in selected
    }, read_options


def _choose_members(
    path: Path, members: list[PurePosixPath], read_options: ReadOptions
) -> tuple[list[PurePosixPath], ReadOptions]:
    """Return the one of `members` to read, or all GPX files, and the options without `layer` if that named the member."""
    tiers = [
        [m for m in members if m.suffix.lower() in suffixes and m.name[0] != "."]
        for suffixes in _SUFFIX_TIERS
    ]
    requested_tiers = [[m for m in tier if read_options.layer in (str(m), m.name, m.stem)] for tier in tiers]
    candidates = next(filter(None, requested_tiers + tiers), None)
    if not candidates:
        raise InputError(f"{path.name} holds no file of a format that can be read; give one that does.")
    if len(candidates) > 1 and any(member.suffix.lower() != ".gpx" for member in candidates):
        raise InputError(f"{path.name} holds {', '.join(map(str, candidates))}; name one with `layer`.")
    member = candidates[0]
    # A stem may also name a layer in the file, except in GPX, whose layers have fixed names.
    member_names = (str(member), member.name, *([member.stem] if member.suffix.lower() == ".gpx" else []))
    return candidates, replace(
        read_options, layer=None
    ) if read_options.layer in member_names else read_options
