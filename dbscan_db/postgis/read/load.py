"""Loading rows into arrays, in parts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine.dataset import Dataset, concatenate_datasets
from dbscan_db.engine.ids import sort_unique
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.postgis.packed import ID_FIELDS, PackedField, unpack_fields
from dbscan_db.postgis.read.readers import BITMAP_PLAN, SERIAL_PLAN
from dbscan_db.postgis.read.relation import ALL_ROWS, Relation
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.read.space import to_float_literal
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.progress import track_step

MAX_POINTS_PER_PART = 5_000_000  # if the table has no spatial order, each part visits every page
MAX_SHAPES_PER_PART = 500_000
MAX_INDEXED_COORDINATE = 3e38  # about the largest coordinate that the index can hold


def load_dataset(relation: Relation, *, with_coordinates: bool) -> Dataset:
    """Load all rows' ids and weights, and if `with_coordinates`, their coordinates, times and groups."""
    fields = {**relation.id_fields, **_build_fields(relation, with_coordinates)}

    def read_parts(parts: Sequence[tuple[Composable, Composable]], plan: dict[str, str]) -> Dataset:
        with track_step("Reading rows", len(parts)) as advance:

            def fetch_part(part: tuple[Composable, Composable]) -> list[Any]:
                part_rows = _fetch_part(relation, fields, *part, with_coordinates, plan)
                advance(1)
                return part_rows

            packed_rows = [row for part_rows in relation.threads.map(fetch_part, parts) for row in part_rows]
            return _build_dataset(relation, fields, packed_rows, with_coordinates)

    page_parts = [(rows, ALL_ROWS) for rows in split_page_ranges(relation)]
    can_use_index = relation.indexes and (relation.source.space.points_only or "geometry" in relation.indexes)
    if with_coordinates and can_use_index and relation.row_count and isinstance(relation, Snapshot):
        rows = read_parts(
            [(relation.scan(ALL_ROWS), strip) for strip in _build_strip_conditions(relation)], BITMAP_PLAN
        )
    else:
        rows = read_parts(page_parts, SERIAL_PLAN)
    if len(rows.ids) == relation.row_count:
        return rows
    unusable = compose_sql(t"{relation.scan(ALL_ROWS)} r WHERE __usable IS NOT TRUE")
    skipped = relation.extract_ids(
        unpack_fields(relation.id_fields, relation.readers.fetch_packed(relation.id_fields, unusable))
    )
    if len(rows.ids) + len(skipped) != relation.row_count:
        # The index missed some rows, such as those beyond its coordinate range.
        rows = read_parts(page_parts, SERIAL_PLAN)
    return rows._replace(skipped=skipped)


def load_window(relation: Relation, window: Composable) -> Dataset:
    """Load the usable rows that satisfy `window`, a condition that an index must serve."""
    fields = ID_FIELDS | _build_fields(relation, True)
    return _build_dataset(
        relation,
        fields,
        _fetch_part(relation, fields, relation.select_rows(), window, True, BITMAP_PLAN),
        True,
    )


def load_weights(relation: Relation, ids: IntArray) -> Dataset:
    """Load only the weights of the usable rows among `ids`."""
    fields, values = ID_FIELDS | _build_fields(relation, False), list[Any]()
    rows = compose_sql(t"{relation.select_by_ids(sort_unique(ids), values)} r WHERE __usable")
    return _build_dataset(
        relation, fields, relation.readers.fetch_packed(fields, rows, values, BITMAP_PLAN), False
    )


def merge_datasets(relation: Relation, first: Dataset, second: Dataset) -> tuple[Dataset, IntArray]:
    """Merge two datasets in id order. Also return each row's index in their concatenation."""
    combined = concatenate_datasets(first, second)
    order = np.argsort(combined.ids, kind="stable")
    return _renumber_groups(relation, combined.take(order)), order


def _build_fields(relation: Relation, with_coordinates: bool) -> dict[str, PackedField]:
    weights = {
        f"w{k}": PackedField(Identifier(f"__w{k}"), "float8") for k in range(len(relation.source.thresholds))
    }
    return weights | (_build_coordinate_fields(relation) if with_coordinates else {})


def _build_coordinate_fields(relation: Relation) -> dict[str, PackedField]:
    """Build the fields for coordinates or WKB, and for the time, accuracy and bucket if the source has them."""
    source, session = relation.source, relation.session
    space, fields = source.space, {}
    if space.axes:
        fields = {f"f{k}": PackedField(Identifier(f"__f{k}"), "float8") for k in range(len(space.axes))}
    elif space.geometry:
        # Lon/lat geometry need not pass through geography.
        column = "__shape" if space.reprojected else "__stored"
        shape: Composable = compose_sql(t"{column:i}::{session.postgis}.geometry")
        if not space.points_only:
            shape = (
                session.load_statement("load.linear_geometry", shape=shape)
                if space.geometry.may_curve
                else shape
            )
            fields = {"wkb": PackedField(session.load_statement("load.wkb", shape=shape), "bytea")}
        else:
            fields = {"xy": PackedField(shape, "point")}
            if space.three_d:
                z = compose_sql(t"{session.postgis}.ST_Z({space.scale_z(session, shape)})")
                fields["f2"] = PackedField(z, "float8")
    if source.time_type:
        has_time_zone = source.time_type == "timestamptz"
        fields["time"] = PackedField(SQL("__time"), "timestamptz" if has_time_zone else "timestamp")
    if "__accuracy" in source.columns:
        fields["accuracy"] = PackedField(SQL("__accuracy"), "float8")
    if "__bucket" in source.columns:
        fields["bucket"] = PackedField(SQL("__bucket"), "int8")
    return fields


def _fetch_part(
    relation: Relation,
    fields: dict[str, PackedField],
    rows: Composable,
    condition: Composable,
    with_coordinates: bool,
    plan: dict[str, str],
) -> list[Any]:
    usable_rows = compose_sql(t"{rows} r WHERE {condition} AND __usable")
    return relation.readers.fetch_packed(
        fields, usable_rows, (), plan, relation.source.group_names if with_coordinates else []
    )


def _build_dataset(
    relation: Relation, fields: dict[str, PackedField], packed_rows: list[Any], with_coordinates: bool
) -> Dataset:
    """Unpack `packed_rows` into a dataset in id order, without duplicates. The list is cleared to free memory."""
    group, names = None, []
    columns = unpack_fields(fields, packed_rows)
    if with_coordinates and relation.source.groups:
        sizes = [
            relation.keys.count_rows(a) if "id" not in fields and relation.keys else len(a.id) // 8
            for a in packed_rows
        ]
        group, names = np.repeat(np.arange(len(packed_rows)), sizes), [row.grp for row in packed_rows]
    packed_rows.clear()
    ids = columns["id"] if "id" in columns else relation.extract_ids(columns, has_all_usable=True)
    axes = [*columns.get("xy", np.empty((0, 0))).T, *(columns[name] for name in columns if name[0] == "f")]
    weights = [columns[f"w{k}"] for k in range(len(relation.source.thresholds))]
    wkb_indices = np.arange(len(ids) if "wkb" in columns else 0)
    rows = Dataset(
        ids,
        np.empty(0, np.int64),
        weights,
        axes,
        columns.get("wkb", b""),
        wkb_indices,
        len(ids),
        columns.get("time"),
        group,
        names,
        columns.get("accuracy"),
        columns.get("bucket"),
    )

    # Parts of a table that was filled in key order arrive as a few sorted runs, which merge quickly.
    order = np.argsort(ids, kind="stable" if np.count_nonzero(ids[1:] < ids[:-1]) < 64 else "quicksort")
    rows = _renumber_groups(relation, rows.take(order))
    repeated = rows.ids[1:] == rows.ids[:-1]  # on the boundary between two strips
    return rows.take(np.flatnonzero(np.r_[True, ~repeated])) if repeated.any() else rows


def _renumber_groups(relation: Relation, rows: Dataset) -> Dataset:
    """Give each distinct group one number, in order of first row, so that no result depends on the plan."""
    if rows.group is None:
        return rows
    group = number_groups((relation, rows.group_names))[rows.group]
    first_rows = np.full(len(rows.group_names), len(group))
    np.minimum.at(first_rows, group, np.arange(len(group)))
    order = np.argsort(first_rows)[: np.count_nonzero(first_rows < len(group))]
    first_rows[order] = np.arange(len(order))
    return rows._replace(group=first_rows[group], group_names=[rows.group_names[k] for k in order])


def number_groups(*sources: tuple[Relation, Sequence[Sequence[str | None]]]) -> IntArray:
    """Return the index of the first equal group name for each name in `sources`, concatenated.

    The server compares the names, with their columns' types and collations.
    """
    branches, values = [], []
    for source_index, (relation, names) in enumerate(sources):
        source, casts, arrays = relation.source, [], []
        for k, (name, column) in enumerate(zip(source.group_names, source.groups, strict=True)):
            values.append([group_values[k] for group_values in names])
            casts.append(compose_sql(t"{name}::{SQL(column.declared)} AS {name}"))
            arrays.append(SQL(f"${len(values)}::text[]"))
        parts = {
            "casts": join_with_commas(casts),
            "arrays": join_with_commas(arrays),
            "groups": join_with_commas(source.group_names),
        }
        branches.append(
            load_statement(
                "load.group_values", side=Literal(source_index), rows=relation.select_rows(), **parts
            )
        )
    query = load_statement("load.group_numbers", values=SQL(" UNION ALL ").join(branches), **parts)
    fields = {name: PackedField(SQL(name), "int8") for name in ("ordinal", "number")}
    columns = unpack_fields(fields, sources[0][0].readers.fetch_packed(fields, query, values))
    return columns["number"][np.argsort(columns["ordinal"])]


def _count_parts(relation: Relation) -> int:
    """Return the number of parts to read, which is a multiple of the number of concurrent readers."""
    space = relation.source.space
    rows_per_part = (
        MAX_POINTS_PER_PART * 2 // max(len(space.axes), 2)
        if space.points_only or not space.has_distance
        else MAX_SHAPES_PER_PART
    )
    # The server holds a whole result in memory, so large geometries need more parts.
    min_parts = max(
        -(-relation.row_count // rows_per_part), 1 if space.points_only else relation.size_bytes // 2**27
    )
    concurrency = relation.threads.count if relation.shared else 1
    return max(-(-min_parts // concurrency), 1) * concurrency


def split_page_ranges(relation: Relation) -> list[Composable]:
    """Split a sequential scan of `relation` into subqueries over page ranges."""
    part_count = _count_parts(relation)
    start_pages = sorted({relation.pages * k // part_count for k in range(part_count)})
    starts = [Literal(f"({page},0)") for page in start_pages]
    ranges = [compose_sql(t"ctid >= {start}::tid AND ctid < {end}::tid") for start, end in pairwise(starts)]
    last = compose_sql(t"ctid >= {starts[-1]}::tid") if ranges else ALL_ROWS
    return [relation.scan(part) for part in [*ranges, last]]


def _build_strip_conditions(snapshot: Snapshot) -> list[Composable]:
    """Build index conditions that together cover every row: north-south strips with similar row counts."""
    geometry, session = snapshot.source.space.geometry, snapshot.session
    assert geometry
    part_count = _count_parts(snapshot)
    sample_x = snapshot.sample[:, 0] if part_count > 1 else np.empty(0)
    boundaries = (
        np.unique(np.quantile(sample_x, np.arange(1, part_count) / part_count)).tolist()
        if len(sample_x)
        else []
    )
    if "geometry" in snapshot.indexes:
        srid, max_coordinate = Literal(geometry.crs.srid), to_float_literal(MAX_INDEXED_COORDINATE)
        name = (
            "load.point_strip_condition"
            if snapshot.source.space.points_only
            else "load.shape_strip_condition"
        )
        intervals = pairwise([-MAX_INDEXED_COORDINATE, *boundaries, MAX_INDEXED_COORDINATE])
        return [
            session.load_statement(
                name, west=to_float_literal(w), east=to_float_literal(e), edge=max_coordinate, srid=srid
            )
            for w, e in intervals
        ]
    return [
        session.load_statement(
            "load.wedge_condition",
            west=to_float_literal(west),
            east=to_float_literal(east),
            shape=SQL("__stored" if geometry.is_geography else "__stored::{}.geography").format(
                session.postgis
            ),
            srid=Literal(geometry.crs.srid),
        )
        for west, east in pairwise([-181, *boundaries, 181])
    ]
