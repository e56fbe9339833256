"""Large tables in bounded memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from benchmarks import data
from benchmarks.harness import Bench

BASE_OPTIONS = {"eps": 50, "min_points": 10}


def run_suite(bench: Bench) -> None:
    """Benchmark large tables with and without a memory limit."""
    if bench.is_selected("ten_million"):
        _benchmark_ten_million(bench)
    if bench.is_selected("skew"):
        _benchmark_skew(bench)


def _time_command_once(bench: Bench, into: str, **options: object) -> tuple[float, str]:
    """Run the command once. Return its seconds, and a note of the client's and the server's peak memory."""
    bench.execute(f"DROP TABLE IF EXISTS {into}", "CHECKPOINT")
    with _sample_backend_memory(bench) as backend_samples:
        start = time.perf_counter()
        peak = bench.run_command("cluster", "t", *bench.format_flags(into=into, **options))
        seconds = time.perf_counter() - start
    return seconds, f"peak {peak} MB, backends {max(backend_samples)} MB"


def _describe_label_differences(bench: Bench) -> str:
    difference_count = bench.fetch_value(
        "SELECT count(*) FROM whole w FULL JOIN bounded b USING (id) WHERE w::text IS DISTINCT FROM b::text"
    )
    return f"{difference_count} labels differ"


def _benchmark_ten_million(bench: Bench) -> None:
    data.create_table(bench, "t", data.generate_city(count := bench.scale_row_count(10_000_000)))
    with _sample_backend_memory(bench) as backend_samples:
        peer_seconds = bench.time_query("SELECT id, ST_ClusterDBSCAN(geom, 50, 10) OVER () FROM t")
    bench.execute("DROP TABLE o")
    _time_command_once(bench, "whole", **BASE_OPTIONS)  # warms up
    unbounded_seconds, notes = _time_command_once(bench, "whole", **BASE_OPTIONS)
    bench.print_row(
        f"{count:,} points to a new table",
        unbounded_seconds,
        "CREATE TABLE AS",
        peer_seconds,
        "12x",
        f"{notes}; the peer's backend {max(backend_samples)} MB",
    )
    seconds, notes = _time_command_once(bench, "bounded", memory="512MB", **BASE_OPTIONS)
    bench.print_row(
        "the same under 512MB",
        seconds,
        "unbounded",
        unbounded_seconds,
        "0.33x",
        f"{notes}; {_describe_label_differences(bench)}",
    )


def _benchmark_skew(bench: Bench) -> None:
    points = data.generate_city(count := bench.scale_row_count(6_000_000))
    points[::2] = data.ORIGIN + 5e4
    data.create_table(bench, "t", points)
    unbounded_seconds, _ = _time_command_once(bench, "whole", **BASE_OPTIONS)
    seconds, notes = _time_command_once(bench, "bounded", memory="512MB", **BASE_OPTIONS)
    workload = f"{count:,} points, half of them duplicates, under 512MB"
    bench.print_row(
        workload,
        seconds,
        "unbounded",
        unbounded_seconds,
        notes=f"{notes}; {_describe_label_differences(bench)}",
    )


@contextmanager
def _sample_backend_memory(bench: Bench) -> Iterator[list[int]]:
    """Yield a growing list of the private memory of this database's backends, in MB. The server must be local."""
    samples, stop_event = [0], threading.Event()
    database = bench.conn.info.dbname

    def collect_samples() -> None:
        while not stop_event.wait(0.25):
            with suppress(psutil.Error):
                processes = [
                    process
                    for process in psutil.process_iter(["name"])
                    if process.info["name"] == "postgres" and database in " ".join(process.cmdline())
                ]
                samples.append(
                    sum(process.memory_info().rss - process.memory_info().shared for process in processes)
                    // 2**20
                )

    (sampler := threading.Thread(target=collect_samples)).start()
    try:
        yield samples
    finally:
        stop_event.set()
        sampler.join()
