"""GLSL to SPIR-V through glslc, cached by content in memory and on disk."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from vklab.errors import Unsupported
from vklab.gpu.binding import INSTALL_HINT

SHADERS = Path(__file__).parents[1] / "shaders"


class CompileError(Unsupported):
    """glslc rejected a shader: it has a mistake, or needs a newer glslc."""


@dataclass(frozen=True)
class Shader:
    """A source file and what to compile it with.

    Attributes:
        path: Relative to vklab/shaders, or absolute.
        defines: Preprocessor names and values.
        plugs: Pairs of a name that the source includes and the file to put in its place.
    """

    path: str
    defines: tuple[tuple[str, int], ...] = ()
    plugs: tuple[tuple[str, str], ...] = ()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vklab"


def shader_hash() -> str:
    """Identifies the text of all of vklab's shaders."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(SHADERS.glob("*/*")))).hexdigest()[:12]


@cache
def glslc() -> tuple[str, str]:
    """The compiler's path and version. The one in Python's own environment comes first."""
    path = shutil.which("glslc", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not path:
        raise Unsupported(f"The shader compiler glslc was not found. {INSTALL_HINT}")
    return path, subprocess.run([path, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]


def run_glslc(shader: Shader) -> bytes:
    """Compile, past every cache. Without -O: drivers optimize anyway, and the names must survive for reflection."""
    with tempfile.TemporaryDirectory() as plugs:
        for name, target in shader.plugs:
            shutil.copyfile(SHADERS / target, Path(plugs, name))
        options = ["--target-env=vulkan1.3", "-fshader-stage=compute", "-I", plugs, "-I", str(SHADERS), "-o", "-"]
        options += [f"-D{name}={int(value)}" for name, value in shader.defines]
        result = subprocess.run([glslc()[0], *options, SHADERS / shader.path], capture_output=True)
    if result.returncode:
        report = result.stderr.decode(errors="replace").replace(f"{SHADERS}{os.sep}", "")
        for name, target in shader.plugs:
            report = report.replace(str(Path(plugs, name)), target)
        raise CompileError(f"{shader.path} does not compile with {glslc()[1]}:\n{report.strip()}")
    return result.stdout


def compile_shader(shader: Shader, library_hash: str) -> bytes:
    """SPIR-V for `shader`. `library_hash` is `shader_hash()`, which a caller with many shaders takes once."""
    sources = [(SHADERS / path).read_bytes() for path in (shader.path, *dict(shader.plugs).values())]
    key = repr((sources, shader.defines, shader.plugs, library_hash, glslc()[1]))
    return _compile_cached(shader, hashlib.sha256(key.encode()).hexdigest())


@lru_cache(maxsize=256)
def _compile_cached(shader: Shader, key: str) -> bytes:
    # An entry starts with its own checksum, so a damaged or half-written one is simply compiled again.
    entry = cache_folder() / "spirv" / key
    with suppress(OSError):
        stored = entry.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    spirv = run_glslc(shader)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(hashlib.sha256(spirv).digest() + spirv)
    return spirv
