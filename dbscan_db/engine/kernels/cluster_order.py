"""OPTICS (Ankerst, Breunig, Kriegel and Sander): the cluster order, and the clusters in it.

The paper updates the reachability of all neighbors within eps, which is quadratic when eps is large. But the final
update of a row either lies within the core distance of one of its two rows, or is a minimum mutual-reachability edge
out of the processed rows, and the spanning tree has such an edge. Only those updates are made.

Xi extraction from an OPTICS order: valleys of the reachability plot, between a steep down and a steep up area.

The rules are the paper's as scikit-learn amends them, with Schubert and Gertz's predecessor correction.
A step is steep if its lower end is at most `steep_ratio`, which is 1 - xi, times its higher end.
One rule is added: a cluster ends at a jump in reachability. Steep areas would otherwise include arbitrarily far rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dbscan_db.engine.kernels.distance import DistanceBounds, measure_point_distance
from dbscan_db.engine.kernels.jit import (
    BoolArray,
    FloatArray,
    IntArray,
    ThreadPool,
    jit_inline,
    jit_internal,
    jit_no_alloc,
)
from dbscan_db.engine.kernels.search import (
    MAX_STEPS_PER_CALL,
    SearchStack,
    compute_node_extremes,
    push_children,
    push_root,
    run_interruptibly,
)
from dbscan_db.engine.kernels.spanning import Edges
from dbscan_db.engine.kernels.tree import KdTree
from dbscan_db.progress import track_step

_UNSEEN, _PROCESSED = -1, -2


class ClusterOrder(NamedTuple):
    """The OPTICS result, as arrays of shape (n,) indexed by row."""

    position: IntArray
    reachability: FloatArray
    """Infinite for a row that no earlier row reaches."""
    predecessor: IntArray
    """The position of the row that reaches it, or -1."""


class _SeedHeap(NamedTuple):
    """A binary min-heap of rows, keyed by reachability and then by rank."""

    heap: IntArray
    heap_index: IntArray
    """Each row's index in `heap`, or `_UNSEEN` or `_PROCESSED`."""
    rank: IntArray
    reachability: FloatArray
    counts: IntArray
    """The size of the heap, and the rank below which all rows are processed."""


class _UpdateGraph(NamedTuple):
    """The data that determines which rows a processed row updates."""

    core: FloatArray
    node_max_core: FloatArray
    """The maximum core distance in each node."""
    start: IntArray
    adjacent_rows: IntArray
    """Row i's neighbors in the spanning tree are `adjacent_rows[start[i] : start[i + 1]]`."""
    coordinate_rank: IntArray
    """From `rank_coordinates`; equal for duplicates."""
    searched: BoolArray
    """By coordinate rank. A duplicate of a searched row would update nothing."""


def rank_coordinates(axes: Sequence[Any], threads: ThreadPool) -> IntArray:
    """Return each row's dense rank in lexicographic order of `axes`. Unlike `np.lexsort`, this is interruptible."""
    values, coordinate_rank = np.unique(axes[0], return_inverse=True)
    for axis in axes[1:]:
        if len(values) < len(coordinate_rank):
            threads.check_canceled()
            values, coordinate_rank = np.unique(
                coordinate_rank * len(coordinate_rank) + np.unique(axis, return_inverse=True)[1],
                return_inverse=True,
            )
    return coordinate_rank


def compute_cluster_order(
    tree: KdTree,
    bounds: DistanceBounds,
    core: FloatArray,
    edges: Edges,
    coordinate_rank: IntArray,
    threads: ThreadPool,
) -> ClusterOrder:
    """Return the cluster order, given the core distances `core` and the spanning tree `edges`.

    Ties go to the row that came first in the tree's input.
    """
    row_count, rank = len(core), tree.items[:, -1].astype(np.int64)
    rows_by_rank = np.empty(row_count, np.int64)
    rows_by_rank[rank] = np.arange(row_count)
    endpoints = np.r_[edges.first, edges.second]
    start = np.r_[0, np.cumsum(np.bincount(endpoints, minlength=row_count))]
    adjacent_rows = np.r_[edges.second, edges.first][np.argsort(endpoints)]
    graph = _UpdateGraph(
        core, np.empty(len(tree.left)), start, adjacent_rows, coordinate_rank, np.zeros(row_count, np.bool_)
    )
    compute_node_extremes(tree, core, True, graph.node_max_core)

    order = ClusterOrder(np.empty(row_count, np.int64), np.full(row_count, np.inf), np.full(row_count, -1))
    seeds = _SeedHeap(
        np.empty(row_count, np.int64),
        np.full(row_count, _UNSEEN),
        rank,
        order.reachability,
        np.zeros(2, np.int64),
    )
    with track_step("Ordering rows"):
        run_interruptibly(
            threads,
            _expand_cluster_order,
            0,
            row_count,
            tree,
            bounds,
            SearchStack.from_tree(tree),
            graph,
            seeds,
            rows_by_rank,
            order,
        )
    return order


@jit_inline
def _has_priority(seeds: _SeedHeap, i: int, j: int) -> bool:
    a, b = seeds.reachability[i], seeds.reachability[j]
    return a < b or (a == b and seeds.rank[i] < seeds.rank[j])


@jit_inline
def _sift_up(seeds: _SeedHeap, i: int, index: int) -> None:
    """Store row `i` at heap position `index`, and move it up until the heap is ordered."""
    while index and _has_priority(seeds, i, seeds.heap[(index - 1) // 2]):
        parent_row = seeds.heap[(index - 1) // 2]
        seeds.heap[index], seeds.heap_index[parent_row] = parent_row, index
        index = (index - 1) // 2
    seeds.heap[index], seeds.heap_index[i] = i, index


@jit_inline
def _pop_seed(seeds: _SeedHeap, rows_by_rank: IntArray) -> int:
    """Remove and return the seed of minimum reachability or, if there is none, the first unprocessed row."""
    if not seeds.counts[0]:
        while seeds.heap_index[rows_by_rank[seeds.counts[1]]] == _PROCESSED:
            seeds.counts[1] += 1
        return rows_by_rank[seeds.counts[1]]
    seeds.counts[0] -= 1
    first, size, index, child = seeds.heap[0], seeds.counts[0], 0, 1
    while child < size:
        child += child + 1 < size and _has_priority(seeds, seeds.heap[child + 1], seeds.heap[child])
        seeds.heap[index], seeds.heap_index[seeds.heap[child]] = seeds.heap[child], index
        index, child = child, 2 * child + 1
    _sift_up(seeds, seeds.heap[size], index)
    return first


@jit_inline
def _update_seed(seeds: _SeedHeap, order: ClusterOrder, j: int, reachability: float, position: int) -> None:
    """Lower the reachability of the unprocessed row `j`, and record `position` as its predecessor."""
    if seeds.heap_index[j] != _PROCESSED and reachability < seeds.reachability[j]:
        seeds.reachability[j], order.predecessor[j] = reachability, position
        if seeds.heap_index[j] == _UNSEEN:
            seeds.heap_index[j] = seeds.counts[0]
            seeds.counts[0] += 1
        _sift_up(seeds, j, seeds.heap_index[j])


@jit_no_alloc
def _expand_cluster_order(
    position: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    graph: _UpdateGraph,
    seeds: _SeedHeap,
    rows_by_rank: IntArray,
    order: ClusterOrder,
) -> int:
    """Assign the positions from `position` to `stop`, as the paper's ExpandClusterOrder does. Resumable."""
    step_count = 0
    while position < stop and step_count < MAX_STEPS_PER_CALL:
        i = _pop_seed(seeds, rows_by_rank)
        seeds.heap_index[i], order.position[i], core = _PROCESSED, position, graph.core[i]
        for k in range(graph.start[i], graph.start[i + 1]):
            j = graph.adjacent_rows[k]
            _update_seed(
                seeds, order, j, max(core, measure_point_distance(bounds, tree.items, i, j)), position
            )
        top = push_root(tree, stack) if core < np.inf and not graph.searched[graph.coordinate_rank[i]] else 0
        graph.searched[graph.coordinate_rank[i]] = True
        while top:
            top, step_count = top - 1, step_count + bounds.dims
            node = stack.node[top]
            if stack.gap[top] > min(max(core, graph.node_max_core[node]), bounds.outer_radius):
                continue
            if tree.left[node] >= 0:
                top = push_children(tree, bounds, stack, top, node, tree.items, i, 0)
                continue
            for j in range(tree.start[node], tree.stop[node]):
                distance = measure_point_distance(bounds, tree.items, i, j)
                if distance <= min(max(core, graph.core[j]), bounds.outer_radius):
                    _update_seed(seeds, order, j, max(core, distance), position)
        position, step_count = position + 1, step_count + 1
    return position


_MAX_JUMP_RATIO = 10  # times the highest reachability in the valley below


class _SteepDownAreas(NamedTuple):
    """The steep down areas at which a cluster may yet start."""

    start: IntArray
    end: IntArray
    peak: FloatArray
    """The maximum reachability since the area's end: the paper's mib value."""


def extract_xi_clusters(order: ClusterOrder, xi: float, min_points: int, min_size: int) -> IntArray:
    """Return each row's innermost xi-cluster, or -1. `order.reachability` holds distances, not raised ones."""
    count = len(order.position)
    plot, predecessor, cluster = np.full(count + 1, np.inf), np.empty(count, np.int64), np.full(count, -1)
    plot[order.position], predecessor[order.position] = order.reachability, order.predecessor
    down_areas = _SteepDownAreas(np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count))
    _extract_clusters(plot, predecessor, 1 - xi, min_points, min_size, down_areas, cluster)
    return cluster[order.position]


@jit_internal
def _is_steep(plot: FloatArray, index: int, steep_ratio: float, is_down: bool) -> bool:
    ratio = plot[index] / plot[index + 1]
    return ratio >= 1 / steep_ratio if is_down else ratio <= steep_ratio


@jit_internal
def _find_area_end(plot: FloatArray, start: int, steep_ratio: float, is_down: bool, min_points: int) -> int:
    """Return the end of a steep area, which is monotonic and has at most `min_points` consecutive non-steep steps."""
    end = start
    for index in range(start + 1, len(plot) - 1):
        if _is_steep(plot, index, steep_ratio, is_down):
            end = index
        elif index - end > min_points or (
            plot[index] < plot[index + 1] if is_down else plot[index] > plot[index + 1]
        ):
            break
    return end


@jit_internal
def _trim_at_jumps(plot: FloatArray, start: int, end: int, first: int, last: int, min_size: int) -> range:
    """Grow the range `first` to `last` toward `start` and `end` until a jump above `_MAX_JUMP_RATIO`, and return it."""
    level = 0.0
    for index in range(first + 1, last + 1):
        level = max(level, plot[index])
    while start < first or last < end:
        extends_left = last == end or (start < first and plot[first] < plot[last + 1])
        step = plot[first] if extends_left else plot[last + 1]
        if step > _MAX_JUMP_RATIO * level and last - first + 1 >= min_size:
            break
        first, last, level = first - extends_left, last + 1 - extends_left, max(level, step)
    return range(first, last + 1)


@jit_no_alloc
def _extract_clusters(
    plot: FloatArray,
    predecessor: IntArray,
    steep_ratio: float,
    min_points: int,
    min_size: int,
    down_areas: _SteepDownAreas,
    cluster: IntArray,
) -> None:
    """Fill `cluster`, by position, from the reachability `plot` of shape (n + 1,), as the paper's ExtractClusters does."""
    index, peak, area_count = 0, 0.0, 0
    while index < len(cluster):
        peak, is_down = max(peak, plot[index]), _is_steep(plot, index, steep_ratio, True)
        if not is_down and not _is_steep(plot, index, steep_ratio, False):
            index += 1
            continue
        retained_count = 0
        for k in range(area_count if peak < np.inf else 0):
            if peak <= plot[down_areas.start[k]] * steep_ratio:
                down_areas.start[retained_count], down_areas.end[retained_count] = (
                    down_areas.start[k],
                    down_areas.end[k],
                )
                down_areas.peak[retained_count] = max(down_areas.peak[k], peak)
                retained_count += 1
        last = _find_area_end(plot, index, steep_ratio, is_down, min_points)
        area_count, peak = retained_count + is_down, plot[last + 1]
        if is_down:
            (
                down_areas.start[retained_count],
                down_areas.end[retained_count],
                down_areas.peak[retained_count],
            ) = index, last, 0.0
        for k in range(-1 if is_down else retained_count - 1, -1, -1):
            start, end = down_areas.start[k], last
            if end - start + 1 < min_size or down_areas.peak[k] > peak * steep_ratio:
                continue
            # The higher side is trimmed to the level of the lower.
            start_level = plot[start]
            if start_level * steep_ratio >= peak:
                while start < down_areas.end[k] and plot[start + 1] > peak:
                    start += 1
            elif peak * steep_ratio >= start_level:
                while end > index and plot[end - 1] > start_level:
                    end -= 1
            while end >= index and plot[end] >= plot[start] and predecessor[end] < start:
                end -= 1
            if end >= index and end - start + 1 >= min_size:
                for member in _trim_at_jumps(plot, start, end, down_areas.end[k], index, min_size):
                    cluster[member] = start
                area_count = 0  # any other cluster from these areas would enclose this one
                break
        index = last + 1
