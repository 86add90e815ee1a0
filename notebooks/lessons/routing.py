"""Lesson 06: how uneven a real model's routing is, and what that does to the time.

A *trace* holds the experts that a model chose, as ids [layers, tokens, top_k].
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

import altair as alt
import numpy as np
import pandas as pd

import vklab
from lessons.drawing import GREY, GRID, LOG_SCALE, TIME_TITLE, Part, colours, side_by_side, tooltips
from lessons.rungs import uniform_ids
from lessons.switch import DATA
from lessons.verdicts import against, layer_of, right_rows, rows_by
from vklab.ui import charts

TRACE = DATA / "routing-granite-1b.npy"  # lesson 06 says how it was made
MAX_IDS = 1 << 26

_MOST_DRIFT = 0.1  # between times for the same work; with more, the machine was too busy
_ROUTING_COLOURS = [GREY, "#997700", "#EE3377", "#33BBEE"]


def load_trace(path: str | Path, spec: vklab.MoESpec) -> np.ndarray:
    """A trace that suits `spec`, from a .npy file. An array of [tokens, top_k] counts as a single layer."""
    path = Path(path).expanduser()
    try:
        stored = np.lib.format.open_memmap(path, mode="r")  # never unpickles, and reads nothing yet
    except ValueError as error:
        raise ValueError(f"{path} is not a whole array of numbers, as numpy.save writes: {error}") from None
    if stored.dtype.kind not in "iu":
        raise ValueError(f"{path} must hold integers, not {stored.dtype}: save the ids, not the logits or weights")
    if stored.ndim not in (2, 3) or not stored.size:
        raise ValueError(f"{path} must have shape [layers, tokens, top_k] or [tokens, top_k], not {list(stored.shape)}")
    if stored.size > MAX_IDS:
        raise ValueError(f"{path} holds {stored.size:,} ids, and the limit is {MAX_IDS:,}: save fewer tokens")
    trace = stored.reshape(-1, *stored.shape[-2:])
    for layer, ids in enumerate(trace):
        fault = _fault_in(ids, spec)
        if fault:
            raise ValueError(f"layer {layer} of {path} does not suit the spec {spec.name}: {fault}")
    return np.array(trace, np.int32)


def _fault_in(ids: np.ndarray, spec: vklab.MoESpec) -> str:
    if ids.shape[1] != spec.top_k:
        return f"it must have shape [tokens, {spec.top_k}], not {list(ids.shape)}"
    unknown = ids[(ids < 0) | (ids >= spec.experts)]
    if unknown.size:
        return f"an id is {unknown[0]}; ids must be from 0 to {spec.experts - 1}"
    repeating_tokens = np.flatnonzero((np.diff(np.sort(ids)) == 0).any(axis=1))
    if repeating_tokens.size:
        return f"token {repeating_tokens[0]} names one expert twice, which no router does"
    return ""


def imbalance(ids: np.ndarray, experts: int) -> float:
    """The busiest expert's load over the mean: 1 is even, and experts ÷ top_k is the most that can be."""
    return float(np.bincount(ids.ravel()).max() * experts / ids.size)


def evenness(ids: np.ndarray) -> float:
    """How many equally busy experts would give the entropy of these loads."""
    shares = np.unique(ids, return_counts=True)[1] / ids.size
    return float(np.exp(-shares @ np.log(shares)))


def mean_experts_read(trace: np.ndarray, tokens: int) -> float:
    """The experts that a batch of so many consecutive tokens reads, over all layers and all whole batches."""
    _, length, top_k = trace.shape
    batches = trace[:, : length - length % tokens].reshape(-1, tokens * top_k)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(batches)), axis=1)
    return float(distinct.mean())


def zipf_ids(tokens: int, experts: int, top_k: int) -> np.ndarray:
    """[tokens, top_k], with loads like those of `vklab.sweep(routing="zipf")`."""
    chances = 1 / np.arange(1, experts + 1)
    for _ in range(32):  # they must add up to top_k, but no token can take an expert twice
        chances = np.minimum(chances * top_k / chances.sum(), 0.999)
    offsets = np.array([NormalDist().inv_cdf(chance) for chance in chances])
    logits = np.random.default_rng(0).standard_normal((tokens, experts)) + offsets
    return np.argsort(-logits)[:, :top_k]


def _patterns(spec: vklab.MoESpec, tokens: int) -> dict[str, np.ndarray]:
    return {
        "uniform": uniform_ids(tokens, spec.experts, spec.top_k),
        "zipf": zipf_ids(tokens, spec.experts, spec.top_k),
    }


def replayable(spec: vklab.MoESpec, device: vklab.Device) -> vklab.MoESpec:
    """The spec with nothing that could overrule a recorded choice. For a CPU it is as narrow as a replay allows."""
    if device.capabilities.on_cpu:
        d_model = 64 * math.ceil(2 * spec.experts / 64)  # a replay needs two columns for each expert
        return vklab.MoESpec(spec.experts, spec.top_k, d_model, 128, "q8_0", name=f"{spec.name}, narrowed")
    return replace(spec, selection_bias=False, groups=1, groups_kept=1)


def _curves(rows: pd.DataFrame, x: str, y: alt.Y) -> alt.Chart:
    """A curve for each routing. The patterns come first, so they have the same colours in every chart."""
    if x == "tokens":
        batches = rows["tokens"].unique().tolist()
        across = alt.X("tokens:Q", title="batch (tokens)", scale=LOG_SCALE).axis(values=batches, gridColor=GRID)
    else:
        across = alt.X(f"{x}:Q").axis(gridColor=GRID, tickMinStep=1)
    by_routing = dict(zip(rows["routing"].unique(), _ROUTING_COLOURS, strict=False))
    tips = tooltips(rows, rows.columns)
    lines = charts.plot(rows).mark_line(point=True)
    return lines.encode(across, y.axis(gridColor=GRID), colours("routing", by_routing), tooltip=tips)


def loads(trace: np.ndarray, spec: vklab.MoESpec) -> Iterator[Part]:
    """Every expert's load in every layer, and each layer's imbalance beside the synthetic patterns'."""
    tokens = trace.shape[1]
    patterns = _patterns(spec, tokens)
    real = np.array([imbalance(ids, spec.experts) for ids in trace])
    synthetic = {name: imbalance(ids, spec.experts) for name, ids in patterns.items()}
    yield (
        f"A layer's busiest expert gets **{real.min():.1f} to {real.max():.1f} times** the mean load; the most is in "
        f"layer {real.argmax()}. Uniform routing gives {synthetic['uniform']:.1f} by chance, and Zipf gives "
        f"{synthetic['zipf']:.1f}. An expert that every token chose would have {spec.experts / spec.top_k:.3g}. "
        f"By entropy, the median layer is as even as {np.median([evenness(ids) for ids in trace]):.0f} equally busy "
        f"experts; uniform is {evenness(patterns['uniform']):.0f}, and Zipf {evenness(patterns['zipf']):.0f}."
    )

    shares = pd.DataFrame([np.bincount(ids.ravel(), minlength=spec.experts) / tokens for ids in trace])
    cells = shares.rename_axis("layer").reset_index().melt("layer", var_name="expert", value_name="share")
    ticks = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4)
    heat_map = charts.plot(cells).mark_rect()
    heat_map = heat_map.encode(
        alt.X("layer:N", axis=ticks),
        alt.Y("expert:N", axis=ticks),
        alt.Color("share:Q", title="of tokens").scale(scheme="viridis", domainMin=0).legend(format=".0%"),
        tooltip=tooltips(cells, cells.columns),
    )
    by_layer = pd.DataFrame({**synthetic, "real": real}).rename_axis("layer").reset_index()
    points = by_layer.melt("layer", var_name="routing", value_name="imbalance")
    curves = _curves(points, "layer", alt.Y("imbalance:Q", title="busiest expert ÷ mean").scale(zero=False))
    note = f"{spec.name}, {tokens:,} tokens; an even share is {spec.top_k / spec.experts:.0%}"
    yield side_by_side(
        charts.frame(heat_map, pd.DataFrame(), "Load by expert", note, width=290),
        charts.frame(curves, pd.DataFrame(), "Imbalance by layer", width=290),
    )


def experts_read(trace: np.ndarray, spec: vklab.MoESpec) -> Iterator[Part]:
    """How many experts a batch reads under each routing."""
    length = trace.shape[1]
    traces = {name: ids[None] for name, ids in _patterns(spec, length).items()}
    traces["real"] = trace
    traces["real, shuffled"] = trace[:, np.random.default_rng(0).permutation(length)]
    batches = pd.Index([2**power for power in range(length.bit_length())], name="tokens")
    read = pd.DataFrame(index=batches)
    for name, ids in traces.items():
        read[name] = [mean_experts_read(ids, tokens) for tokens in batches]

    best = read.iloc[int((read["real"] / read["uniform"]).argmin())]
    yield (
        f"Real routing saves the largest share at batch {best.name}: **{best['real']:.1f} experts, against "
        f"{best['uniform']:.1f}** for uniform. Shuffled, the same tokens read {best['real, shuffled']:.1f}."
    )
    points = read.reset_index().melt("tokens", var_name="routing", value_name="experts")
    curves = _curves(points, "tokens", alt.Y("experts:Q", title="experts read").scale(zero=False))
    yield charts.frame(curves, pd.DataFrame(), f"Experts whose weights a batch reads, of {spec.experts}", height=240)


def hit_rates(rates: pd.DataFrame, spec: vklab.MoESpec) -> Iterator[Part]:
    """`rates` has a row for each size of the cache, and a column for each policy."""
    half = rates.iloc[np.abs(rates.index - spec.experts / 2).argmin()]
    shares = ", ".join(f"{policy} **{rate:.0%}**" for policy, rate in half.items())
    yield f"The hits with {half.name} of {spec.experts} experts in each layer's cache: {shares}."
    points = rates.rename_axis("size").reset_index().melt("size", var_name="policy", value_name="hit rate")
    lines = charts.plot(points).mark_line(point=True)
    lines = lines.encode(
        alt.X("size:Q", title="experts in each layer's cache").scale(zero=False).axis(gridColor=GRID, tickMinStep=1),
        alt.Y("hit rate:Q").axis(format=".0%", gridColor=GRID),
        colours("policy", dict(zip(rates.columns, _ROUTING_COLOURS, strict=False))),
        tooltip=tooltips(points, points.columns),
    )
    yield charts.frame(lines, pd.DataFrame(), "Slots whose expert is in the cache", spec.name, height=240)


def replayed(table: pd.DataFrame) -> Iterator[Part]:
    """Each routing's time against uniform routing's."""
    rows = right_rows(table).sort_values("tokens", kind="stable")
    uniform = rows_by("tokens", right_rows(table[table["routing"] == "uniform"]))
    rows = rows[rows["tokens"].isin(list(uniform))]
    yield f"Each routing against uniform, on {layer_of(rows)}, up to {rows['tokens'].max()} tokens."

    one_token_us = rows.loc[rows["tokens"] == 1, "time_us"]
    drift = one_token_us.max() / one_token_us.min() - 1
    if drift > _MOST_DRIFT:
        yield (
            f"**No verdict:** one token is the same work under any routing, yet those times differ by {drift:.0%}. "
            "The machine was too busy; measure again."
        )
        return
    lines = []
    for tokens, usual in uniform.items():
        line = {"tokens": tokens, "kernel": usual["variant"], "uniform (µs)": f"{usual['time_us']:,.1f}"}
        for _, row in rows[(rows["tokens"] == tokens) & (rows["routing"] != "uniform")].iterrows():
            line[row["routing"]] = against(row, usual)
        lines.append(line)
    yield pd.DataFrame(lines)

    uniform_us = rows["tokens"].map({tokens: row["time_us"] for tokens, row in uniform.items()})
    points = rows[["routing", "tokens", "time_us"]].assign(ratio=rows["time_us"] / uniform_us)
    times = _curves(points, "tokens", alt.Y("time_us:Q", title=TIME_TITLE, scale=LOG_SCALE))
    ratios = _curves(points, "tokens", alt.Y("ratio:Q", title="time ÷ time under uniform routing").scale(zero=False))
    yield side_by_side(
        charts.frame(times, table, "Time per layer", width=270, height=240),
        charts.frame(ratios, table, "Against uniform routing", width=270, height=240),
    )
