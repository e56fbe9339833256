"""The plugin object that QGIS loads, and its Processing Toolbox provider."""

from processing.core.ProcessingConfig import ProcessingConfig, Setting
from qgis.core import QgsApplication, QgsProcessingProvider

from .algorithms import (
    ClusterAlgorithm,
    ClusterTableAlgorithm,
    HotSpotsAlgorithm,
    SuggestAlgorithm,
    SweepAlgorithm,
)
from .command import COMMAND_SETTING
from .layers import OUTPUT_EXTENSIONS


class Provider(QgsProcessingProvider):
    """The dbscan_db group in the Processing Toolbox."""

    def id(self) -> str:
        """Return the prefix of the algorithm ids."""
        return "dbscan_db"

    def name(self) -> str:
        """Return the name shown in the toolbox."""
        return "dbscan_db"

    def load(self) -> bool:
        """Register the setting for the command's path, and load the algorithms."""
        ProcessingConfig.settingIcons[self.name()] = self.icon()
        ProcessingConfig.addSetting(
            Setting(self.name(), COMMAND_SETTING, "Path of dbscan-db", "", valuetype=Setting.FILE)
        )
        ProcessingConfig.readSettings()
        self.refreshAlgorithms()
        return True

    def unload(self) -> None:
        """Remove the setting for the command's path."""
        ProcessingConfig.removeSetting(COMMAND_SETTING)

    def loadAlgorithms(self) -> None:
        """Register each algorithm."""
        for algorithm in (
            ClusterAlgorithm,
            ClusterTableAlgorithm,
            HotSpotsAlgorithm,
            SuggestAlgorithm,
            SweepAlgorithm,
        ):
            self.addAlgorithm(algorithm())

    def supportsNonFileBasedOutput(self) -> bool:
        """Return False, so that a temporary output is a GeoPackage, which the command can write."""
        return False

    def supportedOutputVectorLayerExtensions(self) -> list[str]:
        """Return the file extensions that the command can write."""
        return OUTPUT_EXTENSIONS


class Plugin:
    """The lifecycle hooks that QGIS calls."""

    def initProcessing(self) -> None:
        """Register the provider. qgis_process calls this instead of `initGui`."""
        self.provider = Provider()
        QgsApplication.processingRegistry().addProvider(self.provider)

    def initGui(self) -> None:
        """Register the provider in the desktop application."""
        self.initProcessing()

    def unload(self) -> None:
        """Unregister the provider."""
        QgsApplication.processingRegistry().removeProvider(self.provider)
