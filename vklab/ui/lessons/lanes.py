"""A subgroup's lanes, drawn as boxes."""

import altair as alt
import pandas as pd

from vklab.ui.palette import INK
from vklab.ui.vega import colours, layer, name, stack


def lane_grid(cells: pd.DataFrame, states: dict[str, str], tips: list[str]) -> alt.LayerChart:
    """A box for each cell at its `row` and `column`, coloured by its `state`, with its `text`."""
    place = {
        "x": name("column", title="lane", axis={"labelAngle": 0, "orient": "top", "ticks": False, "domain": False}),
        "y": name("row", title=None, sort=None, axis={"ticks": False, "domain": False, "labelLimit": 300}),
    }
    fill = colours("state", states, legend={"orient": "bottom", "labelLimit": 300})
    return stack(
        layer(cells, {"type": "rect", "stroke": "white", "strokeWidth": 2}, tips, **place, color=fill),
        layer(cells, {"type": "text", "fontSize": 10, "color": INK}, tips, **place, text=name("text")),
    )
