"""What a call of a layer costs beyond its kernels: python scripts/time_calls.py"""

import statistics
import time
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

import vklab
from vklab.bench.sizes import default_cases


def median_us(layer: vklab.MoELayer, inputs: Sequence[Any]) -> float:
    """Calls on each of the inputs in turn for a second. Returns the median time of those on the first."""
    times, end, result = [], time.perf_counter() + 1, None
    for index, x in cycle(enumerate(inputs)):
        start = time.perf_counter()
        result = layer(x)  # the last result is still held, as it would be in a loop of the user's
        times += [time.perf_counter() - start] * (index == 0)
        if start > end and len(times) > 8:
            break
    assert result is not None
    return 1e6 * statistics.median(times[len(times) // 2 :])


if __name__ == "__main__":
    device = vklab.open_device()
    (spec,), batches = default_cases(device.capabilities, "bench")
    layer, rng = vklab.MoELayer.random(spec), np.random.default_rng(0)
    print(f"{spec.name} on {device.capabilities.label}; median µs")
    print("| tokens | kernels | numpy | numpy, alternating | device | device, alternating | device, 8 inputs |")
    for tokens in (1, 32, batches[-1]):
        hosts = [rng.standard_normal((count, spec.d_model), np.float32) for count in [tokens] * 8 + [2]]
        arrays = [device.array(x) for x in hosts]
        kernels_us = vklab.measure(layer, tokens, cache="warm").time_us
        loops = hosts[:1], hosts[-2:], arrays[:1], arrays[-2:], arrays[:8]
        print(f"| {tokens} | {kernels_us:,.0f} |", *(f"{median_us(layer, inputs):,.0f} |" for inputs in loops))
