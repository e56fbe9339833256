"""Updating from a released version, and moving to another server with pg_upgrade."""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import extension_server
import psycopg
import pytest
from live import OLD, POSITIONS, fetch_value
from oracle import fill_table, read_column
from psycopg import errors

from dbscan_db.embedded import Server
from dbscan_db.extension import install

RELEASED_SCRIPT = Path(__file__).with_name("version_0_2.sql").read_text()
FUNCTIONS = """SELECT pg_get_functiondef(p.oid) FROM pg_proc p JOIN pg_depend ON objid = p.oid AND deptype = 'e'
    WHERE proname ~ '^_?dbscan_' ORDER BY 1"""
CREATE_VIEWS = """
    CREATE VIEW v AS SELECT * FROM dbscan_labels('TABLE public.t', eps => '1m', min_points => 2);
    CREATE MATERIALIZED VIEW m AS SELECT * FROM
        dbscan_labels('SELECT id::text, geom FROM public.t', key_type => NULL::text, eps => 1, min_points => 2)"""


def create_released_extension(conn, extension_directory):
    """Create the extension from the script of 0.2.0, whose relay function holds an absolute path."""
    script_path = extension_directory / "dbscan_db--0.2.0.sql"
    relay_path = quote(str(extension_directory / "dbscan_db_relay.py"))
    script_path.write_text(RELEASED_SCRIPT.replace("MODULE_PATHNAME", relay_path))
    try:
        conn.execute("CREATE EXTENSION dbscan_db VERSION '0.2.0' CASCADE")
    finally:
        script_path.unlink()


def test_update_from_0_2_0_keeps_views_and_privileges(server, database_on, conn):
    extension_directory = server.directory / "extension"
    if not extension_directory.exists():
        extension_directory, _ = install._query_pg_config(server.bin / "pg_config")
    with database_on(server, "template0") as url, psycopg.connect(url, autocommit=True) as old:
        create_released_extension(old, extension_directory)
        fill_table(old, POSITIONS)
        old.execute(f"{CREATE_VIEWS} WITH NO DATA; REVOKE EXECUTE ON FUNCTION _dbscan_relay FROM PUBLIC")
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="ALTER EXTENSION dbscan_db UPDATE"):
            old.execute("TABLE v")
        warnings = []
        old.add_notice_handler(lambda notice: warnings.append(notice.message_primary))

        old.execute("ALTER EXTENSION dbscan_db UPDATE; REFRESH MATERIALIZED VIEW m")

        assert len(warnings) == 2
        assert all("kept as dbscan_labels_0_2_0" in warning for warning in warnings)
        assert old.execute(FUNCTIONS).fetchall() == conn.execute(FUNCTIONS).fetchall()
        assert read_column(old, table="v") == read_column(old, table="m") == OLD
        assert read_column(old, table="dbscan_labels('TABLE t', 1, 2)") == OLD
        assert not fetch_value(
            old, "SELECT has_function_privilege('public', '_dbscan_relay(text, jsonb)', 'EXECUTE')"
        )
        dump = subprocess.run([server.bin / "pg_dump", url], capture_output=True, check=True).stdout
        old.execute("DROP EXTENSION dbscan_db CASCADE")
        assert not fetch_value(old, "SELECT count(*) FROM pg_proc WHERE proname ~ '^_?dbscan_'")
    with database_on(server, "template0") as url, psycopg.connect(url) as restored:
        subprocess.run([server.bin / "psql", "-qv", "ON_ERROR_STOP=1", url], input=dump, check=True)
        assert read_column(restored, table="v") == read_column(restored, table="m") == OLD


@pytest.mark.system
def test_pg_upgrade_and_removal_of_the_old_server(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(python))
    with (
        extension_server.create_public_directory() as old_root,
        extension_server.create_public_directory() as new_root,
    ):
        old_bin, new_bin = map(extension_server.copy_debian_installation, (old_root, new_root))
        old, new = Server(old_root, programs=old_bin), Server(new_root, programs=new_bin)
        old_directory, new_directory = (
            install._query_pg_config(path / "pg_config")[0] for path in (old_bin, new_bin)
        )
        try:
            install.write_extension_files(old_directory)
            with psycopg.connect(old.start(), autocommit=True) as conn:
                conn.execute("CREATE DATABASE released")
                conn.execute("CREATE EXTENSION dbscan_db CASCADE")
                fill_table(conn, POSITIONS)
                conn.execute(CREATE_VIEWS)
            with psycopg.connect(old.url, dbname="released") as conn:
                create_released_extension(conn, old_directory)
                fill_table(conn, POSITIONS)
            old.stop()
            with psycopg.connect(new.start()) as conn:
                conn.execute("DROP EXTENSION postgis")
            new.stop()
            owner = new.data.stat()
            command = [
                new_bin / "pg_upgrade",
                "--no-sync",
                "--username=postgres",
                "-b",
                old_bin,
                "-B",
                new_bin,
            ]
            subprocess.run(
                [*command, "-d", old.data, "-D", new.data],
                cwd=new.data,
                user=owner.st_uid,
                group=owner.st_gid,
                check=True,
            )
            shutil.rmtree(old_root / "usr")

            with psycopg.connect(new.start(), autocommit=True) as conn:
                with pytest.raises(errors.UndefinedFile, match="dbscan-db extension install"):
                    conn.execute("TABLE v")
                install.write_extension_files(new_directory)
                assert read_column(conn, table="v") == OLD
            with psycopg.connect(new.url, dbname="released") as conn:
                conn.execute("ALTER EXTENSION dbscan_db UPDATE")
                assert read_column(conn, table="dbscan_labels('TABLE t', 1, 2)") == OLD
        finally:
            new.stop(crash=True)
            old.stop(crash=True)
