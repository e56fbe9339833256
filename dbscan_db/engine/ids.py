"""Conversion of a partition to labels, with cluster ids that are stable across reruns."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.partition import Partition
from dbscan_db.result import Events

ROLES = ("core", "border", "noise", "skipped")
NO_ROLE, CORE, BORDER, NOISE, SKIPPED = range(5)


class Labels(NamedTuple):
    """Arrays by row, in key order. NULL is 0 in `cluster` and `role`, and NaN in `measures`."""

    ids: IntArray
    cluster: IntArray
    role: NDArray[np.int8]
    measures: FloatArray
    """A column for each measure that the output takes; none for plain DBSCAN."""

    def select(self, indices: IntArray | slice) -> Labels:
        """Return the labels at `indices`."""
        return Labels(self.ids[indices], self.cluster[indices], self.role[indices], self.measures[indices])

    def add_unclustered(self, ids: IntArray, role: int) -> Labels:
        """Return the labels with `ids` inserted, each with `role` and no cluster."""
        if not len(ids):
            return self
        ids = np.sort(ids)
        indices = np.searchsorted(self.ids, ids)
        return Labels(
            np.insert(self.ids, indices, ids),
            np.insert(self.cluster, indices, 0),
            np.insert(self.role, indices, role),
            np.insert(self.measures, indices, np.nan, axis=0),
        )

    def reindex(self, ids: IntArray) -> Labels:
        """Return the labels of `ids`, with NULL for ids that are absent."""
        if np.array_equal(ids, self.ids):
            return self
        count, width = len(ids), self.measures.shape[1]
        labels = Labels(
            ids, np.zeros(count, np.int64), np.zeros(count, np.int8), np.full((count, width), np.nan)
        )
        indices, is_present = locate_ids(ids, self.ids)
        present = self if is_present.all() else self.select(np.flatnonzero(is_present))
        target_indices = indices[is_present]
        labels.cluster[target_indices], labels.role[target_indices], labels.measures[target_indices] = (
            present.cluster,
            present.role,
            present.measures,
        )
        return labels


_EMPTY_INTS = np.empty(0, np.int64)
NO_LABELS = Labels(_EMPTY_INTS, _EMPTY_INTS, np.empty(0, np.int8), np.empty((0, 0)))


class Overlaps(NamedTuple):
    """The number of rows that each previous cluster id shares with each new cluster."""

    old: IntArray
    new: IntArray
    row_counts: IntArray


class IdAssignment(NamedTuple):
    """The ids of the new clusters, the highest id ever issued, and the resulting events."""

    ids: IntArray
    """The id of each new cluster."""
    highest_id: int
    events: Events


def count_roles(role: NDArray[np.int8]) -> list[int]:
    """Return the number of rows with each of `ROLES`."""
    return np.bincount(role, minlength=len(ROLES) + 1)[1:].tolist()


def locate_ids(sorted_ids: IntArray, query_ids: IntArray) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return the index of each of `query_ids` in the distinct `sorted_ids`, and whether it is present."""
    if len(sorted_ids) and int(sorted_ids[-1]) - int(sorted_ids[0]) == len(sorted_ids) - 1:  # no gaps
        return query_ids - sorted_ids[0], (query_ids >= sorted_ids[0]) & (query_ids <= sorted_ids[-1])
    indices = np.searchsorted(sorted_ids, query_ids)
    return indices, sorted_ids.take(indices, mode="clip") == query_ids if len(sorted_ids) else indices < 0


def assign_labels(
    rows: Dataset,
    partition: Partition,
    measures: Sequence[str],
    previous: Labels = NO_LABELS,
    highest: int = 0,
) -> tuple[Labels, IdAssignment]:
    """Label `rows`, skipped ones included, reusing the ids of overlapping clusters in `previous`.

    The clusters of `partition` must be numbered as by `renumber_clusters`.
    """
    ids, cluster, count = rows.ids, partition.cluster, int(partition.cluster.max(initial=-1)) + 1
    overlaps = count_overlaps(
        previous.reindex(ids).cluster if len(previous.ids) else _EMPTY_INTS, cluster, count
    )
    assignment = assign_ids(overlaps, count, sort_unique(previous.cluster[previous.cluster > 0]), highest)
    role = np.where(cluster < 0, np.int8(NOISE), np.int8(BORDER) - partition.core.view(np.int8))
    values = np.array([partition.measures[name] for name in measures], np.float64).reshape(
        len(measures), len(ids)
    )
    labels = Labels(ids, np.append(assignment.ids, 0)[cluster], role, values.T)
    return labels.add_unclustered(rows.skipped, SKIPPED), assignment


def rank_clusters(
    clusters: IntArray, count: int, sizes: np.ndarray | None, min_size: int | None
) -> tuple[IntArray, int]:
    """Rank clusters 0, 1, 2 by their smallest core key, given the cluster of each core in key order.

    Return each cluster's number, which is -1 below `min_size` and for cluster -1, and the count retained.
    """
    first = np.full(count + 1, len(clusters))
    np.minimum.at(first, clusters, np.arange(len(clusters)))
    retained = np.flatnonzero(first < len(clusters))
    if sizes is not None and min_size:
        retained = retained[sizes[retained] >= min_size]
    rank = np.full(count + 1, -1)
    rank[retained[np.argsort(first[retained])]] = np.arange(len(retained))
    return rank, len(retained)


def renumber_clusters(partition: Partition, min_size: int | None) -> IntArray:
    """Return each row's cluster as 0, 1, 2 by smallest core key, or -1 for noise and below `min_size`."""
    sizes = np.bincount(partition.cluster[partition.cluster >= 0]) if min_size else None
    rank, _ = rank_clusters(
        partition.cluster[np.flatnonzero(partition.core)], len(partition.core), sizes, min_size
    )
    return rank[partition.cluster]


def sort_unique(values: IntArray) -> IntArray:
    """Return the distinct `values` in ascending order."""
    sorted_ids = np.sort(values)
    return sorted_ids[np.r_[True, sorted_ids[1:] != sorted_ids[:-1]][: len(sorted_ids)]]


def count_overlaps(old: IntArray, new: IntArray, count: int, weights: IntArray | None = None) -> Overlaps:
    """Count the rows per pair of `old` id and `new` cluster. An entry stands for `weights` rows, if given."""
    clustered_in_both = np.flatnonzero((old > 0) & (new >= 0)) if len(old) else _EMPTY_INTS
    old, new, unique_old_ids = old[clustered_in_both], new[clustered_in_both], None
    if len(old) and int(old.max()) * count >= 2**62:
        unique_old_ids, old = np.unique(old, return_inverse=True)
    pairs, rows = np.unique(old * count + new, return_counts=True)
    if weights is not None:
        rows = np.bincount(np.searchsorted(pairs, old * count + new), weights[clustered_in_both]).astype(
            np.int64
        )
    old, new = np.divmod(pairs, max(count, 1))
    return Overlaps(old if unique_old_ids is None else unique_old_ids[old], new, rows)


def assign_ids(overlaps: Overlaps, count: int, previous_ids: IntArray, highest: int) -> IdAssignment:
    """Give each old id to at most one new cluster, largest overlap first, and unused ids to the rest.

    The `count` new clusters are numbered by smallest core key. `previous_ids` lists the ids in use before.
    """
    order = np.lexsort((overlaps.new, overlaps.old, -overlaps.row_counts))
    pairs = list(zip(overlaps.old[order].tolist(), overlaps.new[order].tolist(), strict=True))
    inherited: dict[int, int] = {}
    used: set[int] = set()
    for old, new in pairs:
        if old not in used and new not in inherited:
            inherited[new] = old
            used.add(old)

    ids = np.zeros(count, np.int64)
    ids[list(inherited)] = list(inherited.values())
    unmatched = np.flatnonzero(ids == 0)
    highest = max(highest, int(previous_ids.max(initial=0)))
    ids[unmatched] = np.arange(len(unmatched)) + highest + 1

    merged, split = defaultdict(list), defaultdict(list)
    for old, new in pairs:
        if old not in used:
            merged[int(ids[new])].append(old)
            used.add(old)
        if new not in inherited:
            split[old].append(int(ids[new]))
            inherited[new] = old
    born, gone = np.delete(ids, overlaps.new), previous_ids[~np.isin(previous_ids, overlaps.old)]
    return IdAssignment(
        ids, highest + len(unmatched), Events(born.tolist(), dict(merged), dict(split), gone.tolist())
    )


def replace_ids(values: IntArray, old_ids: IntArray, new_ids: IntArray) -> IntArray:
    """Replace each of `values`, which is 0 or one of `old_ids`, with the entry of `new_ids` at the same index."""
    old_ids, new_ids = np.r_[0, old_ids], np.r_[0, new_ids]
    order = np.argsort(old_ids)
    return new_ids[order][locate_ids(old_ids[order], values)[0]]


def diff_labels(labels: Labels, previous: Labels, *, roles: bool) -> Labels:
    """Return the rows to write: changed labels, and NULLs for rows that only `previous` has."""
    if len(previous.ids) == 0 and roles:
        return labels
    before = previous.reindex(labels.ids)
    differs = labels.cluster != before.cluster
    if roles:
        differs |= labels.role != before.role
    for new, old in zip(labels.measures.T, before.measures.T, strict=True):
        differs |= (new != old) & ~(np.isnan(new) & np.isnan(old))
    removed_ids = (
        previous.ids[:0] if before is previous else previous.ids[~locate_ids(labels.ids, previous.ids)[1]]
    )
    return labels.select(np.flatnonzero(differs)).add_unclustered(removed_ids, NO_ROLE)
