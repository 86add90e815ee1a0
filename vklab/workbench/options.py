"""The options with which the command line and the `%%shader` cell describe a user's shader."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from vklab.arguments import check_float
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.kernels.resident import LAYOUTS
from vklab.kernels.standalone import Variant
from vklab.kernels.variant import TIME_LIMIT_S, BaseVariant
from vklab.moe.accuracy import TOLERANCES
from vklab.workbench.edits import edited_variant

_GRID_EXAMPLE = '"rows / 64, tokens * top_k"'
_GRID_FUNCTIONS = {"min": min, "max": max, "ceil": math.ceil}


def add_shader_options(parser: Any) -> None:
    parser.add_argument("--from", dest="start", metavar="VARIANT[:FILE]", help="the file of ours that it replaces")
    parser.add_argument(
        "--grid",
        metavar="X[,Y[,Z]]",
        help=f"or, from scratch: its workgroup counts, which are rounded up, such as {_GRID_EXAMPLE}",
    )
    parser.add_argument(
        "--tunable",
        metavar="NAME=A[,B…]",
        type=_tunable,
        action="append",
        help="values for a specialization constant, the default first; may be repeated",
    )
    parser.add_argument("--layout", choices=LAYOUTS, help="with --grid: what Weights holds (default: gguf)")
    parser.add_argument("--operands", choices=TOLERANCES, help="with --grid: what it multiplies (default: f32)")
    parser.add_argument(
        "--time-limit",
        metavar="SECONDS",
        type=float,
        help=f"for each phase in the child process (default: {TIME_LIMIT_S:g})",
    )


def shader_from(options: argparse.Namespace, name: str, glsl: FilePath, only_format: str | None = None) -> BaseVariant:
    """The variant or router that these options make of the GLSL. One from scratch refuses all but `only_format`."""
    if bool(options.start) == bool(options.grid):
        raise ValueError(f"give either --from, such as --from naive, or --grid, such as --grid {_GRID_EXAMPLE}")
    for_grid = {option: getattr(options, option) for option in ("layout", "operands") if getattr(options, option)}
    if options.grid:
        tunables = dict(options.tunable or [])
        grid = _grid(options.grid, only_format)
        return Variant(name, glsl, grid, tunables, time_limit_s=time_limit_s(options), **for_grid)
    if for_grid:
        raise ValueError(f"--{next(iter(for_grid))} goes with --grid; with --from, the original decides")
    return edited_variant(name, options.start, glsl, time_limit_s(options))


def time_limit_s(options: argparse.Namespace) -> float:
    if options.time_limit is None:
        return TIME_LIMIT_S
    return check_float("--time-limit", options.time_limit, above=0)


def _tunable(text: str) -> tuple[str, list[float]]:
    name, _, values = text.partition("=")
    try:
        return name.strip(), [float(value) if "." in value else int(value) for value in values.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a name and numbers, as in WORKGROUP=64,128, not {text!r}") from None


def _grid(formula: str, only_format: str | None) -> Callable[[Any], list[int]]:
    """A `Variant`'s grid function. The formula is the user's own Python, as a lambda would be."""

    def grid(shape: Any) -> list[int]:
        try:
            counts = eval(formula.strip(), {"__builtins__": _GRID_FUNCTIONS}, vars(shape))
            if not isinstance(counts, tuple):
                counts = (counts,)
            rounded = [math.ceil(count) for count in counts]
        except Exception as error:
            raise ValueError(f"--grid {formula!r}: {error}. It may use {', '.join(vars(shape))}") from None
        if only_format and shape.format != only_format:
            raise Unsupported(f"it reads {only_format} blocks, and these weights are {shape.format}")
        return rounded

    return grid
