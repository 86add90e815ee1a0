"""The dispatches of one mul_mat_id: gathering, conversion to f16, and the kernel itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vklab.gpu.compiler import Shader
from vklab.gpu.program import Dispatch
from vklab.kernels.defaults import next_power_of_two
from vklab.kernels.drafts import with_draft
from vklab.kernels.launches import Product
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.plan import ROUTED_PAIRS
from vklab.kernels.scratch import Scratch
from vklab.kernels.variants import Kernel
from vklab.moe.formats import FORMATS

_OPTIONAL_BLOCKS = (
    "Ids",
    "Shares",
    "FirstBias",
    "SecondBias",
    "Tiles",
    "SortedPairs",
    "InputUnits",
    "OutputUnits",
    "OutputPeaks",
)
_PAIRS_PER_SORTER = 2048


def _tiles(kernel: Kernel) -> int:
    product, tile_tokens = kernel.product, kernel.tunables["tile_tokens"]
    if kernel.variant.gather == "sorted":
        return product.sorted_tiles(tile_tokens)
    return product.experts * product.tiles_per_expert(tile_tokens)


def gather_steps(
    kernel: Kernel, ids: Any, scratch: Scratch, peaks: bool = False, routing: Mapping[str, Any] | None = None
) -> tuple[list[Dispatch], dict[str, Any]]:
    """The pre-pass that the kernel needs, if any, and the buffers that it fills.

    With `peaks`, a sort also clears the scratch buffer "hidden peaks". Given the `routing` values, it first does
    the top-k.
    """
    product, gather = kernel.product, kernel.variant.gather
    lanes, limits = product.lanes, product.capabilities
    values = {
        **(routing or {}),
        "Ids": ids,
        "tokens": product.tokens,
        "experts": product.experts,
        "top_k": product.top_k,
    }
    if gather == "counted":
        counts = {"Counts": scratch.words("expert counts", product.experts)}
        values |= counts | lanes.constants(128)
        return [Dispatch("gather", Shader("gather/count.comp"), product.experts, values, lanes.hardware)], counts
    if gather != "sorted":
        return [], {}
    tile_tokens, tiles = kernel.tunables["tile_tokens"], _tiles(kernel)
    lists = {
        "Tiles": scratch.words(f"tiles of {tile_tokens}", 2 * tiles),
        "SortedPairs": scratch.words(f"pairs in tiles of {tile_tokens}", tiles * tile_tokens),
    }
    on_cpu = limits.kind == "cpu"
    sorters = 1 if on_cpu else min(ceil_div(product.pairs, _PAIRS_PER_SORTER), 32)
    workgroup = 32 if on_cpu else min(256 if product.pairs <= 1024 else 1024, limits.max_invocations)
    if routing:
        workgroup = max(workgroup, next_power_of_two(product.tokens) * lanes.size)
    values |= lists | lanes.constants(workgroup)
    values |= {"PADDED_EXPERTS": next_power_of_two(product.experts), "TILE_TOKENS": tile_tokens, "tile_limit": tiles}
    values |= {"slice_pairs": ceil_div(product.pairs, sorters), "CLEAR_PEAKS": peaks}
    values["OutputPeaks"] = scratch.words("hidden peaks", product.pairs) if peaks else None
    shader = Shader("gather/sort.comp", (lanes.define, ("ROUTED_PAIRS", ROUTED_PAIRS if routing else 0)))
    return [Dispatch("gather", shader, sorters, values, lanes.hardware)], lists


def halves_step(
    name: str, product: Product, source: Any, rows: int, scratch: Scratch, split: bool = False
) -> tuple[Dispatch, dict[str, Any]]:
    """Convert the product's f32 input. Also returns the values under which an f16 kernel takes the result."""
    quads, parts = padded(product.cols) // 4, 2 if split else 1
    halves = scratch.words(f"{name} in f16", parts * rows * quads * 2)
    peaks = scratch.words(f"{name} peaks", parts * rows)
    workgroup = quads / 8 if product.capabilities.kind == "cpu" else max(quads / 4, 64)
    values = product.lanes.constants(min(next_power_of_two(workgroup), product.capabilities.max_invocations))
    values |= {"QUADS": quads, "SPLIT": split, "rows": rows, "Input": source, "Output": halves, "OutputPeaks": peaks}
    step = Dispatch("to_f16", Shader("matmul/to_halves.comp"), rows, values, product.lanes.hardware)
    return step, {"Input": halves, "InputPeaks": peaks}


def product_step(
    stage: str, kernel: Kernel, matrices: list[Any], values: Mapping[str, Any], route: bool = False
) -> Dispatch:
    """`values` has Input, Output, pairs_per_input, what the gather filled, and any options of include/experts.glsl."""
    variant, product, format = kernel.variant, kernel.product, FORMATS[kernel.product.format]
    shader = variant.sum_shader if product.sums_slots and variant.sum_shader else variant.shader
    defines = {
        **format.defines,
        "KEEPS_SUBNORMAL_HALVES": product.capabilities.subnormal_halves,
        "ROUTE": route,
    }
    shader = replace(
        shader,
        defines=(*shader.defines, *defines.items(), product.lanes.define),
        plugs=(*shader.plugs, ("format.glsl", f"formats/{product.format}.glsl")),
    )
    shape = {
        "STEPS": product.steps,
        "ROWS": padded(product.rows),
        "MATRICES": product.matrices,
        "FUSED_HALVES": product.capabilities.kind != "cpu",
        "tokens": product.tokens,
        "experts": product.experts,
        "top_k": product.top_k,
        "tiles_per_expert": product.tiles_per_expert(kernel.tunables.get("tile_tokens", 1)),
        "first_matrices": matrices[0],
        "second_matrices": matrices[-1],
    }
    workgroups = kernel.launch.workgroups * (_tiles(kernel) if variant.gather else 1)
    values = {**dict.fromkeys(_OPTIONAL_BLOCKS), **values, **shape, **kernel.launch.constants}
    return Dispatch(stage, shader, workgroups, values, product.lanes.hardware)


def mul_mat_id_steps(kernel: Kernel, matrices: Any, x: Any, x_rows: int, ids: Any, scratch: Scratch) -> list[Dispatch]:
    """A whole mul_mat_id, from f32 to the f32 buffer "output"."""
    product = kernel.product
    steps, values = gather_steps(kernel, ids, scratch)
    values |= {"Ids": ids, "Input": x, "pairs_per_input": product.pairs // x_rows}
    values["Output"] = scratch.words("output", product.pairs * padded(product.rows))
    if kernel.variant.operands == "f16":
        conversion, halves = halves_step("input", product, x, x_rows, scratch)
        steps.append(conversion)
        values |= halves
    return with_draft(kernel.variant.name, [*steps, product_step("mul_mat_id", kernel, [matrices], values)])
