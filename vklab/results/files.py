"""Results as a CSV file. docs/comparing.md describes the format."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vklab.files import FilePath, check_path, replace_file
from vklab.results.table import COLUMNS, ESSENTIAL, check_table, to_table

FORMAT_VERSION = 1
VERSION_COLUMN = "format_version"  # it comes last, so that a row cut short lacks it
_TYPES_COLUMN = "column_types"
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\0": "\\0"}  # a row is always one line
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_NEEDS_GUARD = re.compile(r"^[-=+@'\s]|\s\Z|^\Z")  # a spreadsheet's formula, the guard itself, outer spaces, no text
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
_UNNAMED = "unnamed_"  # with its number, the name of a column that has none

Cells = dict[str, str]  # one row of the file, by column


class CutShort(ValueError):
    """A file of results has a row that stops too soon."""


def save_results(table: pd.DataFrame | pd.Series, path: FilePath) -> None:
    """Write results as CSV.

    Args:
        table: A table from `sweep` or `rerun`, or a row from `measure`. Columns of your own are kept. They may hold
            text, numbers, booleans, dates or durations.
        path: The file. It is replaced whole or not at all.
    """
    replace_file(check_path("path", path), format_table(check_table("table", table)))


def load_results(*paths: FilePath) -> pd.DataFrame:
    """Read results into one table. Needs no device.

    Args:
        *paths: One or more files from `save_results`, `sweep(path=…)` or `vklab bench --output`. Their rows follow
            one another, and the `device` column tells machines apart.

    Warns:
        UserWarning: A file ends within a row, as after a power loss. That row is left out, and the file is not changed.

    Raises:
        ValueError: A file is damaged in any other way, or is of a newer format. The message names the line.
    """
    if not paths:
        raise TypeError("load_results needs at least one path")
    files = [check_path("each of paths", path) for path in paths]
    tables = []
    for file in files:
        data = file.read_bytes()
        table, cut = parse_whole_rows(data, file)
        if cut:
            message = f"{file}: line {len(data.splitlines())} is truncated, and is left out: {cut[:80]!r}"
            warnings.warn(message, stacklevel=2)
        tables.append(table)
    return to_table(pd.concat(tables, ignore_index=True))


# Writing.


def format_table(table: pd.DataFrame) -> str:
    return format_header(list(table.columns)) + format_rows(table, list(table.columns))


def format_header(columns: Sequence[str]) -> str:
    if _TYPES_COLUMN in columns:
        raise ValueError(f"the column name {_TYPES_COLUMN!r} is the file's own: rename that column")
    return _format_lines([[*columns, _TYPES_COLUMN, VERSION_COLUMN]])


def format_rows(table: pd.DataFrame, columns: Sequence[str]) -> str:
    """Those of `columns` that the table lacks are left empty."""
    values = {}
    further_types = {}
    for name in table.columns:
        if name in COLUMNS:  # there, "" means "does not apply", and is written as an empty cell
            values[name] = [None if value == "" else value for value in table[name].astype(object).fillna("")]
        else:
            column = _storable(table[name])
            values[name] = list(column.astype(object))
            further_types[name] = str(column.dtype)
    types = json.dumps(further_types) if further_types else None
    empty = [None] * len(table)
    rows = zip(*(values.get(name, empty) for name in columns), strict=True)
    return _format_lines([*row, types, FORMAT_VERSION] for row in rows)


def _storable(column: pd.Series) -> pd.Series:
    """A further column, in a type that the file can record."""
    if column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype):
        plain = column.astype(object)
        if pd.api.types.infer_dtype(plain.dropna()) in ("string", "empty"):
            return plain
        column = plain.convert_dtypes()
    if column.dtype.kind not in "biufMm" and not isinstance(column.dtype, pd.StringDtype):
        raise TypeError(f"column {column.name!r} must hold one of text, numbers, booleans, dates or durations")
    return column


def _format_lines(rows: Iterable[Iterable[Any]]) -> str:
    lines = io.StringIO()
    writer = csv.writer(lines, lineterminator="\n")
    for row in rows:
        writer.writerow(_format_value(value) for value in row)
    return lines.getvalue()


def _format_value(value: Any) -> str:
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    text = value.translate(str.maketrans(_ESCAPES))
    return f"'{text}" if _NEEDS_GUARD.search(value) else text


# Reading.


def is_results_file(path: Path) -> bool:
    """Whether it is meant as a file of results, however damaged: its header's first or last titles are there."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return VERSION_COLUMN.encode() in start or b"model,weights,experts" in start


def parse_whole_rows(data: bytes, path: Path) -> tuple[pd.DataFrame, bytes]:
    """The table, and what is left of a last row that was cut short. A short row with a line's end is refused."""
    try:
        return parse_table(data, path), b""
    except CutShort:
        end = end_of_whole_lines(data)
        return parse_table(data[:end], path), data[end:]


def end_of_whole_lines(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def parse_table(data: bytes, path: Path) -> pd.DataFrame:
    """From the bytes of a file. `path` is for messages."""
    try:
        return _parse_text_table(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise CutShort(f"{path}: its last line is truncated. Delete that line to read the rest") from None
        raise ValueError(f"{path} is not UTF-8: save it as CSV in UTF-8 ({error})") from None
    except CutShort as error:
        raise CutShort(f"{path}: {error}. Delete that line to read the rest") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_text_table(text: str) -> pd.DataFrame:
    records = _records(text)
    _, titles = next(records)
    header = _parse_header(titles)
    rows = {line: _check_row(line, cells, header) for line, cells in records}
    missing = [name for name in ESSENTIAL if name not in header]
    if missing:
        raise ValueError(f"it is not a file of vklab's results: it lacks {', '.join(missing)}")

    types = _further_types(list(rows.values())) | COLUMNS
    columns = {}
    for name, title in zip(header, titles, strict=True):
        cells = {line: row[name] for line, row in rows.items()}
        is_blank = not title.strip() and not any(cells.values())  # spreadsheets leave such columns
        if name not in (_TYPES_COLUMN, VERSION_COLUMN) and not is_blank:
            columns[name] = _parse_column(name, cells, types.get(name))
    return to_table(pd.DataFrame(columns))


def _records(text: str) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each row that is not blank, with its line's number."""
    lines = list(io.StringIO(text, newline=None))
    start = next((index for index, line in enumerate(lines) if VERSION_COLUMN in line), None)
    if start is None:
        raise ValueError(f"it has no {VERSION_COLUMN} column, so it is not a file of vklab's results, or is truncated")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max(",;\t", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise CutShort(f"line {start + reader.line_num} is truncated or damaged: {error}") from None


def _parse_header(titles: list[str]) -> list[str]:
    header = [_parse_text(title) or f"{_UNNAMED}{number}" for number, title in enumerate(titles, 1)]
    name, uses = Counter(header).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"two columns are named {name!r}")
    if VERSION_COLUMN not in header:
        raise ValueError(f"it has no {VERSION_COLUMN} column, so it is not a file of vklab's results")
    return header


def _check_row(line: int, cells: list[str], header: list[str]) -> Cells:
    if len(cells) > len(header):
        raise ValueError(f"line {line} has {len(cells)} values, and the header names {len(header)}")
    row = dict(zip_longest(header, cells, fillvalue=""))
    version = row[VERSION_COLUMN].strip()
    if not version:
        raise CutShort(f"line {line} has no {VERSION_COLUMN}, so it is truncated or is not a row of results")
    if any(not name.startswith(_UNNAMED) for name in header[len(cells) :]):
        raise ValueError(f"line {line} is truncated: it has {len(cells)} of {len(header)} values")
    if not re.fullmatch(r"[1-9]\d*(\.0)?", version):
        raise ValueError(f"line {line} is damaged: its {VERSION_COLUMN} is {version!r}")
    if float(version) > FORMAT_VERSION:
        raise ValueError(
            f"its {VERSION_COLUMN} is {version}, and this vklab reads up to {FORMAT_VERSION}: update vklab"
        )
    return row


def _further_types(rows: Sequence[Cells]) -> dict[str, Any]:
    """The further columns' types. Every row declares its own; a row that has a value in a column decides its type."""
    declared = {cell: _parse_types(cell) for cell in {row.get(_TYPES_COLUMN, "") for row in rows}}
    types: dict[str, Any] = {}
    for row in rows:
        for name, dtype in declared[row.get(_TYPES_COLUMN, "")].items():
            if row.get(name) or name not in types:
                types[name] = dtype
    return types


def _parse_types(cell: str) -> dict[str, Any]:
    if not cell.strip():
        return {}
    try:
        return {name: pd.api.types.pandas_dtype(dtype) for name, dtype in json.loads(_parse_text(cell)).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"its {_TYPES_COLUMN} column is damaged: {error}") from None


def _parse_column(name: str, cells: Mapping[int, str], declared: Any) -> pd.Series:
    """`cells` are by line. A column that was added in a spreadsheet has no `declared` type."""
    if declared is None:
        is_numeric = all(_PLAIN_NUMBER.fullmatch(cell) for cell in cells.values() if cell)
        declared = "float64" if is_numeric else "string"
    dtype = pd.api.types.pandas_dtype(declared)
    values = [_parse_cell(f"line {line}: {name}", cell, dtype) for line, cell in cells.items()]
    if isinstance(dtype, np.dtype) and dtype.kind in "iub" and None in values:
        dtype = pd.array(np.zeros(0, dtype)).dtype  # pandas' type of the same width that can have gaps
    try:
        return pd.Series(values, dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be {dtype}: {error}") from None


def _parse_cell(place: str, cell: str, dtype: Any) -> Any:
    is_text = dtype.kind == "O"
    text = cell if is_text else cell.strip()
    if not text:
        return None
    try:
        return _PARSERS[dtype.kind](text)
    except (ValueError, KeyError):
        hint = "; write numbers with a decimal point and no separators" if dtype.kind in "iuf" else ""
        raise ValueError(f"{place} must be {str(dtype).lower()}, not {text!r}{hint}") from None


def _parse_text(cell: str) -> str:
    text = cell[1:] if cell.startswith("'") else cell.strip()
    return re.sub(r"\\[\\nr0]", lambda escape: _UNESCAPES[escape[0]], text)


def _parse_integer(cell: str) -> int:
    return int(cell.removesuffix(".0"))  # pandas writes 8.0 in a column with gaps


def _parse_boolean(cell: str) -> bool:
    return {"true": True, "false": False}[cell.lower()]


# By numpy's letter for a kind of type.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "O": _parse_text,
    "i": _parse_integer,
    "u": _parse_integer,
    "f": float,
    "b": _parse_boolean,
    "M": pd.Timestamp,
    "m": pd.Timedelta,
}
