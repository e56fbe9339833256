"""The PostgreSQL and PostGIS binaries, downloaded once from conda-forge."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from dbscan_db import progress
from dbscan_db.embedded import directories
from dbscan_db.embedded.directories import OTHER_DATABASE_HINT, POSTGIS_VERSION, POSTGRESQL_VERSION
from dbscan_db.embedded.download import NO_BUILD_EXIT_CODE
from dbscan_db.errors import Error, InputError, require_extra


def ensure_programs(channel: str = "conda-forge", *, plpython: bool = False) -> Path:
    """Return the directory of initdb, pg_ctl and psql, downloading them if necessary.

    A legacy download without PL/Python is reused unless `plpython` is set. PL/Python requires one exact build
    of PostgreSQL, so it cannot be added to such a download.
    """
    prefix = directories.get_programs_directory()
    marker, legacy_prefix = prefix / "complete", prefix.with_name(prefix.name.removesuffix("-plpython"))
    with directories.translate_os_errors("DBSCAN_DB_PROGRAMS"):
        if not plpython and not marker.exists() and (legacy_prefix / "complete").exists():
            return legacy_prefix / "bin"
        if not marker.exists():
            directories.make_directory(prefix.parent)
            with directories.acquire_file_lock(prefix.parent / "install.lock") as lock_descriptor:
                if not marker.exists():
                    _install_programs(prefix, channel, lock_descriptor)
                    marker.touch()
    return prefix / "bin"


def _install_programs(prefix: Path, channel: str, lock_descriptor: int) -> None:
    """Download the programs to `prefix` in a subprocess, which inherits `lock_descriptor`."""
    with require_extra("local"):
        import rattler  # noqa: F401

    progress.log.info(
        "Downloading PostgreSQL %s and PostGIS %s to %s, once.", POSTGRESQL_VERSION, POSTGIS_VERSION, prefix
    )
    shutil.rmtree(prefix, ignore_errors=True)  # remove an interrupted download
    specs = f"postgresql {POSTGRESQL_VERSION}.*", f"postgis {POSTGIS_VERSION}.*", "postgresql-plpython"
    with progress.track_step("Downloading"), TemporaryDirectory(dir=prefix.parent) as cache:
        # A subprocess has its own umask and event loop; a notebook's loop is already running.
        process = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("download.py"), prefix, cache, channel, *specs],
            capture_output=True,
            text=True,
            umask=0o022,
            pass_fds=[lock_descriptor],
        )
    if process.returncode == NO_BUILD_EXIT_CODE:
        raise InputError(
            f"{channel} has no build of PostgreSQL {POSTGRESQL_VERSION} with PostGIS {POSTGIS_VERSION} for "
            f"{platform.system()} on {platform.machine()}; {OTHER_DATABASE_HINT}."
        )
    if process.returncode:
        cause = " ".join(process.stderr.split()) or f"exit code {process.returncode}"
        raise Error(
            f"The embedded server could not be downloaded ({cause}); "
            f"check the network and the disk, or {OTHER_DATABASE_HINT}."
        )
