"""Execution of dbscan-db in a subprocess, with its progress and messages forwarded to QGIS."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from qgis.core import QgsProcessingException, QgsProcessingFeedback, QgsSettings

DECLARATIONS = json.loads(Path(__file__).with_name("declared.json").read_text("utf-8"))
COMMAND_SETTING = "DBSCAN_DB_COMMAND"
# These point at QGIS's own Python, libraries and data files, whose versions differ from the command's.
_QGIS_VARIABLE_PATTERN = re.compile(
    r"PYTHON|PROJ_|GDAL_|OGR_|CPL_|GEOTIFF_|QGIS_|QT_|LD_LIBRARY_PATH|DYLD_|MPLBACKEND"
)
_CANCEL_TIMEOUT_SECONDS = 3  # time for the command to roll back after Cancel


def run_command(
    arguments: list[str],
    feedback: QgsProcessingFeedback,
    format_message: Callable[[str], str],
    database: str | None = None,
) -> dict[str, Any]:
    """Run dbscan-db with `arguments`, and return its parsed JSON output.

    `database` may contain a password, so it is passed in the environment. Raise QgsProcessingException if the
    command cannot start, fails or is canceled.
    """
    configured_path = QgsSettings().value(f"Processing/Configuration/{COMMAND_SETTING}")
    program = [configured_path] if configured_path else DECLARATIONS["command"]
    environment = {
        name: value for name, value in os.environ.items() if not _QGIS_VARIABLE_PATTERN.match(name)
    }
    environment |= {"DBSCAN_DB_MESSAGES": "json"} | ({"DBSCAN_DB_URL": database} if database else {})
    with TemporaryFile() as stdout_file:
        try:
            process = subprocess.Popen(
                [*program, arguments[0], "--json", *arguments[1:]],
                stdin=subprocess.DEVNULL,
                stdout=stdout_file,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise QgsProcessingException(
                f"{program[0]} cannot be started ({error.strerror}); install dbscan_db, and give the path of "
                "dbscan-db in Settings, Options, Processing, Providers, dbscan_db."
            ) from None
        with process:
            threading.Thread(target=_stop_if_canceled, args=(process, feedback), daemon=True).start()
            errors = [
                text
                for line in process.stderr or ()
                if (text := _forward_message(line, feedback, format_message))
            ]
        if process.returncode:
            fallback_message = (
                f"dbscan-db stopped with code {process.returncode}; the log has what it printed."
            )
            raise QgsProcessingException(
                "Canceled." if feedback.isCanceled() else " ".join(errors) or fallback_message
            )
        stdout_file.seek(0)
        return json.load(stdout_file)


def _forward_message(
    line: bytes, feedback: QgsProcessingFeedback, format_message: Callable[[str], str]
) -> str | None:
    """Forward one `line` of stderr to `feedback`. Return its text instead if it is an error."""
    try:
        message = dict(json.loads(line))
    except (ValueError, TypeError):  # printed by Python or by a library
        message = {"level": "warning", "text": line.decode(errors="replace").rstrip()}
    if "step" in message:
        if not message["percent"]:
            feedback.setProgressText(message["step"])
        feedback.setProgress(message["percent"])
    elif message["level"] == "error":
        return format_message(message["text"])
    else:
        (feedback.pushInfo if message["level"] == "info" else feedback.pushWarning)(
            format_message(message["text"])
        )
    return None


def _stop_if_canceled(process: subprocess.Popen[bytes], feedback: QgsProcessingFeedback) -> None:
    """Send SIGINT to `process` on cancellation, and kill it if it does not exit or the platform lacks signals."""
    while not _wait_for_exit(process, 0.1):
        if feedback.isCanceled():
            if sys.platform != "win32":
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGINT)
                _wait_for_exit(process, _CANCEL_TIMEOUT_SECONDS)
            process.kill()


def _wait_for_exit(process: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
    """Wait up to `timeout_seconds`, and return whether `process` has exited."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout_seconds)
    return process.returncode is not None
