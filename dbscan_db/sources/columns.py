"""Named columns in memory: name resolution and type checks, over the arrays that a file, frame or query supplies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from dbscan_db.engine.ids import ROLES
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.request import Request
from dbscan_db.errors import InputError
from dbscan_db.options.reading import ReadOptions
from dbscan_db.sources import times
from dbscan_db.sources.base import ColumnNames, SourceKind, ValueRanker
from dbscan_db.sources.geometry import GeometryColumn
from dbscan_db.sources.memory import ColumnSource
lazy from dbscan_db.formats.layer import Layer

TIME_TYPES = ("date", "timestamp", "timestamptz")
_TIME_REQUIREMENT = "dates or times, such as 2024-03-25 14:05"


class Columns(ABC):
    """Named columns, by input position. This class resolves names and checks types for every subclass.

    A method with an `option` raises `InputError`, naming it, for a column that is missing or has another type.
    """

    kind: SourceKind = "frame"
    conversion_hint: ClassVar[str] = "convert them"
    database = ""
    location: str | None = None
    """The path, table name or SQL text that a command takes."""
    default_features: Sequence[str] = ()
    """The columns of a plain array, which are clustered unless others are named."""

    def __init__(self, name: str, reading: ReadOptions, attrs: dict[str, Any] | None = None) -> None:
        self.name, self.reading = name, reading
        self.attrs = attrs or {}
        """What a labeled frame or file recorded."""
        self.used_columns: set[str] = set()

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """The names that options may refer to."""

    def bind(self, request: Request, reading: ReadOptions | None = None) -> ColumnSource:
        """Read and validate the columns that `request` names. `reading` replaces a frame's reading options."""
        if request.rows.where:
            raise InputError(
                f"`where` is SQL, which needs a table or a query; pass only the rows of {self.name} that you need."
            )
        return ColumnSource(self, request)

    def resolve_name(self, option: str, name: str) -> str:
        """Return the column that equals `name`, or else the one that equals it in another case."""
        names = self.column_names
        matches = [other for other in names if other == name] or [
            other for other in names if other.lower() == name.lower()
        ]
        if not matches:
            raise InputError(
                f"There is no column {name} in {self.name}; give {option} one of {', '.join(names)}."
            )
        if len(matches) > 1:
            raise InputError(f"Several columns of {self.name} are named {name}; rename all but one.")
        self.used_columns.add(matches[0])
        return matches[0]

    def resolve_typed_name(self, option: str, name: str, types: Sequence[str], requirement: str) -> str:
        """Resolve `name`, and check that it has no values or one of `types`, which `requirement` describes."""
        name = self.resolve_name(option, name)
        if self.get_type(name) not in (*types, "null"):
            raise self._build_type_error(option, name, requirement)
        return name

    def resolve_time_names(self, request: Request) -> list[str]:
        """Return the columns of `time`. A column whose own name has a comma takes precedence."""
        options = request.neighborhood
        names = [options.time] if options.time in self.column_names else options.time_columns
        types = (*TIME_TYPES, "text", *(["number"] if len(names) > 1 else []))
        return [self.resolve_typed_name("`time`", name, types, _TIME_REQUIREMENT) for name in names]

    def read_numbers(self, option: str, name: str) -> FloatArray:
        """Return a numeric column, with NaN for missing values. Single precision is preserved."""
        name = self.resolve_typed_name(option, name, ["number"], "numbers")
        return np.full(len(self), np.nan) if self.get_type(name) == "null" else self._read_numbers(name)

    def read_cluster_ids(self, name: str) -> IntArray:
        """Return a column of cluster ids, with 0 for noise."""
        values = np.nan_to_num(self.read_numbers("`column`", name))
        if ((values < 0) | (values % 1 != 0)).any():
            raise InputError(
                f"The values of {name} are not cluster ids; number the clusters from 1, and leave noise missing."
            )
        ids = values.astype(np.int64)
        if len(rounded := np.flatnonzero(values >= 2**53)):
            ids[rounded] = self.read_values(self.resolve_name("`column`", name), rounded)
        return ids

    def read_roles(self, name: str) -> NDArray[np.int8]:
        """Return the code of each row's role, or 0 for a value that is not a role."""
        name = self.resolve_name("`role_column`", name)
        _, first, indices = np.unique(self.read_ranks("`role_column`", [name]), True, True)
        codes = [ROLES.index(text) + 1 if text in ROLES else 0 for text in self.read_texts(name, first)]
        return np.array(codes, np.int8)[indices]

    def read_times(self, names: Sequence[str]) -> tuple[Any, str]:
        """Combine the resolved columns `names` to datetime64[us], in UTC if they have a zone. Also return the type."""
        try:
            if len(names) == 1:
                return self._read_timestamps(names[0])
            if len(names) == 2 and self._has_date_values(names[0]):
                is_number = self.get_type(names[1]) == "number"
                clock = (
                    [self._read_time_part(names[1])]
                    if is_number
                    else times.parse_clock_times(self.read_texts(names[1]))
                )
                return times.add_clock_times(self._read_timestamps(names[0])[0], *clock), "timestamp"
            values = times.combine_parts([self._read_time_part(name) for name in names])
            return values, "timestamp" if len(names) > 3 else "date"
        except times.InvalidTimeError as error:
            texts = [str(self.read_texts(name, np.array([error.position]))[0])[:60] for name in names]
            raise InputError(
                f"Row {error.position + 1:,} of {self.name} has {', '.join(map(repr, texts))} in {', '.join(names)} "
                "(an impossible date or time); `time` needs dates or times such as 2024-03-25 14:05, or the columns "
                "DATE,TIME or YEAR,MONTH,DAY[,HOUR,MINUTE]."
            ) from None

    def read_ranks(self, option: str, names: Sequence[str]) -> IntArray:
        """Return integers that sort and compare as the columns `names` do. Missing counts as a value."""
        ranks, *others = (self._read_ranks(option, self.resolve_name(option, name)) for name in names)
        for other in others:
            combined = (
                np.unique(ranks, return_inverse=True)[1] * len(self)
                + np.unique(other, return_inverse=True)[1]
            )
            ranks = np.unique(combined, return_inverse=True)[1]
        return ranks

    def build_value_ranker(self, name: str) -> ValueRanker:
        """Return a function that compares texts as the resolved column `name` does. By default they compare exactly."""
        return list

    def sort_by_key(self, names: Sequence[str]) -> IntArray | None:
        """Return the input positions in key order, or None if that is the input order. The key must be unique."""
        ranks = self.read_ranks("`key`", names)
        if (ranks[1:] > ranks[:-1]).all():
            return None
        order = np.argsort(ranks)
        if len(repeated := order[1:][np.diff(ranks[order]) == 0]):
            raise self._build_key_error(names, repeated[:1])
        return order

    def read_texts(self, name: str | None, positions: IntArray | None = None) -> list[str | None]:
        """Return what `read_values` does, as text."""
        return [None if value is None else str(value) for value in self.read_values(name, positions)]

    @abstractmethod
    def read_values(self, name: str | None, positions: IntArray | None = None) -> list[Any]:
        """Return the resolved column `name`, or the implicit key, as Python objects, with None if missing."""

    @abstractmethod
    def read_geometry(self, name: str | None) -> GeometryColumn:
        """Return the geometry column `name`, or the default one."""

    def read_frame(
        self, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> pd.DataFrame:
        """Return the resolved `columns` at `positions`. The default is all of them, with the geometry."""
        raise TypeError(f"{self.name} cannot be read as a frame.")

    def read_layer(
        self, file_format: str, columns: ColumnNames | None = None, positions: IntArray | None = None
    ) -> Layer:
        """Return what `read_frame` does, as a layer with the types for `file_format`."""
        raise TypeError(f"{self.name} cannot be read as a layer.")

    def get_time_zone(self, name: str) -> tzinfo | str | None:
        """Return the default zone of the times in the resolved column `name`, which have one."""
        first = np.flatnonzero(~np.isnat(self._read_timestamps(name)[0]))[:1]
        return getattr(next(iter(self.read_values(name, first)), None), "tzinfo", "UTC")

    @abstractmethod
    def get_type(self, name: str) -> str:
        """Return number, one of `TIME_TYPES`, text (which includes times of day), null if empty, or other."""

    @abstractmethod
    def _read_numbers(self, name: str) -> FloatArray:
        """Return a column of type number."""

    def _read_datetimes(self, name: str) -> Any:
        """Return a column of one of `TIME_TYPES` as datetime64[us], in UTC if it has a zone."""
        return np.array(self.read_values(name), "datetime64[us]")

    def _read_ranks(self, option: str, name: str) -> IntArray:
        return np.unique(self.read_numbers(option, name), return_inverse=True)[1]

    def _read_timestamps(self, name: str) -> tuple[Any, str]:
        if (type_name := self.get_type(name)) in TIME_TYPES:
            return self._read_datetimes(name), type_name
        return times.parse_timestamps(self.read_texts(name))

    def _has_date_values(self, name: str) -> bool:
        """Return whether the first of two `time` columns holds dates, as opposed to years."""
        if (type_name := self.get_type(name)) == "timestamptz":
            raise self._build_type_error("`time`", name, "dates without a time zone as its first part")
        return type_name != "number" and (
            type_name != "text" or any("-" in (text or "") for text in self.read_texts(name))
        )

    def _read_time_part(self, name: str) -> FloatArray:
        if self.get_type(name) == "text":
            return times.parse_numbers(self.read_texts(name))
        return self.read_numbers("`time`", name)

    def _describe_values(self, name: str) -> str:
        return f"values such as {repr(next(filter(None, self.read_texts(name)), ''))[:60]}"

    def _build_type_error(self, option: str, name: str, requirement: str) -> InputError:
        return InputError(
            f"{name} holds {self._describe_values(name)}, and {option} needs {requirement}; {self.conversion_hint}."
        )

    def _build_key_error(self, names: Sequence[str], position: IntArray) -> InputError:
        value = ", ".join(str(self.read_texts(name, position)[0]) for name in names)
        return InputError(
            f"The key ({', '.join(names)}) of {self.name} has the value {value} more than once; "
            "name a unique one with `key`."
        )


class ArrayColumns(Columns):
    """Numeric arrays by name, and optionally a geometry column."""

    def __init__(
        self, name: str, arrays: Mapping[str, FloatArray], geometry: GeometryColumn | None = None
    ) -> None:
        super().__init__(name, ReadOptions())
        self._arrays, self._geometry = arrays, geometry

    def __len__(self) -> int:
        return len(self._geometry.classify_rows()[0] if self._geometry else next(iter(self._arrays.values())))

    @property
    def column_names(self) -> list[str]:
        """The names of the arrays."""
        return [*self._arrays]

    def read_values(self, name: str | None, positions: IntArray | None = None) -> list[Any]:
        """Return the array `name`, or the positions themselves, as a list."""
        values = np.arange(len(self)) if name is None else self._arrays[name]
        return (values if positions is None else values[positions]).tolist()

    def read_geometry(self, name: str | None) -> GeometryColumn:
        """Return the only geometry column."""
        if self._geometry is None:
            raise InputError(f"There is no geometry in {self.name}; give `features`.")
        return self._geometry

    def get_type(self, name: str) -> str:
        """Return number, which every array holds."""
        return "number"

    def _read_numbers(self, name: str) -> FloatArray:
        return self._arrays[name]
