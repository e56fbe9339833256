"""The application keeps using the table while labels are written, and its transactions never fail."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import live
import psycopg
import pytest
from live import FAR, NEAR, NEW, OLD, fetch_value, hold_transaction, start_run, wait_for_blocked_backend
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db import Error, IncompleteError
from dbscan_db.clustering import pipeline as pipeline
from dbscan_db.postgis.write import locks

LOCK_ROW_FIVE = "UPDATE t SET geom = geom WHERE id = 5"
NEW_EXCEPT_ROW_FIVE = [1, 1, 1, 1, 2, 1, 1]


@pytest.fixture
def during_clustering(monkeypatch):
    """Return a function that registers an action to run once, between the read and the write."""

    def register_action(action):
        find = pipeline.find_clusters

        def run_action_then_find(*arguments):
            monkeypatch.setattr(pipeline, "find_clusters", find)
            action()
            return find(*arguments)

        monkeypatch.setattr(pipeline, "find_clusters", run_action_then_find)

    return register_action


@pytest.mark.parametrize("batch_size", [400, 20_000])
def test_an_application_that_updates_rows_in_random_order_sees_no_error(url, conn, monkeypatch, batch_size):
    monkeypatch.setattr("dbscan_db.postgis.write.copy_in.BATCH_ROWS", batch_size)
    count = 3000
    fill_table(conn, [k + k // 10 for k in range(count)], hits=("int", [0] * count))
    stop = threading.Event()

    def update_random_rows(parity):
        # The threads update disjoint rows, so that any deadlock is with the run.
        rng, update_count = random.Random(parity), 0
        with closing(psycopg.connect(url)) as connection:
            while not stop.is_set():
                for key in rng.sample(range(1 + parity, count, 2), 8):
                    connection.execute("UPDATE t SET hits = hits + 1 WHERE id = %s", [key])
                connection.commit()
                update_count += 8
        return update_count

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(update_random_rows, parity) for parity in (0, 1)]
        try:
            for eps, clusters in [(1, 300), (2, 1)] * 2:
                dbscan_db.cluster(url, "t", eps=eps, min_points=2)
                assert dbscan_db.cluster(url, "t", eps=eps, min_points=2, dry_run=True).written == 0
                assert len(set(read_column(conn))) == clusters
        finally:
            stop.set()
    assert fetch_value(conn, "SELECT sum(hits) FROM t") == sum(future.result() for future in futures) > 0


def test_no_row_is_locked_while_waiting_for_summary_lock(url, conn):
    live.run_clustering(conn)
    dbscan_db.cluster(conn, "t", summary="s", **NEAR)
    with hold_transaction(url, "UPDATE s SET size = size") as editor, ThreadPoolExecutor(1) as pool:
        future = pool.submit(dbscan_db.cluster, url, "t", summary="s", **FAR)
        wait_for_blocked_backend(conn)
        try:
            assert len(editor.execute("SELECT FROM t FOR UPDATE NOWAIT").fetchall()) == len(OLD)
        finally:
            editor.rollback()
        future.result()
    assert (read_column(conn), fetch_value(conn, "SELECT sum(size) FROM s")) == (NEW, len(NEW))


def test_application_transaction_does_not_deadlock_with_run(url, conn):
    live.run_clustering(conn)
    live.block_at_row(conn)
    with (
        hold_transaction(url, "UPDATE t SET geom = geom WHERE id = 7") as application,
        ThreadPoolExecutor(1) as pool,
    ):
        with hold_transaction(url):
            run = start_run(url, **FAR)
            run_pid = wait_for_blocked_backend(conn)
            blocked_update = pool.submit(application.execute, LOCK_ROW_FIVE)
            live.wait_until(
                lambda: fetch_value(
                    conn, f"SELECT {run_pid} = ANY (pg_blocking_pids({application.info.backend_pid}))"
                )
            )
            assert read_column(conn) == OLD
        blocked_update.result()
        assert read_column(conn) == [*NEW[:6], None]
        assert not live.read_metadata(conn).complete
        application.commit()
    assert run.result().written == 4
    assert read_column(conn) == NEW
    assert live.read_metadata(conn).complete


def test_rows_that_stay_locked_are_reported(url, conn, short_lock_timeout):
    live.run_clustering(conn)
    with (
        hold_transaction(url, LOCK_ROW_FIVE),
        pytest.raises(IncompleteError, match=r"kept 1 of the changed rows .* \(keys 5\)"),
    ):
        dbscan_db.cluster(url, "t", **FAR)
    assert read_column(conn) == NEW_EXCEPT_ROW_FIVE
    assert not live.read_metadata(conn).complete


def test_a_callers_transaction_takes_all_rows_or_none(url, conn, short_lock_timeout):
    live.run_clustering(conn)
    with hold_transaction(url, LOCK_ROW_FIVE), conn.transaction():
        with pytest.raises(Error, match="Nothing was written"):
            dbscan_db.cluster(conn, "t", **FAR)
        assert read_column(conn) == OLD


def test_referencing_rows_neither_wait_nor_make_the_run_wait(url, conn):
    live.run_clustering(conn)
    conn.execute("CREATE TABLE child (parent int REFERENCES t)")
    live.block_at_row(conn)
    with hold_transaction(url, "INSERT INTO child VALUES (4)"):
        with hold_transaction(url):
            run = start_run(url, **FAR)
            wait_for_blocked_backend(conn)
            conn.execute("SET lock_timeout = '5s'; INSERT INTO child VALUES (4), (5)")
        run.result()
    assert read_column(conn) == NEW


def test_no_row_is_locked_while_waiting_for_vacuum(url, conn):
    """The metadata is current, so only the locked row makes the run request the lock that VACUUM holds."""
    live.run_clustering(conn)
    conn.execute("UPDATE t SET cluster_id = NULL WHERE id IN (4, 5)")
    with hold_transaction(url, LOCK_ROW_FIVE):
        with hold_transaction(url, "LOCK TABLE t IN SHARE UPDATE EXCLUSIVE MODE"):
            run = start_run(url, **NEAR)
            live.wait_until(
                lambda: fetch_value(
                    conn,
                    f"SELECT pid {live.PRODUCT_BACKENDS} AND wait_event_type = 'Lock' AND query ~ '^LOCK'",
                )
            )
            conn.execute("SELECT FROM t WHERE id = 4 FOR UPDATE NOWAIT")
        live.wait_for_labels(conn, [1, 1, 1, 2, None, 2, None])
    run.result()
    assert read_column(conn) == OLD


def test_write_retries_when_trigger_is_blocked(url, conn, monkeypatch):
    live.run_clustering(conn)
    conn.execute(
        """CREATE TABLE counter AS SELECT 0 AS edits; CREATE SEQUENCE tried;
        CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM nextval(''tried''); UPDATE counter SET edits = edits + 1; RETURN NEW; END';
        CREATE TRIGGER counting AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION count_edit()"""
    )
    with hold_transaction(url, "UPDATE counter SET edits = 0"):
        with monkeypatch.context() as patch, pytest.raises(Error, match="nothing was written"):
            patch.setattr(locks, "LOCK_RETRY_TIMEOUT_SECONDS", 0.1)
            dbscan_db.cluster(url, "t", **FAR)
        assert read_column(conn) == OLD
        before, run = fetch_value(conn, "SELECT last_value FROM tried"), start_run(url, **FAR)
        live.wait_until(lambda: fetch_value(conn, "SELECT last_value FROM tried") > before + 1)
    run.result()
    assert (read_column(conn), fetch_value(conn, "SELECT edits FROM counter")) == (NEW, 4)


def test_readers_proceed_while_add_column_waits(url, conn):
    live.create_table(conn)
    with hold_transaction(url, "SELECT FROM t"):
        run = start_run(url, **NEAR)
        wait_for_blocked_backend(conn)
        conn.execute("SET lock_timeout = '5s'")
        assert fetch_value(conn, "SELECT count(*) FROM t") == 7
    run.result()
    assert read_column(conn) == OLD


def test_a_table_in_use_gets_no_column_but_needs_none_for_a_rerun(url, conn, short_lock_timeout):
    live.run_clustering(conn)
    with hold_transaction(url, "SELECT FROM t"):
        before = live.dump_database(conn)
        with pytest.raises(Error, match="no column can be added"):
            dbscan_db.cluster(url, "t", column="other", **FAR)
        assert live.dump_database(conn) == before
        dbscan_db.cluster(url, "t", **FAR)
    assert read_column(conn) == NEW


def test_into_locks_no_source_row(url, conn):
    live.create_table(conn)
    with hold_transaction(url, "UPDATE t SET geom = geom"):
        dbscan_db.cluster(url, "t", into="labels", **NEAR)
    assert read_column(conn, table="labels") == OLD


def test_rows_that_change_during_a_run_get_the_labels_of_its_snapshot(url, conn, during_clustering):
    live.run_clustering(conn)
    edits = "DELETE FROM t WHERE id = 4; UPDATE t SET geom = NULL WHERE id = 5; INSERT INTO t VALUES (8)"
    during_clustering(lambda: conn.execute(edits))
    assert dbscan_db.cluster(url, "t", **FAR).rows == 7
    assert read_column(conn) == [1, 1, 1, 1, 1, 1, None]


def test_run_waits_for_earlier_reload(url, conn):
    live.run_clustering(conn)
    with hold_transaction(
        url, "CREATE TEMP TABLE kept AS TABLE t; TRUNCATE t; INSERT INTO t TABLE kept"
    ) as loader:
        run = start_run(url, **FAR)
        wait_for_blocked_backend(conn)
        loader.commit()
    assert run.result().rows == 7
    assert read_column(conn) == NEW


@pytest.mark.parametrize(
    "reload",
    [
        "TRUNCATE t; INSERT INTO t SELECT generate_series(1, 7)",
        "CREATE TABLE next (LIKE t INCLUDING ALL); INSERT INTO next SELECT generate_series(1, 7);"
        "DROP TABLE t; ALTER TABLE next RENAME TO t",
    ],
)
def test_other_rows_under_the_same_keys_get_no_labels(url, conn, during_clustering, reload):
    live.run_clustering(conn)
    with closing(psycopg.connect(url, autocommit=True)) as loader:
        during_clustering(lambda: live.submit_statement(conn, loader, reload))
        with pytest.raises(Error, match="was reloaded or altered"):
            dbscan_db.cluster(url, "t", **FAR)
    assert read_column(conn) == [None] * 7


SWAP = "ALTER TABLE t RENAME {0} TO former; ALTER TABLE t RENAME spare TO {0}"
REPLACE = "DROP TABLE u; CREATE TABLE u AS SELECT 'precious'"


@pytest.mark.parametrize(
    ("output", "change"),
    [
        ({}, "ALTER TABLE t DROP cluster_id, ADD cluster_id bigint"),
        ({}, "ALTER TABLE t DROP cluster_id"),
        ({}, SWAP.format("cluster_id")),
        ({}, SWAP.format("id")),
        ({"column": "fresh"}, "ALTER TABLE t RENAME spare TO fresh"),
        ({"column": "fresh"}, SWAP.format("id")),
        ({"into": "labels"}, "TRUNCATE labels"),
        ({"into": "u", "overwrite": True}, "DROP TABLE u"),
        ({"into": "labels"}, "ALTER TABLE labels DROP cluster_id, ADD cluster_id bigint"),
        ({"into": "labels"}, SWAP.format("id")),
        ({"into": "fresh"}, "CREATE TABLE fresh AS SELECT 'precious'"),
        ({"into": "u", "overwrite": True}, REPLACE),
        ({"summary": "u", "overwrite": True}, REPLACE),
    ],
)
def test_ddl_after_read_aborts_write(url, conn, during_clustering, output, change):
    live.run_clustering(conn)
    dbscan_db.cluster(conn, "t", into="labels", **NEAR)
    conn.execute("ALTER TABLE t ADD spare int UNIQUE; UPDATE t SET spare = 8 - id; CREATE TABLE u (a int)")
    with conn.transaction(force_rollback=True):
        conn.execute(change)
        expected = live.dump_database(conn)
    with closing(psycopg.connect(url, autocommit=True)) as other:
        futures = []
        during_clustering(lambda: futures.append(live.submit_statement(conn, other, change)))
        with pytest.raises(Error, match="was reloaded or altered"):
            dbscan_db.cluster(url, "t", **FAR, **output)
        futures[0].result()
    assert [rows for *_, rows in live.dump_database(conn).values()] == [
        rows for *_, rows in expected.values()
    ]


def test_a_comment_that_is_edited_during_a_run_is_kept(url, conn, during_clustering):
    live.run_clustering(conn)
    edited = psycopg.sql.quote("Zones\n" + live.read_comment(conn))
    during_clustering(lambda: conn.execute(f"COMMENT ON COLUMN t.cluster_id IS {edited}"))
    dbscan_db.cluster(url, "t", **FAR)
    assert (read_column(conn), live.read_comment(conn).split("\n")[0]) == (NEW, "Zones")
