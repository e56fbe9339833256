"""Labels and result tables as the layers of a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
lazy import shapely

from dbscan_db.engine.crs import LONLAT
from dbscan_db.engine.ids import ROLES, Labels
from dbscan_db.engine.result_table import ResultTable, SourceColumn
from dbscan_db.errors import require_extra
from dbscan_db.sources.base import Source

with require_extra("files"):
    import pyarrow as pa

    from dbscan_db.formats import wkb_arrays
    from dbscan_db.formats.layer import Layer, make_unique_names
    from dbscan_db.formats.target import check_output_paths
    from dbscan_db.formats.write import FORMATS, get_format_suffix, get_layer_name, write_layer


def check_path(path: Path, overwrite: bool) -> str:
    """Return the format of the output `path`. Raise InputError if it has none, or may not be replaced."""
    file_format = FORMATS[get_format_suffix(path)]
    check_output_paths([path], overwrite)
    return file_format


def add_layer_labels(
    layer: Layer, labels: Labels, names: Sequence[str], renames: Mapping[str, str], attrs: dict[str, Any]
) -> Layer:
    """Return `layer` with `renames` applied, and with the labels, roles and measures as `names`."""
    columns = [
        pa.array(labels.cluster, mask=labels.cluster == 0),
        pa.array(ROLES).take(labels.role - 1),
        *(pa.array(values, mask=np.isnan(values)) for values in labels.measures.T),
    ]
    fields = [field.with_name(renames.get(field.name, field.name)) for field in layer.table.schema]
    fields += [pa.field(name, values.type) for name, values in zip(names, columns, strict=True)]
    table = pa.table([*layer.table.columns, *columns], schema=pa.schema(fields))
    return replace(layer, table=table, attrs=attrs)


def write_layers(
    source: Source,
    content: Layer | ResultTable,
    path: Path,
    overwrite: bool,
    label_columns: Sequence[str] = (),
    extra_tables: Mapping[str, ResultTable] = {},
) -> None:
    """Write `content` as the main layer of `path`, and `extra_tables` as further layers of a GeoPackage."""
    file_format = FORMATS[get_format_suffix(path)]
    layers: dict[str, Layer] = {}
    for name, table in extra_tables.items():
        layers |= _build_layers(source, table, name, file_format)
    if isinstance(content, ResultTable):
        name = get_layer_name(path)
        label_columns = content.key[:1] if content.kind == "summary" else ()
        layers |= _build_layers(source, content, name, file_format)
        content = layers.pop(name)
    write_layer(content, path, overwrite, label_columns, layers)


def _build_layers(source: Source, table: ResultTable, name: str, file_format: str) -> dict[str, Layer]:
    """Return the layers of `table` by name, with the outlines in the layer `name`.

    The centers are a second layer in a GeoPackage. Other formats hold one layer, so there they are two columns.
    """
    columns = {column: _to_arrow(source, values, file_format) for column, values in table.columns.items()}
    layer = Layer(pa.table(columns), is_summary=table.kind == "summary", attrs=table.build_attrs())
    if not table.crs:
        return {name: layer}
    crs, centers = table.crs, table.geometries["center"]
    layer = replace(
        layer,
        geometry=wkb_arrays.from_shapely(table.geometries["outline"]),
        crs=4326 if crs.definition == LONLAT.definition else crs.definition or 0,
        geometry_name="geometry" if layer.is_summary else "outline",
    )
    if file_format == "GeoPackage":
        center_name = f"{name}_centers" if layer.is_summary or name == "centers" else "centers"
        return {name: layer, center_name: replace(layer, geometry=wkb_arrays.from_shapely(centers))}
    axes = shapely.get_x(centers), shapely.get_y(centers)
    if file_format == "GeoJSON" and crs.definition:  # whose geometries are always in lon/lat
        axes = crs.transform_to(LONLAT, *axes)
    columns |= zip(make_unique_names(["center_x", "center_y"], columns), axes, strict=True)
    return {name: replace(layer, table=pa.table(columns))}


def _to_arrow(source: Source, values: np.ndarray | SourceColumn, file_format: str) -> Any:
    """Convert a column of a `ResultTable` to an Arrow array."""
    if isinstance(values, SourceColumn):
        return source.read_layer(file_format, [values.name], values.ids).table[0]
    if values.dtype.kind == "m":
        return pa.array(map(_format_interval, values.tolist()), pa.string())
    return pa.array(values)


def _format_interval(duration: timedelta) -> str:
    """Format `duration` as PostgreSQL formats an interval, since few file formats have that type."""
    days, time_of_day = duration.days, (datetime.min + duration).time()
    parts = [f"{days} day{'s' if days > 1 else ''}"] if days else []
    if duration % timedelta(days=1) or not days:
        parts.append(str(time_of_day).rstrip("0") if time_of_day.microsecond else str(time_of_day))
    return " ".join(parts)
