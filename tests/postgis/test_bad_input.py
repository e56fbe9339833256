"""Bad input to the real command gets one sentence with the cause and the fix, and changes nothing."""

import os
import re
import socket
import subprocess
import sys

import live
import psycopg
import pytest
from oracle import fill_table
from psycopg.conninfo import make_conninfo

import dbscan_db


@pytest.fixture(scope="module")
def tables(module_url):
    with psycopg.connect(module_url, autocommit=True) as conn:
        fill_table(conn, live.POSITIONS)
        fill_table(conn, [(0, 0)], 4326, table="lonlat")
        conn.execute(
            """CREATE TABLE twice AS SELECT id, geom, geom AS other FROM t; ALTER TABLE twice ADD PRIMARY KEY (id);
            CREATE TABLE keyless AS SELECT 1 AS id, geom FROM t;
            CREATE TABLE flat (id int PRIMARY KEY);
            CREATE FUNCTION wipe() RETURNS bool LANGUAGE sql AS 'DELETE FROM keyless; SELECT true'"""
        )
        yield conn


def assert_cli_rejects(conn, db, arguments, pattern):
    before = live.dump_database(conn)
    process = subprocess.run(
        [sys.executable, "-m", "dbscan_db", "cluster", *arguments, "--db", db],
        env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (2, "")
    assert re.fullmatch(r"Error: [^\n]+; [^\n]+\n", process.stderr)
    assert re.search(pattern, process.stderr)
    assert live.dump_database(conn) == before
    return process.stderr


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("lonlot --eps 1", r"no table public\.lonlot .* did you mean public\.lonlat"),
        ("twice --eps 1", r"several geometry columns \(geom, other\).*--geom"),
        ("keyless --eps 1", "no primary key.*ADD COLUMN row_id"),
        ("t --eps -1", "--eps"),
        ("t --eps nan", "--eps"),
        ("t", "add --eps"),
        ("t\udce9 --eps 1", "is not utf-8 text"),
    ],
)
def test_invalid_arguments_are_rejected(module_url, tables, arguments, pattern):
    assert_cli_rejects(tables, module_url, arguments.split(), pattern)


def test_missing_privilege_is_reported(module_url, tables):
    db = make_conninfo(module_url, options="-c role=pg_monitor")
    assert_cli_rejects(tables, db, ["t", "--eps", "1"], "permission denied for table t.*granted")


def test_missing_postgis_is_reported(url, conn):
    conn.execute("DROP EXTENSION postgis")
    assert_cli_rejects(conn, url, ["t", "--eps", "1"], "has no PostGIS; run CREATE EXTENSION postgis")


def test_connection_error_hides_password(tables):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        db = f"postgresql://ann:hunter2@127.0.0.1:{bound_socket.getsockname()[1]}/gis"
        assert "hunter2" not in assert_cli_rejects(
            tables, db, ["t", "--eps", "1"], "Cannot connect.*check --db"
        )


@pytest.mark.parametrize(
    "db",
    [
        "postgresql://ann:x@hunter2@localhost/gis",
        "postgresql://ann:hunter2/x@localhost/gis",
        "postgresql://ann:x?x@hunter2/x@localhost/gis",
        "postgresql://ann:%hunter2@localhost/gis",
        "mysql://ann:hunter2@localhost/gis",
    ],
)
def test_a_mistyped_address_does_not_show_its_password(db):
    with pytest.raises(dbscan_db.InputError, match="The database address") as caught:
        dbscan_db.cluster(db, "t", eps=1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"table": "flat"}, "no geometry column"),
        ({"table": "t_pkey"}, "not a table or a view"),
        ({"table": "a.b.c"}, "no table"),
        ({"table": ""}, "not a table name"),
        ({"table": "keyless", "key": "id"}, "has the value 1 more than once"),
        ({"geom": "id"}, "not a geometry column"),
        ({"key": "nothing"}, "no column nothing"),
        ({"column": "x" * 64}, "63 bytes"),
        ({"column": "xmin"}, "system column"),
        ({"into": "x" * 64}, "63 bytes"),
        ({"into": "nowhere.labels"}, "does not exist"),
        ({"where": "id"}, "`where` is not valid"),
        ({"where": "id = $1"}, "`where` is not valid"),
        ({"where": "true) OR (true"}, "`where` is not valid"),
        ({"where": "true; DROP TABLE keyless"}, "`where` is not valid"),
        ({"where": "true /*"}, "`where` is not valid"),
        ({"where": "wipe()"}, "filters may only read"),
        ({"where": "1 / (id - 3) > 0"}, "division by zero"),
    ],
)
def test_invalid_options_change_nothing(tables, options, pattern, caplog):
    before = live.dump_database(tables)
    with pytest.raises(dbscan_db.InputError, match=pattern):
        dbscan_db.cluster(tables, **{"table": "t", "eps": 1} | options)
    assert live.dump_database(tables) == before
    assert not [record for record in caplog.records if record.name.startswith("psycopg")]
