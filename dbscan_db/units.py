"""Parsing and formatting of quantities with units: 150m, 2ha, 3d, 1GB."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from dbscan_db.errors import InputError

METERS_PER_UNIT = {"m": "1", "km": "1000", "ft": "0.3048", "mi": "1609.344"}
SQUARE_METERS_PER_UNIT = {"m2": "1", "ha": "1e4", "km2": "1e6"}
SECONDS_PER_UNIT = {"ms": "0.001", "s": "1", "m": "60", "min": "60", "h": "3600", "d": "86400", "w": "604800"}
BYTES_PER_UNIT = {"b": "1", "kb": str(2**10), "mb": str(2**20), "gb": str(2**30), "tb": str(2**40)}

_QUANTITY_PATTERN = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-z]+2?)?\s*")
_LENGTH_ALIASES = {
    "meter": "m",
    "metre": "m",
    "kilometer": "km",
    "kilometre": "km",
    "feet": "ft",
    "mile": "mi",
}
_LENGTH_ALIASES |= {"degree": "deg"}
_TIME_ALIASES = {"second": "s", "minute": "min", "hour": "h", "day": "d", "week": "w"}
_MAX_VALUE = 1e150  # its square is still a double


class Quantity(NamedTuple):
    """A length or an area. `unit` is "m" (meters, or square meters), "map", "deg", or "" if bare."""

    value: float
    unit: str


def parse_length(option: str, quantity: str | float) -> Quantity:
    """Parse a length such as 150m. `option` is the name that an `InputError` shows."""
    value, unit = _parse_quantity(
        option, quantity, METERS_PER_UNIT | {"": "1", "map": "1", "deg": "1"}, "150m", _LENGTH_ALIASES
    )
    return Quantity(value, "m" if unit in METERS_PER_UNIT else unit)


def parse_area(option: str, quantity: str | float) -> Quantity:
    """Parse an area such as 2ha. `option` is the name that an `InputError` shows."""
    value, unit = _parse_quantity(option, quantity, SQUARE_METERS_PER_UNIT | {"": "1", "map": "1"}, "2ha")
    return Quantity(value, "m" if unit in SQUARE_METERS_PER_UNIT else unit)


def parse_duration(option: str, quantity: str | timedelta) -> timedelta:
    """Parse a duration such as 3d. An uppercase M is rejected, since it may mean months."""
    if isinstance(quantity, timedelta):
        quantity = f"{quantity.total_seconds()}s"
    if re.search(r"[\d. ]MS?\s*$", str(quantity)):
        raise InputError(
            f"{option} cannot be {quantity!r}, since M may mean months or minutes; "
            f"give a unit such as 6min or 180d ({', '.join(SECONDS_PER_UNIT)})."
        )
    value, _ = _parse_quantity(option, quantity, SECONDS_PER_UNIT, "3d", _TIME_ALIASES)
    if value > 1000 * 366 * 86400:
        raise InputError(f"{option} is over 1,000 years; give a shorter time.")
    return timedelta(seconds=value)


def check_time_eps_for_dates(time_eps: str | None, column: str) -> None:
    """Raise `InputError` unless `time_eps` is a whole number of days, as the dates in `column` are."""
    if time_eps is None or (whole_days := round_down_to_days(time_eps)) == time_eps:
        return
    problem = "is minutes" if re.search(r"[\d. ]m\s*$", time_eps) else f"would act as {whole_days}"
    raise InputError(
        f"`time_eps={time_eps!r}` {problem}, and {column} holds whole days; give days or weeks, such as 30d, "
        "or 0d for the same day, or add the time of day, as in `time='day,time_of_day'`."
    )


def round_down_to_days(time_eps: str) -> str:
    """Return `time_eps` if it is whole days, or else the whole days within it, which pair the same dates."""
    duration = parse_duration("`time_eps`", time_eps)
    return f"{duration.days}d" if duration % timedelta(days=1) else time_eps


def parse_size(option: str, quantity: str) -> int:
    """Parse a size such as 1GB into bytes."""
    return int(_parse_quantity(option, quantity, BYTES_PER_UNIT, "1GB")[0])


def format_count(number: int, noun: str) -> str:
    """Format `number` with thousands separators, followed by `noun` in the singular or plural."""
    return f"{number:,} {noun}{'s' if number != 1 else ''}"


def _parse_quantity(
    option: str,
    quantity: object,
    units: Mapping[str, str],
    example: str,
    aliases: Mapping[str, str] | None = None,
) -> tuple[float, str]:
    """Return the non-negative value of `quantity`, multiplied by its factor in `units`, and its unit."""
    match = _QUANTITY_PATTERN.fullmatch(str(quantity).lower())
    unit = (match[2] or "") if match else ""
    unit = (aliases or {}).get(unit.removesuffix("s"), unit)
    if not match or unit not in units:
        raise InputError(
            f"{option} cannot be {str(quantity)!r}; give a finite number and a unit "
            f"({', '.join(filter(None, units))}), such as {example}."
        )
    # Decimal, so that 1.1km is the same double as 1100m.
    value = float(Decimal(match[1]) * Decimal(units[unit]))
    if not 0 <= value <= _MAX_VALUE:
        problem = "negative" if value < 0 else "too large"
        raise InputError(f"{option} {quantity} is {problem}; give an amount such as {example}.")
    return math.fabs(value), unit
