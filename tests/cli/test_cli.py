"""The output of the cluster command on stdout and stderr."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import live
from live import FAR, NEAR, OLD, format_flags
from oracle import read_column
from psycopg.conninfo import conninfo_to_dict, make_conninfo


def test_the_result_names_the_database_but_not_the_password(url, conn, cli):
    live.create_table(conn)
    password = conninfo_to_dict(url).get("password", "hunter2")
    process = cli("cluster", "t", *format_flags(NEAR), "--db", make_conninfo(url, password=password))
    assert process.returncode == 0
    assert "2 clusters in 7 rows of public.t" in process.stdout
    assert conn.info.dbname in process.stdout
    assert password not in process.stdout + process.stderr
    assert read_column(conn) == OLD


def test_stdout_contains_only_json(conn, cli):
    live.run_clustering(conn)
    process = cli("cluster", "t", *format_flags(FAR), "--json")
    result = json.loads(process.stdout)
    counts = {"rows": 7, "clusters": 1, "core": 7, "border": 0, "noise": 0, "skipped": 0, "written": 4}
    assert result.items() >= (counts | {"strategy": "block"}).items()
    assert result["seconds"] > 0
    assert "one cluster" in process.stderr
    assert "\x1b" not in process.stderr


def test_a_dry_run_shows_rows_and_triggers(conn, cli):
    live.run_clustering(conn)
    live.block_at_row(conn)
    process = cli("cluster", "t", *format_flags(FAR), "--dry-run")
    assert "would write 4 rows to public.t.cluster_id" in process.stdout
    assert "would fire gate" in process.stdout
    assert read_column(conn) == OLD


def test_libpq_variables_name_the_database(url, conn, cli):
    live.create_table(conn)
    names = {"dbname": "PGDATABASE"}
    variables = {names.get(name, f"PG{name.upper()}"): value for name, value in conninfo_to_dict(url).items()}
    assert cli("cluster", "t", *format_flags(NEAR), env=variables | {"DBSCAN_DB_URL": ""}).returncode == 0
    assert read_column(conn) == OLD


def test_terminal_shows_progress_bar_and_restores_cursor(url, conn):
    live.run_clustering(conn)
    live.block_at_row(conn)
    master_fd, slave_fd = pty.openpty()
    output = b""
    with live.hold_transaction(url):
        process = subprocess.Popen(
            [sys.executable, "-m", "dbscan_db", "cluster", "t", *format_flags(FAR), "--json", "--db", url],
            env=os.environ | {"TERM": "xterm"},
            stdout=subprocess.PIPE,
            stderr=slave_fd,
        )
        os.close(slave_fd)
        while b"Writing 4 rows" not in output:
            output += (chunk := os.read(master_fd, 4096))
            assert chunk
    with suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(master_fd, 4096):
            output += chunk
    os.close(master_fd)
    assert json.loads(process.communicate()[0])["written"] == 4
    assert output.rindex(b"\x1b[?25h") > output.rindex(b"\x1b[?25l")


def test_version_matches_the_package(cli):
    assert cli("--version").stdout == f"dbscan-db {version('dbscan_db')}\n"
