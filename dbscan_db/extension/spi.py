"""The transport through the calling backend.

SPI cannot bind a value of unknown type or in binary form, so statements are rewritten with literals.
Values return as PL/Python converts them.
"""

import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import psycopg
from numpy.typing import NDArray
from psycopg import errors
from psycopg.adapt import AdaptersMap, Dumper, PyFormat, Transformer
from psycopg.postgres import types
from psycopg.pq import Format
from psycopg.sql import SQL, Composable

from dbscan_db.engine.kernels.jit import IntArray, jit_no_alloc
from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.transport import BinaryArray, Statement, make_row_type
from dbscan_db.postgis.statements import compose_sql, iter_tokens, join_with_commas, load_statement

_NON_ASCII = re.compile(r"[^\0-\x7f]")
_ROWS_PER_INSERT = 100_000
_TEXT_OID = types["text"].oid
_INT4 = struct.Struct(">i")
_RAW_BYTE = re.compile("[\udc80-\udcff]")  # as the surrogateescape error handler decodes one
_EPOCH_JULIAN_DAY = 2_451_545  # 2000-01-01
_MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass
class ShadowedNames:
    """Names on the caller's search path that could shadow those of pg_catalog."""

    functions: Sequence[str] = ()
    types: Sequence[str] = ()
    """Names of temporary types and tables, which are searched before pg_catalog."""
    operators: Sequence[str] = ()
    caller_sql: Sequence[str] = field(default=(), repr=False)
    """Text in which those names keep the caller's meaning."""


def _rewrite_statement(text: str, literals: Sequence[str], shadows: ShadowedNames, *, single: bool) -> str:
    """Replace each $n in `text` with its literal, and qualify shadowed names with pg_catalog.

    Raise InputError for a shadowed operator, and a syntax error if `single` is set and `text` has several statements.
    """
    shadowed = shadows.functions or shadows.types or shadows.operators
    if not (literals or shadowed or ";" in text):
        return text
    caller_spans = [
        match.span() for sql in shadows.caller_sql if shadowed for match in re.finditer(re.escape(sql), text)
    ]
    tokens = list(iter_tokens(text))
    lexemes = ["", *(token[0].lower() for token in tokens), ""]
    is_ddl = lexemes[1] in ("create", "alter") and "select" not in lexemes  # so a bare name may be a type
    parts, copied_until = [], 0
    for k, token in enumerate(tokens, 1):
        before, lexeme, after = lexemes[k - 1 : k + 2]
        if lexeme == ";" and single and after not in ("", ";"):
            raise errors.SyntaxError("cannot insert multiple commands into a prepared statement")
        if lexeme[0] == "$" and lexeme[1:].isdecimal() and 0 < int(lexeme[1:]) <= len(literals):
            replacement = literals[int(lexeme[1:]) - 1]
        elif (
            not shadowed
            or before == "."
            or any(start <= token.start() and token.end() <= end for start, end in caller_spans)
        ):
            continue
        elif lexeme in shadows.operators:
            # Naming an operator's schema would change its precedence.
            raise InputError(
                f"An operator {lexeme} for built-in types is on the search path, and could replace PostgreSQL's own; "
                "take its schema off search_path for this call."
            )
        elif (lexeme in shadows.functions and after == "(" and not _is_multi_unnest(lexemes[k:])) or (
            lexeme in shadows.types
            and (before == "::" or (is_ddl and before != "(") or lexeme.startswith("pg_"))
        ):
            replacement = f"pg_catalog.{lexeme}"
        else:
            continue
        parts += [text[copied_until : token.start()], replacement]
        copied_until = token.end()
    return "".join([*parts, text[copied_until:]])


def _is_multi_unnest(lexemes: Sequence[str]) -> bool:
    """Return whether `lexemes` begin with unnest(a, b), which is syntax: it is never shadowed and takes no schema."""
    depth = 0
    for lexeme in lexemes[1:] if lexemes[0] == "unnest" else ():
        depth += (lexeme in ("(", "[")) - (lexeme in (")", "]"))
        if not depth or (depth, lexeme) == (1, ","):
            return bool(depth)
    return False


def _escape_non_ascii(text: str) -> str:
    """Rewrite `text` with Unicode escapes, since PL/Python sends UTF-8 whatever the database's encoding."""
    parts, copied_until = [], 0
    for token in iter_tokens(text) if not text.isascii() else ():
        if not token[0].isascii():
            parts += [text[copied_until : token.start()], _escape_token(token)]
            copied_until = token.end()
    return _NON_ASCII.sub("?", "".join([*parts, text[copied_until:]]))  # what is left is in comments


def _escape_token(token: re.Match[str]) -> str:
    """Return a string literal or an identifier with its non-ASCII characters escaped."""
    lexeme = token[0]
    if lexeme[0] == "$":
        delimiter_length = len(token["tag"] or "") + 2
        lexeme = "'" + lexeme[delimiter_length:-delimiter_length].replace("'", "''") + "'"
    if lexeme[0] == "'":
        lexeme = "E" + lexeme.replace("\\", "\\\\")
    if lexeme[-1] == "'":
        return " " + _NON_ASCII.sub(lambda match: f"\\U{ord(match[0]):08x}", lexeme)
    if lexeme[0] != '"':
        lexeme = '"' + lexeme.encode().lower().decode() + '"'  # only ASCII letters fold
    return " U&" + _NON_ASCII.sub(lambda match: f"\\+{ord(match[0]):06x}", lexeme.replace("\\", "\\\\"))


class _HexDumper(Dumper):
    """A bytea dumper. Without a connection, psycopg's own would also escape for a string literal."""

    oid = types["bytea"].oid

    def dump(self, obj: bytes) -> bytes:
        return b"\\x" + obj.hex().encode()


_ADAPTERS = AdaptersMap(psycopg.adapters)
for _kind in (bytes, bytearray, memoryview):
    _ADAPTERS.register_dumper(_kind, _HexDumper)


class SpiColumn(NamedTuple):
    """A result column's name and type oid, as in a DB-API description."""

    name: str
    type_code: int


class SpiResult:
    """One statement's result from the relay, as a `QueryResult`."""

    def __init__(self, columns: list[tuple[str, int]] | None, rows: list[Sequence[Any]], count: int) -> None:
        self.rowcount = count
        self.description = None if columns is None else [SpiColumn(*column) for column in columns]
        make_row = make_row_type(tuple(name for name, _ in columns or ()))._make
        loaders = [_get_text_loader(oid) for _, oid in columns or ()]
        self._rows = (make_row(map(_load_value, row, loaders, strict=False)) for row in rows)

    def fetchone(self) -> Any:
        """Return the next row, or None after the last."""
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        """Return the remaining rows."""
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows


class SpiTransport:
    """A `Transport` that runs statements in the caller's transaction, through the relay."""

    in_transaction, read_only = True, False

    def __init__(self, send_statements: Callable[[list[str]], Any]) -> None:
        """Use `send_statements` to have the relay execute a list of statements."""
        self.name, self.unicode = "", True
        self.shadows = ShadowedNames()
        self._send_statements = send_statements

    def run_statements(self, statements: Sequence[Statement], *, binary: bool = True) -> list[SpiResult]:
        """Execute `statements` with their values inlined as literals. `binary` has no effect."""
        texts = [
            _rewrite_statement(query.as_string(), [*map(format_literal, values)], self.shadows, single=True)
            for query, values in statements
        ]
        return [
            SpiResult(*self._restore_duplicate_columns(*pair))
            for pair in zip(texts, self._execute_texts(texts), strict=True)
        ]

    def run_script(self, statements: Sequence[Composable]) -> None:
        """Execute `statements`, each of which may contain several commands, and discard their results."""
        self._execute_texts(
            [_rewrite_statement(query.as_string(), [], self.shadows, single=False) for query in statements]
        )

    def copy_in(self, table: Composable, blocks: Iterable[bytes | memoryview]) -> None:
        """Decode `blocks` of binary COPY rows and insert them into `table`, since SPI has no COPY FROM STDIN."""
        (result,) = self.run_statements(
            [(load_statement("extension.select_column_types"), [table.as_string()])]
        )
        columns = result.fetchall()
        loaders = [_get_binary_loader(column.oid) for column in columns]
        rows = (row for block in blocks for row in _parse_copy_rows(bytes(block), loaders))
        self.copy_rows(table, [column.name for column in columns], rows)

    def copy_rows(self, table: Composable, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Insert `rows` into `table` in batches, as one array for each of `types`."""
        arrays = join_with_commas(SQL(f"unnest(${k}::{name}[])") for k, name in enumerate(types, 1))
        insert = compose_sql(t"INSERT INTO {table} SELECT {arrays}")
        remaining_rows = iter(rows)
        while batch := list(islice(remaining_rows, _ROWS_PER_INSERT)):
            self.run_statements(
                [(insert, [format_array_literal(values) for values in zip(*batch, strict=True)])]
            )

    def enable_autocommit(self) -> AbstractContextManager[None]:
        """Do nothing, since a call always runs inside the caller's transaction."""
        return nullcontext()

    def interrupt(self) -> None:
        """Do nothing, since a cancel would end the caller's whole statement and hide the original error."""

    def _execute_texts(self, texts: list[str]) -> Any:
        """Return the relay's results for `texts`, or raise the psycopg error for its SQLSTATE."""
        results = self._send_statements(texts if self.unicode else [*map(_escape_non_ascii, texts)])
        if isinstance(results, list):
            return results
        try:
            error_class = psycopg.errors.lookup(results["C"])
        except KeyError:
            error_class = psycopg.DatabaseError
        info: Any = {ord(code): text.encode() for code, text in results.items() if text}
        raise error_class(results["M"], info=info)

    def _restore_duplicate_columns(self, text: str, result: Any) -> Any:
        """Run the query again with unique column names if it has duplicates, which PL/Python's dict rows lose."""
        columns, rows, count = result
        if rows and len(rows[0]) < len(columns):
            names = ", ".join(f"c{k}" for k in range(len(columns)))
            rows = self._execute_texts([f"SELECT * FROM ({text}\n) r ({names})"])[0][1]
        return columns, rows, count


def format_literal(value: Any) -> str:
    """Format `value` as a SQL literal of the type that psycopg would bind it as."""
    if value is None:
        return "NULL"
    if isinstance(value, BinaryArray):
        element_oid = _INT4.unpack_from(value, 8)[0]
        load = _get_binary_loader(element_oid)
        value = format_array_literal(
            _parse_fields(value, 20, [load] * _INT4.unpack_from(value, 12)[0])[0] if value[3] else []
        )
    text, oid = (value, 0) if isinstance(value, str) else _dump_text(value)
    text, type_info = text.replace("\\", "\\\\").replace("'", "''"), types.get(oid)
    if not text.isascii():
        text = _RAW_BYTE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
    cast = f"::pg_catalog.{type_info.name}{'[]' if type_info.oid != oid else ''}" if type_info else ""
    return f"(E'{text}'{cast})"


def format_array_literal(values: Iterable[Any]) -> str:
    """Format `values` as the literal of a one-dimensional array."""
    values = list(values)
    value_types = set(map(type, values)) - {type(None)}
    if value_types <= {int, float}:
        return "{" + str(values)[1:-1].replace("None", "NULL") + "}"
    if value_types == {str}:  # psycopg would reject the surrogates of `_load_text`
        return "{" + ",".join("NULL" if text is None else _quote_element(text) for text in values) + "}"
    return _dump_text(values)[0]


def _quote_element(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _dump_text(value: Any) -> tuple[str, int]:
    dumper = Transformer(_ADAPTERS).get_dumper(value, PyFormat.TEXT)
    return bytes(dumper.dump(value) or b"").decode(), dumper.oid


def _parse_copy_rows(block: bytes, loaders: Sequence[Any]) -> Iterator[list[Any]]:
    offset = 0
    while offset < len(block):
        row, offset = _parse_fields(block, offset + 2, loaders)  # past the count of fields
        yield row


def _parse_fields(data: bytes, offset: int, loaders: Sequence[Any]) -> tuple[list[Any], int]:
    """Parse length-prefixed values, as in binary COPY and arrays. Return them and the offset after the last."""
    values: list[Any] = []
    for load in loaders:
        (size,) = _INT4.unpack_from(data, offset)
        offset += 4
        if size < 0:
            values.append(None)
        else:
            values.append(load(data[offset : offset + size]))
            offset += size
    return values, offset


@cache
def _get_binary_loader(oid: int) -> Any:
    """Return the binary loader for `oid`. Types unknown to psycopg, such as enums and citext, load as text."""
    name = type_info.name if (type_info := types.get(oid)) else "text"
    if name in ("text", "varchar", "bpchar"):
        return _load_text
    if name in ("date", "timestamp", "timestamptz"):
        return partial(_load_time, name)
    return Transformer().get_loader(oid, Format.BINARY).load


def _load_text(data: bytes) -> str:
    """Keep non-ASCII bytes undecoded, since they are in the database's encoding. `format_literal` escapes them."""
    return data.decode("ascii", "surrogateescape")


def _load_time(type_name: str, data: bytes) -> str:
    """Format a binary date or timestamp with its Julian day. Python's types hold only the years 1 to 9999."""
    value, limit = int.from_bytes(data, signed=True), 1 << (8 * len(data) - 1)
    if value in (-limit, limit - 1):
        return "-infinity" if value < 0 else "infinity"
    if type_name == "date":
        return f"J{_EPOCH_JULIAN_DAY + value}"
    days, microseconds = divmod(value, _MICROSECONDS_PER_DAY)
    # A timestamp without time zone ignores the offset.
    return f"J{_EPOCH_JULIAN_DAY + days} {timedelta(microseconds=microseconds)}+00"


@cache
def _get_text_loader(oid: int) -> Any:
    type_info = types.get(oid)
    return Transformer().get_loader(type_info.oid if type_info else _TEXT_OID, Format.TEXT).load


def _load_value(value: Any, load: Any) -> Any:
    """Parse the values that PL/Python leaves as text, which is all but numbers, booleans, bytes and arrays."""
    if isinstance(value, list):
        return [_load_value(element, load) for element in value]
    if isinstance(value, dict):
        return tuple(value.values())
    return load(value.encode()) if isinstance(value, str) else value


def format_integers(values: IntArray) -> str:
    """Format `values` as an array literal."""
    buffer = np.empty(21 * len(values), np.uint8)
    start = _write_digits(np.ascontiguousarray(values, np.int64), buffer)
    return "{" + str(buffer.data[start + 1 :], "ascii") + "}"


def format_choices(choices: Sequence[str], indices: NDArray[Any]) -> str:
    """Format `choices[indices]` as an array literal. The server ignores the spaces that pad them to one width."""
    width = max(map(len, choices))
    padded = np.array([f",{choice:>{width}}" for choice in choices], "S")
    return "{" + str(padded[indices].view(np.uint8).data[1:], "ascii") + "}"


@jit_no_alloc
def _write_digits(values: IntArray, buffer: IntArray) -> int:
    """Write `values` (n,) in decimal to the end of `buffer` (21n,), each after a comma. Return the start offset."""
    offset = len(buffer)
    for k in range(len(values) - 1, -1, -1):
        remainder = np.uint64(abs(values[k]))
        while True:
            offset -= 1
            buffer[offset], remainder = np.uint64(48) + remainder % np.uint64(10), remainder // np.uint64(10)
            if not remainder:
                break
        if values[k] < 0:
            offset -= 1
            buffer[offset] = 45
        offset -= 1
        buffer[offset] = 44
    return offset
