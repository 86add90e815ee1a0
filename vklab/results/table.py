"""Tables of results, and their columns. docs/measuring.md says what each means."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import pandas as pd

from vklab.moe.spec import MoESpec
from vklab.results.row import Row

SHAPE_COLUMNS = ("experts", "top_k", "d_model", "d_ff")
STAGE_COLUMNS = tuple(
    f"{stage}_us" for stage in ("logits", "to_f16", "top_k", "gather", "gate_up", "glu", "down", "sum", "mul_mat_id")
)
# In order, with their types. A notebook shows only the first ten and the last ten. An "int64" column becomes an "Int64"
# one where it has gaps.
COLUMNS: dict[str, Any] = {
    **dict.fromkeys(["model", "weights"], "string"),
    **dict.fromkeys(["experts", "top_k", "tokens"], "int64"),
    **dict.fromkeys(["engine", "variant", "status"], "string"),
    "time_us": "float64",
    "reason": "string",
    **dict.fromkeys(["d_model", "d_ff"], "int64"),
    **dict.fromkeys(["routing", "op", "router"], "string"),
    **dict.fromkeys(["error", "tolerance", "median_us", "best_us", "spread", "gpu_us"], "float64"),
    **dict.fromkeys(["tokens_per_s", "gb_per_s", "tflop_per_s", "floor_us", "over_floor", "active_experts"], "float64"),
    **dict.fromkeys(STAGE_COLUMNS, "float64"),
    **dict.fromkeys(["samples", "dispatches", "barriers", "registers", "subgroup_size"], "Int64"),
    "fuse_glu": "boolean",
    **dict.fromkeys(["subgroup_mode", "tunables", "method", "device", "driver", "shader_hash", "build"], "string"),
    **dict.fromkeys(["device_kind", "timed_clock", "timed_cache"], "string"),
}
ESSENTIAL = ("model", "tokens", "time_us", "status")
# The settings that get a column only where they are swept or differ from these defaults.
FURTHER_SETTINGS: dict[str, Any] = {
    **{
        each.name: "" if each.default is None else each.default
        for each in fields(MoESpec)
        if each.name not in (*COLUMNS, "name")
    },
    "seed": 0,
    "shared_input": True,
    "trace": "",
}
# Some stored files lack these columns, and have the same facts as text in others. Each entry is a column, its value,
# the column that has the text, and the words to look for there.
_IN_WORDS = (
    ("device_kind", "cpu", "device", "on the CPU"),
    ("timed_clock", "device", "method", "device timestamps"),
    ("timed_clock", "wall", "method", "wall time"),
    ("timed_cache", "cold", "method", "cold cache"),
    ("timed_cache", "warm", "method", "warm cache"),
)


def to_table(rows: Iterable[Row | Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Every column is there, in order and typed. Text that does not apply is empty; further columns follow."""
    if isinstance(rows, pd.DataFrame):
        given = rows
    else:
        given = pd.DataFrame([row.columns() if isinstance(row, Row) else row for row in rows])
    table = given.reindex(columns=list(dict.fromkeys([*COLUMNS, *given.columns])))
    for name, dtype in COLUMNS.items():
        try:
            table[name] = _with_type(table[name], dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"column {name!r} must hold {dtype} values: {error}") from None
    for name, value, source, words in _IN_WORDS:
        is_empty = table[name] == ""
        if is_empty.any():
            table.loc[is_empty & table[source].str.contains(words, regex=False), name] = value
    return table


def _with_type(column: pd.Series, dtype: Any) -> pd.Series:
    if dtype == "string":
        return column.astype("string").fillna("").astype(str)
    if dtype == "int64":
        integers = column.astype("Int64")  # unlike "int64", this refuses a fraction
        return integers if integers.hasnans else integers.astype("int64")
    return column.astype(dtype)


def check_table(name: str, table: Any) -> pd.DataFrame:
    """A user's table of results, or one row of it, as `to_table` gives it."""
    if isinstance(table, pd.Series):
        table = pd.DataFrame([table.to_dict()])
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame of results, as from vklab.sweep, not {type(table).__name__}")
    columns_in_the_index = [level for level in table.index.names if level and level not in table.columns]
    table = table.reset_index(columns_in_the_index)
    if not table.columns.is_unique or not all(isinstance(column, str) for column in table.columns):
        raise ValueError(f"the columns of {name} must have distinct strings as names")
    missing = [column for column in ESSENTIAL if column not in table.columns]
    if missing:
        raise ValueError(f"{name} is not a table of results, as from vklab.sweep: it lacks {', '.join(missing)}")
    return to_table(table.drop(columns="format_version", errors="ignore"))


def ggml_backends(table: pd.DataFrame) -> pd.Series:
    """Each row's backend, or "" for another engine. Stored rows say it only in `build`, and not always for Vulkan."""
    named = table["build"].str.extract(r", (\w+) on ", expand=False)
    return named.fillna("vulkan").where(table["engine"] == "ggml", "")
