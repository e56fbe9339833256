"""A table of results, such as a summary or hot spots, independent of its source and its output."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbscan_db.engine.crs import Crs
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.request import LABEL_SECTIONS, Request

ATTRS_KEY = "dbscan_db"
"""The entry of a frame's or a layer's `attrs` that records how it was made."""


class SourceColumn(NamedTuple):
    """The values of a source's column at the rows `ids`. Each writer reads them itself, to preserve their type."""

    name: str | None
    """None for the implicit key: a frame's index, or a file's feature id."""
    ids: IntArray


class Members(NamedTuple):
    """The source rows that a result's rows summarize."""

    ids: IntArray
    rows: IntArray
    """For each of `ids`, the index of its row in the result."""


@dataclass
class ResultTable:
    """Columns and geometries with one entry per result row."""

    kind: str
    """Either "summary" or "hotspots"."""
    key: list[str]
    """The columns that identify a row. The first is the id of its cluster or hot spot."""
    columns: dict[str, np.ndarray | SourceColumn]
    """NULL is a masked entry, or NaT."""
    geometries: dict[str, NDArray[np.object_]] = field(default_factory=dict)
    """Shapely arrays named "center" and "outline", or none for rows without a geometry."""
    crs: Crs | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    """JSON values that are stored with the rows: `options`, `source` and `groups` (the group columns' names)."""
    geometry_position: int | None = None
    """The number of `columns` that precede the geometries in a frame or table; by default, all."""
    retired_values: dict[str, Any] = field(default_factory=dict)
    """The values of a stored row that is no longer in the result, but is kept for its user-defined columns."""
    id_references: list[str] = field(default_factory=list)
    """The columns whose values are ids of other rows, and are renumbered with those."""
    added_columns: list[str] = field(default_factory=list)
    """The columns that a stored table gains in place if it lacks them."""
    members: Members | None = None
    """The rows over which a database table evaluates `aggregate`."""

    def __len__(self) -> int:
        return len(self.columns[self.key[0]])

    @property
    def column_names(self) -> list[str]:
        """The names of all columns and geometries, in output order."""
        names = [*self.columns]
        position = len(names) if self.geometry_position is None else self.geometry_position
        return [*names[:position], *self.geometries, *names[position:]]

    @property
    def source_column_names(self) -> list[str]:
        """The names of the columns whose values are read from the source."""
        return [name for name, values in self.columns.items() if isinstance(values, SourceColumn)]

    def build_attrs(self) -> dict[str, Any]:
        """Build the `attrs` of a frame or a layer that holds this table."""
        return {ATTRS_KEY: {"kind": self.kind, **self.attrs}}


def describe_request(request: Request) -> dict[str, Any]:
    """Return the options that determine the clusters, with True in place of SQL, which may be confidential."""
    options = request.get_options(*LABEL_SECTIONS)
    return options | {name: True for name in ("where", "predicate") if name in options}
