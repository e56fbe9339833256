"""The verbs whose result is a table of clusters: `summary` and `hotspots`."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

lazy import geopandas
lazy import pandas as pd

from dbscan_db.api import split_arguments
from dbscan_db.api.labeling import reject_table_options
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
from dbscan_db.result import ResultBase
from dbscan_db.sources import classify_source, open_source, read_geometries, split_options
from dbscan_db.writers import check_output, write_table
lazy from dbscan_db.analysis.hotspots.monte_carlo import Baseline
lazy from dbscan_db.analysis.hotspots.options import HotSpotOptions, parse_hotspot_options
lazy from dbscan_db.analysis.hotspots.track import build_schema, find_hot_spots
lazy from dbscan_db.analysis.summary import summarize_clusters
lazy from dbscan_db.clustering import load_clustering
lazy from dbscan_db.engine.result_table import ResultTable
lazy from dbscan_db.options.arguments import PathLike, SourceLike
lazy from dbscan_db.options.keywords import HotSpotKeywords, StoredKeywords
lazy from dbscan_db.postgis.catalog import describe_table
lazy from dbscan_db.postgis.connect.database import Database, open_session
lazy from dbscan_db.postgis.connect.session import Session
lazy from dbscan_db.postgis.read.resolve import ResolvedTable, resolve_table
lazy from dbscan_db.postgis.write.summary import is_summary_table, read_summary_table
lazy from dbscan_db.writers.table import TableTarget

_HOT_SPOT_PURPOSE = "Finding hot spots"


@dataclass(frozen=True)
class SummaryFile(ResultBase):
    """The result of a `summary` call that writes a file."""

    file: str
    clusters: int
    seconds: float


@dataclass(frozen=True)
class HotSpotRun(ResultBase):
    """The statistics of a `hotspots` run that writes a file or a table."""

    table: str
    """The source."""
    output: str
    rows: int
    skipped: int
    hot_spots: int
    """The number of distinct hot spot ids."""
    entries: int
    """The rows of the output: one for each hot spot and period."""
    last_period: str | None
    statuses: dict[str, int]
    """The number of hot spots with each status in the last period."""
    significant: int | None
    """The number of entries whose p-value is 0.05 or less."""
    null_hypothesis: str | None
    distance: str
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class HotSpotTableRun(HotSpotRun):
    """The statistics of a `hotspots` run with `into`."""

    database: str
    dry_run: bool
    dropped: list[str]
    """The output's name, if it is dropped and recreated."""


@overload
def summary(
    source: pd.DataFrame, table: None = None, *, output: None = None, **options: Unpack[StoredKeywords]
) -> pd.DataFrame: ...
@overload
def summary(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: None = None,
    **options: Unpack[StoredKeywords],
) -> Any: ...
@overload
def summary(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike,
    overwrite: bool = False,
    **options: Unpack[StoredKeywords],
) -> SummaryFile: ...
def summary(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[StoredKeywords],
) -> pd.DataFrame | list[dict[str, Any]] | SummaryFile:
    """Return a row for each cluster, with its size, center and outline, ordered by cluster id.

    Parameters
    ----------
    source : frame, path, table, query or database
        Labeled rows, a table that ``cluster(..., summary=...)`` wrote, or the database if `table` is given.
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    output : path, optional
        The file to write, whose suffix selects the format.
    overwrite : bool, default False
        Replace `output` if it exists.
    **options
        The options of the clustering. They are needed where none are recorded: in a query, in a CSV file, or
        in a frame after a merge.

    Returns
    -------
    GeoDataFrame, list of dict or SummaryFile
        A frame whose first column is named as the labels are. For a stored summary table, its rows as
        dictionaries with shapely geometries. With `output`, the file's name and its number of clusters.

    Raises
    ------
    InputError
        If `source` has no labels, or options are passed with a stored summary table.

    Examples
    --------
    >>> clusters = dbscan_db.summary(dbscan_db.labels(wells, eps="150m", min_points=4))
    >>> dbscan_db.summary("wells", db=url, output="well_fields.gpkg")
    >>> rows = dbscan_db.summary("well_fields", db=url)
    """
    started = time.perf_counter()
    db, source = (None, db) if source is None and table is None else split_arguments(db, source, table)
    path = None if output is None else Path(output)
    if db is not None and classify_source(source, db) == "table":
        with open_session(db) as session:
            if is_summary_table(stored := describe_table(session, source)):
                if path or any(value is not None for value in options.values()):
                    raise InputError(
                        "A summary table is read as it stands; leave the options out, or give them to cluster. "
                        "To write it to a file, call dbscan_db.export."
                    )
                return read_summary_table(session, stored)
    if options.get("aggregate"):
        raise InputError(
            "`aggregate` is SQL, which only cluster runs; for a frame, use its groupby('cluster_id').agg."
        )
    payload = check_output(path, overwrite)
    with load_clustering(source, db, {**options}, purpose="Summarizing", payload=payload) as clustering:
        clusters = summarize_clusters(clustering)
        frame = write_table(clustering.source, clusters, path, overwrite=overwrite)
    return SummaryFile(str(path), len(clusters), time.perf_counter() - started) if frame is None else frame


def hotspots(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike | None = None,
    **options: Unpack[HotSpotKeywords],
) -> HotSpotRun | geopandas.GeoDataFrame:
    """Find the hot spots of each period, and follow them over time, and compare their rows with those expected.

    Parameters
    ----------
    source : frame, array, path, table, query or database
        The rows, as `labels` accepts them, or the database if `table` is given.
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source`, `baseline` or `controls` is a table or a query.
    output : path, optional
        The file to write, whose suffix selects the format.
    **options
        The options of `dbscan-db hotspots`, with underscores: `eps`, `min_points`, `time`, `period`,
        `simulations`, `baseline`, `controls`, `into`, `overwrite` and others.

    Returns
    -------
    HotSpotRun or GeoDataFrame
        With `into` or `output`, the statistics of the run. Otherwise, one row per hot spot and period, with
        those statistics in ``attrs["dbscan_db"]``.

    Raises
    ------
    InputError
        If an option is invalid, the rows are not points, or `into` is given and `source` is not a table.
    BusyError
        If another run is writing `into`.

    Examples
    --------
    >>> dbscan_db.hotspots("crimes", db=url, eps="150m", time="at", period="month", into="crime_hot_spots")
    >>> dbscan_db.hotspots(gdf, eps="150m", min_points=10, simulations=999, baseline=districts)
    """
    started = time.perf_counter()
    db, source = split_arguments(db, source, table)
    request_options, reading = split_options({**options})
    path, into = None if output is None else Path(output), request_options.get("into")
    if path and into is not None:
        raise InputError("`into` and `output` both name the output; give only one of them.")
    overwrite = bool(path and request_options.pop("overwrite", False))
    request, hotspot_options = parse_hotspot_options(**request_options)
    if into is not None:
        _check_table_source(source, db, reading)
        with open_session(db, timeout=request.execution.time_limit) as session:
            run = write_hotspot_table(
                lock_hotspot_table(session, source, request, hotspot_options), hotspot_options
            )
        return replace(run, seconds=time.perf_counter() - started)
    reject_table_options(request_options)
    payload = check_output(path, overwrite)
    baseline = _read_baseline(source, db, hotspot_options)
    with open_source(source, db, request, reading, purpose=_HOT_SPOT_PURPOSE, payload=payload) as rows:
        hot_spots, statistics = find_hot_spots(rows, hotspot_options, baseline)
        frame = write_table(rows, hot_spots, path, overwrite=overwrite)
    statistics["seconds"] = time.perf_counter() - started
    if path:
        kind = classify_source(source, db)
        name = (
            "the query" if kind == "query" else str(source) if isinstance(source, str | Path) else rows.name
        )
        return HotSpotRun(name, str(output), **statistics)
    return frame


def _check_table_source(source: Any, db: Any, reading: ReadOptions) -> None:
    """Raise InputError unless `source` is a table that PostGIS can read as it is, which `into` requires."""
    if db is None or classify_source(source, db) != "table":
        raise InputError(
            "`into` needs a database and takes its rows from a table or view; "
            "load the rows or make a view first, or give `output` instead."
        )
    if reading != ReadOptions(geom=reading.geom, skip_invalid=reading.skip_invalid):
        raise InputError(
            "With `into`, the table needs a geometry column; leave out `x`, `y`, `crs` and the other options "
            "for reading a file, or `into`."
        )


def lock_hotspot_table(
    session: Session,
    table: Any,
    request: Request,
    options: HotSpotOptions,
    create_target: Callable[[Session, ResolvedTable, ResultTable], TableTarget] | None = None,
) -> TableTarget:
    """Resolve the source `table` and lock the `into` table, so that a conflict is found before any row is read.

    `create_target` replaces the constructor of `TableTarget`.
    """
    source = resolve_table(session, table, request)
    request.method.check_neighborhood(source.space)
    schema = build_schema([column.name for column in source.groups], options, request)
    target = (create_target or TableTarget)(session, source, schema)
    if options.baseline_source:
        option, value = options.baseline_source
        kind = classify_source(value, session)
        if kind == "query":  # the privileges of the tables that it reads could not restrict the output
            raise InputError(f"With `into`, `{option}` cannot be a query; give a table, a view or a file.")
        if kind == "table":
            target.add_input(option, value)
    return target


def write_hotspot_table(target: TableTarget, options: HotSpotOptions) -> HotSpotTableRun:
    """Find the hot spots of the source of `target`, which is from `lock_hotspot_table`, and publish them."""
    started = time.perf_counter()
    baseline = _read_baseline(target.source.table, target.session, options)
    with target.open_source(_HOT_SPOT_PURPOSE) as rows:
        hot_spots, statistics = find_hot_spots(rows, options, baseline)
        write_table(rows, hot_spots, target)
    return HotSpotTableRun(
        rows.name,
        str(target.table),
        **statistics,
        seconds=time.perf_counter() - started,
        database=rows.database,
        dry_run=rows.request.output.dry_run,
        dropped=target.locks.dropped,
    )


def _read_baseline(
    source: Any, db: Any, options: HotSpotOptions
) -> Baseline | Literal["history", "uniform"] | None:
    """Return the geometries of `baseline` or `controls`, or else the name of a null hypothesis, or None.

    `source` as its own baseline is "history". Raise InputError if it has no periods then, or is its own controls.
    """
    if not options.baseline_source:
        return options.baseline
    option, value = options.baseline_source
    if not _is_same_source(source, value, db):
        return Baseline(*read_geometries(value, db, option), is_controls=option == "controls")
    if option == "controls":
        raise InputError("`controls` names the source itself; give a separate sample of the population.")
    return replace(options, baseline="history").baseline


def _is_same_source(first: Any, second: Any, db: Any) -> bool:
    """Return whether `first` and `second` are one table, file, query text or object, however they are spelled."""
    kind = classify_source(first, db)
    if first is second or kind != classify_source(second, db):
        return first is second
    if kind == "table" and db is not None:
        with nullcontext(db) if isinstance(db, Session) else open_session(db) as session:
            return str(describe_table(session, first)) == str(describe_table(session, second))
    if kind == "file":
        return Path(first).resolve() == Path(second).resolve()
    return isinstance(first, str) and isinstance(second, str) and first == second
