"""A layer's work for one batch size, recorded once and replayed at each call."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vklab.gpu.array import DeviceArray, write
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy, Dispatch
from vklab.gpu.watchdog import BoundedProgram
from vklab.kernels.jobs import Scratch, copy_rows
from vklab.kernels.layer_steps import LayerSteps, layer_steps
from vklab.kernels.layout import padded
from vklab.kernels.plan import Plan
from vklab.kernels.resident import DeviceExperts, DeviceRouter

_BYTES_PER_THREAD = 2 << 20  # one core copies far slower than the bus
_COPIERS = ThreadPoolExecutor(8)  # its threads start when first needed, and stay: starting them takes a millisecond
_FLOAT32 = np.dtype(np.float32)


@dataclass
class _Bound:
    """A program on two device arrays. Once nobody holds the `result` any more, its buffer takes the next."""

    program: Program
    x: Buffer
    y: Buffer
    result: Any = None  # a weak reference


class Recording:
    """Hold the device's queue while using it."""

    def __init__(
        self, device: Device, plan: Plan, router: DeviceRouter, experts: DeviceExperts, residual: bool
    ) -> None:
        self.device, self.plan, self.scratch = device, plan, Scratch(device)
        self._router, self._experts, self._residual = router, experts, residual
        self._words = plan.tokens * plan.spec.d_model
        self._bound: list[_Bound] = []  # two, since a caller usually holds the last result during the next call

    def _padded(self, name: str, buffer: Buffer) -> Buffer:
        width = self.plan.spec.d_model
        return (
            buffer if width == padded(width) else self.scratch.words(f"padded {name}", self.plan.tokens * padded(width))
        )

    def _pad(self, x: Buffer) -> tuple[list[Dispatch], Buffer]:
        wide, width = self._padded("input", x), self.plan.spec.d_model
        return [copy_rows("copy", x, wide, self.plan.tokens, (width, padded(width)))] * (wide is not x), wide

    def _steps(self, x: Buffer, y: Buffer) -> list[Dispatch]:
        (steps, wide_x), wide_y, width = self._pad(x), self._padded("output", y), self.plan.spec.d_model
        steps += layer_steps(self.plan, self._router, self._experts, self.scratch, wide_x, wide_y, self._residual)
        return steps + [copy_rows("copy", wide_y, y, self.plan.tokens, (padded(width), width))] * (wide_y is not y)

    def set_routing(self, ids: np.ndarray, shares: np.ndarray) -> None:
        for name, values in (("ids", ids), ("routing weights", shares)):
            write(self.device, self.scratch.words(name, values.size), values)

    @cached_property
    def _through_host(self) -> tuple[Program, np.ndarray]:
        """One submission takes x from host memory, runs the layer, and puts y in the same place."""
        host = Buffer(self.device, 4 * self._words, on_host=True)
        x, y = self.scratch.words("input", self._words), self.scratch.words("output", self._words)
        program = BoundedProgram(self.device, [Copy(host, x), *self._steps(x, y), Copy(y, host)])
        return program, host.mapped.view(np.float32).reshape(self.plan.tokens, -1)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        """float32 [tokens, d_model] in and out."""
        program, shared = self._through_host
        self.device.queue.finish()
        _copy(x, shared)
        program.run()
        return _copy(shared, np.empty_like(shared))

    def on_device(self, x: Buffer, shape: tuple[int, ...]) -> DeviceArray:
        free = [each for each in self._bound if not each.result or each.result() is None]
        if not free and len(self._bound) < 2:
            y = self.device.allocate(4 * self._words)
            self._bound.append(bound := _Bound(BoundedProgram(self.device, self._steps(x, y)), x, y))
        else:
            bound = next((each for each in free if each.x is x), (free or self._bound)[0])
            y = bound.y if free else self.device.allocate(4 * self._words)
            if bound.x is not x or bound.y is not y:
                kept, self._bound = self._bound, []  # an interrupt must not leave one half changed
                bound.program.rebind({bound.x: x, bound.y: y})
                bound.x, bound.y, self._bound = x, y, kept
        result = DeviceArray(self.device, y, shape, _FLOAT32)
        bound.result = weakref.ref(result)
        bound.program.run()
        return result

    @cached_property
    def _routing(self) -> Program:
        steps, x = self._pad(self.scratch.words("input", self._words))
        layer = LayerSteps(replace(self.plan, routed_by="top_k"), self._router, self.scratch)
        layer.route(x)
        return Program(self.device, steps + layer.steps)

    def route(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        program, tokens = self._routing, self.plan.tokens
        write(self.device, self.scratch.buffers["input"], x)
        program.run()
        return self.scratch.read("ids", tokens, np.int32), self.scratch.read("routing weights", tokens)


def _copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    if (threads := min(8, target.nbytes // _BYTES_PER_THREAD)) < 2:
        target[...] = source
    else:
        list(_COPIERS.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))
    return target
