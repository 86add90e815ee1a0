"""What a call of a layer costs beyond its kernels: python scripts/time_calls.py"""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import vklab
from vklab.bench.sizes import default_cases

COLUMNS = ["tokens", "kernels", "numpy", "numpy, alternating", "device", "device, alternating", "device, 8 inputs"]


def median_us(layer: vklab.MoELayer, inputs: Sequence[Any]) -> float:
    """Call the layer on each input in turn for a second. Returns the median time of the calls on the first."""
    first, *others = inputs
    times_s: list[float] = []
    end = time.perf_counter() + 1
    while time.perf_counter() < end or len(times_s) <= 8:
        start = time.perf_counter()
        _result = layer(first)  # the last result is held during a call, as it would be in a user's loop
        times_s.append(time.perf_counter() - start)
        for x in others:
            _result = layer(x)
    warmed_up = times_s[len(times_s) // 2 :]
    return 1e6 * statistics.median(warmed_up)


def times_us(layer: vklab.MoELayer, tokens: int) -> list[float]:
    """One for each column after "tokens"."""
    rng = np.random.default_rng(0)
    batches = [rng.standard_normal((tokens, layer.spec.d_model), np.float32) for _ in range(8)]
    other_size = rng.standard_normal((2, layer.spec.d_model), np.float32)
    on_device = [layer.device.array(x) for x in batches]
    return [
        vklab.measure(layer, tokens, cache="warm").time_us,
        median_us(layer, batches[:1]),
        median_us(layer, [batches[0], other_size]),
        median_us(layer, on_device[:1]),
        median_us(layer, [on_device[0], layer.device.array(other_size)]),
        median_us(layer, on_device),
    ]


def main() -> None:
    device = vklab.open_device()
    (spec,), batch_sizes = default_cases(device.capabilities, "bench")
    layer = vklab.MoELayer.random(spec)
    print(f"{spec.name} on {device.capabilities.label}; median µs")
    print(f"| {' | '.join(COLUMNS)} |")
    for tokens in (1, 32, batch_sizes[-1]):
        cells = [f"{time_us:,.0f}" for time_us in times_us(layer, tokens)]
        print(f"| {tokens} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
