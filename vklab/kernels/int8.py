"""Sorted tiles that multiply bytes. They round the activations to 8 bits, so the plan never picks them unasked."""

from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.coopmat import CoopMat, require_whole_matrices
from vklab.kernels.jobs import Activations, ProductJob, Scratch
from vklab.kernels.layout import STRIP, ceil_div
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Product, Tunables, require
from vklab.kernels.tiled import OnTiles, tile_tokens_for
from vklab.kernels.variant import Kernel
from vklab.moe.formats import FORMATS

_SCALES_FOR_16 = ("q6_k", "q3_k", "q2_k", "iq2_s", "iq2_xs")  # the other formats have one for 32 weights


def _scale_cells(product: Product) -> int:
    require(FORMATS[product.format].block > 1, f"it needs quantized weights, not {product.format}")
    return 1 if product.format in _SCALES_FOR_16 else 2


class _OnBytes(OnTiles):
    operands, gather = "int8", "sorted"

    def operand(
        self, name: str, product: Product, floats: Any, scratch: Scratch, split: bool = False
    ) -> tuple[list[Dispatch], Activations]:
        blocks = 2 * product.steps * product.input_rows
        output = scratch.words(f"{name} in int8", 12 * blocks)
        values = {"WORKGROUP": 64, "blocks": blocks, "Input": floats, "Output": output}
        return [Dispatch("to_f16", Shader("matmul/to_bytes.comp"), ceil_div(blocks, 64), values)], Activations(output)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [
            product_step(Shader(self.main_file), kernel.launch.grid * self.tiles(kernel), kernel, job, job.gathered)
        ]


class TiledInt8(_OnBytes):
    name, main_file = "tiled_int8", "matmul/tiled_int8.comp"
    technique = "Sorted tiles on integer dot products, with the activations rounded to 8 bits."
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32)}

    def defaults(self, product: Product) -> Tunables:
        """The widest tile that spills on no card. A token takes four registers, and the unpacked codes 32."""
        if product.capabilities.on_cpu:
            return {"workgroup": 32, "tile_tokens": tile_tokens_for(product, 2, 8)}
        widest = 16 if product.registers > 128 else 8
        return {"workgroup": 128, "tile_tokens": tile_tokens_for(product, 4, widest)}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        require(product.lanes.mode == "native", "it runs only at the device's own subgroup sizes")
        workgroup, tile_tokens = product.lanes.workgroup(tunables["workgroup"]), tunables["tile_tokens"]
        product.require_room(workgroup, 196 * tile_tokens)
        constants = {"WORKGROUP": workgroup, "TILE_TOKENS": tile_tokens, "RUN_TOKENS": min(tile_tokens // 2, 8)}
        constants |= {"SCALE_CELLS": _scale_cells(product), "LATE_LOADS": product.registers <= 128}
        return Launch(ceil_div(product.strips, workgroup // 8 // product.matrices), constants)


class CoopMatInt8(_OnBytes):
    name, main_file, on_matrix_units = "coopmat_int8", "matmul/coopmat_int8.comp", True
    technique = "Sorted tiles on integer cooperative matrices, with the activations rounded to 8 bits."
    tunables = CoopMat.tunables

    @staticmethod
    def shape(product: Product) -> tuple[int, int, int]:
        """The largest matrix of bytes that one scale spans, and whose sums the device can also hold as floats."""
        limits, span = product.capabilities, 16 * _scale_cells(product)
        floats = {(m, n) for m, n, _ in limits.matrix_shapes if m in (8, 16) and n in (8, 16, 32)}
        shapes = [(m, n, k) for m, n, k in limits.byte_matrix_shapes if (m, n) in floats]
        require(shapes, "no cooperative matrices of bytes are known on this device")
        fitting = [(m, n, k) for m, n, k in shapes if span % k == 0]
        require(fitting, f"{product.format} has a scale for each {span} weights, and the device's matrices span more")
        return max(fitting)

    def defaults(self, product: Product) -> Tunables:
        """The scales of a matrix of rows take as many registers as a matrix of sums, so mostly a subgroup has one."""
        m, n, _ = self.shape(product)
        if product.capabilities.vendor == "nvidia":
            return {"tile_tokens": tile_tokens_for(product, n, 32), "tile_rows": 128, "subgroups": 4}
        widest = 64 if product.registers > 128 and not product.capabilities.on_cpu else 32
        return {"tile_tokens": tile_tokens_for(product, n, widest), "tile_rows": 64, "subgroups": 64 // m}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        m, n, k = self.shape(product)
        require_whole_matrices(product, tunables, m, n)
        tile_tokens, rows, subgroups = tunables["tile_tokens"], tunables["tile_rows"], tunables["subgroups"]
        workgroup, strips = subgroups * product.lanes.size, rows // STRIP // product.matrices
        lines = rows + tile_tokens
        product.require_room(workgroup, 4 * max(20 * lines, n * (rows + 4)) + 32 * lines)
        constants = {"WORKGROUP": workgroup, "TILE_TOKENS": tile_tokens, "GROUP_STRIPS": strips, "SUBGROUPS": subgroups}
        constants |= {"M": m, "N": n, "K": k, "SCALE_CELLS": _scale_cells(product), "DENSE": False}
        constants["LATE_LOADS"] = product.registers <= 128
        return Launch(ceil_div(product.strips, strips), constants)
