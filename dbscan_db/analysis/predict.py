"""Labeling of new rows by an existing clustering, which is not modified."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dbscan_db.clustering.base import AMBIGUOUS_ID, Clustering, RunRecord, match_clusters
from dbscan_db.engine.dataset import Dataset, concatenate_datasets
from dbscan_db.engine.ids import BORDER, CORE, NO_ROLE, NOISE, SKIPPED, Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.nearest import assign_to_nearest_cores
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.result import Result
lazy from dbscan_db.clustering.new_rows import NewRows


@dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The result for the new rows, of which none is a core."""

    clustering: str
    labeled: int


def check_predictable(record: RunRecord, *, trust_roles: bool) -> None:
    """Raise InputError unless the clustering of `record` can label new rows."""
    request = record.request
    if not (request.uses_range_queries or request.method.supports_predict):
        origin = (
            "with `max_width`, so its" if request.clusters.max_width else f"by {request.method.name}, whose"
        )
        raise InputError(
            f"{record.name} was made {origin} clusters have no single eps to assign new rows by; "
            "cluster both tables together, or use plain dbscan or hdbscan."
        )
    record.require_neighborhood()
    if trust_roles and (record.recomputes_cores or request.method.supports_predict):
        raise InputError(
            "`trust_roles` needs plain dbscan labels with stored roles, their metadata and no `predicate`, "
            f"unlike {record.name}; drop `trust_roles`."
        )
    if request.method.supports_predict:
        record.require_all_rows()


class Predictor:
    """Labels new rows by the cores of a clustering.

    The cores are recomputed from the current rows, unless `trust_roles` selects the stored ones.
    """

    def __init__(self, clustering: Clustering, *, trust_roles: bool = False) -> None:
        check_predictable(clustering, trust_roles=trust_roles)
        self._clustering, self._trust_roles = clustering, trust_roles
        self._labels: Labels | None = None

    def read_labels(self) -> Labels:
        """Return the labels of the clustering's usable rows. They are read once, and then it may be closed."""
        clustering = self._clustering
        if self._labels is None and (self._trust_roles or clustering.request.method.supports_predict):
            self._labels = clustering.resolve_roles()
        elif self._labels is None:
            self._labels = clustering.find_current_cores().reindex(clustering.problem.rows.ids)
        return self._labels

    def predict_labels(self, new: NewRows) -> tuple[Labels, str]:
        """Return the labels of `new`, skipped rows included, and the name of the strategy used.

        Raise InputError if a row would join a cluster that has merged or split since the run.
        """
        cluster, strategy = self._find_clusters(new)
        if row_count := np.count_nonzero(cluster == AMBIGUOUS_ID):
            raise InputError(
                f"Rows have changed since {self._clustering.name} was written, and {row_count:,} of the new rows "
                "would join a cluster that has merged or split since; run cluster again, and then predict."
            )
        role = np.where(cluster > 0, np.int8(BORDER), np.int8(NOISE))
        labels = Labels(new.dataset.ids, cluster, role, np.empty((len(cluster), 0)))
        return labels.add_unclustered(new.dataset.skipped, SKIPPED), strategy

    def _find_clusters(self, new: NewRows) -> tuple[IntArray, str]:
        if self._trust_roles and (cluster := new.query_stored_cores()) is not None:
            return cluster, "index"
        clustering, labels = self._clustering, self.read_labels()
        request, method = clustering.request, clustering.request.method
        if not (labels.cluster[labels.role == CORE].any() and len(new.dataset.ids)):
            return np.zeros(len(new.dataset.ids), np.int64), new.strategy
        indices = _select_reference_rows(request, labels)
        if (cluster := new.query_cores(labels.select(indices))) is not None:
            return cluster, "index"
        problem, rows = new.align_with(indices)
        cluster = assign_new_rows(
            problem, request, labels.select(indices), rows, clustering.check_clusters_match
        )
        return cluster, method.name if method.supports_predict else new.strategy


def assign_new_rows(
    problem: Problem,
    request: Request,
    labels: Labels,
    new: Dataset,
    check_clusters: Callable[[IntArray, IntArray], None] | None = None,
) -> IntArray:
    """Return the cluster that each row of `new` joins, or 0. `labels` are those of `problem.rows`.

    A method with its own rule reclusters the rows, and passes the stored and the new clusters to `check_clusters`.
    """
    indices = _select_reference_rows(request, labels)
    if not (len(indices) and len(new.ids)):
        return np.zeros(len(new.ids), np.int64)
    problem, cluster = problem.take(indices), labels.cluster[indices]
    if request.method.supports_predict:
        partition, joined_rows = request.method.predict(problem, request, new)
        if check_clusters:
            check_clusters(cluster, partition.cluster)
        return np.append(match_clusters(cluster, partition.cluster), 0)[joined_rows]
    rows = concatenate_datasets(*(part._replace(weights=[], group_names=()) for part in (problem.rows, new)))
    return assign_to_nearest_cores(
        replace(problem, rows=rows._replace(ids=np.arange(len(rows.ids)))), cluster
    )


def _select_reference_rows(request: Request, labels: Labels) -> IntArray:
    """Return the indices of the cores, or of all the run's rows if noise counts toward a new row's density."""
    if request.method.supports_predict:
        return np.flatnonzero(labels.role != NO_ROLE)
    return np.flatnonzero((labels.role == CORE) & (labels.cluster > 0))
