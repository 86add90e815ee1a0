"""`vklab tune`: the tuner, from a terminal."""

import argparse
from typing import Any

from vklab.bench.tune import tune
from vklab.cli.cases import add_cases, cases, changed
from vklab.cli.options import SHAPE, add_command, given, own_shader
from vklab.errors import Unsupported
from vklab.gpu.device import open_device
from vklab.kernels.tuning_file import tuning_path


def add_parser(subparsers: Any) -> None:
    description = (
        "The same command again goes on from where the search stood. The exit code is 1 if a trial was wrong or "
        "failed, or if none could run."
    )
    parser = add_command(subparsers, "tune", run, "search for faster tiles on this device, and store them", description)
    add_cases(parser)
    parser.add_argument("--budget", metavar="SECONDS", type=float, default=60, help="in all (default: 60)")
    parser.add_argument("--variant", metavar="NAME", help="search this one alone")
    parser.add_argument("--quick", action="store_true", help="only check and time the contenders, with default tiles")


def run(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.device)
    changes, own = given(arguments, SHAPE), own_shader(arguments)
    specs, tokens = cases(arguments, own, device.capabilities)
    if own and (arguments.variant or own.op != "mul_mat_id"):
        raise ValueError("--shader must stand in for a variant, and takes the place of --variant")
    if arguments.tunable and not arguments.grid:
        raise ValueError("--tunable goes with --grid; the tuner tries all values of vklab's own tunables")
    if several := [name for name, values in changes.items() if len(values) > 1]:
        raise ValueError(f"--{several[0].replace('_', '-')} takes one value when tuning")
    specs = [changed(spec, {name: values[0] for name, values in changes.items()}) for spec in specs]
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)
    variant: Any = own or arguments.variant
    stored = faulty = False
    for spec in specs:
        try:
            budget_s = arguments.budget / len(specs)
            table = tune(spec, tokens, budget_s=budget_s, variant=variant, quick=arguments.quick, device=device)
        except Unsupported as error:
            print(f"\n{spec.name} {spec.weights} cannot run: {error}")
            continue
        if table.attrs["interrupted"]:
            return 130
        best = table[table["status"] == "ok"].groupby("tokens").head(3)
        shown = best.drop(columns=["status", "reason", "device"]).dropna(axis="columns", how="all")
        print(f"\n{spec.name} {spec.weights}: {len(table)} trials, of which the best")
        print(shown.to_string(index=False, float_format="{:,.1f}".format))
        for reason in filter(None, best["reason"].unique()):
            print(f"A row that is not the winner: {reason}.")
        for row in table[table["status"] != "ok"].itertuples():
            print(f"Not ranked: {row.variant} ({row.gate_up}; {row.down}) is {row.status}: {row.reason}")
        stored |= bool(table["winner"].any())
        faulty |= bool(table["status"].isin(["wrong", "failed"]).any())
    if stored:
        print(f"\nStored in {tuning_path(device.capabilities)}")
    return int(faulty or not stored)
