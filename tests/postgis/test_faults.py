"""An interrupted run leaves the previous labels intact and no temporary objects, and the next run succeeds."""

import signal
from contextlib import closing, contextmanager

import live
import psycopg
import pytest
from live import FAR, NEAR, NEW, OLD, fetch_value, hold_transaction, start_run, wait_for_blocked_backend
from oracle import read_column
from psycopg.conninfo import make_conninfo

import dbscan_db
from dbscan_db import BusyError, Error, IncompleteError
from dbscan_db.embedded import temporary_server

PHASES = (
    "resolve",
    "read",
    "copy",
    "stage",
    "add column",
    "update",
    "commit",
    "create table",
    "refresh table",
)


@contextmanager
def block_at_phase(phase, url, conn):
    """Yield the options of a run that blocks in `phase`. On exit, check that nothing changed and that a rerun works."""
    options = dict(FAR)
    if phase in ("read", "copy"):
        options["where"] = "gate(id)" if phase == "read" else "gate(id) AND now() IS NOT NULL"
    if phase == "refresh table":
        options["into"] = "labels"
    live.run_clustering(conn, **{name: options[name] for name in options.keys() - FAR.keys()})
    if phase == "stage":
        conn.execute("ALTER TABLE t ALTER id TYPE numeric")  # a few integer keys are not staged
        live.block_at_statement(conn, "CREATE TABLE AS")
    elif phase in ("add column", "create table"):
        live.block_at_statement(conn, "ALTER TABLE")
        options |= {"role_column": "role"} if phase == "add column" else {"into": "labels"}
    elif phase == "commit":
        conn.execute(
            "CREATE CONSTRAINT TRIGGER gate AFTER UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION row_gate()"
        )
    elif phase in ("update", "refresh table"):
        live.block_at_row(conn, options.get("into", "t"))

    before = live.dump_database(conn)
    with hold_transaction(url, *(["LOCK TABLE t"] if phase == "resolve" else [])):
        yield options
        live.assert_nothing_left(
            conn
        )  # the lock is still held, so the server must have canceled the statement
    assert live.dump_database(conn) == before
    dbscan_db.cluster(url, "t", **options)
    assert read_column(conn, table=options.get("into", "t")) == NEW


@pytest.mark.parametrize("phase", PHASES)
def test_killed_client_changes_nothing(url, conn, phase):
    with block_at_phase(phase, url, conn) as options, live.start_command(url, options) as process:
        wait_for_blocked_backend(conn)
        process.kill()


@pytest.mark.parametrize("phase", PHASES)
def test_sigint_changes_nothing(url, conn, phase):
    # A long grace period disables the forced exit, so the cancel request must end the statement.
    script = (
        "from dbscan_db import cli\n"
        "from dbscan_db.cli import terminal; terminal._INTERRUPT_TIMEOUT_SECONDS = 600; cli.main()"
    )
    with (
        block_at_phase(phase, url, conn) as options,
        live.start_command(url, options, ("-c", script)) as process,
    ):
        wait_for_blocked_backend(conn)
        process.send_signal(signal.SIGINT)
        advice = (
            "The rows form one cluster; try a smaller --eps or a higher --min-points.\n"
            if phase == "commit"
            else ""
        )
        assert process.communicate(timeout=30) == ("", f"{advice}Interrupted; uncommitted work was undone.\n")
        assert process.returncode == 130


def test_sigint_exits_from_uninterruptible_code(url, conn):
    live.run_clustering(conn)
    script = """if True:
        import hashlib
        from dbscan_db import cli
        from dbscan_db.clustering import pipeline
        from dbscan_db.engine.kernels.jit import ThreadPool

        def spin(last):
            if last:
                print(flush=True)
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

        pipeline.find_clusters = lambda *_: ThreadPool(2).map(spin, [False, True])
        cli.main()
    """
    with live.start_command(url, FAR, ("-c", script)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stderr.read() == "Interrupted; uncommitted work was undone.\n"
    live.assert_nothing_left(conn)
    assert read_column(conn) == OLD


@pytest.mark.parametrize("phase", PHASES)
def test_terminated_backend_changes_nothing(url, conn, phase):
    with block_at_phase(phase, url, conn) as options:
        run = start_run(url, **options)
        conn.execute(f"SELECT pg_terminate_backend({wait_for_blocked_backend(conn)})")
        with pytest.raises(Error, match="connection was lost"):
            run.result()


@pytest.mark.parametrize("phase", PHASES)
def test_timeout_changes_nothing(url, conn, phase):
    with block_at_phase(phase, url, conn) as options, pytest.raises(Error, match="passed its `timeout`"):
        dbscan_db.cluster(url, "t", timeout="0.3s", **options)


@pytest.mark.parametrize("phase", ["read", "update", "commit", "refresh table"])
def test_a_statement_timeout_leaves_a_borrowed_connection_clean(url, conn, phase):
    with (
        block_at_phase(phase, url, conn) as options,
        closing(psycopg.connect(url, autocommit=True)) as borrowed,
    ):
        borrowed.execute("SET statement_timeout = 300")
        with pytest.raises(Error, match="raise statement_timeout"):
            dbscan_db.cluster(borrowed, "t", **options)
        assert borrowed.info.transaction_status.name == "IDLE"
        assert not fetch_value(
            borrowed, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        live.assert_nothing_left(conn)


def test_idle_timeouts_do_not_end_a_run_that_computes(url, conn, monkeypatch):
    from dbscan_db.clustering import pipeline as pipeline

    live.run_clustering(conn)
    find = pipeline.find_clusters

    def find_after_delay(*arguments):
        conn.execute("SELECT pg_sleep(0.5)")
        return find(*arguments)

    monkeypatch.setattr(pipeline, "find_clusters", find_after_delay)
    timeout_options = "-c idle_in_transaction_session_timeout=250 -c idle_session_timeout=250"
    dbscan_db.cluster(make_conninfo(url, options=timeout_options), "t", workers=2, **FAR)
    assert read_column(conn) == NEW


def test_server_crash_during_write_changes_nothing():
    with temporary_server() as server:
        with (
            closing(psycopg.connect(server.url, autocommit=True)) as conn,
            hold_transaction(server.url, "SELECT") as other,
        ):
            conn.execute("CREATE EXTENSION IF NOT EXISTS postgis")
            live.run_clustering(conn)
            live.block_at_row(conn)
            before = live.dump_database(conn)
            other.execute("SELECT pg_advisory_xact_lock(1)")
            run = start_run(server.url, **FAR)
            wait_for_blocked_backend(conn)
            conn.execute("CHECKPOINT")  # so that the half-written rows are on disk
            server.stop(crash=True)
        with pytest.raises(Error, match="connection was lost"):
            run.result()
        server.start()
        with closing(psycopg.connect(server.url, autocommit=True)) as conn:
            assert live.dump_database(conn) == before
            dbscan_db.cluster(server.url, "t", **FAR)
            assert read_column(conn) == NEW


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_run_stopped_after_publishing_is_finished_by_the_next(url, conn, stop):
    live.run_clustering(conn)
    with hold_transaction(url, "UPDATE t SET geom = geom WHERE id = 5"):
        if stop == "kill":
            with live.start_command(url, FAR):
                live.wait_for_labels(conn, [1, 1, 1, 1, 2, 1, 1])
        else:
            run = start_run(url, **FAR)
            live.wait_for_labels(conn, [1, 1, 1, 1, 2, 1, 1])
            conn.execute(f"SELECT pg_terminate_backend(pid) {live.PRODUCT_BACKENDS}")
            with pytest.raises(IncompleteError, match="The labels are published, but"):
                run.result()
        live.assert_nothing_left(conn)
    assert not live.read_metadata(conn).complete
    assert dbscan_db.cluster(url, "t", **FAR).written == 1
    assert read_column(conn) == NEW
    assert live.read_metadata(conn).complete


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
def test_concurrent_run_on_same_output_is_busy(url, conn, cli, output):
    live.run_clustering(conn, **output)
    live.block_at_row(conn, output.get("into", "t"))
    with hold_transaction(url):
        first = start_run(url, **FAR, **output)
        wait_for_blocked_backend(conn)
        second = cli("cluster", "t", *live.format_flags(NEAR | output))
        assert (second.returncode, second.stdout) == (3, "")
        assert "Another run is writing" in second.stderr
        with pytest.raises(BusyError), conn.transaction():
            dbscan_db.cluster(conn, "public.T", **NEAR, **output)
        assert dbscan_db.cluster(url, "t", dry_run=True, **FAR, **output).written == 4
        assert dbscan_db.cluster(url, "t", into="elsewhere", **NEAR).clusters == 2
    assert first.result().written == 4
    assert read_column(conn, table=output.get("into", "t")) == NEW
