"""Lesson 03: the time from source to a first result, phase by phase, as the expert count grows."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.child import Child, ChildError
from vklab.bench.experiments.registry import experiment, on_cpu
from vklab.bench.workload import Workload
from vklab.errors import DeviceError
from vklab.gpu.compiler import compile_shader, run_glslc, shader_hash
from vklab.gpu.device import Device, open_device
from vklab.gpu.program import Program, recipe
from vklab.kernels.layout import repack
from vklab.kernels.ops import plan_mul_mat_id
from vklab.kernels.plan import gate_product
from vklab.kernels.product_steps import mul_mat_id_steps
from vklab.kernels.scratch import Scratch
from vklab.moe import reference
from vklab.moe.accuracy import TOLERANCES, judge
from vklab.moe.spec import MoESpec

PHASES = ("shader compilation", "pipeline creation", "first run", "second run")
_NO_DRIVER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
_TOKENS, _LIMIT_S = 32, 60


class _ColdStart:
    """One tiled mul_mat_id under validation. In a process of its own, nothing is cached and a hang can be ended."""

    def __init__(self, index: int, spec: MoESpec) -> None:
        self.device = device = open_device(index, validate=True)
        workload, self.scratch = Workload(spec, "uniform", 0, 1), Scratch(device)
        x, ids = workload.inputs(_TOKENS), reference.choose(spec, workload.logits(_TOKENS)).astype(np.int32)
        self.expected = reference.mul_mat_id(workload.matrices, x, ids)
        product = gate_product(spec, _TOKENS, device.capabilities)
        kernel = plan_mul_mat_id(product, device, _TOKENS, "tiled_ballot", {"workgroup": 128, "tile_tokens": 16})
        matrices, x_buffer, id_buffer = map(device.upload, (repack(workload.matrices), x, ids))
        (self.step,) = mul_mat_id_steps(kernel, matrices, x_buffer, _TOKENS, id_buffer, self.scratch)
        self.recipe = recipe(self.step, compile_shader(self.step.shader, shader_hash()))

    def time_ms(self, phase: str) -> float:
        work: Callable[[], Any] = partial(run_glslc, self.step.shader)
        if phase == "pipeline creation":
            work = partial(self.device.pipeline, *self.recipe)
        elif phase.endswith("run"):
            Program(self.device, self.scratch.poison()).run()
            work = Program(self.device, [self.step]).run
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    def outcome(self) -> dict[str, str]:
        """`pipeline` identifies all that the driver was given to compile."""
        y = self.scratch.read("output", _TOKENS).reshape(self.expected.shape)
        fault = judge(y, self.expected, TOLERANCES["f32"]).fault
        pipeline = "p" + hashlib.sha256(repr(self.recipe).encode()).hexdigest()[:8]
        return {"status": "wrong" if fault else "ok", "reason": fault, "pipeline": pipeline}


@experiment
def first_run_costs(device: Device) -> pd.DataFrame:
    """Shader compilation, pipeline creation and the first runs, with validation on and the driver's caches off."""
    rows = []
    for experts in (16, 256, 1024) if on_cpu(device) else (16, 64, 256, 1024):
        spec = MoESpec(experts, 8, 256 if on_cpu(device) else 1024, 64, "q8_0")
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
