"""What ggml and torch share as engines. Each runs in a child process, which a failed assertion may end."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vklab.bench.engine import Description, Engine, Prepared, Runner
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.workload import Workload
from vklab.gpu.device import Device
from vklab.kernels.product import require
from vklab.kernels.resident import expert_sizes
from vklab.moe.accuracy import Standard
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

# The peers round more coarsely by design: ggml to int8 activations and f16 sums, torch to bf16.
STANDARD = Standard(tolerance=3e-2, near_tie=1e-2, exact=False)
TIME_LIMIT_S = 300.0  # for each call; on a CPU, ggml can take minutes to compile its shaders


def clock(submit: Callable[[], None]) -> float:
    start = time.perf_counter()
    submit()
    return time.perf_counter() - start


class Peer(Engine):
    ops: tuple[str, ...] = ("layer",)

    def check(self, point: Point, device: Device, method: Method) -> None:
        require(point.op in self.ops, f"{self.name} does not run {point.op} alone here")
        require(not method.profile, f"{self.label} is not on Vulkan, so it cannot be profiled")
        require(method.clock == "wall", f'{self.label} can only be timed with clock="wall"')
        if point.op != "topk_moe":
            device.check_fits({"the input": 4 * point.tokens * point.spec.d_model}, expert_sizes(point.spec, "gguf"))


class PeerRunner(Runner, Prepared):
    """It holds one point at a time, and so is its own prepared point. `copies(bytes)` counts those of the weights."""

    submit: Callable[[], None] | None = None  # computes the prepared batch, and waits for it

    def __init__(self, copies: Callable[[int], int]) -> None:
        self._copies = copies
        self._loaded_op, self._layers = "", 1
        self._workload: Any = None
        self.columns: dict[str, str] = {}  # for every row, such as a device that is not vklab's

    def describe(self) -> str:
        """The build, for a row's `build` column."""
        raise NotImplementedError

    def layer_bytes(self, spec: MoESpec) -> int:
        """What one copy of the weights takes on the device."""
        return spec.experts * spec.expert_bytes

    def load_layer(self, weights: LayerWeights, routers: list[np.ndarray], copies: int) -> None:
        """Layer i gets `routers[i]` and copy `i % copies` of the weights."""
        raise NotImplementedError

    def prepare_layer(self, x: np.ndarray, chained: bool = True) -> str:
        """Build x += moe(x) for each layer or, unless `chained`, moe(x) on the same x. Returns what will run."""
        raise NotImplementedError

    def load_mul_mat_id(self, matrices: Quantized, copies: int) -> None:
        raise NotImplementedError

    def prepare_mul_mat_id(self, x: np.ndarray, ids: np.ndarray) -> str:
        """A step for each table of `ids`. They run one after another, and the first table's last."""
        raise NotImplementedError

    def prepare_topk_moe(self, spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, steps: int) -> str:
        """The same routing, `steps` times one after another."""
        raise NotImplementedError

    def load(self, workload: Workload) -> None:
        workload.inherit(self._workload)
        self._workload, self._loaded_op = workload, ""

    def prepare(self, point: Point) -> Prepared:
        workload, is_loaded = self._workload, self._loaded_op == point.op
        inputs: Any = workload.inputs(point)
        self._loaded_op = ""  # until all has gone well
        if point.op == "layer":
            if not is_loaded:
                self.load_layer(workload.weights, workload.routers, self._copies(self.layer_bytes(point.spec)))
            variant = self.prepare_layer(inputs[0], workload.chained)
        elif point.op == "topk_moe":
            variant = self.prepare_topk_moe(point.spec, inputs[0], workload.selection_bias, workload.method.layers)
        else:
            if not is_loaded:
                self.load_mul_mat_id(workload.matrices, self._copies(workload.matrices.raw.size))
            variant = self.prepare_mul_mat_id(*inputs)
        self._loaded_op, self._layers = point.op, workload.method.layers
        columns = {"variant": variant, "build": self.describe(), **self.columns}
        self.description = Description(columns, self._layers, STANDARD)
        return self

    def run(self, evict: bool = False) -> float:
        assert self.submit
        return 1e6 * clock(self.submit) / self._layers
