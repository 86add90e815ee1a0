"""The metadata and tensor table of a GGUF file.

gguf.GGUFReader is not used: it takes seconds over a vocabulary, cannot tell that a file is truncated, and refuses a
whole file for one tensor in a format newer than itself.
"""

import math
import struct
from typing import Any

import gguf
from gguf import GGUFValueType as Type

from vklab.arguments import check_int
from vklab.models.files import File
from vklab.models.tensors import Tensor, check_table

_SCALARS = {
    Type.UINT8: "B",
    Type.INT8: "b",
    Type.UINT16: "H",
    Type.INT16: "h",
    Type.UINT32: "I",
    Type.INT32: "i",
    Type.UINT64: "Q",
    Type.INT64: "q",
    Type.FLOAT32: "f",
    Type.FLOAT64: "d",
    Type.BOOL: "?",
}
_MAX_STRING_BYTES = 1 << 26
_MAX_COUNT = 1 << 22  # of keys, tensors, or an array's items


class _Cursor:
    """Reads GGUF's values one after another."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self._window = b""
        self._window_start = 0

    def take(self, size: int) -> bytes:
        start = self.position - self._window_start
        if start + size > len(self._window):
            self._window = self.file.read(self.position, max(size, min(1 << 20, self.file.size - self.position)))
            self._window_start, start = self.position, 0
        self.position += size
        return self._window[start : start + size]

    def integer(self, size: int, limit: int = 1 << 64) -> int:
        value = int.from_bytes(self.take(size), "little")
        if value > limit:
            raise self.damaged()
        return value

    def string(self) -> str:
        return self.take(self.integer(8, _MAX_STRING_BYTES)).decode(errors="replace")

    def values(self, type: int, count: int, depth: int = 0) -> list[Any]:
        if type == Type.STRING:
            return [self.string() for _ in range(count)]
        if type == Type.ARRAY and depth < 8:
            return [self.values(self.integer(4), self.integer(8, _MAX_COUNT), depth + 1) for _ in range(count)]
        if type not in _SCALARS:
            raise self.damaged()
        layout = struct.Struct(f"<{count}{_SCALARS[Type(type)]}")
        return list(layout.unpack(self.take(layout.size)))

    def damaged(self) -> ValueError:
        return ValueError(f"{self.file.name} is damaged: its header makes no sense before byte {self.position:,}")


def read_header(file: File) -> tuple[dict[str, Any], list[Tensor]]:
    cursor = _Cursor(file)
    if cursor.take(4) != b"GGUF":
        raise ValueError(f"{file.name} has an unknown format: it does not start as a GGUF file does")
    if (version := cursor.integer(4)) not in (2, 3):
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise ValueError(f"{file.name} has an unknown format: it is {kind}; vklab reads little-endian GGUF 2 and 3")
    tensor_count, key_count = cursor.integer(8, _MAX_COUNT), cursor.integer(8, _MAX_COUNT)
    metadata = {cursor.string(): cursor.values(cursor.integer(4), 1)[0] for _ in range(key_count)}
    table = [
        (cursor.string(), cursor.values(Type.UINT64, cursor.integer(4, 8)), cursor.integer(4), cursor.integer(8))
        for _ in range(tensor_count)
    ]
    with file.blamed():
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        start = cursor.position + -cursor.position % check_int("general.alignment", alignment, 1, 1 << 30)

    tensors = []
    for name, extents, type, offset in table:
        format, size = f"ggml type {type}", 0
        if type in gguf.GGML_QUANT_SIZES:
            known = gguf.GGMLQuantizationType(type)
            block, block_bytes = gguf.GGML_QUANT_SIZES[known]
            format, size = known.name.lower(), math.prod(extents) // block * block_bytes
        tensors.append(Tensor(name, format, tuple(reversed(extents)), file, start + offset, size))
    check_table(file, tensors)
    return metadata, tensors
