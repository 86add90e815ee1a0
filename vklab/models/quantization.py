"""What a model's metadata says about how its weights are stored: their format, and any transform that they need."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

# Where config.json describes a quantization. Each tool lays its section out differently, and nests it freely.
_SECTIONS = ("quantization_config", "quantization", "compression_config")
_FORMAT_KEYS = ("quant_method", "mode", "format", "quant_algo", "forward_dtype", "data_type", "dtype")
_EXPERT_FORMAT_KEYS = ("expert_dtype", "moe_quant_format")
_NOT_ABOUT_WEIGHTS = re.compile(r"input|output|activation|kv_cache|bias")
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts|switch_mlp")
_OTHER_MODULES = re.compile(r"\.|lm_head")  # a path of modules, or a pattern for some

_FLOAT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bf16": "bf16", "fp16": "f16"}
_DEFAULT_FORMAT = "f16"

# Some quantizers rotate the weights, and the runtime has to rotate the activations to match.
_TRANSFORM = re.compile(r"hadamard|rotation|(?<![a-z])transforms?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class _Declaration:
    format: str  # vklab's name if it has the format, and otherwise the config's own words
    is_for_experts: bool  # rather than for the whole model


def declared_format(config: dict[str, Any], file_name: str) -> str:
    """The experts' format. For one that vklab lacks, this warns and gives the model's float type."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    float_format = _FLOAT_FORMATS.get(str(dtype), _DEFAULT_FORMAT)
    formats = _quantized_formats(config)
    if not formats and dtype:
        formats = [_FLOAT_FORMATS.get(str(dtype), str(dtype))]
    if not formats:
        return float_format
    if len(formats) == 1 and formats[0] in ("mxfp4", *_FLOAT_FORMATS.values()):
        return formats[0]
    message = f"{file_name}: vklab has no {' and '.join(formats)} weights, so this spec says {float_format}"
    warnings.warn(message, stacklevel=4)  # the caller of load_spec
    return float_format


def _quantized_formats(config: dict[str, Any]) -> list[str]:
    """The distinct formats declared for the experts or, if there are none, for the whole model."""
    declarations = list(_expert_declarations(config))
    for key in _SECTIONS:
        section = config.get(key)
        if isinstance(section, dict):
            declarations += _declarations(section, is_for_experts=False)
        elif section:
            declarations.append(_Declaration(_format_name([str(section)]), is_for_experts=False))

    for_experts = [each.format for each in declarations if each.is_for_experts]
    if for_experts:
        return list(dict.fromkeys(for_experts))
    for_model = [each.format for each in declarations]
    if "mxfp4" in for_model:  # the other declarations name the tool that wrote it
        return ["mxfp4"]
    if not for_model and any(config.get(key) for key in _SECTIONS):
        return ["such quantized"]
    return for_model[:1]


def _declarations(section: dict[str, Any], is_for_experts: bool) -> Iterator[_Declaration]:
    """What a section and those inside it declare. Parts about activations or other modules are left out."""
    yield from _expert_declarations(section)
    words = [section[key] for key in _FORMAT_KEYS if isinstance(section.get(key), str)]
    if words:
        yield _Declaration(_format_name(words, section.get("group_size")), is_for_experts)
    elif "bits" in section:
        yield _Declaration(f"{section['bits']}-bit integer", is_for_experts)

    for key, inner in section.items():
        if not isinstance(inner, dict):
            continue
        modules = str(inner.get("targets", key))  # compressed-tensors lists them, and MLX has a key for each
        if _ROUTED_EXPERTS.search(modules):
            yield from _declarations(inner, is_for_experts=True)
        elif not _OTHER_MODULES.search(modules) and not _NOT_ABOUT_WEIGHTS.search(key):
            yield from _declarations(inner, is_for_experts)


def _expert_declarations(section: dict[str, Any]) -> Iterator[_Declaration]:
    for key in _EXPERT_FORMAT_KEYS:
        if section.get(key):
            # DeepSeek-V4's "fp4" has a scale for 32 weights.
            yield _Declaration(_format_name([str(section[key])], group_size=32), is_for_experts=True)


def _format_name(words: list[str], group_size: Any = None) -> str:
    name = " ".join(words).lower()
    if re.search("mx_?fp4", name) or (name == "fp4" and group_size == 32):
        return "mxfp4"
    return _FLOAT_FORMATS.get(name, name)


def quantization_keys(config: dict[str, Any]) -> list[str]:
    """The keys that are switched on in a config's quantization, at any depth."""
    return [key for section in _SECTIONS for key in _keys_in_use(config.get(section))]


def _keys_in_use(section: Any) -> Iterator[str]:
    if isinstance(section, list):
        for item in section:
            yield from _keys_in_use(item)
    elif isinstance(section, dict):
        for key, value in section.items():
            if value:
                yield key
                yield from _keys_in_use(value)


def refuse_transformed_weights(model_name: str, names: Iterable[str]) -> None:
    """Raise if one of `names`, which are keys or files, says that the weights are of no use as they are stored."""
    for name in names:
        if _TRANSFORM.search(name):
            raise ValueError(
                f"{model_name} has an unknown format: {name} says that its weights need a transform, "
                "which vklab does not apply. load_spec still gives its shape."
            )
