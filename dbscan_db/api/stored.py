"""The verbs that use an existing clustering: `quality` and `predict`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dbscan_db.analysis.predict import Prediction, Predictor, check_predictable
from dbscan_db.api import split_arguments
from dbscan_db.clustering.new_rows import RowConverter, translate_new_options
from dbscan_db.clustering.stored import is_stored_table, load_clustering
from dbscan_db.engine.ids import ROLES
from dbscan_db.engine.result_table import ATTRS_KEY
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources import classify_source, open_source, split_options
from dbscan_db.writers import check_output, write_labels
lazy from dbscan_db.analysis.quality import Quality, measure_quality
lazy from dbscan_db.clustering.new_table import NewTable, open_table_pair
lazy from dbscan_db.clustering.table import locate_labels
lazy from dbscan_db.engine.ids import count_roles
lazy from dbscan_db.options.arguments import ColumnLike, PathLike, SourceLike, SqlLike, TableLike
lazy from dbscan_db.options.keywords import ClusterKeywords, StoredKeywords
lazy from dbscan_db.postgis.connect.database import Database, open_session
lazy from dbscan_db.postgis.read.resolve import resolve_table

_WRITE_OPTIONS = ("overwrite", "fire_triggers", "dry_run")


def quality(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    *,
    db: Database | None = None,
    **options: Unpack[StoredKeywords],
) -> Quality:
    """Measure the cohesion and separation of a clustering.

    Parameters
    ----------
    source : table, query, path or frame
        The labeled rows: a table that `cluster` labeled, what `labels` returned or wrote, or a query.
    table : table or query, optional
        The labeled rows, if the first argument is the database.
    db : str, connection or engine, optional
        The database, which is only read.
    **options
        The options of `cluster`. `column` (cluster_id by default) or `into` locates the labels.
        The others are needed only where they were not recorded with the labels.

    Returns
    -------
    Quality
        The silhouette, DBCV, and the mean distances within and between clusters.

    Raises
    ------
    InputError
        If there are no such labels, `options` contradict a table's metadata, or the clustering has no distance.

    Examples
    --------
    >>> dbscan_db.quality("crimes", db=url).silhouette
    >>> dbscan_db.quality(dbscan_db.labels(gdf, eps="150m")).dbcv
    """
    db, source = split_arguments(db, source, table)
    with load_clustering(source, db, dict(options), purpose="Measuring quality") as clustering:
        return measure_quality(clustering)


def predict(
    source: SourceLike | Database | None = None,
    table: SourceLike | None = None,
    new_table: SourceLike | None = None,
    *,
    db: Database | None = None,
    output: PathLike | None = None,
    trust_roles: bool = False,
    new_column: str | None = None,
    new_role_column: str | None = None,
    new_into: TableLike | None = None,
    new_geom: ColumnLike | None = None,
    new_key: ColumnLike | Sequence[ColumnLike] | None = None,
    new_where: SqlLike | None = None,
    **options: Unpack[ClusterKeywords],
) -> Any:
    """Give each new row the cluster of its nearest core, if that core is a neighbor.

    Call it as `predict(labeled, new_rows, db=url)` or as `predict(url, labeled, new_rows)`.

    Parameters
    ----------
    source, table, new_table : table, query, path or frame
        The labeled rows, which are only read, and then the new rows. The database may come before them.
    db : str, connection or engine, optional
        The database of the tables and queries.
    output : str or path, optional
        A file to write the new rows to, with their labels.
    trust_roles : bool, default False
        Read the stored cores without verifying them. This is correct only if no labeled row has changed.
    new_column, new_role_column : str, optional
        The columns to write. By default the label column has the name of the clustering's.
    new_into : str, table or model, optional
        For new rows in a table, a separate table to write the labels to.
    new_geom, new_key, new_where : optional
        The geometry column, the key and the SQL filter of the new rows.
    **options
        The options of `cluster`, which identify the clustering. `overwrite`, `fire_triggers`, `dry_run` and
        the options for reading a file or frame apply to the new rows.

    Returns
    -------
    Prediction or DataFrame
        The counts, if the labels were written to the new rows' table or to `output`. Otherwise a labeled
        copy of the new rows.

    Raises
    ------
    InputError
        If the method cannot predict, the rows are not comparable, or the output is part of the clustering.
    BusyError
        If another run is writing the output, or has just rewritten the clustering.

    Examples
    --------
    >>> dbscan_db.predict("crimes", "new_crimes", db=url).labeled
    >>> dbscan_db.predict(dbscan_db.labels(gdf, eps="150m"), gdf.head())
    """
    db, labeled, new = split_arguments(
        db, source, table, new_table, names=("the labeled rows", "the new rows")
    )
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    request_options, reading = split_options(given | {"geom": new_geom})
    new_options = {
        "column": new_column,
        "role_column": new_role_column,
        "into": new_into,
        "geom": new_geom,
        "key": new_key,
        "where": new_where,
    } | {name: given.get(name) for name in (*_WRITE_OPTIONS, "workers", "timeout", "memory", "skip_invalid")}
    labeled_options = {
        name: value
        for name, value in given.items()
        if name not in (*_WRITE_OPTIONS, "skip_invalid")
        and (name in request_options or _shares_reading_options(labeled, new, db))
    }
    writes_table = output is None and classify_source(new, db) == "table"
    if writes_table and is_stored_table(labeled, db, split_options(labeled_options)[1]):
        return _predict_between_tables(
            db, labeled, split_options(labeled_options)[0], new, new_options, trust_roles
        )

    start_time, path = time.perf_counter(), None if output is None else Path(output)
    if not writes_table:
        payload = check_output(path, overwrite := bool(new_options.pop("overwrite")))
        if new_into is not None or given.get("dry_run") or given.get("fire_triggers"):
            raise InputError(
                "`new_into`, `dry_run` and `fire_triggers` apply only to labels that are written to a table; "
                "leave them out here."
            )
    with load_clustering(labeled, db, labeled_options, purpose="predict", needs_roles=True) as clustering:
        predictor = Predictor(clustering, trust_roles=trust_roles)
        predictor.read_labels()
        converter = RowConverter(clustering)
    request = converter.build_request(_add_default_column(new_options, clustering.names["labels"]))
    distance = clustering.source.neighborhood.description
    if writes_table:
        with open_session(db, timeout=request.execution.time_limit) as session, translate_new_options():
            target = NewTable(session, resolve_table(session, new, request), clustering.name)
            with target.open_rows() as table_rows:
                labels, strategy = predictor.predict_labels(converter.convert_rows(table_rows))
            result = target.publish_labels(labels, strategy, distance)
        return Prediction(**vars(result), clustering=clustering.name, labeled=result.border)

    if classify_source(new, db) == "frame" and not (reading.geometry or hasattr(new, "geom_type")):
        recorded = getattr(clustering.source, "reading", ReadOptions())
        crs = recorded.declared_crs if reading.declared_crs is None else reading.crs
        reading = replace(reading, x=recorded.x, y=recorded.y, z=recorded.z, crs=crs)
    with (
        translate_new_options(),
        open_source(new, db, request, reading, purpose="predict", payload=payload) as rows,
    ):
        labels, strategy = predictor.predict_labels(converter.convert_rows(rows))
        frame = write_labels(
            rows,
            labels,
            path,
            overwrite=overwrite,
            build_attrs=lambda _: {ATTRS_KEY: {"kind": "predictions"}},
        )
    if path is None:
        return frame
    counts: dict[str, Any] = dict(zip(ROLES, count_roles(labels.role), strict=True))
    return Prediction(
        database=rows.database,
        table=rows.name,
        output=str(path),
        rows=len(labels.ids),
        clusters=int(np.count_nonzero(np.unique(labels.cluster))),
        **counts,
        written=len(labels.ids),
        strategy=strategy,
        seconds=time.perf_counter() - start_time,
        distance=distance,
        clustering=clustering.name,
        labeled=counts["border"],
    )


def _predict_between_tables(
    db: Database,
    table: Any,
    options: dict[str, Any],
    new_table: Any,
    new_options: dict[str, Any],
    trust_roles: bool,
) -> Prediction:
    with locate_labels(db, table, **options) as stored:
        check_predictable(stored.record, trust_roles=trust_roles)
        new_options = _add_default_column(new_options, stored.names["labels"])
        with open_table_pair(stored, new_table, new_options) as (clustering, new, target):
            labels, strategy = Predictor(clustering, trust_roles=trust_roles).predict_labels(new)
        result = target.publish_labels(labels, strategy, stored.source.description)
        return Prediction(**vars(result), clustering=clustering.name, labeled=result.border)


def _add_default_column(new_options: dict[str, Any], column: str) -> dict[str, Any]:
    has_output = new_options["column"] is not None or new_options["into"] is not None
    return new_options if has_output else new_options | {"column": column}


def _shares_reading_options(labeled: Any, new: Any, db: Any) -> bool:
    """Return whether the options for reading apply to `labeled` too, since it records no geometry of its own."""
    if classify_source(new, db) == "table":
        return True
    if (kind := classify_source(labeled, db)) == "file":
        return Path(labeled).suffix.lower() in (".csv", ".tsv")
    return kind == "frame" and not (
        hasattr(labeled, "geom_type") or ATTRS_KEY in getattr(labeled, "attrs", {})
    )
