"""PyTorch as an engine. Only its child process imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any

from vklab.bench.engine import ChildRunner, Runner
from vklab.bench.peer import TIME_LIMIT_S, Peer
from vklab.bench.sizes import Method
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.moe.spec import MoESpec


@dataclass(frozen=True)
class Torch(Peer):
    name = "torch"
    title = "PyTorch"
    summary = "torch's grouped matmul in bf16, under a CUDA graph."
    on_vulkan = False

    @classmethod
    def tools(cls) -> dict[str, Callable[[], str]]:
        return {"torch": _installed_version}

    def as_stored(self, spec: MoESpec) -> MoESpec:
        return replace(spec, weights="bf16", up_weights=None, down_weights=None)

    def open(self, device: Device, method: Method) -> ChildRunner:
        copies = partial(method.copies, capabilities=device.capabilities)
        return ChildRunner(_runner, device.name, copies, call_limit_s=TIME_LIMIT_S)

    def identity(self, device: Device) -> Any:
        return [package.version for package in metadata.distributions(name="torch")]


def _installed_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise Unsupported("To compare with it on an NVIDIA GPU: pip install torch") from None


def _runner(device_name: str, copies: Callable[[int], int]) -> Runner:
    """In the child process, the only one that may load torch."""
    try:
        from vklab.pytorch.runner import TorchRunner
    except (ImportError, OSError) as error:
        raise Unsupported(f"The torch peer needs PyTorch with CUDA: `pip install torch` ({error})") from None
    return TorchRunner(device_name, copies)
