"""ggml's VkDevice and VkBuffers, as objects that the rest of vklab can work with."""

import ctypes
import os
from ctypes import c_char_p, c_uint32, c_uint64
from dataclasses import replace
from typing import Any

from vklab.errors import Unsupported
from vklab.gpu.adapters import MATRIX_EXTENSION, Adapter, adapters
from vklab.gpu.binding import text, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.fragments import probe_order
from vklab.gpu.logical import LogicalDevice


class DeviceInfo(ctypes.Structure):
    """As in hooks.h: how ggml created a device."""

    _fields_ = (
        ("handle", c_uint64),
        ("properties", c_uint64),
        ("extensions", c_char_p),
        ("queue_family", c_uint32),
        ("queue_flags", c_uint32),
    )


class BorrowedDevice(Device):
    """It shares ggml's compute queue, and claims only the extensions that ggml has enabled."""

    def __init__(self, info: DeviceInfo) -> None:
        self._info = info
        self.index, adapter = _find_adapter(vk.ffi.cast("VkPhysicalDeviceProperties*", info.properties))
        if adapter.obstacle:
            raise Unsupported(f"vklab cannot use {adapter.capabilities.name}: {adapter.obstacle}")
        LogicalDevice.__init__(self, _as_enabled(adapter, info), validate=False)
        self.capabilities = replace(self.capabilities, fragment_order=probe_order(self))

    def _create(self, adapter: Adapter) -> Any:
        return vk.ffi.cast("VkDevice", self._info.handle)

    def _get_queue(self, family: int) -> Any:
        request = vk.VkDeviceQueueInfo2(flags=self._info.queue_flags, queueFamilyIndex=family)
        queue = vk.ffi.new("VkQueue*")
        vk.lib.vkGetDeviceQueue2(self.handle, vk.ffi.addressof(request), queue)
        return queue[0]


def _find_adapter(wanted: Any) -> tuple[int, Adapter]:
    """The same kind of device in vklab's own instance, which only answers questions and so needs no layers."""
    layers = os.environ.pop("VK_INSTANCE_LAYERS")
    try:
        found = adapters(False)
    finally:
        os.environ["VK_INSTANCE_LAYERS"] = layers
    for index, adapter in enumerate(found):
        if _identity(vk.vkGetPhysicalDeviceProperties(adapter.handle)) == _identity(wanted):
            return index, adapter
    raise Unsupported(f"vklab does not find {text(wanted.deviceName)}")


def _identity(properties: Any) -> tuple[Any, ...]:
    name = properties.deviceName
    return name if isinstance(name, str) else text(name), properties.deviceID, properties.driverVersion


def _as_enabled(adapter: Adapter, info: DeviceInfo) -> Adapter:
    extensions = info.extensions.decode().split()
    capabilities = replace(adapter.capabilities, reconverges=False)
    if MATRIX_EXTENSION not in extensions:
        reason = "ggml has not enabled cooperative matrices"
        capabilities = replace(capabilities, matrix_shapes=(), byte_matrix_shapes=(), why_no_matrices=reason)
    return replace(adapter, capabilities=capabilities, extensions=frozenset(), queue_family=info.queue_family)


class BorrowedBuffer(Buffer):
    """A range of a VkBuffer that ggml owns. `address` is that of the range, where it is needed."""

    def __init__(self, handle: int, offset: int, size: int, address: int = 0) -> None:
        self.handle = vk.ffi.cast("VkBuffer", handle)
        self.offset = offset
        self.size = size
        self.slack = 0
        self.address = address
        self._whole = None
