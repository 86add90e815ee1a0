"""A shader, and its SPIR-V: compiled by glslc, and cached by content in memory and on disk."""

import hashlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from vklab.cache import cached
from vklab.errors import DeviceError, Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.binding import INSTALL_HINT
from vklab.gpu.index_checks import with_index_checks
from vklab.paths import SHADERS, cache_folder, find_program

_OPTIONS = ("--target-env=vulkan1.3", "-fshader-stage=compute", "-o", "-")
_MOST_ERRORS = 5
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


class CompileError(Unsupported):
    """glslc rejected one of vklab's shaders, which then needs a newer glslc."""


class SourceError(DeviceError, ValueError):
    """glslc rejected a caller's GLSL."""


@dataclass(frozen=True)
class Edit:
    """A `source` that takes the place of a `file` in shaders/."""

    file: str
    source: Source


@dataclass(frozen=True)
class Shader:
    """A source file and what to compile it with.

    Attributes:
        path: Relative to shaders/, or absolute.
        defines: Preprocessor names and values.
        plugs: Pairs of a name that the source includes and the file to put in its place.
    """

    path: str
    defines: tuple[tuple[str, int], ...] = ()
    plugs: tuple[tuple[str, str], ...] = ()
    edit: Edit | None = None
    checks_indices: bool = False

    @classmethod
    def of(cls, source: Source) -> "Shader":
        return cls("shader", edit=Edit("shader", source))

    @property
    def title(self) -> str:
        return f"your {self.edit.file}" if self.edit else self.path

    def files(self) -> dict[str, str]:
        """The text of the shader's own file, its plugs, and all that they include."""
        texts: dict[str, str] = {}
        switched_off = "|".join(name for name, value in self.defines if not value)
        for file in (files := [self.path, *dict(self.plugs).values()]):  # the list grows on the way
            edit = self.edit if self.edit and file == self.edit.file else None
            texts[file] = "\n".join(dict(edit.source.files).values()) if edit else read_shader(file)
            for name in INCLUDE.findall(re.sub(rf"#if ({switched_off})\n(#include .*\n)+", "", texts[file])):
                if name not in files and (SHADERS / name).is_file():
                    files.append(name)
        return texts


def read_shader(file: str) -> str:
    return (SHADERS / file).read_text(encoding="utf-8")


def shader_files() -> list[str]:
    """Hidden folders, backups and other things that editors leave there do not count."""
    paths = (path for path in SHADERS.glob("[!.]*/[!.]*") if path.suffix in (".comp", ".glsl") and path.is_file())
    return sorted(path.relative_to(SHADERS).as_posix() for path in paths)


def shader_hash() -> str:
    """Identifies the text of all of vklab's shaders."""
    return hashlib.sha256("\0".join(map(read_shader, shader_files())).encode()).hexdigest()[:12]


@cache
def glslc() -> tuple[str, str]:
    """The compiler's path and version."""
    if not (path := find_program("glslc")):
        raise Unsupported(f"The shader compiler glslc was not found. {INSTALL_HINT}")
    return path, subprocess.run([path, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]


def glslc_lacks(extension: str) -> bool:
    """Whether the compiler is too old for a GLSL extension. A missing compiler is reported where it is needed."""
    if not find_program("glslc"):
        return False
    path, version = glslc()

    def errors() -> bytes:
        glsl = f"#version 460\n#extension {extension} : require\nvoid main() {{}}\n"
        return subprocess.run([path, *_OPTIONS, "-"], input=glsl.encode(), capture_output=True).stderr

    return b"extension not supported" in cached(cache_folder() / "spirv", f"{extension} in {version}", errors)


def run_glslc(shader: Shader) -> bytes:
    """Compile, with no cache. Without -O: drivers optimize anyway, and the names must survive for reflection."""
    with tempfile.TemporaryDirectory() as folder:  # searched before shaders/
        texts = {
            Path(folder, name): read_shader(file) if os.path.isabs(file) else f'#include "{file}"\n'
            for name, file in shader.plugs
        }
        main, copies = SHADERS / shader.path, {}
        if edit := shader.edit:  # the copies keep their places relative to each other
            copies = {Path(folder, "own", *Path(path).parts[1:]): text for path, text in edit.source.files}
            own = next(iter(copies))
            texts |= copies | {Path(folder, edit.file): f'#include "{own.relative_to(folder).as_posix()}"\n'}
            main = own if edit.file == shader.path else main
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        options = [*_OPTIONS, "-I", folder, "-I", str(SHADERS)]
        options += [f"-D{name}={int(value)}" for name, value in shader.defines]
        result = subprocess.run([glslc()[0], *options, main], capture_output=True)
    if not result.returncode:
        return result.stdout
    report = result.stderr.decode(errors="replace").replace(f"{SHADERS}{os.sep}", "").strip()
    if edit:
        raise SourceError(f"Your {edit.file} does not compile.\n{_quote_lines(report, copies)}")
    raise CompileError(f"{shader.path} does not compile with {glslc()[1]}:\n{report}")


def _quote_lines(report: str, files: dict[Path, str]) -> str:
    """The first errors, each above the caller's line that it names."""
    quoted = []
    messages = dict.fromkeys(line for line in report.splitlines() if "compilation terminated" not in line)
    for message in list(messages)[:_MOST_ERRORS]:
        place = re.match(r"(.+?):(?:(\d+):)? ", message)
        if place and (path := Path(os.path.normpath(place[1]))) in files:
            message = path.name + message[place.end(1) :]
            if place[2]:
                line = dict(enumerate(files[path].split("\n"), 1)).get(int(place[2]), "")
                message += f"\n{place[2]:>6} | {line.strip()}"
        quoted.append(message)
    return "\n".join(quoted) or "glslc crashed on it."


def compile_shader(shader: Shader) -> bytes:
    if shader.checks_indices:
        return with_index_checks(compile_shader(replace(shader, checks_indices=False)))
    return _compile_cached(shader, hashlib.sha256(repr((shader, shader.files(), glslc()[1])).encode()).hexdigest())


@lru_cache(maxsize=256)
def _compile_cached(shader: Shader, key: str) -> bytes:
    return cached(cache_folder() / "spirv", key, lambda: run_glslc(shader))
