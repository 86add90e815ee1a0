"""Find a table's header, and split the lines below it in the same way."""

import csv
import re
from dataclasses import dataclass

from vklab.peers.readers.columns import Row
from vklab.peers.readers.throughput import field_name, read_record, tool_of

SEPARATORS = ("|", "\t", ",", ";", "  ")


def split(line: str, separator: str) -> list[str]:
    if separator == "|":
        cells = [cell.replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", re.sub(r"^\||\|$", "", line.strip()))]
    elif separator == "  ":
        cells = re.split(r" {2,}", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [re.sub(r"^(\*\*|`)(.*)\1", r"\2", " ".join(cell.split())) for cell in cells]


@dataclass(frozen=True)
class Header:
    titles: list[str]
    separator: str
    line: int
    closed: bool  # it ends with a bar, and so must its rows

    @classmethod
    def find(cls, line: str, line_number: int) -> "Header | None":
        for separator in SEPARATORS:
            if len(titles := split(line, separator)) > 1 and tool_of([field_name(title) for title in titles]):
                return cls(titles, separator, line_number, line.rstrip().endswith("|"))
        return None

    def claims(self, line: str) -> bool:
        """Whether this line is meant as a row, even a broken one. Prose has commas too."""
        filled = sum(map(bool, split(line, self.separator)))
        if self.separator == "|" and line.lstrip().startswith("|"):
            return True
        return filled > 1 and (self.separator == "\t" or line.startswith('"') or 2 * filled > len(self.titles))

    def read(self, line: str) -> list[Row]:
        cells = split(line, self.separator)
        if len(cells) != len(self.titles):
            raise ValueError(f"{len(cells)} values, but the header on line {self.line} has {len(self.titles)} columns")
        if self.separator in ",;\t" and line.count('"') % 2:
            raise ValueError("a quote is never closed: the row is cut short")
        if self.closed and not line.rstrip().endswith("|"):
            raise ValueError("the row lacks its last '|': is it cut short?")
        if cells[0].lower() in ("total", "sum", "average", "mean"):  # a spreadsheet's last row is no measurement
            return []
        kept = [index for index, cell in enumerate(cells) if cell or self.titles[index]]
        return read_record([self.titles[i] or f"column_{i + 1}" for i in kept], [cells[i] for i in kept])
