"""QGIS styles for labels: a color computed from each cluster id, drawn above gray noise.

This uses only Python 3.9's standard library, so that the QGIS plugin can import it.
"""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any
from xml.sax.saxutils import quoteattr

STATUS_COLORS = {
    "new": "#d62f36",
    "returned": "#e457b0",
    "growing": "#f07f13",
    "stable": "#8551c9",
    "shrinking": "#2166c0",
    "merged": "#0b6b6b",
    "gone": "#8a939f",
}
"""The color of each status of a hot spot."""
_NOISE_COLOR = "180,180,180,255"
# Steps of the golden angle give consecutive ids distant hues.
_COLOR_EXPRESSION = (
    "color_hsv((abs({0}) * 137.508 + 75) % 360, 85 - abs({0}) % 2 * 20, 88 - abs({0}) % 3 * 12)"
)
_SYMBOL_LAYERS = {"marker": "SimpleMarker", "line": "SimpleLine", "fill": "SimpleFill"}
_QML_TEMPLATE = """<!DOCTYPE qgis PUBLIC 'http://mrcc.com/qgis.dtd' 'SYSTEM'>
<qgis version="3.22.0" styleCategories="{categories}" labelsEnabled="{has_labels:d}">
<renderer-v2 type="RuleRenderer" symbollevels="0">
<rules key="rules">{rules}</rules>
<symbols>{symbols}</symbols>
</renderer-v2>
{labeling}</qgis>
"""
# With isExpression="0", QGIS reads fieldName as a column name and shows its values as plain text.
_LABELING_TEMPLATE = """<labeling type="simple"><settings>
<text-style fieldName={field} isExpression="0" allowHtml="0" fontSize="9" textColor="28,36,48,255" textOpacity="1">
<text-buffer bufferDraw="1" bufferSize="0.8" bufferSizeUnits="MM" bufferColor="255,255,255,255" bufferOpacity="1"/>
</text-style>
<placement placement="0"/>
<rendering drawLabels="1"/>
</settings></labeling>
"""


def build_qml(
    symbol: str, column: str = "cluster_id", *, summary: bool = False, name_column: str | None = None
) -> str:
    """Build the QML style for a layer whose `symbol` is "marker", "line" or "fill", colored by `column`.

    With `summary`, the features are outlines or centers, and there is no rule for noise. The values of
    `name_column` label the features.
    """
    field = '"{}"'.format(column.replace('"', '""'))
    color = _COLOR_EXPRESSION.format(field)
    if symbol == "line":
        options, colors = {"line_color": "33,102,192,255", "line_width": "0.6"}, {"outlineColor": color}
    elif symbol == "fill":
        options = {"color": "33,102,192,255", "outline_width": "0.4" if summary else "0.1"}
        fill = f"set_color_part({color}, 'alpha', 50)" if summary else color
        colors = {"fillColor": fill, "outlineColor": color}
    else:
        options = {"color": "33,102,192,255", "size": "1.6", "outline_style": "no"}
        options |= {"name": "diamond", "size": "3.2", "outline_style": "solid"} if summary else {}
        colors = {"fillColor": color}
    rules = [("Clusters", f"{field} IS NOT NULL", _build_symbol(0, symbol, options, colors))]
    if not summary:
        noise_options = options | dict.fromkeys(("color", "line_color", "outline_color"), _NOISE_COLOR)
        noise_options |= {"size": "1", "line_width": "0.25"}
        rules.append(("Noise", f"{field} IS NULL", _build_symbol(1, symbol, noise_options, {})))
    return _format_qml(rules, name_column)


def build_hotspot_qml(symbol: str, name_column: str | None = None) -> str:
    """Build the QML style for outlines ("fill") or centers ("marker") of hot spots, with a rule for each status."""
    rules = []
    for index, (status, color) in enumerate(STATUS_COLORS.items()):
        rgb = ",".join(map(str, bytes.fromhex(color[1:])))
        if symbol == "fill":
            options = {"color": f"{rgb},50", "outline_color": f"{rgb},255", "outline_width": "0.4"}
        else:
            options = {"color": f"{rgb},255", "name": "diamond", "size": "3.2"}
        rules.append((status, f"\"status\" = '{status}'", _build_symbol(index, symbol, options, {})))
    return _format_qml(rules, name_column)


def _format_qml(rules: list[tuple[str, str, str]], name_column: str | None) -> str:
    """Format a style from `rules`, each a legend label, a filter and a <symbol> element."""
    return _QML_TEMPLATE.format(
        categories="Symbology|Labeling" if name_column else "Symbology",
        has_labels=bool(name_column),
        labeling=_LABELING_TEMPLATE.format(field=quoteattr(name_column)) if name_column else "",
        rules="".join(
            f'<rule key="{label}" label="{label}" symbol="{index}" filter={quoteattr(condition)}/>'
            for index, (label, condition, _) in enumerate(rules)
        ),
        symbols="".join(symbol_xml for *_, symbol_xml in rules),
    )


def _build_symbol(index: int, symbol: str, options: dict[str, str], colors: dict[str, str]) -> str:
    """Build a <symbol> element with fixed `options` and the data-defined `colors`."""
    properties = {
        name: {"active": "true", "type": "3", "expression": expression} for name, expression in colors.items()
    }
    # A later pass is drawn on top.
    return (
        f'<symbol name="{index}" type="{symbol}" alpha="1">'
        f'<layer class="{_SYMBOL_LAYERS[symbol]}" enabled="1" pass="{int(not index)}">{_build_option("", options)}'
        f"<data_defined_properties>{_build_option('', {'type': 'collection', 'properties': properties})}"
        "</data_defined_properties></layer></symbol>"
    )


def _build_option(name: str, value: str | dict[str, Any]) -> str:
    """Build an <Option> element, recursively for a dictionary."""
    if isinstance(value, str):
        return f'<Option name="{name}" type="QString" value={quoteattr(value)}/>'
    return f'<Option name="{name}" type="Map">{"".join(map(_build_option, value, value.values()))}</Option>'


def build_style_row(layer: str, geometry: str, style: str) -> dict[str, Any]:
    """Build a row for the table layer_styles, where QGIS looks up a layer's default style."""
    return {
        "f_table_catalog": "",
        "f_table_schema": "",
        "f_table_name": layer,
        "f_geometry_column": geometry,
        "styleName": "clusters",
        "styleQML": style,
        "styleSLD": "",
        "useAsDefault": True,
        "description": "Colored by cluster",
        "owner": "",
        "ui": "",
        "update_time": datetime.now(timezone.utc),
    }
