"""Measuring in a child process. A driver that is compiling a pipeline cannot be interrupted, but a process can."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from vklab.bench.bench import Bench, Result
from vklab.bench.child import Child
from vklab.bench.limits import Limits, device_limits
from vklab.bench.points import Method, Point
from vklab.bench.workbench.sandbox import device_index
from vklab.gpu.device import Device, open_device

_POLL_S = 0.01
_SETTLE_S = 1.0  # the limits are measured only once, so not while the browser is still drawing
_GRACE_S = 0.1  # a call that ends within this saves starting the process again


class Superseded(Exception):
    """Nobody wants the answer any more."""


def quick_bench(device: Device) -> Bench:
    """Few samples, on the one clock that llama.cpp shares. The floor is left out, so that no point waits for it."""
    on_cpu = device.capabilities.kind == "cpu"
    quick = {"samples": 5, "budget_s": 0.15} if on_cpu else {"samples": 6, "layers": 8, "budget_s": 0.3}
    return Bench(device, Method.suited_to(device.capabilities, clock="wall", floor=False, **quick))


class _Station:
    """Lives in the child."""

    def __init__(self, index: int, validate: bool) -> None:
        self._bench = quick_bench(open_device(index, validate=validate))

    def measure(self, point: Point) -> Result:
        return self._bench.measure([point])[0]

    def limits(self) -> Limits:
        time.sleep(_SETTLE_S)
        return device_limits(self._bench.device)


class Remote:
    """A process that measures on `device`. It starts when first needed, and again after it had to be ended."""

    def __init__(self, device: Device, superseded: Callable[[], bool]) -> None:
        self._device, self._superseded = device, superseded
        self._pool = ThreadPoolExecutor(2, "vklab-playground-remote")
        self._start: Future[Child] | None = None

    @property
    def ready(self) -> bool:
        return bool(self._start and self._start.done())

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises `Superseded` soon after `superseded()` turns true, and ends the work in hand."""
        if not self._start:
            self._start = self._pool.submit(Child, _Station, device_index(self._device), self._device.validate)
        if not self._finishes(self._start):
            raise Superseded
        start, self._start = self._start, None
        child = start.result()
        answer = self._pool.submit(child.call, method, *arguments)
        try:
            if not self._finishes(answer):
                raise Superseded
            return answer.result()
        finally:
            if wait([answer], _GRACE_S).done and child.alive:
                self._start = start
            else:
                self._pool.submit(child.close)  # it stops at once, but takes a while to be gone

    def _finishes(self, future: Future[Any]) -> bool:
        while not wait([future], _POLL_S).done:
            if self._superseded():
                return False
        return True

    def close(self) -> None:
        self._pool.shutdown()
        if self._start and not self._start.exception():
            self._start.result().close()
