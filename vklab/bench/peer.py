"""What the peers share: other projects' MoE layers, each in a child process, which a failed assertion may end."""

import time
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np

from vklab.bench.engine import Engine, Prepared, Runner
from vklab.bench.ops import LAYER, MUL_MAT_ID, OPS
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.workload import Workload, varied, varied_logits
from vklab.gpu.device import Device
from vklab.kernels.plan import Policy
from vklab.kernels.product import require
from vklab.kernels.resident import expert_sizes
from vklab.moe.accuracy import Standard
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights

# The peers round more coarsely by design: to int8 activations and f16 sums, or to bf16.
STANDARD = Standard(tolerance=3e-2, near_tie=1e-2, exact=False)
TIME_LIMIT_S = 300.0  # for each call; on a CPU, a peer can take minutes to compile its shaders


def seconds_of(submit: Callable[[], None]) -> float:
    start = time.perf_counter()
    submit()
    return time.perf_counter() - start


class Peer(Engine):
    """Another project's engine. `ops` names the ops that it can run."""

    is_peer = True
    ops: tuple[str, ...] = (LAYER.name,)

    def check(self, point: Point, device: Device, method: Method) -> None:
        require(point.policy == Policy(), f"{self.name} chooses its own kernels, and takes no variant or tunables")
        require(point.op in self.ops, f"{self.name} does not run {point.op} alone here")
        require(not method.profile, f"{self.label} is not on Vulkan, so it cannot be profiled")
        require(method.clock == "wall", f'{self.label} can only be timed with clock="wall"')
        if OPS[point.op].multiplies:
            device.check_fits({"the input": 4 * point.tokens * point.spec.d_model}, expert_sizes(point.spec, "gguf"))


class PeerRunner(Runner, Prepared):
    """A peer at work. It holds one point at a time, and so is its own `Prepared`.

    `copies(size)` says how many copies to make of weights of that many bytes.

    A subclass may put entries in `columns` that hold for every row, such as a device that is not vklab's. Where the
    steps of a submission would share an input, the odd ones take `varied` of it, so that none finds its own result.
    """

    standard = STANDARD
    submit: Callable[[], None] | None = None  # computes the prepared batch, and waits for it

    def __init__(self, copies: Callable[[int], int]) -> None:
        self.columns = {}
        self.layers = 1
        self._copies = copies
        self._loaded_op = ""  # whose weights are on the device
        self._workload: Any = None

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
        """Build x += moe(x) for each layer or, unless `chained`, moe(x) alone. Returns what will run."""
        raise NotImplementedError

    def load_mul_mat_id(self, matrices: Quantized, copies: int) -> None:
        raise NotImplementedError

    def prepare_mul_mat_id(self, x: np.ndarray, ids: np.ndarray) -> str:
        """A step for each table of `ids`. They run one after another, and the first table's last."""
        raise NotImplementedError

    def prepare_topk_moe(self, spec: MoESpec, logits: np.ndarray, bias: np.ndarray | None, steps: int) -> str:
        """The router, `steps` times one after another."""
        raise NotImplementedError

    def load(self, workload: Workload) -> None:
        workload.inherit(self._workload)
        self._workload = workload
        self._loaded_op = ""

    def prepare(self, point: Point) -> Prepared:
        workload = self._workload
        inputs = workload.inputs(point)
        is_loaded = self._loaded_op == point.op
        self._loaded_op = ""  # until all has gone well
        if OPS[point.op] is LAYER:
            if not is_loaded:
                self.load_layer(workload.weights, workload.routers, self._copies(self.layer_bytes(point.spec)))
            variant = self.prepare_layer(inputs[0], workload.chained)
        elif OPS[point.op] is MUL_MAT_ID:
            if not is_loaded:
                self.load_mul_mat_id(workload.matrices, self._copies(workload.matrices.raw.size))
            variant = self.prepare_mul_mat_id(*inputs)
        else:
            variant = self.prepare_topk_moe(point.spec, inputs[0], workload.selection_bias, workload.method.layers)
        self._loaded_op = point.op
        self.layers = workload.method.layers
        self.columns |= {"variant": variant, "build": self.describe()}

        # The first turn of `varied` is for the odd steps of a submission.
        vary = varied if OPS[point.op].multiplies else varied_logits
        self._inputs_in_turn = cycle([(vary(inputs[0], turn=2), *inputs[1:]), inputs])
        return self

    def clear(self) -> None:
        """A peer's buffers are out of our reach, so each run gets another input than the one before it."""
        self.feed(next(self._inputs_in_turn))

    def run(self) -> float:
        assert self.submit
        return 1e6 * seconds_of(self.submit) / self.layers
