"""Density conditions that a core's neighborhood must satisfy."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray, jit_no_alloc


class DensityRule(NamedTuple):
    """A density condition: the weights in a core's neighborhood add up to `total` or more."""

    weight: IntArray
    total: int

    @property
    def deficit(self) -> IntArray:
        """The weight that each row needs from its neighbors."""
        return np.maximum(self.total - self.weight, 0)


class Density(NamedTuple):
    """The minimum row count and weight sums of a core's neighborhood."""

    min_points: int
    thresholds: Sequence[float] = ()
    """The minimum sum of each of the dataset's weights."""

    def build_rules(self, count: int, weights: Sequence[FloatArray] | FloatArray) -> list[DensityRule]:
        """Build the rules for `count` rows.

        Weights are scaled to integers, with 15 digits of the threshold, so no sum depends on its order.
        """
        needs_count_rule = self.min_points > 1 or not self.thresholds
        rules = [DensityRule(np.ones(count, np.int64), self.min_points)] if needs_count_rule else []
        for weight, threshold in zip(weights, self.thresholds, strict=True):
            scale = float(Decimal(10) ** (14 - Decimal(repr(threshold)).adjusted()))
            # Rounded up, so that three thirds make 1, but not by the product's own error.
            scaled = np.ceil(np.append(np.minimum(weight, threshold), threshold) * scale * (1 - 4e-16))
            rules.append(DensityRule(scaled[:-1].astype(np.int64), int(scaled[-1])))
        return rules


@jit_no_alloc
def subtract_weights(deficit: IntArray, rows: IntArray, weights: IntArray) -> None:
    """Subtract `weights[k]` from `deficit[rows[k]]` in place, clamped at 0 so that nothing overflows."""
    for k in range(len(rows)):
        deficit[rows[k]] = max(deficit[rows[k]] - weights[k], 0)
