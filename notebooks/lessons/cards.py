"""Lesson 02, on cards that are not here: what Mesa's compilers made of the kernels."""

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
    yield "Figures: **{name}: compiled, not run**, by {driver}.".format(**_description(target))
    table = pd.read_csv(DATA / "cards.csv")
    rows = table[(table["target"] == target) & (table["tokens"] == tokens) & (table["weights"] == weights)]
    rows = rows.drop(columns=["target", "tokens", "weights", "instructions"]).dropna(axis="columns", how="all")
    yield rows.assign(chosen=rows["chosen"].map({True: "✓", False: ""})).rename(columns=_HEADINGS)
