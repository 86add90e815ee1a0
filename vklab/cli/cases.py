"""The options that choose models and batches for `vklab bench` and `vklab tune`."""

import argparse

from vklab.bench.sizes import default_cases
from vklab.cli.options import MANY, add_own_shader, add_shape
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.variant import BaseVariant
from vklab.moe.presets import PRESETS, preset
from vklab.moe.spec import MoESpec
from vklab.workbench.edits import spec_for


def add_cases(parser: argparse.ArgumentParser) -> None:
    names = f"NAME or NAME:FORMAT, of: {', '.join(PRESETS)} (default: to suit the device)"
    parser.add_argument("--preset", "--presets", metavar="NAME", help=names, **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    add_shape(parser, **MANY)
    add_own_shader(parser)


def cases(
    arguments: argparse.Namespace, own: BaseVariant | None, capabilities: Capabilities
) -> tuple[list[MoESpec], list[int]]:
    usual, tokens = default_cases(capabilities, "bench")
    named = [name.partition(":") for name in arguments.preset or []]
    specs = [preset(name, weights=format) if colon else spec_for(own, preset(name)) for name, colon, format in named]
    return specs or [spec_for(own, spec) for spec in usual], arguments.tokens or tokens
