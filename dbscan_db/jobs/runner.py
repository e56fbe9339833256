"""Running a saved job and recording its outcome."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import psycopg
from psycopg.sql import Identifier

from dbscan_db.api.results import HotSpotTableRun, write_hotspot_table
from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.engine.ids import ROLES
from dbscan_db.engine.request import Request
from dbscan_db.errors import BusyError, Error, InputError, format_with_flags
from dbscan_db.jobs import outputs, schema, store
from dbscan_db.jobs.incremental import plan
from dbscan_db.jobs.store import Job
from dbscan_db.postgis.connect.database import Database, open_session, translate_errors
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import ConnectionFactory, Session
from dbscan_db.postgis.statements import join_with_commas, load_statement
from dbscan_db.postgis.write.pending import PendingWrite
from dbscan_db.progress import log
from dbscan_db.result import Result
from dbscan_db.units import format_count
lazy from dbscan_db.analysis.hotspots.options import HotSpotOptions
lazy from dbscan_db.writers.table import TableTarget

MAX_RUNS_PER_JOB = 10_000


@dataclass(frozen=True)
class JobResult(Result):
    """The result of a run, with the job's name and the run's number."""

    job: str = ""
    run: int = 0
    """The run's number in the job's history."""
    why_full: str | None = None
    """Why an incremental job made a full run."""


@dataclass(frozen=True)
class HotSpotJobResult(HotSpotTableRun):
    """The result of a run of a job with `hotspots`, with the job's name and the run's number."""

    job: str = ""
    run: int = 0
    """The run's number in the job's history."""


def run(
    db: Database, name: str, *, full: bool = False, timeout: str | timedelta | None = None
) -> JobResult | HotSpotJobResult:
    """Run a job now, even if it is paused.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`. A connection must be outside a transaction.
    name : str
        The job's name.
    full : bool, default False
        Cluster all rows, even if an incremental repair is possible.
    timeout : str or timedelta, optional
        A time limit that replaces the job's own for this run.

    Returns
    -------
    JobResult or HotSpotJobResult
        The `Result` of `dbscan_db.cluster`, with `job`, `run` and `why_full`. For a job with `hotspots`, the
        result of `dbscan_db.hotspots`, with `job` and `run`.

    Raises
    ------
    InputError
        If the job does not exist or no longer fits its table, or `db` is in a transaction.
    BusyError
        If the job is already running.

    Examples
    --------
    >>> result = dbscan_db.jobs.run(url, "nightly")
    """
    parsed_timeout = Request.from_options(timeout=timeout).execution.timeout
    with open_session(db) as session:
        if session.in_callers_transaction:
            raise InputError(
                "A job commits its labels and its history itself; run it outside a transaction, "
                "or call dbscan_db.request_run in SQL."
            )
        return execute_job(
            session, store.acquire_job(session, name), "manual", full=full, timeout=parsed_timeout
        )


def execute_job(
    session: Session, job: Job, cause: str, *, full: bool = False, timeout: str | None = None
) -> JobResult | HotSpotJobResult:
    """Run `job`, which `session` has locked, and record its outcome before the lock is released."""
    next_run_at = job.next_run_at
    if next_run_at and next_run_at <= (now := store.fetch_server_time(session)):
        next_run_at = job.schedule.compute_next_run(next_run_at, now)
    number = session.fetch_one(
        load_statement("jobs.start_run"), [job.name, cause, next_run_at, MAX_RUNS_PER_JOB]
    ).number
    if job.settings is None:
        session.execute(
            load_statement("jobs.set_settings"), [job.id, json.dumps(store.fetch_settings(session))]
        )
    session.commit()

    def build_run_update(**values: Any) -> BoundQuery:
        query = load_statement("jobs.update_run", columns=join_with_commas(map(Identifier, values)))
        return query, [job.name, number, json.dumps(values, default=str)]

    def finish_run(outcome: str, error: str | None = None, **values: Any) -> str | None:
        trigger_error = store.record_outcome(
            session,
            lambda note: build_run_update(
                outcome=outcome, error=" ".join(filter(None, [error, note])) or None, **values
            ),
        )
        session.commit()
        return trigger_error

    prepared: outputs.PreparedRun
    highest_id = 0

    def record_output(published_id: int, *statements: Any, **statistics: Any) -> None:
        nonlocal highest_id
        highest_id = published_id
        session.execute_batch(*statements, build_run_update(**statistics))
        outputs.save_metadata(job, prepared, highest_id)

    try:
        options = job.options | ({"timeout": timeout} if timeout else {})
        time_limit = Request.from_options(timeout=options.get("timeout")).execution.time_limit
        with translate_errors(), session.isolate_failure(time_limit):
            store.apply_job_settings(session, job.settings)
            prepared = outputs.prepare_run(session, job.name, job.source, options, job)
            result, statistics = (
                _run_clustering(job, prepared.task, record_output, full=full)
                if isinstance(prepared.task, ClusterRun)
                else _run_hot_spots(*prepared.task, record_output)
            )
    except BaseException as error:
        with suppress(psycopg.Error):
            if isinstance(error, Exception):
                finish_run(
                    "failed", error=format_with_flags(str(error)) if isinstance(error, Error) else repr(error)
                )
            else:
                finish_run("interrupted", error="The run was stopped, and uncommitted work was undone.")
        raise
    try:
        with translate_errors():
            # A large first write comments on its columns only after `record_output`.
            outputs.save_metadata(job, prepared, highest_id)
            trigger_error = finish_run("succeeded", seconds=result.seconds, **statistics)
    except Error as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise Error(
            f"The labels of run {number} of {job.name} are published, but its outcome could not be recorded "
            f"in dbscan_db.runs ({cause}); remove the cause before the next run."
        ) from error
    if trigger_error:
        result = replace(result, warnings=[*result.warnings, trigger_error])
    return replace(result, job=job.name, run=number)


type _Outcome = tuple[JobResult | HotSpotJobResult, dict[str, Any]]
"""A run's result, and the values of dbscan_db.runs that are known only after the output is published."""


def _run_clustering(job: Job, run: ClusterRun, record_output: Callable[..., None], *, full: bool) -> _Outcome:
    """Compute and publish the labels. `record_output` takes the highest id and statistics in that transaction."""
    run_plan = plan.plan_run(job, run, full=full) if job.incremental else plan.RunPlan(*run.compute_labels())
    snapshot, pending, why_full, build_final_statements = run_plan
    why_full = why_full and format_with_flags(why_full)

    def record_labels(_: Session) -> None:
        # The cluster events commit with the labels, since no later run could reconstruct them.
        record_output(
            pending.highest_id, *build_final_statements(), why_full=why_full, **_collect_statistics(pending)
        )

    result = run.publish_labels(snapshot, pending, record_labels)
    return JobResult(**vars(result), why_full=why_full), {"timings": result.timings}


def _run_hot_spots(
    target: TableTarget, options: HotSpotOptions, record_output: Callable[..., None]
) -> _Outcome:
    """Find and publish the hot spots. `record_output` takes the highest id in that transaction."""
    target.on_publish = partial(record_output, strategy="hotspots")
    result = write_hotspot_table(target, options)
    statistics = {"rows": result.rows, "skipped": result.skipped, "clusters": result.hot_spots}
    return HotSpotJobResult(**vars(result)), statistics


def _collect_statistics(pending: PendingWrite) -> dict[str, Any]:
    """Return the counts, strategy and events of `pending`, keyed by the columns of dbscan_db.runs."""
    statistics: dict[str, Any] = dict(zip(ROLES, pending.roles, strict=True))
    statistics |= {"rows": sum(pending.roles), "clusters": pending.clusters, "written": pending.written}
    return statistics | {"strategy": pending.strategy} | vars(pending.events)


POLL_INTERVAL_SECONDS = 1.0
_NEVER_STARTED = datetime.min.replace(tzinfo=UTC)


def worker(db: Database, *, once: bool = False, stop: threading.Event | None = None) -> dict[str, int]:
    """Run jobs as they become due, one at a time. Several workers may serve one database.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`. A connection must be outside a transaction.
    once : bool, default False
        Run the jobs that are due now, and return.
    stop : threading.Event, optional
        When it is set, the worker returns after the current run.

    Returns
    -------
    dict of str to int
        The numbers of runs that "succeeded" and "failed".

    Raises
    ------
    InputError
        If `db` is in a transaction, or its role may not run the jobs.

    Examples
    --------
    >>> counts = dbscan_db.jobs.worker(url, once=True)
    """
    stop, outcome_counts = stop or threading.Event(), {"succeeded": 0, "failed": 0}
    with open_session(db) as session:  # a wrong address or role fails now instead of being retried forever
        if session.in_callers_transaction:
            raise InputError(
                "A worker commits as it goes; give it a URL, or a connection outside a transaction."
            )
        schema.ensure_current(session, "run", create=True)
        log.info(f"Running the jobs of {session.name}.")
    for name in _list_due_jobs(db) if once else _poll_due_jobs(db, session.connection_factory, stop):
        if stop.is_set():
            break
        if outcome := _run_if_due(db, name):
            outcome_counts[outcome] += 1
    return outcome_counts


def _poll_due_jobs(
    db: Database, connection_factory: ConnectionFactory | None, stop: threading.Event
) -> Iterator[str]:
    """Yield the names of due jobs until `stop` is set. Poll on one connection, and reconnect when it fails."""
    last_error = None
    while not stop.is_set():
        try:
            with connection_factory() if connection_factory else nullcontext(db) as connection:
                while not stop.is_set():
                    due_names = _list_due_jobs(connection)
                    if last_error:
                        log.info("The database is reachable again.")
                    last_error = None
                    yield from due_names
                    stop.wait(POLL_INTERVAL_SECONDS)
        except Exception as error:  # including those of a SQLAlchemy engine
            if last_error != str(error):
                log.warning(f"{error} The worker keeps trying.")
            last_error = str(error)
            stop.wait(POLL_INTERVAL_SECONDS)


def _list_due_jobs(db: Database) -> list[str]:
    """Return the due jobs' names, least recently started first, so that one which kills its worker starves none."""
    with open_session(db) as session:
        now = store.fetch_server_time(session)
        due_jobs = [job for job in store.load_jobs(session, "read") if job.get_due_cause(now)]
    return [job.name for job in sorted(due_jobs, key=lambda job: job.last_started_at or _NEVER_STARTED)]


def _run_if_due(db: Database, name: str) -> str | None:
    """Run the job `name` and return its outcome, or None if it is locked or no longer due."""
    try:
        with open_session(db) as session:
            try:
                job = store.acquire_job(session, name)
            except BusyError:
                return None
            # Another worker may have run it since the last poll.
            if not (cause := job.get_due_cause(store.fetch_server_time(session))):
                return None
            result = execute_job(session, job, cause)
    except Exception as error:
        log.error(f"{name}: {error}", exc_info=not isinstance(error, Error))
        return "failed"
    if isinstance(result, HotSpotJobResult):
        log.info(f"{name}: {format_count(result.hot_spots, 'hot spot')}, {result.seconds:.2f} s")
    else:
        log.info(
            f"{name}: {format_count(result.clusters, 'cluster')}, {format_count(result.written, 'row')} written, "
            f"{result.seconds:.2f} s ({result.strategy})"
        )
    return "succeeded"
