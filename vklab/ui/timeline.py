"""The table of `vklab.profile` as a timeline: a chart, or a trace for Perfetto."""

import json
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    import altair as alt

_DETAILS = ["stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier", "registers", "spills", "shared_bytes"]


def _details(table: pd.DataFrame) -> pd.DataFrame:
    sizes = {name: ["×".join(map(str, each)) for each in table[name]] for name in ("grid", "workgroup")}
    return table[_DETAILS].assign(**sizes).dropna(axis="columns", how="all")


def chart(table: pd.DataFrame, title: str = "One layer, dispatch by dispatch") -> "alt.LayerChart":
    """A lane for each point, and a box for each dispatch. A line marks a barrier."""
    import altair as alt  # the rest works without it

    from vklab.ui import charts
    from vklab.ui.palette import INK, colour_scale

    details = _details(table)
    rows = details.assign(**table[["label", "start_us", "time_us"]], end_us=table["start_us"] + table["time_us"])
    base = charts.plot(rows).encode(
        alt.X("start_us:Q", title="time on the device (µs)", axis={"grid": False}),
        alt.Y("label:N", title=None, sort=None, axis={"labelLimit": 260}, scale={"padding": 0.4}),
    )
    boxes = base.mark_bar(stroke="white", strokeWidth=0.5).encode(
        x2="end_us:Q",
        color=alt.Color("stage:N", title=None, scale=colour_scale(rows["stage"])),
        tooltip=charts.tooltips(rows, ["time_us", *details.columns]),
    )
    barriers = base.transform_filter("datum.barrier").mark_tick(color=INK, thickness=1, opacity=1)
    note = "a line is a barrier; timing each dispatch makes the whole longer"
    return charts.frame(boxes + barriers, table, title, note, height=40 * rows["label"].nunique())


def perfetto(table: pd.DataFrame) -> str:
    """JSON in the Trace Event Format, which ui.perfetto.dev opens. Each point is a track."""
    events: list[dict[str, Any]] = []
    for track, (label, rows) in enumerate(table.groupby("label", sort=False), 1):
        place = {"pid": 1, "tid": track}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": label}} | place)
        details = json.loads(_details(rows).assign(constants=rows["constants"]).to_json(orient="records"))
        start_ns, end_ns = ((1000 * us).round() for us in (rows["start_us"], rows["start_us"] + rows["time_us"]))
        for each, start, end in zip(details, start_ns, end_ns, strict=True):  # rounded so that none overlap
            when = {"ts": start / 1000, "dur": (end - start) / 1000}
            events.append({"ph": "X", "name": each["pipeline"], "cat": each["stage"], "args": each} | when | place)
    device = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "; ".join(table["device"].unique())}}
    return json.dumps({"traceEvents": [device, *events], "displayTimeUnit": "ns"})
