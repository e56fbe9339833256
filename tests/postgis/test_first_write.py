"""A large first write commits in short batches, which no reader sees until the last has committed."""

import random
import re
import signal
import threading
from contextlib import closing, contextmanager
from functools import partial

import live
import psycopg
import pytest
from live import FAR, NEAR, NEW, OLD, fetch_value, hold_transaction, start_run
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db import Error, IncompleteError, InputError
from dbscan_db.postgis.connect.executor import enforce_timeout
from dbscan_db.postgis.write import copy_in, output_columns
from dbscan_db.postgis.write.column import ColumnOutput

DRAFT_COLUMNS_QUERY = (
    "SELECT array_agg(attname::text) FROM pg_attribute WHERE attrelid = 't'::regclass AND attname ~ 'draft'"
)
ATTRIBUTE_COUNT_QUERY = "SELECT relnatts FROM pg_class WHERE oid = 't'::regclass"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(copy_in, "BATCH_ROWS", 2)


@pytest.fixture
def blocking_table(conn):
    """A table on which a write blocks at row 6 while the advisory lock is held. A trigger would disable batching."""
    live.create_table(conn)
    conn.execute("ALTER TABLE t ADD CHECK (CASE WHEN id = 6 THEN gate(id) END)")


def terminate_run(url, conn, **options):
    """Terminate a first write at row 6, and check that it leaves its draft columns."""
    with hold_transaction(url):
        run = start_run(url, workers=1, **NEAR, **options)
        conn.execute(f"SELECT pg_terminate_backend({live.wait_for_blocked_backend(conn)})")
        with pytest.raises(
            Error, match=r"connection was lost.*ALTER TABLE public\.t DROP COLUMN .dbscan_db_draft_"
        ):
            run.result()
    live.assert_nothing_left(conn)
    assert fetch_value(conn, DRAFT_COLUMNS_QUERY)


@pytest.mark.parametrize("seed", range(6))
def test_batches_write_what_one_transaction_does(url, conn, monkeypatch, seed):
    rng = random.Random(seed)
    fill_table(conn, [rng.uniform(0, 300) for _ in range(200)])
    if seed % 2:
        conn.execute("ALTER TABLE t ALTER id TYPE text")
    options = {"method": "hdbscan", "strength_column": "m"} if seed % 3 else {"eps": 1, "min_points": 3}
    monkeypatch.setattr(copy_in, "BATCH_ROWS", rng.randint(5, 40))
    dbscan_db.cluster(conn if seed < 2 else url, "t", role_column="r", summary="s", workers=3, **options)
    assert fetch_value(conn, "SELECT count(DISTINCT xmin::text) FROM t") > 4
    assert live.read_metadata(conn).complete
    assert dbscan_db.cluster(url, "t", role_column="r", summary="s", **options).written == 0
    with conn.transaction():
        dbscan_db.cluster(conn, "t", column="whole", role_column="q", **options | {"strength_column": None})
    assert read_column(conn, "(cluster_id, r)") == read_column(conn, "(whole, q)")
    assert fetch_value(conn, "SELECT sum(size) FROM s") == fetch_value(conn, "SELECT count(whole) FROM t")


def test_blocked_batch_stops_no_other_and_exposes_no_label(url, conn, blocking_table):
    with hold_transaction(url):
        run = start_run(url, workers=2, role_column="role", summary="s", **NEAR)
        live.wait_for_blocked_backend(conn)
        roles = fetch_value(conn, DRAFT_COLUMNS_QUERY + " AND atttypid = 'text'::regtype")[0]
        live.wait_until(lambda: fetch_value(conn, f"SELECT count({roles}) = 5 FROM t"))
        conn.execute("SELECT FROM t WHERE id NOT IN (5, 6) FOR UPDATE NOWAIT")
        assert fetch_value(conn, "SELECT to_regclass('s')") is None
        with pytest.raises(psycopg.errors.UndefinedColumn):
            read_column(conn)
    run.result()
    assert (read_column(conn), fetch_value(conn, DRAFT_COLUMNS_QUERY)) == (OLD, None)


def test_locked_row_is_written_after_release(url, conn, blocking_table):
    with closing(psycopg.connect(url)) as application:
        with hold_transaction(url):
            run = start_run(url, workers=1, **FAR)
            live.wait_for_blocked_backend(conn)
            application.execute("UPDATE t SET geom = geom WHERE id = 7")
        live.wait_until(
            lambda: fetch_value(conn, f"SELECT pid {live.PRODUCT_BACKENDS} AND query ~ 'SKIP LOCKED|RELEASE'")
        )
        application.commit()
    run.result()
    assert read_column(conn) == NEW


def test_failed_worker_requeues_its_batch(url, conn):
    live.create_table(conn)
    conn.execute("ALTER TABLE t ADD CHECK (gate(id))")
    holders_sql = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted"
    worker_sql = (
        f"SELECT pid {live.PRODUCT_BACKENDS} AND wait_event_type = 'Lock' AND pid NOT IN ({holders_sql})"
    )
    with hold_transaction(url):
        run = start_run(url, workers=2, **NEAR)
        conn.execute(f"SELECT pg_terminate_backend({live.wait_until(lambda: fetch_value(conn, worker_sql))})")
    run.result()
    assert read_column(conn) == OLD


def test_rerun_reuses_draft_column(url, conn, blocking_table):
    terminate_run(url, conn)
    attribute_count = fetch_value(conn, ATTRIBUTE_COUNT_QUERY)
    terminate_run(url, conn)
    conn.execute("UPDATE t SET geom = NULL WHERE id < 3")
    dbscan_db.cluster(url, "t", **NEAR)
    assert read_column(conn) == [None, None, None, 1, 1, 1, None]
    assert (fetch_value(conn, DRAFT_COLUMNS_QUERY), fetch_value(conn, ATTRIBUTE_COUNT_QUERY)) == (
        None,
        attribute_count,
    )


@pytest.mark.parametrize(("name", "batch_size"), [("cluster_id", 2), ("cluster_id", 100), ("other", 2)])
def test_run_drops_abandoned_drafts(url, conn, blocking_table, monkeypatch, name, batch_size):
    terminate_run(url, conn, role_column="role")
    monkeypatch.setattr(copy_in, "BATCH_ROWS", batch_size)
    dbscan_db.cluster(url, "t", column=name, **NEAR)
    assert (read_column(conn, name), fetch_value(conn, DRAFT_COLUMNS_QUERY)) == (OLD, None)


def test_a_table_that_is_reloaded_between_batches_gets_no_labels(url, conn, blocking_table):
    with closing(psycopg.connect(url, autocommit=True)) as loader:
        with hold_transaction(url):
            run = start_run(url, workers=1, **NEAR)
            live.wait_for_blocked_backend(conn)
            reload = live.submit_statement(
                conn, loader, "TRUNCATE t; INSERT INTO t SELECT generate_series(1, 7)"
            )
        with pytest.raises(Error, match="was reloaded or altered"):
            run.result()
        reload.result()
    assert list_columns(conn) == ["id", "geom"]


def test_triggers_see_final_column_name(conn):
    live.create_table(conn)
    live.create_trigger(conn, "ASSERT NEW.cluster_id > 0; RETURN NEW")
    dbscan_db.cluster(conn, "t", fire_triggers=True, **NEAR)
    assert (
        read_column(conn),
        fetch_value(conn, "SELECT count(DISTINCT xmin::text) FROM t WHERE id < 7"),
    ) == (OLD, 1)


def test_table_at_column_limit_is_rejected(conn):
    live.create_table(conn)
    extra_columns = range(1600 - fetch_value(conn, ATTRIBUTE_COUNT_QUERY) - 1)
    conn.execute(f"ALTER TABLE t {', '.join(f'ADD c{k} int' for k in extra_columns)}; ALTER TABLE t DROP c0")
    with pytest.raises(InputError, match="used up PostgreSQL's 1,600 columns"):
        dbscan_db.cluster(conn, "t", role_column="role", **NEAR)
    dbscan_db.cluster(conn, "t", **NEAR)
    assert read_column(conn) == OLD


def list_columns(conn, table="t"):
    return [column.name for column in conn.execute(f"SELECT * FROM {table} LIMIT 0").description]


def run_with_ddl_between_batches(url, conn, ddl, **options):
    """Return the future of a run during which `ddl` commits, by the end of the batch that holds row 6."""
    with closing(psycopg.connect(url, autocommit=True)) as other:
        with hold_transaction(url):
            run = start_run(url, workers=1, **NEAR, **options)
            live.wait_for_blocked_backend(conn)
            queued_ddl = live.submit_statement(conn, other, ddl)
        queued_ddl.result()
    return run


def test_a_row_that_violates_a_not_valid_check_leaves_no_draft(conn, cli):
    conn.execute(
        """CREATE TABLE t (id int PRIMARY KEY, geom geometry(Point, 32632));
        INSERT INTO t SELECT n, ST_SetSRID(ST_Point(500000 + n, 5000000), 32632) FROM generate_series(1, 42000) n;
        ALTER TABLE t ADD CONSTRAINT valid_id CHECK (id <> 41000) NOT VALID"""
    )
    result = cli("cluster", "t", *live.format_flags(NEAR))
    assert (result.returncode, "valid_id" in result.stderr) == (2, True)
    assert list_columns(conn) == ["id", "geom"]


@pytest.mark.parametrize("batch_size", [2, 100])
@pytest.mark.parametrize("caller", ["url", "connection", "job"])
def test_a_failed_first_write_leaves_no_column(url, conn, monkeypatch, batch_size, caller):
    monkeypatch.setattr(copy_in, "BATCH_ROWS", batch_size)
    live.create_table(conn)
    conn.execute("ALTER TABLE t ADD CONSTRAINT valid_id CHECK (id <> 6) NOT VALID")
    options = NEAR | {"role_column": "role", "summary": "s"}
    if caller == "job":
        dbscan_db.jobs.add(url, "nightly", "t", **options)
        run = partial(dbscan_db.jobs.run, url, "nightly")
    else:
        run = partial(dbscan_db.cluster, url if caller == "url" else conn, "t", **options)
    with pytest.raises(InputError, match="valid_id"):
        run()
    assert (list_columns(conn), fetch_value(conn, "SELECT to_regclass('s')")) == (["id", "geom"], None)


def test_a_timeout_leaves_no_draft(url, conn, blocking_table, monkeypatch):
    check_batch, expired = ColumnOutput._check_batch, threading.Event()

    def expire_timeout(output, session, drafts):
        expired.set()
        check_batch(output, session, drafts)

    @contextmanager
    def time_limit_from_first_batch(timeout, cancel):
        with enforce_timeout(timeout, lambda reason: expired.is_set() and cancel(reason)):
            yield

    monkeypatch.setattr(ColumnOutput, "_check_batch", expire_timeout)
    monkeypatch.setattr("dbscan_db.postgis.connect.session.enforce_timeout", time_limit_from_first_batch)
    with hold_transaction(url), pytest.raises(Error, match=r"passed its `timeout`.*more time.$"):
        dbscan_db.cluster(url, "t", timeout="0.1s", workers=2, **NEAR)
    assert list_columns(conn) == ["id", "geom"]


@pytest.mark.parametrize("table_in_use", [False, True])
def test_ctrl_c_drops_the_draft_or_names_it(url, conn, blocking_table, table_in_use):
    script = f"""if True:
        import signal
        from dbscan_db import cli
        from dbscan_db.postgis.write import copy_in

        signal.signal(signal.SIGINT, signal.default_int_handler)
        copy_in.BATCH_ROWS = 2
        if not {table_in_use}:
            cli.terminal._INTERRUPT_TIMEOUT_SECONDS = 600
        cli.main()
    """
    with hold_transaction(url) as other, live.start_command(url, NEAR, ("-c", script)) as process:
        live.wait_for_blocked_backend(conn)
        if table_in_use:
            other.execute("SELECT FROM t")
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == 130
    assert ("DROP COLUMN" in stderr) == table_in_use
    if table_in_use:
        conn.execute(re.search("ALTER TABLE .*", stderr)[0])
    assert list_columns(conn) == ["id", "geom"]


def test_error_gives_drop_statement_for_locked_draft(url, conn, blocking_table, short_lock_timeout):
    with closing(psycopg.connect(url)) as application:
        with hold_transaction(url):
            run = start_run(url, workers=1, **FAR)
            live.wait_for_blocked_backend(conn)
            application.execute("UPDATE t SET geom = geom WHERE id = 7")
        with pytest.raises(Error, match=r"keys 7.*added public\.t\.dbscan_db_draft_") as failure:
            run.result()
    conn.execute(str(failure.value).rpartition(": ")[2])
    assert list_columns(conn) == ["id", "geom"]


def test_a_detached_partition_keeps_no_draft(url, conn, blocking_table):
    conn.execute(
        """ALTER TABLE t RENAME TO part;
        CREATE TABLE t (LIKE part INCLUDING ALL) PARTITION BY RANGE (id);
        ALTER TABLE t ATTACH PARTITION part DEFAULT"""
    )
    with pytest.raises(Error, match=r"was reloaded or altered.*run again.$"):
        run_with_ddl_between_batches(url, conn, "ALTER TABLE t DETACH PARTITION part").result()
    assert list_columns(conn) == list_columns(conn, "part") == ["id", "geom"]


def test_repeated_failures_do_not_use_up_the_column_limit(conn, monkeypatch):
    monkeypatch.setattr(output_columns, "MAX_DROPPED_COLUMNS", 2)
    live.create_table(conn)
    conn.execute("ALTER TABLE t ADD CONSTRAINT valid_id CHECK (id <> 6) NOT VALID")
    exit_codes = []
    for _ in range(5):
        with pytest.raises(Error, match="valid_id") as failure:
            dbscan_db.cluster(conn, "t", **NEAR)
        exit_codes.append(failure.value.exit_code)
    assert (exit_codes, fetch_value(conn, ATTRIBUTE_COUNT_QUERY)) == ([2, 2, 1, 1, 1], 5)
    conn.execute(str(failure.value).rpartition(": ")[2])
    assert list_columns(conn) == ["id", "geom"]


def test_a_new_column_stays_once_its_labels_are_published(
    url, conn, blocking_table, short_lock_timeout, monkeypatch
):
    monkeypatch.setattr(copy_in, "BATCH_ROWS", 100)
    with closing(psycopg.connect(url)) as application:
        with hold_transaction(url):
            run = start_run(url, **FAR)
            live.wait_for_blocked_backend(conn)
            application.execute("UPDATE t SET geom = geom WHERE id = 7")
        with pytest.raises(IncompleteError, match=r"finish them\.$"):
            run.result()
    assert read_column(conn) == [*NEW[:6], None]


@pytest.mark.parametrize("events", ["UPDATE", "UPDATE OF geom"])
def test_an_update_trigger_created_between_batches_never_fires(url, conn, blocking_table, events):
    conn.execute(
        """CREATE SEQUENCE fired;
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''fired''); RETURN NEW; END'"""
    )
    ddl = f"CREATE TRIGGER audit AFTER {events} ON t FOR EACH ROW EXECUTE FUNCTION audit()"
    run = run_with_ddl_between_batches(url, conn, ddl, role_column="role")
    if events == "UPDATE":
        with pytest.raises(Error, match="update trigger audit was created"):
            run.result()
        assert list_columns(conn) == ["id", "geom"]
    else:
        assert run.result().written == 7
    assert not fetch_value(conn, "SELECT is_called FROM fired")


@pytest.mark.parametrize("scope", ["TABLE t", "ALL TABLES"])
@pytest.mark.parametrize("batch_size", [2, 4], ids=["middle batch", "last batch"])
def test_a_publication_created_during_the_batches_stops_the_run(
    url, conn, blocking_table, monkeypatch, scope, batch_size
):
    monkeypatch.setattr(copy_in, "BATCH_ROWS", batch_size)
    run = run_with_ddl_between_batches(url, conn, f"CREATE PUBLICATION p FOR {scope}")
    with pytest.raises(InputError, match="publication p"):
        run.result()
    assert list_columns(conn) == ["id", "geom"]
