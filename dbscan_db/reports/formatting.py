"""Formatting of parameters, notes and quantities for a report's readers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.request import LABEL_SECTIONS, Request
from dbscan_db.errors import format_flag
from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS
from dbscan_db.reports.document import ReportColumn
from dbscan_db.units import format_count
lazy from dbscan_db.clustering import Clustering

_POSTGRES_EPOCH_MS = 946_684_800_000  # milliseconds from 1970 to 2000


def format_subtitle(clustering: Clustering) -> str:
    """Return DBSCAN's core rule in words, or another method's title and options."""
    request, space = clustering.request, clustering.source.neighborhood
    if request.uses_range_queries and not vars(request.method):
        eps = None if space.eps is None else format_length(space.eps, space.unit, exact=True)
        return describe_core_rule(request, eps, request.min_points, "predicate" in clustering.unknown_options)
    names = ("eps", "min_points", *(name for name in request.get_options("clusters") if name != "method"))
    phrases = [f"{name} {value}" for name, value in format_options(request.get_options(), names).items()]
    return request.method.title + (", with " if phrases else "") + ", ".join(phrases)


def describe_core_rule(request: Request, eps: str | None, min_points: int, predicate: bool = False) -> str:
    """Return a sentence that defines a core row. `predicate` tells of one that `request` does not contain."""
    density, neighborhood = request.density, request.neighborhood
    density_phrases = [
        (min_points > 1 or not (density.weight or density.min_area)) and format_count(min_points, "row"),
        density.weight and f"a total {density.weight} of {density.min_weight:,.12g}",
        density.min_area and f"an area of {density.min_area}",
    ]
    neighborhood_phrases = [
        eps and f"within {eps}",
        neighborhood.intersects and "among the shapes that it meets",
        neighborhood.features
        and f"in {'standardized ' if neighborhood.standardize else ''}{', '.join(neighborhood.features)}",
        neighborhood.time and f"and {neighborhood.time_eps}",
        request.rows.group_by and f"with the same {' and '.join(request.rows.group_by)}",
        (neighborhood.predicate or predicate) and "for which the predicate holds",
    ]
    density_text = " and ".join(_filter_strings(density_phrases))
    neighborhood_text = " ".join(_filter_strings(neighborhood_phrases))
    return f"DBSCAN: a core row has at least {density_text} {neighborhood_text}"


def format_parameters(clustering: Clustering) -> dict[str, str]:
    """Return the rows of the page's parameter table, by display name."""
    entries = {"source": clustering.source.name, "labels": clustering.name}
    options = {"method": clustering.request.method.name} | clustering.request.get_options(*LABEL_SECTIONS)
    if "min_points" not in clustering.request.method.unsupported_options:
        options |= {"min_points": clustering.request.min_points}
    options |= dict.fromkeys(clustering.unknown_options)
    entries |= format_options(options, options)
    if crs := clustering.source.neighborhood.crs:
        entries["coordinates"] = crs.name
    return entries


def format_options(options: dict[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Return the `options` that are among `names` as text, by display name, with SQL redacted."""
    # A filter can hold values that the readers of a report are not meant to see.
    redacted = options | dict.fromkeys(RAW_SQL_OPTIONS, "given; its SQL is not shown")
    return {
        format_flag(name)[2:].replace("-", " "): _format_value(redacted[name])
        for name in names
        if name in options
    }


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return "yes" if value is True else str(value)


def describe_omissions(request: Request, skipped_count: int) -> list[str]:
    """Return the notes on unusable rows and on features that the map cannot show."""
    return _filter_strings(
        [
            skipped_count
            and f"Left out for a missing or unusable value: {format_count(skipped_count, 'row')}.",
            len(request.neighborhood.features) > 2 and "The map shows the first two features.",
        ]
    )


def build_notes(clustering: Clustering, later_count: int, newer_count: int, skipped_count: int) -> list[str]:
    """Return the notes on what the report omits or cannot distinguish.

    `later_count` rows are known to postdate the run. `newer_count` rows also do, but look like noise.
    """
    return describe_omissions(clustering.request, skipped_count) + _filter_strings(
        [
            later_count and f"Left out, as they came after the run: {format_count(later_count, 'row')}.",
            newer_count
            and f"Newer than the run, and not in the figures: {format_count(newer_count, 'row')}. "
            "Only stored roles could tell them from noise on the map; cluster again, with `role_column` or `into`.",
            not clustering.has_all_rows
            and "Noise is not on the map; to see it, give report the `where` that cluster had.",
            "reachability" in clustering.request.measures
            and not {"ordering", "reachability"} <= set(clustering.measures)
            and "For a reachability plot, cluster with `into`, or `ordering_column` and `reachability_column`.",
        ]
    )


def format_axis_labels(request: Request) -> tuple[str, str]:
    """Return the x and y labels of a plot of features."""
    neighborhood = request.neighborhood
    suffix = " (standardized)" if neighborhood.standardize else ""
    x, y, *_ = *(f"{name}{suffix}" for name in neighborhood.features), "", ""
    return x, y


def format_number(value: float) -> str:
    """Format `value` to three significant digits, or as an integer from 100 upward."""
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e15 else f"{value:.3g}"


def format_length(value: float, unit: str, *, exact: bool = False) -> str:
    """Format a length with its `unit`, in km from 1000 m. `exact` keeps six significant digits."""
    if unit == "m" and value >= 1000:
        value, unit = value / 1000, "km"
    return f"{f'{value:,.6g}' if exact else format_number(value)} {unit}".strip()


def build_area_column(values: FloatArray, meters: float | None) -> ReportColumn:
    """Return the areas in square meters. `meters` is a coordinate unit's length; if it is None, they have no unit."""
    return (
        ReportColumn("Area", values) if meters is None else ReportColumn("Area", values * meters**2, "area")
    )


def build_text_column(heading: str, values: Iterable[str | None], blank: str = "(empty)") -> ReportColumn:
    """Return `values` as a dictionary-encoded column. `blank` replaces the empty string."""
    index_by_text: dict[str | None, int] = {}
    indices = np.array([index_by_text.setdefault(value, len(index_by_text)) for value in values], np.int64)
    return ReportColumn(
        heading, indices, names=["NULL" if text is None else text or blank for text in index_by_text]
    )


def build_time_column(heading: str, microseconds: IntArray, time_type: str | None) -> ReportColumn:
    """Return a column of times from `microseconds` since 2000, PostgreSQL's epoch."""
    display_kind = "date" if time_type == "date" else "minute"
    return ReportColumn(
        heading,
        microseconds // 1000 + _POSTGRES_EPOCH_MS,
        display_kind,
        "UTC" if time_type == "timestamptz" else "",
    )


def _filter_strings(phrases: Iterable[object]) -> list[str]:
    """Return the strings in `phrases`, dropping the falsy values of conditions that did not hold."""
    return [phrase for phrase in phrases if isinstance(phrase, str)]
