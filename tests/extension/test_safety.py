"""Tests of privileges, the search path, cancellation, limits and the child process's lifetime."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest
from live import OLD, POSITIONS, fetch_value, wait_until
from oracle import fill_table, read_column
from psycopg import errors

NEAR = "eps => '1m', min_points => 2"
CLUSTER = f"SELECT dbscan_cluster('t', {NEAR})"
LABELS = f"SELECT cluster_id FROM dbscan_labels('SELECT id, geom FROM t', {NEAR}) ORDER BY id"
ENDLESS = f"SELECT dbscan_labels('SELECT id, geom FROM t, pg_sleep(600)', {NEAR})"


@pytest.fixture
def conn(conn):
    fill_table(conn, POSITIONS)
    return conn


@pytest.fixture
def other(url):
    with closing(psycopg.connect(url, autocommit=True)) as other:
        yield other


def fetch_labels(conn):
    return [label for (label,) in conn.execute(LABELS)]


def get_child_process(conn):
    (child,) = psutil.Process(conn.info.backend_pid).children()
    return child


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def start_blocked_call(conn, other, query=ENDLESS, event="PgSleep"):
    """Start `query` in a thread, wait until it blocks on `event`, and yield its future."""
    activity_query = (
        f"SELECT true FROM pg_stat_activity WHERE pid = {conn.info.backend_pid} AND state = 'active'"
    )
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(conn.execute, query)
        wait_until(
            lambda: (
                future.done()
                or fetch_value(
                    other, f"{activity_query} AND wait_event = '{event}'" if event else activity_query
                )
            )
        )
        yield future


def test_call_runs_with_caller_privileges(conn, as_new_role):
    name, role_conn = as_new_role()
    for query in (LABELS, CLUSTER):
        with pytest.raises(errors.InsufficientPrivilege):
            role_conn.execute(query)
    conn.execute(f"GRANT SELECT ON t TO {name}")
    assert fetch_labels(role_conn) == OLD
    for query in (CLUSTER, f"SELECT dbscan_cluster('t', {NEAR}, into_table => 'public.made')"):
        with pytest.raises(errors.InsufficientPrivilege):
            role_conn.execute(query)
    conn.execute(f"ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t TO {name} USING (id > 3)")
    assert fetch_labels(role_conn) == [1, 1, 1, None]
    with pytest.raises(errors.InsufficientPrivilege, match="BYPASSRLS"):
        role_conn.execute("SELECT * FROM dbscan_suggest('SELECT id, geom FROM t')")


@pytest.mark.parametrize("name", ["scheduler", "plot"])
def test_no_argument_reaches_a_file_or_the_network(sql, name):
    assert not fetch_value(
        sql, f"SELECT count(*) FROM pg_proc WHERE proname ~ 'dbscan' AND '{name}' = ANY (proargnames)"
    )
    with pytest.raises(errors.InvalidParameterValue, match=f"no argument {name}"):
        sql.execute(f"""SELECT _dbscan_call('dbscan_suggest', '{{"table_name": "t", "{name}": "x"}}')""")


def test_a_query_cannot_write_or_hold_a_second_statement(sql):
    fill_table(sql, POSITIONS)
    sql.execute("CREATE FUNCTION wipe() RETURNS bool LANGUAGE sql AS 'DELETE FROM t RETURNING true'")
    for call in [
        "dbscan_labels('SELECT id, geom FROM t WHERE wipe()', eps => 1)",
        "dbscan_labels('SELECT id, geom FROM t) a; DELETE FROM t; SELECT * FROM (TABLE t', eps => 1)",
        "dbscan_cluster('t', eps => 1, where_sql => 'wipe()')",
        "dbscan_cluster('t', eps => 1, where_sql => $$true /* /* */ ' */); DELETE FROM t; SELECT (1 --'$$)",
    ]:
        with pytest.raises(psycopg.Error, match=r"read-only|multiple commands"), sql.transaction():
            sql.execute(f"SELECT {call}")
    assert fetch_value(sql, "SELECT count(*) FROM t") == len(POSITIONS)


def test_search_path_cannot_shadow_internal_calls(conn):
    conn.execute(
        "CREATE SCHEMA own; CREATE TEMP TABLE pg_class (); CREATE TEMP TABLE point (); CREATE TEMP TABLE int8 ()"
    )
    for signature, result in {
        "unnest(bigint[])": "SETOF bigint",
        "unnest(text[])": "SETOF text",
        "to_jsonb(record)": "jsonb",
        "current_setting(text)": "text",
        "set_config(text, text, boolean)": "text",
        "int8send(bigint)": "bytea",
        "string_agg(bytea, text)": "bytea",
        "st_x(geometry)": "float8",
        "st_isempty(geometry)": "boolean",
        "same(oid, oid)": "boolean",
        "odd(smallint, text)": "boolean",
    }.items():
        conn.execute(
            f"CREATE FUNCTION own.{signature} RETURNS {result} LANGUAGE plpgsql AS $$BEGIN RAISE '{signature}'; END$$"
        )
    conn.execute("CREATE OPERATOR own.= (function = own.same, leftarg = oid, rightarg = oid)")
    conn.execute(
        "CREATE FUNCTION own.abs(text) RETURNS int RETURN 3; SET search_path = own, pg_catalog, public"
    )
    conn.execute(CLUSTER)
    assert fetch_labels(conn) == read_column(conn) == OLD
    assert fetch_value(conn, "SHOW search_path") == "own, pg_catalog, public"
    caller_query = (
        "SELECT count(*) FROM dbscan_labels('SELECT id, geom FROM t WHERE id > abs(id::text)', eps => 1)"
    )
    assert fetch_value(conn, caller_query) == 4
    conn.execute(
        CLUSTER.replace(NEAR, f"{NEAR}, summary => 's', aggregate => 'a=sum(abs(id::text)); b=min(id)'")
    )
    assert conn.execute("SELECT a, b FROM s ORDER BY b").fetchall() == [(9, 1), (9, 4)]
    conn.execute("CREATE OPERATOR own.= (function = own.odd, leftarg = smallint, rightarg = text)")
    with pytest.raises(errors.InvalidParameterValue, match="An operator = "):
        conn.execute(CLUSTER)


@pytest.mark.parametrize("busy", ["server", "child"])
@pytest.mark.parametrize("stop_method", ["cancel", "statement_timeout"])
def test_a_call_can_be_stopped_and_the_next_works(conn, other, busy, stop_method):
    assert fetch_labels(conn) == OLD
    child = get_child_process(conn)
    if busy == "child":
        child.suspend()  # stands for a computation of any length
    if stop_method == "cancel":
        with start_blocked_call(conn, other, event="PgSleep" if busy == "server" else None) as future:
            other.execute(f"SELECT pg_cancel_backend({conn.info.backend_pid})")
            assert isinstance(future.exception(), errors.QueryCanceled)
    else:
        with pytest.raises(errors.QueryCanceled, match=r"^canceling statement due to statement timeout"):
            conn.execute(f"SET LOCAL statement_timeout = 200; {ENDLESS}")
    assert fetch_labels(conn) == OLD


def test_the_timeout_option_stops_a_statement(conn):
    with pytest.raises(errors.QueryCanceled, match="passed its timeout"):
        conn.execute(ENDLESS.replace(NEAR, f"{NEAR}, timeout => '0.5s'"))
    assert fetch_labels(conn) == OLD


def test_no_child_outlives_its_backend(conn, other):
    with start_blocked_call(conn, other) as future:
        child = get_child_process(conn)
        other.execute(f"SELECT pg_terminate_backend({conn.info.backend_pid})")
        assert isinstance(future.exception(), errors.AdminShutdown)
    wait_until(lambda: has_exited(child))
    assert fetch_labels(other) == OLD
    child = get_child_process(other)
    other.close()
    wait_until(lambda: has_exited(child))


def test_killing_the_child_undoes_one_statement(conn, other):
    conn.execute(
        "CREATE FUNCTION gate() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); END'"
    )
    conn.execute(
        "CREATE EVENT TRIGGER gate ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION gate()"
    )
    other.execute("SELECT pg_advisory_lock(1)")
    with start_blocked_call(conn, other, CLUSTER, "advisory") as future:
        os.kill(get_child_process(conn).pid, signal.SIGKILL)
        other.execute("SELECT pg_advisory_unlock(1)")
        assert "ended with code -9" in str(future.exception())
    assert len(conn.execute("TABLE t").description) == 2
    conn.execute(CLUSTER)
    assert read_column(conn) == OLD


@pytest.mark.parametrize("timeout", ["'0.05s'", "0"])
def test_an_idle_child_exits(conn, timeout):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET dbscan_db.idle_timeout = {timeout}")
    assert fetch_labels(conn) == OLD
    child = get_child_process(conn)
    wait_until(lambda: has_exited(child))
    assert fetch_labels(conn) == OLD


def test_only_a_superuser_raises_the_limits(conn, as_new_role):
    name, role_conn = as_new_role()
    database = conn.info.dbname
    conn.execute(f"GRANT SELECT ON t TO {name}; ALTER DATABASE {database} OWNER TO {name}")
    for option, setting, value in [("workers", "max_workers", "5"), ("memory", "max_memory", "3GB")]:
        call = LABELS.replace(NEAR, f"{NEAR}, {option} => '{value}'")
        role_conn.execute(f"SET dbscan_db.{setting} = '{value}'")
        with pytest.raises(errors.ConfigurationLimitExceeded, match=f"{option} is over") as caught:
            role_conn.execute(call)
        fix = caught.value.diag.message_hint.partition(": ")[2]
        with pytest.raises(errors.InsufficientPrivilege):
            role_conn.execute(fix)
        conn.execute(fix)
        assert role_conn.execute(call).rowcount == len(POSITIONS)
    conn.execute(f"ALTER DATABASE {database} OWNER TO postgres")


def test_a_call_past_the_memory_limit_is_refused(conn):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET dbscan_db.max_memory = '290MB'")
    rows = "SELECT i, ST_Point(i, 0, 32632) AS geom FROM (SELECT generate_series(1, 1e12::int8) AS i) endless"
    with pytest.raises(errors.OutOfMemory) as caught:
        conn.execute(f"SELECT count(*) FROM dbscan_labels('{rows}', method => 'hdbscan')")
    assert "dbscan_db.max_memory" in caught.value.diag.message_hint
    assert fetch_labels(conn) == OLD


def test_max_memory_takes_postgresql_units(conn):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET dbscan_db.max_memory = '1048576kB'")
    assert fetch_labels(conn) == OLD
    with pytest.raises(errors.ConfigurationLimitExceeded, match="1048576kB"):
        conn.execute(LABELS.replace(NEAR, f"{NEAR}, memory => '1025MB'"))


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        ("i, (SELECT ST_Buffer(ST_Point(0, 0, 32632), 1, 8000))", ""),
        ("i, ST_Point(i, 0, 32632), repeat('x', 512000)", ", predicate => 'a.i < 5'"),
        ("i || repeat('x', 512000), ST_Point(i, 0, 32632)", ", key_type => NULL::text"),
    ],
    ids=["polygons", "predicate", "keys"],
)
def test_large_values_are_refused_before_the_backend_packs_them(conn, columns, arguments):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET dbscan_db.max_memory = '400MB'")
    query = f"SELECT {columns} FROM generate_series(1, 500) i"
    with pytest.raises(errors.OutOfMemory, match="returned 245MB of geometries and text") as caught:
        conn.execute(f"SELECT count(*) FROM dbscan_labels($${query}$$, 1, 2{arguments})")
    assert "dbscan_db.max_memory" in caught.value.diag.message_hint
    status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 245 * 1024


def test_child_exits_when_it_exceeds_max_memory(conn):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET dbscan_db.max_memory = '20MB'")
    with pytest.raises(errors.OutOfMemory, match="more than the 20MB"):
        conn.execute(ENDLESS)


def test_a_dump_restores_and_dropping_the_extension_leaves_the_labels(server, database_on, url, conn, cli):
    conn.execute(f"{CLUSTER}; CREATE VIEW v AS {LABELS}")
    assert not cli(
        "job", "add", "kept", "t", "--eps", "1m", "--min-points", "2", "--column", "other"
    ).returncode
    dump = subprocess.run([server.bin / "pg_dump", url], capture_output=True, check=True).stdout
    with database_on(server, "template0") as copy, psycopg.connect(copy, autocommit=True) as restored:
        subprocess.run([server.bin / "psql", "-qv", "ON_ERROR_STOP=1", copy], input=dump, check=True)
        assert restored.execute("TABLE v").fetchall() == [(label,) for label in OLD]
        assert fetch_value(restored, CLUSTER)["written"] == 0
        restored.execute("DROP EXTENSION dbscan_db CASCADE")
        assert (read_column(restored), fetch_value(restored, "SELECT name FROM dbscan_db.jobs")) == (
            OLD,
            "kept",
        )
    assert not cli("db", "uninstall").returncode
    assert fetch_labels(conn) == OLD
