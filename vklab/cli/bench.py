"""`vklab bench`: a sweep, from a terminal."""

import argparse
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.grid import expand
from vklab.bench.limits import device_limits
from vklab.bench.sweep import collect, engines_in, open_bench
from vklab.cli.options import INTERRUPTED, SHAPE, add_cases, add_command, add_work, axes_of, cases, own_shader
from vklab.cli.outputs import add_output, keep_earlier
from vklab.gpu.device import Device, open_device
from vklab.results.journal import Journal
from vklab.results.row import FAULTY, Row
from vklab.results.table import SHAPE_COLUMNS

_FIGURES = {
    "time_us": "{:,.1f}",
    "spread": "{:.1%}",
    "tokens_per_s": "{:,.0f}",
    "gb_per_s": "{:,.1f}",
    "tflop_per_s": "{:.3g}",
    "over_floor": "{:.2f}",
    "error": "{:.1e}",
}
_BASELINE = "ggml"  # where this engine has run, each row also gets its speed-up over it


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


def run(arguments: argparse.Namespace) -> int:
    own = own_shader(arguments)
    axes = axes_of(arguments, own)
    device = open_device(arguments.device, validate=arguments.validate)
    specs, tokens = cases(arguments, own, device.capabilities)
    groups = [group for spec in specs for group in expand(spec, {"tokens": tokens, **axes})]
    total = sum(len(group) for group in groups)
    print(f"{device.capabilities.label}; {device.capabilities.driver}", flush=True)
    log = _RowLog(arguments.output, total)
    with open_bench(device, engines_in(groups), arguments.cache, arguments.clock) as bench:
        table = collect(log.follow(bench.run(groups)), total, progress=False)
    if table.empty:
        return INTERRUPTED

    right = table[table["status"] == "ok"]
    print(format_results(table, axes))
    _print_method(right, device)
    if log.error:
        print(log.error, file=sys.stderr)
    if len(table) < total:
        return INTERRUPTED
    has_run = not right.empty
    if own:
        has_run = own.name in {*right["variant"], *right["router"]}
    if log.error or not has_run or table["status"].isin(FAULTY).any():
        return 1
    return 0


class _RowLog:
    """Shows and saves each row as it comes. If saving fails, the run goes on, and `error` says why."""

    def __init__(self, file: Path | None, total: int) -> None:
        self.error = ""
        self._file = file
        self._total = total
        self._journal: Journal | None = None

    def follow(self, rows: Iterator[Row]) -> Iterator[Row]:
        for count, row in enumerate(rows, 1):
            what = " ".join(word for word in (row.model, row.weights, row.engine, row.variant) if word)
            outcome = f"{row.time_us:,.1f} µs" if row.is_ok else row.status
            print(f"[{count}/{self._total}] {what}, batch {row.tokens}: {outcome}", file=sys.stderr, flush=True)
            if self._file and not self.error:
                self._save(row, self._file)
            yield row

    def _save(self, row: Row, file: Path) -> None:
        try:
            if not self._journal:  # an earlier file stays in place until there is a row to save
                keep_earlier(file)
                self._journal = Journal(file)
            self._journal.append(row)
        except OSError as error:
            self.error = f"vklab: not all rows were saved in {file}: {error}"


def _print_method(right: pd.DataFrame, device: Device) -> None:
    for method in right["method"].unique():
        print(f"Timed: {method}.")
    if right["floor_us"].notna().any():
        limits = device_limits(device)
        rates = f"{limits.gb_per_s:,.1f} GB/s, {limits.tflop_per_s:.3g} TFLOP/s"
        print(f"The floor: {rates}, {limits.dispatch_us:.2f} µs a dispatch.")


def format_results(table: pd.DataFrame, asked: Collection[str]) -> str:
    """The figures, and the settings that were `asked` for. The builds and the reasons follow below."""
    is_own = table["engine"] == "vklab"
    engines, builds = _engines_and_builds(table)
    shown = table[["model", "weights", "tokens"]].assign(engine=engines, variant=table["variant"].where(is_own, ""))
    settings = list(SHAPE_COLUMNS) if any(name in asked for name in SHAPE_COLUMNS) else []
    settings += [name for name in ("routing", "op", "router", "tunables") if name in asked]
    shown[settings] = table[settings]
    subgroups = (table["subgroup_size"].astype("string") + " " + table["subgroup_mode"]).fillna("")
    if subgroups[is_own].ne("").any():
        shown["subgroup"] = subgroups
    shown["status"] = table["status"]
    for name, form in _FIGURES.items():
        shown[name] = _formatted(table[name], form)
    if table["gpu_us"].notna().any():
        shown["gpu_us"] = _formatted(table["gpu_us"], "{:,.1f}")
    if is_own.any() and table["engine"].eq(_BASELINE).any():
        shown[f"vs_{_BASELINE}"] = _formatted(_speed_ups(table), "{:.2f}×")
    remarked = table[table["reason"] != ""]
    reasons = dict.fromkeys(f"{row.engine} {row.status}: {row.reason}" for row in remarked.itertuples())
    return "\n".join([shown.to_string(index=False), *builds, *reasons])


def _formatted(values: pd.Series, form: str) -> list[str]:
    return ["" if pd.isna(value) else form.format(value) for value in values]


def _engines_and_builds(table: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Each row's engine, and a line for each build. If an engine has several builds, both carry the builds' numbers."""
    built = table[table["build"] != ""]
    builds = list(built["build"].unique())
    if len(builds) <= built["engine"].nunique():
        return list(table["engine"]), builds
    numbers = {build: f"[{number}]" for number, build in enumerate(builds, 1)}
    engines = [
        f"{engine} {numbers[build]}" if build else engine
        for engine, build in zip(table["engine"], table["build"], strict=True)
    ]
    return engines, [f"{numbers[build]} {build}" for build in builds]


def _speed_ups(table: pd.DataFrame) -> pd.Series:
    """Over the baseline's best time for the same work. A time below the floor takes no part."""
    is_trusted = [not Row.from_columns(row).is_below_floor for _, row in table.iterrows()]
    times_us = table["time_us"].where(pd.Series(is_trusted, table.index))
    same_work = [table[name] for name in ("model", *SHAPE, "tokens", "routing", "op")]
    baseline_us = times_us.where(table["engine"] == _BASELINE).groupby(same_work).transform("min")
    return baseline_us / times_us
