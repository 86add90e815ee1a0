"""Walk through pasted text, and give each measurement what the lines around it say."""

import csv
import json
import re

from vklab.peers.readers.columns import COLUMNS, Row, count, number
from vklab.peers.readers.operations import CASE, LOGGED, RUNS, read_case, read_logged, read_runs
from vklab.peers.readers.tables import Header, split
from vklab.peers.readers.throughput import PLUS_MINUS, SIDES, read_record

DEFAULT_REPEATS = 5  # llama-bench's, when its command line has no -r

_INVISIBLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\ufeff\u200b]|^(?:> ?)+", re.M)  # colour, BOM, a quoted reply
_JSON = re.compile(r'[ \t\[\],]*(?=\{\s*")')
_UNDEFINED = re.compile(r'": -?(nan(\(ind\))?|inf)(?=[,}])')  # llama-batched-bench prints 0/0, which is not JSON
_LINE = re.compile(r"(?:.* [\\^]\n)*.*\n")  # a shell command can go on in the next line
_RULE = re.compile(r"\s*\|? ?:?--*:? ?\|")
_BANNER = re.compile(
    r"ggml_vulkan: (\d+) = (.+?)(?: \([^()]*\))? \| .*|Device (\d+): (.+?), (?:compute capability|gfx).*"
    r"|()Device description: (.+)"
)
_COMMAND = re.compile(r"llama-bench(?:\.exe)?[\"']? -[^`|]*")
_LOG = re.compile(
    r"((?=\w*_)[\w.()]+ ?|main|load|warning|llama-bench|Device memory): \S|WARNING|\d+\.\d\d\.\d{3}|(```|~~~)\w*$"
    r"|Testing \d+ |Skipping|OK$|\d+/\d+ \w+ passed|Backend \w+: |.*(test-backend-ops|batched-bench)\S* (perf|-)"
)


class Document:
    """Reads `text` once, from top to bottom."""

    def __init__(self, text: str) -> None:
        text = _INVISIBLE.sub("", re.sub(r"\r+\n|\r", "\n", text))
        text = _UNDEFINED.sub('": "nan"', text)
        self.text = text.replace("\xa0", " ").replace("\u202f", " ") + "\n"
        self.line = 1
        self.rows: list[Row] = []
        self.header: Header | None = None
        self.tables: dict[str, list[Row]] = {}  # each tool's open table: the logger writes between llama-bench's rows
        self.table_count = 0
        self.context: Row = {}  # for every tool's rows
        self.settings: dict[str, Row] = {tool: {} for tool in COLUMNS}
        self.heading_used = self.banner_used = False

    def read(self) -> list[Row]:
        start = 0
        try:
            while start < len(self.text):
                end = self._read_at(start)
                self.line += self.text.count("\n", start, end)
                start = end
        except json.JSONDecodeError as error:
            line = min(error.lineno, self.text.rstrip().count("\n") + 1)
            raise ValueError(f"line {line}: the JSON is broken or cut short: {error.msg}") from None
        except (ValueError, csv.Error, RecursionError) as error:
            raise ValueError(f"line {self.line}: {error}") from None
        if self.rows:
            return self.rows
        if self.header:
            raise ValueError(f"line {self.header.line}: the table has no rows")
        if not (first := re.search(r"\S.{0,60}", self.text)):
            raise ValueError("it is empty")
        line = self.text.count("\n", 0, first.start()) + 1
        raise ValueError(f"line {line} ({first[0]!r}) and all below it: found no results of {', '.join(COLUMNS)}")

    def _read_at(self, start: int) -> int:
        """Read one JSON object or one line, and return where it ends."""
        if opening := _JSON.match(self.text, start):
            record, end = json.JSONDecoder().raw_decode(self.text, opening.end())
            if "[" in opening[0]:
                self.tables.clear()
            self._add(read_record(list(record), list(record.values())))
            return end
        end = found.end() if (found := _LINE.match(self.text, start)) else len(self.text)
        raw = re.sub(r" [\\^]\n", " ", self.text[start : end - 1])
        line = " ".join(raw.split())
        if line == "[":
            self.tables.clear()
        elif re.search(r"\w", line) and not (self._operation(line) or self._log(line) or self._table(raw, end)):
            self._prose(line)
        return end

    def _add(self, rows: list[Row]) -> None:
        for row in rows:
            table = self.tables.setdefault(row["tool"], [])
            self.table_count += not table
            lacks_spread = row.get("stddev_tokens_per_s", 0) is None and not row["side"]
            if lacks_spread and table and table[-1].get("stddev_tokens_per_s") is not None:
                raise ValueError("the speed has no ±, unlike the one above it: is the row cut short?")
            for name, value in (self.context | self.settings[row["tool"]]).items():
                row[name] = value if row.get(name) is None else row[name]
            row |= {"table": table[0]["table"] if table else self.table_count, "line": self.line}
            table.append(row)
            self.rows.append(row)
        self.heading_used = self.banner_used = True

    def _operation(self, line: str) -> bool:
        if case := CASE.fullmatch(line):
            self._add([read_case(case[1], case[2], case[3])])
            if case[4] and not re.match(r"\w+: ", case[4]):  # a backend's log can push the result to a later line
                self.rows[-1] |= read_runs(case[4])
        elif RUNS.match(line) and self.rows and self.rows[-1].get("note") == "no result":
            self.rows[-1] |= read_runs(line)
        elif logged := LOGGED.fullmatch(line):
            self._add([read_logged(*logged.groups())])
        elif re.search(r"\d us/run|\d x \S+ us\b|^[A-Z_]+\(\w+=|^[A-Z_ ]+ (\w+ )?m=\d+ n=", line):
            raise ValueError(f"part of this timing is missing: {line[:80]!r}")
        else:
            return False
        return True

    def _log(self, line: str) -> bool:
        """Take what the tools say of themselves."""
        if banner := _BANNER.fullmatch(line):
            index, device = (part for part in banner.groups() if part is not None)
            if index.strip("0") and "device" in self.context and not self.banner_used:
                device, line = f"{self.context['device']}, {device}", f"{self.context['banner']}\n{line}"
            self.context |= {"device": device, "banner": line}
            self.banner_used = False
            self.tables.clear()
        elif backend := re.fullmatch(r"Backend \d+/\d+(?:: | \()(\w+)\)?", line):
            self.settings["test-backend-ops"] = {"backend": backend[1]}
            self._forget("device", "banner")
        elif line == "Vulkan Timings:":
            self.tables.pop("vk-perf-logger", None)
        elif total := re.fullmatch(r"Total time: (\S+) us\.?", line):
            self._close("vk-perf-logger", table_total_us=number("Total time", total[1]))
        elif build := re.fullmatch(r"build: (\w+) \((\d+)\)", line):
            self._close("llama-bench", build_commit=build[1], build_number=build[2])
        elif "n_kv_max = " in line:
            self.settings["llama-batched-bench"] = dict(re.findall(r"\b(\w+) = (-?\d+)", line))
        else:
            return False
        return True

    def _table(self, line: str, end: int) -> bool:
        if header := Header.find(line, self.line):
            self.header = header
            self.tables.clear()
        elif _RULE.match(self.text, end) and not re.search(r"\|[ *]*\d", line):
            self.header = None  # a table of something else begins; a row above a dividing rule does not count
        elif self.header and self.header.claims(line):
            self._add(self.header.read(line))
        else:
            for cells in (split(line, separator) for separator in ("|", "\t", "  ")):
                if len(cells) > 2 and any(re.fullmatch(rf"[\d.]+ ?{PLUS_MINUS} ?[\d.]+", cell) for cell in cells):
                    raise ValueError("this row has no header above it with the columns 'test' and 't/s'")
            return line.lstrip().startswith("|")
        return True

    def _prose(self, line: str) -> None:
        if command := _COMMAND.search(line):
            given = re.findall(r" (?:-r|--repetitions) (\S+)", command[0])
            whole = re.search(r" (-m|--model|-hf) ", command[0]) and not given
            repeats = count("-r", given[-1]) if given and given[-1].isdigit() else DEFAULT_REPEATS if whole else None
            self.settings["llama-bench"] = {"repeats": repeats}
            return
        heading = re.sub(r"</?[a-z][^<>]*>", "", line).strip("#*`=-:_,; ")
        if not heading or _LOG.match(line):
            return
        if self.heading_used:  # what described the last table need not describe the next
            self._forget("side", *(() if re.fullmatch(SIDES, heading, re.I) else ("device", "banner")))
        self.context["heading"], self.heading_used = heading, False
        self.tables.clear()
        words = re.findall(r"\w+", heading.lower())
        sides = re.findall(r"\b(before|after)\b", heading.lower()) or re.findall(rf"\b({SIDES})\b", heading.lower())
        if len(sides) == 1 and len(words) <= 4 and not {"without", "w", "no", "not", "vs"} & set(words):
            self.context["side"] = sides[0]

    def _forget(self, *names: str) -> None:
        self.context = {name: value for name, value in self.context.items() if name not in names}

    def _close(self, tool: str, **footer: object) -> None:
        for row in self.tables.pop(tool, []):
            row |= footer
