"""The Processing algorithms, one per subcommand. All but ClusterTableAlgorithm pass the layer as a file."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    Qgis,
    QgsCredentials,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingOutputString,
    QgsProcessingOutputVectorLayer,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterFeatureSink,
    QgsProcessingParameterFileDestination,
    QgsProcessingUtils,
    QgsVectorLayer,
)
from qgis.PyQt.QtCore import QThread

from . import layers
from .base import ANY_LAYER, LAYER_OPTIONS, CommandAlgorithm, FileAlgorithm, ValuesByName
from .parameters import (
    format_with_labels,
    get_label,
)

_POLYGONS = Qgis.ProcessingSourceType.VectorPolygon
_COUNT_OUTPUTS = ("clusters", "core", "border", "noise", "skipped")


class ClusterAlgorithm(FileAlgorithm):
    """Makes a copy of the layer with two more fields: cluster_id, which is empty for noise, and role.

    Give the distance with its unit, such as 150m. It is measured in meters even if the layer is in degrees.
    """

    NAME = "cluster"
    TITLE = "Cluster"
    COMMAND = "labels"
    NUMBER_OUTPUTS = _COUNT_OUTPUTS

    def add_outputs(self) -> None:
        """Declare the labeled layer and the optional outlines."""
        self.addParameter(QgsProcessingParameterFeatureSink("OUTPUT", "Clusters"))
        self.addParameter(
            QgsProcessingParameterFeatureSink(
                "OUTLINES", "Outlines", _POLYGONS, optional=True, createByDefault=False
            )
        )

    def processAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run `labels`, and return the counts and the styled layers."""
        output, outlines = (
            self.resolve_output_path(name, parameters, context) for name in ("OUTPUT", "OUTLINES")
        )
        extra_arguments = [f"--output={output}", *([f"--summary={outlines}"] if outlines else [])]
        outputs = self.run_on_input(extra_arguments, context, feedback)
        style = layers.StylePostProcessor(self.option_values.get("column", "cluster_id"), summary=False)
        outputs["OUTPUT"] = self.finalize_output("OUTPUT", style, parameters, context)
        if outlines:
            style = layers.StylePostProcessor("cluster_id", summary=True)
            outputs["OUTLINES"] = self.finalize_output("OUTLINES", style, parameters, context)
        return outputs


class HotSpotsAlgorithm(FileAlgorithm):
    """Outlines the places where points are dense. With a time column and a period, it follows each over time.

    With simulations, it tests each hot spot against the rows expected there: from the location's own history,
    or from a baseline or controls.
    """

    NAME = COMMAND = "hotspots"
    TITLE = "Find hot spots"
    NUMBER_OUTPUTS = ("hot_spots",)
    REQUIRED_OPTIONS = ("eps",)
    BASIC_OPTIONS = ("eps", "min_points", "group_by", "time", "period", "simulations")

    def add_outputs(self) -> None:
        """Declare the choices of a null hypothesis, and the hot spot layer."""
        for name, help_text in (
            (
                "BASELINE",
                "Where rows are expected: polygons by area, lines by length, or points as a population.",
            ),
            ("CONTROLS", "A sample of points from the population, to pool with the rows and relabel."),
        ):
            definition = layers.SourceParameter(name, get_label(name.lower()), optional=True)
            definition.setHelp(help_text)
            self.addParameter(definition)
        uniform = QgsProcessingParameterBoolean("UNIFORM", "Uniform baseline", False)
        uniform.setHelp("Expect rows evenly over the area that they occupy, in place of a baseline layer.")
        self.addParameter(uniform)
        self.addParameter(QgsProcessingParameterFeatureSink("OUTPUT", "Hot spots", _POLYGONS))

    def processAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run `hotspots`, and return the hot spot count and the styled layer."""
        output = self.resolve_output_path("OUTPUT", parameters, context)
        extra_arguments = [f"--output={output}"]
        if self.parameterAsBoolean(parameters, "UNIFORM", context):
            if "BASELINE" in self.sources:
                raise QgsProcessingException("“Baseline” and “Uniform baseline” are both set; choose one.")
            extra_arguments.append("--baseline=uniform")
        for name in LAYER_OPTIONS:
            if self.identities.get(name.upper()) == self.identities["INPUT"]:
                if name == "controls":
                    raise QgsProcessingException("“Controls” is the input layer; choose a separate sample.")
                extra_arguments.append("--baseline=history")
            elif source := self.sources.get(name.upper()):
                # Always a copy, since the command takes no options for reading it.
                extra_arguments.append(f"--{name}={source.copy_to_geopackage(context, feedback)}")
        outputs = self.run_on_input(extra_arguments, context, feedback)
        if null_hypothesis := self.command_result["null_hypothesis"]:
            feedback.pushInfo(f"Tested against this: {null_hypothesis}")
        style = layers.HotSpotStylePostProcessor()
        return outputs | {"OUTPUT": self.finalize_output("OUTPUT", style, parameters, context)}


class SuggestAlgorithm(FileAlgorithm):
    """Suggests a distance for Cluster, at the knee of the k-distance graph. The log compares it with others."""

    NAME = COMMAND = "suggest"
    TITLE = "Suggest a distance"
    NUMBER_OUTPUTS = ("min_points",)

    def add_outputs(self) -> None:
        """Declare the suggested eps and the optional graph."""
        self.addOutput(QgsProcessingOutputString("EPS", get_label("eps")))
        file_filter = "PNG files (*.png);;SVG files (*.svg);;PDF files (*.pdf)"
        self.addParameter(
            QgsProcessingParameterFileDestination(
                "PLOT", "Graph", file_filter, optional=True, createByDefault=False
            )
        )

    def processAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run `suggest`, log its trials and notes, and return the suggestion."""
        plot = self.parameterAsFileOutput(parameters, "PLOT", context)
        outputs = self.run_on_input([f"--plot={plot}"] if plot else [], context, feedback)
        self.log_trials(feedback)
        feedback.pushInfo(f"Suggested: {self.command_result['eps']} ({self.command_result['reason']})")
        for note in self.command_result["notes"]:
            feedback.pushWarning(format_with_labels(note))
        return outputs | {"EPS": self.command_result["eps"]} | ({"PLOT": plot} if plot else {})


class SweepAlgorithm(FileAlgorithm):
    """Tries several distances and min points on one read, and makes a web page with a map and a slider over them."""

    NAME = COMMAND = "sweep"
    TITLE = "Compare distances"
    REQUIRED_OPTIONS = ("eps",)

    def add_outputs(self) -> None:
        """Declare the optional web page."""
        self.addParameter(
            QgsProcessingParameterFileDestination("OUTPUT", "Map", "HTML files (*.html)", optional=True)
        )

    def processAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run `sweep`, log its trials, and return the page's path."""
        page = self.parameterAsFileOutput(parameters, "OUTPUT", context)
        self.run_on_input([f"--output={page}"] if page else [], context, feedback)
        self.log_trials(feedback)
        return {"OUTPUT": page} if page else {}


def _is_connection_error(error: QgsProcessingException) -> bool:
    """Match the command's own text, since the server reports a rejected password in the server's language."""
    return "Cannot connect to the database" in str(error)


class ClusterTableAlgorithm(CommandAlgorithm):
    """Writes cluster_id to the table of a PostGIS layer, through the layer's own connection.

    Run again, it keeps the ids and writes only the labels that changed. The layer's filter and geometry type
    choose the rows; its selection does not.
    """

    NAME = "cluster_table"
    TITLE = "Cluster a PostGIS table"
    COMMAND = "cluster"
    NUMBER_OUTPUTS = (*_COUNT_OUTPUTS, "written")

    def initAlgorithm(self, configuration: Any = None) -> None:
        """Declare the PostGIS layer, the options and the outputs."""
        self.addParameter(layers.TableParameter("INPUT", "PostGIS layer", ANY_LAYER))
        self.add_options()
        self.addOutput(QgsProcessingOutputVectorLayer("OUTPUT", "The same layer"))

    def checkParameterValues(
        self, parameters: ValuesByName, context: QgsProcessingContext
    ) -> tuple[bool, str]:
        """Reject an input layer that is not a PostGIS table or has unsaved edits."""
        try:
            layers.PostgisLayerTable.from_layer(self.parameterAsVectorLayer(parameters, "INPUT", context))
        except QgsProcessingException as error:
            return False, str(error)
        return super().checkParameterValues(parameters, context)

    def prepareAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> bool:
        """Read the options, and derive the connection, `where` and `key` from the layer."""
        self.read_options(parameters, context)
        layer = self.parameterAsVectorLayer(parameters, "INPUT", context)
        self.table, self.layer_id = layers.PostgisLayerTable.from_layer(layer), layer.id()
        self.conninfo = self.table.build_conninfo()
        if filters := [
            *filter(
                None,
                [*self.table.build_geometry_filters(), layer.subsetString(), self.option_values.get("where")],
            )
        ]:
            joined = " AND ".join(f"({condition}\n)" for condition in filters)
            self.option_values["where"] = filters[0] if len(filters) == 1 else joined
        if self.table.key:
            self.option_values.setdefault("key", ",".join(self.table.key))
        return True

    def processAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run `cluster`, and retry once with QGIS's credentials if the server requires a password."""
        uri = self.table.uri
        extra_arguments = (
            [f"--geom={uri.geometryColumn()}"]
            if uri.geometryColumn() and "features" not in self.option_values
            else []
        )
        try:
            self.outputs = self.run_command(self.table.name, extra_arguments, feedback, self.conninfo)
        except QgsProcessingException as error:
            if not (_is_connection_error(error) and "password" in str(error)):
                raise
            # QGIS caches a typed password separately from the layer, and prompts if the cache has none.
            # get() removes the password from that cache, so only one that the server accepts is put back.
            realm, credentials = uri.connectionInfo(False), QgsCredentials.instance()
            has_credentials, user, password = credentials.get(realm, uri.username(), "", str(error))
            if not has_credentials:
                raise
            uri.setUsername(user)
            uri.setPassword(password)
            try:
                self.outputs = self.run_command(
                    self.table.name, extra_arguments, feedback, self.table.build_conninfo()
                )
            except QgsProcessingException as retry_error:
                if not (_is_connection_error(retry_error) or feedback.isCanceled()):
                    credentials.put(realm, user, password)
                raise
            credentials.put(realm, user, password)
        return self.outputs

    def postProcessAlgorithm(self, context: QgsProcessingContext, feedback: Any) -> ValuesByName:
        """Reopen the layer, since it detects a new column only when it is opened."""
        layer = QgsProcessingUtils.mapLayerFromString(self.layer_id, context, False)
        if layer and layer.thread() == QThread.currentThread() and not layer.isEditable():
            layer.setDataSource(layer.source(), layer.name(), "postgres")
            layer.triggerRepaint()
        else:  # as in a model, whose later steps get a new layer
            layer = QgsVectorLayer(self.table.uri.uri(False), self.table.uri.table(), "postgres")
            context.temporaryLayerStore().addMapLayer(layer)
        return self.outputs | {"OUTPUT": layer.id()}
