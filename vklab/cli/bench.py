"""`vklab bench`: a sweep, from a terminal."""

import argparse
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.grid import expand
from vklab.bench.journal import Journal
from vklab.bench.limits import device_limits
from vklab.bench.measure import run_groups
from vklab.bench.sweep import collect, engines_in, open_bench
from vklab.cli.cases import add_cases, add_work, axes_of, cases
from vklab.cli.options import SHAPE, add_command, own_shader
from vklab.cli.outputs import add_output, keep_earlier
from vklab.gpu.device import open_device

_FIGURES = {
    "time_us": "{:,.1f}",
    "spread": "{:.1%}",
    "tokens_per_s": "{:,.0f}",
    "gb_per_s": "{:,.1f}",
    "tflop_per_s": "{:.3g}",
    "over_floor": "{:.2f}",
    "error": "{:.1e}",
}


def add_parser(subparsers: Any) -> None:
    description = (
        "Measures every combination of the options. The exit code is 1 if a point was wrong or failed, "
        "or if none could run."
    )
    parser = add_command(subparsers, "bench", run, "check and time MoE layers", description)
    add_cases(parser)
    add_work(parser, with_rivals=True)
    parser.add_argument("--clock", choices=("device", "wall"), help="(default: wall with a peer, else device)")
    parser.add_argument("--validate", action="store_true", help="run under the validation layer")
    add_output(parser, "--output", help="save all columns; an earlier file is kept beside it")


def _formatted(values: pd.Series, form: str) -> list[str]:
    return ["" if pd.isna(value) else form.format(value) for value in values]


def format_results(table: pd.DataFrame, asked: Collection[str]) -> str:
    """The figures, and the settings that were `asked` for. Reasons follow below."""
    table = table.assign(subgroup=(table["subgroup_size"].astype("string") + " " + table["subgroup_mode"]).fillna(""))
    ours = table[table["engine"] == "vklab"]
    varied = [*SHAPE[1:]] if set(asked) & set(SHAPE[1:]) else []
    varied += [name for name in ("routing", "op", "router", "tunables") if name in asked]
    varied += ["subgroup"] * bool(ours["subgroup"].ne("").any())
    shown = table[["model", "weights", "tokens", "engine", "variant", *varied, "status"]].copy()
    shown["variant"] = shown["variant"].where(table["engine"] == "vklab", "")
    for name, form in _FIGURES.items():
        shown[name] = _formatted(table[name], form)
    builds = list(table.loc[table["build"] != "", "build"].unique())
    if len(builds) > table.loc[table["build"] != "", "engine"].nunique():
        shown["engine"] += [f" [{builds.index(build) + 1}]" if build else "" for build in table["build"]]
        builds = [f"[{number}] {build}" for number, build in enumerate(builds, 1)]
    if table["gpu_us"].notna().any():
        shown["gpu_us"] = _formatted(table["gpu_us"], "{:,.1f}")
    if table["engine"].eq("ggml").any() and len(ours):
        point = ["model", *SHAPE, "tokens", "routing", "op"]
        peer_us = table["time_us"].where(table["engine"] == "ggml").groupby([table[n] for n in point]).transform("min")
        shown["vs_ggml"] = _formatted(peer_us / table["time_us"], "{:.2f}×")
    faults = table[table["reason"] != ""]
    reasons = dict.fromkeys(f"{row.engine} {row.status}: {row.reason}" for row in faults.itertuples())
    return "\n".join([shown.to_string(index=False), *builds, *reasons])


class _Output:
    """Shows and saves each row as it comes. If saving fails, the run goes on, and ends with an error."""

    def __init__(self, file: Path | None, total: int) -> None:
        self._file, self._total, self.error = file, total, ""
        self._journal: Journal | None = None

    def follow(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for count, row in enumerate(rows, 1):
            what = " ".join(str(row[name]) for name in ("model", "weights", "engine", "variant") if row.get(name))
            outcome = f"{row['time_us']:,.1f} µs" if row["status"] == "ok" else row["status"]
            print(f"[{count}/{self._total}] {what}, batch {row['tokens']}: {outcome}", file=sys.stderr, flush=True)
            self._save(row)
            yield row

    def _save(self, row: dict[str, Any]) -> None:
        try:
            if self._file and not self.error:
                if not self._journal:
                    keep_earlier(self._file)
                    self._journal = Journal(self._file)
                self._journal.append(row)
        except OSError as error:
            self.error = f"vklab: not all rows were saved in {self._file}: {error}"


def run(arguments: argparse.Namespace) -> int:
    own = own_shader(arguments)
    axes = axes_of(arguments, own)
    device = open_device(arguments.device, validate=arguments.validate)
    specs, tokens = cases(arguments, own, device.capabilities)
    groups = [group for spec in specs for group in expand(spec, {"tokens": tokens, **axes})]
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)
    output = _Output(arguments.output, total := sum(map(len, groups)))
    with open_bench(device, engines_in(groups), arguments.cache, arguments.clock) as bench:
        table = collect(output.follow(run_groups(bench, groups)), total, progress=False)
    if table.empty:
        return 130
    print(format_results(table, axes))
    right = table[table["status"] == "ok"]
    for method in right["method"].unique():
        print(f"Timed: {method}.")
    if right["floor_us"].notna().any():
        limits = device_limits(device)
        rates = f"{limits.gb_per_s:,.1f} GB/s, {limits.tflop_per_s:.3g} TFLOP/s"
        print(f"The floor: {rates}, {limits.dispatch_us:.2f} µs a dispatch.")
    if output.error:
        print(output.error, file=sys.stderr)
    nothing = right.empty or (own and own.name not in {*right["variant"], *right["router"]})
    return (
        130
        if len(table) < total
        else int(nothing or bool(output.error) or table["status"].isin(["wrong", "failed"]).any())
    )
