"""The device's own limits, measured by probe shaders, and the floor that they put under a layer's time."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from vklab.bench.sizes import CACHE_BYTES, share_of
from vklab.cache import keep, recall
from vklab.errors import Unsupported
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Barrier, Dispatch, Fill, Step, Timestamp
from vklab.kernels.coopmat import matrix_shape
from vklab.paths import cache_folder

MIB = 1 << 20
_WAKING_S = 2.0
FLOOR_DISPATCHES = {"layer": 3, "mul_mat_id": 1, "topk_moe": 1}  # the fewest that can do the work


@dataclass(frozen=True)
class Limits:
    dispatch_us: float  # one dispatch that waits for the one before
    read_us: dict[int, float]  # a cold read, dispatch included, by MiB
    float_tflop_per_s: float
    matrix_tflop_per_s: float  # 0 without cooperative matrices

    @property
    def gb_per_s(self) -> float:
        return max(mib * MIB / time_us / 1e3 for mib, time_us in self.read_us.items())

    @property
    def tflop_per_s(self) -> float:
        return max(self.float_tflop_per_s, self.matrix_tflop_per_s)

    def floor_us(self, op: str, moved_bytes: float, flops: float) -> float:
        work_us = max(moved_bytes / self.gb_per_s / 1e3, flops / self.tflop_per_s / 1e6)
        return work_us + FLOOR_DISPATCHES[op] * self.dispatch_us


def _read_step(source: Buffer) -> Dispatch:
    values = {"WORKGROUP": 256, "source": source, "Sink": None}
    return Dispatch("probe", Shader("probes/read.comp"), source.size // (256 * 64), values)


def _probe_mib(device: Device, wanted_bytes: int) -> int:
    return max(4, min(wanted_bytes, share_of(device.free_bytes()), device.capabilities.max_allocation_bytes) // MIB)


@cache
def eviction(device: Device) -> Program:
    """A program that pushes everything else out of the caches. A GPU reads, so as to leave nothing to write back."""
    if device.capabilities.on_cpu:
        return Program(device, [Fill(device.allocate(CACHE_BYTES["cpu"]))])
    return Program(device, [_read_step(device.allocate(MIB * _probe_mib(device, CACHE_BYTES["gpu"])))])


def _float_probe(device: Device) -> Dispatch:
    limits = device.capabilities
    workgroups, rounds = (32, 64) if limits.on_cpu else (8 * limits.compute_units, 512)
    values = {"WORKGROUP": 256, "rounds": rounds, "factor": 0.5, "Sink": None}
    return Dispatch("probe", Shader("probes/float_rate.comp"), workgroups, values)


class _Pacer:
    """A fixed piece of arithmetic, and the seconds that it takes on this device at full speed."""

    def __init__(self, device: Device) -> None:
        self._program = Program(device, [_float_probe(device)] * 2)
        self._entry = cache_folder() / "pace", f"{device.name} {device.capabilities.driver} {device.validate}"
        self._best_s = float(recall(*self._entry) or 0)  # another process may have found it already

    def wake(self) -> None:
        times, end = [self._program.run()], time.perf_counter() + _WAKING_S
        while not 0.9 * self._best_s < times[-1] < 1.1 * self._best_s and time.perf_counter() < end:
            times.append(self._program.run())
        if time.perf_counter() >= end:  # the first time, or the device's speed has changed, as on battery
            self._best_s = statistics.median(times[-20:])
            keep(*self._entry, repr(self._best_s).encode())

    def is_drowsy(self) -> bool:
        return min(self._program.run(), self._program.run()) > 1.5 * self._best_s


_pacer = cache(_Pacer)


def wake(device: Device) -> None:
    """A GPU that has idled runs several times slower for a second or more. Keep it busy until it is at full speed."""
    if not device.capabilities.on_cpu:
        _pacer(device).wake()


def dozed_off(device: Device) -> bool:
    """Whether the device has slowed down again since `wake`, which light work does not always prevent."""
    return not device.capabilities.on_cpu and _pacer(device).is_drowsy()


def _best_us(device: Device, steps: Sequence[Dispatch]) -> float:
    """The best time a step. Without timestamps it is the host's, less that of an empty submission."""
    chained: list[Step] = [each for step in steps for each in (step, Barrier())]
    stamps = [Timestamp()] if device.capabilities.timestamp_ns else []
    program, empty = Program(device, [*stamps, *chained, *stamps]), Program(device, [])
    times: list[float] = []
    wake(device)
    end = time.perf_counter() + 0.03
    while len(times) < 2 or time.perf_counter() < end:
        wall_us = 1e6 * program.run()
        times.append(program.intervals_us()[0] if stamps else wall_us)
    overhead_us = 0 if stamps else 1e6 * min(empty.run() for _ in range(5))
    return max(min(times) - overhead_us, min(times) / 2) / len(steps)


@cache
def device_limits(device: Device) -> Limits:
    limits, on_cpu = device.capabilities, device.capabilities.on_cpu
    float_probe = _float_probe(device)
    workgroups, rounds = float_probe.counts[0], float_probe.values["rounds"]
    float_us = _best_us(device, [float_probe])
    matrix_rate = 0.0
    with suppress(Unsupported):
        m, n, k = matrix_shape(limits)
        operands = device.upload(np.random.default_rng(0).standard_normal(6 * 2048).astype(np.float16))
        turns = rounds if on_cpu else 4 * rounds
        values = {"WORKGROUP": 256, "Sink": None, "rounds": turns, "M": m, "N": n, "K": k, "Operands": operands}
        probe = Dispatch("probe", Shader("probes/matrix_rate.comp"), workgroups, values, limits.subgroup_size)
        subgroups = workgroups * 256 / limits.subgroup_size
        matrix_rate = subgroups * turns * 8 * 2 * m * n * k / _best_us(device, [probe]) / 1e6
    total_mib = _probe_mib(device, (64 if on_cpu else 1024) * MIB)
    source = device.allocate(total_mib * MIB)
    Program(device, [Fill(source, 0x9E3779B9)]).run()
    read_us = {}
    for mib in sorted({min(mib, total_mib) for mib in ((4, 64) if on_cpu else (4, 16, 64, 1024))}):
        pieces = [source.view(start * MIB, mib * MIB) for start in range(0, total_mib - mib + 1, mib)]
        read_us[mib] = _best_us(device, [_read_step(piece) for piece in pieces])

    nothing = Dispatch("probe", Shader("probes/dependent.comp"), 1, {"Counter": device.allocate(4)})
    float_rate = workgroups * 256 * rounds * 128 * 2 / float_us / 1e6
    return Limits(_best_us(device, [nothing] * 128), read_us, float_rate, matrix_rate)
