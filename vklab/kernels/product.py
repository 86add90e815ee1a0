"""One mul_mat_id on one device: its shape, how a kernel is launched on it, and how long that may take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Shader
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
    """Old versions of lavapipe silently end an invocation's loops after so many turns."""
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
        """For one of its `matrices`."""
        return self.slots * self.rows * self.cols

    @property
    def steps(self) -> int:
        """The length of a row, in steps of 64 columns."""
        return padded(self.cols) // STEP

    @property
    def strips(self) -> int:
        """The height of a matrix, in strips of 16 rows."""
        return padded(self.rows) // STRIP

    @property
    def code_bits(self) -> int:
        """The bits of one weight, without its scales."""
        return FORMATS[self.format].code_bits

    @property
    def tokens_per_expert(self) -> float:
        """On average over all experts, those that get none included."""
        return self.slots / self.experts

    @property
    def active_experts(self) -> float:
        """How many experts get any token, on average, under uniform routing."""
        chance = min(1, self.top_k / self.experts)  # that one token takes a given expert
        return self.experts * (1 - (1 - chance) ** self.tokens)

    @property
    def tokens_per_active_expert(self) -> float:
        return self.slots / self.active_experts

    @property
    def largest_workgroup(self) -> int:
        return self.capabilities.largest_workgroup(self.lanes.hardware)

    @property
    def registers(self) -> int:
        return self.lanes.registers(self.capabilities)

    def tiles_per_expert(self, tile_tokens: int) -> int:
        """The tiles that an expert needs if every token takes it."""
        return ceil_div(self.tokens * self.repeats, tile_tokens)


@dataclass(frozen=True)
class Launch:
    """A kernel's shader, its count of workgroups and its specialization constants. `WORKGROUP` is one of those."""

    shader: Shader
    grid: Any
    constants: Mapping[str, Any]
    id_reads: int = 0  # how often the workgroups read an id to find their tokens; it counts towards the time limit


@dataclass(frozen=True, kw_only=True)
class Pace:
    """A rough model of a kernel's time, fitted on an H100. The rates are those of one compute unit."""

    bytes_per_us: float
    dequantized_weights_per_us: float
    multiply_adds_per_us: float = math.inf
    overhead_us: float = 0  # for a layer: what the dispatches around the products take

    def time_us(self, product: Product, passes: float) -> float:
        """The time at the rate that limits it. `passes` counts how often an expert's matrix is read."""
        format = FORMATS[product.format]
        weights = passes * product.matrices * product.rows * product.cols
        on_one_unit_us = max(
            weights * format.block_bytes / format.block / self.bytes_per_us,
            weights / self.dequantized_weights_per_us,
            product.matrices * product.multiply_adds / self.multiply_adds_per_us,
        )
        return on_one_unit_us / product.capabilities.compute_units
