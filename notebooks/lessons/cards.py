"""Cards that are not here: what Mesa's compilers made of the kernels, and users' results beside the H100's."""

import json
from collections.abc import Iterator
from pathlib import Path

import altair as alt
import pandas as pd

import vklab
from lessons.drawing import Part
from lessons.switch import DATA
from vklab.ui import charts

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
    rows = rows.drop(columns=["target", "tokens", "weights"]).dropna(axis="columns", how="all")
    yield rows.assign(chosen=rows["chosen"].map({True: "✓", False: ""})).rename(columns=_HEADINGS)


def beside_h100(*reports: str | Path) -> alt.LayerChart:
    """The times in files from `vklab report`, beside the H100's for the same model on Vulkan."""
    h100 = vklab.load_results(DATA / "h100.csv").query("model == 'granite-3b' and weights == 'q8_0'")
    h100 = h100[(h100["engine"] == "vklab") | h100["build"].str.contains(", vulkan on ")]
    tables = [vklab.load_results(report) for report in reports]
    tables.append(h100.assign(device=h100["device"] + ", recorded"))
    table = pd.concat(tables, ignore_index=True)
    return charts.curves(table, y="time_us", by="device", dash="engine", title="One layer of granite-3b in Q8_0")
