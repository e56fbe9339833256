"""Distances between rows and boxes, and the bounds that decide which pairs are neighbors.

Inside the kernels a distance stays raised to the metric's power, so that no root is taken.

A batch holds the rows around a leaf in column-major layout, so that loops over them are vectorized.
It has shape (d + 1, capacity): one array for each dimension, and a last one for distances.
"""

import math
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, jit_inline
from dbscan_db.engine.kernels.tree import KdTree


class DistanceBounds(NamedTuple):
    """A Minkowski metric, and the radii within which pairs are certainly or possibly neighbors."""

    inner_radius: float
    """Pairs within this raised distance are neighbors."""
    outer_radius: float
    """Pairs beyond this raised distance are not. Those between the two radii go to the pair verifier."""
    power: float
    dims: int
    """The number of leading dimensions that the metric covers; at least 2."""
    limits: FloatArray
    """For each further dimension (time, group), the largest difference between neighbors."""

    def to_distance(self, raised: FloatArray | float) -> FloatArray:
        """Convert raised distances to distances."""
        if self.power == 2:
            return np.sqrt(raised)
        return np.power(raised, 1 if self.power == math.inf else 1 / self.power)


def pad_radius(eps: float) -> float:
    """Return `eps` enlarged, as the half-width of a search box that rounding cannot make too narrow."""
    return eps * (1 + 1e-9) + 1e-150


def compute_exact_bounds(eps: float, power: float) -> tuple[float, float]:
    """Return the inner and outer radius for a metric in which the kernels do the same arithmetic as the server."""
    if power == 2:
        # PostGIS tests sqrt(d) <= eps, and the largest such d is not always eps * eps.
        limit = eps * eps
        while math.sqrt(limit) > eps:
            limit = math.nextafter(limit, 0)
        while math.sqrt(math.nextafter(limit, math.inf)) <= eps:
            limit = math.nextafter(limit, math.inf)
        return limit, limit
    if power in (1, math.inf):
        return eps, eps
    with np.errstate(over="ignore"):
        limit = float(np.power(eps, power))
    return limit * (1 - 1e-12), limit * (1 + 1e-12)  # two math libraries may round pow differently


@jit_inline
def _accumulate(bounds: DistanceBounds, total: float, difference: float) -> float:
    """Return the raised distance `total` with one more axis's `difference` included."""
    if bounds.power == 2:
        return total + difference * difference
    if bounds.power == 1:
        return total + abs(difference)
    if bounds.power == np.inf:
        return max(total, abs(difference))
    return total + abs(difference) ** bounds.power


@jit_inline
def measure_point_distance(bounds: DistanceBounds, items: FloatArray, i: int, j: int) -> float:
    """Return the raised distance between `items[i]` and `items[j]`, or infinity if a further dimension exceeds its limit.

    Summation stops beyond `bounds.outer_radius`, so a larger result is only a lower bound.
    """
    x, y = items[i, 0] - items[j, 0], items[i, 1] - items[j, 1]
    total = x * x + y * y if bounds.power == 2 else _accumulate(bounds, _accumulate(bounds, 0.0, x), y)
    k = 2
    while k < bounds.dims + len(bounds.limits) and total <= bounds.outer_radius:
        difference = items[i, k] - items[j, k]
        if k < bounds.dims:
            total = _accumulate(bounds, total, difference)
        elif abs(difference) > bounds.limits[k - bounds.dims]:
            total = np.inf
        k += 1
    return total


@jit_inline
def measure_box_distance(
    bounds: DistanceBounds, a: FloatArray, i: int, a_high: int, b: FloatArray, j: int, b_high: int
) -> float:
    """Return the minimum raised distance between boxes `a[i]` and `b[j]`, as `measure_point_distance` does for points.

    `a_high` and `b_high` are the columns at which the high corners start, or 0 for points.
    """
    x = max(a[i, 0] - b[j, b_high], b[j, 0] - a[i, a_high], 0.0)
    y = max(a[i, 1] - b[j, b_high + 1], b[j, 1] - a[i, a_high + 1], 0.0)
    total = x * x + y * y if bounds.power == 2 else _accumulate(bounds, _accumulate(bounds, 0.0, x), y)
    k = 2
    while k < bounds.dims + len(bounds.limits) and total <= bounds.outer_radius:
        difference = max(a[i, k] - b[j, b_high + k], b[j, k] - a[i, a_high + k], 0.0)
        if k < bounds.dims:
            total = _accumulate(bounds, total, difference)
        elif difference > bounds.limits[k - bounds.dims]:
            total = np.inf
        k += 1
    return total


@jit_inline
def is_fully_within(bounds: DistanceBounds, box: FloatArray, a: int, b: int) -> bool:
    """Return whether every point of `box[a]` is certainly a neighbor of every point of `box[b]`."""
    high, total = box.shape[1] // 2, 0.0
    for k in range(high):
        difference = max(box[a, high + k] - box[b, k], box[b, high + k] - box[a, k])
        if k < bounds.dims:
            total = _accumulate(bounds, total, difference)
        if total > bounds.inner_radius or (k >= bounds.dims and difference > bounds.limits[k - bounds.dims]):
            return False
    return True


def allocate_batch(tree: KdTree, capacity: int) -> FloatArray:
    """Return an uninitialized batch for `capacity` rows of a tree of points."""
    return np.empty((tree.items.shape[1], capacity))


@jit_inline
def add_leaf(tree: KdTree, leaf: int, batch: FloatArray, size: int) -> int:
    """Append the rows of `leaf` to `batch`, which holds `size` rows, and return the new size."""
    start, count = tree.start[leaf], tree.stop[leaf] - tree.start[leaf]
    for j in range(count):
        for k in range(len(batch) - 1):
            batch[k, size + j] = tree.items[start + j, k]
    return size + count


@jit_inline
def measure_distances(tree: KdTree, bounds: DistanceBounds, i: int, batch: FloatArray, size: int) -> None:
    """Fill `batch[-1]` with squared Euclidean distances from row `i`, rounded as in `measure_point_distance`."""
    distances, xs, ys, x, y = batch[-1], batch[0], batch[1], tree.items[i, 0], tree.items[i, 1]
    for j in range(size):
        distances[j] = (xs[j] - x) * (xs[j] - x) + (ys[j] - y) * (ys[j] - y)
    for k in range(2, len(batch) - 1):
        axis, coordinate = batch[k], tree.items[i, k]
        if k < bounds.dims:
            for j in range(size):
                distances[j] += (axis[j] - coordinate) * (axis[j] - coordinate)
        else:
            limit = bounds.limits[k - bounds.dims]
            for j in range(size):
                distances[j] = distances[j] if abs(axis[j] - coordinate) <= limit else np.inf
