"""The options of `hotspots`, declared once for every interface. Most are shared with `cluster`."""

import re
from dataclasses import dataclass, fields, replace
from datetime import timedelta, tzinfo
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dbscan_db import options as clustering
from dbscan_db.engine.methods.dbscan import Dbscan
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.options import Option, declare_option
lazy from dbscan_db.engine.neighborhoods import Neighborhood

PERIODS = ("day", "week", "month", "quarter", "year")
STATUSES = ("new", "returned", "growing", "stable", "shrinking", "merged", "gone")
_MAX_PERIOD_DAYS = 36_600
_SHARED_OPTIONS = {
    **dict.fromkeys(("geom", "key", "where", "group_by", "skip_invalid", "eps")),
    "min_points": "Rows within eps of a core in one period, itself included: 4 by default.",
    **dict.fromkeys(("weight", "min_weight")),
    "min_cluster_size": "Smaller clusters are no hot spots.",
    "max_width": None,
    "time": "The date or timestamp column that puts each row in a period.",
    "into": "The table to write, with a row for each hot spot and period.",
    "aggregate": "With `into`, add a column such as pop=sum(pop). Repeat it, or join several with semicolons.",
    **dict.fromkeys(("overwrite", "dry_run", "workers", "timeout", "memory")),
}
"""The options shared with `cluster`, each with its help text if that differs."""


def _parse_period(value: Any) -> str:
    """Normalize `value` to one of `PERIODS`, or to a number of days such as 28d."""
    is_whole_days = isinstance(value, timedelta) and not value % timedelta(days=1)
    text = f"{value.days}d" if is_whole_days else str(value).strip().lower()
    if text in PERIODS:
        return text
    match = re.fullmatch(r"([0-9]{1,9}) *(d|days?|w|weeks?)", text)
    day_count = int(match[1]) * (7 if match[2].startswith("w") else 1) if match else 0
    if not 1 <= day_count <= _MAX_PERIOD_DAYS:
        raise InputError(
            f"`period` must be one of {', '.join(PERIODS)}, or whole days or weeks up to 100 years, "
            f"such as 28d or 2w; not {value!r}."
        )
    return f"{day_count}d"


def is_named_baseline(value: Any) -> bool:
    """Return whether the `baseline` option `value` names a null hypothesis, and not a source."""
    return isinstance(value, str) and value in ("history", "uniform")


@dataclass(frozen=True)
class HotSpotOptions:
    """The options that only `hotspots` has."""

    period: str | None = declare_option(
        str,
        "T",
        "Cluster each day, week, month, quarter or year apart, or each span such as 28d.",
        parse=_parse_period,
    )
    timezone: str | None = declare_option(
        str, "ZONE", "Where days begin for times with a zone; by default, in the session's or the column's."
    )
    change: str = declare_option(
        str,
        "NAME",
        "What a status compares: the rate of rows, or their share of all rows of the period and group.",
        "rate",
        choices=("rate", "share"),
    )
    simulations: int | None = declare_option(int, "N", "Compute p-values from this many trials, such as 999.")
    baseline: Any = declare_option(
        object,
        "SOURCE",
        "Where rows are expected: history (the default with `period`), uniform, or polygons, lines or points.",
    )
    controls: Any = declare_option(
        object, "SOURCE", "A sample of points from the population, to pool with the rows and relabel."
    )
    seed: int = declare_option(int, "N", "The seed of the simulations: 1 by default.", 1, least=0)

    def __post_init__(self) -> None:
        if self.baseline is not None and self.controls is not None:
            raise InputError("`baseline` and `controls` both say where rows are expected; give only one.")
        if not self.period and is_named_baseline(self.baseline) and self.baseline == "history":
            raise InputError(
                "`baseline='history'`, or the source as its own baseline, compares periods; add `time` and `period`."
            )
        if self.simulations and not self.period and self.baseline is None and self.controls is None:
            raise InputError(
                "`simulations` needs to know where rows are expected. Add `time` and `period` to test each location "
                "against its own history; or `baseline` with polygons (by area), lines (by length) or points "
                "(a population); or `controls` with a sample of the population; or `baseline='uniform'`."
            )
        if self.change != "rate" and not self.period:
            raise InputError(f"`change={self.change!r}` compares periods; add `time` and `period`.")
        if self.timezone and not self.period:
            raise InputError("`timezone` says where periods begin; add `period`.")
        self.resolve_timezone(None)

    @property
    def baseline_source(self) -> tuple[str, Any] | None:
        """The name and value of the option, `baseline` or `controls`, that holds a second source, if either does."""
        if self.controls is not None:
            return "controls", self.controls
        return (
            None if self.baseline is None or is_named_baseline(self.baseline) else ("baseline", self.baseline)
        )

    def resolve_timezone(self, source_zone: tzinfo | str | None) -> tzinfo | None:
        """Return the zone in which periods begin, or None if the times have no `source_zone`.

        Raise InputError for an unknown zone name.
        """
        # A pytz zone is resolved by name, since it gives wrong offsets to the standard library.
        name = self.timezone or getattr(source_zone, "zone", None) or source_zone
        try:
            zone = ZoneInfo(name) if isinstance(name, str) else name
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise InputError(
                f"{name!r} is not the name of a time zone; give one such as `timezone='America/Chicago'`."
            ) from None
        return zone if source_zone else None


@dataclass(frozen=True)
class _PeriodDbscan(Dbscan):
    """DBSCAN on points, where time determines a row's period and not its neighbors."""

    def check_request(self, request: Request) -> None:
        if request.neighborhood.eps is None:
            raise InputError("No distance was given; add `eps`, as in `eps='150m'`.")

    def check_neighborhood(self, neighborhood: Neighborhood) -> None:
        neighborhood.require_points("A search for hot spots")

    def estimate_bytes_per_row(self, neighborhood: Neighborhood) -> int:
        """Return the memory per row, allowing for the second copy of the cores that matching periods needs."""
        return 3 * super().estimate_bytes_per_row(neighborhood)


@cache
def get_hotspot_options() -> dict[str, Option]:
    """Return every option by name. `baseline` and `controls` take any source that the interface accepts."""
    cluster_options = get_declared_options()
    shared = [
        cluster_options[name]._replace(help=help or cluster_options[name].help)
        for name, help in _SHARED_OPTIONS.items()
    ]
    specific = clustering.iter_declared_options(HotSpotOptions, "clusters")
    last_sections = ("output", "execution")
    return {
        option.name: option
        for option in sorted([*shared, *specific], key=lambda option: option.section in last_sections)
    }


def parse_hotspot_options(**options: Any) -> tuple[Request, HotSpotOptions]:
    """Validate `options`, and split them into the clustering request and the hot spot options."""
    provided = clustering.validate_options(get_hotspot_options(), options)
    hotspot_options = HotSpotOptions(
        **{field.name: provided.pop(field.name, field.default) for field in fields(HotSpotOptions)}
    )
    time = provided.pop("time", None)
    if (time is None) != (hotspot_options.period is None):
        raise InputError(
            "`time` and `period` go together; give both, as in `time='seen_at'` `period='month'`."
        )
    aggregates = provided.pop("aggregate", ())
    request = Request.from_options(**provided)
    if aggregates:
        request = replace(request, output=request.output.with_aggregates(aggregates))
    return replace(
        request, neighborhood=replace(request.neighborhood, time=time), method=_PeriodDbscan()
    ), hotspot_options
