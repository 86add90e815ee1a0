"""The Python side of the capture layer. capture.c describes the folder and the log through which the two talk."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vklab.errors import Unsupported
from vklab.llamacpp.vulkan_layer import build_layer, install_layer


@dataclass
class SeenPipeline:
    """A pipeline that the captured process has created. Its handles are valid in that process only."""

    handle: int
    device: int
    code: Path  # the file of SPIR-V that the driver got
    subgroup_size: int  # 0 if it is left to the driver
    constants: dict[int, int]  # specialization constants by id
    name: str = ""

    @property
    def module(self) -> str:
        """The hash of the SPIR-V that the program gave, which a swap does not change."""
        return self.code.stem

    @property
    def key(self) -> str:
        """Identifies the pipeline in any process, with or without a swap."""
        return f"{self.module} {self.subgroup_size} {self.constants}"


class SeenDispatch(NamedTuple):
    pipeline: SeenPipeline
    grid: tuple[int, ...]
    barrier: bool  # whether there was one since the dispatch before


@dataclass
class SeenWork:
    """`times_us` has the GPU's time for each dispatch or, if no dispatches were recorded, for each command buffer."""

    dispatches: list[SeenDispatch] = field(default_factory=list)
    times_us: list[float] = field(default_factory=list)


class Capture:
    """One process's capture, which is kept in the empty `folder`.

    Attributes:
        pipelines: By handle, as of the latest `read`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pipelines: dict[int, SeenPipeline] = {}
        self._library = build_layer("capture")
        self._module_files: dict[int, Path] = {}
        self._bytes_read = 0

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """What to add to `env` before the process creates its Vulkan instance."""
        return {"VKLAB_CAPTURE": str(self.folder)} | install_layer("capture", self._library, self.folder, env)

    def swap(self, module: str, spirv: bytes) -> None:
        """From now on, the driver gets `spirv` when the process creates the module with this hash."""
        (self.folder / f"{module}.swap").write_bytes(spirv)

    def record(self, work: Callable[[], None], *, each_dispatch: bool = True, timed: bool = True) -> SeenWork:
        """Watch `work`, which must record its commands, submit them and wait. Call this in the captured process.

        Args:
            each_dispatch: Otherwise only whole command buffers are timed, which lets their dispatches overlap.
            timed: Must be False on a device that runs nothing, since no timestamp would ever arrive.
        """
        layer = ctypes.CDLL(str(self._library))
        self.read()
        layer.vklab_start(each_dispatch)
        try:
            work()
        finally:
            layer.vklab_stop(timed)
        seen = self.read()
        if timed and not seen.times_us:
            raise Unsupported(
                "The capture layer got no timestamps. Either the device's queue has none, "
                "or there are too many dispatches and fewer layers would help."
            )
        return seen

    def read(self) -> SeenWork:
        """Take in what has been logged since the last call."""
        seen = SeenWork()
        bound_pipeline = 0
        after_barrier = False
        timestamp_kinds = []
        for kind, *words in map(str.split, self._new_lines()):
            match kind:
                case "module":
                    self._module_files[int(words[0])] = self.folder / words[1]
                case "pipeline":
                    self._add_pipeline(*map(int, words))
                case "name":
                    self.pipelines[int(words[0])].name = " ".join(words[1:])
                case "bind":
                    bound_pipeline = int(words[0])
                case "barrier":
                    after_barrier = True
                case "dispatch":
                    grid = tuple(map(int, words))
                    seen.dispatches.append(SeenDispatch(self.pipelines[bound_pipeline], grid, after_barrier))
                    after_barrier = False
                case "begin" | "end":
                    timestamp_kinds.append(kind)
                case "ticks":
                    seen.times_us = _durations_us(timestamp_kinds, *map(int, words))
        return seen

    def _new_lines(self) -> list[str]:
        log = self.folder / "log"
        if not log.exists():
            raise Unsupported(
                f"The Vulkan loader did not load the layer {self._library}. VK_LOADER_DEBUG=layer says why."
            )
        with log.open("rb") as file:
            file.seek(self._bytes_read)
            data = file.read()
        self._bytes_read += len(data)
        return data.decode().splitlines()

    def _add_pipeline(self, handle: int, device: int, module: int, subgroup_size: int, *ids_and_values: int) -> None:
        constants = dict(zip(ids_and_values[::2], ids_and_values[1::2], strict=True))
        self.pipelines[handle] = SeenPipeline(handle, device, self._module_files[module], subgroup_size, constants)


def _durations_us(kinds: Sequence[str], tick_fs: int, valid_bits: int, *ticks: int) -> list[float]:
    """The time from the timestamp before each "end" to that "end". The counter wraps around after `valid_bits`."""
    durations_us = []
    for index, kind in enumerate(kinds):
        if kind == "end":
            elapsed_ticks = (ticks[index] - ticks[index - 1]) % 2**valid_bits
            durations_us.append(elapsed_ticks * tick_fs / 1e9)
    return durations_us
