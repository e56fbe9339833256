"""Lines and polygons, against ST_ClusterDBSCAN."""

import dbscan_db
from benchmarks import data
from benchmarks.harness import DATA_DIRECTORY, Bench

REAL_DATASETS = [
    ("liechtenstein_buildings", 32632, 25, 5),
    ("porto_alegre_roads", 32722, 0, 3),
    ("nyc_tracts_2010", 32618, 0, 2),
    ("world_rivers", 6933, 50_000, 2),
]


def run_suite(bench: Bench) -> None:
    """Benchmark generated footprints and real datasets."""
    parts = {"footprints": _benchmark_footprints, "real": _benchmark_real_data, "lonlat": _benchmark_lonlat}
    for name, run_part in parts.items():
        if bench.is_selected(name):
            run_part(bench)


def _time_postgis(bench: Bench, eps: float, min_points: int, shape: str = "geom") -> float:
    return bench.time_query(f"SELECT id, ST_ClusterDBSCAN({shape}, {eps}, {min_points}) OVER () FROM t")


def _benchmark_footprints(bench: Bench) -> None:
    for count in (bench.scale_row_count(200_000), bench.scale_row_count(1_000_000)):
        data.create_footprint_table(bench, "t", count)
        seconds = bench.time_library("t", intersects=True)
        bench.print_row(
            f"{count:,} footprints that intersect",
            seconds,
            "ST_ClusterDBSCAN",
            _time_postgis(bench, 0, 2),
            "2x",
        )
        seconds = bench.time_library("t", eps=20, min_points=5)
        bench.print_row(
            f"{count:,} footprints within 20 m",
            seconds,
            "ST_ClusterDBSCAN",
            _time_postgis(bench, 20, 5),
            "2x",
        )


def _benchmark_real_data(bench: Bench) -> None:
    for name, srid, eps, min_points in REAL_DATASETS if DATA_DIRECTORY.is_dir() else ():
        dbscan_db.load(bench.url, DATA_DIRECTORY / f"{name}.csv.gz", "t", overwrite=True)
        bench.execute(
            f"ALTER TABLE t ALTER geom TYPE geometry(Geometry, {srid}) USING ST_Transform(geom, {srid})",
            "VACUUM ANALYZE t",
        )
        seconds = bench.time_library("t", eps=f"{eps}map", min_points=min_points)
        peer_seconds = _time_postgis(bench, eps, min_points)
        bench.print_row(
            f"{name}, eps {eps}",
            seconds,
            "ST_ClusterDBSCAN",
            peer_seconds,
        )


def _benchmark_lonlat(bench: Bench) -> None:
    data.create_footprint_table(bench, "t", count := bench.scale_row_count(200_000), srid=4326)
    seconds = bench.time_library("t", eps="20m", min_points=5)
    peer_seconds = _time_postgis(bench, 20, 5, f"ST_Transform(geom, {data.SRID})")
    bench.print_row(
        f"{count:,} lon/lat footprints within 20 m", seconds, "after ST_Transform", peer_seconds, "1x"
    )
