"""A build of ggml as an engine: all that the rest of vklab asks of llama.cpp goes through `Ggml`."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from vklab.bench.child import Child
from vklab.bench.engine import ChildRunner, Engine, Runner, find_engine
from vklab.bench.ops import OPS
from vklab.bench.peer import TIME_LIMIT_S, Peer
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.errors import Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.adapters import VALIDATION_LAYER
from vklab.gpu.device import Device
from vklab.llamacpp.build import VISIBLE_DEVICES, GgmlBuild, find_libraries
from vklab.llamacpp.checkout import digest, read_sources
from vklab.llamacpp.encoder import encode_rows
from vklab.llamacpp.library import Library
from vklab.llamacpp.on_target import compile_layers
from vklab.llamacpp.pasted import read_sides
from vklab.llamacpp.runner import GgmlRunner, RunnerSetup
from vklab.llamacpp.tools import find_tool
from vklab.llamacpp.vulkan_layer import build_layer, enable_layer
from vklab.llamacpp.watched import WatchedRunner
from vklab.llamacpp.whole_models import compare_models
from vklab.moe.spec import MoESpec
from vklab.results.pairing import SavedSide

_BEFORE_SETTING = re.compile(r",\s*(?=\w+=)")  # the comma in "ggml,backend=cpu"
_VALIDATION = {"VK_LAYER_VALIDATE_SYNC": "1", "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "1", "VKLAB_VALIDATE": "1"}


@dataclass(frozen=True, repr=False)
class Ggml(GgmlBuild, Peer):
    """llama.cpp's ggml, as `engine=` or as a side of `compare`. It runs in a child process.

    Args:
        folder: A build with shared libraries. By default $VKLAB_GGML_DIR, else this environment's, else the system's.
        backend: "vulkan", "cuda", "hip" or "cpu".
        env: Environment variables for its process, such as `{"GGML_VK_DISABLE_FUSION": "1"}`.
        shaders: A git checkout of llama.cpp or ggml. Its edited shaders run in place of the build's own.
        unedited: With `shaders`, compile the shaders that the edits touch, but without the edits. `compare` sets this
            for the other side, so that both sides have the same compiler.
        moe: For `compare(…, model=)`: run its llama-bench as `vklab wrap` does, with vklab's kernels in place of the
            MoE blocks. "vklab" leaves the choice of kernels to the plan. A variant's name or a `Variant` sets it.
        time_limit_s: How long each call into its process may take, compiling included, before it is stopped.
    """

    time_limit_s: float = field(default=TIME_LIMIT_S, kw_only=True)
    name = "ggml"
    title = "llama.cpp"
    summary = "llama.cpp's own Vulkan backend, on the same weights."
    ops = tuple(OPS)

    @classmethod
    def accepts(cls, given: Any) -> bool:
        """A folder, or text with settings."""
        if isinstance(given, str):
            return bool(_BEFORE_SETTING.search(given)) or check_path("engine", given).is_dir()
        return isinstance(given, os.PathLike)

    @classmethod
    def parse(cls, given: FilePath) -> Self:
        """From the command line: "ggml" or a folder, then any of ",backend=…", ",shaders=…", ",moe=…", ",NAME=…"."""
        if not isinstance(given, str) or (given != "ggml" and check_path("folder", given).is_dir()):
            return cls(given)
        folder, *settings = _BEFORE_SETTING.split(given)
        env = dict(setting.split("=", 1) for setting in settings)
        backend = env.pop("backend", "vulkan")
        shaders = env.pop("shaders", None)
        moe = env.pop("moe", None)
        for name in env:
            if not name.isupper():
                raise ValueError(f"{name!r} in {given!r} is not backend, shaders, moe or a variable's name in capitals")
        return cls(None if folder == "ggml" else folder, backend, env, shaders, moe=moe)

    @classmethod
    def tools(cls) -> dict[str, Callable[[], str]]:
        return {
            "ggml": _installed_version,
            "capture layer": lambda: f"{build_layer('capture').name}, built by {find_tool('cc')}",
            "edits of ggml": lambda: f"with {find_tool('c++')} and {find_tool('git')}",
        }

    @classmethod
    def read_output(cls, given: FilePath | pd.DataFrame, sides: int) -> list[SavedSide]:
        return read_sides(given, sides)

    def __repr__(self) -> str:
        arguments = []
        if self.folder:
            arguments.append(f"folder={os.fspath(self.folder)!r}")
        if self.env:
            arguments.append(f"env={self.env!r}")
        if self.shaders:
            arguments.append(f"shaders={os.fspath(self.shaders)!r}")
        if self.backend != "vulkan":
            arguments.append(f"backend={self.backend!r}")
        if self.moe:
            arguments.append(f"moe={self.moe!r}")
        return f"Ggml({', '.join(arguments)})"

    @property
    def label(self) -> str:
        words = [os.fspath(self.folder or "ggml")]
        if self.backend != "vulkan":
            words.append(self.backend)
        words += [f"{name}={value}" for name, value in self.env.items()]
        if self.shaders:
            words.append("unedited" if self.unedited else "edited")
        if self.moe:
            words.append(f"moe={self.moe_name}")
        return ", ".join(words)

    @property
    def has_edits(self) -> bool:
        return self.shaders is not None

    @property
    def clock(self) -> str:
        """Edited shaders are timed on the GPU, since the host's time would only add noise."""
        return "device" if self.shaders else "wall"

    def identity(self, device: Device) -> Any:
        libraries = []
        with suppress(Unsupported):  # the rows report a missing build
            libraries = sorted(self.libraries())
        hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in libraries]
        edits = digest(read_sources(self.shaders)) if self.shaders else None
        return hashes, self.variables(), edits

    def opposite(self, other: Engine) -> Engine:
        """If `other` is the same build without edits, it gets the unedited shaders, compiled by the same glslc."""
        if self.shaders and isinstance(other, Ggml) and not other.shaders and other.backend == "vulkan":
            with suppress(Unsupported):  # the rows report a missing build
                if all(map(os.path.samefile, self.libraries(), other.libraries())):
                    return replace(other, shaders=self.shaders, unedited=True)
        return other

    def check(self, point: Point, device: Device, method: Method) -> None:
        self._refuse_moe()
        if self.backend == "vulkan":  # unlike other peers, it has a GPU clock and a profile, through the capture layer
            method = replace(method, clock="wall", profile=False)
        super().check(point, device, method)

    def open(self, device: Device, method: Method) -> Runner:
        on_vulkan = self.backend == "vulkan"
        self.refuse_unread_switches()
        folder = [os.fspath(self.folder)] if self.folder else []
        setup = RunnerSetup(
            self.libraries(),
            self.backend,
            copies=partial(method.copies, capabilities=device.capabilities),
            merges=not self.shaders,  # so that the edit is the only difference between two sides
            settings=[*folder, *self.variables()],
            own_device=device.name,
            must_match=on_vulkan and VISIBLE_DEVICES not in self.env,
        )

        env = self.environment(device)
        if on_vulkan and device.validate:
            env |= _VALIDATION | enable_layer(VALIDATION_LAYER, os.environ | env)
        start: Callable[[], Runner] = partial(GgmlRunner, setup)
        if on_vulkan and _has_capture_layer(is_needed=self.has_edits or method.clock == "device"):
            start = partial(WatchedRunner, setup, self, method, device.capabilities)
            if method.machine_code:
                env["VKLAB_MACHINE_CODE"] = "1"

        runner = ChildRunner(start, env=env, call_limit_s=self.time_limit_s)
        runner.child.echo = not device.validate
        runner.child.start()  # a backend is slow to start, and other engines can start meanwhile
        return runner

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        self._refuse_moe()
        if self.backend != "vulkan":
            raise Unsupported(f"{self.label} is not on Vulkan, so it cannot be compiled for a target")
        self.refuse_unread_switches()
        yield from compile_layers(self, target, points, self.time_limit_s)

    def _refuse_moe(self) -> None:
        """ggml's own layer would be measured under vklab's name."""
        if self.moe:
            raise Unsupported(
                f'{self.label} is for whole models: give a model, or use the engine "vklab" for one layer.'
            )

    def encode_rows(self, rows: np.ndarray, format: str) -> np.ndarray:
        """For `quantize(…, encoder=)`: float32 [rows, cols] → this build's blocks, as uint8 [rows, bytes]."""
        return encode_rows(self.libraries()[0], rows, format, self.time_limit_s)

    def compare_models(
        self,
        after: Engine,
        model: FilePath | MoESpec,
        options: str | Sequence[str],
        rounds: int,
        device: Device,
        progress: bool,
    ) -> pd.DataFrame:
        return compare_models([self, find_ggml(after)], model, options, rounds, device, progress)


def find_ggml(given: Any) -> Ggml:
    """Like `find_engine`, where no other engine will do."""
    engine = find_engine(given)
    if not isinstance(engine, Ggml):
        raise ValueError(f"a build of ggml is needed here, not {engine.name}")
    return engine


def _installed_version() -> str:
    libraries = find_libraries()
    with Child(Library, libraries) as child:  # a foreign build may crash as it loads
        return f"{child.call('describe', timeout_s=60)} in {libraries[0].parent}"


def _has_capture_layer(is_needed: bool) -> bool:
    """Builds it. If that fails, it raises where the layer is needed, and warns otherwise."""
    try:
        build_layer("capture")
    except Unsupported as error:
        if is_needed:
            raise
        warnings.warn(f"ggml's rows will have no GPU time and no stages. {error}", stacklevel=1)
        return False
    return True
