"""The one rule by which the playground, the lessons and the workbench tell a gap from a tie, and from noise.

It is for points of a few samples each. `vklab.compare` takes many rounds in turns, and resolves smaller gaps.
"""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vklab.results.row import Row

LEAST_GAP = 0.10  # between two times; a smaller one is a tie
NOISY = 0.25  # with a larger uncertainty, the machine was too busy to rank anything
TIE, NOISE, BELOW_FLOOR = "a tie", "too noisy to tell", "in doubt: below the floor"

AnyRow = Row | Mapping[Any, Any] | pd.Series
_TIMING_COLUMNS = ("median_us", "spread", "slowest_pass_us", "over_floor", "timed_cache")


def tie_or_noise(one: AnyRow, other: AnyRow) -> str:
    """Why neither of two rows may be called the faster, or "" if one may.

    Args:
        one: A row of results. It needs `time_us`; its `spread`, `median_us` and `over_floor` count if it has them.
        other: Likewise.

    Returns:
        "a tie" if the times are within 10%, or within what their samples leave uncertain. "too noisy to tell" if that
        is over 25% for either. "in doubt: below the floor" if either is faster than the device can be. Otherwise "".
    """
    rows = [_as_row(one), _as_row(other)]
    if any(row.is_below_floor for row in rows):
        return BELOW_FLOOR
    if any(uncertainty(row) > NOISY for row in rows):
        return NOISE
    if tied(*rows):
        return TIE
    return ""


def tied(one: AnyRow, other: AnyRow) -> bool:
    """Whether the gap between two rows is under LEAST_GAP, or within their two uncertainties together."""
    fast_us, slow_us = sorted([_as_row(one).time_us, _as_row(other).time_us])
    return bool(slow_us / fast_us - 1 <= max(LEAST_GAP, uncertainty(one) + uncertainty(other)))


def uncertainty(given: AnyRow) -> float:
    """How far above a row's time the upper quartile of its samples lies, as a share of the time.

    Where a point was measured in several passes, its `slowest_pass_us` counts if that is further.
    """
    row = _as_row(given)
    if math.isnan(row.spread):
        upper_us = row.time_us
    else:
        median_us = row.time_us if math.isnan(row.median_us) else row.median_us
        upper_us = median_us * (1 + row.spread / 2)
    return max(upper_us, row.extra.get("slowest_pass_us", 0)) / row.time_us - 1


def _as_row(row: AnyRow) -> Row:
    if isinstance(row, Row):
        return row
    return Row.from_columns({"time_us": row["time_us"]} | {name: row.get(name) for name in _TIMING_COLUMNS})
