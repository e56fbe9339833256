"""Write dbscan_db/options/keywords.py, the static types of the options, from their declarations."""

import subprocess
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

from dbscan_db.analysis.hotspots.options import get_hotspot_options
from dbscan_db.engine.request import LABEL_SECTIONS, get_declared_options
from dbscan_db.options import Option, iter_declared_options
from dbscan_db.options.reading import ReadOptions

MODULE_PATH = Path(__file__).parents[1] / "dbscan_db" / "options" / "keywords.py"
HEADER = '''"""The keyword options of the public verbs, for type checkers and editors. Written by `make generated`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

lazy from dbscan_db.options.arguments import ColumnLike, SqlLike, TableLike
'''
TYPES_BY_METAVAR = {
    "COL": "ColumnLike",
    "CRS": "Any",
    "D": "str | float",
    "A": "str | float",
    "T": "str | timedelta",
    "SQL": "SqlLike",
    "TABLE": "TableLike",
    "NAME=SQL": "str | Sequence[str] | Mapping[str, SqlLike]",
}
TYPES_BY_KIND = {object: "Any", tuple: "ColumnLike | Sequence[ColumnLike]"}


def format_type(option: Option) -> str:
    """Return the annotation for the values that `option` accepts."""
    if option.choices:
        return f"Literal{list(option.choices)} | None"
    if option.kind in TYPES_BY_KIND and not option.parse:
        return f"{TYPES_BY_KIND[option.kind]} | None"
    return f"{TYPES_BY_METAVAR.get(option.metavar or '', option.kind.__name__)} | None"


def list_classes() -> list[tuple[str, str, list[str], list[Option]]]:
    """Return the name, docstring, base classes and options of each TypedDict."""

    def select_options(*names: str, without: Iterable[str] = ()) -> list[Option]:
        options = get_declared_options().values()
        return [o for o in options if (o.name in names or o.section in names) and o.name not in without]

    distances = ("three_d", "features", "standardize", "metric")
    in_memory = [option for option in select_options("output") if not option.database]
    return [
        (
            "ReadKeywords",
            "Options for reading a file.",
            [],
            [option for option in iter_declared_options(ReadOptions, "reading") if option.name != "geom"],
        ),
        (
            "RowKeywords",
            "Options that select rows and measure distances.",
            ["ReadKeywords"],
            select_options("rows", *distances, "workers", "timeout", "memory"),
        ),
        ("SuggestKeywords", "Options of `suggest`.", ["RowKeywords"], select_options("min_points")),
        (
            "SweepKeywords",
            "Options of `sweep`.",
            ["RowKeywords"],
            select_options(
                "neighborhood", "density", "no_borders", "min_cluster_size", without=("eps", "min_points")
            ),
        ),
        (
            "LabelKeywords",
            "Options of `labels`.",
            ["SuggestKeywords", "SweepKeywords"],
            [*select_options(*LABEL_SECTIONS), *in_memory],
        ),
        (
            "StoredKeywords",
            "Options that identify a stored clustering.",
            ["LabelKeywords"],
            select_options("into", "strategy"),
        ),
        (
            "ClusterKeywords",
            "Options of `cluster`.",
            [],
            [*get_declared_options().values()],
        ),
        ("HotSpotKeywords", "Options of `hotspots`.", ["ReadKeywords"], [*get_hotspot_options().values()]),
    ]


def render_module() -> str:
    """Return the formatted text of the module."""
    lines, fields = [HEADER], {}
    for name, docstring, bases, options in list_classes():
        inherited = {field for base in bases for field in fields[base]}
        fields[name] = inherited | {option.name for option in options}
        lines.append(
            f'class {name}({", ".join(bases) or "TypedDict"}, total=False):\n    """{docstring}"""\n'
        )
        for option in options:
            if option.name not in inherited:
                description = textwrap.fill(option.help, 100, subsequent_indent="    ")
                lines.append(f'    {option.name}: {format_type(option)}\n    """{description}"""')
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", MODULE_PATH]
    return subprocess.check_output(formatter, input="\n".join(lines), text=True)


if __name__ == "__main__":
    MODULE_PATH.write_text(render_module(), encoding="utf-8")
