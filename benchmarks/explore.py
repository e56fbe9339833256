"""`suggest`, `quality` and `predict` on a million points, against hand-written equivalents."""

import numpy as np
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench

EPS, MIN_POINTS = 50, 10
LONLAT = {"shape": "ST_Transform(p, 4326)", "column_type": "geometry(Point, 4326)"}

_PEER_PREDICT_SQL = f"""
    CREATE TABLE by_hand AS
    SELECT n.id, (
        SELECT c.cluster_id FROM cores c WHERE ST_DWithin(c.geom, n.geom, {EPS}) ORDER BY c.geom <-> n.geom LIMIT 1)
    FROM new n"""


def run_suite(bench: Bench) -> None:
    """Benchmark the three verbs on one table of city points."""
    count = bench.scale_row_count(1_000_000)
    points = data.generate_city(count)
    data.create_table(bench, "city", points)
    if bench.is_selected("suggest"):
        data.create_table(bench, "lonlat", points, **LONLAT)
        _benchmark_suggest(bench, count)
    dbscan_db.cluster(bench.url, "city", eps=EPS, min_points=MIN_POINTS, into="labels")
    bench.execute("VACUUM ANALYZE labels")
    if bench.is_selected("quality"):
        _benchmark_quality(bench, count)
    if bench.is_selected("predict"):
        _benchmark_predict(bench, points)


def _fetch_array(bench: Bench, query: str) -> np.ndarray:
    return np.array(bench.conn.execute(query.encode(), binary=True).fetchall())


def _benchmark_suggest(bench: Bench, count: int) -> None:
    def run_peer() -> None:
        points = _fetch_array(bench, "SELECT ST_X(geom), ST_Y(geom) FROM city")
        NearestNeighbors(n_neighbors=MIN_POINTS, n_jobs=-1).fit(points).kneighbors(points[::500])

    seconds = bench.measure_seconds(lambda: dbscan_db.suggest(bench.url, "city", min_points=MIN_POINTS))
    bench.print_row(
        f"suggest, {count:,} points",
        seconds,
        "scikit-learn, as many seeds",
        bench.measure_seconds(run_peer),
        "2x",
    )
    for table in ("city", "lonlat"):
        seconds = bench.measure_seconds(
            lambda table=table: bench.run_command("suggest", table, "--min-points", MIN_POINTS)
        )
        bench.print_row(f"the suggest command, {table}", seconds, target="3 s")


def _benchmark_quality(bench: Bench, count: int) -> None:
    def run_peer() -> None:
        rows = _fetch_array(
            bench,
            "SELECT ST_X(geom), ST_Y(geom), cluster_id FROM city JOIN labels USING (id) WHERE cluster_id > 0",
        )
        silhouette_score(rows[:, :2], rows[:, 2], sample_size=10_000, random_state=0)

    seconds = bench.measure_seconds(lambda: dbscan_db.quality(bench.url, "city", into="labels"))
    bench.print_row(
        f"quality, {count:,} points",
        seconds,
        "scikit-learn, 10,000 sampled",
        bench.measure_seconds(run_peer),
        "2x",
    )


def _benchmark_predict(bench: Bench, points: np.ndarray) -> None:
    def predict_in_postgis() -> None:
        bench.execute(
            "CREATE TABLE cores AS SELECT geom, cluster_id FROM city JOIN labels USING (id) WHERE role = 'core'",
            "CREATE INDEX ON cores USING gist (geom)",
            "ANALYZE cores",
            _PEER_PREDICT_SQL,
            "ALTER TABLE by_hand ADD PRIMARY KEY (id)",
        )

    def drop_outputs() -> None:
        bench.execute("DROP TABLE IF EXISTS predicted, cores, by_hand")

    rng = np.random.default_rng(1)
    for count in (max(len(points) // 1000, 1), len(points) // 10, len(points)):
        data.create_table(bench, "new", points[:count] + rng.normal(0, 30, (count, 2)))
        seconds = bench.measure_seconds(
            lambda: dbscan_db.predict(bench.url, "city", "new", into="labels", new_into="predicted"),
            drop_outputs,
        )
        peer_seconds = bench.measure_seconds(predict_in_postgis, drop_outputs, warm_up=False)
        workload = f"predict {count:,} rows by {len(points):,}"
        bench.print_row(workload, seconds, "PostGIS, nearest in a table of cores", peer_seconds, "2x")

    dense = data.generate_blobs(bench.scale_row_count(180_000))
    data.create_table(bench, "blobs", dense)
    data.create_table(bench, "new", dense + rng.normal(0, 5, dense.shape))
    dbscan_db.cluster(bench.url, "blobs", eps=40, min_points=MIN_POINTS)
    seconds = bench.measure_seconds(
        lambda: dbscan_db.predict(bench.url, "blobs", "new", new_into="predicted"), drop_outputs
    )
    bench.print_row(f"predict {len(dense):,} rows in 12 tight blobs", seconds, notes="cores recomputed")
