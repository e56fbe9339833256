"""Reading a table or query into a layer. Nothing is written, so a replica and a read-only role suffice."""

import re
from binascii import unhexlify
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from tempfile import TemporaryFile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.crs import check_single_srid
from dbscan_db.errors import InputError
from dbscan_db.formats.delimited import UNQUOTED_METADATA
from dbscan_db.formats.layer import Layer, make_unique_names, map_arrow_stream, map_values
from dbscan_db.formats.target import create_temp_directory
from dbscan_db.postgis.catalog import (
    NUMERIC_TYPES,
    TIME_TYPES,
    Table,
    TableColumn,
    get_declared_srid,
)
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.labeled import LabelLocation
from dbscan_db.postgis.read.query import OutputField
from dbscan_db.postgis.statements import compose_sql, join_with_commas
from dbscan_db.progress import log, track_step

_BLOCK_BYTES = 2**22
_WKT_TEMPLATE = "{0}.ST_AsText({1}::{0}.geometry, 400)"  # enough decimals to be exact
_UNSIZED_NUMERIC = {b"numeric": b""}  # metadata of a numeric that is read as text and typed by its values
_ARROW_TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "bytea": pa.large_binary(),
}


def fetch_table(
    session: Session,
    table: Table,
    file_format: str,
    geometry: TableColumn | None,
    labels: LabelLocation | None = None,
    *,
    where: Composable | None = None,
) -> Layer:
    """Fetch `table` in primary key order, joined to the table of `labels` if that is separate.

    `file_format` determines the column types. `where` filters the rows, and refers to the table as `t`.
    """
    from_clause, label_fields = compose_sql(t"{table.sql} t"), []
    if labels and labels.is_separate_table:
        from_clause += compose_sql(
            t" LEFT JOIN {labels.table.sql} l ON {labels.build_key_join(SQL('t'), SQL('l'))}"
        )
        columns = [
            column for column in labels.table.columns.values() if column.name not in labels.key_columns
        ]
        label_fields = [
            OutputField(column.name, column.type, column.declared, Identifier("l", column.name))
            for column in columns
        ]
    if where is not None:
        from_clause += compose_sql(t" WHERE {where}")
    if key := next((index.columns for index in table.indexes if index.is_primary), None):
        from_clause += compose_sql(t" ORDER BY {join_with_commas(Identifier('t', name) for name in key)}")
    names = make_unique_names(table.columns, [field.name for field in label_fields])
    table_fields = {}
    for name, column in zip(names, table.columns.values(), strict=True):
        table_fields[column.name] = OutputField(
            name, column.type, column.declared, Identifier("t", column.name)
        )
        if name != column.name:
            log.warning(f"The column {column} of {table} is written as {name}.")
    geometry_field = table_fields.pop(geometry.name) if geometry else None
    return fetch_layer(
        session,
        [*table_fields.values(), *label_fields],
        geometry_field,
        from_clause,
        file_format,
        as_wkt=file_format == "text",
    )


def fetch_layer(
    session: Session,
    fields: list[OutputField],
    geometry_field: OutputField | None,
    from_clause: Composable,
    file_format: str,
    *,
    as_wkt: bool = False,
    typed_fields: Sequence[OutputField] = (),
) -> Layer:
    """Stream `fields` and `geometry_field` through COPY into a memory-mapped layer.

    `from_clause` is the SQL after FROM. With `as_wkt`, the geometry becomes a column of text.
    `typed_fields` are further columns, which keep their types whatever `file_format` is.
    Raise InputError if the geometries have different SRIDs.
    """
    select_items = [_build_select_item(session, field, file_format) for field in fields]
    select_items += [_build_select_item(session, field, "Parquet") for field in typed_fields]
    if geometry_field:
        value = compose_sql(t"{geometry_field.value}::{session.postgis}.geometry")
        srid = compose_sql(t"{session.postgis}.ST_SRID({value})")
        if as_wkt:  # formatted by PostGIS, since shapely has no curves
            ewkt = session.load_statement(
                "files.ewkt_expression", srid=srid, wkt=SQL(_WKT_TEMPLATE).format(session.postgis, value)
            )
            select_items.append(
                (ewkt, pa.field(make_unique_names(["wkt"], [f.name for f in fields])[0], pa.string()))
            )
        else:
            wkb = compose_sql(t"encode({session.postgis}.ST_AsBinary({value}, 'NDR'), 'hex')")
            select_items.append((wkb, pa.field(geometry_field.name, pa.large_binary())))
        select_items.append((srid, pa.field("", pa.int32())))
    schema = pa.schema([field for _, field in select_items])
    with create_temp_directory(), TemporaryFile() as spool, session.override_settings(DateStyle="ISO"):
        statement = session.load_statement(
            "files.copy_out", columns=join_with_commas(value for value, _ in select_items), rows=from_clause
        )
        with (
            session.client.open_copy(statement) as copy,
            pa.ipc.new_stream(spool, schema) as writer,
            track_step("Reading the rows"),
        ):
            for block in _iter_blocks(copy):
                writer.write_table(_parse_block(block, schema))
        table = map_arrow_stream(spool)
    for index, arrow_field in enumerate(table.schema):
        if arrow_field.metadata == _UNSIZED_NUMERIC:
            table = table.set_column(index, arrow_field.name, _parse_unsized_numerics(table[index]))
    if not geometry_field:
        return Layer(table)
    srid_values, table = table[-1].drop_null().unique().to_pylist(), table.drop_columns("")
    common_srid = check_single_srid(geometry_field.name, srid_values)
    if as_wkt:
        return Layer(table)
    crs = fetch_crs_definition(
        session,
        get_declared_srid(geometry_field.type, geometry_field.declared)
        if common_srid is None
        else common_srid,
    )
    layer = Layer(table.remove_column(table.num_columns - 1), table[-1], crs, geometry_field.name)
    return replace(layer, spherical=geometry_field.type == "geography")


def fetch_crs_definition(session: Session, srid: int) -> str | int:
    """Return the database's definition of `srid` in a form that pyproj accepts, or 0 if it has none."""
    if not (row := srid and session.fetch_one(session.load_statement("catalog.find_crs"), [srid])):
        return 0
    if row.auth_name == "EPSG" and row.auth_srid < 32_768:  # user-defined systems may claim EPSG too
        return row.auth_srid
    return f"ESRI:{row.auth_srid}" if row.auth_name == "ESRI" else row.srtext or row.proj4text or 0


def _build_select_item(session: Session, field: OutputField, file_format: str) -> tuple[Composable, pa.Field]:
    """Return the SQL expression that formats `field` for COPY, and its Arrow field for `file_format`."""
    value, base_type = field.value, field.type
    is_array = field.declared.endswith("[]")
    if field.is_spatial:
        return SQL(_WKT_TEMPLATE).format(session.postgis, value), pa.field(field.name, pa.string())
    if file_format == "GeoJSON" and (
        is_array or base_type not in (*NUMERIC_TYPES, "bool", "text", "varchar")
    ):
        return compose_sql(t"to_json({value})"), pa.field(field.name, pa.json_())
    if is_array:
        return compose_sql(t"to_json({value})"), pa.field(field.name, pa.string())
    value = compose_sql(t"{value}::text") if base_type == "bool" else value
    if file_format == "text":
        unquoted = UNQUOTED_METADATA if base_type in (*NUMERIC_TYPES, *TIME_TYPES, "bool") else None
        return value, pa.field(field.name, pa.string(), metadata=unquoted)
    template = {"bytea": "encode({}, 'hex')", "timestamptz": "{} AT TIME ZONE 'UTC' || 'Z'"}.get(
        base_type, "{}"
    )
    arrow_type = (
        _get_numeric_type(field.declared, file_format == "Parquet")
        if base_type == "numeric"
        else _ARROW_TYPES.get(base_type)
    )
    unsized = _UNSIZED_NUMERIC if base_type == "numeric" and not arrow_type else None
    return SQL(template).format(value), pa.field(field.name, arrow_type or pa.string(), metadata=unsized)


def _parse_unsized_numerics(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Parse `texts` as doubles, or as decimals if they are integers that doubles would round (long ids)."""
    doubles = texts.cast(pa.float64())
    exceeds_precision = (pc.max(pc.abs(doubles)).as_py() or 0) >= 2**53
    if exceeds_precision and pc.all(pc.match_substring_regex(texts, r"^-?\d{1,38}$")).as_py():
        return texts.cast(pa.decimal128(38))
    return doubles


def _get_numeric_type(declared: str, allow_decimal: bool) -> pa.DataType | None:
    """Return the Arrow type for a `declared` numeric(precision, scale), or None if it is unconstrained."""
    match = re.fullmatch(r"numeric\((\d+),(\d+)\)", declared)
    if not match:
        return None
    precision, scale = int(match[1]), int(match[2])
    if allow_decimal and scale <= precision <= 38:
        return pa.decimal128(precision, scale)
    if scale:
        return pa.float64()
    return pa.int64() if precision <= 18 else pa.string()


def _iter_blocks(rows: Iterable[bytes | bytearray | memoryview]) -> Iterator[bytearray]:
    """Concatenate COPY's `rows` into blocks of about `_BLOCK_BYTES`."""
    # Each block begins with an empty line, or Arrow would drop a byte order mark that begins a value.
    block = bytearray(b"\n")
    for row in rows:
        block += row
        if len(block) > _BLOCK_BYTES:
            yield block
            block = bytearray(b"\n")
    if len(block) > 1:
        yield block


def _parse_block(block: bytearray, schema: pa.Schema) -> pa.Table:
    """Parse a `block` of COPY's CSV into a table of `schema`, decoding hex in binary columns."""
    types = {
        str(index): getattr(arrow_type, "storage_type", arrow_type)
        for index, arrow_type in enumerate(schema.types)
    }
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=list(types), skip_rows=1, block_size=len(block), use_threads=False
            ),
            pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        message = re.sub(
            r"CSV column #(\d+)", lambda match: f"column {schema.names[int(match[1])]}", str(error)
        )
        cause = re.sub(r"Row #\d+: ", "", message.partition("\n")[0].rstrip("."))  # rows count within a block
        raise InputError(f"A file with typed columns cannot hold these rows ({cause}); write .csv.") from None
    columns = [map_values(unhexlify, c, c.type) if c.type == pa.large_binary() else c for c in table.columns]
    return pa.table(columns, schema=schema)
