"""K-nearest-neighbor queries through the table's spatial index. A seed counts as its own neighbor."""

from functools import partial

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.ids import locate_ids
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.kernels.oriented_boxes import MIN_OVERLAP_FACTOR
from dbscan_db.postgis.packed import ID_FIELDS, PAIR_DISTANCE_FIELDS, PAIR_FIELDS, encode_array, unpack_fields
from dbscan_db.postgis.read.range_queries import build_search_window
from dbscan_db.postgis.read.readers import INDEX_PLAN, SERIAL_PLAN
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.space import to_float_literal
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement

SMALL_GROUP_ROWS = 100


class PostgisNeighborIndex:
    """A nearest-neighbor index over a relation, queried in PostGIS by row id."""

    def __init__(self, rows: Relation, skip_coincident: bool) -> None:
        """Prepare queries on `rows`. With `skip_coincident`, other rows at distance 0 from a seed are ignored."""
        self._relation, session, space = rows, rows.session, rows.source.space
        # Without an eps, the distance expression is the constant 0.
        distance = space.replace_eps(0.0).build_distance_expression(session)
        conditions = rows.source.build_pair_conditions()
        if skip_coincident:
            conditions.append(compose_sql(t"b.__id = a.__id OR {distance} > 0"))
        self._query_parts = {
            "rows": rows.select_rows(),
            # From a shape to itself, measuring would take as long as to any other.
            "distance": compose_sql(t"CASE WHEN a.__id = b.__id THEN 0 ELSE {distance} END"),
            "conditions": join_with_and(conditions),
        }
        # A search takes longer on the spheroid, with the shapes' size, and where their boxes overlap.
        relative_cost = 1.0
        if not space.points_only:
            (statistics,) = rows.readers.fetch_rows(
                session.load_statement("suggest.measure_overlap", rows=rows.select_rows())
            )
            relative_cost = max(
                rows.size_bytes / max(rows.row_count, 1) / 400,
                (statistics.overlap or 0) / MIN_OVERLAP_FACTOR,
                1,
            )
        self.neighbor_budget = int((8000 if space.on_spheroid else 20_000) / relative_cost)

    def sample_seeds(self, count: int) -> IntArray:
        """Return the sorted ids of a deterministic sample of about `count` rows."""
        rows = self._relation
        sample = load_statement("suggest.seed_sample", rows=rows.select_rows())
        return np.sort(
            unpack_fields(
                ID_FIELDS, rows.readers.fetch_packed(ID_FIELDS, sample, [count / max(rows.row_count, 1)])
            )["id"]
        )

    def query_nearest(self, seeds: IntArray, k: int) -> tuple[IntArray, FloatArray]:
        """Return the ids and distances of each seed's `k` nearest rows, as two arrays (len(seeds), k).

        Missing neighbors are padded with the seed's id and an infinite distance.
        """
        relation = self._relation
        if relation.source.space.points_only:
            return self._search_nearest(seeds, k)
        # A search reads every duplicate that it reaches, so each group of identical shapes is searched once.
        groups = SQL("").join(compose_sql(t", {name}") for name in relation.source.group_names)
        duplicates_query = relation.session.load_statement(
            "suggest.duplicate_pairs", rows=relation.select_rows(), groups=groups
        )
        columns = unpack_fields(
            PAIR_FIELDS, relation.readers.fetch_packed(PAIR_FIELDS, duplicates_query, [encode_array(seeds)])
        )
        representatives, inverse = np.unique(
            columns["neighbor"][np.argsort(columns["seed"])], return_inverse=True
        )
        rows, distances = self._search_nearest(representatives, k)
        return rows[inverse], distances[inverse]

    def _search_nearest(self, seeds: IntArray, k: int) -> tuple[IntArray, FloatArray]:
        """Search as `query_nearest` does. Seeds in small groups are searched without the spatial index."""
        relation, packed_rows, remaining_seeds = self._relation, [], seeds
        fetch_pairs = partial(relation.readers.fetch_packed, PAIR_DISTANCE_FIELDS)
        if groups := relation.source.group_names:
            query = relation.session.load_statement(
                "suggest.nearest_in_small_groups", groups=join_with_commas(groups), **self._query_parts
            )
            packed_rows = fetch_pairs(query, [encode_array(seeds), k, max(SMALL_GROUP_ROWS, k)], SERIAL_PLAN)
            remaining_seeds = np.setdiff1d(seeds, unpack_fields(PAIR_DISTANCE_FIELDS, packed_rows)["seed"])
        query = self._build_nearest_query()
        batches = np.array_split(remaining_seeds, relation.threads.count if relation.shared else 1)
        for batch_rows in relation.threads.map(
            lambda ids: fetch_pairs(query, [encode_array(ids), k], INDEX_PLAN), batches
        ):
            packed_rows += batch_rows
        columns = unpack_fields(PAIR_DISTANCE_FIELDS, packed_rows)
        order = np.lexsort((columns["distance"], columns["seed"]))
        seed = locate_ids(seeds, columns["seed"][order])[0]
        rank = np.arange(len(seed)) - np.searchsorted(seed, seed)
        rows, distances = np.repeat(seeds[:, None], k, axis=1), np.full((len(seeds), k), np.inf)
        rows[seed, rank], distances[seed, rank] = columns["neighbor"][order], columns["distance"][order]
        return rows, distances

    def _build_nearest_query(self) -> Composable:
        session, space = self._relation.session, self._relation.source.space
        # Slightly enlarged, so that rounding cannot lose the row that set the bound.
        radius: Composable = compose_sql(
            t"(a.__bound * 1.000001 + {to_float_literal(1e-4 if space.spheroid else 1e-150)})"
        )
        by_boxes = bool(space.spheroid and space.points_only and "geometry" in self._relation.indexes)
        if space.spheroid and by_boxes:  # the largest central angle that this distance can span
            curvature_radius = to_float_literal(space.spheroid.min_curvature_radius)
            radius = compose_sql(t"least({radius} / {curvature_radius}, pi())")
        window, search = build_search_window(session, space, radius, by_boxes=by_boxes)
        indexed = Identifier("__stored" if by_boxes else "__shape")
        vertex = session.load_statement(
            "suggest.vertex", type=SQL("geography" if space.spheroid else "geometry")
        )
        anchor = compose_sql(t"a.{indexed}") if space.points_only else vertex
        return session.load_statement(
            "suggest.nearest_pairs",
            window=window,
            search=search,
            indexed=indexed,
            anchor=anchor,
            **self._query_parts,
        )
