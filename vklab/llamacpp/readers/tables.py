"""Find a table's header, and split the lines below it in the same way."""

import csv
import re
from typing import Any, NamedTuple


def split(line: str, separator: str) -> list[str]:
    if separator == "|":
        cells = [cell.replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", re.sub(r"^\||\|$", "", line.strip()))]
    elif separator == "  ":
        cells = re.split(r" {2,}", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [re.sub(r"^(\*\*|`)(.*)\1", r"\2", " ".join(cell.split())) for cell in cells]


class Header(NamedTuple):
    titles: list[str]
    separator: str
    line: int
    closed: bool  # it starts and ends with a bar, and so must its rows

    def claims(self, line: str) -> bool:
        """Whether this line has the form of a row, even a broken one. Prose has commas too."""
        filled = sum(map(bool, split(line, self.separator)))
        if self.closed or filled < 2:
            return filled > 1 and line.lstrip().startswith("|")
        return line.startswith('"') or self.separator == "\t" or 2 * filled > len(self.titles)

    def read(self, line: str) -> tuple[list[str], list[Any]]:
        """The titles and cells of a row, without the columns that have neither."""
        cells = split(line, self.separator)
        if len(cells) != len(self.titles):
            raise ValueError(f"{len(cells)} values, but the header on line {self.line} has {len(self.titles)} columns")
        if (self.separator in ",;\t" and line.count('"') % 2) or (self.closed and not line.rstrip().endswith("|")):
            raise ValueError("the row is cut short: it lacks its last '|' or quote")
        kept = [index for index, cell in enumerate(cells) if cell or self.titles[index]]
        return [self.titles[i] or f"column_{i + 1}" for i in kept], [cells[i] for i in kept]


def find_header(line: str, line_number: int) -> Header | None:
    for separator in ("|", "\t", ",", ";", "  "):
        names = {title.lower() for title in split(line, separator)}
        if len(names) > 1 and (names & {"test", "avg_ts", "op parameters"} or {"pp", "tg"} <= names):
            return Header(split(line, separator), separator, line_number, line.strip()[0] == line.strip()[-1] == "|")
    return None
