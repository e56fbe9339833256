"""DBSCAN and GDBSCAN: one density for all clusters."""

from dataclasses import dataclass

from dbscan_db.engine.methods import Method
from dbscan_db.engine.request import Request
lazy from dbscan_db.engine.neighborhoods import Neighborhood
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem


@dataclass(frozen=True)
class Dbscan(Method):
    """DBSCAN with any neighborhood and density predicate."""

    name = "dbscan"
    title = "DBSCAN"
    points_only = False
    has_borders = True
    uses_range_queries = True

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the peak memory per row, excluding a shape's WKB."""
        axis_count = neighborhood.dimensions + neighborhood.on_spheroid
        return (130 if neighborhood.points_only else 450) + 32 * axis_count

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Run DBSCAN on `problem`."""
        return problem.run_dbscan(borders=not request.clusters.no_borders)


METHOD = Dbscan
