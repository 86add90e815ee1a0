"""Lesson 03: mat-vec or mat-mat. A table called `scored` comes from `vklab.policies.rule_losses`."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

import vklab
from lessons.drawing import GREY, GRID, INK, LOG_SCALE, Part, colours, tooltips
from lessons.verdicts import against, ok_rows, right_rows, rows_by
from vklab.policies import MATVEC_RULES, rule_losses
from vklab.ui import charts

_UNCLEAR = "≈ a tie, or noise"
_PHASE_COLOURS = {
    "shader compilation": "#997700",
    "pipeline creation": "#33BBEE",
    "first run": "#EE3377",
    "second run": "#225555",
}


def _picks_the_loser(scored: pd.DataFrame) -> pd.Series:
    return scored["clear"] & (scored["choice"] != scored["winner"])


def winner_chart(table: pd.DataFrame, scored: pd.DataFrame, marked: str) -> alt.LayerChart:
    """The winner at each batch and expert count, each rule's border, and a cross where the rule `marked` loses."""
    # The cells stand at 0, 1, 2 and so on along each axis, so that a border can run between two of them.
    batches = sorted(set(scored["tokens"].tolist()))
    expert_counts = sorted(set(scored["experts"].tolist()))
    scored = scored.assign(x=scored["tokens"].map(batches.index), y=scored["experts"].map(expert_counts.index))

    labels = {}
    kernel_colours = {}
    for variant in ok_rows(table)["variant"].unique():
        kind = "mat-mat" if variant.startswith(("tiled", "coopmat")) else "mat-vec"
        labels[kind] = f"{kind} wins ({variant})"
        kernel_colours[labels[kind]] = charts.colour(variant)
    kernel_colours[_UNCLEAR] = GREY

    cells = scored[scored["rule"] == marked].copy()
    cells["kernel"] = cells["winner"].map(labels).where(cells["clear"], _UNCLEAR)
    cells["opacity"] = np.clip(0.15 + 0.2 * np.log2(cells["speedup"]), 0, 0.55)
    cells["text"] = cells["speedup"].map("{:.1f}×".format).where(cells["clear"], "≈")
    cells.loc[_picks_the_loser(cells), "text"] += " ✗"
    cells = cells.assign(left=cells["x"] - 0.5, right=cells["x"] + 0.5, bottom=cells["y"] - 0.5, top=cells["y"] + 0.5)

    tips = tooltips(cells, ["experts", "tokens", "matvec_us", "matmat_us", "speedup", "choice", "loss"])
    base = charts.plot(cells).encode(tooltip=tips)
    boxes = base.mark_rect(stroke="white").encode(
        alt.X("left:Q", title="batch (tokens)", **_labelled_places(batches)),
        alt.Y("bottom:Q", title="experts", **_labelled_places(expert_counts)),
        alt.FillOpacity("opacity:Q", scale=None),
        x2="right:Q",
        y2="top:Q",
        fill=colours("kernel", kernel_colours, symbolOpacity=0.55),
    )
    texts = base.mark_text(color=INK).encode(x="x:Q", y="y:Q", text="text:N")
    shape = "top {top_k}, {d_model} × {d_ff}, {weights}".format(**table.iloc[0])
    note = f"{shape}; ✗: “{marked}” picks the loser"
    chart = boxes + _borders(scored) + texts
    return charts.frame(chart, table, "Which kernel wins, and by how much", note, width=600, height=230)


def _labelled_places(values: list[int]) -> dict[str, Any]:
    """An axis whose places 0, 1, 2 and so on are labelled with these values."""
    places = list(range(len(values)))
    return {
        "axis": {"values": places, "tickCount": 99, "labelExpr": f"{values}[datum.value]", "grid": False},
        "scale": {"domain": [-0.5, len(values) - 0.5], "nice": False},
    }


def _borders(scored: pd.DataFrame) -> alt.Chart:
    """A line for each rule, to the right of the cells in which it takes the mat-vec."""
    corners = []
    for position, (rule, cells) in enumerate(scored.groupby("rule", sort=False)):
        shift = 0.05 * position  # the borders often coincide, and would hide each other
        for _, row in cells.groupby("y"):
            matvec_places = row.loc[row["choice"] == "mat-vec", "x"]
            x = -0.3 if matvec_places.empty else matvec_places.max() + 0.5
            y = row["y"].iloc[0]
            corners.append({"rule": rule, "x": x - shift, "y": y - 0.5})
            corners.append({"rule": rule, "x": x - shift, "y": y + 0.5})
    dashes = alt.StrokeDash("rule:N", title="where a rule leaves the mat-vec", sort=None)
    lines = charts.plot(pd.DataFrame(corners).reset_index()).mark_line(color=INK, clip=True)
    return lines.encode(dashes.legend(labelLimit=300, symbolSize=900), x="x:Q", y="y:Q", order="index:Q")


def scores(scored: pd.DataFrame) -> Iterator[Part]:
    """What each rule loses in the cells that have a clear winner, and where the crossover lies."""
    clear = scored[scored["clear"]]
    if clear.empty:
        yield "**No rule can be scored:** every cell is a tie, or too noisy to tell."
        return
    yield pd.DataFrame(_score(cells) for _, cells in clear.groupby("rule", sort=False))

    starts = []
    for experts, tokens in scored.groupby("experts")["crossover_tokens"].first().items():
        start = "nowhere on this map" if pd.isna(tokens) else f"batch {tokens:.0f}"
        starts.append(f"with {experts} experts, {start}")
    yield f"**Mat-mat clearly wins from here on:** {'; '.join(starts)}."


def _score(cells: pd.DataFrame) -> dict[str, str]:
    """One rule's row in the table of scores."""
    wrong_picks = _picks_the_loser(cells).sum()
    worst = "{loss:.1f}× (experts {experts}, batch {tokens})".format(**cells.iloc[cells["loss"].argmax()])
    return {
        "rule": cells["rule"].iloc[0],
        "wrong picks": f"{wrong_picks} of {len(cells)} clear cells",
        "time ÷ best, geometric mean": f"{geometric_mean(cells['loss']):.2f}×",
        "at worst": worst if wrong_picks else "",
    }


def judge_proposal(cells: pd.DataFrame) -> str:
    """Is the rule "many experts" better than "upstream", on the cells of `find_crossover` where the two differ?"""
    upstream = rule_losses(cells, {"upstream": MATVEC_RULES["upstream"]})
    proposal = rule_losses(cells, {"many experts": MATVEC_RULES["many experts"]})
    proposal["ratio"] = proposal["loss"] / upstream["loss"]  # its time over upstream's
    changed = proposal[proposal["choice"] != upstream["choice"]]
    if changed.empty:
        return "no answer: nothing right was measured where the two rules differ."
    clear = changed[changed["clear"]]
    if clear.empty:
        return f"**no verdict.** Each of the {len(changed)} cells that it changes is a tie, or too noisy to tell."

    losses = _picks_the_loser(clear).sum()
    gains = len(clear) - losses
    if gains and losses:
        answer = "only in part"
    elif gains:
        answer = "yes"
    else:
        answer = "no"
    ratios = clear["ratio"]
    worst = "{tokens} tokens and {experts} experts".format(**clear.iloc[ratios.argmax()])
    return (
        f"**{answer}.** Of the {len(changed)} cells that it changes, it speeds up {gains} and slows down {losses}. "
        f"In those it takes from {ratios.min():.2f}× to **{ratios.max():.2f}×** upstream's time (worst at {worst}), "
        f"and {geometric_mean(ratios):.2f}× in the geometric mean."
    )


def step_at_nine(table: pd.DataFrame) -> str:
    """What one more token costs llama.cpp, just where its rule changes kernels."""
    rows = rows_by("tokens", right_rows(table))
    if 8 not in rows or 9 not in rows:
        raise vklab.Unsupported("llama.cpp's backend has no figures here for 8 and 9 tokens.")
    return (
        f"llama.cpp (`ggml`) goes from {rows[8]['time_us']:,.0f} µs at 8 tokens to {rows[9]['time_us']:,.0f} µs at 9. "
        f"For {9 / 8:.2f}× the work, that is **{against(rows[9], rows[8])}**."
    )


def startup_figures(table: pd.DataFrame) -> Iterator[Part]:
    """The phases of `vklab.profile_startup` against the expert count."""
    faults = table[table["status"] != "ok"].drop_duplicates("experts")
    for fault in faults.itertuples():
        yield f"**With {fault.experts} experts it went wrong:** {fault.reason}"
    rows = ok_rows(table)
    if rows.empty:
        return

    lines = charts.plot(rows).mark_line(point=True)
    lines = lines.encode(
        alt.X("experts:Q", scale=LOG_SCALE).axis(gridColor=GRID, values=rows["experts"].unique().tolist()),
        alt.Y("time_ms:Q", title="time (ms)", scale=LOG_SCALE).axis(gridColor=GRID, format=",.3~r"),
        colours("phase", _PHASE_COLOURS),
        tooltip=tooltips(rows, ["phase", "experts", "time_ms"]),
    )
    title = "From source to result: a tiled mul_mat_id at 32 tokens, validation on"
    yield charts.frame(lines, table.drop_duplicates("experts"), title)

    times = rows.pivot(index="experts", columns="phase", values="time_ms")[list(_PHASE_COLOURS)]
    yield times.add_suffix(" (ms)").rename_axis(columns=None).round(1).reset_index()
    yield "Each figure is a single timing, so small differences mean nothing."
    pipelines = rows["pipeline"].nunique()
    if pipelines == 1:
        yield "The driver was given **the same SPIR-V and the same constants** at every expert count."
    else:
        yield f"The driver was given **{pipelines} different pipelines** to compile."
    if faults.empty:
        yield "Every result was right, nothing hung, and the validation layer reported nothing."
