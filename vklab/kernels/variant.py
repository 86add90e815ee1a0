"""A variant is a value: one way to do an op, with its shaders, steps, defaults, cost and needs."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from vklab.arguments import check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Edit
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import Activations, ProductJob, RouterJob, Scratch
from vklab.kernels.lanes import Lanes
from vklab.kernels.product import Launch, Product, Tunables
from vklab.moe.spec import MoESpec

TIME_LIMIT_S = 20.0


class UnusedEdit(Unsupported):
    """The work at hand does not use the file that a user's shader replaces."""


class BaseVariant:
    """What routers and variants of mul_mat_id share. Nothing changes one once it is made.

    Attributes:
        main_file: The shader that holds its technique.
        tunables: The values that each tunable may take.
        digest: Identifies a user's GLSL. It is empty for vklab's own.
        edit: A user's file in place of one of those of the variant named `original`.
        time_limit_s: For each compilation, creation of pipelines and submission of a user's GLSL.
    """

    op: str
    name: str
    technique: str
    main_file: str
    tunables: Mapping[str, tuple[Any, ...]] = {}
    digest = original = ""
    edit: Edit | None = None
    time_limit_s = TIME_LIMIT_S

    def __repr__(self) -> str:
        return f"<{self.op} variant {' '.join([self.name, self.digest]).strip()}>"

    def edited(self, name: str, edit: Edit, time_limit_s: float = TIME_LIMIT_S) -> Self:
        twin = copy(self)
        twin.name, twin.original, twin.edit, twin.time_limit_s = name, self.name, edit, time_limit_s
        twin.technique = f"Your own: {self.name}, with another {edit.file}."
        twin.digest = digest_of(self.name, edit.file, *dict(edit.source.files).values())
        return twin

    def with_edit(self, steps: Sequence[Dispatch]) -> list[Dispatch]:
        """Its steps, with the user's file where they use it. That file need not declare all that ours does."""
        return [
            replace(
                step, shader=replace(step.shader, edit=self.edit), values={}, offered={**step.offered, **step.values}
            )
            if self.edit and self.edit.file in step.shader.files()
            else step
            for step in steps
        ]

    def require_edit_in(self, steps: Sequence[Dispatch]) -> None:
        """Our shader never runs under a user's name."""
        if self.edit and not any(step.shader.edit is self.edit for step in steps):
            raise UnusedEdit(
                f"{self.name} replaces {self.edit.file}, which has no part in this op, shape and weight format"
            )

    def check_tunables(self, tunables: Tunables) -> None:
        for name, value in tunables.items():
            check_choice(f"a tunable of {self.name}", name, self.tunables)
            if type(self.tunables[name][0]) is int:
                check_int(name, value, -(1 << 31), 1 << 32)
            check_choice(name, value, self.tunables[name])


def digest_of(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:12]


class Router(BaseVariant):
    """One way to do topk_moe."""

    op = "topk_moe"
    reads_split_logits = True

    @property
    def folds(self) -> bool:
        """Whether another kernel may do its work on the way, to save a dispatch."""
        return False

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        """Raise `Unsupported` if it cannot route this layer."""

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        raise NotImplementedError


class ProductVariant(BaseVariant):
    """One way to do mul_mat_id.

    Attributes:
        operands: The type that weights and activations are multiplied in. Whole sums have 32 bits.
        layout: How it wants the weights: "planes" (see layout.py), "gguf" or "f32".
        binds_weights: They are a storage block, whose size is limited, and not reached by address.
        stores_halves: In a layer, its results are f16 with units, as include/halves.glsl describes.
        gather: How its tiles find their tokens: "serial", "ballot", "counted" or "sorted". Empty for a mat-vec.
        fuses_glu: It can multiply by gate and up together, and write their GLU.
        sums_slots: In a layer, its down kernel also adds up each token's slots.
        skips_slots: It leaves out a slot whose id is −1.
        on_matrix_units: It multiplies cooperative matrices.
        is_contender: The plan may pick it unasked.
        matrix_logits_from: From this many multiply-adds in the router, it also computes the logits.
    """

    op = "mul_mat_id"
    operands, layout, gather = "f32", "planes", ""
    fuses_glu = skips_slots = True
    binds_weights = stores_halves = sums_slots = on_matrix_units = is_contender = False
    matrix_logits_from = math.inf

    def defaults(self, product: Product) -> Tunables:
        """The tunables that it starts from. `vklab tune` may find better."""
        raise NotImplementedError

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        """Its grid and constants. What cannot work raises `Unsupported` here, before anything is compiled."""
        raise NotImplementedError

    def configure(self, product: Product, tunables: Tunables | None = None) -> "Kernel":
        """`tunables` override the defaults."""
        chosen = {**self.defaults(product), **(tunables or {})}
        return Kernel(self, product, chosen, self.launch(product, chosen))

    def objection(self, product: Product) -> str:
        """Why the plan should pick it for this product only if nothing else can run. Empty if there is no reason."""
        return ""

    def cost_us(self, products: Sequence[Product]) -> float:
        """A contender's expected time for a layer's products, for the plan to compare with the others'."""
        raise NotImplementedError

    def benefit(self, product: Product) -> str:
        """Why a contender wins, to end the sentence "an active expert gets about 3 tokens, and …"."""
        raise NotImplementedError

    def routing_stage(self, product: Product) -> str:
        """The stage that does the top-k, if the router folds: "gate_up", "gather", or "top_k" for none of its own."""
        return "top_k"

    def operand(
        self, name: str, product: Product, floats: Any, scratch: Scratch, split: bool = False
    ) -> tuple[list[Dispatch], Activations]:
        """The steps that bring f32 input into the type that it multiplies, and their result."""
        return [], Activations(floats)

    def gather_steps(
        self, kernel: "Kernel", ids: Any, scratch: Scratch, peaks: Any = None, routing: RouterJob | None = None
    ) -> tuple[list[Dispatch], dict[str, Any]]:
        """The pre-pass that its tiles need, and the buffers that this fills. It may also clear `peaks`, or route."""
        return [], {}

    def steps(self, kernel: "Kernel", job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        raise NotImplementedError


@dataclass(frozen=True)
class Kernel:
    """A variant made ready for one product."""

    variant: ProductVariant
    product: Product
    tunables: Tunables
    launch: Launch
