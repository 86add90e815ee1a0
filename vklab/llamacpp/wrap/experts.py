"""The experts' matrices, which stay in the buffers that ggml allocates for them.

The kernels' layout is a little larger than ggml's, so each such tensor is made to look that large while ggml allocates
it. llama.cpp then counts the room when it fits a model. Its upload of the tensor is put off until a graph shows who
reads it. Then the tensor is written from the model's file, in the kernels' layout or in ggml's.
"""

import ctypes
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vklab.errors import Unsupported
from vklab.gpu.buffer import Buffer, address_of
from vklab.gpu.device import Device
from vklab.kernels.layout import ceil_div
from vklab.kernels.resident import matrix_bytes
from vklab.llamacpp.graph import Tensor
from vklab.llamacpp.wrap.blocks import NotOurs
from vklab.llamacpp.wrap.device import BorrowedBuffer, BorrowedDevice, DeviceInfo
from vklab.llamacpp.wrap.repacking import FileMatrices, Upload, Uploader
from vklab.llamacpp.wrap.tensors import Node, RunningGgml
from vklab.models.files import StoredTensor, local_file
from vklab.models.gguf_header import read_header
from vklab.moe.formats import FORMATS

# A name only decides which tensors get room. blocks.py decides what is computed from them.
_EXPERTS_NAME = re.compile(rb".*ffn_(gate|up|down|gate_up)_exps\.weight")
_ALIGNMENT = 256  # of a repacked matrix
_SAMPLE_BYTES = 4096

_kept_descriptors: set[int] = set()  # vklab's own, for the files of the models that are loaded


class NewBuffer(NamedTuple):
    """A VkBuffer that ggml has created."""

    device: DeviceInfo
    handle: int
    size: int


class Contents(Enum):
    """What a tensor's room holds."""

    NOTHING = auto()
    FOR_GGML = auto()
    FOR_KERNELS = auto()


@dataclass(eq=False)
class ExpertTensor:
    """One of the model's tensors.

    Attributes:
        whole: The tensor in the model's file.
        room: Its bytes on the device, with the extra room.
        parts: For each matrix in it, which is two for a merged gate and up: where it goes in the kernels' layout.
        owner: The ggml buffer with which it is freed.
        was_given_back: llama.cpp has needed it after it was repacked. It then stays there, since each change is slow.
    """

    whole: FileMatrices
    room: Buffer
    parts: list[Upload]
    owner: int
    buffer_type: int
    is_verified: bool = False
    contents: Contents = Contents.FOR_GGML
    was_given_back: bool = False


@dataclass
class _Allocation:
    """The tensors that ggml is allocating."""

    all_nodes: list[Node]
    expert_nodes: list[Node]
    buffer_type: int
    strides: list[int] = field(default_factory=list)  # the last stride of each expert node, to be put back

    def restore_shapes(self) -> None:
        for node, stride in zip(self.expert_nodes, self.strides, strict=True):
            node.sizes[3] = 1
            node.strides[3] = stride


class ExpertStore:
    """The tensors on the first Vulkan device that gets any.

    Attributes:
        device: That device, once there is one.
        changes: Counts the times that tensors have changed their layout.
    """

    def __init__(self, ggml: RunningGgml, layout: str) -> None:
        self.device: Device | None = None
        self.tensors: dict[Tensor, ExpertTensor] = {}
        self.changes = 0
        self._ggml = ggml
        self._layout = layout
        self._buffer_type: int | None = None
        self._allocations: dict[int, _Allocation] = {}  # by ggml's context
        self._open_files: dict[int, ExitStack] = {}  # by owner
        self._uploader = Uploader()
        self._obstacle = "they were not loaded from a GGUF file in the usual way"

    def make_room(self, context: int, buffer_type: int) -> None:
        """Give each tensor a second slice along its fourth axis, whose stride ggml then adds to its size."""
        is_vulkan = re.fullmatch(rb"Vulkan\d+", self._ggml.backend_buft_name(buffer_type))
        if not is_vulkan or self._buffer_type not in (None, buffer_type):
            return
        all_nodes = [node for node in self._ggml.tensors_of(context) if not node.data]
        allocation = _Allocation(all_nodes, [node for node in all_nodes if _holds_experts(node)], buffer_type)
        for node in allocation.expert_nodes:
            extra_bytes = self._room_bytes(node) - self._ggml.nbytes(node.address)
            allocation.strides.append(node.strides[3])
            node.sizes[3] = 2
            node.strides[3] = extra_bytes
        if allocation.expert_nodes:
            self._allocations[context] = allocation

    def give_up_room(self, context: int) -> bool:
        """After ggml has failed to allocate, undo `make_room`. Returns whether there was any to undo."""
        allocation = self._allocations.pop(context, None)
        if not allocation:
            return False
        allocation.restore_shapes()
        for node in allocation.all_nodes:  # some may point into buffers that ggml has freed again
            node.buffer = 0
            node.data = 0
        self._obstacle = "the device has no room for the kernels' layout, which is a little larger"
        return True

    def adopt(self, context: int, owner: int | None, new_buffers: Sequence[NewBuffer]) -> None:
        """Undo `make_room`, and note where the tensors lie. There is no `owner` if nothing was allocated."""
        allocation = self._allocations.pop(context, None)
        if not allocation:
            return
        allocation.restore_shapes()
        if not owner:
            return
        try:
            self._adopt(allocation, owner, self._vulkan_buffers(context, new_buffers))
        except (Unsupported, ValueError) as error:
            self._obstacle = str(error)

    def defer_upload(self, address: Tensor, data: int, size: int) -> bool:
        """Whether llama.cpp may skip writing these bytes to a tensor, since `arrange` will find them in the file."""
        tensor = self.tensors.get(address)
        if not tensor or size != self._ggml.nbytes(address):
            return False
        sample = _sample_in_file(tensor)
        if ctypes.string_at(data, len(sample)) != sample:
            return False
        tensor.is_verified = True
        tensor.contents = Contents.NOTHING
        return True

    def release(self, owner: int) -> bool:
        """Forget the tensors of a buffer that ggml is freeing. Returns whether it had any."""
        if owner not in self._open_files:
            return False
        self._open_files.pop(owner).close()
        self.tensors = {address: tensor for address, tensor in self.tensors.items() if tensor.owner != owner}
        return True

    def find(self, address: Tensor) -> ExpertTensor:
        """A tensor that the kernels may have. Raises `NotOurs` for any other."""
        tensor = self.tensors.get(address)
        if not tensor:
            raise NotOurs(self._why_absent(Node.from_address(address)))
        if tensor.was_given_back:
            raise NotOurs("llama.cpp has needed its experts for an earlier batch")
        if not tensor.is_verified:
            self._verify(tensor)
        return tensor

    def arrange(self, for_kernels: Iterable[ExpertTensor], for_ggml: Iterable[ExpertTensor]) -> None:
        """Bring each tensor into the layout that its reader needs."""
        to_repack = [tensor for tensor in dict.fromkeys(for_kernels) if tensor.contents is not Contents.FOR_KERNELS]
        to_restore = [tensor for tensor in for_ggml if tensor.contents is not Contents.FOR_GGML]
        uploads = [part for tensor in to_repack for part in tensor.parts]
        uploads += [Upload(tensor.whole, "gguf", tensor.room) for tensor in to_restore]
        if self.device:
            self._uploader.run(self.device, uploads)
        for tensor in to_repack:
            tensor.contents = Contents.FOR_KERNELS
        for tensor in to_restore:
            tensor.was_given_back = tensor.contents is Contents.FOR_KERNELS
            tensor.contents = Contents.FOR_GGML
        if uploads:
            self.changes += 1

    def _part_bytes(self, node: Node) -> int:
        cols, rows, experts, _ = node.sizes
        return matrix_bytes(self._layout, node.format, experts, rows // _part_count(node), cols)

    def _room_bytes(self, node: Node) -> int:
        repacked_bytes = _part_count(node) * (self._part_bytes(node) + _ALIGNMENT)
        return max(repacked_bytes, self._ggml.nbytes(node.address))

    def _vulkan_buffers(self, context: int, new_buffers: Sequence[NewBuffer]) -> dict[int, Buffer]:
        """For each of ggml's buffers, its VkBuffer. They were created in the order of their tensors."""
        own = list(dict.fromkeys(node.buffer for node in self._ggml.tensors_of(context) if node.buffer))
        if [self._ggml.backend_buffer_get_size(each) for each in own] != [each.size for each in new_buffers]:
            raise Unsupported("vklab's Vulkan layer has not seen ggml allocate its experts")
        if not self.device:
            self.device = BorrowedDevice(new_buffers[0].device)
        pairs = zip(own, new_buffers, strict=True)
        return {
            buffer: BorrowedBuffer(new.handle, 0, new.size, address_of(self.device, new.handle))
            for buffer, new in pairs
        }

    def _adopt(self, allocation: _Allocation, owner: int, buffers: dict[int, Buffer]) -> None:
        self._buffer_type = allocation.buffer_type
        self._open_files[owner] = ExitStack()
        in_files = _tensors_of_open_files(self._open_files[owner])
        for node in allocation.expert_nodes:
            stored = in_files.get(node.name.decode())
            cols, rows, experts, _ = node.sizes
            if not stored or (stored.format, stored.shape) != (node.format, (experts, rows, cols)):
                continue
            whole = FileMatrices(stored.file.name, stored.offset, node.strides[2], node.format, (experts, rows, cols))
            offset = node.data - self._ggml.backend_buffer_get_base(node.buffer)
            room = buffers[node.buffer].view(offset, self._room_bytes(node))
            parts = self._parts(node, whole, room)
            self.tensors[node.address] = ExpertTensor(whole, room, parts, owner, allocation.buffer_type)
        self._uploader.expect(sum(tensor.room.size for tensor in self.tensors.values() if tensor.owner == owner))

    def _parts(self, node: Node, whole: FileMatrices, room: Buffer) -> list[Upload]:
        experts, rows, cols = whole.shape
        count = _part_count(node)
        size = self._part_bytes(node)
        parts = []
        end = room.offset
        for index in range(count):
            offset = whole.offset + index * whole.stride // count
            source = replace(whole, offset=offset, shape=(experts, rows // count, cols))
            start = ceil_div(end, _ALIGNMENT) * _ALIGNMENT
            parts.append(Upload(source, self._layout, room.view(start - room.offset, size)))
            end = start + size
        return parts

    def _verify(self, tensor: ExpertTensor) -> None:
        """What llama.cpp has loaded must be what vklab finds at that place in the file."""
        assert self.device
        sample = _sample_in_file(tensor)
        if self.device.read(tensor.room.view(0, len(sample)), np.uint8).tobytes() != sample:
            raise NotOurs("its experts are not those in the model's file")
        tensor.is_verified = True

    def _why_absent(self, node: Node) -> str:
        buffer_type = self._ggml.backend_buffer_get_type(node.buffer)
        name = self._ggml.backend_buft_name(buffer_type).decode()
        if name.startswith("CPU") or self._ggml.backend_buffer_is_host(node.buffer):
            return "its experts are on the CPU"
        if not name.startswith("Vulkan") or self._buffer_type not in (None, buffer_type):
            return f"its experts are on another device, {name}"
        return f"its experts are out of reach: {self._obstacle}"


def _sample_in_file(tensor: ExpertTensor) -> bytes:
    size = min(_SAMPLE_BYTES, tensor.whole.expert_bytes)
    return np.fromfile(tensor.whole.path, np.uint8, size, offset=tensor.whole.offset).tobytes()


def _holds_experts(node: Node) -> bool:
    is_plain = not node.view_source and node.sizes[3] == 1
    return is_plain and bool(_EXPERTS_NAME.fullmatch(node.name)) and node.format in FORMATS


def _part_count(node: Node) -> int:
    return 2 if b"gate_up" in node.name else 1


def _tensors_of_open_files(keeper: ExitStack) -> dict[str, StoredTensor]:
    """Those of the GGUF files that llama.cpp has open, which while it allocates are the parts of one model.

    `keeper` holds the files open, so they can be read even after they are moved or deleted.
    """
    folder = Path(f"/proc/{os.getpid()}/fd")
    tensors: dict[str, StoredTensor] = {}
    for link in list(folder.iterdir()):
        if int(link.name) in _kept_descriptors or not _is_gguf(link):
            continue
        descriptor = os.open(link, os.O_RDONLY)
        _kept_descriptors.add(descriptor)
        keeper.callback(os.close, descriptor)
        keeper.callback(_kept_descriptors.discard, descriptor)
        tensors |= {tensor.name: tensor for tensor in read_header(local_file(folder / str(descriptor))).tensors}
    return tensors


def _is_gguf(link: Path) -> bool:
    with suppress(OSError):
        if link.is_file():
            with link.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False
