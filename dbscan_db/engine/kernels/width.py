"""Cutting a cluster hierarchy into the largest subclusters whose width is within a limit.

A cluster's width is the greatest distance between two of its rows. The raised limit is `bounds.outer_radius`.
"""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.distance import (
    DistanceBounds,
    is_fully_within,
    measure_box_distance,
    measure_point_distance,
)
from dbscan_db.engine.kernels.jit import (
    BoolArray,
    FloatArray,
    IntArray,
    ThreadPool,
    jit_internal,
    jit_no_alloc,
)
from dbscan_db.engine.kernels.search import MAX_STEPS_PER_CALL, run_interruptibly
from dbscan_db.engine.kernels.spanning import Edges

_MAX_BRUTE_FORCE_PAIRS = (
    4096  # faster to measure than to split, especially where many features make boxes loose
)


class _OrderedRows(NamedTuple):
    """Rows, of shape (n, d), in an order in which every cluster is a contiguous range."""

    points: FloatArray
    center: FloatArray
    radius: FloatArray
    outer: IntArray
    boxes: FloatArray
    stack: IntArray
    """Pairs of (start, stop) ranges. All fields but `points` are scratch space for `_is_within_width`."""

    @classmethod
    def from_points(cls, points: FloatArray) -> _OrderedRows:
        """Allocate the scratch arrays for `points`."""
        count, dims = points.shape
        center, radius, outer = np.empty((1, dims)), np.empty(count), np.empty(count, np.int64)
        return cls(points, center, radius, outer, np.empty((2, 2 * dims)), np.empty((128, 2, 2), np.int64))


def find_wide_rows(
    axes: list[FloatArray], cluster: IntArray, bounds: DistanceBounds, threads: ThreadPool
) -> BoolArray:
    """Return for each row whether its `cluster` is wider than the limit."""
    offsets = np.r_[0, np.cumsum(np.bincount(cluster + 1))]  # noise comes first
    points, is_wide = np.empty((len(cluster), len(axes))), np.zeros(len(offsets) - 1, np.bool_)
    for k, axis in enumerate(axes):
        _scatter_by_cluster(axis, cluster, offsets.copy(), points, k)
    run_interruptibly(
        threads,
        _flag_wide_clusters,
        1,
        len(is_wide),
        _OrderedRows.from_points(points),
        bounds,
        offsets,
        is_wide,
    )
    return is_wide[cluster + 1]


def cut_hierarchy(
    points: FloatArray, edges: Edges, bounds: DistanceBounds, threads: ThreadPool
) -> tuple[IntArray, FloatArray]:
    """Return each row's subcluster, and the weight below which that subcluster is separate.

    `points` has shape (n, d). Edges of equal weight are removed together.
    """
    row_count = len(points)
    next_row, level, order = np.full(row_count, -1), np.full(row_count, np.inf), np.empty(row_count, np.int64)
    lists = np.c_[np.arange(row_count), np.arange(row_count), np.ones(row_count, np.int64)]
    _order_by_linkage(
        edges.select(np.argsort(edges.weight)), np.arange(row_count), lists, next_row, level, order
    )
    level, start = np.append(level[order], np.inf), np.empty(row_count, np.int64)
    rows, ends = _OrderedRows.from_points(points[order]), np.empty(row_count, np.int64)
    run_interruptibly(threads, _cut_clusters, 0, row_count, rows, bounds, level, ends, start)
    subcluster, split_weight = np.empty_like(start), np.empty(row_count)
    subcluster[order], split_weight[order] = start, level[start]
    return subcluster, split_weight


@jit_no_alloc
def _scatter_by_cluster(
    axis: FloatArray, cluster: IntArray, next_index: IntArray, points: FloatArray, k: int
) -> None:
    """Copy `axis` to column `k` of `points`, counting-sorted by `cluster`."""
    for i in range(len(cluster)):
        points[next_index[cluster[i] + 1], k] = axis[i]
        next_index[cluster[i] + 1] += 1


@jit_no_alloc
def _flag_wide_clusters(
    k: int, stop: int, rows: _OrderedRows, bounds: DistanceBounds, offsets: IntArray, is_wide: BoolArray
) -> int:
    """Fill `is_wide[k:stop]` for the clusters that `offsets` delimits. Resumable."""
    first_offset = offsets[k]
    while k < stop and offsets[k] - first_offset < MAX_STEPS_PER_CALL:
        is_wide[k] = offsets[k] < offsets[k + 1] and not _is_within_width(
            rows, bounds, offsets[k], offsets[k + 1]
        )
        k += 1
    return k


@jit_internal
def _take_root(bounds: DistanceBounds, raised: float) -> float:
    return (
        np.sqrt(raised)
        if bounds.power == 2
        else raised ** (1 if bounds.power == np.inf else 1 / bounds.power)
    )


@jit_internal
def _is_within_width(rows: _OrderedRows, bounds: DistanceBounds, start: int, stop: int) -> bool:
    """Return whether no two of the rows from `start` to `stop` are farther apart than the limit.

    By the triangle inequality, two rows can exceed it only if their distances from a center add up to more than it.
    """
    points, first, second = rows.points, start, start
    for _ in range(2):  # the farthest row from the farthest row is nearly as far as any
        first, farthest = second, 0.0
        for i in range(start, stop):
            distance = measure_point_distance(bounds, points, first, i)
            if distance > bounds.outer_radius:
                return False
            if distance > farthest:
                second, farthest = i, distance
    for k in range(bounds.dims):
        rows.center[0, k] = points[first, k] / 2 + points[second, k] / 2
    limit, max_radius, outer_count = _take_root(bounds, bounds.outer_radius) * (1 - 1e-12), 0.0, 0
    for i in range(start, stop):
        rows.radius[i] = _take_root(bounds, measure_box_distance(bounds, rows.center, 0, 0, points, i, 0))
        max_radius = max(max_radius, rows.radius[i])
    for i in range(start, stop):
        if rows.radius[i] + max_radius > limit:
            rows.outer[outer_count], outer_count = i, outer_count + 1
    return _are_outer_rows_within_width(rows, bounds, outer_count, limit)


@jit_internal
def _are_outer_rows_within_width(
    rows: _OrderedRows, bounds: DistanceBounds, count: int, limit: float
) -> bool:
    """Test the first `count` of `rows.outer` by splitting pairs of ranges until their boxes decide or they are small.

    A range is always split at the same index, so the ranges on the stack keep their rows.
    """
    stack, top = rows.stack, 1
    for side in range(2):
        stack[0, side, 0], stack[0, side, 1] = 0, count
    while top:
        top -= 1
        ranges = stack[top]
        if (ranges[0, 1] - ranges[0, 0]) * (ranges[1, 1] - ranges[1, 0]) <= _MAX_BRUTE_FORCE_PAIRS:
            if not _are_pairs_within_width(rows, bounds, ranges, limit):
                return False
            continue
        side, axis, widest = _compute_range_boxes(rows, ranges)
        if is_fully_within(bounds, rows.boxes, 0, 1):
            continue
        if not widest:
            return False
        start, stop = ranges[side, 0], ranges[side, 1]
        middle = _partition_range(rows, start, stop, axis, rows.boxes[side, axis], widest)
        for end in range(2):
            stack[top + 1, 0, end], stack[top + 1, 1, end] = ranges[0, end], ranges[1, end]
        # The smaller half goes on top, which keeps the stack under 128.
        lower, upper = (top + 1, top) if middle - start < stop - middle else (top, top + 1)
        stack[lower, side, 1] = stack[upper, side, 0] = middle
        top += 2
    return True


@jit_internal
def _are_pairs_within_width(
    rows: _OrderedRows, bounds: DistanceBounds, ranges: IntArray, limit: float
) -> bool:
    """Test all pairs of the two `ranges` by brute force."""
    for i in rows.outer[ranges[0, 0] : ranges[0, 1]]:
        for j in rows.outer[ranges[1, 0] : ranges[1, 1]]:
            may_be_far = i < j and rows.radius[i] + rows.radius[j] > limit
            if may_be_far and measure_point_distance(bounds, rows.points, i, j) > bounds.outer_radius:
                return False
    return True


@jit_internal
def _compute_range_boxes(rows: _OrderedRows, ranges: IntArray) -> tuple[int, int, float]:
    """Fill `rows.boxes` for the two `ranges`. Return the range, axis and length of the longest side."""
    dims, longest = rows.points.shape[1], (0, 0, 0.0)
    for side in range(2):
        for axis in range(dims):
            low, high = np.inf, -np.inf
            for i in rows.outer[ranges[side, 0] : ranges[side, 1]]:
                low, high = min(low, rows.points[i, axis]), max(high, rows.points[i, axis])
            rows.boxes[side, axis], rows.boxes[side, dims + axis] = low, high
            if high - low > longest[2]:
                longest = side, axis, high - low
    return longest


@jit_internal
def _partition_range(rows: _OrderedRows, start: int, stop: int, axis: int, low: float, width: float) -> int:
    """Move the rows in the lower half of the range's box to its front, and return the index of the first other row."""
    middle = start
    for i in range(start, stop):
        if 2 * (rows.points[rows.outer[i], axis] - low) < width:
            rows.outer[i], rows.outer[middle] = rows.outer[middle], rows.outer[i]
            middle += 1
    return middle


@jit_no_alloc
def _order_by_linkage(
    edges: Edges,
    components: IntArray,
    lists: IntArray,
    next_row: IntArray,
    level: FloatArray,
    order: IntArray,
) -> None:
    """Fill `order` by Kruskal's algorithm on linked lists, with the longer list first in each concatenation.

    `lists` has shape (n, 3): head, tail and length. A row's `level` is the weight at which the list it heads was appended.
    """
    for k in range(len(edges.weight)):
        a, b = (
            disjoint_set.find_root(components, edges.first[k]),
            disjoint_set.find_root(components, edges.second[k]),
        )
        if a == b:
            continue
        a, b = (a, b) if lists[a, 2] >= lists[b, 2] else (b, a)
        next_row[lists[a, 1]], level[lists[b, 0]] = lists[b, 0], edges.weight[k]
        components[b], lists[a, 1], lists[a, 2] = a, lists[b, 1], lists[a, 2] + lists[b, 2]
    position = 0
    for component in range(len(components)):
        i = lists[component, 0] if components[component] == component else -1
        while i >= 0:
            order[position], i, position = i, next_row[i], position + 1


@jit_no_alloc
def _cut_clusters(
    first: int,
    stop: int,
    rows: _OrderedRows,
    bounds: DistanceBounds,
    level: FloatArray,
    ends: IntArray,
    start: IntArray,
) -> int:
    """Set `start` to the first row of each row's subcluster. Resumable.

    The clusters that begin at one row are nested, so a binary search finds the largest within the limit. The `level` of
    a subcluster's first row is lowered to that of its end, if that is less.
    """
    step_count = 0
    while first < stop and step_count < MAX_STEPS_PER_CALL:
        end, max_level, end_count = first + 1, -1.0, 0
        while True:
            if level[end] > max_level:
                ends[end_count], max_level, end_count = end, level[end], end_count + 1
            if (
                level[end] >= level[first]
                or measure_point_distance(bounds, rows.points, first, end) > bounds.outer_radius
            ):
                break
            end += 1
        low, high, probe = 0, end_count, end_count - 1
        while low + 1 < high:
            low, high = (probe, high) if _is_within_width(rows, bounds, first, ends[probe]) else (low, probe)
            probe = (low + high) // 2
        for i in range(first, ends[low]):
            start[i] = first
        level[first] = min(level[first], level[ends[low]])
        first, step_count = ends[low], step_count + end - first
    return first
