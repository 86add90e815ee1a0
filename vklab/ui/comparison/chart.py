"""A comparison's speed-ups, each with its interval."""

import math

import altair as alt
import pandas as pd

from vklab.results.intervals import FIGURES
from vklab.ui.charts import frame, legend, plot, printable, tooltips
from vklab.ui.palette import FAIL, GREY, GRID, INK, PASS


def _ticks(low: float, high: float) -> list[float]:
    if high / low < 3:  # these lie around 1
        parts = 20 if high / low < 1.5 else 5
        return [step / parts for step in range(1, 3 * parts) if low <= step / parts <= high]
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 10 else (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    return [step * 10.0**power for power in powers for step in steps if low <= step * 10.0**power <= high]


def speedups(table: pd.DataFrame, title: str, devices: list[str]) -> alt.LayerChart:
    """`table` is a comparison's, with the name of each `case`."""
    table = table[["case", "verdict", *FIGURES]]
    ends = [1 / 1.1, 1.1, *table["speedup"].dropna()]
    reach = [min(ends) / 4, max(ends) * 4]  # an interval that says nothing must not squeeze the others
    table = table.assign(low=table["speedup_low"].clip(*reach), high=table["speedup_high"].clip(*reach))
    ends += [*table["low"].dropna(), *table["high"].dropna()]
    x = alt.X("low:Q", title="speed-up (right of 1 is faster)")
    x = x.scale(type="log", domain=[min(ends), max(ends)], nice=False, padding=10)
    x = x.axis(format="~g", gridColor=GRID, values=_ticks(min(ends), max(ends)))
    verdicts = dict.fromkeys(table["verdict"], INK) | {
        "faster": PASS,
        "slower": FAIL,
        "within noise": GREY,
        "inconclusive": GREY,
    }
    base = plot(table).encode(
        alt.Y("case:N", sort=[*map(printable, table["case"])], title=None).axis(labelLimit=320),
        legend("verdict", verdicts, legend=None),
        tooltip=tooltips(table, FIGURES),
    )
    chart = alt.layer(
        plot(pd.DataFrame({"speedup": [1]})).mark_rule(color=INK).encode(x="speedup:Q"),
        base.mark_rule(strokeWidth=3).encode(x, x2="high:Q"),
        base.mark_circle(size=80, opacity=1).encode(x="speedup:Q"),
        base.mark_text(align="left", dx=8, fontWeight="bold").encode(x=alt.value("width"), text="verdict:N"),
    )
    return frame(chart, pd.DataFrame({"device": devices}), title, width=420, height=26 * len(table))
