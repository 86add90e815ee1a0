"""A backend of ggml as a peer. This runs in the child process."""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vklab.bench.peer import PeerRunner, seconds_of
from vklab.bench.workload import Inputs, Output, varied, varied_logits
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.llamacpp.graph import Backend, Graph, Tensor, TensorStore
from vklab.llamacpp.library import Library
from vklab.llamacpp.moe_graph import Projection, RouterTensors, RoutingTensors, add_layer, add_routing, max_tensors
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

# The two layouts of gate and up take turns for this long, and at least this often.
_TRIAL_S = 0.3
_TRIAL_ROUNDS = 2


def one_copy(weight_bytes: int) -> int:
    return 1


@dataclass(frozen=True)
class RunnerSetup:
    """What the parent tells a runner.

    Attributes:
        libraries: The base library, and then the backend's.
        copies: How many copies to make of weights that have so many bytes.
        merges: Also try gate and up as one matrix, and take the faster layout.
        settings: The folder and the variables, for the column `build`.
        own_device: The name of the device that vklab uses. Rows from another device get that one's label.
        must_match: Refuse any other device.
    """

    libraries: Sequence[Path]
    backend: str = "vulkan"
    copies: Callable[[int], int] = one_copy
    merges: bool = True
    settings: Sequence[str] = ()
    own_device: str = ""
    must_match: bool = False


class LayerGraph(NamedTuple):
    """A scheduled graph of all the layers of a submission."""

    graph: Graph
    first_y: Tensor
    first_ids: Tensor
    last_y: Tensor
    memory: ExitStack


class GgmlRunner(PeerRunner):
    def __init__(self, setup: RunnerSetup) -> None:
        super().__init__(setup.copies)
        self._setup = setup
        self._weights_memory = ExitStack()
        self._batch_memory = ExitStack()

        self._validation_log = Path(tempfile.mkdtemp(), "validation")  # the parent removes this process's TMPDIR
        self._validation_read = 0
        if os.environ.get("VKLAB_VALIDATE"):
            os.environ["VK_KHRONOS_VALIDATION_LOG_FILENAME"] = str(self._validation_log)

        self._backend = Backend(Library(setup.libraries, setup.backend), setup.backend)
        if self._backend.device_name != setup.own_device:
            self._note_other_device()

    def describe(self) -> str:
        backend = self._backend
        build = f"ggml {backend.ggml.describe()}, {backend.kind} on {backend.device_name}"
        if backend.ggml.features:
            build += f" ({backend.ggml.features})"
        return "; ".join([build, *self._setup.settings])

    def load_layer(self, weights: LayerWeights, routers: list[np.ndarray], copies: int) -> None:
        self._unload()
        self._spec = weights.spec
        store = TensorStore(self._backend, self._weights_memory, len(routers) + 2)
        router_bias = store.add_optional(weights.router_bias)
        selection_bias = store.add_optional(weights.selection_bias)
        self._routers = [RouterTensors(store.add(router), router_bias, selection_bias) for router in routers]
        store.upload()
        self._down = self._upload_copies(copies, weights.down, weights.down_bias, weights.expert_scale)

        # For each layout, its one or two projections, each in all its copies.
        separate = [self._upload_copies(copies, weights.up, weights.up_bias)]
        if weights.gate:
            separate.insert(0, self._upload_copies(copies, weights.gate, weights.gate_bias))
        self._layouts = {"separate": separate}
        self._obstacles: dict[str, str] = {}
        if self._setup.merges:
            try:
                self._layouts["merged"] = [self._upload_copies(copies, *_merge_gate_and_up(weights))]
            except Unsupported as error:
                self._obstacles["merged"] = str(error)

    def prepare_layer(
        self, x: np.ndarray, chained: bool = True, layouts: Sequence[str] = ("separate", "merged")
    ) -> str:
        self._drop_batch()
        x_tensors = self._upload_inputs(x, vary=None if chained else varied)
        graphs = {}
        obstacles = dict(self._obstacles)
        for layout in layouts:
            if layout in self._layouts:
                try:
                    graphs[layout] = self._build_layers(layout, x_tensors, chained)
                except Unsupported as error:
                    obstacles[layout] = str(error)
        if not graphs:
            raise Unsupported(obstacles[layouts[0]])

        best = self._choose_layout(graphs)
        chosen = graphs.pop(best)
        for other in graphs.values():
            other.memory.close()

        def read() -> Output:
            y = self._backend.read(chosen.first_y, np.float32)[0, 0]
            ids = self._backend.read(chosen.first_ids, np.int32)[0, 0]
            last_y = self._backend.read(chosen.last_y, np.float32)
            return Output(y, ids, bool(np.isfinite(last_y).all()))

        self.submit = chosen.graph.compute
        self._read = read
        return f"{best} gate and up" + "".join(f" (not {layout}: {why})" for layout, why in obstacles.items())

    def load_mul_mat_id(self, matrices: Quantized, copies: int) -> None:
        self._unload()
        self._matrices = [projection.matrices for projection in self._upload_copies(copies, matrices)]

    def prepare_mul_mat_id(self, x: np.ndarray, ids: np.ndarray) -> str:
        self._drop_batch()
        x_tensors = self._upload_inputs(x.reshape(len(x), -1, x.shape[-1]), varied, ids)
        graph = Graph(self._backend, self._batch_memory, 4 * len(ids) + 8)
        products: list[Tensor] = []
        for step in reversed(range(len(ids))):
            # Each step needs a view of its own, or ggml would convert the input for the first step only.
            inputs = graph.after(products[-1] if products else None, x_tensors[step % 2])
            matrices = self._matrices[step % len(self._matrices)]
            products.append(graph.append(graph.mul_mat_id(matrices, inputs, self._id_tensors[step])))
        graph.overlay(products)
        graph.schedule()

        self.submit = graph.compute
        self._read = lambda: Output(self._backend.read(products[-1], np.float32)[0], ids[0])
        return "mul_mat_id"

    def prepare_topk_moe(self, spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, steps: int) -> str:
        self._unload()
        store = TensorStore(self._backend, self._weights_memory, 1)
        selection_bias = store.add_optional(bias)
        store.upload()
        logits_tensors = self._upload_inputs(logits, varied_logits)

        graph = Graph(self._backend, self._batch_memory, steps * max_tensors(spec))
        routings: list[RoutingTensors] = []
        for step in reversed(range(steps)):  # step 0 runs last, and its result is the one that is read
            inputs = graph.after(routings[-1].weights if routings else None, logits_tensors[step % 2])
            routings.append(add_routing(graph, spec, inputs, selection_bias))
        last = routings[-1]
        graph.keep_ids(last.ids)
        graph.overlay([routing.weights_owner for routing in routings])
        graph.schedule()

        def read() -> Output:
            weights = self._backend.read(last.weights, np.float32)[0, ..., 0]
            return Output(weights, self._backend.read(last.ids, np.int32)[0, 0])

        self.submit = graph.compute
        self._read = read
        return "topk_moe"

    def feed(self, inputs: Inputs) -> None:
        x = inputs[0]
        self._backend.write(self._x_tensors[0], x)
        if self._vary:
            self._backend.write(self._x_tensors[1], self._vary(x))
        if self._id_tensors:
            for tensor, ids in zip(self._id_tensors, inputs[1], strict=True):
                self._backend.write(tensor, ids)

    def read(self) -> Output:
        output = self._read()
        self._raise_validation_messages()
        return output

    def _note_other_device(self) -> None:
        name = self._backend.device_name
        if self._setup.must_match:
            raise Unsupported(
                f"ggml finds {name!r} where vklab has {self._setup.own_device!r}. "
                "Choose its device with GGML_VK_VISIBLE_DEVICES in its env."
            )
        other = Capabilities(name, kind="cpu" if self._backend.kind == "cpu" else "other")
        driver = f"ggml's {self._backend.kind} backend"
        self.columns = {"device": other.label, "device_kind": other.kind, "driver": driver}

    def _raise_validation_messages(self) -> None:
        if not self._validation_log.exists():
            return
        messages = self._validation_log.read_text(errors="replace")[self._validation_read :]
        self._validation_read += len(messages)
        if messages:
            raise DeviceError(f"The validation layer reported:\n{messages.strip()[:2000]}")

    def _choose_layout(self, graphs: dict[str, LayerGraph]) -> str:
        """The one with the best time. They take turns, so that a device that is still speeding up favours neither."""
        if len(graphs) == 1:
            return next(iter(graphs))
        for each in graphs.values():
            each.graph.compute()  # compiles the pipelines
        times_s: dict[str, list[float]] = {layout: [] for layout in graphs}
        rounds = 0
        deadline = time.perf_counter() + _TRIAL_S
        while rounds < _TRIAL_ROUNDS or time.perf_counter() < deadline:
            for layout, each in graphs.items():
                times_s[layout].append(seconds_of(each.graph.compute))
            rounds += 1
        return min(graphs, key=lambda layout: min(times_s[layout]))

    def _build_layers(self, layout: str, x_tensors: list[Tensor], chained: bool) -> LayerGraph:
        memory = self._batch_memory.enter_context(ExitStack())
        graph = Graph(self._backend, memory, len(self._routers) * max_tensors(self._spec))
        results = []
        inputs = x_tensors[0]
        for index, router in enumerate(self._routers):
            copy = index % len(self._down)
            gate_up = [copies[copy] for copies in self._layouts[layout]]
            y, ids = add_layer(graph, self._spec, router, gate_up, self._down[copy], inputs, residual=chained)
            results.append((y, ids))
            inputs = y if chained else graph.after(y, x_tensors[(index + 1) % 2])
        first_y, first_ids = results[0]
        last_y, _ = results[-1]
        graph.keep(first_y)
        graph.keep_ids(first_ids)
        graph.schedule()
        return LayerGraph(graph, first_y, first_ids, last_y, memory)

    def _upload_copies(
        self, copies: int, matrices: Quantized, bias: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> list[Projection]:
        store = TensorStore(self._backend, self._weights_memory, 2 * copies + 1)
        scale_tensor = store.add_optional(scale)
        projections = [Projection(store.add(matrices), store.add_optional(bias), scale_tensor) for _ in range(copies)]
        store.upload()
        return projections

    def _upload_inputs(
        self, x: np.ndarray, vary: Callable[[np.ndarray], np.ndarray] | None, id_tables: Collection[np.ndarray] = ()
    ) -> list[Tensor]:
        """Returns the tensor of x and, with `vary`, that of the input for the odd steps."""
        store = TensorStore(self._backend, self._batch_memory, 2 + len(id_tables))
        self._vary = vary
        self._x_tensors = [store.add(x)]
        if vary:
            self._x_tensors.append(store.add(vary(x)))
        self._id_tensors = [store.add(ids) for ids in id_tables]
        store.upload()
        return self._x_tensors

    def _drop_batch(self) -> None:
        self.submit = None
        self._batch_memory.close()

    def _unload(self) -> None:
        self._drop_batch()
        self._weights_memory.close()


def _merge_gate_and_up(weights: LayerWeights) -> tuple[Quantized, np.ndarray | None]:
    """Each expert's gate above its up, as one matrix and one bias."""
    gate, up = weights.gate, weights.up
    if not gate:
        raise Unsupported("there is no gate")
    if up.format != gate.format:
        raise Unsupported("their formats differ")
    experts, d_ff, d_model = gate.shape
    if d_ff % 16:
        raise Unsupported("up would start at a misaligned address")
    matrices = Quantized(np.concatenate([gate.raw, up.raw], axis=1), gate.format, (experts, 2 * d_ff, d_model))
    if weights.gate_bias is None or weights.up_bias is None:
        return matrices, None
    return matrices, np.hstack([weights.gate_bias, weights.up_bias])
