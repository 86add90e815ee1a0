"""Tables of results."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

STAGE_COLUMNS = tuple(
    f"{stage}_us" for stage in ("logits", "to_f16", "top_k", "gather", "gate_up", "glu", "down", "sum", "mul_mat_id")
)
# docs/measuring.md says what each means.
COLUMNS: dict[str, Any] = {
    **dict.fromkeys(["model", "weights"], "string"),
    **dict.fromkeys(["experts", "top_k", "d_model", "d_ff", "tokens"], "int64"),
    **dict.fromkeys(["routing", "op", "engine", "variant", "router", "status", "reason"], "string"),
    **dict.fromkeys(["time_us", "error", "tolerance", "median_us", "best_us", "spread"], "float64"),
    **dict.fromkeys(["tokens_per_s", "gb_per_s", "tflop_per_s", "floor_us", "over_floor", "active_experts"], "float64"),
    **dict.fromkeys(STAGE_COLUMNS, "float64"),
    **dict.fromkeys(["samples", "dispatches", "barriers", "subgroup_size"], "Int64"),
    "fuse_glu": "boolean",
    **dict.fromkeys(["subgroup_mode", "tunables", "method", "device", "driver", "shader_hash", "build"], "string"),
}


def to_table(rows: Iterable[Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Every column is there, in order and typed. Text that does not apply is empty; further columns follow."""
    table = pd.DataFrame(rows if isinstance(rows, pd.DataFrame) else list(rows))
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table.columns]))).astype(COLUMNS)
    texts = [name for name, dtype in COLUMNS.items() if dtype == "string"]
    table[texts] = table[texts].fillna("").astype(str)
    return table
