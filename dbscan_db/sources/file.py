"""The arrays of a layer, which holds a file's rows or those of a query that goes to a file."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import geopandas
lazy import pandas as pd

from dbscan_db.engine.crs import EMPTY_COLUMN_CRS, Crs, resolve_crs
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.errors import InputError, require_extra
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.layer import LONLAT_SRID, Layer, as_text, get_sql_type, make_unique_names
from dbscan_db.formats.read import read_layer
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources.base import ColumnNames
from dbscan_db.sources.columns import TIME_TYPES, Columns
from dbscan_db.sources.geometry import GeometryColumn
lazy from dbscan_db.sources.frame import convert_arrow_table

_TYPES = {
    **dict.fromkeys(("integer", "bigint", "real", "double precision", "numeric"), "number"),
    **dict.fromkeys(("text", "time"), "text"),
    **{name: name for name in TIME_TYPES},
}


def read_file(path: Path, reading: ReadOptions) -> LayerColumns:
    """Read the file `path`."""
    columns = LayerColumns(read_layer(path, reading), path.name, reading)
    columns.location = str(path)
    return columns


class LayerColumns(Columns):
    """The columns of a layer, its feature ids included."""

    kind = "file"

    def __init__(self, layer: Layer, name: str, reading: ReadOptions) -> None:
        super().__init__(name, reading, layer.attrs)
        self.layer, self._table = layer, layer.move_ids_to_table().table

    def __len__(self) -> int:
        return len(self.layer)

    @property
    def column_names(self) -> list[str]:
        """The names of the attributes."""
        return self._table.column_names

    def resolve_name(self, option: str, name: str) -> str:
        """Resolve `name`. Of the columns a and A, the second was read as A_2, so A is ambiguous."""
        resolved = super().resolve_name(option, name)
        if resolved != name and f"{name}_2" in self.column_names:
            raise InputError(f"Two columns can be meant by {name}; give {resolved} or {name}_2.")
        return resolved

    def read_geometry(self, name: str | None) -> GeometryColumn:
        """Return the layer's only geometry. `name` is ignored, since the column was selected on reading."""
        wkb, geography = self.layer.geometry, self.layer.spherical
        if wkb is None:
            raise InputError(
                f"{self.name} has no geometry; name its columns with `x` and `y`, or give `features`."
            )
        crs = EMPTY_COLUMN_CRS if not self.layer.crs and wkb.null_count == len(wkb) else self._crs
        if (coordinates := wkb_arrays.decode_points(wkb)) is not None:
            return GeometryColumn(crs, [*np.ascontiguousarray(coordinates.T)], geography=geography)
        return GeometryColumn.from_shapely(wkb_arrays.to_shapely(wkb), crs, geography=geography)

    def read_values(self, name: str | None, positions: IntArray | None = None) -> list[Any]:
        """Return a column as Python objects."""
        values = self._get_column(name)
        return (values if positions is None else values.take(positions)).to_pylist()

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> Layer:
        """Return a selection of the layer. Its types do not depend on `file_format`."""
        layer = self.layer
        if columns is not None:
            layer = Layer(pa.table([*map(self._get_column, columns)], [name or "key" for name in columns]))
        if positions is None:
            return layer
        parts = {name: getattr(layer, name) for name in ("table", "geometry", "ids")}
        return replace(
            layer, **{name: part.take(positions) for name, part in parts.items() if part is not None}
        )

    def read_frame(
        self, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> pd.DataFrame:
        """Convert a selection of the layer to a frame, whose first column holds any feature ids."""
        layer = self.read_layer("Parquet", columns, positions).move_ids_to_table()
        with require_extra("frames"):
            frame = convert_arrow_table(layer.table.replace_schema_metadata()).reindex(range(len(layer)))
            if layer.geometry is None:
                return frame
            [name] = make_unique_names([layer.geometry_name], layer.table.column_names)
            shapes = wkb_arrays.to_shapely(layer.geometry)
            frame[name] = geopandas.array.from_shapely(shapes, crs=self._crs.definition or None)
            frame = geopandas.GeoDataFrame(frame, geometry=name)
        frame.attrs = dict(self.attrs)
        return frame

    @cached_property
    def _crs(self) -> Crs:
        crs = self.layer.crs
        return resolve_crs(crs or None if crs in (None, 0, LONLAT_SRID) else wkb_arrays.to_pyproj_crs(crs))

    def _get_column(self, name: str | None) -> pa.ChunkedArray:
        if name is not None:
            return self._table[name]
        return (
            pa.chunked_array([np.arange(1, len(self) + 1)]) if self.layer.ids is None else self.layer.ids[0]
        )

    def get_type(self, name: str) -> str:
        """Classify the column `name` by its Arrow type."""
        values = self._table[name]
        type_name = _TYPES.get(get_sql_type(values.type), "other")
        return "null" if type_name in ("text", "other") and values.null_count == len(values) else type_name

    def _read_numbers(self, name: str) -> FloatArray:
        values = self._table[name]
        # Arrow's cast from a decimal is not always the nearest double.
        values = as_text(values) if pa.types.is_decimal(values.type) else values
        return (values if values.type == pa.float32() else values.cast(pa.float64(), safe=False)).to_numpy()

    def _read_datetimes(self, name: str) -> Any:
        return self._table[name].cast(pa.timestamp("us"), safe=False).to_numpy()

    def _read_ranks(self, option: str, name: str) -> IntArray:
        values = self._table[name]
        values = values if self.get_type(name) in ("number", *TIME_TYPES) else as_text(values)
        return pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
