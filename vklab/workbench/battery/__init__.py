"""Inputs that have broken MoE kernels elsewhere. The tests and `vklab check` run the same ones."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vklab.bench.report import Report
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.guards import IndexCheckingDevice
from vklab.kernels.variant import BaseVariant, Router, UnusedEdit
from vklab.workbench.battery import products, routers
from vklab.workbench.battery.hints import TILE_OVERRUN
from vklab.workbench.battery.mismatch import Mismatch
from vklab.workbench.battery.trial import CASES, Case, Trial, WrongResult

ORDINARY = "ordinary input"
COLUMNS = ["op", "case", "variant", "status", "reason"]  # of a table of results


@dataclass(frozen=True)
class CaseResult:
    """What became of one case.

    Attributes:
        status: "unavailable" if the case did not run.
        reason: Why it failed or did not run. After a pass, it may say what was tried.
        hint: The mistake that a user's shader has made, if it is a known one.
        mismatch: Where the values were wrong, if they were.
        report: The phases and the validation layer's messages, if it ran in a child process.
        is_fatal: The shader did not compile, hung or crashed, so that further cases would only do the same.
    """

    op: str
    case: str
    variant: str
    status: Literal["pass", "fail", "unavailable"]
    reason: str = ""
    hint: str = ""
    mismatch: Mismatch | None = None
    report: Report | None = None
    is_fatal: bool = False

    def columns(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in COLUMNS}


def _ordinary(trial: Trial) -> None:
    """First the op alone, where wrong values are easiest to read. A variant then runs in a layer with biases."""
    tokens = 21
    with suppress(UnusedEdit):  # an edited file that the op alone does not use is checked in the layer below
        if isinstance(trial.variant, Router):
            routers.check_router(trial, trial.normal(tokens, 32), 4)
            return
        ids = np.argsort(trial.normal(tokens, 6))[:, :2]
        products.check_product(trial, trial.weights((6, 128, 512)), trial.normal(tokens, 512), ids)
    products.check_layer(trial, replace(trial.spec, experts=6, d_model=512, d_ff=256, expert_bias=True), tokens)


def cases_for(variant: BaseVariant) -> dict[str, Case]:
    """The cases of the variant's op by name, the ordinary input first."""
    ordinary = Case(variant.op, ORDINARY, _ordinary)
    return {case.name: case for case in [ordinary, *CASES] if case.op == variant.op}


def run_case(case: Case, trial: Trial) -> CaseResult:
    """Run a case in this process, with guards around its buffers and checks on a user's indices into shared arrays."""
    result = CaseResult(case.op, case.name, trial.variant.name, "pass")
    device = IndexCheckingDevice(trial.device)
    try:
        remark = case.run(replace(trial, device=device))
        result = replace(result, reason=remark or "")
    except Unsupported as error:
        result = replace(result, status="unavailable", reason=str(error))
    except WrongResult as error:
        result = replace(result, status="fail", reason=str(error), hint=error.hint, mismatch=error.mismatch)
    except DeviceError as error:  # the device may be lost, so its guards cannot be read
        return replace(result, status="fail", reason=str(error))
    return _with_stray_accesses(result, device)


def _with_stray_accesses(result: CaseResult, device: IndexCheckingDevice) -> CaseResult:
    """A stray access fails the case, and is named in place of any wrong values, which follow from it."""
    fault = device.stray_index() or device.stray_write()
    if not fault:
        return result
    hint = TILE_OVERRUN if fault.endswith(" tile_slots") else result.hint
    return replace(result, status="fail", reason=fault, hint=hint)
