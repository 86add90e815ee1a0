"""What a variant is given when it lays out its dispatches: the buffers of its job, and scratch buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch, Fill
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import ceil_div
from vklab.kernels.product import next_power_of_two
from vklab.moe.spec import ACTIVATIONS, GATINGS, MoESpec


class Scratch:
    """Hands out buffers by name, and the same one when asked again. Without a device it only notes their sizes."""

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self.sizes: dict[str, int] = {}  # in bytes
        self.buffers: dict[str, Buffer] = {}

    def words(self, name: str, count: int) -> Any:
        """A buffer of so many 32-bit words, or None without a device."""
        if name not in self.sizes:
            if self._device:
                self.buffers[name] = self._device.allocate(4 * count)
            self.sizes[name] = 4 * count
        return self.buffers.get(name)

    def alias(self, name: str, buffer: Buffer) -> None:
        """From now on, hand out this buffer under that name."""
        self.sizes[name] = buffer.size
        self.buffers[name] = buffer

    def read(self, name: str, tokens: int, dtype: type = np.float32) -> np.ndarray:
        """A buffer's contents, with a row for each token."""
        assert self._device
        return self._device.read(self.buffers[name], dtype).reshape(tokens, -1)

    def poison(self) -> list[Fill]:
        """Steps that fill every buffer with NaN, so that what a kernel fails to write cannot pass a check."""
        return [Fill(buffer) for buffer in self.buffers.values()]


@dataclass(frozen=True)
class Activations:
    """Rows padded to a multiple of 64: f32, or f16 with the `units` or `peaks` of include/halves.glsl."""

    values: Any
    units: Any = None
    peaks: Any = None
    in_blocks: bool = False  # f16 with a unit for each block of 16


@dataclass(frozen=True)
class RouterJob:
    """From `logits` to `ids` and `shares`, the routing weights. The logits are `split` if matrix units made them."""

    spec: MoESpec
    tokens: int
    capabilities: Capabilities
    lanes: Lanes
    logits: Any
    ids: Any
    shares: Any
    router_bias: Any = None
    selection_bias: Any = None
    split: bool = False

    def scoring(self) -> dict[str, Any]:
        """What every router needs to turn logits into scores."""
        spec = self.spec
        return {
            "tokens": self.tokens,
            "experts": spec.experts,
            "GATING": GATINGS.index(spec.gating),
            "RENORMALIZE": bool(spec.renormalize or spec.gating == "topk_softmax"),
            "ROUTER_BIAS": bool(spec.router_bias),
            "SELECTION_BIAS": bool(spec.selection_bias),
            "ROUTE_SCALE": spec.scale,
            "Logits": self.logits,
            "RouterBias": self.router_bias,
            "SelectionBias": self.selection_bias,
        }

    def choices(self) -> dict[str, Any]:
        """Where every router puts its results."""
        return {"top_k": self.spec.top_k, "Ids": self.ids, "Shares": self.shares}

    def gating_glsl(self) -> dict[str, Any]:
        """What include/gating.glsl declares."""
        values = {
            **self.scoring(),
            "GROUPS": self.spec.groups,
            "GROUPS_KEPT": self.spec.groups_kept,
            "PADDED_EXPERTS": next_power_of_two(self.spec.experts),
            "SPLIT_LOGITS": self.split,
        }
        if self.spec.group_top_k == 1:  # the shader's default is 2
            values["GROUP_TOP_K"] = 1
        return values

    def top_k_glsl(self) -> dict[str, Any]:
        """What include/top_k.glsl declares, and the buffers for its results."""
        return self.gating_glsl() | self.choices() | {"PADDED_TOP_K": self._padded_top_k}

    @property
    def needs_descriptors(self) -> bool:
        """By address, NVIDIA's driver 580 picks wrong experts in the top-k that runs twice: see include/top_k.glsl."""
        return self._padded_top_k > self.lanes.size

    @property
    def _padded_top_k(self) -> int:
        return max(8, next_power_of_two(self.spec.top_k))


@dataclass(frozen=True)
class ProductJob:
    """output[slot] = matrices[ids[slot]] · input + bias. Of two matrices, the output is the GLU of both products.

    Attributes:
        biases: One for each of `matrices`, or none.
        weigh_input: Multiply each slot's input by its routing weight, from `shares`.
        glu: What include/glu.glsl declares.
        gathered: The buffers that the gather's pre-pass has filled.
        routing: The top-k, for a kernel that does it on the way.
        summing: For a kernel that adds up the slots: its values for the residual, the scales and empty slots.
    """

    stage: str
    matrices: Sequence[Any]
    input: Activations
    output: Activations
    ids: Any = None
    shares: Any = None
    biases: Sequence[Any] = ()
    weigh_input: bool = False
    glu: Mapping[str, Any] = field(default_factory=dict)
    gathered: Mapping[str, Any] = field(default_factory=dict)
    routing: RouterJob | None = None
    summing: Mapping[str, Any] = field(default_factory=dict)


def glu_glsl(spec: MoESpec) -> dict[str, Any]:
    """What include/glu.glsl declares."""
    return {"ACTIVATION": ACTIVATIONS.index(spec.activation), "GLU_LIMIT": spec.glu_limit, "GLU_ALPHA": spec.glu_alpha}


def copy_rows(
    stage: str, source: Any, target: Any, rows: int, source_width: int, target_width: int, **options: Any
) -> Dispatch:
    """Cut f32 rows to another width, or pad them with zeros. combine/copy_rows.comp has the `options`."""
    values = {
        "Input": source,
        "Output": target,
        "rows": rows,
        "input_width": source_width,
        "output_width": target_width,
        "Ids": None,
        "Shares": None,
        "Bias": None,
        **options,
    }
    return Dispatch(stage, Shader("combine/copy_rows.comp"), ceil_div(rows * target_width, 64), values)
