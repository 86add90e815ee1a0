"""The caller's side of a peer. The engine itself lives in a child process, which a failed assertion may end."""

from pathlib import Path

import numpy as np

from vklab.bench.child import Child
from vklab.bench.points import Point
from vklab.bench.stock import Stock
from vklab.bench.subjects import Subject, mean_active
from vklab.errors import Unsupported
from vklab.kernels.resident import expert_sizes
from vklab.moe import reference
from vklab.moe.accuracy import judge
from vklab.peers.engine import Engine
from vklab.peers.ggml.engine import GgmlEngine
from vklab.peers.ggml.library import find_libraries

# The peers round more coarsely by design: ggml to int8 activations and f16 sums, torch to bf16.
TOLERANCE = 3e-2
NEAR_TIE = 1e-2
_MAX_DEVICES = 16


class Peer:
    """Another implementation. It starts when first needed, and keeps its weights from one point to the next."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._loaded: object = None

    def close(self) -> None:
        if self._child:
            self._child.close()

    def subject(self, stock: Stock, point: Point) -> Subject:
        """The point, checked and ready to be timed, on the very weights, inputs and routing that ours get."""
        if point.op == "topk_moe" or (point.op, point.engine) == ("mul_mat_id", "torch"):
            raise Unsupported(f"{point.engine} does not run {point.op} alone here")
        if stock.method.clock != "wall":
            raise Unsupported(f'{point.engine} can only be timed with clock="wall"')
        stock.device.check_fits({"the input": 4 * point.tokens * point.spec.d_model}, expert_sizes(point.spec))
        if not (self._child and self._child.alive):
            self._child, self._loaded = start_engine(point.engine, stock.device.name, point.ggml_dir), None
        child, workload, layers = self._child, stock.workload, stock.method.layers

        def load(method: str, weights: object, *arguments: object) -> None:
            if self._loaded is not weights:
                self._loaded = None  # until all has gone well
                child.call(method, weights, *arguments)
                self._loaded = weights

        if point.op == "layer":
            routers = [workload.routers[stock.layer_index(layer)] for layer in range(layers)]
            load("load_layer", workload.weights, routers, stock.layer_copies)
            y, first_ids, variant = child.call("prepare_layer", x := workload.inputs(point.tokens))
            verdict = workload.judge_layer(y, first_ids, TOLERANCE, NEAR_TIE)
            ids = [first_ids, *(reference.choose(point.spec, x @ router.T) for router in routers[1:])]
        else:
            load("load_mul_mat_id", workload.matrices, stock.copies(workload.matrices.raw.size))
            x, ids, expected = stock.product_case(point)
            y, variant = child.call("prepare_mul_mat_id", x, np.array(ids))
            verdict = judge(y, expected, TOLERANCE)
        columns = {"variant": variant, "build": child.call("describe"), "active_experts": mean_active(ids)}
        return Subject(verdict, columns, ids[0], layers, lambda: 1e6 * child.call("run") / layers)


def start_engine(engine: str, device_name: str, folder: Path | None = None) -> Child:
    """An `Engine`, "ggml" or "torch", on the first device with this Vulkan `deviceName`."""
    if engine == "torch":
        return Child(_torch_engine, device_name)
    # ggml picks its devices once a process, by index, and passes over lavapipe unless told: offer each in turn.
    libraries, others = find_libraries(folder), []
    for index in range(_MAX_DEVICES):
        child = Child(GgmlEngine, libraries, env={"GGML_VK_VISIBLE_DEVICES": str(index), "GGML_NO_BACKTRACE": "1"})
        if (name := child.call("device_name")) == device_name:
            return child
        child.close()
        if name is None:
            break
        others.append(repr(name))
    raise Unsupported(f"ggml has no Vulkan device named {device_name!r}; it found {', '.join(others) or 'none'}")


def _torch_engine(device_name: str) -> Engine:
    """Runs in the child, so that only the child imports torch."""
    try:
        from vklab.peers.torch_engine import TorchEngine
    except (ImportError, OSError) as error:
        raise Unsupported(f"The torch peer needs PyTorch with CUDA: `pip install torch` ({error})") from None
    return TorchEngine(device_name)
