"""Tests of the worker: schedules, requests, concurrency and crash recovery."""

import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import psycopg
import pytest
from live import NEAR as PAIRS
from live import wait_for_blocked_backend, wait_until
from oracle import fill_table, read_column
from postgis.test_pgbouncer import pooled as pooled
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from dbscan_db import jobs
from dbscan_db.embedded import temporary_server

BLOCKING_FILTER = (
    "pg_advisory_xact_lock_shared(1) IS NOT NULL"  # a filter that waits while the test holds lock 1
)


def list_outcomes(db, name="j"):
    return [(run.cause, run.outcome) for run in reversed(jobs.history(db, name, limit=None))]


def test_a_worker_runs_what_is_due_and_a_failing_job_stops_no_other(conn, cli):
    fill_table(conn, [0, 1, 9])
    for name, options in {
        "bad": {"every": "1h", "where": "1 / (id - 3) < 1"},
        "timed": {"every": "1h"},
        "asked": {},
        "idle": {},
        "later": {"cron": "0 0 29 2 *"},
        "paused": {"every": "1h"},
    }.items():
        jobs.add(conn, name, "t", column=name, features="id", **PAIRS, **options)
    jobs.pause(conn, "paused")
    request_query = "SELECT dbscan_db.request_run('asked'), dbscan_db.request_run('asked'), dbscan_db.request_run('paused')"
    assert conn.execute(request_query).fetchone() == (True, True, False)
    with pytest.raises(psycopg.errors.UndefinedObject, match="no dbscan_db job 'nope'"):
        conn.execute("SELECT dbscan_db.request_run('nope')")

    process = cli("worker", "--once")
    assert (process.returncode, process.stdout) == (1, "2 succeeded, 1 failed\n")
    assert {job.name: list_outcomes(conn, job.name) for job in jobs.list(conn) if job.last_outcome} == {
        "bad": [("schedule", "failed")],
        "timed": [("schedule", "succeeded")],
        "asked": [("request", "succeeded")],
    }
    assert jobs.worker(conn, once=True) == {"succeeded": 0, "failed": 0}


def test_late_committing_request_triggers_another_run(conn, url):
    fill_table(conn, [0, 9])
    jobs.add(conn, "j", "t", **PAIRS)
    conn.execute(
        "CREATE FUNCTION ask() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN PERFORM dbscan_db.request_run('j'); RETURN NULL; END $$; "
        "CREATE TRIGGER ask AFTER INSERT ON t EXECUTE FUNCTION ask()"
    )
    jobs.run(conn, "j")
    with closing(psycopg.connect(url)) as late:
        late.execute("INSERT INTO t VALUES (3, 'SRID=32632;POINT(10 0)')")
        conn.execute("INSERT INTO t VALUES (4, 'SRID=32632;POINT(1 0)')")
        jobs.worker(conn, once=True)
        late.commit()
    jobs.worker(conn, once=True)
    assert read_column(conn) == [1, 2, 2, 1]


def test_two_workers_never_run_one_job_twice(conn, url, workers):
    fill_table(conn, [0, 1])
    jobs.add(conn, "j", "t", **PAIRS)
    with workers(url, 3):
        for count in range(1, 9):
            conn.execute("SELECT dbscan_db.request_run('j')")
            wait_until(lambda count=count: list_outcomes(conn).count(("request", "succeeded")) >= count)
    assert list_outcomes(conn) == [("request", "succeeded")] * 8


def test_a_schedule_repeats(conn, url, workers):
    fill_table(conn, [0, 1])
    jobs.add(conn, "j", "t", every="1s", **PAIRS)
    with workers(url):
        wait_until(lambda: list_outcomes(conn).count(("schedule", "succeeded")) >= 2)


@pytest.mark.parametrize("signal_number, code", [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_interrupted_run_is_retried(conn, url, signal_number, code):
    fill_table(conn, [0, 1])
    jobs.add(conn, "j", "t", every="1h", where=BLOCKING_FILTER, **PAIRS)
    conn.execute("SELECT pg_advisory_lock(1)")
    password = conninfo_to_dict(url).get("password") or "never-shown"
    command = [sys.executable, "-m", "dbscan_db", "worker", "--db", make_conninfo(url, password=password)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_blocked_backend(conn)
            assert password not in " ".join(psutil.Process(process.pid).cmdline())
            assert list_outcomes(conn) == [("schedule", "running")]
            assert jobs.worker(url, once=True) == {"succeeded": 0, "failed": 0}
        finally:
            process.send_signal(signal_number)
        stderr_text = process.communicate()[1]
    assert process.returncode == code
    conn.execute("SELECT pg_advisory_unlock(1)")
    wait_until(
        lambda: "interrupted" in jobs.check(conn).get("j", "") and jobs.worker(url, once=True)["succeeded"]
    )
    assert list_outcomes(conn) == [("schedule", "interrupted"), ("retry", "succeeded")]
    assert "Traceback" not in stderr_text
    assert password not in stderr_text + str([jobs.list(conn), jobs.history(conn, "j")])


def test_a_worker_survives_a_server_crash(workers, caplog):
    with temporary_server() as server, psycopg.connect(server.url, autocommit=True) as conn:
        fill_table(conn, [0, 1])
        jobs.add(conn, "j", "t", every="1h", where=BLOCKING_FILTER, **PAIRS)
        conn.execute("SELECT pg_advisory_lock(1)")
        with workers(server.url):
            wait_for_blocked_backend(conn)
            server.stop(crash=True)
            wait_until(lambda: "keeps trying" in caplog.text)
            server.start()
            wait_until(
                lambda: list_outcomes(server.url) == [("schedule", "interrupted"), ("retry", "succeeded")]
            )


@pytest.mark.system
def test_pg_cron_requests_a_run(workers):
    settings = {"shared_preload_libraries": "pg_cron", "cron.use_background_workers": "on"}
    with (
        temporary_server(settings=settings, programs=Path("/usr/lib/postgresql/15/bin")) as server,
        psycopg.connect(server.url, autocommit=True) as conn,
    ):
        conn.execute("CREATE EXTENSION pg_cron")
        fill_table(conn, [0, 1, 9])
        jobs.add(conn, "j", "t", **PAIRS)
        conn.execute("SELECT cron.schedule('j', '* * * * *', $$SELECT dbscan_db.request_run('j')$$)")
        with workers(server.url):
            wait_until(lambda: ("request", "succeeded") in list_outcomes(conn))
        assert read_column(conn) == [1, 1, None]


@pytest.mark.system
def test_workers_run_jobs_through_pgbouncer(conn, pooled, workers):
    fill_table(conn, [0, 1, 3, 4])
    jobs.add(pooled, "j", "t", incremental=True, **PAIRS)
    jobs.run(pooled, "j")
    with workers(pooled, 2):
        conn.execute("INSERT INTO t VALUES (5, 'SRID=32632;POINT(2 0)'); SELECT dbscan_db.request_run('j')")
        wait_until(lambda: ("request", "succeeded") in list_outcomes(conn))
    assert [run.strategy for run in jobs.history(conn, "j")] == ["incremental", "block"]
    assert read_column(conn) == [1] * 5
    jobs.remove(pooled, "j")
