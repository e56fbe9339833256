"""The Monte Carlo test of hot spots: a scan statistic whose candidate zones are DBSCAN's clusters."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import shapely

from dbscan_db.analysis.hotspots.null_hypotheses import (
    ControlsNull,
    HistoryNull,
    NullHypothesis,
    Observations,
    PopulationNull,
    RegionNull,
)
from dbscan_db.analysis.hotspots.options import HotSpotOptions
from dbscan_db.analysis.hotspots.regions import (
    Baseline,
    EqualAreaProjection,
    Region,
    find_outliers,
    transform_baseline,
)
from dbscan_db.analysis.hotspots.scores import Sample, Zones
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.cells import Grid, link_cores
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem, find_clusters
from dbscan_db.engine.request import Request
from dbscan_db.engine.simulation import run_trials
from dbscan_db.engine.verifier import GeosPairVerifier
from dbscan_db.errors import InputError
from dbscan_db.progress import log
from dbscan_db.units import format_count

__all__ = ["Baseline", "Significance", "compute_significance"]

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Significance(NamedTuple):
    """The statistics of each cluster, by cluster number. A value that was not computed is NaN."""

    expected: FloatArray
    relative_risk: FloatArray
    """The rows in the cluster's zone, divided by `expected`."""
    p_value: FloatArray
    description: str | None = None
    """The null hypothesis as a sentence, if there is one."""
    warnings: tuple[str, ...] = ()


def compute_significance(
    problem: Problem,
    request: Request,
    options: HotSpotOptions,
    partition: Partition,
    row_groups: IntArray,
    row_periods: IntArray,
    baseline: Baseline | Literal["history", "uniform"] | None,
) -> Significance:
    """Compare the rows in each cluster's zone with those that `baseline` expects, by default the rows' history.

    `partition` holds the clusters of `problem`, whose rows are in `row_groups` and `row_periods`. A p-value is
    the rank of a cluster's score among each trial's highest score over all groups and periods.
    """
    missing = np.full(partition.cluster.max(initial=-1) + 1, np.nan)
    if not len(problem.rows.ids) or not (baseline or options.period):
        return Significance(missing, missing, missing)
    if isinstance(baseline, Baseline) and any(
        isinstance(value, shapely.Geometry) for value in (options.baseline, options.controls)
    ):
        assert problem.neighborhood.crs  # a bare shape is in the rows' coordinate system
        baseline = baseline._replace(geometry=baseline.geometry._replace(crs=problem.neighborhood.crs))
    null, order, description, warnings = _build_null_hypothesis(
        problem, request, partition, row_groups, row_periods, baseline or "history"
    )
    for warning in warnings:
        log.warning(warning)
    if not len(missing):
        return Significance(missing, missing, missing, description, warnings)

    observations = null.observations
    index = observations.index
    cores, clusters = _select_cores(Partition(partition.core[order], partition.cluster[order]))
    zones = Zones.from_cores(index, cores, clusters, observations.grid.squared_eps)
    observed, expected = zones.count_points(index, zones.strata), null.compute_expected(zones)
    p_value = missing
    if options.simulations:
        scores = null.compute_scores(zones, observed, expected)

        def run_trial(rng: np.random.Generator, threads: ThreadPool) -> float:
            trial_problem = replace(problem, create_verifier=GeosPairVerifier, threads=threads)
            return compute_highest_score(trial_problem, request, null, null.simulate_rows(rng))

        exceedance_counts = np.ones(len(scores))  # the observed rows count as one trial
        for highest_score in run_trials(run_trial, options.simulations, options.seed, problem.threads):
            exceedance_counts += highest_score >= scores
        p_value = exceedance_counts / (options.simulations + 1)
    expected = null.refine_expected(zones, expected)
    return Significance(expected, observed / expected, p_value, description, warnings)


def compute_highest_score(problem: Problem, request: Request, null: NullHypothesis, sample: Sample) -> float:
    """Cluster `sample` as `problem` and `request` specify, and return the highest score, or 0 without clusters."""
    squared_eps, is_clustered = null.observations.grid.squared_eps, False
    if not (problem.density.thresholds or request.clusters.max_width or request.clusters.min_cluster_size):
        is_clustered, cores, clusters = link_cores(sample.index, squared_eps, problem.density.min_points)
    if not is_clustered:
        rows = sample.rows._replace(ids=np.arange(len(sample.order)), group=null.observations.row_strata)
        cores, clusters = _select_cores(find_clusters(replace(problem, rows=rows), request))
    return null.find_highest_score(sample, Zones.from_cores(sample.index, cores, clusters, squared_eps))


def _select_cores(partition: Partition) -> tuple[IntArray, IntArray]:
    """Return the indices of the cores that are in a cluster, and their clusters."""
    cores = np.flatnonzero(partition.core & (partition.cluster >= 0))
    return cores, partition.cluster[cores]


def _build_null_hypothesis(
    problem: Problem,
    request: Request,
    partition: Partition,
    row_groups: IntArray,
    row_periods: IntArray,
    baseline: Baseline | Literal["history", "uniform"],
) -> tuple[NullHypothesis, IntArray, str, tuple[str, ...]]:
    """Return the null hypothesis, the index in `problem` of each row that it holds, its description and warnings."""
    neighborhood, rows = problem.neighborhood, problem.rows
    warnings: tuple[str, ...] = ()
    included = np.arange(len(rows.ids))
    if baseline == "uniform":
        hull, is_outside = _build_hull(problem)
        included = np.flatnonzero(~is_outside | (partition.cluster >= 0))
        if is_outside.any():
            outliers = format_count(int(is_outside.sum()), "outlying row")
            warnings = (f"The area of `baseline='uniform'` leaves out {outliers}.",)
    observations, order = _sort_observations(
        problem.take(included), np.broadcast_to(row_groups, len(rows.ids))[included], row_periods[included]
    )
    order = included[order]

    if baseline == "history":
        if row_periods.min() == row_periods.max():
            warnings = (
                "All rows are in one period, so none differs from its history; give a shorter `period` or a `baseline`.",
            )
        scope = " within each group" if request.rows.group_by else ""
        description = (
            f"Each location has the same share of the rows in every period{scope}, as in its history."
        )
        return HistoryNull(observations), order, description, warnings
    if baseline == "uniform":
        description = "The rows fall independently and uniformly in their convex hull, without outliers."
        return RegionNull(observations, hull), order, description, warnings

    name, (dimension, parts) = baseline.name, transform_baseline(neighborhood, baseline)
    projection = EqualAreaProjection.from_longitudes(neighborhood, rows.axes[0])
    x, y = projection.project(*rows.axes)
    no_overlap_error = InputError(
        f"No row lies in the area of {name}; check its coordinate system, or give another {baseline.option}."
    )
    shapes = projection.project_shapes(parts) if dimension else None
    vertices = shapely.get_coordinates(shapes).T if dimension else projection.project(*parts.T)
    (west, south), (east, north) = np.min(vertices, axis=1), np.max(vertices, axis=1)
    margin = max(east - west, north - south) / 100  # rows lie beside a straight line, not on it
    if max(west - x.max(), x.min() - east, south - y.max(), y.min() - north) > margin:
        raise no_overlap_error
    if not dimension:
        points = f"the {format_count(len(parts), 'point')} of {name}"
        if baseline.is_controls:
            description = f"The rows and {points} are samples of the same population."
            return ControlsNull(observations, [*parts.T]), order, description, ()
        description = f"The rows fall independently on {points}, each as likely."
        return PopulationNull(observations, [*parts.T]), order, description, ()

    region = Region(neighborhood, projection, shapes, dimension)
    outside_count = np.count_nonzero(~shapely.intersects_xy(region.geometry, x, y)) if dimension == 2 else 0
    if outside_count == len(x) or not region.measure:
        raise no_overlap_error
    if outside_count:
        warnings = (f"{outside_count:,} of {len(x):,} rows lie outside {name}, where no random row falls.",)
    extent = "in the polygons" if dimension == 2 else "along the lines"
    description = f"The rows fall independently and uniformly {extent} of {name}."
    return RegionNull(observations, region), order, description, warnings


def _build_hull(problem: Problem) -> tuple[Region, BoolArray]:
    """Return the convex hull of the rows that are not outliers, and a mask of the outliers outside it."""
    neighborhood, axes = problem.neighborhood, problem.rows.axes
    is_outlier = find_outliers(neighborhood, problem.rows)
    projection = EqualAreaProjection.from_longitudes(neighborhood, axes[0][~is_outlier])
    xy = np.column_stack(projection.project(*axes))
    inliers = xy[~is_outlier]
    hull = shapely.convex_hull(shapely.linestrings(np.r_[inliers, inliers[:1]]))
    if hull.area <= 1e-12 * hull.length**2:
        raise InputError(
            "The rows lie on one line, so `baseline='uniform'` has no area; give lines or points as `baseline`."
        )
    return Region(neighborhood, projection, [hull], 2), is_outlier & ~shapely.intersects_xy(hull, *xy.T)


def _sort_observations(
    problem: Problem, row_groups: IntArray, row_periods: IntArray
) -> tuple[Observations, IntArray]:
    """Return the rows sorted by stratum and cell, and the index of each in `problem`.

    Hashes of the values order the groups and break ties, so the keys and group numbers have no effect.
    """
    neighborhood, rows = problem.neighborhood, problem.rows
    hashes = np.zeros(len(rows.ids), np.uint64)
    for column in (*rows.axes, *rows.weights, row_periods):
        hashes = (hashes ^ (column + 0.0).view(np.uint64)) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    row_groups = np.unique(row_groups, return_inverse=True)[1]
    group_hashes = np.zeros(row_groups.max() + 1, np.uint64)
    np.add.at(group_hashes, row_groups, hashes)
    period_count, group_ranks = row_periods.max() + 1, np.argsort(np.argsort(group_hashes))
    strata, row_strata = np.unique(group_ranks[row_groups] * period_count + row_periods, return_inverse=True)

    order = np.argsort(hashes)
    coordinates = [axis[order] for axis in neighborhood.get_coordinates(rows)]
    grid = Grid.from_coordinates(coordinates, neighborhood.radius_bounds[1])
    index, index_order = grid.build_index(coordinates, row_strata[order])
    order = order[index_order]
    sorted_rows = Dataset(rows.ids, weights=rows.weights, axes=rows.axes).take(order)
    return Observations(
        neighborhood, grid, sorted_rows, index, row_strata[order], strata // period_count
    ), order
