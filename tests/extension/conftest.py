"""Fixtures that point `url`, `conn`, `cli` and `as_new_role` at a server with the extension: embedded 18 or Debian's 15."""

import secrets
from contextlib import contextmanager

import extension_server
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from dbscan_db.embedded import programs, temporary_server


@pytest.fixture(scope="session")
def python():
    with extension_server.create_public_directory() as directory:
        yield extension_server.find_accessible_python(directory)


@pytest.fixture(scope="session")
def embedded(python):
    with extension_server.start_embedded_server(python) as server:
        server.bin = programs.ensure_programs()
        yield prepare_server(server)


@pytest.fixture(scope="session")
def debian(python):
    cron = {
        "shared_preload_libraries": "pg_cron",
        "cron.use_background_workers": "on",
        "cron.database_name": "cron",
    }
    with extension_server.create_public_directory() as directory:
        bin_directory = extension_server.copy_debian_installation(directory)
        process = extension_server.run_command(
            python, "extension", "install", "--pg-config", bin_directory / "pg_config"
        )
        assert not process.returncode, process.stderr
        with temporary_server(programs=bin_directory, settings=cron) as server:
            server.bin = bin_directory
            yield prepare_server(server)


def prepare_server(server):
    """Create the template database `ready`, which has the extension, and return `server`."""
    with psycopg.connect(server.url, autocommit=True) as admin:
        admin.execute("ALTER SYSTEM SET fsync = off")
        admin.execute("SELECT pg_reload_conf()")
        admin.execute("CREATE DATABASE ready")
    with psycopg.connect(server.url, dbname="ready") as conn:
        conn.execute("CREATE EXTENSION dbscan_db CASCADE")
    return server


@pytest.fixture(scope="session", params=["embedded", pytest.param("debian", marks=pytest.mark.system)])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def database_on():
    @contextmanager
    def create_database(server, template="ready", name=None, clauses=""):
        name = name or f"test_{secrets.token_hex(4)}"
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name} TEMPLATE {template} {clauses}")
            try:
                yield make_conninfo(server.url, dbname=name)
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

    return create_database


@pytest.fixture
def url(server, database_on):
    with database_on(server) as url:
        yield url


@pytest.fixture(scope="module")
def session(server, database_on):
    """One connection for a module's tests, so that they share one child process."""
    with database_on(server) as url, psycopg.connect(url, autocommit=True) as conn:
        yield conn


@pytest.fixture
def sql(session):
    """The module's connection, in a transaction that is rolled back."""
    with session.transaction(force_rollback=True):
        yield session
