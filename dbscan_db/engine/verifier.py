"""Pair verifiers that need no database, and a cache for the results of any verifier.

Distances are measured as PostGIS measures them, with the same libraries: GEOS and PROJ.
"""

from functools import cached_property
from typing import Any

import numpy as np
lazy import pyproj
lazy import shapely

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.partition import Pairs, PairVerifier
from dbscan_db.engine.spheroid import Spheroid, to_lonlat
from dbscan_db.errors import InputError
lazy from dbscan_db.engine.kernels import shape_distance, shapes
lazy from dbscan_db.engine.neighborhoods import Neighborhood

_SPHERE = Spheroid(1, 1)


class GeosPairVerifier:
    """A `PairVerifier` that tests only distance, since time and groups are never uncertain."""

    def __init__(self, rows: Dataset, neighborhood: Neighborhood) -> None:
        self._rows, self._neighborhood = rows, neighborhood

    def __call__(self, seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
        """Return the pairs (`seed[k]`, `neighbor[k]`) that are neighbors, always with their distances."""
        neighborhood = self._neighborhood
        if not len(seed):
            return Pairs(seed, neighbor, np.empty(0))
        pair_distances = (self._measure_points if neighborhood.points_only else self._measure_shapes)(
            seed, neighbor
        )
        return neighborhood.select_neighbors(Pairs(seed, neighbor, pair_distances))

    @cached_property
    def _offsets(self) -> IntArray:
        return self._neighborhood.parse_shapes(self._rows).offset

    def _measure_points(self, seed: IntArray, neighbor: IntArray) -> FloatArray:
        first, second = (np.column_stack([axis[i] for axis in self._rows.axes]) for i in (seed, neighbor))
        return self._neighborhood.measure_points(first, second)

    def _measure_shapes(self, seed: IntArray, neighbor: IntArray) -> FloatArray:
        row_indices, inverse = np.unique(np.r_[seed, neighbor], return_inverse=True)
        first, second = inverse.reshape(2, -1)
        starts, stops = (self._offsets[self._rows.wkb_indices[row_indices] + k].tolist() for k in (0, 1))
        wkb = [self._rows.wkb[start:stop] for start, stop in zip(starts, stops, strict=True)]
        geometries = shapely.from_wkb(wkb, on_invalid="fix")
        spheroid = self._neighborhood.spheroid
        if not spheroid and self._neighborhood.intersects:
            return np.where(shapely.intersects(geometries[first], geometries[second]), 0.0, 1.0)
        if not spheroid:
            return shapely.distance(geometries[first], geometries[second])

        # PostGIS finds the nearest points on a sphere, and measures between them on the spheroid.
        parsed = shapes.parse_wkb(b"".join(wkb), len(wkb), np.arange(len(wkb)))
        vertices = _to_unit_vectors(parsed.xy[: parsed.first[-1]])
        ends = shape_distance.find_nearest_points(parsed, vertices, first, second)
        pair_distances = measure_geodesics(spheroid, to_lonlat(ends[:, 0]), to_lonlat(ends[:, 1]))
        low, high = (extreme.reduceat(vertices, parsed.first[:-1]) for extreme in (np.minimum, np.maximum))
        centers = np.minimum(low[first], low[second]) + np.maximum(high[first], high[second])
        return np.where(
            _intersect_on_sphere(geometries[first], geometries[second], centers), 0.0, pair_distances
        )


def measure_geodesics(spheroid: Spheroid, first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the meters between corresponding rows of two (pairs, 2) arrays of longitude and latitude."""
    return np.asarray(pyproj.Geod(a=spheroid.major, b=spheroid.minor).inv(*first.T, *second.T)[2])


def _to_unit_vectors(lonlat: FloatArray) -> FloatArray:
    return np.column_stack(_SPHERE.to_geocentric(*lonlat.T))


def _intersect_on_sphere(first: Any, second: Any, centers: FloatArray) -> BoolArray:
    """Test each pair for intersection in a gnomonic projection at its center, where great circles are straight."""
    lon, lat = to_lonlat(centers).T
    frames = [
        _to_unit_vectors(np.column_stack(direction))
        for direction in ((lon + 90, 0 * lat), (lon, lat + 90), (lon, lat))
    ]

    def project_geometries(geometries: Any) -> Any:
        lonlat, pair = shapely.get_coordinates(geometries, return_index=True)
        east, north, up = ((_to_unit_vectors(lonlat) * frame[pair]).sum(axis=1) for frame in frames)
        if (up < 1e-6).any():
            raise InputError(
                "Two shapes together span more than half the globe; cut them into parts, or cluster them in PostGIS."
            )
        return shapely.set_coordinates(geometries.copy(), np.column_stack([east / up, north / up]))

    return shapely.intersects(project_geometries(first), project_geometries(second))


CACHE_SLOTS_PER_ROW = 16  # a new entry may evict an old one


def cache_pair_results(verifier: PairVerifier, row_count: int) -> PairVerifier:
    """Wrap the symmetric `verifier` in a direct-mapped cache. It is thread-safe, since a slot is one word."""
    cache = np.full(row_count * CACHE_SLOTS_PER_ROW, -1)

    def verify_pairs(seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
        pairs, inverse = np.unique(
            np.minimum(seed, neighbor) * row_count + np.maximum(seed, neighbor), return_inverse=True
        )
        low, high = np.divmod(pairs, row_count)
        slots = low * CACHE_SLOTS_PER_ROW + high % CACHE_SLOTS_PER_ROW
        entries = cache[slots]
        is_cached = entries >> 1 == pairs
        is_neighbor = is_cached & (entries & 1 == 1)
        if distances:
            possible = (is_neighbor | ~is_cached)[inverse]
            return verifier(seed[possible], neighbor[possible], distances=True)
        verified = verifier(low[~is_cached], high[~is_cached])
        is_neighbor[np.searchsorted(pairs, verified.seed * row_count + verified.neighbor)] = True
        cache[slots] = pairs << 1 | is_neighbor
        return Pairs(seed, neighbor, np.zeros(len(seed))).select(is_neighbor[inverse])

    return verify_pairs
