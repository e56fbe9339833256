"""QGIS with the plugin installed, for tests, the benchmark and the guide's picture.

It is conda-forge's build, in the directory that DBSCAN_DB_TEST_QGIS names or with its qgis_process on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

_SERVER = """
import json, os, sys, time, traceback
responses = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
from qgis.core import *
from qgis.PyQt.QtCore import *
QCoreApplication.setOrganizationName("QGIS")
QCoreApplication.setApplicationName("QGIS3")
app = QgsApplication([], True, sys.argv[1])
app.initQgis()
import processing, qgis.utils
from processing.core.Processing import Processing
Processing.initialize()
sys.path.append(sys.argv[1] + "/python/plugins")
assert qgis.utils.loadPlugin("dbscan_db_provider") and qgis.utils.startProcessingPlugin("dbscan_db_provider")
for line in sys.stdin:
    code, variables = json.loads(line)
    try:
        globals().update(variables,  answer=None)
        exec(code)
        print(json.dumps([None, answer], default=lambda null: None), file=responses, flush=True)
    except Exception as error:
        message = str(error) if isinstance(error, QgsProcessingException) else traceback.format_exc()
        print(json.dumps([message, None]), file=responses, flush=True)
os._exit(0)
"""


class QgisError(Exception):
    """An exception that was raised in QGIS's Python."""


class Qgis:
    """A QGIS process. A call runs code there with the given variables, and returns the value of `answer`."""

    def __init__(self, home: Path):
        program = shutil.which("qgis_process")
        assert program or "DBSCAN_DB_TEST_QGIS" in os.environ, "Set DBSCAN_DB_TEST_QGIS to QGIS's directory."
        self.prefix = prefix = Path(
            os.environ.get("DBSCAN_DB_TEST_QGIS") or Path(program).resolve().parents[1]
        )
        self.profile = home / "profiles" / "default"
        base_environment = os.environ | {"QGIS_CUSTOM_CONFIG_PATH": str(home)}
        subprocess.run(
            [sys.executable, "-m", "dbscan_db", "qgis", "install"],
            env=base_environment,
            check=True,
            capture_output=True,
        )
        # As QGIS's launchers set them. dbscan-db would not start with these.
        self.environment = base_environment | {
            "PATH": f"{prefix}/bin:{os.defpath}",
            "PYTHONHOME": str(prefix),
            "PYTHONPATH": f"{prefix}/share/qgis/python:{prefix}/share/qgis/python/plugins",
            "PROJ_DATA": f"{prefix}/share/proj",
            "GDAL_DATA": f"{prefix}/share/gdal",
            "QGIS_PREFIX_PATH": str(prefix),
            "QT_QPA_PLATFORM": "offscreen",
        }

    def __enter__(self):
        self._process = subprocess.Popen(
            [self.prefix / "bin" / "python", "-P", "-c", _SERVER, self.profile],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __call__(self, code, **variables):
        print(
            json.dumps([textwrap.dedent(code), variables], default=str), file=self._process.stdin, flush=True
        )
        error, answer = json.loads(self._process.stdout.readline() or '["QGIS ended", null]')
        if error:
            raise QgisError(error)
        return answer
