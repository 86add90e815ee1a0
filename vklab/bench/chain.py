"""The programs that are timed for vklab's own kernels: several layers, or repeats of an op, in one submission.

No layer may find its own result in the buffers, or a kernel could skip work. Before each timed run they are filled with
NaN. Within a run the layers share them, so each layer has another input than the one before it.
"""

import statistics
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from vklab.bench.engine import Prepared
from vklab.bench.limits import eviction
from vklab.bench.point import Point, describe_stages
from vklab.bench.sizes import Method
from vklab.bench.workload import Inputs, Output, Workload, varied, varied_logits
from vklab.gpu.array import write
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.guards import GuardedDevice, IndexCheckingDevice
from vklab.gpu.pipeline import Pipeline, resources
from vklab.gpu.program import Program
from vklab.gpu.steps import Barrier, Dispatch, Fill, Step, Timestamp
from vklab.gpu.watchdog import BoundedProgram
from vklab.kernels import ops
from vklab.kernels.jobs import Scratch
from vklab.kernels.lanes import Lanes
from vklab.kernels.layer_steps import layer_steps
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.plan import Plan, describe_tunables
from vklab.kernels.resident import DeviceExperts, DeviceRouter, upload_optional
from vklab.kernels.variant import Kernel
from vklab.moe.accuracy import TOLERANCES, Standard

_ROUTING_STAGES = ("top_k", "gather")


class _TimedChain(Prepared):
    """A subclass uploads its inputs, gives `_steps_of`, `feed` and `_read_output`, and then calls `_record`.

    The first layer's buffers have guards. Later layers run the same kernels, so their own buffers need none.
    """

    # The repeats of a lone op all write one output. They run in reverse, so that it ends with the first one's result.
    _runs_backwards = False

    def __init__(self, device: Device, method: Method, point: Point) -> None:
        self._device = device
        self._method = method
        self._point = point
        self._guarded = GuardedDevice(device)
        self._scratch = Scratch(self._guarded)
        self._replaced: list[Buffer] = []  # scratch buffers of earlier layers

    def _steps_of(self, layer: int) -> list[Dispatch]:
        """Called once for each layer, in order."""
        raise NotImplementedError

    def _read_output(self) -> Output:
        raise NotImplementedError

    def _unshared_buffers(self, steps: Sequence[Dispatch]) -> set[str]:
        """The names of the scratch buffers that each layer gets anew.

        With a warm cache all layers route alike, so they would find their own routing in shared buffers.
        """
        if self._method.cache == "cold":
            return set()
        routing_steps = [step for step in steps if step.stage in _ROUTING_STAGES]
        used = {id(value) for step in routing_steps for value in (*step.values.values(), *step.offered.values())}
        return {name for name, buffer in self._scratch.buffers.items() if id(buffer) in used}

    def _record(self, columns: dict[str, Any], lanes: Lanes, tolerance: float) -> None:
        first = self._steps_of(0)
        single = BoundedProgram(self._device, first)
        single.rehearse()
        self._stray_index = self._find_stray_index(first)
        self.layers = self._count_layers(single)

        self._steps_by_layer = [first]
        unshared = self._unshared_buffers(first)
        for layer in range(1, self.layers):
            for name in unshared:
                self._replaced.append(self._scratch.buffers[name])
                self._scratch.alias(name, self._device.allocate(self._scratch.sizes[name]))
            self._steps_by_layer.append(self._steps_of(layer))
        if self._runs_backwards:
            self._steps_by_layer.reverse()

        self._program = Program(self._device, self._submission())
        self._poison = Program(self._device, [*map(Fill, self._replaced), *self._scratch.poison()])
        self.clear()

        registers = max(resources(pipeline.statistics())["registers"] or 0 for pipeline in single.pipelines)
        self.standard = Standard(tolerance)
        self.columns = columns | {
            "subgroup_size": lanes.size,
            "subgroup_mode": lanes.mode,
            "dispatches": len(first),
            "barriers": single.barriers + 1,  # and the one before the next layer
            "registers": registers or None,
        }

    def _find_stray_index(self, steps: Sequence[Dispatch]) -> str:
        """Shared arrays can have no guards, so a user's shader gets one untimed run with checks on its indices."""
        if not self._point.policy.user_shaders:
            return ""
        checking = IndexCheckingDevice(self._device)
        Program(checking, steps).run()
        return checking.stray_index()

    def _count_layers(self, single: Program) -> int:
        """As many as the method wants, or as fit in its time for a submission."""
        wanted = self._method.layers
        if wanted == 1:
            return 1
        poison = Program(self._device, self._scratch.poison())
        poison.run()
        seconds = single.run()
        if seconds * wanted > self._method.submission_s:  # the first run also loads the pipelines, so look again
            poison.run()
            seconds = single.run()
        return max(1, min(wanted, int(self._method.submission_s / seconds)))

    def _submission(self) -> list[Step]:
        first, *later = self._steps_by_layer
        steps: list[Step] = [*first]
        for layer in later:
            steps += [Barrier(), *layer]  # a lone op would overlap the one before
        if self._method.clock == "device":
            return [Timestamp(), *steps, Timestamp()]
        return steps

    def clear(self) -> None:
        self._poison.run()

    def flush_cache(self) -> bool:
        eviction(self._device).run()
        return True

    def run(self) -> float:
        wall_s = self._program.run()
        if self._method.clock == "device":
            return self._program.intervals_us()[0] / self.layers
        return 1e6 * wall_s / self.layers

    def read(self) -> Output:
        return replace(self._read_output(), stray_access=self._guarded.stray_write() or self._stray_index)

    def stages(self) -> dict[str, float]:
        """Timestamps keep stages from overlapping, so these add up to more than the whole."""
        stamped: list[Step] = [Timestamp()]
        columns = []
        for layer in self._steps_by_layer:
            for stage, steps in groupby(layer, lambda step: step.stage):
                stamped += [*steps, Timestamp(), Barrier()]
                columns.append(f"{stage}_us")
        medians_us = np.median(self._intervals_us(Program(self._device, stamped)), axis=0)
        times_us: dict[str, float] = defaultdict(float)
        for column, time_us in zip(columns, medians_us.tolist(), strict=True):
            times_us[column] += time_us / self.layers
        return dict(times_us)

    def dispatches(self) -> list[dict[str, Any]]:
        stamped: list[Step] = [Timestamp()]
        for layer in self._steps_by_layer:
            stamped.append(Barrier())
            for step in layer:
                stamped += [step, Timestamp()]
        program = Program(self._device, stamped)
        steps = self._steps_by_layer[0]
        times_us = np.median(np.reshape(self._intervals_us(program), (-1, len(steps))), axis=0).tolist()
        return [
            describe_step(step)
            | describe_pipeline(program.pipelines[index], self._method.machine_code)
            | {"barrier": program.waits[index], "time_us": times_us[index]}
            for index, step in enumerate(steps)
        ]

    def _intervals_us(self, program: Program) -> list[list[float]]:
        """For each of a few runs, the times between its timestamps."""
        runs = []
        for _ in range(1 if self._device.capabilities.on_cpu else 3):
            self.clear()
            program.run()
            runs.append(program.intervals_us())
        return runs

    def _upload_inputs(self, first: np.ndarray, other: np.ndarray) -> list[Buffer]:
        """Even layers take the first, and odd ones the other."""
        if self._method.layers == 1:
            return [self._guarded.upload(first)]
        return [self._guarded.upload(first), self._guarded.upload(other)]

    def _write(self, buffers: Sequence[Buffer], arrays: Sequence[np.ndarray]) -> None:
        for buffer, array in zip(buffers, arrays, strict=False):
            write(self._device, buffer, array)


class LayerChain(_TimedChain):
    """x += layer(x) or, unless the workload is `chained`, layer(x) on two inputs in turn."""

    def __init__(
        self,
        device: Device,
        workload: Workload,
        point: Point,
        plan: Plan,
        routers: Sequence[DeviceRouter],
        experts: Sequence[DeviceExperts],
    ) -> None:
        super().__init__(device, workload.method, point)
        self._plan = plan
        self._routers = routers
        self._experts = experts
        self._chained = workload.chained
        self._ids: list[Buffer] = []  # by layer
        x = pad_last(workload.inputs(point)[0])
        self._inputs = [self._guarded.upload(x)] if self._chained else self._upload_inputs(x, varied(x))
        tunables = describe_stages({stage: kernel.tunables for stage, kernel in plan.kernels.items()})
        columns = {"variant": plan.variant, "router": plan.router, "fuse_glu": plan.fuses_glu, "tunables": tunables}
        self._record(columns, plan.lanes, plan.tolerance)

    def _unshared_buffers(self, steps: Sequence[Dispatch]) -> set[str]:
        return super()._unshared_buffers(steps) | {"ids"}  # to count each layer's active experts

    def _output(self, layer: int) -> Buffer:
        """The first layer's is kept, to be checked. In a chain, the later ones take two buffers in turn."""
        if layer == 0:
            name = "first output"
        elif self._chained and layer % 2 == 0:
            name = "even output"
        else:
            name = "output"
        return self._scratch.words(name, self._point.tokens * padded(self._point.spec.d_model))

    def _steps_of(self, layer: int) -> list[Dispatch]:
        router = self._routers[layer % len(self._routers)]
        experts = self._experts[layer % len(self._experts)]
        x = self._output(layer - 1) if self._chained and layer > 0 else self._inputs[layer % 2]
        steps = layer_steps(self._plan, router, experts, self._scratch, x, self._output(layer), self._chained)
        self._ids.append(self._scratch.buffers["ids"])
        return steps

    def feed(self, inputs: Inputs) -> None:
        x = pad_last(inputs[0])
        self._write(self._inputs, [x, varied(x)])

    def _read_output(self) -> Output:
        tokens = self._point.tokens
        y = self._device.read(self._output(0), np.float32).reshape(tokens, -1)
        ids = self._device.read(self._ids[0], np.int32).reshape(tokens, -1)
        last_y = y if self.layers == 1 else self._device.read(self._output(self.layers - 1), np.float32)
        return Output(y[:, : self._point.spec.d_model], ids, bool(np.isfinite(last_y).all()), self._active_experts)

    @cached_property
    def _active_experts(self) -> float:
        """The mean over the layers, in the first run."""
        return statistics.mean(len(np.unique(self._device.read(ids, np.int32))) for ids in self._ids)


class MulMatIdChain(_TimedChain):
    """Each repeat has its own table of ids, and the next of the copies in `matrices`."""

    _runs_backwards = True

    def __init__(
        self, device: Device, workload: Workload, point: Point, kernel: Kernel, matrices: Sequence[Buffer]
    ) -> None:
        super().__init__(device, workload.method, point)
        self._kernel = kernel
        self._matrices = matrices
        x, tables = workload.inputs(point)
        x = pad_last(x)
        self._first_table = tables[0]
        self._inputs = self._upload_inputs(x, varied(x))
        self._tables = [self._guarded.upload(tables[0]), *map(device.upload, tables[1:])]
        columns = {"variant": kernel.variant.name, "tunables": describe_tunables(kernel.tunables)}
        self._record(columns, kernel.product.lanes, TOLERANCES[kernel.variant.operands])

    def _steps_of(self, layer: int) -> list[Dispatch]:
        matrices = self._matrices[layer % len(self._matrices)]
        return ops.mul_mat_id_steps(self._kernel, matrices, self._inputs[layer % 2], self._tables[layer], self._scratch)

    def feed(self, inputs: Inputs) -> None:
        x = pad_last(inputs[0])
        self._write(self._inputs, [x, varied(x)])
        self._write(self._tables, list(inputs[1]))

    def _read_output(self) -> Output:
        spec = self._point.spec
        tokens = self._point.tokens
        y = self._scratch.read("output", tokens).reshape(tokens, spec.top_k, -1)
        return Output(y[..., : spec.d_ff], self._first_table)


class TopKChain(_TimedChain):
    """The router alone, on two sets of logits in turn."""

    _runs_backwards = True

    def __init__(self, device: Device, workload: Workload, point: Point) -> None:
        super().__init__(device, workload.method, point)
        self._router, self._lanes = ops.plan_topk_moe(point.spec, point.tokens, device, point.policy)
        (logits,) = workload.inputs(point)
        self._inputs = self._upload_inputs(logits, varied_logits(logits))
        self._bias = upload_optional(self._guarded, workload.selection_bias)
        self._record({"router": self._router.name}, self._lanes, TOLERANCES["f32"])

    def _unshared_buffers(self, steps: Sequence[Dispatch]) -> set[str]:
        return set()  # the two sets of logits route differently, whatever the cache

    def _steps_of(self, layer: int) -> list[Dispatch]:
        point = self._point
        logits = self._inputs[layer % 2]
        return ops.topk_moe_steps(
            self._router, point.spec, point.tokens, self._device, self._lanes, logits, self._bias, self._scratch
        )

    def feed(self, inputs: Inputs) -> None:
        (logits,) = inputs
        self._write(self._inputs, [logits, varied_logits(logits)])

    def _read_output(self) -> Output:
        tokens = self._point.tokens
        return Output(self._scratch.read("routing weights", tokens), self._scratch.read("ids", tokens, np.int32))


def describe_step(step: Dispatch) -> dict[str, Any]:
    return {"stage": step.stage, "pipeline": step.shader.title, "grid": step.counts}


def describe_pipeline(pipeline: Pipeline, with_code: bool = True) -> dict[str, Any]:
    constants = []
    for name, packed in pipeline.constants:
        _, type_code = pipeline.interface.constants[name]
        (value,) = struct.unpack("<" + type_code, packed)
        constants.append(f"{name}={value:g}")
    return {
        "workgroup": pipeline.workgroup,
        "subgroup_size": pipeline.compiled_subgroup_size(),
        "constants": " ".join(constants),
        "spirv": pipeline.spirv,
        "machine_code": pipeline.machine_code() if with_code else "",
        **resources(pipeline.statistics()),
    }
