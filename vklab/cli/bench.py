"""`vklab bench` and `vklab tune`: sweeps and the tuner, from a terminal."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.bench import run_groups
from vklab.bench.limits import device_limits
from vklab.bench.points import ENGINES, OPS, Point
from vklab.bench.results_file import save_results
from vklab.bench.sweeps import collect, expand, open_bench
from vklab.bench.tuning import tune
from vklab.bench.workbench.sources import spec_for
from vklab.cli.options import MANY, SHAPE, add_command, add_own_shader, add_shape, given, own_shader
from vklab.files import check_writable
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import open_device
from vklab.kernels.drafts import original_of
from vklab.kernels.tuned import tuning_path
from vklab.kernels.variants import ROUTERS
from vklab.moe.presets import PRESETS, preset
from vklab.moe.routing import PATTERNS
from vklab.moe.spec import MoESpec

_AXES = (*SHAPE, "routing", "op", "engine", "variant", "router", "subgroup_size")
_FIGURES = {
    "time_us": "{:,.1f}",
    "spread": "{:.1%}",
    "tokens_per_s": "{:,.0f}",
    "gb_per_s": "{:,.1f}",
    "tflop_per_s": "{:.3g}",
    "over_floor": "{:.2f}",
    "error": "{:.1e}",
}


def _add_cases(parser: argparse.ArgumentParser) -> None:
    names = f"NAME or NAME:FORMAT, of: {', '.join(PRESETS)} (default: to suit the device)"
    parser.add_argument("--preset", "--presets", metavar="NAME", help=names, **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    add_shape(parser, **MANY)
    add_own_shader(parser)


def add_parser(subparsers: Any) -> None:
    description = (
        "Measures every combination of the options. The exit code is 1 if a point was wrong or failed, "
        "or if none could run."
    )
    parser = add_command(subparsers, "bench", run_bench, "check and time MoE layers", description)
    _add_cases(parser)
    parser.add_argument("--engine", choices=ENGINES, help="several are timed in turns, by the wall clock", **MANY)
    parser.add_argument("--routing", choices=PATTERNS, **MANY)
    parser.add_argument("--op", choices=OPS, **MANY)
    parser.add_argument("--variant", metavar="NAME", help="of mul_mat_id (default: the plan's)", **MANY)
    parser.add_argument("--router", metavar="NAME", help="fused or chain", **MANY)
    parser.add_argument("--subgroup-size", metavar="N", type=int, **MANY)
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold")
    parser.add_argument("--clock", choices=("device", "wall"))
    parser.add_argument("--validate", action="store_true", help="run under the validation layer")
    parser.add_argument("--output", metavar="FILE", type=Path, help="save all columns as a file of results")

    description = "The same command again goes on from where the search stood."
    parser = add_command(
        subparsers, "tune", run_tune, "search for faster tiles on this device, and store them", description
    )
    _add_cases(parser)
    parser.add_argument("--budget", metavar="SECONDS", type=float, default=60, help="in all (default: 60)")
    parser.add_argument("--variant", metavar="NAME", help="search this one alone")


def _cases(
    arguments: argparse.Namespace, own: str | None, capabilities: Capabilities
) -> tuple[list[MoESpec], list[int]]:
    specs, tokens = [preset("granite-3b")], [1, 4, 8, 32, 128, 512, 4096][: 7 if capabilities.kind == "discrete" else 6]
    if capabilities.kind == "cpu":
        specs, tokens = [replace(specs[0], d_model=384, d_ff=128, name="granite-3b, quarter width")], tokens[:5]
    if arguments.preset:
        named = [name.partition(":") for name in arguments.preset]
        specs = [preset(name, weights=format) if colon else preset(name) for name, colon, format in named]
    return [spec_for(own, spec) for spec in specs], arguments.tokens or tokens


def _formatted(values: pd.Series, form: str) -> list[str]:
    return ["" if pd.isna(value) else form.format(value) for value in values]


def format_results(table: pd.DataFrame, asked: Collection[str]) -> str:
    """The figures, and the settings that were `asked` for. Reasons follow below."""
    table = table.assign(subgroup=(table["subgroup_size"].astype("string") + " " + table["subgroup_mode"]).fillna(""))
    ours = table[table["engine"] == "vklab"]
    varied = [name for name in (*SHAPE[1:], "routing", "op", "router") if name in asked]
    varied += ["subgroup"] * bool(ours["subgroup"].ne("").any())
    shown = table[["model", "weights", "tokens", "engine", "variant", *varied, "status"]].copy()
    shown["variant"] = shown["variant"].where(table["engine"] == "vklab", "")
    for name, form in _FIGURES.items():
        shown[name] = _formatted(table[name], form)
    if table["engine"].eq("ggml").any() and len(ours):
        point = ["model", *SHAPE, "tokens", "routing", "op"]
        peer_us = table["time_us"].where(table["engine"] == "ggml").groupby([table[n] for n in point]).transform("min")
        shown["vs_ggml"] = _formatted(peer_us / table["time_us"], "{:.2f}×")
    faults = table[table["status"] != "ok"]
    reasons = dict.fromkeys(f"{row.engine} {row.status}: {row.reason}" for row in faults.itertuples())
    return "\n".join([shown.to_string(index=False), *reasons])


def run_bench(arguments: argparse.Namespace) -> int:
    if arguments.output:
        check_writable(arguments.output)
    device = open_device(arguments.device, validate=arguments.validate)
    axes, own = given(arguments, _AXES), own_shader(arguments)
    specs, tokens = _cases(arguments, own, device.capabilities)
    if own:  # beside its original, unless other rivals are named
        axis = "router" if own in ROUTERS else "variant"
        axes[axis] = [*axes.get(axis, [original_of(own)]), own]
    groups = [group for spec in specs for group in expand(spec, {"tokens": tokens, **axes})]
    engines = {entry.engine for group in groups for entry in group if isinstance(entry, Point)}
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)
    with open_bench(device, engines, arguments.cache, arguments.clock) as bench:
        table = collect(run_groups(bench, groups), total := sum(map(len, groups)))
    if table.empty:
        return 130
    if arguments.output:
        save_results(table, arguments.output)
    print(format_results(table, axes))
    right = table[table["status"] == "ok"]
    for method in right["method"].unique():
        print(f"Timed: {method}.")
    if right["floor_us"].notna().any():
        limits = device_limits(device)
        rates = f"{limits.gb_per_s:,.1f} GB/s, {limits.tflop_per_s:.3g} TFLOP/s"
        print(f"The floor: {rates}, {limits.dispatch_us:.2f} µs a dispatch.")
    nothing = right.empty or (own and own not in {*right["variant"], *right["router"]})
    return 130 if len(table) < total else int(nothing or table["status"].isin(["wrong", "failed"]).any())


def run_tune(arguments: argparse.Namespace) -> int:
    device = open_device(arguments.device)
    changes, own = given(arguments, SHAPE), own_shader(arguments)
    specs, tokens = _cases(arguments, own, device.capabilities)
    if own and (arguments.variant or own in ROUTERS):
        raise ValueError("--shader must stand in for a variant, and takes the place of --variant")
    if several := [name for name, values in changes.items() if len(values) > 1]:
        raise ValueError(f"--{several[0].replace('_', '-')} takes one value when tuning")
    specs = [replace(spec, **{name: values[0] for name, values in changes.items()}) for spec in specs]
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)
    found = True
    for spec in specs:
        table = tune(
            spec, tokens, budget_s=arguments.budget / len(specs), variant=own or arguments.variant, device=device
        )
        if table.attrs["interrupted"]:
            return 130
        best = table[table["status"] == "ok"].groupby("tokens").head(3).drop(columns=["status", "reason", "device"])
        print(f"\n{spec.name} {spec.weights}: {len(table)} trials, of which the best")
        print(best.dropna(axis="columns", how="all").to_string(index=False, float_format="{:,.1f}".format))
        for row in table[table["status"] != "ok"].itertuples():
            print(f"Not ranked: {row.variant} ({row.gate_up}; {row.down}) is {row.status}: {row.reason}")
        found &= bool(table["winner"].any())
    if found:
        print(f"\nStored in {tuning_path(device.capabilities)}")
    return int(not found)
