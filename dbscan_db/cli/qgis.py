"""The `qgis` commands, and the option descriptions that the plugin is built from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from dbscan_db.analysis.hotspots import options as hot_spots
from dbscan_db.cli.shell import app, declare_flag, print_result, register_command
from dbscan_db.cli.sources import READ_OPTIONS
from dbscan_db.engine.request import get_declared_options
from dbscan_db.errors import InputError, format_with_flags
from dbscan_db.options import Option
lazy from dbscan_db.qgis import install as library

qgis_app = click.Group("qgis", help="Add dbscan_db to QGIS's toolbox.")
app.add_command(qgis_app)

_profile_option = click.option(
    "--profile", type=Path, metavar="DIRECTORY", help="A QGIS user profile; by default, each QGIS's default."
)
_EXPORTED_FIELDS = ("name", "metavar", "help", "default", "choices", "columns", "database", "least")
_PLUGIN_SUPPLIED_OPTIONS = {
    *(name for name in READ_OPTIONS if name != "skip_invalid"),
    "source",
    "table",
    "query",
    "db",
    "as_json",
    "output",
    "file",
    "plot",
}
"""The options that the plugin derives from its layers and destinations."""


@register_command(qgis_app)
@_profile_option
def install(profile: Path | None, as_json: bool) -> None:
    """Install the plugin and switch it on. Run it again after upgrading dbscan_db."""
    with _open_profiles(profile) as profiles:
        directories = [library.install(path, describe_command_options()) for path in profiles]
    lines = [f"Installed in {directory}." for directory in directories]
    lines.append("Restart QGIS, and look for dbscan_db in the Processing Toolbox.")
    print_result(as_json, {"folder": directories[0], "folders": directories}, "\n".join(lines))


@register_command(qgis_app)
@_profile_option
def uninstall(profile: Path | None, as_json: bool) -> None:
    """Remove the plugin."""
    with _open_profiles(profile) as profiles:
        removed = False
        for path in profiles:
            removed |= library.uninstall(path)
    print_result(
        as_json, {"removed": removed}, "Removed the plugin." if removed else "There is nothing to remove."
    )


@register_command(qgis_app, "zip")
@click.argument("file", type=Path, help="Ending in .zip.")
@declare_flag("--overwrite", "Replace the file if it exists.")
def write_zip(file: Path, overwrite: bool, as_json: bool) -> None:
    """Write the plugin as a file for QGIS's Install from ZIP."""
    library.write_zip(file, describe_command_options(), overwrite)
    print_result(as_json, {"file": file}, f"Wrote {file}.")


def describe_command_options() -> dict[str, list[dict[str, Any]]]:
    """Return JSON-serializable descriptions of the options of each command that the plugin runs."""
    declared_options = [*get_declared_options().values(), *hot_spots.get_hotspot_options().values()]

    def describe_parameter(parameter: Any) -> dict[str, Any]:
        # A command may have an option of its own under a declared name, as sweep has several eps.
        matches = (
            option
            for option in declared_options
            if (option.name, format_with_flags(option.help)) == (parameter.name, parameter.help)
        )
        option = next(
            matches,
            Option(parameter.name, "", bool if parameter.is_flag else str, parameter.metavar, parameter.help),
        )
        return {name: getattr(option, name) for name in _EXPORTED_FIELDS} | {
            "kind": option.kind.__name__,
            "flag": parameter.opts[0],
            "repeats": parameter.multiple,
        }

    return {
        name: [
            describe_parameter(parameter)
            for parameter in app.commands[name].params
            if parameter.name not in _PLUGIN_SUPPLIED_OPTIONS
        ]
        for name in ("labels", "cluster", "suggest", "sweep", "hotspots")
    }


@contextmanager
def _open_profiles(profile: Path | None) -> Iterator[list[Path]]:
    """Yield `profile` or the default profiles, and convert an OSError in the body to an InputError."""
    if profile and not profile.is_dir():
        raise InputError(
            f"There is no directory {profile}; give the one that QGIS opens from Settings, User Profiles."
        )
    try:
        yield [profile] if profile else library.find_default_profiles()
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be changed ({error.strerror}); give a `profile` that is yours."
        ) from None
