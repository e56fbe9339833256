"""The columns of a summary, and the centers and outlines of clusters, computed in batches of bounded size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from dbscan_db.engine.crs import LONLAT, Crs
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.outlines import GeometryArray, Surface, extract_paths
from dbscan_db.engine.request import Request
from dbscan_db.engine.spheroid import WGS84

MAX_POINTS_PER_CHUNK = 250_000  # larger clusters are split into chunks
BATCH_BYTES = 2**21
CHUNK_OVERHEAD_BYTES = 500  # counts toward a batch, in addition to the rows' bytes
GEOMETRY_COLUMNS = ("center", "outline")
MEASUREMENT_COLUMNS = ("area", "west", "south", "east", "north", "width")
_METERS_PER_DEGREE = 111_200


class SummaryColumn(NamedTuple):
    """The statistic that a summary's column holds."""

    statistic: str
    position: int
    """For group_value and center_key: the position of the source's column in `group_by` or in the key."""


def list_summary_columns(request: Request, key_count: int, *, has_geometry: bool) -> dict[str, SummaryColumn]:
    """Return the columns that follow a summary's cluster id, by name and in order.

    `analysis.summary` computes their values in memory, and `postgis.write.summary` in the database.
    """
    has_time = bool(request.neighborhood.time)
    column_counts = {
        "group_value": len(request.rows.group_by),
        "size": 1,
        "core_count": 1,
        "weight": bool(request.density.weight),
        "start_time": has_time,
        "end_time": has_time,
        **dict.fromkeys((*GEOMETRY_COLUMNS, *MEASUREMENT_COLUMNS), has_geometry),
        "center_key": key_count * has_geometry,
        "duration": has_time,
    }
    return {
        name: SummaryColumn(statistic, position)
        for statistic, count in column_counts.items()
        for position, name in enumerate(number_column_names(statistic, count))
    }


def number_column_names(name: str, count: int) -> list[str]:
    """Return `count` column names, `name`, `name_2` and so on, for several group or key columns."""
    return [f"{name}_{k + 1}" if k else name for k in range(count)]


class ChunkBatch(NamedTuple):
    """A batch of cluster chunks, with the rows of each in key order."""

    labels: IntArray
    sizes: IntArray
    whole: BoolArray
    """Whether each chunk is an entire cluster."""
    ids: IntArray
    xy: FloatArray
    """Points, or the centroids of shapes."""
    wkb: bytes | None = None

    @property
    def owner(self) -> IntArray:
        """The index of each row's chunk."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


BatchReader = Callable[[bool], Iterable[ChunkBatch]]
"""Yields all chunks; or with True, at least those of clusters that were split."""


class ClusterGeometries(NamedTuple):
    """Arrays by cluster. The shapes are in the rows' own coordinate system."""

    labels: IntArray
    center: GeometryArray
    outline: GeometryArray
    area: FloatArray
    west: FloatArray
    south: FloatArray
    east: FloatArray
    north: FloatArray
    width: FloatArray
    central_ids: IntArray
    """The id of the row nearest the center."""


class _ChunkGeometries(NamedTuple):
    sums: FloatArray
    outline: GeometryArray
    width: FloatArray
    central: IntArray
    corners: dict[int, FloatArray]
    """The convex hull's vertices, for each chunk of a cluster that was split."""


class OutlineBuilder:
    """A builder of `ClusterGeometries`.

    Its input is in the coordinates that were measured: as stored, or lon/lat for a world-wide projection.
    """

    def __init__(self, neighborhood: Neighborhood, crs: Crs) -> None:
        self._output_crs = crs if neighborhood.reprojected else None
        spheroid = WGS84 if neighborhood.reprojected else None
        if crs.kind == "lonlat":
            spheroid = crs.spheroid
        wraps = neighborhood.on_spheroid or (crs.kind == "lonlat" and not neighborhood.has_distance)
        self.surface = Surface(
            spheroid,
            wraps,
            neighborhood.max_distance / (_METERS_PER_DEGREE if neighborhood.on_spheroid else 1),
        )

    def iter_geometries(self, batches: BatchReader, threads: ThreadPool) -> Iterator[ClusterGeometries]:
        """Yield the geometries batch by batch. Clusters that were split into chunks come last."""
        surface, remaining = self.surface._replace(check=threads.check_canceled), iter(batches(False))
        parts: dict[int, list[tuple[FloatArray, Any, FloatArray]]] = defaultdict(list)
        while current_batches := list(islice(remaining, threads.count)):
            for batch, chunk_geometries in zip(
                current_batches,
                threads.map(lambda batch: _compute_chunk_geometries(surface, batch), current_batches),
                strict=True,
            ):
                is_complete = batch.whole
                yield self._assemble_geometries(
                    batch.labels[is_complete],
                    chunk_geometries.sums[is_complete],
                    chunk_geometries.outline[is_complete],
                    chunk_geometries.width[is_complete],
                    chunk_geometries.central[is_complete],
                )
                for k, corners in chunk_geometries.corners.items():
                    parts[int(batch.labels[k])].append(
                        (chunk_geometries.sums[k], chunk_geometries.outline[k], corners)
                    )

        sums = {label: np.sum([part[0] for part in chunks], axis=0) for label, chunks in parts.items()}
        nearest = dict.fromkeys(parts, (np.inf, 0))
        for batch in batches(True) if parts else ():
            labels = batch.labels.tolist()
            candidates = _find_central_rows(
                surface, batch, np.array([sums.get(label, np.ones(3)) for label in labels])
            )
            for label, *candidate in zip(labels, *candidates, strict=True):
                if label in nearest:
                    nearest[label] = min(nearest[label], tuple(candidate))
        for label, chunks in parts.items():
            wkb = b"".join(shapely.to_wkb(part[1], byte_order=1) for part in chunks)
            corners = np.concatenate([part[2] for part in chunks])
            yield self._assemble_geometries(
                np.array([label]),
                sums[label][None],
                surface.build_shape_outlines(wkb, np.zeros(len(chunks), np.int64), 1),
                surface.compute_widths(corners, np.zeros(len(corners), np.int64), 1)[0],
                np.array([nearest[label][1]]),
            )

    def build_geometries(self, batches: BatchReader, threads: ThreadPool) -> ClusterGeometries:
        """Return the geometries of all clusters, sorted by label."""
        empty = self._assemble_geometries(
            np.empty(0, int), np.empty((0, 3)), np.empty(0, object), np.empty(0), np.empty(0, int)
        )
        fields = [
            np.concatenate(arrays)
            for arrays in zip(empty, *self.iter_geometries(batches, threads), strict=True)
        ]
        order = np.argsort(fields[0])
        return ClusterGeometries(*(values[order] for values in fields))

    def _assemble_geometries(
        self, labels: IntArray, sums: FloatArray, outline: GeometryArray, width: FloatArray, central: IntArray
    ) -> ClusterGeometries:
        """Compute centers, areas and extents, and transform the geometries to the stored CRS."""
        center, area = shapely.points(self.surface.compute_centers(sums)), self.surface.compute_areas(outline)
        if crs := self._output_crs:
            center, outline = (
                shapely.transform(arrays, lambda x, y: LONLAT.transform_to(crs, x, y), interleaved=False)
                for arrays in (center, outline)
            )
        west, south, east, north = self.surface.compute_extents(outline).T
        return ClusterGeometries(labels, center, outline, area, west, south, east, north, width, central)


def _compute_chunk_geometries(surface: Surface, batch: ChunkBatch) -> _ChunkGeometries:
    """Compute the coordinate sums, outline, width and central row of each chunk in `batch`."""
    surface.check()
    count, xy, owner = len(batch.labels), batch.xy, batch.owner
    sums = surface.sum_coordinates(xy, owner)
    if batch.wkb:
        xy, joined, owner = extract_paths(batch.wkb, owner)
        outline = surface.build_path_outlines(xy, joined, owner, count)
    else:
        outline = surface.build_point_outlines(xy, owner, count)
    width, hull = surface.compute_widths(xy, owner, count)
    corners = {k: xy[hull[owner[hull] == k]] for k in np.flatnonzero(~batch.whole).tolist()}
    return _ChunkGeometries(sums, outline, width, _find_central_rows(surface, batch, sums)[1], corners)


def _find_central_rows(surface: Surface, batch: ChunkBatch, sums: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return each chunk's minimum squared distance to the center of `sums`, and the smallest id at it."""
    owner, first = batch.owner, np.cumsum(batch.sizes) - batch.sizes
    squares = (
        (surface.to_cartesian(batch.xy) - surface.to_cartesian(surface.compute_centers(sums))[owner]) ** 2
    ).sum(axis=1)
    min_squares = np.minimum.reduceat(squares, first)
    tied = squares <= min_squares[owner] * (1 + 1e-6)  # as the two rows of a pair are, but for rounding
    return min_squares, np.minimum.reduceat(np.where(tied, batch.ids, np.iinfo(np.int64).max), first)


def sort_members(labels: IntArray) -> tuple[IntArray, IntArray]:
    """Return the indices of the rows with a label above 0, sorted by label, and each cluster's start offset."""
    members = np.flatnonzero(labels > 0)
    members = members[np.argsort(labels[members], kind="stable")]
    return members, np.flatnonzero(np.diff(labels[members], prepend=0))


def split_into_batches(
    labels: IntArray, ids: IntArray, xy: FloatArray, shapes: GeometryArray | None = None
) -> BatchReader:
    """Return a reader of chunk batches for rows in memory that are sorted by label."""
    first = np.flatnonzero(np.diff(labels, prepend=0))
    sizes = np.diff(first, append=len(labels))
    starts = np.flatnonzero((np.arange(len(labels)) - np.repeat(first, sizes)) % MAX_POINTS_PER_CHUNK == 0)
    edges = np.append(starts, len(labels))
    whole = np.repeat(sizes <= MAX_POINTS_PER_CHUNK, -(-sizes // MAX_POINTS_PER_CHUNK))
    byte_offsets = 24 * starts + CHUNK_OVERHEAD_BYTES * np.arange(len(starts))
    batch_starts = [*np.flatnonzero(np.diff(byte_offsets // BATCH_BYTES, prepend=-1)), len(starts)]

    def iter_batches(split_only: bool) -> Iterator[ChunkBatch]:
        for a, b in pairwise(batch_starts):
            row_slice = slice(edges[a], edges[b])
            wkb = (
                None
                if shapes is None or split_only
                else b"".join(shapely.to_wkb(shapes[row_slice], byte_order=1))
            )
            yield ChunkBatch(
                labels[starts[a:b]], np.diff(edges[a : b + 1]), whole[a:b], ids[row_slice], xy[row_slice], wkb
            )

    return iter_batches
