"""The time from a kernel's source to its first result, phase by phase."""

import hashlib
import time
from collections.abc import Callable

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.child import Child, ChildError
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.workload import Output, Workload
from vklab.errors import DeviceError
from vklab.gpu.device import DeviceChoice, open_device
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader, compile_shader, run_glslc
from vklab.gpu.steps import note_shaders, recipe
from vklab.kernels.jobs import Scratch
from vklab.kernels.layout import repack
from vklab.kernels.ops import mul_mat_id_steps, plan_mul_mat_id
from vklab.kernels.plan import Policy, check_spec, gate_product
from vklab.moe.accuracy import STRICT
from vklab.moe.spec import MAX_TOKENS, MoESpec

PHASES = ("shader compilation", "pipeline creation", "first run", "second run")
_NO_DRIVER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
_PHASE_LIMIT_S = 60


def _elapsed_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


class _ColdStart:
    """One mul_mat_id under validation. It lives in a child process, where nothing is cached and a hang can be ended."""

    def __init__(self, device_index: int, point: Point) -> None:
        self.device = open_device(device_index, validate=True)
        self.point = point
        self.workload = Workload(point.spec, "uniform", 0, Method(layers=1))
        self.scratch = Scratch(self.device)
        product = gate_product(point.spec, point.tokens, self.device.capabilities)
        policy = Policy.of("tiled_ballot", tunables={"mul_mat_id": {"workgroup": 128, "tile_tokens": 16}})
        kernel = plan_mul_mat_id(product, self.device, policy)
        matrices = self.device.upload(repack(self.workload.matrices))
        x, ids = map(self.device.upload, self.workload.inputs(point))
        (self.step,) = mul_mat_id_steps(kernel, matrices, x, ids, self.scratch)
        self.recipe = recipe(self.step, compile_shader(self.step.shader))

    def shader(self) -> Shader:
        return self.step.shader

    def time_ms(self, phase: str) -> float:
        if phase == "shader compilation":
            return _elapsed_ms(lambda: run_glslc(self.step.shader))
        if phase == "pipeline creation":
            return _elapsed_ms(lambda: Pipeline(self.device, *self.recipe))
        Program(self.device, self.scratch.poison()).run()
        return _elapsed_ms(Program(self.device, [self.step]).run)

    def outcome(self) -> dict[str, str]:
        tokens = self.point.tokens
        y = self.scratch.read("output", tokens).reshape(tokens, self.point.spec.top_k, -1)
        fault = self.workload.judge(self.point, Output(y), STRICT).fault
        pipeline = "p" + hashlib.sha256(repr(self.recipe).encode()).hexdigest()[:8]
        return {"status": "wrong" if fault else "ok", "reason": fault, "pipeline": pipeline}


def profile_startup(spec: MoESpec, tokens: int = 32, *, device: DeviceChoice = None) -> pd.DataFrame:
    """Time the cold start of one `tiled_ballot` mul_mat_id, and check its result.

    It runs in a new process, with validation on and the driver's shader cache off. A phase that takes over a minute
    is stopped, and `reason` names it.

    Args:
        spec: Its matrices [d_ff, d_model] are multiplied. Both sizes must be multiples of 64.
        tokens: The batch.
        device: A `Device`, an index or part of a name.

    Returns:
        A row for each `phase`: shader compilation, pipeline creation, first run and second run. Its columns are
        `experts`, `time_ms`, `status`, `reason`, `device`, and `pipeline`, a hash of what the driver had to compile.
    """
    if check_spec(spec).d_model % 64 or spec.d_ff % 64:
        raise ValueError(f"the d_model and d_ff of spec must be multiples of 64, not {spec.d_model} and {spec.d_ff}")
    point = Point(spec, check_int("tokens", tokens, 1, MAX_TOKENS), op="mul_mat_id")
    opened = open_device(device)
    times_ms = {}
    phase = PHASES[0]
    try:
        with Child(_ColdStart, opened.index, point, env=_NO_DRIVER_CACHES) as child:
            for phase in PHASES:
                times_ms[phase] = child.call("time_ms", phase, timeout_s=_PHASE_LIMIT_S)
            outcome = child.call("outcome", timeout_s=_PHASE_LIMIT_S)
            note_shaders([child.call("shader", timeout_s=_PHASE_LIMIT_S)])
    except (ChildError, DeviceError) as error:  # a hang, a crash, or a message from the validation layer
        outcome = {"status": "failed", "reason": f"in {phase}: {error}", "pipeline": ""}
    rows = [{"experts": spec.experts, "phase": name, "time_ms": times_ms.get(name), **outcome} for name in PHASES]
    return pd.DataFrame(rows).assign(device=opened.capabilities.label)
