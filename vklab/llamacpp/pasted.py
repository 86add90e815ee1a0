"""llama-bench's output as the measurements of a comparison. docs/comparing.md gives the rules."""

import math
import os
import re
from dataclasses import replace
from typing import Any

import pandas as pd

from vklab.files import FilePath
from vklab.llamacpp.readers import read_bench
from vklab.llamacpp.readers.columns import FIXED_COLUMNS, Fields
from vklab.llamacpp.readers.context import DEFAULT_REPEATS, banner_columns
from vklab.llamacpp.readers.figures import names_a_figure
from vklab.llamacpp.readers.words import AFTER_WORDS, BEFORE_WORDS, DEFAULT_SETTINGS, SIDE
from vklab.results.intervals import Noise
from vklab.results.pairing import MISSING, Measurement, SavedSide

_NOT_SETTINGS = {*FIXED_COLUMNS, "test_time", "avg_ns", "stddev_ns", "samples_ns", "samples_ts", "build_number"}
_NOT_SETTINGS -= {"device", "backend"}
_LAST_BUILD_KNOWN_WITHOUT_FLASH_ATTN = 9222  # its default is off up to here, and "auto" in some later builds


def read_sides(given: FilePath | pd.DataFrame, count: int) -> list[SavedSide]:
    """One side or both, from a file, pasted text or the rows of `read_bench`. Any other table has none."""
    if isinstance(given, pd.DataFrame):
        if "tool" not in given:
            return []
        name, rows = "a table", given
    else:
        name = "a paste" if "\n" in os.fspath(given) else os.fspath(given)
        rows = read_bench(given)
    rows = rows[rows["tool"] == "llama-bench"]
    if rows.empty:
        raise ValueError(f"{name} has no table of llama-bench; other tools' figures cannot be compared")
    if count == 2:
        return _split_sides(rows)
    if rows["side"].nunique() > 1:
        raise ValueError(f"{name} has several sides of its own: give it alone, as the only side")
    return [SavedSide(name, to_measurements(rows))]


def to_measurements(rows: pd.DataFrame) -> list[Measurement]:
    """One for each of llama-bench's rows, as `read_bench` gives them."""
    measurements = []
    for record in rows.to_dict("records"):
        known = {str(name): value for name, value in record.items() if isinstance(value, list) or pd.notna(value)}
        measurements.append(_to_measurement(known))
    return measurements


def _split_sides(rows: pd.DataFrame) -> list[SavedSide]:
    """The two sides or backends of one paste: by their usual names, or else in the order in which they come."""
    sides = rows["side"]
    if sides.isna().all() and rows["backend"].nunique() == 2:
        sides = rows["backend"]
    names = list(sides.fillna("rows without a side").unique())
    if len(names) != 2 or sides.hasnans:
        raise ValueError(
            f"a single paste needs exactly two sides, such as before and after, and this has {', '.join(names)}"
        )
    names.sort(key=_place_of)

    before, after = (to_measurements(rows[sides == name]) for name in names)
    if [each.line for each in before] == [each.line for each in after]:  # the sides are columns, so a line is a pair
        before = [_with_line(each) for each in before]
        after = [_with_line(each) for each in after]
    return [SavedSide(names[0], before), SavedSide(names[1], after)]


def _place_of(name: str) -> int:
    """0 for a side that comes before, 2 for one that comes after, as "PR 123" does, and 1 if its name does not say."""
    first_word = re.split(r"[\s#:]", name.lower())[0]
    if first_word in BEFORE_WORDS:
        return 0
    return 2 if first_word in AFTER_WORDS else 1


def _with_line(measurement: Measurement) -> Measurement:
    return replace(measurement, details={**measurement.details, "line": str(measurement.line)})


def _to_measurement(row: Fields) -> Measurement:
    """`row` has only the columns that are filled."""
    features = banner_columns(row.get("banner", ""))
    measurement = Measurement(
        case={"model": row.get("model", ""), "test": row["test"]},
        settings=_settings(row, features),
        details=features | {"banner": row.get("banner", "")},
        line=row.get("line"),
        device=str(row.get("device", "")),
        driver=" ".join(f"{name}={value}" for name, value in features.items()).removeprefix("driver="),
        build=" ".join(str(row[name]) for name in ("backend", "build_commit") if name in row),
    )
    if not row.get("tokens_per_s"):
        return replace(measurement, status=MISSING, reason=row.get("note", "it has no speed"))
    reason = "" if "repeats" in row else f"taken as llama-bench's default of {DEFAULT_REPEATS} repeats"
    return replace(measurement, time_us=1e6 / row["tokens_per_s"], noise=_noise(row), reason=reason)


def _settings(row: Fields, features: dict[str, str]) -> dict[str, str]:
    """Every column that is no figure, then what else tells runs apart, then the defaults of what is not printed."""
    settings = {}
    for name, value in row.items():
        if name not in _NOT_SETTINGS and name not in features and not _is_a_figure(name, value):
            settings[name] = _as_text(value)
    if "size_gib" in row:
        settings["size"] = _as_printed(row["size_gib"], "GiB", "MiB", 1024)
    if "params_billions" in row:
        settings["params"] = _as_printed(row["params_billions"], "B", "M", 1000)
    heading = _without_its_side(row.get("heading", ""))
    if heading:
        settings["heading"] = heading

    defaults = DEFAULT_SETTINGS | {"environment": "none"}
    if 1 < row.get("build_number", 0) <= _LAST_BUILD_KNOWN_WITHOUT_FLASH_ATTN:  # a shallow clone counts as build 1
        defaults["flash_attn"] = "0"
    return settings | {name: value for name, value in defaults.items() if name not in settings}


def _is_a_figure(name: str, value: Any) -> bool:
    return names_a_figure(name) or "±" in str(value)


def _as_text(value: Any) -> str:
    """The same from Markdown, CSV and JSON."""
    if isinstance(value, float):  # integers are floats in a column with gaps
        return str(value).removesuffix(".0")
    return str(value)


def _as_printed(value: float, unit: str, smaller_unit: str, factor: int) -> str:
    """Rounded as llama-bench's Markdown does, so that the exact size in its JSON compares equal."""
    if value < 1:
        return f"{value * factor:.2f} {smaller_unit}"
    return f"{value:.2f} {unit}"


def _without_its_side(heading: str) -> str:
    """So that "RTX 4070, before" goes with "RTX 4070, after"."""
    return " ".join(SIDE.sub("", heading).replace("()", "").split()).strip(" ,:;-–")


def _noise(row: Fields) -> Noise | None:
    repeats = row.get("repeats", DEFAULT_REPEATS)
    if not row.get("stddev_tokens_per_s") or repeats < 2:
        return None
    return Noise(row["stddev_tokens_per_s"] / row["tokens_per_s"] / math.sqrt(repeats), degrees=repeats - 1)
