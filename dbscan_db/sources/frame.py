"""The arrays of a pandas frame, and the conversion of arrays, Arrow streams and SQL results to one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
lazy import geopandas
lazy import psycopg
lazy import pyarrow as pa
lazy import shapely
lazy from psycopg.adapt import Transformer
lazy from psycopg.sql import Composable

from dbscan_db.engine.crs import EMPTY_COLUMN_CRS, NO_CRS, check_single_srid, resolve_crs
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError, require_extra
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources.base import ColumnNames
from dbscan_db.sources.columns import Columns
from dbscan_db.sources.geometry import GeometryColumn
from dbscan_db.sources.memory import ColumnSource
lazy from dbscan_db.formats import wkb_arrays
lazy from dbscan_db.formats.layer import Layer, decode_column, make_unique_names
lazy from dbscan_db.postgis.catalog import get_declared_srid
lazy from dbscan_db.postgis.connect.session import Session
lazy from dbscan_db.postgis.read.query import OutputField
lazy from dbscan_db.postgis.read.space import find_crs
lazy from dbscan_db.postgis.statements import compose_sql, join_with_commas

_TYPES = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("string", "time"), "text"),
}


class FrameColumns(Columns):
    """The columns of a frame. A named index level counts as a column, as in pandas' groupby."""

    conversion_hint = "convert them, as with pandas.to_numeric or pandas.to_datetime"

    def __init__(self, source: Any, reading: ReadOptions, name: str = "the frame") -> None:
        self._source, self.frame = source, _to_frame(source)
        super().__init__(name, reading, self.frame.attrs)
        self._axes = [axis for axis in (reading.x, reading.y, reading.z) if axis]
        # An array's columns are numbered, and they still are in the frame that `labels` returns for it.
        numbered = [str(k) for k, name in enumerate(self.frame.columns) if name == k]
        if (
            not self._axes
            and (numbered or isinstance(source, pd.Series))
            and not self._find_geometry_columns()
        ):
            names = numbered or [str(self.frame.columns[0])]
            if reading.declared_crs is not None:
                if len(names) not in (2, 3):
                    raise InputError("With `crs`, an array's columns are x, y and perhaps z.")
                self._axes = names
            elif not isinstance(source, pd.DataFrame):
                self.default_features = names

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns as text, followed by those of the index levels."""
        names = [*map(str, self.frame.columns)]
        return names + [
            name for name in self.frame.index.names if isinstance(name, str) and name not in names
        ]

    def bind(self, request: Request, reading: ReadOptions | None = None) -> ColumnSource:
        """Read and validate the columns that `request` names. A plain array adds `features` to it."""
        reading = reading or self.reading
        if request.rows.geom and not reading.geometry:
            reading = replace(reading, geom=request.rows.geom)
        if reading is not self.reading:
            source = self.frame if self._find_geometry_columns() else self._source
            return FrameColumns(source, reading, self.name).bind(request)
        if self.default_features and not request.neighborhood.features:
            request = Request.from_options(**request.get_options(), features=self.default_features)
        return super().bind(request)

    def read_geometry(self, name: str | None) -> GeometryColumn:
        """Read the coordinate columns if any are set, or else the geometry column `name` or the default one."""
        declared_crs = self.reading.declared_crs
        if self._axes:
            axes = [self.read_numbers("`x` or `y`", axis).astype(np.float64) for axis in self._axes]
            return GeometryColumn(resolve_crs(declared_crs), axes)
        name = self._resolve_geometry_name(name)
        self.used_columns.add(str(name))
        values = self.frame[name].array
        if values.dtype.name != "geometry":
            return GeometryColumn.from_shapely(
                np.where(values.isna(), None, values), resolve_crs(declared_crs)
            )
        if values.crs and declared_crs is not None and values.crs != declared_crs:
            raise InputError(
                f"{name} has a coordinate system of its own; leave `crs` out, or change it with to_crs or set_crs."
            )
        crs = resolve_crs(values.crs or declared_crs)
        crs = EMPTY_COLUMN_CRS if crs is NO_CRS and values.isna().all() else crs
        return GeometryColumn.from_shapely(np.asarray(values), crs)

    def read_values(self, name: str | None, positions: IntArray | None = None) -> list[Any]:
        """Return a column, or the index, as Python objects."""
        column = self._get_column(name)
        column = column if positions is None else column.take(positions)
        return column.astype(object).where(column.notna(), None).tolist()

    def read_frame(
        self, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> pd.DataFrame:
        """Return a selection of the frame. Without one, this is the caller's own frame."""
        frame = self.frame
        if columns is not None:
            frame = pd.DataFrame(dict(enumerate(self._get_column(name).array for name in columns)))
            frame.columns = [name or "key" for name in columns]
        return frame if positions is None else frame.take(positions)

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> Layer:
        """Convert a selection of the frame to a layer. Index levels with a name become its first columns."""
        frame = self.read_frame(columns, positions)
        has_geometry = columns is None and bool(self._axes or self._find_geometry_columns())
        geometry_name = self._resolve_geometry_name(None) if has_geometry and not self._axes else None
        items = [(name, self._get_column(name)) for name in self.column_names[self.frame.shape[1] :]]
        items = [(name, values if positions is None else values.take(positions)) for name, values in items]
        items = (items if columns is None else []) + [
            item for item in frame.items() if item[0] != geometry_name
        ]
        with require_extra("files"):
            arrays = [_convert_series(values) for _, values in items]
            table = pa.table(
                [np.zeros(len(frame), np.bool_), *arrays],
                ["", *make_unique_names(str(name) for name, _ in items)],
            )
            layer = Layer(table.remove_column(0), attrs=dict(self.attrs) if columns is None else {})
        if not has_geometry:
            return layer
        geometry = self.read_geometry(None)
        if geometry_name is None:
            wkb = wkb_arrays.build_points(geometry.axes)
            wkb = wkb if positions is None else wkb.take(positions)
        else:
            wkb = wkb_arrays.from_shapely(frame[geometry_name].to_numpy(object, na_value=None))
        crs = geometry.crs.srid or geometry.crs.definition or 0
        name = "geometry" if geometry_name is None else str(geometry_name)
        return replace(layer, geometry=wkb, crs=crs, geometry_name=name, axes=tuple(self._axes))

    def _get_column(self, name: str | None) -> pd.Series:
        names, index = [*map(str, self.frame.columns)], self.frame.index
        if name in names:
            return self.frame.iloc[:, names.index(name)]
        return pd.Series(index.to_flat_index() if name is None else index.get_level_values(name))

    def get_type(self, name: str) -> str:
        """Classify the column `name` by its values."""
        column = self._get_column(name)
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        inferred = types.infer_dtype(column.cat.categories if is_categorical else column)
        if not column.notna().any() and inferred not in ("datetime64", "date"):
            return "null"
        if inferred not in ("datetime64", "datetime", "date"):
            return _TYPES.get(inferred, "other")
        if inferred == "date" and not any(hasattr(value, "hour") for value in column.dropna()):
            return "date"
        has_zone = any(getattr(value, "tzinfo", None) for value in column.dropna().head(1))
        return "timestamptz" if has_zone else "timestamp"

    def _describe_values(self, name: str) -> str:
        return f"{types.infer_dtype(self._get_column(name))} values"

    def _read_numbers(self, name: str) -> FloatArray:
        column = self._get_column(name)
        column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
        return column.to_numpy(
            np.float32 if column.dtype.name.lower() == "float32" else np.float64, na_value=np.nan
        )

    def _read_datetimes(self, name: str) -> Any:
        column = self._get_column(name)
        column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")

    def _read_ranks(self, option: str, name: str) -> IntArray:
        try:
            return pd.factorize(self._get_column(name), sort=True, use_na_sentinel=False)[0]
        except TypeError as error:
            raise InputError(
                f"The values of {name} cannot be compared ({error}); give {option} another."
            ) from None

    def _resolve_geometry_name(self, name: str | None) -> Any:
        """Return the label of the geometry column `name`, or else of the active or the only one."""
        name = name or self.reading.geom or getattr(self.frame, "active_geometry_name", None)
        if name in self.frame.columns and self.frame[name].dtype.name == "geometry":
            return name
        candidates = self._find_geometry_columns()
        if name in candidates or (name is None and len(candidates) == 1):
            return candidates[0] if name is None else name
        if name in self.frame.columns:
            raise InputError(f"{name} is not a geometry column; give `geom` one that is.")
        if candidates:
            raise InputError(f"Give `geom` one of the geometry columns: {', '.join(map(str, candidates))}.")
        raise InputError(
            f"There is no geometry in {self.name}; name its columns `x`, `y` and `crs`, or `features`."
        )

    def _find_geometry_columns(self) -> list[Any]:
        return [name for name, column in self.frame.items() if _is_geometry(column)]


def _is_geometry(column: pd.Series) -> bool:
    first = column.dropna().head(1).tolist() if column.dtype == object else []
    return column.dtype.name == "geometry" or any(hasattr(value, "geom_type") for value in first)


def _convert_series(column: pd.Series) -> Any:
    """Convert `column` to Arrow. Geometries, and values that have no common Arrow type, become text."""
    if _is_geometry(column):
        return pa.array(
            shapely.to_wkt(column.to_numpy(object, na_value=None), rounding_precision=-1), pa.string()
        )
    with suppress(pa.ArrowException, OverflowError):
        values = pa.chunked_array(pa.table({"": pa.array(column, from_pandas=True)})[0])
        if not isinstance(column.dtype, pd.PeriodDtype | pd.IntervalDtype):
            return values.cast(pa.string()) if pa.types.is_null(values.type) else decode_column(values)
    return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _infer_exact_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Infer the dtype of each object column in place. Pandas alone would round integers with a None to floats."""
    for k, (_, column) in enumerate(frame.items()):
        kind = types.infer_dtype(column) if column.dtype == object else None
        if kind == "integer" and column.hasnans:
            with suppress(OverflowError, TypeError):  # too long for 64 bits
                frame.isetitem(k, column.astype("UInt64" if column.dropna().max() >= 2**63 else "Int64"))
        elif kind not in (None, "mixed-integer-float"):
            frame.isetitem(k, column.infer_objects())
    return frame


def convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to a frame with exact integers, or to a GeoDataFrame if it has GeoArrow columns."""
    geometries = {}
    for k, field in enumerate(table.schema):
        extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        if getattr(field.type, "extension_name", extension).startswith("geoarrow."):
            column = pa.table([table[k]], schema=pa.schema([field]))
            geometries[field.name] = geopandas.GeoDataFrame.from_arrow(column).geometry.array
            table = table.set_column(k, field.name, pa.nulls(len(table)))
    frame = _infer_exact_types(table.to_pandas(integer_object_nulls=True))
    return (
        geopandas.GeoDataFrame(frame.assign(**geometries), geometry=next(iter(geometries)))
        if geometries
        else frame
    )


def _to_frame(source: Any) -> pd.DataFrame:
    """Convert a series, an array, or anything with the Arrow stream interface to a frame, or raise InputError."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, pd.Series | pd.api.extensions.ExtensionArray):
        series = source if isinstance(source, pd.Series) else pd.Series(source)
        return series.to_frame("geometry" if series.name is None else series.name)
    if hasattr(source, "__arrow_c_stream__"):
        with require_extra("files"):
            if isinstance(source, pa.Table):
                return convert_arrow_table(source)
            values = pa.chunked_array(source)
        if pa.types.is_struct(values.type):
            return convert_arrow_table(pa.Table.from_arrays(values.flatten(), schema=pa.schema(values.type)))
        return _to_frame(
            convert_arrow_table(pa.table({"value": values}))["value"].rename(getattr(source, "name", None))
        )
    if hasattr(source, "to_pandas"):
        return _to_frame(source.to_pandas())
    try:
        values = np.asarray(source)
    except ValueError:
        values = np.empty(())
    if values.ndim not in (1, 2):
        raise InputError(
            f"A {type(source).__name__} like this cannot be clustered; pass a GeoDataFrame, a GeoSeries, "
            "a DataFrame, or an array with a row for each point."
        )
    return pd.DataFrame(values)


def fetch_frame(
    session: Session, fields: Sequence[OutputField], from_clause: Composable, geom: str | None
) -> pd.DataFrame:
    """Fetch `fields` as a frame, whose active geometry is `geom` or the only one. `from_clause` follows FROM."""
    names = [field.name for field in fields]
    select = compose_sql(t"SELECT {join_with_commas(field.value for field in fields)} FROM {from_clause}")
    rows = _fetch_rows(session.execute(select, binary=False), names)
    frame = _infer_exact_types(pd.DataFrame(rows, columns=names, dtype=object))
    spatial_names = [field.name for field in fields if field.is_spatial]
    if len(set(spatial_names)) < len(spatial_names):
        raise InputError("Several geometry columns of the query have one name; select only one.")
    for k, field in enumerate(fields):
        if field.is_spatial:
            frame.isetitem(k, _parse_geometries(session, frame.iloc[:, k], field))
    geom = spatial_names[0] if len(spatial_names) == 1 else geom
    return geopandas.GeoDataFrame(frame, geometry=geom) if geom in spatial_names else frame


def _fetch_rows(cursor: Any, names: Sequence[str]) -> list[Any]:
    """Fetch all rows of `cursor`. Raise InputError, naming the column, if a value cannot be loaded."""
    try:
        return cursor.fetchall()
    except psycopg.DataError:
        # The error does not name the column whose value Python cannot represent, such as an infinite date.
        for position, column in enumerate(cursor.description):
            load = Transformer(cursor).get_loader(column.type_code, psycopg.pq.Format.TEXT).load
            try:
                for row in range(cursor.rowcount):
                    if (value := cursor.pgresult.get_value(row, position)) is not None:
                        load(value)
            except psycopg.DataError as error:
                raise InputError(
                    f"A frame cannot hold a value of {names[position]} ({error}); select it as text, or leave it out."
                ) from None
        raise


def _parse_geometries(session: Session, ewkb: pd.Series, field: OutputField) -> Any:
    """Parse `ewkb` as a geometry array. Raise InputError for unsupported types or mixed SRIDs."""
    try:
        shapes = shapely.from_wkb(ewkb.to_numpy(object, na_value=None))
    except (shapely.errors.GEOSException, NotImplementedError) as error:
        raise InputError(
            f"A frame cannot hold a shape of {field.name} ({error}); select its ST_CurveToLine or ST_ForceSFS instead."
        ) from None
    non_null = shapes[~shapely.is_missing(shapes)]
    non_empty = non_null[~shapely.is_empty(non_null)]
    srid = check_single_srid(
        field.name, np.unique(shapely.get_srid(non_empty if len(non_empty) else non_null[:1])).tolist()
    )
    crs = find_crs(
        session, get_declared_srid(field.type, field.declared) if srid is None else srid
    ).definition
    with require_extra("frames"):
        return geopandas.array.from_shapely(shapes, crs=crs or None)
