"""What a faster MoE layer would mean for a whole model, by Amdahl's law."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.arguments import check_float
from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.device import DeviceChoice, open_device
from vklab.llamacpp.engine import find_ggml
from vklab.llamacpp.llama_bench import LlamaBench, Model, batch_of, open_model, split_options
from vklab.moe.spec import MoESpec


def estimate(
    model: FilePath | MoESpec,
    speedup: float | None = None,
    *,
    engine: Any = "ggml",
    llama_bench: str | Sequence[str] = (),
    device: DeviceChoice = None,
) -> pd.DataFrame:
    """A row for each test of llama-bench, as if its MoE layers ran `speedup` times as fast, or else as vklab's do.

    `tokens_per_s` and the layers' times are measured. `moe_share` and the columns `estimated_…` follow from them.
    """
    ggml = find_ggml(engine)
    speedup = None if speedup is None else check_float("speedup", speedup, above=0)
    opened, rows = open_device(device), []
    method = method_for(opened.capabilities, "review", clock="wall")
    with tempfile.TemporaryDirectory() as scratch:
        program = LlamaBench(ggml, opened, split_options(llama_bench), Path(scratch))
        with open_model(model) as found:
            if found.unread:
                raise Unsupported(f"The MoE layers cannot be measured: {found.unread}")
            tests = program.run(found.path).to_dict("records")
    with Bench(opened, method) as bench:
        for test in tests:
            if len(batches := batch_of(test)) > 1:
                raise ValueError(f"{test['test']} mixes two batch sizes: use -p and -n, not -pg")
            (moe_us, *ours_us), place = _layers_us(bench, found, batches[0], [ggml] if speedup else [ggml, "vklab"])
            row = {"model": found.name, "test": test["test"], "tokens_per_s": test["tokens_per_s"]}
            row |= {"step_us": 1e6 * batches[0] / test["tokens_per_s"], "moe_us": moe_us}
            row["layer_speedup"] = speedup or moe_us / ours_us[0]
            rows.append(row | amdahl(moe_us / row["step_us"], row["layer_speedup"], row["tokens_per_s"]) | place)
    return pd.DataFrame(rows)


def amdahl(share: float, speedup: float, tokens_per_s: float) -> dict[str, Any]:
    if share >= 1:
        note = "the layers alone took longer than the whole step, so they do not stand for the model's own"
        return {"moe_share": None, "estimated_speedup": None, "estimated_tokens_per_s": None, "note": note}
    overall = 1 / (1 - share + share / speedup)
    return {
        "moe_share": share,
        "estimated_speedup": overall,
        "estimated_tokens_per_s": overall * tokens_per_s,
        "note": "",
    }


def _layers_us(bench: Bench, model: Model, tokens: int, engines: list[Any]) -> tuple[list[float], dict[str, str]]:
    """Each engine's time for all the MoE layers of one step, and where the first engine ran."""
    totals_us, layers = [0.0] * len(engines), model.layers.total()
    # In a prompt, llama.cpp runs the last layer on the last token alone.
    weight = (layers - 1) / layers if tokens > 1 and layers > 1 else 1
    for spec, count in model.layers.items():
        rows = [result.row for result in bench.measure([Point(spec, tokens, engine=each) for each in engines])]
        for index, row in enumerate(rows):
            if row["status"] != "ok":
                raise Unsupported(f"{row['engine']}'s layer at batch {tokens} is {row['status']}: {row['reason']}")
            totals_us[index] += weight * count * row["time_us"]
    return totals_us, {name: rows[0][name] for name in ("device", "build")}
