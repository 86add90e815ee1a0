"""GLSL that comes from a caller, as text or from a file, with the files beside it that it includes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from vklab.files import FilePath, check_path

MAX_SOURCE_BYTES = 1 << 20
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](.+?)[">]', re.MULTILINE)
_PASTED = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b")  # invisible characters from editors and web pages


@dataclass(frozen=True)
class Source:
    """The absolute path and text of each file, the main one first. Later edits on disk do not change it."""

    files: tuple[tuple[str, str], ...]

    @property
    def text(self) -> str:
        return self.files[0][1]


def read_source(name: str, glsl: FilePath) -> Source:
    """A string is a path if it has no line break, `;`, `{` or `#`. Text is called "cell", in the current folder."""
    if not isinstance(glsl, str | os.PathLike):
        raise TypeError(f"{name} must be GLSL or a path, not {glsl!r}")
    if isinstance(glsl, str) and not re.fullmatch(r"[^\n;{#]{1,4096}", glsl):
        _check_size(name, len(glsl))
        files = {Path.cwd() / "cell": glsl.replace("\r\n", "\n").translate(_PASTED)}
    else:
        files = {(path := check_path(name, glsl).resolve()): _read(path)}
    for path in (paths := list(files)):  # the list grows on the way
        for included in INCLUDE.findall(files[path]):
            if (beside := Path(os.path.normpath(path.parent / included))) not in files and beside.is_file():
                files[beside] = _read(beside)
                paths.append(beside)
    return Source(tuple((str(path), text) for path, text in files.items()))


def _check_size(name: object, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_SOURCE_BYTES:,} bytes")


def _read(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    try:
        return path.read_text(encoding="utf-8").translate(_PASTED)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
