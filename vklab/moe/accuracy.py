"""What "correct" means: how far a result may be from the float64 reference, and when a router may choose otherwise."""

from dataclasses import dataclass

import numpy as np

from vklab.moe import reference
from vklab.moe.spec import MoESpec

TOLERANCES = {"f32": 1e-5, "f16": 2e-3, "int8": 3e-2}  # by the type of a kernel's operands; sums have 32 bits
ROW_ALLOWANCE = 5  # one row or column may be this many times further off than the whole
VALUE_ALLOWANCE = 10  # and one value this many times: among millions, rounding alone reaches six standard deviations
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
    distance = np.linalg.norm(np.subtract(result, expected, dtype=np.float64))
    size = np.linalg.norm(np.asarray(expected, np.float64))
    if distance == 0:
        return 0.0
    if size == 0 or not np.isfinite(distance):
        return np.inf
    return float(distance / size)


def judge(result: np.ndarray, expected: np.ndarray, tolerance: float) -> Verdict:
    """Right means finite, within `tolerance` as a whole, and with no row, column or value far off."""
    error = relative_error(result, expected)
    not_finite = ~np.isfinite(result)
    if not_finite.any():
        return Verdict(error, tolerance, _count_and_first(not_finite, "values are NaN or infinite"))
    if error > tolerance:
        return Verdict(error, tolerance, f"error {error:.2g} is over the tolerance {tolerance:g}")
    if error == 0:
        return Verdict(error, tolerance)
    return Verdict(error, tolerance, _local_fault(result, expected, tolerance))


def _local_fault(result: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    """Find a small part that is wrong, which the error of the whole would hide. Empty if there is none.

    A row (the last axis) belongs to one token or slot. A column is what one row of the weights computes. A part can be
    small by cancellation, so none is held to less than a typical part's size.
    """
    expected = np.atleast_2d(np.asarray(expected, np.float64))
    errors = result - expected
    all_rows = tuple(range(expected.ndim - 1))

    row_sizes = _root_mean_square(expected, axis=-1)
    row_sizes = np.maximum(row_sizes, np.median(row_sizes))
    far_rows = _root_mean_square(errors, axis=-1) > ROW_ALLOWANCE * tolerance * row_sizes
    if far_rows.any():
        return _count_and_first(far_rows, "rows are far off")

    column_sizes = _root_mean_square(expected, axis=all_rows)
    column_sizes = np.maximum(column_sizes, _root_mean_square(column_sizes, axis=0))
    far_columns = _root_mean_square(errors, axis=all_rows) > ROW_ALLOWANCE * tolerance * column_sizes
    if far_columns.any():
        return _count_and_first(far_columns, "output columns (rows of the weights) are far off")

    value_sizes = np.maximum(np.abs(expected), np.maximum(row_sizes[..., None], column_sizes))
    far_values = np.abs(errors) > VALUE_ALLOWANCE * tolerance * value_sizes
    if far_values.any():
        return _count_and_first(far_values, "values are far off")
    return ""


def _root_mean_square(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=axis))


def _count_and_first(is_bad: np.ndarray, what: str) -> str:
    places = np.argwhere(is_bad)
    return f"{len(places)} {what}, the first at {places[0].tolist()}"


def judge_routing(
    spec: MoESpec,
    logits: np.ndarray,
    bias: np.ndarray | None,
    ids: np.ndarray,
    weights: np.ndarray,
    standard: Standard = STRICT,
) -> Verdict:
    """Check a router's ids, then its weights for those ids."""
    fault = choice_fault(spec, logits, bias, ids, standard)
    if fault:
        return Verdict(np.inf, standard.tolerance, fault)
    return judge(weights, reference.weigh(spec, logits, ids), standard.tolerance)


def choice_fault(
    spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray, standard: Standard
) -> str:
    """Empty if the right experts were chosen and, for an exact engine, stand in the right order."""
    fault = routing_fault(spec, logits, bias, ids, standard.near_tie)
    if fault or not standard.exact:
        return fault
    return order_fault(spec, logits, bias, ids)


def routing_fault(
    spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray, near_tie: float = NEAR_TIE
) -> str:
    """Empty if each token's set of ids is the reference's, or would be if their scores were higher by a near-tie."""
    outside = np.argwhere((ids < 0) | (ids >= spec.experts))
    if len(outside):
        token, slot = outside[0]
        return f"token {token} has the id {ids[token, slot]}, which is out of range"

    ranking = reference.ranking_scores(spec, logits, bias)
    raised_scores = np.take_along_axis(ranking, ids, axis=1) + _tie_margin(ranking, near_tie)
    favouring = ranking.copy()
    np.put_along_axis(favouring, ids, raised_scores, axis=1)

    chosen = np.sort(ids)
    exact = np.sort(reference.choose(spec, ranking))
    favoured = np.sort(reference.choose(spec, favouring))
    is_wrong = (chosen != exact).any(axis=1) & (chosen != favoured).any(axis=1)
    if not is_wrong.any():
        return ""
    token = is_wrong.argmax()
    return f"token {token} went to experts {chosen[token].tolist()}, not {exact[token].tolist()}"


def order_fault(spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, ids: np.ndarray) -> str:
    """Empty if each token's ids stand best first, but for near-ties."""
    ranking = reference.ranking_scores(spec, logits, bias)
    scores = np.take_along_axis(np.where(np.isnan(ranking), -np.inf, ranking), ids, axis=1)
    is_wrong = (scores[:, 1:] > scores[:, :-1] + _tie_margin(ranking, NEAR_TIE)).any(axis=1)
    if not is_wrong.any():
        return ""
    token = is_wrong.argmax()
    return f"token {token} has the ids {ids[token].tolist()}, which are not best first"


def _tie_margin(ranking: np.ndarray, near_tie: float) -> np.ndarray:
    """[tokens, 1]: two scores that are closer than this count as tied."""
    finite = np.where(np.isfinite(ranking), ranking, 0)
    return near_tie * np.abs(finite).max(axis=1, keepdims=True)
