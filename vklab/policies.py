"""The rules by which llama.cpp has chosen kernels, devices to try them on, and a way to score them.

They are here to be studied: vklab's own plan uses none of them. The names in `__all__` are public.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from vklab.bench.point import FURTHER_SETTINGS
from vklab.bench.targets import recorded_capabilities
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.names import VARIANTS
from vklab.results.table import check_table
from vklab.results.ties import doubt

__all__ = ["BALLOT_RULES", "MATVEC_RULES", "PROFILES", "ROUTER_RULES", "find_crossover", "rule_losses"]

MatvecRule = Callable[[int, int, int], bool]
_CASE = ["device", "model", "weights", "d_model", "d_ff", "routing", "op", "top_k", "experts"]

# experts → the router that runs
ROUTER_RULES: dict[str, Callable[[int], str]] = {
    "power of two": lambda experts: "chain" if experts & (experts - 1) else "fused",
    "any count": lambda experts: "fused",
}

# (tokens, experts, top_k) → whether to take the mat-vec
MATVEC_RULES: dict[str, MatvecRule] = {
    "upstream": lambda tokens, experts, top_k: tokens <= 8,
    "many experts": lambda tokens, experts, top_k: tokens <= 8 or (experts > 64 and tokens <= 256),
    "few pairs": lambda tokens, experts, top_k: tokens * top_k <= 2 * experts and tokens <= 64,
}


def _fixed(device: Capabilities) -> str:
    if not device.subgroup_ballot:
        return "ballot support"
    name, size = ("max", device.max_subgroup_size) if device.size_control else ("size", device.subgroup_size)
    return "" if size >= 16 else f"{name} ≥ 16 ({name} is {size})"


def _faulty(device: Capabilities) -> str:
    too_wide = device.size_control and device.min_subgroup_size > 16
    return _fixed(device) or (f"min ≤ 16 (min is {device.min_subgroup_size})" if too_wide else "")


# capabilities → the condition that fails and leaves the device on the serial scan, or "" for the ballot gather.
# Both also need full subgroups, which every device with Vulkan 1.3 has.
BALLOT_RULES: dict[str, Callable[[Capabilities], str]] = {"faulty": _faulty, "fixed": _fixed}

_RECORDED = recorded_capabilities()
PROFILES = {
    name: replace(capabilities, name=name)
    for name, capabilities in {
        "NVIDIA": _RECORDED["h100"],
        "RDNA": _RECORDED["rx7900xtx"],
        "GCN": replace(_RECORDED["rx580"], size_control=True),  # RADV offers none there, and so escapes the faulty rule
        "Intel": _RECORDED["a770"],
        "lavapipe": _RECORDED["lavapipe"],
        "no size control": Capabilities("", size_control=False),
    }.items()
}


def find_crossover(results: pd.DataFrame) -> pd.DataFrame:
    """From a sweep over variants: for each case and batch, the best mat-vec against the best mat-mat.

    Adds `matvec_us`, `matmat_us`, `winner` ("mat-vec" or "mat-mat", whichever took less time), `speedup` (the other's
    time over the winner's), `clear` (False for a tie or noise, where `winner` is no verdict) and `crossover_tokens`:
    the least batch from which mat-mat clearly wins at every batch measured, or NaN.
    A batch without a right result of both kinds is left out.
    """
    rows = check_table("results", results)
    rows = rows[(rows["status"] == "ok") & rows["variant"].isin(VARIANTS)]
    tiled = rows["variant"].isin([name for name, variant in VARIANTS.items() if variant.gather])
    case = [*_CASE, *(name for name in FURTHER_SETTINGS if name in rows)]
    best = rows.assign(tiled=tiled).sort_values("time_us").drop_duplicates([*case, "tokens", "tiled"])
    groups = (group.sort_values("tiled") for _, group in best.groupby([*case, "tokens"], dropna=False))
    cells = pd.DataFrame(
        {name: matvec[name] for name in (*case, "tokens")}
        | {"matvec_us": matvec["time_us"], "matmat_us": matmat["time_us"], "clear": not doubt(matvec, matmat)}
        for matvec, matmat in (group.to_dict("records") for group in groups if len(group) == 2)
    )
    if cells.empty:
        raise ValueError('results has no batch with both a mat-vec and a tiled variant whose status is "ok"')
    ratio = cells["matvec_us"] / cells["matmat_us"]
    cases = cells.groupby(case, dropna=False).ngroup()
    last_without_win = cells["tokens"].mask((ratio > 1) & cells["clear"], 0).groupby(cases).transform("max")
    return cells.assign(
        winner=np.where(ratio <= 1, "mat-vec", "mat-mat"),
        speedup=np.maximum(ratio, 1 / ratio),
        crossover_tokens=cells["tokens"].where(cells["tokens"] > last_without_win).groupby(cases).transform("min"),
    )


def rule_losses(cells: pd.DataFrame, rules: Mapping[str, MatvecRule] = MATVEC_RULES) -> pd.DataFrame:
    """The table from `find_crossover` once for each `rule`, with its `choice` and `loss`: its time over the best."""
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
