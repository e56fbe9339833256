"""The public verbs have static types and NumPy-style docstrings."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import dbscan_db

ROOT = Path(__file__).parents[1]
VERBS = [name for name in dbscan_db.__all__ if name.islower()]
VALID_CALLS = [
    'count: int = dbscan_db.cluster("url", "t", eps="150m", min_points=10, group_by=["a", "b"]).clusters',
    'dbscan_db.labels([[0.0, 1.0]], eps=1.5, method="hdbscan")',
    'eps: str = dbscan_db.suggest("url", "t", min_points=10).eps',
    'dbscan_db.jobs.add("url", "nightly", "t", eps="150m", every="1d")',
]
INVALID_CALLS = {
    'dbscan_db.cluster("url", "t", esp="150m")': "call-arg",
    'dbscan_db.cluster("url", "t", min_points="ten")': "arg-type",
    'dbscan_db.cluster("url", "t", method="kmeans")': "arg-type",
    "dbscan_db.labels([[0.0, 1.0]], min_samples=3)": "call-overload",
    'dbscan_db.suggest("url", "t", eps="150m")': "call-arg",
    'dbscan_db.load("url", "a.csv", "t", srid="4326")': "call-overload",
    'dbscan_db.jobs.add("url", "nightly", "t", esp="150m")': "call-arg",
    'name: str = dbscan_db.quality("url", "t").clusters': "assignment",
}


def test_mypy_rejects_misspelled_options_and_wrong_types(tmp_path):
    lines = ["import dbscan_db", *VALID_CALLS, *INVALID_CALLS]
    (script := tmp_path / "calls.py").write_text("\n".join(lines))
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", script],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"calls\.py:(\d+): error: .*\[([\w-]+)\]", process.stdout)
    assert {lines[int(number) - 1]: code for number, code in errors} == INVALID_CALLS, process.stdout


def test_generated_keywords_are_current():
    generator = runpy.run_path(str(ROOT / "tools" / "generate_keywords.py"))
    actual = generator["MODULE_PATH"].read_text(encoding="utf-8")
    assert actual == generator["render_module"](), "run: make generated"


@pytest.mark.parametrize("name", VERBS)
def test_docstring_describes_every_parameter(name):
    verb = getattr(dbscan_db, name)
    docstring = inspect.getdoc(verb)
    assert {"Parameters", "Returns", "Examples"} <= set(re.findall(r"^(\w+)\n-+$", docstring, re.MULTILINE))
    section = docstring.partition("Parameters\n")[2].partition("\nReturns\n")[0]
    documented = re.findall(r"\w+", " ".join(re.findall(r"^([\w*, ]+)(?::.*)?$", section, re.MULTILINE)))
    assert set(
        verb.__code__.co_varnames[: verb.__code__.co_argcount + verb.__code__.co_kwonlyargcount]
    ) <= set(documented)


def test_input_error_is_a_value_error():
    with pytest.raises(ValueError, match="`min_points` cannot be 0"):
        dbscan_db.labels([[0.0, 1.0]], eps=1, min_points=0)
