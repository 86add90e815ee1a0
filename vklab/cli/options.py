"""The options that several commands share."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from vklab.files import check_path, move_aside
from vklab.kernels.variant import BaseVariant
from vklab.workbench.options import add_shader_options, shader_from

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
SHAPE = ("weights", "experts", "top_k", "d_model", "d_ff")
GGML = 'ggml or a folder with a build of it, then any of ",backend=cuda", ",shaders=CHECKOUT" and ",VARIABLE=VALUE"'
_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def path(text: str) -> Path:
    """The type of every option that names a file or a folder."""
    return check_path("path", text)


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


def own_files(own: BaseVariant | None) -> list[str]:
    """The files that it was read from, which no output may replace."""
    source = getattr(own, "source", None) or (own and own.edit and own.edit.source)
    return list(dict(source.files)) if source else []


def add_llama_bench(parser: Any) -> None:
    parser.add_argument("--llama-bench", metavar="OPTIONS", help='its own options, as in --llama-bench="-fa 1 -p 2048"')


def add_chart(parser: Any) -> None:
    parser.add_argument("--chart", metavar="FILE", type=path, help=f"write a chart: {', '.join(_CHART_SUFFIXES)}")


def check_chart(arguments: argparse.Namespace) -> Path | None:
    if (chart := arguments.chart) and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise ValueError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}, not {chart.name!r}")
    return chart


def save_chart(chart: Any, file: Path) -> None:
    keep_earlier(file)
    chart.save(file, format=file.suffix.lower()[1:], ppi=144)


def keep_earlier(output: Path) -> None:
    if kept := move_aside(output):
        print(f"The earlier {output.name} is kept as {kept}", file=sys.stderr)
