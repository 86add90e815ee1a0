"""What vklab's own mul_mat_id kernels share: the Python side of shaders/include/experts.glsl and weights.glsl."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vklab.gpu.shader import Shader
from vklab.gpu.shared_memory import SharedMemory, shared_memory_of
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob
from vklab.kernels.lanes import reconvergence
from vklab.kernels.layout import padded
from vklab.kernels.product import Launch, Product, require
from vklab.moe.formats import FORMATS

# No format has shared memory of its own, so one compilation tells the sizes for all. Every kernel reads this format.
_FORMAT_FOR_SIZES = "q8_0"


def with_format(shader: Shader, product: Product) -> Shader:
    """The shader, with what the files in include/ need defined and plugged in."""
    defines = {
        **FORMATS[product.format].defines,
        "KEEPS_SUBNORMAL_HALVES": product.capabilities.subnormal_halves,
        **reconvergence(product.capabilities),
    }
    return replace(
        shader,
        defines=(*shader.defines, *defines.items(), product.lanes.define),
        plugs=(*shader.plugs, ("format.glsl", f"formats/{product.format}.glsl")),
    )


def shape_constants(product: Product) -> dict[str, int]:
    return {"STEPS": product.steps, "ROWS": padded(product.rows), "MATRICES": product.matrices}


def shared_memory(shader: Shader, product: Product) -> SharedMemory:
    return shared_memory_of(with_format(shader, replace(product, format=_FORMAT_FOR_SIZES)))


def require_room(product: Product, launch: Launch) -> None:
    """Raise `Unsupported` unless the device has the invocations and the shared memory for a workgroup."""
    workgroup = launch.constants["WORKGROUP"]
    largest = product.largest_workgroup
    require(workgroup <= largest, f"{workgroup} invocations are over the limit of {largest}")
    shared_bytes = shared_memory(launch.shader, product).total_bytes({**shape_constants(product), **launch.constants})
    limit_bytes = product.capabilities.shared_bytes
    require(shared_bytes <= limit_bytes, f"{shared_bytes} bytes of shared memory are over the limit of {limit_bytes}")


def product_step(product: Product, launch: Launch, job: ProductJob, extra: Mapping[str, Any] | None = None) -> Dispatch:
    """`extra` has the values that the shader declares beyond experts.glsl, its gather and its launch's constants."""
    biases = job.biases or [None]
    values = {
        **shape_constants(product),
        "EXPERT_BIAS": bool(job.biases),
        "WEIGHT_ON_INPUT": job.weigh_input,
        "tokens": product.tokens,
        "experts": product.experts,
        "top_k": product.top_k,
        "slots_per_input": product.slots_per_input,
        "tiles_per_expert": product.tiles_per_expert(launch.constants.get("TILE_TOKENS", 1)),
        "first_matrices": job.matrices[0],
        "second_matrices": job.matrices[-1],
        "FirstBias": biases[0],
        "SecondBias": biases[-1],
        "Ids": job.ids,
        "Shares": job.shares,
        "Input": job.input.values,
        "Output": job.output.values,
        **job.glu,
        **job.gathered,
        **launch.constants,
        **(extra or {}),
    }
    return Dispatch(
        job.stage,
        with_format(launch.shader, product),
        launch.grid,
        values,
        subgroup_size=product.lanes.hardware,
        offered={"ExpertScale": None},
        work=product.matrices * product.multiply_adds + launch.id_reads,
    )
