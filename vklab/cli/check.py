"""`vklab check`: the hard inputs, as a grid of passes and failures."""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from vklab.arguments import check_choice
from vklab.bench.battery import run_battery
from vklab.bench.workbench.sources import add_shader
from vklab.gpu.adapters import adapters, has_validation_layer
from vklab.gpu.device import open_device
from vklab.kernels.drafts import TIME_LIMIT_S
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.variants import ROUTERS, VARIANTS

_MARKS = {"pass": "pass", "fail": "FAIL", "unavailable": "-"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="run inputs that have broken MoE kernels elsewhere",
        description="Prints a grid of cases and variants, with the reasons below it. The exit code is 1 if a case "
        "failed, or if nothing could be run of a variant that was asked for.",
    )
    parser.add_argument(
        "--variant", "--variants", metavar="NAME", nargs="+", action="extend", help="variants or routers (default: all)"
    )
    parser.add_argument("--shader", metavar="FILE", type=Path, help="your own; it runs in a child process")
    parser.add_argument("--from", dest="start", metavar="VARIANT[:FILE]", help="what that shader stands in for")
    limit = f"for each of its phases (default: {TIME_LIMIT_S:g})"
    parser.add_argument("--time-limit", metavar="SECONDS", type=float, default=TIME_LIMIT_S, help=limit)
    parser.add_argument("--subgroup-size", metavar="N", type=int, help="(default: the device's own)")
    parser.add_argument("--device", help="an index, or part of a name")
    parser.set_defaults(run=run)


def format_grid(table: pd.DataFrame) -> str:
    parts = []
    for op, rows in table.groupby("op", sort=False):
        marks = rows.assign(status=rows["status"].map(_MARKS)).pivot(index="case", columns="variant", values="status")
        marks = marks.loc[rows["case"].unique(), rows["variant"].unique()]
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
    names = list(dict.fromkeys(arguments.variant or []))
    for name in names:
        check_choice("--variant", name, [*ROUTERS, *VARIANTS])
    if bool(arguments.shader) != bool(arguments.start):
        raise ValueError("--shader and --from go together, as in: --shader mine.comp --from naive")
    if arguments.shader:
        names.append(re.sub(r"[^\w.+-]", "_", arguments.shader.name)[-60:])
        add_shader(names[-1], arguments.start, arguments.shader, time_limit_s=arguments.time_limit)
    adapters()  # a missing driver is the first thing to tell
    device = open_device(arguments.device, validate=has_validation_layer())
    lanes = choose_lanes(device.capabilities, arguments.subgroup_size)
    validation = "on" if device.validate else "OFF, as the layer is not installed"
    print(f"{device.capabilities.label}; subgroup {lanes.size}, {lanes.mode}; validation {validation}\n", flush=True)
    rows = run_battery(device, names, arguments.subgroup_size)
    table = pd.DataFrame(tqdm(rows, unit=" cases", leave=False, disable=None))
    print(format_grid(table))
    passed = set(table["variant"][table["status"] == "pass"])
    return int((table["status"] == "fail").any() or not passed or not passed >= set(names))
