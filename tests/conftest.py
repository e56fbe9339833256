"""PostGIS fixtures, as CONTRIBUTING.md describes."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import hypothesis
import psycopg
import pytest

from dbscan_db.embedded import Server, temporary_server

IMAGE = "postgis/postgis:18-3.7"
NON_DURABLE_SETTINGS = {"fsync": "off", "full_page_writes": "off", "synchronous_commit": "off"}
_VERSIONS = pytest.StashKey[str]()

hypothesis.settings.register_profile("dbscan_db", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("dbscan_db")


def pytest_configure():
    """Handle SIGINT even in a shell's background job, whose SIG_IGN every child process would inherit."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the `no_database` marker, before `-m` selects tests."""
    tests = Path(__file__).parent
    for item in items:
        needs_database = (
            {"server_url", "data_directory"} & set(item.fixturenames)
            or any(item.path.is_relative_to(tests / name) for name in ("extension", "embedded"))
            or any(item.get_closest_marker(name) for name in ("system", "real_data"))
        )
        if not needs_database:
            item.add_marker("no_database")


def pytest_sessionstart(session):
    """Find the server once. The workers of pytest-xdist start later, and inherit the variable."""
    if session.config.option.markexpr == "no_database":
        return
    if all("tests/engine" in argument for argument in session.config.args):
        return
    stack = ExitStack()
    session.config.add_cleanup(stack.close)
    environment = stack.enter_context(pytest.MonkeyPatch.context())
    try:
        if not os.environ.get("DBSCAN_DB_TEST_URL"):
            environment.setenv("DBSCAN_DB_TEST_URL", stack.enter_context(_start_server()))
        session.config.stash[_VERSIONS] = _describe_versions(os.environ["DBSCAN_DB_TEST_URL"])
    except Exception as error:
        raise pytest.UsageError(f"The tests need PostGIS; set DBSCAN_DB_TEST_URL. {error}") from error

    # A command that names no database must not reach the developer's own.
    environment.delenv("DBSCAN_DB_URL", raising=False)
    environment.setenv("DBSCAN_DB_DATA", str(stack.enter_context(_create_data_directory())))


@contextmanager
def _create_data_directory():
    """Yield a data directory for an embedded server. Unlike tmp_path, a server started by root can enter it."""
    with TemporaryDirectory(prefix="dbscan") as name:
        directory = Path(name)
        directory.chmod(0o711)
        try:
            yield directory
        finally:
            if any(directory.iterdir()):
                Server(directory).stop(crash=True)


def pytest_report_header(config):
    return config.stash.get(_VERSIONS, None)


def _describe_versions(url):
    with psycopg.connect(url, connect_timeout=10) as conn:
        postgis = conn.execute("SELECT default_version FROM pg_available_extensions WHERE name = 'postgis'")
        if not (row := postgis.fetchone()):
            raise LookupError("This server has no PostGIS.")
        info = conn.info
        return f"PostgreSQL {info.parameter_status('server_version')}, PostGIS {row[0]}, at {info.host}"


@contextmanager
def _start_server():
    if _is_docker_available():
        from testcontainers.community.postgres import PostgresContainer

        command = ["postgres", *(f"--{name}={value}" for name, value in NON_DURABLE_SETTINGS.items())]
        # Docker publishes the port on every interface.
        container = PostgresContainer(IMAGE, password=secrets.token_hex(), driver=None)
        with container.with_command(command):
            yield container.get_connection_url()
    else:
        with temporary_server(settings=NON_DURABLE_SETTINGS) as server:
            yield server.url


def _is_docker_available():
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except docker.errors.DockerException:
        return False


@pytest.fixture(scope="session")
def server_url():
    """A superuser's URL for the server that holds the tests' databases."""
    return os.environ["DBSCAN_DB_TEST_URL"]


@pytest.fixture(scope="session")
def new_database(server_url):
    """A context manager that yields the URL of a new PostGIS database, and drops it afterward."""
    server = urlsplit(server_url)

    @contextmanager
    def clone_database(template):
        name = f"dbscan_db_test_{os.getpid()}_{secrets.token_hex(4)}"
        with psycopg.connect(server_url, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield f"{server.scheme}://{server.netloc}/{name}?{server.query}".rstrip("?")
        finally:
            with psycopg.connect(server_url, autocommit=True) as admin:
                admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    with clone_database("template0") as template_url:
        with psycopg.connect(template_url, autocommit=True) as conn:
            conn.execute("CREATE EXTENSION postgis")
            conn.execute("VACUUM (FREEZE, ANALYZE)")
            template = conn.info.dbname
        yield lambda: clone_database(template)


@pytest.fixture
def url(new_database):
    """A fresh PostGIS database for one test."""
    with new_database() as url:
        yield url


@pytest.fixture(scope="module")
def module_url(new_database):
    """A fresh PostGIS database for one module, since hypothesis cannot reset a fixture between examples."""
    with new_database() as url:
        yield url


@pytest.fixture(scope="module")
def db(module_url):
    with closing(psycopg.connect(module_url, autocommit=True)) as conn:
        yield conn


@pytest.fixture
def conn(url):
    with closing(psycopg.connect(url, autocommit=True)) as conn:
        yield conn


@pytest.fixture
def as_new_role(conn, url):
    """A function that creates a role with no privileges, and returns its name and a connection that uses it."""
    roles = []

    def create_role():
        name = f"dbscan_db_test_{secrets.token_hex(4)}"
        conn.execute(f"CREATE ROLE {name}")
        roles.append((name, psycopg.connect(url, autocommit=True, options=f"-c role={name}")))
        return roles[-1]

    yield create_role
    for name, role_connection in roles:
        role_connection.close()
        conn.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.fixture
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr("dbscan_db.postgis.write.locks.LOCK_RETRY_TIMEOUT_SECONDS", 0.1)


@pytest.fixture
def cli(url):
    """Run the real command on `url`. `env` adds variables; other keywords go to subprocess.run."""

    def run(*arguments, env=None, **options):
        return subprocess.run(
            [sys.executable, "-m", "dbscan_db", *map(str, arguments)],
            env=os.environ | {"DBSCAN_DB_URL": url} | (env or {}),
            **{"capture_output": True, "text": True, "timeout": 600} | options,
        )

    return run


@pytest.fixture
def data_directory(monkeypatch):
    """An empty DBSCAN_DB_DATA for one test, in an environment that names no database."""
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    with _create_data_directory() as directory:
        monkeypatch.setenv("DBSCAN_DB_DATA", str(directory))
        yield directory


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.fail(f"Tests marked real_data need the public data sets in {directory}.", pytrace=False)
    return directory
