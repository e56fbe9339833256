"""Rows in memory, with no database, against the libraries that notebooks use."""

import dbscan
import geopandas
import numpy as np
import shapely
from sklearn.cluster import DBSCAN

import dbscan_db
import dbscan_db.sklearn
from benchmarks import data
from benchmarks.harness import Bench

EPS, MIN_POINTS = 50, 10


def run_suite(bench: Bench) -> None:
    """Benchmark arrays and GeoDataFrames at two sizes."""
    for count in (bench.scale_row_count(100_000), bench.scale_row_count(1_000_000)):
        if bench.is_selected(f"array {count}"):
            _benchmark_array(bench, data.generate_city(count, seed=7))
    for count in (1000, bench.scale_row_count(1_000_000)):
        if bench.is_selected(f"frame {count}"):
            _benchmark_frame(bench, data.generate_city(count, seed=8))


def _benchmark_array(bench: Bench, points: np.ndarray) -> None:
    workload = f"{len(points):,} points in an array"
    estimator_seconds = bench.measure_seconds(
        lambda: dbscan_db.sklearn.DBSCAN(EPS, min_samples=MIN_POINTS).fit(points)
    )
    labels_seconds = bench.measure_seconds(lambda: dbscan_db.labels(points, eps=EPS, min_points=MIN_POINTS))
    package_seconds = bench.measure_seconds(lambda: dbscan.DBSCAN(points, EPS, MIN_POINTS))
    sklearn_seconds = bench.measure_seconds(
        lambda: DBSCAN(EPS, min_samples=MIN_POINTS, n_jobs=-1).fit(points), warm_up=False
    )
    for name, seconds in (("estimator", estimator_seconds), ("labels", labels_seconds)):
        bench.print_row(f"{workload}, {name}", seconds, "the package dbscan", package_seconds, "2.5x at 1M")
        bench.print_row(f"{workload}, {name}", seconds, "scikit-learn", sklearn_seconds, "30x at 1M")


def _benchmark_frame(bench: Bench, points: np.ndarray) -> None:
    frame = geopandas.GeoDataFrame(geometry=shapely.points(points), crs=data.SRID)
    eps = EPS if len(points) > 1000 else 1000

    def run_peer() -> object:
        xy = shapely.get_coordinates(frame.geometry.array)
        return frame.assign(cluster_id=DBSCAN(eps, min_samples=MIN_POINTS).fit_predict(xy))

    seconds = bench.measure_seconds(lambda: dbscan_db.labels(frame, eps=f"{eps}m", min_points=MIN_POINTS))
    bench.print_row(
        f"{len(points):,} rows of a GeoDataFrame",
        seconds,
        "scikit-learn",
        bench.measure_seconds(run_peer),
        "1x",
    )
