"""The dispatches of a whole layer, as a plan lays them out."""

from typing import Any

from vklab.gpu.compiler import Shader
from vklab.gpu.device import Device
from vklab.gpu.program import Dispatch
from vklab.kernels.defaults import next_power_of_two
from vklab.kernels.drafts import with_draft
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.plan import Plan
from vklab.kernels.product_steps import gather_steps, halves_step, product_step
from vklab.kernels.resident import DeviceExperts, DeviceRouter, expert_sizes
from vklab.kernels.router_steps import logits_step, routing_values, top_k_steps
from vklab.kernels.scratch import Scratch
from vklab.kernels.variants import Kernel
from vklab.moe.spec import ACTIVATIONS


class _Layer:
    """Each method appends one stage's steps, and returns the values under which the next takes its result."""

    def __init__(self, plan: Plan, scratch: Scratch) -> None:
        self.plan, self.spec, self.scratch = plan, plan.spec, scratch
        self.steps: list[Dispatch] = []
        self.pairs = plan.tokens * plan.spec.top_k
        self.in_halves = plan.down.variant.operands == "f16"
        self.common = routing_values(plan.spec, plan.tokens, scratch) | {
            "EXPERT_BIAS": bool(plan.spec.expert_bias),
            "WEIGHT_ON_INPUT": bool(plan.spec.weight_on_input),
            "ACTIVATION": ACTIVATIONS.index(plan.spec.activation),
            "GLU_LIMIT": plan.spec.glu_limit,
            "GLU_ALPHA": plan.spec.glu_alpha,
        }
        self.gathered: dict[int | None, dict[str, Any]] = {}

    def operand(self, name: str, kernel: Kernel, floats: Any, rows: int, split: bool = False) -> dict[str, Any]:
        if not self.in_halves:
            return {"Input": floats}
        step, halves = halves_step(name, kernel.product, floats, rows, self.scratch, split)
        self.steps.append(step)
        return halves

    def route(self, router: DeviceRouter, x: Any) -> dict[str, Any]:
        plan, tokens = self.plan, self.plan.tokens
        count = 2 * tokens * padded(2 * self.spec.experts) if plan.logits else tokens * self.spec.experts
        logits = self.scratch.words("logits", count)
        self.common |= {"Logits": logits, "RouterBias": router.bias, "SelectionBias": router.selection_bias}
        self.common["SPLIT_LOGITS"] = bool(plan.logits)
        if not plan.logits:
            values = self.common | {"Input": x, "Router": router.floats}
            self.steps.append(logits_step(self.spec, plan.down.product.capabilities, plan.lanes, values))
        operand = self.operand("input", plan.gate_up[0], x, tokens, split=bool(plan.logits))
        if plan.logits:
            values = operand | {"Output": logits, "DENSE": True, "pairs_per_input": 1}
            self.steps.append(product_step("logits", plan.logits, [router.halves], values))
        if plan.routed_by == "top_k":
            self.steps += top_k_steps(plan.router, plan.lanes, self.common, self.scratch)
        return operand

    def gather(self, kernel: Kernel, peaks: bool = False) -> dict[str, Any]:
        """Kernels with the same tile share one pre-pass."""
        tile_tokens = kernel.tunables["tile_tokens"] if kernel.variant.gather == "sorted" else None
        if tile_tokens not in self.gathered:
            routing = self.common if self.plan.routed_by == "gather" and not self.gathered else None
            steps, self.gathered[tile_tokens] = gather_steps(kernel, self.common["Ids"], self.scratch, peaks, routing)
            self.steps += steps
        return self.gathered[tile_tokens]

    def output(self, name: str, width: int, halves: bool) -> dict[str, Any]:
        values = self.pairs * padded(width)
        if not halves:
            return {"Output": self.scratch.words(name, values)}
        units = self.scratch.words(f"{name} units", values // 16)
        return {"Output": self.scratch.words(name, values // 2), "OutputUnits": units, "HALF_OUTPUT": True}

    def gate_up_fused(self, experts: DeviceExperts, operand: dict[str, Any]) -> dict[str, Any]:
        (kernel,) = self.plan.gate_up
        hidden = self.output("hidden activations", self.spec.d_ff, self.in_halves)
        peaks = self.scratch.words("hidden peaks", self.pairs) if self.in_halves else None
        values = self.common | self.gather(kernel, self.in_halves) | operand | hidden
        values |= {"FirstBias": experts.gate_bias, "SecondBias": experts.up_bias, "pairs_per_input": self.spec.top_k}
        values |= {"OutputPeaks": peaks, "OUTPUT_PEAKS": self.in_halves}
        self.gather(self.plan.down)  # now, where it needs no barrier of its own
        self.steps.append(
            product_step("gate_up", kernel, [experts.gate, experts.up], values, self.plan.routed_by == "gate_up")
        )
        return {
            "Input": hidden["Output"],
            "InputUnits": hidden.get("OutputUnits"),
            "InputPeaks": peaks,
            "INPUT_IN_BLOCKS": True,
        }

    def gate_up_apart(self, experts: DeviceExperts, operand: dict[str, Any]) -> dict[str, Any]:
        count = self.pairs * padded(self.spec.d_ff)
        glu: dict[str, Any] = self.common | self.plan.lanes.constants(256) | {"values": count}
        parts = [("Gate", experts.gate, experts.gate_bias), ("Up", experts.up, experts.up_bias)]
        for kernel, (name, matrices, bias) in zip(self.plan.gate_up, parts, strict=True):
            glu[name] = self.scratch.words(name.lower(), count)
            values = self.common | self.gather(kernel) | operand
            values |= {"Output": glu[name], "FirstBias": bias, "pairs_per_input": self.spec.top_k}
            self.steps.append(product_step("gate_up", kernel, [matrices], values))
        glu["Output"] = self.scratch.words("hidden activations", count)
        self.steps.append(Dispatch("glu", Shader("combine/glu.comp"), ceil_div(count, glu["WORKGROUP"]), glu))
        return self.operand("hidden", self.plan.down, glu["Output"], self.pairs)

    def down(self, experts: DeviceExperts, hidden: dict[str, Any], result: dict[str, Any]) -> None:
        kernel = self.plan.down
        values = self.common | self.gather(kernel) | hidden | {"FirstBias": experts.down_bias, "pairs_per_input": 1}
        if kernel.product.sums_slots:
            self.steps.append(product_step("down", kernel, [experts.down], values | result))
            return
        outputs = self.output("expert outputs", self.spec.d_model, self.in_halves)
        self.steps.append(product_step("down", kernel, [experts.down], values | outputs | {"WEIGHT_ON_INPUT": False}))
        quads = padded(self.spec.d_model) // 4
        values = self.common | result | {"Input": outputs["Output"], "InputUnits": outputs.get("OutputUnits")}
        values |= {"WORKGROUP": 128, "QUADS": quads, "IN_FLIGHT": min(8, next_power_of_two(self.spec.top_k))}
        shader = Shader("combine/weighted_sum.comp", (("HALF_INPUT", self.in_halves),))
        self.steps.append(Dispatch("sum", shader, ceil_div(self.plan.tokens * quads, 128), values))


def layer_steps(
    plan: Plan, router: DeviceRouter, experts: DeviceExperts, scratch: Scratch, x: Any, y: Any, residual: bool
) -> list[Dispatch]:
    """x and y are two f32 buffers [tokens, d_model], padded. The routing is left in the scratch buffer "ids"."""
    layer = _Layer(plan, scratch)
    operand = layer.route(router, x)
    hidden = layer.gate_up_fused(experts, operand) if len(plan.gate_up) == 1 else layer.gate_up_apart(experts, operand)
    layer.down(experts, hidden, {"Output": y, "Residual": x, "RESIDUAL": residual})
    return with_draft(plan.router, with_draft(plan.variant, layer.steps))


def dry_steps(plan: Plan, scratch: Scratch | None = None) -> list[Dispatch]:
    """The plan's steps without any buffers: enough to count them, or to build their pipelines."""
    return layer_steps(plan, DeviceRouter(), DeviceExperts(), scratch or Scratch(), None, None, True)


def scratch_sizes(plan: Plan) -> dict[str, int]:
    """The bytes of every buffer that the plan needs apart from the weights, found without allocating any."""
    scratch = Scratch()
    dry_steps(plan, scratch)
    return dict.fromkeys(("input", "output"), 4 * plan.tokens * padded(plan.spec.d_model)) | scratch.sizes


def check_plan_fits(plan: Plan, device: Device, copies: int = 1) -> None:
    sizes = {f"At {plan.tokens:,} tokens, the {name}": size for name, size in scratch_sizes(plan).items()}
    device.check_fits(sizes, expert_sizes(plan.spec), copies)
