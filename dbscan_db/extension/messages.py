"""Errors and warnings as SQL shows them: options spelled as arguments, a SQLSTATE, and the fix as the HINT."""

import re

from dbscan_db.errors import BusyError, Error, InputError, format_option_names

RENAMED_OPTIONS = {"where": "where_sql", "time": "time_column", "column": "column_name", "into": "into_table"}
"""The argument names of the options whose names are SQL keywords."""

_SQLSTATE_PATTERNS = {
    "There is no table": "42P01",
    "has no column": "42703",
    "add key_type": "42804",
    "Only the owner|not let this role": "42501",
    "`memory`": "53200",
}
_FIX_SEPARATOR = re.compile(r"; (?![^()]*\))")  # the first semicolon outside parentheses


def get_argument_name(option: str) -> str:
    """Return the name of the SQL argument for `option`."""
    return RENAMED_OPTIONS.get(option, option)


def format_for_sql(text: str) -> str:
    """Rewrite the backticked options in `text` as SQL's named arguments."""

    def format_option(name: str, value: str | None) -> str:
        return get_argument_name(name) + (
            f" => {value.lower() if value == 'True' else value}" if value else ""
        )

    return format_option_names(text.replace(" and `db`", "").replace("` `", "`, `"), format_option)


def build_error_fields(message: str, sqlstate: str) -> list[str]:
    """Split `message` into the SQLSTATE, the cause, and the fix if it has one."""
    cause, *fixes = _FIX_SEPARATOR.split(format_for_sql(message), 1)
    return [sqlstate, cause, *(fix[:1].upper() + fix[1:] for fix in fixes)]


def get_sqlstate(error: Error) -> str:
    """Return the SQLSTATE of the server error behind `error`, or else PostgreSQL's code for that kind of error."""
    if state := getattr(error.__cause__, "sqlstate", None):
        return str(state)
    if isinstance(error, BusyError):
        return "55P03"
    default_state = "22023" if isinstance(error, InputError) else "55000"
    return next(
        (state for pattern, state in _SQLSTATE_PATTERNS.items() if re.search(pattern, str(error))),
        default_state,
    )
