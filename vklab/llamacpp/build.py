"""A build of ggml on disk: where its libraries are, and with which backend, variables and shaders to run it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from vklab.arguments import check_choice
from vklab.errors import Unsupported
from vklab.files import check_path
from vklab.gpu.device import Device
from vklab.kernels.names import find
from vklab.kernels.plan import Policy
from vklab.llamacpp.checkout import find_shaders

BACKENDS = ("vulkan", "cuda", "hip", "cpu")
VISIBLE_DEVICES = "GGML_VK_VISIBLE_DEVICES"
HOW_TO_GET_GGML = (
    "Install conda-forge's llama.cpp into this environment, or set VKLAB_GGML_DIR to the folder with the shared "
    "libraries of a llama.cpp built with -DGGML_VULKAN=ON."
)

# Where the base library may lie below a build's folder.
_BASE_PLACES = [
    ".",
    *("bin", "build/bin"),  # llama.cpp's build tree
    *("src", "build/src"),  # ggml's own
    *("lib", "lib64", "lib/*-linux-gnu"),  # an installed prefix
    *("bin/Release", "build/bin/Release", "Library/bin"),  # Visual Studio's, and conda's on Windows
]
# Where a backend may lie, from the base library's folder.
_BACKEND_PLACES = [".", "ggml-*", "ggml/backends*", "../bin"]
_FILE_PATTERNS = ["lib{}.so*", "lib{}.dylib", "lib{}.*.dylib", "{}.dll", "lib{}.dll"]


@dataclass(frozen=True, repr=False)
class GgmlBuild:
    """The settings of a `Ggml`, which documents them. Once checked, the two paths are absolute and `env` is a dict."""

    folder: Any = None
    backend: str = "vulkan"
    env: Any = field(default=None, hash=False)
    shaders: Any = None
    _: KW_ONLY
    unedited: bool = False
    moe: Any = None

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)
        object.__setattr__(self, "env", _check_environment(self.env))
        if self.folder is not None:
            object.__setattr__(self, "folder", check_path("folder", self.folder).absolute())
            self.libraries()  # report a wrong folder at once, not in every row of a sweep
        if self.shaders is not None:
            object.__setattr__(self, "shaders", find_shaders(check_path("shaders", self.shaders)))
            if self.backend != "vulkan":
                raise ValueError(f'shaders is for the backend "vulkan", not {self.backend!r}')
        if self.moe is not None:
            self._check_moe()

    def _check_moe(self) -> None:
        if self.backend != "vulkan":
            raise ValueError(f'moe is for the backend "vulkan", not {self.backend!r}')
        if self.shaders:
            raise ValueError("give either moe or shaders: edits of ggml are checked in the layers that moe replaces")
        if self.moe != "vklab":
            object.__setattr__(self, "moe", find("moe", self.moe))

    @property
    def moe_name(self) -> str:
        return getattr(self.moe, "name", self.moe)

    def moe_policy(self) -> Policy:
        """What `moe` asks of the plan."""
        return Policy() if self.moe == "vklab" else Policy().using(self.moe)

    def libraries(self) -> list[Path]:
        """The base library, and then the backend's."""
        return find_libraries(self.folder, self.backend)

    def variables(self) -> list[str]:
        """All that may change what ggml does, as NAME=VALUE: its own variables in this process, and `env`."""
        inherited = {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(("GGML_", "LLAMA_")) and name != VISIBLE_DEVICES
        }
        return [f"{name}={value}" for name, value in (inherited | self.env).items()]

    def environment(self, device: Device) -> dict[str, str]:
        """The variables to add for its process.

        ggml numbers Vulkan's devices as vklab does, and takes lavapipe only if it is told to.
        """
        return {VISIBLE_DEVICES: str(device.index), "GGML_NO_BACKTRACE": "1"} | self.env

    def refuse_unread_switches(self) -> None:
        """A misspelt switch, or one that this version lacks, would otherwise seem to make no difference."""
        switches = [name for name in self.env if name.startswith("GGML_VK_")]
        if not switches:
            return
        backend = self.libraries()[1]
        code = backend.read_bytes()
        unread = [name for name in switches if f"{name}\0".encode() not in code]
        if unread:
            raise Unsupported(f"{backend} does not read {', '.join(unread)}.")


def find_libraries(folder: Path | None = None, backend: str = "vulkan") -> list[Path]:
    """The base library and the backend: in `folder`, else in $VKLAB_GGML_DIR, else in this environment or the system.

    A CPU backend may come in several files, one for each instruction set. They are all returned.
    """
    given = folder or os.environ.get("VKLAB_GGML_DIR")
    roots = [check_path("folder", given)] if given else [Path(sys.prefix), Path("/usr/local"), Path("/usr")]
    bases = _find_files(roots, _BASE_PLACES, "ggml-base")
    if not bases:
        raise Unsupported(f"The ggml peer needs libggml-base, which is not in {roots[0]}. {HOW_TO_GET_GGML}")
    return [bases[0], *find_backend(bases[0], backend)]


def find_backend(base: Path, backend: str) -> list[Path]:
    """The files of the backend that belongs to the library `base`."""
    name = f"ggml-{backend}"
    single = _find_files([base.parent], _BACKEND_PLACES, name)[:1]  # the others are links to it
    files = single or _find_files([base.parent], _BACKEND_PLACES, f"{name}-*")
    if not files:
        raise Unsupported(
            f"The ggml peer needs lib{name}, which is not in {base.parent}. "
            f"Build llama.cpp with -DGGML_{backend.upper()}=ON."
        )
    return files


def _find_files(roots: Sequence[Path], places: Sequence[str], name: str) -> list[Path]:
    """The libraries called `name` in the first place that has any."""
    patterns = [f"{place}/{file.format(name)}" for place in places for file in _FILE_PATTERNS]
    for root in roots:
        for pattern in patterns:
            files = [path.absolute() for path in sorted(root.glob(pattern)) if path.exists()]
            if files:
                return files
    return []


def _check_environment(env: Any) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise TypeError(f"env must map names to values, such as {{'GGML_VK_DISABLE_FUSION': '1'}}, not {env!r}")
    for name, value in env.items():
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
            raise ValueError(f"{name!r} in env is not the name of an environment variable")
        if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
            raise TypeError(f"env[{name!r}] must be text, not {value!r}")
    return {name: str(value) for name, value in env.items()}
