"""Views of a device that show a shader's reads and writes out of bounds."""

from dataclasses import replace

import numpy as np

from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.index_checks import STRAYS_BLOCK
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader, compile_shader
from vklab.gpu.spirv import Declarations
from vklab.gpu.steps import POISON, Copy, Dispatch, Fill, Step

GUARD_BYTES = 4096


class GuardedDevice(Device):
    """A view of a device that puts NaN before, in and after each buffer that it allocates.

    A stray read then spoils the result, and `stray_write` finds a stray write. The buffers live as long as the view.
    """

    def __init__(self, device: Device) -> None:
        vars(self).update(vars(device))
        self._guards: list[tuple[str, Buffer]] = []  # each with the side of its buffer that it lies on

    def allocate(self, size: int) -> Buffer:
        whole = Buffer(self, size + 2 * GUARD_BYTES)
        Program(self, [Fill(whole)]).run()
        self._guards.append(("before", whole.view(0, GUARD_BYTES)))
        self._guards.append(("past", whole.view(GUARD_BYTES + size, GUARD_BYTES)))
        buffer = whole.view(GUARD_BYTES, size)
        # The far guard is bound too, as far as a binding may reach, since a driver may drop a write outside a binding.
        buffer.slack = max(0, min(GUARD_BYTES, self.capabilities.max_binding_bytes - size))
        return buffer

    def stray_write(self) -> str:
        """The fault, if any guard has been written to. Empty if none has."""
        if not self._guards:
            return ""
        gathered = Buffer(self, len(self._guards) * GUARD_BYTES)
        copies = [
            Copy(guard, gathered.view(index * GUARD_BYTES, GUARD_BYTES))
            for index, (_, guard) in enumerate(self._guards)
        ]
        Program(self, copies).run()
        contents = self.read(gathered, np.uint32).reshape(len(self._guards), -1)
        for (side, _), words in zip(self._guards, contents, strict=True):
            if (words != POISON).any():
                return f"a kernel wrote {side} a buffer"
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
