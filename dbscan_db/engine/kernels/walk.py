"""DBSCAN's expansion as a dual-tree traversal, with one phase each for core flags, links and borders.

Each node pairs its two children, bottom-up, so close rows are compared first and every pair of rows at most once.
A pair of nodes is pruned as soon as nothing in it could change the result, so dense data costs no more than sparse.
Rows are indexed in tree order.
"""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.disjoint_set import find_root, union_sets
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
    jit_inline,
    jit_internal,
    jit_no_alloc,
)
from dbscan_db.engine.kernels.oriented_boxes import measure_oriented_gap
from dbscan_db.engine.kernels.shape_distance import compute_shape_distance_bounds
from dbscan_db.engine.kernels.shapes import ShapeArrays
from dbscan_db.engine.kernels.tree import LEAF_SIZE, KdTree

CORES, LINKS, BORDERS, RIVALS = range(4)
NODE = 0
HEIGHT = 1  # of the stack
UNCERTAIN_PAIR_COUNT = 2  # pairs that await the pair verifier
PROBING = (
    3  # 1 to leave each node at its first uncertain pair; a boolean field would slow the walk by a third
)
_MAX_LEAF_PAIRS_PER_CALL = 20_000  # between two returns to Python, where Ctrl-C is handled


class WalkState(NamedTuple):
    """The arrays of a walk, by row and then by node. A phase leaves empty those that it does not use."""

    weight: IntArray
    deficit: IntArray
    """CORES: the weight that a row's neighborhood still lacks."""
    core: BoolArray
    parent: IntArray
    """The disjoint set of cores."""
    selected: BoolArray
    """BORDERS and RIVALS: the rows that look for a core."""
    nearest: IntArray
    """BORDERS: the cluster of what may be the nearest core."""
    bounds: FloatArray
    """BORDERS: lower bounds on the distance to that cluster and to any other, and an upper bound on that to any core."""
    total: IntArray
    """CORES: a node's weight. Otherwise its first core, or its end if it has none."""
    first_unsettled: IntArray
    """A node's first row that is not settled yet, or its end."""
    search_radius: FloatArray
    """BORDERS: a distance beyond which no core matters to any row of the node."""
    oriented_boxes: FloatArray
    """The nodes' oriented boxes, if there are any."""


class WalkCursor(NamedTuple):
    """The position of a walk, from which it resumes after its uncertain pairs are verified."""

    position: IntArray
    """Indexed by NODE, HEIGHT, UNCERTAIN_PAIR_COUNT and PROBING. An array, since the kernel must mutate it."""
    stack: IntArray
    uncertain_pairs: IntArray
    scratch: IntArray


@jit_no_alloc
def walk_node_pairs(
    phase: int,
    tree: KdTree,
    bounds: DistanceBounds,
    shapes: ShapeArrays | None,
    state: WalkState,
    cursor: WalkCursor,
    end: int,
) -> None:
    """Advance `cursor` toward node `end`, and update `state` for `phase`.

    Return early when `cursor.uncertain_pairs` is nearly full and must be verified, or after a bounded number of steps.
    """
    node, top = cursor.position[NODE], cursor.position[HEIGHT]
    stack, high = cursor.stack, tree.box.shape[1] // 2
    step_count = 0
    while (
        node < end
        and step_count < _MAX_LEAF_PAIRS_PER_CALL
        and cursor.position[UNCERTAIN_PAIR_COUNT] + 2 * LEAF_SIZE * LEAF_SIZE <= len(cursor.uncertain_pairs)
    ):
        if top == 0:
            _initialize_node(phase, tree, state, node)
            is_leaf = tree.left[node] < 0
            stack[0, 0], stack[0, 1] = (node, node) if is_leaf else (tree.left[node], node - 1)
            top = 1
        top -= 1
        a, b = stack[top, 0], stack[top, 1]
        gap = measure_box_distance(bounds, tree.box, a, high, tree.box, b, high)
        if shapes is not None and len(state.oriented_boxes):
            gap_across_a = measure_oriented_gap(state.oriented_boxes, a, b)
            gap_across_b = measure_oriented_gap(state.oriented_boxes, b, a)
            gap = max(gap, max(gap_across_a, gap_across_b, 0.0) ** 2)
        if gap > bounds.outer_radius or _can_prune(phase, tree, state, a, b, gap):
            pass
        elif phase == CORES and shapes is None and a != b and is_fully_within(bounds, tree.box, a, b):
            for side, other in ((a, b), (b, a)):
                for i in range(state.first_unsettled[side], tree.stop[side] if state.total[other] else 0):
                    state.deficit[i] = max(state.deficit[i] - state.total[other], 0)
        elif tree.left[a] >= 0 or tree.left[b] >= 0:
            if tree.left[a] < 0 or (tree.left[b] >= 0 and _count_rows(tree, b) > _count_rows(tree, a)):
                stack[top, 1], stack[top + 1, 0], stack[top + 1, 1] = b - 1, a, tree.left[b]
            else:
                stack[top, 0], stack[top + 1, 0], stack[top + 1, 1] = tree.left[a], a - 1, b
            if phase == BORDERS:
                _order_by_distance(tree, bounds, stack, top)
            top += 2
        else:
            step_count += 1 if shapes is None else 20
            previous_pair_count = cursor.position[UNCERTAIN_PAIR_COUNT]
            if phase == CORES:
                _count_neighbors(tree, bounds, shapes, state, cursor, a, b)
            elif phase == LINKS:
                _link_cores(tree, bounds, shapes, state, cursor, a, b)
            else:
                for swapped in range(1 if a == b else 2):
                    _attach_borders(
                        phase, tree, bounds, shapes, state, cursor, b if swapped else a, a if swapped else b
                    )
            if cursor.position[PROBING] and cursor.position[UNCERTAIN_PAIR_COUNT] > previous_pair_count:
                top = 0
        node += top == 0
    cursor.position[NODE], cursor.position[HEIGHT] = node, top


@jit_inline
def _count_rows(tree: KdTree, node: int) -> int:
    return tree.stop[node] - tree.start[node]


@jit_inline
def _initialize_node(phase: int, tree: KdTree, state: WalkState, node: int) -> None:
    """Set the node's entries in `state` from its rows, or from its children."""
    left, right, start, stop = tree.left[node], node - 1, tree.start[node], tree.stop[node]
    total, first = state.total, state.first_unsettled
    if left < 0:
        first[node] = i = start
        if phase == CORES:
            total[node] = 0
            for i in range(start, stop):
                total[node] += state.weight[i]
        else:
            while i < stop and not state.core[i]:
                i += 1
            total[node] = i
            while phase != LINKS and first[node] < stop and not state.selected[first[node]]:
                first[node] += 1
        return
    middle = tree.stop[left]
    if phase == CORES:
        total[node] = min(total[left] + total[right], 2**60)
    else:
        total[node] = total[left] if total[left] < middle else total[right]
    first[node] = first[left] if first[left] < middle else first[right]
    if phase == LINKS and first[left] == middle:
        first[node] = total[right]


@jit_inline
def _are_all_cores(tree: KdTree, state: WalkState, node: int) -> bool:
    """Return whether no row of `node` has a deficit, and advance its first unsettled row past those without one."""
    i = state.first_unsettled[node]
    while i < tree.stop[node] and state.deficit[i] == 0:
        i += 1
    state.first_unsettled[node] = i
    return i == tree.stop[node]


@jit_inline
def _find_common_root(tree: KdTree, state: WalkState, node: int) -> int:
    """Return the root that all cores of `node` share, or -1 if they are not all linked yet."""
    root, i = find_root(state.parent, state.total[node]), state.first_unsettled[node]
    while i < tree.stop[node] and (not state.core[i] or find_root(state.parent, i) == root):
        i += 1
    state.first_unsettled[node] = i
    return root if i == tree.stop[node] else -1


@jit_inline
def _update_search_radius(tree: KdTree, state: WalkState, node: int) -> float:
    """Update and return the distance beyond which no core matters to any row of `node`.

    A leaf's value decreases as its rows find cores, and each visit propagates that one level up.
    """
    if state.first_unsettled[node] == tree.stop[node]:
        state.search_radius[node] = 0.0
    elif tree.left[node] >= 0:
        state.search_radius[node] = max(state.search_radius[tree.left[node]], state.search_radius[node - 1])
    return state.search_radius[node]


@jit_inline
def _order_by_distance(tree: KdTree, bounds: DistanceBounds, stack: IntArray, top: int) -> None:
    """Swap the node pairs at `top` and `top + 1` if needed, so that the closer pair is popped first."""
    box, high = tree.box, tree.box.shape[1] // 2
    lower_entry_gap = measure_box_distance(bounds, box, stack[top, 0], high, box, stack[top, 1], high)
    if lower_entry_gap < measure_box_distance(
        bounds, box, stack[top + 1, 0], high, box, stack[top + 1, 1], high
    ):
        for k in range(2):
            stack[top, k], stack[top + 1, k] = stack[top + 1, k], stack[top, k]


@jit_inline
def _can_prune(phase: int, tree: KdTree, state: WalkState, a: int, b: int, gap: float) -> bool:
    """Return whether no pair of rows from nodes `a` and `b`, which are `gap` apart, can change the result of `phase`."""
    if phase == CORES:
        done_a, done_b = _are_all_cores(tree, state, a), _are_all_cores(tree, state, b)
        return (done_a | (state.total[b] == 0)) & (done_b | (state.total[a] == 0))
    core_a, core_b = state.total[a] < tree.stop[a], state.total[b] < tree.stop[b]
    if phase == BORDERS:
        core_a &= gap <= _update_search_radius(tree, state, b)
        core_b &= gap <= _update_search_radius(tree, state, a)
    if phase != LINKS:
        return not (
            (core_a and state.first_unsettled[b] < tree.stop[b])
            or (core_b and state.first_unsettled[a] < tree.stop[a])
        )
    if not (core_a and core_b):
        return True
    if find_root(state.parent, state.total[a]) != find_root(state.parent, state.total[b]):
        return False
    return _find_common_root(tree, state, a) >= 0 and _find_common_root(tree, state, b) >= 0


@jit_inline
def _measure_node_gap(tree: KdTree, bounds: DistanceBounds, i: int, node: int) -> float:
    return measure_box_distance(bounds, tree.items, i, tree.high, tree.box, node, tree.box.shape[1] // 2)


@jit_inline
def _bound_pair_distance(
    tree: KdTree,
    bounds: DistanceBounds,
    shapes: ShapeArrays | None,
    cursor: WalkCursor,
    i: int,
    j: int,
    stop_distance: float,
) -> tuple[float, float]:
    """Return bounds on the raised distance between rows `i` and `j`. Shapes are measured only down to `stop_distance`."""
    if shapes is None:
        distance = measure_point_distance(bounds, tree.items, i, j)
        return distance, distance
    if measure_box_distance(bounds, tree.items, i, tree.high, tree.items, j, tree.high) > bounds.outer_radius:
        return np.inf, np.inf
    first, second = np.int64(tree.items[i, -1]), np.int64(tree.items[j, -1])
    return compute_shape_distance_bounds(
        shapes, first, second, stop_distance, bounds.outer_radius, cursor.scratch
    )


@jit_inline
def _record_uncertain_pair(cursor: WalkCursor, i: int, j: int) -> None:
    index = cursor.position[UNCERTAIN_PAIR_COUNT]
    cursor.uncertain_pairs[index, 0], cursor.uncertain_pairs[index, 1] = i, j
    cursor.position[UNCERTAIN_PAIR_COUNT] += 1


@jit_internal
def _count_neighbors(
    tree: KdTree,
    bounds: DistanceBounds,
    shapes: ShapeArrays | None,
    state: WalkState,
    cursor: WalkCursor,
    a: int,
    b: int,
) -> None:
    """Subtract the weights of certain neighbors from the deficits in leaves `a` and `b`, and record uncertain pairs."""
    deficits, weight = state.deficit, state.weight
    for swapped in range(1 if a == b else 2):
        side, other = (b, a) if swapped else (a, b)
        for i in range(state.first_unsettled[side], tree.stop[side] if state.total[other] else 0):
            deficit = deficits[i]
            if deficit == 0 or (a != b and _measure_node_gap(tree, bounds, i, other) > bounds.outer_radius):
                continue
            for j in range(tree.start[other], tree.stop[other]):
                if i != j:
                    lower, upper = _bound_pair_distance(
                        tree, bounds, shapes, cursor, i, j, bounds.inner_radius
                    )
                    deficit -= weight[j] * (upper <= bounds.inner_radius)
                    if (lower <= bounds.outer_radius) & (upper > bounds.inner_radius):
                        _record_uncertain_pair(cursor, i, j)
                    if deficit <= 0:
                        break
            deficits[i] = max(deficit, 0)


@jit_internal
def _link_cores(
    tree: KdTree,
    bounds: DistanceBounds,
    shapes: ShapeArrays | None,
    state: WalkState,
    cursor: WalkCursor,
    a: int,
    b: int,
) -> None:
    """Merge the sets of neighboring cores in leaves `a` and `b`, and record uncertain pairs."""
    parent = state.parent
    for i in range(state.total[a], tree.stop[a]):
        if not state.core[i] or (a != b and _measure_node_gap(tree, bounds, i, b) > bounds.outer_radius):
            continue
        common_root, root = _find_common_root(tree, state, b), find_root(parent, i)
        if common_root == root:
            continue
        for j in range(i + 1 if a == b else state.total[b], tree.stop[b]):
            if (
                parent[j] == root
                or not state.core[j]
                or (shapes is not None and find_root(parent, j) == root)
            ):
                continue
            lower, upper = _bound_pair_distance(tree, bounds, shapes, cursor, i, j, bounds.inner_radius)
            if upper <= bounds.inner_radius:
                union_sets(parent, root, j)
                root = find_root(parent, j)
                if common_root >= 0:
                    break
            elif lower <= bounds.outer_radius:
                _record_uncertain_pair(cursor, i, j)


@jit_internal
def _attach_borders(
    phase: int,
    tree: KdTree,
    bounds: DistanceBounds,
    shapes: ShapeArrays | None,
    state: WalkState,
    cursor: WalkCursor,
    a: int,
    b: int,
) -> None:
    """Compare the selected rows of leaf `a` with the cores of leaf `b`: track the nearest, or for `RIVALS` record all."""
    row_bounds, farthest = state.bounds, 0.0
    # A core this much farther than the best may still be as near.
    tolerance = bounds.outer_radius - max(bounds.inner_radius, 0.0)
    for i in range(state.first_unsettled[a], tree.stop[a]):
        if not state.selected[i]:
            continue
        limit = (
            min(row_bounds[i, 2] + tolerance, bounds.outer_radius)
            if phase == BORDERS
            else bounds.outer_radius
        )
        for j in range(state.total[b], tree.stop[b] if _measure_node_gap(tree, bounds, i, b) <= limit else 0):
            if not state.core[j]:
                continue
            lower, upper = _bound_pair_distance(tree, bounds, shapes, cursor, i, j, 0.0)
            if lower > bounds.outer_radius:
                continue
            if phase == RIVALS:
                _record_uncertain_pair(cursor, i, j)
                continue
            if state.parent[j] != state.nearest[i]:
                row_bounds[i, 1] = min(row_bounds[i, 1], max(lower, row_bounds[i, 0]))
            if lower < row_bounds[i, 0]:
                row_bounds[i, 0], state.nearest[i] = lower, state.parent[j]
            row_bounds[i, 2] = min(row_bounds[i, 2], upper)
        if phase == BORDERS:
            farthest = max(farthest, row_bounds[i, 2] + tolerance)
    if phase == BORDERS:
        state.search_radius[a] = farthest
