"""Twenty settings on one read, against a loop over scikit-learn; and plot, against GeoPandas."""

import io
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas
import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import DBSCAN

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench

MIN_POINTS = [5, 10, 20, 40]
# The small city is as wide as the large one, so its points lie farther apart.
CASES = {20_000: ([100, 200, 300, 400, 500], "10x"), 1_000_000: ([20, 30, 40, 50, 60], "50x")}


def run_suite(bench: Bench) -> None:
    """Benchmark `sweep`, its HTML page, and `plot`."""
    for count, (eps, target) in CASES.items() if bench.is_selected("settings") else ():
        points = data.generate_city(bench.scale_row_count(count))
        seconds = bench.measure_seconds(
            partial(dbscan_db.sweep, points, crs=data.SRID, eps=eps, min_points=MIN_POINTS)
        )
        settings, notes = list(product(eps, MIN_POINTS)), ""
        if count > 100_000:  # its time is that of its range queries, whatever the min points
            settings, notes = [(e, 10) for e in eps], "the peer ran each eps once, and that counts four times"
        peer_seconds = (
            bench.measure_seconds(partial(_run_sklearn_loop, points, settings), warm_up=False)
            * 20
            / len(settings)
        )
        workload = f"20 settings, {len(points):,} points"
        bench.print_row(workload, seconds, "a loop over scikit-learn", peer_seconds, target, notes)

    points = data.generate_city(bench.scale_row_count(100_000))
    if bench.is_selected("page"):
        with TemporaryDirectory() as directory:
            file = Path(directory, "sweep.html")
            options = {
                "eps": [50, 100, 150, 200, 250],
                "min_points": MIN_POINTS,
                "file": file,
                "overwrite": True,
            }
            seconds = bench.measure_seconds(lambda: dbscan_db.sweep(points, crs=data.SRID, **options))
            size = f"{file.stat().st_size / 1e6:.1f} MB"
            bench.print_row(f"20 settings as a page, {len(points):,} points", seconds, notes=size)
    if bench.is_selected("plot"):
        labeled = dbscan_db.labels(
            geopandas.GeoSeries.from_xy(*points.T, crs=data.SRID), eps=150, min_points=10
        )
        seconds = bench.measure_seconds(partial(_draw_and_save, partial(dbscan_db.plot, labeled)))
        colored = labeled.assign(color=labeled.cluster_id.fillna(0).astype(int) % 20)
        peer_seconds = bench.measure_seconds(
            partial(_draw_and_save, partial(colored.plot, "color", markersize=1)), warm_up=False
        )
        bench.print_row(f"plot and save {len(points):,} points", seconds, "GeoDataFrame.plot", peer_seconds)


def _run_sklearn_loop(points: np.ndarray, settings: list[tuple[int, int]]) -> None:
    for eps, min_points in settings:
        DBSCAN(eps, min_samples=min_points, n_jobs=-1).fit(points)


def _draw_and_save(draw: partial[object]) -> None:
    figure = Figure()
    draw(ax=figure.subplots())
    figure.savefig(io.BytesIO(), format="png")
