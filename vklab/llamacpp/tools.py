"""The outside programs that looking inside ggml needs: compilers and git."""

import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vklab.cache import keep, recall
from vklab.errors import Unsupported
from vklab.paths import cache_folder, find_program

_APT_PACKAGES = {"cc": "gcc", "c++": "g++", "git": "git"}
_CONDA_PACKAGES = {"cc": "c-compiler", "c++": "cxx-compiler", "git": "git"}


def find_tool(name: str) -> str:
    """The path of "cc", "c++" or "git"."""
    path = find_program(name)
    if not path:
        raise Unsupported(
            f"This needs the program {name}, which was not found. Install it with "
            f"`sudo apt-get install {_APT_PACKAGES[name]}`, "
            f"or with `conda install -c conda-forge {_CONDA_PACKAGES[name]}`."
        )
    return path


def build_once(compiler: str, files: Sequence[Path], flags: Sequence[str], name: str) -> Path:
    """Compile `files` into the cache as `name`, unless that is there and undamaged.

    List their headers too, so that a change to one leads to a new build.
    """
    command = [find_tool(compiler), *flags]
    recipe = repr([command, *(file.read_bytes() for file in files)])
    target = cache_folder() / "built" / hashlib.sha256(recipe.encode()).hexdigest() / name
    try:
        if not _is_intact(target):
            _compile(command, [file for file in files if file.suffix != ".h"], target)
    except OSError as error:
        raise Unsupported(f"{files[0].name} cannot be built in vklab's cache: {error}") from None
    return target


def _is_intact(target: Path) -> bool:
    """Whether it equals the copy that `_compile` kept, which has a checksum."""
    return target.exists() and target.read_bytes() == recall(target.parent, target.name)


def _compile(command: Sequence[str], sources: Sequence[Path], target: Path) -> None:
    """The target appears whole or not at all, since another process may be about to load it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        result = subprocess.run([*command, *sources, "-o", draft], capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise Unsupported(f"{command[0]} cannot compile {sources[0]}:\n{result.stderr.strip()[:2000]}")
        keep(target.parent, target.name, draft.read_bytes())
        draft.replace(target)
