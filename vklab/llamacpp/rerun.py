"""The MoE shapes in llama.cpp's benchmark output, measured here."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sweep import collect, open_bench
from vklab.gpu.device import DeviceChoice
from vklab.kernels.plan import Policy
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec
from vklab.results.table import COLUMNS

_SIZES = {"experts": "experts", "top_k": "top_k", "d_model": "cols", "d_ff": "rows", "tokens": "tokens"}
_PASTED = {
    "time_us": "float64",
    "flops_per_s": "float64",
    "device": "string",
    "side": "string",
    "fusion": "string",
    "line": "Int64",
}
_FIRST = ["weights", *_SIZES, "pasted_side", "pasted_time_us", "time_us", "status", "reason", "pasted_device", "device"]


def rerun(
    rows: pd.DataFrame | pd.Series,
    *,
    engine: str = "vklab",
    variant: str | None = None,
    cache: str = "cold",
    progress: bool = True,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Check and time each mul_mat_id row of `read_bench` on this device. Other rows are passed over.

    Returns rows as `sweep` does, with `d_ff` for the pasted `rows` and `d_model` for `cols`. The columns `pasted_*` say
    what was pasted. A shape or format that cannot run stays, with its reason. `engine` is "vklab" or "ggml".

    test-backend-ops uses the same experts again and again, so `cache="warm"` is nearer to what it measures.
    """
    rows = pd.DataFrame([rows.to_dict()]) if isinstance(rows, pd.Series) else rows
    if not isinstance(rows, pd.DataFrame):
        raise TypeError(f"rows must be a DataFrame from vklab.read_bench, not {type(rows).__name__}")
    check_choice("engine", engine, ("vklab", "ggml"))
    if variant is not None and engine != "vklab":
        raise ValueError("variant is for the vklab engine only")
    template = Point(MoESpec(1, 1, 1, 1), op="mul_mat_id", engine=engine, policy=Policy.of(variant))
    pasted = [{name: value for name, value in row.items() if pd.notna(value)} for row in rows.to_dict("records")]
    if not (products := [row for row in pasted if row.get("op") == "mul_mat_id"]):
        raise ValueError(
            "rows names no MoE shape. Those come from the MUL_MAT_ID lines of `test-backend-ops perf` and of "
            "GGML_VK_PERF_LOGGER=1; llama-bench times whole models"
        )
    _infer_shared_input(products)
    with open_bench(device, [engine], cache) as bench:
        table = collect(_measure(bench, template, products), len(products), progress)
    beside = pd.DataFrame(products[: len(table)]).reindex(columns=list(_PASTED)).astype(_PASTED).add_prefix("pasted_")
    return table.join(beside)[list(dict.fromkeys([*_FIRST, *COLUMNS, *table.columns, *beside.columns]))]


def _measure(bench: Bench, template: Point, products: list[dict[Any, Any]]) -> Iterator[dict[str, Any]]:
    """A shape that is there several times, as in a before and an after, is measured once."""
    measured: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in products:
        shape = {name: _whole(source, row[source]) if source in row else None for name, source in _SIZES.items()}
        shape |= {"weights": row.get("weights"), "shared_input": bool(row["shared_input"])}
        if (key := tuple(shape.values())) not in measured:
            try:
                point = _make_point(template, shape)
            except ValueError as error:
                measured[key] = bench.blank_row(template) | shape | {"status": "unsupported", "reason": str(error)}
            else:
                measured[key] = bench.measure([point])[0].row | shape
        yield measured[key] | {"model": "pasted"}


def _whole(name: str, value: Any) -> int:
    if isinstance(value, str) or value % 1:
        raise ValueError(f"the column {name!r} of rows must hold whole numbers, not {value!r}")
    return int(value)


def _infer_shared_input(products: list[dict[Any, Any]]) -> None:
    """The perf logger does not say which product is down, the one with an input for each slot.

    Down is fused with the routing weights, or its block also has gate and up: the transposed shape with more runs, or
    with twice the rows if they are merged.
    """

    def key(row: Mapping[str, Any], rows: Any, cols: Any) -> tuple[Any, ...]:
        return *map(row.get, ("table", "experts", "top_k", "tokens")), rows, cols

    runs: Counter[tuple[Any, ...]] = Counter()
    for row in products:
        runs[key(row, row.get("rows"), row.get("cols"))] += row.get("runs", 0)
    for row in products:
        rows, cols = row.get("rows", 0), row.get("cols", 0)
        follows_gate = runs[key(row, cols, rows)] > runs[key(row, rows, cols)] or runs[key(row, 2 * cols, rows)]
        row.setdefault("shared_input", not (follows_gate or str(row.get("fusion")).endswith("_mul")))


def _make_point(template: Point, shape: Mapping[str, Any]) -> Point:
    if missing := [_SIZES.get(name, name) for name, value in shape.items() if value is None]:
        raise ValueError(f"the pasted row does not give {', '.join(missing)}")
    if shape["weights"] not in GGML_FORMATS:
        raise ValueError(f"the gguf package knows no {shape['weights']} weights")
    fields = {name: shape[name] for name in ("experts", "top_k", "d_model", "d_ff", "weights")}
    spec = MoESpec(**fields, down_weights="f16")  # no down: any number of rows will do
    return replace(template, spec=spec, tokens=shape["tokens"], shared_input=shape["shared_input"])
