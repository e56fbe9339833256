"""The options that say how to read a source."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from dbscan_db.errors import InputError
from dbscan_db.options.declaration import declare_option, iter_declared_options


@dataclass(frozen=True)
class ReadOptions:
    """Options that locate a file's geometry and control how its text is parsed."""

    x: str | None = declare_option(str, "COL", "The column of longitudes or eastings.")
    y: str | None = declare_option(str, "COL", "The column of latitudes or northings.")
    z: str | None = declare_option(str, "COL", "A column of heights, for 3D points.")
    latlon: str | None = declare_option(str, "COL", "A column of coordinate pairs such as (47.37, 8.54).")
    geom: str | None = declare_option(
        str, "COL", "The geometry column, or the column of WKT, WKB or GeoJSON."
    )
    srid: int | None = declare_option(int, "N", "The EPSG code of the file's coordinates; 0 is plain x, y.")
    crs: Any = declare_option(str, "CRS", "The coordinate system, if it has no EPSG code: WKT or PROJ text.")
    skip_invalid: bool = declare_option(bool, None, "Skip the rows whose coordinates are impossible.")
    layer: str | None = declare_option(str, "NAME", "Which layer or sheet, or which file of an archive.")
    encoding: str | None = declare_option(str, "E", "The text encoding, such as cp1250 or shift_jis.")
    header: int | None = declare_option(int, "N", "The line that names the columns.")
    quotes: str | None = declare_option(
        str,
        "enclose|text",
        "Whether quotation marks enclose values, or are text.",
        choices=("enclose", "text"),
    )
    decimal: str | None = declare_option(str, "point|comma", "How to read 1,234.", choices=("point", "comma"))
    dates: str | None = declare_option(str, "dmy|mdy", "How to read 01/02/2024.", choices=("dmy", "mdy"))
    text: Sequence[str] = declare_option(tuple, "A,B", "Columns to keep as text.", ())

    def __post_init__(self) -> None:
        for name in ("x", "y", "z"):
            if getattr(value := getattr(self, name), "ndim", 0):
                raise InputError("`x` and `y` take the names of columns, such as `x='lon'`.")
            object.__setattr__(self, name, None if value is None else str(value))
        if self.crs is not None and self.srid is not None:
            raise InputError("`crs` and `srid` both name the coordinate system; give only one of them.")
        if (self.x is None) != (self.y is None) or (self.z and not self.x):
            raise InputError("A point needs two coordinates; give both `x` and `y`.")
        if (
            len(geometry_options := [f"`{name}`" for name in ("geom", "x", "latlon") if getattr(self, name)])
            > 1
        ):
            raise InputError(
                f"{geometry_options[0]} and {geometry_options[1]} both name the geometry; give only one of them."
            )
        for option in iter_declared_options(ReadOptions, "reading"):
            name, allowed = option.name, option.choices
            if allowed and getattr(self, name) not in (None, *allowed):
                raise InputError(f"`{name}` cannot be {getattr(self, name)!r}; give {' or '.join(allowed)}.")
        if self.header is not None and self.header < 1:
            raise InputError("`header` is the number of a line; give 1 or more.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, ValueError:
            raise InputError(
                f"There is no encoding {self.encoding!r}; give one such as utf-8, cp1252 or shift_jis."
            ) from None
        if isinstance(self.text, str):
            object.__setattr__(self, "text", tuple(name.strip() for name in self.text.split(",") if name))

    @property
    def geometry(self) -> list[str]:
        """The columns that were named as the geometry."""
        return [name for name in (self.geom, self.latlon, self.x, self.y, self.z) if name]

    @property
    def declared_crs(self) -> Any:
        """The coordinate system that `crs` or `srid` names, or None."""
        return self.srid or None if self.crs is None else self.crs

    def get_options(self) -> dict[str, Any]:
        """Return the options that were given, except `geom` and `skip_invalid`, which a request holds too."""
        return {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) is not None
            and field.name not in ("geom", "skip_invalid")
            and not (field.name == "text" and not value)
        }

    def reject_file_options(self, kind: str) -> None:
        """Raise `InputError` for an option that does not apply to a source of `kind`, which is not a file."""
        allowed = ("x", "y", "z", "srid", "crs", *(() if kind == "frame" else ("latlon",)))
        for name in self.get_options():
            if name not in allowed:
                raise InputError(f"`{name}` says how to read a file; leave it out for a {kind}.")
