"""Mutual reachability: its minimum spanning tree, and the edges that attach further points to it.

A row's core distance is the radius that holds `min_points` rows. Two rows' mutual reachability is the largest
of their distance and their two core distances. Rows are numbered in the k-d tree's order, and distances stay
raised to the metric's power. Nothing here depends on the number of threads.

A border or a new point attaches to the tree row that reaches it at the smallest eps. Ties are broken by
distance, then by coordinates.
"""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.distance import DistanceBounds, measure_box_distance
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool, jit_inline, jit_no_alloc
from dbscan_db.engine.kernels.search import (
    MAX_STEPS_PER_CALL,
    SearchStack,
    collect_sibling_nodes,
    compute_node_extremes,
    is_ordered_before,
    push_children,
    push_root,
    run_in_chunks,
    run_interruptibly,
)
from dbscan_db.engine.kernels.tree import KdTree
from dbscan_db.progress import track_step

_ROWS_PER_CHUNK = 1024  # consecutive rows that go to one thread


class Edges(NamedTuple):
    """Weighted edges between rows, as arrays of shape (edges,)."""

    first: IntArray
    second: IntArray
    weight: FloatArray

    def select(self, selection: BoolArray | IntArray) -> Edges:
        """Return the edges that `selection`, a mask or an array of indices, selects."""
        return Edges(self.first[selection], self.second[selection], self.weight[selection])


class _Forest(NamedTuple):
    """The state of Borůvka's algorithm, in which each component repeatedly merges with its nearest component."""

    core: FloatArray
    tilt: float
    component: IntArray
    """A disjoint set of the rows; path-compressed during a search."""
    target: IntArray
    """For each row, the nearest row in another component, or -1 if unknown."""
    weight: FloatArray
    """The mutual reachability to the target, or a lower bound on it."""
    best_weight: FloatArray
    """For each component, the minimum of `weight` so far."""
    best_row: IntArray
    """For each component, the row that has `best_weight`, or -1."""
    node_component: IntArray
    """For each node, the component that holds all its rows, or -1."""
    node_min_core: FloatArray
    """For each node, the minimum core distance."""


def build_spanning_tree(
    tree: KdTree, bounds: DistanceBounds, core: FloatArray, tilt: float, threads: ThreadPool
) -> Edges:
    """Return the minimum spanning tree by Borůvka's algorithm, given the raised core distances `core`, of shape (n,).

    It is a forest where `bounds.outer_radius` disconnects rows. `tilt` times the plain distance is added to each weight.
    """
    row_count, node_count = len(core), len(tree.left)
    forest = _Forest(
        core,
        tilt,
        np.arange(row_count),
        np.full(row_count, -1),
        core.copy(),
        np.empty(row_count),
        np.empty(row_count, np.int64),
        np.empty(node_count, np.int64),
        np.empty(node_count),
    )
    edges = Edges(np.empty(row_count, np.int64), np.empty(row_count, np.int64), np.empty(row_count))

    compute_node_extremes(tree, core, False, forest.node_min_core)

    def search_components(thread_index: int) -> None:
        run_interruptibly(
            threads,
            _find_minimum_edges,
            0,
            node_count,
            tree,
            bounds,
            SearchStack.from_tree(tree),
            SearchStack.from_tree(tree),
            forest,
            thread_index,
            threads.count,
        )

    edge_count, previous_count = 0, -1
    with track_step("Linking rows"):
        while previous_count < edge_count < row_count - 1:
            disjoint_set.compress_paths(forest.component)
            _prepare_round(tree, forest, np.nextafter(bounds.outer_radius, np.inf))
            threads.map(search_components, range(threads.count))
            previous_count, edge_count = edge_count, _merge_components(forest, edges, edge_count)
    return Edges(edges.first[:edge_count], edges.second[:edge_count], edges.weight[:edge_count])


@jit_no_alloc
def _prepare_round(tree: KdTree, forest: _Forest, weight_limit: float) -> None:
    """Drop targets that joined their row's component, and recompute each component's best edge and `node_component`."""
    component = forest.component
    for i in range(len(component)):
        forest.best_weight[i], forest.best_row[i] = weight_limit, -1
        if forest.target[i] >= 0 and component[forest.target[i]] == component[i]:
            forest.target[i] = -1
        if forest.target[i] >= 0 and forest.weight[i] < forest.best_weight[component[i]]:
            forest.best_weight[component[i]], forest.best_row[component[i]] = forest.weight[i], i
    for node in range(len(tree.left)):
        left = tree.left[node]
        if left >= 0:
            common = (
                forest.node_component[left]
                if forest.node_component[left] == forest.node_component[node - 1]
                else -1
            )
        else:
            common = component[tree.start[node]]
            for i in range(tree.start[node], tree.stop[node]):
                common = common if component[i] == common else -1
        forest.node_component[node] = common


@jit_inline
def _find_nearest_outside(
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    path: SearchStack,
    sibling_count: int,
    forest: _Forest,
    i: int,
    leaf: int,
) -> tuple[int, float, int]:
    """Return the row of another component with the minimum weight to row `i`, that weight, and the step count.

    The row is -1 unless it improves on the component's best edge. If `leaf` is not -1, the weight is from its box.
    """
    row_component, boxes, high, core = forest.component[i], tree.items, 0, forest.core[i]
    if leaf >= 0:
        boxes, i, high, core = tree.box, leaf, tree.box.shape[1] // 2, forest.node_min_core[leaf]
    best_row, best_weight, step_count = -1, forest.best_weight[row_component], 0
    for k in range(sibling_count - 1, -1, -1):
        if path.gap[k] >= best_weight:
            continue
        stack.node[0], top = path.node[k], 1
        stack.gap[0] = measure_box_distance(
            bounds, boxes, i, high, tree.box, path.node[k], tree.box.shape[1] // 2
        )
        while top:
            top, step_count = top - 1, step_count + bounds.dims
            node, gap = stack.node[top], stack.gap[top]
            if gap >= best_weight or forest.node_component[node] == row_component:
                continue
            if max(gap, core, forest.node_min_core[node]) + forest.tilt * gap >= best_weight:
                continue
            if tree.left[node] >= 0:
                top = push_children(tree, bounds, stack, top, node, boxes, i, high)
                continue
            for j in range(tree.start[node], tree.stop[node]):
                gap = measure_box_distance(bounds, boxes, i, high, tree.items, j, 0)
                weight = max(gap, core, forest.core[j]) + forest.tilt * gap
                if (weight < best_weight) & (forest.component[j] != row_component):
                    best_row, best_weight = j, weight
    return best_row, best_weight, step_count


@jit_no_alloc
def _find_minimum_edges(
    node: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    path: SearchStack,
    forest: _Forest,
    thread_index: int,
    thread_count: int,
) -> int:
    """Find the minimum edge out of each component that is assigned to `thread_index`. Resumable."""
    step_count = 0
    while node < stop and step_count < MAX_STEPS_PER_CALL:
        lower_bound, sibling_count = -1.0, 0
        for i in range(tree.start[node], tree.stop[node] if tree.left[node] < 0 else 0):
            row_component = forest.component[i]
            if (
                np.uint32(row_component // _ROWS_PER_CHUNK) % np.uint32(thread_count) != thread_index
                or forest.weight[i] >= forest.best_weight[row_component]
            ):
                continue
            sibling_count = sibling_count or collect_sibling_nodes(tree, bounds, i, path)
            if (
                lower_bound < 0 and forest.node_component[node] == row_component
            ):  # one search often prunes the whole leaf
                _, lower_bound, search_steps = _find_nearest_outside(
                    tree, bounds, stack, path, sibling_count, forest, i, node
                )
                step_count += search_steps
            if lower_bound >= forest.best_weight[row_component]:
                forest.weight[i] = lower_bound
                continue
            j, weight, search_steps = _find_nearest_outside(
                tree, bounds, stack, path, sibling_count, forest, i, -1
            )
            forest.target[i], forest.weight[i], step_count = j, weight, step_count + search_steps
            if j >= 0:
                forest.best_weight[row_component], forest.best_row[row_component] = weight, i
        node += 1
    return node


@jit_no_alloc
def _merge_components(forest: _Forest, edges: Edges, edge_count: int) -> int:
    """Append each component's best edge to `edges` unless it closes a cycle, and return the new edge count."""
    for i in forest.best_row:
        if i >= 0 and disjoint_set.find_root(forest.component, i) != disjoint_set.find_root(
            forest.component, forest.target[i]
        ):
            disjoint_set.union_sets(forest.component, i, forest.target[i])
            edges.first[edge_count], edges.second[edge_count] = i, forest.target[i]
            edges.weight[edge_count] = forest.weight[i]
            edge_count += 1
    return edge_count


class _CoreQuery(NamedTuple):
    """Query points, of shape (points, d), and the core distances of the tree's rows."""

    points: FloatArray
    point_core: FloatArray
    """The core distances of `points`."""
    in_tree: bool
    core: FloatArray
    node_min_core: FloatArray
    """The minimum of `core` in each node."""


def find_border_edges(tree: KdTree, bounds: DistanceBounds, core: FloatArray, threads: ThreadPool) -> Edges:
    """Return an edge from each row that is a border at some eps below its core distance to its first core."""
    query = _CoreQuery(tree.items, np.zeros(len(core)), True, core, np.empty(len(tree.left)))
    return _find_edges(tree, bounds, query, core.copy(), threads)


def find_new_point_edges(
    tree: KdTree,
    bounds: DistanceBounds,
    core: FloatArray,
    points: FloatArray,
    point_core: FloatArray,
    threads: ThreadPool,
) -> Edges:
    """Return each point's edge of minimum mutual reachability into the tree, if one is finite.

    `core` holds the core distances of the tree's rows, and `point_core` those of `points`, of shape (points, d).
    """
    query = _CoreQuery(points, point_core, False, core, np.empty(len(tree.left)))
    return _find_edges(tree, bounds, query, np.full(len(point_core), np.inf), threads)


def _find_edges(
    tree: KdTree, bounds: DistanceBounds, query: _CoreQuery, weight_limits: FloatArray, threads: ThreadPool
) -> Edges:
    """Return each query point's best edge whose weight is below its entry in `weight_limits`."""
    point_count = len(weight_limits)
    edges = Edges(np.arange(point_count), np.full(point_count, -1), weight_limits)
    compute_node_extremes(tree, query.core, False, query.node_min_core)
    run_in_chunks(
        "Finding the nearest cores",
        threads,
        point_count,
        _search_nearest_cores,
        lambda: (tree, bounds, SearchStack.from_tree(tree), SearchStack.from_tree(tree), query, edges),
    )
    return edges.select(edges.second >= 0)


@jit_inline
def _is_better(
    tree: KdTree,
    bounds: DistanceBounds,
    candidate: tuple[float, float],
    boxes: FloatArray,
    j: int,
    best: tuple[float, float],
    best_row: int,
) -> bool:
    """Return whether `candidate`, the (weight, distance) of `boxes[j]`, precedes `best`, which is that of `best_row`."""
    if candidate[0] != best[0]:
        return candidate[0] < best[0]
    return candidate[1] < best[1] or (
        candidate[1] == best[1] and is_ordered_before(bounds, boxes, j, tree.items, best_row)
    )


@jit_no_alloc
def _search_nearest_cores(
    i: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    path: SearchStack,
    query: _CoreQuery,
    edges: Edges,
) -> int:
    """Fill `edges[i:stop]` by branch-and-bound search of the k-d tree. Resumable."""
    step_count, sibling_count = 0, 0 if query.in_tree else push_root(tree, path)
    while i < stop and step_count < MAX_STEPS_PER_CALL:
        if query.in_tree and (not sibling_count or i >= tree.stop[path.node[sibling_count - 1]]):
            sibling_count = collect_sibling_nodes(tree, bounds, i, path)
        best_row, best, point_core, top = -1, (edges.weight[i], -1.0), query.point_core[i], 0
        for k in range(sibling_count):
            stack.node[top], stack.gap[top] = path.node[k], path.gap[k]
            top += path.gap[k] < best[0]
        while top:
            top, step_count = top - 1, step_count + bounds.dims
            node, gap = stack.node[top], stack.gap[top]
            if not _is_better(
                tree,
                bounds,
                (max(gap, point_core, query.node_min_core[node]), gap),
                tree.box,
                node,
                best,
                best_row,
            ):
                continue
            if tree.left[node] >= 0:
                top = push_children(tree, bounds, stack, top, node, query.points, i, 0)
                continue
            for j in range(tree.start[node], tree.stop[node]):
                gap = measure_box_distance(bounds, query.points, i, 0, tree.items, j, 0)
                candidate = max(gap, point_core, query.core[j]), gap
                if _is_better(tree, bounds, candidate, tree.items, j, best, best_row):
                    best_row, best = j, candidate
        edges.second[i], edges.weight[i] = best_row, best[0]
        i += 1
    return i
