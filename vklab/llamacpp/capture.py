"""The Vulkan layer in capture.c: building it, switching it on for a process, and reading what it saw."""

import ctypes
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from vklab.errors import Unsupported
from vklab.llamacpp.tools import build_once

_NAME = "VK_LAYER_VKLAB_capture"
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden"]


@dataclass
class Pipeline:
    """`code` is the file of SPIR-V that the driver got. The handles are valid in the captured process only."""

    handle: int
    device: int
    code: Path
    subgroup_size: int  # 0 if it is left to the driver
    constants: dict[int, int]
    name: str = ""

    @property
    def key(self) -> str:
        """The same in every process, and with or without a swap."""
        return f"{self.code.stem} {self.subgroup_size} {self.constants}"


class Dispatch(NamedTuple):
    pipeline: Pipeline
    grid: tuple[int, ...]
    barrier: bool  # since the dispatch before


@dataclass
class Recording:
    """`times_us` has the GPU's time for each dispatch, or for each command buffer if `dispatches` is empty."""

    dispatches: list[Dispatch] = field(default_factory=list)
    times_us: list[float] = field(default_factory=list)


def build_layer(*flags: str) -> Path:
    if os.name == "nt":
        raise Unsupported("The Vulkan layer that looks inside ggml cannot be built on Windows.")
    binding = find_spec("vulkan")
    assert binding and binding.origin
    headers = ["-isystem", str(Path(binding.origin).parent)]
    return build_once("cc", _SOURCE, [*_FLAGS, *headers, *flags], "libvklab_capture.so")


def _extended(env: Mapping[str, str], name: str, entry: str) -> dict[str, str]:
    entries = dict.fromkeys([*env.get(name, "").split(os.pathsep), entry])
    return {name: os.pathsep.join(filter(None, entries))}


def with_layer(env: Mapping[str, str], name: str) -> dict[str, str]:
    """The variable that adds a layer to those that `env` enables."""
    return _extended(env, "VK_INSTANCE_LAYERS", name)


class Capture:
    """One process's capture, which is kept in the empty `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._library = folder, build_layer()
        self.pipelines: dict[int, Pipeline] = {}
        self._modules: dict[str, Path] = {}
        self._bytes_read, self._tick_us = 0, 0.0

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """What to add to `env`, before the process creates its Vulkan instance."""
        functions = {"vkGetInstanceProcAddr": "vklab_instance_function", "vkGetDeviceProcAddr": "vklab_device_function"}
        layer = {"name": _NAME, "type": "GLOBAL", "library_path": str(self._library), "functions": functions}
        layer |= {"api_version": "1.4.0", "implementation_version": "1", "description": "vklab's capture"}
        (self.folder / "layer.json").write_text(json.dumps({"file_format_version": "1.1.0", "layer": layer}))
        search = "VK_LAYER_PATH" if env.get("VK_LAYER_PATH") else "VK_ADD_LAYER_PATH"  # the first hides the second
        return {"VKLAB_CAPTURE": str(self.folder)} | _extended(env, search, str(self.folder)) | with_layer(env, _NAME)

    def swap(self, module: str, spirv: bytes) -> None:
        """From now on, the driver gets `spirv` when the process creates the module with this hash."""
        (self.folder / f"{module}.swap").write_bytes(spirv)

    def record(self, work: Callable[[], None], each_dispatch: bool) -> Recording:
        """In the captured process. `work` must record its commands, submit them and wait for them."""
        layer = ctypes.CDLL(str(self._library))
        self.read()
        layer.vklab_record(each_dispatch)
        try:
            work()
        finally:
            layer.vklab_stop()
        if not (recording := self.read()).times_us:
            raise Unsupported("The capture layer got no timestamps. With very many dispatches, use fewer layers.")
        return recording

    def record_untimed(self, work: Callable[[], None]) -> list[Dispatch]:
        """For a device on which nothing runs, so that no timestamp would ever arrive."""
        layer = ctypes.CDLL(str(self._library))
        self.read()
        layer.vklab_record(True)
        try:
            work()
        finally:
            layer.vklab_record(False)  # forgets the stamps
            layer.vklab_stop()
        return self.read().dispatches

    def read(self) -> Recording:
        """Take in what has been logged since the last call."""
        if not (log := self.folder / "log").exists():
            raise Unsupported(
                f"The Vulkan loader did not load the layer {self._library}. VK_LOADER_DEBUG=layer says why."
            )
        with log.open("rb") as file:
            file.seek(self._bytes_read)
            text = file.read()
        self._bytes_read += len(text)
        recording, bound, barrier = Recording(), 0, False
        stamps: list[str] = []
        for kind, *words in map(str.split, text.decode().splitlines()):
            if kind == "module":
                self._modules[words[0]] = self.folder / words[1]
            elif kind == "pipeline":
                handle, device, _, subgroup_size, *pairs = map(int, words)
                constants = dict(zip(pairs[::2], pairs[1::2], strict=True))
                self.pipelines[handle] = Pipeline(handle, device, self._modules[words[2]], subgroup_size, constants)
            elif kind == "name":
                self.pipelines[int(words[0])].name = " ".join(words[1:])
            elif kind == "bind":
                bound = int(words[0])
            elif kind == "barrier":
                barrier = True
            elif kind == "dispatch":
                recording.dispatches.append(Dispatch(self.pipelines[bound], tuple(map(int, words)), barrier))
                barrier = False
            elif kind == "ticks":
                ticks = list(map(int, words))
                ends = [index for index in range(len(ticks)) if stamps[index] == "end"]
                recording.times_us = [(ticks[index] - ticks[index - 1]) * self._tick_us for index in ends]
            elif kind == "tick_fs":
                self._tick_us = int(words[0]) / 1e9
            else:
                stamps.append(kind)
        return recording
