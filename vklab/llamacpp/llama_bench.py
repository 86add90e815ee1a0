"""A build's own llama-bench, on a GGUF file or on a stand-in."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from vklab.arguments import split_words
from vklab.errors import DeviceError, Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.device import Device
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.checkout import Checkout
from vklab.llamacpp.engine import Ggml
from vklab.llamacpp.readers import read_bench
from vklab.llamacpp.stand_in import body_of, write_stand_in
from vklab.models.gguf_files import moe_specs
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec
from vklab.paths import cache_folder

_DEVICES = {"vulkan": "Vulkan0", "cuda": "CUDA0", "hip": "ROCm0", "cpu": "none"}
_OURS = {"-m", "--model", "-o", "--output", "-hf", "-hfr", "--hf-repo"}
_BANNER = re.compile(r"ggml_vulkan: (Found|\d+ =|No devices|Warning: Device type)|ggml_cuda_init|  Device|load_backend")
_TIME_LIMIT_S = 3600


class Model(NamedTuple):
    """`layers` counts the MoE layers of each spec. It is empty, for the reason `unread`, if vklab cannot run them."""

    name: str
    path: Path
    layers: Counter[MoESpec]
    unread: str = ""


@contextmanager
def open_model(given: FilePath | MoESpec) -> Iterator[Model]:
    """A preset's name or a spec gets a stand-in, which is removed afterwards."""
    spec = PRESETS.get(given) if isinstance(given, str) else given
    if isinstance(spec, MoESpec):
        cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp may be in memory
        with tempfile.TemporaryDirectory(prefix="stand-in-", dir=cache_folder()) as folder:
            write_stand_in(spec, path := Path(folder, "model.gguf"))
            yield Model(f"{spec.name} {spec.weights} stand-in", path, Counter({spec: body_of(spec).layers}))
        return
    if not (path := check_path("model", given)).is_file():
        raise ValueError(f"model must be a GGUF file or one of {', '.join(PRESETS)}; {path} is neither")
    try:
        model = Model(path.stem, path.absolute(), Counter(moe_specs(path)))
    except ValueError as error:
        model = Model(path.stem, path.absolute(), Counter(), str(error))
    yield model


def split_options(options: str | Sequence[str]) -> list[str]:
    words = split_words(options) if isinstance(options, str) else list(map(str, options))
    if taken := _OURS.intersection(words):
        raise ValueError(f"llama-bench's option {taken.pop()} is set by vklab")
    return words


def batch_of(test: Any) -> list[int]:
    """The numbers of tokens that a MoE layer sees in this row of llama-bench."""
    return [int(min(test["prompt_tokens"], test["n_batch"], test["n_ubatch"]))] * bool(test["prompt_tokens"]) + [
        1
    ] * bool(test["generated_tokens"])


class LlamaBench:
    """The program that belongs to `engine`, with that backend, environment and shaders.

    Attributes:
        build: What ran, once it has.
        remark: Which edits did not run.
    """

    def __init__(self, engine: Ggml, device: Device, options: Sequence[str], scratch: Path) -> None:
        self.engine, self._scratch, self.build, self.remark = engine, scratch, "", ""
        self._libraries = engine.libraries()
        folder = self._libraries[0].parent
        name = "llama-bench" + ".exe" * (os.name == "nt")
        found = [path for place in (".", "../bin", "../../bin") if (path := folder / place / name).is_file()]
        if not found:
            raise Unsupported(f"There is no llama-bench in or beside {folder}. Build llama.cpp's target llama-bench.")
        self._command = [str(found[0])]
        usual = {("-dev", "--device"): _DEVICES[engine.backend], ("-r", "--repetitions"): "3"}
        usual |= {("-ngl", "--n-gpu-layers"): "0"} if engine.backend == "cpu" else {}
        self._command += [
            word for names, value in usual.items() if not {*names} & {*options} for word in (names[0], value)
        ]
        self._command += options
        self._env = dict(os.environ) | engine.environment(device)
        # Otherwise the search path could give both sides the same libraries.
        self._env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), self._env.get("LD_LIBRARY_PATH")]))

    def run(self, model: Path) -> pd.DataFrame:
        """Its rows, as `read_bench` gives them."""
        edits = [self._apply_edits(model)] if self.engine.shaders and not self.build else []
        rows = self._run(model)
        described = f"llama-bench {rows['build_commit'].iloc[0]}, {self.engine.backend}"
        self.build = self.build or "; ".join([described, *self.engine.variables(), *edits])
        return rows

    def _apply_edits(self, model: Path) -> str:
        """A first run, with the pipelines' names switched on, shows which modules the model needs."""
        capture = Capture(Path(tempfile.mkdtemp(dir=self._scratch)))
        self._env |= capture.environment(self._env)
        commit = self._run(model, "-r", "1", GGML_VK_DEBUG_MARKERS="1")["build_commit"].iloc[0]
        capture.read()
        built_at = self._libraries[1].stat().st_mtime
        checkout = Checkout(self.engine.shaders, commit, built_at, capture, self.engine.unedited)
        modules = {each.code.stem: (each.name, each.code.read_bytes()) for each in capture.pipelines.values()}
        checkout.swap(modules)
        self.remark = checkout.review({module: name for module, (name, _) in modules.items()})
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
        sys.stderr.writelines(line for line in result.stderr.splitlines(keepends=True) if not _BANNER.match(line))
        return read_bench(result.stdout)
