"""Files that are read by byte range, and the folders that hold them."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

MAX_JSON_BYTES = 100_000_000  # also the limit of a safetensors header


@dataclass(frozen=True)
class File:
    name: str  # as the user knows it, for messages
    size: int
    fetch: Callable[[int, int], bytes]  # (offset, size)

    def require(self, end: int) -> None:
        if end > self.size:
            raise ValueError(
                f"{self.name} is truncated: it has {self.size:,} bytes and needs at least {end:,}. Download it again."
            )

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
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
    def blamed(self) -> Iterator[None]:
        """Name this file in the errors that its contents cause."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name}: {error}") from None


class Folder(Protocol):
    name: str  # the model's

    def list(self) -> list[str]: ...

    def open(self, name: str) -> File: ...


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = os.path.basename(os.path.abspath(path))
        if path.parent.name == "snapshots" and "--" in path.parent.parent.name:  # the hub's cache: models--owner--name
            self.name = path.parent.parent.name.split("--")[-1]

    def list(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def open(self, name: str) -> File:
        if not (self.path / name).is_file():
            models = [other for other in self.list() if other.endswith(".gguf")]
            hint = f"; for a GGUF model, give the file itself, such as {self.path / models[0]}" if models else ""
            raise ValueError(f"{self.path} has no {name}{hint}")
        return local_file(self.path / name)


def local_file(path: Path) -> File:
    def fetch(offset: int, size: int) -> bytes:
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    file = File(str(path), path.stat().st_size, fetch)
    if file.starts_with(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return file
