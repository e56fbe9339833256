"""Each method against its peer. Rows are in memory, or else both sides read the table and neither writes."""

import warnings
from dataclasses import replace
from importlib.util import find_spec

import geopandas
import numpy as np
import pandas as pd
import shapely
import trackintel
from hdbscan import HDBSCAN
from sklearn.cluster import OPTICS
lazy import hdbscan_rs

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench

SIZE_OPTIONS = {"min_points": 10, "min_cluster_size": 25}


def run_suite(bench: Bench) -> None:
    """Benchmark each method at its row counts."""
    bench = replace(bench, repeat_budget_seconds=2)
    parts = {
        "hdbscan": (_benchmark_hdbscan, [100_000]),
        "rust": (_benchmark_hdbscan_rs, [1000, 100_000, 300_000]),
        "optics": (_benchmark_optics, [10_000]),
        "alone": (_benchmark_without_peer, [100_000, 1_000_000]),
        "stays": (_benchmark_stays, [1000, 100_000, 1_000_000]),
        "width": (_benchmark_max_width, [1000, 100_000, 1_000_000]),
        "predecon": (_benchmark_predecon, [1000, 100_000, 200_000, 1_000_000]),
        "accuracy": (_benchmark_accuracy, [1000, 100_000, 1_000_000]),
    }
    for name, (run_part, counts) in parts.items():
        for count in counts if bench.is_selected(name) else ():
            run_part(bench, max(bench.scale_row_count(count), 100))


def _benchmark_hdbscan_rs(bench: Bench, count: int) -> None:
    points, workload = data.generate_city(count), f"HDBSCAN*, {count:,} city points in memory"
    seconds, clusters = _time_in_memory(bench, points, method="hdbscan", **SIZE_OPTIONS)
    if not find_spec("hdbscan_rs"):
        bench.print_row(workload, seconds, notes="the peer is in the extra bench-rust")
        return
    peer = hdbscan_rs.HDBSCAN(min_samples=10, min_cluster_size=25)
    peer_seconds = bench.measure_seconds(lambda: peer.fit_predict(points))
    notes = f"{clusters:,} clusters; the peer finds {peer.labels_.max() + 1:,}"
    bench.print_row(workload, seconds, "hdbscan-rs", peer_seconds, "2x at 300k", notes)


def _benchmark_stays(bench: Bench, count: int) -> None:
    fixes, true_count = _generate_tracks(count)
    options = {"eps": "100m", "time": "tracked_at", "min_duration": "10min", "time_eps": "15min"}
    seconds, clusters = _time_in_memory(bench, fixes, method="stays", group_by="user_id", **options)
    position_fixes, staypoints = trackintel.Positionfixes(fixes), []
    with warnings.catch_warnings(action="ignore"):
        peer_seconds = bench.measure_seconds(
            lambda: staypoints.append(
                position_fixes.generate_staypoints(
                    dist_threshold=100, time_threshold=10, gap_threshold=15, include_last=True
                )[1]
            ),
            warm_up=False,
        )
    notes = f"{clusters:,} stays of {true_count:,} true ones; the peer finds {len(staypoints[-1]):,}"
    bench.print_row(
        f"Stays, {count:,} fixes in memory", seconds, "trackintel", peer_seconds, "5x at 1M", notes
    )


def _generate_tracks(count: int) -> tuple[geopandas.GeoDataFrame, int]:
    """Return fixes and their true number of stays.

    Each person has 5,000 fixes, one every 30 s with 10 m of noise, and alternately walks 20 minutes and stays 30.
    """
    rng, row = np.random.default_rng(0), np.arange(count)
    heading = rng.uniform(0, 2 * np.pi, count // 100 + 1)[row // 100]
    steps = np.c_[np.cos(heading), np.sin(heading)] * np.where(row % 100 < 40, 42, 0)[:, None]
    meters = steps.cumsum(axis=0) + rng.normal(0, 10, (count, 2))
    columns = {"user_id": row // 5000, "tracked_at": pd.to_datetime(row % 5000 * 30, unit="s", utc=True)}
    return geopandas.GeoDataFrame(columns, geometry=shapely.points(meters / 111_320), crs=4326), count // 100


def _benchmark_max_width(bench: Bench, count: int) -> None:
    points, options = data.generate_city(count), {"eps": 100, "min_points": 10}
    data.create_table(bench, "city", points)
    baseline_seconds, unsplit_count = _time_in_memory(bench, points, **options)
    seconds, split_count = _time_in_memory(bench, points, max_width=500, **options)
    workload, notes = (
        f"Max width 500 m, {count:,} city points",
        f"{unsplit_count:,} clusters become {split_count:,}",
    )
    bench.print_row(f"{workload} in memory", seconds, "without it", baseline_seconds, "0.33x", notes)
    seconds, baseline_seconds = (
        bench.time_library("city", max_width=500, **options),
        bench.time_library("city", **options),
    )
    bench.print_row(f"{workload} to a new table", seconds, "without it", baseline_seconds, "0.33x")


def _benchmark_predecon(bench: Bench, count: int) -> None:
    """Use four features, with 30% of the rows near a plane, 30% near a hyperplane, and the rest uniform."""
    rng, subset_size = np.random.default_rng(0), count * 3 // 10
    rows = rng.uniform(0, (count / 200_000) ** 0.25, (count, 4))
    rows[:subset_size, :2] = rng.normal(0.05, 0.002, (subset_size, 2))
    rows[subset_size : 2 * subset_size, 2] = rng.normal(0.2, 0.002, subset_size)
    options = {"eps": 0.04, "min_points": 10}
    seconds, clusters = _time_in_memory(
        bench, rows, method="predecon", variance=1e-4, preference=10, **options
    )
    baseline_seconds, _ = _time_in_memory(bench, rows, **options)
    workload = f"PreDeCon, {count:,} rows of 4 features in memory"
    bench.print_row(workload, seconds, "DBSCAN", baseline_seconds, "0.33x at 200k", f"{clusters:,} clusters")


def _benchmark_accuracy(bench: Bench, count: int) -> None:
    frame = pd.DataFrame(data.generate_city(count), columns=["x", "y"]).assign(radius=20.0)
    options = {"x": "x", "y": "y", "crs": data.SRID, "eps": 100, "min_points": 10}
    seconds, _ = _time_in_memory(bench, frame, accuracy="radius", simulations=20, **options)
    baseline_seconds, _ = _time_in_memory(bench, frame, **options)
    bench.print_row(
        f"Confidence from 20 trials, {count:,} city points in memory",
        seconds,
        "21 plain runs",
        21 * baseline_seconds,
    )


def _time_in_memory(bench: Bench, rows: object, **options: object) -> tuple[float, int]:
    """Return the seconds that `labels` takes on `rows`, and the cluster count."""
    clusters = []
    seconds = bench.measure_seconds(lambda: clusters.append(dbscan_db.labels(rows, **options).cluster_id))
    return seconds, clusters[-1].nunique()


def _benchmark_hdbscan(bench: Bench, count: int) -> None:
    data.create_table(bench, "city", data.generate_city(count))
    seconds, clusters = _time_dry_run(bench, method="hdbscan")
    # This peer's min_samples leaves the row itself out.
    peer = HDBSCAN(
        min_samples=SIZE_OPTIONS["min_points"] - 1, min_cluster_size=SIZE_OPTIONS["min_cluster_size"]
    )
    peer_seconds = bench.measure_seconds(lambda: peer.fit(_fetch_points(bench)), warm_up=False)
    notes = f"{clusters:,} clusters; the peer finds {peer.labels_.max() + 1:,}"
    bench.print_row(f"HDBSCAN*, {count:,} city points", seconds, "hdbscan", peer_seconds, "5x", notes)


def _benchmark_optics(bench: Bench, count: int) -> None:
    data.create_table(bench, "city", data.generate_city(count))
    seconds, clusters = _time_dry_run(bench, method="optics", eps=1000)
    peer = OPTICS(
        min_samples=SIZE_OPTIONS["min_points"],
        min_cluster_size=SIZE_OPTIONS["min_cluster_size"],
        max_eps=1000,
    )
    peer_seconds = bench.measure_seconds(lambda: peer.fit(_fetch_points(bench)), warm_up=False)
    notes = f"{clusters:,} clusters; the peer finds {peer.labels_.max() + 1:,}"
    bench.print_row(
        f"OPTICS, {count:,} city points, eps 1 km", seconds, "scikit-learn", peer_seconds, "20x", notes
    )
    seconds, _ = _time_dry_run(bench, method="optics", eps=1_000_000)
    bench.print_row(f"OPTICS, {count:,} city points, eps beyond them all", seconds)


def _benchmark_without_peer(bench: Bench, count: int) -> None:
    data.create_table(bench, "city", data.generate_city(count))
    for name, options in [
        ("HDBSCAN*", {"method": "hdbscan"}),
        ("OPTICS", {"method": "optics", "eps": 1_000_000}),
    ]:
        seconds, clusters = _time_dry_run(bench, **options)
        flags = [
            f"--{option.replace('_', '-')}={value}" for option, value in (SIZE_OPTIONS | options).items()
        ]
        peak = bench.run_command("cluster", "city", "--into", options["method"], *flags)
        notes = f"{clusters:,} clusters; the command, with --into, peaks at {peak} MB"
        bench.print_row(f"{name}, {count:,} city points", seconds, notes=notes)


def _time_dry_run(bench: Bench, **options: object) -> tuple[float, int]:
    results = []
    seconds = bench.measure_seconds(
        lambda: results.append(dbscan_db.cluster(bench.url, "city", dry_run=True, **SIZE_OPTIONS, **options))
    )
    return seconds, results[-1].clusters


def _fetch_points(bench: Bench) -> np.ndarray:
    """Fetch the points in the fastest way, so that the peer's time is almost all its own computation."""
    packed = bench.conn.execute(
        "SELECT string_agg(point_send(geom::point), '') FROM city", binary=True
    ).fetchall()[0][0]
    return np.frombuffer(packed, ">f8").astype(np.float64).reshape(-1, 2)
