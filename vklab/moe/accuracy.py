"""What "correct" means."""

from dataclasses import dataclass

import numpy as np

from vklab.moe import reference
from vklab.moe.spec import MoESpec

TOLERANCES = {"f32": 1e-5, "f16": 2e-3, "int8": 3e-2}  # by the type of a kernel's operands; sums have 32 bits
ROW_ALLOWANCE = 5  # one row may be this many times further off than the whole
NEAR_TIE = 2e-5  # of a token's largest ranking score: what f32 logits cannot tell apart


@dataclass(frozen=True)
class Standard:
    """What an engine is held to. An `exact` engine gives its ids best first, and the same bits every time."""

    tolerance: float = TOLERANCES["f32"]
    near_tie: float = NEAR_TIE
    exact: bool = True


STRICT = Standard()


@dataclass(frozen=True)
class Verdict:
    error: float
    tolerance: float
    fault: str = ""  # empty for a right result


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """‖result − expected‖ / ‖expected‖. Infinite where the result is not finite."""
    distance, size = np.linalg.norm(np.subtract(result, expected, dtype=np.float64)), np.linalg.norm(expected)
    if distance == 0:
        return 0.0
    return float(distance / size) if size and np.isfinite(distance) else np.inf


def judge(result: np.ndarray, expected: np.ndarray, tolerance: float) -> Verdict:
    """Right means finite, within `tolerance` as a whole, and with no row (last axis) far off."""
    error = relative_error(result, expected)
    if (bad := np.argwhere(~np.isfinite(result))).size:
        return Verdict(error, tolerance, f"{len(bad)} values are NaN or infinite, the first at {bad[0].tolist()}")
    if error > tolerance:
        return Verdict(error, tolerance, f"error {error:.2g} is over the tolerance {tolerance:g}")
    sizes = np.linalg.norm(expected, axis=-1)
    # A short row can be small by cancellation, so none is held to less than the median size.
    allowed = ROW_ALLOWANCE * tolerance * np.maximum(sizes, np.median(sizes))
    if (bad := np.argwhere(np.linalg.norm(result - expected, axis=-1) > allowed)).size:
        return Verdict(error, tolerance, f"{len(bad)} rows are far off, the first at {bad[0].tolist()}")
    return Verdict(error, tolerance)


def _nudge(ranking: np.ndarray, near_tie: float) -> np.ndarray:
    return near_tie * np.abs(np.where(np.isfinite(ranking), ranking, 0)).max(axis=1, keepdims=True)


def routing_fault(
    spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray, near_tie: float = NEAR_TIE
) -> str:
    """Empty if each token's set of ids is the reference's, or would be after a nudge of `near_tie` in its favour."""
    if (bad := np.argwhere((ids < 0) | (ids >= spec.experts))).size:
        return f"token {bad[0, 0]} has the id {ids[tuple(bad[0])]}, which is out of range"
    ranking = reference.ranking_scores(spec, logits, bias)
    nudge, nudged = _nudge(ranking, near_tie), ranking.copy()
    np.put_along_axis(nudged, ids, np.take_along_axis(ranking, ids, axis=1) + nudge, axis=1)
    exact, chosen = np.sort(reference.choose(spec, ranking)), np.sort(ids)
    wrong = (chosen != exact).any(axis=1) & (chosen != np.sort(reference.choose(spec, nudged))).any(axis=1)
    if not wrong.any():
        return ""
    token = wrong.argmax()
    return f"token {token} went to experts {chosen[token].tolist()}, not {exact[token].tolist()}"


def order_fault(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray) -> str:
    """Empty if each token's ids stand best first, but for near-ties."""
    ranking = reference.ranking_scores(spec, logits, bias)
    chosen = np.take_along_axis(np.where(np.isnan(ranking), -np.inf, ranking), ids, axis=1)
    wrong = (chosen[:, 1:] > chosen[:, :-1] + _nudge(ranking, NEAR_TIE)).any(axis=1)
    return f"token {wrong.argmax()} has the ids {ids[wrong.argmax()].tolist()}, which are not best first" * bool(
        wrong.any()
    )


def choice_fault(
    spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray, standard: Standard
) -> str:
    fault = routing_fault(spec, logits, bias, ids, standard.near_tie)
    return fault or (order_fault(spec, logits, bias, ids) if standard.exact else "")


def judge_routing(
    spec: MoESpec,
    logits: np.ndarray,
    bias: np.ndarray | None,
    ids: np.ndarray,
    weights: np.ndarray,
    standard: Standard = STRICT,
) -> Verdict:
    if fault := choice_fault(spec, logits, bias, ids, standard):
        return Verdict(np.inf, standard.tolerance, fault)
    return judge(weights, reference.weigh(spec, logits, ids), standard.tolerance)
