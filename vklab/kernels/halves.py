"""Sorted tiles with f16 operands: what they all share, and the one that needs no matrix units."""

from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import Activations, ProductJob, Scratch
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Pace, Product, Tunables, next_power_of_two, require
from vklab.kernels.tiled import OnTiles, tile_tokens_for
from vklab.kernels.variant import Kernel
from vklab.moe.formats import FORMATS


class OnHalfTiles(OnTiles):
    """The Python side of shaders/matmul/half_tile.glsl."""

    operands, gather, stores_halves, is_contender = "f16", "sorted", True, True
    plugs: tuple[tuple[str, str], ...] = ()

    def operand(
        self, name: str, product: Product, floats: Any, scratch: Scratch, split: bool = False
    ) -> tuple[list[Dispatch], Activations]:
        """With `split`, the rows are followed by as many that hold what f16 has rounded away."""
        limits, quads, rows = product.capabilities, padded(product.cols) // 4, product.input_rows
        halves = scratch.words(f"{name} in f16", (1 + split) * rows * quads * 2)
        peaks = scratch.words(f"{name} peaks", (1 + split) * rows)
        workgroup = next_power_of_two(quads / 8 if limits.on_cpu else max(quads / 4, 64))
        values = {"WORKGROUP": product.lanes.workgroup(min(workgroup, product.largest_workgroup)), "QUADS": quads}
        values |= {"SPLIT": split, "rows": rows, "Input": floats, "Output": halves, "OutputPeaks": peaks}
        values["PACK_TRUNCATES"] = limits.truncates_halves
        step = Dispatch("to_f16", Shader("matmul/to_halves.comp"), rows, values, product.lanes.hardware)
        return [step], Activations(halves, peaks=peaks)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        values = {
            "Tiles": None,
            "SortedPairs": None,
            **job.gathered,
            "DENSE": not job.gathered,
            "FUSED_HALVES": not kernel.product.capabilities.on_cpu,
            "PACK_TRUNCATES": kernel.product.capabilities.truncates_halves,
            "INPUT_IN_BLOCKS": job.input.in_blocks,
            "InputUnits": job.input.units,
            "InputPeaks": job.input.peaks,
            "HALF_OUTPUT": job.output.in_blocks,
            "OUTPUT_PEAKS": kernel.product.activates,
            "OutputUnits": job.output.units,
            "OutputPeaks": job.output.peaks,
        }
        shader = Shader(self.main_file, plugs=self.plugs)
        return [product_step(shader, kernel.launch.grid * self.tiles(kernel), kernel, job, values)]


def half_tile(
    product: Product,
    workgroup: int,
    tunables: Tunables,
    strips: int,
    staging_vectors: int,
    least_round: int,
    room: int = 1400,
) -> dict[str, int]:
    """The constants of half_tile.glsl. A round of results fills the staging area or, if larger, `room` vectors."""
    slices, tile_tokens = strips * product.matrices, tunables["tile_tokens"]
    require(slices <= workgroup, f"{slices} strips need as many invocations")
    stride = tunables.get("k_split", 1) * slices * 5 | 1
    fitting = max(staging_vectors, room) // stride // least_round * least_round
    round_tokens = min(max(fitting, least_round), tile_tokens)
    vectors = max(staging_vectors, round_tokens * stride)
    product.require_room(workgroup, 16 * vectors + 12 * tile_tokens + 4 * slices + 16)
    return {"WORKGROUP": workgroup, "TILE_TOKENS": tile_tokens, "ROUND_TOKENS": round_tokens}


class TiledF16(OnHalfTiles):
    name, main_file = "tiled_f16", "matmul/tiled_f16.comp"
    technique = "Sorted tiles on packed f16 multiply-adds, with sums in f32."
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32)}
    pace, overhead_us = Pace(20e3, 20e3, 160e3), 21.0

    def objection(self, product: Product) -> str:
        if product.capabilities.vendor not in ("amd", "nvidia"):
            return "packed f16 is known to save instructions only on AMD's and NVIDIA's GPUs"
        return super().objection(product)

    def defaults(self, product: Product) -> Tunables:
        if product.capabilities.on_cpu:
            return {"workgroup": 32, "tile_tokens": tile_tokens_for(product, 2, 8)}
        return {"workgroup": 128, "tile_tokens": tile_tokens_for(product, 4, 16 if product.registers > 128 else 8)}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        require(product.capabilities.half_arithmetic, "the device has no f16 arithmetic")
        require(product.lanes.mode == "native", "it runs only at the device's own subgroup sizes")
        workgroup, tile_tokens = product.lanes.workgroup(tunables["workgroup"]), tunables["tile_tokens"]
        require(4 * tile_tokens <= workgroup, f"a tile of {tile_tokens} tokens needs {4 * tile_tokens} invocations")
        strips = workgroup // 16 // product.matrices
        constants: dict[str, Any] = {"RUN_TOKENS": min(tile_tokens // 2, 8)}
        constants |= half_tile(product, workgroup, tunables, strips, 16 * tile_tokens, min(tile_tokens, 8), room=0)
        # Inputs arrive below 2¹⁵, and a product must stay below 2¹². f16 weights have no peak, and multiply in f32.
        peak = FORMATS[product.format].half_peak or 2**-3
        constants |= {"WEIGHT_FACTOR": min(1, 16 / peak), "INPUT_FACTOR": min(1, 2**-3 / min(peak, 16))}
        return Launch(ceil_div(product.strips, strips), constants)
