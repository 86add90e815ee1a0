"""Bytes that are slow to make, kept on disk. A cache that is missing, damaged or read-only costs only time."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def _entry(folder: Path, key: str) -> Path:
    return folder / hashlib.sha256(key.encode()).hexdigest()


def recall(folder: Path, key: str) -> bytes | None:
    """An entry starts with its own checksum."""
    with suppress(OSError):
        stored = _entry(folder, key).read_bytes()
        if stored[:32] == hashlib.sha256(data := stored[32:]).digest():
            return data
    return None


def keep(folder: Path, key: str, data: bytes) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _entry(folder, key).write_bytes(hashlib.sha256(data).digest() + data)


def cached(folder: Path, key: str, make: Callable[[], bytes]) -> bytes:
    if (data := recall(folder, key)) is None:
        keep(folder, key, data := make())
    return data
