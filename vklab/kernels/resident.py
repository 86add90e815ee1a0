"""A layer's parameters on the device."""

from dataclasses import dataclass, replace

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy
from vklab.kernels.layout import ceil_div, device_bytes, gain_for, pad_last, repack
from vklab.kernels.product import require_format
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

LAYOUTS = ("gguf", "f32", "planes")


@dataclass(frozen=True)
class DeviceRouter:
    """With every field None it serves to lay out steps that will not be run. So does `DeviceExperts`."""

    floats: Buffer | None = None
    halves: Buffer | None = None  # each row as a high and a low f16 row, for the matrix units
    bias: Buffer | None = None
    selection_bias: Buffer | None = None


@dataclass(frozen=True)
class DeviceExperts:
    gate: Buffer | None = None
    up: Buffer | None = None
    down: Buffer | None = None
    gate_bias: Buffer | None = None
    up_bias: Buffer | None = None
    down_bias: Buffer | None = None
    scale: Buffer | None = None


def matrix_bytes(layout: str, format: str, experts: int, rows: int, cols: int) -> int:
    if layout == "planes":
        require_format(format)
        return device_bytes(format, experts, rows, cols)
    return 4 * ceil_div(GGML_FORMATS["f32" if layout == "f32" else format].bytes_for(experts * rows * cols), 4)


def expert_sizes(spec: MoESpec, layout: str = "planes") -> dict[str, int]:
    """The bytes of gate, up and down on the device."""
    shapes = {"gate": (spec.d_ff, spec.d_model), "up": (spec.d_ff, spec.d_model), "down": (spec.d_model, spec.d_ff)}
    return {
        f"the {name} weights": matrix_bytes(layout, format, spec.experts, *shapes[name])
        for name, format in spec.matrix_formats.items()
    }


def upload_matrices(device: Device, weights: Quantized, layout: str) -> Buffer:
    if layout == "gguf":  # in whole words, so that a shader may read it as uint
        return device.upload(np.pad(weights.raw.reshape(-1), (0, -weights.raw.size % 4)))
    return device.upload(repack(weights) if layout == "planes" else weights.dequantize())


def upload_optional(device: Device, array: np.ndarray | None) -> Buffer | None:
    return None if array is None else device.upload(pad_last(array))


def upload_router(device: Device, weights: LayerWeights, router: np.ndarray) -> DeviceRouter:
    gain = float(gain_for(np.abs(router).max(), 2.0**14))
    high = (router * gain).astype(np.float16)
    rows = np.stack([high, (router * gain - high).astype(np.float16)], axis=1)
    split = Quantized.from_ggml(rows.view(np.uint8), "f16", (1, 2 * len(router), router.shape[1]))
    return DeviceRouter(
        device.upload(pad_last(router)),
        device.upload(repack(split, gain)),
        upload_optional(device, weights.router_bias),
        upload_optional(device, weights.selection_bias),
    )


def upload_experts(device: Device, weights: LayerWeights, layout: str) -> DeviceExperts:
    matrices = [
        upload_matrices(device, each, layout) if each else None for each in (weights.gate, weights.up, weights.down)
    ]
    arrays = weights.gate_bias, weights.up_bias, weights.down_bias, weights.expert_scale
    return DeviceExperts(*matrices, *(upload_optional(device, each) for each in arrays))


def duplicate(device: Device, buffer: Buffer) -> Buffer:
    twin = device.allocate(buffer.size)
    Program(device, [Copy(buffer, twin)]).run()
    return twin


def duplicate_experts(device: Device, experts: DeviceExperts) -> DeviceExperts:
    return replace(experts, **{name: duplicate(device, buffer) for name, buffer in vars(experts).items() if buffer})
