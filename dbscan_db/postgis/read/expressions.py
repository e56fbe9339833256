"""Validation of the only raw SQL that users supply: `where`, `predicate` and `aggregate`."""

import re
from typing import Any, NamedTuple

import psycopg
from psycopg.sql import SQL, Composable

from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import Table, TableColumn
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.statements import compose_sql, load_statement

_CLOCK_LITERAL = re.compile(r"'\s*(now|today|yesterday|tomorrow)\b", re.IGNORECASE)


def validate_condition(session: Session, option: str, text: str, tables: Composable) -> Composable:
    """Return `text` as SQL, after the server confirms that it is one boolean expression over `tables`.

    Otherwise raise an `InputError` that names `option`.
    """
    return _validate_expression(session, option, text, tables, "rows.", "one true-or-false SQL expression")[0]


class Aggregate(NamedTuple):
    """A validated `aggregate`: its output column's name and type, and its expression."""

    name: str
    type: str
    value: Composable


def validate_aggregate(session: Session, name: str, text: str, table: Composable) -> Aggregate:
    """Validate `text` as one aggregate over `table` with a storable type, or raise `InputError`."""
    option, expected = f"The `aggregate` {name}", "one SQL aggregate, such as sum(pop)"
    value, probe_result = _validate_expression(session, option, text, table, "summary.aggregate_", expected)
    type_row = session.fetch_one(
        load_statement("summary.get_type_name"), [probe_result.description[0].type_code]
    )
    if not type_row:
        raise InputError(f"{option} gives values that no column can hold; cast them, as to text or jsonb.")
    return Aggregate(name, type_row.name, value)


def _validate_expression(
    session: Session, option: str, text: str, tables: Composable, statement_prefix: str, expected: str
) -> tuple[Composable, Any]:
    """Parse `text` in two probe statements, and return it parenthesized, with the first probe's result.

    The probes' names start with `statement_prefix`. `expected` describes valid input in the error message.
    """
    expression = SQL(text + "\n")  # the line break ends a trailing comment
    try:
        # A fragment that closes its own parenthesis cannot also parse inside CASE.
        probe_result, _ = session.execute_atomically(
            load_statement(f"{statement_prefix}in_parentheses", tables=tables, condition=expression),
            load_statement(f"{statement_prefix}in_case", tables=tables, condition=expression),
            read_only=True,
            keep=False,
        )
    except (
        psycopg.ProgrammingError,
        psycopg.DataError,
        psycopg.NotSupportedError,
        psycopg.errors.ProtocolViolation,
    ) as error:
        if error.sqlstate == "42501":
            raise
        cause = error.diag.message_primary or error
        fix = f"give {expected}"
        if isinstance(error, psycopg.errors.UndefinedColumn):
            for column in session.execute(compose_sql(t"SELECT * FROM {tables} LIMIT 0")).description or ():
                if column.name != column.name.lower() and column.name.lower() in re.split(r"\W", str(cause)):
                    fix = f'a name with capitals needs double quotes, so write "{column.name}"'
        raise InputError(f"{option} is not valid here ({cause}); {fix}.") from error
    return compose_sql(t"({expression})"), probe_result


def find_equality_columns(session: Session, table: Table, predicate: Composable) -> list[TableColumn]:
    """Return the columns that `predicate` requires to be equal in rows a and b: the keys of its hash join."""
    explain = SQL(
        "EXPLAIN (FORMAT YAML) WITH __t AS MATERIALIZED (TABLE {}) SELECT FROM __t a, __t b WHERE {}"
    )
    planner_settings = [
        "SET LOCAL enable_nestloop = off",
        "SET LOCAL enable_mergejoin = off",
        "SET LOCAL enable_hashjoin = on",
    ]
    results = session.execute_atomically(
        *planner_settings, explain.format(table.sql, predicate), read_only=True, keep=False
    )
    hash_condition = re.search(r'^ {4}Hash Cond: "([^\']*)"$', results[-1].fetchone()[0], re.MULTILINE)
    terms = hash_condition[1].replace('\\"', '"') if hash_condition else ""
    return [
        column
        for column in table.columns.values()
        for operand_format in ["({}.{})::text" if column.type == "varchar" else "{}.{}"]
        if any(
            f"({operand_format.format(first, name)} = {operand_format.format(second, name)})" in terms
            for first, second in ("ab", "ba")
            for name in (column.name, column.sql.as_string())
        )
    ]


def is_immutable(session: Session, columns: Composable, alias: Composable, condition: Composable) -> bool:
    """Return whether `condition` depends only on the row, not on the clock, settings, randomness or other tables.

    PostgreSQL allows exactly such expressions in a generated column, so this tries to create one in an empty
    table that is named `alias` and is LIKE the table `columns`.
    """
    if _CLOCK_LITERAL.search(condition.as_string()):
        return False
    try:
        session.execute_atomically(
            load_statement("rows.probe_generated_column", alias=alias, table=columns, condition=condition),
            keep=False,
        )
    except psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.errors.TooManyColumns:
        return False
    return True
