"""Sources of rows: tables, queries, files and frames. `open_source` is the only place that tells them apart."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from dbscan_db.engine.crs import NO_CRS
from dbscan_db.engine.kernels.jit import preload_numba
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError, require_extra
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources.base import Source, SourceKind
from dbscan_db.sources.columns import ArrayColumns, Columns
from dbscan_db.sources.geometry import GeometryColumn
from dbscan_db.sources.memory import ColumnSource
lazy from dbscan_db.postgis.read.query import is_query
lazy from dbscan_db.sources.file import read_file
lazy from dbscan_db.sources.frame import FrameColumns
lazy from dbscan_db.sources.query import QueryColumns
lazy from dbscan_db.sources.table import TableSource, open_table

__all__ = [
    "ArrayColumns",
    "ColumnSource",
    "Columns",
    "GeometryColumn",
    "Source",
    "TableSource",
    "classify_source",
    "open_columns",
    "open_source",
    "read_geometries",
    "split_options",
]

# With `db`, a name with another suffix is a file only if it exists, since public.zip may be a table.
_FILE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".gpkg",
    ".geojson",
    ".shp",
    ".fgb",
    ".parquet",
    ".geoparquet",
    ".xlsx",
    ".gz",
)
_SHARED_OPTIONS = ("geom", "skip_invalid")  # both reading and clustering use these
_DEFAULT_READING = ReadOptions()


def classify_source(source: Any, db: Any) -> SourceKind:
    """Return the kind of `source`.

    A string is a file if there is no `db`, or if it is evidently a path. A suffix alone does not make it one,
    since census.zip may be a table in the schema census.
    """
    if isinstance(source, Columns):
        return source.kind
    if isinstance(source, os.PathLike):
        return "file"
    if isinstance(source, str):
        if db is not None and is_query(source):
            return "query"
        is_path = has_file_suffix(source) and os.path.dirname(source)
        return "file" if db is None or is_path or ("." in source and os.path.isfile(source)) else "table"
    # Attributes are looked up on the class, since a frame's columns are attributes of the instance.
    if isinstance(source, type) or type(source).__module__.startswith("dbscan_db.postgis"):
        return "table"
    if hasattr(type(source), "__visit_name__") or hasattr(type(source), "subquery"):
        return "query" if is_query(source) else "table"
    return "frame"


def has_file_suffix(name: str) -> bool:
    """Return whether `name` ends as the name of a readable file does."""
    return name.lower().endswith(_FILE_SUFFIXES)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], ReadOptions]:
    """Separate the reading options from the others. `geom` and `skip_invalid` stay in both."""
    names = {field.name for field in fields(ReadOptions)}
    others = {name: value for name, value in options.items() if name not in names or name in _SHARED_OPTIONS}
    return others, ReadOptions(**{name: options[name] for name in names if options.get(name) is not None})


@contextmanager
def open_source(
    source: Any,
    db: Any,
    request: Request,
    reading: ReadOptions = _DEFAULT_READING,
    *,
    purpose: str,
    payload: str | None = None,
    needs_neighbors: bool = False,
) -> Iterator[Source]:
    """Open any `source` for `request`. A table without a usable key is read as a query.

    `purpose` names the operation in memory errors. `payload` is "frame" or a file format if `read_frame` or
    `read_layer` will be called. `needs_neighbors` prepares a table for `build_neighbor_index`.
    """
    if classify_source(source, db) == "table" and db is not None and not reading.get_options():
        with open_table(db, source, request, reading, purpose, payload, needs_neighbors) as opened:
            yield opened
    else:
        preload_numba()
        yield open_columns(source, db, reading, payload=payload).bind(request)


def open_columns(
    source: Any, db: Any, reading: ReadOptions = _DEFAULT_READING, *, payload: str | None = None
) -> Columns:
    """Return the columns of `source` before the options are known. A file is read now, and a query by `bind`."""
    if isinstance(source, Columns):
        return source
    kind = classify_source(source, db)
    if kind == "file":
        if isinstance(source, str) and not Path(source).suffix[1:].isalnum() and not os.path.exists(source):
            raise InputError(f"There is no file {source}. A table or a query needs `db`.")
        with require_extra("files"):
            return read_file(Path(source), reading)
    reading.reject_file_options(kind)
    if kind == "frame":
        with require_extra("frames"):
            return FrameColumns(source, reading)
    if db is None:
        raise InputError("A table or a query needs `db`.")
    return QueryColumns(db, source, reading, payload)


def read_geometries(source: Any, db: Any, option: str) -> tuple[str, GeometryColumn]:
    """Return the name and the geometries of a second input, which the user passed as `option`.

    `db` may be an open session. A single shapely geometry has no coordinate system.
    """
    default_name = f"the {option.strip('`')}"
    if type(source).__module__.startswith("shapely"):
        return default_name, GeometryColumn.from_shapely(np.array([source]), NO_CRS)
    columns = open_columns(source, db)
    geometry = columns.read_geometry(None)
    name = columns.name if columns.kind in ("file", "table") else default_name
    return name, geometry._replace(shapes=geometry.geometries)
