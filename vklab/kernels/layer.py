"""The whole MoE layer, on the device from input to output."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_bool, check_int, to_float32
from vklab.gpu.array import DeviceArray
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.kernels import tuning_file
from vklab.kernels.layer_steps import check_plan_fits, scratch_sizes
from vklab.kernels.plan import Plan, Policy, make_plan
from vklab.kernels.recording import Recording
from vklab.kernels.resident import expert_sizes, upload_experts, upload_router
from vklab.kernels.tuned import tuned_plan
from vklab.kernels.variant import ProductVariant, Router
from vklab.moe import reference
from vklab.moe.quantized import Quantized
from vklab.moe.routing import check_given_routing
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.moe.weights import LayerWeights, random_weights, weights_from_arrays

_MOST_RECORDINGS = 32


class MoELayer:
    """The routed part of a MoE block: router, top-k, gate and up, GLU, down, weighted sum. Shared experts are left out.

    Make one with `MoELayer.from_arrays`, `MoELayer.random` or `MoELayer.load`.
    """

    def __init__(self, weights: LayerWeights, device: DeviceChoice = None) -> None:
        self._weights, self._device = weights.read_only(), open_device(device)
        self._device.check_fits({}, expert_sizes(weights.spec))
        self._router = upload_router(self._device, weights, weights.router)
        self._experts = {"planes": upload_experts(self._device, weights, "planes")}  # by layout
        self._recordings: dict[tuple[Any, ...], tuple[Recording, int]] = {}  # with their bytes, the latest last

    @property
    def spec(self) -> MoESpec:
        """Its shape and arithmetic."""
        return self._weights.spec

    @property
    def weights(self) -> LayerWeights:
        """Its parameters on the host, read-only: `router`, `gate`, `up`, `down` and their biases."""
        return self._weights

    @property
    def device(self) -> Device:
        return self._device

    @classmethod
    def from_arrays(
        cls,
        router: ArrayLike,
        gate: ArrayLike | Quantized | None,
        up: ArrayLike | Quantized,
        down: ArrayLike | Quantized,
        top_k: int,
        *,
        device: DeviceChoice = None,
        **options: Any,
    ) -> "MoELayer":
        """A layer from copies of your own numbers.

        `router` is [experts, d_model], `gate` and `up` are [experts, d_ff, d_model], and `down` is
        [experts, d_model, d_ff]. A float16 array stays f16 and any other becomes f32, unless `weights=` names a format
        to quantize to. `options` are the fields of `MoESpec`, and these arrays: `router_bias`, `selection_bias` and
        `expert_scale` [experts], `gate_bias` and `up_bias` [experts, d_ff], and `down_bias` [experts, d_model]. With
        `activation="relu2"`, `gate` is None.
        """
        found = open_device(device)
        matrices = {"gate": gate, "up": up, "down": down}
        return cls(
            weights_from_arrays(
                router, matrices, top_k, options, lambda spec: found.check_fits({}, expert_sizes(spec))
            ),
            found,
        )

    @classmethod
    def random(cls, spec: MoESpec, seed: int = 0, *, device: DeviceChoice = None) -> "MoELayer":
        """A layer with random weights that suit standard normal inputs."""
        device = open_device(device)
        check_plan_fits(make_plan(spec, 1, device.capabilities, Policy()), device)
        return cls(random_weights(spec, check_int("seed", seed, 0, 2**63)), device)

    @classmethod
    def load(cls, source: str | os.PathLike[str], layer: int = 0, *, device: DeviceChoice = None) -> "MoELayer":
        """One layer of a model, from a GGUF file, a safetensors folder or a hub id. Only that layer is read."""
        from vklab.models import load_layer  # not part of the core

        device = open_device(device)
        return cls(load_layer(source, layer), device)

    def __call__(
        self,
        x: ArrayLike,
        *,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        residual: bool = False,
        variant: str | ProductVariant | None = None,
        router: str | Router | None = None,
        subgroup_size: int | None = None,
    ) -> Any:
        """The output for x [..., d_model], as float32 of the same shape. With `residual`, x is added to it.

        A device array gives a device array; anything else, DLPack included, gives numpy. `ids` and `weights`, both
        [..., top_k], take the router's place. An id of −1 leaves its slot out.
        """
        x, tokens = self._check_input(x)
        residual, repeats = check_bool("residual", residual), 0
        if forced := ids is not None or weights is not None:
            *routing, repeats = check_given_routing(self.spec, x.shape[:-1], ids, weights)
        with self._device.queue:
            recording = self._recording(tokens or 1, residual, repeats, variant, router, subgroup_size)
            if not tokens:
                return x if isinstance(x, DeviceArray) else np.zeros(x.shape, np.float32)
            if forced:
                recording.set_routing(*routing)
            if isinstance(x, DeviceArray):
                return recording.on_device(x.buffer_on("x", self._device), x.shape)
            return recording.on_host(to_float32("x", x).reshape(tokens, -1)).reshape(x.shape)

    def route(self, x: ArrayLike, *, router: str | Router | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The experts that the device picks for x, best first: int32 ids and float32 weights, both [..., top_k]."""
        x, tokens = self._check_input(x)
        with self._device.queue:
            recording = self._recording(tokens or 1, False, 0, None, router, None)
            ids, weights = recording.route(to_float32("x", np.asarray(x)))
        shape = *x.shape[:-1], self.spec.top_k
        return ids[:tokens].reshape(shape), weights[:tokens].reshape(shape)

    def reference(
        self, x: ArrayLike, *, ids: ArrayLike | None = None, weights: ArrayLike | None = None, residual: bool = False
    ) -> np.ndarray:
        """What a call must give, in float64 on the host, from the same dequantized weights."""
        x, tokens = self._check_input(x)
        rows = np.asarray(x, np.float64).reshape(tokens, self.spec.d_model)
        routing: list[np.ndarray] = []
        if ids is not None or weights is not None:
            *routing, _ = check_given_routing(self.spec, x.shape[:-1], ids, weights, np.float64)
        y = reference.layer(self._weights, rows, *routing)
        return (y + rows if check_bool("residual", residual) else y).reshape(x.shape)

    def __repr__(self) -> str:
        return f"<MoELayer {self.spec.name} on {self._device.capabilities.label}>"

    def _check_input(self, x: Any) -> tuple[Any, int]:
        width = self._weights.spec.d_model
        if not isinstance(x, DeviceArray):
            x = check_array("x", x)
        elif x.dtype != np.float32:
            raise TypeError(f"x on the device must be float32, not {x.dtype}")
        if x.shape[-1:] != (width,):
            raise ValueError(f"x must have shape [tokens, {width}] or [..., {width}], not {list(x.shape)}")
        if (tokens := math.prod(x.shape[:-1])) > MAX_TOKENS:
            check_int("tokens", tokens, 0, MAX_TOKENS)
        return x, tokens

    def _recording(self, *request: Any) -> Recording:
        key = *request, tuning_file.writes[0]
        try:
            entry = self._recordings.pop(key, None)
        except TypeError:  # an argument that cannot be hashed, which `_record` will name
            entry = None
        self._recordings[key] = entry = entry or self._record(*request)
        return entry[0]

    def _record(
        self, tokens: int, residual: bool, repeats: int, variant: Any, router: Any, subgroup_size: int | None
    ) -> tuple[Recording, int]:
        device, kept = self._device, self._recordings
        policy = Policy.of(variant, router, in_process=True, subgroup_size=subgroup_size)
        check_plan_fits(plan := tuned_plan(self.spec, tokens, device, policy, repeats), device)
        size, memory = sum(scratch_sizes(plan).values()), device.capabilities.memory_bytes
        # A model has many layers, so each keeps little. The last batch size stays unless it is huge.
        while kept and (
            len(kept) >= _MOST_RECORDINGS
            or size + sum(each for _, each in kept.values()) > memory // (4 if len(kept) == 1 else 128)
        ):
            del kept[next(iter(kept))]
        if (layout := plan.down.variant.layout) not in self._experts:
            self._experts[layout] = upload_experts(device, self._weights, layout)
        return Recording(device, plan, self._router, self._experts[layout], residual), size


def explain(
    spec: MoESpec | MoELayer,
    tokens: int = 1,
    *,
    variant: str | ProductVariant | None = None,
    router: str | Router | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice | Capabilities = None,
) -> Plan:
    """Which kernels would run this layer, and why not the others.

    Nothing is compiled or run, except once to check a tuning that was made with other shaders.
    """
    if isinstance(spec, MoELayer):
        device, spec = spec.device if device is None else device, spec.spec
    policy = Policy.of(variant, router, subgroup_size=subgroup_size)
    if isinstance(device, Capabilities):
        return make_plan(spec, tokens, device, policy)
    return tuned_plan(spec, tokens, open_device(device), policy)
