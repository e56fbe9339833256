"""The dbscan_db Processing provider. It runs the dbscan-db command, and needs only what comes with QGIS.

`dbscan-db qgis install` adds declared.json, metadata.txt, and copies of errors.py and styles.py to these files.
"""

from typing import Any


def classFactory(iface: Any) -> Any:
    """Create the plugin. QGIS calls this entry point by name."""
    from .provider import Plugin

    return Plugin()
