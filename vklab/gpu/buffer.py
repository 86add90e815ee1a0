"""Memory on the device."""

import copy
from typing import Any

import numpy as np

from vklab.gpu.binding import create, own, vk
from vklab.gpu.logical import LogicalDevice

# The binding lacks these two constants.
_USAGE_DEVICE_ADDRESS = 0x20000
_ALLOCATE_DEVICE_ADDRESS = 0x2


class Buffer:
    """A range of memory, freed when the last reference to it or to a view of it goes.

    Attributes:
        handle: The VkBuffer, in which the range starts at `offset` and has `size` bytes.
        slack: Bytes past the end that a shader's binding also covers.
        address: The range's device address.
        mapped: Its bytes, if it was made `on_host`. Otherwise the memory is device-local.
    """

    def __init__(self, device: LogicalDevice, size: int, on_host: bool = False) -> None:
        self.offset = 0
        self.size = size
        self.slack = 0
        self._whole: Buffer | None = None
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | _USAGE_DEVICE_ADDRESS
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        self.handle = create(self, device.handle, "Buffer", size=size, usage=usage)

        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
        memory_type = _memory_type(device, needs.memoryTypeBits, on_host)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=_ALLOCATE_DEVICE_ADDRESS)
        request = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=memory_type)
        memory = own(self, device.handle, "DeviceMemory", vk.vkAllocateMemory(device.handle, request, None))
        vk.vkBindBufferMemory(device.handle, self.handle, memory, 0)

        self.address = address_of(device, self.handle)
        if on_host:
            self.mapped = np.frombuffer(vk.vkMapMemory(device.handle, memory, 0, size, 0), np.uint8)

    @property
    def whole(self) -> "Buffer":
        """The allocation that this is a view of, or itself."""
        return self._whole or self

    def view(self, offset: int, size: int) -> "Buffer":
        """A part of this buffer, in bytes. To bind it, keep `offset` a multiple of 256."""
        if offset < 0 or offset + size > self.size:
            raise ValueError(f"bytes {offset} to {offset + size} lie outside a buffer of {self.size}")
        part = copy.copy(self)
        part._whole = self.whole
        part.size = size
        part.slack = 0
        part.offset += offset
        part.address += offset
        return part


def address_of(device: LogicalDevice, handle: Any) -> int:
    """The device address of a VkBuffer. Its handle may be given as a number."""
    query = vk.VkBufferDeviceAddressInfo(buffer=vk.ffi.cast("VkBuffer", handle))
    return vk.lib.vkGetBufferDeviceAddress(device.handle, vk.ffi.addressof(query))


def _memory_type(device: LogicalDevice, allowed_bits: int, on_host: bool) -> int:
    """The index of the first memory type that suits."""
    allowed = [(index, flags) for index, flags in enumerate(device.memory_types) if allowed_bits & (1 << index)]

    def having(wanted: int) -> list[int]:
        return [index for index, flags in allowed if flags & wanted == wanted]

    if not on_host:
        return having(vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)[0]
    mappable = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    cached = having(mappable | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)  # uncached memory is many times slower to read
    return (cached or having(mappable))[0]
