"""Tables of results, and their columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from vklab.gpu.shader import shader_hash

STAGE_COLUMNS = tuple(
    f"{stage}_us" for stage in ("logits", "to_f16", "top_k", "gather", "gate_up", "glu", "down", "sum", "mul_mat_id")
)
# docs/measuring.md says what each means.
COLUMNS: dict[str, Any] = {
    # A notebook shows only the first and the last ten.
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
# The first release had these only in words: column → the column with those, and what each phrase means.
_IN_WORDS = {
    "device_kind": ("device", {"on the CPU": "cpu"}),
    "timed_clock": ("method", {"device timestamps": "device", "wall time": "wall"}),
    "timed_cache": ("method", {"cold cache": "cold", "warm cache": "warm"}),
}
ESSENTIAL = ("model", "tokens", "time_us", "status")


def to_table(rows: Iterable[Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Every column is there, in order and typed. Text that does not apply is empty; further columns follow."""
    table = pd.DataFrame(rows if isinstance(rows, pd.DataFrame) else list(rows))
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table.columns])))
    for name, dtype in COLUMNS.items():
        try:
            column: pd.Series = table[name].astype("Int64" if dtype == "int64" else dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"column {name!r} must hold {dtype} values: {error}") from None
        if dtype == "string":
            column = column.fillna("").astype(str)
        table[name] = column.astype("int64") if dtype == "int64" and not column.hasnans else column
    for name, (source, meanings) in _IN_WORDS.items():
        for phrase, value in meanings.items() if (lacking := table[name] == "").any() else ():
            table.loc[lacking & table[source].str.contains(phrase, regex=False), name] = value
    return table


def check_table(name: str, table: Any) -> pd.DataFrame:
    """A user's table of results, or one row of it, as `to_table` gives it."""
    if isinstance(table, pd.Series):
        table = pd.DataFrame([table.to_dict()])
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame of results, as from vklab.sweep, not {type(table).__name__}")
    table = table.reset_index([level for level in table.index.names if level and level not in table.columns])
    if not table.columns.is_unique or not all(isinstance(column, str) for column in table.columns):
        raise ValueError(f"the columns of {name} must have distinct strings as names")
    if missing := [column for column in ESSENTIAL if column not in table.columns]:
        raise ValueError(f"{name} is not a table of results, as from vklab.sweep: it lacks {', '.join(missing)}")
    return to_table(table.drop(columns="format_version", errors="ignore"))


def ggml_backends(table: pd.DataFrame) -> pd.Series:
    """Each row's backend, as its `build` names it, or "" for another engine. The first release had only Vulkan."""
    named = table["build"].str.extract(r", (\w+) on ", expand=False)
    return named.fillna("vulkan").where(table["engine"] == "ggml", "")


def recorded_label(device: str, shaders: object) -> str:
    """What to call a device's recording, given the `shader_hash` that it was made with."""
    return f"recorded on {device}" + ", with earlier shaders" * (str(shaders) != shader_hash())
