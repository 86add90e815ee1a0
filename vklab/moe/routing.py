"""Checks on a caller's routing, and inputs and routers that make a layer route in a chosen pattern.

A pattern is built into the numbers, not into the kernels, so every engine runs its real router.
"""

from statistics import NormalDist
from typing import Any

import numpy as np

from vklab.arguments import check_array, check_choice, check_int
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.moe.weights import random_router

PATTERNS = ("uniform", "zipf", "hot")
Routing = str | np.ndarray  # a pattern, or recorded ids [tokens, top_k] to replay

_CONSTANT_FEATURE = 8.0  # column 0 of a skewed input; the router's column 0 turns it into a bias per expert
_HOT_LOGIT = 5.0  # above any standard normal logit, in practice
_IDS_PER_CHUNK = 1 << 20


def check_routing(spec: MoESpec, routing: Routing) -> Routing:
    """A pattern's name, or recorded ids that this spec's router could have chosen."""
    if isinstance(routing, str):
        check_choice("routing", routing, PATTERNS)
        return routing
    ids = check_array("routing", routing, ("tokens", "top_k"), integer=True)
    if ids.shape[1] != spec.top_k or len(ids) == 0:
        raise ValueError(f"routing must have shape [tokens, {spec.top_k}], not {list(ids.shape)}")
    check_int("the tokens of routing", len(ids), 1, MAX_TOKENS)
    if spec.experts > spec.d_model // 2:
        raise ValueError(f"replaying routing over {spec.experts} experts needs a d_model of {2 * spec.experts} or more")
    for first_token, chunk in _chunks(ids):
        outside = np.argwhere((chunk < 0) | (chunk >= spec.experts))
        if len(outside):
            token, slot = outside[0]
            place = f"routing[{first_token + token}, {slot}]"
            raise ValueError(f"{place} is {chunk[token, slot]}; ids must be from 0 to {spec.experts - 1}")
        repeating = np.flatnonzero(_repeats_per_token(chunk))
        if len(repeating):
            raise ValueError(f"routing[{first_token + repeating[0]}] names one expert twice, which no router does")
    return ids


def check_forced_routing(
    spec: MoESpec, batch: tuple[int, ...], ids: Any, weights: Any
) -> tuple[np.ndarray, np.ndarray]:
    """A caller's `ids` and `weights` as arrays of shape [*batch, top_k].

    Arrays are neither read nor copied, so a batch that is too large can still be refused before anything is allocated.
    `most_repeats` checks the values of the ids.
    """
    if ids is None or weights is None:
        raise TypeError("ids and weights go together; layer.route(x) gives both")
    ids = check_array("ids", ids, integer=True)
    weights = check_array("weights", weights)
    shape = (*batch, spec.top_k)
    for name, array in (("ids", ids), ("weights", weights)):
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)} for this x, not {list(array.shape)}")
    return ids, weights


def most_repeats(ids: np.ndarray, experts: int) -> int:
    """A bound on how often one token names the same id. Raises unless each id is an expert, or −1 for none."""
    if ids.size == 0:
        return 1
    if ids.min() < -1 or ids.max() >= experts:
        first = np.argmax((ids < -1) | (ids >= experts))
        place = [int(index) for index in np.unravel_index(first, ids.shape)]
        raise ValueError(f"ids{place} is {ids[*place]}; it must be from 0 to {experts - 1}, or -1 for none")
    by_token = ids.reshape(-1, ids.shape[-1])
    return 1 + max(int(_repeats_per_token(chunk).max()) for _, chunk in _chunks(by_token))


def _chunks(ids: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Views of ids [tokens, top_k], each with its first token. Checking one at a time takes little memory."""
    step = _IDS_PER_CHUNK // ids.shape[1]
    return [(first, ids[first : first + step]) for first in range(0, len(ids), step)]


def _repeats_per_token(ids: np.ndarray) -> np.ndarray:
    """How many of each token's slots hold the id of an earlier slot."""
    return np.count_nonzero(np.diff(np.sort(ids)) == 0, axis=1)


def make_routers(spec: MoESpec, routing: Routing, count: int, seed: int) -> list[np.ndarray]:
    """A router [experts, d_model] for each of `count` layers. The first does not depend on `count`."""
    rng = np.random.default_rng([seed, 1])
    if not isinstance(routing, str):
        first = random_router(rng, spec)  # later layers get the same loads on other experts
        return [np.roll(first, layer, axis=0) for layer in range(count)]
    routers = [random_router(rng, spec) for _ in range(count)]
    if routing == "uniform":
        return routers
    first_column = _logit_offsets(spec, routing) / _CONSTANT_FEATURE
    for router in routers:
        if routing == "hot":
            router[0] = 0  # the hot expert's logit is its offset alone
        router[:, 0] = first_column
    return routers


def make_logits(spec: MoESpec, routing: Routing, tokens: int, seed: int, layer: int = 0) -> np.ndarray:
    """float32 [tokens, experts] in the pattern, for an op that runs without a router's matrix."""
    if not isinstance(routing, str):
        return np.roll(_replayed_logits(spec, routing, tokens), layer, axis=1)
    logits = np.random.default_rng([seed, 3, layer]).standard_normal((tokens, spec.experts), np.float32)
    if routing == "hot":
        logits[:, 0] = 0
    if routing != "uniform":
        logits += _logit_offsets(spec, routing)
    return logits


def make_inputs(spec: MoESpec, routing: Routing, router: np.ndarray, tokens: int, seed: int) -> np.ndarray:
    """float32 [tokens, d_model]. Fewer tokens give the first rows of more; a recording repeats when it runs out."""
    x = np.random.default_rng([seed, 2]).standard_normal((tokens, spec.d_model), np.float32)
    if not isinstance(routing, str):
        # Make the smallest change to x that gives the wanted logits.
        missing_logits = _replayed_logits(spec, routing, tokens) - x @ router.T
        x += missing_logits @ np.linalg.pinv(router.astype(np.float64)).T
    elif routing != "uniform":
        x[:, 0] = _CONSTANT_FEATURE
    return x


def _logit_offsets(spec: MoESpec, pattern: str) -> np.ndarray:
    """What to add to standard normal logits. "zipf": load ∝ 1/rank. "hot": every token takes expert 0."""
    if pattern == "hot":
        offsets = np.zeros(spec.experts)
        offsets[0] = _HOT_LOGIT
        return offsets
    chances = 1 / np.arange(1, spec.experts + 1)
    for _ in range(32):  # the chances must add up to top_k, and none can reach 1
        chances = np.minimum(chances * spec.top_k / chances.sum(), 0.999)
    return np.array([NormalDist().inv_cdf(chance) for chance in chances])


def _replayed_logits(spec: MoESpec, ids: np.ndarray, tokens: int) -> np.ndarray:
    """Logits whose top k are the recorded ids, in their order."""
    logits = np.full((tokens, spec.experts), -1.0, np.float32)
    replayed_ids = ids[np.arange(tokens) % len(ids)]
    np.put_along_axis(logits, replayed_ids, np.linspace(2.5, 2, spec.top_k), axis=1)
    return logits
