"""Samples of checked programs, taken in turns, and the figures that follow from them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.engine import Prepared
from vklab.bench.limits import Limits, eviction, is_downclocked, wake
from vklab.bench.sizes import CACHE_BYTES, Method
from vklab.errors import DeviceError
from vklab.gpu.device import Device
from vklab.results.row import Row

BELOW_FLOOR = "below the floor: this is faster than the device can read the weights or do the sums, so do not trust it"
HOST_BOUND = "bound by the host: its wall time is well above gpu_us, the GPU's own"
_HOST_MARGIN = 1.25
_SAMPLES_PER_TURN = 3
_MOST_PASSES = 3
_SELF_FLUSHING_BYTES = 1.5 * CACHE_BYTES["gpu"]  # a submission that reads this much empties the cache itself


class Sampler:
    """Times programs in turns, so that a drift in the device's speed touches all alike.

    Args:
        read_bytes: The programs, each with what one submission of it reads.

    Attributes:
        samples_us: Each program's, for one layer.
        failures: What ended those programs that have crashed or hung.
    """

    def __init__(self, device: Device, method: Method, read_bytes: Mapping[Prepared, float]) -> None:
        self._device = device
        self._method = method
        self._read_bytes = read_bytes
        self.samples_us: dict[Prepared, list[float]] = {program: [] for program in read_bytes}
        self.failures: dict[Prepared, Exception] = {}

    def run(self) -> None:
        """If the device has slowed down by the end, all start again."""
        for _ in range(_MOST_PASSES):
            if not self._running():
                return
            self._warm_up()
            self._take_samples()
            if not self._running() or not is_downclocked(self._device):
                return

    def _running(self) -> list[Prepared]:
        return [program for program in self._read_bytes if program not in self.failures]

    def _warm_up(self) -> None:
        wake(self._device)
        end = time.perf_counter() + self._method.warm_up_s
        while time.perf_counter() < end:
            self._take_turns(1, cold=False)

    def _take_samples(self) -> None:
        method = self._method
        self.samples_us = {program: [] for program in self._read_bytes}
        end = time.perf_counter() + method.budget_s * len(self._read_bytes)
        for taken in range(0, method.samples, _SAMPLES_PER_TURN):
            self._take_turns(min(_SAMPLES_PER_TURN, method.samples - taken), cold=method.cache == "cold")
            if time.perf_counter() > end:
                break

    def _take_turns(self, count: int, cold: bool) -> None:
        for program in self._running():
            flush = cold and self._read_bytes[program] < _SELF_FLUSHING_BYTES
            try:
                for _ in range(count):
                    _reset(self._device, program, flush)
                    self.samples_us[program].append(program.run())
            except (DeviceError, ChildError) as error:
                self.failures[program] = error


def _reset(device: Device, program: Prepared, flush: bool) -> None:
    """What precedes each timed run. Clearing the buffers comes first, since it brings them into the cache."""
    program.clear()
    if flush and not program.flush_cache():
        eviction(device).run()


def gpu_time(device: Device, method: Method, program: Prepared) -> float | None:
    """The best of a few runs of `gpu_us`, under the conditions of the samples."""
    program.clear()
    first_us = program.gpu_us()
    if first_us is None or device.capabilities.on_cpu:
        return first_us
    times_us = []
    for _ in range(3):
        _reset(device, program, flush=method.cache == "cold")
        times_us.append(program.gpu_us() or first_us)
    return min(times_us)


def with_times(row: Row, method: Method, samples_us: Sequence[float], moved_bytes: float, flops: float) -> Row:
    """The row with its time, and the rates that follow from the work of one layer."""
    assert row.tokens
    best_us, lower_quartile_us, median_us, upper_quartile_us = np.percentile(samples_us, [0, 25, 50, 75]).tolist()
    time_us = median_us if method.clock == "device" else best_us
    return replace(
        row,
        time_us=time_us,
        median_us=median_us,
        best_us=best_us,
        spread=(upper_quartile_us - lower_quartile_us) / median_us,
        samples=len(samples_us),
        tokens_per_s=1e6 * row.tokens / time_us,
        gb_per_s=moved_bytes / time_us / 1e3,
        tflop_per_s=flops / time_us / 1e6,
        timed_clock=method.clock,
        timed_cache=method.cache,
    )


def with_gpu_time(row: Row, gpu_us: float | None, on_cpu: bool) -> Row:
    """A timed row with `gpu_us`, and a remark if the host limits its wall time. A CPU never gets the remark."""
    if gpu_us is None:
        return row
    row = replace(row, gpu_us=gpu_us)
    if not on_cpu and row.time_us > _HOST_MARGIN * gpu_us:
        return row.with_remark(HOST_BOUND)
    return row


def with_floor(row: Row, limits: Limits) -> Row:
    """A timed row with its distance from the device's limits, and a remark if it is below them."""
    moved_bytes = 1e3 * row.gb_per_s * row.time_us
    flops = 1e6 * row.tflop_per_s * row.time_us
    floor_us = limits.floor_us(row.op, moved_bytes, flops)
    row = replace(row, floor_us=floor_us, over_floor=row.time_us / floor_us)
    if row.is_below_floor:
        return row.with_remark(BELOW_FLOOR)
    return row
