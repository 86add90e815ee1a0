"""Lesson 03: mat-vec or mat-mat."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from ipywidgets import Checkbox, Dropdown, ToggleButtons

import vklab
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.moe.presets import preset
from vklab.moe.spec import MAX_EXPERTS, MoESpec
from vklab.policies import MATVEC_RULES, MatvecRule, find_crossover, rule_losses
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly
from vklab.ui.lessons.first_run import PHASES, first_run_costs
from vklab.ui.lessons.source import LIVE, RECORDED, Panel, Part, Source
from vklab.ui.palette import GRID, INK, colour

FAMILIES = ("like llama.cpp", "tuned")
_NOISE = 1.1  # with so few samples, a smaller ratio is a tie
_PHASES = dict(zip(PHASES, ("#997700", "#33BBEE", "#EE3377", "#225555"), strict=True))


def _spec(device: Device) -> MoESpec:
    """The model of the proposal, or one as narrow as can be."""
    return MoESpec(256, 2, 64, 64, "q8_0", name="small") if device.capabilities.on_cpu else preset("qwen3.6-35b")


def _families(device: Device) -> dict[str, dict[str, Any]]:
    """The axes for a mat-vec and a mat-mat of each family. The tuned two are what the plan takes at the extremes."""
    extremes = (replace(_spec(device), experts=MAX_EXPERTS), 1), (preset("granite-1b"), 4096)
    tuned = [vklab.explain(spec, tokens, device=device.capabilities).variant for spec, tokens in extremes]
    one_tile = (
        {"tunables": {"tile_tokens": 8}} if device.capabilities.on_cpu else {}
    )  # a CPU takes seconds to compile each
    axes: list[dict[str, Any]] = [{"variant": ["matvec", "tiled_counted"], "fuse_glu": False}, {"variant": tuned}]
    return {family: each | one_tile | quickly(device) for family, each in zip(FAMILIES, axes, strict=True)}


@experiment
def crossover_map(device: Device) -> pd.DataFrame:
    """Both families' mat-vec and mat-mat, over experts and batch."""
    experts = (16, 64, 256) if device.capabilities.on_cpu else (16, 32, 64, 128, 256)
    batches = (256, 64, 32, 16, 8, 1) if device.capabilities.on_cpu else (512, 256, 128, 64, 32, 16, 8, 4, 2, 1)
    cache = "warm" if device.capabilities.on_cpu else "cold"
    return pd.concat(
        vklab.sweep(_spec(device), batches, experts=experts, cache=cache, **axes).assign(family=family)
        for family, axes in _families(device).items()
    )


@experiment
def ggml_cliff(device: Device) -> pd.DataFrame:
    """llama.cpp's own backend on either side of 8 tokens, beside both families, all by the host's clock."""
    families: dict[str, dict[str, Any]] = {"llama.cpp": {"engine": "ggml", **quickly(device)}} | _families(device)
    timing: dict[str, Any] = {
        "clock": "wall",
        "quick": device.capabilities.on_cpu,
    }  # a GPU needs many layers to spread a submission's cost
    return pd.concat(
        vklab.sweep(_spec(device), [256, 64, 32, 16, 9, 8, 4, 1], **axes | timing).assign(family=family)
        for family, axes in families.items()
    )


def _shape(table: pd.DataFrame) -> str:
    return "top {top_k}, {d_model} × {d_ff}, {weights}".format(**table.iloc[0])


def _map(table: pd.DataFrame, scored: pd.DataFrame, marked: str) -> alt.LayerChart:
    """Cells have whole-number places, so that each rule's border can run between them."""
    axes: dict[str, Any] = {}
    for axis, column, title in (("x", "tokens", "batch (tokens)"), ("y", "experts", "experts")):
        values = sorted(set(scored[column].tolist()))
        at = scored[column].map(values.index)
        scored = scored.assign(**{axis: at, f"{axis}1": at - 0.5, f"{axis}2": at + 0.5})
        ticks = {"values": [*range(len(values))], "tickCount": 99, "labelExpr": f"{values}[datum.value]", "grid": False}
        axes[axis] = {"title": title, "axis": ticks, "scale": {"domain": [-0.5, len(values) - 0.5], "nice": False}}
    variants = dict(zip(("mat-vec", "mat-mat"), table["variant"].unique(), strict=True))
    kernels = {f"{kind} wins ({variant})": colour(variant) for kind, variant in variants.items()}
    cells = scored[scored["rule"] == marked]
    cells = cells.assign(
        kernel=cells["winner"].map(dict(zip(variants, kernels, strict=True))),
        depth=np.clip(0.15 + 0.2 * np.log2(cells["speedup"]), 0, 0.55),
        text=cells["speedup"].map("{:.1f}×".format) + np.where(cells["loss"] > _NOISE, " ✗", ""),
    )
    borders = [  # set slightly apart, as they often coincide
        {"rule": rule, "x": max([-0.3, *row["x2"][row["choice"] == "mat-vec"]]) - 0.05 * index, "y": edge}
        for index, (rule, rows) in enumerate(scored.groupby("rule", sort=False))
        for _, row in rows.groupby("y")
        for edge in (row["y1"].iloc[0], row["y2"].iloc[0])
    ]
    tips = ["experts", "tokens", "matvec_us", "matmat_us", "speedup", "choice", "loss"]
    base = charts.plot(cells).encode(tooltip=charts.tooltips(cells, tips))
    boxes = base.mark_rect(stroke="white").encode(
        alt.X("x1:Q", **axes["x"]),
        alt.Y("y1:Q", **axes["y"]),
        alt.FillOpacity("depth:Q", scale=None),
        x2="x2:Q",
        y2="y2:Q",
        fill=charts.legend("kernel", kernels, legend={"labelLimit": 300, "symbolOpacity": 0.55}),
    )
    dashes = alt.StrokeDash("rule:N", title="where a rule leaves the mat-vec", sort=None)
    lines = charts.plot(pd.DataFrame(borders).reset_index()).mark_line(color=INK, clip=True)
    lines = lines.encode(dashes.legend(labelLimit=300, symbolSize=900), x="x:Q", y="y:Q", order="index:Q")
    chart = boxes + lines + base.mark_text(color=INK).encode(x="x:Q", y="y:Q", text="text:N")
    note = f"{_shape(table)}; ✗: “{marked}” picks the loser, at a cost of over {_NOISE - 1:.0%}"
    return charts.frame(chart, table, "Which kernel wins, and by how much", note, width=600, height=230)


def winner_map(source: Source, own_rules: Mapping[str, MatvecRule] | None = None) -> Panel:
    """`own_rules` are scored beside the published ones."""
    rules = {**MATVEC_RULES, **(own_rules or {})}

    def draw(table: pd.DataFrame, family: str, marked: str) -> Iterator[Part]:
        table = table[table["family"] == family]
        scored = rule_losses(cells := find_crossover(table), rules)
        yield _map(table, scored, marked)
        yield pd.DataFrame(
            {
                "rule": rule,
                "wrong picks": f"{(rows['loss'] > _NOISE).sum()} of {len(rows)}",
                "time ÷ best, geometric mean": f"{geometric_mean(rows['loss']):.2f}×",
                "at worst": "{loss:.1f}× (experts {experts}, batch {tokens})".format(
                    **rows.iloc[rows["loss"].argmax()]
                ),
            }
            for rule, rows in scored.groupby("rule", sort=False)
        )
        starts = cells.groupby("experts")["crossover_tokens"].first().map("batch {:.0f}".format, na_action="ignore")
        each = [f"with {experts} experts, {start}" for experts, start in starts.fillna("beyond this map").items()]
        yield f"**Mat-mat wins from here on:** {'; '.join(each)}."

    marked = Dropdown(
        options=[*rules], value=[*(own_rules or ["many experts"])][-1], description="mark the mistakes of"
    )
    return source.panel(draw, crossover_map, family=ToggleButtons(options=FAMILIES), marked=marked)


def judge_proposal(cells: pd.DataFrame) -> str:
    """On the cells of `find_crossover` where the rule "many experts" departs from "upstream"."""
    old, new = (rule_losses(cells, {rule: MATVEC_RULES[rule]}) for rule in ("upstream", "many experts"))
    if (ratio := (new["loss"] / old["loss"])[new["choice"] != old["choice"]]).empty:
        return "no answer: nothing right was measured where the two rules differ."
    gains, losses = (ratio < 1 / _NOISE).sum(), (ratio > _NOISE).sum()
    answer = "only in part" if gains and losses else "yes" if gains else "no" if losses else "it makes no difference"
    worst = "{tokens} tokens and {experts} experts".format(**new.loc[ratio.index].iloc[ratio.argmax()])
    return (
        f"**{answer}.** Of the {len(ratio)} cells that it changes, it speeds up {gains} and slows down {losses}. "
        f"There it takes from {ratio.min():.2f}× to **{ratio.max():.2f}×** upstream's time (worst at {worst}), "
        f"and {geometric_mean(ratio):.2f}× in the geometric mean."
    )


def proposal(source: Source) -> Panel:
    def draw(table: pd.DataFrame) -> Iterator[Part]:
        for family, rows in table.groupby("family", sort=False):
            kernels = " against ".join(f"`{variant}`" for variant in rows["variant"].unique())
            yield f"For the family “{family}”, {kernels}: {judge_proposal(find_crossover(rows))}"

    return source.panel(draw, crossover_map)


def cliff(source: Source) -> Panel:
    def draw(origin: str, family: str, patient: bool) -> Iterator[Part]:
        if origin == LIVE and source.device.capabilities.on_cpu and not patient:
            origin = RECORDED
            yield "llama.cpp can take minutes to start on a CPU, so **this is the recording** until you tick the box."
        table = source.table(ggml_cliff, origin)
        table = table[table["family"].isin([family, "llama.cpp"])]
        title = f"A layer of {table['experts'].iloc[0]} experts, {_shape(table)}, by the host's clock"
        yield charts.curves(table, y="time_us", title=title)
        ggml = table[table["engine"] == "ggml"]
        times = charts.results(ggml).set_index("tokens")["time_us"].sort_index()
        if not {4, 8, 9} <= set(times.index):
            raise Unsupported(f"llama.cpp's backend gave no figures: {ggml['reason'].max()}")
        yield (
            f"Here llama.cpp (`ggml`) goes from "
            f"{times[8]:,.0f} µs at 8 tokens to {times[9]:,.0f} µs at 9: **{times[9] / times[8]:.2f}×** the time for "
            f"{9 / 8:.2f}× the work."
        )
        tiled = times[times.index > 8]
        matvec = times[8] + (tiled.index.to_series() - 8) * (times[8] - times[4]) / 4
        yield "**An estimate** for its own mat-vec beyond 8 tokens, by extending the straight line from 4 to 8:"
        columns = {"mat-mat, measured (µs)": tiled, "mat-vec, estimated (µs)": matvec}
        estimate = pd.DataFrame(columns).map("{:,.0f}".format)
        yield estimate.assign(**{"mat-vec ÷ mat-mat": (matvec / tiled).map("{:.2f}×".format)}).reset_index()

    patient = Checkbox(description="run llama.cpp on this CPU", indent=False)
    patient.layout.display = None if source.device.capabilities.on_cpu else "none"
    return Panel(draw, origin=source, family=ToggleButtons(options=FAMILIES), patient=patient)


def first_run(source: Source) -> Panel:
    def draw(table: pd.DataFrame) -> Iterator[Part]:
        for row in table[table["status"] != "ok"].drop_duplicates("experts").itertuples():
            yield f"**With {row.experts} experts it went wrong:** {row.reason}"
        if (rows := charts.results(table)).empty:
            return
        title = "From source to result: a tiled mul_mat_id at 32 tokens, validation on"
        log: Any = {"type": "log", "nice": False, "padding": 12}
        x = alt.X("experts:Q", scale=log).axis(gridColor=GRID, values=rows["experts"].unique().tolist())
        y = alt.Y("time_ms:Q", title="time (ms)", scale=log).axis(gridColor=GRID, format=",.3~r")
        tips = charts.tooltips(rows, ["phase", "experts", "time_ms"])
        lines = charts.plot(rows).mark_line(point=True).encode(x, y, charts.legend("phase", _PHASES), tooltip=tips)
        yield charts.frame(lines, table.drop_duplicates("experts"), title)
        times = rows.pivot(index="experts", columns="phase", values="time_ms")[[*PHASES]].add_suffix(" (ms)")
        yield times.rename_axis(columns=None).round(1).reset_index()
        building = times.iloc[:, :2].sum(axis=1)
        yield (
            f"With {times.index[-1]} experts, compilation and pipeline creation take "
            f"**{building.iloc[-1] / building.iloc[0]:.1f}×** as long as with {times.index[0]}. "
            "Each figure is a single timing."
        )
        if rows["pipeline"].nunique() == 1:
            yield "The driver was given **the same SPIR-V and the same constants** at every expert count."
        else:
            yield f"The driver was given **{rows['pipeline'].nunique()} different pipelines** to compile."
        if len(rows) == len(table):
            yield "Every result was right, nothing hung, and the validation layer reported nothing."

    return source.panel(draw, first_run_costs)
