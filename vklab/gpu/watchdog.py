"""Desktops reset a GPU whose work takes two seconds. Find out beforehand, and refuse what would take that long."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from vklab.errors import Unsupported
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.steps import Dispatch, Step

_VARIABLE, _LIMIT_S = "VKLAB_SUBMISSION_S", 1.5
_SAFE_SHARE = 1 / 8  # of the limit: work that is expected to take less is simply run
_GROWTH = 4
_SLOWEST_PACE = 2e-10  # seconds for a unit of `Dispatch.work`, until a pipeline has been timed
_paces: WeakKeyDictionary[Pipeline, float] = WeakKeyDictionary()


def _limit_s(device: LogicalDevice) -> float:
    if not (given := os.environ.get(_VARIABLE)):
        return math.inf if device.capabilities.on_cpu else _LIMIT_S
    try:
        if float(given) > 0:
            return float(given)
    except ValueError:
        pass
    raise ValueError(f"{_VARIABLE} must be a positive number of seconds, or inf, not {given!r}")


class BoundedProgram(Program):
    """Before its first run, it times each long dispatch on growing parts of its grid. A rerun must be harmless."""

    def __init__(self, device: LogicalDevice, steps: Sequence[Step]) -> None:
        super().__init__(device, steps)
        self._untried = steps

    def run(self) -> float:
        if self._untried:
            self.rehearse()
        return super().run()

    def rehearse(self) -> None:
        """Raises `Unsupported` if a run would take too long."""
        device, steps, limit_s = self._device, self._untried, _limit_s(self._device)
        dispatches = [(index, step) for index, step in enumerate(steps) if isinstance(step, Dispatch)]
        long = [(*each, pipeline) for each, pipeline in zip(dispatches, self.pipelines, strict=False) if each[1].work]
        feared_s = [step.work * _paces.get(pipeline, _SLOWEST_PACE) for _, step, pipeline in long]
        if sum(feared_s) > (safe_s := _SAFE_SHARE * limit_s):
            done, total_s = 0, 0.0
            for (index, step, pipeline), seconds in zip(long, feared_s, strict=True):
                total_s += Program(device, steps[done:index]).run()
                seconds = _grow(device, step, safe_s / seconds, safe_s, limit_s - total_s)
                _paces[pipeline], done, total_s = seconds / step.work, index + 1, total_s + seconds
                if total_s > limit_s:
                    raise Unsupported(
                        f"This would keep {device.name} busy for about {total_s:.2g} s or more, and desktops reset a "
                        f"GPU after 2 s. Use fewer tokens or a faster variant. If this GPU has no such limit, set "
                        f"{_VARIABLE}, now {limit_s:g}, to more seconds."
                    )
        self._untried = ()


def _grow(device: LogicalDevice, step: Dispatch, share: float, safe_s: float, left_s: float) -> float:
    """The dispatch's seconds: measured, or else estimated from a part, if that shows them to be over `left_s`."""
    whole = max(step.counts)
    axis = step.counts.index(whole)
    if any("gl_NumWorkGroups" in text for text in step.shader.files().values()):
        share = 1  # fewer workgroups may share out the same work
    while True:
        count = min(math.ceil(share * whole), whole)
        program = Program(device, [replace(step, grid=(*step.counts[:axis], count, *step.counts[axis + 1 :]))])
        if (seconds := program.run()) > safe_s:
            seconds = min(seconds, program.run())  # another program may have held the GPU
        if count == whole:
            return seconds
        if seconds > safe_s and seconds * whole / count > left_s:  # a shorter part may not have filled the GPU
            return seconds * whole / count
        share = _GROWTH * count / whole
