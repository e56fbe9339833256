"""The k-distance graph and the reachability plot. The text form of the graph needs no Matplotlib."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from dbscan_db.analysis.k_distance import KDistanceCurve
from dbscan_db.errors import InputError, require_extra
lazy from dbscan_db.formats.target import check_output_paths, write_atomically
lazy from dbscan_db.reports.document import Document
lazy from dbscan_db.reports.scene import NOISE_COLOR, PALETTE

_MAX_BARS = 1200
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_WIDTH_CHARACTERS, _HEIGHT_LINES = 61, 12
_TICK_INTERVALS = {3: 3, 4: 4, 6: 3, 8: 4}  # lines between ticks, by the line that eps is drawn on
_BARS = " ▁▂▃▄▅▆▇█"
_CURVE_COLOR, _EPS_COLOR = "#1f5a96", "#c8442b"


def draw_k_distance(axes: Axes, document: Document) -> None:
    """Draw the sorted k-distance graph of `document`, with its eps marked."""
    assert document.curve
    draw_graph(axes, document.curve, document.eps)


def draw_reachability(axes: Axes, document: Document) -> None:
    """Draw the OPTICS reachability plot, in which clusters are valleys, from up to `_MAX_BARS` evenly spaced rows."""
    assert document.reachability
    distances, label = np.nan_to_num(document.reachability[0], nan=np.inf), document.reachability[1]
    clusters, count = document.scene.layers[0], len(distances)
    edges = np.linspace(0, count, min(count, _MAX_BARS) + 1).astype(np.int64)
    finite = distances[np.isfinite(distances)]
    max_height = 1.2 * float(np.quantile(finite, 0.98)) if len(finite) else 1
    color_by_id = dict(zip(clusters.ids.tolist(), clusters.colors.tolist(), strict=True))
    bar_colors = np.array(
        [PALETTE[color_by_id[k]] if k in color_by_id else NOISE_COLOR for k in label[edges[:-1]].tolist()]
    )
    for color in np.unique(bar_colors):
        heights = np.where(bar_colors == color, np.minimum(distances[edges[:-1]], max_height), 0)
        axes.stairs(heights, edges, fill=True, color=color, linewidth=0)
    axes.set(
        xlim=(0, count),
        ylim=(0, max_height or 1),
        xlabel="rows, in the order of OPTICS",
        ylabel="reachability",
    )
    axes.spines[["top", "right"]].set_visible(False)


def render_svg(draw: Callable[[Axes, Document], None], document: Document) -> bytes:
    """Return the chart that `draw` makes of `document`, as SVG."""
    figure, file = Figure((4.8, 3)), io.BytesIO()
    axes = figure.subplots()
    draw(axes, document)
    label_length = max(len(label.get_text()) for label in axes.get_yticklabels())
    figure.subplots_adjust(
        0.08 + 0.018 * label_length, 0.15, 0.96, 0.97
    )  # a layout engine would draw it all twice
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def format_caption(curve: KDistanceCurve) -> str:
    """Return the label of the distance axis."""
    return f"Distance that holds {curve.min_points} rows" + (f" ({curve.unit})" if curve.unit else "")


def format_number(value: float) -> str:
    """Format `value` with three significant digits, and no exponent at ordinary magnitudes."""
    return f"{float(f'{value:.3g}'):,.12g}"


def render_text_graph(curve: KDistanceCurve, eps: float, eps_text: str, *, blocks: bool = True) -> str:
    """Render `curve` as a text chart with `eps` marked. `blocks` enables Unicode block characters."""
    bars = _BARS if blocks else " ....####"
    # eps lies on the line between two rows of text, so that exactly the bars above it cross its marker.
    eps_line = min(
        _TICK_INTERVALS, key=lambda row: abs(row - _HEIGHT_LINES * eps / _compute_y_limit(curve, eps))
    )
    step = eps / eps_line
    heights = np.quantile(curve.distances, np.linspace(1, 0, _WIDTH_CHARACTERS), method="nearest") / step
    lines = [format_caption(curve)]
    for row in reversed(range(_HEIGHT_LINES)):
        bar_indices = np.ceil(np.clip(heights - row, 0, 1) * 8).astype(int)
        line = "".join(bars[eighths] for eighths in bar_indices)
        if row == eps_line:
            line = f"{line.replace(' ', '_')} eps {eps_text}"
        tick = format_number(row * step) if row % _TICK_INTERVALS[eps_line] == 0 else ""
        lines.append(f"{tick:>10} |{line}".rstrip())
    ticks = "".join(f"{share}%".ljust((_WIDTH_CHARACTERS - 1) // 4) for share in range(0, 101, 25))
    return "\n".join([*lines, f"{'':>11}+{'-' * _WIDTH_CHARACTERS}", f"{'':>12}{ticks.rstrip()} of rows"])


def draw_graph(axes: Axes, curve: KDistanceCurve, eps: float | None = None) -> None:
    """Draw `curve` on `axes`, and mark `eps`, which is in the curve's unit, unless it is None."""
    distances = curve.distances
    indices = np.unique(np.linspace(0, len(distances) - 1, min(len(distances), 2000)).astype(int))
    percentiles = 100 * (indices + 0.5) / max(len(distances), 1)
    axes.plot(percentiles, distances[indices], color=_CURVE_COLOR, linewidth=2)
    axes.fill_between(percentiles, distances[indices], color=_CURVE_COLOR, alpha=0.08, linewidth=0)
    if eps is not None and len(distances):
        percent_above = 100 * float(np.mean(distances > eps))
        axes.axhline(eps, color=_EPS_COLOR, linewidth=1, linestyle="--")
        axes.plot(percent_above, eps, "o", color=_EPS_COLOR, clip_on=False)
        label = f"eps {eps:,.12g} {curve.unit}".rstrip()
        axes.annotate(label, (100, eps), (-4, 5), textcoords="offset points", ha="right", color=_EPS_COLOR)
    axes.set(xlim=(-1, 100), ylim=(0, _compute_y_limit(curve, eps or 0)), ylabel=format_caption(curve))
    axes.set_xlabel("Rows, from the most isolated to the most crowded")
    axes.xaxis.set_major_formatter("{x:.0f}%")
    axes.yaxis.set_major_formatter("{x:,.12g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def check_image_path(path: Path, overwrite: bool) -> None:
    """Raise an error unless `path` has a supported suffix and is writable, and matplotlib is installed."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"`plot` cannot be {path.name}; end the name with {', '.join(IMAGE_SUFFIXES)}.")
    check_output_paths([path], overwrite)
    with require_extra("plot"):
        import matplotlib  # noqa: F401


def save_graph(path: Path, overwrite: bool, curve: KDistanceCurve, eps: float, title: str) -> None:
    """Write the graph to `path` atomically, in the format of its suffix."""
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    draw_graph(axes, curve, eps)
    axes.set_title(f"k-distance graph of {title}", loc="left", parse_math=False)
    with write_atomically(path, overwrite) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _compute_y_limit(curve: KDistanceCurve, eps: float) -> float:
    """Return the upper limit of the distance axis. Outliers are clipped, since they would flatten the curve."""
    high = float(np.quantile(curve.distances, 0.995)) if len(curve.distances) else 0
    return (float(np.clip(high, 1.25 * eps, 4 * eps)) if eps else high) or 1
