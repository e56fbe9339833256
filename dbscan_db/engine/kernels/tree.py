"""A k-d tree over points or boxes, in any number of dimensions.

Cells are split at the midpoint of their widest side, so the tree is a grid that is fine only where rows are dense.
"""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool, jit_no_alloc

LEAF_SIZE = 24
_SMALLEST_TASK = 4096
_SUBTREE_COUNT = 12  # built concurrently; a constant, so that the tree is the same on any number of threads


class KdTree(NamedTuple):
    """A k-d tree with nodes in post-order: a node's right child immediately precedes it, and the root is last."""

    items: FloatArray
    """The rows in tree order: low corner, high corner (boxes only), and the row's index in the input."""
    high: int
    """The column where an item's high corner starts; 0 for points."""
    start: IntArray
    stop: IntArray
    left: IntArray
    """The left child, or -1 for a leaf."""
    box: FloatArray
    """Each node's low corner, then its high corner, of shape (nodes, 2 * d)."""
    depth: int


def build_tree(
    low: list[FloatArray], high: list[FloatArray], scale: FloatArray, threads: ThreadPool
) -> KdTree:
    """Build a tree from the corners `low` and `high`, each with one array per dimension. `high` is empty for points.

    `scale`, of shape (d,), weights the sides of a cell when the widest is selected.
    """
    row_count, dims = len(low[0]), len(low)
    items = np.empty((row_count, dims + len(high) + 1))
    for k, column in enumerate([*low, *high, np.arange(row_count)]):
        items[:, k] = column
    # Both corners are split on, which separates large boxes from small ones.
    scale = np.tile(scale, 2 if high else 1)
    split_depths = np.zeros(row_count + 1, np.int32)

    def split_range(start: int, stop: int, max_size: int) -> None:
        threads.check_canceled()
        depth = max(split_depths[start], split_depths[stop])
        _split_items(
            items,
            scale,
            split_depths,
            start,
            stop,
            depth,
            max_size,
            np.empty((64, 3), np.int64),
            np.empty((64, 2, len(scale))),
        )

    def get_range_offsets() -> IntArray:
        return np.array([0, *np.flatnonzero(split_depths), row_count], np.int64)

    split_range(0, row_count, max(_SMALLEST_TASK, row_count // _SUBTREE_COUNT))
    offsets = get_range_offsets()
    threads.map(lambda k: split_range(offsets[k], offsets[k + 1], LEAF_SIZE), range(len(offsets) - 1))

    node_count, depth = 2 * np.count_nonzero(split_depths) + 1, int(split_depths.max())
    start, stop, left = np.empty((3, node_count), np.int64)
    tree = KdTree(items, dims if high else 0, start, stop, left, np.empty((node_count, 2 * dims)), depth)
    _assemble_nodes(tree, split_depths, np.empty(depth + 2, np.int64))
    return tree


def schedule_node_ranges(tree: KdTree, threads: ThreadPool) -> list[list[range]]:
    """Return all nodes as rounds of ranges. The ranges of one round share no row, and depend only on earlier rounds."""
    max_task_rows = max(_SMALLEST_TASK, min(2**18, len(tree.items) // (8 * threads.count)))
    rounds: list[list[range]] = [[]]
    level = [range(len(tree.left))]
    while level:
        small = [nodes for nodes in level if tree.stop[nodes[-1]] - tree.start[nodes[-1]] <= max_task_rows]
        large = [nodes for nodes in level if nodes not in small]
        rounds[0] += small
        rounds.insert(1, [nodes[-1:] for nodes in large])
        level = []
        for nodes in large:
            middle = int(tree.left[nodes[-1]]) + 1
            level += [range(nodes.start, middle), range(middle, nodes[-1])]
    return rounds


@jit_no_alloc
def _split_items(
    items: FloatArray,
    scale: FloatArray,
    split_depths: IntArray,
    start: int,
    stop: int,
    depth: int,
    max_size: int,
    stack: IntArray,
    cells: FloatArray,
) -> None:
    """Partition `items[start:stop]` in place until no cell exceeds `max_size` rows.

    `split_depths` receives the depth of each split at its index.
    """
    axis_count = len(scale)
    top, needs_refit = 0, True
    while True:
        if stop - start <= max_size:
            top -= 1
            if top < 0:
                return
            start, stop, depth = stack[top, 0], stack[top, 1], stack[top, 2]
            continue
        if needs_refit:
            for k in range(axis_count):
                low = high = items[start, k]
                for i in range(start + 1, stop):
                    low, high = min(low, items[i, k]), max(high, items[i, k])
                cells[top, 0, k], cells[top, 1, k] = low, high
        axis, widest = 0, 0.0
        for k in range(axis_count):
            side = (cells[top, 1, k] - cells[top, 0, k]) * scale[k]
            if side > widest:
                axis, widest = k, side
        low, high = cells[top, 0, axis], cells[top, 1, axis]
        pivot = low / 2 + high / 2
        if pivot >= high:
            pivot = low
        middle = start
        for i in range(start, stop):  # no branch: which side a row falls on cannot be predicted
            is_below = items[i, axis] <= pivot
            for k in range(axis_count + 1):
                items[i, k], items[middle, k] = items[middle, k], items[i, k]
            middle += is_below
        if middle in (start, stop):
            if not needs_refit:
                needs_refit = True
                continue
            middle = (start + stop) // 2  # duplicates
        needs_refit = False
        depth += 1
        split_depths[middle] = depth
        for k in range(axis_count):
            cells[top + 1, 0, k], cells[top + 1, 1, k] = cells[top, 0, k], cells[top, 1, k]
        # The smaller side goes first, which keeps the stack under 64.
        if middle - start < stop - middle:
            stack[top, 0], stack[top, 1], stack[top, 2] = middle, stop, depth
            cells[top, 0, axis] = cells[top + 1, 1, axis] = pivot
            stop = middle
        else:
            stack[top, 0], stack[top, 1], stack[top, 2] = start, middle, depth
            cells[top, 1, axis] = cells[top + 1, 0, axis] = pivot
            start = middle
        top += 1


@jit_no_alloc
def _assemble_nodes(tree: KdTree, split_depths: IntArray, stack: IntArray) -> None:
    """Fill the node arrays of `tree` in post-order from `split_depths`."""
    items, box = tree.items, tree.box
    dims = box.shape[1] // 2
    node = top = start = 0
    for stop in range(1, len(items) + 1):
        if split_depths[stop] == 0 and stop < len(items):
            continue
        tree.start[node], tree.stop[node], tree.left[node] = start, stop, -1
        for k in range(dims):
            low, high = np.inf, -np.inf
            for i in range(start, stop):
                low, high = min(low, items[i, k]), max(high, items[i, tree.high + k])
            box[node, k], box[node, dims + k] = low, high
        while top and split_depths[tree.start[node]] > split_depths[stop]:
            top -= 1
            left = stack[top]
            node += 1
            tree.start[node], tree.stop[node], tree.left[node] = tree.start[left], stop, left
            for k in range(dims):
                box[node, k] = min(box[left, k], box[node - 1, k])
                box[node, dims + k] = max(box[left, dims + k], box[node - 1, dims + k])
        stack[top] = node
        top, node, start = top + 1, node + 1, stop
