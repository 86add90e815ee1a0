"""A subgroup's lanes, drawn as boxes."""

from itertools import cycle

import altair as alt
import numpy as np
import pandas as pd

from vklab.ui import charts
from vklab.ui.palette import INK


def lane_grid(cells: pd.DataFrame, states: dict[str, str], tips: list[str]) -> alt.LayerChart:
    """A box for each cell at its `row` and `column`, coloured by its `state`, with its `text`."""
    base = charts.plot(cells).encode(
        alt.X("column:N", title="lane").axis(labelAngle=0, orient="top", ticks=False, domain=False),
        alt.Y("row:N", title=None, sort=None).axis(ticks=False, domain=False, labelLimit=300),
        tooltip=charts.tooltips(cells, tips),
    )
    fill = charts.legend("state", states, legend={"orient": "bottom", "labelLimit": 300})
    boxes = base.mark_rect(stroke="white", strokeWidth=2).encode(fill)
    return alt.LayerChart(layer=[boxes, base.mark_text(fontSize=10, color=INK).encode(text="text:N")])


def invocation_grid(places: np.ndarray, device: str) -> alt.LayerChart:
    """A box for each row of `places`: an invocation's number, workgroup, subgroup and lane."""
    cells = pd.DataFrame(places, columns=["invocation", "workgroup", "subgroup", "lane"])
    cells = cells.assign(state="workgroup " + cells["workgroup"].astype(str), text=cells["invocation"], device=device)
    cells = cells.assign(column=cells["lane"], row=cells["state"] + ", subgroup " + cells["subgroup"].astype(str))
    colours = dict(zip(cells["state"].unique(), cycle(["#CCE4F4", "#EEDD88", "#FFAABB"])))
    grid = lane_grid(cells, colours, ["invocation", "workgroup", "subgroup", "lane"])
    size = {"width": 26 * cells["lane"].nunique(), "height": 16 * cells["row"].nunique()}
    return charts.frame(grid, cells, "Each box is an invocation, and each row a subgroup", **size)
