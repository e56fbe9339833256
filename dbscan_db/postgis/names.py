"""Resolution of user-supplied table and column names."""

import os
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from psycopg.sql import Identifier

from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.statements import load_statement

_IDENTIFIER_PATTERN = r'"(?:[^"]|"")+"|[^."]+'
_MAX_IDENTIFIER_BYTES = 63  # PostgreSQL would truncate a longer name without an error

type NameCandidate = tuple[str | None, str]
"""A schema, if one was given, and a table."""


class TableName(NamedTuple):
    """A resolved, schema-qualified table name."""

    schema: str
    name: str
    oid: int | None
    """None if there is no such table yet."""

    @property
    def sql(self) -> Identifier:
        """The quoted, schema-qualified name."""
        return Identifier(self.schema, self.name)

    def __str__(self) -> str:
        return f"{format_identifier(self.schema)}.{format_identifier(self.name)}"


def find_table(session: Session, table: Any) -> TableName:
    """Resolve a name, a SQLAlchemy table or an ORM class.

    A name is tried verbatim, and then as SQL would read it: in lower case unless quoted.
    If no such table exists, return the name that CREATE TABLE would give it, with `oid` None.
    """
    candidates = list_name_candidates(session, table)
    return parse_table_name(session.execute_batch(build_find_query(candidates))[0].fetchone())


def build_find_query(candidates: Sequence[NameCandidate]) -> BoundQuery:
    """Build the query that selects the first existing table among `candidates`."""
    return load_statement("catalog.find_table"), [
        [schema for schema, _ in candidates],
        [name for _, name in candidates],
    ]


def parse_table_name(row: Any) -> TableName:
    """Convert the row of `build_find_query`. Raise `InputError` if no table can have that name."""
    if row.schema is None:
        raise InputError(f"No schema on the search path can hold {row.name}; write it as schema.table.")
    return TableName(row.schema, row.name if row.oid else validate_name_length(row.name), row.oid)


def build_missing_table_error(session: Session, argument: Any, resolved_name: TableName) -> InputError:
    """Build the error for a table `argument` that does not exist, suggesting a similar name if there is one."""
    if isinstance(argument, str) and os.path.isfile(argument):
        return InputError(
            f"{argument} is a file, not a table; make a table of it first, with dbscan-db load."
        )
    if isinstance(argument, str) and re.match(r"(?i)\s*(select|with)\s", argument):
        return InputError("A query cannot store labels; make a view of it and add `into`, or use labels.")
    existing_tables = {row.name: row for row in session.execute(load_statement("catalog.list_table_names"))}
    close_matches = [
        TableName(*existing_tables[name])
        for name in get_close_matches(resolved_name.name, existing_tables, 1)
    ]
    fix = f"did you mean {close_matches[0]}?" if close_matches else "check the name and `db`."
    return InputError(f"There is no table {resolved_name} in {session.name}; {fix}")


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return the entry of `columns` that matches `name` verbatim or as an SQL identifier, or None."""
    return next(
        (candidate for candidate in (name, _unquote_identifier(name, fold=True)) if candidate in columns),
        None,
    )


def resolve_column_name(name: str, columns: Collection[str]) -> str:
    """Return the existing column that `name` matches by the rule of `find_table`, or a new column's name."""
    return find_column(name, columns) or validate_name_length(_unquote_identifier(name, fold=False))


def validate_name_length(name: str) -> str:
    """Return `name`, or raise `InputError` if PostgreSQL would truncate it."""
    if len(name.encode()) > _MAX_IDENTIFIER_BYTES:
        raise InputError(
            f"The name {name} is over PostgreSQL's {_MAX_IDENTIFIER_BYTES} bytes; give a shorter one."
        )
    return name


def format_identifier(name: str) -> str:
    """Format `name` for a message, quoting it only if necessary."""
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else Identifier(name).as_string()


def list_name_candidates(session: Session, table: Any) -> list[NameCandidate]:
    """Return the (schema, table) pairs that `table` may denote, in order of precedence."""
    if isinstance(table, TableName):
        return [(table.schema, table.name)]
    if isinstance(table, type) and (name := getattr(getattr(table, "_meta", None), "db_table", None)):
        # Django only adds the outer quotes, which is how its users name a schema.
        *schema, name = name.strip('"').split('"."', 1)
        return [(schema[0] if schema else None, name)]
    if table is None:
        raise InputError("No table was given; pass its name after `db`.")
    if not isinstance(table, str):
        if getattr(getattr(table, "__mapper__", None), "single", False):
            raise InputError(
                f"{table.__name__} shares its table with other classes; pass its base class, and a where."
            )
        table = getattr(table, "__table__", table)
        if not (hasattr(type(table), "columns") and hasattr(table, "schema") and hasattr(table, "name")):
            raise InputError(
                f"This {type(table).__name__} is not a table; pass a name, a SQLAlchemy Table or a model class. "
                "For a frame or a query, call dbscan_db.labels."
            )
        return [(session.schemas.get(table.schema, table.schema), table.name)]
    if not table or "\0" in table:
        raise InputError(f"{table!r} is not a table name; give one such as public.crimes.")
    parts = re.fullmatch(rf"(?:({_IDENTIFIER_PATTERN})\.)?({_IDENTIFIER_PATTERN})", table)
    if not parts:
        return [(None, table)]
    return [
        (parts[1] and _unquote_identifier(parts[1], fold=fold), _unquote_identifier(parts[2], fold=fold))
        for fold in (False, True)
    ]


def _unquote_identifier(name: str, *, fold: bool) -> str:
    """Remove the quotes of a quoted identifier. With `fold`, convert an unquoted one to lower case."""
    if len(name) > 2 and name[0] == name[-1] == '"':
        return name[1:-1].replace('""', '"')
    return name.lower() if fold else name
