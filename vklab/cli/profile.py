"""`vklab profile`: a row for each dispatch."""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.bench.profile import profile
from vklab.bench.targets import TARGETS, recorded_capabilities
from vklab.cli.cases import add_cases, add_work, axes_of, cases
from vklab.cli.options import add_command, own_shader
from vklab.cli.outputs import add_chart, add_output, path, save_chart, save_text
from vklab.gpu.device import open_device
from vklab.ui import timeline

_SHOWN = "stage pipeline grid workgroup subgroup_size barrier start_us time_us registers spills shared_bytes"
_SHOWN += " occupancy instructions"


def add_parser(subparsers: Any) -> None:
    description = "Checks one layer, then prints each dispatch with its time on the GPU. The default is one token."
    parser = add_command(subparsers, "profile", run, "show each dispatch of vklab or ggml", description)
    add_cases(parser)
    add_work(parser, with_rivals=True)
    add_output(parser, "--perfetto", help="write a trace for ui.perfetto.dev")
    parser.add_argument("--code", metavar="FOLDER", type=path, help="write SPIR-V and machine code into a new folder")
    parser.add_argument("--target", choices=TARGETS, help="only compile, for this card, which you need not have")
    add_chart(parser)


def _write_code(table: pd.DataFrame, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, row in enumerate(table.to_dict("records")):
        name = re.sub(r"\W+", "_", f"{number:02} {row['engine']} {row['pipeline']}")
        (folder / f"{name}.spv").write_bytes(row["spirv"])
        if row["machine_code"]:
            (folder / f"{name}.txt").write_text(row["machine_code"], encoding="utf-8")
    print(
        f"SPIR-V is in {folder}"
        + (", with machine code." if table["machine_code"].any() else ". This driver shows no machine code.")
    )


def run(arguments: argparse.Namespace) -> int:
    own, folder = own_shader(arguments), arguments.code
    if folder and (not folder.absolute().parent.is_dir() or (folder.exists() and any(folder.iterdir()))):
        raise ValueError(f"--code needs an empty folder, or a new one in a folder that exists, not {folder}")
    if target := arguments.target:
        if arguments.perfetto or arguments.chart:
            raise ValueError("--perfetto and --chart draw times, and with --target nothing is run")
        device, capabilities = arguments.device, recorded_capabilities()[target]
        print(f"{capabilities.name}: compiled, not run", flush=True)
    else:
        capabilities = (device := open_device(arguments.device)).capabilities
        print(f"{capabilities.label}; {capabilities.driver}", flush=True)
    specs, _ = cases(arguments, own, capabilities)
    settings = {"cache": arguments.cache, "device": device, "target": target, **axes_of(arguments, own)}
    tables = []
    for spec in specs:
        tables.append(table := profile(spec, arguments.tokens or 1, **settings))
        for label, rows in table.groupby("label", sort=False):
            first = rows.iloc[0]
            print(f"\n{label}: {first['model']} {first['weights']}, batch {first['tokens']}, {first['variant']}")
            total = "compiled, not run" if target else f"{rows['time_us'].sum():,.1f} µs"
            print(*filter(None, [first["build"], f"{len(rows)} dispatches, {total}"]), sep="\n")
            shown = rows[_SHOWN.split()].dropna(axis="columns", how="all").astype(object).fillna("")
            lines = shown.to_string(float_format="{:,.1f}".format).splitlines()
            print(
                *(
                    f"{line}  {end}".rstrip()
                    for line, end in zip(lines, ["constants", *rows["constants"]], strict=True)
                ),
                sep="\n",
            )
        if len(specs) > 1:
            table["label"] = table["model"] + " " + table["weights"] + ": " + table["label"]
    table = pd.concat(tables, ignore_index=True)
    if arguments.perfetto:
        save_text(timeline.perfetto(table), arguments.perfetto)
    if folder:
        _write_code(table, folder)
    if arguments.chart:
        save_chart(timeline.chart(table), arguments.chart)
    return 0
