"""Parsing of times in memory that are given as text or in several columns, as `postgis.read.times` does in SQL."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from dbscan_db.engine.kernels.jit import BoolArray, FloatArray

POSTGRESQL_EPOCH = np.datetime64("2000-01-01", "us")
_DATE_PATTERN = re.compile(r"(\d{4})-(\d\d?)(?:-(\d\d?))?")
_CLOCK_PATTERN = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?")
_PART_RANGES = ((1, 9999), (1, 12), (1, 31), (0, 23), (0, 59), (0, 59))  # from the year to the second
_PART_MICROSECONDS = (3600e6, 60e6, 1e6)


class InvalidTimeError(ValueError):
    """The value in the row at `position` is not a possible date or time."""

    def __init__(self, position: int) -> None:
        self.position = position


def parse_timestamps(texts: Sequence[str | None]) -> tuple[Any, str]:
    """Parse ISO 8601 `texts`, and return datetime64 values and their type. A month stands for its first day."""
    types = set()

    def parse_timestamp(text: str) -> date:
        if match := _DATE_PATTERN.fullmatch(text):
            types.add("date")
            return date(*map(int, match.groups("1")))
        value = datetime.fromisoformat(text if _DATE_PATTERN.match(text) else "")
        types.add("timestamptz" if value.tzinfo else "timestamp")
        return value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value

    values = _parse_distinct(texts, parse_timestamp, "datetime64[us]")
    return values, max(types, default="timestamp")  # the names sort from the narrowest type to the widest


def parse_numbers(texts: Sequence[str | None]) -> FloatArray:
    """Parse `texts` as numbers, with NaN for a missing value."""
    return _parse_distinct(texts, float, "float64")


def parse_clock_times(texts: Sequence[str | None]) -> FloatArray:
    """Parse `texts` such as 01:12, 01:12:30 or 0112 as HHMM numbers, and seconds, of shape (2, n)."""

    def parse_clock_time(text: str) -> complex:
        if not (match := _CLOCK_PATTERN.fullmatch(text)):
            return float(text)
        return complex(int(match[1] + match[2]), float(match[3] or 0))

    values = _parse_distinct(texts, parse_clock_time, "complex128")
    return np.array([values.real, values.imag])


def add_clock_times(dates: Any, hhmm: FloatArray, seconds: FloatArray | float = 0.0) -> Any:
    """Return the datetime64 `dates` at the times of day `hhmm`, in which 112 is 01:12."""
    days = dates.astype("datetime64[D]")
    months, years = days.astype("datetime64[M]"), days.astype("datetime64[Y]")
    parts = [
        years.view(np.int64) + 1970,
        (months - years).view(np.int64) + 1,
        (days - months).view(np.int64) + 1,
    ]
    with np.errstate(invalid="ignore"):  # for an infinite `hhmm`
        clock_parts = [*np.divmod(hhmm, 100), np.broadcast_to(seconds, len(days))]
    return combine_parts([np.where(np.isnat(days), np.nan, part) for part in parts] + clock_parts)


def combine_parts(parts: Sequence[FloatArray]) -> Any:
    """Combine year, month and optionally day, hour, minute and second to datetime64. NaN in a part gives NaT."""
    is_missing = np.logical_or.reduce([np.isnan(part) for part in parts])
    parts = [np.where(is_missing, 1, part).astype(np.float64) for part in parts]
    for index, (part, (low, high)) in enumerate(zip(parts, _PART_RANGES, strict=False)):
        _reject_invalid((part < low) | (part >= high + 1) | ((part != np.floor(part)) & (index < 5)))
    months = ((parts[0] - 1970) * 12 + parts[1] - 1).astype(np.int64).view("datetime64[M]")
    days = months.astype("datetime64[D]") + np.array(parts[2] - 1 if len(parts) > 2 else 0).astype(
        "timedelta64[D]"
    )
    _reject_invalid(days.astype("datetime64[M]") != months)
    values = days.astype("datetime64[us]")
    for part, microseconds in zip(parts[3:], _PART_MICROSECONDS, strict=False):
        values += np.round(part * microseconds).astype("timedelta64[us]")
    values[is_missing] = "NaT"
    return values


def _reject_invalid(is_invalid: BoolArray) -> None:
    if is_invalid.any():
        raise InvalidTimeError(int(is_invalid.argmax()))


def _parse_distinct(texts: Sequence[str | None], parse: Callable[[str], Any], dtype: str) -> Any:
    """Apply `parse` once to each distinct text. A blank one gives NaN or NaT."""
    indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    values = []
    for text in indices:
        try:
            values.append(parse(text.strip()) if text and not text.isspace() else None)
        except ValueError, OverflowError:
            raise InvalidTimeError(texts.index(text)) from None
    return np.array(values, dtype)[np.fromiter(map(indices.__getitem__, texts), np.int64, len(texts))]
