"""The in-memory representation of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray

_EMPTY_INTS = np.empty(0, np.int64)


class Dataset(NamedTuple):
    """Usable rows, in key order."""

    ids: IntArray
    skipped: IntArray = _EMPTY_INTS
    """The ids of the unusable rows."""
    weights: Sequence[FloatArray] = ()
    axes: Sequence[FloatArray] = ()
    """The coordinates of points and features; longitude and latitude on the spheroid."""
    wkb: bytes = b""
    """Shapes as concatenated little-endian WKB, in the order they were read."""
    wkb_indices: IntArray = _EMPTY_INTS
    """The index of each row's shape in `wkb`; empty without shapes."""
    wkb_count: int = 0
    """How many shapes `wkb` holds."""
    time: IntArray | None = None
    """Microseconds."""
    group: IntArray | None = None
    """A number that the rows of one group share: its index in `group_names`, if there are any."""
    group_names: Sequence[Sequence[str | None]] = ()
    """Each group's value in each of the columns, as text."""
    accuracy: FloatArray | None = None
    """Each row's error radius, in meters; NaN if unknown."""
    bucket: IntArray | None = None
    """A hash of the values that a predicate needs two rows to share, so only rows of one bucket are paired."""

    def take(self, indices: IntArray) -> Dataset:
        """Return the rows at `indices`. `wkb` is shared, not copied."""
        return self._replace(
            ids=self.ids[indices],
            weights=[weight[indices] for weight in self.weights],
            axes=[axis[indices] for axis in self.axes],
            wkb_indices=self.wkb_indices[indices] if self.wkb else self.wkb_indices,
            time=None if self.time is None else self.time[indices],
            group=None if self.group is None else self.group[indices],
            accuracy=None if self.accuracy is None else self.accuracy[indices],
            bucket=None if self.bucket is None else self.bucket[indices],
        )

    def renumber_groups(self, order: IntArray) -> Dataset:
        """Renumber each group by its first occurrence in `order`, so that the read order has no effect."""
        if self.group is None:
            return self
        first = np.full(self.group.max() + 1, len(order))
        np.minimum.at(first, self.group[order], np.arange(len(order)))
        return self._replace(group=first[self.group], group_names=())


def concatenate_datasets(a: Dataset, b: Dataset) -> Dataset:
    """Append `b` to `a`. The result is not in key order, and may have two numbers for one group."""
    return Dataset(
        np.r_[a.ids, b.ids],
        np.r_[a.skipped, b.skipped],
        [np.r_[pair] for pair in zip(a.weights, b.weights, strict=True)],
        [np.r_[pair] for pair in zip(a.axes, b.axes, strict=True)],
        a.wkb + b.wkb,
        np.r_[a.wkb_indices, b.wkb_indices + a.wkb_count],
        a.wkb_count + b.wkb_count,
        None if a.time is None else np.r_[a.time, b.time],
        None if a.group is None or b.group is None else np.r_[a.group, b.group + len(a.group_names)],
        [*a.group_names, *b.group_names],
        bucket=None if a.bucket is None or b.bucket is None else np.r_[a.bucket, b.bucket],
    )
