"""What every kernel must compute, in float64. This is the yardstick, never a back end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from vklab.moe.quantized import Quantized, multiply_expert
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights
from vklab.parallel import parallel_map

_thread_pools = cache(ThreadpoolController)


def _single_blas_thread() -> AbstractContextManager[Any]:
    """BLAS's own threads would compete with ours, and spin after each product on the cores that are timed."""
    return _thread_pools().limit(limits=1, user_api="blas")


def _softmax(logs: np.ndarray) -> np.ndarray:
    """Along the last axis. −inf gets weight 0, even in a row of nothing else."""
    peak = logs.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        terms = np.where(logs == -np.inf, 0, np.where(logs == peak, 1, np.exp(logs - peak)))
    return terms / np.maximum(terms.sum(axis=-1, keepdims=True), 1)


def _log_scores(logits: np.ndarray, gating: str) -> np.ndarray:
    """Logarithms of the scores, up to a constant for the softmaxes. A NaN logit scores 0."""
    logits = np.where(np.isnan(logits), -np.inf, logits)
    if gating == "sigmoid":
        return -np.logaddexp(0, -logits)
    if gating == "sqrt_softplus":
        return 0.5 * np.where(logits < -40, logits, np.log(np.logaddexp(0, np.maximum(logits, -40))))
    return logits


def _scores(logits: np.ndarray, gating: str) -> np.ndarray:
    logs = _log_scores(logits, gating)
    return _softmax(logs) if "softmax" in gating else np.exp(logs)


def ranking_scores(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """What experts are ranked by. With nothing added, logits rank as scores do and never saturate."""
    logits = np.asarray(logits, np.float64)
    if spec.gating != "topk_softmax" and (bias is not None or spec.groups > 1):
        logits = np.where(np.isnan(logits), np.nan, _scores(logits, spec.gating))
    with np.errstate(invalid="ignore"):
        return logits if bias is None else logits + bias


def choose(spec: MoESpec, ranking: np.ndarray) -> np.ndarray:
    """The top_k ids of each token: best first, ties to the lowest id, NaN last."""
    order = np.argsort(-ranking, axis=1, kind="stable")
    if spec.groups > 1:
        size = spec.experts // spec.groups
        group_losses = np.sort(-ranking.reshape(len(ranking), spec.groups, size), axis=2)[..., : spec.group_top_k].sum(
            2
        )
        dropped = np.argsort(np.argsort(group_losses, axis=1, kind="stable"), axis=1) >= spec.groups_kept
        kept_first = np.argsort(np.take_along_axis(dropped, order // size, axis=1), axis=1, kind="stable")
        order = np.take_along_axis(order, kept_first, axis=1)
    return order[:, : spec.top_k].astype(np.int32)


def weigh(spec: MoESpec, logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The weights [tokens, top_k] of the chosen experts."""
    logits = np.asarray(logits, np.float64)
    if spec.renormalize or spec.gating == "topk_softmax":
        return spec.scale * _softmax(np.take_along_axis(_log_scores(logits, spec.gating), ids, axis=1))
    return spec.scale * np.take_along_axis(_scores(logits, spec.gating), ids, axis=1)


def topk_moe(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    ids = choose(spec, ranking_scores(spec, logits, bias))
    return ids, weigh(spec, logits, ids)


def router_logits(weights: LayerWeights, x: np.ndarray) -> np.ndarray:
    with _single_blas_thread():
        logits = x.astype(np.float64) @ weights.router.astype(np.float64).T
    return logits if weights.router_bias is None else logits + weights.router_bias


def glu(spec: MoESpec, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    if spec.activation == "relu2":
        return np.maximum(up, 0) ** 2
    if spec.activation == "geglu":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    if spec.activation != "swiglu":
        gate, up = np.minimum(gate, spec.glu_limit), np.clip(up, -spec.glu_limit, spec.glu_limit)
    alpha, shift = (spec.glu_alpha, 1) if spec.activation == "swiglu_oai" else (1, 0)
    with np.errstate(over="ignore"):
        return gate / (1 + np.exp(-alpha * gate)) * (up + shift)


def _project(matrices: Quantized, expert: int, x: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    product = multiply_expert(matrices, expert, x)
    return product if bias is None else product + bias[expert]


def _by_expert(ids: np.ndarray, width: int, apply: Callable[[int, np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """[tokens, top_k, width], filled by `apply(expert, tokens, slots)`. An id of −1 leaves zeros."""
    result = np.zeros((*ids.shape, width))

    def fill(expert: int) -> None:
        tokens, slots = np.nonzero(ids == expert)
        result[tokens, slots] = apply(expert, tokens, slots)

    with _single_blas_thread():
        parallel_map(fill, np.unique(ids[ids >= 0]))
    return result


def mul_mat_id(matrices: Quantized, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """x is [tokens, cols] or [tokens, top_k, cols]; the result is [tokens, top_k, rows]."""
    per_slot = x if x.ndim == 3 else np.broadcast_to(x[:, None], (*ids.shape, x.shape[1]))
    return _by_expert(ids, matrices.shape[1], lambda expert, *at: _project(matrices, expert, per_slot[at]))


def layer(
    weights: LayerWeights, x: np.ndarray, ids: np.ndarray | None = None, shares: np.ndarray | None = None
) -> np.ndarray:
    """The layer without its residual. `ids` replaces its own choice of experts, and `shares` their weights."""
    spec, logits = weights.spec, router_logits(weights, x)
    if ids is None:
        ids = choose(spec, ranking_scores(spec, logits, weights.selection_bias))
    routing_weights = weigh(spec, logits, ids) if shares is None else shares

    def expert_output(expert: int, tokens: np.ndarray, slots: np.ndarray) -> np.ndarray:
        share = routing_weights[tokens, slots, None]
        inputs = x[tokens] * share if spec.weight_on_input else x[tokens]
        up = _project(weights.up, expert, inputs, weights.up_bias)
        gate = _project(weights.gate, expert, inputs, weights.gate_bias) if weights.gate else up
        output = _project(weights.down, expert, glu(spec, gate, up), weights.down_bias)
        output *= 1 if weights.expert_scale is None else weights.expert_scale[expert]
        return output if spec.weight_on_input else output * share

    return _by_expert(ids, spec.d_model, expert_output).sum(axis=1)
