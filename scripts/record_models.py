"""Times whole models in llama.cpp, on its own Vulkan backend and under `vklab wrap`: notebooks/data/h100-models.csv.

    python scripts/record_models.py ~/llama.cpp/build/bin /dev/shm models.csv

The second argument is a folder with room for the stand-ins, 35 GB for all three. Rows are saved as they come.
"""

import argparse
import csv
import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

import vklab
from vklab.llamacpp.stand_in import write_stand_in
from vklab.llamacpp.wrap.launch import SUMMARY

Figure = tuple[str, float, str]  # test, value and unit

ENGINES = {"vulkan": [], "vklab": [sys.executable, "-m", "vklab", "wrap", "--"]}
SEQUENCES = "1,4,8,9,16,32"
WARM_UP_LAYERS = 4  # enough for every kind of attention, and so for every pipeline


def require_all_taken(command: list[str], log: str) -> None:
    if "wrap" not in command:
        return
    summaries = list(SUMMARY.finditer(log))
    if not summaries or any(each["taken"] != each["blocks"] for each in summaries):
        raise SystemExit(f"{command} did not run wholly on vklab's kernels:\n{log[-2000:]}")


def output_of(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command} failed:\n{result.stderr[-2000:]}")
    require_all_taken(command, result.stderr)
    return result.stdout


def bench(command: list[str]) -> Iterator[Figure]:
    """Medians of ten. The longest test comes first, to bring the clocks up."""
    options = ["-fa", "1", "-p", "2048,512,64,16", "-n", "64", "-r", "10", "-o", "json"]
    for test in json.loads(output_of([*command, *options])):
        name = f"pp{test['n_prompt']}" if test["n_prompt"] else f"tg{test['n_gen']}"
        yield name, statistics.median(test["samples_ts"]), "tokens/s"


def batched_bench(command: list[str]) -> Iterator[Figure]:
    """Generation for several sequences at once. Each count runs twice, since its first run may compile shaders."""
    options = ["-fa", "on", "-c", "8192", "-npp", "16", "-ntg", "32", "-npl", f"{SEQUENCES},{SEQUENCES}"]
    lines = output_of([*command, *options, "--output-format", "jsonl"]).splitlines()
    tests = [json.loads(line) for line in lines if line.startswith("{")]
    for test in tests[len(tests) // 2 :]:
        yield f"batched{test['pl']}", test["speed_tg"], "tokens/s"


def serve(command: list[str], log_path: Path, longest_prompt: int) -> Iterator[Figure]:
    """A fresh server gets fifty prompts of different lengths, once each, and answers each with one token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.linspace(20, longest_prompt, 50).astype(int))
    prompts = [rng.integers(200, 30_000, length).tolist() for length in lengths]
    options = ["-fa", "on", "-c", "8192", "--cache-ram", "0", "--host", "127.0.0.1", "--port", str(port)]

    start = time.perf_counter()
    with log_path.open("w") as log, subprocess.Popen([*command, *options], stdout=log, stderr=log) as server:
        try:
            wait_until_ready(server, address, log_path)
            ready = time.perf_counter()
            for prompt in prompts:
                body = json.dumps({"prompt": prompt, "n_predict": 1, "cache_prompt": False}).encode()
                urllib.request.urlopen(f"{address}/completion", body).read()
            figures = [("ready", ready - start, "s"), ("fifty prompts", time.perf_counter() - ready, "s")]
            figures += gpu_memory()
        finally:
            server.terminate()
    require_all_taken(command, log_path.read_text(errors="replace"))
    yield from figures


def wait_until_ready(server: subprocess.Popen[bytes], address: str, log_path: Path) -> None:
    while server.poll() is None:
        with suppress(OSError):
            urllib.request.urlopen(f"{address}/health").read()
            return
        time.sleep(0.05)
    raise SystemExit(f"The server has ended:\n{log_path.read_text(errors='replace')[-2000:]}")


def gpu_memory() -> list[Figure]:
    """All that is in use on the first NVIDIA card."""
    if not shutil.which("nvidia-smi"):
        return []
    used = output_of(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    return [("device memory", float(used.split()[0]), "MiB")]


def measure(build: Path, model: Path, short_model: Path, engine: str, longest_prompt: int) -> Iterator[Figure]:
    def command(program: str, path: Path) -> list[str]:
        return [*ENGINES[engine], str(build / program), "-m", str(path)]

    log_path = model.with_suffix(f".{engine}.log")
    list(serve(command("llama-server", short_model), log_path, longest_prompt))  # fills the shader caches
    yield from serve(command("llama-server", model), log_path, longest_prompt)
    yield from bench(command("llama-bench", model))
    yield from batched_bench(command("llama-batched-bench", model))


def write_models(name: str, folder: Path) -> tuple[Path, Path]:
    model = folder / f"{name}.gguf"
    short_model = folder / f"{name}-short.gguf"
    write_stand_in(vklab.preset(name), model)
    write_stand_in(vklab.preset(name), short_model, layers=WARM_UP_LAYERS)
    return model, short_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("folder", type=Path, help="for the stand-ins")
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=["granite-3b", "gpt-oss-20b", "qwen3.6-35b"])
    parser.add_argument("--longest-prompt", type=int, default=2000)
    arguments = parser.parse_args()

    device = vklab.open_device().capabilities.label
    build = f"ggml {vklab.Ggml(arguments.build).libraries()[0].resolve().name.partition('.so.')[2]}"
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(lambda name: write_models(name, arguments.folder), arguments.models))
    with arguments.output.open("w", newline="", buffering=1) as output:
        writer = csv.writer(output, lineterminator="\n")
        writer.writerow(["model", "test", "engine", "value", "unit", "device", "build", "note"])
        for name, (model, short_model) in zip(arguments.models, files, strict=True):
            for engine in ENGINES:
                for test, value, unit in measure(arguments.build, model, short_model, engine, arguments.longest_prompt):
                    writer.writerow([name, test, engine, f"{value:.5g}", unit, device, build, ""])
                    print(name, engine, test, f"{value:.5g}", unit, flush=True)


if __name__ == "__main__":
    main()
