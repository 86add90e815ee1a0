"""The cases that a draft is checked on: an ordinary input, and the battery's hard ones."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from vklab.arguments import check_choice
from vklab.bench.battery import CASES, Case, Trial
from vklab.bench.battery.products import check_layer, check_product
from vklab.bench.battery.routers import check_router
from vklab.bench.battery.trial import canaries
from vklab.kernels.drafts import UnusedDraft
from vklab.kernels.variants import ROUTERS, op_of
from vklab.moe.quantized import quantize

ORDINARY = "ordinary input"


def _ordinary(trial: Trial) -> None:
    """First the op alone, where wrong values are easiest to read. A variant then runs in a layer with biases."""
    spec = replace(trial.spec, experts=6, d_model=512, d_ff=256, expert_bias=True)
    with canaries(trial.device):
        with suppress(UnusedDraft):
            if trial.variant in ROUTERS:
                check_router(trial, trial.normal(21, 32), 4)
                return
            ids = np.argsort(trial.normal(21, 6))[:, :2]
            check_product(trial, quantize(trial.normal(6, 128, 512), spec.weights), trial.normal(21, 512), ids)
        check_layer(trial, spec, 21)


def cases_for(variant: str) -> dict[str, Case]:
    op = op_of(variant)
    return {case.name: case for case in [Case(op, ORDINARY, _ordinary), *CASES] if case.op == op}


def find_case(name: str, variant: str) -> Case:
    check_choice("case", name, cases := cases_for(variant))
    return cases[name]
