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
    """With every field None, it serves to lay out steps that will not be run."""

    floats: Buffer | None = None
    halves: Buffer | None = None  # each row as a high and a low f16 row, for the matrix units
    bias: Buffer | None = None
    selection_bias: Buffer | None = None


@dataclass(frozen=True)
class DeviceExperts:
    """A field is None where the layer has no such array, or if the steps will not be run."""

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
    stored_format = GGML_FORMATS["f32" if layout == "f32" else format]
    return 4 * ceil_div(stored_format.bytes_for(experts * rows * cols), 4)


def expert_sizes(spec: MoESpec, layout: str = "planes") -> dict[str, int]:
    """The bytes of gate, up and down on the device."""
    shapes = {"gate": (spec.d_ff, spec.d_model), "up": (spec.d_ff, spec.d_model), "down": (spec.d_model, spec.d_ff)}
    return {
        f"the {name} weights": matrix_bytes(layout, format, spec.experts, *shapes[name])
        for name, format in spec.matrix_formats.items()
    }


def upload_matrices(device: Device, weights: Quantized, layout: str) -> Buffer:
    if layout == "planes":
        return device.upload(repack(weights))
    if layout == "f32":
        return device.upload(weights.dequantize())
    padding_bytes = -weights.raw.size % 4  # to whole words, so that a shader may read it as uint
    return device.upload(np.pad(weights.raw.reshape(-1), (0, padding_bytes)))


def upload_optional(device: Device, array: np.ndarray | None) -> Buffer | None:
    return None if array is None else device.upload(pad_last(array))


def upload_router(device: Device, weights: LayerWeights, router: np.ndarray) -> DeviceRouter:
    """The matrix `router`, with the biases of `weights`."""
    return DeviceRouter(
        floats=device.upload(pad_last(router)),
        halves=device.upload(_split_into_halves(router)),
        bias=upload_optional(device, weights.router_bias),
        selection_bias=upload_optional(device, weights.selection_bias),
    )


def _split_into_halves(router: np.ndarray) -> np.ndarray:
    """A repacked f16 matrix with two rows for each expert: its weights rounded, and what the rounding left over."""
    experts, d_model = router.shape
    gain = float(gain_for(np.abs(router).max(), 2.0**14))
    high = (router * gain).astype(np.float16)
    low = (router * gain - high).astype(np.float16)
    rows = np.stack([high, low], axis=1)
    return repack(Quantized.from_ggml(rows.view(np.uint8), "f16", (1, 2 * experts, d_model)), gain)


def upload_experts(device: Device, weights: LayerWeights, layout: str) -> DeviceExperts:
    return DeviceExperts(
        gate=upload_matrices(device, weights.gate, layout) if weights.gate else None,
        up=upload_matrices(device, weights.up, layout),
        down=upload_matrices(device, weights.down, layout),
        gate_bias=upload_optional(device, weights.gate_bias),
        up_bias=upload_optional(device, weights.up_bias),
        down_bias=upload_optional(device, weights.down_bias),
        scale=upload_optional(device, weights.expert_scale),
    )


def duplicate(device: Device, buffer: Buffer) -> Buffer:
    twin = device.allocate(buffer.size)
    Program(device, [Copy(buffer, twin)]).run()
    return twin


def duplicate_experts(device: Device, experts: DeviceExperts) -> DeviceExperts:
    return replace(experts, **{name: duplicate(device, buffer) for name, buffer in vars(experts).items() if buffer})
