"""DBSCAN and GDBSCAN for tables in PostGIS, and for frames.

    labels(gdf, eps="150m", min_points=10)              a copy of the frame, with cluster_id and role
    cluster(url, "crimes", eps="150m", min_points=10)   writes cluster_id to the table

`suggest` and `sweep` help to choose eps. `summary`, `plot` and `report` show the clusters.
"""

from collections.abc import Iterable

from dbscan_db.errors import BusyError, Error, IncompleteError, InputError
lazy from dbscan_db import embedded as embedded
lazy from dbscan_db import jobs as jobs
lazy from dbscan_db.api.explore import plot, report, suggest, sweep
lazy from dbscan_db.api.files import export, load
lazy from dbscan_db.api.labeling import cluster, labels
lazy from dbscan_db.api.results import hotspots, summary
lazy from dbscan_db.api.stored import predict, quality
lazy from dbscan_db.result import Result

__all__ = [
    "BusyError",
    "Error",
    "IncompleteError",
    "InputError",
    "Result",
    "cluster",
    "export",
    "hotspots",
    "labels",
    "load",
    "plot",
    "predict",
    "quality",
    "report",
    "suggest",
    "summary",
    "sweep",
]


def __dir__() -> Iterable[str]:
    return [*__all__, "embedded", "jobs"]
