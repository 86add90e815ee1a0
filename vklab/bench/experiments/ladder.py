"""Lesson 04: every variant on one layer, warm against cold caches, and a grid of tunables."""

import itertools
import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.limits import device_limits
from vklab.bench.points import Point
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.kernels.layout import ceil_div
from vklab.kernels.plan import Plan, Policy
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variants import VARIANTS
from vklab.moe.formats import FORMATS
from vklab.moe.presets import preset
from vklab.moe.spec import MoESpec

SMALL = MoESpec(8, 2, 256, 256, "q8_0", name="a small layer")
TUNED_TOGETHER = 3  # the first so many of a variant's tunables make the grid


def lesson_spec(device: Device) -> MoESpec:
    return SMALL if on_cpu(device) else preset("granite-3b")


def _plan(device: Device, point: Point) -> Plan:
    return tuned_plan(point.spec, point.tokens, device.capabilities, point.policy)


def count_tiles(ids: np.ndarray, tile_tokens: int) -> int:
    """Each expert's tokens are rounded up to whole tiles."""
    return sum(ceil_div(int(load), tile_tokens) for load in np.bincount(ids.ravel()))


@experiment
def ladder(device: Device) -> pd.DataFrame:
    """Every variant on one layer, with its stages, its tiles and the device's limits."""
    spec, bench = lesson_spec(device), quick_bench(device, stages=True, floor=True)
    batches = (16, 4, 1) if on_cpu(device) else (512, 32, 1)  # the largest first: its reference serves the others
    # A CPU takes seconds to compile each, so it leaves the slower ways to gather to lesson 02.
    names = [name for name, each in VARIANTS.items() if each.gather in ("", "sorted") or not on_cpu(device)]
    groups = [[Point(spec, tokens, policy=Policy(name)) for name in names] for tokens in batches]
    logits = bench.stock(groups[0][0]).workload.logits(batches[0])
    ids, table = np.argsort(-logits)[:, : spec.top_k], measure_groups(bench, groups)

    def tiles(point: Point) -> dict[str, int]:
        with suppress(Unsupported):  # a mat-vec is a tile of one token
            tile_tokens = _plan(device, point).gate_up[0].tunables.get("tile_tokens", 1)
            return {"tile_tokens": tile_tokens, "tiles": count_tiles(ids[: point.tokens], tile_tokens)}
        return {}

    limits = device_limits(device)
    return table.join(pd.DataFrame(map(tiles, itertools.chain(*groups)))).assign(
        dispatch_us=limits.dispatch_us,
        peak_gb_per_s=limits.gb_per_s,
        float_tflop_per_s=limits.float_tflop_per_s,
        matrix_tflop_per_s=limits.matrix_tflop_per_s,
    )


def predict(rows: pd.DataFrame) -> pd.DataFrame:
    """Add to right rows of `ladder` what counting foretells: no load hits a cache, and every unit runs at its peak."""
    weights = 3 * rows["d_model"] * rows["d_ff"]
    expert_bytes = [FORMATS[format].bytes_for(count) for format, count in zip(rows["weights"], weights, strict=True)]
    waste = np.where(rows["variant"] == "naive", 2, 1)  # it loads and multiplies two rows to keep one
    passes, places = waste * rows["tiles"], rows["tiles"] * rows["tile_tokens"]
    on_matrix_units = [VARIANTS[name].operands == "f16" for name in rows["variant"]]
    tflop_per_s = np.where(on_matrix_units, rows["matrix_tflop_per_s"], rows["float_tflop_per_s"])
    rows = rows.assign(
        tile_fill=rows["tokens"] * rows["top_k"] / places,
        memory_us=passes * np.array(expert_bytes) / rows["peak_gb_per_s"] / 1e3,
        arithmetic_us=2 * waste * places * weights / tflop_per_s / 1e6,
        launch_us=rows["dispatches"].astype(float) * rows["dispatch_us"],
    )
    return rows.assign(predicted_us=np.maximum(rows["memory_us"], rows["arithmetic_us"]) + rows["launch_us"])


@experiment
def caches(device: Device) -> pd.DataFrame:
    """The plan's choice with weights that come from memory, and with weights that stay in the cache."""
    groups = [[Point(lesson_spec(device), n)] for n in ((16, 4, 1) if on_cpu(device) else (512, 32, 8, 4, 2, 1))]
    # The two cannot take turns, and a waking GPU would count against one. So each keeps its best of two rounds.
    tables = [
        measure_groups(quick_bench(device, cache=cache, samples=9), groups * 2).assign(cache=cache)
        for cache in ("cold", "warm")
    ]
    rows = pd.concat(tables, ignore_index=True).sort_values("time_us", na_position="first")  # a failure is kept
    return rows.drop_duplicates(["cache", "tokens"]).sort_values(["cache", "tokens"])


@experiment
def tile_grid(device: Device) -> pd.DataFrame:
    """A tiled variant with its own tunables, and with the nearest others in both products."""
    spec, (tokens, variant, count) = lesson_spec(device), (16, "tiled_sorted", 3) if on_cpu(device) else (512, None, 35)
    default = _plan(device, Point(spec, tokens, policy=Policy(variant))).gate_up[0]
    choices = dict(itertools.islice(default.variant.tunables.items(), TUNED_TOGETHER))
    own = {name: default.tunables[name] for name in choices}

    def distance(tile: dict[str, int]) -> float:
        return sum(math.log2(tile[name] / own[name]) ** 2 for name in own)

    tiles = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    points = [Point(spec, tokens, policy=Policy(default.variant.name))]
    columns: list[dict[str, Any]] = [own | {"default": True}]
    for tile in sorted(tiles, key=distance)[1:]:
        point = Point(spec, tokens, policy=Policy(default.variant.name, tunables={"gate_up": tile, "down": tile}))
        with suppress(Unsupported):
            if len(points) <= count and _plan(device, point):
                points.append(point)
                columns.append(tile | {"default": False})
    return measure_groups(quick_bench(device), [points]).join(pd.DataFrame(columns))
