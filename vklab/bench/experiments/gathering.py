"""Lesson 02: what a ballot gather does, and the four ways to gather against each other."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_int
from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.points import Point
from vklab.gpu.compiler import Shader
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.program import Dispatch, Fill, Program
from vklab.kernels.lanes import SUBGROUP_SIZES, choose_lanes
from vklab.kernels.launches import require
from vklab.kernels.plan import Policy
from vklab.kernels.variants import VARIANTS
from vklab.moe.presets import preset
from vklab.moe.spec import MAX_EXPERTS

GATHERERS = [name for name in VARIANTS if name.startswith("tiled_")]
_NOTES = ["round", "subgroup", "lane", "vote", "earlier_rounds", "earlier_subgroups", "place"]  # as in trace.comp
_MOST_PAIRS = 1024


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
    if on_cpu(device):
        spec, op, stages = preset("granite-1b", d_model=64, d_ff=64, top_k=2), "mul_mat_id", ["mul_mat_id"]
        experts, batches, sizes = (8, 64), (128, 32, 8), (4, 8, 16)
    else:
        spec, op, stages = preset("granite-1b"), "layer", ["gate_up", "down"]
        experts, batches, sizes = (16, 64, 256), (1024, 128, 16), (16, 32, 64)
        if device.capabilities.compute_units < 100:  # the serial scan could run so long that the driver resets the GPU
            batches = (128, 32, 8)
    tile = {stage: {"tile_tokens": 16} for stage in stages}
    rivals = [Policy(name, subgroup_size=size, tunables=tile) for size, name in product(sizes, GATHERERS)]
    groups = [
        [Point(replace(spec, experts=count), tokens, op=op, policy=policy) for policy in rivals]
        for count, tokens in product(experts, batches)  # the largest batch first: its reference serves the others
    ]
    with quick_bench(device, cache="warm" if on_cpu(device) else "cold") as bench:
        return measure_groups(bench, groups)
