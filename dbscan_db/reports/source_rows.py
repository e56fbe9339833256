"""Reading of the rows that hot spots were found in, which a picture draws behind their outlines."""

from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from dbscan_db.engine.crs import LONLAT
from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.request import Request
from dbscan_db.engine.result_table import ResultTable
from dbscan_db.errors import InputError
from dbscan_db.reports.periods import compute_period_end
from dbscan_db.sources import classify_source, open_source
from dbscan_db.sources.times import POSTGRESQL_EPOCH


def read_source_points(
    table: ResultTable, first_day: date | None, db: Any, options: dict[str, Any]
) -> FloatArray:
    """Return the coordinates (n, 2) of the source rows of the period that begins on `first_day`, or of all for None.

    The source is the recorded table in `db`, or the recorded file beside the file of `table`. `options` are those
    of the report. Raise InputError if the rows cannot be read, or may not be those of the run.
    """
    attrs, recorded = table.attrs, table.attrs["options"]
    if recorded.get("where") and not options.get("where"):
        raise InputError("The filter of the run is not recorded; give report the `where` that hotspots had.")
    source: str | Path = attrs["source"]
    if attrs["directory"]:
        source = Path(attrs["directory"], Path(source).name)
    if not (
        source.is_file()
        if isinstance(source, Path)
        else attrs["database"] and classify_source(source, db) == "table"
    ):
        raise InputError(f"The source, {attrs['source']}, is not stored beside the hot spots.")
    request = Request.from_options(
        **{name: recorded.get(name) for name in ("eps", "geom", "key", "skip_invalid")},
        **{name: options.get(name) for name in ("where", "workers", "timeout", "memory")},
        **({"time": recorded["time"], "time_eps": "1d"} if first_day else {}),
    )
    with open_source(source, db, request, purpose="Drawing the rows") as opened:
        # The options that a file was read with, such as its layer, are not recorded.
        if isinstance(source, Path) and opened.row_count != attrs.get("rows"):
            raise InputError(f"{opened.name} has {opened.row_count:,} rows, which are not those of the run.")
        rows, neighborhood = opened.problem.rows, opened.neighborhood
    x, y = rows.axes[:2]
    if first_day and rows.time is not None:
        days = first_day, compute_period_end(first_day, recorded["period"])
        start, end = (_to_microseconds(day, recorded.get("timezone")) for day in days)
        is_in_period = (rows.time >= start) & (rows.time < end)
        x, y = x[is_in_period], y[is_in_period]
    return np.column_stack(
        LONLAT.transform_to(neighborhood.crs, x, y)
        if neighborhood.crs and neighborhood.reprojected
        else (x, y)
    )


def _to_microseconds(day: date, timezone: str | None) -> int:
    """Return the start of `day` in `timezone`, in microseconds since 2000."""
    midnight = datetime.combine(day, time())
    if timezone:
        try:
            midnight = midnight.replace(tzinfo=ZoneInfo(timezone)).astimezone(UTC).replace(tzinfo=None)
        except KeyError, ValueError:
            raise InputError(f"The time zone of the run, {timezone}, is unknown.") from None
    return int((np.datetime64(midnight, "us") - POSTGRESQL_EPOCH).astype(np.int64))
