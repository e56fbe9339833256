"""The summary of a clustering in memory: a row for each cluster, with its size, center and outline."""

from typing import Any

import numpy as np

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import CORE, Labels
from dbscan_db.engine.result_table import ResultTable, SourceColumn, describe_request
from dbscan_db.engine.summary import (
    GEOMETRY_COLUMNS,
    ClusterGeometries,
    OutlineBuilder,
    list_summary_columns,
    number_column_names,
    sort_members,
    split_into_batches,
)
from dbscan_db.sources.geometry import compute_shape_centroids, decode_shapes
from dbscan_db.sources.times import POSTGRESQL_EPOCH
lazy from dbscan_db.clustering import Clustering
lazy from dbscan_db.sources.base import Source


def summarize_clusters(clustering: Clustering) -> ResultTable:
    """Return a row for each cluster, ordered by id. The key column is named as the labels are."""
    request, source = clustering.request, clustering.source
    labels = clustering.labels.reindex(source.problem.rows.ids)
    members, starts = sort_members(labels.cluster)
    cluster, rows = labels.cluster[members], source.problem.rows.take(members)
    sizes = np.diff(starts, append=len(members))

    # The values of each statistic in `list_summary_columns`.
    values: dict[str, list[Any]] = {
        "group_value": [SourceColumn(name, rows.ids[starts]) for name in source.group_names],
        "size": [sizes],
        "core_count": [np.add.reduceat(labels.role[members] == CORE, starts, dtype=np.int64)],
        "weight": [np.add.reduceat(weight, starts) for weight in rows.weights],
    }
    if rows.time is not None:
        order = np.lexsort((rows.time, cluster))
        first, last = order[starts], order[starts + sizes - 1]
        values["start_time"] = [_select_times(source, rows.take(first))]
        values["end_time"] = [_select_times(source, rows.take(last))]
        values["duration"] = [(rows.time[last] - rows.time[first]).astype("timedelta64[us]")]
    key_names: list[str | None] = [*source.key_names] or [None]
    display = source.to_display()
    crs = display.neighborhood.crs
    geometries = _build_geometries(source, display, labels) if crs else None
    # With only a `predicate`, a cluster may have no row with a geometry.
    if geometries is None or len(geometries.labels) < len(starts):
        crs = None
    else:
        values |= {name: [array] for name, array in geometries._asdict().items()}
        values["center_key"] = [SourceColumn(name, geometries.central_ids) for name in key_names]

    definitions = list_summary_columns(request, len(key_names), has_geometry=bool(crs))
    if not clustering.has_roles:
        del definitions["core_count"]
    key = "cluster_id" if (label_column := request.output.columns["labels"]) in definitions else label_column
    columns: dict[str, Any] = {key: cluster[starts]} | {
        name: values[statistic][position] for name, (statistic, position) in definitions.items()
    }
    groups = number_column_names("group_value", len(source.group_names))
    attrs = {"options": describe_request(request), "source": source.name, "groups": groups}
    geometry_position = [*columns].index(GEOMETRY_COLUMNS[0]) if crs else None
    shapes = {name: columns.pop(name) for name in GEOMETRY_COLUMNS if crs}
    return ResultTable("summary", [key], columns, shapes, crs, attrs, geometry_position)


def _select_times(source: Source, rows: Dataset) -> np.ndarray | SourceColumn:
    """Return the times of `rows`: from the source's column, or computed if `time` names several."""
    assert rows.time is not None
    name, *other_names = source.request.neighborhood.time_columns
    if not other_names:
        return SourceColumn(name, rows.ids)
    times = POSTGRESQL_EPOCH + rows.time.astype("timedelta64[us]")
    return times.astype("datetime64[D]") if source.time_type == "date" else times


def _build_geometries(source: Source, display: Source, labels: Labels) -> ClusterGeometries:
    """Return the geometries of the clusters of `source`, from the shapes in its `display` form."""
    crs, cluster = display.neighborhood.crs, labels.reindex(display.problem.rows.ids).cluster
    assert crs
    builder, members = OutlineBuilder(source.neighborhood, crs), sort_members(cluster)[0]
    rows = display.problem.rows.take(members)
    if display.neighborhood.points_only:
        xy, shapes = np.column_stack(rows.axes[:2]), None
    else:
        shapes = decode_shapes(rows)
        xy = compute_shape_centroids(shapes, wraps=builder.surface.wraps)
    batches = split_into_batches(cluster[members], rows.ids, xy, shapes)
    return builder.build_geometries(batches, display.problem.threads)
