"""Warnings about results that are correct but probably unintended."""

from collections.abc import Sequence

import numpy as np

from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.request import Request
from dbscan_db.progress import log


def warn_about_result(request: Request, clusters: int, clustered: int, noise: int) -> list[str]:
    """Log and return a warning if there are no rows, only noise, or one cluster with nearly all rows."""
    warnings, has_eps = [], request.neighborhood.eps is not None
    sum_options = [name for name in ("min_area", "min_weight") if getattr(request.density, name)]
    density = sum_options[0] if sum_options else request.method.density_option
    if not clustered and not noise:
        warnings.append("There are no rows to cluster.")
    elif not clusters:
        fix = f"{'a larger `eps` or ' if has_eps else ''}a lower `{density}`"
        warnings.append(f"The rows are all noise; try {fix}. {request.method.hint}".strip())
    elif clusters == 1 and clustered >= 9 * noise and not request.method.expects_single_cluster:
        warnings.append(
            f"The rows form one cluster; try {'a smaller `eps` or ' if has_eps else ''}a higher `{density}`."
        )
    for warning in warnings:
        log.warning(warning)
    return warnings


def warn_about_origin(
    request: Request, neighborhood: Neighborhood, axes: Sequence[FloatArray], geometry: str | None
) -> list[str]:
    """Log and return a warning if isolated points at 0,0 form a cluster.

    `axes` may be a sample. `geometry` is the SQL of the column, for the suggested filter.
    """
    if not (neighborhood.crs and neighborhood.points_only and neighborhood.crs.kind != "none" and len(axes)):
        return []
    at_origin = (axes[0] == 0) & (axes[1] == 0)
    if not max(request.min_points, 2) <= at_origin.sum() < len(at_origin):
        return []
    isolation_distance = 0.01 if neighborhood.crs.kind == "lonlat" else 1000
    if np.abs([axis[~at_origin] for axis in axes[:2]]).max(axis=0).min() < isolation_distance:
        return []  # other rows lie around it, so it is a real location
    x, y = (f"ST_{axis}({geometry}::geometry) <> 0" for axis in "XY")
    fix = f'leave them out with `where="{x} OR {y}"`' if geometry else "leave them out"
    log.warning(warning := f"Many rows are at 0,0, which often stands for a missing place; {fix}.")
    return [warning]
