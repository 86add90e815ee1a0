"""Samples of checked subjects, taken in turns, and the figures that follow from them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.limits import Limits, dozed_off, eviction, wake
from vklab.bench.points import CACHE_BYTES, Method, Point
from vklab.bench.subjects import Subject
from vklab.errors import DeviceError
from vklab.gpu.device import Device
from vklab.moe.formats import FORMATS

_SAMPLES_PER_TURN = 3


def work(point: Point, active_experts: float) -> tuple[float, float]:
    """The bytes that must cross the memory bus, and the operations that must be done."""
    spec, tokens = point.spec, point.tokens
    if point.op == "topk_moe":
        return 4 * tokens * (spec.experts + 2 * spec.top_k), 0
    if point.op == "mul_mat_id":
        weights, pairs = spec.d_ff * spec.d_model, tokens * spec.top_k
        activations = (tokens if point.shared_input else pairs) * spec.d_model + pairs * spec.d_ff
        return active_experts * FORMATS[spec.weights].bytes_for(weights) + 4 * activations, 2 * pairs * weights
    if point.engine == "torch":
        spec = replace(spec, weights="bf16", up_weights=None, down_weights=None)
    return active_experts * spec.expert_bytes + 4 * spec.d_model * (spec.experts + 2 * tokens), spec.flops(tokens)


def sample(device: Device, method: Method, subjects: Mapping[Point, Subject]) -> None:
    """Give each subject its samples, or its failure. They are taken again if the device has slowed down meanwhile."""
    read_bytes = {point: each.layers * work(point, len(np.unique(each.ids)))[0] for point, each in subjects.items()}

    def take_turns(count: int, evict: bool) -> None:
        for point, subject in subjects.items():
            try:
                for _ in range(0 if subject.failure else count):
                    if evict and read_bytes[point] < 1.5 * CACHE_BYTES["gpu"]:  # else it evicts itself
                        eviction(device).run()
                    subject.samples_us.append(subject.run())
            except (DeviceError, ChildError) as error:
                subject.failure = error

    for _ in range(3 if subjects else 0):
        wake(device)
        start = time.perf_counter()
        while time.perf_counter() - start < method.warm_up_s:
            take_turns(1, evict=False)
        for subject in subjects.values():
            subject.samples_us.clear()
        start = time.perf_counter()
        for taken in range(0, method.samples, _SAMPLES_PER_TURN):
            if taken and time.perf_counter() - start > method.budget_s * len(subjects):
                break
            take_turns(min(_SAMPLES_PER_TURN, method.samples - taken), evict=method.cache == "cold")
        if all(subject.failure for subject in subjects.values()) or not dozed_off(device):
            break


def figures(point: Point, method: Method, samples_us: Sequence[float], active_experts: float) -> dict[str, float]:
    best, low, median, high = map(float, np.percentile(samples_us, [0, 25, 50, 75]))
    time_us = median if method.clock == "device" else best
    moved_bytes, flops = work(point, active_experts)
    times = {"time_us": time_us, "median_us": median, "best_us": best, "spread": (high - low) / median}
    rates = {"gb_per_s": moved_bytes / time_us / 1e3, "tflop_per_s": flops / time_us / 1e6}
    return times | rates | {"samples": len(samples_us), "tokens_per_s": 1e6 * point.tokens / time_us}


def with_floor(row: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """A row that is "ok", with its distance from the device's limits."""
    time_us = row["time_us"]
    floor_us = limits.floor_us(row["op"], 1e3 * row["gb_per_s"] * time_us, 1e6 * row["tflop_per_s"] * time_us)
    return {**row, "floor_us": floor_us, "over_floor": time_us / floor_us}
