"""Lesson 02: subgroups and gathering."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import vklab
from lessons.drawing import PALE, Part, lane_grid
from lessons.switch import DATA
from lessons.verdicts import fastest, right_rows
from vklab.ui import charts

SUBGROUP_SIZES = (4, 8, 16, 32, 64, 128)
# For each step of the gather: the column that its picture shows, and that picture's title.
STEPS = {
    "1. ids": ("id", "Each invocation reads one id"),
    "2. ballot": ("vote", "The ballot: a bit for each lane"),
    "3. prefix count": ("bits_below", "Each lane counts the set bits below its own"),
    "4. place": ("place", "Place = earlier rounds + earlier subgroups + bits below"),
    "5. row list": ("slot", "Each match writes its slot's number to its place"),
}

_SHADER = Path(__file__).with_name("trace_ballot.comp")
_NOTES = ["round", "subgroup", "lane", "vote", "earlier_rounds", "earlier_subgroups", "place"]  # as the shader has them
_MOST_SLOTS = 1024
_MOST_EXPERTS = 1024
_LANES_IN_A_ROW = 32  # a wider subgroup is drawn on several rows


def trace_ballot(ids: ArrayLike, expert: int, subgroup_size: int, device: vklab.Device) -> pd.DataFrame:
    """Gather one expert's slots in a workgroup of two subgroups, and return what the shader saw for each slot.

    `ids` is [tokens, top_k]. The column `listed_at` is where a slot stands in the shader's row list, or −1.
    """
    ids = _checked_ids(ids)
    if subgroup_size not in SUBGROUP_SIZES:
        raise ValueError(f"subgroup_size must be one of {SUBGROUP_SIZES}, not {subgroup_size!r}")
    is_native = subgroup_size in device.capabilities.native_subgroup_sizes
    notes = device.empty((ids.size, len(_NOTES)), np.int32)
    row_list = device.empty(ids.size, np.int32)  # starts as −1
    device.dispatch(
        _SHADER,
        1,
        subgroup_size=subgroup_size if is_native else None,
        WORKGROUP=2 * subgroup_size,
        LANES=subgroup_size,
        NATIVE=is_native,
        slots=ids.size,
        expert=expert,
        Ids=ids,
        Notes=notes,
        RowList=row_list,
    )
    listed = [slot for slot in np.asarray(row_list).tolist() if slot != -1]
    is_right = listed == np.flatnonzero(ids == expert).tolist()
    return pd.DataFrame(np.asarray(notes), columns=_NOTES).assign(
        slot=range(ids.size),
        token=np.arange(ids.size) // ids.shape[1],
        id=ids.ravel(),
        listed_at=[listed.index(slot) if slot in listed else -1 for slot in range(ids.size)],
        expert=expert,
        subgroup_size=subgroup_size,
        subgroup_mode="native" if is_native else "emulated",
        status="ok" if is_right else "wrong",
        device=device.capabilities.label,
    )


def _checked_ids(given: ArrayLike) -> np.ndarray:
    ids = np.asarray(given)
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise ValueError(f"ids must be integers of shape [tokens, top_k], not {ids.dtype} of shape {list(ids.shape)}")
    if not 1 <= ids.size <= _MOST_SLOTS:
        raise ValueError(f"ids must hold from 1 to {_MOST_SLOTS} slots, not {ids.size}")
    if ids.min() < -1 or ids.max() >= _MOST_EXPERTS:
        raise ValueError(f"ids must be from -1 to {_MOST_EXPERTS - 1}, not from {ids.min()} to {ids.max()}")
    return ids.astype(np.int32)


def ballot_picture(table: pd.DataFrame, size: int, step: str) -> Iterator[Part]:
    """One of STEPS, from the traces of `trace_ballot`."""
    cells = table[table["subgroup_size"] == size].copy()
    if cells.empty:
        raise vklab.Unsupported(f"**These figures have no trace at subgroup size {size}.**")
    if (cells["status"] != "ok").any():
        raise vklab.Unsupported(f"**The shader's row list is wrong** at subgroup size {size}, so it is not drawn.")

    shown, title = STEPS[step]
    match = f"chose expert {cells['expert'].iloc[0]}"
    cells["bits_below"] = cells["place"] - cells["earlier_rounds"] - cells["earlier_subgroups"]
    cells["row"] = [_row_label(cell, with_sum=shown == "place") for cell in cells.itertuples()]
    cells["column"] = cells["lane"] % _LANES_IN_A_ROW
    cells["state"] = np.where(cells["vote"], match, "chose another")
    cells["text"] = cells[shown].astype(str)
    if shown in ("place", "slot"):  # only a match uses its place
        cells.loc[cells["vote"] == 0, "text"] = ""
    tips = ["slot", "token", "id", "lane", "earlier_rounds", "earlier_subgroups", "bits_below", "place"]
    grid = lane_grid(cells, {match: "#EE8866", "chose another": PALE}, tips)
    width = 36 * size if size <= 16 else 22 * _LANES_IN_A_ROW
    yield charts.frame(grid, cells, title, width=width, height=24 * cells["row"].nunique())

    listed = cells[cells["listed_at"] >= 0].sort_values("listed_at")
    if shown == "place" and not listed.empty:
        yield (
            "The last match is slot {slot}, of token {token}. Before it come {earlier_rounds} in earlier rounds, "
            "{earlier_subgroups} in earlier subgroups and {bits_below} below its lane: **its place is {place}**."
        ).format(**listed.iloc[-1])
    if shown == "slot":
        yield f"The row list that the shader wrote, which is also what NumPy finds: `{listed['slot'].tolist()}`"


def _row_label(cell: Any, with_sum: bool) -> str:
    label = f"round {cell.round}, subgroup {cell.subgroup}"
    if cell.subgroup_size > _LANES_IN_A_ROW:
        label += f", lanes {cell.lane - cell.lane % _LANES_IN_A_ROW}+"
    if with_sum:
        label += f":  {cell.earlier_rounds} + {cell.earlier_subgroups} +"
    return label


def along_one_axis(table: pd.DataFrame, along: str, end: str) -> tuple[pd.DataFrame, str]:
    """A race's rows along one axis, and their title.

    Experts and batch are held at their `end`, "min" or "max". The subgroup size is held at the widest native one.
    """
    native = table[table["subgroup_mode"] == "native"]
    sized = table if native.empty else native
    held = {
        "experts": table["experts"].agg(end),
        "tokens": table["tokens"].agg(end),
        "subgroup_size": sized["subgroup_size"].max(),
    }
    del held[along]
    rows = table
    for column, value in held.items():
        rows = rows[rows[column] == value]
    work = "A whole layer" if table["op"].iloc[0] == "layer" else "One mul_mat_id"
    setting = ", ".join(f"{column.replace('_', ' ')} = {value}" for column, value in held.items())
    return rows, f"{work}: {setting}"


def winners(rows: pd.DataFrame, along: str) -> Iterator[str]:
    for value, rivals in right_rows(rows).groupby(along):
        yield f"At {along.replace('_', ' ')} = {value}, {fastest(rivals)}."


def vulkan_and_rocm(flash_attention: bool) -> Iterator[Part]:
    """The figures that a user posted in llama.cpp #15565."""
    table = pd.read_csv(DATA / "published-vulkan-rocm.csv")
    table = table[table["flash_attn"] == int(flash_attention)]
    table = table.assign(device="published in llama.cpp #15565: gpt-oss-20b in MXFP4, on one user's card")
    prompts = table[table["prompt_tokens"] > 0].rename(columns={"prompt_tokens": "prompt (tokens)"})
    title = f"Prompt processing, {'with' if flash_attention else 'without'} flash attention"
    yield charts.curves(prompts, "prompt (tokens)", by="backend", log_y=False, title=title)

    speeds = table.pivot(index="prompt_tokens", columns="backend", values="tokens_per_s")
    vulkan_lead = speeds["Vulkan"] / speeds["ROCm"]
    in_generation = vulkan_lead.pop(0)  # the test without a prompt
    wins = vulkan_lead.index[vulkan_lead > 1]
    losses = vulkan_lead.index[vulkan_lead <= 1]
    if wins.empty:
        crossing = "**The curves do not cross:** ROCm leads at every size."
    else:
        crossing = f"**The curves cross between {max(losses)} and {min(wins)} tokens**, and Vulkan leads from there up."
    yield f"{crossing} In generation, Vulkan has {in_generation:.2f}× ROCm's speed."
