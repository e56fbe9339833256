"""Exceptions. Each message states the cause and the fix.

Messages, warnings and help texts name an option as Python does, in backticks: `min_points`, or with a value,
`eps='150m'`. Every other interface converts them with `format_option_names`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_OPTION_PATTERN = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]+))?`")

pending_cleanup_messages: list[str] = []
"""One message for each run in progress that has committed a column but no labels. A forced exit prints them."""


def format_option_names(text: str, format_option: Callable[[str, str | None], str]) -> str:
    """Replace each backticked option in `text` with `format_option(name, value)`.

    `value` is a Python literal, or None if the text gives only the name.
    """
    return _OPTION_PATTERN.sub(lambda match: format_option(match[1], match[2]), text)


def format_flag(name: str, value: str | None = None) -> str:
    """Return the command-line flag of the option `name`, followed by `value` if it takes one."""
    flag = "--3d" if name == "three_d" else "--" + name.replace("_", "-")
    return flag if value in (None, "True") else flag + " " + str(value).strip("'")


def format_with_flags(text: str) -> str:
    """Replace each backticked option in `text` with its command-line flag."""
    return format_option_names(text, format_flag)


class Error(Exception):
    """The root of every error that dbscan_db raises."""

    exit_code = 1


class InputError(Error, ValueError):
    """An argument or the data is invalid. Nothing was changed."""

    exit_code = 2


class BusyError(Error):
    """Another run holds the lock on this output."""

    exit_code = 3


class IncompleteError(Error):
    """The labels were published, except for a few rows that other sessions kept locked."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to an `InputError` that says to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}; install the extra by running "
            f'pip install ".[{extra}]" in a clone of dbscan_db.'
        ) from error
