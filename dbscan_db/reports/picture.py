"""Rendering of a report as a PNG map."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.errors import format_with_flags
from dbscan_db.reports import charts
from dbscan_db.reports.document import Document
from dbscan_db.reports.plane import END, LINE, RING, Paths, Plane, compute_extent
from dbscan_db.reports.scene import NOISE_COLOR, PALETTE, Scene

_DPI = 160
_LONG_SIDE_INCHES = 10.0
_MIN_WIDTH_INCHES = 6.5
_MAX_NAMED_CLUSTERS = 10
_MAX_FEATURED_CLUSTERS = 20
_MAX_SHAPES_PER_PATH = 5_000  # the renderer limits a path's size
_TEXT_COLOR = "#1c2430"
_MUTED_TEXT_COLOR = "#5f6b7a"
_BACKGROUND_COLOR = "#9aa1ab"
_HALO = [patheffects.withStroke(linewidth=2.5, foreground="white")]


def render_picture(document: Document) -> bytes:
    """Return the first step of `document` as a PNG image."""
    scene, step = document.scene, document.steps[0]
    span = scene.view[2:] - scene.view[:2]
    units_per_inch = span.max() / _LONG_SIDE_INCHES
    width, height = np.maximum(span / units_per_inch, [_MIN_WIDTH_INCHES, 3]).tolist()
    statistics = ", ".join(f"{value} {caption}" for caption, value in step.statistics.items())
    header_lines = _wrap_lines(
        [statistics + ("; noise is gray" if document.row_steps is None else ""), step.subtitle], width * 13
    )
    footer_lines = _wrap_lines([*map(format_with_flags, document.notes), document.credit], width * 16)
    name_column = document.name_column
    names = [name_column.names[k] for k in name_column.values] if name_column and name_column.names else None
    featured_lines = _wrap_lines(_format_featured(document, names), width * 13)
    footer_height = 0.75 + 0.16 * len(footer_lines) + 0.17 * len(featured_lines)
    if document.row_steps is not None:
        header_lines += ["", ""]  # space for the legend
    bottom = footer_height + (2.2 if document.reachability else 0)
    figure_size = width + 1.2, bottom + height + 0.75 + 0.19 * len(header_lines)
    figure = Figure(figure_size, _DPI)

    def add_panel(panel_bottom: float, panel_height: float) -> Axes:
        return figure.add_axes(
            (
                0.9 / figure_size[0],
                panel_bottom / figure_size[1],
                width / figure_size[0],
                panel_height / figure_size[1],
            )
        )

    def add_text(y: float, lines: list[str], **style: Any) -> None:
        figure.text(
            0.9 / figure_size[0],
            y / figure_size[1],
            "\n".join(lines),
            parse_math=False,
            linespacing=1.35,
            **style,
        )

    axes, middle = add_panel(bottom, height), (scene.view[:2] + scene.view[2:]) / 2
    half_size = np.array([width, height]) * units_per_inch / 2
    if document.background is not None:
        size = float(np.clip(40 / max(len(document.background), 1) ** (1 / 3), 0.8, 3))
        _draw_dots(axes, document.background, _BACKGROUND_COLOR, size)
    if document.row_steps is None:
        draw_scene(axes, scene, units_per_inch, document.palette)
    else:
        draw_scene(axes, _remove_center_dots(scene, units_per_inch), units_per_inch, document.palette, 0.4)
    if document.significant is not None:
        _mark_significant(axes, scene, np.flatnonzero(document.significant), units_per_inch)
    if document.row_steps is not None:
        _draw_legend(axes, document)
    if document.featured:
        _draw_callouts(axes, document, names, middle - half_size, middle + half_size, units_per_inch)
    else:
        draw_cluster_names(axes, scene, names, units_per_inch)
    _draw_frame(axes, scene.plane, middle - half_size, middle + half_size)
    if document.reachability:
        charts.draw_reachability(add_panel(footer_height, 1.5), document)
    add_text(figure_size[1] - 0.5, [document.title], size=15, weight="bold", color=_TEXT_COLOR)
    add_text(figure_size[1] - 0.62, header_lines, size=9, color=_MUTED_TEXT_COLOR, va="top")
    add_text(footer_height - 0.45, featured_lines, size=9, color=_TEXT_COLOR, va="top")
    add_text(0.15, footer_lines, size=7.5, color=_MUTED_TEXT_COLOR, va="bottom")
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})  # 6 takes twice as long
    return file.getvalue()


def _wrap_lines(texts: list[str], width: float) -> list[str]:
    return [line for text in texts for line in textwrap.wrap(text, int(width))]


def _remove_center_dots(scene: Scene, units_per_inch: float) -> Scene:
    """Return a scene of hot spots without the dot, which looks like a row, of each one whose outline is visible."""
    (layer,) = scene.layers
    low, high = layer.outlines.compute_boxes()
    selected_rows = np.flatnonzero(((high - low).min(axis=1) < 0.06 * units_per_inch)[layer.cluster])
    return scene._replace(
        paths=scene.paths.take(selected_rows), layers=[layer._replace(cluster=layer.cluster[selected_rows])]
    )


def _format_featured(document: Document, names: Sequence[str] | None) -> list[str]:
    """Return a line for each featured cluster that the map names, and one that counts the others."""
    lines = [
        f"{_format_label(document, names, k)}: {description}"
        for k, description in list(document.featured.items())[:_MAX_FEATURED_CLUSTERS]
    ]
    omitted_count = len(document.featured) - len(lines)
    return lines + ([f"New or significant, and not named: {omitted_count:,} more."] if omitted_count else [])


def _format_label(document: Document, names: Sequence[str] | None, index: int) -> str:
    """Return the id and the name of the cluster `index`, with a star if it is significant."""
    star = "★ " if document.significant is not None and document.significant[index] else ""
    return f"{star}#{document.scene.layers[0].ids[index]} {names[index] if names else ''}".strip()


def _draw_legend(axes: Axes, document: Document) -> None:
    """Draw the legend of a map of hot spots above `axes`."""
    handles: list[Any] = [
        Patch(color=color, label=f"{count:,} {status}") for status, count, color in document.steps[0].legend
    ]
    if document.significant is not None:
        handles.append(Patch(facecolor="none", edgecolor=_TEXT_COLOR, linewidth=1.4, label="★ significant"))
    if document.background is not None:
        handles.append(Line2D([], [], marker=".", linestyle="", color=_BACKGROUND_COLOR, label="rows"))
    spacing: dict[str, Any] = {
        "borderaxespad": 0.2,
        "columnspacing": 1.2,
        "handlelength": 1,
        "handletextpad": 0.5,
    }
    column_count = int(axes.bbox.width / _DPI / 1.1)
    axes.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=column_count,
        fontsize=8.5,
        frameon=False,
        **spacing,
    )


def _mark_significant(axes: Axes, scene: Scene, indices: IntArray, units_per_inch: float) -> None:
    """Give the clusters `indices` a dark outline, or a ring if they are too small for one."""
    if not len(indices):
        return
    layer = scene.layers[0]
    low, high = layer.outlines.take(indices).compute_boxes()
    is_small = (high - low).max(axis=1) < 0.15 * units_per_inch
    _draw_shapes(axes, layer.outlines.take(indices[~is_small]), _TEXT_COLOR, 0, 1.4)
    centers = (low + high)[is_small] / 2
    axes.plot(*centers.T, "o", markersize=13, markerfacecolor="none", markeredgewidth=1.4, color=_TEXT_COLOR)


def _draw_callouts(
    axes: Axes,
    document: Document,
    names: Sequence[str] | None,
    low: FloatArray,
    high: FloatArray,
    units_per_inch: float,
) -> None:
    """Label the featured clusters, each at the nearest free position between `low` and `high`, with a leader line."""
    layer, indices = document.scene.layers[0], list(document.featured)[:_MAX_FEATURED_CLUSTERS]
    anchors = document.scene.paths.anchors[layer.anchors[indices]]
    boxes = [(anchor, np.full(2, 0.1 * units_per_inch)) for anchor in anchors]  # centers and half sizes
    angles = np.radians([-45, -135, 45, 135, -90, 90, 0, 180])
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    for index, anchor in zip(indices, anchors, strict=True):
        text = textwrap.shorten(_format_label(document, names, index), 40, placeholder="…")
        half_size = np.array([0.042 * len(text) + 0.03, 0.09]) * units_per_inch
        offsets = [
            directions * inches * units_per_inch + directions.round() * half_size
            for inches in (0.2, 0.4, 0.7, 1.1, 1.6)
        ]
        positions = anchor + np.concatenate(offsets)
        penalties = 2 * ((positions - half_size < low) | (positions + half_size > high)).any(axis=1)
        for center, other_half_size in boxes:
            penalties += (np.abs(positions - center) < half_size + other_half_size).all(axis=1)
        boxes.append((positions[penalties.argmin()], half_size))
        style: dict[str, Any] = {"size": 9, "weight": "bold", "color": _TEXT_COLOR, "path_effects": _HALO}
        line = {"arrowstyle": "-", "linewidth": 0.6, "color": _TEXT_COLOR, "shrinkA": 0}
        axes.annotate(
            text,
            tuple(anchor),
            tuple(boxes[-1][0]),
            ha="center",
            va="center",
            arrowprops=line,
            parse_math=False,
            **style,
        )


def draw_scene(
    axes: Axes, scene: Scene, units_per_inch: float, palette: Sequence[str] = PALETTE, fill_alpha: float = 0.1
) -> None:
    """Draw the rows and outlines of the first layer of `scene`. `units_per_inch` is the scale of the plane."""
    layer, units_per_point = scene.layers[0], units_per_inch / 72
    color_indices = np.append(layer.colors, -1)[layer.cluster]
    size = float(np.clip(1.5 * math.sqrt(layer.spacing / units_per_point) + 0.3, 1.2 * scene.min_radius, 4.5))
    for color_index, color in enumerate((NOISE_COLOR, *palette), -1):
        paths = scene.paths.take(np.flatnonzero(color_indices == color_index))
        dots = paths.xy
        if not paths.are_points:
            low, high = paths.compute_boxes()
            is_small = (high - low).max(axis=1) < units_per_point
            _draw_shapes(axes, paths.take(np.flatnonzero(~is_small)), color, 0.6, 0.6)
            _draw_dots(axes, paths.anchors[is_small], color, min(size, 1.2))
            dots = paths.xy[paths.starts & (paths.kind == END)]
        _draw_dots(axes, dots, color, size * (0.8 if color == NOISE_COLOR else 1))
        _draw_shapes(
            axes,
            layer.outlines.take(np.flatnonzero(layer.colors[: len(layer.outlines.sizes)] == color_index)),
            color,
            fill_alpha,
            0.4,
        )


def _draw_dots(axes: Axes, xy: FloatArray, color: str, size: float) -> None:
    axes.plot(*xy.T, "o", markersize=size, markeredgewidth=0, color=color, zorder=2, snap=False)


def _draw_shapes(axes: Axes, paths: Paths, color: str, fill_alpha: float, line_width: float) -> None:
    """Draw the polygons and lines of `paths`, in batches."""
    for start in range(0, len(paths.sizes), _MAX_SHAPES_PER_PATH):
        batch = paths.take(np.arange(start, min(start + _MAX_SHAPES_PER_PATH, len(paths.sizes))))
        codes = np.where(batch.starts, Path.MOVETO, Path.LINETO)
        kinds = np.where(batch.kind == END, np.roll(batch.kind, 1), batch.kind)
        for kind, face in ((RING, (color, fill_alpha)), (LINE, "none")):
            if (is_selected := kinds == kind).any():
                path = Path(batch.xy[is_selected], codes[is_selected])
                # Not add_patch, which walks every segment in Python to find the limits.
                axes.add_artist(
                    PathPatch(path, facecolor=face, edgecolor=color, linewidth=line_width, zorder=2)
                )


def draw_cluster_names(axes: Axes, scene: Scene, names: Sequence[str] | None, units_per_inch: float) -> None:
    """Label the largest clusters with their `names`, or else their ids, skipping labels that would overlap."""
    layer, paths, view = scene.layers[0], scene.paths, scene.view
    label_boxes: list[tuple[FloatArray, FloatArray]] = []
    for k, center in enumerate(paths.anchors[layer.anchors[:_MAX_NAMED_CLUSTERS]]):
        if (center < view[:2]).any() or (center > view[2:]).any():
            continue
        text = names[k] if names and names[k] else f"#{layer.ids[k]}"
        low, high = compute_extent(paths.take(np.flatnonzero(layer.cluster == k)).xy)
        if (
            high - low
        ).max() < 0.5 * units_per_inch:  # the name would hide the cluster, so offset it to a free side
            others = paths.anchors.compress((layer.cluster >= 0) & (layer.cluster != k), axis=0)
            sides = (
                np.array([center[0], y])
                for y in (low[1] - 0.1 * units_per_inch, high[1] + 0.1 * units_per_inch)
            )
            center = next(
                (
                    position
                    for position in sides
                    if (np.hypot(*(others - position).T) > 0.06 * units_per_inch).all()
                ),
                center,
            )
        half_size = np.array([0.035 * len(text) + 0.03, 0.08]) * units_per_inch
        if all(
            (np.abs(center - other) > half_size + other_half_size).any()
            for other, other_half_size in label_boxes
        ):
            label_boxes.append((center, half_size))
            style: dict[str, Any] = {"size": 8, "weight": "bold", "color": _TEXT_COLOR, "path_effects": _HALO}
            axes.text(center[0], center[1], text, ha="center", va="center", parse_math=False, **style)


def _draw_frame(axes: Axes, plane: Plane, low: FloatArray, high: FloatArray) -> None:
    """Set the limits of `axes` to the box from `low` to `high`, and draw the ticks and a scale bar."""
    axes.set(xticks=[], yticks=[])
    if plane.kind != "polar":
        (west, east), (south, north) = plane.unproject([low[0], high[0]], [high[1], low[1]])
        ticks = MaxNLocator(7, steps=[1, 2, 3, 5, 6, 10])
        x, y = np.array(ticks.tick_values(west, east)), np.array(ticks.tick_values(south, north))
        y = y if plane.kind == "flat" else y[np.abs(y) < 85]
        for axis, values, letters in ((axes.xaxis, x, "EW"), (axes.yaxis, y, "NS")):
            k = int(axis is axes.yaxis)
            position = plane.project(values, values, wrap=False)[:, k]
            labels = [
                f"{v:.10g}" if plane.kind == "flat" else _format_degrees(v, letters) for v in values.tolist()
            ]
            axis.set_ticks(position, labels)
            if plane.kind == "flat":
                axis.set_label_text(plane.axes[k], color=_MUTED_TEXT_COLOR, size=9, parse_math=False)
    axes.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]))
    axes.tick_params(colors=_MUTED_TEXT_COLOR, labelsize=7.5, length=2)
    axes.spines[:].set_color("#d5dae1")

    # A web map's scale changes with latitude, so a bar would mislead over a continent or more.
    meters, meters_at_top = plane.compute_scale(high[1]), plane.compute_scale(low[1])
    if meters and meters_at_top and 0.8 < meters / meters_at_top < 1.25:
        width_meters = meters * (high[0] - low[0])
        power = 10 ** math.floor(math.log10(width_meters / 5))
        length = max(step * power for step in (1, 2, 5) if step * power <= width_meters / 5)
        bar_style: dict[str, Any] = {"transform": axes.transAxes, "color": _TEXT_COLOR, "zorder": 5}
        axes.plot(
            [0.03, 0.03 + length / width_meters], [0.03] * 2, linewidth=2, solid_capstyle="butt", **bar_style
        )
        caption = f"{length / 1000:,g} km" if length >= 1000 else f"{length:g} m"
        axes.text(0.03, 0.04, caption, size=8, va="bottom", path_effects=_HALO, **bar_style)


def _format_degrees(value: float, letters: str) -> str:
    """Format a longitude or latitude. `letters` holds the positive and negative hemisphere, as in "EW"."""
    value = round((value + 180) % 360 - 180, 8)
    return f"{abs(value):.10g}°{'' if value in (0, -180) else letters[value < 0]}"
