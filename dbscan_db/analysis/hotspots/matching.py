"""Matching of clusters across periods: hot spot ids, statuses, and the counts that explain them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtr

from dbscan_db.analysis.hotspots.options import STATUSES
from dbscan_db.analysis.hotspots.periods import Periods
from dbscan_db.engine import ids
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.nearest import add_group_axis, assign_to_nearest_cores, find_unique_coordinates
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.verifier import GeosPairVerifier

NEW, RETURNED, GROWING, STABLE, SHRINKING, MERGED, GONE = range(len(STATUSES))
SIGNIFICANCE_LEVEL = 0.05
_CELL_HASH_FACTORS = (73_856_093, 19_349_663, 83_492_791)
_STRATUM_HASH_FACTOR = 2_654_435_761


class Entries(NamedTuple):
    """Arrays with an entry for each hot spot and period."""

    hotspot_id: IntArray
    period: IntArray
    cluster: IntArray
    """The cluster number. For MERGED and GONE, that of the previous period."""
    status: IntArray
    size: IntArray
    previous_size: IntArray
    observed: IntArray
    previous_observed: IntArray
    change_p: FloatArray
    merged_into: IntArray
    """0 unless the status is MERGED."""


def match_periods(
    problem: Problem, partition: Partition, row_groups: IntArray, periods: Periods, change: str
) -> Entries:
    """Follow the clusters of `partition` through `periods`, and return entries sorted by id and period.

    The groups of `problem` are strata, numbered consecutively over the periods of each of `row_groups`.
    """
    cluster, last_period = partition.cluster, len(periods.first_day) - 1
    size = np.bincount(cluster[cluster >= 0])
    count = len(size)
    period, group = np.empty((2, count), np.int64)
    period[cluster[cluster >= 0]] = periods.row_periods[cluster >= 0]
    group[cluster[cluster >= 0]] = row_groups[cluster >= 0]

    earlier, later = _assign_to_adjacent_cores(problem, partition)
    predecessor = _match_by_overlap(earlier, cluster, count)
    is_continued, successor = predecessor >= 0, np.full(count, -1)
    successor[predecessor[is_continued]] = np.flatnonzero(is_continued)
    ended = np.flatnonzero((successor < 0) & (period < last_period))
    origin = _match_across_gaps(problem, partition, row_groups, period, predecessor, ended)
    hotspot_id = _assign_track_ids(origin, period)
    absorber = _find_absorbers(cluster, earlier, later, size)[ended]

    # Both periods are counted over the union of the two zones. Sizes alone are biased: a cluster
    # loses its low-density margin in a short period, and gains rows that were always there in a merge.
    def count_rows(clusters: IntArray, is_counted: np.ndarray) -> IntArray:
        return np.bincount(clusters[is_counted & (clusters >= 0)], minlength=count)

    def is_outside_partner(nearest_cluster: IntArray, partner: IntArray) -> np.ndarray:
        return (cluster < 0) | (cluster != np.append(partner, -1)[nearest_cluster])

    as_current, as_previous = periods.counts_as_current, periods.counts_as_previous
    current_members, previous_members = count_rows(cluster, as_current), count_rows(cluster, as_previous)
    lost = count_rows(earlier, as_current & is_outside_partner(earlier, successor))
    gained = count_rows(later, as_previous & is_outside_partner(later, predecessor))
    observed = np.r_[current_members + np.append(lost, 0)[predecessor], lost[ended]]
    previous_observed = np.r_[np.append(previous_members, 0)[predecessor] + gained, previous_members[ended]]

    entry_cluster, entry_period = np.r_[np.arange(count), ended], np.r_[period, period[ended] + 1]
    exposure = periods.time_share[entry_period]
    if change == "share":
        exposure = _compute_row_shares(row_groups, periods, group[entry_cluster], entry_period)
    change_p, trend = _test_change(previous_observed, observed, exposure)
    status = np.r_[
        np.select([is_continued, origin >= 0], [trend[:count], RETURNED], NEW),
        np.where(absorber >= 0, MERGED, GONE),
    ]
    entries = Entries(
        hotspot_id[entry_cluster],
        entry_period,
        entry_cluster,
        status,
        np.pad(size, (0, len(ended))),
        np.r_[np.append(size, 0)[predecessor], size[ended]],
        observed,
        previous_observed,
        change_p,
        np.pad(np.append(hotspot_id, 0)[absorber], (count, 0)),
    )
    # An unfinished last period may be too short for a cluster to form.
    is_undecided = (
        (status == GONE) & (entry_period == last_period) & (trend != SHRINKING) & (not periods.finished)
    )
    order = np.lexsort((entry_period, entries.hotspot_id))
    return Entries._make(values[order[~is_undecided[order]]] for values in entries)


def _assign_to_adjacent_cores(problem: Problem, partition: Partition) -> IntArray:
    """Return the cluster of each row's nearest core within eps, or -1: in the previous period, and in the next."""
    strata, nearest_clusters = problem.rows.group, np.full((2, len(partition.cluster)), -1)
    cores = np.flatnonzero(partition.core & (partition.cluster >= 0))
    if strata is None or not len(cores):
        return nearest_clusters
    row_hashes, core_hashes = _hash_cells(problem, strata, cores)
    table_size = 2 ** (32 * len(cores)).bit_length()
    for nearest_cluster, shift in zip(nearest_clusters, (1, -1), strict=True):
        # Most rows are far from every core, and this filter keeps them out of the k-d tree.
        is_occupied = np.zeros(table_size, np.bool_)
        for hashes in core_hashes:
            is_occupied[(hashes + shift * _STRATUM_HASH_FACTOR) & (table_size - 1)] = True
        candidates = np.flatnonzero(is_occupied[row_hashes & (table_size - 1)])
        rows = problem.rows.take(np.r_[cores, candidates])
        rows = rows._replace(group=np.r_[strata[cores] + shift, strata[candidates]])
        combined = replace(problem, rows=rows, create_verifier=GeosPairVerifier)
        nearest_cluster[candidates] = assign_to_nearest_cores(combined, partition.cluster[cores] + 1) - 1
    return nearest_clusters


def _hash_cells(problem: Problem, strata: IntArray, cores: IntArray) -> tuple[IntArray, list[IntArray]]:
    """Return a hash of each row's stratum and grid cell, and those of the cells within eps of each of `cores`.

    A cell is wider than twice eps, so a core's neighborhood reaches at most two cells on each axis.
    """
    axes = problem.neighborhood.get_coordinates(problem.rows)
    radius = max(1.01 * problem.neighborhood.search_radius, 1e-9 * np.abs(axes).max(), 1e-300)
    row_hashes = strata * _STRATUM_HASH_FACTOR
    core_hashes = [row_hashes[cores]]
    for axis, factor in zip(axes, _CELL_HASH_FACTORS, strict=False):
        positions = axis / (2 * radius)
        row_hashes += np.floor(positions).astype(np.int64) * factor
        lower_hashes = np.floor(positions[cores] - 0.5).astype(np.int64) * factor
        core_hashes = [hashes + lower_hashes + step for hashes in core_hashes for step in (0, factor)]
    return row_hashes, core_hashes


def _match_by_overlap(old: IntArray, new: IntArray, count: int) -> IntArray:
    """Return each of `count` new clusters' old cluster or -1, one to one, given both for each row."""
    no_ids, highest_id = old[:0], int(old.max(initial=-1)) + 1
    assigned = ids.assign_ids(ids.count_overlaps(old + 1, new, count), count, no_ids, highest_id).ids
    return np.where(assigned <= highest_id, assigned - 1, -1)


def _match_across_gaps(
    problem: Problem,
    partition: Partition,
    row_groups: IntArray,
    period: IntArray,
    predecessor: IntArray,
    ended: IntArray,
) -> IntArray:
    """Return `predecessor`, with the last cluster of an `ended` hot spot for each cluster that resumes one.

    Periods are taken in order, so a hot spot is searched only in its latest cluster, however often it returns.
    """
    origin, neighborhood = predecessor.copy(), problem.neighborhood
    is_ended_core = partition.core & np.isin(partition.cluster, ended)
    is_unmatched = np.isin(partition.cluster, np.flatnonzero(predecessor < 0))
    if not is_ended_core.any():
        return origin
    selected = np.flatnonzero(is_ended_core | is_unmatched)
    selected = selected[np.argsort(period[partition.cluster[selected]], kind="stable")]
    cluster, coordinates = (
        partition.cluster[selected],
        neighborhood.get_coordinates(problem.rows.take(selected)),
    )
    points, separation = add_group_axis(np.column_stack(coordinates), row_groups[selected])
    search_limit = min(separation, 1.01 * neighborhood.search_radius or separation)  # exclusive

    ended_cores = np.flatnonzero(is_ended_core[selected])
    # Coincident cores count once, since a search would read all of them.
    distinct = find_unique_coordinates([*points[ended_cores].T, cluster[ended_cores]])[0]
    ended_cores = ended_cores[np.sort(distinct)]
    ended_periods, unmatched_rows = period[cluster[ended_cores]], np.flatnonzero(is_unmatched[selected])
    start_periods, offsets = np.unique(period[cluster[unmatched_rows]], return_index=True)

    cores, added_count, is_resumed = ended_cores[:0], 0, np.zeros(len(origin) + 1, np.bool_)
    for start_period, rows in zip(start_periods, np.split(unmatched_rows, offsets)[1:], strict=True):
        problem.threads.check_canceled()
        available_count = int(np.searchsorted(ended_periods, start_period - 1))
        cores, added_count = np.r_[cores, ended_cores[added_count:available_count]], available_count
        tree = KDTree(points[cores], 64, compact_nodes=False, balanced_tree=False)
        chords, nearest = tree.query(points[rows], distance_upper_bound=search_limit)
        is_near = np.isfinite(chords)
        is_near[is_near] = neighborhood.convert_chords_to_arcs(chords[is_near]) <= neighborhood.max_distance
        clusters, row_clusters = np.unique(cluster[rows[is_near]], return_inverse=True)
        origin[clusters] = _match_by_overlap(cluster[cores[nearest[is_near]]], row_clusters, len(clusters))
        is_resumed[origin[clusters]] = True
        cores = cores[~is_resumed[cluster[cores]]]
    return origin


def _find_absorbers(cluster: IntArray, earlier: IntArray, later: IntArray, size: IntArray) -> IntArray:
    """Return the next period's cluster that takes over most of each cluster's zone, or -1 if they take under half.

    The overlap is the larger of two counts: the old cluster's rows within eps of the new cores, and the reverse.
    """
    count = len(size)
    absorber, absorbed_count = np.full(count, -1), np.zeros(count, np.int64)
    overlaps = ids.count_overlaps(cluster + 1, later, count), ids.count_overlaps(earlier + 1, cluster, count)
    for old_ids, _, row_counts in overlaps:
        absorbed_count = np.maximum(absorbed_count, np.bincount(old_ids - 1, row_counts, count))
    old_ids, new, row_counts = map(np.concatenate, zip(*overlaps, strict=True))
    order = np.lexsort((new, -row_counts, old_ids))
    largest = order[np.diff(old_ids[order], prepend=0) != 0]
    absorber[old_ids[largest] - 1] = new[largest]
    return np.where(2 * absorbed_count >= size, absorber, -1)


def _compute_row_shares(
    row_groups: IntArray, periods: Periods, group: IntArray, period: IntArray
) -> FloatArray:
    """Return, for each `group` and `period`, its share of the rows counted in it and in the previous period."""
    period_count = len(periods.first_day)
    row_strata, strata = row_groups * period_count + periods.row_periods, group * period_count + period

    def count_rows(is_counted: np.ndarray, queried_strata: IntArray) -> IntArray:
        counted = np.sort(row_strata[is_counted])
        return np.searchsorted(counted, queried_strata, "right") - np.searchsorted(counted, queried_strata)

    current = count_rows(periods.counts_as_current, strata)
    return current / np.maximum(current + count_rows(periods.counts_as_previous, strata - 1), 1)


def _test_change(previous: IntArray, current: IntArray, exposure: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the p-value of the exact two-sided test of two Poisson rates, and GROWING, SHRINKING or STABLE.

    Conditional on the sum of the counts, `current` is binomial with the probability `exposure`.
    """
    p_decrease = bdtr(current, previous + current, exposure)
    p_increase = bdtr(previous, previous + current, 1 - exposure)
    p_value = np.minimum(2 * np.minimum(p_decrease, p_increase), 1)
    return p_value, np.select(
        [p_value > SIGNIFICANCE_LEVEL, p_increase < p_decrease], [STABLE, GROWING], SHRINKING
    )


def _assign_track_ids(origin: IntArray, period: IntArray) -> IntArray:
    """Return hot spot ids from 1, in order of first appearance. A cluster inherits the id of its `origin`."""
    root = np.where(origin < 0, np.arange(len(origin)), origin)
    while (root != root[root]).any():
        root = root[root]
    track_starts = np.flatnonzero(origin < 0)
    track_ids = np.zeros(len(origin), np.int64)
    track_ids[track_starts[np.argsort(period[track_starts], kind="stable")]] = np.arange(
        1, len(track_starts) + 1
    )
    return track_ids[root]
