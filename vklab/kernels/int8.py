"""Sorted tiles on integer dot products. They round the activations to 8 bits, so the plan never picks them unasked."""

from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import Activations, ProductJob, Scratch
from vklab.kernels.layout import ceil_div
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Product, Tunables, require
from vklab.kernels.tiled import OnTiles, tile_tokens_for
from vklab.kernels.variant import Kernel
from vklab.moe.formats import FORMATS

_SCALES_FOR_16 = ("q6_k", "q3_k", "q2_k", "iq2_s", "iq2_xs")  # the other formats have one for 32 weights


class TiledInt8(OnTiles):
    name, main_file, operands, gather = "tiled_int8", "matmul/tiled_int8.comp", "int8", "sorted"
    technique = "Sorted tiles on integer dot products, with the activations rounded to 8 bits."
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32)}

    def defaults(self, product: Product) -> Tunables:
        """The widest tile that spills on no card. A token takes four registers, and the unpacked codes 32."""
        if product.capabilities.on_cpu:
            return {"workgroup": 32, "tile_tokens": tile_tokens_for(product, 2, 8)}
        widest = 16 if product.registers > 128 else 8
        return {"workgroup": 128, "tile_tokens": tile_tokens_for(product, 4, widest)}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        require(FORMATS[product.format].block > 1, f"it needs quantized weights, not {product.format}")
        require(product.lanes.mode == "native", "it runs only at the device's own subgroup sizes")
        workgroup, tile_tokens = product.lanes.workgroup(tunables["workgroup"]), tunables["tile_tokens"]
        product.require_room(workgroup, 196 * tile_tokens)
        constants = {"WORKGROUP": workgroup, "TILE_TOKENS": tile_tokens, "RUN_TOKENS": min(tile_tokens // 2, 8)}
        constants |= {"SCALE_CELLS": 2 - (product.format in _SCALES_FOR_16), "LATE_LOADS": product.registers <= 128}
        return Launch(ceil_div(product.strips, workgroup // 8 // product.matrices), constants)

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
