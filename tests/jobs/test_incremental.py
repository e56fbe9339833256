"""Tests of when a run is a repair or a full run, and of the triggers' effect on the application."""

import psycopg
import pytest
from live import NEAR as PAIRS
from live import fetch_value, hold_transaction, wait_until
from oracle import fill_table, read_column
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL

import dbscan_db
from dbscan_db import Error, IncompleteError, InputError, jobs
from dbscan_db.embedded import temporary_server
from dbscan_db.errors import format_with_flags
from dbscan_db.jobs.incremental import plan, region, tracking

LINE = [0, 1, 2, 4, 5, 6, 50, 51]


def format_point(x):
    return f"'SRID=32632;POINT({x} 0)'::geometry"


def build_bridge_insert(table="t"):
    """Build the INSERT of a point that merges the first two clusters of LINE."""
    return f"INSERT INTO {table} (id, geom) VALUES (9, {format_point(3)})"


def add_and_run_job(conn, **options):
    jobs.add(conn, "j", "t", incremental=True, **PAIRS | options)
    return jobs.run(conn, "j")


def count_log_entries(conn):
    return fetch_value(conn, "SELECT count(*) FROM dbscan_db.log_1")


def assert_full_then_repaired(conn, reason, **options):
    """Assert that the next run is a full run for `reason` with correct labels, and that the one after is a repair."""
    result = jobs.run(conn, "j")
    assert reason in result.why_full
    assert jobs.history(conn, "j")[0].why_full == result.why_full
    assert dbscan_db.cluster(conn, "t", dry_run=True, overwrite=True, **PAIRS | options).written == 0
    conn.execute(f"INSERT INTO t (id, geom) VALUES (20, {format_point(90)}), (21, {format_point(91)})")
    result = jobs.run(conn, "j")
    assert (result.strategy, result.written, len(result.events.born)) == ("incremental", 2, 1)


@pytest.fixture
def table(conn):
    fill_table(conn, LINE, note=("json", ["{}"] * len(LINE)))


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_merge_and_split_are_repaired_without_rewriting_other_rows(conn, table, strategy):
    assert add_and_run_job(conn, strategy=strategy).clusters == 3
    distant_rows_query = "SELECT xmin::text, ctid FROM t WHERE id IN (7, 8) ORDER BY id"
    untouched = conn.execute(distant_rows_query).fetchall()
    conn.execute(build_bridge_insert())
    merge = jobs.run(conn, "j")
    assert (merge.strategy, merge.clusters, merge.events.merged) == ("incremental", 2, {1: [2]})
    conn.execute("DELETE FROM t WHERE id = 9")
    split = jobs.run(conn, "j")
    assert (split.strategy, split.clusters, split.events.split) == ("incremental", 3, {1: [4]})
    assert [(run.merged, run.split) for run in jobs.history(conn, "j", limit=2)] == [
        ({}, {"1": [4]}),
        ({"1": [2]}, {}),
    ]
    assert conn.execute(distant_rows_query).fetchall() == untouched


def test_only_changes_to_input_columns_are_logged(conn, table):
    add_and_run_job(conn)
    conn.execute("UPDATE t SET note = '[]', geom = geom")
    assert count_log_entries(conn) == 0
    result = jobs.run(conn, "j")
    assert (result.strategy, result.rows, result.clusters, result.written) == ("incremental", 8, 3, 0)
    conn.execute(build_bridge_insert())
    jobs.run(conn, "j")
    assert count_log_entries(conn) == 0


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE t SET cluster_id = 77 WHERE id IN (2, 7)",
        f"DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (2, {format_point(1)})",
        "UPDATE t SET id = -id WHERE id < 3",
        f"INSERT INTO t VALUES (1, {format_point(3)}) ON CONFLICT (id) DO UPDATE SET geom = excluded.geom",
        "MERGE INTO t USING (SELECT 2 AS id) s ON t.id = s.id WHEN MATCHED THEN DELETE",
        f"SET session_replication_role = replica; {build_bridge_insert()}; RESET session_replication_role",
        "SET search_path = pg_catalog; UPDATE public.t SET geom = NULL WHERE id = 2; "
        f"RESET search_path; {build_bridge_insert()}",
        f"INSERT INTO t VALUES (9, 'SRID=4326;POINT(3 0)'); UPDATE t SET geom = {format_point(3)} WHERE id = 9",
        "UPDATE t SET geom = 'SRID=4326;POINT(3 0)' WHERE id = 2; DELETE FROM t WHERE id = 2",
        "UPDATE t SET geom = ST_SetSRID(ST_MakePoint('NaN', 0), 32632) WHERE id = 5",
        "DELETE FROM t WHERE id > 1",
    ],
)
def test_every_kind_of_write_is_repaired(conn, table, change):
    add_and_run_job(conn)
    conn.execute(change)
    result = jobs.run(conn, "j")
    full = dbscan_db.cluster(conn, "t", dry_run=True, overwrite=True, **PAIRS)
    assert (result.why_full, result.clusters, result.rows, full.written) == (
        None,
        full.clusters,
        full.rows,
        0,
    )


def test_geometry_set_by_a_trigger_is_logged(conn):
    fill_table(conn, LINE, x=("float8", LINE))
    conn.execute(
        "CREATE FUNCTION place() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN NEW.geom := ST_SetSRID(ST_MakePoint(NEW.x, 0), 32632); RETURN NEW; END $$; "
        "CREATE TRIGGER place BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION place()"
    )
    add_and_run_job(conn, fire_triggers=True)
    conn.execute("UPDATE t SET x = 3 WHERE id = 8")
    assert jobs.run(conn, "j").strategy == "incremental"
    assert read_column(conn) == [1] * 6 + [None, 1]


@pytest.mark.parametrize(
    "change, reason",
    [
        (f"TRUNCATE t; {build_bridge_insert()}", "truncated or rewritten"),
        ("ALTER TABLE t ALTER geom TYPE geometry USING ST_Scale(geom, 0.5, 1)", "truncated or rewritten"),
        (f"ALTER TABLE t DISABLE TRIGGER ALL; {build_bridge_insert()}", "trigger was disabled"),
        (
            f"ALTER TABLE t DISABLE TRIGGER ALL; {build_bridge_insert()}; ALTER TABLE t ENABLE TRIGGER ALL",
            "trigger was disabled",
        ),
        (f"DROP TRIGGER dbscan_db_1_insert ON t; {build_bridge_insert()}", "trigger was disabled or dropped"),
        (
            f"DROP TABLE dbscan_db.log_1; DROP SEQUENCE dbscan_db.lost_1; {build_bridge_insert()}",
            "could not be logged",
        ),
        (f"DROP TABLE dbscan_db.state_1; {build_bridge_insert()}", "the repair failed"),
        (
            "ALTER TABLE t RENAME geom TO g; DELETE FROM t WHERE id = 2; ALTER TABLE t RENAME g TO geom",
            "columns changed",
        ),
        ("ALTER TABLE t DROP cluster_id; UPDATE t SET geom = NULL WHERE id = 2", "columns changed"),
        (
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); "
            f"INSERT INTO t TABLE old; {build_bridge_insert()}",
            "was replaced",
        ),
        (f"{build_bridge_insert()}; DELETE FROM dbscan_db.log_1", "does not account for the table's rows"),
        (
            "UPDATE dbscan_db.baselines SET facts = facts - 'software'",
            "dbscan_db, PostgreSQL or an extension",
        ),
        ("UPDATE dbscan_db.baselines SET made_at = now() - interval '8 days'", "over 7 days"),
        ("INSERT INTO t VALUES (9, 'SRID=32632;LINESTRING(3 0, 3 1)')", "changed in kind"),
    ],
)
def test_invalid_log_forces_full_run(conn, table, change, reason):
    add_and_run_job(conn)
    conn.execute(change)
    assert_full_then_repaired(conn, reason)
    assert conn.execute("SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'dbscan%'").fetchone() == (4,)


def test_partitions_are_tracked_and_a_new_one_means_a_full_run(conn):
    conn.execute(
        "CREATE TABLE t (id int PRIMARY KEY, geom geometry(Point, 32632)) PARTITION BY RANGE (id); "
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE INDEX ON t USING gist (geom); "
        f"INSERT INTO t VALUES (1, {format_point(2)}), (2, {format_point(4)})"
    )
    add_and_run_job(conn)
    conn.execute(build_bridge_insert("low"))
    assert (jobs.run(conn, "j").strategy, read_column(conn)) == ("incremental", [1, 1, 1])
    conn.execute(f"CREATE TABLE high PARTITION OF t DEFAULT; INSERT INTO high VALUES (10, {format_point(5)})")
    assert_full_then_repaired(conn, "partitions changed")
    jobs.add(conn, "part", "low", into="labels", incremental=True, **PAIRS)
    assert "written unseen through t" in jobs.run(conn, "part").why_full


@pytest.mark.parametrize("upsert", [False, True])
def test_a_merge_that_moves_a_row_to_another_partition_is_repaired(conn, upsert):
    conn.execute(
        "CREATE TABLE t (id int, yr int, geom geometry(Point, 32632), PRIMARY KEY (id, yr)) PARTITION BY LIST (yr); "
        "CREATE TABLE one PARTITION OF t FOR VALUES IN (1); CREATE TABLE two PARTITION OF t FOR VALUES IN (2); "
        "CREATE INDEX ON t USING gist (geom); INSERT INTO t SELECT k, 1, ST_Point(k, 0, 32632) FROM generate_series(1, 7) k"
    )
    add_and_run_job(conn)
    conn.execute(
        "MERGE INTO t USING (VALUES (4), (8)) s (id) ON t.id = s.id "
        f"WHEN MATCHED THEN UPDATE SET yr = 2, geom = {format_point(99)}"
        + (f" WHEN NOT MATCHED THEN INSERT VALUES (s.id, 1, {format_point(50)})" if upsert else "")
    )
    result = jobs.run(conn, "j")
    assert (result.strategy, result.rows, result.noise) == ("incremental", 7 + upsert, 1 + upsert)
    assert read_column(conn) == [1, 1, 1, None, 2, 2, 2] + ([None] if upsert else [])
    with conn.transaction():  # only the statement that updates is logged row by row
        conn.execute("UPDATE t SET yr = yr")
        conn.execute(f"INSERT INTO t VALUES (20, 1, {format_point(70)})")
    assert count_log_entries(conn) == 1


def test_renamed_enum_label_forces_full_run(conn):
    conn.execute("CREATE TYPE kind AS ENUM ('a', 'b')")
    fill_table(conn, range(7), sort=("kind", "aaabbaa"))
    add_and_run_job(conn, where="sort = 'a'")
    conn.execute("UPDATE t SET geom = NULL WHERE id = 1")
    assert jobs.run(conn, "j").strategy == "incremental"
    conn.execute("ALTER TYPE kind RENAME VALUE 'a' TO 'c'; ALTER TYPE kind RENAME VALUE 'b' TO 'a'")
    assert "has a new meaning" in jobs.run(conn, "j").why_full
    assert read_column(conn) == [None] * 3 + [3, 3] + [None] * 2


def test_a_large_tables_rows_are_counted_once_an_hour(conn, table, monkeypatch):
    monkeypatch.setattr(plan, "ALWAYS_COUNT_BYTES", 0)
    add_and_run_job(conn)
    conn.execute(f"{build_bridge_insert()}; DELETE FROM dbscan_db.log_1")
    conn.execute("UPDATE dbscan_db.runs SET started_at = started_at - interval '1 hour'")
    assert_full_then_repaired(conn, "does not account")


@pytest.fixture
def large_shapes(conn):
    """40 circles of 5,000 vertices, which are 80 kB each."""
    conn.execute(
        "CREATE TABLE t (id int PRIMARY KEY, geom geometry(Polygon, 32632), note int); CREATE INDEX ON t USING gist (geom); "
        "INSERT INTO t SELECT k, ST_Buffer(ST_Point(k * 10, 0, 32632), 3, 1250) FROM generate_series(1, 40) k"
    )


def test_an_update_of_another_column_reads_no_large_value(conn, large_shapes, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_COMPARED_BYTES", 2**20)
    add_and_run_job(conn)
    fetched = "SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid) FROM pg_class WHERE oid = 't'::regclass"
    with conn.transaction():
        before = fetch_value(conn, fetched)
        conn.execute("SET LOCAL temp_file_limit = 0; UPDATE t SET note = 1")
        assert fetch_value(conn, fetched) == before
    # Before PostgreSQL 17, detecting that they are unchanged requires reading them.
    assert (jobs.run(conn, "j").why_full is None) == (conn.info.server_version >= 170000)
    conn.execute("UPDATE t SET geom = ST_Translate(geom, 3.5, 0) WHERE id = 1")
    assert (jobs.run(conn, "j").strategy, read_column(conn)[:3]) == ("incremental", [1, 1, None])


@pytest.mark.parametrize("change", ["DELETE FROM t", "UPDATE t SET geom = ST_Translate(geom, 1, 0)"])
@pytest.mark.parametrize("batch", [1, 39])
def test_large_values_do_not_exceed_log_size_limit(conn, large_shapes, monkeypatch, change, batch):
    monkeypatch.setattr(tracking, "MAX_LOG_BYTES", 2**20)
    add_and_run_job(conn)
    for first in range(1, 40, batch):
        conn.execute(f"{change} WHERE id >= {first} AND id < {first + batch}")
    assert fetch_value(conn, "SELECT pg_table_size('dbscan_db.log_1')") < 1.1 * 2**20
    assert "more rows changed than the log holds" in jobs.run(conn, "j").why_full


@pytest.mark.parametrize(
    "change, reason",
    [
        ("DELETE FROM labels WHERE id = 1", "output table was edited"),
        ("TRUNCATE labels", "output table was altered"),
        ("DROP TABLE labels", "output table was altered"),
        ("DROP TABLE sums", "summary"),
    ],
)
def test_externally_modified_output_is_rebuilt(conn, table, change, reason):
    add_and_run_job(conn, into="labels", summary="sums")
    conn.execute(change)
    assert_full_then_repaired(conn, reason, into="labels")


def test_an_edit_or_another_run_means_a_full_run(conn, table):
    add_and_run_job(conn)
    jobs.edit(conn, "j", every="1h", timeout="1h")
    assert jobs.run(conn, "j").strategy == "incremental"
    assert jobs.run(conn, "j", full=True).why_full == "it was asked for"
    dbscan_db.cluster(conn, "t", eps=100, overwrite=True)
    assert "something else wrote" in jobs.run(conn, "j").why_full
    jobs.edit(conn, "j", eps=2)
    assert_full_then_repaired(conn, "options changed", eps=2)


def test_an_incomplete_output_means_a_full_run(conn, url, table, short_lock_timeout):
    add_and_run_job(conn)
    conn.execute(build_bridge_insert())
    with hold_transaction(url, "SELECT FROM t WHERE id = 5 FOR UPDATE"), pytest.raises(IncompleteError):
        jobs.run(conn, "j")
    assert jobs.history(conn, "j")[0].merged == {"1": [2]}
    assert_full_then_repaired(conn, "incomplete")


def test_a_failed_write_keeps_the_log_and_the_state(conn, table):
    conn.execute("CREATE TABLE broken (); ALTER TABLE t ADD cluster_id int8")
    conn.execute(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN PERFORM 1 / (1 - count(*)) FROM broken; RETURN NULL; END $$; "
        "CREATE CONSTRAINT TRIGGER fail AFTER UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()"
    )
    add_and_run_job(conn, fire_triggers=True)
    conn.execute(f"INSERT INTO broken DEFAULT VALUES; {build_bridge_insert()}")
    with pytest.raises(Error, match="division by zero"):
        jobs.run(conn, "j")
    conn.execute("DELETE FROM broken")
    assert (jobs.run(conn, "j").strategy, read_column(conn)) == ("incremental", [1] * 6 + [3, 3, 1])


def test_invalid_row_raises_as_in_a_full_run(conn, table):
    add_and_run_job(conn)
    conn.execute("INSERT INTO t VALUES (9, 'SRID=4326;POINT(3 0)')")
    with pytest.raises(InputError, match="id = 9 is not in SRID 32632"):
        jobs.run(conn, "j")
    conn.execute("DELETE FROM t WHERE id = 9")
    assert jobs.run(conn, "j").strategy == "incremental"


@pytest.mark.parametrize(
    "setup, options, reason",
    [
        ("", {"where": "now() > '2000-01-01'"}, "--where can change"),
        ("", {"where": "id IN (SELECT 1)"}, "--where can change"),
        ("", {"predicate": "a.id + b.id > random()"}, "--predicate can change"),
        ("", {"features": "id", "standardize": True}, "--standardize"),
        ("", {"features": "id"}, "--features"),
        ("", {"method": "hdbscan", "eps": None}, "--method hdbscan"),
        ("CREATE TYPE pair AS (a int); ALTER TABLE t ADD p pair", {"where": "p IS NULL"}, "composite type"),
        ("", {"max_width": 3}, "no repair serves --max-width"),
        ("DROP INDEX t_geom_idx", {}, "no GiST index"),
        ("ALTER TABLE t SET UNLOGGED", {}, "unlogged"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", {"key": "id"}, "no unique index"),
        (
            "ALTER TABLE t RENAME TO base; CREATE VIEW t AS TABLE base",
            {"key": "id", "into": "labels"},
            "not a plain",
        ),
    ],
)
def test_ineligible_job_runs_in_full_without_triggers(conn, table, caplog, setup, options, reason):
    conn.execute(setup)
    add_and_run_job(conn, **options)
    assert reason in format_with_flags(caplog.text)
    assert reason in jobs.run(conn, "j").why_full
    assert not conn.execute("SELECT FROM pg_trigger WHERE tgname LIKE 'dbscan%'").fetchall()


@pytest.mark.parametrize("floor, reason", [(10, "so many rows changed"), (2000, "reach so many rows")])
def test_exceeded_repair_budget_forces_full_run(conn, table, monkeypatch, floor, reason):
    add_and_run_job(conn)
    conn.execute(build_bridge_insert())
    with monkeypatch.context() as patch:
        patch.setattr(region, "MIN_BUDGET_MICROSECONDS", floor)
        patch.setattr(region, "FREE_ROUND_TRIPS", 0)
        assert reason in jobs.run(conn, "j").why_full
    assert (count_log_entries(conn), read_column(conn)) == (0, [1] * 6 + [3, 3, 1])


@pytest.mark.parametrize("memory, strategy", [("2GB", "incremental"), ("288MB", "block")])
def test_repair_respects_memory_limit(conn, monkeypatch, memory, strategy):
    monkeypatch.setattr(region, "MIN_BUDGET_MICROSECONDS", 10**7)
    fill_table(conn, [0] * 600)
    add_and_run_job(conn, memory=memory)
    conn.execute("INSERT INTO t SELECT -id, geom FROM t LIMIT 300")
    assert jobs.run(conn, "j").strategy == strategy


def test_a_summary_of_a_giant_cluster_is_made_by_a_full_run(conn):
    fill_table(conn, [(k % 200, k // 200) for k in range(30_000)])
    add_and_run_job(conn, summary="sums")
    conn.execute("DELETE FROM t WHERE id = 500")
    assert "reach so many rows" in jobs.run(conn, "j").why_full
    conn.execute(f"INSERT INTO t VALUES (0, {format_point(-90)}), (-1, {format_point(-91)})")
    assert jobs.run(conn, "j").strategy == "incremental"


@pytest.mark.parametrize(
    "cap, value, statements", [("MAX_ROWS_PER_STATEMENT", 50, 1), ("MAX_LOG_BYTES", 50_000, 30)]
)
def test_the_log_is_capped(conn, table, monkeypatch, cap, value, statements):
    monkeypatch.setattr(tracking, cap, value)
    add_and_run_job(conn)
    for k in range(1, statements + 1):
        conn.execute(
            f"INSERT INTO t SELECT {k}000 + k, {format_point(-k * 9)} FROM generate_series(1, 200) k"
        )
    assert 0 < count_log_entries(conn) <= 200 * statements / 4
    assert_full_then_repaired(conn, "more rows changed than the log holds")


def test_single_rows_reach_the_cap_too(conn, table, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_LOG_BYTES", 50_000)
    add_and_run_job(conn)
    conn.execute("DO $$ BEGIN FOR k IN 100..5000 LOOP INSERT INTO t VALUES (k); END LOOP; END $$")
    assert 0 < count_log_entries(conn) < 2500
    assert_full_then_repaired(conn, "more rows changed than the log holds")


@pytest.mark.parametrize("max_rows", [1, 100])
def test_triggers_do_not_change_lastval(conn, table, monkeypatch, max_rows):
    monkeypatch.setattr(tracking, "MAX_ROWS_PER_STATEMENT", max_rows)
    add_and_run_job(conn)
    conn.execute("CREATE SEQUENCE ids START 700; INSERT INTO t VALUES (nextval('ids'))")
    assert fetch_value(conn, "SELECT lastval()") == 700


def test_a_subscribers_table_is_run_in_full():
    with (
        temporary_server(
            settings={"wal_level": "logical", "wal_retrieve_retry_interval": 10, "fsync": "off"}
        ) as server,
        psycopg.connect(server.url, autocommit=True) as conn,
    ):
        conn.execute("CREATE DATABASE origin TEMPLATE postgres")
        address = make_conninfo(server.url, dbname="origin")
        with psycopg.connect(address, autocommit=True) as origin:
            fill_table(origin, LINE)
            origin.execute("CREATE PUBLICATION p FOR TABLE t")
            origin.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
            fill_table(conn, LINE)
            add_and_run_job(conn)
            origin.execute(build_bridge_insert())
            subscribe = (
                "CREATE SUBSCRIPTION {} CONNECTION {} PUBLICATION p WITH (create_slot = off, copy_data = off)"
            )
            conn.execute(SQL(subscribe).format(SQL("s"), address))
            wait_until(lambda: fetch_value(conn, "SELECT true FROM t WHERE id = 9"))
            # The subscription is dropped before any run sees it.
            conn.execute("ALTER SUBSCRIPTION s DISABLE; ALTER SUBSCRIPTION s SET (slot_name = NONE)")
            conn.execute("DROP SUBSCRIPTION s")
            assert_full_then_repaired(conn, "could not be logged")

            origin.execute("SELECT pg_create_logical_replication_slot('again', 'pgoutput')")
            conn.execute(SQL(subscribe).format(SQL("again"), address))
            origin.execute("DELETE FROM t WHERE id = 9")
            wait_until(lambda: not fetch_value(conn, "SELECT true FROM t WHERE id = 9"))
            result = jobs.run(conn, "j")
            assert "logical replication" in result.why_full
            assert list(result.events.split) == [1]
            assert not fetch_value(conn, "SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'dbscan%'")


def test_a_full_run_stores_only_what_changed(conn, table, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_REFRESH_FRACTION", 1)
    add_and_run_job(conn)
    distant_rows_query = "SELECT xmin::text, ctid FROM dbscan_db.state_1 WHERE __k0 = 7"
    untouched = conn.execute(distant_rows_query).fetchall()
    conn.execute(build_bridge_insert())
    assert jobs.run(conn, "j", full=True).events.merged == {1: [2]}
    assert conn.execute(distant_rows_query).fetchall() == untouched
    assert conn.execute("TABLE dbscan_db.sizes_1 ORDER BY 1").fetchall() == [(1, 7), (3, 2)]


def test_a_lost_change_that_commits_late_is_not_missed(conn, url, table, monkeypatch, short_lock_timeout):
    monkeypatch.setattr(tracking, "MAX_ROWS_PER_STATEMENT", 3)
    add_and_run_job(conn)
    with hold_transaction(
        url, f"INSERT INTO t SELECT k, {format_point(3)} FROM generate_series(10, 15) k"
    ) as late:
        assert "from taking the triggers" in jobs.run(conn, "j").why_full
        late.commit()
    assert_full_then_repaired(conn, "no earlier run")


def test_unprivileged_role_writes_but_cannot_read_the_log(conn, table, as_new_role):
    role, role_conn = as_new_role()
    conn.execute(f"GRANT INSERT ON t TO {role}; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}")
    add_and_run_job(conn)
    role_conn.execute(build_bridge_insert())
    assert count_log_entries(role_conn) == 0
    assert jobs.run(conn, "j").events.merged == {1: [2]}


def test_repair_handles_quoted_names_and_domain_types(conn):
    conn.execute(
        """CREATE DOMAIN required AS text NOT NULL;
        CREATE TABLE t ("I'd $1 %s" text COLLATE "POSIX" PRIMARY KEY, "{ge$$om}" geometry, found required, new json);
        CREATE INDEX ON t USING gist ("{ge$$om}")"""
    )
    conn.execute(
        f"INSERT INTO t VALUES ('a', {format_point(0)}, 'x', '1'), ('b', {format_point(2)}, 'x', '1')"
    )
    add_and_run_job(
        conn,
        group_by="found",
        where="t.new::text <> '{}' -- $$",
        predicate='"b".found = A.found',
        column="a:b",
    )
    conn.execute(
        f"INSERT INTO t VALUES ('c', {format_point(1)}, 'x', '1'); UPDATE t SET new = '{{}}' WHERE ctid = '(0,1)'"
    )
    result = jobs.run(conn, "j")
    assert (result.why_full, result.rows, result.core) == (None, 2, 2)


def test_one_job_can_read_anothers_labels(conn, table):
    add_and_run_job(conn)
    jobs.add(conn, "k", "t", eps=100, min_points=1, group_by="cluster_id", column="again", incremental=True)
    jobs.run(conn, "k")
    conn.execute(build_bridge_insert())
    jobs.run(conn, "j")
    assert (jobs.run(conn, "k").strategy, read_column(conn, "again")) == ("incremental", read_column(conn))


@pytest.mark.parametrize("end", [jobs.remove, lambda db, name: jobs.edit(db, name, incremental=False)])
def test_remove_and_edit_drop_triggers_and_state(conn, url, table, short_lock_timeout, end):
    add_and_run_job(conn, into="labels")
    with hold_transaction(url, "TABLE t"), pytest.raises(Error, match="in use"):
        end(conn, "j")
    assert jobs.run(conn, "j").strategy == "incremental"
    end(conn, "j")
    remaining_objects = """SELECT tgname FROM pg_trigger WHERE tgname LIKE 'dbscan%' UNION ALL
        SELECT relname FROM pg_class WHERE relnamespace = 'dbscan_db'::regnamespace AND relname ~ '_1'"""
    assert conn.execute(remaining_objects).fetchall() == []


def test_a_full_run_does_not_wait_for_a_reader_of_the_state(conn, url, table):
    add_and_run_job(conn)
    conn.execute(build_bridge_insert())
    with hold_transaction(url, "TABLE dbscan_db.state_1"):
        assert jobs.run(conn, "j", full=True).clusters == 2
    assert_full_then_repaired(conn, "no earlier run")


@pytest.mark.parametrize("key", ["int", "text"])
def test_repair_updates_summary_after_every_change(conn, table, key):
    conn.execute(f"ALTER TABLE t ALTER id TYPE {key}")
    add_and_run_job(conn, summary="sums")
    for change, center in [
        ("SELECT", 50.5),
        (f"INSERT INTO t VALUES ('9', {format_point(99)}); DELETE FROM t WHERE id = '9'", 50.5),
        (f"INSERT INTO t VALUES ('9', {format_point(99)})", 50.5),
        (f"UPDATE t SET geom = {format_point(50.5)} WHERE id = '8'", 50.25),  # no label changes
    ]:
        conn.execute(change)
        result = jobs.run(conn, "j")
        assert (result.strategy, result.written) == ("incremental", 0)
        assert conn.execute("SELECT ST_X(center) FROM sums ORDER BY cluster_id").fetchall() == [
            (1,),
            (5,),
            (center,),
        ]
