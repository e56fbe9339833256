"""Concave hulls of many sets of segments at once. A point is a segment of zero length.

Each hull starts convex. An edge that is too long is replaced by the two other sides of its Delaunay triangle (the
chi-shape of Duckham and others, 2008). That triangle is found by a k-d tree search, so the interior of a cluster,
where most rows are, is never triangulated.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import (
    BoolArray,
    FloatArray,
    IntArray,
    ThreadPool,
    jit_inline,
    jit_internal,
    jit_no_alloc,
)
from dbscan_db.engine.kernels.tree import KdTree, build_tree

_FLATNESS_RATIO = 1e-9  # a triangle whose height is below this fraction of its base is degenerate
_MAX_APEX_ATTEMPTS = 12  # to find an apex that no segment occludes
_MAX_EDGES_PER_CALL = 512  # between two checks for an interrupt


class _Rings(NamedTuple):
    """The hulls under construction, as linked lists of vertices."""

    segments: FloatArray
    """The segments, sorted by owner and then by the x and y of their start, which is their vertex."""
    owner: IntArray
    is_duplicate: BoolArray
    """Whether the previous vertex has the same coordinates and owner."""
    max_edge_length: FloatArray
    next_corner: IntArray
    """Each corner's successor on its ring, and -1 for other vertices."""
    queue: IntArray
    """The first corners of the edges that are too long."""


def compute_concave_hulls(
    segments: FloatArray, owner: IntArray, max_edge_length: FloatArray, check_canceled: Callable[[], None]
) -> tuple[FloatArray, IntArray]:
    """Return the counterclockwise corners of each owner's hull, of shape (corners, 2), and each corner's owner.

    `segments` has shape (segments, 4), as x, y, x, y, and every end point must also start a segment. An edge stays if it
    is within its owner's `max_edge_length`, or if replacing it would leave a segment outside or make the ring touch itself.
    """
    order = np.lexsort((segments[:, 1], segments[:, 0], owner))
    segments, owner, count = segments.take(order, axis=0), owner[order], len(order)
    offsets = np.searchsorted(owner, np.arange(len(max_edge_length) + 1))
    is_duplicate = np.r_[
        False, (segments[1:, :2] == segments[:-1, :2]).all(axis=1) & (owner[1:] == owner[:-1])
    ]
    rings = _Rings(
        segments, owner, is_duplicate, max_edge_length, np.full(count, -1), np.empty(2 * count, np.int64)
    )
    corners = np.empty(count + 1, np.int64)
    queue_head, queue_tail = 0, _link_convex_hulls(rings, offsets, np.empty(2 * count + 2, np.int64))
    if queue_tail:
        starts, ends, has_lines = (
            segments.T[:2],
            segments.T[2:],
            bool((segments[:, :2] != segments[:, 2:]).any()),
        )
        low, high = (
            [*extreme(starts, ends), owner.astype(np.float64)] for extreme in (np.minimum, np.maximum)
        )
        tree = build_tree(
            low, high if has_lines else [], np.array([1, 1, 1e200]), ThreadPool(1, check_canceled)
        )
        oriented_boxes = np.empty((len(tree.left), 8))
        _fit_oriented_boxes(segments, tree, oriented_boxes)
        while queue_head < queue_tail:
            check_canceled()
            queue_head, queue_tail = _erode_edges(
                rings, tree, oriented_boxes, np.empty(tree.depth + 2, np.int64), queue_head, queue_tail
            )
    corners = corners[: _trace_rings(rings.next_corner, offsets, corners)]
    return segments[corners, :2], owner[corners]


@jit_no_alloc
def _link_convex_hulls(rings: _Rings, offsets: IntArray, stack: IntArray) -> int:
    """Link each owner's convex hull, enqueue its long edges, and return the queue's length."""
    queue_tail = 0
    for k in range(len(offsets) - 1):
        size = _build_convex_hull(rings.segments, offsets[k], offsets[k + 1], rings.is_duplicate, stack)
        for i in range(size):
            rings.next_corner[stack[i]] = stack[(i + 1) % size]
            if size > 2:
                queue_tail = _enqueue_if_long(rings, stack[i], queue_tail)
    return queue_tail


@jit_no_alloc
def _erode_edges(
    rings: _Rings, tree: KdTree, oriented_boxes: FloatArray, stack: IntArray, queue_head: int, queue_tail: int
) -> tuple[int, int]:
    """Replace up to `_MAX_EDGES_PER_CALL` queued edges by their triangles' other sides. Return the new head and tail."""
    next_corner, stop = rings.next_corner, queue_head + _MAX_EDGES_PER_CALL
    while queue_head < min(queue_tail, stop):
        a, previous_cotangent = rings.queue[queue_head], -np.inf
        b = next_corner[a]
        queue_head += 1
        for _ in range(_MAX_APEX_ATTEMPTS):
            c, previous_cotangent = _find_apex(rings, tree, oriented_boxes, stack, a, b, previous_cotangent)
            if c < 0 or next_corner[c] >= 0:
                break
            if not (tree.high and _is_triangle_crossed(rings, tree, oriented_boxes, stack, a, b, c)):
                next_corner[a], next_corner[c] = c, b
                queue_tail = _enqueue_if_long(rings, c, _enqueue_if_long(rings, a, queue_tail))
                break
    return queue_head, queue_tail


@jit_no_alloc
def _trace_rings(next_corner: IntArray, offsets: IntArray, corners: IntArray) -> int:
    """Write the vertices of all rings to `corners` in ring order, and return their count."""
    corner_count = 0
    for k in range(len(offsets) - 1):
        vertex = offsets[k]
        while vertex < offsets[k + 1]:
            corners[corner_count] = vertex
            corner_count += 1
            vertex = next_corner[vertex] if next_corner[vertex] != offsets[k] else offsets[k + 1]
    return corner_count


@jit_inline
def _enqueue_if_long(rings: _Rings, a: int, queue_tail: int) -> int:
    """Enqueue the edge that starts at vertex `a` if it is too long, and return the new tail."""
    segments, b = rings.segments, rings.next_corner[a]
    if (
        math.hypot(segments[b, 0] - segments[a, 0], segments[b, 1] - segments[a, 1])
        <= rings.max_edge_length[rings.owner[a]]
    ):
        return queue_tail
    rings.queue[queue_tail] = a
    return queue_tail + 1


@jit_inline
def _cross(segments: FloatArray, a: int, b: int, x: float, y: float) -> float:
    """Return the cross product that is positive if (`x`, `y`) is left of the line from vertex `a` to vertex `b`."""
    return (segments[b, 0] - segments[a, 0]) * (y - segments[a, 1]) - (segments[b, 1] - segments[a, 1]) * (
        x - segments[a, 0]
    )


@jit_no_alloc
def _fit_oriented_boxes(segments: FloatArray, tree: KdTree, oriented_boxes: FloatArray) -> None:
    """Fit each node a box along a diagonal of its axis-aligned box, which alone is too loose around part of a curve.

    `oriented_boxes` has shape (nodes, 8): origin, direction, and the extent along and across that direction.
    """
    for node in range(len(oriented_boxes)):
        x, y = tree.box[node, 0], tree.box[node, 1]
        width, height, covariance = tree.box[node, 3] - x, tree.box[node, 4] - y, 0.0
        for item in range(tree.start[node], tree.stop[node]):
            vertex = int(tree.items[item, -1])
            covariance += (segments[vertex, 0] - x - width / 2) * (segments[vertex, 1] - y - height / 2)
        length = math.hypot(width, height)
        dx, dy = (width / length, math.copysign(height, covariance) / length) if length else (1.0, 0.0)
        min_along, max_along, min_across, max_across = np.inf, -np.inf, np.inf, -np.inf
        for item in range(tree.start[node], tree.stop[node]):
            vertex = int(tree.items[item, -1])
            for k in range(0, 4 if tree.high else 2, 2):
                along = (segments[vertex, k] - x) * dx + (segments[vertex, k + 1] - y) * dy
                across = (segments[vertex, k + 1] - y) * dx - (segments[vertex, k] - x) * dy
                min_along, max_along = min(min_along, along), max(max_along, along)
                min_across, max_across = min(min_across, across), max(max_across, across)
        for k, value in enumerate((x, y, dx, dy, min_along, max_along, min_across, max_across)):
            oriented_boxes[node, k] = value


@jit_inline
def _transform_edge(
    segments: FloatArray, a: int, b: int, oriented_boxes: FloatArray, node: int
) -> tuple[float, float, float, float]:
    """Return vertex `a`, and the vector from `a` to `b`, in the frame of the node's oriented box."""
    x, y, dx, dy = (
        segments[a, 0] - oriented_boxes[node, 0],
        segments[a, 1] - oriented_boxes[node, 1],
        oriented_boxes[node, 2],
        oriented_boxes[node, 3],
    )
    ex, ey = segments[b, 0] - segments[a, 0], segments[b, 1] - segments[a, 1]
    return x * dx + y * dy, y * dx - x * dy, ex * dx + ey * dy, ey * dx - ex * dy


@jit_inline
def _compute_max_cross(segments: FloatArray, a: int, b: int, oriented_boxes: FloatArray, node: int) -> float:
    """Return the maximum of `_cross` over the node's oriented box."""
    x, y, ex, ey = _transform_edge(segments, a, b, oriented_boxes, node)
    return ex * (oriented_boxes[node, 6 + (ex > 0)] - y) - ey * (oriented_boxes[node, 4 + (ey < 0)] - x)


@jit_inline
def _compute_min_circle_power(
    segments: FloatArray, a: int, b: int, cotangent: float, oriented_boxes: FloatArray, node: int
) -> float:
    """Return a negative value if the node's box intersects the circle through `a` and `b` with inscribed `cotangent`."""
    x, y, ex, ey = _transform_edge(segments, a, b, oriented_boxes, node)
    x = min(max((ex - cotangent * ey) / 2, oriented_boxes[node, 4] - x), oriented_boxes[node, 5] - x)
    y = min(max((ey + cotangent * ex) / 2, oriented_boxes[node, 6] - y), oriented_boxes[node, 7] - y)
    return x * (x - ex) + y * (y - ey) - cotangent * (ex * y - ey * x)


@jit_internal
def _build_convex_hull(
    segments: FloatArray, start: int, stop: int, is_duplicate: BoolArray, stack: IntArray
) -> int:
    """Write the convex hull to `stack` by Andrew's monotone chain, lower chain first. Return its corner count."""
    size = chain_start = 0
    for step in range(2 * (stop - start)):
        vertex = start + min(step, 2 * (stop - start) - 1 - step)
        if step == stop - start:
            chain_start = size - 1
        if is_duplicate[vertex] or (size and stack[size - 1] == vertex):
            continue
        while (
            size > chain_start + 1
            and _cross(segments, stack[size - 2], stack[size - 1], segments[vertex, 0], segments[vertex, 1])
            <= 0
        ):
            size -= 1
        stack[size] = vertex
        size += 1
    return size - (size > 1)


@jit_internal
def _find_apex(
    rings: _Rings,
    tree: KdTree,
    oriented_boxes: FloatArray,
    stack: IntArray,
    a: int,
    b: int,
    previous_cotangent: float,
) -> tuple[int, float]:
    """Return the inner vertex at which edge `a`-`b` subtends the widest untried angle, or -1, and that angle's cotangent.

    A tie goes to the first vertex, so that the result does not depend on the tree's structure.
    """
    segments, box, hull = rings.segments, tree.box, rings.owner[a]
    tolerance = _FLATNESS_RATIO * (
        (segments[b, 0] - segments[a, 0]) ** 2 + (segments[b, 1] - segments[a, 1]) ** 2
    )
    best, min_cotangent, top = -1, np.inf, 1
    stack[0] = len(tree.left) - 1
    while top:
        top -= 1
        node = stack[top]
        if (
            not box[node, 2] <= hull <= box[node, 5]
            or _compute_max_cross(segments, a, b, oriented_boxes, node) <= -tolerance
        ):
            continue
        # A better apex lies in the best triangle's circle; or if that is flat, nearer to the edge's midpoint.
        if best >= 0 and _compute_min_circle_power(
            segments, a, b, min_cotangent, oriented_boxes, node
        ) > tolerance * (1 + abs(min_cotangent)):
            continue
        if min_cotangent < 0 and _compute_min_circle_power(
            segments, a, b, 0.0, oriented_boxes, node
        ) > tolerance * (1 + min_cotangent):
            continue
        if tree.left[node] >= 0:
            near_child, far_child, circle_cotangent = (
                tree.left[node],
                node - 1,
                min_cotangent if best >= 0 else 0.0,
            )
            if _compute_min_circle_power(
                segments, a, b, circle_cotangent, oriented_boxes, far_child
            ) < _compute_min_circle_power(segments, a, b, circle_cotangent, oriented_boxes, near_child):
                near_child, far_child = far_child, near_child
            stack[top], stack[top + 1] = far_child, near_child
            top += 2
            continue
        for item in range(tree.start[node], tree.stop[node]):
            vertex = int(tree.items[item, -1])
            x, y = segments[vertex, 0], segments[vertex, 1]
            cross, dot = (
                _cross(segments, a, b, x, y),
                (segments[a, 0] - x) * (segments[b, 0] - x) + (segments[a, 1] - y) * (segments[b, 1] - y),
            )
            if (
                cross > (-tolerance if dot < 0 else tolerance)
                and rings.owner[vertex] == hull
                and not rings.is_duplicate[vertex]
            ):
                cotangent = dot / max(cross, tolerance)
                if previous_cotangent < cotangent and (
                    cotangent < min_cotangent or (cotangent == min_cotangent and vertex < best)
                ):
                    best, min_cotangent = vertex, cotangent
    return best, min_cotangent


@jit_internal
def _is_triangle_crossed(
    rings: _Rings, tree: KdTree, oriented_boxes: FloatArray, stack: IntArray, a: int, b: int, c: int
) -> bool:
    """Return whether a segment runs through triangle `a`, `b`, `c` or along its base, by Cyrus-Beck clipping."""
    segments, box, hull = rings.segments, tree.box, rings.owner[a]
    area = _cross(segments, a, b, segments[c, 0], segments[c, 1])
    if area <= _FLATNESS_RATIO * (
        (segments[b, 0] - segments[a, 0]) ** 2 + (segments[b, 1] - segments[a, 1]) ** 2
    ):
        return False
    sides = ((a, b, -1e-7 * area), (b, c, 1e-7 * area), (c, a, 1e-7 * area))
    stack[0], top = len(tree.left) - 1, 1
    while top:
        top -= 1
        node = stack[top]
        intersects = box[node, 2] <= hull <= box[node, 5]
        for k in range(2):
            intersects &= box[node, k] <= max(segments[a, k], segments[b, k], segments[c, k])
            intersects &= box[node, 3 + k] >= min(segments[a, k], segments[b, k], segments[c, k])
        for p, q, margin in sides:
            intersects &= _compute_max_cross(segments, p, q, oriented_boxes, node) >= margin
        if intersects and tree.left[node] >= 0:
            stack[top], stack[top + 1] = tree.left[node], node - 1
            top += 2
        elif intersects:
            for item in range(tree.start[node], tree.stop[node]):
                vertex, entry_fraction, exit_fraction = int(tree.items[item, -1]), 0.0, 1.0
                for p, q, margin in sides:
                    head = _cross(segments, p, q, segments[vertex, 0], segments[vertex, 1]) - margin
                    tail = _cross(segments, p, q, segments[vertex, 2], segments[vertex, 3]) - margin
                    if head < 0:
                        entry_fraction = max(entry_fraction, head / (head - tail) if tail > 0 else 1.0)
                    elif tail < 0:
                        exit_fraction = min(exit_fraction, head / (head - tail))
                if entry_fraction < exit_fraction and rings.owner[vertex] == hull:
                    return True
    return False


@jit_no_alloc
def compute_diameters(plane: FloatArray, space: FloatArray, offsets: IntArray, diameters: FloatArray) -> None:
    """Fill `diameters` with the greatest distance between two corners of each convex ring, by rotating calipers.

    Ring k is `plane[offsets[k] : offsets[k + 1]]`. Distances are measured in `space`, of shape (corners, d).
    """
    for k in range(len(diameters)):
        start, size, antipode, max_squared = offsets[k], offsets[k + 1] - offsets[k], 1, 0.0
        for i in range(size):
            a, b, antipode = start + i, start + (i + 1) % size, max(antipode, i + 1)
            while antipode < i + size:
                c, d = start + antipode % size, start + (antipode + 1) % size
                height = abs(_cross(plane, a, b, plane[c, 0], plane[c, 1]))
                if abs(_cross(plane, a, b, plane[d, 0], plane[d, 1])) < height * (1 - 1e-12):
                    break
                antipode += 1
            for j in range(antipode - 2, antipode + 2):
                for end in (a, b):
                    squared = 0.0
                    for axis in range(space.shape[1]):
                        squared += (space[end, axis] - space[start + j % size, axis]) ** 2
                    max_squared = max(max_squared, squared)
        diameters[k] = math.sqrt(max_squared)
