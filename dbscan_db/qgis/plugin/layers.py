"""Conversion of QGIS layers to the command's file and table arguments, and styling of its output layers."""

from __future__ import annotations

import codecs
import os
import re
from ast import literal_eval
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from qgis.core import (
    Qgis,
    QgsApplication,
    QgsDataSourceUri,
    QgsExpression,
    QgsField,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSource,
    QgsProcessingFeatureSourceDefinition,
    QgsProcessingFeedback,
    QgsProcessingLayerPostProcessorInterface,
    QgsProcessingParameterFeatureSource,
    QgsProcessingParameterVectorLayer,
    QgsProcessingUtils,
    QgsProviderConnectionException,
    QgsProviderRegistry,
    QgsVectorLayer,
    QgsWkbTypes,
)
from qgis.PyQt.QtCore import QMetaType
from qgis.PyQt.QtXml import QDomDocument

from .styles import build_hotspot_qml, build_qml

OUTPUT_EXTENSIONS = ["gpkg", "fgb", "geojson", "shp", "csv", "parquet"]
"""The extensions of the files that the command writes for QGIS."""
_STRING_LITERAL_PATTERN = r"""(['"])(\\.|(?!\1)[^\\])*\1"""  # a string in Python code
# QGIS may have turned the backslash that escapes a quotation mark into a slash.
_PASSWORD_PATTERN = re.compile(r" password='.*?((?<![\\/])'(?= \w+=)|$)", re.DOTALL)
_POST_PROCESSORS: list[
    StylePostProcessor
] = []  # QGIS owns only the C++ objects; this keeps their Python wrappers alive
_SYMBOL_TYPES = {
    Qgis.GeometryType.Point: "marker",
    Qgis.GeometryType.Line: "line",
    Qgis.GeometryType.Polygon: "fill",
}
# As in QGIS, a layer of one type also has the multiple, curved, Z and M forms of it.
_POSTGIS_TYPES = {
    Qgis.GeometryType.Point: "POINT",
    Qgis.GeometryType.Line: "STRING|(COMPOUND|MULTI)CURVE",
    Qgis.GeometryType.Polygon: "POLYGON|SURFACE|TIN",
}


class _PasswordRedactionMixin:
    """Removes the password from a PostGIS layer's source, which QGIS writes to its log and history."""

    def valueAsPythonString(self, value: Any, context: QgsProcessingContext) -> str:
        text = super().valueAsPythonString(value, context)  # type: ignore[misc]
        return re.sub(
            _STRING_LITERAL_PATTERN, lambda match: repr(_redact_password(literal_eval(match[0]))), text
        )

    def valueAsJsonObject(self, value: Any, context: QgsProcessingContext) -> Any:
        return _redact_password(super().valueAsJsonObject(value, context))  # type: ignore[misc]

    def valueAsString(self, value: Any, context: QgsProcessingContext) -> tuple[str, bool]:
        text, is_valid = super().valueAsString(value, context)  # type: ignore[misc]
        return _redact_password(text), is_valid

    def valueAsStringList(self, value: Any, context: QgsProcessingContext) -> tuple[list[str], bool]:
        texts, is_valid = super().valueAsStringList(value, context)  # type: ignore[misc]
        return [*map(_redact_password, texts)], is_valid


def _redact_password(value: Any) -> Any:
    """Remove the password from a data source string, or from each value of a dictionary."""
    if isinstance(value, dict):
        return {name: _redact_password(item) for name, item in value.items()}
    return _PASSWORD_PATTERN.sub("", value) if isinstance(value, str) else value


class SourceParameter(_PasswordRedactionMixin, QgsProcessingParameterFeatureSource):
    """A feature source parameter whose password is never logged."""


class TableParameter(_PasswordRedactionMixin, QgsProcessingParameterVectorLayer):
    """A vector layer parameter whose password is never logged."""


class LayerSource:
    """The features that a parameter selects. `parameter_value` may select a subset of `layer`."""

    def __init__(
        self, layer: QgsVectorLayer, features: QgsProcessingFeatureSource, parameter_value: Any
    ) -> None:
        self.parameter_value, self.name = parameter_value, features.sourceName()
        self.is_empty, self.is_spatial = features.featureCount() == 0, layer.isSpatial()
        uri_parts = QgsProviderRegistry.instance().decodeUri(layer.providerType(), layer.source())
        self.path = uri_parts.get("path") or ""
        self._fields = layer.fields()
        self.renamed_fields = _compute_field_renames(self._fields.names())
        """The new name of each field that is renamed in the copy."""
        can_skip_copy = _matches_stored_data(layer, parameter_value) and not self.renamed_fields
        self._read_arguments = _build_read_arguments(layer, uri_parts) if can_skip_copy else None
        self._srid_arguments = ["--srid=0"] if layer.isSpatial() and not layer.crs().isValid() else []
        # A GeoPackage takes a field named fid as its key, but that can repeat, as after a merge.
        is_key = layer.providerType() == "ogr" and layer.primaryKeyAttributes() == [
            layer.fields().lookupField("fid")
        ]
        names = [*self._fields.names(), *self.renamed_fields.values()]
        self._key_column = "fid" if is_key else _make_unique_name("fid", names)
        self._geometry_column = _make_unique_name("geom", names)

    def resolve_file(
        self, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> tuple[str, list[str]]:
        """Return a path and the arguments for reading it: the layer's file if it is usable, or else a copy."""
        if self._read_arguments is None:
            return self.copy_to_geopackage(context, feedback), self._srid_arguments
        return os.path.abspath(self.path), self._read_arguments + self._srid_arguments

    def copy_to_geopackage(self, context: QgsProcessingContext, feedback: QgsProcessingFeedback) -> str:
        """Write the selected features to a temporary GeoPackage, and return its path."""
        path = make_temp_path(self.name, context)
        feedback.setProgressText(f"Copying {self.name}")
        rows = self.parameter_value
        if self.renamed_fields or any(map(_is_geometry_field, self._fields)):
            mapping = [
                _build_field_mapping(field, self.renamed_fields.get(field.name(), field.name()))
                for field in self._fields
            ]
            rows = _run_native_algorithm(
                "refactorfields", context, feedback, INPUT=rows, FIELDS_MAPPING=mapping, OUTPUT="memory:"
            )
        options = f"SPATIAL_INDEX=NO;FID={self._key_column};GEOMETRY_NAME={self._geometry_column}"
        _run_native_algorithm(
            "savefeatures", context, feedback, INPUT=rows, OUTPUT=path, LAYER_OPTIONS=options
        )
        return path


def _run_native_algorithm(
    name: str, context: QgsProcessingContext, feedback: QgsProcessingFeedback, **parameters: Any
) -> Any:
    """Run the QGIS algorithm `native:<name>`, and return its OUTPUT."""
    algorithm = QgsApplication.processingRegistry().createAlgorithmById(f"native:{name}")
    results, _ = algorithm.run(parameters, context, feedback, catchExceptions=False)
    if feedback.isCanceled():
        raise QgsProcessingException("Canceled.")
    return results["OUTPUT"]


def _make_unique_name(name: str, names: list[str]) -> str:
    """Return `name`, with a numeric suffix if `names` contains it, ignoring case."""
    used_names = {candidate.lower() for candidate in names}
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.lower() not in used_names)


def _compute_field_renames(names: list[str]) -> dict[str, str]:
    """Return the new name of each field that cannot keep its name in a copy.

    Names in a GeoPackage must differ in more than case, and the command normalizes whitespace in them.
    """
    new_names: list[str] = []
    for name in names:
        normalized = " ".join(name.split())
        new_names.append(
            normalized
            if _make_unique_name(normalized, new_names) == normalized
            else _make_unique_name(normalized, [*new_names, *names])
        )
    return {old: new for old, new in zip(names, new_names) if old != new}


def _is_geometry_field(field: QgsField) -> bool:
    return field.type() == QMetaType.Type.User


def _get_type_id(field_type: Any) -> int:
    """Return the number of a QMetaType.Type, which is an int in PyQt5 and an Enum that int() rejects in PyQt6."""
    return int(getattr(field_type, "value", field_type))


def _build_field_mapping(field: QgsField, name: str) -> dict[str, Any]:
    """Return the Refactor Fields mapping that copies `field` as `name`. A geometry field becomes WKT."""
    value = QgsExpression.quotedColumnRef(field.name())
    if _is_geometry_field(field):
        return {
            "name": name,
            "type": _get_type_id(QMetaType.Type.QString),
            "expression": f"geom_to_wkt({value}, 17)",
        }
    sizes = {"length": field.length(), "precision": field.precision()}
    return {
        "name": name,
        "type": _get_type_id(field.type()),
        "sub_type": _get_type_id(field.subType()),
        "expression": value,
    } | sizes


def _matches_stored_data(layer: QgsVectorLayer, parameter_value: Any) -> bool:
    """Return whether the selected features equal the stored ones, with no filter, edit, added field or other CRS."""
    is_subset = isinstance(parameter_value, QgsProcessingFeatureSourceDefinition) and (
        parameter_value.selectedFeaturesOnly
        or parameter_value.filterExpression
        or parameter_value.featureLimit >= 0
    )
    provider = layer.dataProvider()
    has_stored_schema = layer.crs() == provider.crs() and layer.fields().names() == provider.fields().names()
    return has_stored_schema and not (is_subset or layer.isModified() or layer.subsetString())


def _build_read_arguments(layer: QgsVectorLayer, uri_parts: dict[str, Any]) -> list[str] | None:
    """Return the arguments that make the command read the layer's file as QGIS does, or None if there are none."""
    path, provider = uri_parts.get("path") or "", layer.dataProvider()
    has_plain_uri = {name for name, part in uri_parts.items() if part} <= {"path", "layerName"}
    if (
        layer.providerType() != "ogr"
        or not has_plain_uri
        or not os.path.isfile(path)
        or not layer.isSpatial()
    ):
        return None
    if path.lower().endswith(".shp"):
        with suppress(LookupError):
            return [f"--encoding={codecs.lookup(provider.encoding()).name}"]
    if path.lower().endswith((".gpkg", ".fgb")):
        # With no name in the source, QGIS opens the file's first layer.
        name = uri_parts.get("layerName") or QgsProviderRegistry.instance().querySublayers(path)[0].name()
        return [f"--layer={name}"]
    return None


def make_temp_path(name: str, context: QgsProcessingContext) -> str:
    """Return a temporary GeoPackage path. It is named after the layer `name`, since messages show file names."""
    stem = re.sub(r"[^\w-]+", "_", name)[:50] or "layer"
    return QgsProcessingUtils.generateTempFilename(f"{stem}.gpkg", context)


def is_writable_file(destination: str) -> bool:
    """Return whether the command can write `destination`, which excludes memory and database layers."""
    return not re.match(r"\w\w+:", destination) and Path(destination).suffix[1:].lower() in OUTPUT_EXTENSIONS


def _quote_identifier(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


class PostgisLayerTable(NamedTuple):
    """The table or view of a PostGIS layer, with its quoted name and key columns."""

    uri: QgsDataSourceUri
    name: str
    key: list[str]

    @classmethod
    def from_layer(cls, layer: QgsVectorLayer | None) -> PostgisLayerTable:
        """Return the table of `layer`. Raise QgsProcessingException if it has none or has unsaved edits."""
        uri = QgsDataSourceUri(layer.source() if layer else "")
        if layer is None or layer.providerType() != "postgres" or uri.table().startswith("("):
            raise QgsProcessingException(
                "This layer is not a PostGIS table or view; use Cluster, which takes any layer."
            )
        if layer.isModified():
            raise QgsProcessingException(
                f"{layer.name()} has edits that are not in the table; save or discard them."
            )
        name = ".".join(_quote_identifier(part) for part in (uri.schema(), uri.table()) if part)
        return cls(uri, name, [layer.fields()[index].name() for index in layer.primaryKeyAttributes()])

    def build_geometry_filters(self) -> list[str]:
        """Return the SQL conditions that select this layer's geometry type and SRID.

        QGIS shows a mixed column as one layer per type and SRID. What the column type enforces gets no condition,
        since that would only hide the rows with a NULL geometry.
        """
        column, srid = self.uri.geometryColumn(), self.uri.srid()
        types = _POSTGIS_TYPES.get(QgsWkbTypes.geometryType(self.uri.wkbType()))
        if not (column and (types or srid)):
            return []
        table, name = (
            "E'{}'".format(re.sub(r"[\\']", r"\g<0>\g<0>", identifier)) for identifier in (self.name, column)
        )
        try:
            provider_metadata = QgsProviderRegistry.instance().providerMetadata("postgres")
            [[column_type]] = provider_metadata.createConnection(self.uri.uri(False), {}).executeSql(
                "SELECT format_type(atttypid, atttypmod) FROM pg_attribute "
                f"WHERE attrelid = {table}::regclass AND attname = {name}"
            )
        except (QgsProviderConnectionException, ValueError) as error:
            raise QgsProcessingException(
                f"{self.name} cannot be read ({error}); add its layer again."
            ) from None
        shape, filters = f"{_quote_identifier(column)}::geometry", []
        if types and not re.search(r"\((?!Geometry)", column_type):
            filters.append(f"GeometryType({shape}) ~ '{types}'")
        if srid and "," not in column_type:
            filters.append(f"ST_SRID({shape}) = {int(srid)}")
        return filters

    def build_conninfo(self) -> str:
        """Return the libpq connection string, with the credentials from QGIS's authentication database."""
        role = re.sub(r"[\\ ]", r"\\\g<0>", self.uri.param("session_role"))
        quoted = re.sub(r"[\\']", r"\\\g<0>", role)
        return self.uri.connectionInfo(True) + (f" options='-c role={quoted}'" if role else "")


class StylePostProcessor(QgsProcessingLayerPostProcessorInterface):
    """Colors an output layer of any format by cluster when QGIS adds it to the project."""

    def __init__(self, column: str, summary: bool) -> None:
        super().__init__()
        self.column, self.summary = column, summary
        _POST_PROCESSORS.append(self)

    def postProcessLayer(self, layer: QgsVectorLayer, context: QgsProcessingContext, feedback: Any) -> None:
        """Apply the cluster style if `layer` has geometries and the label column."""
        column = self.column
        if layer.dataProvider().storageType() == "ESRI Shapefile":
            column = column.encode()[:10].decode(errors="ignore")
        if (symbol := _SYMBOL_TYPES.get(layer.geometryType())) and layer.fields().lookupField(column) >= 0:
            style = QDomDocument()
            style.setContent(self.build_style(symbol, column))
            layer.importNamedStyle(style)
            layer.triggerRepaint()

    def build_style(self, symbol: str, column: str) -> str:
        """Build the QML for the `symbol` type and the label `column`, as the layer names it."""
        return build_qml(symbol, column, summary=self.summary)


class HotSpotStylePostProcessor(StylePostProcessor):
    """Colors a layer of hot spots by status."""

    def __init__(self) -> None:
        super().__init__("status", summary=True)

    def build_style(self, symbol: str, column: str) -> str:
        """Build the QML with a rule for each status."""
        return build_hotspot_qml(symbol)
