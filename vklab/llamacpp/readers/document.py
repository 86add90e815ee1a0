"""Walk through pasted text once. What is not recognized is passed over; only a damaged known table is refused."""

import csv
import json
import re

from vklab.llamacpp.readers.columns import Fields, Unrecognized, read_number
from vklab.llamacpp.readers.context import RowContext, is_banner_or_command
from vklab.llamacpp.readers.operations import RUNS, read_operation, read_runs
from vklab.llamacpp.readers.records import read_record
from vklab.llamacpp.readers.tables import TableHeader, find_header
from vklab.llamacpp.readers.words import PLUS_MINUS, TEST

_INVISIBLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\ufeff\u200b]|^(?:> ?)+", re.M)  # colour, BOM, a quoted reply
_UNDEFINED = re.compile(r'": -?(nan(\(ind\))?|inf)(?=[,}])')  # llama-batched-bench prints 0/0, which is not JSON
_LINE = re.compile(r"(?:.* [\\^]\n)*.*\n")  # a shell command can go on in the next line
_LINE_WITH_WORDS = re.compile(r"^[^\w\n]*\w.*", re.M)
_JSON_OPENING = re.compile(r'[ \t\[\],]*(?=\{\s*")')
_KNOWN_JSON_KEY = re.compile(r'"(build_commit|n_prompt|avg_ts|n_kv_max|n_kv)"')
_LOGGER_FRAME = re.compile(r"Vulkan Timings:|Total time: (?P<total_us>\S+) us\.?")
_BUILD = re.compile(r"build: (?P<build_commit>\w+) \((?P<build_number>\d+)\)")
# A line of some table: words between bars or tabs, or four numbers between commas.
_CELLS = re.compile(r"\w[^|\t\w]*[|\t]\W*\w|([,;]\"?\d[^,; ]*){4}")
# Part of a result: a speed, a time, an operation's name, or the start of a row.
_FIGURES = re.compile(rf"\d ?{PLUS_MINUS} ?\d|\d (us/run|x \S+ [um]s)\b|^[A-Z_]+\(\w+=|^[A-Z_ ]+ (\w+ )?m=\d+ n=|^\|")
_GAP = ""


def _clean(text: str) -> str:
    text = re.sub(r"\r+\n|\r", "\n", text)
    text = _INVISIBLE.sub("", text)
    text = _UNDEFINED.sub('": "nan"', text)
    return text.replace("\xa0", " ").replace("\u202f", " ") + "\n"


class Document:
    """The results in a text.

    Attributes:
        rows: What was read.
        passed_over: For each line that looks like results and was not read, the reason.
    """

    def __init__(self, text: str) -> None:
        self.rows: list[Fields] = []
        self.passed_over: dict[int, str] = {}
        self._text = _clean(text)
        self._position = 0
        self._line_number = 1
        self._header: TableHeader | None = None
        self._table_count = 0
        self._open_tables: dict[str, list[Fields]] = {}  # by tool, since the logger writes between llama-bench's rows
        self._above: list[str] = []  # the lines since the last row or header, with _GAP for what interrupts a table
        self._context = RowContext()
        self._read_all()

    def _read_all(self) -> None:
        while self._position < len(self._text):
            start = self._position
            try:
                self._read_next()
            except Unrecognized as reason:
                self.passed_over[self._line_number] = str(reason)
            except (ValueError, csv.Error, RecursionError) as error:
                raise ValueError(f"line {self._line_number}: {error}") from None
            self._line_number += self._text.count("\n", start, self._position)

    def _read_next(self) -> None:
        """One JSON object, or one line."""
        start = self._position
        whole_line = _LINE.match(self._text, start)
        assert whole_line  # the text ends with a line feed
        self._position = whole_line.end()
        raw = re.sub(r" [\\^]\n", " ", whole_line[0][:-1])
        if raw.lstrip().startswith("["):  # a JSON array is a run of its own
            self._close_table("llama-bench")
        opening = _JSON_OPENING.match(self._text, start)
        if opening:
            self._read_json(opening.end())
        else:
            self._read_line(raw)

    def _read_json(self, start: int) -> None:
        try:
            record, self._position = json.JSONDecoder().raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            message = f"the JSON is broken or cut short: {error}"
            if _KNOWN_JSON_KEY.search(self._text, start, error.pos):
                raise ValueError(message) from None
            raise Unrecognized(message) from None
        self._add(read_record(list(record), list(record.values())))

    def _read_line(self, raw: str) -> None:
        line = " ".join(raw.split())
        if not re.search(r"\w", line):
            if "--" not in line:  # a rule does not interrupt a table
                self._above.append(_GAP)
        elif row := read_operation(line):
            self._add([row])
        elif timing := self._awaited_timing(line):
            self.rows[-1] |= read_runs(timing)
        elif frame := _LOGGER_FRAME.fullmatch(line):
            total_us = read_number("Total time", frame["total_us"]) if frame["total_us"] else None
            self._close_table("vk-perf-logger", table_total_us=total_us)
        elif build := _BUILD.fullmatch(line):
            self._close_table("llama-bench", **build.groupdict())
        elif is_banner_or_command(line):
            self._above.append(line)
        elif "op_name" in line and "op_params" in line:
            raise Unrecognized("test-backend-ops leaves the timings out of its CSV; run it without --output csv")
        elif header := find_header(raw, self._line_number, self._next_line()):
            self._read_context(within_table=False)
            self._header = header
            self._open_tables = {}
        elif not self._read_row(raw):
            self._read_other(raw, line)

    def _awaited_timing(self, line: str) -> re.Match[str] | None:
        """The timing on this line, if the last case has none yet. A backend's log can come between the two."""
        if self.rows and self.rows[-1].get("note") == "no result":
            return RUNS.match(line)
        return None

    def _next_line(self) -> str:
        """The next that is neither blank nor a rule."""
        match = _LINE_WITH_WORDS.search(self._text, self._position)
        return match[0] if match else ""

    def _read_row(self, raw: str) -> bool:
        """Returns whether the line was a row of the open table."""
        header = self._header
        if not header or not header.claims(raw):
            return False
        cells = header.split(raw)
        if cells[0].lower() in ("total", "sum", "average", "mean"):
            raise Unrecognized("a spreadsheet's summary is no measurement")
        try:
            rows = read_record(*header.read(raw, self._next_line()))
        except (ValueError, Unrecognized):
            if self._is_meant_as_a_row(cells):
                raise
            if _CELLS.search(raw):  # a table of something else starts here
                self._header = None
            return False
        if not raw.rstrip().endswith("|"):
            self._check_deviation(rows)
        self._add(rows, within_table=_GAP not in self._above)
        return True

    def _is_meant_as_a_row(self, cells: list[str]) -> bool:
        """It has a number, and either follows the table directly or names a test."""
        has_a_number = any(cell[:1].isdigit() for cell in cells)
        return has_a_number and (not self._above or any(map(TEST.fullmatch, cells)))

    def _check_deviation(self, rows: list[Fields]) -> None:
        """Where no bar ends a row, only a missing ± shows that its speed may have lost digits."""
        table = self._open_tables.get("llama-bench")
        if table and len(rows) == 1 and "stddev_tokens_per_s" in table[-1] and "stddev_tokens_per_s" not in rows[0]:
            raise ValueError("the speed has no ±, unlike the one above it: is the row cut short?")

    def _read_other(self, raw: str, line: str) -> None:
        """Prose, a log, or results that cannot be read."""
        has_cells = _CELLS.search(raw)
        self._above.append(_GAP if has_cells else line)
        if has_cells or _FIGURES.search(line):
            raise Unrecognized(f"{line[:60]!r} is not a complete timing, nor a row of a known table")

    def _read_context(self, within_table: bool) -> None:
        """Another heading, device or environment starts new tables."""
        previous = dict(self._context.common)
        self._context.read(self._above, within_table)
        self._above = []
        if self._context.common != previous:
            self._open_tables = {}

    def _add(self, rows: list[Fields], within_table: bool = False) -> None:
        self._read_context(within_table)
        for row in rows:
            for name, value in self._context.fields_for(row["tool"]).items():
                if row.get(name) is None:
                    row[name] = value
            table = self._open_tables.setdefault(row["tool"], [])
            if table:
                row["table"] = table[0]["table"]
            else:
                self._table_count += 1
                row["table"] = self._table_count
            row["line"] = self._line_number
            table.append(row)
            self.rows.append(row)

    def _close_table(self, tool: str, **footer: object) -> None:
        for row in self._open_tables.pop(tool, []):
            row |= footer
