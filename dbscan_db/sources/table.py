"""The source for a table or view with a key: one snapshot, whose pairs PostGIS verifies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composable, Identifier, Literal
lazy import pandas as pd

from dbscan_db.engine import memory
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.nearest import NearestNeighborIndex
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import Request
from dbscan_db.errors import require_extra
from dbscan_db.options.reading import ReadOptions
from dbscan_db.postgis.catalog import SPATIAL_TYPES, Table, TableColumn, describe_table
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import build_id_array
from dbscan_db.postgis.read.load import load_dataset
from dbscan_db.postgis.read.nearest import PostgisNeighborIndex
from dbscan_db.postgis.read.query import OutputField
from dbscan_db.postgis.read.range_queries import build_problem
from dbscan_db.postgis.read.relation import Relation, Select
from dbscan_db.postgis.read.resolve import ResolvedTable, resolve_table
from dbscan_db.postgis.read.snapshot import open_snapshot
from dbscan_db.postgis.read.space import SqlNeighborhood
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.sources.base import ColumnNames, Source
lazy from dbscan_db.formats.layer import Layer, make_unique_names
lazy from dbscan_db.postgis.write.cluster_chunks import GeometryExpressions, find_display_geometry
lazy from dbscan_db.sources.fetch import fetch_layer
lazy from dbscan_db.sources.frame import fetch_frame
lazy from dbscan_db.sources.query import QueryColumns

MAX_IN_MEMORY_POINTS = 200_000
"""Above this, querying the spatial index for a sample is faster than reading all rows."""


@contextmanager
def open_table(
    db: Any,
    name: Any,
    request: Request,
    reading: ReadOptions,
    purpose: str,
    payload: str | None,
    needs_neighbors: bool,
) -> Iterator[Source]:
    """Yield a snapshot of the table `name`, or if it has no usable key, its rows as one statement reads them."""
    with open_session(db, timeout=request.execution.time_limit) as session:
        table = describe_table(session, name)
        if not _has_usable_key(table, request, payload):
            yield QueryColumns(session, table, reading, payload).bind(request)
            return
        resolved = resolve_table(session, table, request)
        if payload:  # as columns of the snapshot, they are part of any copy that it makes
            payload_columns = {f"__c{k}": column.sql for k, column in enumerate(table.columns.values())}
            resolved = replace(resolved, columns=resolved.columns | payload_columns)
        space = resolved.space
        needs_range_queries = bool(space.index_only_feature or (needs_neighbors and not space.points_only))
        with open_snapshot(session, resolved, needs_range_queries=needs_range_queries) as snapshot:
            yield TableSource(snapshot, purpose)


def _has_usable_key(table: Table, request: Request, payload: str | None) -> bool:
    """Return whether a key identifies the rows. With a payload, one that allows NULL is not worth a refusal."""
    if request.rows.key:
        return True
    has_unique_index = any(index.is_unique for index in table.indexes)
    return has_unique_index and (not payload or table.is_enforced_key(table.get_key_columns()))


@dataclass
class TableSource(Source):
    """The rows of a snapshot, which are loaded into memory at most once."""

    snapshot: Relation
    purpose: str
    """The operation's name, for the error that is raised if the rows exceed the memory budget."""
    strategy: str = "block"
    """The index strategy reads no coordinates."""
    other_row_count: int = 0
    """The number of other rows in memory, which count toward the budget."""

    def __post_init__(self) -> None:
        source = self.snapshot.source
        self.session: Session = self.snapshot.session
        self.name, self.database, self.request = str(source.table), self.session.name, source.request
        self.neighborhood: SqlNeighborhood = source.space
        self.row_count, self.time_type = self.snapshot.row_count, source.time_type
        self.key_names = [column.name for column in source.key]
        self.group_names = [column.name for column in source.groups]
        self.ids_are_keys = bool(source.key_bytes)

    @cached_property
    def problem(self) -> Problem:
        """The clustering problem, which loads `dataset`."""
        return build_problem(
            self.snapshot, self.dataset, "index" if self.neighborhood.index_only_feature else "block"
        )

    @property
    def time_zone(self) -> str | None:
        """The session's time zone, if the times have one."""
        if self.time_type != "timestamptz":
            return None
        return str(self.snapshot.readers.fetch_rows(SQL("SELECT current_setting('TimeZone')"))[0][0])

    def build_neighbor_index(
        self, *, skip_coincident: bool = False, thorough: bool = False
    ) -> NearestNeighborIndex:
        """Build a k-nearest-neighbor index, in PostGIS or in memory, whichever is expected to be faster."""
        snapshot, space = self.snapshot, self.neighborhood
        # The index of a geography takes five times as long.
        max_rows = MAX_IN_MEMORY_POINTS * (10 if thorough or "geometry" not in snapshot.indexes else 1)
        is_plain_2d = not (skip_coincident or space.axes or space.three_d or snapshot.source.groups)
        if snapshot.searchable and (
            not space.points_only
            or (is_plain_2d and (snapshot.row_count > max_rows or not self.fits_in_memory))
        ):
            return PostgisNeighborIndex(snapshot, skip_coincident)
        return super().build_neighbor_index(skip_coincident=skip_coincident)

    @property
    def fits_in_memory(self) -> bool:
        """Whether `dataset` fits in the memory budget."""
        return self._required_bytes <= memory.get_memory_budget(self.snapshot.source.request)

    @cached_property
    def dataset(self) -> Dataset:
        """The rows as arrays, loaded on first access if they fit in the memory budget."""
        memory.require_memory(
            self.purpose, self._required_bytes, memory.get_memory_budget(self.snapshot.source.request)
        )
        # Hiding the indexes forces a sequential scan, which is the fastest way to read all rows.
        return load_dataset(replace(self.snapshot, indexes=set()), with_coordinates=self.strategy == "block")

    @property
    def _required_bytes(self) -> int:
        snapshot, source = self.snapshot, self.snapshot.source
        shape_bytes = (
            memory.WKB_MEMORY_FACTOR * snapshot.size_bytes
            if self.strategy == "block" and not source.space.points_only
            else 0
        )
        bytes_per_row = memory.estimate_bytes_per_row(source.request, source.space, self.strategy)
        return (
            (snapshot.row_count + self.other_row_count) * bytes_per_row
            + shape_bytes
            + snapshot.key_memory_bytes
        )

    def wrap_select(self, select: Select, source: ResolvedTable) -> TableSource:
        """Return these rows as seen through `select`, whose columns `source` describes."""
        return replace(self, snapshot=self.snapshot.wrap_select(select, source))

    def replace_geometry(self, geometry: Composable, space: SqlNeighborhood) -> TableSource:
        """Return these rows with another `geometry`, such as the centroid. Rows where it is NULL are skipped."""
        source = self.snapshot.source
        retained = [
            name
            for name in source.columns
            if name.startswith(("__time", "__group", "__bucket", "__accuracy", "__w"))
        ]
        columns = join_with_commas(map(Identifier, ["__id", *retained]))
        return self.wrap_select(
            lambda rows: load_statement(
                "query.replace_geometry", columns=columns, geometry=geometry, rows=rows
            ),
            replace(source, space=space),
        )

    def to_centroids(self) -> TableSource:
        """Return the rows with shapes replaced by centroids."""
        session, space = self.session, self.neighborhood
        if space.axes or not (geometry := space.geometry):
            return self
        is_global = geometry.crs.kind in ("lonlat", "world")
        if geometry.points_only and is_global == space.on_spheroid:
            return self
        point: Composable = compose_sql(t"__stored::{session.postgis}.geometry")
        if geometry.may_curve:
            point = session.load_statement("summary.linearized_shape", shape=point)
        if geometry.crs.kind == "world":
            point = session.load_statement("summary.transformed_shape", shape=point, srid=Literal(4326))
        if not geometry.points_only:
            point = session.load_statement("summary.centroid", shape=point, wraps=Literal(is_global))
        space = space.bind_geometry(replace(geometry, points_only=True))
        return self.replace_geometry(point, space.replace_neighborhood(on_spheroid=is_global, three_d=False))

    def to_display(self) -> TableSource:
        """Return the rows with linearized shapes. A run with only a predicate shows the table's geometry."""
        source, space = self.snapshot.source, self.neighborhood
        geometry = None if space.points_only else find_display_geometry(self.session, source)
        if not geometry:
            return self
        shape = GeometryExpressions(self.session, source, geometry).shape
        space = SqlNeighborhood().bind_geometry(geometry).replace_neighborhood(on_spheroid=space.on_spheroid)
        return self.replace_geometry(shape, space)

    def to_input_order(self, labels: Labels) -> Labels:
        """Return `labels` for all rows, in key order."""
        ids, skipped = self.dataset.ids, self.dataset.skipped
        return labels.reindex(np.sort(np.r_[ids, skipped]) if len(skipped) else ids)

    def read_frame(self, columns: ColumnNames | None = None, ids: IntArray | None = None) -> pd.DataFrame:
        """Fetch `columns` at the rows `ids` as a frame."""
        geometry = self._find_payload_geometry()
        with require_extra("frames"), self._select_columns(columns, ids) as (fields, from_clause):
            return fetch_frame(self.session, fields, from_clause, geometry and geometry.name)

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, ids: IntArray | None = None
    ) -> Layer:
        """Fetch `columns` at the rows `ids` as a layer."""
        geometry = self._find_payload_geometry() if columns is None else None
        with require_extra("files"), self._select_columns(columns, ids) as (fields, from_clause):
            names = [field.name for field in fields]
            fields = [
                field._replace(name=name)
                for field, name in zip(fields, make_unique_names(names), strict=True)
            ]
            geometry_field = fields.pop(names.index(geometry.name)) if geometry else None
            return fetch_layer(self.session, fields, geometry_field, from_clause, file_format)

    def read_texts(self, column: str | None, ids: IntArray) -> list[str | None]:
        """Fetch `column`, or the whole key, at the rows `ids` as text."""
        names = self.key_names if column is None else [column]
        with self._select_columns(names, ids) as (fields, from_clause):
            texts = join_with_commas(compose_sql(t"{field.value}::text") for field in fields)
            text = compose_sql(t"concat_ws(', ', {texts})") if len(fields) > 1 else texts
            return list(
                self.session.fetch_one(compose_sql(t"SELECT ARRAY(SELECT {text} FROM {from_clause})"))[0]
            )

    def read_values(self, column: str, ids: IntArray) -> list[Any]:
        """Fetch `column` at the rows `ids` as Python objects."""
        with self._select_columns([column], ids) as ([field], from_clause):
            select = compose_sql(t"SELECT {field.value} FROM {from_clause}")
            return [row[0] for row in self.session.execute(select, binary=False)]

    def _describe_command(self, shell: bool) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        table = self.snapshot.source.table
        # Only a plain or partitioned table can take a label column.
        return (
            ["cluster", self.name],
            {},
            {} if table.kind in "rp" else {"into": f"{table.name.name[:50]}_clusters"},
        )

    def _find_payload_geometry(self) -> TableColumn | None:
        """Return the clustered geometry column, or else the one that `geom` names or the first."""
        source = self.snapshot.source
        if source.space.geometry:
            return source.space.geometry.column
        if self.request.rows.geom:
            return source.table.get_geometry_column(self.request.rows.geom)
        return next(
            (column for column in source.table.columns.values() if column.type in SPATIAL_TYPES), None
        )

    @contextmanager
    def _select_columns(
        self, names: ColumnNames | None, ids: IntArray | None
    ) -> Iterator[tuple[list[OutputField], Composable]]:
        """Yield the fields and the SQL after FROM that select `names` at `ids`, while holding the session.

        A column that the snapshot lacks is joined from the table by key.
        """
        source = self.snapshot.source
        columns: Sequence[TableColumn] = [*source.table.columns.values()]
        if names is not None:
            columns = [
                source.key[0] if name is None else source.table.get_column("it", name) for name in names
            ]
        aliases = {
            value.as_string(): Identifier("r", alias)
            for alias, value in source.columns.items()
            if alias.startswith(("__k", "__group", "__c"))
        }
        fields = [
            OutputField(c.name, c.type, c.declared, aliases.get(c.sql.as_string(), Identifier("t", c.name)))
            for c in columns
        ]
        rows = compose_sql(t"{self.snapshot.select_rows()} r")
        if ids is not None:
            rows = load_statement("query.rows_by_id", ids=build_id_array(ids), rows=rows)
        if any(column.sql.as_string() not in aliases for column in columns):
            same_key = join_with_and(
                compose_sql(t"t.{column.sql} = r.{alias}")
                for column, alias in zip(source.key, source.key_names, strict=True)
            )
            rows = compose_sql(
                t"{rows} LEFT JOIN (SELECT * FROM {source.table.sql} WHERE {source.where}) t ON {same_key}"
            )
        order = SQL("r.__id" if ids is None else "__position")
        # An earlier range query may have left planner methods disabled.
        settings = dict.fromkeys(
            ("enable_seqscan", "enable_indexscan", "enable_sort", "enable_mergejoin"), "on"
        )
        with (
            self.snapshot.readers.acquire_connection(primary=True),
            self.session.override_settings(**settings),
        ):
            yield fields, compose_sql(t"{rows} ORDER BY {order}")
