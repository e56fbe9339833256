"""Terminal interaction: progress bars, messages and Ctrl-C.

With DBSCAN_DB_MESSAGES=json, progress and messages go to stderr as JSON lines for a calling program.
"""

import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from rich import progress
lazy from rich.console import Console

from dbscan_db.errors import format_with_flags, pending_cleanup_messages
from dbscan_db.progress import Advance

INTERRUPTED_MESSAGE = "Interrupted; uncommitted work was undone."
_INTERRUPT_TIMEOUT_SECONDS = 1.2  # seconds for a command to end by itself after Ctrl-C
_SHOW_CURSOR = "\r\x1b[2K\x1b[?25h"
JSON_MESSAGES = os.environ.get("DBSCAN_DB_MESSAGES") == "json"


def format_message(text: str) -> str:
    """Format the option names in `text` as flags, unless a calling program formats them itself."""
    return text if JSON_MESSAGES else format_with_flags(text)


def print_message(level: str, text: str) -> None:
    """Print a message to stderr, which is looked up on each call because a progress bar redirects it."""
    line = json.dumps({"level": level, "text": text}) if JSON_MESSAGES else format_with_flags(text)
    print(line, file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    """Print the error message `text` to stderr."""
    print_message("error", text if JSON_MESSAGES else f"Error: {text}")


class MessageHandler(logging.Handler):
    """A logging handler that prints records with `print_message`."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record` as info or as a warning."""
        print_message("info" if record.levelno < logging.WARNING else "warning", self.format(record))


@contextmanager
def report_step_as_json(description: str, total: float | None) -> Iterator[Advance]:
    """Write a JSON line to stderr when the step begins, and whenever its integer percentage increases."""
    lock, completed, last_percent = threading.Lock(), 0.0, -1

    def advance(amount: float) -> None:
        nonlocal completed, last_percent
        with lock:
            completed += amount
            if (percent := min(int(100 * completed / total), 100) if total else 0) > last_percent:
                last_percent = percent
                os.write(2, json.dumps({"step": description, "percent": percent}).encode() + b"\n")

    advance(0)
    yield advance


class ProgressBars:
    """A display with one progress bar for each running step."""

    def __init__(self) -> None:
        self._display: Any = None

    @contextmanager
    def track_step(self, description: str, total: float | None) -> Iterator[Advance]:
        """Show a bar while the body runs, if stderr is a terminal, and yield the function that advances it."""
        if not sys.stderr.isatty():
            yield lambda amount: None
            return
        display = self._display = self._display or _create_display()
        task = display.add_task(description, total=total)
        try:
            display.start()
            yield lambda amount: display.advance(task, amount)
        finally:
            display.remove_task(task)
            if not display.tasks:
                self._display = None
                display.stop()


def _create_display() -> Any:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def enforce_interrupt_timeout() -> Iterator[None]:
    """Exit the process if the body outlasts Ctrl-C, as during JIT compilation or on an unresponsive network.

    The server sees the connection close, and rolls back uncommitted work.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    interrupted, finished = threading.Event(), threading.Event()

    def watch_signals() -> None:
        while signal_bytes := receiver.recv(1):
            # A command that installs a signal handler is responsible for stopping.
            if (
                signal_bytes[0] == signal.SIGINT
                and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            ):
                interrupted.set()
                if not finished.wait(_INTERRUPT_TIMEOUT_SECONDS):
                    message = "\n".join([*pending_cleanup_messages, INTERRUPTED_MESSAGE])
                    os.write(2, f"{_SHOW_CURSOR if os.isatty(2) else ''}{message}\n".encode())
                    os._exit(130)

    watcher = threading.Thread(target=watch_signals, daemon=True)
    previous_fd = signal.set_wakeup_fd(sender.fileno())
    watcher.start()
    try:
        yield
    except Exception as error:
        if interrupted.is_set():  # an interrupted import or callback surfaces as some other error
            raise KeyboardInterrupt from error
        raise
    finally:
        finished.set()
        signal.set_wakeup_fd(previous_fd)
        sender.close()
        watcher.join()
        receiver.close()
