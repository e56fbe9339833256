"""Seeded Monte Carlo trials, and the confidence of labels whose coordinates are uncertain."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dbscan_db.engine import ids
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import FloatArray, IntArray, ThreadPool
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.spheroid import to_lonlat
from dbscan_db.engine.verifier import GeosPairVerifier
from dbscan_db.progress import track_step, use_listener

_TRIALS_PER_THREAD = 4  # results held for each thread, so that threads seldom wait for one another


def run_trials[R](
    trial: Callable[[np.random.Generator, ThreadPool], R], count: int, seed: int, threads: ThreadPool
) -> Iterator[R]:
    """Yield the results of `count` trials in order, holding only a few at a time.

    A trial gets one thread, and a generator that depends only on the seed and the trial's number. So the
    results are the same on any number of threads, and the first trials of a long run are those of a short one.
    """

    def run_trial(number: int) -> R:
        threads.check_canceled()
        with use_listener(None):
            result = trial(np.random.default_rng([seed, number]), ThreadPool(1, threads.check_canceled))
        advance(1)
        return result

    with track_step("Simulating", count) as advance:
        if count:  # in this thread, where Ctrl-C can interrupt compiling
            yield run_trial(0)
        batch_size = _TRIALS_PER_THREAD * threads.count
        for start in range(1, count, batch_size):
            yield from threads.map(run_trial, range(start, min(start + batch_size, count)))


ACCURACY_COVERAGE = (
    0.68  # the probability that the true location lies within the radius, as Android states it
)
_RADIUS_IN_DEVIATIONS = math.sqrt(-2 * math.log(1 - ACCURACY_COVERAGE))  # for a circular Gaussian


def estimate_confidence(
    problem: Problem,
    cluster: IntArray,
    compute_clusters: Callable[[Problem], IntArray],
    trials: int,
    seed: int,
) -> FloatArray:
    """Return the fraction of `trials` in which each row keeps its cluster or stays noise.

    It is NaN for a row with no radius. A cluster's successor in a trial is the one with most of its rows.
    """
    rows, neighborhood, count = problem.rows, problem.neighborhood, len(cluster)
    assert rows.accuracy is not None
    # Errors are drawn in order of the rows' values, so that the order of the rows cannot matter.
    values = [
        column for column in (rows.time, *rows.weights, rows.accuracy, *rows.axes[::-1]) if column is not None
    ]
    order, has_radius = np.lexsort(values), np.isfinite(rows.accuracy)
    deviation = np.where(has_radius, rows.accuracy, 0.0)[order] / _RADIUS_IN_DEVIATIONS
    rows = rows.renumber_groups(order)
    if rows.group is not None:
        order = np.lexsort([rows.group, *values])
    rows, cluster = rows.take(order)._replace(ids=np.arange(count)), cluster[order]

    def run_trial(rng: np.random.Generator, threads: ThreadPool) -> np.ndarray:
        displaced = _displace_rows(rows, neighborhood, *(rng.standard_normal((2, count)) * deviation))
        trial_cluster = compute_clusters(
            replace(problem, rows=displaced, create_verifier=GeosPairVerifier, threads=threads)
        )
        overlaps = ids.count_overlaps(cluster + 1, trial_cluster, count)
        best = np.lexsort((overlaps.new, -overlaps.row_counts, overlaps.old))
        best = best[np.diff(overlaps.old[best], prepend=-1) != 0]
        successor = np.full(cluster.max() + 2, -2)
        successor[0], successor[overlaps.old[best]] = -1, overlaps.new[best]
        return trial_cluster == successor[cluster + 1]

    retained_counts = np.zeros(count)
    for is_retained in run_trials(run_trial, trials, seed, problem.threads):
        retained_counts += is_retained
    confidence = np.empty(count)
    confidence[order] = retained_counts / trials
    return np.where(has_radius, confidence, np.nan)


def _displace_rows(rows: Dataset, neighborhood: Neighborhood, east: FloatArray, north: FloatArray) -> Dataset:
    """Return `rows` displaced by `east` and `north` meters."""
    x, y, *height = rows.axes
    if neighborhood.spheroid:  # in the tangent plane, which also works at the poles
        lat = np.radians(y)
        sine, cosine, radius = np.sin(lat), np.cos(lat), neighborhood.spheroid.mean_radius
        lon_offset, lat = to_lonlat(
            np.c_[radius * cosine - north * sine, east, radius * sine + north * cosine]
        ).T
        return rows._replace(axes=[(x + lon_offset + 180) % 360 - 180, lat])
    assert neighborhood.crs
    return rows._replace(
        axes=[
            x + east / neighborhood.crs.meters_per_unit,
            y + north / neighborhood.crs.meters_per_unit,
            *height,
        ]
    )
