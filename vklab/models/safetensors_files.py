"""Find a layer in a folder of safetensors files.

The headers are read here: the safetensors library reads neither a remote file nor, into numpy, bfloat16.
"""

import re

from vklab.models.config import read_config
from vklab.models.files import File, Folder
from vklab.models.layouts import StoredLayer
from vklab.models.tensors import Tensor, check_table

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def find_layer(folder: Folder, layer: int) -> StoredLayer:
    family, spec, _ = read_config(folder.open("config.json"), folder.name, layer)
    block = re.compile(rf"(?:model\.|language_model\.|backbone\.)*layers\.{layer}\.{family.block}")
    tensors: dict[str, Tensor] = {}
    for shard in _shards(folder, block):
        for tensor in _read_header(folder.open(shard)):
            if (match := block.fullmatch(tensor.name)) and (twin := tensors.setdefault(match[1], tensor)) != tensor:
                raise ValueError(f"{tensor.name} is in both {twin.file.name} and {tensor.file.name}: keep one model")
    try:
        return StoredLayer(spec, tensors, family.transposed, family.interleaved)
    except ValueError as error:
        raise ValueError(f"layer {layer} of {folder.name} cannot be loaded: {error}") from None


def _shards(folder: Folder, block: re.Pattern[str]) -> list[str]:
    """The files that may hold the block. With an index, the others need not even be there."""
    names = folder.list()
    if _WHOLE in names:
        return [_WHOLE]
    if _INDEX in names:
        index = folder.open(_INDEX)
        places = index.read_json().get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{index.name} has no weight_map")
        return sorted({str(shard) for name, shard in places.items() if block.fullmatch(name)})
    if shards := [name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name)]:
        return shards
    raise ValueError(
        f"{folder.name} has no weights, or has them in an unknown format: there is no safetensors file. "
        "load_spec needs only its config.json."
    )


def _read_header(file: File) -> list[Tensor]:
    lead = file.read(0, 9)
    if not lead.endswith(b"{"):
        raise ValueError(f"{file.name} has an unknown format: it is not a safetensors file")
    header_bytes = int.from_bytes(lead[:8], "little")
    header = file.read_json(8, header_bytes)
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
                0 <= start <= end
            ):
                tensors.append(Tensor(name, dtype.lower(), tuple(shape), file, 8 + header_bytes + start, end - start))
            case _:
                raise ValueError(f"{file.name} is damaged: its header does not describe {name}")
    check_table(file, tensors)
    return tensors
