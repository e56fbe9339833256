"""A session: one connection, held from the start of a command to its end.

A session is a chain of transactions with no idle time between them. A pooler in transaction mode
therefore keeps it on one backend, which has its advisory locks and temporary tables; both are released
before the last commit. Inside a caller's transaction, the whole chain is one savepoint.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

import psycopg
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.executor import StatementExecutor, enforce_timeout
from dbscan_db.postgis.connect.transport import PsycopgTransport, Query, Transport
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement

_IDLE_SUFFIX = "_idle"
type ConnectionFactory = Callable[[], AbstractContextManager[PsycopgTransport]]
MIN_POSTGRESQL_VERSION, MIN_POSTGIS_VERSION = 14, (3, 1)
SEMANTIC_SETTINGS = (
    *("search_path", "TimeZone", "timezone_abbreviations", "DateStyle", "IntervalStyle"),
    *("lc_monetary", "lc_numeric", "lc_time", "default_text_search_config", "bytea_output", "xmloption"),
    *("standard_conforming_strings", "transform_null_equals", "array_nulls"),
)
"""The settings that can change what a filter, a predicate or a view returns."""
_DEFAULT_SETTINGS = {
    "jit": "off",  # PostGIS's cost estimates make it compile even tiny queries
    "idle_in_transaction_session_timeout": "0",  # the client computes between statements
    "row_security": "off",  # makes hidden rows an error
    "extra_float_digits": "3",
    "client_min_messages": "error",
}
# Otherwise the server keeps the locks of an unreachable client for two hours.
_KEEPALIVE_SETTINGS = {"tcp_keepalives_idle": "60", "tcp_keepalives_interval": "10"}


class _TemporaryTablePool:
    """Temporary tables that successive runs in one caller's transaction reuse.

    PostgreSQL holds the locks on a dropped table, its TOAST table and its types until the transaction ends, so
    runs that created and dropped their own tables would exhaust the shared lock table. A run instead truncates
    its tables and marks them idle by renaming them, and the caller's commit drops them. The pool's state is in
    the catalog, so it follows the caller's savepoints, and a run nested in a trigger cannot take a table in use.
    """

    def __init__(self, executor: StatementExecutor) -> None:
        self._executor = executor
        self._acquired_names: list[str] = []

    def acquire_table(self, purpose: str, select: Composable) -> Identifier:
        """Return an empty table with the columns of `select`. It keeps any indexes that an earlier run created."""
        prefix = f"dbscan_db_{purpose}_"
        name = prefix + secrets.token_hex(4)
        table = Identifier("pg_temp", name)
        create = load_statement(
            "session.create_temporary", table=table, on_commit=SQL("ON COMMIT DROP"), select=select
        )
        # The template table only supplies column types. Rolling it back releases its locks.
        find_idle = (load_statement("session.find_idle_table"), [table.as_string(), prefix, _IDLE_SUFFIX])
        if idle := self._executor.execute_atomically(create, find_idle, keep=False)[1].fetchone():
            name = idle.name.removesuffix(_IDLE_SUFFIX)
        self._executor.execute(_build_rename(idle.name, name) if idle else create)
        self._acquired_names.append(name)
        return Identifier("pg_temp", name)

    def release_tables(self) -> None:
        """Truncate the acquired tables and mark them idle, except those whose acquisition was rolled back."""
        if not self._acquired_names:
            return
        existing = self._executor.execute(
            load_statement("session.find_temporary_tables"), [self._acquired_names]
        )
        if names := [row.name for row in existing]:
            tables = join_with_commas(Identifier("pg_temp", name) for name in names)
            self._executor.defer_statements(
                compose_sql(t"TRUNCATE {tables}"),
                *(_build_rename(name, name + _IDLE_SUFFIX) for name in names),
            )


def _build_rename(old_name: str, new_name: str) -> Composable:
    return compose_sql(t"ALTER TABLE {Identifier('pg_temp', old_name)} RENAME TO {new_name:i}")


class Session(StatementExecutor):
    """A chain of transactions on one connection, with its settings, advisory locks and temporary tables."""

    def __init__(
        self, transport: Transport, connection_factory: ConnectionFactory | None, timeout: timedelta | None
    ) -> None:
        super().__init__(transport)
        self.connection_factory = connection_factory
        """Opens one more connection like this one; None if the connection is the caller's."""
        self.in_callers_transaction = transport.in_transaction
        self.local_settings = dict(_DEFAULT_SETTINGS)
        """Settings for each later transaction of the chain, with their values as SQL."""
        self.schemas: dict[str | None, str | None] = {}
        """The caller's schema_translate_map, for SQLAlchemy tables."""
        self.exit_stack = ExitStack()
        """Unwound when the chain or `isolate_failure` ends: after the timeout stops, and before a failure releases locks."""
        self._table_pool = _TemporaryTablePool(self)
        self._timeout = timeout
        self._cleanup_statements: list[Composable] = []

    @property
    def name(self) -> str:
        """The database's name for messages, without the password."""
        return self._transport.name

    @cached_property
    def postgis(self) -> Identifier:
        """The schema of the PostGIS extension. Raises `InputError` if it is not installed."""
        server = self.fetch_one(load_statement("session.describe_server"))
        if not server.postgis:
            raise InputError(
                f"{self.name} has no PostGIS; run CREATE EXTENSION postgis there, or check `db`."
            )
        return Identifier(server.postgis)

    def load_statement(self, name: str, /, **parts: Composable) -> Composable:
        """Return a statement from sql/, with {postgis} set to PostGIS's schema and other slots from `parts`."""
        return load_statement(name, postgis=self.postgis, **parts)

    def commit(self, *, repeatable: bool = False, then: Sequence[Query] = (), wait: bool = True) -> None:
        """Commit and begin the next transaction, whose first statements are `then`.

        `repeatable` selects REPEATABLE READ. Without `wait`, all this is deferred, so the caller's next
        statement must follow immediately. In a caller's transaction, only `then` is run.
        """
        self.check_canceled()
        if not self.in_callers_transaction:
            # A deferred check that failed in COMMIT itself would break the chain.
            self.defer_statements(
                "SET CONSTRAINTS ALL IMMEDIATE", "COMMIT", *self._build_begin_statements(repeatable)
            )
        self.defer_statements(*then)
        if wait:
            self.flush()

    def rollback(self) -> None:
        """Roll back and begin the next transaction, even after cancellation, for `exit_stack` callbacks."""
        self._cancel_reason = None
        self._deferred.clear()
        self.run_script("ROLLBACK", *self._build_begin_statements())

    @contextmanager
    def override_settings(self, **values: str) -> Iterator[None]:
        """Override settings in the block, within one transaction. On failure, the rollback restores them."""
        previous_values = self.fetch_one(
            load_statement("session.swap_settings"), [list(values), list(values.values())]
        ).previous_values
        yield
        self.execute(load_statement("session.swap_settings"), [list(values), previous_values])

    def apply_settings(self, values: dict[str, str]) -> None:
        """Change settings until the session ends. The `values` are SQL text."""
        self.local_settings |= values
        self.run_script(*self._build_set_statements())

    def allocate_temp_table(self, purpose: str) -> Identifier:
        """Return a unique name for a temporary table, which is dropped when the session ends.

        Code that can run in a caller's transaction must use `create_temporary_table` instead.
        """
        name = Identifier("pg_temp", f"dbscan_db_{purpose}_{secrets.token_hex(4)}")
        self.register_cleanup(compose_sql(t"DROP TABLE IF EXISTS {name}"))
        return name

    def create_temporary_table(self, purpose: str, columns: Composable | Mapping[str, str]) -> Identifier:
        """Return an empty table that lasts until the session ends.

        `columns` is a query, which is not run, or a mapping from column names to types.
        """
        select = _build_null_select(columns) if isinstance(columns, Mapping) else columns
        if self.in_callers_transaction:
            return self._table_pool.acquire_table(purpose, select)
        table = self.allocate_temp_table(purpose)
        self.execute(
            load_statement("session.create_temporary", table=table, on_commit=SQL(""), select=select)
        )
        return table

    def register_cleanup(self, statement: Composable) -> None:
        """Run `statement` when the session ends, even on failure.

        In a caller's transaction, a failure rolls back the session's savepoint instead.
        """
        self._cleanup_statements.append(statement)

    def try_lock(self, name: str) -> bool:
        """Try to take the advisory lock `name` until the session, or the caller's transaction, ends."""
        return bool(self.fetch_one(self.build_lock_query(name))[0])

    def build_lock_query(self, name: str) -> Composable:
        """Build the statement of `try_lock` for use in a batch, and register the lock's release."""
        key = compose_sql(t"hashtextextended({f'dbscan_db {name}':l}, 0)")
        if self.in_callers_transaction:
            return compose_sql(t"SELECT pg_try_advisory_xact_lock({key})")
        # First, since DROP fails in a read-only transaction and a rollback does not free this lock.
        self._cleanup_statements.insert(0, compose_sql(t"SELECT pg_advisory_unlock({key})"))
        return compose_sql(t"SELECT pg_try_advisory_lock({key})")

    @contextmanager
    def open_transaction(self) -> Iterator[Self]:
        """Run the block as a chain of transactions, or as a savepoint in the caller's transaction."""
        with self._run_in_savepoint() if self.in_callers_transaction else self._run_transaction_chain():
            yield self

    @contextmanager
    def isolate_failure(self, timeout: timedelta | None) -> Iterator[None]:
        """Run the block with its own `timeout`. On failure, roll back but keep the session and its locks."""
        try:
            with (
                self._execute_on_failure("ROLLBACK", *self._build_begin_statements()),
                self.exit_stack,
                self._apply_timeout(timeout),
            ):
                yield
                self.flush()
        finally:
            self._cancel_reason = None

    @contextmanager
    def _apply_timeout(self, timeout: timedelta | None) -> Iterator[None]:
        """Cancel the block after `timeout`, and raise the cancellation reason in place of the server's error."""
        try:
            with enforce_timeout(timeout, self.cancel):
                yield
        except (
            psycopg.errors.QueryCanceled,
            psycopg.InternalError,
        ):  # PostGIS may report a cancellation as an internal error
            self.check_canceled()
            raise

    @contextmanager
    def _run_in_savepoint(self) -> Iterator[None]:
        """Run the block in a savepoint of the caller's transaction, and then restore the caller's settings."""
        with self.open_savepoint():
            caller_settings = self._start_and_check_server(
                load_statement("session.get_settings"), *self._build_set_statements()
            ).fetchone()
            with self._apply_timeout(self._timeout):
                yield
                self.flush()
            self._table_pool.release_tables()
            self.execute_batch(
                *self._cleanup_statements, (load_statement("session.restore_settings"), caller_settings)
            )
        self.flush()

    @contextmanager
    def _run_transaction_chain(self) -> Iterator[None]:
        """Run the block in the session's own transactions, commit or roll back, and then clean up."""
        self.local_settings |= _KEEPALIVE_SETTINGS
        begin_cleanup = ["BEGIN", "SET LOCAL statement_timeout = 0", "SET LOCAL client_min_messages = error"]
        with self._transport.enable_autocommit():
            try:
                self._start_and_check_server(*self._build_begin_statements())
                with (
                    self.exit_stack,
                    self._apply_timeout(self._timeout),
                ):  # a deferred commit may have checks to wait for
                    yield
                    self.run_script(
                        "SET CONSTRAINTS ALL IMMEDIATE",
                        "COMMIT",
                        *begin_cleanup,
                        *self._cleanup_statements,
                        "COMMIT",
                    )
            except BaseException:
                self._deferred.clear()
                with suppress(psycopg.Error), self._execute_on_failure("ROLLBACK"):
                    self.run_script("ROLLBACK", *begin_cleanup, *self._cleanup_statements, "COMMIT")
                raise

    def _start_and_check_server(self, *statements: Query) -> Any:
        """Run `statements` and check the server in the same round trip. Return the first statement's result."""
        first, *_, last = self.execute_batch(*statements, load_statement("session.describe_server"))
        server: Any = last.fetchone()
        check_server_version(server.postgresql, server.postgis_version)
        if server.postgis:
            self.postgis = Identifier(server.postgis)
        if server.check_interval:
            self.local_settings["client_connection_check_interval"] = f"'{server.check_interval}'"
        return first

    def _build_begin_statements(self, repeatable: bool = False) -> list[str]:
        # SET takes no snapshot, so a table can still be locked or a snapshot imported after these.
        level = "REPEATABLE READ" if repeatable else "READ COMMITTED"
        return [
            f"BEGIN ISOLATION LEVEL {level}{' READ ONLY' if self._transport.read_only else ''}",
            *self._build_set_statements(),
        ]

    def _build_set_statements(self) -> list[str]:
        return [f"SET LOCAL {name} = {value}" for name, value in self.local_settings.items()]


def _build_null_select(types: Mapping[str, str]) -> Composable:
    """Select a NULL of each type, which may end in a COLLATE clause."""
    values = (compose_sql(t"NULL::{SQL(type_name)} AS {name:i}") for name, type_name in types.items())
    return compose_sql(t"SELECT {join_with_commas(values)}")


def check_server_version(postgresql: int, postgis: str | None) -> None:
    """Raise `InputError` if the `postgresql` major version or the `postgis` version is unsupported."""
    is_postgis_too_old = postgis and tuple(map(int, re.findall(r"\d+", postgis))) < MIN_POSTGIS_VERSION
    if postgresql < MIN_POSTGRESQL_VERSION or is_postgis_too_old:
        actual = f"PostgreSQL {postgresql}" + (f" with PostGIS {postgis}" if postgis else "")
        required = "PostgreSQL {} and PostGIS {}.{}".format(MIN_POSTGRESQL_VERSION, *MIN_POSTGIS_VERSION)
        raise InputError(f"This server is {actual}, and dbscan_db needs at least {required}; upgrade it.")
