"""The source for rows in memory, which validates the columns that a request names and builds their dataset."""

import copy
from dataclasses import replace
from datetime import tzinfo
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy import shapely

from dbscan_db import units
from dbscan_db.engine import memory
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import Density
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool
from dbscan_db.engine.neighborhoods import (
    build_feature_neighborhood,
    build_geometry_neighborhood,
    resolve_area_threshold,
)
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.engine.verifier import GeosPairVerifier
from dbscan_db.errors import InputError
from dbscan_db.sources.base import ColumnNames, Source, ValueRanker
from dbscan_db.sources.geometry import GeometryColumn
from dbscan_db.sources.times import POSTGRESQL_EPOCH
lazy from dbscan_db.formats.layer import Layer
lazy from dbscan_db.sources.columns import Columns

_MEMORY_CHECK_MIN_ROWS = 1_000_000  # for fewer, querying the free memory costs more than it is worth
_MAX_SEGMENT_LENGTH = 10_000  # in map units: a shorter edge stays nearly straight in lon/lat


class ColumnSource(Source):
    """Columns in memory that are bound to a request. A row's id is its position in key order."""

    def __init__(self, columns: Columns, request: Request) -> None:
        for name in request.get_options():
            if get_declared_options()[name].database and name != "where":
                raise InputError(
                    f"`{name}` applies only when cluster runs on a table in PostGIS; leave it out here."
                )
        self.columns, self.request, self.row_count = columns, request, len(columns)
        self.name, self.database, self.reading = columns.name, columns.database, columns.reading
        self.attrs, self.column_names, self.used_columns = (
            columns.attrs,
            columns.column_names,
            columns.used_columns,
        )
        self.read_numbers, self.read_cluster_ids = columns.read_numbers, columns.read_cluster_ids
        self.read_roles = columns.read_roles
        self.key_names = [columns.resolve_name("`key`", name) for name in request.rows.key]
        self.group_names = [columns.resolve_name("`group_by`", name) for name in request.rows.group_by]
        self.time_type = None
        self.feature_moments: list[tuple[float, float]] = []
        """With `standardize`, each feature's mean and its standard deviation, or 1 if that is 0."""
        self._geometry: GeometryColumn | None = None
        self._order = columns.sort_by_key(self.key_names) if self.key_names else None
        self._problem = self._build_problem()

    @property
    def problem(self) -> Problem:
        """The engine's input."""
        return self._problem

    @property
    def time_zone(self) -> tzinfo | str | None:
        """The session's zone for a query, and otherwise the column's."""
        if self.time_type != "timestamptz":
            return None
        return self.columns.get_time_zone(self.columns.resolve_time_names(self.request)[0])

    def build_value_ranker(self, column: str) -> ValueRanker:
        """Return a function that compares texts as the resolved `column` does."""
        return self.columns.build_value_ranker(column)

    def to_input_positions(self, ids: IntArray) -> IntArray:
        """Return the input positions of the rows `ids`."""
        return ids if self._order is None else self._order[ids]

    def to_input_order(self, labels: Labels) -> Labels:
        """Return `labels` for all rows, by input position."""
        labels = labels.reindex(np.arange(self.row_count))
        return labels if self._order is None else labels.select(np.argsort(self._order))

    def read_frame(self, columns: ColumnNames | None = None, ids: IntArray | None = None) -> pd.DataFrame:
        """Return `columns` at the rows `ids` as a frame."""
        return self.columns.read_frame(*self._resolve_selection(columns, ids))

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, ids: IntArray | None = None
    ) -> Layer:
        """Return `columns` at the rows `ids` as a layer."""
        return self.columns.read_layer(file_format, *self._resolve_selection(columns, ids))

    def read_texts(self, column: str | None, ids: IntArray) -> list[str | None]:
        """Return `column`, or the whole key, at the rows `ids` as text."""
        names, positions = self._resolve_selection(
            self.key_names if column is None and self.key_names else [column], ids
        )
        first, *others = (self.columns.read_texts(name, positions) for name in names)
        return [", ".join(filter(None, row)) for row in zip(first, *others, strict=True)] if others else first

    def read_values(self, column: str, ids: IntArray) -> list[Any]:
        """Return `column` at the rows `ids` as Python objects."""
        return self.columns.read_values(self.columns.resolve_name("it", column), self.to_input_positions(ids))

    def replace_problem(self, **changes: Any) -> Self:
        """Return a copy whose `problem` has `changes`."""
        source = copy.copy(self)
        source._problem = replace(self._problem, **changes)
        source.neighborhood = source._problem.neighborhood
        return source

    def to_centroids(self) -> Source:
        """Return the rows with shapes replaced by centroids."""
        geometry, neighborhood, rows = self._geometry, self.neighborhood, self._problem.rows
        if not geometry or self.request.neighborhood.minkowski_power != 2:
            return self
        is_global = geometry.crs.kind in ("lonlat", "world")
        if neighborhood.points_only and is_global == neighborhood.on_spheroid:
            return self
        axes = geometry.compute_centroids(self.to_input_positions(rows.ids))
        return self.replace_problem(
            rows=rows._replace(axes=axes, wkb=b"", wkb_indices=rows.ids[:0], wkb_count=0),
            neighborhood=replace(neighborhood, points_only=True, on_spheroid=is_global, three_d=False),
        )

    def to_display(self) -> Source:
        """Return the rows with the edges of reprojected shapes split, so that they keep their course."""
        geometry, rows = self._geometry, self._problem.rows
        if not geometry or geometry.shapes is None or not self.neighborhood.reprojected:
            return self
        positions = self.to_input_positions(rows.ids)
        shapes = shapely.segmentize(geometry.geometries[positions], _MAX_SEGMENT_LENGTH)
        geometry = geometry._replace(shapes=shapes).to_lonlat()
        return self.replace_problem(rows=geometry.attach_shapes(rows, np.arange(len(positions))))

    def _describe_command(self, shell: bool) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        location, options = self.columns.location, self.reading.get_options()
        if not (shell and location):
            return [], {}, options
        options["output"] = "labeled.gpkg"
        if self.columns.kind == "query":
            return ["labels"], {"query": location}, options
        return ["labels", location], {}, options

    def _resolve_selection(self, columns: ColumnNames | None, ids: IntArray | None) -> tuple[Any, Any]:
        """Return the resolved names of `columns` and the input positions of `ids`. None stays None."""
        names = columns and [
            None if name is None else self.columns.resolve_name("it", name) for name in columns
        ]
        return names, None if ids is None else self.to_input_positions(ids)

    def _build_problem(self) -> Problem:
        columns, request, density = self.columns, self.request, self.request.density
        usable, weights, thresholds = np.ones(self.row_count, np.bool_), [], []
        if density.weight and density.min_weight:
            weight = columns.read_numbers("`weight`", density.weight)
            # Single precision goes through its decimal form, so that ten of 0.7 make 7.
            weights.append((weight.astype(str) if weight.itemsize < 8 else weight).astype(np.float64))
            thresholds.append(density.min_weight)
        if request.neighborhood.features:
            geometry, axes = None, self._read_features()
            usable &= self.neighborhood.find_usable_rows(axes)
        else:
            geometry, usable = self._read_geometry()
            if density.min_area:
                areas, threshold = self._compute_areas(geometry, usable)
                weights.append(areas)
                thresholds.append(threshold)
            geometry = geometry.to_lonlat() if self.neighborhood.on_spheroid else geometry
            heights = geometry.axes[2:] if self.neighborhood.three_d else ()
            axes = [*geometry.axes[:2], *(z * self.neighborhood.z_scale for z in heights)]
        request.method.check_neighborhood(self.neighborhood)
        if feature := self.neighborhood.index_only_feature:
            raise InputError(f"Only cluster on a table in PostGIS can serve {feature}.")

        for values in [*axes, *weights]:
            usable &= np.isfinite(values)
        time = accuracy = None
        if request.neighborhood.time:
            names = columns.resolve_time_names(request)
            timestamps, self.time_type = columns.read_times(names)
            if self.time_type == "date":
                units.check_time_eps_for_dates(request.neighborhood.time_eps, ", ".join(names))
            usable &= ~np.isnat(timestamps)
            time = (timestamps - POSTGRESQL_EPOCH).view(np.int64)
        if density.weight:
            self._reject_rows(usable & (weights[0] < 0), "has a negative weight; correct it, or leave it out")
        if request.clusters.accuracy:
            accuracy = columns.read_numbers("`accuracy`", request.clusters.accuracy).astype(np.float64)
            self._reject_rows(
                usable & (accuracy < 0), "has a negative accuracy; if it is unknown, leave it empty"
            )
        if request.execution.memory or self.row_count > _MEMORY_CHECK_MIN_ROWS:
            memory.require_memory(
                "Labeling without a table",
                self.row_count * memory.estimate_bytes_per_row(request, self.neighborhood),
                memory.get_memory_budget(request),
            )

        rows = Dataset(np.arange(self.row_count), weights=weights, axes=axes, time=time, accuracy=accuracy)
        if self._order is not None or not usable.all():
            usable = usable if self._order is None else usable[self._order]
            ids = np.flatnonzero(usable)
            rows = rows.take(self.to_input_positions(ids))._replace(ids=ids, skipped=np.flatnonzero(~usable))
        positions = self.to_input_positions(rows.ids)
        if self.group_names:
            rows = rows._replace(
                group=_number_groups(columns.read_ranks("`group_by`", self.group_names)[positions])
            )
        if geometry and geometry.shapes is not None:
            rows = geometry.attach_shapes(rows, positions)
        threads = ThreadPool(request.execution.workers).add_timeout(request.execution.time_limit)
        return Problem(
            rows, self.neighborhood, Density(request.min_points, thresholds), GeosPairVerifier, threads
        )

    def _read_features(self) -> list[FloatArray]:
        """Set `neighborhood`, and return the features, standardized over the rows that have all of them."""
        options = self.request.neighborhood
        self.neighborhood = build_feature_neighborhood(self.request, [*options.features])
        axes = [self.read_numbers("`features`", name).astype(np.float64) for name in options.features]
        if not options.standardize:
            return axes
        is_complete = np.logical_and.reduce([np.isfinite(axis) for axis in axes])
        # Sorted, so that the order of the rows cannot change the last bit.
        samples = (np.sort(axis[is_complete]) if is_complete.any() else np.zeros(1) for axis in axes)
        self.feature_moments = [(float(sample.mean()), float(sample.std()) or 1.0) for sample in samples]
        return [(axis - mean) / scale for axis, (mean, scale) in zip(axes, self.feature_moments, strict=True)]

    def _read_geometry(self) -> tuple[GeometryColumn, BoolArray]:
        """Set `neighborhood`, and return the geometry and a mask of the rows in which it is usable."""
        self._geometry = geometry = self.columns.read_geometry(self.request.rows.geom)
        self.neighborhood = build_geometry_neighborhood(
            self.request, geometry.crs, points=geometry.shapes is None, geography=geometry.geography
        )
        usable, is_outside = geometry.classify_rows()
        if not self.request.rows.skip_invalid:
            self._reject_rows(
                is_outside,
                "lies outside longitude -180 to 360 and latitude -90 to 90; "
                "correct it or the coordinate system, or skip such rows with `skip_invalid`",
            )
        usable &= ~is_outside
        if self.neighborhood.three_d and geometry.shapes is None:
            lacks_z = usable & np.isnan(geometry.axes[2]) if len(geometry.axes) > 2 else usable
            self._reject_rows(lacks_z, "has no Z coordinate; give it one, or drop `three_d`")
        return geometry, usable

    def _compute_areas(self, geometry: GeometryColumn, usable: BoolArray) -> tuple[FloatArray, float]:
        """Return each row's area, and `min_area` in the same unit."""
        if geometry.shapes is None:
            if usable.any():
                raise InputError("Points have no area; use `min_points` or `weight`.")
            return np.zeros(len(usable)), 1.0
        threshold, on_spheroid = resolve_area_threshold(
            self.request, geometry.crs, geography=geometry.geography
        )
        return geometry.compute_areas(usable, on_spheroid=on_spheroid), threshold

    def _reject_rows(self, is_invalid: BoolArray, problem: str) -> None:
        if is_invalid.any():
            raise InputError(f"Row {is_invalid.argmax() + 1:,} of {self.name} {problem}.")


def _number_groups(ranks: IntArray) -> IntArray:
    """Return group numbers from 0 in order of first row, as for a table, so that no result depends on a collation."""
    first_rows = np.full(ranks.max(initial=0) + 1, len(ranks))
    np.minimum.at(first_rows, ranks, np.arange(len(ranks)))
    return np.argsort(np.argsort(first_rows))[ranks]
