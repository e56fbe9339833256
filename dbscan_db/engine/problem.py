"""The engine's input, and the functions that cluster it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dbscan_db.engine import dbscan, ids
from dbscan_db.engine.block import BlockIndex
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import Density, DensityRule
from dbscan_db.engine.kernels.jit import IntArray, ThreadPool
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.partition import PairVerifier, Partition
from dbscan_db.engine.request import Request
from dbscan_db.engine.verifier import cache_pair_results
lazy from dbscan_db.engine.reachability import split_wide_clusters
lazy from dbscan_db.engine.simulation import estimate_confidence

type VerifierFactory = Callable[[Dataset, Any], PairVerifier]
"""Creates the pair verifier for a dataset, or a subset of it, under a Neighborhood."""


@dataclass(frozen=True)
class Problem:
    """A dataset with its neighborhood, density and pair verifier."""

    rows: Dataset
    neighborhood: Neighborhood
    density: Density
    create_verifier: VerifierFactory
    threads: ThreadPool
    create_index: Callable[[Dataset, Any], dbscan.RangeIndex] | None = None
    """Creates a range index. If it is set, `rows` need not hold coordinates."""

    def replace_eps(self, eps: float | None) -> Self:
        """Return a copy with another `eps`."""
        return replace(self, neighborhood=self.neighborhood.replace_eps(eps))

    def take(self, indices: IntArray) -> Self:
        """Return the problem for the rows at the sorted `indices`."""
        return replace(self, rows=self.rows.take(indices))

    @property
    def density_rules(self) -> list[DensityRule]:
        """The density conditions, with a weight for each row."""
        return self.density.build_rules(len(self.rows.ids), self.rows.weights)

    def build_verifier(self, *, cache_results: bool = True) -> PairVerifier:
        """Build the pair verifier. `cache_results` avoids evaluating a predicate twice, at a memory cost per row."""
        verifier = self.create_verifier(self.rows, self.neighborhood)
        return (
            cache_pair_results(verifier, len(self.rows.ids))
            if self.neighborhood.has_predicate and cache_results
            else verifier
        )

    def build_block_index(self, *, cache_results: bool = True) -> BlockIndex:
        """Build the k-d tree of the rows."""
        return BlockIndex(
            self.neighborhood.build_kernel_input(self.rows),
            self.build_verifier(cache_results=cache_results),
            self.threads,
        )

    def run_dbscan(self, *, borders: bool = True) -> Partition:
        """Run DBSCAN by range queries if `create_index` is set, or else on the neighborhood's own index."""
        if not len(self.rows.ids):
            return Partition(np.empty(0, np.bool_), np.empty(0, np.int64))
        if self.create_index:
            index = self.create_index(self.rows, self.neighborhood)
            return dbscan.expand_clusters(index, self.density_rules, self.threads, borders=borders)
        return self.neighborhood.run_dbscan(self, borders=borders)


def find_clusters(problem: Problem, request: Request) -> Partition:
    """Run the method and the postprocessing steps. Clusters are numbered 0, 1, 2 by their first core."""
    if not len(problem.rows.ids):
        return problem.run_dbscan()._replace(measures=dict.fromkeys(request.measures, np.empty(0)))
    options = request.clusters

    def compute_ranked_partition(problem: Problem) -> Partition:
        partition = compute_partition(problem, request)
        return partition._replace(cluster=ids.renumber_clusters(partition, options.min_cluster_size))

    partition = compute_ranked_partition(problem)
    if not options.accuracy:
        return partition
    confidence = estimate_confidence(
        problem,
        partition.cluster,
        lambda displaced: compute_ranked_partition(displaced).cluster,
        options.simulations,
        options.seed,
    )
    return partition._replace(measures={**partition.measures, "confidence": confidence})


def compute_partition(problem: Problem, request: Request) -> Partition:
    """Run the method and apply `max_width`, without dropping small clusters."""
    partition, options = request.method.find_partition(problem, request), request.clusters
    if not options.max_width:
        return partition
    limit = problem.neighborhood.convert_length("`max_width`", options.max_width)
    return split_wide_clusters(problem, partition, limit, borders=not options.no_borders)
