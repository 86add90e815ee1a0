"""The options that several commands share."""

import argparse
import re
from pathlib import Path
from typing import Any

from vklab.arguments import check_float
from vklab.bench.workbench.sources import add_shader
from vklab.kernels.drafts import TIME_LIMIT_S

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
SHAPE = ("weights", "experts", "top_k", "d_model", "d_ff")


def add_command(subparsers: Any, name: str, run: Any, summary: str, description: str) -> argparse.ArgumentParser:
    """A command that works on a device."""
    parser = subparsers.add_parser(name, help=summary, description=description)
    parser.add_argument("--device", help="an index, or part of a name")
    parser.set_defaults(run=run)
    return parser


def add_shape(parser: Any, **options: Any) -> None:
    parser.add_argument("--weights", metavar="FORMAT", help="in place of the preset's", **options)
    for name in SHAPE[1:]:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="N", type=int, help="likewise", **options)


def given(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def add_own_shader(parser: Any) -> None:
    parser.add_argument("--shader", metavar="FILE", type=Path, help="your own; it runs in a child process")
    parser.add_argument("--from", dest="start", metavar="VARIANT[:FILE]", help="what that shader stands in for")
    limit = f"for each phase in the child process (default: {TIME_LIMIT_S:g})"
    parser.add_argument("--time-limit", metavar="SECONDS", type=float, help=limit)


def time_limit_s(arguments: argparse.Namespace) -> float:
    return TIME_LIMIT_S if arguments.time_limit is None else check_float("--time-limit", arguments.time_limit, above=0)


def own_shader(arguments: argparse.Namespace) -> str | None:
    """Make the user's file a variant or a router, and return its name."""
    if bool(arguments.shader) != bool(arguments.start):
        raise ValueError("--shader and --from go together, as in: --shader mine.comp --from naive")
    if not arguments.shader:
        return None
    name = re.sub(r"[^\w.+-]", "_", arguments.shader.name)[-60:]
    add_shader(name, arguments.start, arguments.shader, time_limit_s=time_limit_s(arguments))
    return name
