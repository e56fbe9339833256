"""The verbs that cluster: `cluster` writes labels to a table, and `labels` returns them or writes a file."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np
lazy import pandas as pd

from dbscan_db.api import split_arguments
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.progress import track_step
from dbscan_db.result import Result, ResultBase
from dbscan_db.sources import classify_source, open_source, split_options
lazy from dbscan_db.analysis.summary import summarize_clusters
lazy from dbscan_db.clustering import build_attrs, compute_clustering
lazy from dbscan_db.clustering.pipeline import ClusterRun
lazy from dbscan_db.clustering.records import drop_map_unit_records
lazy from dbscan_db.engine.ids import count_roles
lazy from dbscan_db.formats.write import FORMATS
lazy from dbscan_db.options.arguments import PathLike, SourceLike, TableLike
lazy from dbscan_db.options.keywords import ClusterKeywords, LabelKeywords
lazy from dbscan_db.postgis.connect.database import Database, open_session
lazy from dbscan_db.writers import check_output, write_labels, write_table


@dataclass(frozen=True)
class LabeledFile(ResultBase):
    """The statistics of a `labels` run that writes a file."""

    file: str
    rows: int
    clusters: int
    core: int
    border: int
    noise: int
    skipped: int
    distance: str
    """A description of the neighborhood that was used."""
    seconds: float


def cluster(
    source: TableLike | Database | None = None,
    table: TableLike | None = None,
    *,
    db: Database | None = None,
    **options: Unpack[ClusterKeywords],
) -> Result:
    """Cluster a PostGIS table and write the labels to the database.

    Parameters
    ----------
    source : table or database
        The table to cluster, as a name, a SQLAlchemy table or a model; or the database if `table` is given.
    table : str, SQLAlchemy table or model, optional
        The table to cluster in the database `source`.
    db : str, connection, engine or session, optional
        A URL, a psycopg connection, or a SQLAlchemy engine, connection or session. Inside an open
        transaction, the run sees its rows and leaves the commit to the caller.
    **options
        The options of `dbscan-db cluster`, with underscores (`--3d` is `three_d`), such as `eps`,
        `min_points`, `where`, `column`, `into` and `summary`. See docs/reference/options.md.

    Returns
    -------
    Result
        The counts of clusters and roles, the changes since the previous run, and any warnings.

    Raises
    ------
    InputError
        If an option or the table is invalid. Nothing was changed.
    BusyError
        If another run is writing the same output.
    IncompleteError
        If other sessions kept some rows locked. The other labels were written.

    Examples
    --------
    >>> result = dbscan_db.cluster("public.crimes", db=url, eps="150m", min_points=10)
    >>> print(result.clusters, result.noise)
    """
    db, source = split_arguments(db, source, table)
    request = Request.from_options(**options)
    request.require_neighborhood()
    if db is None or classify_source(source, db) in ("file", "query"):
        raise InputError(
            "cluster writes to a table, so it needs a table's name and `db`; "
            "for a frame, a file or a query, call dbscan_db.labels."
        )
    with open_session(db, timeout=request.execution.time_limit) as session:
        run = ClusterRun(session, source, request)
        return run.publish_labels(*run.compute_labels())


@overload
def labels(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: None = None,
    previous: SourceLike | None = None,
    **options: Unpack[LabelKeywords],
) -> pd.DataFrame: ...
@overload
def labels(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike,
    summary: PathLike | None = None,
    previous: SourceLike | None = None,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> LabeledFile: ...
def labels(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike | None = None,
    summary: PathLike | None = None,
    previous: SourceLike | None = None,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> pd.DataFrame | LabeledFile:
    """Return a copy of the rows with `cluster_id` and `role`, or write it to a file. No database is changed.

    Parameters
    ----------
    source : frame, array, path, table, query or database
        The rows, or the database if `table` is given. An array's columns are features, or with `crs` they
        are x, y and optionally z. A query is SQL text or a select().
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    output : path, optional
        The file to write, whose suffix selects the format.
    summary : path or str, optional
        With `output`, a file for each cluster's outline and center, or the name of a layer in a GeoPackage.
    previous : DataFrame, optional
        An earlier result of `labels`, whose cluster ids are kept. Rows are matched by `key` or by the index.
    overwrite : bool, default False
        Replace `output` and `summary` if they exist.
    **options
        The options of `cluster` that need no table: `geom`, `key`, `group_by`, `skip_invalid`, `eps`,
        `intersects`, `time`, `time_eps`, `three_d`, `features`, `standardize`, `metric`, `min_points`,
        `weight`, `min_weight`, `min_area`, `no_borders`, `min_cluster_size`, `max_width`, `accuracy`,
        `simulations`, `seed`, `method`, `selection`, `merge_within`, `allow_single`, `xi`, `variance`,
        `preference`, `max_preferred`, `min_duration`, `max_outliers`, `gap_eps`, `column`, `role_column`,
        `confidence_column`, `strength_column`, `ordering_column`, `reachability_column`, `workers`,
        `timeout`, `memory`. A table or query also takes `where`. `x`, `y`, `z` and `crs` locate rows that
        have no geometry, and a file takes the reading options of `load`.

    Returns
    -------
    DataFrame, GeoDataFrame or LabeledFile
        The rows, in the same order and with the same index; or with `output`, the statistics of the run.
        Noise has a missing `cluster_id`. Source columns with the outputs' names are kept as
        `cluster_id_2` and `role_2`.

    Raises
    ------
    InputError
        If an option is invalid, `source` lacks a column that the options need, or `output` exists.

    Examples
    --------
    >>> dbscan_db.labels(gdf, eps="150m", min_points=10)
    >>> dbscan_db.labels(df, x="lon", y="lat", crs=4326, eps="150m")
    >>> dbscan_db.labels("SELECT * FROM crimes WHERE year = 2024", db=url, eps="150m")
    >>> dbscan_db.labels("crimes.csv", output="crimes.gpkg", summary="outlines", eps="150m")
    """
    started = time.perf_counter()
    db, source = split_arguments(db, source, table)
    request_options, reading = split_options({**options})
    reject_table_options(request_options)
    request = Request.from_options(**request_options)
    request.require_neighborhood()
    path = None if output is None else Path(output)
    payload = check_output(path, overwrite)
    summary_output = (
        None if summary is None else _resolve_summary(os.fspath(summary), path, payload, overwrite)
    )
    with open_source(source, db, request, reading, purpose="Labeling", payload=payload) as rows:
        with track_step("Clustering"):
            clustering = compute_clustering(rows, previous)
        if summary_output:
            with track_step("Outlining"):
                summary_table = summarize_clusters(clustering)
        crs = rows.neighborhood.crs
        is_reprojected = payload == "GeoJSON" and crs is not None and crs.kind not in ("lonlat", "none")
        filter_attrs = drop_map_unit_records if is_reprojected else dict
        labeled = write_labels(
            rows,
            clustering.labels,
            path,
            overwrite=overwrite,
            build_attrs=lambda renames: filter_attrs(build_attrs(clustering, reading, renames)),
            extra_tables={summary_output: summary_table} if isinstance(summary_output, str) else {},
        )
        if isinstance(summary_output, Path):
            write_table(rows, summary_table, summary_output, overwrite=overwrite)
    if labeled is not None:
        return labeled
    core, border, noise, skipped = count_roles(clustering.labels.role)
    return LabeledFile(
        file=str(path),
        rows=len(clustering.labels.ids),
        clusters=int(np.count_nonzero(np.unique(clustering.labels.cluster))),
        core=core,
        border=border,
        noise=noise,
        skipped=skipped,
        distance=rows.neighborhood.description,
        seconds=time.perf_counter() - started,
    )


def reject_table_options(options: dict[str, Any]) -> None:
    """Raise InputError if `options` has one that controls how labels are computed in or written to a table."""
    for name, option in get_declared_options().items():
        is_table_option = option.database and option.section in ("output", "execution")
        if is_table_option and options.get(name) not in (None, option.default):
            raise InputError(
                f"`{name}` applies only when cluster runs on a table in PostGIS; leave it out here."
            )


def _resolve_summary(summary: str, output: Path | None, file_format: str, overwrite: bool) -> Path | str:
    """Return the file that `summary` names, or else the name of a layer in the GeoPackage `output`."""
    if output is None:
        raise InputError(
            "`summary` is written along with `output`; add it, or pass the frame to dbscan_db.summary."
        )
    if summary.lower().endswith(tuple(FORMATS)):
        if str(Path(summary).resolve()).casefold() == str(output.resolve()).casefold():
            raise InputError("`summary` names the output; give it another name.")
        check_output(Path(summary), overwrite)
        return Path(summary)
    if file_format != "GeoPackage" or not re.fullmatch(r"\w[\w -]*", summary):
        raise InputError(
            "`summary` is a file such as outlines.gpkg, or the name of a layer if the output is a GeoPackage."
        )
    return summary
