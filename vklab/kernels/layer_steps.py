"""The dispatches of a whole layer, as a plan lays them out, and the memory that they need."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vklab.gpu.device import Device
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.gather import gather_steps
from vklab.kernels.jobs import Activations, ProductJob, RouterJob, Scratch, glu_glsl
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.operands import convert_input
from vklab.kernels.plan import Plan
from vklab.kernels.product import next_power_of_two
from vklab.kernels.resident import DeviceExperts, DeviceRouter, expert_sizes
from vklab.kernels.router import logits_step
from vklab.kernels.variant import BaseVariant, Kernel, ProductVariant


class _ExpertMatrices(NamedTuple):
    """Gate, up or down of every expert."""

    name: str
    matrices: Any
    bias: Any


class LayerSteps:
    """`route`, `gate_up` and `down` each append a stage to `steps`. x and y are f32 buffers [tokens, d_model], padded.

    The routing lies in the scratch buffers "ids" and "routing weights". A caller that gives it also fills
    "clamped ids" if the plan `needs_clamped_ids`.
    """

    def __init__(self, plan: Plan, router: DeviceRouter, scratch: Scratch) -> None:
        self.steps: list[Dispatch] = []
        self._plan = plan
        self._spec = plan.spec
        self._variant = plan.down.variant
        self._router = router
        self._scratch = scratch
        self._slots = plan.tokens * plan.spec.top_k
        self._gathered_by_tile: dict[int | None, dict[str, Any]] = {}
        # Split logits have a high and a low row for each token, and likewise two columns for each expert.
        logits_per_token = 2 * padded(2 * plan.spec.experts) if plan.logits else plan.spec.experts
        self._routing = RouterJob(
            plan.spec,
            plan.tokens,
            plan.down.product.capabilities,
            plan.lanes,
            logits=scratch.words("logits", plan.tokens * logits_per_token),
            ids=scratch.words("ids", self._slots),
            shares=scratch.words("routing weights", self._slots),
            router_bias=router.bias,
            selection_bias=router.selection_bias,
            split=bool(plan.logits),
        )

    def route(self, x: Any) -> Activations:
        """The logits, and the top-k unless a later stage does it. Returns x in the type that the experts multiply."""
        plan = self._plan
        if not plan.logits and plan.routed_by != "caller":
            self._add(plan.routing, [logits_step(self._routing, x, self._router.floats)])
        converted = self._convert(plan.gate_up[0], "input", x, split=bool(plan.logits))
        if plan.logits:
            job = ProductJob("logits", [self._router.halves], converted, Activations(self._routing.logits))
            self._add(self._variant, self._variant.steps(plan.logits, job, self._scratch))
        if plan.routed_by == "top_k":
            self._add(plan.routing, plan.routing.steps(self._routing, self._scratch))
        return converted

    def gate_up(self, experts: DeviceExperts, x: Activations) -> Activations:
        """Returns the hidden activations, in the type that down multiplies."""
        projections = [_ExpertMatrices("Up", experts.up, experts.up_bias)]
        if self._spec.has_gate:
            projections.insert(0, _ExpertMatrices("Gate", experts.gate, experts.gate_bias))
        multiply = self._fused_gate_up if self._plan.fuses_glu else self._separate_gate_up
        hidden = multiply(projections, x)
        if hidden.in_blocks:
            return hidden
        return self._convert(self._plan.down, "hidden", hidden.values)

    def down(self, experts: DeviceExperts, hidden: Activations, x: Any, y: Any, residual: bool) -> None:
        """Down, and the weighted sum of each token's slots into y."""
        kernel = self._plan.down
        projections = [_ExpertMatrices("Down", experts.down, experts.down_bias)]
        summing = {"RESIDUAL": residual, "Residual": x}
        if self._spec.expert_scale:
            summing |= {"EXPERT_SCALE": True, "ExpertScale": experts.scale}
        if self._plan.routed_by == "caller":
            summing["EMPTY_SLOTS"] = True
        if kernel.product.sums_slots:
            weigh_input = bool(self._spec.weight_on_input)
            self._multiply(
                kernel, "down", projections, hidden, Activations(y), summing=summing, weigh_input=weigh_input
            )
        else:
            outputs = self._results("expert outputs", self._spec.d_model)
            self._multiply(kernel, "down", projections, hidden, outputs)
            self._weighted_sum(outputs, y, summing)

    def _fused_gate_up(self, projections: Sequence[_ExpertMatrices], x: Activations) -> Activations:
        plan = self._plan
        hidden = self._results("hidden activations", self._spec.d_ff, with_peaks=True)
        self._gather(plan.gate_up[0], hidden.peaks)
        self._gather(plan.down)  # here, it needs no barrier of its own
        self._multiply(
            plan.gate_up[0],
            "gate_up",
            projections,
            x,
            hidden,
            glu=glu_glsl(self._spec),
            routing=self._routing if plan.routed_by == "gate_up" else None,
            weigh_input=bool(self._spec.weight_on_input),
        )
        return hidden

    def _separate_gate_up(self, projections: Sequence[_ExpertMatrices], x: Activations) -> Activations:
        """Each product goes into an f32 buffer, and a further dispatch applies the GLU."""
        count = self._slots * padded(self._spec.d_ff)
        products = {}
        for kernel, projection in zip(self._plan.gate_up, projections, strict=True):
            output = Activations(self._scratch.words(projection.name.lower(), count))
            self._multiply(kernel, "gate_up", [projection], x, output, weigh_input=bool(self._spec.weight_on_input))
            products[projection.name] = output.values
        products.setdefault("Gate", products["Up"])
        hidden = self._scratch.words("hidden activations", count)
        workgroup = self._plan.lanes.workgroup(256)
        values = {**glu_glsl(self._spec), **products, "WORKGROUP": workgroup, "values": count, "Output": hidden}
        self._add(self._variant, [Dispatch("glu", Shader("combine/glu.comp"), ceil_div(count, workgroup), values)])
        return Activations(hidden)

    def _weighted_sum(self, outputs: Activations, y: Any, summing: Mapping[str, Any]) -> None:
        spec = self._spec
        quads = padded(spec.d_model) // 4
        workgroup = min(256, self._plan.down.product.largest_workgroup)
        values = {
            **summing,
            "WORKGROUP": workgroup,
            "QUADS": quads,
            "IN_FLIGHT": min(8, next_power_of_two(spec.top_k)),
            "PINS_LOADS": self._plan.down.product.capabilities.sinks_loads,
            "WEIGHT_ON_INPUT": bool(spec.weight_on_input),
            "tokens": self._plan.tokens,
            "top_k": spec.top_k,
            "Shares": self._routing.shares,
            "Input": outputs.values,
            "Output": y,
        }
        if outputs.in_blocks:
            values["InputUnits"] = outputs.units
        shader = Shader("combine/weighted_sum.comp", (("HALF_INPUT", outputs.in_blocks),))
        grid = ceil_div(self._plan.tokens * quads, workgroup)
        offered = {"Ids": self._routing.ids, "ExpertScale": None}
        self._add(self._variant, [Dispatch("sum", shader, grid, values, offered=offered)])

    def _multiply(
        self,
        kernel: Kernel,
        stage: str,
        projections: Sequence[_ExpertMatrices],
        x: Activations,
        y: Activations,
        **options: Any,
    ) -> None:
        """`options` are further fields of `ProductJob`."""
        ids = self._scratch.words("clamped ids", self._slots) if self._plan.needs_clamped_ids else self._routing.ids
        job = ProductJob(
            stage,
            [projection.matrices for projection in projections],
            x,
            y,
            ids=ids,
            shares=self._routing.shares,
            biases=[projection.bias for projection in projections] if self._spec.expert_bias else [],
            gathered=self._gather(kernel),
            **options,
        )
        self._add(self._variant, self._variant.steps(kernel, job, self._scratch))

    def _gather(self, kernel: Kernel, peaks: Any = None) -> dict[str, Any]:
        """Kernels with the same tile share one pre-pass. The first one does the top-k, if the plan says so."""
        tile_tokens = kernel.tunables["tile_tokens"] if self._variant.gather == "sorted" else None
        if tile_tokens not in self._gathered_by_tile:
            routes = self._plan.routed_by == "gather" and not self._gathered_by_tile
            routing = self._routing if routes else None
            steps, buffers = gather_steps(kernel, self._routing.ids, self._scratch, peaks, routing)
            self._add(self._variant, steps)
            self._gathered_by_tile[tile_tokens] = buffers
        return self._gathered_by_tile[tile_tokens]

    def _convert(self, kernel: Kernel, name: str, floats: Any, split: bool = False) -> Activations:
        steps, converted = convert_input(kernel, name, floats, self._scratch, split)
        self._add(self._variant, steps)
        return converted

    def _results(self, name: str, width: int, with_peaks: bool = False) -> Activations:
        """Buffers for a row of results for each slot, in the type that the variant stores."""
        count = self._slots * padded(width)
        if not self._variant.stores_halves:
            return Activations(self._scratch.words(name, count))
        return Activations(
            self._scratch.words(name, count // 2),
            units=self._scratch.words(f"{name} units", count // 16),
            peaks=self._scratch.words(f"{name} peaks", self._slots) if with_peaks else None,
            in_blocks=True,
        )

    def _add(self, owner: BaseVariant, steps: Sequence[Dispatch]) -> None:
        """A user's edit applies only to the steps of the router or variant that it was made for."""
        self.steps += owner.with_edit(steps)


def layer_steps(
    plan: Plan, router: DeviceRouter, experts: DeviceExperts, scratch: Scratch, x: Any, y: Any, residual: bool
) -> list[Dispatch]:
    layer = LayerSteps(plan, router, scratch)
    converted = layer.route(x)
    hidden = layer.gate_up(experts, converted)
    layer.down(experts, hidden, x, y, residual)
    plan.down.variant.require_edit_in(layer.steps)
    plan.routing.require_edit_in(layer.steps)
    return layer.steps


def dry_steps(plan: Plan, scratch: Scratch | None = None) -> list[Dispatch]:
    """The plan's steps without any buffers: enough to count them, or to build their pipelines."""
    return layer_steps(plan, DeviceRouter(), DeviceExperts(), scratch or Scratch(), x=None, y=None, residual=True)


def scratch_sizes(plan: Plan) -> dict[str, int]:
    """The bytes of every buffer that the plan needs apart from the weights, found without allocating any."""
    scratch = Scratch()
    dry_steps(plan, scratch)
    batch_bytes = 4 * plan.tokens * padded(plan.spec.d_model)
    return {"input": batch_bytes, "output": batch_bytes, **scratch.sizes}


def check_fits(
    device: Device, variant: ProductVariant, buffers: Mapping[str, int], weights: Mapping[str, int], copies: int = 1
) -> None:
    """Raise `Unsupported` unless these buffers and so many copies of these weights fit. Both map names to bytes."""
    further_bytes = (copies - 1) * sum(weights.values())
    if variant.is_standalone:  # it binds the weights, where the others reach them by address
        device.check_fits({**buffers, **weights}, {}, further_bytes)
    else:
        device.check_fits(buffers, weights, further_bytes)


def check_plan_fits(plan: Plan, device: Device, copies: int = 1) -> None:
    buffers = {f"At {plan.tokens:,} tokens, the {name}": size for name, size in scratch_sizes(plan).items()}
    check_fits(device, plan.down.variant, buffers, expert_sizes(plan.spec, plan.down.variant.layout), copies)
