"""The buffers that carry activations from one dispatch to the next."""

from typing import Any

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Fill


class Scratch:
    """Hands out buffers by name, and the same one when asked again. Without a device it only notes their sizes."""

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self.sizes: dict[str, int] = {}
        self.buffers: dict[str, Buffer] = {}

    def words(self, name: str, count: int) -> Any:
        if name not in self.sizes:
            self.sizes[name] = 4 * count
            if self._device:
                self.buffers[name] = self._device.allocate(4 * count)
        return self.buffers.get(name)

    def alias(self, name: str, buffer: Buffer) -> None:
        """From now on, hand out this buffer under that name."""
        self.sizes[name], self.buffers[name] = buffer.size, buffer

    def read(self, name: str, tokens: int, dtype: type = np.float32) -> np.ndarray:
        """A buffer's contents, with a row for each token."""
        assert self._device
        return self._device.read(self.buffers[name], dtype).reshape(tokens, -1)

    def poison(self) -> list[Fill]:
        """Steps that fill every buffer with NaN, so that what a kernel fails to write cannot pass a check."""
        return [Fill(buffer) for buffer in self.buffers.values()]
