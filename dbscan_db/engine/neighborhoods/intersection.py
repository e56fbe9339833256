"""The neighborhood of shapes that intersect."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dbscan_db.engine.crs import Crs
from dbscan_db.engine.neighborhoods.geometry import GeometryNeighborhood
from dbscan_db.engine.partition import Pairs
from dbscan_db.engine.request import Request

_GEOGRAPHY_TOLERANCE_METERS = 1e-5  # geographies this close intersect


@dataclass(frozen=True, kw_only=True)
class IntersectionNeighborhood(GeometryNeighborhood):
    """Rows are neighbors if their shapes intersect. Only geographies are tested on the spheroid."""

    intersects = True

    @classmethod
    def from_crs(cls, request: Request, crs: Crs, *, points: bool, geography: bool) -> Self:
        """Build the neighborhood for geometries in `crs`."""
        return cls(
            crs=crs,
            points_only=points,
            geography=geography,
            on_spheroid=geography,
            description="shapes that intersect",
        )

    def select_neighbors(self, pairs: Pairs) -> Pairs:
        """Return the `pairs` that intersect, all at distance 0."""
        pairs = pairs.select(pairs.distance <= _GEOGRAPHY_TOLERANCE_METERS * self.on_spheroid)
        return pairs._replace(distance=np.zeros(len(pairs.seed)))
