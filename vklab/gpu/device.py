"""An open device: its queue, its memory and its pipelines."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import cycle
from numbers import Integral
from typing import Any

import numpy as np

from vklab.errors import Unsupported
from vklab.gpu.adapters import MATRIX_EXTENSION, STATISTICS_EXTENSION, Adapter, adapters
from vklab.gpu.binding import chain, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.compiler import Shader
from vklab.gpu.fragments import derive_order
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Copy, Dispatch, Program

_STAGING_BYTES = 32 << 20
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")


class Device:
    """A Vulkan device, from `open_device`. Its `name` and `capabilities` are public; the rest is vklab's own."""

    def __init__(self, index: int, validate: bool) -> None:
        adapter = adapters(validate)[index]
        self.capabilities, self.validate = adapter.capabilities, validate
        self.queue_family, self.index = adapter.queue_family, index
        self.has_statistics = STATISTICS_EXTENSION in adapter.extensions
        self.handle = self._create(adapter)
        self.queue = vk.vkGetDeviceQueue(self.handle, self.queue_family, 0)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self.memory_types = [entry.propertyFlags for entry in memory.memoryTypes[0 : memory.memoryTypeCount]]
        self.lock = threading.RLock()  # guards the queue and the staging buffer; hold it to make several calls one
        self.unfinished: Program | None = None  # an interrupted program, kept alive until the device is done with it
        # Set where a parent process watches over the phases of the work. Only there are users' shaders built.
        self.watcher: Callable[[str], AbstractContextManager[None]] | None = None
        self.pipeline = lru_cache(maxsize=256)(lambda *recipe: Pipeline(self, *recipe))
        if (16, 8, 16) in self.capabilities.matrix_shapes and self.capabilities.subgroup_size == 32:
            self.capabilities = replace(self.capabilities, fragment_order=derive_order(self._probe_fragments()))

    @property
    def name(self) -> str:
        return self.capabilities.name

    def __repr__(self) -> str:
        return f"<Device {self.capabilities.label}; {self.capabilities.driver}>"

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.watcher(name) if self.watcher else nullcontext()

    def _create(self, adapter: Adapter) -> Any:
        matrices = bool(self.capabilities.matrix_shapes)
        features = [
            vk.VkPhysicalDeviceVulkan12Features(
                bufferDeviceAddress=True,
                shaderFloat16=matrices,
                vulkanMemoryModel=True,
                vulkanMemoryModelDeviceScope=True,
            ),
            vk.VkPhysicalDeviceVulkan13Features(subgroupSizeControl=True, computeFullSubgroups=True, maintenance4=True),
        ]
        extensions = []
        if matrices:
            extensions.append(MATRIX_EXTENSION)
            features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
        if self.has_statistics:
            extensions.append(STATISTICS_EXTENSION)
            features.append(vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=True))
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_family, queueCount=1, pQueuePriorities=[1.0])
        description = vk.VkDeviceCreateInfo(
            pNext=chain(*features), pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        return vk.vkCreateDevice(adapter.handle, description, None)

    def _probe_fragments(self) -> np.ndarray:
        found = self.upload(np.zeros((32, 16), np.uint32))
        probe = Dispatch("probe", Shader("probes/fragment_order.comp"), 1, {"Found": found, "WORKGROUP": 32}, 32)
        Program(self, [probe]).run()
        return self.read(found, np.uint32).reshape(32, 16)

    def check_fits(self, bound: Mapping[str, int], addressed: Mapping[str, int] | None = None, copies: int = 1) -> None:
        """Refuse buffers, named with their bytes, before any is made. Those reached by address may be larger."""
        limits, addressed = self.capabilities, addressed or {}
        largest_bound = min(limits.max_binding_bytes, limits.max_allocation_bytes)
        for sizes, limit in ((bound, largest_bound), (addressed, limits.max_allocation_bytes)):
            for name, size in sizes.items():
                if size > limit:
                    raise Unsupported(
                        f"{name} would take {size:,} bytes, and {self.name} allows {limit:,} in one buffer. "
                        "Use fewer tokens or experts, or a smaller weight format."
                    )
        if (total := sum(bound.values()) + copies * sum(addressed.values())) > limits.memory_bytes:
            raise Unsupported(
                f"This needs {total:,} bytes of device memory, and {self.name} has {limits.memory_bytes:,}. "
                "Use fewer tokens or experts, or a smaller weight format."
            )

    def allocate(self, size: int) -> Buffer:
        return Buffer(self, size)

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    @cached_property
    def unused(self) -> Iterator[Buffer]:
        """Stand-ins for bindings that a shader will not touch. They are apart, or validation would see hazards."""
        whole = Buffer(self, 64 * 256)
        return cycle([whole.view(offset, 16) for offset in range(0, whole.size, 256)])

    @cached_property
    def _staging(self) -> Buffer:
        return Buffer(self, _STAGING_BYTES, on_host=True)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self.lock:
            self.finish()
            for start in range(0, data.size, _STAGING_BYTES):
                piece = data[start : start + _STAGING_BYTES]
                self._staging.mapped[: piece.size] = piece
                Program(self, [Copy(self._staging, buffer.view(start, piece.size))]).run()

    def read(self, buffer: Buffer, dtype: type) -> np.ndarray:
        data = np.empty(buffer.size, np.uint8)
        with self.lock:
            for start in range(0, data.size, _STAGING_BYTES):
                piece = data[start : start + _STAGING_BYTES]
                Program(self, [Copy(buffer.view(start, piece.size), self._staging)]).run()
                piece[:] = self._staging.mapped[: piece.size]
        return data.view(dtype)

    def finish(self) -> None:
        """Wait for the last submission. Call it with the lock held."""
        if self.unfinished:
            self.unfinished.wait()
            self.unfinished = None


DeviceChoice = Device | int | str | None
_open, _opening = cache(Device), threading.Lock()


def _find(device: int | str | None, found: tuple[Adapter, ...]) -> int:
    matches = list(range(len(found)))
    if isinstance(device, str) and not device.isdecimal():
        matches = [index for index in matches if device.lower() in found[index].capabilities.label.lower()]
    elif isinstance(device, str | Integral) and not isinstance(device, bool):
        matches = [index for index in matches if index == int(device)]
    elif device is not None:
        raise TypeError(f"device must be a Device, an index or part of a name, not {device!r}")
    if not matches:
        known = "; ".join(f"{index}: {adapter.capabilities.label}" for index, adapter in enumerate(found))
        raise ValueError(f"device {device!r} matches none of: {known}")

    def rank(index: int) -> tuple[bool, int, bool]:  # the system's lavapipe may stand beside a newer one
        capabilities = found[index].capabilities
        return bool(found[index].obstacle), _PREFERENCE.index(capabilities.kind), not capabilities.matrix_shapes

    return min(matches, key=rank)


def open_device(device: DeviceChoice = None, *, validate: bool = False) -> Device:
    """The device with this index or part of a name; by default the best GPU, else lavapipe.

    A device is opened once and then shared. With `validate`, it runs under the Khronos validation layer, with
    synchronization checks, and any message from the layer raises a `DeviceError`.
    """
    if isinstance(device, Device):
        return open_device(device.index, validate=True) if validate and not device.validate else device
    with _opening:
        found = adapters(validate)
        index = _find(device, found)
        if found[index].obstacle:
            raise Unsupported(f"vklab cannot use {found[index].capabilities.name}: {found[index].obstacle}.")
        return _open(index, validate)
