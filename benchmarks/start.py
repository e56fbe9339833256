"""The fixed cost of a run: imports, startup and round trips."""

import subprocess
import sys

from benchmarks import data
from benchmarks.harness import Bench
from benchmarks.kinds import generate_uniform
from benchmarks.latency import add_latency


def run_suite(bench: Bench) -> None:
    """Benchmark 1,000 rows locally and with 20 ms of latency, and `--help`."""

    def time_python(*arguments: str) -> float:
        return bench.measure_seconds(
            lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        )

    data.create_table(bench, "t", generate_uniform(1000))
    peer_seconds = bench.time_query("SELECT id, ST_ClusterDBSCAN(geom, 50, 10) OVER () FROM t")
    bench.print_row(
        "1,000 rows, library",
        bench.time_library("t", eps=50, min_points=10),
        "ST_ClusterDBSCAN",
        peer_seconds,
    )
    import_seconds = time_python("-c", "import psycopg, numpy, numba")
    command_seconds, _ = bench.time_command("t", eps=50, min_points=10)
    bench.print_row(
        "1,000 rows, whole command",
        command_seconds,
        "importing psycopg, NumPy and numba",
        import_seconds,
        "0.4x",
    )
    with add_latency(bench, 0.020) as remote_bench:
        peer_seconds = remote_bench.time_query("SELECT id, ST_ClusterDBSCAN(geom, 50, 10) OVER () FROM t")
        bench.print_row(
            "1,000 rows, 20 ms away, library",
            remote_bench.time_library("t", eps=50, min_points=10),
            "ST_ClusterDBSCAN",
            peer_seconds,
        )
    bench.print_row("--help", time_python("-m", "dbscan_db", "--help"), target="under 0.3 s")
