"""Lesson 04: the rungs of the ladder, tile fill, caches and tuning."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import altair as alt
import ipywidgets
import numpy as np
import pandas as pd
from IPython.display import Code

import vklab
from vklab.arguments import check_choice
from vklab.bench.limits import MIB, Limits, device_limits
from vklab.bench.sizes import default_cases
from vklab.errors import Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.shader import read_shader
from vklab.kernels.layout import ceil_div
from vklab.kernels.names import VARIANTS
from vklab.kernels.plan import Policy, make_plan
from vklab.moe import reference
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec
from vklab.results.ties import best_of
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly, sweep_ids
from vklab.ui.lessons.rows import against, at_batch, fastest, layer_of, right_rows, rows_by, versus
from vklab.ui.lessons.source import Panel, Source
from vklab.ui.palette import FAIL, INK, colour
from vklab.ui.stills import Part

RUNGS = list(VARIANTS)[: list(VARIANTS).index("coopmat_direct") + 1]  # the later ones are side branches
TUNED_TOGETHER = 3  # the first so many of a variant's tunables make the grid


def count_tiles(ids: np.ndarray, tile_tokens: int) -> int:
    """Each expert's tokens are rounded up to whole tiles."""
    return sum(ceil_div(int(load), tile_tokens) for load in np.bincount(ids.ravel()))


def with_counts(table: pd.DataFrame, spec: MoESpec, device: DeviceChoice = None) -> pd.DataFrame:
    """A sweep over variants and batches, with each row's `tiles` and `tile_tokens`, and the device's limits."""
    ids, limits = sweep_ids(spec, "uniform", int(table["tokens"].max())), device_limits(open_device(device))

    def tiles(row: Any) -> dict[str, int]:
        with suppress(Unsupported):  # a mat-vec is a tile of one token
            plan = vklab.explain(spec, row.tokens, variant=row.variant, device=device)
            tile_tokens = plan.gate_up[0].tunables.get("tile_tokens", 1)
            return {"tile_tokens": tile_tokens, "tiles": count_tiles(ids[: row.tokens], tile_tokens)}
        return {}

    return table.join(pd.DataFrame(map(tiles, table.itertuples()), table.index, ["tile_tokens", "tiles"])).assign(
        dispatch_us=limits.dispatch_us,
        peak_gb_per_s=limits.gb_per_s,
        float_tflop_per_s=limits.float_tflop_per_s,
        matrix_tflop_per_s=limits.matrix_tflop_per_s,
    )


@experiment
def ladder(device: Device) -> pd.DataFrame:
    """Every rung on one layer, with its stages, its tiles and the device's limits."""
    (spec,), batches = default_cases(device.capabilities, "lesson")
    # A CPU takes seconds to compile each, so it leaves the slower ways to gather to lesson 02.
    names = [name for name in RUNGS if VARIANTS[name].gather in ("", "sorted") or not device.capabilities.on_cpu]
    return with_counts(vklab.sweep(spec, batches[::-1], variant=names, progress=False, device=device), spec, device)


def rows_of(variant: str, table: pd.DataFrame) -> pd.DataFrame:
    """A variant's right rows of `with_counts`, with their `pairs`, and the `expert_bytes` of one expert."""
    rows = right_rows(table[table["variant"] == variant]).sort_values("tokens")
    weights = 3 * rows["d_model"] * rows["d_ff"]
    formats = ["f32"] * len(rows) if variant == "plain" else rows["weights"]
    expert_bytes = [FORMATS[format].bytes_for(count) for format, count in zip(formats, weights, strict=True)]
    return rows.assign(pairs=rows["tokens"] * rows["top_k"], expert_bytes=expert_bytes)


def predict(rows: pd.DataFrame) -> pd.DataFrame:
    """Add to `rows_of` what counting foretells: no load hits a cache, and every unit runs at its peak."""
    waste = np.where(rows["variant"] == "naive", 2, 1)  # it loads and multiplies two rows to keep one
    loads, products = waste * rows["tiles"], waste * rows["tiles"] * rows["tile_tokens"]
    on_matrix_units = [VARIANTS[name].on_matrix_units for name in rows["variant"]]
    tflop_per_s = np.where(on_matrix_units, rows["matrix_tflop_per_s"], rows["float_tflop_per_s"])
    moved = loads * rows["expert_bytes"] + 4 * rows["d_model"] * (rows["experts"] + 2 * rows["tokens"])
    flops = 2 * rows["d_model"] * (3 * rows["d_ff"] * products + rows["experts"] * rows["tokens"])
    return rows.assign(
        memory_us=moved / rows["peak_gb_per_s"] / 1e3,
        arithmetic_us=flops / tflop_per_s / 1e6,
        dispatches_us=rows["dispatches"].astype(float) * rows["dispatch_us"],
    )


@experiment
def caches(device: Device) -> pd.DataFrame:
    """The plan's choice with weights that come from memory, and with weights that stay in the cache."""
    (spec,), _ = default_cases(device.capabilities, "lesson")
    batches = (16, 4, 1) if device.capabilities.on_cpu else (512, 32, 8, 4, 2, 1)
    return best_of(
        pd.concat(vklab.sweep(spec, batches, cache=c, **quickly(device)).assign(cache=c) for c in ("cold", "warm"))
        for _ in range(2)
    )


@experiment
def tile_grid(device: Device) -> pd.DataFrame:
    """A tiled variant with its own tunables, and with the nearest others in both products."""
    (spec,), _ = default_cases(device.capabilities, "lesson")
    tokens, variant, count = (16, "tiled_sorted", 3) if device.capabilities.on_cpu else (512, None, 35)
    default = vklab.explain(spec, tokens, variant=variant, device=device).gate_up[0]
    choices = dict(itertools.islice(default.variant.tunables.items(), TUNED_TOGETHER))
    own = {name: default.tunables[name] for name in choices}

    def distance(tile: dict[str, int]) -> float:
        return sum(math.log2(tile[name] / own[name]) ** 2 for name in own)

    tiles = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def fits(tile: dict[str, int]) -> bool:
        with suppress(Unsupported):
            policy = Policy(default.variant, tunables={"gate_up": tile, "down": tile})
            return bool(make_plan(spec, tokens, device.capabilities, policy))
        return False

    others = list(itertools.islice(filter(fits, sorted(tiles, key=distance)[1:]), count))
    table = vklab.sweep(spec, tokens, variant=default.variant, tunables=[{}, *others], **quickly(device))
    return table.join(pd.DataFrame([own, *others])).assign(default=table.index == 0)


class _Listing(Code):
    def _repr_html_(self) -> str:
        """JupyterLab would break long lines in the middle of a word."""
        style = ".vklab-listing pre { white-space: pre !important; overflow-x: auto; font-size: 11px !important }"
        return f'<style>{style}</style><div class="vklab-listing">{super()._repr_html_()}</div>'


def excerpt(variant: str, *functions: str) -> Code:
    """These functions of the variant's shader, as the file has them now."""
    check_choice("variant", variant, VARIANTS)
    path = VARIANTS[variant].main_file
    text = read_shader(path)
    definitions = re.finditer(r"^(?://.*\n)*\w+ (\w+)\(.*\{(?:.*\}$|(?s:.*?)^\})", text, re.MULTILINE)
    found = {definition[1]: definition[0] for definition in definitions}
    for function in functions:
        check_choice(f"a function of {path}", function, found)
    return _Listing("\n\n".join([f"// shaders/{path}", *(found[name] for name in functions)]), language="glsl")


def batch_control(value: int = 0) -> ipywidgets.Dropdown:
    """A CPU and a GPU measure three batches each, but not the same three."""
    return ipywidgets.Dropdown(options={"one token": 0, "medium": 1, "large": 2}, value=value, description="batch")


def rung(source: Source, variant: str, below: str | None = None) -> Panel:
    """One variant's prediction, time and place on the roofline, beside those of the rung `below`."""
    check_choice("variant", variant, VARIANTS)
    check_choice("below", below, [None, *VARIANTS])
    return source.panel(lambda table: rung_figures(predict(rows_of(variant, table)), table, below), ladder)


def rung_figures(own: pd.DataFrame, table: pd.DataFrame, below: str | None = None) -> Iterator[Part]:
    """`own` has one variant's rows, with the predicted `memory_us`, `arithmetic_us` and `dispatches_us`."""
    variant, others = own["variant"].iloc[0], rows_by("tokens", table[table["variant"] == below])
    own = own.assign(predicted_us=np.maximum(own["memory_us"], own["arithmetic_us"]) + own["dispatches_us"])
    times = {name: f"{name}_us" for name in ("memory", "arithmetic", "dispatches", "predicted")}
    times |= {"measured": "time_us", "floor": "floor_us"}
    summary: dict[str, Any] = {"tokens": own["tokens"]}
    summary |= {name: own[column].map("{:,.1f}".format) for name, column in times.items()}
    if VARIANTS[variant].gather:
        fill = own["pairs"] / own["tiles"] / own["tile_tokens"]
        summary["tile fill"] = fill.map("{:.0%} of ".format) + own["tile_tokens"].map("{:.0f}".format)
    if others:
        rows = rows_by("tokens", own).items()
        summary[f"against {below}"] = [against(row, others[n]) if n in others else "" for n, row in rows]
    yield f"`{variant}` on {layer_of(own)}, in µs:"
    yield pd.DataFrame(summary)

    both = table[table["variant"].isin([variant, below])]
    lines = pd.concat([both.assign(time="measured"), own.assign(time="predicted", time_us=own["predicted_us"])])
    lines = lines[["variant", "tokens", "time_us", "time", "status", "device"]]
    first = own.iloc[0]
    read_us = {1: MIB / first["peak_gb_per_s"] / 1e3}
    limits = Limits(first["dispatch_us"], read_us, first["float_tflop_per_s"], first["matrix_tflop_per_s"])
    curves = charts.curves(lines, y="time_us", dash="time", title="Predicted and measured")
    yield charts.side_by_side(
        *(each.properties(width=280, height=200) for each in (curves, charts.roofline(both, limits)))
    )


def all_rungs(table: pd.DataFrame, batch: int) -> Iterator[Part]:
    table = at_batch(table, batch)
    rows = right_rows(table).sort_values("time_us")
    best, tokens = rows.iloc[0], rows["tokens"].iloc[0]
    stages = best.filter(items=charts.STAGE_COLUMNS).dropna().astype(float)
    yield (
        f"At batch {tokens} of {layer_of(rows)}, {fastest(rows)}. `{best['variant']}` takes "
        f"{best['over_floor']:.1f}× the floor's time, and spends {stages.max() / stages.sum():.0%} of it in "
        f"`{str(stages.idxmax()).removesuffix('_us')}`. Against `{rows.iloc[-1]['variant']}`: "
        f"{against(best, rows.iloc[-1])}."
    )
    times = charts.bars(table, title=f"Time per layer at batch {tokens}")
    shares = charts.stages(table, title="Each kernel's time, by stage")
    shares = shares.encode(alt.X("time_us:Q", title="share of the layer's time", stack="normalize").axis(format="%"))
    yield charts.side_by_side(times.properties(width=260), shares.properties(width=280))


def tile_picture(ids: np.ndarray, experts: int, tile_tokens: int, origin: str) -> Iterator[Part]:
    """Each expert's tokens, and the tiles that hold them."""
    loads, count = np.bincount(ids.ravel(), minlength=experts), count_tiles(ids, tile_tokens)
    starts = [(expert, load, start) for expert, load in enumerate(loads) for start in range(0, load, tile_tokens)]
    tiles = pd.DataFrame(starts, columns=["expert", "tokens", "start"])
    tiles["end"] = tiles["start"] + tile_tokens
    tiles["used"] = tiles[["tokens", "end"]].min(axis=1)
    base = charts.plot(tiles).encode(
        alt.X("expert:N").scale(domain=list(range(experts))).axis(labelAngle=0, labelOverlap=True),
        alt.Y("start:Q", title="tokens").axis(grid=False, tickMinStep=1),
        tooltip=["expert:N", "tokens:Q"],
    )
    filled = base.mark_bar(color=colour("tiled_sorted")).encode(y2="used:Q")
    chart = filled + base.mark_bar(fill="transparent", stroke=INK, strokeWidth=0.6).encode(y2="end:Q")
    yield (
        f"{ids.size:,} pairs go to {np.count_nonzero(loads)} of {experts} experts and take {count} tiles, which are "
        f"**{ids.size / (count * tile_tokens):.0%} full**. An active expert's weights are loaded "
        f"**{count / np.count_nonzero(loads):.1f} times**, where a mat-vec loads them "
        f"{ids.size / np.count_nonzero(loads):.1f} times."
    )
    note = f"{origin}; a box is a tile, and its white part is padding"
    yield charts.frame(chart, pd.DataFrame(), f"Tiles of {tile_tokens} tokens", note, width=680, height=200)


def tile_fill(spec: MoESpec, tokens: int, tile_tokens: int) -> Iterator[Part]:
    ids = reference.choose(spec, np.random.default_rng(0).standard_normal((tokens, spec.experts)))
    return tile_picture(ids, spec.experts, tile_tokens, f"{spec.name}, uniform routing")


def cache_effect(table: pd.DataFrame) -> Iterator[Part]:
    yield versus(table, "cache", "warm", "cold")
    title = f"Weights from memory or from the cache: {layer_of(table)}"
    yield charts.curves(table, y="time_us", by="cache", title=title).properties(height=240)


def tuning(table: pd.DataFrame) -> Iterator[Part]:
    """A map of the tiles and their ranking. Pointing at a tile in one finds it in the other."""
    rows = right_rows(table).sort_values("time_us")
    first, *rest = [key for key in VARIANTS[rows["variant"].iloc[0]].tunables if key in rows]
    rows["row"] = [" ".join(f"{key}={row[key]}" for key in rest) for _, row in rows.iterrows()]
    rows["tile"] = f"{first}=" + rows[first].astype(str) + " " + rows["row"]
    best, worst = rows.iloc[0], rows.iloc[-1]
    yield (
        f"Of {len(rows)} tiles for `{best['variant']}` at batch {best['tokens']}, {fastest(rows, 'tile')}. "
        f"The least time against the greatest: **{against(best, worst)}**."
        + "".join(
            " The default has the least time."
            if row["tile"] == best["tile"]
            else f" Against the default, `{row['tile']}`: **{against(best, row)}**."
            for _, row in rows[rows["default"]].iterrows()
        )
    )
    counted = rows["registers"].notna().all()
    across = "registers" if counted else first
    if not counted:
        yield "This driver does not tell how many registers a shader uses."
    rows = rows.astype({first: int, across: int}).sort_values("default")  # the default's edge is drawn last
    rows = rows[list(dict.fromkeys(["tile", "row", first, across, "time_us", "default", *rest]))]
    time_title = charts.TITLES["time_us"]
    pointing = alt.PointSelectionConfig("point", fields=["tile"], on="pointerover", clear="pointerout")
    base = charts.plot(rows).encode(
        alt.Fill("time_us:Q", title=time_title).scale(scheme="viridis", type="log", reverse=True).legend(format=",.3r"),
        opacity=alt.when({"param": "pointed"}).then(alt.value(1)).otherwise(alt.value(0.2)),
        stroke=alt.when(alt.datum.default).then(alt.value(FAIL)).otherwise(alt.value("white")),
        tooltip=charts.tooltips(rows, ["tile", across, "time_us"]),
    )
    cells = base.mark_rect(strokeWidth=2.5).encode(
        alt.X(f"{first}:N").axis(labelAngle=0),
        alt.Y("row:N", title=None, sort=rows.sort_values(rest)["row"].unique().tolist()),
    )
    room: Any = {"zero": False, "nice": False, "padding": 15}
    dots = base.mark_point(size=130, strokeWidth=2).encode(
        alt.X(f"{across}:Q", title="registers per invocation" if counted else first, scale=room),
        alt.Y("time_us:Q", title=time_title, scale=room),
    )
    cells, dots = cells.properties(name="cells"), dots.properties(name="dots")
    both = charts.side_by_side(
        charts.frame(cells, table, "Time by tile", "red edge: the default; blank: not tried", width=220),
        charts.frame(dots, table, f"Time against {across}", "point at a tile", width=280),
    )
    both.params = [alt.TopLevelSelectionParameter("pointed", pointing, views=["cells", "dots"])]
    yield both
