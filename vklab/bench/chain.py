"""The program that is timed for vklab's own kernels: several layers or ops in one submission."""

import struct
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from vklab.bench.engine import Description, Prepared
from vklab.bench.limits import eviction
from vklab.bench.sizes import Method
from vklab.bench.workload import Inputs, Output
from vklab.gpu.device import Device
from vklab.gpu.executable import resources
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.steps import Barrier, Dispatch, Step, Timestamp
from vklab.gpu.watchdog import BoundedProgram
from vklab.kernels.jobs import Scratch
from vklab.moe.accuracy import Standard


class Chain(Prepared):
    """Runs `steps_of(0)`, `steps_of(1)` and so on, or the reverse with `last_first`, on poisoned scratch buffers.

    Attributes:
        steps: The dispatches of each layer.
    """

    def __init__(
        self,
        device: Device,
        method: Method,
        scratch: Scratch,
        steps_of: Callable[[int], list[Dispatch]],
        write_inputs: Callable[[Inputs], None],
        read_output: Callable[[int], Output],
        columns: dict[str, Any],
        tolerance: float,
        last_first: bool = False,
    ) -> None:
        self.device, self._method = device, method
        self._write_inputs, self._read_output = write_inputs, read_output
        single, layers = BoundedProgram(device, first := steps_of(0)), method.layers
        single.rehearse()
        if layers > 1:
            seconds = single.run()
            if seconds * layers > method.submission_s:
                seconds = single.run()  # the first run also loads the pipelines
            layers = max(1, min(layers, int(method.submission_s / seconds)))
        self.steps = [first, *map(steps_of, range(1, layers))][:: -1 if last_first else 1]
        steps: list[Step] = [*self.steps[0]]
        for layer in self.steps[1:]:
            steps += [Barrier(), *layer]  # a lone op would overlap the one before
        self.program = Program(device, [Timestamp(), *steps, Timestamp()] if method.clock == "device" else steps)
        Program(device, scratch.poison()).run()
        counts = [resources(pipeline.statistics())["registers"] or 0 for pipeline in single.pipelines]
        columns |= {"dispatches": len(first), "barriers": single.barriers + 1, "registers": max(counts) or None}
        self.description = Description(columns, layers, Standard(tolerance), evicts=True)

    def feed(self, inputs: Inputs) -> None:
        self._write_inputs(inputs)

    def run(self, evict: bool = False) -> float:
        if evict:
            eviction(self.device).run()
        wall_us = 1e6 * self.program.run()
        return (self.program.intervals_us()[0] if self._method.clock == "device" else wall_us) / len(self.steps)

    def read(self) -> Output:
        return self._read_output(len(self.steps))

    def stages(self) -> dict[str, float]:
        """Timestamps keep stages from overlapping, so these add up to more than the whole."""
        stamped: list[Step] = [Timestamp()]
        stages = []
        for layer in self.steps:
            for stage, group in groupby(layer, lambda step: step.stage):
                stamped += [*group, Timestamp(), Barrier()]
                stages.append(f"{stage}_us")
        runs = self._intervals_us(Program(self.device, stamped))
        times: dict[str, float] = defaultdict(float)
        for stage, time_us in zip(stages, np.median(runs, axis=0), strict=True):
            times[stage] += time_us / len(self.steps)
        return dict(times)

    def dispatches(self) -> list[dict[str, Any]]:
        stamped: list[Step] = [Timestamp()]
        for layer in self.steps:
            stamped += [Barrier(), *(each for step in layer for each in (step, Timestamp()))]
        program, layer = Program(self.device, stamped), self.steps[0]
        times_us = np.median(np.reshape(self._intervals_us(program), (-1, len(layer))), axis=0).tolist()
        return [
            describe_step(step)
            | describe_pipeline(pipeline, self._method.machine_code)
            | {"barrier": barrier, "time_us": time_us}
            for step, pipeline, barrier, time_us in zip(layer, program.pipelines, program.waits, times_us, strict=False)
        ]

    def _intervals_us(self, program: Program) -> list[list[float]]:
        runs = []
        for _ in range(1 if self.device.capabilities.on_cpu else 3):
            program.run()
            runs.append(program.intervals_us())
        return runs


def describe_step(step: Dispatch) -> dict[str, Any]:
    return {"stage": step.stage, "pipeline": step.shader.title, "grid": step.counts}


def describe_pipeline(pipeline: Pipeline, with_code: bool = True) -> dict[str, Any]:
    constants = (
        f"{name}={struct.unpack('<' + pipeline.interface.constants[name][1], value)[0]:g}"
        for name, value in pipeline.constants
    )
    return {
        "workgroup": pipeline.workgroup,
        "subgroup_size": pipeline.subgroup_size,
        "constants": " ".join(constants),
        "spirv": pipeline.spirv,
        "machine_code": pipeline.machine_code() if with_code else "",
        **resources(pipeline.statistics()),
    }
