"""A MoESpec from a model's config.json."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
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
)
from vklab.models.files import File
from vklab.moe.spec import MoESpec

_SHAPE_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
    "d_model": ("hidden_size",),
    "d_ff": ("moe_intermediate_size",),
}
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def read_spec(file: File, name: str, layer: int | None) -> MoESpec:
    """The spec, in the weight format that the config declares."""
    _, spec, config = read_config(file, name, layer)
    dtype = config.get("dtype") or config.get("torch_dtype")
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method", "an unnamed method") if isinstance(quantization, dict) else quantization
    if method == "mxfp4":
        return replace(spec, weights="mxfp4")
    spec = replace(spec, weights=_DTYPES.get(str(dtype), spec.weights))
    if unknown := method or (str(dtype) not in _DTYPES and dtype):
        warnings.warn(f"{file.name}: vklab has no {unknown} weights, so this spec says {spec.weights}", stacklevel=3)
    return spec


def read_config(file: File, name: str, layer: int | None) -> tuple[Family, MoESpec, dict[str, Any]]:
    """The model's family, its spec in the default weight format, and the language model's settings."""
    config = file.read_json()
    if isinstance(text := config.get("text_config"), dict):
        config |= {key: value for key, value in text.items() if value is not None}
    with file.blamed():
        model_type = _required(config, "model_type")
        family = find_family(BY_MODEL_TYPE, model_type, _mentions_experts(config))
        spec = _spec(config, family, name)
        layers = check_int("num_hidden_layers", _required(config, "num_hidden_layers"), 1, MAX_LAYERS)
        obstacle = _obstacles(config, family.model_types[0], layers)
    choose_layer(layer, layers, obstacle)
    return family, spec, config


def _mentions_experts(config: dict[str, Any]) -> bool:
    return any(
        _mentions_experts(value) if isinstance(value, dict) else value and re.search("expert|moe", key)
        for key, value in config.items()
    )


def _required(config: dict[str, Any], *keys: str) -> Any:
    """The value that goes by any of these names."""
    values = [config[key] for key in keys if config.get(key) is not None]
    if not values:
        raise ValueError(f"{' or '.join(keys)} is missing")
    if any(value != values[0] for value in values[1:]):
        raise ValueError(f"{' and '.join(key for key in keys if key in config)} disagree")
    return values[0]


def _spec(config: dict[str, Any], family: Family, name: str) -> MoESpec:
    check_choice("hidden_act", config.get("hidden_act", "silu"), ("silu", "swish"))
    check_choice("topk_method", config.get("topk_method", "noaux_tc"), ("noaux_tc",))
    keys = _SHAPE_KEYS | {field: (key,) for field, key in family.config_keys.items()}
    keys |= {field: (key,) for field, key in family.optional_keys.items() if key in config}
    fields = family.spec | {field: _required(config, *names) for field, names in keys.items()}
    if fields.get("gating") == "sqrtsoftplus":
        fields["gating"] = "sqrt_softplus"
    try:
        return MoESpec(name=name, **fields)
    except (TypeError, ValueError) as error:
        culprit = [key for key in keys.get(str(error).split()[0], ()) if key in config]
        raise ValueError(f"{error} (set by {culprit[0]})" if culprit else error) from None


def _obstacles(config: dict[str, Any], model_type: str, layers: int) -> Callable[[int], str | None]:
    """Why a layer has no learned router, if it has none."""

    def count(key: str, low: int, default: int | None = None) -> int:
        value = _required(config, key) if default is None or config.get(key) is not None else default
        return check_int(key, value, low, MAX_LAYERS)

    def listed(key: str, kind: type = int) -> list[Any] | None:
        value = config.get(key)
        if value is not None and not (isinstance(value, list) and all(isinstance(item, kind) for item in value)):
            raise ValueError(f"{key} must be a list of {kind.__name__}, not {value!r}")
        return value

    def every(key: str) -> range:
        step = count(key, 1, default=1)
        return range(step - 1, layers, step)

    routed: Any = range(layers)
    if model_type == "deepseek_v4":
        kinds = listed("mlp_layer_types", str) or ["hash_moe"] * count("num_hash_layers", 0)
        return lambda layer: HASH_ROUTED if kinds[layer : layer + 1] == ["hash_moe"] else None
    if model_type in ("deepseek_v3", "glm4_moe"):
        first = count("first_k_dense_replace", 0)
        routed = [layer for layer in range(0, layers, count("moe_layer_freq", 1, default=1)) if layer >= first]
    elif model_type in ("qwen3_moe", "qwen3_next"):
        routed = [layer for layer in every("decoder_sparse_step") if layer not in (listed("mlp_only_layers") or [])]
    elif model_type == "llama4":
        routed = every("interleave_moe_layer_step") if listed("moe_layers") is None else config["moe_layers"]
    return lambda layer: None if layer in routed else DENSE
