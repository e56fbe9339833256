"""SQL text: the named statements in sql/, the composition of fragments, and a tokenizer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.resources import files
from string.templatelib import Interpolation, Template
from typing import Any

from psycopg.sql import SQL, Composable, Composed, Identifier, Literal


def load_statement(name: str, /, **parts: Composable) -> Composed:
    """Return the statement `name`, as in "topic.statement", with its {slots} filled from `parts`.

    Values are bound later, as $1, $2 and so on.
    """
    topic, _, statement_name = name.partition(".")
    return _load_topic(topic)[statement_name].format(**parts)


def compose_sql(template: Template) -> Composed:
    """Render a template string as SQL that a raw cursor can run and that other fragments can embed.

    As in psycopg, `{name:i}` is an identifier and `{value:l}` is a literal. Unlike psycopg, which needs to be
    told the kind of each fragment, this embeds any `Composable` as it is. Every other value becomes a literal.
    """
    return Composed([SQL(part) if isinstance(part, str) else _compose_value(part) for part in template])


def _compose_value(interpolation: Interpolation[Any]) -> Composable:
    value = interpolation.value
    if isinstance(value, Composable):
        return value
    return Identifier(value) if interpolation.format_spec == "i" else Literal(value)


def join_with_commas(parts: Iterable[Composable]) -> Composed:
    """Join `parts` into a comma-separated list."""
    return SQL(", ").join(parts)


def build_column_definitions(types: Mapping[str, str]) -> Composed:
    """Build a list of names and types, as in CREATE TABLE and CREATE FUNCTION."""
    return join_with_commas(compose_sql(t"{name:i} {SQL(type_name)}") for name, type_name in types.items())


def join_with_and(conditions: Iterable[Composable]) -> Composable:
    """Build the conjunction of `conditions`, which is true if there are none."""
    parenthesized = [compose_sql(t"({condition})") for condition in conditions]
    return SQL(" AND ").join(parenthesized) if parenthesized else SQL("true")


@cache
def _load_topic(topic: str) -> dict[str, SQL]:
    """Parse sql/`topic`.sql into statements by name, without comment lines and final semicolons."""
    text = files("dbscan_db.sql").joinpath(f"{topic}.sql").read_text(encoding="utf-8")
    _, *sections = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    bodies = (
        re.sub(r"^\s*--.*\n", "", body, flags=re.MULTILINE).strip().rstrip(";") for body in sections[1::2]
    )
    return dict(zip(sections[::2], map(SQL, bodies), strict=True))


# Compiled on first use, since that takes milliseconds and every command imports this module.
_TOKEN_PATTERN = r"""(?P<comment>--[^\n\r]*|/\*)
    | [eE]'(?:[^'\\]++|\\.|'')*+' | '(?:[^']++|'')*+' | "(?:[^"]++|"")*+"
    | \$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$
    | \$\d+ | [\w\x80-\U0010ffff][\w$\x80-\U0010ffff]* | :: | (?:(?!--|/\*)[-+*/<>=~!@#%^&|`?])+ | \S"""
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")


def iter_tokens(text: str) -> Iterator[re.Match[str]]:
    """Yield the tokens of the SQL `text`, except comments."""
    offset, pattern = 0, re.compile(_TOKEN_PATTERN, re.VERBOSE | re.DOTALL)
    while token := pattern.search(text, offset):
        offset, depth = token.end(), int(token[0] == "/*")
        while depth and (delimiter := _COMMENT_DELIMITER.search(text, offset)):  # comments nest
            offset, depth = delimiter.end(), depth + (1 if delimiter[0] == "/*" else -1)
        if not token["comment"]:
            yield token


def strip_semicolon(query: str) -> str:
    """Remove trailing semicolons and the comments after them, so that `query` can be a subquery."""
    tokens = list(iter_tokens(query)) if ";" in query else []
    while tokens and tokens[-1][0] == ";":
        query = query[: tokens.pop().start()]
    return query.strip()
