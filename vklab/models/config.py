"""A MoESpec from a model's config.json."""

import re
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from vklab.arguments import check_choice, check_int
from vklab.models.families import (
    BY_MODEL_TYPE,
    DENSE,
    HASH_ROUTED,
    MAX_LAYERS,
    Family,
    choose_layer,
    find_family,
    refuse_latent_experts,
)
from vklab.models.files import File
from vklab.moe.spec import MoESpec

# The names that the families have for each field of MoESpec.
_KEYS = {
    "experts": "n_routed_experts num_local_experts num_experts moe_num_experts",
    "top_k": "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    "d_model": "hidden_size",
    "d_ff": "moe_intermediate_size",
    "gating": "scoring_func moe_router_activation_func",
    "renormalize": "norm_topk_prob moe_renormalize",
    "scale": "routed_scaling_factor",
    "selection_bias": "use_expert_bias use_routing_bias",
    "groups": "n_group num_expert_group",
    "groups_kept": "topk_group",
    "glu_limit": "swiglu_limit",
    "glu_alpha": "swiglu_alpha",
    "shared_experts": "n_shared_experts num_shared_experts moe_num_shared_experts",
}
_ONLY = {"hidden_act": ("silu", "swish"), "topk_method": ("noaux_tc",)}
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def read_spec(file: File, name: str, layer: int | None) -> MoESpec:
    """The spec, in the weight format that the config declares."""
    _, spec, config = read_config(file, name, layer)
    dtype = config.get("dtype") or config.get("torch_dtype")
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method", "an unnamed method") if isinstance(quantization, dict) else quantization
    if method == "mxfp4" or config.get("expert_dtype") == "fp4":
        return replace(spec, weights="mxfp4")
    spec = replace(spec, weights=_DTYPES.get(str(dtype), spec.weights))
    if unknown := method or (str(dtype) not in _DTYPES and dtype):
        warnings.warn(f"{file.name}: vklab has no {unknown} weights, so this spec says {spec.weights}", stacklevel=3)
    return spec


def read_config(file: File, name: str, layer: int | None) -> tuple[Family, MoESpec, dict[str, Any]]:
    """The model's family, its spec in the default weight format, and the language model's settings."""
    config = file.read_json()
    text = config.get("text_config")
    config = {
        key: value
        for part in (config, text if isinstance(text, dict) else {})
        for key, value in part.items()
        if value is not None
    }
    with file.blamed():
        family = find_family(BY_MODEL_TYPE, _value(config, "model_type"), _mentions_experts(config))
        layers = _value(config, "num_hidden_layers", default=len(_blocks(config)) or None)
        layers = check_int("num_hidden_layers", layers, 1, MAX_LAYERS)
        _obstacle(config, 0)  # checks the keys that it reads
    layer = choose_layer(layer, layers, partial(_obstacle, config))
    with file.blamed():
        return family, _spec(config, family, name, layer), config


def _mentions_experts(config: dict[str, Any]) -> bool:
    blocks = _blocks(config)
    if config.get("enable_moe_block") is False or (blocks and not any(blocks)):
        return False
    if counts := [config[key] for key in _KEYS["experts"].split() if key in config]:
        return any(counts)
    return any(
        _mentions_experts(value) if isinstance(value, dict) else value and re.search("expert|moe", key)
        for key, value in config.items()
    )


def _value(config: dict[str, Any], keys: str, default: Any = None) -> Any:
    """The value that goes by any of these names. Without a default, it must be there."""
    found = {key: config[key] for key in keys.split() if key in config}
    if (first := next(iter(found.values()), default)) is None:
        raise ValueError(f"{' or '.join(keys.split())} is missing")
    if any(value != first for value in found.values()):
        raise ValueError(f"{' and '.join(found)} disagree")
    return first


def _spec(config: dict[str, Any], family: Family, name: str, layer: int) -> MoESpec:
    for key, choices in (_ONLY | family.only).items():
        check_choice(key, config.get(key, choices[0]), choices)
    refuse_latent_experts(config)
    keys = _KEYS | ({"d_ff": "intermediate_size"} if family.one_width else {})
    given = [field for field in family.reads.split() if config.keys() & keys[field].split()]
    fields = dict(family.spec)
    for field in ("experts", "top_k", "d_model", "d_ff", *family.needs.split(), *given):
        value = _value(config, keys[field])
        fields[field] = value[layer] if isinstance(value, list) and layer < len(value) else value  # one for each layer
    if fields.get("gating") == "sqrtsoftplus":
        fields["gating"] = "sqrt_softplus"
    if "topk_method" in family.only:  # DeepSeek-V2 takes each group's best expert, or ignores its groups
        is_grouped = config.get("topk_method") == "group_limited_greedy"
        fields |= {"group_top_k": 1} if is_grouped else {"groups": 1, "groups_kept": 1}
    try:
        return MoESpec(name=name, **fields)
    except (TypeError, ValueError) as error:
        culprit = [key for key in keys.get(str(error).split()[0], "").split() if key in config]
        raise ValueError(f"{error} (set by {culprit[0]})" if culprit else error) from None


def _blocks(config: dict[str, Any]) -> list[bool]:
    """In Nemotron, a layer is attention, Mamba or experts. This says which have experts."""
    kinds = config.get("hybrid_override_pattern") or config.get("layers_block_type")
    found = [kind in ("E", "moe") for kind in kinds] if isinstance(kinds, str | list) else []
    return found if config.get("model_type") == "nemotron_h" else []


def _obstacle(config: dict[str, Any], layer: int) -> str | None:
    """Why a layer has no learned router, if it has none. Each family uses one or two of these keys."""

    def count(keys: str, default: int, low: int = 0) -> int:
        return check_int(" or ".join(config.keys() & keys.split()), _value(config, keys, default), low, MAX_LAYERS)

    def listed(key: str, kind: type) -> list[Any]:
        if not isinstance(value := config.get(key, []), list) or not all(isinstance(item, kind) for item in value):
            raise ValueError(f"{key} must be a list of {kind.__name__}, not {value!r}")
        return value

    if kinds := listed("mlp_layer_types", str):
        return {"dense": DENSE, "hash_moe": HASH_ROUTED}.get(kinds[layer]) if layer < len(kinds) else DENSE
    if isinstance(config.get("moe_layer_freq"), list):
        return None if listed("moe_layer_freq", int)[layer : layer + 1] == [1] else DENSE
    if blocks := _blocks(config):
        return None if any(blocks[layer : layer + 1]) else DENSE
    if "moe_layers" in config:
        return None if layer in listed("moe_layers", int) else DENSE
    is_dense = (
        layer < count("first_k_dense_replace num_dense_layers moe_layer_start_index", 0),
        0 <= count("moe_layer_end_index", -1, low=-1) < layer,
        layer % count("moe_layer_freq", 1, low=1),
        (layer + 1) % count("decoder_sparse_step moe_layer_interval interleave_moe_layer_step", 1, low=1),
        layer in listed("mlp_only_layers", int),
    )
    return HASH_ROUTED if layer < count("num_hash_layers", 0) else DENSE if any(is_dense) else None
