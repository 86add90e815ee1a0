"""How long to time, and at what sizes, on a GPU and on a CPU. docs/measuring.md gives the reasons."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vklab.arguments import check_choice
from vklab.gpu.capabilities import GIB, Capabilities
from vklab.moe.presets import preset
from vklab.moe.spec import MoESpec
from vklab.results.table import SHAPE_COLUMNS

CACHE_BYTES = {"gpu": 256 << 20, "cpu": 64 << 20}  # Vulkan does not tell; these exceed today's largest caches


def share_of(free_bytes: int) -> int:
    """The memory for one engine's copies of the weights, or for one probe.

    A peer may take 5/3 of this, if it holds gate and up both apart and merged, and two peers must fit beside vklab.
    """
    if free_bytes > 16 * GIB:
        return free_bytes // 5
    return free_bytes // 8


@dataclass(frozen=True)
class Method:
    """How to time.

    Attributes:
        cache: "cold" gives each layer its own weights, and "warm" repeats one layer.
        clock: "device" is GPU timestamps, and gives the median. "wall" is the host's clock around a submission, the
            only one that all engines share; it gives the best sample, since its noise only ever adds.
        layers: How many layers make one submission. Fewer are used if they would take over `submission_s`.
        samples: How many submissions to time. After `budget_s` for each point, three are enough.
        warm_up_s: How long the points run before the first sample.
        stages: Also time each stage, in a run of its own.
        floor: Also give each point its distance from the device's limits, which are measured once.
        profile: Also describe and time each dispatch. With `machine_code`, keep what the driver made of it.
        free_bytes: The device's free memory, which `Bench` reads once, so that all engines get as many copies.
    """

    cache: str = "cold"
    clock: str = "device"
    layers: int = 32
    samples: int = 15
    warm_up_s: float = 0.1
    budget_s: float = 5.0
    submission_s: float = 0.5
    stages: bool = True
    floor: bool = True
    profile: bool = False
    machine_code: bool = False
    free_bytes: int = 1 << 62

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, ("cold", "warm"))
        check_choice("clock", self.clock, ("device", "wall"))

    def copies(self, weight_bytes: int, capabilities: Capabilities) -> int:
        """As in a model, each layer of a cold chain has its own weights, as far as its share of memory goes."""
        if self.cache == "warm":
            return 1
        share_bytes = share_of(min(self.free_bytes, capabilities.memory_bytes))
        return max(1, min(self.layers, share_bytes // weight_bytes))

    def describe(self, layers: int) -> str:
        clock = "median of device timestamps" if self.clock == "device" else "best wall time"
        return f"{clock}, {self.cache} cache, {layers} per submission"


@dataclass(frozen=True)
class _Purpose:
    """What differs from `Method`'s defaults."""

    everywhere: dict[str, Any] = field(default_factory=dict)
    on_gpu: dict[str, Any] = field(default_factory=dict)
    on_cpu: dict[str, Any] = field(default_factory=dict)


# A CPU has no clock to ramp up and no dispatch cost to spread, and is slow enough as it is.
_ON_ANY_CPU: dict[str, Any] = dict(layers=1, samples=9, warm_up_s=0.02, budget_s=0.5)
_PURPOSES = {
    "full": _Purpose(),
    "compare": _Purpose(dict(stages=False, samples=6)),
    "profile": _Purpose(dict(stages=False, floor=False, profile=True, machine_code=True, samples=1)),
    "review": _Purpose(dict(stages=False)),
    "tune": _Purpose(
        dict(stages=False, floor=False, samples=6, warm_up_s=0.02),
        on_gpu=dict(layers=8, submission_s=0.05),
    ),
    "quick": _Purpose(
        dict(stages=False, floor=False, samples=5),
        on_gpu=dict(layers=8, warm_up_s=0.02, budget_s=0.2, submission_s=0.02),
        on_cpu=dict(warm_up_s=0, budget_s=0.05),
    ),
    # A peer needs all 32 layers to spread the cost of a submission. Our kernels get as many as fill a millisecond.
    "live": _Purpose(
        dict(clock="wall", floor=False, samples=6),
        on_gpu=dict(warm_up_s=0.01, budget_s=0.3, submission_s=0.001),
        on_cpu=dict(budget_s=0.15),
    ),
    "once": _Purpose(dict(stages=False, floor=False, cache="warm", clock="wall", layers=1, samples=1, warm_up_s=0)),
}


def method_for(capabilities: Capabilities, purpose: str = "full", **changes: Any) -> Method:
    """Without timestamps, the clock is the host's. Each row's `method` says so."""
    settings = _PURPOSES[purpose]
    if capabilities.on_cpu:
        method = Method(**_ON_ANY_CPU | settings.everywhere | settings.on_cpu | changes)
    else:
        method = Method(**settings.everywhere | settings.on_gpu | changes)
    if not capabilities.timestamp_ns:
        return replace(method, clock="wall")
    return method


class _Defaults(NamedTuple):
    """The models and the batches for each kind of device."""

    cpu: tuple[list[MoESpec], list[int]]
    integrated: tuple[list[MoESpec], list[int]]
    discrete: tuple[list[MoESpec], list[int]]


_GRANITE_1B = preset("granite-1b")
_GRANITE_3B = preset("granite-3b")
SMALL = MoESpec(8, 2, 256, 256, "q8_0", name="small")
NARROW = replace(_GRANITE_3B, d_model=384, d_ff=128, name="granite-3b, quarter width")
STAND_INS = {spec.name: spec for spec in (SMALL, NARROW)}  # what a CPU measures in place of a real model
_DEFAULTS = {
    "bench": _Defaults(
        cpu=([NARROW], [1, 4, 8, 32, 128]),
        integrated=([_GRANITE_3B], [1, 4, 8, 32, 128, 512]),
        discrete=([_GRANITE_3B], [1, 4, 8, 32, 128, 512, 4096]),
    ),
    "compare": _Defaults(
        cpu=([SMALL], [1, 16]),
        integrated=([_GRANITE_1B], [1, 8, 64]),
        discrete=([_GRANITE_3B, preset("qwen3-30b"), preset("gpt-oss-20b")], [1, 8, 64, 512]),
    ),
    "edit": _Defaults(
        cpu=([SMALL], [1, 16]),
        integrated=([_GRANITE_1B], [1, 64]),
        discrete=([_GRANITE_3B], [1, 512]),
    ),
    "review": _Defaults(
        cpu=([MoESpec(16, 4, 256, 256, "q8_0")], [4, 64]),
        integrated=([_GRANITE_1B], [4, 512]),
        discrete=([_GRANITE_1B], [4, 512]),
    ),
}
# A side may take an eighth of the memory (see `share_of`), in which two copies of a model's weights should fit.
_LEAST_COPIES_IN_MEMORY = 16


def default_cases(
    capabilities: Capabilities, purpose: str, changed: Collection[str] = ()
) -> tuple[list[MoESpec], list[int]]:
    """The models and batches to measure where the user names none.

    Models after the first are left out unless there is room for two sides' copies of their weights. `changed` names the
    settings that the user gave. With a shape among them, a lone model is the user's own, and loses its name.
    """
    defaults = _DEFAULTS[purpose]
    by_kind = {"cpu": defaults.cpu, "discrete": defaults.discrete}
    (first, *others), batches = by_kind.get(capabilities.kind, defaults.integrated)
    room_bytes = capabilities.memory_bytes // _LEAST_COPIES_IN_MEMORY
    others = [spec for spec in others if spec.experts * spec.expert_bytes <= room_bytes]
    if not others and any(name in changed for name in SHAPE_COLUMNS):
        first = replace(first, name=MoESpec.name)
    return [first, *others], list(batches)
