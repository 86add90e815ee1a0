"""`vklab compare`: two builds, variants or files of results, as a table for a pull request."""

import argparse
from typing import Any

from vklab.cli.options import GGML, MANY, SHAPE, add_command, add_llama_bench, add_shape, add_work, given, model_of
from vklab.cli.outputs import add_chart, add_output, save_chart, save_text
from vklab.comparing import FEW_ROUNDS, ROUNDS, compare
from vklab.results.row import FAULTY


def add_parser(subparsers: Any) -> None:
    summary = "compare two builds of ggml, two variants or two files of results"
    description = (
        "Prints a Markdown table for a pull request. The exit code is 1 if a side was wrong or crashed, "
        "or if no row could be compared."
    )
    parser = add_command(subparsers, "compare", run, summary, description)
    parser.add_argument("before", help=f"vklab, a variant's name, a file of results or of llama-bench, or {GGML}")
    parser.add_argument("after", nargs="?", help="the same, after the change; none if one file has both sides")
    parser.add_argument("--presets", metavar="NAME", help="models (default: to suit the device)", **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    add_shape(parser, **MANY)
    add_work(parser, with_rivals=False)
    parser.add_argument("--clock", choices=("device", "wall"), help="(default: to suit the sides)")
    parser.add_argument(
        "--model", help="run each side's llama-bench on this GGUF file, or on a stand-in for this preset"
    )
    add_llama_bench(parser)
    rounds = f"more give narrower intervals (default: {ROUNDS}; for a model or an edit, {FEW_ROUNDS})"
    parser.add_argument("--rounds", type=int, help=rounds)
    add_output(parser, "--markdown", help="also write the table to this file")
    add_chart(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = given(arguments, ("routing", "op", "cache", "clock", "llama_bench"))
    if arguments.model:
        settings["model"] = model_of(arguments)  # which takes in the shape's options
    else:
        settings |= given(arguments, SHAPE)
    outcome = compare(
        arguments.before,
        arguments.after,
        arguments.presets,
        arguments.tokens,
        rounds=arguments.rounds,
        device=arguments.device,
        **settings,
    )
    print(outcome.markdown, end="", flush=True)
    if arguments.markdown:
        save_text(outcome.markdown, arguments.markdown)
    if arguments.chart:
        save_chart(outcome.chart(), arguments.chart)

    has_a_fault = outcome.table["verdict"].isin(FAULTY).any()
    has_no_speedup = outcome.table["speedup"].isna().all()
    return 1 if has_a_fault or has_no_speedup else 0
