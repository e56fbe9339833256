"""Transferring labels to a table, from arrays or from another relation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.ids import NO_LABELS, ROLES, Labels
from dbscan_db.engine.kernels.jit import BoolArray, IntArray, jit_inline, jit_no_alloc
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import encode_array
from dbscan_db.postgis.read.keys import KeyRanker
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement

BATCH_ROWS = 20_000  # in one statement's parameters, and in one transaction of a first write
_ROWS_PER_COPY_BLOCK = 16_384  # the server reads one block while the next is packed
MAX_IDS_PER_STATEMENT = 2**23  # a statement's parameters must stay under 1 GB
_ROLE_NAME_BYTES = np.array([list(name.encode().ljust(8, b"\0")) for name in ("", *ROLES)], np.uint8)
_ROLE_NAME_LENGTHS = np.array([-1, *map(len, ROLES)])


class ChangeSet(NamedTuple):
    """Changed rows, with the key as __k0, __k1 and so on, __label, __role and the measures.

    A NULL role clears a row's labels.
    """

    sql: Composable
    """A table or a subquery."""
    values: Sequence[object]
    row_count: int


class LabelRows(ABC):
    """The labels of some rows of a snapshot, in memory or in the database."""

    @property
    def fits_one_batch(self) -> bool:
        """Whether the rows are known to fit in one batch."""
        return False

    @abstractmethod
    def insert_into(self, snapshot: Relation, table: Composable, measures: Sequence[str] = ()) -> int:
        """Insert the rows into `table`, and return their count.

        Its columns are the key, a bigint label, a text role and `measures` as doubles.
        """

    def stage_changes(self, snapshot: Relation, measures: Sequence[str] = ()) -> ChangeSet:
        """Return the rows as a temporary table."""
        session, source = snapshot.session, snapshot.source
        select = compose_sql(
            t"SELECT {build_key_aliases(source)}, {build_null_columns(measures)} FROM {source.table.sql}"
        )
        staged = session.create_temporary_table("changes", select)
        return ChangeSet(staged, (), self.insert_into(snapshot, staged, measures))

    def split_batches(self, snapshot: Relation, measures: Sequence[str] = ()) -> list[ChangeSet] | None:
        """Return subqueries that any connection can read, or None if the rows need this session's tables."""
        return None

    def build_change_set(self, snapshot: Relation, measures: Sequence[str] = ()) -> ChangeSet | None:
        """Return the rows in the form that takes the fewest round trips, or None if they are known to be empty."""
        batches = self.split_batches(snapshot, measures) if self.fits_one_batch else None
        return next(iter(batches), None) if batches is not None else self.stage_changes(snapshot, measures)


@dataclass(frozen=True)
class InMemoryLabels(LabelRows):
    """Labels in the client's arrays."""

    in_memory: Labels = NO_LABELS

    @property
    def fits_one_batch(self) -> bool:
        """Whether there are at most `BATCH_ROWS` rows."""
        return len(self.in_memory.ids) <= BATCH_ROWS

    def insert_into(self, snapshot: Relation, table: Composable, measures: Sequence[str] = ()) -> int:
        """Insert the rows with COPY if the client has their keys, or else by position in the snapshot's copy."""
        if snapshot.keys or snapshot.source.key_bytes:
            return copy_labels(
                snapshot.session, [self.in_memory], table, snapshot.keys or snapshot.source.key_bytes or 8
            )
        return _insert_by_position(snapshot, self.in_memory, table) if len(self.in_memory.ids) else 0

    def split_batches(self, snapshot: Relation, measures: Sequence[str] = ()) -> list[ChangeSet] | None:
        """Return subqueries over array parameters, or None if only the snapshot's copy has the keys."""
        starts = range(0, len(self.in_memory.ids), BATCH_ROWS)
        if starts and not (snapshot.keys or snapshot.source.key_bytes):
            return None
        return [
            _build_unnest_change_set(
                snapshot, self.in_memory.select(slice(start, start + BATCH_ROWS)), measures
            )
            for start in starts
        ]

    def select_members(self, session: Session, cluster_ids: list[int] | None) -> Composable:
        """Return a table of __id, __label and __role for the rows in `cluster_ids`, or in any cluster if None."""
        labels = self.in_memory
        members = session.create_temporary_table(
            "members", compose_sql(t"SELECT 0::int8 AS __id, {build_null_columns()}")
        )
        indices = np.flatnonzero(
            labels.cluster > 0 if cluster_ids is None else np.isin(labels.cluster, cluster_ids)
        )
        copy_labels(session, [labels._replace(measures=labels.measures[:, :0]).select(indices)], members, 8)
        session.execute(compose_sql(t"ANALYZE {members} (__id)"))
        return members


@dataclass(frozen=True)
class StagedLabels(LabelRows):
    """Labels that are in the database already."""

    select: Composable
    """A query for __id, __label and __role."""
    in_memory: None = None

    def insert_into(self, snapshot: Relation, table: Composable, measures: Sequence[str] = ()) -> int:
        """Insert the rows, joining the snapshot's copy for their keys unless the id is the key."""
        source = snapshot.source
        key = SQL("__id") if source.key_bytes else join_with_commas(source.key_names)
        keys = SQL("") if source.key_bytes else compose_sql(t"JOIN {snapshot.copy} USING (__id)")
        values = join_with_commas(get_staging_columns(measures))
        insert = compose_sql(t"INSERT INTO {table} SELECT {key}, {values} FROM ({self.select}) l {keys}")
        return snapshot.session.execute(insert).rowcount

    def select_members(self, session: Session, cluster_ids: list[int] | None) -> Composable:
        """Return a subquery for the rows in `cluster_ids`, or in any cluster if None."""
        condition = (
            SQL("true") if cluster_ids is None else compose_sql(t"__label = ANY ({cluster_ids}::int8[])")
        )
        return compose_sql(t"(SELECT * FROM ({self.select}) l WHERE __label > 0 AND {condition})")


@dataclass(frozen=True)
class KeyedLabels(LabelRows):
    """Labels in a temporary table that has the columns of a `ChangeSet`."""

    table: Identifier
    count: int

    def insert_into(self, snapshot: Relation, table: Composable, measures: Sequence[str] = ()) -> int:
        """Copy the temporary table's rows into `table`."""
        return snapshot.session.execute(compose_sql(t"INSERT INTO {table} TABLE {self.table}")).rowcount

    def stage_changes(self, snapshot: Relation, measures: Sequence[str] = ()) -> ChangeSet:
        """Return the existing temporary table."""
        return ChangeSet(self.table, (), self.count)


type LabelsById = InMemoryLabels | StagedLabels
"""Labels by __id, which can be matched to a snapshot's rows."""


def build_key_aliases(source: ResolvedTable, names: Sequence[str] = ()) -> Composable:
    """Build a select list that aliases `names`, by default the key's columns, as __k0, __k1 and so on."""
    pairs = zip(names or [column.name for column in source.key], source.key_names, strict=True)
    return join_with_commas(compose_sql(t"{name:i} AS {alias}") for name, alias in pairs)


def _insert_by_position(snapshot: Relation, labels: Labels, table: Composable) -> int:
    """Insert `labels` with the keys from the snapshot's copy, and return the row count.

    A copy's ids have no gaps, so each row indexes the label arrays, at half the cost of a join.
    """
    assert snapshot.copy
    parameter_numbers = range(4, 4 + labels.measures.shape[1])
    measures = SQL("").join(
        load_statement("write.measure_at_position", values=SQL(f"${k}")) for k in parameter_numbers
    )
    key = join_with_commas(snapshot.source.key_names)
    query = load_statement(
        "write.insert_by_position", table=table, key=key, measures=measures, copy=snapshot.copy
    )
    for start in range(int(labels.ids[0]), int(labels.ids[-1]) + 1, MAX_IDS_PER_STATEMENT):
        batch = labels.select(slice(*np.searchsorted(labels.ids, [start, start + MAX_IDS_PER_STATEMENT])))
        arrays = []
        for values in (batch.role.astype(np.int64) + 1, batch.cluster, *batch.measures.T):
            dense_values = np.zeros(batch.ids.max(initial=start) - start + 1, values.dtype)
            dense_values[batch.ids - start] = values
            arrays.append(encode_array(dense_values))
        snapshot.session.execute(query, [start - 1, *arrays])
    return len(labels.ids)


def _build_unnest_change_set(snapshot: Relation, labels: Labels, measures: Sequence[str]) -> ChangeSet:
    """Build a subquery that unnests `labels` from array parameters."""
    names = get_staging_columns(measures)[2:]
    columns: list[NDArray[Any]] = [labels.cluster, labels.role, *labels.measures.T]
    values: list[object] = [*map(encode_array, columns)]
    if snapshot.keys:
        keys = snapshot.keys.bind_keys(labels.ids, values)
    else:
        values.append(encode_array(labels.ids))
        keys = SQL(f"${len(values)}::int8[]")
    query = load_statement(
        "write.unnested_changes",
        keys=keys,
        key=join_with_commas(snapshot.source.key_names),
        arrays=SQL("").join(SQL(f", ${3 + k}::float8[]") for k in range(len(names))),
        names=SQL("").join(compose_sql(t", {name}") for name in names),
        measures=SQL("").join(compose_sql(t", nullif({name}, 'NaN') AS {name}") for name in names),
    )
    return ChangeSet(query, values, len(labels.ids))


def get_staging_columns(measures: Sequence[str] = ()) -> list[Identifier]:
    """Return the names of the label, role and measure columns of a staged row."""
    return [Identifier(f"__{name}") for name in ("label", "role", *measures)]


def build_null_columns(measures: Sequence[str] = ()) -> Composable:
    """Build a select list with a typed NULL for each staging column."""
    types = ["int8", "text", *["float8"] * len(measures)]
    return join_with_commas(
        compose_sql(t"NULL::{SQL(sql_type)} AS {alias}")
        for sql_type, alias in zip(types, get_staging_columns(measures), strict=True)
    )


def copy_labels(session: Session, chunks: Iterable[Labels], table: Composable, key: KeyRanker | int) -> int:
    """Write `chunks` to `table` with binary COPY, and return the row count.

    `key` is either the width in bytes of an integer column that takes the ids, or the ranker that maps ids to keys.
    """
    row_count = 0

    def iter_blocks() -> Iterator[memoryview]:
        nonlocal row_count
        for labels in chunks:
            for start in range(0, len(labels.ids), _ROWS_PER_COPY_BLOCK):
                session.check_canceled()
                ids, cluster, role, measures = labels.select(slice(start, start + _ROWS_PER_COPY_BLOCK))
                keys, ends = (
                    _encode_integer_keys(ids, key) if isinstance(key, int) else key.encode_copy_fields(ids)
                )
                field_count = 2 + measures.shape[1] + (1 if isinstance(key, int) else len(key.fields))
                measures = np.ascontiguousarray(measures)
                out = np.empty(len(keys) + 14 * field_count * len(ids), np.uint8)
                size = _pack_copy_rows(
                    keys, ends, cluster, role, measures.view(np.int64), np.isnan(measures), field_count, out
                )
                yield out.data[:size]
            row_count += len(labels.ids)

    session.copy_in(table, iter_blocks())
    return row_count


def _encode_integer_keys(ids: IntArray, width: int) -> tuple[NDArray[np.uint8], IntArray]:
    """Encode `ids` as COPY fields of `width` bytes, in the format of `KeyRanker.encode_copy_fields`."""
    fields = np.empty(len(ids), [("size", ">i4"), ("value", f">i{width}")])
    fields["size"], fields["value"] = width, ids
    return fields.view(np.uint8), np.arange(1, len(ids) + 1) * fields.itemsize


@jit_no_alloc
def _pack_copy_rows(
    keys: IntArray,
    ends: IntArray,
    cluster: IntArray,
    role: IntArray,
    measures: IntArray,
    is_null: BoolArray,
    field_count: int,
    out: IntArray,
) -> int:
    """Encode n rows in PostgreSQL's binary COPY format into `out`, and return the byte count.

    `keys` holds the encoded key fields, which end at the offsets `ends` (n,). `cluster` and `role` are (n,).
    `measures` (n, m) holds the bits of doubles, and `is_null` is (n, m). Cluster 0 is written as NULL.
    """
    offset = 0
    for i in range(len(ends)):
        offset = _write_big_endian(out, offset, field_count, 2)
        for k in range(ends[i - 1] if i else 0, ends[i]):
            out[offset] = keys[k]
            offset += 1
        offset = (
            _write_big_endian(out, _write_big_endian(out, offset, 8, 4), cluster[i], 8)
            if cluster[i]
            else _write_big_endian(out, offset, -1, 4)
        )
        offset = _write_big_endian(out, offset, _ROLE_NAME_LENGTHS[role[i]], 4)
        for k in range(_ROLE_NAME_LENGTHS[role[i]]):
            out[offset] = _ROLE_NAME_BYTES[role[i], k]
            offset += 1
        for k in range(is_null.shape[1]):
            offset = (
                _write_big_endian(out, offset, -1, 4)
                if is_null[i, k]
                else _write_big_endian(out, _write_big_endian(out, offset, 8, 4), measures[i, k], 8)
            )
    return offset


@jit_inline
def _write_big_endian(out: IntArray, offset: int, value: int, size: int) -> int:
    """Write `value` as `size` bytes at `offset`, and return the next offset."""
    for k in range(size):
        out[offset + k] = (value >> (8 * (size - 1 - k))) & 255
    return offset + size
