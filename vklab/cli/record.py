"""`vklab record`: run the lessons' experiments, and keep their tables."""

import argparse
import time
import traceback
from typing import Any

from vklab.arguments import check_choice
from vklab.cli.options import add_command, keep_earlier, path
from vklab.files import check_writable
from vklab.gpu.device import open_device
from vklab.paths import DATA, short_name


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


def _record_playground(arguments: argparse.Namespace) -> int:
    from vklab.ui.playground import recording

    if arguments.names or arguments.list:
        raise ValueError("--playground goes without NAME and --list")
    device = open_device(arguments.device)
    arguments.output.mkdir(parents=True, exist_ok=True)
    keep_earlier(file := check_writable(arguments.output / f"{short_name(device.name)}{recording.SUFFIX}"))
    counts = recording.record(device, file, recording.GRID, recording.KERNELS)
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())} → {file}")
    return int("wrong" in counts or "failed" in counts)


def run(arguments: argparse.Namespace) -> int:
    if arguments.playground:
        return _record_playground(arguments)
    from vklab.ui.lessons.experiments import experiments, recording_path, run_experiment, save_recording  # loads altair

    known = experiments()
    for name in arguments.names:
        check_choice("NAME", name, known)
    chosen = {name: known[name] for name in arguments.names or known}
    if arguments.list:
        for name, function in chosen.items():
            print(f"{name:<24}{(function.__doc__ or '').partition(chr(10))[0]}")
        return 0
    device, folder = open_device(arguments.device), arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: check_writable(recording_path(function, device.name, folder)) for name, function in chosen.items()}
    print(device.capabilities.label, flush=True)
    failed = False
    for name, function in chosen.items():
        start = time.perf_counter()
        try:
            table = run_experiment(function, device)
            keep_earlier(paths[name])
            save_recording(table, paths[name])
        except Exception as error:  # the other experiments are still worth having
            traceback.print_exc()
            outcome, failed = f"FAILED: {error}", True
        else:
            counts = table["status"].value_counts().to_dict() if "status" in table else {"rows": len(table)}
            outcome = f"{', '.join(f'{count} {status}' for status, count in counts.items())} → {paths[name]}"
            failed |= "wrong" in counts or "failed" in counts
        print(f"{name:<24}{time.perf_counter() - start:6.1f} s  {outcome}", flush=True)
    return int(failed)
