"""Compilation of the kernels that calls need, by clustering a small sample with each method.

`install` runs this module, and the embedded server runs it with `points`, which stops after DBSCAN of points.
"""

import logging
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import shapely
from psycopg.sql import SQL

from dbscan_db.analysis.suggest import build_suggestion
from dbscan_db.clustering import compute_clustering
from dbscan_db.engine.crs import EMPTY_COLUMN_CRS, LONLAT, Crs
from dbscan_db.engine.kernels.cells import Grid, count_zone_points, link_cores
from dbscan_db.engine.kernels.shapes import decode_ewkb
from dbscan_db.engine.methods import get_methods
from dbscan_db.engine.outlines import Surface
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.extension import spi
from dbscan_db.postgis.write.copy_in import copy_labels
from dbscan_db.sources import ArrayColumns, GeometryColumn, Source

_XY = np.random.default_rng(0).normal(size=(200, 2))
_CRS_AND_EPS = ((EMPTY_COLUMN_CRS, "0.2"), (LONLAT, "20km"))


def _build_source(shapes: Any, crs: Crs, **options: Any) -> Source:
    decoded = decode_ewkb(b"".join(shapely.to_wkb(shapes, byte_order=1)), len(shapes))
    geometry = GeometryColumn(crs, decoded.axes, decoded.shapes)
    return ArrayColumns("a sample", {}, geometry).bind(Request.from_options(**options))


def _label_sample(shapes: Any, crs: Crs, **options: Any) -> None:
    """Cluster `shapes` and encode the labels for COPY, discarding the output."""
    stub_session: Any = SimpleNamespace(
        check_canceled=lambda: None, copy_in=lambda table, blocks: list(blocks)
    )
    copy_labels(stub_session, [compute_clustering(_build_source(shapes, crs, **options)).labels], SQL(""), 8)


def main(only_points: bool) -> None:
    """Compile DBSCAN of points and, unless `only_points`, every other method and analysis."""
    points = shapely.points(_XY)
    spi.format_integers(np.arange(1))
    for crs, eps in _CRS_AND_EPS:
        _label_sample(points, crs, eps=eps)
    if only_points:
        return

    for shapes in (points, shapely.buffer(points, 0.05, quad_segs=2)):
        for crs, eps in _CRS_AND_EPS:
            for name, method in get_methods().items():
                with suppress(InputError):  # the method needs other rows, or more options
                    _label_sample(shapes, crs, method=name, eps=eps if method.needs_eps else None)
        build_suggestion(_build_source(shapes, LONLAT), None)
    for crs, eps in _CRS_AND_EPS:
        _label_sample(points, crs, eps=eps, max_width=eps)
    surface, cluster_indices = Surface(None, False, 0.2), np.zeros(len(_XY), np.int64)
    surface.build_point_outlines(_XY, cluster_indices, 1)
    surface.compute_widths(_XY, cluster_indices, 1)
    index = Grid.from_coordinates([*_XY.T], 0.04).build_index([*_XY.T], cluster_indices)[0]
    link_cores(index, 0.04, 4)
    count_zone_points(index, cluster_indices[:1], index, cluster_indices[:1], 0.04, False)


if __name__ == "__main__":
    logging.disable()
    main("points" in sys.argv)
