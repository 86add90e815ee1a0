"""A table of results in, an altair chart out; `show` puts one on the page.

Only rows with the status "ok" are drawn as results. A chart's subtitle names the device, any subgroups that were not
native, and how many rows were left out. `by` is the column that gives the colour: the default, "kernel", is a row's
variant, or its router for topk_moe, or its engine for a peer. For a sweep that the plan chose, use `by="engine"`.
"""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.limits import Limits
from vklab.bench.results import STAGE_COLUMNS
from vklab.ui.palette import FAIL, GREY, INK, PASS, STAGES, colour, colour_scale, in_order, shape_scale
from vklab.ui.vega import assign, colours, layer, name, number, stack
from vklab.ui.view import ChartView

TITLES = {
    "tokens": "batch (tokens)",
    "top_k": "experts per token (top_k)",
    "subgroup_size": "subgroup size (lanes)",
    "subgroup_mode": "subgroup mode",
    "time_us": "time (µs)",
    "floor_us": "floor (µs)",
    "over_floor": "time ÷ floor",
    "tokens_per_s": "throughput (tokens/s)",
    "gb_per_s": "bandwidth (GB/s)",
    "tflop_per_s": "arithmetic (TFLOP/s)",
    "flop_per_byte": "intensity (FLOP per byte)",
    "error": "relative error",
}
_SETTINGS = ("model", "weights", "experts", "top_k", "tokens", "routing", "op", "subgroup_size", "device")
_TOOLTIP = ("kernel", "tokens", "time_us", "tokens_per_s", "gb_per_s", "over_floor", "error", "subgroup_mode")
_POINT, _DASHED = {"type": "point", "filled": True, "size": 55}, {"type": "line", "strokeDash": [6, 4]}


def show(chart: alt.TopLevelMixin) -> ChartView:
    """A widget that shows the chart offline, in JupyterLab and Voilà. Its `draw(chart)` replaces the chart."""
    return ChartView(spec=chart.to_dict())


def with_kernel(table: pd.DataFrame) -> pd.DataFrame:
    """The table with the column "kernel", unless it has one."""
    if "kernel" in table:
        return table
    named = table.reindex(columns=["engine", "op", "variant", "router"]).astype(object).fillna("")
    own = named["variant"].mask(named["op"] == "topk_moe", named["router"])
    return table.assign(kernel=own.where(named["engine"].isin(["vklab", ""]) & (own != ""), named["engine"]))


def results(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that may be drawn, with their "kernel". A table without a status is taken as it is."""
    return with_kernel(table[table["status"] == "ok"] if "status" in table else table)


def frame(chart: Any, table: pd.DataFrame, title: str, *notes: str, width: int = 520, height: int = 300) -> Any:
    """Give any chart the lab's title, and a subtitle that says where the rows of `table` come from."""
    caveats = list(notes)
    if "subgroup_mode" in table:
        caveats += [f"{mode} subgroups" for mode in ("clustered", "emulated") if mode in set(table["subgroup_mode"])]
    if "status" in table:
        counts = table["status"].value_counts().drop("ok", errors="ignore")
        caveats += [f"{count} {status}, not drawn" for status, count in counts.items()]
    devices = [str(each) for each in table["device"].dropna().unique()] if "device" in table else []
    subtitle = [line for line in (*devices, "; ".join(caveats)) if line]
    heading = {"text": title, "subtitle": subtitle, "anchor": "start", "fontSize": 14, "subtitleColor": "#666"}
    return assign(chart.copy(deep=False), title=heading, width=width, height=height)


def _data(table: pd.DataFrame, **columns: str) -> pd.DataFrame:
    """The tooltip's columns, and `columns` under names that Vega-Lite cannot misread."""
    for field, column in columns.items():
        check_choice(field, column, list(table.columns))
    rows = table[[tip for tip in _TOOLTIP if tip in table]].assign(**{k: table[v] for k, v in columns.items()})
    return rows.astype({"by": str}) if "by" in rows else rows


def _tooltip(table: pd.DataFrame, **columns: str) -> list[dict[str, str]]:
    fields = {tip: tip for tip in _TOOLTIP if tip in table and table[tip].notna().any()}
    fields |= {field: column for field, column in columns.items() if column not in fields}
    return [
        (number(field, format=",.4~r") if table[column].dtype.kind == "f" else name(field))
        | {"title": TITLES.get(column, column)}
        for field, column in fields.items()
    ]


def _axis(field: str, table: pd.DataFrame, column: str, log: bool) -> dict[str, Any]:
    """A logarithmic axis of whole numbers has its ticks at the powers of two."""
    values = table[column].dropna()
    scale: dict[str, Any] = {}
    axis: dict[str, Any] = {"format": ",.6~r", "gridColor": "#eee", "tickCount": 5}
    if log and (values > 0).all():
        scale = {"type": "log", "nice": False, "padding": 12}
        if values.dtype.kind in "iu" and len(values):
            axis |= {"values": [1 << n for n in range(int(values.max()).bit_length())], "tickCount": 32}
        elif len(values) and values.max() > 3 * values.min():
            steps = (1, 2, 5) if values.max() < 300 * values.min() else (1,)
            axis |= {"values": [step * 10.0**n for n in range(-9, 13) for step in steps], "tickCount": 64}
    return number(field, title=TITLES.get(column, column), scale=scale, axis=axis)


def _series(table: pd.DataFrame, by: str, *more: str) -> dict[str, Any]:
    names = [*table[by].astype(str), *more]
    channel = name("by", title=None if by == "kernel" else TITLES.get(by, by))
    return {"color": channel | {"scale": colour_scale(names)}, "shape": channel | {"scale": shape_scale(names)}}


def curves(
    table: pd.DataFrame,
    x: str = "tokens",
    y: str = "tokens_per_s",
    by: str = "kernel",
    *,
    dash: str | None = None,
    floor: bool = False,
    log_x: bool = True,
    log_y: bool = True,
    title: str | None = None,
) -> alt.LayerChart:
    """`y` against `x`. `dash` is a second column to tell curves apart. `floor` adds the best that the device allows."""
    rows = results(table)
    others = [setting for setting in _SETTINGS if setting in rows and setting != x]
    rows = rows.assign(curve=rows.groupby(others, dropna=False).ngroup() if others else 0)
    columns = {"x": x, "y": y, "by": by} | ({"dash": dash} if dash else {})
    data = _data(rows, **columns, curve="curve")
    place = {"x": _axis("x", rows, x, log_x), "y": _axis("y", rows, y, log_y)}
    series = _series(rows, by, *["floor"] * floor)
    line = place | {"color": series["color"], "detail": name("curve")}
    dashes = {"strokeDash": name("dash", title=TITLES.get(dash, dash))} if dash else {}
    layers = [
        layer(data, {"type": "line", "strokeWidth": 2}, **line, **dashes),
        layer(data, _POINT | {"opacity": 1}, **place, **series, tooltip=_tooltip(rows, **columns)),
    ]
    if floor:
        check_choice("y, with the floor,", y, ("time_us", "tokens_per_s", "gb_per_s", "tflop_per_s"))
        best = rows.dropna(subset="over_floor").drop_duplicates([x, "curve"])
        best = best.assign(**{y: best[y] * best["over_floor"] ** (-1 if y == "time_us" else 1)}, name="floor")
        layers.insert(0, layer(_data(best, x=x, y=y, by="name", curve="curve"), _DASHED, **line))
    return frame(stack(*layers), table, title or f"{TITLES.get(y, y)} against {TITLES.get(x, x)}")


def _names(table: pd.DataFrame, by: str) -> dict[str, Any]:
    return name("by", title=None, sort=in_order(table[by].astype(str)))


def _one_each(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    check_choice("by", by, list(rows.columns))
    if rows[by].duplicated().any():
        raise ValueError(f"by={by!r} names several rows alike; keep one row for each, or choose another column")
    return rows


def bars(table: pd.DataFrame, y: str = "time_us", by: str = "kernel", *, title: str | None = None) -> alt.LayerChart:
    """A bar of `y` for each row."""
    rows = _one_each(results(table), by)
    data = _data(rows, y=y, by=by)
    place = {"x": _axis("y", rows, y, False), "y": _names(rows, by), "tooltip": _tooltip(rows, y=y)}
    chart = stack(
        layer(data, "bar", **place, color=_series(rows, by)["color"] | {"legend": None}),
        layer(data, {"type": "text", "align": "left", "dx": 4}, **place, text=number("y", format=",.3~r")),
    )
    return frame(chart, table, title or TITLES.get(y, y), height=26 * max(1, len(rows)))


def stages(table: pd.DataFrame, by: str = "kernel", *, title: str = "Time per stage") -> alt.Chart:
    """A stacked bar for each row that has stage times."""
    rows = _one_each(results(table), by)
    timed = [column for column in STAGE_COLUMNS if column in rows]
    parts = rows[timed].assign(name=rows[by]).melt("name", var_name="stage", value_name="time_us").dropna()
    parts["stage"] = [column.removesuffix("_us") for column in parts["stage"]]
    parts["order"] = parts["stage"].map(STAGES.index)
    chart = layer(
        _data(parts, by="name", stage="stage", order="order"),
        "bar",
        x=_axis("time_us", parts, "time_us", False),
        y=_names(parts, "name"),
        color=name("stage", title=None, scale=colour_scale(parts["stage"])),
        order=number("order"),
        tooltip=_tooltip(parts, stage="stage"),
    )
    return frame(chart, table, title, height=26 * max(1, parts["name"].nunique()))


def errors(table: pd.DataFrame, by: str = "kernel", *, title: str = "Error against tolerance") -> alt.LayerChart:
    """The worst row of each kernel, marked pass or FAIL. This is the one chart that shows wrong rows."""
    rows = with_kernel(table[table["status"].isin(["ok", "wrong"])])
    rows = rows.sort_values(["status", "error"]).drop_duplicates(by, keep="last")
    rows = rows.assign(
        verdict=np.where(rows["status"] == "ok", "pass", "FAIL"), shown=rows["error"].fillna(1).clip(1e-8, 1)
    )
    data = _data(rows, by=by, x="shown", tolerance="tolerance", verdict="verdict")
    title_x, ticks = "● error, | tolerance", {"format": ".0e", "values": [1e-7, 1e-4, 0.1]}
    x = number("x", title=title_x, scale={"type": "log", "domain": [1e-8, 1]}, axis=ticks)
    row = {"y": _names(rows, by), "tooltip": _tooltip(rows, tolerance="tolerance", verdict="verdict")}
    word = {"x": {"value": "width"}, "text": name("verdict")}
    word["fill"] = colours("verdict", {"pass": PASS, "FAIL": FAIL}, legend=None)
    colour_by = _series(rows, by)["color"] | {"legend": None}
    chart = stack(
        layer(data, {"type": "circle", "size": 90, "opacity": 1}, **row, x=x, color=colour_by),
        layer(data, {"type": "tick", "color": INK, "thickness": 2}, **row, x=number("tolerance", title=title_x)),
        layer(data, {"type": "text", "align": "left", "dx": 6, "fontWeight": "bold"}, **row, **word),
    )
    return frame(chart, table[table["status"] != "wrong"], title, height=26 * max(1, len(rows)))


def expert_load(ids: np.ndarray, experts: int, device: str, *, title: str = "Tokens per expert") -> alt.Chart:
    """How many tokens chose each expert, from `ids` [tokens, top_k]. `device` says where they come from."""
    counts = np.bincount(np.ravel(ids), minlength=experts)
    step = 1 << max(0, (experts - 1).bit_length() - 3)
    x = name("expert", axis={"values": list(range(0, experts, step)), "labelAngle": 0})
    y = number("tokens", axis={"tickCount": min(4, int(counts.max())), "format": "d", "gridColor": "#eee"})
    loads = pd.DataFrame({"expert": range(experts), "tokens": counts})
    chart = layer(loads, {"type": "bar", "color": colour("fused")}, ["expert", "tokens"], x=x, y=y)
    note = f"{np.count_nonzero(counts)} of {experts} experts are read"
    return frame(chart, pd.DataFrame({"device": [device]}), title, note, height=160)


def roofline(table: pd.DataFrame, limits: Limits, by: str = "kernel", *, title: str = "Roofline") -> alt.LayerChart:
    """Each row under the roof that the device's measured bandwidth and arithmetic rate make."""
    rows = results(table)
    rows = rows[rows["tflop_per_s"] > 0].assign(flop_per_byte=1e3 * rows["tflop_per_s"] / rows["gb_per_s"])
    ridge = 1e3 * limits.tflop_per_s / limits.gb_per_s
    span = [ridge / 2, ridge * 2, *rows["flop_per_byte"]]
    roof = pd.DataFrame({"flop_per_byte": [min(span), ridge, max(span)]})
    roof["tflop_per_s"] = np.minimum(roof["flop_per_byte"] * limits.gb_per_s / 1e3, limits.tflop_per_s)
    columns = {"x": "flop_per_byte", "y": "tflop_per_s"}
    place = {field: _axis(field, rows, column, True) for field, column in columns.items()}
    chart = stack(
        layer(_data(roof, **columns), _DASHED | {"color": GREY}, **place),
        layer(_data(rows, **columns, by=by), _POINT, **place, **_series(rows, by), tooltip=_tooltip(rows, **columns)),
    )
    return frame(chart, table, title, f"measured roof: {limits.gb_per_s:,.1f} GB/s, {limits.tflop_per_s:.3g} TFLOP/s")
