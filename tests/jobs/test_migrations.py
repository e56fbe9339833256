"""Tests of the schema's migrations, of data that released versions stored, and of uninstall."""

import threading
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from live import fetch_value, wait_until
from oracle import fill_table, read_column
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL

import dbscan_db
from dbscan_db import InputError, jobs, migrations
from dbscan_db.embedded import temporary_server
from dbscan_db.jobs import models, schema


def list_product_objects(conn):
    """Return the names of the dbscan_db schema and triggers that exist."""
    names = """
        SELECT nspname FROM pg_namespace WHERE nspname = 'dbscan_db'
        UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE 'dbscan_db%'"""
    return conn.execute(names).fetchall()


def test_the_migrations_equal_the_models(url):
    assert jobs.upgrade(url) == ScriptDirectory(migrations.__path__[0]).get_current_head() == schema.HEAD
    engine = sqlalchemy.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool
    )
    options = {
        "include_schemas": True,
        "include_name": lambda name, kind, _: kind != "schema" or name == "dbscan_db",
        "version_table_schema": "dbscan_db",
        "compare_server_default": True,
    }
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == schema.HEAD
        assert compare_metadata(context, models.Base.metadata) == []


def test_concurrent_upgrades_create_one_schema(url, conn):
    versions = []
    threads = [threading.Thread(target=lambda: versions.append(jobs.upgrade(url))) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert versions == [schema.HEAD] * 3


def test_read_commands_create_no_schema(conn):
    assert (jobs.list(conn), jobs.check(conn), jobs.uninstall(conn), list_product_objects(conn)) == (
        [],
        {},
        False,
        [],
    )


def test_user_alembic_table_is_unchanged(conn):
    conn.execute("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    jobs.upgrade(conn)
    jobs.uninstall(conn)
    assert conn.execute("TABLE alembic_version").fetchall() == [("theirs",)]


def test_a_newer_schema_is_refused(conn):
    jobs.upgrade(conn)
    conn.execute("UPDATE dbscan_db.alembic_version SET version_num = '9999'")
    for call in (jobs.upgrade, jobs.list, jobs.uninstall, lambda db: jobs.run(db, "j"), jobs.worker):
        with pytest.raises(InputError, match="at version 9999"):
            call(conn)


def test_uninstall_drops_schema_and_triggers_but_keeps_labels(conn, cli):
    fill_table(conn, [0, 1, 9])
    assert "version" in cli("db", "upgrade").stdout
    for name, output in (("a", {}), ("b", {"into": "labels"})):
        jobs.add(conn, name, "t", eps=1, min_points=2, incremental=True, **output)
        jobs.run(conn, name)
    assert cli("db", "uninstall").returncode == 0
    assert list_product_objects(conn) == []
    assert read_column(conn) == read_column(conn, table="labels") == [1, 1, None]
    assert dbscan_db.cluster(conn, "t", eps=1, min_points=2).written == 0


def test_uninstall_keeps_user_objects(conn):
    jobs.upgrade(conn)
    conn.execute("CREATE TABLE dbscan_db.mine AS SELECT 1; CREATE VIEW watch AS TABLE dbscan_db.runs")
    fill_table(conn, [0])
    jobs.add(conn, "j", "t", eps=1)
    with pytest.raises(InputError, match="view watch depends"):
        jobs.uninstall(conn)
    assert len(jobs.list(conn)) == 1
    conn.execute("DROP VIEW watch")
    assert jobs.uninstall(conn)
    assert conn.execute("TABLE dbscan_db.mine").fetchall() == [(1,)]
    with pytest.raises(psycopg.errors.UndefinedTable):
        conn.execute("TABLE dbscan_db.jobs")


@pytest.fixture
def stored_by_0_1(conn):
    conn.execute(Path(__file__).with_name("version_0_1.sql").read_text())


def test_version_0_1_data_migrates_without_loss(conn, url, stored_by_0_1):
    runs = "SELECT r::text FROM dbscan_db.runs r ORDER BY number"
    history = conn.execute(runs).fetchall()
    (job,) = jobs.list(conn)
    assert fetch_value(conn, "TABLE dbscan_db.alembic_version") == schema.HEAD
    assert (job.options["where"], str(job.schedule)) == ("kind = 'a'", "30 2 * * * (Europe/Paris)")
    assert (conn.execute(runs).fetchall(), jobs.history(conn, "j")[0].merged) == (history, {"1": [2]})

    # Its triggers log until the first run replaces them.
    conn.execute("UPDATE t SET geom = ST_Point(50.5, 0, 32632) WHERE id = 8")
    assert fetch_value(conn, "SELECT count(*) FROM dbscan_db.log_1") == 3
    conn.execute("SET TimeZone = 'Asia/Tokyo'")
    assert jobs.worker(conn, once=True) == {"succeeded": 1, "failed": 0}
    run = jobs.history(conn, "j")[0]
    assert (run.number, run.cause, run.split, "dbscan_db" in run.why_full) == (3, "request", {"1": [4]}, True)
    assert read_column(conn) == [1, 1, 1, 4, 4, 4, 3, 3]
    assert fetch_value(conn, "SELECT name FROM sums WHERE cluster_id = 3") == "far"
    assert jobs.list(url)[0].settings["TimeZone"] == ["Asia/Tokyo"]
    assert fetch_value(conn, "SELECT prosrc LIKE '%__fits%' FROM pg_proc WHERE proname = 'track_1'")
    conn.execute("DELETE FROM t WHERE id = 8")
    assert (jobs.run(conn, "j").strategy, read_column(conn)) == ("incremental", [1, 1, 1, 4, 4, 4, None])

    # The metadata still identifies each output's owner.
    assert dbscan_db.cluster(conn, "t", eps="2m", min_points=2, into="labels").events.gone == [2]
    with pytest.raises(InputError, match="output of the job j"):
        dbscan_db.cluster(conn, "t", eps="2m")
    assert (jobs.uninstall(conn), list_product_objects(conn)) == (True, [])


def test_durations_that_version_0_1_accepted_keep_their_meaning(conn, stored_by_0_1):
    conn.execute(
        """UPDATE dbscan_db.jobs SET every = '15M', cron = NULL, timezone = NULL,
            options = options || '{"time": "seen", "time_eps": "3 Meters", "timeout": "90000MS"}'"""
    )
    (job,) = jobs.list(conn)
    assert (job.every, job.options["time_eps"], job.options["timeout"]) == ("15min", "3 min", "90000ms")
    assert job.options["eps"] == "1m"


def test_a_group_with_a_comma_in_its_name_stays_one_column(conn, stored_by_0_1):
    conn.execute("""UPDATE dbscan_db.jobs SET options = options || '{"group_by": "a,b"}'""")
    assert jobs.list(conn)[0].options["group_by"] == ["a,b"]


def test_outdated_schema_error_names_the_upgrade_command(conn, stored_by_0_1, as_new_role):
    role, monitor = as_new_role()
    conn.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA dbscan_db TO {role}")
    with pytest.raises(InputError, match=r"at version 0001.* db upgrade"):
        jobs.check(monitor)


@pytest.fixture
def stored_by_0_2(conn):
    conn.execute(Path(__file__).with_name("version_0_2.sql").read_text())


def count_hashes(conn):
    return fetch_value(
        conn, "SELECT count(*) FROM pg_description WHERE description LIKE 'dbscan_db:%sha256%'"
    )


def test_version_0_2_data_migrates_without_loss(conn, stored_by_0_2):
    stored_rows = (
        "SELECT ARRAY(SELECT r::text FROM dbscan_db.runs r), ARRAY(SELECT s::text FROM dbscan_db.state_1 s)"
    )
    before = conn.execute(stored_rows).fetchone()
    (job,) = jobs.list(conn)
    assert fetch_value(conn, "TABLE dbscan_db.alembic_version") == schema.HEAD
    assert (job.options["where"], job.cron, job.geom) == ("tenant = 17", "30 2 * * *", "geom")
    assert conn.execute(stored_rows).fetchone() == before
    conn.execute(
        "INSERT INTO t VALUES (12, 'SRID=32632;POINT(70 0)', 17), (13, 'SRID=32632;POINT(71 0)', 17)"
    )
    assert fetch_value(conn, "SELECT count(*) FROM dbscan_db.log_1") == 3

    result = jobs.run(conn, "j")
    assert (result.run, result.events.merged, result.events.born) == (3, {1: [2]}, [5])
    assert read_column(conn) == [1, 1, 1, 1, 1, 1, 3, 3, 1, 5, 5]
    assert fetch_value(conn, "SELECT name FROM sums WHERE cluster_id = 3") == "far"
    conn.execute("DELETE FROM t WHERE id = 13")
    assert (jobs.run(conn, "j").strategy, read_column(conn)[-1]) == ("incremental", None)


def test_hashes_that_version_0_2_stored_are_read_and_then_removed(conn, stored_by_0_2):
    assert count_hashes(conn) == 5
    sql_options = {"where": "tenant = 17", "predicate": "a.tenant = b.tenant"}
    conn.execute("DELETE FROM t WHERE id = 11")
    assert dbscan_db.quality(conn, "t", into="labels", **sql_options).clusters == 3
    options = {
        "eps": "1m",
        "min_points": 2,
        "into": "labels",
        "summary": "totals",
        "aggregate": ["top=max(id)"],
    }
    assert dbscan_db.cluster(conn, "t", **options, **sql_options).written == 0
    assert jobs.run(conn, "j").written == 0
    assert count_hashes(conn) == 0


@pytest.mark.parametrize("upgrade_first", [False, True])
def test_a_job_of_version_0_2_survives_a_second_geometry_column(conn, stored_by_0_2, upgrade_first):
    if upgrade_first:
        jobs.upgrade(conn)
    conn.execute("ALTER TABLE t ADD entrance geometry(Point, 32632)")
    assert jobs.run(conn, "j").clusters == 2
    assert jobs.list(conn)[0].geom == "geom"


def test_the_upgrade_saves_the_metadata_of_version_0_2(conn, stored_by_0_2):
    jobs.upgrade(conn)
    conn.execute("COMMENT ON COLUMN t.cluster_id IS 'Zone'; COMMENT ON TABLE sums IS 'Zones'")
    conn.execute(
        "INSERT INTO t VALUES (12, 'SRID=32632;POINT(70 0)', 17), (13, 'SRID=32632;POINT(71 0)', 17)"
    )
    assert jobs.run(conn, "j").events.born == [5]


def test_jobs_do_not_break_logical_replication():
    settings = {"wal_level": "logical", "wal_retrieve_retry_interval": 10, "fsync": "off"}
    with (
        temporary_server(settings=settings) as server,
        psycopg.connect(server.url, autocommit=True) as replica,
    ):
        replica.execute("CREATE DATABASE origin TEMPLATE postgres")
        address = make_conninfo(server.url, dbname="origin")
        with psycopg.connect(address, autocommit=True) as origin:
            for connection in (origin, replica):
                fill_table(connection, [0, 1, 9], cluster_id=("int8", [None] * 3))
            origin.execute("CREATE PUBLICATION p FOR ALL TABLES")
            origin.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
            subscribe = (
                "CREATE SUBSCRIPTION s CONNECTION {} PUBLICATION p WITH (create_slot = off, copy_data = off)"
            )
            replica.execute(SQL(subscribe).format(address))

            with pytest.raises(InputError, match="publication p") as raised:
                jobs.add(origin, "j", "t", eps=1, min_points=2, incremental=True)
            assert list_product_objects(origin) == []
            for connection in (replica, origin):
                connection.execute(str(raised.value).partition("try again: ")[2])
            jobs.add(origin, "j", "t", eps=1, min_points=2, incremental=True)
            jobs.run(origin, "j")
            origin.execute("INSERT INTO t VALUES (4, 'SRID=32632;POINT(10 0)')")
            assert jobs.run(origin, "j").strategy == "incremental"
            wait_until(lambda: read_column(replica) == [1, 1, 2, 2])

            # The log is unlogged there, so a crash loses this entry.
            origin.execute("UPDATE t SET geom = 'SRID=32632;POINT(5 0)' WHERE id = 4; CHECKPOINT")
            server.stop(crash=True)
            server.start()
        result = jobs.run(address, "j")
        assert (result.why_full, result.clusters) == ("there is no earlier run to build on", 1)
