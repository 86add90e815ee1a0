"""Charts from Vega-Lite's own dictionaries.

altair validates what its constructors get, which takes half a second a chart. These go past them.
"""

import json
from typing import Any

import altair as alt
import pandas as pd


def number(field: str, **options: Any) -> dict[str, Any]:
    return {"field": field, "type": "quantitative", **options}


def name(field: str, **options: Any) -> dict[str, Any]:
    return {"field": field, "type": "nominal", **options}


def colours(field: str, by_value: dict[str, str], **options: Any) -> dict[str, Any]:
    return name(field, title=None, scale={"domain": [*by_value], "range": [*by_value.values()]}, **options)


def assign(target: Any, **properties: Any) -> Any:
    for key, value in properties.items():
        target[key] = value
    return target


def layer(
    rows: pd.DataFrame, mark: str | dict[str, Any], tips: list[str] | None = None, /, **encoding: Any
) -> alt.Chart:
    """`tips` are the columns of the tooltip."""
    if tips:
        encoding["tooltip"] = [number(tip, format=",.4~r") if rows[tip].dtype == float else name(tip) for tip in tips]
    data = {"values": json.loads(rows.to_json(orient="records", double_precision=15))}
    return assign(alt.Chart(), data=data, mark=mark, encoding=assign(alt.FacetedEncoding(), **encoding))


def stack(*layers: alt.Chart) -> alt.LayerChart:
    return assign(alt.LayerChart(), layer=list(layers))


def sized(chart: Any, width: int | str, height: int = 240) -> Any:
    return assign(chart, width=width, height=height)


def side_by_side(left: Any, right: Any) -> alt.HConcatChart:
    both = alt.HConcatChart().resolve_scale(color="independent", shape="independent", strokeDash="independent")
    return assign(both, hconcat=[left, right])
