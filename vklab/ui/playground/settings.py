"""Where the controls stand, and the layer that this makes on a device."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from vklab.bench.point import Point
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.kernels.names import USER_SHADERS, find
from vklab.kernels.plan import Plan, Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import BaseVariant
from vklab.moe.formats import FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec

PEER = "ggml"


@dataclass(frozen=True)
class Budget:
    """What keeps a kind of device responsive."""

    most_tokens: int
    matrix_weights: int  # in one matrix of one expert
    layer_bytes: int
    run_us: float  # a curve ends where its next point would take longer
    quick_flops: float  # a point with more is too slow to run where it cannot be stopped

    @classmethod
    def of(cls, capabilities: Capabilities) -> "Budget":
        if capabilities.kind == "cpu":
            return cls(256, 1 << 14, 64 << 20, 250_000, 6e7)
        return cls(4096, 1 << 26, min(512 << 20, capabilities.memory_bytes // 16), 50_000, 5e9)

    @property
    def batches(self) -> list[int]:
        return [1 << power for power in range(self.most_tokens.bit_length())]


def scale_down(spec: MoESpec, budget: Budget) -> MoESpec:
    """Halve the wider of d_model and d_ff, in whole blocks, until the layer is within the budget or cannot shrink."""
    step = max(64, FORMATS[spec.weights].block)
    while spec.d_model * spec.d_ff > budget.matrix_weights or spec.experts * spec.expert_bytes > budget.layer_bytes:
        if max(spec.d_model, spec.d_ff) <= step:
            break
        half = max(step, max(spec.d_model, spec.d_ff) // 2 // step * step)
        spec = replace(spec, d_ff=half) if spec.d_ff >= spec.d_model else replace(spec, d_model=half)
    return spec


def formats_for(model: str) -> list[str]:
    """Those whose blocks divide the model's widths."""
    spec = PRESETS[model]
    return [name for name, format in FORMATS.items() if not (spec.d_model % format.block or spec.d_ff % format.block)]


@dataclass(frozen=True)
class Settings:
    device: Device
    model: str
    weights: str
    routing: str
    experts: int
    top_k: int
    tokens: int
    subgroup_size: int
    with_peer: bool
    drafts: tuple[BaseVariant, ...] = field(
        default_factory=lambda: tuple(USER_SHADERS.values())
    )  # an edit outdates the curves

    @property
    def budget(self) -> Budget:
        return Budget.of(self.device.capabilities)

    @cached_property
    def spec(self) -> MoESpec:
        """Raises ValueError if the model's rules for routing forbid these experts and this top_k."""
        full = replace(PRESETS[self.model], experts=self.experts, top_k=self.top_k, weights=self.weights)
        return scale_down(full, self.budget)

    @cached_property
    def plan(self) -> Plan:
        return tuned_plan(self.spec, self.tokens, self.device, Policy(subgroup_size=self.subgroup_size))

    @property
    def own_kernels(self) -> list[str]:
        """Those not edited or forgotten since. A user's router runs in front of the variant that the plan picks."""
        return [draft.name for draft in self.drafts if USER_SHADERS.get(draft.name) == draft]

    def same_curves(self, other: "Settings") -> bool:
        """The batch only picks a point on the curves, and the peer only adds one."""
        return self == replace(other, tokens=self.tokens, with_peer=self.with_peer)

    def point(self, kernel: str, tokens: int) -> Point:
        if kernel == PEER:
            return Point(self.spec, tokens, self.routing, engine=PEER)
        return Point(
            self.spec,
            tokens,
            self.routing,
            policy=Policy(subgroup_size=self.subgroup_size).using(find("kernel", kernel)),
        )

    def describe(self) -> str:
        spec, lanes = self.spec, self.plan.lanes
        shape = f"{spec.experts} experts, top {spec.top_k}, {spec.d_model} × {spec.d_ff} {spec.weights}"
        return f"{shape}, {self.routing}, subgroup {lanes.size} {lanes.mode}"
