"""Tests of installing and updating the extension, also in the embedded server."""

import os
import sys

import extension_server
import psycopg
import pytest
from extension_server import run_command
from live import OLD, POSITIONS, fetch_value
from oracle import fill_table, read_column
from psycopg import errors

from dbscan_db import InputError
from dbscan_db.embedded import Server, programs
from dbscan_db.extension import install
from dbscan_db.extension.functions import get_package_version

CLUSTER = "SELECT dbscan_cluster('t', eps => '1m', min_points => 2)"


def test_existing_data_directory_gets_the_extension(python, data_directory):
    server = Server(data_directory, settings={"fsync": "off"})
    with psycopg.connect(server.start()) as conn:
        fill_table(conn, POSITIONS)
    server.stop()
    assert not run_command(python, "db", "start").returncode
    with psycopg.connect(server.url) as conn:
        conn.execute(CLUSTER)
        assert read_column(conn) == OLD


def test_a_first_start_that_was_interrupted_still_gets_the_extension(data_directory, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    server = Server(data_directory, settings={"fsync": "off"}, extension=True)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Server, "_create_data_directory", raise_interrupt)
        server.start()
    with psycopg.connect(server.start()) as conn:
        assert fetch_value(conn, "SELECT count(*) FROM pg_extension WHERE extname = 'dbscan_db'") == 1


def test_inaccessible_python_is_reported(data_directory, monkeypatch, caplog):
    (inaccessible_python := data_directory / "python").touch(mode=0o600)
    monkeypatch.setattr(sys, "executable", str(inaccessible_python))
    url = Server(data_directory, settings={"fsync": "off"}, extension=True).start()
    assert "cannot run dbscan_db with this Python" in caplog.text
    with psycopg.connect(url) as conn, pytest.raises(errors.UndefinedFile, match="venv"):
        conn.execute(CLUSTER)


def test_earlier_download_is_used_offline(data_directory, monkeypatch, caplog):
    def raise_offline(*_):
        raise InputError("There is no network.")

    with extension_server.create_public_directory() as directory:
        (directory / "postgresql-18-postgis-3.6").symlink_to(programs.ensure_programs().parent)
        monkeypatch.setenv("DBSCAN_DB_PROGRAMS", str(directory))
        monkeypatch.setattr(programs, "_install_programs", raise_offline)
        server = Server(data_directory, settings={"fsync": "off"}, extension=True)
        with psycopg.connect(server.start()) as conn:
            assert fetch_value(conn, "SELECT postgis_version()")
        server.stop(crash=True)
    assert "without the SQL functions" in caplog.text


def test_outdated_extension_raises_and_update_keeps_views(server, conn, python, monkeypatch):
    fill_table(conn, POSITIONS)
    directory = server.directory / "extension"
    if not directory.exists():
        directory, _ = install._query_pg_config(server.bin / "pg_config")
    conn.execute("CREATE VIEW v AS SELECT * FROM dbscan_labels('TABLE t', eps => 1, min_points => 2)")
    conn.execute("CREATE FUNCTION dbscan_cluster(table_name text, gone int = 0) RETURNS int RETURN 1")
    conn.execute("ALTER EXTENSION dbscan_db ADD FUNCTION dbscan_cluster(text, int)")
    conn.execute("UPDATE pg_extension SET extversion = '0.1.0' WHERE extname = 'dbscan_db'")
    (directory / "dbscan_db--0.1.0.sql").touch()
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="ALTER EXTENSION dbscan_db UPDATE"):
        conn.execute("TABLE v")
    monkeypatch.setattr(sys, "executable", str(python))
    assert install.write_extension_files(directory)
    assert not install.write_extension_files(directory)
    conn.execute("ALTER EXTENSION dbscan_db UPDATE")
    assert (
        fetch_value(conn, "SELECT extversion FROM pg_extension WHERE extname = 'dbscan_db'")
        == get_package_version()
    )
    assert read_column(conn, table="v") == OLD
    assert not fetch_value(conn, "SELECT to_regprocedure('dbscan_cluster(text, int)')")


def test_install_rejects_invalid_pg_config(tmp_path):
    with pytest.raises(InputError, match="There is no program"):
        install.install(tmp_path / "pg_config")
    with pytest.raises(InputError, match="names no PostgreSQL"):
        install.install("true")


@pytest.mark.system
def test_install_checks_first_and_uninstall_removes_all(monkeypatch):
    with extension_server.create_public_directory() as directory:
        pg_config = extension_server.copy_debian_installation(directory) / "pg_config"
        share, _ = install._query_pg_config(pg_config)
        before = sorted(os.listdir(share))
        install.write_extension_files(share)
        assert not run_command(sys.executable, "extension", "uninstall", "--pg-config", pg_config).returncode
        (inaccessible_python := directory / "python").touch(mode=0o600)
        monkeypatch.setattr(sys, "executable", str(inaccessible_python))
        with pytest.raises(InputError, match="cannot run dbscan_db"):
            install.install(pg_config)
        assert sorted(os.listdir(share)) == before
        (share / "plpython3u.control").unlink()
        with pytest.raises(InputError, match="postgresql-plpython3-15"):
            install.install(pg_config)


@pytest.mark.system
def test_the_first_queries_compile_nothing(debian, database_on):
    def list_cache_files():
        return sorted(debian.data.glob("pgsql_tmp_dbscan_db/**/*.nbc"))

    with database_on(debian) as url, psycopg.connect(url) as conn:
        with pytest.raises(errors.UndefinedTable):
            conn.execute(CLUSTER)
        conn.rollback()
        before = list_cache_files()
        fill_table(conn, POSITIONS)
        conn.execute(f"{CLUSTER}; SELECT dbscan_labels('SELECT id, ST_Buffer(geom, 1) FROM t', eps => '1m')")
        conn.execute("""
            CREATE TABLE many AS
            SELECT k AS id, ST_Point(sin(k) / 100, cos(k * k) / 100, 4326) AS geom FROM generate_series(1, 500) k;
            SELECT dbscan_cluster('many', key => 'id', eps => '150m', max_width => '1km', summary => 'outlines');
            SELECT dbscan_hotspots('many', key => 'id', eps => '150m', simulations => 3, baseline => 'uniform',
                into_table => 'spots')
        """)
        assert list_cache_files() == before
