"""Helpers that block a run at a given point and observe it from another connection."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg
import pytest
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db import InputError
from dbscan_db.postgis.metadata import parse_metadata

# Two clusters at eps 1, and one at eps 100, so that a rerun changes every row but the first three.
POSITIONS = [0, 1, 2, 50, 51, 52, 90]
NEAR = {"eps": 1, "min_points": 2}
FAR = {"eps": 100, "min_points": 2}
OLD = [1, 1, 1, 2, 2, 2, None]
NEW = [1] * 7

_BLOCKING_FUNCTIONS = """
CREATE FUNCTION gate(int) RETURNS bool LANGUAGE sql IMMUTABLE SET lock_timeout = 0
    AS 'SELECT pg_advisory_xact_lock_shared(1); SELECT true';
CREATE FUNCTION row_gate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM gate(NEW.id); RETURN NEW; END';
CREATE FUNCTION ddl_gate() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM gate(0); END'
"""
PRODUCT_BACKENDS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'dbscan_db'"
)


def create_table(conn):
    fill_table(conn, POSITIONS)
    conn.execute(_BLOCKING_FUNCTIONS)


def run_clustering(conn, **options):
    create_table(conn)
    dbscan_db.cluster(conn, "t", **NEAR, **options)


def assert_refused(conn, pattern, table="t", *, db=None, kind=InputError, **options):
    """Assert that `cluster` raises `kind` with a message that matches `pattern`, and changes nothing."""
    before = dump_database(conn)
    with pytest.raises(kind, match=pattern):
        dbscan_db.cluster(db or conn, table, **FAR | options)
    assert dump_database(conn) == before


def create_trigger(conn, body, table="t", events="BEFORE UPDATE", name="meddle"):
    conn.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; END$$")
    conn.execute(f"CREATE TRIGGER {name} {events} ON {table} FOR EACH ROW EXECUTE FUNCTION {name}()")


def block_at_row(conn, table="t"):
    """Block a write at row 6, after it has changed rows 4 and 5, while advisory lock 1 is held."""
    conn.execute(
        f"CREATE TRIGGER gate BEFORE UPDATE ON {table} FOR EACH ROW WHEN (NEW.id = 6) EXECUTE FUNCTION row_gate()"
    )


def block_at_statement(conn, tag):
    """Block at the end of each DDL statement with `tag`, while advisory lock 1 is held."""
    conn.execute(
        f"CREATE EVENT TRIGGER gate ON ddl_command_end WHEN TAG IN ('{tag}') EXECUTE FUNCTION ddl_gate()"
    )


@contextmanager
def hold_transaction(url, statement="SELECT pg_advisory_xact_lock(1)"):
    """Yield another connection whose open transaction ran `statement`, which by default takes advisory lock 1."""
    with closing(psycopg.connect(url)) as other:
        other.execute(statement)
        yield other


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + 120  # a first run compiles
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def fetch_value(conn, query):
    row = conn.execute(query).fetchone()
    return row and row[0]


def wait_for_blocked_backend(conn):
    """Wait until a backend of the run is blocked on a lock, and return its pid."""
    return wait_until(
        lambda: fetch_value(conn, f"SELECT pid {PRODUCT_BACKENDS} AND wait_event_type = 'Lock'")
    )


def submit_statement(conn, other, statement):
    """Run `statement` on `other` in a thread. Return its future once it has finished or is blocked on a lock."""
    pool = ThreadPoolExecutor(1)
    waiting_query = f"SELECT true FROM pg_locks WHERE pid = {other.info.backend_pid} AND NOT granted"
    future = pool.submit(other.execute, statement)
    pool.shutdown(wait=False)
    wait_until(lambda: future.done() or fetch_value(conn, waiting_query))
    return future


def wait_for_labels(conn, labels):
    wait_until(lambda: read_column(conn) == labels)


def assert_nothing_left(conn):
    wait_until(lambda: not fetch_value(conn, f"SELECT count(*) {PRODUCT_BACKENDS}"))
    assert not fetch_value(conn, "SELECT count(*) FROM pg_class WHERE relname LIKE 'dbscan_db%'")


def format_flags(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]


@contextmanager
def start_command(url, options, start=("-m", "dbscan_db")):
    with subprocess.Popen(
        [sys.executable, *start, "cluster", "t", *format_flags(options)],
        env=os.environ | {"DBSCAN_DB_URL": url},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def start_run(db, **options):
    """Start `cluster` on table t in another thread, and return its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(dbscan_db.cluster, db, "t", **options)
    pool.shutdown(wait=False)
    return future


def read_metadata(conn, name="cluster_id", table="t"):
    return parse_metadata(read_comment(conn, name, table))


def read_comment(conn, name="cluster_id", table="t"):
    query = "SELECT col_description(attrelid, attnum) FROM pg_attribute WHERE attrelid = %s::regclass AND attname = %s"
    return conn.execute(query, [table, name]).fetchone()[0]


def dump_database(conn):
    """Return the rows, columns and comments of every table except those of PostGIS."""
    tables = conn.execute(
        """SELECT oid::regclass::text, obj_description(oid, 'pg_class'),
            ARRAY(SELECT concat(attname, col_description(attrelid, attnum))
                FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)
        FROM pg_class c WHERE relkind = 'r' AND relpersistence <> 't'
            AND oid >= 16384 AND relname <> 'spatial_ref_sys'"""
    )
    rows = "SELECT array_agg(r::text ORDER BY r::text) FROM {} r"
    return {
        name: (*definition, fetch_value(conn, rows.format(name))) for name, *definition in tables.fetchall()
    }
