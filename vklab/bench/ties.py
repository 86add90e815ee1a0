"""The one rule by which the playground, the lessons and the workbench tell a gap from a tie, and from noise.

It is for points of a few samples each. `vklab.compare` takes many rounds in turns, and resolves smaller gaps.
"""

from typing import Any

import pandas as pd

LEAST_GAP = 0.10  # between two times; a smaller one is a tie
NOISY = 0.25  # with a larger spread, the machine was too busy to rank anything
TIE, NOISE = "a tie", "too noisy to tell"


def spread(row: Any) -> float:
    """How far above the row's time the upper quartile of its samples lies. It is 0 for a row that does not say."""
    if pd.isna(width := row.get("spread")):
        return 0.0
    median_us = row.get("median_us")
    return (row["time_us"] if pd.isna(median_us) else median_us) * (1 + width / 2) / row["time_us"] - 1


def tied(one: Any, other: Any) -> bool:
    """Whether the gap between two rows of results is under LEAST_GAP, or within their two spreads together."""
    fast, slow = sorted((one["time_us"], other["time_us"]))
    return bool(slow / fast - 1 <= max(LEAST_GAP, spread(one) + spread(other)))


def doubt(one: Any, other: Any) -> str:
    """NOISE or TIE if neither row may be called the faster, and "" if one may."""
    if max(spread(one), spread(other)) > NOISY:
        return NOISE
    return TIE * tied(one, other)
