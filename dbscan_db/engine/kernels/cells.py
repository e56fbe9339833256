"""A sparse grid index for Monte Carlo trials: DBSCAN's linked cores, and the points within eps of them.

A cell is at least eps wide, and the index is only the points sorted by cell. So a subset of an index is an index,
and needs no tree to be built.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dbscan_db.engine.kernels.disjoint_set import union_sets
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, jit_cached, jit_inline

ROW_STRIDE = 2**32  # the difference between the keys of vertically adjacent cells
_MAX_CELL_NUMBER = 2**30
_MAX_PAIRS_PER_POINT = 128  # above this, the k-d tree is faster


class CellIndex(NamedTuple):
    """Points in segments that do not interact, each sorted by cell key."""

    points: FloatArray
    """Of shape (n, 3)."""
    keys: IntArray
    offsets: IntArray
    """Segment k is the points from `offsets[k]` to `offsets[k + 1]`."""

    def take(self, indices: IntArray, offsets: IntArray) -> CellIndex:
        """Return the points at `indices` in the segments `offsets`. Their keys must ascend in each segment."""
        return CellIndex(self.points.take(indices, axis=0), self.keys.take(indices), offsets)


class Grid(NamedTuple):
    """Square cells in a plane. Points are projected orthogonally onto it, which increases no distance."""

    basis: FloatArray
    """Two orthonormal vectors, of shape (2, 3)."""
    cell_size: float
    squared_eps: float

    @classmethod
    def from_coordinates(cls, coordinates: Sequence[FloatArray], squared_eps: float) -> Self:
        """Build a grid for planar or geocentric `coordinates`. On a globe, it is tangent at their median."""
        center = np.array([np.median(axis) for axis in coordinates])
        basis = np.linalg.qr(center[:, None], "complete")[0].T[1:] if len(center) == 3 else np.eye(2, 3)
        min_cell_size = max(2 * float(np.abs(center).max()) / _MAX_CELL_NUMBER, 1e-100)
        return cls(basis, max(math.sqrt(squared_eps) * (1 + 1e-6), min_cell_size), squared_eps)

    def build_index(
        self, coordinates: Sequence[FloatArray], segments: IntArray
    ) -> tuple[CellIndex, IntArray]:
        """Return the index of points with the numbers `segments`, and the stable order in which it holds them."""
        points = np.zeros((len(segments), 3))
        for k, axis in enumerate(coordinates):
            points[:, k] = axis
        # Clipping merges the outermost cells, which separates no neighbors.
        column, row = (
            np.floor(sum(v * axis for v, axis in zip(vector, coordinates, strict=False)) / self.cell_size)
            .clip(-_MAX_CELL_NUMBER, _MAX_CELL_NUMBER)
            .astype(np.int64)
            for vector in self.basis
        )
        keys = row * ROW_STRIDE + column
        order = np.argsort(keys, kind="stable")
        segment_order, offsets = sort_by_segment(segments[order])
        order = order[segment_order]
        return CellIndex(points, keys, offsets).take(order, offsets), order


@jit_cached
def sort_by_segment(segments: IntArray) -> tuple[IntArray, IntArray]:
    """Return the stable order of `segments`, which are numbers from 0, and their offsets, by counting sort."""
    segment_count = 0
    for segment in segments:
        segment_count = max(segment_count, segment + 1)
    offsets, order = np.zeros(segment_count + 1, np.int64), np.empty(len(segments), np.int64)
    for segment in segments:
        offsets[segment + 1] += 1
    for k in range(segment_count):
        offsets[k + 1] += offsets[k]
    cursors = offsets.copy()
    for i in range(len(segments)):
        order[cursors[segments[i]]] = i
        cursors[segments[i]] += 1
    return order, offsets


@jit_cached
def split_index(index: CellIndex, segments: IntArray, offsets: IntArray) -> tuple[CellIndex, IntArray]:
    """Distribute the points of `index` to new `segments`, which have `offsets`. Return that index and its order.

    The points of a new segment must come from one segment of `index`.
    """
    points, keys, order = np.empty_like(index.points), np.empty_like(index.keys), np.empty_like(index.keys)
    cursors = offsets.copy()
    for i in range(len(segments)):
        j = cursors[segments[i]]
        cursors[segments[i]], keys[j], order[j] = j + 1, index.keys[i], i
        for axis in range(3):
            points[j, axis] = index.points[i, axis]
    return CellIndex(points, keys, offsets), order


@jit_cached
def link_cores(index: CellIndex, squared_eps: float, min_points: int) -> tuple[bool, IntArray, IntArray]:
    """Run grid-based DBSCAN without borders on each segment of `index`.

    Return whether it ran, the indices of the cores in ascending order, and their clusters as 0, 1, 2. It does
    not run where the cells hold too many pairs.
    """
    points, keys, offsets = index
    cores, clusters = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    core_count = cluster_count = 0
    for segment in range(len(offsets) - 1):
        start, stop = offsets[segment], offsets[segment + 1]
        segment_points, segment_keys, count = points[start:stop], keys[start:stop], stop - start
        neighbor_counts, next_starts = np.ones(count, np.int64), np.empty(count, np.int64)
        # Each pair is visited once: from its first point, in the rest of the same row of cells or in the next row.
        next_start, remaining_pairs = 0, _MAX_PAIRS_PER_POINT * count
        for i in range(count):
            key = segment_keys[i]
            for _ in range(3):  # most searches end within these steps, which have no branch to mispredict
                next_start += (next_start < count) & (
                    segment_keys[min(next_start, count - 1)] < key + ROW_STRIDE - 1
                )
            next_starts[i] = next_start = _advance_to_key(
                segment_keys, next_start, count, key + ROW_STRIDE - 1
            )
            for j, last_key in ((i + 1, key + 1), (next_start, key + ROW_STRIDE + 1)):
                while j < count and segment_keys[j] <= last_key:
                    is_neighbor = (
                        measure_squared_distance(segment_points, i, segment_points, j) <= squared_eps
                    )
                    neighbor_counts[i] += is_neighbor
                    neighbor_counts[j] += is_neighbor
                    j, remaining_pairs = j + 1, remaining_pairs - 1
            if remaining_pairs < 0:
                return False, cores[:0], clusters[:0]

        segment_cores: Any = np.flatnonzero(neighbor_counts >= min_points)
        parent = np.arange(count)
        for i in segment_cores:
            key = segment_keys[i]
            for j, last_key in ((i + 1, key + 1), (next_starts[i], key + ROW_STRIDE + 1)):
                while j < count and segment_keys[j] <= last_key:
                    is_neighbor = (
                        measure_squared_distance(segment_points, i, segment_points, j) <= squared_eps
                    )
                    if is_neighbor & (neighbor_counts[j] >= min_points) & (parent[j] != parent[i]):
                        union_sets(parent, i, j)
                    j += 1
        for i in segment_cores:  # a parent precedes its children, so its entry is already its cluster number
            is_root = parent[i] == i
            cores[core_count] = start + i
            clusters[core_count] = parent[i] = cluster_count if is_root else parent[parent[i]]
            core_count, cluster_count = core_count + 1, cluster_count + is_root
    return True, cores[:core_count], clusters[:core_count]


@jit_cached
def count_zone_points(
    zones: CellIndex,
    selected: IntArray,
    index: CellIndex,
    segments: IntArray,
    squared_eps: float,
    lower_bound: bool,
) -> IntArray:
    """Count, for each k, the points of segment `segments[k]` of `index` in the zone `selected[k]`.

    A zone is everything within eps of a segment of `zones`. With `lower_bound`, only the zone's middle point
    is used.
    """
    counts, counted_by = np.zeros(len(selected), np.int64), np.zeros(len(index.keys), np.int32)
    box = np.empty((2, 3))
    for k in range(len(selected)):
        first, zone_stop = zones.offsets[selected[k]], zones.offsets[selected[k] + 1]
        if lower_bound:
            first = (first + zone_stop) // 2
            zone_stop = first + 1
        start, stop = index.offsets[segments[k]], index.offsets[segments[k] + 1]
        while first < zone_stop:  # the cores of one cell at a time
            key = zones.keys[first]
            cell_stop = _advance_to_key(zones.keys, first, zone_stop, key + 1)
            _compute_box(zones.points, first, cell_stop, box)
            for center_key in (key - ROW_STRIDE, key, key + ROW_STRIDE):
                j = search_key(index.keys, start, stop, center_key - 1)
                while j < stop and index.keys[j] <= center_key + 1:
                    if counted_by[j] <= k and _measure_box_distance(box, index.points, j) <= squared_eps:
                        for i in range(first, cell_stop):
                            if measure_squared_distance(zones.points, i, index.points, j) <= squared_eps:
                                counted_by[j] = k + 1
                                counts[k] += 1
                                break
                    j += 1
            first = cell_stop
    return counts


@jit_inline
def _advance_to_key(keys: IntArray, start: int, stop: int, key: int) -> int:
    """Return the first index from `start` to `stop` whose key is `key` or more, by linear search."""
    while start < stop and keys[start] < key:
        start += 1
    return start


@jit_inline
def search_key(keys: IntArray, start: int, stop: int, key: int) -> int:
    """Return what `_advance_to_key` does, by binary search."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if keys[middle] < key else (start, middle)
    return start


@jit_inline
def _compute_box(points: FloatArray, start: int, stop: int, box: FloatArray) -> None:
    """Fill `box`, of shape (2, 3), with the low and high corner of `points[start:stop]`."""
    for axis in range(3):
        box[0, axis] = box[1, axis] = points[start, axis]
        for i in range(start + 1, stop):
            box[0, axis] = min(box[0, axis], points[i, axis])
            box[1, axis] = max(box[1, axis], points[i, axis])


@jit_inline
def _measure_box_distance(box: FloatArray, points: FloatArray, j: int) -> float:
    """Return the squared distance from `points[j]` to `box`."""
    total = 0.0
    for axis in range(3):
        total += max(box[0, axis] - points[j, axis], points[j, axis] - box[1, axis], 0.0) ** 2
    return total


@jit_inline
def measure_squared_distance(a: FloatArray, i: int, b: FloatArray, j: int) -> float:
    """Return the squared distance between `a[i]` and `b[j]`."""
    return (a[i, 0] - b[j, 0]) ** 2 + (a[i, 1] - b[j, 1]) ** 2 + (a[i, 2] - b[j, 2]) ** 2
