"""The neighborhood of rows within a Minkowski distance over numeric columns."""

from dataclasses import dataclass, field
from typing import Self

from dbscan_db.engine.neighborhoods.base import Neighborhood
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError

MAX_FEATURE_COUNT = 400  # PostgreSQL can select 1,664 values, and nest only so deep


@dataclass(frozen=True, kw_only=True)
class FeatureNeighborhood(Neighborhood):
    """Rows are neighbors if their vectors of features are within eps."""

    has_distance = True

    points_only: bool = field(default=True, init=False)
    feature_count: int = 1
    minkowski_power: float = 2.0

    @classmethod
    def from_features(cls, request: Request, names: list[str]) -> Self:
        """Build the neighborhood over the feature columns `names`."""
        options, eps = request.neighborhood, request.neighborhood.distance
        if len(names) > MAX_FEATURE_COUNT:
            raise InputError(
                f"`features` names over {MAX_FEATURE_COUNT} columns; reduce them first, as with PCA."
            )
        feature_names = f"{'standardized ' if options.standardize else ''}{', '.join(names)}"
        return cls(
            feature_count=len(names),
            eps=eps.value if eps else None,
            minkowski_power=options.minkowski_power,
            description=f"{f'within {options.eps} by ' if eps else ''}{options.metric} distance over {feature_names}",
        )
