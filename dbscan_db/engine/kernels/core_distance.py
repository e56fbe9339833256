"""Core distances: the raised radius around a row that contains k rows."""

import numpy as np

from dbscan_db.engine.kernels import distance
from dbscan_db.engine.kernels.distance import DistanceBounds, measure_box_distance, measure_point_distance
from dbscan_db.engine.kernels.jit import FloatArray, ThreadPool, jit_inline, jit_internal, jit_no_alloc
from dbscan_db.engine.kernels.search import (
    MAX_STEPS_PER_CALL,
    SearchStack,
    push_children,
    push_root,
    run_in_chunks,
)
from dbscan_db.engine.kernels.tree import LEAF_SIZE, KdTree

_PROGRESS_TITLE = "Measuring density"
_GATHER_RADIUS_FACTOR = 3  # times one row's squared core distance, which covers most others in its leaf
_MIN_ANNULUS_K = 100  # from this k on, selecting within an annulus is faster than measuring the whole disk
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def compute_core_distances(tree: KdTree, bounds: DistanceBounds, k: int, threads: ThreadPool) -> FloatArray:
    """Return each row's raised core distance, of shape (n,), in tree order.

    A row counts itself. The distance is infinite where fewer than `k` rows lie within `bounds.outer_radius`.
    """
    core = np.full(len(tree.items), np.inf)

    def create_arguments() -> tuple[object, ...]:
        capacity = min(16 * (k + LEAF_SIZE), len(core) + LEAF_SIZE) if bounds.power == 2 else 0
        return (
            tree,
            bounds,
            SearchStack.from_tree(tree),
            distance.allocate_batch(tree, capacity),
            np.empty(k),
            core,
        )

    def create_annulus_arguments() -> tuple[object, ...]:
        candidates = distance.allocate_batch(tree, min(32 * k, len(core)))
        return (
            tree,
            bounds._replace(outer_radius=np.inf),
            SearchStack.from_tree(tree),
            candidates,
            np.empty(k),
            core,
        )

    if k > len(core):
        return core
    # The triangle inequality holds within a group, whose limit is 0, but not within a time limit.
    if k >= _MIN_ANNULUS_K and not bounds.limits.any():
        run_in_chunks(
            _PROGRESS_TITLE, threads, len(tree.left), _select_by_leaf, create_annulus_arguments, 1024
        )
        core[core > bounds.outer_radius] = np.inf
    else:
        run_in_chunks(_PROGRESS_TITLE, threads, len(tree.left), _search_by_leaf, create_arguments, 1024)
    return core


def compute_point_core_distances(
    tree: KdTree, bounds: DistanceBounds, points: FloatArray, k: int, threads: ThreadPool
) -> FloatArray:
    """Return the raised core distances of `points`, of shape (points, d), which are not in the tree but count themselves."""
    core = np.full(len(points), np.inf if k > 1 else 0.0)
    if 1 < k <= len(tree.items) + 1:
        run_in_chunks(
            _PROGRESS_TITLE,
            threads,
            len(core),
            _search_points,
            lambda: (tree, bounds, SearchStack.from_tree(tree), points, np.empty(k - 1), core),
        )
    return core


@jit_inline
def _replace_largest(heap: FloatArray, value: float) -> None:
    """Replace the root of the max-heap with `value`, and sift it down."""
    index, child = 0, 1
    while child < len(heap):
        child += heap[min(child + 1, len(heap) - 1)] > heap[child]
        if heap[child] <= value:
            break
        heap[index] = heap[child]
        index, child = child, 2 * child + 1
    heap[index] = value


@jit_internal
def _search_k_nearest(
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    points: FloatArray,
    i: int,
    heap: FloatArray,
    core: FloatArray,
) -> int:
    """Set `core[i]` by k-nearest-neighbor search from `points[i]`, where k is `len(heap)`. Return the step count."""
    step_count, sentinel = len(heap), np.nextafter(bounds.outer_radius, np.inf)
    for k in range(len(heap)):
        heap[k] = sentinel
    top = push_root(tree, stack)
    while top:
        top, step_count = top - 1, step_count + bounds.dims
        node = stack.node[top]
        if stack.gap[top] >= heap[0]:
            continue
        if tree.left[node] >= 0:
            top = push_children(tree, bounds, stack, top, node, points, i, 0)
            continue
        for j in range(tree.start[node], tree.stop[node]):
            distance = measure_box_distance(bounds, points, i, 0, tree.items, j, 0)
            if distance < heap[0]:
                _replace_largest(heap, distance)
    if heap[0] < sentinel:
        core[i] = heap[0]
    return step_count


@jit_no_alloc
def _search_points(
    i: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    points: FloatArray,
    heap: FloatArray,
    core: FloatArray,
) -> int:
    """Set `core[i:stop]` with one search for each point. Resumable."""
    step_count = 0
    while i < stop and step_count < MAX_STEPS_PER_CALL:
        i, step_count = i + 1, step_count + _search_k_nearest(tree, bounds, stack, points, i, heap, core)
    return i


@jit_inline
def _gather_leaves(
    tree: KdTree, bounds: DistanceBounds, stack: SearchStack, leaf: int, radius: float, candidates: FloatArray
) -> int:
    """Copy the leaves within `radius` of `leaf` to `candidates`. Return the row count, or 0 if they do not fit."""
    top, size, high = push_root(tree, stack), 0, tree.box.shape[1] // 2
    while top:
        top -= 1
        node = stack.node[top]
        if stack.gap[top] > radius:
            continue
        if tree.left[node] >= 0:
            top = push_children(tree, bounds, stack, top, node, tree.box, leaf, high)
        elif size + LEAF_SIZE > candidates.shape[1]:
            return 0
        else:
            size = distance.add_leaf(tree, node, candidates, size)
    return size


@jit_internal
def _select_kth_smallest(
    distances: FloatArray, size: int, k: int, guess: float, low: float, high: float
) -> float:
    """Return the `k`-th smallest of `distances[:size]`, which lies between `low` and `high`.

    This is an interpolation search: each pass counts the distances up to `guess`, and narrows the interval.
    """
    low_count, high_count = 0, size
    bits = distances.view(np.int64)  # they sort as the distances do, and integer min and max are vectorized
    while low < high:
        count, max_below, min_above, limit = 0, 0, _INFINITY_BITS, np.float64(guess).view(np.int64)
        for j in range(size):
            within = bits[j] <= limit
            count += within
            max_below, min_above = (
                max(max_below, bits[j] if within else 0),
                min(min_above, _INFINITY_BITS if within else bits[j]),
            )
        if count >= k:
            high, high_count = np.int64(max_below).view(np.float64), count
        else:
            low, low_count = np.int64(min_above).view(np.float64), count
        if count in (k - 1, k):
            return high if count == k else low
        # In a plane, the count grows about as the squared radius does.
        guess = (
            low * k / (low_count + 1)
            if high == np.inf
            else low + (high - low) * (k - low_count - 1) / (high_count - low_count - 1)
        )
        guess = guess if guess < high else low
    return high


@jit_no_alloc
def _search_by_leaf(
    leaf: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    candidates: FloatArray,
    heap: FloatArray,
    core: FloatArray,
) -> int:
    """Set the core distances of the leaves from `leaf` to `stop`. Resumable.

    The first row's core distance sets the radius of a batch for the whole leaf. A row that needs more is searched.
    """
    step_count = 0
    while leaf < stop and step_count < MAX_STEPS_PER_CALL:
        if tree.left[leaf] < 0:
            first = tree.start[leaf]
            step_count += _search_k_nearest(tree, bounds, stack, tree.items, first, heap, core)
            radius = min(_GATHER_RADIUS_FACTOR * core[first], bounds.outer_radius)
            size = _gather_leaves(tree, bounds, stack, leaf, radius, candidates) if radius else 0
            for i in range(first + 1, tree.stop[leaf]):
                distance.measure_distances(tree, bounds, i, candidates, size)
                kth_distance = _select_kth_smallest(
                    candidates[-1], size, len(heap), min(core[i - 1], radius), 0.0, np.inf
                )
                if kth_distance <= radius:
                    core[i], step_count = kth_distance, step_count + size // 8 * bounds.dims
                else:
                    step_count += _search_k_nearest(tree, bounds, stack, tree.items, i, heap, core)
        leaf += 1
    return leaf


@jit_inline
def _take_root(bounds: DistanceBounds, raised: float) -> float:
    return raised if bounds.power == np.inf else raised ** (1 / bounds.power)


@jit_inline
def _raise_to_power(bounds: DistanceBounds, distance: float) -> float:
    return distance if bounds.power == np.inf else distance**bounds.power


@jit_inline
def _measure_farthest_corner(tree: KdTree, bounds: DistanceBounds, row: int, node: int) -> float:
    """Return the raised distance from `row` to the farthest corner of `node`; infinite if it holds another group."""
    total, high = 0.0, tree.box.shape[1] // 2
    for axis in range(high):
        difference = max(
            tree.items[row, axis] - tree.box[node, axis], tree.box[node, high + axis] - tree.items[row, axis]
        )
        if axis >= bounds.dims:
            total = np.inf if difference > 0 else total
        elif bounds.power == np.inf:
            total = max(total, difference)
        else:
            total += difference * difference if bounds.power == 2 else difference**bounds.power
    return total


@jit_inline
def _gather_annulus(
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    center: int,
    low: float,
    high: float,
    candidates: FloatArray,
) -> tuple[int, int]:
    """Copy the rows whose raised distance from row `center` is at least `low` and below `high` to `candidates`.

    Return their count, or -1 if they do not fit, and the count of the rows that are nearer than `low`.
    """
    top, size, inner_count = push_root(tree, stack), 0, 0
    while top:
        top -= 1
        node = stack.node[top]
        if stack.gap[top] >= high:
            continue
        if _measure_farthest_corner(tree, bounds, center, node) < low:
            inner_count += tree.stop[node] - tree.start[node]
        elif tree.left[node] >= 0:
            top = push_children(tree, bounds, stack, top, node, tree.items, center, 0)
        elif size + tree.stop[node] - tree.start[node] > candidates.shape[1]:
            return -1, 0
        else:
            for j in range(tree.start[node], tree.stop[node]):
                distance = measure_point_distance(bounds, tree.items, center, j)
                for axis in range(len(candidates) - 1):
                    candidates[axis, size] = tree.items[j, axis]
                inner_count += distance < low
                size += (low <= distance) & (distance < high)
    return size, inner_count


@jit_internal
def _select_in_annulus(
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    center: int,
    start: int,
    stop: int,
    candidates: FloatArray,
    heap: FloatArray,
    core: FloatArray,
) -> int:
    """Set `core[start:stop]`, given the core distance r of row `center`. Return the step count.

    If these rows are within d of `center`, their core distances are within d of r. So a row nearer to `center` than
    r - 2d is inside all of them and is only counted, and one beyond r + 2d is outside all of them.
    """
    offset, identical = 0.0, True
    for i in range(start, stop):
        offset = max(offset, measure_point_distance(bounds, tree.items, center, i))
        for axis in range(len(candidates) - 1):
            identical &= tree.items[i, axis] == tree.items[center, axis]
    if identical or (core[center] == np.inf and offset < np.inf):  # infinite: the group has fewer than k rows
        for i in range(start, stop):
            core[i] = core[center]
        return stop - start
    radius = _take_root(bounds, core[center])
    # The constants cover underflow and rounding.
    margin = 2 * _take_root(bounds, offset + 1e-300) + 1e-9 * radius
    margin *= 1 + 1e-9
    low, high = _raise_to_power(bounds, max(radius - margin, 0.0)), _raise_to_power(bounds, radius + margin)
    size, inner_count, step_count, distances = -1, 0, 0, candidates[-1]
    if high < np.inf:
        size, inner_count = _gather_annulus(tree, bounds, stack, center, low, high, candidates)
    for i in range(start, stop):
        if size < 0:
            step_count += _search_k_nearest(tree, bounds, stack, tree.items, i, heap, core)
            continue
        if bounds.power == 2:
            distance.measure_distances(tree, bounds, i, candidates, size)
        else:
            for j in range(size):
                distances[j] = measure_box_distance(bounds, tree.items, i, 0, candidates.T, j, 0)
        core[i] = _select_kth_smallest(distances, size, len(heap) - inner_count, core[center], low, high)
        step_count += size // 8 * bounds.dims
    return step_count


@jit_inline
def _find_central_row(tree: KdTree, bounds: DistanceBounds, leaf: int) -> int:
    """Return the row of `leaf` that is nearest to its own farthest corner of the leaf's box."""
    central_row, min_radius = tree.start[leaf], np.inf
    for i in range(tree.start[leaf], tree.stop[leaf]):
        radius = _measure_farthest_corner(tree, bounds, i, leaf)
        if radius < min_radius:
            central_row, min_radius = i, radius
    return central_row


@jit_no_alloc
def _select_by_leaf(
    leaf: int,
    stop: int,
    tree: KdTree,
    bounds: DistanceBounds,
    stack: SearchStack,
    candidates: FloatArray,
    heap: FloatArray,
    core: FloatArray,
) -> int:
    """Derive the core distance of each leaf's central row from the previous leaf's, and the other rows' from that.

    In a plane, a row then costs about the square root of k. `bounds.outer_radius` must be infinite. Resumable.
    """
    step_count, previous = 0, -1
    while leaf < stop and step_count < MAX_STEPS_PER_CALL:
        if tree.left[leaf] < 0:
            center = _find_central_row(tree, bounds, leaf)
            if previous < 0:
                step_count += _search_k_nearest(tree, bounds, stack, tree.items, center, heap, core)
            else:
                step_count += _select_in_annulus(
                    tree, bounds, stack, previous, center, center + 1, candidates, heap, core
                )
            step_count += _select_in_annulus(
                tree, bounds, stack, center, tree.start[leaf], tree.stop[leaf], candidates, heap, core
            )
            previous = center
        leaf += 1
    return leaf
