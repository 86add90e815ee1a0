"""The metadata and tensor table of a GGUF file.

gguf.GGUFReader is not used: it takes seconds over a vocabulary, cannot tell that a file is truncated, and refuses a
whole file for one tensor in a format newer than itself.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import gguf
from gguf import GGUFValueType

from vklab.arguments import check_int
from vklab.models.files import File, StoredTensor, check_tensor_table

_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_WINDOW_BYTES = 1 << 20

# A header that goes past one of these is taken as damaged, before anything is allocated for it.
_MAX_STRING_BYTES = 1 << 26
_MAX_COUNT = 1 << 22  # of keys, tensors, or an array's items
_MAX_AXES = 8
_MAX_ARRAY_DEPTH = 8


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


class _Cursor:
    """Reads GGUF's values one after another, through a window on the file."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self._window = b""
        self._window_start = 0

    def take(self, size: int) -> bytes:
        if self.position + size > self._window_start + len(self._window):
            available = min(_WINDOW_BYTES, self.file.size - self.position)
            self._window = self.file.read(self.position, max(size, available))
            self._window_start = self.position
        start = self.position - self._window_start
        self.position += size
        return self._window[start : start + size]

    def uint32(self, limit: int = 1 << 32) -> int:
        return self._unsigned(4, limit)

    def uint64(self, limit: int = 1 << 64) -> int:
        return self._unsigned(8, limit)

    def string(self) -> str:
        return self.take(self.uint64(_MAX_STRING_BYTES)).decode(errors="replace")

    def values(self, value_type: int, count: int, depth: int = 0) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if value_type == GGUFValueType.ARRAY and depth < _MAX_ARRAY_DEPTH:
            return [self._array(depth + 1) for _ in range(count)]
        if value_type not in _STRUCT_CODES:
            raise self._damaged()
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[value_type]}")
        return list(layout.unpack(self.take(layout.size)))

    def _array(self, depth: int) -> list[Any]:
        item_type = self.uint32()
        count = self.uint64(_MAX_COUNT)
        return self.values(item_type, count, depth)

    def _unsigned(self, size: int, limit: int) -> int:
        value = int.from_bytes(self.take(size), "little")
        if value > limit:
            raise self._damaged()
        return value

    def _damaged(self) -> ValueError:
        return ValueError(f"{self.file.name} is damaged: its header makes no sense before byte {self.position:,}")


def read_header(file: File) -> GgufHeader:
    cursor = _Cursor(file)
    _check_magic_and_version(cursor)
    tensor_count = cursor.uint64(_MAX_COUNT)
    key_count = cursor.uint64(_MAX_COUNT)
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        value_type = cursor.uint32()
        metadata[key] = cursor.values(value_type, 1)[0]
    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    with file.named_in_errors():
        alignment = check_int("general.alignment", alignment, 1, 1 << 30)
    data_offset = math.ceil(cursor.position / alignment) * alignment
    tensors = [replace(entry, offset=data_offset + entry.offset) for entry in entries]
    check_tensor_table(file, tensors)
    return GgufHeader(metadata, tensors)


def _check_magic_and_version(cursor: _Cursor) -> None:
    name = cursor.file.name
    if cursor.take(4) != b"GGUF":
        raise ValueError(f"{name} has an unknown format: it does not start as a GGUF file does")
    version = cursor.uint32()
    if version not in (2, 3):
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise ValueError(f"{name} has an unknown format: it is {kind}; vklab reads little-endian GGUF 2 and 3")


def _read_tensor_entry(cursor: _Cursor) -> StoredTensor:
    """Its offset counts from the start of the tensors' data."""
    name = cursor.string()
    axes = cursor.uint32(_MAX_AXES)
    shape = tuple(reversed(cursor.values(GGUFValueType.UINT64, axes)))  # GGUF has the fastest axis first
    type_code = cursor.uint32()
    offset = cursor.uint64()
    if type_code not in gguf.GGML_QUANT_SIZES:
        return StoredTensor(name, f"ggml type {type_code}", shape, cursor.file, offset, size=0)
    ggml_type = gguf.GGMLQuantizationType(type_code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    size = math.prod(shape) // block * block_bytes
    return StoredTensor(name, ggml_type.name.lower(), shape, cursor.file, offset, size)
