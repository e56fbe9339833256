"""The plugin's installation, and the command behavior that it relies on. These tests need no QGIS."""

import ast
import configparser
import json
import sys
import zipfile

import pytest

ORGANIZATION = "qgis.org" if sys.platform == "darwin" else "QGIS"


@pytest.mark.parametrize("section", ["", "[PythonPlugins]\nprocessing=true\n\n"])
def test_install_and_uninstall_change_only_plugin_setting(cli, tmp_path, section):
    settings = tmp_path / ORGANIZATION / "QGIS3.ini"
    settings.parent.mkdir()
    original_text = f'[UI]\nstate="@ByteArray(\\0\\xff;%)"\nname=Zürich\n\n{section}[locale]\nuserLocale=de\n'
    settings.write_text(original_text)
    settings.chmod(0o600)
    for _ in range(2):
        assert cli("qgis", "install", "--profile", tmp_path).returncode == 0
    assert settings.read_text().count("[PythonPlugins]\ndbscan_db_provider=true\n") == 1
    assert (tmp_path / "python/plugins/dbscan_db_provider/metadata.txt").exists()
    assert json.loads(cli("qgis", "uninstall", "--profile", tmp_path, "--json").stdout) == {"removed": True}
    assert settings.read_text().startswith(original_text) and "dbscan_db" not in settings.read_text()
    assert settings.stat().st_mode & 0o777 == 0o600 and not any((tmp_path / "python/plugins").iterdir())


def test_missing_profile_directory_is_rejected(cli, tmp_path):
    process = cli("qgis", "install", "--profile", tmp_path / "typo")
    assert (
        process.returncode == 2 and "There is no directory" in process.stderr and not any(tmp_path.iterdir())
    )


def test_a_program_reads_steps_and_messages_as_json(cli, tmp_path):
    (path := tmp_path / "p.csv").write_text("x,y\n1,1\n1,1\n")
    process = cli(
        "labels",
        path,
        "--eps",
        "1m",
        "--weight",
        "w",
        "--min-weight",
        2,
        "-o",
        tmp_path / "o.csv",
        env={"DBSCAN_DB_MESSAGES": "json"},
    )
    first, *others, last = map(json.loads, process.stderr.splitlines())
    assert first == {"step": "Reading p.csv", "percent": 0}
    assert any(message.get("level") == "info" and "`srid=0`" in message["text"] for message in others)
    assert last == {"level": "error", "text": "There is no column w in p.csv; give `weight` one of x, y."}


def test_suggest_takes_a_file_and_names_the_command_for_it(cli, tmp_path):
    (tmp_path / "p.csv").write_text("a,b\n" + "".join(f"{n * n},0\n" for n in range(30)))
    process = cli("suggest", "p.csv", "--x", "a", "--y", "b", "--srid", 0, "--json", cwd=tmp_path)
    _, *arguments = json.loads(process.stdout)["command"].split()
    assert cli(*arguments, cwd=tmp_path).returncode == 0 and (tmp_path / "labeled.gpkg").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_DATA_HOME redirects the profiles only on Linux")
@pytest.mark.parametrize("versions", [["QGIS3"], ["QGIS4"], ["QGIS3", "QGIS4"], []])
def test_the_plugin_is_installed_for_each_qgis_found(cli, tmp_path, versions):
    for name in versions:
        (tmp_path / "QGIS" / name / "profiles" / "default").mkdir(parents=True)
    environment = {"XDG_DATA_HOME": str(tmp_path), "QGIS_CUSTOM_CONFIG_PATH": ""}
    process = cli("qgis", "install", "--json", env=environment)
    expected_versions = versions or ["QGIS3", "QGIS4"]
    profiles = [tmp_path / "QGIS" / name / "profiles" / "default" for name in expected_versions]
    plugins = [profile / "python" / "plugins" / "dbscan_db_provider" for profile in profiles]
    assert json.loads(process.stdout) == {"folder": str(plugins[0]), "folders": list(map(str, plugins))}
    assert sorted(path.name for path in (tmp_path / "QGIS").iterdir()) == expected_versions
    for name, profile, plugin in zip(expected_versions, profiles, plugins, strict=True):
        (settings,) = (profile / ORGANIZATION).iterdir()
        assert settings.name == f"{name}.ini" and "dbscan_db_provider=true" in settings.read_text()
        metadata = configparser.ConfigParser()
        metadata.read(plugin / "metadata.txt")
        assert metadata["general"]["qgisMaximumVersion"] == "4.99"
    assert cli("qgis", "uninstall", env=environment).returncode == 0
    assert not any(plugin.exists() for plugin in plugins)
    assert not any("dbscan_db" in settings.read_text() for settings in tmp_path.rglob("*.ini"))


@pytest.mark.parametrize("names", [["QGIS4.ini"], ["QGIS3.ini", "QGIS4.ini"], []])
def test_the_plugin_is_enabled_for_each_qgis_that_uses_a_profile(cli, tmp_path, names):
    (directory := tmp_path / ORGANIZATION).mkdir()
    for name in names:
        (directory / name).touch()
    assert cli("qgis", "install", "--profile", tmp_path).returncode == 0
    enabled = {path.name: "dbscan_db_provider=true" in path.read_text() for path in directory.iterdir()}
    assert enabled == dict.fromkeys(names or ["QGIS3.ini", "QGIS4.ini"], True)


def test_each_file_of_the_plugin_has_the_syntax_and_annotations_of_python_3_9(cli, tmp_path):
    assert cli("qgis", "zip", tmp_path / "plugin.zip").returncode == 0
    with zipfile.ZipFile(tmp_path / "plugin.zip") as archive:
        sources = {name: archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")}
    assert {"dbscan_db_provider/errors.py", "dbscan_db_provider/styles.py"} < sources.keys()
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source, name, feature_version=(3, 9))):
            for annotation in filter(
                None, (getattr(node, field, None) for field in ("annotation", "returns"))
            ):
                if "|" in ast.unparse(annotation):  # Python 3.9 cannot evaluate a union of types
                    assert "from __future__ import annotations" in source, name
