"""Tiles of tokens on plain arithmetic, in f32 and in packed f16. gather.py says how a tile finds its tokens."""

from dataclasses import dataclass

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.gather import objection_to_tiles, require_gather, tile_count, tile_tokens_for
from vklab.kernels.jobs import ProductJob, Scratch
from vklab.kernels.layout import ceil_div
from vklab.kernels.operands import half_step, require_subnormal_halves, round_tokens
from vklab.kernels.product import Launch, Pace, Product, require
from vklab.kernels.variant import Kernel, ProductVariant
from vklab.moe.formats import FORMATS

GATHERS = {
    "serial": "Every invocation scans the id table for its expert's rows.",
    "ballot": "Each invocation tests one id, and ballots place the matches.",
    "counted": "As with ballots, but a pre-pass lets empty workgroups leave at once.",
    "sorted": "A pre-pass builds every expert's row list once.",
}


@dataclass(frozen=True, kw_only=True)
class FloatTile:
    workgroup: int
    tile_tokens: int
    k_split: int  # the invocations that share a row, each taking some of its columns


class Tiled(ProductVariant):
    """There is one for each gather. They differ only in the file that is plugged in as gather.glsl."""

    main_file = "matmul/tiled.comp"
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32, 64), "k_split": (1, 2, 4)}

    def __init__(self, gather: str) -> None:
        self.name = f"tiled_{gather}"
        self.technique = f"Tiles in f32. {GATHERS[gather]}"
        self.gather = gather
        if gather == "sorted":  # the others are slower, and are here to be studied
            self.pace = Pace(
                bytes_per_us=20e3, dequantized_weights_per_us=15e3, multiply_adds_per_us=120e3, overhead_us=20
            )

    def require(self, product: Product) -> None:
        require_gather(self, product)

    def objection(self, product: Product) -> str:
        return objection_to_tiles(product)

    def defaults(self, product: Product) -> FloatTile:
        if product.capabilities.on_cpu:
            # A CPU is fastest when all lanes read the same input, and takes seconds to compile a wide tile.
            widest = 16 if product.multiply_adds >= 5e7 else 8
            return FloatTile(workgroup=32, tile_tokens=tile_tokens_for(product, 2, widest), k_split=1)
        k_split = min(4, product.lanes.hardware // 2)
        widest = 16
        if product.capabilities.vendor == "intel":
            # Wide tiles need many registers. Intel spills them, so it gets a narrower tile.
            widest = min(widest, product.registers // 16)
        # A long row keeps a second set of sums, and float weights take more registers than codes.
        is_crowded = product.steps * 4 // k_split > 64 or product.code_bits > 8
        if is_crowded and product.registers <= 128:
            widest //= 2
        return FloatTile(workgroup=128, tile_tokens=tile_tokens_for(product, 4, max(widest, 4)), k_split=k_split)

    def launch(self, product: Product, tile: FloatTile) -> Launch:
        workgroup = product.lanes.workgroup(tile.workgroup)
        k_split = tile.k_split
        require(
            tile.tile_tokens <= workgroup,
            f"a tile of {tile.tile_tokens} tokens needs as many invocations, not {workgroup}",
        )
        require(2 * k_split <= product.lanes.hardware, f"k_split={k_split} needs subgroups of {2 * k_split} or more")
        require(k_split <= tile.tile_tokens, f"k_split={k_split} needs a tile of {k_split} tokens or more")
        constants = {
            **product.lanes.constants(workgroup),
            "TILE_TOKENS": tile.tile_tokens,
            "RUN_TOKENS": min(tile.tile_tokens // 2, 8),
            "K_SPLIT": k_split,
            "LATE_LOADS": product.registers <= 128,  # loading ahead takes registers
        }
        strips = workgroup // (4 * k_split * product.matrices)
        grid = ceil_div(product.strips, strips) * tile_count(product, tile.tile_tokens, self.gather)
        scans_per_workgroup = {"serial": workgroup, "ballot": 1, "counted": 1, "sorted": 0}[self.gather]
        shader = Shader(self.main_file, plugs=(("gather.glsl", f"gather/{self.gather}.glsl"),))
        return Launch(shader, grid, constants, id_reads=grid * scans_per_workgroup * product.slots)


@dataclass(frozen=True, kw_only=True)
class PackedTile:
    workgroup: int
    tile_tokens: int


class TiledF16(ProductVariant):
    name = "tiled_f16"
    technique = "Sorted tiles on packed f16 multiply-adds, with sums in f32."
    main_file = "matmul/tiled_f16.comp"
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32)}
    operands = "f16"
    gather = "sorted"
    pace = Pace(bytes_per_us=20e3, dequantized_weights_per_us=20e3, multiply_adds_per_us=160e3, overhead_us=21)

    def require(self, product: Product) -> None:
        require_gather(self, product)
        require(product.capabilities.half_arithmetic, "the device has no f16 arithmetic")
        require_subnormal_halves(product.capabilities)
        require(product.lanes.mode == "native", "it runs only at the device's own subgroup sizes")

    def objection(self, product: Product) -> str:
        if product.capabilities.vendor not in ("amd", "nvidia"):
            return "packed f16 is known to save instructions only on AMD's and NVIDIA's GPUs"
        return objection_to_tiles(product)

    def defaults(self, product: Product) -> PackedTile:
        """The widest tile that a CPU compiles quickly, or whose sums a GPU holds in registers."""
        if product.capabilities.on_cpu:
            return PackedTile(workgroup=32, tile_tokens=tile_tokens_for(product, 2, 8))
        widest = 16 if product.registers > 128 else 8
        return PackedTile(workgroup=128, tile_tokens=tile_tokens_for(product, 4, widest))

    def launch(self, product: Product, tile: PackedTile) -> Launch:
        workgroup = product.lanes.workgroup(tile.workgroup)
        tile_tokens = tile.tile_tokens
        require(4 * tile_tokens <= workgroup, f"a tile of {tile_tokens} tokens needs {4 * tile_tokens} invocations")
        # Inputs arrive below 2¹⁵, and a product must stay below 2¹². f16 weights have no peak, and multiply in f32.
        weight_peak = FORMATS[product.format].half_peak or 2**-3
        constants = {
            "WORKGROUP": workgroup,
            "TILE_TOKENS": tile_tokens,
            "RUN_TOKENS": min(tile_tokens // 2, 8),
            "WEIGHT_FACTOR": min(1, 16 / weight_peak),
            "INPUT_FACTOR": min(1, 2**-3 / min(weight_peak, 16)),
        }
        shader = Shader(self.main_file)
        constants["ROUND_TOKENS"] = round_tokens(product, shader, constants, min(tile_tokens, 8), room_bytes=0)
        strips = workgroup // (16 * product.matrices)
        return Launch(shader, ceil_div(product.strips, strips) * tile_count(product, tile_tokens), constants)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [half_step(kernel, job)]
