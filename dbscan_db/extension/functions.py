"""The SQL functions. Each wraps a library call and is declared with `@declare_function`; `install.py` writes its SQL."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from psycopg import errors

from dbscan_db.analysis.hotspots import options as hotspot_options
from dbscan_db.engine.ids import ROLES
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.extension import spi
from dbscan_db.extension.messages import format_for_sql
from dbscan_db.extension.query import label_query
from dbscan_db.extension.spi import SpiTransport, format_array_literal
from dbscan_db.options import Option
from dbscan_db.postgis.connect.executor import StatementExecutor
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import TableName, find_table
from dbscan_db.postgis.read.query import is_query
from dbscan_db.postgis.statements import load_statement
from dbscan_db.progress import log
lazy from dbscan_db.api.explore import suggest
lazy from dbscan_db.api.labeling import cluster
lazy from dbscan_db.api.results import hotspots

RowBatches = Iterator[list[str]]
"""Batches of rows, each as the text of an array for each column. A function with no columns gives one JSON text."""

_SQL_TYPES = {int: "bigint", float: "double precision", bool: "boolean"}
_SOURCE_OPTIONS = ("baseline", "controls")


@dataclass(frozen=True)
class SqlFunction:
    """The declaration of one SQL function. With no `columns`, it returns jsonb."""

    name: str
    comment: str
    run: Callable[..., RowBatches]
    source_argument: str
    """The name of the first argument."""
    parameters: Mapping[str, str]
    """The other arguments by their names in Python, with their SQL types."""
    columns: Mapping[str, str]

    @property
    def keyed(self) -> bool:
        """Whether the result has a key column, whose type `key_type` chooses."""
        return "id" in self.columns


FUNCTIONS: dict[str, SqlFunction] = {}


def declare_function(
    source_argument: str, parameters: Mapping[str, str], **columns: str
) -> Callable[[Any], Any]:
    """Declare a SQL function with the decorated function's name, and its docstring as the COMMENT."""

    def declare(run: Any) -> Any:
        comment = " ".join(run.__doc__.split())
        FUNCTIONS[run.__name__] = SqlFunction(
            run.__name__, comment, run, source_argument, parameters, columns
        )
        return run

    return declare


def select_parameters(
    options: Mapping[str, Option] | None = None, *, without: tuple[str, ...] = ()
) -> dict[str, str]:
    """Return the SQL type of each of `options`, except the names and sections in `without`.

    An option that takes an object, such as `scheduler`, is never included.
    """
    return {
        name: _SQL_TYPES.get(option.kind, "text")
        for name, option in (options or get_declared_options()).items()
        if option.kind is not object and option.section not in without and name not in without
    }


@cache
def get_package_version() -> str:
    """Return the installed package's version, which is also the extension's."""
    return version("dbscan_db")


@declare_function(
    "query",
    select_parameters(without=("output", "key", "strategy")),
    id="bigint",
    cluster_id="bigint",
    role="text",
)
def dbscan_labels(db: SpiTransport, query: str, *, key_type: bool = False, **options: Any) -> RowBatches:
    """Clusters the rows of a query, whose first column is their key, and writes nothing. Noise has no cluster_id."""
    request = Request.from_options(**options)
    request.require_neighborhood()
    if request.clusters.accuracy:
        raise InputError(
            "dbscan_labels returns no confidence; give `accuracy` to dbscan_cluster, which writes it."
        )
    keys, labels = label_query(Session(db, None, None), query, request, any_key=key_type)
    numbers = ["NULL", *map(str, range(1, labels.cluster.max(initial=0) + 1))]
    yield [
        keys,
        spi.format_choices(numbers, labels.cluster),
        spi.format_choices(["NULL", *ROLES], labels.role),
    ]


@declare_function("table_name", select_parameters())
def dbscan_cluster(db: SpiTransport, table: str, **options: Any) -> RowBatches:
    """Clusters a table and writes the labels back, keeping cluster ids from run to run. Returns the counts."""
    yield [_format_json(cluster(table, db=db, **options))]


@declare_function(
    "table_name",
    select_parameters(hotspot_options.get_hotspot_options()) | dict.fromkeys(_SOURCE_OPTIONS, "text"),
)
def dbscan_hotspots(db: SpiTransport, table: str, **options: Any) -> RowBatches:
    """Writes into_table, with a row for each hot spot and period, its status and its p-value. Returns the counts."""
    if "into" not in options:
        raise InputError("No output was named; add `into='hot_spots'`.")
    for name in options.keys() & _SOURCE_OPTIONS:
        if name != "baseline" or not hotspot_options.is_named_baseline(options[name]):
            options[name] = _parse_source(db, options[name])
    yield [_format_json(hotspots(table, db=db, **options))]


def _parse_source(db: SpiTransport, text: str) -> str | TableName:
    """Return `text` if it is a query, or else the table that it names. It never names a file on the server."""
    return text if is_query(text) else find_table(Session(db, None, None), text)


def _format_json(result: Any) -> str:
    fields = result.as_dict() | {"warnings": [*map(format_for_sql, result.warnings)]}
    return json.dumps(fields, default=str, ensure_ascii=False)  # jsonb rejects Unicode escapes in SQL_ASCII


@declare_function(
    "table_name",
    select_parameters(without=("eps", "output", "clusters", "strategy")) | {"noise": "text"},
    eps="text",
    clusters="bigint",
    core="double precision",
    noise="double precision",
    suggested="boolean",
)
def dbscan_suggest(db: SpiTransport, table: str, **options: Any) -> RowBatches:
    """Suggests an eps for a table. Returns it among others, each with its shares of core and noise rows."""
    executor = StatementExecutor(db)
    # In a read-only transaction, the library reads the rows without a temporary table.
    with executor.open_savepoint(read_only=not _can_create_temporary_table(executor)):
        executor.flush()
        suggestion = suggest(_parse_source(db, table), db=db, **options)
    executor.flush()
    for note in suggestion.notes:
        log.warning(note)
    rows = [
        (trial.eps, trial.clusters, float(trial.core), float(trial.noise), trial.eps == suggestion.eps)
        for trial in suggestion.trials
    ]
    yield [format_array_literal(column) for column in zip(*rows, strict=True)]


def _can_create_temporary_table(executor: StatementExecutor) -> bool:
    """Try to create one. No setting reveals a security-restricted operation, such as a materialized view's refresh."""
    try:
        executor.execute_atomically(load_statement("extension.create_probe_table"), keep=False)
    except errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction:
        return False
    return True
