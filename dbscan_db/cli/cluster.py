"""The commands that write clusters: `cluster`, `labels` and `hotspots`."""

from typing import Any

import click

import dbscan_db
from dbscan_db.analysis.hotspots.options import get_hotspot_options, is_named_baseline
from dbscan_db.cli.shell import (
    add_options,
    add_request_options,
    db_option,
    declare_flag,
    print_result,
    register_command,
    resolve_database,
    table_argument,
)
from dbscan_db.cli.sources import READ_OPTIONS, format_location, resolve_source, source_options
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.result import Events, Result
from dbscan_db.units import format_count

_MAX_LISTED_ENTRIES = 8  # --json prints all of them
_TABLE_ONLY_OPTIONS = tuple(
    name
    for name, option in get_declared_options().items()
    if option.database and name not in ("where", "predicate")
)


@register_command()
@table_argument
@add_request_options()
@db_option
def cluster(table: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Cluster a table and write the labels back."""
    Request.from_options(**options).require_neighborhood()  # before any server is started
    result = dbscan_db.cluster(table, db=resolve_database(db), **options)
    lines = [format_result(result)]
    events = result.events
    if events.merged or events.split or events.gone or 0 < len(events.born) < result.clusters:
        lines.append(f"  changes    {format_event_counts(events)}")
    print_result(as_json, result.as_dict(), "\n".join(lines))


def format_event_counts(events: Any) -> str:
    """Count the born, merged, split and gone clusters of `events`, which is an `Events` or a job's stored run."""
    clusters_by_kind = {kind: getattr(events, kind) for kind in ("born", "merged", "split", "gone")}
    return ", ".join(f"{len(clusters):,} {kind}" for kind, clusters in clusters_by_kind.items() if clusters)


def _format_event_ids(events: Events) -> list[str]:
    """Return a line for the ids that merged and a line for those that split, if there are any."""
    entries_by_kind = {
        "merged": [
            f"{_format_ids(ended_ids)} into {surviving_id}"
            for surviving_id, ended_ids in sorted(events.merged.items())
        ],
        "split": [
            f"{_format_ids(new_ids)} from {parent_id}" for parent_id, new_ids in sorted(events.split.items())
        ],
    }
    return [
        f"  {kind:<11}{_join_truncated(entries, '; ')}"
        for kind, entries in entries_by_kind.items()
        if entries
    ]


def _format_ids(cluster_ids: list[int]) -> str:
    return _join_truncated([*map(str, sorted(cluster_ids))], ", ")


def _join_truncated(entries: list[str], separator: str) -> str:
    omitted_count = len(entries) - _MAX_LISTED_ENTRIES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return separator.join(entries[:_MAX_LISTED_ENTRIES]) + suffix


def format_result(result: Result) -> str:
    """Format the `result` of a clustering for the terminal."""
    clusters, rows = format_count(result.clusters, "cluster"), format_count(result.rows, "row")
    roles = f"{result.core:,} core, {result.border:,} border"
    details = format_details(f"{clusters} in {rows} of {result.table}", roles, result)
    return "\n".join([details, *_format_event_ids(result.events)])


def format_details(title: str, labeled: str, result: Result) -> str:
    """Format `title` and the lines that `cluster` and `predict` share. `labeled` counts the labeled rows."""
    lines = [
        format_location(title, result.database),
        f"  rows       {labeled}, {result.noise:,} noise, {result.skipped:,} skipped",
        f"  neighbors  {result.distance}",
        f"  {'would write' if result.dry_run else 'wrote     '} {format_count(result.written, 'row')} "
        f"to {result.output}",
    ]
    lines += [f"  {'would drop' if result.dry_run else 'dropped   '} {table}" for table in result.dropped]
    if result.dry_run:
        lines.append(f"  would fire {', '.join(result.triggers) or 'no trigger'}")
    return "\n".join([*lines, f"  took       {result.seconds:.2f} s ({result.strategy} strategy)"])


@register_command()
@add_options(get_hotspot_options().values())
@click.option("--output", "-o", metavar="FILE", help="Write a file, such as .gpkg, instead.")
@source_options
def hotspots(
    source: str | None, output: str | None, query: str | None, db: str | None, as_json: bool, **options: Any
) -> None:
    """Find hot spots, follow them over time, and test them against chance."""
    if (output is None) == (options["into"] is None):
        raise InputError("Give either --into TABLE or -o FILE.")
    rows, url = resolve_source(source, query, db)
    for name in ("baseline", "controls"):
        if options[name] and not (name == "baseline" and is_named_baseline(options[name])):
            options[name], second_url = resolve_source(options[name], None, db)
            url = second_url if url is None else url
    statistics = dbscan_db.hotspots(rows, db=url, output=output, **options).as_dict()
    print_result(as_json, statistics, format_hotspot_statistics(statistics))


def format_hotspot_statistics(statistics: dict[str, Any]) -> str:
    """Format the `statistics` of a hot spot run for the terminal."""
    lines = {"neighbors": statistics["distance"]}
    if statistics["last_period"]:
        lines[statistics["last_period"]] = ", ".join(
            f"{n:,} {status}"
            for status, n in statistics["statuses"].items()
            if n or status not in ("returned", "merged")
        )
    if statistics["null_hypothesis"]:
        lines["expected"] = statistics["null_hypothesis"]
    if statistics["significant"] is not None:
        lines["tested"] = f"{statistics['significant']:,} with p at or under 0.05"
    lines["would write" if statistics.get("dry_run") else "wrote"] = (
        f"{format_count(statistics['entries'], 'row')} to {statistics['output']}"
    )
    if statistics.get("dropped"):
        lines["would drop" if statistics["dry_run"] else "replaced"] = ", ".join(statistics["dropped"])
    lines["took"] = f"{statistics['seconds']:.2f} s"
    title = f"{format_count(statistics['hot_spots'], 'hot spot')}"
    title += f" in {format_count(statistics['rows'], 'row')} of {statistics['table']}"
    title += f" ({statistics['skipped']:,} skipped)" if statistics["skipped"] else ""
    return "\n".join([title, *(f"  {name:<11} {text}" for name, text in lines.items())])


@register_command()
@add_request_options(without=_TABLE_ONLY_OPTIONS)
@click.option(
    "--output", "-o", required=True, metavar="FILE", help="Ending in .gpkg, .csv, .geojson and so on."
)
@click.option("--summary", metavar="FILE|LAYER", help="Also write each cluster's outline and center.")
@declare_flag("--overwrite", "Replace the files if they exist.")
@source_options
def labels(
    source: str | None, output: str, query: str | None, db: str | None, as_json: bool, **options: Any
) -> None:
    """Cluster a file, a table or a query into a new file. A file needs no database."""
    label_options = options.keys() - READ_OPTIONS.keys() - {"summary", "overwrite"}
    request = Request.from_options(**{name: options[name] for name in label_options})
    request.require_neighborhood()  # before any server is started
    rows, url = resolve_source(source, query, db)
    statistics = dbscan_db.labels(rows, db=url, output=output, **options).as_dict()
    lines = [
        f"{format_count(statistics['clusters'], 'cluster')} in {format_count(statistics['rows'], 'row')} "
        f"of {source or 'the query'}",
        "  rows       "
        + ", ".join(f"{statistics[role]:,} {role}" for role in ("core", "border", "noise", "skipped")),
        f"  neighbors  {statistics['distance']}",
        f"  wrote      {output}",
        f"  took       {statistics['seconds']:.2f} s",
    ]
    print_result(as_json, statistics, "\n".join(lines))
