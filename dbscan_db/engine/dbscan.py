"""The paper's loop (Ester, Kriegel, Sander and Xu, 1996), on an index that answers range queries.

    1  for each row p that is unclassified:
    2      seeds = {p}
    3      while there are seeds:
    4          take a seed s, and ask the range query for N, the rows within eps of s
    5          if N holds fewer than MinPts rows, s is noise, or a border if a core reaches it
    6          otherwise s is a core: the cores in N are in its cluster,
    7              and the unclassified rows in N become seeds

The numbers stand beside the code below, which differs in two ways. A range query carries many seeds, so all
clusters grow at once, and two that meet at a pair of cores are joined in a disjoint set. And a border goes to
its nearest core, not the first to reach it, so that the order of the rows does not matter. GDBSCAN's "dense"
is a list of rules, of which MinPts is the usual one.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from dbscan_db.engine.density import DensityRule, subtract_weights
from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.jit import BoolArray, IntArray, ThreadPool, jit_no_alloc
from dbscan_db.engine.partition import Pairs, Partition, select_nearest_pairs
from dbscan_db.progress import track_step

MAX_PAIRS_PER_QUERY = 1_000_000  # a query with a single seed may exceed it
MAX_SEEDS_PER_QUERY = 10_000

_UNCLASSIFIED, _QUEUED, _NOISE, _CORE = range(4)
_NONE, _SEVERAL = -1, -2


class RangeQuery(Protocol):
    """A function that finds the neighbors of seeds."""

    def __call__(self, seeds: IntArray, limit: int | None, *, distances: bool = False) -> Pairs | None:
        """Return every neighbor of every seed, or None if there are more than `limit` pairs."""


class RangeIndex(Protocol):
    """An index that answers range queries."""

    def get_spatial_order(self) -> IntArray:
        """Return all row indices with nearby rows adjacent, so that a batch of seeds reads few pages."""

    def query_range(self, seeds: IntArray, limit: int | None, *, distances: bool = False) -> Pairs | None:
        """Return the rows within eps of each seed, or None if there are more than `limit` pairs."""


def expand_clusters(
    index: RangeIndex, min_pts: Sequence[DensityRule], threads: ThreadPool, *, borders: bool
) -> Partition:
    """Run DBSCAN with range queries on `index`. Without `borders`, every non-core row is noise."""
    order, batches = index.get_spatial_order(), RangeQueryBatcher(index.query_range, threads)
    count = len(order)
    state = np.full(count, _UNCLASSIFIED, np.int8)
    parent, reached_by = np.arange(count), np.full(count, _NONE)
    deficits = [rule.deficit for rule in min_pts]
    seeds, started = order[:0], 0

    with track_step("Expanding clusters", count) as advance:
        while len(seeds) or started < count:  # 3
            rows = order[started : started + max(batches.size - len(seeds), 0)]  # 1, to fill the batch
            started += len(rows)
            seeds = np.concatenate([seeds, rows[state[rows] == _UNCLASSIFIED]])  # 2
            state[rows] = np.maximum(state[rows], _QUEUED)
            batch, seeds = np.split(seeds, [batches.size])

            for queried, within_eps in batches.query_neighbors(batch):  # 4
                for deficit, rule in zip(deficits, min_pts, strict=True):
                    subtract_weights(deficit, within_eps.seed, rule.weight[within_eps.neighbor])
                dense = np.logical_and.reduce([deficit[queried] == 0 for deficit in deficits])
                state[queried] = np.where(dense, _CORE, _NOISE)  # 5

                reached = np.empty(len(within_eps.seed), np.int64)
                reached_count = _process_pairs(
                    state, parent, reached_by, within_eps.seed, within_eps.neighbor, reached
                )  # 6
                seeds = np.concatenate([seeds, reached[:reached_count]])  # 7
                advance(len(queried))

    disjoint_set.compress_paths(parent)
    core = state == _CORE
    if borders:
        _resolve_contested_borders(reached_by, core, order[reached_by[order] == _SEVERAL], batches)
    core_index = np.where(core, parent, reached_by if borders else _NONE)
    return Partition(core, np.where(core_index >= 0, parent[core_index], -1))


@jit_no_alloc
def _process_pairs(
    state: IntArray,
    parent: IntArray,
    reached_by: IntArray,
    seeds: IntArray,
    neighbors: IntArray,
    reached: IntArray,
) -> int:
    """Link cores and record borders, for each pair whose rows are both classified.

    Write the unclassified neighbors of cores to `reached` and return their count. `state`, `parent` and
    `reached_by` have an entry per row, and the other arrays an entry per pair.
    """
    reached_count = 0
    for k in range(len(seeds)):
        p, q = seeds[k], neighbors[k]
        if state[p] == _CORE and state[q] == _UNCLASSIFIED:
            state[q], reached[reached_count] = _QUEUED, q
            reached_count += 1
        elif state[p] == _CORE and state[q] == _CORE:
            disjoint_set.union_sets(parent, p, q)
        elif state[p] >= _NOISE and state[q] >= _NOISE and state[p] != state[q]:
            core, border = (p, q) if state[p] == _CORE else (q, p)
            other = reached_by[border]
            if other == _NONE:
                reached_by[border] = core
            elif other >= 0 and disjoint_set.find_root(parent, other) != disjoint_set.find_root(parent, core):
                reached_by[border] = _SEVERAL
    return reached_count


def _resolve_contested_borders(
    reached_by: IntArray, core: BoolArray, contested: IntArray, batches: RangeQueryBatcher
) -> None:
    """Set `reached_by` to the nearest core for the `contested` borders, the only rows that need distances."""
    reached_by[contested] = _NONE
    for _, neighbors in batches.query_neighbors(contested, distances=True):
        best = select_nearest_pairs(neighbors.select(core[neighbors.neighbor]))
        reached_by[best.seed] = best.neighbor


class RangeQueryBatcher:
    """Concurrent range queries, sized adaptively so that results are large but bounded."""

    def __init__(self, range_query: RangeQuery, threads: ThreadPool) -> None:
        self._range_query, self._threads = range_query, threads
        self._seeds_per_query = 256

    @property
    def size(self) -> int:
        """The number of seeds in the next round of queries, over all threads."""
        return self._seeds_per_query * self._threads.count

    def query_neighbors(
        self, seeds: IntArray, *, distances: bool = False
    ) -> Iterator[tuple[IntArray, Pairs]]:
        """Yield batches of `seeds` with their neighbors. A batch with too many pairs is retried in parts."""

        def query_batch(batch: IntArray) -> Pairs | None:
            return self._range_query(
                batch, MAX_PAIRS_PER_QUERY if len(batch) > 1 else None, distances=distances
            )

        while len(seeds):
            current_seeds, seeds = np.split(seeds, [self.size])
            batches = np.array_split(current_seeds, min(self._threads.count, len(current_seeds)))
            max_pair_count = 1
            for batch, pairs in zip(batches, self._threads.map(query_batch, batches), strict=True):
                if pairs is None:
                    seeds, max_pair_count = np.concatenate([batch, seeds]), 2 * MAX_PAIRS_PER_QUERY
                else:
                    max_pair_count = max(max_pair_count, len(pairs.seed))
                    yield batch, pairs
            target = len(batches[0]) * MAX_PAIRS_PER_QUERY // (3 * max_pair_count)
            self._seeds_per_query = max(1, min(target, 4 * self._seeds_per_query, MAX_SEEDS_PER_QUERY))
