"""Binary transfer of columns between the server and NumPy, with no Python object per row."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psycopg
from numpy.typing import NDArray
from psycopg.postgres import types
from psycopg.sql import SQL, Composable, Composed, Identifier, Literal

from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.postgis.connect.transport import BinaryArray
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement

PART_BYTES = 2**27  # the size of each row of a result that had to be split

_DTYPES: dict[str, Any] = {"int2": ">i2", "int8": ">i8", "float8": ">f8", "point": (">f8", 2)}


class PackedField(NamedTuple):
    """An SQL expression to transfer as a packed column. It must never be NULL."""

    value: Composable
    type: str
    """int2, int8, float8 or point. A timestamp arrives as an int8 of microseconds, and a bytea unchanged."""


ID_FIELDS = {"id": PackedField(SQL("__id"), "int8")}
PAIR_FIELDS = {"seed": PackedField(SQL("seed"), "int8"), "neighbor": PackedField(SQL("neighbor"), "int8")}
PAIR_DISTANCE_FIELDS = PAIR_FIELDS | {"distance": PackedField(SQL("distance"), "float8")}


def build_packed_select(fields: Mapping[str, PackedField]) -> Composed:
    """Build a select list that aggregates each of `fields` into one bytea, all in the same row order.

    The server fails on a result row over 1 GB, so use `read_packed` unless the size is known to be smaller.
    """
    return join_with_commas(
        compose_sql(t"string_agg({_build_send_expression(field)}, '') AS {name:i}")
        for name, field in fields.items()
    )


def read_packed(
    execute: Callable[[Composable], list[Any]],
    fields: Mapping[str, PackedField],
    rows: Composable,
    groups: Sequence[Identifier] = (),
) -> list[Any]:
    """Fetch `fields` of `rows`, the SQL after FROM, in as many packed rows as the server's size limit requires.

    `execute` must roll back a failed statement. With `groups`, each packed row holds one group, whose
    values are in the text array `grp`.
    """
    group_texts = join_with_commas(compose_sql(t"{name}::text") for name in groups)
    group_column = compose_sql(t", ARRAY[{group_texts}] AS grp") if groups else SQL("")
    group_by = compose_sql(t" GROUP BY {join_with_commas(groups)}") if groups else SQL("")
    try:
        return execute(
            compose_sql(t"SELECT {build_packed_select(fields)}{group_column} FROM {rows}{group_by}")
        )
    except psycopg.errors.ProgramLimitExceeded:  # splitting is slower, so it is only a fallback
        names = list(map(Identifier, fields))
        send_columns = [
            compose_sql(t"{_build_send_expression(field)} AS {name:i}") for name, field in fields.items()
        ]
        split_query = load_statement(
            "load.select_in_parts",
            fields=build_packed_select({name: PackedField(Identifier(name), "bytea") for name in fields})
            + group_column,
            size=SQL(" + ").join(compose_sql(t"coalesce(octet_length({name}), 0)") for name in names),
            part=Literal(PART_BYTES),
            send_columns=join_with_commas([*send_columns, *groups]),
            rows=rows,
            group_by=join_with_commas([Identifier("__part"), *groups]),
        )
        return execute(split_query)


def unpack_fields(fields: Mapping[str, PackedField], packed_rows: Sequence[Any]) -> dict[str, Any]:
    """Concatenate each field of `packed_rows` into a native-endian array, or into bytes for a bytea."""
    columns: dict[str, Any] = {}
    for name, field in fields.items():
        buffers = [getattr(row, name) or b"" for row in packed_rows] or [b""]
        if field.type == "bytea":
            columns[name] = b"".join(buffers)
        else:
            dtype = np.dtype(_DTYPES.get(field.type, ">i8"))
            arrays = [np.frombuffer(buffer, dtype) for buffer in buffers]
            columns[name] = np.concatenate(arrays, dtype=dtype.base.newbyteorder("="))
    return columns


def encode_array(values: NDArray[Any]) -> BinaryArray:
    """Encode `values` as a binary int8[], or as a float8[] if they are floats."""
    name = "float8" if values.dtype.kind == "f" else "int8"
    elements = np.empty(len(values), [("size", ">i4"), ("value", _DTYPES[name])])
    elements["size"], elements["value"] = 8, values
    return encode_array_elements(name, len(values), elements.tobytes())


def encode_array_elements(type: str, count: int, elements: bytes) -> BinaryArray:
    """Encode a binary array of `count` values of `type`, from length-prefixed `elements`."""
    # One dimension, no NULL, the element type, the length and the first subscript.
    return BinaryArray(struct.pack(">5i", 1, 0, types[type].oid, count, 1) + elements)


def format_int_array(values: IntArray) -> str:
    """Format integers as the text of a PostgreSQL array."""
    return "{" + str(values.tolist())[1:-1] + "}"


def build_id_array(ids: IntArray) -> Composable:
    """Build an int8[] literal of `ids`."""
    return compose_sql(t"{format_int_array(ids):l}::int8[]")


def _build_send_expression(field: PackedField) -> Composable:
    """Build the expression for the binary representation of `field`."""
    if field.type == "bytea":
        return field.value
    send_function = f"{field.type}send" if field.type in ("int2", "int8", "float8") else f"{field.type}_send"
    return compose_sql(t"{SQL(send_function)}(({field.value})::{SQL(field.type)})")
