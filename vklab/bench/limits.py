"""The device's own limits, measured by probe shaders, and the floor that they put under a layer's time.

The same probes also empty the device's caches, and bring a GPU that has idled back to full speed.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from vklab.bench.ops import OPS
from vklab.bench.sizes import CACHE_BYTES, share_of
from vklab.cache import keep, recall
from vklab.errors import Unsupported
from vklab.gpu.buffer import Buffer
from vklab.gpu.capabilities import MIB
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Barrier, Dispatch, Fill, Step, Timestamp
from vklab.kernels.coopmat import matrix_shape
from vklab.paths import cache_folder

_WORKGROUP = 256
_READ_BYTES_PER_INVOCATION = 64  # in probes/read.comp
_MULTIPLY_ADDS_PER_ROUND = 128  # by each invocation of probes/float_rate.comp
_PRODUCTS_PER_ROUND = 8  # of matrices, by each subgroup of probes/matrix_rate.comp
_FILL_WORD = 0x9E3779B9  # not zero, which memory may compress
_PROBE_S = 0.03
_WAKING_S = 2.0


@dataclass(frozen=True)
class Limits:
    """What a device can do at best.

    Attributes:
        dispatch_us: One dispatch that waits for the one before.
        read_us: A cold read, its dispatch included, by its size in MiB.
        float_tflop_per_s: Of f32 multiply-adds in registers.
        matrix_tflop_per_s: Of cooperative matrices, or 0 without them.
    """

    dispatch_us: float
    read_us: dict[int, float]
    float_tflop_per_s: float
    matrix_tflop_per_s: float

    @property
    def gb_per_s(self) -> float:
        return max(mib * MIB / time_us / 1e3 for mib, time_us in self.read_us.items())

    @property
    def tflop_per_s(self) -> float:
        return max(self.float_tflop_per_s, self.matrix_tflop_per_s)

    def floor_us(self, op: str, moved_bytes: float, flops: float) -> float:
        work_us = max(moved_bytes / self.gb_per_s / 1e3, flops / self.tflop_per_s / 1e6)
        return work_us + OPS[op].fewest_dispatches * self.dispatch_us


def device_limits(device: DeviceChoice = None) -> Limits:
    """Measure what a device can do at best, once in each process.

    Args:
        device: A `Device`, an index or part of a name. By default the best GPU, else lavapipe.

    Returns:
        Its `dispatch_us`, `gb_per_s`, `float_tflop_per_s` and `matrix_tflop_per_s`.
    """
    return _measure_limits(open_device(device))


def forget_limits() -> None:
    """Have the next `device_limits` measure again."""
    _measure_limits.cache_clear()


@cache
def _measure_limits(device: Device) -> Limits:
    return Limits(
        float_tflop_per_s=_float_tflop_per_s(device),
        matrix_tflop_per_s=_matrix_tflop_per_s(device),
        read_us=_read_us(device),
        dispatch_us=_dispatch_us(device),
    )


def _dispatch_us(device: Device) -> float:
    step = Dispatch("probe", Shader("probes/dependent.comp"), 1, {"Counter": device.allocate(4)})
    return _best_us(device, [step for _ in range(128)])


def _arithmetic_size(device: Device) -> tuple[int, int]:
    """The workgroups of a probe, and the rounds of its loop."""
    if device.capabilities.on_cpu:
        return 32, 64
    return 8 * device.capabilities.compute_units, 512


def _float_step(device: Device) -> Dispatch:
    workgroups, rounds = _arithmetic_size(device)
    values = {"WORKGROUP": _WORKGROUP, "rounds": rounds, "factor": 0.5, "Sink": None}
    return Dispatch("probe", Shader("probes/float_rate.comp"), workgroups, values)


def _float_tflop_per_s(device: Device) -> float:
    workgroups, rounds = _arithmetic_size(device)
    flops = 2 * workgroups * _WORKGROUP * rounds * _MULTIPLY_ADDS_PER_ROUND
    return flops / _best_us(device, [_float_step(device)]) / 1e6


def _matrix_tflop_per_s(device: Device) -> float:
    capabilities = device.capabilities
    workgroups, rounds = _arithmetic_size(device)
    if not capabilities.on_cpu:
        rounds *= 4
    try:
        m, n, k = matrix_shape(capabilities)
        operands = device.upload(np.random.default_rng(0).standard_normal(6 * 2048).astype(np.float16))
        values = {"WORKGROUP": _WORKGROUP, "Sink": None, "rounds": rounds, "M": m, "N": n, "K": k, "Operands": operands}
        step = Dispatch("probe", Shader("probes/matrix_rate.comp"), workgroups, values, capabilities.subgroup_size)
        time_us = _best_us(device, [step])
    except Unsupported:
        return 0.0
    subgroups = workgroups * _WORKGROUP / capabilities.subgroup_size
    flops = 2 * m * n * k * _PRODUCTS_PER_ROUND * rounds * subgroups
    return flops / time_us / 1e6


def _read_step(source: Buffer) -> Dispatch:
    workgroups = source.size // (_WORKGROUP * _READ_BYTES_PER_INVOCATION)
    values = {"WORKGROUP": _WORKGROUP, "source": source, "Sink": None}
    return Dispatch("probe", Shader("probes/read.comp"), workgroups, values)


def _affordable_mib(device: Device, wanted_bytes: int) -> int:
    most_bytes = min(share_of(device.free_bytes()), device.capabilities.max_allocation_bytes)
    return max(4, min(wanted_bytes, most_bytes) // MIB)


def _read_us(device: Device) -> dict[int, float]:
    """Each size goes through one large buffer piece by piece, so that every read is cold."""
    sizes_mib = (4, 64) if device.capabilities.on_cpu else (4, 16, 64, 1024)
    total_mib = _affordable_mib(device, max(sizes_mib) * MIB)
    source = device.allocate(total_mib * MIB)
    Program(device, [Fill(source, _FILL_WORD)]).run()
    read_us = {}
    for mib in sorted({min(mib, total_mib) for mib in sizes_mib}):
        pieces = [source.view(start * MIB, mib * MIB) for start in range(0, total_mib - mib + 1, mib)]
        read_us[mib] = _best_us(device, [_read_step(piece) for piece in pieces])
    return read_us


def _best_us(device: Device, dispatches: Sequence[Dispatch]) -> float:
    """The best time for each of several dispatches that wait for one another."""
    steps: list[Step] = [step for dispatch in dispatches for step in (dispatch, Barrier())]
    has_timestamps = bool(device.capabilities.timestamp_ns)
    program = Program(device, [Timestamp(), *steps, Timestamp()] if has_timestamps else steps)
    wake(device)
    times_us: list[float] = []
    end = time.perf_counter() + _PROBE_S
    while len(times_us) < 2 or time.perf_counter() < end:
        wall_s = program.run()
        times_us.append(program.intervals_us()[0] if has_timestamps else 1e6 * wall_s)
    best_us = min(times_us)
    if not has_timestamps:  # take off an empty submission's time, but no more than half
        empty = Program(device, [])
        overhead_us = 1e6 * min(empty.run() for _ in range(5))
        best_us = max(best_us - overhead_us, best_us / 2)
    return best_us / len(dispatches)


@cache
def eviction(device: Device) -> Program:
    """A program that pushes everything else out of the caches. A GPU reads, so as to leave nothing to write back."""
    if device.capabilities.on_cpu:
        return Program(device, [Fill(device.allocate(CACHE_BYTES["cpu"]))])
    return Program(device, [_read_step(device.allocate(MIB * _affordable_mib(device, CACHE_BYTES["gpu"])))])


class _Pacer:
    """A fixed piece of arithmetic, and the seconds that it takes on this device at full speed."""

    def __init__(self, device: Device) -> None:
        self._program = Program(device, [_float_step(device), _float_step(device)])
        self._cache_entry = (cache_folder() / "pace", f"{device.name} {device.capabilities.driver} {device.validate}")
        self._usual_s = float(recall(*self._cache_entry) or 0)  # another process may have found it already

    def wake(self) -> None:
        """Run until a time is within 10% of the usual one. If none is, the latest times become the usual one."""
        times_s = [self._program.run()]
        end = time.perf_counter() + _WAKING_S
        while not 0.9 * self._usual_s < times_s[-1] < 1.1 * self._usual_s:
            if time.perf_counter() > end:  # the first time, or the device's speed has changed, as on battery
                self._usual_s = statistics.median(times_s[-20:])
                keep(*self._cache_entry, repr(self._usual_s).encode())
                return
            times_s.append(self._program.run())

    def is_slow(self) -> bool:
        return min(self._program.run(), self._program.run()) > 1.5 * self._usual_s


_pacer = cache(_Pacer)


def wake(device: Device) -> None:
    """A GPU that has idled runs several times slower for a second or more. Keep it busy until it is at full speed."""
    if not device.capabilities.on_cpu:
        _pacer(device).wake()


def is_downclocked(device: Device) -> bool:
    """Whether the device has slowed down again since `wake`, which light work does not always prevent."""
    return not device.capabilities.on_cpu and _pacer(device).is_slow()
