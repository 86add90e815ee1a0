"""Reading a transformers module of experts: its matrices in vklab's layout, and which activation it computes."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from vklab.errors import Unsupported
from vklab.moe import reference
from vklab.moe.accuracy import TOLERANCES, judge
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights, weights_from_arrays

Tensors = Mapping[str, torch.Tensor]  # each with the experts on its first axis

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Activations are compared at these values of gate and up. The largest are past any clamp.
_PROBE_MAGNITUDES = np.geomspace(1 / 16, 4096, 17)
_CHECKED_EXPERTS = 2
_CHECKED_TOKENS = 8


class BlockKind(NamedTuple):
    """All that decides a module's arithmetic, apart from its numbers. Modules of one kind need only one check."""

    module_class: type
    act_fn: str  # as text, since each module has an object of its own
    limit: float | None
    alpha: float | None
    is_transposed: bool
    is_concatenated: bool
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]


def in_order(module: Any, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of the module's forward, by position. Their names differ between models."""
    if not named:
        return arguments
    return inspect.signature(_own_forward(type(module))).bind(module, *arguments, **named).args[1:]


def tensors_of(module: Any) -> dict[str, torch.Tensor]:
    """The matrices and biases, under the module's own names."""
    title = type(module).__name__
    if module.has_post_expert_norm:
        raise Unsupported(f"{title} has a norm after each expert, which vklab's kernels lack")
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if module.has_bias:
        names += [f"{name}_bias" for name in names]
    tensors = {name: getattr(module, name) for name in names}
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOAT_TYPES:
            raise Unsupported(f"{title}.{name} is {tensor.dtype}; vklab takes float32, float16 and bfloat16")
        if tensor.is_meta:
            raise Unsupported(f"{title}.{name} is on the meta device, and so has no values")
    return tensors


def kind_of(module: Any, tensors: Tensors) -> BlockKind:
    return BlockKind(
        type(module),
        act_fn=repr(getattr(module, "act_fn", None)),
        limit=getattr(module, "limit", getattr(module, "swiglu_limit", None)),
        alpha=getattr(module, "alpha", getattr(module, "swiglu_alpha", None)),
        is_transposed=module.is_transposed,
        is_concatenated=module.is_concatenated,
        shapes=tuple(tuple(tensor.shape) for tensor in tensors.values()),
        dtypes=tuple(tensor.dtype for tensor in tensors.values()),
    )


def split(kind: BlockKind, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Views of the tensors, under the names and with the axes that `MoELayer.from_arrays` takes."""
    parts = {}
    for name, tensor in tensors.items():
        name = name.replace("_proj", "")
        if tensor.ndim == 3 and kind.is_transposed:
            tensor = tensor.mT
        if not name.startswith("gate_up"):
            parts[name] = tensor
            continue
        gate, up = tensor.chunk(2, dim=1) if kind.is_concatenated else (tensor[:, 0::2], tensor[:, 1::2])
        parts[name.replace("gate_up", "gate")] = gate
        parts[name.replace("gate_up", "up")] = up
    return parts


def layer_weights(parts: Mapping[str, Any], activation: Mapping[str, Any]) -> LayerWeights:
    """From what `split` gives. The model routes for itself, so the router is blank and top_k is 1."""
    experts, _, d_model = parts["up"].shape
    matrices = {name: parts.get(name) for name in ("gate", "up", "down")}
    biases = {name: part for name, part in parts.items() if name.endswith("_bias")}
    return weights_from_arrays(np.zeros((experts, d_model)), matrices, 1, {**activation, **biases}, lambda spec: None)


def find_activation(module: Any, kind: BlockKind) -> dict[str, Any]:
    """The fields of MoESpec for the module's activation. Models name theirs in many ways, so it is found by trial."""
    values = np.concatenate([-_PROBE_MAGNITUDES, _PROBE_MAGNITUDES])
    gate, up = np.meshgrid(values, values)
    if not module.has_gate:
        result = module.act_fn(torch.tensor(up))
    elif kind.is_concatenated:
        result = module._apply_gate(torch.tensor(np.hstack([gate, up])))
    else:
        result = module._apply_gate(torch.tensor(np.stack([gate, up], axis=-1)).flatten(1))

    for fields in _candidates(module, kind):
        expected = reference.glu(MoESpec(1, 1, 1, 1, **fields), gate, up)
        if np.allclose(result.numpy(), expected, rtol=1e-5, atol=1e-6):
            return fields
    title = type(module).__name__
    name = kind.act_fn if hasattr(module, "act_fn") else f"{title}._apply_gate"
    gated = "with" if module.has_gate else "without"
    raise Unsupported(
        f"vklab lacks the activation of {title}: {name}, {gated} a gate. "
        "With a gate it has SiLU, also clamped, gpt-oss's GLU and GELU's tanh approximation; without one, ReLU²."
    )


def _candidates(module: Any, kind: BlockKind) -> list[dict[str, Any]]:
    if not module.has_gate:
        return [{"activation": "relu2"}]
    candidates: list[dict[str, Any]] = [{"activation": "swiglu"}, {"activation": "geglu"}]
    if kind.limit is not None and 0 < kind.limit < np.inf:
        candidates.append({"activation": "swiglu_clamped", "glu_limit": kind.limit})
        if kind.alpha is not None:
            candidates.append({"activation": "swiglu_oai", "glu_limit": kind.limit, "glu_alpha": kind.alpha})
    return candidates


def check_against_own_forward(module: Any, kind: BlockKind, tensors: Tensors, activation: Mapping[str, Any]) -> None:
    """Raise `Unsupported` unless vklab's reference gives what the module's own forward does.

    Both get the same random weights for a few experts. The module's own could hide a difference, as zero biases do.
    """
    rng = np.random.default_rng(0)
    experts = min(_CHECKED_EXPERTS, len(tensors["down_proj"]))
    d_model = split(kind, tensors)["up"].shape[2]
    samples = {}
    for name, tensor in tensors.items():
        spread = d_model**-0.5 if tensor.ndim == 3 else 1
        values = spread * rng.standard_normal((experts, *tensor.shape[1:]), np.float32)
        samples[name] = torch.from_numpy(values).double()
    x = rng.standard_normal((_CHECKED_TOKENS, d_model))
    ids = np.argsort(rng.random((_CHECKED_TOKENS, experts)))
    shares = rng.random(ids.shape)

    own = _own_forward(type(module))(_WithTensors(module, samples), *map(torch.tensor, (x, ids, shares)))
    ours = reference.layer(layer_weights(split(kind, samples), activation), x, ids, shares)
    fault = judge(ours, own.numpy(), TOLERANCES["f32"]).fault
    if fault:
        raise Unsupported(f"The forward of {type(module).__name__} computes something that vklab does not: {fault}")


def _own_forward(module_class: type) -> Any:
    """The forward that transformers' decorator replaced by its choice of an implementation."""
    forwards = [vars(each).get("forward") for each in module_class.__mro__]
    return next(forward.__wrapped__ for forward in forwards if forward and hasattr(forward, "__wrapped__"))


class _WithTensors:
    """Stands for a module, with other tensors in place of its own."""

    def __init__(self, module: Any, tensors: Tensors) -> None:
        vars(self).update(tensors)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
