"""Lessons 02 and 11, on cards that are not here: what Mesa's compilers made of the kernels."""

import json
from collections.abc import Iterator

import pandas as pd

from lessons.drawing import Part
from lessons.switch import DATA

_HEADINGS = {
    "subgroup_size": "subgroup",
    "shared_bytes": "shared bytes",
    "occupancy": "subgroups a SIMD",
    "per_multiply_add": "instructions a multiply-add",
    "chosen": "its own choice",
}


def _description(target: str) -> dict[str, str]:
    return json.loads((DATA / "cards.json").read_bytes())[target]


def targets() -> dict[str, str]:
    """From each card's name to what `vklab.profile` calls it."""
    return {_description(target)["name"]: target for target in pd.read_csv(DATA / "cards.csv")["target"].unique()}


def compiled(target: str, tokens: int, weights: str) -> Iterator[Part]:
    """The recording of the gate and up kernel, at each subgroup size of a card."""
    card = _description(target)
    table = pd.read_csv(DATA / "cards.csv")
    (ggml,) = table["build"].dropna().unique()
    yield f"Figures: **{card['name']}: compiled, not run**. Recorded with {card['driver']} and {ggml}."
    rows = table[(table["target"] == target) & (table["tokens"] == tokens) & (table["weights"] == weights)]
    rows = rows.drop(columns=["target", "tokens", "weights", "instructions", "build"])
    rows = rows.dropna(axis="columns", how="all")
    yield rows.assign(chosen=rows["chosen"].map({True: "✓", False: ""})).rename(columns=_HEADINGS)
