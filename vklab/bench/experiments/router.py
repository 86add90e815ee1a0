"""Lesson 01: the fused router against the chain."""

import pandas as pd

from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.sweeps import expand
from vklab.gpu.device import Device
from vklab.moe.presets import preset

GRANITE, GRANITE_LAYERS = preset("granite-3b"), 32
_EXPERTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 64, 96, 128, 160, 256, 384, 512, 768, 1024)


@experiment
def router_times(device: Device) -> pd.DataFrame:
    """Both routers over experts and top_k for one token, and at Granite's shape for a prompt."""
    both = {"op": "topk_moe", "router": ["fused", "chain"]}
    one_token = expand(GRANITE, {"experts": _EXPERTS, "top_k": [1, 4, 8] + [32] * (not on_cpu(device)), **both})
    with quick_bench(device, cache="warm", layers=4 if on_cpu(device) else 16) as bench:
        return measure_groups(bench, one_token + expand(GRANITE, {"tokens": 512, **both})).query("top_k <= experts")
