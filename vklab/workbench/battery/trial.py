"""What a hard case is, and what it works with: one variant on one device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vklab.gpu.device import Device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import find
from vklab.kernels.ops import mul_mat_id, topk_moe
from vklab.kernels.variant import Router
from vklab.moe.accuracy import TOLERANCES, Standard
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Quantized, quantize, random_quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights
from vklab.workbench.battery.mismatch import Mismatch

SMALL = MoESpec(4, 2, 96, 96, "q8_0")


class WrongResult(Exception):
    """A case has failed. `mismatch` says where, if values differ from their reference."""

    def __init__(self, fault: str, mismatch: Mismatch | None = None) -> None:
        super().__init__(fault)
        self.mismatch = mismatch
        self.hint = ""  # about the cause, if that is known


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise WrongResult(fault)


@dataclass(frozen=True)
class Trial:
    """Runs the ops with the variant on trial, and makes random inputs for them."""

    device: Device
    variant: Any  # a router or a variant of mul_mat_id, or its name
    subgroup_size: int | None = None
    spec: MoESpec = SMALL  # most cases share this shape, and so their pipelines
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", find("variant", self.variant))

    @property
    def choice(self) -> dict[str, Any]:
        """The keywords that make an op or a layer run it."""
        return {"variant": self.variant, "subgroup_size": self.subgroup_size}

    @property
    def standard(self) -> Standard:
        operands = "f32" if isinstance(self.variant, Router) else self.variant.operands
        return Standard(TOLERANCES[operands])

    def claiming(self, **capabilities: Any) -> Self:
        """The same trial on a device that claims other limits."""
        return replace(self, device=self.device.claiming(**capabilities))

    def product(self, w: Quantized, x: np.ndarray, ids: Any) -> np.ndarray:
        return mul_mat_id(w, x, ids, device=self.device, **self.choice)

    def top_k(self, logits: np.ndarray, top_k: int, bias: Any, **gating: Any) -> tuple[np.ndarray, np.ndarray]:
        return topk_moe(logits, top_k, bias=bias, device=self.device, **self.choice, **gating)

    def layer(self, weights: LayerWeights, x: np.ndarray) -> np.ndarray:
        layer = MoELayer(weights, self.device)
        if isinstance(self.variant, Router):
            return layer(x, variant="matvec", router=self.variant, subgroup_size=self.subgroup_size)
        return layer(x, **self.choice)

    def format(self, wanted: str) -> str:
        """`wanted`, or the trial's own format if the kernel cannot read that."""
        reads_one_format = self.variant.layout == "gguf"
        needs_quantized = self.variant.operands == "int8" and FORMATS[wanted].block == 1
        return self.spec.weights if reads_one_format or needs_quantized else wanted

    def weights(self, shape: tuple[int, int, int], format: str | None = None, spread: float = 1) -> Quantized:
        """Normal weights, by default in the trial's format. A format that has no encoder gets random blocks."""
        format = format or self.spec.weights
        if FORMATS[format].can_encode:
            return quantize(spread * self.normal(*shape), format)
        return random_quantized(self.rng, shape, format, spread)

    def inputs(self, *shape: int) -> np.ndarray:
        """Normal activations [*shape, d_model]."""
        return self.normal(*shape, self.spec.d_model)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)


CaseFunction = Callable[[Trial], str | None]  # it raises WrongResult or Unsupported, and may return what it tried


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    run: CaseFunction


CASES: list[Case] = []  # products.py and routers.py add theirs


def case(op: str) -> Callable[[CaseFunction], CaseFunction]:
    """A decorator that adds a function to CASES, with spaces for the underscores in its name."""

    def add(function: CaseFunction) -> CaseFunction:
        CASES.append(Case(op, function.__name__.replace("_", " "), function))
        return function

    return add
