"""A list of steps, recorded once and replayed. Barriers follow from what each step reads and writes."""

import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import validation_messages
from vklab.gpu.binding import create, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.compiler import Shader, compile_shader, shader_hash
from vklab.gpu.pipeline import PUSH_BYTES, Pipeline
from vklab.gpu.reflection import reflect
from vklab.parallel import parallel_map

if TYPE_CHECKING:
    from vklab.gpu.device import Device

POISON = 0xFFFFFFFF  # NaN as f32 and as f16, −1 as an id
_WAIT_SLICE_NS = 100_000_000  # a wait holds back Ctrl-C


@dataclass(frozen=True)
class Dispatch:
    """Run `workgroups` workgroups of a shader.

    `values` gives the shader's specialization constants, push constants and storage blocks by their names in the
    GLSL; it may hold more than the shader uses. A block may be None if the shader will not touch it. A buffer given
    to a push constant is passed by address, for reading. A shader with the push constant `first_workgroup` may have
    more workgroups than the device's limit: it is then dispatched in pieces.
    """

    stage: str
    shader: Shader
    workgroups: int
    values: Mapping[str, Any]
    subgroup_size: int | None = None


@dataclass(frozen=True)
class Fill:
    target: Buffer
    word: int = POISON


@dataclass(frozen=True)
class Copy:
    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Timestamp:
    """Note the time at which every earlier step has finished."""


@dataclass(frozen=True)
class Barrier:
    """Make the next step wait for all earlier ones, even if it shares no buffer with them."""


Step = Dispatch | Fill | Copy | Timestamp | Barrier


def recipe(step: Dispatch, spirv: bytes) -> tuple[Any, ...]:
    """All that the driver is given to compile: the arguments of `Pipeline`."""
    constants = tuple((name, step.values[name]) for name in reflect(spirv).constants if name in step.values)
    return spirv, constants, step.subgroup_size


def build_pipelines(device: "Device", dispatches: Sequence[Dispatch]) -> list[Pipeline]:
    """The pipeline of each dispatch. New ones are compiled side by side."""
    if not dispatches:
        return []
    shaders, library = list({step.shader for step in dispatches}), shader_hash()
    if not device.watcher and any(shader.edit for shader in shaders):
        raise Unsupported(
            "Your own shader runs only in a child process: "
            "use it in %%shader, measure, sweep, compare, tune or the playground."
        )
    with device.phase("compile"):
        spirv = dict(zip(shaders, parallel_map(lambda shader: compile_shader(shader, library), shaders), strict=True))
    recipes = [recipe(step, spirv[step.shader]) for step in dispatches]
    distinct = list(set(recipes))
    with device.phase("pipeline creation"):
        built = dict(zip(distinct, parallel_map(lambda each: device.pipeline(*each), distinct), strict=True))
    return [built[each] for each in recipes]


class Program:
    def __init__(self, device: "Device", steps: Sequence[Step]) -> None:
        self._device, self._steps = device, list(steps)  # the steps keep their buffers alive
        try:
            self.pipelines = build_pipelines(device, [step for step in steps if isinstance(step, Dispatch)])
        finally:
            self._raise_validation_messages()  # they say more than a driver's refusal
        self.barriers = 0
        self._fence = create(self, device.handle, "Fence")
        pool = create(self, device.handle, "CommandPool", queueFamilyIndex=device.queue_family)
        request = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self._commands = vk.vkAllocateCommandBuffers(device.handle, request)[0]
        self._submission = vk.VkSubmitInfo(pCommandBuffers=[self._commands])
        self._timestamps = sum(isinstance(step, Timestamp) for step in steps)
        if self._timestamps:
            if not device.capabilities.timestamp_ns:
                raise Unsupported(f'{device.name} has no timestamps. Time it with clock="wall".')
            self._queries = create(
                self, device.handle, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._timestamps
            )
        if self.pipelines:
            descriptors = sum(len(pipeline.interface.buffers) for pipeline in self.pipelines)
            size = vk.VkDescriptorPoolSize(type=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptorCount=descriptors or 1)
            self._sets = create(self, device.handle, "DescriptorPool", maxSets=len(self.pipelines), pPoolSizes=[size])
        self._record()
        self._raise_validation_messages()

    def run(self, poll: bool = False) -> float:
        """Submit and wait. Returns the seconds that this took by the host's clock.

        A sleeping thread is woken tens of µs late. For timing, `poll` keeps it awake instead, as ggml does.
        """
        device = self._device
        with device.lock, device.phase("run") if self.pipelines else nullcontext():
            device.finish()
            vk.vkResetFences(device.handle, 1, [self._fence])
            start = time.perf_counter()
            try:
                vk.vkQueueSubmit(device.queue, 1, self._submission, self._fence)
            except KeyboardInterrupt:  # it is unknown whether the work went in, so the fence cannot be waited for
                vk.vkQueueWaitIdle(device.queue)
                raise
            device.unfinished = self
            while poll and vk.lib.vkGetFenceStatus(device.handle, self._fence) == vk.VK_NOT_READY:
                continue
            if not poll:
                self.wait()
            seconds = time.perf_counter() - start
            device.finish()
        self._raise_validation_messages()
        return seconds

    def wait(self) -> None:
        while True:
            try:
                return vk.vkWaitForFences(self._device.handle, 1, [self._fence], True, _WAIT_SLICE_NS)
            except vk.VkTimeout:
                continue

    def intervals_us(self) -> list[float]:
        """The times between the timestamps of the last run."""
        ticks = vk.ffi.new("uint64_t[]", self._timestamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(self._device.handle, self._queries, 0, len(ticks), 8 * len(ticks), ticks, 8, flags)
        tick_us = self._device.capabilities.timestamp_ns / 1000
        return [(ticks[index] - ticks[index - 1]) * tick_us for index in range(1, len(ticks))]

    def _raise_validation_messages(self) -> None:
        if self._device.validate and validation_messages:
            messages = validation_messages.copy()
            del validation_messages[: len(messages)]
            raise DeviceError("The validation layer reported:\n" + "\n".join(messages))

    def _record(self) -> None:
        commands, pipelines, queries = self._commands, iter(self.pipelines), iter(range(self._timestamps))
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        if self._timestamps:
            vk.vkCmdResetQueryPool(commands, self._queries, 0, self._timestamps)
        self._barrier(shaders_only=False)  # after earlier submissions
        read: set[Buffer] = set()
        written: set[Buffer] = set()
        transferred = demanded = False  # since the last barrier
        last_transfer = max((i for i, step in enumerate(self._steps) if isinstance(step, Fill | Copy)), default=-1)
        for index, step in enumerate(self._steps):
            if isinstance(step, Timestamp):
                vk.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, next(queries))
                continue
            if isinstance(step, Barrier):
                demanded = True
                continue
            pipeline = next(pipelines) if isinstance(step, Dispatch) else None
            reads, writes = _accesses(step, pipeline)
            if demanded or written & (reads | writes) or read & writes:
                self._barrier(shaders_only=not transferred and index > last_transfer)
                self.barriers += 1
                read, written, transferred, demanded = set(), set(), False, False
            read |= reads
            written |= writes
            transferred |= pipeline is None
            if isinstance(step, Fill):
                vk.vkCmdFillBuffer(commands, step.target.handle, step.target.offset, step.target.size, step.word)
            elif isinstance(step, Copy):
                source, target = step.source, step.target
                region = vk.VkBufferCopy(source.offset, target.offset, min(source.size, target.size))
                vk.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, [region])
            elif pipeline:
                self._dispatch(step, pipeline)
        self._barrier(shaders_only=False)  # before the host
        vk.vkEndCommandBuffer(commands)

    def _barrier(self, shaders_only: bool) -> None:
        before = after = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        writes, uses = vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        if not shaders_only:
            before |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT
            after |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT | vk.VK_PIPELINE_STAGE_HOST_BIT
            writes |= vk.VK_ACCESS_TRANSFER_WRITE_BIT
            uses |= vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=uses)
        vk.vkCmdPipelineBarrier(self._commands, before, after, 0, 1, [barrier], 0, None, 0, None)

    def _dispatch(self, step: Dispatch, pipeline: Pipeline) -> None:
        device, commands, interface = self._device, self._commands, pipeline.interface
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._sets, pSetLayouts=[pipeline.set_layout])
        descriptors = vk.vkAllocateDescriptorSets(device.handle, request)[0]
        buffers = {slot: step.values[name] or next(device.unused) for name, (slot, _) in interface.buffers.items()}
        ranges = vk.ffi.new("VkDescriptorBufferInfo[]", [(b.handle, b.offset, b.size) for b in buffers.values()])
        write = {
            "sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
            "dstSet": descriptors,
            "descriptorCount": 1,
            "descriptorType": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
        }
        updates = [write | {"dstBinding": slot, "pBufferInfo": ranges + index} for index, slot in enumerate(buffers)]
        vk.vkUpdateDescriptorSets(device.handle, len(updates), vk.ffi.new("VkWriteDescriptorSet[]", updates), 0, None)
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkCmdBindPipeline(commands, compute, pipeline.handle)
        vk.vkCmdBindDescriptorSets(commands, compute, pipeline.layout, 0, 1, [descriptors], 0, None)

        limit = device.capabilities.max_workgroups
        if step.workgroups > limit and "first_workgroup" not in interface.pushed:
            raise Unsupported(f"{step.shader.path} needs {step.workgroups:,} workgroups; the limit is {limit:,}.")
        for first in range(0, step.workgroups, limit):
            if first:
                self._barrier(shaders_only=True)  # the pieces may share atomics
            pushed = bytearray(PUSH_BYTES)
            for name, (offset, code) in interface.pushed.items():
                value: Any = first if name == "first_workgroup" else step.values[name]
                struct.pack_into(code, pushed, offset, value.address if code == "Q" else value)
            data = vk.ffi.from_buffer(pushed)
            vk.vkCmdPushConstants(commands, pipeline.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES, data)
            vk.vkCmdDispatch(commands, min(limit, step.workgroups - first), 1, 1)


def _accesses(step: Dispatch | Fill | Copy, pipeline: Pipeline | None) -> tuple[set[Buffer], set[Buffer]]:
    """The allocations that a step reads, and those that it writes."""
    if not isinstance(step, Dispatch):
        return {step.source.whole} if isinstance(step, Copy) else set(), {step.target.whole}
    assert pipeline
    blocks, pushed = pipeline.interface.buffers, pipeline.interface.pushed
    if missing := (blocks.keys() | pushed.keys()) - step.values.keys() - {"first_workgroup"}:
        file = f"your {step.shader.edit.file}" if step.shader.edit else step.shader.path
        raise ValueError(f"{file} declares {', '.join(sorted(missing))}, for which there is no value")
    used = {name: step.values[name] for name in [*blocks, *pushed] if isinstance(step.values.get(name), Buffer)}
    writes = {buffer.whole for name, buffer in used.items() if name in blocks and blocks[name][1]}
    return {buffer.whole for buffer in used.values()}, writes
