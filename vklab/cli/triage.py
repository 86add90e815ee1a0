"""`vklab doctor` with options: at what size a kernel breaks."""

import argparse
from dataclasses import replace

from vklab.bench.measure import Bench
from vklab.bench.own_engine import OwnEngine
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.cli.options import SHAPE, given, own_shader
from vklab.errors import Unsupported
from vklab.gpu.adapters import adapters, has_validation_layer
from vklab.gpu.device import Device, open_device
from vklab.kernels.names import find
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import BaseVariant
from vklab.llamacpp.engine import find_ggml
from vklab.models import find_spec
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec
from vklab.workbench.edits import spec_for
from vklab.workbench.options import time_limit_s

_WIDTH_DIVISORS = (16, 8, 4, 2)
_BATCH_GROWTH = 4


def run_triage(arguments: argparse.Namespace) -> int:
    own = own_shader(arguments)
    asked = find("--variant", arguments.variant)
    if own and asked and own.op == asked.op:
        raise ValueError("--shader takes the place of --variant")
    spec = spec_for(own, find_spec(arguments.preset or "granite-1b"))
    spec = replace(spec, **given(arguments, SHAPE))
    variants = [each for each in (asked, own) if each]
    if not arguments.engine:
        return _triage_ours(arguments, spec, variants)
    if variants or arguments.subgroup_size:
        raise ValueError("ggml chooses its own kernels: --engine takes no variant, shader or subgroup size")
    return _triage_ggml(arguments, spec)


def _triage_ours(arguments: argparse.Namespace, spec: MoESpec, variants: list[BaseVariant]) -> int:
    policy = Policy(subgroup_size=arguments.subgroup_size)
    for variant in variants:
        policy = policy.using(variant)
    if arguments.tunable:
        first_values = {name: values[0] for name, values in arguments.tunable}
        policy = replace(policy, tunables={"gate_up": first_values, "down": first_values})
    engine = OwnEngine(in_child=True, time_limit_s=time_limit_s(arguments))
    goal = Point(spec, engine=engine, policy=policy, **given(arguments, ("tokens",)))
    device = _open(arguments, validate=True)
    try:
        plan = tuned_plan(spec, goal.tokens, device, policy)
    except Unsupported as error:
        print(f"cannot run: {error}")
        return 1
    print(f"{device.capabilities.label}; subgroup {plan.lanes.size}, {plan.lanes.mode}")
    print(f"{plan.variant} and {plan.router} on {_describe(spec)}")
    same_variant = policy.using(plan.down.variant)  # for the small steps, whose own plans might choose another
    return _grow(replace(goal, policy=same_variant), device, skips_unsupported=False)


def _triage_ggml(arguments: argparse.Namespace, spec: MoESpec) -> int:
    ggml = find_ggml(arguments.engine)
    if arguments.time_limit is not None:
        ggml = replace(ggml, time_limit_s=time_limit_s(arguments))
    is_on_vulkan = ggml.backend == "vulkan"
    device = _open(arguments, validate=is_on_vulkan)
    if is_on_vulkan:
        print(device.capabilities.label)
    print(f"{ggml.label} on {_describe(spec)}", *ggml.variables(), sep="; ")
    goal = Point(spec, engine=ggml, **given(arguments, ("tokens",)))
    return _grow(goal, device, skips_unsupported=True)  # an edited shader of ggml's may run only at a later size


def _open(arguments: argparse.Namespace, validate: bool) -> Device:
    adapters()  # a missing driver is the first thing to tell
    return open_device(arguments.device, validate=validate and has_validation_layer())


def _describe(spec: MoESpec) -> str:
    return f"{spec.experts} experts, top {spec.top_k}, {spec.weights}"


def _grow(goal: Point, device: Device, skips_unsupported: bool) -> int:
    """Run each step on the way to `goal` once, up to the first fault. Returns the exit code."""
    points = growing(goal)
    with Bench(device, method_for(device.capabilities, "once")) as bench:
        for point in points:
            print(f"{point.spec.d_model:>6} × {point.spec.d_ff:<6} batch {point.tokens:<7}", end="", flush=True)
            (row,) = bench.measure([point])
            if row.is_ok:
                print(f"right; {row.phase_times or row.variant}")
                continue
            if row.is_faulty:
                print(f"FAULT\n\n{row.reason}")
                return 1
            print(f"cannot run: {row.reason}")
            if point is points[-1] or not skips_unsupported:
                return 1
    print(f"No fault. Validation: {'no messages' if device.validate else 'off'}.")
    return 0


def growing(goal: Point) -> list[Point]:
    """The steps to `goal`: first the widths grow at one token, then the batch."""
    spec = goal.spec
    block = max(64, *(GGML_FORMATS[name].block for name in spec.formats))

    def narrowed(width: int, divisor: int) -> int:
        whole_blocks = width // divisor // block * block
        return min(width, max(block, whole_blocks))

    widths = [(narrowed(spec.d_model, divisor), narrowed(spec.d_ff, divisor)) for divisor in _WIDTH_DIVISORS]
    widths.append((spec.d_model, spec.d_ff))
    specs = [replace(spec, d_model=d_model, d_ff=d_ff) for d_model, d_ff in dict.fromkeys(widths)]
    steps = [replace(goal, spec=each, tokens=1) for each in specs]
    tokens = 1
    while tokens < goal.tokens:
        tokens = min(_BATCH_GROWTH * tokens, goal.tokens)
        steps.append(replace(goal, tokens=tokens))
    return steps
