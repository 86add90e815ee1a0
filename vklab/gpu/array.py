"""Arrays on the device, and their way there and back."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy

_STAGING_BYTES = 32 << 20


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """An array that stays on the device, from `device.array` or `device.empty`. `np.asarray` reads it back.

    `shape` and `dtype` are public. The elements lie in row-major order, with no padding.
    """

    device: LogicalDevice
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot be read without a copy")
        data = read(self.device, self.buffer)[: math.prod(self.shape) * self.dtype.itemsize]
        return np.asarray(data.view(self.dtype).reshape(self.shape), dtype)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device.capabilities.label}>"

    def buffer_on(self, name: str, device: LogicalDevice) -> Buffer:
        if self.device.handle is not device.handle:
            raise ValueError(f"{name} is on {self.device!r}, and is needed on {device!r}")
        return self.buffer


def _staging(device: LogicalDevice) -> Buffer:
    """Use it only while holding the queue."""
    if "staging" not in device.cache:
        device.cache["staging"] = Buffer(device, _STAGING_BYTES, on_host=True)
    return device.cache["staging"]


def write(device: LogicalDevice, buffer: Buffer, array: np.ndarray) -> None:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with device.queue:
        device.queue.finish()
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            _staging(device).mapped[: piece.size] = piece
            Program(device, [Copy(_staging(device), buffer.view(start, piece.size))]).run()


def read(device: LogicalDevice, buffer: Buffer) -> np.ndarray:
    """The buffer's bytes."""
    data = np.empty(buffer.size, np.uint8)
    with device.queue:
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            Program(device, [Copy(buffer.view(start, piece.size), _staging(device))]).run()
            piece[:] = _staging(device).mapped[: piece.size]
    return data
