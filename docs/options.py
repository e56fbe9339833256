"""Generate reference/options.md from the declarations of the options and commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbscan_db.cli import load_commands
from dbscan_db.engine.request import get_declared_options
from dbscan_db.errors import format_with_flags

PAGE_PATH = Path(__file__).parent / "reference" / "options.md"
SECTION_TITLES = {
    "rows": "Which rows",
    "neighborhood": "Who is a neighbor",
    "density": "What is dense",
    "clusters": "What counts as a cluster",
    "output": "Where the labels go",
    "execution": "How the work is done",
}
INTRODUCTION = """<!-- Written by `make generated`. -->

# Options

Python and SQL take the same names with underscores, and QGIS in capitals: `--min-points` is `min_points` and `MIN_POINTS`.
`--3d` is `three_d`, and [SQL](extension.md) renames those that are its keywords. Options marked † need a table in PostGIS.
An option is given once, unless it says otherwise.
"""
COMMON_FLAGS = ("--db", "--json", "--help")


def render_page() -> str:
    """Return the Markdown of the options reference."""
    lines = [INTRODUCTION]
    for section, title in SECTION_TITLES.items():
        options = [option for option in get_declared_options().values() if option.section == section]
        rows = [
            _format_row(option.flag, option.metavar, format_with_flags(option.help), option.database)
            for option in options
        ]
        lines += [f"## {title}\n", "| option | meaning |", "| --- | --- |", *rows, ""]
    lines += [
        "## Commands\n",
        "Each takes `--help`, and `--db URL` and `--json` where they apply; `dbscan-db --version` prints the version.",
        "An option that several commands share stands here once, and `--help` lists all that a command takes.\n",
        "| command or option | meaning |",
        "| --- | --- |",
    ]
    seen_help = {format_with_flags(option.help) for option in get_declared_options().values()}
    return "\n".join([*lines, *_iter_command_rows("", load_commands(), seen_help)]) + "\n"


def _iter_command_rows(name: str, group: Any, seen_help: set[str]) -> Iterator[str]:
    """Yield table rows for the commands of `group`, omitting options whose help is in `seen_help`."""
    for command_name, command in sorted(
        group.commands.items(), key=lambda pair: (pair[0] != "load", pair[0])
    ):
        if hasattr(command, "commands"):
            yield from _iter_command_rows(f"{name}{command_name} ", command, seen_help)
            continue
        arguments = [
            parameter.name.upper() for parameter in command.params if not parameter.opts[0].startswith("-")
        ]
        yield f"| **{' '.join([name + command_name, *arguments])}** | {command.help.splitlines()[0]} |"
        for parameter in command.params:
            if (
                parameter.opts[0].startswith("-")
                and parameter.opts[0] not in COMMON_FLAGS
                and parameter.help not in seen_help
            ):
                seen_help.add(parameter.help)
                yield _format_row(", ".join(parameter.opts), parameter.metavar, parameter.help)


def _format_row(flag: str, metavar: str | None, meaning: str, database: bool = False) -> str:
    # Markdown renderers disagree on an escaped "|" in a code span within a table.
    usage = " ".join(filter(None, [flag, metavar])).replace("|", "` or `")
    cells = (f"`{usage}` †" if database else f"`{usage}`", meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
