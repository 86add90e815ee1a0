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
from vklab.kernels.names import VARIANTS
from vklab.moe.presets import preset
from vklab.moe.spec import MAX_EXPERTS, MoESpec
from vklab.policies import MATVEC_RULES, MatvecRule, find_crossover, rule_losses
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly
from vklab.ui.lessons.first_run import PHASES, first_run_costs
from vklab.ui.lessons.rows import against, right_rows, rows_by
from vklab.ui.lessons.source import LIVE, RECORDED, Panel, Source
from vklab.ui.palette import GREY, GRID, INK, colour
from vklab.ui.stills import Part

FAMILIES = ("like llama.cpp", "tuned")
_UNCLEAR = "≈ a tie, or noise"
_PHASES = dict(zip(PHASES, ("#997700", "#33BBEE", "#EE3377", "#225555"), strict=True))


def _spec(device: Device) -> MoESpec:
    """The model of the proposal, or one as narrow as can be."""
    return MoESpec(256, 2, 64, 64, "q8_0", name="small") if device.capabilities.on_cpu else preset("qwen3.6-35b")


def _families(device: Device) -> dict[str, dict[str, Any]]:
    """The axes for a mat-vec and a mat-mat of each family. The tuned two are what the plan takes at the extremes."""
    extremes = (replace(_spec(device), experts=MAX_EXPERTS), 1), (preset("granite-1b"), 4096)
    tuned = [vklab.explain(spec, tokens, device=device.capabilities).variant for spec, tokens in extremes]
    # A CPU takes seconds to compile each tile.
    one_tile = {"tunables": {"tile_tokens": 8}} if device.capabilities.on_cpu else {}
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
    rivals: dict[str, dict[str, Any]] = {"llama.cpp": {"engine": "ggml", **quickly(device)}} | _families(device)
    # A GPU needs many layers to spread a submission's cost.
    timing: dict[str, Any] = {"clock": "wall", "quick": device.capabilities.on_cpu}
    return pd.concat(
        vklab.sweep(_spec(device), [256, 64, 32, 16, 9, 8, 4, 1], **axes | timing).assign(family=family)
        for family, axes in rivals.items()
    )


def _shape(table: pd.DataFrame) -> str:
    return "top {top_k}, {d_model} × {d_ff}, {weights}".format(**table.iloc[0])


def _loses(scored: pd.DataFrame) -> pd.Series:
    return scored["clear"] & (scored["choice"] != scored["winner"])


def winner_chart(table: pd.DataFrame, scored: pd.DataFrame, marked: str) -> alt.LayerChart:
    """The map of `rule_losses`, with each rule's border, and a cross where the rule `marked` loses."""
    axes: dict[str, Any] = {}  # cells have whole-number places, so that a border can run between them
    for axis, column, title in (("x", "tokens", "batch (tokens)"), ("y", "experts", "experts")):
        values = sorted(set(scored[column].tolist()))
        at = scored[column].map(values.index)
        scored = scored.assign(**{axis: at, f"{axis}1": at - 0.5, f"{axis}2": at + 0.5})
        ticks = {"values": [*range(len(values))], "tickCount": 99, "labelExpr": f"{values}[datum.value]", "grid": False}
        axes[axis] = {"title": title, "axis": ticks, "scale": {"domain": [-0.5, len(values) - 0.5], "nice": False}}
    variants = {"mat-mat" if VARIANTS[name].gather else "mat-vec": name for name in charts.results(table)["variant"]}
    names = {kind: f"{kind} wins ({variant})" for kind, variant in variants.items()}
    kernels = {names[kind]: colour(variant) for kind, variant in variants.items()} | {_UNCLEAR: GREY}
    cells = scored[scored["rule"] == marked]
    cells = cells.assign(
        kernel=cells["winner"].map(names).where(cells["clear"], _UNCLEAR),
        depth=np.clip(0.15 + 0.2 * np.log2(cells["speedup"]), 0, 0.55),
        text=cells["speedup"].map("{:.1f}×".format).where(cells["clear"], "≈") + np.where(_loses(cells), " ✗", ""),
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
    note = f"{_shape(table)}; ✗: “{marked}” picks the loser"
    return charts.frame(chart, table, "Which kernel wins, and by how much", note, width=600, height=230)


def scores(scored: pd.DataFrame) -> Iterator[Part]:
    """What each rule of `rule_losses` loses, and where the crossover lies. A tie or noise is no loss."""
    scored = scored.assign(loss=scored["loss"].where(scored["clear"], 1.0))
    worst = "{loss:.1f}× (experts {experts}, batch {tokens})"
    yield pd.DataFrame(
        {
            "rule": rule,
            "wrong picks": f"{_loses(rows).sum()} of {len(rows)}",
            "time ÷ best, geometric mean": f"{geometric_mean(rows['loss']):.2f}×",
            "at worst": worst.format(**rows.iloc[rows["loss"].argmax()]) if _loses(rows).any() else "",
        }
        for rule, rows in scored.groupby("rule", sort=False)
    )
    starts = scored.groupby("experts")["crossover_tokens"].first().map("batch {:.0f}".format, na_action="ignore")
    each = [f"with {experts} experts, {start}" for experts, start in starts.fillna("nowhere on this map").items()]
    yield f"**Mat-mat clearly wins from here on:** {'; '.join(each)}."


def winner_map(source: Source, own_rules: Mapping[str, MatvecRule] | None = None) -> Panel:
    """`own_rules` are scored beside the published ones."""
    rules = {**MATVEC_RULES, **(own_rules or {})}

    def draw(table: pd.DataFrame, family: str, marked: str) -> Iterator[Part]:
        table = table[table["family"] == family]
        scored = rule_losses(find_crossover(table), rules)
        yield winner_chart(table, scored, marked)
        yield from scores(scored)

    marked = Dropdown(options=[*rules], value=[*(own_rules or ["many experts"])][-1], description="mark the losses of")
    return source.panel(draw, crossover_map, family=ToggleButtons(options=FAMILIES), marked=marked)


def judge_proposal(cells: pd.DataFrame) -> str:
    """On the cells of `find_crossover` where the rule "many experts" departs from "upstream"."""
    old, new = (rule_losses(cells, {rule: MATVEC_RULES[rule]}) for rule in ("upstream", "many experts"))
    if (ratio := (new["loss"] / old["loss"])[new["choice"] != old["choice"]]).empty:
        return "no answer: nothing right was measured where the two rules differ."
    gains, losses = (_loses(scored).loc[ratio.index].sum() for scored in (old, new))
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


def step_at_nine(table: pd.DataFrame) -> str:
    rows = rows_by("tokens", right_rows(table[table["engine"] == "ggml"]))
    if not {8, 9} <= set(rows):
        raise Unsupported("llama.cpp's backend has no figures here for 8 and 9 tokens.")
    return (
        f"llama.cpp (`ggml`) goes from {rows[8]['time_us']:,.0f} µs at 8 tokens to {rows[9]['time_us']:,.0f} µs at 9. "
        f"For {9 / 8:.2f}× the work, that is **{against(rows[9], rows[8])}**."
    )


def cliff(source: Source) -> Panel:
    def draw(origin: str, family: str, patient: bool) -> Iterator[Part]:
        if origin == LIVE and source.device.capabilities.on_cpu and not patient:
            origin = RECORDED
            yield "llama.cpp can take minutes to start on a CPU, so **this is the recording** until you tick the box."
        table = source.table(ggml_cliff, origin)
        table = table[table["family"].isin([family, "llama.cpp"])]
        yield f"Figures: **{table['device'].iloc[0]}**."
        title = f"A layer of {table['experts'].iloc[0]} experts, {_shape(table)}, by the host's clock"
        yield charts.curves(table, y="time_us", title=title)
        ggml = table[table["engine"] == "ggml"]
        times = charts.results(ggml).set_index("tokens")["time_us"].sort_index()
        if not {4, 8, 9} <= set(times.index):
            raise Unsupported(f"llama.cpp's backend gave no figures: {ggml['reason'].max()}")
        yield step_at_nine(ggml)
        tiled = times[times.index > 8]
        matvec = times[8] + (tiled.index.to_series() - 8) * (times[8] - times[4]) / 4
        yield "**An estimate** for its own mat-vec beyond 8 tokens, by extending the straight line from 4 to 8:"
        columns = {"mat-mat, measured (µs)": tiled, "mat-vec, estimated (µs)": matvec}
        estimate = pd.DataFrame(columns).map("{:,.0f}".format)
        yield estimate.assign(**{"mat-vec ÷ mat-mat": (matvec / tiled).map("{:.2f}×".format)}).reset_index()

    patient = Checkbox(description="run llama.cpp on this CPU", indent=False)
    patient.layout.display = None if source.device.capabilities.on_cpu else "none"
    return Panel(draw, origin=source, family=ToggleButtons(options=FAMILIES), patient=patient)


def first_run_figures(table: pd.DataFrame) -> Iterator[Part]:
    """The phases of `first_run_costs` against the expert count."""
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
    yield "Each figure is a single timing, so small differences mean nothing."
    if rows["pipeline"].nunique() == 1:
        yield "The driver was given **the same SPIR-V and the same constants** at every expert count."
    else:
        yield f"The driver was given **{rows['pipeline'].nunique()} different pipelines** to compile."
    if len(rows) == len(table):
        yield "Every result was right, nothing hung, and the validation layer reported nothing."


def first_run(source: Source) -> Panel:
    return source.panel(first_run_figures, first_run_costs)
