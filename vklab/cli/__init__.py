"""The `vklab` command. Each module listed here adds its own subcommands."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from vklab.cli import bench, check, compare, doctor, estimate, profile, record, report, serve, tune, wrap
from vklab.cli.options import INTERRUPTED
from vklab.cli.outputs import check_outputs
from vklab.errors import DeviceError, Unsupported

_MODULES = (serve, bench, tune, profile, compare, wrap, estimate, record, check, doctor, report)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vklab", description="A lab for Mixture-of-Experts kernels on Vulkan.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _MODULES:
        module.add_parser(subparsers)
    return parser


def _exit_on_signal(number: int, _frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # the status that a shell gives a process which this signal has killed


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Let SIGTERM and a hang-up unwind the stack, so that child processes end and temporary files are removed.

    A signal that is ignored, as under nohup, stays ignored.
    """
    ending = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP
    handled = [each for each in ending if signal.getsignal(each) == signal.SIG_DFL]
    for each in handled:
        signal.signal(each, _exit_on_signal)
    try:
        yield
    finally:
        for each in handled:
            signal.signal(each, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives files and pipes a code page that lacks → and −
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    parsed = make_parser().parse_args(arguments)
    try:
        with _cleaning_up_on_signals():
            check_outputs(parsed)
            return parsed.run(parsed)
    except (ValueError, TypeError, OSError, Unsupported, DeviceError) as error:
        print(f"vklab: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
