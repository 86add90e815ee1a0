"""vklab's side of a block: its buffers, its plan at each batch size, and the check that the plan must pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from vklab.errors import Unsupported
from vklab.gpu.buffer import Buffer
from vklab.gpu.device import Device
from vklab.gpu.pipeline import Pipeline
from vklab.gpu.program import Program
from vklab.gpu.shader import Shader, compile_shader
from vklab.gpu.steps import Dispatch, Fill, pipeline_cache, recipe
from vklab.kernels.jobs import Scratch, copy_rows
from vklab.kernels.layer_steps import LayerSteps, check_plan_fits, layer_steps
from vklab.kernels.layout import padded
from vklab.kernels.operands import convert_input
from vklab.kernels.plan import Plan, Policy
from vklab.kernels.resident import DeviceExperts, DeviceRouter, expert_sizes, upload_optional, upload_router
from vklab.kernels.tuned import tuned_plan
from vklab.llamacpp.graph import Tensor
from vklab.llamacpp.wrap.blocks import BlockWeights, NotOurs
from vklab.llamacpp.wrap.experts import ExpertTensor
from vklab.llamacpp.wrap.replay import Role, Template, range_of
from vklab.llamacpp.wrap.tensors import Node, RunningGgml
from vklab.moe import reference
from vklab.moe.accuracy import judge
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights
from vklab.parallel import parallel_map

ENDS = ("x", "router input", "y")  # the roles of the marked node's three buffers, in ggml's order

_USUAL_BATCH = 512  # llama.cpp's default --ubatch-size
_KEPT_TEMPLATES = _USUAL_BATCH + 128
_PROBE_TOKENS = 5  # a checked batch repeats these, so the reference reads few experts
_PROBE_CANDIDATES = 64


class DeviceBlock:
    """One block's parameters. The matrices stay in ggml's buffers, and the small arrays are copied.

    Attributes:
        buffers: By their fields in DeviceRouter and DeviceExperts.
        addresses: Those of `buffers`. `ranges` is likewise.
    """

    def __init__(self, device: Device, ggml: RunningGgml, weights: BlockWeights, tensors: list[ExpertTensor]) -> None:
        self.spec = weights.spec
        self.has_router_input = weights.has_router_input
        self.tensors = tensors
        self._ggml = ggml
        self._weights = weights
        self._matrix_names = list(self.spec.matrix_formats)
        self._parts = [part for tensor in tensors for part in tensor.parts]
        if len(self._parts) != len(self._matrix_names) or len(tensors[-1].parts) != 1:
            raise NotOurs("its gate and up are not merged as their names say")

        host = self.on_host()
        buffers = dict(vars(upload_router(device, host, host.router)))
        buffers |= {name: part.target for name, part in zip(self._matrix_names, self._parts, strict=True)}
        for name in self._matrix_names:
            buffers[f"{name}_bias"] = upload_optional(device, getattr(host, f"{name}_bias"))
        buffers["scale"] = upload_optional(device, host.expert_scale)
        self.buffers: dict[str, Buffer] = {name: buffer for name, buffer in buffers.items() if buffer}
        self.addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        self.ranges = {name: range_of(buffer) for name, buffer in self.buffers.items()}

    def on_host(self) -> LayerWeights:
        """The matrices are mapped from the model's file."""
        weights = self._weights
        arrays: dict[str, Any] = {"gate": None}
        arrays |= {name: part.source.mapped() for name, part in zip(self._matrix_names, self._parts, strict=True)}
        arrays["router"] = self._floats(weights.router.matrix).reshape(self.spec.experts, -1)
        vectors = {
            "router_bias": weights.router.bias,
            "selection_bias": weights.router.selection_bias,
            "expert_scale": weights.down.scale,
        }
        arrays |= {name: self._floats(address) for name, address in vectors.items() if address}
        if self.spec.expert_bias:
            *gate_up, down = (self._floats(each.bias) for each in (*weights.gate_up, weights.down) if each.bias)
            side_by_side = np.hstack([bias.reshape(self.spec.experts, -1) for bias in gate_up])
            biases = [*np.hsplit(side_by_side, len(self._matrix_names) - 1), down.reshape(self.spec.experts, -1)]
            arrays |= {f"{name}_bias": bias for name, bias in zip(self._matrix_names, biases, strict=True)}
        return LayerWeights(self.spec, **arrays)

    def _floats(self, address: Tensor) -> np.ndarray:
        node = Node.from_address(address)
        return FORMATS[node.format].decode(self._ggml.read(node).reshape(node.sizes[1], -1)).reshape(-1)


class SharedScratch(Scratch):
    """One set of scratch buffers for all blocks and batch sizes. A buffer that is too small is replaced.

    Attributes:
        replacements: Counts how often that has happened.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._owner = device
        self.replacements = 0

    def words(self, name: str, count: int) -> Buffer:
        if name in self.sizes and self.sizes[name] < 4 * count:
            del self.sizes[name]
            self.replacements += 1
        if name not in self.sizes:
            self._owner.check_fits({f"the {name}": 4 * count}, advice="Use a smaller --ubatch-size")
        return super().words(name, count)


class Kind:
    """Blocks with the same spec. They share plans and pipelines, which are checked on `example`, the first of them.

    Attributes:
        fault: Why they stay with llama.cpp. Empty while every plan has passed.
    """

    def __init__(self, device: Device, scratch: SharedScratch, policy: Policy, example: DeviceBlock) -> None:
        device.check_fits({}, expert_sizes(example.spec))  # ggml may hold a tensor that the shaders cannot index
        self.fault = ""
        self.example = example
        self._device = device
        self._scratch = scratch
        self._policy = policy
        self._spec = example.spec
        self._roles = {name: Role(name) for name in (*example.buffers, *ENDS)}
        self._templates: dict[int, Template] = {}
        self._scratch_replacements = scratch.replacements
        self._spirv: dict[Shader, bytes] = {}
        self._pipelines: dict[tuple[Any, ...], Pipeline] = {}  # by recipe
        self._checked: set[tuple[Pipeline, ...]] = set()
        self._largest_foreseen = 0

    def check_on(self, example: DeviceBlock) -> None:
        """Use another block for further checks."""
        self.example = example
        vars(self).pop("_probe", None)

    def foresee(self, most_tokens: int) -> None:
        """Compile, check and lay out ahead what smaller batches will need, so that no request waits for that.

        On a CPU that would take minutes, so there each plan waits until it is needed.
        """
        if self._device.capabilities.on_cpu or most_tokens <= self._largest_foreseen:
            return
        self._largest_foreseen = most_tokens
        usual = range(1, min(most_tokens, _USUAL_BATCH) + 1)
        some_larger = np.geomspace(usual[-1], most_tokens, 32).round().astype(int).tolist()
        plans = [self._plan(tokens) for tokens in sorted({*usual, *some_larger}, reverse=True)]
        for plan in plans:
            self._steps(plan, self._roles)  # the scratch grows to its final size
        self._drop_stale_templates()
        all_steps = [self._steps(plan, self._roles) for plan in plans]
        self._pipelines_of([step for steps in all_steps for step in steps])  # compiles them side by side
        for plan, steps in zip(plans, all_steps, strict=True):
            self._templates[plan.tokens] = Template(self._device, steps, self._checked_pipelines(plan, steps))

    def template(self, tokens: int) -> Template:
        """Raises `Unsupported` if the batch cannot run, or if its pipelines are new and compute a wrong result."""
        self._drop_stale_templates()
        template = self._templates.pop(tokens, None) or self._new_template(tokens)
        self._templates[tokens] = template
        if len(self._templates) > _KEPT_TEMPLATES:
            del self._templates[next(iter(self._templates))]
        return template

    def _drop_stale_templates(self) -> None:
        """They would keep scratch buffers alive that have been replaced."""
        if self._scratch_replacements != self._scratch.replacements:
            self._scratch_replacements = self._scratch.replacements
            self._templates.clear()

    def _new_template(self, tokens: int) -> Template:
        plan = self._plan(tokens)
        steps = self._steps(plan, self._roles)
        return Template(self._device, steps, self._checked_pipelines(plan, steps))

    def _checked_pipelines(self, plan: Plan, steps: Sequence[Dispatch]) -> tuple[Pipeline, ...]:
        pipelines = self._pipelines_of(steps)
        if pipelines not in self._checked:
            self._check(plan)
            self._checked.add(pipelines)
        return pipelines

    def _pipelines_of(self, steps: Sequence[Dispatch]) -> tuple[Pipeline, ...]:
        """`build_pipelines` reads the shaders' files and starts threads, which is too slow for every batch size."""
        shaders = list({step.shader for step in steps} - self._spirv.keys())
        if shaders:
            self._spirv |= zip(shaders, parallel_map(compile_shader, shaders), strict=True)
        recipes = [recipe(step, self._spirv[step.shader]) for step in steps]
        missing = list(set(recipes) - self._pipelines.keys())
        if missing:
            self._pipelines |= zip(missing, parallel_map(pipeline_cache(self._device), missing), strict=True)
        return tuple(self._pipelines[each] for each in recipes)

    def _plan(self, tokens: int) -> Plan:
        plan = tuned_plan(self._spec, tokens, self._device, self._policy)
        if plan.down.variant.is_standalone:  # it binds the weights, which limits their size
            check_plan_fits(plan, self._device)
        return plan

    def _steps(self, plan: Plan, buffers: Mapping[str, Buffer]) -> list[Dispatch]:
        """ggml's rows have no padding, so they are copied where the kernels need some."""
        d_model = self._spec.d_model
        width = padded(d_model)
        if width == d_model:
            return self._layer_steps(plan, buffers)
        wide = {name: self._scratch.words(f"padded {name}", plan.tokens * width) for name in ENDS}
        inputs = ["x", "router input"] if self.example.has_router_input else ["x"]
        steps = [copy_rows("pad", buffers[name], wide[name], plan.tokens, d_model, width) for name in inputs]
        steps += self._layer_steps(plan, {**buffers, **wide})
        steps.append(copy_rows("unpad", wide["y"], buffers["y"], plan.tokens, width, d_model))
        return steps

    def _layer_steps(self, plan: Plan, buffers: Mapping[str, Buffer]) -> list[Dispatch]:
        router = DeviceRouter(**_fields_of(DeviceRouter, buffers))
        experts = DeviceExperts(**_fields_of(DeviceExperts, buffers))
        x = buffers["x"]
        if not self.example.has_router_input:
            return layer_steps(plan, router, experts, self._scratch, x, buffers["y"], residual=False)
        layer = LayerSteps(plan, router, self._scratch)
        layer.route(buffers["router input"])
        conversion, converted = convert_input(plan.gate_up[0], "experts' input", x, self._scratch)
        layer.steps += plan.down.variant.with_edit(conversion)
        layer.down(experts, layer.gate_up(experts, converted), x, buffers["y"], residual=False)
        plan.down.variant.require_edit_in(layer.steps)
        plan.routing.require_edit_in(layer.steps)
        return layer.steps

    def _check(self, plan: Plan) -> None:
        """Run the plan on the example's real weights, where they lie, against float64."""
        rows = np.arange(plan.tokens) % _PROBE_TOKENS
        x, router_input, expected = (each[rows] for each in self._probe)
        y = self._device.allocate(x.nbytes)
        ends = {"x": self._device.upload(x), "router input": self._device.upload(router_input), "y": y}
        steps = self._steps(plan, self.example.buffers | ends)
        Program(self._device, [Fill(y), *self._scratch.poison(), *steps]).run()
        result = self._device.read(y, np.float32).reshape(x.shape)
        fault = judge(result, expected, plan.tolerance).fault
        if fault:
            raise Unsupported(f"{plan.variant} failed its check at {plan.tokens} tokens: {fault}")

    @cached_property
    def _probe(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A few tokens: the experts' input, the router's, and the right output."""
        spec = self._spec
        weights = self.example.on_host()
        rng = np.random.default_rng(0)
        candidates = rng.standard_normal((_PROBE_CANDIDATES, spec.d_model), np.float32)
        router_input = _clearest(weights, candidates, rng)
        x = router_input
        if self.example.has_router_input:
            x = rng.standard_normal(router_input.shape, np.float32)
        ids, shares = reference.topk_moe(spec, reference.router_logits(weights, router_input), weights.selection_bias)
        return x, router_input, reference.layer(weights, x, ids, shares)


def _clearest(weights: LayerWeights, candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The tokens whose choice of experts changes least under noise. In a near-tie, f32 may rightly choose otherwise."""
    logits = reference.router_logits(weights, candidates)
    noises = rng.normal(0, 1e-3 * np.abs(logits).mean(), (16, *logits.shape))
    chosen = _choices(weights.spec, weights.selection_bias, [logits, *(logits + noises)])
    changes = (chosen != chosen[0]).any(axis=2).sum(axis=0)
    return candidates[np.argsort(changes, kind="stable")[:_PROBE_TOKENS]]


def _choices(spec: MoESpec, bias: np.ndarray | None, all_logits: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([np.sort(reference.topk_moe(spec, logits, bias)[0]) for logits in all_logits])


def _fields_of(record: type, buffers: Mapping[str, Buffer]) -> dict[str, Buffer | None]:
    return {each.name: buffers.get(each.name) for each in fields(record)}
