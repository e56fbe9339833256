"""What all commands share: the database, --json, progress, and the conversion of errors to exit codes.

Command modules import the library lazily, so that --help stays fast.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from typing import Any

import click

from dbscan_db import progress
from dbscan_db.cli import terminal
from dbscan_db.engine.request import get_declared_options
from dbscan_db.errors import Error, InputError, format_with_flags
from dbscan_db.options import Option
lazy from dbscan_db.embedded import start

_LIBPQ_VARIABLES = ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGPASSWORD", "PGSERVICE")


@click.group(help="DBSCAN and GDBSCAN for tables in PostGIS.")
@click.version_option(package_name="dbscan_db", message="dbscan-db %(version)s", help="Print the version.")
def app() -> None:
    """Configure logging before any command runs."""
    logging.basicConfig(format="%(message)s", handlers=[terminal.MessageHandler()])
    progress.log.setLevel(logging.INFO)


class _Command(click.Command):
    """A command that rejects a repeated option, of which click would keep only the last value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Raise a usage error if a single-valued option occurs more than once in `args`."""
        *_, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                hint = ", with commas between the names" if "," in (parameter.metavar or "") else ""
                ctx.fail(f"{parameter.opts[0]} is given {count} times; give it once{hint}.")
        return super().parse_args(ctx, args)


def register_command(
    group: click.Group = app, name: str | None = None
) -> Callable[[Callable[..., None]], Any]:
    """Return a decorator that adds a function to `group` as a command.

    The command gets progress output, error handling, and a --json flag that is passed as `as_json`.
    """

    def register(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run_command(**arguments: Any) -> None:
            listener = (
                terminal.report_step_as_json if terminal.JSON_MESSAGES else terminal.ProgressBars().track_step
            )
            try:
                with terminal.enforce_interrupt_timeout(), progress.use_listener(listener):
                    function(**arguments)
            except Error as error:
                terminal.print_error(str(error))
                raise SystemExit(error.exit_code) from None
            except MemoryError:
                terminal.print_error("This machine ran out of memory; free some, or work on fewer rows.")
                raise SystemExit(1) from None
            except KeyboardInterrupt:
                terminal.print_message("error", terminal.INTERRUPTED_MESSAGE)
                raise SystemExit(130) from None

        command = group.command(name or function.__name__, cls=_Command)(run_command)
        return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(command)

    return register


def resolve_database(db: str | None, *, embedded: bool = True) -> str:
    """Return the connection string from `db`, DBSCAN_DB_URL, the PG* variables or the embedded server.

    With `embedded` false, raise InputError instead of starting that server.
    """
    if url := db or os.environ.get("DBSCAN_DB_URL"):
        return url
    if db is not None:
        raise InputError("--db is empty; give a URL or leave the option out.")
    if any(os.environ.get(name) for name in _LIBPQ_VARIABLES):
        return ""
    if not embedded:
        raise InputError("No database was named; give --db, or set DBSCAN_DB_URL or the PG* variables.")
    return start()


def print_result(as_json: bool, payload: Any, text: str) -> None:
    """Print `payload` as JSON if `as_json` is set, and `text` otherwise."""
    if isinstance(payload, dict):
        message_keys = payload.keys() & {"warnings", "notes"}
        payload = payload | {name: [*map(terminal.format_message, payload[name])] for name in message_keys}
    print(json.dumps(payload, default=str) if as_json else text)


Decorator = Callable[[Any], Any]

table_argument = click.argument("table", help="A table or view, as name or schema.name.")
db_option = click.option(
    "--db", metavar="URL", help="By default DBSCAN_DB_URL, then PG*, then the embedded server."
)


def declare_flag(name: str, help: str) -> Decorator:
    """Return a decorator that adds the boolean option `name`."""
    return click.option(name, is_flag=True, help=help)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that equals `decorators` stacked in this order."""
    return lambda function: reduce(
        lambda decorated, decorate: decorate(decorated), reversed(decorators), function
    )


def add_request_options(*names: str, without: tuple[str, ...] = ()) -> Decorator:
    """Return a decorator that adds the options or sections in `names` (by default all), except `without`."""
    return add_options(
        option
        for option in get_declared_options().values()
        if (not names or option.section in names or option.name in names) and option.name not in without
    )


def add_options(options: Iterable[Option]) -> Decorator:
    """Return a decorator that adds `options` to a command. An omitted option is passed as None."""
    return combine_decorators(
        *(
            click.option(
                option.flag,
                option.name,
                type=str if option.kind in (tuple, object) else option.kind,
                is_flag=option.kind is bool or None,
                multiple=option.metavar == "NAME=SQL",
                default=None,
                callback=lambda context, parameter, value: None if value == () else value,
                metavar=option.metavar,
                help=format_with_flags(option.help),
            )
            for option in options
        )
    )
