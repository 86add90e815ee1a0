"""Which kernels run, and why: a pure function of spec, tokens, capabilities and policy."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vklab.arguments import check_bool, check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.names import ROUTERS, VARIANTS, find
from vklab.kernels.product import Product, Tunables, require
from vklab.kernels.router import team_for
from vklab.kernels.variant import BaseVariant, Kernel, ProductVariant, Router
from vklab.moe.accuracy import TOLERANCES
from vklab.moe.spec import MAX_TOKENS, MoESpec

STAGES = ("logits", "gate_up", "down", "mul_mat_id")  # those that have tunables
_ROUTED_BY = {"gate_up": "The gate and up kernel does it on the way.", "gather": "The sort does it on the way."}
_ESTIMATE = "this choice rests on an H100's times; vklab.tune(spec, tokens, quick=True) times the contenders on yours"


@dataclass(frozen=True)
class Policy:
    """What is asked for. A variant that is given runs or raises; None leaves the choice to the plan."""

    variant: ProductVariant | None = None
    router: Router | None = None
    subgroup_size: int | None = None
    fuse_glu: bool = True
    tunables: Mapping[str, Tunables] = field(default_factory=dict)  # by stage
    reason: str = "asked for by name"

    @classmethod
    def of(cls, variant: Any = None, router: Any = None, *, in_process: bool = False, **rest: Any) -> "Policy":
        """From arguments, which may be names."""
        found = find("variant", variant, "mul_mat_id", in_process), find("router", router, "topk_moe", in_process)
        return cls(*found, **rest)

    def using(self, variant: BaseVariant | None) -> "Policy":
        """With this router or this variant of mul_mat_id, whichever it is."""
        changes: dict[str, Any] = {"router" if isinstance(variant, Router) else "variant": variant}
        return replace(self, **changes)

    @property
    def user_shaders(self) -> list[BaseVariant]:
        return [each for each in (self.variant, self.router) if each and each.digest]


@dataclass(frozen=True, repr=False)
class Plan:
    """What `explain` returns. Print it, or show it in a notebook.

    `variant`, `router`, `reason`, `rejected` and `tolerance` are public; the rest is vklab's own.
    """

    spec: MoESpec
    tokens: int
    routing: Router
    routed_by: str  # the stage that does the top-k: "top_k", "gate_up" or "gather"; or "caller" for given ids
    logits: Kernel | None  # None for the plain f32 kernel
    gate_up: tuple[Kernel, ...]  # one if they are fused or there is no gate, else two
    down: Kernel
    reason: str
    rejected: Mapping[str, str]  # variant → why not
    estimated: bool = False  # the choice rests on another device's times

    @property
    def variant(self) -> str:
        return self.down.variant.name

    @property
    def router(self) -> str:
        return self.routing.name

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.down.variant.operands]

    @property
    def fuses_glu(self) -> bool:
        return self.gate_up[0].product.activates

    @property
    def needs_clamped_ids(self) -> bool:
        """The caller's ids may hold −1, and the variant cannot skip it. It gets expert 0, which the sum leaves out."""
        return self.routed_by == "caller" and not self.down.variant.skips_slots

    @property
    def lanes(self) -> Lanes:
        return self.down.product.lanes

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The tunable kernels, by stage."""
        return ({"logits": self.logits} if self.logits else {}) | {"gate_up": self.gate_up[0], "down": self.down}

    def lines(self) -> list[tuple[str, str]]:
        spec, lanes = self.spec, self.lanes
        shape = f"{spec.experts} experts, top {spec.top_k}, {spec.d_model} × {spec.d_ff}"
        caveat = ": right answers, but no evidence about such hardware" if lanes.mode == "emulated" else ""
        glu = "fused with gate and up" if self.fuses_glu else "a dispatch of its own"
        lines = [
            ("layer", f"{spec.name}: {shape}, {'/'.join(dict.fromkeys(spec.formats))}; tokens: {self.tokens}"),
            ("device", self.down.product.capabilities.label),
            ("subgroup", f"{lanes.size}, {lanes.mode}{caveat}"),
            ("logits", f"{self.logits.variant.name}, on high and low f16 parts" if self.logits else "f32 dot products"),
            ("router", f"{self.router}. {_ROUTED_BY.get(self.routed_by, self.routing.technique)}"),
            ("experts", f"{self.variant}. {self.down.variant.technique}"),
            ("because", self.reason),
            *[("estimate", _ESTIMATE)] * self.estimated,
            ("GLU", glu),
            *[(f"{stage} tile", describe_tunables(kernel.tunables)) for stage, kernel in self.kernels.items()],
            *[(f"not {name}", reason) for name, reason in self.rejected.items()],
        ]
        if spec.shared_experts:
            lines.append(("left out", f"the model's shared experts ({spec.shared_experts}), which are dense"))
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{label:<20}{text}" for label, text in self.lines())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (
            f"<tr>{cell('th', html.escape(label))}{cell('td', html.escape(text))}</tr>" for label, text in self.lines()
        )
        return f'<table class="tex2jax_ignore">{"".join(rows)}</table>'


def describe_tunables(tunables: Tunables) -> str:
    return " ".join(f"{name}={value}" for name, value in tunables.items())


def contenders() -> list[ProductVariant]:
    return [variant for variant in VARIANTS.values() if variant.is_contender]


def choose_kernels(
    work: Mapping[ProductVariant, Sequence[tuple[str, Product]]], policy: Policy
) -> tuple[list[Kernel], str, dict[str, str]]:
    """A kernel for each product, the reason for their variant, and the reason against each other variant.

    `work` gives each of `candidates(policy)` the products that it would do, with their stages.
    """
    for stage in policy.tunables:
        check_choice("a stage of tunables", stage, STAGES)
    able: dict[ProductVariant, list[Kernel]] = {}
    against: dict[str, str] = {}
    for variant, products in work.items():
        try:
            for name, value in (item for stage, _ in products for item in policy.tunables.get(stage, {}).items()):
                require(value in variant.tunables.get(name, ()), f"it does not take the tunable {name}={value}")
            able[variant] = [variant.configure(product, policy.tunables.get(stage)) for stage, product in products]
        except Unsupported as error:
            if policy.variant:
                raise Unsupported(
                    f"{variant.name} cannot run on {products[0][1].capabilities.name}: {error}"
                ) from error
            against[variant.name] = str(error)
    if policy.variant:
        return able[policy.variant], policy.reason, {}

    ranks = {}
    for variant in able:
        shapes = [product for _, product in work[variant]]
        if not variant.is_contender:
            against[variant.name] = "it runs only when asked for"
        elif variant.operands != "f32" and any(product.format == "f32" for product in shapes):
            against[variant.name] = "f32 weights keep f32 operands unless this is asked for by name"
        else:
            if objection := next(filter(None, map(variant.objection, shapes)), ""):
                against[variant.name] = objection
            ranks[variant] = bool(objection), variant.cost_us(shapes)
    if not ranks:
        raise Unsupported("no variant can run: " + "; ".join(f"{v.name}: {against[v.name]}" for v in contenders()))
    chosen = min(ranks, key=lambda variant: ranks[variant])
    slower = f"{chosen.name} is expected to be faster"
    rejected = {variant.name: against.get(variant.name, slower) for variant in work if variant is not chosen}
    first = able[chosen][0].product
    return (
        able[chosen],
        f"an active expert gets about {first.sharing:.1f} tokens, and {chosen.benefit(first)}",
        rejected,
    )


def candidates(policy: Policy) -> list[ProductVariant]:
    return [policy.variant] if policy.variant else list(VARIANTS.values())


def choose_router(policy: Policy, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> Router:
    router = policy.router or next(iter(ROUTERS.values()))
    router.require(spec, capabilities, lanes)
    return router


def gate_product(
    spec: MoESpec, tokens: int, capabilities: Capabilities, subgroup_size: int | None = None, shared_input: bool = True
) -> Product:
    shape = spec.experts, spec.d_ff, spec.d_model, tokens, spec.top_k, spec.top_k if shared_input else 1
    return Product(capabilities, choose_lanes(capabilities, subgroup_size), spec.weights, *shape)


def check_spec(spec: Any) -> MoESpec:
    if not isinstance(spec, MoESpec):
        raise TypeError(f"spec must be a MoESpec, such as vklab.preset('granite-3b'), not {spec!r}")
    return spec


def make_plan(spec: MoESpec, tokens: int, capabilities: Capabilities, policy: Policy, given_repeats: int = 0) -> Plan:
    """With `given_repeats`, the caller gives the ids, and a token names one expert at most that often."""
    *first_formats, down_format = check_spec(spec).matrix_formats.values()
    tokens = check_int("tokens", tokens, 1, MAX_TOKENS)
    gate = replace(gate_product(spec, tokens, capabilities, policy.subgroup_size), repeats=given_repeats or 1)
    down = replace(gate, format=down_format, rows=spec.d_model, cols=spec.d_ff, slots_per_input=1)
    router = choose_router(policy, spec, capabilities, gate.lanes)
    may_fuse = check_bool("fuse_glu", policy.fuse_glu) and len(set(first_formats)) == 1

    def products(variant: ProductVariant) -> list[tuple[str, Product]]:
        first = [replace(gate, format=format) for format in first_formats]
        if may_fuse and variant.fuses_glu:
            first = [replace(first[0], matrices=len(first), activates=True)]
        return [*(("gate_up", each) for each in first), ("down", replace(down, sums_slots=variant.sums_slots))]

    (*gate_up, last), reason, rejected = choose_kernels({each: products(each) for each in candidates(policy)}, policy)
    variant, logits = last.variant, None
    if "logits" in policy.tunables and not variant.stores_halves:
        raise ValueError(f"with {variant.name}, the logits have no tunables")
    large = not capabilities.on_cpu and tokens * spec.experts * spec.d_model >= variant.matrix_logits_from
    if ("logits" in policy.tunables or large) and router.reads_split_logits and not given_repeats:
        # Token and router row are each split into a high and a low f16 part, so that the choice is that of f32.
        split = Product(capabilities, last.product.lanes, "f16", 1, 2 * spec.experts, spec.d_model, 2 * tokens, 1)
        logits = variant.configure(split, policy.tunables.get("logits"))
    opening = gate_up[0].product
    folds = router.folds and opening.activates and team_for(spec, capabilities, opening.lanes) == opening.lanes
    folded = variant.routing_stage(opening) if folds else "top_k"
    routed_by = "caller" if given_repeats else folded
    estimated = not (policy.variant or capabilities.on_cpu or "H100" in capabilities.name)
    return Plan(spec, tokens, router, routed_by, logits, tuple(gate_up), last, reason, rejected, estimated)
