"""`match`: comparing a run's clusters with the outlines in the summary, so that an id follows its cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Self

import numpy as np
import shapely
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine import ids
from dbscan_db.engine.ids import Overlaps, count_overlaps
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.outlines import GeometryArray
from dbscan_db.engine.summary import number_column_names
from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import OutputMetadata, parse_metadata
from dbscan_db.postgis.packed import encode_array
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite
from dbscan_db.postgis.write.table import TableOutput
from dbscan_db.progress import log, track_step
from dbscan_db.result import Events
lazy from dbscan_db.postgis.write.summary import SummaryOutput

_OUTLINES_PER_QUERY = 256  # limits the candidate pairs in memory


def measure_outline_overlaps(
    session: Session,
    stored: Composable,
    staged: Composable,
    id_column: str,
    equal_columns: Sequence[str],
    *,
    compare_times: bool = False,
) -> Overlaps:
    """Estimate, in thousandths, the rows that each id in `stored` shares with each id in `staged`.

    Both relations have the columns `id_column`, size and outline. A pair of rows counts only if they are equal in
    `equal_columns` and, with `compare_times`, their intervals from start_time to end_time overlap.
    `Overlaps.new` holds the staged id minus 1.
    """
    # A join would use either a spatial index or a hash of `equal_columns`. The first is quadratic when many groups
    # share a location, and the second when one group has many locations. So each partition gets its own index here.
    times = "date_part('epoch', start_time), date_part('epoch', end_time)" if compare_times else "0, 0"
    query = session.load_statement(
        "match.partitioned_outlines",
        stored=stored,
        staged=staged,
        id=Identifier(id_column),
        times=SQL(times),
        # The constant keeps the list from being empty.
        equal_columns=join_with_commas([SQL("0"), *map(Identifier, equal_columns)]),
        key_names=join_with_commas(Identifier(f"key_{k}") for k in range(len(equal_columns) + 1)),
    )
    rows = session.execute(query).fetchall()
    if not rows:
        return Overlaps(*np.empty((3, 0), np.int64))
    *columns, wkb = zip(*rows, strict=True)
    partition, is_staged, ids, sizes, start, end = map(np.array, columns)
    outlines = shapely.from_wkb(wkb)
    pairs = [np.empty((2, 0), np.int64)]
    for old, new in _find_candidate_pairs(outlines, partition, is_staged):
        session.check_canceled()
        pairs.append(np.array([old, new])[:, (start[old] <= end[new]) & (start[new] <= end[old])])
    old, new = np.hstack(pairs)
    share, intersects = _measure_shares(outlines[old], outlines[new])
    weights = np.ceil(1000 * np.minimum(sizes[old], sizes[new]) * share).astype(np.int64)
    return count_overlaps(ids[old[intersects]], ids[new[intersects]] - 1, int(ids.max()), weights[intersects])


def _find_candidate_pairs(
    outlines: GeometryArray, partition: IntArray, is_staged: BoolArray
) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield the indices of stored and staged outlines whose boxes intersect, within each run of equal `partition`."""
    for indices in np.split(np.arange(len(outlines)), np.flatnonzero(np.diff(partition)) + 1):
        staged_indices = indices[is_staged[indices]]
        tree = shapely.STRtree(outlines[staged_indices])
        for stored_indices in map(
            np.array, batched(indices[~is_staged[indices]], _OUTLINES_PER_QUERY, strict=False)
        ):
            old, new = tree.query(outlines[stored_indices])
            yield stored_indices[old], staged_indices[new]


def _measure_shares(old: GeometryArray, new: GeometryArray) -> tuple[FloatArray, BoolArray]:
    """Return each pair's common area as a share of its larger outline, and whether the pair intersects."""
    share, intersects = np.ones(len(old)), np.ones(len(old), np.bool_)
    changed = ~shapely.equals_exact(old, new)
    old, new = shapely.make_valid(old[changed]), new[changed]  # a stored outline may have been edited
    common = shapely.intersection(old, new)
    share[changed] = shapely.area(common) / np.maximum(shapely.area(old), shapely.area(new))
    intersects[changed] = ~shapely.is_empty(common)
    return share, intersects


def resolve_match(output: Output, summary: SummaryOutput | None) -> None:
    """Set `output.match` to the option, or else to the stored choice, and record it in the outputs' metadata."""
    if summary and (metadata := _get_summary_metadata(summary)):
        output.match = output.match or metadata.match  # a reload drops the label column's metadata
    if output.match == "location" and not summary:
        raise InputError(
            f"The ids in {output.name} are matched by location, which needs the outlines in their summary table; "
            "add `summary`, or give `match='rows'`."
        )
    if output.match == "location" and summary and not summary.geometry:
        raise InputError(
            "`match='location'` compares outlines, and these clusters have no geometry; give `match='rows'`."
        )
    if isinstance(output, TableOutput):
        output.table.metadata = replace(output.table.metadata, match=output.match)
    if summary:
        summary.table.metadata = replace(summary.table.metadata, match=output.match)


def _get_summary_metadata(summary: SummaryOutput) -> OutputMetadata | None:
    """Return the summary table's metadata, unless the table is new or describes other labels."""
    table = summary.table
    metadata = parse_metadata(table.reused_table.comment) if table.reused_table else None
    return (
        metadata
        if metadata and metadata.holds == "summary" and summary.output.is_owner_of(metadata)
        else None
    )


class OutlineMatcher:
    """A comparison of a summary's stored rows t with the rows s that `SummaryOutput.stage_summary` has staged."""

    def __init__(self, summary: SummaryOutput, metadata: OutputMetadata) -> None:
        self._summary, self._session, self._table = summary, summary.session, summary.table

        def get_comparable_columns(option: str, names: list[str]) -> list[str]:
            unchanged = metadata.options.get(option) == self._table.metadata.options.get(option)
            return names if unchanged and set(names) <= set(self._table.present_columns) else []

        group_columns = number_column_names("group_value", len(summary.source.groups))
        self._group_columns = get_comparable_columns("group_by", group_columns)
        self._time_columns = get_comparable_columns("time", ["start_time", "end_time"])

    @classmethod
    def create(cls, output: Output, summary: SummaryOutput | None) -> Self | None:
        """Return a matcher, or None if `match='rows'` or no stored outlines can be compared."""
        if output.match == "rows" or not (summary and summary.geometry and summary.table.reused_table):
            return None
        metadata, table = _get_summary_metadata(summary), summary.table
        transformable = summary.geometry.crs.srid and "outline" in summary.table.reused_table.columns
        if not metadata or not ("outline" in table.present_columns or transformable):
            return None
        if output.options.dry_run and not output.session.fetch_one(load_statement("rows.can_copy"))[0]:
            problem = (
                f"Comparing the outlines in {table} needs a temporary table, which this session cannot create"
            )
            if output.match == "location":
                raise InputError(
                    f"{problem}; run `dry_run` on a primary server with the TEMPORARY privilege."
                )
            log.warning(f"{problem}, so this dry run does not check whether the ids have moved.")
            return None
        return cls(summary, metadata)

    def check_carried_ids(self, pending: PendingWrite) -> None:
        """Raise InputError if matching by rows would move most ids, or detach users' data from its clusters."""
        session, events = self._session, pending.events
        new_id_count = len(events.born) + sum(map(len, events.split.values()))
        if new_id_count == pending.clusters:
            self._check_annotated_outlines()
            return
        conditions: list[Composable] = [
            compose_sql(t"t.{name:i} IS NOT DISTINCT FROM s.{name:i}") for name in self._group_columns
        ]
        if self._time_columns:
            conditions.append(SQL("t.start_time <= s.end_time AND s.start_time <= t.end_time"))
        query = session.load_statement(
            "match.count_moved",
            stored=self._select_stored(),
            staged=self._summary.staged,
            condition=join_with_and(conditions),
            highest_carried_id=Literal(pending.highest_id - new_id_count),
        )
        carried_count, moved_count = session.fetch_one(query)
        if pending.cluster_ids is not None:  # a repair stages only the clusters that it changed
            carried_count = pending.clusters - new_id_count
        if 2 * moved_count > carried_count:
            raise InputError(
                f"{moved_count:,} of {carried_count:,} cluster ids would move away from their outlines in "
                f"{self._table}, as happens when a reload gives the rows other keys, so no label was written; "
                "give `match='location'` to keep each id at its location, or `match='rows'` if the clusters do move."
            )

    def _check_annotated_outlines(self) -> None:
        """With no id carried, raise InputError if a cluster lies on an outline that has users' data."""
        if not self._table.may_be_in_use:
            return
        overlaps = self._find_overlaps(compose_sql(t"t.size > 0 AND {self._table.in_use}"))
        if annotated_count := len(ids.sort_unique(overlaps.old)):
            raise InputError(
                f"No row carries an earlier cluster id, as happens after a reload, but clusters lie on "
                f"{annotated_count:,} of the outlines in {self._table} that have your own data, so no label was "
                "written; give `match='location'` to keep those ids, or `match='rows'` to issue new ones."
            )

    def renumber_by_location(self, pending: PendingWrite) -> PendingWrite:
        """Give each cluster the id of the stored outline that it overlaps most, in the labels and the staged rows."""
        assert pending.relabeling
        session, summary, staged_ids = self._session, self._summary, pending.relabeling.cluster_ids
        with track_step("Matching the outlines"):
            stored = session.fetch_one(load_statement("match.select_stored_ids", summary=self._table.sql))
            live_ids, overlaps = np.array(stored.live_ids, np.int64), self._find_overlaps()
            indices = ids.replace_ids(overlaps.new + 1, staged_ids, np.arange(len(staged_ids)))
            overlaps = overlaps._replace(new=indices)
            metadata = _get_summary_metadata(summary)
            highest_id = max(
                summary.output.highest_id, stored.highest_id, metadata.highest_id if metadata else 0
            )
            numbering = ids.assign_ids(overlaps, len(staged_ids), live_ids, highest_id)
            numbering = numbering._replace(
                events=_exclude_ended_ids(numbering.events, numbering.ids, live_ids)
            )
            assignments = join_with_commas(
                compose_sql(t"{name:i} = ids.new_id") for name in summary.id_columns
            )
            renumber = load_statement(
                "match.renumber_clusters", staged=summary.staged, assignments=assignments
            )
            session.execute(renumber, [encode_array(staged_ids), encode_array(numbering.ids)])
            return pending.relabeling.apply(numbering)

    def _find_overlaps(self, row_filter: Composable | None = None) -> ids.Overlaps:
        return measure_outline_overlaps(
            self._session,
            self._select_stored(row_filter),
            self._summary.staged,
            "cluster_id",
            self._group_columns,
            compare_times=bool(self._time_columns),
        )

    def _select_stored(self, row_filter: Composable | None = None) -> Composable:
        """Return a subquery for the stored rows t that satisfy `row_filter`, with outlines in the source's SRID."""
        table, condition = self._table, row_filter or SQL("true")
        if "outline" in table.present_columns:
            return compose_sql(t"(SELECT * FROM {table.sql} t WHERE {condition})")
        assert self._summary.geometry
        return self._session.load_statement(
            "match.transformed_outlines",
            summary=table.sql,
            columns=join_with_commas(
                map(Identifier, ["cluster_id", "size", *self._group_columns, *self._time_columns])
            ),
            srid=Literal(self._summary.geometry.crs.srid),
            condition=condition,
        )


def _exclude_ended_ids(events: Events, cluster_ids: IntArray, live_ids: IntArray) -> Events:
    """Return the events among `live_ids`. An id that ended in an earlier run can return, but not merge or split."""
    live = set(live_ids.tolist())
    merged = {
        surviving_id: [old for old in ended_ids if old in live]
        for surviving_id, ended_ids in events.merged.items()
    }
    split = {old: new for old, new in events.split.items() if old in live}
    continued = live.union(*split.values())
    return Events(
        born=[new for new in cluster_ids.tolist() if new not in continued],
        merged={surviving_id: ended_ids for surviving_id, ended_ids in merged.items() if ended_ids},
        split=split,
        gone=events.gone,
    )
