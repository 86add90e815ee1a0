"""Find a layer in a GGUF file, whole or split."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vklab.arguments import check_choice, check_int
from vklab.models.families import (
    BY_ARCHITECTURE,
    BY_MODEL_TYPE,
    DENSE,
    HASH_ROUTED,
    MAX_LAYERS,
    choose_layer,
    find_family,
    refuse_latent_experts,
)
from vklab.models.files import local_file
from vklab.models.gguf_header import read_header
from vklab.models.layouts import StoredLayer
from vklab.models.tensors import Tensor
from vklab.moe.formats import FORMATS, GGML_FORMATS
from vklab.moe.spec import MoESpec

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ROUTED = re.compile(
    r"blk\.(\d+)\.((?:ffn_gate_inp|ffn_gate_tid2eid|exp_probs_b|pre_ffw_norm_2|ffn_\w+_exps|ffn_\w+\.\d+)(?:\..+)?)"
)
_GATINGS = {1: "softmax", 2: "sigmoid", 3: "topk_softmax", 4: "sqrt_softplus"}
_OPTIONAL_KEYS = {
    "scale": "expert_weights_scale",
    "groups": "expert_group_count",
    "groups_kept": "expert_group_used_count",
    "shared_experts": "expert_shared_count",
}


def find_layer(path: Path, layer: int | None, formats: Collection[str] = FORMATS) -> StoredLayer:
    layers, stored, obstacle = _open(path, formats)
    return stored(choose_layer(layer, layers, obstacle))


def moe_specs(path: Path) -> list[MoESpec]:
    """One for each layer that has experts. Their formats may differ."""
    layers, stored, obstacle = _open(path, GGML_FORMATS)
    return [stored(choose_layer(index, layers, obstacle)).spec for index in range(layers) if obstacle(index) != DENSE]


def moe_specs_by_block(path: Path) -> dict[int, MoESpec]:
    """The spec of each block that has a learned router and that vklab can describe. Their formats may differ."""
    layers, stored, obstacle = _open(path, GGML_FORMATS)
    return {index: stored(index).spec for index in range(layers) if not obstacle(index)}


def _open(
    path: Path, formats: Collection[str]
) -> tuple[int, Callable[[int], StoredLayer], Callable[[int], str | None]]:
    """The number of layers, a function that gives one, and one that says what is wrong with it."""
    name, metadata, tensors = read_parts(path)
    blocks: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if match := _ROUTED.fullmatch(tensor.name):
            blocks[int(match[1])][match[2]] = tensor

    architecture = metadata.get("general.architecture")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    file = local_file(path)
    with file.blamed():
        if architecture is None:
            raise ValueError("unknown architecture: general.architecture is missing")
        family = find_family(BY_ARCHITECTURE, architecture, bool(blocks or settings.get("expert_count")))
        layers = check_int("block_count", settings.get("block_count"), 1, MAX_LAYERS)
        if not blocks:
            raise ValueError("it describes a MoE model, but holds no experts' tensors")

    def stored(index: int) -> StoredLayer:
        has_bias = "exp_probs_b.bias" in blocks[index]
        # DeepSeek-V2 shares its architecture with V3 and GLM-4.7-Flash, which have a selection bias.
        own = BY_MODEL_TYPE["deepseek_v3"] if architecture == "deepseek2" and has_bias else family
        fields = own.spec | own.gguf_spec | {"selection_bias": has_bias, "name": name}
        return StoredLayer(_spec(fields, settings, index), blocks[index], formats=formats)

    def obstacle(index: int) -> str | None:
        if not blocks[index] or any("tid2eid" in part for part in blocks[index]):
            return HASH_ROUTED if blocks[index] else DENSE
        try:
            stored(index)
        except (TypeError, ValueError) as error:
            return f"of {path} cannot be used: {error}"
        return None

    return layers, stored, obstacle


def read_parts(path: Path) -> tuple[str, dict[str, Any], list[Tensor]]:
    """The model's name, its metadata, and the tensors of all its parts."""
    metadata, tensors = read_header(local_file(path))
    count = metadata.get("split.count", 0)
    if count in (0, 1):
        return path.name.removesuffix(".gguf"), metadata, tensors
    match = _PART.fullmatch(path.name)
    if not match or int(match[2]) != count:
        raise ValueError(f"{path} is one of {count} parts, whose names must end like -00001-of-{count:0>5}.gguf")
    parts = [path.with_name(f"{match[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise ValueError(f"{path} is one of {count} parts, but its folder is missing {', '.join(missing)}")
    headers = [(metadata, tensors) if part == path else read_header(local_file(part)) for part in parts]
    for number, (part, (keys, _)) in enumerate(zip(parts, headers, strict=True)):
        if (keys.get("split.no"), keys.get("split.count")) != (number, count):
            raise ValueError(f"{part} is not part {number + 1} of {count}, as its name says")
    return match[1], headers[0][0], [tensor for _, table in headers for tensor in table]


def _spec(fields: dict[str, Any], settings: dict[str, Any], layer: int) -> MoESpec:
    def setting(*keys: str) -> Any:
        """The first of these that is set. A list has a value for each layer."""
        value = next((settings[key] for key in keys if key in settings), None)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        if value is None:
            raise ValueError(f"{' or '.join(keys)} is missing")
        return value

    # llama.cpp takes a zero for "not set".
    fields |= {field: settings[key] for field, key in _OPTIONAL_KEYS.items() if settings.get(key)}
    if "expert_weights_norm" in settings:
        fields["renormalize"] = settings["expert_weights_norm"]
    if code := settings.get("expert_gating_func"):
        check_choice("expert_gating_func", code, _GATINGS)
        fields["gating"] = _GATINGS[code]
    if fields.get("gating", "softmax") == "softmax" and fields.get("groups", 1) != 1:
        fields["group_top_k"] = 1  # DeepSeek-V2
    refuse_latent_experts(settings)
    if fields.get("activation") == "swiglu_clamped":
        fields["glu_limit"] = setting("swiglu_clamp_exp")
    return MoESpec(
        setting("expert_count"),
        setting("expert_used_count"),
        setting("embedding_length"),
        setting("expert_feed_forward_length", "feed_forward_length"),
        **fields,
    )
