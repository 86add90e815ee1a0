"""The child's side: it does the work, and tells the parent which phase it is in."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vklab.bench.battery import Trial, run_case
from vklab.bench.battery.trial import SMALL
from vklab.bench.bench import Bench, Result
from vklab.bench.child import notify
from vklab.bench.points import Method, Point
from vklab.bench.workbench.cases import find_case
from vklab.bench.workbench.mismatch import find_mismatch
from vklab.bench.workbench.report import Trace
from vklab.bench.workbench.sources import spec_for
from vklab.gpu.adapters import validation_listeners
from vklab.gpu.device import Device, open_device
from vklab.kernels.drafts import Draft

_MOST_MESSAGES = 3


class Station:
    def __init__(self, index: int) -> None:
        self._index, self._trace = index, Trace()
        self._bench: Bench | None = None
        validation_listeners.append(self._hear)

    def _hear(self, message: str) -> None:
        """At once, since a crash may follow."""
        self._trace.messages = [*(self._trace.messages or []), message][:_MOST_MESSAGES]
        notify(self._trace)

    @contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        self._trace.phase, self._trace.since = phase, time.monotonic()
        notify(self._trace)
        try:
            yield
        finally:
            self._trace.end_phase()
            notify(self._trace)

    def do(self, task: str, arguments: tuple[Any, ...], drafts: list[Draft], validate: bool) -> tuple[Any, str]:
        """The task's result, and its fault if it has one."""
        for draft in drafts:
            draft.register()
        self._trace = Trace(messages=[] if validate else None)
        notify(self._trace)
        device = open_device(self._index, validate=validate)
        device.watcher = self._phase
        return getattr(self, task)(device, *arguments)

    def run_case(self, device: Device, case: str, variant: str, size: int | None) -> tuple[dict[str, Any], str]:
        trial = Trial(device, variant, size, spec_for(variant, SMALL))
        row = run_case(find_case(case, variant), trial)
        return (row | {"mismatch": find_mismatch(trial)}, row["reason"]) if row["status"] == "fail" else (row, "")

    def measure(self, device: Device, points: list[Point], method: Method) -> tuple[list[Result], str]:
        if not (self._bench and (self._bench.device, self._bench.method) == (device, method)):
            self._bench = Bench(device, method)
        results = self._bench.measure(points)
        return results, next((result.row["reason"] for result in results if result.faulty), "")
