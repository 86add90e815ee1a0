"""Our own kernels, checked and ready to be timed."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from vklab.bench.points import Point
from vklab.bench.stock import Stock
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Barrier, Dispatch, Program, Step, Timestamp
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.layer_steps import check_plan_fits, layer_steps
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.ops import plan_mul_mat_id
from vklab.kernels.plan import choose_router, describe_tunables, gate_product
from vklab.kernels.product_steps import mul_mat_id_steps
from vklab.kernels.router_steps import topk_moe_steps
from vklab.kernels.scratch import Scratch
from vklab.kernels.tuned import tuned_plan
from vklab.moe.accuracy import TOLERANCES, Verdict, judge, judge_routing

_REGISTER_STATISTICS = ("Register Count", "VGPRs")  # as NVIDIA's driver and RADV name it


@dataclass
class Subject:
    """Something that has been checked. Only if it was right is it run."""

    verdict: Verdict
    columns: dict[str, Any]
    ids: np.ndarray  # the first layer's routing
    layers: int = 1
    run: Callable[[], float] = float  # one submission; returns µs a layer
    finish: Callable[[], dict[str, Any]] = dict  # after the timing: more columns, or a "fault"
    samples_us: list[float] = field(default_factory=list)
    failure: Exception | None = None  # while it was timed


def mean_active(ids: list[np.ndarray]) -> float:
    return statistics.mean(len(np.unique(each)) for each in ids)


def _checked_chain(
    stock: Stock,
    scratch: Scratch,
    steps_of: Callable[[int], list[Dispatch]],
    check: Callable[[], tuple[Verdict, np.ndarray]],
    columns: dict[str, Any],
) -> Subject:
    """Run layer 0 on poisoned buffers and check it. If it is right, record a chain of layers."""
    device, method, first = stock.device, stock.method, steps_of(0)
    single = Program(device, first)
    Program(device, scratch.poison()).run()
    seconds = single.run()
    verdict, ids = check()
    columns |= {"dispatches": len(first), "barriers": single.barriers + 1}
    counts = [pipeline.statistics().get(name, 0) for pipeline in single.pipelines for name in _REGISTER_STATISTICS]
    columns["registers"] = max(counts) or None
    if verdict.fault:
        return Subject(verdict, columns, ids)
    if seconds * method.layers > method.submission_s and method.layers > 1:
        seconds = single.run()  # the first run also loads the pipelines
    layers = max(1, min(method.layers, int(method.submission_s / seconds)))
    chain = [first, *map(steps_of, range(1, layers))]
    steps: list[Step] = [*first]
    for layer in chain[1:]:
        steps += [Barrier(), *layer]  # a lone op would overlap the one before
    program = Program(device, [Timestamp(), *steps, Timestamp()] if method.clock == "device" else steps)

    def run() -> float:
        wall_us = 1e6 * program.run(poll=method.clock == "wall" and device.capabilities.kind != "cpu")
        return (program.intervals_us()[0] if method.clock == "device" else wall_us) / layers

    def finish() -> dict[str, Any]:
        return stage_times(device, chain) if method.stages and device.capabilities.timestamp_ns else {}

    return Subject(verdict, columns, ids, layers, run, finish)


def stage_times(device: Device, chain: list[list[Dispatch]]) -> dict[str, float]:
    """µs a layer for each stage. Timestamps keep stages from overlapping, so these add up to more than the whole."""
    stamped: list[Step] = [Timestamp()]
    stages = []
    for layer in chain:
        for stage, group in groupby(layer, lambda step: step.stage):
            stamped += [*group, Timestamp(), Barrier()]
            stages.append(f"{stage}_us")
    program, runs = Program(device, stamped), []
    for _ in range(1 if device.capabilities.kind == "cpu" else 3):
        program.run()
        runs.append(program.intervals_us())
    times: dict[str, float] = defaultdict(float)
    for stage, time_us in zip(stages, np.median(runs, axis=0), strict=True):
        times[stage] += time_us / len(chain)
    return dict(times)


def _lanes_columns(lanes: Lanes) -> dict[str, Any]:
    return {"subgroup_size": lanes.size, "subgroup_mode": lanes.mode}


def layer_subject(stock: Stock, point: Point) -> Subject:
    device, spec, tokens = stock.device, point.spec, point.tokens
    plan = tuned_plan(spec, tokens, device.capabilities, point.policy)
    check_plan_fits(plan, device, stock.layer_copies)
    scratch, x = Scratch(device), device.upload(pad_last(stock.workload.inputs(tokens)))
    id_logs: list[Buffer] = []

    def output(layer: int) -> Buffer:  # the first layer's stays, to be looked at again
        return scratch.words(f"output {layer and 2 - layer % 2}", tokens * padded(spec.d_model))

    def steps_of(layer: int) -> list[Dispatch]:
        id_logs.append(scratch.words(f"ids {layer}", tokens * spec.top_k))
        scratch.alias("ids", id_logs[-1])
        router, experts = stock.routers[stock.layer_index(layer)], stock.experts[layer % len(stock.experts)]
        return layer_steps(plan, router, experts, scratch, output(layer - 1) if layer else x, output(layer), True)

    checked: list[np.ndarray] = []

    def check() -> tuple[Verdict, np.ndarray]:
        checked.append(device.read(output(0), np.float32))
        y, ids = checked[0].reshape(tokens, -1)[:, : spec.d_model], scratch.read("ids 0", tokens, np.int32)
        return stock.workload.judge_layer(y, ids, plan.tolerance), ids

    tunables = "; ".join(f"{stage}: {describe_tunables(kernel.tunables)}" for stage, kernel in plan.kernels.items())
    columns = {"variant": plan.variant, "router": plan.router, "fuse_glu": len(plan.gate_up) == 1, "tunables": tunables}
    subject = _checked_chain(stock, scratch, steps_of, check, columns | _lanes_columns(plan.lanes))
    time_stages = subject.finish

    def finish() -> dict[str, Any]:
        if not np.array_equal(checked[0], device.read(output(0), np.float32)):
            return {"fault": "the same input gave other bits in a later run"}
        if not np.isfinite(device.read(output(subject.layers - 1), np.float32)).all():
            return {"fault": f"the output of layer {subject.layers} is not finite"}
        return {"active_experts": mean_active([device.read(log, np.int32) for log in id_logs]), **time_stages()}

    subject.finish = finish
    return subject


def product_subject(stock: Stock, point: Point) -> Subject:
    device, spec, tokens, policy = stock.device, point.spec, point.tokens, point.policy
    product = gate_product(spec, tokens, device.capabilities, policy.subgroup_size)
    x_rows = tokens if point.shared_input else product.pairs
    kernel = plan_mul_mat_id(product, device, x_rows, policy.variant, policy.tunables.get("mul_mat_id"))
    x, ids, expected = stock.product_case(point)
    scratch, x_buffer = Scratch(device), device.upload(pad_last(x))

    def steps_of(layer: int) -> list[Dispatch]:
        matrices = stock.matrices[layer % len(stock.matrices)]
        return mul_mat_id_steps(kernel, matrices, x_buffer, x_rows, device.upload(ids[layer]), scratch)

    def check() -> tuple[Verdict, np.ndarray]:
        y = scratch.read("output", tokens).reshape(tokens, spec.top_k, -1)[..., : spec.d_ff]
        return judge(y, expected, TOLERANCES[kernel.variant.operands]), ids[0]

    columns = {"variant": kernel.variant.name, "tunables": describe_tunables(kernel.tunables)}
    return _checked_chain(
        stock, scratch, steps_of, check, columns | _lanes_columns(product.lanes) | {"active_experts": mean_active(ids)}
    )


def router_subject(stock: Stock, point: Point) -> Subject:
    device, spec, tokens = stock.device, point.spec, point.tokens
    lanes = choose_lanes(device.capabilities, point.policy.subgroup_size)
    router = choose_router(point.policy.router, spec, device.capabilities, lanes)
    device.check_fits({"the logits": 4 * tokens * spec.experts})
    logits, scratch = stock.workload.logits(tokens), Scratch(device)
    bias = np.random.default_rng(point.seed).normal(0, 0.1, spec.experts).astype(np.float32)
    used_bias = bias if spec.selection_bias else None
    steps = topk_moe_steps(router, lanes, spec, tokens, device.upload(logits), device.upload(bias), scratch)

    def check() -> tuple[Verdict, np.ndarray]:
        ids = scratch.read("ids", tokens, np.int32)
        return judge_routing(spec, logits, used_bias, ids, scratch.read("routing weights", tokens)), ids

    return _checked_chain(stock, scratch, lambda layer: steps, check, {"router": router} | _lanes_columns(lanes))


SUBJECTS = {"layer": layer_subject, "mul_mat_id": product_subject, "topk_moe": router_subject}
