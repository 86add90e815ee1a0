"""The battery on a device: our kernels in this process, and users' shaders in a child."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.child import Child, ChildError, Trace
from vklab.bench.report import Report, save_script, watched_device
from vklab.gpu.adapters import has_validation_layer
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels.names import find
from vklab.kernels.variant import BaseVariant
from vklab.workbench.battery import ORDINARY, Trial, cases_for, run_case
from vklab.workbench.battery.trial import SMALL
from vklab.workbench.edits import spec_for
from vklab.workbench.mismatch import find_mismatch

_HOST_LIMIT_S = 1800  # for a whole case, in case a stray write has left the child stuck between phases


class _Cases:
    """In the child process."""

    def __init__(self, index: int, validate: bool) -> None:
        self._device = watched_device(index, validate)

    def run(self, case: str, variant: BaseVariant, subgroup_size: int | None, weights: str | None) -> dict[str, Any]:
        trial = Trial(self._device, variant, subgroup_size, spec_for(variant, SMALL, weights))
        row = run_case(cases_for(variant)[case], trial)
        return row | {"mismatch": find_mismatch(trial) if row["status"] == "fail" else None}


class GuardedBattery:
    """Runs cases in a child process, under the validation layer. After a fault, the next case gets a new process."""

    def __init__(self, device: Device, subgroup_size: int | None = None, weights: str | None = None) -> None:
        self._device, self._options, self._validate = device, (subgroup_size, weights), has_validation_layer()
        self.child = Child(_Cases, device.index, self._validate)

    def run(self, case: str, variant: BaseVariant) -> dict[str, Any]:
        """The battery's row, with a "report", a "mismatch" if values were wrong, and whether the case "finished"."""
        check_choice("case", case, cases_for(variant))
        self.child.trace = trace = Trace()
        row = {"op": variant.op, "case": case, "variant": variant.name, "status": "fail", "mismatch": None}
        try:
            limits: dict[str, Any] = {"timeout_s": _HOST_LIMIT_S, "phase_limit_s": variant.time_limit_s}
            row |= self.child.call("run", case, variant, *self._options, **limits) | {"finished": True}
        except Exception as error:  # a user's shader may declare anything, such as a block that nothing is bound to
            row |= {"reason": str(error) if isinstance(error, ChildError) else f"{type(error).__name__}: {error}"}
        if row["status"] != "fail":
            return row | {"report": Report(trace, self._validate)}
        self.child.close()
        call = f"run_alone({case!r}, variant, device, *{self._options!r})"
        script = save_script(self._device, [("variant", variant)], call)
        report = Report(trace, self._validate, str(row["reason"]), script)
        return row | {"report": report, "reason": str(report)}


def run_alone(case: str, variant: BaseVariant, device: Device, *options: Any) -> dict[str, Any]:
    battery = GuardedBattery(device, *options)
    with battery.child:
        return battery.run(case, variant)


def run_battery(
    device: Device, variants: Sequence[BaseVariant], subgroup_size: int | None = None, weights: str | None = None
) -> Iterator[dict[str, Any]]:
    """Every case on every variant. A user's shader that does not compile, hangs or crashes gets no further cases."""
    battery = GuardedBattery(device, subgroup_size, weights)
    with battery.child:
        for variant in variants:
            stopped = ""
            for name, case in cases_for(variant).items():
                if stopped:
                    yield {
                        "op": variant.op,
                        "case": name,
                        "variant": variant.name,
                        "status": "unavailable",
                        "reason": stopped,
                    }
                elif variant.digest:
                    yield (row := battery.run(name, variant))
                    if row["status"] == "fail" and (not row.get("finished") or row["report"].trace.phase == "compile"):
                        stopped = f"not tried after the failure in {name!r}"
                elif name != ORDINARY:
                    yield run_case(case, Trial(device, variant, subgroup_size, spec_for(variant, SMALL, weights)))


def check(
    variant: str | BaseVariant,
    *,
    weights: str | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Run inputs that have broken MoE kernels elsewhere, as `vklab check` does. Returns a row for each case.

    Its `status` is "pass", "fail" or "unavailable". `weights` is the format to try; for a kernel from scratch
    that reads GGUF's blocks, it is f32 unless given.
    """
    rows = run_battery(open_device(device), [find("variant", variant)], subgroup_size, weights)
    return pd.DataFrame(rows, columns=["op", "case", "variant", "status", "reason"])
