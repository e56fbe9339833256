"""Outlines that cover their clusters, and their centers and widths, in the plane or in longitude and latitude."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import shapely
import shapely.affinity
from numpy.typing import NDArray

from dbscan_db.engine.kernels import shapes
from dbscan_db.engine.kernels.hull import compute_concave_hulls, compute_diameters
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.spheroid import Spheroid, to_lonlat

type GeometryArray = NDArray[Any]

_MARGIN_FRACTION = 2e-4  # of a cluster's width; covers rounding, and the bend of edges on the globe
_POLAR_LATITUDE = 60  # degrees of latitude
_WORLD = shapely.box(-180, -90, 180, 90)


class Surface(NamedTuple):
    """The plane or spheroid on which clusters are measured.

    In all methods, `owner` gives each item's cluster index. It is sorted and includes all `count` clusters.
    """

    spheroid: Spheroid | None
    """None in the plane. Otherwise, coordinates are longitude and latitude."""
    wraps: bool
    """Whether clusters can reach over the antimeridian and the poles."""
    eps: float
    """In coordinates, or degrees of latitude; 0 if there is none."""
    check: Callable[[], None] = lambda: None
    """Raises if the run was canceled."""

    def build_point_outlines(self, xy: FloatArray, owner: IntArray, count: int) -> GeometryArray:
        """Return a MultiPolygon for each cluster of the points `xy`, of shape (n, 2)."""
        return self._build_outlines(np.hstack([xy, xy]), owner, count, exact=not self.spheroid)

    def build_shape_outlines(self, wkb: bytes, owner: IntArray, count: int) -> GeometryArray:
        """Return a MultiPolygon for each cluster of straight-edged shapes, in concatenated little-endian WKB."""
        return self.build_path_outlines(*extract_paths(wkb, owner), count)

    def build_path_outlines(
        self, xy: FloatArray, joined: BoolArray, owner: IntArray, count: int
    ) -> GeometryArray:
        """Return a MultiPolygon for each cluster of vertices. `joined` marks those with a segment to the next."""
        return self._build_outlines(
            np.hstack([xy, xy[np.arange(len(xy)) + joined]]), owner, count, exact=False
        )

    def sum_coordinates(self, xy: FloatArray, owner: IntArray) -> FloatArray:
        """Return three sums per cluster, which are additive over its chunks and determine its center."""
        axes = Spheroid(1, 1).to_geocentric(*xy.T) if self.wraps else [*xy.T, np.ones(len(xy))]
        return np.column_stack([np.bincount(owner, axis) for axis in axes])

    def compute_centers(self, sums: FloatArray) -> FloatArray:
        """Return the x and y of each center from the output of `sum_coordinates`."""
        return to_lonlat(sums) if self.wraps else sums[:, :2] / sums[:, 2:]

    def to_cartesian(self, xy: FloatArray) -> FloatArray:
        """Return Cartesian points whose straight-line distance increases with the surface distance."""
        return np.column_stack(self.spheroid.to_geocentric(*xy.T)) if self.spheroid else xy

    def compute_widths(self, xy: FloatArray, owner: IntArray, count: int) -> tuple[FloatArray, IntArray]:
        """Return each cluster's diameter, and the indices of the points on the convex hulls."""
        first, cartesian = np.searchsorted(owner, np.arange(count)), self.to_cartesian(xy)
        plane = cartesian - cartesian[first][owner]
        if self.spheroid:  # a stereographic projection around each owner's middle
            lon, lat = np.radians(to_lonlat(np.add.reduceat(cartesian, first))).T
            east = np.column_stack([-np.sin(lon), np.cos(lon), 0 * lon])
            up = np.column_stack([np.cos(lon) * np.cos(lat), np.sin(lon) * np.cos(lat), np.sin(lat)])
            x, y, z = (
                np.einsum("ij,ij->i", cartesian, axis[owner]) for axis in (east, np.cross(up, east), up)
            )
            plane = np.column_stack([x, y]) / np.maximum(np.sqrt(x**2 + y**2 + z**2) + z, 1e-9)[:, None]
        # GEOS keeps a third coordinate, which here is each point's number. A line needs two points.
        numbers = np.insert(np.arange(len(owner)), first, first)
        lines = shapely.linestrings(np.column_stack([plane[numbers], numbers]), indices=owner[numbers])
        corners, ring = shapely.get_coordinates(shapely.convex_hull(lines), include_z=True, return_index=True)
        is_distinct = (np.diff(ring, append=count) == 0) | (
            np.bincount(ring)[ring] < 3
        )  # a ring's end is its start
        corners, widths = corners[is_distinct, 2].astype(np.int64), np.empty(count)
        compute_diameters(
            plane[corners],
            cartesian[corners],
            np.searchsorted(ring[is_distinct], np.arange(count + 1)),
            widths,
        )
        return self.spheroid.convert_chord_to_arc(widths) if self.spheroid else widths, corners

    def compute_extents(self, outlines: GeometryArray) -> FloatArray:
        """Return west, south, east and north. Across the antimeridian, west exceeds east, as in GeoJSON."""
        extents = shapely.bounds(outlines)
        for k in np.flatnonzero(self.wraps & (shapely.get_num_geometries(outlines) > 1)):
            west, _, east, _ = shapely.bounds(shapely.get_parts(outlines[k])).T
            if (is_western := west > west.min()).any():
                extents[k, ::2] = west[is_western].min(), east[~is_western].max()
        return extents

    def compute_areas(self, outlines: GeometryArray) -> FloatArray:
        """Return the area of each outline, in square meters on the spheroid."""
        return shapely.area(
            shapely.transform(outlines, self._project_equal_area) if self.spheroid else outlines
        )

    def _project_equal_area(self, lonlat: FloatArray) -> FloatArray:
        """Project `lonlat` to meters with Lambert's cylindrical equal-area projection."""
        assert self.spheroid
        major, minor = self.spheroid
        e, sine = max(1 - (minor / major) ** 2, 1e-16) ** 0.5, np.sin(np.radians(lonlat[:, 1]))
        q = (1 - e**2) * (sine / (1 - (e * sine) ** 2) + np.arctanh(e * sine) / e)
        return major * np.column_stack([np.radians(lonlat[:, 0]), q / 2])

    def _build_outlines(
        self, segments: FloatArray, owner: IntArray, count: int, *, exact: bool
    ) -> GeometryArray:
        """Return the concave hull of each cluster's `segments`, of shape (n, 4).

        An `exact` outline runs through the outermost points; any other has a margin around them.
        """
        if self.wraps:
            segments, owner = _unwrap_longitudes(segments, owner, count)
        low, high = _compute_ranges(segments[:, :2], owner, count)
        scale = np.ones((count, 2))
        if self.spheroid:
            scale[:, 0] = np.maximum(np.cos(np.radians(low[:, 1] + high[:, 1]) / 2), 1e-6)
            segments[:, ::2] *= scale[owner, :1]
        width = np.hypot(*((high - low) * scale).T)
        # A gap of two eps is the narrowest that can hold a point with no neighbor on either side.
        max_edge_length = np.maximum(2 * self.eps, width / (50 if self.eps else 10))
        outlines, is_degenerate = _build_polygons(
            *compute_concave_hulls(segments, owner, max_edge_length, self.check)
        )

        min_margin = 1e-8 if self.spheroid else np.maximum(1e-10 * np.maximum(-low, high).max(axis=1), 1e-12)
        margin = np.maximum(
            np.where(is_degenerate, max_edge_length / 100, _MARGIN_FRACTION * width), min_margin
        )
        padded = np.ones(count, np.bool_)
        if exact:
            shapely.prepare(outlines)
            outside = ~shapely.intersects_xy(outlines[owner], segments[:, 0], segments[:, 1])
            padded = is_degenerate | (np.bincount(owner[outside], minlength=count) > 0)
        outlines[padded] = shapely.buffer(
            outlines[padded], margin[padded], cap_style="square", join_style="mitre", mitre_limit=2
        )
        if self.spheroid:
            outlines = self._fit_to_globe(outlines, margin, scale)
        parts, index = shapely.get_parts(outlines, return_index=True)
        areal = shapely.get_dimensions(parts) == 2
        return shapely.multipolygons(parts[areal], indices=index[areal])

    def _fit_to_globe(self, outlines: GeometryArray, margin: FloatArray, scale: FloatArray) -> GeometryArray:
        """Densify `outlines`, undo `scale`, and split or clip them at the antimeridian and the poles."""
        # With edges this short, the outline covers its rows whether it is read as geometry or geography.
        outlines = shapely.segmentize(outlines, np.sqrt(100 * margin * scale[:, 0]))
        corners, index = shapely.get_coordinates(outlines, return_index=True)
        outlines = shapely.set_coordinates(outlines, corners / scale[index])
        for k in np.flatnonzero((np.abs(shapely.bounds(outlines)) > [180, 90, 180, 90]).any(axis=1)):
            valid = shapely.make_valid(outlines[k])
            lon_offsets = (-360, 0, 360) if self.wraps else (0,)
            shifted = [shapely.affinity.translate(valid, lon_offset) for lon_offset in lon_offsets]
            # Cutting leaves long edges.
            clipped = shapely.segmentize(shapely.intersection(shifted, _WORLD), 5)
            outlines[k] = shapely.union_all(clipped[shapely.area(clipped) > 0])
        return outlines


def extract_paths(wkb: bytes, owner: IntArray) -> tuple[FloatArray, BoolArray, IntArray]:
    """Return the vertices in `wkb`, whether a segment joins each to the next, and the owner of each."""
    parsed = shapes.parse_wkb(wkb, len(owner), owner)
    size = parsed.first[-1]
    return parsed.xy[:size], parsed.kind[:size] != 0, np.repeat(owner, np.diff(parsed.first))


def _compute_ranges(values: FloatArray, owner: IntArray, count: int) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum of `values` for each cluster."""
    first = np.searchsorted(owner, np.arange(count))
    return np.minimum.reduceat(values, first), np.maximum.reduceat(values, first)


def _unwrap_longitudes(segments: FloatArray, owner: IntArray, count: int) -> tuple[FloatArray, IntArray]:
    """Extend longitudes past 180 where that keeps a cluster contiguous, and close clusters around a pole."""
    low, high = _compute_ranges(segments[:, :2], owner, count)
    lon_span = high[:, 0] - low[:, 0]
    if lon_span.max() <= 180:
        return segments, owner
    west, east = _compute_ranges(segments[:, 0] % 360, owner, count)
    polar = (np.minimum(lon_span, east - west) > 180) & (
        (low[:, 1] > _POLAR_LATITUDE) | (high[:, 1] < -_POLAR_LATITUDE)
    )
    crosses_antimeridian = (lon_span > 180) & (east - west < np.minimum(lon_span, 270)) & ~polar
    segments[crosses_antimeridian[owner], ::2] %= 360
    for k in np.flatnonzero(polar):
        start, stop = np.searchsorted(owner, [k, k + 1])
        cluster_segments = segments[start:stop]
        pole = np.copysign(90, cluster_segments[0, 1])
        seam = np.copysign(
            np.abs(
                cluster_segments[[cluster_segments[:, 0].argmin(), cluster_segments[:, 0].argmax()], 1]
            ).min(),
            pole,
        )
        # An edge over the antimeridian goes the short way, and must be covered on both sides.
        seam = np.copysign(
            np.abs(
                np.append(
                    cluster_segments[np.abs(cluster_segments[:, 0] - cluster_segments[:, 2]) > 180, 1::2],
                    seam,
                )
            ).min(),
            pole,
        )
        polar_cap = np.array([[-180, seam], [-180, pole], [180, pole], [180, seam], [180, seam]])
        segments = np.insert(segments, stop, np.hstack([polar_cap[:-1], polar_cap[1:]]), axis=0)
        owner = np.insert(owner, stop, [k] * 4)
    return segments, owner


def _build_polygons(corners: FloatArray, owner: IntArray) -> tuple[GeometryArray, BoolArray]:
    """Return each cluster's ring as a valid geometry, and whether that degenerates to a point or a line."""
    corner_indices = np.repeat(np.arange(len(owner)), np.where(np.bincount(owner)[owner] < 3, 4, 1))
    polygons = shapely.polygons(shapely.linearrings(corners[corner_indices], indices=owner[corner_indices]))
    # Rounding, or a grid on which many points share a circle, can make a ring cross itself.
    invalid = ~shapely.is_valid(polygons)
    polygons[invalid] = shapely.convex_hull(polygons[invalid])
    return polygons, shapely.area(polygons) <= 1e-9 * shapely.length(polygons) ** 2
