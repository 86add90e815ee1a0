"""Lesson 11: whole models on an H100, in llama.cpp as it is and on vklab's kernels."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

import vklab
from lessons.drawing import GREY, INK, Part, colours, tooltips
from lessons.switch import DATA
from vklab.ui import charts

_STOCK = "Vulkan"
_OURS = "Vulkan with vklab"
_CUDA = "CUDA"
_NAMES = {"vulkan": _STOCK, "vklab": _OURS, "cuda": _CUDA}
_COLOURS = {_STOCK: GREY, _OURS: "#0077BB", _CUDA: "#EE7733"}
_TESTS = {"pp": "prompt of {}", "tg": "generating {} tokens", "batched": "generating, batch of {}"}


def _speeds() -> pd.DataFrame:
    table = vklab.load_recording(DATA / "h100-models.csv")
    return table[table["unit"] == "tokens/s"]


def models() -> list[str]:
    return list(_speeds()["model"].unique())


def _in_words(test: str) -> str:
    """From llama-bench's "pp512", for one."""
    kind = test.rstrip("0123456789")
    return _TESTS[kind].format(test.removeprefix(kind))


def recorded(model: str) -> Iterator[Part]:
    """Each backend's speed in each test, as a multiple of the stock Vulkan backend's."""
    rows = _speeds().query("model == @model")
    stock = rows[rows["engine"] == "vulkan"].set_index("test")["value"]
    rows = rows.assign(
        backend=rows["engine"].map(_NAMES),
        work=rows["test"].map(_in_words),
        tokens_per_s=rows["value"],
        ratio=rows["value"] / rows["test"].map(stock),
    )
    yield f"Figures: **{rows['device'].iloc[0]}**. The model has its full size, and random weights."

    base = charts.plot(rows).encode(
        alt.Y("work:N", title=None, sort=None),
        alt.YOffset("backend:N", sort=list(_COLOURS)),
        alt.X("ratio:Q", title="speed ÷ that of the stock Vulkan backend"),
        tooltip=tooltips(rows, ["test", "backend", "tokens_per_s", "ratio", "build", "note"]),
    )
    bars = base.mark_bar().encode(colours("backend", _COLOURS, orient="top"))
    labels = base.mark_text(align="left", dx=3, fontSize=10, color=INK).encode(
        alt.Text("tokens_per_s:Q", format=",.0f")
    )
    yield charts.frame(bars + labels, rows, f"{model}: the numbers are tokens/s", height=42 * rows["test"].nunique())

    for note in rows["note"].dropna().unique():
        yield f"Note: {note}."
