"""Times whole models in llama.cpp, on its own Vulkan backend and under `vklab wrap`: notebooks/data/h100-models.csv.

    python scripts/record_models.py ~/llama.cpp/build/bin /dev/shm models.csv

The second argument is a folder with room for the stand-ins, about 42 GB for all three. Rows are saved as they come.
The committed file also has rows for the CUDA backend, from an earlier run of the same llama-bench tests.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import vklab
from vklab.gpu.adapters import adapters
from vklab.gpu.shader import shader_hash
from vklab.kernels.layer_steps import dry_steps
from vklab.llamacpp.stand_in import write_stand_in
from vklab.llamacpp.wrap.launch import SUMMARY
from vklab.results.recordings import save_recording

Figure = tuple[str, float, str]  # test, value and unit

ENGINES = {"vulkan": [], "vklab": [sys.executable, "-m", "vklab", "wrap", "--"]}
COLUMNS = ["model", "test", "engine", "value", "unit", "device", "build", "note", "shader_hash"]
RUNS_BY_SEQUENCES = {1: 9, 4: 3, 8: 3, 9: 1, 16: 1, 32: 1}  # more where the engines are close
PROMPT_LENGTHS = np.linspace(20, 2000, 50).astype(int)
WARM_UP_LAYERS = 4  # enough for every kind of attention, and so for every pipeline


@dataclass(frozen=True)
class Case:
    """One model on one engine. A short model, of a few layers, fills the shader caches for the whole one."""

    build: Path
    folder: Path
    model: str
    engine: str
    is_short: bool = False

    @property
    def scratch(self) -> Path:
        return self.folder / f"{self.model}-{self.engine}"

    def command(self, program: str, *options: str) -> list[str]:
        path = model_path(self.folder, self.model, self.is_short)
        return [*ENGINES[self.engine], str(self.build / program), "-m", str(path), *options]

    def environment(self) -> dict[str, str]:
        """NVIDIA's driver keeps a cache for each program, which one process at a time can fill."""
        cache = {"__GL_SHADER_DISK_CACHE_PATH": str(self.scratch), "__GL_SHADER_DISK_CACHE_APP_NAME": "llama"}
        return dict(os.environ) | cache

    def output_of(self, program: str, *options: str) -> str:
        command = self.command(program, *options)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=self.environment())
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stderr[-2000:]}")
        self.require_all_taken(result.stderr)
        return result.stdout

    def require_all_taken(self, log: str) -> None:
        summaries = list(SUMMARY.finditer(log))
        is_all_taken = summaries and all(each["taken"] == each["blocks"] for each in summaries)
        if self.engine == "vklab" and not is_all_taken:
            raise RuntimeError(f"{self.model} did not run wholly on vklab's kernels:\n{log[-2000:]}")


def model_path(folder: Path, model: str, is_short: bool) -> Path:
    return folder / (f"{model}-short.gguf" if is_short else f"{model}.gguf")


def bench(case: Case) -> Iterator[Figure]:
    """Medians of five. The longest test comes first, to bring the clocks up."""
    options = ["-fa", "1", "-p", "2048,512,64,16", "-n", "64", "-r", "5", "-o", "json"]
    for test in json.loads(case.output_of("llama-bench", *options)):
        name = f"pp{test['n_prompt']}" if test["n_prompt"] else f"tg{test['n_gen']}"
        yield name, statistics.median(test["samples_ts"]), "tokens/s"


def batched_bench(case: Case) -> Iterator[Figure]:
    """Generation for several sequences at once, as medians. An untimed run of each count first creates pipelines."""
    timed = [sequences for sequences, runs in RUNS_BY_SEQUENCES.items() for _ in range(runs)]
    counts = ",".join(map(str, [*RUNS_BY_SEQUENCES, *timed]))
    options = ["-fa", "on", "-c", "8192", "-npp", "16", "-ntg", "24", "-npl", counts]
    lines = case.output_of("llama-batched-bench", *options, "--output-format", "jsonl").splitlines()
    tests = [json.loads(line) for line in lines if line.startswith("{")][-len(timed) :]
    for sequences in RUNS_BY_SEQUENCES:
        speeds = [test["speed_tg"] for test in tests if test["pl"] == sequences]
        yield f"batched{sequences}", statistics.median(speeds), "tokens/s"


def serve(case: Case) -> Iterator[Figure]:
    """A fresh server gets fifty prompts of different lengths, once each, and answers each with one token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    rng = np.random.default_rng(0)
    prompts = [rng.integers(200, 30_000, length).tolist() for length in rng.permutation(PROMPT_LENGTHS)]
    options = ["-fa", "on", "-c", "8192", "--cache-ram", "0", "--host", "127.0.0.1", "--port", str(port)]
    command = case.command("llama-server", *options)
    log_path = case.scratch / "server.log"

    start = time.perf_counter()
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=case.environment()) as server:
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
    case.require_all_taken(log_path.read_text(errors="replace"))
    yield from figures


def wait_until_ready(server: subprocess.Popen[bytes], address: str, log_path: Path) -> None:
    while server.poll() is None:
        with suppress(OSError):
            urllib.request.urlopen(f"{address}/health").read()
            return
        time.sleep(0.05)
    raise RuntimeError(f"The server has ended:\n{log_path.read_text(errors='replace')[-2000:]}")


def gpu_memory() -> list[Figure]:
    """All that is in use on the first NVIDIA card."""
    if not shutil.which("nvidia-smi"):
        return []
    used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    return [("device memory", float(used.split()[0]), "MiB")]


def attempt(measure: Callable[[Case], Iterator[Figure]], case: Case) -> list[Figure]:
    """A test that fails has no rows. The others still run."""
    try:
        return list(measure(case))
    except (RuntimeError, OSError) as error:
        print(f"{measure.__name__} failed for {case}: {error}", file=sys.stderr)
        return []


def warm_up(case: Case) -> None:
    case.scratch.mkdir(exist_ok=True)
    short = replace(case, is_short=True)
    attempt(serve, short)
    attempt(batched_bench, short)


def prepare(cases: list[Case], models: list[str], folder: Path) -> None:
    """Nothing is timed here, so the stand-ins are written and the shaders compiled side by side."""

    def write(model: str, is_short: bool) -> None:
        write_stand_in(vklab.preset(model), model_path(folder, model, is_short), WARM_UP_LAYERS if is_short else None)

    with ThreadPoolExecutor(len(cases) + len(models)) as pool:
        tasks = [pool.submit(write, model, is_short=False) for model in models]
        list(pool.map(lambda model: write(model, is_short=True), models))
        tasks += [pool.submit(warm_up, case) for case in cases]
        for task in tasks:
            task.result()


def shader_files_of(models: list[str]) -> set[str]:
    """Those that the plans run, at any batch up to llama.cpp's usual one."""
    device = vklab.open_device()
    specs = [vklab.preset(model) for model in models]
    plans = [vklab.explain(spec, tokens, device=device) for spec in specs for tokens in range(1, 513)]
    shaders = {step.shader for plan in plans for step in dry_steps(plan)}
    return {file for shader in shaders for file in shader.files()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("folder", type=Path, help="for the stand-ins")
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=["granite-3b", "gpt-oss-20b", "qwen3.6-35b"])
    arguments = parser.parse_args()

    start = time.perf_counter()
    cases = [Case(arguments.build, arguments.folder, model, engine) for model in arguments.models for engine in ENGINES]
    prepare(cases, arguments.models, arguments.folder)
    device = adapters()[0].capabilities.label  # opening it would take some of its memory
    build = f"ggml {vklab.Ggml(arguments.build).libraries()[0].resolve().name.partition('.so.')[2]}"
    with arguments.output.open("w", newline="", buffering=1) as output:
        writer = csv.writer(output, lineterminator="\n")
        writer.writerow(COLUMNS)
        for measure, case in itertools.product((serve, bench, batched_bench), cases):
            for test, value, unit in attempt(measure, case):
                writer.writerow([case.model, test, case.engine, f"{value:.5g}", unit, device, build, "", shader_hash()])
                print(f"[{time.perf_counter() - start:.0f} s] {case.model} {case.engine} {test}: {value:.5g} {unit}")
    save_recording(pd.read_csv(arguments.output), device, shader_files_of(arguments.models), arguments.output)


if __name__ == "__main__":
    main()
