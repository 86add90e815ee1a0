"""A list of steps, recorded once and replayed. Barriers follow from what each step reads and writes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import cycle, pairwise
from typing import Any

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import validation_messages
from vklab.gpu.binding import check, create, vk
from vklab.gpu.buffer import Buffer
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.pipeline import PUSH_BYTES, Pipeline
from vklab.gpu.steps import Barrier, Copy, Dispatch, Fill, Step, Timestamp, build_pipelines, push_constants

_POLL_S = 0.05  # a sleeping thread is woken tens of µs late, so a GPU is polled for this long first


class Program:
    """`pipelines` has an entry for each dispatch, and so has `waits`: whether a barrier stands before it."""

    def __init__(self, device: LogicalDevice, steps: Sequence[Step]) -> None:
        self._device = device
        steps = [device.instrument(step) for step in steps]
        try:
            self.pipelines = build_pipelines(device, [step for step in steps if isinstance(step, Dispatch)])
        finally:
            self._raise_validation_messages()  # they say more than a driver's refusal
        self.barriers = 0
        self.waits: list[bool] = []
        self._buffers: set[Buffer] = set()  # to keep them alive
        self._bindings: dict[Buffer, list[Any]] = {}  # where each buffer stands in `_descriptors`
        self._descriptors: list[dict[str, Any]] = []
        self._calls: list[tuple[Any, tuple[Any, ...]]] = []
        self._fence = vk.ffi.new("VkFence[]", [create(self, device.handle, "Fence")])
        pool = create(self, device.handle, "CommandPool", queueFamilyIndex=device.queue.family)
        request = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self._commands = vk.ffi.new("VkCommandBuffer[]", [vk.vkAllocateCommandBuffers(device.handle, request)[0]])
        self._pool, self._submission = pool, _struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=self._commands)
        self._timestamps = sum(isinstance(step, Timestamp) for step in steps)
        if self._timestamps:
            if not device.capabilities.timestamp_ns:
                raise Unsupported(f"{device.name} has no timestamps, so single dispatches cannot be timed.")
            self._queries = create(
                self, device.handle, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._timestamps
            )
            self._add("ResetQueryPool", self._queries, 0, self._timestamps)
        if self.pipelines:
            descriptors = sum(len(pipeline.interface.buffers) for pipeline in self.pipelines)
            size = vk.VkDescriptorPoolSize(type=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, descriptorCount=descriptors or 1)
            self._sets = create(self, device.handle, "DescriptorPool", maxSets=len(self.pipelines), pPoolSizes=[size])
        self._lay_out(steps)
        self._writes = vk.ffi.new("VkWriteDescriptorSet[]", self._descriptors)
        self._begin = _struct("CommandBufferBeginInfo")
        self._record()

    def run(self) -> float:
        """Submit and wait. Returns the seconds that this took by the host's clock."""
        device, queue, lib = self._device, self._device.queue, vk.lib
        with queue, device.phase("run") if self.pipelines else nullcontext():
            queue.finish()
            if not self._recorded:
                self._record()
            lib.vkResetFences(device.handle, 1, self._fence)
            fence, start = self._fence[0], time.perf_counter()
            try:
                check(lib.vkQueueSubmit(queue.handle, 1, self._submission, fence), "vkQueueSubmit")
                queue.unfinished = self._fence, self
            except KeyboardInterrupt:  # it is unknown whether the work went in, so the fence cannot be waited for
                vk.vkQueueWaitIdle(queue.handle)
                raise
            end = 0 if device.capabilities.on_cpu else start + _POLL_S
            while time.perf_counter() < end and lib.vkGetFenceStatus(device.handle, fence) == vk.VK_NOT_READY:
                continue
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
            self._recorded = False
            for new, ranges in [(new, self._bindings.pop(old)) for old, new in changes.items()]:
                self._bindings[new] = ranges
                for each in ranges:
                    each[0] = new.handle, new.offset, new.size + new.slack

    def intervals_us(self) -> list[float]:
        """The times between the timestamps of the last run."""
        ticks = vk.ffi.new("uint64_t[]", self._timestamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(self._device.handle, self._queries, 0, len(ticks), 8 * len(ticks), ticks, 8, flags)
        limits = self._device.capabilities
        return [(end - start) % 2**limits.timestamp_bits * limits.timestamp_ns / 1000 for start, end in pairwise(ticks)]

    def _raise_validation_messages(self) -> None:
        if self._device.validate and validation_messages:
            messages = validation_messages.copy()
            del validation_messages[: len(messages)]
            raise DeviceError("The validation layer reported:\n" + "\n".join(messages))

    def _record(self) -> None:
        device, commands, lib = self._device.handle, self._commands[0], vk.lib
        lib.vkResetCommandPool(device, self._pool, 0)
        lib.vkUpdateDescriptorSets(device, len(self._writes), self._writes, 0, vk.ffi.NULL)
        check(lib.vkBeginCommandBuffer(commands, self._begin), "vkBeginCommandBuffer")
        for command, arguments in self._calls:
            command(commands, *arguments)
        check(lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")
        self._recorded = True
        self._raise_validation_messages()

    def _add(self, command: str, *arguments: Any) -> None:
        self._calls.append((getattr(vk.lib, f"vkCmd{command}"), arguments))

    def _lay_out(self, steps: Sequence[Step]) -> None:
        pipelines, queries = iter(self.pipelines), iter(range(self._timestamps))
        self._barrier(shaders_only=False)  # after earlier submissions
        read: set[Buffer] = set()
        written: set[Buffer] = set()
        transferred = demanded = False  # since the last barrier
        last_transfer = max((i for i, step in enumerate(steps) if isinstance(step, Fill | Copy)), default=-1)
        for index, step in enumerate(steps):
            if isinstance(step, Timestamp):
                self._add("WriteTimestamp", vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, next(queries))
                continue
            if isinstance(step, Barrier):
                demanded = True
                continue
            pipeline = next(pipelines) if isinstance(step, Dispatch) else None
            reads, writes = _accesses(step, pipeline)
            if wait := bool(demanded or written & (reads | writes) or read & writes):
                self._barrier(shaders_only=not transferred and index > last_transfer)
                self.barriers += 1
                read, written, transferred, demanded = set(), set(), False, False
            read |= reads
            written |= writes
            if isinstance(step, Fill):
                self._add("FillBuffer", step.target.handle, step.target.offset, step.target.size, step.word)
            elif isinstance(step, Copy):
                source, target = step.source, step.target
                region = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, min(source.size, target.size)))
                self._add("CopyBuffer", source.handle, target.handle, 1, region)
            if isinstance(step, Dispatch) and pipeline:
                self.waits.append(wait)
                self._dispatch(step, pipeline)
            else:
                transferred = True
                self._buffers |= reads | writes
        self._barrier(shaders_only=False)  # before the host

    def _barrier(self, shaders_only: bool) -> None:
        before = after = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        writes, uses = vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        if not shaders_only:
            before |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT
            after |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT | vk.VK_PIPELINE_STAGE_HOST_BIT
            writes |= vk.VK_ACCESS_TRANSFER_WRITE_BIT
            uses |= vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT
        barrier = _struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=uses)
        self._add("PipelineBarrier", before, after, 0, 1, barrier, 0, vk.ffi.NULL, 0, vk.ffi.NULL)

    def _dispatch(self, step: Dispatch, pipeline: Pipeline) -> None:
        device, interface, compute = self._device, pipeline.interface, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        arguments = step.arguments(interface)
        self._buffers.update(value for name in interface.pushed if isinstance(value := arguments.get(name), Buffer))
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._sets, pSetLayouts=[pipeline.set_layout])
        descriptors = vk.ffi.new("VkDescriptorSet[]", [vk.vkAllocateDescriptorSets(device.handle, request)[0]])
        write = {
            "sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
            "dstSet": descriptors[0],
            "descriptorCount": 1,
            "descriptorType": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
        }
        for name, (slot, *_) in interface.buffers.items():
            buffer = arguments[name] or next(_stand_ins(device))
            extent = vk.ffi.new("VkDescriptorBufferInfo*", (buffer.handle, buffer.offset, buffer.size + buffer.slack))
            self._bindings.setdefault(buffer, []).append(extent)
            self._descriptors.append(write | {"dstBinding": slot, "pBufferInfo": extent})
        self._add("BindPipeline", compute, pipeline.handle)
        self._add("BindDescriptorSets", compute, pipeline.layout, 0, 1, descriptors, 0, vk.ffi.NULL)

        x, y, z = step.counts
        limit, yz_limit = device.capabilities.max_workgroups, device.capabilities.max_workgroups_yz
        if (x > limit and "first_workgroup" not in interface.pushed) or max(y, z) > yz_limit:
            raise Unsupported(
                f"{step.shader.title} needs {(x, y, z)} workgroups, and the limits are {(limit, yz_limit, yz_limit)}."
            )
        for first in range(0, x, limit):
            if first:
                self._barrier(shaders_only=True)  # the pieces may share atomics
            data = vk.ffi.from_buffer(push_constants(interface, {"first_workgroup": first, **arguments}))
            self._add("PushConstants", pipeline.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES, data)
            self._add("Dispatch", min(limit, x - first), y, z)


def _struct(name: str, **fields: Any) -> Any:
    """A pointer to a new Vk<name>, as `vk.lib` takes it."""
    return vk.ffi.new(f"Vk{name}*", {"sType": getattr(vk, f"Vk{name}")().sType, **fields})


def _stand_ins(device: LogicalDevice) -> Iterator[Buffer]:
    """For blocks that a shader will not touch. They do not overlap, or validation would see hazards."""
    if "stand-ins" not in device.cache:
        whole = Buffer(device, 64 * 256)
        device.cache["stand-ins"] = cycle([whole.view(offset, 16) for offset in range(0, whole.size, 256)])
    return device.cache["stand-ins"]


def _accesses(step: Dispatch | Fill | Copy, pipeline: Pipeline | None) -> tuple[set[Buffer], set[Buffer]]:
    """The allocations that a step reads, and those that it writes."""
    if not isinstance(step, Dispatch):
        return {step.source.whole} if isinstance(step, Copy) else set(), {step.target.whole}
    assert pipeline
    blocks = pipeline.interface.buffers
    used = {
        name: value.whole for name, value in step.arguments(pipeline.interface).items() if isinstance(value, Buffer)
    }
    return set(used.values()), {buffer for name, buffer in used.items() if name in blocks and blocks[name][1]}
