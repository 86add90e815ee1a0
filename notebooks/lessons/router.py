"""Lesson 01: the router."""

from collections.abc import Callable, Iterator

import altair as alt
import numpy as np
import pandas as pd

import vklab
from lessons.drawing import GREY, GRID, INK, PALE, Part, colours, lane_grid, tooltips
from lessons.switch import DATA
from lessons.verdicts import against, ok_rows, right_rows, rows_by
from vklab.ui import charts

GRANITE = vklab.preset("granite-3b")
GRANITE_LAYERS = 32
T_95 = 2.26  # Student's t for a 95% interval at 9 degrees of freedom, the fewest that 10 repeats a side can have

_STATE_COLOURS = {
    "padding": PALE,
    "in the running": "#CCE4F4",
    "its lane's best": "#77AADD",
    "wins this round": "#EE8866",
    "chosen earlier": "#EEDD88",
}


def selection_round(experts: int, lanes: int, turn: int) -> Iterator[Part]:
    """One token's logits in a subgroup's registers, in one round of the top-k."""
    logits = np.random.default_rng(1).permutation(experts) + 1
    chosen = np.argsort(-logits)[:turn].tolist()
    earlier, winner = chosen[:-1], chosen[-1]
    places = max(lanes, 1 << (experts - 1).bit_length())

    cells = pd.DataFrame({"expert": range(places), "state": "padding"})
    cells["logit"] = pd.Series(logits, dtype="Int64")
    cells["column"] = cells["expert"] % lanes
    cells["row"] = [f"register {expert // lanes}" for expert in cells["expert"]]
    cells["text"] = cells["logit"].astype("string").fillna("–")
    running = cells.dropna(subset="logit").drop(earlier)
    cells.loc[running.index, "state"] = "in the running"
    cells.loc[running.groupby("column")["logit"].idxmax(), "state"] = "its lane's best"
    cells.loc[winner, "state"] = "wins this round"
    cells.loc[earlier, "state"] = "chosen earlier"

    grid = lane_grid(cells, _STATE_COLOURS, ["expert", "logit", "state"])
    title = f"Round {len(chosen)}: each box is an expert's logit"
    yield charts.frame(grid, pd.DataFrame(), title, width=24 * lanes, height=24 * (places // lanes))
    yield (
        f"{experts} experts take {places // lanes} × {lanes} places, of which **{places - experts} are padding**. "
        f"Round {len(chosen)} goes to **expert {winner}**, in lane {winner % lanes}. "
        f"Chosen so far: `{chosen}`."
    )


def granite_rows(table: pd.DataFrame, tokens: int = 1) -> pd.DataFrame:
    """Both routers' rows at Granite's shape, indexed by router."""
    both = table.query(f"experts == {GRANITE.experts} and top_k == {GRANITE.top_k} and tokens == {tokens}")
    rows = right_rows(both)
    if len(rows) < 2:
        raise vklab.Unsupported(f"A router gave no right result here: {' '.join(both['reason'])}")
    return rows.set_index("router", drop=False).rename_axis(None)


def saving_us(table: pd.DataFrame, tokens: int = 1) -> float:
    """What the fused router saves in one layer of Granite. A tie or noise saves nothing."""
    rows = rows_by("router", granite_rows(table, tokens))
    if vklab.tie_or_noise(rows["chain"], rows["fused"]):
        return 0.0
    return rows["chain"]["time_us"] - rows["fused"]["time_us"]


def with_band(chart: alt.LayerChart, taken: pd.DataFrame, y: str) -> alt.LayerChart:
    """A chart of curves over experts, with a grey band through the rows that a rule takes."""
    points = ok_rows(taken)[["experts", y]]
    granite = points[points["experts"] == GRANITE.experts].assign(label=f"↑ Granite, {GRANITE.experts} experts")
    place = alt.X("experts:Q"), alt.Y(f"{y}:Q")
    band = charts.plot(points).mark_line(color=GREY, strokeWidth=7, opacity=0.4, strokeJoin="round").encode(*place)
    label = charts.plot(granite).mark_text(align="left", dx=-3, dy=15).encode(*place, text="label:N")
    chart.layer = [band, *chart.layer, label]
    return chart


def rule_verdict(rows: pd.DataFrame, taken: pd.DataFrame) -> str:
    """What a rule loses against the fused router, given all rows of one top_k and those that it takes."""
    fused = rows_by("experts", right_rows(rows).query("router == 'fused'"))
    chained = rows_by("experts", taken.query("router == 'chain'"))
    verdict = f"This rule takes the chain for **{len(chained)} of these {len(fused)}** counts."
    experts = GRANITE.experts
    if experts in chained and experts in fused:
        verdict += f" Against the fused router at {experts} experts: **{against(chained[experts], fused[experts])}**."
    return verdict


def published_gains() -> pd.DataFrame:
    """Tokens/s `before` and `after` for each card and test, with Welch's `t` and the gain's 95% interval."""
    table = pd.read_csv(DATA / "published-router.csv").set_index(["device", "test"])
    table["variance"] = table["stddev_tokens_per_s"] ** 2 / table["repeats"]  # of the mean
    before = table[table["side"] == "before"]
    after = table[table["side"] == "after"]
    change = after["tokens_per_s"] - before["tokens_per_s"]
    standard_error = (before["variance"] + after["variance"]) ** 0.5
    percent = 100 / before["tokens_per_s"]
    gains = {
        "tokens": before["prompt_tokens"].clip(lower=1),  # in one pass through the model
        "before": before["tokens_per_s"],
        "after": after["tokens_per_s"],
        "t": change / standard_error,
        "gain_percent": percent * change,
        "low_percent": percent * (change - T_95 * standard_error),
        "high_percent": percent * (change + T_95 * standard_error),
        "is_noise": change.abs() < T_95 * standard_error,
    }
    return pd.DataFrame(gains).reset_index()


def beside_published(table: pd.DataFrame, predict: Callable[[float, float, int, int], float]) -> Iterator[Part]:
    """The published gains, beside what `predict(tokens_per_s, saving_us, layers, tokens)` makes of this table."""
    gains = published_gains().sort_values("test", ascending=False, kind="stable")
    gains["case"] = gains["device"].str.removeprefix("NVIDIA GeForce ") + ", " + gains["test"]
    origin = "published in llama.cpp #17872"
    on_cpu = table["device_kind"].eq("cpu").any()
    if not on_cpu:
        gains["estimate_percent"] = [
            predict(before, saving_us(table, tokens), GRANITE_LAYERS, tokens)
            for before, tokens in zip(gains["before"], gains["tokens"], strict=True)
        ]
        origin += f"; estimate: {right_rows(table)['device'].iloc[0]}"

    yield charts.frame(_gains_chart(gains), pd.DataFrame(), "What fusing gained Granite 3B", origin, height=130)
    yield _gains_table(gains)
    yield f"**Within noise:** {'; '.join(gains['case'][gains['is_noise']])}. Their intervals include zero."
    if on_cpu:
        yield "A CPU's saving cannot predict a graphics card's gain. Switch to the recording for the estimate."
    else:
        yield (
            f"**An estimate, not a measurement:** it uses savings of {saving_us(table):.1f} µs a layer for one "
            f"token and {saving_us(table, 512):.1f} µs for 512, measured on other shaders than llama.cpp's. "
            "A card with cheaper dispatches gains less."
        )


def _gains_chart(gains: pd.DataFrame) -> alt.LayerChart:
    published = "published, with 95% interval"
    kinds = {published: charts.colour("fused")}
    points = gains.assign(kind=published)
    if "estimate_percent" in gains:
        kinds["our estimate"] = INK
        points = pd.concat([points, gains.assign(kind="our estimate", gain_percent=gains["estimate_percent"])])

    y = alt.Y("case:N", title=None, sort=None)
    zero = charts.plot(gains[:1]).mark_rule(color=GREY).encode(x=alt.datum(0, type="quantitative"))
    intervals = charts.plot(gains).mark_rule(color=kinds[published]).encode(y, x="low_percent:Q", x2="high_percent:Q")
    dots = charts.plot(points).mark_point(filled=True, size=110, opacity=1)
    dots = dots.encode(
        alt.X("gain_percent:Q", title="gain in tokens/s (%)").axis(gridColor=GRID),
        y,
        colours("kind", kinds),
        alt.Shape("kind:N", title=None).scale(domain=list(kinds), range=["circle", "diamond"]),
        tooltip=tooltips(points, ["case", "gain_percent"]),
    )
    return alt.LayerChart(layer=[zero, intervals, dots])


def _gains_table(gains: pd.DataFrame) -> pd.DataFrame:
    one_decimal = "{:,.1f}".format
    saved_us = 1e6 * gains["tokens"] * (1 / gains["before"] - 1 / gains["after"]) / GRANITE_LAYERS
    columns = {
        "": gains["case"],
        "before (tokens/s)": gains["before"].map(one_decimal),
        "after": gains["after"].map(one_decimal),
        "gain (%)": gains["gain_percent"].map(one_decimal),
        "Welch t": gains["t"].map(one_decimal),
        "verdict": gains["is_noise"].map({True: "within noise", False: "real"}),
        "µs saved a layer": saved_us.map(one_decimal),
    }
    if "estimate_percent" in gains:
        columns["estimate (%)"] = gains["estimate_percent"].map(one_decimal)
    return pd.DataFrame(columns)
