"""The neighborhood of a precomputed graph of distances, which has no coordinates.

The graph is undirected: a pair's distance is the smaller of its two entries. A pair with no entry is infinitely
far apart, a stored 0 is a distance, and the diagonal is ignored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dbscan_db.engine.density import DensityRule, subtract_weights
from dbscan_db.engine.kernels.cluster_order import ClusterOrder
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool
from dbscan_db.engine.kernels.spanning import Edges
from dbscan_db.engine.neighborhoods.base import Neighborhood
from dbscan_db.engine.partition import Pairs, Partition, concatenate_pairs, select_nearest_pairs
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.reachability import ReachabilityGraph

_UNREACHED = np.finfo(np.float64).max


@dataclass(frozen=True, kw_only=True)
class PrecomputedNeighborhood(Neighborhood):
    """Rows are neighbors if the graph joins them within eps. A row's index is its node in the graph."""

    has_distance = True
    uses_block_index = False

    points_only: bool = field(default=True, init=False)
    pairs: Pairs = field(repr=False, compare=False)
    """Each edge in both directions, sorted by seed."""

    @classmethod
    def from_matrix(cls, matrix: Any, eps: float | None) -> Self:
        """Build the neighborhood from a square `matrix` of distances, dense or sparse, dropping those over `eps`."""
        if sparse.issparse(matrix):
            pairs = list_matrix_pairs(matrix, eps)
            pairs = concatenate_pairs([pairs, Pairs(pairs.neighbor, pairs.seed, pairs.distance)])
            keys = pairs.seed * matrix.shape[0] + pairs.neighbor
            order = np.lexsort((pairs.distance, keys))
            pairs = pairs.select(order[np.diff(keys[order], prepend=-1) != 0])
        else:
            pairs = list_matrix_pairs(np.minimum(matrix, matrix.T), eps)
        return cls(eps=eps, pairs=pairs.select(pairs.seed != pairs.neighbor))

    def build_index(self, problem: Problem, *, cache_results: bool = True) -> GraphIndex:
        """Build the index of the edges within eps that the predicate, if any, accepts."""
        pairs = self.select_neighbors(self.pairs)
        if self.has_predicate:
            count, accepted = len(problem.rows.ids), problem.build_verifier(cache_results=False)(*pairs[:2])
            pairs = pairs.select(
                np.isin(pairs.seed * count + pairs.neighbor, accepted.seed * count + accepted.neighbor)
            )
        return GraphIndex(pairs)

    def build_reachability_graph(
        self, problem: Problem, *, tilt: float = 0.0, order: IntArray | None = None
    ) -> ReachabilityGraph:
        """Build the graph of HDBSCAN* and OPTICS. Ties go to the first row, so `order` has no effect."""
        pairs = self.pairs if self.eps is None else self.select_neighbors(self.pairs)
        return _PrecomputedReachabilityGraph(pairs, problem, tilt)


def list_matrix_pairs(matrix: Any, eps: float | None) -> Pairs:
    """Return the (row, column) pairs of `matrix` whose distance is finite and within `eps`, sorted by row."""
    limit = _UNREACHED if eps is None else eps
    if not sparse.issparse(matrix):
        is_within = matrix <= limit
        seed, neighbor = np.nonzero(is_within)
        return Pairs(seed, neighbor, matrix[is_within])
    entries = matrix.tocsr().tocoo()
    return Pairs(entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data).select(
        entries.data <= limit
    )


class GraphIndex:
    """A `ClusterIndex` on a list of all neighboring pairs, in both directions."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs

    def find_cores(self, rules: Sequence[DensityRule]) -> BoolArray:
        """Return a mask of the rows that satisfy all `rules`."""
        return np.logical_and.reduce([self.compute_deficit(rule.weight, rule.deficit) == 0 for rule in rules])

    def compute_deficit(self, weight: IntArray, deficit: IntArray) -> IntArray:
        """Return each row's `deficit` minus the `weight` of its neighbors, clamped at 0."""
        deficit = deficit.copy()
        subtract_weights(deficit, self._pairs.seed, weight[self._pairs.neighbor])
        return deficit

    def expand_clusters(self, core: BoolArray, *, borders: bool) -> Partition:
        """Link neighboring cores into clusters, and attach the border rows if `borders` is set."""
        seed, neighbor, _ = self._pairs.select(core[self._pairs.seed] & core[self._pairs.neighbor])
        links = sparse.coo_array(
            (np.ones(len(seed), np.bool_), (seed, neighbor)), shape=(len(core), len(core))
        )
        cluster = np.where(core, connected_components(links, directed=False)[1].astype(np.int64), -1)
        return Partition(core, self.attach_borders(core, cluster) if borders else cluster)

    def attach_borders(self, core: BoolArray, cluster: IntArray) -> IntArray:
        """Return `cluster` with each non-core row assigned to its nearest core's cluster, or -1 for noise."""
        nearest = select_nearest_pairs(
            self._pairs.select(~core[self._pairs.seed] & core[self._pairs.neighbor])
        )
        cluster = np.where(core, cluster, -1)
        cluster[nearest.seed] = cluster[nearest.neighbor]
        return cluster


class _PrecomputedReachabilityGraph(ReachabilityGraph):
    """A `ReachabilityGraph` on a list of pairs. Edges of infinite weight join the graph's components."""

    def __init__(self, pairs: Pairs, problem: Problem, tilt: float) -> None:
        count, self._min_points = len(problem.rows.ids), problem.density.min_points
        self.rows = np.arange(count)
        self.core_distances = core = _compute_core_distances(pairs, count, self._min_points)
        # OPTICS makes the same traversal with other weights, and needs no spanning tree.
        self._pairs = None if tilt else pairs
        if tilt:
            _, weight, parent = _traverse_graph(
                pairs,
                count,
                lambda row, neighbors, distances: (
                    np.maximum(np.maximum(distances, core[row]), core[neighbors]) + tilt * distances
                ),
                problem.threads,
            )
            self.edges = Edges(np.maximum(parent[1:], 0), self.rows[1:], weight[1:])

    def compute_cluster_order(self, coordinate_rank: IntArray, threads: ThreadPool) -> ClusterOrder:
        assert self._pairs is not None
        core = self.core_distances
        position, reachability, parent = _traverse_graph(
            self._pairs, len(core), lambda row, _, distances: np.maximum(distances, core[row]), threads
        )
        return ClusterOrder(position, reachability, np.where(parent < 0, -1, position[parent]))

    def find_new_row_edges(self, new: Any, threads: ThreadPool) -> Edges:
        """Return the edges of the new rows, given the matrix `new` of their distances to the graph's rows."""
        pairs = list_matrix_pairs(new, None)
        core = _compute_core_distances(pairs, new.shape[0], self._min_points)
        weight = np.maximum(np.maximum(pairs.distance, core[pairs.seed]), self.core_distances[pairs.neighbor])
        order = np.lexsort((pairs.distance, weight, pairs.seed))
        edges = Edges(pairs.seed, pairs.neighbor, weight).select(
            order[np.diff(pairs.seed[order], prepend=-1) != 0]
        )
        return edges.select(edges.weight < np.inf)


def _list_row_slices(pairs: Pairs, count: int) -> list[slice]:
    """Return the slice of `pairs` that each of `count` seeds has."""
    return [slice(*ends) for ends in pairwise(np.searchsorted(pairs.seed, np.arange(count + 1)).tolist())]


def _compute_core_distances(pairs: Pairs, count: int, min_points: int) -> FloatArray:
    """Return the distance within which each seed has `min_points` rows, itself included, or infinity."""
    if (rank := min_points - 2) < 0:
        return np.zeros(count)
    distances = (pairs.distance[row_slice] for row_slice in _list_row_slices(pairs, count))
    return np.array([np.partition(row, rank)[rank] if rank < len(row) else np.inf for row in distances])


def _traverse_graph(
    pairs: Pairs,
    count: int,
    compute_weights: Callable[[int, IntArray, FloatArray], FloatArray],
    threads: ThreadPool,
) -> tuple[IntArray, FloatArray, IntArray]:
    """Run Prim's algorithm. Return each row's position, the weight that reached it, and the row that did, or -1.

    The priority queue has two levels, the keys and each block's minimum, so that NumPy can update it in bulk.
    """
    block_size = math.isqrt(count) + 1
    keys = np.full(block_size**2, np.inf)
    keys[:count] = _UNREACHED
    blocks, row_slices = keys.reshape(block_size, -1), _list_row_slices(pairs, count)
    block_minimums = blocks.min(axis=1)
    position, weight, parent = np.full(count, -1), np.full(count, np.inf), np.full(count, -1)
    for step in range(count):
        threads.check_canceled()
        block = int(block_minimums.argmin())
        row = block * block_size + int(blocks[block].argmin())
        position[row], keys[row] = step, np.inf
        block_minimums[block] = blocks[block].min()
        neighbors = pairs.neighbor[row_slices[row]]
        weights = compute_weights(row, neighbors, pairs.distance[row_slices[row]])
        is_closer = (weights < keys[neighbors]) & (position[neighbors] < 0)
        neighbors, weights = neighbors[is_closer], weights[is_closer]
        keys[neighbors], weight[neighbors], parent[neighbors] = weights, weights, row
        np.minimum.at(block_minimums, neighbors // block_size, weights)
    return position, weight, parent
