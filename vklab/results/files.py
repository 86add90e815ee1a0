"""Results as a CSV file. docs/comparing.md describes the format."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vklab.files import FilePath, check_path, replace_file
from vklab.results.table import COLUMNS, ESSENTIAL, check_table, to_table

FORMAT_VERSION = 1
_TYPES, _VERSION = "column_types", "format_version"  # the version comes last, so that a row cut short lacks it
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\0": "\\0"}  # a row is always one line
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_NEEDS_GUARD = re.compile(r"^[-=+@'\s]|\s\Z|^\Z")  # a spreadsheet's formula, the guard itself, outer spaces, no text
_TRUTHS = {"true": True, "false": False}


class CutShort(ValueError):
    """A file of results has a row that stops too soon."""


def save_results(table: pd.DataFrame | pd.Series, path: FilePath) -> None:
    """Write a table from `sweep`, or a row from `measure`, as CSV. The file is replaced whole or not at all.

    Columns of your own are kept. They may hold text, numbers, booleans, dates or durations.
    """
    replace_file(check_path("path", path), format_table(check_table("table", table)))


def load_results(*paths: FilePath) -> pd.DataFrame:
    """Read files of results into one table. Needs no device. The `device` column tells machines apart."""
    if not paths:
        raise TypeError("load_results needs at least one path")
    files = [check_path("each of paths", path) for path in paths]
    tables = [parse_table(file.read_bytes(), file) for file in files]
    return to_table(pd.concat(tables, ignore_index=True))


def format_table(table: pd.DataFrame) -> str:
    return format_header(list(table.columns)) + format_rows(table, list(table.columns))


def format_header(columns: Sequence[str]) -> str:
    if _TYPES in columns:
        raise ValueError(f"the column name {_TYPES!r} is the file's own: rename that column")
    return _lines([[*columns, _TYPES, _VERSION]])


def format_rows(table: pd.DataFrame, columns: Sequence[str]) -> str:
    """Those of `columns` that the table lacks are left empty."""
    further = {name: _storable(table[name]) for name in table.columns if name not in COLUMNS}
    types = json.dumps({name: str(column.dtype) for name, column in further.items()}) if further else None
    values = {
        name: [None if value == "" else value for value in table[name].astype(object).fillna("")] for name in COLUMNS
    }
    values |= {name: list(column.astype(object)) for name, column in further.items()}
    rows = zip(*(values.get(name, [None] * len(table)) for name in columns), strict=True)
    return _lines([*row, types, FORMAT_VERSION] for row in rows)


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(map(_format_value, row) for row in rows)
    return lines.getvalue()


def _storable(column: pd.Series) -> pd.Series:
    if column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype):
        plain = column.astype(object)
        if pd.api.types.infer_dtype(plain.dropna()) in ("string", "empty"):
            return plain
        column = plain.convert_dtypes()
    if column.dtype.kind not in "biufMm" and not isinstance(column.dtype, pd.StringDtype):
        raise TypeError(f"column {column.name!r} must hold one of text, numbers, booleans, dates or durations")
    return column


def _format_value(value: Any) -> str:
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    text = value.translate(str.maketrans(_ESCAPES))
    return f"'{text}" if _NEEDS_GUARD.search(value) else text


def _parse_text(cell: str) -> str:
    text = cell[1:] if cell.startswith("'") else cell.strip()
    return re.sub(r"\\[\\nr0]", lambda found: _UNESCAPES[found[0]], text)


def parse_table(data: bytes, path: Path) -> pd.DataFrame:
    try:
        records = _records(data.decode("utf-8-sig"))
        header = [_parse_text(cell) for cell in next(records)[1]]
        unnamed = {index: f"unnamed_{index + 1}" for index, name in enumerate(header) if not name}
        header = [unnamed.get(index, name) for index, name in enumerate(header)]
        if twice := [name for name in header if header.count(name) > 1]:
            raise ValueError(f"two columns are named {twice[0]!r}")
        rows = {line: _check_row(line, cells, header) for line, cells in records}
        if missing := [name for name in ESSENTIAL if name not in header]:
            raise ValueError(f"it is not a file of vklab's results: it lacks {', '.join(missing)}")
        types = _further_types({row.get(_TYPES, "") for row in rows.values()}) | COLUMNS
        columns = {
            name: _parse_column(name, {line: row[name] for line, row in rows.items()}, types.get(name))
            for name in header
            if name not in (_TYPES, _VERSION)
            and (name not in unnamed.values() or any(row[name] for row in rows.values()))
        }
        return to_table(pd.DataFrame(columns))
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise CutShort(f"{path}: its last line is truncated") from None
        raise ValueError(f"{path} is not UTF-8: save it as CSV in UTF-8 ({error})") from None
    except ValueError as error:
        raise (CutShort if isinstance(error, CutShort) else ValueError)(f"{path}: {error}") from None


def _records(text: str) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each row that is not blank, with its line's number."""
    lines = list(io.StringIO(text, newline=None))
    start = next((index for index, line in enumerate(lines) if _VERSION in line), None)
    if start is None:
        raise ValueError(f"it has no {_VERSION} column, so it is not a file of vklab's results, or is truncated")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        lines[start:], delimiter=max(",;\t", key=lines[start].count), skipinitialspace=True, strict=True
    )
    try:
        yield from ((start + reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise CutShort(f"line {start + reader.line_num} is truncated or damaged: {error}") from None


def _check_row(line: int, cells: list[str], header: list[str]) -> dict[str, str]:
    if _VERSION not in header:
        raise ValueError(f"it has no {_VERSION} column, so it is not a file of vklab's results")
    if len(cells) > len(header):
        raise ValueError(f"line {line} has {len(cells)} values, and the header names {len(header)}")
    row = dict(zip_longest(header, cells, fillvalue=""))
    if not row[_VERSION].strip():
        raise CutShort(f"line {line} has no {_VERSION}, so it is truncated or is not a row of results")
    if any(not name.startswith("unnamed_") for name in header[len(cells) :]):
        raise ValueError(f"line {line} is truncated: it has {len(cells)} of {len(header)} values")
    if not re.fullmatch(r"[1-9]\d*(\.0)?", version := row[_VERSION].strip()):
        raise ValueError(f"line {line} is damaged: its {_VERSION} is {version!r}")
    if float(version) > FORMAT_VERSION:
        raise ValueError(f"its {_VERSION} is {version}, and this vklab reads up to {FORMAT_VERSION}: update vklab")
    return row


def _further_types(cells: set[str]) -> dict[str, Any]:
    try:
        declared = [json.loads(_parse_text(cell)) for cell in sorted(cells) if cell.strip()]
        return {name: pd.api.types.pandas_dtype(dtype) for types in declared for name, dtype in types.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"its {_TYPES} column is damaged: {error}") from None


def _parse_integer(cell: str) -> int:
    return int(cell.removesuffix(".0"))  # pandas writes 8.0 in a column with gaps


def _parse_column(name: str, cells: Mapping[int, str], dtype: Any) -> pd.Series:
    if dtype is None:  # added in a spreadsheet
        numeric = all(re.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?)?", cell) for cell in cells.values())
        dtype = "float64" if numeric else "string"
    dtype = pd.api.types.pandas_dtype("Int64" if name in COLUMNS and dtype == "int64" else dtype)
    parsers: dict[str, Callable[[str], Any]] = {"i": _parse_integer, "u": _parse_integer, "f": float}
    parsers |= {"b": lambda cell: _TRUTHS[cell.lower()], "M": pd.Timestamp, "m": pd.Timedelta, "O": _parse_text}
    values = []
    for line, written in cells.items():
        cell = written if dtype.kind == "O" else written.strip()
        try:
            values.append(parsers[dtype.kind](cell) if cell else None)
        except (ValueError, KeyError):
            hint = "; write numbers with a decimal point and no separators" if dtype.kind in "iuf" else ""
            raise ValueError(f"line {line}: {name} must be {str(dtype).lower()}, not {cell!r}{hint}") from None
    if isinstance(dtype, np.dtype) and dtype.kind in "iub" and None in values:  # rows were added without this column
        dtype = pd.array(np.zeros(0, dtype)).dtype
    try:
        return pd.Series(values, dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be {dtype}: {error}") from None
