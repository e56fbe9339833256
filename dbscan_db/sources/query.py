"""The arrays of a query, or of a table that is read as one.

One statement reads everything, so a query runs once. The server converts or ranks each column that the request
names, since only it knows which values of a type are equal. These fields travel with the payload, in a frame or
a layer, or else packed into a single row.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from psycopg.adapt import Transformer
from psycopg.pq import Format
from psycopg.sql import SQL, Composable, Identifier, Literal
lazy import pandas as pd
lazy import pyarrow as pa

from dbscan_db.engine import memory
from dbscan_db.engine.crs import EMPTY_COLUMN_CRS, check_single_srid, resolve_crs
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.kernels.shapes import decode_ewkb
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError, require_extra
from dbscan_db.options.reading import ReadOptions
from dbscan_db.postgis.catalog import (
    INTEGER_BYTES,
    NUMERIC_TYPES,
    SPATIAL_TYPES,
    describe_table,
    get_declared_srid,
)
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import find_column
from dbscan_db.postgis.packed import PackedField, build_packed_select, unpack_fields
from dbscan_db.postgis.read.query import (
    OutputField,
    QueryColumn,
    build_select,
    describe_query_columns,
    is_query,
)
from dbscan_db.postgis.read.space import find_crs
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.sources.base import ColumnNames, ValueRanker
from dbscan_db.sources.columns import TIME_TYPES, Columns
from dbscan_db.sources.geometry import GeometryColumn
from dbscan_db.sources.memory import ColumnSource
from dbscan_db.sources.times import POSTGRESQL_EPOCH
lazy from dbscan_db.formats.geometry import assign_crs, build_layer, find_geometry_columns
lazy from dbscan_db.formats.layer import Layer, make_unique_names
lazy from dbscan_db.sources.fetch import fetch_layer
lazy from dbscan_db.sources.file import LayerColumns
lazy from dbscan_db.sources.frame import FrameColumns, fetch_frame

type Field = tuple[QueryColumn, str]
"""A column and its encoding: number, time, text, rank (for equality) or order (for sorting as a key)."""

_TYPES = {
    **dict.fromkeys(NUMERIC_TYPES, "number"),
    **dict.fromkeys(("text", "varchar", "bpchar", "citext", "time"), "text"),
    **{name: name for name in TIME_TYPES},
}
_MIN_BYTES_PER_ROW = 100  # a lower bound for every method
_INT64_LIMITS = np.iinfo(np.int64)  # how PostgreSQL stores -infinity and infinity


class QueryColumns(Columns):
    """The columns of a query, which `bind` runs. `payload` is "frame" or a file format, to keep all columns."""

    conversion_hint = "cast it in the query"

    def __init__(self, db: Any, source: Any, reading: ReadOptions, payload: str | None = None) -> None:
        super().__init__("the query", reading)
        self.kind = "query" if is_query(source) else "table"
        self.location = source if isinstance(source, str) else None
        self._db, self._source, self._payload = db, source, payload
        self._row_count: int | None = None
        self._values: dict[Field, Any] = {}
        self._geometry: GeometryColumn | None = None
        self._geometry_column: QueryColumn | None = None
        self._carrier: Columns | None = None
        self._carrier_names: list[str] = []
        self._time_zone: str | None = None

    def __len__(self) -> int:
        self._ensure_fetched()
        return self._row_count or 0

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, which are known without running the query."""
        return [column.name for column in self._columns]

    def bind(self, request: Request, reading: ReadOptions | None = None) -> ColumnSource:
        """Run the query, and validate the columns that `request` names."""
        self.reading = reading or self.reading
        self._fetch(request)
        return ColumnSource(self, request)

    def resolve_name(self, option: str, name: str) -> str:
        """Resolve `name`, which may also be an SQL identifier."""
        return super().resolve_name(option, find_column(name, self.column_names) or name)

    def read_geometry(self, name: str | None) -> GeometryColumn:
        """Return the geometry. `name` is ignored, since the column was selected on fetching."""
        self._ensure_fetched()
        if not self._geometry and self.reading.x and self._payload in (None, "frame"):
            self._geometry = self._build_points()
        if self._geometry:
            return self._geometry
        if self._carrier is None:
            raise InputError(
                f"There is no geometry in {self.name}; select one, or name numeric columns with `features`."
            )
        column = self._geometry_column
        geometry = self._carrier.read_geometry(column.name if column else name)
        return geometry._replace(geography=bool(column and column.type == "geography"))

    def read_texts(self, name: str | None, positions: IntArray | None = None) -> list[str | None]:
        """Return a column as the server formats it."""
        if name is None or (texts := self._values.get((self._get_column(name), "text"))) is None:
            return super().read_texts(name, positions)
        texts = np.asarray(texts, object)
        return (texts if positions is None else texts[positions]).tolist()

    def read_values(self, name: str | None, positions: IntArray | None = None) -> list[Any]:
        """Return a column as psycopg would, or the row numbers."""
        if name is None:
            return ((np.arange(len(self)) if positions is None else positions) + 1).tolist()
        column = self._get_column(name)
        if (column, "text") not in self._values:
            return self._get_carrier().read_values(self._carrier_names[column.position], positions)
        load = Transformer().get_loader(column.oid, Format.TEXT).load
        return [None if text is None else load(text.encode()) for text in self.read_texts(name, positions)]

    def read_frame(
        self, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> pd.DataFrame:
        """Return a selection of the payload as a frame."""
        return self._get_carrier().read_frame(self._to_carrier_names(columns), positions)

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> Layer:
        """Return a selection of the payload as a layer."""
        return self._get_carrier().read_layer(file_format, self._to_carrier_names(columns), positions)

    def get_time_zone(self, name: str) -> str | None:
        """Return the session's time zone."""
        return self._time_zone

    def build_value_ranker(self, name: str) -> ValueRanker:
        """Leave citext and nondeterministic collations to the database."""
        column, request = self._get_column(name), Request.from_options()
        if not column.collatable:
            return list
        names = join_with_commas(other.sql for other in self._columns)
        with self._open_session(request) as session, session.open_savepoint(read_only=True):
            rows = build_select(session, self._source, request)
            return build_sql_ranker(
                self._db, session, compose_sql(t"SELECT {column.sql} FROM ({rows}) q ({names})")
            )

    def sort_by_key(self, names: Sequence[str]) -> IntArray | None:
        """Return the positions in key order. Text sorts bytewise, but must be unique under its collation too."""
        if any((self._get_column(name), "rank") in self._values for name in names):
            _, first = np.unique(self.read_ranks("`group_by`", names), return_index=True)
            if len(first) < len(self):
                raise self._build_key_error(names, np.setdiff1d(np.arange(len(self)), first)[:1])
        return super().sort_by_key(names)

    def _get_column(self, name: str) -> QueryColumn:
        return self._columns[self.column_names.index(name)]

    def get_type(self, name: str) -> str:
        """Classify the column `name` by its SQL type."""
        return _TYPES.get(self._get_column(name).type, "other")

    def _describe_values(self, name: str) -> str:
        return f"{self._get_column(name).declared} values"

    def _read_numbers(self, name: str) -> FloatArray:
        column = self._get_column(name)
        if (column, "number") not in self._values:
            return self._get_carrier().read_numbers("`column`", self._carrier_names[column.position])
        return np.asarray(
            self._values[column, "number"], np.float32 if column.type == "float4" else np.float64
        )

    def _read_datetimes(self, name: str) -> Any:
        microseconds = np.asarray(self._values[self._get_column(name), "time"], np.int64)
        microseconds = np.where(microseconds == _INT64_LIMITS.max, _INT64_LIMITS.min, microseconds)  # NaT
        return POSTGRESQL_EPOCH + microseconds.view("timedelta64[us]")

    def _read_ranks(self, option: str, name: str) -> IntArray:
        column = self._get_column(name)
        for encoding in ("order", "rank") if option == "`key`" else ("rank", "order"):
            if (column, encoding) in self._values:
                return np.asarray(self._values[column, encoding], np.int64)
        return np.unique(np.array([text or "" for text in self.read_texts(name)], str), return_inverse=True)[
            1
        ]

    def _build_points(self) -> GeometryColumn:
        """Build points from `x`, `y` and `z`. Without `crs` or `srid`, they must be lon/lat, as in a file."""
        reading, names = self.reading, self.reading.geometry
        axes = [self.read_numbers("`x` or `y`", name).astype(np.float64) for name in names]
        if reading.srid is not None or reading.crs is not None:
            return GeometryColumn(resolve_crs(reading.declared_crs), axes)
        with require_extra("files"):
            layer = build_layer(pa.table(dict(zip(names, axes, strict=True))), names, reading)
            return LayerColumns(assign_crs(layer, reading), self.name, reading).read_geometry(None)

    def _get_carrier(self) -> Columns:
        self._ensure_fetched()
        if self._carrier is None:
            raise TypeError(
                "The query was opened without `payload`, so it kept only the columns of the request."
            )
        return self._carrier

    def _to_carrier_names(self, names: ColumnNames | None) -> ColumnNames | None:
        return names and [name and self._carrier_names[self._get_column(name).position] for name in names]

    @contextmanager
    def _open_session(self, request: Request) -> Iterator[Session]:
        if isinstance(self._db, Session):
            yield self._db
        else:
            with open_session(self._db, timeout=request.execution.time_limit) as session:
                yield session

    @cached_property
    def _columns(self) -> list[QueryColumn]:
        request = Request.from_options()
        with self._open_session(request) as session, session.open_savepoint(read_only=True):
            return describe_query_columns(session, build_select(session, self._source, request))

    def _ensure_fetched(self) -> None:
        if self._row_count is None:
            self._fetch(Request.from_options())

    def _fetch(self, request: Request) -> None:
        """Describe the query, check the columns that `request` names, and then run it."""
        with self._open_session(request) as session:
            self.database = session.name
            if self.kind == "table":
                self.name = self.location = str(describe_table(session, self._source))
            select = build_select(session, self._source, request)
            with session.open_savepoint(read_only=True), session.override_settings(DateStyle="ISO"):
                self._columns = describe_query_columns(session, select)
                self._geometry_column = self._find_geometry(request)
                input_fields = self._list_input_fields(request)
                fields = [*dict.fromkeys([*input_fields, *self._list_display_fields(request, input_fields)])]
                if request.neighborhood.time:
                    self._time_zone = session.fetch_one("SHOW TimeZone")[0]
                # Only a layer can find the geometry in text, or in columns that no option names.
                is_packable = request.neighborhood.features or self._geometry_column or self.reading.x
                if self._payload or not is_packable:
                    self._fetch_rows(session, select, fields, request)
                else:
                    self._fetch_packed(session, select, fields, request)

    def _find_geometry(self, request: Request) -> QueryColumn | None:
        """Return the spatial column that `geom` names or the only one, unless the coordinates are elsewhere."""
        if self.reading.x or self.reading.latlon:
            return None
        if name := request.rows.geom or self.reading.geom:
            column = self._get_column(self.resolve_name("`geom`", name))
            return column if column.type in SPATIAL_TYPES else None
        candidates = [column for column in self._columns if column.type in SPATIAL_TYPES]
        if len(candidates) > 1 and not request.neighborhood.features:
            names = ", ".join(column.name for column in candidates)
            raise InputError(
                f"There are several geometries in {self.name} ({names}); select only one, or name it with `geom`."
            )
        return candidates[0] if len(candidates) == 1 else None

    def _list_input_fields(self, request: Request) -> list[Field]:
        """Return the fields that clustering reads. Raise InputError for a missing column or a wrong type."""
        fields = [(self.resolve_name("`key`", name), "order") for name in request.rows.key]
        fields += [(self.resolve_name("`group_by`", name), "rank") for name in request.rows.group_by]
        numeric_options = {
            f"`{option}`": value if isinstance(value, list) else [value]
            for option, value in request.get_options().items()
            if get_declared_options()[option].columns == "numeric"
        }
        if self.reading.x and not self._payload:
            numeric_options["`x` or `y`"] = self.reading.geometry
        for option, names in numeric_options.items():
            fields += [
                (self.resolve_typed_name(option, name, ["number"], "numbers"), "number") for name in names
            ]
        for name in self.resolve_time_names(request) if request.neighborhood.time else ():
            type_name = self.get_type(name)
            fields.append((name, "time" if type_name in TIME_TYPES else type_name))
        return [(self._get_column(name), encoding) for name, encoding in fields]

    def _list_display_fields(self, request: Request, input_fields: list[Field]) -> list[Field]:
        """Return the fields for messages, reports and stored labels, as far as no frame provides them."""
        fields, time_names = [], self.resolve_time_names(request) if request.neighborhood.time else []
        for column, encoding in input_fields:
            if encoding == "order" and column.collatable:
                fields.append((column, "rank"))
            is_time_part = len(time_names) > 1 and column.name in time_names
            if encoding == "rank" or (self._payload != "frame" and (encoding == "order" or is_time_part)):
                fields.append((column, "text"))
        for name in request.added_columns.values():
            if resolved := find_column(name, self.column_names):
                column = self._get_column(resolved)
                fields += [(column, "text"), (column, "number" if column.type in NUMERIC_TYPES else "text")]
        return fields

    def _fetch_rows(
        self, session: Session, select: Composable, fields: list[Field], request: Request
    ) -> None:
        """Fetch all columns into the carrier, with `fields` as further columns that are then taken out."""
        names = join_with_commas(column.sql for column in self._columns)
        from_clause = compose_sql(t"({select}) q ({names})")
        if any(map(_is_ranked, fields)):  # a window function reorders the rows
            from_clause = compose_sql(
                t"(SELECT row_number() OVER () AS __position, * FROM {from_clause}) q ORDER BY __position"
            )
        hidden = {}
        for k, field in enumerate(fields):
            value, type_name = _build_field(*field)
            if type_name in TIME_TYPES:
                value = load_statement("query.microseconds", send=SQL(f"{type_name}_send"), value=value)
                type_name = "int8"
            hidden[field] = OutputField(f"__dbscan_db_{k}", type_name, type_name, value)
        hidden_names = [field.name for field in hidden.values()]
        geometry, reading = self._geometry_column, self.reading
        with require_extra("frames" if self._payload == "frame" else "files"):
            self._carrier_names = (
                self.column_names if self._payload == "frame" else make_unique_names(self.column_names)
            )
            outputs = [
                OutputField(name, column.type, column.declared, column.sql)
                for name, column in zip(self._carrier_names, self._columns, strict=True)
            ]
            if self._payload == "frame":
                frame = fetch_frame(
                    session, [*outputs, *hidden.values()], from_clause, geometry and geometry.name
                )
                for field, output in hidden.items():
                    values = frame.pop(output.name)
                    self._values[field] = (
                        values.to_numpy(object, na_value=None) if output.type == "text" else values
                    )
                self._carrier = FrameColumns(frame, reading, self.name)
            else:
                geometry_output = outputs.pop(geometry.position) if geometry else None
                file_format = self._payload or "Parquet"
                layer = fetch_layer(
                    session,
                    outputs,
                    geometry_output,
                    from_clause,
                    file_format,
                    typed_fields=[*hidden.values()],
                )
                self._values = {field: layer.table[output.name] for field, output in hidden.items()}
                layer = replace(layer, table=layer.table.drop_columns(hidden_names))
                if not geometry and not request.neighborhood.features:
                    layer = assign_crs(
                        build_layer(layer.table, find_geometry_columns(layer.table, reading), reading),
                        reading,
                    )
                elif reading.srid is not None or reading.crs is not None:
                    layer = assign_crs(layer, reading)
                self._carrier = LayerColumns(layer, self.name, reading)
        self._row_count = len(self._carrier)

    def _fetch_packed(
        self,
        session: Session,
        select: Composable,
        fields: list[Field],
        request: Request,
        aggregates: Mapping[str, Composable] = {},
        aggregate_sizes: Sequence[Composable] = (),
    ) -> Any:
        """Fetch `fields`, the geometry and further `aggregates` as one row, and return that row.

        `aggregate_sizes` are the bytes per row that those take. Raise InputError if the total exceeds `memory`.
        """
        built = {f"f{k}": _build_field(*field) for k, field in enumerate(fields)}
        packed = {
            name: field._replace(value=Identifier(name))
            for name, field in built.items()
            if field.type != "text"
        }
        outer: list[Composable] = [build_packed_select({name: field}) for name, field in packed.items()]
        outer += [compose_sql(t"array_agg({name:i}) AS {name:i}") for name in built if name not in packed]
        outer += [compose_sql(t"{value} AS {name:i}") for name, value in aggregates.items()]
        sizes: list[Composable] = [
            compose_sql(t"octet_length({field.value})") for field in built.values() if field.type == "text"
        ]
        sizes += aggregate_sizes
        used = {column for column, _ in fields}
        if geometry := None if request.neighborhood.features else self._geometry_column:
            used.add(geometry)
            outer.append(
                session.load_statement("query.packed_shapes", shape=self._build_shape(session, geometry))
            )
            sizes.append(session.load_statement("query.shape_size", shape=geometry.sql))
        keeps_order = not request.rows.key and any(map(_is_ranked, fields))
        budget = memory.get_memory_budget(request)
        max_rows, max_bytes = budget // _MIN_BYTES_PER_ROW, budget // memory.WKB_MEMORY_FACTOR
        position = [SQL("row_number() OVER () AS __position")] if keeps_order else []
        row = session.fetch_one(
            load_statement(
                "query.select_packed_rows",
                outer=join_with_commas(outer),
                inner=join_with_commas(
                    [SQL("*"), *(compose_sql(t"{f.value} AS {name:i}") for name, f in built.items())]
                ),
                used=join_with_commas([*position, *(column.sql for column in used)]),
                order=SQL("ORDER BY __position" if keeps_order else ""),
                size=SQL(" + ").join([SQL("0"), *(compose_sql(t"coalesce({size}, 0)") for size in sizes)]),
                select=select,
                names=join_with_commas(column.sql for column in self._columns),
                max_rows=Literal(max_rows),
                max_bytes=Literal(max_bytes),
            )
        )
        fix = "increase `memory`, or filter the query."
        if row.row_count > max_rows:
            raise InputError(f"The query returned more than the {max_rows:,} rows that fit in memory; {fix}")
        if row.byte_count > max_bytes:
            raise InputError(
                f"The query returned {memory.format_size(row.byte_count)} of geometries and text, "
                f"but only {memory.format_size(max_bytes)} fit in memory; {fix}"
            )
        arrays = unpack_fields(packed, [row])
        self._row_count = row.row_count
        self._values = {
            field: arrays[name] if name in packed else getattr(row, name) or []
            for field, name in zip(fields, built, strict=True)
        }
        if geometry:
            self._geometry = self._decode_geometry(session, geometry, row.shapes or b"")
        return row

    def _build_shape(self, session: Session, column: QueryColumn) -> Composable:
        """Build the expression for the EWKB of `column`, with curves and surfaces as simple features."""
        if column.type == "geography":
            return compose_sql(t"{session.postgis}.geography_send({column.sql})")
        return compose_sql(t"{session.postgis}.geometry_send({session.postgis}.ST_ForceSFS({column.sql}))")

    def _decode_geometry(self, session: Session, column: QueryColumn, shapes: bytes) -> GeometryColumn:
        srids, curved, axes, packed_shapes = decode_ewkb(shapes, len(self))
        if curved:
            raise InputError(
                "The query has curves or surfaces; select their ST_ForceSFS, or use dbscan_cluster."
            )
        srid = check_single_srid(column.name, srids)
        srid = get_declared_srid(column.type, column.declared) or None if srid is None else srid
        if self.reading.declared_crs is not None:
            crs = resolve_crs(self.reading.declared_crs)
        else:
            crs = EMPTY_COLUMN_CRS if srid is None else find_crs(session, srid)
        return GeometryColumn(crs, axes, packed_shapes, column.type == "geography")


def build_sql_ranker(db: Any, session: Session, select: Composable) -> ValueRanker:
    """Return a function that compares texts as the one column of `select` does. It may outlive `session`."""
    (sql_type,) = session.fetch_one(load_statement("predict.get_inexact_text_type", select=select))

    def rank_texts(texts: list[str | None]) -> list[int]:
        with open_session(db) as ranking_session:
            return ranking_session.fetch_one(
                load_statement("predict.rank_texts", type=SQL(sql_type)), [texts]
            )[0]

    return rank_texts if sql_type else list


def _is_ranked(field: Field) -> bool:
    """Return whether the server must sort the rows to compute `field`. An integer key is its own rank."""
    column, encoding = field
    return encoding == "rank" or (encoding == "order" and column.type not in INTEGER_BYTES)


def _build_field(column: QueryColumn, encoding: str) -> PackedField:
    """Build the expression that gives `column` the `encoding` of a `Field`. Only text can be NULL."""
    if encoding == "text":
        return PackedField(load_statement("query.value_text", value=column.sql), "text")
    if encoding == "number":
        return PackedField(compose_sql(t"coalesce({column.sql}::float8, 'NaN')"), "float8")
    if encoding == "time":
        type_name = "timestamptz" if column.type == "timestamptz" else "timestamp"
        return PackedField(compose_sql(t"coalesce({column.sql}::{SQL(type_name)}, '-infinity')"), type_name)
    if not _is_ranked((column, encoding)):
        return PackedField(compose_sql(t"coalesce({column.sql}::int8, {int(_INT64_LIMITS.max)})"), "int8")
    order = (
        compose_sql(t'{column.sql}::text COLLATE "C"')
        if encoding == "order" and column.collatable
        else column.sql
    )
    return PackedField(compose_sql(t"dense_rank() OVER (ORDER BY {order})"), "int8")
