"""The playground's charts of a survey. Each fills the box that the page gives it."""

import math
from itertools import pairwise
from typing import Any

import altair as alt
import pandas as pd

from vklab.bench.profile import dispatch_table
from vklab.results.table import STAGE_COLUMNS, to_table
from vklab.results.ties import TIE, doubt, spread, tied
from vklab.ui import charts, timeline
from vklab.ui.palette import FAIL, GREY, GRID, INK, colour, colour_scale, shape_scale
from vklab.ui.playground.panels import kernel_name, rate
from vklab.ui.playground.settings import PEER, PLAN, SLIDERS, Cell, Row, View
from vklab.ui.playground.survey import Survey

_COLUMNS = ["kernel", "x", "status", "reason", "variant", "time_us", "tokens_per_s", "over_floor", "error", "tolerance"]
_STYLE: dict[str, Any] = {
    "background": "transparent",
    "font": "system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": "normal", "gridColor": GRID},
    "legend": {"labelFontSize": 11, "orient": "bottom", "offset": 6},
}


def _fitted(chart: Any, title: str, note: str = "") -> Any:
    subtitle: Any = note or alt.Undefined
    heading = alt.Title(
        title, subtitle=subtitle, anchor="start", fontSize=13, subtitleFontSize=11, subtitleColor="#555"
    )
    return chart.properties(title=heading, width="container", height="container", config=_STYLE)


def _ticks(view: View, axis: str) -> dict[str, Any]:
    """A subgroup size is never shown without the way in which it is run."""
    values = view.values(axis)
    labels = [f"{n} {view.source.modes[n]}" if axis == "subgroup_size" else f"{n:,}" for n in values]
    return {"title": charts.TITLES.get(axis, axis), "labelExpr": f"{labels}[indexof({values}, datum.value)]"}


def slider_axis(view: View) -> alt.X:
    values = view.values(view.x)
    x = alt.X("x:Q").scale(type="log", domain=[values[0], values[-1]], nice=False, padding=24)
    return x.axis(values=values, tickCount=99, labelOverlap="greedy", **_ticks(view, view.x))


def _table(rows: list[Row], **more: Any) -> pd.DataFrame:
    table = pd.DataFrame({name: [row.get(name) for row in rows] for name in _COLUMNS} | more)
    return table.astype(dict.fromkeys(_COLUMNS[5:], float)).assign(name=table["kernel"].map(kernel_name))


def _curves(view: View, table: pd.DataFrame, y: alt.Y, *tips: str) -> list[alt.Chart]:
    """A line breaks where a point is missing. The plan's is broad, so that it shows under that of its pick."""
    base = charts.plot(table).encode(
        slider_axis(view), y, alt.Color("kernel:N", scale=colour_scale(view.shown), legend=None)
    )
    here = getattr(view.cell, view.x)
    ring = charts.plot(table[(table["kernel"] == PLAN) & (table["x"] == here)]).encode(slider_axis(view), y)
    shapes = alt.Shape("kernel:N", scale=shape_scale(view.shown), legend=None)
    tooltip = [alt.Tooltip("name:N", title="kernel"), alt.Tooltip("x:Q", title=SLIDERS[view.x])]
    plan = alt.datum.kernel == PLAN
    return [
        charts.plot(pd.DataFrame({"x": [here]})).mark_rule(color=INK, opacity=0.25).encode(slider_axis(view)),
        ring.mark_point(size=330, color=INK, strokeWidth=2, opacity=1),
        base.transform_filter(plan).mark_line(strokeWidth=5, strokeJoin="round"),
        base.transform_filter(~plan).mark_line(strokeWidth=2),
        base.mark_point(filled=True, size=60, opacity=1).encode(shapes, tooltip=tooltip + charts.tooltips(table, tips)),
    ]


def _ends(rows: list[Row]) -> list[Row]:
    """The last point before each gap in a curve, with the reason for the gap."""
    return [
        row | {"reason": f"{after['status']}: {after['reason']}"}
        for row, after in pairwise(rows)
        if row["kernel"] == after["kernel"] and row["status"] == "ok" != after["status"]
    ]


def throughput(survey: Survey, pinned: Survey | None) -> alt.LayerChart:
    view = survey.view
    rows = survey.along(view.x, view.shown)
    table = _table(rows, spread=[spread(row) if row["status"] == "ok" else math.nan for row in rows])
    table["slow"] = table["tokens_per_s"] / (1 + table["spread"])
    floor = table.assign(tokens_per_s=table["tokens_per_s"] * table["over_floor"])[table["kernel"] == PLAN]
    earlier = _table(pinned.along(view.x, view.shown) if pinned else [])
    earlier = earlier[earlier["x"].between(min(view.values(view.x)), max(view.values(view.x)))]
    ticks = charts.axis(pd.concat(each["tokens_per_s"] for each in (table, floor, earlier)))
    ticks["axis"] |= {"format": "~s", "minExtent": 49, "maxExtent": 49}
    x, y, ends = slider_axis(view), alt.Y("tokens_per_s:Q", **ticks), _table(_ends(rows))
    colours = alt.Color("kernel:N", scale=colour_scale(view.shown), legend=None)
    chart = alt.layer(
        charts.plot(table).mark_area(opacity=0.15).encode(x, y.stack(None), colours, y2="slow:Q"),
        charts.plot(floor).mark_line(color=GREY, strokeDash=[6, 4]).encode(x, y),
        charts.plot(earlier).mark_line(strokeDash=[1, 4], strokeWidth=2.5, strokeCap="round").encode(x, y, colours),
        *_curves(view, table, y, "variant", "tokens_per_s", "time_us", "spread"),
        charts.plot(ends).mark_text(dx=13, fontSize=13).encode(x, y, text=alt.value("✕"), tooltip=["reason:N"]),
    )
    key = ["◯ your setting", "dashed: the floor", "shaded: spread"]
    key += ["dotted: pinned"] * bool(pinned) + ["✕ no result beyond"] * bool(len(ends))
    return _fitted(chart, f"Throughput{_place(view)}", "  ·  ".join(key))


def _place(view: View) -> str:
    label = charts.printable(view.source.label)
    return f" on {label}" if view.source.device else f", {label}"


def errors(survey: Survey) -> alt.LayerChart:
    """The one chart that shows wrong results. An error beyond the axis is drawn at its end."""
    view, current = survey.view, survey.current or {}
    table = _table([row for row in survey.along(view.x, view.shown) if row["status"] in ("ok", "wrong")])
    table["drawn"] = table["error"].fillna(1).clip(1e-8, 1)
    y = alt.Y("drawn:Q", title=["relative error", "— tolerance"]).scale(type="log", domain=[1e-8, 1], padding=6)
    y = y.axis(format=".0e", values=[1e-8, 1e-6, 1e-4, 1e-2], minExtent=36, maxExtent=36)
    limits = charts.plot(table.assign(drawn=table["tolerance"])).mark_point(shape="stroke", size=250, color=GREY)
    wrong = charts.plot(table[table["status"] == "wrong"]).mark_text(color=FAIL, fontWeight="bold", dy=12)
    chart = alt.layer(
        limits.encode(slider_axis(view), y),
        *_curves(view, table, y, "error", "tolerance", "status"),
        wrong.encode(slider_axis(view), y, text=alt.value("FAIL")),
    )
    here = f": {current['error']:.1e} at {SLIDERS[view.x]} {getattr(view.cell, view.x)}" if "error" in current else ""
    for each in chart.layer:
        each.encoding.x["axis"]["title"] = None  # the chart above has it
    return _fitted(chart, f"Error against float64{here}")


def _winner(survey: Survey, cell: Cell) -> Row:
    right = survey.right(cell)
    rows = {row["variant"] if name == PLAN else name: row for name, row in right.items()}
    ranked = sorted(rows, key=lambda name: rows[name]["time_us"])
    times = "; ".join(f"{kernel_name(name)} {rate(rows[name])}" for name in ranked)
    if len(ranked) < 2:
        return {"fill": None, "text": "", "tokens/s": times}
    first, second = rows[ranked[0]], rows[ranked[1]]
    if found := doubt(first, second):
        return {"fill": "tie" if found == TIE else None, "text": "≈" if found == TIE else "?", "tokens/s": times}
    return {"fill": ranked[0], "text": f"{second['time_us'] / first['time_us']:.1f}×", "tokens/s": times}


def _speed_up(survey: Survey, cell: Cell) -> Row:
    right = survey.right(cell)
    if not {PLAN, PEER} <= set(right):
        return {"fill": None, "text": "", "tokens/s": ""}
    ratio, times = right[PEER]["time_us"] / right[PLAN]["time_us"], f"{rate(right[PLAN])} against {rate(right[PEER])}"
    tie = tied(right[PLAN], right[PEER])
    return {"fill": 1 if tie else ratio, "text": "≈" if tie else f"{ratio:.{int(ratio < 9.95)}f}×", "tokens/s": times}


def cell_map(survey: Survey, winner: bool) -> alt.LayerChart:
    """The fastest of the kernels on show, or the plan's speed-up over llama.cpp, at each cell."""
    view, rows = survey.view, []
    assert view.y
    for cell in view.cells:
        row = (_winner if winner else _speed_up)(survey, cell)
        outcomes = {name: survey.row(cell, name) for name in (view.shown if winner else (PLAN, PEER))}
        gaps = {name: each for name, each in outcomes.items() if each and each["status"] != "ok"}
        row["left out"] = "; ".join(f"{kernel_name(name)}: {each['reason']}" for name, each in gaps.items())
        row["text"] = row["text"] or "✕" * bool(gaps)
        if any(each["status"] == "wrong" for each in gaps.values()):
            row["text"] += " FAIL"
        rows.append(row | {"x": getattr(cell, view.x), "y": getattr(cell, view.y), "here": cell == view.cell})
    table = pd.DataFrame(rows)
    if winner:
        names = [name for name in table["fill"].dropna().unique() if name != "tie"]
        scale = colour_scale(names)
        fills = dict(zip(map(kernel_name, scale["domain"]), scale["range"], strict=True)) | {"tie": "#BBBBBB"}
        table["fill"] = table["fill"].map(kernel_name, na_action="ignore")
        fill = charts.legend("fill", fills, legend={"symbolOpacity": 0.5})
        title, note = "The fastest kernel", "of those on show, with its lead  ·  ? noise"
    else:
        ramp = alt.Scale(type="log", domain=[1 / 5, 1, 5], range=[colour(PEER), "#EEEEEE", "#0077BB"], clamp=True)
        fill = alt.Color("fill:Q", scale=ramp.copy(), legend=None)
        fill["scale"]["interpolate"] = "rgb"
        title, note = "Speed-up over llama.cpp", "the plan's pick and llama.cpp, timed in turns"
    place = (
        alt.X("x:O").scale(domain=sorted(set(table["x"]))).axis(labelAngle=0, **_ticks(view, view.x)),
        alt.Y("y:O").scale(domain=sorted(set(table["y"]), reverse=True)).axis(**_ticks(view, view.y)),
    )
    base = charts.plot(table).encode(*place, tooltip=["tokens/s:N", "left out:N"])
    chart = alt.layer(
        base.transform_filter("isValid(datum.fill)").mark_rect(opacity=0.5, stroke="white").encode(fill),
        base.transform_filter("datum.here").mark_rect(fill="transparent", stroke=INK, strokeWidth=2),
        base.mark_text(color=INK, fontSize=12).encode(text="text:N"),
    )
    return _fitted(chart, f"{title}{_place(view)}", f"{note}  ·  ≈ a tie  ·  ✕ no result")


def stages(survey: Survey) -> alt.Chart | None:
    """Stages are timed in a run of their own, which is slower. So their shares are drawn, of the time in the table."""
    rows = []
    for name, row in survey.right(survey.view.cell).items():
        if total := sum(row.get(column, 0) for column in STAGE_COLUMNS):
            shares = {column: row[column] * row["time_us"] / total for column in STAGE_COLUMNS if column in row}
            rows.append(shares | {"kernel": kernel_name(name)})
    if not rows:
        return None
    chart = charts.stages(pd.DataFrame(rows))
    chart.encoding.y["sort"], chart.encoding.x["axis"]["tickCount"] = None, 4
    chart.encoding.y["scale"] = {"padding": 0.4}
    chart.encoding.color["legend"] = {"columnPadding": 6, "symbolSize": 60, "columns": 5}
    return _fitted(chart, "Time per stage", "the times above, split as in a separate run with timestamps")


def dispatches(survey: Survey) -> alt.LayerChart | str | None:
    if not survey.view.source.device:
        return "A recording has no timeline. Choose a device."
    right = survey.right(survey.view.cell)
    found = right.get(PLAN, {}).get("dispatches_of", {})
    lanes = {name: found[key] for name in right if found.get(key := right[name]["variant"] if name == PLAN else name)}
    if not lanes:
        return None
    chart = timeline.chart(dispatch_table([{"profile": each} for each in lanes.values()], map(kernel_name, lanes)))
    chart.layer[0].encoding.color["legend"] = {"columnPadding": 6, "symbolSize": 60}
    return _fitted(chart, "Each dispatch of one layer", "lines are barriers; from a separate run with timestamps")


def loads(survey: Survey) -> alt.Chart | None:
    if not (counts := survey.right(survey.view.cell).get(PLAN, {}).get("loads")):
        return None
    step = 1 << max(0, (len(counts) - 1).bit_length() - 3)
    x = alt.X("expert:O").scale(paddingOuter=0.3 + len(counts) / 100)  # the axis would hide a thin first bar
    y = alt.Y("tokens:Q").axis(tickCount=min(4, max(counts)), format="d")
    bars = charts.plot(pd.DataFrame({"expert": range(len(counts)), "tokens": counts})).mark_bar(color=colour("fused"))
    chart = bars.encode(
        x.axis(values=[*range(0, len(counts), step)], labelAngle=0), y, tooltip=["expert:O", "tokens:Q"]
    )
    return _fitted(chart, f"Tokens per expert: {sum(map(bool, counts))} of {len(counts)} experts are read")


def roofline(survey: Survey) -> alt.LayerChart | None:
    rows = [row for row in survey.along(survey.view.x, survey.view.shown) if row["status"] == "ok"]
    if not (rows and survey.limits):
        return None
    chart = charts.roofline(to_table(rows), survey.limits)
    dots = chart.layer[-1].encoding
    dots.color["legend"] = dots.shape["legend"] = None
    dots.color["scale"] = colour_scale(survey.view.shown)
    return _fitted(chart, f"Roofline, at a measured {survey.limits.gb_per_s:,.1f} GB/s")
