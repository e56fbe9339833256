"""A request resolved against a table: the rows to cluster, under fixed column names.

Every later statement reads `ResolvedTable.select`, or a copy of it, whose columns are:

    __k0, __k1, ...   the key
    __usable          false for a skipped row
    __shape           the geometry or geography that is measured; __stored is the column as it is
    __f0, __f1, ...   coordinates, where ST_DWithin cannot measure
    __bucket          a hash of the columns that the predicate needs to be equal, if any
    __accuracy        with `accuracy`; NaN for NULL
    __w0, __w1        weights, one for each entry of `thresholds`
    __time            with `time`
    __group0, ...     the columns of `group_by`

With a predicate or an aggregate, the table's own columns are there too.
"""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine.crs import EMPTY_COLUMN_CRS
from dbscan_db.engine.density import Density
from dbscan_db.engine.neighborhoods import resolve_area_threshold
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import (
    INTEGER_BYTES,
    NUMERIC_TYPES,
    Table,
    TableColumn,
    describe_table,
)
from dbscan_db.postgis.connect.database import ROW_SECURITY_HINT
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.expressions import (
    Aggregate,
    find_equality_columns,
    is_immutable,
    validate_aggregate,
    validate_condition,
)
from dbscan_db.postgis.read.space import (
    SqlNeighborhood,
    build_finite_check,
    find_geometry,
    resolve_neighborhood,
    standardize_expressions,
)
from dbscan_db.postgis.read.times import TimeSpec, resolve_time
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement

_STORED = SQL("__stored")
OUT_OF_RANGE_MESSAGE = (
    "{row} lies outside longitude -180 to 360 and latitude -90 to 90; "
    "correct it or the SRID, leave it out with `where`, or skip all such rows with `skip_invalid`."
)


@dataclass(frozen=True)
class ResolvedTable:
    """A request bound to a table: its key, filter, neighborhood and the SQL of each column."""

    request: Request
    table: Table
    key: tuple[TableColumn, ...]
    space: SqlNeighborhood
    where: Composable
    immutable: bool
    """Whether the filter is known to give the same rows whenever and wherever it is evaluated."""
    predicate: Composable | None
    columns: dict[str, Composable]
    thresholds: list[float]
    inputs: list[TableColumn]
    """The columns that are read, apart from those in the filter and the predicate."""
    row_checks: list[tuple[Composable, str]]
    """Conditions that fail the run if a usable row satisfies them, each with a message that has a {row} slot."""
    aggregates: list[Aggregate]
    unscaled: bool = False
    """Whether its features still need `standardize_features`."""
    max_longitude: int = 180
    """The largest valid longitude."""
    time: TimeSpec | None = None

    @property
    def time_type(self) -> str | None:
        """With `time`: "date", "timestamp" or "timestamptz". For a date, __time is its midnight."""
        return self.time.type if self.time else None

    @property
    def time_declared(self) -> str | None:
        """With `time`: the SQL type of a column that stores such times."""
        return self.time.declared if self.time else None

    @property
    def select(self) -> Composable:
        """The query for all rows that pass the filter."""
        return self.build_select(SQL(""))

    def build_select(self, sampling: Composable, columns: dict[str, Composable] | None = None) -> Composable:
        """Build `select` with the TABLESAMPLE clause `sampling`, and optionally other `columns`."""
        aliased = [compose_sql(t"{value} AS {name:i}") for name, value in (columns or self.columns).items()]
        values = join_with_commas([*aliased, SQL("*")] if self.predicate or self.aggregates else aliased)
        return compose_sql(t"SELECT {values} FROM {self.table.sql} {sampling} WHERE {self.where}")

    def build_scan(self, condition: Composable) -> Composable:
        """Build a subquery of the rows that also satisfy `condition`. An integer key becomes __id."""
        fence = SQL(" OFFSET 0" if self.may_mix_srids else "")
        rows = compose_sql(t"({self.select} AND {condition}{fence})")
        return self.add_row_numbers(rows) if self.key_bytes else rows

    def add_row_numbers(self, rows: Composable, cast: str = "") -> Composable:
        """Wrap `rows` in a subquery that adds __id: the integer key with `cast`, or else the key's rank."""
        number = (
            SQL("__k0" + cast)
            if self.key_bytes
            else compose_sql(t"row_number() OVER (ORDER BY {self.key_order})")
        )
        return compose_sql(t"(SELECT {number} AS __id, * FROM {rows} r)")

    @property
    def may_mix_srids(self) -> bool:
        """Whether the filter may exclude rows in another SRID, so that it must run before any measurement."""
        return bool(
            self.request.rows.where and self.space.geometry and not self.space.geometry.has_typed_srid
        )

    @property
    def spatial_indexes(self) -> set[str]:
        """The types in which the table's own indexes can search __stored."""
        geometry = self.space.geometry
        if (
            not geometry
            or self.may_mix_srids
            or geometry.unwrapped
            or (self.max_longitude > 180 and self.space.on_spheroid)
        ):
            return set()
        return self.table.get_spatial_index_types(geometry.column)

    def is_shareable(self, session: Session, *, probe: bool = True) -> bool:
        """Return whether every connection selects the same rows at any time.

        With `probe`, the filter is tested for immutability, which requires a temporary table.
        """
        table = self.table
        if not table.stored or table.temporary:
            return False
        return self.immutable or (
            probe and is_immutable(session, table.sql, Identifier(table.name.name), self.where)
        )

    def standardize_features(self, session: Session) -> Self:
        """Return a copy with standardized features. This reads the rows, so call it in the run's snapshot."""
        if not self.unscaled:
            return self
        space = replace(
            self.space, axes=standardize_expressions(session, self.table, self.space.axes, self.where)
        )
        return replace(self, space=space, columns=self.columns | space.build_columns(session), unscaled=False)

    def allow_longitudes_to_360(self, session: Session) -> Self | None:
        """Return a copy that accepts longitudes up to 360, or None if this one already does."""
        if self.max_longitude == 360:
            return None
        range_check = _build_out_of_range_condition(session, self.space, 360)
        row_checks = [
            (range_check if message == OUT_OF_RANGE_MESSAGE else condition, message)
            for condition, message in self.row_checks
        ]
        return replace(self, row_checks=row_checks, max_longitude=360)

    def wrap_longitudes(self, session: Session) -> Self:
        """Return a copy whose __stored has longitudes from -180 to 180, as geography has, if on the spheroid."""
        if not self.space.on_spheroid:
            return self
        usable, shape = self.columns["__usable"], self.columns["__shape"]
        stored = compose_sql(t"CASE WHEN {usable} THEN {shape}::{session.postgis}.geometry END")
        return replace(self, columns=self.columns | {"__stored": stored})

    @property
    def density(self) -> Density:
        """The density predicate: `min_points` and the weight thresholds."""
        return Density(self.request.min_points, self.thresholds)

    @property
    def key_names(self) -> list[Identifier]:
        """The aliases of the key columns."""
        return [Identifier(f"__k{k}") for k in range(len(self.key))]

    @property
    def groups(self) -> list[TableColumn]:
        """The columns of `group_by`."""
        return [self.table.get_column("`group_by`", name) for name in self.request.rows.group_by]

    @property
    def group_names(self) -> list[Identifier]:
        """The aliases of the `group_by` columns."""
        return [Identifier(f"__group{k}") for k in range(len(self.request.rows.group_by))]

    @property
    def key_bytes(self) -> int | None:
        """The width of the key, if it is one integer."""
        return INTEGER_BYTES.get(self.key[0].type) if len(self.key) == 1 else None

    @property
    def key_order(self) -> Composable:
        """The ORDER BY list for the key, which sorts text bytewise."""
        return join_with_commas(
            compose_sql(t'{name}::text COLLATE "C"') if column.collatable else name
            for name, column in zip(self.key_names, self.key, strict=True)
        )

    @property
    def description(self) -> str:
        """The neighborhood as text for messages."""
        neighborhood = self.request.neighborhood
        group_by = self.request.rows.group_by
        parts = [
            self.space.description,
            neighborhood.time_eps and f"within {neighborhood.time_eps} by {neighborhood.time}",
            f"with the same {' and '.join(group_by)}" if group_by else None,
            neighborhood.predicate and "where the predicate holds both ways",
        ]
        return ", ".join(filter(None, parts))

    def build_pair_conditions(self) -> list[Composable]:
        """Build the conditions on neighbors a and b other than distance: time, groups and predicate."""
        conditions: list[Composable] = []
        if (span := self.request.neighborhood.time_span) is not None:
            # An interval's day is 23 or 25 hours twice a year, and before PostgreSQL 15 each number must fit in 32 bits.
            minutes, microseconds = divmod(span // timedelta(microseconds=1), 60_000_000)
            interval = Literal(f"{minutes // 60} hours {minutes % 60} minutes {microseconds} microseconds")
            conditions.append(load_statement("rows.time_condition", span=interval))
        conditions += [compose_sql(t"a.{name} IS NOT DISTINCT FROM b.{name}") for name in self.group_names]
        if self.predicate:
            conditions.append(load_statement("rows.symmetric_predicate", predicate=self.predicate))
        return conditions


def resolve_table(
    session: Session, table: Any, request: Request, like: Request | None = None
) -> ResolvedTable:
    """Validate `request` against `table`, and build the SQL of its columns. Raise `InputError` on a mismatch.

    `like` is the request of the existing clustering that these rows will join, if any.
    """
    _ = session.postgis  # raises if PostGIS is not installed
    source_table = describe_table(session, table)
    if source_table.hides_rows:
        raise InputError(
            f"Row-level security may hide rows of {source_table} from this role, which would change the clusters; "
            + ROW_SECURITY_HINT
        )
    key = source_table.get_key_columns(request.rows.key)
    where: Composable = SQL("true")
    predicate = None
    if request.rows.where:
        where = validate_condition(session, "`where`", request.rows.where, source_table.sql)
    if text := request.neighborhood.predicate:
        predicate = validate_condition(
            session, "`predicate`", text, compose_sql(t"{source_table.sql} a, {source_table.sql} b")
        )

    aggregates = [
        validate_aggregate(session, name, text, source_table.sql) for name, text in request.output.aggregates
    ]

    space = resolve_neighborhood(session, source_table, request, where, like or request)
    columns: dict[str, Composable] = {
        f"__k{k}": column.sql for k, column in enumerate(key)
    } | space.build_columns(session)
    inputs = [*key, *(source_table.get_column("`features`", name) for name in request.neighborhood.features)]
    inputs += [space.geometry.column] if space.geometry else []
    usable = space.build_usable_conditions(session)
    row_checks = _build_geometry_checks(session, space)
    thresholds = []

    if request.rows.skip_invalid and _may_exceed_range(space):
        out_of_range = _build_out_of_range_condition(session, space, 360, columns["__stored"])
        usable.append(compose_sql(t"NOT {out_of_range}"))
    time = (
        resolve_time(session, source_table, request.neighborhood, where)
        if request.neighborhood.time
        else None
    )
    if time:
        inputs += time.columns
        columns["__time"] = compose_sql(t"{time.value}::timestamp") if time.type == "date" else time.value
        usable.append(time.build_usable_condition())
        if time.expected_format:
            message = (
                f"{{row}} has an impossible date or time in {', '.join(map(str, time.columns))}; "
                f"`time` expects {time.expected_format}. Correct it, or leave it out with `where`."
            )
            row_checks.append((SQL("__time IS NULL"), message))
    for k, name in enumerate(request.rows.group_by):
        inputs.append(group := source_table.get_column("`group_by`", name))
        columns[f"__group{k}"] = group.sql
    if request.density.weight and request.density.min_weight:
        inputs.append(
            weight := source_table.get_column("`weight`", request.density.weight, NUMERIC_TYPES, "numeric")
        )
        # A real goes through its decimal form, so that ten of 0.7 make 7.
        columns["__w0"] = SQL("{}::text::float8" if weight.type == "float4" else "{}::float8").format(
            weight.sql
        )
        usable.append(build_finite_check(columns["__w0"]))
        thresholds.append(request.density.min_weight)
        row_checks.append(
            (SQL("__w0 < 0"), "{row} has a negative weight; correct it, or leave it out with `where`.")
        )
    if request.clusters.accuracy:
        inputs.append(
            accuracy := source_table.get_column(
                "`accuracy`", request.clusters.accuracy, NUMERIC_TYPES, "numeric"
            )
        )
        columns["__accuracy"] = compose_sql(t"coalesce({accuracy.sql}::float8, 'NaN')")
        row_checks.append(
            (SQL("__accuracy < 0"), "{row} has a negative accuracy; if it is unknown, make it NULL.")
        )
    if request.density.area:
        area, threshold = _resolve_area(session, source_table, request, space, where)
        columns[f"__w{len(thresholds)}"] = area
        usable.append(build_finite_check(area))
        thresholds.append(threshold)
    if (
        predicate
        and space.has_distance
        and not like
        and (equality_columns := find_equality_columns(session, source_table, predicate))
    ):
        hashes = (
            compose_sql(t"hash_array(ARRAY[{c.sql}])::int8 * {2 * k + 1}")
            for k, c in enumerate(equality_columns)
        )
        columns["__bucket"] = SQL(" + ").join(hashes)
    columns["__usable"] = join_with_and(usable)
    return ResolvedTable(
        request,
        source_table,
        key,
        space,
        where,
        not request.rows.where,
        predicate,
        columns,
        thresholds,
        inputs,
        row_checks,
        aggregates,
        request.neighborhood.standardize,
        time=time,
    )


def _build_geometry_checks(session: Session, space: SqlNeighborhood) -> list[tuple[Composable, str]]:
    """Build the entries of `ResolvedTable.row_checks` for the geometry column."""
    if not space.geometry:
        return []
    geometry, crs, postgis = space.geometry, space.geometry.crs, session.postgis
    row_checks: list[tuple[object, Composable, str]] = [
        (
            not geometry.has_typed_srid,
            compose_sql(t"{postgis}.ST_SRID(__stored) <> {crs.srid}"),
            f"{{row}} is not in SRID {crs.srid}, as other rows are; bring all to one with ST_Transform or ST_SetSRID.",
        ),
        (
            geometry.has_untyped_points,
            compose_sql(t"{postgis}.ST_GeometryType(__stored::{postgis}.geometry) <> 'ST_Point'"),
            "{row} is not a point, as all rows were when this began; run it again.",
        ),
        (
            _may_exceed_range(space),
            _build_out_of_range_condition(session, space, 180),
            OUT_OF_RANGE_MESSAGE,
        ),
        (
            space.three_d,
            compose_sql(t"{postgis}.ST_Zmflag(__stored) < 2"),
            "{row} has no Z coordinate; give it one, or drop `three_d`.",
        ),
    ]
    return [(condition, message) for applies, condition, message in row_checks if applies]


def _may_exceed_range(space: SqlNeighborhood) -> bool:
    """Return whether the rows are in longitude and latitude, in a type that does not enforce their range."""
    return bool(space.geometry and space.geometry.crs.kind == "lonlat" and not space.geometry.is_geography)


def _build_out_of_range_condition(
    session: Session, space: SqlNeighborhood, max_longitude: int, shape: Composable = _STORED
) -> Composable:
    """Build the condition that `shape` exceeds longitude -180 to `max_longitude` or latitude -90 to 90."""
    points = space.points_only and space.geometry and not space.geometry.has_untyped_points
    parts = {"shape": shape, "east": Literal(max_longitude)}
    inside = session.load_statement(f"space.{'point' if points else 'shape'}_in_range", **parts)
    return session.load_statement("space.out_of_range_condition", inside=inside, **parts)


def _resolve_area(
    session: Session, table: Table, request: Request, space: SqlNeighborhood, where: Composable
) -> tuple[Composable, float]:
    """Return the expression for a row's area, and the threshold in the same unit."""
    geometry = space.geometry or find_geometry(session, table, request.rows.geom, where)
    if geometry.points_only and geometry.crs is not EMPTY_COLUMN_CRS:
        raise InputError(f"{geometry.column} holds points, which have no area; use `min_points` or `weight`.")
    threshold, on_spheroid = resolve_area_threshold(request, geometry.crs, geography=geometry.is_geography)
    shape = geometry.as_geography(session) if on_spheroid else geometry.column.sql
    finite_shape = session.load_statement("space.finite_shape", shape=geometry.as_geometry(session))
    return session.load_statement("space.area", shape=shape, usable=finite_shape), threshold
