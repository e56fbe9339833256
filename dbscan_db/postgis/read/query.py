"""Conversion of SQL text, a select(), a table or a model to one SELECT."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from psycopg.sql import SQL, Composable, Identifier
lazy import sqlalchemy

from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options import compile_expression
from dbscan_db.postgis.catalog import SPATIAL_TYPES, describe_table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.expressions import validate_condition
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement, strip_semicolon

_QUERY_PATTERN = re.compile(r"[\s(]*(--|/\*|(select|with|values|table)[\s(*])", re.IGNORECASE)


class QueryColumn(NamedTuple):
    """A column of a query."""

    name: str
    position: int
    oid: int
    type: str
    declared: str
    collatable: bool

    @property
    def sql(self) -> Identifier:
        """The column's alias, which is positional since a join may give two columns one name."""
        return Identifier(f"c{self.position}")


class OutputField(NamedTuple):
    """A column to fetch into a frame or a layer: its output name, base type, declared type and SQL expression."""

    name: str
    type: str
    declared: str
    value: Composable

    @property
    def is_spatial(self) -> bool:
        """Whether each value is one geometry or geography."""
        return self.type in SPATIAL_TYPES and not self.declared.endswith("[]")


def is_query(source: Any) -> bool:
    """Return whether `source` is a query, as opposed to a table or a table name."""
    if isinstance(source, str):
        return bool(_QUERY_PATTERN.match(source))
    return hasattr(source, "subquery") or getattr(source, "__visit_name__", None) == "textclause"


def build_select(session: Session, source: Any, request: Request) -> Composable:
    """Build the SELECT of `source` with the request's `where`.

    A table is sorted by its key, so that ties are broken as in `cluster`.
    """
    order: Composable = SQL("")
    if is_query(source):
        rows: Composable = SQL("({}\n) AS query").format(SQL(strip_semicolon(_compile_query(source))))
    else:
        table = describe_table(session, source)
        rows = table.sql
        with suppress(InputError):  # it needs no key
            key = [
                compose_sql(t'{c.sql}::text COLLATE "C"') if c.collatable else c.sql
                for c in table.get_key_columns()
            ]
            order = compose_sql(t"ORDER BY {join_with_commas(key)}")
    where = (
        validate_condition(session, "`where`", request.rows.where, rows)
        if request.rows.where
        else SQL("true")
    )
    return compose_sql(t"SELECT * FROM {rows} WHERE {where} {order}")


def describe_query_columns(session: Session, select: Composable) -> list[QueryColumn]:
    """Return the columns of `select`. The server rejects a second statement in it."""
    cursor = session.execute(compose_sql(t"SELECT * FROM ({select}) q LIMIT 0"))
    description = cursor.description or []
    pgresult = getattr(cursor, "pgresult", None)  # only psycopg has the modifiers
    modifiers = [pgresult.fmod(k) if pgresult else -1 for k in range(len(description))]
    types = session.execute(
        load_statement("query.describe_types"), [[column.type_code for column in description], modifiers]
    )
    return [
        QueryColumn(column.name, k, column.type_code, *type_row)
        for k, (column, type_row) in enumerate(zip(description, types, strict=True))
    ]


def _compile_query(query: Any) -> str:
    if isinstance(query, str):
        return query
    if query.__visit_name__ == "textclause":
        return compile_expression(query)
    # GeoAlchemy2 would turn the geometries of an outermost select into bytes.
    return compile_expression(sqlalchemy.select(sqlalchemy.text("*")).select_from(query.subquery()))
