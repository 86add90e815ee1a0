"""All the parameters of one layer, on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vklab.arguments import check_array, to_float32
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized, check_weights, encode_array, random_pooled, random_quantized
from vklab.moe.spec import MoESpec

_AXES = {
    "router": ("experts", "d_model"),
    "gate": ("experts", "d_ff", "d_model"),
    "up": ("experts", "d_ff", "d_model"),
    "down": ("experts", "d_model", "d_ff"),
    "router_bias": ("experts",),
    "selection_bias": ("experts",),
    "gate_bias": ("experts", "d_ff"),
    "up_bias": ("experts", "d_ff"),
    "down_bias": ("experts", "d_model"),
    "expert_scale": ("experts",),
}
_FORMAT_FIELDS = {"gate": "weights", "up": "up_weights", "down": "down_weights"}


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The arrays are float32. A bias, the gate or the scale is present exactly when the spec says so."""

    spec: MoESpec
    router: np.ndarray  # [experts, d_model]
    gate: Quantized | None  # [experts, d_ff, d_model]
    up: Quantized  # [experts, d_ff, d_model]
    down: Quantized  # [experts, d_model, d_ff]
    router_bias: np.ndarray | None = None  # [experts]
    selection_bias: np.ndarray | None = None  # [experts]
    gate_bias: np.ndarray | None = None  # [experts, d_ff]
    up_bias: np.ndarray | None = None  # [experts, d_ff]
    down_bias: np.ndarray | None = None  # [experts, d_model]
    expert_scale: np.ndarray | None = None  # [experts]

    def read_only(self) -> "LayerWeights":
        """The device has its own copy, which an edit here would not reach."""

        def lock(part: Any) -> Any:
            if isinstance(part, Quantized):
                return replace(part, raw=lock(part.raw))
            return np.asarray(memoryview(part).toreadonly()) if isinstance(part, np.ndarray) else part

        return LayerWeights(**{name: lock(part) for name, part in vars(self).items()})


def weights_from_arrays(
    router: Any, matrices: Mapping[str, Any], top_k: int, options: Mapping[str, Any], admit: Callable[[MoESpec], None]
) -> LayerWeights:
    """Check and copy a user's arrays. `admit` may refuse the spec before anything is copied."""
    known = dict.fromkeys([*list(_AXES)[4:], *(entry.name for entry in fields(MoESpec))])
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"unexpected argument {unknown[0]!r}; the options are {', '.join(known)}")
    settings = {name: value for name, value in options.items() if name not in _AXES}
    if (matrices["gate"] is None) != (options.get("activation") == "relu2"):
        raise ValueError('gate must be None with activation="relu2", and only then')
    matrices = {name: part for name, part in matrices.items() if name != "gate" or part is not None}
    if "gate" not in matrices and options.get("gate_bias") is not None:
        raise ValueError("gate_bias needs a gate")
    biases = {
        name: value for name, value in options.items() if name in _AXES and value is not None and value is not False
    }
    parts = {
        name: part if name in matrices and isinstance(part, Quantized) else check_array(name, part, _AXES[name])
        for name, part in {"router": router, **matrices, **biases}.items()
    }
    sizes: dict[str, int] = {}
    for name, part in parts.items():
        wanted = [sizes.setdefault(axis, size) for axis, size in zip(_AXES[name], part.shape, strict=True)]
        if wanted != list(part.shape):
            raise ValueError(f"{name} must have shape [{', '.join(_AXES[name])}] = {wanted}, not {list(part.shape)}")

    formats: dict[str, Any] = {}
    for name, field in _FORMAT_FIELDS.items():
        part, asked = parts.get(name, parts["up"]), settings.pop(field, None)
        if isinstance(part, Quantized) and asked not in (None, part.format):
            raise ValueError(f"{field} is {asked!r}, but {name} is already quantized to {part.format}")
        natural = "f16" if getattr(part, "dtype", None) == np.float16 else "f32"
        formats[field] = part.format if isinstance(part, Quantized) else asked or options.get("weights") or natural
    formats |= {field: None for field in ("up_weights", "down_weights") if formats[field] == formats["weights"]}
    has_bias = any(f"{name}_bias" in parts for name in matrices)
    implied: dict[str, Any] = (
        sizes
        | {"expert_bias": has_bias}
        | {name: name in parts for name in ("router_bias", "selection_bias", "expert_scale")}
    )
    if clash := [name for name in implied if settings.pop(name, implied[name]) != implied[name]]:
        raise ValueError(f"{clash[0]} is {options[clash[0]]!r}, but the arrays make it {implied[clash[0]]}")
    spec = MoESpec(top_k=top_k, **implied, **formats, **settings)
    admit(spec)

    if has_bias:
        parts = {f"{name}_bias": np.zeros(parts[name].shape[:2]) for name in matrices} | parts
    copies: dict[str, Any] = {"gate": None}
    copies |= {name: _finite_copy(name, part, spec.matrix_formats.get(name)) for name, part in parts.items()}
    return LayerWeights(spec, **copies)


def _finite_copy(name: str, part: Any, format: str | None) -> Any:
    if isinstance(part, Quantized):
        check_weights(name, part)
        return replace(part, raw=part.raw.copy())
    if format:
        return encode_array(name, part, format)
    if (bad := np.argwhere(~np.isfinite(part))).size:
        raise ValueError(f"{name}{bad[0].tolist()} is {part[*bad[0]]}; it must be finite")
    return to_float32(name, part).copy()


def random_router(rng: np.random.Generator, spec: MoESpec) -> np.ndarray:
    """Rows of length one: standard normal inputs give standard normal logits, and no expert is favoured."""
    rows = rng.standard_normal((spec.experts, spec.d_model), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def blank_weights(spec: MoESpec) -> LayerWeights:
    """Zeros that take no memory, for where only shapes and formats count."""
    parts: dict[str, Any] = {"gate": None}
    for name, axes in _AXES.items():
        shape = tuple(getattr(spec, axis) for axis in axes)
        if format := spec.matrix_formats.get(name):
            raw = np.broadcast_to(np.uint8(0), (*shape[:2], GGML_FORMATS[format].bytes_for(shape[2])))
            parts[name] = Quantized(raw, format, shape)
        elif name == "router" or (getattr(spec, name, spec.expert_bias) and (spec.has_gate or "gate" not in name)):
            parts[name] = np.broadcast_to(np.float32(0), shape)
    return LayerWeights(spec, **parts)


def random_weights(spec: MoESpec, seed: int = 0, share_norm: float = 1.0, pooled: bool = False) -> LayerWeights:
    """Weights for standard normal inputs.

    If a token's routing weights have about the length `share_norm`, the output is some 4% of the input: small enough
    that a chain x += layer(x) stays finite, and large enough that rounding that sum hides no error.
    """
    rng = np.random.default_rng(seed)
    experts, d_model, d_ff = spec.experts, spec.d_model, spec.d_ff
    matrices = random_pooled if pooled else random_quantized
    output = 1 / (16 * share_norm * {"geglu": 1.5, "relu2": 3}.get(spec.activation, 1))  # these grow faster than silu

    def bias(present: bool, spread: float, *shape: int) -> np.ndarray | None:
        return rng.normal(0, spread, shape).astype(np.float32) if present else None

    return LayerWeights(
        spec,
        random_router(rng, spec),
        matrices(rng, (experts, d_ff, d_model), spec.formats[0], d_model**-0.5) if spec.has_gate else None,
        matrices(rng, (experts, d_ff, d_model), spec.formats[1], d_model**-0.5),
        matrices(rng, (experts, d_model, d_ff), spec.formats[2], d_ff**-0.5 * output),
        router_bias=bias(spec.router_bias, 0.02, experts),
        selection_bias=bias(spec.selection_bias, 0.2 / experts if spec.gating == "softmax" else 0.002, experts),
        gate_bias=bias(spec.expert_bias and spec.has_gate, 0.2, experts, d_ff),
        up_bias=bias(spec.expert_bias, 0.2, experts, d_ff),
        down_bias=bias(spec.expert_bias, 0.1 * output, experts, d_model),
        expert_scale=rng.uniform(0.5, 1.5, experts).astype(np.float32) if spec.expert_scale else None,
    )
