"""Hot spots by category and month, and simulations, against hand-written equivalents."""

import time

import geopandas
import numpy as np
import shapely
from scipy.special import rel_entr
from sklearn.cluster import DBSCAN
from sklearn.neighbors import KDTree

import dbscan_db
from benchmarks.harness import DATA_DIRECTORY, Bench

MIN_POINTS, SIMULATIONS, PEER_TRIALS = 5, 999, 3
PEER_SQL = """
WITH labeled AS (
    SELECT *, ST_ClusterDBSCAN(geom, {eps}, {min_points}) OVER (PARTITION BY category, month) AS cluster
    FROM (SELECT category, date_trunc('month', time) AS month, ST_Transform(geom, 32616) AS geom FROM assaults) r
), spots AS (
    SELECT category, month, cluster, count(*) AS size, ST_Centroid(ST_Collect(geom)) AS center,
        ST_ConcaveHull(ST_Collect(geom), 0.5) AS outline
    FROM labeled WHERE cluster IS NOT NULL GROUP BY category, month, cluster)
SELECT DISTINCT ON (category, month, cluster) s.category, s.month, s.cluster, s.size, p.size AS previous_size,
    ST_Transform(s.center, 4326) AS center, ST_Transform(s.outline, 4326) AS outline
FROM spots s LEFT JOIN spots p
    ON p.category = s.category AND p.month = s.month - interval '1 month' AND ST_DWithin(p.outline, s.outline, {eps})
ORDER BY category, month, cluster, p.size DESC"""


def run_suite(bench: Bench) -> None:
    """Benchmark `hotspots` on the Chicago assaults."""
    dbscan_db.load(bench.url, DATA_DIRECTORY / "chicago_assaults.csv.gz", "assaults")
    bench.execute(
        f"DELETE FROM assaults WHERE id > {bench.scale_row_count(148_636)}", "VACUUM FULL ANALYZE assaults"
    )
    if bench.is_selected("months"):
        for eps in (300, 600):
            _benchmark_months(bench, eps)
    if bench.is_selected("simulations"):
        for eps in (150, 300):
            _benchmark_simulations(bench, eps, MIN_POINTS)


def _benchmark_months(bench: Bench, eps: int) -> None:
    options = {
        "eps": f"{eps}m",
        "min_points": MIN_POINTS,
        "group_by": "category",
        "time": "time",
        "period": "month",
    }
    seconds = bench.measure_seconds(
        lambda: dbscan_db.hotspots(bench.url, "assaults", into="o", **options),
        lambda: bench.execute("DROP TABLE IF EXISTS o"),
    )
    notes = f"{bench.fetch_value('SELECT count(*) FROM o WHERE size > 0'):,} clusters"
    peer_name = "ST_ClusterDBSCAN by partition, hulls and a join"
    peer_seconds = bench.time_query(PEER_SQL.format(eps=eps, min_points=MIN_POINTS))
    bench.print_row(f"Chicago by category and month, {eps} m", seconds, peer_name, peer_seconds, "2x", notes)


def _benchmark_simulations(bench: Bench, eps: int, min_points: int) -> None:
    query = """SELECT ST_X(p), ST_Y(p), date_trunc('month', time)::date - date '1970-01-01'
        FROM assaults, ST_Transform(geom, 32616) p WHERE p IS NOT NULL"""
    rows = np.array(bench.conn.execute(query, binary=True).fetchall())
    xy, months = rows[:, :2], rows[:, 2].astype(np.int64)
    frame = geopandas.GeoDataFrame(
        {"time": months.astype("datetime64[D]")}, geometry=shapely.points(xy), crs=32616
    )
    options = {"eps": f"{eps}m", "min_points": min_points, "time": "time", "period": "month"}
    dbscan_db.hotspots(frame, simulations=1, **options)  # compiles
    start = time.process_time()
    dbscan_db.hotspots(frame, simulations=SIMULATIONS, **options)
    seconds = time.process_time() - start

    tree, random, start = KDTree(xy), np.random.default_rng(0), time.process_time()
    for _ in range(PEER_TRIALS):
        _compute_peer_score(xy, tree, random.permutation(months), eps, min_points)
    peer_seconds = (time.process_time() - start) * (SIMULATIONS + 1) / PEER_TRIALS

    peaks = []
    for count in (19, SIMULATIONS):
        bench.execute("DROP TABLE IF EXISTS o")
        flags = bench.format_flags(into="o", simulations=count, **options)
        peaks.append(bench.run_command("hotspots", "assaults", *flags))
    notes = (
        f"CPU time; the peer is extrapolated from {PEER_TRIALS} trials; "
        f"{peaks[0]} MB with 19 trials, {peaks[1]} MB with {SIMULATIONS}"
    )
    workload = f"{SIMULATIONS} trials of {len(xy):,} rows by month, {eps} m, min points {min_points}"
    bench.print_row(workload, seconds, "a loop over scikit-learn", peer_seconds, "50x", notes)


def _compute_peer_score(xy: np.ndarray, tree: KDTree, months: np.ndarray, eps: int, min_points: int) -> float:
    """Return the highest space-time permutation score of any month's cluster. `tree` indexes `xy`."""
    highest_score = 0.0
    for month in np.unique(months):
        points = xy[months == month]
        model = DBSCAN(eps, min_samples=min_points).fit(points)
        core_labels = model.labels_[model.core_sample_indices_]
        if not len(core_labels):
            continue
        neighbors = tree.query_radius(model.components_, eps)
        for label in range(core_labels.max() + 1):
            zone = np.unique(np.concatenate(neighbors[core_labels == label]))
            observed, expected = np.count_nonzero(months[zone] == month), len(zone) * len(points) / len(xy)
            if observed > expected:
                score = rel_entr(observed, expected) + rel_entr(len(xy) - observed, len(xy) - expected)
                highest_score = max(highest_score, score)
    return highest_score
