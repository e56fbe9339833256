"""Writing a layer to a new table, with a key, a typed geometry and a GiST index, in one transaction."""

import io
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import psycopg
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.crs import parse_crs
from dbscan_db.errors import InputError, require_extra
from dbscan_db.postgis.catalog import SPATIAL_TYPES, SYSTEM_COLUMNS
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import TableName, find_table
from dbscan_db.postgis.read.space import find_crs
from dbscan_db.postgis.statements import compose_sql, join_with_commas
from dbscan_db.postgis.write.locks import check_new_table, find_publication
from dbscan_db.progress import log, track_step
lazy from dbscan_db.options.arguments import TableLike

with require_extra("files"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    from dbscan_db.formats import wkb_arrays
    from dbscan_db.formats.layer import (
        LONLAT_SRID,
        Layer,
        as_text,
        concatenate_strings,
        get_sql_type,
        is_key,
        make_unique_names,
        map_values,
    )
    from dbscan_db.sources.fetch import fetch_crs_definition

_BATCH_ROWS = 2**14  # small enough that the server works while later batches are encoded


class LoadTarget(NamedTuple):
    """A table that may be created or replaced."""

    table: TableName
    is_published: bool


class TableSchema(NamedTuple):
    """The columns of a table that `load_layer` created."""

    key: str
    column_types: dict[str, str]
    geometry_type: str | None
    srid: int | None


def resolve_load_target(
    session: Session, table: TableLike, overwrite: bool, srids: Iterable[int | None]
) -> LoadTarget:
    """Resolve `table` before any rows are read. Raise InputError if it exists or one of `srids` is unknown."""
    name = find_table(session, table)
    is_published = _check_target(session, name, overwrite)
    for srid in srids:
        _check_srid(session, srid)
    return LoadTarget(name, is_published)


def load_layer(
    session: Session, target: LoadTarget, layer: Layer, source_name: str, to_srid: int | None
) -> TableSchema:
    """Create or replace `target` with the rows of `layer`. `source_name` names their origin in warnings."""
    table = target.table
    key, rows = _ensure_key_column(layer)
    types = {field.name: get_sql_type(field.type) for field in rows.schema}
    wkb = column_type = srid = None
    z_scale = 1.0
    if layer.geometry is not None:
        wkb, srid = _project_geometries(session, layer, to_srid)
        wkb = wkb_arrays.promote_to_multi(wkb)
        geometry_types = wkb_arrays.get_geometry_types(wkb)
        column_type = _get_geometry_type(geometry_types, srid)
        if layer.spherical and any("Point" not in geometry_type.name for geometry_type in geometry_types):
            column_type = _get_geography_type(session, column_type, srid)
        if any("Z" in geometry_type.suffix for geometry_type in geometry_types):
            z_scale = _get_z_scale(session, layer, srid)
    index_statements = _prepare_table(session, table, key, types, column_type, target.is_published)
    _copy_rows(session, table, rows, wkb, srid if column_type in SPATIAL_TYPES else None)
    if z_scale != 1:
        session.execute(session.load_statement("files.scale_z", table=table.sql), [z_scale])
    with track_step("Indexing"), session.override_settings(maintenance_work_mem="256MB"):
        for statement in index_statements:
            session.execute(statement)
        max_key = max(pc.max(rows[key]).as_py() or 0, 0)
        session.execute(
            session.load_statement("files.set_next_key"),
            [table.sql.as_string(), key, min(max_key + 1, 2**63 - 1)],
        )
        session.execute(compose_sql(t"ANALYZE {table.sql}"))
    _warn_of_missing_coordinates(source_name, table, layer)
    return TableSchema(key, types, column_type, srid)


def _check_target(session: Session, target: TableName, overwrite: bool) -> bool:
    """Raise InputError if `target` may not be replaced. Return whether it exists and is published.

    A published table is refilled in place, since subscribers would not follow a new one.
    """
    if not target.oid:
        return False
    if not session.fetch_one(session.load_statement("files.is_plain_table"), [target.oid]).is_plain:
        raise InputError(f"{target} exists and is not a plain table; choose another name.")
    is_published = bool(find_publication(session, target.schema))
    if is_published:
        session.execute(compose_sql(t"LOCK TABLE {target.sql} IN EXCLUSIVE MODE"))
    if not overwrite and (
        not is_published or session.fetch_one(compose_sql(t"SELECT 1 FROM {target.sql} LIMIT 1"))
    ):
        raise InputError(
            f"The table {target} exists; choose another name, or give `overwrite` to replace it."
        )
    return is_published


def _check_srid(session: Session, srid: int | None) -> None:
    """Raise InputError if `srid` is nonzero and not in spatial_ref_sys."""
    if srid and not (
        0 < srid < 10**6 and session.fetch_one(session.load_statement("catalog.find_crs"), [srid])
    ):
        raise InputError(f"PostGIS knows no SRID {srid}; give an EPSG code, or 0 for plain x and y.")


def _ensure_key_column(layer: Layer) -> tuple[str, pa.Table]:
    """Return the key's name and the attributes under their final names, adding a key if there is none."""
    names = make_unique_names(
        layer.table.column_names, SYSTEM_COLUMNS + (("geom",) if layer.geometry is not None else ()), 63
    )
    columns = layer.table.columns
    for index, name in enumerate(names):
        if name.lower() == "id" and is_key(columns[index]):
            columns[index] = columns[index].cast(pa.int64())
            return name, pa.table(columns, names)
    ids = pa.table({"id": np.arange(1, len(layer) + 1)}) if layer.ids is None else layer.ids
    has_conflict = ids.column_names[0].lower() in map(str.lower, names)
    key = make_unique_names(["row_id"] if has_conflict else ids.column_names, names, 63)[0]
    return key, pa.table([ids[0].cast(pa.int64()), *columns], [key, *names])


def _project_geometries(session: Session, layer: Layer, to_srid: int | None) -> tuple[pa.ChunkedArray, int]:
    """Return the WKB to store and its SRID, transformed to `to_srid` if that differs from the layer's."""
    assert layer.crs is not None
    srid = layer.crs if isinstance(layer.crs, int) else _find_matching_srid(session, layer.crs)
    if srid is None and to_srid is None:
        log.warning(
            "PostGIS has no SRID for the source's coordinate system, so the shapes were transformed to lon/lat; "
            "`to_srid` names another, and `srid=0` keeps them as they are."
        )
        to_srid = LONLAT_SRID
    if srid is not None and to_srid in (None, srid):
        return layer.geometry, srid
    if not to_srid or srid == 0:
        raise InputError("Plain x and y cannot be transformed; give EPSG codes as `srid` and `to_srid`.")
    geometries = wkb_arrays.to_shapely(
        wkb_arrays.to_simple_features(layer.geometry, "Only straight shapes are transformed")
    )
    source_crs = fetch_crs_definition(session, srid) if isinstance(layer.crs, int) and srid else layer.crs
    return wkb_arrays.from_shapely(
        wkb_arrays.transform_geometries(geometries, source_crs, fetch_crs_definition(session, to_srid))
    ), to_srid


def _find_matching_srid(session: Session, crs: str) -> int | None:
    """Return the SRID that has the authority code of `crs`, or None."""
    parsed_crs = wkb_arrays.to_pyproj_crs(crs)
    # spatial_ref_sys lacks many systems that add a height, and most authorities but EPSG and ESRI.
    for candidate in filter(
        None, (parsed_crs, parsed_crs.source_crs if parsed_crs.is_bound else None, parsed_crs.to_2d())
    ):
        for authority in ("EPSG", None):
            code = candidate.to_authority(authority)
            if code and (row := session.fetch_one(session.load_statement("files.find_srid"), code)):
                return row.srid
    return None


def _get_geometry_type(geometry_types: set[wkb_arrays.GeometryType], srid: int) -> str:
    """Return the narrowest column type that holds all `geometry_types`."""
    suffixes = {geometry_type.suffix for geometry_type in geometry_types}
    if len(suffixes) > 1:  # no declared type holds both 2D and 3D geometries
        return "geometry"
    name = min(geometry_types).name if len(geometry_types) == 1 else "Geometry"
    return f"geometry({name}{min(suffixes, default='')},{srid})"


def _get_geography_type(session: Session, geometry_type: str, srid: int) -> str:
    """Return the column type for shapes with spherical edges, which geometry would treat as straight."""
    if find_crs(session, srid).kind != "lonlat":
        raise InputError(
            f"The file's edges are spherical, and SRID {srid} would make them straight; load it in longitude "
            "and latitude, and then transform its ST_Segmentize."
        )
    return geometry_type.replace("geometry", "geography", 1)


def _get_z_scale(session: Session, layer: Layer, srid: int) -> float:
    """Return the factor that converts z from the unit that the file states to the unit that `srid` implies."""
    if layer.crs == srid or not layer.crs:
        return 1.0
    is_srid = isinstance(layer.crs, int)
    source = find_crs(session, int(layer.crs)) if is_srid else parse_crs(0, layer.crs)
    target = find_crs(session, srid)
    if not source or source.z_meters is None or target.kind == "lonlat":
        return 1.0
    z_scale = source.z_meters / (target.z_meters or target.meters_per_unit)
    if math.isclose(z_scale, 1):
        return 1.0
    log.warning(
        f"z was multiplied by {z_scale:.9g}, from the unit of {source.name} to that of {target.name}."
    )
    return z_scale


def _prepare_table(
    session: Session,
    target: TableName,
    key: str,
    types: dict[str, str],
    geometry_type: str | None,
    is_published: bool,
) -> list[Composable]:
    """Create `target`, or empty a published table that has the same columns.

    Return the statements that add the key and the spatial index once the rows are loaded.
    """
    columns: list[Composable] = [
        SQL("{} {}").format(Identifier(name), SQL(sql_type + (" NOT NULL" if name == key else "")))
        for name, sql_type in types.items()
    ]
    columns += [SQL("geom {}.{}").format(session.postgis, SQL(geometry_type))] if geometry_type else []
    create = compose_sql(t"CREATE TABLE {target.sql} ({join_with_commas(columns)})")
    if is_published:
        expected_types = types | (
            {"geom": f"{session.postgis.as_string()}.{geometry_type}"} if geometry_type else {}
        )
        parameters = [target.oid, list(expected_types), list(expected_types.values()), geometry_type or ""]
        if session.fetch_one(session.load_statement("files.can_refill"), parameters).can_refill:
            session.execute(compose_sql(t"DELETE FROM {target.sql}"))
            return []
    drop = compose_sql(t"DROP TABLE {target.sql}")
    index_statements: list[Composable] = [
        session.load_statement("files.add_key", table=target.sql, key=Identifier(key))
    ]
    index_statements += (
        [compose_sql(t"CREATE INDEX ON {target.sql} USING gist (geom)")] if geometry_type else []
    )
    manual_statements = [drop, create, *index_statements] if target.oid else [create, *index_statements]
    check_new_table(
        session,
        target,
        " ".join(statement.as_string().strip().rstrip(";") + ";" for statement in manual_statements),
    )
    if target.oid:
        try:
            with session.override_settings(lock_timeout="5s"):
                session.execute(drop)
        except psycopg.errors.DependentObjectsStillExist as error:
            cause = (error.diag.message_detail or "").partition("\n")[0]
            raise InputError(
                f"{target} cannot be replaced ({cause}); drop that first, or choose another name."
            ) from None
    session.execute(create)
    return index_statements


def _copy_rows(
    session: Session, target: TableName, rows: pa.Table, wkb: pa.ChunkedArray | None, srid: int | None
) -> None:
    """COPY `rows` and `wkb` into `target`. Raise InputError with the row that PostgreSQL rejects.

    A column with a type modifier supplies the SRID. For any other, `srid` is prefixed to each geometry.
    """
    table = rows if wkb is None else rows.append_column("geom", wkb)
    names = join_with_commas(map(Identifier, table.column_names))
    try:
        with (
            session.client.open_copy(
                session.load_statement("files.copy_in", table=target.sql, columns=names)
            ) as copy,
            track_step("Loading", len(table)) as advance,
        ):
            for batch in table.to_batches(_BATCH_ROWS):
                texts = list(map(as_text, batch.columns[: rows.num_columns]))
                if wkb is not None:
                    hex_wkb = map_values(bytes.hex, batch.columns[-1])
                    texts.append(concatenate_strings(f"SRID={srid};", hex_wkb) if srid else hex_wkb)
                options = pyarrow.csv.WriteOptions(include_header=False)
                pyarrow.csv.write_csv(pa.table(texts, table.column_names), buffer := io.BytesIO(), options)
                copy.write(buffer.getvalue())
                advance(len(batch))
    except (psycopg.DataError, psycopg.InternalError) as error:
        # PostGIS reports a geometry that it cannot parse as an internal error.
        if not (match := re.search(r"line (\d+)(, column .{0,100})?", error.diag.context or "")):
            raise
        raise InputError(
            f"Row {int(match[1]):,}{match[2] or ''} cannot be loaded ({error.diag.message_primary}); "
            "correct it in the source."
        ) from None


def _warn_of_missing_coordinates(source_name: str, target: TableName, layer: Layer) -> None:
    """Log a warning if `layer` has no geometry, NULL geometries, or several points at 0,0."""
    if layer.geometry is None:
        log.warning(
            f"{source_name} has no coordinate or WKT columns under the usual names, so {target} has no "
            "geometry; cluster it with `features`, or load it again with `x` and `y`, or with `latlon`."
        )
        return
    if null_count := layer.geometry.null_count:
        log.warning(f"{null_count:,} of the rows have no geometry; clustering will skip them.")
    coordinates = wkb_arrays.decode_points(layer.geometry) if layer.crs else None
    if coordinates is not None and (origin_count := (coordinates[:, :2] == 0).all(axis=1).sum()) > 1:
        log.warning(
            f"{origin_count:,} rows are at 0,0, which often stands for missing coordinates; "
            'to leave them out, cluster with `where` "ST_X(geom) <> 0 OR ST_Y(geom) <> 0".'
        )
