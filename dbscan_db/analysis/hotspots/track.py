"""Detection of each period's hot spots with their statuses and statistics, as a `ResultTable`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from dbscan_db.analysis.hotspots.matching import SIGNIFICANCE_LEVEL, match_periods
from dbscan_db.analysis.hotspots.monte_carlo import Baseline, compute_significance
from dbscan_db.analysis.hotspots.options import STATUSES, HotSpotOptions
from dbscan_db.analysis.hotspots.periods import assign_periods, make_single_period
from dbscan_db.engine.advice import warn_about_origin, warn_about_result
from dbscan_db.engine.problem import find_clusters
from dbscan_db.engine.request import Request
from dbscan_db.engine.result_table import Members, ResultTable, SourceColumn, describe_request
from dbscan_db.engine.summary import GEOMETRY_COLUMNS, OutlineBuilder, sort_members, split_into_batches
from dbscan_db.progress import track_step
lazy from dbscan_db.sources.base import Source

_KEY_COLUMNS = {"hotspot_id": "int64", "period": "datetime64[D]"}
_VALUE_COLUMNS = {
    "size": ("int64", 0),
    "previous_size": ("int64", None),
    "status": ("str", "gone"),
    "p_value": ("float64", None),
}
"""Each column's dtype, and its value in a stored row that is no longer a hot spot. Every writer follows this."""
_ADDED_COLUMNS = {
    "observed": ("int64", None),
    "previous_observed": ("int64", None),
    "change_p": ("float64", None),
    "expected": ("float64", None),
    "relative_risk": ("float64", None),
    "merged_into": ("int64", None),
}
"""Likewise for the columns that follow the geometries, which a table of version 0.2 gains in place."""


def build_schema(group_names: Sequence[str], options: HotSpotOptions, request: Request) -> ResultTable:
    """Return the table of hot spots with no rows, for the `group_by` columns `group_names`."""
    columns: dict[str, Any] = {name: np.empty(0, dtype) for name, dtype in _KEY_COLUMNS.items()}
    added_columns = _ADDED_COLUMNS | ({"weight": ("float64", 0)} if request.density.weight else {})
    value_columns = _VALUE_COLUMNS | added_columns
    reserved = (*_KEY_COLUMNS, *value_columns, *GEOMETRY_COLUMNS)
    for name in group_names:
        candidate = name
        while candidate in (*reserved, *columns) or (candidate != name and candidate in group_names):
            candidate = f"group_{candidate}"
        columns[candidate] = SourceColumn(name, np.empty(0, np.int64))
    return ResultTable(
        "hotspots",
        [*_KEY_COLUMNS] if options.period else ["hotspot_id"],
        columns | {name: np.empty(0, dtype) for name, (dtype, _) in value_columns.items()},
        {name: np.empty(0, object) for name in GEOMETRY_COLUMNS},
        geometry_position=len(columns) + len(_VALUE_COLUMNS),
        retired_values={name: value for name, (_, value) in value_columns.items()},
        id_references=["merged_into"],
        added_columns=[*added_columns],
    )


def find_hot_spots(
    source: Source, options: HotSpotOptions, baseline: Baseline | Literal["history", "uniform"] | None = None
) -> tuple[ResultTable, dict[str, Any]]:
    """Cluster each period, match clusters across periods, and compare them with `baseline` or their history.

    Return a row for each hot spot and period, sorted by id and then by period, and the statistics of the run.
    """
    problem, request = source.problem, source.request
    zone = options.resolve_timezone(source.time_zone if source.time_type == "timestamptz" else None)
    rows, row_count = problem.rows, len(problem.rows.ids)
    origin_warnings = warn_about_origin(request, problem.neighborhood, rows.axes, None)
    has_times = rows.time is not None and row_count
    periods = assign_periods(rows.time, options.period, zone) if has_times else make_single_period(row_count)  # type: ignore[arg-type]
    # Each group and period is one stratum. The strata of a group's periods are numbered consecutively.
    row_groups = np.zeros(row_count, np.int64)
    if (
        rows.group is not None and row_count
    ):  # numbered in key order, which is the same for every kind of source
        row_groups = np.unique(rows.renumber_groups(np.arange(row_count)).group, return_inverse=True)[1]  # type: ignore[call-overload]
    strata = row_groups * (len(periods.first_day) + 1) + periods.row_periods
    has_multiple_strata = row_count and strata.min() < strata.max()
    problem = replace(problem, rows=rows._replace(time=None, group=strata if has_multiple_strata else None))
    partition = find_clusters(problem, request)

    members, offsets = sort_members(partition.cluster + 1)
    with track_step("Matching the periods"):
        entries = match_periods(problem, partition, row_groups, periods, options.change)
    with track_step("Outlining the hot spots"):
        neighborhood, xy = problem.neighborhood, np.column_stack(rows.take(members).axes)
        assert neighborhood.crs
        geometries = OutlineBuilder(neighborhood, neighborhood.crs).build_geometries(
            split_into_batches(partition.cluster[members] + 1, members, xy), problem.threads
        )
    significance = None
    if row_count and (options.period or baseline is not None):
        significance = compute_significance(
            problem, request, options, partition, row_groups, periods.row_periods, baseline
        )

    cluster, is_live, is_first = entries.cluster, entries.size > 0, entries.period == 0
    values: dict[str, Any] = {
        "hotspot_id": entries.hotspot_id,
        "period": periods.first_day[entries.period],
        "size": entries.size,
        "status": np.array(STATUSES)[entries.status],
        "observed": np.where(is_first, entries.size, entries.observed),
        "merged_into": np.ma.masked_equal(entries.merged_into, 0),
    }
    for name in ("previous_size", "previous_observed", "change_p"):
        values[name] = np.ma.array(getattr(entries, name), mask=is_first)
    for name in ("p_value", "expected", "relative_risk"):
        by_cluster = getattr(significance, name, None)
        by_entry = np.full(len(cluster), np.nan) if by_cluster is None else by_cluster[cluster]
        values[name] = np.ma.masked_invalid(np.where(is_live, by_entry, np.nan))
    if request.density.weight:
        weights = np.bincount(partition.cluster[members], rows.weights[0][members])
        values["weight"] = np.where(is_live, weights[cluster], 0.0)

    last_statuses, last_day = (
        values["status"][entries.period == len(periods.first_day) - 1],
        periods.first_day[-1],
    )
    description = significance.description if significance else None
    is_significant = values["p_value"].filled(1) <= SIGNIFICANCE_LEVEL
    statistics = {
        "rows": row_count + len(rows.skipped),
        "skipped": len(rows.skipped),
        "hot_spots": int(entries.hotspot_id.max(initial=0)),
        "entries": len(cluster),
        "last_period": None if np.isnat(last_day) else str(last_day),
        "statuses": {name: int(np.count_nonzero(last_statuses == name)) for name in STATUSES},
        "significant": int(np.count_nonzero(is_significant)) if options.simulations else None,
        "null_hypothesis": description,
        "distance": neighborhood.description,
        "warnings": [
            *origin_warnings,
            *warn_about_result(request, len(offsets), len(members), row_count - len(members)),
            *(significance.warnings if significance else ()),
        ],
    }
    recorded_options = {
        "period": options.period,
        "timezone": zone and str(zone),
        "change": None if options.change == "rate" else options.change,
        "simulations": options.simulations,
        "seed": options.simulations and options.seed,
        "null_hypothesis": description,
    }
    table = build_schema(source.group_names, options, request)
    for name, column in table.columns.items():
        table.columns[name] = (
            column._replace(ids=rows.ids[members[offsets][cluster]])
            if isinstance(column, SourceColumn)
            else values[name]
        )
    if request.output.aggregate:
        live_entries = np.flatnonzero(is_live)
        entry_by_cluster = live_entries[np.argsort(cluster[live_entries])]
        table.members = Members(rows.ids[members], entry_by_cluster[partition.cluster[members]])
    table.geometries = {name: getattr(geometries, name)[cluster] for name in GEOMETRY_COLUMNS}
    table.crs = neighborhood.crs
    table.attrs = statistics | {
        "options": describe_request(request)
        | {name: value for name, value in recorded_options.items() if value is not None},
        "source": source.name,
        "groups": table.source_column_names,
    }
    return table, statistics
