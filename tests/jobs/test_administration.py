"""A job survives routine administration, overwrites only its own outputs, and records an accurate history."""

import live
import pytest
from live import NEAR, fetch_value
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db import Error, InputError, jobs

NEW_CLUSTER = "INSERT INTO t (id, geom) VALUES (7, 'SRID=32632;POINT(70 0)'), (8, 'SRID=32632;POINT(71 0)')"


@pytest.fixture(autouse=True)
def table(conn):
    fill_table(conn, [0, 1, 20, 21, 50, 51], kind="geometry(Point, 32632)")


def delete_highest_cluster(conn, db):
    """Delete cluster 3, so that only the metadata records that its id was assigned."""
    jobs.run(db, "j")
    conn.execute("DELETE FROM t WHERE id > 4")
    jobs.run(db, "j")


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("output", "targets"),
    [
        ({"role_column": "role"}, ["COLUMN t.cluster_id", "COLUMN t.role"]),
        ({"into": "labels"}, ["TABLE labels"]),
    ],
)
def test_run_restores_metadata_in_replaced_comments(conn, output, targets, incremental):
    jobs.add(conn, "j", "t", summary="s", incremental=incremental, **NEAR, **output)
    delete_highest_cluster(conn, conn)
    conn.execute("ALTER TABLE s ADD name text; UPDATE s SET name = 'Harbor' WHERE cluster_id = 2")
    for target in [*targets, "TABLE s"]:
        conn.execute(f"COMMENT ON {target} IS 'From dbt'")
    conn.execute(NEW_CLUSTER)
    result = jobs.run(conn, "j")
    assert (result.events.born, result.strategy == "incremental") == ([4], incremental)
    assert fetch_value(conn, "SELECT name FROM s WHERE cluster_id = 2") == "Harbor"
    restored = "SELECT count(*) FROM pg_description WHERE description LIKE E'From dbt\\ndbscan_db: %'"
    assert fetch_value(conn, restored) == len(targets) + 1
    with pytest.raises(InputError, match="output of the job j"):
        dbscan_db.cluster(conn, "t", **NEAR, **output)


@pytest.mark.parametrize(
    "command",
    [
        lambda db: jobs.edit(db, "j", eps=2),
        lambda db: jobs.add(db, "j", "t", replace=True, **NEAR),
        lambda db: jobs.remove(db, "j"),
    ],
    ids=["edit", "replace", "remove"],
)
def test_other_commands_restore_metadata_too(conn, command):
    jobs.add(conn, "j", "t", **NEAR)
    delete_highest_cluster(conn, conn)
    conn.execute("COMMENT ON COLUMN t.cluster_id IS NULL; ALTER TABLE t ADD entrance geometry")
    command(conn)
    assert live.read_metadata(conn).highest_id == 3


def test_a_large_first_write_saves_its_metadata(conn, monkeypatch):
    monkeypatch.setattr("dbscan_db.postgis.write.copy_in.BATCH_ROWS", 2)
    jobs.add(conn, "j", "t", **NEAR)
    jobs.run(conn, "j")
    conn.execute("COMMENT ON COLUMN t.cluster_id IS 'From dbt'")
    assert jobs.run(conn, "j").written == 0


def test_rebuilt_table_with_empty_label_column_continues_ids(conn):
    jobs.add(conn, "j", "t", **NEAR)
    jobs.run(conn, "j")
    fill_table(conn, [0, 1], cluster_id=("int8", [None, None]))
    conn.execute("COMMENT ON COLUMN t.cluster_id IS 'From dbt'")
    jobs.run(conn, "j")
    assert read_column(conn) == [4, 4]


@pytest.mark.parametrize("into", [None, "labels"])
def test_other_data_under_the_name_of_an_output_is_not_overwritten(conn, into):
    jobs.add(conn, "j", "t", into=into, **NEAR)
    jobs.run(conn, "j")
    if into:
        conn.execute("DROP TABLE labels; CREATE TABLE labels AS SELECT id, 9 AS cluster_id FROM t")
    else:
        conn.execute("ALTER TABLE t DROP cluster_id; ALTER TABLE t ADD cluster_id int8 DEFAULT 9")
    with pytest.raises(InputError, match="has not marked as its own"):
        jobs.run(conn, "j")
    assert read_column(conn, table=into or "t") == [9] * 6


def test_names_identify_outputs_after_a_dump_is_restored(conn):
    jobs.add(conn, "j", "t", **NEAR)
    jobs.run(conn, "j")
    other_oids = """'{"table_oid": 1, "jobs_oid": 2}'"""
    conn.execute(f"UPDATE dbscan_db.jobs SET outputs = jsonb_build_array(outputs -> 0 || {other_oids})")
    conn.execute("COMMENT ON COLUMN t.cluster_id IS 'From dbt'")
    assert jobs.run(conn, "j").written == 0


@pytest.mark.parametrize("incremental", [False, True])
def test_a_job_keeps_its_geometry_column(conn, incremental):
    jobs.add(conn, "j", "t", incremental=incremental, **NEAR)
    conn.execute("ALTER TABLE t ADD entrance geometry DEFAULT 'SRID=32632;POINT(0 0)'")
    assert jobs.run(conn, "j").clusters == 3
    conn.execute("ALTER TABLE t DROP entrance; ALTER TABLE t RENAME geom TO shape")
    assert jobs.run(conn, "j").clusters == 3
    conn.execute("ALTER TABLE t ADD geom geometry DEFAULT 'SRID=32632;POINT(0 0)'")
    assert jobs.run(conn, "j").clusters == 3
    jobs.edit(conn, "j", features="id")
    assert jobs.run(conn, "j").clusters == 1


def test_an_edited_filter_is_never_repaired_from_the_old_state(conn):
    jobs.add(conn, "j", "t", where="id < 3", incremental=True, **NEAR)
    jobs.run(conn, "j")
    jobs.edit(conn, "j", where="id > 4")
    assert (jobs.run(conn, "j").why_full, read_column(conn)) == ("the options changed", [None] * 4 + [2, 2])


@pytest.fixture
def non_owner(conn, as_new_role):
    """A connection whose role owns the jobs, and may update t but not comment on it."""
    role, connection = as_new_role()
    conn.execute(f"CREATE SCHEMA dbscan_db AUTHORIZATION {role}; GRANT SELECT, UPDATE ON t TO {role}")
    conn.execute("ALTER TABLE t ADD cluster_id int8")
    return connection


def test_a_role_that_cannot_comment_needs_no_overwrite_and_reuses_no_id(conn, non_owner):
    jobs.add(non_owner, "j", "t", **NEAR)
    delete_highest_cluster(conn, non_owner)
    assert "overwrite" not in jobs.edit(non_owner, "j", eps=2).options
    conn.execute(NEW_CLUSTER)
    assert jobs.run(non_owner, "j").events.born == [4]


@pytest.mark.parametrize("replacement", ["column", "clustering"])
def test_a_role_that_cannot_comment_overwrites_only_what_it_wrote(conn, non_owner, replacement):
    dbscan_db.cluster(conn, "t", eps=5, min_points=2)
    jobs.add(non_owner, "j", "t", overwrite=True, **NEAR)
    assert [jobs.run(non_owner, "j").clusters for _ in range(2)] == [3, 3]
    if replacement == "column":
        conn.execute("ALTER TABLE t DROP cluster_id; ALTER TABLE t ADD cluster_id int8 DEFAULT 1")
    else:
        dbscan_db.cluster(conn, "t", eps=100, min_points=2)
    with pytest.raises(InputError, match="`overwrite"):
        jobs.run(non_owner, "j")
    assert read_column(conn) == [1] * 6


def add_failing_trigger(conn, event, condition="true", *, deferred=False):
    kind, timing = ("CONSTRAINT TRIGGER", "INITIALLY DEFERRED") if deferred else ("TRIGGER", "")
    conn.execute(
        "CREATE FUNCTION alert() RETURNS trigger LANGUAGE plpgsql AS "
        "$$BEGIN RAISE check_violation USING MESSAGE = 'no pager'; END$$; "
        f"CREATE {kind} alert AFTER {event} ON dbscan_db.runs {timing} "
        f"FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION alert(); "
        "ALTER TABLE dbscan_db.runs ENABLE ALWAYS TRIGGER alert"
    )


@pytest.mark.parametrize("deferred", [False, True])
def test_trigger_failure_after_commit_is_a_warning(conn, cli, deferred):
    jobs.add(conn, "j", "t", **NEAR)
    add_failing_trigger(conn, "UPDATE", "NEW.outcome = 'succeeded'", deferred=deferred)
    process = cli("job", "run", "j")
    assert (process.returncode, read_column(conn)) == (0, [1, 1, 2, 2, 3, 3])
    assert "no pager" in process.stdout + process.stderr
    assert (
        fetch_value(conn, "SELECT outcome FROM dbscan_db.runs WHERE finished_at IS NOT NULL") == "succeeded"
    )
    assert "no pager" in jobs.check(conn)["j"]
    assert fetch_value(conn, "SELECT tgenabled FROM pg_trigger WHERE tgname = 'alert'") == "A"


@pytest.mark.parametrize("deferred", [False, True])
def test_trigger_failure_before_commit_rolls_back_labels(conn, deferred):
    jobs.add(conn, "j", "t", into="labels", **NEAR)
    add_failing_trigger(conn, "UPDATE", deferred=deferred)
    with pytest.raises(Error, match="no pager"):
        jobs.run(conn, "j")
    assert fetch_value(conn, "SELECT to_regclass('labels')") is None
    assert conn.execute(
        "SELECT outcome, clusters, error LIKE '%no pager%' FROM dbscan_db.runs"
    ).fetchall() == [("failed", None, True)]


def test_trigger_failure_on_insert_prevents_the_run(conn):
    jobs.add(conn, "j", "t", into="labels", **NEAR)
    add_failing_trigger(conn, "INSERT")
    with pytest.raises(Error, match="no pager"):
        jobs.run(conn, "j")
    assert (jobs.history(conn, "j"), fetch_value(conn, "SELECT to_regclass('labels')")) == ([], None)


def test_a_failing_trigger_does_not_keep_a_killed_run_open(conn):
    jobs.add(conn, "j", "t", **NEAR)
    jobs.run(conn, "j")
    conn.execute("UPDATE dbscan_db.runs SET outcome = 'running'")
    add_failing_trigger(conn, "UPDATE", "NEW.outcome = 'interrupted'")
    jobs.run(conn, "j")
    assert [run.outcome for run in jobs.history(conn, "j")] == ["succeeded", "interrupted"]


def test_unrecorded_outcome_error_reports_published_labels(conn):
    jobs.add(conn, "j", "t", **NEAR)
    conn.execute("ALTER TABLE dbscan_db.runs ADD CHECK (outcome <> 'succeeded')")
    with pytest.raises(Error, match="labels of run 1 of j are published") as raised:
        jobs.run(conn, "j")
    assert (raised.value.exit_code, read_column(conn)) == (1, [1, 1, 2, 2, 3, 3])
