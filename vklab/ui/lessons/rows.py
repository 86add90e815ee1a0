"""Picking rows of results, and putting them into words. Every verdict here follows results/ties.py."""

from typing import Any

import pandas as pd

from vklab.errors import Unsupported
from vklab.results.ties import NOISE, doubt
from vklab.ui import charts


def at_batch(table: pd.DataFrame, batch: int) -> pd.DataFrame:
    """The rows of the table's least batch for 0, of the next for 1, and so on up to its largest."""
    return table[table["tokens"] == sorted(set(table["tokens"]))[: batch + 1][-1]]


def right_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Those that may be ranked. If there are none, the panel shows why."""
    if table.empty:
        raise Unsupported("**These figures have no such point.**")
    if (rows := charts.results(table)).empty:
        raise Unsupported(f"**No time to show: {table['status'].iloc[0]}.** {table['reason'].iloc[0]}.")
    return rows


def rows_by(column: str, table: pd.DataFrame) -> dict[Any, pd.Series]:
    """The right rows, in the order of this column and under its values."""
    return {row[column]: row for _, row in charts.results(table).sort_values(column).iterrows()}


def layer_of(table: pd.DataFrame) -> str:
    return "{model} ({experts} experts, top {top_k}, {d_model} × {d_ff})".format(**table.iloc[0])


def against(row: pd.Series, other: pd.Series) -> str:
    """How one row's time compares with another's, such as "1.50× faster" or "a tie"."""
    ratio = other["time_us"] / row["time_us"]
    size = f"{max(ratio, 1 / ratio):#.3g}".rstrip(".")
    return doubt(row, other) or f"{size}× {'faster' if ratio > 1 else 'slower'}"


def fastest(table: pd.DataFrame, by: str = "kernel") -> str:
    """Which value of the column `by` has the least time. All that it does not clearly beat are named with it."""
    best, *others = (row for _, row in right_rows(table).sort_values("time_us").iterrows())
    doubts = {row[by]: found for row in others if (found := doubt(best, row))}
    if not doubts:
        return f"**`{best[by]}`** is the fastest" if others else f"only `{best[by]}` has a time"
    if NOISE in doubts.values():
        return f"the fastest is {NOISE}"
    names = [f"`{name}`" for name in (best[by], *doubts)]
    listed = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) < 5 else f"{len(names)} of them"
    return f"{listed} tie for the fastest"


def versus(table: pd.DataFrame, by: str, one: Any, other: Any, along: str = "tokens") -> pd.DataFrame:
    """The times of two values of the column `by`, with a verdict at each value of `along`."""
    rows = right_rows(table)
    ones, others = (rows_by(along, rows[rows[by] == each]) for each in (one, other))
    return pd.DataFrame(
        {
            along: place,
            f"{other} (µs)": f"{others[place]['time_us']:,.1f}",
            f"{one} (µs)": f"{row['time_us']:,.1f}",
            f"{one} is": against(row, others[place]),
        }
        for place, row in ones.items()
        if place in others
    )
