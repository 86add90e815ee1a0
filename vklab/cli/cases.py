"""The options that choose models, batches and kernels, which several commands share."""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.bench.point import OPS, differs, modified
from vklab.bench.sizes import default_cases
from vklab.cli.options import GGML, MANY, SHAPE, add_own_shader, add_shape, given
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.variant import BaseVariant
from vklab.models import find_spec
from vklab.moe.presets import PRESETS
from vklab.moe.routing import PATTERNS
from vklab.moe.spec import MoESpec
from vklab.workbench.edits import spec_for


def add_cases(parser: argparse.ArgumentParser) -> None:
    names = f"NAME or NAME:FORMAT. NAME is a config.json, a GGUF file, a hub id, or one of: {', '.join(PRESETS)}"
    names += " (default: to suit the device)"
    parser.add_argument("--preset", metavar="NAME", help=names, **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    add_shape(parser, **MANY)
    add_own_shader(parser)


def add_work(parser: argparse.ArgumentParser, with_rivals: bool) -> None:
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
        axis = "router" if own.op == "topk_moe" else "variant"
        axes[axis] = [*axes.get(axis, [own.original or "plain"]), own]
    return axes | ({"tunables": dict(arguments.tunable)} if arguments.tunable else {})


def model_of(arguments: argparse.Namespace) -> MoESpec | str:
    """A whole model: the spec for a stand-in, or else a file."""
    name, colon, format = arguments.model.partition(":")
    changes = ({"weights": format} if colon else {}) | given(arguments, SHAPE)
    if name not in PRESETS:
        if given(arguments, SHAPE):
            raise ValueError("a GGUF file has its own shape and formats; those options are for a preset")
        return arguments.model
    values = {field: np.ravel(value).tolist() for field, value in changes.items()}
    if several := [field for field in values if len(values[field]) > 1]:
        raise ValueError(f"--{several[0].replace('_', '-')} takes one value for a whole model")
    return changed(PRESETS[name], {field: value for field, (value,) in values.items()})


def changed(model: MoESpec, changes: dict[str, Any]) -> MoESpec:
    """The model with these fields, and a name that says so if they make it another model."""
    spec = replace(model, **changes)
    return replace(spec, name=modified(model.name)) if differs(spec, model) else spec


def cases(
    arguments: argparse.Namespace, own: BaseVariant | None, capabilities: Capabilities
) -> tuple[list[MoESpec], list[int]]:
    usual, tokens = default_cases(capabilities, "bench")
    if given(arguments, SHAPE[1:]):  # a shape of the user's own is no model that they have named
        usual = [replace(spec, name=MoESpec.name) for spec in usual]
    named = [(name, find_spec(name)) for name in arguments.preset or []]
    specs = [spec if name.endswith(f":{spec.weights}") else spec_for(own, spec) for name, spec in named]
    return specs or [spec_for(own, spec) for spec in usual], arguments.tokens or tokens
