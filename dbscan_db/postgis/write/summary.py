"""A stored summary: a table with a row for each cluster, which is refreshed in place along with the labels."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import shapely
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.summary import GEOMETRY_COLUMNS, MEASUREMENT_COLUMNS, list_summary_columns
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import SPATIAL_TYPES, SYSTEM_COLUMNS, Table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import parse_metadata
from dbscan_db.postgis.names import format_identifier, resolve_column_name
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.postgis.write.cluster_chunks import (
    GeometryExpressions,
    find_display_geometry,
    gather_chunks,
    get_geometry_column_types,
    list_aggregates,
)
from dbscan_db.postgis.write.copy_in import LabelsById
from dbscan_db.postgis.write.keyed_table import KeyedTable
from dbscan_db.postgis.write.output import Output, PublishHook
from dbscan_db.progress import track_step

_ADDITIVE_COLUMNS = ("size", "core_count", "weight")
_ADDABLE_STATISTICS = ("width", "center_key", "duration")
"""The statistics whose columns are added in place to an existing table that lacks them."""
_OPTIONAL_COLUMNS = {
    *("group_value", "weight", "start_time", "end_time", *GEOMETRY_COLUMNS, *MEASUREMENT_COLUMNS)
} - {*_ADDABLE_STATISTICS}


class ColumnDefinition(NamedTuple):
    """A summary column's SQL type, and its value in the query that stages the rows."""

    type: str
    value: Composable


def is_summary_table(table: Table) -> bool:
    """Return whether `table` has the columns of a stored summary."""
    return {"cluster_id", "size", "core_count"} <= table.columns.keys()


def read_summary_table(session: Session, table: Table) -> list[dict[str, Any]]:
    """Return the rows of the stored summary `table` by cluster_id, with shapely geometries."""
    spatial_columns = [name for name, column in table.columns.items() if column.type in SPATIAL_TYPES]
    values = join_with_commas(
        session.load_statement("summary.ewkb", shape=column.sql) if name in spatial_columns else column.sql
        for name, column in table.columns.items()
    )
    query = compose_sql(t"SELECT {values} FROM {table.sql} ORDER BY cluster_id")
    # As text, since a group's type may have no binary loader.
    rows = [dict(zip(table.columns, row, strict=True)) for row in session.execute(query, binary=False)]
    return [row | {name: shapely.from_wkb(row[name]) for name in spatial_columns} for row in rows]


def define_aggregate_columns(
    source: ResolvedTable, reserved: Collection[str], subject: str
) -> dict[str, ColumnDefinition]:
    """Return the column of each `aggregate` by name, with its value in the table of `stage_aggregates`.

    Raise InputError for a name in `reserved`, the other columns of the output that `subject` names.
    """
    columns: dict[str, ColumnDefinition] = {}
    for k, aggregate in enumerate(source.aggregates):
        name = resolve_column_name(aggregate.name, ())
        if name in (*reserved, *columns, *SYSTEM_COLUMNS):
            raise InputError(
                f"{subject} has a column {format_identifier(name)} already; give that `aggregate` another name."
            )
        columns[name] = ColumnDefinition(aggregate.type, Identifier(f"__a{k}"))
    return columns


def stage_aggregates(snapshot: Relation, members: Composable) -> Identifier:
    """Return a temporary table of each __label in `members` and its `aggregate` values, as __a0, __a1 and so on."""
    session, source = snapshot.session, snapshot.source
    values = join_with_commas(
        compose_sql(t"{aggregate.value} AS {f'__a{k}':i}") for k, aggregate in enumerate(source.aggregates)
    )
    select = load_statement(
        "summary.select_aggregates",
        values=values,
        rows=snapshot.select_rows(),
        members=members,
        alias=Identifier(source.table.name.name),
    )
    staged = session.create_temporary_table("aggregates", select)
    session.execute_atomically(compose_sql(t"INSERT INTO {staged} {select}"), read_only=True)
    return staged


class SummaryOutput:
    """The summary table of a run, which stays locked against other runs until the session ends."""

    def __init__(self, output: Output) -> None:
        self.output, self.session, self.source = output, output.session, output.source
        session, source, options = self.session, self.source, output.options
        self.table = table = KeyedTable(output, options.summary)
        if options.into and str(table) == output.name:
            raise InputError(f"`into` and `summary` both name {table}; give each its own table.")
        self.geometry = find_display_geometry(session, source)
        columns = list_summary_columns(source.request, len(source.key), has_geometry=bool(self.geometry))
        aggregate_names = [resolve_column_name(aggregate.name, ()) for aggregate in source.aggregates]
        self.types: dict[str, str] = {"cluster_id": "bigint"}
        self._values: dict[str, Composable] = {"cluster_id": SQL("__label")}
        self._addable: list[str] = []
        label_column = options.columns["labels"]
        is_taken = label_column in (*self.types, *columns, *aggregate_names)
        if not (is_taken or table.is_user_column(label_column, "bigint")):
            self._add_column(label_column, ColumnDefinition("bigint", SQL("__label")))
        self.id_columns = [*self.types]
        """The columns that hold the cluster id: cluster_id, and a copy that is named as the labels are."""
        for name, (statistic, position) in columns.items():
            column = self._define_column(name, statistic, position)
            if statistic in _ADDABLE_STATISTICS:
                self._add_column(table.choose_column_name(name, column.type, "cluster_"), column)
            else:
                self.types[name], self._values[name] = column
        for name, column in define_aggregate_columns(source, [*self.types, *columns], "The summary").items():
            self.types[name], self._values[name] = column
            self._addable.append(name)
        table.acquire_table("summary", ["cluster_id"], self.types, _OPTIONAL_COLUMNS, self._addable)

        comment_metadata = parse_metadata(table.reused_table.comment) if table.reused_table else None
        self._replaces_other_labels = bool(
            output.labeled_query
            and comment_metadata
            and comment_metadata.labels
            and not output.is_owner_of(comment_metadata)
        )
        if table.may_be_in_use:
            # A new cluster must not inherit another's user data, even if the labels' metadata is lost or stale.
            highest_query = compose_sql(t"SELECT max(cluster_id) FROM {table.sql} t WHERE {table.in_use}")
            output.highest_id = max(output.highest_id, session.fetch_one(highest_query)[0] or 0)
        stored, has_all_columns = table.stored_metadata, table.present_columns == list(self.types)
        self.continues = bool(
            has_all_columns
            and stored
            and output.is_owner_of(stored)
            and stored.options == table.metadata.options
        )
        """Whether the table already holds this clustering's summary, which a partial refresh requires."""
        self.staged: Identifier
        """The temporary table that `stage_summary` creates and fills."""
        self.highest_id = 0
        """The highest id ever issued, if the table's metadata must record it."""

    def _define_column(self, name: str, statistic: str, position: int) -> ColumnDefinition:
        """Return the definition of an entry of `list_summary_columns`."""
        source = self.source
        if statistic == "center_key":
            return ColumnDefinition(source.key[position].declared, source.key_names[position])
        if statistic == "duration":
            return ColumnDefinition("interval", SQL("end_time - start_time"))
        if statistic in MEASUREMENT_COLUMNS:
            sql_type = "double precision"
        elif self.geometry and statistic in GEOMETRY_COLUMNS:
            sql_type = get_geometry_column_types(self.session, self.geometry.crs, self.table.existing)[name]
        else:
            sql_type = list_aggregates(source)[name].type
        return ColumnDefinition(sql_type, Identifier(name))

    def _add_column(self, name: str, column: ColumnDefinition) -> None:
        """Include `column` in the summary, or warn if this role cannot add it to the table."""
        if self.table.check_addable(name, column.type):
            self.types[name], self._values[name] = column
            self._addable.append(name)

    @property
    def locks(self) -> list[Composable]:
        """The LOCK statements that publishing the summary needs."""
        return self.table.build_locks()

    def count_clusters(self) -> int:
        """Return the number of clusters in the table, excluding those that have ended."""
        return int(
            self.session.fetch_one(compose_sql(t"SELECT count(*) FROM {self.table.sql} WHERE size > 0"))[0]
        )

    def stage_summary(
        self, snapshot: Relation, labels: LabelsById, cluster_ids: Sequence[int] | None = None
    ) -> PublishHook:
        """Compute the rows in the snapshot's transaction, and return a hook that publishes them in any later one.

        `labels` has every row of each cluster. With `cluster_ids`, only those clusters are refreshed,
        or deleted if they have no rows.
        """
        session = self.session
        self.staged = staged = session.create_temporary_table("summary", self.types)
        sorted_ids = None if cluster_ids is None else sorted(map(int, cluster_ids))
        with track_step("Summarizing the clusters"), session.override_settings(work_mem="64MB"):
            expressions = GeometryExpressions(session, self.source, self.geometry) if self.geometry else None
            totals, batches, members = gather_chunks(snapshot, expressions, labels, sorted_ids)
            rows = compose_sql(t"({totals}) t")
            parameters: list[Any] = []
            if expressions:
                outlines, central_ids = expressions.stage_outlines(batches, snapshot.threads)
                central_rows = snapshot.select_by_ids(central_ids, parameters)
                keys = compose_sql(
                    t"SELECT __id, {join_with_commas(self.source.key_names)} FROM {central_rows} r"
                )
                rows = compose_sql(
                    t"{rows} LEFT JOIN ({outlines}) p USING (__label) LEFT JOIN ({keys}) k USING (__id)"
                )
            if members and self.source.aggregates:
                rows = compose_sql(t"{rows} JOIN {stage_aggregates(snapshot, members)} a USING (__label)")
            insert = compose_sql(
                t"INSERT INTO {staged} SELECT {join_with_commas(self._values.values())} FROM {rows}"
            )
            session.execute_atomically((insert, parameters), read_only=True)
            session.execute(compose_sql(t"ANALYZE {staged} (cluster_id)"))
        return lambda _: self._publish_rows(staged, sorted_ids)

    def _publish_rows(self, staged: Identifier, cluster_ids: list[int] | None) -> None:
        table = self.table
        row_filter = None if cluster_ids is None else compose_sql(t"cluster_id = ANY ({cluster_ids}::int8[])")
        # A retained row keeps its last geometry, so that users can identify the ended cluster.
        ended_values = {name: "0" for name in _ADDITIVE_COLUMNS if name in self.types} | {
            name: "t.cluster_id" if name in self.id_columns else "NULL" for name in self._addable
        }
        table.refresh_rows(staged, ended_values, row_filter, self.highest_id)
        # Reset the user-defined columns, which would otherwise describe unrelated clusters.
        if self._replaces_other_labels and table.user_columns:
            assignments = join_with_commas(
                compose_sql(t"{column.sql} = DEFAULT") for column in table.user_columns
            )
            self.session.execute(compose_sql(t"UPDATE {table.sql} SET {assignments}"))
