"""The process that a backend starts. It has no connection, and exits with its backend or when idle."""

import fcntl
import gc
import hashlib
import logging
import os
import pickle
import queue
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from dbscan_db.extension.messages import format_for_sql
from dbscan_db.progress import log
lazy from dbscan_db.extension.calls import handle_call

_LIMIT_POLL_SECONDS = 0.05


class Backend(logging.Handler):
    """The pipe to the relay, and the log handler that forwards warnings through it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.idle_seconds = 60.0
        self.warnings: list[str] = []
        self._backend_pid = os.getppid()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints goes to the server's log
        with suppress(AttributeError, OSError):  # Linux only; large messages then need fewer writes
            for end in (0, self._pipe.fileno()):
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 2**20)
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._request_lock, self._send_lock = threading.Lock(), threading.Lock()
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def iter_requests(self) -> Iterator[Any]:
        """Yield each call's function name and arguments, until none arrives within `idle_seconds`."""
        with suppress(queue.Empty):
            while True:
                yield self._received.get(timeout=self.idle_seconds)

    def run_statements(self, texts: list[str]) -> Any:
        """Have the relay execute the statements `texts`, and return its reply."""
        with self._request_lock:
            self._send("run", texts)
            return self._received.get()

    def emit(self, record: logging.LogRecord) -> None:
        """Buffer the warning until the call ends, since a run raises client_min_messages."""
        self.warnings.append(format_for_sql(record.getMessage()))

    def send_result(self, kind: str, content: Any) -> None:
        """Send the call's final message, with the buffered warnings."""
        warnings, self.warnings = self.warnings, []
        self._send(kind, warnings, content)

    @contextmanager
    def enforce_limits(
        self, max_bytes: int, memory_error: list[str], timeout_seconds: float, timeout_error: list[str]
    ) -> Iterator[None]:
        """Exit the process with `memory_error` or `timeout_error` if the block exceeds the corresponding limit."""
        finished, check_lock, deadline = (
            threading.Event(),
            threading.Lock(),
            time.monotonic() + timeout_seconds,
        )

        def watch_limits() -> None:
            while not finished.wait(_LIMIT_POLL_SECONDS):
                import psutil

                with check_lock:
                    if not finished.is_set() and psutil.Process().memory_info().rss > max_bytes:
                        self._abort_call(memory_error)
                    if not finished.is_set() and time.monotonic() > deadline:
                        self._abort_call(timeout_error)

        threading.Thread(target=watch_limits, daemon=True).start()
        try:
            yield
        finally:
            with check_lock:
                finished.set()

    def _send(self, *message: Any) -> None:
        with self._send_lock:
            self._write(message)

    def _write(self, message: Any) -> None:
        try:
            pickle.dump(message, self._pipe, 4)
            self._pipe.flush()
        except BrokenPipeError:
            _exit()

    def _abort_call(self, error: list[str]) -> None:
        """Send `error`, cancel the statement that the backend is running for this call, and exit."""
        with self._send_lock:
            self._write(("stopped", [], error))
            if self._request_lock.locked():
                os.kill(self._backend_pid, signal.SIGINT)  # as pg_cancel_backend does
            _exit()

    def _receive_messages(self) -> None:
        pipe = os.fdopen(0, "rb")
        try:
            while True:
                self._received.put(pickle.load(pipe))
        finally:
            _exit()


def _exit() -> NoReturn:
    """Exit with code 0. In a container the postmaster adopts orphans, and treats another code as a backend crash."""
    os._exit(0)


def _copy_numba_cache(directory: Path) -> None:
    """Copy the package's numba cache into `directory` if it is read-only, since numba reads only a writable cache."""
    package = Path(__file__).parents[1]
    if os.access(package, os.W_OK):
        return
    cache_files = sorted(package.glob("**/__pycache__/*.nb[ic]"))
    fingerprint = repr([(path, path.stat().st_mtime_ns) for path in cache_files])
    cache_directory, draft = (
        directory / hashlib.sha1(fingerprint.encode()).hexdigest(),
        directory / f"draft{os.getpid()}",
    )
    os.environ["NUMBA_CACHE_DIR"] = str(cache_directory)
    if cache_directory.exists():
        return
    with suppress(OSError):  # another child may be doing the same; at worst, this one compiles
        for stale in directory.glob("?" * 40):
            if stale != cache_directory:
                shutil.rmtree(stale)
        for path in cache_files:
            source = path.parents[1]
            module_directory = (
                draft / f"{source.name}_{hashlib.sha1(bytes(source)).hexdigest()}"
            )  # as numba names it
            module_directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, module_directory / path.name)
        draft.rename(cache_directory)
    shutil.rmtree(draft, ignore_errors=True)


def main() -> None:
    """Serve calls from the backend until it exits or the idle timeout expires."""
    backend = Backend()
    log.addHandler(backend)
    with suppress(OSError):  # the Linux OOM killer then chooses this process before the server
        Path("/proc/self/oom_score_adj").write_text("1000")

    _copy_numba_cache(
        Path("pgsql_tmp_dbscan_db").absolute()
    )  # in the data directory; backups skip this prefix
    os.chdir("/")
    gc.set_threshold(200_000)  # imports create many long-lived objects
    for function, arguments in backend.iter_requests():
        backend.send_result(*handle_call(backend, function, arguments))
    _exit()


if __name__ == "__main__":
    main()
