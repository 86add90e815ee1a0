"""Lesson 01: the router."""

from collections.abc import Callable, Iterator
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from ipywidgets import BoundedFloatText, IntSlider, SelectionSlider, ToggleButtons

import vklab
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.kernels.ops import topk_moe
from vklab.kernels.product import next_power_of_two
from vklab.moe.presets import preset
from vklab.paths import DATA
from vklab.policies import ROUTER_RULES
from vklab.results.intervals import student_quantile
from vklab.results.ties import doubt
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly
from vklab.ui.lessons.lanes import lane_grid
from vklab.ui.lessons.rows import against, right_rows, rows_by, versus
from vklab.ui.lessons.source import Panel, Source
from vklab.ui.palette import GREY, GRID, INK, colour
from vklab.ui.stills import Part

GRANITE, GRANITE_LAYERS = preset("granite-3b"), 32
_EXPERTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 64, 96, 128, 160, 256, 384, 512, 768, 1024)
_STATES = {
    "padding": "#EEEEEE",
    "in the running": "#CCE4F4",
    "its lane's best": "#77AADD",
    "wins this round": "#EE8866",
    "chosen earlier": "#EEDD88",
}


@experiment
def router_times(device: Device) -> pd.DataFrame:
    """Both routers over experts and top_k for one token, and at Granite's shape for a prompt."""
    both: dict[str, Any] = {"op": "topk_moe", "router": ["fused", "chain"], "cache": "warm", **quickly(device)}
    one_token = vklab.sweep(
        GRANITE, 1, experts=_EXPERTS, top_k=[1, 4, 8] + [32] * (not device.capabilities.on_cpu), **both
    )
    return pd.concat([one_token, vklab.sweep(GRANITE, 512, **both)]).query("top_k <= experts")


def selection_rounds(source: Source) -> Panel:
    """One token's logits in a subgroup's registers. The winners are those that the fused shader gives."""

    def draw(experts: int, size: int, turn: int) -> Iterator[Part]:
        logits = np.random.default_rng(1).permutation(experts) + 1
        turn, padded = min(turn, experts), next_power_of_two(experts)
        chosen = topk_moe(logits[None], turn, subgroup_size=size, device=source.device)[0][0]
        cells = pd.DataFrame({"expert": range(max(padded, size))})
        cells = cells.assign(logit=pd.Series(logits, dtype="Int64"), column=cells["expert"] % size, state="padding")
        running = cells[cells["logit"].notna()].drop(chosen[:-1])
        best = running.groupby("column")["logit"].idxmax()
        for state, where in zip([*_STATES][1:], (running.index, best, chosen[-1:], chosen[:-1]), strict=True):
            cells.loc[where, "state"] = state
        cells = cells.assign(
            row=[f"register {n // size}" for n in cells["expert"]], text=cells["logit"].astype("string")
        )
        grid = lane_grid(cells.fillna({"text": "–"}), _STATES, ["expert", "logit", "state"])
        title, note = f"Round {turn}: each box is an expert's logit", f"winners from {source.device.capabilities.label}"
        yield charts.frame(grid, pd.DataFrame(), title, note, width=24 * size, height=24 * (len(cells) // size))
        yield (
            f"{experts} experts take {len(cells) // size} × {size} places, of which **{len(cells) - experts} are "
            f"padding**. Round {turn} goes to **expert {chosen[-1]}**, in lane {chosen[-1] % size}. "
            f"Chosen so far: `{chosen.tolist()}`."
        )

    size = SelectionSlider(value=16, options=(8, 16, 32), description="subgroup size", continuous_update=False)
    experts = IntSlider(GRANITE.experts, 1, 128, description="experts", continuous_update=False)
    return Panel(draw, experts=experts, size=size, turn=IntSlider(3, 1, GRANITE.top_k, description="round"))


def granite_rows(table: pd.DataFrame, tokens: int = 1) -> pd.DataFrame:
    """Both routers' rows at Granite's shape, by router."""
    rows = right_rows(table.query(f"experts == {GRANITE.experts} and top_k == {GRANITE.top_k} and tokens == {tokens}"))
    if len(rows) < 2:
        raise Unsupported(f"A router gave no right result here: {'; '.join(set(table['reason']) - {''})}")
    return rows.set_index("router", drop=False).rename_axis(None)


def saving_us(table: pd.DataFrame, tokens: int = 1) -> float:
    """What the fused router saves in one layer of Granite. A tie or noise saves nothing."""
    rows = rows_by("router", granite_rows(table, tokens))
    return 0.0 if doubt(rows["chain"], rows["fused"]) else rows["chain"]["time_us"] - rows["fused"]["time_us"]


def with_band(chart: alt.LayerChart, taken: pd.DataFrame, y: str) -> alt.LayerChart:
    """A chart of curves over experts, with a grey band through the rows that a rule takes."""
    taken = charts.results(taken).assign(y=taken[y])[["experts", "y"]]
    granite = taken[taken["experts"] == GRANITE.experts].assign(label=f"↑ Granite, {GRANITE.experts} experts")
    band = charts.plot(taken).mark_line(color=GREY, strokeWidth=7, opacity=0.4, strokeJoin="round")
    label = charts.plot(granite).mark_text(align="left", dx=-3, dy=15).encode(text="label:N")
    chart.layer = [band.encode(x="experts:Q", y="y:Q"), *chart.layer, label.encode(x="experts:Q", y="y:Q")]
    return chart


def rule_verdict(rows: pd.DataFrame, taken: pd.DataFrame) -> str:
    """What a rule loses against the fused router, given all rows of one top_k and those that it takes."""
    fused = rows_by("experts", right_rows(rows).query("router == 'fused'"))
    chained = rows_by("experts", taken[taken["router"] == "chain"])
    verdict = f"This rule takes the chain for **{len(chained)} of these {len(fused)}** counts."
    if (experts := GRANITE.experts) in chained and experts in fused:
        verdict += f" Against the fused router at {experts} experts: **{against(chained[experts], fused[experts])}**."
    return verdict


def dispatches(source: Source) -> Panel:
    def draw(table: pd.DataFrame) -> Iterator[Part]:
        rows = granite_rows(table)
        yield charts.bars(rows, title=f"Routing one token to {GRANITE.top_k} of {GRANITE.experts} experts")
        yield rows[["router", "dispatches", "barriers", "time_us"]]
        yield versus(rows, "router", "chain", "fused")

    return source.panel(draw, router_times)


def saw_tooth(source: Source) -> Panel:
    def draw(table: pd.DataFrame, rule: str, top_k: int) -> Iterator[Part]:
        rows = table.query(f"tokens == 1 and top_k == {top_k}")
        taken = rows[rows["router"] == rows["experts"].map(ROUTER_RULES[rule])]
        verdict = rule_verdict(rows, taken)
        chart = charts.curves(rows, "experts", log_y=False, title=f"The grey band follows the rule “{rule}”")
        yield from (with_band(chart, taken, "tokens_per_s"), verdict)

    top_k = SelectionSlider(value=GRANITE.top_k, options=(1, 4, 8, 32), description="top_k")
    return source.panel(draw, router_times, rule=ToggleButtons(options=[*ROUTER_RULES]), top_k=top_k)


def published_gains() -> pd.DataFrame:
    """Before and after for each card and test, with Welch's t and the gain's 95% interval."""
    table = pd.read_csv(DATA / "published-router.csv").set_index(["device", "test"])
    before, after = (table[table["side"] == side] for side in ("before", "after"))
    variances = [side["stddev_tokens_per_s"] ** 2 / side["repeats"] for side in (before, after)]
    degrees = sum(variances) ** 2 / sum(variance**2 / (before["repeats"] - 1) for variance in variances)
    error, change = (variances[0] + variances[1]) ** 0.5, after["tokens_per_s"] - before["tokens_per_s"]
    radius = error * [student_quantile(0.95, int(each)) for each in np.asarray(degrees)]
    gains = pd.DataFrame({"before": before["tokens_per_s"], "after": after["tokens_per_s"], "t": change / error})
    percent = {"gain": change, "low": change - radius, "high": change + radius}
    gains = gains.assign(**{column: 100 * value / gains["before"] for column, value in percent.items()})
    return gains.assign(tokens=before["prompt_tokens"].clip(lower=1), noise=change.abs() < radius).reset_index()


def predicted_gain(tokens_per_s: float, saving_us: float, layers: int, tokens: int = 1) -> float:
    """In percent, if every layer of a pass over `tokens` saves this much. NaN if that is more than it takes."""
    pass_us, saved_us = 1e6 * tokens / tokens_per_s, layers * saving_us
    return 100 * saved_us / (pass_us - saved_us) if saved_us < pass_us else np.nan


def beside_published(table: pd.DataFrame, predict: Callable[..., float] = predicted_gain) -> Iterator[Part]:
    """The published gains, beside those that `predict` makes of this table's savings."""
    gains = published_gains().sort_values("test", ascending=False, kind="stable")
    gains["case"] = gains["device"].str.removeprefix("NVIDIA GeForce ") + ", " + gains["test"]
    gains["estimate"] = [
        predict(before, saving_us(table, tokens), GRANITE_LAYERS, tokens)
        for before, tokens in zip(gains["before"], gains["tokens"], strict=True)
    ]
    on_cpu = table["device_kind"].eq("cpu").any()
    kinds = {"published, with 95% interval": colour("fused")} | ({} if on_cpu else {"our estimate": INK})
    y, x_title = alt.Y("case:N", title=None, sort=None), "gain in tokens/s (%)"
    colours = charts.legend("kind", kinds, legend={"labelLimit": 300})
    shapes = alt.Shape("kind:N", title=None).scale(domain=[*kinds], range=["circle", "diamond"])
    points = [
        charts.plot(gains.assign(kind=kind))
        .mark_point(filled=True, size=110, opacity=1)
        .encode(alt.X(f"{column}:Q", title=x_title).axis(gridColor=GRID), y, colours, shapes)
        .encode(tooltip=charts.tooltips(gains, ["case", column]))
        for kind, column in zip(kinds, ("gain", "estimate"), strict=False)
    ]
    bars = charts.plot(gains).mark_rule(color=colour("fused")).encode(y, x="low:Q", x2="high:Q")
    zero = charts.plot(gains[:1]).mark_rule(color=GREY).encode(x=alt.datum(0, type="quantitative"))
    origin = "published in llama.cpp #17872" + ("" if on_cpu else f"; estimate: {table['device'].iloc[0]}")
    yield charts.frame(alt.layer(zero, bars, *points), gains[[]], "What fusing gained Granite 3B", origin, height=130)
    gains["implied"] = 1e6 * gains["tokens"] * (1 / gains["before"] - 1 / gains["after"]) / GRANITE_LAYERS
    gains["verdict"] = np.where(gains["noise"], "within noise", "real")
    titles = {"case": "", "before": "before (tokens/s)", "after": "after", "gain": "gain (%)", "t": "Welch t"}
    titles |= {"verdict": "verdict", "implied": "µs saved a layer"} | ({} if on_cpu else {"estimate": "estimate (%)"})
    yield (gains[[*titles]].rename(columns=titles).map(lambda cell: cell if isinstance(cell, str) else f"{cell:,.1f}"))
    yield f"**Within noise:** {'; '.join(gains['case'][gains['noise']])}. Their intervals include zero."
    if on_cpu:
        yield "A CPU's saving cannot predict a graphics card's gain. Switch to the recording for the estimate."
    else:
        yield (
            f"**An estimate, not a measurement:** it uses savings of {saving_us(table):.1f} µs a layer for one "
            f"token and {saving_us(table, 512):.1f} µs for 512, measured on other shaders than llama.cpp's. "
            "A card with cheaper dispatches gains less."
        )


def against_published(source: Source) -> Panel:
    return source.panel(beside_published, router_times)


def your_model(source: Source) -> Panel:
    def draw(table: pd.DataFrame, speed: float, layers: int) -> Iterator[Part]:
        gain = predicted_gain(speed, saved_us := saving_us(table), layers)
        saved = f"{layers} layers × {saved_us:.1f} µs = {layers * saved_us:,.0f} µs of a token's {1e6 / speed:,.0f} µs"
        if np.isnan(gain):
            yield f"{saved}. That is more than all of it: this device cannot have reached that speed with the chain."
        else:
            yield f"{saved}. **Estimate: {speed:,.4g} → {speed * (1 + gain / 100):,.4g} tokens/s ({gain:+.1f}%).**"

    speed = BoundedFloatText(50, min=0.1, max=5000, description="tokens/s with the chain", layout={"width": "19em"})
    return source.panel(draw, router_times, speed=speed, layers=IntSlider(GRANITE_LAYERS, 1, 96, description="layers"))
