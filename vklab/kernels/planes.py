"""What vklab's own mul_mat_id kernels share: repacked weights, and the values of shaders/include/experts.glsl."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob
from vklab.kernels.lanes import reconvergence
from vklab.kernels.layout import padded
from vklab.kernels.product import Product
from vklab.kernels.variant import Kernel
from vklab.moe.formats import FORMATS


def with_format(shader: Shader, product: Product) -> Shader:
    """The shader, with what the files in include/ need defined and plugged in."""
    limits, defines = product.capabilities, FORMATS[product.format].defines
    defines = defines | {"KEEPS_SUBNORMAL_HALVES": limits.subnormal_halves} | reconvergence(limits)
    return replace(
        shader,
        defines=(*shader.defines, *defines.items(), product.lanes.define),
        plugs=(*shader.plugs, ("format.glsl", f"formats/{product.format}.glsl")),
    )


def product_step(shader: Shader, grid: int, kernel: Kernel, job: ProductJob, values: Mapping[str, Any]) -> Dispatch:
    """`values` are those that the shader declares beyond experts.glsl, `Input`, `Output` and its launch's constants."""
    product, biases = kernel.product, job.biases or [None]
    shared = {
        "STEPS": product.steps,
        "ROWS": padded(product.rows),
        "MATRICES": product.matrices,
        "EXPERT_BIAS": bool(job.biases),
        "WEIGHT_ON_INPUT": job.weigh_input,
        "tokens": product.tokens,
        "experts": product.experts,
        "top_k": product.top_k,
        "pairs_per_input": product.slots_per_input,
        "tiles_per_expert": product.tiles_per_expert(kernel.tunables.get("tile_tokens", 1)),
        "first_matrices": job.matrices[0],
        "second_matrices": job.matrices[-1],
        "FirstBias": biases[0],
        "SecondBias": biases[-1],
        "Ids": job.ids,
        "Shares": job.shares,
        "Input": job.input.values,
        "Output": job.output.values,
    }
    values = {**shared, **job.glu, **kernel.launch.constants, **values}
    scans = {"serial": values.get("WORKGROUP", 1), "ballot": 1, "counted": 1}.get(kernel.variant.gather, 0)
    work = product.matrices * product.multiply_adds + grid * scans * product.slots
    offered = {"ExpertScale": None}
    return Dispatch(job.stage, with_format(shader, product), grid, values, product.lanes.hardware, offered, work=work)
