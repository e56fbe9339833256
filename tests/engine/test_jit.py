"""The disk cache of compiled kernels is invalidated when their sources change."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dbscan_db

KERNEL_SOURCE = """
from dbscan_db.engine.kernels.jit import jit_no_alloc
from dbscan_db.engine.kernels.tree import LEAF_SIZE

@jit_no_alloc
def get_leaf_size():
    return LEAF_SIZE
"""
SCRIPT = """
from dbscan_db.engine.kernels import jit
jit._LAST_TESTED_NUMBA = jit._LAST_TESTED_NUMBA if {is_tested_version} else (0, 0)
from dbscan_db.engine.kernels.trial import get_leaf_size
print(get_leaf_size(), sum(get_leaf_size.dispatcher.stats.cache_hits.values()))
"""


@pytest.mark.parametrize("is_tested_version", [True, False], ids=["private cache", "public cache"])
def test_changed_constant_in_imported_module_invalidates_cache(tmp_path, is_tested_version):
    shutil.copytree(
        Path(dbscan_db.__file__).parent, tmp_path / "dbscan_db", ignore=shutil.ignore_patterns("__pycache__")
    )
    kernels = tmp_path / "dbscan_db" / "engine" / "kernels"
    (kernels / "trial.py").write_text(KERNEL_SOURCE)

    def run_script():
        command = [sys.executable, "-B", "-c", SCRIPT.format(is_tested_version=is_tested_version)]
        return subprocess.check_output(
            command, cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": ""}, text=True
        ).split()

    assert [run_script(), run_script()] == [["24", "0"], ["24", "1"]]
    (kernels / "tree.py").write_text(
        (kernels / "tree.py").read_text().replace("LEAF_SIZE = 24", "LEAF_SIZE = 25")
    )
    assert run_script() == ["25", "0"]
