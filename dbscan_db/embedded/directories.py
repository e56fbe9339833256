"""The embedded server's directories, and the file locks that serialize commands on them."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import fcntl

import platformdirs

from dbscan_db.errors import InputError

POSTGRESQL_VERSION = "18"
POSTGIS_VERSION = "3.6"
OTHER_DATABASE_HINT = "name a PostGIS with `db` or DBSCAN_DB_URL (docker-compose.yml starts one)"


def check_platform() -> None:
    """Raise InputError on Windows, where the embedded server does not run."""
    if platform.system() == "Windows":
        raise InputError(f"The embedded server does not run on Windows; use WSL, or {OTHER_DATABASE_HINT}.")


def is_root() -> bool:
    """Return whether this is root, who needs system directories: the server's account cannot enter root's home."""
    check_platform()
    return os.geteuid() == 0


def get_data_directory() -> Path:
    """Return the directory in DBSCAN_DB_DATA, or the platform's default."""
    default = "/var/lib/dbscan_db" if is_root() else platformdirs.user_data_dir("dbscan_db")
    return _resolve_directory("DBSCAN_DB_DATA", default)


def get_programs_directory() -> Path:
    """Return the versioned installation prefix under DBSCAN_DB_PROGRAMS, or under the platform's default."""
    default = "/var/cache/dbscan_db" if is_root() else platformdirs.user_cache_dir("dbscan_db")
    return (
        _resolve_directory("DBSCAN_DB_PROGRAMS", default)
        / f"postgresql-{POSTGRESQL_VERSION}-postgis-{POSTGIS_VERSION}-plpython"
    )


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents. Under root, the server's account can enter them regardless of umask."""
    for missing in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        if is_root():
            missing.chmod(0o755)


@contextmanager
def acquire_file_lock(path: Path) -> Iterator[int]:
    """Lock `path` exclusively, and yield its descriptor. A process that inherits it holds the lock until exit."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def is_locked(path: Path) -> bool:
    """Return whether any process holds the exclusive lock on `path`."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError, NotADirectoryError:
        return False
    except BlockingIOError:
        return True
    return False


@contextmanager
def translate_os_errors(variable: str) -> Iterator[None]:
    """Convert OSError to an InputError that names the environment `variable` for choosing another directory."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The embedded server cannot use its files ({error}); fix that, or point {variable} elsewhere."
        ) from error


def _resolve_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
