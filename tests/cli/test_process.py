"""What the command and the tests inherit from the platform and the shell."""

import os
import signal
import subprocess
import sys

# Only click sees Windows, since pathlib could not run with os.name changed.
RUN_AS_ON_WINDOWS = """
import ntpath, os, types
import click.core, click.utils
click.core.os = click.utils.os = types.SimpleNamespace(**vars(os) | {"name": "nt", "path": ntpath})
from dbscan_db.cli import main
main()
"""


def test_arguments_are_not_expanded_on_windows(tmp_path):
    (tmp_path / "pa$$word%HOME%.csv").write_text("lon,lat\n8,47\n")
    (tmp_path / "out1.csv").write_text("unrelated")
    arguments = ["labels", "pa$$word%HOME%.csv", "--eps", "1m", "-o", "out[1].csv", "--overwrite"]
    subprocess.run([sys.executable, "-c", RUN_AS_ON_WINDOWS, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "out1.csv").read_text() == "unrelated"
    assert "noise" in (tmp_path / "out[1].csv").read_text()


def test_a_child_process_handles_sigint():
    child = subprocess.run([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGINT)"])
    assert child.returncode == -signal.SIGINT


def test_a_background_test_run_restores_sigint():
    test = f"{__file__}::test_a_child_process_handles_sigint"
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "pytest", test]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
