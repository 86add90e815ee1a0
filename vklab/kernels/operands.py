"""Operands narrower than f32: the passes that convert the input, and what the kernels on f16 share."""

from collections.abc import Mapping
from typing import Any

from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import Activations, ProductJob, Scratch
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import product_step, shape_constants, shared_memory
from vklab.kernels.product import Product, next_power_of_two, require
from vklab.kernels.variant import Kernel

_WORDS_PER_BYTE_BLOCK = 12  # 32 bytes, their scale and three sums: see matmul/byte_blocks.glsl

# The shared memory that a round of results may take on matrix units, even where the operands take less.
ROUND_BYTES = 22_400


def convert_input(
    kernel: Kernel, name: str, floats: Any, scratch: Scratch, split: bool = False
) -> tuple[list[Dispatch], Activations]:
    """The steps that bring f32 rows into the type that the kernel multiplies, and their result.

    With `split`, the f16 rows are followed by as many that hold what f16 has rounded away.
    """
    if kernel.variant.is_standalone or kernel.variant.operands == "f32":
        return [], Activations(floats)
    if kernel.variant.operands == "int8":
        return _to_bytes(kernel.product, name, floats, scratch)
    return _to_halves(kernel.product, name, floats, scratch, split)


def _to_bytes(product: Product, name: str, floats: Any, scratch: Scratch) -> tuple[list[Dispatch], Activations]:
    """An invocation for each block of 32 values."""
    blocks = product.input_rows * padded(product.cols) // 32
    output = scratch.words(f"{name} in int8", _WORDS_PER_BYTE_BLOCK * blocks)
    values = {"WORKGROUP": 64, "blocks": blocks, "Input": floats, "Output": output}
    return [Dispatch("to_f16", Shader("matmul/to_bytes.comp"), ceil_div(blocks, 64), values)], Activations(output)


def _to_halves(
    product: Product, name: str, floats: Any, scratch: Scratch, split: bool
) -> tuple[list[Dispatch], Activations]:
    """A workgroup for each row."""
    capabilities = product.capabilities
    quads = padded(product.cols) // 4
    output_rows = 2 * product.input_rows if split else product.input_rows
    halves = scratch.words(f"{name} in f16", output_rows * quads * 2)
    peaks = scratch.words(f"{name} peaks", output_rows)
    workgroup = next_power_of_two(quads / 8 if capabilities.on_cpu else max(quads / 2, 64))
    values = {
        "WORKGROUP": product.lanes.workgroup(min(workgroup, product.largest_workgroup)),
        "QUADS": quads,
        "SPLIT": split,
        "PACK_TRUNCATES": capabilities.truncates_halves,
        "rows": product.input_rows,
        "Input": floats,
        "Output": halves,
        "OutputPeaks": peaks,
    }
    step = Dispatch("to_f16", Shader("matmul/to_halves.comp"), product.input_rows, values, product.lanes.hardware)
    return [step], Activations(halves, peaks=peaks)


def require_subnormal_halves(capabilities: Capabilities) -> None:
    is_lavapipe = capabilities.driver.startswith("llvmpipe")  # it keeps them, though it does not promise to
    require(
        capabilities.subnormal_halves or is_lavapipe,
        "it reads weight codes as subnormal f16 numbers, and the device does not promise to keep those",
    )


def half_step(kernel: Kernel, job: ProductJob) -> Dispatch:
    """The dispatch of a kernel on f16 operands, with what its input and output files in matmul/ declare."""
    capabilities = kernel.product.capabilities
    extra = {
        "DENSE": not job.gathered,  # the router's product, in which one matrix takes every row
        "FUSED_HALVES": not capabilities.on_cpu,
        "PACK_TRUNCATES": capabilities.truncates_halves,
        "INPUT_IN_BLOCKS": job.input.in_blocks,
        "HALF_OUTPUT": job.output.in_blocks,
        "OUTPUT_PEAKS": kernel.product.activates,
        "InputUnits": job.input.units,
        "InputPeaks": job.input.peaks,
        "OutputUnits": job.output.units,
        "OutputPeaks": job.output.peaks,
    }
    if not job.gathered:
        extra |= {"Tiles": None, "SortedSlots": None}
    return product_step(kernel.product, kernel.launch, job, extra)


def require_invocation_per_strip(product: Product, strips: int, workgroup: int) -> None:
    """In matmul/tile_results.glsl, one invocation loads the gain of each strip of each matrix."""
    slices = strips * product.matrices
    require(slices <= workgroup, f"{slices} strips need as many invocations")


def round_tokens(product: Product, shader: Shader, constants: Mapping[str, Any], multiple: int, room_bytes: int) -> int:
    """ROUND_TOKENS of matmul/half_tile.glsl: for how many tokens at a time the results leave through shared memory.

    They reuse the array `scratch`, which held the operands. This is the largest multiple of `multiple` for which that
    array does not grow, or stays within `room_bytes`.
    """
    memory = shared_memory(shader, product)

    def scratch_bytes(tokens: int) -> int:
        return memory.variable_bytes("scratch", {**shape_constants(product), **constants, "ROUND_TOKENS": tokens})

    room_bytes = max(room_bytes, scratch_bytes(0))
    for tokens in range(constants["TILE_TOKENS"], multiple, -multiple):
        if scratch_bytes(tokens) <= room_bytes:
            return tokens
    return multiple
