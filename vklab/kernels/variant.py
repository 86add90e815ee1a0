"""A variant is a value: one way to do an op, with its shader, its launch choices and what it needs."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from vklab.arguments import check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Edit
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob, RouterJob, Scratch
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.planes import product_step, require_room
from vklab.kernels.product import Launch, Pace, Product, Tunables
from vklab.moe.spec import MoESpec

TIME_LIMIT_S = 20.0


class UnusedEdit(Unsupported):
    """The work at hand does not use the file that a user's shader replaces."""


class BaseVariant:
    """What routers and variants of mul_mat_id share. Nothing changes one once it is made.

    Attributes:
        op: "topk_moe" or "mul_mat_id".
        technique: One sentence for `explain` and the playground.
        main_file: The shader that holds the technique, relative to shaders/.
        tunables: The values that each tunable may take. Stored tunings use these names.
        edit: A user's file, in place of one of those of the variant named `original`.
        time_limit_s: For each compilation, creation of pipelines and submission of a user's GLSL.
    """

    op: str
    name: str
    technique: str
    main_file: str
    tunables: Mapping[str, tuple[Any, ...]] = {}
    edit: Edit | None = None
    original = ""
    time_limit_s = TIME_LIMIT_S

    @property
    def digest(self) -> str:
        """Identifies a user's GLSL in stored results and tunings. It is empty for vklab's own."""
        if not self.edit:
            return ""
        return digest_of(self.original, self.edit.file, *dict(self.edit.source.files).values())

    def __repr__(self) -> str:
        label = f"{self.name} {self.digest}".strip()
        return f"<{self.op} variant {label}>"

    def edited(self, name: str, edit: Edit, time_limit_s: float = TIME_LIMIT_S) -> Self:
        """A variant like this one, with a user's file in place of one of its own."""
        twin = copy(self)
        twin.name = name
        twin.original = self.name
        twin.edit = edit
        twin.time_limit_s = time_limit_s
        twin.technique = f"Your own: {self.name}, with another {edit.file}."
        return twin

    def with_edit(self, steps: Sequence[Dispatch]) -> list[Dispatch]:
        """The steps, with the user's file wherever they use the one that it replaces."""
        result = []
        for step in steps:
            if self.edit and self.edit.file in step.shader.files():
                # Values are only offered, since the user's file need not declare all that ours does.
                offered = {**step.offered, **step.values}
                result.append(replace(step, shader=replace(step.shader, edit=self.edit), values={}, offered=offered))
            else:
                result.append(step)
        return result

    def require_edit_in(self, steps: Sequence[Dispatch]) -> None:
        """Raise `UnusedEdit` if no step uses the edited file, since the built-in shader would be timed."""
        if self.edit and not any(step.shader.edit is self.edit for step in steps):
            raise UnusedEdit(
                f"{self.name} replaces {self.edit.file}, which has no part in this op, shape and weight format"
            )

    def check_tunables(self, tunables: Tunables) -> None:
        for name, value in tunables.items():
            check_choice(f"a tunable of {self.name}", name, self.tunables)
            if type(self.tunables[name][0]) is int:
                check_int(name, value, -(1 << 31), 1 << 32)  # 64.0 would pass the next check
            check_choice(name, value, self.tunables[name])


def digest_of(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:12]


class Router(BaseVariant):
    """One way to do topk_moe.

    Attributes:
        can_fold: Another kernel can do the same top-k on its way, which saves a dispatch.
        reads_split_logits: It takes logits in the high and low parts that the matrix units leave.
    """

    op = "topk_moe"
    can_fold = False
    reads_split_logits = True

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        """Raise `Unsupported` if it cannot route this layer."""

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        raise NotImplementedError


class ProductVariant(BaseVariant):
    """One way to do mul_mat_id. A subclass gives `defaults` and `launch`; docs/architecture.md has the recipe.

    Attributes:
        operands: What it multiplies: "f32", "f16" or "int8". operands.py converts the input. Sums have 32 bits.
        layout: How it wants the weights: "planes" (see layout.py), "gguf" or "f32".
        gather: How its tiles find their tokens (see gather.py). Empty for a mat-vec.
        is_standalone: It only multiplies f32 rows by weights in a storage block; see standalone.py.
        fuses_routing_and_sum: In a layer, its gate and up kernel also does the top-k, and its down kernel the sum.
        pace: Its expected speed. The plan picks a variant unasked only if it has one.
        matrix_logits_from: From this many multiply-adds in the router, it also computes the logits.
    """

    op = "mul_mat_id"
    operands = "f32"
    layout = "planes"
    gather = ""
    is_standalone = False
    fuses_routing_and_sum = False
    pace: Pace | None = None
    matrix_logits_from: int | None = None

    @property
    def stores_halves(self) -> bool:
        """Whether its results in a layer are f16 with units, as include/halves.glsl describes."""
        return self.operands == "f16" and not self.is_standalone

    def require(self, product: Product) -> None:
        """Raise `Unsupported` if it cannot do this product on this device, whatever its tunables."""

    def objection(self, product: Product) -> str:
        """Why the plan should pick it only if nothing else can run. Empty if there is no reason."""
        return ""

    def defaults(self, product: Product) -> Any:
        """Its heuristic: the launch choices, as a dataclass with a field for each tunable."""
        raise NotImplementedError

    def launch(self, product: Product, choices: Any, /) -> Launch:
        """The shader, grid and constants for these choices. Raises `Unsupported` if they cannot work together."""
        raise NotImplementedError

    def steps(self, kernel: "Kernel", job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [product_step(kernel.product, kernel.launch, job)]

    def configure(self, product: Product, tunables: Tunables | None = None) -> "Kernel":
        """Make it ready for a product, or raise `Unsupported`. `tunables` override the defaults."""
        if self.gather and not product.lanes.asked:
            product = replace(product, lanes=choose_lanes(product.capabilities, on_tiles=True))
        self.require(product)
        defaults = self.defaults(product)
        chosen = {**vars(defaults), **(tunables or {})}
        launch = self.launch(product, type(defaults)(**chosen))
        if not self.is_standalone:  # a user's shader is compiled only under its time limit
            require_room(product, launch)
        return Kernel(self, product, chosen, launch)


@dataclass(frozen=True)
class Kernel:
    """A variant made ready for one product."""

    variant: ProductVariant
    product: Product
    tunables: Tunables
    launch: Launch
