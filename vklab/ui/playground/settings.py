"""Where the controls stand, the layers that this asks for, and what is known of one such layer."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from vklab.bench.limits import Limits
from vklab.gpu.capabilities import MIB
from vklab.gpu.device import Device
from vklab.kernels.lanes import usual_size
from vklab.kernels.variant import BaseVariant
from vklab.moe.formats import FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec
from vklab.results.row import Row

# A "kernel" here is whatever gets a curve: a variant, a user's shader, a peer, or the plan's pick.
# The last two go by the names of their engines.
PLAN = "vklab"
SLIDERS = {"experts": "experts", "top_k": "top k", "tokens": "batch", "subgroup_size": "subgroup"}
FIRST_BATCH = 8
FIRST_TICKED = ("matvec", "tiled_sorted")  # beside the peers


class Cell(NamedTuple):
    """One setting of the choices and the sliders."""

    model: str
    weights: str
    routing: str
    experts: int
    top_k: int
    tokens: int
    subgroup_size: int


@dataclass(frozen=True, kw_only=True)
class Gap(Row):
    """Stands in for a row that was never measured, and gives the reason. No table of results holds it."""

    word: str = ""  # such as "cut off", where the status would not say it
    lighter_us: float = math.nan  # of a kernel that was cut off as too slow: its time on less work


@dataclass(frozen=True)
class Round:
    """The rows of one cell, by kernel. They were timed in turns."""

    rows: dict[str, Row] = field(default_factory=dict)
    why: str = ""  # the plan's reason for its pick
    plan: tuple[tuple[str, str], ...] = ()  # the lines of `explain`
    is_quick_look: bool = False  # a rough time, which a full round will replace


@dataclass(frozen=True)
class Budget:
    """What keeps a kind of device responsive."""

    most_tokens: int
    matrix_weights: int  # in one matrix of one expert
    layer_bytes: int  # for a model's own experts and format; other choices may take four times as much
    run_us: float  # a curve ends where its next point would take longer
    quick_flops: float  # a point with more is too slow to run where it cannot be stopped
    patience_s: float  # how long a measurement that is no longer wanted may go on, to save restarting its process

    @classmethod
    def of(cls, kind: str, memory_bytes: int) -> "Budget":
        if kind == "cpu":
            return cls(
                most_tokens=256,
                matrix_weights=256 * 256,
                layer_bytes=64 * MIB,
                run_us=250_000,
                quick_flops=3e8,
                patience_s=0.5,
            )
        return cls(
            most_tokens=4096,
            matrix_weights=8192 * 8192,
            layer_bytes=min(512 * MIB, memory_bytes // 32),
            run_us=20_000,
            quick_flops=5e9,
            patience_s=3.0,
        )

    def scaled(self, model: str) -> MoESpec:
        """The model with the wider of d_model and d_ff halved until it fits.

        The widths depend on no other control, and stay whole blocks of every format that the model can have.
        """
        spec = PRESETS[model]
        step = max(64, *(FORMATS[name].block for name in formats_for(model)))
        while spec.d_model * spec.d_ff > self.matrix_weights or spec.experts * spec.expert_bytes > self.layer_bytes:
            wider = max(spec.d_model, spec.d_ff)
            if wider <= step:
                break
            half = max(step, wider // 2 // step * step)
            spec = replace(spec, d_ff=half) if spec.d_ff == wider else replace(spec, d_model=half)
        return spec

    def spec(self, cell: Cell) -> MoESpec:
        """Raises ValueError if the model's rules for routing forbid the cell, or if its weights are too large."""
        spec = replace(self.scaled(cell.model), experts=cell.experts, top_k=cell.top_k, weights=cell.weights)
        weight_bytes = spec.experts * spec.expert_bytes
        most_bytes = 4 * self.layer_bytes
        if weight_bytes > most_bytes:
            raise ValueError(
                f"its weights take {weight_bytes // MIB:,} MiB, and the playground stops at {most_bytes // MIB:,}"
            )
        return spec


def formats_for(model: str) -> list[str]:
    """Those whose blocks divide the model's widths."""
    spec = PRESETS[model]
    return [name for name, each in FORMATS.items() if spec.d_model % each.block == 0 and spec.d_ff % each.block == 0]


@dataclass(frozen=True, eq=False)
class Origin:
    """Where the figures come from: a device to measure on or, with no `device`, the `rounds` of a recording."""

    label: str
    budget: Budget
    grid: dict[str, list[Any]]  # the values of each field of a cell
    modes: dict[int, str]  # how each subgroup size is run
    peers: tuple[str, ...]  # the other engines; a map of the speed-up is against the first
    device: Device | None = None
    rounds: dict[Cell, Round] = field(default_factory=dict)
    limits: Limits | None = None

    @property
    def native_size(self) -> int:
        if self.device:
            return usual_size(self.device.capabilities, on_tiles=True)  # the one at which no kernel spills
        return max(size for size, mode in self.modes.items() if mode == "native")

    def options(self, name: str, model: str) -> list[Any]:
        """The values that a field of a cell can take with this model."""
        if name == "weights":
            return [each for each in self.grid[name] if each in formats_for(model)]
        if name in ("experts", "top_k"):
            return sorted({*self.grid[name], getattr(PRESETS[model], name)})
        return self.grid[name]


@dataclass(frozen=True)
class View:
    """Curves against `x` or, with `y`, a map over both."""

    origin: Origin
    cell: Cell
    kernels: dict[str, BaseVariant | None]  # all that can be ticked; a peer has no variant
    ticked: tuple[str, ...] = ()
    x: str = "tokens"
    y: str | None = None
    attempt: int = 0  # raised to measure everything again

    @property
    def shown(self) -> tuple[str, ...]:
        return PLAN, *self.ticked

    @property
    def shown_peers(self) -> list[str]:
        return [name for name in self.ticked if name in self.origin.peers]

    def values(self, axis: str) -> list[int]:
        return self.origin.options(axis, self.cell.model)

    def over(self, *axes: str) -> list[Cell]:
        """The cells along these axes. Those that share their weights follow each other, the lightest first."""
        ranges = [self.values(name) if name in axes else [value] for name, value in self.cell._asdict().items()]
        cells = [Cell._make(values) for values in product(*ranges)]
        return [cell for cell in cells if cell.top_k <= cell.experts]

    @cached_property
    def cells(self) -> list[Cell]:
        return self.over(self.x, self.y) if self.y else self.over(self.x)

    @cached_property
    def widths(self) -> tuple[int, int]:
        spec = self.origin.budget.scaled(self.cell.model)
        return spec.d_model, spec.d_ff
