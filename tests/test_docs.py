"""The examples in the docs run, and the docs name every command and option.

Each page runs from top to bottom in an empty directory, on a fresh database: its sql, python and console blocks.
In a console block, the lines under a `$ ` command must appear in its output, with `...` for any text.
It must fail if one of them starts with "Error: ", and otherwise succeed.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(sql|python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, url, conn, tmp_path, data_directory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBSCAN_DB_URL", url)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": __name__}
    for language, text in BLOCK.findall(page.read_text()):
        if language == "sql":
            conn.execute(text)
        elif language == "python":
            exec(compile(text, str(page), "exec"), namespace)
        else:
            for example in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                run_in_shell(*example.splitlines())


def run_in_shell(command, *lines):
    process = subprocess.run(
        ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert bool(process.returncode) == any(line.startswith("Error: ") for line in lines), process.stdout
    for line in lines:
        assert re.search(".*".join(re.escape(part.strip()) for part in line.split("...")), process.stdout), (
            line,
            process.stdout,
        )


def test_options_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "options.py"))
    assert script["PAGE_PATH"].read_text(encoding="utf-8") == script["render_page"](), "run: make generated"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [
                re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles
            ], heading
