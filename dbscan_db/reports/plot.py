"""Drawing of a clustering or of hot spots on Matplotlib axes, in the source's coordinates."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
lazy from matplotlib.axes import Axes

from dbscan_db.clustering import Clustering
from dbscan_db.engine.crs import LONLAT
from dbscan_db.engine.ids import CORE, NO_ROLE, NOISE, SKIPPED
from dbscan_db.engine.result_table import ResultTable
from dbscan_db.errors import require_extra
from dbscan_db.formats.styles import STATUS_COLORS
from dbscan_db.progress import log
from dbscan_db.reports import hot_spots
from dbscan_db.reports.contents import load_display_problem
from dbscan_db.reports.plane import Paths, Plane
from dbscan_db.reports.scene import PALETTE, Labeling, Scene, build_scene
from dbscan_db.sources import ColumnSource

with require_extra("plot"):
    from dbscan_db.reports import picture


def plot_clustering(
    clustering: Clustering, axes: Axes | None, *, noise: bool, outlines: bool, names: bool
) -> Axes:
    """Draw `clustering` on `axes`, or on a new figure, and return the axes. The keywords are those of `plot`."""
    source, neighborhood = clustering.source, clustering.source.neighborhood
    problem, coordinates = load_display_problem(clustering, "A plot")
    labels = clustering.labels.reindex(problem.rows.ids)
    is_noise = noise & ~(clustering.has_roles & np.isin(labels.role, (NO_ROLE, SKIPPED)))
    role = np.select([labels.cluster > 0, is_noise], [CORE, NOISE], NO_ROLE).astype(np.int8)
    axes = axes or _create_axes()
    if not role.any():
        return axes
    plane, crs = Plane("identity"), neighborhood.crs
    if crs and neighborhood.reprojected:
        plane = Plane("identity", transform=partial(LONLAT.transform_to, crs))
    is_lonlat = bool(coordinates.surface.spheroid) and not neighborhood.reprojected
    if is_lonlat:
        coordinates = coordinates._replace(surface=coordinates.surface._replace(wraps=True))
    scene = build_scene(
        Paths.from_dataset(problem.rows),
        [Labeling(labels.cluster, role)],
        coordinates,
        outlined=outlines and not neighborhood.feature_count,
        plane=plane,
    )
    _draw_on_axes(axes, scene, PALETTE, names)
    if neighborhood.feature_count:
        axes.set(xlabel=coordinates.axes[0], ylabel=coordinates.axes[1])
        return axes
    if isinstance(source, ColumnSource) and source.columns.reading.x:
        axes.set(xlabel=source.columns.reading.x, ylabel=source.columns.reading.y)
    _set_map_aspect(axes, scene, is_lonlat)
    return axes


def plot_hot_spots(table: ResultTable, axes: Axes | None, *, names: bool) -> Axes:
    """Draw the last period of the hot spots in `table` on `axes`, or on a new figure, and return the axes."""
    columns, coordinates = (
        hot_spots.select_drawn_rows(table, all_periods=False),
        hot_spots.get_coordinates(table),
    )
    axes = axes or _create_axes()
    if len(columns["outline"]):
        scene = hot_spots.build_hotspot_scene(columns, coordinates, Plane("identity"))
        _draw_on_axes(axes, scene, list(STATUS_COLORS.values()), names)
        _set_map_aspect(axes, scene, bool(coordinates.surface.spheroid))
    return axes


def _create_axes() -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots()[1]


def _draw_on_axes(axes: Axes, scene: Scene, palette: Sequence[str], names: bool) -> None:
    """Draw `scene`, and extend the limits of `axes` so that it and any earlier layers are in view."""
    for note in scene.notes:
        log.info(note)
    low, high = scene.view[:2], scene.view[2:]
    units_per_inch = float(((high - low) / axes.bbox.size).max()) * axes.figure.dpi
    picture.draw_scene(axes, scene, units_per_inch, palette)
    if names:
        picture.draw_cluster_names(axes, scene, None, units_per_inch)
    axes.update_datalim([low, high])
    axes.autoscale_view()


def _set_map_aspect(axes: Axes, scene: Scene, is_lonlat: bool) -> None:
    """Give both axes one ground scale. A degree of longitude shrinks with the cosine of the latitude."""
    latitude = min(abs(scene.view[1] + scene.view[3]) / 2, 85) if is_lonlat else 0
    axes.set_aspect(1 / math.cos(math.radians(latitude)))
