"""vklab's own kernels as an engine."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from vklab.bench.chain import LayerChain, MulMatIdChain, TopKChain, describe_pipeline, describe_step
from vklab.bench.engine import ChildRunner, Engine, Prepared, Runner
from vklab.bench.ops import LAYER, MUL_MAT_ID, OPS, TOPK_MOE
from vklab.bench.point import Point
from vklab.bench.report import watched_device
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.bench.workload import Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import CAPTURE_CODE, Pipeline
from vklab.gpu.shader import compile_shader
from vklab.gpu.steps import Dispatch, build_pipelines, recipe
from vklab.kernels import ops, resident
from vklab.kernels.jobs import Scratch
from vklab.kernels.layer_steps import check_plan_fits, dry_steps
from vklab.kernels.plan import Plan, gate_product, make_plan
from vklab.kernels.product import require
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.tuning_file import read_tuning
from vklab.kernels.variant import Kernel
from vklab.parallel import parallel_map

_COMPILE_LIMIT_S = 300


@dataclass(frozen=True)
class OwnEngine(Engine):
    """vklab's kernels, and users' shaders in their place.

    Attributes:
        in_child: Run them in a child process. `Bench` sets this for users' shaders.
        time_limit_s: For each compilation and submission there. By default it is the shaders' own limit.
    """

    in_child: bool = False
    time_limit_s: float | None = None
    name = "vklab"
    title = "vklab"
    summary = "vklab's own kernels."
    clock = "device"

    def check(self, point: Point, device: Device, method: Method) -> None:
        for shader in point.policy.user_shaders:
            require(OPS[point.op].uses(shader), f"{shader.name} has no part in {point.op}")
        _dry_run(point, device, method)

    def open(self, device: Device, method: Method) -> Runner:
        if self.in_child:
            return ChildRunner(_watched_runner, device.index, device.validate, phase_limit_s=self.time_limit_s)
        return OwnRunner(device)

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        with target.child(_TargetCompiler) as child:
            capabilities = replace(child.call("capabilities", timeout_s=_COMPILE_LIMIT_S), name=target.name)
            for point in points:
                plan = make_plan(point.spec, point.tokens, capabilities, point.policy)
                steps = dry_steps(plan)
                modules = parallel_map(compile_shader, [step.shader for step in steps])
                recipes = [recipe(step, spirv) for step, spirv in zip(steps, modules, strict=True)]
                limit_s = max((each.time_limit_s for each in point.policy.user_shaders), default=_COMPILE_LIMIT_S)
                pipelines = child.call("describe", recipes, timeout_s=limit_s)
                profile = [describe_step(step) | pipeline for step, pipeline in zip(steps, pipelines, strict=True)]
                yield {"variant": plan.variant, "build": capabilities.driver, "profile": profile}

    def identity(self, device: Device) -> Any:
        """The Python that plans the kernels, and the tuned winners. A row has the shaders' hash already."""
        files = sorted(Path(ops.__file__).parent.rglob("*.py"))
        winners = {}
        with suppress(ValueError):  # the plan warns of a damaged file
            tuning = read_tuning(device.capabilities)
            winners = {key: entry["winner"] for key, entry in tuning.items() if "winner" in entry}
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files], winners


class OwnRunner(Runner):
    _workload: Workload

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies: dict[tuple[str, str], list[Any]] = {}  # of the weights, by op and layout
        self._routers: list[resident.DeviceRouter] = []

    def load(self, workload: Workload) -> None:
        earlier = getattr(self, "_workload", None)
        if workload is earlier:
            return
        if not workload.inherit(earlier):
            self._copies = {}
        self._routers = []
        self._workload = workload

    def prepare(self, point: Point) -> Prepared:
        chains = {LAYER: self._layer_chain, TOPK_MOE: self._top_k_chain, MUL_MAT_ID: self._mul_mat_id_chain}
        return chains[OPS[point.op]](point)

    def _layer_chain(self, point: Point) -> Prepared:
        device = self._device
        workload = self._workload
        plan, copies = _plan_layer(point, device, workload.method)
        layout = plan.down.variant.layout
        if (point.op, layout) not in self._copies:
            first = resident.upload_experts(device, workload.weights, layout)
            others = [resident.duplicate_experts(device, first) for _ in range(copies - 1)]
            self._copies[point.op, layout] = [first, *others]
        if not self._routers:
            distinct = {id(router): router for router in workload.routers}.values()
            self._routers = parallel_map(partial(resident.upload_router, device, workload.weights), distinct)
        return LayerChain(device, workload, point, plan, self._routers, self._copies[point.op, layout])

    def _top_k_chain(self, point: Point) -> Prepared:
        return TopKChain(self._device, self._workload, point)

    def _mul_mat_id_chain(self, point: Point) -> Prepared:
        device = self._device
        workload = self._workload
        kernel = _plan_product(point, device)
        layout = kernel.variant.layout
        if (point.op, layout) not in self._copies:
            first = resident.upload_matrices(device, workload.matrices, layout)
            copies = workload.method.copies(first.size, device.capabilities)
            others = [resident.duplicate(device, first) for _ in range(copies - 1)]
            self._copies[point.op, layout] = [first, *others]
        return MulMatIdChain(device, workload, point, kernel, self._copies[point.op, layout])


def _watched_runner(index: int, validate: bool) -> Runner:
    return OwnRunner(watched_device(index, validate))


def _plan_layer(point: Point, device: Device, method: Method) -> tuple[Plan, int]:
    """The plan, once it is known to fit, and the number of copies of the weights."""
    plan = tuned_plan(point.spec, point.tokens, device, point.policy)
    weight_bytes = sum(resident.expert_sizes(point.spec, plan.down.variant.layout).values())
    copies = method.copies(weight_bytes, device.capabilities)
    check_plan_fits(plan, device, copies)
    return plan, copies


def _plan_product(point: Point, device: Device) -> Kernel:
    subgroup_size = point.policy.subgroup_size
    product = gate_product(point.spec, point.tokens, device.capabilities, subgroup_size, point.shared_input)
    return ops.plan_mul_mat_id(product, device, point.policy)


def _dry_run(point: Point, device: Device, method: Method) -> list[Dispatch]:
    """The point's steps without any buffers. Raises `Unsupported` if it cannot run."""
    if OPS[point.op] is LAYER:
        plan, _ = _plan_layer(point, device, method)
        return dry_steps(plan)
    if OPS[point.op] is MUL_MAT_ID:
        return ops.mul_mat_id_steps(_plan_product(point, device), None, None, None, Scratch())
    router, lanes = ops.plan_topk_moe(point.spec, point.tokens, device, point.policy)
    return ops.topk_moe_steps(router, point.spec, point.tokens, device, lanes, None, None, Scratch())


def build_ahead(points: Sequence[Point], device: Device, method: Method) -> None:
    """Compile the pipelines of several points side by side. Measuring a point will report what goes wrong."""
    steps = []
    for point in points:
        with suppress(Unsupported):
            steps += _dry_run(point, device, method)
    with suppress(Unsupported, DeviceError):
        build_pipelines(device, steps)


class _TargetCompiler:
    """In a target's process. It compiles each distinct pipeline once."""

    def __init__(self, index: int) -> None:
        self._device = LogicalDevice(adapters()[index], validate=False)
        self._describe_once = cache(self._describe)

    def capabilities(self) -> Capabilities:
        return self._device.capabilities

    def describe(self, recipes: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
        """One at a time: Intel's disassembler garbles its text when two threads use it."""
        return [self._describe_once(each) for each in recipes]

    def _describe(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return describe_pipeline(Pipeline(self._device, *arguments, flags=CAPTURE_CODE))
