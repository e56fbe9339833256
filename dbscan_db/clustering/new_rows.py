"""The rows to predict, and their conversion to a clustering's coordinates, scales and groups."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
lazy import shapely

from dbscan_db.clustering.base import Clustering
from dbscan_db.engine.crs import EMPTY_COLUMN_CRS
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import Request
from dbscan_db.engine.verifier import GeosPairVerifier
from dbscan_db.errors import InputError
lazy from dbscan_db.sources.base import Source
lazy from dbscan_db.sources.geometry import decode_shapes, encode_shapes


class NewRows(ABC):
    """The rows to predict, paired with a clustering. The queries return each row's cluster, or 0."""

    dataset: Dataset
    strategy: str = "block"

    @abstractmethod
    def align_with(self, indices: IntArray) -> tuple[Problem, Dataset]:
        """Return the problem of the clustered rows at `indices`, and the new rows with the same group numbers."""

    def query_cores(self, cores: Labels) -> IntArray | None:
        """Find the nearest of `cores` with a database's index, or return None if the search runs in memory."""
        return None

    def query_stored_cores(self) -> IntArray | None:
        """Find the nearest stored core by reading only the neighbors, or return None if that is no faster."""
        return None


class RowConverter:
    """Converts the rows of any source for comparison with a clustering, which may be closed in the meantime."""

    def __init__(self, clustering: Clustering) -> None:
        source, request = clustering.source, clustering.request
        feature = (
            "a `predicate`" if request.neighborhood.predicate else source.neighborhood.index_only_feature
        )
        if feature:
            raise InputError(
                f"{clustering.name} was made with {feature}, which only PostGIS can serve; "
                "load the new rows into a table, and predict for it without `output`."
            )
        self._request, self._problem = source.request, clustering.problem
        self._name, self._time_type = source.name, source.time_type
        self._moments = clustering.feature_moments if request.neighborhood.standardize else []
        self._groups, self._rank_functions = _read_groups(source), clustering.build_group_rankers()

    def build_request(self, options: dict[str, Any]) -> Request:
        """Return the request that reads the new rows, with their own `options`, as they are stored."""
        # With an eps of 0 and no unit, no coordinate is transformed.
        return Request.from_options(**options | get_input_options(self._request), eps=0)

    def convert_rows(self, new: Source) -> NewRows:
        """Return the rows of `new`, which was opened with `build_request`."""
        check_time_types(self._request, (new.name, new.time_type), (self._name, self._time_type))
        space = self._problem.neighborhood.unwrap_proxy()
        problem = replace(
            self._problem,
            neighborhood=space,
            create_verifier=GeosPairVerifier,
            create_index=None,
            threads=new.problem.threads,
        )
        rows = new.problem.rows
        if rows.group is not None:
            rows = rows._replace(group=self._match_groups(new, rows.group))
        if self._moments:
            moments = zip(rows.axes, self._moments, strict=True)
            rows = rows._replace(axes=[(axis - mean) / deviation for axis, (mean, deviation) in moments])
        if problem.neighborhood.feature_count:  # a zero vector has no cosine distance
            is_usable = problem.neighborhood.find_usable_rows([*rows.axes])
            skipped = np.r_[rows.skipped, rows.ids[~is_usable]]
            rows = rows.take(np.flatnonzero(is_usable))._replace(skipped=skipped)
        else:
            problem, rows = self._convert_geometries(problem, new, rows)
        return _ConvertedRows(problem, rows)

    def _match_groups(self, new: Source, group: IntArray) -> IntArray:
        """Return the clustered rows' number for each of the `group` numbers of `new`, or an unused one."""
        (numbers, columns), (new_numbers, new_columns) = self._groups, _read_groups(new)
        parts = zip(self._rank_functions, columns, new_columns, strict=True)
        keys = [*zip(*(rank_values(old + values) for rank_values, old, values in parts), strict=True)]
        number_by_key, unused_number = (
            dict(zip(keys, numbers.tolist(), strict=False)),
            numbers.max(initial=0) + 1,
        )
        matched = np.array([number_by_key.get(key, unused_number) for key in keys[len(numbers) :]], np.int64)
        return matched[np.searchsorted(new_numbers, group)]

    def _convert_geometries(self, problem: Problem, new: Source, rows: Dataset) -> tuple[Problem, Dataset]:
        """Transform `rows` to the coordinates of `problem`. If either has shapes, give both as shapes."""
        space, new_space, options = problem.neighborhood, new.neighborhood, self._request.neighborhood
        crs, new_crs = space.crs, new_space.crs
        assert crs and new_crs
        if EMPTY_COLUMN_CRS in (crs, new_crs):
            new_crs = crs
        if (crs.kind == "none") != (new_crs.kind == "none"):
            raise InputError(
                f"The new rows have {new_crs.name} and the clustered ones have {crs.name}; "
                "name the missing coordinate system, as with `crs`, set_crs or UpdateGeometrySRID."
            )

        def transform_coordinates(x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
            if not (crs.srid and crs.srid == new_crs.srid):
                x, y = new_crs.transform_to(crs, x, y)
            x, y = crs.to_lonlat(x, y) if space.on_spheroid else (x, y)
            if not np.isfinite(x + y).all():
                raise InputError(
                    f"A new row cannot be brought into the clustering's coordinate system, {crs.name}; "
                    "leave such rows out."
                )
            return x, y

        if new_space.points_only:
            z_scale = space.z_scale / new_space.z_scale
            z_scale *= new_crs.z_meters / crs.z_meters if new_crs.z_meters and crs.z_meters else 1
            xy = transform_coordinates(*rows.axes[:2]) if len(rows.ids) else rows.axes[:2]
            rows = rows._replace(axes=[*xy, *(z * z_scale for z in rows.axes[2:])])
            return problem, rows if space.points_only else encode_shapes(rows, decode_shapes(rows))
        if options.three_d or options.minkowski_power != 2 or self._request.method.points_only:
            raise InputError(
                f"The clustering of {self._name} needs points, but {new.name} has other shapes; "
                "predict for their centroids."
            )
        if space.points_only:
            clustered = encode_shapes(problem.rows, decode_shapes(problem.rows))
            problem = replace(problem, rows=clustered, neighborhood=replace(space, points_only=False))
        shapes = shapely.transform(decode_shapes(rows), transform_coordinates, interleaved=False)
        return problem, encode_shapes(rows, shapes)


@dataclass
class _ConvertedRows(NewRows):
    problem: Problem
    dataset: Dataset

    def align_with(self, indices: IntArray) -> tuple[Problem, Dataset]:
        return self.problem.take(indices), self.dataset


def get_input_options(request: Request) -> dict[str, Any]:
    """Return the options of `request` that name what new rows must have besides a geometry."""
    neighborhood = request.neighborhood
    return {
        "three_d": neighborhood.three_d,
        "features": [*neighborhood.features],
        "group_by": [*request.rows.group_by],
        "time": neighborhood.time,
        "time_eps": neighborhood.time_eps,
    }


def check_time_types(
    request: Request, new: tuple[str, str | None], clustered: tuple[str, str | None]
) -> None:
    """Raise InputError if only one of two sources, each given by name and time type, has a time zone."""
    if (new[1] == "timestamptz") != (clustered[1] == "timestamptz"):
        raise InputError(
            f"{request.neighborhood.time} is {new[1]} in {new[0]} but {clustered[1]} in {clustered[0]}, "
            "so their times cannot be compared; convert one with AT TIME ZONE or tz_localize."
        )


@contextmanager
def translate_new_options() -> Iterator[None]:
    """Rename the options in an error message to their `new_` forms."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"`(geom|key|where|into|column)`", r"`new_\1`", str(error))) from None


def _read_groups(source: Source) -> tuple[IntArray, list[list[str | None]]]:
    """Return the ascending group numbers of `source`, and their values in each column of `group_by`."""
    rows = source.problem.rows
    numbers, first = np.unique(rows.ids[:0] if rows.group is None else rows.group, return_index=True)
    return numbers, [
        [*map(_normalize_value, source.read_values(name, rows.ids[first]))]
        for name in source.request.rows.group_by
    ]


def _normalize_value(value: Any) -> str | None:
    """Return a text that equal values share, although two sources may hold them in different types."""
    if isinstance(value, float | Decimal):
        return str(int(value)) if np.isfinite(float(value)) and value == int(value) else repr(float(value))
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).isoformat()
    if isinstance(value, date):
        return datetime.combine(value, time()).isoformat()
    return None if value is None else str(value)
