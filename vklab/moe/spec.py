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

    Args:
        experts: How many routed experts there are, up to 1,024.
        top_k: How many of them each token uses.
        d_model: The width of a token.
        d_ff: The width inside an expert.
        weights: The format of the experts' matrices, such as "f16" or "q4_k". Widths must be whole blocks of it.
        up_weights: Another format for the up matrices.
        down_weights: Another format for the down matrices.
        gating: How logits become weights: "softmax", "sigmoid", "sqrt_softplus", or "topk_softmax" for a softmax over
            the chosen logits alone.
        renormalize: Divide a token's top_k weights by their sum.
        scale: Multiplies the weights after that.
        selection_bias: A bias per expert changes the choice, never the weight.
        router_bias: A bias per expert is added to the logits.
        groups: The experts form this many equal groups.
        groups_kept: A token chooses its experts from this many groups, its best.
        activation: "swiglu" is silu(gate)·up, and "swiglu_clamped" the same after `glu_limit`. "swiglu_oai" is
            gate·sigmoid(`glu_alpha`·gate)·(up + 1), also after `glu_limit`. "geglu" is gelu(gate)·up, in the tanh
            approximation. "relu2" is relu(up)², for experts with no gate matrix.
        glu_limit: Caps gate at this value, and clamps up to ± this value. Only two activations use it.
        glu_alpha: The slope of the sigmoid in "swiglu_oai".
        expert_bias: Gate, up and down each add a bias.
        weight_on_input: The routing weight multiplies an expert's input, not its output.
        shared_experts: How many shared experts the model has beside these.
        group_top_k: A group's score is the sum of this many of its best scores, one or two.
        expert_scale: A factor per expert multiplies its output.
        name: The model's name in tables and charts.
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
        self._check_count("experts", 1, MAX_EXPERTS)
        self._check_count("top_k", 1, self.experts)
        self._check_count("d_model", 1, MAX_WIDTH)
        self._check_count("d_ff", 1, MAX_WIDTH)
        self._check_count("groups", 1, MAX_GROUPS)
        self._check_count("groups_kept", 1, self.groups)
        self._check_count("group_top_k", 1, 2)
        self._check_count("shared_experts", 0, MAX_EXPERTS)
        for name in ("renormalize", "selection_bias", "router_bias", "expert_bias", "expert_scale", "weight_on_input"):
            check_bool(name, getattr(self, name))
        check_float("scale", self.scale)
        check_float("glu_limit", self.glu_limit, above=0)
        check_float("glu_alpha", self.glu_alpha, above=0)
        check_choice("gating", self.gating, GATINGS)
        check_choice("activation", self.activation, ACTIVATIONS)
        self._check_groups()
        gate, up, down = self.formats
        self._check_format("weights", gate, "d_model")
        self._check_format("up_weights", up, "d_model")
        self._check_format("down_weights", down, "d_ff")

    def _check_count(self, field: str, low: int, high: int) -> None:
        """Also stores the field as a Python int: a numpy integer could overflow in sizes."""
        object.__setattr__(self, field, check_int(field, getattr(self, field), low, high))

    def _check_groups(self) -> None:
        if self.groups == 1:
            return
        if self.experts % self.groups or self.experts < 2 * self.groups:
            raise ValueError(f"experts must divide into {self.groups} groups of two or more, not {self.experts}")
        reachable = self.experts // self.groups * self.groups_kept
        if self.top_k > reachable:
            raise ValueError(f"top_k must be at most the {reachable} experts of the kept groups, not {self.top_k}")

    def _check_format(self, field: str, format: str, width_field: str) -> None:
        check_choice(field, format, GGML_FORMATS)
        block = GGML_FORMATS[format].block
        width = getattr(self, width_field)
        if width % block:
            raise ValueError(f"{width_field} must be a multiple of {block} for {format} weights, not {width}")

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
        if self.has_gate:
            return {"gate": gate, "up": up, "down": down}
        return {"up": up, "down": down}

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
        """The multiplications and additions of the router and the chosen experts.

        Args:
            tokens: The size of the batch.
        """
        return 2 * tokens * self.d_model * (self.experts + len(self.matrix_formats) * self.top_k * self.d_ff)
