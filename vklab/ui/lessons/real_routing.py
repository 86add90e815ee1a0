"""Lesson 06: how uneven a real model's routing is, and what that does to the time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

import vklab
from vklab.files import FilePath, check_path
from vklab.gpu.device import Device
from vklab.kernels.layout import padded
from vklab.moe.presets import preset
from vklab.moe.routing import Routing, check_routing
from vklab.moe.spec import MoESpec
from vklab.paths import DATA
from vklab.results.ties import LEAST_GAP, NOISE
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly, sweep_ids
from vklab.ui.lessons.ladder import tile_picture
from vklab.ui.lessons.rows import against, layer_of, right_rows, rows_by
from vklab.ui.palette import GREY
from vklab.ui.stills import Part

TRACE = DATA / "routing-granite-1b.npy"  # scripts/record_routing.py says how it was made
MODEL = preset("granite-1b")
MAX_IDS = 1 << 26
_COLOURS = [GREY, "#997700", "#EE3377", "#33BBEE"]


def load_routing(path: FilePath = TRACE, spec: MoESpec = MODEL) -> np.ndarray:
    """Ids [layers, tokens, top_k] that suit `spec`, from a .npy file. One of [tokens, top_k] is a single layer."""
    path = check_path("path", path)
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
    layers = stored.reshape(-1, *stored.shape[-2:])
    for index, ids in enumerate(layers):
        try:
            check_routing(spec, ids)
        except ValueError as error:
            raise ValueError(f"layer {index} of {path} does not suit the spec {spec.name}: {error}") from None
    return np.array(layers, np.int32)


def imbalance(ids: np.ndarray, experts: int) -> float:
    """The busiest expert's load over the mean: 1 is even, and experts ÷ top_k is the most that can be."""
    return float(np.bincount(ids.ravel()).max() * experts / ids.size)


def evenness(ids: np.ndarray) -> float:
    """How many equally busy experts would give the entropy of these loads."""
    shares = np.unique(ids, return_counts=True)[1] / ids.size
    return float(np.exp(-shares @ np.log(shares)))


def replayable(spec: MoESpec, on_cpu: bool) -> MoESpec:
    """The spec with nothing that could overrule a recorded choice. For a CPU it is as narrow as a replay allows."""
    if on_cpu:
        return MoESpec(spec.experts, spec.top_k, padded(2 * spec.experts), 128, "q8_0", name=f"{spec.name}, narrowed")
    return replace(spec, selection_bias=False, groups=1, groups_kept=1)


def replay(device: Device, trace: np.ndarray, spec: MoESpec = MODEL) -> pd.DataFrame:
    """The plan's choice under uniform and Zipf routing, and under the trace's most and least even layers.

    No batch is longer than the trace, whose ids would otherwise be repeated.
    """
    order = np.argsort([evenness(ids) for ids in trace])
    routings: Mapping[str, Routing] = {"uniform": "uniform", "zipf": "zipf"} | {
        f"real layer {layer}": trace[layer] for layer in (order[-1], order[0])
    }
    spec, longest = replayable(spec, device.capabilities.on_cpu), 32 if device.capabilities.on_cpu else 512
    batches = list(dict.fromkeys(min(tokens, longest, trace.shape[1]) for tokens in (512, 128, 32, 8, 4, 1)))
    return pd.concat(
        [
            vklab.sweep(spec, batches, routing=routing, **quickly(device)).assign(routing=name)
            for name, routing in routings.items()
        ],
        ignore_index=True,
    )


@experiment
def real_routing(device: Device) -> pd.DataFrame:
    """granite-1b's layer under its own recorded routing, and under uniform and Zipf routing."""
    return replay(device, load_routing())


def _patterns(spec: MoESpec, tokens: int) -> dict[str, np.ndarray]:
    """The ids that the lab's synthetic patterns give."""
    plain = MoESpec(spec.experts, spec.top_k, spec.d_model, spec.d_ff)
    return {name: sweep_ids(plain, name, tokens) for name in ("uniform", "zipf")}


def _curves(rows: pd.DataFrame, x: str, y: str, title: str, width: int, height: int = 240, **options: Any) -> Part:
    """A curve for each routing. The patterns come first, so that they have the same colours in every chart."""
    chart = charts.curves(rows, x, y, "routing", title=title, **options)
    for each in chart.layer:
        each.encoding.color["scale"] = {"domain": rows["routing"].unique().tolist(), "range": _COLOURS}
        each.encoding.y["scale"]["zero"] = False
    return chart.properties(width=width, height=height)


def loads(trace: np.ndarray, spec: MoESpec) -> Iterator[Part]:
    """Every expert's load in every layer, and each layer's imbalance between the synthetic patterns."""
    tokens, patterns = trace.shape[1], _patterns(spec, trace.shape[1])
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
    ticks: Any = {"labelAngle": 0, "labelOverlap": True, "labelSeparation": 4}
    share = alt.Color("share:Q", title="of tokens").scale(scheme="viridis", domainMin=0).legend(format=".0%")
    place = alt.X("layer:N", axis=ticks), alt.Y("expert:N", axis=ticks)
    heat = charts.plot(cells).mark_rect().encode(*place, share, tooltip=charts.tooltips(cells, cells.columns))
    note = f"{spec.name}, {tokens:,} tokens; an even share is {spec.top_k / spec.experts:.0%}"
    height = "busiest expert ÷ mean"
    lines = pd.DataFrame(synthetic | {"real": real}).rename_axis("layer").reset_index()
    lines = lines.melt("layer", var_name="routing", value_name=height)
    yield charts.side_by_side(
        charts.frame(heat, pd.DataFrame(), "Load by expert", note, width=290),
        _curves(lines, "layer", height, "Imbalance by layer", 290, 300, log_x=False, log_y=False),
    )


def layer_tiles(trace: np.ndarray, spec: MoESpec, index: int, tokens: int, tile_tokens: int) -> Iterator[Part]:
    ids = trace[index, :tokens]
    return tile_picture(ids, spec.experts, tile_tokens, f"layer {index} of {spec.name}, the first {len(ids)} tokens")


def mean_experts_read(trace: np.ndarray, tokens: int) -> float:
    """Over all layers and all whole batches of so many consecutive tokens."""
    batches = trace[:, : trace.shape[1] // tokens * tokens].reshape(-1, tokens * trace.shape[2])
    return 1 + float(np.count_nonzero(np.diff(np.sort(batches)), axis=1).mean())


def experts_read(trace: np.ndarray, spec: MoESpec) -> Iterator[Part]:
    shuffled = trace[:, np.random.default_rng(0).permutation(trace.shape[1])]
    traces = {name: ids[None] for name, ids in _patterns(spec, trace.shape[1]).items()}
    traces |= {"real": trace, "real, shuffled": shuffled}
    batches = pd.Index([1 << n for n in range(trace.shape[1].bit_length())], name="tokens")
    read = pd.DataFrame({name: [mean_experts_read(ids, n) for n in batches] for name, ids in traces.items()}, batches)
    there = read.iloc[int((read["real"] / read["uniform"]).argmin())]
    yield (
        f"Real routing saves the largest share at batch {there.name}: **{there['real']:.1f} experts, against "
        f"{there['uniform']:.1f}** for uniform. Shuffled, the same tokens read {there['real, shuffled']:.1f}."
    )
    rows = read.reset_index().melt("tokens", var_name="routing", value_name="experts read")
    title = f"Experts whose weights a batch reads, of {spec.experts}"
    yield _curves(rows, "tokens", "experts read", title, 520, log_y=False)


def replayed(table: pd.DataFrame) -> Iterator[Part]:
    """Each routing's time against uniform routing's."""
    rows = right_rows(table).sort_values("tokens", kind="stable")
    uniform = rows_by("tokens", rows[rows["routing"] == "uniform"])
    alone = rows[rows["tokens"] == 1]["time_us"]  # the same work under any routing
    drift = alone.max() / alone.min() - 1 if len(alone) else 0
    summary = {
        tokens: {"tokens": tokens, "kernel": row["kernel"], "uniform (µs)": f"{row['time_us']:,.1f}"}
        for tokens, row in uniform.items()
    }
    for _, row in rows[(rows["routing"] != "uniform") & rows["tokens"].isin(list(uniform))].iterrows():
        summary[row["tokens"]][row["routing"]] = NOISE if drift > LEAST_GAP else against(row, uniform[row["tokens"]])
    yield f"Each routing against uniform, on {layer_of(rows)}, up to {rows['tokens'].max()} tokens."
    if drift > LEAST_GAP:
        yield f"One token is the same work under any routing, yet those times differ by {drift:.0%}. Measure again."
    yield pd.DataFrame(summary.values())
    ratio = "time ÷ time under uniform routing"
    table = table.assign(
        **{ratio: table["time_us"] / table["tokens"].map({n: row["time_us"] for n, row in uniform.items()})}
    )
    yield charts.side_by_side(
        _curves(table, "tokens", "time_us", "Time per layer", 270),
        _curves(table, "tokens", ratio, "Against uniform routing", 270, log_y=False),
    )
