"""The rules by which llama.cpp has chosen kernels, devices to try them on, and a way to score them.

They are here to be studied: vklab's own plan uses none of them. Users import them from `vklab.policies`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from vklab.bench.targets import recorded_capabilities
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.names import VARIANTS
from vklab.results.table import FURTHER_SETTINGS, check_table
from vklab.results.ties import tie_or_noise

MatvecRule = Callable[[int, int, int], bool]

# What makes one case of a sweep, beside its further settings. Its batch sizes share one crossover.
_CASE_COLUMNS = ["device", "model", "weights", "d_model", "d_ff", "routing", "op", "top_k", "experts"]

# experts → the router that runs
ROUTER_RULES: dict[str, Callable[[int], str]] = {
    "power of two": lambda experts: "fused" if int(experts).bit_count() == 1 else "chain",
    "any count": lambda experts: "fused",
}

# (tokens, experts, top_k) → whether to take the mat-vec
MATVEC_RULES: dict[str, MatvecRule] = {
    "upstream": lambda tokens, experts, top_k: tokens <= 8,
    "many experts": lambda tokens, experts, top_k: tokens <= 8 or (experts > 64 and tokens <= 256),
    "few pairs": lambda tokens, experts, top_k: tokens * top_k <= 2 * experts and tokens <= 64,
}


def _fixed_ballot_rule(device: Capabilities) -> str:
    """The device needs ballots, and subgroups that can be 16 wide or more."""
    if not device.subgroup_ballot:
        return "ballot support"
    if device.size_control and device.max_subgroup_size < 16:
        return f"max ≥ 16 (max is {device.max_subgroup_size})"
    if not device.size_control and device.subgroup_size < 16:
        return f"size ≥ 16 (size is {device.subgroup_size})"
    return ""


def _faulty_ballot_rule(device: Capabilities) -> str:
    """It also asks for subgroups that can be as narrow as 16, which the shader does not need."""
    failed_condition = _fixed_ballot_rule(device)
    if not failed_condition and device.size_control and device.min_subgroup_size > 16:
        return f"min ≤ 16 (min is {device.min_subgroup_size})"
    return failed_condition


# capabilities → the condition that fails and leaves the device on the serial scan, or "" for the ballot gather.
# Both rules also need full subgroups, which every device with Vulkan 1.3 has.
BALLOT_RULES: dict[str, Callable[[Capabilities], str]] = {"faulty": _faulty_ballot_rule, "fixed": _fixed_ballot_rule}

_RECORDED = recorded_capabilities()
PROFILES = {
    "NVIDIA": replace(_RECORDED["h100"], name="NVIDIA"),
    "RDNA": replace(_RECORDED["rx7900xtx"], name="RDNA"),
    # RADV offers no size control on GCN, and so escapes the faulty rule. This profile has it, to show the rule.
    "GCN": replace(_RECORDED["rx580"], name="GCN", size_control=True),
    "Intel": replace(_RECORDED["a770"], name="Intel"),
    "lavapipe": replace(_RECORDED["lavapipe"], name="lavapipe"),
    "no size control": Capabilities("no size control", size_control=False),
}


def find_crossover(results: pd.DataFrame) -> pd.DataFrame:
    """For each case and batch of a sweep, the best mat-vec against the best mat-mat.

    Args:
        results: A sweep over variants of both kinds. A batch without a right result of each kind is left out.

    Returns:
        The case and `tokens`, with these columns:
        `matvec_us` and `matmat_us`;
        `winner`: "mat-vec" or "mat-mat", whichever took less time;
        `speedup`: the other's time over the winner's;
        `clear`: False for a tie or noise, where `winner` is no verdict;
        `crossover_tokens`: the least batch from which mat-mat clearly wins at every batch measured, or NaN.
    """
    rows = check_table("results", results)
    rows = rows[(rows["status"] == "ok") & rows["variant"].isin(VARIANTS)]
    case_columns = [*_CASE_COLUMNS, *(name for name in FURTHER_SETTINGS if name in rows)]

    cells = []
    for _, case in rows.groupby(case_columns, dropna=False):
        batches = [_compare_kinds(batch, case_columns) for _, batch in case.groupby("tokens")]
        measured = [cell for cell in batches if cell]
        crossover_tokens = _crossover_tokens(measured)
        cells += [cell | {"crossover_tokens": crossover_tokens} for cell in measured]
    if not cells:
        raise ValueError('results has no batch with both a mat-vec and a tiled variant whose status is "ok"')
    return pd.DataFrame(cells)


def _compare_kinds(batch: pd.DataFrame, case_columns: list[str]) -> dict[str, Any] | None:
    """One cell of `find_crossover`, or None if the batch lacks either kind."""
    fastest_first = batch.sort_values("time_us").to_dict("records")
    matvec = next((row for row in fastest_first if not VARIANTS[row["variant"]].gather), None)
    matmat = next((row for row in fastest_first if VARIANTS[row["variant"]].gather), None)
    if matvec is None or matmat is None:
        return None
    ratio = matvec["time_us"] / matmat["time_us"]
    return {name: matvec[name] for name in (*case_columns, "tokens")} | {
        "matvec_us": matvec["time_us"],
        "matmat_us": matmat["time_us"],
        "clear": not tie_or_noise(matvec, matmat),
        "winner": "mat-vec" if ratio <= 1 else "mat-mat",
        "speedup": max(ratio, 1 / ratio),
    }


def _crossover_tokens(cells: list[dict[str, Any]]) -> float:
    """`cells` are those of one case, from the smallest batch up."""
    tokens = math.nan
    for cell in reversed(cells):
        if not (cell["winner"] == "mat-mat" and cell["clear"]):
            break
        tokens = cell["tokens"]
    return tokens


def rule_losses(cells: pd.DataFrame, rules: Mapping[str, MatvecRule] = MATVEC_RULES) -> pd.DataFrame:
    """What each rule would lose against the best choice.

    Args:
        cells: A table from `find_crossover`.
        rules: By name, functions of tokens, experts and top_k that return True to take the mat-vec.

    Returns:
        `cells` once for each `rule`, with its `choice` and its `loss`: the time of that choice over the best time.
    """
    if not isinstance(cells, pd.DataFrame) or "winner" not in cells:
        raise TypeError("cells must be a table from find_crossover")
    if not isinstance(rules, Mapping) or not rules or not all(map(callable, rules.values())):
        raise TypeError("rules must map one name or more to a function of tokens, experts and top_k")
    cases = cells[["tokens", "experts", "top_k"]].to_numpy().tolist()
    tables = []
    for name, rule in rules.items():
        answers = [rule(*case) for case in cases]
        if answers and all(answer is None for answer in answers):
            raise TypeError(f"the rule {name!r} returns nothing. It must return True to take the mat-vec, or False.")
        tables.append(cells.assign(rule=name, choice=["mat-vec" if answer else "mat-mat" for answer in answers]))
    scored = pd.concat(tables, ignore_index=True)
    return scored.assign(loss=scored["speedup"].where(scored["choice"] != scored["winner"], 1.0))
