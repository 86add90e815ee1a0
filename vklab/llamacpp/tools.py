"""The outside programs that looking inside ggml needs: compilers and git."""

import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vklab.cache import keep, recall
from vklab.errors import Unsupported
from vklab.paths import cache_folder, find_program

_PACKAGES = {"cc": ("gcc", "c-compiler"), "c++": ("g++", "cxx-compiler"), "git": ("git", "git")}  # apt's, conda's


def find_tool(name: str) -> str:
    if not (path := find_program(name)):
        apt, conda = _PACKAGES[name]
        raise Unsupported(
            f"This needs the program {name}, which was not found. Install it with `sudo apt-get install {apt}`, "
            f"or with `conda install -c conda-forge {conda}`."
        )
    return path


def build_once(compiler: str, source: Path, flags: Sequence[str], name: str) -> Path:
    """Compile one file into the cache, unless it is there and undamaged."""
    command = [find_tool(compiler), *flags]
    key = hashlib.sha256(repr(command).encode() + source.read_bytes()).hexdigest()
    target = cache_folder() / "built" / key / name
    try:
        if not (target.exists() and target.read_bytes() == recall(target.parent, name)):
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                draft = Path(folder, name)
                result = subprocess.run(
                    [*command, source, "-o", draft], capture_output=True, text=True, errors="replace"
                )
                if result.returncode:
                    raise Unsupported(f"{command[0]} cannot compile {source}:\n{result.stderr.strip()[:2000]}")
                keep(target.parent, name, draft.read_bytes())
                draft.replace(target)
    except OSError as error:
        raise Unsupported(f"{source.name} cannot be built in vklab's cache: {error}") from None
    return target
