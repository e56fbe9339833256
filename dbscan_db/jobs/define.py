"""Adding, editing and removing jobs."""

import json
import re
from datetime import timedelta
from typing import Any, Unpack

from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.jobs import hot_spots, outputs, schema, store
from dbscan_db.jobs.incremental import tracking
from dbscan_db.jobs.incremental.eligibility import FullRunRequiredError, require_repairable_inputs
from dbscan_db.jobs.store import Job, Schedule
from dbscan_db.options.keywords import ClusterKeywords
from dbscan_db.postgis.connect.database import Database, open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS
from dbscan_db.postgis.names import find_table
from dbscan_db.postgis.statements import load_statement
from dbscan_db.progress import log
lazy from dbscan_db.options.arguments import TableLike

_SCHEDULE_OPTIONS = ("every", "cron", "timezone")


class TaskKeywords(ClusterKeywords, total=False):
    """Options of `add`: those of `cluster`, and with `hotspots`, those of `dbscan_db.hotspots`."""

    hotspots: bool | None
    """Find hot spots, and write them to the table `into`."""
    period: str | None
    baseline: TableLike | None
    controls: TableLike | None
    change: str | None


class JobKeywords(TaskKeywords, total=False):
    """Options of `edit`: those of `add`, and the schedule."""

    every: str | timedelta | None
    """The interval between runs, such as "15m"."""
    cron: str | None
    """A cron expression, such as "30 2 * * *"."""
    timezone: str | None
    """The time zone of `cron` and of `period`."""
    incremental: bool | None
    """Track changes with triggers, and repair only the clusters that they affect."""


def add(
    db: Database,
    name: str,
    table: TableLike,
    *,
    every: str | timedelta | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    incremental: bool = False,
    replace: bool = False,
    **options: Unpack[TaskKeywords],
) -> Job:
    """Save a clustering or a search for hot spots as a job, without running it.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name: up to 100 letters, digits, spaces, dots, dashes or underscores.
    table : str, SQLAlchemy table or model
        The table to cluster.
    every : str or timedelta, optional
        The interval between runs, such as "15m".
    cron : str, optional
        A cron expression, such as "30 2 * * *". With neither this nor `every`, the job runs only on request.
    timezone : str, optional
        The time zone of `cron`, which is UTC by default. With `hotspots`, it is also that of `period`.
    incremental : bool, default False
        Track changes with triggers, and repair only the clusters that they affect.
    replace : bool, default False
        Redefine an existing job of this name. It keeps its history and its cluster ids.
    **options
        The options of `dbscan_db.cluster`, except `dry_run`. With ``hotspots=True``, those of
        `dbscan_db.hotspots`, where `into` is required, and `baseline` and `controls` cannot be files or queries.

    Returns
    -------
    Job
        The job as it is stored.

    Raises
    ------
    InputError
        If an argument is invalid, the name is in use, or another job writes the same output.
    BusyError
        If the job to replace is still running after a wait.

    Examples
    --------
    >>> job = dbscan_db.jobs.add(url, "nightly", "crimes", eps="150m", cron="30 2 * * *")
    """
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise InputError(
            f"A job cannot be named {name!r}; give up to 100 letters, digits, spaces, dots, dashes or underscores."
        )
    definition = _build_definition({**options}, incremental, every, cron, timezone)
    with open_session(db) as session:
        if replace:
            store.lock_job(session, name, wait=True)  # a short run must not fail a deployment
        elif not session.try_lock(f"job {name}") or any(
            job.name == name for job in store.load_jobs(session, "run")
        ):
            raise InputError(
                f"There is a job {name} already; add `replace`, use job edit, or give another name."
            )
        return _save_job(session, name, table, *definition, incremental, store.fetch_settings(session))


def edit(db: Database, name: str, **options: Unpack[JobKeywords]) -> Job:
    """Change a job's options or schedule. Its cluster ids are preserved.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name.
    **options
        `every`, `cron`, `timezone`, `incremental`, or any other option of `add`. None unsets one.

    Returns
    -------
    Job
        The job after the change.

    Raises
    ------
    InputError
        If the job does not exist, or the new definition is invalid.
    BusyError
        If the job is running.

    Examples
    --------
    >>> job = dbscan_db.jobs.edit(url, "nightly", eps="200m", where=None)
    """
    with open_session(db) as session:
        job = store.acquire_job(session, name)
        changes: dict[str, Any] = dict(options)
        incremental = bool(changes.pop("incremental", job.incremental))
        schedule_changes = {part: changes.pop(part) for part in _SCHEDULE_OPTIONS if part in changes}
        if schedule_changes.get("every") is not None:
            schedule_changes.setdefault("cron", None)
        elif schedule_changes.get("cron") is not None:
            schedule_changes.setdefault("every", None)
        stored_options = dict(job.options)
        if any(option in ("into", "summary") or option.endswith("column") for option in changes):
            stored_options.pop("overwrite", None)  # it was allowed for other outputs
        timezone = stored_options.pop("timezone", job.timezone)
        new_options, schedule = (
            stored_options | changes,
            {"every": job.every, "cron": job.cron} | schedule_changes,
        )
        schedule.setdefault("timezone", timezone if schedule["cron"] or new_options.get("period") else None)
        definition = _build_definition(new_options, incremental, **schedule)
        # New SQL text is interpreted under the settings of the connection that supplied it.
        settings = (
            store.fetch_settings(session)
            if any(changes.get(sql) is not None for sql in (*RAW_SQL_OPTIONS, "aggregate"))
            else job.settings
        )
        return _save_job(session, name, job.source, *definition, incremental, settings)


def remove(db: Database, name: str) -> None:
    """Remove a job with its history and its triggers. Its labels remain, as those of a plain run.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name.

    Raises
    ------
    InputError
        If the job does not exist, or belongs to another role.
    BusyError
        If the job is running.

    Examples
    --------
    >>> dbscan_db.jobs.remove(url, "nightly")
    """
    with open_session(db) as session:
        _remove_job(session, store.acquire_job(session, name, "manage"))


def uninstall(db: Database) -> bool:
    """Remove every job and the dbscan_db schema. All labels remain.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.

    Returns
    -------
    bool
        False if the schema was not installed.

    Raises
    ------
    InputError
        If another object depends on the schema, or its owner is another role.
    BusyError
        If a job is running.

    Examples
    --------
    >>> removed = dbscan_db.jobs.uninstall(url)
    """
    with open_session(db) as session:
        if not schema.ensure_current(session, "manage"):
            return False
        locked_jobs = [
            store.acquire_job(session, job.name, "manage") for job in store.load_jobs(session, "manage")
        ]
        with session.open_savepoint(keep=False):  # trial drop: fail before any job is removed
            schema.drop_schema(session)
        for job in locked_jobs:
            _remove_job(session, job)
        schema.drop_schema(session)
    return True


def _remove_job(session: Session, job: Job) -> None:
    """Release the outputs of the locked `job`, delete it with its triggers, and commit."""
    outputs.release_outputs(session, job)
    session.execute(load_statement("jobs.delete_job"), [job.id])
    tracking.remove_triggers(session, job.id)
    session.commit()


def _build_definition(
    options: dict[str, Any],
    incremental: bool,
    every: str | timedelta | None,
    cron: str | None,
    timezone: str | None,
) -> tuple[dict[str, Any], Schedule]:
    """Validate a job's `options` and schedule, and return them as they are stored."""
    is_hotspots, options = options.get("hotspots"), hot_spots.select_applicable_options(options)
    if options.get("dry_run"):
        command = "hotspots" if is_hotspots else "cluster"
        raise InputError(
            f"A job writes its output; try the options with dbscan-db {command} --dry-run instead."
        )
    if is_hotspots:
        if incremental:
            raise InputError(
                "Hot spots are computed from all rows in each run; drop `incremental` or `hotspots`."
            )
        if options.get("period"):
            options["timezone"], timezone = timezone, timezone if cron is not None else None
        options = hot_spots.normalize_options(options)
    else:
        request = Request.from_options(**options)
        request.require_neighborhood()
        options = request.get_options()
    interval = f"{every.total_seconds():.15g}s" if isinstance(every, timedelta) else every
    return options, Schedule(interval, cron, timezone)


def _save_job(
    session: Session,
    name: str,
    table: TableLike,
    options: dict[str, Any],
    schedule: Schedule,
    incremental: bool,
    settings: store.Settings | None,
) -> Job:
    """Insert or update the job, after every check that a run makes before it reads rows."""
    saved_jobs = store.load_jobs(session, "run", create=True)
    previous = next((job for job in saved_jobs if job.name == name), None)
    next_run_at = (
        previous.next_run_at
        if previous and previous.schedule == schedule
        else schedule.compute_first_run(store.fetch_server_time(session))
    )
    # Tables are stored with their schemas, so that a later table on the search path cannot shadow them.
    options |= {key: str(find_table(session, options[key])) for key in ("into", "summary") if key in options}
    options |= {
        key: str(hot_spots.find_input_table(session, key, options[key]))
        for key in hot_spots.list_input_options(options)
    }
    store.apply_job_settings(session, settings)
    run = outputs.prepare_run(session, name, table, options, previous)
    source, output_name = run.locks.source, run.output_name
    if source.table.temporary:
        raise InputError(f"{source.table} is temporary, so no worker can see it; name a permanent table.")
    for other_job in saved_jobs:
        if other_job.output == output_name and other_job.name != name:
            raise InputError(
                f"{output_name} is the output of the job {other_job.name}; write somewhere else, or remove that job."
            )
    try:
        if incremental and isinstance(run.task, ClusterRun):
            require_repairable_inputs(run.task.output)
    except FullRunRequiredError as reason:
        log.warning(f"Runs of {name} will be full runs, because {reason}.")

    if previous and previous.incremental and not incremental:
        tracking.remove_triggers(session, previous.id)

    row: dict[str, Any] = {
        "name": name,
        "source": str(source.table),
        "output": output_name,
        "options": options,
        "geom": run.geometry_name,
    }
    row |= vars(schedule) | {"settings": settings, "incremental": incremental, "next_run_at": next_run_at}
    return store.apply_change(
        session, name, (load_statement("jobs.upsert_job"), [json.dumps(row, default=str)])
    )
