"""Which kernels run, and why: a pure function of spec, tokens, capabilities and policy."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vklab.arguments import check_bool, check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.gather import TOKENS_PER_EXPERT_ON_CPU, sort_can_route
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

StagedProducts = Sequence[tuple[str, Product]]  # what one variant would multiply, each with its stage


@dataclass(frozen=True)
class Policy:
    """What is asked for. A variant that is given runs or raises; None leaves the choice to the plan."""

    variant: ProductVariant | None = None
    router: Router | None = None
    subgroup_size: int | None = None
    fuse_glu: bool = True
    tunables: Mapping[str, Tunables] = field(default_factory=dict)  # by stage
    reason: str = "asked for by name"  # why `variant` is given, for `explain`

    @classmethod
    def of(cls, variant: Any = None, router: Any = None, *, in_process: bool = False, **rest: Any) -> "Policy":
        """From a caller's arguments, which may be names."""
        variant = find("variant", variant, "mul_mat_id", in_process)
        router = find("router", router, "topk_moe", in_process)
        return cls(variant, router, **rest)

    def using(self, variant: BaseVariant | None) -> "Policy":
        """With this router or this variant of mul_mat_id, whichever it is."""
        if isinstance(variant, Router):
            return replace(self, router=variant)
        assert variant is None or isinstance(variant, ProductVariant)
        return replace(self, variant=variant)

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
        """A caller's ids may hold −1. A standalone kernel gets expert 0 there, and the sum leaves the result out."""
        return self.routed_by == "caller" and self.down.variant.is_standalone

    @property
    def lanes(self) -> Lanes:
        return self.down.product.lanes

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The tunable kernels, by stage."""
        kernels = {"logits": self.logits, "gate_up": self.gate_up[0], "down": self.down}
        return {stage: kernel for stage, kernel in kernels.items() if kernel}

    def lines(self) -> list[tuple[str, str]]:
        """The label and text of each line that is shown."""
        spec = self.spec
        shape = f"{spec.experts} experts, top {spec.top_k}, {spec.d_model} × {spec.d_ff}"
        formats = "/".join(dict.fromkeys(spec.formats))
        subgroup = f"{self.lanes.size}, {self.lanes.mode}"
        if self.lanes.mode == "emulated":
            subgroup += ": right answers, but no evidence about such hardware"
        lines = [
            ("layer", f"{spec.name}: {shape}, {formats}; tokens: {self.tokens}"),
            ("device", self.down.product.capabilities.label),
            ("subgroup", subgroup),
            ("logits", f"{self.logits.variant.name}, on high and low f16 parts" if self.logits else "f32 dot products"),
            ("router", f"{self.router}. {_ROUTED_BY.get(self.routed_by, self.routing.technique)}"),
            ("experts", f"{self.variant}. {self.down.variant.technique}"),
            ("because", self.reason),
        ]
        if self.estimated:
            lines.append(("estimate", _ESTIMATE))
        lines.append(("GLU", "fused with gate and up" if self.fuses_glu else "a dispatch of its own"))
        lines += [(f"{stage} tile", describe_tunables(kernel.tunables)) for stage, kernel in self.kernels.items()]
        lines += [(f"not {name}", reason) for name, reason in self.rejected.items()]
        if spec.shared_experts:
            lines.append(("left out", f"the model's shared experts ({spec.shared_experts}), which are dense"))
        return lines

    def __repr__(self) -> str:
        return "\n".join(f"{label:<20}{text}" for label, text in self.lines())

    def _repr_html_(self) -> str:
        style = 'style="text-align:left"'
        rows = [
            f"<tr><th {style}>{html.escape(label)}</th><td {style}>{html.escape(text)}</td></tr>"
            for label, text in self.lines()
        ]
        return f'<table class="tex2jax_ignore">{"".join(rows)}</table>'


def describe_tunables(tunables: Tunables) -> str:
    return " ".join(f"{name}={value}" for name, value in tunables.items())


def check_spec(spec: Any) -> MoESpec:
    if not isinstance(spec, MoESpec):
        raise TypeError(f"spec must be a MoESpec, such as vklab.preset('granite-3b'), not {spec!r}")
    return spec


def make_plan(spec: MoESpec, tokens: int, capabilities: Capabilities, policy: Policy, given_repeats: int = 0) -> Plan:
    """With `given_repeats`, the caller gives the ids, and a token names one expert at most that often."""
    check_spec(spec)
    tokens = check_int("tokens", tokens, 1, MAX_TOKENS)
    check_bool("fuse_glu", policy.fuse_glu)
    gate = replace(gate_product(spec, tokens, capabilities, policy.subgroup_size), repeats=given_repeats or 1)
    router = choose_router(policy, spec, capabilities, gate.lanes)
    work = {variant: _layer_products(spec, gate, variant, policy.fuse_glu) for variant in candidates(policy)}
    choice = choose_kernels(work, policy)
    *gate_up, down = choice.kernels
    if "logits" in policy.tunables and not down.variant.stores_halves:
        raise ValueError(f"with {down.variant.name}, the logits have no tunables")
    is_measured = capabilities.on_cpu or "H100" in capabilities.name
    return Plan(
        spec,
        tokens,
        routing=router,
        routed_by="caller" if given_repeats else _routing_stage(spec, router, gate_up[0]),
        logits=None if given_repeats else _logits_kernel(spec, router, down, policy),
        gate_up=tuple(gate_up),
        down=down,
        reason=choice.reason,
        rejected=choice.rejected,
        estimated=not policy.variant and not is_measured,
    )


def gate_product(
    spec: MoESpec, tokens: int, capabilities: Capabilities, subgroup_size: int | None = None, shared_input: bool = True
) -> Product:
    return Product(
        capabilities,
        choose_lanes(capabilities, subgroup_size),
        spec.weights,
        experts=spec.experts,
        rows=spec.d_ff,
        cols=spec.d_model,
        tokens=tokens,
        top_k=spec.top_k,
        slots_per_input=spec.top_k if shared_input else 1,
    )


def _layer_products(spec: MoESpec, gate: Product, variant: ProductVariant, fuse_glu: bool) -> StagedProducts:
    """Gate and up, together where they can be, and then down."""
    *formats, down_format = spec.matrix_formats.values()
    if fuse_glu and len(set(formats)) == 1 and not variant.is_standalone:
        gate_up = [replace(gate, format=formats[0], matrices=len(formats), activates=True)]
    else:
        gate_up = [replace(gate, format=format) for format in formats]
    down = replace(
        gate,
        format=down_format,
        rows=spec.d_model,
        cols=spec.d_ff,
        slots_per_input=1,
        sums_slots=variant.fuses_routing_and_sum,
    )
    return [*(("gate_up", product) for product in gate_up), ("down", down)]


def choose_router(policy: Policy, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> Router:
    router = policy.router or ROUTERS["fused"]
    router.require(spec, capabilities, lanes)
    return router


def _routing_stage(spec: MoESpec, router: Router, gate_up: Kernel) -> str:
    """The stage that does the top-k. Where another kernel can do it on its way, that saves a dispatch."""
    product = gate_up.product
    in_matvec = gate_up.variant.fuses_routing_and_sum
    fits_one_subgroup = team_for(spec, product.capabilities, product.lanes, in_matvec) == product.lanes
    if router.can_fold and not router.edit and product.activates and fits_one_subgroup:
        if in_matvec:
            return "gate_up"
        if gate_up.variant.gather == "sorted" and sort_can_route(product):
            return "gather"
    return "top_k"


def _logits_kernel(spec: MoESpec, router: Router, down: Kernel, policy: Policy) -> Kernel | None:
    """The experts' variant also computes the logits if they are many, or if it is given tunables for them."""
    capabilities = down.product.capabilities
    tokens = down.product.tokens
    threshold = down.variant.matrix_logits_from
    is_large = threshold is not None and not capabilities.on_cpu and tokens * spec.experts * spec.d_model >= threshold
    if not router.reads_split_logits or not (is_large or "logits" in policy.tunables):
        return None
    # Token and router row are each split into a high and a low f16 part, so that the choice is that of f32.
    lanes = down.product.lanes
    product = Product(
        capabilities, lanes, "f16", experts=1, rows=2 * spec.experts, cols=spec.d_model, tokens=2 * tokens, top_k=1
    )
    _require_tunables(down.variant, [("logits", product)], policy)
    return down.variant.configure(product, policy.tunables.get("logits"))


class KernelChoice(NamedTuple):
    kernels: list[Kernel]  # one for each product, all of one variant
    reason: str
    rejected: dict[str, str]  # each other variant → why not


def contenders() -> list[ProductVariant]:
    """The variants that the plan may pick unasked."""
    return [variant for variant in VARIANTS.values() if variant.pace]


def candidates(policy: Policy) -> list[ProductVariant]:
    return [policy.variant] if policy.variant else list(VARIANTS.values())


def choose_kernels(work: Mapping[ProductVariant, StagedProducts], policy: Policy) -> KernelChoice:
    """`work` gives each of `candidates(policy)` the products that it would do."""
    for stage in policy.tunables:
        check_choice("a stage of tunables", stage, STAGES)
    if not policy.variant:
        return _choose_fastest(work, policy)
    staged = work[policy.variant]
    try:
        _require_tunables(policy.variant, staged, policy)
        return KernelChoice(_configure(policy.variant, staged, policy), policy.reason, {})
    except Unsupported as error:
        _, product = staged[0]
        raise Unsupported(f"{policy.variant.name} cannot run on {product.capabilities.name}: {error}") from error


def _choose_fastest(work: Mapping[ProductVariant, StagedProducts], policy: Policy) -> KernelChoice:
    """Only the best is configured, and the next if that fails, since configuring a variant may compile its shader."""
    against: dict[str, str] = {}
    ranks: dict[ProductVariant, tuple[bool, float]] = {}
    for variant, staged in work.items():
        products = [product for _, product in staged]
        try:
            _require_tunables(variant, staged, policy)
            _require_contender(variant, products)
        except Unsupported as error:
            against[variant.name] = str(error)
            continue
        objections = [objection for objection in map(variant.objection, products) if objection]
        if objections:
            against[variant.name] = objections[0]
        ranks[variant] = bool(objections), _expected_us(variant, products)

    for variant in sorted(ranks, key=lambda each: ranks[each]):
        try:
            kernels = _configure(variant, work[variant], policy)
        except Unsupported as error:
            against[variant.name] = str(error)
            continue
        slower = f"{variant.name} is expected to be faster"
        rejected = {other.name: against.get(other.name, slower) for other in work if other is not variant}
        return KernelChoice(kernels, _reason_for(kernels[0]), rejected)
    raise Unsupported("no variant can run: " + "; ".join(f"{each.name}: {against[each.name]}" for each in contenders()))


def _require_tunables(variant: ProductVariant, staged: StagedProducts, policy: Policy) -> None:
    for stage, _ in staged:
        for name, value in policy.tunables.get(stage, {}).items():
            require(value in variant.tunables.get(name, ()), f"it does not take the tunable {name}={value}")


def _require_contender(variant: ProductVariant, products: Sequence[Product]) -> None:
    for product in products:
        variant.require(product)
    require(variant.pace, "it runs only when asked for")
    if variant.operands != "f32":
        has_f32_weights = any(product.format == "f32" for product in products)
        require(not has_f32_weights, "f32 weights keep f32 operands unless this is asked for by name")


def _configure(variant: ProductVariant, staged: StagedProducts, policy: Policy) -> list[Kernel]:
    return [variant.configure(product, policy.tunables.get(stage)) for stage, product in staged]


def _expected_us(variant: ProductVariant, products: Sequence[Product]) -> float:
    """A mat-vec reads a matrix for each slot, and tiles read one for each active expert."""
    pace = variant.pace
    assert pace
    if not variant.gather:
        return pace.overhead_us + sum(pace.time_us(product, product.slots) for product in products)
    if products[0].capabilities.on_cpu:
        return 0  # there, tiles beat a mat-vec at every batch size
    return pace.overhead_us + sum(pace.time_us(product, product.active_experts) for product in products)


def _reason_for(kernel: Kernel) -> str:
    tokens = kernel.product.tokens_per_active_expert
    on_cpu = kernel.product.capabilities.on_cpu
    if not kernel.variant.gather:
        benefit = "a mat-vec is quickest to compile" if on_cpu else "a mat-vec has the least overhead"
    elif on_cpu and tokens < TOKENS_PER_EXPERT_ON_CPU:
        benefit = "a CPU is faster on tiles even so"
    elif kernel.product.tokens == 1:
        benefit = "in so large a layer the matrix units are faster even so"
    else:
        benefit = "a tile reads its weights once for all"
    return f"an active expert gets about {tokens:.1f} tokens, and {benefit}"
