"""Runs in one caller's transaction reuse their temporary tables, so its lock count does not grow."""

import psycopg
import pytest
from live import fetch_value
from oracle import limit_tile_rows

import dbscan_db
from dbscan_db.postgis.connect.database import open_session

LOCK_COUNT = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()"
TEMPORARY_TABLES = "SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema() AND relkind = 'r'"
ID_COLUMN = {"id": "int8"}


@pytest.fixture
def caller(conn, url):
    """A connection with an open transaction. District k of the table t has k clusters of four rows."""
    conn.execute("""CREATE TABLE t AS
        SELECT 100 * district + n AS id, md5((100 * district + n)::text) AS code, district,
            ST_Point(1000 * district + n / 4 * 50 + n % 2, n % 4 / 2, 32632)::geometry(Point, 32632) AS geom
        FROM generate_series(2, 6) district, generate_series(0, 4 * district - 1) n;
        ALTER TABLE t ADD PRIMARY KEY (id), ADD UNIQUE (code), ALTER code SET NOT NULL""")
    with psycopg.connect(url) as connection:
        connection.execute("SELECT")
        yield connection


def assert_constant_lock_count(caller, run_district, output_table):
    """Cluster another district in each call, so that rows left by an earlier call would change the output."""
    lock_counts = []
    for district in (6, 4, 5, 2, 3):
        run_district(where=f"district = {district}", eps=3, min_points=3, overwrite=True)
        sizes = caller.execute(f"SELECT size FROM {output_table}").fetchall()
        assert sizes == [(4,)] * district
        lock_counts.append(fetch_value(caller, LOCK_COUNT))
    assert lock_counts[2:] == [lock_counts[2]] * 3
    caller.commit()
    assert caller.execute(TEMPORARY_TABLES).fetchall() == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_by": "district", "aggregate": "total=sum(id)"},
        {"key": "code", "strategy": "index", "into": "l"},
    ],
    ids=["points", "aggregates", "indexed copy"],
)
@pytest.mark.parametrize("batch_size", [20_000, 3])
def test_cluster_holds_a_constant_number_of_locks(caller, monkeypatch, options, batch_size):
    monkeypatch.setattr("dbscan_db.postgis.write.copy_in.BATCH_ROWS", batch_size)
    assert_constant_lock_count(
        caller, lambda **common: dbscan_db.cluster(caller, "t", summary="s", **common, **options), "s"
    )


def test_cluster_in_tiles_holds_a_constant_number_of_locks(caller):
    with limit_tile_rows(6):
        assert_constant_lock_count(
            caller, lambda **common: dbscan_db.cluster(caller, "t", summary="s", **common), "s"
        )


def test_hotspots_holds_a_constant_number_of_locks(caller):
    assert_constant_lock_count(
        caller, lambda **common: dbscan_db.hotspots(caller, "t", into="s", group_by="district", **common), "s"
    )


def acquire_table_name(connection, columns=ID_COLUMN):
    with open_session(connection) as session:
        return session.create_temporary_table("test", columns).as_string()


def test_only_an_idle_table_with_the_same_columns_is_reused(caller):
    first_name = acquire_table_name(caller)
    for columns in ({"id": "int4"}, {"other": "int8"}, {"id": "int8", "other": "int8"}):
        assert acquire_table_name(caller, columns) != first_name
    assert acquire_table_name(caller, {"id": "text"}) != acquire_table_name(
        caller, {"id": 'text COLLATE "C"'}
    )
    with open_session(caller) as outer:
        assert outer.create_temporary_table("test", ID_COLUMN).as_string() == first_name
        assert acquire_table_name(caller) != first_name


def test_another_roles_table_is_not_reused(as_new_role, caller):
    role, _ = as_new_role()
    first_name = acquire_table_name(caller)
    caller.execute(f"SET LOCAL ROLE {role}")
    assert acquire_table_name(caller) != first_name


def test_a_rolled_back_acquisition_leaves_the_table_idle(caller):
    first_name = acquire_table_name(caller)
    with open_session(caller) as session, session.open_savepoint(keep=False):
        session.create_temporary_table("test", ID_COLUMN)
        session.create_temporary_table("test", ID_COLUMN)
    assert acquire_table_name(caller) == first_name
    assert len(caller.execute(TEMPORARY_TABLES).fetchall()) == 1
