"""The playground's charts of a survey. Each fills the width that the page gives it."""

from typing import Any

import altair as alt
import pandas as pd

from vklab.ui import charts
from vklab.ui.palette import INK, colour
from vklab.ui.playground.survey import Survey

MAIN_HEIGHT, SMALL_HEIGHT = 325, 235


def _without_legend(marks: Any) -> None:
    """The table of kernels beside the charts is their legend."""
    marks.encoding.color["legend"] = marks.encoding.shape["legend"] = None


def _overlay(rows: pd.DataFrame, mark: dict[str, Any], **encoding: Any) -> alt.Chart:
    """More marks on the throughput chart, in their kernels' colours unless `mark` has its own."""
    points = pd.DataFrame({"x": rows["tokens"], "y": rows["tokens_per_s"], "colour": rows["kernel"].map(colour)})
    stroke: Any = {} if "color" in mark else {"stroke": alt.Stroke("colour:N", scale=None)}
    return charts.plot(points).properties(mark=mark).encode(x="x:Q", y="y:Q", **stroke).encode(**encoding)


def throughput(survey: Survey, pinned: Survey | None) -> alt.LayerChart:
    table, budget, (kernel, tokens) = survey.table, survey.settings.budget, survey.current_job
    chart = charts.curves(table, floor=bool(survey.limits), title="Throughput against batch (higher is better)")
    for marks in chart.layer:
        marks.encoding.x["scale"]["domain"] = [1, budget.most_tokens]
        marks.encoding.x["axis"] |= {"values": budget.batches, "tickCount": 32}
    _without_legend(chart.layer[-1])
    drawn = charts.results(table)
    current = drawn[(drawn["kernel"] == kernel) & (drawn["tokens"] == tokens)]
    ring = {"type": "point", "size": 330, "color": INK, "strokeWidth": 2, "opacity": 1}
    rate = f"{current['tokens_per_s'].sum():,.2f}"  # for screen readers
    chart.layer += [
        _overlay(current, {"type": "rule", "color": INK, "opacity": 0.3}, y={"value": 0}, y2={"value": "height"}),
        _overlay(current, ring, description={"value": f"your setting: {kernel} at batch {tokens}, {rate} tokens/s"}),
        _overlay(survey.cut_off, {"type": "text", "text": "✕", "dx": 12, "color": INK}),
    ]
    key = ["◯ your setting", *["dashed: the floor, the device's limit"] * bool(survey.limits)]
    key += ["✕ cut off: too slow"] * (len(survey.cut_off) > 0)
    chart.title["subtitle"] = [
        f"{survey.settings.device.capabilities.label}; best wall time, cold cache",
        "  ·  ".join(key),
    ]
    if pinned:
        faint = {"type": "line", "strokeDash": [2, 3], "strokeWidth": 2, "opacity": 0.7}
        chart.layer.insert(0, _overlay(charts.results(pinned.table), faint))
        elsewhere = f", on {pinned.settings.device.capabilities.label}" * (
            pinned.settings.device is not survey.settings.device
        )
        chart.title["subtitle"].append(f"dotted, pinned: {pinned.settings.describe()}{elsewhere}")
    return chart.properties(width="container", height=MAIN_HEIGHT)


def details(survey: Survey) -> dict[str, Any]:
    """The small charts by name; None for one that has nothing to show yet."""
    settings, table = survey.settings, survey.table[survey.table["status"] != "unsupported"]
    here, ids = table[table["tokens"] == settings.tokens], survey.current.ids if survey.current else None
    small: dict[str, Any] = dict.fromkeys(["load", "stages", "errors", "roofline"])
    if ids is not None and survey.current and survey.current.row["status"] == "ok":
        small["load"] = charts.expert_load(ids, settings.experts, settings.device.capabilities.label)
    if len(here):
        small["stages"] = charts.stages(here, title=f"Time per stage at batch {settings.tokens}")
        compact = {"orient": "bottom", "columns": 4, "offset": 4, "columnPadding": 4, "symbolSize": 50}
        small["stages"].encoding.color["legend"] = compact
    if len(table):
        small["errors"] = charts.errors(table, title="Worst error against float64")
    if survey.limits and len(table):
        small["roofline"] = charts.roofline(table, survey.limits)
        small["roofline"].layer[-1].mark["size"] = 25
        _without_legend(small["roofline"].layer[-1])
    return {key: chart and chart.properties(width="container", height=SMALL_HEIGHT) for key, chart in small.items()}
