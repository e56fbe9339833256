"""The `job` commands."""

import signal
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click
lazy from setproctitle import setproctitle

from dbscan_db import jobs, progress
from dbscan_db.analysis.hotspots.options import get_hotspot_options
from dbscan_db.cli.cluster import format_event_counts, format_hotspot_statistics, format_result
from dbscan_db.cli.shell import (
    add_options,
    add_request_options,
    app,
    combine_decorators,
    declare_flag,
    print_result,
    register_command,
    resolve_database,
    table_argument,
)
from dbscan_db.engine.request import get_declared_options
from dbscan_db.errors import InputError
lazy from dbscan_db.jobs.runner import HotSpotJobResult

job_app = click.Group("job", help="Save clusterings and run them again.")
app.add_command(job_app)

db_option = click.option("--db", metavar="URL", help="By default DBSCAN_DB_URL, then PG*.")
_name_argument = click.argument("name", help="The job's name.")
_job_options = combine_decorators(
    add_request_options(without=("dry_run",)),
    declare_flag(
        "--hotspots", "Find hot spots, with the options of that command, and write them --into a table."
    ),
    add_options(
        option._replace(help=f"With `hotspots`. {option.help}")
        for name, option in get_hotspot_options().items()
        if name not in (*get_declared_options(), "timezone")
    ),
    click.option("--every", metavar="T", help="Run this often: 30s, 15m, 1d."),
    click.option("--cron", metavar="EXPR", help="Run at these times: '30 2 * * *'."),
    click.option(
        "--timezone", metavar="ZONE", help="The time zone of --cron, UTC by default, and of --period."
    ),
    declare_flag("--incremental", "Track changes with triggers, and repair only what they touch."),
)


def _require_database(db: str | None) -> str:
    """Resolve `db` without falling back to the embedded server."""
    return resolve_database(db, embedded=False)


@register_command(job_app)
@_name_argument
@table_argument
@_job_options
@declare_flag("--replace", "Redefine the job if it exists, keeping its history and ids.")
@db_option
def add(name: str, table: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Save a clustering or a search for hot spots as a job."""
    _print_job(as_json, "Added", jobs.add(_require_database(db), name, table, **options))


@register_command(job_app)
@_name_argument
@_job_options
@click.option("--unset", multiple=True, metavar="OPTION", help="Take an option away, as in --unset where.")
@db_option
def edit(name: str, unset: Sequence[str], db: str | None, as_json: bool, **options: Any) -> None:
    """Change a job's options or schedule. Its cluster ids carry over."""
    provided_options = options | {flag: options[flag] or None for flag in ("incremental", "hotspots")}
    changes: dict[str, Any] = {
        option.lstrip("-").replace("-", "_").replace("3d", "three_d"): None for option in unset
    }
    changes |= {option: value for option, value in provided_options.items() if value is not None}
    if not changes:
        raise InputError("There is nothing to change; give an option, or take one away with --unset.")
    _print_job(as_json, "Changed", jobs.edit(_require_database(db), name, **changes))


@register_command(job_app)
@_name_argument
@add_request_options("timeout")
@declare_flag("--full", "Cluster all rows, even if a repair would do.")
@db_option
def run(name: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Run a job now."""
    result = jobs.run(_require_database(db), name, **options)
    if isinstance(result, HotSpotJobResult):
        print_result(as_json, result.as_dict(), format_hotspot_statistics(result.as_dict()))
        return
    lines = [format_result(result), f"  changes    {format_event_counts(result.events) or 'none'}"]
    lines += [f"  in full    because {result.why_full}"] if result.why_full else []
    print_result(as_json, result.as_dict(), "\n".join(lines))


@register_command(job_app, "list")
@db_option
def list_(db: str | None, as_json: bool) -> None:
    """List the jobs."""
    saved_jobs = jobs.list(_require_database(db))
    rows = [
        (job.name, job.output, job.schedule, "paused" if job.paused else job.next_run_at, job.last_outcome)
        for job in saved_jobs
    ]
    text = _format_table(("job", "output", "schedule", "next run", "last run"), rows) or "There are no jobs."
    print_result(as_json, [vars(job) for job in saved_jobs], text)


@register_command(job_app)
@_name_argument
@click.option("--limit", default=20, show_default=True, metavar="N", help="How many runs to show.")
@db_option
def history(name: str, limit: int, db: str | None, as_json: bool) -> None:
    """Show a job's runs, newest first."""
    runs = jobs.history(_require_database(db), name, limit=limit)
    columns = ("number", "started_at", "cause", "outcome", "strategy", "clusters", "written", "seconds")
    rows = [
        [
            *(getattr(run, name) for name in columns),
            "; ".join(filter(None, [run.error, format_event_counts(run), run.why_full])),
        ]
        for run in runs
    ]
    text = _format_table(("run", "started", *columns[2:], "notes"), rows) or f"{name} has not run yet."
    print_result(as_json, [run._asdict() for run in runs], text)


@register_command(job_app)
@click.option("--grace", default="5m", show_default=True, metavar="T", help="How late a job may be.")
@db_option
def check(grace: str, db: str | None, as_json: bool) -> None:
    """Exit with 1 if a job has failed or is overdue."""
    problems = jobs.check(_require_database(db), grace=grace)
    text = "\n".join(f"{name} {problem}" for name, problem in problems.items())
    print_result(
        as_json, {"ok": not problems, "problems": problems}, text or "No job has failed or is overdue."
    )
    raise SystemExit(1 if problems else 0)


@register_command(job_app)
@_name_argument
@db_option
def pause(name: str, db: str | None, as_json: bool) -> None:
    """Keep workers from running a job."""
    _print_job(as_json, "Paused", jobs.pause(_require_database(db), name))


@register_command(job_app)
@_name_argument
@db_option
def resume(name: str, db: str | None, as_json: bool) -> None:
    """Let workers run a job again."""
    _print_job(as_json, "Resumed", jobs.resume(_require_database(db), name))


@register_command(job_app)
@_name_argument
@db_option
def remove(name: str, db: str | None, as_json: bool) -> None:
    """Remove a job, its history and its triggers. The labels stay."""
    jobs.remove(_require_database(db), name)
    print_result(as_json, {"removed": name}, f"Removed {name}; its labels stay.")


def _print_job(as_json: bool, verb: str, job: jobs.Job) -> None:
    suffix = ", incremental" if job.incremental else ""
    print_result(as_json, vars(job), f"{verb} {job.name}: {job.output}, {job.schedule}{suffix}")


def _format_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Format aligned columns with one line for each row, at any terminal width, so that grep can filter it."""
    lines = [headings, *([*map(_format_cell, row)] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S %Z}"
    if isinstance(value, float):
        return f"{value:.2f}"
    return "" if value is None else str(value)


@register_command()
@declare_flag("--once", "Run what is due now, then exit.")
@db_option
def worker(once: bool, db: str | None, as_json: bool) -> None:
    """Run saved jobs on their schedules and on request."""
    if db:  # it may hold a password, and anyone on this machine can read the process list
        setproctitle("dbscan-db worker")

    def handle_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        progress.log.info("Stopping; a run that is cut short will be made again by the next worker.")
        raise SystemExit(0)

    signal.signal(signal.SIGTERM, handle_sigterm)
    outcome_counts = jobs.worker(resolve_database(db, embedded=False), once=once)
    print_result(
        as_json, outcome_counts, f"{outcome_counts['succeeded']} succeeded, {outcome_counts['failed']} failed"
    )
    raise SystemExit(1 if outcome_counts["failed"] else 0)
