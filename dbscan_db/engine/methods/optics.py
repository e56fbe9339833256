"""OPTICS (Ankerst, Breunig, Kriegel and Sander): an order of the rows, whose valleys are clusters."""

from dataclasses import dataclass, replace
from typing import ClassVar

lazy import numpy as np

from dbscan_db.engine.methods import SpanningTreeMethod
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options import declare_option
lazy from dbscan_db.engine.kernels import cluster_order
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem

DEFAULT_XI = 0.05


@dataclass(frozen=True)
class Optics(SpanningTreeMethod):
    """OPTICS with xi extraction."""

    name = "optics"
    title = "OPTICS"
    measures: ClassVar = {"ordering": "the cluster order", "reachability": "the reachability"}

    xi: float | None = declare_option(
        float, "X", f"The steepness that bounds a cluster; {DEFAULT_XI} by default."
    )

    def __post_init__(self) -> None:
        if self.xi and self.xi >= 1:
            raise InputError(
                f"`xi` is a fraction, not {self.xi:g}; give a number between 0 and 1, such as 0.05."
            )

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Return the xi-clusters, with each row's position and reachability.

        Ties are broken by coordinates, so that keys matter only among duplicates.
        """
        row_count, min_points, threads = len(problem.rows.ids), problem.density.min_points, problem.threads
        coordinate_rank = cluster_order.rank_coordinates(problem.rows.axes or [problem.rows.ids], threads)
        if problem.rows.group is not None:
            problem = replace(
                problem, rows=problem.rows.renumber_groups(np.argsort(coordinate_rank, kind="stable"))
            )
            coordinate_rank = cluster_order.rank_coordinates([problem.rows.group, coordinate_rank], threads)
        graph = problem.neighborhood.build_reachability_graph(
            problem, order=np.argsort(coordinate_rank * row_count + np.arange(row_count))
        )
        order = graph.compute_cluster_order(coordinate_rank, threads)
        order = order._replace(reachability=graph.to_distances(order.reachability))
        min_size = request.clusters.min_cluster_size or max(min_points, 2)
        cluster = graph.to_row_order(
            cluster_order.extract_xi_clusters(order, self.xi or DEFAULT_XI, min_points, min_size)
        )

        neighborhood, requested_eps = problem.neighborhood, request.neighborhood.distance
        reachability = graph.unscale_lengths(order.reachability)
        if requested_eps and requested_eps.unit == "m" and neighborhood.crs and not neighborhood.on_spheroid:
            reachability *= neighborhood.crs.meters_per_unit  # the unit that eps was given in
        reachability[reachability == np.inf] = np.nan
        measures = {
            "ordering": graph.to_row_order(order.position + 1.0),
            "reachability": graph.to_row_order(reachability),
        }
        return Partition(cluster >= 0, cluster, measures)


METHOD = Optics
