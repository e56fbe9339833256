"""The inputs that a job's labels depend on, and the checks that a repair is safe for them."""

import re
from typing import Any, NamedTuple

from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.postgis.catalog import SPATIAL_TYPES
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.expressions import is_immutable
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.snapshot import has_range_query_indexes
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.write.output import Output

# A job with any other option runs in full. Add one only along with a property test that repairs under it.
REPAIRABLE_OPTIONS = {
    *("geom", "key", "where", "group_by"),
    *("eps", "intersects", "predicate", "time", "time_eps", "three_d", "metric"),
    *("min_points", "weight", "min_weight", "min_area", "no_borders", "min_cluster_size"),
    *("column", "into", "role_column", "summary", "overwrite", "fire_triggers", "match"),
    *("strategy", "workers", "timeout", "memory", "scheduler"),
}


class FullRunRequiredError(Exception):
    """A repair is impossible or slower than a full run. The message is a clause that gives the reason."""


class LabelInputs(NamedTuple):
    """The columns and conditions that the labels and the summary depend on."""

    columns: list[str]
    """The key comes first."""
    conditions: list[str]
    """The server's parse trees of the filter and the predicate, which name each constant and function exactly."""


def require_repairable_inputs(output: Output) -> LabelInputs:
    """Return the job's inputs. Raise FullRunRequiredError unless triggers see every change that affects a label."""
    if output.match == "location":
        raise FullRunRequiredError("no repair serves `match='location'`")
    _check_request(output.session, output.source)
    inputs = _collect_inputs(output)
    _check_columns(output, inputs.columns)
    for table in output.session.execute(*build_tracked_tables_query(output)):
        for is_blocked, problem in (
            (not table.owned, "belongs to another role, so it cannot be given triggers"),
            (not table.logged, "is unlogged, so a crash empties it unseen"),
            (table.subscribed, "is written by logical replication, which fires no statement trigger"),
            (table.parent, f"can be written unseen through {table.parent}"),
        ):
            if is_blocked:
                raise FullRunRequiredError(f"{table.schema}.{table.table} {problem}")
    return inputs


def build_tracked_tables_query(
    output: Output, function: Identifier | None = None
) -> tuple[Composable, list[Any]]:
    """Build the query for the tables that get triggers: the source, its partitions, and an `into` table."""
    names = [output.source.table.sql.as_string(), output.name if output.options.into else None]
    return load_statement("tracking.select_tracked_tables"), [*names, function and function.as_string()]


def get_range_index_types(source: ResolvedTable) -> set[str]:
    """Return the types of the spatial indexes on `source`, or an empty set if they cannot serve range queries."""
    assert source.space.geometry
    table, column = source.table, source.space.geometry.column
    if source.space.reprojected:
        expressions = [f"st_transform({name}, 4326)" for name in (column.name, column.sql.as_string())]
        leading_keys = [index.leading for index in table.indexes if index.operators == "gist_geography_ops"]
        return (
            {"geography"}
            if any(expression in text for expression in expressions for text in leading_keys)
            else set()
        )
    index_types = table.get_spatial_index_types(column)
    return index_types if has_range_query_indexes(source, index_types, warn=False) else set()


def _check_request(session: Session, source: ResolvedTable) -> None:
    """Raise FullRunRequiredError if the options, table, key, filter or indexes of `source` rule out a repair."""
    options, table, space = source.request.get_options(), source.table, source.space
    unsupported = [
        f"`method={value!r}`" if name == "method" else f"`{name}`"
        for name, value in options.items()
        if name not in REPAIRABLE_OPTIONS
    ]
    if unsupported:
        raise FullRunRequiredError(f"no repair serves {' or '.join(unsupported)}")
    if source.time and source.time.expected_format:
        raise FullRunRequiredError("no repair serves a `time` that is text or in several columns")
    if table.kind not in "rp" or not table.stored or table.inherited:
        raise FullRunRequiredError(f"{table} is not a plain or partitioned table")
    if not table.is_enforced_key(source.key):
        raise FullRunRequiredError("the key has no unique index, or allows NULL")
    if not source.is_shareable(session):
        raise FullRunRequiredError("`where` can change its answer without a write")
    if space.geometry and not get_range_index_types(source):
        raise FullRunRequiredError(f"{table} has no GiST index on {space.required_index[1]}")


def _collect_inputs(output: Output) -> LabelInputs:
    """Collect the columns that a run reads, and the parse trees of `where` and `predicate`."""
    session, source, table = output.session, output.source, output.source.table
    columns, trees = [column.name for column in source.inputs], []
    if not source.space.geometry and (source.request.density.area or output.options.summary):
        columns += [column.name for column in table.columns.values() if column.type in SPATIAL_TYPES]
    conditions: dict[str, tuple[Composable, Composable]] = {}
    if source.request.rows.where:
        conditions["where"] = table.sql, source.where
    if source.predicate:
        if not _is_immutable(output, source.predicate):
            raise FullRunRequiredError("`predicate` can change its answer without a write")
        conditions["predicate"] = compose_sql(t"{table.sql} a, {table.sql} b"), source.predicate
    for option, (tables, condition) in conditions.items():
        view = Identifier("pg_temp", "dbscan_db_reads")
        _, (parsed,) = session.execute_atomically(
            load_statement("tracking.create_view", view=view, tables=tables, condition=condition),
            (load_statement("tracking.select_parse_tree"), [view.as_string(), table.name.oid]),
            keep=False,
        )
        # IMMUTABLE is only a promise: the function may read a table, or call one that is replaced later.
        if parsed.user_defined:
            raise FullRunRequiredError(
                f"`{option}` uses the {parsed.user_defined}, which can change without a write"
            )
        columns += parsed.columns
        trees.append(parsed.tree)
    return LabelInputs(list(dict.fromkeys(columns)), trees)


def _check_columns(output: Output, columns: list[str]) -> None:
    """Raise FullRunRequiredError if a trigger could miss a change in one of `columns`."""
    table, label_columns = output.source.table, set() if output.options.into else set(output.names.values())
    if not set(columns) <= table.columns.keys() - label_columns:
        raise FullRunRequiredError("a condition reads the labels or a system column")
    if untracked := output.session.fetch_one(
        load_statement("tracking.select_untracked_column"), [table.name.oid, columns]
    ):
        kind = "virtual" if untracked.virtual else "of a composite type"
        raise FullRunRequiredError(
            f"{table.columns[untracked.name]} is {kind}, so its value can change unseen"
        )


def _is_immutable(output: Output, predicate: Composable) -> bool:
    """Return whether `predicate` depends only on the values of its two rows."""
    # The test takes one table, so b is read as a. Any other way to name b fails it, which is safe.
    text = re.sub(r'(?i)(?<![\w."$])(b|"b")(?=\s*[.,)])', "a", predicate.as_string())
    return is_immutable(output.session, output.source.table.sql, Identifier("a"), SQL(text))
