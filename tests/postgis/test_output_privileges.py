"""No role reads more through a new output table than from its source, unless it gets a GRANT on that table."""

import live
import psycopg
import pytest
from live import FAR, NEAR, fetch_value
from oracle import fill_table

import dbscan_db
from dbscan_db import InputError

WRITERS = {
    "into": lambda db: dbscan_db.cluster(db, "t", into="output", **NEAR),
    "summary": lambda db: dbscan_db.cluster(db, "t", summary="output", **NEAR),
    "hotspots": lambda db: dbscan_db.hotspots(db, "t", into="output", **NEAR),
    "predict": lambda db: dbscan_db.predict(db, "clustered", "t", new_into="output"),
}
ROW_SECURITY = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY tenant ON t USING (id < 3)"


@pytest.fixture
def reader(conn, as_new_role):
    """A role that reads the tables t and clustered, and by default privileges every later table."""
    name, connection = as_new_role()
    conn.execute(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {name}")
    fill_table(conn, live.POSITIONS)
    fill_table(conn, live.POSITIONS, table="clustered")
    dbscan_db.cluster(conn, "clustered", **NEAR)
    return name, connection


def count_visible_rows(connection):
    try:
        return fetch_value(connection, "SELECT count(*) FROM output")
    except psycopg.errors.InsufficientPrivilege:
        return 0


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("restriction", [ROW_SECURITY, "REVOKE ALL ON t FROM {role}"])
def test_default_privileges_do_not_expose_restricted_rows(conn, reader, caplog, kind, restriction):
    name, connection = reader
    conn.execute(restriction.format(role=name))
    WRITERS[kind](conn)
    assert count_visible_rows(connection) == 0

    (warning,) = [message for message in caplog.messages if "Default privileges" in message]
    conn.execute(warning.rpartition(": ")[2])
    WRITERS[kind](conn)
    assert count_visible_rows(connection) == count_visible_rows(conn) > 0


@pytest.mark.parametrize("kind", WRITERS)
def test_a_role_that_reads_the_whole_source_keeps_its_default_privileges(conn, reader, caplog, kind):
    WRITERS[kind](conn)
    assert count_visible_rows(reader[1]) == count_visible_rows(conn) > 0
    assert "Default privileges" not in caplog.text


@pytest.mark.parametrize(
    ("setup", "expected_count"),
    [
        ("REVOKE ALL ON t FROM {role}; GRANT SELECT (id) ON t TO {role}", 0),
        ("REVOKE ALL ON t FROM {role}; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC", 0),
        (ROW_SECURITY + "; ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO PUBLIC", 0),
        ("CREATE SCHEMA private; ALTER TABLE t SET SCHEMA private; SET search_path = public, private", 0),
        ("ALTER TABLE t RENAME TO u; CREATE VIEW t AS SELECT * FROM u WHERE current_user <> '{role}'", 0),
        (ROW_SECURITY + "; ALTER ROLE {role} BYPASSRLS", 7),
        (ROW_SECURITY + "; ALTER TABLE t OWNER TO {role}", 7),
        (ROW_SECURITY + "; ALTER TABLE t OWNER TO {role}, FORCE ROW LEVEL SECURITY", 0),
    ],
)
def test_output_visibility_follows_source_restriction(conn, reader, setup, expected_count):
    name, connection = reader
    conn.execute(setup.format(role=name))
    dbscan_db.cluster(conn, "t", key="id", into="output", **NEAR)
    assert count_visible_rows(connection) == expected_count


def test_a_member_does_not_inherit_bypassrls(conn, reader, as_new_role):
    group, (member, connection) = reader[0], as_new_role()
    conn.execute(f"{ROW_SECURITY}; ALTER ROLE {group} BYPASSRLS; GRANT {group} TO {member}")
    WRITERS["into"](conn)
    assert (fetch_value(connection, "SELECT count(*) FROM t"), count_visible_rows(connection)) == (2, 0)


@pytest.mark.parametrize(
    "write",
    [
        WRITERS["predict"],
        lambda db: dbscan_db.hotspots(db, "t", into="output", baseline="clustered", simulations=19, **NEAR),
    ],
    ids=["clustering", "baseline"],
)
def test_second_source_table_restricts_output(conn, reader, write):
    name, connection = reader
    conn.execute(f"REVOKE ALL ON clustered FROM {name}")
    write(conn)
    assert count_visible_rows(connection) == 0 < count_visible_rows(conn)


def test_pg_read_all_data_does_not_bypass_row_security(conn, reader, as_new_role):
    tenant, analyst = reader[0], as_new_role()[0]
    with conn.transaction(force_rollback=True):  # a membership would show in the server's other databases
        conn.execute(f"{ROW_SECURITY}; GRANT pg_read_all_data TO {analyst}")
        WRITERS["into"](conn)
        assert dbscan_db.cluster(conn, "t", into="output", **FAR).written == 4
        conn.execute(f"GRANT SELECT ON output TO {tenant}; SET LOCAL ROLE {analyst}")
        assert count_visible_rows(conn) == 0
        conn.execute(f"SET LOCAL ROLE {tenant}")
        assert count_visible_rows(conn) == 7


def test_the_ddl_for_a_published_table_revokes_default_privileges(conn, reader):
    conn.execute(f"{ROW_SECURITY}; CREATE PUBLICATION p FOR ALL TABLES")
    with pytest.raises(InputError, match="publication p") as refusal:
        WRITERS["into"](conn)
    conn.execute(str(refusal.value).rpartition(": ")[2])
    WRITERS["into"](conn)
    assert (count_visible_rows(reader[1]), count_visible_rows(conn)) == (0, 7)


def test_the_command_names_the_grant(conn, cli, reader):
    name, connection = reader
    conn.execute(ROW_SECURITY)
    result = cli("cluster", "t", *live.format_flags(NEAR), "--into", "labels", "--summary", "output")
    assert result.returncode == 0, result.stderr
    assert f"GRANT SELECT ON public.labels TO {name}" in result.stderr
    assert count_visible_rows(connection) == 0
