"""Lesson 05: one layer in every weight format, and what each format does to its output."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.bench import Bench
from vklab.bench.experiments.ladder import SMALL, lesson_spec
from vklab.bench.experiments.registry import experiment, measure_groups, on_cpu, quick_bench
from vklab.bench.points import Method, Point
from vklab.gpu.device import Device
from vklab.moe import reference
from vklab.moe.accuracy import relative_error
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import quantize
from vklab.moe.weights import random_weights

LESSON_FORMATS = ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "mxfp4")
BESIDE_GGML = ("bf16", "q6_k", "q5_k", "q5_0", "q4_0")  # `vklab bench` has models in the other formats
DISTRIBUTIONS = ("normal", "heavy tails", "outliers")


@experiment
def formats(device: Device) -> pd.DataFrame:
    """The plan's choice in every weight format; on a GPU, by the wall clock and with ggml beside it in five."""
    if on_cpu(device):  # ggml would take minutes to build its pipelines there
        bench, batches = quick_bench(device, floor=True), [16, 4, 1]
    else:
        bench, batches = Bench(device, Method(clock="wall", stages=False)), [512, 32, 1]
    groups = []
    for name in LESSON_FORMATS:
        spec = replace(lesson_spec(device), weights=name)
        engines = ["vklab", "ggml"] if name in BESIDE_GGML and not on_cpu(device) else ["vklab"]
        groups += [[Point(spec, tokens, engine=engine) for engine in engines] for tokens in batches]
    with bench:
        return measure_groups(bench, groups)


def draw_weights(distribution: str, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Heavy tails are Student's t with 4 degrees of freedom. Outliers are one weight in 200, twenty times as large."""
    check_choice("distribution", distribution, DISTRIBUTIONS)
    rng = np.random.default_rng(seed)
    values = rng.standard_t(4, shape) if distribution == "heavy tails" else rng.standard_normal(shape)
    if distribution == "outliers":
        values *= np.where(rng.random(shape) < 1 / 200, 20, 1)
    return values / values.std() / np.sqrt(shape[-1])


def quantization_errors(distribution: str = "normal") -> pd.DataFrame:
    """How far each format moves a small layer's output from that of the f32 weights. All in float64, with no kernel."""
    spec = replace(SMALL, experts=2, weights="f32")
    layer, x = random_weights(spec), np.random.default_rng(0).standard_normal((32, spec.d_model))
    originals = [draw_weights(distribution, layer.gate.shape, seed) for seed in range(3)]  # the matrices are square
    outputs = {}
    for name in LESSON_FORMATS:
        gate, up, down = (quantize(matrices, name) for matrices in originals)
        outputs[name] = reference.layer(replace(layer, gate=gate, up=up, down=down), x)
    return pd.DataFrame(
        {
            "weights": name,
            "bits": 8 * format.block_bytes / format.block,
            "quantization_error": relative_error(outputs[name], outputs["f32"]),
        }
        for name, format in FORMATS.items()
        if name in LESSON_FORMATS
    )
