"""`vklab doctor`: what this machine has and lacks."""

import argparse
from typing import Any

from vklab.cli.options import GGML, SHAPE, add_command, add_own_shader, add_shape, given
from vklab.cli.triage import run_triage
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import GIB, Capabilities
from vklab.gpu.device import open_device
from vklab.workbench.installation import obstacles, tools

# Any of these options turns the report into a triage.
_WHAT_RUNS = ("engine", "variant", "subgroup_size", "shader", "start", "grid", "tunable")
_TRIAGE = (*_WHAT_RUNS, "preset", "tokens", *SHAPE, "time_limit", "device")


def add_parser(subparsers: Any) -> None:
    description = "Reports tools, devices and the variants that each can run. The exit code is 2 if vklab cannot run."
    summary = "report devices, tools and variants, or find where a kernel breaks"
    parser = add_command(subparsers, "doctor", run, summary, description)
    triage = parser.add_argument_group(
        "triage",
        "With any option, a layer grows step by step to the given size, in a child process and under the validation "
        "layer. The first fault ends it with a report, and the exit code 1.",
    )
    triage.add_argument("--engine", help=f"in place of our kernels: {GGML}")
    triage.add_argument("--variant", metavar="NAME", help="a variant or a router (default: the plan's)")
    triage.add_argument("--preset", metavar="NAME", help="(default: granite-1b)")
    triage.add_argument("--tokens", metavar="N", type=int, help="(default: 1)")
    add_shape(triage)
    triage.add_argument("--subgroup-size", metavar="N", type=int)
    add_own_shader(triage)


def run(arguments: argparse.Namespace) -> int:
    return run_triage(arguments) if given(arguments, _TRIAGE) else report_installation()


def report_installation() -> int:
    has_tools = _report_tools()
    try:
        usable = [_report_device(index) for index in range(len(adapters()))]
    except (Unsupported, DeviceError) as error:
        print(f"\nDevices\n  MISSING. {error}")
        usable = []
    if has_tools and any(usable):
        print("\nvklab can run. `vklab check` tests its kernels.")
        return 0
    print("\nvklab cannot run: see above.")
    return 2


def _line(label: str, text: str) -> None:
    print(f"  {label:<20} {text}", flush=True)


def _report_tools() -> bool:
    """Returns whether all that are needed are there."""
    print("Tools")
    found = tools()
    for tool in found:
        if tool.found:
            _line(tool.name, tool.detail)
        elif tool.needed:
            _line(tool.name, f"MISSING. {tool.detail}")
        else:
            _line(tool.name, f"absent. {tool.detail}")
    return all(tool.found for tool in found if tool.needed)


def _report_device(index: int) -> bool:
    """Returns whether anything can run on it."""
    adapter = adapters()[index]
    try:
        device = open_device(index)
    except (Unsupported, DeviceError) as error:
        print(f"\nDevice {index}: {adapter.capabilities.label}")
        _line("cannot be used", adapter.obstacle or str(error))
        return False
    remark = " (the default)" if _is_default(index) else ""
    print(f"\nDevice {index}{remark}: {device.capabilities.label}")
    _report_limits(device.capabilities)
    return _report_variants(device.capabilities)


def _is_default(index: int) -> bool:
    try:
        return open_device() is open_device(index)
    except (Unsupported, DeviceError):
        return False


def _report_limits(limits: Capabilities) -> None:
    sizes = ", ".join(map(str, limits.native_subgroup_sizes))
    shapes = ", ".join(f"{m}×{n}×{k}" for m, n, k in limits.matrix_shapes)
    _line("driver", limits.driver)
    _line("subgroup size", f"{limits.subgroup_size} (native: {sizes})")
    _line("f16 matrices", shapes or "none")
    _line("workgroup", f"{limits.max_invocations} invocations, {limits.shared_bytes // 1024} KiB of shared memory")
    _line("memory", f"{limits.memory_bytes / GIB:.1f} GiB, {limits.max_allocation_bytes / GIB:.1f} in one buffer")
    _line("timestamps", f"{limits.timestamp_ns:g} ns a tick" if limits.timestamp_ns else "none: the host's clock times")


def _report_variants(limits: Capabilities) -> bool:
    """Returns whether any can run. Those that cannot are listed by their reasons."""
    names_by_obstacle: dict[str, list[str]] = {}
    for name, obstacle in obstacles(limits).items():
        names_by_obstacle.setdefault(obstacle, []).append(name)
    runnable = names_by_obstacle.pop("", [])
    _line("can run", ", ".join(runnable) or "nothing")
    for obstacle, names in names_by_obstacle.items():
        if len(names) == 1:
            _line(f"not {names[0]}", obstacle)
        else:
            _line("cannot run", f"{', '.join(names)}: {obstacle}")
    return bool(runnable)
