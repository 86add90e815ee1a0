"""Picking rows of results, and putting them into words."""

from typing import Any

import numpy as np
import pandas as pd

from vklab.errors import Unsupported
from vklab.ui import charts


def at_batch(table: pd.DataFrame, batch: int) -> pd.DataFrame:
    return table[table["tokens"] == sorted(set(table["tokens"]))[batch]]


def right_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Those that may be ranked. If there are none, the panel shows why."""
    if (rows := charts.results(table)).empty:
        raise Unsupported(f"**No time to show: {table['status'].iloc[0]}.** {table['reason'].iloc[0]}.")
    return rows


def rows_by(column: str, table: pd.DataFrame) -> dict[Any, pd.Series]:
    """The right rows, in the order of this column and under its values."""
    return {row[column]: row for _, row in charts.results(table).sort_values(column).iterrows()}


def layer_of(table: pd.DataFrame) -> str:
    return "{model} ({experts} experts, top {top_k}, {d_model} × {d_ff})".format(**table.iloc[0])


def against(row: pd.Series, other: pd.Series, noise: float = 0.03) -> str:
    """How one row's time compares with another's. A gap within their spreads, or within `noise`, is no verdict."""
    ratio = other["time_us"] / row["time_us"]
    if abs(np.log(ratio)) <= max(noise, row["spread"] + other["spread"]):
        return "not clearly different"
    return f"{max(ratio, 1 / ratio):#.3g}".rstrip(".") + ("× faster" if ratio > 1 else "× slower")
