"""The commands that choose parameters or use stored labels: `suggest`, `sweep`, `quality`, `predict`, `report`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click
lazy from psycopg.conninfo import conninfo_to_dict, make_conninfo

import dbscan_db
from dbscan_db.cli.cluster import format_details
from dbscan_db.cli.shell import (
    add_request_options,
    combine_decorators,
    db_option,
    declare_flag,
    print_result,
    register_command,
)
from dbscan_db.cli.sources import file_options, format_location, resolve_source, source_options
from dbscan_db.errors import InputError, format_with_flags
lazy from dbscan_db.analysis.quality import Quality
lazy from dbscan_db.analysis.suggest import Suggestion
lazy from dbscan_db.reports.charts import format_number, render_text_graph

_labels_options = combine_decorators(
    click.option("--column", metavar="NAME", help="The column with the labels: cluster_id by default."),
    click.option("--into", metavar="TABLE", help="The table of labels that cluster --into wrote."),
)
_SHELL_COMMANDS: dict[str, Any] = {"_shell": True}
"""The private option with which `suggest` and `sweep` propose shell commands instead of Python calls."""
_COLUMN_WIDTHS = {"eps": 12, "clusters": 10, "core": 8, "noise": 8, "largest": 9}
_DISTANCE_OPTIONS = ("rows", "three_d", "features", "standardize", "metric")

_page_options = combine_decorators(
    click.option("--title", metavar="TEXT", help="The heading."),
    click.option("--credit", default="", metavar="TEXT", help="Where the data is from."),
    click.option("--tiles", metavar="URL", help="The base map; by default OpenStreetMap."),
    declare_flag("--overwrite", "Replace the file if it exists."),
)


@register_command()
@add_request_options(*_DISTANCE_OPTIONS, "min_points", "workers", "timeout", "memory")
@click.option("--noise", metavar="SHARE", help="Find the eps that leaves this noise: 10%.")
@click.option("--plot", type=Path, metavar="FILE", help="Save the graph as .png, .svg or .pdf.")
@declare_flag("--overwrite", "Replace the picture if it exists.")
@source_options
def suggest(source: str | None, query: str | None, db: str | None, as_json: bool, **options: Any) -> None:
    """Suggest an eps from the k-distance graph. A file needs no database."""
    rows, url = resolve_source(source, query, db)
    suggestion = dbscan_db.suggest(rows, db=url, **options, **_SHELL_COMMANDS)
    next_command = suggestion.command + (f" --db {shlex.quote(_redact_secrets(db))}" if db and url else "")
    print_result(
        as_json,
        suggestion.as_dict() | {"command": next_command},
        _format_suggestion(suggestion, next_command),
    )


@register_command()
@add_request_options(*_DISTANCE_OPTIONS, "workers", "timeout", "memory")
@_labels_options
@source_options
def quality(source: str | None, query: str | None, db: str | None, as_json: bool, **options: Any) -> None:
    """Measure how tight the clusters are, and how far apart."""
    rows, url = resolve_source(source, query, db, prefer_table=True)
    scores = dbscan_db.quality(rows, db=url, **options)
    print_result(as_json, scores.as_dict(), _format_quality(scores))


@register_command()
@click.argument("source", help="A clustered table, or a file that labels wrote.")
@click.argument("new_source", help="The table, view or file to label.")
@add_request_options(
    *("rows", "neighborhood", "density", "no_borders", "min_cluster_size"),
    *("overwrite", "fire_triggers", "dry_run", "strategy", "workers", "timeout", "memory"),
)
@_labels_options
@click.option("--new-column", metavar="NAME", help="The column to write.")
@click.option("--new-role-column", metavar="NAME", help="Also write roles.")
@click.option("--new-into", metavar="TABLE", help="Write to this table instead.")
@click.option("--new-geom", metavar="COL", help="The geometry of NEW_SOURCE.")
@click.option("--new-key", metavar="COL", help="The unique key of NEW_SOURCE.")
@click.option("--new-where", metavar="SQL", help="Label only these rows.")
@click.option(
    "--trust-roles", is_flag=True, help="Use the stored cores unchecked, if no row of SOURCE has changed."
)
@click.option("--output", "-o", metavar="FILE", help="Write the new rows with their labels to this file.")
@file_options
@db_option
def predict(source: str, new_source: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Label new rows by their nearest core.

    The options of cluster describe the clustering of SOURCE. Its metadata makes them unnecessary,
    except where a message asks for one.
    """
    rows, url = resolve_source(source, None, db, prefer_table=True)
    new_rows, new_url = resolve_source(new_source, None, db, prefer_table=True)
    if new_url is None and options["output"] is None:
        raise InputError(f"{new_source} is a file, which stays as it is; name a new file with -o.")
    prediction = dbscan_db.predict(rows, new_rows, db=new_url if url is None else url, **options)
    title = f"Labeled {prediction.table} by {prediction.clustering}"
    print_result(
        as_json,
        prediction.as_dict(),
        format_details(title, f"{prediction.labeled:,} in a cluster", prediction),
    )


def _format_suggestion(suggestion: Suggestion, next_command: str) -> str:
    """Format the k-distance graph, the table of candidates and `next_command`."""
    use_blocks = "utf" in (sys.stdout.encoding or "").lower()
    lines = [
        f"{suggestion.curve.rows:,} rows of {format_location(suggestion.table, suggestion.database)}",
        "",
    ]
    lines += [render_text_graph(suggestion.curve, suggestion.value, suggestion.eps, blocks=use_blocks), ""]
    cells = suggestion.format_cells()
    widths = [_COLUMN_WIDTHS[heading] for heading in cells[0][:-1]]
    lines += [
        f"{''.join(map(str.rjust, line[:-1], widths, strict=True))}  {line[-1]}".rstrip() for line in cells
    ]
    return "\n".join(
        [*lines, "", *map(format_with_flags, suggestion.notes), "Run next:", f"  {next_command}"]
    )


def _format_quality(scores: Quality) -> str:
    """Format `scores` with one measure on each line."""

    def format_distance(value: float | None) -> str:
        return "none" if value is None else f"{format_number(value)} {scores.unit}".rstrip()

    def format_score(value: float | None) -> str:
        return "none" if value is None else f"{value:.2f}{' (sampled)' if scores.sampled else ''}"

    return "\n".join(
        [
            f"clusters                     {scores.clusters:,}, with {scores.rows:,} rows",
            f"silhouette                   {format_score(scores.silhouette)}",
            f"mean intra-cluster distance  {format_distance(scores.intra_cluster)}",
            f"mean inter-cluster distance  {format_distance(scores.inter_cluster)}",
            f"DBCV                         {format_score(scores.dbcv)}",
        ]
    )


def _redact_secrets(url: str) -> str:
    """Return a connection string for the same database as `url`, without passwords or keys."""
    parameters = conninfo_to_dict(re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", url))
    public_parameters = {
        name: value for name, value in parameters.items() if not re.search("password|secret|_key$", name)
    }
    return url if public_parameters == parameters else make_conninfo("", **public_parameters)


@register_command()
@click.option("--eps", required=True, multiple=True, metavar="D,D", help="The distances to try: 50m,100m.")
@click.option("--min-points", multiple=True, metavar="N,N", help="The min points to try: 5,10.")
@add_request_options(
    *("rows", "neighborhood", "density", "no_borders", "min_cluster_size", "workers", "timeout", "memory"),
    without=("eps", "min_points", "intersects"),
)
@click.option("--output", "-o", "file", metavar="FILE", help="Also write a map with sliders: .html.")
@_page_options
@source_options
def sweep(
    source: str | None, query: str | None, file: str | None, db: str | None, as_json: bool, **options: Any
) -> None:
    """Try many settings of eps and min points on one read. A file needs no database."""
    options["eps"] = ",".join(options["eps"])
    options["min_points"] = ",".join(options["min_points"]) if options["min_points"] else None
    rows, url = resolve_source(source, query, db)
    result = dbscan_db.sweep(rows, db=url, file=file, **options, **_SHELL_COMMANDS)
    heading = f"{result.rows:,} rows of {format_location(result.source, result.database)}"
    heading += f", {result.skipped:,} of them skipped" if result.skipped else ""
    print_result(
        as_json,
        result.as_dict(),
        f"{heading}\n\n{result}" + (f"\n\nDrew each setting in {file}" if file else ""),
    )


@register_command()
@add_request_options(
    *("column", "into", "rows", "neighborhood", "density", "clusters"), *("workers", "timeout", "memory")
)
@click.option("--output", "-o", "file", required=True, metavar="FILE", help="Ending in .html or .png.")
@click.option("--name-column", metavar="COL", help="The names, in the summary or the hot spots.")
@click.option(
    "--period", metavar="DATE", help="The period of hot spots to show: 2024-03. By default, the last."
)
@_page_options
@source_options
def report(
    source: str | None, query: str | None, file: str, db: str | None, as_json: bool, **options: Any
) -> None:
    """Draw clusters or hot spots as a web page or a picture.

    The options of cluster are needed only where the labels do not record them.
    """
    rows, url = resolve_source(source, query, db, prefer_table=True)
    result = dbscan_db.report(rows, file, db=url, **options)
    lines = [
        f"Drew the clusters in {format_location(result.labels, result.database)} "
        f"to {result.file} in {result.seconds:.2f} s"
    ]
    print_result(
        as_json,
        result.as_dict(),
        "\n".join([*lines, *(f"  {format_with_flags(note)}" for note in result.notes)]),
    )
