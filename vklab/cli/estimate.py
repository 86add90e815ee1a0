"""`vklab estimate`: what a faster MoE layer would mean in tokens/s."""

import argparse
from typing import Any

import pandas as pd

from vklab.cli.options import GGML, add_command, add_llama_bench, add_shape, model_of
from vklab.llamacpp.estimate import estimate

# For each column that is printed, its title and its format.
_SHOWN_COLUMNS = {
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
    table = estimate(
        model_of(arguments),
        arguments.speedup,
        engine=arguments.engine,
        llama_bench=arguments.llama_bench or (),
        device=arguments.device,
    )
    for name in ("model", "device", "build"):
        print(table[name].iloc[0])
    table["test"] = (table["test"] + " " + table["setting"]).str.strip()
    print(f"\n{_formatted(table).to_string(index=False)}")
    for row in table.to_dict("records"):
        if pd.isna(row["estimated_speedup"]):
            print(f"No estimate for {row['test']}: {row['note']}.")
        elif row["note"]:
            print(f"{row['test']}: {row['note']}.")

    print("\nThis is an estimate: the layers were timed alone, with random weights and uniform routing.")
    if arguments.speedup is None:
        print("The layer's speed-up is that of vklab's kernels.")
    return 1 if table["estimated_speedup"].isna().all() else 0


def _formatted(table: pd.DataFrame) -> pd.DataFrame:
    shown = table[["test"]].copy()
    for name, (title, form) in _SHOWN_COLUMNS.items():
        shown[title] = ["" if pd.isna(value) else form.format(value) for value in table[name]]
    return shown
