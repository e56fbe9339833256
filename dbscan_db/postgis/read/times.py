"""The `time` of a table's rows as SQL: a date or timestamp column, ISO 8601 text, or several columns of parts."""

from typing import Any, NamedTuple

from psycopg.sql import SQL, Composable, Literal

from dbscan_db import units
from dbscan_db.errors import InputError
from dbscan_db.options.sections import NeighborhoodOptions
from dbscan_db.postgis.catalog import NUMERIC_TYPES, TIME_TYPES, Table, TableColumn
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import find_column
from dbscan_db.postgis.statements import compose_sql, join_with_and, load_statement

_TEXT_TYPES = ("text", "varchar", "bpchar", "citext")
_PART_TYPES = (*NUMERIC_TYPES, *_TEXT_TYPES)
_PART_NAMES = ("year", "month", "day", "hour", "minute", "second")
_TEXT_EXAMPLES = {
    "date": "2025-01-31 or 2025-01",
    "timestamp": "2025-01-31 14:05",
    "timestamptz": "2025-01-31 14:05+01:00, since other rows have a UTC offset",
}


class TimeSpec(NamedTuple):
    """The columns of `time`, and the SQL that combines them."""

    columns: list[TableColumn]
    type: str
    """One of `TIME_TYPES`."""
    value: Composable
    """An expression of that type. It is NULL if the row's values are impossible, such as February 30."""
    expected_format: str | None = None
    """A description of valid values, for errors. None for a date or timestamp column, which has no others."""

    @property
    def declared(self) -> str:
        """The SQL type of a column that stores such times."""
        if not self.expected_format:
            return self.columns[0].declared
        return {
            "date": "date",
            "timestamp": "timestamp without time zone",
            "timestamptz": "timestamp with time zone",
        }[self.type]

    def build_usable_condition(self) -> Composable:
        """Build the condition that no column is NULL, blank, NaN or an infinite time."""
        return join_with_and(map(_build_presence_condition, self.columns))


def resolve_time(session: Session, table: Table, options: NeighborhoodOptions, where: Composable) -> TimeSpec:
    """Bind `options.time` to the columns of `table`. Raise `InputError` if they or `time_eps` do not fit."""
    assert options.time
    names = [options.time] if find_column(options.time, table.columns) else list(options.time_columns)
    first = table.get_column("`time`", names[0]) if find_column(names[0], table.columns) else None
    if len(names) > len(_PART_NAMES):
        raise InputError(
            f"`time` names {len(names)} columns; give one, DATE,TIME or YEAR,MONTH,DAY[,HOUR,MINUTE,SECOND]."
        )
    if len(names) == 1 and first and first.type in _TEXT_TYPES:
        time = _resolve_text(session, table, first, where)
    elif len(names) == 1:
        column = table.get_column("`time`", names[0], TIME_TYPES, "date or timestamp")
        time = TimeSpec([column], column.type, column.sql)
    elif len(names) == 2 and not (first and first.type in NUMERIC_TYPES):
        time = _resolve_date_and_time(table, *names)
    else:
        time = _resolve_parts(table, names)
    if time.type == "date":
        units.check_time_eps_for_dates(options.time_eps, ",".join(map(str, time.columns)))
    return time


def upgrade_time_eps(stored_options: dict[str, Any], table: Table) -> dict[str, Any]:
    """Return `stored_options` with a `time_eps` that is valid for `table` and has the same effect.

    On a date column, releases up to 0.2 accepted a part of a day and ignored it.
    """
    time, time_eps = stored_options.get("time"), stored_options.get("time_eps")
    name = find_column(time, table.columns) if time and time_eps else None
    if name is None or table.columns[name].type != "date":
        return stored_options
    return stored_options | {"time_eps": units.round_down_to_days(stored_options["time_eps"])}


def _resolve_text(session: Session, table: Table, column: TableColumn, where: Composable) -> TimeSpec:
    """Read `column` as ISO 8601, with the most specific type among the rows that satisfy `where`."""
    text = _build_text(column)
    with session.open_savepoint(read_only=True):
        (time_type,) = session.fetch_one(
            load_statement("time.infer_type", value=text, table=table.sql, where=where)
        )
    if time_type == "date":
        value = _parse_date(text)
    else:
        date = _parse_date(compose_sql(t"left({text}, 10)"))
        value = load_statement(f"time.{time_type}_from_text", value=text, date=date)
    return TimeSpec([column], time_type, value, f"text such as {_TEXT_EXAMPLES[time_type]}")


def _resolve_date_and_time(table: Table, date_name: str, time_name: str) -> TimeSpec:
    date_column = table.get_column("`time`", date_name, ("date", "timestamp", *_TEXT_TYPES), "date")
    time_column = table.get_column("`time`", time_name, ("time", *_PART_TYPES), "time of day")
    date: Composable = compose_sql(t"{date_column.sql}::date")
    if date_column.type in _TEXT_TYPES:
        date = _parse_date(_build_text(date_column))
    time: Composable = time_column.sql
    if time_column.type != "time":
        hhmm = _parse_number(time_column, "integer")
        time = load_statement(
            "time.time_from_parts",
            hour=compose_sql(t"{hhmm} / 100"),
            minute=compose_sql(t"mod({hhmm}, 100)"),
            second=SQL("0"),
        )
    if time_column.type in _TEXT_TYPES:
        time = load_statement("time.time_from_text", value=_build_text(time_column), hhmm=time)
    return TimeSpec(
        [date_column, time_column],
        "timestamp",
        compose_sql(t"({date} + {time})"),
        "a date such as 2025-01-31 and a time of day such as 14:05 or 1405",
    )


def _resolve_parts(table: Table, names: list[str]) -> TimeSpec:
    """Combine a year, a month and optionally the further `_PART_NAMES`, in that order."""
    columns = [table.get_column("`time`", name, _PART_TYPES, "numeric") for name in names]
    parts: dict[str, Composable] = {"day": SQL("1"), "minute": SQL("0"), "second": SQL("0")}
    for part, column in zip(_PART_NAMES, columns, strict=False):
        parts[part] = _parse_number(column, "seconds" if part == "second" else "integer")
    date = load_statement("time.date_from_parts", **parts)
    expected_format = f"the {', '.join(_PART_NAMES[: len(names)])}, in this order"
    if "hour" not in parts:
        return TimeSpec(columns, "date", date, expected_format)
    time = load_statement("time.time_from_parts", **parts)
    return TimeSpec(columns, "timestamp", compose_sql(t"({date} + {time})"), expected_format)


def _build_text(column: TableColumn) -> Composable:
    return load_statement("time.text", column=column.sql)


def _parse_number(column: TableColumn, kind: str) -> Composable:
    """Build the value of a numeric or text `column` as `kind`, which is "integer" or "seconds"."""
    if column.type in _TEXT_TYPES:
        return load_statement(f"time.{kind}_from_text", value=_build_text(column))
    return load_statement(f"time.{kind}_from_number", value=column.sql)


def _parse_date(text: Composable) -> Composable:
    """Build the date that `text` gives as 2025-01-31, or as 2025-01 for the first day of a month."""
    fields = {
        part: load_statement("time.date_field", value=text, position=Literal(position))
        for position, part in enumerate(_PART_NAMES[:3], 1)
    }
    date = load_statement("time.date_from_parts", **fields)
    return load_statement("time.date_from_text", value=text, date=date)


def _build_presence_condition(column: TableColumn) -> Composable:
    if column.type in TIME_TYPES:
        return compose_sql(t"isfinite({column.sql})")
    if column.type in _TEXT_TYPES:
        return compose_sql(t"{_build_text(column)} <> ''")
    if column.type in ("float4", "float8", "numeric"):
        return compose_sql(t"{column.sql} <> 'NaN'")
    return compose_sql(t"{column.sql} IS NOT NULL")
