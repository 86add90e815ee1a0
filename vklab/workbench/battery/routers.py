"""Hard cases for topk_moe."""

from dataclasses import replace
from typing import Any

import numpy as np

from vklab.kernels.lanes import choose_lanes, possible_sizes
from vklab.moe import reference
from vklab.moe.accuracy import judge_routing
from vklab.moe.spec import GATINGS, MoESpec
from vklab.workbench.battery.mismatch import find_mismatch
from vklab.workbench.battery.trial import Trial, WrongResult, case, expect

router_case = case("topk_moe")


def check_router(
    trial: Trial, logits: Any, top_k: int, bias: Any = None, **gating: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Run topk_moe, compare it with the reference, and return its ids and weights."""
    logits = np.asarray(logits, np.float32)
    bias = None if bias is None else np.asarray(bias, np.float32)
    ids, weights = trial.top_k(logits, top_k, bias, **gating)
    spec = MoESpec(logits.shape[1], top_k, 1, 1, **gating)
    right_ids, right_weights = reference.topk_moe(spec, logits, bias)
    fault = judge_routing(spec, logits, bias, ids, weights, trial.standard).fault
    is_ranking_exact = bias is None and trial.standard.exact
    if not fault and is_ranking_exact and (ids != right_ids).any():
        fault = "the ids are not best first, with ties to the lowest"
    if fault:
        compared = {"id": (ids, right_ids), "weight": (weights, right_weights)}
        raise WrongResult(fault, find_mismatch(compared, trial.standard.tolerance))
    return ids, weights


@router_case
def padding_never_wins(trial: Trial) -> None:
    """With a bias of −2 every real score is negative, and so below a padding of 0."""
    for experts in (1, 96, 160):
        check_router(trial, trial.normal(5, experts), min(experts, 8), np.full(experts, -2), gating="sigmoid")


@router_case
def bias_changes_only_the_choice(trial: Trial) -> None:
    ids, weights = check_router(trial, [[2, 1, 0, -1]], 2, [0, 0, 0, 5], gating="sigmoid", renormalize=False)
    expect(ids.tolist() == [[3, 0]] and np.allclose(weights, [[0.269, 0.881]], atol=5e-4), f"got {ids}, {weights}")


@router_case
def a_winner_for_each_token(trial: Trial) -> None:
    """Each token has another clear winner, which shows lanes that mix up tokens, at every subgroup size."""
    logits = trial.normal(22, 40) + 9 * np.eye(22, 40, 7)
    sizes = [trial.subgroup_size] if trial.subgroup_size else possible_sizes(trial.device.capabilities)
    for size in sizes:
        check_router(replace(trial, subgroup_size=size), logits, 3)


@router_case
def logits_that_are_not_finite(trial: Trial) -> None:
    logits = trial.normal(8, 12)
    logits[1] = np.nan
    logits[3] = -np.inf
    logits[5, 2:] = np.nan
    logits[6, ::2] = -np.inf
    logits[7, [4, 9]] = np.inf
    check_router(trial, logits, 4)
    check_router(trial, logits, 4, renormalize=False)
    check_router(trial, logits, 4, [np.nan, -np.inf] * 5 + [0, np.inf], gating="sigmoid")


@router_case
def logits_far_from_zero(trial: Trial) -> None:
    for gating in GATINGS:
        check_router(trial, trial.normal(4, 12) + np.array([[-300], [-15], [30], [300]]), 4, gating=gating)


@router_case
def ties(trial: Trial) -> None:
    ids, _ = check_router(trial, [[0.5] * 40, [-0.0, 0.0] * 20], 8)
    expect((ids == np.arange(8)).all(), f"equal logits gave the ids {ids.tolist()}")


@router_case
def k_above_the_subgroup_size(trial: Trial) -> None:
    top_k = max(128, choose_lanes(trial.device.capabilities, trial.subgroup_size).size + 1)
    _, weights = check_router(trial, trial.normal(3, top_k), top_k)
    expect(np.allclose(weights.sum(axis=1), 1, atol=1e-5), "the weights do not add up to 1")


@router_case
def too_many_workgroups(trial: Trial) -> None:
    check_router(trial.claiming(max_workgroups=7), trial.normal(300, 40), 8)
