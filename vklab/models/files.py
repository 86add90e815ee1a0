"""A model's files, local or remote: the folders that hold them, the tensors in them, and reading by byte range."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from vklab.parallel import parallel_map
from vklab.progress import progress_bar

MAX_JSON_BYTES = 100_000_000  # also the limit of a safetensors header
PIECE_BYTES = 1 << 24  # the size of one request, and so the most that an interrupted download loses of it


@dataclass(frozen=True)
class File:
    name: str  # as the user knows it, for messages
    size: int
    fetch: Callable[[int, int], bytes]  # takes an offset and a size

    def require_size(self, size: int) -> None:
        if size > self.size:
            raise ValueError(
                f"{self.name} is truncated: it has {self.size:,} bytes and needs at least {size:,}. Download it again."
            )

    def read(self, offset: int, size: int) -> bytes:
        self.require_size(offset + size)
        data = self.fetch(offset, size) if size else b""
        if len(data) != size:
            raise ValueError(f"{self.name} was truncated while it was being read")
        return data

    def starts_with(self, prefix: bytes) -> bool:
        return self.read(0, min(len(prefix), self.size)) == prefix

    def read_json(self, offset: int = 0, size: int | None = None) -> dict[str, Any]:
        """The JSON object in a range, by default the whole file."""
        size = self.size if size is None else size
        if size > MAX_JSON_BYTES:
            raise ValueError(f"{self.name} has an unknown format: {size:,} bytes are too many for JSON metadata")
        data = self.read(offset, size)
        try:
            value = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.name} is truncated or not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ValueError(f"{self.name} must hold a JSON object, not {type(value).__name__}")
        return value

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turn the errors that this file's contents cause into a ValueError that names it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name}: {error}") from None


def local_file(path: Path) -> File:
    def fetch(offset: int, size: int) -> bytes:
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    file = File(str(path), path.stat().st_size, fetch)
    if file.starts_with(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return file


class Folder(Protocol):
    name: str  # the model's

    def file_names(self) -> list[str]: ...

    def open(self, name: str) -> File: ...


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = os.path.basename(os.path.abspath(path))
        # The hub's cache keeps a model in models--owner--name/snapshots/commit.
        if path.parent.name == "snapshots" and "--" in path.parent.parent.name:
            self.name = path.parent.parent.name.split("--")[-1]

    def file_names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def open(self, name: str) -> File:
        if (self.path / name).is_file():
            return local_file(self.path / name)
        message = f"{self.path} has no {name}"
        gguf_names = [other for other in self.file_names() if other.endswith(".gguf")]
        if gguf_names:
            message += f"; for a GGUF model, give the file itself, such as {self.path / gguf_names[0]}"
        raise ValueError(message)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file."""

    name: str
    format: str  # in lower case: "bf16", "q4_k", "u8", "f8_e4m3"
    shape: tuple[int, ...]  # slowest axis first
    file: File
    offset: int
    size: int  # bytes


def check_tensor_table(file: File, tensors: list[StoredTensor]) -> None:
    """Each tensor of a file must have a name and bytes of its own, and lie inside the file."""
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise ValueError(f"{file.name} is damaged: it has two tensors named {name}")
    in_order = sorted((tensor for tensor in tensors if tensor.size), key=lambda tensor: tensor.offset)
    for first, second in pairwise(in_order):
        if first.offset + first.size > second.offset:
            raise ValueError(f"{file.name} is damaged: {first.name} and {second.name} overlap")
    file.require_size(max((tensor.offset + tensor.size for tensor in tensors), default=0))


@dataclass(frozen=True)
class _Piece:
    """One read, and the part of an array that it fills."""

    file: File
    offset: int
    target: np.ndarray


def read_groups(groups: dict[str, list[StoredTensor]]) -> dict[str, np.ndarray]:
    """The joined bytes of each group of tensors. A long wait shows its progress."""
    arrays = {key: np.empty(sum(tensor.size for tensor in group), np.uint8) for key, group in groups.items()}
    pieces = [piece for key, group in groups.items() for piece in _pieces(group, arrays[key])]
    total_bytes = sum(array.size for array in arrays.values())
    with progress_bar(desc="Reading the layer", total=total_bytes, unit="B", unit_scale=True) as progress:

        def fill(piece: _Piece) -> None:
            piece.target[:] = np.frombuffer(piece.file.read(piece.offset, piece.target.size), np.uint8)
            progress.update(piece.target.size)

        parallel_map(fill, pieces)
    return arrays


def _pieces(tensors: list[StoredTensor], array: np.ndarray) -> Iterator[_Piece]:
    position = 0
    for tensor in tensors:
        target = array[position : position + tensor.size]
        position += tensor.size
        for start in range(0, tensor.size, PIECE_BYTES):
            yield _Piece(tensor.file, tensor.offset + start, target[start : start + PIECE_BYTES])
