"""A build of ggml with its backend and environment, and how to start it on the device that vklab uses."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vklab.arguments import check_choice
from vklab.bench.child import Child
from vklab.bench.engine import ChildRunner, Engine
from vklab.bench.measure import find_engine
from vklab.bench.peer import TIME_LIMIT_S, Peer
from vklab.bench.point import OPS, Point
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.errors import Unsupported
from vklab.files import FilePath, check_path
from vklab.gpu.adapters import VALIDATION_LAYER
from vklab.gpu.device import Device
from vklab.llamacpp.checkout import digest, find_shaders, read_sources
from vklab.llamacpp.library import BACKENDS, Library, find_libraries
from vklab.llamacpp.runner import GgmlRunner
from vklab.llamacpp.tools import find_tool
from vklab.llamacpp.vulkan_layer import build_layer, enable_layer
from vklab.llamacpp.watched import Compiler, WatchedRunner

_SHIM_BYTES = 15 << 28  # of their 4 GiB, past which ggml crashes
_VISIBLE = "GGML_VK_VISIBLE_DEVICES"
_VALIDATION = {"VK_LAYER_VALIDATE_SYNC": "1", "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "1", "VKLAB_VALIDATE": "1"}


@dataclass(frozen=True, repr=False)
class Ggml(Peer):
    """llama.cpp's ggml, as `engine=` or as a side of `compare`. It runs in a child process.

    Attributes:
        folder: A build with shared libraries. By default $VKLAB_GGML_DIR, else this environment's, else the system's.
        backend: "vulkan", "cuda", "hip" or "cpu".
        env: Environment variables for its process, such as `{"GGML_VK_DISABLE_FUSION": "1"}`.
        shaders: A git checkout of llama.cpp or ggml. Its edited shaders run in place of the build's own.
    """

    folder: Any = None
    backend: str = "vulkan"
    env: Any = field(default=None, hash=False)
    shaders: Any = None
    _: KW_ONLY
    unedited: bool = False  # compile the shaders that the edits touch, but without the edits
    time_limit_s: float = TIME_LIMIT_S
    name = "ggml"
    ops = OPS

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)
        object.__setattr__(self, "env", _check_environment(self.env))
        if self.folder is not None:
            object.__setattr__(self, "folder", check_path("folder", self.folder).absolute())
            self.libraries()  # a wrong folder is a mistake to report now, not a result
        if self.shaders is not None:
            object.__setattr__(self, "shaders", find_shaders(check_path("shaders", self.shaders)))
            if self.backend != "vulkan":
                raise ValueError(f'shaders is for the backend "vulkan", not {self.backend!r}')

    @classmethod
    def parse(cls, text: FilePath) -> "Ggml":
        """From the command line: "ggml" or a folder, then any of ",backend=…", ",shaders=…" and ",NAME=VALUE"."""
        if not isinstance(text, str) or (text != "ggml" and check_path("folder", text).is_dir()):
            return cls(text)
        folder, *settings = re.split(r",\s*(?=\w+=)", text)
        env = dict(setting.split("=", 1) for setting in settings)
        if unknown := [name for name in env if name not in ("backend", "shaders") and not name.isupper()]:
            raise ValueError(
                f"{unknown[0]!r} in {text!r} is not backend, shaders or an environment variable in capitals"
            )
        backend, shaders = env.pop("backend", "vulkan"), env.pop("shaders", None)
        return cls(None if folder == "ggml" else folder, backend, env, shaders)

    @classmethod
    def accepts(cls, given: Any) -> bool:
        if isinstance(given, str):
            return bool(re.search(r",\s*\w+=", given)) or check_path("engine", given).is_dir()
        return isinstance(given, os.PathLike)

    @classmethod
    def tools(cls) -> dict[str, Callable[[], str]]:
        return {
            "ggml": _installed_version,
            "capture layer": lambda: f"{build_layer('capture').name}, built by {find_tool('cc')}",
            "edits of ggml": lambda: f"with {find_tool('c++')} and {find_tool('git')}",
        }

    @property
    def has_edits(self) -> bool:
        return self.shaders is not None

    def __repr__(self) -> str:
        given = {"folder": self.folder, "env": self.env, "shaders": self.shaders}
        given |= {"backend": self.backend * (self.backend != "vulkan")}
        shown = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in given.items() if value}
        return f"Ggml({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @property
    def label(self) -> str:
        words = [os.fspath(self.folder or "ggml"), self.backend * (self.backend != "vulkan")]
        words += [f"{name}={value}" for name, value in self.env.items()]
        return ", ".join(filter(None, [*words, self.shaders and ("unedited" if self.unedited else "edited")]))

    @property
    def clock(self) -> str:
        """Edited shaders are timed on the GPU, since the host's time would only add noise."""
        return "device" if self.shaders else "wall"

    def libraries(self) -> list[Path]:
        return find_libraries(self.folder, self.backend)

    def variables(self) -> list[str]:
        """As NAME=VALUE, all that may change what ggml does: its own variables in this process, and `env`."""
        own = {name: value for name, value in sorted(os.environ.items()) if name.startswith(("GGML_", "LLAMA_"))}
        own.pop(_VISIBLE, None)
        return [f"{name}={value}" for name, value in (own | self.env).items()]

    def environment(self, device: Device) -> dict[str, str]:
        """What to add for its process. ggml counts Vulkan's devices as vklab does, and takes lavapipe only if told."""
        return {_VISIBLE: str(device.index), "GGML_NO_BACKTRACE": "1"} | self.env

    def opposite(self, other: Engine) -> Engine:
        """If `other` is the same build, it gets the unedited shaders, compiled by the same glslc."""
        if isinstance(other, Ggml) and self.shaders and not other.shaders and other.backend == "vulkan":
            with suppress(Unsupported):  # the rows say so
                if all(map(os.path.samefile, self.libraries(), other.libraries())):
                    return replace(other, shaders=self.shaders, unedited=True)
        return other

    def check(self, point: Point, device: Device, method: Method) -> None:
        """Unlike other peers, the Vulkan backend has a GPU clock and a profile, through the capture layer."""
        super().check(
            point, device, replace(method, clock="wall", profile=False) if self.backend == "vulkan" else method
        )

    def open(self, device: Device, method: Method) -> ChildRunner:
        libraries, env = self.libraries(), self.environment(device)
        _refuse_unread(self.env, libraries[1])
        start: Any = partial(GgmlRunner, backend=self.backend)
        if self.backend == "vulkan" and self._can_watch(needed=bool(self.shaders) or method.clock == "device"):
            options = {"capabilities": device.capabilities, "shaders": self.shaders, "unedited": self.unedited}
            start = partial(WatchedRunner, method=method, **options)
            env |= {"VKLAB_MACHINE_CODE": "1"} if method.machine_code else {}
        if self.backend == "vulkan" and device.validate:
            env |= _VALIDATION | enable_layer(VALIDATION_LAYER, os.environ | env)
        copies = partial(method.copies, capabilities=device.capabilities)
        settings = [*[os.fspath(self.folder or "")] * bool(self.folder), *self.variables()]
        introduction = settings, device.name, self.backend == "vulkan" and _VISIBLE not in self.env
        runner = ChildRunner(
            lambda: start(libraries, copies).introduce(*introduction), env=env, call_limit_s=self.time_limit_s
        )
        runner.child.echo = not device.validate
        runner.child.start()
        return runner

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        if self.backend != "vulkan":
            yield from super().compile_for(target, points)
        if self.shaders:
            raise Unsupported("A target takes no edited shaders. Build ggml with them, and name that build.")
        for spec, tokens in ((point.spec, point.tokens) for point in points):
            scratch = 16 * tokens * spec.top_k * (spec.d_model + spec.d_ff)  # generously, with its conversions
            if (size := spec.experts * spec.expert_bytes + scratch) > _SHIM_BYTES:
                raise Unsupported(
                    f"ggml would allocate about {size:,} bytes, and Mesa's shims hold {_SHIM_BYTES:,}. "
                    "Use fewer experts or tokens."
                )
        _refuse_unread(self.env, (libraries := self.libraries())[1])
        build_layer()  # the child cannot start a compiler
        with target.child(Compiler, libraries, env={"GGML_NO_BACKTRACE": "1"} | self.env) as child:
            yield from [child.call("compile", each.spec, each.tokens, timeout_s=self.time_limit_s) for each in points]

    @staticmethod
    def _can_watch(needed: bool) -> bool:
        try:
            build_layer()
        except Unsupported as error:
            if needed:
                raise
            warnings.warn(f"ggml's rows will have no GPU time and no stages. {error}", stacklevel=1)
            return False
        return True

    def identity(self, device: Device) -> Any:
        files = []
        with suppress(Unsupported):  # its rows say so
            files = sorted(self.libraries())
        edits = self.shaders and digest(read_sources(self.shaders))
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files], self.variables(), edits


def find_ggml(given: Any) -> Ggml:
    if not isinstance(engine := find_engine(given), Ggml):
        raise ValueError(f"a build of ggml is needed here, not {engine.name}")
    return engine


def _installed_version() -> str:
    libraries = find_libraries()
    with Child(Library, libraries) as child:  # a foreign build may crash as it loads
        return f"{child.call('describe', timeout_s=60)} in {libraries[0].parent}"


def _check_environment(env: Any) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must map names to values, such as {{'GGML_VK_DISABLE_FUSION': '1'}}, not {env!r}")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
            raise ValueError(f"{name!r} in env is not the name of an environment variable")
        if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
            raise TypeError(f"env[{name!r}] must be text, not {value!r}")
    return {name: str(value) for name, value in (env or {}).items()}


def _refuse_unread(env: Mapping[str, str], backend: Path) -> None:
    """A misspelt switch, or one that this version lacks, would otherwise seem to make no difference."""
    if switches := [name for name in env if name.startswith("GGML_VK_")]:
        code = backend.read_bytes()
        if unread := [name for name in switches if f"{name}\0".encode() not in code]:
            raise Unsupported(f"{backend} does not read {', '.join(unread)}.")
