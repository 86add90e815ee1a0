"""A shader, from its GLSL to its SPIR-V: compiled by glslc, and cached by content in memory and on disk."""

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

_MAX_SOURCE_BYTES = 1 << 20
_MOST_ERRORS = 5
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](.+?)[">]', re.MULTILINE)
_LOOKS_LIKE_A_PATH = re.compile(r"[^\n;{#]{1,4096}")
# Editors and web pages leave no-break spaces, which become spaces, and zero-width characters, which go.
_INVISIBLE_CHARACTERS = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b")
# Without -O: drivers optimize anyway, and the names must survive for reflection.
_GLSLC_OPTIONS = ("--target-env=vulkan1.3", "-fshader-stage=compute", "-o", "-")


class CompileError(Unsupported):
    """glslc rejected one of vklab's shaders, which then needs a newer glslc."""


class SourceError(DeviceError, ValueError):
    """glslc rejected a caller's GLSL."""


@dataclass(frozen=True)
class Source:
    """A caller's GLSL: each file's absolute path and text, the main one first. Edits on disk do not change it."""

    files: tuple[tuple[str, str], ...]

    @property
    def text(self) -> str:
        """Of the main file."""
        _path, text = self.files[0]
        return text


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
        edit: A caller's GLSL in place of the file at `path`, or of one that it includes.
        checks_indices: Whether the SPIR-V gets the checks of index_checks.py.
    """

    path: str
    defines: tuple[tuple[str, int], ...] = ()
    plugs: tuple[tuple[str, str], ...] = ()
    edit: Edit | None = None
    checks_indices: bool = False

    @classmethod
    def of(cls, source: Source) -> "Shader":
        """A shader that is all the caller's."""
        return cls("shader", edit=Edit("shader", source))

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"your {self.edit.file}" if self.edit else self.path

    def files(self) -> dict[str, str]:
        """The text of the shader's own file, its plugs, and all that they include."""
        texts: dict[str, str] = {}
        unread = [self.path, *dict(self.plugs).values()]
        while unread:
            file = unread.pop(0)
            if file not in texts:
                texts[file] = self._text_of(file)
                unread += self._includes_in(texts[file])
        return texts

    def _text_of(self, file: str) -> str:
        if self.edit and file == self.edit.file:
            return "\n".join(text for _, text in self.edit.source.files)
        return read_shader(file)

    def _includes_in(self, text: str) -> list[str]:
        """Our files that the text includes, but for those right under an `#if` whose define is 0."""
        switched_off = "|".join(name for name, value in self.defines if not value)
        active_text = re.sub(rf"#if ({switched_off})\n(#include .*\n)+", "", text)
        return [file for file in _INCLUDE.findall(active_text) if (SHADERS / file).is_file()]


# Our own GLSL.


def read_shader(file: str) -> str:
    """The text of a file in shaders/."""
    return (SHADERS / file).read_text(encoding="utf-8")


def shader_files() -> list[str]:
    """All in shaders/. Hidden folders, backups and other things that editors leave there do not count."""
    paths = (path for path in SHADERS.glob("[!.]*/[!.]*") if path.suffix in (".comp", ".glsl") and path.is_file())
    return sorted(path.relative_to(SHADERS).as_posix() for path in paths)


def shader_hash() -> str:
    """Identifies the text of all of vklab's shaders."""
    texts = [read_shader(file) for file in shader_files()]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]


def shader_digests() -> dict[str, str]:
    """Identifies the text of each of vklab's shaders, by its file."""
    return {file: hashlib.sha256(read_shader(file).encode()).hexdigest()[:12] for file in shader_files()}


# A caller's GLSL.


def read_source(name: str, glsl: FilePath) -> Source:
    """The argument `name`, with the files beside it that it includes.

    A string is a path if it has no line break, `;`, `{` or `#`. Text counts as a file "cell" in the current folder.
    """
    if not isinstance(glsl, str | os.PathLike):
        raise TypeError(f"{name} must be GLSL or a path, not {glsl!r}")
    if isinstance(glsl, str) and not _LOOKS_LIKE_A_PATH.fullmatch(glsl):
        _check_size(name, len(glsl))
        main = Path.cwd() / "cell"
        files = {main: glsl.replace("\r\n", "\n").translate(_INVISIBLE_CHARACTERS)}
    else:
        main = check_path(name, glsl).resolve()
        files = {main: _read_file(main)}
    unsearched = [main]
    while unsearched:
        path = unsearched.pop(0)
        for included in _INCLUDE.findall(files[path]):
            beside = Path(os.path.normpath(path.parent / included))
            if beside not in files and beside.is_file():
                files[beside] = _read_file(beside)
                unsearched.append(beside)
    return Source(tuple((str(path), text) for path, text in files.items()))


def _check_size(name: object, size_bytes: int) -> None:
    if size_bytes > _MAX_SOURCE_BYTES:
        raise ValueError(f"{name} is over the limit of {_MAX_SOURCE_BYTES:,} bytes")


def _read_file(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    try:
        return path.read_text(encoding="utf-8").translate(_INVISIBLE_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None


# Compiling.


def compile_shader(shader: Shader) -> bytes:
    """Its SPIR-V, from the cache if none of its files has changed."""
    if shader.checks_indices:
        return with_index_checks(compile_shader(replace(shader, checks_indices=False)))
    _, version = glslc()
    key = hashlib.sha256(repr((shader, shader.files(), version)).encode()).hexdigest()
    return _compile_cached(shader, key)


@lru_cache(maxsize=256)
def _compile_cached(shader: Shader, key: str) -> bytes:
    return cached(cache_folder() / "spirv", key, lambda: run_glslc(shader))


@cache
def glslc() -> tuple[str, str]:
    """The compiler's path and version."""
    path = find_program("glslc")
    if not path:
        raise Unsupported(f"The shader compiler glslc was not found. {INSTALL_HINT}")
    versions = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return path, versions.partition("\n")[0]


def glslc_lacks(extension: str) -> bool:
    """Whether the compiler is too old for a GLSL extension. A missing compiler is reported where it is needed."""
    if not find_program("glslc"):
        return False
    path, version = glslc()

    def errors() -> bytes:
        glsl = f"#version 460\n#extension {extension} : require\nvoid main() {{}}\n"
        return subprocess.run([path, *_GLSLC_OPTIONS, "-"], input=glsl.encode(), capture_output=True).stderr

    return b"extension not supported" in cached(cache_folder() / "spirv", f"{extension} in {version}", errors)


def run_glslc(shader: Shader) -> bytes:
    """Compile, with no cache. Plugs and edits are written to a folder that is searched before shaders/."""
    program, version = glslc()
    defines = [f"-D{name}={int(value)}" for name, value in shader.defines]
    with tempfile.TemporaryDirectory() as folder:
        _write_plugs(shader, Path(folder))
        copies = _write_edit(shader.edit, Path(folder)) if shader.edit else {}
        main = SHADERS / shader.path
        if shader.edit and shader.edit.file == shader.path:
            main = next(iter(copies))
        command = [program, *_GLSLC_OPTIONS, "-I", folder, "-I", str(SHADERS), *defines, str(main)]
        result = subprocess.run(command, capture_output=True)
    if result.returncode == 0:
        return result.stdout
    report = result.stderr.decode(errors="replace").replace(f"{SHADERS}{os.sep}", "").strip()
    if shader.edit:
        raise SourceError(f"Your {shader.edit.file} does not compile.\n{_first_errors(report, copies)}")
    raise CompileError(f"{shader.path} does not compile with {version}:\n{report}")


def _write_plugs(shader: Shader, folder: Path) -> None:
    for name, file in shader.plugs:
        _write(folder / name, read_shader(file) if os.path.isabs(file) else f'#include "{file}"\n')


def _write_edit(edit: Edit, folder: Path) -> dict[Path, str]:
    """Returns the copies of the caller's files, the main one first. They keep their places relative to each other."""
    copies = {Path(folder, "own", *Path(path).parts[1:]): text for path, text in edit.source.files}
    for path, text in copies.items():
        _write(path, text)
    main = next(iter(copies))
    _write(folder / edit.file, f'#include "{main.relative_to(folder).as_posix()}"\n')
    return copies


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _first_errors(report: str, copies: dict[Path, str]) -> str:
    messages = dict.fromkeys(line for line in report.splitlines() if "compilation terminated" not in line)
    quoted = [_with_its_line(message, copies) for message in list(messages)[:_MOST_ERRORS]]
    return "\n".join(quoted) or "glslc crashed on it."


def _with_its_line(message: str, copies: dict[Path, str]) -> str:
    """A message about a caller's file, with that file's bare name, and above the line that it names."""
    place = re.match(r"(?P<path>.+?):(?:(?P<line>\d+):)? ", message)
    if not place:
        return message
    path = Path(os.path.normpath(place["path"]))
    if path not in copies:
        return message
    message = path.name + message[place.end("path") :]
    if not place["line"]:
        return message
    lines = dict(enumerate(copies[path].split("\n"), start=1))
    return f"{message}\n{place['line']:>6} | {lines.get(int(place['line']), '').strip()}"
