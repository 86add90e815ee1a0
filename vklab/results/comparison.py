"""The table of a comparison: for each pair of measurements, a speed-up and a verdict, or why there is none."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from vklab.results.intervals import WITHIN_NOISE, Speedup
from vklab.results.pairing import MISSING, ROLES, UNCHECKED, Measurement, Pair, describe_settings, pair_up, speedup_of
from vklab.results.row import Status
from vklab.results.table import SHAPE_COLUMNS

CASE_COLUMNS = ("model", "weights", *SHAPE_COLUMNS, "tokens", "routing", "op")
NOT_COMPARABLE, INCONCLUSIVE = "not comparable", "inconclusive"
LARGE_CHANGE = 0.1  # "within noise" is shown as "inconclusive" if the interval leaves room for more than this

# Each of these is a column for each side, such as `before_device`.
_SIDE_COLUMNS = ("error", "variant", "router", "device", "driver", "shader_hash", "build", "method")
_WORST_FIRST = (Status.WRONG, Status.FAILED, Status.UNSUPPORTED, MISSING, UNCHECKED)
_SHOWN_AS_SOURCE = ("device", "backend", "build_commit")  # settings that a measurement's device and build already name


def compare_measurements(before: Sequence[Measurement], after: Sequence[Measurement]) -> pd.DataFrame:
    """Pair them up, and compare each pair."""
    if len({each.is_whole_model for each in (*before, *after)}) > 1:
        raise ValueError("the speeds of whole models cannot be compared with vklab's results for a layer")
    pairs = pair_up(before, after)
    complete = [pair for pair in pairs if MISSING not in (pair.before.status, pair.after.status)]
    return compare_pairs(pairs, intervals=len(complete))


def compare_pairs(pairs: Sequence[Pair], intervals: int) -> pd.DataFrame:
    """A row for each pair. `intervals` is how many of those must hold together."""
    columns = [*CASE_COLUMNS, "setting", *Speedup._fields, "verdict", "reason"]
    columns += [f"{role}_{name}" for role in ROLES for name in (*_SIDE_COLUMNS, "settings")]
    table = pd.DataFrame([_describe(pair) | _judge(pair, intervals) for pair in pairs], columns=columns)
    table = table.astype(dict.fromkeys(Speedup._fields, float))
    if not any(pair.before.is_whole_model for pair in pairs):
        return table
    return table.assign(
        op="model",
        test=[pair.before.case["test"] for pair in pairs],
        before_tokens_per_s=1e6 / table["before_us"],
        after_tokens_per_s=1e6 / table["after_us"],
    )


def shown_verdict(row: Mapping[Any, Any]) -> str:
    """The verdict to display. A wide interval is "inconclusive": it does not show that the sides are equal."""
    is_wide = row["speedup_high"] > 1 + LARGE_CHANGE or row["speedup_low"] < 1 / (1 + LARGE_CHANGE)
    if row["verdict"] == WITHIN_NOISE and is_wide:
        return INCONCLUSIVE
    return row["verdict"]


def _describe(pair: Pair) -> dict[str, Any]:
    """What was measured, and where each side comes from. A side that failed its check gets no time."""
    columns = {**pair.before.case, "setting": pair.setting}
    differing = _differing_settings(pair.before, pair.after)
    for role, side in (("before", pair.before), ("after", pair.after)):
        columns |= {f"{role}_{name}": getattr(side, name) for name in _SIDE_COLUMNS}
        columns[f"{role}_settings"] = describe_settings(side, differing)
        if side.status in (Status.OK, UNCHECKED):
            columns[f"{role}_us"] = side.time_us
    return columns


def _differing_settings(before: Measurement, after: Measurement) -> list[str]:
    if MISSING in (before.status, after.status):
        return []
    names = [name for name in {**before.settings, **after.settings} if name not in _SHOWN_AS_SOURCE]
    return [name for name in names if before.settings.get(name) != after.settings.get(name)]


def _judge(pair: Pair, intervals: int) -> dict[str, Any]:
    """The verdict and its reason, and the speed-up if there is one."""
    before, after, _ = pair
    notes = _notes(before, after)
    for status in _WORST_FIRST:
        if status in (before.status, after.status):
            return {"verdict": str(status), "reason": "; ".join(notes)}

    if before.timing != after.timing:
        return {"verdict": NOT_COMPARABLE, "reason": f"before: {before.timing}; after: {after.timing}"}
    if before.is_below_floor or after.is_below_floor:
        return {"verdict": NOT_COMPARABLE, "reason": "; ".join(notes)}
    speedup = speedup_of(before, after, intervals)
    if speedup is None:
        return {"verdict": NOT_COMPARABLE, "reason": "without a ± from several repeats, noise is unknown"}
    if before.layout and after.layout and before.layout != after.layout:
        notes.append(f"each side ran its faster layout: {before.layout} against {after.layout}")
    return speedup._asdict() | {"verdict": speedup.verdict, "reason": "; ".join(notes)}


def _notes(before: Measurement, after: Measurement) -> list[str]:
    before_note = _note(before, after)
    after_note = _note(after, before)
    if before_note and before_note == after_note:
        return [f"both: {before_note}"]
    return [f"{role}: {note}" for role, note in (("before", before_note), ("after", after_note)) if note]


def _note(side: Measurement, other: Measurement) -> str:
    if side.status != Status.OK:
        return side.reason or str(side.status)
    if other.status == MISSING and not side.is_below_floor:  # without a partner, its remarks do not matter
        return ""
    if side.is_below_floor:
        return side.reason or "its time is below the floor"
    return side.reason
