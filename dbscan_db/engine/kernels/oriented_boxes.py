"""Oriented bounding boxes of the tree's nodes, by which the dual-tree walk prunes.

Long diagonal lines have axis-aligned boxes that all overlap, however far apart the lines are.
"""

import math

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, jit_inline, jit_no_alloc
from dbscan_db.engine.kernels.shapes import ShapeArrays
from dbscan_db.engine.kernels.tree import KdTree

MIN_OVERLAP_FACTOR = (
    20  # axis-aligned boxes that cover an average point, above which oriented boxes are faster
)
X, Y, COS, SIN, LENGTH, WIDTH = range(6)  # the center, the direction, and half the size along and across it


def compute_oriented_boxes(tree: KdTree, shapes: ShapeArrays | None) -> FloatArray:
    """Return the boxes, of shape (nodes, 6), or of shape (0, 6) if they are inapplicable or would prune little."""
    if shapes is None or shapes.radius or shapes.is_unsupported.any():
        return np.empty((0, 6))
    items, root_box, high = tree.items, tree.box[-1], tree.high
    total_area = ((items[:, high] - items[:, 0]) * (items[:, high + 1] - items[:, 1])).sum()
    if total_area <= MIN_OVERLAP_FACTOR * (root_box[high] - root_box[0]) * (root_box[high + 1] - root_box[1]):
        return np.empty((0, 6))
    boxes = np.empty((len(tree.left), 6))
    _fit_boxes(tree, shapes, boxes)
    return boxes


@jit_inline
def measure_oriented_gap(boxes: FloatArray, a: int, b: int) -> float:
    """Return the separation of box `b` from box `a` across the direction of `a`; negative if they overlap on that axis."""
    center_distance = abs(
        (boxes[b, Y] - boxes[a, Y]) * boxes[a, COS] - (boxes[b, X] - boxes[a, X]) * boxes[a, SIN]
    )
    return center_distance - boxes[a, WIDTH] - _project_half_extent(boxes, b, -boxes[a, SIN], boxes[a, COS])


@jit_inline
def _project_half_extent(boxes: FloatArray, node: int, x: float, y: float) -> float:
    """Return half the extent of the node's box in the direction (`x`, `y`)."""
    cos, sin = boxes[node, COS], boxes[node, SIN]
    return boxes[node, LENGTH] * abs(cos * x + sin * y) + boxes[node, WIDTH] * abs(cos * y - sin * x)


@jit_no_alloc
def _fit_boxes(tree: KdTree, shapes: ShapeArrays, boxes: FloatArray) -> None:
    """Fill `boxes` bottom-up. A leaf is oriented along its longest shape, and a parent along its longer child."""
    xy = shapes.xy
    for node in range(len(boxes)):
        left, max_length, cos, sin = tree.left[node], 0.0, 1.0, 0.0
        if left >= 0:
            longer_child = left if boxes[left, LENGTH] > boxes[node - 1, LENGTH] else node - 1
            cos, sin = boxes[longer_child, COS], boxes[longer_child, SIN]
        for i in range(tree.start[node], tree.stop[node] if left < 0 else 0):
            shape = shapes.shape[np.int64(tree.items[i, -1])]
            for vertex in range(shapes.first[shape], shapes.first[shape + 1]):
                x, y = xy[vertex, 0] - xy[shapes.first[shape], 0], xy[vertex, 1] - xy[shapes.first[shape], 1]
                if math.hypot(x, y) > max_length:
                    max_length = math.hypot(x, y)
                    cos, sin = x / max_length, y / max_length
        boxes[node, COS], boxes[node, SIN], boxes[node, X], boxes[node, Y] = cos, sin, 0.0, 0.0
        for side in range(2):
            x, y = (-sin, cos) if side else (cos, sin)
            low, high = np.inf, -np.inf
            for is_right in range(2 if left >= 0 else 0):
                child = node - 1 if is_right else left
                middle, half_extent = (
                    boxes[child, X] * x + boxes[child, Y] * y,
                    _project_half_extent(boxes, child, x, y),
                )
                low, high = min(low, middle - half_extent), max(high, middle + half_extent)
            for i in range(tree.start[node], tree.stop[node] if left < 0 else 0):
                shape = shapes.shape[np.int64(tree.items[i, -1])]
                # The slack grows with the coordinates, so this covers the rounding here.
                margin = 10 * shapes.tolerance[shape]
                for vertex in range(shapes.first[shape], shapes.first[shape + 1]):
                    projection = xy[vertex, 0] * x + xy[vertex, 1] * y
                    low, high = min(low, projection - margin), max(high, projection + margin)
            boxes[node, LENGTH + side] = (high - low) / 2
            boxes[node, X] += (low + high) / 2 * x
            boxes[node, Y] += (low + high) / 2 * y
