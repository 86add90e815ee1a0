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

_TRIAGE = (
    "engine",
    "variant",
    "preset",
    "tokens",
    *SHAPE,
    "subgroup_size",
    "shader",
    "start",
    "grid",
    "tunable",
    "time_limit",
    "device",
)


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


def _line(label: str, text: str) -> None:
    print(f"  {label:<20} {text}", flush=True)


def _describe(limits: Capabilities) -> None:
    sizes = ", ".join(map(str, limits.native_subgroup_sizes))
    _line("driver", limits.driver)
    _line("subgroup size", f"{limits.subgroup_size} (native: {sizes})")
    _line("f16 matrices", ", ".join("×".join(map(str, shape)) for shape in limits.matrix_shapes) or "none")
    _line("workgroup", f"{limits.max_invocations} invocations, {limits.shared_bytes >> 10} KiB of shared memory")
    _line("memory", f"{limits.memory_bytes / GIB:.1f} GiB, {limits.max_allocation_bytes / GIB:.1f} in one buffer")
    _line("timestamps", f"{limits.timestamp_ns:g} ns a tick" if limits.timestamp_ns else "none: the host's clock times")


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
    return 0 if ready else 2


def run(arguments: argparse.Namespace) -> int:
    return run_triage(arguments) if given(arguments, _TRIAGE) else report_installation()
