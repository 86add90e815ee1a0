"""Users' paths, and files that are replaced whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]


def check_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))  # Path.expanduser would raise for an unknown ~name


def check_writable(path: Path) -> Path:
    """Raise unless a file can be written at `path`. Returns the path with its links resolved."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it or its folder is read-only")
    return path


def move_aside(path: Path) -> Path | None:
    """Rename results.csv to the first free one of results.old.csv, results.old2.csv, … None if there is no file."""
    path = path.resolve()
    if not path.exists():
        return None
    target = path.with_stem(f"{path.stem}.old")
    number = 1
    while os.path.lexists(target):
        number += 1
        target = path.with_stem(f"{path.stem}.old{number}")
    return path.rename(target)


def replace_file(path: Path, text: str) -> None:
    """Write `text` as UTF-8. A failure or a crash leaves the old file as it was."""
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
