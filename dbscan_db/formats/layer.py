"""The layer that every file reader returns and every file writer takes, and helpers that they share."""

import json
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import IO, Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import chardet

from dbscan_db.errors import InputError
from dbscan_db.progress import log

LONLAT_SRID = 4326
GDAL_ATTRS_KEY = "DBSCAN_DB_ATTRS"  # GDAL layer metadata that holds `Layer.attrs`
MAIN_LAYER_KEY = (
    "DBSCAN_DB_MAIN_LAYER"  # GDAL layer metadata that marks a layer as derived from the named one
)
ATTRS_SUFFIX = ".dbscan"  # the sidecar file with the `Layer.attrs` of a Shapefile, which has no metadata
MAX_COLUMNS = 1598  # PostgreSQL's limit of 1,600, minus the key and the geometry


@dataclass(frozen=True)
class Layer:
    """A file's attributes and geometries, as Arrow arrays."""

    table: pa.Table
    """The attributes. The table keeps its row count even if it has no column."""
    geometry: pa.ChunkedArray | None = None
    """WKB without an embedded SRID."""
    crs: str | int | None = None
    """Text that pyproj reads, or an SRID. 0 means plain x and y, and None means undeclared."""
    geometry_name: str = "geometry"
    axes: tuple[str, ...] = ()
    """The coordinate columns that the geometry was built from, if any."""
    spherical: bool = False
    """Whether edges follow great circles, as geography's do."""
    ids: pa.Table | None = None
    """One column with the format's feature ids."""
    is_summary: bool = False
    """Whether each row is a cluster."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """JSON metadata, like a frame's. Every format but delimited text stores it."""
    name_column: str | None = None
    """The column whose text labels the features in a GeoPackage's style."""

    def __len__(self) -> int:
        return len(self.table if self.geometry is None else self.geometry)

    def move_ids_to_table(self) -> Self:
        """Return a layer that has the feature ids as its first attribute column."""
        if self.ids is None:
            return self
        name = make_unique_names(self.ids.column_names, self.table.column_names)[0]
        table = pa.table([self.ids[0], *self.table.columns], [name, *self.table.column_names])
        return replace(self, table=table, ids=None)


def encode_attrs(attrs: dict[str, Any]) -> bytes:
    """Serialize `attrs` as JSON. A value of a type that JSON lacks, which a frame may hold, becomes a string."""
    return msgspec.json.encode(attrs, enc_hook=str)


def decode_attrs(text: str | bytes | None) -> dict[str, Any]:
    """Parse a file's `attrs`. Anything but a JSON object is another program's metadata, and is ignored."""
    try:
        attrs = json.loads(text or "{}")
    except ValueError:
        return {}
    return attrs if isinstance(attrs, dict) else {}


def is_key(values: pa.ChunkedArray) -> bool:
    """Return whether `values` are unique, non-null integers that fit a bigint."""
    is_integer = pa.types.is_integer(values.type) and values.type != pa.uint64()
    return is_integer and not values.null_count and bool(np.diff(np.sort(values.to_numpy())).all())


def check_column_count(file_name: str, column_count: int, noun: str = "columns") -> None:
    """Raise InputError if `column_count` exceeds `MAX_COLUMNS`. `noun` names the columns in the message."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{file_name} has {column_count:,} {noun}, and the limit is {MAX_COLUMNS:,}; keep fewer."
        )


def skip_invalid_values(
    values: pa.ChunkedArray, is_invalid: np.ndarray, skip_invalid: bool, problem: str, fix: str = "correct it"
) -> pa.ChunkedArray:
    """Return `values` with NULL where `is_invalid`, and log their count. `problem` describes the first of them.

    Raise InputError, suggesting `fix`, unless `skip_invalid` is set and a valid value remains.
    """
    invalid_count = np.count_nonzero(is_invalid)
    if invalid_count >= len(values) - values.null_count:
        raise InputError(f"{problem}; {fix}.")
    if not skip_invalid:
        raise InputError(f"{problem}; {fix}, or give `skip_invalid` to read such rows without a geometry.")
    log.warning(f"{problem}. Rows that `skip_invalid` left without a geometry: {invalid_count:,}.")
    return pc.if_else(is_invalid, None, values)


def map_arrow_stream(file: IO[bytes]) -> pa.Table:
    """Memory-map the Arrow stream in `file` as a table, whose pages the operating system can evict."""
    return map_arrow_streams(file, 1)[0]


def map_arrow_streams(file: IO[bytes], count: int) -> list[pa.Table]:
    """Memory-map the `count` consecutive Arrow streams in `file`."""
    file.flush()
    reader = pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [pa.ipc.open_stream(reader).read_all() for _ in range(count)]


def make_unique_names(names: Iterable[str], reserved: Iterable[str] = (), max_bytes: int = 1000) -> list[str]:
    """Return `names` made non-empty, at most `max_bytes` long, and unique ignoring case.

    The result also avoids the `reserved` names.
    """
    used_names = set(map(str.lower, reserved))
    unique_names = []
    for position, original in enumerate(names, 1):
        name, copy_number = (" ".join(original.replace("\0", "").split()) or f"column_{position}").encode(), 1
        candidate = name[:max_bytes].decode(errors="ignore")
        while candidate.lower() in used_names:
            copy_number += 1
            candidate = f"{name[: min(58, max_bytes - len(str(copy_number)) - 1)].decode(errors='ignore')}_{copy_number}"
        used_names.add(candidate.lower())
        unique_names.append(candidate)
    return unique_names


def choose_layer(
    file_name: str, names: list[str], requested: str | None, has_rows: Callable[[str], bool]
) -> str:
    """Return the `requested` layer or sheet, or else the only one with rows, or raise InputError."""
    if requested in names or len(names) == 1:
        return requested if requested in names else names[0]  # `requested` may name an archive member
    non_empty = [name for name in names if has_rows(name)]
    if len(non_empty) > 1 or (requested and non_empty):
        raise InputError(f"{file_name} has the layers {', '.join(non_empty)}; name one with `layer`.")
    if not non_empty:
        raise InputError(f"{file_name} has no rows; give a file that holds data.")
    return non_empty[0]


def detect_encoding(content: bytes, file_name: str) -> str:
    """Detect the Unicode or Western European encoding of `content`. Raise InputError if it is not text."""
    # With all code pages as candidates, chardet misdetects short files.
    candidates = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=candidates)["encoding"]
    if not encoding:
        raise InputError(f"{file_name} does not look like text; check its format, or give `encoding`.")
    if "1252" in encoding:
        log.warning(f"{file_name} was read as Western European text; if letters look wrong, give `encoding`.")
    return encoding


_TEXT_TYPE = pa.large_string()
_JSON_CONTAINER_PATTERN = r"(?s)^(\[.*\]|\{.*\})$"


def is_binary(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is any of Arrow's binary types."""
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(
        arrow_type
    )


def is_text(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is any of Arrow's string types."""
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


_SQL_TYPES: list[tuple[Callable[[Any], bool], str]] = [
    (pa.types.is_boolean, "boolean"),
    (pa.types.is_uint64, "numeric"),
    (lambda arrow_type: pa.types.is_signed_integer(arrow_type) and arrow_type.bit_width <= 32, "integer"),
    (pa.types.is_integer, "bigint"),
    (pa.types.is_float64, "double precision"),
    (pa.types.is_floating, "real"),
    (pa.types.is_decimal, "numeric"),
    (pa.types.is_date, "date"),
    (pa.types.is_time, "time"),
    (lambda arrow_type: pa.types.is_timestamp(arrow_type) and not arrow_type.tz, "timestamp"),
    (pa.types.is_timestamp, "timestamptz"),
    (pa.types.is_duration, "interval"),
    (is_binary, "bytea"),
    (lambda arrow_type: pa.types.is_nested(arrow_type) or isinstance(arrow_type, pa.JsonType), "jsonb"),
    (lambda arrow_type: arrow_type == pa.uuid(), "uuid"),
]


def get_sql_type(arrow_type: pa.DataType) -> str:
    """Return the name of the PostgreSQL type that stores `arrow_type`."""
    return next((name for predicate, name in _SQL_TYPES if predicate(arrow_type)), "text")


def decode_column(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode a dictionary column, and unwrap an extension type that PostgreSQL has no equivalent for."""
    arrow_type = values.type
    if pa.types.is_dictionary(arrow_type):
        return values.cast(arrow_type.value_type)
    if not isinstance(arrow_type, pa.BaseExtensionType) or arrow_type == pa.uuid():
        return values
    storage = pa.chunked_array([chunk.storage for chunk in values.chunks], arrow_type.storage_type)
    # GDAL also calls a field JSON when it is a number in one feature and a word in another.
    is_json = (
        isinstance(arrow_type, pa.JsonType)
        and pc.all(pc.match_substring_regex(storage, _JSON_CONTAINER_PATTERN)).as_py()
    )
    return values if is_json else storage


def as_text(values: Any) -> Any:
    """Format `values` as PostgreSQL's input text for the type that `get_sql_type` returns."""
    match get_sql_type(values.type):
        case "jsonb" if pa.types.is_nested(values.type):
            return as_json(values.to_pylist()).storage
        case "uuid":
            return map_values(str, values)
        case "bytea":
            return concatenate_strings("\\x", map_values(bytes.hex, values))
        case "interval":
            return concatenate_strings(values.cast(pa.duration("us"), safe=False).cast(pa.int64()), " us")
        case "timestamptz":  # naming a zone would need the system's table of zones
            return concatenate_strings(as_text(values.cast(pa.timestamp(values.type.unit))), "Z")
        case "timestamp":
            return pc.replace_substring_regex(values.cast(_TEXT_TYPE), r"\.0+$", "")
    return values.cast(_TEXT_TYPE)


def map_values(convert: Callable[[Any], Any], values: Any, arrow_type: pa.DataType = _TEXT_TYPE) -> pa.Array:
    """Apply `convert` to each non-null value, and return an array of `arrow_type`."""
    return pa.array([None if value is None else convert(value) for value in values.to_pylist()], arrow_type)


def concatenate_strings(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Join `parts` element-wise with `separator`. A NULL part makes the result NULL."""
    return pc.binary_join_element_wise(*(pc.cast(part, _TEXT_TYPE) for part in (*parts, separator)))


def as_json(values: list[Any]) -> pa.Array:
    """Encode `values` as a JSON array column. Types that JSON lacks become strings, and NaN becomes null."""
    encode = msgspec.json.Encoder(enc_hook=str).encode
    texts = pa.array([None if value is None else encode(value) for value in values], _TEXT_TYPE)
    return pa.json_(_TEXT_TYPE).wrap_array(texts)
