"""The recorded options of a run: how given options complete them, and how a frame or file keeps them in attrs."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
lazy import pandas as pd

from dbscan_db import units
from dbscan_db.engine.crs import resolve_crs
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.request import LABEL_SECTIONS, Request, get_declared_options
from dbscan_db.engine.result_table import ATTRS_KEY
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
lazy from dbscan_db.clustering.base import Clustering
lazy from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS
lazy from dbscan_db.sources import open_columns
lazy from dbscan_db.sources.base import Source

_EARLIER_ATTRS_KEY = "dbscan_db_earlier"
"""The entry that lists the options of earlier runs whose labels are still there. ATTRS_KEY has the last run's."""
_LOCATION_OPTIONS = ("x", "y", "z", "crs", "geom", "features", "key")
_LENGTH_OPTIONS = ("eps", "gap_eps", "merge_within", "max_width")

type Record = dict[str, Any]
"""Options by name. A `role_column` of None says that no column holds the roles of these labels."""


def merge_options(recorded: Record, given: Record) -> tuple[Request, set[str]]:
    """Return the request of the `recorded` options that determine labels, updated by the `given` ones.

    Also return the names of the SQL options that were used, whose text is never recorded, and are not given.
    """
    unknown_options = {name for name in RAW_SQL_OPTIONS if name in recorded and name not in given}
    options = {
        name: recorded[name]
        for name, option in get_declared_options().items()
        if name in recorded and option.section in LABEL_SECTIONS and name not in unknown_options
    }
    return Request.from_options(**options | given), unknown_options


def upgrade_repeated_options(given: Record, stored: Record, upgraded: Record) -> Record:
    """Return `given`, with each value that only repeats the `stored` one replaced by its `upgraded` form."""
    return given | {
        name: upgraded[name] for name in given.keys() & stored.keys() if given[name] == stored[name]
    }


def describe_difference(recorded: Record, given: Record) -> str | None:
    """Describe the first `given` option that differs from the `recorded` ones, or return None."""
    recorded = {"min_points": merge_options(recorded, {})[0].min_points} | recorded
    for name in get_declared_options():
        value = recorded.get(name)
        if name in given and name not in RAW_SQL_OPTIONS and given[name] != value:
            text = ",".join(value) if isinstance(value, list) else value
            return f"with `{name}` {text}" if name in recorded else f"without `{name}`"
    return None


def build_attrs(clustering: Clustering, reading: ReadOptions, renames: Mapping[str, str]) -> dict[str, Any]:
    """Return the JSON values that a labeled frame or file records, for this run and for earlier ones.

    `renames` maps the source's columns that conflicted with an output to their new names.
    """
    source, options = clustering.source, clustering.request.get_options(*LABEL_SECTIONS, "output")
    record = {
        name: True if name in RAW_SQL_OPTIONS else value
        for name, value in options.items()
        if name != "where" and (name.endswith("column") or get_declared_options()[name].section != "output")
    }
    record |= {axis: str(name) for axis in "xyz" if (name := getattr(reading, axis)) is not None}
    if type(reading.declared_crs) is int:
        record["crs"] = reading.declared_crs
    elif reading.declared_crs is not None:
        record["crs"] = resolve_crs(reading.declared_crs).definition
    elif "x" in record and (crs := source.neighborhood.crs) and crs.definition:
        record["crs"] = crs.definition
    if _uses_map_units(record) and (map_unit := describe_map_unit(source)):
        record["map_unit"] = map_unit
    if clustering.highest_id > clustering.labels.cluster.max(initial=0):
        record["highest_id"] = clustering.highest_id

    output_names, earlier = set(clustering.names.values()), []
    column_names = {renames.get(name, name) for name in getattr(source, "column_names", ())}
    for previous in _get_records(getattr(source, "attrs", {})):
        outputs = {"column": _get_label_column(previous), "role_column": previous.get("role_column", "role")}
        # An output that the user dropped or renamed may have left its name to a column of the new run.
        present = {
            option: renames.get(name) if name in output_names else name for option, name in outputs.items()
        }
        if present["column"] in column_names:
            earlier.append(_rename_inputs(previous, renames) | present)
    return {ATTRS_KEY: _rename_inputs(record, renames)} | ({_EARLIER_ATTRS_KEY: earlier} if earlier else {})


def describe_map_unit(source: Source) -> str | None:
    """Return what a length with no unit means in `source`, so that a later reprojection can be detected."""
    crs = source.neighborhood.crs
    return f"{crs.kind} {crs.unit}" if crs and crs.kind != "none" else None


def _uses_map_units(record: Record) -> bool:
    quantities = [units.parse_length(name, record[name]) for name in _LENGTH_OPTIONS if name in record]
    quantities += [units.parse_area("min_area", record["min_area"])] if "min_area" in record else []
    return "features" not in record and any(quantity.unit != "m" for quantity in quantities)


def drop_map_unit_records(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `attrs` for rows that are reprojected: a run that measured in map units keeps only its column names."""

    def filter_record(record: Record) -> Record:
        if not _uses_map_units(record):
            return record
        return {name: value for name, value in record.items() if name.endswith("column")}

    if not (records := [*map(filter_record, _get_records(attrs))]):
        return dict(attrs)
    *earlier, last = records
    return {**attrs, ATTRS_KEY: last} | ({_EARLIER_ATTRS_KEY: earlier} if earlier else {})


def get_run_record(attrs: Mapping[str, Any], column_names: Collection[str], column: str | None) -> Record:
    """Return the options that produced the labels in `column`, or those of the last run if it is None."""
    records = _get_records(attrs)
    if column is None or not records:
        return dict(records[-1]) if records else {}
    matching = [record for record in records if _get_label_column(record) == column]
    renamed = [record for record in records if _get_label_column(record) not in column_names]
    if len(candidates := matching or renamed) == 1:
        return dict(candidates[0])
    # No recorded run wrote these labels, so only the options that locate the rows apply.
    return {name: value for name, value in records[-1].items() if name in _LOCATION_OPTIONS} | {
        "role_column": None
    }


def read_previous_labels(source: Source, previous: Any) -> tuple[Labels, int]:
    """Return the labels that the frame `previous` has for the usable rows of `source`, and its highest id.

    Rows are matched by the key of `source`, or by index if it has none.
    """
    if not hasattr(previous, "iloc") or previous.ndim != 2:
        raise InputError(f"`previous` is a {type(previous).__name__}; give a frame that labels returned.")
    name, names = source.request.added_columns["labels"], [*map(str, previous.columns)]
    record = get_run_record(previous.attrs, names, name if name in names else None)
    if (name := name if name in names else _get_label_column(record)) not in names:
        raise InputError(f"`previous` has no label column {name}; give a frame that labels returned.")
    labels = open_columns(pd.DataFrame(previous[[name]]), None, ReadOptions())
    cluster = labels.bind(Request.from_options(features=[name], eps=0)).read_cluster_ids(name)

    key, ids = source.key_names, source.problem.rows.ids
    if missing := [part for part in key if part not in (*names, *previous.index.names)]:
        raise InputError(f"`previous` has no column {missing[0]}, by which its rows are matched; add it.")
    parts = [previous[part] if part in names else previous.index.get_level_values(part) for part in key]
    old_keys = pd.MultiIndex.from_arrays(parts or [previous.index.to_flat_index()])
    new_keys = pd.MultiIndex.from_frame(pd.DataFrame(source.read_frame([*key] or [None], ids)))
    if not (old_keys.is_unique and new_keys.is_unique):
        raise InputError(
            f"Rows are matched to `previous` by {', '.join(key) or 'their index'}, which is not unique; "
            "give a unique `key`."
        )
    matched = np.append(cluster, 0)[old_keys.get_indexer(new_keys)]
    highest_id = max(int(cluster.max(initial=0)), record.get("highest_id", 0))
    return Labels(ids, matched, np.zeros(len(ids), np.int8), np.empty((len(ids), 0))), highest_id


def _rename_inputs(record: Record, renames: Mapping[str, str]) -> Record:
    """Return `record` with `renames` applied to the options that name input columns."""
    input_options = {*"xyz", *(name for name, option in get_declared_options().items() if option.columns)}
    renamed = dict(record)
    for option in record.keys() & input_options:
        value = record[option]
        renamed[option] = (
            renames.get(value, value) if isinstance(value, str) else [renames.get(v, v) for v in value]
        )
    return renamed


def _get_records(attrs: Mapping[str, Any]) -> list[Record]:
    """Return the records of runs, oldest first. A summary, hot spots and predictions have a `kind` instead."""
    last = attrs.get(ATTRS_KEY)
    return [] if not last or "kind" in last else [*attrs.get(_EARLIER_ATTRS_KEY, ()), last]


def _get_label_column(record: Record) -> str:
    return record.get("column", "cluster_id")
