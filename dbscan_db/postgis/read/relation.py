"""A relation: a subquery of rows, and the connections that can read it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.kernels.jit import IntArray, ThreadPool
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import ID_FIELDS, PackedField, encode_array
from dbscan_db.postgis.read.keys import KeyRanker
from dbscan_db.postgis.read.readers import ReaderPool
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql

Select = Callable[[Composable], Composable]
ALL_ROWS = SQL("true")


@dataclass
class Relation:
    """Rows with the columns of `source`. Each has an integer id, which sorts as its key does."""

    source: ResolvedTable
    readers: ReaderPool
    threads: ThreadPool
    scan: Select
    """Builds the subquery for a condition on the underlying table's ctid. It has __id unless `keys` is set."""
    row_count: int = 0
    size_bytes: int = 0
    """Bytes on disk."""
    pages: int = 0
    """The underlying table's page count; 0 if the rows cannot be split by ctid."""
    shared: bool = False
    """Whether several connections read the rows."""
    keys: KeyRanker | None = None
    """Set if ids are the ranks of keys that the client holds."""
    key_memory_bytes: int = 0
    """The estimated memory for ranking the keys."""
    copy: Identifier | None = None
    """The temporary copy of the rows, which has their keys and __id."""
    indexes: set[str] = field(default_factory=set)
    """The types in which __stored can be searched by index."""
    searchable: bool = False
    """Whether indexes serve range queries, and find a row by its id."""
    _read_only_stack: ExitStack = field(default_factory=ExitStack)

    @staticmethod
    def from_subquery(
        session: Session,
        source: ResolvedTable,
        rows: Composable,
        *,
        row_count: int = 0,
        size_bytes: int = 0,
        indexes: Iterable[str] = (),
        searchable: bool = False,
    ) -> Relation:
        """Create a relation over the subquery `rows`, which only `session` reads."""
        readers = ReaderPool(session)
        return Relation(
            source,
            readers,
            ThreadPool(1, session.check_canceled, readers.interrupt),
            lambda _: rows,
            row_count=row_count,
            size_bytes=size_bytes,
            indexes=set(indexes),
            searchable=searchable,
        )

    @property
    def session(self) -> Session:
        """The primary session."""
        return self.readers.session

    def select_rows(self) -> Composable:
        """Build a subquery of all rows with their __id. With `keys`, each use of it costs a sort."""
        return self.source.add_row_numbers(self.scan(ALL_ROWS)) if self.keys else self.scan(ALL_ROWS)

    def select_by_ids(self, ids: IntArray, values: list[Any]) -> Composable:
        """Build a subquery like `select_rows` for the distinct `ids`, appending its parameters to `values`."""
        if self.keys:
            return self.keys.join_by_key(self.scan(ALL_ROWS), ids, values)
        values.append(encode_array(ids))
        return compose_sql(
            t"(SELECT * FROM {self.select_rows()} r WHERE __id = ANY (${len(values)}::int8[]))"
        )

    @property
    def id_fields(self) -> Mapping[str, PackedField]:
        """The fields that identify the rows of `scan`."""
        return self.keys.fields if self.keys else ID_FIELDS

    def extract_ids(self, columns: Mapping[str, Any], *, has_all_usable: bool = False) -> IntArray:
        """Return the row ids for `columns`, the unpacked `id_fields`.

        `has_all_usable` promises that they include every usable row, which can save a scan.
        """
        return self.keys.to_ids(columns, has_all_usable) if self.keys else columns["id"]

    def wrap_select(self, select: Select, source: ResolvedTable) -> Relation:
        """Return a relation whose subquery is this one wrapped by `select`, with the columns of `source`."""
        scan: Select = (lambda _: self.select_rows()) if self.keys else self.scan
        pages = 0 if self.keys else self.pages
        return Relation(
            source,
            self.readers,
            self.threads,
            lambda condition: select(scan(condition)),
            self.row_count,
            self.size_bytes,
            pages,
            self.shared,
        )

    @contextmanager
    def begin_read_only(self) -> Iterator[None]:
        """Run the block in a read-only savepoint, which `allow_writes` can suspend."""
        with self._read_only_stack:
            self._read_only_stack.enter_context(self.readers.begin_read_only())
            yield

    @contextmanager
    def allow_writes(self) -> Iterator[None]:
        """Suspend `begin_read_only` for the block, so that it can create tables."""
        self._read_only_stack.close()
        yield
        self._read_only_stack.enter_context(self.readers.begin_read_only())
