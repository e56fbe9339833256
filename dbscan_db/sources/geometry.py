"""A column of geometries in memory: its validation, its transformations, and its form in a dataset."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pyproj
lazy import shapely

from dbscan_db.engine.crs import Crs
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.kernels.shapes import PackedWkb

_DEGREE_TOLERANCE = 1e-10  # for rounding in published world outlines


class GeometryColumn(NamedTuple):
    """A column of geometries: `axes` if all are points, and otherwise `shapes`."""

    crs: Crs
    axes: Sequence[FloatArray] = ()
    """If all rows are points: x, y and perhaps z, with NaN for a row that has none."""
    shapes: Any = None
    """Otherwise an array of shapely geometries, with None for such a row; or a PackedWkb, which avoids shapely."""
    geography: bool = False

    @property
    def geometries(self) -> Any:
        """The shapes as shapely geometries."""
        return self.shapes.to_shapely() if isinstance(self.shapes, PackedWkb) else self.shapes

    @classmethod
    def from_shapely(cls, geometries: Any, crs: Crs, *, geography: bool = False) -> GeometryColumn:
        """Build a column from an array of shapely geometries. A multipoint with one point counts as a point."""
        type_ids = shapely.get_type_id(geometries)
        if (type_ids > 0).any() and not (
            np.isin(type_ids, (-1, 0, 4)).all() and shapely.get_num_coordinates(geometries).max() <= 1
        ):
            return cls(crs, (), geometries, geography)
        xyz = shapely.get_coordinates(geometries, include_z=True)
        if len(xyz) < len(type_ids):
            xyz, present = np.full((len(type_ids), 3), np.nan), xyz
            xyz[shapely.get_num_coordinates(geometries) > 0] = present
        return cls(crs, [*xyz.T], None, geography)

    def classify_rows(self) -> tuple[BoolArray, BoolArray]:
        """Return masks of the rows with a finite geometry, and of those among them that are outside lon/lat."""
        if self.shapes is None:
            (west, south), (east, north) = self.axes[:2], self.axes[:2]
            is_finite = np.isfinite(west) & np.isfinite(south)
        elif isinstance(self.shapes, PackedWkb):
            west, south, east, north = self.shapes.bounds
            is_finite = np.isfinite(west)
        else:
            xy, row_indices = shapely.get_coordinates(self.shapes, return_index=True)
            is_finite = np.zeros(len(self.shapes), np.bool_)
            is_finite[row_indices] = True
            is_finite[row_indices[~np.isfinite(xy[:, 0] + xy[:, 1])]] = False
            west, south, east, north = shapely.bounds(self.shapes).T
        if self.crs.kind != "lonlat":
            return is_finite, np.zeros_like(is_finite)
        is_outside = (west < -180 - _DEGREE_TOLERANCE) | (east > 360 + _DEGREE_TOLERANCE)
        return is_finite, is_finite & (is_outside | (np.maximum(-south, north) > 90 + _DEGREE_TOLERANCE))

    def to_lonlat(self) -> GeometryColumn:
        """Return the column with longitudes from -180 to 180, and latitudes. `crs` stays the original one."""
        if self.shapes is None:
            return self._replace(axes=self.crs.to_lonlat(*self.axes[:2]))
        packed = self.shapes if isinstance(self.shapes, PackedWkb) else None
        if packed and self.crs.kind == "lonlat" and not (packed.bounds[2] > 180).any():
            return self
        return self._replace(shapes=shapely.transform(self.geometries, self.crs.to_lonlat, interleaved=False))

    def compute_areas(self, usable: BoolArray, *, on_spheroid: bool) -> FloatArray:
        """Return the area of each shape. On the spheroid, it is 0 for a row that is not `usable`."""
        if not on_spheroid:
            return shapely.area(self.geometries)
        geod = pyproj.Geod(a=self.crs.spheroid.major, b=self.crs.spheroid.minor)
        parts, row_indices = shapely.get_parts(self.to_lonlat().geometries, return_index=True)
        areal = (shapely.get_dimensions(parts) == 2) & usable[row_indices]
        areas = [abs(geod.geometry_area_perimeter(part)[0]) for part in shapely.orient_polygons(parts[areal])]
        return np.bincount(row_indices[areal], areas, len(usable)).astype(np.float64)

    def compute_centroids(self, positions: IntArray) -> list[FloatArray]:
        """Return x and y of the centroids at `positions`, in lon/lat if the coordinate system is global."""
        is_global = self.crs.kind in ("lonlat", "world")
        column = self.to_lonlat() if is_global else self
        if column.shapes is None:
            return [axis[positions] for axis in column.axes[:2]]
        centroids = compute_shape_centroids(column.geometries[positions], wraps=is_global)
        return [*np.ascontiguousarray(centroids.T)]

    def attach_shapes(self, rows: Dataset, positions: IntArray) -> Dataset:
        """Return `rows` with the WKB of the shapes at `positions`."""
        if isinstance(self.shapes, PackedWkb):
            indices = np.cumsum(np.diff(self.shapes.ends, prepend=0) > 0) - 1
            return rows._replace(
                wkb=self.shapes.data, wkb_indices=indices[positions], wkb_count=int(indices[-1]) + 1
            )
        return encode_shapes(rows, self.shapes[positions])


def compute_shape_centroids(shapes: Any, *, wraps: bool) -> FloatArray:
    """Return the centroids of `shapes`, of shape (n, 2). With `wraps`, a shape may cross the antimeridian."""
    if wraps:
        (west, _, east, _), shapes = shapely.bounds(shapes).T, shapes.copy()
        is_split = east - west > 180
        shapes[is_split] = shapely.transform(
            shapes[is_split], lambda xy: xy + np.outer(xy[:, 0] < 0, [360, 0])
        )
    return shapely.get_coordinates(shapely.centroid(shapes))


def decode_shapes(rows: Dataset) -> Any:
    """Return the points or shapes of `rows` as shapely geometries."""
    if not rows.wkb:
        return shapely.points(np.column_stack(rows.axes[:2]) if rows.axes else np.empty((0, 2)))
    collection = shapely.from_wkb(struct.pack("<BII", 1, 7, rows.wkb_count) + rows.wkb, on_invalid="fix")
    return shapely.get_parts(collection)[rows.wkb_indices]


def encode_shapes(rows: Dataset, shapes: Any) -> Dataset:
    """Return `rows` with the WKB of `shapes`, one for each row, in place of their points or shapes."""
    wkb = b"".join(shapely.to_wkb(shapes, output_dimension=2, byte_order=1, flavor="iso"))
    return rows._replace(axes=(), wkb=wkb, wkb_indices=np.arange(len(shapes)), wkb_count=len(shapes))
