"""The neighborhood of geometries within a distance, in the plane or on the spheroid."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dbscan_db import units
from dbscan_db.engine.block import BlockIndex, find_duplicate_shapes
from dbscan_db.engine.crs import LONLAT, Crs
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.kernels.shape_distance import SPHERE_RELATIVE_ERROR
from dbscan_db.engine.neighborhoods.base import Neighborhood
from dbscan_db.engine.partition import Pairs, Partition
from dbscan_db.engine.request import Request
from dbscan_db.engine.spheroid import Spheroid
from dbscan_db.engine.verifier import measure_geodesics
from dbscan_db.errors import InputError
from dbscan_db.units import Quantity
lazy from dbscan_db.engine.problem import Problem


@dataclass(frozen=True, kw_only=True)
class GeometryNeighborhood(Neighborhood):
    """Rows are neighbors if their points or shapes are within eps."""

    has_distance = True

    crs: Crs = LONLAT
    points_only: bool = False
    on_spheroid: bool = False
    geography: bool = False
    three_d: bool = False
    minkowski_power: float = 2.0

    @classmethod
    def from_crs(cls, request: Request, crs: Crs, *, points: bool, geography: bool) -> Self:
        """Build the neighborhood for geometries in `crs`. Raise `InputError` if an option does not apply to them."""
        options = request.neighborhood
        # With no radius, distances are in meters wherever there are any.
        quantity = options.distance or Quantity(0.0, "" if crs.kind in ("regional", "none") else "m")
        on_spheroid = crs.is_measured_on_spheroid("`eps`", str(options.eps), quantity, geography=geography)
        neighborhood = cls(crs=crs, points_only=points, on_spheroid=on_spheroid, geography=geography)
        eps = neighborhood.convert_length("`eps`", options.eps or "0")
        unit, surface = (
            ("m", "on the spheroid") if on_spheroid else (crs.symbol, f"in the plane of {crs.name}")
        )
        if crs.kind == "none":
            unit, surface = "coordinate units", "in the plane"
        description = (
            f"distance in {unit} {surface}" if options.eps is None else f"within {eps:.12g} {unit} {surface}"
        )
        if options.three_d and crs.kind in ("lonlat", "world"):
            raise InputError(
                f"`three_d` needs x, y and z in one unit, unlike {crs.name}; project the data, as to UTM."
            )
        if options.minkowski_power != 2 and (on_spheroid or not points):
            raise InputError(
                f"`metric={options.metric!r}` needs points in a plane, or `features`; leave it out here."
            )
        return replace(
            neighborhood,
            eps=None if options.eps is None else eps,
            three_d=options.three_d,
            minkowski_power=options.minkowski_power,
            description=description
            + (", in 3D" if options.three_d else "")
            + (f", {options.metric}" if options.minkowski_power != 2 else ""),
        )

    def run_dbscan(self, problem: Problem, *, borders: bool) -> Partition:
        """Run DBSCAN, indexing only one of each group of identical shapes."""
        if self.points_only or self.has_predicate:  # a predicate may tell identical shapes apart
            return super().run_dbscan(problem, borders=borders)
        kernel_input = self.build_kernel_input(problem.rows)
        duplicates = find_duplicate_shapes(problem.rows, kernel_input)
        if duplicates is None:
            block = BlockIndex(kernel_input, problem.build_verifier(), problem.threads)
            return block.expand_clusters(block.find_cores(problem.density_rules), borders=borders)
        index = self.build_index(problem.take(duplicates.representatives))
        core, cluster, _ = index.expand_clusters(
            index.find_cores([*map(duplicates.aggregate_rule, problem.density_rules)]), borders=borders
        )
        return Partition(core[duplicates.group_indices], cluster[duplicates.group_indices])

    @property
    def dimensions(self) -> int:
        """The number of arrays that `get_coordinates` returns."""
        return 2 + (self.three_d or self.on_spheroid)

    @property
    def spheroid(self) -> Spheroid | None:
        """The spheroid on which distances are measured, or None in the plane."""
        return self.crs.spheroid if self.on_spheroid else None

    @property
    def reprojected(self) -> bool:
        """Whether a world-wide projection is measured in longitude and latitude."""
        return self.on_spheroid and self.crs.kind == "world"

    @property
    def z_scale(self) -> float:
        """The factor that converts z to the unit of eps. It differs from 1 only in a compound CRS."""
        return self.crs.z_scale if self.three_d else 1.0

    @property
    def unit(self) -> str:
        """The unit of distances: m, the unit of the coordinate system, or an empty string."""
        if self.on_spheroid:
            return "m"
        if self.crs.kind in ("none", "world"):
            return ""
        return "m" if self.crs.kind == "regional" and self.crs.meters_per_unit == 1 else self.crs.unit

    @property
    def index_only_feature(self) -> str | None:
        """A description of the feature that requires the index strategy, or None."""
        if self.three_d and not self.points_only:
            return "`three_d` on lines and polygons"
        if self.spheroid and self.spheroid.is_flattened and not self.points_only:
            return "shapes on this spheroid"
        return None

    def get_coordinates(self, rows: Dataset) -> list[FloatArray]:
        """Return the points' axes. On the spheroid they are geocentric x, y and z."""
        return self.spheroid.to_geocentric(*rows.axes) if self.spheroid else [*rows.axes]

    def _compute_radius_bounds(self) -> tuple[float, float]:
        spheroid, eps = self.spheroid, self.max_distance
        if not self.points_only:
            return eps**2, (eps * (1 + SPHERE_RELATIVE_ERROR if spheroid else 1 + 1e-12)) ** 2
        if not spheroid:
            return super()._compute_radius_bounds()
        inner_chord, outer_chord = spheroid.compute_chord_bounds(eps)
        return inner_chord * abs(inner_chord), outer_chord * abs(outer_chord)

    def convert_length(self, option: str, text: str) -> float:
        """Parse `text`, the value of `option`, into the unit of eps. Raise `InputError` if it is incompatible."""
        quantity = units.parse_length(option, text)
        if not quantity.value:
            return quantity.value
        if (
            self.crs.is_measured_on_spheroid(option, text, quantity, geography=self.geography)
            != self.on_spheroid
        ):
            unit = "meters" if self.on_spheroid else "map units"
            raise InputError(f"Distances are measured in {unit} here; give {option} in those too.")
        return (
            quantity.value / self.crs.meters_per_unit
            if quantity.unit == "m" and not self.on_spheroid
            else quantity.value
        )

    def convert_chords_to_arcs(self, chords: FloatArray, exponent: int = 0) -> FloatArray:
        """Convert `chords` to arcs on the spheroid. They are within 0.01% of the geodesic up to 3,000 km."""
        if not self.spheroid:
            return chords
        return Spheroid(*np.ldexp(self.spheroid, exponent)).convert_chord_to_arc(chords)

    def convert_eps_to_chord(self) -> float:
        """Return the chord that `eps` spans, which is infinite without an `eps`."""
        eps = super().convert_eps_to_chord()
        if not self.spheroid:
            return eps
        diameter = 2 * self.spheroid.mean_radius
        return diameter * math.sin(eps / diameter) if eps < diameter * math.pi / 2 else math.inf

    def measure_points(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Return the distance between corresponding points, along the geodesic on the spheroid."""
        return (
            measure_geodesics(self.spheroid, first, second)
            if self.spheroid
            else super().measure_points(first, second)
        )

    def select_neighbors(self, pairs: Pairs) -> Pairs:
        """Return the `pairs` within eps."""
        pairs = super().select_neighbors(pairs)
        # ST_Distance rounds on the spheroid, which lets a border tie between two cores that mirror each other.
        return pairs._replace(distance=pairs.distance.round(8)) if self.on_spheroid else pairs


def resolve_area_threshold(request: Request, crs: Crs, *, geography: bool = False) -> tuple[float, bool]:
    """Return `min_area` in the unit of the computed areas, and whether they are measured on the spheroid."""
    quantity = request.density.area
    assert quantity
    if crs.is_measured_on_spheroid(
        "`min_area`", str(request.density.min_area), quantity, geography=geography
    ):
        return quantity.value, True
    return quantity.value / crs.meters_per_unit**2 if quantity.unit == "m" else quantity.value, False
