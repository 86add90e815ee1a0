"""What is measured (a point), and how (a method)."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from vklab.arguments import check_bool, check_choice, check_int
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.drafts import DRAFTS, Draft
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.kernels.plan import Policy
from vklab.kernels.variants import ROUTERS, VARIANTS
from vklab.moe.routing import Routing
from vklab.moe.spec import MAX_TOKENS, MoESpec

ENGINES = ("vklab", "ggml", "torch")
OPS = ("layer", "topk_moe", "mul_mat_id")
CACHE_BYTES = {"gpu": 256 << 20, "cpu": 64 << 20}  # Vulkan does not tell; these are well above today's last levels


@dataclass(frozen=True, eq=False)
class Point:
    """One thing to measure.

    Attributes:
        op: "layer" has its residual. "mul_mat_id" is one product with the gate's shape, [d_ff, d_model].
        shared_input: For "mul_mat_id": a token's slots share one input, as for gate and up, but not for down.
        ggml_dir: The folder of ggml's libraries, if not the usual one.
        drafts: The user's own shaders that the policy names, as they were when the point was made.
    """

    spec: MoESpec
    tokens: int = 1
    routing: Routing = "uniform"
    engine: str = "vklab"
    op: str = "layer"
    policy: Policy = field(default_factory=Policy)
    seed: int = 0
    shared_input: bool = True
    ggml_dir: Path | None = None
    drafts: tuple[Draft, ...] = field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.spec, MoESpec):
            raise TypeError(f"spec must be a MoESpec, such as vklab.preset('granite-3b'), not {self.spec!r}")
        object.__setattr__(self, "tokens", check_int("tokens", self.tokens, 1, MAX_TOKENS))
        check_int("seed", self.seed, 0, 2**63)
        check_bool("shared_input", self.shared_input)
        check_choice("engine", self.engine, ENGINES)
        check_choice("op", self.op, OPS)
        for name, choices in (("variant", [*VARIANTS]), ("router", [*ROUTERS]), ("subgroup_size", SUBGROUP_SIZES)):
            if (value := getattr(self.policy, name)) is not None:
                check_choice(name, value, choices)
        named = (self.policy.variant, self.policy.router) if self.engine == "vklab" else ()
        object.__setattr__(self, "drafts", tuple(DRAFTS[name] for name in named if name in DRAFTS))

    def columns(self) -> dict[str, Any]:
        """What names this point in a table of results."""
        spec = self.spec
        return {
            "model": spec.name,
            "weights": "/".join(dict.fromkeys(spec.formats)) if self.op == "layer" else spec.weights,
            **{name: getattr(spec, name) for name in ("experts", "top_k", "d_model", "d_ff")},
            "tokens": self.tokens,
            "routing": self.routing if isinstance(self.routing, str) else "recorded",
            "op": self.op,
            "engine": self.engine,
        }


@dataclass(frozen=True)
class Method:
    """How to time. docs/measuring.md gives the reasons.

    Attributes:
        clock: "device" is GPU timestamps, and gives the median. "wall" is the host's clock around a submission, the
            only one that all engines share; it gives the best sample, since its noise only ever adds.
        layers: How many dependent layers make one submission. Fewer are used if they would take over `submission_s`.
        samples: How many submissions to time. After `budget_s`, three are enough.
        stages: Also time each stage, in a run of its own.
        floor: Also give each point its distance from the device's limits, which are measured once.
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

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, ("cold", "warm"))
        check_choice("clock", self.clock, ("device", "wall"))
        check_int("layers", self.layers, 1, 256)
        check_int("samples", self.samples, 1, 10_000)

    @classmethod
    def suited_to(cls, capabilities: Capabilities, **changes: Any) -> "Method":
        """A CPU has no clock to ramp up and no dispatch cost to spread, and is slow enough as it is."""
        method = cls(layers=1, samples=9, warm_up_s=0.02, budget_s=0.5) if capabilities.kind == "cpu" else cls()
        return replace(method, **{name: value for name, value in changes.items() if value is not None})

    def describe(self, layers: int) -> str:
        clock = "median of device timestamps" if self.clock == "device" else "best wall time"
        return f"{clock}, {self.cache} cache, {layers} per submission"


SPEC_FIELDS = tuple(entry.name for entry in fields(MoESpec))
