"""Lesson 05: what a weight format costs in error, and what it buys in time."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

import vklab
from vklab.arguments import check_choice
from vklab.bench.sizes import SMALL, default_cases
from vklab.gpu.device import Device
from vklab.kernels.names import VARIANTS
from vklab.moe import reference
from vklab.moe.accuracy import relative_error
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import quantize
from vklab.moe.weights import random_weights
from vklab.results.ties import best_of, doubt
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly
from vklab.ui.lessons.rows import against, at_batch, fastest, layer_of, right_rows, rows_by
from vklab.ui.palette import GREY, GRID, colour_scale, shape_scale
from vklab.ui.stills import Part

LESSON_FORMATS = ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "mxfp4")
BESIDE_GGML = ("bf16", "q6_k", "q5_k", "q5_0", "q4_0")  # `vklab bench` has models in the other formats
DISTRIBUTIONS = ("normal", "heavy tails", "outliers")
_LOSS = "quantization error of the layer's output"


@experiment
def formats(device: Device) -> pd.DataFrame:
    """The plan's choice in every weight format; on a GPU, by the wall clock and with ggml beside it in five."""
    (spec,), batches = default_cases(device.capabilities, "lesson")
    if device.capabilities.on_cpu:  # ggml would take minutes to build its pipelines there
        return best_of(vklab.sweep(spec, batches[::-1], weights=LESSON_FORMATS, **quickly(device)) for _ in range(2))
    engines = {name: ["vklab", "ggml"] if name in BESIDE_GGML else ["vklab"] for name in LESSON_FORMATS}
    return pd.concat(
        vklab.sweep(spec, batches[::-1], weights=name, engine=engine, clock="wall", progress=False, device=device)
        for name, engine in engines.items()
    )


def draw_weights(distribution: str, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Heavy tails are Student's t with 4 degrees of freedom. Outliers are one weight in 200, twenty times as large."""
    check_choice("distribution", distribution, DISTRIBUTIONS)
    rng = np.random.default_rng(seed)
    values = rng.standard_t(4, shape) if distribution == "heavy tails" else rng.standard_normal(shape)
    if distribution == "outliers":
        values *= np.where(rng.random(shape) < 1 / 200, 20, 1)
    return values / values.std() / np.sqrt(shape[-1])


@functools.cache
def quantization_errors(distribution: str = "normal") -> pd.DataFrame:
    """How far each format moves a small layer's output from that of the f32 weights. All in float64, with no kernel."""
    spec = replace(SMALL, experts=2, weights="f32")
    layer, x = random_weights(spec), np.random.default_rng(0).standard_normal((32, spec.d_model))
    originals = [draw_weights(distribution, layer.up.shape, seed) for seed in range(3)]  # the matrices are square
    outputs = {}
    for name in LESSON_FORMATS:
        gate, up, down = (quantize(matrices, name) for matrices in originals)
        outputs[name] = reference.layer(replace(layer, gate=gate, up=up, down=down), x)
    return pd.DataFrame(
        {
            "weights": name,
            "bits": 8 * format.block_bytes / format.block,
            "quantization_error": relative_error(outputs[name], outputs["f32"]),
        }
        for name, format in FORMATS.items()
        if name in LESSON_FORMATS
    )


def _error_axis(field: str, title: str, **scale: Any) -> alt.X:
    x = alt.X(f"{field}:Q", title=title).scale(type="log", nice=False, padding=24, **scale)
    return x.axis(format=".0e", values=[10.0**power for power in range(-9, 1)], gridColor=GRID)


def _format_axis(order: list[str]) -> alt.Y:
    return alt.Y("weights:N", sort=order, title=None).axis(grid=True)


def _dots(rows: pd.DataFrame, by: str, tips: list[str], x: alt.X, y: alt.Y) -> alt.Chart:
    rows = rows[["weights", by, *tips]]
    colours = alt.Color(f"{by}:N", title=None, scale=colour_scale(rows[by]))
    shapes = alt.Shape(f"{by}:N", title=None, scale=shape_scale(rows[by]))
    dots = charts.plot(rows).mark_point(filled=True, size=80, opacity=1)
    return dots.encode(x, y, colours, shapes, tooltip=charts.tooltips(rows, rows.columns))


def quantization(distribution: str) -> Iterator[Part]:
    """The formats' own error. No device has a part in it."""
    rows = quantization_errors(distribution).query("quantization_error > 0")
    narrow = rows[rows["bits"] < 5].sort_values("quantization_error")
    moves = ", ".join(f"{row.quantization_error:.1%} with `{row.weights}`" for row in narrow.itertuples())
    yield f"Under five bits a weight, the output is off by {moves}."
    names = [f"{row.weights}, {row.bits:.3g} bits" for row in rows.itertuples()]
    x, y = _error_axis("quantization_error", _LOSS, domain=[1e-4, 1]), _format_axis(names)
    shown = {each: quantization_errors(each).loc[rows.index] for each in ("normal", distribution)}
    rows = pd.concat(errors.assign(weights=names, series=each) for each, errors in shown.items())
    dots = _dots(rows, "series", ["quantization_error"], x, y)
    note = "random weights; computed in float64, against the f32 weights"
    yield charts.frame(dots, rows, "What each format loses", note, height=220)


def two_errors(table: pd.DataFrame) -> Iterator[Part]:
    """Each format's error beside that of the kernels which read it."""
    kernels = right_rows(table).groupby(["weights", "kernel"], as_index=False)["error"].max()
    losses = quantization_errors("normal").set_index("weights")["quantization_error"]
    ours = kernels[kernels["kernel"].isin(list(VARIANTS))]
    for operands, rows in ours.groupby([VARIANTS[kernel].operands for kernel in ours["kernel"]]):
        shares = (rows["error"] / rows["weights"].map(losses[losses > 0])).groupby(rows["weights"]).max().dropna()
        notable = ", ".join(f"`{format}`" for format in FORMATS if shares.get(format, 0) > 0.1)
        yield (
            f"Our kernels with **{operands} operands** are off by at most {rows['error'].max():.1e}. That is under a "
            f"tenth of the quantization error for every lossy format{f' but {notable}' if notable else ''}."
        )
    own = losses[losses > 0].rename("error").reset_index().assign(kernel="quantization")
    x, y = _error_axis("error", "relative error of the layer's output"), _format_axis(list(FORMATS))
    dots = _dots(pd.concat([own, kernels]), "kernel", ["error"], x, y)
    note = "each kernel's worst batch; quantization is of normal weights in a small layer"
    yield charts.frame(dots, table, "Quantization error and kernel error", note, height=250)


def unbeaten(rows: pd.DataFrame) -> pd.DataFrame:
    """The most exact row, then each that is clearly faster than all the more exact ones that were kept."""
    kept: list[pd.Series] = []
    for _, row in rows.sort_values(["quantization_error", "time_us"]).iterrows():
        if not kept or (row["time_us"] < kept[-1]["time_us"] and not doubt(row, kept[-1])):
            kept.append(row)
    return pd.DataFrame(kept)


def trade_off(table: pd.DataFrame, batch: int, distribution: str = "normal") -> Iterator[Part]:
    table = at_batch(table, batch)
    rows = right_rows(table).merge(quantization_errors(distribution), on="weights")
    ours = right_rows(table[table["engine"] == "vklab"]).merge(quantization_errors(distribution), on="weights")
    front, usual = unbeaten(ours), ours.iloc[int((ours["weights"] == "f16").argmax())]
    best = ours.sort_values("time_us").iloc[0]
    yield (
        f"At batch {best['tokens']} of {layer_of(rows)}, {fastest(ours, 'weights')}. The line joins the formats that "
        f"are clearly faster than the more exact ones on it: {', '.join(f'`{name}`' for name in front['weights'])}."
    )
    lossy, time_title = rows[rows["quantization_error"] > 0], charts.TITLES["time_us"]
    lossy = lossy[["weights", "kernel", "time_us", "quantization_error"]].sort_values("quantization_error")
    x = _error_axis("quantization_error", _LOSS)
    y = alt.Y("time_us:Q", title=time_title).scale(type="log", nice=False, padding=24).axis(gridColor=GRID)
    named = lossy.merge(ours[["weights", "kernel"]])
    before, after = named["time_us"].shift(1), named["time_us"].shift(-1)
    gaps = named["quantization_error"].pct_change().fillna(np.inf)
    neighbour = before.where(gaps < gaps.shift(-1, fill_value=np.inf), after)  # names go on the side away from it
    named = named.assign(dy=np.where(named["time_us"] > neighbour, -12, 13), dx=12 * after.isna())
    steps = charts.plot(lossy.merge(front[["weights", "kernel"]])).mark_line(color=GREY, interpolate="step-after")
    names = charts.plot(named).mark_text(dx=alt.expr("datum.dx"), dy=alt.expr("datum.dy"))
    dots = _dots(lossy, "kernel", ["time_us", "quantization_error"], x, y)
    chart = steps.encode(x, y) + dots + names.encode(x, y, text="weights:N")
    note = "lower and further left is better; one format's points share a vertical; f32 is only in the table"
    yield charts.frame(chart, table, f"Time against error at batch {best['tokens']}", note, width=640)

    peers = rows_by("weights", rows[rows["engine"] == "ggml"])
    yield pd.DataFrame(
        {
            "format": row["weights"],
            "bits a weight": row["bits"],
            "kernel": row["kernel"],
            time_title: f"{row['time_us']:,.1f}",
            "GB/s": row["gb_per_s"],
            f"against {usual['weights']}": against(row, usual) * (row["weights"] != usual["weights"]),
        }
        | ({"against ggml": against(row, peers[row["weights"]])} if row["weights"] in peers else {})
        for _, row in ours.iterrows()
    )
