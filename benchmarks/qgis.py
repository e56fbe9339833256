"""The plugin against QGIS's own DBSCAN, from one GeoPackage to another. tests/real_qgis.py says how QGIS is found.

Both must copy the layer, so the target is for the time beyond that of a plain copy.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd

from benchmarks import data
from benchmarks.harness import Bench
from tests.real_qgis import Qgis

CASES = ((10_000, 50), (300_000, 50), (300_000, 150), (1_000_000, 50))
"""Points, and eps in meters. QGIS's time grows with the number of neighbors."""


def run_suite(bench: Bench) -> None:
    """Benchmark both algorithms and a plain copy for each of `CASES`."""
    with TemporaryDirectory() as directory, Qgis(Path(directory)) as qgis:
        source, output = Path(directory, "points.gpkg"), Path(directory, "labeled.gpkg")
        for size, eps in CASES:
            if not bench.is_selected(
                workload := f"layer to layer, {(row_count := bench.scale_row_count(size)):,} points, {eps} m"
            ):
                continue
            points = gpd.points_from_xy(*data.generate_city(row_count).T)
            gpd.GeoDataFrame({"id": range(row_count)}, geometry=points, crs=data.SRID).to_file(source)
            algorithms = {
                "dbscan_db:cluster": {"EPS": f"{eps}m", "MIN_POINTS": 10},
                "native:dbscanclustering": {"EPS": eps, "MIN_SIZE": 10},
                "native:savefeatures": {},
            }
            seconds, peer_seconds, copy_seconds = (
                bench.measure_seconds(
                    partial(
                        qgis,
                        "processing.run(name, parameters)",
                        name=name,
                        parameters=parameters | {"INPUT": source, "OUTPUT": output},
                    ),
                    partial(output.unlink, missing_ok=True),
                )
                for name, parameters in algorithms.items()
            )
            notes = (
                f"a plain copy takes {copy_seconds:.3g} s; beyond it, "
                f"{seconds - copy_seconds:.2f} s against {peer_seconds - copy_seconds:.2f} s"
            )
            target = "2x beyond the copy" if size == 300_000 else ""
            bench.print_row(workload, seconds, "native:dbscanclustering", peer_seconds, target, notes)
