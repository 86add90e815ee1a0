"""Lesson 03: mat-vec against mat-mat."""

from dataclasses import replace
from itertools import product

import pandas as pd

from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.points import Point
from vklab.gpu.device import Device
from vklab.kernels.plan import Policy, make_plan
from vklab.moe.presets import preset
from vklab.moe.spec import MAX_EXPERTS, MoESpec

FAMILIES = ("like llama.cpp", "tuned")


def _spec(device: Device) -> MoESpec:
    """The model of the proposal, or one as narrow as can be."""
    return MoESpec(256, 2, 64, 64, "q8_0", name="small") if on_cpu(device) else preset("qwen3.6-35b")


def _rivals(device: Device) -> list[Policy]:
    """A mat-vec and a mat-mat of each family. The tuned two are what the plan takes at the two extremes."""
    extremes = (replace(_spec(device), experts=MAX_EXPERTS), 1), (preset("granite-1b"), 4096)
    matvec, matmat = (make_plan(spec, tokens, device.capabilities, Policy()).variant for spec, tokens in extremes)
    rivals = [Policy("matvec", fuse_glu=False), Policy("tiled_counted", fuse_glu=False), Policy(matvec), Policy(matmat)]
    if on_cpu(device):  # it takes seconds to compile each tile shape, so it keeps to one
        tile = {stage: {"tile_tokens": 8} for stage in ("gate_up", "down")}
        rivals[1::2] = [replace(policy, tunables=tile) for policy in rivals[1::2]]
    return rivals


@experiment
def crossover_map(device: Device) -> pd.DataFrame:
    """Both families' mat-vec and mat-mat, over experts and batch."""
    experts = (16, 64, 256) if on_cpu(device) else (16, 32, 64, 128, 256)
    batches = (256, 64, 32, 16, 8, 1) if on_cpu(device) else (512, 256, 128, 64, 32, 16, 8, 4, 2, 1)
    groups = [
        [Point(replace(_spec(device), experts=count), tokens, policy=policy) for policy in _rivals(device)]
        for count, tokens in product(experts, batches)  # the largest batch first: its reference serves the others
    ]
    with quick_bench(device, cache="warm" if on_cpu(device) else "cold") as bench:
        table = measure_groups(bench, groups)
    return table.assign(family=[family for family in FAMILIES for _ in range(2)] * len(groups))


@experiment
def ggml_cliff(device: Device) -> pd.DataFrame:
    """llama.cpp's own backend on either side of 8 tokens, beside both families, all by the host's clock."""
    spec, rivals = _spec(device), _rivals(device)
    groups = [
        [Point(spec, tokens, engine="ggml"), *(Point(spec, tokens, policy=policy) for policy in rivals)]
        for tokens in (256, 64, 32, 16, 9, 8, 4, 1)
    ]
    with quick_bench(device, clock="wall", layers=1 if on_cpu(device) else 32, samples=6, submission_s=0.1) as bench:
        table = measure_groups(bench, groups)
    return table.assign(family=["llama.cpp", *(family for family in FAMILIES for _ in range(2))] * len(groups))
