"""Pictures that are not charts of results, built from Vega-Lite's own dictionaries."""

import json
from typing import Any

import altair as alt
import pandas as pd

from vklab.ui.charts import marks
from vklab.ui.palette import INK


def number(field: str, **options: Any) -> dict[str, Any]:
    return {"field": field, "type": "quantitative", **options}


def name(field: str, **options: Any) -> dict[str, Any]:
    return {"field": field, "type": "nominal", **options}


def colours(field: str, by_value: dict[str, str], **options: Any) -> dict[str, Any]:
    return name(field, title=None, scale={"domain": [*by_value], "range": [*by_value.values()]}, **options)


def layer(
    rows: pd.DataFrame, mark: str | dict[str, Any], tips: list[str] | None = None, /, **encoding: Any
) -> alt.Chart:
    """`tips` are the columns of the tooltip."""
    if tips:
        encoding["tooltip"] = [number(tip, format=",.4~r") if rows[tip].dtype == float else name(tip) for tip in tips]
    return marks({"values": json.loads(rows.to_json(orient="records"))}, mark, encoding)


def stack(*layers: alt.Chart) -> alt.LayerChart:
    chart = alt.LayerChart()
    chart["layer"] = list(layers)  # past the constructor, whose validation is slow
    return chart


def lane_grid(cells: pd.DataFrame, states: dict[str, str], tips: list[str], x_title: str = "lane") -> alt.LayerChart:
    """A box for each cell at its `row` and `column`, coloured by its `state`, with its `text`."""
    place = {
        "x": name("column", title=x_title, axis={"labelAngle": 0, "orient": "top", "ticks": False, "domain": False}),
        "y": name("row", title=None, sort=None, axis={"ticks": False, "domain": False, "labelLimit": 300}),
    }
    fill = colours("state", states, legend={"orient": "bottom", "labelLimit": 300})
    return stack(
        layer(cells, {"type": "rect", "stroke": "white", "strokeWidth": 2}, tips, **place, color=fill),
        layer(cells, {"type": "text", "fontSize": 10, "color": INK}, tips, **place, text=name("text")),
    )
