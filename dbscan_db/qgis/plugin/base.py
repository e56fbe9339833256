"""Base classes of the Processing algorithms, which turn parameters and layers into a subcommand's arguments."""

from __future__ import annotations

import os
from html import escape
from typing import Any

from qgis.core import (
    Qgis,
    QgsFeatureSink,
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSourceDefinition,
    QgsProcessingFeedback,
    QgsProcessingOutputNumber,
    QgsProcessingUtils,
    QgsVectorLayer,
)

from . import command, geopackage, layers
from .parameters import (
    OptionSpec,
    build_parameter,
    format_arguments,
    format_with_labels,
    get_label,
    read_parameter_value,
)

ValuesByName = dict[str, Any]
ANY_LAYER = [Qgis.ProcessingSourceType.Vector]
LAYER_OPTIONS = ("baseline", "controls")


class CommandAlgorithm(QgsProcessingAlgorithm):
    """Base class of the algorithms that run a subcommand. A subclass's docstring is its help text in QGIS."""

    NAME: str
    TITLE: str
    COMMAND: str
    NUMBER_OUTPUTS: tuple[str, ...] = ()
    """The numbers in the command's JSON that are outputs."""
    REQUIRED_OPTIONS: tuple[str, ...] = ()
    BASIC_OPTIONS: tuple[str, ...] = ("eps", "min_points", "method", "noise", "group_by")
    """The options that the dialog shows first. The others are under Advanced Parameters."""

    def name(self) -> str:
        """Return the algorithm's id within the provider."""
        return self.NAME

    def displayName(self) -> str:
        """Return the title shown in the toolbox."""
        return self.TITLE

    def tags(self) -> list[str]:
        """Return the keywords for the toolbox search."""
        return ["cluster", "dbscan", "hdbscan", "optics", "density", "hotspot"]

    def createInstance(self) -> CommandAlgorithm:
        """Return a new instance, which QGIS uses for one run."""
        return type(self)()

    def shortHelpString(self) -> str:
        """Return the class docstring and the help of each parameter as HTML."""
        paragraphs = [escape(" ".join(entry.split())) for entry in (self.__doc__ or "").split("\n\n")]
        definitions = [entry for entry in self.parameterDefinitions() if entry.help()]
        return "\n".join(
            paragraphs + [f"<b>{entry.description()}</b>: {escape(entry.help())}" for entry in definitions]
        )

    def get_options(self) -> list[OptionSpec]:
        """Return the subcommand's options that this algorithm offers."""
        return command.DECLARATIONS["options"][self.COMMAND]

    def add_options(self) -> None:
        """Add a parameter for each option, and an output for each of `NUMBER_OUTPUTS`."""
        options = {option["name"]: option for option in self.get_options()}
        for name in dict.fromkeys([*self.BASIC_OPTIONS, *options]):
            if name in options:
                self.addParameter(
                    build_parameter(
                        options[name], name in self.REQUIRED_OPTIONS, name not in self.BASIC_OPTIONS
                    )
                )
        for name in self.NUMBER_OUTPUTS:
            self.addOutput(QgsProcessingOutputNumber(name.upper(), get_label(name)))

    def read_options(self, parameters: ValuesByName, context: QgsProcessingContext) -> None:
        """Store the non-default values of `parameters` in `option_values`."""
        self.option_values = {
            option["name"]: value
            for option in self.get_options()
            if (
                value := read_parameter_value(
                    option, self.parameterDefinition(option["name"].upper()), parameters, context
                )
            )
        }

    def run_command(
        self,
        source: str,
        extra_arguments: list[str],
        feedback: QgsProcessingFeedback,
        database: str | None = None,
    ) -> ValuesByName:
        """Run the subcommand on `source`, store its JSON in `command_result`, and return the number outputs."""
        provided_options = [option for option in self.get_options() if option["name"] in self.option_values]
        flags = [
            argument
            for option in provided_options
            for argument in format_arguments(option, self.option_values[option["name"]])
        ]
        self.command_result = command.run_command(
            [self.COMMAND, *flags, *extra_arguments, "--", source], feedback, format_with_labels, database
        )
        if "distance" in self.command_result:
            feedback.pushInfo(f"Neighbors: {self.command_result['distance']}")
        return {name.upper(): self.command_result[name] for name in self.NUMBER_OUTPUTS}


class FileAlgorithm(CommandAlgorithm):
    """Base class of the algorithms that accept any layer, with its selection, filter and edits."""

    def get_options(self) -> list[OptionSpec]:
        """Return the options that apply to files, except those that the algorithm sets itself."""
        return [
            option
            for option in super().get_options()
            if not option["database"] and option["name"] not in ("overwrite", "summary", *LAYER_OPTIONS)
        ]

    def initAlgorithm(self, configuration: Any = None) -> None:
        """Declare the input layer, the options and the outputs."""
        self.addParameter(layers.SourceParameter("INPUT", "Input layer", ANY_LAYER))
        self.add_options()
        self.add_outputs()

    def add_outputs(self) -> None:
        """Declare the parameters and outputs that are specific to the subclass."""
        raise NotImplementedError

    def prepareAlgorithm(
        self, parameters: ValuesByName, context: QgsProcessingContext, feedback: Any
    ) -> bool:
        """Read the options and input layers. Layers may be accessed only here, in the thread that owns them."""
        self.read_options(parameters, context)
        self.sources = {}
        self.identities = {}
        """For each input, a value that is equal for inputs with the same features."""
        self.output_paths: dict[str, tuple[str, str]] = {}
        self.staging_paths: dict[str, str] = {}
        """For each output that goes into an existing GeoPackage, the temporary file that the command writes."""
        for name in ("INPUT", *map(str.upper, LAYER_OPTIONS)):
            if self.parameterDefinition(name) and (
                source := self.parameterAsSource(parameters, name, context)
            ):
                parameter_value = parameters[name]
                layer_value = (
                    parameter_value.source
                    if isinstance(parameter_value, QgsProcessingFeatureSourceDefinition)
                    else parameter_value
                )
                layer = self.parameterAsVectorLayer({name: layer_value}, name, context)
                self.sources[name] = layers.LayerSource(layer, source, parameter_value)
                self.identities[name] = (layer.source(), source.featureCount()) if layer else name
        if "INPUT" not in self.sources:
            raise QgsProcessingException(self.invalidSourceError(parameters, "INPUT"))
        return True

    def run_on_input(
        self, extra_arguments: list[str], context: QgsProcessingContext, feedback: Any
    ) -> ValuesByName:
        """Run the subcommand on the input layer's file or a copy of it, and return the number outputs."""
        source = self.sources["INPUT"]
        if source.is_empty:
            raise QgsProcessingException(
                f"{source.name} has no features to cluster; check its selection and filter."
            )
        if not source.is_spatial and "features" not in self.option_values:
            raise QgsProcessingException(f"{source.name} has no geometry; choose a layer that has one.")
        for old, new in source.renamed_fields.items():
            feedback.pushWarning(f"The field {old} is read as {new}.")
        for name in {
            option["name"] for option in self.get_options() if option["columns"]
        } & self.option_values.keys():
            self.option_values[name] = ",".join(
                source.renamed_fields.get(field_name, field_name)
                for field_name in self.option_values[name].split(",")
            )
        path, read_arguments = source.resolve_file(context, feedback)
        return self.run_command(path, [*read_arguments, *extra_arguments, "--overwrite"], feedback)

    def resolve_output_path(self, name: str, parameters: ValuesByName, context: QgsProcessingContext) -> str:
        """Return the path that the command writes for the output `name`, or "" if that output is skipped.

        Raise QgsProcessingException if the path is that of an input or of another output.
        """
        destination = path = self.parameterAsOutputLayer(parameters, name, context)
        if not destination:
            return ""
        if not layers.is_writable_file(destination):
            path = layers.make_temp_path(name.lower(), context)
        for source in self.sources.values():
            if os.path.exists(path) and os.path.exists(source.path) and os.path.samefile(path, source.path):
                raise QgsProcessingException(
                    f"Writing {path} would replace {source.name}; choose another file."
                )
        for other, (_, other_path) in self.output_paths.items():
            if os.path.realpath(other_path) == os.path.realpath(path):
                descriptions = (
                    f"“{self.parameterDefinition(output_name).description()}”"
                    for output_name in (other, name)
                )
                raise QgsProcessingException(
                    f"{' and '.join(descriptions)} are the same file; give each its own."
                )
        self.output_paths[name] = destination, path
        if geopackage.is_geopackage(path):
            # The command replaces a whole file. It names the layers after the file, so the name is kept.
            self.staging_paths[name] = QgsProcessingUtils.generateTempFilename(
                os.path.basename(path), context
            )
        return os.path.abspath(self.staging_paths.get(name, path))

    def finalize_output(
        self, name: str, style: layers.StylePostProcessor, parameters: ValuesByName, context: Any
    ) -> str:
        """Move the written output `name` to its destination, attach `style`, and return the output's value."""
        destination, path = self.output_paths[name]
        if name in self.staging_paths:
            destination = geopackage.copy_layers(self.staging_paths[name], path)
            pending = context.layersToLoadOnCompletion()
            context.setLayersToLoadOnCompletion(
                {destination if key == path else key: details for key, details in pending.items()}
            )
        elif destination != path:
            context.setLayersToLoadOnCompletion(
                {
                    key: value
                    for key, value in context.layersToLoadOnCompletion().items()
                    if key != destination
                }
            )
            output_layer = QgsVectorLayer(path)
            sink, destination = self.parameterAsSink(
                parameters, name, context, output_layer.fields(), output_layer.wkbType(), output_layer.crs()
            )
            if not sink.addFeatures(output_layer.getFeatures(), QgsFeatureSink.Flag.FastInsert):
                raise QgsProcessingException(self.writeFeatureError(sink, parameters, name))
        if context.willLoadLayerOnCompletion(destination):
            context.layerToLoadOnCompletionDetails(destination).setPostProcessor(style)
        return destination

    def log_trials(self, feedback: QgsProcessingFeedback) -> None:
        """Write the command's trials to the log as a table."""
        trials = self.command_result["trials"]
        rows = [
            [*map(get_label, trials[0])],
            *([_format_cell(value) for value in trial.values()] for trial in trials),
        ]
        cells = ("".join(f"<td align='right'>&nbsp; {escape(cell)}</td>" for cell in row) for row in rows)
        feedback.pushFormattedMessage(
            f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>",
            "\n".join("".join(f"{cell:>15}" for cell in row) for row in rows),
        )


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if isinstance(value, float) else str(value)
