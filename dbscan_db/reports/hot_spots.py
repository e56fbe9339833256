"""The scene and the document of hot spots, with a slider over their periods and a color for each status."""

from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any

import numpy as np
import shapely

from dbscan_db.analysis.hotspots.track import SIGNIFICANCE_LEVEL
from dbscan_db.engine.ids import CORE, NO_ROLE
from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.request import Request
from dbscan_db.engine.result_table import ResultTable
from dbscan_db.errors import InputError
from dbscan_db.formats.styles import STATUS_COLORS
from dbscan_db.reports import formatting
from dbscan_db.reports.document import Document, ReportColumn, Slider, Step
from dbscan_db.reports.periods import find_period, format_period
from dbscan_db.reports.plane import Coordinates, Paths, Plane, compute_extent
from dbscan_db.reports.scene import (
    MAX_DRAWN_ROWS,
    MAX_VERTICES,
    Labeling,
    Scene,
    build_scene,
    project_outlines,
    simplify_paths,
)
from dbscan_db.units import format_count

# By column: its heading and format, and whether the list shows it.
_NUMBER_COLUMNS = {
    "previous_size": ("Before", "count", True),
    "weight": ("Weight", "number", True),
    "expected": ("Expected", "number", True),
    "relative_risk": ("Relative risk", "number", True),
    "p_value": ("p", "probability", True),
    "observed": ("Compared", "number", False),
    "previous_observed": ("Compared before", "number", False),
    "change_p": ("p of change", "probability", False),
    "merged_into": ("Merged into", "id", False),
}


def build_hotspot_document(
    table: ResultTable,
    title: str | None,
    credit: str,
    names: Mapping[int, str],
    *,
    for_page: bool,
    period: str | date | None = None,
    read_points: Callable[[date | None], FloatArray] | None = None,
) -> tuple[Document, dict[str, int]]:
    """Return the document of the hot spots in `table`, and the counts of its drawn rows and hot spots.

    `period` defaults to the last. A page opens at it. Any other document has only that period, in front of the
    source rows that `read_points` returns for its first day. Raise InputError if there are no hot spots.
    """
    options, names = table.attrs["options"], {**table.attrs["names"], **names}
    if not len(table):
        raise InputError(
            f"{table.attrs['name']} has no hot spot to put on a map; try a larger `eps` or a lower `min_points`."
        )
    first_day = _resolve_period(table, period)
    columns = select_drawn_rows(table, all_periods=for_page, first_day=first_day)
    ids, coordinates = columns["hotspot_id"].tolist(), get_coordinates(table)
    scene = build_hotspot_scene(columns, coordinates)
    significant = (columns["p_value"] <= SIGNIFICANCE_LEVEL) & (columns["size"] > 0)

    groups = [formatting.build_text_column(name, columns[name]) for name in table.attrs["groups"]]
    details = (
        [formatting.build_text_column("Name", [names.get(id_, "") for id_ in ids], blank="")] if names else []
    )
    details += [*groups, formatting.build_text_column("Status", columns["status"])]
    details += [
        ReportColumn(heading, columns[name], kind, listed=listed)
        for name, (heading, kind, listed) in _NUMBER_COLUMNS.items()
        if name in columns and name not in table.attrs["groups"]
    ]
    if coordinates.meters or coordinates.surface.spheroid:
        areas = coordinates.surface.compute_areas(columns["outline"])
        # With a test, the list needs the width for its results.
        details.append(
            formatting.build_area_column(areas, coordinates.meters or 1)._replace(
                listed="simulations" not in options
            )
        )

    day_numbers, row_steps = np.unique(columns["period"].view(np.int64), return_inverse=True)
    days = day_numbers.view("datetime64[D]").tolist()
    labels = [format_period(day, options["period"]) if day else "" for day in days]
    members = np.split(np.argsort(row_steps), np.cumsum(np.bincount(row_steps))[:-1])
    statuses, null_hypothesis = set(columns["status"]), options.get("null_hypothesis")
    document = Document(
        title=title
        or f"Hot spots in {table.attrs['source']}" + (f", {labels[0]}" if first_day and not for_page else ""),
        credit=credit,
        scene=scene,
        steps=[
            _build_step(
                options,
                label,
                statuses,
                columns["size"][indices],
                Counter(columns["status"][indices]),
                int(significant[indices].sum()),
            )
            for label, indices in zip(labels, members, strict=True)
        ],
        sliders=[Slider("period", labels, days.index(first_day), "period", list(map(str, days)))]
        if first_day
        else [],
        row_steps=row_steps[scene.drawn],
        details=[column for column in details if not np.isnan(column.values).all()],
        significant=significant if "simulations" in options else None,
        noun="Hot spot",
        palette=list(STATUS_COLORS.values()),
        groups=[column._replace(values=column.values[scene.drawn]) for column in groups],
        parameters={"source": table.attrs["name"]}
        | formatting.format_options(options, [name for name in options if name != "null_hypothesis"]),
        notes=[f"The null hypothesis of p: {null_hypothesis}"] if null_hypothesis else [],
    )
    if not for_page:
        is_new = (columns["status"] == "new") & bool(first_day)
        featured = [*np.flatnonzero(significant).tolist(), *np.flatnonzero(is_new & ~significant).tolist()]
        document.featured = {k: _describe_hot_spot(columns, table.attrs["groups"], k) for k in featured}
    if not for_page and read_points:
        try:
            _add_background(document, read_points(first_day))
        except InputError as error:
            document.notes.append(f"The rows behind the outlines are not drawn. {error}")
    return document, {"rows": len(ids), "clusters": len(set(ids)), "core": 0, "border": 0, "noise": 0}


def _resolve_period(table: ResultTable, period: str | date | None) -> date | None:
    """Return the first day of `period`, or else of the last period. Return None if `table` has no periods."""
    first_days = [day for day in np.unique(np.asarray(table.columns["period"])).tolist() if day]
    if period is None:
        return first_days[-1] if first_days else None
    if not first_days:
        raise InputError(
            f"The hot spots in {table.attrs['name']} have no periods; leave out `period` {period}."
        )
    return find_period(period, first_days, table.attrs["options"]["period"])


def _describe_hot_spot(columns: Mapping[str, Any], groups: list[str], index: int) -> str:
    """Return the groups, status and figures of the row `index` of `columns`."""
    phrases = [
        *(str(columns[name][index]) for name in groups),
        columns["status"][index],
        format_count(int(columns["size"][index]), "row"),
    ]
    for name, template in (
        ("expected", "{} expected"),
        ("relative_risk", "relative risk {}"),
        ("p_value", "p = {}"),
    ):
        if name in columns and name not in groups and np.isfinite(columns[name][index]):
            phrases.append(template.format(formatting.format_number(columns[name][index])))
    return ", ".join(phrases)


def _add_background(document: Document, xy: FloatArray) -> None:
    """Set the background of `document` to the points `xy`, and extend its view to those near the hot spots."""
    scene = document.scene
    document.background = points = scene.plane(xy[:: len(xy) // MAX_DRAWN_ROWS + 1])
    if len(points) < len(xy):
        document.notes.append(f"The map shows {len(points):,} of the {len(xy):,} rows.")
    low, high = scene.view[:2], scene.view[2:]
    max_distance = (high - low).max() / 2
    is_near = ((points > low - max_distance) & (points < high + max_distance)).all(axis=1)
    margin = 0.03 * max_distance
    corners = np.r_[points[is_near] - margin, points[is_near] + margin, [low, high]]
    document.scene = scene._replace(view=np.concatenate(compute_extent(corners)))


def select_drawn_rows(
    table: ResultTable, *, all_periods: bool, first_day: date | None = None
) -> dict[str, Any]:
    """Return the columns and geometries of `all_periods` or of one, with the largest hot spot first.

    The period begins on `first_day`, or else is the last.
    NULL numbers become NaN. Raise InputError for more than `MAX_DRAWN_ROWS` rows.
    """
    columns: dict[str, Any] = {**table.columns, **table.geometries}
    days = columns["period"].view(np.int64)
    order = np.lexsort((days, columns["hotspot_id"], -columns["size"]))
    if len(order) and not all_periods:
        order = order[
            days[order] == (np.datetime64(first_day, "D").astype(np.int64) if first_day else days.max())
        ]
    if len(order) > MAX_DRAWN_ROWS:
        raise InputError(
            f"A map takes up to {MAX_DRAWN_ROWS:,} rows of hot spots, and {table.attrs['name']} has {len(order):,}; "
            "use a longer `period`."
        )
    return {name: np.ma.filled(values[order], np.nan) for name, values in columns.items()}


def get_coordinates(table: ResultTable) -> Coordinates:
    """Return the coordinate system of the outlines in `table`."""
    return Coordinates.from_crs(table.crs, table.crs.kind == "lonlat") if table.crs else Coordinates()


def build_hotspot_scene(
    columns: Mapping[str, Any], coordinates: Coordinates, plane: Plane | None = None
) -> Scene:
    """Build a scene in which each row of `columns` is a cluster, with a point inside its outline as its only row.

    `plane` defaults to one that fits.
    """
    outlines = columns["outline"]
    plane = plane or Plane.fit(shapely.get_coordinates(outlines), coordinates)[0]
    anchors = Paths.from_points(shapely.get_coordinates(shapely.point_on_surface(outlines)))
    labeling = Labeling(np.arange(len(outlines)) + 1, np.full(len(outlines), CORE, np.int8))
    scene = build_scene(anchors, [labeling], coordinates, outlined=False, plane=plane)
    paths, (layer,) = project_outlines(outlines, plane), scene.layers
    color_indices = {name: index for index, name in enumerate(STATUS_COLORS)}
    low, high = paths.compute_boxes()
    in_view = ((high >= scene.view[:2]) & (low <= scene.view[2:])).all(axis=1)
    corner, opposite = compute_extent(np.r_[low[in_view], high[in_view]])
    margin = 0.05 * (opposite - corner).max()
    layer = layer._replace(
        ids=columns["hotspot_id"],
        sizes=columns["size"],
        cores=np.empty(0, np.int64),
        colors=np.array([color_indices.get(name, color_indices["gone"]) for name in columns["status"]]),
        outlines=simplify_paths(paths, paths.anchors) if len(paths.xy) > MAX_VERTICES else paths,
        role=np.full_like(layer.role, NO_ROLE),
        spacing=float(np.median(high - low)) / 4,
    )
    return scene._replace(layers=[layer], view=np.r_[corner - margin, opposite + margin], notes=[])


def _build_step(
    options: Mapping[str, Any],
    period: str,
    statuses: set[str],
    sizes: FloatArray,
    status_counts: Counter[str],
    significant_count: int,
) -> Step:
    """Build the step of one `period` from the recorded `options` and its hot spots. The legend lists `statuses`."""
    present_count = np.count_nonzero(sizes)
    statistics = {
        "hot spot" + ("s" if present_count != 1 else ""): present_count,
        "rows in them": int(sizes.sum()),
    }
    if "simulations" in options:
        statistics[f"with p ≤ {SIGNIFICANCE_LEVEL}"] = significant_count
    request = Request.from_options(
        **{name: options.get(name) for name in ("min_points", "group_by", "weight", "min_weight")}
    )
    rule = formatting.describe_core_rule(request, options.get("eps"), request.min_points)
    return Step(
        (f"{period[:1].upper()}{period[1:]}. " if period else "") + rule,
        {name: f"{count:,}" for name, count in statistics.items()},
        [(name, status_counts[name], color) for name, color in STATUS_COLORS.items() if name in statuses],
    )
