"""The battery on a device: our kernels in this process, and users' shaders in a child."""

from collections.abc import Iterator
from typing import Any

from vklab.bench.battery import CASES, Trial, run_case
from vklab.bench.workbench.cases import cases_for
from vklab.bench.workbench.sandbox import Sandbox
from vklab.gpu.device import Device
from vklab.kernels.drafts import DRAFTS
from vklab.kernels.variants import ROUTERS, VARIANTS, op_of


def run_battery(
    device: Device, variants: list[str] | None = None, subgroup_size: int | None = None
) -> Iterator[dict[str, Any]]:
    """Every case on every variant that it applies to."""
    for variant in variants or [*ROUTERS, *VARIANTS]:
        if variant in DRAFTS:
            yield from _run_draft(device, variant, subgroup_size)
        else:
            yield from (
                run_case(case, Trial(device, variant, subgroup_size)) for case in CASES if case.op == op_of(variant)
            )


def _run_draft(device: Device, name: str, subgroup_size: int | None) -> Iterator[dict[str, Any]]:
    """One that does not compile, hangs or crashes gets no further cases."""
    with Sandbox(device) as sandbox:
        stopped = ""
        for case in cases_for(name):
            row = {"op": op_of(name), "case": case, "variant": name, "status": "unavailable", "reason": stopped}
            if not stopped:
                report = sandbox.run_case(case, name, subgroup_size)
                row |= (report.value or {}) | ({"status": "fail", "reason": str(report)} if report.fault else {})
                if report.fault and (not report.value or report.trace.phase == "compile"):
                    stopped = f"not tried after the failure in {case!r}"
            yield row
