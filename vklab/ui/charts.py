"""A table of results in, an altair chart out; `show` puts one on the page.

Only rows with the status "ok" are drawn. A chart's subtitle names the device, any subgroups that were not native, and
how many rows were left out. The column "kernel" is made up where a table lacks it: it is a row's variant, or its router
for topk_moe, or its engine for a peer.
"""

import json
from collections.abc import Iterable
from typing import Any, Protocol

import altair as alt
import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.ops import OPS
from vklab.results.table import STAGE_COLUMNS
from vklab.ui.curve_names import SPEC, WORK, group_numbers, labels, name_curves
from vklab.ui.palette import GREY, GRID, SHAPES, STAGES, colour, colour_scale, in_order, shape_scale
from vklab.ui.stills import printable
from vklab.ui.view import ChartView

__all__ = ["bars", "colour", "curves", "frame", "plot", "roofline", "show"]

TITLES = {
    "tokens": "batch (tokens)",
    "top_k": "experts per token (top_k)",
    "subgroup_size": "subgroup size (lanes)",
    "subgroup_mode": "subgroup mode",
    "shader_hash": "shaders",
    "time_us": "time (µs)",
    "floor_us": "floor (µs)",
    "over_floor": "time ÷ floor",
    "tokens_per_s": "throughput (tokens/s)",
    "gb_per_s": "bandwidth (GB/s)",
    "tflop_per_s": "arithmetic (TFLOP/s)",
    "flop_per_byte": "intensity (FLOP per byte)",
    "error": "relative error",
}
_TOOLTIP = ("kernel", "tokens", "time_us", "tokens_per_s", "gb_per_s", "over_floor", "error", "subgroup_mode")
_BAR_HEIGHT_PX = 26


class Roofs(Protocol):
    """A device's peak rates. `matrix_tflop_per_s` is 0 without matrix units."""

    @property
    def gb_per_s(self) -> float: ...

    @property
    def float_tflop_per_s(self) -> float: ...

    @property
    def matrix_tflop_per_s(self) -> float: ...


def show(chart: alt.TopLevelMixin) -> ChartView:
    """A widget that shows a chart offline, in JupyterLab and Voilà. Its `draw(chart)` replaces the chart.

    Args:
        chart: Any altair chart.
    """
    return ChartView(spec=chart.to_dict())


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
    """One column against another. Rows that differ in any other setting get curves of their own, with dashes.

    Where a point is there twice, as in a sweep's file after `vklab.tune`, there is an earlier and a later curve.

    Args:
        table: Results, as from `vklab.sweep`.
        x: The column along the horizontal axis.
        y: The column along the vertical axis.
        by: The column that gives the colour. For a sweep in which the plan chose the kernels, use "engine".
        dash: A column that always gives the dashes.
        floor: Add the best that the device allows. `y` must then be a time or a rate.
        log_x: Make the horizontal axis logarithmic, if all its values are positive.
        log_y: The same for the vertical axis.
        title: By default it names the two columns.
    """
    rows = results(table)
    for argument, column in {"x": x, "y": y, "by": by, "dash": dash or by}.items():
        check_choice(argument, column, list(rows.columns))
    dashed = [dash] if dash else []
    rows, further = name_curves(rows, x, y, [by, *dashed])
    dashed += further
    rows = rows.assign(curve=labels(rows, dashed))

    place = (alt.X("x:Q", **axis(rows[x], log_x)), alt.Y("y:Q", **axis(rows[y], log_y)))
    colours, shapes = _series(rows, by, ["floor"] if floor else [])
    base = _plot_as(rows, x=x, y=y, by=by, curve="curve").encode(*place, colours)
    lines = base.mark_line(strokeWidth=2)
    tips = {"x": x, "y": y, "by": by}
    if dashed:
        tips["curve"] = "curve"
        names = [printable(name) for name in rows["curve"].unique()]
        heading = ", ".join(_title(column) for column in dashed)
        scale = {"domain": names, "range": [_dash_pattern(index) for index in range(len(names))]}
        lines = lines.encode(
            alt.StrokeDash("curve:N", title=heading, scale=scale).legend(labelLimit=400, symbolSize=600)
        )
        if rows.groupby([by, "curve"], dropna=False).size().min() == 1:  # a lone point has no line to dash
            shapes = alt.Shape("curve:N", title=heading).scale(domain=names, range=list(SHAPES)).legend(labelLimit=400)
    points = base.mark_point(filled=True, size=55, opacity=1).encode(shapes, tooltip=_row_tooltips(rows, **tips))
    layers = [lines, points]
    if floor:
        layers.insert(0, _floor_line(rows, x, y).encode(*place, colours))
    return frame(alt.layer(*layers), table, title or f"{_title(y)} against {_title(x)}")


def _dash_pattern(index: int) -> list[int]:
    """The first line is solid. The others have one of three lengths of dash, followed by more and more dots."""
    if index == 0:
        return [1, 0]
    dots, length = divmod(index, 3)
    pattern = [2 + 6 * length, 3]
    for _ in range(dots):
        pattern += [2, 3]
    return pattern


def _floor_line(rows: pd.DataFrame, x: str, y: str) -> alt.Chart:
    """One line for each kind of work, whichever kernels do it."""
    check_choice("y, with the floor,", y, ("time_us", "tokens_per_s", "gb_per_s", "tflop_per_s"))
    varying = [x, "model"] if x in SPEC else [x]  # a preset is renamed where its shape is changed
    rows = rows.assign(work=group_numbers(rows, [name for name in WORK if name not in varying]), name="floor")
    rows = rows.dropna(subset="over_floor").drop_duplicates([x, "work"])
    best = rows[y] / rows["over_floor"] if y == "time_us" else rows[y] * rows["over_floor"]
    line = _plot_as(rows.assign(**{y: best}), x=x, y=y, by="name", work="work").mark_line(strokeDash=[6, 4])
    return line.encode(detail="work:N")


def bars(table: pd.DataFrame, y: str = "time_us", by: str = "kernel", *, title: str | None = None) -> alt.LayerChart:
    """A bar for each row.

    Args:
        table: Results, as from `vklab.sweep`.
        y: The column that gives a bar's length.
        by: The column that names the bars. No two rows may agree in it.
        title: By default it names the column `y`.
    """
    rows = results(table)
    _check_distinct(rows, by)
    base = _plot_as(rows, y=y, by=by).encode(
        alt.X("y:Q", **axis(rows[y], log=False)), _bar_names(rows[by]), tooltip=_row_tooltips(rows, y=y)
    )
    colours, _ = _series(rows, by)
    boxes = base.mark_bar().encode(colours.legend(None))
    figures = base.mark_text(align="left", dx=4).encode(alt.Text("y:Q", format=",.3~r"))
    return frame(boxes + figures, table, title or _title(y), height=_BAR_HEIGHT_PX * max(1, len(rows)))


def stages(table: pd.DataFrame, by: str = "kernel", *, title: str = "Time per stage") -> alt.Chart:
    """A stacked bar for each row that has stage times.

    Args:
        table: Results, as from `vklab.sweep`.
        by: The column that names the bars. No two rows may agree in it.
        title: The chart's title.
    """
    rows = results(table)
    _check_distinct(rows, by)
    timed = [column for column in STAGE_COLUMNS if column in rows]
    parts = rows[timed].assign(name=rows[by]).melt("name", var_name="stage", value_name="time_us").dropna()
    parts["stage"] = [column.removesuffix("_us") for column in parts["stage"]]
    parts["order"] = parts["stage"].map(STAGES.index)
    boxes = _plot_as(parts, by="name", stage="stage", order="order").mark_bar()
    chart = boxes.encode(
        alt.X("time_us:Q", **axis(parts["time_us"], log=False)),
        _bar_names(parts["name"]),
        alt.Color("stage:N", title=None, scale=colour_scale(parts["stage"])),
        order="order:Q",
        tooltip=_row_tooltips(parts, stage="stage"),
    )
    return frame(chart, table, title, height=_BAR_HEIGHT_PX * max(1, parts["name"].nunique()))


def _check_distinct(rows: pd.DataFrame, by: str) -> None:
    check_choice("by", by, list(rows.columns))
    if rows[by].duplicated().any():
        raise ValueError(f"by={by!r} names several rows alike; keep one row for each, or choose another column")


def _bar_names(names: pd.Series) -> alt.Y:
    return alt.Y("by:N", title=None, sort=in_order(printable(str(name)) for name in names))


def roofline(table: pd.DataFrame, limits: Roofs, by: str = "kernel", *, title: str = "Roofline") -> alt.LayerChart:
    """Each row under the roofs that a device's bandwidth and arithmetic rates make.

    Args:
        table: Results, as from `vklab.sweep`.
        limits: From `vklab.device_limits`, or any object with `gb_per_s`, `float_tflop_per_s` and `matrix_tflop_per_s`.
        by: The column that gives the colour.
        title: The chart's title.
    """
    rows = results(table)
    rows = rows[rows["tflop_per_s"] > 0]
    rows = rows.assign(flop_per_byte=1e3 * rows["tflop_per_s"] / rows["gb_per_s"])
    peaks = {"f32": limits.float_tflop_per_s, "matrix units": limits.matrix_tflop_per_s}
    peaks = {name: tflop_per_s for name, tflop_per_s in peaks.items() if tflop_per_s}
    corners = _roof_corners(peaks, limits.gb_per_s, list(rows["flop_per_byte"]))

    columns = {"x": "flop_per_byte", "y": "tflop_per_s"}
    place = (alt.X("x:Q", **axis(rows["flop_per_byte"])), alt.Y("y:Q", **axis(rows["tflop_per_s"])))
    roofs = _plot_as(corners, **columns, roof="roof").mark_line(strokeDash=[6, 4], color=GREY)
    right_ends = _plot_as(corners.drop_duplicates("roof", keep="last"), **columns, roof="roof")
    dots = _plot_as(rows, **columns, by=by).mark_point(filled=True, size=55, opacity=1)
    chart = alt.layer(
        roofs.encode(*place, detail="roof:N"),
        right_ends.mark_text(align="right", dy=-6, color=GREY).encode(*place, text="roof:N"),
        dots.encode(*place, *_series(rows, by), tooltip=_row_tooltips(rows, **columns)),
    )
    rates = " and ".join(f"{tflop_per_s:.3g}" for tflop_per_s in peaks.values())
    return frame(chart, table, title, f"measured roofs: {limits.gb_per_s:,.1f} GB/s, {rates} TFLOP/s")


def _roof_corners(peaks: dict[str, float], gb_per_s: float, intensities: list[float]) -> pd.DataFrame:
    """Three points of each roof: its left end, the ridge at which arithmetic becomes the limit, and its right end."""
    ridges = {name: 1e3 * tflop_per_s / gb_per_s for name, tflop_per_s in peaks.items()}
    span = [min(ridges.values()) / 2, max(ridges.values()) * 2, *intensities]
    return pd.DataFrame(
        {"roof": name, "flop_per_byte": intensity, "tflop_per_s": min(intensity, ridge) * gb_per_s / 1e3}
        for name, ridge in ridges.items()
        for intensity in (min(span), ridge, max(span))
    )


def plot(rows: pd.DataFrame) -> alt.Chart:
    """Like `alt.Chart(rows)`, but safe for any text and any number of rows. Encodings must state their types.

    Args:
        rows: Any table. All of its rows are drawn, whatever their status.
    """
    text_columns = [name for name in rows.columns if rows[name].dtype.kind == "O"]
    rows = rows.assign(**{name: rows[name].astype(object).map(printable) for name in text_columns})
    return alt.Chart({"values": json.loads(rows.to_json(orient="records", double_precision=15))})


def frame(chart: Any, table: pd.DataFrame, title: str, *notes: str, width: int = 520, height: int = 300) -> Any:
    """Give a chart the lab's title, and a subtitle that says where its rows come from.

    Args:
        chart: Any altair chart.
        table: The rows behind it, with those that are not drawn. Its `device`, `subgroup_mode` and `status` are used.
        title: The chart's title.
        notes: Further remarks for the subtitle.
        width: Of the plot, in pixels.
        height: Of the plot, in pixels.
    """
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


def results(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that may be drawn, with their "kernel". A table without a status is taken as it is."""
    if "status" in table:
        table = table[table["status"] == "ok"]
    if "kernel" in table:
        return table
    names = table.reindex(columns=["engine", "op", "variant", "router"]).astype(object).fillna("")
    ops_of_routers = [name for name, op in OPS.items() if op.kernel_column == "router"]
    own_kernel = names["variant"].mask(names["op"].isin(ops_of_routers), names["router"])
    is_own = names["engine"].isin(["vklab", ""]) & (own_kernel != "")
    return table.assign(kernel=own_kernel.where(is_own, names["engine"]))


# Channels


def _title(column: str) -> str:
    """Vega-Lite pastes a channel's title into expressions, where backslashes and quotes would be read as code."""
    return TITLES.get(column, printable(column).replace("\\", "∖").replace('"', "”"))


def _plot_as(table: pd.DataFrame, **columns: str) -> alt.Chart:
    """A plot of `columns` under new field names, since Vega-Lite would misread a name with dots or brackets."""
    for field, column in columns.items():
        check_choice(field, column, list(table.columns))
    rows = table[[name for name in _TOOLTIP if name in table]]
    rows = rows.assign(**{field: table[column] for field, column in columns.items()})
    if "by" in rows:
        rows["by"] = rows["by"].map(str)
    return plot(rows)


def axis(values: pd.Series, log: bool = True) -> dict[str, Any]:
    """A channel's title, scale and ticks. A logarithmic axis of whole numbers has its ticks at the powers of two."""
    values = values.dropna()
    scale: dict[str, Any] = {}
    ticks: dict[str, Any] = {"format": ",.6~r", "gridColor": GRID, "tickCount": 5}
    if log and (values > 0).all():
        scale = {"type": "log", "nice": False, "padding": 12}
        if values.dtype.kind in "iu" and len(values):
            ticks |= {"values": [2**power for power in range(int(values.max()).bit_length())], "tickCount": 32}
        elif len(values) and values.max() > 3 * values.min():
            steps = (1, 2, 5) if values.max() < 300 * values.min() else (1,)
            ticks |= {"values": [step * 10.0**power for power in range(-9, 13) for step in steps], "tickCount": 64}
    return {"title": _title(str(values.name)), "scale": scale, "axis": ticks}


def legend(field: str, colours: dict[str, str], **options: Any) -> alt.Color:
    """The colour channel for a field whose values have these colours."""
    scale = {"domain": [printable(name) for name in colours], "range": list(colours.values())}
    return alt.Color(f"{field}:N", title=None, scale=scale, **options)


def _series(table: pd.DataFrame, by: str, further_names: Iterable[str] = ()) -> tuple[alt.Color, alt.Shape]:
    names = [*(printable(str(name)) for name in table[by]), *further_names]
    title = None if by == "kernel" else _title(by)
    colours = alt.Color("by:N", title=title, scale=colour_scale(names))
    return colours, alt.Shape("by:N", title=title, scale=shape_scale(names))


def tooltips(rows: pd.DataFrame, columns: Iterable[str]) -> list[alt.Tooltip]:
    return [_tooltip(column, rows[column]) for column in columns]


def _row_tooltips(table: pd.DataFrame, **columns: str) -> list[alt.Tooltip]:
    """For `_plot_as`: the usual figures of a row, and any of `columns` that is not among them."""
    shown = {name: name for name in _TOOLTIP if name in table and table[name].notna().any()}
    shown |= {field: column for field, column in columns.items() if column not in shown}
    return [_tooltip(field, table[column]) for field, column in shown.items()]


def _tooltip(field: str, values: pd.Series) -> alt.Tooltip:
    title = _title(str(values.name))
    if values.dtype.kind == "f":
        return alt.Tooltip(f"{field}:Q", title=title, format=",.4~r")
    return alt.Tooltip(f"{field}:N", title=title)
