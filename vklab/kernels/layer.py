"""The whole MoE layer, on the device from input to output."""

import os

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_bool, check_int, to_float32
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import DeviceChoice, open_device
from vklab.gpu.program import Fill, Program
from vklab.kernels.layer_steps import check_plan_fits, layer_steps
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.plan import Plan, Policy, make_plan
from vklab.kernels.resident import expert_sizes, upload_experts, upload_router
from vklab.kernels.scratch import Scratch
from vklab.kernels.tuned import tuned_plan
from vklab.models import load_layer
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights, random_weights


def explain(
    spec: MoESpec,
    tokens: int = 1,
    *,
    variant: str | None = None,
    router: str | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice | Capabilities = None,
) -> Plan:
    """Which kernels would run this layer, and why not the others. Nothing is compiled or run."""
    policy = Policy(variant, router, subgroup_size)
    if isinstance(device, Capabilities):
        return make_plan(spec, tokens, device, policy)
    return tuned_plan(spec, tokens, open_device(device).capabilities, policy)


class MoELayer:
    """The routed part of a MoE block: router, top-k, gate and up, GLU, down, weighted sum. Shared experts are left out.

    Make one with `MoELayer.random` or `MoELayer.load`.

    Attributes:
        spec: Its shape and arithmetic.
        weights: Its parameters on the host: `router`, `gate`, `up`, `down` and their biases.
        device: Where it runs.
    """

    def __init__(self, weights: LayerWeights, device: DeviceChoice = None) -> None:
        self.spec, self.weights, self.device = weights.spec, weights, open_device(device)
        self.device.check_fits({}, expert_sizes(self.spec))
        self._router = upload_router(self.device, weights, weights.router)
        self._experts = upload_experts(self.device, weights)
        self._recorded: tuple[Plan, bool, Scratch, Program] | None = None  # the last call's, to replay

    @classmethod
    def random(cls, spec: MoESpec, seed: int = 0, *, device: DeviceChoice = None) -> "MoELayer":
        """A layer with random weights that suit standard normal inputs."""
        device = open_device(device)
        check_plan_fits(make_plan(spec, 1, device.capabilities, Policy()), device)
        return cls(random_weights(spec, check_int("seed", seed, 0, 2**63)), device)

    @classmethod
    def load(cls, source: str | os.PathLike[str], layer: int = 0, *, device: DeviceChoice = None) -> "MoELayer":
        """One layer of a model, from a GGUF file, a safetensors folder or a hub id. Only that layer is read."""
        device = open_device(device)
        return cls(load_layer(source, layer), device)

    def __call__(
        self,
        x: ArrayLike,
        *,
        residual: bool = False,
        variant: str | None = None,
        router: str | None = None,
        subgroup_size: int | None = None,
    ) -> np.ndarray:
        """float32 [tokens, d_model] for x of that shape; with `residual`, x is added to it."""
        x, spec = check_array("x", x, ("tokens", "d_model")), self.spec
        if x.shape[1] != spec.d_model:
            raise ValueError(f"x must have shape [tokens, {spec.d_model}], not {list(x.shape)}")
        plan = tuned_plan(spec, len(x) or 1, self.device.capabilities, Policy(variant, router, subgroup_size))
        if not len(x):
            return np.zeros(x.shape, np.float32)
        with self.device.lock:
            scratch, program = self._record(plan, check_bool("residual", residual))
            self.device.write(scratch.buffers["input"], pad_last(to_float32("x", x)))
            program.run()
            return np.ascontiguousarray(scratch.read("output", len(x))[:, : spec.d_model])

    def __repr__(self) -> str:
        return f"<MoELayer {self.spec.name} on {self.device.capabilities.label}>"

    def _record(self, plan: Plan, residual: bool) -> tuple[Scratch, Program]:
        if not self._recorded or self._recorded[:2] != (plan, residual):
            check_plan_fits(plan, self.device)
            self._recorded, scratch = None, Scratch(self.device)  # free the old buffers first
            x, y = (scratch.words(name, plan.tokens * padded(self.spec.d_model)) for name in ("input", "output"))
            steps = layer_steps(plan, self._router, self._experts, scratch, x, y, residual)
            self._recorded = plan, residual, scratch, Program(self.device, [Fill(y), *steps])
        return self._recorded[2:]
