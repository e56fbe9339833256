"""Loading of a clustering from any labeled source: a table, a query, a file or a frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from dbscan_db import units
from dbscan_db.clustering.base import Clustering
from dbscan_db.clustering.records import (
    describe_difference,
    describe_map_unit,
    get_run_record,
    merge_options,
    upgrade_repeated_options,
)
from dbscan_db.engine.ids import BORDER, CORE, Labels
from dbscan_db.engine.kernels.jit import preload_numba
from dbscan_db.engine.request import LABEL_SECTIONS, Request
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources import Columns, ColumnSource, classify_source, open_columns, split_options
lazy from dbscan_db.clustering.table import locate_labels
lazy from dbscan_db.postgis.read.range_queries import choose_strategy


@contextmanager
def load_clustering(
    source: Any,
    db: Any,
    options: dict[str, Any],
    *,
    purpose: str,
    payload: str | None = None,
    needs_roles: bool = False,
    needs_neighbors: bool = False,
    locate_only: bool = False,
) -> Iterator[Clustering]:
    """Open the labels of `source`, which may also be what `open_columns` returned.

    `options` are those of `cluster` and of reading. They complete the recorded ones. `purpose` and `payload`
    are as for `open_source`. `needs_roles` prepares a table for `resolve_roles`, and `needs_neighbors` for
    `build_neighbor_index`. With `locate_only`, a source in memory has just its coordinates, as they are stored.
    """
    options, reading = split_options(options)
    if not is_stored_table(source, db, reading):
        preload_numba()
        yield _load_from_columns(
            open_columns(source, db, reading, payload=payload), options, reading, locate_only
        )
        return
    with locate_labels(db, source, **options) as stored:
        needs_range_queries = (needs_neighbors and not stored.source.space.points_only) or (
            needs_roles and stored.record.recomputes_cores and choose_strategy(stored.source) == "index"
        )
        with stored.open_clustering(purpose, needs_range_queries=needs_range_queries) as clustering:
            yield clustering


def is_stored_table(source: Any, db: Any, reading: ReadOptions) -> bool:
    """Return whether `source` is a table that PostGIS can read as it is."""
    is_table = not isinstance(source, Columns) and classify_source(source, db) == "table"
    return is_table and db is not None and not reading.get_options()


def _load_from_columns(
    columns: Columns, options: dict[str, Any], reading: ReadOptions, locate_only: bool
) -> Clustering:
    """Read a query, file or frame. Its recorded options are defaults, since it may have been edited since."""
    given = {name: value for name, value in options.items() if value is not None}
    stored_record = get_run_record(columns.attrs, columns.column_names, given.get("column"))
    record = _upgrade_time_eps(stored_record, columns)
    if record != stored_record:
        given = upgrade_repeated_options(given, {"time_eps": stored_record["time_eps"]}, record)
    if locate_only and reading.geometry:
        record = {name: value for name, value in record.items() if name.endswith(("column", "crs"))}
    elif record.get("geom") not in columns.column_names or reading.geometry:
        record.pop("geom", None)
    outputs = {name: value for name, value in record.items() if name.endswith("column")}
    request, unknown_options = merge_options(record, outputs | given)
    names = {content: name for content, name in request.added_columns.items() if name in columns.column_names}
    if "labels" not in names:
        raise InputError(
            f"There is no label column {request.added_columns['labels']} in {columns.name}; "
            "give the rows that labels returned or wrote, or name the column with `column`."
        )
    if not (outputs | given).get("role_column", "role"):
        names.pop("roles", None)

    rows = columns.bind(
        _build_row_request(request, locate_only), _restore_coordinates(columns, record, reading)
    )
    labels = _read_labels(rows, names)
    if not np.isin(labels.role[labels.cluster > 0], (CORE, BORDER)).all():
        names.pop("roles", None)  # the column has another meaning, or the labels were edited
        labels = labels._replace(role=np.zeros_like(labels.role))
    has_run = not record.keys().isdisjoint(("eps", "intersects", "predicate", "method"))
    # The given options may be incomplete, so they are normalized as a part of the merged request.
    normalized = request.get_options(*LABEL_SECTIONS)
    is_recorded = has_run and not describe_difference(
        record,
        {name: normalized.get(name) for name in given.keys() & (normalized | record).keys() - outputs.keys()},
    )
    if "eps" not in given and record.get("map_unit") not in (None, describe_map_unit(rows)):
        # The rows were reprojected, so the recorded eps no longer means the same distance.
        request, is_recorded = replace(request, neighborhood=replace(request.neighborhood, eps=None)), False
    name = f"{names['labels']} of {columns.name}"
    return Clustering(
        name, request, names, is_recorded, unknown_options, source=rows, read_labels=lambda: labels
    )


def _upgrade_time_eps(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Return `record` with `time_eps` in whole days for a date column, as releases up to 0.2 applied it."""
    time, time_eps = record.get("time"), record.get("time_eps")
    if time_eps and time in columns.column_names and columns.get_type(time) == "date":
        return record | {"time_eps": units.round_down_to_days(time_eps)}
    return record


def _build_row_request(request: Request, locate_only: bool) -> Request:
    """Return the request that reads what the labels depend on, or with `locate_only` just the coordinates."""
    if locate_only:  # with an eps of 0 and no unit, no coordinate is transformed
        rows = {name: getattr(request.rows, name) for name in ("geom", "where", "skip_invalid")}
        return Request.from_options(eps=0, features=request.neighborhood.features[:2] or None, **rows)
    clusters, output = replace(request.clusters, accuracy=None), replace(request.output, measure_columns={})
    return replace(request, clusters=clusters, output=output)


def _read_labels(rows: ColumnSource, names: dict[str, str]) -> Labels:
    """Read the columns `names`, and return them by row id."""
    ids = np.arange(rows.row_count)
    role = rows.read_roles(names["roles"]) if "roles" in names else np.zeros(len(ids), np.int8)
    measures = [
        rows.read_numbers(f"`{content}_column`", name)
        for content, name in names.items()
        if content not in ("labels", "roles")
    ]
    values = np.array(measures, np.float64).reshape(len(measures), len(ids)).T
    labels = Labels(ids, rows.read_cluster_ids(names["labels"]), role, values)
    return labels.select(rows.to_input_positions(ids))._replace(ids=ids)


def _restore_coordinates(
    columns: Columns, record: dict[str, Any], reading: ReadOptions
) -> ReadOptions | None:
    """Return `reading` with a frame's recorded coordinate columns and CRS, where they still apply."""
    if columns.kind != "frame":
        return None  # a file has the geometry that was built from them
    axes = {axis: record[axis] for axis in "xyz" if axis in record}
    if not reading.geometry and set(axes.values()) <= set(columns.column_names):
        reading = replace(reading, **axes)
    has_own_crs = not reading.x and any(
        getattr(column.array, "crs", None) for _, column in columns.read_frame().items()
    )
    if reading.declared_crs is None and not has_own_crs:  # it may have been reprojected since
        reading = replace(reading, crs=record.get("crs"))
    return reading
