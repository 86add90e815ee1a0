"""The dispatches of a whole layer, as a plan lays them out. Each variant supplies its own."""

from collections.abc import Mapping
from typing import Any

from vklab.gpu.device import Device
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import Activations, ProductJob, RouterJob, Scratch, glu_glsl
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.plan import Plan
from vklab.kernels.product import next_power_of_two
from vklab.kernels.resident import DeviceExperts, DeviceRouter, expert_sizes
from vklab.kernels.router import logits_step
from vklab.kernels.variant import BaseVariant, Kernel, ProductVariant


class LayerSteps:
    """Each method appends one stage to `steps`. x and y are f32 buffers [tokens, d_model], padded.

    The routing lies in the scratch buffers "ids" and "routing weights".
    """

    def __init__(self, plan: Plan, router: DeviceRouter, scratch: Scratch) -> None:
        self.plan, self.spec, self.variant = plan, plan.spec, plan.down.variant
        self.router, self.scratch = router, scratch
        self.steps: list[Dispatch] = []
        self.slots, self.in_halves = plan.tokens * plan.spec.top_k, self.variant.stores_halves
        logits = 2 * padded(2 * self.spec.experts) if plan.logits else self.spec.experts
        self.routing = RouterJob(
            self.spec,
            plan.tokens,
            plan.down.product.capabilities,
            plan.lanes,
            scratch.words("logits", plan.tokens * logits),
            scratch.words("ids", self.slots),
            scratch.words("routing weights", self.slots),
            router.bias,
            router.selection_bias,
            split=bool(plan.logits),
        )
        self._gathered: dict[int | None, dict[str, Any]] = {}

    def _add(self, owner: BaseVariant, *steps: Dispatch) -> None:
        self.steps += owner.with_edit(steps)

    def _operand(self, name: str, kernel: Kernel, floats: Any, split: bool = False) -> Activations:
        steps, operand = self.variant.operand(name, kernel.product, floats, self.scratch, split)
        self._add(self.variant, *steps)
        return operand

    def _output(self, name: str, width: int, peaks: bool = False) -> Activations:
        values = self.slots * padded(width)
        if not self.in_halves:
            return Activations(self.scratch.words(name, values))
        halves, units = self.scratch.words(name, values // 2), self.scratch.words(f"{name} units", values // 16)
        return Activations(halves, units, self.scratch.words(f"{name} peaks", self.slots) if peaks else None, True)

    def _gather(self, kernel: Kernel, peaks: Any = None) -> dict[str, Any]:
        """Kernels with the same tile share one pre-pass."""
        tile_tokens = kernel.tunables["tile_tokens"] if self.variant.gather == "sorted" else None
        if tile_tokens not in self._gathered:
            routing = self.routing if self.plan.routed_by == "gather" and not self._gathered else None
            steps, self._gathered[tile_tokens] = self.variant.gather_steps(
                kernel, self.routing.ids, self.scratch, peaks, routing
            )
            self._add(self.variant, *steps)
        return self._gathered[tile_tokens]

    def _multiply(
        self, kernel: Kernel, stage: str, parts: list[tuple[Any, Any]], x: Activations, y: Activations, **options: Any
    ) -> None:
        """`parts` has the matrices, each with its bias."""
        matrices, biases = zip(*parts, strict=True)
        options |= {"biases": biases if self.spec.expert_bias else (), "gathered": self._gather(kernel)}
        ids = self.scratch.words("clamped ids", self.slots) if self.plan.needs_clamped_ids else self.routing.ids
        job = ProductJob(stage, matrices, x, y, ids, self.routing.shares, **options)
        self._add(self.variant, *self.variant.steps(kernel, job, self.scratch))

    def route(self, x: Any) -> Activations:
        """Returns x in the type that the experts multiply."""
        plan = self.plan
        if not plan.logits and plan.routed_by != "caller":
            self._add(plan.routing, logits_step(self.routing, x, self.router.floats))
        operand = self._operand("input", plan.gate_up[0], x, split=bool(plan.logits))
        if plan.logits:
            job = ProductJob("logits", [self.router.halves], operand, Activations(self.routing.logits))
            self._add(self.variant, *self.variant.steps(plan.logits, job, self.scratch))
        if plan.routed_by == "top_k":
            self._add(plan.routing, *plan.routing.steps(self.routing, self.scratch))
        return operand

    def gate_up(self, experts: DeviceExperts, x: Activations) -> Activations:
        plan, options = self.plan, {"weigh_input": bool(self.spec.weight_on_input)}
        parts = [(experts.gate, experts.gate_bias), (experts.up, experts.up_bias)]
        parts = parts if self.spec.has_gate else parts[1:]
        if plan.fuses_glu:
            hidden = self._output("hidden activations", self.spec.d_ff, peaks=True)
            self._gather(plan.gate_up[0], hidden.peaks)
            self._gather(plan.down)  # now, where it needs no barrier of its own
            routing = self.routing if plan.routed_by == "gate_up" else None
            self._multiply(
                plan.gate_up[0], "gate_up", parts, x, hidden, glu=glu_glsl(self.spec), routing=routing, **options
            )
            return hidden if self.in_halves else self._operand("hidden", plan.down, hidden.values)
        count, workgroup = self.slots * padded(self.spec.d_ff), plan.lanes.workgroup(256)
        glu = glu_glsl(self.spec) | {"WORKGROUP": workgroup, "values": count}
        for kernel, name, part in zip(plan.gate_up, ("Gate", "Up")[-len(parts) :], parts, strict=True):
            glu[name] = self.scratch.words(name.lower(), count)
            self._multiply(kernel, "gate_up", [part], x, Activations(glu[name]), **options)
        glu.setdefault("Gate", glu["Up"])
        glu["Output"] = self.scratch.words("hidden activations", count)
        self._add(self.variant, Dispatch("glu", Shader("combine/glu.comp"), ceil_div(count, workgroup), glu))
        return self._operand("hidden", plan.down, glu["Output"])

    def down(self, experts: DeviceExperts, hidden: Activations, x: Any, y: Any, residual: bool) -> None:
        kernel, parts, spec = self.plan.down, [(experts.down, experts.down_bias)], self.spec
        added, weighed = {"Residual": x, "RESIDUAL": residual}, bool(spec.weight_on_input)
        added |= {"EXPERT_SCALE": True, "ExpertScale": experts.scale} if spec.expert_scale else {}
        if self.plan.routed_by == "caller":
            added["EMPTY_SLOTS"] = True
        if kernel.product.sums_slots:
            self._multiply(kernel, "down", parts, hidden, Activations(y), residual=added, weigh_input=weighed)
            return
        outputs, quads = self._output("expert outputs", spec.d_model), padded(spec.d_model) // 4
        self._multiply(kernel, "down", parts, hidden, outputs)
        values = added | {"Input": outputs.values, "Output": y, "Shares": self.routing.shares}
        values |= {"tokens": self.plan.tokens, "top_k": spec.top_k, "WEIGHT_ON_INPUT": weighed}
        values |= {"WORKGROUP": 128, "QUADS": quads, "IN_FLIGHT": min(8, next_power_of_two(spec.top_k))}
        values["PINS_LOADS"] = kernel.product.capabilities.sinks_loads
        values |= {"InputUnits": outputs.units} if self.in_halves else {}
        shader = Shader("combine/weighted_sum.comp", (("HALF_INPUT", self.in_halves),))
        offered = {"Ids": self.routing.ids, "ExpertScale": None}
        self._add(self.variant, Dispatch("sum", shader, ceil_div(self.plan.tokens * quads, 128), values, None, offered))


def layer_steps(
    plan: Plan, router: DeviceRouter, experts: DeviceExperts, scratch: Scratch, x: Any, y: Any, residual: bool
) -> list[Dispatch]:
    layer = LayerSteps(plan, router, scratch)
    layer.down(experts, layer.gate_up(experts, layer.route(x)), x, y, residual)
    for variant in (plan.down.variant, plan.routing):
        variant.require_edit_in(layer.steps)
    return layer.steps


def dry_steps(plan: Plan, scratch: Scratch | None = None) -> list[Dispatch]:
    """The plan's steps without any buffers: enough to count them, or to build their pipelines."""
    return layer_steps(plan, DeviceRouter(), DeviceExperts(), scratch or Scratch(), None, None, True)


def scratch_sizes(plan: Plan) -> dict[str, int]:
    """The bytes of every buffer that the plan needs apart from the weights, found without allocating any."""
    scratch = Scratch()
    dry_steps(plan, scratch)
    return dict.fromkeys(("input", "output"), 4 * plan.tokens * padded(plan.spec.d_model)) | scratch.sizes


def check_fits(
    device: Device, variant: ProductVariant, buffers: Mapping[str, int], weights: Mapping[str, int], copies: int = 1
) -> None:
    bound, addressed = ({**buffers, **weights}, {}) if variant.binds_weights else (buffers, weights)
    device.check_fits(bound, addressed, (copies - 1) * sum(weights.values()))


def check_plan_fits(plan: Plan, device: Device, copies: int = 1) -> None:
    sizes = {f"At {plan.tokens:,} tokens, the {name}": size for name, size in scratch_sizes(plan).items()}
    check_fits(device, plan.down.variant, sizes, expert_sizes(plan.spec, plan.down.variant.layout), copies)
