"""Inputs that have broken MoE kernels elsewhere. The tests and `vklab check` run the same ones."""

from collections.abc import Iterator
from typing import Any

from vklab.bench.battery import products, routers
from vklab.bench.battery.trial import CASES, Case, Trial, WrongResult
from vklab.bench.workbench.sandbox import Sandbox
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device
from vklab.kernels.drafts import DRAFTS
from vklab.kernels.variants import ROUTERS, VARIANTS

__all__ = ["CASES", "Case", "Trial", "WrongResult", "products", "routers", "run_battery", "run_case"]


def run_case(case: Case, trial: Trial) -> dict[str, Any]:
    """A row whose status is "pass", "fail" or "unavailable"."""
    status, reason = "pass", ""
    try:
        case.run(trial)
    except Unsupported as error:
        status, reason = "unavailable", str(error)
    except (WrongResult, DeviceError) as error:
        status, reason = "fail", str(error)
    return {"op": case.op, "case": case.name, "variant": trial.variant, "status": status, "reason": reason}


def run_battery(
    device: Device, variants: list[str] | None = None, subgroup_size: int | None = None
) -> Iterator[dict[str, Any]]:
    """Every case on every variant that it applies to."""
    for variant in variants or [*ROUTERS, *VARIANTS]:
        op = "topk_moe" if variant in ROUTERS else "mul_mat_id"
        cases, trial = [case for case in CASES if case.op == op], (device, variant, subgroup_size)
        yield from _run_draft(cases, *trial) if variant in DRAFTS else (run_case(case, Trial(*trial)) for case in cases)


def _run_draft(cases: list[Case], device: Device, variant: str, subgroup_size: int | None) -> Iterator[dict[str, Any]]:
    """A user's shader runs in a child process. One that does not compile, hangs or crashes gets no further cases."""
    with Sandbox(device) as sandbox:
        stopped = ""
        for case in cases:
            row = {"op": case.op, "case": case.name, "variant": variant, "status": "unavailable", "reason": stopped}
            if not stopped:
                report = sandbox.run_case(case.name, variant, subgroup_size)
                row |= (report.value or {}) | ({"status": "fail", "reason": str(report)} if report.fault else {})
                if report.fault and (not report.value or report.trace.phase == "compile"):
                    stopped = f"not tried after the failure in {case.name!r}"
            yield row
