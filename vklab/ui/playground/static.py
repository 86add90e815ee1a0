"""The playground on a recording, as one page of HTML that needs no Python, server or network."""

import json
from pathlib import Path
from string import Template
from typing import Any

import altair as alt
import pandas as pd
import vl_convert

from vklab.kernels.names import VARIANTS
from vklab.ui import charts
from vklab.ui.palette import GREY, INK, colour_scale, shape_scale
from vklab.ui.playground import figures, panels
from vklab.ui.playground.recording import KERNELS
from vklab.ui.playground.settings import PEER, PLAN, SLIDERS, Cell, Source, View
from vklab.ui.playground.survey import Survey

_TICKED = (PLAN, PEER, "matvec", "tiled_sorted")


def _chart(view: View, rows: pd.DataFrame) -> dict[str, Any]:
    """Throughput over error. The page fills in the data: `x` is a row's place, and `here` marks the sliders' own."""
    base = alt.Chart(alt.NamedData("rows")).encode(figures.slider_axis(view))
    names = [*map(panels.kernel_name, (scale := colour_scale(view.shown))["domain"])]
    colours = alt.Color("name:N", scale=scale | {"domain": names}, legend=None)
    shapes = alt.Shape("name:N", scale=shape_scale(view.shown) | {"domain": names}, legend=None)
    tips = charts.tooltips(rows, ["name", "variant", "time_us", "tokens_per_s", "error"])

    def curves(y: alt.Y) -> Any:
        width = alt.when(alt.datum.kernel == PLAN).then(alt.value(5)).otherwise(alt.value(2))
        ring = base.transform_filter(f"datum.here && datum.kernel == '{PLAN}'").mark_point(size=330, color=INK)
        points = base.mark_point(filled=True, size=60, opacity=1).encode(y, colours, shapes, tooltip=tips)
        return base.mark_line().encode(y, colours, strokeWidth=width) + ring.encode(y) + points

    rate = charts.axis(rows["tokens_per_s"])
    rate["axis"]["format"] = "~s"
    floor = base.transform_filter(alt.datum.kernel == PLAN).mark_line(color=GREY, strokeDash=[6, 4])
    top = floor.encode(alt.Y("floor:Q", **rate)) + curves(alt.Y("tokens_per_s:Q", **rate))
    error = (
        alt.Y("error:Q", title="relative error").scale(type="log", domain=[1e-8, 1e-1]).axis(format=".0e", tickCount=4)
    )
    top = charts.frame(top, rows[["device"]], "Throughput", "◯ your setting; dashed: the floor", width=760, height=280)
    bottom = charts.frame(curves(error), pd.DataFrame(), "Error against float64", width=760, height=90)
    return alt.vconcat(top, bottom).to_dict()


def page(source: Source) -> str:
    """The body of the page."""
    first = Cell(*(values[0] for values in source.grid.values()))
    view = View(source, first, {name: VARIANTS.get(name) for name in KERNELS}, KERNELS)
    words, found = {}, []
    for cell in view.over(*SLIDERS):
        survey = Survey.of(View(source, cell, view.kernels, KERNELS))
        place = {name: getattr(cell, name) for name in SLIDERS}
        words[",".join(map(str, place.values()))] = panels.headline(survey, None) + panels.notes(survey, None)
        found += [row | place | {"kernel": name} for name, row in survey.right(cell).items()]
    rows = pd.DataFrame(found)
    rows = rows.assign(name=rows["kernel"].map(panels.kernel_name), floor=rows["tokens_per_s"] * rows["over_floor"])
    columns = [*SLIDERS, "kernel", "name", "variant", "time_us", "tokens_per_s", "error", "floor"]
    start = {"experts": 40, "top_k": 8, "tokens": 8, "subgroup_size": source.native_size}
    scale = colour_scale(view.shown)
    data = {
        "sliders": [
            {"name": name, "label": label, "values": view.values(name), "start": start[name]}
            for name, label in SLIDERS.items()
        ],
        "kernels": [
            {"name": name, "label": panels.kernel_name(name), "colour": colour, "ticked": name in _TICKED}
            for name, colour in zip(scale["domain"], scale["range"], strict=True)
        ],
        "modes": source.modes,
        "charts": {x: _chart(View(source, first, view.kernels, KERNELS, x), rows) for x in SLIDERS},
        "words": words,
        "rows": json.loads(rows[columns].to_json(orient="records", double_precision=15)),
    }
    template = Template(Path(__file__).with_name("static.html").read_text(encoding="utf-8"))
    vega = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    return template.safe_substitute(vega=vega, data=json.dumps(data).replace("<", "\\u003c"))
