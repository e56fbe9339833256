"""A clustering: a source, the options of a run and its labels, wherever those are kept.

Stored roles identify the rows that were clustered. Without them, the labeled rows suffice to recompute the cores,
since a core's whole neighborhood is labeled.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from dbscan_db.engine.advice import warn_about_origin, warn_about_result
from dbscan_db.engine.ids import (
    BORDER,
    CORE,
    NO_LABELS,
    NO_ROLE,
    NOISE,
    SKIPPED,
    Labels,
    assign_labels,
    locate_ids,
)
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem, compute_partition, find_clusters
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.progress import log
lazy from dbscan_db.clustering.records import read_previous_labels
lazy from dbscan_db.sources.base import Source, ValueRanker

AMBIGUOUS_ID = np.iinfo(np.int64).max
"""The sentinel id of a cluster that has merged or split since the labels were written."""


@dataclass(frozen=True)
class RunRecord:
    """What is known of the run that made a set of labels, before any row is read."""

    name: str
    """The labels' location, for messages."""
    request: Request
    """The options of the run, except for `unknown_options`."""
    names: Mapping[str, str]
    """Column names by content: labels, and optionally roles and measures."""
    is_recorded: bool = True
    """Whether the run itself recorded the options. Otherwise the caller gave them, and they are unverified."""
    unknown_options: Collection[str] = ()
    """The SQL options (`where`, `predicate`) that the run used and the caller did not repeat."""

    @property
    def has_roles(self) -> bool:
        """Whether the rows' roles are stored."""
        return "roles" in self.names

    @property
    def measures(self) -> list[str]:
        """The names of the columns of `Labels.measures`."""
        return [content for content in self.names if content not in ("labels", "roles")]

    @property
    def has_all_rows(self) -> bool:
        """Whether noise is distinguishable from rows outside the filter; if not, only labeled rows are read."""
        return self.has_roles or "where" not in self.unknown_options

    @property
    def recomputes_cores(self) -> bool:
        """Whether cores must be recomputed, to derive roles or to verify options that are not recorded."""
        if self.request.neighborhood.predicate:
            return True  # its text is not recorded, so only reclustering can verify it
        if not self.request.method.has_borders or self.request.clusters.no_borders:
            return False  # every labeled row is a core
        return not (self.has_roles and self.is_recorded)

    def require_neighborhood(self) -> None:
        """Raise InputError unless the recorded or the given options define the neighborhood."""
        options = self.request.neighborhood
        if "predicate" in self.unknown_options:
            self._raise_missing_option("predicate")
        if self.request.method.needs_eps and not (options.eps or options.intersects or options.predicate):
            raise InputError(
                f"{self.name} has no record of how its labels were made; "
                "give the options that cluster had, such as `eps` and `min_points`."
            )

    def require_all_rows(self) -> None:
        """Raise InputError if `where` is needed to identify the noise rows."""
        if not self.has_all_rows:
            self._raise_missing_option("where")

    def _raise_missing_option(self, option: str) -> NoReturn:
        raise InputError(
            f"{self.name} was made with a `{option}`, whose text is not recorded; give the same `{option}` again."
        )


@dataclass(frozen=True, kw_only=True)
class Clustering(RunRecord):
    """A source with its labels. The source has the clustered rows, as far as they are known."""

    source: Source
    read_labels: Callable[[], Labels]
    highest_id: int = 0
    """For labels that were just computed, the highest id that this run or a `previous` one issued."""

    @cached_property
    def labels(self) -> Labels:
        """The labels by row id, skipped rows included. A row that is absent has neither cluster nor role."""
        return self.read_labels()

    @property
    def role_counts(self) -> dict[str, int] | None:
        """The run's row count for each role, or None if it was not recorded."""
        return None

    @property
    def problem(self) -> Problem:
        """The problem on which cores are recomputed."""
        return self.source.problem

    @property
    def feature_moments(self) -> list[tuple[float, float]]:
        """The mean and standard deviation of each feature, by which `standardize` scaled it."""
        return self.source.feature_moments  # type: ignore[attr-defined]

    def build_group_rankers(self) -> list[ValueRanker]:
        """Return a function for each column of `group_by` that compares texts as that column does."""
        return [self.source.build_value_ranker(name) for name in self.source.group_names]

    def read_with(self, rows: Source) -> Labels:
        """Return `labels`. A database reads `rows`, which is `source` or derived from it, concurrently."""
        return self.labels

    def resolve_roles(self, ids: IntArray | None = None) -> Labels:
        """Return the labels of `ids`, by default the usable rows, deriving roles if none are stored.

        With stored roles, a row that was added after the run has NO_ROLE. So does a row that the run skipped,
        for example because it had no geometry yet.
        """
        if ids is None:
            self.read_with(self.source)
            ids = self.problem.rows.ids
        labels, cores = self.labels.reindex(ids), ids
        if self.recomputes_cores:
            row_ids, current = self._recompute_partition()
            cores = row_ids[current.core]
        if self.has_roles:
            return labels._replace(role=np.where(labels.role == SKIPPED, np.int8(NO_ROLE), labels.role))
        role = np.where(locate_ids(cores, ids)[1], np.int8(CORE), np.int8(BORDER))
        return labels._replace(role=np.where(labels.cluster > 0, role, np.int8(NOISE)))

    def find_current_cores(self) -> Labels:
        """Return the labeled rows that are cores at their current coordinates, with ids from `match_clusters`."""
        row_ids, current = self._recompute_partition()
        labels = self.labels.reindex(row_ids)
        is_core = current.core & (labels.cluster > 0)
        cores = labels.select(np.flatnonzero(is_core))
        return cores._replace(
            cluster=match_clusters(cores.cluster, current.cluster[is_core]),
            role=np.full_like(cores.role, CORE),
        )

    def check_clusters_match(self, stored: IntArray, recomputed: IntArray) -> None:
        """Compare the `stored` clusters with the `recomputed` ones.

        A mismatch raises InputError if the options are unverified, and otherwise logs that rows have changed.
        """
        if not _are_clusters_equal(stored[stored > 0], recomputed[stored > 0]):
            if not self.is_recorded or self.request.neighborhood.predicate:
                raise InputError(
                    f"These options do not give the clusters in {self.name}; "
                    "give the ones that cluster had, or run it again if rows have changed."
                )
            log.warning(
                f"Rows have changed since {self.name} was written, so its cores are those of the rows "
                "as they are now; run cluster again to bring the labels up to date."
            )

    def _recompute_partition(self) -> tuple[IntArray, Partition]:
        """Recluster the run's rows in their current state. Return their ids and their partition."""
        self.require_neighborhood()
        stored, problem, options = self.read_with(self.source), self.problem, self.request.clusters
        labels = stored.reindex(problem.rows.ids)
        # Exclude rows added since the run where possible, so that they cannot turn a border into a core.
        if self.has_roles:
            problem = problem.take(np.flatnonzero(np.isin(labels.role, (CORE, BORDER, NOISE))))
        elif options.min_cluster_size or options.no_borders or not self.request.uses_range_queries:
            self.require_all_rows()  # a core's neighbors may be unlabeled, or labels depend on more than neighbors
        else:
            problem = problem.take(np.flatnonzero(labels.cluster))
        partition = compute_partition(problem, self.request)
        self.check_clusters_match(stored.reindex(problem.rows.ids).cluster, partition.cluster)
        return problem.rows.ids, partition


def compute_clustering(source: Source, previous: Any = None) -> Clustering:
    """Cluster `source`, and warn about a result that is probably unintended.

    Clusters keep the ids of those that they overlap in `previous`, a labeled frame.
    """
    request, names = source.request, source.request.added_columns
    previous_labels, highest_id = (
        (NO_LABELS, 0) if previous is None else read_previous_labels(source, previous)
    )
    problem = source.problem
    labels, assignment = assign_labels(
        problem.rows, find_clusters(problem, request), request.measures, previous_labels, highest_id
    )
    clustered_count = int(np.count_nonzero(labels.cluster))
    warn_about_origin(request, source.neighborhood, problem.rows.axes, None)
    warn_about_result(request, len(assignment.ids), clustered_count, len(problem.rows.ids) - clustered_count)
    return Clustering(
        source.name,
        request,
        names,
        source=source,
        read_labels=lambda: labels,
        highest_id=assignment.highest_id,
    )


def match_clusters(stored: IntArray, current: IntArray) -> IntArray:
    """Return, for each row, the stored id of its `current` cluster, in which -1 is noise.

    That is 0 for noise and for a cluster with no labeled row, and AMBIGUOUS_ID unless the two match one to one.
    """
    is_matched = (stored > 0) & (current >= 0)
    stored_ids, clusters = stored[is_matched], current[is_matched]
    id_by_cluster = np.zeros(current.max(initial=0) + 2, np.int64)  # index -1 is noise
    id_by_cluster[clusters] = stored_ids
    is_merged = id_by_cluster[clusters] != stored_ids
    ids, cluster_counts = np.unique(id_by_cluster[id_by_cluster > 0], return_counts=True)
    id_by_cluster[np.isin(id_by_cluster, np.r_[ids[cluster_counts > 1], stored_ids[is_merged]])] = (
        AMBIGUOUS_ID
    )
    id_by_cluster[clusters[is_merged]] = AMBIGUOUS_ID
    return id_by_cluster[current]


def _are_clusters_equal(old: IntArray, new: IntArray) -> bool:
    """Return whether `old` and `new` partition the rows identically, with no noise in `new`."""
    if not len(old) or new.min() < 0:
        return not len(old)
    old_by_new = np.empty(new.max() + 1, np.int64)
    old_by_new[new] = old
    old_ids = old_by_new[np.flatnonzero(np.bincount(new))]
    return np.array_equal(old_by_new[new], old) and len(np.unique(old_ids)) == len(old_ids)
