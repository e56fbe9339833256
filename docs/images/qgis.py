"""Draw qgis.png: run `xvfb-run -s "-screen 0 1400x800x24" python -m docs.images.qgis`. See tests/real_qgis.py."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd
import numpy as np
from PIL import Image

from tests.real_qgis import Qgis

IMAGE_PATH = Path(__file__).with_suffix(".png").absolute()
QGIS_SCRIPT = """
import os, processing
from qgis.core import *
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtWidgets import QDockWidget, QToolBar
from qgis.utils import iface

window, dialogs = iface.mainWindow(), []

def run_algorithm():
    for widget in window.findChildren(QToolBar) + window.findChildren(QDockWidget):
        widget.setVisible(widget.objectName() == "Layers")
    window.setGeometry(0, 0, 1300, 680)
    parameters = {"INPUT": iface.activeLayer(), "EPS": "90m", "MIN_POINTS": 12, "OUTLINES": "TEMPORARY_OUTPUT"}
    dialogs.append(processing.createAlgorithmDialog("dbscan_db:cluster", parameters))
    dialogs[0].setGeometry(660, 30, 640, 625)
    dialogs[0].algorithmFinished.connect(lambda *_: QTimer.singleShot(1000, save_screenshot))
    dialogs[0].show()
    dialogs[0].runButton().click()

def save_screenshot():
    dialogs[0].showParameters()
    QgsProject.instance().layerTreeRoot().findLayers()[-1].setItemVisibilityChecked(False)
    iface.messageBar().clearWidgets()
    iface.mapCanvas().setExtent(QgsRectangle(499900, 5200000, 508300, 5203000))
    iface.mapCanvas().refresh()
    QTimer.singleShot(3000, lambda: (window.screen().grabWindow(0, 0, 0, 1300, 680).save("shot.png"), os._exit(0)))

QTimer.singleShot(3000, run_algorithm)
"""

rng = np.random.default_rng(3)
centers = np.repeat(rng.uniform(250, 2750, (14, 2)), rng.integers(60, 200, 14), 0)
points = np.r_[rng.normal(centers, 65), rng.uniform(0, 3000, (700, 2))] + np.array([500_000, 5_200_000])
with TemporaryDirectory() as directory_name:
    home_directory = Path(directory_name)
    gpd.GeoDataFrame(geometry=gpd.points_from_xy(*points.T), crs=32632).to_file(home_directory / "trees.gpkg")
    (home_directory / "draw.py").write_text(QGIS_SCRIPT)
    qgis = Qgis(home_directory)
    command = [
        qgis.prefix / "bin" / "qgis",
        "--nologo",
        "--noversioncheck",
        "--code",
        "draw.py",
        "trees.gpkg",
    ]
    with (qgis.profile / "QGIS" / "QGIS3.ini").open("a") as settings:
        settings.write("\n[core]\nNewsFeed\\http00008000\\disabled=true\n")
    subprocess.run(
        command,
        cwd=home_directory,
        env=qgis.environment | {"QT_QPA_PLATFORM": "xcb"},
        check=True,
        timeout=120,
    )
    Image.open(home_directory / "shot.png").convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
        IMAGE_PATH, optimize=True
    )
