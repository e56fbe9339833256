"""Copying of the command's output into an existing GeoPackage, preserving the file's other layers."""

from __future__ import annotations

import os
from typing import Any

from osgeo import gdal, ogr
from qgis.core import QgsProcessingException

_SQLITE_HEADER = b"SQLite format 3\0"
_STYLE_TABLE = "layer_styles"


def is_geopackage(path: str) -> bool:
    """Return whether `path` is an existing GeoPackage. An empty placeholder file is not one."""
    if not (path.lower().endswith(".gpkg") and os.path.isfile(path)):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    except OSError as error:
        raise _make_write_error(path, error.strerror) from None


def copy_layers(source_path: str, target_path: str) -> str:
    """Copy all layers and styles in one transaction, replacing the layers that have the same names.

    Return the data source URI of the first copied layer.
    """
    source = target = None
    try:
        source = _check_result(gdal.OpenEx(source_path, gdal.OF_VECTOR))
        target = _check_result(gdal.OpenEx(target_path, gdal.OF_VECTOR | gdal.OF_UPDATE))
        _check_status(target.StartTransaction())
        try:
            for layer in map(source.GetLayer, range(source.GetLayerCount())):
                if layer.GetName() == _STYLE_TABLE and target.GetLayerByName(_STYLE_TABLE) is not None:
                    _replace_styles(layer, target.GetLayerByName(_STYLE_TABLE))
                else:
                    _replace_layer(source, layer.GetName(), target)
            _check_status(target.CommitTransaction())
        except RuntimeError:
            target.RollbackTransaction()
            raise
        layer_name = source.GetLayer(0).GetName()
        target = None  # GDAL flushes and closes a dataset when its last reference is dropped
        target = _check_result(ogr.Open(target_path))
        is_first = target.GetLayer(0).GetName() == layer_name
    except RuntimeError as error:
        raise _make_write_error(target_path, str(error)) from None
    finally:
        source = target = None
    return target_path if is_first else f"{target_path}|layername={layer_name}"


def _replace_layer(source: Any, layer_name: str, target: Any) -> None:
    # "-gt 0" starts no transaction of its own, since a GeoPackage cannot nest them.
    options = gdal.VectorTranslateOptions(
        ["-gt", "0", "-preserve_fid"], accessMode="overwrite", layers=[layer_name]
    )
    _check_status(not gdal.VectorTranslate(target, source, options=options))


def _replace_styles(source_styles: Any, target_styles: Any) -> None:
    """Replace each style that has the same layer and style name, and keep all others."""
    for style in source_styles:
        for existing in list(target_styles):
            if all(existing[field] == style[field] for field in ("f_table_name", "styleName")):
                _check_status(target_styles.DeleteFeature(existing.GetFID()))
        row = ogr.Feature(target_styles.GetLayerDefn())
        _check_status(row.SetFrom(style))
        _check_status(target_styles.CreateFeature(row))


def _check_result(result: Any) -> Any:
    """Raise for None. GDAL raises by itself only if UseExceptions is on, a setting that all of QGIS shares."""
    _check_status(result is None)
    return result


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(gdal.GetLastErrorMsg())


def _make_write_error(path: str, cause: str | None) -> QgsProcessingException:
    return QgsProcessingException(
        f"The GeoPackage {path} cannot be updated ({cause}); close other programs that write to it, "
        "or choose another file."
    )
