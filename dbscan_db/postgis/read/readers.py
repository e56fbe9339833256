"""A pool of connections that read one snapshot."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.sql import Composable, Identifier

from dbscan_db.errors import Error
from dbscan_db.postgis.connect.session import ConnectionFactory, Session
from dbscan_db.postgis.packed import PackedField, read_packed
from dbscan_db.postgis.statements import compose_sql

# Planner settings that override choices for which its estimates about PostGIS are unreliable.
DEFAULT_PLAN: dict[str, str] = {}
SERIAL_PLAN = {"max_parallel_workers_per_gather": "0"}
INDEX_PLAN = SERIAL_PLAN | {"enable_seqscan": "off", "enable_mergejoin": "off"}
PLAIN_INDEX_PLAN = INDEX_PLAN | {"enable_bitmapscan": "off"}  # quicker for many small searches
BITMAP_PLAN = INDEX_PLAN | {"enable_indexscan": "off"}  # reads each page once, whatever the rows' order
# The planner expects few rows from a range query, and would group them by sorting.
HASH_PLAN = {"enable_sort": "off"}
_PLANNER_SETTINGS = BITMAP_PLAN | PLAIN_INDEX_PLAN | HASH_PLAN


class ReaderPool:
    """A pool of read connections, which always includes the session's own."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._idle_sessions = [session]
        self._condition = threading.Condition()
        self._plans: dict[Session, dict[str, str]] = {}
        self._closed = threading.Event()

    def fetch_rows(
        self, query: Composable, values: Sequence[Any] = (), plan: dict[str, str] = DEFAULT_PLAN
    ) -> list[Any]:
        """Run `query` on an idle connection under the planner settings `plan`, and return its rows."""
        with self.acquire_connection() as reader:
            settings = []
            if self._plans.pop(reader, None) != plan:
                settings = [f"SET LOCAL {name} TO {plan.get(name, 'DEFAULT')}" for name in _PLANNER_SETTINGS]
                settings.append("SET LOCAL work_mem = '64MB'")
            rows = reader.execute_atomically(*settings, (query, values))[-1].fetchall()
            self._plans[reader] = plan
            return rows

    def fetch_packed(
        self,
        fields: Mapping[str, PackedField],
        rows: Composable,
        values: Sequence[Any] = (),
        plan: dict[str, str] = DEFAULT_PLAN,
        groups: Sequence[Identifier] = (),
    ) -> list[Any]:
        """Run `read_packed` on an idle connection, and return its packed rows."""
        plan = plan | HASH_PLAN if groups else plan
        return read_packed(lambda query: self.fetch_rows(query, values, plan), fields, rows, groups)

    @contextmanager
    def acquire_connection(self, *, primary: bool = False) -> Iterator[Session]:
        """Wait for an idle connection, and hold it for the block.

        `primary` waits for the session's connection, the only one that sees its temporary tables.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self.session in self._idle_sessions if primary else self._idle_sessions
            )
            reader = self._idle_sessions.pop(0 if primary else -1)
        try:
            self.session.check_canceled()
            yield reader
        finally:
            self._release_connection(reader)

    def interrupt(self) -> None:
        """Cancel the running statement on every connection."""
        for reader in [self.session, *self.session.worker_sessions]:
            reader.interrupt()

    @contextmanager
    def begin_read_only(self, *, keep: bool = False) -> Iterator[None]:
        """Run the block in a read-only savepoint. With `keep`, its writes to temporary tables persist."""
        self._plans.pop(self.session, None)
        with ExitStack() as stack:
            if keep:  # no rollback will restore the planner settings
                stack.enter_context(self.session.override_settings(**_PLANNER_SETTINGS, work_mem="64MB"))
            stack.enter_context(self.session.open_savepoint(read_only=True, keep=keep))
            yield

    def open_connections(
        self, count: int, connection_factory: ConnectionFactory, lock: Sequence[Composable]
    ) -> None:
        """Open `count` worker sessions in the background. Each imports the snapshot and runs `lock`.

        Nothing waits for them, so a full connection pool or a queued ALTER TABLE only costs speed.
        """
        name = export_snapshot(self.session)
        for _ in range(count):
            threading.Thread(
                target=self._run_worker_session, args=(connection_factory, name, lock), daemon=True
            ).start()

    def close_connections(self) -> None:
        """Signal the worker sessions to close, leaving only the session's connection."""
        with self._condition:
            self._closed.set()
            self._idle_sessions, self.session.worker_sessions = [self.session], []

    def _run_worker_session(
        self, connection_factory: ConnectionFactory, snapshot: str, lock: Sequence[Composable]
    ) -> None:
        """Keep one worker session in the pool until it is closed. Database errors are ignored."""
        with (
            suppress(psycopg.Error, Error),
            connection_factory() as connection,
            Session(connection, None, None).open_transaction() as reader,
        ):
            reader.local_settings |= self.session.local_settings
            import_snapshot(
                reader, snapshot, "SET TRANSACTION READ ONLY", "SET LOCAL lock_timeout = '1s'", *lock
            )
            with self._condition:
                if not self._closed.is_set():
                    self.session.worker_sessions.append(reader)
                    self._release_connection(reader)
            self._closed.wait()

    def _release_connection(self, reader: Session) -> None:
        with self._condition:
            self._idle_sessions.insert(0 if reader is self.session else len(self._idle_sessions), reader)
            self._condition.notify_all()


def export_snapshot(session: Session) -> str:
    """Export the transaction's snapshot, and return its identifier."""
    return str(session.fetch_one("SELECT pg_export_snapshot() AS name").name)


def import_snapshot(session: Session, name: str, *then: Composable | str) -> None:
    """Begin a transaction in the exported snapshot `name`, and run the statements `then`."""
    session.commit(repeatable=True, then=[compose_sql(t"SET TRANSACTION SNAPSHOT {name:l}"), *then])
