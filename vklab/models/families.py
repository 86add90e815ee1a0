"""What each family of models does without saying so in its files, and which of a model's layers can be loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vklab.arguments import check_int

MAX_LAYERS = 4096

# Why a layer has no learned router. Each completes the sentence "layer 3 …".
DENSE = "is dense: it has no routed experts"
HASH_ROUTED = "is hash-routed: it looks its experts up by token id, which a layer's input does not hold"


@dataclass(frozen=True)
class Family:
    """Models whose MoE layers compute alike.

    Attributes:
        model_types: Its names in config.json.
        architectures: Its names in a GGUF file.
        spec: Fields of MoESpec that hold unless the model's file sets them.
        gguf_spec: Fields for which llama.cpp assumes something else.
        required: Fields that config.json must set, beside the shape.
        optional: Fields that config.json may set. The family's own code ignores the keys of any other field.
        allowed_values: Keys of config.json that vklab can follow only for these values.
        d_ff_key: The key of config.json that has the experts' width.
        block_pattern: Matches the safetensors of the routed block within a layer. Its group is the name in the block.
        transposed: Stacked float matrices are [experts, cols, rows].
        interleaved: The rows of a merged gate and up matrix alternate.
    """

    model_types: list[str]
    architectures: list[str]
    spec: dict[str, Any] = field(default_factory=dict)
    gguf_spec: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    allowed_values: dict[str, list[Any]] = field(default_factory=dict)
    d_ff_key: str = "moe_intermediate_size"
    block_pattern: str = r"(?:mlp|ffn|feed_forward|block_sparse_moe|mixer)\.(?!shared_)(.+)"
    transposed: bool = False
    interleaved: bool = False


_ONE_SHARED = {"shared_experts": 1}
_NOT_RENORMALIZED = {"renormalize": False}
_BIASED_SIGMOID = {"gating": "sigmoid", "selection_bias": True}
_DEEPSEEK_FIELDS = ["scale", "shared_experts", "groups", "groups_kept"]

FAMILIES = (
    Family(["granitemoe"], ["granitemoe"], d_ff_key="intermediate_size"),
    Family(["granitemoehybrid"], ["granitehybrid"], _ONE_SHARED, d_ff_key="intermediate_size"),
    Family(["mixtral"], ["llama"], d_ff_key="intermediate_size"),
    Family(
        ["mistral4"],
        ["mistral4"],
        gguf_spec=_NOT_RENORMALIZED,
        required=["shared_experts"],
        optional=["scale", "groups", "groups_kept", "renormalize"],
    ),
    Family(["olmoe"], ["olmoe"], _NOT_RENORMALIZED, optional=["renormalize"], d_ff_key="intermediate_size"),
    Family(["qwen2_moe"], ["qwen2moe"], _NOT_RENORMALIZED | _ONE_SHARED, optional=["renormalize"]),
    Family(["qwen3_moe"], ["qwen3moe"], _NOT_RENORMALIZED, gguf_spec={"renormalize": True}, optional=["renormalize"]),
    Family(
        ["qwen3_next", "qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"],
        ["qwen3next", "qwen4exp"],
        _ONE_SHARED,
        optional=["renormalize"],
    ),
    Family(["qwen3_vl_moe", "qwen3_vl_moe_text"], ["qwen3vlmoe"], transposed=True),
    Family(["qwen3_omni_moe", "qwen3_omni_moe_text"], [], optional=["renormalize"]),  # in GGUF it is a Qwen3-VL
    Family(["qwen3_5_moe", "qwen3_5_moe_text"], ["qwen35moe"], _ONE_SHARED),
    Family(
        ["gpt_oss"],
        ["gpt-oss"],
        {"gating": "topk_softmax", "router_bias": True, "expert_bias": True, "activation": "swiglu_oai"},
        optional=["glu_limit", "glu_alpha"],
        d_ff_key="intermediate_size",
        transposed=True,
        interleaved=True,
    ),
    Family(
        ["deepseek_v2"],
        ["deepseek2"],
        _NOT_RENORMALIZED,
        optional=_DEEPSEEK_FIELDS,
        allowed_values={
            "topk_method": ["greedy", "group_limited_greedy"],
            "norm_topk_prob": [False],
            "scoring_func": ["softmax"],
        },
    ),
    Family(
        [
            "deepseek_v3",
            "deepseek_v32",
            "kimi_k2",
            "exaone_moe",
            "solar_open",
            "glm4_moe",
            "glm4_moe_lite",
            "glm4v_moe",
            "glm4v_moe_text",
            "glm_moe_dsa",
        ],
        ["deepseek32", "exaone-moe", "glm4moe", "glm-dsa"],
        _BIASED_SIGMOID,
        gguf_spec=_NOT_RENORMALIZED,
        required=_DEEPSEEK_FIELDS,
        optional=["renormalize", "gating"],
    ),
    Family(
        ["deepseek_v4"],
        ["deepseek4"],
        {"gating": "sqrt_softplus", "selection_bias": True, "activation": "swiglu_clamped"},
        required=["scale", "shared_experts", "glu_limit"],
        optional=["gating"],
    ),
    Family(
        ["glm5_next", "glm5_next_text"],
        ["glm5-next"],
        _BIASED_SIGMOID | {"activation": "swiglu_clamped"},
        gguf_spec=_NOT_RENORMALIZED,
        required=[*_DEEPSEEK_FIELDS, "glu_limit"],
        optional=["renormalize", "gating"],
    ),
    Family(
        ["kimi_linear"],
        ["kimi-linear"],
        _BIASED_SIGMOID,
        required=["scale"],
        optional=["shared_experts", "groups", "groups_kept", "renormalize", "gating"],
    ),
    Family(["mimo_v2_flash"], ["mimo2"], _BIASED_SIGMOID, optional=[*_DEEPSEEK_FIELDS, "renormalize", "gating"]),
    Family(
        ["minimax_m2"],
        ["minimax-m2"],
        _BIASED_SIGMOID,
        optional=["gating", "selection_bias"],
        d_ff_key="intermediate_size",
    ),
    Family(["lfm2_moe"], ["lfm2moe"], _BIASED_SIGMOID, optional=["scale", "renormalize", "selection_bias"]),
    Family(["ernie4_5_moe"], ["ernie4_5-moe"], {"selection_bias": True}, optional=["shared_experts"]),
    Family(["hunyuan_v1_moe"], ["hunyuan-moe"], _ONE_SHARED, d_ff_key="intermediate_size"),
    Family(
        ["nemotron_h"],
        ["nemotron_h_moe"],
        _BIASED_SIGMOID | {"activation": "relu2"},
        gguf_spec=_NOT_RENORMALIZED,
        optional=[*_DEEPSEEK_FIELDS, "renormalize"],
        allowed_values={"mlp_hidden_act": ["relu2"], "mlp_bias": [False]},
    ),
    Family(
        ["gemma4", "gemma4_text"],
        ["gemma4"],
        _ONE_SHARED | {"activation": "geglu", "expert_scale": True},
        allowed_values={"hidden_activation": ["gelu_pytorch_tanh"]},
        block_pattern=r"((?:router|experts|pre_feedforward_layernorm_2)\..+)",
    ),
    Family(
        ["llama4", "llama4_text"],
        ["llama4"],
        _NOT_RENORMALIZED | _ONE_SHARED | {"gating": "sigmoid", "weight_on_input": True},
        d_ff_key="intermediate_size",
        transposed=True,
    ),
)

BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
BY_ARCHITECTURE = {name: family for family in FAMILIES for name in family.architectures}


def find_family(known: dict[str, Family], name: Any, has_experts: bool) -> Family:
    if not has_experts:
        raise ValueError(f"this is a dense model ({name}): it has no experts")
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"unknown architecture {name!r}: vklab knows how {', '.join(sorted(known))} route their tokens. "
            "Describe another model with MoESpec."
        )
    return known[name]


def refuse_latent_experts(settings: dict[str, Any]) -> None:
    if settings.get("moe_latent_size"):
        raise ValueError("unknown architecture: its experts work in a latent space that is narrower than the router's")


def choose_layer(layer: int | None, layer_count: int, obstacle: Callable[[int], str | None]) -> int:
    """Check that `layer` can be loaded, or for None pick the first that can.

    `obstacle` says what is wrong with a layer, and gives None for one that loads.
    """
    wanted = 0 if layer is None else _check_layer_index(layer, layer_count)
    by_distance = sorted(range(layer_count), key=lambda index: abs(index - wanted))
    nearest = next((index for index in by_distance if not obstacle(index)), None)
    if nearest is None:
        # A layer with experts has a more useful reason than a dense one.
        example = next((index for index in by_distance if obstacle(index) != DENSE), wanted)
        raise ValueError(f"no layer can be loaded: layer {example} {obstacle(example)}")
    if layer is not None and nearest != wanted:
        raise ValueError(f"layer {wanted} {obstacle(wanted)}. The nearest that would load is layer={nearest}.")
    return nearest


def _check_layer_index(layer: int, layer_count: int) -> int:
    try:
        return check_int("layer", layer, 0, layer_count - 1)
    except ValueError as error:
        raise ValueError(f"{error}: that is out of range for a model of {layer_count} layers") from None
