"""Calendar periods, and the parts of consecutive periods that are compared."""

from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Any, NamedTuple

import numpy as np

from dbscan_db.engine.ids import sort_unique
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.errors import InputError

_EPOCH = np.datetime64("2000-01-01")  # of a dataset's times
_EPOCH_DATETIME = datetime.combine(_EPOCH.item(), time())
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_PER_DAY = 86_400_000_000
_FIRST_MONDAY = np.datetime64("2001-01-01")  # fixed, so that new rows never move a boundary
_ORIGINS_AND_STEPS = {
    "day": (_FIRST_MONDAY, 1),
    "week": (_FIRST_MONDAY, 7),
    "month": (np.datetime64("2001-01"), 1),
    "quarter": (np.datetime64("2001-01"), 3),
    "year": (np.datetime64("2001-01"), 12),
}
_MIN_FINISHED_COVERAGE = 0.9  # of the previous period's rows, in the part that the last period covers


class Periods(NamedTuple):
    """Periods in ascending order. Each non-empty one but the last is followed by the next calendar period."""

    row_periods: IntArray
    first_day: Any
    counts_as_current: BoolArray
    """Whether each row is counted when its period is compared with the previous one."""
    counts_as_previous: BoolArray
    """Whether each row is counted when its period is compared with the next one."""
    time_share: FloatArray
    """Each period's share of the time that is counted in it and in the previous period."""
    finished: bool = True
    """Whether the rows reach the end of the last period, judging by the rows of the previous one."""


def make_single_period(row_count: int) -> Periods:
    """Return one undated period that contains all rows."""
    is_counted = np.ones(row_count, np.bool_)
    first_day = np.array(["NaT"], "datetime64[D]")
    return Periods(np.zeros(row_count, np.int64), first_day, is_counted, is_counted, np.ones(1))


def assign_periods(times: IntArray, period: str, zone: tzinfo | None) -> Periods:
    """Assign `times`, in microseconds since 2000, to periods such as "month" or "28d".

    With a `zone`, the times are UTC, and periods begin at midnight in that zone.
    """
    origin, step = _ORIGINS_AND_STEPS.get(period) or (_FIRST_MONDAY, int(period.removesuffix("d")))
    unique_times = sort_unique(times)
    days = _EPOCH + sort_unique(unique_times // _MICROSECONDS_PER_DAY)
    margin = np.timedelta64(2 * step, "D")  # the adjacent boundaries must be valid Python dates too
    if days[0] - margin < np.datetime64("0003") or days[-1] + margin >= np.datetime64("9997"):
        raise InputError(
            f"The times run from {days[0]} to {days[-1]}; leave out the rows whose time is only a placeholder."
        )
    one_day = np.timedelta64(1, "D")
    adjacent_days = np.r_[days - one_day, days, days + one_day].astype(origin.dtype)
    period_numbers = sort_unique((adjacent_days - origin).astype(np.int64) // step)
    calendar_starts = origin + sort_unique(np.r_[period_numbers, period_numbers + 1]) * step * _get_unit(
        origin
    )
    first_day = calendar_starts.astype("datetime64[D]")
    starts = (first_day - _EPOCH).astype(np.int64) * _MICROSECONDS_PER_DAY
    if zone:
        offsets = [datetime.combine(day, time(), zone).utcoffset() for day in first_day.tolist()]
        starts -= np.array(offsets, "timedelta64[us]").astype(np.int64)

    first, last = np.searchsorted(starts, unique_times[[0, -1]], "right") - 1
    return _select_compared_parts(
        times, unique_times, starts[first : last + 2], calendar_starts[first : last + 1], zone
    )


def _get_unit(dates: Any) -> Any:
    """Return one day or one month, whichever is the unit of `dates`."""
    return np.ones((), dates.dtype.name.replace("datetime", "timedelta"))


def _select_compared_parts(
    times: IntArray, unique_times: IntArray, starts: IntArray, calendar_starts: Any, zone: tzinfo | None
) -> Periods:
    """Build the periods with the boundaries `starts`, comparing a partial one with the same part of its neighbor.

    `calendar_starts` has the unit in which the periods are counted, days or months.
    No correction by length could replace this, since rows are not uniform over a day, a week or a year.
    """
    row_periods, last = np.searchsorted(starts, times, "right") - 1, len(calendar_starts) - 1
    # Entry k is the half-open interval that is counted when period k is compared with period k - 1.
    current = np.column_stack([starts[:-1], starts[1:]])
    previous, finished = np.roll(current, 1, axis=0), True

    def shift_time(value: int, from_period: int, to_period: int) -> int:
        """Return the time in `to_period` with the calendar position and clock time of `value` in `from_period`.

        For a day that the month lacks, the result keeps the month's last day inside the compared part.
        """
        local_time = (_EPOCH_DATETIME + int(value) * _MICROSECOND).replace(tzinfo=UTC).astimezone(zone or UTC)
        clock_time = np.datetime64(local_time.replace(tzinfo=None), "us")
        unit_start = clock_time.astype(calendar_starts.dtype)
        shifted_start = unit_start + (calendar_starts[to_period] - calendar_starts[from_period])
        unit_end = shifted_start + _get_unit(calendar_starts)
        limit = unit_end - np.timedelta64(int(to_period > from_period), "D")
        shifted_time = shifted_start + (clock_time - unit_start)
        shifted = (shifted_time if shifted_time < unit_end else limit).astype("datetime64[us]").item()
        shifted = shifted.replace(tzinfo=zone or UTC)
        microseconds = (shifted - _EPOCH_DATETIME.replace(tzinfo=UTC)) // _MICROSECOND
        return int(np.clip(microseconds, starts[to_period], starts[to_period + 1]))

    # A period with one distinct time is complete if all are like it: that time only names the period.
    if last and np.diff(np.searchsorted(unique_times, starts)).max() > 1:
        resolution = min(int(np.diff(unique_times).min()), _MICROSECONDS_PER_DAY)
        begin, end = unique_times[0], min(unique_times[-1] + resolution, starts[-1])
        previous[1, 0], current[last, 1] = begin, end
        shifted_begin = shift_time(begin, 0, 1)
        shifted_end = shift_time(end, last, last - 1) if end < starts[-1] else starts[last]
        # The only two periods may have no part in common, and a shorter month may lack the part.
        if shifted_begin < current[1, 1]:
            current[1, 0] = shifted_begin
        if shifted_end > previous[last, 0]:
            previous[last, 1] = shifted_end
        finished = bool(
            np.count_nonzero((row_periods == last - 1) & (times < shifted_end))
            >= _MIN_FINISHED_COVERAGE * np.count_nonzero(row_periods == last - 1)
        )

    def is_within(intervals: IntArray) -> BoolArray:
        return (times >= intervals[row_periods, 0]) & (times < intervals[row_periods, 1])

    current_length, previous_length = np.diff(current)[:, 0], np.diff(previous)[:, 0]
    return Periods(
        row_periods,
        calendar_starts.astype("datetime64[D]"),
        is_within(current),
        is_within(np.roll(previous, -1, axis=0)),
        current_length / (current_length + previous_length),
        finished,
    )
