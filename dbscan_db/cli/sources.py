"""The SOURCE argument, which names a file, a table or a query."""

from pathlib import Path

import click

from dbscan_db.cli.shell import add_options, combine_decorators, db_option, resolve_database
from dbscan_db.engine.request import get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.formats import block_imports
from dbscan_db.options import iter_declared_options
from dbscan_db.options.reading import ReadOptions
lazy from dbscan_db.postgis.statements import strip_semicolon
lazy from dbscan_db.sources import classify_source, has_file_suffix

READ_OPTIONS = {option.name: option for option in iter_declared_options(ReadOptions, "reading")}
reading_options = add_options(READ_OPTIONS.values())
file_options = add_options(
    option for name, option in READ_OPTIONS.items() if name not in get_declared_options()
)
"""The options for reading a file, without those that `cluster` has too."""
source_options = combine_decorators(
    click.argument(
        "source", required=False, help="A file in any format that load reads, or a table or view."
    ),
    click.option("--query", metavar="SQL", help="A SELECT, in place of SOURCE."),
    file_options,
    db_option,
)


def resolve_source(
    source: str | None, query: str | None, db: str | None, *, prefer_table: bool = False
) -> tuple[str | Path, str | None]:
    """Return the source that SOURCE or --query names, and its database, which is None for a file.

    With `prefer_table`, a name is a table unless there is such a file. No server is started for a file.
    No command makes a frame, so this also keeps pyarrow from importing pandas.
    """
    block_imports("pandas", "geopandas")
    if (source is None) == (query is None):
        raise InputError("Give either SOURCE, which is a file or a table, or --query.")
    if source is None:
        return f"({strip_semicolon(query or '')}\n)", resolve_database(db)
    may_be_file = has_file_suffix(source) or (db is None and Path(source).exists())
    if classify_source(source, "") == "file" or (may_be_file and not prefer_table):
        return Path(source), None
    return source, resolve_database(db)


def format_location(name: str, database: str) -> str:
    """Return `name`, followed by its `database` if it has one."""
    return f"{name} ({database})" if database else name
