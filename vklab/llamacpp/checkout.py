"""The edited shaders of a llama.cpp or ggml checkout, compiled for the modules that a build really creates.

A build has some 2,000 variants of its shaders, and names its pipelines differently. So a module is identified by
compiling the unedited variants whose names are most like its pipeline's, and taking the one with the nearest code.
"""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from vklab.cache import cached
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.shader import glslc
from vklab.llamacpp import spirv
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.tools import build_once, find_tool
from vklab.parallel import parallel_map
from vklab.paths import cache_folder

_GENERATOR = "vulkan-shaders-gen.cpp"
_CANDIDATES = 16
_MOST_DISTANCE = 0.05  # Debian 13's build differs from what glslc 2026.2 gives by up to 0.024


class Variant(NamedTuple):
    name: str
    file: str
    options: list[str]  # for glslc


def find_shaders(checkout: Path) -> Path:
    """The folder of shaders, in a checkout or at any level down to it."""
    parts = ("ggml", "src", "ggml-vulkan", "vulkan-shaders")
    for folder in (checkout.joinpath(*parts[start:]) for start in range(len(parts) + 1)):
        if (folder / _GENERATOR).is_file():
            return folder.absolute()
    raise ValueError(f"shaders must be a checkout of llama.cpp or ggml, but {checkout} has no {'/'.join(parts[1:])}")


def read_sources(folder: Path) -> dict[str, bytes]:
    """The shaders and their includes, as they are now."""
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix in (".comp", ".glsl")}


def digest(sources: object) -> str:
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


class Checkout:
    """The edits in the `folder` of shaders: what differs from the build's `commit`, or from HEAD if git lacks that.

    They go to the process that `capture` watches or, if `unedited`, the same shaders do without the edits. Both
    versions are copied first, so that saving a file later changes nothing.
    """

    def __init__(self, folder: Path, commit: str, built_at: float, capture: Capture, unedited: bool) -> None:
        self._folder, self._capture, self._unedited = folder, capture, unedited
        self._before, self._after = capture.folder / "unedited", capture.folder / "edited"
        self._swapped: dict[str, str | None] = {}  # for each module that was looked at, the file that replaced it
        commit = commit.removesuffix("-dirty")
        known = re.fullmatch("[0-9a-f]{7,}", commit) and self._git("rev-parse", "--verify", f"{commit}:./{_GENERATOR}")
        self.base = commit if known else "HEAD"
        if not self._git("rev-parse", "--verify", f"{self.base}:./{_GENERATOR}"):
            raise Unsupported(
                f"git does not know {folder}, so the edits cannot be told from the rest. With the sources as they "
                "were built, run `git init && git add -A && git commit -m unedited`, and then edit."
            )
        self._refuse_host_changes(built_at)
        zipfile.ZipFile(BytesIO(self._git("archive", "--format=zip", "-0", self.base))).extractall(self._before)
        before, after = read_sources(self._before), read_sources(folder)
        self._after.mkdir()
        for name, text in after.items():
            (self._after / name).write_bytes(text)
        self._digests = {self._before: digest(before), self._after: digest(after)}
        self._includes = {
            name: set(re.findall(r'#\s*include\s*"(.+?)"', text.decode(errors="replace")))
            for name, text in after.items()
        }
        self.edited = sorted(name for name in before | after if before.get(name) != after.get(name))
        if not self.edited:
            raise Unsupported(f"No shader in {folder} differs from {self.base}: there is no edit to run.")

    def describe(self) -> str:
        state = f"as in {self.base}" if self._unedited else f"edited ({self._digests[self._after]})"
        return f"{', '.join(self.edited)} {state}, compiled by {' '.join(glslc()[1].split()[:2])}"

    def swap(self, modules: Mapping[str, tuple[str, bytes]]) -> None:
        """Replace those that the edits change. `modules` has a pipeline's name and the code for each hash."""
        new, _ = [module for module in modules if module not in self._swapped], self._variants  # not in each thread
        self._swapped |= zip(new, parallel_map(lambda module: self._swap(module, *modules[module]), new), strict=True)

    def review(self, ran: Mapping[str, str]) -> str:
        """Given a pipeline's name for each module that ran: raises if no edit did, and names those that did not."""
        files = {self._swapped[module] for module in ran}
        idle = [name for name in self.edited if not self._including([name]) & files and not self._unedited]
        if idle == self.edited:
            raise Unsupported(
                f"The edit of {', '.join(idle)} never ran: it changes none of the pipelines of this work, "
                f"which are {', '.join(sorted(set(ran.values())))}."
            )
        return f"the edit of {', '.join(idle)} never ran" if idle else ""

    def _swap(self, module: str, pipeline: str, code: bytes) -> str | None:
        affected = self._including(self.edited)
        wanted = Counter(pipeline.split("_"))

        def unlikeness(variant: Variant) -> tuple[int, int]:
            words = Counter(variant.name.split("_"))
            return (wanted - words).total(), (words - wanted).total()

        candidates = sorted(self._variants, key=unlikeness)[:_CANDIDATES]
        if not any(each.file in affected for each in candidates):
            return None
        # A define that names the build's glslc may have been missing there, or stripped for this device.
        candidates += [
            each._replace(options=options)
            for each in candidates
            if (options := [option for option in each.options if not option.startswith("-DGGML_VULKAN_")])
            != each.options
        ]
        variant = self._identify(pipeline, code, candidates)
        if variant.file not in affected:
            return None
        plain = variant._replace(options=[option for option in variant.options if option != "-O"])
        jobs = [(each, folder) for each in (variant, plain) for folder in (self._before, self._after)]
        before, after, plain_before, plain_after = parallel_map(lambda job: self._compile(*job), jobs)
        if before == after:
            return None
        if new := spirv.needs_from_host(plain_after) - spirv.needs_from_host(plain_before):
            raise Unsupported(
                f"The edit of {variant.file} needs a change in the host code, which does not supply "
                f"{', '.join(sorted(new))}. Rebuild, and compare the two builds."
            )
        self._capture.swap(module, spirv.with_float_controls(before if self._unedited else after, code))
        return variant.file

    def _git(self, *arguments: str) -> bytes:
        """Empty if git fails."""
        result = subprocess.run([find_tool("git"), "-C", self._folder, *arguments], capture_output=True)
        return b"" if result.returncode else result.stdout

    def _refuse_host_changes(self, built_at: float) -> None:
        """A file that is older than the build is taken to be part of it."""
        root = self._folder.parent
        host = [*root.glob("*.cpp"), *root.glob("*.h*"), self._folder / _GENERATOR]
        newer = [str(path) for path in host if path.stat().st_mtime > built_at]
        if newer and (changed := self._git("diff", "--name-only", self.base, "--", *newer).decode().splitlines()):
            raise Unsupported(
                f"The host code has changed since the build, in {', '.join(changed)}, and only shaders can be "
                "replaced. Rebuild, and compare the two builds."
            )

    def _including(self, files: Iterable[str]) -> set[str]:
        """These files, and all that include them."""
        found = set(files)
        while more := {name for name, included in self._includes.items() if included & found} - found:
            found |= more
        return found

    @cached_property
    def _variants(self) -> list[Variant]:
        source = self._before / _GENERATOR
        listed = cached(
            cache_folder() / "ggml", f"variants {digest(source.read_bytes())}", lambda: _list_variants(source)
        )
        return [Variant(*each) for each in json.loads(listed)]

    def _identify(self, pipeline: str, module: bytes, candidates: list[Variant]) -> Variant:
        def distance(variant: Variant) -> float:
            try:
                return spirv.distance(self._compile(variant, self._before), module)
            except DeviceError:  # it needs an extension that this glslc lacks
                return 1

        def search() -> bytes:
            distances: list[float] = []
            while len(distances) < len(candidates) and 0 not in distances:
                distances += parallel_map(distance, candidates[len(distances) :][: os.cpu_count()])
            if min(distances) > _MOST_DISTANCE:
                raise Unsupported(
                    f"ggml's pipeline {pipeline} matches no shader of {self.base} in {self._folder}. "
                    "Use the checkout that this build was made from, or rebuild."
                )
            return json.dumps(candidates[distances.index(min(distances))]).encode()

        key = f"identity {digest(module)} {self._digests[self._before]} {candidates}"
        return Variant(*json.loads(cached(cache_folder() / "ggml", key, search)))

    def _compile(self, variant: Variant, folder: Path) -> bytes:
        def run() -> bytes:
            command = [glslc()[0], *variant.options, "-o", "-", str(folder / variant.file)]
            if not (result := subprocess.run(command, capture_output=True)).returncode:
                return result.stdout
            report = result.stderr.decode(errors="replace").replace(str(folder), str(self._folder))
            first_lines = "\n".join(report.strip().splitlines()[:6])
            raise DeviceError(f"{variant.file} does not compile as {variant.name}:\n{first_lines}")

        return cached(cache_folder() / "ggml", f"{variant} {self._digests[folder]} {glslc()[1]}", run)


def _list_variants(source: Path) -> bytes:
    """As JSON. The checkout's own generator is run with a stand-in for glslc, which writes down its arguments."""
    features = sorted(set(re.findall(r"GGML_VULKAN_\w+_GLSLC_SUPPORT", source.read_text(errors="replace"))))
    generator = build_once(
        "c++", [source], ["-std=c++17", "-pthread", "-w", *(f"-D{each}" for each in features)], "gen"
    )
    with tempfile.TemporaryDirectory(dir=generator.parent) as folder:
        logger = Path(folder, "glslc")
        logger.write_text(
            '#!/bin/sh\nfor each; do [ "$last" = -o ] && printf "%s\\n" "$@" >"$each"; last=$each; done\n'
        )
        logger.chmod(0o755)

        def run(shader: Path) -> None:
            outputs = ["--output-dir", ".", "--target-hpp", f"{shader.name}.hpp", "--target-cpp", f"{shader.name}.cpp"]
            command = [str(generator), "--glslc", str(logger), "--source", shader.name, *outputs]
            if (
                result := subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            ).returncode:
                raise Unsupported(f"{_GENERATOR} failed on {shader.name}: {result.stderr.strip()[:1000]}")

        parallel_map(run, sorted(source.parent.glob("*.comp")))
        variants = []
        for path in sorted(Path(folder).glob("*.spv")):
            arguments = path.read_text().splitlines()
            file = next(each for each in arguments if each.endswith(".comp"))
            variants.append(Variant(path.stem, file, [each for each in arguments if re.match("-[DOf]|--target", each)]))
    if not variants:
        raise Unsupported(f"This checkout's {_GENERATOR} lists no shader: it may be too old to have --source.")
    return json.dumps(variants).encode()
