"""The table of `vklab.profile` as a timeline: a chart, or a trace for Perfetto.

A point that was wrong or failed keeps its lane, with its status and reason in place of any times.
"""

import json
from typing import Any

import altair as alt
import pandas as pd

from vklab.results.row import FAULTY
from vklab.ui import charts
from vklab.ui.palette import FAIL, INK, colour_scale
from vklab.ui.stills import printable

_DETAILS = ["stage", "pipeline", "grid", "workgroup", "subgroup_size", "barrier", "registers", "spills", "shared_bytes"]
_LANE_HEIGHT_PX = 40


def _split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The dispatches to draw, and each faulty point's `label` and `fault`."""
    table = table.reindex(columns=list(dict.fromkeys([*table.columns, "status", "reason"])))
    is_faulty = table["status"].isin(FAULTY)
    faulty = table[is_faulty].drop_duplicates("label")
    faults = [f"{status}: {reason}" for status, reason in zip(faulty["status"], faulty["reason"], strict=True)]
    return table[~is_faulty], faulty[["label"]].assign(fault=faults)


def _details(dispatches: pd.DataFrame) -> pd.DataFrame:
    sizes = {name: ["×".join(map(str, each)) for each in dispatches[name]] for name in ("grid", "workgroup")}
    return dispatches[_DETAILS].assign(**sizes).dropna(axis="columns", how="all")


def chart(table: pd.DataFrame, title: str = "One layer, dispatch by dispatch") -> alt.LayerChart:
    """A lane for each point, and a box for each dispatch. A line marks a barrier.

    Args:
        table: From `vklab.profile`.
        title: The chart's title.
    """
    dispatches, faults = _split(table)
    details = _details(dispatches)
    rows = details.assign(**dispatches[["label", "stage", "start_us", "time_us"]])
    rows["end_us"] = rows["start_us"] + rows["time_us"]
    labels = [printable(label) for label in table["label"].unique()]
    lanes = alt.Y("label:N", title=None).scale(domain=labels, padding=0.4).axis(labelLimit=260)
    base = charts.plot(rows).encode(alt.X("start_us:Q", title="time on the device (µs)").axis(grid=False), lanes)
    boxes = base.mark_bar(stroke="white", strokeWidth=0.5).encode(
        x2="end_us:Q",
        color=alt.Color("stage:N", title=None, scale=colour_scale(rows["stage"])),
        tooltip=charts.tooltips(rows, ["time_us", *details.columns]),
    )
    layers = [boxes, base.transform_filter("datum.barrier").mark_tick(color=INK, thickness=1, opacity=1)]
    if len(faults):
        flags = charts.plot(faults).mark_text(align="left", color=FAIL, fontWeight="bold", limit=510)
        layers.append(flags.encode(lanes, x=alt.value(4), text="fault:N", tooltip="fault:N"))
    note = "a line is a barrier; timing each dispatch makes the whole longer"
    return charts.frame(alt.layer(*layers), table[["device"]], title, note, height=_LANE_HEIGHT_PX * len(labels))


def perfetto(table: pd.DataFrame) -> str:
    """JSON in the Trace Event Format, which ui.perfetto.dev opens. Each point is a track.

    Args:
        table: From `vklab.profile`.
    """
    dispatches, faults = _split(table)
    devices = "; ".join(table["device"].unique())
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": devices}}]
    for track, label in enumerate(table["label"].unique(), 1):
        on_track: list[dict[str, Any]] = [{"ph": "M", "name": "thread_name", "args": {"name": label}}]
        on_track += [{"ph": "i", "name": fault, "ts": 0} for fault in faults["fault"][faults["label"] == label]]
        on_track += _slices(dispatches[dispatches["label"] == label])
        events += [event | {"pid": 1, "tid": track} for event in on_track]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def _slices(dispatches: pd.DataFrame) -> list[dict[str, Any]]:
    """Both ends of each are rounded to whole ns, so that no two overlap."""
    details = json.loads(_details(dispatches).assign(constants=dispatches["constants"]).to_json(orient="records"))
    starts_ns = (1000 * dispatches["start_us"]).round()
    ends_ns = (1000 * (dispatches["start_us"] + dispatches["time_us"])).round()
    slices = []
    for each, start_ns, end_ns in zip(details, starts_ns, ends_ns, strict=True):
        when_us = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        slices.append({"ph": "X", "name": each["pipeline"], "cat": each["stage"], "args": each, **when_us})
    return slices
