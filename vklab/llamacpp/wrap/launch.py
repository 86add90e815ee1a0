"""Starting a program of llama.cpp on vklab's kernels: what is checked first, and the variables that do it."""

import base64
import os
import pickle
import re
import subprocess
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import cloudpickle

from vklab.bench.measure import Bench
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.gpu.shader import glslc
from vklab.kernels.plan import Policy
from vklab.llamacpp.build import find_backend
from vklab.llamacpp.vulkan_layer import build_layer, install_layer
from vklab.moe.spec import MoESpec

SUMMARY = re.compile(r"vklab: took (?P<taken>\d+) of (?P<blocks>\d+) MoE blocks.*")

_POLICY_VARIABLE = "VKLAB_WRAP_POLICY"
_START = "import sys; sys.path[:] = {path!r}; from vklab.llamacpp.wrap.hooks import install; install()"
_CHECKED_BATCHES = (1, 33)
_LINKED_LIBRARY = re.compile(r"^\s*(lib[\w+-]+)\.so\S* => (/.*) \(0x", re.MULTILINE)  # in the output of ldd


def summary_line(taken: int, refusals: Mapping[str, int]) -> str:
    """`refusals` counts the blocks that were left for each reason."""
    line = f"vklab: took {taken} of {taken + sum(refusals.values())} MoE blocks"
    reasons = [f"left {count} to llama.cpp ({reason.rstrip('.')})" for reason, count in refusals.items()]
    return "; ".join([line, *reasons])


def inherited_policy() -> Policy:
    """Inside the wrapped program: the policy that `wrapped_environment` was given."""
    return pickle.loads(zlib.decompress(base64.b64decode(os.environ[_POLICY_VARIABLE])))


def check_user_shaders(policy: Policy, specs: Iterable[MoESpec], device: Device) -> None:
    """A user's shader may hang, and nothing limits its time in llama.cpp. So it first runs in a child process."""
    if not policy.user_shaders:
        return
    with Bench(device, method_for(device.capabilities, "once")) as bench:
        for spec in specs:
            for row in bench.measure([Point(spec, tokens, policy=policy) for tokens in _CHECKED_BATCHES]):
                if row.is_faulty:
                    raise Unsupported(f"{policy.user_shaders[0].name} has failed its check: {row.reason}")


def build_hooks(*flags: str) -> Path:
    """The library that is preloaded into the program. It is compiled on first use, with any further `flags`."""
    linking = ["-pthread", "-Wl,--no-as-needed", "-ldl"]
    return build_layer("wrap/hooks", *linking, *flags, more_files=["wrap/layer.c", "wrap/hooks.h"])


def wrapped_environment(program: Path, policy: Policy, env: Mapping[str, str]) -> dict[str, str]:
    """`env`, with all that makes `program` run on vklab's kernels. Raises `Unsupported` if it cannot."""
    if sys.platform != "linux":
        raise Unsupported(f"llama.cpp can be wrapped only on Linux, and this is {sys.platform}.")
    linked = _linked_libraries(program, env)
    if "libggml-base" not in linked:
        raise Unsupported(
            f"{program} does not load libggml-base.so, so it is a static build, a script, or no program of llama.cpp. "
            "Name the program itself, from a build with -DBUILD_SHARED_LIBS=ON."
        )
    if "libggml-vulkan" not in linked:
        _require_vulkan_backend(linked["libggml-base"])
    glslc()
    library = build_hooks()

    wrapped = dict(env)
    # The layer comes first, so that it sees ggml's own handles and the validation layer sees its commands.
    layers = install_layer("wrap", library, library.parent, {"VK_LAYER_PATH": env.get("VK_LAYER_PATH", "")})
    for variable, value in layers.items():
        wrapped[variable] = value if variable == "VK_LAYER_PATH" else _before(value, env.get(variable))
    # LD_PRELOAD cannot hold a path with a space, so the library is found by its name.
    wrapped["LD_LIBRARY_PATH"] = _before(str(library.parent), env.get("LD_LIBRARY_PATH"))
    preloads = [library.name, *_newer_cpp_library(linked.get("libstdc++"))]
    wrapped["LD_PRELOAD"] = _before(os.pathsep.join(preloads), env.get("LD_PRELOAD"))
    wrapped["VKLAB_WRAP_LIBPYTHON"] = str(_find_libpython())
    wrapped["VKLAB_WRAP_PYTHON"] = sys.executable
    wrapped["VKLAB_WRAP_START"] = _START.format(path=[os.path.abspath(entry) for entry in sys.path])
    wrapped[_POLICY_VARIABLE] = base64.b64encode(zlib.compress(cloudpickle.dumps(policy))).decode()
    return wrapped


def _before(entry: str, entries: str | None) -> str:
    return f"{entry}{os.pathsep}{entries}" if entries else entry


def _linked_libraries(program: Path, env: Mapping[str, str]) -> dict[str, Path]:
    """By their names without ".so". A static program or a script has none."""
    try:
        result = subprocess.run(["ldd", program], capture_output=True, text=True, errors="replace", env=env)
    except FileNotFoundError:
        raise Unsupported("This needs the program ldd, which was not found. It comes with the C library.") from None
    return {name: Path(path) for name, path in _LINKED_LIBRARY.findall(result.stdout)}


def _require_vulkan_backend(base: Path) -> None:
    try:
        find_backend(base, "vulkan")
    except Unsupported:
        raise Unsupported(
            f"The build in {base.parent} has no libggml-vulkan. Build llama.cpp with -DGGML_VULKAN=ON."
        ) from None


def _find_libpython() -> Path:
    """A Python whose own program is linked statically, as conda's is, usually has the shared library beside it."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    library_folder = Path(sysconfig.get_config_var("LIBDIR"))
    folders = [
        Path(sys.base_prefix, "lib"),
        library_folder,
        library_folder / (sysconfig.get_config_var("MULTIARCH") or ""),
    ]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    raise Unsupported(
        f"This needs {name}, which is not in {library_folder}. Start through ./run, or install it with "
        f"`sudo apt-get install libpython{sysconfig.get_python_version()}`."
    )


def _newer_cpp_library(programs_own: Path | None) -> list[str]:
    """A process has one libstdc++, and conda's numpy may need a newer one than the program was built with."""
    pythons_own = Path(sys.prefix, "lib", "libstdc++.so.6")
    if programs_own and pythons_own.exists() and _version(pythons_own) > _version(programs_own):
        return [str(pythons_own)]
    return []


def _version(library: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", library.resolve().name)]
