"""The columns that each tool's rows always have, and how text becomes their numbers."""

import re
from contextlib import suppress
from typing import Any

import pandas as pd

Row = dict[str, Any]

COMMON = "tool table line heading side device"
PHASES = "prompt_tokens generated_tokens kv_tokens prompt_s prompt_tokens_per_s generation_s generation_tokens_per_s"
OPERATION = "op weights experts top_k tokens rows cols shared_input time_us runs flops_per_s fusion name"
COLUMNS = {
    "llama-bench": "model backend test prompt_tokens generated_tokens depth tokens_per_s stddev_tokens_per_s repeats "
    "size_gib params_billions",
    "llama-batched-bench": f"sequences {PHASES} total_s tokens_per_s",
    "llama-sweep-bench": PHASES,
    "test-backend-ops": f"{OPERATION} backend flops memory_kib gib_per_s",
    "vk-perf-logger": f"{OPERATION} total_us table_total_us",
}
LAST = "note banner"

_TOKENS = "prompt_tokens generated_tokens kv_tokens tokens"
_COUNTS = f"{_TOKENS} table line depth repeats sequences experts top_k rows cols runs"
_TEXTS = f"tool heading side device model backend test op weights fusion name {LAST} build_commit tensor_split"
FIXED = " ".join([COMMON, *COLUMNS.values(), LAST]).split()
DTYPES: dict[str, Any] = dict.fromkeys(FIXED, "float64") | dict.fromkeys(_COUNTS.split(), "Int64")
DTYPES |= dict.fromkeys(_TEXTS.split(), object) | {"shared_input": "boolean"}
PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


class Unrecognized(Exception):
    """Something that looks like results, but like none that can be read. It is passed over with a warning."""


def number(name: str, value: Any) -> float:
    """A measured figure. A spreadsheet's decimal comma or thousands separators pass where they have one meaning."""
    text = str(value)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{name} is {text!r}: a decimal comma or thousands? Write it without the comma")
    if grouped := re.fullmatch(r"\d{1,3}([,. '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+", text):
        text = text.replace(grouped[1], "")
    if not re.fullmatch(r"\d{1,15}([.,]\d+)?(e[-+]?\d\d?)?", text, re.I):
        raise ValueError(f"{name} must be a number, zero or more and without thousands separators, not {value!r}")
    return float(text.replace(",", "."))


def count(name: str, value: Any) -> int:
    if not re.fullmatch(r"\d{1,15}(\.0)?", str(value)):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(float(value))


def to_frame(rows: list[Row]) -> pd.DataFrame:
    """The fixed columns of the tools present, then the input's other columns, as numbers where they all are."""
    tools = {row["tool"] for row in rows}
    fixed = " ".join([COMMON, *(names for tool, names in COLUMNS.items() if tool in tools), LAST]).split()
    columns = {}
    for name in dict.fromkeys([*fixed, *(name for row in rows for name in row)]):
        columns[name] = pd.Series([row.get(name) for row in rows], dtype=DTYPES.get(name, object))
        if name not in DTYPES:
            with suppress(ValueError, TypeError):
                columns[name] = pd.to_numeric(columns[name])
    return pd.DataFrame(columns).infer_objects()
