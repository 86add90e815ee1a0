"""`vklab doctor` with options: at what size a kernel breaks."""

import argparse
from dataclasses import replace

from vklab.bench.points import Method, Point
from vklab.bench.workbench.sandbox import Sandbox
from vklab.bench.workbench.sources import spec_for
from vklab.cli.options import SHAPE, given, own_shader, time_limit_s
from vklab.gpu.device import open_device
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variants import op_of
from vklab.moe.formats import FORMATS
from vklab.moe.presets import preset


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
    own = own_shader(arguments)
    if own and arguments.variant and op_of(own) == op_of(arguments.variant):
        raise ValueError("--shader takes the place of --variant")
    spec = replace(spec_for(own, preset(arguments.preset or "granite-1b")), **given(arguments, SHAPE))
    policy = Policy(subgroup_size=arguments.subgroup_size).naming(arguments.variant)
    policy = policy.naming(own) if own else policy
    goal = Point(spec, policy=policy, **given(arguments, ("tokens",)))
    device, limit_s = open_device(arguments.device), time_limit_s(arguments)
    plan = tuned_plan(spec, goal.tokens, device.capabilities, policy)  # the small steps run the same variant
    once = Method(cache="warm", clock="wall", layers=1, samples=1, warm_up_s=0, stages=False, floor=False)
    print(f"{device.capabilities.label}; subgroup {plan.lanes.size}, {plan.lanes.mode}")
    print(f"{plan.variant} and {plan.router} on {spec.experts} experts, top {spec.top_k}, {spec.weights}")
    with Sandbox(device, limit_s) as sandbox:
        for point in growing(replace(goal, policy=replace(policy, variant=plan.variant))):
            print(f"{point.spec.d_model:>6} × {point.spec.d_ff:<6} batch {point.tokens:<7}", end="", flush=True)
            report = sandbox.measure([point], once)
            if report.fault or (row := report.value[0].row)["status"] != "ok":
                print(f"FAULT\n\n{report}" if report.fault else f"cannot run: {row['reason']}")
                return 1
            print(f"right; {report.times}")
    print(f"No fault. Validation: {report.details()['validation']}.")
    return 0
