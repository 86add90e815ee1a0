"""The three things that can be measured: a whole layer, and each of its two ops alone."""

from collections.abc import Callable
from dataclasses import dataclass

from vklab.kernels.variant import BaseVariant
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.spec import MoESpec

_F32_BYTES = 4


@dataclass(frozen=True)
class Operation:
    """What differs from one op to another. Code elsewhere asks this table, and does not test an op's name.

    Attributes:
        title: What to call it at the start of a sentence.
        routes: It runs a router, and its result includes the chosen experts.
        multiplies: It runs a variant of mul_mat_id, and so reads the experts' weights.
        kernel_column: The column of a row, and the axis of a sweep, that names its main kernel.
        tunable_stages: The stages that take tunables.
        fewest_dispatches: That could do its work. The floor allows for them.
        moved_bytes: What must cross the memory bus, from spec, tokens, active experts and `shared_input`.
        flops: The operations that must be done, from spec and tokens.
    """

    name: str
    title: str
    routes: bool
    multiplies: bool
    kernel_column: str
    tunable_stages: tuple[str, ...]
    fewest_dispatches: int
    moved_bytes: Callable[[MoESpec, int, float, bool], float]
    flops: Callable[[MoESpec, int], float]

    @property
    def is_layer(self) -> bool:
        return self.routes and self.multiplies

    def uses(self, variant: BaseVariant) -> bool:
        """Whether a router, or a variant of mul_mat_id, has a part in it."""
        return self.is_layer or variant.op == self.name


def _layer_bytes(spec: MoESpec, tokens: int, active_experts: float, shared_input: bool) -> float:
    router_values = spec.experts * spec.d_model
    activation_values = 2 * tokens * spec.d_model
    return active_experts * spec.expert_bytes + _F32_BYTES * (router_values + activation_values)


def _topk_moe_bytes(spec: MoESpec, tokens: int, active_experts: float, shared_input: bool) -> float:
    """Logits in, ids and routing weights out."""
    return _F32_BYTES * tokens * (spec.experts + 2 * spec.top_k)


def _mul_mat_id_bytes(spec: MoESpec, tokens: int, active_experts: float, shared_input: bool) -> float:
    slots = tokens * spec.top_k
    input_rows = tokens if shared_input else slots
    matrix_bytes = GGML_FORMATS[spec.weights].bytes_for(spec.d_ff * spec.d_model)
    return active_experts * matrix_bytes + _F32_BYTES * (input_rows * spec.d_model + slots * spec.d_ff)


LAYER = Operation(
    name="layer",
    title="A whole layer",
    routes=True,
    multiplies=True,
    kernel_column="variant",
    tunable_stages=("logits", "gate_up", "down"),
    fewest_dispatches=3,
    moved_bytes=_layer_bytes,
    flops=lambda spec, tokens: spec.flops(tokens),
)
TOPK_MOE = Operation(
    name="topk_moe",
    title="One topk_moe",
    routes=True,
    multiplies=False,
    kernel_column="router",
    tunable_stages=(),
    fewest_dispatches=1,
    moved_bytes=_topk_moe_bytes,
    flops=lambda spec, tokens: 0,
)
MUL_MAT_ID = Operation(  # one product with the gate's shape, [d_ff, d_model]
    name="mul_mat_id",
    title="One mul_mat_id",
    routes=False,
    multiplies=True,
    kernel_column="variant",
    tunable_stages=("mul_mat_id",),
    fewest_dispatches=1,
    moved_bytes=_mul_mat_id_bytes,
    flops=lambda spec, tokens: 2 * tokens * spec.top_k * spec.d_ff * spec.d_model,
)
OPS = {op.name: op for op in (LAYER, TOPK_MOE, MUL_MAT_ID)}
