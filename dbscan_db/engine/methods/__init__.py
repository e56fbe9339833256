"""The clustering methods. Each module declares one, and every interface derives its options from that declaration.

The modules import NumPy and the kernels lazily, so that listing the options stays fast.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import ClassVar

from dbscan_db.errors import InputError
lazy from dbscan_db.engine.dataset import Dataset
lazy from dbscan_db.engine.kernels.jit import IntArray
lazy from dbscan_db.engine.neighborhoods import Neighborhood
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem
lazy from dbscan_db.engine.request import Request


@dataclass(frozen=True)
class Method:
    """The base class of clustering methods. A subclass's fields are the method's options."""

    name: ClassVar[str]
    title: ClassVar[str]
    measures: ClassVar[Mapping[str, str]] = {}
    """The name and description of each per-row value that it computes besides the label and role."""
    unsupported_options: ClassVar[Mapping[str, str]] = {}
    """The general options that it does not support, each with the reason."""
    needs_eps: ClassVar[bool] = True
    points_only: ClassVar[bool] = True
    has_borders: ClassVar[bool] = False
    uses_range_queries: ClassVar[bool] = False
    """Whether range queries alone determine the result, which allows the index strategy, tiles, repairs and prediction."""
    density_option: ClassVar[str] = "min_points"
    """The option to lower when all rows are noise."""
    supports_predict: ClassVar[bool] = False
    """Whether it overrides `predict`."""

    def check_request(self, request: Request) -> None:
        """Raise `InputError` if `request` has options that conflict under this method."""
        options = request.neighborhood
        if (options.time is None) != (options.time_eps is None):
            raise InputError(
                "`time` and `time_eps` go together; give both, as in `time='seen_at'` `time_eps='3d'`."
            )

    def check_neighborhood(self, neighborhood: Neighborhood) -> None:
        """Raise `InputError` if this method does not support `neighborhood`. No row has been read yet."""
        if self.points_only:
            neighborhood.require_points(f"`method={self.name!r}`")

    def get_default_min_points(self, request: Request) -> int:
        """Return the `min_points` that applies if `request` does not set it."""
        if request.density.weight or request.density.min_area:
            return 1
        return 2 if request.neighborhood.intersects else 4

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the peak memory per row of a run, as measured and rounded up."""
        raise NotImplementedError

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Cluster `problem`, which has at least one row."""
        raise NotImplementedError

    def predict(self, problem: Problem, request: Request, new: Dataset) -> tuple[Partition, IntArray]:
        """Return the partition, and for each row of `new` the index of the row whose cluster it joins, or -1."""
        raise NotImplementedError

    @property
    def expects_single_cluster(self) -> bool:
        """Whether a single cluster of nearly all rows is no cause for a warning."""
        return False

    @property
    def hint(self) -> str:
        """A further sentence of advice for when all rows are noise."""
        return ""


@dataclass(frozen=True)
class SpanningTreeMethod(Method):
    """The base class of HDBSCAN* and OPTICS, which both use the mutual-reachability spanning tree."""

    unsupported_options: ClassVar = {
        **dict.fromkeys(("intersects", "predicate", "time"), "ranks rows by distance alone"),
        **dict.fromkeys(("weight", "min_area"), "measures density by counting rows"),
        "no_borders": "has no border rows",
    }

    def check_request(self, request: Request) -> None:
        """Also reject `min_cluster_size=1`."""
        super().check_request(request)
        if request.clusters.min_cluster_size == 1:
            raise InputError(
                f"`method={self.name!r}` has no clusters of one row; give `min_cluster_size=2` or more."
            )

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the peak memory per row, including the spanning tree."""
        return 240 + 40 * neighborhood.dimensions


@cache
def get_methods() -> dict[str, type[Method]]:
    """Return each module's `METHOD` class, by method name."""
    methods = (import_module(f"{__name__}.{module.name}").METHOD for module in pkgutil.iter_modules(__path__))
    return {method.name: method for method in methods}
