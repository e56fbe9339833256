"""PreDeCon (Böhm, Kailing, Kriegel and Kröger): clusters that are dense along only some of the features."""

from dataclasses import dataclass
from typing import ClassVar

lazy import numpy as np

from dbscan_db.engine.methods import Method
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options import declare_option
lazy from dbscan_db.engine.kernels import preference, tree
lazy from dbscan_db.engine.neighborhoods import Neighborhood
lazy from dbscan_db.engine.partition import Partition
lazy from dbscan_db.engine.problem import Problem

_VARIANCE_TOLERANCE = 1 + 1e-9  # so that a value equal to `variance` passes, in whatever order it was summed


@dataclass(frozen=True)
class Predecon(Method):
    """PreDeCon: DBSCAN on distances that weight the features along which a row's neighbors vary little."""

    name = "predecon"
    title = "PreDeCon"
    unsupported_options: ClassVar = {
        **dict.fromkeys(("predicate", "metric"), "weighs the Euclidean distance"),
        "weight": "measures density by counting rows",
    }
    has_borders = True

    variance: float | None = declare_option(
        float,
        "V",
        "A row prefers a feature if its neighbors' mean squared distance along it is at most this.",
    )
    preference: float | None = declare_option(
        float, "K", "How many times a preferred feature counts in a squared distance."
    )
    max_preferred: int | None = declare_option(
        int, "L", "The most features that a core prefers; by default, all.", least=0
    )

    def __post_init__(self) -> None:
        if not self.variance or not self.preference:
            raise InputError(
                "`method='predecon'` needs `variance` and `preference`, as in `variance=0.01` `preference=10`."
            )
        if self.preference < 1:
            raise InputError(
                f"`preference` is a feature's weight and cannot be {self.preference:g}; give 1 or more, such as 10."
            )

    def check_neighborhood(self, neighborhood: Neighborhood) -> None:
        """Raise `InputError` unless `neighborhood` has feature columns."""
        if not neighborhood.feature_count:
            raise InputError("`method='predecon'` weighs numeric columns; name them with `features`.")

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the peak memory per row, including the variances and weights."""
        return 160 + 56 * neighborhood.dimensions

    def find_partition(self, problem: Problem, request: Request) -> Partition:
        """Compute each row's preferred features, then cluster on the weighted distances."""
        assert self.variance
        neighborhood, threads = problem.neighborhood, problem.threads
        bounds, axes, *_ = neighborhood.build_kernel_input(problem.rows)
        scale = 1 / np.maximum(np.r_[[neighborhood.max_distance] * bounds.dims, bounds.limits], 1e-100)
        kd_tree = tree.build_tree(axes, [], scale, threads)
        preferred = (
            preference.compute_variances(kd_tree, bounds, threads) <= self.variance * _VARIANCE_TOLERANCE
        )
        max_preferred = neighborhood.feature_count if self.max_preferred is None else self.max_preferred
        core, cluster = preference.find_weighted_clusters(
            kd_tree,
            bounds,
            np.where(preferred, self.preference or 1.0, 1.0),
            preferred[:, : neighborhood.feature_count].sum(axis=1) <= max_preferred,
            problem.density.min_points,
            not request.clusters.no_borders,
            threads,
        )
        tree_indices = np.empty_like(cluster)
        tree_indices[kd_tree.items[:, -1].astype(np.int64)] = np.arange(len(tree_indices))
        return Partition(core[tree_indices], cluster[tree_indices])


METHOD = Predecon
