"""Rows grouped by cluster, for a summary. A large cluster is split into several chunks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import shapely
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine import summary
from dbscan_db.engine.crs import Crs
from dbscan_db.engine.ids import CORE, Labels
from dbscan_db.engine.kernels.jit import IntArray, ThreadPool
from dbscan_db.engine.summary import (
    GEOMETRY_COLUMNS,
    MEASUREMENT_COLUMNS,
    BatchReader,
    ChunkBatch,
    OutlineBuilder,
    list_summary_columns,
    sort_members,
    split_into_batches,
)
from dbscan_db.postgis.catalog import SPATIAL_TYPES, Table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import encode_array
from dbscan_db.postgis.read.load import load_dataset
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.space import GeometrySpec, find_geometry
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.postgis.write.copy_in import LabelsById

_OUTLINE_COLUMNS = {
    "__label": "int8",
    **dict.fromkeys(GEOMETRY_COLUMNS, "bytea"),
    **dict.fromkeys(MEASUREMENT_COLUMNS, "float8"),
    "__id": "int8",
}


def find_display_geometry(session: Session, source: ResolvedTable) -> GeometrySpec | None:
    """Return the clustered geometry column or, for a run with only a predicate, the table's, if unambiguous."""
    if source.space.has_distance:
        return source.space.geometry
    column_name = source.request.rows.geom
    spatial_columns = [column for column in source.table.columns.values() if column.type in SPATIAL_TYPES]
    return (
        find_geometry(session, source.table, column_name, source.where)
        if column_name or len(spatial_columns) == 1
        else None
    )


def get_geometry_column_types(session: Session, crs: Crs, existing: Table | None) -> dict[str, str]:
    """Return the SQL types of the columns center and outline. `existing` is the output table, if there is one."""
    types = {}
    for name, shape in {"center": "Point", "outline": "MultiPolygon"}.items():
        modifier = f"{shape},{crs.srid}" if crs.srid else shape
        types[name] = f"{session.postgis.as_string()}.geometry({modifier})"
        # The SRID of an empty source without a type modifier is unknown, so keep the existing type.
        if crs.srid == 0 and crs.kind != "none" and existing and name in existing.columns:
            types[name] = existing.columns[name].declared
    return types


class GeometryExpressions:
    """Expressions for a snapshot's geometries: as stored, or in lon/lat if the run reprojects them."""

    def __init__(self, session: Session, source: ResolvedTable, geometry: GeometrySpec) -> None:
        self.session, self.source, self.geometry = session, source, geometry
        self.transformed = source.space.reprojected
        self._outline_builder = OutlineBuilder(source.space, geometry.crs)
        self.surface = self._outline_builder.surface._replace(check=session.check_canceled)

    @property
    def shape(self) -> Composable:
        """A row's geometry with its curves linearized, or NULL if it has no usable one."""
        load_fragment, geometry = self.session.load_statement, self.geometry
        if self.source.space.has_distance:
            shape: Composable = compose_sql(t"__stored::{self.session.postgis}.geometry")
        else:
            shape = geometry.as_geometry(self.session)
            usable = load_fragment("space.finite_shape", shape=shape)
            shape = load_fragment(
                "summary.shape_if_usable", shape=shape, srid=Literal(geometry.crs.srid), usable=usable
            )
        if not geometry.points_only:
            shape = load_fragment("summary.linearized_shape", shape=shape)
            if geometry.is_geography:
                shape = load_fragment("summary.geodesic_segments", shape=shape)
            elif self.transformed:
                shape = load_fragment("summary.planar_segments", shape=shape)
        return (
            load_fragment("summary.transformed_shape", shape=shape, srid=Literal(4326))
            if self.transformed
            else shape
        )

    def build_packed_columns(self, shape: Composable) -> Composable:
        """Build the aggregates that pack a chunk's values of `shape` as shape_count, ids, xy and wkb."""
        load_fragment = self.session.load_statement
        if self.geometry.points_only:
            return load_fragment(
                "summary.packed_geometry_columns", shape=shape, center=shape, wkb=SQL("NULL::bytea")
            )
        return load_fragment(
            "summary.packed_geometry_columns",
            shape=shape,
            center=self.build_centroid(shape),
            wkb=load_fragment("load.wkb", shape=shape),
        )

    def build_centroid(self, shape: Composable) -> Composable:
        """Build the centroid of `shape`, allowing for the antimeridian if the surface wraps."""
        return self.session.load_statement("summary.centroid", shape=shape, wraps=Literal(self.surface.wraps))

    def stage_outlines(self, batches: BatchReader, threads: ThreadPool) -> tuple[Composable, IntArray]:
        """Compute the `ClusterGeometries` of `batches` and copy them to a temporary table.

        Return a query for them, with the columns `_OUTLINE_COLUMNS`, and the sorted ids of the central rows.
        """
        session, outlines = self.session, self.session.create_temporary_table("outlines", _OUTLINE_COLUMNS)
        central_ids = [np.empty(0, np.int64)]
        for geometries in self._outline_builder.iter_geometries(batches, threads):
            values = (
                (shapely.to_wkb(array) if array.dtype == object else array).tolist() for array in geometries
            )
            session.copy_rows(outlines, [*_OUTLINE_COLUMNS.values()], zip(*values, strict=True))
            central_ids.append(geometries.central_ids)
        query = session.load_statement(
            "summary.select_outlines", outlines=outlines, srid=Literal(self.geometry.crs.srid)
        )
        return query, np.sort(np.concatenate(central_ids))


MAX_SHAPES_PER_CHUNK = 25_000
_MAX_CHUNK_BYTES = 2**27  # limits a chunk of large shapes


class SummaryAggregate(NamedTuple):
    """A summary column that is aggregated within each chunk, and then over a cluster's chunks."""

    type: str
    row_aggregate: str
    """The SQL aggregate over the rows of one chunk."""
    chunk_aggregate: str
    input_column: str | None = None


class ClusterChunks(NamedTuple):
    """The clusters' aggregates and packed geometries."""

    totals: Composable
    """A query for each cluster's __label and aggregates."""
    batches: BatchReader
    members: Composable | None = None
    """The __id and __label of the clusters' rows, unless they were gathered in memory."""


def gather_chunks(
    snapshot: Relation,
    expressions: GeometryExpressions | None,
    labels: LabelsById,
    cluster_ids: list[int] | None,
) -> ClusterChunks:
    """Group the rows of `snapshot` by cluster. With `cluster_ids`, include only those clusters."""
    source = snapshot.source
    has_only_coordinates = (
        source.space.geometry
        and source.space.points_only
        and not any(aggregate.input_column for aggregate in list_aggregates(source).values())
    )
    # Joining in memory is much faster.
    if (
        has_only_coordinates
        and not source.aggregates
        and cluster_ids is None
        and labels.in_memory is not None
    ):
        return _gather_in_memory(snapshot, labels.in_memory)
    return _gather_in_database(snapshot, expressions, labels.select_members(snapshot.session, cluster_ids))


def list_aggregates(source: ResolvedTable) -> dict[str, SummaryAggregate]:
    """Return the built-in aggregate columns of the summary of `source`, by name."""
    aggregates, time_type = {}, str(source.time_declared)
    for name, (statistic, k) in list_summary_columns(source.request, 0, has_geometry=False).items():
        match statistic:
            case "group_value":
                aggregates[name] = SummaryAggregate(
                    source.groups[k].declared, f"__group{k}", name, f"__group{k}"
                )
            case "size":
                aggregates[name] = SummaryAggregate("bigint", "count(*)", "sum(size)")
            case "core_count":
                aggregates[name] = SummaryAggregate(
                    "bigint", "count(*) FILTER (WHERE __core)", "sum(core_count)"
                )
            case "weight":
                aggregates[name] = SummaryAggregate(
                    "double precision", "sum(__w0::numeric)", "sum(weight)", "__w0"
                )
            case "start_time":
                aggregates[name] = SummaryAggregate(time_type, "min(__time)", "min(start_time)", "__time")
            case "end_time":
                aggregates[name] = SummaryAggregate(time_type, "max(__time)", "max(end_time)", "__time")
    return aggregates


def _gather_in_memory(snapshot: Relation, labels: Labels) -> ClusterChunks:
    """Sort the points by cluster in the client, and stage only the counts."""
    with snapshot.begin_read_only():
        rows = load_dataset(replace(snapshot, indexes=set()), with_coordinates=True)
    labels = labels.reindex(rows.ids)
    members, starts = sort_members(labels.cluster)
    label, xy = labels.cluster[members], np.column_stack([axis[members] for axis in rows.axes[:2]])
    sizes = np.diff(starts, append=len(label))
    core_counts = np.add.reduceat(labels.role[members] == CORE, starts, dtype=np.int64)
    session = snapshot.session
    counts = session.create_temporary_table(
        "counts", dict.fromkeys(("__label", "size", "core_count"), "int8")
    )
    session.execute(
        load_statement("summary.fill_counts", counts=counts),
        [*map(encode_array, (label[starts], sizes, core_counts))],
    )
    return ClusterChunks(compose_sql(t"TABLE {counts}"), split_into_batches(label, rows.ids[members], xy))


def _gather_in_database(
    snapshot: Relation, expressions: GeometryExpressions | None, members: Composable
) -> ClusterChunks:
    """Aggregate and pack the rows in `members` into a temporary table with one row per chunk."""
    session, aggregates = snapshot.session, list_aggregates(snapshot.source)
    inputs: list[Composable] = [
        SQL(name)
        for name in sorted(
            {aggregate.input_column for aggregate in aggregates.values() if aggregate.input_column}
        )
    ]
    values: list[Composable] = [
        SQL(f"{aggregate.row_aggregate} AS {name}") for name, aggregate in aggregates.items()
    ]
    max_rows = summary.MAX_POINTS_PER_CHUNK
    groups = {name: aggregate for name, aggregate in aggregates.items() if name.startswith("group_value")}
    if expressions:
        inputs.append(compose_sql(t"{expressions.shape} AS __outline_shape"))
        values.append(expressions.build_packed_columns(SQL("__outline_shape")))
        if not expressions.geometry.points_only:
            max_rows = min(
                MAX_SHAPES_PER_CHUNK, _MAX_CHUNK_BYTES * snapshot.row_count // (snapshot.size_bytes + 1) + 1
            )
    select = load_statement(
        "summary.gather_chunks",
        values=join_with_commas(values),
        inputs=SQL("").join(compose_sql(t", {value}") for value in inputs),
        rows=snapshot.select_rows(),
        members=members,
        max_rows=Literal(max_rows),
        group=SQL("".join(f", {aggregate.input_column}" for aggregate in groups.values())),
    )
    chunks = session.create_temporary_table("chunks", select)
    if expressions:
        session.execute(load_statement("summary.disable_compression", chunks=chunks))
    with session.open_savepoint(read_only=True):
        session.execute(compose_sql(t"INSERT INTO {chunks} {select}"))
    chunk_aggregates = join_with_commas(
        SQL(f"{aggregate.chunk_aggregate} AS {name}") for name, aggregate in aggregates.items()
    )
    query = load_statement(
        "summary.combine_chunks",
        values=chunk_aggregates,
        chunks=chunks,
        group=SQL("".join(f", {name}" for name in groups)),
    )
    return ClusterChunks(query, partial(_fetch_batches, session, chunks), members)


def _fetch_batches(session: Session, chunks: Identifier, split_only: bool) -> Iterator[ChunkBatch]:
    """Yield the rows of `chunks` in batches. With `split_only`, skip the clusters that have one chunk."""
    cursor = Identifier("dbscan_db_batches")
    parts = {
        "bytes": summary.BATCH_BYTES,
        "chunk_overhead_bytes": summary.CHUNK_OVERHEAD_BYTES,
        "split_only": split_only,
    }
    literals = {name: Literal(value) for name, value in parts.items()}
    session.execute(load_statement("summary.open_batches", cursor=cursor, chunks=chunks, **literals))
    while row := session.fetch_one(compose_sql(t"FETCH {cursor}")):
        ids = np.frombuffer(row.ids, ">i8").astype(np.int64)
        xy = np.frombuffer(row.xy, ">f8").astype(np.float64).reshape(-1, 2)
        yield ChunkBatch(np.array(row.labels), np.array(row.sizes), np.array(row.whole), ids, xy, row.wkb)
    session.execute(compose_sql(t"CLOSE {cursor}"))
