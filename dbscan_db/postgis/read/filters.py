"""Comparison of a `where` with an output's rows.

Any role can read an output's comment, so it records only that there was a filter. Whether a later filter is the
same one is therefore decided from the rows, which requires the privilege to read them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from psycopg.sql import Composable

from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import Table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import OutputMetadata
from dbscan_db.postgis.read.expressions import validate_condition
from dbscan_db.postgis.read.labeled import LabelLocation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_and, load_statement
from dbscan_db.progress import log


class FilterCoverage(NamedTuple):
    """Row counts that compare a filter with a stored output."""

    stored_count: int
    """The labeled rows that are still in the source, or a sample of the hot spots."""
    excluded_count: int
    """The stored rows that fail the filter."""
    selected_count: int
    """The source's rows that pass it."""

    @property
    def is_other_filter(self) -> bool:
        """Whether the filter excludes most stored rows.

        An unchanged filter excludes some too, as rows are updated or a time window moves.
        """
        return 2 * self.excluded_count > self.stored_count


def would_replace_other_rows(
    session: Session, source: ResolvedTable, table: Table, metadata: OutputMetadata
) -> bool:
    """Return whether `source.where` excludes most of what is stored in the output that `metadata` describes."""
    if metadata.holds == "hotspots":
        if not (source.space.geometry and table.columns.keys() >= {"size", "outline"}):
            return False
        geometry = source.space.geometry.column.sql
        query = session.load_statement(
            "filters.count_hot_spots",
            table=table.sql,
            geometry=geometry,
            source=source.table.sql,
            where=source.where,
        )
        return _fetch_coverage(session, query).is_other_filter
    if not metadata.holds.endswith("labels"):
        return False  # roles, measures and summaries follow their labels
    if metadata.column:
        is_labeled: Composable = compose_sql(t"{metadata.column:i} IS NOT NULL")
    else:
        key = dict(zip(metadata.columns or (), source.key, strict=False))  # a table's key columns come first
        if any(name not in table.columns or table.columns[name].type != key[name].type for name in key):
            return False  # the table is refused for its columns instead
        is_labeled = _build_membership_condition(
            source.table, table, {name: column.name for name, column in key.items()}
        )
    return _measure_coverage(session, source.table, is_labeled, source.where).is_other_filter


def check_stored_filter(session: Session, location: LabelLocation, where: str) -> None:
    """Raise `InputError` if the labels were clearly made with another `where`, and warn if its rows differ."""
    if location.is_separate_table:
        key = dict(zip(location.key_columns, location.key, strict=True))
        is_labeled = _build_membership_condition(location.source, location.table, key)
    else:
        column = location.names.get("roles", location.names["labels"])
        is_labeled = compose_sql(t"{column:i} IS NOT NULL")
    checked_where = validate_condition(session, "`where`", where, location.source.sql)
    coverage = _measure_coverage(session, location.source, is_labeled, checked_where)
    if coverage.is_other_filter:
        raise InputError(
            f"{location} was not made with this `where`, which excludes {coverage.excluded_count:,} of its "
            f"{coverage.stored_count:,} labeled rows; give the same text as then, or run cluster again."
        )
    role_counts = location.metadata.counts if location.metadata else None
    expected_count = sum(role_counts.values()) if role_counts else None
    if expected_count is None and "roles" in location.names:
        expected_count = coverage.stored_count
    if coverage.excluded_count or expected_count not in (None, coverage.selected_count):
        log.warning(
            f"This `where` does not select the same rows as the run that wrote {location}; "
            "check that it is the same text, or run cluster again if rows have changed."
        )


def _build_membership_condition(source: Table, labels: Table, key: Mapping[str, str]) -> Composable:
    """Build the condition that `labels` has a row of `source`. `key` maps its columns to the source's."""
    same_key = join_with_and(
        compose_sql(t"__labels.{name:i} = {source.sql}.{source_name:i}") for name, source_name in key.items()
    )
    return compose_sql(t"EXISTS (SELECT FROM {labels.sql} __labels WHERE {same_key})")


def _measure_coverage(
    session: Session, source: Table, is_labeled: Composable, where: Composable
) -> FilterCoverage:
    query = load_statement(
        "filters.count_labeled_rows", source=source.sql, is_labeled=is_labeled, where=where
    )
    return _fetch_coverage(session, query)


def _fetch_coverage(session: Session, query: Composable) -> FilterCoverage:
    (result,) = session.execute_atomically(query, read_only=True)
    return FilterCoverage(*result.fetchone())
