"""The paper's sorted k-distance graph: for each row, the smallest eps that makes it a core."""

from dataclasses import dataclass, field

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.request import Request
from dbscan_db.progress import track_step
from dbscan_db.sources.base import Source

MAX_SEEDS = 20_000
MIN_SEEDS = 400
MAX_MIN_POINTS = 10_000
_MAX_PROBED_NEIGHBORS = 24  # per seed, as candidates for its core
_UNSUPPORTED_OPTIONS = ("intersects", "predicate", "time", "weight", "min_area")


@dataclass(frozen=True)
class KDistanceCurve:
    """The sorted core distances of a sample of rows."""

    distances: FloatArray = field(repr=False)
    """One per seed, descending. Seeds in a group of fewer than `min_points` rows are omitted."""
    unit: str
    min_points: int
    """The k of the graph, which counts the row itself."""
    rows: int
    """The number of rows that the seeds were measured against, including skipped rows."""


def find_unsupported_reason(request: Request, neighborhood: Neighborhood) -> str | None:
    """Return the reason why `request` has no k-distance graph, or None if it has one."""
    for name in request.get_options():
        if name in _UNSUPPORTED_OPTIONS:
            return f"A k-distance graph counts rows by distance alone, so it does not apply to `{name}`."
    if request.min_points > MAX_MIN_POINTS:
        return f"A k-distance graph takes `min_points` up to {MAX_MIN_POINTS:,}, not {request.min_points:,}; lower it."
    if neighborhood.three_d and not neighborhood.points_only:
        return "A k-distance graph in 3D needs points; leave `three_d` out."
    return None


class KDistanceSample:
    """The k nearest neighbors of a sample of seeds. In a small table, every row is a seed.

    The source must be opened with `needs_neighbors`.
    """

    def __init__(
        self, source: Source, min_points: int, *, skip_coincident: bool = False, thorough: bool = False
    ) -> None:
        """Sample the seeds and query their neighbors. The keywords are those of `Source.build_neighbor_index`."""
        self._k = k = max(
            min_points, 2
        )  # at 1 every row is a core, and the nearest-neighbor distance matters
        with track_step("Measuring distances"):
            self._neighbor_index = source.build_neighbor_index(
                skip_coincident=skip_coincident, thorough=thorough
            )
            seed_count = min(max(self._neighbor_index.neighbor_budget // k, MIN_SEEDS), MAX_SEEDS)
            self._seeds = self._neighbor_index.sample_seeds(seed_count)
            self._neighbors, self.distances = self._neighbor_index.query_nearest(self._seeds, k)
        self.sampled = source.row_count > seed_count
        self.core_distances = self.distances[:, -1]
        """The eps at which each seed becomes a core."""
        self._core_distance_cache = self._seeds, self.core_distances
        finite_distances = np.sort(self.core_distances[self.core_distances < np.inf])[::-1]
        self.curve = KDistanceCurve(finite_distances, source.neighborhood.unit, k, source.row_count)

    def compute_membership_eps(self, eps_values: FloatArray | None = None) -> FloatArray:
        """Return the eps at which each seed, or each of a sample of the seeds, stops being noise.

        A non-core row has all its neighbors among its k nearest, so one of those must become its core.
        With the sorted `eps_values`, the result is valid only for comparison with those values.
        """
        seed_indices, ranks = np.arange(len(self._seeds)), np.arange(self._k)
        if self.sampled:
            ranks = np.unique(np.linspace(0, self._k - 1, _MAX_PROBED_NEIGHBORS).round().astype(np.int64))
            seed_count = max(2 * self._neighbor_index.neighbor_budget // (self._k * len(ranks)), MIN_SEEDS)
            seed_indices = np.random.default_rng(0).permutation(seed_indices)[:seed_count]
        neighbors, distances = self._neighbors[seed_indices][:, ranks], self.distances[seed_indices][:, ranks]
        core_distances = self.core_distances[seed_indices]
        if eps_values is None:
            is_candidate = distances < core_distances[:, None]
        else:
            is_candidate = (
                np.searchsorted(eps_values, distances) < np.searchsorted(eps_values, core_distances)[:, None]
            )
        reachability = np.full(distances.shape, np.inf)
        reachability[is_candidate] = np.maximum(
            distances[is_candidate], self._get_core_distances(neighbors[is_candidate])
        )
        return np.minimum(reachability.min(axis=1), core_distances)

    def _get_core_distances(self, rows: IntArray) -> FloatArray:
        """Return the core distances of `rows`, querying and caching the missing ones."""
        cached_rows, distances = self._core_distance_cache
        missing_rows, batch_size = np.setdiff1d(rows, cached_rows), 2_000_000 // self._k
        with track_step("Measuring distances"):
            for start in range(0, len(missing_rows), batch_size):
                distances = np.r_[
                    distances,
                    self._neighbor_index.query_nearest(missing_rows[start : start + batch_size], self._k)[1][
                        :, -1
                    ],
                ]
        cached_rows = np.r_[cached_rows, missing_rows]
        self._core_distance_cache, order = (cached_rows, distances), np.argsort(cached_rows)
        return distances[order[np.searchsorted(cached_rows, rows, sorter=order)]]
