"""`vklab doctor` with options: at what size a kernel breaks."""

import argparse
from dataclasses import replace

from vklab.bench.measure import Bench
from vklab.bench.own_engine import OwnEngine
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.cli.options import SHAPE, given, own_shader
from vklab.errors import Unsupported
from vklab.gpu.adapters import has_validation_layer
from vklab.gpu.device import Device, open_device
from vklab.kernels.names import find
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.llamacpp.engine import find_ggml
from vklab.models import find_spec
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec
from vklab.workbench.edits import spec_for
from vklab.workbench.options import time_limit_s


def growing(point: Point) -> list[Point]:
    """First the widths grow at one token, then the batch."""
    spec, block = point.spec, max(64, *(GGML_FORMATS[name].block for name in point.spec.formats))

    def narrowed(width: int, shift: int) -> int:
        return min(width, max(block, (width >> shift) // block * block)) if shift else width

    widths = dict.fromkeys((narrowed(spec.d_model, shift), narrowed(spec.d_ff, shift)) for shift in range(4, -1, -1))
    steps = [replace(point, spec=replace(spec, d_model=d_model, d_ff=d_ff), tokens=1) for d_model, d_ff in widths]
    batches = dict.fromkeys(min(4**power, point.tokens) for power in range(1, point.tokens.bit_length() + 1))
    return steps + [replace(point, tokens=tokens) for tokens in batches if tokens > 1]


def run_triage(arguments: argparse.Namespace) -> int:
    own, asked = own_shader(arguments), find("--variant", arguments.variant)
    if own and asked and own.op == asked.op:
        raise ValueError("--shader takes the place of --variant")
    spec = replace(spec_for(own, find_spec(arguments.preset or "granite-1b")), **given(arguments, SHAPE))
    if arguments.engine:
        if own or asked or arguments.subgroup_size:
            raise ValueError("ggml chooses its own kernels: --engine takes no variant, shader or subgroup size")
        return _triage_ggml(arguments, spec)
    first_values = {name: values[0] for name, values in arguments.tunable or []}
    policy = Policy(subgroup_size=arguments.subgroup_size).using(asked)
    policy = replace(
        policy.using(own) if own else policy,
        tunables=dict.fromkeys(("gate_up", "down"), first_values) if first_values else {},
    )
    engine = OwnEngine(in_child=True, time_limit_s=time_limit_s(arguments))
    goal = Point(spec, engine=engine, policy=policy, **given(arguments, ("tokens",)))
    device = open_device(open_device(arguments.device), validate=has_validation_layer())
    try:
        plan = tuned_plan(spec, goal.tokens, device, policy)  # the small steps run the same variant
    except Unsupported as error:
        print(f"cannot run: {error}")
        return 1
    print(f"{device.capabilities.label}; subgroup {plan.lanes.size}, {plan.lanes.mode}")
    print(f"{plan.variant} and {plan.router} on {spec.experts} experts, top {spec.top_k}, {spec.weights}")
    return _grow(replace(goal, policy=replace(policy, variant=plan.down.variant)), device)


def _triage_ggml(arguments: argparse.Namespace, spec: MoESpec) -> int:
    ggml = find_ggml(arguments.engine)
    ggml = ggml if arguments.time_limit is None else replace(ggml, time_limit_s=time_limit_s(arguments))
    device = open_device(open_device(arguments.device), validate=has_validation_layer() and ggml.backend == "vulkan")
    print(f"{device.capabilities.label}\n" * (ggml.backend == "vulkan"), end="")
    print(f"{ggml.label} on {spec.experts} experts, top {spec.top_k}, {spec.weights}", *ggml.variables(), sep="; ")
    return _grow(Point(spec, engine=ggml, **given(arguments, ("tokens",))), device)


def _grow(goal: Point, device: Device) -> int:
    with Bench(device, method_for(device.capabilities, "once")) as bench:
        for point in (points := growing(goal)):
            print(f"{point.spec.d_model:>6} × {point.spec.d_ff:<6} batch {point.tokens:<7}", end="", flush=True)
            (result,) = bench.measure([point])
            if result.row["status"] == "ok":
                print(f"right; {result.report.times if result.report else result.row['variant']}")
                continue
            print("FAULT\n\n" if result.faulty else "cannot run: ", result.row["reason"], sep="")
            if result.faulty or point is points[-1] or point.engine_name == "vklab":  # ggml's edit may run only later
                return 1
    print(f"No fault. Validation: {'no messages' if device.validate else 'off'}.")
    return 0
