"""A MoESpec from a model's config.json."""

import re
from dataclasses import dataclass, replace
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
from vklab.models.quantization import declared_format
from vklab.moe.spec import MoESpec

# The keys under which the families keep each field of MoESpec. The key of d_ff is in `Family`.
_KEYS = {
    "experts": ["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"],
    "top_k": ["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"],
    "d_model": ["hidden_size"],
    "gating": ["scoring_func", "moe_router_activation_func"],
    "renormalize": ["norm_topk_prob", "moe_renormalize"],
    "scale": ["routed_scaling_factor"],
    "selection_bias": ["use_expert_bias", "use_routing_bias"],
    "groups": ["n_group", "num_expert_group"],
    "groups_kept": ["topk_group"],
    "glu_limit": ["swiglu_limit"],
    "glu_alpha": ["swiglu_alpha"],
    "shared_experts": ["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"],
}
_ALLOWED_VALUES: dict[str, list[Any]] = {"hidden_act": ["silu", "swish"], "topk_method": ["noaux_tc"]}

# A multimodal model keeps its language model under these keys, which may be nested.
_LANGUAGE_MODEL_KEYS = ("thinker_config", "text_config", "language_config", "llm_config")


@dataclass(frozen=True)
class LayerConfig:
    family: Family
    spec: MoESpec  # in the default weight format
    settings: dict[str, Any]  # of the language model


def read_spec(file: File, name: str, layer: int | None) -> MoESpec:
    """The spec, in the weight format that the config declares."""
    config = read_config(file, name, layer)
    return replace(config.spec, weights=declared_format(config.settings, file.name))


def read_config(file: File, name: str, layer: int | None) -> LayerConfig:
    """What config.json says about a layer, or for None about the first with a learned router."""
    settings = _language_model(file.read_json())
    with file.named_in_errors():
        family = find_family(BY_MODEL_TYPE, _value(settings, ["model_type"]), _has_experts(settings))
        layer_count = _layer_count(settings)
        _obstacle(settings, 0)  # raises for a malformed key here, where the error names the file
    layer = choose_layer(layer, layer_count, partial(_obstacle, settings))
    with file.named_in_errors():
        return LayerConfig(family, _spec(settings, family, name, layer), settings)


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, on top of those of the models that hold it. Null counts as not set."""
    settings = {key: value for key, value in config.items() if value is not None}
    for key in _LANGUAGE_MODEL_KEYS:
        if isinstance(config.get(key), dict):
            return settings | _language_model(config[key])
    return settings


def _value(settings: dict[str, Any], keys: list[str], default: Any = None) -> Any:
    """The value that goes by any of these keys. Without a default, it must be there."""
    present = [key for key in keys if key in settings]
    if not present:
        if default is None:
            raise ValueError(f"{' or '.join(keys)} is missing")
        return default
    value = settings[present[0]]
    if any(settings[key] != value for key in present[1:]):
        raise ValueError(f"{' and '.join(present)} disagree")
    return value


def _has_experts(settings: dict[str, Any]) -> bool:
    """Tells a dense model from a MoE model, also of a family that vklab does not know."""
    if settings.get("enable_moe_block") is False:
        return False
    nemotron_layers = _nemotron_layers(settings)
    if nemotron_layers and not any(nemotron_layers):
        return False
    counts = [settings[key] for key in _KEYS["experts"] if key in settings]
    if counts:
        return any(counts)
    for key, value in settings.items():
        if isinstance(value, dict):
            if _has_experts(value):
                return True
        elif value and re.search("expert|moe", key):
            return True
    return False


def _spec(settings: dict[str, Any], family: Family, name: str, layer: int) -> MoESpec:
    for key, choices in (_ALLOWED_VALUES | family.allowed_values).items():
        if key in settings:
            check_choice(key, settings[key], choices)
    refuse_latent_experts(settings)

    keys = _KEYS | {"d_ff": [family.d_ff_key]}
    given = [field for field in family.optional if any(key in settings for key in keys[field])]
    fields = dict(family.spec)
    for field in ["experts", "top_k", "d_model", "d_ff", *family.required, *given]:
        value = _value(settings, keys[field])
        if isinstance(value, list) and layer < len(value):  # it has a value for each layer
            value = value[layer]
        fields[field] = value
    if fields.get("gating") == "sqrtsoftplus":
        fields["gating"] = "sqrt_softplus"
    if family is BY_MODEL_TYPE["deepseek_v2"]:
        if settings.get("topk_method") == "group_limited_greedy":
            fields["group_top_k"] = 1  # a group's score is that of its best expert
        else:
            fields.update(groups=1, groups_kept=1)

    try:
        return MoESpec(name=name, **fields)
    except (TypeError, ValueError) as error:
        field = str(error).split()[0]  # MoESpec's messages begin with the field
        for key in keys.get(field, []):
            if key in settings:
                raise ValueError(f"{error} (set by {key})") from None
        raise


def _layer_count(settings: dict[str, Any]) -> int:
    nemotron_layers = _nemotron_layers(settings)
    if nemotron_layers and "num_hidden_layers" not in settings:
        count = len(nemotron_layers)
    else:
        count = _value(settings, ["num_hidden_layers"])
    return check_int("num_hidden_layers", count, 1, MAX_LAYERS)


def _nemotron_layers(settings: dict[str, Any]) -> list[bool]:
    """Whether each layer has experts: a Nemotron layer is attention, Mamba or experts. Empty for other families."""
    kinds = settings.get("hybrid_override_pattern") or settings.get("layers_block_type")
    if settings.get("model_type") != "nemotron_h" or not isinstance(kinds, str | list):
        return []
    return [kind in ("E", "moe") for kind in kinds]


def _obstacle(settings: dict[str, Any], layer: int) -> str | None:
    """Why a layer has no learned router, or None if it has one. Each family uses one or two of these keys."""
    kinds = _list_of(settings, "mlp_layer_types", str)
    if kinds:
        if layer >= len(kinds) or kinds[layer] == "dense":
            return DENSE
        return HASH_ROUTED if kinds[layer] == "hash_moe" else None
    listed = _listed_moe_layers(settings)
    if listed is not None:
        return None if layer in listed else DENSE
    is_dense = _is_dense_by_position(settings, layer)
    if layer < _count(settings, ["num_hash_layers"], default=0):
        return HASH_ROUTED
    return DENSE if is_dense else None


def _listed_moe_layers(settings: dict[str, Any]) -> list[int] | None:
    """The layers with experts, if the config lists them."""
    if isinstance(settings.get("moe_layer_freq"), list):
        return [layer for layer, flag in enumerate(_list_of(settings, "moe_layer_freq", int)) if flag == 1]
    nemotron_layers = _nemotron_layers(settings)
    if nemotron_layers:
        return [layer for layer, has_experts in enumerate(nemotron_layers) if has_experts]
    if "moe_layers" in settings:
        return _list_of(settings, "moe_layers", int)
    return None


def _is_dense_by_position(settings: dict[str, Any], layer: int) -> bool:
    first = _count(settings, ["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"], default=0)
    last = _count(settings, ["moe_layer_end_index"], default=-1, low=-1)  # −1 stands for the model's last
    period_from_0 = _count(settings, ["moe_layer_freq"], default=1, low=1)
    period_from_1 = _count(
        settings, ["decoder_sparse_step", "moe_layer_interval", "interleave_moe_layer_step"], default=1, low=1
    )
    dense_layers = _list_of(settings, "mlp_only_layers", int)
    return (
        layer < first
        or 0 <= last < layer
        or layer % period_from_0 != 0
        or (layer + 1) % period_from_1 != 0
        or layer in dense_layers
    )


def _count(settings: dict[str, Any], keys: list[str], default: int, low: int = 0) -> int:
    name = " or ".join(key for key in keys if key in settings)
    return check_int(name, _value(settings, keys, default), low, MAX_LAYERS)


def _list_of(settings: dict[str, Any], key: str, kind: type) -> list[Any]:
    value = settings.get(key, [])
    if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
        raise ValueError(f"{key} must be a list of {kind.__name__}, not {value!r}")
    return value
