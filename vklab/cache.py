"""Bytes that are slow to make, kept on disk. A cache that is missing, damaged or read-only costs only time."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = 32  # an entry starts with the SHA-256 of the rest


def cached(folder: Path, key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`. If there is none, `make` is called and its result is kept."""
    data = recall(folder, key)
    if data is None:
        data = make()
        keep(folder, key, data)
    return data


def recall(folder: Path, key: str) -> bytes | None:
    """The entry for `key`, or None if it is missing or damaged."""
    try:
        stored = _entry_path(folder, key).read_bytes()
    except OSError:
        return None
    data = stored[_CHECKSUM_BYTES:]
    return data if stored.startswith(hashlib.sha256(data).digest()) else None


def keep(folder: Path, key: str, data: bytes) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _entry_path(folder, key).write_bytes(hashlib.sha256(data).digest() + data)


def _entry_path(folder: Path, key: str) -> Path:
    return folder / hashlib.sha256(key.encode()).hexdigest()
