"""What each family of models does without saying so in its files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vklab.arguments import check_int

MAX_LAYERS = 4096
DENSE = "is dense: it has no routed experts"
HASH_ROUTED = "is hash-routed: it looks its experts up by token id, which a layer's input does not hold"


@dataclass(frozen=True)
class Family:
    model_types: str  # as config.json calls it, separated by spaces
    architectures: str  # as GGUF calls it
    spec: dict[str, Any] = field(default_factory=dict)  # fields of MoESpec
    needs: str = ""  # fields that config.json must set, beside the shape
    reads: str = ""  # fields that it may set
    only: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # its keys that vklab can follow for some values
    one_width: bool = False  # d_ff is intermediate_size, which in other families is the width of a dense layer
    gguf_spec: dict[str, Any] = field(default_factory=dict)  # where llama.cpp assumes something else
    block: str = r"(?:mlp|ffn|feed_forward|block_sparse_moe|mixer)\.(?!shared_)(.+)"  # its safetensors in a layer
    transposed: bool = False  # for these two, see StoredLayer
    interleaved: bool = False


_SHARED = {"shared_experts": 1}
_NO_NORM = {"renormalize": False}
_SIGMOID = {"gating": "sigmoid", "selection_bias": True}
_GROUPED = "scale shared_experts groups groups_kept"

FAMILIES = (
    Family("granitemoe", "granitemoe", one_width=True),
    Family("granitemoehybrid", "granitehybrid", _SHARED, one_width=True),
    Family("mixtral", "llama", one_width=True),
    Family("olmoe", "olmoe", _NO_NORM, reads="renormalize", one_width=True),
    Family("qwen2_moe", "qwen2moe", _NO_NORM | _SHARED, reads="renormalize"),
    Family("qwen3_moe", "qwen3moe", _NO_NORM, reads="renormalize", gguf_spec={"renormalize": True}),
    Family("qwen3_next", "qwen3next", _SHARED, reads="renormalize"),
    Family("qwen3_vl_moe qwen3_vl_moe_text", "qwen3vlmoe", transposed=True),
    Family("qwen3_5_moe qwen3_5_moe_text", "qwen35moe", _SHARED),
    Family(
        "gpt_oss",
        "gpt-oss",
        {"gating": "topk_softmax", "router_bias": True, "expert_bias": True, "activation": "swiglu_oai"},
        reads="glu_limit glu_alpha",
        one_width=True,
        transposed=True,
        interleaved=True,
    ),
    Family(
        "deepseek_v2",
        "deepseek2",
        _NO_NORM,
        reads=_GROUPED,
        only={
            "topk_method": ("greedy", "group_limited_greedy"),
            "norm_topk_prob": (False,),
            "scoring_func": ("softmax",),
        },
    ),
    Family(
        "deepseek_v3 deepseek_v32 kimi_k2 glm4_moe glm4_moe_lite glm_moe_dsa",
        "deepseek32 glm4moe glm-dsa",
        _SIGMOID,
        needs=_GROUPED,
        reads="renormalize gating",
        gguf_spec=_NO_NORM,
    ),
    Family(
        "deepseek_v4",
        "deepseek4",
        {"gating": "sqrt_softplus", "selection_bias": True, "activation": "swiglu_clamped"},
        needs="scale shared_experts glu_limit",
        reads="gating",
    ),
    Family("kimi_linear", "kimi-linear", _SIGMOID, needs="scale", reads=f"{_GROUPED} renormalize gating"),
    Family("mimo_v2_flash", "mimo2", _SIGMOID, reads=f"{_GROUPED} renormalize gating"),
    Family("minimax_m2", "minimax-m2", _SIGMOID, reads="gating selection_bias", one_width=True),
    Family("lfm2_moe", "lfm2moe", _SIGMOID, reads="scale renormalize selection_bias"),
    Family("ernie4_5_moe", "ernie4_5-moe", {"selection_bias": True}, reads="shared_experts"),
    Family("hunyuan_v1_moe", "hunyuan-moe", _SHARED, one_width=True),
    Family(
        "nemotron_h",
        "nemotron_h_moe",
        _SIGMOID | {"activation": "relu2"},
        reads=f"{_GROUPED} renormalize",
        only={"mlp_hidden_act": ("relu2",), "mlp_bias": (False,)},
        gguf_spec=_NO_NORM,
    ),
    Family(
        "gemma4 gemma4_text",
        "gemma4",
        _SHARED | {"activation": "geglu", "expert_scale": True},
        only={"hidden_activation": ("gelu_pytorch_tanh",)},
        block=r"((?:router|experts|pre_feedforward_layernorm_2)\..+)",
    ),
    Family(
        "llama4 llama4_text",
        "llama4",
        _NO_NORM | _SHARED | {"gating": "sigmoid", "weight_on_input": True},
        one_width=True,
        transposed=True,
    ),
)

BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types.split()}
BY_ARCHITECTURE = {name: family for family in FAMILIES for name in family.architectures.split()}


def refuse_latent_experts(settings: dict[str, Any]) -> None:
    if settings.get("moe_latent_size"):
        raise ValueError("unknown architecture: its experts work in a latent space that is narrower than the router's")


def find_family(known: dict[str, Family], name: Any, has_experts: bool) -> Family:
    if not has_experts:
        raise ValueError(f"this is a dense model ({name}): it has no experts")
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"unknown architecture {name!r}: vklab knows how {', '.join(sorted(known))} route their tokens. "
            "Describe another model with MoESpec."
        )
    return known[name]


def choose_layer(layer: int | None, layers: int, obstacle: Callable[[int], str | None]) -> int:
    """Check `layer`, or pick the first that will do. `obstacle` says what is wrong with a layer, if anything."""
    if layer is not None:
        try:
            layer = check_int("layer", layer, 0, layers - 1)
        except ValueError as error:
            raise ValueError(f"{error}: that is out of range for a model of {layers} layers") from None
    by_distance = sorted(range(layers), key=lambda index: abs(index - (layer or 0)))
    nearest = next((index for index in by_distance if not obstacle(index)), None)
    if nearest is None:
        index = next((index for index in by_distance if obstacle(index) != DENSE), by_distance[0])
        raise ValueError(f"no layer can be loaded: layer {index} {obstacle(index)}")
    if layer not in (None, nearest):
        raise ValueError(f"layer {layer} {obstacle(by_distance[0])}. The nearest that would load is layer={nearest}.")
    return nearest
