"""GLSL to SPIR-V through glslc, cached by content in memory and on disk."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from vklab.cache import cache_folder, cached
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.binding import INSTALL_HINT
from vklab.paths import SHADERS

_MOST_ERRORS = 5


class CompileError(Unsupported):
    """glslc rejected one of vklab's shaders, which then needs a newer glslc."""


@dataclass(frozen=True)
class Edit:
    """A user's `source`, in place of the `file` in shaders. Compile errors call it `origin`."""

    file: str
    source: str
    origin: str = "cell"


@dataclass(frozen=True)
class Shader:
    """A source file and what to compile it with.

    Attributes:
        path: Relative to shaders, or absolute.
        defines: Preprocessor names and values.
        plugs: Pairs of a name that the source includes and the file to put in its place.
    """

    path: str
    defines: tuple[tuple[str, int], ...] = ()
    plugs: tuple[tuple[str, str], ...] = ()
    edit: Edit | None = None

    def files(self) -> list[str]:
        """The shader's own file, its plugs, and all that they include."""
        files = [self.path, *dict(self.plugs).values()]
        switched_off = "|".join(name for name, value in self.defines if not value)
        for file in files:  # it grows on the way
            text = re.sub(rf"#if ({switched_off})\n(#include .*\n)+", "", read_shader(file))
            files += [name for name in re.findall(r'#include "(\w+/.+?)"', text) if name not in files]
        return files


def read_shader(file: str) -> str:
    return (SHADERS / file).read_text(encoding="utf-8")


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
    edit = shader.edit
    overlay = dict(shader.plugs) | ({edit.file: edit.file} if edit else {})
    with tempfile.TemporaryDirectory() as folder:  # searched before the library
        for name, file in overlay.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(edit.source if edit and file == edit.file else read_shader(file), "utf-8")
        options = ["--target-env=vulkan1.3", "-fshader-stage=compute", "-I", folder, "-I", str(SHADERS), "-o", "-"]
        options += [f"-D{name}={int(value)}" for name, value in shader.defines]
        main = Path(folder if shader.path in overlay else SHADERS, shader.path)
        result = subprocess.run([glslc()[0], *options, main], capture_output=True)
    if not result.returncode:
        return result.stdout
    report = result.stderr.decode(errors="replace").replace(f"{SHADERS}{os.sep}", "").strip()
    for name, file in overlay.items():
        report = report.replace(str(Path(folder, name)), edit.origin if edit and file == edit.file else file)
    if edit:  # a mistake is a failure, not something that the installation lacks
        raise DeviceError(f"Your {edit.file} does not compile.\n{_quote_lines(report, edit)}")
    raise CompileError(f"{shader.path} does not compile with {glslc()[1]}:\n{report}")


def _quote_lines(report: str, edit: Edit) -> str:
    """The first errors, each above the user's line that it names."""
    lines, quoted = dict(enumerate(edit.source.split("\n"), 1)), []
    messages = dict.fromkeys(line for line in report.splitlines() if "compilation terminated" not in line)
    for message in list(messages)[:_MOST_ERRORS]:
        quoted.append(message)
        if place := re.match(rf"{re.escape(edit.origin)}:(\d+):", message):
            quoted.append(f"{place[1]:>6} | {lines.get(int(place[1]), '').strip()}")
    return "\n".join(quoted) or "glslc crashed on it."


def compile_shader(shader: Shader, library_hash: str) -> bytes:
    """SPIR-V for `shader`. `library_hash` is `shader_hash()`, which a caller with many shaders takes once."""
    sources = [read_shader(file) for file in (shader.path, *dict(shader.plugs).values())]
    return _compile_cached(
        shader, hashlib.sha256(repr((shader, sources, library_hash, glslc()[1])).encode()).hexdigest()
    )


@lru_cache(maxsize=256)
def _compile_cached(shader: Shader, key: str) -> bytes:
    return cached(cache_folder() / "spirv", key, lambda: run_glslc(shader))
