"""A comparison's speed-ups, each with its interval."""

import math

import altair as alt
import pandas as pd

from vklab.results.comparison import INCONCLUSIVE, shown_verdict
from vklab.results.intervals import FASTER, SLOWER, WITHIN_NOISE, Speedup
from vklab.results.markdown import case_labels, side_values
from vklab.results.pairing import ROLES
from vklab.ui.charts import frame, legend, plot, printable, tooltips
from vklab.ui.palette import FAIL, GREY, GRID, INK, PASS

_VERDICT_COLOURS = {FASTER: PASS, SLOWER: FAIL, WITHIN_NOISE: GREY, INCONCLUSIVE: GREY}
_LEAST_REACH = 1.1  # the axis goes at least this factor to each side of 1
_MOST_OVERHANG = 4  # an interval is cut this factor beyond the speed-ups, so that it cannot squeeze the others


def speedups(table: pd.DataFrame, names: tuple[str, str]) -> alt.LayerChart:
    """From a comparison's table, and the names of its sides."""
    figures = list(Speedup._fields)
    verdicts = [shown_verdict(row) for row in table.to_dict("records")]
    rows = table[figures].assign(case=case_labels(table), verdict=verdicts)
    centres = [1 / _LEAST_REACH, _LEAST_REACH, *rows["speedup"].dropna()]
    rows = rows.assign(
        low=rows["speedup_low"].clip(lower=min(centres) / _MOST_OVERHANG),
        high=rows["speedup_high"].clip(upper=max(centres) * _MOST_OVERHANG),
    )
    lowest = min(*centres, *rows["low"].dropna())
    highest = max(*centres, *rows["high"].dropna())

    x = alt.X("low:Q", title="speed-up (right of 1 is faster)")
    x = x.scale(type="log", domain=[lowest, highest], nice=False, padding=10)
    x = x.axis(format="~g", gridColor=GRID, values=_ticks(lowest, highest))
    base = plot(rows).encode(
        alt.Y("case:N", sort=[printable(case) for case in rows["case"]], title=None).axis(labelLimit=320),
        legend("verdict", dict.fromkeys(verdicts, INK) | _VERDICT_COLOURS, legend=None),
        tooltip=tooltips(rows, figures),
    )
    chart = alt.layer(
        plot(pd.DataFrame({"speedup": [1]})).mark_rule(color=INK).encode(x="speedup:Q"),
        base.mark_rule(strokeWidth=3).encode(x, x2="high:Q"),
        base.mark_circle(size=80, opacity=1).encode(x="speedup:Q"),
        base.mark_text(align="left", dx=8, fontWeight="bold").encode(x=alt.value("width"), text="verdict:N"),
    )
    devices = pd.DataFrame({"device": [device for role in ROLES for device in side_values(table, role, "device")]})
    before, after = (name if name == role else f"{name} ({role})" for name, role in zip(names, ROLES, strict=True))
    return frame(chart, devices, f"{after} against {before}", width=420, height=26 * len(rows))


def _ticks(low: float, high: float) -> list[float]:
    """Round values for a logarithmic axis that includes 1."""
    span = high / low
    if span < 1.5:
        ticks = [step / 20 for step in range(1, 60)]
    elif span < 3:
        ticks = [step / 5 for step in range(1, 15)]
    else:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [step * 10.0**power for power in powers for step in _steps_in_a_decade(span)]
    return [tick for tick in ticks if low <= tick <= high]


def _steps_in_a_decade(span: float) -> tuple[float, ...]:
    if span < 10:
        return (1, 1.5, 2, 3, 5, 7)
    if span < 300:
        return (1, 2, 5)
    return (1,)
