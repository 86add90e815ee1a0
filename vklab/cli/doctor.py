"""`vklab doctor`: what this machine has and lacks, or at what size a kernel breaks."""

import argparse
from dataclasses import replace
from typing import Any

from vklab.bench.installation import obstacles, tools
from vklab.bench.points import Method, Point
from vklab.bench.workbench.sandbox import Sandbox
from vklab.cli.options import SHAPE, add_command, add_own_shader, add_shape, given, own_shader, time_limit_s
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import GIB, Capabilities
from vklab.gpu.device import open_device
from vklab.kernels.plan import Policy
from vklab.kernels.tuned import tuned_plan
from vklab.moe.formats import FORMATS
from vklab.moe.presets import preset

_TRIAGE = ("variant", "preset", "tokens", *SHAPE, "subgroup_size", "shader", "start", "time_limit", "device")


def add_parser(subparsers: Any) -> None:
    description = "Reports tools, devices and the variants that each can run. The exit code is 1 if nothing can."
    summary = "report devices, tools and variants, or find where a kernel breaks"
    parser = add_command(subparsers, "doctor", run, summary, description)
    triage = parser.add_argument_group(
        "triage",
        "With any option, a layer grows step by step to the given size, in a child process and under the validation "
        "layer. The first fault ends it with a report, and the exit code 1.",
    )
    triage.add_argument("--variant", metavar="NAME", help="a variant or a router (default: the plan's)")
    triage.add_argument("--preset", metavar="NAME", help="(default: granite-1b)")
    triage.add_argument("--tokens", metavar="N", type=int, help="(default: 1)")
    add_shape(triage)
    triage.add_argument("--subgroup-size", metavar="N", type=int)
    add_own_shader(triage)


def _line(label: str, text: str) -> None:
    print(f"  {label:<20} {text}", flush=True)


def _describe(limits: Capabilities) -> None:
    sizes = ", ".join(map(str, limits.native_subgroup_sizes))
    _line("driver", limits.driver)
    _line("subgroup size", f"{limits.subgroup_size} (native: {sizes})")
    _line("f16 matrices", ", ".join("×".join(map(str, shape)) for shape in limits.matrix_shapes) or "none")
    _line("workgroup", f"{limits.max_invocations} invocations, {limits.shared_bytes >> 10} KiB of shared memory")
    _line("memory", f"{limits.memory_bytes / GIB:.1f} GiB, {limits.max_allocation_bytes / GIB:.1f} in one buffer")


def _report_device(index: int) -> bool:
    """Whether anything can run on it."""
    adapter = adapters()[index]
    try:
        device = open_device(index)
    except (Unsupported, DeviceError) as error:
        print(f"\nDevice {index}: {adapter.capabilities.label}")
        _line("cannot be used", adapter.obstacle or str(error))
        return False
    print(f"\nDevice {index}{' (the default)' * _is_default(index)}: {device.capabilities.label}")
    _describe(device.capabilities)
    found = obstacles(device.capabilities)
    _line("can run", ", ".join(name for name, reason in found.items() if not reason) or "nothing")
    for reason in dict.fromkeys(filter(None, found.values())):
        names = [name for name in found if found[name] == reason]
        _line(
            f"not {names[0]}" if len(names) == 1 else "cannot run", f"{', '.join(names)}: " * (len(names) > 1) + reason
        )
    return not all(found.values())


def _is_default(index: int) -> bool:
    try:
        return open_device() is open_device(index)
    except (Unsupported, DeviceError):
        return False


def report_installation() -> int:
    print("Tools")
    found = tools()
    for tool in found:
        _line(tool.name, tool.detail if tool.found else f"{'MISSING' if tool.needed else 'absent'}. {tool.detail}")
    try:
        usable = [index for index in range(len(adapters())) if _report_device(index)]
    except (Unsupported, DeviceError) as error:
        print(f"\nDevices\n  MISSING. {error}")
        usable = []
    ready = usable and all(tool.found for tool in found if tool.needed)
    print("\nvklab can run. `vklab check` tests its kernels." if ready else "\nvklab cannot run: see above.")
    return int(not ready)


def growing(point: Point) -> list[Point]:
    """First the widths grow at one token, then the batch."""
    spec, block = point.spec, max(64, *(FORMATS[name].block for name in point.spec.formats))

    def narrowed(width: int, shift: int) -> int:
        return min(width, max(block, (width >> shift) // block * block)) if shift else width

    widths = dict.fromkeys((narrowed(spec.d_model, shift), narrowed(spec.d_ff, shift)) for shift in range(4, -1, -1))
    steps = [replace(point, spec=replace(spec, d_model=d_model, d_ff=d_ff), tokens=1) for d_model, d_ff in widths]
    batches = dict.fromkeys(min(4**power, point.tokens) for power in range(1, point.tokens.bit_length() + 1))
    return steps + [replace(point, tokens=tokens) for tokens in batches if tokens > 1]


def triage(arguments: argparse.Namespace) -> int:
    spec = preset(arguments.preset or "granite-1b", **given(arguments, SHAPE))
    policy = Policy(subgroup_size=arguments.subgroup_size).naming(arguments.variant)
    if own := own_shader(arguments):
        policy = policy.naming(own)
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


def run(arguments: argparse.Namespace) -> int:
    return triage(arguments) if given(arguments, _TRIAGE) else report_installation()
