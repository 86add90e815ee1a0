"""Samples of checked programs, taken in turns, and the figures that follow from them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.engine import Prepared
from vklab.bench.limits import Limits, dozed_off, eviction, wake
from vklab.bench.point import Point
from vklab.bench.sizes import CACHE_BYTES, Method
from vklab.errors import DeviceError
from vklab.gpu.device import Device
from vklab.moe.formats import GGML_FORMATS

BELOW_FLOOR = "below the floor: this is faster than the device can read the weights or do the sums, so do not trust it"
HOST_BOUND = "bound by the host: its wall time is well above gpu_us, the GPU's own"
_HOST_MARGIN = 1.25
_SAMPLES_PER_TURN = 3
_FLOOR_MARGIN = 0.9  # the probes that measure the floor have their own noise


def work(point: Point, active_experts: float) -> tuple[float, float]:
    """The bytes that must cross the memory bus, and the operations that must be done."""
    spec, tokens = point.spec, point.tokens
    if point.op == "topk_moe":
        return 4 * tokens * (spec.experts + 2 * spec.top_k), 0
    if point.op == "mul_mat_id":
        weights, pairs = spec.d_ff * spec.d_model, tokens * spec.top_k
        activations = (tokens if point.shared_input else pairs) * spec.d_model + pairs * spec.d_ff
        return active_experts * GGML_FORMATS[spec.weights].bytes_for(weights) + 4 * activations, 2 * pairs * weights
    if point.engine_name == "torch":
        spec = replace(spec, weights="bf16", up_weights=None, down_weights=None)
    return active_experts * spec.expert_bytes + 4 * spec.d_model * (spec.experts + 2 * tokens), spec.flops(tokens)


def take_samples(
    device: Device, method: Method, programs: Mapping[Prepared, float]
) -> dict[Prepared, list[float] | Exception]:
    """Each program's samples in µs, or its failure. `programs` gives the bytes that one layer of each reads.

    They take turns, so that a drift in the device's speed touches all alike. If it has slowed down, all start again.
    """
    samples: dict[Prepared, list[float]] = {program: [] for program in programs}
    failures: dict[Prepared, Exception] = {}

    def take_turns(count: int, cold: bool) -> None:
        for program, taken in samples.items():
            about = program.description
            evict = cold and about.layers * programs[program] < 1.5 * CACHE_BYTES["gpu"]  # else it evicts itself
            try:
                for _ in range(0 if program in failures else count):
                    if evict and not about.evicts:
                        eviction(device).run()
                    taken.append(program.run(evict))
            except (DeviceError, ChildError) as error:
                failures[program] = error

    for _ in range(3 if programs else 0):
        wake(device)
        start = time.perf_counter()
        while time.perf_counter() - start < method.warm_up_s:
            take_turns(1, cold=False)
        for taken in samples.values():
            taken.clear()
        start = time.perf_counter()
        for count in range(0, method.samples, _SAMPLES_PER_TURN):
            if count and time.perf_counter() - start > method.budget_s * len(programs):
                break
            take_turns(min(_SAMPLES_PER_TURN, method.samples - count), cold=method.cache == "cold")
        if len(failures) == len(programs) or not dozed_off(device):
            break
    return {program: failures.get(program, taken) for program, taken in samples.items()}


def gpu_time(device: Device, method: Method, program: Prepared) -> float | None:
    """The best of a few runs, under the conditions of the samples."""
    if (first := program.gpu_us()) is None or device.capabilities.on_cpu:
        return first
    times_us = []
    for _ in range(3):
        if method.cache == "cold":
            eviction(device).run()
        times_us.append(program.gpu_us() or first)
    return min(times_us)


def with_gpu_time(row: Mapping[str, Any], gpu_us: float | None, on_cpu: bool) -> dict[str, Any]:
    """Add `gpu_us` to a row that is "ok", and flag it if the host limits its wall time. A CPU is never flagged."""
    if gpu_us is None:
        return dict(row)
    is_bound = not on_cpu and row["time_us"] > _HOST_MARGIN * gpu_us
    return _remarked(row, HOST_BOUND * is_bound) | {"gpu_us": gpu_us}


def _remarked(row: Mapping[str, Any], remark: str) -> dict[str, Any]:
    return {**row, "reason": "; ".join(filter(None, [row.get("reason"), remark]))}


def figures(point: Point, method: Method, samples_us: Sequence[float], active_experts: float) -> dict[str, float]:
    best, low, median, high = map(float, np.percentile(samples_us, [0, 25, 50, 75]))
    time_us = median if method.clock == "device" else best
    moved_bytes, flops = work(point, active_experts)
    times = {"time_us": time_us, "median_us": median, "best_us": best, "spread": (high - low) / median}
    rates = {"gb_per_s": moved_bytes / time_us / 1e3, "tflop_per_s": flops / time_us / 1e6}
    return times | rates | {"samples": len(samples_us), "tokens_per_s": 1e6 * point.tokens / time_us}


def with_floor(row: Mapping[str, Any], limits: Limits, cold: bool = True) -> dict[str, Any]:
    """A row that is "ok", with its distance from the device's limits. Only a warm cache can beat the floor."""
    time_us = row["time_us"]
    floor_us = limits.floor_us(row["op"], 1e3 * row["gb_per_s"] * time_us, 1e6 * row["tflop_per_s"] * time_us)
    is_below = cold and time_us < _FLOOR_MARGIN * floor_us
    return _remarked(row, BELOW_FLOOR * is_below) | {"floor_us": floor_us, "over_floor": time_us / floor_us}
