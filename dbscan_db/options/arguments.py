"""The types of the arguments that several verbs accept."""

import os
from typing import Any, Protocol

lazy import numpy.typing as npt
lazy import pandas as pd
lazy import sqlalchemy


class NamedColumn(Protocol):
    """A SQLAlchemy column or ORM attribute, which stands for its name."""

    @property
    def name(self) -> str:
        """The column's name."""


type ColumnLike = str | NamedColumn
"""A column's name, or a SQLAlchemy column."""
type SqlLike = str | sqlalchemy.ClauseElement
"""SQL text, or a SQLAlchemy expression."""
type TableLike = str | sqlalchemy.TableClause | type[Any]
"""A table's name, a SQLAlchemy table, or a SQLAlchemy or Django model."""
type PathLike = str | os.PathLike[str]
"""The path of a local file."""
type FrameLike = pd.DataFrame | pd.Series | npt.ArrayLike
"""A GeoDataFrame, GeoSeries, DataFrame or array."""
type SourceLike = TableLike | SqlLike | PathLike | FrameLike
"""A table, a query, a file or a frame."""
