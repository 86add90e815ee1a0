"""A model for llama-bench to run, and what its header tells of the MoE blocks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vklab.arguments import check_int
from vklab.files import FilePath, check_path
from vklab.llamacpp.stand_in import open_stand_in
from vklab.models.files import StoredTensor
from vklab.models.gguf_files import moe_specs_by_block, read_parts
from vklab.moe.presets import PRESETS
from vklab.moe.spec import MoESpec

_EXPERTS_TENSOR = re.compile(r"blk\.(\d+)\.ffn_(gate|up|gate_up|down)_exps\.weight")


@dataclass(frozen=True)
class MoeBlock:
    """A block of a model that has routed experts.

    Attributes:
        is_exact: `spec` is the block's own arithmetic. Otherwise it has only the block's shapes and formats, with the
            usual routing and activation.
        tensor_names: Those of its experts' matrices.
    """

    index: int
    spec: MoESpec
    is_exact: bool
    tensor_names: tuple[str, ...]


@dataclass(frozen=True)
class ModelFile:
    """A GGUF file.

    Attributes:
        moe_blocks: Those that llama.cpp runs. If there are none, `obstacle` says why.
        stored_blocks: How many blocks of any kind the file has.
        running_blocks: How many of them run. The rest predict further tokens, which llama-bench never asks for.
    """

    name: str
    path: Path
    moe_blocks: tuple[MoeBlock, ...] = ()
    stored_blocks: int = 0
    running_blocks: int = 0
    obstacle: str = ""


@contextmanager
def open_model(given: FilePath | MoESpec) -> Iterator[ModelFile]:
    """A preset's name or a spec gets a stand-in, which is removed afterwards."""
    spec = PRESETS.get(given) if isinstance(given, str) else given
    if isinstance(spec, MoESpec):
        with open_stand_in(spec) as path:
            yield _read_model(f"{spec.name} {spec.weights} stand-in", path)
        return

    path = check_path("model", given)
    if not path.is_file():
        raise ValueError(f"model must be a GGUF file or one of {', '.join(PRESETS)}; {path} is neither")
    try:
        model = _read_model(path.stem, path.absolute())
    except (TypeError, ValueError) as error:  # llama-bench may still run it
        model = ModelFile(path.stem, path.absolute(), obstacle=str(error))
    yield model


def _read_model(name: str, path: Path) -> ModelFile:
    _, metadata, tensors = read_parts(path)
    architecture = metadata.get("general.architecture")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    stored_blocks = check_int("block_count", settings.get("block_count"), 1, 2**31)
    running_blocks = stored_blocks - settings.get("nextn_predict_layers", 0)

    matrices_by_block: dict[int, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in tensors:
        match = _EXPERTS_TENSOR.fullmatch(tensor.name)
        if match and int(match[1]) < running_blocks:
            matrices_by_block[int(match[1])][match[2]] = tensor

    try:
        exact_specs = moe_specs_by_block(path)
    except ValueError:  # an unknown family
        exact_specs = {}

    blocks = []
    for index in sorted({*matrices_by_block, *exact_specs}):
        if index < running_blocks:
            matrices = matrices_by_block[index]
            spec = exact_specs.get(index) or _spec_from_shapes(index, matrices, settings)
            names = tuple(tensor.name for tensor in matrices.values())
            blocks.append(MoeBlock(index, spec, index in exact_specs, names))
    obstacle = "" if blocks else f"{path.name} has no block with routed experts"
    return ModelFile(name, path, tuple(blocks), stored_blocks, running_blocks, obstacle)


def _spec_from_shapes(index: int, matrices: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> MoESpec:
    """For a block whose routing vklab does not know, such as a hash-routed one. Its products have these shapes."""
    gate = matrices.get("gate_up") or matrices.get("gate")
    up = matrices.get("gate_up") or matrices.get("up")
    down = matrices.get("down")
    if not (up and down and len(down.shape) == 3):
        raise ValueError(f"block {index} does not have the usual matrices of experts")
    experts, d_model, d_ff = down.shape

    top_k = settings.get("expert_used_count")
    if isinstance(top_k, list) and index < len(top_k):
        top_k = top_k[index]
    return MoESpec(
        experts,
        check_int("expert_used_count", top_k, 1, experts),
        d_model,
        d_ff,
        (gate or up).format,
        up_weights=up.format,
        down_weights=down.format,
        activation="swiglu" if gate else "relu2",
    )
