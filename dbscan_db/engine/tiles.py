"""Partitioning of the plane into tiles that each fit in memory together with their halo."""

import math
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import BoolArray, FloatArray


class Box(NamedTuple):
    """An axis-aligned rectangle."""

    west: float
    south: float
    east: float
    north: float

    def expand_by(self, x: float, y: float) -> Box:
        """Return the box grown by `x` and `y` on each side."""
        return Box(self.west - x, self.south - y, self.east + x, self.north + y)

    def contains_points(self, x: FloatArray, y: FloatArray) -> BoolArray:
        """Return a mask of the points in the box, which is half-open so that each point has one tile."""
        return (x >= self.west) & (x < self.east) & (y >= self.south) & (y < self.north)


class Zones(NamedTuple):
    """Boxes around a tile, each inside the next."""

    padded: Box
    inner: Box
    """Touches every neighbor of a row inside `padded`."""
    covered: Box
    window: Box
    """Touches every neighbor of a row inside `covered`. The rows that touch it are fetched."""


class TilePlane(NamedTuple):
    """The plane that is cut: x and y, the first two features, or longitude and latitude."""

    extent: Box
    max_distance: float
    """The farthest neighbor; on the globe, in degrees of a great circle."""
    margin: float
    """The size of most shapes. Larger ones near a tile's edge cost a range query each."""
    globe: bool

    def compute_zones(self, tile: Box) -> Zones:
        """Return the nested zones around the part of `tile` that is within `extent`."""
        low, high = np.maximum(tile[:2], self.extent[:2]), np.minimum(tile[2:], self.extent[2:])
        padded = Box(*low.tolist(), *high.tolist()).expand_by(self.margin, self.margin)
        inner = self._expand_by_max_distance(padded)
        covered = inner.expand_by(self.margin, self.margin)
        return Zones(padded, inner, covered, self._expand_by_max_distance(covered))

    def list_wrapped_boxes(self, zone: Box) -> list[Box]:
        """Return `zone` and its copies that wrap around the antimeridian."""
        lon_offsets = (0, 360, -360) if self.globe and zone.east - zone.west < 720 else (0,)
        shifted = [
            zone._replace(west=zone.west + lon_offset, east=zone.east + lon_offset)
            for lon_offset in lon_offsets
        ]
        return shifted[:1] + [box for box in shifted[1:] if box.west <= 181 and box.east >= -181]

    def intersects_zone(self, zone: Box, boxes: list[FloatArray]) -> BoolArray:
        """Return a mask of the `boxes` (west, south, east and north arrays) that intersect `zone`."""
        west, south, east, north = boxes
        overlaps_in_x = [(east >= box.west) & (west <= box.east) for box in self.list_wrapped_boxes(zone)]
        return np.logical_or.reduce(overlaps_in_x) & (north >= zone.south) & (south <= zone.north)

    def is_inside_zone(self, zone: Box, boxes: list[FloatArray]) -> BoolArray:
        """Return a mask of the `boxes` that lie entirely inside `zone`."""
        west, south, east, north = boxes
        return self.intersects_zone(zone, [east, north, west, south])

    def _expand_by_max_distance(self, box: Box) -> Box:
        if not self.globe:
            return box.expand_by(self.max_distance, self.max_distance)
        latitude = max(abs(box.south), abs(box.north))
        if latitude + self.max_distance >= 90:
            return box.expand_by(720, self.max_distance)
        sine = math.sin(math.radians(self.max_distance)) / math.cos(math.radians(latitude))
        return box.expand_by(math.degrees(math.asin(min(sine, 1))), self.max_distance)


class Tile(NamedTuple):
    """A region of the plane that is clustered as one task."""

    number: int
    box: Box
    chunks: int
    """1, unless the rows are so dense that no cut helps and they must be loaded in chunks."""


def cut_tiles(
    plane: TilePlane, x: FloatArray, y: FloatArray, weight: FloatArray, capacity: float
) -> list[Tile]:
    """Return tiles of about `capacity` bytes that cover the plane. Each sample point stands for `weight` bytes."""
    tiles: list[Tile] = []
    pending = [(Box(-math.inf, -math.inf, math.inf, math.inf), np.arange(len(x)))]

    def select_fetched(box: Box, indices: np.ndarray) -> np.ndarray:
        return indices[plane.intersects_zone(plane.compute_zones(box).window, [x[indices], y[indices]] * 2)]

    while pending:
        box, sample_indices = pending.pop()
        total = weight[sample_indices].sum()
        # Work in a dense window grows with the square of its rows, so a cut must lower that sum.
        best_cost, halves = 0.999 * float(total) ** 2, []
        for low, high in _list_candidate_cuts(
            plane,
            box,
            x[sample_indices],
            y[sample_indices],
            weight[sample_indices],
            math.ceil(total / capacity),
        ):
            parts = [(low, select_fetched(low, sample_indices)), (high, select_fetched(high, sample_indices))]
            if (cost := sum(weight[rows].sum() ** 2 for _, rows in parts)) < best_cost:
                best_cost, halves = cost, parts
                if cost < 0.6 * total**2:
                    break
        pending += halves
        if not halves:  # two chunks are compared in memory while a third is buffered
            tiles.append(Tile(len(tiles), box, 1 if total <= capacity else math.ceil(3 * total / capacity)))
    return tiles


def _list_candidate_cuts(
    plane: TilePlane, box: Box, x: FloatArray, y: FloatArray, weight: FloatArray, parts: int
) -> list[tuple[Box, Box]]:
    """List ways to split `box`, longer side first: at the weighted median, or a halo to either side of it."""
    is_inside = box.contains_points(x, y)
    if parts < 2 or not is_inside.any():
        return []
    zones, cuts = plane.compute_zones(box), []
    for axis, values in sorted(enumerate((x[is_inside], y[is_inside])), key=lambda pair: -np.ptp(pair[1])):
        middle = float(
            np.quantile(values, parts // 2 / parts, weights=weight[is_inside], method="inverted_cdf")
        )
        halo = 1.01 * (zones.padded[axis] - zones.window[axis] + plane.margin) + 1e-12 * abs(middle)
        for coordinate in (middle, middle - halo, middle + halo):
            if max(box[axis], plane.extent[axis]) < coordinate < min(box[axis + 2], plane.extent[axis + 2]):
                sides = (
                    ({"east": coordinate}, {"west": coordinate})
                    if axis == 0
                    else ({"north": coordinate}, {"south": coordinate})
                )
                cuts.append((box._replace(**sides[0]), box._replace(**sides[1])))
    return cuts
