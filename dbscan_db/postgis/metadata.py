"""The metadata comment that identifies an output of dbscan_db and records how its labels were made.

It is one line, `dbscan_db: {json}`, after any existing comment text.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.postgis.names import format_identifier

FORMAT_VERSION = 1
RAW_SQL_OPTIONS = ("where", "predicate")
PREDICTED_PREFIX = "predicted "
"""The prefix of `OutputMetadata.holds` in outputs of `predict`."""
_PREFIX = "dbscan_db: "
_CLOCK_PATTERN = re.compile(
    r"\b(now|age|timeofday|(clock|statement|transaction)_timestamp)\s*\("
    r"|\b(current_date|(current_|local)time(stamp)?)\b|'\s*(now|today|yesterday|tomorrow)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class OutputMetadata:
    """The record of how an output was made. The field names are the stored JSON keys."""

    table: str
    column: str | None
    """None for a whole table. Comments get copied, so metadata is valid only on the object that it names."""
    holds: str
    """labels, roles, summary, draft, or the name of a measure."""
    source: str
    options: dict[str, Any] = field(default_factory=dict)
    """The request's options, with True for raw SQL and only the names of aggregates."""
    highest_id: int = 0
    job: str | None = None
    complete: bool = True
    """False while rows that other transactions had locked still have earlier labels."""
    labels: str | None = field(default=None, compare=False)
    """For roles, a measure or a summary: the qualified name of their labels. Absent in older metadata."""
    columns: list[str] | None = None
    """For a table: the columns that dbscan_db writes. Absent in older metadata."""
    counts: dict[str, int] | None = field(default=None, compare=False)
    """For a column of labels: the row count of each role. Absent in older metadata."""
    match: str | None = field(default=None, compare=False)
    """The `match` option that later runs default to. It is absent until a run is given one."""
    filter_kind: str | None = field(default=None, compare=False)
    """With `where`: "rolling" if it reads the clock, or else "fixed". Releases up to 0.2 did not record it."""

    @property
    def qualified_name(self) -> str:
        """The output's name, as schema.table or schema.table.column."""
        return f"{self.table}.{format_identifier(self.column)}" if self.column else self.table

    def is_same_clustering(self, other: OutputMetadata) -> bool:
        """Return whether `other` has the same source, and the same job or options that determine the labels."""
        label_options = [
            {
                name: value
                for name, value in metadata.options.items()
                if not name.endswith(("_column", "summary", "aggregate"))
            }
            for metadata in (self, other)
        ]
        return self.source == other.source and (
            label_options[0] == label_options[1] or bool(self.job and self.job == other.job)
        )

    def merge_into_comment(self, comment: str | None) -> str:
        """Return `comment` with this metadata as its last line, replacing any earlier metadata."""
        user_lines = (
            [line for line in (comment or "").split("\n") if _parse_line(line) is None] if comment else []
        )
        fields = {
            name: value
            for name, value in asdict(self).items()
            if value or name not in ("labels", "columns", "counts", "match", "filter_kind")
        }
        return "\n".join(
            [*user_lines, _PREFIX + json.dumps({"format": FORMAT_VERSION} | fields, ensure_ascii=False)]
        )


def parse_metadata(comment: str | None) -> OutputMetadata | None:
    """Return the metadata in `comment`, whichever table and column it names, or None if there is none.

    Options that earlier releases stored are normalized. Raise `InputError` for an unknown format version.
    """
    fields = next(filter(None, map(_parse_line, (comment or "").split("\n"))), None)
    if fields is None:
        return None
    if fields.pop("format") != FORMAT_VERSION:
        raise InputError(
            "These labels were written by a newer dbscan_db; upgrade this one to work with them."
        )
    if isinstance(fields.get("options"), dict):
        fields["options"] = _upgrade_options(fields["options"])
    try:
        return OutputMetadata(**fields)
    except TypeError:
        return None


def _upgrade_options(stored: dict[str, Any]) -> dict[str, Any]:
    """Respell the options that an earlier release `stored`, so that they keep their meaning."""
    options = dict(stored)
    if isinstance(time_eps := options.get("time_eps"), str):
        # A stored 6M or 6meters stood for minutes, and 6MS for milliseconds.
        options["time_eps"] = re.sub(r"(?i)met(er|re)s?\s*$", "min", time_eps).replace("M", "m")
    if isinstance(group := options.get("group_by"), str) and "," in group:
        options["group_by"] = [group]  # several columns are stored as a list, so text is one name
    with suppress(TypeError, AttributeError):  # releases up to 0.2 stored hashes of the SQL
        options = _remove_sql(options)
    return options


def upgrade_column_metadata(metadata_by_column: dict[str, OutputMetadata]) -> dict[str, OutputMetadata]:
    """Fill in `labels` where the older metadata of a table's columns lacks it, if only one column holds labels."""
    label_columns = [metadata for metadata in metadata_by_column.values() if metadata.holds == "labels"]
    if len(label_columns) != 1:
        return metadata_by_column
    return {
        name: metadata
        if metadata.labels or metadata.holds.startswith(("labels", "draft", PREDICTED_PREFIX))
        else replace(metadata, labels=label_columns[0].qualified_name)
        for name, metadata in metadata_by_column.items()
    }


def get_recorded_options(request: Request) -> dict[str, Any]:
    """Return the options to store: those that determine the labels, and the role and summary outputs."""
    options = request.get_options("rows", "neighborhood", "density", "clusters")
    options |= {
        name: value
        for name, value in request.get_options("output").items()
        if name not in _UNRECORDED_OPTIONS
    }
    if aggregates := request.output.aggregates:
        options["aggregate"] = [name for name, _ in aggregates]
    return _remove_sql(options)


def get_filter_kind(where: str | None) -> str | None:
    """Return "rolling" if `where` reads the clock, "fixed" if it does not, and None without a filter."""
    if not where:
        return None
    return "rolling" if _CLOCK_PATTERN.search(where) else "fixed"


def _remove_sql(options: dict[str, Any]) -> dict[str, Any]:
    """Drop all that derives from SQL text, since any role can read a comment and test guesses against a hash."""
    public_options = options | {name: True for name in RAW_SQL_OPTIONS if name in options}
    if "aggregate" in options:
        public_options["aggregate"] = [name.partition("=")[0] for name in options["aggregate"]]
    return public_options


_UNRECORDED_OPTIONS = ("column", "into", "overwrite", "fire_triggers", "dry_run", "match")


def _parse_line(line: str) -> dict[str, Any] | None:
    """Return the JSON object of a metadata line, or None for any other line."""
    try:
        fields = json.loads(line.removeprefix(_PREFIX)) if line.startswith(_PREFIX) else None
    except ValueError:
        return None
    return fields if isinstance(fields, dict) and "format" in fields else None
