"""The zones of clusters, and Kulldorff's (1997) log likelihood ratios of the rows in them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import rel_entr

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.cells import CellIndex, count_zone_points, sort_by_segment
from dbscan_db.engine.kernels.jit import FloatArray, IntArray


@dataclass(frozen=True)
class Sample:
    """Observed or simulated rows in the order of their index, which has a segment for each stratum."""

    index: CellIndex
    order: IntArray
    """The index in `unsorted_rows` of each point of `index`."""
    unsorted_rows: Dataset

    @property
    def rows(self) -> Dataset:
        """A copy of the rows in the order of `index`, which most trials do not need."""
        return self.unsorted_rows.take(self.order)


class Zones(NamedTuple):
    """The zone of each cluster of a sample: everything within eps of its cores."""

    cores: CellIndex
    """The cores, with a segment for each cluster."""
    core_rows: IntArray
    """The index of each core in the sample."""
    selected: IntArray
    """The clusters that are scored."""
    strata: IntArray
    """The stratum of each selected cluster."""
    squared_eps: float

    @classmethod
    def from_cores(cls, index: CellIndex, cores: IntArray, clusters: IntArray, squared_eps: float) -> Self:
        """Build the zones of the ascending `cores` of `index`, whose `clusters` are numbered 0, 1, 2."""
        order, offsets = sort_by_segment(clusters)
        cores = cores[order]
        strata = np.searchsorted(index.offsets, cores[offsets[:-1]], "right") - 1
        return cls(index.take(cores, offsets), cores, np.arange(len(strata)), strata, squared_eps)

    def select(self, indices: IntArray) -> Zones:
        """Return the selected zones at `indices`."""
        return self._replace(selected=self.selected[indices], strata=self.strata[indices])

    def count_points(
        self, index: CellIndex, segments: IntArray | None = None, *, lower_bound: bool = False
    ) -> IntArray:
        """Count the points of `index` in each zone, or with `lower_bound` those within eps of one of its cores.

        `segments` has the segment of `index` for each zone, and is 0 by default.
        """
        segments = np.zeros_like(self.strata) if segments is None else segments
        return count_zone_points(self.cores, self.selected, index, segments, self.squared_eps, lower_bound)


def compute_poisson_scores(observed: IntArray, expected: FloatArray, total: IntArray) -> FloatArray:
    """Return the Poisson log likelihood ratio of `observed` of `total` rows, or 0 if no more than `expected`."""
    return np.where(observed > expected, _compute_divergence(observed, expected, total), 0.0)


def compute_bernoulli_scores(
    observed: IntArray, pooled: IntArray, total: IntArray, pooled_total: IntArray
) -> FloatArray:
    """Return the Bernoulli log likelihood ratio of `observed` cases among a zone's `pooled` cases and controls.

    The stratum has `total` cases among `pooled_total`. The score is 0 where the zone's proportion is no higher.
    """
    expected: FloatArray = np.divide(total * pooled, pooled_total)
    case_scores = _compute_divergence(observed, expected, total)
    control_scores = _compute_divergence(
        pooled - observed, np.subtract(pooled, expected), pooled_total - total
    )
    return np.where(observed > expected, np.add(case_scores, control_scores), 0.0)


def _compute_divergence(observed: IntArray, expected: FloatArray, total: IntArray) -> FloatArray:
    """Return the sum of observed * ln(observed / expected) inside and outside each zone."""
    return np.asarray(rel_entr(observed, expected) + rel_entr(total - observed, total - expected))
