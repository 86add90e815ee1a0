"""The playground on a recording, as one page of HTML that needs no Python, server or network."""

import json
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import altair as alt
import pandas as pd
import vl_convert

from vklab.moe.presets import PRESETS
from vklab.ui import charts
from vklab.ui.palette import GREY, INK, colour_scale, colours_of, shape_scale
from vklab.ui.playground import figures, texts
from vklab.ui.playground.meter import kernels
from vklab.ui.playground.settings import FIRST_BATCH, FIRST_TICKED, PLAN, SLIDERS, Cell, Origin, View
from vklab.ui.playground.survey import Survey

_WIDTH_PX = 760


def page(origin: Origin) -> str:
    """The body of the page. static.js draws it from the data that is made here."""
    model = PRESETS[origin.grid["model"][0]]
    weights, routing = origin.grid["weights"][0], origin.grid["routing"][0]
    start = Cell(model.name, weights, routing, model.experts, model.top_k, FIRST_BATCH, origin.native_size)
    recorded = kernels(origin)
    view = View(origin, start, recorded, tuple(recorded))
    surveys = [Survey.of(replace(view, cell=cell)) for cell in view.over(*SLIDERS)]
    rows = pd.DataFrame(record for survey in surveys for record in _records(survey))
    first_ticked = (PLAN, *origin.peers, *FIRST_TICKED)
    data = {
        "sliders": [
            {"name": name, "label": label, "values": view.values(name), "start": getattr(start, name)}
            for name, label in SLIDERS.items()
        ],
        "kernels": [
            {"name": name, "label": texts.kernel_name(name), "colour": colour, "ticked": name in first_ticked}
            for name, colour in colours_of(view.shown).items()
        ],
        "modes": origin.modes,
        "charts": {x: _chart(replace(view, x=x), rows) for x in SLIDERS},
        "words": {_key(each.view.cell): texts.headline(each, None) + texts.notes(each, None) for each in surveys},
        "remarks": {_key(each.view.cell): texts.remarks(each) for each in surveys},
        "peers": origin.peers,
        "rows": json.loads(rows.to_json(orient="records", double_precision=15)),
    }
    here = Path(__file__)
    return Template(here.with_suffix(".html").read_text(encoding="utf-8")).substitute(
        vega=vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;"),
        data=json.dumps(data).replace("<", "\\u003c"),  # so that no text in it can end the script
        script=here.with_suffix(".js").read_text(encoding="utf-8"),
    )


def _key(cell: Cell) -> str:
    return ",".join(str(getattr(cell, name)) for name in SLIDERS)


def _records(survey: Survey) -> list[dict[str, Any]]:
    """What the charts need of each row at the survey's own cell."""
    cell = survey.view.cell
    return [
        {
            **{slider: getattr(cell, slider) for slider in SLIDERS},
            "kernel": kernel,
            "name": texts.kernel_name(kernel),
            "variant": row.variant,
            "time_us": row.time_us,
            "tokens_per_s": row.tokens_per_s,
            "error": row.error,
            "floor": row.tokens_per_s * row.over_floor,
        }
        for kernel, row in survey.timed(cell).items()
    ]


def _chart(view: View, rows: pd.DataFrame) -> dict[str, Any]:
    """Throughput over error. The page fills in the data: `x` is a row's place, and `here` marks the sliders' own."""
    base = alt.Chart(alt.NamedData("rows")).encode(figures.slider_axis(view))
    colours = alt.Color("kernel:N", scale=colour_scale(view.shown), legend=None)
    shapes = alt.Shape("kernel:N", scale=shape_scale(view.shown), legend=None)
    tips = charts.tooltips(rows, ["name", "variant", "time_us", "tokens_per_s", "error"])
    is_plan = alt.datum.kernel == PLAN

    def curves(y: alt.Y) -> Any:
        line_width = alt.when(is_plan).then(alt.value(5)).otherwise(alt.value(2))
        lines = base.mark_line().encode(y, colours, strokeWidth=line_width)
        ring = base.transform_filter(alt.datum.here & is_plan).mark_point(size=330, color=INK).encode(y)
        points = base.mark_point(filled=True, size=60, opacity=1).encode(y, colours, shapes, tooltip=tips)
        return lines + ring + points

    rate = charts.axis(rows["tokens_per_s"])
    rate["axis"]["format"] = "~s"
    floor = base.transform_filter(is_plan).mark_line(color=GREY, strokeDash=[6, 4]).encode(alt.Y("floor:Q", **rate))
    throughput = floor + curves(alt.Y("tokens_per_s:Q", **rate))
    error = alt.Y("error:Q", title="relative error").scale(type="log", domain=[1e-8, 1e-1])
    errors = curves(error.axis(format=".0e", tickCount=4))
    device = pd.DataFrame({"device": [view.origin.label]})
    return alt.vconcat(
        charts.frame(
            throughput, device, "Throughput", "◯ your setting; dashed: the floor", width=_WIDTH_PX, height=280
        ),
        charts.frame(errors, device, "Error against float64", width=_WIDTH_PX, height=90),
    ).to_dict()
