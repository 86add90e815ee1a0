"""The MoE shapes in llama.cpp's benchmark output, measured here."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sweep import collect, open_bench
from vklab.gpu.device import DeviceChoice
from vklab.kernels.plan import Policy
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec
from vklab.results.row import Row, Status
from vklab.results.table import COLUMNS

_PastedRow = dict[Any, Any]  # a row of `read_bench`, with only the columns that are filled

# For each size in a row of results, the column of `read_bench` that gives it.
_SIZE_COLUMNS = {"experts": "experts", "top_k": "top_k", "d_model": "cols", "d_ff": "rows", "tokens": "tokens"}
# The pasted columns that are shown beside the results, with their types.
_SHOWN_COLUMNS = {
    "time_us": "float64",
    "flops_per_s": "float64",
    "device": "string",
    "side": "string",
    "fusion": "string",
    "line": "Int64",
}
_FIRST_COLUMNS = [
    *("weights", *_SIZE_COLUMNS),
    *("pasted_side", "pasted_time_us", "time_us", "status", "reason", "pasted_device", "device"),
]
# test-backend-ops gives the input's type as type_b or, for an operation exported from a model, as the second source's.
_INPUT_TYPE = re.compile(r"\btype_b=(\w+)|\bsources=\S*?,(\w+)\[")


class _PastedProduct(NamedTuple):
    """What a pasted row says of a mul_mat_id. What it does not say is None."""

    experts: int | None
    top_k: int | None
    d_model: int | None
    d_ff: int | None
    tokens: int | None
    weights: str | None
    shared_input: bool


def rerun(
    rows: pd.DataFrame | pd.Series,
    *,
    engine: str = "vklab",
    variant: str | None = None,
    cache: str = "cold",
    progress: bool = True,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Check and time each mul_mat_id of llama.cpp's benchmark output on this device.

    Args:
        rows: What `read_bench` returns, or one row of that. Rows of other operations are passed over.
        engine: "vklab" or "ggml".
        variant: For vklab, the variant to run. By default the plan chooses.
        cache: "cold" or "warm". test-backend-ops uses the same experts again and again, so "warm" is nearer to what it
            measures.
        progress: Show a progress bar.
        device: A `Device`, an index or part of a name. The default is the best GPU.

    Returns:
        Rows as from `sweep`, with `d_ff` for the pasted `rows` and `d_model` for `cols`. The columns `pasted_…` say
        what was pasted. A shape, format or type of input that cannot run stays, with its reason.
    """
    if isinstance(rows, pd.Series):
        rows = pd.DataFrame([rows.to_dict()])
    if not isinstance(rows, pd.DataFrame):
        raise TypeError(f"rows must be a DataFrame from vklab.read_bench, not {type(rows).__name__}")
    check_choice("engine", engine, ("vklab", "ggml"))
    if variant is not None and engine != "vklab":
        raise ValueError("variant is for the vklab engine only")
    template = Point(MoESpec(1, 1, 1, 1), op="mul_mat_id", engine=engine, policy=Policy.of(variant))

    pasted = _products_among(rows)
    with open_bench(device, [engine], cache) as bench:
        table = collect(_measure(bench, template, pasted), len(pasted), progress)

    shown = pd.DataFrame(pasted[: len(table)])  # an interrupt leaves fewer results
    shown = shown.reindex(columns=list(_SHOWN_COLUMNS)).astype(_SHOWN_COLUMNS).add_prefix("pasted_")
    order = dict.fromkeys([*_FIRST_COLUMNS, *COLUMNS, *table.columns, *shown.columns])
    return table.join(shown)[list(order)]


def _products_among(rows: pd.DataFrame) -> list[_PastedRow]:
    filled = [{name: value for name, value in row.items() if _is_filled(value)} for row in rows.to_dict("records")]
    products = [row for row in filled if row.get("op") == "mul_mat_id"]
    if not products:
        raise ValueError(
            "rows names no MoE shape. Those come from the MUL_MAT_ID lines of `test-backend-ops perf` and of "
            "GGML_VK_PERF_LOGGER=1; llama-bench times whole models"
        )
    _infer_shared_input(products)
    return products


def _is_filled(value: Any) -> bool:
    return isinstance(value, list) or pd.notna(value)


def _infer_shared_input(products: list[_PastedRow]) -> None:
    """Fill in `shared_input` for the perf logger, which does not say which product is down.

    Down has an input for each slot. It is the product that is fused with the routing weights, or whose table also has
    gate and up: the transposed shape with more runs or, if they are merged, with twice the rows.
    """

    def key(row: _PastedRow, rows: Any, cols: Any) -> tuple[Any, ...]:
        return row.get("table"), row.get("experts"), row.get("top_k"), row.get("tokens"), rows, cols

    runs: Counter[tuple[Any, ...]] = Counter()
    for row in products:
        runs[key(row, row.get("rows"), row.get("cols"))] += row.get("runs", 0)
    for row in products:
        rows = row.get("rows", 0)
        cols = row.get("cols", 0)
        follows_separate = runs[key(row, cols, rows)] > runs[key(row, rows, cols)]
        follows_merged = runs[key(row, 2 * cols, rows)] > 0
        is_weighted = str(row.get("fusion")).endswith("_mul")
        row.setdefault("shared_input", not (follows_separate or follows_merged or is_weighted))


def _measure(bench: Bench, template: Point, pasted: list[_PastedRow]) -> Iterator[Row]:
    """A product that is there several times, as in a before and an after, is measured once."""
    measured: dict[_PastedProduct, Row] = {}
    for row in pasted:
        product = _read_product(row)
        try:
            _check_input_type(row)
            point = _make_point(template, product)
        except ValueError as error:
            result = replace(bench.row_for(template), status=Status.UNSUPPORTED, reason=str(error))
        else:
            if product not in measured:
                measured[product] = bench.measure([point])[0]
            result = measured[product]
        yield result.with_columns(product._asdict() | {"model": "pasted"})


def _read_product(row: _PastedRow) -> _PastedProduct:
    sizes = {name: _whole_number(row, column) for name, column in _SIZE_COLUMNS.items()}
    return _PastedProduct(**sizes, weights=row.get("weights"), shared_input=bool(row["shared_input"]))


def _whole_number(row: _PastedRow, column: str) -> int | None:
    if column not in row:
        return None
    value = row[column]
    if isinstance(value, str) or value % 1:
        raise ValueError(f"the column {column!r} of rows must hold whole numbers, not {value!r}")
    return int(value)


def _check_input_type(row: _PastedRow) -> None:
    match = _INPUT_TYPE.search(row.get("name", ""))
    input_type = (match[1] or match[2]) if match else "f32"
    if input_type != "f32":
        raise ValueError(f"its input is {input_type}, and vklab times f32 inputs only")


def _make_point(template: Point, product: _PastedProduct) -> Point:
    fields = product._asdict()
    missing = [_SIZE_COLUMNS.get(name, name) for name, value in fields.items() if value is None]
    if missing:
        raise ValueError(f"the pasted row does not give {', '.join(missing)}")
    if product.weights not in GGML_FORMATS:
        raise ValueError(f"the gguf package knows no {product.weights} weights")
    shape = {name: fields[name] for name in ("experts", "top_k", "d_model", "d_ff", "weights")}
    spec = MoESpec(**shape, down_weights="f16")  # down does not run, and f16 allows any d_ff
    return replace(template, spec=spec, tokens=fields["tokens"], shared_input=product.shared_input)
