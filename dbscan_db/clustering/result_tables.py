"""Reading of hot spots back from the table, frame or file that `hotspots` produced."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from psycopg.sql import SQL

from dbscan_db.clustering.names import resolve_name_column
from dbscan_db.engine import memory
from dbscan_db.engine.crs import Crs
from dbscan_db.engine.request import LABEL_SECTIONS, Request
from dbscan_db.engine.result_table import ATTRS_KEY, ResultTable
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import Table, describe_table, get_own_metadata
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import OutputMetadata
from dbscan_db.postgis.read.space import find_geometry
from dbscan_db.postgis.statements import compose_sql, join_with_commas
from dbscan_db.sources import Columns, classify_source, open_columns, split_options

_DTYPES = {
    "hotspot_id": "int64",
    "period": "datetime64[D]",
    "size": "int64",
    "previous_size": "float64",
    "status": "object",
    "p_value": "float64",
}
# Numbers that the output of release 0.2 lacks.
_OPTIONAL_COLUMNS = (
    "observed",
    "previous_observed",
    "change_p",
    "expected",
    "relative_risk",
    "merged_into",
    "weight",
)
# The memory to read and draw a table of hot spots.
_FIXED_BYTES = 48 * 2**20
_BYTES_PER_ROW = 1500
_BYTES_PER_VERTEX = 250


def load_result_table(
    source: Any, db: Any, options: dict[str, Any], name_column: str | None = None
) -> ResultTable | None:
    """Return the hot spots that `source` holds, or None if it holds none or `options` name other labels.

    Group values are read as text, NULL numbers as NaN, and of the geometries only `outline`. `attrs` also has the
    `name`, `database` and `directory` of `source`, and in `names` the latest value of `name_column` for each id.
    Raise InputError if a column is missing or `options` define a clustering.
    """
    request_options, reading = split_options(options)
    kind = classify_source(source, db)
    if kind == "query" or any(options.get(name) is not None for name in ("column", "into")):
        return None
    if kind != "table":
        columns = open_columns(source, db, reading)
        is_hot_spots = columns.attrs.get(ATTRS_KEY, {}).get("kind") == "hotspots"
        return (
            _read_columns(columns, Request.from_options(**request_options), name_column)
            if is_hot_spots
            else None
        )
    request = Request.from_options(**request_options)
    with open_session(db, timeout=request.execution.time_limit) as session:
        table = describe_table(session, source)
        metadata = get_own_metadata(table, None)
        return (
            _read_table(session, table, metadata, request, name_column)
            if metadata and metadata.holds == "hotspots"
            else None
        )


def _read_table(
    session: Session, table: Table, metadata: OutputMetadata, request: Request, name_column: str | None
) -> ResultTable:
    """Read the rows of `table` that have an id and an outline, if they fit in the memory budget."""
    names = metadata.columns or []
    groups = names[names.index("period") + 1 : names.index("size")]
    _check_input(str(table), table.columns, [*groups, "outline"], request, metadata.options)
    stored_names = {name: name for name in _DTYPES} | _find_optional_columns(
        set(names) & set(table.columns), groups
    )
    rows = compose_sql(
        t"{table.sql} WHERE hotspot_id > 0 AND size IS NOT NULL AND NOT {session.postgis}.ST_IsEmpty(outline)"
    )
    row_count, vertex_count = session.fetch_one(
        compose_sql(t"SELECT count(*), coalesce(sum({session.postgis}.ST_NPoints(outline)), 0) FROM {rows}")
    )
    required_bytes = _FIXED_BYTES + row_count * _BYTES_PER_ROW + vertex_count * _BYTES_PER_VERTEX
    memory.require_memory("A map of hot spots", required_bytes, memory.get_memory_budget(request))
    expressions = [
        *(compose_sql(t"{name:i}") for name in stored_names.values()),
        *(compose_sql(t"{name:i}::text") for name in groups),
        compose_sql(t"{resolve_name_column(table, name_column):i}::text") if name_column else SQL("NULL"),
        compose_sql(t"{session.postgis}.ST_AsBinary(outline)"),
    ]
    records = session.execute(compose_sql(t"SELECT {join_with_commas(expressions)} FROM {rows}")).fetchall()
    *values, texts, wkb = np.array(records, object).reshape(-1, len(expressions)).T
    attrs = {"options": metadata.options, "source": metadata.source, "groups": groups}
    return _build_table(
        dict(zip([*stored_names, *groups], values, strict=True)),
        texts,
        shapely.from_wkb(wkb),
        find_geometry(session, table, "outline", SQL("true")).crs,
        attrs | {"name": str(table), "database": session.name, "directory": None},
    )


def _read_columns(columns: Columns, request: Request, name_column: str | None) -> ResultTable:
    """Read the rows of a frame or file that have an outline."""
    attrs = columns.attrs[ATTRS_KEY]
    # A Shapefile truncates column names to 10 bytes.
    stored_names = {
        name: stored_name
        for name in (*_DTYPES, *attrs["groups"])
        for stored_name in (name.encode()[:10].decode(errors="ignore"), name)
        if stored_name in columns.column_names
    }
    _check_input(columns.name, stored_names, attrs["groups"], request, attrs["options"])
    stored_names |= _find_optional_columns(columns.column_names, attrs["groups"])
    geom = "outline" if "outline" in columns.column_names else None
    source = columns.bind(Request.from_options(eps=0, geom=geom, **request.get_options("execution")))
    ids, geometry = source.problem.rows.ids, columns.read_geometry(geom)
    if len(ids) and geometry.shapes is None:
        raise InputError(
            f"{columns.name} has points in place of the outlines of hot spots; give the outlines."
        )
    values: dict[str, Any] = {
        name: source.read_texts(stored_names[name], ids) for name in ("period", "status", *attrs["groups"])
    }
    values["period"] = [text and text[:10] for text in values["period"]]
    values |= {
        name: source.read_numbers("a map", stored_names[name])[ids]
        for name in stored_names
        if name not in values
    }
    outlines = geometry.geometries[ids] if len(ids) else np.empty(0, object)
    texts = (
        source.read_texts(columns.resolve_name("`name_column`", name_column), ids)
        if name_column
        else [None] * len(ids)
    )
    directory = str(Path(columns.location).parent) if columns.location else None
    return _build_table(
        values,
        texts,
        outlines,
        geometry.crs,
        attrs | {"name": columns.name, "database": "", "directory": directory},
    )


def _find_optional_columns(column_names: Collection[str], groups: list[str]) -> dict[str, str]:
    """Return the stored name of each of `_OPTIONAL_COLUMNS` that is among `column_names`.

    It is truncated in a Shapefile, and prefixed in an upgraded table that already had a column of that name.
    """
    return {
        name: stored_name
        for name in _OPTIONAL_COLUMNS
        for stored_name in (name[:10], name, f"hotspot_{name}")
        if stored_name in column_names and stored_name not in groups and name not in groups
    }


def _check_input(
    name: str,
    column_names: Collection[str],
    other_names: list[str],
    request: Request,
    recorded: dict[str, Any],
) -> None:
    """Raise InputError if `request` has clustering options, or a standard column or one of `other_names` is missing."""
    # The filter of the run is not recorded, so it must be repeated to draw the source's rows.
    allowed = {"where"} & recorded.keys()
    if options := ", ".join(
        f"`{option}`" for option in request.get_options(*LABEL_SECTIONS) if option not in allowed
    ):
        raise InputError(f"{name} holds hot spots, which are drawn as they are; leave out {options}.")
    for column in (*_DTYPES, *other_names):
        if column not in column_names:
            raise InputError(f"{name} has lost its column {column}; run hotspots again.")


def _build_table(
    values: dict[str, Any], texts: Any, outlines: Any, crs: Crs, attrs: dict[str, Any]
) -> ResultTable:
    """Convert `values` to arrays, and collect the hot spots' names from `texts`, which has one for each row."""
    columns: dict[str, Any] = {
        name: np.array(column, object if name in attrs["groups"] else _DTYPES.get(name, "float64"))
        for name, column in values.items()
    }
    order = np.argsort(columns["period"], kind="stable")
    attrs = attrs | {"names": {int(columns["hotspot_id"][k]): texts[k] for k in order if texts[k]}}
    return ResultTable("hotspots", ["hotspot_id", "period"], columns, {"outline": outlines}, crs, attrs)
