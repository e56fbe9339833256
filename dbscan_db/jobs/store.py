"""Stored jobs and runs: loading, locking, pausing and checking them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import psycopg
from cronsim import CronSim, CronSimError
from psycopg.sql import SQL, Identifier, Literal

from dbscan_db import units
from dbscan_db.errors import BusyError, InputError
from dbscan_db.jobs import schema
from dbscan_db.postgis.connect.database import Database, open_session
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import SEMANTIC_SETTINGS, Session
from dbscan_db.postgis.statements import join_with_commas, load_statement
from dbscan_db.postgis.write.locks import TABLE_LOCK_TIMEOUT, iter_attempts
from dbscan_db.progress import log


@dataclass(frozen=True)
class Schedule:
    """An interval, a cron expression with its time zone, or neither for a job that runs only on request."""

    every: str | None = None
    cron: str | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        if self.every is not None and self.cron is not None:
            raise InputError("`every` and `cron` are two schedules; give one.")
        if self.timezone is not None and self.cron is None:
            raise InputError("`timezone` says how to read `cron`; add `cron`, or drop it.")
        if self.every is not None and units.parse_duration("`every`", self.every) < timedelta(seconds=1):
            raise InputError(f"`every` is {self.every}, which is under a second; give 1s or more.")

    def compute_first_run(self, now: datetime) -> datetime | None:
        """Return when a new or resumed job is first due: `now` for an interval, or the next cron match."""
        return now if self.every else self.compute_next_run(now, now)

    def compute_next_run(self, last_due_at: datetime, now: datetime) -> datetime | None:
        """Return the first scheduled time after `now`, or None with no schedule. Missed runs are skipped."""
        if self.every:
            interval = units.parse_duration("`every`", self.every)
            return last_due_at.astimezone(UTC) + interval * (
                (now - last_due_at.astimezone(UTC)) // interval + 1
            )
        if self.cron is None:
            return None
        try:
            zone = ZoneInfo(self.timezone) if self.timezone is not None else UTC
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise InputError(
                f"`timezone` cannot be {self.timezone!r}; give a name such as Europe/Paris."
            ) from None
        try:
            # In the hour that repeats when daylight saving time ends, a later local time can be in the past.
            run_times = CronSim(self.cron, now.astimezone(zone))
            return next(run_time for run_time in run_times if run_time.timestamp() > now.timestamp())
        except (CronSimError, StopIteration) as error:
            raise InputError(
                f"`cron` cannot be {self.cron!r} ({str(error).lower() or 'it never comes'}); "
                "give minute, hour, day, month and weekday, as in '30 2 * * *'."
            ) from None

    def __str__(self) -> str:
        if self.cron:
            return f"{self.cron} ({self.timezone or 'UTC'})"
        return f"every {self.every}" if self.every else "on request"


Settings = dict[str, Sequence[str]]
"""Each setting's values as SET takes them: the schemas of search_path, and one value for any other."""


@dataclass(frozen=True)
class Job:
    """A saved job's definition, with its pending request and the outcome of its last run."""

    id: int
    name: str
    source: str
    output: str
    options: dict[str, Any]
    """The keyword options of `dbscan_db.cluster`, or those of `dbscan_db.hotspots` with `hotspots` set to True."""
    geom: str | None
    """The geometry column that it reads if the table has several and `options` names none."""
    settings: Settings | None
    """The time zone, search path and so on that it runs under. A job from schema 0001 gets them at its next run."""
    every: str | None
    cron: str | None
    timezone: str | None
    incremental: bool
    paused: bool
    next_run_at: datetime | None
    requested_at: datetime | None
    """The oldest request that no run has served yet."""
    last_started_at: datetime | None
    last_cause: str | None
    last_outcome: str | None
    last_error: str | None

    @property
    def schedule(self) -> Schedule:
        """The job's `every`, `cron` and `timezone`."""
        return Schedule(self.every, self.cron, self.timezone)

    def get_due_cause(self, now: datetime) -> str | None:
        """Return why a worker should run the job at `now`: "request", "schedule" or "retry". None if it is not due."""
        if self.paused or self.last_outcome == "running":
            return None
        if self.requested_at:
            return "request"
        if self.next_run_at and self.next_run_at <= now:
            return "schedule"
        return "retry" if self.last_outcome == "interrupted" and self.last_cause != "manual" else None


def list(db: Database) -> Sequence[Job]:
    """List the saved jobs.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.

    Returns
    -------
    sequence of Job
        All jobs, ordered by name.

    Raises
    ------
    InputError
        If the role may not read the jobs.

    Examples
    --------
    >>> names = [job.name for job in dbscan_db.jobs.list(url)]
    """
    with open_session(db) as session:
        return load_jobs(session, "read")


def history(db: Database, name: str, *, limit: int | None = 20) -> Sequence[Any]:
    """Return a job's runs, newest first.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name.
    limit : int or None, default 20
        The maximum number of runs. None returns all.

    Returns
    -------
    sequence of named tuples
        The rows of dbscan_db.runs.

    Raises
    ------
    InputError
        If the job does not exist, or `limit` is less than 1.

    Examples
    --------
    >>> outcomes = [run.outcome for run in dbscan_db.jobs.history(url, "nightly", limit=5)]
    """
    if limit is not None and not 0 < limit < 2**53:
        raise InputError(f"`limit` cannot be {limit}; give a whole number, 1 or more.")
    with open_session(db) as session:
        job = get_job(session, name, load_jobs(session, "read"))
        runs = session.execute(load_statement("jobs.select_runs"), [name, limit]).fetchall()
    if runs and runs[0].outcome == "running" and job.last_outcome == "interrupted":
        runs[0] = runs[0]._replace(outcome=job.last_outcome, error=job.last_error)
    return runs


def check(db: Database, *, grace: str | timedelta = "5m") -> dict[str, str]:
    """Find the jobs whose last run had an error, or that are overdue. Paused jobs are ignored.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    grace : str or timedelta, default "5m"
        How long a job may be due before it counts as overdue.

    Returns
    -------
    dict of str to str
        A description of each problem, by job name. It is empty if there is none.

    Raises
    ------
    InputError
        If `grace` is not a duration, or the role may not read the jobs.

    Examples
    --------
    >>> problems = dbscan_db.jobs.check(url, grace="10m")
    """
    grace_period = units.parse_duration("`grace`", grace)
    problems = {}
    with open_session(db) as session:
        active_jobs = [job for job in load_jobs(session, "read") if not job.paused]
        current_time = fetch_server_time(session)
    for job in active_jobs:
        due_at = min(filter(None, [job.next_run_at, job.requested_at]), default=current_time)
        if job.last_outcome in ("failed", "interrupted") or job.last_error:
            problems[job.name] = f"{job.last_outcome}: {job.last_error}"
        elif current_time - due_at > grace_period:
            cause = "its last run is still going" if job.last_outcome == "running" else "no worker has run it"
            problems[job.name] = f"overdue: It has been due since {due_at:%Y-%m-%d %H:%M:%S %Z}, and {cause}."
    return problems


def pause(db: Database, name: str) -> Job:
    """Stop workers from running a job. `run` still runs it.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name.

    Returns
    -------
    Job
        The paused job.

    Raises
    ------
    InputError
        If the job does not exist, or belongs to another role.

    Examples
    --------
    >>> job = dbscan_db.jobs.pause(url, "nightly")
    """
    return _set_paused(db, name, True)


def resume(db: Database, name: str) -> Job:
    """Let workers run a paused job again.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.
    name : str
        The job's name.

    Returns
    -------
    Job
        The job, with its new `next_run_at`.

    Raises
    ------
    InputError
        If the job does not exist, or belongs to another role.

    Examples
    --------
    >>> job = dbscan_db.jobs.resume(url, "nightly")
    """
    return _set_paused(db, name, False)


def _set_paused(db: Database, name: str, paused: bool) -> Job:
    with open_session(db) as session:
        job = get_job(session, name, load_jobs(session, "manage"))
        if job.paused == paused:
            return job
        next_run_at = None if paused else job.schedule.compute_first_run(fetch_server_time(session))
        return apply_change(session, name, (load_statement("jobs.set_paused"), [job.id, paused, next_run_at]))


def load_jobs(session: Session, access: schema.Access, *, create: bool = False) -> Sequence[Job]:
    """Check `access` and return all jobs. Without `create`, a database with no schema has none."""
    if not schema.ensure_current(session, access, create=create):
        return []
    return _fetch_jobs(session)


def _fetch_jobs(session: Session) -> Sequence[Job]:
    return [Job(**row._asdict()) for row in session.execute(load_statement("jobs.select_jobs"))]


def get_job(session: Session, name: str, jobs: Sequence[Job]) -> Job:
    """Return the job `name` from `jobs`, or raise InputError with the names that exist."""
    if job_with_name := next((job for job in jobs if job.name == name), None):
        return job_with_name
    names = ", ".join(job.name for job in jobs)
    fix = f"give one of {names}." if names else "add one with dbscan-db job add."
    raise InputError(f"There is no job {name} in {session.name}; {fix}")


def apply_change(session: Session, name: str, change: BoundQuery) -> Job:
    """Execute `change`, and return the updated job `name`."""
    _, rows = session.execute_batch(change, load_statement("jobs.select_jobs"))
    return get_job(session, name, [Job(**row._asdict()) for row in rows])


def acquire_job(session: Session, name: str, access: schema.Access = "run") -> Job:
    """Lock the job until `session` ends, mark an abandoned run of it as interrupted, and return it."""
    if not schema.ensure_current(session, access):
        return get_job(session, name, [])
    lock_job(session, name)
    if record_outcome(session, lambda note: (load_statement("jobs.close_abandoned_run"), [name, note])):
        session.commit()
    return get_job(session, name, _fetch_jobs(session))


def record_outcome(session: Session, build_update: Callable[[str | None], BoundQuery]) -> str | None:
    """Execute the update of dbscan_db.runs that ends a run.

    The run has ended even if a user's trigger fails. The update is then repeated with the triggers disabled, and
    `build_update` receives a note on the failure, which is also returned. The caller must commit to unlock the table.
    """
    try:
        session.execute_atomically("SET CONSTRAINTS ALL IMMEDIATE", build_update(None))
    except psycopg.Error as error:
        triggers = (
            session.execute(load_statement("jobs.select_run_triggers")).fetchall() if error.sqlstate else []
        )
        if not triggers:
            raise
        note = (
            f"A trigger on dbscan_db.runs failed ({error.diag.message_primary}), "
            "so this outcome was recorded without firing the table's triggers."
        )
        alter = SQL("ALTER TABLE dbscan_db.runs {} TRIGGER {}")
        with session.override_settings(lock_timeout=TABLE_LOCK_TIMEOUT):
            session.execute_batch(
                *(alter.format(SQL("DISABLE"), Identifier(trigger.name)) for trigger in triggers),
                build_update(note),
                *(alter.format(SQL(trigger.enabling), Identifier(trigger.name)) for trigger in triggers),
            )
        log.warning(note)
        return note
    return None


def lock_job(session: Session, name: str, *, wait: bool = False) -> None:
    """Take the job's advisory lock, retrying if `wait` is set. Raise BusyError if another session holds it."""
    attempts = iter_attempts(0.1) if wait else [0]
    if not any(session.try_lock(f"job {name}") for _ in attempts):
        raise BusyError(f"The job {name} is running; try again when it has finished.")


def fetch_settings(session: Session) -> Settings:
    """Return the session's settings that a job stores, so that its SQL has one meaning whoever runs it."""
    return dict(session.execute(load_statement("jobs.select_settings"), [[*SEMANTIC_SETTINGS]]).fetchall())


def apply_job_settings(session: Session, settings: Settings | None) -> None:
    """Apply a job's stored `settings` until `session` ends."""
    if settings:
        session.apply_settings(
            {
                name: join_with_commas(map(Literal, settings[name] or [""])).as_string()
                for name in SEMANTIC_SETTINGS
                if name in settings
            }
        )


def fetch_server_time(session: Session) -> datetime:
    """Return the current time on the server's clock."""
    return session.fetch_one("SELECT clock_timestamp()")[0]
