"""Every package is installed."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_is_listed():
    declared_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    actual_packages = {
        ".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("dbscan_db/**/__init__.py")
    }
    assert actual_packages <= set(declared_packages)
