"""`vklab report`: all that we would ask about a device, in one file that is also a file of results."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from vklab.cli.options import add_command, keep_earlier, path
from vklab.errors import DeviceError, Unsupported
from vklab.files import check_outputs, replace_file
from vklab.gpu.device import open_device

_TIME_LIMIT_S = 1800  # for each command


def add_parser(subparsers: Any) -> None:
    description = (
        "Runs doctor, check, profile and a short bench beside ggml, and writes their output as plain text. "
        "Nothing is sent anywhere. The exit code is 1 if any of them failed."
    )
    parser = add_command(subparsers, "report", run, "write a report on this device, to send or to chart", description)
    parser.add_argument("file", nargs="?", type=path, default="vklab-report.txt", help="(default: vklab-report.txt)")


def _commands(device: str | None, on_cpu: bool) -> list[list[str]]:
    """The bench comes last. Its model and clock are those of the H100's recording."""
    chosen = ["--device", device] if device else []
    cases = [*chosen, "--preset", "granite-3b", "--tokens", *("1 8" if on_cpu else "1 8 32 128 512").split()]
    rivals = ["--engine", "vklab", "ggml", "--clock", "wall"]
    return [["doctor"], ["check", *chosen], ["profile", *cases], ["bench", *cases, *rivals]]


def _run(words: list[str]) -> tuple[bytes, str]:
    """Its output and its fault. It has a process of its own, since a crash is what a report must be able to tell."""
    with tempfile.TemporaryFile() as output:
        try:
            command = [sys.executable, "-u", "-X", "utf8", "-m", "vklab", *words]
            status = subprocess.run(command, stdout=output, stderr=output, timeout=_TIME_LIMIT_S).returncode
            fault = f"It ended with status {status}." if status else ""
        except subprocess.TimeoutExpired:
            fault = f"It was stopped after {_TIME_LIMIT_S} s."
        output.seek(0)
        return output.read(), fault


def run(arguments: argparse.Namespace) -> int:
    check_outputs([file := arguments.file], [])
    try:
        commands = _commands(arguments.device, open_device(arguments.device).capabilities.on_cpu)
    except (Unsupported, DeviceError):  # the doctor tells why
        commands = [["doctor"]]
    keep_earlier(file)
    text, faults = "", 0
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.csv")
        for words in commands:
            print(heading := f"$ vklab {shlex.join(words)}", flush=True)
            output, fault = _run([*words, *["--output", str(results)] * (words[0] == "bench")])
            text += f"{heading}\n{output.decode(errors='replace').rstrip()}\n{fault}\n\n"
            replace_file(file, text + (results.read_text(encoding="utf-8") if results.exists() else ""))
            if fault:
                print(fault)
                faults += 1
    print(f"Written to {file}. Read it before you send it: it names folders of this machine.")
    return int(faults > 0)
