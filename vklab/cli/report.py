"""`vklab report`: all that we would ask about a device, in one file that is also a file of results."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from vklab.cli.options import add_command
from vklab.cli.outputs import add_output, keep_earlier
from vklab.errors import DeviceError, Unsupported
from vklab.files import replace_file
from vklab.gpu.device import open_device

_TIME_LIMIT_S = 1800  # for each command
_GRACE_S = 5  # for a command to end its own children


def add_parser(subparsers: Any) -> None:
    description = (
        "Runs doctor, check, profile and a short bench beside ggml, and writes their output as plain text. "
        "Nothing is sent anywhere. The exit code is 1 if any of them failed."
    )
    parser = add_command(subparsers, "report", run, "write a report on this device, to send or to chart", description)
    add_output(parser, "file", nargs="?", default="vklab-report.txt", help="(default: vklab-report.txt)")


def _commands(device: str | None) -> list[list[str]]:
    """The bench comes last. Its model and clock are those of the H100's recording."""
    try:
        on_cpu = open_device(device).capabilities.on_cpu
    except (Unsupported, DeviceError):  # the doctor tells why
        return [["doctor"]]
    chosen = ["--device", device] if device else []
    batches = ["1", "8"] if on_cpu else ["1", "8", "32", "128", "512"]
    cases = [*chosen, "--preset", "granite-3b", "--tokens", *batches]
    rivals = ["--engine", "vklab", "ggml", "--clock", "wall"]
    return [["doctor"], ["check", *chosen], ["profile", *cases], ["bench", *cases, *rivals]]


def _run(words: list[str]) -> tuple[bytes, str]:
    """Its output and its fault. It has a process of its own, since a crash is what a report must be able to tell."""
    command = [sys.executable, "-u", "-X", "utf8", "-m", "vklab", *words]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            status = process.wait(_TIME_LIMIT_S)
            fault = f"It ended with status {status}." if status else ""
        except subprocess.TimeoutExpired:
            fault = f"It was stopped after {_TIME_LIMIT_S} s."
        finally:
            _stop(process)
        output.seek(0)
        return output.read(), fault


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask it to end, and kill it if it hangs. Nothing happens to a process that has ended."""
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
    finally:
        process.kill()


def run(arguments: argparse.Namespace) -> int:
    commands = _commands(arguments.device)
    keep_earlier(arguments.file)
    text = ""
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.csv")
        for words in commands:
            heading = f"$ vklab {shlex.join(words)}"
            print(heading, flush=True)
            output, fault = _run([*words, "--output", str(results)] if words[0] == "bench" else words)
            text += f"{heading}\n{output.decode(errors='replace').rstrip()}\n{fault}\n\n"
            rows = results.read_text(encoding="utf-8") if results.exists() else ""
            replace_file(arguments.file, text + rows)  # after each command, in case the next takes the machine down
            if fault:
                print(fault)
                has_failed = True
    print(f"Written to {arguments.file}. Read it before you send it: it names folders of this machine.")
    return 1 if has_failed else 0
