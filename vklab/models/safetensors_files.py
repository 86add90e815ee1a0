"""Find a layer in a folder of safetensors files.

The headers are read here. The safetensors library reads neither a remote file nor, into numpy, bfloat16. The parser of
huggingface_hub checks no offsets, so it accepts a truncated file and tensors that overlap.
"""

import re
from typing import Any

from vklab.models.config import read_config
from vklab.models.files import File, Folder, StoredTensor, check_tensor_table
from vklab.models.layouts import StoredLayer
from vklab.models.quantization import quantization_keys, refuse_transformed_weights

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LANGUAGE_MODEL_PREFIX = r"(?:(?:model|language_model|language|llm|thinker|backbone)\.)*"
_LENGTH_BYTES = 8  # a file begins with the length of its header


def find_layer(folder: Folder, layer: int) -> StoredLayer:
    config = read_config(folder.open("config.json"), folder.name, layer)
    manifests = [name for name in folder.file_names() if name.endswith(".json")]  # such as hadamard_packing.json
    refuse_transformed_weights(folder.name, [*quantization_keys(config.settings), *manifests])

    family = config.family
    block = re.compile(rf"{_LANGUAGE_MODEL_PREFIX}layers\.{layer}\.{family.block_pattern}")
    tensors = _block_tensors(folder, block)
    try:
        return StoredLayer(config.spec, tensors, family.transposed, family.interleaved)
    except ValueError as error:
        raise ValueError(f"layer {layer} of {folder.name} cannot be loaded: {error}") from None


def _block_tensors(folder: Folder, block: re.Pattern[str]) -> dict[str, StoredTensor]:
    """The tensors of the routed block, by their names within it."""
    tensors: dict[str, StoredTensor] = {}
    for shard in _shards(folder, block):
        for tensor in _read_header(folder.open(shard)):
            match = block.fullmatch(tensor.name)
            if not match:
                continue
            if match[1] in tensors:
                other = tensors[match[1]]
                raise ValueError(f"{tensor.name} is in both {other.file.name} and {tensor.file.name}: keep one model")
            tensors[match[1]] = tensor
    return tensors


def _shards(folder: Folder, block: re.Pattern[str]) -> list[str]:
    """The files that may hold the block. With an index, the others need not even be there."""
    names = folder.file_names()
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX_FILE in names:
        index = folder.open(INDEX_FILE)
        weight_map = index.read_json().get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{index.name} has no weight_map")
        return sorted({str(shard) for name, shard in weight_map.items() if block.fullmatch(name)})
    shards = [name for name in names if name.endswith(".safetensors") and not name.startswith(".")]
    if not shards:
        raise ValueError(
            f"{folder.name} has no weights, or has them in an unknown format: there is no safetensors file. "
            "load_spec needs only its config.json."
        )
    return shards


def _read_header(file: File) -> list[StoredTensor]:
    start = file.read(0, _LENGTH_BYTES + 1)
    if not start.endswith(b"{"):
        raise ValueError(f"{file.name} has an unknown format: it is not a safetensors file")
    header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
    header = file.read_json(_LENGTH_BYTES, header_bytes)
    header.pop("__metadata__", None)
    tensors = [_tensor(file, _LENGTH_BYTES + header_bytes, name, entry) for name, entry in header.items()]
    check_tensor_table(file, tensors)
    return tensors


def _tensor(file: File, data_offset: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if 0 <= start <= end:
            return StoredTensor(name, dtype.lower(), tuple(shape), file, data_offset + start, end - start)
    raise ValueError(f"{file.name} is damaged: its header does not describe {name}")
