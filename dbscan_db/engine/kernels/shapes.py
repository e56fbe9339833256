"""The WKB parser, which creates no Python object per row, and the bounding boxes of the shapes that it returns.

Input is concatenated little-endian WKB, in the ISO flavor or PostGIS's extended one (EWKB).
"""

import math
from collections.abc import Buffer
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, jit_inline, jit_no_alloc

SEGMENTS_PER_LEAF = 12
LINE, SHELL, HOLE = 1, 2, 3

_POINT, _LINESTRING, _POLYGON, _MULTIPOINT, _COLLECTION, _ARC, _TRIANGLE = 1, 2, 3, 4, 7, 8, 17
_HAS_SRID = 1 << 29


class ShapeArrays(NamedTuple):
    """Shapes as arrays of vertices, with a bounding-box hierarchy for each shape."""

    xy: FloatArray
    """All vertices, of shape (vertices, 2). A point is stored twice, as a segment of zero length."""
    kind: NDArray[np.int8]
    """`LINE`, `SHELL` or `HOLE` for the segment that starts at each vertex: 0 for none; negative on a clockwise ring."""
    first: IntArray
    """Each shape's first vertex, and one more entry for the end."""
    offset: IntArray
    """Where each shape's WKB starts, likewise."""
    root: IntArray
    """Where each shape's boxes start, likewise. They form a heap: box h covers boxes 2h + 1 and 2h + 2."""
    box: FloatArray
    tolerance: FloatArray
    """How far the true outline may be from the stored segments."""
    is_unsupported: BoolArray
    """Shapes that only PostGIS can measure, such as curves."""
    has_area: BoolArray
    shape: IntArray
    """The shape of each row."""
    radius: float
    """0 in the plane. On the globe, xy is longitude and latitude in radians, times this."""


class PackedWkb(NamedTuple):
    """Concatenated WKB values. An empty or non-finite shape has no bytes."""

    data: bytes
    ends: IntArray
    bounds: FloatArray
    """West, south, east and north, of shape (4, n); NaN where there are no bytes."""

    def to_shapely(self) -> Any:
        """Return an array of Shapely geometries, with None for a row without bytes."""
        ends = self.ends.tolist()
        return shapely.from_wkb(
            [self.data[start:end] or None for start, end in zip([0, *ends], ends, strict=False)]
        )


class DecodedGeometries(NamedTuple):
    """A decoded geometry column: `axes` for points, or else `shapes`."""

    srids: list[int]
    curved: bool
    """Whether there are curves, triangles or surfaces."""
    axes: list[FloatArray]
    """If every row is one point or empty: x, y and perhaps z, with NaN where missing."""
    shapes: PackedWkb | None


class _Extents(NamedTuple):
    """By row, what `decode_ewkb` needs in place of the vertices."""

    srids: NDArray[np.int32]
    bounds: FloatArray
    z: FloatArray
    vertex_counts: NDArray[np.int32]


def decode_type_code(code: int) -> tuple[int, int]:
    """Return the geometry type of a WKB type `code`, and its dimension flags: 1 for Z and 2 for M."""
    # ISO WKB encodes Z and M in the thousands, and extended WKB in the two highest bits.
    iso_code = code & 0x0FFFFFFF
    return iso_code % 1000, iso_code // 1000 | code >> 31 & 1 | code >> 29 & 2


_decode_type_code = jit_inline(decode_type_code)


def view_points(wkb: Buffer, count: int) -> tuple[int, FloatArray] | None:
    """Return the SRID and a view of shape (count, 2 or 3) if all `count` values are points with one header.

    Such values have a fixed size, so this needs no compiled code. Return None for any others.
    """
    data = memoryview(wkb).cast("B")
    code = int.from_bytes(data[1:5], "little")
    geometry_type, dimensions = decode_type_code(code)
    header_size = 9 if code & _HAS_SRID else 5
    size = header_size + 16 + 8 * dimensions.bit_count()
    if geometry_type != _POINT or data[0] != 1 or len(data) != count * size:
        return None
    for offset in {0, 1, header_size - 4}:  # these words cover the header
        words = np.ndarray(count, "<i4", data, offset, (size,))
        if (words != words[0]).any():
            return None
    coordinates = np.ndarray((count, 2 + dimensions % 2), "<f8", data, header_size, (size, 8))
    return int.from_bytes(data[5:header_size], "little"), coordinates


def decode_ewkb(ewkb: bytes, count: int) -> DecodedGeometries:
    """Decode `count` values as points, or else find their offsets and bounds."""
    if points := view_points(ewkb, count) if count else (0, np.empty((0, 2))):
        axes = [*np.ascontiguousarray(points[1].T)]
        return DecodedGeometries([points[0]] if np.isfinite(axes[0]).any() else [], False, axes, None)
    offsets, (srids, vertex_counts) = np.zeros(count + 1, np.int64), np.zeros((2, count), np.int32)
    bounds, z = np.full((4, count), np.nan), np.full(count, np.nan)
    extents = _Extents(srids, bounds, z, vertex_counts)
    type_mask = _parse_geometries(*_create_unaligned_views(ewkb), offsets, None, extents)
    is_usable = np.isfinite(bounds[0])
    srids = srids[is_usable]
    distinct_srids = np.unique(srids).tolist() if (srids != srids[:1]).any() else srids[:1].tolist()
    if not type_mask & ~(1 << _POINT | 1 << _MULTIPOINT) and vertex_counts.max() <= 1:
        return DecodedGeometries(distinct_srids, False, [bounds[0], bounds[1], z], None)
    usable_ranges = offsets[np.flatnonzero(np.diff(np.r_[False, is_usable, False]))].reshape(-1, 2)
    data = (
        ewkb
        if is_usable.all()
        else b"".join(memoryview(ewkb)[start:stop] for start, stop in usable_ranges.tolist())
    )
    shapes = PackedWkb(data, np.cumsum(np.diff(offsets) * is_usable), bounds)
    return DecodedGeometries(distinct_srids, type_mask >> _COLLECTION > 1, [], shapes)


def _create_unaligned_views(wkb: bytes) -> list[Any]:
    """Return int32 and float64 views of `wkb` that are indexed by byte offset."""
    return [
        np.ndarray(len(wkb) - size + 1, dtype, wkb, strides=(1,)) for size, dtype in ((4, "<i4"), (8, "<f8"))
    ]


def parse_wkb(wkb: bytes, count: int, rows: IntArray, radius: float = 0.0) -> ShapeArrays:
    """Parse `count` values into vertex arrays. `rows` holds the index of each row's value."""
    capacity = len(wkb) // 8  # untouched pages cost nothing
    first, offset, root = np.zeros((3, count + 1), np.int64)
    is_unsupported, has_area = np.zeros((2, count), np.bool_)
    xy, kind, slack = np.empty((capacity, 2)), np.empty(capacity, np.int8), np.zeros(count)
    shapes = ShapeArrays(
        xy, kind, first, offset, root, np.empty((0, 4)), slack, is_unsupported, has_area, rows, radius
    )
    _parse_geometries(*_create_unaligned_views(wkb), offset, shapes, None)
    leaf_counts = -(-(np.diff(first) - 1) // SEGMENTS_PER_LEAF)
    np.cumsum(2 * 2 ** np.ceil(np.log2(leaf_counts)).astype(np.int64) - 1, out=root[1:])
    shapes = shapes._replace(box=np.empty((root[-1], 4)))
    _build_box_hierarchies(shapes)
    return shapes


def compute_bounding_boxes(shapes: ShapeArrays) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return the low and high corners of the rows' boxes by axis: x and y, or geocentric x, y and z on the globe."""
    if shapes.radius:
        box = np.empty((len(shapes.shape), 6))
        _compute_geocentric_boxes(shapes, box)
        return list(box.T[:3]), list(box.T[3:])
    box, slack = shapes.box[shapes.root[shapes.shape]].T, shapes.tolerance[shapes.shape]
    return list(box[:2] - slack), list(box[2:] + slack)


@jit_no_alloc
def _parse_geometries(
    integers: IntArray,
    doubles: FloatArray,
    offsets: IntArray,
    shapes: ShapeArrays | None,
    extents: _Extents | None,
) -> int:
    """Fill `offsets` and either `shapes` or `extents`. Return a mask with the bit of each geometry type set."""
    offset = end = type_mask = 0
    for shape in range(len(offsets) - 1):
        pending_count = 1
        while pending_count:
            pending_count -= 1
            code = int(integers[offset + 1])
            geometry_type, dimensions = _decode_type_code(code)
            vertex_size = 16 + 8 * ((dimensions + 1) // 2)
            type_mask |= 1 << geometry_type
            offset += 5
            if code & _HAS_SRID:
                if extents is not None:
                    extents.srids[shape] = integers[offset]
                offset += 4
            has_rings = geometry_type in (_POLYGON, _TRIANGLE)
            is_path = geometry_type in (_POINT, _LINESTRING, _ARC)
            part_count = 1 if is_path else int(integers[offset])
            offset += 0 if is_path else 4
            if shapes is not None:  # PostGIS versions differ on empty members
                shapes.is_unsupported[shape] |= geometry_type > _COLLECTION or part_count == 0
                shapes.has_area[shape] |= has_rings
            if not (is_path or has_rings):
                pending_count += part_count
                continue
            for part in range(part_count):
                point_count = 1 if geometry_type == _POINT else int(integers[offset])
                offset += 0 if geometry_type == _POINT else 4
                if shapes is not None:
                    start, end = (
                        end,
                        _append_vertices(shapes, shape, end, doubles, offset, point_count, vertex_size),
                    )
                    _classify_segments(shapes, shape, start, end, geometry_type, part)
                if extents is not None:
                    is_empty = (
                        geometry_type == _POINT
                        and np.isnan(doubles[offset])
                        and np.isnan(doubles[offset + 8])
                    )
                    if point_count and not is_empty:
                        _extend_bounds(extents, shape, doubles, offset, point_count, vertex_size)
                        extents.z[shape] = doubles[offset + 16] if dimensions & 1 else np.nan
                offset += point_count * vertex_size
        offsets[shape + 1] = offset
        if shapes is not None:
            shapes.first[shape + 1] = end
    return type_mask


@jit_inline
def _extend_bounds(
    extents: _Extents, shape: int, doubles: FloatArray, offset: int, count: int, stride: int
) -> None:
    """Extend the bounds of `shape` by the `count` vertices at `offset`. A non-finite one makes them NaN for good."""
    bounds = extents.bounds
    west, south, east, north = np.inf, np.inf, -np.inf, -np.inf
    if extents.vertex_counts[shape]:
        west, south, east, north = bounds[0, shape], bounds[1, shape], bounds[2, shape], bounds[3, shape]
    is_finite = not np.isnan(west)
    for k in range(count):
        x, y = doubles[offset + k * stride], doubles[offset + k * stride + 8]
        is_finite = is_finite and math.isfinite(x) and math.isfinite(y)
        west, south, east, north = min(west, x), min(south, y), max(east, x), max(north, y)
    if not is_finite:
        west = south = east = north = np.nan
    bounds[0, shape], bounds[1, shape], bounds[2, shape], bounds[3, shape] = west, south, east, north
    extents.vertex_counts[shape] += count


@jit_inline
def _append_vertices(
    shapes: ShapeArrays, shape: int, end: int, doubles: FloatArray, offset: int, count: int, stride: int
) -> int:
    """Copy the `count` vertices at `offset` to `shapes.xy` from index `end` on, and return the new end."""
    if count == 0 or np.isnan(doubles[offset]):
        shapes.is_unsupported[shape] = True
        return end
    scale = math.radians(shapes.radius) if shapes.radius else 1.0
    for k in range(max(count, 2)):
        vertex_offset = offset + min(k, count - 1) * stride
        shapes.xy[end + k, 0] = doubles[vertex_offset] * scale
        shapes.xy[end + k, 1] = doubles[vertex_offset + 8] * scale
    return end + max(count, 2)


@jit_inline
def _classify_segments(
    shapes: ShapeArrays, shape: int, start: int, end: int, geometry_type: int, part: int
) -> None:
    """Set `shapes.kind` for the vertices from `start` to `end`, and `shapes.tolerance` if they form arcs."""
    kind = LINE
    if geometry_type in (_POLYGON, _TRIANGLE):
        kind = (HOLE if part else SHELL) * _compute_orientation(shapes.xy, start, end)
    for vertex in range(start, end):
        shapes.kind[vertex] = kind if vertex < end - 1 else 0
    if geometry_type == _ARC:
        for vertex in range(start, end - 2, 2):
            shapes.tolerance[shape] = max(shapes.tolerance[shape], _bound_arc_deviation(shapes.xy, vertex))


@jit_inline
def _compute_orientation(xy: FloatArray, start: int, end: int) -> int:
    """Return -1 for a clockwise ring and otherwise 1, by the shoelace formula."""
    area = 0.0
    for vertex in range(start, end - 1):
        area += (xy[vertex, 0] - xy[vertex + 1, 0]) * (xy[vertex, 1] + xy[vertex + 1, 1] - 2 * xy[start, 1])
    return -1 if area < 0 else 1


@jit_inline
def _bound_arc_deviation(xy: FloatArray, vertex: int) -> float:
    """Return an upper bound on the distance of a circular arc from its three vertices, which start at `vertex`."""
    ax, ay = xy[vertex, 0] - xy[vertex + 1, 0], xy[vertex, 1] - xy[vertex + 1, 1]
    bx, by = xy[vertex + 2, 0] - xy[vertex + 1, 0], xy[vertex + 2, 1] - xy[vertex + 1, 1]
    a, b, chord = math.hypot(ax, ay), math.hypot(bx, by), math.hypot(ax - bx, ay - by)
    cross = abs(ax * by - ay * bx)
    if ax * bx + ay * by <= 0 or cross == 0:  # at most half a circle, or a whole one, or straight
        return max(a, b, chord)
    return chord * a * b / cross  # the diameter


@jit_no_alloc
def _build_box_hierarchies(shapes: ShapeArrays) -> None:
    """Fill each shape's heap of boxes bottom-up, and add rounding and great-circle deviation to its slack."""
    xy, box = shapes.xy, shapes.box
    for shape in range(len(shapes.tolerance)):
        root, first, stop = shapes.root[shape], shapes.first[shape], shapes.first[shape + 1]
        inner_count = (shapes.root[shape + 1] - root) // 2
        for node in range(2 * inner_count, -1, -1):
            for k in range(2):
                low, high = np.inf, -np.inf
                if node < inner_count:
                    for child in range(root + 2 * node + 1, root + 2 * node + 3):
                        low, high = min(low, box[child, k]), max(high, box[child, 2 + k])
                else:
                    start = first + (node - inner_count) * SEGMENTS_PER_LEAF
                    for vertex in range(start, min(start + SEGMENTS_PER_LEAF + 1, stop)):
                        low, high = min(low, xy[vertex, k]), max(high, xy[vertex, k])
                box[root + node, k], box[root + node, 2 + k] = low, high
        max_coordinate = max(-box[root, 0], -box[root, 1], box[root, 2], box[root, 3])
        shapes.tolerance[shape] += 1e-13 * max_coordinate
        if shapes.radius:
            # An edge is a great circle, which bends away from the straight line in longitude and latitude.
            deviation = 0.0
            for vertex in range(first, stop - 1):
                if shapes.kind[vertex]:
                    east, north = (
                        abs(xy[vertex + 1, 0] - xy[vertex, 0]),
                        abs(xy[vertex + 1, 1] - xy[vertex, 1]),
                    )
                    deviation = max(deviation, (east + north) * east / (2 * shapes.radius))
            shapes.tolerance[shape] += deviation + 1e-4
            shapes.is_unsupported[shape] |= (
                max(box[root, 2] - box[root, 0], box[root, 3] - box[root, 1]) > shapes.radius
            )


@jit_no_alloc
def _compute_geocentric_boxes(shapes: ShapeArrays, box: FloatArray) -> None:
    """Fill `box`, of shape (n, 6), with each row's geocentric bounding box."""
    radius = shapes.radius
    for row in range(len(box)):
        shape = shapes.shape[row]
        for k in range(3):
            box[row, k], box[row, 3 + k] = np.inf, -np.inf
        max_squared_chord, previous = 0.0, (0.0, 0.0, 0.0)
        for vertex in range(shapes.first[shape], shapes.first[shape + 1]):
            lon, lat = shapes.xy[vertex, 0] / radius, shapes.xy[vertex, 1] / radius
            unit_vector = (math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat))
            squared_chord = 0.0
            for k in range(3):
                box[row, k], box[row, 3 + k] = (
                    min(box[row, k], unit_vector[k]),
                    max(box[row, 3 + k], unit_vector[k]),
                )
                squared_chord += (unit_vector[k] - previous[k]) ** 2
            if vertex > shapes.first[shape] and shapes.kind[vertex - 1]:
                max_squared_chord = max(max_squared_chord, squared_chord)
            previous = unit_vector
        sagitta = max_squared_chord / 4 + 1e-10  # of an edge above its chord
        for k in range(3):
            box[row, k], box[row, 3 + k] = (
                (box[row, k] - sagitta) * radius,
                (box[row, 3 + k] + sagitta) * radius,
            )
        # An area extends past its outline only where it covers the end of an axis.
        x, y, z = (
            box[row, 0] * box[row, 3] <= 0,
            box[row, 1] * box[row, 4] <= 0,
            box[row, 2] * box[row, 5] <= 0,
        )
        for k, covers in enumerate((y and z, x and z, x and y)):
            if shapes.has_area[shape] and covers:
                box[row, k] = -radius if box[row, k] < 0 else box[row, k]
                box[row, 3 + k] = radius if box[row, 3 + k] > 0 else box[row, 3 + k]
