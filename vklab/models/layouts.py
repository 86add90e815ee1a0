"""The ways in which checkpoints name and arrange a layer's tensors, and how each becomes LayerWeights."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from vklab.models.files import StoredTensor, read_groups
from vklab.moe.formats import FORMATS, GGML_FORMATS
from vklab.moe.quantized import Quantized, check_weights
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

# What each part can be called within its block. "{}" stands for the expert, where each has a tensor of its own.
_NAMES = {
    "router": [
        "ffn_gate_inp.weight",
        "gate.weight",
        "router.weight",
        "router.layer.weight",
        "gate.wg.weight",
        "router.proj.weight",
    ],
    "router_bias": ["ffn_gate_inp.bias", "router.bias"],
    "selection_bias": [
        "exp_probs_b.bias",
        "gate.e_score_correction_bias",
        "gate.bias",
        "e_score_correction_bias",
        "expert_bias",
        "moe_statics.e_score_correction_bias",
        "gate.moe_statics.e_score_correction_bias",
    ],
    "gate": ["ffn_gate_exps.weight", "ffn_gate.{}.weight", "experts.{}.gate_proj.weight", "experts.{}.w1.weight"],
    "up": [
        "ffn_up_exps.weight",
        "ffn_up.{}.weight",
        "experts.{}.up_proj.weight",
        "experts.{}.w3.weight",
        "experts.up_proj",
    ],
    "gate_up": [
        "ffn_gate_up_exps.weight",
        "experts.gate_up_proj",
        "experts.gate_up_proj_blocks",
        "input_linear.weight",
    ],
    "down": [
        "ffn_down_exps.weight",
        "ffn_down.{}.weight",
        "experts.{}.down_proj.weight",
        "experts.{}.w2.weight",
        "experts.down_proj",
        "experts.down_proj_blocks",
        "output_linear.weight",
    ],
    # MXFP4 in safetensors has its scales in tensors of their own.
    "gate_scales": ["experts.{}.w1.scale"],
    "up_scales": ["experts.{}.w3.scale"],
    "gate_up_scales": ["experts.gate_up_proj_scales"],
    "down_scales": ["experts.down_proj_scales", "experts.{}.w2.scale"],
    "gate_bias": ["ffn_gate_exps.bias"],
    "up_bias": ["ffn_up_exps.bias"],
    "gate_up_bias": ["ffn_gate_up_exps.bias", "experts.gate_up_proj_bias"],
    "down_bias": ["ffn_down_exps.bias", "experts.down_proj_bias"],
    # Gemma 4
    "expert_scale": ["ffn_down_exps.scale", "router.per_expert_scale"],
    "router_gain": ["ffn_gate_inp.scale", "router.scale"],
    "input_gain": ["pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight"],
}
_BYTE_FORMATS = ("u8", "i8", "f8_e8m0")  # what safetensors calls the codes and scales of MXFP4


@dataclass(frozen=True)
class _StoredPart:
    """A part of the layer, in one tensor or in one for each expert."""

    tensors: list[StoredTensor]
    shape: tuple[int, ...]  # of all the tensors together, as they are stored

    @property
    def format(self) -> str:
        return self.tensors[0].format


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
        tensors: dict[str, StoredTensor],
        transposed: bool = False,
        interleaved: bool = False,
        formats: Collection[str] = FORMATS,
    ) -> None:
        self.spec = spec
        self._interleaved = interleaved
        self._formats = formats
        self._unclaimed = dict(tensors)
        self._parts: dict[str, _StoredPart] = {}
        self._transposed_parts: set[str] = set()
        self._matrix_shapes = self._find_matrix_shapes()

        stacked_down = tensors.get("experts.down_proj")
        if stacked_down and spec.d_ff != spec.d_model:
            transposed = stacked_down.shape[1:2] == (spec.d_ff,)
        self._claim_router()
        found = {part: self._claim_matrices(part, transposed) for part in self._matrix_shapes}
        # NVFP4's further scales do not change the spec, and its weights are never read.
        if self._unclaimed and "nvfp4" not in found.values():
            raise ValueError(f"it has an unknown format: vklab cannot apply {self._unclaimed.popitem()[1].name}")

        up_format = found.get("gate_up") or found["up"]
        self.spec = spec.with_formats(gate=found.get("gate", up_format), up=up_format, down=found["down"])

    def _find_matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each matrix that the checkpoint has for an expert."""
        spec = self.spec
        down = {"down": (spec.d_model, spec.d_ff)}
        if not spec.has_gate:
            return {"up": (spec.d_ff, spec.d_model)} | down
        if self._names("gate_up"):
            return {"gate_up": (2 * spec.d_ff, spec.d_model)} | down
        return {"gate": (spec.d_ff, spec.d_model), "up": (spec.d_ff, spec.d_model)} | down

    def _names(self, part: str) -> list[str]:
        """The names that a part's tensors must have in this checkpoint. Empty if it has no such part."""
        for name in _NAMES[part]:
            if name.format(0) not in self._unclaimed:
                continue
            if "{}" in name:
                return [name.format(expert) for expert in range(self.spec.experts)]
            return [name]
        return []

    def _claim_router(self) -> None:
        spec = self.spec
        self._claim("router", (spec.experts, spec.d_model))
        for part in ("router_bias", "selection_bias", "expert_scale"):
            if getattr(spec, part):
                self._claim(part, (spec.experts,))
        if self._names("router_gain") or self._names("input_gain"):
            self._claim("router_gain", (spec.d_model,))
            self._claim("input_gain", (spec.d_model,))

    def _claim_matrices(self, part: str, transposed: bool) -> str:
        """Claim the experts' matrices with their scales and biases, and return their format."""
        experts = self.spec.experts
        rows, cols = self._matrix_shapes[part]
        if self._names(f"{part}_scales"):
            is_in_blocks = f"experts.{part}_proj_blocks" in self._unclaimed
            row_shape = (cols // 32, 16) if is_in_blocks else (cols // 2,)
            self._claim(part, (experts, rows, *row_shape), as_bytes=True)
            self._claim(f"{part}_scales", (experts, rows, cols // 32), as_bytes=True)
            format = "mxfp4"
        elif transposed and self._names(part) == [f"experts.{part}_proj"]:
            self._transposed_parts.add(part)
            format = self._claim(part, (experts, cols, rows)).format
        else:
            format = self._claim(part, (experts, rows, cols)).format
        if self.spec.expert_bias:
            self._claim(f"{part}_bias", (experts, rows))
        return format

    def _claim(self, part: str, shape: tuple[int, ...], as_bytes: bool = False) -> _StoredPart:
        """Take a part's tensors from the unclaimed ones, and check them."""
        names = self._names(part)
        if not names:
            others = ", ".join(list(self._unclaimed)[:4]) or "nothing"
            raise ValueError(f"it is incomplete or has an unknown format: no {part} tensor beside {others}")
        for name in names:
            if name not in self._unclaimed:
                raise ValueError(f"it is incomplete: it has no {name}")
        claimed = _StoredPart([self._unclaimed.pop(name) for name in names], shape)
        is_stacked = names[0] in _NAMES[part]
        for tensor in claimed.tensors:
            self._check_tensor(tensor, claimed.format, shape if is_stacked else shape[1:], as_bytes)
        self._parts[part] = claimed
        return claimed

    def _check_tensor(self, tensor: StoredTensor, format: str, shape: tuple[int, ...], as_bytes: bool) -> None:
        label = f"{tensor.name} in {tensor.file.name}"
        readable = _BYTE_FORMATS if as_bytes else self._formats
        if tensor.format not in readable:
            raise ValueError(f"{label} has the unknown format {tensor.format}; vklab reads {', '.join(readable)}")
        if tensor.format != format:
            raise ValueError(f"{label} is {tensor.format}, but the first expert's is {format}")
        if tensor.shape not in (shape, (1, *shape)):
            raise ValueError(f"{label} has shape {tensor.shape}, but the model's settings say {shape}")
        count = math.prod(shape)
        expected_bytes = count if as_bytes else GGML_FORMATS[format].bytes_for(count)
        if tensor.size != expected_bytes:
            raise ValueError(f"{label} is damaged: {tensor.size:,} bytes do not fit its shape {tensor.shape}")

    def read(self) -> LayerWeights:
        data = read_groups({name: part.tensors for name, part in self._parts.items()})
        arrays = {part: self._pop_matrices(part, data) for part in self._matrix_shapes}
        for part, rest in data.items():
            arrays[part] = _decode_floats(self._parts[part], rest)

        if "gate_up" in arrays:
            arrays["gate"], arrays["up"] = self._split_gate_and_up(arrays.pop("gate_up"))
        if "gate_up_bias" in arrays:
            arrays["gate_bias"], arrays["up_bias"] = self._split_gate_and_up(arrays.pop("gate_up_bias"))
        if "router_gain" in arrays:
            arrays["router"] = _fold_gains(arrays["router"], arrays.pop("router_gain"), arrays.pop("input_gain"))

        spec = self.spec
        parts: dict[str, Any] = {"gate": None, **arrays}
        for part, format in spec.matrix_formats.items():
            shape = (spec.d_model, spec.d_ff) if part == "down" else (spec.d_ff, spec.d_model)
            parts[part] = Quantized.from_ggml(arrays[part], format, (spec.experts, *shape))
            check_weights(f"this layer of {spec.name} cannot be used: {part}", parts[part])
        return LayerWeights(spec, **parts)

    def _pop_matrices(self, part: str, data: dict[str, np.ndarray]) -> np.ndarray:
        """Take a part's bytes out of `data`, and give them in ggml's layout: uint8 [experts, rows, bytes]."""
        rows, cols = self._matrix_shapes[part]
        raw = data.pop(part)
        if f"{part}_scales" in data:
            raw = _ggml_mxfp4(raw, data.pop(f"{part}_scales"), self.spec.experts)
        elif part in self._transposed_parts:
            value_bytes = FORMATS[self._parts[part].format].block_bytes
            matrices = raw.view(f"u{value_bytes}").reshape(-1, cols, rows)
            raw = matrices.mT.copy().view(np.uint8)
        return raw.reshape(self.spec.experts, rows, -1)

    def _split_gate_and_up(self, merged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._interleaved:
            return merged[:, 0::2].copy(), merged[:, 1::2].copy()
        return merged[:, : self.spec.d_ff].copy(), merged[:, self.spec.d_ff :].copy()


def _decode_floats(part: _StoredPart, data: np.ndarray) -> np.ndarray:
    values = FORMATS[part.format].decode(data[None]).reshape(part.shape)
    if not np.isfinite(values).all():
        tensor = part.tensors[0]
        raise ValueError(f"{tensor.name} in {tensor.file.name} is damaged: it holds NaN or infinity")
    return values


def _fold_gains(router: np.ndarray, router_gain: np.ndarray, input_gain: np.ndarray) -> np.ndarray:
    """A router that gives Gemma 4's logits from the experts' input.

    The model's router and experts read the same normalized vector, each with gains of its own.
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
    for target, source in zip(blocks, codes.reshape(experts, -1, 16), strict=True):
        first_half = source[:, :8]
        second_half = source[:, 8:]
        target[:, 1::2] = (first_half & 0x0F) | (second_half << 4)
        target[:, 2::2] = (first_half >> 4) | (second_half & 0xF0)
    return blocks
