"""Vulkan layers written in C: building one, and enabling it for a process. vulkan_layer.h is the C side."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from vklab.errors import Unsupported
from vklab.llamacpp.tools import build_once

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden"]


def build_layer(name: str, *flags: str, more_files: Sequence[str] = ()) -> Path:
    """The library of NAME.c and `more_files`, beside this file. It is compiled on first use, with any more `flags`."""
    if os.name == "nt":
        raise Unsupported("The Vulkan layer that looks inside ggml cannot be built on Windows.")
    binding = find_spec("vulkan")
    assert binding and binding.origin
    declarations = Path(binding.origin).parent
    files = [_FOLDER / file for file in (f"{name}.c", *more_files, "vulkan_layer.c", "vulkan_layer.h")]
    return build_once("cc", files, [*_FLAGS, "-isystem", str(declarations), *flags], f"libvklab_{Path(name).name}.so")


def install_layer(name: str, library: Path, folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Write the layer's manifest into `folder`. Returns what to add to `env`, so that the loader enables it."""
    layer_name = f"VK_LAYER_VKLAB_{name}"
    layer = {
        "name": layer_name,
        "type": "GLOBAL",
        "library_path": str(library),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": f"vklab's {name}",
        "functions": {
            "vkGetInstanceProcAddr": "vklab_instance_function",
            "vkGetDeviceProcAddr": "vklab_device_function",
        },
    }
    manifest = folder / f"{name}.json"
    text = json.dumps({"file_format_version": "1.1.0", "layer": layer})
    if not manifest.exists() or manifest.read_text() != text:  # another process may be reading it
        manifest.write_text(text)
    # The loader ignores VK_ADD_LAYER_PATH while VK_LAYER_PATH is set.
    search_path = "VK_LAYER_PATH" if env.get("VK_LAYER_PATH") else "VK_ADD_LAYER_PATH"
    return _with_entry(env, search_path, str(folder)) | enable_layer(layer_name, env)


def enable_layer(layer_name: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variable that adds an installed layer to those that `env` enables."""
    return _with_entry(env, "VK_INSTANCE_LAYERS", layer_name)


def _with_entry(env: Mapping[str, str], variable: str, entry: str) -> dict[str, str]:
    entries = [each for each in env.get(variable, "").split(os.pathsep) if each]
    if entry not in entries:
        entries.append(entry)
    return {variable: os.pathsep.join(entries)}
