"""Lesson 03: the time from source to a first result, phase by phase, as the expert count grows."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from vklab.bench.child import Child, ChildError
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.workload import Output, Workload
from vklab.errors import DeviceError
from vklab.gpu.device import Device, open_device
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.shader import compile_shader, run_glslc
from vklab.gpu.steps import recipe
from vklab.kernels.jobs import Scratch
from vklab.kernels.layout import repack
from vklab.kernels.ops import mul_mat_id_steps, plan_mul_mat_id
from vklab.kernels.plan import Policy, gate_product
from vklab.moe.accuracy import STRICT
from vklab.moe.spec import MoESpec
from vklab.ui.lessons.experiments import experiment

PHASES = ("shader compilation", "pipeline creation", "first run", "second run")
_NO_DRIVER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
_TOKENS, _LIMIT_S = 32, 60


class _ColdStart:
    """One tiled mul_mat_id under validation. In a process of its own, nothing is cached and a hang can be ended."""

    def __init__(self, index: int, spec: MoESpec) -> None:
        self.device = device = open_device(index, validate=True)
        self.workload, self.scratch = Workload(spec, "uniform", 0, Method(layers=1)), Scratch(device)
        self.point = Point(spec, _TOKENS, op="mul_mat_id")
        policy = Policy.of("tiled_ballot", tunables={"mul_mat_id": {"workgroup": 128, "tile_tokens": 16}})
        kernel = plan_mul_mat_id(gate_product(spec, _TOKENS, device.capabilities), device, policy)
        matrices, x, ids = map(device.upload, (repack(self.workload.matrices), *self.workload.inputs(self.point)))
        (self.step,) = mul_mat_id_steps(kernel, matrices, x, ids, self.scratch)
        self.recipe = recipe(self.step, compile_shader(self.step.shader))

    def time_ms(self, phase: str) -> float:
        work: Callable[[], Any] = partial(run_glslc, self.step.shader)
        if phase == "pipeline creation":
            work = partial(Pipeline, self.device, *self.recipe)
        elif phase.endswith("run"):
            Program(self.device, self.scratch.poison()).run()
            work = Program(self.device, [self.step]).run
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    def outcome(self) -> dict[str, str]:
        """`pipeline` identifies all that the driver was given to compile."""
        y = self.scratch.read("output", _TOKENS).reshape(_TOKENS, self.point.spec.top_k, -1)
        fault = self.workload.judge(self.point, Output(y), STRICT).fault
        pipeline = "p" + hashlib.sha256(repr(self.recipe).encode()).hexdigest()[:8]
        return {"status": "wrong" if fault else "ok", "reason": fault, "pipeline": pipeline}


@experiment
def first_run_costs(device: Device) -> pd.DataFrame:
    """Shader compilation, pipeline creation and the first runs, with validation on and the driver's caches off."""
    rows = []
    for experts in (16, 256, 1024) if device.capabilities.on_cpu else (16, 64, 256, 1024):
        spec = MoESpec(experts, 8, 256 if device.capabilities.on_cpu else 1024, 64, "q8_0")
        times, phase = {}, PHASES[0]
        try:
            with Child(_ColdStart, device.index, spec, env=_NO_DRIVER_CACHES) as child:
                for phase in PHASES:
                    times[phase] = child.call("time_ms", phase, timeout_s=_LIMIT_S)
                outcome = child.call("outcome", timeout_s=_LIMIT_S)
        except (ChildError, DeviceError) as error:  # a hang, a crash, or a message from the validation layer
            outcome = {"status": "failed", "reason": f"in {phase}: {error}", "pipeline": ""}
        rows += [{"experts": experts, "phase": name, "time_ms": times.get(name), **outcome} for name in PHASES]
    return pd.DataFrame(rows)
