"""`vklab wrap`: a program of llama.cpp, with vklab's kernels in place of its MoE blocks."""

import argparse
import os
import shutil
import signal
from pathlib import Path
from typing import Any, NoReturn

from vklab.cli.options import add_own_shader, own_shader
from vklab.gpu.device import open_device
from vklab.kernels.plan import Policy
from vklab.llamacpp.wrap.launch import check_user_shaders, wrapped_environment
from vklab.moe.spec import MoESpec
from vklab.paths import find_program
from vklab.workbench.edits import spec_for

_CHECKED_LAYER = MoESpec(8, 2, 256, 256, "q8_0")  # for a user's shader, before the model is known


def add_parser(subparsers: Any) -> None:
    description = (
        "Runs a program of an unmodified llama.cpp, as in: vklab wrap -- llama-server -m model.gguf. "
        "A line on stderr says how many MoE blocks run on vklab's kernels."
    )
    parser = subparsers.add_parser("wrap", help="run llama.cpp on vklab's kernels", description=description)
    parser.add_argument("--variant", metavar="NAME", help="of mul_mat_id (default: the plan's)")
    add_own_shader(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="after --: the program, and its arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> NoReturn:
    """The program takes over this process, so its input, output, signals and exit code are its own."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("a command is missing, as in: vklab wrap -- llama-server -m model.gguf")
    program = shutil.which(command[0]) or find_program(command[0])
    if not program:
        raise ValueError(f"{command[0]} was not found, or is not a program")

    policy = Policy.of(arguments.variant)
    own = own_shader(arguments)
    if own and policy.variant and own.op == policy.variant.op:
        raise ValueError("give either --variant or --shader, since both choose the kernel of mul_mat_id")
    if own:
        policy = policy.using(own)
    env = wrapped_environment(Path(program), policy, os.environ)
    if own:
        check_user_shaders(policy, [spec_for(own, _CHECKED_LAYER)], open_device())

    for ignored_by_python in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(signal.Signals[ignored_by_python], signal.SIG_DFL)
    os.execve(program, command, env)
