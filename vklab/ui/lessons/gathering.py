"""Lesson 02: subgroups and gathering."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from ipywidgets import Dropdown, SelectionSlider, ToggleButtons

from vklab.bench.experiments.gathering import ballot_traces, gather_race, trace_ballot
from vklab.errors import Unsupported
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.paths import DATA
from vklab.policies import BALLOT_RULES, PROFILES
from vklab.ui import charts
from vklab.ui.lessons.lanes import lane_grid
from vklab.ui.lessons.source import Panel, Part, Source

__all__ = ["ballot_steps", "conditions", "race", "trace_ballot", "vulkan_and_rocm"]

# A step's name, the column that it shows, and what that is.
_STEPS = {
    "1. ids": ("id", "Each invocation reads one id"),
    "2. ballot": ("vote", "The ballot: a bit for each lane"),
    "3. prefix count": ("bits_below", "Each lane counts the set bits below its own"),
    "4. place": ("place", "Place = earlier rounds + earlier subgroups + bits below"),
    "5. row list": ("pair", "Each match writes its pair's number to its place"),
}
_MATCH, _OTHER, _WRAP = "#EE8866", "#EEEEEE", 32


def ballot_steps(source: Source) -> Panel:
    def draw(table: pd.DataFrame, size: int, step: str) -> Iterator[Part]:
        cells = table[table["subgroup_size"] == size].copy()
        if (cells["status"] != "ok").any():
            raise Unsupported(f"**The shader's row list is wrong** at subgroup size {size}, so it is not drawn.")
        (column, title), match = _STEPS[step], f"chose expert {cells['expert'].iloc[0]}"
        cells["bits_below"] = cells["place"] - cells["earlier_rounds"] - cells["earlier_subgroups"]
        cells["row"] = [
            f"round {cell.round}, subgroup {cell.subgroup}"
            + (f", lanes {lane - lane % _WRAP}+" if size > _WRAP else "")
            + (f":  {cell.earlier_rounds} + {cell.earlier_subgroups} +" if column == "place" else "")
            for lane, cell in zip(cells["lane"], cells.itertuples(), strict=True)
        ]
        cells["text"] = cells[column].astype(str).where((cells["vote"] == 1) | (column not in ("place", "pair")), "")
        cells = cells.assign(column=cells["lane"] % _WRAP, state=np.where(cells["vote"], match, "chose another"))
        tips = ["pair", "token", "id", "lane", "earlier_rounds", "earlier_subgroups", "bits_below", "place"]
        grid = lane_grid(cells, {match: _MATCH, "chose another": _OTHER}, tips)
        width = size * 36 if size <= 16 else _WRAP * 22
        yield charts.frame(grid, cells, title, width=width, height=24 * cells["row"].nunique())
        listed = cells[cells["listed_at"] >= 0].sort_values("listed_at")
        if column == "place":
            yield (
                "The last match is pair {pair}, of token {token}. Before it come {earlier_rounds} in earlier rounds, "
                "{earlier_subgroups} in earlier subgroups and {bits_below} below its lane: **its place is {place}**."
            ).format(**listed.iloc[-1])
        if column == "pair":
            yield f"The row list that the shader wrote, which is also what NumPy finds: `{listed['pair'].tolist()}`"

    size = SelectionSlider(value=8, options=SUBGROUP_SIZES, description="subgroup size")
    step = ToggleButtons(options=[*_STEPS], style={"button_width": "9.5em"})
    return source.panel(draw, ballot_traces, size=size, step=step)


def race(source: Source) -> Panel:
    def draw(table: pd.DataFrame, along: str, end: str) -> Iterator[Part]:
        native = table.loc[table["subgroup_mode"] == "native", "subgroup_size"]
        held = {column: table[column].agg(end) for column in ("experts", "tokens")}
        held["subgroup_size"] = (native if len(native) else table["subgroup_size"]).max()
        del held[along]
        table = table[(table[[*held]] == pd.Series(held)).all(axis=1)]
        what = "A whole layer" if table["op"].iloc[0] == "layer" else "One mul_mat_id"
        setting = ", ".join(f"{column.replace('_', ' ')} = {value}" for column, value in held.items())
        yield charts.curves(table, along, "time_us", title=f"{what}: {setting}")
        rows = charts.results(table)
        times = rows.pivot(index=along, columns="variant", values="time_us")[rows["variant"].unique()]
        ratios = times.div(times.min(axis=1), axis=0).map("{:.2f}×".format, na_action="ignore")
        yield "Time against the fastest of each row:"
        yield ratios.assign(fastest=times.idxmin(axis=1)).rename_axis(columns=None).reset_index()
        if {"tiled_serial", "tiled_ballot"} <= set(times):
            cost = times["tiled_serial"] / times["tiled_ballot"]
            yield f"Left on the serial scan, this takes **{cost.min():.1f}× to {cost.max():.1f}×** the ballot's time."

    axes = {"batch": "tokens", "experts": "experts", "subgroup size": "subgroup_size"}
    along = Dropdown(options=axes, description="vary", layout={"width": "13em"})
    end = Dropdown(options={"large": "max", "small": "min"}, description="and keep the rest", layout={"width": "16em"})
    return source.panel(draw, gather_race, along=along, end=end)


def conditions(source: Source) -> Panel:
    """What each rule decides for each profile, and for this device."""

    def draw() -> Iterator[Part]:
        devices = PROFILES | {"this device": source.device.capabilities}
        rows = [
            {"device": label, "subgroup sizes": ", ".join(map(str, device.native_subgroup_sizes))}
            | {
                f"{name} rule": f"✗ serial: fails {failed}" if (failed := rule(device)) else "✓ ballot"
                for name, rule in BALLOT_RULES.items()
            }
            for label, device in devices.items()
        ]
        yield pd.DataFrame(rows)
        changed = [row["device"] for row in rows if row["faulty rule"] != row["fixed rule"]]
        yield f"**The fix changes:** {', '.join(changed)}. This device is {devices['this device'].label}."

    return Panel(draw)


def vulkan_and_rocm() -> Panel:
    def draw(flash_attn: int) -> Iterator[Part]:
        table = pd.read_csv(DATA / "published-vulkan-rocm.csv").query(f"flash_attn == {flash_attn}")
        table = table.assign(device="published in llama.cpp #15565: gpt-oss-20b in MXFP4, on one user's card")
        prompts = table[table["prompt_tokens"] > 0].rename(columns={"prompt_tokens": "prompt (tokens)"})
        title = f"Prompt processing, {'with' if flash_attn else 'without'} flash attention"
        yield charts.curves(prompts, "prompt (tokens)", by="backend", log_y=False, title=title)
        speeds = table.pivot(index="prompt_tokens", columns="backend", values="tokens_per_s")
        lead = speeds["Vulkan"] / speeds["ROCm"]
        wins, losses = ([size for size in lead.index[side] if size] for side in (lead > 1, lead <= 1))
        yield (
            f"**The curves cross between {max(losses)} and {min(wins)} tokens**, and Vulkan leads from there up."
            if wins
            else "**The curves do not cross:** ROCm leads at every size."
        ) + f" In generation, Vulkan has {lead[0]:.2f}× ROCm's speed."

    return Panel(draw, flash_attn=ToggleButtons(options={"flash attention": 1, "without": 0}))
