"""The relay, which runs in a PostgreSQL backend's own Python, so it uses only the standard library and no threads.

`install` copies this file to the server's extension directory, and appends COMMAND and ENVIRONMENT. Messages
are pickles. The child sends ("run", statements) until it sends ("done", warnings, rows), or ("error", warnings,
fields), or the same with "stopped" if it then exits.
"""

from __future__ import annotations

import pickle
import re
import select
import subprocess
from contextlib import suppress
from typing import Any

COMMAND: list[str] = []
ENVIRONMENT: dict[str, str] = {}

_CANCEL_POLL_SECONDS = 0.05  # PL/Python sees a cancel only when it calls back into the server
_MAX_NESTING_DEPTH = 4  # each nested call has its own child
_QUERY_CANCELED = "57014"
_READ_ONLY = "SET LOCAL transaction_read_only = on"
_SAVEPOINT = re.compile(r"(SAVEPOINT|RELEASE|ROLLBACK TO) (\w+)")

_idle_children: list[Any] = []
_busy_children: list[Any] = []


class _RelayError(Exception):
    """A failure of the relay, whose arguments are a SQLSTATE, a message and an optional hint."""


def call(plpy: Any, function: str, arguments: str) -> Any:
    """Run `function` in a child process, and return its rows, or one row of NULL and the error's fields.

    The SQL of every released extension version calls this by name.
    """
    try:
        kind, warnings, content = _serve_child(plpy, (function, arguments))
    except _RelayError as failure:
        return [[None, *failure.args]]
    except plpy.SPIError as error:
        return [[None, _get_sqlstate(error), str(error)]]
    for warning in warnings:
        plpy.warning(warning)
    return content if kind == "done" else [[None, *content]]


def _serve_child(plpy: Any, request: Any) -> Any:
    """Send `request` to a child, execute its statements, and return its final message."""
    if len(_busy_children) == _MAX_NESTING_DEPTH:
        raise _RelayError("54001", f"Calls of dbscan_db are nested more than {_MAX_NESTING_DEPTH} deep")
    reused = bool(_idle_children)
    child = _idle_children.pop() if reused else _start_child()
    executor, first_message = _SpiExecutor(plpy), None
    _busy_children.append(child)
    try:
        first_message = message = _exchange_message(plpy, child, request)
        while message and message[0] == "run":
            message = _exchange_message(plpy, child, executor.run(message[1]))
    except BaseException as error:
        # A child that exceeds a limit reports it, and then cancels the statement that it waits for.
        message = (
            _read_message(child)
            if _get_sqlstate(error) == _QUERY_CANCELED and _is_readable(child, 0)
            else None
        )
        if not message or message[0] != "stopped":
            _kill_child(child)
            raise
    finally:
        _busy_children.pop()
        executor.roll_back_all()

    if not message or message[0] == "stopped" or _idle_children:
        _kill_child(child)
    else:
        _idle_children.append(child)
    if reused and not first_message and not message:  # it had exited while idle
        return _serve_child(plpy, request)
    if not message:
        raise _RelayError(
            "58000",
            f"The process that clusters ended with code {child.returncode}, and its work was undone",
            "Run the statement again. The server's log may give the cause, such as a lack of memory.",
        )
    return message


def _start_child() -> Any:
    pipe = subprocess.PIPE
    try:
        # In a session of its own, since a cancel signals the backend's whole process group.
        return subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, env=ENVIRONMENT, start_new_session=True)
    except OSError as error:
        raise _RelayError(
            "58P01",
            f"The server's user cannot run {COMMAND[0]} ({error.strerror})",
            "Install dbscan_db where it can, as in a venv /opt/dbscan_db whose Python is outside any home directory. "
            "From there, run dbscan-db extension install, or stop and start the embedded server.",
        ) from None


def _exchange_message(plpy: Any, child: Any, message: Any) -> Any:
    """Send `message` and return the child's reply, or None if it has died."""
    with suppress(BrokenPipeError):
        pickle.dump(message, child.stdin, 4)
        child.stdin.flush()
    while not _is_readable(child, _CANCEL_POLL_SECONDS):
        plpy.execute("SELECT")
    return _read_message(child)


def _is_readable(child: Any, timeout_seconds: float) -> bool:
    poll = select.poll()  # select itself fails on descriptors past 1023
    poll.register(child.stdout)
    return bool(poll.poll(timeout_seconds * 1000))


def _read_message(child: Any) -> Any:
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(child.stdout)


def _kill_child(child: Any) -> None:
    child.kill()
    child.wait()
    child.stdout.close()
    with suppress(BrokenPipeError):
        child.stdin.close()


def _get_sqlstate(error: BaseException) -> str | None:
    """Decode the SQLSTATE of a PL/Python error, which packs it as five 6-bit characters."""
    data = getattr(error, "spidata", None)
    return data and "".join(chr(48 + (data[0] >> 6 * index & 63)) for index in range(5))


class _SpiExecutor:
    """An executor for a child's statements. SPI rejects SAVEPOINT, so subtransactions emulate savepoints."""

    def __init__(self, plpy: Any) -> None:
        self._plpy = plpy
        self._subtransactions: list[tuple[str, Any]] = []
        self._read_only: set[str] = set()

    def run(self, texts: list[str]) -> Any:
        """Execute `texts`, and return their results or the fields of the first error."""
        try:
            return [self._run_statement(text) for text in texts]
        except self._plpy.SPIError as error:
            if _get_sqlstate(error) == _QUERY_CANCELED:
                raise
            return {"C": _get_sqlstate(error), "M": str(error), "D": error.spidata[1], "H": error.spidata[2]}

    def roll_back_all(self) -> None:
        """Roll back every subtransaction that is still open."""
        while self._subtransactions:
            self._end_subtransaction(keep=False)

    def _run_statement(self, text: str) -> Any:
        """Execute `text`, and return its columns, rows and row count."""
        match = _SAVEPOINT.fullmatch(text)
        if match:
            command, name = match.groups()
            while command != "SAVEPOINT" and name in dict(self._subtransactions):
                self._end_subtransaction(keep=command == "RELEASE")
            if command != "RELEASE":
                self._subtransactions.append((name, self._plpy.subtransaction().enter()))
        elif text == _READ_ONLY:
            self._read_only.add(self._subtransactions[-1][0])
        else:
            # PL/Python gives each statement a subtransaction, at whose end this setting is lost.
            result = self._plpy.execute(f"{_READ_ONLY}; {text}" if self._read_only else text)
            with suppress(self._plpy.Error):  # the statement returns no rows
                columns = list(zip(result.colnames(), result.coltypes()))
                return columns, [tuple(row.values()) for row in result], result.nrows()
            return None, [], result.nrows()
        return None, [], -1

    def _end_subtransaction(self, keep: bool) -> None:
        name, subtransaction = self._subtransactions.pop()
        self._read_only.discard(name)
        subtransaction.exit(None if keep else Exception, None, None)
