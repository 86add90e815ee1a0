"""Which kernels run, and why: a pure function of spec, tokens, capabilities and policy."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vklab.arguments import check_bool, check_choice, check_int
from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.defaults import next_power_of_two
from vklab.kernels.drafts import original_of
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.launches import Product, Tunables, require_router_loops
from vklab.kernels.variants import ROUTERS, VARIANTS, Kernel, configure
from vklab.moe.accuracy import TOLERANCES
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MAX_TOKENS, MoESpec

STAGES = ("logits", "gate_up", "down")  # those that have tunables

# A rough model of time, fitted on an H100 and scaled by compute units: bytes a µs and weights a µs that one unit
# streams, and the µs that further dispatches cost. The tiled variants stand in order of preference.
_MATVEC_PACE = (26e3, 34e3, 0.0)
_TILE_PACES = {"coopmat_direct": (25e3, 42e3, 11.5), "coopmat": (17e3, 28e3, 15.0), "tiled_sorted": (20e3, 15e3, 20.0)}
# On a CPU tiles win even for one token, but compile slowly. They pay from so many tokens an expert, or multiply-adds.
_SHARING_ON_CPU, _WORK_ON_CPU = 4, 1 << 22
ROUTED_PAIRS = 256  # the most that the sort routes itself
_ROUTED_COMPARISONS = 1 << 15  # beyond these, one compute unit takes longer over the top-k than a dispatch costs
_ROUTED_BY = {"gate_up": "The gate and up kernel does it on the way.", "gather": "The sort does it on the way."}
# Multiply-adds in the router, above which three extra products on matrix units pay.
_MATRIX_LOGITS_FROM = {"coopmat_direct": 1 << 24, "coopmat": 1 << 29}


@dataclass(frozen=True)
class Policy:
    """What is asked for. A name that is given runs or raises; None leaves the choice to the plan."""

    variant: str | None = None
    router: str | None = None
    subgroup_size: int | None = None
    fuse_glu: bool = True
    tunables: Mapping[str, Tunables] = field(default_factory=dict)  # by stage
    reason: str = "asked for by name"

    def naming(self, name: str | None) -> "Policy":
        """With this router or this variant, whichever the name is."""
        return replace(self, router=name) if name in ROUTERS else replace(self, variant=name)


@dataclass(frozen=True, repr=False)
class Plan:
    """What `explain` returns. Print it, or show it in a notebook.

    `variant`, `router`, `reason`, `rejected` and `tolerance` are public; the rest is vklab's own.
    """

    spec: MoESpec
    tokens: int
    router: str
    logits: Kernel | None  # None for the plain f32 kernel
    gate_up: tuple[Kernel, ...]  # one if they are fused, else two
    down: Kernel
    reason: str
    rejected: Mapping[str, str]  # variant → the condition that failed

    @property
    def variant(self) -> str:
        return self.down.variant.name

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.down.variant.operands]

    @property
    def lanes(self) -> Lanes:
        return self.down.product.lanes

    @property
    def routed_by(self) -> str:
        """The stage that does the top-k: "top_k" itself or, to save a dispatch, "gate_up" or "gather"."""
        product = self.down.product
        if self.router != "fused" or len(self.gate_up) > 1:
            return "top_k"
        if product.sums_slots:
            return "gate_up"
        one_workgroup = next_power_of_two(self.tokens) * self.lanes.size <= product.capabilities.max_invocations
        little = product.pairs <= ROUTED_PAIRS and product.pairs * product.experts <= _ROUTED_COMPARISONS
        sorts = self.down.variant.gather == "sorted" and product.capabilities.kind != "cpu"
        return "gather" if sorts and one_workgroup and little else "top_k"

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The tunable kernels, by stage."""
        return ({"logits": self.logits} if self.logits else {}) | {"gate_up": self.gate_up[0], "down": self.down}

    def lines(self) -> list[tuple[str, str]]:
        spec, lanes = self.spec, self.lanes
        shape = f"{spec.experts} experts, top {spec.top_k}, {spec.d_model} × {spec.d_ff}"
        caveat = ": right answers, but no evidence about such hardware" if lanes.mode == "emulated" else ""
        glu = "fused with gate and up" if len(self.gate_up) == 1 else "a dispatch of its own"
        lines = [
            ("layer", f"{spec.name}: {shape}, {'/'.join(dict.fromkeys(spec.formats))}; tokens: {self.tokens}"),
            ("device", self.down.product.capabilities.label),
            ("subgroup", f"{lanes.size}, {lanes.mode}{caveat}"),
            ("logits", f"{self.logits.variant.name}, on high and low f16 parts" if self.logits else "f32 dot products"),
            ("router", f"{self.router}. {_ROUTED_BY.get(self.routed_by, ROUTERS[self.router])}"),
            ("experts", f"{self.variant}. {self.down.variant.technique}"),
            ("because", self.reason),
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


def _tiles_pay(product: Product, name: str) -> bool:
    """Whether sorting into tiles beats a mat-vec, which works through the weights once for every token."""
    limits, sharing = product.capabilities, product.pairs / product.active_experts
    if limits.kind == "cpu":
        return sharing >= _SHARING_ON_CPU or product.multiply_adds >= _WORK_ON_CPU
    weights = 3 * product.rows * product.cols / limits.compute_units

    def time_us(passes: float, byte_rate: float, weight_rate: float, overhead_us: float) -> float:
        expert_bytes = weights * FORMATS[product.format].block_bytes / FORMATS[product.format].block
        return overhead_us + passes * max(expert_bytes / byte_rate, weights / weight_rate)

    tiles_us = time_us(product.active_experts, *_TILE_PACES[name])
    return product.tokens > 1 and tiles_us < time_us(product.pairs, *_MATVEC_PACE)


def _objection(name: str, product: Product) -> str:
    """What speaks against a variant that could run."""
    if VARIANTS[name].operands == "f16" and product.format == "f32":
        return "f32 weights keep f32 operands unless this is asked for by name"
    if VARIANTS[name].operands == "f16" and product.capabilities.kind == "cpu":
        return "a CPU only emulates matrix units, and is faster in plain f32"
    if _tiles_pay(product, name):
        return ""
    if product.capabilities.kind == "cpu":
        return "a CPU takes a second or more to compile it, which so little work does not repay"
    return "too few tokens share an expert to pay for sorting them into tiles"


def contenders(capabilities: Capabilities) -> list[str]:
    """The variants that the plan may pick, in order of preference. On a CPU, barriers cost more than dispatches."""
    return [*_TILE_PACES, *(("matvec", "matvec_fused") if capabilities.kind == "cpu" else ("matvec_fused", "matvec"))]


def choose_variant(product: Product, policy: Policy) -> tuple[str, str, dict[str, str]]:
    """The variant's name, the reason for it, and the reasons against each of the others."""
    if policy.variant is not None:
        check_choice("variant", policy.variant, VARIANTS)
        return policy.variant, policy.reason, {}
    ranking = contenders(product.capabilities)
    against = {name: obstacle(name, product) for name in VARIANTS}
    against |= {name: against[name] or _objection(name, product) for name in _TILE_PACES}
    chosen = next((name for name in ranking if not against[name]), "")
    if not chosen:
        raise Unsupported(f"no variant can run: {against[ranking[-1]]}")
    rejected = {
        name: reason or (f"{chosen} is expected to be faster" if name in ranking else "it runs only when asked for")
        for name, reason in against.items()
        if name != chosen
    }
    benefit = "a tile reads its weights once for all" if VARIANTS[chosen].gather else "a mat-vec has the least overhead"
    sharing = product.pairs / product.active_experts
    if product.capabilities.kind == "cpu" and sharing < _SHARING_ON_CPU:
        benefit = "a CPU is faster on tiles even so" if VARIANTS[chosen].gather else "a mat-vec is quickest to compile"
    return chosen, f"an active expert gets about {sharing:.1f} tokens, and {benefit}", rejected


def obstacle(name: str, product: Product) -> str:
    """Why this variant cannot run this product; empty if it can."""
    try:
        configure(VARIANTS[name], product)
    except Unsupported as error:
        return str(error)
    return ""


def configure_named(name: str, product: Product, tunables: Tunables | None) -> Kernel:
    try:
        return configure(VARIANTS[name], product, tunables)
    except Unsupported as error:
        raise Unsupported(f"{name} cannot run on {product.capabilities.name}: {error}") from None


def choose_router(name: str | None, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> str:
    name = "fused" if name is None else name
    check_choice("router", name, ROUTERS)
    if original_of(name) == "fused":
        require_router_loops(capabilities, lanes, spec.experts, spec.top_k)
    return name


def gate_product(spec: MoESpec, tokens: int, capabilities: Capabilities, subgroup_size: int | None = None) -> Product:
    lanes = choose_lanes(capabilities, subgroup_size)
    return Product(capabilities, lanes, spec.weights, spec.experts, spec.d_ff, spec.d_model, tokens, spec.top_k)


def make_plan(spec: MoESpec, tokens: int, capabilities: Capabilities, policy: Policy) -> Plan:
    if not isinstance(spec, MoESpec):
        raise TypeError(f"spec must be a MoESpec, such as vklab.preset('granite-3b'), not {spec!r}")
    tokens = check_int("tokens", tokens, 1, MAX_TOKENS)
    for stage in policy.tunables:
        check_choice("a stage of tunables", stage, STAGES)
    gate_format, up_format, down_format = spec.formats
    gate = gate_product(spec, tokens, capabilities, policy.subgroup_size)
    router = choose_router(policy.router, spec, capabilities, gate.lanes)
    fused = check_bool("fuse_glu", policy.fuse_glu) and gate_format == up_format
    products = [replace(gate, matrices=2)] if fused else [gate, replace(gate, format=up_format)]
    name, reason, rejected = choose_variant(products[0], policy)
    variant = VARIANTS[name]
    down = replace(gate, format=down_format, rows=spec.d_model, cols=spec.d_ff, sums_slots=bool(variant.sum_shader))

    logits = None
    worthwhile = math.inf if capabilities.kind == "cpu" else _MATRIX_LOGITS_FROM.get(original_of(name), math.inf)
    if "logits" in policy.tunables or tokens * spec.experts * spec.d_model >= worthwhile:
        if variant.operands != "f16":
            raise ValueError(f"with {name}, the logits have no tunables")
        split = replace(gate, format="f16", experts=1, rows=2 * spec.experts, tokens=2 * tokens, top_k=1)
        logits = configure_named(name, split, policy.tunables.get("logits"))
    gate_up = tuple(configure_named(name, product, policy.tunables.get("gate_up")) for product in products)
    down_kernel = configure_named(name, down, policy.tunables.get("down"))
    return Plan(spec, tokens, router, logits, gate_up, down_kernel, reason, rejected)
