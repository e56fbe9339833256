"""Nearest-neighbor searches in memory: a new row's nearest core, and a seed's k nearest rows."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
lazy from scipy.spatial import KDTree

from dbscan_db.engine.block import find_duplicate_shapes
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.partition import ClusterIndex
from dbscan_db.engine.problem import Problem

MAX_CORES_PER_ROW = 300  # above this many cores within eps, a smaller eps is tried first
EPS_SHRINK_FACTOR = 0.2357  # no round number, at which the rows of a grid would tie


def assign_to_nearest_cores(problem: Problem, core_clusters: IntArray, max_shrink_steps: int = 8) -> IntArray:
    """Return the cluster id of each new row's nearest core, or 0 if no core is a neighbor.

    `problem.rows` holds the cores, in key order, and then the new rows. `core_clusters` has the cores' ids.
    Every core within eps is examined, so where cores are dense, a smaller eps is tried first.
    """
    rows, neighborhood, count = problem.rows, problem.neighborhood, len(core_clusters)
    if count in (0, len(rows.ids)):
        return np.zeros(len(rows.ids) - count, np.int64)
    block, is_core = neighborhood.build_index(problem, cache_results=False), np.arange(len(rows.ids)) < count
    can_deduplicate = (
        neighborhood.points_only and not neighborhood.has_predicate
    )  # coincident rows have the same neighbors
    if not (max_shrink_steps and (neighborhood.eps or can_deduplicate) and _has_dense_cores(block, is_core)):
        return np.maximum(
            block.attach_borders(is_core, np.pad(core_clusters, (0, len(is_core) - count)))[count:], 0
        )
    del block
    core_indices, new = np.arange(count), np.flatnonzero(~is_core)
    if can_deduplicate:  # only the one with the smallest key can win a tie
        columns = [column for column in (*rows.axes, rows.time, rows.group) if column is not None]
        core_indices = np.sort(find_unique_coordinates([column[:count] for column in columns])[0])
    shrunk_problem = problem.replace_eps(neighborhood.eps and neighborhood.eps * EPS_SHRINK_FACTOR)
    clusters = assign_to_nearest_cores(
        shrunk_problem.take(np.r_[core_indices, new]), core_clusters[core_indices], max_shrink_steps - 1
    )
    unassigned = clusters == 0
    clusters[unassigned] = assign_to_nearest_cores(
        problem.take(np.r_[core_indices, new[unassigned]]), core_clusters[core_indices], 0
    )
    return clusters


def _has_dense_cores(block: ClusterIndex, is_core: BoolArray) -> bool:
    """Return whether over 5% of a sample of the new rows have `MAX_CORES_PER_ROW` cores within eps."""
    new, deficit = np.flatnonzero(~is_core), np.zeros(len(is_core), np.int64)
    sample = new[:: len(new) // 1000 + 1]
    deficit[sample] = MAX_CORES_PER_ROW
    return bool(np.mean(block.compute_deficit(is_core.astype(np.int64), deficit)[sample] == 0) > 0.05)


def add_group_axis(
    points: FloatArray, group: IntArray | None, around: FloatArray | None = None
) -> tuple[FloatArray, float]:
    """Return `points` with an extra axis that separates groups, and a distance that only other groups exceed.

    `around` holds the points that set the scale, by default `points`.
    """
    if group is None:
        return points, np.inf
    separation = 2 * float(np.ptp(points if around is None else around, axis=0).sum()) or 1.0
    return np.column_stack([points, group * (2 * separation)]), separation


def find_unique_coordinates(axes: Sequence[Any] | FloatArray) -> tuple[IntArray, IntArray]:
    """Return the first row with each distinct coordinate tuple, and each row's index among those."""
    order = np.lexsort(axes)
    new = np.zeros(len(order), np.bool_)
    new[:1] = True
    for axis in axes:
        new[1:] |= np.diff(axis[order]) != 0
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(new) - 1
    return order[new], inverse


MAX_TREE_DIMENSIONS = 8


class NearestNeighborIndex(Protocol):
    """An index that answers k-nearest-neighbor queries."""

    neighbor_budget: int
    """The number of neighbors that it can find at interactive speed."""

    def sample_seeds(self, count: int) -> IntArray:
        """Return a deterministic sample of about `count` usable rows, or all if there are no more."""

    def query_nearest(self, seeds: IntArray, k: int) -> tuple[IntArray, FloatArray]:
        """Return the indices and distances of each seed's `k` nearest rows, as (seeds, k) arrays, nearest first.

        A missing neighbor is the seed itself at an infinite distance.
        """


class PointNeighborIndex:
    """A `NearestNeighborIndex` for points, on SciPy's k-d tree."""

    def __init__(self, problem: Problem, skip_coincident: bool) -> None:
        """Build the tree. With `skip_coincident`, points with equal coordinates count once."""
        self._neighborhood, self._threads = problem.neighborhood, problem.threads
        points = np.column_stack(self._neighborhood.get_coordinates(problem.rows))
        points, self._group_separation = add_group_axis(points, problem.rows.group if len(points) else None)
        self._points = points[find_unique_coordinates(points.T)[0]] if skip_coincident else points
        self._tree = KDTree(self._points, 32, compact_nodes=False, balanced_tree=False)
        # In many dimensions, a tree search degrades to a scan.
        self.neighbor_budget = 1_000_000 if points.shape[1] <= MAX_TREE_DIMENSIONS else 20_000

    def sample_seeds(self, count: int) -> IntArray:
        """Return a deterministic sample of at most `count` point indices."""
        return _sample_indices(len(self._points), count)

    def query_nearest(self, seeds: IntArray, k: int) -> tuple[IntArray, FloatArray]:
        """Return the indices and distances of each seed's `k` nearest points in its group."""
        self._threads.check_canceled()
        # A search reads every duplicate that it meets, so each distinct point is searched once.
        first, inverse = find_unique_coordinates(self._points[seeds].T)
        distances, rows = self._tree.query(
            self._points[seeds[first]],
            k,
            p=self._neighborhood.minkowski_power,
            distance_upper_bound=self._group_separation,
            workers=self._threads.count,
        )
        distances, rows = distances[inverse], rows[inverse]
        return np.where(distances < np.inf, rows, seeds[:, None]), self._neighborhood.convert_chords_to_arcs(
            distances
        )


class ShapeNeighborIndex:
    """A `NearestNeighborIndex` for shapes.

    Bounding boxes give lower bounds, and the verifier measures the nearest until no other can be nearer.
    """

    neighbor_budget = 8000

    def __init__(self, problem: Problem, skip_coincident: bool) -> None:
        """Compute the bounding boxes. With `skip_coincident`, shapes that touch the seed are ignored."""
        rows, neighborhood = problem.rows, problem.neighborhood
        kernel_input, self._skip_coincident, self._threads = (
            neighborhood.build_kernel_input(rows),
            skip_coincident,
            problem.threads,
        )
        self._low, self._high = (
            np.array(corner[: kernel_input.bounds.dims]) for corner in (kernel_input.low, kernel_input.high)
        )
        self._group = np.zeros(len(rows.ids), np.int64) if rows.group is None else rows.group
        self._verifier = problem.create_verifier(rows, neighborhood.replace_eps(np.inf))
        self._lower_bound_factor = 0.99 if neighborhood.on_spheroid else 1.0
        duplicates = find_duplicate_shapes(rows, kernel_input)
        self._representatives = (
            np.arange(len(rows.ids))
            if duplicates is None
            else duplicates.representatives[duplicates.group_indices]
        )
        self.neighbor_budget = min(self.neighbor_budget, 200_000_000 // max(len(rows.ids), 1))

    def sample_seeds(self, count: int) -> IntArray:
        """Return a deterministic sample of at most `count` row indices."""
        return _sample_indices(len(self._group), count)

    def query_nearest(self, seeds: IntArray, k: int) -> tuple[IntArray, FloatArray]:
        """Return the indices and distances of each seed's `k` nearest shapes in its group."""
        seeds, inverse = np.unique(self._representatives[seeds], return_inverse=True)
        rows, distances = np.repeat(seeds[:, None], k, axis=1), np.full((len(seeds), k), np.inf)
        distances[:, 0] = 0
        for seed_index, seed in enumerate(seeds if k > 1 else ()):
            self._threads.check_canceled()
            axis_gaps = np.maximum(
                np.maximum(self._low - self._high[:, [seed]], self._low[:, [seed]] - self._high), 0
            )
            gaps = np.where(
                self._group == self._group[seed],
                self._lower_bound_factor * np.sqrt((axis_gaps**2).sum(axis=0)),
                np.inf,
            )
            gaps[seed], size = np.inf, 2 * k
            while len(candidates := np.flatnonzero(gaps < distances[seed_index, -1])):
                batch = candidates[np.argpartition(gaps[candidates], min(size, len(candidates) - 1))[:size]]
                pairs = self._verifier(np.full(len(batch), seed), batch, distances=True)
                pairs = pairs.select(pairs.distance > 0) if self._skip_coincident else pairs
                merged_rows, merged_distances = (
                    np.r_[rows[seed_index], pairs.neighbor],
                    np.r_[distances[seed_index], pairs.distance],
                )
                best = np.argsort(merged_distances, kind="stable")[:k]
                rows[seed_index], distances[seed_index], gaps[batch], size = (
                    merged_rows[best],
                    merged_distances[best],
                    np.inf,
                    2 * size,
                )
        return rows[inverse], distances[inverse]


def _sample_indices(rows: int, count: int) -> IntArray:
    return np.sort(np.random.default_rng(0).choice(rows, min(count, rows), replace=False))
