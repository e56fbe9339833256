"""Table descriptions from the PostgreSQL catalog."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.connect.transport import QueryResult
from dbscan_db.postgis.metadata import OutputMetadata, parse_metadata, upgrade_column_metadata
from dbscan_db.postgis.names import (
    TableName,
    build_find_query,
    build_missing_table_error,
    find_column,
    format_identifier,
    list_name_candidates,
    parse_table_name,
)
from dbscan_db.postgis.statements import load_statement

INTEGER_BYTES = {"int2": 2, "int4": 4, "int8": 8}
NUMERIC_TYPES = (*INTEGER_BYTES, "float4", "float8", "numeric")
TIME_TYPES = ("date", "timestamp", "timestamptz")
SPATIAL_TYPES = ("geometry", "geography")
SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
INSERT, DELETE, UPDATE = 4, 8, 16  # bits of pg_trigger.tgtype

_PLANAR_OPERATOR_CLASSES = ("gist_geometry_ops_2d", "spgist_geometry_ops_2d")


class TableColumn(NamedTuple):
    """A column of a table or view."""

    name: str
    type: str
    """The base type's internal name, such as int8."""
    declared: str
    """The type in SQL syntax, such as geometry(Point,4326)."""
    not_null: bool
    collatable: bool
    generated: bool
    comment: str | None
    number: int
    """pg_attribute.attnum. Unlike the name, it is never reused for another column of the table."""
    collation: str
    """A COLLATE clause with a leading space, or an empty string."""
    default: str | None
    constrained: bool
    """Whether a constraint references the column."""

    @property
    def sql(self) -> Identifier:
        """The quoted column name."""
        return Identifier(self.name)

    def __str__(self) -> str:
        return format_identifier(self.name)


def parse_spatial_type(declared: str) -> tuple[str, int | None]:
    """Return the geometry type and the SRID, if any, of a type such as geometry(PointZ,4326)."""
    match = re.search(r"\(([A-Za-z]+?)Z?M?(?:,(\d+))?\)$", declared)
    if not match:
        return "Geometry", None
    return match[1], int(match[2]) if match[2] else None


def get_declared_srid(base: str, declared: str) -> int:
    """Return the SRID in a spatial column's type, or 0, for use when no row has a geometry to inspect."""
    return parse_spatial_type(declared)[1] or (4326 if base == "geography" else 0)  # geography's default


class TableIndex(NamedTuple):
    """A valid, non-partial index of a table."""

    is_unique: bool
    is_primary: bool
    columns: list[str]
    serves_equality: bool
    operators: str
    leading: str
    """The first column or expression."""


class Trigger(NamedTuple):
    """An enabled trigger of the application."""

    name: str
    events: int
    """A bit mask that includes `INSERT`, `DELETE` and `UPDATE`."""
    columns: list[str]
    """The columns of its UPDATE OF clause."""


@dataclass(frozen=True)
class Table:
    """The catalog's description of a table or view."""

    name: TableName
    columns: dict[str, TableColumn]
    indexes: list[TableIndex]
    triggers: list[Trigger]
    """The application's triggers on the table and its descendants."""
    kind: str
    """pg_class.relkind"""
    temporary: bool
    inherited: bool
    """Whether it has children by inheritance, which its unique indexes do not cover."""
    stored: bool
    """Whether all its rows are in this database's own pages, unlike a view's or a foreign table's."""
    pages: int
    """The page count of its largest partition."""
    size: int
    """Bytes on disk, including TOAST."""
    owned: bool
    lockable: bool
    hides_rows: bool
    has_update_rule: bool
    """Whether a rule rewrites its updates."""
    comment: str | None
    files: list[str]
    """The OID and filenode of the table and of each descendant. TRUNCATE or a rewrite changes a filenode."""
    attribute_count: int
    """The number of columns, including dropped ones."""

    def __str__(self) -> str:
        return str(self.name)

    @property
    def sql(self) -> Identifier:
        """The quoted, schema-qualified name."""
        return self.name.sql

    @property
    def member_oids(self) -> list[int]:
        """The OIDs of the table and its descendants."""
        return [int(file.split()[0]) for file in self.files]

    def get_column(self, option: str, name: str, types: tuple[str, ...] = (), kind: str = "") -> TableColumn:
        """Return the column `name`, which the user passed as `option`.

        Raise `InputError` if it is missing or its type is not in `types`. `kind` describes those types.
        """
        eligible_names = ", ".join(str(c) for c in self.columns.values() if not types or c.type in types)
        fix = (
            f"give {option} one of {eligible_names}."
            if eligible_names
            else f"{option} needs a {kind} column."
        )
        column_name = find_column(name, self.columns)
        if column_name is None:
            raise InputError(f"{self} has no column {format_identifier(name)}; {fix}")
        column = self.columns[column_name]
        if types and column.type not in types:
            fix += self._suggest_conversion(column, types)
            raise InputError(f"{column} is {column.declared}, not a {kind} column; {fix}")
        return column

    def _suggest_conversion(self, column: TableColumn, types: tuple[str, ...]) -> str:
        """Suggest SQL that derives a new column from a numeric time or a text amount, and keeps `column`."""
        candidates = (f"{column.name[:12]}_converted{index or ''}" for index in range(len(self.columns) + 1))
        name = format_identifier(next(name for name in candidates if name not in self.columns))
        add_column = f"ALTER TABLE {self} ADD COLUMN {name}"
        if types == TIME_TYPES and column.type in NUMERIC_TYPES:
            return (
                f" If it counts milliseconds since 1970, run {add_column} timestamptz GENERATED ALWAYS AS "
                f"(to_timestamp({column} / 1e3)) STORED, with 1 in place of 1e3 for seconds, and use {name}. "
                "If it is a spreadsheet's serial date, such as 45376, the type is timestamp and the expression "
                f"date '1899-12-30' + {column} * interval '1 day'. "
                "If it is a year, a month or a day, name all parts, as in `time='year,month,day'`."
            )
        if types == NUMERIC_TYPES and column.type in ("text", "varchar"):
            return (
                f" If it holds amounts such as $1,250.50, run {add_column} numeric GENERATED ALWAYS AS "
                f"(nullif(regexp_replace({column}, '[^-0-9.]', '', 'g'), '')::numeric) STORED, and use {name}."
            )
        return ""

    def get_geometry_column(self, name: str | None) -> TableColumn:
        """Return the spatial column `name`, or the table's only one if `name` is None."""
        if name:
            return self.get_column("`geom`", name, SPATIAL_TYPES, "geometry")
        spatial_columns = [column for column in self.columns.values() if column.type in SPATIAL_TYPES]
        if not spatial_columns:
            raise InputError(
                f"{self} has no geometry column; add one, or cluster numeric columns with `features`."
            )
        if len(spatial_columns) > 1:
            raise InputError(
                f"{self} has several geometry columns ({', '.join(map(str, spatial_columns))}); pick one with `geom`."
            )
        return spatial_columns[0]

    def get_key_columns(self, names: tuple[str, ...] = ()) -> tuple[TableColumn, ...]:
        """Return the columns `names`, or by default those of the primary key or a unique index."""
        if names:
            return tuple(self.get_column("`key`", name) for name in names)
        keys = [tuple(self.columns[name] for name in i.columns) for i in self.indexes if i.is_unique]
        if keys:
            return next(filter(self.is_enforced_key, keys), keys[0])
        if self.kind not in "rp":
            raise InputError(f"{self} has no key of its own; name a column that is unique with `key`.")
        unused_name = next(name for name in ("id", "row_id", "dbscan_row_id") if name not in self.columns)
        raise InputError(
            f"{self} has no primary key; name a unique column with `key`, or run: "
            f"ALTER TABLE {self} ADD COLUMN {unused_name} bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
        )

    def is_enforced_key(self, key: tuple[TableColumn, ...]) -> bool:
        """Return whether constraints guarantee that `key` is unique and never NULL."""
        return self.has_key_index(key) and not self.inherited and all(column.not_null for column in key)

    def has_key_index(self, key: tuple[TableColumn, ...]) -> bool:
        """Return whether a unique index can look up a row by `key`."""
        names = {column.name for column in key}
        return any(i.is_unique and i.serves_equality and set(i.columns) <= names for i in self.indexes)

    def list_fired_triggers(self, events: int, columns: Collection[str]) -> list[str]:
        """Return the names of the triggers that fire on `events`, given that an update sets `columns`."""
        trigger_names = set()
        for trigger in self.triggers:
            excluded_events = UPDATE if trigger.columns and set(trigger.columns).isdisjoint(columns) else 0
            if trigger.events & events & ~excluded_events:
                trigger_names.add(trigger.name)
        return sorted(trigger_names)

    def get_spatial_index_types(self, column: TableColumn) -> set[str]:
        """Return the types as which an index can search `column`: geometry, geography, both or neither."""
        name = rf"(?:{re.escape(column.name)}|{re.escape(Identifier(column.name).as_string())})"
        index_types = set()
        for index in self.indexes:
            if index.operators in _PLANAR_OPERATOR_CLASSES and re.fullmatch(name, index.leading):
                index_types.add("geometry")
            cast = rf"{name}|\(?{name}::(\S+\.)?geography\)?|\(?(\S+\.)?geography\({name}\)\)?"
            if index.operators == "gist_geography_ops" and re.fullmatch(cast, index.leading):
                index_types.add("geography")
        return index_types


def get_own_metadata(table: Table, column: str | None) -> OutputMetadata | None:
    """Return the metadata of `table` or its `column`, or None if it is absent or was copied or renamed."""
    metadata = parse_metadata(table.columns[column].comment if column else table.comment)
    return metadata if metadata and (metadata.table, metadata.column) == (str(table), column) else None


def get_column_metadata(table: Table) -> dict[str, OutputMetadata]:
    """Return the upgraded result of `get_own_metadata` for each column that has metadata, by column name."""
    return upgrade_column_metadata(
        {name: metadata for name in table.columns if (metadata := get_own_metadata(table, name))}
    )


_DESCRIPTION_STATEMENTS = ("table", "columns", "indexes", "triggers")
_ROOT_BY_OID = SQL("$1::oid")
_ROOT_BY_NAME = SQL("coalesce(to_regclass($1::text), to_regclass($2::text))::oid")


def build_hierarchy_query(name: str, root: Composable = _ROOT_BY_OID) -> Composable:
    """Build the statement `name` of sql/catalog.sql for the table `root` and its descendants."""
    return load_statement(f"catalog.{name}", root=root, family=load_statement("catalog.family", root=root))


def describe_table(session: Session, table: Any) -> Table:
    """Return the description of `table`, or raise `InputError` if it does not exist.

    `table` is a name, a `TableName`, a SQLAlchemy table, an ORM class, or a `Table`, which is returned as is.
    """
    if isinstance(table, Table):
        return table
    (description,) = lookup_tables(session, table)
    if isinstance(description, TableName):
        raise build_missing_table_error(session, table, description)
    return description


def lookup_tables(
    session: Session, *tables: Any, preceding: Sequence[BoundQuery] = ()
) -> list[Table | TableName]:
    """Describe `tables` in the same round trip as the preceding statements. A missing table yields its `TableName`."""
    queries = [query for table in tables for query in build_describe_queries(session, table)]
    results = iter(session.execute_batch(*preceding, *queries)[len(preceding) :])
    return [parse_table_description(results) for _ in tables]


def build_describe_queries(session: Session, table: Any) -> list[BoundQuery]:
    """Build the queries that describe `table`, whose results `parse_table_description` reads."""
    candidates = list_name_candidates(session, table)
    names = [
        Identifier(*filter(None, candidate)).as_string() for candidate in (candidates[0], candidates[-1])
    ]
    return [
        build_find_query(candidates),
        *((build_hierarchy_query(statement, _ROOT_BY_NAME), names) for statement in _DESCRIPTION_STATEMENTS),
    ]


def parse_table_description(results: Iterator[QueryResult]) -> Table | TableName:
    """Consume one table's results of `build_describe_queries`. Return only its name if it does not exist."""
    name_result, table_result, columns, indexes, triggers = islice(results, 1 + len(_DESCRIPTION_STATEMENTS))
    name, table_row = parse_table_name(name_result.fetchone()), table_result.fetchone()
    if name.oid is None:
        return name
    if table_row is None or table_row.pages is None or table_row.oid != name.oid:
        raise InputError(f"{name} has just been dropped; run again when it is back.")
    if table_row.kind not in "rpvmf":
        raise InputError(f"{name} is not a table or a view; give the name of one.")
    return Table(
        name,
        {row.name: TableColumn(*row) for row in columns},
        [TableIndex(*row) for row in indexes],
        [Trigger(*row) for row in triggers],
        *table_row[1:],
    )
