"""The changed rows and their neighborhoods, read by range queries in one snapshot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine import memory
from dbscan_db.engine.density import DensityRule
from dbscan_db.engine.ids import NO_ROLE, locate_ids
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.partition import Pairs, Partition
from dbscan_db.jobs.incremental.eligibility import FullRunRequiredError, get_range_index_types
from dbscan_db.jobs.incremental.repair import RowStates
from dbscan_db.jobs.incremental.tracking import Tracking
from dbscan_db.postgis.connect.executor import Query
from dbscan_db.postgis.packed import PackedField, build_id_array, build_packed_select, unpack_fields
from dbscan_db.postgis.read.range_queries import build_problem, build_range_query, choose_strategy
from dbscan_db.postgis.read.readers import INDEX_PLAN, SERIAL_PLAN
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement

# Work is counted in estimated microseconds, so that a busy machine decides as an idle one does.
# A repair may use about what a full run takes for each row, which is twice this on the spheroid.
FULL_RUN_MICROSECONDS_PER_ROW = {"points": 0.8, "shapes": 2.0, "pairs": 12.0}
MIN_BUDGET_MICROSECONDS = 80_000  # for small tables, on which any run is fast
FREE_ROUND_TRIPS = 10  # allowed whatever the server's latency
READ_ROW_MICROSECONDS = 1
STORE_ROW_MICROSECONDS = 10
SUMMARIZE_ROW_MICROSECONDS = 3  # in excess of a full run's cost
_SEED_MICROSECONDS, _QUERY_MICROSECONDS = 25, 4000
_PAIR_BYTES, _MAX_PAIRS = 200, 20_000_000  # all pairs stay in memory, and a query result holds at most 1 GB

ColumnRead = tuple[Composable, list[str]]
"""A table or a subquery, and some of its columns."""


class RepairBudget:
    """The work that a repair may do before a full run is faster, or before it exceeds the memory limit."""

    def __init__(
        self, source: ResolvedTable, row_count: int, log_entry_count: int, round_trip_seconds: float
    ) -> None:
        """Estimate the budget. Raise FullRunRequiredError if `log_entry_count` alone exceeds it."""
        if source.predicate or choose_strategy(source) == "index":
            workload = "pairs"
        else:
            workload = "points" if source.space.points_only else "shapes"
        spheroid_factor = 2 if source.space.on_spheroid else 1
        full_run_cost = int(FULL_RUN_MICROSECONDS_PER_ROW[workload] * row_count * spheroid_factor)
        self._round_trip_microseconds = int(round_trip_seconds * 1e6)
        if log_entry_count * 6 * _SEED_MICROSECONDS > full_run_cost + MIN_BUDGET_MICROSECONDS / 8:
            raise FullRunRequiredError("so many rows changed that it is quicker")
        memory_cap = READ_ROW_MICROSECONDS * min(
            memory.get_memory_budget(source.request) // _PAIR_BYTES, _MAX_PAIRS
        )
        self._remaining_microseconds = min(
            max(full_run_cost, MIN_BUDGET_MICROSECONDS)
            + FREE_ROUND_TRIPS * self._round_trip_microseconds
            - log_entry_count * _SEED_MICROSECONDS,
            memory_cap,
        )

    @property
    def row_limit(self) -> int:
        """The smallest number of rows whose reading would exceed the budget."""
        return self._remaining_microseconds // READ_ROW_MICROSECONDS + 1

    def charge_query(self, seed_count: int) -> None:
        """Deduct the cost of one range query for `seed_count` seeds."""
        self.charge(_QUERY_MICROSECONDS + self._round_trip_microseconds + _SEED_MICROSECONDS * seed_count)

    def charge(self, microseconds: float) -> None:
        """Deduct `microseconds`. Raise FullRunRequiredError if the budget is exhausted."""
        self._remaining_microseconds -= int(microseconds)
        if self._remaining_microseconds < 0:
            raise FullRunRequiredError("the changes reach so many rows that it is quicker")


class RegionReader:
    """The `NeighborhoodReader` for a table.

    A row's id encodes its partition and ctid, so that any key type works and nothing is copied.
    """

    def __init__(self, tracking: Tracking, budget: RepairBudget) -> None:
        self.tracking, self.budget = tracking, budget
        self.session, self.source, output = tracking.session, tracking.source, tracking.output
        self._table_oids = SQL("{}::oid[]").format(
            Literal([table.oid for table in tracking.tables if not table.is_output])
        )
        location_columns: dict[str, Composable] = {
            "__id": load_statement("incremental.row_id", table_oids=self._table_oids),
            "__tid": SQL("ctid"),
            "__oid": SQL("tableoid"),
            "__written": SQL("NULL") if output.options.into else Identifier(output.names["labels"]),
        }
        self._rows = self.source.build_select(SQL(""), location_columns | self.source.columns)
        self._weight_columns = [f"__w{k}" for k in range(len(self.source.thresholds))]
        self._changed_ids = np.empty(0, np.int64)
        self._pending_ddl: list[Composable] = []

    def load_statement(self, name: str, **parts: Composable) -> Composable:
        """Load the statement `name` of sql/incremental.sql, with the job's common slots filled."""
        return self.tracking.load_statement(f"incremental.{name}", **parts)

    def declare_temp_table(
        self, name: str, *, index: Composable | None = None, **parts: Composable
    ) -> tuple[Identifier, Query]:
        """Return a temporary table for the statement select_`name`, and its INSERT. The next `fetch_arrays` creates it."""
        table, select = self.session.allocate_temp_table(name), self.load_statement(f"select_{name}", **parts)
        self._pending_ddl.append(compose_sql(t"CREATE TEMPORARY TABLE {table} AS {select} WITH NO DATA"))
        self._pending_ddl += [compose_sql(t"CREATE INDEX ON {table} {index}")] if index else []
        return table, compose_sql(t"INSERT INTO {table} {select}")

    def fetch_arrays(self, *reads: ColumnRead, setup: Sequence[Query] = ()) -> list[list[Any]]:
        """Execute `setup` and then `reads`, read-only and in one round trip. Return each read's columns as arrays."""
        plan = (INDEX_PLAN if self.source.space.has_distance else SERIAL_PLAN) | {"work_mem": "'64MB'"}
        preamble: list[Query] = [*self._pending_ddl, "SET LOCAL transaction_read_only = on"]
        preamble += [*(f"SET LOCAL {name} = {value}" for name, value in plan.items()), *setup]
        self._pending_ddl = []
        fields = [{f"c{k}": self._build_field(name) for k, name in enumerate(names)} for _, names in reads]
        selects = [
            compose_sql(t"SELECT {build_packed_select(fields[k])} FROM {reads[k][0]} r")
            for k in range(len(reads))
        ]
        results = self.session.execute_atomically(
            *preamble, *selects, *(f"SET LOCAL {name} TO DEFAULT" for name in plan)
        )
        return [
            [*unpack_fields(fields[k], results[len(preamble) + k].fetchall()).values()]
            for k in range(len(reads))
        ]

    def _build_field(self, column: str) -> PackedField:
        kind = "float8" if column in (*self._weight_columns, "__distance") else "int8"
        return PackedField(SQL(f"coalesce({column}, 0)"), kind)

    def select_by_ids(self, ids: IntArray) -> Composable:
        """Build a subquery for the rows with `ids`, numbered in that order as __nth."""
        return self.load_statement(
            "rows_by_id", ids=build_id_array(ids), rows=self._rows, table_oids=self._table_oids
        )

    def read_changes(self) -> tuple[RowStates, RowStates, tuple[IntArray, RowStates]]:
        """Return the changed rows, their earlier versions, and the pairs of those versions and their neighbors."""
        source = self.source
        faulty = SQL(" OR ").join(
            [SQL("false"), *(compose_sql(t"({test})") for test, _ in source.row_checks)]
        )
        values = join_with_commas(map(Identifier, ["__id", "__usable", *self._weight_columns]))
        self.logged, fill_logged = self.declare_temp_table(
            "logged_rows", rows=self._rows, values=values, faulty=faulty
        )
        old_rows, fill_old_rows = self.declare_temp_table(
            "old_rows",
            index=SQL("USING gist (__shape)") if source.space.has_distance else None,
            columns=join_with_commas(
                compose_sql(t"{expression} AS {name:i}") for name, expression in source.columns.items()
            ),
            past=self.load_statement("previous_label_join"),
            faulty=faulty,
        )
        columns = ["__id", "__was", "__was_role", *self._weight_columns]
        (invalid_flags, *changed), past, *neighbor_reads = self.fetch_arrays(
            (compose_sql(t"(SELECT * FROM {self.logged} WHERE __usable)"), ["__faulty::int", *columns]),
            (old_rows, columns),
            self._build_range_query(old_rows),
            self._build_range_query(old_rows, candidates=old_rows),
            setup=[fill_logged, fill_old_rows, compose_sql(t"ANALYZE {old_rows} (__id)")],
        )
        if invalid_flags.any():
            raise FullRunRequiredError("a changed row cannot be clustered")
        self._changed_ids = np.sort(changed[0])
        pairs = [np.concatenate(column) for column in zip(*neighbor_reads, strict=True)]
        return _build_row_states(*changed), _build_row_states(*past), self._decode_pairs(*pairs)

    def build_density_rules(self, weights: FloatArray) -> list[DensityRule]:
        """Build the density rules for `weights`, of shape (rows, weight columns)."""
        return self.source.density.build_rules(len(weights), weights.T)

    def query_range(self, seeds: IntArray) -> tuple[IntArray, RowStates]:
        """Return the seed id and the neighbor's state for each pair."""
        self.budget.charge_query(len(seeds))
        return self._decode_pairs(*self.fetch_arrays(self._build_range_query(self.select_by_ids(seeds)))[0])

    def query_distances(self, seeds: IntArray) -> Pairs:
        """Return the pairs of `seeds` with their distances, in the order of the neighbors' keys."""
        self.budget.charge_query(len(seeds))
        query, _ = self._build_range_query(self.select_by_ids(seeds), with_distances=True)
        pairs = Pairs(*self.fetch_arrays((query, ["__seed", "__id", "__distance"]))[0])
        self.budget.charge(READ_ROW_MICROSECONDS * len(pairs.seed))
        return pairs

    def cluster_subset(self, ids: IntArray) -> Partition | None:
        """Cluster only the rows with `ids` in memory, or return None unless the strategy is block.

        The budget was charged for these rows once, and reading them again costs less than a full run.
        """
        if choose_strategy(self.source) != "block":
            return None
        subset = Relation.from_subquery(
            self.session, self.source, self.select_by_ids(ids), row_count=len(ids)
        )
        with subset.begin_read_only():
            return build_problem(subset).run_dbscan(borders=False)

    def _build_range_query(
        self, seeds: Composable, *, candidates: Identifier | None = None, with_distances: bool = False
    ) -> ColumnRead:
        """Build the range query over `candidates`, or else the current rows. `with_distances` also sorts by key."""
        session, source, space = self.session, self.source, self.source.space
        indexes = get_range_index_types(source) if space.geometry and not candidates else {"geography"}
        invalid = (
            SQL("false")
            if space.points_only
            else self.load_statement("invalid_pair", invalid=session.load_statement("space.invalid"))
        )
        window, conditions = build_range_query(session, source, space, indexes, invalid)
        columns = [
            "__id",
            "__usable",
            *self._weight_columns,
            *(["__was", "__was_role"] if candidates else ["__written"]),
        ]
        label_join = "previous_label_join" if source.request.output.into else "previous_label_column_join"
        pairs = self.load_statement(
            "range_query",
            seeds=seeds,
            window=window,
            values=join_with_commas([*map(Identifier, columns), *source.key_names]),
            distance=space.build_distance_expression(session) if with_distances else SQL("0"),
            rows=compose_sql(t"TABLE {candidates}") if candidates else self._rows,
            conditions=join_with_and(conditions),
            fence=SQL("OFFSET 0" if space.has_distance else ""),
            past=SQL("") if candidates else self.load_statement(label_join),
            past_columns=SQL("" if candidates else ", past.*"),
            row_limit=Literal(self.budget.row_limit),
            order=compose_sql(t"ORDER BY {source.key_order}") if with_distances else SQL(""),
        )
        return pairs, ["__seed", "__id", "__was", "__was_role", *self._weight_columns]

    def _decode_pairs(self, seeds: IntArray, *neighbors: Any) -> tuple[IntArray, RowStates]:
        """Charge for the pairs and convert their columns. A changed neighbor gets label 0 and NO_ROLE."""
        self.budget.charge(READ_ROW_MICROSECONDS * len(seeds))
        rows = _build_row_states(*neighbors)
        if (rows.ids >> 48 == 0).any():
            raise FullRunRequiredError("a partition was attached during the run")
        changed = locate_ids(self._changed_ids, rows.ids)[1]
        rows.label[changed], rows.role[changed] = 0, NO_ROLE
        return seeds, rows


def _build_row_states(ids: IntArray, label: IntArray, role: IntArray, *weights: FloatArray) -> RowStates:
    return RowStates(ids, label, role, np.array(weights).reshape(len(weights), len(ids)).T)
