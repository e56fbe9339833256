"""Statement execution over one transport, with batching, savepoints and cancellation."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psycopg
from psycopg.sql import SQL, Composable

from dbscan_db.errors import Error, InputError
from dbscan_db.postgis.connect.transport import PsycopgTransport, QueryResult, Transport
from dbscan_db.postgis.connect.transport import Query as Query

type BoundQuery = Query | tuple[Query, Sequence[Any]]


class StatementExecutor:
    """An executor that saves round trips by sending deferred statements along with later ones."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.worker_sessions: list[StatementExecutor] = []
        """Sessions that are canceled with this one."""
        self._cancel_reason: str | None = None
        self._deferred: list[Query] = []

    @property
    def client(self) -> PsycopgTransport:
        """The psycopg transport, for COPY of files and Dask's connection string. Unavailable in the extension."""
        self.check_canceled()
        if not isinstance(self._transport, PsycopgTransport):
            raise InputError("This cannot be done from SQL; use the dbscan-db command.")
        self.flush()
        return self._transport

    def execute(self, query: Query, values: Sequence[Any] = (), *, binary: bool = True) -> QueryResult:
        """Run one statement. The binary protocol is exact, and rejects a second statement in `query`.

        Without `binary`, a value of a type that psycopg does not know is returned as text.
        """
        return self._execute_queries([(query, values)], binary=binary)[0]

    def fetch_one(self, query: Query, values: Sequence[Any] = ()) -> Any:
        """Run `query` and return its first row, or None."""
        return self.execute(query, values).fetchone()

    def execute_batch(self, *queries: BoundQuery) -> Sequence[QueryResult]:
        """Run `queries` as `execute` does, in one round trip. A query with values is a (query, values) pair."""
        return self._execute_queries(queries, binary=True)

    def defer_statements(self, *statements: Query) -> None:
        """Queue `statements` for the start of the next round trip. They must contain no user-supplied SQL."""
        self._deferred += statements

    def flush(self) -> None:
        """Send the deferred statements now."""
        if self._deferred:
            self.run_script()

    def execute_atomically(
        self, *queries: BoundQuery, read_only: bool = False, keep: bool = True
    ) -> Sequence[QueryResult]:
        """Run `execute_batch` inside a savepoint, in one round trip. See `open_savepoint` for the options."""
        begin, end, rollback = _build_savepoint_statements(read_only, keep)
        self.check_canceled()
        with self._execute_on_failure(*rollback):
            return self.execute_batch(*begin, *queries, *end)[len(begin) : -len(end)]

    def run_script(self, *statements: Query) -> None:
        """Run `statements` in one round trip, discarding results. They must contain no user-supplied SQL."""
        deferred, self._deferred = self._deferred, []
        self._transport.run_script([_to_composable(query) for query in (*deferred, *statements)])

    def copy_in(self, table: Composable, blocks: Iterable[bytes | memoryview]) -> None:
        """Fill all columns of `table` from `blocks` of whole rows in binary COPY format, with no header."""
        self.check_canceled()
        self.flush()
        self._transport.copy_in(table, blocks)

    def copy_rows(self, table: Composable, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Fill all columns of `table`, which have `types`, from `rows` of Python values."""
        self.check_canceled()
        self.flush()
        self._transport.copy_rows(table, types, rows)

    @contextmanager
    def open_savepoint(self, *, read_only: bool = False, keep: bool = True) -> Iterator[None]:
        """Run the block in a savepoint, which is rolled back on failure or if `keep` is false.

        A `read_only` block can still write to temporary tables.
        """
        begin, end, rollback = _build_savepoint_statements(read_only, keep)
        self.defer_statements(*begin)
        with self._execute_on_failure(*rollback):
            yield
        self.defer_statements(*end)

    def cancel(self, reason: str = "The run was canceled and uncommitted work was undone.") -> None:
        """Interrupt the running statement, and make later ones raise `Error(reason)`. This is thread-safe."""
        self._cancel_reason = reason
        for session in [self, *self.worker_sessions]:
            session.interrupt()

    def interrupt(self) -> None:
        """Cancel the running statement only."""
        self._transport.interrupt()

    def check_canceled(self) -> None:
        """Raise `Error` if the session was canceled or timed out. Long computations poll this."""
        if self._cancel_reason:
            raise Error(self._cancel_reason)

    def _execute_queries(self, queries: Sequence[BoundQuery], *, binary: bool) -> Sequence[QueryResult]:
        """Send the deferred statements and `queries`, and return the results of `queries`."""
        self.check_canceled()
        deferred, self._deferred = self._deferred, []
        pairs = (query if isinstance(query, tuple) else (query, ()) for query in (*deferred, *queries))
        statements = [(_to_composable(query), values) for query, values in pairs]
        return self._transport.run_statements(statements, binary=binary)[len(deferred) :]

    @contextmanager
    def _execute_on_failure(self, *statements: Query) -> Iterator[None]:
        """Run `statements` if the block raises, ignoring their database errors, and re-raise."""
        try:
            yield
        except BaseException:
            with suppress(psycopg.Error):
                self.run_script(*statements)
            raise


def _to_composable(query: Query) -> Composable:
    return SQL(query) if isinstance(query, str) else query


def _build_savepoint_statements(read_only: bool, keep: bool) -> tuple[list[str], list[str], list[str]]:
    """Return the statements that begin, end and roll back a new savepoint."""
    name = f"dbscan_db_{secrets.token_hex(4)}"
    rollback = [f"ROLLBACK TO {name}", f"RELEASE {name}"]
    begin = [f"SAVEPOINT {name}", *(["SET LOCAL transaction_read_only = on"] if read_only else [])]
    return begin, rollback[1:] if keep else rollback, rollback


_CANCEL_INTERVAL_SECONDS = 0.25  # repeated, since a cancel that arrives between two statements stops neither


@contextmanager
def enforce_timeout(timeout: timedelta | None, cancel: Callable[[str], None]) -> Iterator[None]:
    """After `timeout`, call `cancel` with the reason repeatedly until the block exits, and never later."""
    if timeout is None:
        yield
        return
    finished = threading.Event()

    def cancel_after_timeout() -> None:
        wait_seconds = min(timeout.total_seconds(), threading.TIMEOUT_MAX)
        while not finished.wait(wait_seconds):
            cancel(
                f"The run passed its `timeout` of {timeout} and uncommitted work was undone; allow it more time."
            )
            wait_seconds = _CANCEL_INTERVAL_SECONDS

    watchdog = threading.Thread(target=cancel_after_timeout, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()
