"""The protocol that carries statements to a server: psycopg, or SPI inside the extension.

Both raise psycopg's exception classes, so callers need not distinguish them.
"""

from collections import namedtuple
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

import psycopg
from psycopg.adapt import Dumper
from psycopg.conninfo import make_conninfo
from psycopg.pq import Format, TransactionStatus
from psycopg.sql import SQL, Composable

type Query = Composable | str
type Statement = tuple[Composable, Sequence[Any]]

COPY_HEADER, COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"  # around the rows of a binary COPY


class BinaryArray(bytes):
    """An array in PostgreSQL's binary format. The statement must name its type, as in $1::int8[]."""


class QueryResult(Protocol):
    """The rows of one statement, as named tuples."""

    @property
    def rowcount(self) -> int:
        """The number of rows returned or affected."""

    @property
    def description(self) -> Sequence[Any] | None:
        """The columns, each with a `name` and a `type_code`. None if the statement gives no rows."""

    def fetchone(self) -> Any:
        """Return the next row, or None."""

    def fetchall(self) -> list[Any]:
        """Return the remaining rows."""

    def __iter__(self) -> Iterator[Any]: ...


@runtime_checkable
class Transport(Protocol):
    """A channel that executes statements on one backend."""

    @property
    def name(self) -> str:
        """The database's name for messages, without the password."""

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open."""

    @property
    def read_only(self) -> bool:
        """Whether new transactions must be read-only."""

    def run_statements(
        self, statements: Sequence[Statement], *, binary: bool = True
    ) -> Sequence[QueryResult]:
        """Run `statements` in one round trip, up to the first failure. Each must be a single statement."""

    def run_script(self, statements: Sequence[Composable]) -> None:
        """Run `statements`, which have no parameters, and discard their results."""

    def copy_in(self, table: Composable, blocks: Iterable[bytes | memoryview]) -> None:
        """Fill `table` from `blocks` of rows in binary COPY format, without header or trailer."""

    def copy_rows(self, table: Composable, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Fill `table`, whose columns have `types`, from `rows` of Python values."""

    def enable_autocommit(self) -> AbstractContextManager[None]:
        """Return a context in which only an explicit BEGIN starts a transaction."""

    def interrupt(self) -> None:
        """Cancel the running statement, if any. This is thread-safe."""


type Connection = psycopg.Connection[Any]

_COPY_STATEMENT = SQL("COPY {} FROM STDIN (FORMAT binary)")


@lru_cache(512)
def make_row_type(names: tuple[str, ...]) -> Any:
    """Return a named tuple class for the columns `names`. Unlike psycopg's, it accepts duplicate names."""
    return namedtuple("Row", names, rename=True)


def _create_row_maker(cursor: Any) -> Any:
    return make_row_type(tuple(column.name for column in cursor.description or ()))._make


class _BinaryArrayDumper(Dumper):
    """A dumper that sends a `BinaryArray` unchanged."""

    format = Format.BINARY

    def dump(self, obj: BinaryArray) -> bytes:
        return obj


class PsycopgTransport:
    """A `Transport` over a psycopg 3 connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def name(self) -> str:
        """The user, host, port and database, without the password."""
        info = self._connection.info
        return f"{info.user}@{info.host}:{info.port}/{info.dbname}"

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open."""
        return self._connection.info.transaction_status != TransactionStatus.IDLE

    @property
    def read_only(self) -> bool:
        """Whether the connection is configured for read-only transactions."""
        return bool(self._connection.read_only)

    @property
    def encoding(self) -> str:
        """The client encoding, as Python names it."""
        return self._connection.info.encoding

    def build_conninfo(self, application_name: str) -> str:
        """Return a connection string, including the password, for another machine to reach this database."""
        info = self._connection.info
        parameters = {k: v for k, v in info.get_parameters().items() if k not in ("hostaddr", "passfile")}
        return make_conninfo(**parameters | {"password": info.password, "application_name": application_name})

    def run_statements(
        self, statements: Sequence[Statement], *, binary: bool = True
    ) -> list[psycopg.RawCursor[Any]]:
        """Run `statements` in one pipeline and return their cursors, or raise the first error."""
        if len(statements) == 1:
            return [self._execute(*statements[0], binary)]
        cursors = []
        errors: list[BaseException] = []
        try:
            with self._connection.pipeline():
                try:
                    cursors = [self._execute(query, values, binary) for query, values in statements]
                except BaseException as error:  # if it propagated, psycopg would log the follow-on errors
                    errors.append(error)
                    if not isinstance(error, psycopg.Error):
                        self.interrupt()
        except psycopg.Error as error:
            errors.append(error)
        if errors:
            raise errors[0]
        return cursors

    def run_script(self, statements: Sequence[Composable]) -> None:
        """Run `statements`, which have no parameters, as one semicolon-separated query."""
        text = b"; ".join(query.as_bytes(self._connection) for query in statements)
        psycopg.RawCursor(self._connection).execute(text, prepare=False)

    def open_copy(self, statement: Composable) -> AbstractContextManager[psycopg.Copy]:
        """Start `statement`, a COPY from STDIN or to STDOUT."""
        return psycopg.RawCursor(self._connection).copy(statement.as_bytes(self._connection))

    def copy_in(self, table: Composable, blocks: Iterable[bytes | memoryview]) -> None:
        """Fill `table` from `blocks` of rows in binary COPY format, without header or trailer."""
        with self.open_copy(_COPY_STATEMENT.format(table)) as copy:
            copy.write(COPY_HEADER)
            for block in blocks:
                copy.write(block)
            copy.write(COPY_TRAILER)

    def copy_rows(self, table: Composable, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Fill `table`, whose columns have `types`, from `rows` of Python values."""
        with self.open_copy(_COPY_STATEMENT.format(table)) as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)

    @contextmanager
    def enable_autocommit(self) -> Iterator[None]:
        """Enable autocommit within the block, and then restore the previous mode."""
        was_autocommit = self._connection.autocommit
        self._connection.autocommit = True
        try:
            yield
        finally:
            with suppress(psycopg.Error):
                self._connection.autocommit = was_autocommit

    def interrupt(self) -> None:
        """Cancel the running statement, if any. This is thread-safe."""
        with suppress(psycopg.Error):
            if self._connection.info.transaction_status == TransactionStatus.ACTIVE:
                self._connection.cancel_safe(timeout=1)

    def _execute(self, query: Composable, values: Sequence[Any], binary: bool) -> psycopg.RawCursor[Any]:
        # Raw cursors take $1, so a % in a name or a filter is just a character.
        cursor = psycopg.RawCursor(self._connection, row_factory=_create_row_maker)
        cursor.adapters.register_dumper(BinaryArray, _BinaryArrayDumper)
        return cursor.execute(query.as_bytes(self._connection), values, prepare=False, binary=binary)
