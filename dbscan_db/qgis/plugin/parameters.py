"""Conversion of declared options to Processing parameters, and of parameter values to command arguments."""

from __future__ import annotations

import re
from typing import Any

from qgis.core import (
    Qgis,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterEnum,
    QgsProcessingParameterField,
    QgsProcessingParameterNumber,
    QgsProcessingParameters,
    QgsProcessingParameterString,
)

from .errors import format_option_names

OptionSpec = dict[str, Any]
"""One option's entry in declared.json, which `dbscan_db.cli.qgis` generates."""

_LABELS = {
    "eps": "Distance (eps)",
    "three_d": "3D",
    "column": "Label column",
    "time": "Time column",
    "summary": "Summary table",
}
_FIELD_TYPES = {
    "any": Qgis.ProcessingFieldParameterDataType.Any,
    "numeric": Qgis.ProcessingFieldParameterDataType.Numeric,
    "time": Qgis.ProcessingFieldParameterDataType.DateTime,
}


def get_label(name: str) -> str:
    """Return the dialog's label for the option `name`."""
    return _LABELS.get(name) or name.replace("_", " ").capitalize()


def format_with_labels(text: str) -> str:
    """Replace each backticked option name in `text` with its label in the dialog."""

    def format_option(name: str, value: str | None) -> str:
        return f"“{get_label(name)}”" + ("" if value in (None, "True") else " = " + str(value).strip("'"))

    return format_option_names(text, format_option)


def build_parameter(option: OptionSpec, required: bool, advanced: bool) -> Any:
    """Build the Processing parameter definition for `option`."""
    name_and_label, kind, default = (
        (option["name"].upper(), get_label(option["name"])),
        option["kind"],
        option["default"],
    )
    if option["columns"]:
        definition = QgsProcessingParameterField(
            *name_and_label,
            None,
            "INPUT",
            _FIELD_TYPES[option["columns"]],
            allowMultiple=kind == "tuple",
            optional=True,
        )
    elif option["choices"]:
        definition = QgsProcessingParameterEnum(
            *name_and_label,
            option["choices"],
            False,
            default,
            optional=default is None,
            usesStaticStrings=True,
        )
    elif kind == "bool":
        definition = QgsProcessingParameterBoolean(*name_and_label, False)
    elif kind == "int":
        definition = QgsProcessingParameterNumber(
            *name_and_label, defaultValue=default, optional=True, minValue=option["least"]
        )
    elif kind == "float":
        number_type = Qgis.ProcessingNumberParameterType.Double
        definition = QgsProcessingParameterNumber(
            *name_and_label, number_type, default, optional=True, minValue=0
        )
    else:
        is_multiline = option["metavar"] == "NAME=SQL"
        definition = QgsProcessingParameterString(
            *name_and_label, default or None, multiLine=is_multiline, optional=not required
        )
    definition.setHelp(format_with_labels(option["help"]))
    if advanced:
        definition.setFlags(definition.flags() | Qgis.ProcessingParameterFlag.Advanced)
    return definition


def read_parameter_value(
    option: OptionSpec, definition: Any, parameters: dict[str, Any], context: QgsProcessingContext
) -> Any:
    """Return the value of `option` in `parameters`, or None if it is empty or equals the default."""
    lookup_arguments = definition, parameters, context
    value: Any = QgsProcessingParameters.parameterAsString(*lookup_arguments).strip()
    if option["kind"] == "bool":
        value = QgsProcessingParameters.parameterAsBoolean(*lookup_arguments)
    elif option["columns"]:
        field_names = QgsProcessingParameters.parameterAsStrings(*lookup_arguments)
        for field_name in field_names:
            if option["kind"] == "tuple" and "," in field_name:  # the command would read several names
                raise QgsProcessingException(
                    f"“{get_label(option['name'])}” cannot take the field {field_name}, whose name has a comma; "
                    "rename the field."
                )
        value = ",".join(field_names)
    elif option["repeats"]:
        value = re.findall(r"\S.*", value)
    elif option["kind"] == "int":
        value = value.removesuffix(".0")
    return value if value and value != str(option["default"]) else None


def format_arguments(option: OptionSpec, value: Any) -> list[str]:
    """Return the command-line arguments that set `option` to `value`.

    Flag and value form one argument, so that a value is never parsed as a flag.
    """
    if value is True:
        return [option["flag"]]
    return [f"{option['flag']}={item}" for item in (value if option["repeats"] else [value])]
