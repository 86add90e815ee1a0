"""Running a build's own llama-bench."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from vklab.arguments import split_words
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.llamacpp.build import GgmlBuild
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.checkout import Checkout, ShaderModule
from vklab.llamacpp.readers import read_bench
from vklab.llamacpp.wrap.launch import SUMMARY, wrapped_environment
from vklab.llamacpp.wrap.repacking import PROGRESS_TITLE

BenchTest = Mapping[Any, Any]  # one row of llama-bench's output, as `read_bench` gives it

_DEVICE_OF_BACKEND = {"vulkan": "Vulkan0", "cuda": "CUDA0", "hip": "ROCm0", "cpu": "none"}
_RESERVED_OPTIONS = {"-m", "--model", "-o", "--output", "-hf", "-hfr", "--hf-repo"}
_BANNER = re.compile(r"ggml_vulkan: (Found|\d+ =|No devices|Warning: Device type)|ggml_cuda_init|  Device|load_backend")
_TIME_LIMIT_S = 3600


def batches_of(test: BenchTest) -> list[int]:
    """The numbers of tokens that a MoE layer sees in this test: one for its prompt, and one for its generation."""
    batches = []
    if test["prompt_tokens"]:
        batches.append(int(min(test["prompt_tokens"], test["n_batch"], test["n_ubatch"])))
    if test["generated_tokens"]:
        batches.append(1)
    return batches


def device_label(test: BenchTest, backend: str) -> str:
    """Where this test ran, as the column `device` would have it."""
    if backend == "cpu":
        return Capabilities(test["cpu_info"] or "", kind="cpu").label
    return Capabilities(test["device"] or "", kind="other").label


class LlamaBench:
    """The program that belongs to a build, with that build's backend, variables and edited shaders.

    Attributes:
        description: What ran, for the column `build`. Empty until the first run.
        remark: Which edits did not run, or which blocks vklab's kernels did not take.
        edited_pipelines: The name and the SPIR-V of each pipeline that ran with edits.
    """

    def __init__(self, build: GgmlBuild, device: Device, options: str | Sequence[str], scratch: Path) -> None:
        self.description = ""
        self.remark = ""
        self.edited_pipelines: list[ShaderModule] = []
        self._build = build
        self._scratch = scratch
        self._libraries = build.libraries()

        folder = self._libraries[0].parent
        self._command = [str(_find_program(folder)), *_with_defaults(_split_options(options), build.backend)]
        self._env = dict(os.environ) | build.environment(device)
        # The build's folder comes first, or the search path could give two builds the same libraries.
        search_path = [str(folder), self._env.get("LD_LIBRARY_PATH")]
        self._env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
        if build.moe:
            self._env = wrapped_environment(Path(self._command[0]), build.moe_policy(), self._env)

    def run(self, model: Path) -> pd.DataFrame:
        """A row for each test, as `read_bench` gives them."""
        if self.description:
            return self._run(model)
        details = self._build.variables()
        if self._build.shaders:
            details.append(self._apply_edits(model, self._build.shaders))
        if self._build.moe:
            details.append(f"MoE blocks by {self._build.moe_name}")
        tests = self._run(model)
        version = f"llama-bench {tests['build_commit'].iloc[0]}, {self._build.backend}"
        self.description = "; ".join([version, *details])
        return tests

    def _apply_edits(self, model: Path, shaders: Path) -> str:
        """Returns a description of the edits. A first run, with named pipelines, shows which modules they replace."""
        capture = Capture(self._scratch)
        self._env |= capture.environment(self._env)
        commit = self._run(model, "-r", "1", GGML_VK_DEBUG_MARKERS="1")["build_commit"].iloc[0]
        capture.read()
        pipelines = capture.pipelines.values()

        checkout = Checkout(shaders, commit, self._libraries[1].stat().st_mtime, capture, self._build.unedited)
        checkout.swap({each.module: ShaderModule(each.name, each.code.read_bytes()) for each in pipelines})
        self.remark = checkout.review({each.module: each.name for each in pipelines})
        for each in pipelines:
            code = checkout.edited_code(each.module)
            if code:
                self.edited_pipelines.append(ShaderModule(each.name, code))
        return checkout.describe()

    def _run(self, model: Path, *options: str, **env: str) -> pd.DataFrame:
        command = [*self._command, *options, "-m", str(model), "-o", "json"]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", env=self._env | env, timeout=_TIME_LIMIT_S
            )
        except subprocess.TimeoutExpired:
            raise DeviceError(f"llama-bench was stopped after {_TIME_LIMIT_S} s.") from None
        if result.returncode or "avg_ts" not in result.stdout:
            raise DeviceError(
                f"`{shlex.join(command)}` ended with status {result.returncode}:\n{result.stderr.strip()[-1000:]}"
            )
        if self._build.moe:
            self._review_blocks(result.stderr)
        for line in result.stderr.splitlines():
            if line.strip() and not (_BANNER.match(line) or SUMMARY.match(line) or line.startswith(PROGRESS_TITLE)):
                print(line, file=sys.stderr)
        return read_bench(result.stdout)

    def _review_blocks(self, stderr: str) -> None:
        """A test in which no block was taken would time llama.cpp's own kernels under vklab's name."""
        summaries = list(SUMMARY.finditer(stderr))
        for summary in summaries:
            if summary["taken"] == "0":
                raise Unsupported(summary[0])
        if not summaries:
            raise Unsupported("llama-bench ran without vklab's kernels.")
        self.remark = "; ".join(summary[0] for summary in summaries if summary["taken"] != summary["blocks"])


@contextmanager
def open_llama_bench(build: GgmlBuild, device: Device, options: str | Sequence[str]) -> Iterator[LlamaBench]:
    with tempfile.TemporaryDirectory() as scratch:
        yield LlamaBench(build, device, options, Path(scratch))


def _find_program(library_folder: Path) -> Path:
    name = "llama-bench.exe" if os.name == "nt" else "llama-bench"
    for place in (".", "../bin", "../../bin"):
        path = library_folder / place / name
        if path.is_file():
            return path
    raise Unsupported(f"There is no llama-bench in or beside {library_folder}. Build llama.cpp's target llama-bench.")


def _split_options(options: str | Sequence[str]) -> list[str]:
    words = split_words(options) if isinstance(options, str) else [str(each) for each in options]
    for word in words:
        if word in _RESERVED_OPTIONS:
            raise ValueError(f"llama-bench's option {word} is set by vklab")
    return words


def _with_defaults(options: list[str], backend: str) -> list[str]:
    """llama-bench takes a repeated option as one more test, so a default is added only where the user gave none."""
    defaults = [("-dev", "--device", _DEVICE_OF_BACKEND[backend]), ("-r", "--repetitions", "3")]
    if backend == "cpu":
        defaults.append(("-ngl", "--n-gpu-layers", "0"))
    added = []
    for short_name, long_name, value in defaults:
        if short_name not in options and long_name not in options:
            added += [short_name, value]
    return added + options
