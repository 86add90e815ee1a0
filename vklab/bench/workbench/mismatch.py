"""The cases that a draft is checked on, and where its values went wrong."""

from dataclasses import dataclass

import numpy as np

from vklab.arguments import check_choice
from vklab.bench.battery import CASES, Case, Trial
from vklab.bench.battery.products import check_product
from vklab.bench.battery.routers import check_router
from vklab.bench.battery.trial import canaries
from vklab.kernels.variants import ROUTERS, VARIANTS
from vklab.moe.accuracy import TOLERANCES
from vklab.moe.quantized import quantize

ORDINARY = "ordinary input"


def _ordinary(trial: Trial) -> None:
    with canaries(trial.device):
        if trial.variant in ROUTERS:
            check_router(trial, trial.normal(21, 32), 4)
        else:
            ids = np.argsort(trial.normal(21, 6))[:, :2]
            check_product(trial, quantize(trial.normal(6, 128, 320), "q8_0"), trial.normal(21, 320), ids)


def cases_for(variant: str) -> dict[str, Case]:
    op = "topk_moe" if variant in ROUTERS else "mul_mat_id"
    return {case.name: case for case in [Case(op, ORDINARY, _ordinary), *CASES] if case.op == op}


def find_case(name: str, variant: str) -> Case:
    check_choice("case", name, cases := cases_for(variant))
    return cases[name]


def _ranges(found: np.ndarray) -> str:
    """Such as "0–7, 16"."""
    runs = np.split(places := np.flatnonzero(found), np.flatnonzero(np.diff(places) > 1) + 1)
    listed = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:5])
    return "all" if found.all() else listed + ", …" * (len(runs) > 5)


@dataclass(frozen=True)
class Mismatch:
    wrong: np.ndarray  # a flag for each value
    axes: tuple[str, ...]
    examples: list[str]

    def __str__(self) -> str:
        spans = [
            f"{name}s: {_ranges(np.bincount(np.nonzero(self.wrong)[axis], minlength=self.wrong.shape[axis]) > 0)}"
            for axis, name in enumerate(self.axes)
        ]
        count = f"{self.wrong.sum():,} of {self.wrong.size:,} values are wrong"
        return "\n".join([f"{count} ({'; '.join(spans)})", *self.examples])


def find_mismatch(trial: Trial) -> Mismatch | None:
    """In the last result that the trial compared. None if the fault was not in its values."""
    tolerance = TOLERANCES[VARIANTS[trial.variant].operands if trial.variant in VARIANTS else "f32"]
    flags = [
        ~np.isclose(result, expected, tolerance, tolerance * np.sqrt(np.mean(np.square(expected))))
        for result, expected in trial.compared.values()
    ]
    if not np.any(flags):
        return None
    wrong, examples = np.any(flags, axis=0), []
    axes = ("token", "slot", "row") if wrong.ndim == 3 else ("token", "slot" if trial.variant in ROUTERS else "column")
    for place in map(tuple, np.argwhere(wrong)[:3]):
        where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=True))
        values = [
            f"{name} {result[place]:.7g}, not {expected[place]:.7g}"
            for flag, (name, (result, expected)) in zip(flags, trial.compared.items(), strict=True)
            if flag[place]
        ]
        examples.append(f"{where}: {'; '.join(values)}")
    return Mismatch(wrong, axes, examples)
