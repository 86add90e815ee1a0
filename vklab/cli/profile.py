"""`vklab profile`: a row for each dispatch."""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.profile import profile
from vklab.bench.targets import TARGETS, recorded_capabilities
from vklab.cli.options import add_cases, add_command, add_work, axes_of, cases, own_shader
from vklab.cli.outputs import add_chart, add_output, path, save_chart, save_text
from vklab.gpu.device import open_device
from vklab.results.row import FAULTY

_LAUNCH = ["stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier", "start_us", "time_us"]
_RESOURCES = ["registers", "spills", "shared_bytes", "occupancy", "instructions"]


def add_parser(subparsers: Any) -> None:
    description = (
        "Checks one layer, then prints each dispatch with its time on the GPU. The default is one token. "
        "A point that is wrong or failed is shown without times, and makes the exit code 1."
    )
    parser = add_command(subparsers, "profile", run, "show each dispatch of vklab or ggml", description)
    add_cases(parser)
    add_work(parser, with_rivals=True)
    add_output(parser, "--perfetto", help="write a trace for ui.perfetto.dev")
    parser.add_argument("--code", metavar="FOLDER", type=path, help="write SPIR-V and machine code into a new folder")
    parser.add_argument("--target", choices=TARGETS, help="only compile, for this card, which you need not have")
    add_chart(parser)


def run(arguments: argparse.Namespace) -> int:
    own = own_shader(arguments)
    _check_options(arguments)
    if arguments.target:
        capabilities = recorded_capabilities()[arguments.target]
        print(f"{capabilities.name}: compiled, not run", flush=True)
    else:
        capabilities = open_device(arguments.device).capabilities
        print(f"{capabilities.label}; {capabilities.driver}", flush=True)
    specs, _ = cases(arguments, own, capabilities)
    settings = {"cache": arguments.cache, "device": arguments.device, "target": arguments.target}
    tables = []
    for spec in specs:
        table = profile(spec, arguments.tokens or 1, **settings, **axes_of(arguments, own))
        for _, dispatches in table.groupby("label", sort=False):
            _print_point(dispatches, arguments.target)
        if len(specs) > 1:
            table["label"] = table["model"] + " " + table["weights"] + ": " + table["label"]
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    if arguments.code:
        _write_code(table, arguments.code)
    if arguments.perfetto or arguments.chart:
        _write_timelines(table, arguments.perfetto, arguments.chart)
    return 1 if table["status"].isin(FAULTY).any() else 0


def _check_options(arguments: argparse.Namespace) -> None:
    folder = arguments.code
    if folder:
        is_in_use = folder.exists() and any(folder.iterdir())
        if is_in_use or not folder.absolute().parent.is_dir():
            raise ValueError(f"--code needs an empty folder, or a new one in a folder that exists, not {folder}")
    if arguments.target and (arguments.perfetto or arguments.chart):
        raise ValueError("--perfetto and --chart draw times, and with --target nothing is run")


def _print_point(dispatches: pd.DataFrame, target: str | None) -> None:
    point = dispatches.iloc[0]
    print(f"\n{point['label']}: {point['model']} {point['weights']}, batch {point['tokens']}, {point['variant']}")
    if point["build"]:
        print(point["build"])
    if point["status"] in FAULTY:
        print(f"{point['status'].upper()}: {point['reason']}")
        total = "not timed"
    elif target:
        total = "compiled, not run"
    else:
        total = f"{dispatches['time_us'].sum():,.1f} µs"
    if point["reason"] and point["status"] not in FAULTY:
        print(f"Note: {point['reason']}")
    if not point["pipeline"]:  # it failed before any dispatch was seen
        return
    print(f"{len(dispatches)} dispatches, {total}")
    shown = dispatches[_LAUNCH + _RESOURCES].dropna(axis="columns", how="all").astype(object).fillna("")
    lines = shown.to_string(float_format="{:,.1f}".format).splitlines()
    for line, constants in zip(lines, ["constants", *dispatches["constants"]], strict=True):
        print(f"{line}  {constants}".rstrip())  # pandas would pad this long column on the left


def _write_code(table: pd.DataFrame, folder: Path) -> None:
    dispatches = table[table["pipeline"] != ""]
    folder.mkdir(exist_ok=True)
    for number, row in enumerate(dispatches.to_dict("records")):
        name = re.sub(r"\W+", "_", f"{number:02} {row['engine']} {row['pipeline']}")
        (folder / f"{name}.spv").write_bytes(row["spirv"])
        if row["machine_code"]:
            (folder / f"{name}.txt").write_text(row["machine_code"], encoding="utf-8")
    if dispatches["machine_code"].any():
        print(f"SPIR-V is in {folder}, with machine code.")
    else:
        print(f"SPIR-V is in {folder}. This driver shows no machine code.")


def _write_timelines(table: pd.DataFrame, trace_file: Path | None, chart_file: Path | None) -> None:
    from vklab.ui import timeline  # altair takes a second to load, which every command would have to wait

    if trace_file:
        save_text(timeline.perfetto(table), trace_file)
    if chart_file:
        save_chart(timeline.chart(table), chart_file)
