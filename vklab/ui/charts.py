"""A table of results in, an altair chart out; `show` puts one on the page.

Only rows with the status "ok" are drawn as results. A chart's subtitle names the device, any subgroups that were not
native, and how many rows were left out. `by` is the column that gives the colour: the default, "kernel", is a row's
variant, or its router for topk_moe, or its engine for a peer. For a sweep that the plan chose, use `by="engine"`.
"""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.limits import Limits
from vklab.moe.spec import MoESpec
from vklab.results.table import COLUMNS, STAGE_COLUMNS
from vklab.ui.palette import FAIL, GREY, GRID, INK, PASS, SHAPES, STAGES, colour_scale, in_order, shape_scale
from vklab.ui.stills import printable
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
_SPEC = tuple(entry.name for entry in fields(MoESpec) if entry.name != "name")
_WORK = ("model", *_SPEC, "tokens", "routing", "trace", "seed", "op", "shared_input", "cache", "device")
_MEANS = ("engine", "subgroup_size", "build", "driver", "shader_hash", "timed_cache", "timed_clock")
_PLANNED = ("variant", "router", "fuse_glu", "tunables", "method")  # these may change along one curve
_SETTING_TYPES = ("string", "integer", "boolean", "categorical")  # a further column of floats is taken for a figure
_TOOLTIP = ("kernel", "tokens", "time_us", "tokens_per_s", "gb_per_s", "over_floor", "error", "subgroup_mode")


def show(chart: alt.TopLevelMixin) -> ChartView:
    """A widget that shows the chart offline, in JupyterLab and Voilà. Its `draw(chart)` replaces the chart."""
    return ChartView(spec=chart.to_dict())


def plot(rows: pd.DataFrame) -> alt.Chart:
    """Like `alt.Chart(rows)`, with printable text and no limit on the rows. Encodings must state their types."""
    text = {
        column: rows[column].astype(object).map(printable) for column in rows.columns if rows[column].dtype.kind == "O"
    }
    return alt.Chart({"values": json.loads(rows.assign(**text).to_json(orient="records", double_precision=15))})


def legend(field: str, colours: dict[str, str], **options: Any) -> alt.Color:
    """The colour channel for a field whose values have these colours."""
    scale = {"domain": [*map(printable, colours)], "range": [*colours.values()]}
    return alt.Color(f"{field}:N", title=None, scale=scale, **options)


def tooltips(rows: pd.DataFrame, columns: Iterable[str]) -> list[alt.Tooltip]:
    return [_tip(column, rows[column]) for column in columns]


def side_by_side(left: Any, right: Any) -> alt.HConcatChart:
    return (left | right).resolve_scale(color="independent", shape="independent", strokeDash="independent")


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
    subtitle = [printable(line) for line in (*devices, "; ".join(caveats)) if line]
    heading = alt.Title(printable(title), subtitle=subtitle, anchor="start", fontSize=14, subtitleColor="#666")
    return chart.properties(title=heading, width=width, height=height)


def _title(column: str) -> str:
    """Vega-Lite pastes a channel's title into expressions, where backslashes and quotes would be read as code."""
    return TITLES.get(column, printable(column).replace("\\", "∖").replace('"', "”"))


def _plot(table: pd.DataFrame, **columns: str) -> alt.Chart:
    """The tooltip's columns, and `columns` under field names that Vega-Lite cannot misread."""
    for field, column in columns.items():
        check_choice(field, column, list(table.columns))
    rows = table[[tip for tip in _TOOLTIP if tip in table]].assign(**{k: table[v] for k, v in columns.items()})
    return plot(rows.assign(by=rows["by"].map(str)) if "by" in rows else rows)


def _tip(field: str, values: pd.Series) -> alt.Tooltip:
    title = _title(str(values.name))
    if values.dtype.kind == "f":
        return alt.Tooltip(f"{field}:Q", title=title, format=",.4~r")
    return alt.Tooltip(f"{field}:N", title=title)


def _tooltip(table: pd.DataFrame, **columns: str) -> list[alt.Tooltip]:
    shown = {tip: tip for tip in _TOOLTIP if tip in table and table[tip].notna().any()}
    shown |= {field: column for field, column in columns.items() if column not in shown}
    return [_tip(field, table[column]) for field, column in shown.items()]


def axis(values: pd.Series, log: bool = True) -> dict[str, Any]:
    """A channel's title, scale and ticks. A logarithmic axis of whole numbers has its ticks at the powers of two."""
    values = values.dropna()
    scale: dict[str, Any] = {}
    ticks: dict[str, Any] = {"format": ",.6~r", "gridColor": GRID, "tickCount": 5}
    if log and (values > 0).all():
        scale = {"type": "log", "nice": False, "padding": 12}
        if values.dtype.kind in "iu" and len(values):
            ticks |= {"values": [1 << n for n in range(int(values.max()).bit_length())], "tickCount": 32}
        elif len(values) and values.max() > 3 * values.min():
            steps = (1, 2, 5) if values.max() < 300 * values.min() else (1,)
            ticks |= {"values": [step * 10.0**n for n in range(-9, 13) for step in steps], "tickCount": 64}
    return {"title": _title(str(values.name)), "scale": scale, "axis": ticks}


def _series(table: pd.DataFrame, by: str, *more: str) -> tuple[alt.Color, alt.Shape]:
    names, title = [*map(printable, map(str, table[by])), *more], None if by == "kernel" else _title(by)
    colours = alt.Color("by:N", title=title, scale=colour_scale(names))
    return colours, alt.Shape("by:N", title=title, scale=shape_scale(names))


def _groups(rows: pd.DataFrame, columns: Iterable[str]) -> pd.Series:
    """A number for each row, the same where they agree in all of these columns that the table has."""
    present = [column for column in dict.fromkeys(columns) if column in rows]
    return rows.groupby(present, dropna=False).ngroup() if present else pd.Series(0, rows.index)


def telling_apart(rows: pd.DataFrame, given: Iterable[str], candidates: Iterable[str]) -> list[str]:
    """Each of `candidates` that tells rows apart which `given` and the candidates before it do not."""
    given, found = list(given), list[str]()
    for column in dict.fromkeys(candidates):
        if _groups(rows, [*given, *found, column]).nunique() > _groups(rows, [*given, *found]).nunique():
            found.append(column)
    return found


def labels(rows: pd.DataFrame, columns: list[str]) -> list[str]:
    """Each row's values in these columns. A number has its column's name in front."""

    def word(column: str, value: Any) -> str:
        return value if isinstance(value, str) else f"{column}={str(value).removesuffix('.0')}"

    values = zip(rows.index, *(rows[column] for column in columns), strict=True)
    pairs = (zip(columns, row, strict=True) for _, *row in values)
    return [", ".join(word(*pair) for pair in row if pd.notna(pair[1]) and pair[1] != "") for row in pairs]


def _curve_columns(rows: pd.DataFrame, x: str, y: str, given: list[str]) -> list[str]:
    """The columns that a curve's label needs beside `given`, so that rows of different settings are never joined."""
    loose = [*["model"] * (x in _SPEC), *_PLANNED]  # a preset is renamed where its shape is changed
    loose += [
        name for name in rows.columns if name not in COLUMNS and pd.api.types.infer_dtype(rows[name]) in _SETTING_TYPES
    ]
    model = telling_apart(rows, [], {"model"} - {x, *given, *loose})
    firm = telling_apart(rows, given + model, [name for name in _WORK + _MEANS if name not in (x, "model")])
    return model + firm + telling_apart(rows, [x, *given, *model, *firm], [name for name in loose if name != y])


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
    """`y` against `x`. `floor` adds the best that the device allows.

    Curves that differ in the column `dash`, or in a setting that `by` does not show, get dashes and a second legend.
    """
    rows = results(table)
    for field, column in {"x": x, "y": y, "by": by, "dash": dash or by}.items():
        check_choice(field, column, list(rows.columns))
    dashed = [dash] if dash else []
    dashed += _curve_columns(rows, x, y, [by, *dashed])
    rows = rows.assign(curve=labels(rows, dashed))
    place = alt.X("x:Q", **axis(rows[x], log_x)), alt.Y("y:Q", **axis(rows[y], log_y))
    colours, shapes = _series(rows, by, *["floor"] * floor)
    base = _plot(rows, x=x, y=y, by=by, curve="curve").encode(*place, colours)
    lines, tips = base.mark_line(strokeWidth=2), {"x": x, "y": y, "by": by}
    if dashed:
        names, tips = [*map(printable, rows["curve"].unique())], tips | {"curve": "curve"}
        key: dict[str, Any] = {"title": ", ".join(map(_title, dashed)), "legend": {"labelLimit": 400}}
        patterns = [[1, 0], *([2 + 6 * (n % 3), 3, *[2, 3] * (n // 3)] for n in range(1, len(names)))]
        dashes = alt.StrokeDash("curve:N", scale={"domain": names, "range": patterns}, **key)
        lines = lines.encode(dashes.legend(labelLimit=400, symbolSize=600))
        if rows.groupby([by, "curve"], dropna=False).size().min() == 1:  # a lone point has no line to dash
            shapes = alt.Shape("curve:N", scale={"domain": names, "range": [*SHAPES]}, **key)
    layers = [lines, base.mark_point(filled=True, size=55, opacity=1).encode(shapes, tooltip=_tooltip(rows, **tips))]
    if floor:
        check_choice("y, with the floor,", y, ("time_us", "tokens_per_s", "gb_per_s", "tflop_per_s"))
        work = [name for name in _WORK if name != x and not (name == "model" and x in _SPEC)]
        best = rows.assign(work=_groups(rows, work)).dropna(subset="over_floor").drop_duplicates([x, "work"])
        best = best.assign(**{y: best[y] * best["over_floor"] ** (-1 if y == "time_us" else 1)}, name="floor")
        limit = _plot(best, x=x, y=y, by="name", work="work").mark_line(strokeDash=[6, 4])
        layers.insert(0, limit.encode(*place, colours, detail="work:N"))
    return frame(alt.layer(*layers), table, title or f"{_title(y)} against {_title(x)}")


def _names(table: pd.DataFrame, by: str) -> alt.Y:
    return alt.Y("by:N", title=None, sort=in_order(map(printable, map(str, table[by]))))


def _one_each(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    check_choice("by", by, list(rows.columns))
    if rows[by].duplicated().any():
        raise ValueError(f"by={by!r} names several rows alike; keep one row for each, or choose another column")
    return rows


def bars(table: pd.DataFrame, y: str = "time_us", by: str = "kernel", *, title: str | None = None) -> alt.LayerChart:
    """A bar of `y` for each row."""
    rows = _one_each(results(table), by)
    base = _plot(rows, y=y, by=by)
    base = base.encode(alt.X("y:Q", **axis(rows[y], log=False)), _names(rows, by), tooltip=_tooltip(rows, y=y))
    boxes = base.mark_bar().encode(_series(rows, by)[0].legend(None))
    figures = base.mark_text(align="left", dx=4).encode(alt.Text("y:Q", format=",.3~r"))
    return frame(boxes + figures, table, title or _title(y), height=26 * max(1, len(rows)))


def stages(table: pd.DataFrame, by: str = "kernel", *, title: str = "Time per stage") -> alt.Chart:
    """A stacked bar for each row that has stage times."""
    rows = _one_each(results(table), by)
    timed = [column for column in STAGE_COLUMNS if column in rows]
    parts = rows[timed].assign(name=rows[by]).melt("name", var_name="stage", value_name="time_us").dropna()
    parts["stage"] = [column.removesuffix("_us") for column in parts["stage"]]
    parts["order"] = parts["stage"].map(STAGES.index)
    boxes = _plot(parts, by="name", stage="stage", order="order").mark_bar()
    chart = boxes.encode(
        alt.X("time_us:Q", **axis(parts["time_us"], log=False)),
        _names(parts, "name"),
        alt.Color("stage:N", title=None, scale=colour_scale(parts["stage"])),
        order="order:Q",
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
    base = _plot(rows, by=by, x="shown", tolerance="tolerance", verdict="verdict")
    base = base.encode(_names(rows, by), tooltip=_tooltip(rows, tolerance="tolerance", verdict="verdict"))
    x = alt.X("x:Q", title="● error, | tolerance").scale(type="log", domain=[1e-8, 1])
    chart = alt.layer(
        base.mark_circle(size=90, opacity=1).encode(x.axis(format=".0e"), _series(rows, by)[0].legend(None)),
        base.mark_tick(color=INK, thickness=2).encode(alt.X("tolerance:Q", title="● error, | tolerance")),
        base.mark_text(align="left", dx=6, fontWeight="bold").encode(
            x=alt.value("width"), text="verdict:N", fill=legend("verdict", {"pass": PASS, "FAIL": FAIL}, legend=None)
        ),
    )
    return frame(chart, table[table["status"] != "wrong"], title, height=26 * max(1, len(rows)))


def roofline(table: pd.DataFrame, limits: Limits, by: str = "kernel", *, title: str = "Roofline") -> alt.LayerChart:
    """Each row under the roofs that the device's measured bandwidth and arithmetic rates make."""
    rows = results(table)
    rows = rows[rows["tflop_per_s"] > 0].assign(flop_per_byte=1e3 * rows["tflop_per_s"] / rows["gb_per_s"])
    rates = {"f32": limits.float_tflop_per_s, "matrix units": limits.matrix_tflop_per_s}
    ridges = {name: 1e3 * rate / limits.gb_per_s for name, rate in rates.items() if rate}
    span = [min(ridges.values()) / 2, max(ridges.values()) * 2, *rows["flop_per_byte"]]
    roofs = pd.DataFrame(
        {"roof": name, "flop_per_byte": x, "tflop_per_s": min(x, ridge) * limits.gb_per_s / 1e3}
        for name, ridge in ridges.items()
        for x in (min(span), ridge, max(span))
    )
    ends = _plot(roofs.drop_duplicates("roof", keep="last"), x="flop_per_byte", y="tflop_per_s", roof="roof")
    columns = {"x": "flop_per_byte", "y": "tflop_per_s"}
    place = alt.X("x:Q", **axis(rows["flop_per_byte"])), alt.Y("y:Q", **axis(rows["tflop_per_s"]))
    dots = _plot(rows, **columns, by=by).mark_point(filled=True, size=55, opacity=1)
    chart = alt.layer(
        _plot(roofs, **columns, roof="roof").mark_line(strokeDash=[6, 4], color=GREY).encode(*place, detail="roof:N"),
        ends.mark_text(align="right", dy=-6, color=GREY).encode(*place, text="roof:N"),
        dots.encode(*place, *_series(rows, by), tooltip=_tooltip(rows, **columns)),
    )
    peaks = " and ".join(f"{rates[name]:.3g}" for name in ridges)
    return frame(chart, table, title, f"measured roofs: {limits.gb_per_s:,.1f} GB/s, {peaks} TFLOP/s")
