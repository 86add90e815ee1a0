"""Desktops reset a GPU whose work takes two seconds. Find out beforehand, and refuse what would take that long."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vklab.errors import Unsupported
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.steps import Dispatch, Step

_LIMIT_VARIABLE = "VKLAB_SUBMISSION_S"
_DEFAULT_LIMIT_S = 1.5
_SAFE_SHARE = 1 / 8  # of the limit: work that is expected to take less is simply run
_GROWTH = 4  # from one part of a grid to the next
_SLOWEST_PACE = 2e-10  # seconds for a unit of `Dispatch.work`, until a pipeline has been timed
_paces: WeakKeyDictionary[Pipeline, float] = WeakKeyDictionary()


class _LongDispatch(NamedTuple):
    position: int  # among the program's steps
    step: Dispatch
    pipeline: Pipeline
    expected_s: float


class BoundedProgram(Program):
    """Before its first run, it times each long dispatch on growing parts of its grid. A rerun must be harmless."""

    def __init__(self, device: LogicalDevice, steps: Sequence[Step]) -> None:
        super().__init__(device, steps)
        self._untried_steps = steps

    def run(self) -> float:
        if self._untried_steps:
            self.rehearse()
        return super().run()

    def rehearse(self) -> None:
        """Raises `Unsupported` if a run would take too long."""
        limit_s = _limit_s(self._device)
        long_dispatches = self._long_dispatches()
        if sum(each.expected_s for each in long_dispatches) > _SAFE_SHARE * limit_s:
            self._time_each(long_dispatches, limit_s)
        self._untried_steps = ()

    def _long_dispatches(self) -> list[_LongDispatch]:
        dispatches = [
            (position, step) for position, step in enumerate(self._untried_steps) if isinstance(step, Dispatch)
        ]
        return [
            _LongDispatch(position, step, pipeline, step.work * _paces.get(pipeline, _SLOWEST_PACE))
            for (position, step), pipeline in zip(dispatches, self.pipelines, strict=False)
            if step.work
        ]

    def _time_each(self, long_dispatches: list[_LongDispatch], limit_s: float) -> None:
        """The short steps between them run too, so that each finds its real input."""
        safe_s = _SAFE_SHARE * limit_s
        total_s = 0.0
        next_position = 0
        for position, step, pipeline, expected_s in long_dispatches:
            total_s += Program(self._device, self._untried_steps[next_position:position]).run()
            seconds = _time_in_parts(self._device, step, safe_s / expected_s, safe_s, limit_s - total_s)
            _paces[pipeline] = seconds / step.work
            total_s += seconds
            next_position = position + 1
            if total_s > limit_s:
                raise Unsupported(
                    f"This would keep {self._device.name} busy for about {total_s:.2g} s or more, and desktops reset a "
                    f"GPU after 2 s. Use fewer tokens or a faster variant. If this GPU has no such limit, set "
                    f"{_LIMIT_VARIABLE}, now {limit_s:g}, to more seconds."
                )


def _limit_s(device: LogicalDevice) -> float:
    given = os.environ.get(_LIMIT_VARIABLE)
    if not given:
        return math.inf if device.capabilities.on_cpu else _DEFAULT_LIMIT_S
    with suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise ValueError(f"{_LIMIT_VARIABLE} must be a positive number of seconds, or inf, not {given!r}")


def _time_in_parts(device: LogicalDevice, step: Dispatch, share: float, safe_s: float, left_s: float) -> float:
    """Run `share` of the grid's longest axis, then ever more. Returns the seconds of the whole.

    They are measured, or else estimated from a part, as soon as one shows that they are over `left_s`.
    """
    grid = list(step.counts)
    whole = max(grid)
    axis = grid.index(whole)
    if any("gl_NumWorkGroups" in text for text in step.shader.files().values()):
        share = 1  # such a shader may share out the same work among fewer workgroups
    while True:
        count = min(math.ceil(share * whole), whole)
        grid[axis] = count
        program = Program(device, [replace(step, grid=tuple(grid))])
        seconds = program.run()
        if seconds > safe_s:
            seconds = min(seconds, program.run())  # another program may have held the GPU
        if count == whole:
            return seconds
        estimated_s = seconds * whole / count
        if seconds > safe_s and estimated_s > left_s:  # a shorter part may not have filled the GPU
            return estimated_s
        share = _GROWTH * count / whole
