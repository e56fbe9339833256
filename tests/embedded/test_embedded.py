"""The embedded server, run in temporary directories."""

import asyncio
import json
import os
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from dbscan_db import Error, InputError, embedded
from dbscan_db.cli.shell import resolve_database
from dbscan_db.embedded import Server, programs, temporary_server
from dbscan_db.postgis.connect.database import open_url

# An account is assumed only under root, whose server runs as nobody.
AS_NOBODY = {"user": "nobody", "extra_groups": [], "cwd": "/"} if os.geteuid() == 0 else {}


def fetch_value(url, query):
    with closing(open_url(url)) as conn:
        cursor = conn.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


def run_db_command(*arguments):
    command = [sys.executable, "-m", "dbscan_db", "db", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)


@pytest.fixture(scope="module")
def shared_server():
    with temporary_server() as server:
        fetch_value(server.url, "CREATE TABLE kept AS SELECT 42 AS answer")
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


def test_concurrent_starts_launch_once_and_data_persists(data_directory):
    assert "not running" in run_db_command("stop").stdout
    before = run_db_command("url")
    assert "not running" in before.stderr
    assert not any(data_directory.iterdir())

    with ThreadPoolExecutor() as pool:
        assert {process.stdout for process in pool.map(run_db_command, ["start"] * 3)} == {before.stdout}
    assert Server(data_directory).log.read_text().count("ready to accept connections") == 1
    url = before.stdout.strip()
    assert json.loads(run_db_command("url", "--json").stdout) == {"url": url, "running": True}
    fetch_value(url, "CREATE TABLE kept AS SELECT ST_Transform(ST_Point(9, 0, 4326), 32632) AS geom")

    with closing(psycopg.connect(url)) as open_connection:
        open_connection.execute("DELETE FROM kept")
        assert json.loads(run_db_command("stop", "--json").stdout) == {"stopped": True}
    assert not embedded.running()
    assert resolve_database(None) == url
    assert fetch_value(url, "SELECT ST_X(geom) FROM kept") == pytest.approx(500_000)


def test_a_dump_has_postgis(server):
    dump = subprocess.check_output([programs.ensure_programs() / "pg_dump", server.url], text=True)
    assert "CREATE EXTENSION IF NOT EXISTS postgis" in dump


def test_server_is_private_and_durable(server):
    assert fetch_value(server.url, "SHOW listen_addresses") == ""
    assert fetch_value(server.url, "SHOW fsync") == fetch_value(server.url, "SHOW synchronous_commit") == "on"
    assert server.data.stat().st_mode & 0o077 == server.directory.stat().st_mode & 0o067 == 0
    if AS_NOBODY:
        other_daemon = subprocess.run(["ls", server.data], group=65534, capture_output=True, **AS_NOBODY)
        assert b"denied" in other_daemon.stderr


def test_versions_are_pinned_and_text_is_unicode(server):
    assert fetch_value(server.url, "SHOW server_version").startswith("18.")
    assert fetch_value(server.url, "SELECT postgis_lib_version()").startswith("3.6.")
    assert fetch_value(server.url, "SELECT upper('é')") == "É"


def test_stale_pid_is_ignored_and_not_signaled(server):
    files = {
        path: path.read_text() for path in [server.data / "postmaster.pid", *server.data.glob(".*.lock")]
    }
    server.stop(crash=True)
    group = {"group": server.data.stat().st_gid} if AS_NOBODY else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **AS_NOBODY, **group) as unrelated_process:
        for path, text in files.items():
            path.write_text(f"{unrelated_process.pid}\n{text.partition(os.linesep)[2]}")
        assert not server.stop()
        assert fetch_value(server.start(), "SELECT answer FROM kept") == 42
        assert unrelated_process.poll() is None


def test_server_recovers_from_sigkill(server):
    fetch_value(server.url, "CREATE TABLE committed AS SELECT 7")
    os.kill(int((server.data / "postmaster.pid").read_text().split()[0]), signal.SIGKILL)
    assert fetch_value(server.start(), "TABLE committed") == 7


def test_manually_started_server_is_not_restarted(server):
    server.stop()
    group = {"group": server.data.stat().st_gid} if AS_NOBODY else {}
    command = [programs.ensure_programs() / "pg_ctl", "start", "-D", server.data]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **AS_NOBODY, **group)
    started = fetch_value(server.url, "SELECT pg_postmaster_start_time()")
    assert fetch_value(server.start(), "SELECT pg_postmaster_start_time()") == started
    assert server.stop()
    assert not server.running


def test_variables_meant_for_another_server_are_ignored(server, monkeypatch):
    server.stop()
    for name in ("PGDATA", "PGHOSTADDR", "PGPORT", "PGUSER", "PGDATABASE", "PROJ_DATA"):
        monkeypatch.setenv(name, "elsewhere")
    assert fetch_value(server.start(), "SELECT ST_SRID(ST_Transform(ST_Point(9, 0, 4326), 32632))") == 32632


def test_a_bad_setting_is_named_and_loses_nothing(server):
    server.stop()
    with pytest.raises(Error, match=r"work_mem.*server\.log"):
        Server(server.directory.parent, settings={"work_mem": "it's lots"}).start()
    assert fetch_value(server.start(), "SELECT answer FROM kept") == 42


def test_starts_after_failed_init_with_special_path_and_strict_umask(data_directory):
    server = Server(data_directory / "é $x 'y'&")
    umask = os.umask(0o077)
    try:
        with pytest.raises(InputError, match="initdb"):
            Server(server.directory.parent, programs=data_directory / "missing").start()
        assert not server.data.exists()
        assert fetch_value(server.start(), "SHOW data_directory") == str(server.data)
    finally:
        os.umask(umask)
        server.stop(crash=True)


def test_a_temporary_server_takes_settings_and_leaves_nothing():
    settings = {"fsync": "off", "port": 6000, "cluster_name": r"it's a \ test"}
    with temporary_server(settings=settings, programs=programs.ensure_programs()) as server:
        assert fetch_value(server.url, "SHOW cluster_name") == settings["cluster_name"]
    assert not server.running
    assert not server.directory.parent.exists()


@pytest.mark.parametrize("name", ["x" * 100, "a,b", "file/below"])
def test_unusable_data_directory_is_rejected(data_directory, monkeypatch, name):
    (data_directory / "file").touch()
    monkeypatch.setenv("DBSCAN_DB_DATA", str(data_directory / name))
    with pytest.raises(InputError, match="DBSCAN_DB_DATA"):
        embedded.start()


def test_windows_error_names_alternative(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(InputError, match=r"Windows.*`db`"):
        embedded.start()


def test_failed_download_and_missing_build_raise_different_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("DBSCAN_DB_PROGRAMS", str(tmp_path / "programs"))
    channel = tmp_path / "channel"

    async def download_in_event_loop():
        programs.ensure_programs(channel.as_uri())

    with pytest.raises(Error, match="could not be downloaded"):
        asyncio.run(download_in_event_loop())
    (channel / "noarch").mkdir(parents=True)
    (channel / "noarch" / "repodata.json").write_text('{"packages": {}}')
    with pytest.raises(InputError, match=rf"no build .* {platform.machine()}; .*`db`"):
        programs.ensure_programs(channel.as_uri())


@pytest.mark.system
def test_another_installation_can_be_run():
    with temporary_server(programs=Path("/usr/lib/postgresql/15/bin"), settings={"fsync": "off"}) as server:
        assert fetch_value(server.url, "SHOW server_version").startswith("15.")
        assert fetch_value(server.url, "SELECT postgis_lib_version()").startswith("3.")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("DBSCAN_DB_PROGRAMS", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(InputError, match=r"\[local\]"):
        programs.ensure_programs()
