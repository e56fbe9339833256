"""The drawable map: the displayed rows and their clusters, projected and colored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.spatial import Delaunay

from dbscan_db.engine.ids import CORE, NO_ROLE
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.outlines import GeometryArray, Surface
from dbscan_db.reports.plane import END, Coordinates, Paths, Plane, compute_extent
from dbscan_db.units import format_count

PALETTE = (
    "#2166c0", "#f07f13", "#1b9e4b", "#d62f36", "#8551c9",
    "#0fb0c4", "#e457b0", "#b5a800", "#8c5326", "#0b6b6b",
)  # fmt: skip
NOISE_COLOR = "#b4b4b4"
BORDER_COLOR = "#90b3e0"  # the first color, half mixed with white
_MAX_SAMPLE_POINTS = 30_000

_RGB = np.array([list(bytes.fromhex(color[1:])) for color in PALETTE], np.float64)
# Sharing a color with a far neighbor is worse than a similar color beside the nearest.
_COLOR_PENALTIES = np.exp(-np.linalg.norm(_RGB[:, None] - _RGB, axis=2) / 60) + 1e3 * np.eye(len(PALETTE))


def assign_colors(xy: FloatArray, cluster: IntArray, count: int) -> IntArray:
    """Return an index into PALETTE for each of `count` clusters, by greedy coloring of a Delaunay graph.

    `xy` (n, 2) holds points on the clusters, and `cluster` (n,) their cluster indices, with 0 for the largest.
    Time and memory grow with `count`, so pass only the largest of very many clusters.
    """
    color_indices = np.arange(count) % len(PALETTE)
    if count <= len(PALETTE):
        return color_indices
    low, high = compute_extent(xy)
    xy, cluster = _thin_points((xy - low) / ((high - low).max() or 1), cluster, count)
    # The jitter separates coincident and collinear points, which cannot be triangulated.
    triangles = Delaunay(xy + np.random.default_rng(0).normal(0, 1e-6, xy.shape)).simplices
    a, b = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()
    closeness = 1 / np.sqrt(np.hypot(*(xy[a] - xy[b]).T) + 1e-6)
    smaller, larger = np.maximum(cluster[a], cluster[b]), np.minimum(cluster[a], cluster[b])
    is_between_clusters = smaller > larger
    adjacency = coo_array(
        (closeness[is_between_clusters], (smaller[is_between_clusters], larger[is_between_clusters])),
        (count, count),
    ).tocsr()
    use_counts = np.zeros(len(PALETTE))
    for k in range(count):
        neighbors = slice(adjacency.indptr[k], adjacency.indptr[k + 1])
        penalties = adjacency.data[neighbors] @ _COLOR_PENALTIES[color_indices[adjacency.indices[neighbors]]]
        color_indices[k] = np.where(penalties <= 2 * penalties.min(), use_counts, np.inf).argmin()
        use_counts[color_indices[k]] += 1
    return color_indices


def _thin_points(xy: FloatArray, cluster: IntArray, count: int) -> tuple[FloatArray, IntArray]:
    """Keep one point per cluster and grid cell, coarsening the grid until few enough remain to triangulate."""
    cells = 2**16
    while len(xy) > _MAX_SAMPLE_POINTS + 2 * count and cells:
        x, y = (xy * cells).astype(np.int64).T
        selected_indices = np.unique((cluster * (cells + 1) + x) * (cells + 1) + y, return_index=True)[1]
        cells //= 8 if len(selected_indices) > 10 * _MAX_SAMPLE_POINTS else 2
        xy, cluster = xy[selected_indices], cluster[selected_indices]
    return xy, cluster


MAX_DRAWN_ROWS = 1_000_000  # larger inputs are sampled
MAX_VERTICES = 1_500_000
MAX_OUTLINED_CLUSTERS = 5_000
_ANCHOR_GRID_CELLS = 6  # per side of a cluster's box, in the search for its densest part


class Labeling(NamedTuple):
    """The cluster id and role of each row."""

    cluster: NDArray[np.integer[Any]]
    """The cluster id, or 0 for none."""
    role: NDArray[np.int8]


class SceneLayer(NamedTuple):
    """One labeling of the drawn rows. The fields up to `outlines` are by cluster, in descending size."""

    ids: IntArray
    sizes: IntArray
    cores: IntArray
    colors: IntArray
    anchors: IntArray
    """The index of the drawn row at which each cluster's name is displayed."""
    areas: FloatArray
    """The areas of the clusters that have an outline."""
    outlines: Paths
    cluster: NDArray[np.int32]
    """The cluster index of each drawn row, or -1."""
    role: NDArray[np.int8]
    spacing: float
    """The median distance between consecutive clustered rows, in plane units."""

    def find_indices(self, ids: IntArray) -> IntArray:
        """Return the cluster index of each of `ids`."""
        order = np.argsort(self.ids)
        return order[np.searchsorted(self.ids, ids, sorter=order)]


class Scene(NamedTuple):
    """The projected rows, with one layer for each labeling."""

    plane: Plane
    drawn: IntArray
    """The indices of the drawn rows, in Z-order, so that rows close on the map are adjacent."""
    paths: Paths
    layers: list[SceneLayer]
    view: FloatArray
    """The initial bounding box: left, top, right and bottom."""
    sampled: bool
    notes: list[str]

    @property
    def min_radius(self) -> float:
        """The minimum dot radius in pixels, which is larger for fewer rows."""
        return float(np.clip(25 / len(self.drawn) ** (1 / 3), 0.6, 3))


def build_scene(
    rows: Paths,
    labelings: Sequence[Labeling],
    coordinates: Coordinates,
    *,
    outlined: bool,
    plane: Plane | None = None,
    max_rows: int | None = None,
) -> Scene:
    """Project `rows` and build a layer for each of `labelings`.

    Rows without a role are omitted, and more than `max_rows` are sampled. `plane` defaults to one that fits.
    """
    plane, xy = (plane, plane(rows.xy)) if plane else Plane.fit(rows.xy, coordinates)
    max_rows = min(max_rows or MAX_DRAWN_ROWS, MAX_DRAWN_ROWS)
    paths, notes = rows._replace(xy=xy), []
    drawn = np.flatnonzero(labelings[0].role != NO_ROLE)
    if sampled := len(drawn) > max_rows:
        notes.append(
            f"The map shows a random {max_rows:,} of the {len(drawn):,} rows; the figures count all."
        )
        drawn = _sample_rows(drawn, max_rows, labelings)
    drawn = drawn[np.argsort(_compute_morton_codes(paths.anchors.take(drawn, axis=0)))]
    paths = paths.take(drawn)

    surface = coordinates.surface if outlined else None
    layers = [_build_layer(labeling, rows, drawn, paths, plane, surface) for labeling in labelings]
    if outlined and len(layers[0].ids) > MAX_OUTLINED_CLUSTERS:
        notes.append(f"Only the {MAX_OUTLINED_CLUSTERS:,} largest clusters are outlined.")
    missing = _find_rows_at_origin(rows.anchors.take(drawn, axis=0), paths.anchors, plane)
    view, excluded_count = _compute_initial_view(
        paths, np.logical_or.reduce([layer.cluster >= 0 for layer in layers]), missing
    )
    if excluded_count:
        notes.append(
            f"The map opens away from {format_count(excluded_count, 'row')} at 0, 0, where missing coordinates end up."
        )
    if len(paths.xy) > MAX_VERTICES and not paths.are_points:
        paths = simplify_paths(paths, paths.anchors)
        notes.append(
            f"To keep the map light, shapes are {'drawn as dots' if paths.are_points else 'simplified'}."
        )
    return Scene(plane, drawn, paths, layers, view, sampled, notes)


def _sample_rows(rows: IntArray, count: int, labelings: Sequence[Labeling]) -> IntArray:
    """Return `count` random `rows`, plus one row of each cluster that the sample misses."""
    is_selected = np.zeros(len(labelings[0].role), np.bool_)
    is_selected[np.random.default_rng(0).choice(rows, count, replace=False)] = True
    for cluster, _ in labelings:
        missed = np.flatnonzero((cluster > 0) & ~np.isin(cluster, cluster[is_selected]))
        is_selected[missed[np.unique(cluster[missed], return_index=True)[1]]] = True
    return np.flatnonzero(is_selected)


def _build_layer(
    labeling: Labeling, rows: Paths, drawn: IntArray, paths: Paths, plane: Plane, surface: Surface | None
) -> SceneLayer:
    """Build the layer of `labeling`. `paths` holds the drawn rows, projected. Outlines require a `surface`."""
    members = np.flatnonzero(labeling.cluster > 0)
    ids, member_clusters, sizes = np.unique(
        labeling.cluster[members], return_inverse=True, return_counts=True
    )
    by_size, count = np.argsort(-sizes, kind="stable"), len(ids)
    cluster = np.full(len(labeling.cluster), -1, np.int32)
    cluster[members] = np.argsort(by_size)[member_clusters]
    cores = np.bincount(cluster[members[labeling.role[members] == CORE]], minlength=count)
    outlined_count = min(MAX_OUTLINED_CLUSTERS, count)

    outlines: GeometryArray = np.empty(0, object)
    if surface and count:
        member_paths, vertex_clusters = _select_member_paths(rows, cluster, outlined_count)
        if member_paths.are_points:
            outlines = surface.build_point_outlines(member_paths.xy, vertex_clusters, outlined_count)
        else:
            outlines = surface.build_path_outlines(
                member_paths.xy, member_paths.kind != END, vertex_clusters, outlined_count
            )
    areas = surface.compute_areas(outlines) if surface else np.empty(0)

    cluster = cluster[drawn]
    members, anchors = np.flatnonzero(cluster >= 0), np.empty(count, np.int64)
    anchors[cluster[members]] = members
    # Small clusters cycle through the palette in Z-order, so that neighbors differ.
    color_indices = np.argsort(np.argsort(anchors)) % len(PALETTE)
    if count:
        member_paths, vertex_clusters = _select_member_paths(paths, cluster, outlined_count)
        color_indices[:outlined_count] = assign_colors(member_paths.xy, vertex_clusters, outlined_count)
        anchors[:outlined_count] = _find_anchor_rows(paths.anchors, cluster, outlined_count)
    gaps = np.hypot(*np.diff(paths.anchors.take(members, axis=0) if count else paths.anchors, axis=0).T)
    spacing = float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0
    by_cluster = ids[by_size].astype(np.int64), sizes[by_size], cores, color_indices, anchors, areas
    return SceneLayer(*by_cluster, project_outlines(outlines, plane), cluster, labeling.role[drawn], spacing)


def _sort_members(cluster: NDArray[np.int32], count: int) -> IntArray:
    """Return the rows of the first `count` clusters, sorted by cluster."""
    members = np.flatnonzero((cluster >= 0) & (cluster < count))
    # NumPy sorts 16-bit integers by radix, in linear time.
    return members[np.argsort(cluster[members].astype(np.uint16), kind="stable")]


def _select_member_paths(paths: Paths, cluster: NDArray[np.int32], count: int) -> tuple[Paths, IntArray]:
    """Return the shapes of the first `count` clusters, sorted by cluster, and the cluster of each vertex."""
    members = _sort_members(cluster, count)
    member_paths = paths.take(members)
    return member_paths, np.repeat(cluster[members].astype(np.int64), member_paths.sizes)


def _find_anchor_rows(xy: FloatArray, cluster: NDArray[np.int32], count: int) -> IntArray:
    """Return a row in a dense, central part of each of the first `count` clusters.

    The centroid is not used because that of a curved cluster may lie on another cluster.
    """
    members = _sort_members(cluster, count)
    member_clusters = cluster[members]
    first, cell, off_center = (
        np.searchsorted(member_clusters, np.arange(count)),
        member_clusters.astype(np.int64),
        0,
    )
    axes = []
    for axis in xy.take(members, axis=0).T:
        low, high = np.minimum.reduceat(axis, first), np.maximum.reduceat(axis, first)
        axes.append(
            fractions := (axis - low[member_clusters]) / np.maximum(high - low, 1e-300)[member_clusters]
        )
        cell = cell * _ANCHOR_GRID_CELLS + np.minimum(
            fractions * _ANCHOR_GRID_CELLS, _ANCHOR_GRID_CELLS - 1
        ).astype(np.int64)
        off_center += np.abs(fractions - 0.5)
    cell_counts = np.bincount(cell)[cell]
    off_mean = sum(np.abs(fractions - np.bincount(cell, fractions)[cell] / cell_counts) for fractions in axes)
    score = cell_counts / (1 + off_center + _ANCHOR_GRID_CELLS * off_mean)
    best = np.flatnonzero(score == np.maximum.reduceat(score, first)[member_clusters])
    return members[best[np.searchsorted(member_clusters[best], np.arange(count))]]


def project_outlines(outlines: GeometryArray, plane: Plane) -> Paths:
    """Project the geometries `outlines` into `plane`."""
    outlines = shapely.transform(outlines, plane)
    # Closes the cut along the antimeridian, where the map does not end there.
    is_split = (shapely.get_num_geometries(outlines) > 1) | (plane.kind == "polar")
    outlines[is_split] = shapely.buffer(outlines[is_split], 1e-7, quad_segs=1)
    return Paths.from_geometries(outlines)


def _compute_morton_codes(xy: FloatArray) -> IntArray:
    """Return the position of each point on the Z-order curve, with 30 bits per axis."""
    low, high = compute_extent(xy)
    cells = ((xy - low) * (2**30 / ((high - low).max() or 1))).astype(np.int64)
    for shift in (16, 8, 4, 2, 1):
        cells |= cells << shift
        cells &= (2**64 - 1) // (2**shift + 1)
    return cells[:, 0] | cells[:, 1] << 1


def _find_rows_at_origin(source_xy: FloatArray, plane_xy: FloatArray, plane: Plane) -> BoolArray:
    """Return a mask of the rows at 0, 0 in their own CRS or in longitude and latitude, if there are several."""
    is_at_origin = (source_xy[:, 0] == 0) & (source_xy[:, 1] == 0)
    if plane.kind == "mercator":
        ((x, y),) = plane.project(np.zeros(1), np.zeros(1))
        is_at_origin |= np.abs(plane_xy[:, 0] - x) + np.abs(plane_xy[:, 1] - y) < 1e-6
    return is_at_origin & (is_at_origin.sum() > 1)


def _compute_initial_view(paths: Paths, clustered: BoolArray, missing: BoolArray) -> tuple[FloatArray, int]:
    """Return a box around all clusters and all noise but outliers, and the count of `missing` rows far outside it."""
    xy, clustered, is_missing = paths.xy, np.repeat(clustered, paths.sizes), np.repeat(missing, paths.sizes)
    others = xy if is_missing.all() else xy.compress(~is_missing, axis=0)
    low, high = np.quantile(others[:: len(others) // 20_000 + 1], [0.01, 0.99], axis=0)
    span = (high - low).max()
    distances = np.maximum(*np.maximum(low - xy, xy - high).T)
    is_in_view = (distances <= span) | (clustered & ~(is_missing & (distances > 5 * span)))
    low, high = compute_extent(xy.compress(is_in_view, axis=0))
    margin = 0.03 * (high - low).max() or 1e-3
    return np.r_[low - margin, high + margin], int(np.sum(missing & ~is_in_view[paths.first[:-1]]))


def simplify_paths(paths: Paths, centers: FloatArray) -> Paths:
    """Snap `paths` to the finest grid that leaves at most `MAX_VERTICES`, or else replace them with `centers`."""
    low, high = paths.compute_boxes()
    median_size = np.median((high - low).max(axis=1))
    for cells in (1024, 256, 64, 16, 8):
        if len((snapped := paths.snap_to_grid(median_size / cells)).xy) <= MAX_VERTICES:
            return snapped
    return Paths.from_points(centers)
