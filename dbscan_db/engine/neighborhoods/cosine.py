"""The neighborhood of rows within a cosine distance over numeric columns.

The cosine distance is half the squared chord between two unit vectors, so the k-d tree indexes unit vectors.
Pairs within rounding of eps are measured by their dot product, which is exact for small integers.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.neighborhoods.features import FeatureNeighborhood

# Within these magnitudes, the product of two squared norms can neither underflow nor overflow.
MIN_MAGNITUDE = 1e-70
"""A smaller feature counts as 0."""
MAX_MAGNITUDE = 1e70
"""A larger feature counts as infinite."""
_ROUNDING_MARGIN = 1e-12  # of a squared chord


@dataclass(frozen=True, kw_only=True)
class CosineNeighborhood(FeatureNeighborhood):
    """Rows are neighbors if 1 minus the cosine of the angle between their vectors is at most eps."""

    def find_usable_rows(self, axes: list[FloatArray]) -> BoolArray:
        """Return a mask of the finite vectors that are not zero, since only those have a direction."""
        magnitude = reduce(np.maximum, map(np.abs, axes))
        return np.asarray((magnitude >= MIN_MAGNITUDE) & (magnitude <= MAX_MAGNITUDE))

    def get_coordinates(self, rows: Dataset) -> list[FloatArray]:
        """Return the unit vectors. Dividing by the largest feature first makes those of parallel vectors equal."""
        axes = [*map(_flush_to_zero, super().get_coordinates(rows))]
        magnitude = reduce(np.maximum, map(np.abs, axes))
        axes = [axis / magnitude for axis in axes]
        norm = _compute_norms(axes)
        return [np.divide(axis, norm, out=axis) for axis in axes]

    def get_plane_coordinates(self, rows: Dataset) -> list[FloatArray]:
        """Return the first two axes of the unit vectors, rounded as the database rounds them."""
        norm = _compute_norms([*map(_flush_to_zero, rows.axes)])
        return [_flush_to_zero(axis) / norm for axis in super().get_plane_coordinates(rows)]

    @property
    def search_radius(self) -> float:
        """The longest chord between neighbors."""
        return math.sqrt(self._compute_radius_bounds()[1])

    def _compute_radius_bounds(self) -> tuple[float, float]:
        squared_chord = 2 * min(self.max_distance, 3.0)  # no distance exceeds 2
        return squared_chord - _ROUNDING_MARGIN, squared_chord + _ROUNDING_MARGIN

    def convert_chords_to_arcs(self, chords: FloatArray, exponent: int = 0) -> FloatArray:
        """Convert `chords` between unit vectors to cosine distances."""
        return np.ldexp(chords * chords, -exponent - 1)

    def convert_arcs_to_chords(self, arcs: FloatArray) -> FloatArray:
        """Convert cosine distances to chords between unit vectors."""
        return np.sqrt(2 * arcs + _ROUNDING_MARGIN)

    def measure_distances(
        self, first: FloatArray, i: IntArray | slice, second: FloatArray, j: IntArray
    ) -> FloatArray:
        """Return the cosine distance from each `first[i]` to `second[j]`, or 1 where either is a zero vector."""
        dot_product, first_square, second_square = np.zeros((3, len(j)))
        for axis in range(first.shape[1]):
            a, b = _flush_to_zero(first[i, axis]), _flush_to_zero(second[j, axis])
            dot_product += a * b
            first_square += a * a
            second_square += b * b
        norms = np.sqrt(first_square * second_square)
        return np.clip(1 - dot_product / np.where(norms > 0, norms, 1), 0, 2)


def _flush_to_zero(values: FloatArray) -> FloatArray:
    return np.where(np.abs(values) < MIN_MAGNITUDE, 0.0, values)


def _compute_norms(axes: list[FloatArray]) -> FloatArray:
    return np.sqrt(reduce(np.add, (axis * axis for axis in axes)))
