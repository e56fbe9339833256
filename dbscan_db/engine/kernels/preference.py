"""PreDeCon's kernels: neighborhood variance along each feature, and DBSCAN on preference-weighted distances.

Rows are indexed in tree order. Distances stay squared.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels import disjoint_set, distance
from dbscan_db.engine.kernels.distance import DistanceBounds, is_fully_within, measure_box_distance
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
    collect_sibling_nodes,
    is_ordered_before,
    run_in_chunks,
    run_interruptibly,
)
from dbscan_db.engine.kernels.tree import LEAF_SIZE, KdTree

_BATCH_CAPACITY = 256  # rows that are measured against a leaf at once
_COUNT, _LINK, _ATTACH = range(3)


class _Moments(NamedTuple):
    """The sums of the rows' offsets from their node's low corner, and of their squares, each of shape (nodes, d)."""

    first: FloatArray
    second: FloatArray


class _WeightedState(NamedTuple):
    """The state of weighted DBSCAN. `weights` has shape (n, d)."""

    weights: FloatArray
    min_points: int
    core: BoolArray
    parent: IntArray
    """The disjoint set of cores; later, each border row's nearest core."""
    first_unlinked: IntArray
    """A node's first row that is not known to be linked with its first core."""
    first_core: IntArray
    """A node's first core, or its stop index if it has none."""


def compute_variances(tree: KdTree, bounds: DistanceBounds, threads: ThreadPool) -> FloatArray:
    """Return the mean squared offset of each row's neighbors, itself included, along each feature, of shape (n, d)."""
    node_count = len(tree.left)
    moments, sums = (
        _Moments(*np.zeros((2, node_count, bounds.dims))),
        np.zeros((len(tree.items), bounds.dims + 1)),
    )
    _compute_node_moments(tree, moments)
    run_in_chunks(
        "Measuring spread",
        threads,
        node_count,
        _accumulate_variances,
        lambda: (
            tree,
            bounds,
            SearchStack.from_tree(tree),
            moments,
            distance.allocate_batch(tree, _BATCH_CAPACITY),
            sums,
        ),
        256,
    )
    return sums[:, :-1] / sums[:, -1:]


def find_weighted_clusters(
    tree: KdTree,
    bounds: DistanceBounds,
    weights: FloatArray,
    eligible: BoolArray,
    min_points: int,
    borders: bool,
    threads: ThreadPool,
) -> tuple[BoolArray, IntArray]:
    """Return the core flags and each row's cluster, or -1 for noise.

    `weights` has shape (n, d). Only `eligible` rows can be cores. Border rows are attached if `borders` is true.
    """
    row_count, core = len(weights), eligible.copy()
    state = _WeightedState(
        weights, min_points, core, np.arange(row_count), tree.start.copy(), tree.start.copy()
    )
    run_in_chunks(
        "Finding cores",
        threads,
        row_count,
        _run_phase,
        lambda: (_COUNT, tree, bounds, SearchStack.from_tree(tree), SearchStack.from_tree(tree), state),
    )
    state.first_core[:] = np.append(np.flatnonzero(core), row_count)[np.r_[0, np.cumsum(core)][tree.start]]

    def link_cores(thread_index: int) -> IntArray:
        thread_state = state._replace(parent=np.arange(row_count), first_unlinked=tree.start.copy())
        for start in range(thread_index * 4096, row_count, threads.count * 4096):
            run_interruptibly(
                threads,
                _run_phase,
                start,
                min(start + 4096, row_count),
                _LINK,
                tree,
                bounds,
                SearchStack.from_tree(tree),
                SearchStack.from_tree(tree),
                thread_state,
            )
        return thread_state.parent

    parent, *other_parents = threads.map(link_cores, range(threads.count))
    for other_parent in other_parents:
        disjoint_set.union_pairs(parent, np.arange(row_count), other_parent)
    disjoint_set.compress_paths(parent)
    if borders:
        run_in_chunks(
            "Attaching borders",
            threads,
            row_count,
            _run_phase,
            lambda: (_ATTACH, tree, bounds, SearchStack.from_tree(tree), SearchStack.from_tree(tree), state),
        )
    return core, np.where(core, parent, -1)[state.parent]


@jit_no_alloc
def _compute_node_moments(tree: KdTree, moments: _Moments) -> None:
    """Fill `moments` bottom-up."""
    for node in range(len(tree.left)):
        for k in range(moments.first.shape[1]):
            low = tree.box[node, k]
            for i in range(tree.start[node], tree.stop[node] if tree.left[node] < 0 else 0):
                moments.first[node, k] += tree.items[i, k] - low
                moments.second[node, k] += (tree.items[i, k] - low) ** 2
            for child in (tree.left[node], node - 1):
                if tree.left[node] >= 0:
                    size = tree.stop[child] - tree.start[child]
                    moments.first[node, k] += moments.first[child, k] + size * (tree.box[child, k] - low)
                    moments.second[node, k] += _sum_node_squares(tree, moments, child, k, low)


@jit_inline
def _sum_node_squares(tree: KdTree, moments: _Moments, node: int, k: int, origin: float) -> float:
    """Return the sum of the squared offsets of the node's rows from `origin` along feature `k`."""
    shift, size = tree.box[node, k] - origin, tree.stop[node] - tree.start[node]
    return moments.second[node, k] + shift * (2 * moments.first[node, k] + size * shift)


@jit_inline
def _push_children_by_row(tree: KdTree, stack: SearchStack, top: int, node: int, i: int) -> int:
    """Push the node's children, with the one on the side of row `i` on top. Return the new stack height."""
    left, is_in_left = tree.left[node], i < tree.start[node - 1]
    stack.node[top + is_in_left], stack.node[top + 1 - is_in_left] = left, node - 1
    return top + 2


@jit_no_alloc
def _accumulate_variances(
    leaf: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    moments: _Moments,
    candidates: FloatArray,
    sums: FloatArray,
) -> int:
    """Add to `sums`, of shape (n, d + 1), the squared offsets and the count of each row's neighbors. Resumable."""
    step_count, high = 0, tree.box.shape[1] // 2
    while leaf < stop and step_count < MAX_STEPS_PER_CALL:
        stack.node[0], top, size = len(tree.left) - 1, int(tree.left[leaf] < 0), 0
        while top:
            top, step_count = top - 1, step_count + bounds.dims
            node = stack.node[top]
            if measure_box_distance(bounds, tree.box, leaf, high, tree.box, node, high) > bounds.outer_radius:
                continue
            if is_fully_within(bounds, tree.box, leaf, node):
                for i in range(tree.start[leaf], tree.stop[leaf]):
                    sums[i, -1] += tree.stop[node] - tree.start[node]
                    for k in range(bounds.dims):
                        sums[i, k] += _sum_node_squares(tree, moments, node, k, tree.items[i, k])
            elif tree.left[node] >= 0:
                top = _push_children_by_row(tree, stack, top, node, 0)
            else:
                size = distance.add_leaf(tree, node, candidates, size)
                if size + LEAF_SIZE > _BATCH_CAPACITY:
                    _add_neighbors(tree, bounds, leaf, candidates, size, sums)
                    size = 0
        if size:
            _add_neighbors(tree, bounds, leaf, candidates, size, sums)
        leaf += 1
    return leaf


@jit_internal
def _add_neighbors(
    tree: KdTree, bounds: DistanceBounds, leaf: int, candidates: FloatArray, size: int, sums: FloatArray
) -> None:
    """Add the neighbors among the first `size` of `candidates` to `sums`, for each row of `leaf`."""
    for i in range(tree.start[leaf], tree.stop[leaf]):
        distance.measure_distances(tree, bounds, i, candidates, size)
        distances, count = candidates[-1], 0
        for j in range(size):
            count += distances[j] <= bounds.outer_radius
        sums[i, -1] += count
        for k in range(bounds.dims if count else 0):
            sums[i, k] += _sum_neighbor_squares(
                candidates[k], tree.items[i, k], distances, bounds.outer_radius, size
            )


@partial(jit_internal, fastmath={"reassoc"})  # a sum is vectorized only if it may be reordered
def _sum_neighbor_squares(
    axis: FloatArray, coordinate: float, distances: FloatArray, limit: float, size: int
) -> float:
    total = 0.0
    for j in range(size):
        difference = axis[j] - coordinate
        total += difference * difference if distances[j] <= limit else 0.0
    return total


@jit_inline
def _measure_node_distance(
    tree: KdTree, bounds: DistanceBounds, weights: FloatArray, i: int, node: int
) -> float:
    """Return the distance from row `i` to the node's box by that row's weights: a lower bound for every row in it."""
    total, high = 0.0, tree.box.shape[1] // 2
    for k in range(high):
        difference = max(
            tree.box[node, k] - tree.items[i, k], tree.items[i, k] - tree.box[node, high + k], 0.0
        )
        if k < bounds.dims:
            total += weights[i, k] * (difference * difference)
        elif difference > bounds.limits[k - bounds.dims]:
            return np.inf
    return total


@jit_inline
def _measure_weighted_distance(
    tree: KdTree, bounds: DistanceBounds, weights: FloatArray, i: int, j: int
) -> float:
    """Return the larger of the two distances weighted by row `i` and by row `j`."""
    by_first = by_second = 0.0
    for k in range(bounds.dims):
        squared = (tree.items[i, k] - tree.items[j, k]) ** 2
        by_first, by_second = by_first + weights[i, k] * squared, by_second + weights[j, k] * squared
    for k in range(len(bounds.limits)):
        if abs(tree.items[i, bounds.dims + k] - tree.items[j, bounds.dims + k]) > bounds.limits[k]:
            return np.inf
    return max(by_first, by_second)


@jit_inline
def _is_single_point(tree: KdTree, node: int) -> bool:
    high, k = tree.box.shape[1] // 2, 0
    while k < high and tree.box[node, k] == tree.box[node, high + k]:
        k += 1
    return k == high


@jit_inline
def _is_node_linked(tree: KdTree, state: _WeightedState, node: int, i: int) -> bool:
    """Return whether all cores of `node` are already in the cluster of row `i`."""
    root, row = disjoint_set.find_root(state.parent, i), state.first_unlinked[node]
    if disjoint_set.find_root(state.parent, state.first_core[node]) != root:
        return False
    while row < tree.stop[node] and (
        not state.core[row] or disjoint_set.find_root(state.parent, row) == root
    ):
        row += 1
    state.first_unlinked[node] = row
    return row == tree.stop[node]


@jit_inline
def _run_range_query(
    phase: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    top: int,
    state: _WeightedState,
    i: int,
) -> int:
    """Run the range query of row `i` for `phase` over the nodes on the stack, and return the step count.

    `_LINK` links only to earlier rows.
    """
    limit, neighbor_count, nearest, step_count = bounds.outer_radius, 0, i, 0
    while top and neighbor_count < state.min_points:
        top, step_count = top - 1, step_count + bounds.dims
        node = stack.node[top]
        end = min(tree.stop[node], i) if phase == _LINK else tree.stop[node]
        if (
            state.first_core[node] >= end
            or _measure_node_distance(tree, bounds, state.weights, i, node) > limit
        ):
            continue
        if phase == _LINK and end == tree.stop[node] and _is_node_linked(tree, state, node, i):
            continue
        multiplicity = 1
        if _is_single_point(tree, node):  # duplicates have the same weights, so one represents all
            multiplicity, end = end - state.first_core[node], state.first_core[node] + 1
        elif tree.left[node] >= 0:
            top = _push_children_by_row(tree, stack, top, node, i)
            continue
        for j in range(state.first_core[node], end):
            if phase == _LINK and (not state.core[j] or state.parent[j] == state.parent[i]):
                continue
            distance = _measure_weighted_distance(tree, bounds, state.weights, i, j)
            if phase == _COUNT:
                neighbor_count += multiplicity * (distance <= limit)
            elif distance <= limit and state.core[j]:
                if phase == _LINK:
                    disjoint_set.union_sets(state.parent, i, j)
                elif (
                    distance < limit
                    or nearest == i
                    or is_ordered_before(bounds, tree.items, j, tree.items, nearest)
                ):
                    nearest, limit = j, distance
    if phase == _COUNT:
        state.core[i] = neighbor_count >= state.min_points
    elif phase == _ATTACH:
        state.parent[i] = nearest
    return step_count


@jit_no_alloc
def _run_phase(
    i: int,
    stop: int,
    phase: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    path: SearchStack,
    state: _WeightedState,
) -> int:
    """Run `phase` for rows `i` to `stop`: on non-cores for `_ATTACH`, and otherwise on cores. Resumable."""
    step_count = sibling_count = 0
    while i < stop and step_count < MAX_STEPS_PER_CALL:
        if state.core[i] != (phase == _ATTACH):
            if not sibling_count or i >= tree.stop[path.node[sibling_count - 1]]:
                sibling_count = collect_sibling_nodes(tree, bounds, i, path)
            top = 0
            for k in range(sibling_count):
                stack.node[top], top = path.node[k], top + (path.gap[k] <= bounds.outer_radius)
            step_count += _run_range_query(phase, tree, bounds, stack, top, state, i)
        i += 1
    return i
