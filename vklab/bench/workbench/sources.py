"""Which of our files a draft can replace, and how it is compiled in their place."""

import re
import tempfile
from functools import lru_cache
from pathlib import Path

from vklab.arguments import check_choice, check_float
from vklab.bench.points import ENGINES
from vklab.errors import DeviceError
from vklab.gpu.compiler import SHADERS, CompileError, Shader, run_glslc
from vklab.kernels.drafts import DRAFTS, TIME_LIMIT_S, Draft, DraftShader
from vklab.kernels.variants import ROUTERS, VARIANTS

MAX_SOURCE_BYTES = 1 << 20
_INCLUDE = re.compile(r'#\s*include\s*"(\w+/[\w.]+)')
_SLASH = "@@"
_MOST_ERRORS = 5


def read_ours(file: str) -> str:
    return (SHADERS / file).read_text(encoding="utf-8")


def files_of(name: str) -> list[str]:
    """The shaders of a variant or router, the main one first, and all that they include."""
    if name in ROUTERS:
        files = sorted(f"router/{path.name}" for path in SHADERS.glob(f"router/{name}*.comp"))
    else:
        shaders = list(filter(None, (VARIANTS[name].shader, VARIANTS[name].sum_shader)))
        files = [file for shader in shaders for file in (shader.path, *dict(shader.plugs).values())]
    for file in files:  # it grows on the way
        files += [included for included in _INCLUDE.findall(read_ours(file)) if included not in files]
    return files


def read_start(start: str) -> tuple[str, str]:
    """The original and the file that "naive" or "tiled_ballot:gather/ballot.glsl" names."""
    original, _, file = str(start).partition(":")
    check_choice("the variant to start from", original, [name for name in [*VARIANTS, *ROUTERS] if name not in DRAFTS])
    files = files_of(original)
    check_choice(f"the file of {original}", file or files[0], files)
    return original, file or files[0]


def add_shader(name: str, start: str, source: str | Path, *, time_limit_s: float = TIME_LIMIT_S) -> None:
    """Make your own shader a variant or router called `name`, in place of any earlier one of that name.

    Args:
        start: What it stands in for: "naive", or "tiled_ballot:gather/ballot.glsl" for another file than the main one.
        source: GLSL, or the `Path` of a file, which is read now.
        time_limit_s: For each compilation, creation of pipelines and submission.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w.+-]{1,60}", name)):
        raise ValueError(f"name must be up to 60 letters, digits and _.+-, not {name!r}")
    if name in (*VARIANTS, *ROUTERS, *ENGINES, "floor") and name not in DRAFTS:
        raise ValueError(f"the name {name!r} is one of vklab's own; choose another")
    if not isinstance(source, str | Path):
        raise TypeError(f"source must be GLSL or a Path, not {source!r}")
    origin = source.name if isinstance(source, Path) else "cell"
    if (source.expanduser().stat().st_size if isinstance(source, Path) else len(source)) > MAX_SOURCE_BYTES:
        raise ValueError(f"source is over the limit of {MAX_SOURCE_BYTES:,} bytes")
    try:
        text = source.expanduser().read_text(encoding="utf-8-sig") if isinstance(source, Path) else source
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} must be saved as UTF-8: {error}") from None
    Draft(name, *read_start(start), text, origin, check_float("time_limit_s", time_limit_s, above=0)).register()


def _flat(path: str) -> str:
    return path.replace("/", _SLASH)


@lru_cache(maxsize=64)
def compile_draft(shader: DraftShader) -> bytes:
    """Compile in a flat copy of the library, where each include finds its neighbour and never our own file.

    A mistake raises `DeviceError`: it is a failure, not something that the device lacks.
    """
    draft, library = shader.draft, (path.relative_to(SHADERS).as_posix() for path in SHADERS.glob("*/*"))
    files = {_flat(file): file for file in library} | dict(shader.plugs)
    with tempfile.TemporaryDirectory() as folder:
        for name, file in files.items():
            text = draft.source if file == draft.file else read_ours(file)
            Path(folder, name).write_text(_INCLUDE.sub(lambda found: _flat(found[0]), text), encoding="utf-8")
        try:
            return run_glslc(Shader(str(Path(folder, _flat(shader.path))), shader.defines))
        except CompileError as error:
            report = str(error)
    for name, file in files.items():
        report = report.replace(str(Path(folder, name)), draft.origin if file == draft.file else file)
    lines, errors = dict(enumerate(draft.source.split("\n"), 1)), []
    messages = [line for line in report.replace(_SLASH, "/").splitlines()[1:] if "compilation terminated" not in line]
    for message in messages[:_MOST_ERRORS]:
        errors.append(message)
        if place := re.match(rf"{re.escape(draft.origin)}:(\d+):", message):
            errors.append(f"{place[1]:>6} | {lines.get(int(place[1]), '').strip()}")
    raise DeviceError("\n".join([f"{draft.name} does not compile.", *(errors or ["glslc crashed on it."])]))
