"""The ways in which checkpoints name and arrange a layer's tensors, and how each becomes LayerWeights."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.models.tensors import Tensor, read_groups
from vklab.moe.formats import FORMATS, GGML_FORMATS
from vklab.moe.quantized import Quantized, check_weights
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

# What each part can be called within its block. "{}" stands for the expert, where each has a tensor of its own.
_NAMES = {
    "router": "ffn_gate_inp.weight gate.weight router.weight router.layer.weight gate.wg.weight router.proj.weight",
    "router_bias": "ffn_gate_inp.bias router.bias",
    "selection_bias": "exp_probs_b.bias gate.e_score_correction_bias gate.bias e_score_correction_bias expert_bias "
    "moe_statics.e_score_correction_bias gate.moe_statics.e_score_correction_bias",
    "gate": "ffn_gate_exps.weight ffn_gate.{}.weight experts.{}.gate_proj.weight experts.{}.w1.weight",
    "up": "ffn_up_exps.weight ffn_up.{}.weight experts.{}.up_proj.weight experts.{}.w3.weight experts.up_proj",
    "gate_up": "ffn_gate_up_exps.weight experts.gate_up_proj experts.gate_up_proj_blocks input_linear.weight",
    "down": "ffn_down_exps.weight ffn_down.{}.weight experts.{}.down_proj.weight experts.{}.w2.weight "
    "experts.down_proj experts.down_proj_blocks output_linear.weight",
    "gate_scales": "experts.{}.w1.scale",
    "up_scales": "experts.{}.w3.scale",
    "gate_up_scales": "experts.gate_up_proj_scales",
    "down_scales": "experts.down_proj_scales experts.{}.w2.scale",
    "gate_bias": "ffn_gate_exps.bias",
    "up_bias": "ffn_up_exps.bias",
    "gate_up_bias": "ffn_gate_up_exps.bias experts.gate_up_proj_bias",
    "down_bias": "ffn_down_exps.bias experts.down_proj_bias",
    "expert_scale": "ffn_down_exps.scale router.per_expert_scale",
    "router_gain": "ffn_gate_inp.scale router.scale",
    "input_gain": "pre_ffw_norm_2.weight pre_feedforward_layernorm_2.weight",
}


class StoredLayer:
    """A layer's tensors, found and checked against its spec, but not yet read.

    Args:
        spec: Its formats are replaced by those of the tensors.
        tensors: All of the routed block, by their names within it. One that has no use here is an error, since it
            would change the model's result.
        transposed: Stacked float matrices are [experts, cols, rows]. Unless they are square, their shape decides.
        interleaved: Merged gate and up rows alternate. Otherwise gate is the first half.
        formats: Those to accept. `read` needs the default, which vklab's kernels can run.
    """

    def __init__(
        self,
        spec: MoESpec,
        tensors: dict[str, Tensor],
        transposed: bool = False,
        interleaved: bool = False,
        formats: Collection[str] = FORMATS,
    ) -> None:
        self._experts, self._interleaved = spec.experts, interleaved
        self._unused, self._formats = dict(tensors), formats
        self._parts: dict[str, list[Tensor]] = {}
        self._whole_shapes: dict[str, tuple[int, ...]] = {}
        self._transposed: set[str] = set()

        self._take("router", spec.experts, spec.d_model)
        for part in ("router_bias", "selection_bias", "expert_scale"):
            if getattr(spec, part):
                self._take(part, spec.experts)
        if self._names("router_gain") or self._names("input_gain"):
            self._take("router_gain", spec.d_model)
            self._take("input_gain", spec.d_model)
        first = {part: spec.d_ff for part in spec.matrix_formats if part != "down"}
        first = {"gate_up": 2 * spec.d_ff} if spec.has_gate and self._names("gate_up") else first
        self._shapes = {part: (rows, spec.d_model) for part, rows in first.items()}
        self._shapes["down"] = (spec.d_model, spec.d_ff)
        if (stacked := tensors.get("experts.down_proj")) and spec.d_ff != spec.d_model:
            transposed = stacked.shape[1:2] == (spec.d_ff,)
        found = []
        for part, (rows, cols) in self._shapes.items():
            found.append(self._take_matrices(part, rows, cols, transposed))
            if spec.expert_bias:
                self._take(f"{part}_bias", spec.experts, rows)
        # NVFP4's further scales do not change the spec, and its weights are never read.
        if self._unused and "nvfp4" not in found:
            raise ValueError(f"it has an unknown format: vklab cannot apply {self._unused.popitem()[1].name}")

        gate, up, down = found[0], found[-2], found[-1]
        self.spec = replace(
            spec, weights=gate, up_weights=None if up == gate else up, down_weights=None if down == gate else down
        )

    def _names(self, part: str) -> list[str]:
        for name in _NAMES.get(part, "").split():
            if name.format(0) in self._unused:
                return [name.format(expert) for expert in range(self._experts)] if "{}" in name else [name]
        return []

    def _take(self, part: str, *shape: int, raw_bytes: bool = False) -> str:
        """Claim the tensors of a part, and return their format."""
        names = self._names(part)
        if not names:
            others = ", ".join(list(self._unused)[:4]) or "nothing"
            raise ValueError(f"it is incomplete or has an unknown format: no {part} tensor beside {others}")
        if missing := [name for name in names if name not in self._unused]:
            raise ValueError(f"it is incomplete: it has no {missing[0]}")
        self._parts[part] = tensors = [self._unused.pop(name) for name in names]
        self._whole_shapes[part] = shape
        expected = shape if names[0] in _NAMES[part].split() else shape[1:]
        readable = ["u8", "i8", "f8_e8m0"] if raw_bytes else list(self._formats)
        for tensor in tensors:
            label = f"{tensor.name} in {tensor.file.name}"
            if tensor.format not in readable:
                raise ValueError(f"{label} has the unknown format {tensor.format}; vklab reads {', '.join(readable)}")
            if tensor.format != tensors[0].format:
                raise ValueError(f"{label} is {tensor.format}, but the first expert's is {tensors[0].format}")
            if tensor.shape not in (expected, (1, *expected)):
                raise ValueError(f"{label} has shape {tensor.shape}, but the model's settings say {expected}")
            count = math.prod(expected)
            if tensor.size != (count if raw_bytes else GGML_FORMATS[tensor.format].bytes_for(count)):
                raise ValueError(f"{label} is damaged: {tensor.size:,} bytes do not fit its shape {tensor.shape}")
        return tensors[0].format

    def _take_matrices(self, part: str, rows: int, cols: int, transposed: bool) -> str:
        if self._names(f"{part}_scales"):
            row_bytes = (cols // 32, 16) if f"experts.{part}_proj_blocks" in self._unused else (cols // 2,)
            self._take(part, self._experts, rows, *row_bytes, raw_bytes=True)
            self._take(f"{part}_scales", self._experts, rows, cols // 32, raw_bytes=True)
            return "mxfp4"
        if transposed and self._names(part) == [f"experts.{part}_proj"]:
            self._transposed.add(part)
            rows, cols = cols, rows
        return self._take(part, self._experts, rows, cols)

    def read(self) -> LayerWeights:
        arrays = read_groups(self._parts)
        for part, (rows, cols) in self._shapes.items():
            if f"{part}_scales" in arrays:
                arrays[part] = _ggml_mxfp4(arrays[part], arrays.pop(f"{part}_scales"), self._experts)
            elif part in self._transposed:
                width = FORMATS[self._parts[part][0].format].block_bytes
                arrays[part] = arrays[part].view(f"u{width}").reshape(-1, cols, rows).mT.copy().view(np.uint8)
            arrays[part] = arrays[part].reshape(self._experts, rows, -1)
        for part in arrays.keys() - self._shapes.keys():
            tensor = self._parts[part][0]
            arrays[part] = FORMATS[tensor.format].decode(arrays[part][None]).reshape(self._whole_shapes[part])
            if not np.isfinite(arrays[part]).all():
                raise ValueError(f"{tensor.name} in {tensor.file.name} is damaged: it holds NaN or infinity")
        for suffix in ("", "_bias"):
            if (merged := arrays.pop(f"gate_up{suffix}", None)) is not None:
                halves = (merged[:, 0::2], merged[:, 1::2]) if self._interleaved else np.split(merged, 2, axis=1)
                arrays[f"gate{suffix}"], arrays[f"up{suffix}"] = (half.copy() for half in halves)

        if "router_gain" in arrays:
            arrays["router"] = _fold_gains(arrays["router"], arrays.pop("router_gain"), arrays.pop("input_gain"))

        spec = self.spec
        parts: dict[str, Any] = {"gate": None, **arrays}
        for part, format in spec.matrix_formats.items():
            shape = (spec.d_model, spec.d_ff) if part == "down" else (spec.d_ff, spec.d_model)
            parts[part] = Quantized.from_ggml(arrays[part], format, (spec.experts, *shape))
            check_weights(f"{part} of this layer of {spec.name}", parts[part])
        return LayerWeights(spec, **parts)


def _fold_gains(router: np.ndarray, router_gain: np.ndarray, input_gain: np.ndarray) -> np.ndarray:
    """Gemma 4's router and experts read the same normalized vector, each with gains of its own.

    The result gives the router's logits from the experts' input.
    """
    with np.errstate(all="ignore"):
        folded = router * (router_gain / input_gain / math.sqrt(router.shape[1]))
    if not np.isfinite(folded).all():
        raise ValueError("the norm before the experts has a gain of zero, so their input lacks part of the router's")
    return folded


def _ggml_mxfp4(codes: np.ndarray, scales: np.ndarray, experts: int) -> np.ndarray:
    """Byte i of a safetensors block holds weights 2i and 2i + 1. ggml's has the scale, then weights i and i + 16."""
    blocks = np.empty((experts, scales.size // experts, 17), np.uint8)
    blocks[..., 0] = scales.reshape(experts, -1)
    for expert, source in zip(blocks, codes.reshape(experts, -1, 2, 8), strict=True):
        early, late = source[:, 0], source[:, 1]
        expert[:, 1::2] = early & 0x0F | late << 4
        expert[:, 2::2] = early >> 4 | late & 0xF0
    return blocks
