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
from vklab.gpu.device import open_device
from vklab.kernels.names import find
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.moe.formats import FORMATS
from vklab.moe.presets import preset
from vklab.workbench.edits import spec_for
from vklab.workbench.options import time_limit_s


def growing(point: Point) -> list[Point]:
    """First the widths grow at one token, then the batch."""
    spec, block = point.spec, max(64, *(FORMATS[name].block for name in point.spec.formats))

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
    spec = replace(spec_for(own, preset(arguments.preset or "granite-1b")), **given(arguments, SHAPE))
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
    with Bench(device, method_for(device.capabilities, "once")) as bench:
        for point in growing(replace(goal, policy=replace(policy, variant=plan.down.variant))):
            print(f"{point.spec.d_model:>6} × {point.spec.d_ff:<6} batch {point.tokens:<7}", end="", flush=True)
            (result,) = bench.measure([point])
            if result.row["status"] != "ok" or not result.report:
                print(
                    "FAULT\n" if result.faulty else "cannot run:",
                    result.row["reason"],
                    sep="\n" if result.faulty else " ",
                )
                return 1
            print(f"right; {result.report.times}")
    print(f"No fault. Validation: {'no messages' if device.validate else 'off'}.")
    return 0
