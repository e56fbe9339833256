"""--summary against plain SQL, and the time and size of a report."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench

PEER_SQL = """
CREATE TABLE plain AS
SELECT cluster_id, size, core_count, ST_Centroid(rows) AS center, outline, ST_Area(outline), ST_Envelope(rows)
FROM (SELECT *, ST_ConcaveHull(rows, 0.3) AS outline
    FROM (SELECT cluster_id, count(*) AS size, count(*) FILTER (WHERE role = 'core') AS core_count,
            ST_Collect(geom) AS rows
        FROM city JOIN labels USING (id) WHERE cluster_id IS NOT NULL GROUP BY cluster_id) grouped
    OFFSET 0) outlined
"""


def run_suite(bench: Bench) -> None:
    """Benchmark the summary, both report formats, and the report's peak memory."""
    count = bench.scale_row_count(1_000_000)
    data.create_table(bench, "city", data.generate_city(count))
    cluster = partial(dbscan_db.cluster, bench.url, "city", eps=50, min_points=10, into="labels")
    cluster()
    bench.execute("VACUUM ANALYZE labels")
    if bench.is_selected("summary"):
        peer_seconds = bench.measure_seconds(
            lambda: bench.execute(PEER_SQL),
            lambda: bench.execute("DROP TABLE IF EXISTS plain"),
            warm_up=False,
        )
        total_seconds = bench.measure_seconds(
            partial(cluster, summary="s"), lambda: bench.execute("DROP TABLE IF EXISTS s")
        )
        summary_seconds = total_seconds - bench.measure_seconds(cluster)
        workload, peer_name = (
            f"what --summary adds to a run on {count:,} points",
            "GROUP BY with ST_ConcaveHull",
        )
        bench.print_row(workload, summary_seconds, peer_name, peer_seconds, "2x")
    with TemporaryDirectory() as directory:
        for extension in ("html", "png") if bench.is_selected("report") else ():
            file = Path(directory, f"map.{extension}")
            seconds = bench.measure_seconds(
                partial(dbscan_db.report, bench.url, "city", file, into="labels", overwrite=True)
            )
            target, size = (
                ("under 15 MB" if extension == "html" else ""),
                f"{file.stat().st_size / 1e6:.1f} MB",
            )
            bench.print_row(f"report of {count:,} points as .{extension}", seconds, target=target, notes=size)
        if bench.is_selected("memory"):
            points = data.ORIGIN + np.random.default_rng(0).uniform(0, 1e6, (count // 2, 2))
            data.create_table(bench, "pairs", np.r_[points, points + 1])
            clusters = dbscan_db.cluster(bench.url, "pairs", eps=2, min_points=2, into="paired").clusters
            peaks = []
            flags = bench.format_flags(
                into="paired", output=Path(directory, "pairs.html"), overwrite=True, memory="700MB"
            )
            seconds = bench.measure_seconds(
                lambda: peaks.append(bench.run_command("report", "pairs", *flags)), warm_up=False
            )
            workload = f"the report command, {clusters:,} clusters in {count:,} points"
            bench.print_row(workload, seconds, target="within --memory 700MB", notes=f"{max(peaks)} MB")
