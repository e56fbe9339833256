"""The general options, by section. Method-specific options are in each method's module."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from dbscan_db import units
from dbscan_db.errors import InputError
from dbscan_db.options.declaration import coerce_text, compile_expression, declare_option

STRATEGIES = ("auto", "index", "block")
# Cosine is computed from the Euclidean distance between unit vectors.
_MINKOWSKI_POWERS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf, "cosine": 2.0}
_AGGREGATE_PATTERN = re.compile(r'(\w+|(?:"[^"]+")+)\s*=\s*(\S.*)', re.DOTALL)
_UP_TO_COMMA = re.compile(r'(?:"[^"]*"|[^,])+')
_UP_TO_SEMICOLON = re.compile(r"""(?:--.*|'[^']*'|"[^"]*"|[^;])+""")


def _parse_aggregates(value: Any) -> tuple[str, ...]:
    """Normalize a mapping, a sequence or a semicolon-separated string to `name=sql` strings."""
    if isinstance(value, Mapping):
        value = [
            f"{name}={compile_expression(sql) if hasattr(sql, 'compile') else sql}"
            for name, sql in value.items()
        ]
    texts = [
        coerce_text("`aggregate`", text) for text in (value if isinstance(value, list | tuple) else [value])
    ]
    definitions = tuple(
        part.strip() for text in texts for part in _UP_TO_SEMICOLON.findall(text) if part.strip()
    )
    for text in definitions:
        if not _AGGREGATE_PATTERN.fullmatch(text):
            raise InputError(
                f"`aggregate` cannot be {text!r}; give a name and an SQL aggregate, such as pop=sum(pop)."
            )
    return definitions


@dataclass(frozen=True)
class RowOptions:
    """Options that select and group the rows."""

    geom: str | None = declare_option(
        str, "COL", "The geometry column, if there are several.", columns="geometry"
    )
    key: tuple[str, ...] = declare_option(
        tuple, "COL", "The unique key; by default the primary key.", (), columns="any"
    )
    where: str | None = declare_option(
        str, "SQL", "Cluster only the rows that pass this filter.", database=True
    )
    group_by: tuple[str, ...] = declare_option(
        tuple, "COL", "Cluster each value of these columns apart.", (), columns="any"
    )
    skip_invalid: bool = declare_option(
        bool, None, "Skip and count rows with impossible coordinates, such as latitude 91."
    )


@dataclass(frozen=True)
class NeighborhoodOptions:
    """Options that define which rows are neighbors."""

    eps: str | None = declare_option(
        str, "D", "The distance: 150m, 2km, 500ft, 1mi, or 150map for map units."
    )
    intersects: bool = declare_option(bool, None, "Shapes that intersect are neighbors.")
    predicate: str | None = declare_option(
        str, "SQL", "A condition on rows a and b; it must hold both ways.", database=True
    )
    time: str | None = declare_option(
        str,
        "COL",
        "A date or timestamp column, or its parts: DATE,TIME or YEAR,MONTH,DAY[,HOUR,MINUTE].",
        columns="time",
    )
    time_eps: str | None = declare_option(str, "T", "How far apart in time neighbors may be: 10min, 3d.")
    three_d: bool = declare_option(bool, None, "Measure in x, y and z.")
    features: tuple[str, ...] = declare_option(
        tuple, "A,B,C", "Numeric columns in place of a geometry.", (), columns="numeric"
    )
    standardize: bool = declare_option(bool, None, "Scale each feature to mean 0 and deviation 1.")
    metric: str = declare_option(
        str, "NAME", "euclidean, manhattan, chebyshev, minkowski:P, or cosine for `features`.", "euclidean"
    )

    def __post_init__(self) -> None:
        _ = self.distance, self.time_span
        if self.eps is not None and self.intersects:
            raise InputError(
                "`eps` and `intersects` are two neighborhoods; give one (shapes that intersect are within any eps)."
            )
        if self.standardize and not self.features:
            raise InputError("`standardize` scales features; add `features`.")
        if self.metric.lower() == "cosine" and not self.features:
            raise InputError(
                "`metric='cosine'` compares the directions of vectors; name their columns with `features`."
            )
        if self.metric.lower() == "cosine" and self.standardize:
            raise InputError(
                "`standardize` moves the origin from which `metric='cosine'` measures angles; drop one of them."
            )
        if self.features and (self.intersects or self.three_d):
            raise InputError(
                "`features` replaces the geometry, so `intersects` and `three_d` do not apply; drop one side."
            )
        if self.features and self.distance and self.distance.unit:
            raise InputError("Features have no length unit; give `eps` as a bare number.")
        if (self.minkowski_power != 2 or self.three_d) and self.intersects:
            raise InputError(
                "`intersects` measures no distance, so `metric` and `three_d` do not apply; use `eps` or drop them."
            )

    @property
    def distance(self) -> units.Quantity | None:
        """The parsed `eps`."""
        return None if self.eps is None else units.parse_length("`eps`", self.eps)

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The comma-separated names in `time`. A source first looks for a column named by the whole of `time`."""
        if self.time is None:
            return ()
        names = tuple(part.strip() for part in _UP_TO_COMMA.findall(self.time))
        return names if len(names) > 1 else (self.time,)

    @property
    def time_span(self) -> timedelta | None:
        """The parsed `time_eps`."""
        return None if self.time_eps is None else units.parse_duration("`time_eps`", self.time_eps)

    @property
    def minkowski_power(self) -> float:
        """The metric as a Minkowski power."""
        name, _, text = self.metric.lower().partition(":")
        if name in _MINKOWSKI_POWERS and not text:
            return _MINKOWSKI_POWERS[name]
        if name != "minkowski" or not text.replace(".", "", 1).isdecimal() or not 1 <= float(text) <= 16:
            raise InputError(
                f"`metric` cannot be {self.metric!r}; give euclidean, manhattan, chebyshev, cosine, "
                "or minkowski:P with P from 1 to 16."
            )
        return float(text)


@dataclass(frozen=True)
class DensityOptions:
    """Options that define a core row, which must meet every condition provided."""

    min_points: int | None = declare_option(
        int,
        "N",
        "Rows in a core's neighborhood, itself included: 4 by default, 2 with `intersects`, "
        "and `min_cluster_size` with hdbscan.",
    )
    weight: str | None = declare_option(
        str, "COL", "A numeric column to sum over the neighborhood.", columns="numeric"
    )
    min_weight: float | None = declare_option(float, "W", "The summed weight that makes a core.")
    min_area: str | None = declare_option(str, "A", "The summed area that makes a core: 500m2, 2ha, 1km2.")

    def __post_init__(self) -> None:
        if (self.weight is None) != (self.min_weight is None):
            raise InputError(
                "`weight` and `min_weight` go together; give both, as in `weight='people'` `min_weight=500`."
            )
        if self.area and not self.area.value:
            raise InputError("`min_area` is 0; give a positive area, such as 2ha.")

    @property
    def area(self) -> units.Quantity | None:
        """The parsed `min_area`."""
        return None if self.min_area is None else units.parse_area("`min_area`", self.min_area)


@dataclass(frozen=True)
class ClusterOptions:
    """Options that filter and postprocess clusters."""

    no_borders: bool = declare_option(bool, None, "Leave border rows as noise (DBSCAN*).")
    min_cluster_size: int | None = declare_option(
        int, "N", "Smaller clusters become noise; for hdbscan, 5 by default."
    )
    max_width: str | None = declare_option(
        str, "D", "Cluster wider clusters again, at a smaller eps, until they fit."
    )
    accuracy: str | None = declare_option(
        str,
        "COL",
        "Each point's 68% error radius in meters; gives each label a confidence.",
        columns="numeric",
    )
    simulations: int = declare_option(int, "N", "The trials behind the confidence: 100 by default.", 100)
    seed: int = declare_option(int, "N", "The seed of those trials: 1 by default.", 1, least=0)

    def __post_init__(self) -> None:
        if self.max_width is not None and not units.parse_length("`max_width`", self.max_width).value:
            raise InputError("`max_width` is 0; give more, such as 200m.")


@dataclass(frozen=True)
class OutputOptions:
    """Options that define where and how the labels are written."""

    column: str | None = declare_option(str, "NAME", "The label column: cluster_id by default.")
    into: str | None = declare_option(
        str, "TABLE", "Write key, cluster_id and role to this table instead.", database=True
    )
    role_column: str | None = declare_option(str, "NAME", "Also write core, border, noise or skipped here.")
    summary: str | None = declare_option(
        str, "TABLE", "Also write a table with a row for each cluster.", database=True
    )
    aggregate: tuple[str, ...] = declare_option(
        tuple,
        "NAME=SQL",
        "Add a column to the summary, such as pop=sum(pop). Repeat it, or join several with semicolons.",
        (),
        database=True,
        parse=_parse_aggregates,
    )
    overwrite: bool = declare_option(
        bool, None, "Replace data that is not this clustering's own.", database=True
    )
    fire_triggers: bool = declare_option(
        bool, None, "Let a first write to a column fire the table's triggers.", database=True
    )
    dry_run: bool = declare_option(bool, None, "Say what would change, and change nothing.", database=True)
    match: str | None = declare_option(
        str,
        "NAME",
        "How a cluster finds its earlier id: by shared rows, or by location in the summary. Later runs remember it.",
        choices=("rows", "location"),
        database=True,
    )
    measure_columns: dict[str, str] = field(default_factory=dict)
    """Column names by measure. Each measure has an option, such as `strength_column`."""

    def __post_init__(self) -> None:
        if self.into and (self.column or len(self.columns) > 1):
            raise InputError(
                "`into` makes all its own columns; drop the options that name a column, or drop `into`."
            )
        if self.match == "location" and not self.summary:
            raise InputError("`match='location'` compares the outlines in a summary table; add `summary`.")

    def with_aggregates(self, aggregate: tuple[str, ...] | None) -> OutputOptions:
        """Return a copy whose `into` table gets the validated `aggregate` columns."""
        if aggregate and not self.into:
            raise InputError("`aggregate` is SQL, which needs a table as the output; add `into`, or drop it.")
        return replace(self, aggregate=aggregate or ())

    @property
    def aggregates(self) -> list[tuple[str, str]]:
        """The name and SQL of each aggregate."""
        return [match.group(1, 2) for match in map(_AGGREGATE_PATTERN.fullmatch, self.aggregate) if match]  # type: ignore[misc]

    @property
    def columns(self) -> dict[str, str]:
        """The names of the columns to write, keyed by labels, roles or a measure."""
        roles = {"roles": self.role_column} if self.role_column else {}
        return {"labels": self.column or "cluster_id"} | roles | self.measure_columns


@dataclass(frozen=True)
class RunOptions:
    """Options that control execution. None of them changes a label."""

    strategy: str = declare_option(
        str, "NAME", "auto, index or block.", "auto", choices=STRATEGIES, database=True
    )
    workers: int | None = declare_option(int, "N", "Threads and reading connections; at most 4 by default.")
    timeout: str | None = declare_option(str, "T", "Give up after this long, changing nothing: 90s, 1h.")
    memory: str | None = declare_option(
        str, "SIZE", "The most to use, such as 1GB; by default, what is available."
    )
    scheduler: Any = declare_option(
        object, "ADDRESS", "Run the tiles on this Dask scheduler's workers.", database=True
    )

    def __post_init__(self) -> None:
        _ = self.time_limit, self.memory_limit
        if self.workers and self.workers > 256:
            raise InputError("`workers` is over 256; give the number of cores.")

    @property
    def memory_limit(self) -> int | None:
        """The parsed `memory`, in bytes."""
        return None if self.memory is None else units.parse_size("`memory`", self.memory)

    @property
    def time_limit(self) -> timedelta | None:
        """The parsed `timeout`."""
        return None if self.timeout is None else units.parse_duration("`timeout`", self.timeout)
