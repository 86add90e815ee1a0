"""The `vklab` command. Each module listed here adds its own subcommands."""

import argparse
import io
import sys
from collections.abc import Sequence

from vklab.cli import bench, check, compare, doctor, estimate, profile, record, report, serve, tune
from vklab.errors import DeviceError, Unsupported

_MODULES = (serve, bench, tune, profile, compare, estimate, record, check, doctor, report)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vklab", description="A lab for Mixture-of-Experts kernels on Vulkan.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _MODULES:
        module.add_parser(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives files and pipes a code page that lacks → and −
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    parsed = make_parser().parse_args(arguments)
    try:
        return parsed.run(parsed)
    except (ValueError, TypeError, OSError, Unsupported, DeviceError) as error:
        print(f"vklab: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
