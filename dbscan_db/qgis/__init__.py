"""The QGIS plugin.

`install` runs in dbscan_db's Python. `plugin` runs in QGIS's Python and cannot import dbscan_db.
"""
