"""`Layer.attrs` in each file format, and the default layer of a GeoPackage."""

from dataclasses import replace

import geopandas
import numpy as np
import pyarrow as pa
import pytest

from dbscan_db import InputError
from dbscan_db.formats.layer import Layer
from dbscan_db.formats.read import read_layer
from dbscan_db.formats.wkb_arrays import build_points
from dbscan_db.formats.write import write_layer
from dbscan_db.options.reading import ReadOptions

ATTRS = {
    "dbscan_db": {"options": {"eps": "5m", "min_points": 2, "key": None}, "attributes": [' <&"Zürich\n']}
}


def create_layer(row_count=2, **fields):
    coordinates = np.arange(row_count, dtype=float)
    table = pa.table({"cluster_id": np.arange(row_count)})
    return Layer(table, build_points([coordinates, coordinates]), 4326, **fields)


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet", ".geojson", ".fgb", ".shp", ".zip"])
def test_attrs_round_trip_and_do_not_survive_an_overwrite(tmp_path, suffix):
    path = tmp_path / f"points{suffix}"
    for attrs in (ATTRS, {}):
        write_layer(create_layer(attrs=attrs), path, overwrite=True)
        assert read_layer(path, ReadOptions()).attrs == attrs
        assert len((geopandas.read_parquet if suffix == ".parquet" else geopandas.read_file)(path)) == 2


def test_parquet_attrs_are_those_of_geopandas(tmp_path):
    write_layer(create_layer(attrs=ATTRS), tmp_path / "a.parquet")
    geopandas.read_parquet(tmp_path / "a.parquet").to_parquet(tmp_path / "b.parquet")
    assert read_layer(tmp_path / "b.parquet", ReadOptions()).attrs == ATTRS


@pytest.mark.parametrize("has_geometry", [True, False])
def test_geopackage_reads_as_its_main_layer_until_another_is_added(tmp_path, has_geometry):
    path, main_layer = tmp_path / "points.gpkg", create_layer(3, attrs=ATTRS)
    extra_layers = {"centers": create_layer(1, is_summary=True), "outlines": create_layer(2, is_summary=True)}
    main_layer = main_layer if has_geometry else replace(main_layer, geometry=None, crs=None)
    write_layer(main_layer, path, label_columns=["cluster_id"], extra_layers=extra_layers)
    layer = read_layer(path, ReadOptions())
    assert (len(layer), layer.attrs) == (3, ATTRS)
    assert len(read_layer(path, ReadOptions(layer="centers"))) == 1
    if has_geometry:
        geopandas.read_file(path, layer="centers").to_file(path, layer="roads")
        with pytest.raises(InputError, match="points, roads; name one with `layer`"):
            read_layer(path, ReadOptions())


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet", ".geojson", ".fgb", ".shp"])
@pytest.mark.parametrize("crs", [0, 4326])
def test_result_keeps_its_crs_or_its_lack_of_one(tmp_path, suffix, crs):
    write_layer(replace(create_layer(attrs=ATTRS), crs=crs), path := tmp_path / f"points{suffix}")
    assert read_layer(path, ReadOptions()).crs == crs
