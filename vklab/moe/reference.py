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


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()  # slow to make, since it searches the loaded libraries


def _single_blas_thread() -> AbstractContextManager[Any]:
    """BLAS's own threads would compete with ours, and spin after each product on the cores that are timed."""
    return _thread_pools().limit(limits=1, user_api="blas")


def _softmax(logs: np.ndarray) -> np.ndarray:
    """Along the last axis. −inf gets weight 0, even in a row of nothing else."""
    peak = logs.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        terms = np.exp(logs - peak)
    terms[logs == peak] = 1  # also where the peak is +inf
    terms[logs == -np.inf] = 0
    return terms / np.maximum(terms.sum(axis=-1, keepdims=True), 1)


def _log_scores(logits: np.ndarray, gating: str) -> np.ndarray:
    """Logarithms of the scores, up to a constant for the softmaxes. A NaN logit scores 0."""
    logits = np.where(np.isnan(logits), -np.inf, logits)
    if gating == "sigmoid":
        return -np.logaddexp(0, -logits)
    if gating == "sqrt_softplus":
        # Below −40, softplus(x) equals exp(x) in float64, and further down it would underflow.
        softplus = np.logaddexp(0, np.maximum(logits, -40))
        return 0.5 * np.where(logits < -40, logits, np.log(softplus))
    return logits


def _scores(logits: np.ndarray, gating: str) -> np.ndarray:
    logs = _log_scores(logits, gating)
    return _softmax(logs) if "softmax" in gating else np.exp(logs)


def ranking_scores(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """What experts are ranked by. With nothing added, logits rank as scores do and never saturate."""
    logits = np.asarray(logits, np.float64)
    needs_scores = bias is not None or spec.groups > 1
    ranking = logits
    if needs_scores and spec.gating != "topk_softmax":
        ranking = np.where(np.isnan(logits), np.nan, _scores(logits, spec.gating))
    if bias is None:
        return ranking
    with np.errstate(invalid="ignore"):
        return ranking + bias


def choose(spec: MoESpec, ranking: np.ndarray) -> np.ndarray:
    """The top_k ids of each token: best first, ties to the lowest id, NaN last."""
    order = np.argsort(-ranking, axis=1, kind="stable")
    if spec.groups > 1:
        group_of_each = order // (spec.experts // spec.groups)
        is_dropped = np.take_along_axis(_dropped_groups(spec, ranking), group_of_each, axis=1)
        kept_first = np.argsort(is_dropped, axis=1, kind="stable")
        order = np.take_along_axis(order, kept_first, axis=1)
    return order[:, : spec.top_k].astype(np.int32)


def _dropped_groups(spec: MoESpec, ranking: np.ndarray) -> np.ndarray:
    """bool [tokens, groups]: true for a group that is not among a token's `groups_kept` best."""
    by_group = ranking.reshape(len(ranking), spec.groups, spec.experts // spec.groups)
    best_first = -np.sort(-by_group, axis=2)  # NaN last
    group_scores = best_first[..., : spec.group_top_k].sum(axis=2)
    best_groups = np.argsort(-group_scores, axis=1, kind="stable")
    group_ranks = np.argsort(best_groups, axis=1)
    return group_ranks >= spec.groups_kept


def weigh(spec: MoESpec, logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The weights [tokens, top_k] of the chosen experts."""
    logits = np.asarray(logits, np.float64)
    if spec.renormalize or spec.gating == "topk_softmax":
        # Dividing scores by their sum is a softmax of their logarithms, which stays exact where the scores underflow.
        chosen_logs = np.take_along_axis(_log_scores(logits, spec.gating), ids, axis=1)
        return spec.scale * _softmax(chosen_logs)
    return spec.scale * np.take_along_axis(_scores(logits, spec.gating), ids, axis=1)


def topk_moe(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each token's ids and weights, both [tokens, top_k]."""
    ids = choose(spec, ranking_scores(spec, logits, bias))
    return ids, weigh(spec, logits, ids)


def router_logits(weights: LayerWeights, x: np.ndarray) -> np.ndarray:
    with _single_blas_thread():
        logits = x.astype(np.float64) @ weights.router.astype(np.float64).T
    return logits if weights.router_bias is None else logits + weights.router_bias


def glu(spec: MoESpec, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """The activation between an expert's first matrices and its last."""
    if spec.activation == "relu2":
        return np.maximum(up, 0) ** 2
    if spec.activation == "geglu":
        return _gelu(gate) * up
    if spec.activation == "swiglu":
        return _swish(gate) * up
    gate = np.minimum(gate, spec.glu_limit)
    up = np.clip(up, -spec.glu_limit, spec.glu_limit)
    if spec.activation == "swiglu_clamped":
        return _swish(gate) * up
    return _swish(gate, spec.glu_alpha) * (up + 1)


def _swish(x: np.ndarray, alpha: float = 1) -> np.ndarray:
    """x·sigmoid(alpha·x), which for an alpha of 1 is silu."""
    with np.errstate(over="ignore"):
        return x / (1 + np.exp(-alpha * x))


def _gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _project(matrices: Quantized, expert: int, x: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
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
    if x.ndim == 2:
        x = np.broadcast_to(x[:, None], (*ids.shape, x.shape[1]))

    def product(expert: int, tokens: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return multiply_expert(matrices, expert, x[tokens, slots])

    return _by_expert(ids, matrices.shape[1], product)


def layer(
    weights: LayerWeights, x: np.ndarray, ids: np.ndarray | None = None, shares: np.ndarray | None = None
) -> np.ndarray:
    """The layer without its residual.

    `ids` replaces its own choice of experts, and `shares` their routing weights. An id of −1 leaves its slot out.
    """
    spec = weights.spec
    logits = router_logits(weights, x)
    if ids is None:
        ids = choose(spec, ranking_scores(spec, logits, weights.selection_bias))
    routing_weights = weigh(spec, logits, ids) if shares is None else shares

    def weighted_output(expert: int, tokens: np.ndarray, slots: np.ndarray) -> np.ndarray:
        routing_weight = routing_weights[tokens, slots, None]
        if spec.weight_on_input:
            return _expert_output(weights, expert, x[tokens] * routing_weight)
        return _expert_output(weights, expert, x[tokens]) * routing_weight

    return _by_expert(ids, spec.d_model, weighted_output).sum(axis=1)


def _expert_output(weights: LayerWeights, expert: int, x: np.ndarray) -> np.ndarray:
    up = _project(weights.up, expert, x, weights.up_bias)
    gate = up if weights.gate is None else _project(weights.gate, expert, x, weights.gate_bias)  # relu2 ignores it
    output = _project(weights.down, expert, glu(weights.spec, gate, up), weights.down_bias)
    if weights.expert_scale is not None:
        output *= weights.expert_scale[expert]
    return output
