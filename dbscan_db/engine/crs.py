"""Coordinate reference systems, and the meaning of a length in each."""

import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
lazy import pyproj

from dbscan_db.engine.spheroid import WGS84, Spheroid
from dbscan_db.errors import InputError
from dbscan_db.units import Quantity

# Recognizes a world-wide projection whose area of use is not on record.
_WORLD_PROJECTION_PATTERN = re.compile(
    r"\+proj=(webmerc|merc|moll|robin|eqc|sinu|eck\d|cea|eqearth|mill|natearth|wintri|igh)\b"
)


@dataclass(frozen=True)
class Crs:
    """A coordinate reference system, classified by how distances are measured in it."""

    srid: int
    kind: str
    """lonlat; world, where a map unit is no length on the ground; regional; or none."""
    name: str
    unit: str = "unit"
    meters_per_unit: float = 1.0
    """The length of one unit of a regional projection."""
    spheroid: Spheroid = WGS84
    """The spheroid of lon/lat coordinates. World-wide projections are measured on WGS 84."""
    definition: str = ""
    z_meters: float | None = None
    """Meters in one unit of z. None if the coordinate system has no vertical axis."""

    @property
    def z_scale(self) -> float:
        """The factor that converts z to the unit of x and y in a projection."""
        return self.z_meters / self.meters_per_unit if self.z_meters else 1.0

    @property
    def symbol(self) -> str:
        """The unit as it is written after a number."""
        return {"meter": "m", "degree": "degrees"}.get(self.unit, self.unit.replace("foot", "feet"))

    def is_measured_on_spheroid(self, option: str, text: str, quantity: Quantity, *, geography: bool) -> bool:
        """Return whether a length or area is measured on the spheroid.

        Raise `InputError`, naming `option` and its `text`, if the unit is invalid or ambiguous in this CRS.
        """
        square = "2" if option == "`min_area`" else ""
        if geography:
            if quantity.unit in ("map", "deg"):
                raise InputError(
                    f"Geography is measured in meters, not as {text}; give {option} in m{square}."
                )
            return True
        if quantity.unit == "deg" and self.kind != "lonlat" and self is not EMPTY_COLUMN_CRS:
            raise InputError(f"{self.name} is not in degrees; give {option} without deg.")
        if self.kind == "none" and quantity.unit == "m":
            raise InputError(
                f"The geometry has {self.name}, so meters mean nothing; "
                f"give {option} as a bare number, or name the coordinate system: a table's with "
                "UpdateGeometrySRID, a frame's with set_crs or crs=."
            )
        if self.kind in ("lonlat", "world") and not quantity.unit and quantity.value:
            planar = "degrees" if self.kind == "lonlat" else "map units, which are not ground meters"
            raise InputError(
                f"{option} {text} is ambiguous in {self.name}; write {text}m{square} for meters "
                f"on the ground, or {text}map for {planar}."
            )
        return self.kind in ("lonlat", "world") and quantity.unit == "m"

    def to_lonlat(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform projected coordinates to WGS 84, and wrap longitudes to -180..180 as geography does."""
        x, y = (x, y) if self.kind == "lonlat" else self.transform_to(LONLAT, x, y)
        return np.where(x > 180 + 1e-10, x - 360, x), y

    def transform_to(self, other: Crs, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform `x` and `y` to the CRS `other`."""
        same = self.definition == other.definition
        return (x, y) if same else _get_transformer(self.definition, other.definition).transform(x, y)

    def measure_distortion(self, x: np.ndarray, y: np.ndarray) -> float:
        """Return the projection's maximum relative scale error at these points."""
        if self.kind == "none" or not len(x):
            return 0.0
        if self.kind == "lonlat":
            return 1 - math.cos(math.radians(min(np.abs(y).max(), 90)))
        projection = _get_projection(self.definition)
        if projection is None:
            return 0.0
        factors = projection.get_factors(*projection(x, y, inverse=True))
        errors = np.abs(np.r_[factors.tissot_semimajor, factors.tissot_semiminor] - 1)
        return float(errors[np.isfinite(errors)].max(initial=0))


LONLAT = Crs(4326, "lonlat", "WGS 84 (SRID 4326)", "degree", definition="EPSG:4326")
NO_CRS = Crs(0, "none", "no coordinate system")
EMPTY_COLUMN_CRS = Crs(0, "regional", "no coordinate system")
"""The CRS of an empty column that declares none. It accepts any unit."""


def check_single_srid(name: str, srids: Iterable[int]) -> int | None:
    """Return the only value in `srids`, or None if it is empty. Raise `InputError`, naming `name`, if they differ."""
    distinct_srids = sorted(set(map(int, srids)))
    if len(distinct_srids) > 1:
        raise InputError(
            f"{name} mixes the SRIDs {', '.join(map(str, distinct_srids[:5]))}; transform all geometries to one "
            "of them, in PostGIS with ST_Transform, or with ST_SetSRID where the SRID is wrong."
        )
    return distinct_srids[0] if distinct_srids else None


def resolve_crs(crs_like: Any) -> Crs:
    """Return the `Crs` for None or anything that pyproj accepts. Raise `InputError` otherwise."""
    if crs_like is None:
        return NO_CRS
    definition = f"EPSG:{crs_like}" if isinstance(crs_like, int) else str(getattr(crs_like, "srs", crs_like))
    if definition.upper() in ("EPSG:4326", "OGC:CRS84"):  # avoids the slow import of pyproj
        return LONLAT
    if crs := parse_crs(None, definition):
        return crs
    raise InputError(f"`crs` cannot be {definition[:80]!r}; give an EPSG code such as 4326, or WKT.")


@cache
def parse_crs(srid: int | None, *definitions: str) -> Crs | None:
    """Return the `Crs` of the first of `definitions` that pyproj can parse, or None."""
    for definition in definitions:
        with suppress(pyproj.exceptions.CRSError):
            crs = pyproj.CRS(definition)
            break
    else:
        return None
    if srid is None:
        srid = crs.to_epsg(100) or 0
    name, axis, area = crs.name + (f" (SRID {srid})" if srid else ""), crs.axis_info[0], crs.area_of_use
    unit = axis.unit_name.replace("metre", "meter")
    z_meters = crs.axis_info[2].unit_conversion_factor if len(crs.axis_info) > 2 else None
    if crs.is_geographic and crs.ellipsoid and math.isclose(axis.unit_conversion_factor, math.radians(1)):
        spheroid = Spheroid(crs.ellipsoid.semi_major_metre, crs.ellipsoid.semi_minor_metre)
        return Crs(
            srid, "lonlat", name, "degree", spheroid=spheroid, definition=definition, z_meters=z_meters
        )
    if area and crs.is_projected:
        is_worldwide = area.north - area.south >= 90 and ((area.east - area.west) % 360 or 360) >= 180
    else:
        is_worldwide = crs.is_geographic or _has_world_projection(crs)
    kind = "world" if is_worldwide else "regional"
    return Crs(srid, kind, name, unit, axis.unit_conversion_factor, WGS84, definition, z_meters)


def _has_world_projection(crs: Any) -> bool:
    with warnings.catch_warnings(action="ignore"):  # pyproj warns that a PROJ string loses detail
        return crs.is_projected and bool(_WORLD_PROJECTION_PATTERN.search(crs.to_proj4() or ""))


@cache
def _get_transformer(source: str, target: str) -> Any:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@cache
def _get_projection(definition: str) -> Any:
    """Return the invertible `pyproj.Proj` of `definition`, or None if it has none."""
    crs = pyproj.CRS(definition)
    try:
        projection = pyproj.Proj(crs) if crs.is_projected else None
    except pyproj.exceptions.ProjError:
        return None
    return projection if projection is not None and projection.has_inverse else None
