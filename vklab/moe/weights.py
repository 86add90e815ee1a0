"""All the parameters of one layer, on the host."""

from dataclasses import dataclass

import numpy as np

from vklab.moe.quantized import Quantized, random_quantized
from vklab.moe.spec import MoESpec


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The arrays are float32. A bias is present exactly when the spec says so."""

    spec: MoESpec
    router: np.ndarray  # [experts, d_model]
    gate: Quantized  # [experts, d_ff, d_model]
    up: Quantized  # [experts, d_ff, d_model]
    down: Quantized  # [experts, d_model, d_ff]
    router_bias: np.ndarray | None = None  # [experts]
    selection_bias: np.ndarray | None = None  # [experts]
    gate_bias: np.ndarray | None = None  # [experts, d_ff]
    up_bias: np.ndarray | None = None  # [experts, d_ff]
    down_bias: np.ndarray | None = None  # [experts, d_model]


def random_router(rng: np.random.Generator, spec: MoESpec) -> np.ndarray:
    """Rows of length one: standard normal inputs give standard normal logits, and no expert is favoured."""
    rows = rng.standard_normal((spec.experts, spec.d_model), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def random_weights(spec: MoESpec, seed: int = 0, share_norm: float = 1.0) -> LayerWeights:
    """Weights for standard normal inputs.

    If a token's routing weights have about the length `share_norm`, the output is some 4% of the input: small enough
    that a chain x += layer(x) stays finite, and large enough that rounding that sum hides no error.
    """
    rng = np.random.default_rng(seed)
    experts, d_model, d_ff = spec.experts, spec.d_model, spec.d_ff
    output = 1 / (16 * share_norm)

    def bias(present: bool, spread: float, *shape: int) -> np.ndarray | None:
        return rng.normal(0, spread, shape).astype(np.float32) if present else None

    return LayerWeights(
        spec,
        random_router(rng, spec),
        random_quantized(rng, (experts, d_ff, d_model), spec.formats[0], d_model**-0.5),
        random_quantized(rng, (experts, d_ff, d_model), spec.formats[1], d_model**-0.5),
        random_quantized(rng, (experts, d_model, d_ff), spec.formats[2], d_ff**-0.5 * output),
        router_bias=bias(spec.router_bias, 0.02, experts),
        selection_bias=bias(spec.selection_bias, 0.2 / experts if spec.gating == "softmax" else 0.002, experts),
        gate_bias=bias(spec.expert_bias, 0.2, experts, d_ff),
        up_bias=bias(spec.expert_bias, 0.2, experts, d_ff),
        down_bias=bias(spec.expert_bias, 0.1 * output, experts, d_model),
    )
