"""New rows in a table: their comparison with a clustered table in PostGIS, and the writing of their labels.

Only two tables in one database can share a predicate, a collation, a spatial index and PostGIS's verification.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psycopg
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.clustering.new_rows import NewRows, check_time_types, get_input_options, translate_new_options
from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.clustering.table import StoredLabels, TableClustering
from dbscan_db.engine.crs import EMPTY_COLUMN_CRS
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.dbscan import MAX_PAIRS_PER_QUERY, RangeQueryBatcher
from dbscan_db.engine.ids import CORE, IdAssignment, Labels, locate_ids, sort_unique
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.nearest import EPS_SHRINK_FACTOR
from dbscan_db.engine.partition import Pairs, PairVerifier, select_nearest_pairs
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import SPATIAL_TYPES, Table, describe_table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import TableName, find_column, find_table
from dbscan_db.postgis.read.load import load_weights, number_groups
from dbscan_db.postgis.read.range_queries import RangeQueries, choose_strategy
from dbscan_db.postgis.read.resolve import ResolvedTable, resolve_table
from dbscan_db.postgis.read.snapshot import open_snapshot
from dbscan_db.postgis.read.space import GeometrySpec, SqlNeighborhood, find_geometry
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.column import ColumnOutput
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite
from dbscan_db.postgis.write.table import TableOutput
from dbscan_db.progress import track_step
from dbscan_db.result import Events, Result
from dbscan_db.sources.table import TableSource

# The cost of one range query, and of each pair that it returns, in rows of a sequential read.
ROWS_PER_RANGE_QUERY = 200
ROWS_PER_PAIR = 10
_COPIED_PREFIXES = ("__k", "__usable", "__stored")
_DERIVED_PREFIXES = ("__f", "__shape", "__stored", "__time", "__group")


class NewTable:
    """The table whose rows are labeled, with its locked output."""

    def __init__(
        self,
        session: Session,
        source: ResolvedTable,
        clustering_name: str,
        stored: StoredLabels | None = None,
    ) -> None:
        """Lock the output. With `stored`, raise InputError if the output is a part of that clustering."""
        create_output = partial(_create_output, session, clustering_name, stored)
        self._run = ClusterRun(session, source, source.request, create_output=create_output)

    @contextmanager
    def open_rows(
        self, copy_source: ResolvedTable | None = None, strategy: str = "block"
    ) -> Iterator[TableSource]:
        """Open a snapshot of the rows, or a copy of `copy_source` that outlives its transaction."""
        output = self._run.output
        with open_snapshot(
            self._run.session,
            copy_source or self._run.source,
            needs_range_queries=strategy == "index",
            labeled_query=output.labeled_query,
            writes=not output.options.dry_run,
            force_copy=copy_source is not None,
        ) as self._snapshot:
            self._previous = output.read_labels(self._snapshot)
            yield TableSource(self._snapshot, "predict", strategy)

    def publish_labels(self, labels: Labels, strategy: str, distance: str) -> Result:
        """Write the `labels` of the rows that `open_rows` read."""
        assignment = IdAssignment(sort_unique(labels.cluster[labels.cluster > 0]), 0, Events())
        pending = PendingWrite.from_labels(
            labels, self._previous, assignment, self._run.output, strategy, distance
        )
        self._run.record_timing("find")
        with translate_new_options():
            return self._run.publish_labels(self._snapshot, pending, advice=False)


@contextmanager
def open_table_pair(
    stored: StoredLabels, new_table: Any, options: dict[str, Any]
) -> Iterator[tuple[TableClustering, NewRows, NewTable]]:
    """Copy the rows of `new_table`, whose `options` these are, and then open the clustering's snapshot."""
    session = stored.session
    with translate_new_options(), _translate_transform_errors():
        conversion = _SqlConversion(session, stored.source, describe_table(session, new_table), options)
        stored.source = conversion.clustered
        table = NewTable(session, conversion.source, stored.record.name, stored)
        strategy = choose_strategy(stored.source)
        with table.open_rows(conversion.copy_source, strategy) as copy:
            new = conversion.add_clustered_columns(copy)
            row_count = len(new.dataset.ids)
    with stored.open_clustering(
        "predict", needs_range_queries=strategy == "index", strategy=strategy, other_row_count=row_count
    ) as clustering:
        yield clustering, _TableRows(clustering, new), table


class _TableRows(NewRows):
    """New rows in a temporary copy, which PostGIS compares with the clustered table."""

    def __init__(self, clustering: TableClustering, new: TableSource) -> None:
        self._clustering, self._snapshot, self._new = clustering, clustering.snapshot, new
        self.dataset, self.strategy = new.dataset, new.strategy

    def align_with(self, indices: IntArray) -> tuple[Problem, Dataset]:
        snapshot, copy, new = self._snapshot, self._new.snapshot, self.dataset
        snapshot.readers.close_connections()  # no other connection can see the copy of the new rows
        rows = self._clustering.source.dataset.take(indices)
        if rows.group is not None and new.group is not None:
            numbers = number_groups((snapshot, rows.group_names), (copy, new.group_names))
            new = new._replace(group=numbers[new.group + len(rows.group_names)])
            rows = rows._replace(group=numbers[rows.group])
        all_ids, total_cores = np.r_[rows.ids, new.ids], len(indices)

        def create_verifier(subset: Dataset, space: SqlNeighborhood) -> PairVerifier:
            """`subset.ids` are indices of the cores followed by the new rows. The two tables may share keys."""
            queries, ids = RangeQueries(snapshot, space, copy), all_ids[subset.ids]
            core_count = int(np.searchsorted(subset.ids, total_cores))

            def verify_pairs(seed: IntArray, neighbor: IntArray, *, distances: bool = True) -> Pairs:
                is_core = neighbor < core_count
                pairs = queries.verify_pairs(ids[seed[is_core]], ids[neighbor[is_core]], distances=True)
                seed = core_count + locate_ids(ids[core_count:], pairs.seed)[0]
                return Pairs(seed, locate_ids(ids[:core_count], pairs.neighbor)[0], pairs.distance)

            return verify_pairs

        return replace(self._clustering.problem, rows=rows, create_verifier=create_verifier), new

    def query_cores(self, cores: Labels) -> IntArray | None:
        if self.strategy != "index":
            return None
        snapshot, ids = self._snapshot, self.dataset.ids
        snapshot.readers.close_connections()
        queries = RangeQueries(snapshot, snapshot.source.space, self._new.snapshot)
        batcher, cluster = RangeQueryBatcher(queries.query_neighbors, snapshot.threads), np.zeros_like(ids)
        with track_step("Finding the nearest cores", len(ids)) as advance:
            for seeds, pairs in batcher.query_neighbors(ids, distances=True):
                _assign_from_pairs(cluster, ids, pairs, cores)
                advance(len(seeds))
        return cluster

    def query_stored_cores(self) -> IntArray | None:
        clustering, snapshot, ids = self._clustering, self._snapshot, self.dataset.ids
        if (
            clustering.request.execution.strategy == "block"
            or snapshot.copy
            or not snapshot.searchable
            or ROWS_PER_RANGE_QUERY * len(ids) >= snapshot.row_count
        ):
            return None
        snapshot.readers.close_connections()
        cluster, space = np.zeros_like(ids), snapshot.source.space
        max_pairs = min(int(snapshot.row_count / ROWS_PER_PAIR) + 1, MAX_PAIRS_PER_QUERY)
        for search_space in (
            [space.replace_eps(space.eps * EPS_SHRINK_FACTOR), space] if space.eps else [space]
        ):
            queries = RangeQueries(snapshot, search_space, self._new.snapshot)
            pairs = queries.query_neighbors(ids[cluster == 0], max_pairs, distances=True)
            if pairs is None:
                return None
            neighbor_ids = load_weights(snapshot, sort_unique(pairs.neighbor)).ids
            labels = clustering.stored.read_labels(snapshot, neighbor_ids)
            cores = labels.select(np.flatnonzero((labels.role == CORE) & (labels.cluster > 0)))
            _assign_from_pairs(cluster, ids, pairs, cores)
            if cluster.all():
                break
        return cluster


def _assign_from_pairs(cluster: IntArray, ids: IntArray, pairs: Pairs, cores: Labels) -> None:
    """Set `cluster` in place for each of the new rows `ids` that has one of `cores` among `pairs`."""
    core, is_core = locate_ids(cores.ids, pairs.neighbor)
    nearest_pairs = select_nearest_pairs(
        Pairs(locate_ids(ids, pairs.seed)[0], core, pairs.distance).select(is_core)
    )
    cluster[nearest_pairs.seed] = cores.cluster[nearest_pairs.neighbor]


class _SqlConversion:
    """The rows to label, copied under the clustered table's column names so that its expressions apply.

    This reuses whatever was derived for the clustering, such as the means that standardize features.
    """

    def __init__(
        self, session: Session, clustered: ResolvedTable, table: Table, options: dict[str, Any]
    ) -> None:
        self._session = session
        clustered = clustered.standardize_features(session)
        request = Request.from_options(**options | _derive_input_options(clustered, table, options))
        self.source = resolve_table(session, table, request, clustered.request)
        """The new table with its original columns, as the output needs it."""
        check_time_types(
            clustered.request,
            (str(table), self.source.time_type),
            (str(clustered.table), clustered.time_type),
        )
        space, new_geometry = clustered.space, self.source.space.geometry
        if space.geometry and new_geometry and not new_geometry.points_only:
            if space.axes:
                raise InputError(
                    f"The clustering measures by {clustered.request.neighborhood.metric}, which needs points, "
                    f"but {table} has other shapes; predict for a view of their centroids."
                )
            space = space.bind_geometry(replace(space.geometry, points_only=False))
        self.clustered = replace(clustered, space=space)
        """The clustered rows, treated as shapes if the new ones are."""

        copied_columns = table.columns.values() if clustered.predicate else self.source.inputs
        self._values: dict[str, Composable] = {column.name: column.sql for column in copied_columns}
        if space.geometry and new_geometry:
            self._values[space.geometry.column.name] = self._convert_geometry(new_geometry, space.geometry)
        for name in table.columns.keys() & clustered.table.columns.keys() if clustered.predicate else ():
            old_column, new_column = clustered.table.columns[name], table.columns[name]
            if (
                old_column.type in SPATIAL_TYPES
                and new_column.type in SPATIAL_TYPES
                and old_column not in clustered.inputs
            ):
                self._values[name] = self._convert_geometry(
                    find_geometry(session, table, name, self.source.where),
                    find_geometry(session, clustered.table, name, clustered.where),
                )

    @property
    def copy_source(self) -> ResolvedTable:
        """The source to snapshot. The snapshot must be a copy, to outlive its transaction."""
        columns = {
            name: value for name, value in self.source.columns.items() if name.startswith(_COPIED_PREFIXES)
        }
        return replace(self.source, space=SqlNeighborhood(), predicate=None, columns=columns | self._values)

    def add_clustered_columns(self, copied: TableSource) -> TableSource:
        """Return `copied` with the derived columns that the clustered rows have."""
        source = self.clustered
        columns = {
            name: value for name, value in source.columns.items() if name.startswith(_DERIVED_PREFIXES)
        }
        columns["__usable"] = join_with_and(
            [SQL("__usable"), *source.space.build_usable_conditions(self._session)]
        )
        aliased = [compose_sql(t"{value} AS {name:i}") for name, value in columns.items()]
        select = join_with_commas([*map(Identifier, ["__id", *self._values]), *aliased])
        return copied.wrap_select(
            lambda rows: compose_sql(t"(SELECT {select} FROM {rows} r)"),
            replace(source, table=self.source.table, thresholds=[], columns=columns),
        )

    def _convert_geometry(self, source: GeometrySpec, target: GeometrySpec) -> Composable:
        """Return SQL that converts the `source` geometry to the type and SRID of `target`."""
        session, shape = self._session, source.as_geometry(self._session)
        parts = {"shape": shape, "type": SQL(target.column.type)}
        parts["usable"] = join_with_and(
            SqlNeighborhood().bind_geometry(source).build_usable_conditions(session)
        )
        if source.crs.srid == target.crs.srid or EMPTY_COLUMN_CRS in (source.crs, target.crs):
            return session.load_statement("predict.cast_geometry", **parts)
        if "none" in (source.crs.kind, target.crs.kind):
            raise InputError(
                f"The new rows are in SRID {source.crs.srid} and the clustered ones in SRID {target.crs.srid}, "
                "and one of those names no coordinate system; set the right one with UpdateGeometrySRID."
            )
        return session.load_statement("predict.transform_geometry", srid=Literal(target.crs.srid), **parts)


def _derive_input_options(clustered: ResolvedTable, table: Table, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that make `resolve_table` find and check the columns that both tables need."""
    derived, geometry = get_input_options(clustered.request), clustered.space.geometry
    time = derived["time"]
    columns = {
        "`features`": derived["features"],
        "`group_by`": derived["group_by"],
        "`time`": [time] if time in clustered.table.columns else clustered.request.neighborhood.time_columns,
    }
    for option, names in columns.items():
        for column in (clustered.table.get_column(option, name) for name in names):
            if column.name not in table.columns:
                raise InputError(
                    f"{table} has no column {column}, which the clustering has as {option}; "
                    "add it, or predict for a view that has it."
                )
    if geometry and not options.get("geom") and geometry.column.name in table.columns:
        derived["geom"] = (
            geometry.column.name if table.columns[geometry.column.name].type in SPATIAL_TYPES else None
        )
    return derived if clustered.space.has_distance else derived | {"predicate": "true"}  # needs no geometry


def _create_output(session: Session, name: str, stored: StoredLabels | None, new: ResolvedTable) -> Output:
    """Create the output for the labels that the clustering `name` predicts for `new`."""
    if stored:
        _reject_clustering_part(stored, new)
    if not new.request.output.into:
        return ColumnOutput(session, new, None, name)
    output = TableOutput(session, new, None, name)
    output.table.source_tables += [stored.source.table, stored.location.table] if stored else []
    return output


def _reject_clustering_part(stored: StoredLabels, new: ResolvedTable) -> None:
    """Raise InputError if the output for `new` is a part of the clustering, even with `overwrite`."""
    session, options = stored.session, new.request.output
    clustered, labeled = stored.source.table.name, stored.location.table.name

    def have_common_rows(first: TableName, second: TableName) -> bool:
        query, oids = load_statement("catalog.check_shared_rows"), [first.oid, second.oid]
        return all(oids) and bool(session.fetch_one(query, oids).shared)

    if options.into:
        output_name = find_table(session, options.into)
        summary = stored.location.metadata and stored.location.metadata.options.get("summary")
        protected_tables = {clustered, labeled, find_table(session, summary) if summary else labeled}
        if any(have_common_rows(output_name, protected) for protected in protected_tables):
            raise InputError(f"{output_name} is a part of the clustering; name another table with `into`.")
        return
    protected_columns = [(clustered, [column.name for column in stored.source.inputs])]
    protected_columns += [(labeled, list(stored.names.values()))]
    for name in options.columns.values():
        column_name = find_column(name, new.table.columns)
        if any(
            column_name in columns and have_common_rows(new.table.name, table)
            for table, columns in protected_columns
        ):
            raise InputError(
                f"{new.table}.{name} is a part of the clustering; name another column with `column`."
            )


@contextmanager
def _translate_transform_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.errors.InternalError_ as error:
        if "transform" not in str(error):
            raise
        raise InputError(
            f"A new row cannot be brought into the clustering's coordinate system ({error.diag.message_primary}); "
            "leave such rows out with `where`."
        ) from None
