"""The input of dbscan_labels: a query whose first column is its key, and whose predicate the server evaluates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.clustering import compute_clustering
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.partition import Pairs, PairVerifier
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.extension import spi
from dbscan_db.extension.spi import format_array_literal
from dbscan_db.options.reading import ReadOptions
from dbscan_db.postgis.catalog import INTEGER_BYTES, SPATIAL_TYPES
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import format_identifier
from dbscan_db.postgis.read.expressions import validate_condition
from dbscan_db.postgis.read.query import QueryColumn, build_select, describe_query_columns
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.sources import ColumnSource
from dbscan_db.sources.query import QueryColumns


def label_query(session: Session, query: str, request: Request, *, any_key: bool) -> tuple[str, Labels]:
    """Cluster `query`, and return its keys as an array literal and its labels. Only `any_key` allows non-integer keys."""
    neighborhood = request.neighborhood
    if neighborhood.predicate and neighborhood.eps is None and not neighborhood.intersects:
        raise InputError("`predicate` alone needs a table; add `eps` or `intersects`, or use dbscan_cluster.")
    with session.open_savepoint(read_only=True, keep=False):
        session.defer_statements("SET LOCAL jit = off", "SET LOCAL work_mem = '64MB'")
        columns = _KeyedQuery(session, query, request, any_key=any_key)
        source = ColumnSource(
            columns, replace(columns.request, neighborhood=replace(neighborhood, predicate=None))
        )
        if neighborhood.predicate:
            source = columns.add_predicate(source, neighborhood.predicate)
        labels = source.to_input_order(compute_clustering(source).labels)
    session.flush()
    return columns.keys, labels


class _KeyedQuery(QueryColumns):
    """A query that is read packed on construction, with its keys as an array literal."""

    def __init__(self, session: Session, query: str, request: Request, *, any_key: bool) -> None:
        super().__init__(session, query, ReadOptions())
        self._session, self._select = session, build_select(session, query, request)
        self._columns = describe_query_columns(session, self._select)
        if not self._columns or self._columns[0].type in SPATIAL_TYPES:
            raise InputError(
                "The query's first column must be its key; select that first, or row_number() OVER ()."
            )
        key = self._columns[0]
        if key.type == "record":
            raise InputError("The key is a row of values; make one text of them, as in (a, b)::text.")
        is_integer = key.type in INTEGER_BYTES
        if not any_key and not is_integer:
            raise InputError(
                f"The key {format_identifier(key.name)} is of type {key.declared}; "
                f"add key_type => NULL::{key.declared} as the first named argument."
            )
        self.request = request = replace(request, rows=replace(request.rows, key=(key.name,)))
        self._geometry_column = self._find_geometry(request)
        fields = self._list_input_fields(request)
        fields += [(column, "text") for column in self._columns if request.neighborhood.predicate]
        aggregates = {"null_key": SQL("bool_or(c0 IS NULL)")}
        aggregates |= {} if is_integer else {"keys": SQL("array_agg(c0::text)::text")}
        sizes = [] if is_integer else [SQL("octet_length(c0::text)")]
        row = self._fetch_packed(session, self._select, [*dict.fromkeys(fields)], request, aggregates, sizes)
        if row.null_key:
            raise self._build_key_error([key.name], np.arange(0))
        self.keys: str = spi.format_integers(self._values[key, "order"]) if is_integer else row.keys or "{}"

    def resolve_name(self, option: str, name: str) -> str:
        """Resolve `name`. The key is the first column, even if a join gives a later one the same name."""
        return name if option == "`key`" else super().resolve_name(option, name)

    def _build_key_error(self, names: Sequence[str], position: IntArray) -> InputError:
        return InputError(
            f"The key {format_identifier(names[0])} is NULL or the same in several rows; select a unique column first."
        )

    def _build_shape(self, session: Session, column: QueryColumn) -> Composable:
        """Build the expression for the EWKB of `column` as it is, since linearizing curves would change labels."""
        return compose_sql(t"{session.postgis}.{SQL(column.type)}_send({column.sql})")

    def add_predicate(self, source: ColumnSource, text: str) -> ColumnSource:
        """Return `source` with the predicate `text` added to its neighborhood.

        The server evaluates it on the values already read, since a second run of the query might return others.
        """
        predicate = validate_condition(
            self._session, "`predicate`", text, compose_sql(t"({self._select}) a, ({self._select}) b")
        )
        values = [np.array(self._values[column, "text"], object) for column in self._columns]
        typed_columns = join_with_commas(
            SQL("unnest(${}::text[])::{} {} AS {}").format(
                SQL(str(k)),
                SQL(column.declared),
                SQL(f"COLLATE {collation}" if collation else ""),
                Identifier(column.name),
            )
            for k, (column, collation) in enumerate(
                zip(self._columns, self._fetch_collations(), strict=True), 3
            )
        )
        both_ways = load_statement("rows.symmetric_predicate", predicate=predicate)
        query = load_statement("extension.select_matching_pairs", columns=typed_columns, condition=both_ways)

        def create_verifier(dataset: Dataset, neighborhood: Any) -> PairVerifier:
            verify_distance = source.problem.create_verifier(dataset, neighborhood)

            def verify_pairs(seed: IntArray, neighbor: IntArray, *, distances: bool = False) -> Pairs:
                pairs = verify_distance(seed, neighbor, distances=distances)
                row_ids, indices = np.unique(
                    dataset.ids[np.r_[pairs.seed, pairs.neighbor]], return_inverse=True
                )
                positions = source.to_input_positions(row_ids)
                parameters = [
                    *map(spi.format_integers, indices.reshape(2, -1) + 1),
                    *(format_array_literal(column_values[positions]) for column_values in values),
                ]
                return pairs.select(
                    np.frombuffer(
                        self._session.fetch_one(query, parameters).pair_indices or b"", ">i8"
                    ).astype(np.int64)
                )

            return verify_pairs

        with_predicate = replace(source.neighborhood, has_predicate=True)
        return source.replace_problem(neighborhood=with_predicate, create_verifier=create_verifier)

    def _fetch_collations(self) -> list[str | None]:
        """Return each column's collation as a quoted SQL name, or None if it has none."""
        collations = join_with_commas(
            compose_sql(t"pg_collation_for({column.sql})") if column.collatable else SQL("NULL")
            for column in self._columns
        )
        names = join_with_commas(column.sql for column in self._columns)
        query = load_statement(
            "extension.select_collations", collations=collations, select=self._select, names=names
        )
        return list(self._session.fetch_one(query).collations)
