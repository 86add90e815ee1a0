"""Sorted tiles on cooperative matrices of any shape, with f16 operands that pass through shared memory."""

from dataclasses import dataclass

from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.gather import objection_to_tiles, require_gather, tile_count, tile_tokens_for
from vklab.kernels.jobs import ProductJob, Scratch
from vklab.kernels.layout import STRIP, ceil_div
from vklab.kernels.operands import (
    ROUND_BYTES,
    half_step,
    require_invocation_per_strip,
    require_subnormal_halves,
    round_tokens,
)
from vklab.kernels.product import Launch, Pace, Product, require
from vklab.kernels.variant import Kernel, ProductVariant


@dataclass(frozen=True, kw_only=True)
class MatrixTile:
    tile_tokens: int
    tile_rows: int  # of gate and up together
    subgroups: int  # they share out the rows


class CoopMat(ProductVariant):
    name = "coopmat"
    technique = "Sorted tiles on cooperative matrices of the device's shape, staged through shared memory."
    main_file = "matmul/coopmat.comp"
    tunables = {"tile_tokens": (8, 16, 32, 64, 128), "tile_rows": (32, 64, 128, 256), "subgroups": (1, 2, 4, 8)}
    operands = "f16"
    gather = "sorted"
    pace = Pace(bytes_per_us=20e3, dequantized_weights_per_us=28e3, multiply_adds_per_us=430e3, overhead_us=15)
    matrix_logits_from = 1 << 29

    def require(self, product: Product) -> None:
        require_gather(self, product)
        matrix_shape(product.capabilities)
        require_subnormal_halves(product.capabilities)
        require_native_subgroups(product)

    def objection(self, product: Product) -> str:
        return objection_to_matrices(product) or objection_to_tiles(product)

    def defaults(self, product: Product) -> MatrixTile:
        m, n, _ = matrix_shape(product.capabilities)
        if product.capabilities.on_cpu:
            # As fast as larger tiles, and compiled in a quarter of the time.
            return MatrixTile(tile_tokens=tile_tokens_for(product, n, 32), tile_rows=64, subgroups=64 // m)
        if product.capabilities.vendor == "intel":
            # Each subgroup takes one matrix of rows, so that its sums fit in its registers.
            widest = 64 if n > 8 and product.registers >= 128 else max(n, 16)
            return MatrixTile(tile_tokens=tile_tokens_for(product, n, widest), tile_rows=8 * m, subgroups=8)
        # Fitted on an H100: 32 rows for each subgroup, and more subgroups to share a wide tile's inputs.
        tile_tokens = tile_tokens_for(product, n, 64)
        subgroups = 4 if tile_tokens > 16 else 2
        return MatrixTile(tile_tokens=tile_tokens, tile_rows=32 * subgroups, subgroups=subgroups)

    def launch(self, product: Product, tile: MatrixTile) -> Launch:
        m, n, k = matrix_shape(product.capabilities)
        require_whole_matrices(tile, m, n)
        workgroup = tile.subgroups * product.lanes.size
        strips = tile.tile_rows // (STRIP * product.matrices)
        require_invocation_per_strip(product, strips, workgroup)
        constants = {
            "WORKGROUP": workgroup,
            "TILE_TOKENS": tile.tile_tokens,
            "GROUP_STRIPS": strips,
            "SUBGROUPS": tile.subgroups,
            "M": m,
            "N": n,
            "K": k,
        }
        shader = Shader(self.main_file)
        constants["ROUND_TOKENS"] = round_tokens(product, shader, constants, n, ROUND_BYTES)
        return Launch(shader, ceil_div(product.strips, strips) * tile_count(product, tile.tile_tokens), constants)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [half_step(kernel, job)]


def matrix_shape(capabilities: Capabilities) -> tuple[int, int, int]:
    """(M, N, K) of the device's largest cooperative matrix that divides a strip and a step."""
    shapes = capabilities.matrix_shapes
    require(shapes, capabilities.why_no_matrices)
    usable = [(m, n, k) for m, n, k in shapes if m in (8, 16) and n in (8, 16, 32) and k in (8, 16, 32)]
    require(usable, f"none of the device's matrix shapes {shapes} divides a strip of 16 rows")
    return max(usable)


def require_native_subgroups(product: Product) -> None:
    sizes = " or ".join(map(str, product.capabilities.native_subgroup_sizes))
    require(product.lanes.mode == "native", f"cooperative matrices run only at the device's own subgroup size, {sizes}")


def require_whole_matrices(tile: MatrixTile, m: int, n: int) -> None:
    require(tile.tile_tokens % n == 0, f"a tile of {tile.tile_tokens} tokens is no multiple of the matrix's {n}")
    require(
        tile.tile_rows % (tile.subgroups * m) == 0,
        f"{tile.tile_rows} rows do not divide among {tile.subgroups} subgroups in matrices of {m}",
    )


def objection_to_matrices(product: Product) -> str:
    """The GPUs here are those on which ggml switches cooperative matrices off, though their drivers offer them."""
    device = product.capabilities
    if device.on_cpu:
        return "a CPU only emulates matrix units, and is faster in plain f32"
    if device.vendor == "intel" and device.min_subgroup_size < 16:
        return "ggml has found cooperative matrices slower than plain arithmetic on Intel's GPUs before Xe2"
    if device.vendor == "amd" and device.driver.startswith("AMD") and not device.mixed_dots:
        return "AMD's own drivers offer cooperative matrices on GPUs before RDNA3, which have no matrix units"
    if "Adreno" in device.name:
        return "not every Adreno that offers cooperative matrices has matrix units"
    return ""
