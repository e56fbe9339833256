"""The labels of the periods of stored hot spots, and the lookup of one period by a date."""

import re
from contextlib import suppress
from datetime import date, timedelta

from dbscan_db.errors import InputError

_MONTH_COUNTS = {"month": 1, "quarter": 3, "year": 12}
_DAY_COUNTS = {"day": 1, "week": 7}
_LABEL_FORMATS = {
    "day": "{0}",
    "week": "week of {0}",
    "month": "{0:%Y-%m}",
    "quarter": "{0:%Y} Q{1}",
    "year": "{0:%Y}",
}


def compute_period_end(first_day: date, length: str) -> date:
    """Return the day after the period that begins on `first_day`. `length` is the `period` option of hotspots."""
    if length in _MONTH_COUNTS:
        year, month = divmod(12 * first_day.year + first_day.month - 1 + _MONTH_COUNTS[length], 12)
        return date(year, month + 1, 1)
    return first_day + timedelta(_DAY_COUNTS.get(length) or int(length.removesuffix("d")))


def format_period(first_day: date, length: str) -> str:
    """Return the label of the period that begins on `first_day`."""
    if length in _LABEL_FORMATS:
        return _LABEL_FORMATS[length].format(first_day, (first_day.month + 2) // 3)
    return f"{first_day} to {compute_period_end(first_day, length) - timedelta(1)}"


def find_period(period: str | date, first_days: list[date], length: str) -> date:
    """Return the one of the ascending `first_days` whose period contains `period`, or raise InputError.

    A year, a quarter or a month stands for its first day.
    """
    day = _parse_day(period)
    for first_day in first_days:
        if first_day <= day < compute_period_end(first_day, length):
            return first_day
    nearest = min(first_days, key=lambda first_day: abs(first_day - day))
    raise InputError(
        f"There is no hot spot in `period` {period}; give one that has some, such as {nearest}. "
        f"The first begins on {first_days[0]}, and the last on {first_days[-1]}."
    )


def _parse_day(period: str | date) -> date:
    text = period.isoformat()[:10] if isinstance(period, date) else str(period).strip()
    if match := re.fullmatch(r"([0-9]{4})(?:[- ]?[Qq]([1-4])|-([0-9]{1,2})(?:-([0-9]{1,2}))?)?", text):
        year, quarter, month, day = match.groups()
        with suppress(ValueError):
            return date(int(year), 3 * int(quarter) - 2 if quarter else int(month or 1), int(day or 1))
    raise InputError(
        f"`period` cannot be {period!r}; give a date in it, such as 2024-03-15, 2024-03, 2024-Q1 or 2024."
    )
