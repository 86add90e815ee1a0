"""The options that several commands share."""

import argparse
import re
from pathlib import Path
from typing import Any

from vklab.cli.outputs import add_chart, add_output, keep_earlier, path, save_chart  # noqa: F401
from vklab.kernels.variant import BaseVariant
from vklab.workbench.options import add_shader_options, shader_from

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
SHAPE = ("weights", "experts", "top_k", "d_model", "d_ff")
GGML = 'ggml or a folder with a build of it, then any of ",backend=cuda", ",shaders=CHECKOUT" and ",VARIABLE=VALUE"'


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
    parser.add_argument("--shader", metavar="FILE", type=path, help="your own; it runs in a child process")
    add_shader_options(parser)


def own_shader(arguments: argparse.Namespace) -> BaseVariant | None:
    """The user's file as a variant or a router."""
    if bool(arguments.shader) != bool(arguments.start or arguments.grid):
        raise ValueError("--shader and --from go together, as in: --shader mine.comp --from naive; or give --grid")
    if not arguments.shader:
        return None
    return shader_from(arguments, re.sub(r"[^\w.+-]", "_", arguments.shader.name)[-60:], arguments.shader)


def add_llama_bench(parser: Any) -> None:
    parser.add_argument("--llama-bench", metavar="OPTIONS", help='its own options, as in --llama-bench="-fa 1 -p 2048"')


def check_chart(arguments: argparse.Namespace) -> Path | None:
    return arguments.chart
