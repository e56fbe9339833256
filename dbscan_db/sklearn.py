"""DBSCAN, HDBSCAN and OPTICS as scikit-learn estimators, with its parameter names.

`algorithm`, `leaf_size` and `copy` cannot change a result, and have no effect. Any other parameter that is not
supported makes `fit` raise `InputError`, a `ValueError`, unless it has its default.
"""

import inspect
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
lazy from numpy.typing import ArrayLike

from dbscan_db.engine.crs import Crs
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import Density
from dbscan_db.engine.ids import renumber_clusters
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool
from dbscan_db.engine.methods.hdbscan import Hdbscan
from dbscan_db.engine.partition import select_nearest_pairs
from dbscan_db.engine.problem import Problem, find_clusters
from dbscan_db.engine.request import Request
from dbscan_db.engine.spheroid import Spheroid
from dbscan_db.engine.verifier import GeosPairVerifier
from dbscan_db.errors import InputError, format_option_names, require_extra
from dbscan_db.sources import ArrayColumns, GeometryColumn
lazy from dbscan_db.engine.nearest import assign_to_nearest_cores
lazy from dbscan_db.engine.neighborhoods.precomputed import PrecomputedNeighborhood, list_matrix_pairs

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClusterMixin
    from sklearn.utils.validation import (
        _check_sample_weight,
        check_is_fitted,
        check_non_negative,
        validate_data,
    )

_METRIC_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev"}
_RADIUS_METERS = (
    2.0**23
)  # for haversine: about the Earth's in meters, which the engine's margins are made for
_SPHERE = Crs(0, "lonlat", "the unit sphere", "degree", spheroid=Spheroid(_RADIUS_METERS, _RADIUS_METERS))


class _Estimator(ClusterMixin, BaseEstimator):
    _unsupported: ClassVar[tuple[str, ...]]
    _parameters: ClassVar[dict[str, str]] = {}
    """The parameter for each of the engine's options that has another name."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.pairwise = inputs.sparse = inputs.positive_only = self.metric == "precomputed"
        return tags

    def _validate_samples(self, X: ArrayLike, *, reset: bool = True) -> Any:
        """Return `X` as an array of floats or, for precomputed distances, perhaps as a CSR matrix."""
        if not reset:
            check_is_fitted(self)
        if self.metric != "precomputed":
            return validate_data(self, X, dtype=np.float64, reset=reset)
        matrix = validate_data(
            self, X, dtype=np.float64, reset=reset, accept_sparse="csr", ensure_all_finite=False
        )
        if np.isnan(matrix if isinstance(matrix, np.ndarray) else matrix.data).any():
            raise InputError("X contains NaN; give inf for samples that are not connected.")
        check_non_negative(matrix, "metric='precomputed'")
        if reset and matrix.shape[0] != matrix.shape[1]:
            raise InputError(f"With metric='precomputed', X must be square, but its shape is {matrix.shape}.")
        return matrix

    @contextmanager
    def _rename_options_in_errors(self) -> Iterator[None]:
        names = {
            "min_points": "min_samples",
            "min_weight": "min_samples",
            "workers": "n_jobs",
        } | self._parameters
        try:
            yield
        except InputError as error:
            raise InputError(format_option_names(str(error), lambda name, _: names.get(name, name))) from None

    def _build_problem(
        self, X: Any, weight: FloatArray | None = None, /, **options: Any
    ) -> tuple[Problem, Request]:
        """Return the engine's problem and request for `X` and the engine's `options`."""
        defaults = inspect.signature(type(self)).parameters
        with self._rename_options_in_errors():
            for name in self._unsupported:
                default = defaults[name].default
                if getattr(self, name) != default:
                    raise InputError(f"dbscan_db does not support {name}; leave it at {default!r}.")
            options["workers"] = self._get_worker_count()
            if self.metric == "precomputed":
                request = Request.from_options(features=["distance"], **options)
                return _build_precomputed_problem(X, weight, request), request
            columns, geometry = {} if weight is None else {"sample_weight": weight}, None
            if self.metric != "haversine":
                features = {str(k): column for k, column in enumerate(X.T)}
                columns |= features
                options |= {"features": [*features], "metric": self._resolve_metric()}
            elif X.shape[1] == 2:
                geometry = GeometryColumn(_SPHERE, [*np.degrees(X.T[::-1])])
            else:
                raise InputError("Under haversine, X has two columns: latitude and longitude, in radians.")
            request = Request.from_options(**options)
            return ArrayColumns("X", columns, geometry=geometry).bind(request).problem, request

    def _get_worker_count(self) -> int | None:
        return (
            int(self.n_jobs) if isinstance(self.n_jobs, numbers.Integral) and int(self.n_jobs) > 0 else None
        )

    @property
    def _unit_length(self) -> float:
        """The engine's length for a distance of 1."""
        return _RADIUS_METERS if self.metric == "haversine" else 1.0

    def _resolve_metric(self) -> str:
        """Return the engine's `metric` option for `metric`, `p` and `metric_params`."""
        name = _METRIC_ALIASES.get(self.metric) or self.metric
        metric_params = dict(self.metric_params or {})
        power = metric_params.pop("p", None) or getattr(self, "p", None) or 2
        if metric_params:
            raise InputError("dbscan_db supports no metric_params but p; leave the others out.")
        if name not in ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine"):
            raise InputError(
                f"dbscan_db does not support the metric {name!r}; "
                "give euclidean, manhattan, chebyshev, minkowski, cosine, haversine or precomputed."
            )
        if name != "minkowski":
            return name
        return "chebyshev" if power == math.inf else f"minkowski:{power}"

    def _convert_distance(self, value: Any) -> Any:
        """Convert radians to meters under the haversine metric. Return any other `value` unchanged."""
        return (
            f"{value * _RADIUS_METERS}m"
            if self.metric == "haversine" and isinstance(value, numbers.Real)
            else value
        )


class DBSCAN(_Estimator):
    """DBSCAN clustering. A border sample joins the cluster of its nearest core.

    Parameters
    ----------
    eps : float, default=0.5
        The maximum distance between neighbors; in radians for the haversine metric.
    min_samples : int, default=5
        The number of samples, or the total weight, in a core's neighborhood, itself included.
    metric : str, default="euclidean"
        One of euclidean, manhattan, chebyshev, minkowski, cosine, haversine and precomputed. Under cosine, a zero
        vector is noise. Under precomputed, `X` is a square matrix of distances, dense or sparse: a pair's distance
        is the smaller of its two entries, and a pair with no entry is not connected.
    metric_params : dict, optional
        Only the key `p` is supported.
    algorithm, leaf_size
        Ignored.
    p : float, optional
        The power of the Minkowski metric.
    n_jobs : int, optional
        The number of threads; at most 4 by default.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster numbers from 0, and -1 for noise.
    core_sample_indices_ : ndarray of shape (n_core_samples,)
        The indices of the core samples.
    components_ : ndarray of shape (n_core_samples, n_features)
        A copy of the core samples.

    Examples
    --------
    >>> DBSCAN(eps=1.5, min_samples=2).fit_predict([[0, 0], [0, 1], [9, 9]])
    array([ 0,  0, -1])
    """

    _unsupported = ()

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        _store_parameters(self, locals())

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Cluster `X` of shape (n_samples, n_features) and return the estimator. `y` is ignored.

        With `sample_weight`, `min_samples` is the minimum total weight in a core's neighborhood.
        """
        samples = self._validate_samples(X)
        weight = None if sample_weight is None else _check_sample_weight(sample_weight, samples)
        weighted_density = {"weight": "sample_weight", "min_weight": self.min_samples}
        density = {"min_points": self.min_samples} if weight is None else weighted_density
        eps = self._convert_distance(self.eps) if self.eps is not None else "None"
        problem, request = self._build_problem(samples, weight, eps=eps, **density)
        partition = find_clusters(problem, request)
        self.labels_ = _fill_skipped(problem.rows, partition.cluster, -1)
        self.core_sample_indices_ = cores = np.flatnonzero(_fill_skipped(problem.rows, partition.core, False))
        # On an array, `take` is several times faster than indexing.
        self.components_ = samples.take(cores, axis=0) if isinstance(samples, np.ndarray) else samples[cores]
        return self

    def predict(self, X: ArrayLike) -> IntArray:
        """Return the cluster of each sample's nearest core within `eps`, or -1. The clusters do not change.

        Under the precomputed metric, `X` holds the distances from each new sample to each fitted sample.
        """
        samples = self._validate_samples(X, reset=False)
        core_labels = self.labels_[self.core_sample_indices_]
        if self.metric == "precomputed":
            labels = np.full(samples.shape[0], -1)
            nearest = select_nearest_pairs(list_matrix_pairs(samples[:, self.core_sample_indices_], self.eps))
            labels[nearest.seed] = core_labels[nearest.neighbor]
            return labels
        problem, _ = self._build_problem(
            np.r_[self.components_, samples], eps=self._convert_distance(self.eps)
        )
        labels = np.r_[core_labels, assign_to_nearest_cores(problem, core_labels + 1) - 1]
        return _fill_skipped(problem.rows, labels, -1)[len(core_labels) :]


class HDBSCAN(_Estimator):
    """HDBSCAN clustering, for clusters of varying density.

    Parameters
    ----------
    min_cluster_size : int, default=5
        The minimum number of samples in a cluster.
    min_samples : int, optional
        The number of samples in a core's neighborhood; `min_cluster_size` by default.
    cluster_selection_epsilon : float, default=0.0
        Clusters that separate below this distance are merged.
    metric, metric_params, n_jobs
        As for `DBSCAN`.
    cluster_selection_method : {"eom", "leaf"}, default="eom"
        How clusters are selected from the condensed tree.
    allow_single_cluster : bool, default=False
        Whether the result may be a single cluster.
    algorithm, leaf_size, copy
        Ignored.
    max_cluster_size, alpha, store_centers
        Only the defaults are supported.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster numbers from 0, and -1 for noise.
    probabilities_ : ndarray of shape (n_samples,)
        The strength of each sample's membership, from 0 to 1.
    condensed_tree_ : record array
        The hierarchy, as in the package hdbscan: `child` leaves `parent` at the density `lambda_val`, which is
        1 / distance, and has `child_size` samples. Clusters are numbered from n_samples, the root.

    Examples
    --------
    >>> labels = HDBSCAN(min_cluster_size=20).fit_predict(X)
    """

    _unsupported = ("max_cluster_size", "alpha", "store_centers")
    _parameters: ClassVar = {
        "merge_within": "cluster_selection_epsilon",
        "selection": "cluster_selection_method",
    }

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool = False,
    ) -> None:
        _store_parameters(self, locals())

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Cluster `X` of shape (n_samples, n_features) and return the estimator. `y` is ignored."""
        problem, request = self._build_problem(
            self._validate_samples(X),
            method="hdbscan",
            min_cluster_size=self.min_cluster_size,
            min_points=self.min_samples,
            merge_within=self._convert_distance(self.cluster_selection_epsilon or None),
            selection=None if self.cluster_selection_method == "eom" else self.cluster_selection_method,
            allow_single=self.allow_single_cluster,
        )
        if not len(problem.rows.ids):
            raise InputError("Every sample of X is a zero vector, which has no cosine distance.")
        assert isinstance(request.method, Hdbscan)
        self._model, self._ids = request.method.fit_model(problem, request), problem.rows.ids
        partition = self._model.partition
        self.labels_ = _fill_skipped(
            problem.rows, renumber_clusters(partition, request.clusters.min_cluster_size), -1
        )
        self.probabilities_ = _fill_skipped(problem.rows, partition.measures["strength"], 0.0)
        return self

    @property
    def condensed_tree_(self) -> np.ndarray:
        """The condensed tree, which is built on each access."""
        check_is_fitted(self)
        tree = self._model.build_condensed_tree(self._ids, len(self.labels_))
        tree["lambda_val"] *= self._unit_length
        return tree

    def predict(self, X: ArrayLike) -> IntArray:
        """Return the cluster that each sample would join by mutual reachability, or -1. The clusters do not change.

        Under the precomputed metric, `X` holds the distances from each new sample to each fitted sample.
        """
        samples, threads = self._validate_samples(X, reset=False), ThreadPool(self._get_worker_count())
        labels = np.r_[self.labels_[self._ids], -1]
        if self.metric == "precomputed":
            return labels[self._model.join_rows(samples, samples.shape[0], threads)]
        rows = self._build_problem(samples, method="hdbscan")[0].rows
        return _fill_skipped(rows, labels[self._model.join_rows(rows, len(rows.ids), threads)], -1)


class OPTICS(_Estimator):
    """OPTICS ordering, with clusters extracted by the xi method.

    Parameters
    ----------
    min_samples : int or float, default=5
        The number, or the fraction, of samples in a core's neighborhood.
    max_eps : float, default=inf
        The maximum distance between neighbors.
    metric, p, metric_params, n_jobs
        As for `DBSCAN`, except that the default metric is minkowski with `p=2`.
    xi : float, default=0.05
        The minimum relative change in reachability at a cluster's boundary.
    min_cluster_size : int or float, optional
        The minimum number, or fraction, of samples in a cluster; `min_samples` by default.
    algorithm, leaf_size
        Ignored.
    cluster_method, eps, predecessor_correction, memory
        Only the defaults are supported.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster numbers from 0, and -1 for noise.
    ordering_ : ndarray of shape (n_samples,)
        The sample indices in cluster order.
    reachability_ : ndarray of shape (n_samples,)
        Each sample's reachability distance, or inf if it is unreachable.

    Examples
    --------
    >>> labels = OPTICS(min_samples=10, xi=0.1).fit_predict(X)
    """

    _unsupported = ("cluster_method", "eps", "predecessor_correction", "memory")
    _parameters: ClassVar = {"eps": "max_eps"}

    def __init__(
        self,
        *,
        min_samples: float = 5,
        max_eps: float = math.inf,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        cluster_method: str = "xi",
        eps: float | None = None,
        xi: float = 0.05,
        predecessor_correction: bool = True,
        min_cluster_size: float | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        memory: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        _store_parameters(self, locals())

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Cluster `X` of shape (n_samples, n_features) and return the estimator. `y` is ignored."""
        samples = self._validate_samples(X)

        def to_row_count(size: Any) -> Any:
            """Convert a fraction of the samples to a count. Return any other `size` unchanged."""
            return max(2, int(size * samples.shape[0])) if isinstance(size, float) and 0 < size <= 1 else size

        problem, request = self._build_problem(
            samples,
            method="optics",
            eps=None if self.max_eps == math.inf else self._convert_distance(self.max_eps),
            min_points=to_row_count(self.min_samples),
            min_cluster_size=to_row_count(self.min_cluster_size),
            xi=self.xi,
        )
        partition, rows = find_clusters(problem, request), problem.rows
        self.labels_ = _fill_skipped(rows, partition.cluster, -1)
        self.ordering_ = np.r_[rows.ids[np.argsort(partition.measures["ordering"])], rows.skipped]
        reachability = _fill_skipped(rows, partition.measures["reachability"] / self._unit_length, np.nan)
        self.reachability_ = np.where(np.isnan(reachability), np.inf, reachability)
        return self


def _build_precomputed_problem(matrix: Any, weight: FloatArray | None, request: Request) -> Problem:
    """Build the problem for a square `matrix` of distances."""
    if weight is not None and (weight < 0).any():
        raise InputError(
            f"Row {np.argmax(weight < 0) + 1:,} of X has a negative weight; correct it, or leave it out."
        )
    eps, min_weight = request.neighborhood.distance, request.density.min_weight
    return Problem(
        Dataset(np.arange(matrix.shape[0]), weights=[] if weight is None else [weight]),
        PrecomputedNeighborhood.from_matrix(matrix, eps.value if eps else None),
        Density(request.min_points, [min_weight] if min_weight else []),
        GeosPairVerifier,
        ThreadPool(request.execution.workers),
    )


def _fill_skipped(rows: Dataset, values: Any, fill_value: float) -> Any:
    """Return `values`, one for each usable row, with `fill_value` inserted for each skipped row."""
    if not len(rows.skipped):
        return values
    filled = np.full(len(rows.ids) + len(rows.skipped), fill_value)
    filled[rows.ids] = values
    return filled


def _store_parameters(estimator: _Estimator, parameters: dict[str, Any]) -> None:
    """Store each constructor parameter unchanged under its own name, as scikit-learn requires."""
    estimator.__dict__.update({name: value for name, value in parameters.items() if name != "self"})
