"""The extension's functions, on a temporary embedded server regardless of --db."""

import psycopg

from benchmarks import data
from benchmarks.harness import Bench, create_scratch_database
from tests import extension_server


def run_suite(bench: Bench) -> None:
    """Install the extension, and benchmark `dbscan_labels`."""
    with (
        extension_server.create_public_directory() as directory,
        extension_server.start_embedded_server(extension_server.find_accessible_python(directory)) as server,
        create_scratch_database(server.url, bench.scale, bench.only) as bench,
    ):
        bench.execute("CREATE EXTENSION dbscan_db CASCADE")
        if bench.is_selected("small"):
            _benchmark_small_table(bench)
        if bench.is_selected("points"):
            data.create_table(bench, "t", data.generate_city(count := bench.scale_row_count(1_000_000)))
            _compare_with_postgis(bench, f"{count:,} points", 50, 10, "7x")
        if bench.is_selected("footprints"):
            data.create_footprint_table(bench, "t", count := bench.scale_row_count(200_000))
            _compare_with_postgis(bench, f"{count:,} footprints within 20 m", 20, 5, "2x")


def _build_labels_query(eps: int, min_points: int) -> str:
    call = f"dbscan_labels('SELECT id, geom FROM t', eps => '{eps}m', min_points => {min_points})"
    return f"SELECT count(cluster_id) FROM {call}"


def _compare_with_postgis(bench: Bench, workload: str, eps: int, min_points: int, target: str) -> None:
    peer_query = (
        f"SELECT count(c) FROM (SELECT id, ST_ClusterDBSCAN(geom, {eps}, {min_points}) OVER () AS c FROM t) o"
    )
    counts = set()
    seconds = bench.measure_seconds(
        lambda: counts.add(bench.fetch_value(_build_labels_query(eps, min_points)))
    )
    peer_seconds = bench.measure_seconds(lambda: counts.add(bench.fetch_value(peer_query)), warm_up=False)
    notes = "" if len(counts) == 1 else f"the clustered rows differ: {sorted(counts)}"
    bench.print_row(f"dbscan_labels, {workload}", seconds, "ST_ClusterDBSCAN", peer_seconds, target, notes)


def _benchmark_small_table(bench: Bench) -> None:
    def call_in_new_session() -> None:
        with psycopg.connect(bench.url) as conn:
            conn.execute(_build_labels_query(1000, 4).encode())

    data.create_table(bench, "t", data.generate_city(1000))
    bench.print_row(
        "1,000 rows, warm",
        bench.measure_seconds(lambda: bench.fetch_value(_build_labels_query(1000, 4))),
        target="under 10 ms",
    )
    bench.print_row(
        "1,000 rows, a session's first call", bench.measure_seconds(call_in_new_session), target="under 0.5 s"
    )
