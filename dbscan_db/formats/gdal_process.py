"""The subprocess that reads layers with GDAL and writes each to stdout as an Arrow stream. See gdal.py."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import pyogrio

from dbscan_db.errors import InputError
from dbscan_db.formats import block_imports
from dbscan_db.formats.layer import GDAL_ATTRS_KEY, MAIN_LAYER_KEY, choose_layer

# The drivers that read only the file and its sidecar files.
_ALLOWED_DRIVERS = {
    "AVCBin", "AVCE00", "DGN", "DXF", "ESRI Shapefile", "ESRIJSON", "FlatGeobuf", "GML", "GPKG", "GPX", "GeoJSON",
    "GeoRSS", "Idrisi", "JML", "JSONFG", "KML", "LIBKML", "LVBAG", "MBTiles", "MVT", "MapInfo File", "MapML",
    "OGR_GMT", "OSM", "OpenFileGDB", "PMTiles", "S57", "SQLite", "SXF", "Selafin", "TopoJSON", "VDV", "WAsP",
}  # fmt: skip


def stream_layer(file: str, path: str, layer: str | None, encoding: str | None) -> dict[str, Any]:
    """Write `layer` of the dataset at `path` to stdout, and return its description. `file` names it in messages."""
    os.chdir(Path(path).parent)  # GDAL misreads some directories' names
    dataset = f"./{Path(path).name}"
    layers = dict(pyogrio.list_layers(dataset).tolist())
    if not layer and len(layers) > 1 and dataset.lower().endswith(".gpkg"):
        layers = {
            name: type_name
            for name, type_name in layers.items()
            if (pyogrio.read_info(dataset, layer=name)["layer_metadata"] or {}).get(MAIN_LAYER_KEY)
            not in layers
        }
    elif not layer and dataset.lower().endswith(
        ".gpx"
    ):  # these lines only join route_points and track_points
        layers = {name: type_name for name, type_name in layers.items() if name not in ("routes", "tracks")}
    names = [name for name, type_name in layers.items() if type_name or name == layer] or list(layers)
    options = {"WRITE_GFS": "NO"} if dataset.lower().endswith((".gml", ".xml")) else {}

    def has_rows(name: str) -> bool:
        return pyogrio.read_info(dataset, layer=name, force_feature_count=True, **options)["features"] > 0

    layer = choose_layer(file, names, layer, has_rows)
    info = pyogrio.read_info(dataset, layer=layer, encoding=encoding, **options)
    # In a directory or an archive, MapInfo's files have not been searched for references to others.
    is_unchecked = info["driver"] == "MapInfo File" and not dataset.lower().endswith((".tab", ".mif"))
    if info["driver"] not in _ALLOWED_DRIVERS or is_unchecked:
        raise InputError(
            f"{file} is in the format {info['driver']}, which is not read; save it as GeoPackage."
        )
    row_count = 0
    with (
        pyogrio.open_arrow(
            dataset,
            layer=layer,
            encoding=encoding,
            return_fids=True,
            datetime_as_string=True,
            use_pyarrow=True,
            **options,
        ) as (stream_info, batches),
        pa.ipc.new_stream(sys.stdout.buffer, batches.schema) as writer,
    ):
        for batch in batches:
            batch.validate(full=True)
            writer.write_batch(batch)
            row_count += batch.num_rows
    sys.stdout.flush()
    if info["driver"] == "FlatGeobuf" and row_count < info["features"]:
        raise EOFError("it has fewer features than its header says")
    field_types = zip(stream_info["fields"], stream_info["ogr_types"], strict=True)
    return {
        "crs": stream_info["crs"],
        "geometry": stream_info["geometry_type"] and (stream_info["geometry_name"] or "wkb_geometry"),
        "times": [name for name, type_name in field_types if type_name == "OFTDateTime"],
        "has_ids": bool(info["fid_column"]),
        "attrs": (info["layer_metadata"] or {}).get(GDAL_ATTRS_KEY),
    }


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("default", RuntimeWarning)
        block_imports("pandas", "geopandas", "pyproj", "shapely")
        response: dict[str, Any] = {}
        try:
            for request in json.load(sys.stdin):
                response["file"] = request["file"]
                response |= stream_layer(**request)
        except Exception as error:
            response["input_error" if isinstance(error, InputError) else "error"] = str(error)
    response["warnings"] = [
        str(warning.message) for warning in caught_warnings if warning.category is RuntimeWarning
    ][:5]
    Path(sys.argv[1]).write_text(json.dumps(response))
