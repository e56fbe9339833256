"""The interface through which every verb reads rows, wherever they are stored."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from datetime import tzinfo
from typing import Any, Literal

lazy import pandas as pd

from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.nearest import NearestNeighborIndex, PointNeighborIndex, ShapeNeighborIndex
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.request import LABEL_SECTIONS, Request
from dbscan_db.errors import format_flag
lazy from dbscan_db.formats.layer import Layer
lazy from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS

type SourceKind = Literal["table", "query", "file", "frame"]
type ColumnNames = Sequence[str | None]
"""Columns to read. None stands for the implicit key: a frame's index, or a file's feature id or row number."""
type ValueRanker = Callable[[list[str | None]], list[Any]]
"""Maps texts to values that are equal if the texts count as equal. It stays valid after its source is closed."""


class Source(ABC):
    """Rows that are bound to a request. Each row has an integer id, which sorts as its key does."""

    name: str
    """The name for messages."""
    database: str = ""
    request: Request
    neighborhood: Neighborhood
    row_count: int
    """The number of rows, skipped ones included."""
    key_names: list[str]
    """Empty if the implicit key identifies the rows."""
    group_names: list[str]
    time_type: str | None
    """With `time`: date, timestamp or timestamptz."""
    ids_are_keys: bool = False
    """Whether each row's id is the value of its integer key."""
    used_columns: Collection[str] = ()
    """The columns in memory that the request reads."""

    @property
    @abstractmethod
    def problem(self) -> Problem:
        """The engine's input. The first access reads a table's rows."""

    @property
    @abstractmethod
    def time_zone(self) -> tzinfo | str | None:
        """The zone in which days begin by default, or None if the times have no zone."""

    def build_neighbor_index(
        self, *, skip_coincident: bool = False, thorough: bool = False
    ) -> NearestNeighborIndex:
        """Build a k-nearest-neighbor index.

        With `skip_coincident`, coincident points count once and shapes that touch the seed are ignored.
        `thorough` announces many queries, for which even a larger table is loaded into memory.
        """
        index_class = PointNeighborIndex if self.neighborhood.points_only else ShapeNeighborIndex
        return index_class(self.problem, skip_coincident)

    def build_value_ranker(self, column: str) -> ValueRanker:
        """Return a function that compares texts as the resolved `column` does. By default they compare exactly."""
        return list

    @abstractmethod
    def to_input_order(self, labels: Labels) -> Labels:
        """Return `labels` for all rows, in the order of `read_frame` and `read_layer` without `ids`."""

    @abstractmethod
    def read_frame(self, columns: ColumnNames | None = None, ids: IntArray | None = None) -> pd.DataFrame:
        """Return `columns` at the rows `ids`, which may repeat. The default is all of them, with the geometry."""

    @abstractmethod
    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, ids: IntArray | None = None
    ) -> Layer:
        """Return what `read_frame` does, as a layer with the types for `file_format`."""

    @abstractmethod
    def read_texts(self, column: str | None, ids: IntArray) -> list[str | None]:
        """Return `column` at the rows `ids` as text for display. None stands for the whole key."""

    @abstractmethod
    def read_values(self, column: str, ids: IntArray) -> list[Any]:
        """Return `column` at the rows `ids` as Python objects, with None for NULL."""

    @abstractmethod
    def to_centroids(self) -> Source:
        """Return the rows with shapes replaced by centroids. Global coordinates are measured on the spheroid."""

    @abstractmethod
    def to_display(self) -> Source:
        """Return the rows with straight-edged 2D geometries, in the coordinates in which they were measured."""

    def format_command(
        self,
        options: dict[str, Any],
        *,
        hide_sql: bool = False,
        shell: bool = False,
        output: str | None = None,
    ) -> str:
        """Return the Python call, or with `shell` the command, that clusters these rows with `options` too.

        With `hide_sql`, a placeholder replaces each SQL option, so the command fails if it is run unedited.
        `output` replaces the name of the file that the command writes, if it writes one.
        """
        arguments, leading, trailing = self._describe_command(shell)
        options = leading | options | self.request.get_options(*LABEL_SECTIONS) | options | trailing
        if output and "output" in options:
            options["output"] = output
        if hide_sql:
            options |= {name: f"<your {name}>" for name in ("query", *RAW_SQL_OPTIONS) if name in options}
        if not arguments:
            return (
                f"dbscan_db.labels(..., {', '.join(f'{name}={value!r}' for name, value in options.items())})"
            )
        for name, value in options.items():
            arguments.append(format_flag(name))
            if value is not True:
                arguments.append(",".join(value) if isinstance(value, list | tuple) else str(value))
        return shlex.join(["dbscan-db", *arguments])

    @abstractmethod
    def _describe_command(self, shell: bool) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
        """Return the verb and its arguments (none for a Python call), and the first and last options."""
