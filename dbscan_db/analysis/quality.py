"""Measures of the clusters' cohesion and separation."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from dbscan_db.clustering.base import Clustering
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import NOISE
from dbscan_db.engine.kernels import spanning, tree
from dbscan_db.engine.kernels.distance import DistanceBounds
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool
from dbscan_db.engine.kernels.sparseness import compute_sparseness
from dbscan_db.engine.nearest import add_group_axis
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.errors import InputError
from dbscan_db.result import ResultBase

MIN_SAMPLED_ROWS = 100  # per cluster
_PAIRS_PER_TASK = 5_000_000
MAX_EXACT_ROWS = 10_000  # clustered rows; above this, the silhouette is sampled
MAX_SILHOUETTE_SEEDS = 4000
MAX_SAMPLED_MEMBERS = 2000  # per cluster, to measure a seed against
MAX_CENTER_PAIRS = 2_000_000
MAX_DBCV_OPERATIONS = 40_000_000  # for DBCV on more than MAX_EXACT_ROWS rows


@dataclass(frozen=True)
class Quality(ResultBase):
    """The quality measures of a clustering. Distances are in `unit`."""

    clusters: int
    rows: int
    """The number of clustered rows."""
    silhouette: float | None
    """From -1 to 1. None without two clusters to compare."""
    intra_cluster: float | None
    """The mean distance from a row to its cluster's center."""
    inter_cluster: float | None
    """The mean distance between two clusters' centers."""
    unit: str
    sampled: bool
    dbcv: float | None = None
    """From -1 to 1, with noise counting as 0. It suits clusters of any shape."""


def measure_quality(clustering: Clustering, *, with_dbcv: bool = True) -> Quality:
    """Measure the clusters of `clustering`, with shapes at their centroids. DBCV needs the run's noise too."""
    if not clustering.source.neighborhood.has_distance:
        raise InputError(
            f"{clustering.name} was made by a predicate alone, so there is no distance to measure."
        )
    centroids = clustering.source.to_centroids()
    stored = clustering.read_with(centroids)
    problem = centroids.problem
    rows, neighborhood = problem.rows, problem.neighborhood
    labels = stored.reindex(rows.ids).cluster
    rows_by_group = _count_rows_by_group(clustering, rows) if with_dbcv else None
    clustered_indices = np.flatnonzero(labels > 0)
    if not len(clustered_indices):
        return Quality(0, 0, None, None, None, neighborhood.unit, False)

    points = np.column_stack(neighborhood.get_coordinates(rows.take(clustered_indices)))
    _, cluster = np.unique(labels[clustered_indices], return_inverse=True)
    centers = _compute_centers(points, cluster)
    group = None
    if rows.group is not None:
        group = np.empty(len(centers), np.int64)
        group[cluster] = rows.group[clustered_indices]
    if neighborhood.spheroid:  # the mean of surface points lies below the surface
        axes = [neighborhood.spheroid.major, neighborhood.spheroid.major, neighborhood.spheroid.minor]
        centers /= np.maximum(np.linalg.norm(centers / axes, axis=1, keepdims=True), 1e-100)

    rng = np.random.default_rng(0)
    first, second, pair_count = _sample_cluster_pairs(
        np.zeros(len(centers), np.int64) if group is None else group, rng
    )
    dbcv, is_dbcv_sampled = None, False
    if rows_by_group is not None and len(first):
        max_operations = MAX_DBCV_OPERATIONS if len(points) > MAX_EXACT_ROWS else 3 * MAX_EXACT_ROWS**2
        dbcv, is_dbcv_sampled = _compute_dbcv(
            neighborhood, points, cluster, group, rows_by_group, max_operations, problem.threads
        )
    return Quality(
        clusters=len(centers),
        rows=len(points),
        silhouette=_compute_silhouette(neighborhood, points, cluster, group, rng) if len(first) else None,
        intra_cluster=float(neighborhood.measure_distances(points, slice(None), centers, cluster).mean()),
        inter_cluster=float(neighborhood.measure_distances(centers, first, centers, second).mean())
        if len(first)
        else None,
        unit=neighborhood.unit,
        sampled=bool(len(first))
        and (len(points) > MAX_EXACT_ROWS or pair_count > MAX_CENTER_PAIRS or is_dbcv_sampled),
        dbcv=dbcv,
    )


def _count_rows_by_group(clustering: Clustering, rows: Dataset) -> IntArray:
    """Count the clustered rows and the run's noise, which neither later rows nor an omitted `where` may change."""
    labels = clustering.labels.reindex(rows.ids)
    is_clustered = labels.cluster > 0
    if not clustering.has_roles and rows.group is None and (run_counts := clustering.role_counts):
        row_count = int(is_clustered.sum()) + run_counts["noise"]
        return np.array([min(row_count, len(rows.ids)) if clustering.has_all_rows else row_count])
    clustering.require_all_rows()
    group = np.zeros(len(rows.ids), np.int64) if rows.group is None else rows.group
    return np.bincount(group[is_clustered | (labels.role == NOISE)] if clustering.has_roles else group)


def _compute_centers(points: FloatArray, cluster: IntArray) -> FloatArray:
    return np.column_stack([np.bincount(cluster, axis) for axis in points.T]) / np.bincount(cluster)[:, None]


def _sample_cluster_pairs(group: IntArray, rng: np.random.Generator) -> tuple[IntArray, IntArray, int]:
    """Return both members of each pair of clusters in one group, or of a sample, and the total pair count."""
    order = np.argsort(group, kind="stable")
    partner_counts = np.searchsorted(group[order], group[order], side="right") - np.arange(len(group)) - 1
    ends, pair_count = np.cumsum(partner_counts), int(partner_counts.sum())
    pair_indices = np.arange(min(pair_count, MAX_CENTER_PAIRS))
    if pair_count > MAX_CENTER_PAIRS:  # stratified sampling, which keeps the indices sorted
        pair_indices = np.minimum(
            (pair_indices + rng.random(MAX_CENTER_PAIRS)) * (pair_count / MAX_CENTER_PAIRS), pair_count - 1
        ).astype(np.int64)
    first = np.repeat(np.arange(len(group)), np.diff(np.searchsorted(pair_indices, ends), prepend=0))
    return order[first], order[first + ends[first] - pair_indices], pair_count


def _compute_silhouette(
    neighborhood: Neighborhood,
    points: FloatArray,
    cluster: IntArray,
    group: IntArray | None,
    rng: np.random.Generator,
) -> float:
    """Return the mean silhouette. Members are sampled per cluster, so small clusters stay complete."""
    seeds, is_sampled = np.arange(len(points)), np.ones(len(points), np.bool_)
    if group is not None:  # a group with one cluster has nothing to compare it with
        seeds = seeds[np.bincount(group)[group][cluster] > 1]
    if len(points) > MAX_EXACT_ROWS:
        seeds = rng.choice(seeds, min(MAX_SILHOUETTE_SEEDS, len(seeds)), replace=False)
        is_sampled = rng.random(len(points)) * np.bincount(cluster)[cluster] < MAX_SAMPLED_MEMBERS
    order = np.flatnonzero(is_sampled)[np.argsort(cluster[is_sampled], kind="stable")]
    members, sizes = points[order], np.bincount(cluster[order])
    starts, seed_clusters = np.r_[0, np.cumsum(sizes)], cluster[seeds]

    def sum_distances(rows: IntArray, clusters: IntArray) -> FloatArray:
        """Return the summed distance from each of `rows` to the members of the corresponding cluster."""
        sums, by_cluster = np.empty(len(rows)), np.argsort(clusters, kind="stable")
        batch_offsets = np.union1d(
            np.flatnonzero(np.diff(clusters[by_cluster])) + 1, np.arange(256, len(rows), 256)
        )
        for batch in np.split(by_cluster, batch_offsets):
            start, stop = starts[clusters[batch[0]] :][:2]
            distances = cdist(
                points[rows[batch]], members[start:stop], "minkowski", p=neighborhood.minkowski_power
            )
            sums[batch] = neighborhood.convert_chords_to_arcs(distances).sum(axis=1)
        return sums

    # No cluster is nearer on average than its center is, so few clusters need to be measured.
    centers = KDTree(add_group_axis(_compute_centers(members, cluster[order]), group, points)[0])
    origins, group_spacing = add_group_axis(
        points[seeds], None if group is None else group[seed_clusters], points
    )
    nearest_two = centers.query(origins, 2, p=neighborhood.minkowski_power)[1]
    nearest_cluster = np.where(nearest_two[:, 0] == seed_clusters, nearest_two[:, 1], nearest_two[:, 0])
    inter_distance = sum_distances(seeds, nearest_cluster) / sizes[nearest_cluster]
    candidates = centers.query_ball_point(
        origins,
        np.minimum(neighborhood.convert_arcs_to_chords(inter_distance), group_spacing),
        p=neighborhood.minkowski_power,
    )
    seed, candidate = (
        np.repeat(np.arange(len(seeds)), list(map(len, candidates))),
        np.concatenate(candidates).astype(int),
    )
    is_unmeasured = (candidate != seed_clusters[seed]) & (candidate != nearest_cluster[seed])
    if is_unmeasured.any():
        seed, candidate = seed[is_unmeasured], candidate[is_unmeasured]
        np.minimum.at(inter_distance, seed, sum_distances(seeds[seed], candidate) / sizes[candidate])

    peer_counts = sizes[seed_clusters] - is_sampled[seeds]
    intra_distance = sum_distances(seeds, seed_clusters) / np.maximum(peer_counts, 1)
    scores = (inter_distance - intra_distance) / np.maximum(
        np.maximum(inter_distance, intra_distance), 1e-300
    )
    return float(np.where(peer_counts > 0, scores, 0).mean())


def _compute_dbcv(
    neighborhood: Neighborhood,
    points: FloatArray,
    cluster: IntArray,
    group: IntArray | None,
    rows_by_group: IntArray,
    max_operations: int,
    threads: ThreadPool,
) -> tuple[float | None, bool]:
    """Return the DBCV index, and whether large clusters were sampled. Noise and single-row clusters score 0.

    `points` (rows, axes) and `cluster` (rows,) describe the clustered rows, and `group` (clusters,) gives each
    cluster's group. `rows_by_group` includes noise. `max_operations` limits intra-cluster pairs times axes.
    The index is None unless some group has two clusters to compare.
    """
    sizes = np.bincount(cluster)
    group = np.zeros_like(sizes) if group is None else group
    is_compared = np.bincount(group[sizes > 1], minlength=len(rows_by_group)) > 1
    is_scored = (sizes > 1) & is_compared[group]
    if not is_scored.any():
        return None, False
    size_limit = _compute_size_limit(sizes[is_scored], max_operations / points.shape[1])
    rows = np.flatnonzero(is_scored[cluster])
    if is_sampled := bool(size_limit < sizes[is_scored].max()):
        rows = rows[np.random.default_rng(0).random(len(rows)) * sizes[cluster[rows]] < size_limit]
    rows = rows[np.argsort(cluster[rows], kind="stable")]
    offsets = np.flatnonzero(np.diff(cluster[rows], prepend=-1, append=-1))
    # Scaled by a power of 2, which preserves ties, so that no power of a distance overflows.
    scaled_points = np.ldexp(points[rows], -np.frexp(np.ptp(points[rows], axis=0).max())[1])

    axes, core_distances, is_internal = (
        np.ascontiguousarray(scaled_points.T),
        np.empty(len(rows)),
        np.empty(len(rows), np.bool_),
    )
    dimensions = neighborhood.feature_count or 2 + neighborhood.three_d

    def measure_sparseness(cluster_range: tuple[int, int]) -> FloatArray:
        threads.check_canceled()
        return compute_sparseness(
            axes,
            offsets[cluster_range[0] : cluster_range[1] + 1],
            neighborhood.minkowski_power,
            dimensions,
            core_distances,
            is_internal,
        )

    task_offsets = np.flatnonzero(
        np.diff(np.cumsum(np.diff(offsets) ** 2) // _PAIRS_PER_TASK, prepend=-1, append=-1)
    )
    sparseness = np.concatenate(threads.map(measure_sparseness, pairwise(task_offsets.tolist())))
    row_clusters = np.repeat(np.arange(len(sparseness)), np.diff(offsets))
    grouped_points, _ = add_group_axis(scaled_points, group[cluster[rows]] if group.any() else None)
    separation = _compute_separations(
        grouped_points[is_internal],
        core_distances[is_internal],
        row_clusters[is_internal],
        neighborhood.minkowski_power,
        threads,
    )
    validity = (separation - sparseness) / np.maximum(np.maximum(separation, sparseness), 1e-300)
    return float(validity @ sizes[is_scored] / rows_by_group[is_compared].sum()), is_sampled


def _compute_size_limit(sizes: IntArray, max_pairs: float) -> int:
    """Return the per-cluster sample size that keeps the intra-cluster pairs within `max_pairs`."""
    size_limit = int(sizes.max())
    while size_limit > MIN_SAMPLED_ROWS and (np.minimum(sizes, size_limit) ** 2).sum() > max_pairs:
        size_limit = max(int(size_limit * 0.95), MIN_SAMPLED_ROWS)
    return size_limit


def _compute_separations(
    points: FloatArray, core_distances: FloatArray, row_clusters: IntArray, power: float, threads: ThreadPool
) -> FloatArray:
    """Return each cluster's minimum mutual reachability distance to another cluster.

    That distance is always an edge of the minimum spanning tree of all `points`.
    """
    axes = [*points.T]
    kd_tree = tree.build_tree(axes, [], np.ones(len(axes)), threads)
    bounds = DistanceBounds(1e300, 1e300, power, len(axes), np.empty(0))
    order = kd_tree.items[:, -1].astype(np.int64)
    core_powers = core_distances[order] ** (1 if power == np.inf else power)
    edges = spanning.build_spanning_tree(kd_tree, bounds, core_powers, 0.0, threads)
    endpoint_clusters, separations = (
        row_clusters[order][np.array(edges[:2])],
        np.full(row_clusters[-1] + 1, np.inf),
    )
    is_crossing = endpoint_clusters[0] != endpoint_clusters[1]
    for clusters in endpoint_clusters:
        np.minimum.at(separations, clusters[is_crossing], bounds.to_distance(edges.weight[is_crossing]))
    return separations
