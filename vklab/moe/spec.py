"""The shape and arithmetic of a MoE layer, as plain data."""

from dataclasses import KW_ONLY, dataclass, replace

from vklab.arguments import check_bool, check_choice, check_float, check_int
from vklab.moe.formats import GGML_FORMATS

MAX_EXPERTS = 1024
MAX_WIDTH = 65_536
MAX_TOKENS = 1 << 20
MAX_GROUPS = 32

# The shaders number these by position.
GATINGS = ("softmax", "topk_softmax", "sigmoid", "sqrt_softplus")
ACTIVATIONS = ("swiglu", "swiglu_oai", "swiglu_clamped", "geglu", "relu2")


@dataclass(frozen=True)
class MoESpec:
    """The routed part of a MoE block. Shared experts are dense: they are counted here, and never computed.

    Attributes:
        weights: The experts' format. `up_weights` and `down_weights` override it for one tensor.
        gating: How logits become weights. "topk_softmax" is a softmax over the chosen logits alone.
        renormalize: Divide the k weights by their sum. `scale` multiplies them afterwards.
        selection_bias: A bias per expert changes the choice, never the weight.
        router_bias: A bias per expert is added to the logits.
        groups: Experts form this many equal groups, and a token chooses from its `groups_kept` best. A group's
            score is the sum of its `group_top_k` best, one or two.
        activation: "swiglu" is silu(gate)·up. "swiglu_clamped" and "swiglu_oai" first cap gate at `glu_limit` and clamp
            up to ±`glu_limit`; "swiglu_oai" then takes gate·sigmoid(`glu_alpha`·gate)·(up + 1). "geglu" is
            gelu(gate)·up, in the tanh approximation. "relu2" is relu(up)², for experts with no gate matrix.
        expert_bias: Gate, up and down each add a bias.
        expert_scale: A factor per expert multiplies its output.
        weight_on_input: The routing weight multiplies an expert's input, not its output.
    """

    experts: int
    top_k: int
    d_model: int
    d_ff: int
    weights: str = "f16"
    _: KW_ONLY
    up_weights: str | None = None
    down_weights: str | None = None
    gating: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    selection_bias: bool = False
    router_bias: bool = False
    groups: int = 1
    groups_kept: int = 1
    activation: str = "swiglu"
    glu_limit: float = 7.0
    glu_alpha: float = 1.702
    expert_bias: bool = False
    weight_on_input: bool = False
    shared_experts: int = 0
    group_top_k: int = 2
    expert_scale: bool = False
    name: str = "custom"

    def __post_init__(self) -> None:
        ranges = {
            "experts": (1, MAX_EXPERTS),
            "top_k": (1, self.experts),
            "d_model": (1, MAX_WIDTH),
            "d_ff": (1, MAX_WIDTH),
            "groups": (1, MAX_GROUPS),
            "groups_kept": (1, self.groups),
            "group_top_k": (1, 2),
            "shared_experts": (0, MAX_EXPERTS),
        }
        for name, (low, high) in ranges.items():
            object.__setattr__(self, name, check_int(name, getattr(self, name), low, high))
        for name in ("renormalize", "selection_bias", "router_bias", "expert_bias", "expert_scale", "weight_on_input"):
            check_bool(name, getattr(self, name))
        check_float("scale", self.scale)
        check_float("glu_limit", self.glu_limit, above=0)
        check_float("glu_alpha", self.glu_alpha, above=0)
        check_choice("gating", self.gating, GATINGS)
        check_choice("activation", self.activation, ACTIVATIONS)
        self._check_groups()
        for field, format, width in zip(
            ("weights", "up_weights", "down_weights"), self.formats, ("d_model", "d_model", "d_ff"), strict=True
        ):
            check_choice(field, format, GGML_FORMATS)
            if getattr(self, width) % GGML_FORMATS[format].block:
                raise ValueError(
                    f"{width} must be a multiple of {GGML_FORMATS[format].block} for {format} weights, "
                    f"not {getattr(self, width)}"
                )

    def _check_groups(self) -> None:
        if self.groups == 1:
            return
        if self.experts % self.groups or self.experts < 2 * self.groups:
            raise ValueError(f"experts must divide into {self.groups} groups of two or more, not {self.experts}")
        if self.top_k > (reachable := self.experts // self.groups * self.groups_kept):
            raise ValueError(f"top_k must be at most the {reachable} experts of the kept groups, not {self.top_k}")

    @property
    def formats(self) -> tuple[str, str, str]:
        """The formats of gate, up and down."""
        return self.weights, self.up_weights or self.weights, self.down_weights or self.weights

    @property
    def has_gate(self) -> bool:
        return self.activation != "relu2"

    @property
    def matrix_formats(self) -> dict[str, str]:
        """The matrices that an expert has, with their formats."""
        gate, up, down = self.formats
        return ({"gate": gate} if self.has_gate else {}) | {"up": up, "down": down}

    @property
    def expert_bytes(self) -> int:
        """The size of one expert's matrices in a GGUF file."""
        return sum(GGML_FORMATS[format].bytes_for(self.d_model * self.d_ff) for format in self.matrix_formats.values())

    def with_formats(self, gate: str, up: str, down: str) -> "MoESpec":
        """A copy with these formats. It overrides `weights` only for a matrix whose format differs."""
        up_weights = None if up == gate else up
        down_weights = None if down == gate else down
        return replace(self, weights=gate, up_weights=up_weights, down_weights=down_weights)

    def flops(self, tokens: int) -> int:
        """The multiplications and additions of the router and the chosen experts."""
        return 2 * tokens * self.d_model * (self.experts + len(self.matrix_formats) * self.top_k * self.d_ff)
