"""The edited shaders of a llama.cpp or ggml checkout, compiled for the modules that a build really creates.

A build compiles its shaders in some 2,000 ways, here called recipes, and does not name its pipelines after them. So a
module is identified by compiling the unedited recipes whose names are most like its pipeline's name, and taking the
one whose code is nearest.
"""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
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
_CANDIDATES = 16  # how many recipes are tried for one module
_MAX_DISTANCE = 0.05  # Debian 13's build differs from what glslc 2026.2 gives by up to 0.024

# Stands in for glslc: it writes its arguments, one to a line, into the file that follows -o.
_FAKE_GLSLC = """#!/bin/sh
for argument; do
    [ "$previous" = -o ] && printf "%s\\n" "$@" >"$argument"
    previous=$argument
done
"""


class ShaderModule(NamedTuple):
    """What a build gave the driver."""

    pipeline: str  # the name of a pipeline that uses it
    code: bytes


class Recipe(NamedTuple):
    """One way in which a build compiles a shader."""

    name: str
    file: str
    options: list[str]  # for glslc

    def without(self, prefix: str) -> "Recipe":
        return self._replace(options=[option for option in self.options if not option.startswith(prefix)])


def find_shaders(checkout: Path) -> Path:
    """The folder of shaders, given a checkout or any folder on the way down to it."""
    parts = ("ggml", "src", "ggml-vulkan", "vulkan-shaders")
    for start in range(len(parts) + 1):
        folder = checkout.joinpath(*parts[start:])
        if (folder / _GENERATOR).is_file():
            return folder.absolute()
    raise ValueError(f"shaders must be a checkout of llama.cpp or ggml, but {checkout} has no {'/'.join(parts[1:])}")


def read_sources(folder: Path) -> dict[str, bytes]:
    """The shaders and their includes, by name."""
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix in (".comp", ".glsl")}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def cached_for_ggml(key: str, make: Callable[[], bytes]) -> bytes:
    return cached(cache_folder() / "ggml", key, make)


class Checkout:
    """The edits in a folder of shaders, and their way into a captured process.

    Both versions of the shaders are copied at the start, so that saving a file later changes nothing.

    Args:
        folder: The shaders, in a git checkout.
        commit: The build's commit. The edits are what differs from it, or from HEAD if git does not know it.
        built_at: When the build was made, in seconds since 1970.
        capture: That of the process which is to run the edits.
        unedited: Give the process the shaders that the edits touch, but without the edits.
    """

    def __init__(self, folder: Path, commit: str, built_at: float, capture: Capture, unedited: bool) -> None:
        self._folder = folder
        self._capture = capture
        self._runs_unedited = unedited
        self._swapped: dict[str, str | None] = {}  # for each module that was looked at, the shader that replaced it
        self._replacements: dict[str, bytes] = {}  # the SPIR-V that replaced a module

        self._base = self._find_base(commit)
        self._refuse_host_changes(built_at)

        self._unedited_copy = capture.folder / "unedited"
        archive = self._git("archive", "--format=zip", "-0", self._base)
        zipfile.ZipFile(BytesIO(archive)).extractall(self._unedited_copy)
        before = read_sources(self._unedited_copy)

        self._edited_copy = capture.folder / "edited"
        self._edited_copy.mkdir()
        after = read_sources(folder)
        for name, text in after.items():
            (self._edited_copy / name).write_bytes(text)

        self._digests = {self._unedited_copy: digest(before), self._edited_copy: digest(after)}
        self._includes = {name: _included_files(text) for name, text in after.items()}
        self._edited_files = sorted(name for name in before | after if before.get(name) != after.get(name))
        if not self._edited_files:
            raise Unsupported(f"No shader in {folder} differs from {self._base}: there is no edit to run.")

    def describe(self) -> str:
        state = f"as in {self._base}" if self._runs_unedited else f"edited ({self._digests[self._edited_copy]})"
        _, version = glslc()
        return f"{', '.join(self._edited_files)} {state}, compiled by {' '.join(version.split()[:2])}"

    def swap(self, modules: Mapping[str, ShaderModule]) -> None:
        """Replace those of the modules that the edits change. They are given by their hashes."""
        new_hashes = [each for each in modules if each not in self._swapped]
        recipes = _list_recipes(self._unedited_copy / _GENERATOR)
        files = parallel_map(lambda each: self._swap(each, modules[each], recipes), new_hashes)
        self._swapped.update(zip(new_hashes, files, strict=True))

    def review(self, ran: Mapping[str, str]) -> str:
        """A remark on the edits that did not run. Raises if none did.

        `ran` has a pipeline's name for the hash of each module that ran.
        """
        if self._runs_unedited:
            return ""
        files_that_ran = {self._swapped[module] for module in ran}
        idle = [name for name in self._edited_files if not self._affected_by([name]) & files_that_ran]
        if idle == self._edited_files:
            raise Unsupported(
                f"The edit of {', '.join(idle)} never ran: it changes none of the pipelines of this work, "
                f"which are {', '.join(sorted(set(ran.values())))}."
            )
        return f"the edit of {', '.join(idle)} never ran" if idle else ""

    def edited_code(self, module_hash: str) -> bytes | None:
        """The SPIR-V with edits that runs in this module's place, if any."""
        if self._runs_unedited:
            return None
        return self._replacements.get(module_hash)

    def _git(self, *arguments: str) -> bytes:
        """Its output, which is empty if git fails."""
        result = subprocess.run([find_tool("git"), "-C", self._folder, *arguments], capture_output=True)
        return b"" if result.returncode else result.stdout

    def _find_base(self, commit: str) -> str:
        commit = commit.removesuffix("-dirty")
        revisions = [commit, "HEAD"] if re.fullmatch("[0-9a-f]{7,}", commit) else ["HEAD"]
        for revision in revisions:
            if self._git("rev-parse", "--verify", f"{revision}:./{_GENERATOR}"):
                return revision
        raise Unsupported(
            f"git does not know {self._folder}, so the edits cannot be told from the rest. With the sources as they "
            "were built, run `git init && git add -A && git commit -m unedited`, and then edit."
        )

    def _refuse_host_changes(self, built_at: float) -> None:
        """A file that is older than the build is taken to be part of it, even if it differs from the base."""
        backend = self._folder.parent
        host_files = [*backend.glob("*.cpp"), *backend.glob("*.h*"), self._folder / _GENERATOR]
        newer = [str(path) for path in host_files if path.stat().st_mtime > built_at]
        if not newer:
            return
        changed = self._git("diff", "--name-only", self._base, "--", *newer).decode().splitlines()
        if changed:
            raise Unsupported(
                f"The host code has changed since the build, in {', '.join(changed)}, and only shaders can be "
                "replaced. Rebuild, and compare the two builds."
            )

    def _affected_by(self, files: Iterable[str]) -> set[str]:
        """These files, and all that include them, directly or not."""
        affected = set(files)
        while True:
            includers = {name for name, included in self._includes.items() if included & affected}
            if includers <= affected:
                return affected
            affected |= includers

    def _swap(self, module_hash: str, module: ShaderModule, recipes: list[Recipe]) -> str | None:
        """Returns the file that replaces the module, or None if the edits do not change it."""
        affected = self._affected_by(self._edited_files)
        candidates = _candidates_for(module.pipeline, recipes)
        if not any(each.file in affected for each in candidates):
            return None
        recipe = self._identify(module, candidates)
        if recipe.file not in affected:
            return None

        unoptimized = recipe.without("-O")  # it keeps its names, and the bindings that it does not use
        jobs = [(each, copy) for each in (recipe, unoptimized) for copy in (self._unedited_copy, self._edited_copy)]
        before, after, unoptimized_before, unoptimized_after = parallel_map(lambda job: self._compile(*job), jobs)
        if before == after:
            return None
        new_needs = spirv.needs_from_host(unoptimized_after) - spirv.needs_from_host(unoptimized_before)
        if new_needs:
            raise Unsupported(
                f"The edit of {recipe.file} needs a change in the host code, which does not supply "
                f"{', '.join(sorted(new_needs))}. Rebuild, and compare the two builds."
            )
        replacement = spirv.with_float_controls(before if self._runs_unedited else after, module.code)
        self._replacements[module_hash] = replacement
        self._capture.swap(module_hash, replacement)
        return recipe.file

    def _identify(self, module: ShaderModule, candidates: list[Recipe]) -> Recipe:
        """The recipe from which the build made this module."""
        key = f"identity {digest(module.code)} {self._digests[self._unedited_copy]} {candidates}"
        stored = cached_for_ggml(key, lambda: json.dumps(self._nearest(module, candidates)).encode())
        return Recipe(*json.loads(stored))

    def _nearest(self, module: ShaderModule, candidates: list[Recipe]) -> Recipe:
        def distance(recipe: Recipe) -> float:
            try:
                return spirv.distance(self._compile(recipe, self._unedited_copy), module.code)
            except DeviceError:  # it needs an extension that this glslc lacks
                return 1

        distances: list[float] = []
        cores = os.cpu_count() or 1
        for start in range(0, len(candidates), cores):
            distances += parallel_map(distance, candidates[start : start + cores])
            if min(distances) == 0:
                break
        if min(distances) > _MAX_DISTANCE:
            raise Unsupported(
                f"ggml's pipeline {module.pipeline} matches no shader of {self._base} in {self._folder}. "
                "Use the checkout that this build was made from, or rebuild."
            )
        return candidates[distances.index(min(distances))]

    def _compile(self, recipe: Recipe, copy: Path) -> bytes:
        program, version = glslc()

        def run() -> bytes:
            result = subprocess.run([program, *recipe.options, "-o", "-", copy / recipe.file], capture_output=True)
            if result.returncode:
                report = result.stderr.decode(errors="replace").replace(str(copy), str(self._folder))
                first_lines = "\n".join(report.strip().splitlines()[:6])
                raise DeviceError(f"{recipe.file} does not compile as {recipe.name}:\n{first_lines}")
            return result.stdout

        return cached_for_ggml(f"{recipe} {self._digests[copy]} {version}", run)


def _included_files(glsl: bytes) -> set[str]:
    return set(re.findall(r'#\s*include\s*"(.+?)"', glsl.decode(errors="replace")))


def _candidates_for(pipeline: str, recipes: list[Recipe]) -> list[Recipe]:
    """The recipes whose names share the most words with the pipeline's, best first."""
    wanted = Counter(pipeline.split("_"))

    def missing_and_extra_words(recipe: Recipe) -> tuple[int, int]:
        words = Counter(recipe.name.split("_"))
        return (wanted - words).total(), (words - wanted).total()

    best = sorted(recipes, key=missing_and_extra_words)[:_CANDIDATES]
    # These defines say what the build's glslc could do. The build may have lacked them, or dropped them for the device.
    without_features = [each.without("-DGGML_VULKAN_") for each in best]
    return best + [each for each in without_features if each not in best]


def _list_recipes(generator_source: Path) -> list[Recipe]:
    key = f"variants {digest(generator_source.read_bytes())}"
    stored = cached_for_ggml(key, lambda: json.dumps(_run_generator(generator_source)).encode())
    return [Recipe(*each) for each in json.loads(stored)]


def _run_generator(source: Path) -> list[Recipe]:
    """Build the checkout's own generator with every feature, and see how it would call glslc."""
    features = sorted(set(re.findall(r"GGML_VULKAN_\w+_GLSLC_SUPPORT", source.read_text(errors="replace"))))
    generator = build_once("c++", [source], ["-std=c++17", "-pthread", "-w", *(f"-D{x}" for x in features)], "gen")

    with tempfile.TemporaryDirectory(dir=generator.parent) as folder:
        fake_glslc = Path(folder, "glslc")
        fake_glslc.write_text(_FAKE_GLSLC)
        fake_glslc.chmod(0o755)

        def generate(shader: str) -> None:
            command = [str(generator), "--glslc", str(fake_glslc), "--source", shader, "--output-dir", "."]
            command += ["--target-hpp", f"{shader}.hpp", "--target-cpp", f"{shader}.cpp"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise Unsupported(f"{_GENERATOR} failed on {shader}: {result.stderr.strip()[:1000]}")

        parallel_map(generate, sorted(path.name for path in source.parent.glob("*.comp")))
        recipes = [_read_recipe(path) for path in sorted(Path(folder).glob("*.spv"))]
    if not recipes:
        raise Unsupported(f"This checkout's {_GENERATOR} lists no shader: it may be too old to have --source.")
    return recipes


def _read_recipe(fake_output: Path) -> Recipe:
    arguments = fake_output.read_text().splitlines()
    file = next(each for each in arguments if each.endswith(".comp"))
    options = [each for each in arguments if each.startswith(("-D", "-O", "-f", "--target"))]
    return Recipe(fake_output.stem, file, options)
