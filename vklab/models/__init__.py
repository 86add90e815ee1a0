"""Read one MoE layer of a published model, and none of the rest of it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from vklab.models import config, gguf_files, safetensors_files
from vklab.models.files import File, Folder, LocalFolder, local_file
from vklab.models.layouts import StoredLayer
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

__all__ = ["find_spec", "load_layer", "load_spec"]

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/|/tree/main)?", re.ASCII)
_PART_OF_FOLDER = re.compile(r"config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def load_layer(source: str | os.PathLike[str], layer: int = 0) -> LayerWeights:
    """The routed experts of one layer, counted from 0, in the formats that they are stored in.

    `source` is a GGUF file (any part of a split one), a folder of config.json and safetensors files, or a hub id.
    """
    return _find_layer(_locate(source), layer).read()


def load_spec(source: str | os.PathLike[str], layer: int | None = None) -> MoESpec:
    """The spec of one layer, by default the first with a learned router. No weights are read.

    `source` is a config.json, a folder that holds one, a hub id, or a GGUF file.
    """
    found = _locate(source)
    if not isinstance(found, Path):
        return config.read_spec(found.open("config.json"), found.name, layer)
    if _is_gguf(local_file(found)):
        return gguf_files.find_layer(found, layer, GGML_FORMATS).spec
    name = LocalFolder(found.parent).name if found.name == "config.json" else found.stem
    return config.read_spec(local_file(found), name, layer)


def find_spec(model: str | os.PathLike[str], argument: str = "name") -> MoESpec:
    """What `--preset` stands for: a preset's name or a source of `load_spec`, either with :FORMAT after it."""
    source, format = os.fspath(model), None
    if not os.path.exists(source) and (match := re.fullmatch(r"(.+):(\w+)", source)):
        source, format = match.groups()
    if source not in PRESETS and not os.path.exists(source) and not re.search(r"[/\\~]|\.(gguf|json)$", source, re.I):
        raise ValueError(f"{argument} must be one of {', '.join(PRESETS)}, a model's file or a hub id; not {source!r}")
    spec = PRESETS.get(source) or load_spec(source)
    return replace(spec, weights=format, up_weights=None, down_weights=None) if format else spec


def _find_layer(found: Path | Folder, layer: int) -> StoredLayer:
    if layer is None:
        raise TypeError("layer must be an integer, not None")
    if not isinstance(found, Path):
        return safetensors_files.find_layer(found, layer)
    if _PART_OF_FOLDER.fullmatch(found.name):
        return safetensors_files.find_layer(LocalFolder(found.parent), layer)
    if not _is_gguf(local_file(found)):
        raise ValueError(f"{found} has an unknown format: source must be a GGUF file, a safetensors folder or a hub id")
    return gguf_files.find_layer(found, layer)


def _is_gguf(file: File) -> bool:
    return file.name.lower().endswith(".gguf") or file.starts_with(b"GGUF")


def _locate(source: str | os.PathLike[str]) -> Path | Folder:
    """A local file, or a folder here or on the hub. Only a string that names nothing local can be a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))
    if source and os.path.isdir(path):
        return LocalFolder(path)
    if os.path.isfile(path):
        return path
    names_file = path.suffix.lower() in (".gguf", ".json", ".safetensors")
    if isinstance(source, str) and not names_file and (match := _HUB_ID.fullmatch(source.strip())):
        from vklab.models.hub import HubFolder  # huggingface_hub is slow to import, and may be absent

        return HubFolder(match[1])
    raise ValueError(f"source {os.fspath(source)!r} is not an existing file or folder, nor a hub id like 'owner/name'")
