"""Lesson 05: what a weight format costs in error, and what it buys in time."""

import functools
from collections.abc import Iterator
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

import vklab
from lessons.drawing import GREY, GRID, LOG_SCALE, TIME_TITLE, Part, colours, tooltips
from lessons.verdicts import against, at_batch, fastest, layer_of, listing, right_rows, rows_by
from vklab.ui import charts

FORMATS = ["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "mxfp4"]
DISTRIBUTIONS = ["normal", "heavy tails", "outliers"]

_WIDTH = 256  # of the square matrices on which a format's error is computed
_OPERANDS = {1e-5: "f32", 2e-3: "f16", 3e-2: "int8"}  # by the tolerance that vklab holds a kernel to
_OUTLIER_FACTOR = 2  # a peer's time this far over our slowest would press all others flat, so it is given in words
_LOSS_TITLE = "quantization error of the layer's output"


def random_weights(distribution: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Heavy tails are Student's t with 4 degrees of freedom. Outliers are one weight in 200, twenty times as large."""
    rng = np.random.default_rng(seed)
    if distribution == "normal":
        values = rng.standard_normal(shape)
    elif distribution == "heavy tails":
        values = rng.standard_t(4, shape)
    elif distribution == "outliers":
        values = rng.standard_normal(shape) * np.where(rng.random(shape) < 1 / 200, 20, 1)
    else:
        raise ValueError(f"distribution must be one of {DISTRIBUTIONS}, not {distribution!r}")
    return values / values.std() / np.sqrt(shape[-1])


def _experts_output(matrices: list[np.ndarray], weights: str, x: np.ndarray) -> np.ndarray:
    """The sum of all experts' outputs, in float64, with gate, up and down in this format."""
    gate, up, down = (vklab.quantize(matrix, weights).dequantize().astype(np.float64) for matrix in matrices)
    gated = gate @ x
    hidden = gated / (1 + np.exp(-gated)) * (up @ x)
    return (down @ hidden).sum(axis=0)


@functools.cache
def quantization_errors(distribution: str = "normal") -> pd.DataFrame:
    """How far each format moves a small layer's output from that of the f32 weights. No kernel has a part in it."""
    matrices = [random_weights(distribution, (2, _WIDTH, _WIDTH), seed) for seed in range(3)]
    x = np.random.default_rng(3).standard_normal((_WIDTH, 32))
    exact = _experts_output(matrices, "f32", x)
    rows = []
    for weights in FORMATS:
        expert_bytes = vklab.MoESpec(1, 1, _WIDTH, _WIDTH, weights).expert_bytes
        error = np.linalg.norm(_experts_output(matrices, weights, x) - exact) / np.linalg.norm(exact)
        rows.append({"weights": weights, "bits": 8 * expert_bytes / (3 * _WIDTH**2), "quantization_error": error})
    return pd.DataFrame(rows)


def _with_kernel(rows: pd.DataFrame) -> pd.DataFrame:
    """The column `kernel` is vklab's variant, or the name of another engine."""
    return rows.assign(kernel=rows["variant"].where(rows["engine"] == "vklab", rows["engine"]))


def _error_axis(field: str, title: str, **scale: Any) -> alt.X:
    powers_of_ten = [10.0**power for power in range(-9, 1)]
    x = alt.X(f"{field}:Q", title=title).scale(**LOG_SCALE, **scale)
    return x.axis(format=".0e", values=powers_of_ten, gridColor=GRID)


def _dots(rows: pd.DataFrame, by: str, x: alt.X, y: alt.Y) -> alt.Chart:
    """A colour and a shape for each value of the column `by`."""
    by_value = {name: charts.colour(name) for name in rows[by].unique()}
    shapes = alt.Shape(f"{by}:N", title=None).scale(domain=list(by_value))
    dots = charts.plot(rows).mark_point(filled=True, size=80, opacity=1)
    return dots.encode(x, y, colours(by, by_value), shapes, tooltip=tooltips(rows, rows.columns))


def format_errors(distribution: str) -> Iterator[Part]:
    """Each format's own error on such weights, beside its error on normal ones."""
    errors = quantization_errors(distribution)
    narrow = errors[errors["bits"] < 5].sort_values("quantization_error")
    moves = ", ".join(f"{row.quantization_error:.1%} with `{row.weights}`" for row in narrow.itertuples())
    yield f"Under five bits a weight, the output is off by {moves}."

    shown = dict.fromkeys(["normal", distribution])
    rows = pd.concat(quantization_errors(name).assign(distribution=name) for name in shown).query("weights != 'f32'")
    rows["format"] = [f"{row.weights}, {row.bits:.3g} bits" for row in rows.itertuples()]
    x = _error_axis("quantization_error", _LOSS_TITLE, domain=[1e-4, 1])
    y = alt.Y("format:N", sort=None, title=None).axis(grid=True)
    dots = _dots(rows[["format", "distribution", "quantization_error"]], "distribution", x, y)
    note = "random weights; computed in float64, against the f32 weights"
    yield charts.frame(dots, rows, "What each format loses", note, height=220)


def two_errors(table: pd.DataFrame) -> Iterator[Part]:
    """Each format's error beside that of the kernels which read it."""
    rows = _with_kernel(right_rows(table))
    losses = quantization_errors().query("weights != 'f32'")
    ours = rows[rows["engine"] == "vklab"].merge(losses, on="weights", how="left")
    for _, kernels in ours.groupby("tolerance"):
        yield _kernel_error_in_words(kernels)

    of_formats = losses.assign(kernel="quantization", error=losses["quantization_error"])
    of_kernels = rows.groupby(["weights", "kernel"], as_index=False).agg(error=("error", "max"))
    points = pd.concat([of_formats, of_kernels])[["weights", "kernel", "error"]]
    x = _error_axis("error", "relative error of the layer's output")
    y = alt.Y("weights:N", sort=FORMATS, title=None).axis(grid=True)
    note = "each kernel's worst batch; quantization is of normal weights in a small layer"
    yield charts.frame(_dots(points, "kernel", x, y), table, "Quantization error and kernel error", note, height=250)


def _kernel_error_in_words(rows: pd.DataFrame) -> str:
    """For rows whose kernels have the same operands."""
    operands = _OPERANDS[rows["tolerance"].iloc[0]]
    notable = rows[rows["error"] > rows["quantization_error"] / 10]["weights"].unique().tolist()
    exceptions = f" but {listing(notable)}" if notable else ""
    return (
        f"Our kernels with **{operands} operands** are off by at most {rows['error'].max():.1e}. That is under a "
        f"tenth of the quantization error for every lossy format{exceptions}."
    )


def unbeaten(rows: pd.DataFrame) -> pd.DataFrame:
    """The most exact row, then each that is clearly faster than all the more exact ones that were kept."""
    most_exact, *others = (row for _, row in rows.sort_values(["quantization_error", "time_us"]).iterrows())
    kept = [most_exact]
    for row in others:
        if row["time_us"] < kept[-1]["time_us"] and not vklab.tie_or_noise(row, kept[-1]):
            kept.append(row)
    return pd.DataFrame(kept)


def trade_off(table: pd.DataFrame, batch: int) -> Iterator[Part]:
    """Time against error for each format, at one position of `rungs.batch_control`."""
    table = at_batch(table, batch)
    rows = _with_kernel(table).merge(quantization_errors(), on="weights")
    ours = right_rows(rows[rows["engine"] == "vklab"])
    peers = rows[(rows["engine"] != "vklab") & (rows["status"] == "ok")]
    tokens = ours["tokens"].iloc[0]
    front = unbeaten(ours)
    yield (
        f"At batch {tokens} of {layer_of(ours)}, {fastest(ours, 'weights')}. The line joins the formats that "
        f"are clearly faster than the more exact ones on it: {listing(front['weights'].tolist())}."
    )
    note = "lower and further left is better; one format's points share a vertical; f32 is only in the table"
    is_outlier = peers["time_us"] > _OUTLIER_FACTOR * ours["time_us"].max()
    chart = _trade_off_chart(ours, peers[~is_outlier], front)
    yield charts.frame(chart, table, f"Time against error at batch {tokens}", note, width=640)
    for row in peers[is_outlier].itertuples():
        yield f"Far above the chart: `{row.kernel}` takes {row.time_us:,.0f} µs in `{row.weights}`."
    yield _trade_off_table(ours, peers)


def _trade_off_chart(ours: pd.DataFrame, peers: pd.DataFrame, front: pd.DataFrame) -> alt.LayerChart:
    def plotted(rows: pd.DataFrame) -> pd.DataFrame:
        lossy = rows[rows["quantization_error"] > 0]  # a logarithmic axis has no place for f32
        return lossy[["weights", "kernel", "time_us", "quantization_error"]].sort_values("quantization_error")

    x = _error_axis("quantization_error", _LOSS_TITLE)
    y = alt.Y("time_us:Q", title=TIME_TITLE, scale=LOG_SCALE).axis(gridColor=GRID)
    steps = charts.plot(plotted(front)).mark_line(color=GREY, interpolate="step-after").encode(x, y)
    dots = _dots(plotted(pd.concat([ours, peers])), "kernel", x, y)
    named = plotted(ours)
    named["offset"] = np.resize([-12, 14], len(named))  # above and below in turns, since neighbours lie close
    names = charts.plot(named).mark_text(dy=alt.expr("datum.offset")).encode(x, y, text="weights:N")
    return steps + dots + names


def _trade_off_table(ours: pd.DataFrame, peers: pd.DataFrame) -> pd.DataFrame:
    best = ours.sort_values("time_us").iloc[0]
    f16 = rows_by("weights", ours).get("f16")
    peer_rows = rows_by("weights", peers)
    lines = []
    for _, row in ours.iterrows():
        line = {
            "format": row["weights"],
            "bits a weight": row["bits"],
            "kernel": row["kernel"],
            TIME_TITLE: f"{row['time_us']:,.1f}",
            "GB/s": row["gb_per_s"],
            f"against {best['weights']}": "" if row["weights"] == best["weights"] else against(row, best),
        }
        if f16 is not None:
            line["against f16"] = "" if row["weights"] == "f16" else against(row, f16)
        if row["weights"] in peer_rows:
            line["against ggml"] = against(row, peer_rows[row["weights"]])
        lines.append(line)
    return pd.DataFrame(lines)
