"""The columns that each tool's rows always have, and how text becomes their numbers."""

import re
from contextlib import suppress
from typing import Any

import pandas as pd

Fields = dict[str, Any]  # a row, or part of one, by column. The input decides which further columns there are.

_TEXT, _COUNT, _FIGURE = object, "Int64", "float64"

_FIRST_COLUMNS = {"tool": _TEXT, "table": _COUNT, "line": _COUNT, "heading": _TEXT, "side": _TEXT, "device": _TEXT}
_LAST_COLUMNS = {"note": _TEXT, "banner": _TEXT}
_MODEL_COLUMNS = {
    "model": _TEXT,
    "backend": _TEXT,
    "test": _TEXT,
    "prompt_tokens": _COUNT,
    "generated_tokens": _COUNT,
    "depth": _COUNT,
    "tokens_per_s": _FIGURE,
    "stddev_tokens_per_s": _FIGURE,
    "repeats": _COUNT,
    "size_gib": _FIGURE,
    "params_billions": _FIGURE,
}
_PHASE_COLUMNS = {
    "prompt_tokens": _COUNT,
    "generated_tokens": _COUNT,
    "kv_tokens": _COUNT,
    "prompt_s": _FIGURE,
    "prompt_tokens_per_s": _FIGURE,
    "generation_s": _FIGURE,
    "generation_tokens_per_s": _FIGURE,
}
_OPERATION_COLUMNS = {
    "op": _TEXT,
    "weights": _TEXT,
    "experts": _COUNT,
    "top_k": _COUNT,
    "tokens": _COUNT,
    "rows": _COUNT,
    "cols": _COUNT,
    "shared_input": "boolean",
    "time_us": _FIGURE,
    "runs": _COUNT,
    "flops_per_s": _FIGURE,
    "fusion": _TEXT,
    "name": _TEXT,
}
TOOL_COLUMNS: dict[str, dict[str, Any]] = {
    "llama-bench": _MODEL_COLUMNS,
    "llama-batched-bench": {"sequences": _COUNT, **_PHASE_COLUMNS, "total_s": _FIGURE, "tokens_per_s": _FIGURE},
    "llama-sweep-bench": _PHASE_COLUMNS,
    "test-backend-ops": {
        **_OPERATION_COLUMNS,
        "backend": _TEXT,
        "flops": _FIGURE,
        "memory_kib": _FIGURE,
        "gib_per_s": _FIGURE,
    },
    "vk-perf-logger": {**_OPERATION_COLUMNS, "total_us": _FIGURE, "table_total_us": _FIGURE},
}
SI_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def fixed_columns(tools: set[str]) -> dict[str, Any]:
    """The columns that rows of these tools always have, in order, with their types."""
    columns: dict[str, Any] = dict(_FIRST_COLUMNS)
    for tool, own_columns in TOOL_COLUMNS.items():
        if tool in tools:
            columns |= own_columns
    return columns | _LAST_COLUMNS


FIXED_COLUMNS = fixed_columns(set(TOOL_COLUMNS))
_DTYPES = FIXED_COLUMNS | {"build_commit": _TEXT, "tensor_split": _TEXT}  # these two can look like numbers


class Unrecognized(Exception):
    """Something that looks like results, but like none that can be read. It is passed over with a warning."""


def read_number(name: str, value: Any) -> float:
    """A measured figure. A spreadsheet's decimal comma or thousands separators pass where they have one meaning."""
    text = str(value)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{name} is {text!r}: a decimal comma or thousands? Write it without the comma")
    # Groups of three digits, and then a decimal mark that differs from their separator: 1,200.5 or 1.200,5.
    grouped = re.fullmatch(r"\d{1,3}(?P<separator>[,. '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+", text)
    if grouped:
        text = text.replace(grouped["separator"], "")
    if not re.fullmatch(r"\d{1,15}([.,]\d+)?(e[-+]?\d\d?)?", text, re.I):
        raise ValueError(f"{name} must be a number, zero or more and without thousands separators, not {value!r}")
    return float(text.replace(",", "."))


def read_count(name: str, value: Any) -> int:
    if not re.fullmatch(r"\d{1,15}(\.0)?", str(value)):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(float(value))


def to_frame(rows: list[Fields]) -> pd.DataFrame:
    """The fixed columns of the tools present, then the input's other columns, as numbers where they all are."""
    names = dict.fromkeys(fixed_columns({row["tool"] for row in rows}))
    for row in rows:
        names |= dict.fromkeys(row)
    columns = {}
    for name in names:
        columns[name] = pd.Series([row.get(name) for row in rows], dtype=_DTYPES.get(name, object))
        if name not in _DTYPES:
            with suppress(ValueError, TypeError):
                columns[name] = pd.to_numeric(columns[name])
    return pd.DataFrame(columns).infer_objects()
