"""`vklab check`: the hard inputs, as a grid of passes and failures."""

import argparse
from dataclasses import replace
from typing import Any

import pandas as pd
from tqdm import tqdm

from vklab.cli.options import GGML, MANY, add_command, add_own_shader, given, own_shader
from vklab.gpu.adapters import adapters, has_validation_layer
from vklab.gpu.device import open_device
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.names import ROUTERS, VARIANTS, find
from vklab.llamacpp.engine import find_ggml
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


def format_grid(table: pd.DataFrame) -> str:
    parts = []
    for op, rows in table.groupby("op", sort=False):
        marks = rows.assign(status=rows["status"].map(_MARKS)).pivot(index="case", columns="variant", values="status")
        marks = marks.loc[rows["case"].unique(), rows["variant"].unique()].fillna("")
        parts.append(marks.rename_axis(index=None, columns=str(op)).to_string())
    reasons = []
    for (variant, status, reason), rows in table.groupby(["variant", "status", "reason"], sort=False):
        cases = "every case" if len(rows) == (table["variant"] == variant).sum() else "; ".join(rows["case"])
        if status != "pass":
            reasons.append(f"{_MARKS[str(status)]} {variant} ({cases}): {reason}")
    counts = table["status"].value_counts()
    total = ", ".join(f"{counts.get(status, 0)} {status}" for status in _MARKS)
    return "\n\n".join(filter(None, [*parts, "\n".join(reasons), total]))


def run(arguments: argparse.Namespace) -> int:
    asked = [find("--variant", name) for name in dict.fromkeys(arguments.variant or [])]
    asked += filter(None, [own_shader(arguments)])
    engines = [find_ggml(each) for each in arguments.engine or []]
    if engines and (asked or arguments.subgroup_size):
        raise ValueError("ggml chooses its own kernels: --engine takes no variant, shader or subgroup size")
    adapters()  # a missing driver is the first thing to tell
    device = open_device(arguments.device, validate=has_validation_layer())
    lanes = choose_lanes(device.capabilities, arguments.subgroup_size)
    validation = "on" if device.validate else "OFF, as the layer is not installed"
    subgroup = f"; subgroup {lanes.size}, {lanes.mode}" * (not engines)
    if not engines or any(engine.backend == "vulkan" for engine in engines):
        print(f"{device.capabilities.label}{subgroup}; validation {validation}\n", flush=True)
    rows = run_battery(
        device, asked or [*ROUTERS.values(), *VARIANTS.values()], arguments.subgroup_size, arguments.weights
    )
    if engines:
        for engine in (each for each in engines if each.variables()):
            print(f"{engine.label} runs with {' '.join(engine.variables())}")
        spec = replace(SMALL, **given(arguments, ("weights",)))
        rows = (row for engine in engines for row in run_in_engine(engine, device, spec))
    table = pd.DataFrame(each.columns() for each in tqdm(rows, unit=" cases", leave=False, disable=None))
    print(format_grid(table))
    passed = set(table["variant"][table["status"] == "pass"])
    return int((table["status"] == "fail").any() or not passed or not passed >= {each.name for each in asked})
