"""Which columns of a record hold measured figures, and whose they are: a title is a unit, a side, or both."""

import re
from typing import NamedTuple

from vklab.llamacpp.readers.columns import SI_PREFIXES, TOOL_COLUMNS, Fields, read_number
from vklab.llamacpp.readers.words import DEFAULT_SETTINGS, LONG_NAMES, PLUS_MINUS, SIDE

# For each column of figures, the unit that marks it in a title. The first that matches wins.
_UNITS = {
    "prompt_tokens_per_s": r"\b(?:s_|speed_)pp\b(?: t/s)?|\bpp t/s",
    "generation_tokens_per_s": r"\b(?:s_|speed_)tg\b(?: t/s)?|\btg t/s",
    "prompt_s": r"\bt_pp\b(?: s\b)?",
    "generation_s": r"\bt_tg\b(?: s\b)?",
    "total_s": r"\bt s\b|^t$",
    "tokens_per_s": r"\b(?:s t|t|tok|tokens)/s(?:ec)?\b|^speed$|^avg_ts$",
    "stddev_tokens_per_s": "^stddev_ts$",
    "flops_per_s": r"\b(?P<prefix>[kmgt]?)flops\b",
    "time_us": r"\b[uµ]s\b(?:/run)?",
    "gib_per_s": r"(?:bandwidth \()?\bgb/s",
}
# A figure that is worked out from the speeds. The words do not count within a branch's name, such as delta-net.
_DERIVED = re.compile(
    r"""(?<![\w/-]) (diff|difference|delta|change|speed-?up|gain|improvement|ratio|std|std-?dev|peak) (?![\w/-])
    | [%Δ]
    | /s\ ?(/|per(?![\w-]))  # t/s per watt""",
    re.I | re.X,
)
_OTHER_QUANTITY = re.compile(
    r"\b([mµun]?s|sec\w*|time|latency|ttf\w|m?w|watts?|power|j|energy|[kmg]i?b|v?ram|ppl|perplexity|kld)\b|°", re.I
)
_SETTINGS = {*DEFAULT_SETTINGS, *LONG_NAMES.values(), "b", "ub", "batch", "ubatch", "ncmoe", "ctx", "context", "model"}
_CELL = re.compile(rf"(?P<mean>[^()]+?)(?: ?{PLUS_MINUS} ?(?P<deviation>[^()]+?))?(?: ?t/s)?(?: ?\((?P<note>.*)\))?")
_HAS_DEVIATION = re.compile(rf"\d ?{PLUS_MINUS} ?[\d.,]+( ?\(| ?t/s|$)")
_PLAIN_FIGURE = re.compile(r"\d[\d.,]*( ?\(.*\))?")
_UNDEFINED = re.compile(r"-?(nan(\(ind\))?|inf)")  # a division by zero
_COUNTS_FLOPS = re.compile(r"(MUL_MAT|FLASH_ATTN|CONV_\dD\()(?!.*sources=)")


class FigureColumn(NamedTuple):
    title: str
    column: str  # of the row that its figure goes to, such as "tokens_per_s"
    side: str = ""
    scale: float = 1


def names_a_figure(title: str) -> bool:
    """Whether a column that was kept as it is holds something measured, such as "speedup" or "ttft (ms)"."""
    return bool(_DERIVED.search(title) or _OTHER_QUANTITY.search(title))


def take_figures(row: Fields, titles: dict[str, str], may_lack_figures: bool = False) -> dict[str, Fields]:
    """Remove the measurements from `row`, and return them for each side. "" is the side of a title that names none.

    Args:
        row: The record, with its tool.
        titles: For each field, its title as it was printed.
        may_lack_figures: A cell may say "OOM" or nothing, even where its title names no side.
    """
    sides: dict[str, Fields] = {}
    for name, found in _find_figure_columns(row, titles).items():
        cell = _text_of(row.pop(name))
        figures = sides.setdefault(found.side, {})
        has_no_figure = not re.search(r"\d", cell)
        if found.column == "flops_per_s" and not _COUNTS_FLOPS.match(row["name"]):
            figures["note"] = f"{cell}, perhaps in GB/s"  # compare-llama-bench.py puts both under one title
        elif _UNDEFINED.fullmatch(cell) or (has_no_figure and (found.side or may_lack_figures)):
            figures |= {found.column: None, "note": cell or "no result"}
        else:
            figures |= _read_cell(cell, found)
    return sides


def _text_of(value: object) -> str:
    return "" if value is None else str(value)


def _find_figure_columns(row: Fields, titles: dict[str, str]) -> dict[str, FigureColumn]:
    candidates = {name: title for name, title in titles.items() if name in row and not _DERIVED.search(title)}
    found = {}
    for name, title in candidates.items():
        with_unit = _by_unit(title, row["tool"])
        if with_unit:
            found[name] = with_unit

    if row["tool"] == "llama-bench":
        unitless = {name: title for name, title in candidates.items() if name not in found}
        unitless = {name: title for name, title in unitless.items() if not _OTHER_QUANTITY.search(title)}
        speeds = [name for name in unitless if _looks_like_a_speed(titles[name], row[name], beside_a_unit=bool(found))]
        found |= {name: _speed_column(titles[name]) for name in speeds}
        if len(found) == 1:
            ((name, only),) = found.items()
            if only.side:
                found |= {other: _speed_column(titles[other]) for other in _other_sides(name, row, titles, unitless)}
    return {name: found[name] for name in titles if name in found}


def _by_unit(title: str, tool: str) -> FigureColumn | None:
    for column, pattern in _UNITS.items():
        unit = re.search(pattern, title, re.I)
        if unit and column in TOOL_COLUMNS[tool]:
            side = _side_name(title.replace(unit[0], "", 1))
            return FigureColumn(title, column, side, SI_PREFIXES[unit.groupdict().get("prefix", "").lower()])
    return None


def _speed_column(title: str) -> FigureColumn:
    return FigureColumn(title, "tokens_per_s", _side_name(title))


def _side_name(words: str) -> str:
    name = " ".join(re.sub(r"[][()]", " ", words).split())
    return name.lower() if SIDE.fullmatch(name) else name


def _looks_like_a_speed(title: str, value: object, beside_a_unit: bool) -> bool:
    """Without a unit, a speed needs a side in its title or ± in its cell. Beside a column of t/s it needs both."""
    names_a_side = bool(SIDE.search(title))
    has_deviation = bool(_HAS_DEVIATION.search(_text_of(value)))
    if beside_a_unit:
        return names_a_side and has_deviation
    return names_a_side or has_deviation


def _other_sides(side: str, row: Fields, titles: dict[str, str], unitless: dict[str, str]) -> list[str]:
    """The columns that a lone side is compared with: the plain figures to its right, or else the one to its left."""

    def is_plain_figure(name: str) -> bool:
        return name in unitless and name not in _SETTINGS and bool(_PLAIN_FIGURE.fullmatch(_text_of(row[name])))

    names = list(titles)
    position = names.index(side)
    to_the_right = [name for name in names[position + 1 :] if is_plain_figure(name)]
    if to_the_right:
        return to_the_right
    if position > 0 and is_plain_figure(names[position - 1]):
        return [names[position - 1]]
    return []


def _read_cell(cell: str, found: FigureColumn) -> Fields:
    """From text such as "12.0 ± 0.1 (+20%)"."""
    match = _CELL.fullmatch(cell)
    parts = match.groupdict() if match else {"mean": cell}
    figures: Fields = {found.column: read_number(found.title, parts["mean"]) * found.scale}
    if parts.get("note"):
        figures["note"] = parts["note"]
    if parts.get("deviation") and found.column == "tokens_per_s":
        figures["stddev_tokens_per_s"] = read_number(found.title, parts["deviation"])
    return figures
