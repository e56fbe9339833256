"""The layers that `export` writes for a table or view: its rows with their labels, and its summary."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from psycopg.sql import Identifier

from dbscan_db.engine.request import get_declared_options
from dbscan_db.engine.result_table import ATTRS_KEY
from dbscan_db.errors import InputError, require_extra
from dbscan_db.postgis.catalog import SPATIAL_TYPES, Table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import parse_metadata
from dbscan_db.postgis.names import find_column
from dbscan_db.postgis.read.labeled import LabelLocation, find_label_location
from dbscan_db.postgis.statements import compose_sql
from dbscan_db.progress import log
lazy from dbscan_db.options.arguments import TableLike

with require_extra("files"):
    from dbscan_db.formats.layer import Layer
    from dbscan_db.sources.fetch import fetch_table


def fetch_labeled_layer(
    session: Session,
    source: Table,
    file_format: str,
    column: str | None,
    into: TableLike | None,
    geom: str | None,
) -> tuple[Layer, list[str]]:
    """Fetch `source` with the labels in `column` or `into`. Return the layer and a list with its label column."""
    label_location = (
        find_label_location(session, source, column, into) if column or into is not None else None
    )
    geometry = None
    if geom or any(candidate.type in SPATIAL_TYPES for candidate in source.columns.values()):
        clustered_geom = (
            label_location and label_location.metadata and label_location.metadata.options.get("geom")
        )
        geometry = source.get_geometry_column(
            geom or (clustered_geom if clustered_geom in source.columns else None)
        )
    elif not source.columns:
        raise InputError(f"{source} has no columns; name a table that does.")
    elif (
        (metadata := parse_metadata(source.comment))
        and metadata.table == str(source)
        and "labels" in metadata.holds
    ):
        log.warning(f"{source} holds only labels; for a map, export {metadata.source} with `into` {source}.")
    layer = fetch_table(session, source, file_format, geometry, label_location)
    label_columns = [label_location.names["labels"]] if label_location else _find_label_columns(source)
    if label_columns and not label_location:
        with suppress(InputError):  # the column was not requested, so it need not hold valid labels
            label_location = find_label_location(session, source, label_columns[0], None)
    if label_location:
        layer = replace(layer, attrs=_build_attrs(label_location, geometry and geometry.name))
    return layer, label_columns


def _build_attrs(location: LabelLocation, geom: str | None) -> dict[str, Any]:
    """Return the record of the run that wrote `location`, or {} if it does not describe the exported rows."""
    if not location.metadata or location.metadata.holds != "labels":
        return {}
    options, roles = dict(location.metadata.options), location.names.get("roles")
    # A file cannot evaluate SQL. Roles identify the rows that `where` selected, but `standardize` reads all rows.
    is_filtered = options.pop("where", None)
    needs_sql = "predicate" in options or (is_filtered and (not roles or options.get("standardize")))
    clustered_geom = options.pop("geom", None)
    options = {name: value for name, value in options.items() if name not in ("summary", "aggregate")}
    if needs_sql or (clustered_geom and find_column(clustered_geom, location.source.columns) != geom):
        return {}
    if location.is_separate_table:  # an input column that has an output's name is renamed in the file
        output_names = location.table.columns.keys() - location.key_columns
        input_names = [
            name
            for option, value in options.items()
            if get_declared_options()[option].columns
            for name in ([value] if isinstance(value, str) else value)
        ]
        if any(name.lower() in output_names for name in input_names):
            return {}
    return {ATTRS_KEY: options | {"column": location.names["labels"], "role_column": roles}}


def _find_label_columns(table: Table) -> list[str]:
    """Return a list with the name of the label column of `table`, or an empty list."""
    metadata_by_name = {name: parse_metadata(column.comment) for name, column in table.columns.items()}
    label_names = [
        name for name, metadata in metadata_by_name.items() if metadata and metadata.holds.endswith("labels")
    ]
    return ["cluster_id"] if "cluster_id" in metadata_by_name else label_names[:1]


def fetch_summary_layers(session: Session, table: Table) -> dict[str, Layer]:
    """Fetch the summary `table` as the layers "outlines" and "centers"."""
    if not {"outline", "center"} <= set(table.columns):
        raise InputError(f"{table} has no outlines and centers; give the table that cluster `summary` wrote.")
    # A cluster that has ended keeps its row, with size 0, if the row holds values that users typed.
    metadata = parse_metadata(table.comment)
    size_column = "size" if not metadata or "size" in (metadata.columns or ["size"]) else "cluster_size"
    where = None
    if size_column in table.columns:
        where = compose_sql(t"{Identifier('t', size_column)} IS DISTINCT FROM 0")
    layers = {}
    for included, excluded in (("outline", "center"), ("center", "outline")):
        columns = {name: column for name, column in table.columns.items() if name != excluded}
        layer = fetch_table(
            session, replace(table, columns=columns), "GeoPackage", columns[included], where=where
        )
        layers[f"{included}s"] = replace(layer, is_summary=True)
    return layers
