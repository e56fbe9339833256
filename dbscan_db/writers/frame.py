"""Labels and result tables as pandas frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dbscan_db.engine.ids import ROLES, Labels
from dbscan_db.engine.result_table import ResultTable, SourceColumn
from dbscan_db.errors import InputError, require_extra
from dbscan_db.sources.base import Source

with require_extra("frames"):
    import pandas as pd


def check_not_input(source: Source) -> None:
    """Raise InputError if an option names an output like a column that the clustering reads."""
    # The default name may displace an input, so that earlier clusters can be the groups of the next run.
    for name in {*source.used_columns} & {*source.request.output.columns.values()} - {"cluster_id"}:
        raise InputError(f"The clustering reads {name}; give the output another name.")


def add_frame_labels(
    frame: pd.DataFrame,
    labels: Labels,
    names: Sequence[str],
    renames: Mapping[str, str],
    attrs: dict[Any, Any],
) -> pd.DataFrame:
    """Return a copy of `frame` with `renames` applied, and with the labels, roles and measures as `names`."""
    labeled = frame.rename(columns=renames)
    columns = [
        pd.arrays.IntegerArray(labels.cluster, labels.cluster == 0),
        pd.Series(ROLES).array.take(labels.role - 1),
        *labels.measures.T,
    ]
    for name, values in zip(names, columns, strict=True):
        labeled[name] = values
    labeled.attrs = attrs
    return labeled


def build_frame(source: Source, table: ResultTable) -> pd.DataFrame:
    """Return `table` as a GeoDataFrame whose active geometry is `outline`, or as a DataFrame if it has none."""
    columns = {name: _to_pandas(source, values) for name, values in table.columns.items()}
    if table.crs:
        with require_extra("frames"):
            import geopandas

        for name, shapes in table.geometries.items():
            columns[name] = geopandas.array.from_shapely(shapes, crs=table.crs.definition or None)
        frame = geopandas.GeoDataFrame(
            {name: columns[name] for name in table.column_names}, geometry="outline"
        )
    else:
        frame = pd.DataFrame(columns)
    frame.attrs = table.build_attrs()
    return frame


def _to_pandas(source: Source, values: np.ndarray | SourceColumn) -> Any:
    """Convert a column of a `ResultTable` to an array with pandas' representation of NULL."""
    if isinstance(values, SourceColumn):
        return source.read_frame([values.name], values.ids).iloc[:, 0].array
    if isinstance(values, np.ma.MaskedArray):
        is_integer = values.dtype.kind == "i"
        return (
            pd.arrays.IntegerArray(values.data, np.ma.getmaskarray(values))
            if is_integer
            else values.filled(np.nan)
        )
    return values.astype("datetime64[s]") if values.dtype == "datetime64[D]" else values
