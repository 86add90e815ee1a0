"""All the parameters of one layer, on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vklab.arguments import check_array, to_float32
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized, check_weights, encode_array, own_format, random_pooled, random_quantized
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
_OPTIONAL_ARRAYS = ("router_bias", "selection_bias", "gate_bias", "up_bias", "down_bias", "expert_scale")
_FORMAT_FIELDS = {"gate": "weights", "up": "up_weights", "down": "down_weights"}  # in MoESpec
_ACTIVATION_GAINS = {"geglu": 1.5, "relu2": 3}  # about how much larger their results are than SwiGLU's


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
        """The same arrays, locked: the device has its own copy, which an edit here would not reach."""
        return LayerWeights(**{name: _locked(part) for name, part in vars(self).items()})


def _locked(part: Any) -> Any:
    if isinstance(part, Quantized):
        return replace(part, raw=_locked(part.raw))
    if isinstance(part, np.ndarray):
        return np.asarray(memoryview(part).toreadonly())  # unlike a cleared flag, this cannot be set back
    return part


def weights_from_arrays(
    router: Any, matrices: Mapping[str, Any], top_k: int, options: Mapping[str, Any], admit: Callable[[MoESpec], None]
) -> LayerWeights:
    """Check and copy a user's arrays.

    Args:
        router: [experts, d_model].
        matrices: "gate", "up" and "down", each an array or a `Quantized`. The gate may be None.
        top_k: As in MoESpec.
        options: Other fields of MoESpec, and the optional arrays of LayerWeights.
        admit: Gets the spec, and may refuse it before anything is copied.
    """
    _check_options(matrices, options)
    parts = _given_parts(router, matrices, options)
    spec = _spec_of(parts, _formats_of(matrices, options), top_k, options)
    admit(spec)

    copies: dict[str, Any] = {"gate": None}
    for name, part in parts.items():
        copies[name] = _finite_copy(name, part, spec.matrix_formats.get(name))
    if spec.expert_bias:  # a layer has all its experts' biases or none
        for name in spec.matrix_formats:
            copies.setdefault(f"{name}_bias", np.zeros(parts[name].shape[:2], np.float32))
    return LayerWeights(spec, **copies)


def _check_options(matrices: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    known = dict.fromkeys([*_OPTIONAL_ARRAYS, *(field.name for field in fields(MoESpec))])
    for name in options:
        if name not in known:
            raise TypeError(f"unexpected argument {name!r}; the options are {', '.join(known)}")
    has_gate = matrices["gate"] is not None
    needs_gate = options.get("activation") != "relu2"
    if has_gate != needs_gate:
        raise ValueError('gate must be None with activation="relu2", and only then')
    if not has_gate and options.get("gate_bias") is not None:
        raise ValueError("gate_bias needs a gate")


def _given_parts(router: Any, matrices: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Each part that the user gave, as a `Quantized` or an array with the right number of axes."""
    parts: dict[str, Any] = {"router": check_array("router", router, _AXES["router"])}
    for name, part in matrices.items():
        if name == "gate" and part is None:
            continue
        parts[name] = part if isinstance(part, Quantized) else check_array(name, part, _AXES[name])
    for name in _OPTIONAL_ARRAYS:
        value = options.get(name)
        if value is not None and value is not False:  # False is what MoESpec's field of that name would be
            parts[name] = check_array(name, value, _AXES[name])
    return parts


def _spec_of(parts: dict[str, Any], formats: list[str], top_k: int, options: Mapping[str, Any]) -> MoESpec:
    implied: dict[str, Any] = _common_sizes(parts)
    implied["expert_bias"] = any(name in parts for name in ("gate_bias", "up_bias", "down_bias"))
    for name in ("router_bias", "selection_bias", "expert_scale"):
        implied[name] = name in parts

    settings = {name: value for name, value in options.items() if name not in _OPTIONAL_ARRAYS}
    for name, value in implied.items():
        if name in settings and settings[name] != value:
            raise ValueError(f"{name} is {settings[name]!r}, but the arrays make it {value}")

    gate, up, down = formats
    implied |= {"weights": gate, "up_weights": up, "down_weights": down}
    return MoESpec(top_k=top_k, **(settings | implied)).with_formats(gate, up, down)


def _common_sizes(parts: dict[str, Any]) -> dict[str, int]:
    """experts, d_model and d_ff. The first part that has an axis sets its size, and the others must agree."""
    sizes: dict[str, int] = {}
    for name, part in parts.items():
        axes = _AXES[name]
        for axis, size in zip(axes, part.shape, strict=True):
            sizes.setdefault(axis, size)
        wanted = [sizes[axis] for axis in axes]
        if wanted != list(part.shape):
            raise ValueError(f"{name} must have shape [{', '.join(axes)}] = {wanted}, not {list(part.shape)}")
    return sizes


def _formats_of(matrices: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Those of gate, up and down. A missing gate takes up's."""
    gate = matrices["up"] if matrices["gate"] is None else matrices["gate"]
    return [_format_of(name, part, options) for name, part in {**matrices, "gate": gate}.items()]


def _format_of(name: str, part: Any, options: Mapping[str, Any]) -> str:
    """A `Quantized` keeps its format. An array takes the one that is asked for, or else that of its floats."""
    field = _FORMAT_FIELDS[name]
    asked = options.get(field)
    if isinstance(part, Quantized):
        if asked not in (None, part.format):
            raise ValueError(f"{field} is {asked!r}, but {name} is already quantized to {part.format}")
        return part.format
    return asked or options.get("weights") or own_format(part)


def _finite_copy(name: str, part: Any, format: str | None) -> Any:
    """A `Quantized` for a matrix, which has a `format`, and a float32 array for any other part."""
    if isinstance(part, Quantized):
        check_weights(name, part)
        return replace(part, raw=part.raw.copy())
    if format:
        return encode_array(name, part, format)
    not_finite = np.argwhere(~np.isfinite(part))
    if len(not_finite):
        place = not_finite[0].tolist()
        raise ValueError(f"{name}{place} is {part[*place]}; it must be finite")
    return to_float32(name, part).copy()


def with_changes(weights: LayerWeights, top_k: int | None, format: str | None) -> LayerWeights:
    """The same layer with another top_k, or with its matrices encoded in another format. None changes nothing."""
    spec = weights.spec
    if top_k is not None:
        spec = replace(spec, top_k=top_k)
    if format is None:
        return replace(weights, spec=spec)
    spec = spec.with_formats(format, format, format)
    matrices = {name: getattr(weights, name) for name in spec.matrix_formats}
    for name, stored in matrices.items():
        if stored.format != format:
            matrices[name] = encode_array(name, stored.dequantize(), format)
    return replace(weights, spec=spec, **matrices)


def random_router(rng: np.random.Generator, spec: MoESpec) -> np.ndarray:
    """Rows of length one: standard normal inputs give standard normal logits, and no expert is favoured."""
    rows = rng.standard_normal((spec.experts, spec.d_model), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def blank_weights(spec: MoESpec) -> LayerWeights:
    """Zeros that take no memory, for where only shapes and formats count."""

    def shape_of(name: str) -> Any:
        return tuple(getattr(spec, axis) for axis in _AXES[name])

    parts: dict[str, Any] = {"gate": None}
    for name, format in spec.matrix_formats.items():
        experts, rows, cols = shape_of(name)
        raw = np.broadcast_to(np.uint8(0), (experts, rows, GGML_FORMATS[format].bytes_for(cols)))
        parts[name] = Quantized(raw, format, (experts, rows, cols))

    float_parts = ["router"]
    float_parts += [name for name in ("router_bias", "selection_bias", "expert_scale") if getattr(spec, name)]
    if spec.expert_bias:
        float_parts += [f"{name}_bias" for name in spec.matrix_formats]
    for name in float_parts:
        parts[name] = np.broadcast_to(np.float32(0), shape_of(name))
    return LayerWeights(spec, **parts)


def random_weights(spec: MoESpec, seed: int = 0, share_norm: float = 1.0, pooled: bool = False) -> LayerWeights:
    """Weights for standard normal inputs.

    If a token's routing weights have about the length `share_norm`, the output is some 4% of the input: small enough
    that a chain x += layer(x) stays finite, and large enough that rounding that sum hides no error. With `pooled`,
    large matrices are `Pooled`, and so are quicker to check and to upload.
    """
    rng = np.random.default_rng(seed)
    random_matrices = random_pooled if pooled else random_quantized
    gate_format, up_format, down_format = spec.formats
    output_gain = 1 / (16 * share_norm * _ACTIVATION_GAINS.get(spec.activation, 1))

    def bias(spread: float, *width: int) -> np.ndarray:
        return rng.normal(0, spread, (spec.experts, *width)).astype(np.float32)

    parts: dict[str, Any] = {"router": random_router(rng, spec), "gate": None}
    up_shape = (spec.experts, spec.d_ff, spec.d_model)
    down_shape = (spec.experts, spec.d_model, spec.d_ff)
    if spec.has_gate:
        parts["gate"] = random_matrices(rng, up_shape, gate_format, spec.d_model**-0.5)
    parts["up"] = random_matrices(rng, up_shape, up_format, spec.d_model**-0.5)
    parts["down"] = random_matrices(rng, down_shape, down_format, spec.d_ff**-0.5 * output_gain)
    if spec.router_bias:
        parts["router_bias"] = bias(0.02)
    if spec.selection_bias:  # small beside the scores, so that the loads stay even
        parts["selection_bias"] = bias(0.2 / spec.experts if spec.gating == "softmax" else 0.002)
    if spec.expert_bias:
        if spec.has_gate:
            parts["gate_bias"] = bias(0.2, spec.d_ff)
        parts["up_bias"] = bias(0.2, spec.d_ff)
        parts["down_bias"] = bias(0.1 * output_gain, spec.d_model)
    if spec.expert_scale:
        parts["expert_scale"] = rng.uniform(0.5, 1.5, spec.experts).astype(np.float32)
    return LayerWeights(spec, **parts)
