"""`vklab record`: run the experiments that the lessons' notebooks define, and keep their tables."""

import argparse
import inspect
import json
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.arguments import check_choice
from vklab.cli.options import add_command
from vklab.cli.outputs import keep_earlier, path
from vklab.files import check_writable
from vklab.gpu.device import Device, open_device
from vklab.gpu.steps import noting_shader_files
from vklab.paths import DATA, NOTEBOOKS, short_name
from vklab.results.recordings import save_recording
from vklab.results.row import FAULTY

Experiment = Callable[[Device], pd.DataFrame]
_EXPERIMENT_MARK = "@lesson.experiment"


def add_parser(subparsers: Any) -> None:
    description = (
        "Writes DEVICE-NAME.csv for each experiment; the lessons show those named h100-NAME.csv. "
        "The exit code is 1 if an experiment failed, or has a row that is wrong or crashed."
    )
    parser = add_command(subparsers, "record", run, "record the lessons' experiments on this device", description)
    parser.add_argument("names", metavar="NAME", nargs="*", help="experiments (default: all)")
    parser.add_argument("--list", action="store_true", help="name the experiments, and run none")
    parser.add_argument("--playground", action="store_true", help="record the playground's grid instead")
    parser.add_argument("--output", metavar="DIR", type=path, default=DATA, help="default: the notebooks' data folder")


def definitions_in(notebook: Path) -> dict[str, Any]:
    """Run a notebook's first code cell and those that define an experiment, and return the names that they define.

    Those cells measure nothing. A notebook without experiments is not run at all.
    """
    stored = json.loads(notebook.read_bytes())["cells"]
    cells = ["".join(cell["source"]) for cell in stored if cell["cell_type"] == "code"]
    defining = [cell for cell in cells[1:] if _EXPERIMENT_MARK in cell.splitlines()]
    names: dict[str, Any] = {}
    if defining:
        if str(NOTEBOOKS) not in sys.path:  # as in Jupyter, the folder `lessons` beside the notebooks can be imported
            sys.path.insert(0, str(NOTEBOOKS))
        for cell in (cells[0], *defining):
            exec(compile(cell, f"<a cell of {notebook.name}>", "exec"), names)
    return names


def experiments() -> dict[str, Experiment]:
    """Those of all notebooks, by name."""
    found: dict[str, Experiment] = {}
    for notebook in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb")):
        lesson = definitions_in(notebook).get("lesson")
        if lesson:
            found |= {name: experiment.function for name, experiment in lesson.experiments.items()}
    return found


def run(arguments: argparse.Namespace) -> int:
    if arguments.playground:
        return _record_playground(arguments)
    known = experiments()
    for name in arguments.names:
        check_choice("NAME", name, known)
    names = list(dict.fromkeys(arguments.names or known))
    if arguments.list:
        for name in names:
            print(f"{name:<24}{inspect.getdoc(known[name]) or ''}")
        return 0

    device = open_device(arguments.device)
    arguments.output.mkdir(parents=True, exist_ok=True)
    files = {name: check_writable(arguments.output / f"{short_name(device.name)}-{name}.csv") for name in names}
    print(device.capabilities.label, flush=True)
    successes = [_record(name, known[name], device, files[name]) for name in names]
    return 0 if all(successes) else 1


def _record(name: str, measure: Experiment, device: Device, file: Path) -> bool:
    """Run one experiment, save its table and print a line about it. Returns whether all went well."""
    start = time.perf_counter()
    try:
        with noting_shader_files() as files_run:
            table = measure(device)
        keep_earlier(file)
        save_recording(table, device.capabilities.label, files_run, file)
    except Exception as error:  # the other experiments are still worth having
        traceback.print_exc()
        outcome = f"FAILED: {error}"
        succeeded = False
    else:
        counts = table["status"].value_counts().to_dict() if "status" in table else {"rows": len(table)}
        outcome = _summary(counts, file)
        succeeded = not _has_faults(counts)
    print(f"{name:<24}{time.perf_counter() - start:6.1f} s  {outcome}", flush=True)
    return succeeded


def _record_playground(arguments: argparse.Namespace) -> int:
    from vklab.ui.playground import recording  # slow to load, and the other commands do not need it

    if arguments.names or arguments.list:
        raise ValueError("--playground goes without NAME and --list")
    device = open_device(arguments.device)
    arguments.output.mkdir(parents=True, exist_ok=True)
    file = check_writable(arguments.output / f"{short_name(device.name)}{recording.SUFFIX}")
    keep_earlier(file)
    counts = recording.record(device, file, recording.GRID, recording.KERNELS)
    print(_summary(counts, file))
    return 1 if _has_faults(counts) else 0


def _summary(status_counts: Mapping[Any, int], file: Path) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    return f"{counts} → {file}"


def _has_faults(status_counts: Mapping[Any, int]) -> bool:
    return any(status in status_counts for status in FAULTY)
