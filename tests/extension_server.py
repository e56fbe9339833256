"""Temporary servers with the extension, installed as a user would install it. The benchmarks use them too."""

import os
import shutil
import site
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dbscan_db.embedded import Server

AS_NOBODY = {"user": "nobody", "group": 65534, "extra_groups": []}


@contextmanager
def create_public_directory():
    """Yield a temporary directory that, unlike tmp_path, the server's user can enter when tests run as root."""
    with TemporaryDirectory(prefix="dbscan") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def find_accessible_python(directory):
    """Return an interpreter with this package that the server's user can run, which excludes one in root's home."""
    from dbscan_db.extension.install import find_access_problem

    if os.geteuid() or not find_access_problem(AS_NOBODY):
        return Path(sys.executable)
    name = "python{}.{}".format(*sys.version_info)
    system = shutil.which(name, path=f"/usr/local/bin:{os.defpath}")
    assert system, (
        f"These tests need a {name} outside root's home; install the system's, or run them as another user."
    )
    subprocess.run([system, "-m", "venv", "--without-pip", directory / "venv"], check=True, umask=0o022)
    lines = [
        f"import site; site.addsitedir({site_directory!r})\n" for site_directory in site.getsitepackages()
    ]
    (directory / "venv" / "lib" / name / "site-packages" / "ours.pth").write_text("".join(lines))
    return directory / "venv" / "bin" / "python"


def run_command(python, *arguments, **variables):
    """Run dbscan-db under `python`, with `variables` added to the environment."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        [python, "-m", "dbscan_db", *arguments], env=environment, capture_output=True, text=True
    )


@contextmanager
def start_embedded_server(python):
    """Yield an embedded server that `python` started, and stop it afterward."""
    with create_public_directory() as directory:
        server = Server(directory)
        try:
            process = run_command(python, "db", "start", DBSCAN_DB_DATA=directory)
            assert not process.returncode, process.stderr
            yield server
        finally:
            server.stop(crash=True)


def copy_debian_installation(directory):
    """Copy Debian's PostgreSQL 15 with a writable extension directory, and return its bin directory."""
    programs, share = directory / "usr/lib/postgresql/15/bin", directory / "usr/share/postgresql/15"
    shutil.copytree("/usr/lib/postgresql/15/bin", programs)
    (programs.parent / "lib").symlink_to("/usr/lib/postgresql/15/lib")
    shutil.copytree(
        "/usr/share/postgresql/15",
        share,
        copy_function=os.symlink,
        ignore=shutil.ignore_patterns("dbscan_db*"),
    )
    return programs
