"""Where a tensor lies in a file, and reading many at once."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vklab.models.files import File
from vklab.parallel import parallel_map
from vklab.progress import progress_bar

PIECE_BYTES = 1 << 24  # one request, and the most that an interrupt loses of it


@dataclass(frozen=True)
class Tensor:
    name: str
    format: str  # in lower case: "bf16", "q4_k", "u8", "f8_e4m3"
    shape: tuple[int, ...]  # slowest axis first
    file: File
    offset: int
    size: int


def check_table(file: File, tensors: list[Tensor]) -> None:
    """Each tensor of a file must have a name and bytes of its own, and lie inside the file."""
    if twice := [name for name, count in Counter(tensor.name for tensor in tensors).items() if count > 1]:
        raise ValueError(f"{file.name} is damaged: it has two tensors named {twice[0]}")
    in_order = sorted((tensor for tensor in tensors if tensor.size), key=lambda tensor: tensor.offset)
    for first, second in pairwise(in_order):
        if first.offset + first.size > second.offset:
            raise ValueError(f"{file.name} is damaged: {first.name} and {second.name} overlap")
    file.require(max((tensor.offset + tensor.size for tensor in tensors), default=0))


def read_groups(groups: dict[str, list[Tensor]]) -> dict[str, np.ndarray]:
    """The joined bytes of each group. A long wait shows its progress."""
    arrays = {key: np.empty(sum(tensor.size for tensor in group), np.uint8) for key, group in groups.items()}
    pieces = []
    for key, group in groups.items():
        rest = arrays[key]
        for tensor in group:
            target, rest = rest[: tensor.size], rest[tensor.size :]
            for start in range(0, tensor.size, PIECE_BYTES):
                pieces.append((tensor.file, tensor.offset + start, target[start : start + PIECE_BYTES]))

    total = sum(array.size for array in arrays.values())
    with progress_bar(desc="Reading the layer", total=total, unit="B", unit_scale=True) as progress:

        def fill(piece: tuple[File, int, np.ndarray]) -> None:
            file, offset, target = piece
            target[:] = np.frombuffer(file.read(offset, target.size), np.uint8)
            progress.update(target.size)

        parallel_map(fill, pieces)
    return arrays
