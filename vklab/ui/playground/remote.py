"""Measuring in a child process. A driver that is compiling a pipeline cannot be interrupted, but a process can."""

import time
from collections.abc import Callable
from typing import Any

from vklab.bench.child import Child
from vklab.bench.limits import Limits, device_limits
from vklab.bench.measure import Bench, Result
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.gpu.device import Device, open_device

_SETTLE_S = 1.0  # the limits are measured only once, so not while the browser is still drawing
_GRACE_S = 0.1  # a call that ends within this saves starting the process again


class Superseded(Exception):
    """Nobody wants the answer any more."""


def quick_bench(device: Device) -> Bench:
    """Few samples, on the one clock that llama.cpp shares. The floor is left out, so that no point waits for it."""
    return Bench(device, method_for(device.capabilities, "live"))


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
        self._child = Child(_Station, device.index, device.validate)

    @property
    def ready(self) -> bool:
        return self._child.ready

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises `Superseded` soon after `superseded()` turns true, and ends the work in hand."""
        self._child.start()
        while self._child.alive and not self._child.ready:
            time.sleep(0.01)
            if self._superseded():
                raise Superseded  # it goes on starting, for the next call
        wanted_at = time.monotonic()

        def watch() -> None:
            nonlocal wanted_at
            if not self._superseded():
                wanted_at = time.monotonic()
            elif time.monotonic() > wanted_at + _GRACE_S:
                raise Superseded

        return self._child.call(method, *arguments, watch=watch)

    def close(self) -> None:
        self._child.close()
