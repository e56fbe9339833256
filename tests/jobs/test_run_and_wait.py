"""CALL dbscan_db.run_and_wait, with a worker in a thread."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from live import NEAR, fetch_value, hold_transaction, wait_for_blocked_backend, wait_until
from oracle import fill_table, read_column

from dbscan_db import jobs

BLOCKING_FILTER = (
    "pg_advisory_xact_lock_shared(1) IS NOT NULL"  # a filter that waits while the test holds lock 1
)


def submit_call(url, arguments=""):
    """Call run_and_wait on a new connection in a thread, and return the future."""

    def execute_call():
        with psycopg.connect(url, autocommit=True) as conn:
            conn.execute(f"CALL dbscan_db.run_and_wait('j'{arguments})")

    pool = ThreadPoolExecutor(1)
    future = pool.submit(execute_call)
    pool.shutdown(wait=False)
    return future


def wait_for_request(conn):
    wait_until(lambda: fetch_value(conn, "SELECT count(*) FROM dbscan_db.requests"))


@pytest.fixture
def table(conn):
    fill_table(conn, [0, 1, 9])


def test_call_needs_one_grant_and_returns_after_labels_are_written(conn, url, table, workers, as_new_role):
    jobs.add(conn, "j", "t", **NEAR)
    role, app = as_new_role()
    for statement in ("CALL dbscan_db.run_and_wait('j')", "SELECT dbscan_db.follow_request('j', NULL, NULL)"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            app.execute(statement)
    conn.execute(f"GRANT EXECUTE ON PROCEDURE dbscan_db.run_and_wait TO {role}")
    app.execute("SET default_transaction_isolation = 'repeatable read'; SET search_path = ''")
    with workers(url):
        app.execute("CALL dbscan_db.run_and_wait('j', worker_timeout => '2 min')")
        assert read_column(conn) == [1, 1, None]


def test_call_raises_the_run_error(conn, url, table, workers):
    jobs.add(conn, "j", "t", where="1 / (id - 3) < 1", features="id", **NEAR)
    with workers(url), pytest.raises(psycopg.errors.RaiseException, match=r"run 1 .*division by zero"):
        submit_call(url, ", worker_timeout => '2 min'").result()


def test_call_waits_for_a_run_that_starts_after_it(conn, url, table, workers):
    jobs.add(conn, "j", "t", every="1h", where=BLOCKING_FILTER, **NEAR)
    with workers(url):
        with hold_transaction(url):
            wait_for_blocked_backend(conn)
            conn.execute("INSERT INTO t VALUES (4, 'SRID=32632;POINT(10 0)')")
            future = submit_call(url, ", worker_timeout => '2 min'")
            wait_for_request(conn)
        future.result()
        assert read_column(conn) == [1, 1, 2, 2]


def test_busy_worker_does_not_trigger_worker_timeout(conn, url, table, workers):
    jobs.add(conn, "j", "t", **NEAR)
    jobs.add(conn, "slow", "t", into="labels", every="1h", where=BLOCKING_FILTER, **NEAR)
    with workers(url), hold_transaction(url):
        wait_for_blocked_backend(conn)
        with pytest.raises(psycopg.errors.QueryCanceled, match="did not finish within"):
            submit_call(url, ", timeout => '2s', worker_timeout => '1s'").result()


def test_worker_timeout_raises_and_keeps_the_request(conn, url, table):
    jobs.add(conn, "j", "t", **NEAR)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="no worker"):
        submit_call(url, ", worker_timeout => '0.2s'").result()
    assert jobs.worker(conn, once=True)["succeeded"] == 1


@pytest.mark.parametrize("end, message", [(jobs.pause, "is paused"), (jobs.remove, "no dbscan_db job")])
def test_pause_or_remove_ends_the_wait(conn, url, table, end, message):
    jobs.add(conn, "j", "t", **NEAR)
    jobs.run(conn, "j")
    future = submit_call(url, ", worker_timeout => '2 min'")
    wait_for_request(conn)
    end(conn, "j")
    assert "paused or removed" in str(future.exception())
    assert message in str(submit_call(url).exception())
