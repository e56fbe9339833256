"""Neighbor queries in PostGIS: range queries for batches of seeds, and verification of single pairs."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composable, Literal

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import locate_ids, sort_unique
from dbscan_db.engine.kernels.distance import pad_radius
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.partition import Pairs, concatenate_pairs
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.spheroid import WGS84
from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import (
    ID_FIELDS,
    PAIR_DISTANCE_FIELDS,
    PAIR_FIELDS,
    build_id_array,
    encode_array,
    unpack_fields,
)
from dbscan_db.postgis.read.load import load_dataset
from dbscan_db.postgis.read.readers import INDEX_PLAN, PLAIN_INDEX_PLAN, SERIAL_PLAN
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.space import SqlNeighborhood, to_float_literal
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.progress import log


class RangeQueries:
    """Neighbor queries by row id. Results may include skipped rows.

    Seeds are among `rows`, unless they come from the relation `seeds`, as new rows in `predict` do.
    """

    def __init__(self, rows: Relation, space: SqlNeighborhood, seeds: Relation | None = None) -> None:
        self._rows, self._seeds = rows, seeds or rows
        self._session, self._space = rows.session, space

    def query_neighbors(self, seeds: IntArray, limit: int | None, *, distances: bool = False) -> Pairs | None:
        """Return all (seed, neighbor) pairs of `seeds`, or None if there are more than `limit`."""
        name, plan, parts = self._range_query
        pairs = self._fetch_pairs(name, [encode_array(seeds), limit and limit + 1], plan, distances, parts)
        return None if limit and len(pairs.seed) > limit else pairs

    def verify_pairs(self, seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
        """Return the pairs (`seed[i]`, `neighbor[i]`) that are neighbors."""
        if not len(seed):
            return Pairs(seed, neighbor, np.empty(0))
        if not self._space.points_only:
            # PostGIS prepares a shape that repeats consecutively on one side, so pairs are sorted by their
            # more frequent row.
            _, inverse, occurrences = np.unique(
                np.r_[seed, neighbor], return_inverse=True, return_counts=True
            )
            is_neighbor_more_frequent = np.less(*occurrences[inverse].reshape(2, -1))
            order = np.lexsort(
                (np.where(is_neighbor_more_frequent, neighbor, seed), is_neighbor_more_frequent)
            )
            seed, neighbor = seed[order], neighbor[order]
        values: list[Any] = [encode_array(seed), encode_array(neighbor)]
        seeds, neighbors = sort_unique(seed), sort_unique(neighbor)
        conditions = self._rows.source.build_pair_conditions()
        if self._space.has_distance:
            conditions.insert(
                0,
                self._space.build_within_condition(
                    self._session, self._build_invalid_pair_condition(seeds, neighbors)
                ),
            )
        parts = {
            "seeds": self._seeds.select_by_ids(seeds, values),
            "rows": self._rows.select_by_ids(neighbors, values),
        }
        return self._fetch_pairs(
            "range.verify_pairs",
            values,
            SERIAL_PLAN,
            distances,
            parts | {"conditions": join_with_and(conditions)},
        )

    @cached_property
    def _range_query(self) -> tuple[str, dict[str, str], dict[str, Composable]]:
        """The range query's statement name, planner settings and slot values."""
        rows, space = self._rows, self._space
        if space.has_distance and not rows.searchable:
            raise InputError(
                f"Range queries on {rows.source.table} need a temporary copy, or an integer key and a GiST index; "
                "leave `strategy` out, or run on a primary server with the TEMPORARY privilege."
            )
        invalid = self._build_invalid_pair_condition(None, None)
        window, conditions = build_range_query(self._session, rows.source, space, rows.indexes, invalid)
        exclude_self = [SQL("b.__id <> a.__id")] if self._seeds is rows else []
        parts = {
            "seeds": self._seeds.select_rows(),
            "rows": rows.select_rows(),
            "conditions": join_with_and([*exclude_self, *conditions]),
            "window": window,
        }
        if not space.has_distance:
            if not (groups := rows.source.group_names):
                return "range.query_by_predicate", SERIAL_PLAN, parts
            for alias in "ab":
                parts[f"{alias}_groups"] = join_with_commas(
                    compose_sql(t"{SQL(alias)}.{name}") for name in groups
                )
            return "range.query_by_predicate_in_groups", SERIAL_PLAN, parts
        # Only a bitmap can search for the several boxes of a lon/lat window.
        by_boxes = space.on_spheroid and "geography" not in rows.indexes
        return "range.query_by_index", INDEX_PLAN if by_boxes else PLAIN_INDEX_PLAN, parts

    def _fetch_pairs(
        self,
        name: str,
        values: list[Any],
        plan: dict[str, str],
        distances: bool,
        parts: dict[str, Composable],
    ) -> Pairs:
        fields = PAIR_DISTANCE_FIELDS if distances else PAIR_FIELDS
        query = load_statement(
            name,
            distance=self._space.build_distance_expression(self._session) if distances else SQL("0"),
            **parts,
        )
        columns = unpack_fields(
            fields, self._rows.readers.fetch_packed(fields, compose_sql(t"({query}) pairs"), values, plan)
        )
        return Pairs(
            columns["seed"], columns["neighbor"], columns.get("distance", np.zeros(len(columns["seed"])))
        )

    def _build_invalid_pair_condition(self, seeds: IntArray | None, neighbors: IntArray | None) -> Composable:
        """Build the `invalid` argument of `build_within_condition` for these ids. None means all rows."""
        space = self._space
        if not space.intersects or space.on_spheroid or space.points_only:
            return SQL("false")
        b = self._fetch_invalid_ids(self._rows, neighbors)
        a = b if seeds is None and self._seeds is self._rows else self._fetch_invalid_ids(self._seeds, seeds)
        return compose_sql(t"a.__id = ANY ({a}) OR b.__id = ANY ({b})")

    def _fetch_invalid_ids(self, relation: Relation, ids: IntArray | None) -> Composable:
        """Return an array literal of the `ids` whose geometry ST_Intersects may fail on."""
        values: list[Any] = []
        rows = relation.select_rows() if ids is None else relation.select_by_ids(ids, values)
        invalid_rows = compose_sql(t"{rows} r WHERE {self._session.load_statement('space.invalid')}")
        return build_id_array(
            unpack_fields(ID_FIELDS, self._rows.readers.fetch_packed(ID_FIELDS, invalid_rows, values))["id"]
        )


class PostgisRangeIndex:
    """The engine's range index and pair verifier: `RangeQueries` by dataset index instead of row id."""

    def __init__(self, relation: Relation, rows: Dataset, space: SqlNeighborhood) -> None:
        self._relation, self._ids, self._queries = relation, rows.ids, RangeQueries(relation, space)
        self._axes = rows.axes if space.on_spheroid and space.points_only and not space.has_predicate else ()

    def get_spatial_order(self) -> IntArray:
        """Return the dataset's indices in Hilbert curve order, or in key order if there is no distance."""
        relation = self._relation
        if not relation.source.space.has_distance:
            return np.arange(len(self._ids))
        ordered = relation.session.load_statement("range.spatial_order", rows=relation.select_rows())
        indices, is_present = locate_ids(
            self._ids, unpack_fields(ID_FIELDS, relation.readers.fetch_packed(ID_FIELDS, ordered))["id"]
        )
        return indices[is_present]

    def query_range(self, seeds: IntArray, limit: int | None, *, distances: bool = False) -> Pairs | None:
        """Return all (seed, neighbor) pairs of `seeds`, or None if there are more than `limit`."""
        pairs = self._queries.query_neighbors(self._ids[seeds], limit, distances=distances)
        return None if pairs is None else self._to_dataset_indices(pairs)

    def __call__(self, seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
        """Return the pairs that are neighbors.

        Duplicate points on the spheroid are accepted without a query, since at eps 0 they are all the pairs.
        """
        is_duplicate = np.zeros(len(seed), np.bool_)
        if self._axes:
            is_duplicate = np.logical_and.reduce([axis[seed] == axis[neighbor] for axis in self._axes])
        verified_pairs = self._queries.verify_pairs(
            self._ids[seed[~is_duplicate]], self._ids[neighbor[~is_duplicate]], distances=distances
        )
        return concatenate_pairs(
            [
                Pairs(seed, neighbor, np.zeros(len(seed))).select(is_duplicate),
                self._to_dataset_indices(verified_pairs),
            ]
        )

    def _to_dataset_indices(self, id_pairs: Pairs) -> Pairs:
        """Convert row ids to dataset indices, dropping pairs whose neighbor is a skipped row."""
        neighbor, usable = locate_ids(self._ids, id_pairs.neighbor)
        pairs = Pairs(locate_ids(self._ids, id_pairs.seed)[0], neighbor, id_pairs.distance)
        return pairs if usable.all() else pairs.select(usable)


def build_range_query(
    session: Session, source: ResolvedTable, space: SqlNeighborhood, indexes: set[str], invalid: Composable
) -> tuple[Composable, list[Composable]]:
    """Return the expression for a.__window of a seed a, and the conditions that find its neighbors b by index."""
    if not space.has_distance:
        return SQL("NULL"), source.build_pair_conditions()
    within, eps = space.build_within_condition(session, invalid), space.max_distance
    if not space.spheroid:
        window, search = build_search_window(
            session, space, to_float_literal(pad_radius(space.search_radius))
        )
    elif "geography" not in indexes:
        window, search = build_search_window(
            session, space, to_float_literal(space.spheroid.compute_covering_angle(eps)), by_boxes=True
        )
    else:
        # PostGIS widens its own window by 1% on a globe of the Earth's size: enough, unless eps is tiny.
        search_radius = space.spheroid.compute_covering_angle(eps) * WGS84.mean_radius
        if not (space.points_only or space.intersects):
            window, search = build_search_window(session, space, to_float_literal(search_radius))
        elif search_radius > 1.009 * eps:
            window, search = (
                SQL("NULL"),
                session.load_statement("space.within", eps=to_float_literal(search_radius)),
            )
        else:
            return SQL("NULL"), [within, *source.build_pair_conditions()]
    # The window is slightly enlarged, so that rounding cannot lose a pair at exactly eps.
    # IS TRUE keeps the exact test off the index.
    return window, [search, compose_sql(t"({within}) IS TRUE"), *source.build_pair_conditions()]


def build_search_window(
    session: Session, space: SqlNeighborhood, radius: Composable, *, by_boxes: bool = False
) -> tuple[Composable, Composable]:
    """Return the expression for a.__window, and the index condition for rows b within `radius` of a.

    With `by_boxes`, lon/lat points are searched in a planar index, and `radius` is an angle in radians.
    """
    overlaps = compose_sql(t"OPERATOR({session.postgis}.&&)")
    if not space.on_spheroid:
        box = compose_sql(t"{session.postgis}.ST_Expand(a.__shape, {radius})")
        return box, compose_sql(t"b.__shape {overlaps} a.__window")
    if not by_boxes:  # the index condition of ST_DWithin on geography, without its exact test
        return SQL("NULL"), compose_sql(
            t"b.__shape {overlaps} {session.postgis}._ST_Expand(a.__shape, {radius})"
        )
    assert space.crs
    boxes = session.load_statement("range.lonlat_boxes", angle=radius, srid=Literal(space.crs.srid))
    return boxes, compose_sql(t"b.__stored {overlaps} ANY (a.__window)")


_ALL_PAIRS_WARNING_ROWS = 10_000


def choose_strategy(source: ResolvedTable) -> str:
    """Return "block" or "index". Raise `InputError` if the method or strategy cannot serve the neighborhood."""
    source.request.method.check_neighborhood(source.space)
    index_only_feature, requested = source.space.index_only_feature, source.request.execution.strategy
    if index_only_feature and requested == "block":
        raise InputError(
            f"The block strategy cannot serve {index_only_feature}; leave `strategy` out, or give index."
        )
    if (index_only_feature or requested == "index") and source.request.execution.scheduler is not None:
        raise InputError(
            f"Only the block strategy runs on Dask, not {index_only_feature or 'index'}; leave `scheduler` out."
        )
    return "index" if index_only_feature or requested == "index" else "block"


def build_problem(relation: Relation, rows: Dataset | None = None, strategy: str = "block") -> Problem:
    """Build the engine's problem for `relation`, loading the dataset unless `rows` is given."""
    source, create_range_index = relation.source, partial(PostgisRangeIndex, relation)
    if rows is None:
        rows = load_dataset(relation, with_coordinates=strategy == "block")
    if not source.space.has_distance and len(rows.ids) > _ALL_PAIRS_WARNING_ROWS:
        log.warning(
            f"Unless an index or an equality serves the predicate, it is tested on all {len(rows.ids) ** 2:,} pairs; "
            "add `eps` or `intersects` to narrow them."
        )
    index = create_range_index if strategy == "index" else None
    return Problem(rows, source.space, source.density, create_range_index, relation.threads, index)
