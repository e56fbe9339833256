"""The result of a clustering method, and the neighbor pairs from which it is computed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dbscan_db.engine.density import DensityRule
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray


class Partition(NamedTuple):
    """Core flags and cluster numbers by row. Rows are in key order, so a smaller index has a smaller key."""

    core: BoolArray
    cluster: IntArray
    """A number below the row count that the rows of one cluster share, or -1 for noise."""
    measures: Mapping[str, FloatArray] = {}


class Pairs(NamedTuple):
    """Pairs of different rows that are neighbors."""

    seed: IntArray
    neighbor: IntArray
    distance: FloatArray
    """All 0 unless `distances` was requested."""

    def select(self, selection: BoolArray | IntArray) -> Pairs:
        """Return the pairs at `selection`, a mask or an array of indices."""
        return Pairs(self.seed[selection], self.neighbor[selection], self.distance[selection])


class PairVerifier(Protocol):
    """A function that decides uncertain pairs exactly."""

    def __call__(self, seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
        """Return the pairs (`seed[k]`, `neighbor[k]`) that are neighbors."""


class ClusterIndex(Protocol):
    """A neighborhood's in-memory index, which runs the phases of DBSCAN on arrays in key order."""

    def find_cores(self, rules: Sequence[DensityRule]) -> BoolArray:
        """Return a mask of the rows that satisfy all `rules`."""

    def compute_deficit(self, weight: IntArray, deficit: IntArray) -> IntArray:
        """Return each row's `deficit` minus the `weight` of its neighbors, clamped at 0."""

    def expand_clusters(self, core: BoolArray, *, borders: bool) -> Partition:
        """Link neighboring cores into clusters, and attach the border rows if `borders` is set."""

    def attach_borders(self, core: BoolArray, cluster: IntArray) -> IntArray:
        """Return `cluster` with each non-core row assigned to its nearest core's cluster, or -1 for noise."""


def concatenate_pairs(parts: Sequence[Pairs]) -> Pairs:
    """Concatenate a non-empty sequence of `Pairs`."""
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def select_nearest_pairs(pairs: Pairs) -> Pairs:
    """Return each seed's nearest neighbor, with ties going to the smallest key, as a border selects its core."""
    order = np.lexsort((pairs.neighbor, pairs.distance, pairs.seed))
    return pairs.select(order[np.diff(pairs.seed[order], prepend=-1) != 0])
