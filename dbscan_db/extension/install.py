"""The extension's files: the SQL script, generated from the functions' declarations, and its installation."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
lazy import pwd

from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.errors import InputError
from dbscan_db.extension.functions import FUNCTIONS, SqlFunction, get_package_version
from dbscan_db.extension.messages import get_argument_name
from dbscan_db.postgis.connect.session import check_server_version
from dbscan_db.postgis.statements import (
    build_column_definitions,
    compose_sql,
    join_with_commas,
    load_statement,
)
from dbscan_db.progress import track_step

_PSQL_GUARD = '\\echo Use "CREATE EXTENSION dbscan_db CASCADE" to load this file. \\quit\n\n'
_POSITIONAL = ("eps", "min_points")
# SQL does not convert a number to text, and these options take either, as in eps => 0.5 and eps => '150m'.
_NUMBER_OR_TEXT = {"eps": "anycompatible", "noise": "anycompatible"}
_RELAY_FILENAME = "dbscan_db_relay.py"
# After pg_upgrade, a database can be at a version whose files were never installed on the new server.
_RELEASED_VERSIONS = {"0.2.0"}
# The backend's variables, such as PROJ_DATA, describe the server's own libraries.
_ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C.UTF-8", "PROJ_NETWORK": "OFF", "OPENBLAS_NUM_THREADS": "1"}


class _Parameter(NamedTuple):
    """One parameter of a SQL function's overload."""

    name: str
    type: str
    required: bool = False
    positional_only: bool = False
    conversion: str = ""
    """SQL that follows the argument where it is passed to the child."""

    @property
    def declared_name(self) -> str:
        """The name in CREATE FUNCTION, which is empty for a positional-only parameter."""
        return "" if self.positional_only else self.name

    @property
    def definition(self) -> Composable:
        """The name, type and default, as CREATE FUNCTION lists them."""
        name = SQL("") if self.positional_only else Identifier(self.name)
        default = "NULL::pg_catalog.text" if self.type == "anycompatible" else "NULL"
        return SQL("{} {}").format(
            name, SQL(self.type if self.required else f"{self.type} DEFAULT {default}")
        )


def generate_script(*, old_version: str | None = None) -> str:
    """Generate the script that creates the extension, or the one that updates it from `old_version`."""
    overloads = [
        (function, parameters)
        for function in FUNCTIONS.values()
        for parameters in _generate_overloads(function)
    ]
    settings = load_statement("extension.fixed_settings")
    parts: list[Composable] = [
        load_statement("extension.create_relay_functions", settings=settings),
        *(_build_create_function(*overload) for overload in overloads),
    ]
    if old_version:
        removal = load_statement(
            "extension.drop_changed_functions",
            kept=Literal([_format_signature(*overload) for overload in overloads]),
            suffix=Literal("_" + old_version.replace(".", "_")),
            settings=Literal(settings.as_string()),
        )
        parts.insert(0, removal)
    return _PSQL_GUARD + "".join(f"{part.as_string()};\n\n" for part in parts)


def _generate_overloads(function: SqlFunction) -> Iterator[list[_Parameter]]:
    """Yield the parameters of each overload. Each takes (source, eps, min_points) by position."""
    options = {
        get_argument_name(name): _Parameter(get_argument_name(name), _NUMBER_OR_TEXT.get(name, kind))
        for name, kind in function.parameters.items()
    }
    leading = [options.pop(name) for name in _POSITIONAL if name in options]
    source = _Parameter(function.source_argument, "text", required=True)
    if not function.keyed:
        yield [source, *leading, *options.values()]
        return

    # PostgreSQL prefers text and double precision to other types. A call that fits an overload both with and
    # without key_type therefore resolves to one of these, since the others take the source as character.
    for eps in (_Parameter("eps", "text"), _Parameter("eps", "double precision", required=True)):
        yield [source, eps, *leading[1:], *options.values()]
    # Some drivers bind every value without a type, and PostgreSQL then considers only text parameters.
    eps = _Parameter("eps", "text", required=True, positional_only=True)
    yield [source, eps, eps._replace(name="min_points", conversion="::bigint"), *options.values()]

    # A result cannot take its type from a defaulted argument, so key_type is required, and so is each parameter
    # before it. Those have no names, which leaves a call that names them only one candidate.
    for count in range(len(leading) + 1):
        unnamed = [parameter._replace(required=True, positional_only=True) for parameter in leading[:count]]
        # PostgreSQL types an anyelement result by the argument's position in the call, whatever its name.
        # The usual key types have their own overloads, so that they can be named anywhere.
        for key_type in ("uuid", "text", "anyelement"):
            key = _Parameter("key_type", key_type, required=True, conversion=" IS NULL")
            yield [source._replace(type="character"), *unnamed, key, *leading[count:], *options.values()]


def _format_signature(function: SqlFunction, parameters: list[_Parameter]) -> str:
    """Format the function's name, argument names and argument types as extension.drop_changed_functions does."""
    names = [parameter.declared_name for parameter in parameters]
    return " ".join([function.name, *names, *function.columns, _format_types(parameters)])


def _format_types(parameters: list[_Parameter]) -> str:
    return ", ".join(parameter.type for parameter in parameters)


def _build_create_function(function: SqlFunction, parameters: list[_Parameter]) -> Composable:
    """Build the CREATE FUNCTION and COMMENT statements for one overload."""
    columns = dict(function.columns)
    key_type = next((parameter.type for parameter in parameters if parameter.name == "key_type"), None)
    arguments = join_with_commas(
        SQL("{} AS {}").format(SQL(f"${number}{parameter.conversion}"), Identifier(parameter.name))
        for number, parameter in enumerate(parameters, 1)
    )
    as_json = load_statement("extension.arguments_json", arguments=arguments)
    # Several unnests in a select list run in step, and need no tuple store each as they would in FROM.
    values = [
        f"pg_catalog.unnest(r[{k}]::{_qualify_type(kind)}[])" for k, kind in enumerate(columns.values(), 1)
    ]
    if key_type:
        values[0], columns["id"] = "pg_catalog.unnest(r[1]::pg_catalog.text[])::%s", key_type
    select = load_statement(
        "extension.select_call_result",
        values=SQL(", ".join(values) or "r[1]::pg_catalog.jsonb"),
        name=Literal(function.name),
        arguments=SQL("$1") if key_type else as_json,
    )
    if key_type:
        select = load_statement(
            "extension.key_type_body", select=Literal(select.as_string()), arguments=as_json
        )
    return load_statement(
        "extension.create_function",
        name=SQL(function.name),
        parameters=join_with_commas(parameter.definition for parameter in parameters),
        types=SQL(_format_types(parameters)),
        result=compose_sql(t"TABLE ({build_column_definitions(columns)})") if columns else SQL("jsonb"),
        language=SQL("plpgsql" if key_type else "sql"),
        settings=load_statement("extension.fixed_settings"),
        body=select,
        comment=Literal(function.comment),
    )


def _qualify_type(type_name: str) -> str:
    """Qualify `type_name` with pg_catalog, unless it is a SQL keyword, which takes no schema and cannot be shadowed."""
    return type_name if type_name in ("bigint", "boolean", "double precision") else f"pg_catalog.{type_name}"


def install(pg_config: str | os.PathLike[str] = "pg_config") -> Path:
    """Install the extension's files for the server of `pg_config`, and return their directory.

    Raise InputError if PL/Python or PostGIS is missing, or if the server's user cannot run this Python.
    """
    directory, major = _query_pg_config(pg_config)
    check_server_version(int(major), None)
    for control, package in ("plpython3u", f"plpython3-{major}"), ("postgis", f"{major}-postgis-3"):
        if not (directory / f"{control}.control").exists():
            raise InputError(
                f"This PostgreSQL has no {control} in {directory}; install it, on Debian as postgresql-{package}."
            )
    if problem := find_access_problem(_get_server_account()):
        raise InputError(f"{problem}, and run this from there.")
    with _translate_write_errors(directory):
        write_extension_files(directory)
    precompile()
    return directory


def precompile(*, only_points: bool = False) -> None:
    """Compile the numba kernels in the environment that calls will have."""
    command = [
        sys.executable,
        "-I",
        "-m",
        "dbscan_db.extension.precompile",
        *(["points"] if only_points else []),
    ]
    with track_step("Compiling"):
        subprocess.run(command, env=_ENVIRONMENT, umask=0o022, check=True)


def uninstall(pg_config: str | os.PathLike[str] = "pg_config") -> list[Path]:
    """Remove the extension's files and return their paths. Databases can still drop the extension."""
    directory, _ = _query_pg_config(pg_config)
    paths = sorted(
        [
            *directory.glob("dbscan_db--*.sql"),
            *directory.glob("dbscan_db.control"),
            *directory.glob(_RELAY_FILENAME),
        ]
    )
    with _translate_write_errors(directory):
        for path in paths:
            path.unlink()
    return paths


def write_extension_files(directory: Path) -> bool:
    """Write the files, with an update script from each earlier version. Return whether any changed."""
    version = get_package_version()
    relay = files("dbscan_db.extension").joinpath("relay.py").read_text("utf-8")
    command = [sys.executable, "-I", "-m", "dbscan_db.extension.child"]
    control = files("dbscan_db.sql").joinpath("dbscan_db.control").read_text("utf-8")
    existing_scripts = set(directory.glob("dbscan_db--*.sql"))
    old_versions = (_RELEASED_VERSIONS | {path.stem.split("--")[1] for path in existing_scripts}) - {version}
    contents = {
        _RELAY_FILENAME: f"{relay}\n\nCOMMAND = {command!a}\nENVIRONMENT = {_ENVIRONMENT!a}\n",
        f"dbscan_db--{version}.sql": generate_script(),
        **{f"dbscan_db--{old}--{version}.sql": generate_script(old_version=old) for old in old_versions},
        "dbscan_db.control": control.format(
            version=version, relay=quote(os.fsencode(directory / _RELAY_FILENAME))
        ),
    }
    changed = False
    for name, text in contents.items():
        path, draft = directory / name, directory / f"{name}.draft"
        if not path.exists() or path.read_text("utf-8") != text:
            draft.write_text(text, "utf-8")
            draft.chmod(0o644)
            draft.replace(path)  # a running backend never reads half a file
            changed = True
    for path in existing_scripts - {directory / name for name in contents}:
        path.unlink()
    return changed


def find_access_problem(account: dict[str, Any]) -> str | None:
    """Return why `account` (keywords of subprocess.run) cannot import this package, with the fix, or None."""
    command = [sys.executable, "-I", "-c", "import dbscan_db.extension.child"]
    try:
        process = subprocess.run(
            command, env=_ENVIRONMENT, cwd="/", capture_output=True, text=True, **account
        )
        if not process.returncode:
            return None
        cause = (process.stderr.splitlines() or ["no message"])[-1]
    except OSError as error:
        cause = f"{error.strerror}: {sys.executable}, from {sys.base_prefix}"
    return (
        f"The server's user{' ' + account['user'] if account else ''} cannot run dbscan_db with this Python ({cause}); "
        "install dbscan_db where it can, as in a venv /opt/dbscan_db whose Python is outside any home directory"
    )


def _query_pg_config(pg_config: str | os.PathLike[str]) -> tuple[Path, str]:
    """Return the server's extension directory and major version."""
    if os.name != "posix":
        raise InputError("The extension does not run on Windows; use the dbscan-db command, or a worker.")
    fix = "run this on the database's machine, and name its pg_config with `pg_config`."
    if not (program := shutil.which(pg_config)):
        raise InputError(f"There is no program {pg_config}; {fix}")
    process = subprocess.run([program, "--sharedir", "--version"], capture_output=True, text=True)
    if not (match := re.fullmatch(r"(/.+)\nPostgreSQL (\d+).*\n", process.stdout)):
        raise InputError(f"{program} names no PostgreSQL server; {fix}")
    return Path(match[1], "extension"), match[2]


def _get_server_account() -> dict[str, Any]:
    """Return the subprocess.run keywords for the server's account.

    Only root can switch accounts. Any other user who can write the server's directories also runs the server.
    """
    if os.geteuid():
        return {}
    accounts = {entry.pw_name: entry for entry in pwd.getpwall()}
    name = "postgres" if "postgres" in accounts else "nobody"
    group = accounts[name].pw_gid
    return {"user": name, "group": group, "extra_groups": os.getgrouplist(name, group)}


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{directory} cannot be written ({error.strerror}); run this as root.") from error
