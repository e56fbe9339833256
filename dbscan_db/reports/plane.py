"""Projection into the map plane, where y points down and the world is 256 units wide, as in web maps."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
lazy import pyproj

from dbscan_db.engine.crs import Crs
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels import shapes
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.outlines import Surface

END, LINE, RING = range(3)


def compute_extent(xy: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum corner of `xy`. Reducing by axis is ten times as fast as `xy.min(axis=0)`."""
    return np.array([axis.min() for axis in xy.T]), np.array([axis.max() for axis in xy.T])


class Paths(NamedTuple):
    """A sequence of shapes, with all vertices in `xy` (vertex count, 2)."""

    xy: FloatArray
    kind: NDArray[np.uint8]
    """END, LINE or RING, for the segment that starts at each vertex. A path of one vertex is a point."""
    first: IntArray
    """The index of each shape's first vertex, followed by the vertex count."""

    @classmethod
    def from_dataset(cls, rows: Dataset) -> Paths:
        """Return the geometries of `rows`, or their first two features as points."""
        if rows.wkb:
            return cls.from_wkb(rows.wkb, rows.wkb_count).take(rows.wkb_indices)
        return cls.from_points(np.column_stack([*rows.axes, np.zeros(len(rows.ids))][:2]))

    @classmethod
    def from_points(cls, xy: FloatArray) -> Self:
        """Return one point for each row of `xy`."""
        return cls(xy, np.zeros(len(xy), np.uint8), np.arange(len(xy) + 1))

    @classmethod
    def from_geometries(cls, geometries: NDArray[Any]) -> Self:
        """Convert an array of Shapely geometries."""
        wkb = shapely.to_wkb(geometries, output_dimension=2, byte_order=1)
        return cls.from_wkb(b"".join(wkb), len(geometries))

    @classmethod
    def from_wkb(cls, wkb: bytes, count: int) -> Self:
        """Parse `count` concatenated WKB geometries.

        Shells and holes get opposite orientations, so that any number of shapes can be filled as one path.
        """
        if not count:
            return cls.from_points(np.empty((0, 2)))
        parsed = shapes.parse_wkb(wkb, count, np.arange(count))
        kind = parsed.kind[: parsed.first[-1]]
        ends = np.flatnonzero(kind == 0)
        starts = np.r_[0, ends[:-1] + 1]
        is_reversed = np.isin(kind[starts], (-shapes.SHELL, shapes.HOLE))
        path, order = np.repeat(np.arange(len(ends)), ends - starts + 1), np.arange(len(kind))
        order = np.where(is_reversed[path], (starts + ends)[path] - order, order)
        return cls(
            parsed.xy.take(order, axis=0), np.minimum(np.abs(kind), RING).astype(np.uint8), parsed.first
        ).snap_to_grid(0)

    @property
    def sizes(self) -> IntArray:
        """The vertex count of each shape."""
        return np.diff(self.first)

    @property
    def are_points(self) -> bool:
        """Whether every shape has exactly one vertex."""
        return len(self.xy) == len(self.first) - 1

    @property
    def anchors(self) -> FloatArray:
        """The first vertex of each shape."""
        return self.xy if self.are_points else self.xy.take(self.first[:-1], axis=0)

    @property
    def starts(self) -> BoolArray:
        """A mask of the vertices that start a path."""
        return np.r_[True, self.kind[:-1] == END][: len(self.kind)]

    def compute_boxes(self) -> tuple[FloatArray, FloatArray]:
        """Return the minimum and maximum corners of each shape's bounding box."""
        return np.minimum.reduceat(self.xy, self.first[:-1]), np.maximum.reduceat(self.xy, self.first[:-1])

    def take(self, indices: IntArray) -> Paths:
        """Return the shapes at `indices`, in that order."""
        if self.are_points:
            return Paths.from_points(self.xy.take(indices, axis=0))
        sizes = self.sizes[indices]
        first = np.r_[0, np.cumsum(sizes)]
        order = np.arange(first[-1]) + np.repeat(self.first[indices] - first[:-1], sizes)
        return Paths(self.xy.take(order, axis=0), self.kind[order], first)

    def snap_to_grid(self, step: float) -> Self:
        """Snap to a grid of cell size `step`, and drop each vertex that equals the next. A `step` of 0 only drops."""
        cells = np.floor(self.xy / step) if step else self.xy
        keep = self.kind == END
        keep[:-1] |= (cells[1:, 0] != cells[:-1, 0]) | (cells[1:, 1] != cells[:-1, 1])
        xy = cells.compress(keep, axis=0)
        xy = (xy + 0.5) * step if step else xy
        return type(self)(xy, self.kind[keep], np.r_[0, np.cumsum(keep)][self.first])


WORLD_SIZE = 256
_MAX_LATITUDE_DEGREES = 85.0511  # where Web Mercator's square ends
_EQUATOR_METERS = 40_075_017


class Coordinates(NamedTuple):
    """The coordinate system of the rows. The default is not georeferenced."""

    surface: Surface = Surface(None, False, 0)
    definition: str = ""
    """The CRS definition, in a form that pyproj accepts."""
    meters: float | None = None
    """The length of one coordinate unit, if that is a ground distance."""
    axes: tuple[str, str] = ("x", "y")

    @classmethod
    def from_crs(cls, crs: Crs, on_spheroid: bool, surface: Surface | None = None) -> Self:
        """Describe `crs`. Rows that are measured `on_spheroid` are in longitude and latitude, whatever their CRS."""
        spheroid = crs.spheroid if on_spheroid or crs.kind == "lonlat" else None
        meters = crs.meters_per_unit if crs.kind == "regional" else None
        return cls(surface or Surface(spheroid, on_spheroid, 0), crs.definition, meters)


@dataclass(frozen=True)
class Plane:
    """A projection from the rows' coordinates into the map plane."""

    kind: str
    """mercator, polar, flat (for coordinates that are not georeferenced) or identity."""
    axes: tuple[str, str] = ("x", "y")
    transform: Any = None
    """Converts the rows' x and y to the input of `project`, if they differ."""
    seam: float = -180
    """The longitude of the left edge."""
    pole: float = 90
    corner: tuple[float, float] = (0, 0)
    size: float = 1
    """The side length of the square that a flat or polar map shows."""

    @classmethod
    def fit_flat(cls, xy: FloatArray, axes: tuple[str, str]) -> tuple[Self, FloatArray]:
        """Return a flat plane that contains `xy`, and `xy` projected into it."""
        low, high = compute_extent(xy)
        size, (x, y) = 2 * float((high - low).max()) or 1.0, low / 2 + high / 2
        plane = cls("flat", axes, corner=(x - size / 2, y + size / 2), size=size)
        return plane, plane(xy)

    @classmethod
    def fit(cls, xy: FloatArray, coordinates: Coordinates) -> tuple[Self, FloatArray]:
        """Return the plane that suits `xy`, and `xy` projected into it. It is flat unless `xy` is georeferenced."""
        surface = coordinates.surface
        to_lonlat = None if surface.spheroid else _create_lonlat_transform(coordinates.definition)
        if not surface.spheroid and not to_lonlat:
            return cls.fit_flat(xy, coordinates.axes)
        lon, lat = to_lonlat(*xy.T) if to_lonlat else xy.T
        if not (np.isfinite(lon).all() and np.abs(lat).max() <= 90 + 1e-9):
            return cls.fit_flat(xy, coordinates.axes)
        if np.abs(lat).max() > 84 and (lat.min() > 55 or lat.max() < -55):
            size = 4 * float(90 - np.abs(lat).min()) or 1.0
            plane = cls("polar", transform=to_lonlat, pole=math.copysign(90, lat[0]), size=size)
        else:  # unless the surface wraps, a shape from -170 to 170 goes the long way, and cannot be cut elsewhere
            seam = _choose_seam(lon) if surface.wraps or coordinates.meters else -180
            plane = cls("mercator", transform=to_lonlat, seam=seam)
        return plane, plane.project(lon, lat)

    def __call__(self, xy: FloatArray) -> FloatArray:
        """Project `xy` (n, 2) from the rows' coordinate system."""
        return self.project(*(self.transform(*xy.T) if self.transform else xy.T))

    def project(self, x: FloatArray, y: FloatArray, *, wrap: bool = True) -> FloatArray:
        """Project longitudes and latitudes, or a flat map's coordinates. `wrap` adds 360° west of the seam."""
        if self.kind == "identity":
            return np.column_stack([x, y])
        if self.kind == "mercator":
            x = np.where(x < self.seam, x + 360, x) if wrap and self.seam > -180 else x
            y = np.arcsinh(np.tan(np.radians(np.clip(y, -_MAX_LATITUDE_DEGREES, _MAX_LATITUDE_DEGREES))))
            return WORLD_SIZE * np.column_stack([x / 360 + 0.5, 0.5 - y / math.tau])
        if self.kind == "polar":
            angle, radius = np.radians(x), (self.pole - y) / self.size
            return WORLD_SIZE * (
                0.5 + np.column_stack([np.abs(radius) * np.sin(angle), radius * np.cos(angle)])
            )
        return WORLD_SIZE / self.size * np.column_stack([x - self.corner[0], self.corner[1] - y])

    def unproject(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Invert `project`. Longitudes may exceed 180."""
        x, y = np.asarray(x) / WORLD_SIZE, np.asarray(y) / WORLD_SIZE
        if self.kind == "mercator":
            return 360 * x - 180, np.degrees(np.arctan(np.sinh(math.tau * (0.5 - y))))
        if self.kind == "polar":
            x, y, side = x - 0.5, y - 0.5, self.pole / 90
            return np.degrees(np.arctan2(x, side * y)), self.pole - side * self.size * np.hypot(x, y)
        return self.corner[0] + x * self.size, self.corner[1] - y * self.size

    def compute_scale(self, y: float) -> float | None:
        """Return the ground meters per plane unit at `y`, or None if the plane is not georeferenced."""
        if self.kind == "mercator":
            return _EQUATOR_METERS / WORLD_SIZE * math.cos(math.radians(self.unproject(0, y)[1]))
        return _EQUATOR_METERS / 360 * self.size / WORLD_SIZE if self.kind == "polar" else None


@cache
def _create_lonlat_transform(definition: str | None) -> Any:
    """Return the transform from the CRS `definition` to longitude and latitude, or None if there is none."""
    if not definition:
        return None
    try:
        return pyproj.Transformer.from_crs(definition, 4326, always_xy=True).transform
    except pyproj.exceptions.ProjError:  # a local grid, or another planet
        return None


def _choose_seam(lon: FloatArray) -> float:
    """Return the longitude of the map's left edge: the antimeridian, unless `lon` has a much wider gap elsewhere."""
    occupied = np.flatnonzero(np.bincount((lon + 180).astype(np.int64)))
    gaps = np.diff(occupied, append=occupied[0] + 360)
    widest = gaps.argmax()
    return float(occupied[widest] + gaps[widest] / 2 - 180) if gaps[widest] > gaps[-1] + 45 else -180
