"""The forward that transformers calls in place of a module's own, with the model's hidden states and routing."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.integrations.moe import ExpertsInterface

from vklab.arguments import as_array
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device
from vklab.kernels.layer import MoELayer, with_top_k
from vklab.kernels.variant import ProductVariant
from vklab.moe.accuracy import TOLERANCES, judge
from vklab.moe.quantized import Encoder, encode_array, own_format
from vklab.progress import progress_bar
from vklab.pytorch import blocks
from vklab.pytorch.blocks import BlockKind, Tensors

_CHECKED_TOKENS = 4


@dataclass(frozen=True)
class Implementation:
    """The arguments of `experts_implementation`, and the forward that they stand for."""

    weights: str | None
    encoder: Encoder | None
    variant: ProductVariant | None
    device: Device
    checked_kinds: set[BlockKind] = field(default_factory=set, compare=False)

    def __call__(self, module: Any, *arguments: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        """Takes what the module's forward does: x [tokens, d_model], and ids and routing weights [tokens, top_k]."""
        x, ids, shares = blocks.in_order(module, arguments, named)
        tensors = blocks.tensors_of(module)
        return _WithoutGradients.apply(partial(self._run, module, tensors), x, ids, shares, *tensors.values())

    def _run(self, module: Any, tensors: Tensors, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> Any:
        experts = len(tensors["down_proj"])
        host_ids = ids.cpu().numpy()
        host_ids = np.where(host_ids == experts, -1, host_ids)  # transformers' id for no expert, and vklab's
        used = np.intersect1d(host_ids, np.arange(experts)).tolist()
        kind = blocks.kind_of(module, tensors)

        if module not in _packed or not _packed[module].is_current(self, kind, tensors, used):
            _packed.pop(module, None)  # frees the old copy before the new one is made
            _packed[module] = self._pack(module, kind, tensors)
        layer = _packed[module].layer(top_k=ids.shape[-1])
        host_shares = as_array("top_k_weights", shares.cpu())
        if kind not in self.checked_kinds and used:
            self._check_kernels(layer, host_ids, type(module).__name__)
            self.checked_kinds.add(kind)
        y = layer(x.cpu(), ids=host_ids, weights=host_shares, variant=self.variant)
        return torch.from_numpy(y).to(x.device, x.dtype)

    def _pack(self, module: Any, kind: BlockKind, tensors: Tensors) -> "_PackedExperts":
        title = type(module).__name__
        activation = blocks.find_activation(module, kind)
        if kind not in self.checked_kinds:
            blocks.check_against_own_forward(module, kind, tensors, activation)

        parts: dict[str, Any] = blocks.split(kind, tensors)
        matrices = [name for name in ("gate", "up", "down") if name in parts]
        done = sum(packed.implementation is self for packed in _packed.values())
        # The bar appears at once, because a model's many short waits add up to a long one.
        with progress_bar(desc=f"Packing {title} {done + 1}", total=len(matrices) + 1, delay=0) as bar:
            for name in matrices:
                format = self.weights or own_format(parts[name])
                parts[name] = encode_array(f"{title}'s {name}", as_array(name, parts[name].cpu()), format, self.encoder)
                bar.update()
            layer = MoELayer(blocks.layer_weights(parts, activation), self.device)
        checksums = [_checksum(tensors, expert) for expert in range(layer.spec.experts)]
        return _PackedExperts(self, kind, checksums, {layer.spec.top_k: layer})

    def _check_kernels(self, layer: MoELayer, ids: np.ndarray, title: str) -> None:
        """Run the very program that these ids get, on random inputs, and hold a few of its tokens to float64."""
        ids = ids.reshape(-1, layer.spec.top_k)
        rng = np.random.default_rng(0)
        x = rng.standard_normal((len(ids), layer.spec.d_model), np.float32)
        shares = rng.random(ids.shape, np.float32)
        y = layer(x, ids=ids, weights=shares, variant=self.variant)
        tokens = np.flatnonzero((ids >= 0).any(axis=1))[:_CHECKED_TOKENS]
        expected = layer.reference(x[tokens], ids=ids[tokens], weights=shares[tokens])
        operands = self.variant.operands if self.variant else "f16"  # the coarsest that the plan may choose
        fault = judge(y[tokens], expected, TOLERANCES[operands]).fault
        if fault:
            raise DeviceError(f"The kernels give a wrong result for {title} on {self.device.name}: {fault}")


@dataclass
class _PackedExperts:
    """A module's weights on the device, and what they were made from."""

    implementation: Implementation
    kind: BlockKind
    checksums: list[torch.Tensor]  # by expert
    layers_by_top_k: dict[int, MoELayer]  # all on the same weights

    def is_current(self, implementation: Implementation, kind: BlockKind, tensors: Tensors, used: list[int]) -> bool:
        """torch does not count a write through `.data` or numpy, so the values of the experts in use are compared."""
        if implementation is not self.implementation or kind != self.kind:
            return False
        return all(torch.equal(_checksum(tensors, expert), self.checksums[expert]) for expert in used)

    def layer(self, top_k: int) -> MoELayer:
        if top_k not in self.layers_by_top_k:
            any_layer = next(iter(self.layers_by_top_k.values()))
            self.layers_by_top_k[top_k] = with_top_k(any_layer, top_k)
        return self.layers_by_top_k[top_k]


def _checksum(tensors: Tensors, expert: int) -> torch.Tensor:
    """The sums of an expert's bits, as 64-bit words, along each row and each column. A hash would be far slower."""
    sums = []
    for tensor in tensors.values():
        rows = torch.atleast_2d(tensor[expert]).contiguous().view(torch.uint8)
        if rows.shape[1] % 8 or rows.storage_offset() % 8:
            padding = rows.new_zeros(len(rows), -rows.shape[1] % 8)
            rows = torch.cat([rows, padding], dim=1)
        words = rows.view(torch.int64)
        sums += [words.sum(dim=0), words.sum(dim=1)]
    return torch.cat(sums).cpu()


class _WithoutGradients(torch.autograd.Function):
    """A plain `model(ids)` works, and `backward` raises. It takes the weights so that autograd knows of them."""

    @staticmethod
    def forward(context: Any, run: Any, x: Any, ids: Any, shares: Any, *weights: torch.Tensor) -> torch.Tensor:
        return run(x, ids, shares)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise Unsupported(
            "vklab's kernels compute no gradients. To train, call model.set_experts_implementation('eager')."
        )


_packed: weakref.WeakKeyDictionary[Any, _PackedExperts] = weakref.WeakKeyDictionary()  # by module, and freed with it
_registered: list[Implementation] = []


def register(implementation: Implementation) -> str:
    """Its name in transformers. The same arguments give the same name, so running a cell again packs nothing."""
    if implementation not in _registered:
        _registered.append(implementation)
    index = _registered.index(implementation)
    name = f"vklab_{index}"
    ExpertsInterface.register(name, _registered[index])
    return name
