"""Inputs that have broken MoE kernels elsewhere. The tests and `vklab check` run the same ones."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.guards import GuardedDevice
from vklab.kernels.variant import BaseVariant, UnusedEdit
from vklab.workbench.battery import products, routers
from vklab.workbench.battery.trial import CASES, Case, Trial, WrongResult

ORDINARY = "ordinary input"


def _ordinary(trial: Trial) -> None:
    """First the op alone, where wrong values are easiest to read. A variant then runs in a layer with biases."""
    spec = replace(trial.spec, experts=6, d_model=512, d_ff=256, expert_bias=True)
    with suppress(UnusedEdit):
        if trial.variant.op == "topk_moe":
            routers.check_router(trial, trial.normal(21, 32), 4)
            return
        ids = np.argsort(trial.normal(21, 6))[:, :2]
        products.check_product(trial, trial.weights((6, 128, 512)), trial.normal(21, 512), ids)
    products.check_layer(trial, spec, 21)


def cases_for(variant: BaseVariant) -> dict[str, Case]:
    return {case.name: case for case in [Case(variant.op, ORDINARY, _ordinary), *CASES] if case.op == variant.op}


def run_case(case: Case, trial: Trial) -> dict[str, Any]:
    """A row whose status is "pass", "fail" or "unavailable"."""
    status, reason, device = "pass", "", GuardedDevice(trial.device)
    try:
        case.run(replace(trial, device=device))
        if fault := device.stray_write():
            raise WrongResult(fault)
    except Unsupported as error:
        status, reason = "unavailable", str(error)
    except (WrongResult, DeviceError) as error:
        status, reason = "fail", str(error)
    return {"op": case.op, "case": case.name, "variant": trial.variant.name, "status": status, "reason": reason}
