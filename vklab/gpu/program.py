"""A list of steps, recorded once and replayed. Barriers follow from what each step reads and writes."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import validation_messages
from vklab.gpu.binding import check, create, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.reflection import PUSH_BYTES, Interface
from vklab.gpu.steps import Barrier, Copy, Dispatch, Fill, Step, Timestamp, build_pipelines, push_constants

_POLL_S = 0.05  # a sleeping thread is woken tens of µs late, so a GPU is polled for this long first


class Program:
    """Steps that run in one submission. They are first turned into a list of vkCmd calls, which is then recorded.

    Attributes:
        pipelines: One for each dispatch.
        waits: For each dispatch, whether a barrier stands before it.
        barriers: How many stand between the steps.
    """

    def __init__(self, device: LogicalDevice, steps: Sequence[Step]) -> None:
        self._device = device
        steps = [device.instrument(step) for step in steps]
        try:
            self.pipelines = build_pipelines(device, [step for step in steps if isinstance(step, Dispatch)])
        finally:
            self._raise_validation_messages()  # they say more than a driver's refusal
        self.waits: list[bool] = []
        self.barriers = 0
        self._calls: list[tuple[Any, tuple[Any, ...]]] = []  # vkCmd functions, and what follows the command buffer
        self._writes: list[dict[str, Any]] = []  # the fields of a VkWriteDescriptorSet for each block
        self._mentions: dict[Buffer, _Mentions] = defaultdict(_Mentions)  # of each buffer that is a block
        self._other_buffers: set[Buffer] = set()  # to keep alive those that are not bound
        self._create_command_buffer()
        self._create_descriptor_pool()
        self._create_query_pool(len([step for step in steps if isinstance(step, Timestamp)]))
        self._add_steps(steps)
        self._write_structs = vk.ffi.new("VkWriteDescriptorSet[]", self._writes)
        self._record()

    def run(self) -> float:
        """Submit and wait. Returns the seconds that this took by the host's clock."""
        queue = self._device.queue
        phase = self._device.phase("run") if self.pipelines else nullcontext()
        with queue, phase:
            queue.finish()
            if not self._is_recorded:
                self._record()
            vk.lib.vkResetFences(self._device.handle, 1, self._fence)
            start = time.perf_counter()
            self._submit()
            if not self._device.capabilities.on_cpu:  # there, polling would take a core from the work
                self._poll_until(start + _POLL_S)
            queue.finish()
            seconds = time.perf_counter() - start
        self._raise_validation_messages()
        return seconds

    def rebind(self, changes: Mapping[Buffer, Buffer]) -> None:
        """Put other buffers in the place of some that are storage blocks. The new ones must be distinct.

        This takes tens of µs, where a new program takes a millisecond or more.
        """
        with self._device.queue:
            self._device.queue.finish()
            self._is_recorded = False
            moved = {new: self._mentions.pop(old) for old, new in changes.items()}  # all first: two may swap places
            for buffer, mentions in moved.items():
                mentions.point_to(buffer)
            self._mentions |= moved

    def intervals_us(self) -> list[float]:
        """The times between the timestamps of the last run."""
        ticks = vk.ffi.new("uint64_t[]", self._timestamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(self._device.handle, self._queries, 0, len(ticks), 8 * len(ticks), ticks, 8, flags)
        clock = self._device.capabilities
        elapsed_ticks = [(end - start) % 2**clock.timestamp_bits for start, end in pairwise(ticks)]
        return [each * clock.timestamp_ns / 1000 for each in elapsed_ticks]

    # Running.

    def _submit(self) -> None:
        queue = self._device.queue
        try:
            check(vk.lib.vkQueueSubmit(queue.handle, 1, self._submission, self._fence[0]), "vkQueueSubmit")
            queue.unfinished = self._fence, self
        except KeyboardInterrupt:  # it is unknown whether the work went in, so the fence cannot be waited for
            vk.vkQueueWaitIdle(queue.handle)
            raise

    def _poll_until(self, deadline: float) -> None:
        device = self._device.handle
        fence = self._fence[0]
        while time.perf_counter() < deadline and vk.lib.vkGetFenceStatus(device, fence) == vk.VK_NOT_READY:
            continue

    def _raise_validation_messages(self) -> None:
        if self._device.validate and validation_messages:
            messages = validation_messages.copy()
            del validation_messages[: len(messages)]  # another thread may have added more
            raise DeviceError("The validation layer reported:\n" + "\n".join(messages))

    # Recording.

    def _create_command_buffer(self) -> None:
        device = self._device.handle
        self._fence = vk.ffi.new("VkFence[]", [create(self, device, "Fence")])
        self._pool = create(self, device, "CommandPool", queueFamilyIndex=self._device.queue.family)
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._commands = vk.ffi.new("VkCommandBuffer[]", [vk.vkAllocateCommandBuffers(device, request)[0]])
        self._begin = _struct("CommandBufferBeginInfo")
        self._submission = _struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=self._commands)

    def _create_descriptor_pool(self) -> None:
        if not self.pipelines:
            return
        blocks = sum(len(pipeline.interface.buffers) for pipeline in self.pipelines)
        size = vk.VkDescriptorPoolSize(type=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptorCount=max(blocks, 1))
        self._descriptor_pool = create(
            self, self._device.handle, "DescriptorPool", maxSets=len(self.pipelines), pPoolSizes=[size]
        )

    def _create_query_pool(self, timestamps: int) -> None:
        self._timestamps = timestamps
        if not timestamps:
            return
        if not self._device.capabilities.timestamp_ns:
            raise Unsupported(f"{self._device.name} has no timestamps, so single dispatches cannot be timed.")
        self._queries = create(
            self, self._device.handle, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=timestamps
        )
        self._add("ResetQueryPool", self._queries, 0, timestamps)

    def _record(self) -> None:
        device = self._device.handle
        commands = self._commands[0]
        vk.lib.vkResetCommandPool(device, self._pool, 0)
        vk.lib.vkUpdateDescriptorSets(device, len(self._write_structs), self._write_structs, 0, vk.ffi.NULL)
        check(vk.lib.vkBeginCommandBuffer(commands, self._begin), "vkBeginCommandBuffer")
        for command, arguments in self._calls:
            command(commands, *arguments)
        check(vk.lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")
        self._is_recorded = True
        self._raise_validation_messages()

    # From steps to calls.

    def _add(self, command: str, *arguments: Any) -> None:
        self._calls.append((getattr(vk.lib, f"vkCmd{command}"), arguments))

    def _add_steps(self, steps: Sequence[Step]) -> None:
        pipelines = iter(self.pipelines)
        queries = iter(range(self._timestamps))
        last_transfer = max((index for index, step in enumerate(steps) if isinstance(step, Fill | Copy)), default=-1)
        pending = Accesses()  # of the steps since the last barrier
        is_barrier_demanded = False

        self._add_barrier(shaders_only=False)  # after earlier submissions
        for index, step in enumerate(steps):
            if isinstance(step, Timestamp):
                self._add("WriteTimestamp", vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, next(queries))
                continue
            if isinstance(step, Barrier):
                is_barrier_demanded = True
                continue
            if isinstance(step, Dispatch):
                pipeline = next(pipelines)
                accesses = Accesses.of_dispatch(step, pipeline.interface)
            else:
                accesses = Accesses.of_transfer(step)

            must_wait = is_barrier_demanded or pending.conflict_with(accesses)
            if must_wait:
                self._add_barrier(shaders_only=index > last_transfer and not pending.has_transfer)
                self.barriers += 1
                pending = Accesses()
                is_barrier_demanded = False
            pending.add(accesses)

            if isinstance(step, Dispatch):
                self.waits.append(must_wait)
                self._add_dispatch(step, pipeline)
            else:
                self._add_transfer(step)
        self._add_barrier(shaders_only=False)  # before the host reads

    def _add_barrier(self, shaders_only: bool) -> None:
        """Between shaders alone, or also between transfers and the host."""
        stages_before = stages_after = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT
        uses = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        if not shaders_only:
            stages_before |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT
            stages_after |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT | vk.VK_PIPELINE_STAGE_HOST_BIT
            writes |= vk.VK_ACCESS_TRANSFER_WRITE_BIT
            uses |= vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT
        barrier = _struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=uses)
        self._add("PipelineBarrier", stages_before, stages_after, 0, 1, barrier, 0, vk.ffi.NULL, 0, vk.ffi.NULL)

    def _add_transfer(self, step: Fill | Copy) -> None:
        target = step.target
        self._other_buffers.add(target)
        if isinstance(step, Fill):
            self._add("FillBuffer", target.handle, target.offset, target.size, step.word)
            return
        source = step.source
        self._other_buffers.add(source)
        region = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, min(source.size, target.size)))
        self._add("CopyBuffer", source.handle, target.handle, 1, region)

    def _add_dispatch(self, step: Dispatch, pipeline: Pipeline) -> None:
        interface = pipeline.interface
        arguments = step.arguments(interface)
        arguments |= {name: _placeholder(self._device) for name in interface.buffers if not arguments[name]}
        self._check_grid(step, interface)
        pushed = [arguments.get(name) for name in interface.pushed]
        self._other_buffers.update(value for value in pushed if isinstance(value, Buffer))
        descriptor_sets = vk.ffi.new("VkDescriptorSet[]", [self._descriptor_set(pipeline, arguments)])
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        self._add("BindPipeline", compute, pipeline.handle)
        self._add("BindDescriptorSets", compute, pipeline.layout, 0, 1, descriptor_sets, 0, vk.ffi.NULL)

        x, y, z = step.counts
        limit = self._device.capabilities.max_workgroups
        for first in range(0, x, limit):  # a grid past the limit goes in pieces
            if first:
                self._add_barrier(shaders_only=True)  # the pieces may share atomics
            data = vk.ffi.new("char[]", push_constants(interface, {"first_workgroup": first, **arguments}))
            for name, offset in interface.addresses.items():
                self._mentions[arguments[name]].addresses.append(vk.ffi.cast("uint64_t*", data + offset))
            self._add("PushConstants", pipeline.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES, data)
            self._add("Dispatch", min(limit, x - first), y, z)

    def _check_grid(self, step: Dispatch, interface: Interface) -> None:
        x, y, z = step.counts
        x_limit = self._device.capabilities.max_workgroups
        yz_limit = self._device.capabilities.max_workgroups_yz
        can_be_split = "first_workgroup" in interface.pushed
        if (x > x_limit and not can_be_split) or max(y, z) > yz_limit:
            raise Unsupported(
                f"{step.shader.title} needs {(x, y, z)} workgroups, and the limits are {(x_limit, yz_limit, yz_limit)}."
            )

    def _descriptor_set(self, pipeline: Pipeline, arguments: Mapping[str, Any]) -> Any:
        """A new set for the pipeline's blocks. `_record` writes their buffers into it."""
        request = vk.VkDescriptorSetAllocateInfo(
            descriptorPool=self._descriptor_pool, pSetLayouts=[pipeline.set_layout]
        )
        descriptor_set = vk.vkAllocateDescriptorSets(self._device.handle, request)[0]
        for name, block in pipeline.interface.buffers.items():
            buffer = arguments[name]
            bound_range = vk.ffi.new("VkDescriptorBufferInfo*", _bound_range(buffer))
            self._mentions[buffer].ranges.append(bound_range)
            self._writes.append(
                {
                    "sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                    "dstSet": descriptor_set,
                    "dstBinding": block.binding,
                    "descriptorCount": 1,
                    "descriptorType": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                    "pBufferInfo": bound_range,
                }
            )
        return descriptor_set


@dataclass
class _Mentions:
    """Pointers to the places where a program names one buffer."""

    ranges: list[Any] = field(default_factory=list)  # VkDescriptorBufferInfos
    addresses: list[Any] = field(default_factory=list)  # among the push constants

    def point_to(self, buffer: Buffer) -> None:
        for each in self.ranges:
            each[0] = _bound_range(buffer)
        for each in self.addresses:
            each[0] = buffer.address


@dataclass
class Accesses:
    """The allocations that some steps use, and those among them that they write."""

    used: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)
    has_transfer: bool = False

    @classmethod
    def of_dispatch(cls, step: Dispatch, interface: Interface) -> "Accesses":
        accesses = cls()
        for name, value in step.arguments(interface).items():
            if not isinstance(value, Buffer):
                continue
            accesses.used.add(value.whole)
            if name in interface.buffers and interface.buffers[name].is_writable:
                accesses.written.add(value.whole)
        return accesses

    @classmethod
    def of_transfer(cls, step: Fill | Copy) -> "Accesses":
        accesses = cls({step.target.whole}, {step.target.whole}, has_transfer=True)
        if isinstance(step, Copy):
            accesses.used.add(step.source.whole)
        return accesses

    def conflict_with(self, other: "Accesses") -> bool:
        return bool(self.written & other.used or self.used & other.written)

    def add(self, other: "Accesses") -> None:
        self.used |= other.used
        self.written |= other.written
        self.has_transfer = self.has_transfer or other.has_transfer


def _struct(name: str, **fields: Any) -> Any:
    """A pointer to a new Vk<name>, as `vk.lib` takes it."""
    struct_type = getattr(vk, f"Vk{name}")().sType
    return vk.ffi.new(f"Vk{name}*", {"sType": struct_type, **fields})


def _bound_range(buffer: Buffer) -> tuple[Any, int, int]:
    """The fields of a VkDescriptorBufferInfo."""
    return buffer.handle, buffer.offset, buffer.size + buffer.slack


def _placeholder(device: LogicalDevice) -> Buffer:
    """A buffer for a block that a shader will not touch. Each call gives another, or validation would see hazards."""
    if "placeholders" not in device.cache:
        whole = Buffer(device, 64 * 256)
        device.cache["placeholders"] = cycle([whole.view(offset, 16) for offset in range(0, whole.size, 256)])
    return next(device.cache["placeholders"])
