"""DBSCAN on points, as a command and in the library, against ST_ClusterDBSCAN."""

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench
from benchmarks.kinds import KINDS, generate_roads

BASE_OPTIONS = {"eps": 50, "min_points": 10}
PEER_QUERY = "SELECT id, ST_ClusterDBSCAN(geom, 50, 10) OVER () AS label FROM t"
UPDATE = f"UPDATE t SET cluster_id = p.label FROM ({PEER_QUERY}) p WHERE p.id = t.id"


def run_suite(bench: Bench) -> None:
    """Benchmark each kind of output, key and strategy."""
    parts = {
        "new_table": _benchmark_new_table,
        "keys": _benchmark_keys,
        "column": _benchmark_column,
        "groups": _benchmark_groups,
        "blobs": _benchmark_blobs,
        "index": _benchmark_index,
    }
    for name, run_part in parts.items():
        if bench.is_selected(name):
            run_part(bench)


def _compare_library_and_command(
    bench: Bench, workload: str, peer_query: str, targets: tuple[str, str], **options: object
) -> None:
    peer_seconds = bench.time_query(peer_query)
    bench.print_row(
        f"{workload}, library",
        bench.time_library("t", **options),
        "ST_ClusterDBSCAN",
        peer_seconds,
        targets[0],
    )
    seconds, peak = bench.time_command("t", **options)
    bench.print_row(
        f"{workload}, command", seconds, "ST_ClusterDBSCAN", peer_seconds, targets[1], f"peak {peak} MB"
    )


def _benchmark_new_table(bench: Bench) -> None:
    for name, generate_points in (("street", generate_roads), ("city", data.generate_city)):
        data.create_table(bench, "t", generate_points(count := bench.scale_row_count(1_000_000)))
        _compare_library_and_command(
            bench, f"{count:,} {name} points to a new table", PEER_QUERY, ("12x", "7x"), **BASE_OPTIONS
        )


def _benchmark_keys(bench: Bench) -> None:
    for kind in ("uuid keys", "text keys"):
        data.create_table(
            bench, "t", generate_roads(count := bench.scale_row_count(1_000_000)), **KINDS[kind][1]
        )
        _compare_library_and_command(
            bench, f"{count:,} street points with {kind}", PEER_QUERY, ("", "5x"), **BASE_OPTIONS
        )


def _benchmark_column(bench: Bench) -> None:
    points = generate_roads(count := bench.scale_row_count(1_000_000))

    def recreate_table() -> None:
        data.create_table(bench, "t", points)

    def run_command() -> None:
        bench.run_command("cluster", "t", *bench.format_flags(**BASE_OPTIONS))

    peer_seconds = bench.measure_seconds(
        lambda: bench.execute("ALTER TABLE t ADD cluster_id bigint", UPDATE), recreate_table, warm_up=False
    )
    update_changed = f"{UPDATE} AND t.cluster_id IS DISTINCT FROM p.label"
    peer_rerun_seconds = bench.measure_seconds(
        lambda: bench.execute(update_changed), lambda: bench.execute("VACUUM t"), warm_up=False
    )
    workload = f"{count:,} street points to a new column, command"
    bench.print_row(
        workload,
        bench.measure_seconds(run_command, recreate_table),
        "ALTER TABLE and UPDATE",
        peer_seconds,
        "2.7x",
    )
    bench.execute("VACUUM t")
    bench.print_row(
        "the same again, with nothing changed",
        bench.measure_seconds(run_command),
        "with IS DISTINCT FROM",
        peer_rerun_seconds,
    )


def _benchmark_groups(bench: Bench) -> None:
    data.create_table(
        bench,
        "t",
        generate_roads(count := bench.scale_row_count(1_000_000)),
        columns="'g' || id % 1000 AS team",
    )
    peer_query = "SELECT id, ST_ClusterDBSCAN(geom, 1000, 4) OVER (PARTITION BY team) FROM t"
    _compare_library_and_command(
        bench, f"{count:,} street points in 1,000 groups", peer_query, ("2x", "2x"), eps=1000, group_by="team"
    )


def _benchmark_blobs(bench: Bench) -> None:
    data.create_table(bench, "t", data.generate_blobs(count := bench.scale_row_count(180_000)))
    _compare_library_and_command(
        bench,
        f"{count:,} points in 12 dense blobs",
        PEER_QUERY.replace("50", "40"),
        ("", ""),
        eps=40,
        min_points=10,
    )


def _benchmark_index(bench: Bench) -> None:
    data.create_table(bench, "t", generate_roads(count := bench.scale_row_count(100_000)))
    seconds = bench.measure_seconds(
        lambda: dbscan_db.cluster(bench.url, "t", strategy="index", dry_run=True, **BASE_OPTIONS)
    )
    bench.print_row(
        f"{count:,} street points, strategy index, dry run",
        seconds,
        "ST_ClusterDBSCAN",
        bench.time_query(PEER_QUERY),
    )
