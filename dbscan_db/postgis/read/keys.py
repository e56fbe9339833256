"""Client-side ranking of keys that are not a single integer. A row's id is the 1-based rank of its key."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from psycopg.sql import SQL, Composable

from dbscan_db.engine.kernels.jit import BoolArray, IntArray, jit_no_alloc
from dbscan_db.errors import Error
from dbscan_db.postgis.catalog import TableColumn
from dbscan_db.postgis.packed import PackedField, encode_array, encode_array_elements, unpack_fields
from dbscan_db.postgis.read.readers import SERIAL_PLAN, ReaderPool
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas

MAX_KEY_BYTES = 128  # of text in a key; every key is padded to the longest

# The types whose values are equal only if their bytes are: the send function and NumPy dtype of each.
_TEXT_ENCODING = ("textsend({}) || decode('00', 'hex')", "S")
_KEY_ENCODINGS = {
    "text": _TEXT_ENCODING,
    "varchar": _TEXT_ENCODING,
    "uuid": ("uuid_send({})", "S16"),
    "int2": ("int2send({})", ">i2"),
    "int4": ("int4send({})", ">i4"),
    "int8": ("int8send({})", ">i8"),
    "date": ("date_send({})", ">i4"),
    "timestamp": ("timestamp_send({})", ">i8"),
    "timestamptz": ("timestamptz_send({})", ">i8"),
}
KeyColumns = list[NDArray[Any]]
ByteArray = NDArray[np.uint8]


def can_rank(key: Sequence[TableColumn]) -> bool:
    """Return whether the client can rank `key` by its bytes.

    A collation other than the default or C may treat different strings as equal.
    """
    return all(c.type in _KEY_ENCODINGS and (not c.collation or c.collation.endswith('."C"')) for c in key)


class KeyRanker:
    """A mapping between keys and row ids.

    A key that belongs to no row, such as that of a label from an earlier run, gets a negative id.
    """

    def __init__(self, readers: ReaderPool, source: ResolvedTable, rows: Composable, count: int) -> None:
        self._readers, self._rows, self._row_count = readers, rows, count
        self._names, self._types = source.key_names, [column.type for column in source.key]
        self.fields = {
            f"k{k}": PackedField(SQL(_KEY_ENCODINGS[type_name][0]).format(name), "bytea")
            for k, (name, type_name) in enumerate(zip(self._names, self._types, strict=True))
        }
        self._known_keys: KeyColumns = []
        """The rows' keys in sorted order, followed by other keys in the order in which they were looked up."""
        self._lock = threading.Lock()

    def to_ids(self, columns: Mapping[str, Any], has_all_usable: bool) -> IntArray:
        """Return the ids of the keys in `columns`, the unpacked `fields`.

        `has_all_usable` promises that they include every usable row, which can save a scan.
        """
        keys = self._decode_columns(columns)
        if not len(keys[0]):
            return np.empty(0, np.int64)
        with self._lock:
            if has_all_usable and not self._known_keys:
                ranks = self._rank_and_cache(keys)
                if not self._known_keys:
                    ranks = self._rank_and_cache(
                        _concatenate_keys(keys, self._fetch_keys("__usable IS NOT TRUE"))
                    )
                if self._known_keys:
                    return ranks[: len(keys[0])] + 1
            return self._lookup_ids(keys)

    def count_rows(self, packed_row: Any) -> int:
        """Return the number of keys in `packed_row`."""
        dtype_code = _KEY_ENCODINGS[self._types[0]][1]
        return int(
            packed_row.k0.count(0)
            if dtype_code == "S"
            else len(packed_row.k0) // np.dtype(dtype_code).itemsize
        )

    def bind_keys(self, ids: IntArray, values: list[Any]) -> Composable:
        """Append the keys of `ids` to `values`, one array per key column, and return their placeholders."""
        arrays = []
        for type_name, column in zip(self._types, self._get_keys(ids), strict=True):
            values.append(
                encode_array_elements(type_name, len(ids), _encode_keys([column], [type_name])[0].tobytes())
            )
            arrays.append(SQL(f"${len(values)}::{type_name}[]"))
        return join_with_commas(arrays)

    def join_by_key(self, rows: Composable, ids: IntArray, values: list[Any]) -> Composable:
        """Build a subquery that selects `ids` from `rows` by key and adds __id. Parameters go to `values`."""
        values.append(encode_array(ids))
        parameter_number, key = len(values), join_with_commas(self._names)
        join = SQL("(SELECT * FROM unnest(${}::int8[], {}) AS given (__id, {key}) JOIN {} r USING ({key}))")
        return join.format(parameter_number, self.bind_keys(ids, values), rows, key=key)

    def encode_copy_fields(self, ids: IntArray) -> tuple[ByteArray, IntArray]:
        """Return the keys of `ids` as concatenated binary COPY fields, and the end offset of each key."""
        return _encode_keys(self._get_keys(ids), self._types)

    def _get_keys(self, ids: IntArray) -> KeyColumns:
        indices = np.where(ids > 0, ids - 1, self._row_count - ids - 1)
        return [column.take(indices) for column in self._load_known_keys()]

    def _load_known_keys(self) -> KeyColumns:
        """Return all known keys, fetching them on first use. Raise `Error` if the row count has changed."""
        if not self._known_keys:
            self._rank_and_cache(self._fetch_keys("true"))
        if not self._known_keys:
            raise Error(
                "The rows changed between two reads; mark any function that picks them at random VOLATILE."
            )
        return self._known_keys

    def _rank_and_cache(self, keys: KeyColumns) -> IntArray:
        """Return the ranks of `keys`, and cache the sorted keys if they cover every row."""
        ranks, distinct = _rank_keys(keys)
        if len(distinct) == self._row_count:
            self._known_keys = [column.take(distinct) for column in keys]
        return ranks

    def _lookup_ids(self, keys: KeyColumns) -> IntArray:
        """Return the ids of `keys`, assigning negative ids to unknown ones."""
        combined = _concatenate_keys(self._load_known_keys(), keys)
        count = len(self._known_keys[0])
        ranks, distinct = _rank_keys(combined)
        index_by_rank = np.full(len(distinct), -1)
        index_by_rank[ranks[:count]] = np.arange(count)
        unknown = count + np.flatnonzero(index_by_rank[ranks[count:]] < 0)
        if len(unknown):
            new_ranks, first_indices = np.unique(ranks[unknown], return_index=True)
            index_by_rank[new_ranks] = count + np.arange(len(new_ranks))
            self._known_keys = _concatenate_keys(
                self._known_keys, [column[unknown[first_indices]] for column in combined]
            )
        indices = index_by_rank[ranks[count:]]
        return np.where(indices < self._row_count, indices + 1, self._row_count - indices - 1)

    def _fetch_keys(self, condition: str) -> KeyColumns:
        rows = compose_sql(t"{self._rows} r WHERE {SQL(condition)}")
        return self._decode_columns(
            unpack_fields(self.fields, self._readers.fetch_packed(self.fields, rows, plan=SERIAL_PLAN))
        )

    def _decode_columns(self, columns: Mapping[str, Any]) -> KeyColumns:
        return [
            _decode_strings(columns[name]) if dtype_code == "S" else np.frombuffer(columns[name], dtype_code)
            for name, (_, dtype_code) in zip(
                self.fields, map(_KEY_ENCODINGS.__getitem__, self._types), strict=True
            )
        ]


def _concatenate_keys(first: KeyColumns, second: KeyColumns) -> KeyColumns:
    return [
        np.concatenate([a, b], dtype=None if a.dtype.kind == "S" else a.dtype)
        for a, b in zip(first, second, strict=True)
    ]


def _decode_strings(packed: bytes) -> NDArray[np.bytes_]:
    """Decode NUL-terminated strings into a fixed-width array, padded to the longest."""
    buffer = np.frombuffer(packed, np.uint8)
    sizes = np.diff(np.flatnonzero(buffer == 0), prepend=-1)
    padded = np.zeros((len(sizes), sizes.max(initial=1)), np.uint8)
    _pad_strings(buffer, sizes, padded)
    return padded.view(f"S{padded.shape[1]}").ravel()


@jit_no_alloc
def _pad_strings(buffer: ByteArray, sizes: IntArray, padded: ByteArray) -> None:
    """Copy n strings of `sizes` (n,) from `buffer` into the rows of `padded` (n, width)."""
    offset = 0
    for i in range(len(sizes)):
        text, row = buffer[offset : offset + sizes[i]], padded[i]
        for k in range(len(text)):
            row[k] = text[k]
        offset += sizes[i]


def _rank_keys(keys: KeyColumns) -> tuple[IntArray, IntArray]:
    """Return each key's dense rank from 0, and for each rank the index of a key that has it.

    This is an MSD sort. Integers sort several times faster than byte strings, so each pass sorts by
    eight bytes as a uint64, and only the keys that are still tied.
    """
    key_bytes, count = _stack_key_bytes([*map(_flip_sign_bit, keys)]), len(keys[0])
    order, tied = np.arange(count), np.arange(count)  # `tied` holds indices into `order`
    is_run_start = order == 0  # true where a run of tied keys begins in `order`
    offset = 0
    while (offset := _find_first_difference(key_bytes, order, is_run_start, tied, offset)) < key_bytes.shape[
        1
    ]:
        rows, prefixes = order[tied], np.empty(len(tied), np.uint64)
        _extract_uint64(key_bytes, rows, offset, prefixes)
        prefix_order, runs = np.argsort(prefixes), np.cumsum(is_run_start[tied])
        if runs[-1] > 1:  # then sort by run too, keeping the order of the prefixes within each
            prefix_order = prefix_order[np.sort(runs[prefix_order] * count + np.arange(len(runs))) % count]
        order[tied], prefixes = rows[prefix_order], prefixes[prefix_order]
        is_run_start[tied[1:]] |= prefixes[1:] != prefixes[:-1]
        tied, offset = np.flatnonzero(~(is_run_start & np.append(is_run_start[1:], True))), offset + 8
    ranks = np.empty(count, np.int64)
    ranks[order] = np.cumsum(is_run_start) - 1
    return ranks, order[is_run_start]


def _flip_sign_bit(column: NDArray[Any]) -> NDArray[Any]:
    """Flip the sign bit of big-endian integers, so that their bytes sort as their values do."""
    return (column ^ np.iinfo(column.dtype).min).astype(column.dtype) if column.dtype.kind == "i" else column


def _stack_key_bytes(keys: KeyColumns) -> ByteArray:
    """Return the bytes of all key columns as one matrix (row count, total width)."""
    parts = [column.view(np.uint8).reshape(len(column), column.itemsize) for column in keys]
    return np.hstack(parts) if len(parts) > 1 else parts[0]


@jit_no_alloc
def _find_first_difference(
    key_bytes: ByteArray, order: IntArray, is_run_start: BoolArray, tied: IntArray, start: int
) -> int:
    """Return the first byte offset from `start` that breaks a tie in `key_bytes` (n, width), or the width."""
    end = key_bytes.shape[1]
    for index in tied:
        if not is_run_start[index]:
            for k in range(start, end):
                if key_bytes[order[index], k] != key_bytes[order[index - 1], k]:
                    end = k
                    break
    return end


@jit_no_alloc
def _extract_uint64(key_bytes: ByteArray, rows: IntArray, offset: int, prefixes: NDArray[np.uint64]) -> None:
    """Fill `prefixes` (m,) with up to eight big-endian bytes at `offset` of `rows` (m,) of `key_bytes`."""
    for i in range(len(rows)):
        prefix = np.uint64(0)
        for k in range(offset, min(offset + 8, key_bytes.shape[1])):
            prefix = prefix << np.uint64(8) | key_bytes[rows[i], k]
        prefixes[i] = prefix


def _encode_keys(keys: KeyColumns, types: Sequence[str]) -> tuple[ByteArray, IntArray]:
    """Return `keys` as length-prefixed values in row order, and the end offset of each row."""
    key_bytes, is_text = (
        _stack_key_bytes(keys),
        np.array([_KEY_ENCODINGS[type_name] is _TEXT_ENCODING for type_name in types]),
    )
    out, ends = (
        np.empty(key_bytes.size + 4 * len(keys) * len(key_bytes), np.uint8),
        np.empty(len(key_bytes), np.int64),
    )
    size = _write_length_prefixed(
        key_bytes, np.array([column.itemsize for column in keys]), is_text, out, ends
    )
    return out[:size], ends


@jit_no_alloc
def _write_length_prefixed(
    key_bytes: ByteArray, widths: IntArray, is_text: BoolArray, out: ByteArray, ends: IntArray
) -> int:
    """Write `key_bytes` (n, width) to `out` as length-prefixed values, and return the bytes written.

    `widths` and `is_text` have one entry per column, and text loses its padding. `ends` (n,) receives
    the end offset of each row.
    """
    offset = 0
    for i in range(len(key_bytes)):
        start = 0
        for c in range(len(widths)):
            size = widths[c]
            while is_text[c] and size and key_bytes[i, start + size - 1] == 0:
                size -= 1
            for k in range(4):
                out[offset + k] = (size >> (24 - 8 * k)) & 255
            value, destination = key_bytes[i, start : start + size], out[offset + 4 : offset + 4 + size]
            for k in range(size):
                destination[k] = value[k]
            offset, start = offset + 4 + size, start + widths[c]
        ends[i] = offset
    return offset
