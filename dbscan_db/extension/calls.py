"""Handling of one call from SQL: its arguments, the server's limits, the caller's search path, and its outcome."""

import json
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from psycopg.sql import Identifier

from dbscan_db import units
from dbscan_db.engine import memory
from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import Error, InputError
from dbscan_db.extension.functions import FUNCTIONS, SqlFunction, get_package_version
from dbscan_db.extension.messages import build_error_fields, get_argument_name, get_sqlstate
from dbscan_db.extension.spi import ShadowedNames, SpiTransport
from dbscan_db.options.declaration import validate_options
from dbscan_db.options.sections import OutputOptions
from dbscan_db.postgis.connect.database import translate_errors
from dbscan_db.postgis.connect.executor import StatementExecutor
from dbscan_db.postgis.statements import join_with_commas, load_statement, strip_semicolon
lazy from dbscan_db.extension.child import Backend

DEFAULT_LIMITS = {"max_memory": "2GB", "max_workers": "4", "idle_timeout": "60s"}
"""The defaults of the settings dbscan_db.*."""
_RAISE_LIMIT_HINT = "a superuser can raise the limit, as in: ALTER DATABASE {} SET dbscan_db.{} = '{}'"
_SET_SEARCH_PATH = "SELECT pg_catalog.set_config('search_path', $1, true)"


class _SqlStateError(Error):
    """An error with an explicit SQLSTATE."""

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


def handle_call(backend: Backend, name: str, arguments: str) -> tuple[str, Any]:
    """Run the SQL function `name` with JSON `arguments`. Return ("done", rows) or ("error", error fields)."""
    try:
        with translate_errors():
            return "done", _run_function(backend, name, json.loads(arguments))
    except Error as error:
        return "error", build_error_fields(
            str(error), error.state if isinstance(error, _SqlStateError) else get_sqlstate(error)
        )
    except MemoryError:
        return "error", build_error_fields(
            "The server's machine ran out of memory; cluster fewer rows.", "53200"
        )
    except Exception as error:
        traceback.print_exc()
        return "error", build_error_fields(
            f"dbscan_db failed ({error!r}); the server's log has the details.", "XX000"
        )


def _run_function(backend: Backend, name: str, arguments: Any) -> list[list[str]]:
    """Check the extension's version and the arguments, and run the function within the server's limits."""
    spi = SpiTransport(backend.run_statements)
    with _prepare_call(spi) as (setup, database):
        if setup.version != get_package_version():
            raise _SqlStateError(
                f"The extension is at version {setup.version}, but its Python package is at {get_package_version()}; "
                "run dbscan-db extension install on the server (or restart the embedded one), "
                "and then ALTER EXTENSION dbscan_db UPDATE.",
                "55000",
            )
        function, source, options = _validate_call(name, arguments)
        texts = [strip_semicolon(value) for value in (source, *options.values()) if isinstance(value, str)]
        if "aggregate" in options:  # each goes into a statement without its name
            aggregate = validate_options(get_declared_options(), {"aggregate": options["aggregate"]})
            texts += [sql for _, sql in OutputOptions(**aggregate).aggregates]
        spi.shadows = ShadowedNames(setup.functions, setup.types, setup.operators, texts)

        stored_limits = dict(setting.removeprefix("dbscan_db.").split("=", 1) for setting in setup.settings)
        limits = DEFAULT_LIMITS | stored_limits
        backend.idle_seconds = _parse_idle_timeout(limits["idle_timeout"])
        max_bytes, memory_message = _apply_limits(options, limits, database)
        timeout = options.pop("timeout", None)
        seconds = math.inf if timeout is None else units.parse_duration("`timeout`", timeout).total_seconds()
        timeout_message = f"The call passed its `timeout` of {timeout} and was undone; allow it more time."
        with backend.enforce_limits(
            max_bytes,
            build_error_fields(memory_message, "53200"),
            seconds,
            build_error_fields(timeout_message, "57014"),
        ):
            try:
                return list(function.run(spi, source, **options))
            except InputError as error:
                # The call already had the server's limit, so a larger `memory` is no fix.
                if get_sqlstate(error) == "53200" and not arguments.get("memory"):
                    raise _SqlStateError(
                        str(error).partition("; ")[0] + memory_message[memory_message.index("; ") :], "53200"
                    ) from None
                raise


@contextmanager
def _prepare_call(spi: SpiTransport) -> Iterator[tuple[Any, str]]:
    """Yield the call's setup row and the quoted database name, with pg_catalog first on the search path.

    The path is restored on exit. After a failure, the rollback restores it.
    """
    executor = StatementExecutor(spi)
    caller = executor.fetch_one(load_statement("extension.select_caller"))
    spi.name = f"{caller.role}@{caller.database}"
    spi.unicode = caller.encoding in ("UTF8", "SQL_ASCII")
    parts = {name: load_statement(f"extension.{name}") for name in ("search_path_oids", "not_in_extension")}
    _, setup = executor.execute_atomically(
        "SET LOCAL search_path = pg_catalog, pg_temp",
        (load_statement("extension.select_call_setup", **parts), [caller.schemas]),
        keep=False,
    )
    reorder = "pg_catalog" in caller.schemas[1:]
    if reorder:
        other_schemas = join_with_commas(
            Identifier(schema) for schema in caller.schemas if schema != "pg_catalog"
        )
        executor.execute(_SET_SEARCH_PATH, [other_schemas.as_string()])
    yield setup.fetchone(), Identifier(caller.database).as_string()
    if reorder:
        executor.execute(_SET_SEARCH_PATH, [caller.search_path])


def _validate_call(name: str, arguments: Any) -> tuple[SqlFunction, str, dict[str, Any]]:
    """Return the function, its source and its options. Any role can call the relay, so undeclared arguments fail."""
    if name not in FUNCTIONS or not isinstance(arguments, dict):
        raise InputError(
            f"dbscan_db has no function {name!r} with these arguments; use a function such as dbscan_labels."
        )
    function = FUNCTIONS[name]
    provided = {name: value for name, value in arguments.items() if value is not None}
    if not isinstance(source := provided.pop(function.source_argument, None), str):
        raise InputError(f"{function.source_argument} cannot be NULL; give it as the first argument.")
    if provided.get("key_type") is False:  # the SQL function passes `key_type IS NULL`
        raise InputError(
            f"The arguments of {name} do not fit (query, eps, min_points), or key_type is not NULL; "
            "give eps as text or a number, min_points as an integer, and a key's type as in key_type => NULL::uuid."
        )
    options = {
        get_argument_name(option): option
        for option in [*function.parameters, *(["key_type"] if function.keyed else [])]
    }
    if unknown := provided.keys() - options.keys():
        raise InputError(f"{name} has no argument {min(unknown)}; leave it out.")
    return function, source, {options[name]: value for name, value in provided.items()}


def _parse_idle_timeout(setting: str) -> float:
    """Return the timeout in seconds. As in PostgreSQL's own settings, the unit is optional."""
    duration = f"{setting}s" if setting[-1:].isdecimal() else setting
    return units.parse_duration("dbscan_db.idle_timeout", duration).total_seconds()


def _apply_limits(options: dict[str, Any], limits: dict[str, str], database: str) -> tuple[int, str]:
    """Check `workers` and `memory` in `options` against `limits`, and fill in their defaults.

    Return the memory limit in bytes, and the message for exceeding it.
    """
    if not limits["max_workers"].isdecimal() or not (max_workers := int(limits["max_workers"])):
        raise InputError(
            f"dbscan_db.max_workers is {limits['max_workers']!r}, which is not a number of threads; "
            "have a superuser set it to 1 or more."
        )
    execution = Request.from_options(workers=options.get("workers"), memory=options.get("memory")).execution
    if (execution.workers or 0) > max_workers:
        fix = _RAISE_LIMIT_HINT.format(database, "max_workers", execution.workers)
        raise _SqlStateError(f"`workers` is over this server's limit of {max_workers}; {fix}", "53400")
    max_bytes = units.parse_size("dbscan_db.max_memory", limits["max_memory"])
    if (execution.memory_limit or 0) > max_bytes:
        fix = _RAISE_LIMIT_HINT.format(database, "max_memory", execution.memory)
        raise _SqlStateError(
            f"`memory` is over this server's limit of {limits['max_memory']}; {fix}", "53400"
        )
    options["workers"] = execution.workers or min(max_workers, ThreadPool().count)
    options["memory"] = execution.memory or memory.format_size(
        max(min(max_bytes, memory.get_available_memory()), memory.MIN_LIMIT_BYTES)
    )
    fix = _RAISE_LIMIT_HINT.format(database, "max_memory", memory.format_size(2 * max_bytes))
    return (
        max_bytes,
        f"This call needs more than the {limits['max_memory']} of memory allowed; cluster fewer rows, or {fix}",
    )
