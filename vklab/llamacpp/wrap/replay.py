"""From a block's steps to the commands that layer.c replays.

The steps are laid out once for each kind of block and batch size, on stand-in buffers. A block's own commands are a
copy of those, with its addresses and descriptor sets filled in.
"""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from ctypes import c_uint8, c_uint32, c_uint64
from typing import Any

from vklab.errors import Unsupported
from vklab.gpu.binding import check, create, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Accesses
from vklab.gpu.reflection import PUSH_BYTES
from vklab.gpu.steps import Dispatch, push_constants
from vklab.llamacpp.wrap.device import BorrowedBuffer

Range = tuple[int, int, int]  # a VkDescriptorBufferInfo: handle, offset and size

_SETS_PER_POOL = 256
_BLOCKS_PER_SET = 32  # more than any shader has
_RANGE_BYTES = 24
_SPARE_RANGE_BYTES = 256


class Command(ctypes.Structure):
    """As in hooks.h."""

    _fields_ = (
        ("pipeline", c_uint64),
        ("layout", c_uint64),
        ("set", c_uint64),
        ("grid", c_uint32 * 3),
        ("waits", c_uint32),
        ("push_constants", c_uint8 * PUSH_BYTES),
    )


class Role(BorrowedBuffer):
    """Stands for a buffer that differs from block to block, such as "x" or "down"."""

    def __init__(self, name: str) -> None:
        super().__init__(0, 0, 0)
        self.name = name


def handle_value(handle: Any) -> int:
    return int(vk.ffi.cast("uintptr_t", handle))


def range_of(buffer: Buffer) -> Range:
    return handle_value(buffer.handle), buffer.offset, buffer.size


class _Bindings:
    """What one command's descriptor set holds: for each binding a range, a role's name, or None if it is not used."""

    def __init__(self, pipeline: Pipeline, contents: dict[int, Range | str | None]) -> None:
        self.pipeline = pipeline
        self.contents = contents
        self.roles = [each for each in contents.values() if isinstance(each, str)]
        self.text = repr(contents)  # as a key: a string's hash is computed only once


class Template:
    """The commands of a kind of block at one batch size. It keeps their pipelines and scratch buffers alive."""

    def __init__(self, device: Device, steps: Sequence[Dispatch], pipelines: Sequence[Pipeline]) -> None:
        self._steps = steps
        self._commands: list[Command] = []
        self._bindings: list[_Bindings] = []  # for each command
        self._addresses: list[tuple[int, str]] = []  # where in the commands' bytes a role's address goes
        pending = Accesses()
        for step, pipeline in zip(steps, pipelines, strict=True):
            accesses = Accesses.of_dispatch(step, pipeline.interface)
            must_wait = pending.conflict_with(accesses)
            if must_wait:
                pending = Accesses()
            pending.add(accesses)
            self._add(device, step, pipeline, must_wait)
        self._bytes = b"".join(map(bytes, self._commands))

    def _add(self, device: Device, step: Dispatch, pipeline: Pipeline, must_wait: bool) -> None:
        interface = pipeline.interface
        arguments = step.arguments(interface)
        contents = {block.binding: _content(arguments[name]) for name, block in interface.buffers.items()}
        offsets = {name: offset for name, (offset, _) in interface.pushed.items()} | interface.addresses
        x, y, z = step.counts
        limit = device.capabilities.max_workgroups
        if x > limit and "first_workgroup" not in interface.pushed:
            raise Unsupported(f"{step.shader.title} needs {x} workgroups, and the limit is {limit}")
        for first in range(0, x, limit):  # a grid past the limit goes in pieces, which may share atomics
            start = len(self._commands) * ctypes.sizeof(Command) + Command.push_constants.offset
            for name, offset in offsets.items():
                if isinstance(arguments.get(name), Role):
                    self._addresses.append((start + offset, arguments[name].name))
            pushed = push_constants(interface, {"first_workgroup": first, **arguments})
            command = Command(
                pipeline=handle_value(pipeline.handle),
                layout=handle_value(pipeline.layout),
                grid=(min(limit, x - first), y, z),
                waits=must_wait or first > 0,
                push_constants=(c_uint8 * PUSH_BYTES).from_buffer_copy(pushed),
            )
            self._commands.append(command)
            self._bindings.append(_Bindings(pipeline, contents))

    def fill(self, addresses: Mapping[str, int], ranges: Mapping[str, Range], sets: "DescriptorSets") -> Any:
        """An array of `Command` for one block. Both mappings are by the roles' names."""
        commands = (Command * len(self._commands)).from_buffer_copy(self._bytes)
        for offset, role in self._addresses:
            struct.pack_into("Q", commands, offset, addresses[role])
        for index, bindings in enumerate(self._bindings):
            commands[index].set = sets.holding(bindings, ranges)
        return commands


def _content(buffer: Buffer | None) -> Range | str | None:
    if isinstance(buffer, Role):
        return buffer.name
    return range_of(buffer) if buffer else None


class DescriptorSets:
    """Sets by their contents. Most steps touch only the scratch, so all blocks and batch sizes share theirs.

    `spare` is bound where a shader declares a block that it will not touch.
    """

    def __init__(self, device: Device, spare: Buffer) -> None:
        self._device = device
        self._spare = spare
        self._spare_handle = handle_value(spare.handle)
        self._spare_offset = 0
        self._known: dict[tuple[Any, ...], int] = {}
        self._request = vk.ffi.new("VkDescriptorSetAllocateInfo*")
        self._request.sType = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO
        self._request.descriptorSetCount = 1
        self._ranges = vk.ffi.new("VkDescriptorBufferInfo[]", _BLOCKS_PER_SET)
        self._range_words = vk.ffi.buffer(self._ranges)
        self._writes = vk.ffi.new("VkWriteDescriptorSet[]", _BLOCKS_PER_SET)
        for index, write in enumerate(self._writes):
            write.sType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.descriptorCount = 1
            write.descriptorType = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
            write.pBufferInfo = self._ranges + index

    def holding(self, bindings: _Bindings, ranges: Mapping[str, Range]) -> int:
        """`ranges` is by the roles' names."""
        key = (bindings.pipeline, bindings.text, *[ranges[role] for role in bindings.roles])
        if key not in self._known:
            bound = [ranges[each] if isinstance(each, str) else each for each in bindings.contents.values()]
            self._known[key] = self._write(self._allocate(bindings.pipeline), list(bindings.contents), bound)
        return self._known[key]

    def _allocate(self, pipeline: Pipeline) -> Any:
        if len(self._known) % _SETS_PER_POOL == 0:
            blocks = _SETS_PER_POOL * _BLOCKS_PER_SET
            size = vk.VkDescriptorPoolSize(type=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptorCount=blocks)
            pool = create(self, self._device.handle, "DescriptorPool", maxSets=_SETS_PER_POOL, pPoolSizes=[size])
            self._request.descriptorPool = pool
        layouts = vk.ffi.new("VkDescriptorSetLayout[]", [pipeline.set_layout])
        self._request.pSetLayouts = layouts
        result = vk.ffi.new("VkDescriptorSet*")
        check(vk.lib.vkAllocateDescriptorSets(self._device.handle, self._request, result), "vkAllocateDescriptorSets")
        return result[0]

    def _write(self, descriptor_set: Any, bindings: Sequence[int], ranges: Sequence[Range | None]) -> int:
        for index, (binding, bound) in enumerate(zip(bindings, ranges, strict=True)):
            struct.pack_into("3Q", self._range_words, _RANGE_BYTES * index, *(bound or self._spare_range()))
            write = self._writes[index]
            write.dstSet = descriptor_set
            write.dstBinding = binding
        vk.lib.vkUpdateDescriptorSets(self._device.handle, len(bindings), self._writes, 0, vk.ffi.NULL)
        return handle_value(descriptor_set)

    def _spare_range(self) -> Range:
        """Each call gives another, or the validation layer would see hazards."""
        self._spare_offset = (self._spare_offset + _SPARE_RANGE_BYTES) % self._spare.size
        return self._spare_handle, self._spare_offset, 16
