"""Users' paths, and files that are replaced whole or not at all."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]


def check_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))  # which, unlike Path's, leaves an unknown ~name as it is


def check_writable(path: Path) -> Path:
    """Returns the file itself, if `path` is a link."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it or its folder is read-only")
    return path


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[FilePath | None]) -> None:
    """Before any work: each output can be written, and is neither an input nor another output."""
    taken = [check_path("each input", each).resolve() for each in inputs if each]
    for path in map(check_writable, filter(None, outputs)):
        if any(path == other or (path.exists() and other.exists() and path.samefile(other)) for other in taken):
            raise ValueError(f"{path} is named twice, and would be overwritten")
        taken.append(path)


def move_aside(path: Path) -> Path | None:
    """If there is a file, rename it from results.csv to the first free one of results.old.csv, results.old2.csv, …"""
    if not (path := path.resolve()).exists():
        return None
    names = (path.with_stem(f"{path.stem}.old{count if count > 1 else ''}") for count in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def replace_file(path: Path, text: str) -> None:
    path = check_writable(path)
    draft = path.with_name(f".vklab-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
