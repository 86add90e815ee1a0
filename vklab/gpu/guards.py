"""Views of a device that show a shader's reads and writes out of bounds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.index_checks import STRAYS_BLOCK
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader, compile_shader
from vklab.gpu.spirv import Declarations
from vklab.gpu.steps import POISON, Copy, Dispatch, Fill, Step

GUARD_BYTES = 4096


class _Guard(NamedTuple):
    side: str  # of the buffer that it guards
    buffer: Buffer
    word: int  # what fills it


class GuardedDevice(Device):
    """A view of a device that puts NaN before, in and after each buffer that it allocates.

    A stray read then spoils the result, and `stray_write` finds a stray write. The buffers live as long as the view.
    """

    def __init__(self, device: Device) -> None:
        vars(self).update(vars(device))
        self._guards: list[_Guard] = []

    def allocate(self, size: int) -> Buffer:
        whole = Buffer(self, size + 2 * GUARD_BYTES)
        buffer = whole.view(GUARD_BYTES, size)
        # A NaN's bits may pass through arithmetic unchanged. So each buffer's guards hold a NaN of their own, or a
        # kernel that reads past one buffer and writes the result past another would leave no trace.
        word = POISON - 1 - len(self._guards) % 512
        Program(self, [Fill(whole, word), Fill(buffer)]).run()
        self._guards.append(_Guard("before", whole.view(0, GUARD_BYTES), word))
        self._guards.append(_Guard("past", whole.view(GUARD_BYTES + size, GUARD_BYTES), word))
        # The far guard is bound too, as far as a binding may reach, since a driver may drop a write outside a binding.
        buffer.slack = max(0, min(GUARD_BYTES, self.capabilities.max_binding_bytes - size))
        return buffer

    def stray_write(self) -> str:
        """The fault, if any guard has been written to. Empty if none has."""
        if not self._guards:
            return ""
        gathered = Buffer(self, len(self._guards) * GUARD_BYTES)
        copies = [
            Copy(guard.buffer, gathered.view(index * GUARD_BYTES, GUARD_BYTES))
            for index, guard in enumerate(self._guards)
        ]
        Program(self, copies).run()
        contents = self.read(gathered, np.uint32).reshape(len(self._guards), -1)
        for guard, words in zip(self._guards, contents, strict=True):
            if (words != guard.word).any():
                return f"a kernel wrote {guard.side} a buffer"
        return ""


class IndexCheckingDevice(GuardedDevice):
    """It also runs users' shaders with checks on their indices into shared arrays. That slows them: do not time it."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._strays: dict[Shader, Buffer] = {}  # where each shader reports

    def instrument(self, step: Step) -> Step:
        if not (isinstance(step, Dispatch) and step.shader.edit):
            return step
        if step.shader not in self._strays:
            self._strays[step.shader] = Buffer(self, 4)
            Program(self, [Fill(self._strays[step.shader], 0)]).run()
        offered = {**step.offered, STRAYS_BLOCK: self._strays[step.shader]}
        return replace(step, shader=replace(step.shader, checks_indices=True), offered=offered)

    def stray_index(self) -> str:
        """The fault, if a shader has read or written outside a shared array. Empty if none has."""
        for shader, strays in self._strays.items():
            (variable,) = self.read(strays, np.uint32).tolist()
            if variable:
                name = Declarations(compile_shader(shader)).names[variable]
                return f"an index lay outside the shared array {name}"
        return ""
