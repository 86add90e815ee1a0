"""A layer's work for one batch size, recorded once and replayed at each call."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vklab.gpu.array import DeviceArray, write
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy, Dispatch
from vklab.gpu.watchdog import BoundedProgram
from vklab.kernels.jobs import Scratch, copy_rows
from vklab.kernels.layer_steps import LayerSteps, layer_steps, scratch_sizes
from vklab.kernels.layout import padded
from vklab.kernels.plan import Plan
from vklab.kernels.resident import DeviceExperts, DeviceRouter

# One core copies far slower than the bus, so large arrays are copied by several threads.
_COPY_THREADS = 8
_BYTES_PER_THREAD = 2 << 20
_COPIERS = ThreadPoolExecutor(_COPY_THREADS)  # kept between calls, as starting its threads takes a millisecond
_DEVICE_PROGRAMS = 2  # a caller usually holds the last result during the next call
_FLOAT32 = np.dtype(np.float32)


@dataclass
class _ProgramOnArrays:
    """The layer from device array `x` to `y`. Once nobody holds the `result` in `y`, that buffer can take the next."""

    program: Program
    x: Buffer
    y: Buffer
    result: weakref.ref[DeviceArray] | None = None

    @property
    def is_free(self) -> bool:
        return self.result is None or self.result() is None


class RecordedLayer:
    """Its buffers and programs are made on first use. Hold the device's queue while using it."""

    def __init__(
        self, device: Device, plan: Plan, router: DeviceRouter, experts: DeviceExperts, residual: bool
    ) -> None:
        self.device = device
        self.plan = plan
        self._scratch = Scratch(device)
        self._router = router
        self._experts = experts
        self._residual = residual
        self._d_model = plan.spec.d_model
        self._batch_words = plan.tokens * self._d_model
        self._on_arrays: list[_ProgramOnArrays] = []

    @cached_property
    def scratch_bytes(self) -> int:
        return sum(scratch_sizes(self.plan).values())

    def set_routing(self, ids: np.ndarray, shares: np.ndarray) -> None:
        """The caller's int32 ids and float32 routing weights, for the next run."""
        arrays = {"ids": ids, "routing weights": shares}
        if self.plan.needs_clamped_ids:
            arrays["clamped ids"] = np.maximum(ids, 0)
        for name, array in arrays.items():
            write(self.device, self._scratch.words(name, array.size), array)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        """float32 [tokens, d_model] in and out."""
        program, host_memory = self._host_program
        self.device.queue.finish()
        _copy(x, host_memory)
        program.run()
        y = np.empty_like(host_memory)
        _copy(host_memory, y)
        return y

    def on_device(self, x: Buffer, shape: tuple[int, ...]) -> DeviceArray:
        bound = self._program_for(x)
        result = DeviceArray(self.device, bound.y, shape, _FLOAT32)
        bound.result = weakref.ref(result)
        bound.program.run()
        return result

    def route(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and routing weights, both [tokens, top_k]."""
        program = self._router_program
        write(self.device, self._scratch.buffers["input"], x)
        program.run()
        tokens = self.plan.tokens
        return self._scratch.read("ids", tokens, np.int32), self._scratch.read("routing weights", tokens)

    @cached_property
    def _host_program(self) -> tuple[Program, np.ndarray]:
        """One submission takes x from host memory, runs the layer, and puts y in the same place."""
        host = Buffer(self.device, 4 * self._batch_words, on_host=True)
        x = self._scratch.words("input", self._batch_words)
        y = self._scratch.words("output", self._batch_words)
        program = BoundedProgram(self.device, [Copy(host, x), *self._steps(x, y), Copy(y, host)])
        return program, host.mapped.view(np.float32).reshape(self.plan.tokens, -1)

    @cached_property
    def _router_program(self) -> Program:
        padding, x = self._pad_input(self._scratch.words("input", self._batch_words))
        layer = LayerSteps(replace(self.plan, routed_by="top_k"), self._router, self._scratch)
        layer.route(x)
        return Program(self.device, padding + layer.steps)

    def _program_for(self, x: Buffer) -> _ProgramOnArrays:
        """A program that reads x, and writes a buffer that holds no result that is still in use."""
        free = [each for each in self._on_arrays if each.is_free]
        if free:
            bound = next((each for each in free if each.x is x), free[0])
            self._rebind(bound, x, bound.y)
            return bound
        y = self.device.allocate(4 * self._batch_words)
        if len(self._on_arrays) < _DEVICE_PROGRAMS:
            bound = _ProgramOnArrays(BoundedProgram(self.device, self._steps(x, y)), x, y)
            self._on_arrays.append(bound)
        else:
            bound = self._on_arrays[0]
            self._rebind(bound, x, y)
        return bound

    def _rebind(self, bound: _ProgramOnArrays, x: Buffer, y: Buffer) -> None:
        if bound.x is x and bound.y is y:
            return
        # The programs are forgotten meanwhile, so that an interrupt leaves none that is half changed.
        programs = self._on_arrays
        self._on_arrays = []
        bound.program.rebind({bound.x: x, bound.y: y})
        bound.x = x
        bound.y = y
        self._on_arrays = programs

    def _steps(self, x: Buffer, y: Buffer) -> list[Dispatch]:
        """The layer between buffers [tokens, d_model] that have no padding."""
        steps, padded_x = self._pad_input(x)
        padded_y = self._padded_buffer("output", y)
        steps += layer_steps(self.plan, self._router, self._experts, self._scratch, padded_x, padded_y, self._residual)
        if padded_y is not y:
            steps.append(copy_rows("copy", padded_y, y, self.plan.tokens, padded(self._d_model), self._d_model))
        return steps

    def _pad_input(self, x: Buffer) -> tuple[list[Dispatch], Buffer]:
        padded_x = self._padded_buffer("input", x)
        if padded_x is x:
            return [], x
        return [copy_rows("copy", x, padded_x, self.plan.tokens, self._d_model, padded(self._d_model))], padded_x

    def _padded_buffer(self, name: str, buffer: Buffer) -> Buffer:
        """The buffer itself if its rows need no padding."""
        if self._d_model == padded(self._d_model):
            return buffer
        return self._scratch.words(f"padded {name}", self.plan.tokens * padded(self._d_model))


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    threads = min(_COPY_THREADS, target.nbytes // _BYTES_PER_THREAD)
    if threads < 2:
        target[...] = source
    else:
        list(_COPIERS.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))
