"""Stay detection: the runs of a track that remain within eps of one of their own fixes for a minimum duration."""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels.distance import DistanceBounds, measure_point_distance
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool, jit_inline, jit_no_alloc
from dbscan_db.engine.kernels.search import MAX_STEPS_PER_CALL, run_interruptibly

_FIRST_UNASSIGNED = 0  # the first fix that a new stay may have
_WINDOW_START = 1  # the last fix that is at least the minimum duration before the anchor
_LAST_OUTLIER = (
    2  # the last of the outliers that ruled out the previous anchor, which probably rule out the next
)


class Tracks(NamedTuple):
    """Fixes sorted by track and time. `points` has shape (n, d), and the other arrays (n,)."""

    points: FloatArray
    time: IntArray
    follows: BoolArray
    """Whether a fix continues from the previous one: in the same track, with no gap."""
    adjoins_silence: BoolArray
    """Whether the fix before or after it in its track is at least the minimum duration away."""


class StayRule(NamedTuple):
    """The thresholds that define a stay. `duration` is in the unit of `Tracks.time`."""

    bounds: DistanceBounds
    gap_bounds: DistanceBounds
    """Replaces `bounds` for a pair in which either fix adjoins a silence."""
    duration: int
    max_outliers: int
    """The maximum number of consecutive fixes that a stay may skip."""


def find_stays(tracks: Tracks, rule: StayRule, threads: ThreadPool) -> IntArray:
    """Return for each fix the index of the first fix of its stay, or -1."""
    stay = np.full(len(tracks.time), -1)
    run_interruptibly(threads, _scan_tracks, 0, len(stay), tracks, rule, np.zeros(3, np.int64), stay)
    return stay


@jit_inline
def _is_within_eps(tracks: Tracks, rule: StayRule, i: int, j: int) -> bool:
    limit = (
        rule.gap_bounds.outer_radius
        if tracks.adjoins_silence[i] | tracks.adjoins_silence[j]
        else rule.bounds.outer_radius
    )
    return measure_point_distance(rule.gap_bounds, tracks.points, i, j) <= limit


@jit_inline
def _find_previous_inlier(tracks: Tracks, rule: StayRule, anchor: int, index: int, lowest: int) -> int:
    """Return the last fix from `lowest` to before `index` that is near `anchor`, or -1 after too many outliers."""
    for i in range(index - 1, max(index - 2 - rule.max_outliers, lowest - 1), -1):
        if _is_within_eps(tracks, rule, anchor, i):
            return i
    return -1


@jit_inline
def _find_next_inlier(tracks: Tracks, rule: StayRule, anchor: int, index: int) -> int:
    """Return the first fix after `index` that is near `anchor`, or -1 after too many outliers or at a track's end."""
    for i in range(index + 1, min(index + 2 + rule.max_outliers, len(tracks.time))):
        if not tracks.follows[i]:
            break
        if _is_within_eps(tracks, rule, anchor, i):
            return i
    return -1


@jit_no_alloc
def _scan_tracks(
    anchor: int, stop: int, tracks: Tracks, rule: StayRule, cursors: IntArray, stay: IntArray
) -> int:
    """Fill `stay` by a sliding-window scan. Resumable, with its state in `cursors`.

    The anchor is the fix that completes the duration, since the first fix would lie at the stay's edge, on the approach.
    """
    time, duration, step_count = tracks.time, rule.duration, 0
    while anchor < stop and step_count < MAX_STEPS_PER_CALL:
        first_unassigned = cursors[_FIRST_UNASSIGNED] if tracks.follows[anchor] else anchor
        window_start, last = max(cursors[_WINDOW_START], first_unassigned), anchor
        while window_start < anchor and time[anchor] - time[window_start + 1] >= duration:
            window_start += 1
        step_count += min(rule.max_outliers, anchor - first_unassigned)
        if (
            time[anchor] - time[window_start] >= duration
            and _find_previous_inlier(tracks, rule, anchor, window_start + 1, first_unassigned) >= 0
            and _find_previous_inlier(
                tracks, rule, anchor, max(cursors[_LAST_OUTLIER], window_start) + 1, first_unassigned
            )
            >= 0
        ):
            first = inlier = anchor
            while inlier >= 0:
                first, inlier = inlier, _find_previous_inlier(tracks, rule, anchor, inlier, first_unassigned)
            cursors[_LAST_OUTLIER], step_count = first - 1, step_count + anchor - first
            if first <= window_start:
                inlier = first
                while inlier >= 0:
                    stay[inlier] = first
                    last, inlier = inlier, _find_next_inlier(tracks, rule, anchor, inlier)
                # Two stays do not even share an instant.
                while last + 1 < stop and tracks.follows[last + 1] and time[last + 1] == time[last]:
                    last += 1
                first_unassigned = last + 1
        cursors[_FIRST_UNASSIGNED], cursors[_WINDOW_START], anchor = first_unassigned, window_start, last + 1
    return anchor
