"""Mat-mat kernels: an expert's tokens are gathered into tiles, and a tile reads the weights once for all of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob, RouterJob, Scratch
from vklab.kernels.lanes import choose_lanes, reconvergence
from vklab.kernels.layout import ceil_div
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Pace, Product, Tunables, next_power_of_two, require, require_loops
from vklab.kernels.variant import Kernel, ProductVariant
from vklab.moe.formats import FORMATS

_SLOTS_PER_TURN = {"serial": 1, "ballot": 2, "counted": 2, "sorted": 16}  # at least, while a gather scans the ids
_SLOTS_PER_SORTER = 2048
_ROUTED_SLOTS = 256  # the most for which the sort does the top-k itself
_ROUTED_COMPARISONS = 1 << 15  # beyond these, one compute unit takes longer over the top-k than a dispatch costs
# On a CPU tiles win even for one token, but compile slowly. Use them from 4 tokens per expert, or 2²² multiply-adds.
_SHARING_ON_CPU, _WORK_ON_CPU = 4, 1 << 22


def tile_tokens_for(product: Product, least: int, most: int) -> int:
    """A tile that holds the tokens of nearly every expert under uniform routing: their mean and two deviations."""
    mean = product.slots / product.experts
    busy = mean + 2 * math.sqrt(mean * max(0, 1 - product.top_k / product.experts))
    return min(max(next_power_of_two(min(busy, product.tokens * product.repeats)), least), most)


class OnTiles(ProductVariant):
    """The gathers, and the cost of a kernel on tiles. `overhead_us` is what its further dispatches take."""

    pace: Pace
    overhead_us: float

    def configure(self, product: Product, tunables: Tunables | None = None) -> Kernel:
        if self.gather in ("ballot", "counted"):
            require(product.capabilities.subgroup_ballot, "the device has no subgroup ballots")
        if not product.lanes.asked:
            product = replace(product, lanes=choose_lanes(product.capabilities, on_tiles=True))
        scanned = product.slots // _SLOTS_PER_TURN[self.gather]
        require_loops(product.capabilities, scanned + 64 * product.steps, self.name)
        return super().configure(product, tunables)

    def objection(self, product: Product) -> str:
        if not product.capabilities.on_cpu:
            return "one token has nothing to share a tile with" * (product.tokens == 1)
        if product.sharing < _SHARING_ON_CPU and product.multiply_adds < _WORK_ON_CPU:
            return "a CPU takes a second or more to compile it, which so little work does not repay"
        return ""

    def cost_us(self, products: Sequence[Product]) -> float:
        if products[0].capabilities.on_cpu:
            return 0  # there it beats a mat-vec at every batch
        return self.overhead_us + sum(self.pace.time_us(product, product.active_experts) for product in products)

    def benefit(self, product: Product) -> str:
        if product.capabilities.on_cpu and product.sharing < _SHARING_ON_CPU:
            return "a CPU is faster on tiles even so"
        return "a tile reads its weights once for all"

    def routing_stage(self, product: Product) -> str:
        limits = product.capabilities
        one_workgroup = next_power_of_two(product.tokens) * product.lanes.size <= product.largest_workgroup
        little = product.slots <= _ROUTED_SLOTS and product.slots * product.experts <= _ROUTED_COMPARISONS
        return "gather" if self.gather == "sorted" and not limits.on_cpu and one_workgroup and little else "top_k"

    def tiles(self, kernel: Kernel) -> int:
        """The most tiles that any routing can need. Without a sort, every expert gets as many as all tokens fill."""
        product, tile_tokens = kernel.product, kernel.tunables["tile_tokens"]
        unsorted, active = product.experts * product.tiles_per_expert(tile_tokens), min(product.experts, product.slots)
        return min(active + (product.slots - active) // tile_tokens, unsorted) if self.gather == "sorted" else unsorted

    def gather_steps(
        self, kernel: Kernel, ids: Any, scratch: Scratch, peaks: Any = None, routing: RouterJob | None = None
    ) -> tuple[list[Dispatch], dict[str, Any]]:
        product = kernel.product
        lanes, limits = product.lanes, product.capabilities
        values = {"Ids": ids, "tokens": product.tokens, "top_k": product.top_k}
        if self.gather == "counted":
            counts = {"Counts": scratch.words("expert counts", product.experts)}
            values |= counts | {"WORKGROUP": lanes.workgroup(128)}
            return [Dispatch("gather", Shader("gather/count.comp"), product.experts, values, lanes.hardware)], counts
        if self.gather != "sorted":
            return [], {}
        tile_tokens, tiles = kernel.tunables["tile_tokens"], self.tiles(kernel)
        lists = {
            "Tiles": scratch.words(f"tiles of {tile_tokens}", 2 * tiles),
            "SortedPairs": scratch.words(f"slots in tiles of {tile_tokens}", tiles * tile_tokens),
        }
        sorters = 1 if limits.on_cpu else min(ceil_div(product.slots, _SLOTS_PER_SORTER), 32)
        workgroup = 32 if limits.on_cpu else min(256 if product.slots <= 1024 else 1024, product.largest_workgroup)
        values |= lists | {"WORKGROUP": lanes.workgroup(workgroup), "TILE_TOKENS": tile_tokens, "tile_limit": tiles}
        values |= {"experts": product.experts, "PADDED_EXPERTS": next_power_of_two(product.experts)}
        values |= {"slice_pairs": ceil_div(product.slots, sorters), "OutputPeaks": peaks}
        values["CLEAR_PEAKS"] = self.stores_halves and product.activates
        if routing:
            values |= routing.top_k_glsl()
            values |= lanes.constants(max(workgroup, next_power_of_two(product.tokens) * lanes.size))
        defines = ("ROUTED_PAIRS", _ROUTED_SLOTS if routing else 0), *reconvergence(limits).items()
        shader = Shader("gather/sort.comp", (lanes.define, *defines))
        return [Dispatch("gather", shader, sorters, values, lanes.hardware)], lists


class Tiled(OnTiles):
    main_file = "matmul/tiled.comp"
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32, 64), "k_split": (1, 2, 4)}
    pace, overhead_us = Pace(20e3, 15e3, 120e3), 20.0
    TECHNIQUES = {
        "serial": "Every invocation scans the id table for its expert's rows.",
        "ballot": "Each invocation tests one id, and ballots place the matches.",
        "counted": "As with ballots, but a pre-pass lets empty workgroups leave at once.",
        "sorted": "A pre-pass builds every expert's row list once.",
    }

    def __init__(self, gather: str) -> None:
        self.name, self.technique = f"tiled_{gather}", f"Tiles in f32. {self.TECHNIQUES[gather]}"
        self.gather, self.is_contender = gather, gather == "sorted"

    def defaults(self, product: Product) -> Tunables:
        """A CPU is fastest when all lanes read the same input, and takes seconds to compile a wide tile."""
        if product.capabilities.on_cpu:
            widest = 16 if product.multiply_adds >= 5e7 else 8
            return {"workgroup": 32, "tile_tokens": tile_tokens_for(product, 2, widest), "k_split": 1}
        k_split = min(4, product.lanes.hardware // 2)
        # A token's sums take four registers, and eight in a long row. Intel spills what GCN pays for in occupancy.
        widest = 16
        if product.registers <= 128:
            crowded = product.steps * 4 // k_split > 64 or FORMATS[product.format].code_bits > 8
            widest = (product.registers // 16 if product.capabilities.vendor == "intel" else 16) >> crowded
        return {"workgroup": 128, "tile_tokens": tile_tokens_for(product, 4, max(widest, 4)), "k_split": k_split}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        constants = product.lanes.constants(tunables["workgroup"])
        workgroup, tile_tokens, k_split = constants["WORKGROUP"], tunables["tile_tokens"], tunables["k_split"]
        product.require_room(workgroup, 516 * tile_tokens + workgroup)
        require(tile_tokens <= workgroup, f"a tile of {tile_tokens} tokens needs as many invocations, not {workgroup}")
        require(2 * k_split <= product.lanes.hardware, f"k_split={k_split} needs subgroups of {2 * k_split} or more")
        require(k_split <= tile_tokens, f"k_split={k_split} needs a tile of {k_split} tokens or more")
        constants |= {"TILE_TOKENS": tile_tokens, "RUN_TOKENS": min(tile_tokens // 2, 8), "K_SPLIT": k_split}
        constants["LATE_LOADS"] = product.registers <= 128
        return Launch(ceil_div(product.strips, workgroup // k_split // 4 // product.matrices), constants)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        shader = Shader(self.main_file, plugs=(("gather.glsl", f"gather/{self.gather}.glsl"),))
        return [product_step(shader, kernel.launch.grid * self.tiles(kernel), kernel, job, job.gathered)]
