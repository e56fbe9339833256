"""Installation of the plugin into a QGIS profile or a zip archive."""

import json
import os
import re
import shutil
import sys
import zipfile
from importlib.metadata import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from dbscan_db.errors import InputError
from dbscan_db.formats.target import write_atomically

PLUGIN_NAME = "dbscan_db_provider"
_APPLICATION_NAMES = ("QGIS3", "QGIS4")
"""Each major version of QGIS has a profiles directory and a settings file with its application name."""
_METADATA_TEMPLATE = """[general]
name=dbscan_db
description={Summary}
about=Adds dbscan_db to the Processing Toolbox. It runs the dbscan-db command, which is installed apart from QGIS.
version={Version}
author={Author}
qgisMinimumVersion=3.40
qgisMaximumVersion=4.99
hasProcessingProvider=yes
category=Analysis
"""


def build_plugin_files(command: list[str], options: dict[str, Any]) -> dict[str, bytes]:
    """Return the content of each plugin file, by file name.

    `command` is the argument list that starts dbscan-db. `options` describes the options of each subcommand.
    """
    package = files("dbscan_db")
    sources = [
        *(package / "qgis" / "plugin").iterdir(),
        package / "errors.py",
        package / "formats" / "styles.py",
    ]
    return {source.name: source.read_bytes() for source in sources if source.name.endswith(".py")} | {
        "metadata.txt": _METADATA_TEMPLATE.format_map(metadata("dbscan_db")).encode(),
        "declared.json": json.dumps({"command": command, "options": options}, indent=1).encode(),
    }


def find_default_profiles() -> list[Path]:
    """Return the profile named default of each QGIS version that has run, or of all versions if none has."""
    if custom_directory := os.environ.get("QGIS_CUSTOM_CONFIG_PATH"):
        return [Path(custom_directory, "profiles", "default")]
    data_directory = user_data_path("QGIS", False, roaming=True)
    profiles = [data_directory / name / "profiles" / "default" for name in _APPLICATION_NAMES]
    return [profile for profile in profiles if profile.parent.is_dir()] or profiles


def install(profile: Path, options: dict[str, Any]) -> Path:
    """Write and enable the plugin in `profile`, and return its directory. It will run this Python's dbscan_db."""
    directory = _get_plugin_directory(profile)
    contents = build_plugin_files([sys.executable, "-P", "-m", "dbscan_db"], options)
    uninstall(profile)
    directory.mkdir(parents=True)
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    for settings_path in _find_settings_files(profile):
        _set_plugin_enabled(settings_path, enabled=True)
    return directory


def uninstall(profile: Path) -> bool:
    """Remove the plugin from `profile`, and return whether it was installed."""
    if is_installed := _get_plugin_directory(profile).exists():
        shutil.rmtree(_get_plugin_directory(profile))
        for settings_path in _find_settings_files(profile):
            _set_plugin_enabled(settings_path, enabled=False)
    return is_installed


def write_zip(path: Path, options: dict[str, Any], overwrite: bool) -> None:
    """Write the plugin as a zip archive. It looks up dbscan-db on the PATH, so it works on any computer."""
    if path.suffix.lower() != ".zip":
        raise InputError(f"QGIS installs from a zip; end the name {path.name} with .zip.")
    with (
        write_atomically(path, overwrite) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, content in build_plugin_files(["dbscan-db"], options).items():
            archive.writestr(f"{PLUGIN_NAME}/{name}", content)


def _get_plugin_directory(profile: Path) -> Path:
    return profile / "python" / "plugins" / PLUGIN_NAME


def _find_settings_files(profile: Path) -> list[Path]:
    """Return the settings file of each QGIS version that uses `profile`, or of all versions if that is unknown."""
    directory = profile / ("qgis.org" if sys.platform == "darwin" else "QGIS")
    paths = [directory / f"{name}.ini" for name in _APPLICATION_NAMES]
    application_name = profile.absolute().parent.parent.name  # as in QGIS4/profiles/default
    used_paths = [path for path in paths if path.exists() or path.stem == application_name]
    return [path.resolve() for path in used_paths or paths]


def _set_plugin_enabled(settings_path: Path, *, enabled: bool) -> None:
    """Add or remove the plugin's line in a QGIS settings file, atomically.

    configparser is not used because it rewrites the other lines in ways that Qt misreads.
    """
    text = settings_path.read_text("latin-1") if settings_path.exists() else ""
    text = re.sub(rf"(?m)^{PLUGIN_NAME}=.*\n?", "", text)
    if enabled:
        before, _, after = text.partition("[PythonPlugins]\n")
        text = f"{before.rstrip()}\n\n[PythonPlugins]\n{PLUGIN_NAME}=true\n{after}".lstrip()
    settings_path.parent.mkdir(exist_ok=True)
    draft = settings_path.with_suffix(".dbscan_db")
    draft.touch(settings_path.stat().st_mode if settings_path.exists() else 0o600)  # it can hold passwords
    draft.write_text(text, "latin-1")
    draft.replace(settings_path)
