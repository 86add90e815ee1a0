"""The options that several commands share: the device, models, batches, kernels and the user's own shader."""

import argparse
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vklab.bench.ops import OPS
from vklab.bench.point import differs, modified
from vklab.bench.sizes import default_cases
from vklab.cli.outputs import path
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.variant import BaseVariant
from vklab.models import find_spec
from vklab.moe.presets import PRESETS
from vklab.moe.routing import PATTERNS
from vklab.moe.spec import MoESpec
from vklab.results.table import SHAPE_COLUMNS
from vklab.workbench.edits import spec_for
from vklab.workbench.options import add_shader_options, shader_from

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}  # several values, and the option may be repeated
SHAPE = ("weights", *SHAPE_COLUMNS)
GGML = 'ggml or a folder with a build, then any of ",backend=cuda", ",shaders=CHECKOUT", ",moe=vklab", ",NAME=VALUE"'
INTERRUPTED = 130  # the exit code after Ctrl-C
_LONGEST_SHADER_NAME = 60


def add_command(
    subparsers: Any, name: str, run: Callable[[argparse.Namespace], int], summary: str, description: str
) -> argparse.ArgumentParser:
    """A command that works on a device."""
    parser = subparsers.add_parser(name, help=summary, description=description)
    parser.add_argument("--device", help="an index, or part of a name")
    parser.set_defaults(run=run)
    return parser


def given(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of these options that the user gave."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# Models and batches


def add_shape(parser: Any, **options: Any) -> None:
    parser.add_argument("--weights", metavar="FORMAT", help="in place of the preset's", **options)
    for name in SHAPE_COLUMNS:
        parser.add_argument(_flag(name), metavar="N", type=int, help="likewise", **options)


def add_cases(parser: argparse.ArgumentParser) -> None:
    names = (
        f"NAME or NAME:FORMAT. NAME is a config.json, a GGUF file, a hub id, or one of: {', '.join(PRESETS)} "
        "(default: to suit the device)"
    )
    parser.add_argument("--preset", metavar="NAME", help=names, **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    add_shape(parser, **MANY)
    add_own_shader(parser)


def cases(
    arguments: argparse.Namespace, own: BaseVariant | None, capabilities: Capabilities
) -> tuple[list[MoESpec], list[int]]:
    """The models and the batches. The user's shader chooses a model's format, unless NAME:FORMAT does."""
    usual_specs, usual_tokens = default_cases(capabilities, "bench", changed=given(arguments, SHAPE_COLUMNS))
    tokens = arguments.tokens or usual_tokens
    if not arguments.preset:
        return [spec_for(own, spec) for spec in usual_specs], tokens
    specs = []
    for name in arguments.preset:
        spec = find_spec(name)
        specs.append(spec if name.endswith(f":{spec.weights}") else spec_for(own, spec))
    return specs, tokens


def one_shape(arguments: argparse.Namespace, purpose: str) -> dict[str, Any]:
    """The shape options, where each may have only one value. `purpose` ends the message that says so."""
    shape = {}
    for name, value in given(arguments, SHAPE).items():
        values = value if isinstance(value, list) else [value]
        if len(values) > 1:
            raise ValueError(f"{_flag(name)} takes one value {purpose}")
        shape[name] = values[0]
    return shape


def reshaped(model: MoESpec, shape: Mapping[str, Any]) -> MoESpec:
    """The model with these fields, and a name that says so if they make it another model."""
    spec = replace(model, **shape)
    return replace(spec, name=modified(model.name)) if differs(spec, model) else spec


def model_of(arguments: argparse.Namespace) -> MoESpec | str:
    """A whole model: the spec for a stand-in, or else a file."""
    name, colon, weights = arguments.model.partition(":")
    if name not in PRESETS:
        if given(arguments, SHAPE):
            raise ValueError("a GGUF file has its own shape and formats; those options are for a preset")
        return arguments.model
    shape = one_shape(arguments, "for a whole model")
    if colon:
        shape.setdefault("weights", weights)
    return reshaped(PRESETS[name], shape)


def add_llama_bench(parser: Any) -> None:
    parser.add_argument("--llama-bench", metavar="OPTIONS", help='its own options, as in --llama-bench="-fa 1 -p 2048"')


# The work, and the kernels that do it


def add_work(parser: argparse.ArgumentParser, with_rivals: bool) -> None:
    """`with_rivals` adds the options that choose engines and kernels."""
    parser.add_argument("--routing", choices=PATTERNS, **MANY)
    parser.add_argument("--op", choices=OPS, **MANY)
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold" if with_rivals else None)
    if with_rivals:
        parser.add_argument("--engine", help=f"vklab, torch, or {GGML}", **MANY)
        parser.add_argument("--variant", metavar="NAME", help="of mul_mat_id (default: the plan's)", **MANY)
        parser.add_argument("--router", metavar="NAME", help="of topk_moe (default: fused)", **MANY)
        parser.add_argument("--subgroup-size", metavar="N", type=int, **MANY)


def axes_of(arguments: argparse.Namespace, own: BaseVariant | None) -> dict[str, Any]:
    """For a sweep. The user's shader stands beside its original, unless other rivals are named."""
    axes = given(arguments, (*SHAPE, "routing", "op", "engine", "variant", "router", "subgroup_size"))
    if own:
        axis = OPS[own.op].kernel_column
        rivals = axes.get(axis, [own.original or "plain"])
        axes[axis] = [*rivals, own]
    if arguments.tunable:
        axes["tunables"] = dict(arguments.tunable)
    return axes


def add_own_shader(parser: Any) -> None:
    parser.add_argument("--shader", metavar="FILE", type=path, help="your own; it runs in a child process")
    add_shader_options(parser)


def own_shader(arguments: argparse.Namespace) -> BaseVariant | None:
    """The user's file as a variant or a router, named after the file."""
    if bool(arguments.shader) != bool(arguments.start or arguments.grid):
        raise ValueError("--shader and --from go together, as in: --shader mine.comp --from naive; or give --grid")
    if not arguments.shader:
        return None
    name = re.sub(r"[^\w.+-]", "_", arguments.shader.name)[-_LONGEST_SHADER_NAME:]
    return shader_from(arguments, name, arguments.shader)
