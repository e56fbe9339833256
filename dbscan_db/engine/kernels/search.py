"""Shared steps of k-d tree searches, and the drivers that run resumable kernels interruptibly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dbscan_db.engine.kernels.distance import DistanceBounds, measure_box_distance
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool, jit_inline, jit_no_alloc
from dbscan_db.engine.kernels.tree import KdTree
from dbscan_db.progress import track_step

MAX_STEPS_PER_CALL = 400_000  # nodes times dimensions that a kernel visits before it returns to Python


class SearchStack(NamedTuple):
    """The nodes that a search has yet to visit, and the minimum raised distance to each."""

    node: IntArray
    gap: FloatArray

    @classmethod
    def from_tree(cls, tree: KdTree) -> SearchStack:
        """Allocate a stack that is deep enough for `tree`."""
        size = tree.depth + 18  # padded to keep other threads' stacks off its cache lines
        return cls(np.empty(size, np.int64), np.empty(size))


def run_interruptibly(
    threads: ThreadPool, kernel: Callable[..., int], index: int, stop: int, *arguments: Any
) -> None:
    """Run the resumable `kernel` from `index` to `stop`, and check for cancellation between its calls."""
    while index < stop:
        threads.check_canceled()
        index = kernel(index, stop, *arguments)


def run_in_chunks(
    title: str,
    threads: ThreadPool,
    count: int,
    kernel: Callable[..., int],
    create_arguments: Callable[[], Any],
    chunk_size: int = 8192,
) -> None:
    """Run the resumable `kernel` from 0 to `count` in concurrent chunks, each with its own `create_arguments()`."""

    def run_chunk(start: int) -> None:
        stop = min(start + chunk_size, count)
        run_interruptibly(threads, kernel, start, stop, *create_arguments())
        advance(stop - start)

    kernel(0, 0, *create_arguments())  # compiles here, where Ctrl-C can interrupt it
    with track_step(title, count) as advance:
        threads.map(run_chunk, range(0, count, chunk_size))


@jit_inline
def push_root(tree: KdTree, stack: SearchStack) -> int:
    """Reset `stack` to the root node, and return its height."""
    stack.node[0], stack.gap[0] = len(tree.left) - 1, 0.0
    return 1


@jit_inline
def push_children(
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    top: int,
    node: int,
    boxes: FloatArray,
    i: int,
    high: int,
) -> int:
    """Push the node's children, with the one nearer to `boxes[i]` on top. Return the new stack height."""
    near_child, far_child = tree.left[node], node - 1
    near_gap = measure_box_distance(bounds, boxes, i, high, tree.box, near_child, tree.box.shape[1] // 2)
    far_gap = measure_box_distance(bounds, boxes, i, high, tree.box, far_child, tree.box.shape[1] // 2)
    if far_gap < near_gap:
        near_child, far_child, near_gap, far_gap = far_child, near_child, far_gap, near_gap
    stack.node[top], stack.gap[top] = far_child, far_gap
    stack.node[top + 1], stack.gap[top + 1] = near_child, near_gap
    return top + 2


@jit_inline
def collect_sibling_nodes(tree: KdTree, bounds: DistanceBounds, row: int, path: SearchStack) -> int:
    """Fill `path` with the siblings along the path to the leaf of `row`, then that leaf. Return their count.

    Together they hold all rows, and each has its distance from the leaf. A search from any row of the leaf starts with
    these nodes, and so skips the descent.
    """
    leaf, count, high = len(tree.left) - 1, 0, tree.box.shape[1] // 2
    while tree.left[leaf] >= 0:
        left, right = tree.left[leaf], leaf - 1
        leaf, path.node[count] = (left, right) if row < tree.stop[left] else (right, left)
        count += 1
    path.node[count] = leaf
    for k in range(count + 1):
        path.gap[k] = measure_box_distance(bounds, tree.box, leaf, high, tree.box, path.node[k], high)
    return count + 1


@jit_no_alloc
def compute_node_extremes(tree: KdTree, values: FloatArray, largest: bool, extremes: FloatArray) -> None:
    """Fill `extremes`, of shape (nodes,), with each node's maximum of `values` if `largest`, or else its minimum."""
    for node in range(len(extremes)):
        if tree.left[node] >= 0:
            a, b = extremes[tree.left[node]], extremes[node - 1]
            extremes[node] = max(a, b) if largest else min(a, b)
            continue
        extremes[node] = values[tree.start[node]]
        for i in range(tree.start[node], tree.stop[node]):
            extremes[node] = max(extremes[node], values[i]) if largest else min(extremes[node], values[i])


@jit_inline
def is_ordered_before(bounds: DistanceBounds, first: FloatArray, i: int, second: FloatArray, j: int) -> bool:
    """Return whether `first[i]` precedes `second[j]` by coordinates, which breaks ties independently of row order.

    A box is compared by its low corner.
    """
    k = 0
    while k < bounds.dims - 1 and first[i, k] == second[j, k]:
        k += 1
    return first[i, k] < second[j, k]
