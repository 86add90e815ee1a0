"""Read one MoE layer of a published model, and none of the rest of it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from vklab.files import FilePath
from vklab.models import config, safetensors_files
from vklab.models.files import Folder, LocalFolder, local_file
from vklab.models.gguf_files import GgufModel
from vklab.models.hub import HubFolder
from vklab.moe.formats import FORMATS, GGML_FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

__all__ = ["find_spec", "load_layer", "load_spec"]

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/|/tree/main)?", re.ASCII)
_PART_OF_FOLDER = re.compile(r"config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_PATH_OR_HUB_ID = re.compile(r"[/\\~]|\.(gguf|json)$", re.IGNORECASE)


def load_layer(source: FilePath, layer: int = 0) -> LayerWeights:
    """The routed experts of one layer, in the formats that they are stored in.

    Args:
        source: A GGUF file (any part of a split one), a folder of config.json and safetensors files, or a hub id.
        layer: Counted from 0.
    """
    found = _locate(source)
    if layer is None:
        raise TypeError("layer must be an integer, not None")
    if not isinstance(found, Path):
        return safetensors_files.find_layer(found, layer).read()
    if _PART_OF_FOLDER.fullmatch(found.name):
        return safetensors_files.find_layer(LocalFolder(found.parent), layer).read()
    if not _is_gguf(found):
        raise ValueError(f"{found} has an unknown format: source must be a GGUF file, a safetensors folder or a hub id")
    return GgufModel(found, FORMATS).read_layer(layer)


def load_spec(source: FilePath, layer: int | None = None) -> MoESpec:
    """The spec of one layer of a published model. No weights are read.

    Args:
        source: A config.json, a folder that holds one, a hub id such as "owner/name", or a GGUF file.
        layer: Counted from 0. By default, the first with a learned router.
    """
    found = _locate(source)
    if not isinstance(found, Path):
        return config.read_spec(found.open("config.json"), found.name, layer)
    if _is_gguf(found):
        return GgufModel(found, GGML_FORMATS).find_layer(layer).spec
    name = LocalFolder(found.parent).name if found.name == "config.json" else found.stem
    return config.read_spec(local_file(found), name, layer)


def find_spec(model: FilePath, argument: str = "name") -> MoESpec:
    """What `--preset` stands for: a preset's name or a source of `load_spec`, either with :FORMAT after it.

    An error calls `model` by the name `argument`.
    """
    source, format = _split_format(model)
    if source in PRESETS:
        spec = PRESETS[source]
    elif os.path.exists(source) or _PATH_OR_HUB_ID.search(source):
        spec = load_spec(source)
    else:
        raise ValueError(f"{argument} must be one of {', '.join(PRESETS)}, a model's file or a hub id; not {source!r}")
    if format is None:
        return spec
    return replace(spec, weights=format, up_weights=None, down_weights=None)


def _split_format(model: FilePath) -> tuple[str, str | None]:
    """The source and the format of "config.json:q4_k". A file whose own name has a colon stays whole."""
    text = os.fspath(model)
    match = re.fullmatch(r"(.+):(\w+)", text)
    if match and not os.path.exists(text):
        return match[1], match[2]
    return text, None


def _is_gguf(path: Path) -> bool:
    return local_file(path).starts_with(b"GGUF") or path.suffix.lower() == ".gguf"


def _locate(source: FilePath) -> Path | Folder:
    """A local file, or a folder here or on the hub. Only a string that names nothing local can be a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))
    if source and os.path.isdir(path):  # Path("") would be the current folder
        return LocalFolder(path)
    if os.path.isfile(path):
        return path
    if isinstance(source, str) and path.suffix.lower() not in (".gguf", ".json", ".safetensors"):
        match = _HUB_ID.fullmatch(source.strip())
        if match:
            return HubFolder(match[1])
    raise ValueError(f"source {os.fspath(source)!r} is not an existing file or folder, nor a hub id like 'owner/name'")
