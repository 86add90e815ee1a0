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
    model_types: tuple[str, ...]  # as config.json calls it
    architectures: tuple[str, ...]  # as GGUF calls it
    spec: dict[str, Any] = field(default_factory=dict)  # fields of MoESpec; the two below let a file override them
    config_keys: dict[str, str] = field(default_factory=dict)  # field → key that config.json must have
    optional_keys: dict[str, str] = field(default_factory=dict)  # field → key that it may have
    gguf_spec: dict[str, Any] = field(default_factory=dict)  # where llama.cpp assumes something else
    transposed: bool = False  # these two describe its safetensors: see StoredLayer
    interleaved: bool = False


_ONE_WIDTH = {"d_ff": "intermediate_size"}  # in the other families, that is the width of a dense layer
_NORM = {"renormalize": "norm_topk_prob"}
_SCALED = {"scale": "routed_scaling_factor", "shared_experts": "n_shared_experts"}
_GROUPED = _SCALED | {"groups": "n_group", "groups_kept": "topk_group"}
_BIASED_SIGMOID = {"gating": "sigmoid", "selection_bias": True}

FAMILIES = (
    Family(("granitemoe",), ("granitemoe",), config_keys=_ONE_WIDTH),
    Family(("mixtral",), ("llama",), config_keys=_ONE_WIDTH),
    Family(("olmoe",), ("olmoe",), {"renormalize": False}, config_keys=_ONE_WIDTH, optional_keys=_NORM),
    Family(("qwen3_moe",), ("qwen3moe",), {"renormalize": False}, optional_keys=_NORM, gguf_spec={"renormalize": True}),
    Family(("qwen3_next",), ("qwen3next",), {"shared_experts": 1}, optional_keys=_NORM),
    Family(("qwen3_5_moe", "qwen3_5_moe_text"), ("qwen35moe",), {"shared_experts": 1}),
    Family(
        ("gpt_oss",),
        ("gpt-oss",),
        {"gating": "topk_softmax", "router_bias": True, "expert_bias": True, "activation": "swiglu_oai"},
        config_keys=_ONE_WIDTH,
        optional_keys={"glu_limit": "swiglu_limit", "glu_alpha": "swiglu_alpha"},
        transposed=True,
        interleaved=True,
    ),
    Family(
        ("deepseek_v3", "kimi_k2"),
        ("deepseek2",),
        _BIASED_SIGMOID,
        config_keys=_GROUPED,
        optional_keys=_NORM | {"gating": "scoring_func"},
        gguf_spec={"gating": "softmax", "renormalize": False},
    ),
    Family(
        ("deepseek_v4",),
        ("deepseek4",),
        {"gating": "sqrt_softplus", "selection_bias": True, "activation": "swiglu_clamped"},
        config_keys=_SCALED | {"glu_limit": "swiglu_limit"},
        optional_keys={"gating": "scoring_func"},
    ),
    Family(
        ("glm4_moe",),
        ("glm4moe",),
        _BIASED_SIGMOID,
        config_keys=_GROUPED,
        optional_keys=_NORM,
        gguf_spec={"renormalize": False},
    ),
    Family(
        ("llama4", "llama4_text"),
        ("llama4",),
        {"gating": "sigmoid", "renormalize": False, "weight_on_input": True, "shared_experts": 1},
        config_keys=_ONE_WIDTH,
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


def choose_layer(layer: int | None, layers: int, obstacle: Callable[[int], str | None]) -> int:
    """Check `layer`, or pick the first that will do. `obstacle` says what is wrong with a layer, if anything."""
    usable = [index for index in range(layers) if not obstacle(index)]
    if not usable:
        raise ValueError(f"no layer has a learned router: layer 0 {obstacle(0)}")
    if layer is None:
        return usable[0]
    try:
        layer = check_int("layer", layer, 0, layers - 1)
    except ValueError as error:
        raise ValueError(f"{error}: that is out of range for a model of {layers} layers") from None
    if layer not in usable:
        nearest = min(usable, key=lambda index: abs(index - layer))
        raise ValueError(f"layer {layer} {obstacle(layer)}. The nearest that vklab can run is layer={nearest}.")
    return layer
