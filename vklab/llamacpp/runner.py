"""A backend of ggml as a peer. This runs in the child process."""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import psutil

from vklab.bench.peer import PeerRunner, clock
from vklab.bench.workload import Inputs, Output
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.llamacpp.layer import Projection, Router, add_layer, max_tensors, route
from vklab.llamacpp.library import Context, Library, Tensor
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

_TRIAL_S = 0.3  # the two layouts of gate and up take turns for this long
_TRIAL_ROUNDS = 2  # and at least this often


class Chain(NamedTuple):
    graph: Context
    y: Tensor  # of the first layer
    ids: Tensor
    last: Tensor  # the output of the last layer
    memory: ExitStack


class GgmlRunner(PeerRunner):
    """Works on the one device that the backend is allowed to see."""

    def __init__(self, libraries: Sequence[Path], copies: Callable[[int], int], backend: str = "vulkan") -> None:
        super().__init__(copies)
        self._messages = Path(tempfile.mkdtemp(), "validation")  # the parent removes it, with this process's TMPDIR
        if os.environ.get("VKLAB_VALIDATE"):
            os.environ["VK_KHRONOS_VALIDATION_LOG_FILENAME"] = str(self._messages)
        self._ggml = ggml = Library(libraries, backend)
        self._kind, self._registry = backend, ggml.backend_reg()
        if (count := ggml.backend_reg_dev_count(self._registry) if self._registry else 0) != 1:
            variable = "GGML_VK" if backend == "vulkan" else backend.upper()
            advice = f" Choose one with {variable}_VISIBLE_DEVICES in its env." * (count > 1)
            raise Unsupported(f"ggml's {backend} backend finds {count} devices.{advice}")
        self._device = ggml.backend_reg_dev_get(self._registry, 0)
        self._device_name = ggml.backend_dev_description(self._device).decode()
        self._weights_memory, self._batch_memory = ExitStack(), ExitStack()
        self._settings: list[str] = []
        self._messages_seen = 0
        self.merges = True  # also try gate and up as one matrix

    def introduce(self, settings: list[str], own_device: str, must_match: bool) -> Self:
        """Take the `settings` for the column `build`, and the name of the device that vklab uses."""
        self._settings = settings
        if self._device_name != own_device:
            if must_match:
                raise Unsupported(
                    f"ggml finds {self._device_name!r} where vklab has {own_device!r}. "
                    "Choose its device with GGML_VK_VISIBLE_DEVICES in its env."
                )
            found = Capabilities(self._device_name, kind="cpu" if self._kind == "cpu" else "other")
            self.columns = {"device": found.label, "device_kind": found.kind, "driver": f"ggml's {self._kind} backend"}
        _ = self._backend  # it is slow to start, and other engines are starting now too
        return self

    def describe(self) -> str:
        features = f" ({self._ggml.features})" if self._ggml.features else ""
        where = f"ggml {self._ggml.describe()}, {self._kind} on {self._device_name}{features}"
        return "; ".join([where, *self._settings])

    def load_layer(self, weights: LayerWeights, routers: list[np.ndarray], copies: int) -> None:
        self._unload()
        self._spec = weights.spec
        store = self._context(self._weights_memory, len(routers) + 2)
        biases = [_optional(store, bias) for bias in (weights.router_bias, weights.selection_bias)]
        self._routers = [Router(store.constant(router), *biases) for router in routers]
        store.upload()
        self._down = self._upload(weights.down, weights.down_bias, copies, weights.expert_scale)
        parts = (weights.gate, weights.gate_bias), (weights.up, weights.up_bias)
        self._layouts = {"separate": [self._upload(matrices, bias, copies) for matrices, bias in parts if matrices]}
        self._obstacles = {}
        try:
            self._layouts |= {"merged": [self._upload(*_merge(weights), copies)]} if self.merges else {}
        except Unsupported as error:
            self._obstacles["merged"] = str(error)

    def prepare_layer(
        self, x: np.ndarray, chained: bool = True, layouts: Sequence[str] = ("separate", "merged")
    ) -> str:
        self._drop_batch()
        (inputs,), chains, obstacles = self._upload_batch(x), {}, dict(self._obstacles)
        for layout in layouts:
            if layout in self._layouts:
                try:
                    chains[layout] = self._build_chain(layout, inputs, chained)
                except Unsupported as error:
                    obstacles[layout] = str(error)
        if not chains:
            raise Unsupported(obstacles[layouts[0]])
        best = self._fastest(chains) if len(chains) > 1 else next(iter(chains))
        chain = chains.pop(best)
        for loser in chains.values():
            loser.memory.close()

        def read() -> Output:
            y, last = (chain.graph.read(tensor, np.float32)[0, 0] for tensor in (chain.y, chain.last))
            return Output(y, chain.graph.read(chain.ids, np.int32)[0, 0], bool(np.isfinite(last).all()))

        self.submit, self._read = chain.graph.compute, read
        return f"{best} gate and up" + "".join(f" (not {name}: {why})" for name, why in obstacles.items())

    def load_mul_mat_id(self, matrices: Quantized, copies: int) -> None:
        self._unload()
        self._matrices = [projection.matrices for projection in self._upload(matrices, None, copies)]

    def prepare_mul_mat_id(self, x: np.ndarray, ids: np.ndarray) -> str:
        self._drop_batch()
        inputs, *choices = self._upload_batch(x.reshape(len(x), -1, x.shape[-1]), *ids)
        graph, products = self._context(self._batch_memory, 4 * len(ids) + 8), []
        for step in reversed(range(len(ids))):
            # Given the very same tensor, ggml would convert the input for the first step only.
            alias = graph.after(products[-1] if products else None, inputs)
            matrices = self._matrices[step % len(self._matrices)]
            products.append(graph.append(graph.mul_mat_id(matrices, alias, choices[step])))
        graph.overlay(products)
        graph.allocate()
        self.submit, self._read = graph.compute, lambda: Output(graph.read(products[-1], np.float32)[0], ids[0])
        return "mul_mat_id"

    def prepare_topk_moe(self, spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, steps: int) -> str:
        self._unload()
        store = self._context(self._weights_memory, 1)
        if selection_bias := _optional(store, bias):
            store.upload()
        (inputs,), graph = self._upload_batch(logits), self._context(self._batch_memory, steps * max_tensors(spec))
        results = []
        weights = None
        for _ in range(steps):
            results.append(route(graph, spec, graph.after(weights, inputs), selection_bias))
            weights = results[-1][1]
        ids, weights, _ = results[-1]
        graph.pin(ids)
        graph.overlay([holder for _, _, holder in results])
        graph.allocate()

        def read() -> Output:
            return Output(graph.read(weights, np.float32)[0, ..., 0], graph.read(ids, np.int32)[0, 0])

        self.submit, self._read = graph.compute, read
        return "topk_moe"

    def feed(self, inputs: Inputs) -> None:
        x, *ids = inputs
        for tensor, values in zip(self._inputs, [x, *(ids[0] if ids else [])], strict=True):
            self._ggml.write(tensor, values)

    def read(self) -> Output:
        output = self._read()
        if self._messages.exists() and (messages := self._messages.read_text(errors="replace")[self._messages_seen :]):
            self._messages_seen += len(messages)
            raise DeviceError(f"The validation layer reported:\n{messages.strip()[:2000]}")
        return output

    @cached_property
    def _backend(self) -> int:
        if not (backend := self._ggml.backend_dev_init(self._device, None)):
            raise Unsupported(f"ggml cannot start its {self._kind} backend on {self._device_name}")
        if set_threads := self._ggml.backend_reg_get_proc_address(self._registry, b"ggml_backend_set_n_threads"):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(set_threads)(backend, psutil.cpu_count(False) or 1)
        return backend

    @cached_property
    def _backends(self) -> list[int]:
        return [self._backend] if self._kind == "cpu" else [self._backend, self._ggml.backend_cpu_init()]

    def _fastest(self, chains: dict[str, Chain]) -> str:
        """By best time. The chains take turns, so that a device that is still speeding up favours neither."""
        for chain in chains.values():
            chain.graph.compute()  # compiles the pipelines
        rounds: list[dict[str, float]] = []
        end = time.perf_counter() + _TRIAL_S
        while len(rounds) < _TRIAL_ROUNDS or time.perf_counter() < end:
            rounds.append({name: clock(chain.graph.compute) for name, chain in chains.items()})
        return min(chains, key=lambda name: min(seconds[name] for seconds in rounds))

    def _context(self, owner: ExitStack, tensors: int) -> Context:
        return Context(self._ggml, self._backends, owner, tensors)

    def _drop_batch(self) -> None:
        self.submit = None
        self._batch_memory.close()

    def _unload(self) -> None:
        self._drop_batch()
        self._weights_memory.close()

    def _upload(
        self, matrices: Quantized, bias: np.ndarray | None, copies: int, scale: np.ndarray | None = None
    ) -> list[Projection]:
        store = self._context(self._weights_memory, 2 * copies + 1)
        scales = None if scale is None else store.constant(scale[:, None])
        projections = [Projection(store.constant(matrices), _optional(store, bias), scales) for _ in range(copies)]
        store.upload()
        return projections

    def _upload_batch(self, *arrays: np.ndarray) -> list[Tensor]:
        """Outside the scratch memory, so that no run overwrites them."""
        store = self._context(self._batch_memory, len(arrays))
        self._inputs = [store.constant(array) for array in arrays]
        store.upload()
        return self._inputs

    def _build_chain(self, layout: str, x: Tensor, chained: bool) -> Chain:
        memory = self._batch_memory.enter_context(ExitStack())
        graph = self._context(memory, len(self._routers) * max_tensors(self._spec))
        results = []
        first_x = x
        for index, router in enumerate(self._routers):
            copy = index % len(self._down)
            gate_up = [projections[copy] for projections in self._layouts[layout]]
            results.append(add_layer(graph, self._spec, router, gate_up, self._down[copy], x, chained))
            x = results[-1][0] if chained else graph.after(results[-1][0], first_x)
        y, ids = results[0]
        graph.keep(y)
        graph.pin(ids)
        graph.allocate()
        return Chain(graph, y, ids, results[-1][0], memory)


def _optional(store: Context, array: np.ndarray | None) -> Tensor | None:
    return None if array is None else store.constant(array)


def _merge(weights: LayerWeights) -> tuple[Quantized, np.ndarray | None]:
    """Each expert's gate above its up, as one matrix and one bias."""
    if not weights.gate:
        raise Unsupported("there is no gate")
    (experts, d_ff, d_model), format = weights.gate.shape, weights.gate.format
    if weights.up.format != format:
        raise Unsupported("their formats differ")
    if d_ff % 16:
        raise Unsupported("up would start at a misaligned address")
    raw = np.concatenate([weights.gate.raw, weights.up.raw], axis=1)
    biases = [bias for bias in (weights.gate_bias, weights.up_bias) if bias is not None]
    return Quantized(raw, format, (experts, 2 * d_ff, d_model)), np.hstack(biases) if biases else None
