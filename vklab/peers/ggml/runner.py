"""llama.cpp's Vulkan backend as a peer. This runs in the child process."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vklab.bench.workload import Inputs, Output
from vklab.errors import Unsupported
from vklab.moe.quantized import Quantized
from vklab.moe.weights import LayerWeights
from vklab.peers.ggml.layer import Projection, Router, add_layer, max_tensors
from vklab.peers.ggml.library import Context, Library, Tensor, shape_of
from vklab.peers.peer import PeerRunner, clock

_TRIAL_S = 0.3  # the two layouts of gate and up take turns for this long
_TRIAL_ROUNDS = 2  # and at least this often


class _Chain(NamedTuple):
    graph: Context
    y: Tensor  # of the first layer
    ids: Tensor
    last: Tensor  # the output of the last layer
    memory: ExitStack


class GgmlRunner(PeerRunner):
    """Works on the one device that GGML_VK_VISIBLE_DEVICES names."""

    def __init__(self, libraries: Sequence[Path], copies: Callable[[int], int]) -> None:
        super().__init__(copies)
        self._ggml = ggml = Library(libraries)
        registry = ggml.backend_vk_reg()
        found = registry and ggml.backend_reg_dev_count(registry)
        self._device = ggml.backend_reg_dev_get(registry, 0) if found else None
        self._weights_memory, self._batch_memory = ExitStack(), ExitStack()

    def device_name(self) -> str | None:
        return self._ggml.backend_dev_description(self._device).decode() if self._device else None

    def describe(self) -> str:
        return f"ggml {self._ggml.describe()} on {self.device_name()}"

    def load_layer(self, weights: LayerWeights, routers: list[np.ndarray], copies: int) -> None:
        self._unload()
        self._spec = weights.spec
        store = self._context(self._weights_memory, len(routers) + 2)
        biases = [_optional(store, bias) for bias in (weights.router_bias, weights.selection_bias)]
        self._routers = [Router(store.constant(router), *biases) for router in routers]
        store.upload()
        self._down = self._upload(weights.down, weights.down_bias, copies)
        gate, up = (
            self._upload(weights.gate, weights.gate_bias, copies),
            self._upload(weights.up, weights.up_bias, copies),
        )
        self._layouts, self._obstacles = {"separate": [gate, up]}, {}
        try:
            self._layouts["merged"] = [self._upload(*_merge(weights), copies)]
        except Unsupported as error:
            self._obstacles["merged"] = str(error)

    def prepare_layer(
        self, x: np.ndarray, chained: bool = True, layouts: Sequence[str] = ("separate", "merged")
    ) -> str:
        self._drop_batch()
        (inputs,), chains, obstacles = self._upload_batch(x), {}, dict(self._obstacles)
        for layout in layouts:
            if layout not in obstacles:
                try:
                    chains[layout] = self._build_chain(layout, inputs, chained)
                except Unsupported as error:
                    obstacles[layout] = str(error)
        if not chains:
            raise Unsupported(obstacles[layouts[0]])
        best = _fastest(chains)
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
        graph, products = self._context(self._batch_memory, 4 * len(ids) + 1), []
        for step in reversed(range(len(ids))):
            # Given the very same tensor, ggml would convert the input for the first step only.
            alias = graph.reshape(inputs, *shape_of(inputs))
            matrices = self._matrices[step % len(self._matrices)]
            products.append(graph.append(graph.mul_mat_id(matrices, alias, choices[step])))
        graph.overlay(products)
        graph.allocate()
        self.submit, self._read = graph.compute, lambda: Output(graph.read(products[-1], np.float32)[0], ids[0])
        return "mul_mat_id"

    def feed(self, inputs: Inputs) -> None:
        x, *ids = inputs
        for tensor, values in zip(self._inputs, [x, *(ids[0] if ids else [])], strict=True):
            self._ggml.write(tensor, values)

    def read(self) -> Output:
        return self._read()

    @cached_property
    def _backend(self) -> int:
        if not (backend := self._ggml.backend_dev_init(self._device, None)):
            raise Unsupported(f"ggml cannot start its Vulkan backend on {self.device_name()}")
        return backend

    def _context(self, owner: ExitStack, tensors: int) -> Context:
        return Context(self._ggml, self._backend, owner, tensors)

    def _drop_batch(self) -> None:
        self.submit = None
        self._batch_memory.close()

    def _unload(self) -> None:
        self._drop_batch()
        self._weights_memory.close()

    def _upload(self, matrices: Quantized, bias: np.ndarray | None, copies: int) -> list[Projection]:
        store = self._context(self._weights_memory, 2 * copies)
        projections = [Projection(store.constant(matrices), _optional(store, bias)) for _ in range(copies)]
        store.upload()
        return projections

    def _upload_batch(self, *arrays: np.ndarray) -> list[Tensor]:
        """Outside the scratch memory, so that no run overwrites them."""
        store = self._context(self._batch_memory, len(arrays))
        self._inputs = [store.constant(array) for array in arrays]
        store.upload()
        return self._inputs

    def _build_chain(self, layout: str, x: Tensor, chained: bool) -> _Chain:
        memory = self._batch_memory.enter_context(ExitStack())
        graph = self._context(memory, len(self._routers) * max_tensors(self._spec))
        results = []
        for index, router in enumerate(self._routers):
            copy = index % len(self._down)
            gate_up = [projections[copy] for projections in self._layouts[layout]]
            results.append(add_layer(graph, self._spec, router, gate_up, self._down[copy], x, chained))
            x = results[-1][0] if chained else x
        y, ids = results[0]
        graph.keep(y)
        # The ids are a view of a sort, and to keep the sort would stop its fusion. A view that nothing reads pins it.
        graph.append(graph.view_2d(ids, 1, 1, 4, 0))
        graph.allocate()
        return _Chain(graph, y, ids, results[-1][0], memory)


def _optional(store: Context, array: np.ndarray | None) -> Tensor | None:
    return None if array is None else store.constant(array)


def _merge(weights: LayerWeights) -> tuple[Quantized, np.ndarray | None]:
    """Each expert's gate above its up, as one matrix and one bias."""
    (experts, d_ff, d_model), format = weights.gate.shape, weights.gate.format
    if weights.up.format != format:
        raise Unsupported("their formats differ")
    if d_ff % 16:
        raise Unsupported("up would start at a misaligned address")
    raw = np.concatenate([weights.gate.raw, weights.up.raw], axis=1)
    biases = [bias for bias in (weights.gate_bias, weights.up_bias) if bias is not None]
    return Quantized(raw, format, (experts, 2 * d_ff, d_model)), np.hstack(biases) if biases else None


def _fastest(chains: dict[str, _Chain]) -> str:
    """By best time. The chains take turns, so that a device that is still speeding up favours neither."""
    if len(chains) == 1:
        return next(iter(chains))
    for chain in chains.values():
        chain.graph.compute()  # compiles the pipelines
    rounds: list[dict[str, float]] = []
    end = time.perf_counter() + _TRIAL_S
    while len(rounds) < _TRIAL_ROUNDS or time.perf_counter() < end:
        rounds.append({name: clock(chain.graph.compute) for name, chain in chains.items()})
    return min(chains, key=lambda name: min(seconds[name] for seconds in rounds))
