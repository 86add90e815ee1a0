"""Find a layer in a GGUF file, whole or split."""

import re
from collections.abc import Collection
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
from vklab.models.files import StoredTensor, local_file
from vklab.models.gguf_header import read_header
from vklab.models.layouts import StoredLayer
from vklab.models.quantization import refuse_transformed_weights
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

_PART_NAME = re.compile(r"(?P<model>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_ROUTED_TENSOR = re.compile(
    r"blk\.(?P<layer>\d+)\."
    r"(?P<name>(?:ffn_gate_inp|ffn_gate_tid2eid|exp_probs_b|pre_ffw_norm_2|ffn_\w+_exps|ffn_\w+\.\d+)(?:\..+)?)"
)
_GATINGS = {1: "softmax", 2: "sigmoid", 3: "topk_softmax", 4: "sqrt_softplus"}
_OPTIONAL_KEYS = {
    "scale": "expert_weights_scale",
    "groups": "expert_group_count",
    "groups_kept": "expert_group_used_count",
    "shared_experts": "expert_shared_count",
}


class GgufModel:
    """The headers of a GGUF model of a known family. Layers whose matrices are not in `formats` cannot be used."""

    def __init__(self, path: Path, formats: Collection[str]) -> None:
        self._path = path
        self._formats = formats
        self._name, metadata, tensors = read_parts(path)
        self._architecture = metadata.get("general.architecture")
        self._settings = {key.removeprefix(f"{self._architecture}."): value for key, value in metadata.items()}
        self._blocks = _routed_blocks(tensors)
        with local_file(path).named_in_errors():
            if self._architecture is None:
                raise ValueError("unknown architecture: general.architecture is missing")
            has_experts = bool(self._blocks or self._settings.get("expert_count"))
            self._family = find_family(BY_ARCHITECTURE, self._architecture, has_experts)
            self.layer_count = check_int("block_count", self._settings.get("block_count"), 1, MAX_LAYERS)
            if not self._blocks:
                raise ValueError("it describes a MoE model, but holds no experts' tensors")

    def read_layer(self, layer: int) -> LayerWeights:
        refuse_transformed_weights(str(self._path), [key for key, value in self._settings.items() if value])
        return self.find_layer(layer).read()

    def find_layer(self, layer: int | None) -> StoredLayer:
        """For None, the first layer that can be used."""
        return self._stored_layer(choose_layer(layer, self.layer_count, self.obstacle))

    def obstacle(self, layer: int) -> str | None:
        """Why a layer cannot be used, or None if it can."""
        if layer not in self._blocks:
            return DENSE
        if any("tid2eid" in name for name in self._blocks[layer]):  # the table from token id to expert id
            return HASH_ROUTED
        try:
            self._stored_layer(layer)
        except (TypeError, ValueError) as error:
            return f"of {self._path} cannot be used: {error}"
        return None

    def _stored_layer(self, layer: int) -> StoredLayer:
        refuse_latent_experts(self._settings)
        fields = self._routing_fields(layer)
        if fields.get("activation") == "swiglu_clamped":
            fields["glu_limit"] = self._setting("swiglu_clamp_exp", layer)
        spec = MoESpec(
            experts=self._setting("expert_count", layer),
            top_k=self._setting("expert_used_count", layer),
            d_model=self._setting("embedding_length", layer),
            d_ff=self._d_ff(layer),
            name=self._name,
            **fields,
        )
        return StoredLayer(spec, self._blocks[layer], formats=self._formats)

    def _routing_fields(self, layer: int) -> dict[str, Any]:
        """The family's fields of MoESpec, changed by what the file says."""
        has_bias = "exp_probs_b.bias" in self._blocks[layer]
        family = self._family
        if self._architecture == "deepseek2" and has_bias:  # V3 and GLM-4.7-Flash have the architecture of DeepSeek-V2
            family = BY_MODEL_TYPE["deepseek_v3"]
        fields = family.spec | family.gguf_spec | {"selection_bias": has_bias}

        for field, key in _OPTIONAL_KEYS.items():
            if self._settings.get(key):  # llama.cpp takes a zero for "not set"
                fields[field] = self._settings[key]
        if "expert_weights_norm" in self._settings:
            fields["renormalize"] = self._settings["expert_weights_norm"]
        gating_code = self._settings.get("expert_gating_func")
        if gating_code:
            check_choice("expert_gating_func", gating_code, _GATINGS)
            fields["gating"] = _GATINGS[gating_code]
        is_deepseek_v2 = self._architecture == "deepseek2" and fields.get("gating", "softmax") == "softmax"
        if is_deepseek_v2 and fields.get("groups", 1) != 1:
            fields["group_top_k"] = 1
        return fields

    def _d_ff(self, layer: int) -> Any:
        """Without its own key, llama.cpp derives the width differently for each architecture. The tensors show it."""
        if self._settings.get("expert_feed_forward_length"):
            return self._setting("expert_feed_forward_length", layer)
        down = self._blocks[layer].get("ffn_down_exps.weight")
        if down and down.shape:
            return down.shape[-1]
        return self._setting("feed_forward_length", layer)

    def _setting(self, key: str, layer: int) -> Any:
        value = self._settings.get(key)
        if isinstance(value, list):  # it has a value for each layer
            value = value[layer] if layer < len(value) else None
        if value is None:
            raise ValueError(f"{key} is missing")
        return value


def moe_specs_by_block(path: Path) -> dict[int, MoESpec]:
    """The spec of each block that has a learned router and that vklab can describe. Their formats may differ."""
    model = GgufModel(path, GGML_FORMATS)
    return {layer: model.find_layer(layer).spec for layer in range(model.layer_count) if not model.obstacle(layer)}


def _routed_blocks(tensors: list[StoredTensor]) -> dict[int, dict[str, StoredTensor]]:
    """For each layer with experts, the tensors of its routed block by their names within it."""
    blocks: dict[int, dict[str, StoredTensor]] = {}
    for tensor in tensors:
        match = _ROUTED_TENSOR.fullmatch(tensor.name)
        if match:
            blocks.setdefault(int(match["layer"]), {})[match["name"]] = tensor
    return blocks


def read_parts(path: Path) -> tuple[str, dict[str, Any], list[StoredTensor]]:
    """The model's name, its metadata, and the tensors of all its parts. `path` is any one part."""
    header = read_header(local_file(path))
    count = header.metadata.get("split.count", 0)
    if count in (0, 1):
        return path.name.removesuffix(".gguf"), header.metadata, header.tensors

    match = _PART_NAME.fullmatch(path.name)
    if not match or int(match["count"]) != count:
        raise ValueError(f"{path} is one of {count} parts, whose names must end like -00001-of-{count:0>5}.gguf")
    parts = [path.with_name(f"{match['model']}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    missing = [part.name for part in parts if not part.is_file()]
    if missing:
        raise ValueError(f"{path} is one of {count} parts, but its folder is missing {', '.join(missing)}")

    headers = [header if part == path else read_header(local_file(part)) for part in parts]
    for index, (part, each) in enumerate(zip(parts, headers, strict=True)):
        if each.metadata.get("split.no") != index or each.metadata.get("split.count") != count:
            raise ValueError(f"{part} is not part {index + 1} of {count}, as its name says")
    return match["model"], headers[0].metadata, [tensor for each in headers for tensor in each.tensors]
