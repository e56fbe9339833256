"""HDBSCAN* (Campello, Moulavi and Sander): clusters of varying density, with no eps to choose."""

from dataclasses import dataclass
from typing import Any, ClassVar

lazy import numpy as np

from dbscan_db import units
from dbscan_db.engine.methods import SpanningTreeMethod
from dbscan_db.engine.request import Request
from dbscan_db.options import declare_option
lazy from dbscan_db.engine.dataset import Dataset
lazy from dbscan_db.engine.kernels import condensed_tree
lazy from dbscan_db.engine.kernels.jit import IntArray, ThreadPool
lazy from dbscan_db.engine.neighborhoods import Neighborhood
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem
lazy from dbscan_db.engine.reachability import ReachabilityGraph

DEFAULT_MIN_CLUSTER_SIZE = 5


@dataclass(frozen=True)
class Hdbscan(SpanningTreeMethod):
    """HDBSCAN*, with selection by excess of mass or of leaves."""

    name = "hdbscan"
    title = "HDBSCAN*"
    measures: ClassVar = {"strength": "membership strength"}
    needs_eps = False
    density_option = "min_cluster_size"
    supports_predict = True

    selection: str = declare_option(
        str,
        "NAME",
        "Take the clusters that last longest (mass) or the innermost (leaf).",
        "mass",
        choices=("mass", "leaf"),
    )
    merge_within: str | None = declare_option(
        str, "D", "Keep together the clusters that are linked within this distance."
    )
    allow_single: bool = declare_option(bool, None, "Let the whole table, or group, be one cluster.")

    def __post_init__(self) -> None:
        if self.merge_within is not None:
            units.parse_length("`merge_within`", self.merge_within)

    def check_neighborhood(self, neighborhood: Neighborhood) -> None:
        """Also check that `merge_within` converts to the unit of the coordinates."""
        super().check_neighborhood(neighborhood)
        neighborhood.convert_length("`merge_within`", self.merge_within or "0")

    def get_default_min_points(self, request: Request) -> int:
        """Return the minimum cluster size."""
        return request.clusters.min_cluster_size or DEFAULT_MIN_CLUSTER_SIZE

    @property
    def expects_single_cluster(self) -> bool:
        """Whether `allow_single` is set."""
        return self.allow_single

    @property
    def hint(self) -> str:
        """The advice to set `allow_single`, unless it is set."""
        advice = "If they are one cluster, add `allow_single`, with `merge_within` for its widest gap."
        return "" if self.allow_single else advice

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Return the selected clusters, with each row's membership strength."""
        return self.fit_model(problem, request).partition

    def predict(self, problem: Problem, request: Request, new: Dataset) -> tuple[Partition, IntArray]:
        """Return the partition, and the result of `HdbscanModel.join_rows` for `new`."""
        model = self.fit_model(problem, request)
        return model.partition, model.join_rows(new, len(new.ids), problem.threads)

    def fit_model(self, problem: Problem, request: Request) -> HdbscanModel:
        """Build the hierarchy and select its clusters.

        The graph ignores eps, since only the edges beyond it show whether a cluster is the whole table.
        """
        neighborhood = problem.neighborhood
        unbounded = problem.replace_eps(None)
        graph = unbounded.neighborhood.build_reachability_graph(unbounded, tilt=condensed_tree.TILT)
        selection = condensed_tree.SelectionOptions(
            request.clusters.min_cluster_size or DEFAULT_MIN_CLUSTER_SIZE,
            self.selection == "leaf",
            self.allow_single,
            graph.scale_lengths(neighborhood.convert_length("`merge_within`", self.merge_within or "0")),
            graph.scale_lengths(np.inf if neighborhood.eps is None else neighborhood.eps),
        )
        edges = graph.edges._replace(weight=graph.to_distances(graph.edges.weight))
        membership = condensed_tree.select_clusters(
            edges, len(graph.core_distances), selection, problem.threads
        )
        cluster = graph.to_row_order(membership.cluster)
        return HdbscanModel(
            Partition(cluster >= 0, cluster, {"strength": graph.to_row_order(membership.strength)}),
            graph,
            membership,
        )


class HdbscanModel:  # not a dataclass, whose annotations would resolve the lazy imports
    """The selected clusters, with the graph and the hierarchy that they came from."""

    def __init__(
        self, partition: Partition, graph: ReachabilityGraph, membership: condensed_tree.Membership
    ) -> None:
        """Store the parts. `membership` is in the order and scale of `graph`."""
        self.partition, self.graph, self.membership = partition, graph, membership

    def join_rows(self, new: Any, new_count: int, threads: ThreadPool) -> IntArray:
        """Return the index of the row whose cluster each of the `new` rows joins, or -1.

        That is its nearest row by mutual reachability, if within that cluster's maximum distance.
        """
        graph = self.graph
        edges = graph.find_new_row_edges(new, threads)
        edges = edges.select(
            (graph.to_distances(edges.weight) <= self.membership.max_distance[edges.second])
            & self.partition.core[graph.rows[edges.second]]
        )
        joined_rows = np.full(new_count, -1)
        joined_rows[edges.first] = graph.rows[edges.second]
        return joined_rows

    def build_condensed_tree(self, ids: IntArray, id_count: int) -> np.ndarray:
        """Return the hierarchy of one group as records of parent, child, lambda_val and child_size.

        A row is named by its entry of `ids`, and clusters are numbered from `id_count`, the root.
        """
        hierarchy, graph = self.membership.hierarchy, self.graph
        sizes = np.bincount(hierarchy.row_parent, minlength=len(hierarchy.cluster_parent))
        clusters = np.arange(2, len(sizes))  # those below the sentinel and the root
        for cluster in clusters[::-1]:
            sizes[hierarchy.cluster_parent[cluster]] += sizes[cluster]
        parent = np.maximum(np.r_[hierarchy.cluster_parent[clusters], hierarchy.row_parent], 1)
        records = np.rec.fromarrays(
            [
                parent + id_count - 1,
                np.r_[clusters + id_count - 1, ids[graph.rows]],
                # A density is an inverse length, so it is unscaled by the opposite conversion.
                graph.scale_lengths(np.r_[hierarchy.birth_density[clusters], hierarchy.exit_density]),
                np.r_[sizes[clusters], np.ones(len(ids), np.int64)],
            ],
            names="parent,child,lambda_val,child_size",
        )
        return records[np.lexsort((records.child, records.lambda_val, records.parent))]


METHOD = Hdbscan
