"""Writing experts from their GGUF file to the device, in the kernels' layout or again in ggml's.

numpy repacks 0.2 to 0.5 GB/s on a core, in calls too short for threads to share the GIL. So a large model gets a
process for each core.
"""

import ctypes
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil

from vklab.bench.child import Child
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.gpu.steps import Copy
from vklab.kernels.layout import repack
from vklab.kernels.resident import matrix_bytes
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Quantized
from vklab.progress import progress_bar

PROGRESS_TITLE = "vklab: preparing the experts"
_PIECE_BYTES = 16 << 20
_BYTES_PER_PROCESS = 256 << 20  # less would not repay its start
_MOST_PROCESSES = 16
_CLOSE_ON_EXEC = 1
_CHILD_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would return each large temporary array to the system, and fault its pages in again for the next.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class FileMatrices:
    """A matrix for each expert, in a file. They lie `stride` bytes apart, since gate and up may take turns."""

    path: str
    offset: int
    stride: int
    format: str
    shape: tuple[int, int, int]

    @property
    def expert_bytes(self) -> int:
        _, rows, cols = self.shape
        return FORMATS[self.format].bytes_for(rows * cols)

    def mapped(self) -> Quantized:
        experts, rows, _ = self.shape
        size = (experts - 1) * self.stride + self.expert_bytes
        data = np.memmap(self.path, np.uint8, "r", self.offset, size)
        row_bytes = self.expert_bytes // rows
        raw = np.ndarray((experts, rows, row_bytes), np.uint8, data, strides=(self.stride, row_bytes, 1))
        return Quantized(raw, self.format, self.shape)

    def start_of(self, expert: int, layout: str) -> int:
        """The offset of an expert's bytes on the device. A codebook counts as part of the first expert."""
        if expert == 0 or layout == "gguf":
            return expert * self.expert_bytes
        return matrix_bytes(layout, self.format, expert, *self.shape[1:])


class Upload(NamedTuple):
    source: FileMatrices
    layout: str
    target: Buffer


def encode_experts(source: FileMatrices, layout: str, experts: range, output_path: str) -> None:
    """Write these experts' bytes, as the device is to have them, to the start of a file."""
    _, rows, cols = source.shape
    with open(source.path, "rb") as model, open(output_path, "r+b") as output:
        for expert in experts:
            model.seek(source.offset + expert * source.stride)
            raw = model.read(source.expert_bytes)
            data = _encode(Quantized.from_ggml(raw, source.format, (1, rows, cols)), layout).reshape(-1).view(np.uint8)
            size = source.start_of(expert + 1, layout) - source.start_of(expert, layout)
            output.write(data[-size:].data)


def _encode(weights: Quantized, layout: str) -> np.ndarray:
    if layout == "planes":
        return repack(weights)
    return weights.dequantize() if layout == "f32" else weights.raw


class _ChildEncoder:
    """What a child process holds."""

    encode = staticmethod(encode_experts)


class _Repacker:
    """Takes one piece at a time from the file to the device, through a child process if it has one."""

    def __init__(self, device: Device, child: Child | None, piece_bytes: int) -> None:
        self._device = device
        self._child = child
        self._staging = Buffer(device, piece_bytes, on_host=True)
        self._exchange = ctypes.CDLL(None).memfd_create(b"vklab", _CLOSE_ON_EXEC)  # conda's module os lacks it

    def close(self) -> None:
        os.close(self._exchange)

    def upload(self, upload: Upload, experts: range) -> int:
        """Returns the bytes that it has read."""
        source, layout, target = upload
        exchange_path = f"/proc/{os.getpid()}/fd/{self._exchange}"
        arguments = (source, layout, experts, exchange_path)
        if self._child:
            self._child.call("encode", *arguments)
        else:
            encode_experts(*arguments)
        start = source.start_of(experts.start, layout)
        size = source.start_of(experts.stop, layout) - start
        with open(exchange_path, "rb") as exchange:
            exchange.readinto(self._staging.mapped[:size].data)
        Program(self._device, [Copy(self._staging, target.view(start, size))]).run()
        return len(experts) * source.expert_bytes


class Uploader:
    def __init__(self) -> None:
        self._children: list[Child] = []

    def expect(self, size_bytes: int) -> None:
        """Start the processes for so much work. They then import their modules while llama.cpp loads the model."""
        wanted = min(size_bytes // _BYTES_PER_PROCESS, len(psutil.Process().cpu_affinity()), _MOST_PROCESSES)
        while wanted > 1 and len(self._children) < wanted:
            child = Child(_ChildEncoder, env=_CHILD_VARIABLES)
            child.start()
            self._children.append(child)

    def run(self, device: Device, uploads: Sequence[Upload]) -> None:
        """The processes end afterwards."""
        try:
            if uploads:
                total_bytes = sum(upload.source.shape[0] * upload.source.expert_bytes for upload in uploads)
                self.expect(total_bytes)
                with progress_bar(total=total_bytes, desc=PROGRESS_TITLE, unit="B", unit_scale=True) as bar:
                    self._run(device, uploads, bar.update)
        finally:
            for child in self._children:
                child.close()
            self._children.clear()

    def _run(self, device: Device, uploads: Sequence[Upload], report: Callable[[int], None]) -> None:
        pieces = [(upload, experts) for upload in uploads for experts in _pieces_of(upload)]
        piece_bytes = max(upload.source.start_of(len(experts), upload.layout) for upload, experts in pieces)
        workers = [_Repacker(device, child, piece_bytes) for child in self._children]
        if not workers:
            workers.append(_Repacker(device, None, piece_bytes))
        idle: queue.SimpleQueue[_Repacker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def upload_piece(piece: tuple[Upload, range]) -> int:
            worker = idle.get()
            try:
                return worker.upload(*piece)
            finally:
                idle.put(worker)

        try:
            with ThreadPoolExecutor(len(workers)) as pool:
                for done_bytes in pool.map(upload_piece, pieces):
                    report(done_bytes)
        finally:
            for worker in workers:
                worker.close()


def _pieces_of(upload: Upload) -> list[range]:
    experts = upload.source.shape[0]
    step = max(1, _PIECE_BYTES // upload.source.start_of(1, upload.layout))
    return [range(first, min(first + step, experts)) for first in range(0, experts, step)]
