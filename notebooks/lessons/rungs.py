"""Lesson 04: the rungs from a plain kernel to a fast one, tile fill and tuning."""

import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from ipywidgets import Dropdown

import vklab
from lessons.drawing import INK, RED, TIME_TITLE, Part, colours, side_by_side, tooltips
from lessons.verdicts import against, at_batch, fastest, layer_of, ok_rows, right_rows, rows_by
from vklab.ui import charts

_STAGES = ["logits", "to_f16", "top_k", "gather", "gate_up", "glu", "down", "sum"]
_TILE_TUNABLES = ["workgroup", "tile_tokens", "slices", "row_split"]


def batch_control(value: int = 0) -> Dropdown:
    """A position for `at_batch`. A CPU and a GPU measure three batches each, but not the same three."""
    return Dropdown(options={"one token": 0, "medium": 1, "large": 2}, value=value, description="batch")


def uniform_ids(tokens: int, experts: int, top_k: int) -> np.ndarray:
    """[tokens, top_k], with every expert equally likely."""
    return np.random.default_rng(0).random((tokens, experts)).argsort()[:, :top_k]


def count_tiles(ids: np.ndarray, tile_tokens: int) -> int:
    """Each expert's tokens are rounded up to whole tiles."""
    return sum(math.ceil(load / tile_tokens) for load in np.bincount(ids.ravel()))


def _gate_up_tunables(row: pd.Series) -> dict[str, int]:
    """From the column `tunables`, which reads "gate_up: workgroup=128 tile_tokens=16; down: …"."""
    text = row["tunables"].partition("gate_up:")[2].partition(";")[0]
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)}


def with_counts(table: pd.DataFrame, device: vklab.Device) -> pd.DataFrame:
    """Add the device's measured limits to a sweep, and each row's `tile_tokens` and `tiles` under uniform routing."""
    tile_widths = []
    tile_counts = []
    for _, row in table.iterrows():
        tile_tokens = _gate_up_tunables(row).get("tile_tokens", 1)  # a mat-vec is a tile of one token
        tile_widths.append(tile_tokens)
        tile_counts.append(count_tiles(uniform_ids(row["tokens"], row["experts"], row["top_k"]), tile_tokens))
    limits = vklab.device_limits(device)
    return table.assign(
        tile_tokens=tile_widths,
        tiles=tile_counts,
        dispatch_us=limits.dispatch_us,
        peak_gb_per_s=limits.gb_per_s,
        float_tflop_per_s=limits.float_tflop_per_s,
        matrix_tflop_per_s=limits.matrix_tflop_per_s,
    )


def rows_of(variant: str, table: pd.DataFrame) -> pd.DataFrame:
    """One variant's right rows, with their `slots` and the `expert_bytes` of one expert."""
    rows = right_rows(table[table["variant"] == variant]).sort_values("tokens")
    first = rows.iloc[0]
    weights = "f32" if variant == "plain" else first["weights"]  # `plain` reads weights that were dequantized for it
    expert = vklab.MoESpec(1, 1, first["d_model"], first["d_ff"], weights)
    return rows.assign(slots=rows["tokens"] * rows["top_k"], expert_bytes=expert.expert_bytes)


def rung_figures(own: pd.DataFrame, table: pd.DataFrame, below: str | None = None) -> Iterator[Part]:
    """One variant's prediction, time and place on the roofline, beside those of the variant `below`.

    `own` has that variant's rows of `table`, with the predicted `memory_us`, `arithmetic_us` and `dispatches_us`.
    """
    own = own.assign(predicted_us=np.maximum(own["memory_us"], own["arithmetic_us"]) + own["dispatches_us"])
    first = own.iloc[0]
    yield f"`{first['variant']}` on {layer_of(own)}, in µs:"
    yield _rung_table(own, table, below)

    both = table[table["variant"].isin([first["variant"], below])]
    lines = pd.concat([both.assign(time="measured"), own.assign(time="predicted", time_us=own["predicted_us"])])
    lines = lines[["variant", "tokens", "time_us", "time", "status", "device"]]
    curves = charts.curves(lines, y="time_us", dash="time", title="Predicted and measured")
    limits = SimpleNamespace(
        gb_per_s=first["peak_gb_per_s"],
        float_tflop_per_s=first["float_tflop_per_s"],
        matrix_tflop_per_s=first["matrix_tflop_per_s"],
    )
    roofline = charts.roofline(both, limits)
    yield side_by_side(curves.properties(width=280, height=200), roofline.properties(width=280, height=200))


def _rung_table(own: pd.DataFrame, table: pd.DataFrame, below: str | None) -> pd.DataFrame:
    columns = {
        "memory": "memory_us",
        "arithmetic": "arithmetic_us",
        "dispatches": "dispatches_us",
        "predicted": "predicted_us",
        "measured": "time_us",
        "floor": "floor_us",
    }
    is_tiled = (own["tile_tokens"] > 1).any()
    rivals = rows_by("tokens", table[table["variant"] == below])
    lines = []
    for tokens, row in rows_by("tokens", own).items():
        line = {"tokens": tokens} | {heading: f"{row[column]:,.1f}" for heading, column in columns.items()}
        if is_tiled:
            fill = row["slots"] / (row["tiles"] * row["tile_tokens"])
            line["tile fill"] = f"{fill:.0%} of {row['tile_tokens']:.0f}"
        if tokens in rivals:
            line[f"against {below}"] = against(row, rivals[tokens])
        lines.append(line)
    return pd.DataFrame(lines)


def all_rungs(table: pd.DataFrame, batch: int) -> Iterator[Part]:
    """Every variant's time at one position of `batch_control`, and how it divides among the stages."""
    table = at_batch(table, batch)
    rows = right_rows(table).sort_values("time_us")
    best, worst = rows.iloc[0], rows.iloc[-1]
    stages = _stage_shares(ok_rows(table))
    longest = stages[stages["variant"] == best["variant"]].sort_values("share").iloc[-1]
    yield (
        f"At batch {best['tokens']} of {layer_of(rows)}, {fastest(rows)}. `{best['variant']}` takes "
        f"{best['over_floor']:.1f}× the floor's time, and spends {longest['share']:.0%} of it in "
        f"`{longest['stage']}`. Against `{worst['variant']}`: {against(best, worst)}."
    )

    times = charts.bars(table, title=f"Time per layer at batch {best['tokens']}")
    shares = charts.plot(stages).mark_bar()
    shares = shares.encode(
        alt.X("share:Q", title="share of the layer's time").scale(domain=[0, 1]).axis(format="%"),
        alt.Y("variant:N", title=None, sort=ok_rows(table)["variant"].tolist()),
        colours("stage", {stage: charts.colour(stage) for stage in stages["stage"].unique()}),
        order="position:Q",
        tooltip=tooltips(stages, ["variant", "stage", "time_us"]),
    )
    shares = charts.frame(shares, table, "Each kernel's time, by stage", width=280, height=26 * len(rows))
    yield side_by_side(times.properties(width=260), shares)


def _stage_shares(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each variant and stage, in the order in which the stages run."""
    times = rows.set_index("variant")[[f"{stage}_us" for stage in _STAGES]].set_axis(_STAGES, axis="columns")
    stages = times.reset_index().melt("variant", var_name="stage", value_name="time_us").dropna()
    stages["share"] = stages["time_us"] / stages.groupby("variant")["time_us"].transform("sum")
    stages["position"] = stages["stage"].map(_STAGES.index)
    return stages


def tile_picture(ids: np.ndarray, experts: int, tile_tokens: int, origin: str) -> Iterator[Part]:
    """Each expert's tokens, and the tiles that hold them. `origin` says where the ids come from."""
    loads = np.bincount(ids.ravel(), minlength=experts)
    active = np.count_nonzero(loads)
    tiles = pd.DataFrame(
        {
            "expert": expert,
            "tokens": load,
            "start": start,
            "used": min(load, start + tile_tokens),
            "end": start + tile_tokens,
        }
        for expert, load in enumerate(loads)
        for start in range(0, load, tile_tokens)
    )
    yield (
        f"{ids.size:,} slots go to {active} of {experts} experts and take {len(tiles)} tiles, which are "
        f"**{ids.size / (len(tiles) * tile_tokens):.0%} full**. An active expert's weights are loaded "
        f"**{len(tiles) / active:.1f} times**, where a mat-vec loads them {ids.size / active:.1f} times."
    )

    base = charts.plot(tiles).encode(
        alt.X("expert:N").scale(domain=list(range(experts))).axis(labelAngle=0, labelOverlap=True),
        alt.Y("start:Q", title="tokens").axis(grid=False, tickMinStep=1),
        tooltip=["expert:N", "tokens:Q"],
    )
    filled = base.mark_bar(color=charts.colour("tiled_sorted")).encode(y2="used:Q")
    outlines = base.mark_bar(fill="transparent", stroke=INK, strokeWidth=0.6).encode(y2="end:Q")
    note = f"{origin}; a box is a tile, and its white part is padding"
    yield charts.frame(filled + outlines, pd.DataFrame(), f"Tiles of {tile_tokens} tokens", note, width=680, height=200)


def with_tunables(table: pd.DataFrame) -> pd.DataFrame:
    """Give a sweep over tiles a column for each tunable that shapes one. Its first row must be the default tile."""
    tunables = pd.DataFrame([_gate_up_tunables(row) for _, row in table.iterrows()], index=table.index)
    tiles = tunables.filter(items=_TILE_TUNABLES)
    table = table.join(tiles).assign(default=table.index == table.index[0])
    repeats_a_tile = tiles.duplicated() & (table["status"] == "ok")
    return table[~repeats_a_tile]


def tuning(table: pd.DataFrame) -> Iterator[Part]:
    """A map of the tiles of `with_tunables`, and their ranking. Pointing at a tile in one finds it in the other."""
    rows = right_rows(table).sort_values("time_us")
    tunables = [name for name in _TILE_TUNABLES if name in rows]
    rows = rows.astype(dict.fromkeys(tunables, int))
    rows["tile"] = _tile_names(rows, tunables)

    best, worst = rows.iloc[0], rows.iloc[-1]
    verdict = (
        f"Of {len(rows)} tiles for `{best['variant']}` at batch {best['tokens']}, {fastest(rows, 'tile')}. "
        f"The least time against the greatest: **{against(best, worst)}**."
    )
    if best["default"]:
        verdict += " The default has the least time."
    elif rows["default"].any():
        default = rows[rows["default"]].iloc[0]
        verdict += f" Against the default, `{default['tile']}`: **{against(best, default)}**."
    yield verdict

    if rows["registers"].notna().all():
        yield _tuning_chart(rows, table, tunables, ranked_by="registers")
    else:
        yield "This driver does not tell how many registers a shader uses."
        yield _tuning_chart(rows, table, tunables, ranked_by=tunables[0])


def _tile_names(rows: pd.DataFrame, tunables: list[str]) -> list[str]:
    return [" ".join(f"{name}={row[name]}" for name in tunables) for _, row in rows.iterrows()]


def _tuning_chart(rows: pd.DataFrame, table: pd.DataFrame, tunables: list[str], ranked_by: str) -> alt.HConcatChart:
    across, *down = tunables
    rows = rows.assign(row=_tile_names(rows, down), ranked_by=rows[ranked_by].astype(int))
    rows = rows.sort_values("default")  # so that the default's red edge is drawn last, over its neighbours'
    base = charts.plot(rows[["tile", "row", across, "ranked_by", "time_us", "default"]]).encode(
        alt.Fill("time_us:Q", title=TIME_TITLE).scale(scheme="viridis", type="log", reverse=True).legend(format=",.3r"),
        opacity=alt.when({"param": "pointed"}).then(alt.value(1)).otherwise(alt.value(0.2)),
        stroke=alt.when(alt.datum.default).then(alt.value(RED)).otherwise(alt.value("white")),
        tooltip=tooltips(rows, ["tile", "time_us"]),
    )
    cells = base.mark_rect(strokeWidth=2.5).encode(
        alt.X(f"{across}:N").axis(labelAngle=0),
        alt.Y("row:N", title=None, sort=rows.sort_values(down)["row"].unique().tolist()),
    )
    roomy: Any = {"zero": False, "nice": False, "padding": 15}
    dots = base.mark_point(size=130, strokeWidth=2).encode(
        alt.X("ranked_by:Q", title=ranked_by, scale=roomy),
        alt.Y("time_us:Q", title=TIME_TITLE, scale=roomy),
    )
    note = "red edge: the default; blank: not tried"
    both = side_by_side(
        charts.frame(cells.properties(name="cells"), table, "Time by tile", note, width=220),
        charts.frame(dots.properties(name="dots"), table, f"Time against {ranked_by}", "point at a tile", width=280),
    )
    pointing = alt.PointSelectionConfig("point", fields=["tile"], on="pointerover", clear="pointerout")
    both.params = [alt.TopLevelSelectionParameter("pointed", pointing, views=["cells", "dots"])]
    return both
