"""vklab's own kernels as an engine."""

import hashlib
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from vklab.bench.chain import Chain, describe_pipeline, describe_step
from vklab.bench.engine import ChildRunner, Engine, Runner
from vklab.bench.point import Point
from vklab.bench.report import watched_device
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.bench.workload import Inputs, Output, Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import adapters
from vklab.gpu.array import write
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import CAPTURE_CODE, Pipeline
from vklab.gpu.shader import compile_shader
from vklab.gpu.steps import Dispatch, build_pipelines, recipe
from vklab.kernels import ops, resident
from vklab.kernels.jobs import Scratch
from vklab.kernels.lanes import Lanes
from vklab.kernels.layer_steps import check_plan_fits, dry_steps, layer_steps
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.plan import Plan, describe_tunables, gate_product, make_plan
from vklab.kernels.product import require
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.tuning_file import read_tuning
from vklab.kernels.variant import Kernel
from vklab.moe.accuracy import TOLERANCES
from vklab.parallel import parallel_map

_COMPILE_LIMIT_S = 300


@dataclass(frozen=True)
class OwnEngine(Engine):
    """`Bench` sets `in_child` for users' shaders. `time_limit_s` is then for each phase, in place of theirs."""

    in_child: bool = False
    time_limit_s: float | None = None
    name = "vklab"
    prepares_many = True
    clock = "device"

    def check(self, point: Point, device: Device, method: Method) -> None:
        for shader in point.policy.user_shaders:
            require(point.op in ("layer", shader.op), f"{shader.name} has no part in {point.op}")
        dry_run(point, device, method)

    def open(self, device: Device, method: Method) -> Runner:
        if self.in_child:
            return ChildRunner(_watched_runner, device.index, device.validate, method, phase_limit_s=self.time_limit_s)
        return OwnRunner(device, method)

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        with target.child(_Compiler) as child:
            capabilities = replace(child.call("capabilities", timeout_s=_COMPILE_LIMIT_S), name=target.name)
            for point in points:
                steps = dry_steps(plan := make_plan(point.spec, point.tokens, capabilities, point.policy))
                recipes = list(map(recipe, steps, parallel_map(compile_shader, [step.shader for step in steps])))
                limit_s = max((each.time_limit_s for each in point.policy.user_shaders), default=_COMPILE_LIMIT_S)
                pipelines = child.call("describe", recipes, timeout_s=limit_s)
                rows = [describe_step(step) | each for step, each in zip(steps, pipelines, strict=True)]
                yield {"variant": plan.variant, "build": capabilities.driver, "profile": rows}

    def identity(self, device: Device) -> Any:
        code = sorted(Path(ops.__file__).parent.glob("*.py"))
        winners = {}
        with suppress(ValueError):  # the plan warns of it
            winners = {
                key: entry["winner"] for key, entry in read_tuning(device.capabilities).items() if "winner" in entry
            }
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in code], winners


class _Compiler:
    """In a target's process. It compiles each distinct pipeline once."""

    def __init__(self, index: int) -> None:
        self._device = device = LogicalDevice(adapters()[index], validate=False)
        self._describe = cache(lambda each: describe_pipeline(Pipeline(device, *each, flags=CAPTURE_CODE)))

    def capabilities(self) -> Capabilities:
        return self._device.capabilities

    def describe(self, recipes: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
        return parallel_map(self._describe, recipes)


def _watched_runner(index: int, validate: bool, method: Method) -> Runner:
    return OwnRunner(watched_device(index, validate), method)


def _plan_layer(point: Point, device: Device, method: Method) -> tuple[Plan, int]:
    """The plan, once it is known to fit, and the number of copies of the weights."""
    plan = tuned_plan(point.spec, point.tokens, device, point.policy)
    size = sum(resident.expert_sizes(point.spec, plan.down.variant.layout).values())
    check_plan_fits(plan, device, copies := method.copies(size, device.capabilities))
    return plan, copies


def _plan_product(point: Point, device: Device) -> Kernel:
    product = gate_product(
        point.spec, point.tokens, device.capabilities, point.policy.subgroup_size, point.shared_input
    )
    return ops.plan_mul_mat_id(product, device, point.policy)


def dry_run(point: Point, device: Device, method: Method) -> list[Dispatch]:
    """The point's steps without any buffers. Raises `Unsupported` if it cannot run."""
    if point.op == "layer":
        return dry_steps(_plan_layer(point, device, method)[0])
    if point.op == "mul_mat_id":
        return ops.mul_mat_id_steps(_plan_product(point, device), None, None, None, Scratch())
    router, lanes = ops.plan_topk_moe(point.spec, point.tokens, device, point.policy)
    return ops.topk_moe_steps(router, point.spec, point.tokens, device, lanes, None, None, Scratch())


def build_ahead(points: Sequence[Point], device: Device, method: Method) -> None:
    """Compile the pipelines of several points side by side. Measuring a point will report what goes wrong."""
    steps = []
    for point in points:
        with suppress(Unsupported):
            steps += dry_run(point, device, method)
    with suppress(Unsupported, DeviceError):
        build_pipelines(device, steps)


class OwnRunner(Runner):
    def __init__(self, device: Device, method: Method) -> None:
        self.device, self.method = device, method
        self._workload: Any = None
        self._copies: dict[tuple[str, str], list[Any]] = {}  # of the weights, by op and layout
        self._routers: list[resident.DeviceRouter] = []

    def load(self, workload: Workload) -> None:
        if workload is not self._workload:
            self._copies = self._copies if workload.inherit(self._workload) else {}
            self._workload, self._routers = workload, []

    def prepare(self, point: Point) -> Chain:
        return {"layer": self._layer, "mul_mat_id": self._product, "topk_moe": self._top_k}[point.op](point)

    def _layer(self, point: Point) -> Chain:
        device, workload, spec, tokens = self.device, self._workload, point.spec, point.tokens
        (plan, copies), scratch = _plan_layer(point, device, self.method), Scratch(device)
        if (key := ("layer", plan.down.variant.layout)) not in self._copies:
            first = resident.upload_experts(device, workload.weights, key[1])
            self._copies[key] = [first, *(resident.duplicate_experts(device, first) for _ in range(copies - 1))]
        if not self._routers:
            distinct = {id(router): router for router in workload.routers}.values()
            self._routers = parallel_map(partial(resident.upload_router, device, workload.weights), distinct)
        experts, routers, chained = self._copies[key], self._routers, workload.chained
        x = device.upload(pad_last(workload.inputs(point)[0]))

        def output(layer: int) -> Any:  # the first layer's stays, to be checked
            return scratch.words(f"output {layer and 2 - layer % 2}", tokens * padded(spec.d_model))

        def steps_of(layer: int) -> list[Dispatch]:
            scratch.alias("ids", scratch.words(f"ids {layer}", tokens * spec.top_k))
            weights = routers[layer % len(routers)], experts[layer % len(experts)]
            return layer_steps(
                plan, *weights, scratch, output(layer - 1) if layer and chained else x, output(layer), chained
            )

        @cache
        def active_experts(layers: int) -> float:
            return statistics.mean(len(np.unique(scratch.read(f"ids {n}", tokens, np.int32))) for n in range(layers))

        def read(layers: int) -> Output:
            finite = layers == 1 or bool(np.isfinite(device.read(output(layers - 1), np.float32)).all())
            y = scratch.read("output 0", tokens)[:, : spec.d_model]
            return Output(y, scratch.read("ids 0", tokens, np.int32), finite, active_experts(layers))

        tunables = "; ".join(f"{stage}: {describe_tunables(kernel.tunables)}" for stage, kernel in plan.kernels.items())
        columns = {
            "variant": plan.variant,
            "router": plan.router,
            "fuse_glu": plan.fuses_glu,
            "tunables": tunables,
        }
        columns |= _lanes_columns(plan.lanes)
        return Chain(
            device,
            self.method,
            scratch,
            steps_of,
            lambda new: write(device, x, pad_last(new[0])),
            read,
            columns,
            plan.tolerance,
        )

    def _product(self, point: Point) -> Chain:
        device, spec, tokens = self.device, point.spec, point.tokens
        kernel, scratch = _plan_product(point, device), Scratch(device)
        if (key := ("mul_mat_id", kernel.variant.layout)) not in self._copies:
            first = resident.upload_matrices(device, self._workload.matrices, key[1])
            count = self.method.copies(first.size, device.capabilities)
            self._copies[key] = [first, *(resident.duplicate(device, first) for _ in range(count - 1))]
        matrices, (values, tables) = self._copies[key], self._workload.inputs(point)
        x, ids = device.upload(pad_last(values)), [device.upload(table) for table in tables]

        def steps_of(layer: int) -> list[Dispatch]:
            return ops.mul_mat_id_steps(kernel, matrices[layer % len(matrices)], x, ids[layer], scratch)

        def feed(new: Inputs) -> None:
            for buffer, array in zip([x, *ids], [pad_last(new[0]), *new[1]], strict=True):
                write(device, buffer, array)

        def read(layers: int) -> Output:
            return Output(scratch.read("output", tokens).reshape(tokens, spec.top_k, -1)[..., : spec.d_ff], tables[0])

        columns = {"variant": kernel.variant.name, "tunables": describe_tunables(kernel.tunables)}
        columns |= _lanes_columns(kernel.product.lanes)
        # All write the same output, so the one that is checked runs last.
        return Chain(
            device,
            self.method,
            scratch,
            steps_of,
            feed,
            read,
            columns,
            TOLERANCES[kernel.variant.operands],
            last_first=True,
        )

    def _top_k(self, point: Point) -> Chain:
        device, tokens, scratch = self.device, point.tokens, Scratch(self.device)
        router, lanes = ops.plan_topk_moe(point.spec, tokens, device, point.policy)
        logits, bias = device.upload(*self._workload.inputs(point)), self._workload.selection_bias
        steps = ops.topk_moe_steps(
            router, point.spec, tokens, device, lanes, logits, resident.upload_optional(device, bias), scratch
        )

        def read(layers: int) -> Output:
            return Output(scratch.read("routing weights", tokens), scratch.read("ids", tokens, np.int32))

        columns = {"router": router.name} | _lanes_columns(lanes)
        return Chain(
            device,
            self.method,
            scratch,
            lambda _: steps,
            lambda new: write(device, logits, *new),
            read,
            columns,
            TOLERANCES["f32"],
        )


def _lanes_columns(lanes: Lanes) -> dict[str, Any]:
    return {"subgroup_size": lanes.size, "subgroup_mode": lanes.mode}
