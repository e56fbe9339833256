"""Planning tiles from one scan, clustering each independently, and staging the result.

A tile fetches a halo of two neighborhood radii, so it knows the core flag of every neighbor of its rows.
Its clusters are fragments. It fills three tables:

    rows         the tile's rows, with their fragment and role
    halo_cores   cores of other tiles that are in one of its fragments, which link the fragments
    candidates   for a border that it cannot assign alone, the neighbors that may be its nearest core
"""

import math
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import combinations, product
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
from psycopg.sql import SQL, Composable, Literal

from dbscan_db.engine import memory
from dbscan_db.engine.block import BlockIndex
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.dbscan import RangeQueryBatcher
from dbscan_db.engine.density import subtract_weights
from dbscan_db.engine.ids import BORDER, CORE, NOISE, Labels, locate_ids
from dbscan_db.engine.kernels.distance import pad_radius
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.partition import Pairs
from dbscan_db.engine.tiles import Box, Tile, TilePlane, cut_tiles
from dbscan_db.errors import Error, InputError
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import PackedField, build_id_array, build_packed_select, unpack_fields
from dbscan_db.postgis.read.load import (
    MAX_INDEXED_COORDINATE,
    load_weights,
    load_window,
    merge_datasets,
    split_page_ranges,
)
from dbscan_db.postgis.read.range_queries import RangeQueries, build_problem
from dbscan_db.postgis.read.readers import SERIAL_PLAN
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.read.space import to_float_literal
from dbscan_db.postgis.statements import compose_sql
from dbscan_db.progress import track_step

SAMPLES_PER_TILE = 1000  # for a full tile, which gives its size to about 3%
_MAX_EXTENT_DEGREES = 1.0  # on the spheroid, the edges of a larger shape may bend far out of its box
LabelSink = Callable[[str, Labels], None]


class Tiling(NamedTuple):
    """The plane that is cut into tiles, and statistics of the rows on it."""

    plane: TilePlane
    oversized: IntArray
    """The ids of shapes that their bounding boxes may not contain. Every tile fetches them."""
    usable_count: int
    size_bytes: int
    """The bytes that all rows would take in memory."""

    def build_window_condition(
        self, session: Session, source: ResolvedTable, tile: Tile, chunk: int
    ) -> Composable:
        """Build the SQL condition for the rows of `tile` and its halo that hash to `chunk`."""
        space = source.space
        srid = Literal(0)
        if space.geometry:
            srid = Literal(4326 if space.reprojected else space.geometry.crs.srid)
        conditions = [
            session.load_statement(
                "tiles.point_in_box" if space.points_only else "tiles.shape_in_box",
                srid=srid,
                **{
                    side: to_float_literal(min(max(value, -MAX_INDEXED_COORDINATE), MAX_INDEXED_COORDINATE))
                    for side, value in box._asdict().items()
                },
            )
            for box in self.plane.list_wrapped_boxes(self.plane.compute_zones(tile.box).window)
        ]
        if len(self.oversized):
            conditions.append(compose_sql(t"__id = ANY ({build_id_array(self.oversized)})"))
        window = compose_sql(t"({SQL(' OR ').join(conditions)})")
        if tile.chunks == 1:
            return window
        return session.load_statement(
            "tiles.chunk_condition", window=window, chunks=Literal(tile.chunks), chunk=Literal(chunk)
        )


def plan_tiles(snapshot: Snapshot, capacity_bytes: int) -> tuple[Tiling, list[Tile]]:
    """Sample the rows of `snapshot` by size, and cut their extent into tiles of at most `capacity_bytes`."""
    session, space = snapshot.session, snapshot.source.space
    column = "__stored" if space.geometry and not space.reprojected else "__shape"
    geometry = compose_sql(t"{SQL(column)}::{session.postgis}.geometry")
    bytes_per_sample = capacity_bytes / SAMPLES_PER_TILE
    names = ("west", "south", "breadth", "bytes")
    sample = {name: PackedField(SQL(f"CASE WHEN sampled THEN {name} END"), "float8") for name in names}
    fields = sample | {"oversized": PackedField(SQL("CASE WHEN breadth > max_extent THEN __id END"), "int8")}
    row_bytes = memory.estimate_bytes_per_row(snapshot.source.request, space)
    max_extent = _MAX_EXTENT_DEGREES if space.on_spheroid else math.inf

    def measure_rows(rows: Composable) -> Any:
        name = "tiles.point_sizes" if space.points_only else "tiles.shape_sizes"
        sizes = session.load_statement(
            name,
            rows=rows,
            geometry=geometry,
            row_bytes=to_float_literal(row_bytes),
            factor=to_float_literal(memory.WKB_MEMORY_FACTOR),
        )
        query = session.load_statement(
            "tiles.measure_rows",
            fields=build_packed_select(fields),
            sizes=sizes,
            bytes_per_sample=to_float_literal(bytes_per_sample),
            max_extent=to_float_literal(max_extent),
        )
        return snapshot.readers.fetch_rows(query, plan=SERIAL_PLAN)[0]

    with track_step("Sizing up the rows"):
        parts = [
            part for part in snapshot.threads.map(measure_rows, split_page_ranges(snapshot)) if part.usable
        ]
    samples, corners = unpack_fields(fields, parts), np.array([part.extent for part in parts] or [[0.0] * 4])
    extent = Box(*corners[:, :2].min(axis=0).tolist(), *corners[:, 2:].max(axis=0).tolist())
    if max(map(abs, extent)) >= MAX_INDEXED_COORDINATE:
        raise InputError(
            f"A coordinate is beyond {MAX_INDEXED_COORDINATE:g}, where the index cannot find it; leave it out with `where`."
        )

    radius, max_breadth = (
        pad_radius(space.search_radius),
        max((part.max_breadth or 0 for part in parts), default=0),
    )
    if space.spheroid:  # each of two neighbors may bend toward the other
        radius = math.degrees(
            space.spheroid.compute_covering_angle(space.max_distance) + 2 * math.radians(max_breadth) ** 2
        )
    margin = float(np.quantile(samples["breadth"], 0.98)) if len(samples["breadth"]) else 0.0
    plane = TilePlane(extent, radius, margin + 1e-12 * max(map(abs, extent)), space.on_spheroid)
    tiles = cut_tiles(
        plane,
        samples["west"],
        samples["south"],
        np.maximum(samples["bytes"], bytes_per_sample),
        0.9 * capacity_bytes,
    )
    usable, total = sum(part.usable for part in parts), sum(part.total for part in parts)
    return Tiling(plane, np.sort(samples["oversized"]), usable, int(total)), tiles


class _ChunkResult(NamedTuple):
    """The rows of one chunk that the tile's other chunks need: its cores and its unassigned rows."""

    cores: Dataset
    fragments: IntArray
    unassigned: Dataset


def cluster_tile(relation: Relation, tiling: Tiling, tile: Tile, sink: LabelSink) -> None:
    """Cluster `tile` and pass its rows, halo cores and candidates to `sink`.

    A tile that is too dense for memory is split into chunks, which are spooled to disk and compared in pairs.
    """

    def fetch_chunk(chunk: int) -> Dataset:
        return load_window(
            relation, tiling.build_window_condition(relation.session, relation.source, tile, chunk)
        )

    if tile.chunks == 1:
        _cluster_chunk(relation, tiling, tile, 0, fetch_chunk(0), iter(()), sink)
        return
    with _open_spool() as spool:
        chunks = range(tile.chunks)
        for k in chunks:
            spool.write_object(f"rows {k}", fetch_chunk(k))
        for k in chunks:
            others = (spool.read_object(f"rows {other}") for other in chunks if other != k)
            spool.write_object(
                k, _cluster_chunk(relation, tiling, tile, k, spool.read_object(f"rows {k}"), others, sink)
            )
        for first, second in combinations(chunks, 2):
            _link_chunks(relation, spool.read_object(first), spool.read_object(second), sink)
        for first, second in product(chunks, chunks):
            _stage_nearest_cores(
                relation, spool.read_object(first).unassigned, spool.read_object(second).cores, sink
            )


def _cluster_chunk(
    relation: Relation,
    tiling: Tiling,
    tile: Tile,
    chunk: int,
    rows: Dataset,
    others: Iterator[Dataset],
    sink: LabelSink,
) -> _ChunkResult:
    """Cluster and stage `rows`, counting neighbors in the `others` chunks to find the cores."""
    if not len(rows.ids):
        return _ChunkResult(rows, rows.ids, rows)
    block = build_problem(relation, rows).build_block_index()
    plane, zones = tiling.plane, tiling.plane.compute_zones(tile.box)
    anchor, boxes = _get_anchors_and_boxes(relation, rows, block)
    has_reliable_box = ~np.isin(rows.ids, tiling.oversized)
    in_tile, inner = (
        tile.box.contains_points(*anchor),
        plane.intersects_zone(zones.inner, boxes) | ~has_reliable_box,
    )
    in_padded_zone, covered = (
        plane.is_inside_zone(zone, boxes) & has_reliable_box for zone in (zones.padded, zones.covered)
    )

    deficits = [
        block.compute_deficit(rule.weight, rule.deficit * inner)
        for rule in build_problem(relation, rows).density_rules
    ]
    while len(seeds := np.flatnonzero(np.any(deficits, axis=0) & covered)) and (other := next(others, None)):
        _reduce_deficits(relation, rows.take(seeds), other, deficits, seeds)
    core = inner & ~np.any(deficits, axis=0)
    uncovered_indices = np.flatnonzero(inner & ~core & ~covered)
    core[uncovered_indices] = _find_cores_by_range_query(relation, rows.take(uncovered_indices))

    borders = not relation.source.request.clusters.no_borders
    cluster = block.expand_clusters(core, borders=borders and tile.chunks == 1).cluster
    fragments = np.where(cluster >= 0, (tile.number << 42) + (chunk << 30) + cluster + 1, 0)
    deferred = in_tile & ~core & borders & (~in_padded_zone | (tile.chunks > 1))
    role = np.where(core, np.int8(CORE), np.where(cluster >= 0, np.int8(BORDER), np.int8(NOISE)))
    labels = Labels(rows.ids, fragments, role, np.empty((len(role), 0)))
    sink("rows", labels.select(np.flatnonzero(in_tile & ~deferred)))
    sink("halo_cores", labels.select(np.flatnonzero(core & ~in_tile)))

    # A deferred row is its own candidate, so that it is staged as noise if no candidate is a core.
    _stage_candidates(
        sink, Pairs(rows.ids[deferred], rows.ids[deferred], np.zeros(np.count_nonzero(deferred)))
    )
    for pairs in _iter_neighbor_pairs(relation, rows.ids[deferred & ~in_padded_zone], distances=True):
        _stage_candidates(sink, pairs)
    core_indices = np.flatnonzero(core & (tile.chunks > 1))
    return _ChunkResult(
        rows.take(core_indices), fragments[core_indices], rows.take(np.flatnonzero(deferred & in_padded_zone))
    )


def _get_anchors_and_boxes(
    relation: Relation, rows: Dataset, block: BlockIndex
) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return each row's anchor point, which determines its tile, and its bounding box, on the tile plane."""
    shapes = block.shapes
    if shapes is None:
        point = relation.source.space.get_plane_coordinates(rows)
        return point, point * 2
    scale = np.radians(shapes.radius) or 1.0
    box = shapes.box[shapes.root[shapes.shape]].T / scale
    slack = 0 if shapes.radius else shapes.tolerance[shapes.shape]
    return list(shapes.xy[shapes.first[shapes.shape]].T / scale), [*(box[:2] - slack), *(box[2:] + slack)]


def _reduce_deficits(
    relation: Relation, seeds: Dataset, other: Dataset, deficits: list[IntArray], indices: IntArray
) -> None:
    """Subtract the weights of the neighbors in `other` from the `deficits` of `seeds`, which are at `indices`."""
    merged, order = merge_datasets(relation, seeds, other)
    block, is_seed = build_problem(relation, merged).build_block_index(), order < len(indices)
    seed_indices = indices[order[is_seed]]
    for deficit, rule in zip(deficits, build_problem(relation, merged).density_rules, strict=True):
        merged_deficit = np.zeros(len(order), np.int64)
        merged_deficit[is_seed] = deficit[seed_indices]
        deficit[seed_indices] = block.compute_deficit(rule.weight * ~is_seed, merged_deficit)[is_seed]


def _link_chunks(relation: Relation, first: _ChunkResult, second: _ChunkResult, sink: LabelSink) -> None:
    """Stage links between the fragments of two chunks whose cores are neighbors."""
    if not len(first.fragments) or not len(second.fragments):
        return
    merged, order = merge_datasets(relation, first.cores, second.cores)
    cluster = (
        build_problem(relation, merged)
        .build_block_index()
        .expand_clusters(np.ones(len(order), np.bool_), borders=False)
        .cluster
    )
    fragments, first_indices = np.unique(np.r_[first.fragments, second.fragments][order], return_index=True)
    # Link each fragment to one representative row of its merged cluster.
    representative = np.empty(len(order), np.int64)
    representative[cluster[first_indices]] = merged.ids[first_indices]
    sink(
        "halo_cores",
        Labels(
            representative[cluster[first_indices]],
            fragments,
            np.zeros(len(fragments), np.int8),
            np.empty((len(fragments), 0)),
        ),
    )


def _stage_nearest_cores(relation: Relation, seeds: Dataset, cores: Dataset, sink: LabelSink) -> None:
    """Stage each seed's nearest neighbor in `cores` as a candidate."""
    if len(seeds.ids) and len(cores.ids):
        merged, order = merge_datasets(relation, seeds, cores)
        nearest = (
            build_problem(relation, merged)
            .build_block_index()
            .find_nearest_cores(order < len(seeds.ids), order >= len(seeds.ids))
        )
        _stage_candidates(
            sink, Pairs(merged.ids[nearest.seed], merged.ids[nearest.neighbor], nearest.distance)
        )


def _stage_candidates(sink: LabelSink, id_pairs: Pairs) -> None:
    sink(
        "candidates",
        Labels(
            id_pairs.neighbor,
            id_pairs.seed,
            np.zeros(len(id_pairs.seed), np.int8),
            id_pairs.distance[:, None],
        ),
    )


def _find_cores_by_range_query(relation: Relation, seeds: Dataset) -> BoolArray:
    """Return the core flags of `seeds`, shapes whose neighborhoods extend beyond the fetched window."""
    deficits = [rule.deficit for rule in build_problem(relation, seeds).density_rules]
    for pairs in _iter_neighbor_pairs(relation, seeds.ids, distances=False):
        neighbors = load_weights(relation, pairs.neighbor)
        indices, usable = locate_ids(neighbors.ids, pairs.neighbor)
        for deficit, rule in zip(deficits, build_problem(relation, neighbors).density_rules, strict=True):
            subtract_weights(
                deficit, np.searchsorted(seeds.ids, pairs.seed[usable]), rule.weight[indices[usable]]
            )
    return ~np.any(deficits, axis=0)


def _iter_neighbor_pairs(relation: Relation, ids: IntArray, *, distances: bool) -> Iterator[Pairs]:
    batches = RangeQueryBatcher(
        RangeQueries(relation, relation.source.space).query_neighbors, relation.threads
    )
    return (pairs for _, pairs in batches.query_neighbors(ids, distances=distances))


class _Spool:
    """A file of pickled objects, by name, which keeps inactive chunks out of memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, dict[object, int]()

    def write_object(self, name: object, value: object) -> None:
        """Append `value` to the file under `name`."""
        self._offsets[name] = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)

    def read_object(self, name: object) -> Any:
        """Return the object that was written under `name`."""
        self._file.seek(self._offsets[name])
        return pickle.load(self._file)


@contextmanager
def _open_spool() -> Iterator[_Spool]:
    """Yield a spool in an unnamed temporary file, which is removed however the process ends."""
    try:
        with TemporaryFile() as file:
            yield _Spool(file)
    except OSError as error:
        raise Error(
            f"Rows could not be kept in the temporary directory ({error.strerror}); "
            "free some space there, name another with TMPDIR, or allow more `memory`."
        ) from error
