"""The spatial part of a neighborhood: coordinates and distances, as SQL over rows a and b."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.crs import EMPTY_COLUMN_CRS, LONLAT, Crs, parse_crs
from dbscan_db.engine.neighborhoods import (
    CosineNeighborhood,
    GeometryNeighborhood,
    Neighborhood,
    build_feature_neighborhood,
    build_geometry_neighborhood,
    build_nonspatial_neighborhood,
    cosine,
)
from dbscan_db.engine.request import Request
from dbscan_db.postgis.catalog import NUMERIC_TYPES, Table, TableColumn, parse_spatial_type
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement


@dataclass(frozen=True)
class GeometrySpec:
    """The spatial column that is clustered, and what is known about its values."""

    column: TableColumn
    crs: Crs
    points_only: bool
    """Whether every row is a single point."""
    has_typed_srid: bool
    """Whether the column's type enforces the SRID."""
    unwrapped: bool = False
    """Whether rows are multipoints of one point, which are read as that point."""

    @property
    def is_geography(self) -> bool:
        """Whether the column's type is geography."""
        return self.column.type == "geography"

    @property
    def may_curve(self) -> bool:
        """Whether the column's type allows curved geometries."""
        return not re.search(r"\((Multi)?(Point|LineString|Polygon)", self.column.declared)

    @property
    def has_untyped_points(self) -> bool:
        """Whether the rows were seen to be points, though the column's type allows others."""
        return self.points_only and "(Point" not in self.column.declared

    def build_expression(self, session: Session) -> Composable:
        """Build the expression for the column's value, unwrapping single-point multipoints if `unwrapped`."""
        if not self.unwrapped:
            return self.column.sql
        return session.load_statement(
            "space.unwrapped_point", shape=self.column.sql, type=SQL(self.column.type)
        )

    def as_geometry(self, session: Session) -> Composable:
        """Build the expression for the value as a geometry."""
        return compose_sql(t"{self.build_expression(session)}::{session.postgis}.geometry")

    def as_geography(self, session: Session) -> Composable:
        """Build the expression for the value as a geography, transforming a world projection to lon/lat."""
        shape = self.build_expression(session)
        if self.is_geography and self.crs.kind != "world":
            return shape  # on old servers, even a cast to its own type hides it from its index
        if self.crs.kind == "world":
            geometry = self.as_geometry(session) if self.is_geography else shape
            shape = compose_sql(t"{session.postgis}.ST_Transform({geometry}, 4326)")
        return compose_sql(t"{shape}::{session.postgis}.geography")


if TYPE_CHECKING:
    _NeighborhoodProxy = Neighborhood
else:

    class _NeighborhoodProxy:
        """A base class that delegates every attribute that it lacks to `self.neighborhood`."""

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "neighborhood"), name)


@dataclass(frozen=True)
class SqlNeighborhood(_NeighborhoodProxy):
    """A proxy of a neighborhood that adds the SQL that measures it."""

    neighborhood: Neighborhood = field(default_factory=Neighborhood)
    geometry: GeometrySpec | None = None
    axes: list[Composable] = field(default_factory=list)
    """Coordinates for distances that ST_DWithin cannot compute: the features, or a point's axes under another metric."""

    def replace_neighborhood(self, **changes: Any) -> Self:
        """Return a copy with `changes` to the fields of the neighborhood."""
        return replace(self, neighborhood=replace(self.neighborhood, **changes))

    def replace_eps(self, eps: float | None) -> Self:
        """Return a copy with another `eps`."""
        return self.replace_neighborhood(eps=eps)

    def bind_geometry(self, geometry: GeometrySpec) -> Self:
        """Return a copy that measures `geometry`."""
        neighborhood = self.neighborhood
        if not isinstance(neighborhood, GeometryNeighborhood):
            neighborhood = GeometryNeighborhood(time_span=self.time_span, has_predicate=self.has_predicate)
        neighborhood = replace(neighborhood, crs=geometry.crs, points_only=geometry.points_only)
        return replace(self, neighborhood=neighborhood, geometry=geometry)

    @property
    def required_index(self) -> tuple[set[str], str]:
        """The types of index on the column that can serve a range query, and what to index if there is none."""
        assert self.geometry
        column = self.geometry.column
        if not self.on_spheroid:
            return {"geometry"}, str(column)
        if self.reprojected:
            return set(), f"(ST_Transform({column}, 4326)::geography)"
        if self.points_only or self.geometry.is_geography:
            return {"geometry", "geography"}, str(column)
        return {"geography"}, f"({column}::geography)"  # the edges of shapes bulge out of their planar boxes

    def build_columns(self, session: Session) -> dict[str, Composable]:
        """Build the expressions for __stored, __shape and the axes, by alias."""
        columns = {f"__f{k}": value for k, value in enumerate(self.axes)}
        if self.geometry:
            columns["__stored"] = self.geometry.build_expression(session)
            columns["__shape"] = (
                self.geometry.as_geography(session) if self.on_spheroid else columns["__stored"]
            )
        elif self.axes:
            # No metric is smaller than the difference on one axis, so an index on two features finds all candidates.
            x, y, *_ = *self._build_plane_axes(), SQL("0")
            columns["__shape"] = session.load_statement("space.feature_point", x=x, y=y)
        return columns

    def _build_plane_axes(self) -> list[Composable]:
        """Build the expressions of `get_plane_coordinates`."""
        return self.axes[:2]

    def build_usable_conditions(self, session: Session) -> list[Composable]:
        """Build the conditions that a row must satisfy in order not to be skipped."""
        if not self.geometry:
            return [build_finite_check(value) for value in self.axes]
        shape = self.geometry.as_geometry(session)
        conditions = [
            session.load_statement(
                "space.finite_point" if self.points_only else "space.finite_shape", shape=shape
            )
        ]
        if self.geometry.has_untyped_points:
            conditions = [
                session.load_statement("space.point_usable_condition", shape=shape, test=conditions[0])
            ]
        return (
            [*conditions, session.load_statement("space.finite_height", shape=shape)]
            if self.three_d
            else conditions
        )

    def build_within_condition(self, session: Session, invalid: Composable) -> Composable:
        """Build the exact test that a and b are within eps. `invalid` marks pairs that ST_Intersects may fail on."""
        eps = to_float_literal(self.eps or 0)
        if self.axes:
            return compose_sql(t"{self.build_distance_expression(session)} <= {eps}")
        if self.intersects:
            return session.load_statement(
                f"space.intersects{'_geography' if self.on_spheroid else ''}", invalid=invalid
            )
        if self.on_spheroid and not self.points_only:
            return session.load_statement("space.within_by_distance", eps=eps)
        if self.three_d:
            return session.load_statement("space.within_3d", eps=eps, **self._build_3d_operands(session))
        return session.load_statement("space.within", eps=eps)

    def scale_z(self, session: Session, shape: Composable) -> Composable:
        """Convert the z of `shape` to the unit of eps. Index searches use only x and y, so they need no scaling."""
        if self.z_scale == 1:
            return shape
        return session.load_statement("space.scale_z", shape=shape, factor=to_float_literal(self.z_scale))

    def _build_3d_operands(self, session: Session) -> dict[str, Composable]:
        return {row: self.scale_z(session, Identifier(row, "__shape")) for row in ("a", "b")}

    def build_distance_expression(self, session: Session) -> Composable:
        """Build the distance between a and b, which is the constant 0 without an eps."""
        if self.eps is None:
            return SQL("0::float8")
        if self.three_d and not self.axes:
            return session.load_statement("space.distance_3d", **self._build_3d_operands(session))
        if not self.axes:
            return session.load_statement("space.distance")
        differences = [compose_sql(t"(a.{f'__f{k}':i} - b.{f'__f{k}':i})") for k in range(len(self.axes))]
        if self.minkowski_power == math.inf:
            return SQL("greatest({})").format(
                join_with_commas(compose_sql(t"abs{difference}") for difference in differences)
            )
        term, total = {1.0: ("abs{0}", "({0})"), 2.0: ("{0} * {0}", "sqrt({0})")}.get(
            self.minkowski_power, ("power(abs{0}, {1})", "power({0}, 1 / {1})")
        )
        power = to_float_literal(self.minkowski_power)
        return SQL(total).format(
            SQL(" + ").join(SQL(term).format(difference, power) for difference in differences), power
        )


class _CosineSqlNeighborhood(SqlNeighborhood):
    """The SQL of `CosineNeighborhood`, which does the same arithmetic in the same order."""

    def _build_plane_axes(self) -> list[Composable]:
        norm = compose_sql(t"sqrt({_build_dot_product(self.axes, self.axes)})")
        return [
            compose_sql(t"CASE WHEN {self._build_magnitude_check()} THEN {_flush_to_zero(axis)} / {norm} END")
            for axis in self.axes[:2]
        ]

    def _build_magnitude_check(self) -> Composable:
        magnitudes = join_with_commas(compose_sql(t"abs({axis})") for axis in self.axes)
        low, high = map(to_float_literal, (cosine.MIN_MAGNITUDE, cosine.MAX_MAGNITUDE))
        return compose_sql(t"(greatest({magnitudes}) BETWEEN {low} AND {high})")

    def build_usable_conditions(self, session: Session) -> list[Composable]:
        return [*super().build_usable_conditions(session), self._build_magnitude_check()]

    def build_distance_expression(self, session: Session) -> Composable:
        a, b = ([Identifier(row, f"__f{k}") for k in range(len(self.axes))] for row in "ab")
        norms = compose_sql(t"sqrt({_build_dot_product(a, a)} * {_build_dot_product(b, b)})")
        distance = compose_sql(t"least(greatest(1 - {_build_dot_product(a, b)} / {norms}, 0), 2)")
        # A skipped row may be a candidate, and would divide by zero or overflow.
        return compose_sql(t"CASE WHEN b.__usable THEN {distance} END")


def _flush_to_zero(value: Composable) -> Composable:
    return compose_sql(
        t"CASE WHEN abs({value}) < {to_float_literal(cosine.MIN_MAGNITUDE)} THEN 0 ELSE {value} END"
    )


def _build_dot_product(first: Sequence[Composable], second: Sequence[Composable]) -> Composable:
    terms = (
        compose_sql(t"{_flush_to_zero(a)} * {_flush_to_zero(b)}") for a, b in zip(first, second, strict=True)
    )
    return compose_sql(t"({SQL(' + ').join(terms)})")


def to_float_literal(value: float) -> Composable:
    """Build a float8 literal that represents `value` exactly."""
    return compose_sql(t"{repr(float(value)):l}::float8")


def build_finite_check(value: Composable) -> Composable:
    """Build the condition that `value` is neither infinite nor NaN."""
    return compose_sql(t"abs({value}) < 'Infinity'")  # PostgreSQL sorts NaN above infinity


def resolve_neighborhood(
    session: Session, table: Table, request: Request, where: Composable, like: Request
) -> SqlNeighborhood:
    """Bind the request's neighborhood to the columns of `table`, without standardizing features.

    `like` is the request whose method will measure these rows.
    """
    options = request.neighborhood
    if options.features:
        columns = [
            table.get_column("`features`", name, NUMERIC_TYPES, "numeric") for name in options.features
        ]
        neighborhood = build_feature_neighborhood(request, [*map(str, columns)])
        axes: list[Composable] = [compose_sql(t"{column.sql}::float8") for column in columns]
        is_cosine = isinstance(neighborhood, CosineNeighborhood)
        return (_CosineSqlNeighborhood if is_cosine else SqlNeighborhood)(neighborhood, axes=axes)
    if options.eps is None and not options.intersects and options.predicate:
        return SqlNeighborhood(build_nonspatial_neighborhood(request))
    needs_points = (
        like.method.points_only or like.postprocessing_steps or like.neighborhood.minkowski_power != 2
    )
    geometry = find_geometry(session, table, request.rows.geom, where, unwrap=bool(needs_points))
    neighborhood = build_geometry_neighborhood(
        request, geometry.crs, points=geometry.points_only, geography=geometry.is_geography
    )
    names = _AXIS_FUNCTIONS[: 2 + neighborhood.three_d] if neighborhood.minkowski_power != 2 else ()
    space = SqlNeighborhood(neighborhood, geometry)
    point = space.scale_z(session, geometry.build_expression(session))
    return replace(space, axes=[compose_sql(t"{session.postgis}.{SQL(name)}({point})") for name in names])


def find_crs(session: Session, srid: int) -> Crs:
    """Look up `srid` in spatial_ref_sys. An unknown or unreadable one yields a `Crs` of kind "none"."""
    if srid == LONLAT.srid:
        return LONLAT
    row = session.fetch_one(session.load_statement("catalog.find_crs"), [srid]) if srid else None
    if not row:
        return Crs(srid, "none", f"SRID {srid}, which names no coordinate system")
    # In the order that PostGIS tries them.
    crs = parse_crs(srid, f"{row.auth_name}:{row.auth_srid}", row.srtext or "", row.proj4text or "")
    return crs or Crs(srid, "none", f"SRID {srid}, whose definition cannot be read")


_AXIS_FUNCTIONS = ("ST_X", "ST_Y", "ST_Z")


def find_geometry(
    session: Session, table: Table, name: str | None, where: Composable, *, unwrap: bool = False
) -> GeometrySpec:
    """Describe the spatial column `name` from its type or, where that is unspecific, from the rows in `where`.

    With `unwrap`, multipoints of one point count as points, which prevents use of the column's index.
    """
    column = table.get_geometry_column(name)
    geometry_type, srid = parse_spatial_type(column.declared)
    parts = {
        "table": table.sql,
        "where": where,
        "shape": compose_sql(t"{column.sql}::{session.postgis}.geometry"),
    }
    points_only = geometry_type == "Point"
    actual_srid = srid
    unwrapped = False
    if geometry_type == "Geometry" or srid is None:
        with session.open_savepoint(read_only=True):
            if geometry_type == "Geometry":
                points_only = not session.fetch_one(session.load_statement("space.find_non_point", **parts))
            if srid is None:
                first_row = session.fetch_one(session.load_statement("space.get_first_srid", **parts))
                actual_srid = first_row.srid if first_row else None
    if unwrap and not points_only and geometry_type in ("Geometry", "MultiPoint"):
        parts["shape"] = session.load_statement(
            "space.unwrapped_point", shape=column.sql, type=SQL("geometry")
        )
        with session.open_savepoint(read_only=True):
            points_only = unwrapped = not session.fetch_one(
                session.load_statement("space.find_non_point", **parts)
            )
    crs = EMPTY_COLUMN_CRS if actual_srid is None else find_crs(session, actual_srid)
    return GeometrySpec(column, crs, points_only, srid is not None, unwrapped)


def fetch_moments(
    session: Session, table: Table, values: list[Composable], where: Composable
) -> list[tuple[float, float]]:
    """Return the mean, or 0, and the deviation, or 1, of each of `values` over the finite rows that satisfy `where`."""
    moments = join_with_commas(load_statement("space.moments", value=value) for value in values)
    row_filter = join_with_and([where, *map(build_finite_check, values)])
    with session.open_savepoint(read_only=True):
        statistics = session.fetch_one(
            compose_sql(t"SELECT ARRAY[{moments}] FROM {table.sql} WHERE {row_filter}")
        )[0]
    return [(mean or 0.0, deviation or 1.0) for mean, deviation in statistics]


def standardize_expressions(
    session: Session, table: Table, values: list[Composable], where: Composable
) -> list[Composable]:
    """Return the z-score expression of each of `values`, over the finite rows that satisfy `where`."""
    return [
        compose_sql(t"(({value} - {to_float_literal(mean)}) / {to_float_literal(deviation)})")
        for value, (mean, deviation) in zip(values, fetch_moments(session, table, values, where), strict=True)
    ]
