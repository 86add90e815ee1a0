"""Walk through pasted text once. What is not recognized is passed over; only a damaged known table is refused."""

import csv
import json
import re

from vklab.llamacpp.readers.columns import Row, Unrecognized, number
from vklab.llamacpp.readers.context import BANNER, COMMAND, read_context
from vklab.llamacpp.readers.operations import RUNS, read_line, read_runs
from vklab.llamacpp.readers.records import PLUS_MINUS, TEST, read_record
from vklab.llamacpp.readers.tables import Header, find_header, split

_INVISIBLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\ufeff\u200b]|^(?:> ?)+", re.M)  # colour, BOM, a quoted reply
_JSON = re.compile(r'[ \t\[\],]*(?=\{\s*")')
_UNDEFINED = re.compile(r'": -?(nan(\(ind\))?|inf)(?=[,}])')  # llama-batched-bench prints 0/0, which is not JSON
_LINE = re.compile(r"(?:.* [\\^]\n)*.*\n")  # a shell command can go on in the next line
_CELLS = re.compile(r"\w[^|\t\w]*[|\t]\W*\w|([,;]\"?\d[^,; ]*){4}")
_FIGURES = re.compile(rf"\d ?{PLUS_MINUS} ?\d|\d (us/run|x \S+ [um]s)\b|^[A-Z_]+\(\w+=|^[A-Z_ ]+ (\w+ )?m=\d+ n=|^\|")


class Document:
    def __init__(self, text: str) -> None:
        text = _UNDEFINED.sub('": "nan"', _INVISIBLE.sub("", re.sub(r"\r+\n|\r", "\n", text)))
        self.text = text.replace("\xa0", " ").replace("\u202f", " ") + "\n"
        self.line, self.end, self.table_count = 1, 0, 0
        self.rows: list[Row] = []
        self.passed_over: dict[int, str] = {}  # the reason for each line
        self.header: Header | None = None
        self.tables: dict[str, list[Row]] = {}  # each tool's open table: the logger writes between llama-bench's rows
        self.above: list[str] = []  # the lines since the last row or header; an empty one is a gap
        self.context: dict[str, Row] = {"every": {}}
        while (start := self.end) < len(self.text):
            try:
                self._read_next()
            except Unrecognized as reason:
                self.passed_over[self.line] = str(reason)
            except (ValueError, csv.Error, RecursionError) as error:
                raise ValueError(f"line {self.line}: {error}") from None
            self.line += self.text.count("\n", start, self.end)

    def _read_next(self) -> None:
        """One JSON object, or one line."""
        start, self.end = self.end, found.end() if (found := _LINE.match(self.text, self.end)) else len(self.text)
        raw = re.sub(r" [\\^]\n", " ", self.text[start : self.end - 1])
        if (line := " ".join(raw.split())).startswith("["):
            self._close("llama-bench")
        if opening := _JSON.match(self.text, start):
            try:
                record, self.end = json.JSONDecoder().raw_decode(self.text, opening.end())
            except json.JSONDecodeError as error:
                known = re.search(r'"(build_commit|n_prompt|avg_ts|n_kv_max|n_kv)"', self.text[start : error.pos])
                raise (ValueError if known else Unrecognized)(f"the JSON is broken or cut short: {error}") from None
            self._add(read_record(list(record), list(record.values())))
        elif not re.search(r"\w", line):
            self.above += [] if "--" in line else [""]  # a rule does not interrupt a table
        elif row := read_line(line):
            self._add([row])
        elif RUNS.match(line) and self.rows and self.rows[-1].get("note") == "no result":
            self.rows[-1] |= read_runs(line)
        elif total := re.fullmatch(r"Vulkan Timings:|Total time: (\S+) us\.?", line):
            self._close("vk-perf-logger", table_total_us=total[1] and number("Total time", total[1]))
        elif build := re.fullmatch(r"build: (\w+) \((\d+)\)", line):
            self._close("llama-bench", build_commit=build[1], build_number=build[2])
        elif BANNER.fullmatch(line) or COMMAND.search(line):
            self.above.append(line)
        elif "op_name" in line and "op_params" in line:
            raise Unrecognized("test-backend-ops leaves the timings out of its CSV; run it without --output csv")
        elif header := find_header(raw, self.line):
            self._add([])
            self.header, self.tables = header, {}
        elif not (self.header and self.header.claims(raw) and self._read_row(self.header, raw)):
            self.above.append("" if _CELLS.search(raw) else line)
            if _CELLS.search(raw) or _FIGURES.search(line):
                raise Unrecognized(f"{line[:60]!r} is not a complete timing, nor a row of a known table")

    def _read_row(self, header: Header, line: str) -> bool:
        cells = split(line, header.separator)
        if cells[0].lower() in ("total", "sum", "average", "mean"):
            raise Unrecognized("a spreadsheet's summary is no measurement")
        try:
            rows = read_record(*header.read(line))
        except (ValueError, Unrecognized):
            if any(cell[:1].isdigit() for cell in cells) and (not self.above or any(map(TEST.fullmatch, cells))):
                raise
            self.header = None if _CELLS.search(line) else header
            return False  # it is prose, or starts a table of something else
        spreads = ["stddev_tokens_per_s" in row for row in (*self.tables.get("llama-bench", [])[-1:], *rows)]
        if spreads == [True, False] and not header.closed:
            raise ValueError("the speed has no ±, unlike the one above it: is the row cut short?")
        self._add(rows, within_table=all(self.above))
        return True

    def _add(self, rows: list[Row], within_table: bool = False) -> None:
        before = dict(self.context["every"])
        read_context(self.context, self.above, within_table)
        self.above, self.tables = [], self.tables if before == self.context["every"] else {}
        for row in rows:
            for name, value in (self.context["every"] | self.context.get(row["tool"], {})).items():
                row[name] = value if row.get(name) is None else row[name]
            table = self.tables.setdefault(row["tool"], [])
            self.table_count += not table
            table.append(row | {"table": table[0]["table"] if table else self.table_count, "line": self.line})
            self.rows.append(table[-1])

    def _close(self, tool: str, **footer: object) -> None:
        for row in self.tables.pop(tool, []):
            row |= footer
