"""Where the controls stand, and the layers that this asks for."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from vklab.bench.limits import Limits
from vklab.gpu.device import Device
from vklab.kernels.lanes import usual_size
from vklab.kernels.variant import BaseVariant
from vklab.moe.formats import FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec

PLAN, PEER = "vklab", "ggml"  # they stand among the kernels, under the names of their engines
SLIDERS = {"experts": "experts", "top_k": "top k", "tokens": "batch", "subgroup_size": "subgroup"}

Row = dict[str, Any]
Round = dict[str, Row]  # by kernel: rows that were timed in turns


class Cell(NamedTuple):
    """One setting of the choices and the sliders."""

    model: str
    weights: str
    routing: str
    experts: int
    top_k: int
    tokens: int
    subgroup_size: int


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
            return cls(256, 1 << 16, 64 << 20, 250_000, 3e8, 0.5)
        return cls(4096, 1 << 26, min(512 << 20, memory_bytes // 32), 20_000, 5e9, 3.0)

    def scaled(self, model: str) -> MoESpec:
        """The model with the wider of d_model and d_ff halved until it fits.

        The widths depend on no other control, and stay whole blocks of every format that the model can have.
        """
        spec = PRESETS[model]
        step = max(64, *(FORMATS[name].block for name in formats_for(model)))
        while spec.d_model * spec.d_ff > self.matrix_weights or spec.experts * spec.expert_bytes > self.layer_bytes:
            if max(spec.d_model, spec.d_ff) <= step:
                break
            half = max(step, max(spec.d_model, spec.d_ff) // 2 // step * step)
            spec = replace(spec, d_ff=half) if spec.d_ff >= spec.d_model else replace(spec, d_model=half)
        return spec

    def spec(self, cell: Cell) -> MoESpec:
        """Raises ValueError if the model's rules for routing forbid the cell, or if its weights are too large."""
        spec = replace(self.scaled(cell.model), experts=cell.experts, top_k=cell.top_k, weights=cell.weights)
        if (size := spec.experts * spec.expert_bytes) > 4 * self.layer_bytes:
            raise ValueError(
                f"its weights take {size >> 20:,} MiB, and the playground stops at {self.layer_bytes >> 18:,}"
            )
        return spec


def formats_for(model: str) -> list[str]:
    """Those whose blocks divide the model's widths."""
    spec = PRESETS[model]
    return [name for name, format in FORMATS.items() if not (spec.d_model % format.block or spec.d_ff % format.block)]


@dataclass(frozen=True, eq=False)
class Source:
    """A device to measure on or, with no `device`, the `rounds` that were recorded on one."""

    label: str
    budget: Budget
    grid: dict[str, list[Any]]  # the values of each field of a cell
    modes: dict[int, str]  # how each subgroup size is run
    device: Device | None = None
    rounds: dict[Cell, Round] = field(default_factory=dict)
    limits: Limits | None = None

    @property
    def native_size(self) -> int:
        if self.device:
            return usual_size(self.device.capabilities, on_tiles=True)  # the one at which no kernel spills
        return {mode: size for size, mode in self.modes.items()}["native"]

    def options(self, name: str, model: str) -> list[Any]:
        if name == "weights":
            return [each for each in self.grid[name] if each in formats_for(model)]
        if name in ("experts", "top_k"):
            return sorted({*self.grid[name], getattr(PRESETS[model], name)})
        return self.grid[name]


@dataclass(frozen=True)
class View:
    """Curves against `x` or, with `y`, a map over both."""

    source: Source
    cell: Cell
    kernels: dict[str, BaseVariant | None]  # all that can be ticked
    ticked: tuple[str, ...] = ()
    x: str = "tokens"
    y: str | None = None
    attempt: int = 0  # raised to measure everything again

    @property
    def shown(self) -> tuple[str, ...]:
        return PLAN, *self.ticked

    def values(self, axis: str) -> list[int]:
        return self.source.options(axis, self.cell.model)

    def over(self, *axes: str) -> list[Cell]:
        """The cells along these axes. Those that share their weights follow each other, the lightest first."""
        ranges = [self.values(name) if name in axes else [value] for name, value in self.cell._asdict().items()]
        return [cell for cell in map(Cell._make, product(*ranges)) if cell.top_k <= cell.experts]

    @cached_property
    def cells(self) -> list[Cell]:
        return self.over(self.x, self.y or self.x)

    @cached_property
    def widths(self) -> tuple[int, int]:
        spec = self.source.budget.scaled(self.cell.model)
        return spec.d_model, spec.d_ff
