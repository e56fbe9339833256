"""The examples of the README and of the guide to SQL, whose blocks are marked plpgsql since they need the extension."""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import extension_server
import psycopg
import pytest
from live import fetch_value, wait_until
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db.embedded import Server

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guide/sql.md").read_text()
EXPECTED = [1] * 12 + [None]


def find_code_blocks(language, text=GUIDE):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def create_crimes_table(conn):
    fill_table(conn, [*range(12), 1000], table="crimes", kind="geometry")
    conn.execute("ALTER TABLE crimes ADD kind text DEFAULT 'theft'")


def test_guide_examples_run(url, conn, cli):
    create_crimes_table(conn)
    assert not cli(*shlex.split(find_code_blocks("sh")[0])[1:]).returncode
    stop = threading.Event()
    (worker := threading.Thread(target=dbscan_db.jobs.worker, args=[url], kwargs={"stop": stop})).start()
    try:
        for block in find_code_blocks("plpgsql", (ROOT / "README.md").read_text() + GUIDE):
            if "cron." not in block:
                conn.execute(block)
        assert read_column(conn, table="crimes") == read_column(conn, table="crime_clusters") == EXPECTED
        conn.execute("INSERT INTO crimes (id, geom) VALUES (14, 'SRID=32632;POINT(5 5)')")
        wait_until(lambda: read_column(conn, table="crime_clusters") == [*EXPECTED, 1])
    finally:
        stop.set()
        worker.join()


def test_labels_run_on_a_standby(server, url, conn):
    create_crimes_table(conn)
    with extension_server.create_public_directory() as directory:
        # Before PostgreSQL 18 there is no such setting, and both servers use the installation's directory.
        settings = conn.execute("SELECT name, setting FROM pg_settings WHERE name = 'extension_control_path'")
        replica = Server(directory, programs=server.bin, settings=dict(settings.fetchall()))
        replica.directory.mkdir()
        backup = [
            server.bin / "pg_basebackup",
            "-d",
            server.url,
            "-D",
            replica.data,
            "-R",
            "-N",
            "-c",
            "fast",
        ]
        subprocess.run(backup, check=True)
        assert not list(replica.data.glob("pgsql_tmp*"))
        owner = server.data.stat()
        subprocess.run(["chown", "-R", f"{owner.st_uid}:{owner.st_gid}", replica.data], check=True)
        try:
            with psycopg.connect(replica.start(), dbname=conn.info.dbname) as standby:
                assert fetch_value(standby, "SELECT pg_is_in_recovery()")
                assert [
                    row[-1] for row in sorted(standby.execute(find_code_blocks("plpgsql")[1]))
                ] == EXPECTED
        finally:
            replica.stop(crash=True)


@pytest.mark.system
def test_pg_cron_needs_no_worker(debian):
    (schedule,) = (block for block in find_code_blocks("plpgsql") if "cron." in block)
    with psycopg.connect(debian.url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE cron TEMPLATE ready")
    with psycopg.connect(debian.url, dbname="cron") as conn:
        create_crimes_table(conn)
        conn.execute("CREATE EXTENSION pg_cron")
        conn.execute(schedule.replace("30 2 * * *", "@reboot"))  # or the test would wait for the next minute
    debian.stop()
    with psycopg.connect(debian.start(), dbname="cron", autocommit=True) as conn:
        status_query = "SELECT status FROM cron.job_run_details WHERE end_time IS NOT NULL"
        assert wait_until(lambda: fetch_value(conn, status_query)) == "succeeded"
        assert read_column(conn, table="crimes") == EXPECTED


@pytest.mark.system
def test_dbt_model_builds_twice(embedded, database_on, tmp_path):
    assert shutil.which("dbt"), "This test needs dbt-postgres on the PATH."
    with database_on(embedded) as url, psycopg.connect(url, autocommit=True) as conn:
        create_crimes_table(conn)
        info = conn.info
        login = {
            "host": info.host,
            "port": info.port,
            "user": info.user,
            "password": "",
            "dbname": info.dbname,
        }
        target = {"type": "postgres", "schema": "marts", **login}
        (tmp_path / "profiles.yml").write_text(json.dumps({"gis": {"target": "a", "outputs": {"a": target}}}))
        (tmp_path / "dbt_project.yml").write_text("name: gis\nprofile: gis\n")
        (models := tmp_path / "models").mkdir()
        (models / "thefts.sql").write_text("SELECT id, geom FROM public.crimes")
        (models / "hotspots.sql").write_text(find_code_blocks("jinja")[0])
        for _ in range(2):  # a second build swaps the relations
            command = ["dbt", "run", "--no-send-anonymous-usage-stats", "--no-version-check"]
            subprocess.run(command, cwd=tmp_path, env=os.environ | {"DO_NOT_TRACK": "1"}, check=True)
        assert read_column(conn, table="marts.hotspots") == EXPECTED
