"""The verbs `load` and `export`, which copy rows into a new table and into a file."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack, overload

from dbscan_db.api import split_arguments
from dbscan_db.errors import InputError, require_extra
from dbscan_db.formats.target import check_output_paths
from dbscan_db.options.reading import ReadOptions
from dbscan_db.postgis.catalog import describe_table
from dbscan_db.postgis.connect.database import Database, open_session
from dbscan_db.postgis.names import find_column
from dbscan_db.sources import classify_source, open_columns, split_options
lazy from dbscan_db.clustering.records import drop_map_unit_records
lazy from dbscan_db.formats.layer import Layer
lazy from dbscan_db.options.arguments import FrameLike, PathLike, SourceLike, TableLike
lazy from dbscan_db.options.keywords import ReadKeywords
lazy from dbscan_db.writers.export import fetch_labeled_layer, fetch_summary_layers
lazy from dbscan_db.writers.load import load_layer, resolve_load_target

with require_extra("files"):
    from dbscan_db.formats.layer import LONLAT_SRID
    from dbscan_db.formats.write import FORMATS, get_format_suffix, translate_arrow_errors, write_layer


@dataclass(frozen=True)
class LoadResult:
    """The table that `load` created, and how long it took."""

    table: str
    database: str
    rows: int
    key: str
    columns: dict[str, str]
    """The SQL type of each column except the geometry."""
    geometry: str | None
    """The type of the column `geom`; None if the source has no geometry."""
    srid: int | None
    seconds: float

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        return asdict(self)


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how long it took."""

    table: str
    """The name of the source."""
    database: str
    file: str
    rows: int
    seconds: float

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        return asdict(self)


@overload
def load(
    source: PathLike | FrameLike,
    /,
    table: TableLike,
    *,
    db: Database,
    geom: str | None = None,
    to_srid: int | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> LoadResult: ...
@overload
def load(
    db: Database,
    file: PathLike | FrameLike,
    table: TableLike,
    *,
    geom: str | None = None,
    to_srid: int | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> LoadResult: ...
def load(  # type: ignore[misc]
    source: Any = None,
    file: Any = None,
    table: Any = None,
    *,
    db: Any = None,
    geom: str | None = None,
    to_srid: int | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> LoadResult:
    """Load a local file or a frame into a new table with a primary key and a spatial index.

    Call it as `load(source, table, db=db)` or as `load(db, source, table)`.

    Parameters
    ----------
    source : str, path or frame
        A CSV file, workbook, GeoJSON, GeoPackage, Shapefile, Parquet or other vector file, an archive of one,
        a directory of GPX files, or a frame.
    table : str, SQLAlchemy table or model
        The table to create.
    db : str, connection or engine
        The database.
    geom : str, optional
        The geometry column, or the column of WKT, WKB or GeoJSON. By default the geometry is detected.
    to_srid : int, optional
        The SRID to transform the geometries to.
    overwrite : bool, default False
        Whether to replace `table` if it exists.
    **options
        How to read `source`: `x`, `y`, `z`, `latlon`, `srid`, `crs`, `skip_invalid`, `layer`, `encoding`,
        `header`, `quotes`, `decimal`, `dates` and `text`.

    Returns
    -------
    LoadResult
        The table's name, row count, key, column types and SRID.

    Raises
    ------
    InputError
        If `source` is unreadable or ambiguous, an SRID is unknown, or `table` exists. Nothing is changed.

    Examples
    --------
    >>> dbscan_db.load("crashes.csv", "crashes", db="postgresql:///city", x="lon", y="lat")  # doctest: +SKIP
    """
    start_time = time.perf_counter()
    db, source, table = split_arguments(db, source, file, table, names=("source", "table"))
    if db is None:
        raise InputError("`load` creates a table; give its database as `db`.")
    reading = _build_read_options("load", {"geom": geom, **options})
    with open_session(db) as session:
        target = resolve_load_target(session, table, overwrite, (reading.srid, to_srid))
        columns = open_columns(source, None, reading, payload="Parquet")
        layer = columns.read_layer("Parquet")  # the format that keeps every column type
        schema = load_layer(session, target, layer, columns.name, to_srid)
        database = session.name
    return LoadResult(str(target.table), database, len(layer), *schema, time.perf_counter() - start_time)


@overload
def export(
    source: SourceLike,
    /,
    file: PathLike,
    *,
    db: Database | None = None,
    column: str | None = None,
    into: TableLike | None = None,
    geom: str | None = None,
    summary: TableLike | None = None,
    name_column: str | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> ExportResult: ...
@overload
def export(
    db: Database,
    table: SourceLike,
    file: PathLike,
    *,
    column: str | None = None,
    into: TableLike | None = None,
    geom: str | None = None,
    summary: TableLike | None = None,
    name_column: str | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> ExportResult: ...
def export(  # type: ignore[misc]
    source: Any = None,
    table: Any = None,
    file: Any = None,
    *,
    db: Any = None,
    column: str | None = None,
    into: TableLike | None = None,
    geom: str | None = None,
    summary: TableLike | None = None,
    name_column: str | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> ExportResult:
    """Write a table, view, query, file or frame, with its labels, to a local file.

    Call it as `export(source, file, db=db)` or as `export(db, source, file)`.

    Parameters
    ----------
    source : str, path, frame, or SQLAlchemy table, model or query
        The rows to export, or the database if it comes first.
    table : str, SQLAlchemy table, model or query, optional
        The rows to export, if the database comes first.
    file : str or path
        The output. Its suffix selects the format: .gpkg, .geojson, .csv, .tsv, .parquet, .fgb, .shp or .zip.
    db : str, connection or engine, optional
        The database of a table or query. It is only read.
    column : str, optional
        A label column that must exist.
    into : str, SQLAlchemy table or model, optional
        A table of labels to join to the rows of a table.
    geom : str, optional
        The geometry column, if there are several.
    summary : str, SQLAlchemy table or model, optional
        A table's summary table, whose outlines and centers become two more layers of a GeoPackage.
    name_column : str, optional
        The column whose text labels the outlines in a GeoPackage's QGIS style. It is in `summary` if that is
        given, or else in `source`, which must then be hot spots or a summary.
    overwrite : bool, default False
        Whether to replace `file` if it exists.
    **options
        How to read `source`, as for `load`.

    Returns
    -------
    ExportResult
        The names of the source, database and file, the row count and the duration.

    Raises
    ------
    InputError
        If a table or column is missing, `file` exists or is not writable, or its format cannot hold the rows.

    Examples
    --------
    >>> dbscan_db.export("crashes", "crashes.gpkg", db="postgresql:///city")  # doctest: +SKIP
    """
    start_time = time.perf_counter()
    db, source, file = split_arguments(db, source, table, file, names=("source", "file"))
    path, reading = Path(file), _build_read_options("export", {"geom": geom, **options})
    file_format, kind = FORMATS[get_format_suffix(path)], classify_source(source, db)
    if summary is not None and file_format != "GeoPackage":
        raise InputError("Only a GeoPackage holds several layers; write .gpkg, or leave out `summary`.")
    if name_column and file_format != "GeoPackage":
        raise InputError(
            f"Only a GeoPackage holds a style that shows `name_column` {name_column}; write .gpkg, or leave it out."
        )
    check_output_paths([path], overwrite)
    label_columns: list[str] = []
    extra_layers = {}
    with translate_arrow_errors(path):
        if kind == "table" and not reading.get_options():
            with open_session(db) as session:
                session.commit(repeatable=True)  # the layers come from one snapshot
                table = describe_table(session, source)
                name, database = str(table), session.name
                layer, label_columns = fetch_labeled_layer(session, table, file_format, column, into, geom)
                if summary is not None:
                    extra_layers = fetch_summary_layers(session, describe_table(session, summary))
        elif into is not None or summary is not None:
            raise InputError(
                "`into` and `summary` need a table as `source`, and no reading option but `geom`; leave them out."
            )
        else:
            columns = open_columns(source, db, reading, payload=file_format)
            layer, name, database = columns.read_layer(file_format), columns.name, columns.database
            if column or "cluster_id" in columns.column_names:
                label_columns = [columns.resolve_name("`column`", column or "cluster_id")]
    if file_format == "GeoJSON" and layer.attrs and layer.crs and layer.crs != LONLAT_SRID:
        layer = replace(layer, attrs=drop_map_unit_records(layer.attrs))
    if name_column and extra_layers:
        extra_layers["outlines"] = _set_name_column(extra_layers["outlines"], str(summary), name_column)
    elif name_column:
        layer = _set_name_column(layer, name, name_column)
    write_layer(layer, path, overwrite, label_columns, extra_layers)
    return ExportResult(name, database, str(path), len(layer), time.perf_counter() - start_time)


def _set_name_column(layer: Layer, source_name: str, name_column: str) -> Layer:
    """Return the summary or hot spots in `layer`, labeled by `name_column`. Raise InputError if it is neither."""
    names = layer.table.column_names
    if not (layer.is_summary or names[:1] in (["hotspot_id"], ["cluster_id"])):
        raise InputError(
            f"{source_name} holds neither hot spots nor a summary; add `summary` for `name_column` {name_column}."
        )
    if not (column := find_column(name_column, names)):
        raise InputError(
            f"There is no column {name_column} in {source_name}; give `name_column` one of {', '.join(names)}."
        )
    return replace(layer, is_summary=True, name_column=column)


def _build_read_options(verb: str, options: dict[str, Any]) -> ReadOptions:
    """Return `options` as reading options. Raise InputError for any other, naming `verb`."""
    other_options, reading = split_options(options)
    if unknown_names := sorted(other_options.keys() - vars(reading).keys()):
        raise InputError(f"`{verb}` has no option `{unknown_names[0]}`; leave it out.")
    return reading
