"""Geocentric coordinates, in which a chord bounds the distance on the spheroid."""

import math
from typing import NamedTuple

import numpy as np

_TOLERANCE_METERS = 1e-6  # the band around eps in which rounding could matter


class Spheroid(NamedTuple):
    """An ellipsoid of revolution, with its semi-axes in meters."""

    major: float
    minor: float

    @property
    def mean_radius(self) -> float:
        """The arithmetic mean of the three semi-axes."""
        return (2 * self.major + self.minor) / 3

    @property
    def min_curvature_radius(self) -> float:
        """The smallest radius of curvature: along the meridian at the equator."""
        return self.minor**2 / self.major

    @property
    def is_flattened(self) -> bool:
        """Whether it is much further from a sphere than the Earth is."""
        return self.minor / self.major < 1 - 1 / 280

    def to_geocentric(self, lon: np.ndarray, lat: np.ndarray) -> list[np.ndarray]:
        """Convert degrees to geocentric x, y and z in meters."""
        lon, lat = np.radians(lon), np.radians(lat)
        axis_ratio_squared, sine = (self.minor / self.major) ** 2, np.sin(lat)
        normal = self.major / np.sqrt(1 - (1 - axis_ratio_squared) * sine**2)
        parallel_radius = normal * np.cos(lat)
        return [
            parallel_radius * np.cos(lon),
            parallel_radius * np.sin(lon),
            normal * axis_ratio_squared * sine,
        ]

    def convert_chord_to_arc(self, chord: np.ndarray) -> np.ndarray:
        """Return the arc length of each `chord` on the mean sphere. Infinity is preserved."""
        diameter = 2 * self.mean_radius
        return np.where(chord < np.inf, diameter * np.arcsin(np.minimum(chord / diameter, 1)), np.inf)

    def compute_covering_angle(self, eps: float) -> float:
        """Return an angle in radians that covers `eps` meters in any direction."""
        return min(eps / self.min_curvature_radius * (1 + 1e-6) + 1e-11, math.pi)

    def compute_chord_bounds(self, eps: float) -> tuple[float, float]:
        """Return the longest chord that is certainly within `eps` (negative if none), and the longest that may be."""
        min_radius, max_radius = 0.995 * self.min_curvature_radius, 1.005 * self.major**2 / self.minor
        inner_chord = 2 * min_radius * math.sin(min(eps / min_radius, 3) / 2) - _TOLERANCE_METERS
        outer_chord = 2 * max_radius * math.sin(min(eps / max_radius, math.pi) / 2) + _TOLERANCE_METERS
        return (outer_chord if eps > math.pi * self.major else inner_chord), outer_chord


def to_lonlat(vectors: np.ndarray) -> np.ndarray:
    """Convert geocentric `vectors` of shape (n, 3) to spherical longitude and latitude of shape (n, 2)."""
    x, y, z = vectors.T
    return np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))


WGS84 = Spheroid(6378137.0, 6356752.314245179)
