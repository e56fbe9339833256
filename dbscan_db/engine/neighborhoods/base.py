"""The base class of neighborhoods, whose defaults index the rows' axes in a k-d tree."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import ClassVar, Self

import numpy as np

from dbscan_db import units
from dbscan_db.engine.block import KernelInput
from dbscan_db.engine.crs import Crs
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.kernels import shapes
from dbscan_db.engine.kernels.distance import DistanceBounds, compute_exact_bounds
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray
from dbscan_db.engine.partition import ClusterIndex, Pairs, Partition
from dbscan_db.engine.request import Request
from dbscan_db.engine.spheroid import Spheroid
from dbscan_db.errors import InputError
lazy from dbscan_db.engine.problem import Problem
lazy from dbscan_db.engine.reachability import ReachabilityGraph, TreeReachabilityGraph


@dataclass(frozen=True, kw_only=True)
class Neighborhood:
    """The definition of which rows are neighbors. An instance of this class itself leaves that to a predicate.

    A chord is a distance between the coordinates that the k-d tree holds. An arc is a distance in the unit of eps.
    """

    has_distance: ClassVar[bool] = False
    """False if a predicate alone decides."""
    intersects: ClassVar[bool] = False
    uses_block_index: ClassVar[bool] = True
    """Whether `build_index` returns a `BlockIndex`, whose tree the settings of a sweep can share."""

    eps: float | None = None
    """Meters on the spheroid, else in coordinates. None where no distance is used."""
    time_span: timedelta | None = None
    has_predicate: bool = False
    """If so, no pair is certain, and the pair verifier decides each one that matters."""
    description: str = ""

    # These are constant, except in the subclasses that declare them again.
    crs: Crs | None = field(default=None, init=False)
    points_only: bool = field(default=False, init=False)
    """Whether every row is a single point, as rows of features are."""
    feature_count: int = field(default=0, init=False)
    on_spheroid: bool = field(default=False, init=False)
    three_d: bool = field(default=False, init=False)
    minkowski_power: float = field(default=2.0, init=False)
    """The metric of chords."""

    def narrow(self, request: Request) -> Self:
        """Return a copy with the `time_eps` and `predicate` of `request`.

        Raise `InputError` if its `max_width` or `accuracy` cannot apply to these rows.
        """
        options = request.clusters
        for step in request.postprocessing_steps:
            self.require_points(f"`{step}`")
        if options.max_width:
            self.convert_length("`max_width`", options.max_width)
        if options.accuracy and not (self.on_spheroid or (self.crs and self.crs.kind == "regional")):
            raise InputError(
                "`accuracy` is in meters; give the geometry a coordinate system, and `eps` in meters."
            )
        return replace(
            self, time_span=request.neighborhood.time_span, has_predicate=bool(request.neighborhood.predicate)
        )

    def replace_eps(self, eps: float | None) -> Self:
        """Return a copy with another `eps`."""
        return replace(self, eps=eps)

    def unwrap_proxy(self) -> Neighborhood:
        """Return the neighborhood itself, also when this is called through a proxy that adds SQL."""
        return self

    def require_points(self, subject: str) -> None:
        """Raise `InputError`, naming `subject`, unless every row is a single point."""
        if not self.points_only:
            raise InputError(
                f"{subject} works on single points, and the geometry can hold other shapes; cluster a point of each, "
                "such as its ST_PointOnSurface, or a frame's representative_point()."
            )

    def find_usable_rows(self, axes: list[FloatArray]) -> BoolArray:
        """Return a mask of the rows whose `axes` have a distance to other rows."""
        return np.logical_and.reduce([np.isfinite(axis) for axis in axes])

    # Indexes

    def build_index(self, problem: Problem, *, cache_results: bool = True) -> ClusterIndex:
        """Build the in-memory index of the rows of `problem`. `cache_results` is that of `Problem.build_verifier`."""
        return problem.build_block_index(cache_results=cache_results)

    def run_dbscan(self, problem: Problem, *, borders: bool) -> Partition:
        """Run DBSCAN on the index of `problem`."""
        index = self.build_index(problem)
        return index.expand_clusters(index.find_cores(problem.density_rules), borders=borders)

    def build_reachability_graph(
        self, problem: Problem, *, tilt: float = 0.0, order: IntArray | None = None
    ) -> ReachabilityGraph:
        """Build the graph of HDBSCAN* and OPTICS. The keywords are those of `TreeReachabilityGraph`."""
        return TreeReachabilityGraph(problem, tilt=tilt, order=order)

    def build_kernel_input(self, rows: Dataset) -> KernelInput:
        """Convert `rows` to the coordinates or bounding boxes that the kernels take."""
        parsed = None
        high: list[FloatArray] = []
        if self.points_only:
            low = self.get_coordinates(rows)
        else:
            parsed = self.parse_shapes(rows)
            low, high = shapes.compute_bounding_boxes(parsed)
        extra_axes, limits = self.get_extra_axes(rows)
        bounds = DistanceBounds(*self.radius_bounds, self.minkowski_power, len(low), limits)
        return KernelInput(bounds, low + extra_axes, high and high + extra_axes, parsed)

    def get_extra_axes(self, rows: Dataset) -> tuple[list[FloatArray], FloatArray]:
        """Return time, group and bucket as extra axes, and the maximum difference between neighbors on each."""
        extra_axes, limits = [], []
        if rows.time is not None and self.time_span is not None:
            extra_axes.append(
                rows.time.astype(np.float64)
            )  # exact to the microsecond within 285 years of 2000
            limits.append(self.time_span // timedelta(microseconds=1))
        for partition_key in (rows.group, rows.bucket):
            if partition_key is not None:
                extra_axes.append(partition_key.astype(np.float64))
                limits.append(0)
        return extra_axes, np.array(limits, np.float64)

    def parse_shapes(self, rows: Dataset) -> shapes.ShapeArrays:
        """Parse the WKB of `rows` into vertex arrays."""
        radius = self.spheroid.mean_radius if self.spheroid else 0.0
        return shapes.parse_wkb(rows.wkb, rows.wkb_count, rows.wkb_indices, radius)

    # Coordinates

    @property
    def dimensions(self) -> int:
        """The number of arrays that `get_coordinates` returns."""
        return max(self.feature_count, 2)

    @property
    def spheroid(self) -> Spheroid | None:
        """The spheroid on which distances are measured, or None."""
        return None

    @property
    def reprojected(self) -> bool:
        """Whether a world-wide projection is measured in longitude and latitude."""
        return False

    @property
    def z_scale(self) -> float:
        """The factor that converts z to the unit of eps."""
        return 1.0

    @property
    def index_only_feature(self) -> str | None:
        """A description of the feature that requires the index strategy, or None."""
        return None if self.has_distance else "`predicate` without `eps` or `intersects`"

    def get_coordinates(self, rows: Dataset) -> list[FloatArray]:
        """Return the points' coordinates in the k-d tree, on at least two axes."""
        return [*rows.axes] if len(rows.axes) > 1 else [*rows.axes, np.zeros(len(rows.ids))]

    def get_plane_coordinates(self, rows: Dataset) -> list[FloatArray]:
        """Return the points' two coordinates in the plane that tiles divide."""
        return [*rows.axes, np.zeros(len(rows.ids))][:2]

    # Distances

    @property
    def unit(self) -> str:
        """The unit of distances: m, the unit of the coordinate system, or an empty string."""
        return ""

    @property
    def max_distance(self) -> float:
        """The greatest distance between neighbors."""
        return self.eps or 0.0

    @property
    def search_radius(self) -> float:
        """The greatest difference between neighbors on any axis of `get_coordinates`."""
        return self.max_distance

    @property
    def radius_bounds(self) -> tuple[float, float]:
        """The `inner_radius` and `outer_radius` of `DistanceBounds`, between which pairs are uncertain."""
        inner_radius, outer_radius = self._compute_radius_bounds()
        return (-1.0 if self.has_predicate else inner_radius), outer_radius

    def _compute_radius_bounds(self) -> tuple[float, float]:
        return compute_exact_bounds(self.max_distance, self.minkowski_power)

    def convert_length(self, option: str, text: str) -> float:
        """Parse `text`, the value of `option`, into the unit of eps. Raise `InputError` if it is incompatible."""
        quantity = units.parse_length(option, text)
        if quantity.unit:
            raise InputError(f"Features have no length unit; give {option} as a bare number.")
        return quantity.value

    def convert_chords_to_arcs(self, chords: FloatArray, exponent: int = 0) -> FloatArray:
        """Convert `chords` to the unit of eps. Both they and the result are scaled by 2 ** `exponent`."""
        return chords

    def convert_arcs_to_chords(self, arcs: FloatArray) -> FloatArray:
        """Convert `arcs`, in the unit of eps, to chords that are at least as long as the exact ones."""
        return arcs

    def convert_eps_to_chord(self) -> float:
        """Return the chord that `eps` spans, which is infinite without an `eps`."""
        return np.inf if self.eps is None else self.search_radius

    def measure_distances(
        self, first: FloatArray, i: IntArray | slice, second: FloatArray, j: IntArray
    ) -> FloatArray:
        """Return the distance from each `first[i]` to `second[j]`, an axis at a time since there may be hundreds."""
        total = np.zeros(len(j))
        for axis in range(first.shape[1]):
            step = np.abs(first[i, axis] - second[j, axis])
            total = (
                np.maximum(total, step)
                if self.minkowski_power == np.inf
                else total + step**self.minkowski_power
            )
        return self.convert_chords_to_arcs(
            total if self.minkowski_power == np.inf else total ** (1 / self.minkowski_power)
        )

    def measure_points(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Return the exact distance between corresponding rows of two (pairs, axes) arrays of `Dataset.axes`."""
        return self.measure_distances(first, slice(None), second, np.arange(len(second)))

    def select_neighbors(self, pairs: Pairs) -> Pairs:
        """Return those of the measured `pairs` that are neighbors."""
        return pairs.select(pairs.distance <= self.max_distance)
