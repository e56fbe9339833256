"""Bounds on the distance between two shapes, tight enough that few pairs are left for the pair verifier."""

import math

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray, jit_inline, jit_internal, jit_no_alloc
from dbscan_db.engine.kernels.shapes import HOLE, SEGMENTS_PER_LEAF, SHELL, ShapeArrays

SPHERE_RELATIVE_ERROR = (
    0.007  # the maximum relative difference of a distance on the Earth's spheroid and its mean sphere
)
_OUTSIDE, _INSIDE, _UNCERTAIN = 0, 1, 2


@jit_internal
def compute_shape_distance_bounds(
    shapes: ShapeArrays, first: int, second: int, stop_distance: float, limit: float, stack: IntArray
) -> tuple[float, float]:
    """Return a lower and an upper bound on the squared distance between rows `first` and `second`.

    The search stops at any gap within `stop_distance`, and ignores gaps beyond `limit`. Both are squared.
    """
    shape_a, shape_b = shapes.shape[first], shapes.shape[second]
    if shapes.is_unsupported[shape_a] or shapes.is_unsupported[shape_b]:
        return 0.0, np.inf
    root_a, root_b, box = shapes.root[shape_a], shapes.root[shape_b], shapes.box
    slack, max_distance = shapes.tolerance[shape_a] + shapes.tolerance[shape_b], math.sqrt(limit)
    x_scale = min_scale = max_scale = 1.0
    if shapes.radius:
        # Among the latitudes where the shapes could meet, `x_scale` is for the widest parallel, and `min_scale`
        # corrects it for the narrowest.
        pad = 2 * (max_distance + slack)
        south, north = max(box[root_a, 1], box[root_b, 1]) - pad, min(box[root_a, 3], box[root_b, 3]) + pad
        x_scale = math.cos(min(max(south, -north, 0.0) / shapes.radius, 1.57))
        narrowest = math.cos(min(max(abs(south), abs(north)) / shapes.radius, np.pi))
        min_scale, max_scale = narrowest / x_scale * (1 - SPHERE_RELATIVE_ERROR), 1 + SPHERE_RELATIVE_ERROR
        wraparound_gap = 2 * np.pi * shapes.radius - (
            max(box[root_a, 2], box[root_b, 2]) - min(box[root_a, 0], box[root_b, 0])
        )
        if wraparound_gap * narrowest < pad:  # they may meet over a pole or the antimeridian
            return 0.0, np.inf
    stop_radius = max(math.sqrt(max(stop_distance, 0.0)) / max_scale - slack, 0.0) * (1 - 1e-9)
    any_gap, certain_gap = _measure_outline_gap(
        shapes,
        shape_a,
        shape_b,
        x_scale,
        stop_radius**2,
        ((max_distance + 2 * slack) / min_scale) ** 2,
        2 * slack / min_scale,
        stack,
    )
    if certain_gap < 0:
        return 0.0, 0.0
    lower = max(math.sqrt(any_gap) * min(min_scale, 1.0) - slack * max_scale, 0.0)
    upper = (math.sqrt(certain_gap) + slack) * max_scale
    if certain_gap < stop_radius**2:
        return 0.0, upper**2
    for swapped in range(2 if lower > 0 else 0):
        containment = _test_containment(
            shapes, shape_b if swapped else shape_a, shape_a if swapped else shape_b, stack
        )
        if containment == _INSIDE:
            return 0.0, 0.0
        if containment == _UNCERTAIN:
            lower = 0.0
    return lower**2, upper**2


@jit_inline
def _measure_outline_gap(
    shapes: ShapeArrays,
    shape_a: int,
    shape_b: int,
    x_scale: float,
    stop_distance: float,
    limit: float,
    margin: float,
    stack: IntArray,
) -> tuple[float, float]:
    """Return the squared gap between two outlines, and the same without holes, which is -1 if they certainly intersect.

    This is a dual traversal of the shapes' box hierarchies. Holes give no certainty, because PostGIS ignores one that
    lies outside an invalid polygon.
    """
    xy, box, kind = shapes.xy, shapes.box, shapes.kind
    root_a, root_b = shapes.root[shape_a], shapes.root[shape_b]
    inner_a, inner_b = (shapes.root[shape_a + 1] - root_a) // 2, (shapes.root[shape_b + 1] - root_b) // 2
    any_gap, certain_gap = np.inf, np.inf
    stack[0, 0] = stack[0, 1] = 0
    top = 1
    while top:
        top -= 1
        node_a, node_b = stack[top, 0], stack[top, 1]
        west, south, east, north = (
            box[root_b + node_b, 0],
            box[root_b + node_b, 1],
            box[root_b + node_b, 2],
            box[root_b + node_b, 3],
        )
        x = max(box[root_a + node_a, 0] - east, west - box[root_a + node_a, 2], 0.0) * x_scale
        y = max(box[root_a + node_a, 1] - north, south - box[root_a + node_a, 3], 0.0)
        if x * x + y * y > min(any_gap, limit):
            continue
        if node_a < inner_a or node_b < inner_b:
            a_is_larger = (
                box[root_a + node_a, 2]
                - box[root_a + node_a, 0]
                + box[root_a + node_a, 3]
                - box[root_a + node_a, 1]
                > east - west + north - south
            )
            for child in range(1, 3):
                split_a = node_a < inner_a and (a_is_larger or node_b >= inner_b)
                stack[top, 0], stack[top, 1] = (
                    (2 * node_a + child, node_b) if split_a else (node_a, 2 * node_b + child)
                )
                top += 1
            continue
        start_a, start_b = (
            shapes.first[shape_a] + (node_a - inner_a) * SEGMENTS_PER_LEAF,
            shapes.first[shape_b] + (node_b - inner_b) * SEGMENTS_PER_LEAF,
        )
        for u in range(start_a, min(start_a + SEGMENTS_PER_LEAF, shapes.first[shape_a + 1] - 1)):
            if kind[u] == 0 or _measure_segment_box_gap(xy, u, west, south, east, north, x_scale) > min(
                any_gap, limit
            ):
                continue
            x0, x1 = min(xy[u, 0], xy[u + 1, 0]), max(xy[u, 0], xy[u + 1, 0])
            y0, y1 = min(xy[u, 1], xy[u + 1, 1]), max(xy[u, 1], xy[u + 1, 1])
            for v in range(start_b, min(start_b + SEGMENTS_PER_LEAF, shapes.first[shape_b + 1] - 1)):
                if kind[v] == 0 or _measure_segment_box_gap(xy, v, x0, y0, x1, y1, x_scale) > min(
                    any_gap, limit
                ):
                    continue
                gap = _measure_segment_gap(xy, u, v, x_scale, margin)
                any_gap = min(any_gap, max(gap, 0.0))
                if abs(kind[u]) != HOLE and abs(kind[v]) != HOLE:
                    certain_gap = min(certain_gap, gap)
                    if certain_gap < stop_distance:
                        return any_gap, certain_gap
    return (any_gap if any_gap <= limit else np.inf), (certain_gap if certain_gap <= limit else np.inf)


@jit_inline
def _measure_segment_box_gap(
    xy: FloatArray, v: int, west: float, south: float, east: float, north: float, x_scale: float
) -> float:
    """Return the squared gap between the bounding box of segment `v` and the given box."""
    x = max(min(xy[v, 0], xy[v + 1, 0]) - east, west - max(xy[v, 0], xy[v + 1, 0]), 0.0) * x_scale
    y = max(min(xy[v, 1], xy[v + 1, 1]) - north, south - max(xy[v, 1], xy[v + 1, 1]), 0.0)
    return x * x + y * y


@jit_inline
def _measure_segment_gap(xy: FloatArray, u: int, v: int, x_scale: float, margin: float) -> float:
    """Return the squared gap between segments `u` and `v`, or -1 if they share an end or cross by more than `margin`."""
    for i in range(u, u + 2):
        for j in range(v, v + 2):
            if xy[i, 0] == xy[j, 0] and xy[i, 1] == xy[j, 1]:
                return -1.0
    gap_a, side_a = _measure_vertex_gap(xy, u, v, x_scale)
    gap_b, side_b = _measure_vertex_gap(xy, u + 1, v, x_scale)
    gap_c, side_c = _measure_vertex_gap(xy, v, u, x_scale)
    gap_d, side_d = _measure_vertex_gap(xy, v + 1, u, x_scale)
    gap = min(gap_a, gap_b, gap_c, gap_d)
    if side_a * side_b < 0 and side_c * side_d < 0:
        if min(abs(side_a), abs(side_b), abs(side_c), abs(side_d)) > margin * margin:
            return -1.0
        # Segments along one line can seem to cross, by rounding, however far apart they are.
        x0, x1 = min(xy[u, 0], xy[u + 1, 0]), max(xy[u, 0], xy[u + 1, 0])
        y0, y1 = min(xy[u, 1], xy[u + 1, 1]), max(xy[u, 1], xy[u + 1, 1])
        if _measure_segment_box_gap(xy, v, x0, y0, x1, y1, x_scale) == 0:
            return 0.0
    return gap


@jit_inline
def _measure_vertex_gap(xy: FloatArray, vertex: int, segment: int, x_scale: float) -> tuple[float, float]:
    """Return the squared gap from `vertex` to `segment`, and that to its infinite line, signed by the side."""
    x, y = (xy[vertex, 0] - xy[segment, 0]) * x_scale, xy[vertex, 1] - xy[segment, 1]
    dx, dy = (xy[segment + 1, 0] - xy[segment, 0]) * x_scale, xy[segment + 1, 1] - xy[segment, 1]
    inverse = 1 / max(dx * dx + dy * dy, 1e-300)
    along, cross = min(max((x * dx + y * dy) * inverse, 0.0), 1.0), x * dy - y * dx
    return (x - along * dx) ** 2 + (y - along * dy) ** 2, cross * abs(cross) * inverse


@jit_inline
def _test_containment(shapes: ShapeArrays, shape_a: int, shape_b: int, stack: IntArray) -> int:
    """Return whether a part of `shape_a` is `_INSIDE` an area of `shape_b`, given that their outlines are disjoint."""
    containment = _OUTSIDE
    if shapes.has_area[shape_b]:
        for vertex in range(shapes.first[shape_a], shapes.first[shape_a + 1]):
            if (vertex == shapes.first[shape_a] or shapes.kind[vertex - 1] == 0) and abs(
                shapes.kind[vertex]
            ) != HOLE:
                shells, holes = _count_windings(
                    shapes, shapes.xy[vertex, 0], shapes.xy[vertex, 1], shape_b, stack
                )
                if shells == 1 and holes == 0:
                    return _INSIDE
                if shells != holes or shells < 0 or shells > 1:
                    containment = _UNCERTAIN
    return containment


@jit_inline
def _count_windings(shapes: ShapeArrays, x: float, y: float, shape: int, stack: IntArray) -> tuple[int, int]:
    """Return the winding numbers of the shells and of the holes of `shape` around (`x`, `y`), by ray casting."""
    xy, box, root = shapes.xy, shapes.box, shapes.root[shape]
    inner_count = (shapes.root[shape + 1] - root) // 2
    shells = holes = stack[0, 0] = 0
    top = 1 if x >= box[root, 0] else 0
    while top:
        top -= 1
        node = stack[top, 0]
        if x > box[root + node, 2] or y < box[root + node, 1] or y > box[root + node, 3]:
            continue
        if node < inner_count:
            stack[top, 0], stack[top + 1, 0] = 2 * node + 1, 2 * node + 2
            top += 2
            continue
        start = shapes.first[shape] + (node - inner_count) * SEGMENTS_PER_LEAF
        for vertex in range(start, min(start + SEGMENTS_PER_LEAF, shapes.first[shape + 1] - 1)):
            kind = shapes.kind[vertex]
            if abs(kind) >= SHELL and (xy[vertex, 1] <= y) != (xy[vertex + 1, 1] <= y):
                rise = xy[vertex + 1, 1] - xy[vertex, 1]
                if xy[vertex, 0] + (y - xy[vertex, 1]) / rise * (xy[vertex + 1, 0] - xy[vertex, 0]) > x:
                    direction = 1 if rise * kind > 0 else -1
                    shells += direction * (abs(kind) == SHELL)
                    holes += direction * (abs(kind) == HOLE)
    return shells, holes


def find_nearest_points(
    shapes: ShapeArrays, vertices: FloatArray, first: IntArray, second: IntArray
) -> FloatArray:
    """Return the nearest points of shapes `first[k]` and `second[k]`, as unit vectors of shape (pairs, 2, 3).

    `vertices` holds the vertices of `shapes` as unit vectors, of shape (vertices, 3). Crossings are not detected.
    """
    path_length = np.r_[0, np.cumsum(np.linalg.norm(np.diff(vertices, axis=0), axis=1))]
    nearest_points = np.empty((len(first), 2, 3))
    _search_pairs(vertices, path_length, shapes.kind, shapes.first, first, second, nearest_points)
    return nearest_points


@jit_no_alloc
def _search_pairs(
    vertices: FloatArray,
    path_length: FloatArray,
    kind: IntArray,
    start: IntArray,
    first: IntArray,
    second: IntArray,
    nearest_points: FloatArray,
) -> None:
    """Fill `nearest_points` by projecting each shape's vertices onto the other's edges.

    One of the two nearest points is always a vertex. `path_length` is the cumulative length along all vertices.
    """
    for pair in range(len(first)):
        min_chord = np.inf
        for swapped in range(2):
            source, target = (second[pair], first[pair]) if swapped else (first[pair], second[pair])
            for source_vertex in range(start[source], start[source + 1]):
                point, vertex, last = (
                    _get_vertex(vertices, source_vertex),
                    start[target],
                    start[target + 1] - 1,
                )
                while vertex < last:
                    # An arc is at most pi/2 times its chord.
                    clearance = (
                        _norm(_subtract(point, _get_vertex(vertices, vertex))) - min_chord
                    ) / 1.5708 - 1e-9
                    vertex = _skip_distant_edges(path_length, vertex, last, clearance)
                    if vertex < last and kind[vertex]:
                        foot = _project_onto_arc(
                            point, _get_vertex(vertices, vertex), _get_vertex(vertices, vertex + 1)
                        )
                        chord = _norm(_subtract(point, foot))
                        if chord < min_chord:
                            min_chord = chord
                            for k in range(3):
                                nearest_points[pair, 0, k], nearest_points[pair, 1, k] = point[k], foot[k]
                    vertex += 1


@jit_inline
def _skip_distant_edges(path_length: FloatArray, vertex: int, last: int, clearance: float) -> int:
    """Skip edges that end within `clearance` along the path, by exponential search: they cannot beat the minimum."""
    stride = 1
    while vertex + stride <= last and path_length[vertex + stride] - path_length[vertex] < clearance:
        stride *= 2
    return vertex + stride // 2


Vector = tuple[float, float, float]


@jit_inline
def _project_onto_arc(point: Vector, a: Vector, b: Vector) -> Vector:
    """Return the point of the arc from `a` to `b` nearest to `point`. Differences keep the precision of short arcs."""
    from_a, from_b, normal = _subtract(point, a), _subtract(point, b), _cross(a, _subtract(b, a))
    if not (_dot(_cross(a, from_a), normal) > 0 and _dot(_cross(from_b, b), normal) > 0):
        return a if _norm(from_a) <= _norm(from_b) else b
    height = _dot(from_a, normal) / _dot(normal, normal)
    foot = _subtract(point, (height * normal[0], height * normal[1], height * normal[2]))
    norm = _norm(foot)
    return foot[0] / norm, foot[1] / norm, foot[2] / norm


@jit_inline
def _get_vertex(vertices: FloatArray, vertex: int) -> Vector:
    return vertices[vertex, 0], vertices[vertex, 1], vertices[vertex, 2]


@jit_inline
def _subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit_inline
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def _norm(a: Vector) -> float:
    return math.sqrt(_dot(a, a))
