"""The playground's charts of a survey. Each fills the box that the page gives it."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import altair as alt
import pandas as pd

from vklab.bench.profile import dispatch_table
from vklab.results.row import Row, Status
from vklab.results.table import STAGE_COLUMNS, to_table
from vklab.results.ties import TIE, tie_or_noise, uncertainty
from vklab.ui import charts, timeline
from vklab.ui.palette import FAIL, GREY, GRID, INK, colour, colour_scale, colours_of, shape_scale
from vklab.ui.playground.settings import PLAN, SLIDERS, Cell, Gap, View
from vklab.ui.playground.survey import CurvePoint, Survey
from vklab.ui.playground.texts import kernel_name, rate, status_word

_FIGURES = ("time_us", "tokens_per_s", "over_floor", "error", "tolerance")
_STYLE: dict[str, Any] = {
    "background": "transparent",
    "font": "system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": "normal", "gridColor": GRID},
    "legend": {"labelFontSize": 11, "orient": "bottom", "offset": 6},
}
_SMALL_LEGEND = {"columnPadding": 6, "symbolSize": 60}


def _fitted(chart: Any, view: View, title: str, *notes: str) -> Any:
    """Every chart of a recording says so, since it may be saved or shown alone."""
    lines = list(notes)
    if not view.origin.device:
        lines.insert(0, charts.printable(view.origin.label))
    subtitle: Any = lines or alt.Undefined
    heading = alt.Title(
        title, subtitle=subtitle, anchor="start", fontSize=13, subtitleFontSize=11, subtitleColor="#555"
    )
    return chart.properties(title=heading, width="container", height="container", config=_STYLE)


def _with_device(title: str, view: View) -> str:
    return f"{title} on {charts.printable(view.origin.label)}" if view.origin.device else title


def _ticks(view: View, axis: str) -> dict[str, Any]:
    """An axis's title and labels. A subgroup size is never shown without the way in which it is run."""
    values = view.values(axis)
    if axis == "subgroup_size":
        labels = [f"{size} {view.origin.modes[size]}" for size in values]
    else:
        labels = [f"{value:,}" for value in values]
    return {"title": charts.TITLES.get(axis, axis), "labelExpr": f"{labels}[indexof({values}, datum.value)]"}


# Curves


def slider_axis(view: View) -> alt.X:
    values = view.values(view.x)
    x = alt.X("x:Q").scale(type="log", domain=[values[0], values[-1]], nice=False, padding=24)
    return x.axis(values=values, tickCount=99, labelOverlap="greedy", **_ticks(view, view.x))


def _table(points: list[CurvePoint]) -> pd.DataFrame:
    rows = [point.row for point in points]
    columns: dict[str, Any] = {
        "kernel": [point.kernel for point in points],
        "name": [kernel_name(point.kernel) for point in points],
        "x": [point.x for point in points],
        "status": [row.status.value for row in rows],
        "variant": [row.variant for row in rows],
        "uncertainty": [uncertainty(row) if row.is_ok else math.nan for row in rows],
    }
    return pd.DataFrame(columns | {name: [getattr(row, name) for row in rows] for name in _FIGURES})


def _kernel_colours(view: View) -> alt.Color:
    return alt.Color("kernel:N", scale=colour_scale(view.shown), legend=None)


def _curves(view: View, table: pd.DataFrame, y: alt.Y, *tips: str) -> list[alt.Chart]:
    """A line breaks where a point is missing. The plan's is broad, so that it shows under that of its pick."""
    here = getattr(view.cell, view.x)
    rule = charts.plot(pd.DataFrame({"x": [here]})).encode(slider_axis(view))
    ring = charts.plot(table[(table["kernel"] == PLAN) & (table["x"] == here)]).encode(slider_axis(view), y)
    base = charts.plot(table).encode(slider_axis(view), y, _kernel_colours(view))
    shapes = alt.Shape("kernel:N", scale=shape_scale(view.shown), legend=None)
    tooltip = [alt.Tooltip("name:N", title="kernel"), alt.Tooltip("x:Q", title=SLIDERS[view.x])]
    is_plan = alt.datum.kernel == PLAN
    return [
        rule.mark_rule(color=INK, opacity=0.25),
        ring.mark_point(size=330, color=INK, strokeWidth=2, opacity=1),
        base.transform_filter(is_plan).mark_line(strokeWidth=5, strokeJoin="round"),
        base.transform_filter(~is_plan).mark_line(strokeWidth=2),
        base.mark_point(filled=True, size=60, opacity=1).encode(shapes, tooltip=tooltip + charts.tooltips(table, tips)),
    ]


def _curve_ends(points: list[CurvePoint]) -> pd.DataFrame:
    """The last point before each gap in a curve, with the reason for the gap."""
    ends = []
    reasons = []
    for point, after in pairwise(points):
        if point.kernel == after.kernel and point.row.is_ok and not after.row.is_ok:
            ends.append(point)
            reasons.append(f"{status_word(after.row)}: {after.row.reason}")
    return _table(ends).assign(reason=reasons)


def throughput(survey: Survey, pinned: Survey | None) -> alt.LayerChart:
    view = survey.view
    points = survey.along(view.x, view.shown)
    table = _table(points)
    table["slow"] = table["tokens_per_s"] / (1 + table["uncertainty"])
    floor = table[table["kernel"] == PLAN]
    floor = floor.assign(tokens_per_s=floor["tokens_per_s"] * floor["over_floor"])
    earlier = _table(pinned.along(view.x, view.shown) if pinned else [])
    earlier = earlier[earlier["x"].between(min(view.values(view.x)), max(view.values(view.x)))]
    ends = _curve_ends(points)

    ticks = charts.axis(pd.concat(each["tokens_per_s"] for each in (table, floor, earlier)))
    ticks["axis"] |= {"format": "~s", "minExtent": 49, "maxExtent": 49}  # as wide as the axis of the chart below
    x = slider_axis(view)
    y = alt.Y("tokens_per_s:Q", **ticks)
    colours = _kernel_colours(view)
    pinned_curves = charts.plot(earlier).encode(x, y, colours)
    chart = alt.layer(
        charts.plot(table).mark_area(opacity=0.15).encode(x, y.stack(None), colours, y2="slow:Q"),
        charts.plot(floor).mark_line(color=GREY, strokeDash=[6, 4]).encode(x, y),
        pinned_curves.mark_line(strokeDash=[1, 4], strokeWidth=2.5, strokeCap="round"),
        pinned_curves.mark_point(size=25, strokeWidth=1),  # a curve of one point has no line
        *_curves(view, table, y, "variant", "tokens_per_s", "time_us", "uncertainty"),
        charts.plot(ends).mark_text(dx=13, fontSize=13).encode(x, y, text=alt.value("✕"), tooltip=["reason:N"]),
    )
    key = ["◯ your setting", "dashed: the floor", "shaded: slower samples"]
    if pinned:
        key.append("dotted: pinned")
    if len(ends):
        key.append("✕ no result beyond")
    return _fitted(chart, view, _with_device("Throughput", view), "  ·  ".join(key), *_missing_curves(points))


def _missing_curves(points: list[CurvePoint]) -> list[str]:
    """A line that names the kernels which have no point to draw, if there are any."""
    drawn = {point.kernel for point in points if point.row.is_ok}
    words = {point.kernel: status_word(point.row) for point in points if point.kernel not in drawn}
    if not words:
        return []
    return ["no curve: " + ", ".join(f"{kernel_name(kernel)} ({word})" for kernel, word in words.items())]


def errors(survey: Survey) -> alt.LayerChart:
    """The one chart that shows wrong results. An error beyond the axis is drawn at its end."""
    view = survey.view
    checked = [point for point in survey.along(view.x, view.shown) if point.row.status in (Status.OK, Status.WRONG)]
    table = _table(checked)
    table["drawn"] = table["error"].fillna(1).clip(1e-8, 1)
    y = alt.Y("drawn:Q", title=["relative error", "— tolerance"]).scale(type="log", domain=[1e-8, 1], padding=6)
    y = y.axis(format=".0e", values=[1e-8, 1e-6, 1e-4, 1e-2], minExtent=36, maxExtent=36)
    limits = charts.plot(table.assign(drawn=table["tolerance"])).mark_point(shape="stroke", size=250, color=GREY)
    wrong = charts.plot(table[table["status"] == Status.WRONG]).mark_text(color=FAIL, fontWeight="bold", dy=12)
    chart = alt.layer(
        limits.encode(slider_axis(view), y),
        *_curves(view, table, y, "error", "tolerance", "status"),
        wrong.encode(slider_axis(view), y, text=alt.value("FAIL")),
    )
    for layer in chart.layer:
        layer.encoding.x["axis"]["title"] = None  # the chart above has it
    title = "Error against float64"
    if survey.current and not math.isnan(survey.current.error):
        title += f": {survey.current.error:.1e} at {SLIDERS[view.x]} {getattr(view.cell, view.x)}"
    return _fitted(chart, view, title)


# Maps


@dataclass(frozen=True)
class _Square:
    """One cell of a map."""

    fill: str | float | None = None  # a kernel or a speed-up
    text: str = ""
    rates: str = ""  # for the tooltip


def winner_map(survey: Survey) -> alt.LayerChart:
    """The fastest of the kernels on show, at each cell."""
    view = survey.view
    table = _map_table(survey, [_winner(survey, cell) for cell in view.cells], view.shown)
    winners = [name for name in table["fill"].dropna().unique() if name != "tie"]
    fills = {kernel_name(name): each for name, each in colours_of(winners).items()} | {"tie": "#BBBBBB"}
    table["fill"] = table["fill"].map(kernel_name, na_action="ignore")
    fill = charts.legend("fill", fills, legend={"symbolOpacity": 0.5})
    return _map(view, table, fill, "The fastest kernel", "of those on show, with its lead")


def _winner(survey: Survey, cell: Cell) -> _Square:
    rows = {}
    for name, row in survey.timed(cell).items():
        rows[row.variant if name == PLAN else name] = row  # the plan's pick counts once, under its own name
    ranked = sorted(rows, key=lambda name: rows[name].time_us)
    rates = "; ".join(f"{kernel_name(name)} {rate(rows[name])}" for name in ranked)
    if not ranked:
        return _Square()
    if len(ranked) == 1:
        return _sole_winner(survey, cell, ranked[0], rows[ranked[0]], rates)
    first, second = rows[ranked[0]], rows[ranked[1]]
    doubt = tie_or_noise(first, second)
    if doubt == TIE:
        return _Square("tie", "≈", rates)
    if doubt:
        return _Square(None, "?", rates)
    return _Square(ranked[0], f"{second.time_us / first.time_us:.1f}×", rates)


def _sole_winner(survey: Survey, cell: Cell, name: str, row: Row, rates: str) -> _Square:
    """A rival that was cut off as too slow takes at least as long as it did on less work, which bounds the lead."""
    rivals = [survey.row(cell, each) for each in survey.view.ticked if each != name]
    if None in rivals:  # still to be measured
        return _Square(rates=rates)
    if row.is_below_floor:
        return _Square(None, "?", rates)
    bounds_us = [each.lighter_us for each in rivals if isinstance(each, Gap) and not math.isnan(each.lighter_us)]
    if not bounds_us:
        return _Square(name, "alone", rates)
    if min(bounds_us) < row.time_us or tie_or_noise(row, Row(time_us=min(bounds_us))):
        return _Square(None, "?", rates)
    least_lead = math.floor(10 * min(bounds_us) / row.time_us) / 10  # rounded down, as it is a lower bound
    return _Square(name, f">{least_lead}×", rates)


def speed_up_map(survey: Survey) -> alt.LayerChart:
    """The plan's speed-up over the first peer, at each cell."""
    view = survey.view
    peer = view.origin.peers[0]
    table = _map_table(survey, [_speed_up(survey, cell, peer) for cell in view.cells], (PLAN, peer))
    ramp = {"domain": [1 / 5, 1, 5], "range": [colour(peer), "#EEEEEE", "#0077BB"], "interpolate": "rgb"}
    fill = alt.Color("fill:Q", scale={"type": "log", "clamp": True, **ramp}, legend=None)
    name = kernel_name(peer)
    note = f"the plan's pick and {name}, timed in turns" if peer in view.ticked else f"Tick {name} to fill this map"
    return _map(view, table, fill, f"Speed-up over {name}", note)


def _speed_up(survey: Survey, cell: Cell, peer: str) -> _Square:
    rows = survey.timed(cell)
    if PLAN not in rows or peer not in rows:
        return _Square()
    ours, theirs = rows[PLAN], rows[peer]
    rates = f"{rate(ours)} against {rate(theirs)}"
    doubt = tie_or_noise(ours, theirs)
    if doubt == TIE:
        return _Square(1, "≈", rates)
    if doubt:
        return _Square(None, "?", rates)
    ratio = theirs.time_us / ours.time_us
    return _Square(ratio, f"{ratio:.1f}×" if ratio < 9.95 else f"{ratio:.0f}×", rates)


def _map_table(survey: Survey, squares: list[_Square], kernels: tuple[str, ...]) -> pd.DataFrame:
    """The squares at their places, each with those of `kernels` that have no time there."""
    view = survey.view
    assert view.y
    records = []
    for cell, square in zip(view.cells, squares, strict=True):
        rows = {name: survey.row(cell, name) for name in kernels}
        untimed = {name: row for name, row in rows.items() if row and not row.is_ok}
        text = "✕" if untimed and not square.text else square.text
        if any(row.status is Status.WRONG for row in untimed.values()):
            text += " FAIL"
        left_out = "; ".join(f"{kernel_name(name)}: {row.reason}" for name, row in untimed.items())
        place = {"x": getattr(cell, view.x), "y": getattr(cell, view.y), "here": cell == view.cell}
        records.append(asdict(square) | place | {"text": text, "left out": left_out})
    return pd.DataFrame(records)


def _map(view: View, table: pd.DataFrame, fill: alt.Color, title: str, note: str) -> alt.LayerChart:
    assert view.y
    base = charts.plot(table).encode(
        alt.X("x:O").scale(domain=sorted(set(table["x"]))).axis(labelAngle=0, **_ticks(view, view.x)),
        alt.Y("y:O").scale(domain=sorted(set(table["y"]), reverse=True)).axis(**_ticks(view, view.y)),
        tooltip=[alt.Tooltip("rates:N", title="tokens/s"), "left out:N"],
    )
    chart = alt.layer(
        base.transform_filter("isValid(datum.fill)").mark_rect(opacity=0.5, stroke="white").encode(fill),
        base.transform_filter("datum.here").mark_rect(fill="transparent", stroke=INK, strokeWidth=2),
        base.mark_text(color=INK, fontSize=12).encode(text="text:N"),
    )
    return _fitted(chart, view, _with_device(title, view), f"{note}  ·  ≈ a tie  ·  ? in doubt  ·  ✕ no result")


# Details of the current point


def stages(survey: Survey) -> alt.Chart | None:
    """Stages are timed in a run of their own, which is slower. So their shares are drawn, of the time in the table."""
    bars = []
    for name, row in survey.timed(survey.view.cell).items():
        stages_us = pd.Series({column: getattr(row, column) for column in STAGE_COLUMNS}).dropna()
        if stages_us.sum() > 0:
            scaled_us = stages_us * row.time_us / stages_us.sum()
            bars.append({"kernel": kernel_name(name), **scaled_us.to_dict()})
    if not bars:
        return None
    chart = charts.stages(pd.DataFrame(bars))
    chart.encoding.x["axis"]["tickCount"] = 4
    chart.encoding.y["sort"] = None
    chart.encoding.y["scale"] = {"padding": 0.4}
    chart.encoding.color["legend"] = _SMALL_LEGEND | {"columns": 5}
    return _fitted(chart, survey.view, "Time per stage", "the times above, split as in a separate run with timestamps")


def dispatches(survey: Survey) -> alt.LayerChart | str | None:
    if not survey.view.origin.device:
        return "A recording has no timeline. Choose a device."
    lanes = {kernel_name(name): row for name, row in survey.timed(survey.view.cell).items() if row.profile}
    if not lanes:
        return None
    chart = timeline.chart(dispatch_table(list(lanes.values()), list(lanes)))
    chart.layer[0].encoding.color["legend"] = _SMALL_LEGEND
    return _fitted(
        chart, survey.view, "Each dispatch of one layer", "lines are barriers; from a separate run with timestamps"
    )


def loads(survey: Survey) -> alt.Chart | None:
    row = survey.current
    if not (row and row.is_ok and row.loads):
        return None
    experts = len(row.loads)
    label_step = 1
    while experts > 8 * label_step:
        label_step *= 2
    x = alt.X("expert:O").scale(paddingOuter=0.3 + experts / 100)  # the axis would hide a thin first bar
    x = x.axis(values=list(range(0, experts, label_step)), labelAngle=0)
    y = alt.Y("tokens:Q").axis(tickCount=min(4, max(row.loads)), format="d")
    bars = charts.plot(pd.DataFrame({"expert": range(experts), "tokens": row.loads})).mark_bar(color=colour("fused"))
    title = f"Tokens per expert: {experts - row.loads.count(0)} of {experts} experts are read"
    return _fitted(bars.encode(x, y, tooltip=["expert:O", "tokens:Q"]), survey.view, title)


def roofline(survey: Survey) -> alt.LayerChart | None:
    view = survey.view
    points = [point for point in survey.along(view.x, view.shown) if point.row.is_ok]
    if not (points and survey.limits):
        return None
    chart = charts.roofline(to_table(point.row.columns() | {"kernel": point.kernel} for point in points), survey.limits)
    dots = chart.layer[-1].encoding
    dots.color["scale"] = colour_scale(view.shown)
    dots.color["legend"] = None
    dots.shape["legend"] = None
    return _fitted(chart, view, f"Roofline, at a measured {survey.limits.gb_per_s:,.1f} GB/s")
