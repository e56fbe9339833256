"""The verbs that help to choose parameters, and those that draw a result."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Unpack

lazy from matplotlib.axes import Axes

from dbscan_db.api import split_arguments
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.sources import classify_source, open_columns, open_source, split_options
lazy from dbscan_db.analysis.suggest import (
    Suggestion,
    build_suggestion,
    check_suggest_options,
    parse_noise_fraction,
)
lazy from dbscan_db.analysis.sweep import Sweep, check_sweep_options, parse_settings, run_sweep
lazy from dbscan_db.clustering import Clustering, load_clustering
lazy from dbscan_db.clustering.names import read_cluster_names
lazy from dbscan_db.clustering.result_tables import load_result_table
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.result_table import ResultTable
lazy from dbscan_db.options.arguments import PathLike, SourceLike
lazy from dbscan_db.options.keywords import StoredKeywords, SuggestKeywords, SweepKeywords
lazy from dbscan_db.postgis.connect.database import Database
lazy from dbscan_db.reports import Report, is_page, open_report_writer
lazy from dbscan_db.reports.charts import check_image_path, save_graph
lazy from dbscan_db.reports.contents import build_cluster_document, build_sweep_document
lazy from dbscan_db.reports.hot_spots import build_hotspot_document
lazy from dbscan_db.reports.plot import plot_clustering, plot_hot_spots
lazy from dbscan_db.reports.source_rows import read_source_points

MAX_PAGE_SETTINGS = 100


def suggest(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    noise: str | float | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[SuggestKeywords],
) -> Suggestion:
    """Suggest an eps: the knee of the k-distance graph, or the value that leaves a fraction of `noise`.

    Parameters
    ----------
    source : table, query, file, frame or database
        The rows, as `labels` accepts them, or the database if `table` is given.
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    noise : str or float, optional
        The target fraction of noise, such as "10%" or 0.1.
    plot : path, optional
        A .png, .svg or .pdf file to save the graph to.
    overwrite : bool, default False
        Replace `plot` if it exists.
    **options
        `min_points`, and the options of `labels` that read the source, select rows and define the distance.

    Returns
    -------
    Suggestion
        The eps, trials of nearby values, the curve, and the command to run next.

    Raises
    ------
    InputError
        If an option does not apply, or there are fewer than `min_points` usable rows.

    Examples
    --------
    >>> dbscan_db.suggest(gdf, min_points=10).eps
    >>> dbscan_db.suggest("crimes", db=url, noise="10%")
    """
    db, source = split_arguments(db, source, table)
    request_options, reading = split_options({**options})
    shell = request_options.pop("_shell", False)
    request, noise_fraction = Request.from_options(**request_options), parse_noise_fraction(noise)
    check_suggest_options(request, noise_fraction)
    if plot is not None:
        check_image_path(Path(plot), overwrite)
    with open_source(source, db, request, reading, purpose="Choosing eps", needs_neighbors=True) as rows:
        suggestion = build_suggestion(rows, noise_fraction, shell=shell)
    if plot is not None:
        save_graph(Path(plot), overwrite, suggestion.curve, suggestion.value, suggestion.table)
    return suggestion


def sweep(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    eps: Iterable[str | float] | str | float,
    min_points: Iterable[int] | str | int | None = None,
    file: PathLike | None = None,
    title: str | None = None,
    credit: str = "",
    tiles: str | None = None,
    overwrite: bool = False,
    **options: Unpack[SweepKeywords],
) -> Sweep:
    """Cluster the rows at every combination of `eps` and `min_points`, and count the results.

    Nothing is written to a database.

    Parameters
    ----------
    source : table, query, file, frame or database
        The rows, as `labels` accepts them, or the database if `table` is given.
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    eps : iterable, str or float
        The distances to try. A string may list several, separated by commas.
    min_points : iterable, str or int, optional
        The density thresholds to try. The default is that of `cluster`.
    file : path, optional
        An HTML page to write, with a map and a slider over the settings.
    title, credit, tiles, overwrite : optional
        The page's options, as in `report`.
    **options
        The options of `labels` that read the source or apply to plain DBSCAN.

    Returns
    -------
    Sweep
        The counts for each setting.

    Raises
    ------
    InputError
        If an option does not apply, there are too many settings, or the rows exceed `memory`.

    Examples
    --------
    >>> dbscan_db.sweep(gdf, eps=["50m", "100m"], min_points=[5, 10]).to_frame()
    >>> dbscan_db.sweep("crimes", db=url, eps=["50m", "100m"], file="eps.html")
    """
    db, source = split_arguments(db, source, table)
    eps_texts, min_points_values = parse_settings(eps, min_points)
    request_options, reading = split_options({**options})
    shell = request_options.pop("_shell", False)
    check_sweep_options(request_options)
    request = Request.from_options(**request_options, eps=eps_texts[-1], min_points=min_points_values[-1])
    opening = open_source(source, db, request, reading, purpose="A sweep")
    if file is None:
        with opening as rows:
            return run_sweep(rows, eps_texts, min_points_values)

    if (setting_count := len(eps_texts) * len(min_points_values)) > MAX_PAGE_SETTINGS:
        raise InputError(
            f"A page takes up to {MAX_PAGE_SETTINGS} settings, but `eps` and `min_points` make {setting_count:,}; "
            "give fewer values."
        )
    if not is_page(Path(file)):
        raise InputError(f"A sweep is drawn as a page; end the name {Path(file).name} with .html.")
    with open_report_writer(Path(file), overwrite, tiles) as write_page, opening as rows:
        partitions: list[Partition] = []
        result = run_sweep(rows, eps_texts, min_points_values, partitions)
        write_page(build_sweep_document(rows, result.trials, partitions, title, credit, shell=shell))
    return replace(result, file=str(file))


def report(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    file: PathLike | None = None,
    *,
    db: Database | None = None,
    title: str | None = None,
    credit: str = "",
    names: Mapping[int, str] | None = None,
    name_column: str | None = None,
    period: str | date | None = None,
    tiles: str | None = None,
    overwrite: bool = False,
    **options: Unpack[StoredKeywords],
) -> Report:
    """Draw clusters or hot spots as a web page or an image.

    Call it as `report(source, file)`, with `db` for a table or query, or as `report(db, table, file)`.

    Parameters
    ----------
    source : table, query, file, frame or database
        Rows that `cluster` or `labels` labeled, or the output of `hotspots`. With three arguments, the database.
    table : table, query or path, optional
        With three arguments, the rows in the database `source`. With two, the output path.
    file : path
        The output path. Its extension, .html or .png, selects the format.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    title : str, optional
        The heading. By default, it names the source.
    credit : str, optional
        The attribution of the data.
    names : mapping of int to str, optional
        Cluster names, by cluster id. They take precedence over those in `name_column`.
    name_column : str, optional
        The column with names, in the hot spots or in the summary of the clusters.
    period : str or date, optional
        For hot spots, a date in the period that an image shows and a page opens at, such as "2024-03-15",
        "2024-03", "2024-Q1" or "2024". The default is the last period.
    tiles : str, optional
        The URL template of the base map that a reader can enable. The default is OpenStreetMap.
    overwrite : bool, default False
        Replace `file` if it exists.
    **options
        `column` or `into` locates the labels. The other options of `labels` are needed only if the source does
        not record them, as with a query or a CSV file.

    Returns
    -------
    Report
        The path, the counts by role, the quality measures and any notes.

    Raises
    ------
    InputError
        If an argument is invalid, `file` exists without `overwrite`, or the source has no labels or too many rows.

    Examples
    --------
    >>> dbscan_db.report(labeled, "crimes.html", names={1: "Downtown"})
    >>> dbscan_db.report("crimes", "crimes.png", db=url)
    """
    start_time = time.perf_counter()
    db, source, output = split_arguments(db, source, table, file, names=("source", "file"))
    if not isinstance(output, str | os.PathLike):
        raise InputError(
            f"`file` cannot be a {type(output).__name__}; give a path that ends in .html or .png."
        )
    path, names = Path(output), names or {}
    with open_report_writer(path, overwrite, tiles) as write_document:
        with _open_result(
            source,
            db,
            {**options},
            name_column,
            purpose="A report",
            needs_roles=True,
            needs_neighbors=is_page(path),
        ) as result:
            if isinstance(result, ResultTable):
                document, counts = build_hotspot_document(
                    result,
                    title,
                    credit,
                    names,
                    for_page=is_page(path),
                    period=period,
                    read_points=lambda first_day: read_source_points(result, first_day, db, {**options}),
                )
                database, source_name, name = (result.attrs[key] for key in ("database", "source", "name"))
            else:
                if period is not None:
                    raise InputError(
                        f"`period` {period} applies to hot spots, and {result.name} holds clusters; leave it out."
                    )
                if name_column:
                    names = {**read_cluster_names(result, name_column), **names}
                document, counts = build_cluster_document(
                    result, title, credit, names, for_page=is_page(path)
                )
                database, source_name, name = result.source.database, result.source.name, result.name
        write_document(document)
    return Report(
        database,
        source_name,
        name,
        str(path),
        **counts,
        quality=document.quality.as_dict() if document.quality else None,
        notes=document.notes,
        seconds=time.perf_counter() - start_time,
    )


def plot(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    ax: Axes | None = None,
    noise: bool = True,
    outlines: bool = True,
    names: bool = True,
    **options: Unpack[StoredKeywords],
) -> Axes:
    """Draw clusters on Matplotlib axes, with adjacent ones in different colors and noise in gray.

    Hot spots are drawn for their last period, colored by status. Coordinates stay in the source's CRS, so other
    layers in that CRS line up.

    Parameters
    ----------
    source : table, query, file, frame or database
        Rows that `cluster` or `labels` labeled, or the output of `hotspots`. If `table` is given, the database.
    table : table or query, optional
        The rows to read from the database `source`.
    db : str, connection or engine, optional
        The database, if `source` is a table or a query.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.
    noise : bool, default True
        Draw the noise rows.
    outlines : bool, default True
        Draw the outline of each cluster.
    names : bool, default True
        Label the ten largest clusters with their ids.
    **options
        `column` or `into` locates the labels. `x` and `y` name the columns of a frame or file to draw at, instead
        of those that were clustered. The other options are those of `report`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    InputError
        If the source has no cluster ids or no coordinates.

    Examples
    --------
    >>> ax = dbscan_db.plot(dbscan_db.labels(gdf, eps="150m"), noise=False)
    >>> ax = dbscan_db.plot("crimes", db=url)
    """
    keywords: dict[str, Any] = {**options}
    # Release 0.2 documented the first parameter as `labeled`.
    db, source = split_arguments(db, source, table, keywords.pop("labeled", None))
    with _open_result(source, db, keywords, purpose="A plot", locate_only=True) as result:
        if isinstance(result, ResultTable):
            return plot_hot_spots(result, ax, names=names)
        return plot_clustering(result, ax, noise=noise, outlines=outlines, names=names)


@contextmanager
def _open_result(
    source: Any, db: Any, options: dict[str, Any], name_column: str | None = None, **keywords: Any
) -> Iterator[Clustering | ResultTable]:
    """Yield the hot spots that `source` holds, or else its clustering. `keywords` are those of `load_clustering`."""
    if classify_source(source, db) in ("file", "frame"):  # read it once, whichever it holds
        source = open_columns(source, db, split_options(options)[1])
    if (table := load_result_table(source, db, options, name_column)) is not None:
        yield table
    else:
        with load_clustering(source, db, options, **keywords) as clustering:
            yield clustering
