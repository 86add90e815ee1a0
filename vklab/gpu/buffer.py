"""Memory on the device."""

import copy

import numpy as np

from vklab.gpu.binding import create, own, vk
from vklab.gpu.logical import LogicalDevice

# The binding lacks these two constants.
_USAGE_DEVICE_ADDRESS = 0x20000
_ALLOCATE_DEVICE_ADDRESS = 0x2


class Buffer:
    """A range of device-local memory, freed when the last reference to it or to a view of it goes."""

    def __init__(self, device: LogicalDevice, size: int, on_host: bool = False) -> None:
        self.offset, self.size = 0, size
        self.slack = 0  # bytes past the end that a shader's binding also covers
        self._whole: Buffer | None = None
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | _USAGE_DEVICE_ADDRESS
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        self.handle = create(self, device.handle, "Buffer", size=size, usage=usage)
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
        wanted = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        if on_host:
            wanted = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        types = device.memory_types
        fitting = [i for i, flags in enumerate(types) if needs.memoryTypeBits >> i & 1 and flags & wanted == wanted]
        # Reading back from uncached memory is many times slower.
        chosen = max(fitting, key=lambda i: on_host and types[i] & vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=_ALLOCATE_DEVICE_ADDRESS)
        request = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=chosen)
        memory = own(self, device.handle, "DeviceMemory", vk.vkAllocateMemory(device.handle, request, None))
        vk.vkBindBufferMemory(device.handle, self.handle, memory, 0)
        query = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
        self.address: int = vk.lib.vkGetBufferDeviceAddress(device.handle, vk.ffi.addressof(query))
        if on_host:
            self.mapped = np.frombuffer(vk.vkMapMemory(device.handle, memory, 0, size, 0), np.uint8)

    @property
    def whole(self) -> "Buffer":
        """The allocation that this is a view of, or itself."""
        return self._whole or self

    def view(self, offset: int, size: int) -> "Buffer":
        """A part of this buffer. To bind it, keep `offset` a multiple of 256."""
        if offset < 0 or offset + size > self.size:
            raise ValueError(f"bytes {offset} to {offset + size} lie outside a buffer of {self.size}")
        part = copy.copy(self)
        part._whole, part.size, part.slack = self.whole, size, 0
        part.offset += offset
        part.address += offset
        return part
