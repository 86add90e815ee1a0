"""`vklab check`: the hard inputs, as a grid of passes and failures."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
from tqdm import tqdm

from vklab.cli.options import GGML, MANY, add_command, add_own_shader, given, own_shader
from vklab.gpu.adapters import adapters, has_validation_layer
from vklab.gpu.device import Device, open_device
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.names import ROUTERS, VARIANTS, find
from vklab.kernels.variant import BaseVariant
from vklab.llamacpp.engine import Ggml, find_ggml
from vklab.workbench.battery import CaseResult
from vklab.workbench.battery.in_engine import run_in_engine
from vklab.workbench.battery.trial import SMALL
from vklab.workbench.check import run_battery

_MARKS = {"pass": "pass", "fail": "FAIL", "unavailable": "-"}


def add_parser(subparsers: Any) -> None:
    description = (
        "Prints a grid of cases and variants, with the reasons below it. The exit code is 1 if a case failed, "
        "or if nothing could be run of a variant that was asked for."
    )
    parser = add_command(subparsers, "check", run, "run inputs that have broken MoE kernels elsewhere", description)
    parser.add_argument("--variant", metavar="NAME", help="variants or routers (default: all)", **MANY)
    parser.add_argument("--subgroup-size", metavar="N", type=int, help="(default: the device's own)")
    parser.add_argument("--weights", metavar="FORMAT", help="(default: q8_0; with --grid, f32)")
    parser.add_argument("--engine", help=f"in place of our kernels: {GGML}", **MANY)
    add_own_shader(parser)


def run(arguments: argparse.Namespace) -> int:
    asked = [find("--variant", name) for name in dict.fromkeys(arguments.variant or [])]
    own = own_shader(arguments)
    if own:
        asked.append(own)
    builds = [find_ggml(each) for each in arguments.engine or []]
    if builds and (asked or arguments.subgroup_size):
        raise ValueError("ggml chooses its own kernels: --engine takes no variant, shader or subgroup size")
    adapters()  # a missing driver is the first thing to tell
    device = open_device(arguments.device, validate=has_validation_layer())
    results = _check_ggml(builds, device, arguments) if builds else _check_ours(asked, device, arguments)
    table = pd.DataFrame(result.columns() for result in tqdm(results, unit=" cases", leave=False, disable=None))
    print(_format_grid(table))

    has_failure = (table["status"] == "fail").any()
    passed = set(table["variant"][table["status"] == "pass"])
    all_asked_ran = all(variant.name in passed for variant in asked)
    return 0 if passed and all_asked_ran and not has_failure else 1


def _check_ours(asked: list[BaseVariant], device: Device, arguments: argparse.Namespace) -> Iterator[CaseResult]:
    lanes = choose_lanes(device.capabilities, arguments.subgroup_size)
    print(f"{device.capabilities.label}; subgroup {lanes.size}, {lanes.mode}; {_validation(device)}\n", flush=True)
    variants = asked or [*ROUTERS.values(), *VARIANTS.values()]
    return run_battery(device, variants, arguments.subgroup_size, arguments.weights)


def _check_ggml(builds: list[Ggml], device: Device, arguments: argparse.Namespace) -> Iterator[CaseResult]:
    if any(build.backend == "vulkan" for build in builds):
        print(f"{device.capabilities.label}; {_validation(device)}\n", flush=True)
    for build in builds:
        if build.variables():
            print(f"{build.label} runs with {' '.join(build.variables())}")
    spec = replace(SMALL, **given(arguments, ("weights",)))
    return (result for build in builds for result in run_in_engine(build, device, spec))


def _validation(device: Device) -> str:
    return "validation on" if device.validate else "validation OFF, as the layer is not installed"


def _format_grid(table: pd.DataFrame) -> str:
    """A grid for each op, the reasons, and the totals."""
    parts = [_marks(str(op), rows) for op, rows in table.groupby("op", sort=False)]
    reasons = _reasons(table)
    if reasons:
        parts.append("\n".join(reasons))
    counts = table["status"].value_counts()
    parts.append(", ".join(f"{counts.get(status, 0)} {status}" for status in _MARKS))
    return "\n\n".join(parts)


def _marks(op: str, rows: pd.DataFrame) -> str:
    marks = rows.assign(mark=rows["status"].map(_MARKS)).pivot(index="case", columns="variant", values="mark")
    in_order_of_running = marks.loc[rows["case"].unique(), rows["variant"].unique()]
    return in_order_of_running.fillna("").rename_axis(index=None, columns=op).to_string()


def _reasons(table: pd.DataFrame) -> list[str]:
    """One line for the cases that a variant did not pass for the same reason."""
    cases_of = table["variant"].value_counts()
    not_passed = table[table["status"] != "pass"]
    lines = []
    for (variant, status, reason), rows in not_passed.groupby(["variant", "status", "reason"], sort=False):
        cases = "every case" if len(rows) == cases_of[str(variant)] else "; ".join(rows["case"])
        lines.append(f"{_MARKS[str(status)]} {variant} ({cases}): {reason}")
    return lines
