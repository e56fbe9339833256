"""Writers of labels and result tables, each from any kind of source.

An output is a path for a file, None for a frame, or a `TableTarget`. The labels of a live table are written by
`clustering.pipeline`, since they are published as changes to the stored ones.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

lazy import pandas as pd

from dbscan_db.engine.ids import Labels
from dbscan_db.engine.result_table import ATTRS_KEY, ResultTable
from dbscan_db.progress import log
lazy from dbscan_db.sources.base import Source
lazy from dbscan_db.writers.file import add_layer_labels, check_path, write_layers
lazy from dbscan_db.writers.frame import add_frame_labels, build_frame, check_not_input
lazy from dbscan_db.writers.table import TableTarget

type AttrsBuilder = Callable[[dict[str, str]], dict[str, Any]]
"""Takes the new names of the source columns that had an output's name, and returns the `attrs` to record."""


def check_output(output: Path | None, overwrite: bool) -> str:
    """Raise InputError unless `output` may be written, and return the `payload` to open its source with."""
    return "frame" if output is None else check_path(output, overwrite)


def write_labels(
    source: Source,
    labels: Labels,
    output: Path | None = None,
    *,
    overwrite: bool = False,
    names: Mapping[str, str] | None = None,
    build_attrs: AttrsBuilder = lambda renames: {},
    extra_tables: Mapping[str, ResultTable] = {},
) -> pd.DataFrame | None:
    """Write the rows of `source` with their `labels` to the file `output`, or return them as a frame.

    `names` has the column names of the labels, the roles and each measure, and defaults to the request's.
    `extra_tables` become further layers of a GeoPackage, by name.
    """
    label_columns = [*(names or source.request.added_columns).values()]
    labels = source.to_input_order(labels)

    def merge_attrs(source_attrs: Mapping[Any, Any], renames: dict[str, str]) -> dict[Any, Any]:
        user_attrs = {key: value for key, value in source_attrs.items() if not str(key).startswith(ATTRS_KEY)}
        return user_attrs | build_attrs(renames)

    if output is None:
        check_not_input(source)
        frame = source.read_frame()
        renames = _resolve_name_conflicts([c for c in frame.columns if isinstance(c, str)], label_columns)
        return add_frame_labels(frame, labels, label_columns, renames, merge_attrs(frame.attrs, renames))
    layer = source.read_layer(check_path(output, overwrite))
    renames = _resolve_name_conflicts(layer.table.column_names, label_columns, str.lower)
    layer = add_layer_labels(layer, labels, label_columns, renames, merge_attrs(layer.attrs, renames))
    write_layers(source, layer, output, overwrite, label_columns, extra_tables)
    return None


def write_table(
    source: Source, table: ResultTable, output: Path | TableTarget | None = None, *, overwrite: bool = False
) -> pd.DataFrame | None:
    """Write `table`, which was computed from `source`, to a file or a database table, or return it as a frame."""
    if output is None:
        return build_frame(source, table)
    if isinstance(output, Path):
        write_layers(source, table, output, overwrite)
    else:
        output.publish_rows(source, table)
    return None


def _resolve_name_conflicts(
    source_names: Collection[str], output_names: Collection[str], normalize: Callable[[str], str] = str
) -> dict[str, str]:
    """Map each source column that an output column would replace to the first free name of `_2`, `_3`, ...

    Names are compared after `normalize`, which is `str.lower` for a format that ignores case.
    """
    reserved = set(map(normalize, output_names))
    used = reserved | set(map(normalize, source_names))
    renames = {}
    for name in dict.fromkeys(source_names):
        if normalize(name) in reserved:
            candidates = (f"{name}_{number}" for number in itertools.count(2))
            renames[name] = next(candidate for candidate in candidates if normalize(candidate) not in used)
            used.add(normalize(renames[name]))
            log.warning(f"The column {name} of the source is written as {renames[name]}.")
    return renames
