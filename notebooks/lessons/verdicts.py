"""Picking rows of results, and putting their times into words. A tie or noise is never a verdict."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

import vklab

# What `vklab.tie_or_noise` says
TIE = "a tie"
NOISE = "too noisy to tell"


def twice(measure: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Measure twice, and keep each point's better row, or a row that failed.

    A sweep times only rival kernels in turns. Between other points, a busy spell can slow one and leave its samples
    steady. The second pass shows that, in the column `slowest_pass_us`, which `vklab.tie_or_noise` reads.
    """
    passes = [measure().reset_index(drop=True) for _ in range(2)]
    rows = pd.concat(passes).sort_values("time_us", na_position="first")
    better = rows[~rows.index.duplicated()].sort_index()
    return better.assign(slowest_pass_us=rows.groupby(level=0)["time_us"].max())


def ok_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The rows whose result was checked and right. Only those may be ranked."""
    return table[table["status"] == "ok"]


def right_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Like `ok_rows`, but if there are none, the panel ends with the reason."""
    if table.empty:
        raise vklab.Unsupported("**These figures have no such point.**")
    rows = ok_rows(table)
    if rows.empty:
        first = table.iloc[0]
        raise vklab.Unsupported(f"**No time to show: {first['status']}.** {first['reason']}.")
    return rows


def rows_by(column: str, table: pd.DataFrame) -> dict[Any, pd.Series]:
    """The right rows, under their values in this column and in the order of those."""
    return {row[column]: row for _, row in ok_rows(table).sort_values(column).iterrows()}


def at_batch(table: pd.DataFrame, position: int) -> pd.DataFrame:
    """The rows of the table's smallest batch for 0, of the next for 1, and so on up to its largest."""
    batches = sorted(set(table["tokens"]))
    return table[table["tokens"] == batches[min(position, len(batches) - 1)]]


def layer_of(table: pd.DataFrame) -> str:
    return "{model} ({experts} experts, top {top_k}, {d_model} × {d_ff})".format(**table.iloc[0])


def listing(names: Sequence[str]) -> str:
    """Such as "`a`, `b` and `c`"."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def is_noisy(row: pd.Series) -> bool:
    return vklab.tie_or_noise(row, row) == NOISE


def against(row: pd.Series, other: pd.Series) -> str:
    """How one row's time compares with another's, such as "1.50× faster" or "a tie"."""
    doubt = vklab.tie_or_noise(row, other)
    if doubt:
        return doubt
    ratio = other["time_us"] / row["time_us"]
    factor = f"{max(ratio, 1 / ratio):#.3g}".rstrip(".")
    return f"{factor}× faster" if ratio > 1 else f"{factor}× slower"


def fastest(table: pd.DataFrame, by: str = "variant") -> str:
    """Which value of the column `by` has the least time. All that it does not clearly beat are named with it."""
    best, *others = (row for _, row in right_rows(table).sort_values("time_us").iterrows())
    if not others:
        return f"only `{best[by]}` has a time"
    doubts = {row[by]: vklab.tie_or_noise(best, row) for row in others}
    for doubt in doubts.values():
        if doubt and doubt != TIE:
            return f"the fastest is {doubt}"
    tied = [name for name, doubt in doubts.items() if doubt == TIE]
    if tied:
        return f"{listing([best[by], *tied])} tie for the fastest"
    return f"**`{best[by]}`** is the fastest"


def versus(table: pd.DataFrame, by: str, one: str, other: str) -> pd.DataFrame:
    """The times of two values of the column `by`, with a verdict at each batch."""
    rows = right_rows(table)
    ones = rows_by("tokens", rows[rows[by] == one])
    others = rows_by("tokens", rows[rows[by] == other])
    return pd.DataFrame(
        {
            "tokens": tokens,
            f"{other} (µs)": f"{others[tokens]['time_us']:,.1f}",
            f"{one} (µs)": f"{row['time_us']:,.1f}",
            f"{one} is": against(row, others[tokens]),
        }
        for tokens, row in ones.items()
        if tokens in others
    )


def noise_warning(table: pd.DataFrame) -> Iterator[str]:
    """A warning if a quarter of the points or more are too noisy to rank."""
    if "spread" not in table:
        return
    rows = ok_rows(table)
    noisy = sum(is_noisy(row) for _, row in rows.iterrows())
    if noisy and noisy >= len(rows) / 4:
        yield f"**These timings are noisy:** {noisy} of {len(rows)} points scatter too widely to be ranked."
