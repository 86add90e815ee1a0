"""Sorted tiles that multiply bytes. They round the activations to 8 bits, so the plan never picks them unasked."""

from vklab.gpu.shader import Shader
from vklab.kernels.coopmat import CoopMat, MatrixTile, require_native_subgroups, require_whole_matrices
from vklab.kernels.gather import require_gather, tile_count, tile_tokens_for
from vklab.kernels.layout import STRIP, ceil_div
from vklab.kernels.product import Launch, Product, require
from vklab.kernels.tiled import PackedTile
from vklab.kernels.variant import ProductVariant
from vklab.moe.formats import FORMATS

_ROUNDING = "The activations are rounded to 8 bits, so one outlier channel coarsens its whole block of 32."


def _require_quantized(product: Product) -> None:
    require(FORMATS[product.format].block > 1, f"it needs quantized weights, not {product.format}")


def _shared_constants(product: Product) -> dict[str, int]:
    return {
        "SCALE_CELLS": FORMATS[product.format].weights_per_scale // 16,
        "LATE_LOADS": product.registers <= 128,  # loading ahead takes registers
    }


class TiledInt8(ProductVariant):
    name = "tiled_int8"
    technique = f"Sorted tiles on integer dot products. {_ROUNDING}"
    main_file = "matmul/tiled_int8.comp"
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32)}
    operands = "int8"
    gather = "sorted"

    def require(self, product: Product) -> None:
        require_gather(self, product)
        require(product.lanes.mode == "native", "it runs only at the device's own subgroup sizes")
        _require_quantized(product)

    def defaults(self, product: Product) -> PackedTile:
        """The widest tile that spills on no card. A token takes four registers, and the unpacked codes 32."""
        if product.capabilities.on_cpu:
            return PackedTile(workgroup=32, tile_tokens=tile_tokens_for(product, 2, 8))
        widest = 16 if product.registers > 128 else 8
        return PackedTile(workgroup=128, tile_tokens=tile_tokens_for(product, 4, widest))

    def launch(self, product: Product, tile: PackedTile) -> Launch:
        workgroup = product.lanes.workgroup(tile.workgroup)
        constants = {
            **_shared_constants(product),
            "WORKGROUP": workgroup,
            "TILE_TOKENS": tile.tile_tokens,
            "RUN_TOKENS": min(tile.tile_tokens // 2, 8),
        }
        strips = workgroup // (8 * product.matrices)
        grid = ceil_div(product.strips, strips) * tile_count(product, tile.tile_tokens)
        return Launch(Shader(self.main_file), grid, constants)


class CoopMatInt8(ProductVariant):
    name = "coopmat_int8"
    technique = f"Sorted tiles on integer cooperative matrices. {_ROUNDING}"
    main_file = "matmul/coopmat_int8.comp"
    tunables = CoopMat.tunables
    operands = "int8"
    gather = "sorted"

    def require(self, product: Product) -> None:
        require_gather(self, product)
        _require_quantized(product)
        _byte_matrix_shape(product)
        require_native_subgroups(product)

    def defaults(self, product: Product) -> MatrixTile:
        """The scales of a matrix of rows take as many registers as its sums, so a subgroup mostly takes only one."""
        m, n, _ = _byte_matrix_shape(product)
        if product.capabilities.vendor == "nvidia":
            return MatrixTile(tile_tokens=tile_tokens_for(product, n, 32), tile_rows=128, subgroups=4)
        widest = 64 if product.registers > 128 and not product.capabilities.on_cpu else 32
        return MatrixTile(tile_tokens=tile_tokens_for(product, n, widest), tile_rows=64, subgroups=64 // m)

    def launch(self, product: Product, tile: MatrixTile) -> Launch:
        m, n, k = _byte_matrix_shape(product)
        require_whole_matrices(tile, m, n)
        strips = tile.tile_rows // (STRIP * product.matrices)
        constants = {
            **_shared_constants(product),
            "WORKGROUP": tile.subgroups * product.lanes.size,
            "TILE_TOKENS": tile.tile_tokens,
            "GROUP_STRIPS": strips,
            "SUBGROUPS": tile.subgroups,
            "M": m,
            "N": n,
            "K": k,
            "DENSE": False,
        }
        grid = ceil_div(product.strips, strips) * tile_count(product, tile.tile_tokens)
        return Launch(Shader(self.main_file), grid, constants)


def _byte_matrix_shape(product: Product) -> tuple[int, int, int]:
    """(M, N, K) of the largest matrix of bytes that one scale spans, and whose sums the device can hold as floats."""
    capabilities = product.capabilities
    require(capabilities.matrix_shapes, capabilities.why_no_matrices)
    float_shapes = {(m, n) for m, n, _ in capabilities.matrix_shapes if m in (8, 16) and n in (8, 16, 32)}
    shapes = [(m, n, k) for m, n, k in capabilities.byte_matrix_shapes if (m, n) in float_shapes]
    require(shapes, "no cooperative matrices of bytes are known on this device")
    span = FORMATS[product.format].weights_per_scale
    fitting = [(m, n, k) for m, n, k in shapes if span % k == 0]
    require(fitting, f"{product.format} has a scale for each {span} weights, and the device's matrices span more")
    return max(fitting)
