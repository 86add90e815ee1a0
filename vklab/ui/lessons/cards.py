"""Cards that are not here: what Mesa's compilers made of the kernels, and users' reports beside the H100."""

from collections.abc import Iterator

import altair as alt
import pandas as pd
from ipywidgets import Dropdown, ToggleButtons

from vklab.bench.targets import COMPILED_FILE, TARGETS, recorded_capabilities
from vklab.files import FilePath
from vklab.paths import DATA
from vklab.results.files import load_results
from vklab.results.table import ggml_backends
from vklab.ui import charts
from vklab.ui.lessons.source import Panel
from vklab.ui.stills import Part

_HEADINGS = {"subgroup_size": "subgroup", "shared_bytes": "shared bytes", "occupancy": "subgroups a SIMD"}
_HEADINGS |= {"per_multiply_add": "instructions a multiply-add", "chosen": "its own choice"}


def compiled() -> Panel:
    """The recording of the gate and up kernel, at each subgroup size of a card."""

    def draw(target: str, tokens: int, weights: str) -> Iterator[Part]:
        limits = recorded_capabilities()[target]
        yield f"Figures: **{limits.name}: compiled, not run**, by {limits.driver}."
        rows = pd.read_csv(COMPILED_FILE).set_index(["target", "tokens", "weights"]).sort_index(kind="stable")
        rows = rows.loc[[(target, tokens, weights)]].dropna(axis="columns", how="all")
        yield rows.assign(chosen=rows["chosen"].map({True: "✓", False: ""})).rename(columns=_HEADINGS)

    cards = {target.name: key for key, target in TARGETS.items()}
    return Panel(
        draw,
        target=Dropdown(options=cards, value="rx7900xtx", description="card"),
        tokens=ToggleButtons(options={"512 tokens": 512, "1 token": 1}),
        weights=ToggleButtons(options=["q8_0", "q4_k"]),
    )


def beside_h100(*reports: FilePath) -> alt.LayerChart:
    """The times in files from `vklab report`, beside the recording's for the same model and engines."""
    tables = [load_results(*reports)] if reports else []
    recorded = load_results(DATA / "h100.csv").query("model == 'granite-3b' and weights == 'q8_0'")
    recorded = recorded[(recorded["engine"] == "vklab") | (ggml_backends(recorded) == "vulkan")]
    table = pd.concat([*tables, recorded.assign(device=recorded["device"] + ", recorded")], ignore_index=True)
    return charts.curves(table, y="time_us", by="device", dash="engine", title="One layer of granite-3b in Q8_0")
