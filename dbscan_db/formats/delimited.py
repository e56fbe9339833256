"""Reading of CSV, TSV and workbooks with layout detection, and writing of CSV and TSV."""

import csv
import gzip
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy from python_calamine import CalamineError, CalamineWorkbook

from dbscan_db.errors import InputError
from dbscan_db.formats import wkb_arrays
from dbscan_db.formats.geometry import build_layer, find_geometry_columns, is_geometry_header, resolve_column
from dbscan_db.formats.infer_types import infer_column_types
from dbscan_db.formats.layer import (
    LONLAT_SRID,
    Layer,
    as_text,
    check_column_count,
    choose_layer,
    concatenate_strings,
    get_sql_type,
    make_unique_names,
)
from dbscan_db.options.reading import ReadOptions
from dbscan_db.progress import log

_HEAD_BYTES = 2**17  # csv.reader rejects a longer field
_MAX_ROW_BYTES = 2**24
_COORDINATE_UNIT_PATTERN = (
    r"(?i)\W*(deg(rees?)?([ _]?(east|north|[en]))?|decimal degrees|°[en]?|m|met(er|re)s?)\W*"
)
_ANY_UNIT_PATTERN = r"\W+|\(\D*\)|\[\D*\]"
_FORMULA_PATTERN = "^([\t\r\n]|[ \t\r\n\u00a0]*[-=+@\uff0d\uff1d\uff0b\uff20])"
UNQUOTED_METADATA = {b"csv": b"unquoted"}
"""Arrow metadata for a text field that holds numbers or times, as formatted by PostgreSQL."""


class CsvLayout(NamedTuple):
    """The delimiter of a text file, and the cells and position of its header."""

    delimiter: str
    header: list[str]
    header_line: int
    """The number of lines up to and including the header."""
    title_row_count: int
    """The number of non-blank rows above the header."""


def read_delimited(
    file_name: str, content: bytes, read_options: ReadOptions, delimiters: str = "\t;,|"
) -> Layer:
    """Parse the UTF-8 `content` into a layer, detecting its delimiter, header, types and geometry."""
    table = _read_text_table(file_name, content, read_options, delimiters)
    read_options = replace(
        read_options, text=tuple(resolve_column(name, table.column_names) for name in read_options.text)
    )
    geometry_columns = find_geometry_columns(table, read_options)
    if len(geometry_columns) < 2:
        return build_layer(
            infer_column_types(table, replace(read_options, text=(*read_options.text, *geometry_columns))),
            geometry_columns,
            read_options,
        )
    first_row = {name: cell for row in table[:1].to_pylist() for name, cell in row.items() if cell}
    if all(re.fullmatch(_COORDINATE_UNIT_PATTERN, first_row.get(name, "")) for name in geometry_columns) or (
        first_row and all(re.fullmatch(_ANY_UNIT_PATTERN, cell) for cell in first_row.values())
    ):
        log.info(f"The row below the header of {file_name} holds units, and was left out.")
        table = table[1:]
    return build_layer(
        infer_column_types(table, read_options, geometry_columns), geometry_columns, read_options
    )


def read_workbook(path: Path, read_options: ReadOptions) -> Layer:
    """Read one sheet of the workbook at `path` into a layer.

    This uses calamine, because GDAL drops the time of day from a cell whose format has a single h, as
    Excel's built-in formats do.
    """

    def format_cell(cell: Any) -> Any:
        if not isinstance(cell, float):
            return cell
        text = str(int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell)
        return text.replace(".", ",") if read_options.decimal == "comma" else text

    def has_geometry_header(rows: list[list[Any]]) -> bool:
        texts = [list(map(str, row)) for row in rows]
        return any(is_geometry_header(row, texts[k + 1 :], read_options) for k, row in enumerate(texts[:-1]))

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            get_sheet = cache(partial(workbook.get_sheet_by_name, load_merged_cells=False))
            names = workbook.sheet_names
            if not read_options.layer and len(names) > 1:
                names = [
                    name for name in names if has_geometry_header(get_sheet(name).to_python(nrows=50))
                ] or names
            name = choose_layer(path.name, names, read_options.layer, lambda name: get_sheet(name).height > 1)
            if not read_options.layer and len(workbook.sheet_names) > 1:
                log.info(f"The sheet {name} of {path.name} was read; `layer` names another.")
            rows = get_sheet(name).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise pa.ArrowInvalid(str(error)) from None
    csv.writer(text := io.StringIO()).writerows(map(format_cell, row) for row in rows)
    read_options = replace(read_options, decimal=read_options.decimal or "point", quotes="enclose")
    return read_delimited(path.name, text.getvalue().encode(), read_options, ",")


def _read_text_table(file_name: str, content: bytes, read_options: ReadOptions, delimiters: str) -> pa.Table:
    """Parse `content` into a table of text columns, without blank rows and repeated headers."""
    head = content[:_HEAD_BYTES].decode(errors="ignore")
    if not re.search(r"[^\s;,|]", head):
        raise InputError(
            f"{file_name} is empty, or begins with a long blank; give a file with a header and rows."
        )
    layout = _detect_layout(head, read_options, delimiters)
    body_offset = sum(
        len(line.encode()) for line in islice(io.StringIO(head, newline=""), layout.header_line)
    )
    check_column_count(file_name, len(layout.header))
    if body_offset >= _HEAD_BYTES - 4:
        raise InputError(
            f"The header of {file_name} is over {_HEAD_BYTES >> 10} kB, the limit; check the file's format."
        )
    numeric_cells = [cell for cell in layout.header if re.fullmatch(r"\s*-?\d+([.,]\d+)?\s*", cell)]
    if not (read_options.header or is_geometry_header(layout.header, [], read_options)) and (
        numeric_cells == layout.header
        or not all(cell.strip().isdigit() for cell in numeric_cells)  # years are valid names
    ):
        raise InputError(
            f"{file_name} begins with numbers; add a first line that names its columns, "
            f"or give `header={layout.header_line}` if these are their names."
        )
    if layout.title_row_count and not read_options.header:
        log.info(
            f"Line {layout.header_line} of {file_name} was taken as its header, and the lines above left out; "
            "`header` names another."
        )
    table = _parse_rows(file_name, content, body_offset, layout, read_options)
    is_blank = reduce(pc.and_, [column.is_null() for column in table.columns])
    # Concatenated files repeat their header.
    is_header = reduce(pc.and_kleene, map(pc.equal, table.columns, layout.header, strict=False)).fill_null(
        False
    )
    if pc.any(is_dropped := pc.or_(is_blank, is_header)).as_py():
        table = table.filter(pc.invert(is_dropped))
    # A delimiter at the end of each line makes a column with no name and no values.
    column_indices = [
        i for i, name in enumerate(layout.header) if name.strip() or table[i].null_count < len(table)
    ]
    return table.select(column_indices).rename_columns(
        make_unique_names(layout.header[index] for index in column_indices)
    )


def _detect_layout(head: str, read_options: ReadOptions, delimiters: str) -> CsvLayout:
    """Detect the delimiter and header row in `head`, the start of a file.

    A candidate that names geometry columns ranks first, then the one whose width matches the most rows.
    """
    candidates = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in islice(reader, 200) if "".join(row).strip()]
        rows = [(row, line) for row, line in rows if line >= (read_options.header or 0)]
        widths = [len(row) for row, _ in rows]
        modal_width = Counter(reversed(widths)).most_common(1)[0][0] if rows else 0
        for row_index, (row, line) in enumerate(rows[: 1 if read_options.header else 40]):
            filled_count, has_modal_width = sum(bool(cell.strip()) for cell in row), len(row) == modal_width
            rows_below = [cells for cells, _ in rows[row_index + 1 :]]
            # A word such as "x" in the last row of a table is a value.
            names_geometry = (
                (rows_below or not row_index)
                and (has_modal_width or filled_count > 1)
                and is_geometry_header(row, rows_below, read_options)
            )
            is_title = filled_count <= modal_width / 2 and row[0].strip()
            rank = (
                bool(names_geometry),
                has_modal_width and modal_width > 1 and not is_title,
                has_modal_width,
                widths[row_index:].count(len(row)),
                -row_index,
            )
            candidates.append((rank, CsvLayout(delimiter, row, line, row_index)))
    if not candidates:
        raise InputError("No header was found in the first 200 lines; check the file, and `header`.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _parse_rows(
    file_name: str, content: bytes, body_offset: int, layout: CsvLayout, read_options: ReadOptions
) -> pa.Table:
    """Parse the rows from `body_offset` on, detecting how quotation marks are used.

    They either enclose values, as in RFC 4180, or are literal text, as in most TSV. Raise InputError if the
    choice is ambiguous or a value is unterminated.
    """
    body = pa.py_buffer(content)[body_offset:]
    if read_options.quotes == "text" or content.find(b'"', body_offset) < 0:
        return _parse_csv(file_name, body, layout, quoted=False)
    unquoted_table, separators = None, layout.delimiter + "\r\n"
    with suppress(InputError):
        unquoted_table = None if read_options.quotes else _parse_csv(file_name, body, layout, quoted=False)
    # Arrow would treat a stray quotation mark as opening a value, and merge rows up to the next one.
    valid_quoting = rf'(?:[^"]++|(?<=[^{separators}])"|"(?:[^"]++|"")*+" *+(?![^{separators}\x1a]))*+'
    error_offset = re.compile(valid_quoting.encode()).match(content, body_offset).end()  # type: ignore[union-attr]
    if error_offset < len(content):
        line = len(content[: error_offset + 1].splitlines())
        if unquoted_table is None:
            raise InputError(
                f"Line {line:,} of {file_name} has a quotation mark that opens a value and does not close it; "
                "correct it, or give `quotes='text'`."
            )
        log.warning(
            f"The quotation marks of {file_name} were kept as text, since one in line {line:,} encloses no value."
        )
        return unquoted_table
    table = _parse_csv(file_name, body, layout, quoted=True)
    if unquoted_table is not None and len(unquoted_table) > len(table) and len(layout.header) > 1:
        raise InputError(
            f"{file_name} has {len(table):,} rows if quotation marks enclose values, "
            f"and {len(unquoted_table):,} if they are text; "
            "give `quotes='enclose'` or `quotes='text'`."
        )
    return table


def _parse_csv(file_name: str, body: pa.Buffer, layout: CsvLayout, quoted: bool) -> pa.Table:
    """Parse `body` into text columns. Raise InputError for an oversized row or a wrong field count."""
    schema = pa.schema([(str(index), pa.string()) for index in range(len(layout.header))])
    ragged_rows = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\x1a{layout.delimiter}"):
            return "skip"
        ragged_rows.append(row)
        return "error"

    if not body.size:
        return schema.empty_table()
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            # With threads, a ragged row has no number.
            pyarrow.csv.ReadOptions(column_names=schema.names, block_size=_MAX_ROW_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                invalid_row_handler=handle_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            raise InputError(
                f"A row of {file_name} is over {_MAX_ROW_BYTES >> 20} MB, the limit; shorten it."
            ) from None
        if not ragged_rows:
            raise
        row = ragged_rows[0]
        raise InputError(
            f"Row {row.number:,} of {file_name} ({row.text[:60]!r}) has {row.actual_columns} fields "
            f"and the header has {row.expected_columns}; correct or remove that row."
        ) from None


def write_delimited(layer: Layer, path: Path, suffix: str) -> None:
    """Write `layer` as CSV or TSV, gzipped if `suffix` ends in .gz.

    Arrow's writer is unsuitable: it quotes all text or none, including numbers that PostgreSQL formatted.
    """
    table, delimiter = layer.table, "\t" if "tsv" in suffix else ","
    if layer.geometry is not None and not layer.axes:
        import shapely

        wkb = wkb_arrays.to_simple_features(layer.geometry, "A file's shapes are written to CSV as plain WKT")
        wkt = pa.array(shapely.to_wkt(wkb_arrays.to_shapely(wkb), rounding_precision=400), pa.large_string())
        epsg_code = (
            layer.crs if isinstance(layer.crs, int | None) else wkb_arrays.to_pyproj_crs(layer.crs).to_epsg()
        )
        wkt = wkt if epsg_code in (None, 0, LONLAT_SRID) else concatenate_strings(f"SRID={epsg_code};", wkt)
        names = [*table.column_names, *make_unique_names(["wkt"], table.column_names)]
        table = table.append_column("", wkt).rename_columns(names)
    quoting = csv.QUOTE_ALL if any(";" in name for name in table.column_names) else csv.QUOTE_MINIMAL
    opener: Any = partial(gzip.open, compresslevel=6) if suffix.endswith(".gz") else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        header_writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=quoting)  # type: ignore[arg-type]
        header_writer.writerow(re.sub(_FORMULA_PATTERN, r"'\1", name) for name in table.column_names)
        for batch in table.to_batches(2**16):
            cells = map(_format_cells, batch.schema, batch.columns, strict=True)
            file.writelines(
                concatenate_strings(concatenate_strings(*cells, separator=delimiter), "\n").to_pylist()
            )


def _format_cells(field: pa.Field, values: pa.Array) -> pa.Array:
    """Format `values` as CSV cells, with text quoted and spreadsheet formulas escaped."""
    texts = as_text(values)
    if field.metadata != UNQUOTED_METADATA and get_sql_type(field.type) in ("text", "jsonb", "interval"):
        # The apostrophe stops a spreadsheet from evaluating the text, and the quotes from splitting it.
        texts = pc.replace_substring_regex(texts, _FORMULA_PATTERN, r"'\1")
        texts = concatenate_strings('"', pc.replace_substring(texts, '"', '""'), '"')
    return texts.fill_null("")
