"""`export` and `load` of points in each format against ogr2ogr, and `labels` against a script.

Each is timed as a separate process, including its imports.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dbscan_db
from benchmarks import data
from benchmarks.harness import Bench

COLUMNS = (
    "ST_X(p) AS x, ST_Y(p) AS y, date '2020-01-01' + id::int % 1500 AS day, "
    "(ARRAY['street', 'café', 'residence'])[id % 3 + 1] AS category"
)
# What ogr2ogr needs to write the same file as `export`. Most of its builds lack Parquet.
FORMATS = {
    "csv": ["-lco", "GEOMETRY=AS_WKT"],
    "gpkg": [],
    "shp": [],
    "fgb": ["-lco", "SPATIAL_INDEX=NO"],
    "geojson": ["-t_srs", "EPSG:4326"],
    "parquet": None,
}
EPS = 30
_SKLEARN_SCRIPT = f"""
import sys, geopandas, sklearn.cluster
frame = geopandas.read_file(sys.argv[1], use_arrow=True)
frame["cluster_id"] = sklearn.cluster.DBSCAN({EPS}, min_samples=10).fit_predict(frame.get_coordinates())
frame.to_file(sys.argv[2], use_arrow=True)
"""


def run_suite(bench: Bench) -> None:
    """Benchmark each file format at two sizes."""
    bench = replace(bench, repeat_budget_seconds=0)  # one run of each
    for row_count in map(bench.scale_row_count, (100_000, 1_000_000)):
        data.create_table(bench, "city", data.generate_city(row_count), columns=COLUMNS)
        for extension in FORMATS:
            if bench.is_selected(name := f".{extension}, {row_count:,}"):
                with TemporaryDirectory() as directory:
                    _benchmark_export(bench, name, path := Path(directory, f"city.{extension}"))
                    _benchmark_load(bench, name, path, row_count)
        if row_count == bench.scale_row_count(100_000) and bench.is_selected(
            name := f"labels .gpkg, {row_count:,}"
        ):
            with TemporaryDirectory() as directory:
                _benchmark_labels(bench, name, Path(directory, "city.gpkg"))


def _benchmark_export(bench: Bench, name: str, path: Path) -> None:
    def remove_output() -> None:
        for file in path.parent.iterdir():
            file.unlink()

    options = FORMATS[path.suffix[1:]]
    peer_arguments = None if options is None else [path, f"PG:{bench.url}", "city", *options]
    _compare_with_ogr2ogr(bench, f"export {name}", ["export", "city", path], peer_arguments, remove_output)


def _benchmark_load(bench: Bench, name: str, path: Path, row_count: int) -> None:
    arguments = ["load", path, "loaded"]
    peer_arguments = ["-f", "PostgreSQL", f"PG:{bench.url}", path, "-nln", "loaded", "-lco", "PRECISION=NO"]
    peer_arguments += ["-gt", "unlimited", "--config", "PG_USE_COPY", "YES"]
    if path.suffix == ".csv":  # of coordinates, as most are
        bench.execute("CREATE VIEW plain AS SELECT id, x, y, day, category FROM city")
        dbscan_db.export(bench.url, "plain", path, overwrite=True)
        bench.execute("DROP VIEW plain")
        arguments += ["--srid", data.SRID]
        peer_arguments += [
            "-oo",
            "X_POSSIBLE_NAMES=x",
            "-oo",
            "Y_POSSIBLE_NAMES=y",
            "-oo",
            "AUTODETECT_TYPE=YES",
        ]
        peer_arguments += ["-a_srs", f"EPSG:{data.SRID}"]
    remove_output = partial(bench.execute, "DROP TABLE IF EXISTS loaded", "CHECKPOINT")
    _compare_with_ogr2ogr(
        bench, f"load {name}", arguments, None if path.suffix == ".parquet" else peer_arguments, remove_output
    )
    assert bench.fetch_value("SELECT count(geom) FROM loaded") == row_count


def _compare_with_ogr2ogr(
    bench: Bench, name: str, arguments: list, peer_arguments: list | None, remove_output: Callable[[], object]
) -> None:
    """Time ogr2ogr and then dbscan-db, so that the remaining output is that of dbscan-db."""
    peer_seconds, peaks = None, []
    if peer_arguments and shutil.which("ogr2ogr"):
        ogr2ogr = partial(subprocess.run, ["ogr2ogr", *peer_arguments], check=True, capture_output=True)
        peer_seconds = bench.measure_seconds(ogr2ogr, remove_output, warm_up=False)
    seconds = bench.measure_seconds(
        lambda: peaks.append(bench.run_command(*arguments)), remove_output, warm_up=False
    )
    bench.print_row(
        name, seconds, "`ogr2ogr`" if peer_seconds else "", peer_seconds, "1x", f"{max(peaks)} MB"
    )


def _benchmark_labels(bench: Bench, name: str, path: Path) -> None:
    dbscan_db.export(bench.url, "city", path)
    output = path.with_stem("labeled")
    remove_output = partial(output.unlink, missing_ok=True)
    run_peer = partial(subprocess.run, [sys.executable, "-c", _SKLEARN_SCRIPT, path, output], check=True)
    run_command = partial(bench.run_command, "labels", path, "--eps", EPS, "--min-points", 10, "-o", output)
    seconds = bench.measure_seconds(run_command, remove_output)
    peer_seconds = bench.measure_seconds(run_peer, remove_output, warm_up=False)
    bench.print_row(name, seconds, "GeoPandas and scikit-learn", peer_seconds, "1x")
