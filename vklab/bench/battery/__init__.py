"""Inputs that have broken MoE kernels elsewhere. The tests and `vklab check` run the same ones."""

from typing import Any

from vklab.bench.battery import products, routers
from vklab.bench.battery.trial import CASES, Case, Trial, WrongResult
from vklab.errors import DeviceError, Unsupported

__all__ = ["CASES", "Case", "Trial", "WrongResult", "products", "routers", "run_case"]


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
