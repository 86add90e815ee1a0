"""What a faster MoE layer would mean for a whole model, by Amdahl's law."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from vklab.arguments import check_float
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.device import DeviceChoice, open_device
from vklab.llamacpp.engine import Ggml, find_ggml
from vklab.llamacpp.llama_bench import BenchTest, batches_of, device_label, open_llama_bench
from vklab.llamacpp.model_file import ModelFile, MoeBlock, open_model
from vklab.llamacpp.pasted import to_measurements
from vklab.moe.spec import MoESpec
from vklab.results.pairing import describe_settings


@dataclass
class _LayerTimes:
    """The time of all the counted MoE layers of one step, and where ggml's were measured."""

    ggml_us: float = 0.0
    vklab_us: float = 0.0
    device: str = ""
    build: str = ""


def estimate(
    model: FilePath | MoESpec,
    speedup: float | None = None,
    *,
    engine: Ggml | FilePath = "ggml",
    llama_bench: str | Sequence[str] = (),
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """Estimate a whole model's tokens/s if its MoE layers were faster.

    It runs llama-bench, and then times ggml's MoE layers alone, with random weights and uniform routing.

    Args:
        model: A GGUF file. Or a preset's name or a spec, which gets a stand-in with random weights.
        speedup: How many times as fast the layers would be. By default, as fast as vklab's are on this device.
        engine: The build whose llama-bench runs: a `Ggml`, its folder, or "ggml" for the installed one.
        llama_bench: Options for llama-bench, such as "-p 512 -n 128 -fa 1". Experts that they leave on the CPU gain
            nothing.
        device: A `Device`, an index or part of a name. The default is the best GPU.

    Returns:
        A row for each test of llama-bench. `setting` has the options that were given several values. `tokens_per_s`,
        `step_us` (one batch) and `moe_us` (the layers that would gain) are measured. `layer_speedup`, `moe_share`,
        `estimated_speedup` and `estimated_tokens_per_s` follow from them. `note` says what was left out, or why there
        is no estimate.
    """
    ggml = find_ggml(engine)
    if speedup is not None:
        speedup = check_float("speedup", speedup, above=0)
    opened = open_device(device)

    with open_llama_bench(ggml, opened, llama_bench) as program, open_model(model) as model_file:
        _require_exact_layers(model_file)
        tests = program.run(model_file.path)

    with Bench(opened, method_for(opened.capabilities, "review", clock="wall")) as bench:
        rows = [_estimate_test(bench, ggml, model_file, test, speedup) for test in tests.to_dict("records")]
    table = pd.DataFrame(rows)
    table.insert(2, "setting", _varied_settings(tests))
    return table


def _varied_settings(tests: pd.DataFrame) -> list[str]:
    """For each test, its values of the settings that are not the same in all, such as "n_cpu_moe=1"."""
    measurements = to_measurements(tests)
    names = dict.fromkeys(name for each in measurements for name in each.settings)
    varied = [name for name in names if len({each.value_of(name) for each in measurements}) > 1]
    return [describe_settings(each, varied) for each in measurements]


def _require_exact_layers(model: ModelFile) -> None:
    if model.obstacle:
        raise Unsupported(f"The MoE layers cannot be measured: {model.obstacle}")
    for block in model.moe_blocks:
        if not block.is_exact:
            raise Unsupported(
                f"The MoE layers cannot be measured: vklab cannot run layer {block.index} of {model.path.name}. "
                f"`vklab.MoELayer.load(path, layer={block.index})` says why."
            )


def _estimate_test(
    bench: Bench, ggml: Ggml, model: ModelFile, test: BenchTest, speedup: float | None
) -> dict[str, Any]:
    tokens = _batch_of(test)
    blocks = list(model.moe_blocks)
    notes = []
    if ggml.backend != "cpu":
        blocks = [block for block in blocks if not _is_left_on_cpu(block, model, test)]
    if len(blocks) < len(model.moe_blocks):
        left = len(model.moe_blocks) - len(blocks)
        notes.append(f"{left} of {len(model.moe_blocks)} MoE layers have experts on the CPU, and gain nothing")
    if tokens > 1 and model.running_blocks > 1:  # in a prompt, llama.cpp runs the last block on the last token alone
        blocks = [block for block in blocks if block.index != model.running_blocks - 1]

    layers = _time_layers(bench, blocks, tokens, ggml, with_vklab=speedup is None)
    if speedup is None:
        speedup = layers.ggml_us / layers.vklab_us if blocks else math.nan
    step_us = 1e6 * tokens / test["tokens_per_s"]
    share = layers.ggml_us / step_us
    if share >= 1:
        notes.append("the layers alone took longer than the whole step, so they do not stand for the model's own")
        share = math.nan
    overall_speedup = 1 / (1 - share + share / speedup) if blocks else 1.0  # Amdahl's law
    return {
        "model": model.name,
        "test": test["test"],
        "tokens_per_s": test["tokens_per_s"],
        "step_us": step_us,
        "moe_us": layers.ggml_us,
        "layer_speedup": speedup,
        "moe_share": share,
        "estimated_speedup": overall_speedup,
        "estimated_tokens_per_s": overall_speedup * test["tokens_per_s"],
        "note": "; ".join(notes),
        "device": layers.device or device_label(test, ggml.backend),
        "build": layers.build or f"llama-bench {test['build_commit']}",
    }


def _batch_of(test: BenchTest) -> int:
    batches = batches_of(test)
    if len(batches) > 1:
        raise ValueError(f"{test['test']} mixes two batch sizes: use -p and -n, not -pg")
    return batches[0]


def _time_layers(bench: Bench, blocks: list[MoeBlock], tokens: int, ggml: Ggml, with_vklab: bool) -> _LayerTimes:
    engines = [ggml, "vklab"] if with_vklab else [ggml]
    times = _LayerTimes()
    for spec, count in Counter(block.spec for block in blocks).items():
        rows = bench.measure([Point(spec, tokens, engine=engine) for engine in engines])
        for row in rows:
            if not row.is_ok:
                raise Unsupported(f"{row.engine}'s layer at batch {tokens} is {row.status}: {row.reason}")
        times.ggml_us += count * rows[0].time_us
        if with_vklab:
            times.vklab_us += count * rows[1].time_us
        times.device = rows[0].device
        times.build = rows[0].build
    return times


def _is_left_on_cpu(block: MoeBlock, model: ModelFile, test: BenchTest) -> bool:
    """Whether this test's -ot, -ncmoe, -ngl or -dev keeps any of the block's experts in the host's memory."""
    if test.get("fit_target"):
        raise ValueError("-fitt does not report which experts it leaves on the CPU: use -ngl, -ncmoe or -ot")
    gpu_layers = test.get("n_gpu_layers", -1)  # they are counted from the output layer back; negative means all
    is_offloaded = test.get("devices") != "none" and (gpu_layers < 0 or block.index > model.stored_blocks - gpu_layers)
    usual_buffer = "GPU" if is_offloaded and block.index >= test.get("n_cpu_moe", 0) else "CPU"
    buffers = [_overridden_buffer(name, test) or usual_buffer for name in block.tensor_names] or [usual_buffer]
    return any(buffer.startswith("CPU") or buffer.endswith("_Host") for buffer in buffers)


def _overridden_buffer(tensor_name: str, test: BenchTest) -> str | None:
    """The kind of buffer that -ot gives the tensor, if any. The first pattern that matches decides."""
    for override in str(test.get("tensor_buft_overrides")).split(";"):
        pattern, equals, buffer = override.rpartition("=")
        if equals and re.search(pattern, tensor_name):
            return buffer
    return None
