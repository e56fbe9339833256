"""Rendering of a report as one HTML file that embeds its data, map library and charts."""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from xstatic.pkg import leaflet

from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.errors import format_with_flags
from dbscan_db.reports import charts
from dbscan_db.reports.document import Document, ReportColumn
from dbscan_db.reports.formatting import format_length
from dbscan_db.reports.plane import WORLD_SIZE, Paths, Plane, compute_extent
from dbscan_db.reports.scene import NOISE_COLOR, SceneLayer

_MAX_DATA_CHARACTERS = 14_000_000  # keys are omitted if the data would exceed this
_DAY_MS = 86_400_000
_MINUTE_MS = 60_000


def render_page(document: Document, tiles: str, origin: str) -> bytes:
    """Return the HTML page of `document`. `tiles` is the base map's URL template, and `origin` its origin.

    If the keys are omitted for size, a note is appended to `document.notes`.
    """
    assets, leaflet_files, scene = files(__package__) / "assets", files(leaflet) / "data", document.scene
    script = "\n".join(
        [
            re.sub(r"//# sourceMappingURL=.*", "", (leaflet_files / "leaflet.js").read_text("utf-8")),
            *(
                (assets / f"{name}.js").read_text("utf-8")
                for name in ("data", "filter", "draw", "map", "list", "link", "hotspots", "page")
            ),
        ]
    )
    data = _encode_document(document) | {"tiles": tiles if scene.plane.kind == "mercator" else None}
    keys = None
    if isinstance(document.keys, np.ndarray):
        keys = {"integers": _encode_integers(document.keys)}
    elif document.keys:
        keys = {"texts": _encode_texts(document.keys)}
    if keys and len(json.dumps([data, keys])) < _MAX_DATA_CHARACTERS:
        data["keys"] = keys
    elif document.key:
        document.notes.append(f"To keep the page light, a click does not show a row's {document.key}.")
    graphs = {
        name: base64.b64encode(charts.render_svg(draw, document)).decode()
        for name, draw, values in (
            ("k_distance", charts.draw_k_distance, document.curve),
            ("reachability", charts.draw_reachability, document.reachability),
        )
        if values
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "count": "{:,}".format,
        "distance": format_length,
        "with_flags": format_with_flags,
    }
    return (
        environment.from_string((assets / "page.html").read_text("utf-8"))
        .render(
            vars(document),
            data=data,
            graphs=graphs,
            first_step=document.first_step,
            has_noise=any((layer.cluster < 0).any() for layer in scene.layers),
            has_outlines=len(scene.layers[0].outlines.xy) > 0,
            origin=origin,
            style=(leaflet_files / "leaflet.css").read_text("utf-8")
            + (assets / "page.css").read_text("utf-8"),
            script=script,
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        .encode(errors="replace")
    )


def _encode_document(document: Document) -> dict[str, Any]:
    """Return the JSON data that data.js decodes."""
    scene = document.scene
    return {
        "plane": _encode_plane(scene.plane),
        "view": scene.view.tolist(),
        "minRadius": scene.min_radius if document.row_steps is None else 3,
        "sampled": scene.sampled,
        "palette": document.palette,
        "noise": NOISE_COLOR,
        "fill": 0.1 if document.row_steps is None else 0.45,
        "noun": document.noun,
        "unlabeled": document.unlabeled,
        "key": document.key,
        "rows": _encode_paths(scene.paths),
        "groups": list(map(_encode_column, document.groups)),
        "time": document.time and _encode_time(document.time),
        "sliders": [slider._asdict() for slider in document.sliders],
        "hasNames": document.name_column is not None,
        "significant": None
        if document.significant is None
        else _encode_integers(document.significant.astype(np.int8)),
        "rowSteps": None if document.row_steps is None else _encode_integers(document.row_steps),
        "layers": [_encode_layer(layer, document.list_columns(layer)) for layer in scene.layers],
    }


def _encode_plane(plane: Plane) -> dict[str, Any]:
    """Describe `plane`. `origin` and `scale` convert a flat or polar one to coordinates that its extent does not affect."""
    origin = (-plane.size / 2, plane.size / 2) if plane.kind == "polar" else plane.corner
    return {
        "kind": plane.kind,
        "meters": plane.compute_scale(0),
        "origin": origin,
        "scale": plane.size / WORLD_SIZE,
    }


def _encode_layer(layer: SceneLayer, columns: list[ReportColumn]) -> dict[str, Any]:
    return {
        "ids": _encode_array(layer.ids.astype("<i8")),
        "color": _encode_integers(layer.colors),
        "anchor": _encode_integers(layer.anchors),
        "columns": list(map(_encode_column, columns)),
        "outlines": _encode_paths(layer.outlines),
        "cluster": _encode_integers(layer.cluster),
        "role": _encode_integers(layer.role),
        "spacing": layer.spacing,
    }


def _encode_column(column: ReportColumn) -> dict[str, Any]:
    names = None if column.names is None else _encode_texts(column.names)
    return column._asdict() | {"values": _encode_array(column.values.astype("<f8")), "names": names}


def _encode_time(time: ReportColumn) -> dict[str, Any]:
    """Encode the rows' times for the date filter: in days, or in minutes if they span at most 14 days."""
    by_day = time.kind == "date" or np.ptp(time.values) > 14 * _DAY_MS
    tick, unit = (_DAY_MS, "D") if by_day else (_MINUTE_MS, "m")
    ticks = (time.values // tick).astype(np.int64)
    low, high = int(ticks.min()), int(ticks.max())
    limits = {name: str(np.datetime64(end, unit))[:10] for name, end in (("min", low), ("max", high))}  # type: ignore[call-overload]
    return limits | {
        "hasMinutes": not by_day,
        "start": low * tick,
        "tick": tick,
        "ticks": _encode_integers(ticks - low),
    }


def _encode_paths(paths: Paths) -> dict[str, Any]:
    return _encode_coordinates(paths.xy) | {
        "kind": _encode_integers(paths.kind),
        "first": _encode_integers(paths.first),
    }


def _encode_coordinates(xy: FloatArray) -> dict[str, Any]:
    """Quantize `xy` to integer steps from a corner. The error stays near a meter even for worldwide data."""
    corner = compute_extent(xy)[0] if len(xy) else np.zeros(2)
    step = float((xy - corner).max(initial=0)) / 2 ** (30 if len(xy) < 400_000 else 25) or 1.0
    x, y = np.rint((xy - corner) / step).astype(np.int64).T
    return {"corner": corner.tolist(), "step": step, "x": _encode_integers(x), "y": _encode_integers(y)}


def _encode_integers(values: NDArray[np.integer[Any]]) -> str:
    """Encode integers as zigzag deltas, with the sign in the lowest bit."""
    deltas: Any = np.diff(values.astype(np.int64), prepend=0)
    return _encode_array(((deltas << 1) ^ (deltas >> 63)).astype("<u4"))


def _encode_array(values: NDArray[Any]) -> str:
    """Encode an array with its bytes shuffled by significance, which compresses better."""
    return _compress(values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes())


def _encode_texts(values: Sequence[str]) -> str:
    return _compress(json.dumps(values, separators=(",", ":")).encode())


def _compress(data: bytes) -> str:
    """Return `data` compressed with zlib and encoded as base64."""
    return base64.b64encode(zlib.compress(data, 2)).decode()
