"""A subgroup's lanes, drawn as boxes."""

import altair as alt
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
