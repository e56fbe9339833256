"""Atomic writing of a layer to a file, in the format that its suffix selects."""

import re
import sqlite3
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dbscan_db.errors import InputError
from dbscan_db.formats import styles, wkb_arrays
from dbscan_db.formats.delimited import write_delimited
from dbscan_db.formats.gdal import write_gdal
from dbscan_db.formats.geojson import write_geojson
from dbscan_db.formats.layer import Layer, make_unique_names
from dbscan_db.formats.parquet import write_parquet
from dbscan_db.formats.target import write_atomically
from dbscan_db.progress import log

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz"), "text"),
    ".gpkg": "GeoPackage",
    **dict.fromkeys((".geojson", ".json"), "GeoJSON"),
    ".fgb": "FlatGeobuf",
    **dict.fromkeys((".shp", ".shp.zip", ".zip"), "Shapefile"),
    **dict.fromkeys((".parquet", ".geoparquet"), "Parquet"),
}


def get_format_suffix(path: Path) -> str:
    """Return the key of `FORMATS` that `path` ends with. Raise InputError if there is none."""
    for suffix in FORMATS:
        if path.suffix and path.name.lower().endswith(suffix):
            return suffix
    raise InputError(f"The name {path.name} does not give a format; end it with one of {' '.join(FORMATS)}.")


def get_layer_name(path: Path) -> str:
    """Return the file name of `path` without its format suffix."""
    return path.name[: -len(get_format_suffix(path))] or "layer"


@contextmanager
def translate_arrow_errors(path: Path) -> Iterator[None]:
    """Convert an Arrow error into an InputError that says the format of `path` cannot hold the rows."""
    try:
        yield
    except pa.ArrowException as error:
        # Arrow counts rows within a block, not within the table.
        cause = re.sub(r"Row #\d+: ", "", str(error).partition("\n")[0].rstrip("."))
        raise InputError(
            f"A {get_format_suffix(path)} file cannot hold these rows ({cause}); write .csv."
        ) from None


def write_layer(
    layer: Layer,
    path: Path,
    overwrite: bool = False,
    label_columns: Sequence[str] = (),
    extra_layers: Mapping[str, Layer] = {},
) -> None:
    """Write `layer` to `path`, which appears only once it is complete.

    `label_columns` are those that a clustering added. A GeoPackage is styled by the first of them, and is the
    only format that stores `extra_layers`.
    """
    suffix, name = get_format_suffix(path), get_layer_name(path)
    file_format = FORMATS[suffix]
    if layer.geometry is None and file_format not in ("text", "GeoPackage", "Parquet"):
        raise InputError("These rows have no geometry; write them as .csv, .gpkg or .parquet.")
    with translate_arrow_errors(path), write_atomically(path, overwrite) as draft:
        if file_format == "GeoPackage":
            names = make_unique_names(
                map(_escape_layer_name, [name, *extra_layers]), ["layer_styles"], max_bytes=255
            )
            _check_other_layers(path, names)
            return _write_geopackage(
                dict(zip(names, [layer, *extra_layers.values()], strict=True)), draft, label_columns
            )
        layer = layer.move_ids_to_table()
        if file_format == "text":
            write_delimited(layer, draft, suffix)
        elif file_format == "GeoJSON":
            write_geojson(layer, draft, name)
        elif file_format == "Parquet":
            write_parquet(layer, draft)
        elif file_format == "FlatGeobuf":
            # An index would reorder the rows, and cannot hold a NULL geometry.
            write_gdal(file_format, layer, draft, name, SPATIAL_INDEX="NO")
        elif suffix == ".shp":
            _write_shapefile(layer, draft, name, label_columns)
        else:
            _write_shapefile(layer, draft.with_name("part.shp"), name, label_columns)
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
                for part in sorted(draft.parent.glob("part.*")):
                    archive.write(part, name + part.suffix)


def _escape_layer_name(name: str) -> str:
    """Prefix a name that GDAL, GeoPackage or SQLite reserves, or that starts with punctuation."""
    return f"layer_{name}" if re.match(r"(?i)\s*(gpkg|sqlite_|[^\w\s])", name) else name


def _check_other_layers(path: Path, new_names: Sequence[str]) -> None:
    """Raise if replacing the GeoPackage at `path` would delete one of several layers that no run wrote."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            old_names = {name for (name,) in database.execute("SELECT table_name FROM gpkg_contents")}
            styled_names = set()
            if "layer_styles" in old_names:
                query = "SELECT f_table_name FROM layer_styles WHERE styleName = 'clusters'"
                styled_names = {name for (name,) in database.execute(query)}
    except sqlite3.DatabaseError:  # no such file, or not a GeoPackage
        return
    old_names.discard("layer_styles")
    if len(old_names) > 1 and (other_names := old_names - styled_names - set(new_names)):
        raise InputError(
            f"Replacing {path} would delete its other layers ({', '.join(sorted(other_names))}); "
            "choose another name, or delete the file first."
        )


def _write_geopackage(layers: dict[str, Layer], path: Path, label_columns: Sequence[str]) -> None:
    """Write `layers`, keyed by name, and their QGIS styles to a new GeoPackage."""
    style_rows, main_name = [], next(iter(layers))
    for name, layer in layers.items():
        # Features are stored in the order of their ids, so only increasing ids can be kept as feature ids.
        has_increasing_ids = (
            layer.ids is not None and (np.diff(layer.ids[0].to_numpy(), prepend=-1) > 0).all()
        )
        if (
            has_increasing_ids
        ):  # GDAL writes to this column's memory, which may be a file that is mapped read-only
            layer = replace(layer, ids=layer.ids.take(np.arange(len(layer))))  # type: ignore[union-attr]
        layer = layer.move_ids_to_table()
        names = layer.table.column_names
        key = names[0] if has_increasing_ids else make_unique_names(["fid"], names)[0]
        geometry = make_unique_names(["geom"], names)[0]
        write_gdal(
            "GPKG",
            layer,
            path,
            name,
            None if name == main_name else main_name,
            FID=key,
            GEOMETRY_NAME=geometry,
        )
        column = next(iter(names if layer.is_summary or _is_hot_spots(layer) else label_columns), None)
        if column and layer.geometry is not None and (qml := _build_layer_style(layer, column)):
            style_rows.append(styles.build_style_row(name, geometry, qml))
    if style_rows:
        write_gdal("GPKG", Layer(pa.Table.from_pylist(style_rows)), path, "layer_styles", main_name, FID="id")


def _is_hot_spots(layer: Layer) -> bool:
    return {"hotspot_id", "previous_size", "status"} <= set(layer.table.column_names)


def _get_symbol_type(geometry_type: str) -> str:
    if "Point" in geometry_type:
        return "marker"
    return "fill" if re.search("Polygon|Surface", geometry_type) else "line"


def _build_layer_style(layer: Layer, column: str) -> str | None:
    """Return QML that colors `layer` by `column`.

    Return None for a mix of points, lines and polygons, which QGIS opens as separate layers.
    """
    names = {geometry_type.name for geometry_type in wkb_arrays.get_geometry_types(layer.geometry)}
    symbols = set(map(_get_symbol_type, names))
    if len(symbols) != 1:
        return None
    if _is_hot_spots(layer):
        return styles.build_hotspot_qml(symbols.pop(), layer.name_column)
    return styles.build_qml(symbols.pop(), column, summary=layer.is_summary, name_column=layer.name_column)


def _write_shapefile(layer: Layer, path: Path, name: str, label_columns: Sequence[str]) -> None:
    """Write `layer` as a Shapefile, with a warning for each truncated name and for lost decimals."""
    # When truncated names conflict, label columns have priority, then names that were not truncated.
    ranked = sorted(
        layer.table.column_names,
        key=lambda old_name: (old_name not in label_columns, len(old_name.encode()) > 10),
    )
    # GDAL would truncate inside a multibyte character.
    short_names = dict(zip(ranked, make_unique_names(ranked, max_bytes=10), strict=True))
    names = [short_names[old_name] for old_name in layer.table.column_names]
    for old_name, new_name, values in zip(layer.table.column_names, names, layer.table.columns, strict=True):
        if old_name != new_name:
            log.warning(f"A Shapefile's names have 10 bytes, so {old_name} is written as {new_name}.")
        if pa.types.is_floating(values.type):
            magnitudes = np.abs(values.to_numpy())
            if len(tiny_values := magnitudes[(magnitudes > 0) & (magnitudes < 1e-8)]):
                log.warning(
                    f"A Shapefile keeps 15 decimals, so values of {old_name} such as {tiny_values.min()} lose digits."
                )
    write_gdal("ESRI Shapefile", replace(layer, table=layer.table.rename_columns(names)), path, name)
