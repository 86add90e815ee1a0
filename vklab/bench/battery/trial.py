"""What a hard case works with: one variant on one device, checks, faked limits and canaries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import POISON, Fill, Program
from vklab.kernels.variants import VARIANTS
from vklab.moe.accuracy import TOLERANCES
from vklab.moe.spec import MoESpec

SMALL = MoESpec(4, 2, 96, 96, "q8_0")
_CANARY_BYTES = 4096


class WrongResult(Exception):
    """A case has failed."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise WrongResult(fault)


@dataclass(frozen=True)
class Trial:
    device: Device
    variant: str
    subgroup_size: int | None = None
    spec: MoESpec = SMALL  # most cases share this shape, and so their pipelines
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    compared: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # last result and reference

    @property
    def choice(self) -> dict[str, Any]:
        return {"variant": self.variant, "subgroup_size": self.subgroup_size}

    @property
    def tolerance(self) -> float:
        return TOLERANCES[VARIANTS[self.variant].operands if self.variant in VARIANTS else "f32"]

    def inputs(self, *shape: int) -> np.ndarray:
        return self.normal(*shape, self.spec.d_model)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    run: Callable[[Trial], None]


CASES: list[Case] = []


def case(op: str) -> Callable[[Callable[[Trial], None]], None]:
    return lambda function: CASES.append(Case(op, function.__name__.replace("_", " "), function))


@contextmanager
def pretending(device: Device, **capabilities: Any) -> Iterator[None]:
    """Let the device claim other capabilities for a while. Other threads wait."""
    with device.lock:
        real, device.capabilities = device.capabilities, replace(device.capabilities, **capabilities)
        try:
            yield
        finally:
            device.capabilities = real


@contextmanager
def canaries(device: Device) -> Iterator[None]:
    """Surround every new buffer with NaN. A stray read spoils the result; a stray write is found at the end.

    The far canary is bound along with its buffer, since a driver may drop a write that lies outside a binding.
    """
    made: list[Buffer] = []

    def allocate(size: int) -> Buffer:
        made.append(Buffer(device, size + 2 * _CANARY_BYTES))
        Program(device, [Fill(made[-1])]).run()
        return made[-1].view(_CANARY_BYTES, size + _CANARY_BYTES)

    def read(buffer: Buffer, dtype: type) -> np.ndarray:
        return Device.read(device, buffer.view(0, buffer.size - _CANARY_BYTES * (buffer.whole in made)), dtype)

    with device.lock:
        vars(device).update(allocate=allocate, read=read)
        try:
            yield
        finally:
            del vars(device)["allocate"], vars(device)["read"]
    for buffer in made:
        for start in (0, buffer.size - _CANARY_BYTES):
            words = device.read(buffer.view(start, _CANARY_BYTES), np.uint32)
            expect((words == POISON).all(), f"a kernel wrote {'past' if start else 'before'} a buffer")
