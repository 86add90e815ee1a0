"""Small pieces that the lessons' charts share, and the picture of a subgroup's lanes."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from vklab.ui import charts

Part = alt.TopLevelMixin | pd.DataFrame | str  # what a panel can show

INK = "#222222"
GREY = "#888888"
PALE = "#EEEEEE"
GRID = "#88888826"
RED = "#CC3311"
TIME_TITLE = "time (µs)"
LOG_SCALE: Any = {"type": "log", "nice": False, "padding": 18}

_NEVER_WRITTEN = 0xFFFFFFFF  # what `device.empty` leaves in an unsigned integer


def colours(field: str, by_value: dict[str, str], **legend: Any) -> alt.Color:
    """The colour channel for a field whose values have these colours."""
    scale = alt.Scale(domain=list(by_value), range=list(by_value.values()))
    return alt.Color(f"{field}:N", title=None, scale=scale).legend(labelLimit=300, **legend)


def tooltips(rows: pd.DataFrame, columns: Iterable[str]) -> list[alt.Tooltip]:
    tips = []
    for column in columns:
        if pd.api.types.is_float_dtype(rows[column]):
            tips.append(alt.Tooltip(f"{column}:Q", format=",.4~r"))
        else:
            tips.append(alt.Tooltip(f"{column}:N"))
    return tips


def side_by_side(left: Any, right: Any) -> alt.HConcatChart:
    """Two charts, each with its own legends."""
    return (left | right).resolve_scale(color="independent", shape="independent", strokeDash="independent")


def lane_grid(cells: pd.DataFrame, state_colours: dict[str, str], tips: list[str]) -> alt.LayerChart:
    """A box for each cell at its `row` and `column`, coloured by its `state`, with its `text`."""
    base = charts.plot(cells).encode(
        alt.X("column:N", title="lane").axis(labelAngle=0, orient="top", ticks=False, domain=False),
        alt.Y("row:N", title=None, sort=None).axis(ticks=False, domain=False, labelLimit=300),
        tooltip=tooltips(cells, tips),
    )
    boxes = base.mark_rect(stroke="white", strokeWidth=2).encode(colours("state", state_colours, orient="bottom"))
    texts = base.mark_text(fontSize=10, color=INK).encode(text="text:N")
    return alt.LayerChart(layer=[boxes, texts])


def invocation_grid(places: np.ndarray, device_label: str) -> alt.LayerChart:
    """A box for each row of `places`, which holds an invocation's number, workgroup, subgroup and lane."""
    names = ["invocation", "workgroup", "subgroup", "lane"]
    is_written = (places != _NEVER_WRITTEN).all(axis=1)
    if not is_written.any():
        raise ValueError("no invocation has written its place: check the grid, and the shader's last line")
    cells = pd.DataFrame(places[is_written], columns=names)
    cells["state"] = "workgroup " + cells["workgroup"].astype(str)
    cells["row"] = cells["state"] + ", subgroup " + cells["subgroup"].astype(str)
    cells = cells.assign(column=cells["lane"], text=cells["invocation"], device=device_label)
    state_colours = dict(zip(cells["state"].unique(), cycle(["#CCE4F4", "#EEDD88", "#FFAABB"])))
    notes = []
    if not is_written.all():
        notes.append(f"{np.count_nonzero(~is_written)} of {len(places)} places were never written")
    return charts.frame(
        lane_grid(cells, state_colours, names),
        cells,
        "Each box is an invocation, and each row a subgroup",
        *notes,
        width=26 * cells["lane"].nunique(),
        height=16 * cells["row"].nunique(),
    )
