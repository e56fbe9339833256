"""Declaration of options, and validation of their values."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, fields
from datetime import timedelta
from difflib import get_close_matches
from typing import Any, NamedTuple

lazy from sqlalchemy.dialects.postgresql.base import PGDialect
lazy from sqlalchemy.exc import CompileError

from dbscan_db.errors import InputError, format_flag


class Option(NamedTuple):
    """The declaration of an option, from which each interface builds its parameter."""

    name: str
    section: str
    """rows, neighborhood, density, clusters, output or execution. The first four decide the labels."""
    kind: type
    """What the value is stored as: str, int, float, bool, tuple for several names, or any object."""
    metavar: str | None
    help: str
    default: Any = None
    choices: tuple[str, ...] = ()
    columns: str | None = None
    """If it names columns to read, their kind: any, numeric, time or geometry."""
    database: bool = False
    """Whether it applies only to a run on a table."""
    methods: tuple[str, ...] = ()
    """The methods that declare it; empty for a general option."""
    least: int = 1
    """The minimum value of an integer option."""
    parse: Callable[[Any], Any] | None = None
    """Converts a provided value to its stored form, in place of the conversion for `kind`."""

    @property
    def flag(self) -> str:
        """The command-line flag."""
        return format_flag(self.name)


def declare_option(kind: type, metavar: str | None, help: str, default: Any = None, **attributes: Any) -> Any:
    """Return a dataclass field that declares an `Option`. `attributes` are further fields of `Option`."""
    default = False if kind is bool else default
    return field(default=default, metadata={"kind": kind, "metavar": metavar, "help": help, **attributes})


def iter_declared_options(options_class: type, section: str) -> Iterator[Option]:
    """Yield the options that the dataclass `options_class` declares, as members of `section`."""
    return (
        Option(declared_field.name, section, default=declared_field.default, **declared_field.metadata)
        for declared_field in fields(options_class)
        if declared_field.metadata
    )


def validate_options(declared: dict[str, Option], options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, in stored form. Raise `InputError` for a bad name or value."""
    for name in options.keys() - declared.keys():
        suggestions = get_close_matches(name.replace("samples", "points"), declared, 1) or declared
        raise InputError(f"There is no option {name}; try {', '.join(suggestions)}.")
    return {
        name: _coerce_value(declared[name], value) for name, value in options.items() if value is not None
    }


def _coerce_value(option: Option, value: Any) -> Any:
    """Convert `value` to the stored type of `option`, or raise `InputError`."""
    kind, name = option.kind, f"`{option.name}`"
    if option.parse:
        return option.parse(value)
    if kind is object:
        return value
    if kind is bool:
        if value not in (True, False):
            raise InputError(f"{name} cannot be {value!r}; give True or False.")
        return bool(value)
    if kind is int:
        is_valid = isinstance(value, numbers.Integral) and option.least <= int(value) < 2**53
        if not is_valid:
            raise InputError(f"{name} cannot be {value!r}; give a whole number, {option.least} or more.")
        return int(value)
    if kind is float:
        is_valid = isinstance(value, numbers.Number) and 1e-100 < float(str(value)) < 1e100
        if not is_valid:
            raise InputError(f"{name} cannot be {value!r}; give a finite number above 0.")
        return float(value)
    if kind is tuple:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",")]
        # An array or a pandas Index lists names; a Series holds values.
        is_sequence = isinstance(value, Sequence) or (
            getattr(value, "ndim", 0) == 1 and not hasattr(value, "iloc")
        )
        names = tuple(coerce_text(name, part) for part in (value if is_sequence else [value]))
        if len(set(names)) < len(names):
            raise InputError(f"{name} names a column twice; name each once.")
        return names
    if option.metavar == "SQL" and hasattr(value, "compile"):
        value = compile_expression(value)
    if option.choices:
        value = str(value).lower()
        if value not in option.choices:
            raise InputError(f"{name} must be one of {', '.join(option.choices)}, not {value!r}.")
    return coerce_text(name, value)


def compile_expression(expression: Any) -> str:
    """Compile a SQLAlchemy expression to SQL text with its parameters inlined."""
    try:
        return str(
            expression.compile(dialect=PGDialect(paramstyle="named"), compile_kwargs={"literal_binds": True})
        )
    except CompileError as error:
        raise InputError(
            f"SQLAlchemy cannot write this expression as text ({error}); give it as SQL."
        ) from error


def coerce_text(name: str, value: Any) -> str:
    """Convert `value` to a non-blank string. `name` is the option that an `InputError` shows."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if getattr(value, "ndim", 0):
        raise InputError(
            f"{name} cannot be a {type(value).__name__}; to use its values, put them in a column and give its name."
        )
    # SQLAlchemy columns and ORM attributes stand for their names.
    text = str(value if isinstance(value, str) else getattr(value, "name", value))
    if not text.strip() or "\0" in text:
        raise InputError(f"{name} cannot be {text!r}; give a value or leave it out.")
    return text
