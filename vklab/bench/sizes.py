"""How long to time, and at what sizes, on a GPU and on a CPU. docs/measuring.md gives the reasons."""

from dataclasses import dataclass, replace
from typing import Any

from vklab.arguments import check_choice
from vklab.gpu.capabilities import GIB, Capabilities
from vklab.moe.presets import preset
from vklab.moe.spec import MoESpec

CACHE_BYTES = {"gpu": 256 << 20, "cpu": 64 << 20}  # Vulkan does not tell; these are well above today's last levels


def share_of(free_bytes: int) -> int:
    """The memory for one engine's copies of the weights, or for one probe.

    ggml takes 5/3 of this, since it holds gate and up both apart and merged, and two builds must fit beside vklab.
    """
    return free_bytes // (5 if free_bytes > 16 * GIB else 8)


@dataclass(frozen=True)
class Method:
    """How to time.

    Attributes:
        clock: "device" is GPU timestamps, and gives the median. "wall" is the host's clock around a submission, the
            only one that all engines share; it gives the best sample, since its noise only ever adds.
        layers: How many layers make one submission. Fewer are used if they would take over `submission_s`.
        samples: How many submissions to time. After `budget_s`, three are enough.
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
        wanted = self.layers if self.cache == "cold" else 1
        return max(1, min(wanted, share_of(min(self.free_bytes, capabilities.memory_bytes)) // weight_bytes))

    def describe(self, layers: int) -> str:
        clock = "median of device timestamps" if self.clock == "device" else "best wall time"
        return f"{clock}, {self.cache} cache, {layers} per submission"


# A CPU has no clock to ramp up and no dispatch cost to spread, and is slow enough as it is.
_ON_CPU = dict(layers=1, samples=9, warm_up_s=0.02, budget_s=0.5)
_BARE = dict(stages=False, floor=False)
# purpose: what differs from `Method` everywhere, what further on a GPU, and what on a CPU
_RECIPES: dict[str, tuple[dict[str, Any], ...]] = {
    "full": ({}, {}, {}),
    "compare": (dict(samples=6, stages=False), {}, {}),
    "profile": (dict(_BARE, profile=True, machine_code=True, samples=1), {}, {}),
    "review": (_BARE, {}, {}),
    "tune": (dict(_BARE, samples=6, warm_up_s=0.02), dict(layers=8, submission_s=0.05), {}),
    "quick": (
        dict(_BARE, samples=5),
        dict(layers=8, warm_up_s=0.02, budget_s=0.2, submission_s=0.02),
        dict(warm_up_s=0, budget_s=0.05),
    ),
    # ggml needs all 32 layers to spread the cost of a submission. Our kernels get as many as fill a millisecond.
    "live": (
        dict(clock="wall", floor=False, samples=6),
        dict(warm_up_s=0.01, budget_s=0.3, submission_s=0.001),
        dict(budget_s=0.15),
    ),
    "once": (dict(_BARE, cache="warm", clock="wall", layers=1, samples=1, warm_up_s=0), {}, {}),
}

SMALL = MoESpec(8, 2, 256, 256, "q8_0", name="small")
_GRANITE_1B, _GRANITE_3B = preset("granite-1b"), preset("granite-3b")
_NARROW = replace(_GRANITE_3B, d_model=384, d_ff=128, name="granite-3b, quarter width")
# purpose: the models and batches for a CPU, for an integrated GPU, and for a discrete one
_CASES: dict[str, tuple[tuple[list[MoESpec], list[int]], ...]] = {
    "bench": (
        ([_NARROW], [1, 4, 8, 32, 128]),
        ([_GRANITE_3B], [1, 4, 8, 32, 128, 512]),
        ([_GRANITE_3B], [1, 4, 8, 32, 128, 512, 4096]),
    ),
    "compare": (
        ([SMALL], [1, 16]),
        ([_GRANITE_1B], [1, 8, 64]),
        ([_GRANITE_3B, preset("qwen3-30b"), preset("gpt-oss-20b")], [1, 8, 64, 512]),
    ),
    "edit": (([SMALL], [1, 16]), ([_GRANITE_1B], [1, 64]), ([_GRANITE_3B], [1, 512])),
    "review": (([MoESpec(16, 4, 256, 256, "q8_0")], [4, 64]), ([_GRANITE_1B], [4, 512]), ([_GRANITE_1B], [4, 512])),
    "lesson": (([SMALL], [1, 4, 16]), ([_GRANITE_3B], [1, 32, 512]), ([_GRANITE_3B], [1, 32, 512])),
}


def method_for(capabilities: Capabilities, purpose: str = "full", **changes: Any) -> Method:
    """Without timestamps, the clock is the host's. Each row's `method` says so."""
    everywhere, on_gpu, on_cpu = _RECIPES[purpose]
    recipe = {**_ON_CPU, **everywhere, **on_cpu} if capabilities.on_cpu else everywhere | on_gpu
    method = Method(**recipe | changes)
    return method if capabilities.timestamp_ns else replace(method, clock="wall")


def default_cases(capabilities: Capabilities, purpose: str) -> tuple[list[MoESpec], list[int]]:
    """Models after the first are left out unless there is room for two sides' copies of their weights."""
    (first, *more), batches = _CASES[purpose][{"cpu": 0, "discrete": 2}.get(capabilities.kind, 1)]
    return [first, *(s for s in more if 16 * s.experts * s.expert_bytes <= capabilities.memory_bytes)], list(batches)
