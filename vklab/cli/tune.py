"""`vklab tune`: the tuner, from a terminal."""

import argparse
from typing import Any

import pandas as pd

from vklab.bench.ops import OPS
from vklab.bench.tune import tune
from vklab.cli.options import INTERRUPTED, add_cases, add_command, cases, one_shape, own_shader, reshaped
from vklab.errors import Unsupported
from vklab.gpu.device import open_device
from vklab.kernels.tuning_file import tuning_path
from vklab.results.row import FAULTY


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
    own = own_shader(arguments)
    if own and (arguments.variant or not OPS[own.op].multiplies):
        raise ValueError("--shader must stand in for a variant, and takes the place of --variant")
    if arguments.tunable and not arguments.grid:
        raise ValueError("--tunable goes with --grid; the tuner tries all values of vklab's own tunables")
    models, tokens = cases(arguments, own, device.capabilities)
    specs = [reshaped(model, one_shape(arguments, "when tuning")) for model in models]
    variant: Any = own or arguments.variant
    budget_s = arguments.budget / len(specs)
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)

    searches = []
    for spec in specs:
        try:
            trials = tune(spec, tokens, budget_s=budget_s, variant=variant, quick=arguments.quick, device=device)
        except Unsupported as error:
            print(f"\n{spec.name} {spec.weights} cannot run: {error}")
            continue
        if trials.attrs["interrupted"]:
            return INTERRUPTED
        print(f"\n{spec.name} {spec.weights}: {len(trials)} trials, of which the best")
        _print_trials(trials)
        searches.append(trials)
    if not any(trials["winner"].any() for trials in searches):
        return 1
    print(f"\nStored in {tuning_path(device.capabilities)}")
    return 1 if any(trials["status"].isin(FAULTY).any() for trials in searches) else 0


def _print_trials(trials: pd.DataFrame) -> None:
    """The three best at each batch, and every trial that is not ranked."""
    is_ranked = trials["status"] == "ok"
    best = trials[is_ranked].groupby("tokens").head(3)
    shown = best.drop(columns=["status", "reason", "device"]).dropna(axis="columns", how="all")
    print(shown.to_string(index=False, float_format="{:,.1f}".format))
    for reason in best["reason"].unique():
        if reason:
            print(f"A row that is not the winner: {reason}.")
    for row in trials[~is_ranked].itertuples():
        print(f"Not ranked: {row.variant} ({row.gate_up}; {row.down}) is {row.status}: {row.reason}")
