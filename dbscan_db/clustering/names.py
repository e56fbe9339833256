"""Reading of the cluster names that users typed into a summary."""

from pathlib import Path
from typing import Any

from dbscan_db.clustering.base import Clustering
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
from dbscan_db.postgis.statements import compose_sql
from dbscan_db.sources import ColumnSource, open_columns
lazy from dbscan_db.clustering.table import TableClustering
lazy from dbscan_db.postgis.catalog import Table, describe_table
lazy from dbscan_db.postgis.names import find_column


def read_cluster_names(clustering: Clustering, name_column: str) -> dict[int, str]:
    """Return the values of `name_column` in the summary of `clustering`, by cluster id.

    The summary is the table that the run recorded, or the layer "outlines" of a labeled GeoPackage. Raise
    InputError if there is none, or if it lacks the column.
    """
    source = clustering.source
    records: Any
    if isinstance(clustering, TableClustering):
        session, metadata = clustering.stored.session, clustering.stored.location.metadata
        if not (summary := metadata and metadata.options.get("summary")):
            raise InputError(
                f"{clustering.name} has no summary to read `name_column` {name_column} from; run cluster with `summary`."
            )
        table = describe_table(session, summary)
        column = resolve_name_column(table, name_column)
        records = session.execute(
            compose_sql(t"SELECT cluster_id, {column:i}::text FROM {table.sql}")
        ).fetchall()
    else:
        location = (
            source.columns.location
            if isinstance(source, ColumnSource) and source.columns.kind == "file"
            else None
        )
        if not location or Path(location).suffix.lower() != ".gpkg":
            raise InputError(
                f"{source.name} has no summary to read `name_column` {name_column} from; "
                "give a table or a GeoPackage that has one, or use `names` in Python."
            )
        outlines = open_columns(Path(location), None, ReadOptions(layer="outlines"))
        id_column = (
            clustering.names["labels"]
            if clustering.names["labels"] in outlines.column_names
            else "cluster_id"
        )
        texts = outlines.read_texts(outlines.resolve_name("`name_column`", name_column))
        records = zip(outlines.read_cluster_ids(id_column).tolist(), texts, strict=True)
    return {cluster_id: name for cluster_id, name in records if name}


def resolve_name_column(table: Table, name_column: str) -> str:
    """Return the column of `table` that `name_column` refers to, or raise InputError."""
    if not (column := find_column(name_column, table.columns)):
        raise InputError(
            f"There is no column {name_column} in {table}; give `name_column` one of {', '.join(table.columns)}."
        )
    return column
