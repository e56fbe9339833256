"""A run writes only the requested outputs, and never loses user data."""

import json
import re

import live
import pytest
from live import FAR, NEAR, NEW, OLD, assert_refused, create_trigger, fetch_value
from oracle import fill_table, read_column

import dbscan_db
import dbscan_db.clustering.pipeline

CREATE_DEPENDENCIES = """ALTER TABLE t ADD kind int DEFAULT 100; CREATE TABLE zones AS SELECT 100 AS kind;
    CREATE VIEW named AS SELECT id, kind AS sort FROM t; CREATE VIEW zoning AS TABLE zones;
    ALTER TABLE t ADD twice int GENERATED ALWAYS AS (2 * kind) STORED;
    CREATE FUNCTION kinds() RETURNS int STABLE RETURN (SELECT max(kind) FROM zones)"""


def store_legacy_metadata(conn, target, comment):
    fields = json.loads(comment.partition(" ")[2])
    legacy = {name: fields[name] for name in fields if name not in ("labels", "columns")}
    conn.execute(f"COMMENT ON {target} IS 'dbscan_db: {json.dumps(legacy)}'")


def read_cluster_names(conn):
    return conn.execute("SELECT cluster_id, size, name FROM s ORDER BY 1").fetchall()


def create_named_summary(conn, **options):
    live.run_clustering(conn, summary="s", **options)
    conn.execute(
        "ALTER TABLE s ADD name text, ADD gid serial; UPDATE s SET name = 'Harbor' WHERE cluster_id = 2"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"column": "kind", "where": "kind = 100"},
        {"column": "kind", "predicate": "a.kind = b.kind"},
        {"column": "kind", "where": "twice = 200"},
        {"column": "kind", "where": "to_jsonb(t) ->> 'kind' = '100'"},
        {"column": "kind", "where": "id IN (SELECT id FROM named WHERE sort = 100)"},
        {"into": "zones", "where": "kind IN (SELECT kind FROM zones)"},
        {"into": "zones", "where": "EXISTS (SELECT FROM zoning)"},
        {"summary": "zones", "where": "kind = kinds()"},
    ],
)
def test_filter_input_is_rejected_as_output(conn, options):
    live.create_table(conn)
    conn.execute(CREATE_DEPENDENCIES)
    assert_refused(conn, "is read by `where`, `predicate`", overwrite=True, **options)


def test_generated_geometry_input_is_rejected_as_output(conn):
    conn.execute(
        "CREATE TABLE t (id int PRIMARY KEY, x int, geom geometry GENERATED ALWAYS AS (ST_Point(x, 0)) STORED)"
    )
    conn.execute("INSERT INTO t VALUES (1, 7)")
    assert_refused(conn, "generated column", column="x", overwrite=True)


@pytest.mark.parametrize(
    "where",
    ["to_jsonb(t) ? 'id'", "EXISTS (SELECT * FROM t u WHERE u.id = t.id)", "id IN (SELECT id FROM v)"],
)
def test_filter_may_reference_labels_only_indirectly(conn, where):
    live.run_clustering(conn)
    conn.execute("CREATE VIEW v AS TABLE t")
    dbscan_db.cluster(conn, "t", where=where, overwrite=True, **FAR)
    assert read_column(conn) == NEW
    assert_refused(conn, "is read by `where`", where="cluster_id = 1", overwrite=True)


@pytest.mark.parametrize("output", ["into", "summary"])
def test_a_dry_run_says_that_a_table_would_be_dropped(conn, cli, output):
    live.create_table(conn)
    conn.execute("CREATE TABLE u AS SELECT 'precious'")
    process = cli("cluster", "t", "--eps", "1", f"--{output}", "u", "--overwrite", "--dry-run")
    assert "would drop public.u" in process.stdout
    assert fetch_value(conn, "TABLE u") == "precious"


@pytest.mark.parametrize("shared", [{"summary": "s"}, {"role_column": "role"}])
@pytest.mark.parametrize("legacy", [False, True])
def test_an_output_belongs_to_one_clustering(conn, shared, legacy):
    live.run_clustering(conn, column="c1", **shared)
    if legacy and "summary" in shared:
        store_legacy_metadata(conn, "TABLE s", fetch_value(conn, "SELECT obj_description('s'::regclass)"))
    elif legacy:
        store_legacy_metadata(conn, "COLUMN t.role", live.read_comment(conn, "role"))
    assert_refused(conn, "belongs to.*labels.*`overwrite`", column="c2", **shared)
    dbscan_db.cluster(conn, "t", column="c2", **FAR)
    assert_refused(conn, "belongs to.*labels.*`overwrite`", column="c2", **shared)
    dbscan_db.cluster(conn, "t", column="c1", **FAR, **shared)
    dbscan_db.cluster(conn, "t", column="c2", overwrite=True, **FAR, **shared)
    assert_refused(conn, r"belongs to the labels in public\.t\.c2", column="c1", **shared)


def test_user_data_never_moves_to_another_cluster(conn):
    create_named_summary(conn)
    conn.execute("ALTER TABLE t DROP cluster_id")
    dbscan_db.cluster(conn, "t", summary="s", match="rows", **NEAR)
    assert read_cluster_names(conn) == [(2, 0, "Harbor"), (3, 3, None), (4, 3, None)]
    dbscan_db.cluster(conn, "t", column="other", **NEAR)
    dbscan_db.cluster(conn, "t", column="other", summary="s", overwrite=True, **NEAR)
    assert read_cluster_names(conn) == [(1, 3, None), (2, 3, None)]


@pytest.mark.parametrize(
    "reset_statement", ["ALTER TABLE t DROP cluster_id", "UPDATE t SET cluster_id = NULL"]
)
def test_referenced_cluster_id_is_never_reissued(conn, reset_statement):
    live.run_clustering(conn, summary="s")
    conn.execute("INSERT INTO s (cluster_id, size) VALUES (3, 0)")
    conn.execute("CREATE TABLE notes (zone bigint REFERENCES s); INSERT INTO notes VALUES (2), (3)")
    conn.execute(reset_statement)
    dbscan_db.cluster(conn, "t", summary="s", match="rows", **NEAR)
    assert read_column(conn) == [4, 4, 4, 5, 5, 5, None]


@pytest.mark.parametrize("batch_size", [2, 100])
def test_a_trigger_that_is_made_during_the_read_is_not_fired(url, conn, monkeypatch, batch_size):
    live.create_table(conn)
    find = dbscan_db.clustering.pipeline.find_clusters

    def create_trigger_then_find(*arguments):
        create_trigger(conn, "RETURN NEW", name="touch")
        return find(*arguments)

    monkeypatch.setattr("dbscan_db.postgis.write.copy_in.BATCH_ROWS", batch_size)
    with monkeypatch.context() as patch:
        patch.setattr(dbscan_db.clustering.pipeline, "find_clusters", create_trigger_then_find)
        with pytest.raises(dbscan_db.InputError, match="trigger touch"):
            dbscan_db.cluster(url, "t", **NEAR)
    assert_refused(conn, "trigger touch")


def test_names_follow_labels_that_were_renamed(conn):
    create_named_summary(conn)
    conn.execute("ALTER TABLE t RENAME cluster_id TO zone")
    dbscan_db.cluster(conn, "t", column="zone", summary="s", overwrite=True, **NEAR)
    assert read_cluster_names(conn) == [(1, 3, None), (2, 3, "Harbor")]


@pytest.mark.parametrize(("edit", "eps"), [("SELECT", 0.001), ("DELETE FROM t", 1)])
def test_row_with_user_data_is_retained_after_cluster_ends(conn, edit, eps):
    create_named_summary(conn)
    conn.execute(edit)
    for _ in range(2):
        dbscan_db.cluster(conn, "t", summary="s", eps=eps, min_points=2)
        assert read_cluster_names(conn) == [(2, 0, "Harbor")]
    assert fetch_value(conn, "SELECT ST_X(center) FROM s") == 51
    conn.execute("UPDATE s SET name = NULL")
    dbscan_db.cluster(conn, "t", summary="s", eps=eps, min_points=2)
    assert read_cluster_names(conn) == []


def test_referenced_row_is_retained_after_cluster_ends(conn):
    live.run_clustering(conn, summary="s")
    conn.execute(
        "CREATE TABLE notes (zone bigint REFERENCES s ON DELETE CASCADE); INSERT INTO notes VALUES (2)"
    )
    dbscan_db.cluster(conn, "t", summary="s", **FAR)
    assert conn.execute("SELECT cluster_id, size FROM s JOIN notes ON zone = cluster_id").fetchall() == [
        (2, 0)
    ]


def test_user_columns_survive_summary_schema_change(conn):
    create_named_summary(conn)
    for options in ({"weight": "id", "min_weight": 1}, {}):
        assert_refused(conn, "does not have the columns.*`overwrite`", summary="s", **options)
        assert not dbscan_db.cluster(conn, "t", summary="s", overwrite=True, **NEAR, **options).dropped
        assert read_cluster_names(conn) == [(1, 3, None), (2, 3, "Harbor")]
        assert ("weight" in dbscan_db.summary(conn, "s")[0]) == bool(options)
    conn.execute("ALTER TABLE s ADD weight float8 DEFAULT 70")
    dbscan_db.cluster(conn, "t", summary="s", **NEAR)
    assert_refused(conn, "data of its own in weight", summary="s", weight="id", min_weight=1)


def test_user_columns_survive_in_label_table(conn):
    live.run_clustering(conn, into="labels")
    conn.execute("ALTER TABLE labels ADD note text; UPDATE labels SET note = 'seen' WHERE id = 1")
    conn.execute("DELETE FROM t WHERE id < 3")
    assert [dbscan_db.cluster(conn, "t", into="labels", **NEAR).written for _ in range(2)] == [3, 0]
    dbscan_db.cluster(conn, "t", into="labels", method="hdbscan", min_points=2, overwrite=True)
    assert read_column(conn, "id", "labels") == [1, 3, 4, 5, 6, 7]
    assert conn.execute("TABLE labels ORDER BY id").fetchone() == (1, None, None, "seen", None)


@pytest.mark.parametrize(
    "usage_ddl",
    [
        "COMMENT ON COLUMN t.cluster_id IS 'The compute cluster'",
        "ALTER TABLE t ADD FOREIGN KEY (cluster_id) REFERENCES t",
        "ALTER TABLE t ALTER cluster_id SET DEFAULT 1",
    ],
)
def test_empty_application_column_requires_overwrite(conn, usage_ddl):
    fill_table(conn, live.POSITIONS, cluster_id=("int", [None] * 7))
    conn.execute(usage_ddl)
    assert_refused(conn, "the application's own.*`overwrite`")
    dbscan_db.cluster(conn, "t", overwrite=True, **NEAR)
    dbscan_db.cluster(conn, "t", **FAR)
    assert read_column(conn) == NEW


def test_first_write_requires_fire_triggers(conn, caplog):
    live.create_table(conn)
    conn.execute("ALTER TABLE t ADD edits int DEFAULT 0")
    create_trigger(conn, "NEW.edits = OLD.edits + 1; RETURN NEW", name="touch")
    assert_refused(conn, "trigger touch.*`into`.*`fire_triggers`", overwrite=True)
    assert dbscan_db.cluster(conn, "t", dry_run=True, **NEAR).triggers == ["touch"]
    assert "fire_triggers" in caplog.text
    dbscan_db.cluster(conn, "t", fire_triggers=True, **NEAR)
    dbscan_db.cluster(conn, "t", **FAR)
    assert (read_column(conn), read_column(conn, "edits")) == (NEW, [1, 1, 1, 2, 2, 2, 1])


def test_job_triggers_are_not_reported_as_application_triggers(url, conn):
    live.create_table(conn)
    dbscan_db.jobs.add(url, "j", "t", incremental=True, column="tracked", **NEAR)
    dbscan_db.jobs.run(url, "j")
    assert fetch_value(conn, "SELECT count(*) FROM pg_trigger WHERE tgrelid = 't'::regclass")
    assert dbscan_db.cluster(conn, "t", **NEAR).triggers == []


def test_roles_and_measures_never_contradict_their_labels(conn):
    live.create_table(conn)
    dbscan_db.cluster(conn, "t", method="hdbscan", min_points=2, role_column="r1", strength_column="strength")
    assert None not in read_column(conn, "strength")
    dbscan_db.cluster(conn, "t", eps=1, min_points=2, role_column="r2")
    assert read_column(conn, "r1") == read_column(conn, "r2") == ["core"] * 6 + ["noise"]
    assert read_column(conn, "strength") == [None] * 7
    dbscan_db.cluster(conn, "t", eps=0.1, min_points=2)
    assert read_column(conn, "r1") == read_column(conn, "r2") == ["noise"] * 7
    assert live.read_metadata(conn).options["role_column"] == "r1"


def test_stale_roles_with_legacy_metadata_are_updated(conn):
    live.run_clustering(conn, role_column="role", where="id < 3")
    legacy = live.read_comment(conn, "role")
    conn.execute("COMMENT ON COLUMN t.role IS NULL")
    dbscan_db.cluster(conn, "t", overwrite=True, **NEAR)
    store_legacy_metadata(conn, "COLUMN t.role", legacy)
    dbscan_db.cluster(conn, "t", **NEAR)
    assert read_column(conn, "role") == ["core"] * 6 + ["noise"]


@pytest.mark.parametrize("identifier", ['"My Label"', "My Label"])
def test_quoted_and_unquoted_names_are_equivalent(conn, identifier):
    live.create_table(conn)
    for options, labels in [(NEAR, OLD), (FAR, NEW)]:
        dbscan_db.cluster(conn, "t", column=identifier, summary=identifier, role_column='"a""b"', **options)
        assert read_column(conn, '"My Label"') == labels
    assert (
        fetch_value(conn, 'SELECT sum(size) FROM "My Label"')
        == fetch_value(conn, 'SELECT count("a""b") FROM t')
        == 7
    )


def test_the_clusters_of_a_summary_can_be_clustered(conn, tmp_path):
    live.run_clustering(conn, summary="s")
    for eps, labels in [(1, [None, None]), (100, [1, 1])]:
        dbscan_db.cluster(conn, "s", geom="center", eps=eps, min_points=2, into="regions")
        rows = conn.execute("SELECT source_cluster_id, cluster_id FROM regions ORDER BY 1").fetchall()
        assert rows == list(zip([1, 2], labels, strict=True))
    conn.execute("CREATE TABLE u AS TABLE t; ALTER TABLE u ADD PRIMARY KEY (id), DROP cluster_id")
    dbscan_db.predict(conn, "s", "u", into="regions")
    assert read_column(conn, table="u") == NEW
    dbscan_db.export(conn, "s", tmp_path / "s.csv", into="regions", geom="center")
    assert len((tmp_path / "s.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("output", [{"new_column": "c"}, {"new_into": "c"}])
@pytest.mark.parametrize("key", ["int", "text"])
def test_predictions_for_other_rows_are_added(conn, output, key):
    live.create_table(conn)
    conn.execute(f"ALTER TABLE t ALTER id TYPE {key}")
    dbscan_db.cluster(conn, "t", **NEAR)
    for where, extra_options in [("id = '1'", {}), ("id = '4'", {}), ("id = '5'", {"overwrite": True})]:
        assert dbscan_db.predict(conn, "t", "t", new_where=where, **output, **extra_options).written == 1
    labels = read_column(conn, "c") if "new_column" in output else read_column(conn, table="c")
    assert list(filter(None, labels)) == [1, 2, 2]


def test_predictions_of_two_clusterings_are_not_mixed(conn):
    live.run_clustering(conn)
    dbscan_db.cluster(conn, "t", column="wide", **FAR)
    dbscan_db.predict(conn, "t", "t", new_where="id = 4", new_column="c")
    other = {"column": "wide", "new_where": "id = 1", "new_column": "c"}
    with pytest.raises(dbscan_db.InputError, match=re.escape("another `new_where`")):
        dbscan_db.predict(conn, "t", "t", **other)
    dbscan_db.predict(conn, "t", "t", overwrite=True, **other)
    assert read_column(conn, "c") == [1] + [None] * 6
