"""The null hypotheses: how many rows each expects in a zone, and how it simulates rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dbscan_db.analysis.hotspots.regions import MAX_QUADRATURE_POINTS, Region, compute_coordinates
from dbscan_db.analysis.hotspots.scores import Sample, Zones, compute_bernoulli_scores, compute_poisson_scores
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.cells import CellIndex, Grid, split_index
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.kernels.neighbor_masks import NeighborMasks, build_neighbor_masks, count_zone_members
from dbscan_db.engine.neighborhoods import Neighborhood

_FIRST_CANDIDATE_COUNT = 8


@dataclass(frozen=True)
class Observations:
    """The observed rows, in an order that depends only on their values. A stratum is one group in one period."""

    neighborhood: Neighborhood
    grid: Grid
    rows: Dataset
    index: CellIndex
    """The index of `rows`, with a segment for each stratum."""
    row_strata: IntArray
    """Ascending, and numbered 0, 1, 2 by group and then by period."""
    stratum_groups: IntArray

    @property
    def row_counts(self) -> IntArray:
        """The number of rows in each stratum."""
        return np.diff(self.index.offsets)

    def build_index(
        self, axes: Sequence[FloatArray], segments: IntArray | None = None
    ) -> tuple[CellIndex, IntArray]:
        """Return the index of the points with `axes`, by default in one segment, and their order in it."""
        segments = np.zeros(len(axes[0]), np.int64) if segments is None else segments
        return self.grid.build_index(compute_coordinates(self.neighborhood, axes), segments)

    def relocate_rows(self, axes: Sequence[FloatArray]) -> Sample:
        """Return the rows at the locations `axes`, with their own strata and weights."""
        index, order = self.build_index(axes, self.row_strata)
        return Sample(index, order, self.rows._replace(axes=axes))


class NullHypothesis(ABC):
    """A distribution of rows with no hot spots, in which each stratum has its observed number of rows."""

    def __init__(self, observations: Observations) -> None:
        self.observations, self._row_counts = observations, observations.row_counts

    @abstractmethod
    def simulate_rows(self, rng: np.random.Generator) -> Sample:
        """Return the rows of one trial."""

    @abstractmethod
    def compute_expected(self, zones: Zones, *, lower_bound: bool = False) -> FloatArray:
        """Return the expected number of rows in each zone, or a cheaper `lower_bound`."""

    def refine_expected(self, zones: Zones, expected: FloatArray) -> FloatArray:
        """Return `expected` for the observed `zones`, with more precision if a trial cannot afford it."""
        return expected

    def compute_scores(self, zones: Zones, observed: IntArray, expected: FloatArray) -> FloatArray:
        """Return the log likelihood ratio of each zone. It does not increase with `expected`."""
        return compute_poisson_scores(observed, expected, self._row_counts[zones.strata])

    def find_highest_score(self, sample: Sample, zones: Zones) -> float:
        """Return the highest score of the `zones` of a trial's `sample`, or 0 if there are none.

        This is branch and bound: only a zone whose upper bound exceeds the highest score so far is measured in full.
        """
        observed, highest_score = zones.count_points(sample.index, zones.strata), 0.0
        upper_bounds = self.compute_scores(zones, observed, self.compute_expected(zones, lower_bound=True))
        for batch in np.split(np.argsort(-upper_bounds), [_FIRST_CANDIDATE_COUNT]):
            indices = batch[upper_bounds[batch] > highest_score]
            candidates = zones.select(indices)
            scores = self.compute_scores(candidates, observed[indices], self.compute_expected(candidates))
            highest_score = scores.max(initial=highest_score)
        return highest_score


class HistoryNull(NullHypothesis):
    """Periods are independent of locations within each group: a space-time permutation test."""

    def __init__(self, observations: Observations) -> None:
        super().__init__(observations)
        rows, row_strata = observations.rows, observations.row_strata
        self._index, order = observations.build_index(rows.axes, observations.stratum_groups[row_strata])
        self._rows, self._group_sizes = rows.take(order), np.diff(self._index.offsets)

    def simulate_rows(self, rng: np.random.Generator) -> Sample:
        """Shuffle the periods within each group. The locations stay sorted by cell."""
        strata = self.observations.row_strata.copy()
        for group_strata in np.split(strata, self._index.offsets[1:-1]):
            rng.shuffle(group_strata)
        index, order = split_index(self._index, strata, self.observations.index.offsets)
        return Sample(index, order, self._rows)

    def compute_expected(self, zones: Zones, *, lower_bound: bool = False) -> FloatArray:
        """Return each zone's rows of all periods, times its period's share of the group's rows."""
        groups = self.observations.stratum_groups[zones.strata]
        return self._scale_to_period(zones, zones.count_points(self._index, groups, lower_bound=lower_bound))

    def compute_scores(self, zones: Zones, observed: IntArray, expected: FloatArray) -> FloatArray:
        """Return the log likelihood ratio against the group's rows of all periods (Kulldorff et al., 2005).

        Against one period's rows alone, an outbreak would make a steady spot significant in every other period.
        """
        groups = self.observations.stratum_groups[zones.strata]
        return compute_poisson_scores(observed, expected, self._group_sizes[groups])

    def find_highest_score(self, sample: Sample, zones: Zones) -> float:
        """Return the highest score of `zones`, from the neighbor masks if they fit in memory."""
        if self._masks is None:
            return super().find_highest_score(sample, zones)
        cores, order = sample.order[zones.core_rows], sample.order
        counts, observed = count_zone_members(
            self._masks, cores, zones.cores.offsets, zones.strata, order, sample.index.offsets
        )
        return float(
            self.compute_scores(zones, observed, self._scale_to_period(zones, counts)).max(initial=0)
        )

    @cached_property
    def _masks(self) -> NeighborMasks | None:
        return build_neighbor_masks(self._index, self.observations.grid.squared_eps)

    def _scale_to_period(self, zones: Zones, counts: IntArray) -> FloatArray:
        """Multiply each zone's `counts` of all periods by its period's share of the group's rows."""
        groups = self.observations.stratum_groups[zones.strata]
        return self._row_counts[zones.strata] * counts / self._group_sizes[groups]


class PopulationNull(NullHypothesis):
    """Each row falls independently on one of the points of a population."""

    def __init__(self, observations: Observations, axes: Sequence[FloatArray]) -> None:
        super().__init__(observations)
        self._axes, self._index = axes, observations.build_index(axes)[0]

    def simulate_rows(self, rng: np.random.Generator) -> Sample:
        """Draw the rows' locations from the population, with replacement."""
        indices = rng.integers(len(self._index.keys), size=len(self.observations.row_strata))
        return self.observations.relocate_rows([axis[indices] for axis in self._axes])

    def compute_expected(self, zones: Zones, *, lower_bound: bool = False) -> FloatArray:
        """Return the stratum's rows times the zone's share of the points. An empty zone counts as one point."""
        counts = np.maximum(zones.count_points(self._index, lower_bound=lower_bound), 1)
        return self._row_counts[zones.strata] * counts / len(self._index.keys)


class RegionNull(PopulationNull):
    """Each row falls independently and uniformly in a region, whose quadrature points measure the zones."""

    def __init__(self, observations: Observations, region: Region) -> None:
        super().__init__(observations, region.build_quadrature_points())
        self._region = region

    def simulate_rows(self, rng: np.random.Generator) -> Sample:
        """Draw the rows' locations from the region."""
        row_count = len(self.observations.row_strata)
        return self.observations.relocate_rows(self._region.sample_points(rng, row_count))

    def refine_expected(self, zones: Zones, expected: FloatArray) -> FloatArray:
        """Measure `zones` again on only the surrounding part of a region that has too few quadrature points."""
        if self._region.required_point_count <= MAX_QUADRATURE_POINTS:
            return expected
        core_axes = self.observations.rows.take(zones.core_rows).axes
        part = self._region.clip_to_zones(core_axes, zones.cores.offsets)
        if not part.measure:
            return expected
        return (
            RegionNull(self.observations, part).compute_expected(zones) * part.measure / self._region.measure
        )


class ControlsNull(NullHypothesis):
    """The rows of each stratum and the controls are samples of one population: a random labeling test."""

    def __init__(self, observations: Observations, axes: Sequence[FloatArray]) -> None:
        super().__init__(observations)
        self._index = observations.build_index(axes)[0]
        self._pool_sizes = self._row_counts + len(axes[0])
        self._pooled_axes = [np.r_[pair] for pair in zip(axes, observations.rows.axes, strict=True)]

    def simulate_rows(self, rng: np.random.Generator) -> Sample:
        """Draw each stratum's locations from its own and the controls', without replacement."""
        observations = self.observations
        indices = np.concatenate(
            [
                rng.choice(pool_size, row_count, replace=False)
                for pool_size, row_count in zip(self._pool_sizes, self._row_counts, strict=True)
            ]
        )
        is_case = indices >= len(self._index.keys)
        indices += is_case * observations.index.offsets[observations.row_strata]
        return observations.relocate_rows([axis[indices] for axis in self._pooled_axes])

    def compute_expected(self, zones: Zones, *, lower_bound: bool = False) -> FloatArray:
        """Return the stratum's rows times the zone's share of the pool."""
        pooled = zones.count_points(self._index, lower_bound=lower_bound) + zones.count_points(
            self.observations.index, zones.strata, lower_bound=lower_bound
        )
        return self._row_counts[zones.strata] * pooled / self._pool_sizes[zones.strata]

    def compute_scores(self, zones: Zones, observed: IntArray, expected: FloatArray) -> FloatArray:
        """Return the Bernoulli log likelihood ratio of each zone."""
        total, pooled_total = self._row_counts[zones.strata], self._pool_sizes[zones.strata]
        pooled = np.maximum(np.rint(expected * pooled_total / total).astype(np.int64), observed)
        return compute_bernoulli_scores(observed, pooled, total, pooled_total)
