"""The neighbors of every point of a grid index as bitsets, for trials in which no point moves.

The union of many neighborhoods then costs a few machine words for each, and no distances.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbscan_db.engine.kernels.cells import ROW_STRIDE, CellIndex, measure_squared_distance, search_key
from dbscan_db.engine.kernels.jit import IntArray, jit_cached, jit_inline

MAX_WORD_COUNT = 2**23  # 64 MB


class NeighborMasks(NamedTuple):
    """For each point, the words of a bitset over all points that cover its three rows of neighboring cells."""

    spans: NDArray[np.int32]
    """Of shape (n, 7): where the point's words start in `words`, then the bitset's range of words for each row."""
    words: NDArray[np.uint64]


def build_neighbor_masks(index: CellIndex, squared_eps: float) -> NeighborMasks | None:
    """Return the neighbors of each point in its segment of `index`, or None if they exceed `MAX_WORD_COUNT`."""
    if 4 * len(index.keys) > MAX_WORD_COUNT:
        return None
    ranges = _find_candidate_ranges(index)
    word_ranges = (ranges + np.array([0, 63] * 3, np.int32)) >> 6
    word_counts = (word_ranges[:, 1::2] - word_ranges[:, ::2]).sum(axis=1)
    if word_counts.sum() > MAX_WORD_COUNT:
        return None
    spans = np.column_stack([np.cumsum(word_counts) - word_counts, word_ranges]).astype(np.int32)
    masks = NeighborMasks(spans, np.zeros(word_counts.sum(), np.uint64))
    _fill_masks(index, ranges, squared_eps, masks)
    return masks


@jit_cached
def _find_candidate_ranges(index: CellIndex) -> NDArray[np.int32]:
    """Return the start and stop of the points in each point's three rows of neighboring cells, of shape (n, 6)."""
    ranges = np.empty((len(index.keys), 6), np.int32)
    for segment in range(len(index.offsets) - 1):
        start, stop = index.offsets[segment], index.offsets[segment + 1]
        for i in range(start, stop):
            for row in range(3):
                center_key = index.keys[i] + (row - 1) * ROW_STRIDE
                ranges[i, 2 * row] = search_key(index.keys, start, stop, center_key - 1)
                ranges[i, 2 * row + 1] = search_key(index.keys, start, stop, center_key + 2)
    return ranges


@jit_cached
def _fill_masks(
    index: CellIndex, ranges: NDArray[np.int32], squared_eps: float, masks: NeighborMasks
) -> None:
    position = 0
    for i in range(len(ranges)):
        for row in range(3):
            for word in range(masks.spans[i, 2 * row + 1], masks.spans[i, 2 * row + 2]):
                mask = np.uint64(0)
                for j in range(
                    max(ranges[i, 2 * row], 64 * word), min(ranges[i, 2 * row + 1], 64 * word + 64)
                ):
                    is_neighbor = measure_squared_distance(index.points, i, index.points, j) <= squared_eps
                    mask |= np.uint64(is_neighbor) << np.uint64(j & 63)
                masks.words[position] = mask
                position += 1


@jit_cached
def count_zone_members(
    masks: NeighborMasks,
    cores: IntArray,
    zone_offsets: IntArray,
    zone_subsets: IntArray,
    members: IntArray,
    subset_offsets: IntArray,
) -> tuple[IntArray, IntArray]:
    """Return the number of points in each zone, and how many of them are in its subset.

    Zone k is the neighbors of the points `cores[zone_offsets[k] : zone_offsets[k + 1]]`. Its subset is number
    `zone_subsets[k]` of those that `subset_offsets` delimits in `members`. Zones of one subset should be adjacent.
    """
    word_count, zone_count = len(masks.spans) // 64 + 1, len(zone_subsets)
    subset_bits, zone_bits = np.zeros(word_count, np.uint64), np.zeros(word_count, np.uint64)
    word_zones = np.full(word_count, -1)  # the zone that each word of `zone_bits` belongs to
    counts, member_counts = np.empty(zone_count, np.int64), np.empty(zone_count, np.int64)
    spans, subset = masks.spans[cores], -1
    for k in range(zone_count):
        if zone_subsets[k] != subset:
            if subset >= 0:
                for i in members[subset_offsets[subset] : subset_offsets[subset + 1]]:
                    subset_bits[i >> 6] = 0
            subset = zone_subsets[k]
            for i in members[subset_offsets[subset] : subset_offsets[subset + 1]]:
                subset_bits[i >> 6] |= np.uint64(1) << np.uint64(i & 63)
        count = member_count = 0
        for core in range(zone_offsets[k], zone_offsets[k + 1]):
            position = np.int64(spans[core, 0])
            for row in range(3):
                for word in range(spans[core, 2 * row + 1], spans[core, 2 * row + 2]):
                    counted = zone_bits[word] * np.uint64(word_zones[word] == k)
                    added = masks.words[position] & ~counted
                    zone_bits[word], word_zones[word] = counted | added, k
                    count += _count_bits(added)
                    member_count += _count_bits(added & subset_bits[word])
                    position += 1
        counts[k], member_counts[k] = count, member_count
    return counts, member_counts


@jit_inline
def _count_bits(word: np.uint64) -> np.int64:
    """Return the population count of `word`, in the form that LLVM compiles to one instruction."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))
