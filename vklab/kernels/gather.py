"""Tiles of tokens: how wide they are, how many there are, and the pre-pass in which they find their tokens.

A tile holds tokens of one expert, and reads that expert's weights once for all of them. It finds them by a *gather*:

    serial, ballot   each workgroup scans the ids itself
    counted          the same, after a pre-pass that counts each expert's tokens, so that empty tiles leave at once
    sorted           a pre-pass sorts the slots into tiles
"""

import math
from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import RouterJob, Scratch
from vklab.kernels.lanes import reconvergence
from vklab.kernels.layout import STEP, ceil_div
from vklab.kernels.product import Product, next_power_of_two, require, require_loops
from vklab.kernels.variant import Kernel, ProductVariant

_SLOTS_PER_TURN = {"serial": 1, "ballot": 2, "counted": 2, "sorted": 16}  # at least, in the loop that scans the ids
_SLOTS_PER_SORTER = 256
_MOST_SORTERS = 32  # each one counts all the ids, so more would not be faster
_ROUTED_SLOTS = _SLOTS_PER_SORTER  # the most for which the sort does the top-k itself, which needs a lone sorter
_ROUTED_COMPARISONS = 1 << 15  # beyond these, one compute unit takes longer over the top-k than a dispatch costs

# On a CPU tiles win even for one token, but compile slowly. They are used from either of these.
TOKENS_PER_EXPERT_ON_CPU = 4
_MULTIPLY_ADDS_ON_CPU = 1 << 22


def require_gather(variant: ProductVariant, product: Product) -> None:
    if variant.gather in ("ballot", "counted"):
        require(product.capabilities.subgroup_ballot, "the device has no subgroup ballots")
    scan_turns = product.slots // _SLOTS_PER_TURN[variant.gather]
    require_loops(product.capabilities, scan_turns + STEP * product.steps, variant.name)


def objection_to_tiles(product: Product) -> str:
    if product.capabilities.on_cpu:
        has_few_tokens = product.tokens_per_active_expert < TOKENS_PER_EXPERT_ON_CPU
        if has_few_tokens and product.multiply_adds < _MULTIPLY_ADDS_ON_CPU:
            return "a CPU takes a second or more to compile it, which so little work does not repay"
    elif product.tokens == 1:
        return "one token has nothing to share a tile with"
    return ""


def tile_tokens_for(product: Product, narrowest: int, widest: int) -> int:
    """A tile that holds the tokens of nearly every expert under uniform routing: their mean and two deviations."""
    mean = product.tokens_per_expert
    deviation = math.sqrt(mean * max(0, 1 - product.top_k / product.experts))
    busy_tokens = min(mean + 2 * deviation, product.tokens * product.repeats)
    return min(max(next_power_of_two(busy_tokens), narrowest), widest)


def tile_count(product: Product, tile_tokens: int, gather: str = "sorted") -> int:
    """The most tiles that any routing can need."""
    unsorted = product.experts * product.tiles_per_expert(tile_tokens)  # any expert may get every token
    if gather != "sorted":
        return unsorted
    # At worst, one slot opens a tile for each expert, and the other slots fill further tiles.
    active = min(product.experts, product.slots)
    return min(active + (product.slots - active) // tile_tokens, unsorted)


def sort_can_route(product: Product) -> bool:
    """Whether the batch is small enough for the sort's one workgroup to do the top-k first, a subgroup a token."""
    return (
        not product.capabilities.on_cpu
        and next_power_of_two(product.tokens) * product.lanes.size <= product.largest_workgroup
        and product.slots <= _ROUTED_SLOTS
        and product.slots * product.experts <= _ROUTED_COMPARISONS
    )


def gather_steps(
    kernel: Kernel, ids: Any, scratch: Scratch, peaks: Any = None, routing: RouterJob | None = None
) -> tuple[list[Dispatch], dict[str, Any]]:
    """The pre-pass that the kernel needs, if any, and the buffers that it fills, by their names in the GLSL.

    A sort also clears the `peaks` of the kernel's f16 results, and does the top-k of `routing`.
    """
    if kernel.variant.gather == "counted":
        return _count_steps(kernel.product, ids, scratch)
    if kernel.variant.gather == "sorted":
        return _sort_steps(kernel, ids, scratch, peaks, routing)
    return [], {}


def _count_steps(product: Product, ids: Any, scratch: Scratch) -> tuple[list[Dispatch], dict[str, Any]]:
    buffers = {"Counts": scratch.words("expert counts", product.experts)}
    values = {
        "WORKGROUP": product.lanes.workgroup(128),
        "tokens": product.tokens,
        "top_k": product.top_k,
        "Ids": ids,
        **buffers,
    }
    return [Dispatch("gather", Shader("gather/count.comp"), product.experts, values, product.lanes.hardware)], buffers


def _sort_steps(
    kernel: Kernel, ids: Any, scratch: Scratch, peaks: Any, routing: RouterJob | None
) -> tuple[list[Dispatch], dict[str, Any]]:
    product = kernel.product
    lanes = product.lanes
    tile_tokens = kernel.tunables["tile_tokens"]
    tiles = tile_count(product, tile_tokens)
    buffers = {
        "Tiles": scratch.words(f"tiles of {tile_tokens}", 2 * tiles),
        "SortedSlots": scratch.words(f"slots in tiles of {tile_tokens}", tiles * tile_tokens),
    }
    if product.capabilities.on_cpu:
        sorters = 1
        workgroup = 32
    else:
        sorters = min(ceil_div(product.slots, _SLOTS_PER_SORTER), _MOST_SORTERS)
        workgroup = min(256 if product.slots <= 1024 else 1024, product.largest_workgroup)
    values = {
        "WORKGROUP": lanes.workgroup(workgroup),
        "TILE_TOKENS": tile_tokens,
        "PADDED_EXPERTS": next_power_of_two(product.experts),
        "CLEAR_PEAKS": kernel.variant.stores_halves and product.activates,
        "tokens": product.tokens,
        "experts": product.experts,
        "top_k": product.top_k,
        "tile_limit": tiles,
        "slots_per_sorter": ceil_div(product.slots, sorters),
        "Ids": ids,
        "OutputPeaks": peaks,
        **buffers,
    }
    if routing:
        values |= routing.top_k_glsl()
        values |= lanes.constants(max(workgroup, next_power_of_two(product.tokens) * lanes.size))
    routed_slots = _ROUTED_SLOTS if routing else 0
    defines = (lanes.define, ("ROUTED_SLOTS", routed_slots), *reconvergence(product.capabilities).items())
    shader = Shader("gather/sort.comp", defines)
    needs_descriptors = bool(routing and routing.needs_descriptors)
    return [Dispatch("gather", shader, sorters, values, lanes.hardware, needs_descriptors=needs_descriptors)], buffers
