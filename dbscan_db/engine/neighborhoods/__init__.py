"""The neighborhoods: each is a class in one module, which defines which rows are neighbors and indexes them.

A predicate, a time span and groups narrow any of them. `precomputed` is not imported here, since it needs SciPy.
"""

from dbscan_db.engine.neighborhoods.base import Neighborhood
from dbscan_db.engine.neighborhoods.cosine import CosineNeighborhood
from dbscan_db.engine.neighborhoods.features import FeatureNeighborhood
from dbscan_db.engine.neighborhoods.geometry import GeometryNeighborhood, resolve_area_threshold
from dbscan_db.engine.neighborhoods.intersection import IntersectionNeighborhood
lazy from dbscan_db.engine.crs import Crs
lazy from dbscan_db.engine.request import Request

__all__ = [
    "CosineNeighborhood",
    "FeatureNeighborhood",
    "GeometryNeighborhood",
    "IntersectionNeighborhood",
    "Neighborhood",
    "build_feature_neighborhood",
    "build_geometry_neighborhood",
    "build_nonspatial_neighborhood",
    "resolve_area_threshold",
]


def build_nonspatial_neighborhood(request: Request) -> Neighborhood:
    """Build a neighborhood with only `time_eps` and `predicate`, which do not depend on coordinates."""
    return Neighborhood().narrow(request)


def build_feature_neighborhood(request: Request, names: list[str]) -> Neighborhood:
    """Build the neighborhood over the feature columns `names`."""
    is_cosine = request.neighborhood.metric.lower() == "cosine"
    return (
        (CosineNeighborhood if is_cosine else FeatureNeighborhood)
        .from_features(request, names)
        .narrow(request)
    )


def build_geometry_neighborhood(
    request: Request, crs: Crs, *, points: bool, geography: bool = False
) -> Neighborhood:
    """Build the neighborhood for geometries in `crs`. Raise `InputError` if an option does not apply to them."""
    neighborhood_class = IntersectionNeighborhood if request.neighborhood.intersects else GeometryNeighborhood
    return neighborhood_class.from_crs(request, crs, points=points, geography=geography).narrow(request)
