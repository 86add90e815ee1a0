"""Lesson 06: a real model's choices of experts, replayed beside the synthetic patterns."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.points import Point
from vklab.files import FilePath, check_path
from vklab.gpu.device import Device
from vklab.kernels.layout import padded
from vklab.moe.presets import preset
from vklab.moe.routing import Routing, check_routing
from vklab.moe.spec import MoESpec
from vklab.paths import DATA

TRACE = DATA / "routing-granite-1b.npy"  # scripts/record_routing.py says how it was made
MODEL = preset("granite-1b")
MAX_IDS = 1 << 26


def load_routing(path: FilePath = TRACE, spec: MoESpec = MODEL) -> np.ndarray:
    """Ids [layers, tokens, top_k] that suit `spec`, from a .npy file. One of [tokens, top_k] is a single layer."""
    path = check_path("path", path)
    try:
        stored = np.lib.format.open_memmap(path, mode="r")  # never unpickles, and reads nothing yet
    except ValueError as error:
        raise ValueError(f"{path} is not a whole array of numbers, as numpy.save writes: {error}") from None
    if stored.dtype.kind not in "iu":
        raise ValueError(f"{path} must hold integers, not {stored.dtype}: save the ids, not the logits or weights")
    if stored.ndim not in (2, 3) or not stored.size:
        raise ValueError(f"{path} must have shape [layers, tokens, top_k] or [tokens, top_k], not {list(stored.shape)}")
    if stored.size > MAX_IDS:
        raise ValueError(f"{path} holds {stored.size:,} ids, and the limit is {MAX_IDS:,}: save fewer tokens")
    layers = stored.reshape(-1, *stored.shape[-2:])
    for index, ids in enumerate(layers):
        try:
            check_routing(spec, ids)
        except ValueError as error:
            raise ValueError(f"layer {index} of {path} does not suit the spec {spec.name}: {error}") from None
    return np.array(layers, np.int32)


def imbalance(ids: np.ndarray, experts: int) -> float:
    """The busiest expert's load over the mean: 1 is even, and experts ÷ top_k is the most that can be."""
    return float(np.bincount(ids.ravel()).max() * experts / ids.size)


def evenness(ids: np.ndarray) -> float:
    """How many equally busy experts would give the entropy of these loads."""
    shares = np.unique(ids, return_counts=True)[1] / ids.size
    return float(np.exp(-shares @ np.log(shares)))


def replay(device: Device, trace: np.ndarray, spec: MoESpec = MODEL) -> pd.DataFrame:
    """The plan's choice under uniform and Zipf routing, and under the trace's most and least even layers."""
    order = np.argsort([evenness(ids) for ids in trace])
    routings: Mapping[str, Routing] = {"uniform": "uniform", "zipf": "zipf"} | {
        f"real layer {layer}": trace[layer] for layer in (order[-1], order[0])
    }
    batches = [512, 128, 32, 8, 4, 1]
    if on_cpu(device):
        width = padded(2 * spec.experts)  # the least that a replay needs
        spec = MoESpec(spec.experts, spec.top_k, width, 128, "q8_0", name=f"{spec.name}, narrowed")
        batches = [32, 8, 4, 1]
    spec = replace(spec, selection_bias=False, groups=1, groups_kept=1)  # nothing may overrule the recorded choice
    groups = [[Point(spec, tokens, routing)] for routing in routings.values() for tokens in batches]
    table = measure_groups(quick_bench(device, samples=9), groups)
    return table.assign(routing=np.repeat(list(routings), len(batches)))


@experiment
def real_routing(device: Device) -> pd.DataFrame:
    """granite-1b's layer under its own recorded routing, and under uniform and Zipf routing."""
    return replay(device, load_routing())
