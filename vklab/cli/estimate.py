"""`vklab estimate`: what a faster MoE layer would mean in tokens/s."""

import argparse
from typing import Any

import pandas as pd

from vklab.cli.cases import model_of
from vklab.cli.options import GGML, add_command, add_llama_bench, add_shape
from vklab.llamacpp.estimate import estimate

_COLUMNS = {
    "tokens_per_s": ("measured t/s", "{:,.1f}"),
    "moe_share": ("MoE share", "{:.0%}"),
    "layer_speedup": ("layer speed-up", "{:.2f}×"),
    "estimated_tokens_per_s": ("estimated t/s", "{:,.1f}"),
    "estimated_speedup": ("estimated speed-up", "{:.2f}×"),
}


def add_parser(subparsers: Any) -> None:
    description = "Runs llama-bench, times the model's MoE layers alone, and applies Amdahl's law."
    parser = add_command(subparsers, "estimate", run, "estimate what a faster layer means in tokens/s", description)
    parser.add_argument("model", help="a GGUF file, or a preset as NAME or NAME:FORMAT, which gets random weights")
    parser.add_argument("--speedup", metavar="FACTOR", type=float, help="of the layer (default: vklab's over ggml's)")
    parser.add_argument("--engine", default="ggml", help=GGML)
    add_shape(parser)
    add_llama_bench(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {"engine": arguments.engine, "llama_bench": arguments.llama_bench or (), "device": arguments.device}
    table = estimate(model_of(arguments), arguments.speedup, **options)
    shown = {
        title: ["" if pd.isna(each) else form.format(each) for each in table[name]]
        for name, (title, form) in _COLUMNS.items()
    }
    print(*table.iloc[0][["model", "device", "build"]], "", sep="\n")
    print(table[["test"]].assign(**shown).to_string(index=False))
    for row in table[table["note"] != ""].itertuples():
        print(f"No estimate for {row.test}: {row.note}.")
    whose = "" if arguments.speedup else " The layer's speed-up is that of vklab's kernels."
    print(f"\nThis is an estimate: the layers were timed alone, with random weights and uniform routing.{whose}")
    return int(table["estimated_speedup"].isna().all())
