"""Density sparseness of clusters for DBCV (Moulavi and others, 2014), in time quadratic in a cluster's size."""

import math

import numpy as np

from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, jit_cached, jit_internal


@jit_cached
def compute_sparseness(
    axes: FloatArray, offsets: IntArray, power: float, dimensions: int, core: FloatArray, internal: BoolArray
) -> FloatArray:
    """Return the longest internal edge of each cluster's minimum spanning tree.

    `axes` has shape (d, n), and cluster k is the points from `offsets[k]` to `offsets[k + 1]`. Also fill `core` with
    each point's all-points core distance, and `internal` with whether it is an internal node of that tree.
    """
    sparseness = np.empty(len(offsets) - 1)
    for k in range(len(sparseness)):
        start, stop = offsets[k], offsets[k + 1]
        cluster_axes = np.ascontiguousarray(axes[:, start:stop])
        _compute_all_points_core_distances(cluster_axes, power, dimensions, core[start:stop])
        sparseness[k] = _find_longest_internal_edge(
            cluster_axes, power, core[start:stop], internal[start:stop]
        )
    return sparseness


@jit_cached
def _compute_all_points_core_distances(
    axes: FloatArray, power: float, dimensions: int, core: FloatArray
) -> None:
    """Fill `core` from the power mean of the inverse distances to the other points. Duplicates add nothing."""
    distances = np.empty(len(core))
    for i in range(len(core)):
        _measure_distances(axes, i, power, distances)
        nearest, total = np.inf, 0.0
        for j in range(len(core)):
            distances[j] = distances[j] or np.inf
            nearest = min(nearest, distances[j])
        for j in range(len(core)):
            ratio = nearest / distances[j]  # at most 1, so that no power overflows
            total += ratio * ratio if dimensions == 2 else ratio**dimensions
        core[i] = nearest * (total / (len(core) - 1)) ** (-1 / dimensions) if nearest < np.inf else 0


@jit_cached
def _find_longest_internal_edge(
    axes: FloatArray, power: float, core: FloatArray, internal: BoolArray
) -> float:
    """Run Prim's algorithm on mutual reachability, and fill `internal`. The many ties go to the earlier point."""
    count, newest = len(core), 0
    distances, weight, parent = np.empty(count), np.full(count, np.inf), np.zeros(count, np.int64)
    in_tree, degree = np.zeros(count, np.bool_), np.zeros(count, np.int64)
    for _ in range(count - 1):
        in_tree[newest] = True
        _measure_distances(axes, newest, power, distances)
        best, min_weight = 0, np.inf
        for j in range(count):
            if not in_tree[j]:
                reachability = max(distances[j], core[j], core[newest])
                if reachability < weight[j] or (reachability == weight[j] and newest < parent[j]):
                    weight[j], parent[j] = reachability, newest
                if weight[j] < min_weight:
                    best, min_weight = j, weight[j]
        newest = best
        degree[best] += 1
        degree[parent[best]] += 1
    longest, longest_internal = 0.0, -1.0
    for j in range(count):
        internal[j] = degree[j] > 1 or (count == 2 and j == 0)
        if j:
            longest = max(longest, weight[j])
            if degree[j] > 1 and degree[parent[j]] > 1:
                longest_internal = max(longest_internal, weight[j])
    return longest if longest_internal < 0 else longest_internal


@jit_internal
def _measure_distances(axes: FloatArray, i: int, power: float, distances: FloatArray) -> None:
    """Fill `distances` with the Minkowski distances from point `i`."""
    distances[:] = 0
    for k in range(len(axes)):
        for j in range(len(distances)):
            difference = abs(axes[k, j] - axes[k, i])
            if power == 2:
                distances[j] += difference * difference
            elif power == math.inf:
                distances[j] = max(distances[j], difference)
            else:
                distances[j] += difference if power == 1 else difference**power
    if power == 2:
        for j in range(len(distances)):
            distances[j] = math.sqrt(distances[j])
    elif 1 < power < math.inf:
        for j in range(len(distances)):
            distances[j] **= 1 / power
