"""Only the requested output is written, for every kind of table and every level of privilege."""

import json

import live
import pytest
from live import FAR, NEAR, NEW, OLD, assert_refused, create_trigger, fetch_value
from oracle import fill_table, read_column
from psycopg.sql import SQL, Identifier

import dbscan_db
from dbscan_db import Error
from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.engine.request import Request
from dbscan_db.postgis.connect.database import open_session

ROLES = ["border", "core", "border", "border", "core", "border", "noise"]


@pytest.mark.parametrize("output", [{}, {"role_column": "role"}, {"into": "labels"}])
def test_only_changed_rows_are_written(conn, output):
    live.run_clustering(conn, **output)
    table = output.get("into", "t")
    versions = read_column(conn, "xmin", table)
    catalog = fetch_value(conn, "SELECT max(xmin::text::int8) FROM pg_description")
    assert dbscan_db.cluster(conn, "t", **NEAR, **output).written == 0
    assert read_column(conn, "xmin", table) == versions
    assert fetch_value(conn, "SELECT max(xmin::text::int8) FROM pg_description") == catalog
    assert dbscan_db.cluster(conn, "t", **FAR, **output).written == 4
    unchanged = [a == b for a, b in zip(versions, read_column(conn, "xmin", table), strict=True)]
    assert unchanged == [True] * 3 + [False] * 4


def test_roles_can_be_added_later_and_follow_the_filter(conn):
    live.run_clustering(conn)
    options = {"eps": 1, "min_points": 3, "role_column": "Part"}
    dbscan_db.cluster(conn, "t", **options)
    assert (read_column(conn), read_column(conn, '"Part"')) == (OLD, ROLES)
    conn.execute("UPDATE t SET geom = NULL WHERE id = 7")
    dbscan_db.cluster(conn, "t", where="id > 3", overwrite=True, **options)
    assert read_column(conn) == [None] * 3 + OLD[3:]
    assert read_column(conn, '"Part"') == [None] * 3 + ROLES[3:6] + ["skipped"]


@pytest.mark.parametrize("output", [{}, {"column": "fresh"}, {"into": "fresh"}])
def test_a_dry_run_counts_rows_and_changes_nothing(conn, output):
    live.run_clustering(conn)
    before = live.dump_database(conn)
    result = dbscan_db.cluster(conn, "t", dry_run=True, **FAR, **output)
    assert live.dump_database(conn) == before
    assert result.written == dbscan_db.cluster(conn, "t", **FAR, **output).written == (7 if output else 4)


def test_a_dry_run_names_the_triggers_that_would_fire(conn):
    live.run_clustering(conn)
    events = {"always": "", "on_label": " OF cluster_id", "on_geom": " OF geom", "disabled": ""}
    for name, columns in events.items():
        create_trigger(conn, "RAISE 'fired'", events=f"AFTER UPDATE{columns}", name=name)
    create_trigger(conn, "RAISE 'fired'", events="AFTER INSERT", name="on_insert")
    conn.execute("ALTER TABLE t DISABLE TRIGGER disabled")
    assert dbscan_db.cluster(conn, "t", dry_run=True, **FAR).triggers == ["always", "on_label"]
    assert dbscan_db.cluster(conn, "t", dry_run=True, **NEAR).triggers == []


def test_metadata_preserves_comment_text_and_omits_sql(conn):
    fill_table(conn, live.POSITIONS, cluster_id=("int", [None] * 7))
    conn.execute(r"COMMENT ON COLUMN t.cluster_id IS E'Ann''s\n\\ zones'")
    for options in (NEAR, FAR):
        dbscan_db.cluster(conn, "t", where="'secret' <> id::text", overwrite=options is NEAR, **options)
    *user_lines, line = live.read_comment(conn).split("\n")
    assert user_lines == ["Ann's", "\\ zones"]
    assert "secret" not in line
    metadata = json.loads(line.removeprefix("dbscan_db: "))
    assert metadata | {"options": metadata["options"]["eps"]} == {
        "format": 1,
        "table": "public.t",
        "column": "cluster_id",
        "holds": "labels",
        "source": "public.t",
        "options": "100",
        "highest_id": 2,
        "job": None,
        "complete": True,
        "counts": {"core": 7, "border": 0, "noise": 0, "skipped": 0},
        "filter_kind": "fixed",
    }


@pytest.mark.parametrize(
    ("setup", "options", "message"),
    [
        ("COMMENT ON COLUMN t.cluster_id IS NULL", {}, "not marked as its own"),
        ("COMMENT ON COLUMN t.cluster_id IS 'dbscan_db: {\"format\": 1}'", {}, "not marked as its own"),
        (
            "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t",
            {"table": "u"},
            "not marked as its own",
        ),
        ("ALTER TABLE t RENAME cluster_id TO saved", {"column": "saved"}, "not marked as its own"),
        ("ALTER TABLE t ADD role text DEFAULT 'boss'", {"role_column": "role"}, "not marked as its own"),
        ("CREATE TABLE u AS SELECT 'precious'", {"into": "u"}, "not marked as its own"),
        ("CREATE TABLE u (plan text)", {"into": "u"}, "does not have the columns"),
        ("SELECT", {"where": "id > 0"}, "another `where`"),
    ],
)
def test_unmanaged_output_requires_overwrite(conn, setup, options, message):
    live.run_clustering(conn)
    conn.execute(setup)
    assert_refused(conn, f"{message}.*`overwrite`", **options)
    options = {"table": "t"} | FAR | options
    dbscan_db.cluster(conn, overwrite=True, **options)
    assert dbscan_db.cluster(conn, **options).written == 0
    labels = read_column(conn, options.get("column", "cluster_id"), options.get("into", options["table"]))
    assert len(set(labels)) == 1


def test_labels_of_another_table_require_overwrite(conn):
    live.run_clustering(conn, into="labels")
    fill_table(conn, [0], table="u")
    assert_refused(conn, r"holds the labels of public\.t", "u", into="labels")


def test_newer_metadata_format_is_rejected(conn):
    live.run_clustering(conn)
    conn.execute("""COMMENT ON COLUMN t.cluster_id IS 'dbscan_db: {"format": 2}'""")
    assert_refused(conn, "newer dbscan_db")


def test_failed_overwrite_stores_no_metadata(conn):
    fill_table(conn, live.POSITIONS, cluster_id=("int", [99] * 7))
    create_trigger(conn, "RETURN NULL")
    with pytest.raises(Error, match="canceled"):
        dbscan_db.cluster(conn, "t", role_column="role", overwrite=True, fire_triggers=True, **NEAR)
    assert_refused(conn, "not marked as its own")


@pytest.mark.parametrize(
    ("setup", "options", "message"),
    [
        ("SELECT", {"column": "id"}, "is a key or an input"),
        ("SELECT", {"column": "geom"}, "is a key or an input"),
        ("SELECT", {"role_column": "cluster_id"}, "same column"),
        ("SELECT", {"into": "t"}, "holds the rows being clustered"),
        (
            "CREATE VIEW v AS TABLE t",
            {"table": "v", "key": "id", "into": "t"},
            "holds the rows being clustered",
        ),
        ("CREATE TABLE u () INHERITS (t)", {"into": "u"}, "holds the rows being clustered"),
        ("CREATE VIEW v AS SELECT 1", {"into": "v"}, "not a plain table"),
        ("CREATE TABLE u (a int); CREATE VIEW v AS TABLE u", {"into": "u"}, "view v depends on table u"),
        ("ALTER TABLE t ADD cluster_id text", {}, "cannot hold labels"),
        ("ALTER TABLE t ADD cluster_id int NOT NULL DEFAULT 0", {}, "cannot hold labels"),
        ("ALTER TABLE t ADD cluster_id int GENERATED ALWAYS AS (id) STORED", {}, "cannot hold labels"),
        ("CREATE TABLE u (cluster_id bigint) INHERITS (t)", {}, r"u\.cluster_id would become part"),
        ("CREATE RULE r AS ON UPDATE TO t DO INSTEAD NOTHING", {}, "A rule rewrites"),
        ("CREATE PUBLICATION p FOR TABLE t", {}, "publication p.*ADD COLUMN"),
        ("CREATE PUBLICATION p FOR ALL TABLES", {}, "publication p.*ADD COLUMN"),
        (
            "ALTER TABLE t ADD cluster_id int, REPLICA IDENTITY NOTHING; CREATE PUBLICATION p FOR TABLE t",
            {},
            "set REPLICA IDENTITY",
        ),
        ("ALTER TABLE t ADD cluster_id int, ADD CHECK (id < 5) NOT VALID", {}, "violates check constraint"),
        ("CREATE TABLE u () INHERITS (t); INSERT INTO u TABLE t", {}, "more than once"),
    ],
)
def test_invalid_output_is_rejected_despite_overwrite(conn, setup, options, message):
    live.create_table(conn)
    conn.execute(setup)
    assert_refused(conn, message, overwrite=True, **options)


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
@pytest.mark.parametrize("body", ["RETURN NULL", "NEW.cluster_id = OLD.cluster_id; RETURN NEW"])
def test_a_trigger_that_cancels_or_alters_one_write_undoes_all(conn, output, body):
    live.run_clustering(conn, **output)
    create_trigger(conn, f"IF NEW.id <> 6 THEN RETURN NEW; END IF; {body}", output.get("into", "t"))
    assert_refused(conn, "canceled or altered the write", kind=Error, **output)


@pytest.mark.parametrize("key", ["int", "text"])
def test_into_is_refreshed_in_place(conn, as_new_role, key):
    name, role_connection = as_new_role()
    live.create_table(conn)
    conn.execute(f"ALTER TABLE t ALTER id TYPE {key}")
    dbscan_db.cluster(conn, "t", into="labels", **NEAR)
    conn.execute(f"GRANT SELECT ON labels TO {name}; CREATE VIEW seen AS TABLE labels")
    conn.execute("DELETE FROM t WHERE id = '1'; INSERT INTO t VALUES ('8')")
    assert dbscan_db.cluster(conn, "t", into="labels", overwrite=True, **FAR).written == 5
    assert read_column(role_connection, "id::int", "labels") == [2, 3, 4, 5, 6, 7, 8]
    assert read_column(conn, table="seen") == [2] * 6 + [None]
    assert read_column(conn, "role", "seen") == ["core"] * 6 + ["skipped"]


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_views_work_with_into(conn, kind):
    live.create_table(conn)
    conn.execute(f"CREATE {kind} v AS SELECT id, t.geom FROM t JOIN t other USING (id)")
    assert_refused(conn, "`key`", "v", into="labels")
    assert_refused(conn, "view and cannot take a label column.*`into`", "v", key="id")
    dbscan_db.cluster(conn, "v", key="id", into="labels", **NEAR)
    assert read_column(conn, table="labels") == OLD


def test_foreign_table_is_rejected_as_output(conn):
    live.create_table(conn)
    conn.execute(
        """CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w;
        CREATE FOREIGN TABLE f (id int, geom geometry(Point, 32632)) SERVER s"""
    )
    assert_refused(conn, "foreign table.*`into`", "f", key="id")
    assert_refused(conn, "not a plain table", into="f", overwrite=True)


def test_partitioned_table_is_labeled_through_its_parent(conn):
    live.create_table(conn)
    conn.execute(
        """CREATE TABLE p (id int PRIMARY KEY, geom geometry) PARTITION BY HASH (id);
        CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO p TABLE t"""
    )
    assert_refused(conn, "is a partition", "p0")
    create_trigger(conn, "RETURN NEW", "p1")
    for options, labels in [(NEAR, OLD), (FAR, NEW)]:
        assert dbscan_db.cluster(conn, "p", fire_triggers=True, **options).triggers == ["meddle"]
        assert read_column(conn, table="p") == labels


@pytest.mark.parametrize(
    ("columns", "key"),
    [
        ("md5(id::text)::uuid AS a", "a"),
        ("repeat('é', id) AS a", "a"),
        ("id / 3 AS a, date '2020-01-01' + id % 3 AS b", "a, b"),
        ("id / 3.0 AS a", "a"),
        ("int4send(id) AS a", "a"),
        ("id::text::elsewhere.citext AS a", "a"),
    ],
)
def test_keys_of_any_type(conn, columns, key):
    live.create_table(conn)
    conn.execute("CREATE SCHEMA elsewhere; CREATE EXTENSION citext SCHEMA elsewhere")
    conn.execute(f"CREATE TABLE k AS SELECT {columns}, * FROM t; ALTER TABLE k ADD PRIMARY KEY ({key})")
    for options, clusters in [(NEAR, 2), (FAR, 1)]:
        dbscan_db.cluster(conn, "k", **options)
        dbscan_db.cluster(conn, "k", into="labels", **options)
        labels = read_column(conn, table="k")
        assert len(set(labels[:3])) == len(set(labels[3:6])) == 1
        assert len(set(labels) - {None}) == clusters
        assert read_column(conn, "l.cluster_id", f"k JOIN labels l USING ({key})") == labels


@pytest.mark.parametrize(
    ("kind", "index"), [("text", ""), ("text", 'COLLATE "POSIX"'), ("elsewhere.citext", "")]
)
def test_the_write_never_scans_the_table_once_for_each_row(conn, kind, index):
    count = 300
    fill_table(conn, range(count), cluster_id=("int", [None] * count))
    conn.execute(
        f"""CREATE SCHEMA elsewhere; CREATE EXTENSION citext SCHEMA elsewhere;
        ALTER TABLE t DROP CONSTRAINT t_pkey, ALTER id TYPE {kind} USING id::text; CREATE UNIQUE INDEX ON t (id {index});
        LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on;
        SET auto_explain.log_level = warning"""
    )
    plans = []
    conn.add_notice_handler(lambda notice: plans.append(notice.message_primary))
    with open_session(conn) as session:
        session.local_settings["client_min_messages"] = "warning"
        run = ClusterRun(session, "t", Request.from_options(**NEAR))
        run.publish_labels(*run.compute_labels())
    (plan,) = [plan for plan in plans if "WITH written" in plan]
    assert "Removed by Join Filter" not in plan
    assert ("Index Cond" in plan) == ((kind, index) == ("text", ""))


@pytest.mark.parametrize("special_name", ["a \"b\" 'c' %s %(d)s :e $1 {f} \\ ; é.g", "Select"])
def test_identifiers_with_special_characters(conn, special_name):
    live.create_table(conn)
    names = {part: Identifier(f"{special_name}{part}") for part in "stkgcri"}
    conn.execute(
        SQL(
            """CREATE SCHEMA {s}; CREATE TABLE {s}.{t} AS SELECT id, id AS {k}, geom AS {g} FROM t;
            ALTER TABLE {s}.{t} ADD PRIMARY KEY ({k}); CREATE INDEX ON {s}.{t} USING gist ({g})"""
        ).format(**names)
    )
    table, into = (SQL("{}.{}").format(names["s"], names[part]).as_string() for part in "ti")
    for options, labels in [(NEAR, OLD), (FAR, NEW)]:
        options = options | {"where": f"{names['k'].as_string()} % 100 > 0 -- {special_name}"}
        dbscan_db.cluster(conn, table, column=f"{special_name}c", role_column=f"{special_name}r", **options)
        dbscan_db.cluster(conn, table, into=into, strategy="index", **options)
        assert read_column(conn, names["c"].as_string(), table) == labels
        assert read_column(conn, table=f"{table} NATURAL JOIN {into}") == labels


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_postgis_outside_the_search_path(conn, strategy):
    conn.execute('DROP EXTENSION postgis; CREATE SCHEMA "Geo"; CREATE EXTENSION postgis SCHEMA "Geo"')
    fill_table(conn, [x / 1e5 for x in live.POSITIONS], 4326, kind='"Geo".geometry')
    for eps, labels in [("2m", OLD), ("200m", NEW)]:
        dbscan_db.cluster(conn, "t", eps=eps, min_points=2, strategy=strategy)
        assert read_column(conn) == labels


@pytest.mark.parametrize("readable", ["SELECT", "SELECT (id, geom, cluster_id)"])
def test_a_role_that_can_only_select_and_update(conn, as_new_role, readable):
    name, role_connection = as_new_role()
    fill_table(conn, live.POSITIONS, cluster_id=("int", [None] * 7))
    conn.execute(f"GRANT {readable} ON t TO {name}")
    assert_refused(conn, "permission denied", db=role_connection, dry_run=True)
    assert_refused(
        conn, "have the owner run: ALTER TABLE public.t ADD COLUMN", db=role_connection, column="other"
    )
    conn.execute(f"GRANT UPDATE (cluster_id) ON t TO {name}")
    dbscan_db.cluster(role_connection, "t", **NEAR)
    assert (read_column(conn), live.read_comment(conn)) == (OLD, None)
    assert_refused(conn, "`overwrite`", db=role_connection)
    assert dbscan_db.cluster(role_connection, "t", overwrite=True, **NEAR).written == 0
    dbscan_db.cluster(role_connection, "t", overwrite=True, **FAR)
    assert read_column(conn) == NEW


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
def test_non_owner_cannot_silently_make_metadata_stale(conn, as_new_role, caplog, output):
    name, role_connection = as_new_role()
    live.run_clustering(conn, **output)
    conn.execute(
        f"GRANT ALL ON t, {output.get('into', 't')} TO {name}; UPDATE t SET geom = NULL WHERE id = 1"
    )
    assert dbscan_db.cluster(role_connection, "t", **NEAR, **output).written == 1
    assert_refused(conn, "marked with other options.*`overwrite`", db=role_connection, **output)
    assert "Only its owner" not in caplog.text
    assert dbscan_db.cluster(role_connection, "t", overwrite=True, **FAR, **output).clusters == 1
    assert "Only its owner" in caplog.text


def test_a_read_only_table_works_with_into(conn, as_new_role):
    name, role_connection = as_new_role()
    live.create_table(conn)
    conn.execute(f"GRANT SELECT ON t TO {name}; CREATE SCHEMA mine AUTHORIZATION {name}")
    conn.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert_refused(conn, "does not let this role create tables", db=role_connection, into="labels")
    for options, labels in [(NEAR, OLD), (FAR, NEW)]:
        dbscan_db.cluster(role_connection, "t", into="mine.labels", **options)
        assert read_column(conn, table="mine.labels") == labels


def test_an_owner_without_temporary_tables_changes_nothing(conn, as_new_role):
    name, role_connection = as_new_role()
    live.create_table(conn)
    conn.execute("ALTER TABLE t ALTER id TYPE numeric")
    conn.execute(f"ALTER TABLE t OWNER TO {name}; REVOKE TEMP ON DATABASE {conn.info.dbname} FROM PUBLIC")
    assert_refused(conn, "permission denied to create temporary tables", db=role_connection)


def test_rows_hidden_by_a_policy_are_refused(conn, as_new_role):
    name, role_connection = as_new_role()
    live.run_clustering(conn)
    conn.execute(
        f"""ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id < 5); GRANT ALL ON t TO {name};
        CREATE VIEW v AS TABLE t; ALTER VIEW v OWNER TO {name}; GRANT CREATE ON SCHEMA public TO {name}"""
    )
    assert_refused(conn, "Row-level security.*BYPASSRLS", db=role_connection)
    assert_refused(conn, "row-level security.*BYPASSRLS", "v", db=role_connection, key="id", into="labels")
    conn.execute(f"ALTER TABLE t OWNER TO {name}, FORCE ROW LEVEL SECURITY")
    assert_refused(conn, "Row-level security.*FORCE", db=role_connection)
    conn.execute("ALTER TABLE t NO FORCE ROW LEVEL SECURITY")
    dbscan_db.cluster(role_connection, "t", **FAR)
    assert read_column(conn) == NEW


def test_a_trigger_may_write_to_a_table_with_a_policy(conn, as_new_role):
    name, role_connection = as_new_role()
    live.run_clustering(conn)
    conn.execute(
        f"""CREATE TABLE audit (id int); ALTER TABLE audit ENABLE ROW LEVEL SECURITY;
        CREATE POLICY anyone ON audit USING (true); GRANT ALL ON t, audit TO {name}"""
    )
    create_trigger(conn, "INSERT INTO audit VALUES (NEW.id); RETURN NEW")
    dbscan_db.cluster(role_connection, "t", overwrite=True, **FAR)
    assert read_column(conn, "id", "audit") == [4, 5, 6, 7]
