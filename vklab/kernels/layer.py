"""The whole MoE layer, on the device from input to output."""

import copy
import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_bool, check_choice, check_int, to_float32
from vklab.gpu.array import DeviceArray
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.shared_memory import without_disk_cache
from vklab.kernels import tuning_file
from vklab.kernels.lanes import check_subgroup_size
from vklab.kernels.layer_steps import check_plan_fits, scratch_sizes
from vklab.kernels.names import find
from vklab.kernels.plan import Plan, Policy, make_plan
from vklab.kernels.recording import RecordedLayer
from vklab.kernels.resident import expert_sizes, upload_experts, upload_router
from vklab.kernels.tuned import previewed_plan, tuned_plan
from vklab.kernels.variant import ProductVariant, Router
from vklab.models import load_layer
from vklab.moe import reference
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Quantized
from vklab.moe.routing import check_forced_routing, most_repeats
from vklab.moe.spec import MAX_EXPERTS, MAX_TOKENS, MoESpec
from vklab.moe.weights import LayerWeights, random_weights, weights_from_arrays, with_changes

_MOST_RECORDINGS = 32


class _LayerCall(NamedTuple):
    """All that decides which recording a call replays."""

    tokens: int
    residual: bool
    variant: ProductVariant | None
    router: Router | None
    subgroup_size: int | None
    tunings_written: int  # a new tuning makes the recorded plans out of date
    given_repeats: int = 0  # as in `make_plan`


class MoELayer:
    """The routed part of a MoE block: router, top-k, gate and up, GLU, down, weighted sum. Shared experts are left out.

    Make one with `MoELayer.from_arrays`, `MoELayer.random` or `MoELayer.load`.

    Args:
        weights: Another layer's `weights`.
        device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
    """

    def __init__(self, weights: LayerWeights, device: DeviceChoice = None) -> None:
        self._weights = weights.read_only()
        self._device = open_device(device)
        self._device.check_fits({}, expert_sizes(weights.spec))
        self._router = upload_router(self._device, weights, weights.router)
        self._experts_by_layout = {"planes": upload_experts(self._device, weights, "planes")}
        self._recordings: dict[_LayerCall, RecordedLayer] = {}  # the most recently used last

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
        """The device that holds its weights and runs it."""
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
        """A layer from copies of your own numbers, which must be finite.

        Of `gate`, `up` and `down`, an f16 or bf16 array stays so and any other becomes f32, unless `weights=` names a
        format to quantize to. A `Quantized` keeps its format.

        Args:
            router: [experts, d_model].
            gate: [experts, d_ff, d_model], or None with `activation="relu2"`.
            up: [experts, d_ff, d_model].
            down: [experts, d_model, d_ff].
            top_k: How many experts each token goes to.
            device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
            **options: The fields of `MoESpec`, and these arrays: `router_bias`, `selection_bias` and `expert_scale`
                [experts], `gate_bias` and `up_bias` [experts, d_ff], and `down_bias` [experts, d_model].
        """
        opened = open_device(device)

        def check_fits(spec: MoESpec) -> None:
            opened.check_fits({}, expert_sizes(spec))

        matrices = {"gate": gate, "up": up, "down": down}
        return cls(weights_from_arrays(router, matrices, top_k, options, check_fits), opened)

    @classmethod
    def random(cls, spec: MoESpec, seed: int = 0, *, device: DeviceChoice = None) -> "MoELayer":
        """A layer with random weights that suit standard normal inputs.

        Args:
            spec: Its shape and arithmetic, such as `vklab.preset("granite-3b")`.
            seed: The same seed gives the same weights.
            device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
        """
        device = open_device(device)
        check_plan_fits(make_plan(spec, 1, device.capabilities, Policy()), device)
        return cls(random_weights(spec, check_int("seed", seed, 0, 2**63)), device)

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        layer: int = 0,
        *,
        top_k: int | None = None,
        weights: str | None = None,
        device: DeviceChoice = None,
    ) -> "MoELayer":
        """One layer of a model. Only that layer is read.

        Args:
            source: A GGUF file, a folder with config.json and safetensors files, or a hub id.
            layer: Which of the model's blocks, counted from 0.
            top_k: How many experts each token goes to. By default the model's own number.
            weights: A format to quantize the experts to, such as "q4_0". By default they stay as they are stored.
            device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
        """
        if top_k is not None:
            check_int("top_k", top_k, 1, MAX_EXPERTS)
        if weights is not None:
            check_choice("weights", weights, FORMATS)
        device = open_device(device)
        return cls(with_changes(load_layer(source, layer), top_k, weights), device)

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
        """The layer's output, as float32 of x's shape.

        Args:
            x: [..., d_model]. A float32 device array gives a device array. Anything else, DLPack included, gives numpy.
            ids: The experts [..., top_k] to use in place of the router's choice. A slot whose id is −1 adds exactly
                zero, whatever its token and its weight hold.
            weights: The routing weights [..., top_k] that go with `ids`.
            residual: Add x to the output.
            variant: A name from `variants("mul_mat_id")`, or a `Variant`. By default the plan chooses.
            router: A name from `variants("topk_moe")`. By default the plan chooses.
            subgroup_size: A power of two from 4 to 128. A size that the device lacks is clustered or emulated.
        """
        x, tokens = self._check_input(x)
        call = _describe_call(tokens, residual, variant, router, subgroup_size)
        with self._device.queue:
            if ids is None and weights is None:
                recording = self._recording(call)
            else:
                recording = self._recording_with_routing(call, x.shape[:-1], ids, weights)
            if isinstance(x, DeviceArray):
                return recording.on_device(x.buffer_on("x", self._device), x.shape) if tokens else x
            if tokens == 0:
                return np.zeros(x.shape, np.float32)
            return recording.on_host(to_float32("x", x).reshape(tokens, -1)).reshape(x.shape)

    def route(self, x: ArrayLike, *, router: str | Router | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The experts that the device picks, best first: int32 ids and float32 weights, both numpy [..., top_k].

        Args:
            x: [..., d_model], on the host or the device.
            router: A name from `variants("topk_moe")`. By default the plan chooses.
        """
        x, tokens = self._check_input(x)
        with self._device.queue:
            recording = self._recording(_describe_call(tokens, router=router))
            ids, weights = recording.route(to_float32("x", np.asarray(x)))
        shape = (*x.shape[:-1], self.spec.top_k)
        return ids[:tokens].reshape(shape), weights[:tokens].reshape(shape)

    def reference(
        self, x: ArrayLike, *, ids: ArrayLike | None = None, weights: ArrayLike | None = None, residual: bool = False
    ) -> np.ndarray:
        """What a call must give, in float64 on the host, from the same dequantized weights.

        Args:
            x: [..., d_model], on the host or the device.
            ids: The experts [..., top_k] to use in place of the router's choice. A slot whose id is −1 adds zero.
            weights: The routing weights [..., top_k] that go with `ids`.
            residual: Add x to the output.
        """
        x, tokens = self._check_input(x)
        residual = check_bool("residual", residual)
        routing: list[np.ndarray] = []
        if ids is not None or weights is not None:
            ids, weights = check_forced_routing(self.spec, x.shape[:-1], ids, weights)
            most_repeats(ids, self.spec.experts)  # raises for an id that names no expert
            routing = [each.reshape(tokens, self.spec.top_k) for each in (ids, weights.astype(np.float64))]
        rows = np.asarray(x, np.float64).reshape(tokens, self.spec.d_model)
        y = reference.layer(self._weights, rows, *routing)
        if residual:
            y = y + rows
        return y.reshape(x.shape)

    def __repr__(self) -> str:
        return f"<MoELayer {self.spec.name} on {self._device.capabilities.label}>"

    def _check_input(self, x: Any) -> tuple[Any, int]:
        """x as a numpy or device array, and its number of tokens."""
        d_model = self.spec.d_model
        if not isinstance(x, DeviceArray):
            x = check_array("x", x)
        elif x.dtype != np.float32:
            raise TypeError(f"x on the device must be float32, not {x.dtype}")
        if x.shape[-1:] != (d_model,):
            raise ValueError(f"x must have shape [tokens, {d_model}] or [..., {d_model}], not {list(x.shape)}")
        return x, check_int("tokens", math.prod(x.shape[:-1]), 0, MAX_TOKENS)

    def _recording_with_routing(
        self, call: _LayerCall, batch: tuple[int, ...], ids: Any, weights: Any
    ) -> RecordedLayer:
        """The recording for a caller's ids and weights, with those in its buffers."""
        ids, weights = check_forced_routing(self.spec, batch, ids, weights)
        fitted_before = any(known.tokens == call.tokens and known.given_repeats for known in self._recordings)
        if not fitted_before:
            self._plan(call._replace(given_repeats=1))  # refuses a batch that is too large, before its ids are read
        recording = self._recording(call._replace(given_repeats=most_repeats(ids, self.spec.experts)))
        if ids.size:
            recording.set_routing(ids.astype(np.int32), to_float32("weights", weights))
        return recording

    def _recording(self, call: _LayerCall) -> RecordedLayer:
        recording = self._recordings.pop(call, None) or self._record(call)
        self._recordings[call] = recording
        return recording

    def _plan(self, call: _LayerCall) -> Plan:
        """Raises `Unsupported` if its buffers would not fit on the device."""
        policy = Policy(call.variant, call.router, call.subgroup_size)
        plan = tuned_plan(self.spec, call.tokens, self._device, policy, call.given_repeats)
        check_plan_fits(plan, self._device)
        return plan

    def _record(self, call: _LayerCall) -> RecordedLayer:
        plan = self._plan(call)
        self._make_room(sum(scratch_sizes(plan).values()))
        layout = plan.down.variant.layout
        if layout not in self._experts_by_layout:
            self._experts_by_layout[layout] = upload_experts(self._device, self._weights, layout)
        return RecordedLayer(self._device, plan, self._router, self._experts_by_layout[layout], call.residual)

    def _make_room(self, new_bytes: int) -> None:
        """Drop the least recently used recordings. A model has many layers, so each may keep little memory."""
        memory_bytes = self._device.capabilities.memory_bytes
        recordings = self._recordings
        while recordings:
            # The latest gets more room, since callers often alternate between two batch sizes.
            allowed_bytes = memory_bytes // 4 if len(recordings) == 1 else memory_bytes // 128
            total_bytes = new_bytes + sum(recording.scratch_bytes for recording in recordings.values())
            if len(recordings) < _MOST_RECORDINGS and total_bytes <= allowed_bytes:
                return
            del recordings[next(iter(recordings))]


def with_top_k(layer: MoELayer, top_k: int) -> MoELayer:
    """A layer with another top_k, which shares this one's weights on the host and on the device."""
    other = copy.copy(layer)
    other._weights = replace(layer.weights, spec=replace(layer.spec, top_k=top_k))
    other._recordings = {}
    return other


def _describe_call(
    tokens: int, residual: Any = False, variant: Any = None, router: Any = None, subgroup_size: Any = None
) -> _LayerCall:
    return _LayerCall(
        tokens=max(tokens, 1),  # an empty batch runs nothing, but a variant that cannot run is still refused
        residual=check_bool("residual", residual),
        variant=find("variant", variant, "mul_mat_id", in_process=True),
        router=find("router", router, "topk_moe", in_process=True),
        subgroup_size=check_subgroup_size(subgroup_size),
        tunings_written=tuning_file.write_count(),
    )


def explain(
    spec: MoESpec | MoELayer,
    tokens: int = 1,
    *,
    variant: str | ProductVariant | None = None,
    router: str | Router | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice | Capabilities = None,
) -> Plan:
    """Which kernels would run this layer, and why not the others. It runs no kernel and stores nothing.

    Args:
        spec: A `MoESpec`, or a layer.
        tokens: The batch size.
        variant: A name from `variants("mul_mat_id")`, or a `Variant`. One that cannot run raises `Unsupported`.
        router: A name from `variants("topk_moe")`.
        subgroup_size: A power of two from 4 to 128. By default each kernel takes the size that suits it.
        device: A `Device`, an index or part of a name, or the capabilities of a card that is not here, such as
            `policies.PROFILES["RDNA"]`. The default is the layer's device, else the best GPU, else lavapipe.
    """
    if isinstance(spec, MoELayer):
        if device is None:
            device = spec.device
        spec = spec.spec
    policy = Policy.of(variant, router, subgroup_size=subgroup_size)
    with without_disk_cache():
        if isinstance(device, Capabilities):
            return make_plan(spec, tokens, device, policy)
        return previewed_plan(spec, tokens, open_device(device), policy)
