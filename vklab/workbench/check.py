"""The battery on a device: our kernels in this process, and users' shaders in a child."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.child import Child, ChildError, Trace
from vklab.bench.report import Report, save_script, watched_device
from vklab.gpu.adapters import has_validation_layer
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels.names import find, is_user_shader
from vklab.kernels.variant import BaseVariant
from vklab.workbench.battery import COLUMNS, ORDINARY, CaseResult, cases_for, run_case
from vklab.workbench.battery.trial import SMALL, Trial
from vklab.workbench.edits import spec_for

_IMPORT = "from vklab.workbench.check import run_alone"  # for the script of a report
_CASE_LIMIT_S = 1800  # for a whole case, in case a stray write has left the child stuck between phases
_CASES_ON_SUBGROUP_SIZES = ("narrow and wide subgroups", "a winner for each token")
_LAVAPIPE_SUBGROUP_SIZES = (4, 8, 16)  # it has one of them for the life of a process


class _CaseRunner:
    """Runs cases in the process that it is in."""

    def __init__(self, device: Device, subgroup_size: int | None, weights: str | None) -> None:
        self._device = device
        self._subgroup_size = subgroup_size
        self._weights = weights

    @classmethod
    def in_child(cls, index: int, validate: bool, subgroup_size: int | None, weights: str | None) -> Self:
        return cls(watched_device(index, validate), subgroup_size, weights)

    def run(self, case: str, variant: BaseVariant) -> CaseResult:
        trial = Trial(self._device, variant, self._subgroup_size, spec_for(variant, SMALL, self._weights))
        return run_case(cases_for(variant)[case], trial)


class Battery:
    """Runs cases on one device. Use it in a `with`, which ends its child processes.

    A user's shader may hang or crash, so it runs in a child process, under the validation layer. After a failure there,
    the next case gets a new process.
    """

    def __init__(self, device: Device, subgroup_size: int | None = None, weights: str | None = None) -> None:
        self._device = device
        self._subgroup_size = subgroup_size
        self._weights = weights
        self.validates = has_validation_layer()
        self.child = Child(_CaseRunner.in_child, device.index, self.validates, subgroup_size, weights)
        self._children_by_size = {size: self._lavapipe_with(size) for size in self._other_lavapipe_sizes()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in (self.child, *self._children_by_size.values()):
            child.close()

    def run(self, case: str, variant: BaseVariant) -> CaseResult:
        check_choice("case", case, cases_for(variant))
        if is_user_shader(variant):
            result = self._run_in(self.child, case, variant)
        else:
            result = _CaseRunner(self._device, self._subgroup_size, self._weights).run(case, variant)
        # Our shaders emulate other sizes where they can. A user's may depend on the size of the real subgroup.
        needs_real_sizes = result.status == "unavailable" or (result.status == "pass" and is_user_shader(variant))
        if case in _CASES_ON_SUBGROUP_SIZES and needs_real_sizes:
            result = self._at_other_sizes(result, variant)
        if result.status == "fail" and result.report:
            return self._with_script(result, result.report, variant)
        return result

    def _other_lavapipe_sizes(self) -> list[int]:
        capabilities = self._device.capabilities
        if self._subgroup_size or not capabilities.is_lavapipe:
            return []
        return [size for size in _LAVAPIPE_SUBGROUP_SIZES if size != capabilities.subgroup_size]

    def _lavapipe_with(self, subgroup_size: int) -> Child:
        width = {"LP_NATIVE_VECTOR_WIDTH": str(32 * subgroup_size)}
        return Child(_CaseRunner.in_child, self._device.index, self.validates, subgroup_size, self._weights, env=width)

    def _at_other_sizes(self, result: CaseResult, variant: BaseVariant) -> CaseResult:
        """Run the ordinary input on lavapipes of the other subgroup sizes. If none can run it, `result` stands."""
        passed = []
        for size, child in self._children_by_size.items():
            other = self._run_in(child, ORDINARY, variant)
            if other.status == "fail":
                return replace(other, case=result.case, reason=f"with subgroups of {size}: {other.reason}")
            if other.status == "pass":
                passed.append(str(size))
        if not passed:
            return result
        return replace(result, status="pass", reason=f"with subgroups of {' and '.join(passed)}")

    def _run_in(self, child: Child, case: str, variant: BaseVariant) -> CaseResult:
        child.trace = Trace()
        failure = CaseResult(variant.op, case, variant.name, "fail", is_fatal=True)
        try:
            result = child.call("run", case, variant, timeout_s=_CASE_LIMIT_S, phase_limit_s=variant.time_limit_s)
        except ChildError as error:
            result = replace(failure, reason=str(error))
        except Exception as error:  # a user's shader may declare anything, such as a block that nothing is bound to
            result = replace(failure, reason=f"{type(error).__name__}: {error}")
        if result.status == "fail":
            child.close()  # a stray write may have damaged it
        if result.status == "fail" and child.trace.phase == "compile":
            result = replace(result, is_fatal=True)
        return replace(result, report=Report(child.trace, self.validates))

    def _with_script(self, result: CaseResult, report: Report, variant: BaseVariant) -> CaseResult:
        """A failure, with the full report as its reason."""
        call = f"run_alone({result.case!r}, variant, device, {self._subgroup_size!r}, {self._weights!r})"
        script = save_script(self._device, [("variant", variant)], call, imports=[_IMPORT])
        report = replace(report, fault=result.reason, to_reproduce=script)
        reason = f"{report}\n  hint: {result.hint}" if result.hint else str(report)
        return replace(result, report=report, reason=reason)


def run_alone(
    case: str, variant: BaseVariant, device: Device, subgroup_size: int | None = None, weights: str | None = None
) -> CaseResult:
    """One case, as the script of a report runs it."""
    with Battery(device, subgroup_size, weights) as battery:
        return battery.run(case, variant)


def run_battery(
    device: Device, variants: Sequence[BaseVariant], subgroup_size: int | None = None, weights: str | None = None
) -> Iterator[CaseResult]:
    """Every case on every variant."""
    with Battery(device, subgroup_size, weights) as battery:
        for variant in variants:
            yield from _all_cases(battery, variant)


def _all_cases(battery: Battery, variant: BaseVariant) -> Iterator[CaseResult]:
    """A user's shader starts with the ordinary input. If it does not compile, hangs or crashes, it gets no more."""
    cases = [case for case in cases_for(variant) if is_user_shader(variant) or case != ORDINARY]
    fatal_case = ""
    for case in cases:
        if fatal_case:
            reason = f"not tried after the failure in {fatal_case!r}"
            yield CaseResult(variant.op, case, variant.name, "unavailable", reason)
            continue
        result = battery.run(case, variant)
        if result.is_fatal:
            fatal_case = case
        yield result


def check(
    variant: str | BaseVariant,
    *,
    weights: str | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Run inputs that have broken MoE kernels elsewhere, as `vklab check` does.

    Args:
        variant: A variant or a router, or its name.
        weights: The format to try. By default it is q8_0, or f32 for a kernel from scratch that reads GGUF's blocks.
        subgroup_size: The one size to run at. By default it is the device's own, and one case tries others.
        device: A `Device`, an index or part of a name. By default it is the best GPU, else lavapipe.

    Returns:
        A row for each case. Its `status` is "pass", "fail", or "unavailable" if it did not run; `reason` says why.
    """
    results = run_battery(open_device(device), [find("variant", variant)], subgroup_size, weights)
    return pd.DataFrame([result.columns() for result in results], columns=COLUMNS)
