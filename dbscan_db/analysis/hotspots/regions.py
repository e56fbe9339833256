"""The geometry of baselines: points, and regions of polygons or lines that can be sampled and measured."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import shapely
lazy from scipy.spatial import KDTree

from dbscan_db.engine.crs import LONLAT
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.errors import InputError
lazy from dbscan_db.sources import GeometryColumn

MAX_QUADRATURE_POINTS = 1_000_000
_MIN_QUADRATURE_POINTS = 10_000
_QUADRATURE_POINTS_PER_CORE = 200  # within eps of one core
_PLASTIC_NUMBER = 1.324717957244746  # generates the R2 low-discrepancy sequence
_OUTLIER_DISTANCE_RATIO = 3


class Baseline(NamedTuple):
    """The polygons, lines or points that determine how many rows are expected in a zone."""

    name: str
    geometry: GeometryColumn
    is_controls: bool = False
    """Whether the points are a sample to pool with the rows, and not a population."""

    @property
    def option(self) -> str:
        """The option that named it, for messages."""
        return "`controls`" if self.is_controls else "`baseline`"


def transform_baseline(neighborhood: Neighborhood, baseline: Baseline) -> tuple[int, Any]:
    """Return the dimension of `baseline`, and its parts in the coordinate system of `neighborhood`.

    Points are an array of shape (n, 2), sorted so that their input order has no effect. Lines and polygons are an
    array of shapely geometries. Raise InputError if it is empty, has mixed dimensions or cannot be transformed.
    """
    name, (crs, axes, shapes, _), _ = baseline
    assert neighborhood.crs
    target = LONLAT if neighborhood.reprojected else neighborhood.crs
    if shapes is None:
        dimensions, parts = {0}, np.column_stack(axes[:2])
    else:
        parts = shapely.get_parts(shapely.get_parts(shapes))
        parts = parts[~shapely.is_empty(parts)]
        dimensions = set(shapely.get_dimensions(parts).tolist())
        parts = shapely.get_coordinates(parts) if dimensions == {0} else parts
    if dimensions == {0}:
        parts = parts[np.isfinite(parts).all(axis=1)]
    if not len(parts):
        raise InputError(f"{name} has no geometry; give another {baseline.option}.")
    if baseline.is_controls and dimensions != {0}:
        raise InputError(f"`controls` must be points, unlike {name}; give polygons or lines as `baseline`.")
    if len(dimensions) > 1:
        raise InputError(
            f"{name} mixes geometry types; give a `baseline` of only polygons, only lines or only points."
        )
    if bool(crs.definition) != bool(neighborhood.crs.definition):
        without_crs, with_crs = ("The rows", name) if crs.definition else (name, "the rows")
        raise InputError(
            f"{without_crs} and {with_crs} cannot be compared, "
            "since the first has no coordinate system; give both one."
        )

    def transform_coordinates(xy: FloatArray) -> FloatArray:
        transformed = np.column_stack(crs.transform_to(target, *xy.T))
        if not np.isfinite(transformed).all():
            raise InputError(
                f"Part of {name} cannot be transformed to {target.name}; clip it to the rows' region."
            )
        return transformed

    if dimension := dimensions.pop():
        return dimension, shapely.transform(parts, transform_coordinates)
    points = transform_coordinates(parts)
    return 0, points[np.lexsort(points.T)]


def compute_coordinates(neighborhood: Neighborhood, axes: Sequence[FloatArray]) -> list[FloatArray]:
    """Return the planar or geocentric coordinates of the points with `axes`."""
    return neighborhood.get_coordinates(Dataset(np.arange(len(axes[0])), axes=axes))


def find_outliers(neighborhood: Neighborhood, rows: Dataset) -> BoolArray:
    """Return a mask of the `rows` whose second-nearest other location is far beyond the 95th percentile."""
    locations, inverse = np.unique(rows.axes[0] + 1j * rows.axes[1], return_inverse=True)
    if len(locations) < 4:
        return np.zeros(len(inverse), np.bool_)
    points = np.column_stack(compute_coordinates(neighborhood, [locations.real, locations.imag]))
    distances = KDTree(points).query(points, [3])[0][:, 0]
    return (distances > _OUTLIER_DISTANCE_RATIO * np.quantile(distances, 0.95, method="lower"))[inverse]


class EqualAreaProjection(NamedTuple):
    """An equal-area projection: Lambert's cylindrical for lon/lat, and the identity for planar coordinates."""

    west: float | None
    """The longitude of the projection's seam; None for planar coordinates, which are unchanged."""

    @classmethod
    def from_longitudes(cls, neighborhood: Neighborhood, x: FloatArray) -> EqualAreaProjection:
        """Return the projection for `x`. On the spheroid, its seam lies in the widest gap between longitudes."""
        if not (neighborhood.on_spheroid or (neighborhood.crs and neighborhood.crs.kind == "lonlat")):
            return cls(None)
        longitudes = np.sort(x)
        gaps = np.diff(longitudes, append=longitudes[0] + 360)
        widest = gaps.argmax() if neighborhood.on_spheroid else -1
        west = longitudes[widest] + gaps[widest] / 2
        return cls(west - 360 if west > longitudes[0] else west)

    def project(self, x: FloatArray, y: FloatArray) -> list[FloatArray]:
        """Return the projected coordinates of `x` and `y`."""
        if self.west is None:
            return [x, y]
        return [x - 360 * ((x - self.west) // 360), np.degrees(np.sin(np.radians(y.clip(-90, 90))))]

    def unproject(self, x: FloatArray, y: FloatArray) -> list[FloatArray]:
        """Return the source coordinates of the projected `x` and `y`."""
        return [x, y if self.west is None else np.degrees(np.arcsin(np.clip(np.radians(y), -1, 1)))]

    def project_shapes(self, shapes: Any) -> Any:
        """Return the projected `shapes`, each shifted as a whole to the side of the seam that its center is on."""
        if self.west is None:
            return shapes
        lonlat, index = shapely.get_coordinates(shapes := shapely.segmentize(shapes, 0.1), return_index=True)
        turns = (shapely.bounds(shapes)[:, ::2].mean(axis=1) - self.west) // 360
        projected = [lonlat[:, 0] - 360 * turns[index], self.project(*lonlat.T)[1]]
        return shapely.set_coordinates(shapes, np.column_stack(projected))


class Region:
    """Polygons as triangles, or lines as segments, with a uniform distribution over their area or length."""

    def __init__(
        self, neighborhood: Neighborhood, projection: EqualAreaProjection, shapes: Any, dimension: int
    ) -> None:
        """Decompose the projected `shapes`, which have `dimension` 1 or 2. Overlaps and duplicates count once."""
        self._neighborhood, self.projection, self.dimension = neighborhood, projection, dimension
        eps, spheroid = neighborhood.max_distance, neighborhood.spheroid
        self._projected_eps = math.degrees(spheroid.compute_covering_angle(eps)) if spheroid else eps
        if dimension == 2:
            valid = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
            self.geometry = shapely.normalize(shapely.union_all(valid))
            triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(self.geometry))
            self._corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
            measures, self._measure_per_core = shapely.area(triangles), math.pi * self._projected_eps**2
        else:
            self.geometry = shapely.multilinestrings(shapes)
            xy, index = shapely.get_coordinates(shapes, return_index=True)
            vertices = xy[:, 0] + 1j * xy[:, 1]  # complex numbers sort by x and then by y
            ends = np.sort(np.c_[vertices[:-1], vertices[1:]][index[:-1] == index[1:]], axis=1)
            self._corners = np.unique(ends.view(np.float64), axis=0).reshape(-1, 2, 2)
            starts, stops = (
                np.array(compute_coordinates(neighborhood, projection.unproject(*self._corners[:, k].T)))
                for k in (0, 1)
            )
            measures, self._measure_per_core = np.linalg.norm(stops - starts, axis=0), 2 * eps
        self._cumulative_measures = np.cumsum(measures)
        self.measure = float(self._cumulative_measures[-1]) if len(measures) else 0.0

    def sample_points(self, rng: np.random.Generator, count: int) -> list[FloatArray]:
        """Return the axes of `count` independent uniform points."""
        return self._map_unit_cube(*rng.random((3, count)))

    @cached_property
    def required_point_count(self) -> float:
        """The number of quadrature points that measures a zone accurately."""
        return _QUADRATURE_POINTS_PER_CORE * self.measure / max(self._measure_per_core, 1e-100)

    def build_quadrature_points(self) -> list[FloatArray]:
        """Return the axes of evenly spread points, of which a zone holds its share of the region."""
        count = int(np.clip(self.required_point_count, _MIN_QUADRATURE_POINTS, MAX_QUADRATURE_POINTS))
        steps = np.arange(count) + 0.5
        return self._map_unit_cube(steps / count, steps / _PLASTIC_NUMBER % 1, steps / _PLASTIC_NUMBER**2 % 1)

    def clip_to_zones(self, axes: Sequence[FloatArray], offsets: IntArray) -> Region:
        """Return a part of the region that covers the zones whose cores are the ranges `offsets` of `axes`."""
        x, y, eps = self.projection.project(*axes)[0], axes[1], self._projected_eps
        (west, south), (east, north) = (
            [extreme.reduceat(axis, offsets[:-1]) for axis in (x, y)] for extreme in (np.minimum, np.maximum)
        )
        south, north, x_eps = south - eps, north + eps, np.full(len(west), eps)
        if self._neighborhood.on_spheroid:
            x_eps /= np.cos(np.radians(np.minimum(np.maximum(-south, north), 90)))
            x_eps = np.minimum(x_eps, 360)
        south, north = (self.projection.project(west, side)[1] for side in (south, north))
        window = shapely.union_all(shapely.box(west - x_eps, south, east + x_eps, north))
        if self.dimension == 2:
            shapes = shapely.get_parts(shapely.intersection(self.geometry, window))
            shapes = shapes[shapely.get_dimensions(shapes) == 2]
        else:
            shapely.prepare(window)
            shapes = (segments := shapely.linestrings(self._corners))[shapely.intersects(window, segments)]
        return Region(self._neighborhood, self.projection, shapes, self.dimension) if len(shapes) else self

    def _map_unit_cube(self, fraction: FloatArray, u: FloatArray, v: FloatArray) -> list[FloatArray]:
        """Map points of the unit cube to axes, preserving uniformity. `fraction` selects the triangle or segment."""
        corners = self._corners[np.searchsorted(self._cumulative_measures, fraction * self.measure)].T
        # A triangle is the unit square, folded on its diagonal.
        factors = (np.maximum(u, v), np.minimum(u, v)) if self.dimension == 2 else (u,)
        return self.projection.unproject(
            *(
                axis[0] + sum(factor * (axis[k + 1] - axis[k]) for k, factor in enumerate(factors))
                for axis in corners
            )
        )
