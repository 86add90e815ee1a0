"""A build of ggml, and how to start it on the device that vklab uses."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vklab.bench.engine import ChildRunner
from vklab.bench.sizes import Method
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.peers.ggml.library import find_libraries
from vklab.peers.ggml.runner import GgmlRunner
from vklab.peers.peer import TIME_LIMIT_S, Peer

_MAX_DEVICES = 16


@dataclass(frozen=True)
class Ggml(Peer):
    """`folder` holds its libraries, if they are not the usual ones."""

    folder: Path | None = None
    name = "ggml"
    ops = ("layer", "mul_mat_id")

    @classmethod
    def built_in(cls, folder: Path) -> "Ggml":
        find_libraries(folder)  # a wrong folder is a mistake to report now, not a result
        return cls(folder.absolute())

    def open(self, device: Device, method: Method) -> ChildRunner:
        """ggml picks its devices once a process, by index, and passes over lavapipe unless told: offer each in turn."""
        libraries, copies, others = (
            find_libraries(self.folder),
            partial(method.copies, capabilities=device.capabilities),
            [],
        )
        for index in range(_MAX_DEVICES):
            env = {"GGML_VK_VISIBLE_DEVICES": str(index), "GGML_NO_BACKTRACE": "1"}
            runner = ChildRunner(GgmlRunner, libraries, copies, env=env, call_limit_s=TIME_LIMIT_S)
            if (name := runner.ask("device_name")) == device.name:
                return runner
            runner.close()
            if name is None:
                break
            others.append(repr(name))
        raise Unsupported(f"ggml has no Vulkan device named {device.name!r}; it found {', '.join(others) or 'none'}")

    def identity(self, device: Device) -> Any:
        files = []
        with suppress(Unsupported):  # its rows say so
            files = sorted(find_libraries(self.folder))
        settings = {name: value for name, value in os.environ.items() if name.startswith("GGML_")}
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files], settings
