"""The minimum spanning tree of mutual reachability, and its use to split clusters that are too wide."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels import cluster_order, core_distance, spanning, tree, width
from dbscan_db.engine.kernels.distance import DistanceBounds, compute_exact_bounds
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool
from dbscan_db.engine.kernels.spanning import Edges
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem


class ReachabilityGraph(ABC):
    """Core distances and the mutual-reachability spanning tree, with arrays in the graph's own order."""

    rows: IntArray
    """The problem's row for each node of the graph."""
    core_distances: FloatArray
    edges: Edges
    _exponent = 0

    @abstractmethod
    def compute_cluster_order(
        self, coordinate_rank: IntArray, threads: ThreadPool
    ) -> cluster_order.ClusterOrder:
        """Return the OPTICS order. `coordinate_rank`, in the problem's row order, identifies duplicates."""

    @abstractmethod
    def find_new_row_edges(self, new: Any, threads: ThreadPool) -> Edges:
        """Return the edge of least mutual reachability from each row of `new` to the graph."""

    def to_distances(self, weights: FloatArray) -> FloatArray:
        """Convert `weights` of edges to scaled distances."""
        return weights

    def scale_lengths(self, lengths: FloatArray | float) -> Any:
        """Convert `lengths` from the unit of eps to the graph's scale."""
        with np.errstate(over="ignore"):
            return np.ldexp(lengths, self._exponent)

    def unscale_lengths(self, lengths: FloatArray) -> FloatArray:
        """Convert scaled `lengths` to the unit of eps."""
        return np.ldexp(lengths, -self._exponent)

    def to_row_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reorder `values` from the graph's order to the problem's row order."""
        reordered = np.empty_like(values)
        reordered[self.rows] = values
        return reordered


class TreeReachabilityGraph(ReachabilityGraph):
    """A `ReachabilityGraph` on a k-d tree, in tree order.

    Distances are raised to the metric's power and limited to eps. No edge joins two groups. Coordinates are
    scaled by a power of 2, which is exact, so that no raised distance overflows.
    """

    def __init__(self, problem: Problem, *, tilt: float = 0.0, order: IntArray | None = None) -> None:
        """Build the graph from the rows in `order`. `tilt` times an edge's plain distance is added to its weight."""
        neighborhood, threads = problem.neighborhood, problem.threads
        self._neighborhood, self._min_points = neighborhood, problem.density.min_points
        axes = neighborhood.get_coordinates(problem.rows)
        eps = neighborhood.convert_eps_to_chord()
        max_exponent = int(
            960 / (2 if neighborhood.minkowski_power == math.inf else max(neighborhood.minkowski_power, 2))
        )
        self._exponent = max_exponent - math.frexp(max(np.abs(axis).max() for axis in axes))[1]
        eps = min(
            float(self.scale_lengths(eps)),
            2.0**max_exponent * 4 * len(axes) ** (1 / neighborhood.minkowski_power),
        )
        _, raised = compute_exact_bounds(eps, neighborhood.minkowski_power)
        extra_axes, limits = neighborhood.get_extra_axes(problem.rows)
        self.bounds = DistanceBounds(raised, raised, neighborhood.minkowski_power, len(axes), limits)

        scale = np.r_[np.ones(len(axes)), [eps / limit if limit else 1e200 for limit in limits]]
        axes = [self.scale_lengths(axis) for axis in axes] + extra_axes
        self.tree = tree.build_tree(
            axes if order is None else [axis[order] for axis in axes], [], scale, threads
        )
        input_indices = self.tree.items[:, -1].astype(np.int64)
        self.rows = input_indices if order is None else order[input_indices]
        self.core_distances = core_distance.compute_core_distances(
            self.tree, self.bounds, problem.density.min_points, threads
        )
        self.edges = spanning.build_spanning_tree(self.tree, self.bounds, self.core_distances, tilt, threads)

    def compute_cluster_order(
        self, coordinate_rank: IntArray, threads: ThreadPool
    ) -> cluster_order.ClusterOrder:
        """Return the OPTICS order. `coordinate_rank`, in the problem's row order, identifies duplicates."""
        return cluster_order.compute_cluster_order(
            self.tree, self.bounds, self.core_distances, self.edges, coordinate_rank[self.rows], threads
        )

    def find_new_row_edges(self, new: Dataset, threads: ThreadPool) -> Edges:
        """Return the edge of least mutual reachability from each row of `new` to the graph."""
        axes = [self.scale_lengths(axis) for axis in self._neighborhood.get_coordinates(new)]
        points = np.column_stack(axes + self._neighborhood.get_extra_axes(new)[0])
        core = core_distance.compute_point_core_distances(
            self.tree, self.bounds, points, self._min_points, threads
        )
        return spanning.find_new_point_edges(
            self.tree, self.bounds, self.core_distances, points, core, threads
        )

    def to_distances(self, weights: FloatArray) -> FloatArray:
        """Convert `weights`, which are raised chords, to scaled distances."""
        return self._neighborhood.convert_chords_to_arcs(self.bounds.to_distance(weights), self._exponent)


def split_wide_clusters(problem: Problem, partition: Partition, limit: float, *, borders: bool) -> Partition:
    """Recluster each cluster wider than `limit` at a smaller eps, until its parts fit.

    One spanning tree holds DBSCAN's clusters at every smaller eps, so none is computed twice.
    """
    neighborhood, threads = problem.neighborhood, problem.threads
    axes = neighborhood.get_coordinates(problem.rows)
    radius = max(neighborhood.replace_eps(limit).radius_bounds[0], 0.0)
    bounds = DistanceBounds(radius, radius, neighborhood.minkowski_power, len(axes), np.empty(0))
    wide = np.flatnonzero(width.find_wide_rows(axes, partition.cluster, bounds, threads))
    if not len(wide):
        return partition
    graph = TreeReachabilityGraph(
        replace(problem, rows=problem.rows.take(wide)._replace(group=partition.cluster[wide]))
    )
    edges, core_distances, rows = graph.edges, graph.core_distances, wide[graph.rows]
    if borders:  # until it is a core itself, a row attaches to the core that reaches it at the smallest eps
        border_edges = spanning.find_border_edges(graph.tree, graph.bounds, core_distances, threads)
        edges = Edges(*(np.r_[pair] for pair in zip(edges, border_edges, strict=True)))
    component, cut_level = width.cut_hierarchy(
        np.column_stack([axis[rows] for axis in axes]), edges, bounds, threads
    )

    is_core, cluster = partition.core.copy(), partition.cluster.copy()
    is_core[rows] = core_distances < cut_level
    has_core = np.bincount(component, is_core[rows]) > 0
    # Every cluster is numbered after one of its own rows, so that old and new numbers cannot clash.
    representative = np.full(len(cluster) + 1, -1)
    representative[cluster] = np.where(cluster < 0, -1, np.arange(len(cluster)))
    cluster = representative[cluster]
    representative[component] = rows
    cluster[rows] = np.where(has_core[component], representative[component], -1)
    return Partition(is_core, cluster)
