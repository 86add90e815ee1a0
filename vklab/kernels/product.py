"""One mul_mat_id on one device, as the variants see it when they choose a grid or refuse."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import STEP, STRIP, ceil_div, padded
from vklab.moe.formats import FORMATS

Tunables = Mapping[str, Any]


def next_power_of_two(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_loops(capabilities: Capabilities, turns: int, what: str) -> None:
    limit = capabilities.max_loop_turns
    require(turns < limit, f"{what} may loop {turns:,} times, and this driver stops at {limit:,}; update Mesa")


def require_format(format: str) -> None:
    require(format in FORMATS, f'vklab\'s kernels do not read {format} weights; engine="ggml" may')


@dataclass(frozen=True)
class Product:
    """Each of `tokens` has `top_k` slots, and each slot multiplies an input by one expert's [rows, cols] matrix."""

    capabilities: Capabilities
    lanes: Lanes
    format: str
    experts: int
    rows: int
    cols: int
    tokens: int
    top_k: int
    slots_per_input: int = 1  # top_k where a token's slots share one input, as for gate and up
    matrices: int = 1  # 2 for gate and up together
    repeats: int = 1  # how often one token may name the same expert
    sums_slots: bool = False  # the kernel also adds up each token's slots
    activates: bool = False  # the kernel also applies the activation

    def __post_init__(self) -> None:
        require_format(self.format)

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def input_rows(self) -> int:
        return self.slots // self.slots_per_input

    @property
    def multiply_adds(self) -> int:
        return self.slots * self.rows * self.cols

    @property
    def steps(self) -> int:
        return padded(self.cols) // STEP

    @property
    def strips(self) -> int:
        return padded(self.rows) // STRIP

    @property
    def active_experts(self) -> float:
        """How many experts get any token, on average, under uniform routing."""
        return self.experts * (1 - (1 - min(1, self.top_k / self.experts)) ** self.tokens)

    @property
    def sharing(self) -> float:
        """The tokens that an active expert gets, on average."""
        return self.slots / self.active_experts

    @property
    def largest_workgroup(self) -> int:
        return self.capabilities.largest_workgroup(self.lanes.hardware)

    @property
    def registers(self) -> int:
        return self.lanes.registers(self.capabilities)

    def tiles_per_expert(self, tile_tokens: int) -> int:
        return ceil_div(self.tokens * self.repeats, tile_tokens)

    def require_room(self, workgroup: int, shared_bytes: int = 0) -> None:
        """Also counts the shared memory with which include/lanes.glsl emulates a wide subgroup."""
        limits = self.capabilities
        shared_bytes += 56 * workgroup // self.lanes.hardware if self.lanes.mode == "emulated" else 0
        require(
            workgroup <= self.largest_workgroup,
            f"{workgroup} invocations are over the limit of {self.largest_workgroup}",
        )
        require(
            shared_bytes <= limits.shared_bytes,
            f"{shared_bytes} bytes of shared memory are over the limit of {limits.shared_bytes}",
        )


@dataclass(frozen=True)
class Launch:
    """A kernel's grid and constants. For a kernel on tiles of tokens, the grid is that of one tile."""

    grid: Any
    constants: Mapping[str, Any] = field(default_factory=dict)


class Pace(NamedTuple):
    """A rough model of a kernel's time: what one compute unit does in a µs. Fitted on an H100."""

    bytes: float
    weights: float  # dequantized
    multiply_adds: float = math.inf

    def time_us(self, product: Product, passes: float) -> float:
        """`passes` counts how often an expert's matrix is read."""
        weights, format = passes * product.matrices * product.rows * product.cols, FORMATS[product.format]
        alone_us = max(
            weights * format.block_bytes / format.block / self.bytes,
            weights / self.weights,
            product.matrices * product.multiply_adds / self.multiply_adds,
        )
        return alone_us / product.capabilities.compute_units
