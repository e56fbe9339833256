"""The options of a job that finds hot spots. They are those of `dbscan_db.hotspots`, with `hotspots` set to true."""

from collections.abc import Mapping
from typing import Any

from dbscan_db.analysis.hotspots.options import (
    HotSpotOptions,
    get_hotspot_options,
    is_named_baseline,
    parse_hotspot_options,
)
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.options.declaration import validate_options
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import TableName, find_table
from dbscan_db.sources import classify_source


def select_applicable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` without `hotspots` and without the unset options of the other kind of job.

    Raise InputError if an option of the other kind is set.
    """
    cluster_names, hotspot_names = get_declared_options().keys(), get_hotspot_options().keys()
    is_hotspots = options.get("hotspots")
    inapplicable = cluster_names - hotspot_names if is_hotspots else hotspot_names - cluster_names
    for name, value in options.items():
        if name in inapplicable and value is not None and value is not False:
            raise InputError(
                f"A job with `hotspots` does not take `{name}`; drop one of them."
                if is_hotspots
                else f"`{name}` is an option of hot spots; add `hotspots`, or drop it."
            )
    return {name: value for name, value in options.items() if name not in (*inapplicable, "hotspots")}


def normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the `options` of `dbscan_db.hotspots`, and return those that a job stores."""
    declared = get_hotspot_options()
    provided = validate_options(declared, dict(options))
    if "into" not in provided:
        raise InputError("A job writes its hot spots to a table; add `into='hot_spots'`.")
    parse_hotspot_options(**provided)
    return {"hotspots": True} | {
        name: value
        for name, value in provided.items()
        if declared[name].kind is object or value != declared[name].default
    }


def list_input_options(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the `options` that name a second input."""
    return [
        name
        for name in ("baseline", "controls")
        if name in options and not (name == "baseline" and is_named_baseline(options[name]))
    ]


def find_input_table(session: Session, option: str, source: Any) -> TableName:
    """Resolve the second input `source`. Raise InputError unless it is a table that a worker can read."""
    kind = classify_source(source, session)
    if kind != "table":
        raise InputError(f"In a job, `{option}` cannot be a {kind}; give a table or a view.")
    table = find_table(session, source)
    if table.schema.startswith("pg_temp"):
        raise InputError(
            f"The `{option}` {table} is temporary, so no worker can see it; name a permanent table."
        )
    return table


def parse_stored_options(session: Session, options: Mapping[str, Any]) -> tuple[Request, HotSpotOptions]:
    """Parse a job's stored `options`. A second input is always read as a table, even if a file has its name."""
    tables = {name: find_table(session, options[name]) for name in list_input_options(options)}
    return parse_hotspot_options(**select_applicable_options({**options, **tables}))
