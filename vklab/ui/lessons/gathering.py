"""Lesson 02: subgroups and gathering."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from ipywidgets import Dropdown, SelectionSlider, ToggleButtons
from numpy.typing import ArrayLike

import vklab
from vklab.arguments import check_array, check_int
from vklab.errors import Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch, Fill
from vklab.kernels.lanes import SUBGROUP_SIZES, choose_lanes
from vklab.kernels.names import VARIANTS
from vklab.kernels.product import require
from vklab.moe.presets import preset
from vklab.moe.spec import MAX_EXPERTS
from vklab.paths import DATA
from vklab.policies import BALLOT_RULES, PROFILES
from vklab.ui import charts
from vklab.ui.lessons.experiments import experiment, quickly
from vklab.ui.lessons.lanes import lane_grid
from vklab.ui.lessons.rows import fastest, right_rows
from vklab.ui.lessons.source import Panel, Source
from vklab.ui.stills import Part

GATHERERS = [name for name, each in VARIANTS.items() if each.gather and each.operands == "f32"]
_NOTES = ["round", "subgroup", "lane", "vote", "earlier_rounds", "earlier_subgroups", "place"]  # as in trace.comp
_MOST_PAIRS = 1024

# A step's name, the column that it shows, and what that is.
STEPS = {
    "1. ids": ("id", "Each invocation reads one id"),
    "2. ballot": ("vote", "The ballot: a bit for each lane"),
    "3. prefix count": ("bits_below", "Each lane counts the set bits below its own"),
    "4. place": ("place", "Place = earlier rounds + earlier subgroups + bits below"),
    "5. row list": ("pair", "Each match writes its pair's number to its place"),
}
_MATCH, _OTHER, _WRAP = "#EE8866", "#EEEEEE", 32


def trace_ballot(ids: ArrayLike, expert: int, subgroup_size: int, device: DeviceChoice = None) -> pd.DataFrame:
    """What the gather shader saw for each pair of `ids` [tokens, top_k], in a workgroup of two subgroups or more.

    `listed_at` is where the pair stands in the row list that the shader made, or −1.
    """
    ids = check_array("ids", ids, ("tokens", "top_k"), integer=True)
    pairs, expert = check_int("the size of ids", ids.size, 1, _MOST_PAIRS), check_int("expert", expert, 0, MAX_EXPERTS)
    for extreme in (ids.min(), ids.max()):
        check_int("each of ids", extreme, -1, MAX_EXPERTS - 1)
    device = open_device(device)
    require(device.capabilities.subgroup_ballot, f"{device.name} has no subgroup ballots")
    lanes = choose_lanes(device.capabilities, subgroup_size)
    notes, row_list = device.allocate(4 * len(_NOTES) * pairs), device.allocate(4 * pairs)
    values = {"Ids": device.upload(ids.astype(np.int32)), "Notes": notes, "RowList": row_list}
    constants = lanes.constants(2 * lanes.size) | {"TILE_TOKENS": _MOST_PAIRS, "pairs": pairs, "wanted": expert}
    trace = Dispatch("gather", Shader("gather/trace.comp", (lanes.define,)), 1, values | constants, lanes.hardware)
    Program(device, [Fill(notes), Fill(row_list), trace]).run()
    listed = [pair for pair in device.read(row_list, np.int32).tolist() if pair != -1]
    return pd.DataFrame(device.read(notes, np.int32).reshape(pairs, -1), columns=_NOTES).assign(
        pair=range(pairs),
        token=np.arange(pairs) // ids.shape[1],
        id=ids.ravel(),
        listed_at=[listed.index(pair) if pair in listed else -1 for pair in range(pairs)],
        expert=expert,
        subgroup_size=lanes.size,
        subgroup_mode=lanes.mode,
        status="ok" if listed == np.flatnonzero(ids == expert).tolist() else "wrong",
        device=device.capabilities.label,
    )


@experiment
def ballot_traces(device: Device) -> pd.DataFrame:
    """At each subgroup size, a table of ids that takes a workgroup two rounds: 6 experts, top 2."""
    ids = np.random.default_rng(3).random((256, 6)).argsort()[:, :2]
    tokens = {size: 7 * choose_lanes(device.capabilities, size).workgroup(2 * size) // 8 for size in SUBGROUP_SIZES}
    return pd.concat(trace_ballot(ids[:count], 2, size, device) for size, count in tokens.items())


@experiment
def gather_race(device: Device) -> pd.DataFrame:
    """The four gathers in one tile shape, over experts, batch and subgroup size."""
    experts: tuple[int, ...]
    if device.capabilities.on_cpu:
        spec, op, cache = preset("granite-1b", d_model=64, d_ff=64, top_k=2), "mul_mat_id", "warm"
        experts, batches, sizes = (8, 64), (128, 32, 8), (4, 8, 16)
    else:
        spec, op, cache = preset("granite-1b"), "layer", "cold"
        experts, batches, sizes = (16, 64, 256), (1024, 128, 16), (16, 32, 64)
        if device.capabilities.compute_units < 100:  # the serial scan could run so long that the driver resets the GPU
            batches = (128, 32, 8)
    rivals: dict[str, Any] = {"variant": GATHERERS, "subgroup_size": sizes, "tunables": {"tile_tokens": 16}}
    return vklab.sweep(spec, batches, experts=experts, op=op, cache=cache, **rivals, **quickly(device))


def ballot_picture(table: pd.DataFrame, size: int, step: str) -> Iterator[Part]:
    """One of STEPS, from the traces of `trace_ballot`."""
    if (cells := table[table["subgroup_size"] == size].copy()).empty:
        raise Unsupported(f"**These figures have no trace at subgroup size {size}.**")
    if (cells["status"] != "ok").any():
        raise Unsupported(f"**The shader's row list is wrong** at subgroup size {size}, so it is not drawn.")
    (column, title), match = STEPS[step], f"chose expert {cells['expert'].iloc[0]}"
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
    if column == "place" and len(listed):
        yield (
            "The last match is pair {pair}, of token {token}. Before it come {earlier_rounds} in earlier rounds, "
            "{earlier_subgroups} in earlier subgroups and {bits_below} below its lane: **its place is {place}**."
        ).format(**listed.iloc[-1])
    if column == "pair":
        yield f"The row list that the shader wrote, which is also what NumPy finds: `{listed['pair'].tolist()}`"


def ballot_steps(source: Source) -> Panel:
    size = SelectionSlider(value=8, options=SUBGROUP_SIZES, description="subgroup size")
    step = ToggleButtons(options=[*STEPS], style={"button_width": "9.5em"})
    return source.panel(ballot_picture, ballot_traces, size=size, step=step)


def along_one_axis(table: pd.DataFrame, along: str, end: str) -> tuple[pd.DataFrame, str]:
    """A race's rows along one axis, and their title. Experts and batch are held at their `end`, "min" or "max"."""
    native = table.loc[table["subgroup_mode"] == "native", "subgroup_size"]
    held = {column: table[column].agg(end) for column in ("experts", "tokens")}
    held["subgroup_size"] = (native if len(native) else table["subgroup_size"]).max()
    del held[along]
    what = "A whole layer" if table["op"].iloc[0] == "layer" else "One mul_mat_id"
    setting = ", ".join(f"{column.replace('_', ' ')} = {value}" for column, value in held.items())
    return table[(table[[*held]] == pd.Series(held)).all(axis=1)], f"{what}: {setting}"


def verdicts(rows: pd.DataFrame, along: str) -> Iterator[Part]:
    for place, rivals in right_rows(rows).groupby(along):
        yield f"At {along.replace('_', ' ')} = {place}, {fastest(rivals)}."


def race(source: Source) -> Panel:
    def draw(table: pd.DataFrame, along: str, end: str) -> Iterator[Part]:
        rows, title = along_one_axis(table, along, end)
        yield charts.curves(rows, along, "time_us", title=title)
        yield from verdicts(rows, along)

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
