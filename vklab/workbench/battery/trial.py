"""What a hard case works with: one variant on one device, and its checks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vklab.gpu.device import Device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import find
from vklab.kernels.ops import mul_mat_id, topk_moe
from vklab.moe.accuracy import TOLERANCES, Standard
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Quantized, quantize, random_quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

SMALL = MoESpec(4, 2, 96, 96, "q8_0")


class WrongResult(Exception):
    """A case has failed."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise WrongResult(fault)


@dataclass(frozen=True)
class Trial:
    device: Device
    variant: Any  # a router or a variant of mul_mat_id, or its name
    subgroup_size: int | None = None
    spec: MoESpec = SMALL  # most cases share this shape, and so their pipelines
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    compared: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # last result and reference

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", find("variant", self.variant))

    @property
    def choice(self) -> dict[str, Any]:
        return {"variant": self.variant, "subgroup_size": self.subgroup_size}

    @property
    def standard(self) -> Standard:
        return Standard(TOLERANCES[getattr(self.variant, "operands", "f32")])

    def product(self, w: Quantized, x: np.ndarray, ids: Any) -> np.ndarray:
        return mul_mat_id(w, x, ids, device=self.device, **self.choice)

    def top_k(self, logits: np.ndarray, top_k: int, bias: Any, **gating: Any) -> tuple[np.ndarray, np.ndarray]:
        return topk_moe(logits, top_k, bias=bias, device=self.device, **self.choice, **gating)

    def layer(self, weights: LayerWeights, x: np.ndarray) -> np.ndarray:
        variant, router = ("matvec", self.variant) if self.variant.op == "topk_moe" else (self.variant, None)
        return MoELayer(weights, self.device)(x, variant=variant, router=router, subgroup_size=self.subgroup_size)

    def claiming(self, **capabilities: Any) -> "Trial":
        return replace(self, device=self.device.claiming(**capabilities))

    def format(self, wanted: str) -> str:
        """`wanted`, or the trial's own format if the kernel cannot read that."""
        takes_no_floats = self.variant.operands == "int8" and FORMATS[wanted].block == 1
        return self.spec.weights if self.variant.layout == "gguf" or takes_no_floats else wanted

    def weights(self, shape: tuple[int, int, int], format: str | None = None, spread: float = 1) -> Quantized:
        """Normal weights, by default in the trial's format. A format that has no encoder gets random blocks."""
        format = format or self.spec.weights
        if FORMATS[format].can_encode:
            return quantize(spread * self.normal(*shape), format)
        return random_quantized(self.rng, shape, format, spread)

    def inputs(self, *shape: int) -> np.ndarray:
        return self.normal(*shape, self.spec.d_model)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    run: Callable[[Trial], str | None]


CASES: list[Case] = []


def case(op: str) -> Callable[[Callable[[Trial], str | None]], None]:
    return lambda function: CASES.append(Case(op, function.__name__.replace("_", " "), function))
