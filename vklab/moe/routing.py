"""Inputs and routers that make a layer route in a chosen pattern.

The pattern is built into the numbers, not into the kernels, so every engine runs its real router.
"""

from statistics import NormalDist
from typing import Any

import numpy as np

from vklab.arguments import check_array, check_choice, to_float32
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_router

PATTERNS = ("uniform", "zipf", "hot")
Routing = str | np.ndarray  # a pattern, or recorded ids [tokens, top_k] to replay

_CONSTANT_FEATURE = 8.0  # column 0 of a skewed input; the router's column 0 turns it into a bias per expert


def check_routing(spec: MoESpec, routing: Routing) -> Routing:
    if isinstance(routing, str):
        check_choice("routing", routing, PATTERNS)
        return routing
    ids = check_array("routing", routing, ("tokens", "top_k"), integer=True)
    if ids.shape[1] != spec.top_k or not len(ids):
        raise ValueError(f"routing must have shape [tokens, {spec.top_k}], not {list(ids.shape)}")
    if (bad := np.argwhere((ids < 0) | (ids >= spec.experts))).size:
        raise ValueError(f"routing{bad[0].tolist()} is {ids[tuple(bad[0])]}; ids must be from 0 to {spec.experts - 1}")
    if (repeats := np.flatnonzero((np.diff(np.sort(ids)) == 0).any(axis=1))).size:
        raise ValueError(f"routing[{repeats[0]}] names one expert twice, which no router does")
    if spec.experts > spec.d_model // 2:
        raise ValueError(f"replaying routing over {spec.experts} experts needs a d_model of {2 * spec.experts} or more")
    return ids


def most_repeats(ids: np.ndarray, experts: int) -> int:
    """How often one token may name the same expert. Refuses an id that names none."""
    if (bad := np.argwhere((ids < -1) | (ids >= experts))).size:
        place = bad[0].tolist()
        raise ValueError(f"ids{place} is {ids[*place]}; it must be from 0 to {experts - 1}, or -1 for none")
    return 1 + int((np.diff(np.sort(ids)) == 0).sum(axis=-1).max(initial=0))


def check_given_routing(
    spec: MoESpec, batch: tuple[int, ...], ids: Any, weights: Any, dtype: type = np.float32
) -> tuple[np.ndarray, np.ndarray, int]:
    """A caller's ids and weights as [tokens, top_k], and `most_repeats`. An id of −1 becomes 0, with the weight 0."""
    if ids is None or weights is None:
        raise TypeError("ids and weights go together; layer.route(x) gives both")
    ids, weights = check_array("ids", ids, integer=True), check_array("weights", weights)
    for name, array in (("ids", ids), ("weights", weights)):
        if array.shape != (*batch, spec.top_k):
            raise ValueError(f"{name} must have shape {[*batch, spec.top_k]} for this x, not {list(array.shape)}")
    most_repeats(ids, spec.experts)
    if spec.weight_on_input and spec.expert_bias and (ids < 0).any():
        raise ValueError("ids cannot hold -1 in a layer with both weight_on_input and expert_bias")
    weights = np.where(ids < 0, 0, to_float32("weights", weights) if dtype is np.float32 else weights).astype(dtype)
    ids = np.maximum(ids, 0).astype(np.int32).reshape(-1, spec.top_k)
    return ids, weights.reshape(ids.shape), most_repeats(ids, spec.experts)


def _logit_offsets(spec: MoESpec, pattern: str) -> np.ndarray:
    """What to add to standard normal logits. "zipf": load ∝ 1/rank. "hot": every token takes expert 0."""
    if pattern == "hot":
        return np.where(np.arange(spec.experts) == 0, 5.0, 0.0)
    chances = 1 / np.arange(1, spec.experts + 1)
    for _ in range(32):  # the chances add up to top_k, but no token takes an expert twice
        chances = np.minimum(chances * spec.top_k / chances.sum(), 0.999)
    return np.array([NormalDist().inv_cdf(chance) for chance in chances])


def make_routers(spec: MoESpec, routing: Routing, count: int, seed: int) -> list[np.ndarray]:
    """A router [experts, d_model] for each of `count` layers. The first does not depend on `count`."""
    rng = np.random.default_rng([seed, 1])
    if not isinstance(routing, str):
        first = random_router(rng, spec)  # later layers get the same loads on other experts
        return [np.roll(first, layer, axis=0) for layer in range(count)]
    routers = [random_router(rng, spec) for _ in range(count)]
    if routing != "uniform":
        column = _logit_offsets(spec, routing) / _CONSTANT_FEATURE
        for router in routers:
            router[0] *= routing != "hot"  # the hot expert's logit is its offset alone
            router[:, 0] = column
    return routers


def _replayed_logits(spec: MoESpec, ids: np.ndarray, tokens: int) -> np.ndarray:
    logits = np.full((tokens, spec.experts), -1.0, np.float32)
    np.put_along_axis(logits, np.resize(ids, (tokens, spec.top_k)), np.linspace(2.5, 2, spec.top_k), axis=1)
    return logits


def make_logits(spec: MoESpec, routing: Routing, tokens: int, seed: int, layer: int = 0) -> np.ndarray:
    """float32 [tokens, experts] in the pattern, for an op that runs without a router's matrix."""
    if not isinstance(routing, str):
        return np.roll(_replayed_logits(spec, routing, tokens), layer, axis=1)
    logits = np.random.default_rng([seed, 3, layer]).standard_normal((tokens, spec.experts), np.float32)
    if routing != "uniform":
        logits[:, 0] *= routing != "hot"
        logits += _logit_offsets(spec, routing)
    return logits


def make_inputs(spec: MoESpec, routing: Routing, router: np.ndarray, tokens: int, seed: int) -> np.ndarray:
    """float32 [tokens, d_model]. Fewer tokens give the first rows of more; a recording repeats when it runs out."""
    x = np.random.default_rng([seed, 2]).standard_normal((tokens, spec.d_model), np.float32)
    if not isinstance(routing, str):
        x += (_replayed_logits(spec, routing, tokens) - x @ router.T) @ np.linalg.pinv(router.astype(np.float64)).T
    elif routing != "uniform":
        x[:, 0] = _CONSTANT_FEATURE
    return x
