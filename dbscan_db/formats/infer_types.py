"""Type inference for text columns. A column gets a type only if every value matches it.

Arrow's inference loses values: it parses the codes 08001, 1E5 and +41791234567 as numbers, and rounds a
23-digit parcel number. DuckDB's silently picks a day and month order for 01/02/2024.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dbscan_db.errors import InputError
from dbscan_db.formats.layer import is_text, map_values, skip_invalid_values
from dbscan_db.options.reading import ReadOptions
from dbscan_db.progress import log

# These mean "no value" among numbers and dates. In a column of text, NA is Namibia.
_NULL_MARKERS = pa.array(
    ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "Null", "None", "NaN", "nan", "NaT", "\\N", "-", "\u2013"]
)  # fmt: skip

_SPACE = "[ '\u2019\u00a0\u202f]"
_MINUS = "[-\u2212]"


def _build_number_pattern(separator: str, grouping: str) -> str:
    """Build the regex for numbers with the decimal `separator` and the thousands separator `grouping`."""
    # Digits after a zero or a plus, or very many, are a code: a ZIP code, a phone or parcel number.
    grouped = rf"[1-9]\d{{0,2}}(({grouping}\d{{3}}){{1,5}}|({_SPACE}\d{{3}}){{1,5}})"
    integer = rf"(0|[1-9]\d{{0,17}}|{grouped})"
    positive_exponent, negative_exponent = (
        r"([12]?\d?\d|0\d\d|30[0-7])",
        r"([0-2]?\d?\d|3[01]\d|32[0-3])",
    )  # a double's range
    max_double = rf"1(e\+|{separator}[0-7]\d*e\+?)308"  # a common no-data value
    decimal = rf"{integer}?{separator}\d+(e\+?{positive_exponent}|e-{negative_exponent})?"
    fraction = rf"{decimal}|\de(\+{positive_exponent}|-{negative_exponent})|{max_double}|inf(inity)?"
    return rf"{_MINUS}?{integer}|(\+|{_MINUS})?({fraction})"


_INTEGER_PATTERN = r"-?(0|[1-9]\d{0,18})"
_NUMBER_PATTERNS = {"point": _build_number_pattern(r"\.", ","), "comma": _build_number_pattern(",", r"\.")}
_COORDINATE_PATTERNS = {
    style: rf"{_NUMBER_PATTERNS[style]}|(\+|{_MINUS})?\d+({separator}\d*)?([eE][-+]?\d+)? ?°?"
    for style, separator in (("point", r"\."), ("comma", ","))
}

_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", "(0?[1-9]|1[0-2])", r"[12]\d{3}"
_MONTH_NAME = "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
_MONTH_NAME += "|oct(ober)?|(nov|dec)(ember)?)"
_UNAMBIGUOUS_DATE = (
    rf"\d{{4}}-{_MONTH}-{_DAY}|{_YEAR}/{_MONTH}/{_DAY}|{_YEAR}\.\d\d\.\d\d"
    rf"|((mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?,? )?"
    rf"({_DAY}[- ]{_MONTH_NAME}[- ]|{_MONTH_NAME} {_DAY},? )({_YEAR}|\d\d)"
)
_DATE_PATTERNS = {
    order: rf"({_UNAMBIGUOUS_DATE}|{a}/{b}/({_YEAR}|\d\d)|{a}-{b}-{_YEAR}{dotted})"
    for order, a, b, dotted in (
        ("mdy", _MONTH, _DAY, ""),
        ("dmy", _DAY, _MONTH, rf"|{_DAY}\.{_MONTH}\.{_YEAR}|(0[1-9]|[12]\d|3[01])\.(0[1-9]|1[0-2])\.\d\d"),
    )
}
_TIME_OF_DAY = r"(T|,? +)([01]?\d|2[0-4]):[0-5]\d(:[0-6]\d(\.\d+)?)?( ?[AP]M)?"
_ZONE = r" ?(Z|UTC|GMT|[-+]\d\d(:?\d\d){0,2})"
_TIME_PATTERNS = {
    pa.date32(): "",
    pa.timestamp("us"): f"({_TIME_OF_DAY})?",
    pa.timestamp("us", "UTC"): _TIME_OF_DAY + _ZONE,
}
_TIMESTAMP_PARTS = re.compile(r"(.*?)(?:(?:T|,? +)(\d+):(\d+)(?::([\d.]+))? ?([AP]M)? ?(.*))?", re.IGNORECASE)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_IP_ADDRESS = r"\d{1,3}(\.\d{1,3}){3}"


def infer_column_types(
    table: pa.Table, read_options: ReadOptions, coordinates: Collection[str] = ()
) -> pa.Table:
    """Convert each text column of `table` to the type that all its values match.

    The columns in `coordinates` must be numeric; InputError is raised otherwise.
    """
    columns, styles = dict(zip(table.column_names, table.columns, strict=True)), {}
    for name, values in columns.items():
        if name in coordinates:
            values, styles[name] = _find_coordinate_styles(name, values, read_options)
            table = table.set_column(table.column_names.index(name), name, values)
        elif name in read_options.text or values.null_count == len(values):
            continue
        elif (converted := _try_simple_types(name, values)) is not None:
            columns[name] = converted
        elif (matching_styles := _find_matching_styles(values, _NUMBER_PATTERNS)) and not _all_match(
            values, _IP_ADDRESS
        ):
            styles[name] = matching_styles
        else:
            columns[name] = _strip_padding(values)
    # Only a column that uses a decimal separator is evidence of it. 12.345.678 is not: it may be a code.
    certain_styles = {
        name: matching_styles[0]
        for name, matching_styles in styles.items()
        if len(matching_styles) == 1
        and (matching_styles == ["point"] or not _all_match(table[name], "[^,]*"))
    }
    for name, matching_styles in styles.items():
        # Only other coordinate columns are evidence for a coordinate column.
        evidence = {k: v for k, v in certain_styles.items() if k in coordinates or name not in coordinates}
        style = certain_styles.get(name) or _resolve_decimal_style(name, table[name], evidence, read_options)
        is_numeric = style in matching_styles
        columns[name] = (
            _parse_numbers(table[name], style, name in coordinates)
            if is_numeric
            else _strip_padding(table[name])
        )
    table = parse_time_columns(
        pa.table(columns), [name for name in columns if name not in read_options.text], read_options
    )
    for name in columns.keys() - read_options.text:
        if is_text(table[name].type):
            _warn_of_type_mismatch(name, table[name])
    return table


def trim_values(values: Any) -> Any:
    """Strip whitespace from `values`, and replace markers such as N/A with NULL."""
    values = pc.utf8_trim_whitespace(values)
    is_missing = pc.is_in(values, _NULL_MARKERS)
    return pc.if_else(is_missing, None, values) if pc.any(is_missing).as_py() else values


def _strip_padding(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip spaces from text `values`, and replace empty strings with NULL."""
    values = pc.utf8_trim(values, " \u00a0")
    return pc.if_else(pc.equal(values, ""), None, values)


def _iter_non_null_chunks(values: pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yield the trimmed non-null `values` in chunks."""
    # A small sample comes first, since it rules out most types.
    return (trim_values(chunk).drop_null() for chunk in [*values[:64].chunks, *values.chunks])


def _match_values(values: Any, pattern: str) -> Any:
    """Return for each value whether it fully matches `pattern`, ignoring case."""
    return pc.match_substring_regex(values, f"(?i)^(?:{pattern})$")


def _all_match(values: pa.ChunkedArray, pattern: str) -> bool:
    """Return whether all non-null `values` match `pattern`."""
    return all(_match_values(chunk, pattern).false_count == 0 for chunk in _iter_non_null_chunks(values))


def _find_matching_styles(values: pa.ChunkedArray, patterns: dict[str, str], suffix: str = "") -> list[str]:
    """Return the keys of the `patterns` that all `values` match, with `suffix` appended to each pattern."""
    return [style for style, pattern in patterns.items() if _all_match(values, pattern + suffix)]


def find_mismatch(values: pa.ChunkedArray, pattern: str) -> str | None:
    """Describe the first value that does not match `pattern` and its row, or return None."""
    row = pc.index(_match_values(trim_values(values), pattern), False).as_py()
    return f"{values[row].as_py()[:60]!r} in row {row + 1:,}" if row >= 0 else None


def skip_mismatches(
    values: pa.ChunkedArray, pattern: str, read_options: ReadOptions, problem: str, fix: str = "correct it"
) -> pa.ChunkedArray:
    """Apply `skip_invalid_values` to the `values` that do not match `pattern`."""
    is_valid = _match_values(trim_values(values), pattern).fill_null(True).to_numpy()
    return skip_invalid_values(values, ~is_valid, read_options.skip_invalid, problem, fix)


def _try_simple_types(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Convert a column that is empty, integer or boolean. Return None for any other."""
    if not any(len(chunk) for chunk in _iter_non_null_chunks(values)):
        return _strip_padding(values)
    if _all_match(values, _INTEGER_PATTERN):
        with suppress(pa.ArrowInvalid):  # beyond a bigint
            return trim_values(values).cast(pa.int64())
    if name.lower() == "id" and _all_match(values, r"(0|[1-9]\d{0,17})\.0+"):  # as pandas may save them
        return pc.replace_substring_regex(trim_values(values), r"\.0+$", "").cast(pa.int64())
    return trim_values(values).cast(pa.bool_()) if _all_match(values, "true|false") else None


def _find_coordinate_styles(
    name: str, values: pa.ChunkedArray, read_options: ReadOptions
) -> tuple[pa.ChunkedArray, list[str]]:
    """Return the coordinate column without skipped values, and the decimal styles that it matches.

    Raise InputError if there is none.
    """
    if styles := _find_matching_styles(values, _COORDINATE_PATTERNS):
        return values, styles
    if mismatch := find_mismatch(values, pattern := "|".join(_COORDINATE_PATTERNS.values())):
        problem = f"The coordinate column {name} holds {mismatch}, which is not a decimal number"
        fix = "correct it, or name other columns with `x` and `y`"
        values = skip_mismatches(trim_values(values), pattern, read_options, problem, fix)
        return _find_coordinate_styles(name, values, read_options)
    examples = " and ".join(str(find_mismatch(values, pattern)) for pattern in _COORDINATE_PATTERNS.values())
    raise InputError(f"The column {name} mixes decimal commas and points ({examples}); use one of them.")


def _resolve_decimal_style(
    name: str, values: pa.ChunkedArray, evidence: dict[str, str], read_options: ReadOptions
) -> str:
    """Choose "point" or "comma" for a column of ambiguous values, such as 1,234 or 1.234.

    `evidence` maps other columns to their certain style. Raise InputError if a comma remains ambiguous.
    """
    if read_options.decimal or not (example := find_mismatch(values, "[^,.]*")):
        return read_options.decimal or "point"
    has_no_comma = _all_match(values, "[^,]*")
    if len(set(evidence.values())) == 1:
        other_name, style = next(iter(evidence.items()))
        if style == "comma" or not has_no_comma:
            log.warning(
                f"{name} was read with a decimal {style}, as {other_name} has; "
                f"if that is wrong for {example}, give `decimal` or `text`."
            )
        return style
    if has_no_comma:
        return "point"
    raise InputError(
        f"The comma of {find_mismatch(values, '[^,]*')} of {name} could mark decimals or thousands; "
        "give `decimal='comma'` or `decimal='point'`."
    )


def _parse_numbers(values: pa.ChunkedArray, style: str, force_float: bool) -> pa.ChunkedArray:
    """Parse `values` in the decimal `style`, as integers if all are and `force_float` is false."""
    values = trim_values(values)
    if style == "comma" or pc.any(pc.match_substring_regex(values, r"[^-.\d]")).as_py():
        grouping = "," if style == "point" else "."
        values = pc.replace_substring_regex(values, f"{_SPACE}|^\\+|°|[{grouping}]", "")
        values = pc.replace_substring(pc.replace_substring(values, "\u2212", "-"), ",", ".")
    return values.cast(pa.float64() if force_float or not _all_match(values, r"-?\d+") else pa.int64())


def parse_time_columns(table: pa.Table, names: Collection[str], read_options: ReadOptions) -> pa.Table:
    """Convert those text columns among `names` that hold only dates or timestamps."""
    time_types = {
        index: arrow_type
        for index, (name, values) in enumerate(zip(table.column_names, table.columns, strict=True))
        if name in names and is_text(values.type) and (arrow_type := _infer_time_type(values))
    }
    evidence = {
        orders[0]: table.column_names[index] for index, (_, orders) in time_types.items() if len(orders) == 1
    }
    for index, (arrow_type, orders) in time_types.items():
        name, values = table.column_names[index], trim_values(table[index])
        order = _resolve_date_order(name, values, orders, evidence, read_options) if orders else "ymd"
        table = table.set_column(index, name, _parse_times(name, values, arrow_type, order))
    return table


def _infer_time_type(values: pa.ChunkedArray) -> tuple[pa.DataType, list[str]] | None:
    """Return the temporal type of `values` and the day and month orders that match, or None.

    The list of orders is empty if every date is unambiguous.
    """
    if any(len(chunk) for chunk in _iter_non_null_chunks(values)):
        for arrow_type, time_pattern in _TIME_PATTERNS.items():
            if _all_match(values, f"({_UNAMBIGUOUS_DATE}){time_pattern}"):
                return arrow_type, []
            if orders := _find_matching_styles(values, _DATE_PATTERNS, time_pattern):
                return arrow_type, orders
    return None


def _resolve_date_order(
    name: str, values: pa.ChunkedArray, orders: list[str], evidence: dict[str, str], read_options: ReadOptions
) -> str:
    """Choose "dmy" or "mdy" from `dates`, the matching `orders` or the `evidence` of other columns."""
    if read_options.dates and read_options.dates not in orders:
        raise InputError(
            f"The dates of {name} are in the order {orders[0]}, unlike `dates`; keep them as text with `text`."
        )
    if read_options.dates or len(orders) == 1:
        return read_options.dates or orders[0]
    if len(evidence) != 1:
        raise InputError(
            f"The date {find_mismatch(values, f'({_UNAMBIGUOUS_DATE}).*')} of {name} could have the day or the month first; "
            "give `dates='dmy'` or `dates='mdy'`."
        )
    [(order, other_name)] = evidence.items()
    log.warning(f"The dates of {name} were read in the order {order}, as those of {other_name} are.")
    return order


def _parse_times(name: str, values: pa.ChunkedArray, arrow_type: pa.DataType, order: str) -> pa.ChunkedArray:
    """Parse `values` as `arrow_type`, reading ambiguous dates in `order`. Raise InputError for an invalid date."""
    if not pc.any(pc.starts_with(values, "0000")).as_py():  # only Arrow has a year 0
        with suppress(pa.ArrowInvalid):  # it reads ISO 8601
            return values.cast(arrow_type)
    two_digit_years = []

    @cache
    def parse_date(day: str) -> datetime:
        numbers, month = re.findall(r"\d+", day), re.search("|".join(_MONTHS), day.lower())
        if month:
            fields = {"d": numbers[0], "m": str(_MONTHS.index(month[0]) + 1), "y": numbers[1]}
        else:
            fields = dict(zip("ymd" if len(numbers[0]) == 4 else order, numbers, strict=True))
        year = int(fields["y"])
        if len(fields["y"]) == 2:
            two_digit_years.append((year := 1970 + (year - 70) % 100, day))
        return datetime(year, int(fields["m"]), int(fields["d"]))

    # Arrow's strptime takes one format for a column, and no fraction of a second.
    def parse_timestamp(text: str) -> datetime:
        day, hour, minute, second, meridiem, zone = _TIMESTAMP_PARTS.fullmatch(text).groups("0")  # type: ignore[union-attr]
        hours = int(hour)
        if meridiem != "0" and hours <= 12:
            hours = hours % 12 + 12 * (meridiem.upper() == "PM")
        seconds = hours * 3600 + int(minute) * 60 + float(second) - _parse_utc_offset(zone)
        try:
            return parse_date(day) + timedelta(seconds=seconds)
        except ValueError, OverflowError:
            raise InputError(
                f"Row {pc.index(values, text).as_py() + 1:,}, column {name}, holds {text}, "
                "which is not a date; correct it, or keep the column as text with `text`."
            ) from None

    unique_values = values.unique()
    times = map_values(parse_timestamp, unique_values, pa.timestamp("us")).cast(arrow_type)
    if two_digit_years:
        year, day = max(two_digit_years)
        log.warning(f"{name} has years of two digits, which were read as 1970 to 2069: {day} is in {year}.")
    return times.take(pc.index_in(values, unique_values))


@cache
def _parse_utc_offset(zone: str) -> int:
    """Return the UTC offset of `zone` in seconds."""
    seconds = sum(int(part) * 60 ** (2 - index) for index, part in enumerate(re.findall(r"\d\d", zone)))
    return -seconds if zone.startswith("-") else seconds


def _warn_of_type_mismatch(name: str, values: pa.ChunkedArray) -> None:
    """Log why a column that begins with numbers or dates stays text, unless its values are codes."""
    sample = trim_values(values[:1000]).drop_null()
    date_patterns = [
        day + time_pattern for day in _DATE_PATTERNS.values() for time_pattern in _TIME_PATTERNS.values()
    ]
    for type_name, patterns, code_pattern in (
        ("numbers", _NUMBER_PATTERNS.values(), r"|[\d.]+"),
        ("dates", date_patterns, ""),
    ):
        share, pattern = max(
            (pc.mean(_match_values(sample, candidate)).as_py() or 0, candidate) for candidate in patterns
        )
        if share > 0.5 and (mismatch := find_mismatch(values, pattern + code_pattern)):
            log.warning(f"{name} was read as text, because {mismatch} is unlike its other {type_name}.")
