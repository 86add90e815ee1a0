"""Find a table's header, and split the lines below it in the same way."""

import csv
import re
from dataclasses import dataclass

from vklab.llamacpp.readers.words import PLUS_MINUS, TEST

_SEPARATORS = ("|", "\t", ",", ";", "  ")
_BAR = re.compile(r"(?<!\\)\|")
_PADDED_BAR = re.compile(r"(?<=\s)\||(?<!\\)\|(?=\s)")
_WHOLE_SPEED = re.compile(rf"{PLUS_MINUS} ?\d+\.\d\d$")  # llama-bench prints two decimals


def split_cells(line: str, separator: str, bar: re.Pattern[str] = _BAR) -> list[str]:
    if separator == "|":
        inner = line.strip().removeprefix("|").removesuffix("|")
        cells = [cell.replace(r"\|", "|") for cell in bar.split(inner)]
    elif separator == "  ":
        cells = re.split(r" {2,}", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [_plain_text(cell) for cell in cells]


def _plain_text(cell: str) -> str:
    """Without padding, and without the marks for bold or code."""
    return re.sub(r"^(\*\*|`)(.*)\1", r"\2", " ".join(cell.split()))


@dataclass
class TableHeader:
    titles: list[str]
    separator: str
    line_number: int
    has_outer_bars: bool
    last_row: str = ""  # the latest that was read below it

    def split(self, line: str) -> list[str]:
        cells = split_cells(line, self.separator)
        if self.separator == "|" and len(cells) > len(self.titles):
            # llama-bench pads the bars between its cells, and does not escape those within one, as in `-ot (0|1)`.
            padded = split_cells(line, self.separator, _PADDED_BAR)
            if len(padded) == len(self.titles):
                return padded
        return cells

    def claims(self, line: str) -> bool:
        """Whether this line has the form of a row, even a broken one. Prose has commas too."""
        cells = self.split(line)
        filled = [cell for cell in cells if cell]
        if len(filled) < 2:
            return False
        if self.has_outer_bars:  # a row need not have them
            return line.lstrip().startswith("|") or len(cells) == len(self.titles) or any(map(TEST.fullmatch, cells))
        return line.startswith('"') or self.separator == "\t" or 2 * len(filled) > len(self.titles)

    def read(self, line: str, next_line: str) -> tuple[list[str], list[str]]:
        """The titles and cells of a row, without the columns that have neither."""
        cells = self.split(line)
        if len(cells) != len(self.titles):
            raise ValueError(
                f"{len(cells)} values, but the header on line {self.line_number} has {len(self.titles)} columns"
            )
        if self._is_cut_short(line.strip(), next_line):
            raise ValueError("the row is cut short: it lacks its last '|' or quote")
        self.last_row = line.strip()
        kept = [index for index, cell in enumerate(cells) if cell or self.titles[index]]
        titles = [self.titles[index] or f"column_{index + 1}" for index in kept]
        return titles, [cells[index] for index in kept]

    def _is_cut_short(self, row: str, next_line: str) -> bool:
        if self.separator in (",", ";", "\t"):
            return row.count('"') % 2 == 1
        if self.separator != "|" or row.endswith("|") or _WHOLE_SPEED.search(row) or "|" in next_line:
            return False
        # Markdown's last bar is optional, so its lack shows a cut only where the table ends, and had such bars so far.
        if self.last_row:
            return self.last_row.endswith("|")
        return self.has_outer_bars and row.startswith("|")


def find_header(line: str, line_number: int, next_line: str) -> TableHeader | None:
    """The header that `line` is, if it is one of a known tool's table."""
    for separator in _SEPARATORS:
        titles = split_cells(line, separator)
        if len(titles) > 1 and (_names_a_tool(titles) or _has_a_column_for_a_test(titles, next_line, separator)):
            has_outer_bars = line.strip().startswith("|") and line.strip().endswith("|")
            return TableHeader(titles, separator, line_number, has_outer_bars)
    return None


def _names_a_tool(titles: list[str]) -> bool:
    names = {title.lower() for title in titles}
    return bool(names & {"test", "avg_ts", "op parameters"}) or {"pp", "tg"} <= names


def _has_a_column_for_a_test(titles: list[str], next_line: str, separator: str) -> bool:
    """Rows and prose name tests too. Only a header has no figure of its own, and has figures below the tests."""
    if not any(TEST.search(title) for title in titles) or any(_is_figure(title) for title in titles):
        return False
    cells = split_cells(next_line, separator)
    if len(cells) != len(titles):
        return False
    return any(TEST.search(title) and _is_figure(cell) for title, cell in zip(titles, cells, strict=True))


def _is_figure(cell: str) -> bool:
    return bool(re.match(rf"\d[\d.,' ]*($|{PLUS_MINUS}|\(|t/s)", cell))
