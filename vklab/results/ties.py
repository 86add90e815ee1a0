"""The one rule by which the playground, the lessons and the workbench tell a gap from a tie, and from noise.

It is for points of a few samples each. `vklab.compare` takes many rounds in turns, and resolves smaller gaps.
"""

from collections.abc import Iterable
from typing import Any

import pandas as pd

LEAST_GAP = 0.10  # between two times; a smaller one is a tie
NOISY = 0.25  # with a larger spread, the machine was too busy to rank anything
TIE, NOISE = "a tie", "too noisy to tell"


def spread(row: Any) -> float:
    """How far above the row's time the upper quartile of its samples lies, or its slowest pass if that is further."""
    time_us, width, median_us = row["time_us"], row.get("spread"), row.get("median_us")
    quartile_us = time_us if pd.isna(width) else (time_us if pd.isna(median_us) else median_us) * (1 + width / 2)
    return max(quartile_us, row.get("slowest_pass_us", 0)) / time_us - 1


def best_of(passes: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Several runs of one sweep as one table, with each point's best row, or a row that failed.

    Points that differ in weights, routing or cache are not timed in turns, so a busy spell can slow one and leave its
    samples steady. A second pass shows that.
    """
    rows = pd.concat(table.reset_index(drop=True) for table in passes).sort_values("time_us", na_position="first")
    return rows[~rows.index.duplicated()].sort_index().assign(slowest_pass_us=rows.groupby(level=0)["time_us"].max())


def tied(one: Any, other: Any) -> bool:
    """Whether the gap between two rows of results is under LEAST_GAP, or within their two spreads together."""
    fast, slow = sorted((one["time_us"], other["time_us"]))
    return bool(slow / fast - 1 <= max(LEAST_GAP, spread(one) + spread(other)))


def doubt(one: Any, other: Any) -> str:
    """NOISE or TIE if neither row may be called the faster, and "" if one may."""
    if max(spread(one), spread(other)) > NOISY:
        return NOISE
    return TIE * tied(one, other)
