"""The labels that are stored in a table's column or in a table of their own, and their metadata."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from psycopg.sql import Identifier

from dbscan_db.clustering.base import Clustering, RunRecord
from dbscan_db.clustering.records import describe_difference, merge_options, upgrade_repeated_options
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import LABEL_SECTIONS, Request
from dbscan_db.errors import BusyError, InputError
from dbscan_db.postgis.catalog import Table, describe_table
from dbscan_db.postgis.connect.database import Database, open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS, OutputMetadata, parse_metadata
from dbscan_db.postgis.names import find_column
from dbscan_db.postgis.read.filters import check_stored_filter
from dbscan_db.postgis.read.labeled import LabelLocation, LabelReader, find_label_location
from dbscan_db.postgis.read.range_queries import build_problem, choose_strategy
from dbscan_db.postgis.read.resolve import ResolvedTable, resolve_table
from dbscan_db.postgis.read.snapshot import Snapshot, open_snapshot
from dbscan_db.postgis.read.space import fetch_moments
from dbscan_db.postgis.read.times import upgrade_time_eps
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.progress import log, track_step
from dbscan_db.sources.base import Source, ValueRanker
from dbscan_db.sources.table import TableSource
lazy from dbscan_db.sources.query import build_sql_ranker


class StoredLabels(LabelReader):
    """Stored labels that are located but not yet read. `source` selects the clustered rows."""

    def __init__(self, db: Database, session: Session, location: LabelLocation, record: RunRecord) -> None:
        self.db, self.session, self.location, self.record = db, session, location, record
        self.source = _resolve_source(session, location, record)
        self.names = dict(record.names)
        output_key_names = (
            dict(zip(location.key, location.key_columns, strict=True)) if location.is_separate_table else {}
        )
        key_names = [output_key_names.get(column.name, column.name) for column in self.source.key]
        self.labeled_query = self.select_labeled(location.table.sql, self.names, key_names)
        if record.request.neighborhood.standardize:  # noise counts toward the means
            record.require_all_rows()

    @contextmanager
    def open_clustering(
        self,
        purpose: str,
        *,
        needs_range_queries: bool = False,
        strategy: str = "block",
        other_row_count: int = 0,
    ) -> Iterator[TableClustering]:
        """Open one snapshot of the rows and their labels. The last two options are those of `TableSource`.

        Raise BusyError if another run has rewritten the labels with different options.
        """
        with open_snapshot(self.session, self.source, needs_range_queries=needs_range_queries) as snapshot:
            metadata, current = self.location.metadata, self.location.reload_location(self.session).metadata
            if metadata and (not current or current.options != metadata.options):
                raise BusyError(f"Another run has just rewritten {self.record.name}; run this again.")
            yield TableClustering(
                **vars(self.record),
                source=TableSource(snapshot, purpose, strategy, other_row_count),
                read_labels=lambda: self.read_labels(snapshot),
                stored=self,
                snapshot=snapshot,
            )

    def read_labels(self, snapshot: Snapshot, ids: IntArray | None = None) -> Labels:
        """Read the labels of `ids`, or of all rows. Raise InputError for a cluster id below 1."""
        labels = super().read_labels(snapshot, ids)
        if (labels.cluster < 0).any():
            raise InputError(
                f"{self.record.name} has ids below 1, which cluster never writes; "
                "number the clusters from 1 with NULL for noise, or run cluster."
            )
        return labels


@dataclass(frozen=True, kw_only=True)
class TableClustering(Clustering):
    """The clustering of a table, as one snapshot sees it."""

    source: TableSource
    stored: StoredLabels
    snapshot: Snapshot

    @property
    def location(self) -> LabelLocation:
        """The table and columns that hold the labels."""
        return self.stored.location

    @property
    def metadata(self) -> OutputMetadata | None:
        """The labels' metadata, if they have any that is valid."""
        return self.location.metadata

    @cached_property
    def role_counts(self) -> dict[str, int] | None:
        """The run's row count for each role, from the metadata or from the table of labels."""
        if not self.location.is_separate_table:
            return self.metadata.counts if self.metadata else None
        query = load_statement("predict.count_roles", table=self.location.table.sql)
        return dict(self.snapshot.session.execute(query).fetchall())

    @cached_property
    def problem(self) -> Problem:
        """The problem on which cores are recomputed, by the `strategy` that was asked for."""
        return build_problem(self.snapshot, self.source.dataset, choose_strategy(self.snapshot.source))

    @property
    def feature_moments(self) -> list[tuple[float, float]]:
        """The mean and standard deviation of each feature, by which `standardize` scaled it."""
        unscaled = self.stored.source
        return fetch_moments(self.snapshot.session, unscaled.table, unscaled.space.axes, unscaled.where)

    def build_group_rankers(self) -> list[ValueRanker]:
        """Leave citext and nondeterministic collations to the database."""
        source = self.stored.source
        selects = (compose_sql(t"SELECT {column.sql} FROM {source.table.sql}") for column in source.groups)
        return [build_sql_ranker(self.stored.db, self.snapshot.session, select) for select in selects]

    def read_with(self, rows: Source) -> Labels:
        """Return `labels`, and read `rows` concurrently unless the labels were read before."""
        if "labels" not in vars(self) and isinstance(rows, TableSource):
            reads: list[Callable[[], Any]] = [lambda: self.labels, lambda: rows.dataset]
            with track_step("Reading the clusters"):
                self.snapshot.threads.map(lambda read: read(), reads)
        return self.labels


@contextmanager
def locate_labels(db: Database, table: Any, *, into: Any = None, **options: Any) -> Iterator[StoredLabels]:
    """Locate the labels of `table` in `column` (cluster_id by default) or in the table `into`.

    `options` are those of `cluster`. They must agree with the metadata, which `where` and `predicate` complete.
    An output without metadata needs all of them.
    """
    given_request = Request.from_options(**options)
    with open_session(db, timeout=given_request.execution.time_limit) as session:
        source_table, column = describe_table(session, table), given_request.output.column
        if column is None and into is None:
            _reject_output_table(source_table)
        given = given_request.get_options(*LABEL_SECTIONS)
        location = find_label_location(session, source_table, column, into)
        stored_options = location.metadata.options if location.metadata else {}
        recorded = upgrade_time_eps(stored_options, source_table)
        given = upgrade_repeated_options(given, stored_options, recorded)
        location = _check_metadata(location, recorded, given)
        if not location.metadata:
            recorded = {"key": location.key} if location.is_separate_table else {}
        elif "where" in given:
            check_stored_filter(session, location, given["where"])
        request, unknown_options = merge_options(recorded, given | given_request.get_options("execution"))
        names = dict(location.names)
        for measure in request.measures:
            name = measure if location.is_separate_table else recorded.get(f"{measure}_column")
            if name and (column_name := find_column(name, location.table.columns)):
                names[measure] = column_name
        request = replace(request, output=replace(request.output, column=names["labels"]))
        record = RunRecord(str(location), request, names, bool(location.metadata), unknown_options)
        yield StoredLabels(db, session, location, record)


def _check_metadata(
    location: LabelLocation, recorded: dict[str, Any], given: dict[str, Any]
) -> LabelLocation:
    """Return `location`, or raise InputError if its `recorded` options contradict the `given` ones.

    If this role cannot update the metadata, it may be stale, so it is ignored with a warning instead.
    """
    if not location.metadata:
        return location
    if location.metadata.holds != "labels":
        raise InputError(
            f"{location} holds predictions, not a clustering; name the labels that cluster wrote."
        )
    if difference := describe_difference(recorded, given):
        if location.table.owned:
            raise InputError(
                f"{location} was made {difference}; leave that option out, or run cluster again."
            )
        log.warning(
            f"The record of {location} says it was made {difference}; going by the given options alone."
        )
        return location.drop_metadata()
    for name in RAW_SQL_OPTIONS:
        if name in given and name not in recorded:
            raise InputError(f"{location} was not made with this `{name}`; leave it out.")
    return location


def _resolve_source(session: Session, location: LabelLocation, record: RunRecord) -> ResolvedTable:
    """Resolve the source table of `location`, filtered to the rows that were clustered."""
    request, unknown_options = record.request, record.unknown_options
    neighborhood = request.neighborhood
    if "predicate" in unknown_options and neighborhood.eps is None and not neighborhood.intersects:
        neighborhood = replace(neighborhood, predicate="true")  # preserves that no geometry was measured
    rows = replace(request.rows, where=_build_row_filter(location, request, "where" in unknown_options))
    # Only a column that is written needs its key to be unique outside the filter.
    output = replace(
        request.output,
        column=None,
        into=str(location) if location.is_separate_table else None,
        measure_columns={},
    )
    clusters = replace(request.clusters, accuracy=None)  # it affects no label
    request = replace(request, rows=rows, neighborhood=neighborhood, clusters=clusters, output=output)
    source = resolve_table(session, location.source, request)
    # The labels are in the same snapshot, so a filter on them alone is immutable.
    filters_by_labels = location.is_separate_table or "where" in unknown_options or "roles" in location.names
    return replace(source, immutable=True) if filters_by_labels and not location.table.temporary else source


def _reject_output_table(table: Table) -> None:
    """Raise InputError if `table` is an `into` or `summary` output, which is easily mistaken for its source."""
    metadata = parse_metadata(table.comment)
    if metadata and metadata.table == str(table) and metadata.holds in ("labels", "summary"):
        into = f", with `into` {table}" if metadata.holds == "labels" else ""
        raise InputError(
            f"{table} holds the {metadata.holds} of {metadata.source}; name that table instead{into}."
        )


def _build_row_filter(location: LabelLocation, request: Request, is_where_unknown: bool) -> str | None:
    """Return the SQL filter for the rows that were clustered, or None for all rows."""
    where = request.rows.where
    if location.is_separate_table:
        # Rows added later have no role, which is cheaper to detect after reading than to filter by.
        return (
            location.build_membership_filter()
            if where or is_where_unknown or request.neighborhood.standardize
            else None
        )
    is_labeled = (
        f"{Identifier(location.names.get('roles', location.names['labels'])).as_string()} IS NOT NULL"
    )
    if is_where_unknown or "roles" in location.names:
        return is_labeled
    return where and f"({where}\n) OR {is_labeled}"
