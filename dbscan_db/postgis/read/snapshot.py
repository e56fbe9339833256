"""A consistent snapshot of the source's rows.

Rows are read in place if every statement is guaranteed to see the same ones. Otherwise one statement copies
them to a temporary table or, if the server cannot create one, to the client. A copy also serves keys that the
client cannot rank, and range queries that have no index.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine import memory
from dbscan_db.engine.kernels.jit import FloatArray, ThreadPool, preload_numba
from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import PackedField, unpack_fields
from dbscan_db.postgis.read.keys import MAX_KEY_BYTES, KeyRanker, can_rank
from dbscan_db.postgis.read.readers import SERIAL_PLAN, ReaderPool
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import OUT_OF_RANGE_MESSAGE, ResolvedTable
from dbscan_db.postgis.read.space import to_float_literal
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.progress import log, track_step

# Plan nodes whose output depends only on the snapshot, and not on the order of their input rows.
_REPEATABLE_PLAN_NODES = {
    *(
        "Seq Scan",
        "Index Scan",
        "Index Only Scan",
        "Bitmap Heap Scan",
        "Bitmap Index Scan",
        "BitmapAnd",
        "BitmapOr",
    ),
    *("Subquery Scan", "Values Scan", "Function Scan", "Result", "ProjectSet", "Append", "Merge Append"),
    *("Nested Loop", "Merge Join", "Hash Join", "Hash", "Materialize", "Memoize"),
    *("Sort", "Incremental Sort", "Gather", "Gather Merge"),
}
_MIN_PAGES_FOR_PRELOAD = 2000  # below this, importing Numba in a thread only slows the read
_MIN_PAGES_FOR_WORKERS = 100  # below this, a second connection costs more than it saves
_SAMPLE_ROWS = 4000
MAX_CLIENT_COPY_BYTES = 2**28  # a statement may contain the client's copy twice


class _ValidationResult(NamedTuple):
    """The row count and sizes that `_validate_rows` measured."""

    source: ResolvedTable
    """The source, with its longitudes wrapped if any exceed 180."""
    rows: int
    size: int
    """The size in bytes of a view's geometries, which the catalog lacks; otherwise 0."""
    key_length: float
    """The maximum bytes of text in a key; infinite if the client and the server would sort text differently."""


def _check_key(session: Session, source: ResolvedTable) -> None:
    """Raise `InputError` if the key of `source` is NULL or duplicated in any row."""
    if source.table.is_enforced_key(source.key):
        return
    # A column is written by key, which must not also match a row outside the filter.
    where = source.where if source.request.output.into else SQL("true")
    key = join_with_commas(column.sql for column in source.key)
    query = load_statement("rows.find_key_violation", table=source.table.sql, key=key, where=where)
    violation = session.execute_atomically(query, read_only=True)[0].fetchone()
    if violation:
        problem = (
            "is NULL in some row" if violation.missing else f"has the value {violation.key} more than once"
        )
        names = ", ".join(map(str, source.key))
        raise InputError(f"The key ({names}) of {source.table} {problem}; name a unique one with `key`.")


def _is_repeatable(session: Session, source: ResolvedTable) -> bool:
    """Return whether every statement of this transaction will see the same rows of `source`, under any plan."""
    if session.in_callers_transaction and "committed" in session.fetch_one("SHOW transaction_isolation")[0]:
        return False
    if source.table.stored and source.immutable:
        return True
    # PostgreSQL inlines a WITH query unless it calls a volatile function, and then the plan has a CTE Scan.
    explain = compose_sql(
        t"EXPLAIN (VERBOSE, FORMAT YAML) WITH r AS NOT MATERIALIZED ({source.select}) TABLE r"
    )
    plan = session.execute_atomically(explain, read_only=True)[0].fetchone()[0]
    node_types = set(re.findall(r'^[ -]*Node Type: "(.*)"', plan, re.MULTILINE))
    return node_types <= _REPEATABLE_PLAN_NODES and "statement_timestamp()" not in plan


def _validate_rows(session: Session, source: ResolvedTable) -> _ValidationResult:
    """Count and measure the rows, and raise `InputError` for the first of `source.row_checks` that matches."""
    key, space = join_with_commas(source.key_names), source.space
    check_columns = join_with_commas(
        load_statement("rows.first_invalid_key", key=key, condition=condition)
        for condition, _ in source.row_checks
    )
    text_keys = [name for name, column in zip(source.key_names, source.key, strict=True) if column.collatable]
    length: Composable = SQL(" + ").join(compose_sql(t"octet_length({name}::text)") for name in text_keys)
    needs_size = space.geometry and not space.points_only and not source.table.stored
    query = load_statement(
        "rows.validate_rows",
        select=source.select,
        invalid_keys=check_columns,
        size=session.load_statement("rows.geometry_bytes") if needs_size else SQL("0"),
        key_length=load_statement("rows.key_length", length=length) if text_keys else SQL("0"),
    )
    statistics = session.execute_atomically(query, read_only=True)[0].fetchone()
    for invalid_key, (_, message) in zip(statistics.invalid_keys, source.row_checks, strict=True):
        if invalid_key is None:
            continue
        if message == OUT_OF_RANGE_MESSAGE and (extended_source := source.allow_longitudes_to_360(session)):
            return _validate_rows(session, extended_source)._replace(
                source=extended_source.wrap_longitudes(session)
            )
        row = f"The row of {source.table} with {', '.join(map(str, source.key))} = {invalid_key}"
        raise InputError(message.replace("{row}", row))
    return _ValidationResult(source, statistics.rows, statistics.size or 0, statistics.key_length or 0)


@dataclass
class Snapshot(Relation):
    """A table's rows as one transaction sees them, in place or in a copy."""

    labeled_query: Composable | None = None

    def add_row_ids(self, keyed: Composable) -> Composable:
        """Wrap `keyed`, a query with the key columns, in a subquery that provides `id_fields`."""
        if self.source.key_bytes or self.keys:
            id_column = SQL("" if self.keys else "__k0 AS __id, ")
            return compose_sql(t"(SELECT {id_column}* FROM ({keyed}) o)")
        name = "rows.rows_with_ids" if self.copy else "rows.rows_with_client_ids"
        return load_statement(
            name,
            keyed=keyed,
            rows=self.copy or self.select_rows(),
            key=join_with_commas(self.source.key_names),
        )

    @cached_property
    def sample(self) -> FloatArray:
        """The stored x and y of a sample of rows, as an array (n, 2)."""
        source = self.source
        percentage = to_float_literal(min(100, 100 * _SAMPLE_ROWS / max(self.row_count, 1)))
        if source.table.stored:
            select = source.build_select(compose_sql(t"TABLESAMPLE SYSTEM ({percentage}) REPEATABLE (0)"))
        else:
            select = compose_sql(t"{source.select} LIMIT {_SAMPLE_ROWS}")
        (row,) = self.readers.fetch_rows(
            self.session.load_statement("rows.sample_corners", select=select), plan=SERIAL_PLAN
        )
        return np.frombuffer(row.corners or b"", ">f8").astype(np.float64).reshape(-1, 2)

    @cached_property
    def can_copy(self) -> bool:
        """Whether a temporary table can be created: not on a replica, or without the TEMPORARY privilege.

        Evaluate it outside `begin_read_only`.
        """
        return bool(self.session.fetch_one(load_statement("rows.can_copy"))[0])

    def make_copy(self) -> None:
        """Copy the rows to a temporary table, and read from it from now on."""
        session, source = self.session, self.source
        self.readers.close_connections()
        rows = self._build_copy_source()
        copy = session.create_temporary_table("rows", compose_sql(t"SELECT * FROM {rows} r"))
        parts = {
            "copy": copy,
            "rows": rows,
            "key_names": join_with_commas(source.key_names),
            "same_key": join_with_and(compose_sql(t"c.{name} = o.{name}") for name in source.key_names),
        }
        with (
            track_step("Copying the rows"),
            session.override_settings(work_mem="64MB"),
            session.open_savepoint(read_only=True),
        ):
            self.row_count = session.execute(
                compose_sql(t"INSERT INTO {copy} SELECT * FROM {rows} r")
            ).rowcount
            if self.labeled_query and not source.key_bytes:
                session.execute(
                    load_statement("rows.insert_labeled_keys", labeled=self.labeled_query, **parts)
                )
        self.pages, self.size_bytes = session.fetch_one(
            load_statement("rows.get_table_size"), [copy.as_string()]
        )
        self.use_copy(copy)

    def use_copy(self, copy: Identifier) -> None:
        """Analyze the filled table `copy`, and read from it from now on."""
        self.session.defer_statements(
            compose_sql(t"ANALYZE {copy} (__id, {join_with_commas(self.source.key_names)})")
        )
        self.copy = copy
        self._redirect_scan(copy)

    def index_copy(self, types: set[str]) -> None:
        """Index the copy by __id, and by __shape as each of `types`."""
        session = self.session
        with track_step("Indexing the copy"):
            self._ensure_copy_index(SQL("(__id)"))
            for type_name in types:
                is_native_type = (type_name == "geography") == self.source.space.on_spheroid
                shape = SQL("__shape" if is_native_type else "__shape::{}.{}").format(
                    session.postgis, SQL(type_name)
                )
                self._ensure_copy_index(compose_sql(t"USING gist (({shape}))"))
        self.indexes, self.searchable = types, bool(types) or not self.source.space.has_distance

    def _ensure_copy_index(self, definition: Composable) -> None:
        """Create an index unless the copy has it already, as a reused temporary table may."""
        target = compose_sql(t"{self.copy} {definition}")
        name = Identifier(f"dbscan_db_index_{sha256(target.as_string().encode()).hexdigest()[:16]}")
        self.session.execute(compose_sql(t"CREATE INDEX IF NOT EXISTS {name} ON {target}"))

    def copy_to_client(self) -> None:
        """Copy the rows to the client as text, which every later statement embeds.

        Raise `InputError` if they exceed the size limit.
        """
        self.readers.close_connections()
        rows = self._build_copy_source()
        max_bytes = min(MAX_CLIENT_COPY_BYTES, memory.get_memory_budget(self.source.request) // 8)
        size_error = InputError(
            f"These rows of {self.source.table} must be copied, and without a temporary table only "
            f"{memory.format_size(max_bytes)} can be; run on a primary server with the TEMPORARY privilege, "
            "or read fewer rows."
        )
        if 50 * self.row_count > max_bytes:
            raise size_error
        with track_step("Copying the rows"), self.readers.begin_read_only():
            description = (
                self.session.execute(compose_sql(t"SELECT * FROM {rows} r LIMIT 0")).description or ()
            )
            names = [Identifier(column.name) for column in description]
            fields = {
                f"c{k}": PackedField(load_statement("rows.array_element", value=n), "bytea")
                for k, n in enumerate(names)
            }
            texts = unpack_fields(
                fields, self.readers.fetch_packed(fields, compose_sql(t"{rows} r"))
            ).values()
            oids = [column.type_code for column in description]
            (types,) = self.session.fetch_one(
                "SELECT ARRAY(SELECT format_type(unnest($1::int8[])::oid, -1))", [oids]
            )
        if sum(map(len, texts)) > max_bytes:
            raise size_error
        inline_rows = load_statement(
            "rows.client_copy",
            values=join_with_commas(
                compose_sql(t"{name}::{SQL(type_name)} AS {name}")
                for name, type_name in zip(names, types, strict=True)
            ),
            arrays=join_with_commas(compose_sql(t"{f'{{{text[:-1].decode()}}}'}::text[]") for text in texts),
            names=join_with_commas(names),
            rows=rows,
        )
        self.row_count, self.pages = next(iter(texts)).count(b","), 0
        self._redirect_scan(SQL(inline_rows.as_string()))

    def _build_copy_source(self) -> Composable:
        source = self.source
        columns = {name: value for name, value in source.columns.items() if name != "__stored"}
        if source.space.on_spheroid:  # converting a coordinate that is not finite can fail
            columns["__shape"] = compose_sql(t"CASE WHEN {columns['__usable']} THEN {columns['__shape']} END")
        return source.add_row_numbers(compose_sql(t"({source.build_select(SQL(''), columns)})"), "::int8")

    def _redirect_scan(self, copy: Composable) -> None:
        """Make `scan` read from `copy`, and reset the state that described the original table."""
        stored = SQL(", __shape AS __stored" if self.source.space.has_distance else "")
        is_source_row = SQL("true" if self.source.key_bytes else "__id > 0")
        self.scan = lambda condition: compose_sql(
            t"(SELECT *{stored} FROM {copy} c WHERE {is_source_row} AND {condition})"
        )
        self.keys = None
        self.key_memory_bytes = 0
        self.indexes = set()
        self.searchable = self.shared = False


@contextmanager
def open_snapshot(
    session: Session,
    source: ResolvedTable,
    *,
    needs_range_queries: bool = False,
    labeled_query: Composable | None = None,
    writes: bool = False,
    force_copy: bool = False,
) -> Iterator[Snapshot]:
    """Begin a REPEATABLE READ transaction, validate the rows, and yield their snapshot. The block is read-only.

    `needs_range_queries` requests indexes for range queries. `labeled_query` selects an output's keys, to which
    `Snapshot.add_row_ids` then gives ids even if they are not among the rows. A command that `writes` may use
    temporary tables purely for speed. With `force_copy`, the rows are copied and last until the session ends.
    """
    table, readers, workers = source.table, ReaderPool(session), source.request.execution.workers
    if table.pages > _MIN_PAGES_FOR_PRELOAD:
        preload_numba()
    # Locked before the first query: after TRUNCATE, an older snapshot would see an empty table.
    lock = [compose_sql(t"LOCK TABLE {table.sql} IN ACCESS SHARE MODE")] if table.lockable else []
    session.commit(repeatable=True, then=lock, wait=False)
    _check_key(session, source)
    source = source.standardize_features(session)
    in_place = (
        not force_copy and bool(source.key_bytes or can_rank(source.key)) and _is_repeatable(session, source)
    )

    threads = ThreadPool(workers, session.check_canceled, readers.interrupt)
    pages = table.pages if table.stored else 0
    snapshot = Snapshot(
        source,
        readers,
        threads,
        source.build_scan,
        size_bytes=table.size,
        pages=pages,
        labeled_query=labeled_query,
    )
    benefits_from_workers = (
        in_place and threads.count > 1 and pages and (workers or pages > _MIN_PAGES_FOR_WORKERS)
    )
    key_length = 0.0
    try:
        if (
            benefits_from_workers
            and session.connection_factory
            and source.is_shareable(session, probe=writes)
        ):
            readers.open_connections(threads.count - 1, session.connection_factory, lock)
            snapshot.shared = True
        # A copy would convert a coordinate that is out of range, so the rows are validated first.
        if in_place or source.row_checks or not snapshot.can_copy:
            validation = _validate_rows(session, source)
            snapshot.source = validation.source
            snapshot.scan = validation.source.build_scan
            snapshot.row_count = validation.rows
            snapshot.size_bytes = validation.size or snapshot.size_bytes
            key_length = validation.key_length
        _choose_access(snapshot, in_place and key_length <= MAX_KEY_BYTES, needs_range_queries, writes)
        if snapshot.keys:
            snapshot.key_memory_bytes = snapshot.row_count * (100 * len(source.key) + 5 * int(key_length))
        with snapshot.begin_read_only():
            yield snapshot
    finally:
        readers.close_connections()


def _choose_access(snapshot: Snapshot, in_place: bool, needs_range_queries: bool, writes: bool) -> None:
    """Set up `snapshot` to read from a temporary copy, from the table in place, or from a client-side copy."""
    source = snapshot.source
    space, indexes = source.space, source.spatial_indexes
    has_key_index = source.table.has_key_index(source.key) and not source.may_mix_srids
    # Verifying pairs makes PostGIS look up many rows by key.
    verifies_pairs = writes and bool(source.predicate or not space.points_only)
    is_searchable = bool(source.key_bytes) and has_range_query_indexes(
        source, indexes, warn=needs_range_queries
    )
    lacks_index = (needs_range_queries and not is_searchable) or (verifies_pairs and not has_key_index)
    if (not in_place or lacks_index) and (writes or snapshot.can_copy):
        snapshot.make_copy()
        if needs_range_queries or verifies_pairs:
            index_type = "geography" if space.on_spheroid else "geometry"
            snapshot.index_copy({index_type} if needs_range_queries and space.has_distance else set())
    elif in_place:
        snapshot.indexes, snapshot.searchable = indexes, is_searchable
        if not source.key_bytes:
            snapshot.keys = KeyRanker(
                snapshot.readers, source, source.build_scan(SQL("true")), snapshot.row_count
            )
    else:
        snapshot.copy_to_client()


def has_range_query_indexes(source: ResolvedTable, indexes: set[str], *, warn: bool = True) -> bool:
    """Return whether the table has the indexes for range queries. With `warn`, log how to add a missing one."""
    space, table = source.space, source.table
    if not space.geometry:
        return not space.has_distance and table.has_key_index(source.key)
    if space.geometry.unwrapped:
        return False
    required_types, expression = space.required_index
    if (
        warn
        and required_types
        and not required_types & table.get_spatial_index_types(space.geometry.column)
        and table.stored
    ):
        log.warning(
            f"No index serves the range queries. To add one, run: CREATE INDEX ON {table} USING gist ({expression})"
        )
    return bool(required_types & indexes) and table.has_key_index(source.key)
