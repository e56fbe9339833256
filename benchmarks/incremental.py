"""Incremental runs on 3M city points, against a full run and an UPDATE from ST_ClusterDBSCAN."""

import itertools

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench
from dbscan_db import jobs

OPTIONS = {"eps": "50m", "min_points": 10}
UPDATE = """
    UPDATE city t SET theirs = c.label
    FROM (SELECT id, ST_ClusterDBSCAN(geom, 50, 10) OVER () AS label FROM city) c WHERE t.id = c.id"""
DISPLACED_GEOMETRY = "ST_Translate(geom, 200 * random() - 100, 200 * random() - 100)"


def run_suite(bench: Bench) -> None:
    """Benchmark repairs after small edits, and the overhead of change tracking."""
    count = bench.scale_row_count(3_000_000)
    data.create_table(bench, "city", data.generate_city(count, rows_per_square=min(count, 1_000_000)))
    jobs.add(bench.url, "city", "city", incremental=True, **OPTIONS)
    jobs.run(bench.url, "city")
    bench.execute("VACUUM ANALYZE", "CHECKPOINT")
    starts = itertools.count(
        1, 100
    )  # the rows are in random order, so each batch has the data's distribution

    def build_batch_filter() -> str:
        return f"id BETWEEN {(start := next(starts))} AND {start + 99}"

    def run_repair() -> None:
        assert not (reason := jobs.run(bench.url, "city").why_full), reason

    edits = {
        "100 inserts": lambda: bench.execute(
            f"INSERT INTO city SELECT -id, {DISPLACED_GEOMETRY} FROM city WHERE {build_batch_filter()}"
        ),
        "100 deletes": lambda: bench.execute(f"DELETE FROM city WHERE {build_batch_filter()}"),
        "100 moves": lambda: bench.execute(
            f"UPDATE city SET geom = {DISPLACED_GEOMETRY} WHERE {build_batch_filter()}"
        ),
    }
    bench.print_row(
        f"{count:,} points, nothing changed", bench.measure_seconds(run_repair), target="under 0.1 s"
    )
    times = {name: bench.measure_seconds(run_repair, edit) for name, edit in edits.items()}
    rebuild_seconds = bench.measure_seconds(lambda: jobs.run(bench.url, "city", full=True), warm_up=False)
    jobs.remove(bench.url, "city")

    # The fairest full run is a rerun, which writes only the few labels that change.
    full_seconds = bench.measure_seconds(
        lambda: dbscan_db.cluster(bench.url, "city", **OPTIONS), edits["100 inserts"]
    )
    for name, seconds in times.items():
        bench.print_row(name, seconds, "our full rerun", full_seconds, "10x" if name == "100 inserts" else "")
    bench.print_row("a full run that also stores the state", rebuild_seconds, "our full rerun", full_seconds)
    if bench.is_selected("tracking"):
        _benchmark_tracking(bench)
        _benchmark_large_shapes(bench)
    if bench.is_selected("update"):
        bench.execute("ALTER TABLE city ADD theirs int")
        peer_seconds = bench.measure_seconds(lambda: bench.execute(UPDATE), warm_up=False)
        bench.print_row("100 inserts", times["100 inserts"], "ST_ClusterDBSCAN UPDATE", peer_seconds, "100x")


def _benchmark_tracking(bench: Bench) -> None:
    """Measure inserts just below the maximum row count that one statement logs, where tracking costs most."""
    bench.execute(
        "CREATE TABLE batch AS SELECT id, geom FROM city LIMIT 99999",
        "CREATE TABLE plain (LIKE city INCLUDING INDEXES)",
        "CREATE TABLE tracked (LIKE city INCLUDING INDEXES)",
    )
    jobs.add(bench.url, "tracked", "tracked", incremental=True, **OPTIONS)

    def time_statement(table: str, statement: str) -> float:
        def reset_table() -> None:
            bench.execute(f"TRUNCATE {table}")
            jobs.run(bench.url, "tracked")

        return bench.measure_seconds(lambda: bench.execute(statement), reset_table)

    row_loop = "DO $$ DECLARE r record; BEGIN FOR r IN TABLE batch LIMIT 10000 LOOP {}; END LOOP; END $$"
    for name, statement, target in (
        ("a bulk insert, tracked", "INSERT INTO {} TABLE batch", "0.8x"),
        ("single-row inserts, tracked", row_loop.format("INSERT INTO {} VALUES (r.id, r.geom)"), ""),
    ):
        tracked_seconds, untracked_seconds = (
            time_statement(table, statement.format(table)) for table in ("tracked", "plain")
        )
        bench.print_row(
            name,
            tracked_seconds,
            "untracked",
            untracked_seconds,
            target,
            f"adds {tracked_seconds / untracked_seconds - 1:.0%}",
        )


def _benchmark_large_shapes(bench: Bench) -> None:
    bench.execute(
        "CREATE TABLE circles (id int PRIMARY KEY, geom geometry(Polygon, 32616), note int)",
        "CREATE INDEX ON circles USING gist (geom)",
        "INSERT INTO circles SELECT k, ST_Buffer(ST_Point(k * 10, 0, 32616), 3, 1250), 0 "
        f"FROM generate_series(1, {bench.scale_row_count(3000)}) k",
    )

    def update_notes() -> None:
        bench.execute("UPDATE circles SET note = note + 1")

    untracked_seconds = bench.measure_seconds(update_notes)
    jobs.add(bench.url, "circles", "circles", incremental=True, eps=1)
    jobs.run(bench.url, "circles")
    bench.print_row(
        "an update beside polygons of 5,000 vertices, tracked",
        bench.measure_seconds(update_notes),
        "untracked",
        untracked_seconds,
    )
