"""The table of a comparison, as Markdown for a pull request."""

import html
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vklab.results.comparison import INCONCLUSIVE, LARGE_CHANGE, shown_verdict
from vklab.results.intervals import CONFIDENCE, MARGIN, WITHIN_NOISE
from vklab.results.pairing import MISSING, ROLES
from vklab.results.table import SHAPE_COLUMNS

_LEFT, _RIGHT, _CENTRE = "---", "--:", ":-:"


def to_markdown(table: pd.DataFrame, names: tuple[str, str], rounds: int | None) -> str:
    """A banner, the table, its notes, and how to read it. `rounds` is None for saved sides."""
    banner = "\n".join(f"- **{title}**: {_escape(text)}" for title, text in _banner(table, names))
    row_notes = _row_notes(table)
    note_numbers = {note: number for number, note in enumerate(dict.fromkeys(filter(None, row_notes)), 1)}
    grid = _grid(table, [note_numbers.get(note) for note in row_notes])
    notes = [f"Note {number}, {_escape(note)}" for note, number in note_numbers.items()]
    return "\n\n".join([banner, grid, *notes, _legend(table, rounds)]) + "\n"


def case_labels(table: pd.DataFrame) -> list[str]:
    """Each row's whole name, for a chart."""
    labels = []
    for model, row in zip(_model_labels(table), table.to_dict("records"), strict=True):
        if _is_of_models(table):
            labels.append(f"{model}, {row['test']}")
        else:
            labels.append(f"{model} {row['weights']}, batch {row['tokens']}")
    return labels


def side_values(table: pd.DataFrame, role: str, name: str) -> list[str]:
    """What one side has in a column such as `device`."""
    return [value for value in table[f"{role}_{name}"].unique() if value]


def _is_of_models(table: pd.DataFrame) -> bool:
    return "test" in table


def _case_columns(table: pd.DataFrame) -> list[str]:
    return ["test"] if _is_of_models(table) else ["weights", "tokens"]


def _has_errors(table: pd.DataFrame) -> bool:
    return bool(table[["before_error", "after_error"]].notna().any(axis=None))


def _model_labels(table: pd.DataFrame) -> list[str]:
    """Each row's model, with whatever else it takes to tell the row from the others."""
    sizes = list(SHAPE_COLUMNS)
    size_counts = table.groupby("model")[sizes].transform("nunique").to_dict("records")
    usual = {"routing": "uniform", "op": "model" if _is_of_models(table) else "layer", "setting": ""}
    repeats: Counter[tuple[Any, ...]] = Counter()
    labels = []
    for row, counts in zip(table.to_dict("records"), size_counts, strict=True):
        words = [str(row["model"])]
        words += [f"{name}={row[name]}" for name in sizes if counts[name] > 1]
        words += [row[name] for name in usual if pd.notna(row[name]) and row[name] not in (usual[name], "")]
        key = (*words, *(row[name] for name in _case_columns(table)))
        repeats[key] += 1
        if repeats[key] > 1:
            words.append(f"({repeats[key]})")
        labels.append(" ".join(words))
    return labels


def _banner(table: pd.DataFrame, names: tuple[str, str]) -> list[tuple[str, str]]:
    """Titles and texts. What the sides have in common is said once."""
    common = []
    differing = []
    for column in ("device", "driver", "method"):
        values = side_values(table, "before", column)
        if set(values) != set(side_values(table, "after", column)):
            differing.append(column)
        elif values:
            common.append((column, "; ".join(values)))
    return common + [
        (role, _describe_side(table, role, name, differing)) for role, name in zip(ROLES, names, strict=True)
    ]


def _describe_side(table: pd.DataFrame, role: str, name: str, own_columns: list[str]) -> str:
    builds = [build for build in side_values(table, role, "build") if build != name]  # a refused row has only the name
    build_says_the_name = builds and all(part in f"{role} {builds[0]}" for part in name.split(", "))
    parts = [] if build_says_the_name else [name]
    for column in own_columns:
        parts += side_values(table, role, column)
    parts += builds
    for column in ("variant", "router"):
        kernels = side_values(table, role, column)
        if kernels and kernels != [name]:
            parts.append(f"{column} {', '.join(kernels)}")
    parts += [f"shaders {each}" for each in side_values(table, role, "shader_hash")]
    if _settings_differ_alike(table):
        parts += side_values(table, role, "settings")
    return "; ".join(parts)


def _settings_differ_alike(table: pd.DataFrame) -> bool:
    """Whether the sides' settings differ in the same way in every row, so that the banner can say how."""
    paired = table[table["verdict"] != MISSING]
    return len(paired.drop_duplicates(["before_settings", "after_settings"])) <= 1


def _row_notes(table: pd.DataFrame) -> list[str]:
    if _settings_differ_alike(table):
        return list(table["reason"])
    notes = []
    for row in table.to_dict("records"):
        parts = [f"{role}: {row[f'{role}_settings']}" for role in ROLES if row[f"{role}_settings"]]
        notes.append("; ".join(filter(None, [*parts, row["reason"]])))
    return notes


def _grid(table: pd.DataFrame, note_numbers: list[int | None]) -> str:
    rows = table.to_dict("records")
    unit, figure = ("t/s", "tokens_per_s") if _is_of_models(table) else ("µs", "us")
    columns = [("model", _LEFT, [_escape(label) for label in _model_labels(table)])]
    for name in _case_columns(table):
        alignment = _RIGHT if name == "tokens" else _LEFT
        columns.append((name, alignment, [_escape(str(row[name])) for row in rows]))
    for role in ROLES:
        columns.append((f"{role} ({unit})", _RIGHT, [_figure(row[f"{role}_{figure}"]) for row in rows]))
    columns.append(("speed-up", _RIGHT, [_speedup(row) for row in rows]))
    columns.append(("interval", _CENTRE, [_interval(row) for row in rows]))
    columns.append(("verdict", _LEFT, [_verdict(row, note) for row, note in zip(rows, note_numbers, strict=True)]))
    if _has_errors(table):
        for role in ROLES:
            columns.append((f"error {role}", _RIGHT, [_error(row[f"{role}_error"]) for row in rows]))

    titles, alignments, cells = zip(*columns, strict=True)
    lines = [f"| {' | '.join(titles)} |", f"|{'|'.join(alignments)}|"]
    lines += [f"| {' | '.join(row_cells)} |" for row_cells in zip(*cells, strict=True)]
    return "\n".join(lines)


def _legend(table: pd.DataFrame, rounds: int | None) -> str:
    if _is_of_models(table) and rounds:
        how = f"Speed-up is after ÷ before. {rounds} interleaved runs of the whole model."
    elif _is_of_models(table):
        how = "Speed-up is after ÷ before. Pasted runs, unchecked: the intervals come from their ±, and omit drift."
    elif rounds:
        how = f"Speed-up is before ÷ after. {rounds} interleaved rounds, each checked against float64."
    else:
        how = "Speed-up is before ÷ after. Saved runs, not interleaved: the intervals allow for drift between them."
    sentences = [
        how,
        f"The intervals hold together with {CONFIDENCE:.0%} confidence;",
        f"faster or slower needs the whole interval more than {MARGIN:.0%} from 1.",
    ]
    if any(shown_verdict(row) == INCONCLUSIVE for row in table.to_dict("records")):
        sentences.append(f"Inconclusive is within noise, but with room for a change of {LARGE_CHANGE:.0%}.")
    if _has_errors(table):
        whose = "that of the MoE layers alone, " if _is_of_models(table) else ""
        sentences.append(f"Error is {whose}relative to float64.")
    return " ".join(sentences)


def _verdict(row: Mapping[Any, Any], note_number: int | None) -> str:
    text = shown_verdict(row) if row["verdict"] == WITHIN_NOISE else f"**{row['verdict']}**"
    return f"{text} (note {note_number})" if note_number else text


def _speedup(row: Mapping[Any, Any]) -> str:
    return "" if pd.isna(row["speedup"]) else f"{_ratio(row['speedup'])}×"


def _interval(row: Mapping[Any, Any]) -> str:
    return "" if pd.isna(row["speedup"]) else f"{_ratio(row['speedup_low'])} – {_ratio(row['speedup_high'])}"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 1000 else f"{value:.2g}"


def _error(value: float) -> str:
    return "" if pd.isna(value) else f"{value:.1e}"


def _figure(value: float) -> str:
    if pd.isna(value):
        return ""
    if value < 10:
        return f"{value:.2f}"
    if value < 1000:
        return f"{value:.1f}"
    return f"{value:,.0f}"


def _escape(text: str) -> str:
    """One line that Markdown shows as it is."""
    line = " ".join(text.split())
    line = re.sub(r"[\\`*\[\]|~$]", r"\\\g<0>", line)
    line = re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", line)  # within a word, as in q4_k, it marks nothing
    line = html.escape(line, quote=False)
    return re.sub(r"([@#])(?=\w)", "\\1\u200b", line)  # a zero-width space keeps @name and #12 from notifying anybody
