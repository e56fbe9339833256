"""Incremental DBSCAN, which relabels the rows around changes with as few range queries as possible.

Only a neighbor of a changed row can be promoted or demoted. Clusters merge where a new core touches them,
which their old labels show without a search. A cluster can split only where it lost cores (a "hole"): the
cores around the hole are expanded until they connect again, or until all groups but one are exhausted.
So a large cluster is never traversed for a change that leaves it connected. This module does no database I/O.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dbscan_db.engine.density import DensityRule, subtract_weights
from dbscan_db.engine.ids import CORE, NO_ROLE, NOISE, sort_unique
from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.partition import Pairs, Partition, select_nearest_pairs

MIN_CORES_FOR_RECOUNT = 64  # with this many, cores that lost a neighbor are first recounted in memory


class RowStates(NamedTuple):
    """Rows with the label and role that the last run gave them.

    A changed row comes as it is now, with label 0 and NO_ROLE, and once more for each earlier version in the log.
    Those old rows have ids below zero, and carry its label and role.
    """

    ids: IntArray
    label: IntArray
    role: IntArray
    weights: FloatArray

    def select(self, selected: BoolArray | IntArray) -> RowStates:
        """Return the `selected` rows, given as a mask or as indices."""
        return RowStates._make(values[selected] for values in self)

    def concatenate(self, other: RowStates) -> RowStates:
        """Return these rows followed by `other`."""
        return RowStates._make(map(np.concatenate, zip(self, other, strict=True)))


class NeighborhoodReader(Protocol):
    """The queries that a repair needs from the database."""

    def build_density_rules(self, weights: FloatArray) -> Sequence[DensityRule]:
        """Build the density rules for `weights`, of shape (rows, weight columns)."""

    def query_range(self, seeds: IntArray) -> tuple[IntArray, RowStates]:
        """Return the seed id and the neighbor's state for each pair."""

    def query_distances(self, seeds: IntArray) -> Pairs:
        """Return the same pairs as ids, with their distances, in the order of the neighbors' keys."""

    def cluster_subset(self, ids: IntArray) -> Partition | None:
        """Cluster only the rows with the sorted `ids`, or return None if there is no fast way to."""


class RepairResult(NamedTuple):
    """The outcome of a repair. The new cluster numbers are arbitrary, and -1 is noise."""

    rows: RowStates
    """The rows that were reviewed individually."""
    core: BoolArray
    cluster: IntArray
    labels: IntArray
    """The labels of the earlier clusters that the repair reached."""
    successors: IntArray
    """For each of those, the new cluster of its rows that were not reviewed individually."""


class Repair:
    """One repair's working state: the rows seen so far, their core flags, and their neighbor pairs as indices."""

    def __init__(self, neighborhoods: NeighborhoodReader, *, borders: bool, minimum_size: bool) -> None:
        """With `minimum_size`, rows labeled noise may be cores of clusters below `min_cluster_size`."""
        self._neighborhoods, self._borders, self._minimum_size = neighborhoods, borders, minimum_size

    def relabel_rows(
        self, changed: RowStates, old_rows: RowStates, old_neighbors: tuple[IntArray, RowStates]
    ) -> RepairResult:
        """Query outward from the `changed` rows until every affected label is determined.

        `old_neighbors` pairs each of `old_rows` with its neighbors, among both the current rows and `old_rows`.
        """
        self.rows = changed.concatenate(old_rows)
        count = len(self.rows.ids)
        self.core, self.queried = np.zeros(count, np.bool_), self.rows.ids < 0
        self.seed = self.neighbor = np.empty(0, np.int64)
        self._links = [(self.seed, self.neighbor)]
        self._add_pairs(*old_neighbors)
        self._query_neighbors(self.rows.role == NO_ROLE)
        self._recount_cores(self._flag_neighbors(self.rows.ids < 0) & self.core & ~self.queried)

        reviewed = np.empty(0, np.int64)  # rows other than old cores, whose label is recomputed
        while True:
            group, closed = self._link_cores()
            was_core, lost_neighbor = self.rows.role == CORE, self._flag_neighbors(self.rows.ids < 0)
            sources = (self.rows.role == NO_ROLE) | (self.rows.ids < 0) | (self.core != was_core) | closed
            # Noise that lost a neighbor may have been a core, with borders that now go elsewhere.
            if self._minimum_size:
                sources |= lost_neighbor & (self.rows.role == NOISE)
            review = ((self._flag_neighbors(sources) & ~was_core) | sources) & (self.rows.ids > 0)
            review[reviewed] = True
            reviewed = np.flatnonzero(review)
            to_query = review & ~self.queried
            if self._minimum_size:
                to_query |= (
                    self._flag_neighbors(review & ~self.core) & (self.rows.role == NOISE) & ~self.queried
                )
            to_query |= self._find_frontier(group, closed)
            if not to_query.any():
                return self._build_result(group, closed, review)
            self._query_neighbors(to_query)

    def _add_pairs(self, seeds: IntArray, neighbors: RowStates) -> None:
        """Record the pairs of `seeds` and `neighbors`, and append the rows that are new."""
        ids, first = np.unique(neighbors.ids, return_index=True)
        new = neighbors.select(first[~np.isin(ids, self.rows.ids)])
        self.rows = self.rows.concatenate(new)
        self.core = np.r_[self.core, new.role == CORE]
        self.queried = np.r_[self.queried, np.zeros(len(new.ids), np.bool_)]
        self.seed = np.r_[self.seed, self._locate_rows(seeds)]
        self.neighbor = np.r_[self.neighbor, self._locate_rows(neighbors.ids)]

    def _locate_rows(self, ids: IntArray) -> IntArray:
        """Return the index in `self.rows` of each of `ids`."""
        order = np.argsort(self.rows.ids, kind="stable")
        return order[np.searchsorted(self.rows.ids[order], ids)]

    def _flag_neighbors(self, selected: BoolArray) -> BoolArray:
        """Return a mask of the neighbors of those `selected` rows that have been queried."""
        is_neighbor = np.zeros(len(selected), np.bool_)
        is_neighbor[self.neighbor[selected[self.seed]]] = True
        return is_neighbor

    def _query_neighbors(self, selected: BoolArray) -> None:
        """Run the range query for the `selected` rows, which determines their core flags."""
        indices, start = np.flatnonzero(selected), len(self.seed)
        if not len(indices):
            return
        self._add_pairs(*self._neighborhoods.query_range(self.rows.ids[indices]))
        self.queried[indices] = self.core[indices] = True
        for rule in self._neighborhoods.build_density_rules(self.rows.weights):
            deficit = rule.deficit
            subtract_weights(deficit, self.seed[start:], rule.weight[self.neighbor[start:]])
            self.core[indices] &= deficit[indices] == 0

    def _recount_cores(self, uncertain: BoolArray) -> None:
        """Recheck the `uncertain` cores, which lost a neighbor. Cores and links in a subset also hold for all rows."""
        indices = np.flatnonzero(self.rows.ids > 0)
        indices = indices[self._flag_neighbors(self.rows.ids < 0)[indices]]
        indices = indices[np.argsort(self.rows.ids[indices])]
        if uncertain.sum() >= MIN_CORES_FOR_RECOUNT and (
            partition := self._neighborhoods.cluster_subset(self.rows.ids[indices])
        ):
            confirmed, cluster = indices[partition.core], partition.cluster[partition.core]
            representative = np.empty(len(indices), np.int64)
            representative[cluster] = confirmed
            self._links.append((confirmed, representative[cluster]))
            uncertain[confirmed] = False
        self._query_neighbors(uncertain)

    def _link_cores(self) -> tuple[IntArray, BoolArray]:
        """Return each row's set of linked cores, and a mask of the cores whose set is fully expanded."""
        group = np.arange(len(self.core))
        for first, second in [(self.seed, self.neighbor), *self._links]:
            both = self.core[first] & self.core[second]
            disjoint_set.union_pairs(group, first[both], second[both])
        disjoint_set.compress_paths(group)
        growing = np.zeros(len(group), np.bool_)
        growing[group[~self.queried]] = True
        return group, self.core & ~growing[group]

    def _find_frontier(self, group: IntArray, closed: BoolArray) -> BoolArray:
        """Return a mask of the cores to expand next, to decide whether the groups around a hole are connected."""
        was_core, label = self.rows.role == CORE, self.rows.label
        lost, seed, neighbor = was_core & ~self.core, self.seed, self.neighbor
        old = lost[seed] & was_core[neighbor] & (label[seed] == label[neighbor])
        seed, neighbor = seed[old], neighbor[old]
        # A hole is a connected set of lost cores. A detached group counts as part of it, since
        # the cores on either side of that group may be disconnected too.
        inside, hole = lost[neighbor] | closed[neighbor], np.arange(len(group))
        disjoint_set.union_pairs(hole, seed[inside], group[neighbor[inside]])
        disjoint_set.compress_paths(hole)
        holes, groups = np.divmod(
            sort_unique(hole[seed[~inside]] * len(group) + group[neighbor[~inside]]), len(group) or 1
        )
        # The largest group of a hole is not expanded if it is over twice the next, so that
        # the cost is that of the smaller side.
        sizes = np.bincount(group, minlength=len(group))[groups]
        order = np.lexsort((sizes, holes))
        holes, groups, sizes = holes[order], groups[order], sizes[order]
        smaller = np.flatnonzero(holes[:-1] == holes[1:])
        comparable = smaller[sizes[smaller + 1] <= 2 * sizes[smaller]] + 1
        return np.isin(group, groups[np.r_[smaller, comparable]]) & ~self.queried

    def _build_result(self, group: IntArray, closed: BoolArray, review: BoolArray) -> RepairResult:
        """Merge the groups with their previous clusters, and assign each reviewed border to its nearest core."""
        rows, count = self.rows, len(group)
        labels = sort_unique(rows.label[rows.label > 0])
        attached = np.flatnonzero(self.core & ~closed & (rows.role == CORE))
        parent = np.r_[group, count + np.arange(len(labels))]
        disjoint_set.union_pairs(parent, attached, count + np.searchsorted(labels, rows.label[attached]))
        disjoint_set.compress_paths(parent)
        cluster = np.where(self.core, parent[:count], -1)
        if self._borders:
            is_candidate = (review & ~self.core)[self.seed] & self.core[self.neighbor]
            border, candidate_cluster = self.seed[is_candidate], cluster[self.neighbor[is_candidate]]
            cluster[border] = candidate_cluster
            if len(contested := sort_unique(border[cluster[border] != candidate_cluster])):
                pairs = self._neighborhoods.query_distances(rows.ids[contested])
                border, neighbor = self._locate_rows(pairs.seed), self._locate_rows(pairs.neighbor)
                by_key = Pairs(border, np.arange(len(neighbor)), pairs.distance)
                selected = select_nearest_pairs(by_key.select(self.core[neighbor]))
                cluster[selected.seed] = cluster[neighbor[selected.neighbor]]
        return RepairResult(rows.select(review), self.core[review], cluster[review], labels, parent[count:])
