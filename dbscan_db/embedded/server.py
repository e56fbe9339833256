"""The lifecycle of one PostgreSQL server in one directory."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

lazy from psycopg import pq

from dbscan_db import progress
from dbscan_db.embedded import directories
from dbscan_db.embedded.programs import ensure_programs
from dbscan_db.errors import Error, InputError
lazy from dbscan_db.extension.install import find_access_problem, precompile, write_extension_files
lazy from dbscan_db.postgis.connect.database import open_session

_TIMEOUT_SECONDS = 600  # recovery after a crash may replay gigabytes
_MAX_SOCKET_PATH_BYTES = 103  # on macOS; Linux allows four more
# Other daemons run as nobody too. A group id that no system assigns keeps them out of root's directory.
_SERVER_GID = 65529
_ERROR_LINE_PATTERN = re.compile("PANIC|FATAL|ERROR|error:|invalid|unrecognized|could not")


class Server:
    """A server under `root_directory`, reached through a socket that only its owner can open.

    `settings` apply from the next start. `programs` is the bin directory of another PostgreSQL with PostGIS.
    With `extension`, each start updates the extension dbscan_db to this package's version.
    """

    def __init__(
        self,
        root_directory: Path,
        *,
        settings: Mapping[str, object] | None = None,
        programs: Path | None = None,
        extension: bool = False,
    ) -> None:
        directories.check_platform()
        self.settings = _build_default_settings() | dict(settings or {})
        self.directory = Path(root_directory).absolute() / "postgres"
        self.data = self.directory / "data"
        self.log = self.directory / "server.log"
        self._programs, self._extension = programs, extension
        self._liveness_lock_path = self.directory / "alive.lock"
        socket = f"{self.data}/.s.PGSQL.{self.settings['port']}"
        if len(os.fsencode(socket)) > _MAX_SOCKET_PATH_BYTES or "," in socket:
            raise InputError(
                f"The path {root_directory} is too long for a socket, or has a comma; "
                "set DBSCAN_DB_DATA to a directory with a short, plain path."
            )

    @property
    def url(self) -> str:
        """The connection URL, whether or not the server is running."""
        # The environment fills in whatever a URL leaves out, and a host address wins over a socket.
        hostaddr_override = "&hostaddr=" if {"PGHOSTADDR", "PGSERVICE"} & os.environ.keys() else ""
        host = quote(os.fsencode(self.data))
        return f"postgresql://postgres@/postgres?host={host}&port={self.settings['port']}{hostaddr_override}"

    @property
    def running(self) -> bool:
        """Whether any process of the server is alive.

        Each process inherits a file lock, which cannot go stale as a pid file can.
        A server that was started manually holds no lock, and is detected by a ping.
        """
        with directories.translate_os_errors("DBSCAN_DB_DATA"):
            return directories.is_locked(self._liveness_lock_path) or self._ping_server() in ("OK", "REJECT")

    def start(self) -> str:
        """Start the server unless it is running, and return its URL."""
        with self._acquire_command_lock():
            self._wait_until(lambda: not self.running or self._ping_server() == "OK")
            if not self.running:
                self._launch_server()
        return self.url

    def stop(self, *, crash: bool = False) -> bool:
        """Stop the server, ending open sessions. Return False if it was not running.

        `crash` skips the checkpoint, so that the next start recovers from the write-ahead log.
        """
        if not self.running:
            return False
        with self._acquire_command_lock():
            with suppress(Error):  # it may be shutting down already
                self._run_program("pg_ctl", "stop", "--no-wait", f"--mode={'immediate' if crash else 'fast'}")
            self._wait_until(lambda: not self.running)
        return True

    @contextmanager
    def _acquire_command_lock(self) -> Iterator[None]:
        with directories.translate_os_errors("DBSCAN_DB_DATA"):
            directories.make_directory(self.directory.parent)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            with directories.acquire_file_lock(self.directory / "command.lock"):
                yield

    def _launch_server(self) -> None:
        """Write the settings, create the data directory if it is missing, and start PostgreSQL."""
        if directories.is_root():
            os.chown(self.directory, 0, _SERVER_GID)
            self.directory.chmod(0o710)
        changed = self._extension and self._write_extension()
        quoted = {
            name: str(value).replace("\\", "\\\\").replace("'", "''") for name, value in self.settings.items()
        }
        settings = self.directory / "settings.conf"
        settings.write_text("".join(f"{name} = '{value}'\n" for name, value in quoted.items()), "utf-8")
        settings.chmod(0o644)
        if not self.data.exists():
            self._create_data_directory()
        # After a reboot, the pid in these files may belong to an unrelated process, which would block the start.
        for stale in (self.data / "postmaster.pid", *self.data.glob(".s.PGSQL.*")):
            stale.unlink(missing_ok=True)
        with (
            progress.track_step("Starting the embedded server"),
            directories.acquire_file_lock(self._liveness_lock_path) as lock_descriptor,
        ):
            self._run_program(
                "pg_ctl", "start", "--silent", f"--timeout={_TIMEOUT_SECONDS}", pass_fds=[lock_descriptor]
            )
        if changed:
            self._create_extension()

    def _write_extension(self) -> bool:
        """Write the extension's files, and return whether the database needs an update.

        They are written beside the data, since other servers share the programs.
        """
        try:
            if ":" in str(self.directory):  # it separates the entries of extension_control_path
                raise InputError("Its directory's path has a colon; set DBSCAN_DB_DATA to another.")
            ensure_programs(plpython=True)
        except Error as error:
            ensure_programs()  # raises if there are no programs at all
            progress.log.warning(f"The embedded server starts without the SQL functions. {error}")
            return False
        self.settings["extension_control_path"] = f"$system:{self.directory}"
        extension_directory = self.directory / "extension"
        if problem := find_access_problem(_get_account_options()):
            progress.log.warning(
                f"Commands work, but not the SQL functions. {problem}, and start it from there."
            )
            if extension_directory.exists():  # its files may name a usable Python
                return not self.data.exists()
        directories.make_directory(extension_directory)
        return write_extension_files(extension_directory) or not self.data.exists()

    def _create_extension(self) -> None:
        """Create or update the extension and precompile its kernels. A SQL failure is only logged."""
        try:
            with open_session(self.url) as session:
                session.run_script(
                    "CREATE EXTENSION IF NOT EXISTS dbscan_db CASCADE", "ALTER EXTENSION dbscan_db UPDATE"
                )
        except Error as error:
            progress.log.warning(f"The extension dbscan_db could not be created or updated. {error}")
        if not find_access_problem(_get_account_options()):
            precompile(only_points=True)

    def _create_data_directory(self) -> None:
        """Initialize the data directory under a draft name and rename it, so that it is never incomplete."""
        draft = self.directory / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        if directories.is_root():
            shutil.chown(draft, "nobody", _SERVER_GID)
        options = ["--username=postgres", "--auth-local=trust", "--auth-host=scram-sha-256"]
        options += ["--encoding=UTF8", "--locale=C"]
        if self._programs is None:
            # Knows the case of every letter, and no update of a library can change its order.
            options += ["--locale-provider=builtin", "--builtin-locale=C.UTF-8"]
        if self.settings.get("fsync") == "off":
            options.append("--no-sync")
        self._run_program("initdb", "-D", draft, *options)
        # In single-user mode PostGIS would get an OID below this, and pg_dump would leave it out as built in.
        self._run_program("pg_resetwal", "--next-oid=16384", draft)
        # exit_on_error comes second, since it also fires on errors that PostGIS's script expects and catches.
        script = b"CREATE EXTENSION postgis\nSET exit_on_error = on\nSELECT postgis_version()\n"
        self._run_program("postgres", "--single", "-D", draft, "postgres", input=script)
        with (draft / "postgresql.conf").open("a") as conf:
            conf.write("include_if_exists = '../settings.conf'\n")
        draft.rename(self.data)

    def _run_program(self, program: str, *arguments: str | Path, **options: Any) -> None:
        """Run a PostgreSQL `program` as the server's account. On failure, raise Error with the cause from the log."""
        # The user's PG* and PROJ_* variables describe other installations.
        # PL/Python looks for its standard library beside the first python3 on the path.
        programs = self._programs or ensure_programs()
        environment = {"PATH": f"{programs}:{os.defpath}", "PGDATA": str(self.data), "LC_ALL": "C"}
        environment |= {name: os.environ[name] for name in ("TZ",) if name in os.environ}
        command = [programs / program, *arguments]
        options |= _get_account_options()
        with self.log.open("ab") as log:
            log_offset = log.tell()
            process = subprocess.run(command, env=environment, cwd="/", stdout=log, stderr=log, **options)
        if process.returncode:
            lines = self.log.read_bytes()[log_offset:].decode(errors="replace").splitlines() or ["no message"]
            cause = next(filter(_ERROR_LINE_PATTERN.search, lines), lines[-1]).strip()
            fix = f"see {self.log}"
            if directories.is_root() and "Permission denied" in cause:
                fix = f"let every user enter the directories above {self.directory} and {command[0]}"
            raise Error(f"The embedded server's {program} failed ({cause}); {fix}.")

    def _ping_server(self) -> str:
        return pq.Ping(pq.PGconn.ping(f"{self.url}&connect_timeout=10".encode())).name

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Poll `condition` until it is true. Raise Error on timeout."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Error(
                    f"The embedded server timed out after {_TIMEOUT_SECONDS} s; see {self.log}, and end its processes."
                )
            time.sleep(0.02)


@contextmanager
def temporary_server(
    *, settings: Mapping[str, object] | None = None, programs: Path | None = None
) -> Iterator[Server]:
    """Run a server in a temporary directory, and remove both on exit.

    Parameters
    ----------
    settings : mapping, optional
        PostgreSQL settings that override the defaults.
    programs : Path, optional
        The bin directory of another PostgreSQL with PostGIS.

    Yields
    ------
    Server
        The running server.

    Examples
    --------
    >>> with temporary_server(settings={"max_connections": 10}) as server:
    ...     psycopg.connect(server.url)
    """
    with TemporaryDirectory(prefix="dbscan") as directory:
        os.chmod(directory, 0o711)
        server = Server(Path(directory), settings=settings, programs=programs)
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


def _get_account_options() -> dict[str, Any]:
    """Return the `subprocess` options that run a program as nobody, if this process is root."""
    return {"user": "nobody", "group": _SERVER_GID, "extra_groups": []} if directories.is_root() else {}


def _build_default_settings() -> dict[str, object]:
    """Return PostgreSQL settings for a single-user workstation, scaled to its memory."""
    megabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    return {
        "listen_addresses": "",
        "unix_socket_directories": ".",  # the data directory, which is private
        "port": 5432,  # only names the socket
        "shared_buffers": f"{min(max(megabytes // 16, 128), 1024)}MB",
        "effective_cache_size": f"{megabytes // 2}MB",
        "work_mem": "32MB",
        "maintenance_work_mem": "256MB",
        "min_dynamic_shared_memory": "128MB",  # a container's /dev/shm is too small for parallel joins
        "max_wal_size": "4GB",
        "random_page_cost": 1.1,
        "jit": "off",
        "log_checkpoints": "off",
    }
