"""Lesson 07: what a smaller k and a narrower format cost in quality, beside what they gain in speed.

A table of quality has a row for each format, k and window of the text. A *setting* is a format and a k.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

import vklab
from lessons.drawing import GRID, LOG_SCALE, TIME_TITLE, Part, colours, side_by_side, tooltips
from lessons.switch import DATA
from lessons.verdicts import against, at_batch, layer_of, right_rows
from vklab.ui import charts

TEXT = DATA / "quality-text.txt"

_SETTING = ["weights", "top_k"]
_FORMAT_COLOURS = ["#888888", "#0077BB", "#009988", "#EE7733", "#CC3311", "#AA3377", "#997700", "#33BBEE"]
_KL_TITLE = "KL divergence (nats a token)"
_NO_LOSS_KL = 1e-6  # below this, only float32's rounding is left, which a logarithmic axis should not show
_SIZE: Any = {"width": 270, "height": 250}


def experts_of(model: Any) -> list[Any]:
    """The modules of a transformers model that take an experts implementation."""
    experts = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if not experts:
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' ExpertsInterface")
    return experts


def round_in_place(experts: list[Any], weights: str, encoder: vklab.Ggml) -> None:
    """Give each matrix the values that it has in this format. The next call starts from the originals again."""
    for module in experts:
        if not hasattr(module, "originals"):
            module.originals = {name: part.data for name, part in module.named_parameters() if part.ndim == 3}
        for name, original in module.originals.items():
            matrices = original.mT if module.is_transposed else original
            rounded = original.new_tensor(vklab.quantize(matrices, weights, encoder=encoder).dequantize())
            getattr(module, name).data = rounded.mT if module.is_transposed else rounded


def recorded() -> pd.DataFrame:
    """Granite 1B on the whole grid, by torch."""
    return pd.read_csv(DATA / "quality-granite-1b.csv")


def recorded_on_vulkan() -> pd.DataFrame:
    """A few of the same rows, by vklab's kernels."""
    return pd.read_csv(DATA / "quality-granite-1b-vulkan.csv")


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each setting, over all its tokens."""
    rows = []
    for (weights, top_k), windows in table.groupby(_SETTING, sort=False):
        loss, kl, same_top = np.average(windows[["loss", "kl", "same_top"]], axis=0, weights=windows["tokens"])
        rows.append({"weights": weights, "top_k": top_k, "perplexity": np.exp(loss), "kl": kl, "same_top": same_top})
    return pd.DataFrame(rows)


def _origin(table: pd.DataFrame) -> str:
    first = table.iloc[0]
    tokens = table.drop_duplicates("window")["tokens"].sum()
    return f"`{first['model']}` on {tokens:,} predicted tokens, computed by **{first['computed_by']}**."


def _kl_text(kl: float) -> str:
    return "0" if kl < _NO_LOSS_KL else f"{kl:#.3g}"


def _figures_text(row: pd.Series) -> str:
    return f"{row['perplexity']:.2f} · {_kl_text(row['kl'])} · {row['same_top']:.0%}"


def _curves(points: pd.DataFrame, settings: pd.DataFrame, x: alt.X, y: alt.Y) -> alt.LayerChart:
    """A line for each format, with a mark for each k. `settings` gives each the same look in every chart."""
    by_format = dict(zip(settings["weights"].unique(), cycle(_FORMAT_COLOURS)))
    shapes = alt.Shape("top_k:N", title="k").scale(domain=settings["top_k"].unique().tolist())
    base = charts.plot(points).encode(x, y, colours("weights", by_format))
    lines = base.mark_line(strokeWidth=1.5).encode(order="top_k:Q")
    marks = base.mark_point(filled=True, size=60, opacity=1).encode(shapes, tooltip=tooltips(points, points.columns))
    return alt.LayerChart(layer=[lines, marks])


def _perplexity_axis() -> alt.Y:
    return alt.Y("perplexity:Q", scale=LOG_SCALE).axis(gridColor=GRID)


def _kl_axis() -> alt.Y:
    return alt.Y("kl:Q", title=_KL_TITLE, scale=LOG_SCALE).axis(gridColor=GRID, tickCount=4)


def losses(table: pd.DataFrame) -> Iterator[Part]:
    """Perplexity and KL divergence over k and formats."""
    points = summary(table)
    yield _origin(table)
    texts = points.assign(text=points.apply(_figures_text, axis=1))
    grid = texts.pivot_table("text", "weights", "top_k", aggfunc="first", sort=False)
    yield "Each cell has **perplexity · KL divergence · same top token**."
    yield grid.rename(columns=lambda top_k: f"k = {top_k}").rename_axis(columns=None).reset_index()

    ticks = alt.Axis(values=points["top_k"].unique().tolist(), format="d", gridColor=GRID)
    x = alt.X("top_k:Q", title="k", axis=ticks).scale(zero=False, padding=18, nice=False)
    changed = points[points["kl"] >= _NO_LOSS_KL]
    yield side_by_side(
        charts.frame(_curves(points, points, x, _perplexity_axis()), points, "Perplexity", **_SIZE),
        charts.frame(_curves(changed, points, x, _kl_axis()), points, "KL divergence", **_SIZE),
    )


def both_ways(table: pd.DataFrame, on_vulkan: pd.DataFrame) -> Iterator[Part]:
    """The rows that were computed both by torch and by the kernels."""
    both = on_vulkan.merge(table, on=[*_SETTING, "window"], suffixes=("", "_by_torch"))
    yield f"The first window again, computed by **{both['computed_by'].iloc[0]}**."
    yield pd.DataFrame(
        {
            "weights": row["weights"],
            "k": row["top_k"],
            "perplexity, torch": f"{np.exp(row['loss_by_torch']):.4f}",
            "perplexity, kernels": f"{np.exp(row['loss']):.4f}",
            "KL, torch": f"{row['kl_by_torch']:.5f}",
            "KL, kernels": f"{row['kl']:.5f}",
        }
        for _, row in both.iterrows()
    )


def per_byte(table: pd.DataFrame, spec: vklab.MoESpec) -> Iterator[Part]:
    """KL divergence against the bytes of experts that one token reads in one layer."""
    points = summary(table)
    expert_bytes = [replace(spec, weights=weights).expert_bytes for weights in points["weights"]]
    points["mb"] = points["top_k"] * expert_bytes / 1e6
    x = alt.X("mb:Q", title="MB that a token reads in a layer", scale=LOG_SCALE).axis(gridColor=GRID)
    curves = _curves(points[points["kl"] >= _NO_LOSS_KL], points, x, _kl_axis())
    note = "the unchanged model, at a KL of 0, is off this scale"
    yield charts.frame(curves, points, "Loss against bytes: lower left is better", note)


def beaten_by(row: pd.Series, rows: pd.DataFrame, table: pd.DataFrame) -> str:
    """The fastest setting that is clearly faster than this one and has less KL divergence in every window, if any."""
    kl = table.pivot_table("kl", "window", _SETTING)
    for _, other in rows[rows["time_us"] < row["time_us"]].sort_values("time_us").iterrows():
        loses_less = (kl[other["weights"], other["top_k"]] < kl[row["weights"], row["top_k"]]).all()
        if loses_less and not vklab.tie_or_noise(other, row):
            return f"{other['weights']}, k = {other['top_k']}"
    return ""


def trade(times: pd.DataFrame, table: pd.DataFrame, batch: int) -> Iterator[Part]:
    """Each setting's time beside its loss. The first setting of `table` is the one to compare with."""
    timed = at_batch(times, batch)
    settings = summary(table)
    rows = settings.merge(right_rows(timed), on=_SETTING)
    if rows.empty:
        raise vklab.Unsupported("**No setting has both a time and a quality.**")
    first = rows.iloc[0]
    yield f"Times: a batch of {first['tokens']} on {layer_of(rows)}, with random weights. Quality: {_origin(table)}"

    points = rows[[*_SETTING, "time_us", "perplexity", "kl"]]
    x = alt.X("time_us:Q", title=f"{TIME_TITLE} of a layer").scale(zero=False, padding=18).axis(gridColor=GRID)
    by_perplexity = _curves(points, settings, x, _perplexity_axis())
    by_kl = _curves(points[points["kl"] >= _NO_LOSS_KL], settings, x, _kl_axis())
    yield side_by_side(
        charts.frame(by_perplexity, timed, "Perplexity against time", "lower left is better", **_SIZE),
        charts.frame(by_kl, timed, "KL divergence against time", "a KL of 0 is off this scale", **_SIZE),
    )
    yield (
        "A setting is **beaten** by one that is clearly faster, and has less KL divergence in every window. "
        "Times that tie, or are too noisy to tell apart, beat nothing."
    )
    yield pd.DataFrame(
        {
            "weights": row["weights"],
            "k": row["top_k"],
            TIME_TITLE: f"{row['time_us']:,.1f}",
            "against the first": against(row, first) if index else "",
            "perplexity": f"{row['perplexity']:.2f}",
            "KL": _kl_text(row["kl"]),
            "beaten by": beaten_by(row, rows, table),
        }
        for index, row in rows.iterrows()
    )
